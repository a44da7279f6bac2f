"""`max_categories`, shared branch table entries, and new categories in a warm start."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dtrees import DecisionTreeRegressor, GradientBoostingRegressor, RandomForestRegressor
from dtrees.model import serialization

N_IDS = 9000
IDS = np.tile(np.arange(N_IDS), 4)
ID_FRAME = pd.DataFrame({"id": pd.Categorical(IDS), "x": np.random.default_rng(0).random(len(IDS))})
ID_TARGET = np.where(IDS % 3, -1.0, 1.0)


def make_id_model(**parameters):
    return GradientBoostingRegressor(n_estimators=2, max_depth=2, learning_rate=1, **parameters)


@pytest.fixture(scope="module")
def id_model():
    return make_id_model().fit(ID_FRAME, ID_TARGET)


@pytest.mark.parametrize("estimator_class", [DecisionTreeRegressor, GradientBoostingRegressor])
def test_max_categories_keeps_the_most_frequent(estimator_class):
    X = pd.DataFrame({"letter": list("abbbccdddd")})
    model = estimator_class(max_categories=2).fit(X, np.arange(10))
    assert model.ensemble_.features[0].categories.to_pylist() == ["b", "d"]


def test_boosting_learns_more_than_8191_categories_with_small_tables(id_model):
    np.testing.assert_array_equal(np.sign(id_model.predict(ID_FRAME)), ID_TARGET)
    assert id_model.ensemble_.features[0].table_size <= 32  # The bin limit of the statistics.


def test_shared_table_entries_are_saved_explained_and_exported(id_model, tmp_path):
    xgboost = pytest.importorskip("xgboost")
    X = ID_FRAME[N_IDS - 50 : N_IDS]
    expected = id_model.predict(X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(id_model)).predict(X), expected)
    explanation = id_model.shap_values(X)
    np.testing.assert_allclose(explanation.values.sum(axis=1) + explanation.base_values, expected)
    id_model.export(tmp_path / "model.json", "xgboost")
    booster = xgboost.Booster({"nthread": 1}, model_file=tmp_path / "model.json")
    np.testing.assert_allclose(booster.inplace_predict(X.to_numpy(float)), expected, atol=1e-6)


@pytest.mark.parametrize("indices", [[0], [-1] * N_IDS, [1] * N_IDS, [None] * N_IDS])
def test_invalid_table_indices_are_rejected(id_model, indices):
    id_feature, x_feature = id_model.ensemble_.features
    features = replace(id_feature, table_indices=pa.array(indices, pa.int32())), x_feature
    with pytest.raises(ValueError, match="feature 'id' has an invalid"):
        serialization.to_bytes(replace(id_model.ensemble_, features=features))


def test_warm_start_preserves_earlier_trees_that_share_table_entries():
    is_old = IDS < 8500
    model = make_id_model(warm_start=True).fit(ID_FRAME[is_old], ID_TARGET[is_old])
    expected = model.predict(ID_FRAME)
    model.set_params(n_estimators=4).fit(ID_FRAME, np.where(IDS % 2, -9.0, 9.0))
    np.testing.assert_array_equal(list(model.staged_predict(ID_FRAME))[1], expected)
    assert len(model.ensemble_.features[0].categories) == N_IDS


@pytest.mark.parametrize("estimator_class", [GradientBoostingRegressor, RandomForestRegressor])
@pytest.mark.parametrize("values", [["c", "d", "a", "b"], [3, 4, 1, 2]])
def test_warm_start_learns_new_categories_and_preserves_earlier_trees(estimator_class, values):
    X, y = pd.DataFrame({"value": pd.Categorical(values * 20)}), np.tile([0, 1, 10, -10], 20)
    model = estimator_class(n_estimators=2, warm_start=True).fit(X[abs(y) < 2], y[abs(y) < 2])
    expected_leaves = model.apply(X)
    predictions = model.set_params(n_estimators=40).fit(X, y).predict(X)
    np.testing.assert_allclose(predictions, y, atol=0.7)
    np.testing.assert_array_equal(model.apply(X)[:, :2], expected_leaves)


def test_warm_start_adds_the_most_frequent_categories_up_to_max_categories():
    model = GradientBoostingRegressor(n_estimators=1, max_categories=3, warm_start=True)
    model.fit(pd.DataFrame({"letter": list("xy")}), [0, 1])
    model.set_params(n_estimators=2).fit(pd.DataFrame({"letter": list("abb")}), [0, 1, 1])
    assert model.ensemble_.features[0].categories.to_pylist() == ["x", "y", "b"]
