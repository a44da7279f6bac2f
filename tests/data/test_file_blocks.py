"""Parquet and Arrow IPC files are read in place, or else from a compressed copy."""

import contextlib
import decimal
import os

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import dtrees
from dtrees.data.inputs import FitInput, open_inputs
from dtrees_storage.sources import parquet_pages
from dtrees_storage.sources.remote import SourceChangedError

N_ROWS = 50_000
#: With one thread, this budget gives blocks of 3 MB for a table with text columns.
MEMORY_BUDGET = "60MB"


def make_mixed_table(n_rows=N_ROWS):
    rng = np.random.default_rng(0)
    is_missing = rng.random(n_rows) < 0.1
    cities = pa.array(["Oslo", "Rome", "Lima"]).take(rng.integers(3, size=n_rows))
    return pa.table(
        {
            **{f"x{index}": rng.normal(size=n_rows).round(index % 5) for index in range(12)},
            "count": pa.array(np.arange(n_rows), mask=is_missing),
            "flag": pa.array(rng.random(n_rows) < 0.5, mask=is_missing),
            "time": pa.array(np.arange(n_rows), pa.timestamp("us", "UTC")),
            "city": cities,
            "category": cities.dictionary_encode(),
            "y": np.arange(n_rows) % 2,
        }
    )


TABLE = make_mixed_table()


@contextlib.contextmanager
def open_table(X, y, scratch, n_threads=1, should_group_by_query=False, **arguments):
    with open_inputs(
        [FitInput(X, y, **arguments)],
        n_threads=n_threads,
        memory_budget=MEMORY_BUDGET if n_threads == 1 else "1GB",
        scratch=scratch,
        should_group_by_query=should_group_by_query,
    ) as opened:
        yield opened.tables[0]


def assert_rows_equal(table, expected, feature_indices=None):
    feature_indices = feature_indices or range(len(table.schema))
    batches = [block.read(feature_indices) for block in table.blocks]
    ids = np.concatenate([rows.ids for rows in batches])
    np.testing.assert_array_equal(ids, np.arange(len(expected)))
    targets = pa.chunked_array([rows.metadata_columns["target"][0] for rows in batches])
    assert targets == expected["y"]
    for column_index, feature_index in enumerate(feature_indices):
        field = table.schema.field(feature_index)
        chunks = [rows.features.column(column_index).cast(field.type) for rows in batches]
        values = pa.chunked_array([chunk.combine_chunks() for chunk in chunks])
        assert values == expected[field.name].cast(field.type), field.name


def count_scratch_bytes(scratch):
    return sum(path.stat().st_size for path in scratch.rglob("*.arrows"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"row_group_size": 3000},
        {"use_dictionary": False, "compression": None, "write_statistics": False},
        {"data_page_version": "2.0", "compression": "zstd", "write_page_checksum": True},
        {"dictionary_pagesize_limit": 50_000, "data_page_size": 9000, "write_page_index": True},
    ],
)
def test_parquet_is_read_in_place(options, tmp_path):
    pq.write_table(TABLE, tmp_path / "rows.parquet", **options)
    with open_table(tmp_path / "rows.parquet", "y", tmp_path / "scratch") as table:
        assert len(table.blocks) == 3
        assert_rows_equal(table, TABLE)
        assert_rows_equal(table, TABLE, [15, 2])
        assert not count_scratch_bytes(tmp_path)


@pytest.mark.parametrize(("batch_rows", "n_blocks"), [(1000, 3), (25_000, 4)])
@pytest.mark.parametrize("compression", ["uncompressed", "lz4"])
def test_feather_is_read_in_place(batch_rows, n_blocks, compression, tmp_path):
    pyarrow.feather.write_feather(TABLE, tmp_path / "rows.feather", compression, None, batch_rows)
    with open_table(tmp_path / "rows.feather", "y", tmp_path / "scratch") as table:
        assert len(table.blocks) == n_blocks
        assert_rows_equal(table, TABLE)
        assert not count_scratch_bytes(tmp_path)


