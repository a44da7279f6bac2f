import io

import dask
import dask.array as da
import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pytest

from dtrees.data.dataset_blocks import make_dataset_source
from dtrees.data.ingest import ingest, open_dataset
from tests.data.input_formats import FRAME, MATRIX, make_categorical_dask_frame, make_dask_frame
from tests.data.table_readers import make_table

EXPECTED_RECORDS = FRAME.to_dict("records")


def test_dask_and_pandas_frames_produce_the_same_dataset(tmp_path):
    dataset = ingest(
        make_categorical_dask_frame(), [tmp_path / "a", tmp_path / "b"], shard_key="id"
    )
    assert open_dataset(tmp_path / "b").to_arrow().to_pylist() == EXPECTED_RECORDS
    assert dataset.identity == ingest(FRAME, tmp_path / "in-memory").identity


def test_a_dask_array_is_stored_with_numbered_columns(tmp_path):
    table = ingest(da.from_array(MATRIX, (250, 3)), tmp_path / "data", drop=["x0"]).to_arrow()
    assert table == pa.table({f"x{index}": MATRIX[:, index] for index in (1, 2, 3)})


def test_types_are_promoted_if_partitions_differ_from_dask_metadata(tmp_path):
    partitions = [
        pd.DataFrame({"n": [n], "id": pd.Series([key], dtype=object)})
        for n, key in [(1, None), (1.5, 2**60 + 1)]
    ]
    with dask.config.set({"dataframe.convert-string": False}):
        table = ingest(make_dask_frame(*partitions), tmp_path / "data").to_arrow()
    assert table.to_pydict() == {"n": [1, 1.5], "id": [None, 2**60 + 1]}


def test_a_dask_frame_can_be_appended(tmp_path):
    ingest(FRAME[:100], tmp_path / "data")
    open_dataset(tmp_path / "data").append(dd.from_pandas(FRAME[100:][FRAME.columns[::-1]], 3))
    assert open_dataset(tmp_path / "data").to_arrow().to_pylist() == EXPECTED_RECORDS


def test_a_dataset_can_be_resharded(tmp_path):
    original = ingest(FRAME, tmp_path / "first", n_shards=3)
    resharded = ingest(original, tmp_path / "second", shard_key="city", n_shards=2)
    assert (resharded.n_shards, resharded.to_arrow().to_pylist()) == (2, EXPECTED_RECORDS)


def test_a_dataset_can_be_passed_by_path(tmp_path):
    ingest(FRAME, tmp_path / "first")
    assert (
        ingest(tmp_path / "first", tmp_path / "second").to_arrow().to_pylist() == EXPECTED_RECORDS
    )


def test_a_string_for_columns_or_drop_is_one_column_name(tmp_path):
    table = pa.table({"x": [1], "y": [2], "xy": [3]})
    assert ingest(table, tmp_path / "selected", columns="xy").schema.names == ["xy"]
    dataset = ingest(table, tmp_path / "dropped", drop="xy").append(table, drop="xy")
    assert dataset.to_arrow().to_pydict() == {"x": [1, 1], "y": [2, 2]}


def test_an_unsupported_input_raises_with_its_type_name(tmp_path):
    data = io.StringIO("x\n1")
    for read_data in (lambda: ingest(data, tmp_path), lambda: make_table(data, [1])):
        with pytest.raises(ValueError, match=f"got {type(data).__name__}. Pass the path"):
            read_data()


def test_a_partition_larger_than_the_budget_is_read_in_order_in_several_passes(tmp_path):
    source = make_dataset_source(
        ingest(FRAME, tmp_path / "data", n_shards=3), ["id"], thread_budget=1000
    )
    batches = [
        batch
        for partition in source.partitions
        for batch in partition.iter_batches(source.schema, 10**6)
    ]
    assert [len(batch) for batch in batches] == [200] * 3
    assert pa.Table.from_batches(batches)["id"].to_pylist() == list(FRAME["id"])


def test_a_failed_ingest_leaves_no_blocks_and_can_be_rerun(tmp_path):
    def fail_after_first_partition(partition):
        return partition if partition.index[0] == 0 else 1 / 0

    frame = dd.from_pandas(FRAME, 2)
    with pytest.raises(ZeroDivisionError):
        ingest(
            frame.map_partitions(fail_after_first_partition, meta=frame._meta), tmp_path / "data"
        )
    assert not list(tmp_path.rglob("zarr.json"))
    assert ingest(frame, tmp_path / "data").n_rows == 600
