"""The model depends only on the rows, the parameters and the seed."""

import os
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import sklearn
from numpy._core._multiarray_umath import __cpu_dispatch__

import dtrees
from dtrees.training.context import TrainingContext
from dtrees.tree.histogram_plan import HistogramMemoryPlan
from dtrees_storage.paging.page_cache import BlockStore
from tests.boosting.problems import (
    has_same_trees,
    is_same_model,
    make_continuous_data,
    make_mixed_frame,
)

SAMPLING_PARAMS = {"n_estimators": 4, "subsample": 0.7, "colsample_bynode": 0.6}
MODEL_FACTORIES = {
    "binary": lambda: dtrees.GradientBoostingClassifier(**SAMPLING_PARAMS),
    "multiclass": lambda: dtrees.GradientBoostingClassifier(
        **SAMPLING_PARAMS, grow_policy="leafwise"
    ),
    "vector leaves": lambda: dtrees.GradientBoostingClassifier(
        **SAMPLING_PARAMS,
        multi_strategy="multi_output_tree",
        random_threshold_fraction=0.5,
        path_smoothing=50,
    ),
    "quantile": lambda: dtrees.GradientBoostingRegressor(
        **SAMPLING_PARAMS, loss="quantile", max_bins=999
    ),
    "symmetric": lambda: dtrees.GradientBoostingRegressor(
        **SAMPLING_PARAMS, grow_policy="symmetric", newton=False, sampling_method="gradient_based"
    ),
}


@pytest.fixture(scope="module", params=MODEL_FACTORIES)
def reference_fit(request):
    """Return a frame, a function that fits a model, and the model fitted on one thread."""
    frame, y = make_mixed_frame()
    edges = {"binary": [1], "multiclass": [0, 1, 2], "vector leaves": [0, 1, 2, 3]}.get(
        request.param
    )
    frame = frame.assign(y=np.digitize(y, edges) if edges else y, w=1 + frame["month"] / 7)

    def fit_model(X, **parameters):
        return MODEL_FACTORIES[request.param]().set_params(**parameters).fit(X, "y", "w")

    return frame, fit_model, fit_model(frame, n_jobs=1)


def test_model_depends_on_the_seed_but_not_on_n_jobs(reference_fit):
    frame, fit_model, expected = reference_fit
    assert is_same_model(fit_model(frame, n_jobs=2), expected)
    assert not has_same_trees(fit_model(frame, random_state=1), expected)


def test_model_is_identical_on_32_oversubscribed_threads(reference_fit, monkeypatch):
    frame, fit_model, expected = reference_fit
    n_threads, thread_counts, for_each_tile = 32, [], TrainingContext.for_each_tile
    make_plan = HistogramMemoryPlan.from_statistics

    def make_small_tile_plan(*args):
        return replace(make_plan(*args), tile_rows=400)

    def process_tiles_on_all_threads(context, tiles, array_names, process_tile):
        assert min(context.n_threads, len(tiles)) == n_threads
        # Without the barrier, the first threads to be scheduled would process all tiles.
        barrier, thread_indices = threading.Barrier(n_threads, timeout=60), set()

        def wait_and_process_tile(tile, thread_index):
            if thread_index not in thread_indices:
                thread_indices.add(thread_index)
                barrier.wait()
            process_tile(tile, thread_index)

        for_each_tile(context, tiles, array_names, wait_and_process_tile)
        thread_counts.append(len(thread_indices))

    monkeypatch.setattr("dtrees.training.context.try_run_as_batch", lambda *args: False)
    monkeypatch.setattr(TrainingContext, "for_each_tile", process_tiles_on_all_threads)
    monkeypatch.setattr(HistogramMemoryPlan, "from_statistics", make_small_tile_plan)
    assert is_same_model(fit_model(frame, n_jobs=n_threads, memory_budget="4GB"), expected)
    assert set(thread_counts) == {n_threads}


@pytest.mark.parametrize("n_shards", [1, 7])
def test_model_does_not_depend_on_sharding(reference_fit, n_shards, tmp_path):
    frame, fit_model, expected = reference_fit
    roots = [tmp_path / "a", tmp_path / "b"]
    dataset = dtrees.ingest(frame, roots, n_shards=n_shards, shard_key="shop")
    assert is_same_model(fit_model(dataset), expected)


def test_model_does_not_depend_on_file_boundaries(reference_fit, tmp_path):
    frame, fit_model, expected = reference_fit
    table = pa.Table.from_pandas(frame)
    for index, (start, stop) in enumerate([(0, 3), (3, 3), (3, 9000), (9000, None)]):
        pq.write_table(table[start:stop], tmp_path / f"{index}.parquet")
    assert is_same_model(fit_model(tmp_path), expected)


