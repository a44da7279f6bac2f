import numpy as np
import pytest
from sklearn import ensemble as sklearn_ensemble
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import dtrees
from tests.forest.problems import make_labels, make_numeric_data, make_weights


@pytest.mark.parametrize(("n_classes", "depth", "learning_rate"), [(2, 1, 1.0), (5, 2, 0.5)])
def test_samme_matches_scikit_learn(n_classes, depth, learning_rate):
    X, y = make_numeric_data(800)
    y, parameters = make_labels(y, n_classes), {"n_estimators": 20, "learning_rate": learning_rate}
    actual = dtrees.AdaBoostClassifier(max_depth=depth, **parameters).fit(X, y, make_weights(800))
    expected = sklearn_ensemble.AdaBoostClassifier(
        DecisionTreeClassifier(max_depth=depth), **parameters
    )
    expected.fit(X, y, make_weights(800))
    np.testing.assert_allclose(actual.estimator_errors_, expected.estimator_errors_, rtol=1e-9)
    np.testing.assert_allclose(actual.estimator_weights_, expected.estimator_weights_, rtol=1e-9)
    np.testing.assert_allclose(
        actual.decision_function(X), expected.decision_function(X), atol=1e-9
    )
    np.testing.assert_allclose(
        actual.feature_importances_, expected.feature_importances_, atol=1e-6
    )
    stages = (list(model.staged_decision_function(X)) for model in (actual, expected))
    np.testing.assert_allclose(*stages, atol=1e-9)


def fit_reference_adaboost_r2(X, y, weight, loss, learning_rate, n_rounds):
    """Return the estimator weights, and the weighted median of each row."""
    tree_weights, predictions = [], []
    for _ in range(n_rounds):
        weight = weight / weight.sum()
        tree_predictions = DecisionTreeRegressor(max_depth=3).fit(X, y, weight).predict(X)
        error = np.abs(tree_predictions - y) / np.abs(tree_predictions - y).max()
        losses = {"linear": error, "square": error**2, "exponential": 1 - np.exp(-error)}[loss]
        beta = weight @ losses / (1 - weight @ losses)
        tree_weights.append(learning_rate * np.log(1 / beta))
        predictions.append(tree_predictions)
        weight = weight * beta ** ((1 - losses) * learning_rate)

    def compute_weighted_median(values):
        return min(
            value
            for value in values
            if np.sum(tree_weights, where=values <= value) >= sum(tree_weights) / 2
        )

    return tree_weights, [compute_weighted_median(values) for values in np.transpose(predictions)]


@pytest.mark.parametrize("loss", ["linear", "square", "exponential"])
def test_adaboost_r2_matches_a_reference_implementation_after_loading(loss, tmp_path):
    X, y = make_numeric_data(400)
    model = dtrees.AdaBoostRegressor(n_estimators=8, learning_rate=0.7, loss=loss)
    model.fit(X, y, make_weights(400)).save(tmp_path / "model")
    tree_weights, medians = fit_reference_adaboost_r2(X, y, make_weights(400), loss, 0.7, 8)
    np.testing.assert_allclose(model.estimator_weights_, tree_weights, rtol=1e-9)
    np.testing.assert_allclose(dtrees.load(tmp_path / "model").predict(X), medians, atol=1e-9)
    third_stage = list(model.staged_predict(X))[2]
    np.testing.assert_allclose(
        third_stage, fit_reference_adaboost_r2(X, y, make_weights(400), loss, 0.7, 3)[1], atol=1e-9
    )


@pytest.mark.parametrize("estimator_class", [dtrees.AdaBoostClassifier, dtrees.AdaBoostRegressor])
def test_boosting_stops_after_a_tree_with_zero_error(estimator_class):
    model = estimator_class().fit([[0], [1], [2]], [3, 3, 7])
    assert (model.estimator_weights_.tolist(), model.estimator_errors_.tolist()) == ([1], [0])
    assert model.predict([[0], [2]]).tolist() == [3, 7]


def test_a_first_tree_no_better_than_chance_raises():
    with pytest.raises(ValueError, match="no better than chance"):
        dtrees.AdaBoostClassifier().fit([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0])
