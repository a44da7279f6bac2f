"""The encoder that converts raw feature values to binned rows, in the transposed layout."""

import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from dtrees.binning.bin_layout import BinnedRows
from dtrees.binning.bin_mapper import BinMapper
from dtrees.binning.binned_columns import BinnedColumn, BinnedColumns
from dtrees.binning.category_bins import look_up_category_bins
from dtrees.binning.category_sketch import merge_missing_codes
from dtrees.binning.csr_encoder import CsrEncoder, SparseBins
from dtrees.binning.cut_search import CutIndex, search_bins
from dtrees.binning.transposed_bins import CHUNK_ROWS, count_padded_rows, view_transposed
from dtrees.data.matrix import (
    flatten_for_kernel,
    get_column,
    is_row_major,
    is_sparse,
    iter_stacked_columns,
)
from dtrees.model.categories import compute_category_codes
from dtrees.model.features import (
    Column,
    add_column_name_to_errors,
    convert_to_floats,
    convert_to_integers,
)
from dtrees.numerics.intrinsics import allocate_on_stack, prefetch_to_l2
from dtrees_storage.jit import inline, kernel

_CACHE_LINE_BYTES = 64
_VALUES_PER_CACHE_LINE = _CACHE_LINE_BYTES // 4  # For float32.
#: The prefetch distance, in chunks of CHUNK_ROWS rows.
_PREFETCH_CHUNKS = 4
_GROUP_FEATURES, _MAX_UNGROUPED_FEATURES = 64, 256
_MAX_DENSIFIED_VALUES = 2**20  # A sparse matrix is densified in chunks of this many values.


