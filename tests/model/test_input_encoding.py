"""The shortcuts that encode dictionaries, ids and integers, and the check of CSR indices."""

import random

import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

import dtrees
from dtrees.model import categories as categories_module
from dtrees.model.categories import compute_category_codes
from tests.model.test_text_index import find_expected_code


@pytest.mark.parametrize("category_fragments", [["1", "2", "a"], ["0", "1", ".0", "-", "a"]])
def test_padded_numbers_match_categories_without_whitespace(category_fragments):
    rng = random.Random(0)
    for _ in range(10):
        strings = ("".join(rng.choices(category_fragments, k=rng.randint(1, 3))) for _ in range(15))
        categories = [*dict.fromkeys(strings)]
        values = ["".join(rng.choices("00012-.a", k=rng.randint(1, 3))) for _ in range(100)]
        codes = compute_category_codes(pa.array(values), pa.array(categories))
        assert codes.tolist() == [find_expected_code(value, categories) for value in values]


def test_equal_dictionaries_are_looked_up_once(monkeypatch):
    categories, calls = pa.array(["a", "b", "c"]), []
    look_up_codes = categories_module._look_up_codes
    monkeypatch.setattr(
        categories_module,
        "_look_up_codes",
        lambda *arrays: calls.append(1) or look_up_codes(*arrays),
    )
    for dictionary, expected_codes, n_calls in [
        (pa.array(["c", "x"]), [-1, 2, -1], 1),
        (pa.array(["c", "x"]), [-1, 2, -1], 1),
        (pa.array(["c", "a"]), [0, 2, -1], 2),
        (pa.array(["c", "a", "b"])[:2], [0, 2, -1], 3),
        (pa.array(["c", "a", "b"])[1:], [1, 0, -1], 4),
    ]:
        column = pa.DictionaryArray.from_arrays(pa.array([1, 0, None]), dictionary)
        assert compute_category_codes(column, categories).tolist() == expected_codes
        assert len(calls) == n_calls


@pytest.mark.parametrize("value", [5, 2**24, -(2**24) - 1])
def test_consecutive_integers_of_a_table_are_separated(value):
    X, y = pa.table({"x": [value, value + 1]}), [0.0, 1.0]
    assert dtrees.DecisionTreeRegressor().fit(X, y).predict(X).tolist() == y


@pytest.mark.parametrize("invalid_index", [3, -1, 2**31 - 1])
@pytest.mark.parametrize("method", ["fit", "predict", "apply", "shap_values"])
def test_csr_column_index_out_of_range_raises(method, invalid_index):
    model = dtrees.DecisionTreeRegressor().fit(np.eye(3), [0.0, 1.0, 2.0])
    X = scipy.sparse.csr_matrix(np.eye(3))
    X.indices[1] = invalid_index
    with pytest.raises(ValueError, match=rf"column index {invalid_index}, which is out of range"):
        getattr(model, method)(*((X, [0.0, 1.0, 2.0]) if method == "fit" else (X,)))
