"""Detection of duplicated and autocorrelated rows, which would leak across a random split.

The input is a bounded-size `RowSummary` of the table's training rows. Every statistic is computed
from integers, so that the decision is the same on every CPU. `compute_split_keys` then assigns the
same key to all copies of a row, for validation splits and folds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.data.blocks import TRAINING_ONLY_BIT, RowBatch
from dtrees.data.matrix import flatten_for_kernel, is_row_major, is_sparse, take_columns
from dtrees.model.features import (
    Feature,
    convert_to_floats,
    decode_column,
    get_physical_type,
    is_text,
    parse_arrow_type,
)
from dtrees.model.value_table import hash_strings
from dtrees.numerics.random import derive_salt, hash_array, mix_bits
from dtrees.training.labels import read_labels, read_numbers
from dtrees_storage.hashing import hash_keys
from dtrees_storage.jit import inline, kernel

#: The low `TARGET_BITS` bits of a row's hash depend on its targets, and the remaining bits on its
#: features.
TARGET_BITS = 20
TARGET_MASK = np.uint64(2**TARGET_BITS - 1)
_MAX_DISTINCT_ROWS = 2**16
_BUCKET_BITS = 12
#: Rows whose hash bucket contains more than this fraction of the table are never held out, because
#: so many copies would unbalance the split.
_MAX_COPY_FRACTION = 1 / 16

#: A `RowSample` consists of evenly spaced windows of this many consecutive row ids.
WINDOW_SIZE = 4096
_N_WINDOWS = 4
_MAX_SAMPLED_FEATURES = 64
_MAX_SAMPLED_TARGETS = 4

#: Duplicates are ignored below this fraction of the rows, because so few do not affect early
#: stopping.
_MIN_DUPLICATE_FRACTION = 0.01
#: Duplicates are ignored if the distinct row count is below `_MIN_DISTINCT_ROWS` or the median copy
#: count is above `_MAX_MEDIAN_COPIES`. Such a table has a small domain, so unseen data contains the
#: same rows.
_MIN_DISTINCT_ROWS = 100
_MAX_MEDIAN_COPIES = 32
#: Duplicates are attributed to chance if the distinct rows cover at least this fraction of all
#: value combinations.
_MIN_OCCUPANCY = 0.15
#: Rows are assumed never to be equal by chance if a non-integer feature has more than
#: `_MAX_DISCRETE_VALUES` distinct values, or the table has more than `_MAX_DISCRETE_FEATURES`
#: features.
_MAX_DISCRETE_VALUES = 255
_MAX_DISCRETE_FEATURES = 1024
#: Duplicates are attributed to chance if the odds of equal targets among rows with equal features
#: are at most this multiple of the odds among random pairs of rows.
_MAX_AGREEMENT_ODDS_RATIO = 8
#: A feature vector that occurs with k different targets counts as k - 1 conflicts. With at most
#: this many conflicts per distinct row, the target is treated as a function of the features.
_MIN_NOISY_CONFLICT_FRACTION = 0.3

_MIN_OVERSAMPLING_RATIO = 2

#: Autocorrelation is tested only if the sample has at least this many rows.
_MIN_AUTOCORRELATION_ROWS = 100
#: A target or feature is autocorrelated if its `_compute_variogram_ratio` is below its limit.
_MAX_TARGET_VARIOGRAM_RATIO = 0.9
_MAX_FEATURE_VARIOGRAM_RATIO = 0.7
#: A sorted table has a stricter limit, because sorting lowers the variogram ratio of every column
#: that depends on the sort key.
_MAX_SORTED_VARIOGRAM_RATIO = 0.4
_MIN_VARIOGRAM_PAIRS = 50
#: A column is a sort key if at least this fraction of its changes between consecutive rows have the
#: same sign.
_MIN_SORTED_FRACTION = 0.9


def _hash_rows(rows: RowBatch, is_classifier: bool) -> np.ndarray:
    """Return a uint64 hash of each row's features and targets, for any input container type."""
    if is_classifier:
        labels, label_indices = read_labels(rows)
        target_hashes = hash_keys(labels)[label_indices]
    else:
        target_hashes = _sum_column_hashes(read_numbers(rows, "target").T)
    feature_hashes = hash_array(_sum_column_hashes(rows.features), derive_salt("features"))
    return feature_hashes & ~TARGET_MASK | target_hashes & TARGET_MASK


