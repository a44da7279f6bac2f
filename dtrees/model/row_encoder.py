"""Conversion of input rows, chunk by chunk, to the arrays that the predictors read."""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dtrees.model.categories import compute_category_codes
from dtrees.model.feature_list import FeatureList
from dtrees.model.features import (
    Column,
    Feature,
    add_column_name_to_errors,
    convert_to_arrow,
    convert_to_floats,
    convert_to_integers,
)
from dtrees.model.predictor import PackedEnsemble
from dtrees.model.value_table import take_or_last
from dtrees_cluster.cancellation import make_cancellable, raise_if_cancelled
from dtrees_storage.jit import kernel
from dtrees_storage.sources.schema import match_columns

FLOAT_DTYPES = (np.dtype(np.float32), np.dtype(np.float64))

_MAX_CHUNK_VALUES = 2**21
_MAX_CHUNK_ENTRIES = 2**17  # Of a sparse matrix, on average.
# A power of two is avoided, because it would map all columns of a chunk to the same CPU cache sets.
_MAX_CHUNK_ROWS = 31 * 512
# A lookup of categories has an overhead per chunk and column.
_MAX_CATEGORY_CHUNK_ROWS = 257 * 512
# The pool that all calls share starts a thread only if none is idle.
_MAX_POOL_THREADS = 1024
_MAX_FLOAT32_INTEGER = 2**24
# The results of `_select_used_entries` that are not counts.
_HAS_DUPLICATES, _HAS_INVALID_INDEX = -1, -2


class SparseEntries(NamedTuple):
    """The stored entries of a chunk's used columns, in row order and without duplicates."""

    rows: np.ndarray  # (n_entries,) int32
    columns: np.ndarray  # (n_entries,) int32 indices into `PackedEnsemble.used_features`
    values: np.ndarray  # (n_entries,) in the dtype of the matrix


