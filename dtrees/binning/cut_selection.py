"""The selection of the gaps between sorted values in which to cut, for many columns at once.

Gap i of a column lies between its distinct values i and i + 1.
"""

from typing import Any, NamedTuple

import numpy as np

from dtrees.model.features import INT64_MAX
from dtrees_storage.jit import inline, kernel

#: The integer weight of each sampled row in an unweighted fit. A distinct value that does not occur
#: in the row sample has weight 1.
UNIT_ROW_WEIGHT = 1024
#: If the row sample has more distinct values per bin than this, it alone determines the cuts.
MAX_SAMPLED_VALUES_PER_BIN = 4


class SortedValues(NamedTuple):
    """The non-missing values of several columns."""

    #: (columns, width) float64 or int64. Row i starts with `counts[i]` sorted values.
    values: np.ndarray
    counts: np.ndarray
    #: The int64 weight of each of `values`, or an array without rows for UNIT_ROW_WEIGHT.
    weights: np.ndarray

    @classmethod
    def from_unsorted(
        cls, values: np.ndarray, is_absent: np.ndarray | None, weights: np.ndarray | None = None
    ) -> SortedValues:
        """Sort the rows of `values`, which is overwritten, omitting NaN and the mask `is_absent`.

        `weights` must be broadcastable to the shape of `values`.
        """
        is_float = values.dtype.kind == "f"
        counts = np.full(len(values), values.shape[1])
        if is_absent is not None:
            np.putmask(values, is_absent, np.nan if is_float else INT64_MAX)
            counts -= 0 if is_float else is_absent.sum(axis=1)
        if weights is None:
            values.sort(axis=1)
            weights = np.zeros((0, 0), np.int64)
        else:
            if is_absent is None or is_float:
                order = values.argsort(axis=1)
            else:  # An absent integer must follow a value that is equal to its placeholder.
                order = np.lexsort((is_absent, values))
            values = np.take_along_axis(values, order, 1)
            weights = np.take_along_axis(np.broadcast_to(weights, values.shape), order, 1)
        if is_float:
            values = np.add(values, 0.0, dtype=np.float64, order="C")  # Converts -0.0 to 0.0.
            _count_non_missing(values, counts)
        return cls(np.ascontiguousarray(values), counts, np.ascontiguousarray(weights))


class CutIntervals(NamedTuple):
    """The nearest values below and above each cut. Column i has `counts[i]` consecutive cuts."""

    lower_values: np.ndarray
    upper_values: np.ndarray
    counts: np.ndarray


class _Workspace(NamedTuple):
    """Arrays with an element for each distinct value of one column."""

    #: The total weight of each value, which is negated if the value has its own bin.
    weights: np.ndarray
    cumulative_weights: np.ndarray
    #: Marks the selected gaps, until `_collect_gaps` moves them to `gaps`.
    is_selected: np.ndarray
    gaps: np.ndarray


def select_intervals(
    sample: SortedValues,
    extra_zero_weights: np.ndarray,
    zero: int,
    distinct: SortedValues,
    bin_limits: np.ndarray,
    should_prefer_float32: bool,
) -> CutIntervals:
    """Select fewer than `bin_limits[i]` cuts for each column i.

    `sample` contains the values of the sampled rows. `extra_zero_weights[i]` is added to the weight
    of the value `zero`, which must then occur in column i. `distinct` contains further values that
    occur in the data. With `should_prefer_float32`, quantile cuts avoid separating two values that
    round to the same float32.
    """
    dtype, width = sample.values.dtype, sample.values.shape[1] + distinct.values.shape[1]
    max_cuts = np.minimum(bin_limits, width).sum()
    intervals = CutIntervals(
        np.empty(max_cuts, dtype), np.empty(max_cuts, dtype), np.empty(len(bin_limits), np.int64)
    )
    weights, cumulative_weights, gaps = np.empty((3, width), np.int64)
    workspace = _Workspace(weights, cumulative_weights, np.zeros(width, bool), gaps)
    n_cuts = _fill_intervals(
        sample,
        extra_zero_weights,
        dtype.type(zero),
        distinct,
        bin_limits,
        should_prefer_float32,
        np.empty(width, dtype),
        workspace,
        intervals,
    )
    lower_values, upper_values, counts = intervals
    return CutIntervals(lower_values[:n_cuts], upper_values[:n_cuts], counts)


