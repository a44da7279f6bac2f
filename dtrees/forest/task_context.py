"""The single-threaded context in which a task grows trees from all blocks."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from queue import SimpleQueue
from weakref import WeakKeyDictionary

import numpy as np

from dtrees.forest.target_quantization import TargetQuantizer
from dtrees.forest.tile_exchange import load_all_tiles
from dtrees.training.context import TrainingContext
from dtrees.training.tiles import Tile, TileFunction
from dtrees.training.workspace import Workspace
from dtrees.tree.nodes import TreeConverter
from dtrees_cluster.cancellation import raise_if_cancelled
from dtrees_cluster.protocol import SumStep
from dtrees_cluster.thread_pool import SpinThreadPool

_shared_states_lock = threading.Lock()


class _SharedTaskState:
    """The state that all tasks on one worker share."""

    def __init__(self, context: TrainingContext) -> None:
        self.loading_lock = threading.Lock()
        self.tree_converter = TreeConverter(context.config.bin_mapper)
        # The store keys of buckets and subtrees are negative, because tiles use the other keys.
        self.store_keys = itertools.count(-1, -1)
        # A task waits for a workspace, because the memory budget may allow fewer concurrent tasks
        # than the pool has threads.
        self.workspaces: SimpleQueue[Workspace] = SimpleQueue()
        for workspace in context.workspaces[: context.n_threads]:
            task_workspace = Workspace(thread_index=0)  # A task is thread 0 of its own steps.
            task_workspace.buffers = workspace.buffers
            self.workspaces.put(task_workspace)


_shared_states: WeakKeyDictionary[TrainingContext, _SharedTaskState] = WeakKeyDictionary()


class TaskContext:
    """A task's single-threaded view of all blocks.

    It is both the worker group and the step context of level-wise growth: `sum` runs a
    histogram step in the calling thread, with this object as the context.
    """

    n_threads = 1

    def __init__(
        self, context: TrainingContext, shared_state: _SharedTaskState, workspace: Workspace
    ) -> None:
        self.config, self.store, self.update_log = context.config, context.store, context.update_log
        self.tree_converter, self.store_keys = shared_state.tree_converter, shared_state.store_keys
        self.layout = context.config.bin_mapper.layout
        self.workspace, self.workspaces = workspace, [workspace]
        self._enforce_budget = context.enforce_budget
        self.thread_pool = SpinThreadPool(1)
        self._scan_tiles = context.scan_tiles
        with shared_state.loading_lock:
            # Each task needs its own copies, because steps modify `Tile.level`.
            self._tiles = [replace(tile) for tile in load_all_tiles(context)]

    def get_tiles(self, block_indices: Sequence[int] = ()) -> list[Tile]:
        return self._tiles

    def for_each_tile(
        self,
        tiles: Sequence[Tile],
        array_names: Sequence[str],
        process: Callable[[Tile, int], object],
    ) -> None:
        """Ignore `array_names`, because every pass of a task opens the bins and all row arrays."""
        for tile in self._scan_tiles(tiles, TargetQuantizer.prefetched_arrays):
            raise_if_cancelled()
            self._enforce_budget()  # A task receives no updates, which would trigger this.
            process(tile, 0)

    def process_tiles(
        self, tiles: Sequence[Tile], array_names: Sequence[str], process: TileFunction
    ) -> None:
        self.for_each_tile(tiles, array_names, lambda tile, _: process(tile, self.workspace))

    def sum(self, step: SumStep) -> np.ndarray:
        return step.run(self, ())


@contextlib.contextmanager
def acquire_task_context(context: TrainingContext) -> Iterator[TaskContext]:
    """Wait for a free workspace, and yield a TaskContext that uses it."""
    with _shared_states_lock:
        if context not in _shared_states:
            _shared_states[context] = _SharedTaskState(context)
    shared_state = _shared_states[context]
    workspace = shared_state.workspaces.get()
    try:
        yield TaskContext(context, shared_state, workspace)
    finally:
        shared_state.workspaces.put(workspace)
