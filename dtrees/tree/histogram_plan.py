"""The division of the memory budget between tiles and histograms, for level-wise growth."""

from dataclasses import dataclass, replace

import numpy as np

from dtrees.binning.bin_layout import BinLayout
from dtrees.binning.bin_mapper import BinMapper
from dtrees.binning.transposed_bins import CHUNK_ROWS
from dtrees.data.memory_planner import (
    add_reading_bytes,
    estimate_bin_metadata_bytes,
    require_usable_bytes,
)
from dtrees.training.context import TrainingConfig
from dtrees.training.data_statistics import DataStatistics
from dtrees.training.labels import ClassInfo
from dtrees.training.thread_budget import NO_REQUIREMENT, MemoryRequirement
from dtrees.tree.column_batches import count_min_batch_bins
from dtrees.tree.gathered_rows import (
    count_gathered_row_bytes,
)
from dtrees.tree.histogram import GatherLimits
from dtrees.tree.vector_partitioner import (
    LOOKUP_BYTES_PER_TREE,
)
from dtrees_storage.resources import resolve_budget

_MAX_TILE_ROWS = 2**17
_MIN_TILE_ROWS = CHUNK_ROWS
_MAX_TILE_BYTES = 24_000_000
#: Keeps the derivatives of a tile in the CPU cache while a tree with vector leaves sums them.
_MAX_TILE_MARGINS = 2**18
#: A thread holds the tile in use, a prefetched tile, and a workspace of about the same size.
_TILES_OPEN_PER_THREAD = 3
_WORKSPACE_BYTES_PER_ROW = 20
_PROJECTION_BYTES_PER_ROW = 60
_HISTOGRAM_BUDGET_FRACTION = 0.4
#: Beyond both of these, nodes have so few rows that caching their histograms saves little time.
_USEFUL_HISTOGRAM_BYTES, _USEFUL_HISTOGRAM_BYTES_PER_DATA_BYTE = 128_000_000, 32
#: The limits on a group of open tiles, and on its list of rows.
_GROUP_BUDGET_FRACTION, _GATHERED_ROWS_BUDGET_FRACTION = 1 / 8, 1 / 32
#: The scheduler holds the categories, their pickle in the update log, and the freed buffers from
#: which both were built.
_CATEGORY_COPIES = 4
_MAX_GATHERED_POSITIONS = 2**20


@dataclass(frozen=True)
class HistogramMemoryPlan:
    """The tile size, batch size and thread count that fit the memory budget."""

    tile_rows: int
    #: The maximum number of nodes whose histograms are built in one pass over the data.
    max_nodes_per_batch: int
    #: The memory for histograms and workspaces. The page cache uses the remainder of the budget.
    reserved_bytes: int
    n_threads: int
    gather_limits: GatherLimits | None = None
    #: The histogram size of a batch of columns, or None if a histogram has all columns.
    max_batch_bins: int | None = None
    requirement: MemoryRequirement = NO_REQUIREMENT

    @classmethod
    def from_statistics(
        cls,
        statistics: DataStatistics,
        layout: BinLayout,
        n_channels: int,
        n_trees: int,
        max_level_width: int,
        copies_samples: bool = False,
        leaf_width: int = 1,
        is_on_scheduler: bool = False,
        category_bytes: int = 0,
    ) -> HistogramMemoryPlan:
        """Plan for growing `n_trees` at once, each with up to `max_level_width` nodes per level.

        If `copies_samples`, each thread also buffers up to one tile of sampled rows. Each tree has
        `leaf_width` outputs. The steps may gather rows and batch columns to stay within the budget.
        """
        metadata_bytes = estimate_bin_metadata_bytes(layout.columns["radix"])
        costs = _Costs(layout, n_channels, n_trees, max_level_width, copies_samples, leaf_width)
        if is_on_scheduler:
            costs = replace(costs, scheduler_bytes=_CATEGORY_COPIES * category_bytes)
        # With gathered rows, no more than two threads need their own histograms.
        plan, copy_bytes, unused_bytes = costs.divide_budget(
            statistics, is_on_scheduler, count_min_batch_bins(layout), 2, metadata_bytes
        )
        # Further copies for more than two threads use the bytes that the batch leaves unused.
        extra_copy_bytes = max(0, min((plan.n_threads - 2) * copy_bytes, unused_bytes))
        usable_bytes = statistics.usable_bytes - metadata_bytes
        position_bytes = count_gathered_row_bytes(layout, n_channels)
        n_positions = int(usable_bytes * _GATHERED_ROWS_BUDGET_FRACTION) // position_bytes
        limits = GatherLimits(
            (copy_bytes + extra_copy_bytes) // 8,
            min(n_positions, _MAX_GATHERED_POSITIONS),
            int(usable_bytes * _GROUP_BUDGET_FRACTION),
        )
        added_bytes = metadata_bytes + extra_copy_bytes + limits.n_positions * position_bytes
        return replace(plan, reserved_bytes=plan.reserved_bytes + added_bytes, gather_limits=limits)

    @classmethod
    def for_complete_histograms(
        cls,
        statistics: DataStatistics,
        layout: BinLayout,
        n_channels: int,
        max_level_width: int,
        is_on_scheduler: bool,
    ) -> HistogramMemoryPlan:
        """Plan for one tree, for which each thread builds its own histograms of all columns."""
        return _Costs(layout, n_channels, 1, max_level_width).divide_budget(
            statistics, is_on_scheduler, layout.n_histogram_bins, statistics.n_threads
        )[0]

    def create_config(self, bin_mapper: BinMapper, classes: ClassInfo | None) -> TrainingConfig:
        limits = self.tile_rows, self.reserved_bytes, self.n_threads, self.requirement
        return TrainingConfig(bin_mapper, classes, *limits)


