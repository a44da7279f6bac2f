"""Readers size batches by decoded bytes, and read the less common column and chunk layouts."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

from dtrees_storage.sources.discovery import limit_reader_memory, open_source
from tests.storage.sources.helpers import read_source

LONG_PREFIX = "x" * 2000
BATCH_BYTES = 2**20


def read_batches(source, batch_bytes=BATCH_BYTES):
    return [
        batch
        for partition in source.partitions
        for batch in partition.iter_batches(source.schema, batch_bytes)
    ]


@pytest.mark.parametrize(
    ("strings", "options"),
    [
        pytest.param(
            [f"{LONG_PREFIX}{row % 600}" for row in range(8000)],
            {"dictionary_pagesize_limit": 2**22},
            id="large dictionary",
        ),
        pytest.param(
            [f"{LONG_PREFIX}{row}" for row in range(4000)],
            {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"},
            id="shared prefixes",
        ),
        pytest.param(
            ["a"] * 40_000 + [f"{LONG_PREFIX}{row}" for row in range(3000)],
            {"use_dictionary": False, "write_batch_size": 64},
            id="long strings at the end",
        ),
    ],
)
def test_parquet_batches_of_long_strings_fit_batch_bytes(strings, options, tmp_path):
    pq.write_table(pa.table({"text": strings}), tmp_path / "t.parquet", **options)
    batches = read_batches(open_source(tmp_path / "t.parquet"))
    assert max(batch.nbytes for batch in batches) < 2.5 * BATCH_BYTES
    assert [value for batch in batches for value in batch["text"].to_pylist()] == strings


@pytest.mark.parametrize("n_extra_columns", [0, 47], ids=["one join", "two levels of joins"])
def test_column_groups_stay_aligned_where_a_dictionary_changes(tmp_path, n_extra_columns):
    sites = pa.array(list("abc") * 1000).dictionary_encode()
    table = pa.table({"row": np.arange(3000), "site": sites, "half": np.arange(3000) / 2})
    for index in range(n_extra_columns):
        table = table.append_column(f"x{index}", [np.arange(3000) * index])
    pq.write_table(table, tmp_path / "t.parquet", row_group_size=701)
    source = limit_reader_memory(open_source(tmp_path / "t.parquet"), 1)
    batches = read_batches(source, 10_000 + 1000 * n_extra_columns)
    assert [row for batch in batches for row in batch.to_pylist()] == table.to_pylist()


def test_pandas_intervals_in_parquet_are_text(tmp_path):
    intervals = pd.arrays.IntervalArray.from_tuples([(0.0, 1.5), None, (2.0, 3.0)])
    pd.DataFrame({"range": intervals, "y": [1, 2, 3]}).to_parquet(tmp_path / "t.parquet")
    assert read_source(tmp_path / "t.parquet").to_pydict() == {
        "range": ["(0.0, 1.5]", None, "(2.0, 3.0]"],
        "y": [1, 2, 3],
    }


def test_zarr_array_with_rectilinear_chunks_is_read(tmp_path, set_partition_bytes):
    values = np.arange(60.0).reshape(20, 3)
    with zarr.config.set({"array.rectilinear_chunks": True}):
        chunks = [[3, 12, 5], [2, 1]]
        zarr.create_array(tmp_path / "x", shape=(20, 3), dtype="f8", chunks=chunks)[:] = values
    set_partition_bytes(100)
    table = read_source(tmp_path / "x", batch_bytes=50)
    np.testing.assert_array_equal(np.column_stack(table.columns), values)