def _is_numeric_column(column: pa.ChunkedArray) -> bool:
    dtype = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    is_binary = "binary" in str(dtype)
    return not (is_text(dtype) or is_binary or pa.types.is_temporal(dtype))


def _sum_column_hashes(table: Any) -> np.ndarray:
    """Return, for each row, the sum over columns of a hash of (value, column index).

    A numeric zero hashes to 0, so sparse and dense inputs have equal row hashes.
    """
    n_rows, n_columns = table.shape
    column_hashes = hash_array(np.arange(n_columns, dtype=np.uint64), derive_salt("column"))
    multipliers = column_hashes | np.uint64(1)
    row_hashes = np.zeros(n_rows, np.uint64)
    if isinstance(table, pa.Table):
        for index, column in enumerate(table.columns):
            if _is_numeric_column(column):
                values = flatten_for_kernel(convert_to_floats(column))
                _add_value_hashes(values, multipliers[index : index + 1], row_hashes)
            else:
                is_string = is_text(getattr(column.type, "value_type", column.type))
                value_hashes = hash_strings(column) if is_string else hash_keys(column)
                row_hashes += hash_array(value_hashes * multipliers[index], 0)
    elif is_sparse(table):
        values = flatten_for_kernel(convert_to_floats(table.data))
        columns = flatten_for_kernel(table.indices.astype(np.int32, copy=False))
        _add_stored_hashes(values, columns, table.indptr.astype(np.int64), multipliers, row_hashes)
    else:
        width = n_columns if is_row_major(table) else 1
        for start in range(0, n_columns, width):
            values = flatten_for_kernel(convert_to_floats(table[:, start : start + width]))
            _add_value_hashes(values, multipliers[start : start + width], row_hashes)
    return row_hashes


@inline
def _hash_value(value: float, multiplier: np.uint64) -> np.uint64:
    """Hash the float64 bits of `value`, with -0.0 replaced by 0.0 and NaNs canonicalized."""
    canonical_value = np.float64(np.float64(value) + 0.0 if value == value else np.nan)
    return mix_bits(canonical_value.view(np.uint64) * multiplier)


@kernel
def _add_value_hashes(matrix: np.ndarray, multipliers: np.ndarray, row_hashes: np.ndarray) -> None:
    """Add the hashes of a flattened (rows, len(multipliers)) `matrix` to `row_hashes`."""
    n_columns = np.uint64(len(multipliers))
    if n_columns == 1:  # Vectorize over the rows instead of the columns.
        multiplier = multipliers[0]
        for row in range(len(row_hashes)):
            row_hashes[row] += _hash_value(matrix[row], multiplier)
        return
    for row in range(np.uint64(len(row_hashes))):
        row_hash = row_hashes[row]
        for column in range(n_columns):
            row_hash += _hash_value(matrix[row * n_columns + column], multipliers[column])
        row_hashes[row] = row_hash


@kernel
def _add_stored_hashes(
    values: np.ndarray,
    columns: np.ndarray,
    indptr: np.ndarray,
    multipliers: np.ndarray,
    row_hashes: np.ndarray,
) -> None:
    """Like `_add_value_hashes`, for the arrays of a CSR matrix."""
    for row in range(len(row_hashes)):
        for index in range(indptr[row], indptr[row + 1]):
            row_hashes[row] += _hash_value(values[index], multipliers[columns[index]])


