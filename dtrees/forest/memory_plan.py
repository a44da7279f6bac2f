"""The division of the memory budget for single trees, forests and AdaBoost."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from dtrees.binning.bin_mapper import BinMapper
from dtrees.data.memory_planner import (
    KERNEL_CODE_BYTES,
    add_reading_bytes,
    estimate_bin_metadata_bytes,
    require_usable_bytes,
    subtract_fixed_overhead,
)
from dtrees.training.data_statistics import DataStatistics
from dtrees.training.thread_budget import MemoryRequirement
from dtrees.tree.criteria import SUMS, TreeParams, count_channels, resolve_row_count
from dtrees.tree.histogram_plan import HistogramMemoryPlan
from dtrees.tree.sparse_index import (
    INDEX_BYTES_PER_COLUMN,
    INDEX_BYTES_PER_STORED_BIN,
    MAX_INDEXED_DENSITY,
)
from dtrees_storage.resources import resolve_budget

#: The fraction of the usable budget for the tasks of all threads. A task uses its part in turn for
#: a batch of column histograms, for the buffers of its buckets, and for depth-first growth.
_TASK_FRACTION = 0.45
#: The fraction of the usable budget for open tiles, if no complete histograms are built.
_TILE_FRACTION = 0.2
_MIN_TILE_ROWS, _MAX_TILE_ROWS = 16, 2**17
#: Keeps a tile that was read from scratch in the CPU cache.
_MAX_TILE_BYTES = 6_000_000
_MAX_BUFFER_ROWS = 2**31
#: Smaller buffers would spill too many files, so further buckets are filled in another pass.
_MIN_BUCKET_BYTES = 2**15
#: The peak memory per node while a tree in memory is renumbered and converted.
_NODE_BYTES = 130
#: The same per entry of a categorical split's branch table, whose array doubles as it grows.
_BRANCH_BYTES = 8

#: Above this channel count, complete histograms are slower than those of selected columns.
_MAX_COMPLETE_HISTOGRAM_CHANNELS = 32
#: The cost of summing a selected column, relative to its cost in a complete histogram, which is
#: vectorized and is derived by subtraction for half of the nodes.
_SELECTED_COLUMN_COST = 4
#: Complete histograms are used if the budget holds this many for the driver and for each thread.
_HISTOGRAMS_PER_THREAD = 16
_MAX_BATCH_NODES = 256
#: Limits a batch of column histograms, which the Dask scheduler receives from every worker.
_MAX_BATCH_BYTES = 16_000_000


class _Sizes(NamedTuple):
    """The bytes that one thread needs."""

    #: Per row: its bins, its sample, and its part of an open tile and of the tile's workspace.
    binned_row: int
    sample: int
    tile_row: int
    #: Per row of depth-first growth, excluding the tree.
    buffer_row: int
    #: Per split, the mean over the columns of its branch table.
    branch_table: int
    histogram_bin: int
    #: The histogram of the column with the most bins.
    column_histogram: int
    #: The workspace of the split search.
    workspace: int

    @classmethod
    def from_bins(
        cls, bin_mapper: BinMapper, n_stored_bins: float, is_classifier: bool, n_outputs: int
    ) -> _Sizes:
        layout, bin_bytes = bin_mapper.layout, 8 * count_channels(is_classifier, n_outputs)
        sample = 8 * SUMS if is_classifier else bin_bytes
        # A stored bin is a uint32, in an array that RowBuffer overallocates by a factor of 1.5.
        binned_row = layout.record_bytes + 4 * layout.has_sparse + math.ceil(6 * n_stored_bins)
        index_row = layout.has_sparse * (4 + math.ceil(INDEX_BYTES_PER_STORED_BIN * n_stored_bins))
        max_codes = int(layout.columns["n_codes"].max(initial=2))
        workspace = max_codes * (3 * bin_bytes + 64) + 13 * len(bin_mapper.features)
        workspace += layout.has_sparse * INDEX_BYTES_PER_COLUMN * len(layout.columns)
        table_sizes = layout.columns["n_bins"][layout.columns["is_ordered"] == 0]
        return cls(
            binned_row,
            sample,
            2 * binned_row + 4 * sample + 32,
            binned_row + index_row + 2 * sample,
            _BRANCH_BYTES * int(table_sizes.sum()) // max(1, len(layout.columns)),
            bin_bytes,
            (max_codes + 1) * bin_bytes,
            workspace,
        )


@dataclass(frozen=True)
class ForestMemoryPlan:
    """Divides the memory budget among tiles, histograms and tasks.

    The plan affects speed and memory use, but not the fitted trees.
    """

    histogram_plan: HistogramMemoryPlan
    #: The maximum row count of depth-first growth.
    buffer_rows: int
    #: Whether `buffer_rows` is the number of training rows.
    fits_in_memory: bool
    #: Whether memory is reserved for level-wise growth.
    uses_histograms: bool
    #: The bins per pass of histograms of selected columns, or 0 to build complete histograms.
    batch_bins: int
    #: The rows that a task's buckets buffer in total, and the number of buckets per pass.
    bucket_rows: int
    max_buckets: int

    @classmethod
    def from_statistics(
        cls,
        statistics: DataStatistics,
        bin_mapper: BinMapper,
        tree_params: TreeParams,
        is_classifier: bool,
        n_outputs: int,
        is_on_scheduler: bool,
        histogram_row_threshold: float,
    ) -> ForestMemoryPlan:
        """Plan the memory, including histograms if they are required or faster.

        Histograms are required if the rows do not fit in one row buffer, or if
        `histogram_row_threshold` is 0. They are assumed to be faster above that many rows, unless
        there are many channels or the rows are sparse.
        """
        layout, n_rows, usable_bytes = bin_mapper.layout, statistics.n_rows, statistics.usable_bytes
        n_stored_bins = _estimate_stored_bins_per_row(bin_mapper)
        sizes = _Sizes.from_bins(bin_mapper, n_stored_bins, is_classifier, n_outputs)
        min_thread_bytes = math.ceil(
            max(
                (sizes.workspace + 2 * sizes.column_histogram) / _TASK_FRACTION,
                _MIN_TILE_ROWS * sizes.tile_row / _TILE_FRACTION,
            )
        )
        metadata_bytes = estimate_bin_metadata_bytes(layout.columns["radix"])
        required_bytes = max(min_thread_bytes, add_reading_bytes(metadata_bytes))
        require_usable_bytes(usable_bytes, required_bytes, "the bins and split search of this data")
        # Tasks cannot shrink later, as the page cache can, so they leave room for the kernels too.
        available_bytes = subtract_fixed_overhead(usable_bytes, 1, KERNEL_CODE_BYTES)
        usable_bytes = max(required_bytes, usable_bytes // 3, available_bytes)
        n_threads = min(statistics.n_threads, usable_bytes // min_thread_bytes)
        task_bytes = int(usable_bytes * _TASK_FRACTION) // n_threads - sizes.workspace
        buffer_rows, growth_bytes = _plan_depth_first_growth(
            task_bytes, n_rows, sizes, tree_params, is_classifier, n_outputs
        )
        fits_in_memory, n_channels = buffer_rows == n_rows, count_channels(is_classifier, n_outputs)
        has_few_channels = n_channels <= _MAX_COMPLETE_HISTOGRAM_CHANNELS
        n_row_values = layout.record_bytes + n_stored_bins
        is_sparse = layout.has_sparse and n_row_values <= MAX_INDEXED_DENSITY * len(layout.columns)
        prefers_histograms = n_rows > histogram_row_threshold and has_few_channels and not is_sparse
        uses_histograms = prefers_histograms or not fits_in_memory or not histogram_row_threshold
        remaining_bytes = usable_bytes - n_threads * (growth_bytes + sizes.workspace)
        if is_on_scheduler:  # The scheduler, which keeps the histograms, may have less memory.
            max_histogram_bytes = min(remaining_bytes, resolve_budget(None))
        else:
            max_histogram_bytes = remaining_bytes
        histogram_bytes = layout.n_histogram_bins * sizes.histogram_bin
        if (
            uses_histograms
            and has_few_channels
            and not 0 < _SELECTED_COLUMN_COST * tree_params.max_features <= len(bin_mapper.features)
            and _HISTOGRAMS_PER_THREAD * (1 + n_threads) * histogram_bytes <= max_histogram_bytes
        ):
            remaining = replace(statistics, usable_bytes=remaining_bytes, n_threads=n_threads)
            plan = HistogramMemoryPlan.for_complete_histograms(
                remaining, layout, n_channels, _MAX_BATCH_NODES, is_on_scheduler
            )
            batch_bytes, tile_row_bytes = 0, sizes.sample + sizes.histogram_bin
        else:
            tile_rows = int(usable_bytes * _TILE_FRACTION) // n_threads // sizes.tile_row
            tile_rows = min(tile_rows, _MAX_TILE_BYTES // sizes.binned_row, _MAX_TILE_ROWS)
            plan = HistogramMemoryPlan(max(tile_rows, _MIN_TILE_ROWS), 2, 0, n_threads)
            batch_bytes = max(sizes.column_histogram, min(task_bytes // 2, _MAX_BATCH_BYTES))
            tile_row_bytes = sizes.tile_row - sizes.binned_row  # The cache holds the other copy.
        thread_bytes = max(growth_bytes, 2 * batch_bytes * uses_histograms) + sizes.workspace
        thread_bytes += min(plan.tile_rows, n_rows) * tile_row_bytes
        # The bin mapper and the tree converter each hold the thresholds and a record per column.
        shared_bytes = 2 * (bin_mapper.columns.cut_bits.nbytes + layout.columns.nbytes)
        reserved_bytes = plan.reserved_bytes + plan.n_threads * thread_bytes + shared_bytes
        tile_bytes = min(plan.tile_rows, n_rows) * sizes.binned_row
        # Workers compare this with their own usable bytes, which include the fixed overhead.
        requirement = MemoryRequirement(statistics.usable_bytes, thread_bytes, tile_bytes)
        return cls(
            replace(
                plan, reserved_bytes=min(reserved_bytes, usable_bytes), requirement=requirement
            ),
            buffer_rows,
            fits_in_memory,
            uses_histograms,
            batch_bytes // sizes.histogram_bin,
            growth_bytes // (sizes.binned_row + sizes.sample),
            max(1, growth_bytes // max(_MIN_BUCKET_BYTES, sizes.binned_row + sizes.sample)),
        )


def _plan_depth_first_growth(
    task_bytes: int,
    n_rows: int,
    sizes: _Sizes,
    tree_params: TreeParams,
    is_classifier: bool,
    n_outputs: int,
) -> tuple[int, int]:
    """Return how many rows fit in `task_bytes` with their tree, and the bytes they use."""
    min_leaf_rows = resolve_row_count(tree_params.min_samples_leaf, n_rows)
    # A split needs rows of different classes, so even random labels leave runs of one class.
    leaves_per_row = min(1 / min_leaf_rows, 1 - is_classifier / max(2, n_outputs))
    # The array of sums doubles as it grows. Pure leaves have no sums, and pruning needs the sums of
    # internal nodes as well.
    has_pure_leaves = is_classifier and min_leaf_rows == 1 and not tree_params.max_depth
    n_sums = (not has_pure_leaves) + bool(tree_params.ccp_alpha or tree_params.max_leaf_nodes)
    leaf_bytes = 2 * _NODE_BYTES + sizes.branch_table + 3 * n_sums * sizes.histogram_bin
    max_tree_bytes = leaf_bytes * 2 ** min(tree_params.max_depth or 40, 40)
    tree_row_bytes = math.ceil(leaves_per_row * leaf_bytes)
    max_rows = task_bytes // (sizes.buffer_row + tree_row_bytes)
    if not tree_params.is_multiway:
        max_rows = max(max_rows, (task_bytes - max_tree_bytes) // sizes.buffer_row)
    buffer_rows = min(max_rows, n_rows, _MAX_BUFFER_ROWS)
    return buffer_rows, min(task_bytes, buffer_rows * (sizes.buffer_row + tree_row_bytes))


def _estimate_stored_bins_per_row(bin_mapper: BinMapper) -> float:
    is_sparse = bin_mapper.layout.columns["width"] == 0
    return float(bin_mapper.columns.bin_infos["density"][is_sparse].sum())
