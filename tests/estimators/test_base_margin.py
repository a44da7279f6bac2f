"""A model that was trained with `base_margin` requires it in every later call."""

import functools

import numpy as np
import pandas as pd
import pytest

import dtrees
from tests.estimators.fitted_models import FEATURES, TEST, TRAIN, get_offset_model, make_estimator

X_TEST, OFFSETS = TEST[FEATURES], TEST.offset.to_numpy()
METHOD_CALLS = {
    "predict": lambda model, X, **options: model.predict(X, **options),
    "staged": lambda model, X, **options: list(model.staged_predict(X, **options))[-1],
    "shap": lambda model, X, **options: model.shap_values(X, **options).base_values,
    "evaluate": lambda model, X, **options: model.evaluate(X, TEST.amount, **options)["mse"],
    "score": lambda model, X, **options: model.score(X, TEST.amount, **options),
    "dependence": lambda model, X, **options: model.partial_dependence(X, 0, **options).average,
    "permutation": lambda model, X, **options: model.permutation_importances(
        X, TEST.amount, n_repeats=1, **options
    )["permutation"].to_numpy(),
}


@functools.cache
def fit_with_offset_array():
    model = make_estimator("GradientBoostingRegressor")
    return model.fit(TRAIN[FEATURES], TRAIN.amount, base_margin=TRAIN.offset.to_numpy())


@pytest.mark.parametrize("call", METHOD_CALLS.values(), ids=METHOD_CALLS)
def test_every_method_requires_base_margin_as_a_column_an_array_or_zero(call):
    column_model, array_model = get_offset_model(), fit_with_offset_array()
    with pytest.raises(ValueError, match=r"no column 'offset'.*base_margin=0"):
        call(column_model, X_TEST)
    with pytest.raises(ValueError, match=r"trained with base_margin.*base_margin=0"):
        call(array_model, TEST)
    expected = call(column_model, TEST)
    np.testing.assert_allclose(call(array_model, TEST, base_margin="offset"), expected)
    np.testing.assert_allclose(call(array_model, X_TEST, base_margin=OFFSETS), expected)
    without_offset = call(column_model, TEST, base_margin=0)
    np.testing.assert_allclose(call(array_model, X_TEST, base_margin=0 * OFFSETS), without_offset)
    assert not np.allclose(without_offset, expected)


def test_partial_dependence_averages_predictions_with_their_offsets():
    model = get_offset_model()
    dependence = model.partial_dependence(TEST, "town")
    towns = dependence.grids[0].to_pylist()
    means_without_offset = [
        model.predict(TEST.assign(town=town), base_margin=0).mean() for town in towns
    ]
    assert dependence.average == pytest.approx(np.add(means_without_offset, OFFSETS.mean()))


def test_predict_to_requires_base_margin_after_loading(tmp_path):
    fit_with_offset_array().save(tmp_path / "model")
    model = dtrees.load(tmp_path / "model")
    with pytest.raises(ValueError, match="base_margin"):
        model.predict_to(TEST, tmp_path / "scores.parquet")
    model.predict_to(TEST, tmp_path / "scores.parquet", base_margin="offset")
    expected = model.predict(X_TEST, base_margin=0) + OFFSETS
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "scores.parquet").prediction, expected)
    assert model.apply(X_TEST).shape == (len(X_TEST), 6)


def test_an_extra_array_column_is_not_used_as_base_margin():
    frame = TRAIN[["noise", "offset", "amount"]]
    model = make_estimator("GradientBoostingRegressor").fit(frame, "amount", base_margin="offset")
    for n_columns in (1, 2):
        with pytest.raises(ValueError, match="no column 'offset'"):
            model.predict(np.zeros((3, n_columns)))


def test_a_masked_base_margin_is_rejected_as_missing():
    masked = np.ma.masked_less(OFFSETS, 0)
    for name in ("predict", "evaluate"):
        with pytest.raises(ValueError, match=r"base_margin is missing"):
            METHOD_CALLS[name](get_offset_model(), X_TEST, base_margin=masked)


@pytest.mark.parametrize("base_margin", ["offset", TRAIN.offset.to_numpy()], ids=["name", "array"])
def test_eval_set_and_warm_start_require_base_margin(base_margin):
    model = make_estimator("GradientBoostingRegressor", warm_start=True)
    rows = TRAIN[[*FEATURES, "offset"]] if isinstance(base_margin, str) else TRAIN[FEATURES]
    with pytest.raises(ValueError, match="trained with base_margin"):
        model.fit(rows, TRAIN.amount, base_margin=base_margin, eval_set=(X_TEST, TEST.amount))
    model.fit(rows, TRAIN.amount, base_margin=base_margin).set_params(n_estimators=8)
    with pytest.raises(ValueError, match="trained with base_margin"):
        model.fit(TRAIN[FEATURES], TRAIN.amount)


def test_a_warm_start_uses_the_offset_column_of_the_first_fit():
    rows = TRAIN[[*FEATURES, "offset", "amount"]]
    model = make_estimator("GradientBoostingRegressor", n_estimators=3, warm_start=True)
    model.fit(rows, "amount", base_margin="offset").set_params(n_estimators=6).fit(rows, "amount")
    np.testing.assert_array_equal(model.predict(TEST), get_offset_model().predict(TEST))
