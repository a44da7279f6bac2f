"""Compatibility with version 1 checkpoints, and with a model file and pickle from that release."""

import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import dtrees
from dtrees.boosting.checkpoint import BoostingCheckpoint
from dtrees.estimators.boosting_parameters import FIXED_ROUND_DEFAULTS, resolve_parameters
from tests.boosting.version_1.generate import CASES, DIRECTORY, FEATURES, fit_case, predict_margins

pytestmark = pytest.mark.usefixtures("single_thread")

ROWS = pd.read_parquet(DIRECTORY / "rows.parquet")
EXPECTED = dict(np.load(DIRECTORY / "expected.npz"))


@pytest.mark.parametrize("name", CASES)
def test_resumed_fit_reproduces_the_version_1_model(name, tmp_path):
    path = shutil.copy(DIRECTORY / f"{name}.checkpoint", tmp_path)
    for _ in range(2):  # The second fit resumes the checkpoint completed by the first fit.
        model = fit_case(ROWS, *CASES[name][:2], path)
        np.testing.assert_array_equal(predict_margins(model, ROWS), EXPECTED[name])
    assert BoostingCheckpoint(path, None).version == 1


@pytest.mark.parametrize(
    ("written_case", "resumed_case"), [("weights", "offsets"), ("offsets", "weights")]
)
def test_swapped_weights_and_offsets_are_rejected(written_case, resumed_case, tmp_path):
    path = shutil.copy(DIRECTORY / f"{written_case}_same_bins.checkpoint", tmp_path)
    with pytest.raises(ValueError, match="different data in sample_weight or base_margin"):
        fit_case(ROWS, *CASES[f"{resumed_case}_same_bins"][:2], path)


def test_a_new_checkpoint_has_version_2(tmp_path):
    fit_case(ROWS, *CASES["fixed"][:2], tmp_path / "checkpoint")
    assert BoostingCheckpoint(tmp_path / "checkpoint", None).version == 2


@pytest.mark.parametrize("file_name", ["model.dtrees", "model.pickle"])
def test_a_stored_model_predicts_and_refits(file_name):
    path = DIRECTORY / file_name
    model = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else dtrees.load(path)
    X, y = ROWS[FEATURES], ROWS["amount"]
    np.testing.assert_array_equal(model.predict(X), EXPECTED["default_first_stage"])
    assert clone(model).fit(X, y).score(X, y) > 0.2
    n_rounds = model.n_estimators_ + 1
    model.set_params(warm_start=True, n_estimators=n_rounds).fit(X, y)
    assert model.n_estimators_ == n_rounds


@pytest.mark.parametrize(("checkpoint_version", "expected"), [(1, 25), (2, 10)])
def test_stopping_rounds_of_a_large_learning_rate_follow_the_version(checkpoint_version, expected):
    parameters = dtrees.GradientBoostingRegressor(learning_rate=1).get_params()
    resolved = resolve_parameters(parameters, FIXED_ROUND_DEFAULTS, checkpoint_version)
    assert resolved["early_stopping_rounds"] == expected
