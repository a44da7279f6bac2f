"""NDCG, and the per-query sorting, gains and discounts that LambdaMART also uses."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dtrees.metrics.base import PredictionBatch, WeightedSums
from dtrees.numerics.elementary import exp_array, log_array
from dtrees.numerics.intrinsics import allocate_on_stack
from dtrees.numerics.summation import compute_exact_sum
from dtrees_storage.jit import inline, kernel

#: The length of the initial sorted runs of the merge sort.
_RUN_ROWS = 32
_LN2 = float.fromhex("0x1.62e42fefa39efp-1")


def find_query_bounds(groups: np.ndarray) -> np.ndarray:
    """Return the (queries + 1,) row offsets of the runs of equal values in `groups`."""
    is_bound = np.ones(len(groups) + 1, bool)
    is_bound[1:-1] = groups[1:] != groups[:-1]
    return np.flatnonzero(is_bound)


def compute_rank_discounts(bounds: np.ndarray) -> np.ndarray:
    """Return 1 / log2(1 + rank) for each rank from 1 to the row count of the longest query."""
    return _LN2 / log_array(np.arange(np.diff(bounds).max(initial=0)) + 2.0)


def compute_exponential_gains(relevance: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return 2^relevance - 1, divided by 2^(the query's maximum relevance) to avoid overflow."""
    max_relevance = np.repeat(np.maximum.reduceat(relevance, bounds[:-1]), np.diff(bounds))
    return exp_array((relevance - max_relevance) * _LN2) - exp_array(-max_relevance * _LN2)


