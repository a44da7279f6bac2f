"""The binning of a CSR matrix in one pass over its stored values."""

from typing import Any, NamedTuple

import numpy as np

from dtrees.binning.bin_mapper import BinMapper
from dtrees.binning.transposed_bins import CHUNK_ROWS
from dtrees.data.matrix import canonicalize_matrix, flatten_for_kernel
from dtrees.model.features import convert_to_floats
from dtrees_storage.jit import inline, kernel

#: The part of a column's bins and BIN_LOCATION that the kernel reads, in 16 bytes.
_COLUMN = np.dtype(
    [
        ("first_cut", np.uint32),
        # The field's offset in the record or, for a sparse column, the histogram index of bin 0.
        ("offset", np.uint32),
        ("n_cuts", np.uint16),
        ("zero_bin", np.uint16),
        ("divisor", np.uint16),
        ("width", np.uint16),
    ]
)


class SparseBins(NamedTuple):
    """The uint32 histogram indices of non-default sparse bins, and their number in each row."""

    row_counts: np.ndarray
    bins: np.ndarray


class CsrEncoder:
    """Bins the number columns that either have a field or omit the bin of zero."""

    def __init__(self, bin_mapper: BinMapper, is_number: np.ndarray) -> None:
        columns, locations = bin_mapper.columns, bin_mapper.layout.columns
        self._cuts = columns.cut_bits.view(np.float64)
        zero_bins = columns.find_zero_bins()
        has_field = locations["width"] > 0
        is_supported = is_number & (has_field | (zero_bins == locations["default"]))
        #: The indices of the columns that `encode` ignores.
        self.unsupported_columns = np.flatnonzero(~is_supported)
        self._column_by_feature = np.full(len(bin_mapper.features), -1, np.int32)
        self._column_by_feature[columns.feature_indices[is_supported]] = np.flatnonzero(
            is_supported
        )
        self._columns = records = np.empty(len(columns), _COLUMN)
        records["first_cut"], records["n_cuts"] = columns.cut_offsets[:-1], columns.cut_counts
        records["offset"] = np.where(has_field, locations["byte"], locations["start"])
        records["zero_bin"] = zero_bins
        records["divisor"], records["width"] = locations["divisor"], locations["width"]
        fields = records[is_supported & has_field]
        codes = fields["zero_bin"] * fields["divisor"]
        #: The record of a row of zeros.
        self._zero_record = np.zeros(bin_mapper.layout.record_bytes, np.uint8)
        np.add.at(self._zero_record, fields["offset"], codes.astype(np.uint8))
        is_wide = fields["width"] == 2
        self._zero_record[fields["offset"][is_wide] + 1] = codes[is_wide] >> 8

    def encode(self, matrix: Any, chunks: np.ndarray) -> SparseBins:
        """Fill the fields in the zeroed (chunks, row bytes, CHUNK_ROWS) `chunks`."""
        matrix, n_rows = canonicalize_matrix(matrix), matrix.shape[0]
        chunks[:, : len(self._zero_record)] = self._zero_record[:, np.newaxis]
        chunks[-1:, :, n_rows % CHUNK_ROWS or CHUNK_ROWS :] = 0
        row_counts, bins = np.empty(n_rows, np.int64), np.empty(matrix.nnz, np.uint32)
        n_bins = _bin_stored_values(
            flatten_for_kernel(convert_to_floats(matrix.data)),
            flatten_for_kernel(matrix.indices.astype(np.int32, copy=False)),
            matrix.indptr.astype(np.int64),
            self._column_by_feature,
            self._columns,
            self._cuts,
            chunks,
            SparseBins(row_counts, bins),
        )
        return SparseBins(row_counts, bins[:n_bins])


@inline
def _search_bin(cuts: np.ndarray, column: Any, value: float) -> np.uint64:
    """Return the number of cuts of `column` below `value`, or the missing bin for NaN."""
    start, length = np.uint64(column.first_cut), np.uint64(column.n_cuts)
    if value != value:
        return length + np.uint64(1)
    while length:
        half = length >> np.uint64(1)
        start += (length - half) & -np.uint64(cuts[start + half] < value)
        length = half
    return start - np.uint64(column.first_cut)


@kernel
def _bin_stored_values(
    values: np.ndarray,
    feature_indices: np.ndarray,
    indptr: np.ndarray,
    column_by_feature: np.ndarray,
    columns: np.ndarray,
    cuts: np.ndarray,
    chunks: np.ndarray,
    sparse: SparseBins,
) -> int:
    """Update the rows of zeros in `chunks`, fill `sparse`, and return its number of bins."""
    n_bins = 0
    for row in range(len(indptr) - 1):
        record, row_start = chunks[row // CHUNK_ROWS, :, row % CHUNK_ROWS], n_bins
        for index in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
            column_index = column_by_feature[np.uint32(feature_indices[index])]
            if column_index < 0:
                continue
            column = columns[column_index]
            bin_index = np.int64(_search_bin(cuts, column, values[index]))
            if column.width == 0:
                sparse.bins[n_bins] = column.offset + bin_index
                n_bins += bin_index != column.zero_bin
            elif column.width == 1:
                record[column.offset] += (bin_index - column.zero_bin) * column.divisor
            else:
                record[column.offset] = bin_index & 0xFF
                record[column.offset + 1] = bin_index >> 8
        sparse.row_counts[row] = n_bins - row_start
    return n_bins
