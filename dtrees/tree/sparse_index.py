"""A column-major index of the sparse bins of in-memory rows, for depth-first growth.

Without the index, a node reads a sparse column by searching each of its rows. With it, the node
reads only the column's stored bins, and skips the columns that none of its rows store.

A node's samples are a range of the sample buffer, so a row is in the node if its element of
`sample_indices` is in that range. `dtrees.tree.node_histogram` describes `samples`.
"""

from typing import NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BinnedRows
from dtrees.numerics.intrinsics import prevent_vectorization
from dtrees_storage.jit import inline, kernel

#: The memory of the index and of its construction.
INDEX_BYTES_PER_STORED_BIN, INDEX_BYTES_PER_COLUMN = 12, 13
#: The index is faster than row searches if a row stores at most this fraction of the columns.
MAX_INDEXED_DENSITY = 1 / 8
#: The cost of searching a row for a column, relative to the cost of reading one entry of the index.
_ROW_SEARCH_COST = 8
#: A node marks its columns if it stores fewer bins than this per sampled feature, or in total.
_MAX_MARKED_BINS_PER_DRAW, _MAX_MARKED_BINS = 8, 4096


class SparseIndex(NamedTuple):
    """The stored bins of the sparse columns. Every array is empty if the rows are not indexed."""

    #: CSC storage: each column's first entry, and each entry's row and histogram index.
    column_starts: np.ndarray
    rows: np.ndarray
    bins: np.ndarray
    #: The column of each element of `BinnedRows.sparse_bins`.
    columns: np.ndarray
    #: (n_rows,) the index of each row's sample in the sample buffer.
    sample_indices: np.ndarray
    #: (n_columns,) true for dense columns, and for the sparse columns that `mark_columns` marked.
    is_marked: np.ndarray


EMPTY_SPARSE_INDEX = SparseIndex._make([*[np.zeros(0, np.uint32)] * 5, np.zeros(0, bool)])


def build_sparse_index(binned: BinnedRows, locations: np.ndarray, record_bytes: int) -> SparseIndex:
    """Index rows whose samples are in row order, unless they are too dense to benefit."""
    n_rows, n_entries = len(binned.sparse_indptr) - 1, len(binned.sparse_bins)
    n_columns = len(locations)
    if n_rows < 1 or record_bytes + n_entries / n_rows > MAX_INDEXED_DENSITY * n_columns:
        return EMPTY_SPARSE_INDEX
    rows, bins, columns = np.empty((3, n_entries), np.uint32)
    column_starts, is_marked = np.zeros(n_columns + 2, np.uint32), np.empty(n_columns, bool)
    sample_indices = np.arange(n_rows, dtype=np.uint32)
    index = SparseIndex(column_starts, rows, bins, columns, sample_indices, is_marked)
    _find_entry_columns(binned.sparse_bins, locations, *np.empty((2, n_columns), np.uint32), index)
    np.cumsum(column_starts, out=column_starts)
    _transpose_entries(binned, index)
    return index


@kernel
def _find_entry_columns(
    sparse_bins: np.ndarray,
    locations: np.ndarray,
    column_ends: np.ndarray,
    first_columns: np.ndarray,
    index: SparseIndex,
) -> None:
    """Fill `columns` and `is_marked`, and count each column's entries in `column_starts[2:]`.

    `column_ends` and `first_columns` are (n_columns,) workspaces. The latter maps equal ranges of
    histogram indices to their first columns, from which a short linear search finds a bin's column.
    """
    end, shift, n_ranges = np.int64(0), 0, 0
    for column in range(len(locations)):
        location = locations[column]
        index.is_marked[column] = location.width != 0
        end = end if location.width else np.int64(location.start + location.radix)
        column_ends[column] = end
    while end >> shift >= len(first_columns):
        shift += 1
    for column in range(len(locations)):
        while n_ranges << shift < column_ends[column]:
            first_columns[n_ranges] = column
            n_ranges += 1
    for entry, histogram_index in enumerate(sparse_bins):
        entry_column = np.int64(first_columns[histogram_index >> shift])
        while column_ends[entry_column] <= histogram_index:
            entry_column += 1
        index.columns[entry] = entry_column
        index.column_starts[entry_column + 2] += 1


@kernel
def _transpose_entries(binned: BinnedRows, index: SparseIndex) -> None:
    """Fill `rows` and `bins`. `column_starts[column + 1]` advances from the start to the end."""
    for row in range(len(index.sample_indices)):
        for entry in range(binned.sparse_indptr[row], binned.sparse_indptr[row + 1]):
            target = index.column_starts[index.columns[entry] + 1]
            index.column_starts[index.columns[entry] + 1] += 1
            index.rows[target], index.bins[target] = row, binned.sparse_bins[entry]


@inline
def get_entries(index: SparseIndex, column: int) -> range:
    start = np.uint64(index.column_starts[np.uint64(column)])
    return range(start, np.uint64(index.column_starts[np.uint64(column + 1)]))


@inline
def get_first_sample_index(index: SparseIndex, samples: np.ndarray) -> np.uint64:
    return np.uint64(index.sample_indices[np.uint32(samples[0, 0])])


@inline
def find_entry_sample(index: SparseIndex, entry: np.uint64, first_sample: np.uint64) -> np.uint64:
    """Return the index of an entry's sample in a node. It is out of range in other nodes."""
    return np.uint64(index.sample_indices[index.rows[entry]]) - first_sample


@inline
def should_read_entries(index: SparseIndex, column: int, n_samples: int) -> bool:
    """Return whether the sparse `column` is faster to read from the index than from the rows."""
    return len(get_entries(index, column)) < _ROW_SEARCH_COST * n_samples


@inline
def should_mark_columns(index: SparseIndex, n_samples: int, n_draws: int) -> bool:
    max_bins = max(_MAX_MARKED_BINS, _MAX_MARKED_BINS_PER_DRAW * n_draws)
    return n_samples * len(index.rows) < max_bins * len(index.sample_indices)


@inline
def mark_columns(index: SparseIndex, binned: BinnedRows, samples: np.ndarray, mark: bool) -> None:
    """Set `is_marked` to `mark` for each sparse column that a row of `samples` stores."""
    for sample in range(len(samples)):
        row = np.uint64(np.uint32(samples[sample, 0]))
        start, end = binned.sparse_indptr[row], binned.sparse_indptr[row + np.uint64(1)]
        for entry in range(np.uint64(start), np.uint64(end)):
            prevent_vectorization()
            index.is_marked[index.columns[entry]] = mark


@inline
def is_column_absent(index: SparseIndex, column: int, samples: np.ndarray, has_marks: bool) -> bool:
    """Return true only if `column` is sparse and no row of `samples` stores it."""
    if index.is_marked[np.uint32(column)]:
        return False
    if has_marks:
        return True
    first_sample = get_first_sample_index(index, samples)
    for entry in get_entries(index, column):
        if find_entry_sample(index, entry, first_sample) < np.uint64(len(samples)):
            return False
    return True
