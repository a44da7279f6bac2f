"""Prediction and files of models with sparse input, many columns or many categories."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse
import scipy.special

from dtrees.model import bitvector_model, ensemble, row_encoder
from dtrees.model.ensemble import Ensemble
from dtrees.model.feature_list import FeatureList
from dtrees.model.features import Feature
from dtrees.model.serialization import from_bytes, to_bytes
from dtrees_storage.sources.positional_names import PositionalNames
from tests.model.random_models import (
    NUMERIC_FEATURES,
    compute_reference_margins,
    make_random_ensemble,
    make_random_table,
    make_stump,
)

N_COLUMNS = 1_000_000
USED_COLUMNS = np.array([999_999, 7, 0, 500_000, 64], np.int32)


def widen_model(model):
    """Move the five features of `model` to USED_COLUMNS."""
    indices = np.append(USED_COLUMNS, -1)
    trees = [replace(tree, feature=indices[tree.feature]) for tree in model.trees]
    return replace(model, features=FeatureList(PositionalNames(range(N_COLUMNS))), trees=trees)


def make_sparse_rows(n_rows, n_copies):
    """Return a table of the used columns, and unsorted CSR rows that also have an unused one."""
    rng = np.random.default_rng(0)
    values = rng.integers(-2100, 2100, (n_rows, 6)) / 1000
    values[rng.random(values.shape) < 0.1] = np.nan
    is_stored = rng.random(values.shape) < 0.5
    table = pa.table({f"x{i}": np.where(is_stored[:, i], values[:, i], 0) for i in range(5)})
    values, is_stored = np.tile(values, (n_copies, 1)), np.tile(is_stored, (n_copies, 1))
    indices = np.append(USED_COLUMNS, np.int32(8))[is_stored.nonzero()[1]]
    indptr = np.r_[0, is_stored.sum(axis=1).cumsum()].astype(np.int32)
    shape = len(values), N_COLUMNS
    return table, scipy.sparse.csr_matrix((values[is_stored], indices, indptr), shape)


@pytest.mark.parametrize("has_duplicates", [False, True])
@pytest.mark.parametrize("n_copies", [1, 30])
def test_sparse_rows_match_the_reference_bitwise(monkeypatch, n_copies, has_duplicates):
    monkeypatch.setattr(bitvector_model, "_NODES_PER_PART", 200)
    monkeypatch.setattr(row_encoder, "_MAX_CHUNK_VALUES", 100)
    model = make_random_ensemble(0, NUMERIC_FEATURES, n_trees=11, n_splits=30, divisor=3)
    table, X = make_sparse_rows(100, n_copies)
    if has_duplicates:
        arrays = np.repeat(X.data / 2, 2), np.repeat(X.indices, 2), 2 * X.indptr
        X = scipy.sparse.csr_matrix(arrays, X.shape)
    n_entries, expected = X.nnz, compute_reference_margins(model, table)
    actual = widen_model(model).predict_margins(X, n_threads=2)
    np.testing.assert_array_equal(actual, np.tile(expected, (n_copies, 1)))
    assert X.nnz == n_entries


def test_million_column_model_is_small_and_creates_no_object_per_column(monkeypatch):
    model = make_random_ensemble(0, NUMERIC_FEATURES)
    table, X = make_sparse_rows(20, 1)
    monkeypatch.setattr(FeatureList, "__iter__", None)
    monkeypatch.setattr(PositionalNames, "__iter__", None)
    data = to_bytes(widen_model(model))
    assert len(data) < 5000
    actual = from_bytes(data).predict_margins(X)
    np.testing.assert_array_equal(actual, compute_reference_margins(model, table))


@pytest.mark.parametrize(
    "features",
    [
        FeatureList(PositionalNames(range(1, 9), ("label",), ("qid",))),
        FeatureList(PositionalNames(np.array([3, 4, 9, 2])), "integer", "int64"),
        FeatureList(PositionalNames(range(3), ("x7",), ("a", "x1000"))),
        FeatureList(
            PositionalNames(range(4)),
            explicit={
                0: Feature("x0", "category", "string", pa.array(["skipped", "ü", ""])[1:]),
                1: Feature("x1", "number", "float"),
                2: Feature("x2", "number", "float"),
            },
        ),
    ],
)
def test_positional_features_round_trip_to_the_same_bytes_as_listed_features(features):
    data = to_bytes(Ensemble(features, [], [0.0]))
    assert data == to_bytes(Ensemble(list(features), [], [0.0]))
    assert list(from_bytes(data).features) == list(features)


@pytest.mark.parametrize("n_categories", [9, 300])
def test_hundreds_of_splits_on_one_category_feature_match_the_reference(monkeypatch, n_categories):
    monkeypatch.setattr(bitvector_model, "_NODES_PER_PART", 400)
    features = [Feature("id", "category", "int64", pa.array(range(1, n_categories + 1)))]
    model = make_random_ensemble(0, features, n_trees=50, n_splits=5, n_outputs=2)
    table = make_random_table(0, features, 15)
    actual = model.predict_margins(pa.concat_tables([table] * 150).combine_chunks())
    assert len(model._bitvector_model.parts) == 2
    np.testing.assert_array_equal(
        actual, np.tile(compute_reference_margins(model, table), (150, 1))
    )


def test_overlapping_branch_tables_are_rejected():
    features = [Feature("id", "category", "int64", pa.array(range(4)))]
    model = make_random_ensemble(0, features, n_trees=1, n_splits=2)
    tree = model.trees[0]
    tree = replace(tree, threshold=(tree.integer_threshold // 2).view(np.float64))
    with pytest.raises(ValueError, match="tables overlap"):
        to_bytes(replace(model, trees=[tree]))


def test_repeated_small_batches_stop_traversing_the_trees(monkeypatch):
    model, X = make_random_ensemble(0, NUMERIC_FEATURES), np.zeros((300, 5))
    for _ in range(7):
        model.predict_margins(X)
    monkeypatch.setattr(ensemble, "traverse_trees", None)
    model.predict_margins(X)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_prediction_does_not_hold_a_second_copy_of_the_leaf_values(is_loaded):
    def make_model():
        trees = [replace(make_stump(0.0), values=np.ones((2, 5000))) for _ in range(50)]
        return Ensemble([Feature("x")], trees, np.zeros(5000))

    make_model().predict_margins(np.zeros((1, 1)))
    data = to_bytes(make_model())
    tracemalloc.start()
    model = from_bytes(data) if is_loaded else make_model()
    margins = model.predict_margins(np.zeros((1, 1)))
    n_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert (margins == 50).all()
    assert n_bytes < 1.2 * 50 * 2 * 5000 * 8


def test_binary_probabilities_have_the_bits_of_the_link_on_both_margins():
    margins = np.array([[-np.inf], [-800], [-1.5], [-0.0], [0.0], [1e-20], [40], [np.nan]])
    model = Ensemble([], [], [0.0], "logistic")
    actual = model.compute_binary_probabilities(margins)
    np.testing.assert_array_equal(actual, model.apply_link(margins * [-1, 1]))
    np.testing.assert_allclose(actual, scipy.special.expit(margins * [-1, 1]), rtol=1e-14)
