import os
import pickle
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import scipy.special
import xgboost

from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature
from dtrees.model.tree import Tree
from tests.model.peer_models import from_xgboost
from tests.model.random_models import (
    MIXED_FEATURES,
    NUMERIC_FEATURES,
    compute_reference_margins,
    find_reference_leaf,
    make_random_ensemble,
    make_random_table,
    make_random_tree,
    make_stump,
)

FLOAT64_FEATURES = [replace(feature, dtype="double") for feature in NUMERIC_FEATURES]
ENSEMBLE_OPTIONS = {
    "numbers": {"features": NUMERIC_FEATURES, "n_splits": 40},
    "doubles": {"features": FLOAT64_FEATURES, "n_splits": 40},
    "many thresholds": {"features": FLOAT64_FEATURES[:1], "n_trees": 2, "n_splits": 400},
    "mixed": {},
    "multiway": {"multiway": True},
    "classes": {"n_outputs": 3},
    "vector leaves": {"n_outputs": 4, "width": 2, "divisor": 3.0},
    "leaves only": {"n_splits": 0},
}


def predict_with_bitvector(model, table):
    """Repeat the rows until the bitvector predictor is used, and return the last copy's margins."""
    assert model._bitvector_model
    return model.predict_margins(pa.concat_tables([table] * (2100 // len(table) + 1)))[
        -len(table) :
    ]


@pytest.mark.parametrize("case_name", ENSEMBLE_OPTIONS)
def test_both_predictors_match_the_reference_bitwise(case_name):
    model = make_random_ensemble(0, **ENSEMBLE_OPTIONS[case_name])
    table = make_random_table(1, model.features, 600)
    expected = compute_reference_margins(model, table)
    np.testing.assert_array_equal(predict_with_bitvector(model, table), expected)
    for n_rows in (0, 1, 70, 600):
        np.testing.assert_array_equal(
            model.predict_margins(table[:n_rows]), expected[:n_rows], strict=True
        )


@pytest.mark.parametrize("width", [3, 8, 19])
def test_runs_of_vector_trees_between_scalar_trees_match_the_reference_bitwise(width):
    rng = np.random.default_rng(0)
    shapes = [(width, 0)] * 17 + [(1, 2)] + [(width, 0)] * 3 + [(width, 1)] * 8 + [(2, 1)]
    trees = [make_random_tree(rng, NUMERIC_FEATURES, 5, *shape) for shape in shapes]
    model = Ensemble(NUMERIC_FEATURES, trees, rng.normal(size=width + 1))
    table = make_random_table(1, NUMERIC_FEATURES, 50)
    expected = compute_reference_margins(model, table)
    np.testing.assert_array_equal(predict_with_bitvector(model, table), expected)
    np.testing.assert_array_equal(model.predict_margins(table), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("missing_branch", [0, 1])
def test_extreme_values_and_thresholds_match_the_reference(dtype, missing_branch):
    thresholds = [-np.inf, -1e300, -0.1, -0.0, 1e-310, 0.1, 1e300, np.inf, *np.arange(1.0, 301)]
    trees = [
        replace(make_stump(threshold, missing_branch), values=np.array([[0], [1 + i]]))
        for i, threshold in enumerate(thresholds)
    ]
    model = Ensemble([Feature("x")], trees, [0.0])
    values = np.array([-np.inf, -3e38, -0.1, 0, 1e-45, 0.1, 3e38, np.inf, np.nan, *range(240, 260)])
    table = pa.table({"x": values.astype(dtype)})
    np.testing.assert_array_equal(
        model.predict_margins(table), compute_reference_margins(model, table)
    )
    np.testing.assert_array_equal(
        predict_with_bitvector(model, table), compute_reference_margins(model, table)
    )


def test_multiway_split_with_more_than_256_branches_matches_the_reference():
    town = Feature("town", "category", "int64", pa.array(range(1, 3000)))
    model = make_random_ensemble(2, [town], n_trees=1, n_splits=1, multiway=True)
    model = replace(model, trees=[*model.trees, *[Tree.from_leaf_values([1.0])] * 9])
    assert model.trees[0].branches.dtype == np.uint16
    table = make_random_table(0, [town], 60)
    np.testing.assert_array_equal(
        model.predict_margins(table), compute_reference_margins(model, table)
    )
    np.testing.assert_array_equal(
        predict_with_bitvector(model, table), compute_reference_margins(model, table)
    )


def test_converted_xgboost_trees_match_xgboost():
    rng = np.random.default_rng(0)
    X = np.where(rng.random((3000, 6)) < 0.1, np.nan, rng.normal(size=(3000, 6))).astype(np.float32)
    data = xgboost.DMatrix(X, np.nansum(np.sin(X), axis=1))
    booster = xgboost.train({"max_depth": 8, "base_score": 0, "nthread": 1}, data, 10)
    model = from_xgboost(booster)
    np.testing.assert_allclose(model.predict_margins(X)[:, 0], booster.predict(data), atol=1e-5)
    np.testing.assert_array_equal(model.predict_leaves(X), booster.predict(data, pred_leaf=True))


def test_predict_leaves_returns_node_indices():
    model, table = make_random_ensemble(0, multiway=True), make_random_table(1, MIXED_FEATURES, 50)
    expected = [
        [find_reference_leaf(tree, MIXED_FEATURES, row) for tree in model.trees]
        for row in table.to_pylist()
    ]
    assert model.predict_leaves(table).tolist() == expected


@pytest.mark.parametrize("n_rows", [5, 40_000])
def test_results_are_independent_of_thread_count_and_of_resuming_from_partial_margins(n_rows):
    model, table = (
        make_random_ensemble(0, n_outputs=2),
        make_random_table(1, MIXED_FEATURES, n_rows),
    )
    later_trees = replace(model, trees=model.trees[3:])
    resumed_margins = later_trees.predict_margins(
        table, n_threads=3, base_margin=model.take_first_trees(3).predict_margins(table)
    )
    np.testing.assert_array_equal(resumed_margins, model.predict_margins(table))
    np.testing.assert_array_equal(
        model.predict_leaves(table, n_threads=2), model.predict_leaves(table)
    )


def make_unaligned(X):
    return np.frombuffer(b"\0" + X.tobytes(), X.dtype, offset=1).reshape(X.shape)


@pytest.mark.parametrize("n_splits", [0, 1, 20])
@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        make_unaligned,
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        lambda X: X[::-1].copy()[::-1],
        lambda X: X.astype(np.int8),
        lambda X: X.astype(">f8"),
        lambda X: X.astype(object),
        scipy.sparse.csr_array,
        scipy.sparse.coo_matrix,
    ],
)
def test_matrix_columns_are_matched_by_position_for_any_layout_and_dtype(convert, n_splits):
    model = make_random_ensemble(0, NUMERIC_FEATURES, n_trees=3, n_splits=n_splits)
    X = np.random.default_rng(0).integers(-2, 3, (30, 5)).astype(np.float64)
    expected = compute_reference_margins(model, pa.table({f"x{i}": X[:, i] for i in range(5)}))
    np.testing.assert_array_equal(model.predict_margins(convert(X)), expected)
    if isinstance(converted := convert(np.tile(X, (600, 1))), np.ndarray):
        np.testing.assert_array_equal(model.predict_margins(converted)[-30:], expected)


def test_masked_entries_are_missing():
    model = Ensemble([Feature("x")], [make_stump(0.5, missing=1)], [0.0])
    assert model.predict_margins(np.ma.array([[0.0], [0.0]], mask=[[0], [1]])).tolist() == [
        [1],
        [2],
    ]


def test_object_array_supports_categories_and_large_integers():
    model, table = make_random_ensemble(0), make_random_table(1, MIXED_FEATURES, 40)
    X = np.array([list(row.values()) for row in table.to_pylist()], object)
    np.testing.assert_array_equal(model.predict_margins(X), compute_reference_margins(model, table))


def test_table_columns_are_matched_by_name():
    model, table = make_random_ensemble(0), make_random_table(1, MIXED_FEATURES, 40)
    renamed_and_reversed_columns = {
        f" {name.upper()}": table[name] for name in reversed(table.column_names)
    }
    actual = model.predict_margins(pa.table(renamed_and_reversed_columns | {"extra": ["a"] * 40}))
    np.testing.assert_array_equal(actual, compute_reference_margins(model, table))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pa.table({"prize": [1.0]}), "no column 'price'"),
        (pa.table({"price": ["cheap"]}), "column 'price'.*text such as 'cheap'"),
        (np.array([["cheap"]]), "column 'price'.*text"),
        (np.array([[1], ["cheap"]], object), "column 'price'"),
        (np.array([[1j]]), "column 'price'"),
        (np.zeros((1, 2)), r"shape \(1, 2\).* 1 features"),
        (np.zeros(1), "2-D"),
    ],
)
def test_invalid_input_raises_a_descriptive_error(X, message):
    with pytest.raises(ValueError, match=message):
        Ensemble([Feature("price")], [make_stump(0.5)], [0.0]).predict_margins(X)


