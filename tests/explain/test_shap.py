import itertools
import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import xgboost

import dtrees
from dtrees.explain.shap import TreeExplainer
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature
from dtrees.model.tree import Tree
from tests.estimators.fitted_models import make_rows
from tests.model.peer_models import from_xgboost
from tests.model.random_models import (
    MIXED_FEATURES,
    make_random_ensemble,
    make_random_table,
    make_stump,
    select_reference_branch,
)


def compute_expected_margins(model, tree, row, known_features, node=0):
    """Follow `row` at splits on `known_features`, and average by cover at all other splits."""
    if tree.feature[node] < 0:
        margins = np.zeros(model.n_outputs)
        margins[tree.output : tree.output + tree.width] = tree.values[tree.child[node]]
        return margins / model.divisor
    first_child, feature = tree.child[node], model.features[tree.feature[node]]
    if tree.feature[node] in known_features:
        branch = select_reference_branch(tree, node, feature, row[feature.name])
        return compute_expected_margins(model, tree, row, known_features, first_child + branch)
    children = np.flatnonzero(tree.compute_parents()[1:] == node) + 1
    child_margins = [
        compute_expected_margins(model, tree, row, known_features, child) for child in children
    ]
    covers = tree.weight[children].astype(float)
    return np.average(child_margins, axis=0, weights=covers if covers.any() else None)


def compute_reference_shap_values(model, row):
    n_features = len(model.features)
    subsets = [
        frozenset(subset)
        for size in range(n_features + 1)
        for subset in itertools.combinations(range(n_features), size)
    ]
    subset_values = {
        subset: sum(compute_expected_margins(model, tree, row, subset) for tree in model.trees)
        for subset in subsets
    }
    return [
        sum(
            (subset_values[subset | {index}] - subset_values[subset])
            / n_features
            / math.comb(n_features - 1, len(subset))
            for subset in subsets
            if index not in subset
        )
        for index in range(n_features)
    ]


@pytest.mark.parametrize(
    "ensemble_options",
    [
        {"n_splits": 30},
        {"multiway": True},
        {"n_outputs": 2},
        {"n_outputs": 4, "width": 2, "divisor": 2},
        {"n_outputs": 12, "width": 12, "multiway": True},
        {"n_outputs": 20, "width": 10},
    ],
)
def test_values_match_brute_force(ensemble_options):
    model, table = (
        make_random_ensemble(0, n_trees=2, **ensemble_options),
        make_random_table(1, MIXED_FEATURES, 12),
    )
    expected = [compute_reference_shap_values(model, row) for row in table.to_pylist()]
    np.testing.assert_allclose(
        TreeExplainer(model).compute_shap_values(table), expected, atol=1e-12
    )


def test_values_match_xgboost():
    rng = np.random.default_rng(0)
    X = np.where(rng.random((999, 12)) < 0.1, np.nan, rng.normal(size=(999, 12))).astype(np.float32)
    data = xgboost.DMatrix(X, np.nansum(np.sin(X), axis=1))
    booster = xgboost.train({"max_depth": 9, "base_score": 0, "nthread": 1}, data, 3)
    explainer = TreeExplainer(from_xgboost(booster))
    expected = booster.predict(data, pred_contribs=True)
    np.testing.assert_allclose(
        explainer.compute_shap_values(X)[:, :, 0], expected[:, :-1], atol=1e-5
    )
    np.testing.assert_allclose(explainer.base_values, expected[0, -1], atol=1e-5)


def assert_additive(model, X):
    explainer = TreeExplainer(model)
    values = explainer.compute_shap_values(X, n_threads=2)
    np.testing.assert_allclose(
        explainer.base_values + values.sum(axis=1), model.predict_margins(X), atol=1e-9
    )
    np.testing.assert_array_equal(values, explainer.compute_shap_values(X))


@pytest.mark.parametrize(
    "ensemble_options", [{"n_trees": 0}, {"n_splits": 0}, {"n_splits": 300, "n_trees": 2}]
)
def test_values_sum_to_the_margins_for_any_thread_count(ensemble_options):
    assert_additive(
        make_random_ensemble(0, **ensemble_options), make_random_table(1, MIXED_FEATURES, 300)
    )


