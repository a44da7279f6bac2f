"""A budget that cannot hold the columns' metadata or counters is refused with one that can."""

import re

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

import dtrees
from dtrees_storage.resources import BudgetError


def fit_with_suggested_budget(model, X, y, expected_cause):
    with pytest.raises(BudgetError, match=expected_cause) as exc_info:
        model.fit(X, y)
    suggestion = re.search(r"memory_budget='(\w+)'", str(exc_info.value))[1]
    return model.set_params(memory_budget=suggestion).fit(X, y)


def test_a_tree_on_too_many_sparse_columns_is_refused_once():
    n_rows, n_columns = 1000, 200_000
    indptr = np.arange(0, n_columns + 1, n_columns // n_rows)
    X = scipy.sparse.csr_array((np.ones(n_columns, np.float32), np.arange(n_columns), indptr))
    y = np.arange(n_rows) == 0
    model = dtrees.DecisionTreeRegressor(max_depth=1, memory_budget="64MB", n_jobs=1)
    model = fit_with_suggested_budget(model, X, y, "the bins")
    np.testing.assert_array_equal(model.predict(X), y)


def test_only_a_column_with_many_distinct_strings_is_refused():
    ids = np.arange(270_000)
    y = ids % 2
    model = dtrees.GradientBoostingClassifier(n_estimators=1, memory_budget="40MB", n_jobs=1)
    X = pa.table({"parity": pa.array(y).cast(pa.string())})
    assert model.fit(X, y).score(X, y) == 1
    X = X.append_column("id", pa.array(ids).cast(pa.string()))
    model = fit_with_suggested_budget(model, X, y, "distinct values of column 'id'")
    assert model.score(X, y) == 1
