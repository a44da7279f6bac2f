import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import tree as sklearn_tree

from dtrees import DecisionTreeClassifier, DecisionTreeRegressor
from tests.forest.problems import make_labels, make_mixed_data, make_numeric_data, make_weights

pytestmark = pytest.mark.usefixtures("single_thread")

GROWTH_LIMITS = [
    {},
    {"max_depth": 4},
    {"max_leaf_nodes": 23},
    {"min_samples_leaf": 7},
    {"min_samples_leaf": 0.02, "min_samples_split": 0.1},
    {"min_impurity_decrease": 0.002},
    {"min_weight_fraction_leaf": 0.02},
    {"ccp_alpha": 0.003},
]


@pytest.mark.parametrize("limits", GROWTH_LIMITS, ids=str)
@pytest.mark.parametrize("criterion", ["squared_error", "poisson"])
@pytest.mark.parametrize("n_targets", [1, 3])
def test_a_regressor_matches_scikit_learn(criterion, n_targets, limits):
    X, y = make_numeric_data(600)
    y = np.exp(np.column_stack([y, X[:, 3] / 100, y * X[:, 4] / 200])[:, :n_targets].squeeze() / 2)
    X[::7, 1] = np.nan
    actual = DecisionTreeRegressor(criterion=criterion, **limits).fit(X, y, make_weights(600))
    expected = sklearn_tree.DecisionTreeRegressor(criterion=criterion, **limits).fit(
        X, y, make_weights(600)
    )
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), rtol=1e-9)
    assert actual.get_n_leaves() == expected.get_n_leaves()


@pytest.mark.parametrize("limits", GROWTH_LIMITS[1:], ids=str)
@pytest.mark.parametrize("criterion", ["gini", "entropy"])
@pytest.mark.parametrize("n_classes", [2, 5])
def test_a_classifier_matches_scikit_learn(criterion, n_classes, limits):
    X, y = make_numeric_data(600)
    y, parameters = make_labels(y, n_classes), {"criterion": criterion, **limits}
    actual = DecisionTreeClassifier(**parameters).fit(X, y, make_weights(600))
    expected = sklearn_tree.DecisionTreeClassifier(**parameters).fit(X, y, make_weights(600))
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-9)


def test_class_weights_and_importances_match_scikit_learn():
    X, y = make_numeric_data(600)
    parameters = {"class_weight": {0: 3, 1: 0.5, 2: 1}, "max_depth": 3}
    actual = DecisionTreeClassifier(**parameters).fit(X, make_labels(y, 3))
    expected = sklearn_tree.DecisionTreeClassifier(**parameters).fit(X, make_labels(y, 3))
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-9)
    np.testing.assert_allclose(
        actual.feature_importances_, expected.feature_importances_, atol=1e-6
    )


@pytest.mark.parametrize("criterion", ["squared_error", "poisson"])
def test_the_pruning_path_matches_scikit_learn_and_each_alpha_reduces_the_leaf_count(criterion):
    X, y = make_numeric_data(300)
    parameters, y = {"criterion": criterion, "max_depth": 4}, np.exp(y)
    actual = DecisionTreeRegressor(**parameters).cost_complexity_pruning_path(X, y)
    expected = sklearn_tree.DecisionTreeRegressor(**parameters).cost_complexity_pruning_path(X, y)
    np.testing.assert_allclose(actual.ccp_alphas, expected.ccp_alphas, rtol=1e-5)
    np.testing.assert_allclose(actual.impurities, expected.impurities, rtol=1e-5)
    models = (DecisionTreeRegressor(**parameters, ccp_alpha=alpha) for alpha in actual.ccp_alphas)
    leaf_counts = [model.fit(X, y).get_n_leaves() for model in models]
    assert leaf_counts == sorted(set(leaf_counts), reverse=True)
    assert leaf_counts[-1] == 1


@pytest.mark.parametrize("estimator_class", [DecisionTreeClassifier, DecisionTreeRegressor])
def test_zero_gain_splits_allow_fitting_xor(estimator_class):
    X, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 1, 1, 0])
    assert estimator_class().fit(X, y).predict(X).tolist() == y.tolist()


def test_rounding_error_does_not_split_a_node_with_a_constant_target():
    X, _ = make_numeric_data(2000)
    model = DecisionTreeRegressor().fit(X, np.where(X[:, 0] > 50, 0.1, 1e5 / 3), make_weights(2000))
    assert model.get_n_leaves() == 2


@pytest.mark.parametrize(("offset", "scale"), [(1e9, 1), (0, 1e-25), (0, 1e25)])
def test_leaves_do_not_depend_on_target_offset_or_scale(offset, scale):
    X, y = make_numeric_data(500)
    model = DecisionTreeRegressor(max_depth=3)
    expected = model.fit(X, y).apply(X)
    np.testing.assert_array_equal(model.fit(X, offset + scale * y).apply(X), expected)


def test_a_binary_categorical_split_finds_the_optimal_partition():
    names = np.array([*"abcdef", None])[np.arange(70) % 7]
    frame = pd.DataFrame({"name": names, "y": np.isin(np.arange(70) % 7, [0, 3, 6])})
    model = DecisionTreeClassifier().fit(frame, "y")
    assert model.get_n_leaves() == 2
    assert model.predict(frame).tolist() == frame["y"].tolist()


@pytest.mark.parametrize("split", ["binary", "multiway"])
def test_a_full_depth_tree_fits_a_mixed_table_exactly(split):
    X, y = make_mixed_data(3000)
    model = DecisionTreeRegressor(categorical_split=split).fit(X, y)
    np.testing.assert_allclose(model.predict(X), y, atol=1e-9)


def test_a_sparse_matrix_matches_scikit_learn_on_dense_input():
    X = scipy.sparse.random_array((500, 400), density=0.02, rng=0, format="csr")
    y = X @ np.random.default_rng(0).normal(size=400)
    actual = DecisionTreeRegressor(max_depth=6).fit(X, y)
    expected = sklearn_tree.DecisionTreeRegressor(max_depth=6).fit(X.toarray(), y)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X.toarray()), atol=1e-9)


def test_depthwise_growth_completes_each_level_before_the_next():
    X, y = make_numeric_data(600)
    model = DecisionTreeRegressor(max_leaf_nodes=8, grow_policy="depthwise").fit(X, y)
    expected = sklearn_tree.DecisionTreeRegressor(max_depth=3).fit(X, y).predict(X)
    np.testing.assert_allclose(model.predict(X), expected)


def test_pure_leaves_of_the_same_class_share_one_row_of_values():
    X, y = make_numeric_data(3000)
    X[:, 5] = np.arange(3000)
    model = DecisionTreeClassifier().fit(X, make_labels(y, 600))
    assert model.get_n_leaves() > 2000
    assert model.ensemble_.trees[0].values.shape == (600, 600)


@pytest.mark.parametrize(("y", "message"), [([1, -1], "negative"), ([0, 0], "positive value")])
def test_poisson_rejects_negative_or_all_zero_targets(y, message):
    with pytest.raises(ValueError, match=message):
        DecisionTreeRegressor(criterion="poisson").fit([[0], [1]], y)
