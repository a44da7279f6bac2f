"""Forests and checkpoints that commit 28762ca wrote. Never regenerate them.

For each case, `.checkpoint` is from a fit with n_estimators=2, and `.dtrees` is the model of an
uninterrupted fit with n_estimators=5.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

import dtrees
from dtrees.model import serialization
from tests.forest.problems import have_equal_trees, make_labels, make_mixed_data, make_weights

FIXTURE_DIRECTORY = Path(__file__).with_name("version-1")
X, TARGET = make_mixed_data(300)
X = X.drop(columns="shop")
PARAMETERS = {"n_estimators": 5, "max_depth": 4, "oob_score": True}
CASES = {
    "unweighted": (dtrees.RandomForestRegressor(**PARAMETERS), TARGET, None),
    "sample-weight": (dtrees.BaggingRegressor(**PARAMETERS), TARGET, make_weights(300) ** 3),
    "class-weight": (
        dtrees.RandomForestClassifier(**PARAMETERS, class_weight={0: 5.0}),
        make_labels(TARGET, 3),
        None,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_resumes_to_the_released_model(name, tmp_path):
    model, y, weight = CASES[name]
    path = shutil.copy(FIXTURE_DIRECTORY / f"{name}.checkpoint", tmp_path)
    expected = dtrees.load(FIXTURE_DIRECTORY / f"{name}.dtrees")
    for _ in range(2):  # The second fit reads the file that the first fit wrote.
        resumed = clone(model).fit(X, y, weight, checkpoint=path)
        assert have_equal_trees(resumed, expected)
        assert resumed.oob_score_ == pytest.approx(expected.oob_score_)
    with pytest.raises(ValueError, match="different data"):
        clone(model).fit(X, y, make_weights(300), checkpoint=path)


@pytest.mark.parametrize("name", CASES)
def test_stored_bags_select_the_same_rows_in_a_warm_start(name):
    _, y, weight = CASES[name]
    model = dtrees.load(FIXTURE_DIRECTORY / f"{name}.dtrees").set_params(warm_start=True)
    expected = model.oob_score_
    assert model.fit(X, y, weight).oob_score_ == pytest.approx(expected)
    with pytest.raises(ValueError, match="different rows"):
        model.fit(X[::-1], y[::-1], weight)
    assert np.isfinite(model.set_params(n_estimators=7).fit(X, y, weight).oob_score_)


def test_a_new_checkpoint_has_version_2_and_resumes_a_weighted_fit(tmp_path):
    (model, y, weight), path = CASES["sample-weight"], tmp_path / "checkpoint"
    clone(model).set_params(n_estimators=2).fit(X, y, weight, checkpoint=path)
    assert serialization.load_model(path).metadata["version"] == 2
    resumed = clone(model).fit(X, y, weight, checkpoint=path)
    assert have_equal_trees(resumed, clone(model).fit(X, y, weight))
