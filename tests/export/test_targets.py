"""Exports of boosted models with several quantiles, several labels or soft labels."""

import numpy as np
import pandas as pd
import pytest
import xgboost

from dtrees import GradientBoostingClassifier, GradientBoostingRegressor
from tests.export.runtimes import export_xgboost, load_onnx

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3)).astype(np.float32)
Y = X[:, 0] + RNG.normal(size=200)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


def load_estimator(estimator_class, model, directory):
    estimator = estimator_class(n_jobs=1)
    estimator.load_model(export_xgboost(model.ensemble_, directory))
    return estimator


@pytest.mark.parametrize("quantiles", [[0.1, 0.5, 0.9], [1e-5, 0.5, 0.5 + 1e-9]])
def test_quantiles_are_sorted_after_the_base_margin_is_added(tmp_path, quantiles):
    model = GradientBoostingRegressor(n_estimators=3, loss="quantile", quantile=quantiles)
    model.fit(X, Y, base_margin=X / 10)
    margins = model.predict_margin(X, base_margin=3 * X)
    assert (np.diff(margins) < 0).any()
    regressor = load_estimator(xgboost.XGBRegressor, model, tmp_path)
    assert_close(regressor.predict(X, base_margin=3 * X), np.sort(margins))
    assert_close(regressor.predict(X, base_margin=3 * X, output_margin=True), margins)
    outputs = load_onnx(model.ensemble_, tmp_path).run(None, {"X": X, "base_margin": 3 * X})
    assert_close(outputs, [np.sort(margins), margins])


@pytest.mark.parametrize("label_count", [2, 3])
def test_multilabel_indicators_and_probabilities_match(tmp_path, label_count):
    model = GradientBoostingClassifier(n_estimators=3).fit(X, X[:, :label_count] > 0)
    classifier = load_estimator(xgboost.XGBClassifier, model, tmp_path)
    np.testing.assert_array_equal(classifier.predict(X), model.predict(X))
    assert_close(classifier.predict_proba(X), model.predict_proba(X))
    prediction, _ = load_onnx(model.ensemble_, tmp_path).run(None, {"X": X})
    assert_close(prediction, model.predict_proba(X))


def test_soft_label_predictions_match(tmp_path):
    model = GradientBoostingRegressor(n_estimators=3, loss="log_loss").fit(X, np.sin(Y) ** 2)
    assert_close(load_estimator(xgboost.XGBRegressor, model, tmp_path).predict(X), model.predict(X))
    prediction, _ = load_onnx(model.ensemble_, tmp_path).run(None, {"X": X})
    assert_close(prediction[:, 0], model.predict(X))


def test_ordered_categories_are_matched_by_value(tmp_path):
    levels = pd.cut(X[:, 0], 4, labels=["low", "medium", "high", "extreme"])
    frame = pd.DataFrame({"level": levels})
    model = GradientBoostingRegressor(n_estimators=3).fit(frame, Y)
    regressor = load_estimator(xgboost.XGBRegressor, model, tmp_path)
    assert_close(regressor.predict(frame), model.predict(frame))
    prediction, _ = load_onnx(model.ensemble_, tmp_path).run(None, {"level": levels.to_numpy()})
    assert_close(prediction[:, 0], model.predict(frame))
