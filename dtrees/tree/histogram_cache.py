"""The histograms of a level, built in batches of nodes and cached for sibling subtraction."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from dtrees.binning.bin_layout import BinLayout
from dtrees.training.workspace import Workspace
from dtrees.tree.histogram import GatherLimits, HistogramStep, RowStatistics
from dtrees.tree.nodes import NodeTable
from dtrees.tree.sibling_subtraction import NO_NODE, HistogramBatch, plan_sibling_groups
from dtrees_cluster.protocol import SumStep
from dtrees_cluster.thread_pool import SpinThreadPool

#: Called with a batch, whose groups it must complete, and a thread index.
type HistogramConsumer = Callable[[HistogramBatch, int], None]

# Sizes are measured in int64 histogram elements, counting one node per sibling group.
#: A smaller search does not amortize the hand-off to another thread.
_MIN_SIZE_PER_THREAD = 28_000
#: A larger search is divided into several tasks per thread, which balances the load.
_MAX_SIZE_PER_TASK = 500_000
_NO_HISTOGRAMS = np.zeros((0, 0), np.int64)


class StepRunner(Protocol):
    """The interface that runs a `HistogramStep`: a `WorkerGroup` or a forest's `TaskContext`."""

    thread_pool: SpinThreadPool

    def sum(self, step: SumStep) -> np.ndarray: ...


class HistogramCache:
    """Builds the frontier's histograms in batches, and keeps those that fit for the next level."""

    def __init__(
        self,
        runner: StepRunner,
        layout: BinLayout,
        max_nodes_per_batch: int,
        gather_limits: GatherLimits | None = None,
    ) -> None:
        self._runner, self.thread_pool = runner, runner.thread_pool
        self.gather_limits = gather_limits
        self.max_nodes_per_batch = max_nodes_per_batch
        self._n_histogram_bins = layout.n_histogram_bins
        self._workspace = Workspace()

    def reset_for_new_trees(
        self,
        node_table: NodeTable,
        statistics: RowStatistics,
        root_histograms: np.ndarray | None,
        field_masks: np.ndarray | None = None,
    ) -> None:
        """Reset the cache for new trees. Pass `root_histograms` if a step already built them."""
        self._node_table = node_table
        self._statistics, self._n_channels = statistics, statistics.n_channels
        self._root_histograms = root_histograms
        self._field_masks = field_masks
        self._cached_histograms = _NO_HISTOGRAMS
        n_nodes = self.max_nodes_per_batch
        # `HistogramMemoryPlan` reserves three histograms per pair of siblings.
        self._slot_owners = np.full(3 * n_nodes // 2, NO_NODE, np.int32)
        self._groups = np.empty((n_nodes, 3), np.int64)
        self._node_indices = np.empty(n_nodes, np.int64)
        self._tree_indices = np.empty(n_nodes, np.int32)

    def for_each_batch(
        self,
        consume: HistogramConsumer,
        bin_ranges: Sequence[range] | None = None,
        *,
        is_sequential: bool = False,
        should_cache: bool = True,
    ) -> None:
        """Call `consume` on disjoint batches that contain the frontier nodes with `needs_search`.

        The calls may be concurrent unless `is_sequential`. If `should_cache` is false, or the
        histograms contain only `bin_ranges`, no built histogram is kept for a later call.
        """
        node_table, frontier = self._node_table, self._node_table.frontier
        n_bins = sum(map(len, bin_ranges)) if bin_ranges else self._n_histogram_bins
        size, should_cache = n_bins * self._n_channels, should_cache and not bin_ranges
        if should_cache and self._cached_histograms is _NO_HISTOGRAMS:
            # The lowest free slot is used first, so the pages of the last ones stay untouched.
            shape = len(self._slot_owners), size
            self._cached_histograms = self._workspace.get_array("cache", shape, np.int64)
        max_threads = 1 if is_sequential else self.thread_pool.n_threads
        for start in frontier[:: self.max_nodes_per_batch]:
            n_groups, n_built = plan_sibling_groups(
                node_table.nodes,
                node_table.splits,
                frontier.start,
                start,
                min(start + self.max_nodes_per_batch, frontier.stop),
                should_cache,
                self._slot_owners,
                self._groups,
                self._node_indices,
                self._tree_indices,
            )
            built = self._build_histograms(n_built, size, bin_ranges) if n_built else _NO_HISTOGRAMS
            batch = HistogramBatch(self._groups[:n_groups], built, self._cached_histograms)
            n_threads = min(max_threads, n_groups, n_groups * size // _MIN_SIZE_PER_THREAD)
            if n_threads > 1:
                self._consume_in_parallel(consume, batch, n_groups * size, n_threads)
            elif n_groups:
                consume(batch, 0)

    def _consume_in_parallel(
        self, consume: HistogramConsumer, batch: HistogramBatch, total_size: int, n_threads: int
    ) -> None:
        (groups, built, cached), n_groups = batch, len(batch.groups)
        n_tasks = min(n_groups, n_threads * (1 + total_size // (n_threads * _MAX_SIZE_PER_TASK)))
        tasks = [
            HistogramBatch(
                groups[n_groups * task // n_tasks : n_groups * (task + 1) // n_tasks], built, cached
            )
            for task in range(n_tasks)
        ]
        self.thread_pool.parallel_for(tasks, consume, n_threads)

    def _build_histograms(
        self, n_nodes: int, size: int, bin_ranges: Sequence[range] | None
    ) -> np.ndarray:
        sums, self._root_histograms = self._root_histograms, None
        if sums is None:
            # Views suffice, because a step is run or serialized before `sum` returns.
            step = HistogramStep(
                self._statistics,
                self._node_table.view_split_table(),
                self._node_indices[:n_nodes],
                self._tree_indices[:n_nodes],
                self._field_masks,
                self.gather_limits,
                bin_ranges,
            )
            sums = self._runner.sum(step)
        return sums[: n_nodes * size].reshape(n_nodes, size)
