"""Forests sample rows in proportion to `sample_weight`, and trees are invariant to its scale."""

import numpy as np
import pytest
import scipy.stats
from sklearn import ensemble as sklearn_ensemble
from sklearn.base import clone, is_classifier
from sklearn.metrics import r2_score, recall_score

import dtrees
from dtrees.forest.bootstrap import WeightedBootstrapSampler, decode_sampler
from dtrees.numerics.random import compute_row_keys
from tests.forest.problems import have_equal_trees, make_labels, make_numeric_data, make_weights

pytestmark = pytest.mark.usefixtures("single_thread")

SAMPLING_PARAMETERS = [{}, {"max_samples": 200}, {"bootstrap": False, "max_samples": 0.4}]


def make_row_keys(n_rows):
    return compute_row_keys(np.arange(n_rows, dtype=np.uint64))


def make_imbalanced_data(n_rows, intercept):
    rng = np.random.default_rng(3)
    X = rng.normal(size=(n_rows, 4))
    return X, 2 * X[:, 0] + intercept + rng.logistic(size=n_rows) > 0


@pytest.mark.parametrize("rate", [0.05, 1.0, 9.5, 40.0, 3000.0])
def test_draw_counts_follow_the_poisson_distribution_at_any_rate(rate):
    _, counts = WeightedBootstrapSampler(rate, True, draw_rate=rate).draw_rows(
        make_row_keys(20_000), np.ones(20_000)
    )
    values = np.unique(counts)
    empirical_cdf = np.searchsorted(np.sort(counts), values, side="right") / len(counts)
    np.testing.assert_allclose(empirical_cdf, scipy.stats.poisson.cdf(values, rate), atol=0.012)


@pytest.mark.parametrize("sampling", SAMPLING_PARAMETERS, ids=str)
def test_a_single_leaf_predicts_the_weighted_mean(sampling):
    X = np.random.default_rng(0).random((5000, 2))
    has_large_weight = np.arange(5000) % 50 == 0
    y, weight = np.where(has_large_weight, 1.0, 0.0), np.where(has_large_weight, 490.0, 1.0)
    model = dtrees.BaggingRegressor(n_estimators=40, min_samples_split=5001, **sampling)
    assert model.fit(X, y, weight).predict(X[:1]) == pytest.approx(10 / 11, abs=0.01)


def test_weighted_r2_with_small_max_samples_is_comparable_to_scikit_learn():
    X = np.random.default_rng(0).random((6000, 2))
    has_large_weight = X[:, 1] < 0.01
    y, weight = np.where(has_large_weight, X[:, 0], -1.0), np.where(has_large_weight, 1000.0, 1.0)
    actual, expected = (
        library.RandomForestRegressor(n_estimators=30, max_samples=200, random_state=0)
        .fit(X, y, weight)
        .score(X, y, weight)
        for library in (dtrees, sklearn_ensemble)
    )
    assert actual > expected - 0.02


def test_recall_with_balanced_class_weight_matches_scikit_learn():
    X, y = make_imbalanced_data(12_000, intercept=-3.5)
    actual, expected = (
        library.RandomForestClassifier(n_estimators=41, class_weight="balanced", random_state=0)
        .fit(X[:2000], y[:2000])
        .predict(X[2000:])
        for library in (dtrees, sklearn_ensemble)
    )
    assert recall_score(y[2000:], actual) == pytest.approx(
        recall_score(y[2000:], expected), abs=0.04
    )


def test_inclusion_probabilities_without_replacement_match_numpy_choice():
    weight, rng = np.tile([0.0, 1.0, 4.0, 30.0], 250), np.random.default_rng(0)
    model = dtrees.BaggingRegressor(n_estimators=40, bootstrap=False, max_samples=400, max_depth=1)
    model.fit(*make_numeric_data(1000), weight)
    normalized_weight = weight / 32  # 32 is the power of two nearest to the largest weight.
    samplers = map(decode_sampler, model.ensemble_.metadata["bags"])
    actual = np.mean(
        [sampler.draw_rows(make_row_keys(1000), normalized_weight)[0] for sampler in samplers],
        axis=0,
    )
    samples = [rng.choice(1000, 400, replace=False, p=weight / weight.sum()) for _ in range(40)]
    expected = np.bincount(np.concatenate(samples) % 4) / 40 / 250
    np.testing.assert_allclose(actual.reshape(-1, 4).mean(axis=0), expected, atol=0.02)


@pytest.mark.parametrize("sampling", SAMPLING_PARAMETERS, ids=str)
@pytest.mark.parametrize(
    "weight", [np.full(500, 0.3), make_weights(500)], ids=["constant", "varied"]
)
def test_rows_of_zero_weight_are_equivalent_to_absent_rows(sampling, weight):
    X, y = make_numeric_data(1000)
    X = X // 40  # Every value occurs in the first 500 rows, so the bins are equal.
    model = dtrees.RandomForestRegressor(n_estimators=3, oob_score=True, **sampling)
    expected = clone(model).fit(X[:500], y[:500], weight)
    model.fit(X, y, np.r_[weight, np.zeros(500)])
    np.testing.assert_allclose(model.predict(X), expected.predict(X), atol=1e-9)
    assert model.oob_score_ == pytest.approx(expected.oob_score_)


