"""The pass over the data that builds histograms for level-wise growth.

One pass over the tiles both advances each row's position (the index of its node) and accumulates
histograms. The sums are exact integers, so tile sizes and batch sizes do not affect the model.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from dtrees.binning.bin_layout import BinnedRows
from dtrees.numerics.kernel_batch import call_for_each_row, call_kernel
from dtrees.training.context import TrainingContext
from dtrees.training.tiles import Tile
from dtrees.training.workspace import Workspace
from dtrees.tree.gathered_rows import (
    MIN_FIELDS_PER_PART,
    HistogramRequest,
    OpenTile,
    add_tile_group,
)
from dtrees.tree.histogram_kernels import (
    accumulate_tile,
    allocate_partition_buffer,
    sum_slices,
)
from dtrees.tree.partitioner import SplitLookup, SplitTable, advance_rows
from dtrees.tree.vector_partitioner import VectorLookup, route_transposed_rows

TileArrays = dict[str, np.ndarray]

# Sizes are measured in int64 elements.
_MIN_SUM_SIZE_PER_THREAD = 2**17
#: Histograms of this size exceed the CPU cache.
_MIN_GATHERED_SIZE = 2**20
#: From this size, threads that have no tile share the histograms of another.
_MIN_SHARED_SIZE = 2**18

_ALL_FIELDS = np.zeros((0, 0), bool)


class RowStatistics(Protocol):
    """Supplies the per-row values that `HistogramStep` sums, such as quantized gradients."""

    @property
    def n_channels(self) -> int: ...

    @property
    def n_extra_sums(self) -> int:
        """The number of additional integers that `open` accumulates into the step's result."""

    @property
    def may_skip_rows(self) -> bool:
        """Whether enough rows have all-zero statistics that filtering them out is faster."""

    @property
    def prefetched_arrays(self) -> Sequence[str]: ...

    def get_tiles(self, context: TrainingContext, block_indices: Sequence[int]) -> list[Tile]:
        """Return the row-major tiles that contain the rows of `block_indices` to sum."""

    def open(
        self,
        context: TrainingContext,
        tile: Tile,
        split_table: SplitTable,
        workspace: Workspace,
        extra_sums: np.ndarray,
    ) -> AbstractContextManager[TileArrays]:
        """Open the tile's arrays, updated for the current iteration.

        bins        read-only buffer of `BinnedRows`
        statistics  read-only (n_trees, n_rows * n_channels) int64
        positions   writable (n_trees, n_rows) indices of the rows' nodes, after the first
                    `tile.level` levels of splits in `split_table`
        """


class PositionUpdater:
    """Advances the row positions of tiles from any level to the last level of a split table."""

    def __init__(self, split_table: SplitTable, context: TrainingContext) -> None:
        self._split_table, self._layout = split_table, context.config.bin_mapper.layout
        self._lookups: dict[int, SplitLookup] = {}

    @cached_property
    def _vector_lookup(self) -> VectorLookup:
        return VectorLookup.from_split_table(self._split_table, self._layout)

    def prepare_lookup(self, tiles: Sequence[Tile]) -> None:
        """Build the lookup for the first tile now, so that threads do not contend to build it."""
        if tiles and tiles[0].is_transposed:
            _ = self._vector_lookup
        elif tiles:
            self._get_lookup(min(tiles[0].level, len(self._split_table.level_ends) - 1))

    def update_positions(self, tile: Tile, arrays: TileArrays) -> None:
        """Advance the tile's positions. `arrays` needs no "bins" if they are at the last level."""
        layout, positions = self._layout, arrays["positions"]
        last_level = len(self._split_table.level_ends) - 1
        if tile.level == last_level:
            return
        if tile.is_transposed:
            lookup, tile.level = self._vector_lookup, last_level
            call_kernel(route_transposed_rows, arrays["bins"], layout, lookup, positions)
        else:
            call_kernel(advance_rows, arrays["bins"], layout, self.begin_update(tile), positions)

    def begin_update(self, tile: Tile) -> SplitLookup:
        """Return the lookup from `tile.level` to the last level, and then advance `tile.level`.

        The caller must apply the lookup to the tile's positions.
        """
        level, tile.level = tile.level, len(self._split_table.level_ends) - 1
        return self._get_lookup(level)

    def _get_lookup(self, level: int) -> SplitLookup:
        if level not in self._lookups:
            self._lookups[level] = SplitLookup.from_level(level, self._split_table, self._layout)
        return self._lookups[level]


