import json
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xgboost

from dtrees.explain.shap import TreeExplainer
from dtrees.export import export_model
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature
from dtrees.model.tree import Tree
from tests.export.runtimes import load_onnx, load_xgboost
from tests.model.random_models import (
    MIXED_FEATURES,
    NUMERIC_FEATURES,
    make_random_ensemble,
    make_random_table,
    make_random_tree,
    make_stump,
)

HIGH_CARDINALITY_FEATURE = Feature(
    "town", "category", "string", pa.array([f"t{i * 37 % 300}" for i in range(300)])
)
NON_INTEGER_FEATURES = [feature for feature in MIXED_FEATURES if feature.kind != "integer"] + [
    HIGH_CARDINALITY_FEATURE
]


def make_voting_ensemble():
    model = make_random_ensemble(5, NON_INTEGER_FEATURES, n_outputs=3, width=3)
    trees = [
        replace(tree, values=(1 + index) * np.eye(3)[tree.values.argmax(axis=1)])
        for index, tree in enumerate(model.trees)
    ]
    return Ensemble(NON_INTEGER_FEATURES, trees, np.zeros(3), "normalize", divisor=6)


def make_vector_ensemble(link, n_outputs=3, widths=None):
    """Return an ensemble with a round for each of `widths`, by default of vector leaves."""
    rng = np.random.default_rng(0)
    trees = [
        make_random_tree(rng, NON_INTEGER_FEATURES, split_count, width, output)
        for width, split_count in zip(widths or [n_outputs] * 3, [9, 0, 9], strict=True)
        for output in range(0, n_outputs, width)
    ]
    metadata = {"resolved": {"quantile": np.linspace(0.1, 0.9, n_outputs).tolist()}}
    return Ensemble(NON_INTEGER_FEATURES, trees, rng.normal(size=n_outputs), link, 1, metadata)


MODEL_FACTORIES = {
    **{
        f"vector leaves, {link}": partial(make_vector_ensemble, link)
        for link in ("identity", "logistic", "softmax", "exp", "sort")
    },
    "scalar and vector leaves": lambda: make_vector_ensemble("softmax", widths=[3, 1, 1]),
    "quantiles with scalar leaves": lambda: make_vector_ensemble("sort", widths=[1, 1, 1]),
    "one quantile": lambda: make_vector_ensemble("sort", n_outputs=1),
    "regression": lambda: make_random_ensemble(0, NUMERIC_FEATURES),
    "deep": lambda: make_random_ensemble(
        1, NUMERIC_FEATURES, n_trees=2, n_splits=600, link="logistic"
    ),
    "categories": lambda: make_random_ensemble(2, NON_INTEGER_FEATURES, link="exp"),
    "multiway": lambda: make_random_ensemble(3, NON_INTEGER_FEATURES, n_splits=6, multiway=True),
    "classes": lambda: make_random_ensemble(4, NON_INTEGER_FEATURES, n_outputs=3, link="softmax"),
    "forest": lambda: make_random_ensemble(6, NUMERIC_FEATURES, n_outputs=2, width=2, divisor=6),
    "votes": make_voting_ensemble,
    "an output with no tree": lambda: make_random_ensemble(
        7, NUMERIC_FEATURES, n_trees=2, n_outputs=3
    ),
    "no trees": lambda: make_random_ensemble(8, NUMERIC_FEATURES, n_trees=0, link="logistic"),
}


def encode_as_float32(features, table):
    """Return a matrix with text categories as their indices and dates as days since 1970."""
    columns = []
    for feature, column in zip(features, table.columns, strict=True):
        if feature.dtype == "string":
            codes = {value: code for code, value in enumerate(feature.categories.to_pylist())}
            column = pa.array([codes.get(value) for value in column.to_pylist()], pa.int32())
        elif column.type == pa.date32():
            column = column.cast(pa.int32())
        columns.append(column.to_numpy(zero_copy_only=False))
    return np.column_stack(columns).astype(np.float32)


def make_xgboost_predictor(model, directory):
    booster = load_xgboost(model, directory)
    return lambda table: booster.inplace_predict(encode_as_float32(model.features, table))


