from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.special import huber
from sklearn import metrics

from dtrees.metrics.base import PredictionBatch
from tests.metrics.blocks import evaluate_metric, make_regression_batch


def compute_huber_loss(targets, predictions, sample_weight):
    return np.average(huber(0.7, targets - predictions).mean(axis=1), weights=sample_weight)


REFERENCE_METRICS = {
    "mse": metrics.mean_squared_error,
    "rmse": metrics.root_mean_squared_error,
    "mae": metrics.mean_absolute_error,
    "mape": metrics.mean_absolute_percentage_error,
    "r2": metrics.r2_score,
    "pinball_loss@0.9": partial(metrics.mean_pinball_loss, alpha=0.9),
    "huber_loss@0.7": compute_huber_loss,
}


@pytest.mark.parametrize("n_targets", [1, 3])
def test_regression_metrics_match_reference_implementations(n_targets, weights):
    batch = make_regression_batch(n_targets, weights)
    args = batch.targets.T, np.exp(batch.margins.T)
    expected = {
        name: score(*args, sample_weight=weights) for name, score in REFERENCE_METRICS.items()
    }
    actual = {name: evaluate_metric(name, "regression", batch, [100]) for name in REFERENCE_METRICS}
    assert actual == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("name", "power", "offset"),
    [
        ("poisson_deviance", 1, 0.0),
        ("gamma_deviance", 2, 0.1),
        ("tweedie_deviance", 1.3, 0.0),
        ("tweedie_deviance", 3, 0.1),
        ("tweedie_deviance", 0, -1.0),
        ("tweedie_deviance", -1, -1.0),
    ],
)
def test_deviances_match_scikit_learn(name, power, offset, weights):
    batch = make_regression_batch(1, weights)
    batch = replace(batch, targets=np.floor(batch.targets) + offset)
    expected = metrics.mean_tweedie_deviance(
        batch.targets[0], np.exp(batch.margins[0]), sample_weight=weights, power=power
    )
    assert evaluate_metric(name, "regression", batch, power=power) == pytest.approx(
        expected, rel=1e-12
    )


@pytest.mark.parametrize(
    ("name", "target", "prediction", "message"),
    [
        ("poisson", -1.0, 1.0, "the target -1"),
        ("gamma", 0.0, 1.0, "the target 0"),
        ("tweedie", 1.0, -2.0, "positive predictions, but the smallest is -2"),
    ],
)
def test_deviance_error_names_the_value_outside_its_domain(name, target, prediction, message):
    batch = PredictionBatch(np.array([[target]]), np.array([[prediction]]), "identity")
    with pytest.raises(ValueError, match=message):
        evaluate_metric(name, "regression", batch)


def test_r2_is_invariant_to_a_large_offset(weights):
    targets, noise = np.random.default_rng(0).integers(1024, size=(2, 1, 600)) / 1024
    expected = metrics.r2_score(targets[0], (targets + noise / 4)[0], sample_weight=weights)
    batch = PredictionBatch(targets + 1e9, targets + noise / 4 + 1e9, "identity", weights)
    assert evaluate_metric("r2", "regression", batch, [100]) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(("error", "expected"), [(0.0, 1.0), (1.0, 0.0)])
def test_r2_of_a_constant_target_is_one_for_exact_predictions_and_zero_otherwise(
    error, expected, weights
):
    targets = np.full((1, 600), 0.1)
    batch = PredictionBatch(targets, targets + error, "identity", weights)
    assert evaluate_metric("r2", "regression", batch) == expected


@pytest.mark.parametrize("scale", [1.0, 1e-20])
@pytest.mark.parametrize(("weight", "expected"), [(1.0, np.nan), (0.0, 0.375)])
def test_mape_is_nan_if_a_zero_target_has_positive_weight(weight, expected, scale):
    targets, predictions = np.array([[0.0, 2, 4]]) * scale, np.array([[1.0, 1, 5]]) * scale
    batch = PredictionBatch(targets, predictions, "identity", np.array([weight, 1, 1]))
    assert evaluate_metric("mape", "regression", batch, [1]) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize("name", ["rmse", "r2", "mape"])
def test_overflow_error_suggests_rescaling(name):
    batch = PredictionBatch(np.array([[1e200, 1e-20]]), np.array([[0.0, 1e300]]), "identity")
    with pytest.raises(ValueError, match="Rescale"):
        evaluate_metric(name, "regression", batch)
