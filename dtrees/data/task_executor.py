"""Stateless tasks: the executor protocol, its thread implementation, and recovery of lost outputs.

The Dask implementation is in `dask_executor`, so that this module can be imported without Dask.
"""

import contextlib
import functools
import operator
import secrets
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from dtrees.data.blocks import RowBlock
from dtrees.data.matrix import is_dask
from dtrees.data.memory_planner import (
    MIN_BYTES_PER_THREAD,
    MIN_SUGGESTED_BUDGET,
)
from dtrees_cluster.cancellation import make_cancellable
from dtrees_cluster.errors import BlocksLostError, RepeatedFaultError
from dtrees_cluster.thread_pool import SpinThreadPool
from dtrees_storage.progress import start_tasks
from dtrees_storage.resources import check_budget, resolve_budget, resolve_thread_count

if TYPE_CHECKING:
    from dask.delayed import Delayed
    from distributed import Worker

#: `RepeatedFaultError` is raised after this many consecutive attempts fail because of worker loss.
MAX_ATTEMPTS = 5
POLL_INTERVAL_SECONDS = 0.5


@dataclass(frozen=True)
class TaskSpec:
    """An idempotent call `function(*arguments)`. Arguments may be large, or Dask `Delayed`s."""

    function: Callable[..., Any]
    arguments: Sequence[Any] = ()
    #: The addresses of the workers that can read the task's input; None if all can.
    workers: frozenset[str] | None = None


class TaskExecutor(Protocol):
    """Runs stateless tasks, locally or on a Dask cluster."""

    #: The number of concurrent tasks, over all workers.
    n_threads: int
    #: The memory budget of one task, in bytes.
    task_budget_bytes: int

    def run_tasks(self, phase: str, tasks: Sequence[TaskSpec]) -> list[Any]:
        """Return the results in the order of `tasks`. `phase` is their Dask dashboard label."""

    def run_on_workers[Result](
        self, function: Callable[..., Result], *arguments: Any, worker: str | None = None
    ) -> dict[str, Result]:
        """Call a short-running `function` on every live worker, or only on `worker`.

        Return the results by worker address. Workers that fail to respond are omitted.
        """


