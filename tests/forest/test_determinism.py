"""The trees do not depend on the thread count, the memory budget or the grower."""

import threading
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone, is_classifier

import dtrees
from dtrees.forest.memory_plan import ForestMemoryPlan
from dtrees.forest.trainer import GrowTreesTask
from dtrees_storage.paging.disk import Disk, Page
from tests.forest.problems import (
    have_equal_trees,
    make_labels,
    make_mixed_data,
    make_numeric_data,
    make_weights,
)

MODELS = [
    dtrees.DecisionTreeClassifier(criterion="gain_ratio", categorical_split="multiway"),
    dtrees.DecisionTreeClassifier(criterion="goodness", max_depth=5),
    dtrees.DecisionTreeClassifier(max_leaf_nodes=60),
    dtrees.DecisionTreeRegressor(ccp_alpha=1e-4),
    dtrees.DecisionTreeRegressor(criterion="poisson", min_samples_leaf=3, max_bins=1000),
    dtrees.RandomForestClassifier(n_estimators=3, criterion="entropy", class_weight="balanced"),
    dtrees.RandomForestRegressor(n_estimators=3, max_features=2, max_leaf_nodes=40),
    dtrees.ExtraTreesClassifier(n_estimators=3, voting="hard"),
    dtrees.BaggingRegressor(n_estimators=3, bootstrap=False, max_samples=0.5, max_features=4),
    dtrees.AdaBoostClassifier(n_estimators=4, max_depth=3),
    dtrees.AdaBoostRegressor(n_estimators=4),
]


@pytest.fixture
def force_out_of_core(monkeypatch):
    """Return a function that makes tiles, histogram batches and row buffers very small."""
    create_plan = ForestMemoryPlan.from_statistics

    def create_small_plan(buffer_rows, batch_bins, *arguments):
        plan = create_plan(*arguments[:-1], 0)
        return replace(
            plan,
            histogram_plan=replace(plan.histogram_plan, tile_rows=700, max_nodes_per_batch=6),
            buffer_rows=buffer_rows,
            fits_in_memory=False,
            batch_bins=batch_bins,
            bucket_rows=1500,
            max_buckets=8,
        )

    return lambda buffer_rows=400, batch_bins=0: monkeypatch.setattr(
        ForestMemoryPlan, "from_statistics", partial(create_small_plan, buffer_rows, batch_bins)
    )


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_out_of_core_trees_equal_in_memory_trees(model, force_out_of_core):
    X, y = make_mixed_data(4000)
    y, weight = make_labels(y, 4) if is_classifier(model) else np.exp(y), make_weights(4000).round()
    weight[::9] = 0
    expected = clone(model).set_params(n_jobs=1).fit(X, y, weight)
    for batch_bins in (0, 1000):
        force_out_of_core(batch_bins=batch_bins)
        assert have_equal_trees(clone(model).set_params(n_jobs=3).fit(X, y, weight), expected)


@pytest.mark.parametrize(
    "model",
    [
        dtrees.RandomForestClassifier(max_features=11),
        dtrees.RandomForestRegressor(min_samples_leaf=3),
        dtrees.ExtraTreesClassifier(min_weight_fraction_leaf=0.002),
        dtrees.ExtraTreesRegressor(),
    ],
    ids=repr,
)
def test_depth_first_split_search_matches_histogram_split_search(model, force_out_of_core):
    X, y = make_mixed_data(700)
    for index, column in enumerate(make_numeric_data(700, seed=1, n_features=10)[0].T):
        # Low-cardinality columns produce tied splits, and are bundled into shared byte fields.
        X[f"x{index}"] = column // (1 + 10 * index)
    y = make_labels(y, 2) if is_classifier(model) else y
    expected = clone(model).set_params(n_estimators=3).fit(X, y)
    force_out_of_core(buffer_rows=0)
    assert have_equal_trees(clone(expected).fit(X, y), expected)


def test_out_of_core_trees_on_sparse_columns_equal_dense_trees(force_out_of_core):
    X = scipy.sparse.random_array((2500, 100), density=0.02, rng=0, format="csr")
    y = X @ np.random.default_rng(0).normal(size=(100, 2))
    model = dtrees.RandomForestRegressor(n_estimators=2, max_depth=25)
    expected = clone(model).fit(X.toarray(), y)
    force_out_of_core()
    assert have_equal_trees(model.fit(X, y), expected)


@pytest.mark.parametrize(
    "model",
    [
        dtrees.RandomForestClassifier(n_estimators=1, max_features=3, max_depth=30),
        dtrees.ExtraTreesRegressor(n_estimators=1, max_features="sqrt", max_depth=30),
        dtrees.DecisionTreeClassifier(criterion="entropy", max_depth=12),
    ],
    ids=repr,
)
def test_the_sparse_index_and_column_batches_match_complete_histograms(model, force_out_of_core):
    rng = np.random.default_rng(0)
    X = rng.integers(-4, 5, (500, 400)) * (rng.random((500, 400)) < 1.5 / np.arange(1, 401) ** 0.8)
    X = np.where(X == 4, np.nan, X)
    X[:, 7], X[:, 50:60] = 0, np.where(X[:, 50:60] == 0, np.nan, X[:, 50:60])
    y = np.nan_to_num(X) @ rng.normal(size=400)
    X, y = scipy.sparse.csr_array(X), make_labels(y, 5) if is_classifier(model) else y
    expected = clone(model).fit(X, y)
    for batch_bins in (0, 3000):
        force_out_of_core(0, batch_bins)
        assert have_equal_trees(clone(model).fit(X, y), expected)


def test_a_fit_with_a_small_memory_budget_produces_equal_trees_and_removes_scratch_files(tmp_path):
    X = np.random.default_rng(0).random((700_000, 8), np.float32)
    model = dtrees.RandomForestClassifier(n_estimators=2, min_samples_leaf=50, scratch=tmp_path)
    y = X[:, 0] * X[:, 1] > X[:, 2]
    expected = clone(model).fit(X, y)
    assert have_equal_trees(model.set_params(memory_budget="40MB").fit(X, y), expected)
    assert not list(tmp_path.rglob("dtrees-scratch-*"))


def test_tasks_read_paged_tiles_ahead_from_a_slow_disk(monkeypatch, force_out_of_core):
    X, y = make_mixed_data(6000)
    model = dtrees.RandomForestRegressor(n_estimators=4, max_depth=5, n_jobs=2)
    expected = clone(model).fit(X, y)
    force_out_of_core()
    load_page, run_task, prefetch_counts = Page.load, GrowTreesTask.run, Counter()

    def count_and_load(page, buffer):
        prefetch_counts[page.name] += threading.current_thread().name.startswith("dtrees-reader")
        load_page(page, buffer)

    def page_and_run(task, context):
        context.store.resize(50_000)
        return run_task(task, context)

    monkeypatch.setattr(Disk, "is_slow", True)
    monkeypatch.setattr(Page, "load", count_and_load)
    monkeypatch.setattr(GrowTreesTask, "run", page_and_run)
    assert have_equal_trees(model.fit(X, y), expected)
    assert prefetch_counts["bins"] + prefetch_counts["targets"] > 0