def test_base_margin_with_wrong_row_count_raises():
    with pytest.raises(ValueError, match="3 rows"):
        Ensemble([Feature("x")], [], [0.0]).predict_margins(
            np.zeros((3, 1)), base_margin=np.zeros(1)
        )


def test_temporary_memory_is_a_fraction_of_the_input_size():
    model = make_random_ensemble(0, FLOAT64_FEATURES)
    X = np.zeros((500_000, 5), np.int32)
    model.predict_margins(X[:5000])
    tracemalloc.start()
    margins = model.predict_margins(X)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes - margins.nbytes < X.nbytes / 4


@pytest.mark.parametrize(
    ("link", "reference"),
    [
        ("identity", np.array),
        ("logistic", scipy.special.expit),
        ("exp", np.exp),
        ("softmax", lambda margins: scipy.special.softmax(margins, axis=1)),
        ("normalize", lambda margins: margins / margins.sum(axis=1, keepdims=True)),
    ],
)
def test_links_match_reference_implementations(link, reference):
    margins = np.array([[0.5, 1.0, 2.5], [700.0, 709.0, 709.5]])
    actual = Ensemble([], [], np.zeros(3), link).apply_link(margins)
    np.testing.assert_allclose(actual, reference(margins), rtol=1e-14)


def test_sort_link_sorts_each_row():
    margins = np.array([[2.0, -1.0, 0.5], [1.0, 3.0, 1.0]])
    predictions = Ensemble([], [], np.zeros(3), "sort").apply_link(margins)
    assert predictions.tolist() == [[-1.0, 0.5, 2.0], [1.0, 1.0, 3.0]]


