"""The distinct values of a column and their weights in the row sample, in bounded memory.

Each limit is on a quantity that only grows as rows are added, so the result is independent of the
order and the partitioning of the rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees.model.categories import MAX_ENTRIES_PER_ROW, is_same_array
from dtrees.model.features import Column, decode_column, is_text
from dtrees.model.text_index import MAY_BE_IRREGULAR_TEXT, classify_strings
from dtrees.model.value_table import find_first_occurrences, take_codes
from dtrees_storage.jit import kernel
from dtrees_storage.sources.schema import normalize_text

#: A counter merges its parts only if they have at least this many values, or too many bytes.
_MIN_MERGED_VALUES = 2**13


class CountLimits(NamedTuple):
    #: Above this number of distinct values after normalization, only sampled values are counted.
    capacity: int
    #: The same for the total length of the distinct strings. If the sampled strings also exceed it,
    #: nothing is counted.
    max_bytes: float = math.inf


@dataclass(frozen=True)
class ValueCounts:
    """Values in any order. A result of `merge_counts` has no null and no duplicate."""

    values: pa.Array
    #: The int64 weight of each value in the row sample, which is 0 if it was not sampled.
    weights: np.ndarray
    #: Whether `values` covers all rows, rather than only the sampled rows.
    is_complete: bool = True
    has_null: bool = False
    #: Whether the sampled strings exceed `CountLimits.max_bytes`. `values` is then empty.
    has_overflowed: bool = False


class _KeySums:
    """The weights of rows that are indices into `keys`, such as a dictionary."""

    def __init__(self, keys: pa.Array) -> None:
        self.keys = keys
        # The last element of both arrays is for nulls.
        self._sums = np.zeros(len(keys) + 1, np.int64)
        self._is_used = np.zeros(len(keys) + 1, bool)

    def add_rows(self, key_indices: np.ndarray, weights: np.ndarray) -> None:
        """Add the int64 `weights` at the int32 `key_indices`, in which -1 is a null."""
        _add_weights(key_indices, weights, self._sums, self._is_used)

    def get_used_sums(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the keys that have a row, and their total weights."""
        used_indices = np.flatnonzero(self._is_used[:-1])
        return used_indices, self._sums[used_indices]

    def to_counts(self) -> ValueCounts:
        used_indices, sums = self.get_used_sums()
        keys = canonicalize_values(self.keys.take(used_indices))
        return ValueCounts(keys, sums, has_null=bool(self._is_used[-1]))


class ValueCounter:
    """Counts one column, block by block. Parts are merged at amortized constant cost per value."""

    def __init__(self, limits: CountLimits, is_complete: bool) -> None:
        self._limits = limits
        #: The result of the latest merge, followed by the counts of each later block.
        self._parts = [ValueCounts(pa.nulls(0), np.zeros(0, np.int64), is_complete)]
        self._n_values = self._n_bytes = 0
        #: The sums of the latest blocks, if they share a dictionary. They are not in `_parts`.
        self._dictionary_sums: _KeySums | None = None

    @property
    def merged(self) -> ValueCounts:
        return self._parts[0]

    @property
    def parts(self) -> list[ValueCounts]:
        """The counts of all added values, for `merge_counts`."""
        sums = self._dictionary_sums
        return [*self._parts, sums.to_counts()] if sums else self._parts

    def add_values(self, values: pa.Array, sample_indices: np.ndarray, weights: np.ndarray) -> None:
        """Count `values`, of which those at `sample_indices` are sampled with int64 `weights`."""
        if self.merged.is_complete:
            sample_weights, weights = weights, np.zeros(len(values), np.int64)
            weights[sample_indices] = sample_weights
        else:
            values = values.take(sample_indices)
        if not (
            isinstance(values, pa.DictionaryArray)
            and len(values.dictionary) <= MAX_ENTRIES_PER_ROW * len(values)
        ):
            sums = _KeySums(decode_column(values))
            sums.add_rows(find_first_occurrences(sums.keys), weights)
            self._add_part(sums.to_counts())
            return
        previous_sums, self._dictionary_sums = self._dictionary_sums, None
        if previous_sums and not is_same_array(previous_sums.keys, values.dictionary):
            self._add_part(previous_sums.to_counts())
            previous_sums = None
        sums = previous_sums or _KeySums(values.dictionary)
        n_keys, limits = len(sums.keys), self._limits
        sums.add_rows(take_codes(np.arange(n_keys, dtype=np.int32), values.indices), weights)
        if n_keys <= 2 * limits.capacity and sums.keys.nbytes <= limits.max_bytes / 2:
            self._dictionary_sums = sums
        else:
            self._add_part(sums.to_counts())

    def _add_part(self, part: ValueCounts) -> None:
        self._parts.append(part)
        self._n_values += len(part.values)
        self._n_bytes += count_text_bytes(part.values)
        max_values = max(
            min(_MIN_MERGED_VALUES, self._limits.capacity), 2 * len(self.merged.values)
        )
        if self._n_values > max_values or self._n_bytes > self._limits.max_bytes / 2:
            self._parts = [merge_counts(self._parts, self._limits)]
            self._n_values = self._n_bytes = 0


