"""Inspect a cluster's processes, and block its workers at a chosen phase of a fit."""

import contextlib
import gc
import os
import threading
import weakref
from unittest import mock

from dtrees.boosting.evaluation import EvaluationStep
from dtrees.boosting.leaf_values import LeafSumsStep
from dtrees.data.materialization import _PartitionWriter
from dtrees.training.context import TrainingContext
from dtrees.training.preparation import BinningStep
from dtrees.training.sketch_step import SketchStep
from dtrees.tree.histogram import HistogramStep
from tests.cluster.harness import FileBarrier, wait_until

_STEPS = {
    "sketch": SketchStep,
    "bin": BinningStep,
    "round": HistogramStep,
    "evaluation": EvaluationStep,
}
PHASES = ("ingest", *_STEPS)
_STEPS["leaf sums"] = LeafSumsStep  # Runs only for sampled splits or vector leaves.

_patches = contextlib.ExitStack()
_contexts = weakref.WeakSet()


def block_at_phase(barrier: FileBarrier, phase: str) -> None:
    """Make this worker wait at `barrier` in `phase`.

    In the "round" and "evaluation" phases, the worker waits only once `_is_mid_training` is true.
    """
    _patches.close()
    patched_class, method_name = (
        (_PartitionWriter, "write") if phase == "ingest" else (_STEPS[phase], "run")
    )
    original_method = getattr(patched_class, method_name)

    def wait_and_run(step, context, *args):
        if phase == "ingest":
            barrier.wait()
        elif phase in ("sketch", "bin") or _is_mid_training(step, context):
            barrier.wait(context.thread_pool.cancelled.is_set)
        return original_method(step, context, *args)

    wait_and_run.__name__ = method_name  # A bound method is pickled by name.
    _patches.enter_context(mock.patch.object(patched_class, method_name, wait_and_run))


def _is_mid_training(step, context) -> bool:
    is_below_root = not isinstance(step, HistogramStep) or len(step.split_table.level_ends) > 2
    return len(context.update_log) > 2 and is_below_root


def track_contexts() -> None:
    """Track the contexts that have reported their readable blocks to the scheduler."""
    if TrainingContext.list_readable_blocks.__module__ != __name__:
        original_method = TrainingContext.list_readable_blocks

        def list_and_track(context):
            _contexts.add(context)
            return original_method(context)

        TrainingContext.list_readable_blocks = list_and_track


def count_blocks_per_context() -> list[int]:
    return [len(context._tiles) for context in _contexts]


def list_threads() -> list[str]:
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("dtrees")]


def list_leaked_resources(dask_worker=None) -> list:
    """List the threads, contexts and temporary blocks of fits in this process."""
    if _contexts and not list_threads():
        gc.collect()
    # os.walk tolerates directories that are deleted concurrently.
    entries = os.walk(dask_worker.local_directory) if dask_worker else ()
    files = [name for _, _, names in entries for name in names if name.endswith(".arrows")]
    return [*list_threads(), *map(repr, _contexts), *files]


def wait_until_freed(client) -> None:
    wait_until(
        lambda: (
            not client.run_on_scheduler(list_leaked_resources)
            and not any(client.run(list_leaked_resources).values())
        )
    )