def select_cut_intervals(
    sample: np.ndarray, weights: np.ndarray, distinct_values: np.ndarray, max_bins: int
) -> tuple[np.ndarray, np.ndarray]:
    """Like `select_intervals` for one column. Return the values below and above each cut."""
    return select_intervals(
        SortedValues.from_unsorted(np.array([sample]), None, weights),
        np.zeros(1, np.int64),
        0,
        SortedValues.from_unsorted(np.array([distinct_values]), None),
        np.array([max_bins]),
        should_prefer_float32=False,
    )[:2]


@kernel
def _count_non_missing(values: np.ndarray, counts: np.ndarray) -> None:
    """Reduce each `counts[i]` by the number of NaNs at the end of row i of `values`."""
    for column in range(len(counts)):
        while counts[column] and np.isnan(values[column, counts[column] - 1]):
            counts[column] -= 1


@kernel
def _fill_intervals(
    sample: SortedValues,
    extra_zero_weights: np.ndarray,
    zero: float,
    distinct: SortedValues,
    bin_limits: np.ndarray,
    should_prefer_float32: bool,
    values: np.ndarray,
    workspace: _Workspace,
    intervals: CutIntervals,
) -> int:
    """Fill `intervals`, and return the number of cuts. `values` is a further workspace array."""
    n_cuts, weights, gaps = 0, workspace.weights, workspace.gaps
    for column in range(len(bin_limits)):
        max_bins = bin_limits[column]
        n_values = sum_weights_by_value(sample, column, values, weights)
        if extra_zero_weights[column]:
            weights[_count_smaller(values, n_values, zero)] += extra_zero_weights[column]
        if n_values <= MAX_SAMPLED_VALUES_PER_BIN * max_bins:
            n_values = _insert_unsampled_values(distinct, column, values, weights, n_values)
        if n_values <= max_bins:
            n_gaps = max(0, n_values - 1)
            for gap in range(n_gaps):
                gaps[gap] = gap
        else:
            n_gaps = _select_quantile_gaps(workspace, n_values, max_bins)
            if should_prefer_float32:
                n_gaps = _move_to_float32_gaps(workspace, values, n_values, n_gaps)
        for index in range(n_gaps):
            intervals.lower_values[n_cuts + index] = values[gaps[index]]
            intervals.upper_values[n_cuts + index] = values[gaps[index] + 1]
        intervals.counts[column] = n_gaps
        n_cuts += n_gaps
    return n_cuts


@inline
def _count_smaller(values: np.ndarray, n_values: int, value: float) -> int:
    """Return how many of the first `n_values` sorted `values` are below `value`."""
    start, stop = 0, n_values
    while start < stop:
        middle = (start + stop) >> 1
        if values[middle] < value:
            start = middle + 1
        else:
            stop = middle
    return start


@inline
def sum_weights_by_value(
    sample: SortedValues, column: int, values: np.ndarray, weights: np.ndarray
) -> Any:
    """Write the distinct values of `column` and their total weights, and return their number."""
    n_values, total_weight, previous_value = np.uint64(0), 0, sample.values.dtype.type(0)
    for index in range(np.uint64(sample.counts[column])):
        value = sample.values[column, index]
        weight = sample.weights[column, index] if len(sample.weights) else UNIT_ROW_WEIGHT
        is_new = (index == 0) | (value != previous_value)
        total_weight = weight if is_new else total_weight + weight
        n_values += np.uint64(is_new)
        values[n_values - np.uint64(1)] = previous_value = value
        weights[n_values - np.uint64(1)] = total_weight
    return np.int64(n_values)


