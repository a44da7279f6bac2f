"""The memory that decoding a Parquet file by groups of columns takes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dtrees_storage.sources.discovery import limit_reader_memory, open_source
from dtrees_storage.temporary import SpillFile


def test_batches_of_many_rows_are_not_joined_in_the_spill_file(tmp_path, monkeypatch):
    table = pa.table({f"x{index}": np.arange(150_000.0) for index in range(8)})
    pq.write_table(table, tmp_path / "rows.parquet", use_dictionary=False, compression="none")
    spill_batches, row_counts = SpillFile.spill_batches, []

    def record_row_counts(spill_file, batches):
        batches = list(batches)
        row_counts.extend(map(len, batches))
        return spill_batches(spill_file, batches)

    monkeypatch.setattr(SpillFile, "spill_batches", record_row_counts)
    source = limit_reader_memory(open_source(tmp_path / "rows.parquet"), 16_000_000)
    (partition,) = source.partitions
    batches = partition.iter_batches(source.schema, batch_bytes=10_000 * 8 * 8)
    assert pa.Table.from_batches(batches).equals(table)
    assert max(row_counts) == 10_000