@dataclass(frozen=True)
class _Costs:
    """The memory that level-wise growth needs per row and per node."""

    layout: BinLayout
    n_channels: int
    n_trees: int
    max_level_width: int
    copies_samples: bool = False
    leaf_width: int = 1
    #: The memory that the scheduler holds besides the histograms.
    scheduler_bytes: int = 0

    @property
    def row_workspace_bytes(self) -> int:
        n_outputs = self.n_trees * self.leaf_width
        n_bytes = _WORKSPACE_BYTES_PER_ROW + 8 * n_outputs
        n_bytes += self.copies_samples * (self.layout.record_bytes + 20 * n_outputs + 12)
        return n_bytes + (self.leaf_width > 1) * _PROJECTION_BYTES_PER_ROW

    @property
    def row_bytes(self) -> int:
        tree_bytes = 8 * self.n_channels + 4 + 8 * self.leaf_width
        return self.layout.record_bytes + self.n_trees * tree_bytes + self.row_workspace_bytes

    def divide_budget(
        self,
        statistics: DataStatistics,
        is_on_scheduler: bool,
        min_bins: int,
        max_copies: int,
        metadata_bytes: int = 0,
    ) -> tuple[HistogramMemoryPlan, int, int]:
        """Plan histograms of at least `min_bins` bins, with a copy for up to `max_copies` threads.

        Return the plan, the size of one such copy of a batch, and the bytes for histograms that
        the plan leaves unused. `metadata_bytes` are excluded from the budget and from the plan.
        """
        usable_bytes = statistics.usable_bytes - metadata_bytes
        # The sums of vector leaves: two per output, for up to four nodes per node of a level.
        leaf_sum_bytes = (self.leaf_width > 1) * 64 * self.leaf_width
        for n_threads in range(statistics.n_threads, 0, -1):
            bytes_per_tile_row = _TILES_OPEN_PER_THREAD * n_threads * self.row_bytes
            # Each sibling pair requires three cache slots, and copies of the sibling that is built.
            n_histograms_per_pair = 3 + min(max_copies, n_threads)
            bin_bytes = self.n_channels * 8 * n_histograms_per_pair // 2
            node_overhead_bytes = leaf_sum_bytes * (3 + n_threads)
            required_bytes = max(
                int(4 * (min_bins * bin_bytes + node_overhead_bytes) / _HISTOGRAM_BUDGET_FRACTION),
                2 * _MIN_TILE_ROWS * bytes_per_tile_row,
            )
            if required_bytes <= usable_bytes:
                break
        purpose = "the histograms and gradients for this number of bins and classes"
        required_bytes = max(metadata_bytes + required_bytes, add_reading_bytes(metadata_bytes))
        require_usable_bytes(statistics.usable_bytes, required_bytes, purpose)
        tile_rows = self._limit_tile_rows(usable_bytes // 2 // bytes_per_tile_row)
        histogram_bytes = int(usable_bytes * _HISTOGRAM_BUDGET_FRACTION)
        if is_on_scheduler:  # The scheduler, which keeps the cache, may have less memory.
            free_bytes = min(resolve_budget(None), usable_bytes - self.scheduler_bytes)
            histogram_bytes = min(histogram_bytes, max(0, free_bytes) // 2)
        max_bins = max(min_bins, (histogram_bytes // 4 - node_overhead_bytes) // bin_bytes)
        max_batch_bins = max_bins if max_bins < self.layout.n_histogram_bins else None
        node_bytes = min(self.layout.n_histogram_bins, max_bins) * bin_bytes + node_overhead_bytes
        histogram_bytes = min(histogram_bytes, self._estimate_useful_bytes(statistics))
        max_nodes, n_nodes = histogram_bytes // node_bytes, self.n_trees * self.max_level_width
        if n_nodes > max_nodes:
            # Without a cached parent to subtract from, both siblings are built and stored.
            n_nodes, node_bytes = max_nodes // 4 * 2, 2 * node_bytes
        n_nodes = max(2, n_nodes)
        batch_bytes = n_nodes * node_bytes
        reserved_bytes = batch_bytes + n_threads * tile_rows * self.row_workspace_bytes
        reserved_bytes += self.copies_samples * self.n_trees * LOOKUP_BYTES_PER_TREE
        requirement = MemoryRequirement(
            statistics.usable_bytes,
            tile_rows * self.row_workspace_bytes,
            _TILES_OPEN_PER_THREAD * min(tile_rows, statistics.n_rows) * self.row_bytes,
        )
        plan = HistogramMemoryPlan(
            tile_rows, n_nodes, reserved_bytes, n_threads, None, max_batch_bins, requirement
        )
        return plan, batch_bytes // n_histograms_per_pair, histogram_bytes - batch_bytes

    def _limit_tile_rows(self, n_rows: int) -> int:
        return min(
            n_rows,
            _MAX_TILE_ROWS,
            max(_MAX_TILE_BYTES // self.row_bytes, 32 * _MIN_TILE_ROWS),
            max(_MAX_TILE_MARGINS // self.leaf_width, 4 * _MIN_TILE_ROWS),
        )

    def _estimate_useful_bytes(self, statistics: DataStatistics) -> int:
        """Return the memory for histograms beyond which more saves little time."""
        layout, n_stored = self.layout, statistics.n_stored_values
        data_bytes = statistics.n_rows * layout.record_bytes
        if layout.has_sparse:
            data_bytes += 4 * int(
                np.sum(n_stored) * (1 if np.ndim(n_stored) else len(layout.columns))
            )
        useful_bytes = _USEFUL_HISTOGRAM_BYTES_PER_DATA_BYTE * self.n_trees * data_bytes
        return max(useful_bytes, _USEFUL_HISTOGRAM_BYTES)
