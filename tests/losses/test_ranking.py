import itertools

import numpy as np
import pytest
import xgboost
from scipy.special import expit
from sklearn.metrics import ndcg_score

from dtrees.losses.ranking import TRUNCATION_LEVEL, compute_lambdamart_derivatives


def compute_derivatives(relevance, scores, groups):
    gradient, hessian = np.full((2, len(scores)), np.nan, np.float32)
    compute_lambdamart_derivatives(relevance, scores, groups, gradient, hessian)
    return gradient, hessian


def compute_reference_derivatives(relevance, scores):
    """Return the (2, rows) gradients and hessians of one query, by looping over its pairs."""
    gains = 2.0**relevance - 1.0
    ranks = np.argsort(np.argsort(-scores, kind="stable"))
    discounts = 1.0 / np.log2(np.arange(len(scores)) + 2.0)
    ideal_dcg = (np.sort(gains)[::-1] * discounts)[:TRUNCATION_LEVEL].sum()
    gradient, hessian = np.zeros((2, len(scores)))
    total_lambda = 0.0
    for better, worse in itertools.permutations(range(len(scores)), 2):
        if gains[better] > gains[worse] and min(ranks[better], ranks[worse]) < TRUNCATION_LEVEL:
            score_gap = scores[better] - scores[worse]
            discount_gap = abs(discounts[ranks[better]] - discounts[ranks[worse]])
            weight = (gains[better] - gains[worse]) * discount_gap / ideal_dcg
            weight /= 0.01 + abs(score_gap) if np.ptp(scores) else 1.0
            gradient[[better, worse]] += weight * expit(-score_gap) * np.array([-1.0, 1.0])
            hessian[[better, worse]] += weight * expit(-score_gap) * expit(score_gap)
            total_lambda += 2.0 * weight * expit(-score_gap)
    return np.array([gradient, hessian]) * (
        np.log2(1.0 + total_lambda) / total_lambda if total_lambda else 1.0
    )


@pytest.mark.parametrize("score_scale", [0.0, 1.0, 1000.0])
def test_derivatives_match_the_reference_implementation(score_scale):
    rng = np.random.default_rng(0)
    groups = np.repeat([8, 3, 5, 1, 9, 2], [1, 2, 7, 31, 70, 4])
    relevance = rng.integers(5, size=len(groups)) * (groups != 2) / 1.0
    scores = score_scale * rng.normal(size=len(groups)).round(1)
    expected = np.empty((2, len(groups)))
    for query in np.unique(groups):
        rows = groups == query
        expected[:, rows] = compute_reference_derivatives(relevance[rows], scores[rows])
    actual = compute_derivatives(relevance, scores, groups)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-12)


def test_an_empty_block_has_no_derivatives():
    gradient, _ = compute_derivatives(np.empty(0), np.empty(0), np.empty(0, np.int64))
    assert gradient.shape == (0,)


def test_large_query_pairs_its_relevant_row_only_with_the_top_ranks():
    relevance = np.zeros(300_000)
    relevance[-1] = 5000.0
    gradient, hessian = compute_derivatives(
        relevance, np.zeros(300_000), np.zeros(300_000, np.int64)
    )
    assert gradient[-1] == pytest.approx(-gradient[:TRUNCATION_LEVEL].sum())
    assert gradient[-1] < 0 < hessian[-1]
    assert not gradient[TRUNCATION_LEVEL:-1].any()


def test_xgboost_with_these_derivatives_matches_its_built_in_objective():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(24_000, 5))
    utility = features[:, 0] * features[:, 1] + features[:, 2] + rng.normal(size=24_000)
    relevance, groups = np.clip(utility.round(), 0, 4), np.arange(8000) // 40
    train_matrix = xgboost.DMatrix(features[:8000], relevance[:8000], qid=groups)
    params = {"objective": "rank:ndcg", "max_depth": 4, "nthread": 1}

    def compute_test_ndcg(objective):
        model = xgboost.train(params, train_matrix, 30, obj=objective)
        scores = model.inplace_predict(features[8000:]).reshape(-1, 40)
        return ndcg_score(2 ** relevance[8000:].reshape(-1, 40) - 1, scores, k=10)

    actual = compute_test_ndcg(
        lambda scores, _: compute_derivatives(relevance[:8000], scores.astype(float), groups)
    )
    assert actual >= 0.99 * compute_test_ndcg(None)
