"""Fits with default regularization are invariant to the scale of the weights and targets."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import r2_score

from dtrees import GradientBoostingClassifier, GradientBoostingRanker, GradientBoostingRegressor
from tests.boosting.problems import has_same_trees

pytestmark = pytest.mark.usefixtures("single_thread")

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.random((400, 2)), RNG.integers(0, 6, 400)])
MEANS = np.exp(2 * X[:, 0] + X[:, 2] % 2)
Y = MEANS * RNG.gamma(20, 0.05, 400)
WEIGHTS = RNG.lognormal(size=400)
PARAMS = {"n_estimators": 12, "learning_rate": 0.3, "max_depth": 3, "categorical_features": [2]}


@pytest.mark.parametrize(
    "model",
    [
        GradientBoostingRegressor(**PARAMS),
        GradientBoostingRegressor(**PARAMS | {"n_estimators": None}),
        GradientBoostingRegressor(**PARAMS, loss="huber", grow_policy="symmetric"),
        GradientBoostingRegressor(**PARAMS, loss="poisson", newton=False),
        GradientBoostingRegressor(**PARAMS, subsample=0.5, sampling_method="gradient_based"),
        GradientBoostingClassifier(**PARAMS, class_weight="balanced"),
        GradientBoostingRanker(**PARAMS),
    ],
    ids=["fixed", "automatic", "huber", "first_order", "gradient_based", "classifier", "ranker"],
)
def test_margins_are_invariant_to_weight_scale(model):
    y = Y if isinstance(model, GradientBoostingRegressor) else Y > 4
    group = np.arange(400) // 10 if isinstance(model, GradientBoostingRanker) else None
    expected, *actual = (
        model.fit(X, y, WEIGHTS * scale, group=group).predict_margin(X) for scale in (1, 1e-6, 1e6)
    )
    assert expected.std() > 0.3
    np.testing.assert_allclose(actual, [expected] * 2, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_equal_class_weights_match_an_unweighted_fit(scale):
    weighted = GradientBoostingClassifier(**PARAMS, class_weight={False: scale, True: scale})
    expected = GradientBoostingClassifier(**PARAMS).fit(X, Y > 4).predict_proba(X)
    np.testing.assert_allclose(weighted.fit(X, Y > 4).predict_proba(X), expected, atol=1e-9)


@pytest.mark.parametrize(
    ("weights", "expected_unit"),
    [
        ([0, 1, 2, 7], 1),
        ([0, 0.1, 0.2, 0.7], 0.1),
        ([0, 2, 3, 4], 3),
        ([1, 100, 100, 100], 75.25),
        ([1, 1, 1, 1e12], 4 * 1e3),
    ],
)
def test_default_penalties_are_multiples_of_the_weight_unit(weights, expected_unit):
    model = GradientBoostingRegressor(n_estimators=1).fit(X[:4], Y[:4], weights)
    actual = [
        model.params_[name] for name in ("reg_lambda", "min_child_weight", "category_smoothing")
    ]
    assert actual == pytest.approx(expected_unit * np.array([1, 1, 10]))
    assert model.ensemble_.trees[0].weight[0] == pytest.approx(sum(weights))


def test_outlier_weight_does_not_prevent_learning_from_the_other_rows():
    model = GradientBoostingRegressor(n_estimators=60).fit(X, Y, np.r_[1e7, WEIGHTS[1:]])
    assert model.score(X, MEANS) > 0.9


@pytest.mark.parametrize(
    "loss", ["poisson", "gamma", "tweedie", "absolute_error", "quantile", "huber"]
)
@pytest.mark.parametrize("n_estimators", [12, None])
def test_predictions_scale_with_each_target(loss, n_estimators):
    model = GradientBoostingRegressor(**PARAMS | {"n_estimators": n_estimators}, loss=loss)
    targets, scales = np.column_stack([Y, Y + 9 * X[:, 1]]), np.array([2.0**-14, 2.0**14])
    expected = model.fit(X, targets).predict(X)
    actual = model.fit(X, targets * scales).predict(X) / scales
    assert r2_score(targets, expected) > 0.8
    assert r2_score(expected, actual) > 0.99


def test_small_poisson_target_is_learned_with_offsets_and_after_a_warm_start():
    offsets, y = np.log(WEIGHTS), 1e-4 * Y * WEIGHTS
    expected = GradientBoostingRegressor(**PARAMS, loss="poisson").fit(X, y, base_margin=offsets)
    assert r2_score(1e-4 * MEANS, expected.predict(X, base_margin=0 * offsets)) > 0.9
    model = (
        clone(expected).set_params(n_estimators=3, warm_start=True).fit(X, y, base_margin=offsets)
    )
    assert has_same_trees(
        model.set_params(n_estimators=12).fit(X, y, base_margin=offsets), expected
    )


def test_huber_delta_is_a_quantile_of_each_targets_nonzero_residuals():
    targets = np.zeros((400, 2))
    targets[:21, 0], targets[:11, 1] = np.arange(1, 22), -1000 * np.arange(1, 12)
    model = GradientBoostingRegressor(n_estimators=1, loss="huber").fit(X, targets)
    assert model.params_["huber_delta"] == [19, 10_000]
    errors, deltas = np.abs(targets - model.predict(X)), np.array(model.params_["huber_delta"])
    expected = np.where(errors < deltas, errors**2 / 2, deltas * (errors - deltas / 2)).mean()
    assert model.evaluate(X, targets)["huber_loss"] == pytest.approx(expected)


def test_huber_delta_much_smaller_than_the_residuals_does_not_underfit():
    model = GradientBoostingRegressor(n_estimators=100, loss="huber", huber_delta=1).fit(X, 1e5 * Y)
    assert model.score(X, 1e5 * MEANS) > 0.8


def test_early_stopping_on_several_targets_divides_each_metric_by_its_initial_value():
    targets = np.column_stack([1e6 * WEIGHTS, Y])
    model = GradientBoostingRegressor(**PARAMS, early_stopping_rounds=3)
    model.fit(X[:300], targets[:300], eval_set=(X[300:], targets[300:]))
    final_rmse, initial_rmse = (
        np.sqrt(np.mean((targets[300:] - predicted) ** 2, axis=0))
        for predicted in (model.predict(X[300:]), targets[:300].mean(axis=0))
    )
    history = model.evals_result_["validation_0"]["relative_rmse"]
    assert min(history) == pytest.approx(np.mean(final_rmse / initial_rmse))