def test_scalar_and_vector_trees_in_one_model_match_brute_force():
    model, table = make_random_ensemble(0, n_trees=1), make_random_table(1, MIXED_FEATURES, 4)
    vector_model = make_random_ensemble(1, n_trees=2, n_splits=6, n_outputs=9, width=9)
    model = replace(vector_model, trees=[*vector_model.trees, replace(model.trees[0], output=4)])
    expected = [compute_reference_shap_values(model, row) for row in table.to_pylist()]
    np.testing.assert_allclose(
        TreeExplainer(model).compute_shap_values(table), expected, atol=1e-12
    )


@pytest.mark.parametrize("width", [1, 12])
def test_values_are_additive_with_zero_cover_nodes(width):
    model, rng = make_random_ensemble(0, n_outputs=width, width=width), np.random.default_rng(0)
    trees = [
        replace(tree, weight=tree.weight * rng.integers(2, size=tree.n_nodes))
        for tree in model.trees
    ]
    assert_additive(replace(model, trees=trees), make_random_table(1, MIXED_FEATURES, 50))


def test_values_are_additive_for_a_path_with_300_features():
    depth, rng = 300, np.random.default_rng(0)
    nodes = np.arange(2 * depth + 1)
    is_split = (nodes % 2 == 0) & (nodes < 2 * depth)
    zeros = np.zeros(len(nodes))
    chain = Tree(
        feature=np.where(is_split, nodes // 2, -1),
        child=np.where(is_split, nodes + 1, nodes // 2),
        threshold=zeros - 2.5,
        missing=zeros,
        branches=np.empty(0),
        values=rng.normal(size=(depth + 1, 1)),
        weight=np.where(is_split, depth + 1 - nodes // 2, 1),
        gain=zeros,
    )
    model = Ensemble([Feature(f"x{index}") for index in range(depth)], [chain], [0.0])
    assert_additive(model, rng.normal(size=(40, depth)))


def test_shap_value_of_a_stump_is_the_leaf_value_minus_the_cover_weighted_mean():
    model = Ensemble([Feature("unused"), Feature("age")], [make_stump(0.5, feature=1)], [10.0])
    explainer = TreeExplainer(model)
    assert explainer.base_values.tolist() == [10 + 1 / 4 + 2 * 3 / 4]
    values = explainer.compute_shap_values(np.array([[0.0, 0.0], [0.0, 1.0]]))
    np.testing.assert_allclose(values[:, :, 0], [[0, -0.75], [0, 0.25]])


@pytest.mark.parametrize(
    ("name", "parameters", "has_tested_property"),
    [
        (
            "GradientBoostingRegressor",
            {"grow_policy": "symmetric", "max_depth": 6},
            lambda tree: (tree.weight[tree.feature >= 0] == 0).any(),
        ),
        (
            "GradientBoostingRegressor",
            {"max_set_categories": 5, "max_depth": 4},
            lambda tree: 2 in tree.feature,
        ),
        ("RandomForestClassifier", {"max_depth": 5}, lambda tree: tree.width == 3),
        (
            "ExtraTreesRegressor",
            {"categorical_split": "multiway", "max_depth": 3},
            lambda tree: tree.count_children().max() > 2,
        ),
    ],
    ids=["empty nodes", "target statistics", "forest", "multiway"],
)
def test_fitted_models_match_brute_force(name, parameters, has_tested_property):
    def select_features(rows):
        return rows[["size", "town"]].assign(shop=rows["id"].mod(12).astype(str), noise=rows.noise)

    train, test = make_rows(150), select_features(make_rows(150, seed=1))
    y = train.grade if "Classifier" in name else train.amount + train["id"] % 12 / 2
    model = getattr(dtrees, name)(n_estimators=2, **parameters).fit(select_features(train), y)
    assert any(map(has_tested_property, model.ensemble_.trees))
    test.loc[0, ["size", "town"]] = np.nan, "unseen"
    table = pa.table(test)
    expected = [
        compute_reference_shap_values(model.ensemble_, row) for row in table[:6].to_pylist()
    ]
    values = model.shap_values(test[:6]).values
    np.testing.assert_allclose(values.reshape(np.shape(expected)), expected, atol=1e-12)
    assert_additive(model.ensemble_, table)
