"""Estimators restored by pickle, joblib and skops.

Release 0.1.0 wrote the files in `released`: two pickles, their training rows and their margins.
"""

import copy
import io
import json
import pickle
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io

import dtrees
from tests.estimators.fitted_models import (
    ESTIMATOR_NAMES,
    FEATURES,
    TEST,
    TRAIN,
    get_fitted_model,
    get_offset_model,
)

RELEASED_DIRECTORY = Path(__file__).with_name("released")


def restore_with_pickle(model):
    return pickle.loads(pickle.dumps(model))


def restore_with_joblib(model):
    joblib.dump(model, buffer := io.BytesIO())
    return joblib.load(io.BytesIO(buffer.getvalue()))


def restore_with_skops(model):
    payload = skops.io.dumps(model)
    return skops.io.loads(payload, trusted=skops.io.get_untrusted_types(data=payload))


RESTORE_FUNCTIONS = [restore_with_pickle, restore_with_joblib, restore_with_skops, copy.deepcopy]


@pytest.mark.parametrize("restore", RESTORE_FUNCTIONS)
def test_every_estimator_is_restored_exactly(restore, tmp_path):
    for model in [*map(get_fitted_model, ESTIMATOR_NAMES), get_offset_model()]:
        restored = restore(model)
        np.testing.assert_array_equal(restored.predict(TEST), model.predict(TEST), strict=True)
        assert restored.get_params() == model.get_params()
        assert vars(restored).keys() == vars(model).keys()
        model.save(tmp_path / "original")
        restored.save(tmp_path / "restored")
        assert (tmp_path / "restored").read_bytes() == (tmp_path / "original").read_bytes()


@pytest.mark.parametrize("restore", RESTORE_FUNCTIONS)
def test_state_that_the_model_file_omits_is_restored(restore):
    parameters = {"n_jobs": 1, "oob_predictions": True, "class_weight": {0: 1, 1: 2, 2: 1}}
    model = dtrees.RandomForestClassifier(n_estimators=3, **parameters)
    restored = restore(model.fit(TRAIN[FEATURES], TRAIN.grade))
    assert restored.get_params() == model.get_params()
    np.testing.assert_array_equal(restored.oob_decision_function_, model.oob_decision_function_)
    assert restore(dtrees.DecisionTreeRegressor(max_depth=2)).max_depth == 2


def test_skops_needs_to_trust_only_the_estimator():
    payload = skops.io.dumps(get_fitted_model("GradientBoostingClassifier"))
    untrusted = skops.io.get_untrusted_types(data=payload)
    assert untrusted == ["dtrees.estimators.boosting.GradientBoostingClassifier"]


@pytest.mark.parametrize("name", ["boosting", "forest"])
def test_a_pickle_from_release_0_1_reproduces_its_margins_and_can_be_saved(name, tmp_path):
    model = pickle.loads((RELEASED_DIRECTORY / f"{name}.pickle").read_bytes())
    expected = json.loads((RELEASED_DIRECTORY / "margins.json").read_text())[name]
    frame = pd.read_csv(RELEASED_DIRECTORY / "rows.csv", keep_default_na=False, na_values=[""])
    model.save(tmp_path / "model")
    for restored in (model, restore_with_pickle(model), dtrees.load(tmp_path / "model")):
        assert restored.predict_margin(RELEASED_DIRECTORY / "rows.csv").tolist() == expected
        assert restored.predict_margin(frame).tolist() == expected
        assert restored.feature_names_in_.tolist()[:3] == ["size", "region", "day"]
