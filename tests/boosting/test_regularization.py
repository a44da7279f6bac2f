"""`min_samples_leaf`, `path_smoothing` and `random_threshold_fraction`."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier

from dtrees import GradientBoostingClassifier as Classifier
from dtrees import GradientBoostingRegressor as Regressor
from tests.boosting.problems import make_discrete_data, make_mixed_frame

pytestmark = pytest.mark.usefixtures("single_thread")

ONE_TREE = {"n_estimators": 1, "learning_rate": 1, "reg_lambda": 0}


@pytest.mark.parametrize("n_rows", [400, 2000])
def test_min_samples_leaf_matches_scikit_learn(n_rows):
    X, y = make_discrete_data(n_rows, missing_fraction=0)
    parameters = {"min_samples_leaf": 37, "max_depth": 4, "learning_rate": 0.5}
    expected = HistGradientBoostingClassifier(**parameters, max_iter=3).fit(X, y > 0)
    model = Classifier(**parameters, n_estimators=3, reg_lambda=0, min_child_weight=1e-3)
    actual = model.fit(X, y > 0).predict_proba(X)
    np.testing.assert_allclose(actual, expected.predict_proba(X), atol=1e-3)


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"grow_policy": "leafwise", "subsample": 0.8},
        {"split_sample_size": 1000},
        {"random_threshold_fraction": 1},
        {"multi_strategy": "multi_output_tree"},
    ],
    ids=str,
)
def test_min_samples_leaf_counts_rows_of_positive_weight(parameters):
    X, y = make_mixed_frame(2000)
    X, weights = X.drop(columns="shop"), np.resize([0, 0.01, 1, 100], len(y))
    model = Classifier(**parameters, n_estimators=3, min_samples_leaf=25)
    leaves = model.fit(X, np.digitize(y, [1, 2]), weights).apply(X[weights > 0])
    min_counts = [np.unique_counts(tree_leaves).counts.min() for tree_leaves in leaves.T]
    assert 25 <= min(min_counts) < 100


def test_path_smoothing_matches_a_hand_calculation():
    X, y = [[0], [1], [2], [3]] * 5, [0.0, 4.0, 16.0, 20.0] * 5
    model = Regressor(**ONE_TREE, max_depth=2, path_smoothing=10).fit(X, y)
    # The root has 20 rows and its children differ from it by 8. Theirs differ from them by 2.
    first, second = 8 / (1 + 10 / 20), 2 / (1 + 10 / 10)
    expected = 10 + np.array([-first - second, second - first, first - second, first + second])
    np.testing.assert_allclose(model.predict(X[:4]), expected)


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_monotonic_constraints_hold_with_smoothing_and_random_thresholds(loss):
    X, y = make_discrete_data(600, missing_fraction=0)
    parameters = {"path_smoothing": 100, "random_threshold_fraction": 0.5, "monotonic_cst": {0: 1}}
    model = Regressor(loss=loss, n_estimators=10, learning_rate=0.5, **parameters).fit(X, y)
    curves = [model.predict(np.c_[np.full(len(X), value), X[:, 1:]]) for value in range(12)]
    assert np.diff(curves, axis=0).min() >= 0
    assert np.diff(curves, axis=0).max() > 0


@pytest.mark.parametrize("grow_policy", ["depthwise", "symmetric"])
def test_random_thresholds_are_uniform_and_apply_to_their_fraction_of_the_rounds(grow_policy):
    x = np.repeat(np.arange(5.0), 20)
    model = Regressor(n_estimators=400, learning_rate=1e-6, max_depth=1, grow_policy=grow_policy)
    trees = model.set_params(random_threshold_fraction=0.5).fit(x[:, None], x > 2).ensemble_.trees
    thresholds = np.array([tree.threshold[0] for tree in trees])
    assert set(thresholds[::2]) == {2.5}
    values, counts = np.unique_counts(thresholds[1::2])
    assert values.tolist() == [0.5, 1.5, 2.5, 3.5]
    assert counts.min() > 50 - 3 * np.sqrt(200 * 0.25 * 0.75)


def test_leaves_of_random_splits_are_the_means_of_their_rows():
    X, y = make_mixed_frame(400)
    X = X.drop(columns="shop")
    model = Regressor(**ONE_TREE, random_threshold_fraction=1).fit(X, y)
    leaves = model.apply(X).ravel()
    assert len(set(leaves)) > 20
    expected = [y[leaves == leaf].mean() for leaf in leaves]
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-5)


def test_symmetric_trees_refuse_min_samples_leaf():
    with pytest.raises(ValueError, match="Set min_samples_leaf=1"):
        Regressor(grow_policy="symmetric", min_samples_leaf=2).fit(*make_discrete_data(100))