def prepare_positions(tile: Tile, n_trees: int, dtype: type) -> None:
    """Initialize a new tile's positions to the roots, or widen existing positions to `dtype`."""
    if not tile.store.has_array(tile.key, "positions"):
        tile.require_unbatched()
        roots: np.ndarray = np.arange(n_trees, dtype=dtype)[:, np.newaxis]
        tile.store.put(tile.key, "positions", np.broadcast_to(roots, (n_trees, tile.n_rows)))
    elif dtype is np.uint32:
        with tile.store.open(tile.key, read=["positions"]) as arrays:
            if arrays["positions"].dtype == dtype:
                return
            tile.require_unbatched()
            widened_positions = arrays["positions"].astype(dtype)
        tile.store.put(tile.key, "positions", widened_positions)


class GatherLimits(NamedTuple):
    """The memory within which a step chooses and runs `dtrees.tree.gathered_rows`."""

    #: The limit on the int64 elements of the histograms of all threads but the first.
    max_copied_size: int
    #: A group of open tiles is complete once it has this many positions, or this many bytes.
    n_positions: int
    n_bytes: int

    def compute_fraction(self, arrays: TileArrays) -> float:
        """Return the fraction of a group that a tile with the open `arrays` takes."""
        n_bytes = sum(array.nbytes for array in arrays.values())
        return max(arrays["positions"].size / self.n_positions, n_bytes / self.n_bytes)


