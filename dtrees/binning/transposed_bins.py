"""The column-major storage of a tile's bins, for tiles that are routed but not summed.

Histograms read whole records, so they need the row-major layout of `bin_layout`. Routing compares
one field of many rows at once. A transposed tile therefore consists of chunks of CHUNK_ROWS rows,
and each chunk stores byte 0 of all its records, then byte 1, and so on. The last chunk is padded
with zeros. Sparse bins are stored as in a row-major tile.
"""

import numpy as np

from dtrees.binning.bin_layout import BinLayout, BinnedRows, view_binned_rows
from dtrees.numerics.intrinsics import allocate_on_stack, prefetch, view_pointer
from dtrees.numerics.simd import (
    SQUARE_SIZE,
    WIDE_LANES,
    load_square_column,
    store_vector,
    transpose_bytes,
)
from dtrees_storage.jit import inline, inline_or_interpret, kernel

CHUNK_ROWS = 2 * WIDE_LANES
#: From this number of selected rows, transposing a whole chunk is faster than copying single bytes.
_MIN_ROWS_TO_TRANSPOSE = 8
_PREFETCH_ROWS = 4
_SQUARES_BYTES = CHUNK_ROWS * SQUARE_SIZE
#: The offset of each row of a chunk in the output of `transpose_bytes`.
_SQUARE_OFFSETS = SQUARE_SIZE * np.arange(CHUNK_ROWS).reshape(-1, SQUARE_SIZE, 2).mT.ravel()


@inline_or_interpret
def view_transposed(buffer: np.ndarray, layout: BinLayout, n_rows: int) -> BinnedRows:
    """View a transposed tile's `buffer`. The `records` of the view contain the chunks."""
    return view_binned_rows(buffer, layout, count_padded_rows(n_rows))


@inline_or_interpret
def count_padded_rows(n_rows: int) -> int:
    return n_rows + -n_rows % CHUNK_ROWS


def take_transposed_rows(
    buffer: np.ndarray, layout: BinLayout, n_rows: int, row_indices: np.ndarray
) -> np.ndarray:
    """Return a transposed tile of the rows at the uint32 `row_indices` of the tile in `buffer`."""
    source = view_transposed(buffer, layout, n_rows)
    counts, sparse_bins = gather_sparse_bins(source, layout, row_indices)
    new_buffer = BinnedRows.allocate(layout, count_padded_rows(len(row_indices)), len(sparse_bins))
    target = view_transposed(new_buffer, layout, len(row_indices))
    _take_records(source.records, layout.record_bytes, row_indices, target.records)
    np.cumsum(counts, out=target.sparse_indptr[1 : len(counts) + 1])
    target.sparse_bins[:] = sparse_bins
    return new_buffer