class RowEncoder:
    """Converts tables (by column name) and matrices (by position) to the kernels' float matrix."""

    def __init__(self, features: FeatureList, packed: PackedEnsemble) -> None:
        self._features = features
        self._used_features = used_features = packed.used_features
        self._integer_thresholds = packed.integer_thresholds
        self.uses_all_features = len(used_features) == len(features)
        self.uses_only_numbers = bool(features.compute_kind_mask("number")[used_features].all())
        categorical = features.categorical
        self._encoded_categories = {
            index: _encode_categories(categorical[index])
            for index in used_features[np.isin(used_features, list(categorical))].tolist()
        }
        self._max_dense_rows = min(
            _MAX_CATEGORY_CHUNK_ROWS if self._encoded_categories else _MAX_CHUNK_ROWS,
            1 + _MAX_CHUNK_VALUES // max(1, len(used_features)),
        )

    def align_columns(self, X: Any) -> Any:
        """Validate `X`, and return a row-sliceable table or matrix with one column per feature."""
        if not isinstance(X, np.ndarray):
            if isinstance(X, pa.Table):
                return self._align_table(X)
            scipy_sparse = sys.modules.get("scipy.sparse")
            X = X.tocsr() if scipy_sparse and scipy_sparse.issparse(X) else np.asarray(X)
        if X.ndim != 2 or X.shape[1] != len(self._features):
            raise ValueError(
                f"X has shape {X.shape}, but the model expects {len(self._features)} "
                "features; pass a 2-D array with the same column order as in training"
            )
        return X

    def for_each_chunk(
        self,
        X: Any,
        process_chunk: Callable[[slice, np.ndarray], None],
        n_threads: int,
        min_rows_per_thread: int = 1024,
        max_rows: int = sys.maxsize,
    ) -> None:
        """Call `process_chunk(row_slice, matrix)` for each chunk of at most `max_rows` rows of `X`.

        `X` is the result of `align_columns`. `matrix` is the encoded chunk: it has shape
        (n_chunk_rows, n_used_features), is C- or Fortran-contiguous, and is valid until the call
        returns.
        """

        def process_rows(rows: slice) -> None:
            chunk = X if rows.stop - rows.start == X.shape[0] else X[rows]
            process_chunk(rows, self._encode_dense_chunk(chunk))

        def process_entries(rows: slice, entries: SparseEntries) -> None:
            for block_rows, matrix in self._densify_entries(rows, entries):
                process_chunk(block_rows, matrix)

        if is_sparse_matrix(X):
            self.for_each_sparse_chunk(X, process_entries, n_threads, min_rows_per_thread, max_rows)
        else:
            max_rows = min(max_rows, self._max_dense_rows)
            _map_row_slices(process_rows, X.shape[0], max_rows, n_threads, min_rows_per_thread)

    def for_each_sparse_chunk(
        self,
        X: Any,
        process_entries: Callable[[slice, SparseEntries], None],
        n_threads: int,
        min_rows_per_thread: int = 1024,
        max_rows: int = sys.maxsize,
    ) -> None:
        """Call `process_entries(row_slice, entries)` for each chunk of the CSR matrix `X`."""

        def process_rows(rows: slice) -> None:
            process_entries(rows, self._select_entries(X, rows))

        n_rows = X.shape[0]
        max_rows = min(max_rows, _MAX_CHUNK_ROWS, 1 + _MAX_CHUNK_ENTRIES * n_rows // max(1, X.nnz))
        _map_row_slices(process_rows, n_rows, max_rows, n_threads, min_rows_per_thread)

    @functools.cached_property
    def names(self) -> list[str]:
        return list(self._features.names)

    @functools.cached_property
    def _column_lookup(self) -> tuple[np.ndarray, np.ndarray]:
        """A bit for each feature, set if it is used, and each used feature's encoded column.

        Most entries need only their bit, and the bits fit in the CPU cache.
        """
        is_used = np.zeros(len(self._features), bool)
        is_used[self._used_features] = True
        columns = np.zeros(len(self._features), np.int32)
        columns[self._used_features] = np.arange(len(self._used_features))
        return np.packbits(is_used, bitorder="little"), columns

    def _align_table(self, table: pa.Table) -> pa.Table:
        if table.column_names != self.names:
            table = table.select(match_columns(self.names, table.column_names))
        return table

    def _select_entries(self, X: Any, rows: slice) -> SparseEntries:
        indptr = X.indptr[rows.start : rows.stop + 1]
        stored = slice(indptr[0], indptr[-1])
        indices = X.indices[stored]
        selection = np.empty((3, len(indices)), np.int32)
        last_rows = np.full(len(self._used_features), -1, np.int32)
        count = _select_used_entries(indptr, indices, *self._column_lookup, last_rows, selection)
        if count == _HAS_INVALID_INDEX:
            check_column_indices(indices, X.shape[1])
        if count == _HAS_DUPLICATES:
            chunk = X[rows].copy()
            chunk.sum_duplicates()
            return self._select_entries(chunk, slice(0, chunk.shape[0]))
        row_indices, columns, positions = selection[:, :count]
        return SparseEntries(row_indices, columns, X.data[stored].take(positions))

    def _densify_entries(
        self, rows: slice, entries: SparseEntries
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield encoded blocks of `rows`. One buffer is reused, so the cost follows `entries`."""
        n_rows, block_size = rows.stop - rows.start, self._max_dense_rows
        values = convert_to_floats(entries.values) if self.uses_only_numbers else entries.values
        buffer = np.zeros((min(n_rows, block_size), len(self._used_features)), values.dtype)
        starts = range(0, n_rows, block_size)
        bounds = entries.rows.searchsorted(np.array([*starts, n_rows], np.int32))
        for index, start in enumerate(starts):
            block, matrix = slice(bounds[index], bounds[index + 1]), buffer[: n_rows - start]
            positions = (entries.rows[block] - start) * matrix.shape[1] + entries.columns[block]
            buffer.put(positions, values[block])
            first_row = rows.start + start
            yield slice(first_row, first_row + len(matrix)), self._encode_matrix(matrix)
            buffer.put(positions, 0)

    def _encode_dense_chunk(self, chunk: pa.Table | np.ndarray) -> np.ndarray:
        if isinstance(chunk, pa.Table):
            columns = [chunk.column(index) for index in self._used_features.tolist()]
            return self._encode_columns(columns, len(chunk))
        # `take` would first copy a non-contiguous chunk in full.
        if not self.uses_all_features and chunk.flags.c_contiguous:
            return self._encode_matrix(chunk.take(self._used_features, axis=1))
        return self._encode_matrix(
            chunk if self.uses_all_features else chunk[:, self._used_features]
        )

    def _encode_matrix(self, matrix: np.ndarray) -> np.ndarray:
        """Encode a `matrix` that has only the used columns."""
        if isinstance(matrix, np.ma.MaskedArray):
            columns = [pa.array(column) for column in matrix.T]
            return self._encode_columns(columns, len(matrix))
        matrix = np.asarray(matrix)
        if not self.uses_only_numbers or matrix.dtype.kind not in "biuf":
            return self._encode_columns(list(matrix.T), len(matrix))
        if matrix.dtype not in FLOAT_DTYPES:
            matrix = convert_to_floats(matrix)
        return matrix if matrix.flags.forc and matrix.flags.aligned else matrix.copy("K")

    def _encode_columns(self, columns: list[Column], n_rows: int) -> np.ndarray:
        matrix: np.ndarray = np.empty((len(columns), n_rows), np.float32)
        for position, feature_index in enumerate(self._used_features.tolist()):
            encoded = self._encode_column(feature_index, columns[position])
            if encoded.itemsize > matrix.itemsize:
                float32_columns, matrix = matrix[:position], np.empty(matrix.shape)
                matrix[:position] = float32_columns
            matrix[position] = encoded
        return matrix.T

    def _encode_column(self, feature_index: int, column: Column) -> np.ndarray:
        feature = self._features[feature_index]
        with add_column_name_to_errors(feature.name):
            if feature.kind == "number":
                return _convert_to_narrow_floats(column)
            if feature.kind == "category":
                codes = compute_category_codes(column, feature.categories)
                return take_or_last(self._encoded_categories[feature_index], pa.array(codes))
            integers, is_missing = convert_to_integers(column, feature.dtype)
            thresholds = self._integer_thresholds[feature_index]
            ranks = np.searchsorted(thresholds, integers)
            return _convert_indices_to_floats(ranks, is_missing, len(thresholds))


def check_column_indices(indices: np.ndarray, n_columns: int) -> None:
    """Raise ValueError if the `indices` of a CSR matrix are out of range. SciPy does not check."""
    if len(indices) and (indices.min() < 0 or indices.max() >= n_columns):
        invalid_index = indices[(indices < 0) | (indices >= n_columns)][0]
        raise ValueError(
            f"X is a corrupt CSR matrix: X.indices contains the column index {invalid_index}, "
            f"which is out of range for X.shape[1] = {n_columns}."
        )


def is_sparse_matrix(aligned_input: Any) -> bool:
    """Return whether a result of `align_columns` is a CSR matrix."""
    return not isinstance(aligned_input, np.ndarray | pa.Table)


def _map_row_slices(
    process_rows: Callable[[slice], None],
    n_rows: int,
    max_rows: int,
    n_threads: int,
    min_rows_per_thread: int,
) -> None:
    """Call `process_rows` on slices of at most `max_rows` rows. The calling thread takes part."""
    raise_if_cancelled()
    n_threads = max(1, min(n_threads, n_rows // min(max_rows, min_rows_per_thread)))
    if n_threads == 1 and n_rows <= max_rows:
        process_rows(slice(0, n_rows))
        return
    step = min(max_rows, -(-n_rows // n_threads))
    starts = list(range(0, n_rows, step))[::-1]

    def process_pending_slices() -> None:
        while (start := _pop_or_none(starts)) is not None:
            raise_if_cancelled()
            process_rows(slice(start, min(start + step, n_rows)))

    futures: list[Future[None]] = []
    try:
        with make_cancellable(process_pending_slices) as process_slices:
            executor = _get_executor(os.getpid())
            futures.extend(executor.submit(process_slices) for _ in range(n_threads - 1))
            process_slices()
            for future in futures:
                if not future.cancel():
                    future.result()
    finally:
        wait([future for future in futures if not future.cancel()])


@functools.cache
def _get_executor(pid: int) -> ThreadPoolExecutor:
    """Return the pool of process `pid`: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MAX_POOL_THREADS, "predict")


def _pop_or_none(items: list[int]) -> int | None:
    try:
        return items.pop()
    except IndexError:
        return None


def _convert_to_narrow_floats(column: Column) -> np.ndarray:
    """Like `convert_to_floats`, but return Arrow integers as float32 if that is exact."""
    if not isinstance(column, np.ndarray) and pa.types.is_integer(column.type):
        floats = convert_to_arrow(column).cast(pa.float32(), safe=False)
        floats = floats.to_numpy(zero_copy_only=False)
        if not (np.abs(floats) >= _MAX_FLOAT32_INTEGER).any():
            return floats
    return convert_to_floats(column)


def _encode_categories(feature: Feature) -> np.ndarray:
    """Return each category's branch table index as a float, followed by NaN for code -1."""
    indices = np.arange(len(feature.categories))
    if feature.table_indices is not None:
        indices = feature.table_indices.to_numpy()
    indices = np.append(indices, -1)
    return _convert_indices_to_floats(indices, indices < 0, len(feature.categories))


def _convert_indices_to_floats(
    indices: np.ndarray, is_missing: np.ndarray | None, max_index: int
) -> np.ndarray:
    """Return `indices` as float32 if that is exact up to `max_index`, otherwise as float64."""
    floats = indices.astype(np.float32 if max_index < _MAX_FLOAT32_INTEGER else np.float64)
    if is_missing is not None:
        floats[is_missing] = np.nan
    return floats


@kernel
def _select_used_entries(
    indptr: np.ndarray,
    indices: np.ndarray,
    used_bits: np.ndarray,
    feature_columns: np.ndarray,
    last_rows: np.ndarray,
    selection: np.ndarray,
) -> int | np.int64:
    """Select the CSR entries of the used columns. Return their count, or a negative status.

    `indices` starts at entry `indptr[0]`. `selection`, of shape (3, len(indices)), receives each
    entry's row, encoded column and position in `indices`. `last_rows` is filled with -1, and has an
    element for each encoded column.
    """
    rows, columns, positions = selection[0], selection[1], selection[2]
    count, n_duplicates = np.uint64(0), 0
    for position in range(len(indices)):
        feature = np.uint64(indices[position])
        if feature >= np.uint64(len(feature_columns)):
            return _HAS_INVALID_INDEX
        # Every position is stored, and only a used one is kept, which needs no branch.
        positions[count] = position
        count += np.uint64(
            used_bits[feature >> np.uint64(3)] >> (feature & np.uint64(7)) & np.uint64(1)
        )
    row = 0
    for index in range(count):
        position = positions[index]
        while position >= indptr[row + 1] - indptr[0]:
            row += 1
        column = feature_columns[np.uint64(indices[np.uint64(position)])]
        rows[index], columns[index] = row, column
        n_duplicates += last_rows[np.uint64(column)] == row
        last_rows[np.uint64(column)] = row
    return _HAS_DUPLICATES if n_duplicates else np.int64(count)