@inline
def _insert_unsampled_values(
    distinct: SortedValues, column: int, values: np.ndarray, weights: np.ndarray, n_values: int
) -> int:
    """Insert the absent `distinct` values of `column` with weight 1, and return the new count."""
    new_values, n_new_values = distinct.values[column], distinct.counts[column]
    n_merged = n_values
    for index in range(n_new_values):
        position = _count_smaller(values, n_values, new_values[index])
        n_merged += position == n_values or values[position] != new_values[index]
    source, target = n_values - 1, n_merged - 1
    for index in range(n_new_values - 1, -1, -1):  # Merge backward, in place.
        while source >= 0 and values[source] > new_values[index]:
            values[target], weights[target] = values[source], weights[source]
            source, target = source - 1, target - 1
        if source < 0 or values[source] != new_values[index]:
            values[target], weights[target] = new_values[index], 1
            target -= 1
    return n_merged


@kernel
def _select_quantile_gaps(workspace: _Workspace, n_values: int, max_bins: int) -> int:
    """Write the gaps to cut to `workspace.gaps`, and return their number.

    A value with more than twice the mean weight of a bin gets its own bin. The other cuts are
    quantiles of the remaining weight.
    """
    weights, cumulative_weights, is_selected, _ = workspace
    n_bins, last_gap = max_bins, n_values - 2
    while True:
        total_weight = max_weight = 0
        for index in range(np.uint64(n_values)):
            total_weight += max(weights[index], 0)
            max_weight = max(max_weight, weights[index])
            cumulative_weights[index] = total_weight
        weight_limit = 2 * total_weight // n_bins
        if max_weight <= weight_limit:
            break
        for frequent_index in range(n_values):
            if weights[frequent_index] > weight_limit:
                weights[frequent_index] = -weights[frequent_index]
                for gap in (max(frequent_index - 1, 0), min(frequent_index, last_gap)):
                    n_bins -= not is_selected[gap]
                    is_selected[gap] = True
    for bin_index in range(1, n_bins):
        quantile = bin_index * np.float64(total_weight) / n_bins
        upper_gap = _count_smaller(cumulative_weights, n_values, np.int64(np.ceil(quantile)))
        lower_gap = max(upper_gap - 1, 0)
        lower_error = quantile - cumulative_weights[lower_gap]
        upper_error = cumulative_weights[upper_gap] - quantile
        is_selected[min(lower_gap if lower_error < upper_error else upper_gap, last_gap)] = True
    return _collect_gaps(workspace, n_values)


@inline
def _collect_gaps(workspace: _Workspace, n_values: int) -> int:
    """Write the selected gaps to `workspace.gaps`, deselect them, and return their number."""
    n_gaps = 0
    for gap in range(np.uint64(n_values)):
        if workspace.is_selected[gap]:
            workspace.is_selected[gap] = False
            workspace.gaps[n_gaps] = gap
            n_gaps += 1
    return n_gaps


@inline
def _is_float32_gap(values: np.ndarray, gap: int) -> np.bool_:
    return np.float32(values[gap]) < np.float32(values[gap + 1])


@inline
def _move_to_float32_gaps(
    workspace: _Workspace, values: np.ndarray, n_values: int, n_gaps: int
) -> int:
    """Move each gap to the first gap at or after it whose two values differ in float32.

    If no such gap follows, the gap moves back to the last one. A gap is unchanged if the move would
    skip more than a quarter of the mean weight of a bin. Return the new number of gaps.
    """
    weights, cumulative_weights, is_selected, gaps = workspace
    n_float32_gaps = 0
    for index in range(n_gaps):
        n_float32_gaps += 1 if _is_float32_gap(values, gaps[index]) else 0
    if n_float32_gaps == n_gaps or np.float32(values[0]) == np.float32(values[n_values - 1]):
        return n_gaps
    total_weight = last_float32_gap = 0
    for index in range(n_values):
        total_weight += abs(weights[index])
        cumulative_weights[index] = total_weight
        if index and _is_float32_gap(values, index - 1):
            last_float32_gap = index - 1
    max_skipped_weight, moved_gap = total_weight // (4 * n_gaps), 0
    for index in range(n_gaps):
        gap = gaps[index]
        moved_gap = min(max(moved_gap, gap), last_float32_gap)
        while not _is_float32_gap(values, moved_gap):
            moved_gap += 1
        skipped_weight = abs(cumulative_weights[moved_gap] - cumulative_weights[gap])
        is_selected[moved_gap if skipped_weight <= max_skipped_weight else gap] = True
    return _collect_gaps(workspace, n_values)
