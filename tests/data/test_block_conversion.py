"""Inputs that are converted block by block, because their copy would exceed the budget."""

import datetime
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse

import dtrees
from dtrees.data.block_conversion import BlockConverter
from dtrees.data.deferred_rows import DeferredRows
from dtrees.data.validation import FitInput, validate_input
from dtrees_storage.sources.options import ReadOptions

N_ROWS, N_LEADING_ROWS = 300_000, 140_000
IS_TRAILING = np.arange(N_ROWS) >= N_LEADING_ROWS
DECIMAL_TEXT = np.array([f"{index}.50" for index in range(2000)], object)
WORDS = np.array([f"one of many long words, number {index}" for index in range(2000)], object)


def make_frame(leading_values, trailing_values):
    values = np.where(
        IS_TRAILING, np.resize(trailing_values, N_ROWS), np.resize(leading_values, N_ROWS)
    )
    return pd.DataFrame({"value": values, "word": np.resize(WORDS, N_ROWS)}, dtype=object)


def predict_training_rows(X, memory_budget):
    model = dtrees.GradientBoostingRegressor(n_estimators=1, n_jobs=1, memory_budget=memory_budget)
    return model.fit(X, IS_TRAILING).predict(X)


@pytest.mark.parametrize(
    ("leading_values", "trailing_values"),
    [
        ([datetime.date(2020, 1, 1)], [datetime.datetime(2020, 1, 1, 5)]),
        (DECIMAL_TEXT, WORDS),
    ],
    ids=["dates and datetimes", "numeric text and words"],
)
def test_the_budget_does_not_change_the_conversion(leading_values, trailing_values):
    X = make_frame(leading_values, trailing_values)
    np.testing.assert_array_equal(predict_training_rows(X, "64MB"), predict_training_rows(X, "2GB"))


def test_an_error_counts_rows_from_the_start_of_the_frame():
    X = make_frame([None], DECIMAL_TEXT)
    X.loc[:199_999, "value"] = None  # The sample that estimates the size is then valid.
    with pytest.raises(ValueError, match="In row 200000 "):
        predict_training_rows(X, "64MB")


def fit_and_predict(X, y, memory_budget):
    model = dtrees.DecisionTreeRegressor(max_depth=4, n_jobs=1, memory_budget=memory_budget)
    return model.fit(X, y).predict(X)


MIXED_VALUES = {
    "float and bool": ([1.5, 0.25], [True, False], [1.5, 0.25, 1.0, 0.0]),
    "int and bool": ([7, -3], [True, np.False_], [7, -3, 1, 0]),
    "float32 and float": ([np.float32(0.5)], [0.1], [0.5, 0.1]),
    "int and uint64": ([1], [2**63 + 2048], [1, 2**63 + 2048]),
    "date and datetime": (
        [datetime.date(2020, 1, 1)],
        [datetime.datetime(2020, 1, 1, 5)],
        [datetime.datetime(2020, 1, 1), datetime.datetime(2020, 1, 1, 5)],
    ),
}
CONTAINERS = {
    "frame": lambda values: pd.DataFrame({"x0": pd.Series(values, dtype=object)}),
    "object array": lambda values: np.array(values, object)[:, np.newaxis],
    "dict": lambda values: {"x0": values},
    "records": lambda values: [{} if value is None else {"x0": value} for value in values],
}


def make_converter(X):
    validated = validate_input(FitInput(X, requires_target=False), ReadOptions(), None, None, None)
    return BlockConverter(X, validated.selection)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("case", MIXED_VALUES)