@dataclass(frozen=True)
class DistinctRows:
    """The distinct rows with the smallest hashes: a uniform sample, with exact counts."""

    #: Sorted, so that rows with equal features are adjacent.
    row_hashes: np.ndarray
    #: The number of copies of each distinct row, and the smallest row id among the copies.
    counts: np.ndarray
    first_ids: np.ndarray
    #: The row count per bucket, including unsampled rows. A row's bucket is the top `_BUCKET_BITS`
    #: bits of its hash.
    bucket_counts: np.ndarray

    @classmethod
    def from_hashes(cls, row_hashes: np.ndarray, row_ids: np.ndarray) -> DistinctRows:
        bucket_counts = np.bincount(_get_bucket_indices(row_hashes), minlength=2**_BUCKET_BITS)
        order = np.argsort(row_hashes)
        counts = np.ones(len(row_ids), np.int64)
        return cls._aggregate_by_hash(row_hashes[order], counts, row_ids[order], bucket_counts)

    def __add__(self, other: DistinctRows) -> DistinctRows:
        row_hashes = np.concatenate([self.row_hashes, other.row_hashes])
        # A stable sort merges two sorted runs in linear time.
        order = np.argsort(row_hashes, kind="stable")
        return self._aggregate_by_hash(
            row_hashes[order],
            np.concatenate([self.counts, other.counts])[order],
            np.concatenate([self.first_ids, other.first_ids])[order],
            self.bucket_counts + other.bucket_counts,
        )

    @classmethod
    def _aggregate_by_hash(
        cls, row_hashes: np.ndarray, counts: np.ndarray, ids: np.ndarray, bucket_counts: np.ndarray
    ) -> DistinctRows:
        """Combine the entries of equal `row_hashes`, which must be sorted."""
        boundaries = np.flatnonzero(np.r_[True, row_hashes[1:] != row_hashes[:-1], True])
        starts, stop = (
            boundaries[:-1][:_MAX_DISTINCT_ROWS],
            boundaries[: _MAX_DISTINCT_ROWS + 1][-1],
        )
        if stop == len(starts):  # No hash is repeated.
            return cls(row_hashes[:stop], counts[:stop], ids[:stop], bucket_counts)
        return cls(
            row_hashes[starts],
            np.add.reduceat(counts[:stop], starts),
            np.minimum.reduceat(ids[:stop], starts),
            bucket_counts,
        )

    @property
    def n_rows(self) -> int:
        return int(self.bucket_counts.sum())

    @property
    def is_complete(self) -> bool:
        """Whether the sample contains every distinct row of the table."""
        return int(self.counts.sum()) == self.n_rows

    @property
    def n_distinct(self) -> int:
        """The table's number of distinct rows, which is an estimate unless `is_complete`."""
        if self.is_complete:
            return len(self.counts)
        return min(self.n_rows, len(self.counts) * 2**64 // (int(self.row_hashes[-1]) + 1))

    def compute_keys(self, row_hashes: np.ndarray, row_ids: np.ndarray) -> np.ndarray:
        """Return the split key of each row, which is the id of its first copy.

        A row that is not in the sample, or has too many copies, has `TRAINING_ONLY_BIT` set.
        """
        indices = np.searchsorted(self.row_hashes, row_hashes)
        is_sampled = indices < len(self.row_hashes)
        first_ids = self.first_ids.take(indices, mode="clip")
        keys = np.where(is_sampled, first_ids, row_hashes | TRAINING_ONLY_BIT)
        is_frequent = self.bucket_counts > _MAX_COPY_FRACTION * self.n_rows
        return np.where(
            is_frequent[_get_bucket_indices(row_hashes)], row_ids | TRAINING_ONLY_BIT, keys
        )


def _get_bucket_indices(row_hashes: np.ndarray) -> np.ndarray:
    return (row_hashes >> np.uint64(64 - _BUCKET_BITS)).astype(np.intp)


def compute_split_keys(
    rows: RowBatch, *, distinct_rows: DistinctRows, is_classifier: bool
) -> np.ndarray:
    """Return a key for each row that is equal for duplicate rows."""
    return distinct_rows.compute_keys(_hash_rows(rows, is_classifier), rows.ids)


@dataclass(frozen=True)
class RowSample:
    """Windows of consecutive rows, sorted by id. Strings and labels are hashed to numbers."""

    ids: np.ndarray
    row_hashes: np.ndarray
    #: `features` is (rows, sampled features) and `targets` is (rows, sampled targets), in float64.
    features: np.ndarray
    targets: np.ndarray

    def take(self, indices: np.ndarray) -> RowSample:
        return RowSample(*(array[indices] for array in vars(self).values()))

    def __add__(self, other: RowSample) -> RowSample:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        merged = RowSample(*map(np.concatenate, pairs))
        return merged.take(np.argsort(merged.ids, kind="stable"))

    def drop_duplicates(self) -> RowSample:
        return self.take(np.sort(np.unique(self.row_hashes, return_index=True)[1]))


@dataclass(frozen=True)
class RowSummary:
    """The mergeable input of `detect_dependence`."""

    distinct_rows: DistinctRows
    sample: RowSample
    min_id: int
    max_id: int

    def __add__(self, other: RowSummary) -> RowSummary:
        return RowSummary(
            self.distinct_rows + other.distinct_rows,
            self.sample + other.sample,
            min(self.min_id, other.min_id),
            max(self.max_id, other.max_id),
        )


def _select_sampled_features(n_features: int) -> list[int]:
    """Return evenly spaced feature indices, including the first and the last."""
    n_sampled = min(n_features, _MAX_SAMPLED_FEATURES)
    return [index * (n_features - 1) // max(1, n_sampled - 1) for index in range(n_sampled)]


def summarize_rows(rows: RowBatch, *, max_rows: int, is_classifier: bool) -> RowSummary:
    """Summarize one block of a table with up to `max_rows` rows. Summaries add in any order."""
    row_hashes = _hash_rows(rows, is_classifier)
    window_stride = np.uint64(-(-max_rows // (_N_WINDOWS * WINDOW_SIZE)))
    indices = np.flatnonzero(rows.ids // np.uint64(WINDOW_SIZE) % window_stride == 0)
    indices = indices[np.argsort(rows.ids[indices], kind="stable")]
    features = take_columns(rows.features, _select_sampled_features(rows.features.shape[1]))
    sampled = RowBatch(rows.ids, features, rows.metadata_columns).take(indices)
    if is_classifier:
        targets = (row_hashes[indices, np.newaxis] & TARGET_MASK).astype(np.float64)
    else:
        targets = read_numbers(sampled, "target")[:_MAX_SAMPLED_TARGETS].T
    return RowSummary(
        DistinctRows.from_hashes(row_hashes, rows.ids),
        RowSample(sampled.ids, row_hashes[indices], _convert_to_matrix(sampled.features), targets),
        int(rows.ids.min()),
        int(rows.ids.max()),
    )


def _convert_to_matrix(features: Any) -> np.ndarray:
    if isinstance(features, pa.Table):
        return np.column_stack([_encode_column(column) for column in features.columns])
    return (features.toarray() if is_sparse(features) else features).astype(np.float64)


def _encode_column(column: pa.ChunkedArray) -> np.ndarray:
    """Convert `column` to float64: temporal values to timestamps, and text to 53-bit hashes."""
    if _is_numeric_column(column):
        return convert_to_floats(column).astype(np.float64)
    values = decode_column(column)
    if pa.types.is_temporal(values.type):
        return convert_to_floats(values.view(get_physical_type(values.type))).astype(np.float64)
    return (hash_keys(values) >> np.uint64(11)).astype(np.float64)


@dataclass(frozen=True)
class Dependence:
    """Which rows a validation split must keep together. The default means independent rows."""

    #: Set if some rows are copies of others.
    distinct_rows: DistinctRows | None = None
    #: If neighboring rows are correlated, max(split key) - min(split key) + 1. Otherwise 0.
    key_span: int = 0
    #: The approximate distance in rows over which targets are correlated.
    correlation_length: float = 0.0

    def is_oversampled(self) -> bool:
        """Return whether a class is oversampled.

        This is the case if the mean copy counts of two classes differ by a factor of at least
        `_MIN_OVERSAMPLING_RATIO`.
        """
        if self.distinct_rows is None:
            return False
        label_hashes = self.distinct_rows.row_hashes & TARGET_MASK
        class_indices = np.unique(label_hashes, return_inverse=True)[1]
        mean_copies = np.bincount(class_indices, self.distinct_rows.counts) / np.bincount(
            class_indices
        )
        return bool(mean_copies.max() >= _MIN_OVERSAMPLING_RATIO * mean_copies.min())

    def count_distinct_rows(self, n_rows: int) -> int:
        """Return the distinct row count, or `n_rows` if no duplicates were detected."""
        return n_rows if self.distinct_rows is None else self.distinct_rows.n_distinct


def detect_dependence(summary: RowSummary, features: Sequence[Feature]) -> Dependence:
    """Test the summarized rows for duplicates and for autocorrelation."""
    sampled_features = [features[index] for index in _select_sampled_features(len(features))]
    distinct_rows, deduplicated = summary.distinct_rows, summary.sample.drop_duplicates()
    id_span = summary.max_id - summary.min_id + 1
    if not _has_copies(distinct_rows, deduplicated, sampled_features, len(features)):
        correlation_length = _estimate_correlation_length(summary.sample, sampled_features)
        return Dependence(None, id_span, correlation_length) if correlation_length else Dependence()
    if not (correlation_length := _estimate_correlation_length(deduplicated, sampled_features)):
        return Dependence(distinct_rows)
    if distinct_rows.is_complete:
        key_span = int(np.ptp(distinct_rows.first_ids)) + 1
        return Dependence(distinct_rows, key_span, correlation_length)
    # Rows outside the `distinct_rows` sample have no ordered split key. If the distinct fraction of
    # `summary.sample` is close to that of the whole table, copies have nearby row ids, so a split
    # by ranges of row ids keeps them together.
    distinct_fraction = distinct_rows.n_distinct / distinct_rows.n_rows
    if len(deduplicated.ids) / len(summary.sample.ids) < distinct_fraction + 0.1:
        return Dependence(None, id_span, correlation_length)
    return Dependence(distinct_rows)


def _has_copies(
    distinct_rows: DistinctRows, sample: RowSample, features: Sequence[Feature], n_features: int
) -> bool:
    """Return whether equal rows are copies, rather than independent rows that collide."""
    counts, row_hashes = distinct_rows.counts, distinct_rows.row_hashes
    if len(counts) > (1 - _MIN_DUPLICATE_FRACTION) * counts.sum():
        return False
    if len(counts) < _MIN_DISTINCT_ROWS or np.median(counts) > _MAX_MEDIAN_COPIES:
        return False
    # A conflict is a distinct row that differs from the preceding row only in its target.
    n_conflicts = np.count_nonzero(np.diff(row_hashes >> np.uint64(TARGET_BITS)) == 0)
    if n_conflicts and 1 < np.gcd.reduce(counts) == np.median(counts):
        return True  # The whole table is repeated.
    p_equal_targets = _compute_collision_probability(row_hashes & TARGET_MASK, counts)
    n_repeated = np.count_nonzero(counts > 1)
    p_unequal_targets = 1 - p_equal_targets
    if _MAX_AGREEMENT_ODDS_RATIO * n_conflicts * p_equal_targets >= n_repeated * p_unequal_targets:
        return False
    p_equal_features = _estimate_feature_collision_probability(sample, features, n_features)
    occupancy = distinct_rows.n_distinct * p_equal_features
    has_noisy_target = n_conflicts > _MIN_NOISY_CONFLICT_FRACTION * len(counts)
    return occupancy * (p_equal_targets if has_noisy_target else 1) < _MIN_OCCUPANCY


def _estimate_feature_collision_probability(
    sample: RowSample, features: Sequence[Feature], n_features: int
) -> float:
    """Return the probability that two rows have equal features, assuming independent columns."""
    if n_features > _MAX_DISCRETE_FEATURES or not len(sample.ids):
        return 0.0
    probability = 1.0
    for feature, values in zip(features, sample.features.T, strict=True):
        has_non_integer_values = feature.kind != "category" and (values > np.floor(values)).any()
        if has_non_integer_values and len(np.unique(values)) > _MAX_DISCRETE_VALUES:
            return 0.0
        probability *= _compute_collision_probability(values)
    # Extrapolate from the sampled `features` to all `n_features` columns.
    return math.prod([probability] * round(n_features / len(features)))


def _compute_collision_probability(values: np.ndarray, counts: np.ndarray | None = None) -> float:
    """Return the probability that two random rows have equal `values`, weighted by `counts`."""
    value_counts = np.bincount(np.unique(values, return_inverse=True)[1], counts)
    return math.fsum((value_counts / value_counts.sum()) ** 2)


def _estimate_correlation_length(sample: RowSample, features: Sequence[Feature]) -> float:
    """Return the targets' correlation length in rows.

    The result is 0 unless both a target and a feature are autocorrelated. Autocorrelation that is
    caused by sorting the table is ignored.
    """
    if len(sample.ids) < _MIN_AUTOCORRELATION_ROWS:
        return 0.0
    window_ids = sample.ids // np.uint64(WINDOW_SIZE)
    target_ranks = [_compute_ranks(values) for values in sample.targets.T]
    if any(_is_sort_key(ranks) for ranks in target_ranks):
        return 0.0
    # In a small sample, the ratio must be about 4 standard errors below 1.
    max_ratio = min(_MAX_TARGET_VARIOGRAM_RATIO, 1 - 4 / math.sqrt(len(window_ids)))
    lengths = [
        _compute_correlation_length(ranks, lag)
        for ranks in target_ranks
        for lag in {1, _find_most_correlated_lag(ranks)}
        if _compute_variogram_ratio(ranks, window_ids, lag) < max_ratio
        and _has_autocorrelated_feature(sample, features, window_ids, lag)
    ]
    return max(lengths, default=0.0)


def _compute_correlation_length(ranks: np.ndarray, lag: int) -> float:
    """Estimate the length as `lag` / (1 - autocorrelation at `lag`), assuming an AR(1) series."""
    deviations, differences = ranks - len(ranks), ranks[lag:] - ranks[:-lag]
    return 2 * lag * int(deviations @ deviations) / max(1, int(differences @ differences))


def _has_autocorrelated_feature(
    sample: RowSample, features: Sequence[Feature], window_ids: np.ndarray, lag: int
) -> bool:
    """Return whether a feature is a time axis, or is autocorrelated at `lag` and not a sort key."""
    feature_ranks = [_compute_ranks(values) for values in sample.features.T]
    are_sort_keys = [_is_sort_key(ranks) for ranks in feature_ranks]
    n_changed_rows = int(np.diff(feature_ranks).any(axis=0).sum())
    is_sorted = any(are_sort_keys) or 2 * n_changed_rows < len(window_ids)
    max_ratio = _MAX_SORTED_VARIOGRAM_RATIO if is_sorted else _MAX_FEATURE_VARIOGRAM_RATIO
    for feature, values, ranks, is_sort_key in zip(
        features, sample.features.T, feature_ranks, are_sort_keys, strict=True
    ):
        if is_sort_key and _is_time_axis(feature, values):
            return True
        # If `is_sorted`, exclude tied pairs: a column that is constant per sort key value would
        # otherwise appear autocorrelated.
        ratio = _compute_variogram_ratio(ranks, window_ids, lag, should_skip_ties=is_sorted)
        if not is_sort_key and ratio < max_ratio:
            return True
    return False


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Return 2 * rank - 1 as integers. Their mean is `len(values)`.

    Ranks are 1-based and averaged over ties; NaN is last.
    """
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (2 * np.cumsum(counts) - counts)[indices]


def _is_sort_key(ranks: np.ndarray) -> bool:
    """Return whether `ranks` are sorted (possibly within groups) or equal ranks are contiguous."""
    differences = np.diff(ranks)
    n_changes, n_increases = np.count_nonzero(differences), np.count_nonzero(differences > 0)
    if not n_changes:
        return False
    has_contiguous_ties = n_changes < min(len(np.unique(ranks)), len(ranks) // 2)
    is_sorted = max(n_increases, n_changes - n_increases) >= _MIN_SORTED_FRACTION * n_changes
    return bool(is_sorted or has_contiguous_ties)


def _is_time_axis(feature: Feature, values: np.ndarray) -> bool:
    """Return whether a sort key is a date, a time or an integer counter."""
    if feature.kind == "category":
        return False
    if feature.kind == "integer" and pa.types.is_temporal(parse_arrow_type(feature.dtype)):
        return True
    increments = np.diff(values)
    n_equal = np.count_nonzero(increments == increments[0])
    is_regular = n_equal >= _MIN_SORTED_FRACTION * len(increments)
    return bool(is_regular and increments[0] != 0 and increments[0].is_integer())


def _find_most_correlated_lag(ranks: np.ndarray) -> int:
    """Return the lag with the highest autocorrelation, which is n for n interleaved series."""
    max_lag = max(1, min(len(ranks) // 32, WINDOW_SIZE // 8))
    # With floats, each lag would be a threaded BLAS call, which is very slow on a busy machine.
    centered = ranks - len(ranks)
    return 1 + int(np.argmax(np.correlate(centered[1:], centered[:-max_lag])))


def _compute_variogram_ratio(
    ranks: np.ndarray, window_ids: np.ndarray, lag: int, *, should_skip_ties: bool = False
) -> float:
    """Return the ratio of the mean squared differences of `ranks` at `lag` and at a long lag.

    The ratio is about 1 for independent rows, even if they are sorted by a column that `ranks`
    depend on. It is NaN if either lag has fewer than `_MIN_VARIOGRAM_PAIRS` pairs.
    `should_skip_ties` excludes pairs of equal ranks.
    """
    long_lag = lag * max(4, min(len(ranks) // 64, WINDOW_SIZE // 16) // lag)
    mean_squares = []
    for distance in (lag, long_lag):
        differences = ranks[distance:] - ranks[:-distance]
        differences = differences[window_ids[distance:] == window_ids[:-distance]]
        n_pairs = np.count_nonzero(differences) if should_skip_ties else len(differences)
        sum_of_squares = int(differences @ differences)
        mean_squares.append(
            sum_of_squares / n_pairs if n_pairs >= _MIN_VARIOGRAM_PAIRS else math.nan
        )
    return mean_squares[0] / mean_squares[1] if mean_squares[1] else math.nan
