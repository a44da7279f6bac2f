"""The decoder of dictionary-encoded Parquet strings, against the tables that were written."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dtrees_storage.sources import parquet_dictionaries
from dtrees_storage.sources.discovery import open_source
from dtrees_storage.sources.parquet_dictionaries import DictionaryDecoder, open_dictionary_decoder
from dtrees_storage.sources.parquet_pages import list_pages

N_ROWS = 3000


@pytest.fixture(autouse=True)
def decode_small_pages(monkeypatch):
    monkeypatch.setattr(parquet_dictionaries, "_MIN_PAGE_VALUES", 1)


def make_table():
    rng = np.random.default_rng(0)
    words = np.array(["", *(f"é{index}" * (index % 7 + 1) for index in range(700))])
    values = words[rng.zipf(1.2, N_ROWS) % len(words)]
    columns = {
        "required": values,
        "a.b": pa.array(values, mask=rng.random(N_ROWS) < 0.4),
        "runs": pa.array(np.sort(values), pa.large_string(), mask=np.arange(N_ROWS) % 2000 < 1100),
        "constant": pa.array(["x"] * N_ROWS).dictionary_encode(),
        "nulls": pa.nulls(N_ROWS, pa.string()),
    }
    table = pa.table(columns)
    return table.cast(table.schema.set(0, table.schema.field(0).with_nullable(False)))


def read_batches(path, batch_bytes=3000):
    source = open_source(path)
    return [
        batch
        for partition in source.partitions
        for batch in partition.iter_batches(source.schema, batch_bytes)
    ]


@pytest.mark.parametrize("data_page_version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy", "zstd", "gzip"])
def test_batches_have_the_written_rows(tmp_path, monkeypatch, compression, data_page_version):
    table, path, decoded_names = make_table(), tmp_path / "data.parquet", set()
    pq.write_table(
        table,
        path,
        row_group_size=2200,
        compression=compression,
        data_page_version=data_page_version,
        max_rows_per_page=500,
        write_page_checksum=True,
    )
    read = DictionaryDecoder.read
    monkeypatch.setattr(
        DictionaryDecoder,
        "read",
        lambda decoder, n_rows: decoded_names.add(decoder.name) or read(decoder, n_rows),
    )
    assert [row for batch in read_batches(path) for row in batch.to_pylist()] == table.to_pylist()
    assert decoded_names >= {"required", "a.b", "runs", "constant"}


@pytest.mark.parametrize("compression", ["snappy", "brotli"])  # Arrow decodes Brotli.
def test_batches_of_a_row_group_share_one_dictionary(tmp_path, compression):
    table, path = make_table().select(["a.b"]), tmp_path / "data.parquet"
    pq.write_table(table.append_column("x", [np.arange(N_ROWS)]), path, compression=compression)
    batches = read_batches(path)
    assert len(batches) > 1
    assert len({batch["a.b"].dictionary.buffers()[2].address for batch in batches}) == 1


def test_whole_row_groups_have_the_written_rows(tmp_path):
    table, path = make_table().append_column("x", [np.arange(N_ROWS)]), tmp_path / "data.parquet"
    pq.write_table(table, path, row_group_size=2200)
    source = open_source(path)
    (partition,) = source.partitions
    (file_range,) = partition.ranges
    reader, columns = partition.open_stored_columns(file_range, source.schema)
    first, second = reader.list_chunks(file_range.span, columns)
    batches = reader.read(first.merge(second), columns, batch_bytes=2**30)
    rows = [row for arrays in batches for row in pa.table(arrays, table.column_names).to_pylist()]
    assert rows == table.to_pylist()


def test_chunk_that_falls_back_to_plain_pages_is_read(tmp_path):
    table, path = make_table(), tmp_path / "data.parquet"
    pq.write_table(table, path, dictionary_pagesize_limit=500, write_batch_size=100)
    assert [row for batch in read_batches(path) for row in batch.to_pylist()] == table.to_pylist()


@pytest.mark.parametrize("has_checksums", [False, True])
def test_corrupt_page_raises_or_gives_a_valid_array(tmp_path, has_checksums):
    path, rng = tmp_path / "data.parquet", np.random.default_rng(0)
    table = make_table().select(["a.b"])[:100]
    pq.write_table(table, path, compression="none", write_page_checksum=has_checksums)
    content, chunk = path.read_bytes(), pq.read_metadata(path).row_group(0).column(0)
    dictionary_page, (data_page,) = list_pages(pa.BufferReader(content), chunk)
    for page in [dictionary_page, data_page] * 100:
        corrupt_content = bytearray(content)
        corrupt_content[page.data_offset + rng.integers(40)] ^= int(rng.integers(1, 256))
        with (
            pytest.raises(ValueError, match=r"'a.b' at byte \d+ has a CRC checksum mismatch")
            if has_checksums
            else contextlib.suppress(ValueError)
        ):
            decoder = open_dictionary_decoder(pa.BufferReader(corrupt_content), chunk, True)
            values = decoder.read(len(table))
            assert set(values.indices.drop_null().to_pylist()) <= set(range(len(values.dictionary)))
