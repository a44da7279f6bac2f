import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import dtrees
from dtrees import DecisionTreeRegressor, GradientBoostingRegressor

LEVELS = ["None", "low", "medium", "high", "extreme"]
#: No row has "medium". The best set split would separate "low" and "extreme" from the others.
CODES = np.tile([4, 0, 3, 1, -1], 20)
TARGET = np.array([0.0, 4, 0, 2, 9, 9])[CODES]


def make_frame(codes, levels=LEVELS):
    return pd.DataFrame({"level": pd.Categorical.from_codes(codes, levels, ordered=True)})


FRAME = make_frame(CODES).assign(y=TARGET)


def make_stump(**parameters):
    return GradientBoostingRegressor(
        n_estimators=1, max_depth=1, learning_rate=1, reg_lambda=0, **parameters
    )


def write_parquet(directory):
    FRAME[:0].to_parquet(directory / "0.parquet")
    FRAME.to_parquet(directory / "1.parquet", row_group_size=7)
    return directory


def write_ipc(directory):
    FRAME.to_feather(directory / "rows.arrow")
    return directory / "rows.arrow"


INPUT_FACTORIES = {
    "pandas": lambda _: FRAME,
    "Arrow": lambda _: pa.table(FRAME),
    "pandas with Arrow types": lambda _: pa.table(FRAME).to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": lambda _: pl.from_pandas(FRAME).cast({"level": pl.Enum(LEVELS)}),
    "Parquet": write_parquet,
    "IPC": write_ipc,
    "Dask": lambda _: dd.from_pandas(FRAME, 2),
    "Dask with unknown categories": lambda path: dd.read_parquet(write_parquet(path) / "1.parquet"),
    "Dataset": lambda path: dtrees.ingest(FRAME, path / "dataset"),
    "Dataset of files": lambda path: dtrees.ingest(write_ipc(path), path / "dataset"),
}


@pytest.mark.parametrize("input_name", INPUT_FACTORIES)
def test_declared_order_is_read_from_every_input(input_name, tmp_path):
    model = make_stump().fit(INPUT_FACTORIES[input_name](tmp_path), "y")
    (feature,) = pickle.loads(pickle.dumps(model)).ensemble_.features
    assert feature.is_ordered
    assert feature.categories.to_pylist() == LEVELS
    predictions = model.predict(pd.DataFrame({"level": [*LEVELS, None]}))
    np.testing.assert_allclose(predictions, [2, 2, 2, 2, 9, 9], atol=1e-6)


@pytest.mark.parametrize("model", [make_stump(), DecisionTreeRegressor(max_depth=1)])
@pytest.mark.parametrize("levels", [["b", "c", "a"], [5, 9, 1], pd.interval_range(8, 11)])
def test_split_does_not_separate_a_middle_category(model, levels):
    X = make_frame([0, 1, 2], levels)
    np.testing.assert_allclose(model.fit(X, [0, 9, 1]).predict(X), [0, 5, 5], atol=1e-6)


def test_monotonic_constraint_follows_the_declared_order():
    X = make_frame([0, 1, 3, 4])
    model = make_stump(monotonic_cst={"level": -1}).fit(X, [3, 6, 0, 9])
    # Every cut has a larger mean on the right, or the same mean.
    np.testing.assert_allclose(model.predict(X), 4.5, atol=1e-6)
    model.set_params(monotonic_cst={"level": 1}).fit(X, [9, 0, 3, 6])
    np.testing.assert_allclose(model.predict(X), [4, 4, 4, 6], atol=1e-6)


def test_numbers_in_parquet_are_ordered_by_value(tmp_path):
    make_frame([2, 0, 1], [1, 5, 30]).to_parquet(tmp_path / "rows.parquet")
    (feature,) = make_stump().fit(tmp_path / "rows.parquet", [0, 1, 2]).ensemble_.features
    assert (feature.is_ordered, feature.categories.to_pylist()) == (True, [1, 5, 30])


def test_value_outside_the_declared_order_is_rejected(tmp_path):
    make_frame([0], ["other"]).assign(y=0.0).to_parquet(tmp_path / "2.parquet")
    with pytest.raises(ValueError, match=r"'level'.*order lacks the value 'other'"):
        make_stump().fit(write_parquet(tmp_path), "y")


def test_warm_start_inserts_categories_into_the_order():
    model = make_stump(warm_start=True).fit(make_frame([0, 1], ["low", "high"]), [0, 2])
    X = make_frame(range(5))
    expected = model.predict(X)
    model.set_params(n_estimators=2).fit(X, expected + np.array([0, 0, 0, 5, 5]))
    np.testing.assert_array_equal(next(model.staged_predict(X)), expected)
    np.testing.assert_allclose(model.predict(X) - expected, [0, 0, 0, 5, 5], atol=1e-6)
    with pytest.raises(ValueError, match="must keep the order"):
        model.set_params(n_estimators=3).fit(make_frame([0, 1], ["high", "low"]), [0, 2])