class BinEncoder:
    """Bins raw feature values, and packs the bins in the layout of a BinMapper."""

    def __init__(self, bin_mapper: BinMapper) -> None:
        self.bin_mapper, columns = bin_mapper, bin_mapper.columns
        self._locations = bin_mapper.layout.columns
        #: The indices of the target-encoded features, whose bins depend on a row's fold.
        self.target_encoded_features = np.unique(
            columns.feature_indices[columns.is_target_encoded]
        ).tolist()
        self._is_number = ~(columns.is_categorical | columns.has_integer_cuts)
        self._is_sparse = self._locations["width"] == 0
        self._cut_indices: dict[np.dtype, CutIndex] = {}
        self._lock = threading.Lock()

    def _get_cut_index(self, dtype: np.dtype) -> CutIndex:
        with self._lock:  # Otherwise every thread would build its own copy of a large index.
            if dtype not in self._cut_indices:
                self._cut_indices[dtype] = _index_cuts(self.bin_mapper.columns, dtype)
            return self._cut_indices[dtype]

    @functools.cached_property
    def _csr_encoder(self) -> CsrEncoder:
        return CsrEncoder(self.bin_mapper, self._is_number)

    def encode(self, features: Any, n_rows: int, folds: np.ndarray | int) -> np.ndarray:
        """Bin `features`, and return the buffer of a transposed tile.

        `folds` is the cross-fitting fold of each row, or N_FOLDS for rows outside the training set.
        """
        layout, locations, is_csr = self.bin_mapper.layout, self._locations, is_sparse(features)
        columns = self._csr_encoder.unsupported_columns if is_csr else np.arange(len(locations))
        # The sparse ones of `columns` are first binned into temporary fields after the record.
        staged_columns = columns[self._is_sparse[columns]]
        if n_staged := len(staged_columns):
            locations = locations.copy()
            locations["byte"][staged_columns] = layout.record_bytes + 2 * np.arange(n_staged)
            locations["width"][staged_columns] = 2
        row_bytes = layout.record_bytes + 2 * n_staged
        buffer = BinnedRows.allocate(
            layout._replace(record_bytes=row_bytes), count_padded_rows(n_rows)
        )
        chunks = _view_chunks(buffer, row_bytes, n_rows)
        sparse_parts = []
        if is_csr:
            sparse_parts.append(self._csr_encoder.encode(features, chunks))
            self._encode_densified(chunks, features, columns, locations, folds)
        else:
            feature_indices = self.bin_mapper.feature_index_by_column
            self._encode_dense(chunks, features, feature_indices, columns, locations, folds)
        if not layout.has_sparse:
            return buffer
        if n_staged:
            sparse_parts.append(self._extract_staged_bins(chunks, n_rows, staged_columns))
        return self._build_buffer(chunks, *functools.reduce(_merge_sparse_bins, sparse_parts))

    def reencode(
        self,
        buffer: np.ndarray,
        previous_mapper: BinMapper,
        features: Any,
        n_rows: int,
        folds: np.ndarray | int,
    ) -> np.ndarray:
        """Return the result of `encode`, given its result `buffer` for `previous_mapper`.

        The two mappers may differ only in their target encodings, which are never sparse.
        `features` contains only the `target_encoded_features`.
        """
        if self.bin_mapper.fingerprint == previous_mapper.fingerprint:
            return buffer
        layout, previous_layout = self.bin_mapper.layout, previous_mapper.layout
        previous = view_transposed(buffer, previous_layout, n_rows)
        n_padded_rows = count_padded_rows(n_rows)
        buffer = BinnedRows.allocate(layout, n_padded_rows, len(previous.sparse_bins))
        binned = view_transposed(buffer, layout, n_rows)
        binned.sparse_indptr[:] = previous.sparse_indptr
        # The sparse columns are last in a histogram, so their bins all move by the same offset.
        sparse_offset = np.int64(layout.n_histogram_bins - previous_layout.n_histogram_bins)
        binned.sparse_bins[:] = previous.sparse_bins + sparse_offset
        chunks = _view_chunks(buffer, layout.record_bytes, n_rows)
        previous_chunks = _view_chunks(previous.records, previous_layout.record_bytes, n_rows)
        is_target_encoded = self.bin_mapper.columns.is_target_encoded
        previous_locations = previous_layout.columns[~previous_mapper.columns.is_target_encoded]
        for column, location in zip(
            np.flatnonzero(~is_target_encoded).tolist(), previous_locations, strict=True
        ):
            if location["width"]:
                bins = _decode_bins(previous_chunks, location)[:n_rows]
                _add_bins(chunks, bins, self._locations, column)
        columns = np.flatnonzero(is_target_encoded)
        feature_indices = np.searchsorted(
            self.target_encoded_features, self.bin_mapper.feature_index_by_column[columns]
        )
        self._encode_dense(chunks, features, feature_indices, columns, self._locations, folds)
        return buffer

    def _encode_densified(
        self,
        chunks: np.ndarray,
        matrix: Any,
        columns: np.ndarray,
        locations: np.ndarray,
        folds: np.ndarray | int,
    ) -> None:
        """Bin the CSR `matrix` into the fields of `columns`, a few dense rows at a time."""
        if not len(columns):
            return
        matrix = matrix[:, self.bin_mapper.feature_index_by_column[columns]]
        n_chunks = 1 + _MAX_DENSIFIED_VALUES // (CHUNK_ROWS * len(columns))
        dense_indices, folds = np.arange(len(columns)), np.broadcast_to(folds, matrix.shape[0])
        for start in range(0, len(chunks), n_chunks):
            rows = slice(start * CHUNK_ROWS, (start + n_chunks) * CHUNK_ROWS)
            self._encode_dense(
                chunks[start:],
                matrix[rows].toarray(),
                dense_indices,
                columns,
                locations,
                folds[rows],
            )

    def _encode_dense(
        self,
        chunks: np.ndarray,
        features: Any,
        feature_indices: np.ndarray,
        columns: np.ndarray,
        locations: np.ndarray,
        folds: np.ndarray | int,
    ) -> None:
        """Bin the features `feature_indices` into the fields of `columns` in `chunks`."""
        is_number = self._is_number[columns]
        number_indices, number_columns = feature_indices[is_number], columns[is_number]
        names = self.bin_mapper.features.names
        if is_row_major(features):
            for group, features_slice in _iterate_column_groups(number_indices, features.shape[1]):
                indices = number_indices[group] - features_slice.start
                self._encode_numbers(
                    chunks, features[:, features_slice], indices, number_columns[group], locations
                )
        else:
            for positions, values in iter_stacked_columns(features, number_indices):
                group_columns, indices = number_columns[positions], np.arange(len(positions))
                # Only a single column can fail to convert.
                feature_index = self.bin_mapper.feature_index_by_column[group_columns[0]]
                with add_column_name_to_errors(names[feature_index]):
                    self._encode_numbers(chunks, values, indices, group_columns, locations)
        feature_indices, columns = feature_indices[~is_number], columns[~is_number]

        @functools.lru_cache(maxsize=1)  # The columns of a target-encoded feature are adjacent.
        def get_codes(input_index: int, feature_index: int) -> np.ndarray:
            categories = self.bin_mapper.features[feature_index].categories
            codes = compute_category_codes(get_column(features, input_index), categories)
            missing_codes = self.bin_mapper.missing_bin_category_codes.get(feature_index)
            return merge_missing_codes(codes, missing_codes)

        for input_index, column in zip(feature_indices.tolist(), columns.tolist(), strict=True):
            values = get_column(features, input_index)
            feature_index = self.bin_mapper.feature_index_by_column[column]
            with add_column_name_to_errors(names[feature_index]):
                binned_column = self.bin_mapper.columns[column]
                if binned_column.cuts is not None:
                    bins = self._look_up_integer_bins(values, binned_column)
                else:
                    codes = get_codes(input_index, binned_column.feature_index)
                    bins = look_up_category_bins(codes, binned_column, folds)
                _add_bins(chunks, bins.astype(np.uint16), locations, column)

    def _encode_numbers(
        self,
        chunks: np.ndarray,
        values: Column,
        feature_indices: np.ndarray,
        columns: np.ndarray,
        locations: np.ndarray,
    ) -> None:
        if len(columns):
            matrix = flatten_for_kernel(convert_to_floats(values))
            cut_index = self._get_cut_index(matrix.dtype)
            _add_searched_bins(
                chunks, matrix, len(values), feature_indices, columns, locations, cut_index
            )

    def _look_up_integer_bins(self, values: Column, column: BinnedColumn) -> np.ndarray:
        assert column.cuts is not None
        dtype = self.bin_mapper.features[column.feature_index].dtype
        integers, is_missing = convert_to_integers(values, dtype)
        bins = np.searchsorted(column.cuts, integers)
        return bins if is_missing is None else np.where(is_missing, column.bin_info.n_bins, bins)

    def _extract_staged_bins(
        self, chunks: np.ndarray, n_rows: int, columns: np.ndarray
    ) -> SparseBins:
        """Return the non-default bins in the temporary fields of `columns`."""
        staged_bytes = chunks[:, self.bin_mapper.layout.record_bytes :].transpose(0, 2, 1)
        bins = np.ascontiguousarray(staged_bytes).view(np.uint16).reshape(-1, len(columns))[:n_rows]
        rows, indices = np.nonzero(bins != self._locations["default"][columns].astype(np.uint16))
        sparse_bins = self._locations["start"][columns][indices] + bins[rows, indices]
        return SparseBins(np.bincount(rows, minlength=n_rows), sparse_bins)

    def _build_buffer(
        self, chunks: np.ndarray, row_counts: np.ndarray, sparse_bins: np.ndarray
    ) -> np.ndarray:
        layout, n_rows = self.bin_mapper.layout, len(chunks) * CHUNK_ROWS
        buffer = BinnedRows.allocate(layout, n_rows, len(sparse_bins))
        binned = BinnedRows.view(buffer, layout, n_rows)
        binned.records[: n_rows * layout.record_bytes] = chunks[:, : layout.record_bytes].ravel()
        binned.sparse_indptr[1:] = np.cumsum(np.pad(row_counts, (0, n_rows - len(row_counts))))
        binned.sparse_bins[:] = sparse_bins
        return buffer