def test_blocks_of_one_row_group_read_only_their_own_pages(tmp_path, monkeypatch):
    def read_and_record(view, size):
        read_sizes.append(len(data := read(view, size)))
        return data

    path, read_sizes, read = tmp_path / "rows.parquet", [], parquet_pages.PageView.read
    pq.write_table(TABLE, path, use_dictionary=False, max_rows_per_page=1000)
    monkeypatch.setattr(parquet_pages.PageView, "read", read_and_record)
    with open_table(path, "y", tmp_path, n_threads=6) as table:
        assert len(table.blocks) == 6
        assert_rows_equal(table, TABLE)
    assert 0.95 < sum(read_sizes) / path.stat().st_size < 1.2


def test_hive_columns_and_promoted_types_are_read_in_place(tmp_path):
    parts = {
        1: {"x": pa.array([1, 2], pa.int8()), "price": [decimal.Decimal("0.1"), None], "y": [0, 1]},
        2: {"x": pa.nulls(0), "price": pa.nulls(0), "y": pa.nulls(0)},
        3: {"y": [1], "X": [2.5], "price": pa.nulls(1)},
    }
    for day, columns in parts.items():
        (tmp_path / f"day={day}").mkdir()
        pq.write_table(pa.table(columns), tmp_path / f"day={day}" / "rows.parquet")
    expected = {"x": [1, 2, 2.5], "price": [0.1, None, None], "day": [1, 1, 3], "y": [0, 1, 1]}
    with open_table(tmp_path, "y", tmp_path / "scratch") as table:
        assert table.schema.types == [pa.float64(), pa.float64(), pa.int64()]
        assert_rows_equal(table, pa.table(expected))
        assert not count_scratch_bytes(tmp_path)


def test_a_sliced_row_group_can_read_only_a_hive_column_or_no_column(tmp_path):
    (tmp_path / "y=7").mkdir()
    pq.write_table(TABLE.drop_columns("y"), tmp_path / "y=7" / "rows.parquet")
    with open_table(tmp_path, "y", None, n_threads=3) as table:
        rows = table.blocks[1].read([])
        assert rows.metadata_columns["target"][0].to_pylist() == [7] * 16_667
    with open_table(tmp_path, None, None, n_threads=3, requires_target=False) as table:
        assert table.blocks[1].read([]).ids.tolist() == list(range(16_666, 33_333))


def write_ipc_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write(table)


def write_single_page_parquet(table, path):
    options = {"data_page_size": 2**30, "max_rows_per_page": len(table), "use_dictionary": False}
    pq.write_table(table, path, **options)


def write_single_batch_feather(table, path):
    pyarrow.feather.write_feather(table, path, chunksize=len(table))


@pytest.mark.parametrize(
    ("write_file", "has_weight_array"),
    [
        (write_ipc_stream, False),
        (write_single_page_parquet, False),
        (write_single_batch_feather, False),
        (pq.write_table, True),
    ],
)
def test_files_that_cannot_be_read_in_place_are_copied_with_compression(
    write_file, has_weight_array, tmp_path
):
    values = np.arange(900_000) % 100
    expected = pa.table({"a": values, "b": values + 1, "c": values + 2, "y": values % 2})
    write_file(expected, tmp_path / "rows")
    weight = np.ones(len(values)) if has_weight_array else None
    with open_table(tmp_path / "rows", "y", tmp_path / "scratch", weight=weight) as table:
        assert 0 < count_scratch_bytes(tmp_path) < expected.nbytes / 4
        assert_rows_equal(table, expected, [2, 0])


def test_the_shuffled_copy_for_ranking_is_compressed(tmp_path):
    values = np.arange(300_000) % 100
    expected = pa.table({"a": values * 0, "b": values, "query": values, "y": values % 2})
    pq.write_table(expected, path := tmp_path / "rows.parquet")
    with open_table(path, "y", tmp_path, should_group_by_query=True, group="query"):
        assert 0 < count_scratch_bytes(tmp_path) < expected.nbytes / 2


def test_a_text_weight_column_is_parsed(tmp_path):
    pq.write_table(pa.table({"x": [1, 2], "w": ["3", "4"], "y": [0, 1]}), tmp_path / "rows.parquet")
    with open_table(tmp_path / "rows.parquet", "y", tmp_path, weight="w") as table:
        assert table.metadata_columns["weight"] == [pa.int64()]
        assert table.blocks[0].read([]).metadata_columns["weight"][0].to_pylist() == [3, 4]