def make_onnx_predictor(model, directory):
    session = load_onnx(model, directory)

    def predict_table(table):
        matrix = encode_as_float32(model.features, table)
        if [model_input.name for model_input in session.get_inputs()] == ["X"]:
            return session.run(None, {"X": matrix})[0]
        inputs = dict(zip(table.column_names, matrix.T.copy(), strict=True))
        for feature in model.features:
            if feature.kind == "category":
                unseen = "" if feature.dtype == "string" else -1
                inputs[feature.name] = table[feature.name].fill_null(unseen).to_numpy()
        return session.run(None, inputs)[0]

    return predict_table


@pytest.fixture(params=[make_xgboost_predictor, make_onnx_predictor])
def check_export(request, tmp_path):
    def assert_predictions_match(model, table):
        predict = request.param(model, tmp_path)
        expected = model.apply_link(model.predict_margins(table))
        for rows in (slice(None), slice(0, 1), slice(1, 2)):
            actual = predict(table[rows]).reshape(expected[rows].shape)
            # A sum of leaf values may cancel to nearly 0, where a relative tolerance fails.
            atol = 1e-6 if model.link in ("identity", "normalize", "sort") else 0
            np.testing.assert_allclose(actual, expected[rows], rtol=1e-5, atol=atol)

    return assert_predictions_match


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_exported_model_predictions_match_dtrees(check_export, name):
    model = MODEL_FACTORIES[name]()
    check_export(model, make_random_table(0, model.features, 1500))


@pytest.mark.parametrize("threshold", [0.0, 0.1, -0.1, 1.0, 1e-50, 1e300, -1e300, np.inf])
def test_float32_values_adjacent_to_a_threshold_take_the_same_branch_as_in_dtrees(
    check_export, threshold
):
    float32_max = float(np.finfo(np.float32).max)
    nearest = np.float32(np.clip(threshold, -float32_max, float32_max))
    values = [
        np.nextafter(nearest, np.float32(limit)) for limit in (-float32_max, nearest, float32_max)
    ]
    model = Ensemble([Feature("x0")], [make_stump(threshold, missing=1)], [0.0])
    check_export(model, pa.table({"x0": np.array([*values, np.nan], np.float32)}))


def test_onnx_sums_in_float64(tmp_path):
    model = Ensemble(
        [Feature("x0")],
        [Tree.from_leaf_values([-1000.1]), Tree.from_leaf_values([0.001])],
        [1000.1],
    )
    assert make_onnx_predictor(model, tmp_path)(pa.table({"x0": [0.0]})).item() == pytest.approx(
        0.001
    )


def test_dates_are_read_as_days(check_export):
    model = Ensemble([Feature("day", "integer", "date32[day]")], [make_stump(19_000)], [0.0])
    check_export(model, pa.table({"day": pa.array([18_999, 19_000, 19_001, None], pa.date32())}))


def test_integer_threshold_is_rounded_down_to_float32(check_export):
    model = Ensemble([Feature("id", "integer", "uint64")], [make_stump(2**62 - 1 - 2**63)], [0.0])
    check_export(model, pa.table({"id": pa.array([2**62 - 2**38, 2**62, 2**63], pa.uint64())}))


@pytest.mark.parametrize("branch", [0, 1])
def test_split_can_separate_only_missing_categories(check_export, branch):
    tree = replace(make_stump(0, missing=1 - branch), branches=np.full(300, branch))
    check_export(
        Ensemble([HIGH_CARDINALITY_FEATURE], [tree], [0.0]),
        make_random_table(0, [HIGH_CARDINALITY_FEATURE], 50),
    )


@pytest.mark.parametrize("categories", [list("abcdefg"), [5, 1, 9, 0, 3, 4, 7]])
def test_categories_that_share_a_table_entry_take_its_branch(check_export, categories):
    categories = pa.array(categories)
    feature = Feature("c", "category", str(categories.type), categories[:4])
    model = make_random_ensemble(0, [feature], n_splits=2, multiway=True)
    table_indices = pa.array([3, 3, 0, 2, 1, 0, 2], pa.int32())
    feature = replace(feature, categories=categories, table_indices=table_indices)
    check_export(replace(model, features=[feature]), pa.table({"c": categories}))


