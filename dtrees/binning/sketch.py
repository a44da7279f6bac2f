"""Bounded, order-independent sketches of the values that occur in numeric columns.

They supplement the row sample, so that cuts also separate values that are too rare to be sampled.
"""

from typing import Any, NamedTuple

import numpy as np

from dtrees.data.matrix import flatten_for_kernel
from dtrees.model.features import INT64_MAX, INT64_MIN
from dtrees.numerics.intrinsics import allocate_on_stack
from dtrees.numerics.random import mix_bits
from dtrees_storage.jit import inline, kernel

_UINT64_MAX = np.uint64(2**64 - 1)
_SALT = 0x9E3779B97F4A7C15  # Prevents 0, the most frequent value, from hashing to 0.
#: `_sample_matrix` hashes this many values of a column in one vectorized loop.
_HASH_BATCH_ROWS = 64
_MIN_REDUCED_WIDTH = 1024


class _DistinctSamples(NamedTuple):
    """The state of a DistinctSampler. Each array has one row per column."""

    #: (columns, capacity + 1) admitted values. Row i has `counts[i]` valid entries.
    values: np.ndarray
    counts: np.ndarray
    levels: np.ndarray
    has_missing: np.ndarray
    #: Whether the column's `values` are not needed, so that only `has_missing` is updated.
    is_skipped: np.ndarray
    #: One open-addressing hash table per column, with a power-of-two size. A slot holds 1 + an
    #: index into `values`, or 0 if the slot is empty.
    hash_tables: np.ndarray