def argsort_queries(values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return the row indices that stably sort each query by descending `values`."""
    order = np.arange(len(values))
    _sort_queries(np.require(values, np.float64, ["C", "W"]), bounds, order, np.empty_like(order))
    return order


def compute_ideal_dcg(gains: np.ndarray, bounds: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """Return each query's maximum possible DCG over the first `len(discounts)` ranks."""
    dcg = np.zeros(len(bounds) - 1)
    _accumulate_discounted_gains(gains[argsort_queries(gains, bounds)], bounds, discounts, dcg)
    return dcg


@kernel
def _accumulate_discounted_gains(
    gains: np.ndarray, bounds: np.ndarray, discounts: np.ndarray, dcg: np.ndarray
) -> None:
    """Add the products of sorted (rows,) `gains` and (ranks,) `discounts` to (queries,) `dcg`."""
    for query in range(len(dcg)):
        start = bounds[query]
        for rank in range(min(bounds[query + 1] - start, len(discounts))):
            dcg[query] += gains[start + rank] * discounts[rank]


@kernel
def _sort_queries(
    values: np.ndarray, bounds: np.ndarray, order: np.ndarray, buffer: np.ndarray
) -> None:
    """Sort each query's range of `order` by descending `values`, with a bottom-up merge sort.

    `bounds` is (queries + 1,), and the other arrays are (rows,).
    """
    for query in range(len(bounds) - 1):
        start, stop = bounds[query], bounds[query + 1]
        for run_start in range(start, stop, _RUN_ROWS):
            _sort_run(values[run_start : min(run_start + _RUN_ROWS, stop)], run_start, order)
        width = _RUN_ROWS
        while width < stop - start:
            for low in range(start, stop - width, 2 * width):
                _merge_runs(values, order, buffer, low, low + width, min(low + 2 * width, stop))
            width *= 2


@inline
def _sort_run(values: np.ndarray, run_start: int, order: np.ndarray) -> None:
    """Rank-sort up to `_RUN_ROWS` `values` into `order[run_start:]`, with branchless SIMD loops."""
    padded, ranks = allocate_on_stack(_RUN_ROWS, np.float64), allocate_on_stack(_RUN_ROWS, np.int64)
    for row in range(_RUN_ROWS):
        padded[row], ranks[row] = values[min(row, len(values) - 1)], 0
    for other_row in range(len(values)):
        value = padded[other_row]
        for row in range(_RUN_ROWS):
            ranks[row] += (value > padded[row]) | ((value == padded[row]) & (other_row < row))
    for row in range(len(values)):
        order[run_start + ranks[row]] = run_start + row


@inline
def _merge_runs(
    values: np.ndarray, order: np.ndarray, buffer: np.ndarray, low: int, middle: int, high: int
) -> None:
    """Stably merge `order[low:middle]` and `order[middle:high]` by descending `values`."""
    for index in range(low, middle):
        buffer[index] = order[index]
    left, right = low, middle
    while left < middle and right < high:
        takes_right = values[order[right]] > values[buffer[left]]
        order[left + right - middle] = order[right] if takes_right else buffer[left]
        right += takes_right
        left += not takes_right
    for index in range(left, middle):
        order[index + right - middle] = buffer[index]


@dataclass(frozen=True)
class NdcgSummarizer:
    """Sums the NDCG of each query over the first `cutoff` ranks, or all ranks if that is None.

    As in scikit-learn, the gain is the relevance and a query without relevant rows scores 0. If
    `uses_exponential_gain` is true, the gain is 2^relevance - 1 and such a query scores 1, as in
    XGBoost and LightGBM. Gains are averaged over tied scores. The weight of a query is the mean
    weight of its rows.
    """

    cutoff: int | None
    uses_exponential_gain: bool

    def __call__(self, batch: PredictionBatch) -> WeightedSums:
        if batch.groups is None:
            raise ValueError("ndcg needs the query id of each row. Pass `group`.")
        bounds, relevance = find_query_bounds(batch.groups), batch.targets[0].astype(np.float64)
        ndcg = self._compute_query_ndcg(relevance, batch.margins[0], bounds)
        if batch.weights is None:
            return WeightedSums(Fraction(len(ndcg)), (compute_exact_sum(ndcg),))
        query_sizes = np.diff(bounds)
        query_indices = np.repeat(np.arange(len(query_sizes)), query_sizes)
        weights = np.bincount(query_indices, batch.weights) / query_sizes
        return WeightedSums(compute_exact_sum(weights), (compute_exact_sum(ndcg, weights),))

    def _compute_query_ndcg(
        self, relevance: np.ndarray, scores: np.ndarray, bounds: np.ndarray
    ) -> np.ndarray:
        if (min_relevance := relevance.min(initial=0.0)) < 0:
            raise ValueError(
                f"ndcg is undefined for the relevance {min_relevance:g}. "
                "Pass non-negative values in y."
            )
        gains = relevance
        if self.uses_exponential_gain:
            gains = compute_exponential_gains(relevance, bounds)
        discounts = compute_rank_discounts(bounds)[: self.cutoff]
        ideal_dcg = compute_ideal_dcg(gains, bounds, discounts)
        order = argsort_queries(scores, bounds)
        dcg = np.zeros_like(ideal_dcg)
        _accumulate_tie_averaged_dcg(gains[order], scores[order], bounds, discounts, dcg)
        ndcg = np.full_like(ideal_dcg, self.uses_exponential_gain)
        return np.divide(dcg, ideal_dcg, out=ndcg, where=ideal_dcg > 0)


@kernel
def _accumulate_tie_averaged_dcg(
    gains: np.ndarray,
    scores: np.ndarray,
    bounds: np.ndarray,
    discounts: np.ndarray,
    dcg: np.ndarray,
) -> None:
    """Add the tie-averaged DCG to (queries,) `dcg`, from sorted (rows,) `gains` and `scores`."""
    for query in range(len(dcg)):
        start, stop = bounds[query], bounds[query + 1]
        n_tied, gain_sum, discount_sum = 0, 0.0, 0.0
        for row in range(start, stop):
            n_tied += 1
            gain_sum += gains[row]
            discount_sum += discounts[row - start] if row - start < len(discounts) else 0.0
            if row + 1 == stop or scores[row + 1] != scores[row]:
                dcg[query] += gain_sum / n_tied * discount_sum
                n_tied, gain_sum, discount_sum = 0, 0.0, 0.0