@pytest.mark.parametrize("step", [1, -1])
def test_each_row_gets_the_type_of_its_column_in_either_order(container, case, step):
    first, second, expected = MIXED_VALUES[case]
    converter = make_converter(CONTAINERS[container]([*first, *second][::step]))
    blocks = [converter.convert_rows(row, row + 1) for row in range(len(expected))]
    assert pa.concat_tables(blocks)["x0"].to_pylist() == expected[::step]
    assert converter.rows.convert_all()["x0"].to_pylist() == expected[::step]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([["1"], ["2.5"]], [1.0, 2.5]),
        ([["1"], ["2"], ["a"]], ["1", "2", "a"]),
        ([[1], ["a"], [None]], ["1", "a", None]),
    ],
)
def test_a_list_is_parsed_as_numbers_only_if_the_whole_column_is_numeric(rows, expected):
    converter = make_converter(rows)
    blocks = [converter.convert_rows(row, row + 1) for row in range(len(rows))]
    assert pa.concat_tables(blocks)["x0"].to_pylist() == expected


@pytest.mark.parametrize("sparse_format", ["csc", "coo", "lil", "dok", "bsr", "dia"])
def test_a_block_of_a_sparse_matrix_has_its_rows(sparse_format):
    dense = np.random.default_rng(0).integers(4, size=(12, 6)) // 2 * np.arange(1.0, 7)
    matrix = scipy.sparse.csr_array(dense)
    matrix = matrix.tobsr((3, 2)) if sparse_format == "bsr" else matrix.asformat(sparse_format)
    for start, stop in [(0, 4), (4, 5), (5, 12)]:
        block = make_converter(matrix).convert_rows(start, stop)
        np.testing.assert_array_equal(block.toarray(), dense[start:stop])


def test_large_integers_in_a_later_block_fit_at_a_small_budget():
    X = make_frame([1], np.array([2**63 + 1], object))
    np.testing.assert_array_equal(fit_and_predict(X, IS_TRAILING, "32MB"), IS_TRAILING)


@pytest.mark.parametrize("input_type", ["csc", "string labels", "categorical labels"])
def test_no_conversion_copies_all_rows_at_a_small_budget(input_type, monkeypatch):
    X, y = IS_TRAILING[:, np.newaxis] * np.ones((1, 3)), np.where(IS_TRAILING, *WORDS[:2])
    if input_type == "csc":
        X, y = scipy.sparse.csc_matrix(X), IS_TRAILING
    elif input_type == "categorical labels":
        y = pd.Series(y, dtype="category")
    convert_all, converted = DeferredRows.convert_all, []
    monkeypatch.setattr(
        DeferredRows, "convert_all", lambda rows: converted.append(rows.data) or convert_all(rows)
    )
    model = dtrees.DecisionTreeClassifier(n_jobs=1, memory_budget="32MB").fit(X, y)
    np.testing.assert_array_equal(model.predict(X), y)
    assert not any(data is (X if input_type == "csc" else y) for data in converted)


@pytest.mark.parametrize("is_column", [False, True])
def test_a_refusal_suggests_a_budget_for_all_classes(is_column):
    X = pd.DataFrame({"x": np.arange(300_000.0), "y": np.arange(300_000) % 5000})
    model = dtrees.GradientBoostingClassifier(n_estimators=1, memory_budget="4MB")
    # 36 MB, 30 kB for the feature, and 60 kB for each class.
    with pytest.raises(ValueError, match=r"memory_budget='337MB' or more\.$"):
        model.fit(*((X, "y") if is_column else (X[["x"]], X["y"])))


def test_the_budget_that_a_tree_suggests_covers_its_classes_and_categories(tmp_path):
    path, ids = tmp_path / "rows.csv", np.arange(12_000)
    pd.DataFrame({"id": [f"k{row % 4000}" for row in ids], "y": ids % 300}).to_csv(
        path, index=False
    )
    model = dtrees.DecisionTreeClassifier(max_depth=1, memory_budget="8MB")
    with pytest.raises(ValueError, match="reading the data") as error:
        model.fit(path, "y")
    model.set_params(memory_budget=re.search(r"memory_budget='(\w+)'", str(error.value))[1])
    assert len(model.fit(path, "y").classes_) == 300