def test_onnx_rejects_leaf_values_beyond_the_file_size_limit(tmp_path):
    trees = [Tree.from_leaf_values(np.ones(2**16))] * 2000
    with pytest.raises(ValueError, match=r"131,072,000 nonzero leaf values.*2 GiB"):
        export_model(Ensemble([], trees, np.zeros(2**16)), tmp_path / "model", "onnx")


def test_columns_may_have_any_name(check_export):
    names = ["margin", "prediction", 'a<b "[ü]"', "Cast_1", "X"]
    features = [
        replace(feature, name=name)
        for feature, name in zip(NON_INTEGER_FEATURES, names, strict=True)
    ]
    check_export(make_random_ensemble(0, features), make_random_table(0, features, 100))


def test_thresholds_that_differ_only_by_rounding_are_accepted(check_export):
    model = Ensemble([Feature("x0")], [make_stump(0.1 + 0.2), make_stump(0.3)], [0.0])
    check_export(model, pa.table({"x0": np.array([0.25, 0.35], np.float32)}))


def test_normalize_link_with_unequal_leaf_sums_raises(tmp_path):
    model = make_random_ensemble(0, NUMERIC_FEATURES, n_outputs=2, width=2, link="normalize")
    with pytest.raises(ValueError, match="unequal totals"):
        export_model(model, tmp_path / "model", "onnx")


def test_unknown_format_error_lists_the_valid_formats(tmp_path):
    with pytest.raises(ValueError, match=r"xgboost.*onnx.*'pmml'"):
        export_model(
            Ensemble(NUMERIC_FEATURES, [Tree.from_leaf_values([1.0])], [0.0]),
            tmp_path / "model",
            "pmml",
        )


def test_xgboost_matches_data_frame_categories_by_value(tmp_path):
    features = [
        replace(NUMERIC_FEATURES[0], name="größe"),
        HIGH_CARDINALITY_FEATURE,
        MIXED_FEATURES[4],
    ]
    model = make_random_ensemble(0, features, metadata={"classes": ["ü", 'a"b']})
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "größe": rng.normal(size=200).astype(np.float32),
            "town": pd.Categorical(
                rng.choice(HIGH_CARDINALITY_FEATURE.categories.to_pylist(), 200)
            ),
            "size": pd.Categorical(rng.choice([20, 30], 200)),
        }
    )
    booster = load_xgboost(model, tmp_path)
    expected = model.predict_margins(pa.table(frame))[:, 0]
    np.testing.assert_allclose(booster.inplace_predict(frame), expected, rtol=1e-5, atol=1e-6)
    assert json.loads(booster.attr("dtrees")) == model.metadata


def test_xgboost_matches_non_ascii_arrow_categories_by_value(tmp_path):
    words = pa.array(["grün", "zz", "日本", "a", "Zürich", "é"])
    model = make_random_ensemble(0, [Feature("word", "category", "string", words)], multiway=True)
    table = pa.table({"word": words[::-1].dictionary_encode()})
    actual = load_xgboost(model, tmp_path).inplace_predict(table)
    np.testing.assert_allclose(actual, model.predict_margins(table)[:, 0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("width", "round_count"), [(1, 2), (3, 6)])
def test_xgboost_has_the_same_round_count_and_shap_values(tmp_path, width, round_count):
    model = make_random_ensemble(
        0, NUMERIC_FEATURES, n_outputs=3, width=width, link="softmax", metadata={"has_names": False}
    )
    matrix = encode_as_float32(NUMERIC_FEATURES, make_random_table(0, NUMERIC_FEATURES, 50))
    booster = load_xgboost(model, tmp_path)
    actual = booster.predict(xgboost.DMatrix(matrix), pred_contribs=True)
    assert booster.num_boosted_rounds() == round_count
    expected = TreeExplainer(model).compute_shap_values(matrix).transpose(0, 2, 1)
    np.testing.assert_allclose(actual[:, :, :-1], expected, atol=1e-5)
