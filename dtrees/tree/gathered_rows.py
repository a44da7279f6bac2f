"""Histograms that are much larger than the CPU cache, built from many tiles at once.

Building histograms tile by tile loads all of them into the cache for every tile, and needs a copy
of them for every thread. Here, the rows of a group of open tiles are first listed by node. Threads
then build disjoint parts of one array, each part from all rows of its nodes:

                 byte fields             2-byte fields and sparse columns
    nodes 0-2  | part 0    | part 1    | part 4 |
    nodes 3-7  | part 2    | part 3    | part 5 |
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from dtrees.binning.bin_layout import BYTE_CODES, BinLayout, BinnedRows
from dtrees.numerics.kernel_batch import call_for_each_row
from dtrees.training.workspace import Workspace
from dtrees.tree.histogram_kernels import PREFETCH_ROWS, RowSource, accumulate_rows
from dtrees_cluster.thread_pool import SpinThreadPool
from dtrees_storage.jit import kernel

#: A part has at least the fields of one cache line of a record.
MIN_FIELDS_PER_PART = 64
#: More parts than threads balance the load.
_PARTS_PER_THREAD = 4
#: The records of this many rows stay in the CPU cache between the passes over their fields.
_CHUNK_ROWS = 2048
#: The fixed cost of a node's histogram, in rows.
_NODE_COST_ROWS = 100
_WORD_BYTES = 4


class OpenTile(NamedTuple):
    """The arrays of a tile, as in `RowStatistics.open`, with positions at the last level."""

    binned: BinnedRows
    positions: np.ndarray
    statistics: np.ndarray


class HistogramRequest(NamedTuple):
    """The histograms to build, as in `HistogramStep`."""

    layout: BinLayout
    #: For each node of the split table, the index of its histogram, or -1.
    slots: np.ndarray
    tree_indices: np.ndarray
    #: (n_trees, n_byte_fields), or no rows for all fields.
    field_masks: np.ndarray
    #: A histogram is the concatenation of these ranges of the layout's bins.
    bin_ranges: Sequence[range]
    n_channels: int
    should_skip_zeros: bool


def count_gathered_row_bytes(layout: BinLayout, n_channels: int) -> int:
    """Return the workspace that `add_tile_group` needs per row and tree."""
    return 12 + 8 * n_channels + 16 * layout.has_sparse


def add_tile_group(
    tiles: Sequence[OpenTile],
    request: HistogramRequest,
    histograms: np.ndarray,
    should_clear: bool,
    workspace: Workspace,
    thread_pool: SpinThreadPool,
    n_threads: int,
) -> None:
    """Add the rows of `tiles` to the (nodes, bins * channels) `histograms`."""
    source, row_starts = _gather_rows(tiles, request, workspace, thread_pool, n_threads)
    parts = np.array(list(_iterate_parts(request, row_starts, n_threads)), np.int64)
    selection = request.tree_indices, request.layout, request.field_masks, (0,) * request.n_channels
    arguments = source, row_starts, *selection, histograms, should_clear
    call_for_each_row(_accumulate_part, parts, arguments, thread_pool, n_threads)


def _gather_rows(
    tiles: Sequence[OpenTile],
    request: HistogramRequest,
    workspace: Workspace,
    thread_pool: SpinThreadPool,
    n_threads: int,
) -> tuple[RowSource, np.ndarray]:
    """Return the rows of the requested nodes in order of slot, and each slot's first index."""
    layout, n_slots = request.layout, len(request.tree_indices)
    memory, tile_offsets = _view_enclosing_memory(tiles)

    def allocate_source(n_rows: int) -> RowSource:
        n_rows += PREFETCH_ROWS
        sparse_ranges = workspace.get_array("ranges", (2, n_rows * layout.has_sparse), np.uint64)
        return RowSource(
            memory,
            workspace.get_array("record offsets", (n_rows,), np.uint64),
            1,
            workspace.get_array("rows", (n_rows,), np.uint32),
            workspace.get_array("statistics", (n_rows * request.n_channels,), np.int64),
            sparse_ranges[0],
            sparse_ranges[1],
            memory.view(np.uint32),
        )

    def list_rows(source: RowSource, cursors: np.ndarray, should_write: bool) -> None:
        def list_tile_rows(index: int, thread_index: int) -> None:
            options = layout.record_bytes, request.should_skip_zeros, should_write
            _list_rows(
                *tiles[index], tile_offsets[index], request.slots, *options, cursors[index], source
            )

        thread_pool.parallel_for(range(len(tiles)), list_tile_rows, min(n_threads, len(tiles)))

    counts = np.zeros((len(tiles), n_slots), np.int64)
    list_rows(allocate_source(0), counts, should_write=False)
    row_starts = np.append(0, counts.sum(axis=0).cumsum())
    source = allocate_source(int(row_starts[-1]))
    source.rows[row_starts[-1]] = source.record_indices[row_starts[-1]] = 0
    list_rows(source, row_starts[:-1] + counts.cumsum(axis=0) - counts, should_write=True)
    return source, row_starts