class ThreadExecutor:
    """Runs tasks on threads of this process, which is treated as the only worker."""

    def __init__(
        self, memory_budget: int | str | None, n_threads: int, column_bytes: int = 0
    ) -> None:
        self.memory_budget, self.n_threads = resolve_budget(memory_budget), n_threads
        self._column_bytes = column_bytes
        self.require_task_budget(MIN_BYTES_PER_THREAD, describe_reading(column_bytes))

    def require_task_budget(self, n_bytes: int, purpose: str) -> None:
        """Reduce `n_threads` until `task_budget_bytes` >= `n_bytes`, or raise `BudgetError`."""
        required_bytes = n_bytes + self._column_bytes
        check_budget(self.memory_budget, required_bytes, purpose, MIN_SUGGESTED_BUDGET)
        self._min_task_budget_bytes = n_bytes
        self.reserve_overhead(0)

    def reserve_overhead(self, n_bytes: int) -> None:
        """Exclude up to `n_bytes` per thread from the task budget. May reduce `n_threads`."""
        n_bytes += self._column_bytes
        self.n_threads = max(
            1, min(self.n_threads, self.memory_budget // (self._min_task_budget_bytes + n_bytes))
        )
        self.task_budget_bytes = max(
            self._min_task_budget_bytes, self.memory_budget // self.n_threads - n_bytes
        )

    def run_tasks(self, phase: str, tasks: Sequence[TaskSpec]) -> list[Any]:
        if any(is_dask(argument) for task in tasks for argument in task.arguments):
            import dask

            with (
                ThreadPoolExecutor(self.n_threads) as pool,
                make_cancellable(operator.call) as call,
            ):
                delayed_tasks = [
                    make_delayed_task(phase, functools.partial(call, task.function), task.arguments)
                    for task in tasks
                ]
                return list(dask.compute(*delayed_tasks, scheduler="threads", pool=pool))
        progress = start_tasks(len(tasks), f"{phase} task")

        def run_task(task: TaskSpec) -> Any:
            result = task.function(*task.arguments)
            progress.advance()
            return result

        with (
            contextlib.closing(SpinThreadPool(self.n_threads)) as thread_pool,
            make_cancellable(run_task) as run_cancellable,
        ):
            return thread_pool.map(run_cancellable, tasks, thread_pool.n_threads)

    def run_on_workers[Result](
        self, function: Callable[..., Result], *arguments: Any, worker: str | None = None
    ) -> dict[str, Result]:
        return {"local": function(*arguments)}


def describe_reading(column_bytes: int) -> str:
    """Return the purpose that a `BudgetError` names, given a task's overhead for its columns."""
    return "this number of columns" if column_bytes else "reading the data"


def count_process_workers() -> int:
    """On a Dask worker, return the number of workers that share the memory of its process."""
    from dtrees_cluster.dask_compat import list_process_workers

    return max(1, len(list_process_workers()))


def has_default_budget(required_bytes: int, worker: Worker) -> bool:
    """On a Dask worker, return whether its default budget is at least `required_bytes` now."""
    return _resolve_worker_budget(None, worker) >= required_bytes


def compute_dask_task_budget(memory_budget: int | str | None) -> int:
    """Inside a task of a lazy Dask collection, return one thread's part of `memory_budget`."""
    if distributed := sys.modules.get("distributed"):
        from dtrees_cluster.dask_compat import get_thread_count

        with contextlib.suppress(ValueError):  # The task runs on a local scheduler.
            worker = distributed.get_worker()
            budget = _resolve_worker_budget(memory_budget, worker) // get_thread_count(worker)
            return max(MIN_BYTES_PER_THREAD, budget)
    return max(MIN_BYTES_PER_THREAD, resolve_budget(memory_budget) // resolve_thread_count(None))


def _resolve_worker_budget(memory_budget: int | str | None, worker: Worker) -> int:
    from dtrees_cluster.dask_compat import get_memory_limit

    return resolve_budget(memory_budget, get_memory_limit(worker), count_process_workers())


def make_delayed_task(
    phase: str, function: Callable[..., Any], arguments: Sequence[Any]
) -> Delayed:
    import dask

    return dask.delayed(function, name=f"dtrees-{phase}", pure=False, traverse=False)(
        *arguments, dask_key_name=f"dtrees-{phase}-{secrets.token_hex(16)}"
    )


class DataLostError(Exception):
    """Blocks were lost with a worker. `retry_on_data_loss` catches this error."""


def retry_on_data_loss[Result](operation: str, run_attempt: Callable[[int], Result]) -> Result:
    """Call `run_attempt(n_failures)` up to `MAX_ATTEMPTS` times, retrying on `DataLostError`.

    `operation` names the operation in the error message, for example "Ingest".
    """
    for n_failures in range(MAX_ATTEMPTS):
        try:
            return run_attempt(n_failures)
        except DataLostError as error:
            last_error = error
    raise RepeatedFaultError(
        f"{operation} failed: workers were lost in {MAX_ATTEMPTS} consecutive attempts. "
        f"{last_error} Check the worker logs."
    ) from last_error


def recompute_outputs[Output](
    lost_outputs: dict[int, Output],
    compute_outputs: Callable[[list[int]], Sequence[Output]],
    get_output_name: Callable[[int], str],
) -> None:
    """Call `compute_outputs` with the keys of `lost_outputs`, and check that the outputs match.

    Each output contains a fingerprint of its rows, so a mismatch means that the input has changed.
    """
    if not lost_outputs:
        return
    recomputed = compute_outputs(list(lost_outputs))
    for (index, expected), actual in zip(lost_outputs.items(), recomputed, strict=True):
        if actual != expected:
            raise ValueError(
                f"A worker that stored {get_output_name(index)} was lost, and recomputing it "
                "produced different rows. Do not modify files while they are in use. Write a "
                "random or shuffled Dask collection to storage first, for example with "
                "dtrees.ingest."
            )


@dataclass(frozen=True)
class BlockTaskRunner:
    """Runs one task per block, on a worker that can read the block."""

    blocks: Sequence[RowBlock]
    executor: TaskExecutor
    #: Called with the indices of the unreadable blocks. Recomputes all lost temporary blocks.
    rebuild_blocks: Callable[[Sequence[int]], None]
    #: If a lost block cannot be recomputed, the seconds to wait for a worker that can read it.
    timeout: float

    def map_blocks[Result](
        self, phase: str, function: Callable[[int, RowBlock], Result]
    ) -> list[Result]:
        """Return `function(index, block)` for each block."""
        tasks = [
            TaskSpec(functools.partial(function, index, self.blocks[index]), workers=workers)
            for index, workers in enumerate(self._wait_for_readable_blocks())
        ]
        return self.executor.run_tasks(phase, tasks)

    def _wait_for_readable_blocks(self) -> list[frozenset[str]]:
        """Return the workers that can read each block, after rebuilding lost temporary blocks.

        Raise `BlocksLostError` if a block is still unreadable after `timeout` seconds.
        """
        deadline = None
        while not all(workers_by_block := self._find_workers_by_block()):
            lost_indices = [index for index, workers in enumerate(workers_by_block) if not workers]
            if deadline is not None:
                if time.monotonic() > deadline:
                    raise BlocksLostError(
                        f"No live worker can read {self.blocks[lost_indices[0]].name}. Start a "
                        "worker on a machine that stores it, or ingest the data again."
                    )
                time.sleep(POLL_INTERVAL_SECONDS)
            self.rebuild_blocks(lost_indices)
            deadline = deadline or time.monotonic() + self.timeout
        return workers_by_block

    def _find_workers_by_block(self) -> list[frozenset[str]]:
        """Return, for each block, the workers that can read it."""
        flags_by_worker = self.executor.run_on_workers(_get_readable_flags, self.blocks)
        return [
            frozenset(worker for worker, flags in flags_by_worker.items() if flags[index])
            for index in range(len(self.blocks))
        ]


def _get_readable_flags(blocks: Sequence[RowBlock]) -> list[bool]:
    return [block.is_readable() for block in blocks]
