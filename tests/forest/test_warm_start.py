"""A warm start computes correct out-of-bag scores, or raises if the training data has changed."""

import numpy as np
import pytest
from sklearn.base import clone

import dtrees
from tests.forest.problems import have_equal_trees, make_labels, make_mixed_data, make_weights

pytestmark = pytest.mark.usefixtures("single_thread")

X, TARGET = make_mixed_data(600)
Y, WEIGHT = make_labels(TARGET, 3), make_weights(600)
PERMUTATION = np.random.default_rng(0).permutation(600)


def make_forest(**parameters):
    return dtrees.RandomForestClassifier(n_estimators=3, warm_start=True, **parameters)


@pytest.mark.parametrize(
    "parameters",
    [{}, {"class_weight": "balanced"}, {"bootstrap": False, "max_samples": 0.5}],
    ids=str,
)
def test_a_warm_start_of_a_loaded_weighted_forest_matches_a_single_fit(parameters, tmp_path):
    make_forest(**parameters).fit(X, Y, WEIGHT).save(tmp_path / "model")
    model = dtrees.load(tmp_path / "model").set_params(warm_start=True, oob_score=True)
    expected = clone(model.set_params(n_estimators=6)).fit(X, Y, WEIGHT)
    assert have_equal_trees(model.fit(X, Y, WEIGHT), expected)
    assert model.oob_score_ == expected.oob_score_
    assert model.fit(X, Y, WEIGHT * 1e6).oob_score_ == pytest.approx(expected.oob_score_)


@pytest.mark.parametrize("max_depth", [1, None])
@pytest.mark.parametrize(
    ("initial_weight", "fit_arguments"),
    [
        (None, (X.iloc[PERMUTATION], Y[PERMUTATION])),
        (None, (X.iloc[PERMUTATION], Y)),
        (None, (X[1:], Y[1:])),
        (None, (make_mixed_data(600, seed=1)[0], Y)),
        (WEIGHT, (X, Y, WEIGHT[PERMUTATION])),
        (WEIGHT, (X, Y)),
    ],
    ids=[
        "reordered",
        "same_targets",
        "shifted",
        "different_rows",
        "different_weights",
        "no_weights",
    ],
)
def test_different_rows_or_weights_are_rejected_only_with_oob_score(
    initial_weight, fit_arguments, max_depth
):
    model = make_forest(max_depth=max_depth).fit(X, Y, initial_weight)
    with pytest.raises(ValueError, match="tree 0 was fitted on different rows"):
        model.set_params(n_estimators=5, oob_score=True).fit(*fit_arguments)
    assert len(model.ensemble_.trees) == 3
    assert len(model.set_params(oob_score=False).fit(*fit_arguments).ensemble_.trees) == 5


def test_trees_from_an_intermediate_fit_on_different_rows_are_detected():
    model = (
        make_forest().fit(X, Y).set_params(n_estimators=4).fit(X.iloc[PERMUTATION], Y[PERMUTATION])
    )
    with pytest.raises(ValueError, match="tree 3 was fitted on different rows"):
        model.set_params(n_estimators=5, oob_score=True).fit(X, Y)


def test_a_changed_class_weight_is_rejected():
    model = make_forest(class_weight={0: 3}, oob_score=True).fit(X, Y)
    with pytest.raises(ValueError, match="class_weight"):
        model.set_params(n_estimators=5, class_weight={0: 2}).fit(X, Y)