class DistinctSampler:
    """Samples each column's distinct values by hash.

    A value is admitted if the top `level` bits of its hash are zero. A column's level is the lowest
    that admits at most `capacity` values, so the sample is complete at level 0.
    """

    def __init__(self, n_columns: int, capacity: int, dtype: type, is_uint64: bool) -> None:
        """With `is_uint64`, all values have the flipped sign bit of `convert_to_integers`."""
        self._is_uint64 = is_uint64
        self._samples = _DistinctSamples(
            np.zeros((n_columns, capacity + 1), dtype),
            np.zeros(n_columns, np.int64),
            np.zeros(n_columns, np.uint64),
            np.zeros(n_columns, np.bool_),
            np.zeros(n_columns, np.bool_),
            np.zeros((n_columns, 4 << capacity.bit_length()), np.uint32),
        )

    @property
    def has_missing(self) -> np.ndarray:
        return self._samples.has_missing

    def skip_columns(self, is_skipped: np.ndarray) -> None:
        """Let the sample of the columns in the mask `is_skipped` be arbitrary."""
        self._samples.is_skipped[:] = is_skipped

    def add_matrix(self, matrix: np.ndarray, columns: np.ndarray) -> None:
        """Add column i of `matrix` to the sample of `columns[i]`."""
        _sample_matrix(flatten_for_kernel(self._flip_sign_bits(matrix)), columns, self._samples)

    def add_entries(self, values: np.ndarray, columns: np.ndarray) -> None:
        """Add each `values[i]` to the sample of `columns[i]`."""
        values = self._flip_sign_bits(values).astype(self._samples.values.dtype)
        _sample_entries(values, columns.astype(np.intp), self._samples)

    def update(self, other: DistinctSampler) -> None:
        """Add everything that was added to `other`."""
        parts = [sampler.get_values(slice(None)) for sampler in (self, other)]
        samples = self._samples
        np.maximum(samples.levels, other._samples.levels, out=samples.levels)
        samples.has_missing[other.has_missing] = True
        samples.counts[:] = samples.hash_tables[:] = 0
        for values, is_unused in parts:
            self.add_entries(values[~is_unused], np.nonzero(~is_unused)[0])

    def get_values(self, columns: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        """Return a row of values for each of `columns`, and a mask of the unused elements."""
        values = self._flip_sign_bits(self._samples.values[columns].copy())
        return values, np.arange(values.shape[1]) >= self._samples.counts[columns, np.newaxis]

    def _flip_sign_bits(self, values: np.ndarray) -> np.ndarray:
        """Undo or redo the flip, so that a uint64 hashes like the same value of another type."""
        return values ^ INT64_MIN if self._is_uint64 else values


class RangeSampler:
    """Like DistinctSampler, but samples only each column's minimum and maximum."""

    def __init__(self, n_columns: int, dtype: type) -> None:
        lowest, highest = (INT64_MIN, INT64_MAX) if dtype == np.int64 else (-np.inf, np.inf)
        self._minima: np.ndarray = np.full(n_columns, highest, dtype)
        self._maxima: np.ndarray = np.full(n_columns, lowest, dtype)
        self.has_missing = np.zeros(n_columns, bool)

    def add_matrix(self, matrix: np.ndarray, columns: np.ndarray) -> None:
        if len(matrix):
            self.add_range(matrix, columns)
            # `min` returns NaN if any value is NaN.
            self.has_missing[columns] |= np.isnan(_reduce_columns(np.minimum, matrix))

    def add_range(self, matrix: np.ndarray, columns: np.ndarray) -> None:
        """Like `add_matrix` for at least one row, but do not update `has_missing`."""
        self._minima[columns] = np.fmin(self._minima[columns], _reduce_columns(np.fmin, matrix))
        self._maxima[columns] = np.fmax(self._maxima[columns], _reduce_columns(np.fmax, matrix))

    def add_entries(self, values: np.ndarray, columns: np.ndarray) -> None:
        values = values.astype(self._minima.dtype, copy=False)
        np.fmin.at(self._minima, columns, values)
        np.fmax.at(self._maxima, columns, values)
        self.has_missing[columns[np.isnan(values)]] = True

    def update(self, other: RangeSampler) -> None:
        np.minimum(self._minima, other._minima, out=self._minima)
        np.maximum(self._maxima, other._maxima, out=self._maxima)
        self.has_missing |= other.has_missing

    def get_values(self, columns: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
        minima, maxima = self._minima[columns], self._maxima[columns]
        is_unused = np.column_stack([minima > maxima, minima >= maxima])
        return np.column_stack([minima, maxima]), is_unused


def _reduce_columns(function: np.ufunc, matrix: np.ndarray) -> np.ndarray:
    """Return `function.reduce(matrix)`. Short rows are joined, because each costs a call."""
    n_rows, n_columns = matrix.shape
    n_joined = _MIN_REDUCED_WIDTH // n_columns
    if n_columns > 1 and 1 < n_joined < n_rows and matrix.flags.c_contiguous:
        n_leading = n_rows - n_rows % n_joined
        partial = function.reduce(matrix[:n_leading].reshape(-1, n_joined * n_columns))
        matrix = np.concatenate([partial.reshape(-1, n_columns), matrix[n_leading:]])
    return function.reduce(matrix)


@kernel
def _sample_entries(values: np.ndarray, columns: np.ndarray, samples: _DistinctSamples) -> None:
    """Add each `values[i]` to the sample at index `columns[i]`."""
    for index in range(len(values)):
        value, column = values[index], columns[index]
        value_hash = _hash_value(value)
        if value != value:
            samples.has_missing[column] = True
        elif value_hash < _UINT64_MAX >> samples.levels[column] and _insert_value(
            samples, column, value, value_hash
        ):
            _increase_level(samples, column)


@kernel
def _sample_matrix(matrix: np.ndarray, columns: np.ndarray, samples: _DistinctSamples) -> None:
    """Add the values of a flattened (rows, len(columns)) `matrix` to `samples`.

    Column i of `matrix` updates the sample at index `columns[i]`.
    """
    stride = np.uint64(len(columns))
    n_rows = len(matrix) // len(columns)
    values = allocate_on_stack(_HASH_BATCH_ROWS, samples.values.dtype)
    value_hashes = allocate_on_stack(_HASH_BATCH_ROWS, np.uint64)
    for start in range(0, n_rows, _HASH_BATCH_ROWS):
        n_values = min(_HASH_BATCH_ROWS, n_rows - start)
        batch_start, batch_stop = np.uint64(start) * stride, np.uint64(start + n_values) * stride
        batch_has_nan = _has_nan(matrix, batch_start, batch_stop)
        for column_index in range(stride):
            column = columns[column_index]
            if samples.is_skipped[column] and (samples.has_missing[column] or not batch_has_nan):
                continue
            for index in range(n_values):
                values[index] = matrix[np.uint64(start + index) * stride + column_index]
            if samples.is_skipped[column]:
                samples.has_missing[column] = _has_nan(values, np.uint64(0), np.uint64(n_values))
                continue
            min_hash = _UINT64_MAX
            for index in range(n_values):  # Hash in a separate loop, which LLVM can vectorize.
                value = values[index]
                # NaN gets hash 0, so that it is below every threshold and sets `has_missing`.
                value_hashes[index] = _hash_value(value) if value == value else np.uint64(0)
                min_hash = min(min_hash, value_hashes[index])
            threshold = _UINT64_MAX >> samples.levels[column]
            for index in range(n_values if min_hash < threshold else 0):
                if value_hashes[index] >= threshold:
                    continue
                if values[index] != values[index]:
                    samples.has_missing[column] = True
                elif _insert_value(samples, column, values[index], value_hashes[index]):
                    _increase_level(samples, column)
                    threshold = _UINT64_MAX >> samples.levels[column]


@inline
def _has_nan(values: Any, start: np.uint64, stop: np.uint64) -> bool:
    has_nan = False
    for index in range(start, stop):
        has_nan |= values[index] != values[index]
    return has_nan


@inline
def _hash_value(value: float) -> np.uint64:
    # Convert to float64, so that the sample does not depend on the column's type.
    return mix_bits(np.float64(np.float64(value) + 0.0).view(np.uint64) ^ np.uint64(_SALT))


@inline
def _insert_value(
    samples: _DistinctSamples, column: int, value: float, value_hash: np.uint64
) -> bool:
    """Insert `value` if it is absent, and return whether the sample exceeds its capacity."""
    mask = np.uint64(samples.hash_tables.shape[1] - 1)
    slot = value_hash & mask
    while samples.hash_tables[column, slot]:
        if samples.values[column, np.uint64(samples.hash_tables[column, slot] - 1)] == value:
            return False
        slot = (slot + np.uint64(1)) & mask
    samples.values[column, samples.counts[column]] = value + 0  # Converts -0.0 to 0.0.
    samples.counts[column] += 1
    samples.hash_tables[column, slot] = samples.counts[column]
    return samples.counts[column] == samples.values.shape[1]


@kernel
def _increase_level(samples: _DistinctSamples, column: int) -> None:
    """Increase the level of `column` and rehash, until its sample is within capacity."""
    n_values = samples.values.shape[1]
    while samples.counts[column] == n_values:
        samples.levels[column] += np.uint64(1)
        samples.counts[column] = 0
        for slot in range(samples.hash_tables.shape[1]):
            samples.hash_tables[column, slot] = 0
        for index in range(n_values):
            value = samples.values[column, index]
            if _hash_value(value) < _UINT64_MAX >> samples.levels[column]:
                _insert_value(samples, column, value, _hash_value(value))