def gather_sparse_bins(
    binned: BinnedRows, layout: BinLayout, row_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the number of sparse bins of each row at `row_indices`, and their concatenation."""
    if not layout.has_sparse:
        return np.zeros(0, np.uint32), np.zeros(0, np.uint32)
    starts = binned.sparse_indptr[row_indices]
    counts = binned.sparse_indptr[row_indices + 1] - starts
    sparse_bins = np.empty(counts.sum(), np.uint32)
    _gather_ranges(binned.sparse_bins, starts, counts, sparse_bins)
    return counts, sparse_bins


def restore_row_major(buffer: np.ndarray, layout: BinLayout, n_rows: int) -> np.ndarray:
    """Return a row-major copy of a transposed tile's `buffer`."""
    source, rows = view_transposed(buffer, layout, n_rows), np.arange(n_rows, dtype=np.uint32)
    new_buffer = np.empty(BinnedRows.count_bytes(layout, n_rows, len(source.sparse_bins)), np.uint8)
    target = BinnedRows.view(new_buffer, layout, n_rows)
    gather_records(source.records, layout.record_bytes, rows, new_buffer)
    target.records[n_rows * layout.record_bytes :] = 0
    target.sparse_indptr[:] = source.sparse_indptr[: len(target.sparse_indptr)]
    target.sparse_bins[:] = source.sparse_bins
    return new_buffer


@inline
def _get_row_offset(row: np.uint64, record_bytes: int) -> np.uint64:
    """Return the index of byte 0 of `row` in a transposed tile."""
    lane = row % np.uint64(CHUNK_ROWS)
    return (row - lane) * np.uint64(record_bytes) + lane


@kernel
def _take_records(
    chunks: np.ndarray, record_bytes: int, row_indices: np.ndarray, new_chunks: np.ndarray
) -> None:
    """Copy the rows at the uint32 `row_indices` from `chunks` to the start of `new_chunks`."""
    offsets = allocate_on_stack(CHUNK_ROWS, np.uint64)
    for start in range(0, len(row_indices), CHUNK_ROWS):
        n_rows = min(CHUNK_ROWS, len(row_indices) - start)
        for row in range(n_rows):
            offsets[row] = _get_row_offset(np.uint64(row_indices[start + row]), record_bytes)
        for byte in range(record_bytes):
            source = chunks[byte * CHUNK_ROWS :]
            target = new_chunks[start * record_bytes + byte * CHUNK_ROWS :]
            for row in range(n_rows):
                target[row] = source[offsets[row]]


@kernel
def gather_records(
    chunks: np.ndarray, record_bytes: int, row_indices: np.ndarray, records: np.ndarray
) -> None:
    """Copy the rows at the ascending uint32 `row_indices` from `chunks` to consecutive `records`.

    `records` needs SQUARE_SIZE bytes of padding.
    """
    squares = view_pointer(allocate_on_stack(_SQUARES_BYTES, np.uint8), _SQUARES_BYTES)
    start, chunk_bytes = 0, CHUNK_ROWS * record_bytes
    while start < len(row_indices):
        chunk_index, stop = row_indices[start] // CHUNK_ROWS, start + 1
        while stop < len(row_indices) and row_indices[stop] // CHUNK_ROWS == chunk_index:
            stop += 1
        chunk, chunk_rows = chunks[chunk_index * chunk_bytes :], row_indices[start:stop]
        if len(chunk_rows) >= _MIN_ROWS_TO_TRANSPOSE:
            chunk_records = records[start * record_bytes :]
            _transpose_and_copy_rows(chunk, record_bytes, chunk_rows, squares, chunk_records)
        else:
            for index in range(start, stop):
                _copy_row(chunks, record_bytes, row_indices, index, records)
        start = stop


@inline
def _copy_row(
    chunks: np.ndarray, record_bytes: int, row_indices: np.ndarray, index: int, records: np.ndarray
) -> None:
    """Copy row `row_indices[index]` to record `index`, and prefetch a later row."""
    later_row = row_indices[min(index + _PREFETCH_ROWS, len(row_indices) - 1)]
    later_bytes = chunks[_get_row_offset(np.uint64(later_row), record_bytes) :]
    row_bytes = chunks[_get_row_offset(np.uint64(row_indices[index]), record_bytes) :]
    record = records[np.uint64(index * record_bytes) :]
    for byte in range(np.uint64(record_bytes)):
        prefetch(later_bytes, byte * np.uint64(CHUNK_ROWS))
        record[byte] = row_bytes[byte * np.uint64(CHUNK_ROWS)]


@inline
def _transpose_and_copy_rows(
    chunk: np.ndarray,
    record_bytes: int,
    row_indices: np.ndarray,
    squares: np.ndarray,
    records: np.ndarray,
) -> None:
    """Transpose all of `chunk`, SQUARE_SIZE fields at a time, and copy the selected rows."""
    for field_start in range(0, record_bytes, SQUARE_SIZE):
        # The last fields overlap the previous ones. Only a shorter record spills into the next.
        first_byte = max(0, min(field_start, record_bytes - SQUARE_SIZE))
        for lane in range(0, CHUNK_ROWS, 2 * SQUARE_SIZE):
            offset = first_byte * CHUNK_ROWS + lane
            transpose_bytes(
                chunk, offset, record_bytes - first_byte, CHUNK_ROWS, squares, lane * SQUARE_SIZE
            )
        for index in range(len(row_indices)):
            offset = _SQUARE_OFFSETS[row_indices[index] % np.uint64(CHUNK_ROWS)]
            fields = load_square_column(squares, offset)
            store_vector(records, index * record_bytes + first_byte, fields)


@kernel
def _gather_ranges(
    values: np.ndarray, starts: np.ndarray, counts: np.ndarray, gathered_values: np.ndarray
) -> None:
    """Concatenate each `values[start : start + count]` into `gathered_values`."""
    n_gathered = np.uint64(0)
    for index in range(len(starts)):
        for offset in range(np.uint64(counts[index])):
            gathered_values[n_gathered + offset] = values[starts[index] + offset]
        n_gathered += counts[index]