def _view_enclosing_memory(tiles: Sequence[OpenTile]) -> tuple[np.ndarray, list[int]]:
    """Return one byte array that overlaps the bins of all `tiles`, and each tile's offset in it.

    A kernel can then address any record by one offset. The gaps between tiles must not be read.
    """
    addresses = [tile.binned.records.ctypes.data for tile in tiles]
    start, stop = min(addresses), max(addresses)
    stop += sum(array.nbytes for array in tiles[addresses.index(stop)].binned)
    memory = as_strided(tiles[addresses.index(start)].binned.records, (stop - start,), (1,))
    return memory, [address - start for address in addresses]


def _iterate_parts(
    request: HistogramRequest, row_starts: np.ndarray, n_threads: int
) -> Iterator[tuple[int, ...]]:
    """Yield each part's slot range, its bin range, and the index of that range in a histogram."""
    n_parts, n_byte_bins = _PARTS_PER_THREAD * n_threads, request.layout.n_byte_fields * BYTE_CODES
    costs = row_starts + _NODE_COST_ROWS * np.arange(len(row_starts))

    def split_slots(count: int) -> Iterator[tuple[int, int]]:
        bounds = np.searchsorted(costs, np.arange(count + 1) * costs[-1] // count)
        return itertools.pairwise(dict.fromkeys(bounds.tolist()))

    offset = 0
    for bins in request.bin_ranges:
        n_fields = max(0, min(bins.stop, n_byte_bins) - bins.start) // BYTE_CODES
        if (start := bins.start + n_fields * BYTE_CODES) < bins.stop:
            for slots in split_slots(n_parts):
                yield *slots, start, bins.stop, offset + start - bins.start
        part_bins = (
            BYTE_CODES * MIN_FIELDS_PER_PART * (1 + n_fields // (MIN_FIELDS_PER_PART * n_parts))
        )
        part_starts = range(bins.start, start, part_bins)
        for slots in split_slots(-(-n_parts // max(1, len(part_starts)))):
            for first in part_starts:
                yield *slots, first, min(first + part_bins, start), offset + first - bins.start
        offset += len(bins)


@kernel
def _list_rows(
    binned: BinnedRows,
    positions: np.ndarray,
    statistics: np.ndarray,
    tile_offset: int,
    slots: np.ndarray,
    record_bytes: int,
    should_skip_zeros: bool,
    should_write: bool,
    cursors: np.ndarray,
    source: RowSource,
) -> None:
    """Increment (n_slots,) `cursors` for each of a tile's rows that is in a requested node.

    If `should_write`, first store the row in `source`, at the index that its slot's cursor has.
    """
    n_rows = positions.shape[1]
    n_channels = statistics.shape[1] // n_rows
    sparse_offset = (tile_offset + len(binned.records)) // _WORD_BYTES + len(binned.sparse_indptr)
    for tree in range(len(positions)):
        for row in range(n_rows):
            slot = slots[positions[tree, row]]
            if slot < 0:
                continue
            values, is_needed = statistics[tree][row * n_channels :], not should_skip_zeros
            for channel in range(0 if is_needed else n_channels):
                is_needed |= values[channel] != 0
            index = cursors[slot]
            cursors[slot] += is_needed
            if is_needed and should_write:
                source.record_indices[index] = tile_offset + row * record_bytes
                source.rows[index] = index
                for channel in range(n_channels):
                    source.statistics[index * n_channels + channel] = values[channel]
                if len(source.sparse_starts):
                    source.sparse_starts[index] = sparse_offset + binned.sparse_indptr[row]
                    source.sparse_stops[index] = sparse_offset + binned.sparse_indptr[row + 1]


@kernel
def _accumulate_part(
    part: np.ndarray,
    source: RowSource,
    row_starts: np.ndarray,
    tree_indices: np.ndarray,
    layout: BinLayout,
    field_masks: np.ndarray,
    channels: tuple[int, ...],
    histograms: np.ndarray,
    should_clear: bool,
) -> None:
    """Add one part from `_iterate_parts` to the (n_slots, bins * channels) `histograms`."""
    start_slot, stop_slot, start_bin, stop_bin, offset = part
    for slot in range(start_slot, stop_slot):
        begin, end, tree = row_starts[slot], row_starts[slot + 1], tree_indices[slot]
        for chunk_start in range(begin, max(end, begin + should_clear), _CHUNK_ROWS):
            accumulate_rows(
                source,
                (np.uint64(chunk_start), np.uint64(min(chunk_start + _CHUNK_ROWS, end))),
                layout,
                field_masks[tree : tree + 1],
                (start_bin, stop_bin),
                histograms[slot][offset * len(channels) :],
                channels,
                should_clear and chunk_start == begin,
            )
