import numpy as np
import pandas as pd
import pytest
import xgboost

from dtrees import GradientBoostingClassifier, GradientBoostingRegressor
from tests.export.runtimes import load_onnx, load_xgboost

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 2)).astype(np.float32)
BASE_MARGINS = RNG.normal(size=(200, 3)).astype(np.float32)
COUNTS = RNG.poisson(np.exp(1 + X / 2))
LABELS = np.digitize(X[:, 0], [-1, 0])
#: An estimator, its target and its number of outputs.
CASES = {
    "identity": (GradientBoostingRegressor(n_estimators=4), COUNTS[:, 0], 1),
    "two targets": (GradientBoostingRegressor(n_estimators=4), COUNTS, 2),
    "exp": (GradientBoostingRegressor(n_estimators=4, loss="poisson"), COUNTS, 2),
    "logistic": (GradientBoostingClassifier(n_estimators=4), LABELS > 0, 1),
    "softmax": (GradientBoostingClassifier(n_estimators=4), LABELS, 3),
}


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.squeeze(), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_xgboost_and_onnx_add_base_margin_to_the_base_score(tmp_path, name):
    model, target, output_count = CASES[name]
    model.fit(X, target, base_margin=BASE_MARGINS[:, :output_count].squeeze())
    base_margin = BASE_MARGINS[::-1, :output_count].squeeze().copy()
    expected = getattr(model, "predict_proba", model.predict)(X, base_margin=base_margin)
    expected = expected[:, 1] if name == "logistic" else expected
    booster = load_xgboost(model.ensemble_, tmp_path)
    assert_close(booster.predict(xgboost.DMatrix(X, base_margin=base_margin)), expected)
    assert_close(booster.inplace_predict(X, base_margin=base_margin), expected)
    session = load_onnx(model.ensemble_, tmp_path)
    prediction, margin = session.run(["prediction", "margin"], {"X": X, "base_margin": base_margin})
    assert_close(prediction, expected)
    assert_close(margin, model.predict_margin(X, base_margin=base_margin))
    with pytest.raises(ValueError, match="base_margin"):
        session.run(None, {"X": X})


def test_onnx_has_one_input_per_base_margin_column(tmp_path):
    frame = pd.DataFrame({"a": X[:, 0], "margin": BASE_MARGINS[:, 0], "X": BASE_MARGINS[:, 1]})
    model = GradientBoostingRegressor(n_estimators=4)
    model.fit(frame, COUNTS, base_margin=["margin", "X"])
    # The feature matrix is the input "X", so the base margin column "X" is renamed to "X_".
    inputs = {"X": X[:, :1], "margin": BASE_MARGINS[:, 0], "X_": BASE_MARGINS[:, 1]}
    (actual,) = load_onnx(model.ensemble_, tmp_path).run(["prediction"], inputs)
    assert_close(actual, model.predict(frame))


def test_onnx_base_margin_input_name_does_not_collide_with_a_feature_name(tmp_path):
    frame = pd.DataFrame({"base_margin": X[:, 0], "town": np.resize(["a", "b"], len(X))})
    model = GradientBoostingRegressor(n_estimators=4)
    model.fit(frame, COUNTS[:, 0], base_margin=BASE_MARGINS[:, 0])
    inputs = {name: frame[name].to_numpy() for name in frame} | {"base_margin_": BASE_MARGINS[:, 0]}
    (actual,) = load_onnx(model.ensemble_, tmp_path).run(["prediction"], inputs)
    assert_close(actual, model.predict(frame, base_margin=BASE_MARGINS[:, 0]))
