"""Boosting compared with closed-form results, XGBoost and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy.optimize import brentq
from scipy.special import softmax
from sklearn import ensemble, metrics

from dtrees import GradientBoostingClassifier, GradientBoostingRegressor
from tests.boosting.problems import make_continuous_data, make_discrete_data

pytestmark = pytest.mark.usefixtures("single_thread")


@pytest.mark.parametrize(
    ("reg_lambda", "gain", "left_value", "right_value"),
    [(0, 64, 12.8, 15.2), (1, 42.667, 13.2, 14.8)],
)
def test_stump_with_a_missing_value_matches_the_closed_form(
    reg_lambda, gain, left_value, right_value
):
    month = np.array([[2], [4], [6], [np.nan]])
    model = GradientBoostingRegressor(
        n_estimators=1, max_depth=1, learning_rate=0.3, reg_lambda=reg_lambda
    ).fit(month, [9, 11, 16, 20])
    (tree,) = model.ensemble_.trees
    assert model.ensemble_.base == [14]
    assert (tree.threshold[0], tree.missing[0]) == (5, 1)
    assert tree.gain[0] == pytest.approx(gain, abs=1e-3)
    assert model.predict(month) == pytest.approx([left_value, left_value, right_value, right_value])


def compute_softmax_derivatives(y_true, margins, sample_weight):
    """An objective for XGBoost with the hessian 2p(1 - p). Its built-in one uses |p - y|."""
    proba, weights = softmax(margins, axis=1), sample_weight[:, np.newaxis]
    indicators = np.eye(margins.shape[1])[y_true.astype(int)]
    return weights * (proba - indicators), weights * 2 * proba * (1 - proba)


@pytest.mark.parametrize("n_rows", [400, 5000], ids=["int64", "packed_32"])
@pytest.mark.parametrize("n_classes", [0, 2, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reg_lambda": 7.0, "gamma": 1.5, "min_child_weight": 6.0},
        {"reg_alpha": 1.5},
        {"max_delta_step": 0.8},
    ],
    ids=["default", "l2_and_gamma", "l1", "max_delta_step"],
)
def test_predictions_match_xgboost(n_rows, n_classes, options):
    X, y = make_discrete_data(n_rows)
    y = np.digitize(y, [0, 1][: n_classes - 1]) if n_classes else y
    weights = np.random.default_rng(0).uniform(0.5, 2, n_rows)
    options = {"reg_lambda": 1.0, "min_child_weight": 1.0} | options  # XGBoost's defaults.
    options |= {"n_estimators": 8, "max_depth": 3, "learning_rate": 0.3, "n_jobs": 1}
    actual = (GradientBoostingClassifier if n_classes else GradientBoostingRegressor)(**options)
    expected = (xgboost.XGBClassifier if n_classes else xgboost.XGBRegressor)(**options)
    if n_classes > 2:
        log_priors = np.log(np.bincount(y, weights) / weights.sum())
        expected.set_params(objective=compute_softmax_derivatives, base_score=log_priors.tolist())
    for model in (actual, expected):
        model.fit(X, y, sample_weight=weights)
    method = "predict_proba" if n_classes else "predict"
    np.testing.assert_allclose(getattr(actual, method)(X), getattr(expected, method)(X), atol=1e-4)


def test_multi_target_fit_equals_separate_fits():
    X, y = make_discrete_data(400)
    targets = np.column_stack([y, 1000 * y**2])
    joint_predictions = GradientBoostingRegressor(n_estimators=5).fit(X, targets).predict(X)
    for target, predicted in zip(targets.T, joint_predictions.T, strict=True):
        expected = GradientBoostingRegressor(n_estimators=5).fit(X, target).predict(X)
        np.testing.assert_array_equal(predicted, expected)


def test_first_order_boosting_matches_scikit_learn():
    X, y = make_discrete_data(400, missing_fraction=0)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    params = {"n_estimators": 6, "max_depth": 2, "learning_rate": 0.3}
    models = (
        GradientBoostingClassifier(newton=False, reg_lambda=0, min_child_weight=0, **params),
        ensemble.GradientBoostingClassifier(**params),
    )
    actual, expected = (model.fit(X, y > 0, weights).predict_proba(X) for model in models)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.93])
def test_quantile_loss_leaves_and_base_score_are_weighted_quantiles(quantile):
    X, y = make_discrete_data(1000)
    weights = np.random.default_rng(0).uniform(0.1, 5, len(y))
    model = GradientBoostingRegressor(
        loss="quantile", quantile=quantile, n_estimators=1, learning_rate=1, max_depth=2
    ).fit(X, y, weights)
    predicted = model.predict(X)

    def compute_quantile(rows):
        return np.quantile(y[rows], quantile, weights=weights[rows], method="inverted_cdf")

    assert model.ensemble_.base[0] == pytest.approx(compute_quantile(slice(None)), abs=1e-6)
    assert len(set(predicted)) == 4
    for value in set(predicted):
        assert value == pytest.approx(compute_quantile(predicted == value), abs=1e-6)


@pytest.mark.parametrize(
    ("dtrees_params", "xgboost_params", "metric"),
    [
        ({"loss": "poisson"}, {"objective": "count:poisson"}, metrics.mean_poisson_deviance),
        ({"loss": "gamma"}, {"objective": "reg:gamma"}, metrics.mean_gamma_deviance),
        (
            {"loss": "tweedie"},
            {"objective": "reg:tweedie"},
            lambda y, predicted: metrics.mean_tweedie_deviance(y, predicted, power=1.5),
        ),
        (
            {"loss": "absolute_error"},
            {"objective": "reg:absoluteerror"},
            metrics.mean_absolute_error,
        ),
        (
            {"subsample": 0.3, "sampling_method": "gradient_based"},
            {"subsample": 0.3},
            metrics.mean_squared_error,
        ),
    ],
    ids=["poisson", "gamma", "tweedie", "absolute", "gradient_based"],
)
def test_other_objectives_score_within_a_percent_of_xgboost(dtrees_params, xgboost_params, metric):
    X, signal = make_continuous_data(40_000)
    # Remove the x0 * x1 term. It has no main effect, so the round in which greedy splits first find
    # it is random.
    signal -= X[:, 0] * X[:, 1]
    y = np.random.default_rng(0).gamma(3, np.exp(np.tanh(signal)) / 3)
    params = {"n_estimators": 40, "max_depth": 4, "learning_rate": 0.2, "n_jobs": 1}
    models = (
        GradientBoostingRegressor(**params, **dtrees_params),
        xgboost.XGBRegressor(**params, **xgboost_params),
    )
    actual, expected = (
        metric(y[::2], model.fit(X[1::2], y[1::2]).predict(X[::2])) for model in models
    )
    assert actual <= 1.01 * expected


def test_custom_logistic_loss_matches_the_built_in_loss():
    def compute_logistic_derivatives(y, margins):
        probabilities = 1 / (1 + np.exp(-margins))
        return probabilities - y, probabilities * (1 - probabilities)

    X, y = make_discrete_data()
    labels = np.where(y > 0.5, "yes", "no")
    custom, built_in = (
        GradientBoostingClassifier(n_estimators=5, max_depth=3, loss=loss).fit(X, labels)
        for loss in (compute_logistic_derivatives, "log_loss")
    )
    np.testing.assert_allclose(custom.predict_proba(X), built_in.predict_proba(X), atol=1e-4)


def compute_pseudo_huber_derivatives(y, margins):
    scale = np.sqrt(1 + ((margins - y) / 20) ** 2)
    return (margins - y) / scale, scale**-3


def compute_poisson_derivatives(y, margins):
    return np.exp(margins) - y, np.exp(margins)


@pytest.mark.parametrize(
    ("loss", "bracket"),
    [(compute_pseudo_huber_derivatives, (0, 2000)), (compute_poisson_derivatives, (0, 10))],
)
def test_custom_loss_base_score_converges_far_from_zero(loss, bracket):
    X, y = make_discrete_data(400)
    y = 1000 + 10 * y
    base_score = GradientBoostingRegressor(loss=loss, n_estimators=1).fit(X, y).ensemble_.base
    assert base_score == pytest.approx(
        brentq(lambda margin: loss(y, margin)[0].sum(), *bracket), 1e-5
    )


def test_early_stopping_with_a_custom_loss_requires_eval_metric():
    with pytest.raises(ValueError, match="Set eval_metric"):
        GradientBoostingRegressor(loss=compute_poisson_derivatives).fit(*make_discrete_data(100))


def test_positive_and_negative_zero_are_one_class():
    X, _ = make_discrete_data(6)
    model = GradientBoostingClassifier(n_estimators=1).fit(X, [0.0, -0.0, -0.0, 0.0, 1.0, 1.0])
    assert model.ensemble_.base == pytest.approx(np.log(2 / 4))


def test_symmetric_tree_leaf_refit_respects_min_child_weight():
    X, y = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), np.array([0, 4, 20, 99])
    counts = [10, 10, 10, 1]
    model = GradientBoostingRegressor(
        loss="absolute_error", grow_policy="symmetric", n_estimators=1, learning_rate=1
    ).set_params(max_depth=2, min_child_weight=5)
    predicted = model.fit(np.repeat(X, counts, axis=0), np.repeat(y, counts)).predict(X)
    np.testing.assert_allclose(predicted, [0, 4, 20, 20])


def test_leaf_values_are_medians_with_more_than_1024_leaves():
    X, y = make_continuous_data(30_000)
    model = GradientBoostingRegressor(loss="absolute_error", n_estimators=1, learning_rate=1)
    model.set_params(max_depth=18, reg_lambda=0).fit(X, y + np.sin(1e4 * y))
    leaves = pd.Series(y + np.sin(1e4 * y)).groupby(model.apply(X).ravel())
    assert leaves.ngroups > 1024
    expected = leaves.transform("quantile", interpolation="lower")
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-5)


def test_class_weight_applies_to_the_internal_validation_set():
    X, y = make_discrete_data(400)
    model = GradientBoostingClassifier(learning_rate=0.3)
    expected = model.fit(X, y > 2, np.where(y > 2, 8.0, 1.0)).evals_result_
    assert model.set_params(class_weight={True: 8}).fit(X, y > 2).evals_result_ == expected


def test_log_exposure_offset_equals_exposure_weighted_rates():
    X, signal = make_discrete_data(400)
    rng = np.random.default_rng(0)
    exposure = rng.uniform(0.1, 3, len(X))
    counts = rng.poisson(exposure * np.exp(signal / 2) * 5)
    model = GradientBoostingRegressor(loss="poisson", n_estimators=5, max_depth=2)
    rates = model.fit(X, counts / exposure, exposure).predict(X)
    model.fit(X, counts, base_margin=np.log(exposure))
    np.testing.assert_allclose(model.predict(X, base_margin=0), rates, rtol=1e-4)
    with_offset = model.predict(X, base_margin=np.log(exposure))
    np.testing.assert_allclose(with_offset, rates * exposure, rtol=1e-4)


def test_class_weight_equals_per_row_sample_weight():
    X, y = make_discrete_data(400)
    labels = (y > 1).astype(int)
    weights = (len(y) / (2 * np.bincount(labels)))[labels]
    model = GradientBoostingClassifier(n_estimators=5, max_depth=2)
    expected = model.fit(X, labels, weights).predict_proba(X)
    for class_weight in ("balanced", dict(zip(labels.tolist(), weights, strict=True))):
        model.set_params(class_weight=class_weight).fit(X, labels)
        np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-6)