def _iterate_column_groups(
    feature_indices: np.ndarray, n_features: int
) -> Iterator[tuple[slice, slice]]:
    """Yield slices of the ascending `feature_indices`, each with the range of features it is in.

    A wide matrix is binned in groups of features, so that their `CutIndex` stays in the CPU cache.
    """
    width = _GROUP_FEATURES if n_features > _MAX_UNGROUPED_FEATURES else n_features
    for start in range(0, n_features, max(1, width)):
        group = slice(*np.searchsorted(feature_indices, [start, start + width]))
        yield group, slice(start, start + width)


def _index_cuts(columns: BinnedColumns, dtype: np.dtype) -> CutIndex:
    """Index the float cuts of `columns`."""
    is_float, n_cuts = ~columns.has_integer_cuts, columns.cut_counts
    cuts = columns.cut_bits[np.repeat(is_float, n_cuts)].view(np.float64)
    return CutIndex.from_cuts(cuts, n_cuts * is_float, dtype)


def _merge_sparse_bins(first: SparseBins, second: SparseBins) -> SparseBins:
    row_indices = np.arange(len(first.row_counts))
    rows = np.concatenate([row_indices.repeat(part.row_counts) for part in (first, second)])
    keys = np.sort(rows << 32 | np.concatenate([first.bins, second.bins]))
    return SparseBins(first.row_counts + second.row_counts, keys.astype(np.uint32))


