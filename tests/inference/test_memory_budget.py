"""Prediction, evaluation and SHAP values for outputs that are larger than the memory budget."""

import copy
import re
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import confusion_matrix

import dtrees
from dtrees_storage.resources import BudgetError

BUDGET = 24_000_000
N_CLASSES = 200
RNG = np.random.default_rng(0)
X = RNG.standard_normal((20_000, 2), np.float32)  # Its margins take 32 MB.
Y = RNG.integers(0, N_CLASSES, len(X))
TABLE = pa.table({"a": X[:, 0], "b": X[:, 1], "y": Y})


@pytest.fixture(scope="module")
def model():
    estimator = dtrees.GradientBoostingClassifier(n_estimators=2, max_depth=1, n_jobs=1)
    return estimator.fit(TABLE[:3000], "y")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "rows.parquet"
    pq.write_table(TABLE, path)
    return path


CALLS = {
    "predict": lambda model, path: model.predict(X),
    "predict_proba": lambda model, path: model.predict_proba(path),
    "staged_predict": lambda model, path: np.array(list(model.staged_predict(X))),
    "shap_values": lambda model, path: model.shap_values(X[:6000]).values,
    "log_loss": lambda model, path: np.array(model.evaluate(X, Y, metrics="log_loss")["log_loss"]),
}


@pytest.mark.parametrize("name", CALLS)
def test_many_classes_give_the_same_result_within_a_small_budget(model, path, name):
    expected = CALLS[name](model, path)
    budgeted_model = copy.copy(model).set_params(memory_budget=BUDGET)
    tracemalloc.start()
    try:
        result = CALLS[name](budgeted_model, path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(result, expected)
    assert peak_bytes < BUDGET + result.nbytes


def test_each_batch_gets_its_own_rows_of_a_base_margin_array(model):
    base_margin = 1000.0 * (Y[:, np.newaxis] == np.arange(N_CLASSES))
    budgeted_model = copy.copy(model).set_params(memory_budget=BUDGET)
    np.testing.assert_array_equal(budgeted_model.predict(X, base_margin=base_margin), Y)


def test_the_confusion_matrix_of_many_classes_is_merged_over_batches(model):
    budgeted_model = copy.copy(model).set_params(memory_budget=BUDGET)
    report = budgeted_model.evaluate(X, Y, metrics="accuracy")
    expected = confusion_matrix(Y, model.predict(X))
    np.testing.assert_array_equal(report.confusion_matrix.counts, expected)


@pytest.mark.parametrize("memory_budget", ["8MB", "30MB"])
def test_a_refused_evaluation_works_with_the_suggested_budget(model, path, memory_budget):
    budgeted_model = copy.copy(model).set_params(memory_budget=memory_budget)
    with pytest.raises(BudgetError, match=f"budget of {memory_budget[:-2]}.0MB") as exc_info:
        budgeted_model.evaluate(path, "y")
    suggestion = re.search(r"memory_budget='(\w+)'", str(exc_info.value))[1]
    assert budgeted_model.set_params(memory_budget=suggestion).evaluate(path, "y")["roc_auc"] > 0


def test_column_of_floats_and_booleans_has_one_type_for_any_budget():
    categories = ["1", "2", "True", "other"] * 25
    model = dtrees.GradientBoostingRegressor(n_estimators=1, learning_rate=1, reg_lambda=0)
    model.fit(pd.DataFrame({"category": categories}), [1, 2, 3, 4] * 25)
    X = pd.DataFrame({"category": pd.Series([2.0] * 50_000 + [True] * 50_000, dtype=object)})
    predictions = model.set_params(memory_budget="1MB").predict(X)
    assert np.unique(predictions[50_000:]).size == 1  # Equal rows have equal predictions.
    np.testing.assert_array_equal(predictions, model.set_params(memory_budget="1GB").predict(X))