@pytest.mark.parametrize("sampling", SAMPLING_PARAMETERS, ids=str)
def test_unit_weights_match_an_unweighted_fit(sampling):
    X, y = make_numeric_data(500)
    model = dtrees.RandomForestRegressor(n_estimators=3, **sampling)
    assert have_equal_trees(clone(model).fit(X, y, np.ones(500)), model.fit(X, y))


def test_a_rarely_drawn_row_with_a_large_target_does_not_overflow():
    X = np.arange(200.0)[:, np.newaxis]
    y, weight = np.where(X[:, 0] == 0, 1e9, 0.0), np.where(X[:, 0] == 0, 0.01, 1.0)
    model = dtrees.BaggingRegressor(n_estimators=500).fit(X, y, weight)
    values = np.concatenate([tree.values[:, 0] for tree in model.ensemble_.trees])
    assert set(values.tolist()) == {0.0, 1e9}


@pytest.mark.parametrize(
    "model",
    [
        dtrees.DecisionTreeClassifier(class_weight="balanced", min_weight_fraction_leaf=0.002),
        dtrees.DecisionTreeRegressor(min_impurity_decrease=1e-4, ccp_alpha=2e-4),
        dtrees.AdaBoostClassifier(n_estimators=5, max_depth=6),
        dtrees.AdaBoostRegressor(n_estimators=5),
        dtrees.ExtraTreesClassifier(n_estimators=3),
        dtrees.RandomForestClassifier(n_estimators=3, max_samples=0.5),
        dtrees.BaggingClassifier(n_estimators=3, bootstrap=False, max_samples=0.5),
    ],
    ids=repr,
)
def test_predictions_are_invariant_to_weight_scale(model):
    X, y = make_numeric_data(1000)
    y = make_labels(y, 3) if is_classifier(model) else y
    # With few distinct weights, many splits have equal gains.
    weight = np.random.default_rng(0).choice([0.0, 3.0, 7.0, 10.0], 1000)
    X_test, _ = make_numeric_data(2000, seed=1)
    expected = clone(model).fit(X, y, weight).predict(X_test)
    for factor in (1 / weight.sum(), 1e6, 1e-25):
        np.testing.assert_array_equal(model.fit(X, y, weight * factor).predict(X_test), expected)


def test_node_weights_of_a_single_tree_are_sums_of_sample_weight():
    model = dtrees.DecisionTreeRegressor().fit([[0], [1], [1]], [0.0, 1.0, 1.0], [30, 70, 110])
    assert model.ensemble_.trees[0].weight.tolist() == [210, 30, 180]


@pytest.mark.parametrize("sampling", SAMPLING_PARAMETERS, ids=str)
def test_out_of_bag_predictions_exclude_the_trees_fitted_on_the_row(sampling):
    # A full-depth tree reproduces a unique target exactly if, and only if, it drew the row.
    X, y, weight = np.arange(250.0)[:, np.newaxis], np.arange(250.0), make_weights(250)
    model = dtrees.BaggingRegressor(n_estimators=30, oob_predictions=True, **sampling)
    model.fit(X, y, weight)
    trees_and_leaves = zip(model.ensemble_.trees, model.apply(X).T, strict=True)
    tree_predictions = np.array(
        [tree.values[tree.child[leaves], 0] for tree, leaves in trees_and_leaves]
    )
    expected = (
        np.ma.array(tree_predictions, mask=np.isclose(tree_predictions, y))
        .mean(axis=0)
        .filled(np.nan)
    )
    np.testing.assert_allclose(model.oob_prediction_, expected)
    assert 1 - model.oob_score_ == pytest.approx(1 - r2_score(y, expected, sample_weight=weight))


def test_the_out_of_bag_score_is_unbiased_if_a_class_is_rarely_out_of_bag():
    X, y = make_imbalanced_data(16_000, intercept=-3.2)
    model = dtrees.RandomForestClassifier(n_estimators=25, class_weight="balanced")
    model.set_params(oob_predictions=True).fit(X[:6000], y[:6000])
    assert np.isnan(model.oob_decision_function_[y[:6000], 0]).mean() > 0.5
    assert model.oob_score_ == pytest.approx(model.score(X[6000:], y[6000:]), abs=0.015)


def test_the_out_of_bag_score_is_nan_if_a_fifth_of_the_weight_is_in_every_bag():
    weight = np.where(np.arange(500) < 5, 25.0, 1.0)
    model = dtrees.RandomForestRegressor(n_estimators=5, oob_score=True)
    assert np.isnan(model.fit(*make_numeric_data(500), weight).oob_score_)


@pytest.mark.parametrize("n_rows", [1500, 300_000])
def test_cuts_are_invariant_to_weight_scale(n_rows):
    rng = np.random.default_rng(0)
    X, weight = rng.normal(size=(n_rows, 1)), rng.choice([0.0, 1.0, 2.0, 3.0], n_rows)
    model = dtrees.DecisionTreeRegressor(max_depth=12)
    expected = clone(model).fit(X, X[:, 0], weight).predict(X)
    for factor in (1 / weight.sum(), 1e6, 1e-25):
        np.testing.assert_array_equal(model.fit(X, X[:, 0], weight * factor).predict(X), expected)