def _view_chunks(buffer: np.ndarray, record_bytes: int, n_rows: int) -> np.ndarray:
    """View the records of a transposed tile as (chunks, record bytes, CHUNK_ROWS)."""
    return buffer[: count_padded_rows(n_rows) * record_bytes].reshape(-1, record_bytes, CHUNK_ROWS)


def _decode_bins(chunks: np.ndarray, location: Any) -> np.ndarray:
    """Return the uint16 bins of the column at `location`, including those of the padding rows."""
    codes = chunks[:, location["byte"]].astype(np.uint16).ravel()
    if location["width"] == 2:
        return codes | chunks[:, location["byte"] + 1].astype(np.uint16).ravel() << 8
    return codes // int(location["divisor"]) % int(location["radix"])


@inline
def _add_chunk_bins(chunk: np.ndarray, bins: Any, n_rows: int, location: Any) -> None:
    """Add `n_rows` `bins` to the field at `location` of the (record bytes, CHUNK_ROWS) `chunk`."""
    low_bytes, divisor = chunk[location.byte], np.uint8(location.divisor)
    for offset in range(0, CHUNK_ROWS + 1, _CACHE_LINE_BYTES):
        prefetch_to_l2(low_bytes, _PREFETCH_CHUNKS * chunk.size + offset)
    for row in range(n_rows):
        low_bytes[row] += np.uint8(bins[row]) * divisor
    if location.width == 2:
        high_bytes = chunk[location.byte + 1]
        for row in range(n_rows):
            high_bytes[row] = bins[row] >> 8


@kernel
def _add_searched_bins(
    chunks: np.ndarray,
    matrix: np.ndarray,
    n_rows: int,
    feature_indices: np.ndarray,
    columns: np.ndarray,
    locations: np.ndarray,
    cut_index: CutIndex,
) -> None:
    """Bin the features `feature_indices` of `matrix` into the fields of `columns`.

    `chunks` is (chunks, record bytes, CHUNK_ROWS), and `matrix` a flattened (rows, features) array.
    """
    stride = len(matrix) // n_rows
    values = allocate_on_stack(CHUNK_ROWS, matrix.dtype)
    bins = allocate_on_stack(CHUNK_ROWS, np.uint32)
    for start in range(0, n_rows, CHUNK_ROWS):
        n_chunk_rows, chunk = min(CHUNK_ROWS, n_rows - start), chunks[start // CHUNK_ROWS]
        for index in range(len(columns)):
            # The hardware does not prefetch for strided reads, so each column prefetches an equal
            # part of a later chunk.
            prefetch_start = (start + _PREFETCH_CHUNKS * CHUNK_ROWS) * stride + index * CHUNK_ROWS
            for offset in range(0, CHUNK_ROWS, _VALUES_PER_CACHE_LINE):
                prefetch_to_l2(matrix, prefetch_start + offset)
            column_values = matrix[start * stride + feature_indices[index] :]
            if stride == 1:  # A contiguous copy needs fewer instructions.
                for row in range(n_chunk_rows):
                    values[row] = column_values[row]
            else:
                for row in range(n_chunk_rows):
                    values[row] = column_values[np.uint64(row * stride)]
            search_bins(cut_index, columns[index], values, n_chunk_rows, bins)
            _add_chunk_bins(chunk, bins, n_chunk_rows, locations[columns[index]])


@kernel
def _add_bins(chunks: np.ndarray, bins: np.ndarray, locations: np.ndarray, column: int) -> None:
    """Add the (rows,) `bins` to the field of `column` in `chunks`."""
    for start in range(0, len(bins), CHUNK_ROWS):
        n_rows = min(CHUNK_ROWS, len(bins) - start)
        _add_chunk_bins(chunks[start // CHUNK_ROWS], bins[start:], n_rows, locations[column])
