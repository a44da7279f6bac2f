"""Trees, forests and AdaBoost stay within the memory budget, or name a sufficient one."""

import pickle
import re
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from sklearn.base import clone

import dtrees
from dtrees.forest.trainer import GrowTreesTask
from tests.forest.problems import have_equal_trees


@pytest.mark.parametrize(
    "model",
    [
        dtrees.AdaBoostRegressor(n_estimators=1, max_depth=2),
        dtrees.DecisionTreeRegressor(max_leaf_nodes=4, grow_policy="depthwise"),
    ],
    ids=repr,
)
def test_wide_data_is_searched_in_batches_if_its_histograms_exceed_the_budget(model):
    X = np.random.default_rng(0).standard_normal((300, 2000), np.float32)
    y = X[:, 3] + X[:, 1999]
    expected = dtrees.DecisionTreeRegressor(max_depth=2).fit(X, y)
    actual = clone(model).set_params(memory_budget="48MB").fit(X, y)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X))


def test_a_refusal_quotes_the_budget_and_names_one_that_suffices_for_many_classes():
    X, y = np.arange(1800.0)[:, np.newaxis] // 2, np.arange(1800) // 3
    model = dtrees.AdaBoostClassifier(n_estimators=1, max_bins=1000, memory_budget="48MB")
    with pytest.raises(ValueError, match=r"budget of 48\.0MB .* split search") as error:
        model.fit(X, y)
    model.set_params(memory_budget=re.search(r"memory_budget='(\w+)'", str(error.value))[1])
    expected = clone(model).set_params(memory_budget=None).fit(X, y)
    assert have_equal_trees(model.fit(X, y), expected)


@pytest.mark.parametrize(
    "model",
    [dtrees.DecisionTreeRegressor(), dtrees.RandomForestRegressor(n_estimators=1, bootstrap=False)],
    ids=repr,
)
def test_a_full_depth_tree_is_assembled_without_a_second_copy(model):
    X = np.random.default_rng(0).random((300_000, 4), np.float32)
    y = X.sum(axis=1)
    clone(model).fit(X[:100], y[:100])
    tracemalloc.start()
    try:
        model = clone(model).set_params(memory_budget="40MB").fit(X, y)
        model_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert model.ensemble_.trees[0].n_leaves > 290_000
    assert peak_bytes < 2 * model_bytes


def test_a_task_has_no_array_per_column_and_grows_several_small_trees(monkeypatch):
    task_sizes, run_task = [], GrowTreesTask.run

    def record_task(task, context):
        task_sizes.append(len(pickle.dumps(task)))
        return run_task(task, context)

    monkeypatch.setattr(GrowTreesTask, "run", record_task)
    X = scipy.sparse.random_array((100, 5000), density=0.05, rng=0, format="csr")
    model = dtrees.RandomForestClassifier(n_estimators=64).fit(X, np.arange(100) % 2)
    assert len(task_sizes) < len(model.ensemble_.trees) == 64
    assert max(task_sizes) < X.shape[1]
