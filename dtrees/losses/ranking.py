"""LambdaMART: a pairwise logistic loss, weighted by the NDCG change of swapping each pair."""

from dataclasses import dataclass

import numpy as np

from dtrees.losses.base import Loss, LossBatch
from dtrees.metrics.ranking import (
    argsort_queries,
    compute_exponential_gains,
    compute_ideal_dcg,
    compute_rank_discounts,
    find_query_bounds,
)
from dtrees.numerics.elementary import exp, log, log1p
from dtrees.numerics.simd import (
    LANE_INDICES,
    LANES,
    fill_vector,
    load_vector,
    reduce_sum,
    select_lanes,
    store_vector,
)
from dtrees_storage.jit import inline, kernel

#: A pair is used only if one of its rows is in the top `TRUNCATION_LEVEL` ranks, so the number of
#: pairs is linear in the query's row count.
TRUNCATION_LEVEL = 30
#: A pair's weight is divided by (score difference + `_MIN_SCORE_GAP`), which is never 0.
_MIN_SCORE_GAP = 0.01
#: The odds are exp(score - reference_score). To prevent underflow, they are recomputed with a new
#: reference score when reference_score - score exceeds this value.
_MAX_REFERENCE_DISTANCE = 300.0
#: Indices into the first axis of `ranked_rows`.
_GAIN, _SCORE, _ODDS = range(3)


@dataclass(frozen=True)
class LambdaMart(Loss):
    metric = "ndcg_exp@10"
    default_max_delta_step = 10.0
    is_pointwise = False

    def fill_gradients(self, batch: LossBatch, gradient: np.ndarray, hessian: np.ndarray) -> None:
        assert batch.query_codes is not None
        relevance, scores = batch.targets[0], batch.margins[0]
        compute_lambdamart_derivatives(
            relevance, scores, batch.query_codes, gradient[0], hessian[0]
        )

    def compute_base_score(self, means: np.ndarray) -> np.ndarray:
        return np.zeros(1)

    def validate_targets(self, targets: np.ndarray) -> None:
        if targets.min() < 0:
            raise ValueError(
                f"The relevance y must be non-negative, but contains {targets.min():g}. "
                "Use 0 for irrelevant rows and larger values for more relevant rows."
            )


def compute_lambdamart_derivatives(
    relevance: np.ndarray,
    scores: np.ndarray,
    groups: np.ndarray,
    gradient: np.ndarray,
    hessian: np.ndarray,
) -> None:
    """Fill (rows,) `gradient` and `hessian`. The rows of each query must be contiguous.

    Gains are 2^relevance - 1, and tied scores rank in row order. A query with constant relevance
    gets zero derivatives.
    """
    bounds = find_query_bounds(groups)
    discounts = compute_rank_discounts(bounds)
    gains = compute_exponential_gains(relevance, bounds)
    ideal_dcg = compute_ideal_dcg(gains, bounds, discounts[:TRUNCATION_LEVEL])
    gains /= np.repeat(np.where(ideal_dcg > 0, ideal_dcg, 1.0), np.diff(bounds))
    order = argsort_queries(scores, bounds)
    ranked_rows = np.zeros((3, len(order) + LANES))  # Padded for the last vector load.
    ranked_rows[_GAIN, :-LANES], ranked_rows[_SCORE, :-LANES] = gains[order], scores[order]
    derivatives = np.zeros((2, ranked_rows.shape[1]))
    _accumulate_query_derivatives(ranked_rows, np.pad(discounts, (0, LANES)), bounds, derivatives)
    gradient[order], hessian[order] = derivatives[:, :-LANES]


@kernel
def _accumulate_query_derivatives(
    ranked_rows: np.ndarray, discounts: np.ndarray, bounds: np.ndarray, derivatives: np.ndarray
) -> None:
    """Add the gradients and hessians of all queries to (2, padded rows) `derivatives`.

    `ranked_rows` is (3, padded rows): gains, scores and a workspace for odds, with each query
    sorted by descending score. `discounts` is (padded ranks,) and `bounds` is (queries + 1,).
    """
    scores, odds = ranked_rows[_SCORE], ranked_rows[_ODDS]
    for query in range(len(bounds) - 1):
        start, stop = bounds[query], bounds[query + 1]
        all_tied = scores[start] == scores[stop - 1]
        # If all scores are tied, the divisor is 1, so a pair's weight is its NDCG change.
        min_gap = 1.0 if all_tied else _MIN_SCORE_GAP
        total_lambda, reference_score = 0.0, np.inf
        for top_row in range(start, min(start + TRUNCATION_LEVEL, stop - 1)):
            if reference_score - scores[top_row] > _MAX_REFERENCE_DISTANCE:
                # Odds relative to one reference score avoid an exponential per pair.
                reference_score = scores[top_row]
                tail_scores, tail_odds = scores[top_row:stop], odds[top_row:stop]
                for row in range(len(tail_odds)):
                    tail_odds[row] = exp(tail_scores[row] - reference_score)
            total_lambda += _accumulate_pair_derivatives(
                ranked_rows, top_row, stop, discounts[top_row - start :], min_gap, derivatives
            )
        # Scale by log2(1 + total_lambda) / total_lambda, so that long queries do not dominate.
        scale = log1p(total_lambda) / (total_lambda * log(2.0)) if total_lambda > 0.0 else 1.0
        for row in range(start, stop):
            derivatives[0, row] *= scale
            derivatives[1, row] *= scale


@inline
def _accumulate_pair_derivatives(
    ranked_rows: np.ndarray,
    top_row: int,
    stop: int,
    discounts: np.ndarray,
    min_gap: float,
    derivatives: np.ndarray,
) -> float:
    """Add the derivatives of each pair (`top_row`, row), for `top_row` < row < `stop`.

    Return the sum of the absolute gradients added. `discounts` starts at the rank of `top_row`.
    """
    gains, scores, odds = ranked_rows[_GAIN], ranked_rows[_SCORE], ranked_rows[_ODDS]
    lambda_sums = hessian_sums = abs_lambda_sums = fill_vector(0.0)
    for row in range(top_row + 1, stop, LANES):
        is_in_query = stop - row > load_vector(LANE_INDICES, 0)
        delta_ndcg = (gains[top_row] - load_vector(gains, row)) * (
            discounts[0] - load_vector(discounts, row - top_row)
        )
        # Pairs with a large score difference get a lower weight.
        weight = select_lanes(
            is_in_query, delta_ndcg / (min_gap + (scores[top_row] - load_vector(scores, row))), 0.0
        )
        swap_probability = select_lanes(
            is_in_query, load_vector(odds, row) / (odds[top_row] + load_vector(odds, row)), 0.0
        )
        abs_weight = select_lanes(weight > 0.0, weight, 0.0 - weight)
        error_probability = select_lanes(weight > 0.0, swap_probability, 1.0 - swap_probability)
        lambdas = weight * error_probability
        hessians = abs_weight * swap_probability * (1.0 - swap_probability)
        store_vector(derivatives[0], row, load_vector(derivatives[0], row) + lambdas)
        store_vector(derivatives[1], row, load_vector(derivatives[1], row) + hessians)
        lambda_sums, hessian_sums = lambda_sums + lambdas, hessian_sums + hessians
        abs_lambda_sums = abs_lambda_sums + abs_weight * error_probability
    derivatives[0, top_row] -= reduce_sum(lambda_sums)
    derivatives[1, top_row] += reduce_sum(hessian_sums)
    return 2.0 * reduce_sum(abs_lambda_sums)
