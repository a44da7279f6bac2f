"""The reading option `filters` selects the rows that pandas selects, from any input."""

import datetime
import math

import dask.dataframe as dd
import deltalake
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zarr
from sklearn.datasets import dump_svmlight_file

import dtrees
from dtrees.data.file_blocks import FileBlock
from dtrees.data.inputs import FitInput, open_inputs
from dtrees.data.materialization import TemporaryBlock
from dtrees.data.memory_blocks import MemoryBlock
from dtrees_storage.sources.discovery import open_source
from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.source import run_with_type_promotion

N_ROWS = 2000
WINDOW = [("day", ">=", datetime.date(2024, 1, 4)), ("day", "<", datetime.date(2024, 1, 8))]
SCATTERED = [[("city", "==", "Oslo"), ("x", ">", 0)], [("row", "in", [5, 1999])]]
NO_MATCH = [("row", "<", 0)]


def make_frame():
    rng, rows = np.random.default_rng(0), np.arange(N_ROWS)
    x = rng.normal(size=N_ROWS).round(2)
    return pd.DataFrame(
        {
            "row": rows,
            "x": np.where(rows % 11, x, np.nan),
            "city": np.where(rows < 100, "Bern", rng.choice(["Oslo", "Rome", "Lima"], N_ROWS)),
            "y": (x + rng.normal(size=N_ROWS)).round(2),
            "day": [datetime.date(2024, 1, 1 + row // 200) for row in rows],
        }
    )


FRAME = make_frame()
TABLE = pa.Table.from_pandas(FRAME)
WINDOW_FRAME = FRAME[600:1400]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("filters")
    pq.write_table(TABLE, path / "rows.parquet", row_group_size=130)
    pyarrow.feather.write_feather(TABLE, path / "rows.arrow", chunksize=130)
    FRAME.to_csv(path / "rows.csv", index=False)
    FRAME.astype({"day": str}).to_json(path / "rows.jsonl", orient="records", lines=True)
    pq.write_to_dataset(TABLE, path / "hive", partition_cols=["day"], use_threads=False)
    dtrees.ingest(TABLE, path / "dataset")
    return path


@pytest.fixture(scope="module")
def model():
    return make_estimator().fit(WINDOW_FRAME, "y", drop="day")


def make_estimator(**parameters):
    return dtrees.GradientBoostingRegressor(
        n_estimators=3, subsample=0.8, random_state=0, n_jobs=1, **parameters
    )


def open_input(name, directory):
    factories = {
        "pandas": lambda: FRAME,
        "polars": lambda: pl.from_arrow(TABLE),
        "lazy": lambda: pl.from_arrow(TABLE).lazy(),
        "stream": lambda: TABLE.to_reader(300),
        "dask": lambda: dd.from_pandas(TABLE.to_pandas(date_as_object=False), npartitions=4),
    }
    return factories[name]() if name in factories else directory / name


def read_column(location, filters, name="row"):
    def read_source(source):
        batches = (item.iter_batches(source.schema, 2**20) for item in source.partitions)
        return [value for part in batches for batch in part for value in batch[name].to_pylist()]

    source = open_source(location, ReadOptions(filters=filters), columns=[name])
    return run_with_type_promotion(source, read_source)


FILES = ["rows.parquet", "rows.arrow", "rows.csv", "rows.jsonl", "hive"]
INPUTS = [*FILES, "dataset", "pandas", "polars", "lazy", "stream", "dask"]


@pytest.mark.parametrize("name", FILES)
def test_rows_equal_those_of_pandas(name, directory):
    expression = (pc.field("row") * 2 > 3000) & ~pc.field("day").isin([FRAME.day[1999]])
    for filters in WINDOW, SCATTERED, NO_MATCH, [("x", "!=", 0.5)], expression:
        expected = pd.read_parquet(directory / "rows.parquet", filters=filters).row.tolist()
        assert read_column(directory / name, filters) == expected


@pytest.mark.parametrize("name", INPUTS)
def test_fit_predict_and_ingest_use_only_the_matching_rows(name, directory, model, tmp_path):
    options = {"filters": WINDOW}
    actual = make_estimator().fit(
        open_input(name, directory), "y", drop="day", read_options=options
    )
    np.testing.assert_array_equal(actual.predict(FRAME), model.predict(FRAME))
    predictions = actual.predict(open_input(name, directory), read_options=options)
    np.testing.assert_array_equal(predictions, model.predict(WINDOW_FRAME))
    dataset = dtrees.ingest(open_input(name, directory), tmp_path, drop="day", **options)
    assert dataset.schema.names == ["row", "x", "city", "y"]
    dataset.append(open_input(name, directory), drop="day", filters=[("row", "==", 7)])
    dataset.append(FRAME[:1], drop="day")
    assert dataset.to_arrow()["row"].to_pylist() == [*range(600, 1400), 7, 0]


@pytest.mark.parametrize(
    "name", ["rows.parquet", "rows.csv", "pandas", "stream", "dask", "dataset"]
)
def test_no_match_is_an_error_in_fit_and_an_empty_prediction(name, directory, model, tmp_path):
    options = {"filters": NO_MATCH}
    with pytest.raises(ValueError, match="filter"):
        make_estimator().fit(open_input(name, directory), "y", read_options=options)
    with pytest.raises(ValueError, match=r"filter|no rows"):
        dtrees.ingest(open_input(name, directory), tmp_path, **options)
    assert not len(model.predict(open_input(name, directory), read_options=options))


def test_other_methods_apply_the_filter(directory, model, tmp_path):
    path, options = directory / "rows.parquet", {"filters": WINDOW}
    model.predict_to(path, tmp_path / "output.csv", keep="row", read_options=options)
    assert pd.read_csv(tmp_path / "output.csv").row.tolist() == WINDOW_FRAME.row.tolist()
    assert model.score(path, "y", read_options=options) == model.score(WINDOW_FRAME, "y")
    np.testing.assert_array_equal(
        model.shap_values(path, read_options=options), model.shap_values(WINDOW_FRAME)
    )
    *_, predictions = model.staged_predict(TABLE.to_reader(300), read_options=options)
    np.testing.assert_array_equal(predictions, model.predict(WINDOW_FRAME))


def test_training_filter_does_not_narrow_the_eval_set(directory):
    expected = make_estimator().fit(WINDOW_FRAME, "y", eval_set=(FRAME[1000:], "y"))
    actual = make_estimator().fit(
        directory / "hive", "y", eval_set=(FRAME[1000:], "y"), read_options={"filters": WINDOW}
    )
    assert actual.evals_result_ == expected.evals_result_
    eval_set = {"X": directory / "rows.csv", "filters": [("row", ">=", 1000)]}
    actual.fit(FRAME, "y", eval_set=eval_set, read_options={"filters": WINDOW})
    assert actual.evals_result_ == expected.evals_result_


def test_arrays_are_filtered_with_a_frame_and_rejected_otherwise(directory, model):
    options, y = {"filters": WINDOW}, FRAME.y.to_numpy()
    actual = make_estimator().fit(FRAME, y, drop=["day", "y"], read_options=options)
    np.testing.assert_array_equal(actual.predict(FRAME), model.predict(FRAME))
    with pytest.raises(ValueError, match="Make y a column of X"):
        make_estimator().fit(directory / "rows.csv", y, read_options=options)
    with pytest.raises(ValueError, match=r"X\[mask\]"):
        model.predict(np.zeros((2, 3)), read_options=options)


@pytest.mark.parametrize("is_delta", [False, True])
def test_excluded_partitions_are_never_opened(is_delta, directory, model, tmp_path, monkeypatch):
    if is_delta:
        deltalake.write_deltalake(tmp_path, TABLE, partition_by=["day"])
    opened_days, open_file = set(), SourceFile.open

    def record_open(file):
        opened_days.add(file.path.split("/")[-2])
        return open_file(file)

    monkeypatch.setattr(SourceFile, "open", record_open)
    options = {"filters": [("DAY", "in", ["2024-01-04", "2024-01-06"]), ("row", "!=", 600)]}
    assert (
        len(model.predict(tmp_path if is_delta else directory / "hive", read_options=options))
        == 399
    )
    assert opened_days == {"day=2024-01-04", "day=2024-01-06"}


def test_stored_column_takes_precedence_over_its_directory(tmp_path):
    for day in "2024-01-01", "2024-01-02":
        (tmp_path / f"time={day}").mkdir()
        table = pa.table({"row": [int(day[-1])], "time": [pd.Timestamp(f"{day} 18:00")]})
        pq.write_table(table, tmp_path / f"time={day}" / "rows.parquet")
    assert read_column(tmp_path, [("time", ">", "2024-01-01 12:00")]) == [1, 2]


def test_a_window_is_read_in_place_from_its_row_groups(directory):
    path, options = directory / "rows.parquet", ReadOptions(filters=WINDOW)
    with open_inputs(
        [FitInput(path, "y", drop="day")], n_threads=1, read_options=options
    ) as opened:
        (block,) = opened.tables[0].blocks
        assert isinstance(block, FileBlock)
        assert [item.span[:2] for item in block.partition.ranges] == [(4, 5), (5, 10), (10, 11)]
        assert [item.needs_mask for item in block.partition.ranges] == [True, False, True]
        rows = block.read([0])
    assert rows.ids.tolist() == list(range(800))
    assert rows.features["row"].to_pylist() == list(range(600, 1400))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (pa.uint32(), [1, 2, 2**31, 2**32 - 1]),
        (pa.uint64(), [1, 2, 2**63, 2**64 - 1]),
        (pa.int8(), [-128, -1, 0, 127]),
        (pa.float32(), [-1.0, -0.5, 0.0, math.inf]),
        (pa.bool_(), [False, False, True, True]),
        (pa.large_string(), ["a", "z", "é", "字"]),
        *(
            (dtype, [1, 2, 3, 4])
            for dtype in (
                pa.timestamp("s"),
                pa.timestamp("ns", "UTC"),
                pa.time32("s"),
                pa.duration("s"),
            )
        ),
    ],
)
def test_row_groups_are_skipped_for_every_type(dtype, values, tmp_path):
    path, values = tmp_path / "rows.parquet", pa.array(values, dtype)
    pq.write_table(pa.table({"row": range(4), "key": values}), path, row_group_size=2)
    filters = [("key", ">=", values[2])]
    (partition,) = open_source(path, ReadOptions(filters=filters)).partitions
    assert [item.span[:2] for item in partition.ranges] == [(1, 2)]
    assert read_column(path, filters) == [2, 3]


