"""The estimators follow scikit-learn's estimator API."""

import pickle

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import dtrees
from tests.forest.problems import make_mixed_data, make_numeric_data

pytestmark = pytest.mark.usefixtures("single_thread")

MODELS = [
    getattr(dtrees, name + task)(**({} if name == "DecisionTree" else {"n_estimators": 5}))
    for name in ("DecisionTree", "RandomForest", "ExtraTrees", "Bagging", "AdaBoost")
    for task in ("Classifier", "Regressor")
]


def get_expected_failed_checks(model):
    """scikit-learn marks the same two checks as failing for its own forests and bagging."""
    if not getattr(model, "bootstrap", False):
        return {}
    names = (
        f"check_sample_weight_equivalence_on_{container}_data" for container in ("dense", "sparse")
    )
    return dict.fromkeys(names, "Duplicate rows are sampled independently.")


@parametrize_with_checks(MODELS, expected_failed_checks=get_expected_failed_checks)
def test_scikit_learn_estimator_checks_pass(estimator, check):
    check(estimator)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_estimator_works_in_a_pipeline_and_a_grid_search(model):
    X, _ = make_numeric_data(300)
    y = ((X[:, 0] > 100) & (X[:, 1] > 50)).astype(int)
    pipeline = make_pipeline(StandardScaler(), model)
    grid = {f"{pipeline.steps[-1][0]}__min_impurity_decrease": [1.0, 0.0]}
    assert [*GridSearchCV(pipeline, grid, cv=2).fit(X, y).best_params_.values()] == [0]


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_a_model_round_trips_through_save_and_pickle(model, tmp_path):
    X, y = make_mixed_data(300)
    model = pickle.loads(pickle.dumps(model)).fit(X, y.round())
    model.save(tmp_path / "model")
    for copy in (dtrees.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert (type(copy), copy.get_params()) == (type(model), model.get_params())
        np.testing.assert_array_equal(copy.predict(X), model.predict(X))
