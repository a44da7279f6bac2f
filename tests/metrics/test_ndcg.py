from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from dtrees.metrics.base import PredictionBatch
from tests.metrics.blocks import evaluate_metric, make_ranking_batch


@pytest.mark.parametrize(("name", "cutoff"), [("ndcg", None), ("ndcg@5", 5), ("ndcg@99", 99)])
def test_ndcg_matches_scikit_learn(name, cutoff, weights):
    batch = make_ranking_batch(weights)
    expected = ndcg_score(
        batch.targets.reshape(-1, 20),
        batch.margins.reshape(-1, 20),
        k=cutoff,
        sample_weight=None if weights is None else weights.reshape(-1, 20).mean(axis=1),
    )
    assert evaluate_metric(name, "ranking", batch, [100]) == pytest.approx(expected, rel=1e-12)


def test_exponential_ndcg_supports_variable_query_lengths_and_large_relevance():
    relevance = np.array([[1.0, 3.0, 0.0, 0.0, 2.0, 0.0, 5000.0]])
    batch = PredictionBatch(
        relevance, -np.arange(7.0)[None], "identity", None, np.array([4, 4, 9, 9, 1, 2, 2])
    )
    second_discount = 1 / np.log2(3)
    query_ndcgs = [(1 + 7 * second_discount) / (7 + second_discount), 1.0, 1.0, second_discount]
    assert evaluate_metric("ndcg_exp", "ranking", batch) == pytest.approx(np.mean(query_ndcgs))


def test_ndcg_rejects_negative_relevance_and_missing_groups():
    batch = make_ranking_batch()
    with pytest.raises(ValueError, match="relevance -1"):
        evaluate_metric("ndcg", "ranking", replace(batch, targets=batch.targets - 1))
    with pytest.raises(ValueError, match="group"):
        evaluate_metric("ndcg", "ranking", replace(batch, groups=None))