@pytest.mark.parametrize("has_statistics", [True, False])
def test_nan_is_not_hidden_by_parquet_statistics(has_statistics, tmp_path):
    path, x = tmp_path / "rows.parquet", [1.0, math.nan, None, None, math.nan, math.nan, 1.0, 1.0]
    table = pa.table({"row": range(8), "x": x})
    pq.write_table(table, path, row_group_size=2, write_statistics=has_statistics)
    assert read_column(path, [("x", "==", 1)]) == [0, 6, 7]
    assert read_column(path, [("x", "!=", 1)]) == [1, 4, 5]
    assert read_column(path, [("x", "in", [None])]) == [1, 2, 3, 4, 5]


def test_csv_filter_column_may_change_type_after_the_first_rows(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("row,amount,note\n" + "0,1,\n" * 60_000 + "1,1.5,\n2,1,late\n")
    assert read_column(path, [[("amount", ">", 1.2)], [("note", "==", "late")]]) == [1, 2]


@pytest.mark.parametrize(
    ("n_text_columns", "filters", "block_type"),
    [
        (0, [("row", ">=", 140_000), ("key", "!=", 0)], FileBlock),  # Slices of one row group.
        (0, [("key", "==", 0)], TemporaryBlock),
        (8, [("key", "==", 0), ("row", "<", 100)], MemoryBlock),
    ],
)
def test_blocks_have_consecutive_row_ids(n_text_columns, filters, block_type, tmp_path):
    path, rows = tmp_path / "rows.parquet", np.arange(1000 if n_text_columns else 300_000)
    columns = {f"text {index}": ["a"] * len(rows) for index in range(n_text_columns)}
    pq.write_table(pa.table({"row": rows, "key": rows % 10, "y": rows, **columns}), path)
    inputs, options = [FitInput(path, "y", drop="key")], ReadOptions(filters=filters)
    with open_inputs(inputs, n_threads=2, read_options=options) as opened:
        assert {type(block) for block in opened.tables[0].blocks} == {block_type}
        batches = [block.read([0]) for block in opened.tables[0].blocks]
    expected = pd.read_parquet(path, filters=filters).row
    np.testing.assert_array_equal(np.concatenate([item.features[0] for item in batches]), expected)
    np.testing.assert_array_equal(
        np.concatenate([item.ids for item in batches]), range(len(expected))
    )


def test_libsvm_and_zarr_are_filtered_by_feature(tmp_path):
    matrix = np.random.default_rng(0).integers(3, size=(200, 3)).astype(float)
    dump_svmlight_file(matrix, matrix[:, 0], str(tmp_path / "rows.libsvm"))
    zarr.save_array(tmp_path / "rows.zarr", matrix)
    filters, rows = [("x1", "==", 0)], matrix[matrix[:, 1] == 0]
    assert read_column(tmp_path / "rows.zarr", filters, "x0") == rows[:, 0].tolist()
    actual = make_estimator().fit(
        tmp_path / "rows.libsvm", "label", read_options={"filters": filters}
    )
    expected = make_estimator().fit(rows, rows[:, 0])
    np.testing.assert_array_equal(actual.predict(matrix), expected.predict(matrix))


def test_checkpoint_of_another_filter_is_rejected(directory, tmp_path):
    arguments = {"X": directory / "rows.parquet", "y": "y", "checkpoint": tmp_path / "checkpoint"}
    make_estimator().fit(**arguments, read_options={"filters": WINDOW})
    with pytest.raises(ValueError, match="checkpoint"):
        make_estimator().fit(**arguments, read_options={"filters": WINDOW[:1]})
