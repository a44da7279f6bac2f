from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

import dtrees
from dtrees.tree import histogram
from dtrees.tree.histogram import GatherLimits
from dtrees.tree.histogram_plan import HistogramMemoryPlan
from tests.boosting.problems import is_same_model


def make_mixed_data(n_rows=3000):
    """Return continuous, bundled, categorical and sparse columns, with duplicates that tie."""
    rng = np.random.default_rng(0)
    continuous = rng.standard_normal((n_rows, 5))
    continuous[rng.random(continuous.shape) < 0.05] = np.nan
    small_integers, categories = rng.integers(0, 4, (n_rows, 6)), rng.integers(0, 9, (n_rows, 1))
    sparse = rng.integers(-9, 20, (n_rows, 40)) * (rng.random((n_rows, 40)) < 0.02)
    X = np.hstack([categories, sparse, continuous, small_integers, continuous, sparse])
    y = np.nan_to_num(continuous[:, 0]) * small_integers[:, 0] + 2 * (categories[:, 0] % 3)
    return X.astype(np.float32), y + sparse.sum(axis=1) / 3 + rng.standard_normal(n_rows)


@pytest.mark.parametrize("max_batch_bins", [None, 700])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"grow_policy": "symmetric", "random_threshold_fraction": 0.5},
        {"grow_policy": "leafwise", "max_leaf_nodes": 12, "subsample": 0.7},
        {"colsample_bytree": 0.5, "colsample_bynode": 0.8, "reg_alpha": 1.0},
        {"split_sample_size": 1000},
    ],
    ids=lambda parameters: " ".join(parameters),
)
def test_model_does_not_depend_on_column_batches_or_tile_groups(
    monkeypatch, parameters, max_batch_bins
):
    X, y = make_mixed_data()
    parameters = parameters | {"n_estimators": 3, "max_depth": 4, "n_jobs": 2}
    parameters["categorical_features"] = [0]
    expected = dtrees.GradientBoostingRegressor(**parameters).fit(X, y)
    make_plan, add_tile_group, calls = (
        HistogramMemoryPlan.from_statistics,
        histogram.add_tile_group,
        [],
    )
    limits = {"tile_rows": 400, "gather_limits": GatherLimits(0, 1000, 10**9)}
    monkeypatch.setattr(
        HistogramMemoryPlan,
        "from_statistics",
        lambda *arguments: replace(make_plan(*arguments), max_batch_bins=max_batch_bins, **limits),
    )
    monkeypatch.setattr(
        histogram, "add_tile_group", lambda *arguments: calls.append(add_tile_group(*arguments))
    )
    assert is_same_model(dtrees.GradientBoostingRegressor(**parameters).fit(X, y), expected)
    assert calls


@pytest.mark.parametrize(
    "parameters",
    [{}, {"reg_alpha": 0.5, "min_child_weight": 20}, {"multi_strategy": "multi_output_tree"}],
    ids=lambda parameters: " ".join(parameters),
)
def test_score_bounds_of_sparse_columns_do_not_change_the_model(monkeypatch, parameters):
    X, y = make_mixed_data()
    y = np.column_stack([y, X[:, 1:20].sum(axis=1), X[:, 20:40].sum(axis=1)])
    parameters = {"n_estimators": 4, "max_depth": 6, **parameters}
    model = dtrees.GradientBoostingRegressor(**parameters).fit(X, y)
    # With dense storage, every column is searched.
    monkeypatch.setattr("dtrees.binning.bin_layout._SPARSE_ROW_COST", np.inf)
    assert is_same_model(model, dtrees.GradientBoostingRegressor(**parameters).fit(X, y))


@pytest.mark.parametrize(
    ("parameters", "weight", "is_used"),
    [
        ({"min_child_weight": 30}, None, True),
        ({"min_child_weight": 31}, None, False),
        ({"min_child_weight": 31}, 2, True),
        ({"min_samples_leaf": 30}, None, True),
        ({"min_samples_leaf": 31}, 2, False),
    ],
)
def test_a_rare_column_is_used_if_it_can_fill_a_leaf(parameters, weight, is_used):
    X = scipy.sparse.lil_array((400, 2000))
    X[:30, 7] = 1
    y, weights = X.tocsr() @ np.ones(2000), weight and np.full(400, weight)
    model = dtrees.GradientBoostingRegressor(n_estimators=1, max_depth=1, **parameters)
    assert model.fit(X, y, weights).feature_importances_[7] == is_used


@pytest.mark.parametrize("grow_policy", ["depthwise", "symmetric"])
def test_root_is_fitted_if_every_feature_is_constant(grow_policy):
    X, y = np.zeros((50, 2)), np.zeros(50)
    model = dtrees.GradientBoostingRegressor(
        n_estimators=1, learning_rate=0.5, reg_lambda=0, grow_policy=grow_policy
    ).fit(X, y)
    model.set_params(warm_start=True, n_estimators=2).fit(X, y + 8)
    assert model.predict(X[:1]).tolist() == [4.0]
    assert model.ensemble_.trees[1].weight.tolist() == [50.0]
