"""Kernels that group a tile's rows by node and accumulate histograms.

Statistics and histograms are flat int64 arrays with `n_channels` values per row and per bin.
Kernels take `n_channels` as the length of the tuple `channels`, whose values are unused, because a
tuple's length is a compile-time constant in Numba. `RowPartition` defines slots and sort keys.
"""

from typing import NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BYTE_CODES, BinLayout, BinnedRows, view_binned_rows
from dtrees.numerics.intrinsics import (
    add_channels,
    add_channels_by_byte,
    allocate_on_stack,
    force_evaluation,
    load_channels,
    load_uint64,
    prefetch,
    prefetch_to_l2,
)
from dtrees.numerics.native_calls import view_words
from dtrees.numerics.simd import (
    INT32_LANE_INDICES,
    LANES,
    load_vector,
    partition_lanes,
    store_vector,
)
from dtrees.training.workspace import Workspace
from dtrees.tree.partitioner import SplitLookup, advance_tree
from dtrees_storage.jit import frequent_kernel, inline, kernel

#: The prefetch distance, in elements of `RowPartition.rows`, which is padded by this amount.
PREFETCH_ROWS = 40
#: The same distance for sparse bins, of which a row has many, and the number of them to prefetch.
_SPARSE_PREFETCH_ROWS, _PREFETCHED_SPARSE_BINS = 6, 48
_UINT32_PER_CACHE_LINE = 16
#: The histograms of this many byte fields fit an L1 cache of 32 KiB, and their codes two registers.
_FIELDS_PER_PASS = 16
_CODES_PER_WORD = 8
_INT64_PER_CACHE_LINE = 8
_MIN_ROWS_FOR_PREFETCH = 16

#: A tile is processed in chunks of about this many rows per requested node, so that the rows that
#: `advance_tree` read are still in the CPU cache when their statistics are summed.
_CHUNK_ROWS_PER_NODE = 8192
_SUM_CHUNK_SIZE = 2048  # The partial sums of this many elements stay in the L1 cache.
_KEY_BITS = 31  # The bits of an int32 sort key, excluding the sign bit.


class RowPartition(NamedTuple):
    """Per-thread buffers for grouping rows by node.

    A node's slot is its index among the requested nodes of its tree. A row's sort key is an int32
    with the slot in the high bits and the row index in the low `row_bits` bits.
    """

    #: A row's key is `node_keys[node] + row`. The value is `slot << row_bits` for a requested node,
    #: and the minimum int32 for any other node, so that the keys of its rows are negative.
    node_keys: np.ndarray
    #: (n_rows,) buffers that alternate as source and target of the sort.
    keys: tuple[np.ndarray, np.ndarray]
    #: The row indices of the node in slot i are `rows[starts[i] : starts[i + 1]]`.
    rows: np.ndarray
    starts: np.ndarray


def allocate_partition_buffer(workspace: Workspace, n_rows: int, n_nodes: int) -> np.ndarray:
    """Return the memory of a `RowPartition`. One array is cheaper to pass to a kernel than four."""
    return workspace.get_array(
        "partition", (3 * n_rows + (PREFETCH_ROWS + 2 * n_nodes + 1),), np.int32
    )


@inline
def _view_partition(buffer: np.ndarray, n_rows: int, n_nodes: int) -> RowPartition:
    row_buffer = buffer[2 * n_nodes + 1 :]
    keys = row_buffer[:n_rows], row_buffer[n_rows : 2 * n_rows]
    starts = buffer[n_nodes : 2 * n_nodes + 1].view(np.uint32)
    return RowPartition(buffer[:n_nodes], keys, row_buffer[2 * n_rows :].view(np.uint32), starts)


class RowSource(NamedTuple):
    """A sequence of rows to sum.

    Both index arrays are padded by `PREFETCH_ROWS` elements. The first of those is dereferenced, so
    it must be a valid index.
    """

    #: The record of element i starts at `records[record_indices[i] * record_stride]`.
    records: np.ndarray
    record_indices: np.ndarray
    record_stride: int
    #: The index of each element in `statistics`, `sparse_starts` and `sparse_stops`.
    rows: np.ndarray
    statistics: np.ndarray
    #: Each row's range in `sparse_bins`.
    sparse_starts: np.ndarray
    sparse_stops: np.ndarray
    sparse_bins: np.ndarray