@pytest.mark.parametrize("max_nodes_per_batch", [2, 10])
def test_model_does_not_depend_on_paging_or_node_batches(
    reference_fit, max_nodes_per_batch, monkeypatch
):
    frame, fit_model, expected = reference_fit
    monkeypatch.setattr(
        HistogramMemoryPlan,
        "from_statistics",
        lambda *_: HistogramMemoryPlan(7000, max_nodes_per_batch, 0, 2),
    )
    monkeypatch.setattr(BlockStore, "resize", lambda *_: None)  # Keeps the initial capacity of 0.
    assert is_same_model(fit_model(frame), expected)


def test_model_does_not_depend_on_chunking_within_a_tile(monkeypatch):
    X, y = make_continuous_data(50_000, n_columns=40)
    # Columns 5 to 39 use sparse bin storage, and columns 0 to 4 use two-byte bins.
    X[:, 5:][np.abs(X[:, 5:]) < 2] = 0
    labels = np.digitize(y + X[:, 5], [-1, 1])
    model = dtrees.GradientBoostingClassifier(n_estimators=2, max_bins=300, n_jobs=1)
    expected = sklearn.clone(model).fit(X, labels)
    monkeypatch.setattr(
        HistogramMemoryPlan, "from_statistics", lambda *_: HistogramMemoryPlan(7000, 100, 0, 1)
    )
    assert is_same_model(model.fit(X, labels), expected)


def test_sparse_input_equals_dense_input_with_zeros():
    X = scipy.sparse.random(3000, 200, 0.03, "csr", rng=0)
    y = X @ np.random.default_rng(0).normal(size=200)
    sparse_model = dtrees.GradientBoostingRegressor(**SAMPLING_PARAMS).fit(X, y)
    dense_model = dtrees.GradientBoostingRegressor(**SAMPLING_PARAMS).fit(X.toarray(), y)
    assert [len(tree.gain) > 1 for tree in sparse_model.ensemble_.trees] == [True] * 4
    assert has_same_trees(sparse_model, dense_model)
    np.testing.assert_array_equal(sparse_model.predict(X), dense_model.predict(X.toarray()))


def test_one_tree_recovers_a_step_function_of_sparse_columns():
    X = scipy.sparse.random(3000, 200, 0.03, "csr", rng=0)
    y = (X[:, [0, 77, 199]].toarray() > 0) @ np.array([1.0, -2.0, 4.0])
    model = dtrees.GradientBoostingRegressor(n_estimators=1, learning_rate=1, reg_lambda=0)
    np.testing.assert_allclose(model.fit(X, y).predict(X), y, atol=1e-3)


def test_model_does_not_depend_on_sparse_bin_storage(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 60))
    X[rng.random(X.shape) < 0.9] = 0
    X[:, :30][X[:, :30] == 0] = np.nan
    y = np.nan_to_num(X) @ rng.normal(size=60)
    expected = dtrees.GradientBoostingRegressor(**SAMPLING_PARAMS).fit(X, y)
    monkeypatch.setattr("dtrees.binning.bin_layout._SPARSE_ROW_COST", np.inf)
    assert is_same_model(dtrees.GradientBoostingRegressor(**SAMPLING_PARAMS).fit(X, y), expected)


def test_integer_weights_equal_repeated_rows():
    X, y = make_continuous_data(120)
    weights = np.random.default_rng(0).integers(0, 4, len(y))
    model = dtrees.GradientBoostingClassifier(n_estimators=20, min_child_weight=0, max_bins=20)
    expected = model.fit(np.repeat(X, weights, axis=0), np.repeat(y > 0, weights)).predict_proba(X)
    np.testing.assert_allclose(model.fit(X, y > 0, weights).predict_proba(X), expected, rtol=1e-9)


HASH_SCRIPT = """
import hashlib, numpy as np, dtrees
random = np.random.default_rng(0)
X = random.integers(-10**6, 10**6, (20_000, 6)) / 1000
y = (X[:, 0] * X[:, 1] > random.integers(-10**5, 10**5, len(X))).astype(int)
for labels in (y, y + (X[:, 2] > 0)):
    model = dtrees.GradientBoostingClassifier(n_estimators=8, subsample=0.7, colsample_bynode=0.6)
    print(hashlib.sha256(model.fit(X, labels).predict_proba(X).tobytes()).hexdigest())
"""


@pytest.mark.timeout(400)
def test_predictions_are_identical_on_a_generic_cpu(native_environment):
    generic_environment = os.environ | {
        "NUMBA_CPU_NAME": "generic",
        "NPY_DISABLE_CPU_FEATURES": " ".join(__cpu_dispatch__),
    }
    generic_hashes, native_hashes = (
        subprocess.check_output([sys.executable, "-c", HASH_SCRIPT], env=environment, text=True)
        for environment in (generic_environment, native_environment)
    )
    assert len(generic_hashes.split()) == 2
    assert generic_hashes == native_hashes
