"""The trees do not depend on the worker count, on data placement, or on worker failures."""

import os
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import dtrees
from dtrees.forest.trainer import _ForestListener
from tests.cluster.harness import cluster, shared_cluster
from tests.forest.problems import have_equal_trees, make_labels, make_mixed_data
from tests.forest.transfer_counts import start_counting, stop_counting

__all__ = ["cluster", "shared_cluster"]

FOREST = dtrees.RandomForestClassifier(n_estimators=12, min_samples_leaf=5, oob_score=True)


@pytest.fixture(scope="module")
def table():
    X, y = make_mixed_data(30_000)
    return X.drop(columns="shop").assign(y=make_labels(y, 2))


@pytest.fixture(scope="module")
def dataset(table, tmp_path_factory):
    return dtrees.ingest(table, tmp_path_factory.mktemp("forest") / "data", n_shards=6)


@pytest.fixture(scope="module")
def expected(table):
    return clone(FOREST).fit(table, "y")


@pytest.mark.parametrize(
    "model", [dtrees.DecisionTreeClassifier(), dtrees.AdaBoostRegressor(n_estimators=4)], ids=repr
)
def test_data_parallel_trees_equal_local_trees(cluster, table, dataset, model):
    dask_model = clone(model).fit(dataset, "y", client=cluster.client)
    assert have_equal_trees(dask_model, clone(model).fit(table, "y"))


@pytest.mark.parametrize("bootstrap", [True, False])
def test_a_weighted_distributed_warm_start_matches_a_local_fit(cluster, table, dataset, bootstrap):
    model = clone(FOREST).set_params(class_weight={0: 3}, bootstrap=bootstrap, max_samples=0.2)
    expected = clone(model).set_params(n_estimators=4).fit(table, "y", "a")
    for n_estimators in (2, 4):
        model.set_params(n_estimators=n_estimators, warm_start=True)
        model.fit(dataset, "y", "a", client=cluster.client)
    assert have_equal_trees(model, expected)
    assert model.oob_score_ == expected.oob_score_


@pytest.mark.skipif(sys.platform != "linux", reason="creates per-worker directories through /proc")
def test_a_forest_needs_no_shared_directory(cluster, table, expected, tmp_path, monkeypatch):
    table.to_parquet(tmp_path / "table.parquet")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os.path, "realpath", lambda path, strict=False: os.fspath(path))
    roots = "/proc/self/cwd/data"  # Resolves to a different directory on each worker.
    data = dtrees.ingest(tmp_path / "table.parquet", roots, n_shards=6, client=cluster.client)
    assert not any(block.is_readable() for block in data.blocks)
    assert have_equal_trees(clone(FOREST).fit(data, "y", client=cluster.client), expected)


def test_the_trees_of_a_killed_worker_are_grown_again(cluster, dataset, expected, monkeypatch):
    add_tree = _ForestListener._add_tree

    def add_tree_and_kill_worker(listener, tree_index, tree):
        if not listener.trees:
            cluster.workers.pop(next(iter(cluster.workers))).kill()
        add_tree(listener, tree_index, tree)

    monkeypatch.setattr(_ForestListener, "_add_tree", add_tree_and_kill_worker)
    model = clone(FOREST).set_params(n_estimators=60).fit(dataset, "y", client=cluster.client)
    monkeypatch.undo()
    assert have_equal_trees(model, clone(model).fit(dataset, "y"))


def test_a_forest_is_independent_of_the_worker_count(cluster, dataset, expected):
    for n_workers in (3, 2, 1):
        cluster.resize(n_workers)
        model = clone(FOREST).fit(dataset, "y", client=cluster.client)
        assert have_equal_trees(model, expected)
        assert model.oob_score_ == expected.oob_score_


@pytest.fixture(scope="module")
def wide_dataset(tmp_path_factory):
    """Six blocks, whose rows have 328 bytes, or 52 bytes as bins with a target and a key."""
    values = np.random.default_rng(0).random((12_000, 41))
    table = pd.DataFrame(values, columns=[*map(str, range(40)), "y"])
    return dtrees.ingest(table, tmp_path_factory.mktemp("wide") / "data", n_shards=6)


def fit_and_count(cluster, data, lost_request_types=()):
    """Fit a forest on `cluster`, check its result, and return each worker's counts."""
    model = dtrees.RandomForestRegressor(n_estimators=24, max_depth=4, oob_score=True)
    cluster.client.run(start_counting, lost_request_types)
    try:
        with mock.patch("dtrees.data.dataset_blocks.count_blocks", return_value=12_000):
            model.fit(data, "y", client=cluster.client)  # Without the grouping of small blocks.
    finally:
        counts = cluster.client.run(stop_counting)
    local_model = clone(model).fit(data, "y")
    assert have_equal_trees(model, local_model)
    assert model.oob_score_ == local_model.oob_score_
    return list(counts.values())


def test_workers_bin_each_block_once_and_fetch_bins_and_trees(cluster, wide_dataset):
    counts = fit_and_count(cluster, wide_dataset)
    total = sum(counts, Counter())
    assert (total["binned blocks"], total["raw blocks"]) == (6, 0)
    assert 0 < total["_TileRequest"] <= 2 * 6
    assert total["_TileRequest bytes"] < total["_TileRequest"] * 2000 * 56
    assert 0 < total["_TreeRequest"] <= 3 * 24


def test_tiles_and_trees_that_cannot_be_fetched_are_recovered(cluster, wide_dataset):
    counts = fit_and_count(cluster, wide_dataset, ["_TileRequest", "_TreeRequest"])
    assert max(worker_counts["binned blocks"] for worker_counts in counts) == 6


def test_a_worker_keeps_its_bins_when_another_leaves(cluster, wide_dataset, monkeypatch):
    add_tree = _ForestListener._add_tree

    def add_tree_and_kill_worker(listener, tree_index, tree):
        if len(listener.trees) == 6 and len(cluster.workers) == 3:
            cluster.kill(next(iter(cluster.workers)))
        add_tree(listener, tree_index, tree)

    monkeypatch.setattr(_ForestListener, "_add_tree", add_tree_and_kill_worker)
    for counts in fit_and_count(cluster, wide_dataset):
        n_fetched_blocks = counts["_TileRequest bytes"] // (2000 * 50)
        assert counts["binned blocks"] + n_fetched_blocks <= 6


def test_workers_write_parts_and_send_no_rows(cluster, dataset, expected, tmp_path, monkeypatch):
    monkeypatch.delattr("dtrees.data.materialization.fetch_blocks")
    options = {"keep": "a", "parts": True, "client": cluster.client}
    assert expected.predict_to(dataset, tmp_path / "scores", **options) == 30_000
    result = pd.read_parquet(tmp_path / "scores")
    assert result["prediction"].tolist() == expected.predict(dataset).tolist()
    with pytest.raises(ValueError, match=r"worker tcp\S+ does not see the directory"):
        expected.predict_to(dataset, f"memory://{tmp_path.name}/scores", **options)
