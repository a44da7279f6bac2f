"""The Parquet writer that keeps the metadata of row groups on disk."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dtrees.inference.parquet_writer import write_row_groups


@pytest.mark.parametrize("n_row_groups", [0, 1, 14, 15, 130])
def test_the_file_equals_that_of_a_single_arrow_writer(tmp_path, n_row_groups):
    tables = [
        pa.table({"value": np.arange(1.0 + 7 * index), "text": ["a"] * (1 + 7 * index)})
        for index in range(n_row_groups)
    ]
    schema = pa.schema({"value": pa.float64(), "text": pa.string()}, metadata={"key": "value"})
    with pq.ParquetWriter(tmp_path / "expected", schema, use_dictionary=["text"]) as writer:
        for table in tables:
            writer.write_table(table)
    write_row_groups(tmp_path / "actual", schema, tables, use_dictionary=["text"])
    assert (tmp_path / "actual").read_bytes() == (tmp_path / "expected").read_bytes()