def test_an_error_in_a_slice_names_the_file_and_the_row(tmp_path):
    text = [str(index) for index in range(N_ROWS)]
    text[40_000] = "unknown"
    pq.write_table(TABLE.append_column("amount", pa.array(text)), tmp_path / "rows.parquet")
    with pytest.raises(ValueError, match=r"rows\.parquet: In row 40000 .* 'amount'"):
        dtrees.DecisionTreeClassifier(n_jobs=2).fit(tmp_path / "rows.parquet", "y")


@pytest.mark.parametrize(
    ("change", "error_type", "message"),
    [
        ("mtime", SourceChangedError, r"rows\.parquet changed"),
        ("footer", SourceChangedError, r"rows\.parquet changed .* footer"),
        ("deleted", FileNotFoundError, r"rows\.parquet"),
    ],
)
def test_a_file_that_changes_after_opening_is_rejected(change, error_type, message, tmp_path):
    pq.write_table(pa.table({"x": [1, 2], "y": [0, 1]}), path := tmp_path / "rows.parquet")
    original = path.stat()
    with open_table(path, "y", tmp_path) as table:
        pq.write_table(pa.table({"x": [3, 4], "y": [0, 1]}), path)
        assert path.stat().st_size == original.st_size
        os.utime(path, ns=(0, original.st_mtime_ns if change == "footer" else 0))
        if change == "deleted":
            path.unlink()
        assert table.blocks[0].is_readable()
        with pytest.raises(error_type, match=message):
            table.blocks[0].read([0])


def test_a_corrupt_page_header_is_reported_with_the_file_name(tmp_path):
    pq.write_table(TABLE, path := tmp_path / "rows.parquet")
    with path.open("r+b") as file:
        file.seek(pq.read_metadata(path).row_group(0).column(3).data_page_offset)
        file.write(b"\xff" * 20)
    with pytest.raises(OSError, match=r"rows\.parquet"), open_table(path, "y", tmp_path):
        pass


def test_the_model_equals_that_of_the_table_in_memory(tmp_path):
    pq.write_table(TABLE, tmp_path / "rows.parquet")
    model = dtrees.GradientBoostingClassifier(n_estimators=2, max_depth=3, subsample=0.5, n_jobs=2)
    expected = model.fit(TABLE, "y").ensemble_.trees
    assert model.fit(tmp_path / "rows.parquet", "y").ensemble_.trees == expected


@pytest.mark.parametrize("is_resident", [True, False])
def test_wide_parquet_is_decoded_once_if_it_is_a_small_part_of_the_budget(is_resident, tmp_path):
    values = np.random.default_rng(0).integers(100, size=(500, 6000))  # 24 MB
    path = tmp_path / "wide.parquet"
    pq.write_table(pa.table(list(values), [f"c{j}" for j in range(500)]), path, row_group_size=2500)
    budget = "300MB" if is_resident else "90MB"
    with open_inputs([FitInput(path, "c0")], n_threads=2, memory_budget=budget) as opened:
        table = opened.tables[0]
        features = pa.concat_tables(block.read([0, 498]).features for block in table.blocks)
    assert (table.resident_bytes >= values.nbytes) == is_resident
    np.testing.assert_array_equal(np.array(features.columns), values[[1, 499]])


def test_blocks_of_dictionary_encoded_long_strings_have_their_decoded_size(tmp_path):
    strings = pa.array([f"{'x' * 2000}{index}" for index in range(600)])
    table = pa.table({"text": strings.take(np.arange(20_000) % 600), "y": np.arange(20_000)})
    options = {"dictionary_pagesize_limit": 2**22, "max_rows_per_page": 1000}
    pq.write_table(table, tmp_path / "t.parquet", **options)
    fit_input = FitInput(tmp_path / "t.parquet", "y")
    with open_inputs([fit_input], n_threads=1, memory_budget="100MB") as opened:
        for block in opened.tables[0].blocks:
            assert 2000 * block.max_rows <= block.n_bytes < 100e6 / 8
            assert pa.types.is_dictionary(block.read([0]).features["text"].type)