@dataclass(slots=True)
class HistogramStep:
    """The pass over the data that builds the histograms of `node_indices`.

    The result is one flat array: an (n_bins * n_channels,) histogram per node, followed by
    `statistics.n_extra_sums` integers.
    """

    statistics: RowStatistics
    split_table: SplitTable
    #: Node indices in ascending order. Within a level, that order groups the nodes by tree.
    node_indices: np.ndarray
    #: The tree index of each of `node_indices`.
    tree_indices: np.ndarray
    #: (n_trees, n_byte_fields): the byte fields to build, or None for all. The bins of the other
    #: byte fields are undefined.
    field_masks: np.ndarray | None = None
    #: If None, the histograms are always built tile by tile.
    gather_limits: GatherLimits | None = None
    #: The ranges of the layout's bins to build, or None for all. Requires `gather_limits`.
    bin_ranges: Sequence[range] | None = None
    phase = "round"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> np.ndarray:
        tiles = self.statistics.get_tiles(context, block_indices)
        updater = PositionUpdater(self.split_table, context)
        updater.prepare_lookup(tiles)
        if self.gather_limits and self._should_gather(context, len(tiles), self.gather_limits):
            return self._sum_tile_groups(context, tiles, updater, self.gather_limits)
        return self._sum_tiles(context, tiles, updater)

    def _should_gather(self, context: TrainingContext, n_tiles: int, limits: GatherLimits) -> bool:
        """Return whether `dtrees.tree.gathered_rows` is necessary, or faster than `_sum_tiles`."""
        layout, n_nodes = context.config.bin_mapper.layout, len(self.node_indices)
        size = n_nodes * layout.n_histogram_bins * self.statistics.n_channels
        n_tile_threads = min(n_tiles, context.n_threads)
        if self.bin_ranges or (n_tile_threads - 1) * size > limits.max_copied_size:
            return True
        if size < (_MIN_GATHERED_SIZE if n_tiles >= context.n_threads else _MIN_SHARED_SIZE):
            return False
        # Nodes differ in size, so that several are needed to keep one thread busy.
        n_field_parts = 0 if layout.has_sparse else layout.n_byte_fields // MIN_FIELDS_PER_PART
        return n_nodes * max(1 / 4, n_field_parts) >= n_tile_threads

    def _sum_tile_groups(
        self,
        context: TrainingContext,
        tiles: Sequence[Tile],
        updater: PositionUpdater,
        limits: GatherLimits,
    ) -> np.ndarray:
        statistics, layout = self.statistics, context.config.bin_mapper.layout
        slots = np.full(len(self.split_table.splits), -1, np.int32)
        slots[self.node_indices] = np.arange(len(self.node_indices))
        request = HistogramRequest(
            layout,
            slots,
            self.tree_indices,
            _ALL_FIELDS if self.field_masks is None else self.field_masks,
            self.bin_ranges or [range(layout.n_histogram_bins)],
            statistics.n_channels,
            statistics.may_skip_rows,
        )
        size = len(self.node_indices) * sum(map(len, request.bin_ranges)) * statistics.n_channels
        workspace, pool, n_threads = context.workspaces[0], context.thread_pool, context.n_threads
        result = workspace.get_array("histograms", (size + statistics.n_extra_sums,), np.int64)
        histograms = result[:size].reshape(len(self.node_indices), -1)
        extra_sums = np.zeros((n_threads, statistics.n_extra_sums), np.int64)
        pending_tiles = context.scan_tiles(tiles, statistics.prefetched_arrays)

        def open_tile(tile: Tile, thread_index: int) -> None:
            thread_state = context.workspaces[thread_index], extra_sums[thread_index]
            arrays = stack.enter_context(
                statistics.open(context, tile, self.split_table, *thread_state)
            )
            updater.update_positions(tile, arrays)
            binned = BinnedRows.view(arrays["bins"], layout, tile.n_rows)
            group.append(OpenTile(binned, arrays["positions"], arrays["statistics"]))
            fractions.append(limits.compute_fraction(arrays))

        def iterate_group_tiles() -> Iterator[Tile]:
            while sum(fractions) < 1 and (tile := next(pending_tiles, None)):
                yield tile

        n_summed_tiles = 0
        while n_summed_tiles < len(tiles):
            group: list[OpenTile] = []
            fractions: list[float] = []
            with ExitStack() as stack:
                pool.parallel_for(iterate_group_tiles(), open_tile, min(n_threads, len(tiles)))
                add_tile_group(
                    group, request, histograms, not n_summed_tiles, workspace, pool, n_threads
                )
            n_summed_tiles += len(group)
        if not tiles:
            histograms[:] = 0
        result[size:] = extra_sums.sum(axis=0)
        return result

    def _sum_tiles(
        self, context: TrainingContext, tiles: Sequence[Tile], updater: PositionUpdater
    ) -> np.ndarray:
        statistics, layout = self.statistics, context.config.bin_mapper.layout
        channels, n_nodes = (0,) * statistics.n_channels, len(self.node_indices)
        shape = n_nodes, layout.n_histogram_bins * len(channels)
        size, n_extra_sums = n_nodes * shape[1], statistics.n_extra_sums
        field_masks = _ALL_FIELDS if self.field_masks is None else self.field_masks
        selection = statistics.may_skip_rows, self.node_indices, self.tree_indices, field_masks
        split_table, n_split_nodes = self.split_table, len(self.split_table.splits)
        extra_sums = np.zeros((context.n_threads, n_extra_sums), np.int64)
        tile_counts = np.zeros((context.n_threads, 1), np.int64)

        def process_tile(tile: Tile, workspace: Workspace) -> None:
            thread_sums = extra_sums[0]
            if n_extra_sums:  # The result has room for them after the histograms.
                workspace.get_array("histograms", (size + n_extra_sums,), np.int64)
                thread_sums = workspace.select_thread_row(extra_sums)
            with statistics.open(context, tile, split_table, workspace, thread_sums) as arrays:
                if n_nodes:  # Otherwise only the extra sums are needed.
                    call_kernel(
                        accumulate_tile,
                        arrays["bins"],
                        layout,
                        updater.begin_update(tile),
                        arrays["positions"],
                        arrays["statistics"],
                        channels,
                        *selection,
                        allocate_partition_buffer(workspace, tile.n_rows, n_split_nodes),
                        workspace.get_array("histograms", shape, np.int64),
                        workspace.select_thread_row(tile_counts),
                    )

        context.process_tiles(tiles, statistics.prefetched_arrays, process_tile)
        workspaces = [context.workspaces[index] for index in tile_counts.nonzero()[0].tolist()]
        if not workspaces:
            return np.append(np.zeros(size, np.int64), extra_sums.sum(axis=0))
        if len(workspaces) > 1:
            _sum_thread_histograms(workspaces, size, context)
        result = workspaces[0].get_array("histograms", (size + n_extra_sums,), np.int64)
        if n_extra_sums:
            extra_sums.sum(axis=0, out=result[size:])
        return result


def _sum_thread_histograms(
    workspaces: Sequence[Workspace], size: int, context: TrainingContext
) -> None:
    """Add the first `size` elements of the other workspaces' histograms to those of the first."""
    addresses = np.array([workspace.buffers["histograms"][1] for workspace in workspaces])
    n_slices = min(context.n_threads, 1 + size * (len(workspaces) - 1) // _MIN_SUM_SIZE_PER_THREAD)
    bounds = [
        (size * index // n_slices, size * (index + 1) // n_slices) for index in range(n_slices)
    ]
    call_for_each_row(sum_slices, np.array(bounds), (addresses,), context.thread_pool, n_slices)