def merge_counts(parts: Sequence[ValueCounts], limits: CountLimits) -> ValueCounts:
    """Return the union of `parts`, with `limits` applied."""
    # A counter without rows has the null type, and an all-null block may have a placeholder type.
    arrays = [part.values for part in parts if len(part.values)]
    typed_arrays = [part.values for part in parts if not pa.types.is_null(part.values.type)]
    values = pa.concat_arrays(arrays or typed_arrays[:1] or [pa.nulls(0)])
    weights = np.concatenate([part.weights for part in parts])
    rows, weights = sum_duplicate_weights(values, weights)
    has_null = values.null_count > 0 or any(part.has_null for part in parts)
    values = values.take(rows)
    is_complete = all(part.is_complete for part in parts) and not _exceeds_limits(values, limits)
    if not (is_complete or weights.all()):
        values, weights = values.take(np.flatnonzero(weights)), weights[weights > 0]
    if any(part.has_overflowed for part in parts) or count_text_bytes(values) > limits.max_bytes:
        return ValueCounts(pa.array([], values.type), np.zeros(0, np.int64), False, has_null, True)
    return ValueCounts(values, weights, is_complete, has_null)


def sum_duplicate_weights(values: pa.Array, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each distinct non-null value's first occurrence, and its total weight."""
    sums = _KeySums(values)
    sums.add_rows(find_first_occurrences(values), weights)
    return sums.get_used_sums()


def normalize_values(values: pa.Array) -> pa.Array:
    """Normalize text as the CSV reader does. May return `values` itself if nothing changes."""
    may_change = is_text(values.type) and MAY_BE_IRREGULAR_TEXT in classify_strings(values)
    return normalize_text(values) if may_change else values


def canonicalize_values(column: Column) -> pa.Array:
    """Decode dictionaries, cast text to `string`, and replace NaN by null and -0.0 by 0.0."""
    values = decode_column(column)
    if is_text(values.type) or pa.types.is_null(values.type):
        return values.cast(pa.string())
    if pa.types.is_floating(values.type):
        return pc.if_else(pc.is_nan(values), None, pc.add(values.cast(pa.float64()), 0.0))
    return values


def count_text_bytes(values: pa.Array) -> int:
    """Return the total length of canonical `values` if they are strings, and otherwise 0."""
    if values.type != pa.string() or not len(values):
        return 0
    offsets = np.frombuffer(values.buffers()[1], np.int32, len(values) + 1, 4 * values.offset)
    return int(offsets[-1] - offsets[0])


@kernel
def _add_weights(
    key_indices: np.ndarray, weights: np.ndarray, sums: np.ndarray, is_used: np.ndarray
) -> None:
    """Add `weights` (n_rows,) to `sums` and set `is_used` (n_keys + 1,), at `key_indices`."""
    last_index = np.uint32(len(sums) - 1)
    for row in range(len(key_indices)):
        index = min(np.uint32(key_indices[row]), last_index)
        sums[index] += weights[row]
        is_used[index] = True


def _exceeds_limits(values: pa.Array, limits: CountLimits) -> bool:
    if count_text_bytes(values) > limits.max_bytes:
        return True
    if len(values) <= limits.capacity:
        return False
    normalized = normalize_values(values)
    return normalized is values or pc.count_distinct(normalized).as_py() > limits.capacity
