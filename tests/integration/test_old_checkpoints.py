"""Checkpoints of format version 1, which every later release must open.

Each checkpoint file contains the first two trees of a three-tree fit on ROWS and TARGET.
"""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dtrees
from dtrees.model.serialization import load_model

ROWS = pd.DataFrame(
    {
        "size": np.repeat([0, 1, 2, np.nan], 32),
        "colour": np.tile(["blue", "red", "green", "yellow"], 32),
    }
)
TARGET = np.where(ROWS["size"] < 2, -4.0, 4) + np.where(ROWS["colour"] < "h", -1, 1)
BOOSTING_PARAMETERS = {"n_estimators": 3, "max_depth": 2, "learning_rate": 0.5, "reg_lambda": 0}
FOREST_PARAMETERS = {"n_estimators": 3, "bootstrap": False, "max_features": 1.0}


def test_boosting_resumes_from_version_1(tmp_path):
    path, reports = shutil.copy(Path(__file__).with_name("boosting-1.checkpoint"), tmp_path), []
    model = dtrees.GradientBoostingRegressor(**BOOSTING_PARAMETERS, callbacks=[reports.append])
    predicted = model.fit(ROWS, TARGET, checkpoint=path).predict(ROWS)
    assert [progress.round for progress in reports] == [3]
    assert predicted == pytest.approx((1 / 2 + 1 / 4 + 1 / 8) * TARGET, abs=1e-3)


def test_forest_resumes_from_version_1(tmp_path):
    path = shutil.copy(Path(__file__).with_name("forest-1.checkpoint"), tmp_path)
    stored_trees = load_model(path).trees
    model = dtrees.RandomForestRegressor(**FOREST_PARAMETERS).fit(ROWS, TARGET, checkpoint=path)
    assert model.predict(ROWS) == pytest.approx(TARGET)
    assert len(stored_trees) == 2
    assert len(load_model(path).trees) == 3
