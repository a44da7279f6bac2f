"""Predictions do not depend on the container type of the training or prediction input."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import dtrees

pytestmark = pytest.mark.usefixtures("single_thread")

ROW_COUNT = 150
TIME_ZONE = "America/New_York"


def make_columns(rng):
    """Return low-cardinality columns of every type, some with missing values, and a target."""
    start = np.datetime64("2024-03-08T00:00:00")
    seconds = rng.integers(4 * 86_400, size=6).astype("timedelta64[s]")
    distinct_values_by_name = {
        "price": pa.array(rng.gamma(2, 30, 20).round(1)),
        "count": pa.array(rng.integers(-100, 100, 8)),
        "large": pa.array(2**60 + rng.integers(9, size=5)),
        "flag": pa.array([False, True]),
        "town": pa.array(["Oslo", "São Paulo", "New York", "NA", "a,b"]),
        "zip": pa.array(["00501", "02134", "10001", "94103"]),
        "store": pa.array(rng.choice(500, 5, replace=False)),
        "rate": pa.array([0.1, 0.25, 0.3, 0.7]),
        "day": pa.array(start.astype("datetime64[D]") + rng.integers(400, size=6)),
        "holiday": pa.array(start.astype("datetime64[D]") + rng.choice(400, 4, replace=False)),
        "seen": pa.array(start + seconds),
        "paid": pa.array(start + seconds).cast(pa.timestamp("s", TIME_ZONE)),
    }
    columns, target = {}, np.zeros(ROW_COUNT)
    for name, distinct_values in distinct_values_by_name.items():
        indices = rng.integers(len(distinct_values), size=ROW_COUNT)
        is_missing = rng.random(ROW_COUNT) < rng.choice([0, 0.1])
        columns[name] = distinct_values.take(pa.array(indices, mask=is_missing))
        target += np.where(is_missing, 2, rng.normal(size=len(distinct_values))[indices])
    return columns, target


def cast_to_random_type(column, rng):
    """Return the same values in a random type that can represent them."""
    dtype = column.type
    if pa.types.is_floating(dtype):
        types = [pa.float32(), pa.string()]
    elif pa.types.is_integer(dtype):
        is_small = pc.max(column).as_py() < 2**15
        types = [pa.string(), *([pa.int16(), pa.float32(), pa.float64()] if is_small else [])]
    elif pa.types.is_date(dtype):
        types = [pa.timestamp("s"), pa.timestamp("ns"), pa.string()]
    elif pa.types.is_timestamp(dtype):
        other_zone = dtype.tz and "Asia/Tokyo"
        types = [pa.timestamp("ms", dtype.tz), pa.timestamp("ns", other_zone), pa.string()]
    elif pa.types.is_boolean(dtype):
        types = [pa.string()]
    else:
        types = [pa.large_string(), pa.string_view()]
    cast_column = column.cast([dtype, *types][rng.integers(len(types) + 1)], safe=False)
    is_encoded = cast_column.type in (pa.string(), pa.int16()) and rng.random() < 0.3
    return cast_column.dictionary_encode() if is_encoded else cast_column


def convert_to_pandas(table):
    return table.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)


def write_parquet(table, path):
    pq.write_table(table, path := path.with_suffix(".parquet"), row_group_size=64)
    return path


def write_arrow(table, path):
    pl.from_arrow(table).write_ipc(path := path.with_suffix(".arrow"))
    return path


def write_csv(table, path):
    convert_to_pandas(table).to_csv(path := path.with_suffix(".csv"), index=False)
    return path


def write_json_lines(table, path):
    pl.from_arrow(table).write_ndjson(path := path.with_suffix(".jsonl"))
    return path


CONTAINERS = {
    "pandas": lambda table, path: convert_to_pandas(table),
    "polars": lambda table, path: pl.from_arrow(table),
    "arrow": lambda table, path: table,
    "dask": lambda table, path: dd.from_pandas(convert_to_pandas(table), 3),
    "parquet": write_parquet,
    "arrow file": write_arrow,
    "csv": write_csv,
    "json lines": write_json_lines,
    "dataset": lambda table, path: dtrees.ingest(write_csv(table, path), path, n_shards=2),
}


def make_container(container, columns, rng, path):
    names = rng.permutation(list(columns)).tolist()
    return CONTAINERS[container](pa.table({name: columns[name] for name in names}), path)


@pytest.mark.parametrize("seed", range(2 * len(CONTAINERS)))
def test_predictions_are_independent_of_the_container_type(seed, tmp_path):
    rng, training_container = np.random.default_rng(seed), list(CONTAINERS)[seed % len(CONTAINERS)]
    columns, target = make_columns(rng)
    training_columns = {name: cast_to_random_type(column, rng) for name, column in columns.items()}
    if seed < len(CONTAINERS):
        training_columns = columns
    training_rows = make_container(training_container, training_columns, rng, tmp_path / "training")
    model = dtrees.GradientBoostingRegressor(
        n_estimators=15, learning_rate=0.3, categorical_features=["store", "rate", "holiday"]
    ).fit(training_rows, target)
    assert np.count_nonzero(model.feature_importances_) == len(columns)
    expected = np.asarray(model.predict(training_rows))
    expected_mse = np.mean((expected - target) ** 2)
    assert expected_mse < 0.1 * target.var()

    for index, container in enumerate(CONTAINERS):
        cast_columns = {name: cast_to_random_type(column, rng) for name, column in columns.items()}
        rows = make_container(container, cast_columns, rng, tmp_path / str(index))
        np.testing.assert_array_equal(np.asarray(model.predict(rows)), expected, err_msg=container)
        assert model.evaluate(rows, target, metrics="mse")["mse"] == pytest.approx(expected_mse)