def test_pickle_excludes_cached_properties():
    model, table = make_random_ensemble(0), make_random_table(1, MIXED_FEATURES, 10)
    initial_pickle = pickle.dumps(model)
    margins = model.predict_margins(table)
    assert pickle.dumps(model) == initial_pickle
    np.testing.assert_array_equal(pickle.loads(initial_pickle).predict_margins(table), margins)


PREDICT_SCRIPT = """
import hashlib, sys
from dtrees.numerics.elementary import log_array, sigmoid_array
from dtrees.model.serialization import from_bytes, to_bytes
from tests.model.random_models import MIXED_FEATURES, make_random_ensemble, make_random_table
model = from_bytes(to_bytes(make_random_ensemble(0, n_outputs=3, link="softmax")))
table = make_random_table(1, MIXED_FEATURES, 3000)
margins = model.predict_margins(table)
logs = log_array(sigmoid_array(margins))
results = [model.predict_margins(table[:99]), model.apply_link(margins), logs]
print(hashlib.sha256(b"".join([to_bytes(model), *results])).hexdigest())
assert not {"dask", "distributed", "zarr", "sklearn"} & set(sys.modules)
"""


def test_results_are_identical_on_a_generic_cpu_and_need_no_dask_zarr_or_sklearn(
    request, native_environment
):
    def predict_in_subprocess(environment):
        command, root = [sys.executable, "-c", PREDICT_SCRIPT], request.config.rootpath
        return subprocess.check_output(command, env=environment, cwd=root)

    generic_output = predict_in_subprocess(os.environ | {"NUMBA_CPU_NAME": "generic"})
    assert generic_output == predict_in_subprocess(native_environment)


@pytest.mark.parametrize("n_leaves", [256, 257])
def test_last_leaf_is_reached_at_the_uint8_index_limit(n_leaves):
    # The tree is a chain: node 2k sends values <= k to leaf k, and larger values to node 2k + 2.
    split_indices, n_nodes = np.arange(n_leaves - 1), 2 * n_leaves - 1
    feature, child, threshold = np.full(n_nodes, -1), np.arange(n_nodes) // 2, np.zeros(n_nodes)
    feature[2 * split_indices], child[2 * split_indices], threshold[2 * split_indices] = (
        0,
        2 * split_indices + 1,
        split_indices,
    )
    tree = Tree(
        feature=feature,
        child=child,
        threshold=threshold,
        missing=np.zeros(n_nodes, int),
        branches=np.empty(0, np.uint8),
        values=np.arange(n_leaves, dtype=float)[:, np.newaxis],
        weight=np.ones(n_nodes),
        gain=np.zeros(n_nodes),
    )
    model = Ensemble(NUMERIC_FEATURES[:1], [tree], np.zeros(1), "identity")
    X = np.tile(np.arange(n_leaves, dtype=float), 20)[:, np.newaxis]
    np.testing.assert_array_equal(model.predict_margins(X), X)