@inline
def accumulate_rows(
    source: RowSource,
    row_range: tuple[np.uint64, np.uint64],
    layout: BinLayout,
    field_masks: np.ndarray,
    bin_range: tuple[int, int],
    histogram: np.ndarray,
    channels: tuple[int, ...],
    should_clear: bool,
) -> None:
    """Add the elements in `row_range` of `source` to `histogram`, which contains `bin_range`.

    `field_masks` contains one tree's mask of the byte fields to build, or no row for all fields.
    The bounds of `bin_range` must not be inside a byte field.
    """
    (start, stop), n_rows = bin_range, row_range[1] - row_range[0]
    start_field, stop_field = start // BYTE_CODES, min(stop // BYTE_CODES, layout.n_byte_fields)
    if len(field_masks):
        field_mask = field_masks[0][start_field:stop_field]
        _add_selected_fields(
            source, row_range, start_field, field_mask, histogram, channels, should_clear
        )
    # Passes of equal size leave the most room in the L1 cache.
    n_dense_fields = 0 if len(field_masks) else stop_field - start_field
    n_passes = max(1, -(-n_dense_fields // _FIELDS_PER_PASS))
    fields_per_pass = max(1, -(-n_dense_fields // n_passes))
    for first_field in range(start_field, start_field + n_dense_fields, fields_per_pass):
        field_bins = histogram[(first_field - start_field) * BYTE_CODES * len(channels) :]
        n_fields = min(fields_per_pass, stop_field - first_field)
        _clear_or_prefetch_histogram(
            field_bins[: n_fields * BYTE_CODES * len(channels)], n_rows, should_clear
        )
        _add_byte_fields(source, row_range, first_field, n_fields, field_bins, channels)
    n_byte_bins = max(0, layout.n_byte_fields * BYTE_CODES - start)
    if start + n_byte_bins < stop:
        if should_clear:
            _fill_zeros(histogram[n_byte_bins * len(channels) : (stop - start) * len(channels)])
        _add_wide_and_sparse_columns(source, row_range, layout, bin_range, histogram, channels)


@inline
def _clear_or_prefetch_histogram(
    histogram_slice: np.ndarray, n_rows: np.uint64, is_first_call: bool
) -> None:
    """Zero `histogram_slice` if `is_first_call`. Otherwise prefetch it, unless `n_rows` is small.

    Both load it into the CPU cache sequentially, which is faster than cache misses on the random
    accesses that follow.
    """
    if is_first_call:
        _fill_zeros(histogram_slice)
    elif n_rows > _MIN_ROWS_FOR_PREFETCH:
        for index in range(0, len(histogram_slice), _INT64_PER_CACHE_LINE):
            prefetch(histogram_slice, index)


@inline
def _add_byte_fields(
    source: RowSource,
    row_range: tuple[np.uint64, np.uint64],
    start_field: int,
    n_fields: int,
    histogram: np.ndarray,
    channels: tuple[int, ...],
) -> None:
    """Accumulate `n_fields` byte fields from `start_field` on, with which `histogram` starts."""
    (begin, end), records = row_range, source.records[start_field:]
    if begin == end:
        return
    prefetch_offset = np.uint64(n_fields * BYTE_CODES * len(channels))
    prefetch_end = prefetch_offset + prefetch_offset
    next_row = _load_codes(source, begin, records, channels)
    for index in range(begin, end):
        _prefetch_row(source, index, records, np.uint64(n_fields - 1), channels)
        if prefetch_offset < prefetch_end:  # Prefetch the histograms of the next pass.
            prefetch_to_l2(histogram, prefetch_offset)
            prefetch_to_l2(histogram, prefetch_offset + np.uint64(_INT64_PER_CACHE_LINE))
            prefetch_offset += np.uint64(2 * _INT64_PER_CACHE_LINE)
        # Load the next row before this row's histogram updates, because the CPU may delay a load
        # until the addresses of all earlier stores are known.
        codes, row_statistics = next_row
        next_row = _load_codes(source, index + np.uint64(1), records, channels)
        add_channels_by_byte(histogram, codes, n_fields, row_statistics)


@inline
def _load_codes(
    source: RowSource, index: np.uint64, records: np.ndarray, channels: tuple[int, ...]
) -> tuple[tuple[np.uint64, np.uint64], tuple[int, ...]]:
    """Return the element's first 16 bytes in `records` as two words, and its statistics."""
    offset, row_statistics = _load_row(source, index, channels)
    low_codes = force_evaluation(load_uint64(records, offset))
    high_codes = force_evaluation(load_uint64(records, offset + np.uint64(_CODES_PER_WORD)))
    return (low_codes, high_codes), row_statistics


@inline
def _add_selected_fields(
    source: RowSource,
    row_range: tuple[np.uint64, np.uint64],
    start_field: int,
    field_mask: np.ndarray,
    histogram: np.ndarray,
    channels: tuple[int, ...],
    is_first_call: bool,
) -> None:
    """Accumulate the byte fields in `field_mask`. It and `histogram` start with `start_field`."""
    (begin, end), records = row_range, source.records[start_field:]
    field_size = BYTE_CODES * len(channels)
    fields, next_field = allocate_on_stack(_FIELDS_PER_PASS, np.uint64), 0
    while next_field < len(field_mask):
        n_fields = np.uint64(0)
        while next_field < len(field_mask) and n_fields < _FIELDS_PER_PASS:
            if field_mask[next_field]:
                field_bins = histogram[next_field * field_size : (next_field + 1) * field_size]
                _clear_or_prefetch_histogram(field_bins, end - begin, is_first_call)
                fields[n_fields] = next_field
                n_fields += np.uint64(1)
            next_field += 1
        if not n_fields or begin == end:
            continue
        first_bytes, last_offset = records[fields[0] :], fields[n_fields - np.uint64(1)] - fields[0]
        next_row = _load_row(source, begin, channels)
        for index in range(begin, end):
            _prefetch_row(source, index, first_bytes, last_offset, channels)
            record_offset, row_statistics = next_row
            next_row = _load_row(source, index + np.uint64(1), channels)
            record = records[record_offset:]
            for field_index in range(np.uint64(_FIELDS_PER_PASS)):  # A constant bound unrolls.
                if field_index == n_fields:
                    break
                field = fields[field_index]
                bin_index = field * np.uint64(BYTE_CODES) + record[field]
                add_channels(histogram, bin_index, row_statistics)


@inline
def _get_record_offset(source: RowSource, index: np.uint64) -> np.uint64:
    return np.uint64(source.record_indices[index]) * np.uint64(source.record_stride)


@inline
def _prefetch_row(
    source: RowSource,
    index: np.uint64,
    records: np.ndarray,
    last_offset: np.uint64,
    channels: tuple[int, ...],
) -> None:
    """Prefetch the statistics, and bytes 0 and `last_offset` in `records`, of a later element."""
    later_index = index + np.uint64(PREFETCH_ROWS)
    prefetch(records, _get_record_offset(source, later_index))
    prefetch(records, _get_record_offset(source, later_index) + last_offset)
    prefetch(source.statistics, np.uint64(source.rows[later_index]) * np.uint64(len(channels)))


@inline
def _load_row(
    source: RowSource, index: np.uint64, channels: tuple[int, ...]
) -> tuple[np.uint64, tuple[int, ...]]:
    """Return the byte offset of the element's record, and its statistics."""
    row_statistics = load_channels(source.statistics, np.uint64(source.rows[index]), channels)
    return force_evaluation(_get_record_offset(source, index)), row_statistics


@inline
def _add_wide_and_sparse_columns(
    source: RowSource,
    row_range: tuple[np.uint64, np.uint64],
    layout: BinLayout,
    bin_range: tuple[int, int],
    histogram: np.ndarray,
    channels: tuple[int, ...],
) -> None:
    """Accumulate the 2-byte fields and the sparse bins that are in `bin_range`."""
    (begin, end), records = row_range, source.records[layout.n_byte_fields :]
    # The unsigned difference of a bin below the range wraps around, and so exceeds `n_bins`.
    first_bin, n_bins = np.uint64(bin_range[0]), np.uint64(bin_range[1] - bin_range[0])
    for index in range(begin, end):
        _prefetch_row(source, index, records, np.uint64(2 * len(layout.wide_starts)), channels)
        offset, row_statistics = _load_row(source, index, channels)
        for field_start in layout.wide_starts:
            code = records[offset] + np.uint64(256) * records[offset + np.uint64(1)]
            bin_index = field_start + code - first_bin
            if bin_index < n_bins:
                add_channels(histogram, bin_index, row_statistics)
            offset += np.uint64(2)
        if layout.has_sparse:
            later_row = source.rows[
                min(index + np.uint64(_SPARSE_PREFETCH_ROWS), end - np.uint64(1))
            ]
            for line_start in range(0, _PREFETCHED_SPARSE_BINS, _UINT32_PER_CACHE_LINE):
                prefetch(source.sparse_bins, np.int64(source.sparse_starts[later_row]) + line_start)
            row = source.rows[index]
            for sparse_index in range(source.sparse_starts[row], source.sparse_stops[row]):
                bin_index = source.sparse_bins[sparse_index] - first_bin
                if bin_index < n_bins:
                    add_channels(histogram, bin_index, row_statistics)


@kernel
def sum_slices(bounds: np.ndarray, addresses: np.ndarray) -> None:
    """Add the other int64 arrays at `addresses` to the first, between the (2,) `bounds`."""
    for start in range(bounds[0], bounds[1], _SUM_CHUNK_SIZE):
        size = min(_SUM_CHUNK_SIZE, bounds[1] - start)
        sums = view_words(addresses[0] + 8 * start, size)
        for address in addresses[1:]:
            addend = view_words(address + 8 * start, size)
            for index in range(size):
                sums[index] += addend[index]


@inline
def _fill_zeros(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = 0


@frequent_kernel("lookup", "positions", "channels")
def accumulate_tile(
    bins: np.ndarray,
    layout: BinLayout,
    lookup: SplitLookup,
    positions: np.ndarray,
    statistics: np.ndarray,
    channels: tuple[int, ...],
    should_skip_zeros: bool,
    node_indices: np.ndarray,
    tree_indices: np.ndarray,
    field_masks: np.ndarray,
    partition_buffer: np.ndarray,
    histograms: np.ndarray,
    n_calls: np.ndarray,
) -> None:
    """Advance the positions of a tile's rows, and add their statistics to their nodes' histograms.

    positions     (n_trees, n_rows), updated in place
    statistics    (n_trees, n_rows * n_channels)
    node_indices  (n_nodes,) the requested nodes, grouped by tree
    tree_indices  (n_nodes,) the tree of each requested node
    field_masks   (n_trees, n_byte_fields) the byte fields to build, or no rows for all fields
    histograms    (n_nodes, n_histogram_bins * n_channels), zeroed first if `n_calls[0]` is 0
    n_calls       (1,) incremented
    """
    row_bits = _KEY_BITS - _ceil_log2(len(node_indices) + 1)
    n_rows, is_first_call = positions.shape[1], n_calls[0] == 0
    n_calls[0] += 1
    binned = view_binned_rows(bins, layout, n_rows)
    partition = _view_partition(partition_buffer, n_rows, len(lookup.nodes))
    _assign_node_keys(node_indices, tree_indices, row_bits, partition.node_keys)
    # If the roots are the only nodes, every row belongs to slot 0 and no sort is needed.
    uses_all_rows = len(partition.node_keys) == len(positions) and not should_skip_zeros
    # The first term ensures that a row index within a chunk fits in `row_bits` bits.
    n_chunks = max(
        1 + (n_rows >> row_bits), n_rows // (_CHUNK_ROWS_PER_NODE * max(2, len(node_indices)))
    )
    for chunk_index in range(n_chunks):
        start, stop = n_rows * chunk_index // n_chunks, n_rows * (chunk_index + 1) // n_chunks
        chunk_rows, end_node = _slice_rows(start, binned, layout), 0
        for tree in range(len(positions)):
            chunk_positions = positions[tree][start:stop]
            chunk_statistics = statistics[tree][start * len(channels) :]
            advance_tree(chunk_rows, layout, lookup, chunk_positions)
            first_node = end_node
            while end_node < len(node_indices) and tree_indices[end_node] == tree:
                end_node += 1
            if first_node == end_node:
                continue
            if uses_all_rows:
                _select_all_rows(len(chunk_positions), partition)
            else:
                n_keys = _select_rows(chunk_positions, partition.node_keys, partition.keys[0])
                if should_skip_zeros:
                    n_keys = _drop_zero_rows(
                        partition.keys[0][:n_keys], row_bits, chunk_statistics, channels
                    )
                _sort_by_slot(n_keys, end_node - first_node, row_bits, partition)
            partition.rows[partition.starts[end_node - first_node]] = 0
            source = _make_row_source(chunk_rows, layout, partition.rows, chunk_statistics)
            for slot in range(end_node - first_node):
                accumulate_rows(
                    source,
                    (np.uint64(partition.starts[slot]), np.uint64(partition.starts[slot + 1])),
                    layout,
                    field_masks[tree : tree + 1],
                    (0, layout.n_histogram_bins),
                    histograms[first_node + slot],
                    channels,
                    is_first_call and not chunk_index,
                )


@inline
def _make_row_source(
    binned: BinnedRows, layout: BinLayout, rows: np.ndarray, statistics: np.ndarray
) -> RowSource:
    records, indptr, sparse_bins = binned
    return RowSource(
        records, rows, layout.record_bytes, rows, statistics, indptr, indptr[1:], sparse_bins
    )


@inline
def _slice_rows(start: int, binned: BinnedRows, layout: BinLayout) -> BinnedRows:
    records = binned.records[start * layout.record_bytes :]
    return BinnedRows(records, binned.sparse_indptr[start:], binned.sparse_bins)


@inline
def _ceil_log2(count: int) -> int:
    n_bits = 0
    while 1 << n_bits < count:
        n_bits += 1
    return n_bits


@inline
def _assign_node_keys(
    node_indices: np.ndarray, tree_indices: np.ndarray, row_bits: int, node_keys: np.ndarray
) -> None:
    """Fill `node_keys` as described in `RowPartition.node_keys`."""
    for node in range(len(node_keys)):
        node_keys[node] = -1 << _KEY_BITS
    slot = 0
    for index in range(len(node_indices)):
        slot = slot + 1 if index and tree_indices[index] == tree_indices[index - 1] else 0
        node_keys[node_indices[index]] = slot << row_bits


@inline
def _select_all_rows(n_rows: int, partition: RowPartition) -> None:
    partition.starts[0], partition.starts[1] = 0, n_rows
    for row in range(n_rows):
        partition.rows[row] = row


@inline
def _select_rows(positions: np.ndarray, node_keys: np.ndarray, keys: np.ndarray) -> int:
    """Write the keys of the rows in requested nodes to `keys` (n_rows,), and return their count."""
    for row in range(len(positions)):
        keys[row] = node_keys[positions[row]]
    n_keys = 0
    vector_end = len(positions) // LANES * LANES
    rows = load_vector(INT32_LANE_INDICES, 0)
    for start in range(0, vector_end, LANES):
        vector, rows = load_vector(keys, start) + rows, rows + LANES
        vector, n_selected = partition_lanes(vector, vector >= 0)
        store_vector(keys, n_keys, vector)
        n_keys += n_selected
    for row in range(vector_end, len(positions)):
        keys[n_keys] = keys[row] + row
        n_keys += keys[n_keys] >= 0
    return n_keys


@inline
def _drop_zero_rows(
    keys: np.ndarray, row_bits: int, statistics: np.ndarray, channels: tuple[int, ...]
) -> np.int64:
    """Remove the keys of rows whose statistics are all zero, and return the remaining count."""
    n_remaining = np.uint64(0)
    for key in keys:
        row_offset, combined_bits = np.uint64((key & (1 << row_bits) - 1) * len(channels)), 0
        for channel in range(np.uint64(len(channels))):
            combined_bits |= statistics[row_offset + channel]
        keys[n_remaining] = key
        n_remaining += np.uint64(combined_bits != 0)
    return np.int64(n_remaining)


@inline
def _sort_by_slot(n_keys: int, n_slots: int, row_bits: int, partition: RowPartition) -> None:
    """Sort `partition.keys[0]` by slot, and fill `partition.rows` and `partition.starts`.

    This is a binary radix sort that starts at the most significant bit of the slot.
    """
    starts, n_passes = partition.starts, _ceil_log2(n_slots)
    starts[0], starts[n_slots] = 0, n_keys
    for pass_index in range(n_passes):
        source, target = partition.keys[pass_index % 2], partition.keys[1 - pass_index % 2]
        slots_per_half = 1 << n_passes - pass_index - 1
        for slot in range(0, n_slots, 2 * slots_per_half):
            middle_slot = min(slot + slots_per_half, n_slots)
            end_slot = min(slot + 2 * slots_per_half, n_slots)
            key_range = slice(starts[slot], starts[end_slot])
            n_below_pivot = _partition_keys(
                source[key_range], middle_slot << row_bits, target[key_range]
            )
            starts[middle_slot] = starts[slot] + n_below_pivot
    keys, rows = partition.keys[n_passes % 2], partition.rows
    for index in range(n_keys):
        rows[index] = keys[index] & (1 << row_bits) - 1


@inline
def _partition_keys(keys: np.ndarray, pivot: int, target: np.ndarray) -> int:
    """Copy the keys below `pivot` to the front of `target`, and the other keys to the back.

    Return the number of keys below `pivot`. To avoid branches, every key is written at both `front`
    and `back`, but only one of the two indices advances, so the other copy is later overwritten.
    """
    front, back, vector_end = 0, len(keys), max(0, len(keys) // LANES - 1) * LANES
    for start in range(0, vector_end, LANES):
        vector = load_vector(keys, start)
        vector, n_below_pivot = partition_lanes(vector, pivot > vector)
        store_vector(target, front, vector)
        store_vector(target, back - LANES, vector)
        front, back = front + n_below_pivot, back - LANES + n_below_pivot
    for key in keys[vector_end:]:
        target[np.uint64(front)] = target[np.uint64(back - 1)] = key
        front, back = front + (key < pivot), back - (key >= pivot)
    return front
