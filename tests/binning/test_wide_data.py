import pickle

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

import dtrees
from dtrees.binning.binned_columns import BinnedColumns
from dtrees.model.feature_list import FeatureList
from dtrees_storage.sources.positional_names import (
    PositionalNames,
    append_names,
    exclude_names,
    take_names,
)
from tests.binning.bin_mappers import build_bin_mapper

N_FEATURES = 1030


def make_wide_matrix(n_rows, row_counts):
    """Return a CSR matrix whose column i is 1, 2 and so on in its first `row_counts[i]` rows."""
    rows = np.concatenate([np.arange(count) for count in row_counts])
    columns = np.repeat(np.arange(len(row_counts)), row_counts)
    return scipy.sparse.csr_matrix((rows + 1.0, (rows, columns)), (n_rows, N_FEATURES))


def test_rare_columns_of_wide_data_get_bins_in_proportion_to_their_rows():
    X = make_wide_matrix(20_400, [1, 19, 100, 20_400])  # 20,400 / 255 / 8 = 10 rows per bin.
    assert build_bin_mapper(X).layout.columns["n_bins"].tolist() == [2, 3, 12, 255]
    assert build_bin_mapper(X[:, :1024]).layout.columns["n_bins"].tolist() == [2, 20, 101, 255]


@pytest.mark.parametrize("row_count", [1, 19])
def test_boosting_splits_on_a_column_with_few_rows(row_count):
    X = make_wide_matrix(20_400, [row_count])
    model = dtrees.GradientBoostingRegressor(n_estimators=1, min_child_weight=0)
    predictions = model.fit(X, np.arange(20_400) < row_count).predict(X[[0, 99]])
    assert predictions[0] > predictions[1]


def test_a_tree_splits_on_wide_columns_that_the_row_sample_misses(monkeypatch):
    monkeypatch.setattr("dtrees.training.data_statistics.SAMPLE_ROWS", 100)
    X, y = scipy.sparse.eye(5000, N_FEATURES, format="csr"), np.zeros(5000)
    y[:5] = 1, 2, 3, 4, 5
    np.testing.assert_allclose(dtrees.DecisionTreeRegressor().fit(X, y).predict(X), y, atol=1e-9)


@pytest.mark.parametrize("sample_rows", [300, 2**18])
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_wide_data_gives_the_same_model_in_every_container(dtype, sample_rows, monkeypatch):
    monkeypatch.setattr("dtrees.training.data_statistics.SAMPLE_ROWS", sample_rows)
    rng = np.random.default_rng(0)
    is_stored = rng.random((1600, N_FEATURES)) < np.geomspace(1, 1e-4, N_FEATURES)
    X = (rng.integers(-9, 400, is_stored.shape) * is_stored).astype(dtype)
    y, weights = X[:, ::9].sum(axis=1), rng.integers(0, 4, len(X))
    if dtype == np.float32:
        X[rng.random(X.shape) < 0.001] = np.nan
    model = dtrees.GradientBoostingRegressor(n_estimators=2)
    expected = model.fit(X, y, sample_weight=weights).predict(X)
    with_explicit_zeros = scipy.sparse.csr_matrix(X + 10)
    with_explicit_zeros.data -= 10
    table = pa.table(list(X.T), [f"x{index}" for index in range(N_FEATURES)])
    for container in (scipy.sparse.csr_matrix(X), with_explicit_zeros, table):
        model.fit(container, y, sample_weight=weights)
        np.testing.assert_array_equal(model.predict(X), expected)


@pytest.mark.parametrize(
    "model",
    [
        dtrees.GradientBoostingRegressor(n_estimators=2),
        dtrees.GradientBoostingRegressor(learning_rate=1.0),
        dtrees.RandomForestRegressor(n_estimators=1, max_depth=2),
    ],
    ids=["fixed rounds", "early stopping", "forest"],
)
def test_no_object_is_created_for_each_column(model, monkeypatch):
    X = scipy.sparse.random(400, 200_000, 2e-5, "csr", rng=0)
    for sequence_type in (PositionalNames, FeatureList, BinnedColumns):
        monkeypatch.setattr(sequence_type, "__iter__", lambda _: pytest.fail("iterated"))
    payload = pickle.dumps(model.fit(X, np.arange(400.0)))
    assert len(payload) < 50_000
    assert pickle.loads(payload).predict(X).shape == (400,)


def test_positional_names_behave_like_a_list():
    names = PositionalNames(range(1, 4), leading_names=("label",))
    assert names == ["label", "x1", "x2", "x3"]
    assert (names[-1], names[:2], names.index("x2")) == ("x3", ["label", "x1"], 2)
    assert [name in names for name in ("x3", "x0", "x01", "label")] == [True, False, False, True]
    features = exclude_names(names, {"label", "x2"})
    assert features == ["x1", "x3"]
    assert take_names(features, [1]) == ["x3"]
    assert append_names(features, ["x1", "y", "y"]) == ["x1", "x3", "y"]
