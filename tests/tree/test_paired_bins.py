import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import root_mean_squared_error

from dtrees import GradientBoostingRegressor
from dtrees.tree.gradient_gain import GRADIENT_NODE, NewtonObjective, Regularization
from dtrees.tree.paired_bins import merge_bin_pairs


def merge_pairs(bins, penalty_factor):
    """Return the penalty and the merged sums of (gradient, hessian) `bins`, in units of 2 and 1."""
    bins, nodes = np.array(bins), np.zeros(1, GRADIENT_NODE)
    nodes["gradient"], nodes["hessian"] = bins.sum(axis=0)
    objective = NewtonObjective(Regularization(0.0, 0.0, 0.0, 0.0, np.inf, 0.0), 2.0, 1.0, True)
    merged = np.zeros(len(bins), np.int64)
    n_pairs = len(bins) // 2
    penalty = merge_bin_pairs(bins.ravel(), n_pairs, 2, nodes[0], objective, penalty_factor, merged)
    return penalty, merged.reshape(-1, 2).tolist()


def test_penalty_is_proportional_to_the_dispersion_within_pairs():
    bins = [(22, 2), (18, 2), (0, 0), (0, 0), (-40, 4), (0, 0)]
    # The one complete pair has the means 22 and 18, so the dispersion is 2 * 2^2 + 2 * 2^2 = 16.
    # Its error factor is (1 + 1)^3, and one non-empty pair follows the first.
    assert merge_pairs(bins, 20.0) == (20 * 16 * 8, [[40, 4], [0, 0], [-40, 4]])
    # Separating the pairs gains 2 * 80^2 / 4 = 3,200, which is 25 * 16 * 8.
    assert merge_pairs(bins, 26.0)[0] == np.inf


def test_penalty_is_infinite_without_a_complete_pair():
    assert merge_pairs([(40, 4), (0, 0), (0, 0), (-40, 4)], 0.5)[0] == np.inf


@pytest.mark.parametrize("n_stores", [50, 300])
def test_high_cardinality_feature_interacts_with_another_feature(n_stores):
    rng = np.random.default_rng(0)
    stores, promotions = rng.integers([n_stores, 2], size=(12_000, 2)).T
    expected = rng.normal(size=(n_stores, 2))[stores, promotions]
    X = pd.DataFrame({"store": np.where(stores, stores.astype(str), None), "promotion": promotions})
    y = rng.normal(expected, 0.3)
    model = GradientBoostingRegressor(n_estimators=20, max_depth=4, learning_rate=0.4)
    # The mean of each combination's rows has this error. Target statistics alone miss the
    # interaction, whose standard deviation is 0.71.
    cell_mean_error = 0.3 * np.sqrt(2 * n_stores / len(y))
    assert root_mean_squared_error(expected, model.fit(X, y).predict(X)) < 3 * cell_mean_error
