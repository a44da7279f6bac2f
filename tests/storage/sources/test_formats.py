import datetime as dt
import json
import random

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import zarr

from dtrees_storage.sources.discovery import limit_reader_memory, open_source
from tests.storage.sources.helpers import iter_source_batches, read_source, write_file


def make_ipc_writer(open_writer):
    def write_table(table, path):
        with open_writer(path, table.schema) as writer:
            writer.write_table(table, 40)

    return write_table


def write_jsonl(table, path):
    write_file(path, "".join(json.dumps(row, default=str) + "\n" for row in table.to_pylist()))


WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=40),
    "arrow": make_ipc_writer(pa.ipc.new_file),
    "arrows": make_ipc_writer(pa.ipc.new_stream),
    "csv": pyarrow.csv.write_csv,
    "jsonl": write_jsonl,
}


def make_random_table(seed, n_rows=300):
    rng = np.random.default_rng(seed)
    columns = {
        "int": rng.integers(-(2**63), 2**63, n_rows),
        "float.x": rng.normal(size=n_rows) * 10.0 ** rng.integers(-30, 30, n_rows),
        "text": rng.choice(["NA", "007", 'a "b",\nc', "é"], n_rows),
        "flag": rng.random(n_rows) < 0.5,
        "day": rng.integers(0, 30_000, n_rows).astype("datetime64[D]"),
        "time": rng.integers(0, 2**50, n_rows).astype("datetime64[us]"),
    }
    arrays = {
        name: pa.array(values, mask=rng.random(n_rows) < 0.2) for name, values in columns.items()
    }
    return pa.table({"row": np.arange(n_rows), **arrays})


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("suffix", WRITERS)
def test_random_table_round_trips_through_each_format(tmp_path, set_partition_bytes, suffix, seed):
    table = make_random_table(seed)
    path = tmp_path / (f"t.{suffix.upper()}" if seed else "000000_0")
    WRITERS[suffix](table, path)
    set_partition_bytes(4000)
    assert len(open_source(path).partitions) > 1 or suffix == "arrows"
    assert read_source(path, batch_bytes=3000) == table
    assert read_source(path, columns=["text", "row"]) == table.select(["text", "row"])


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
def test_nested_column_is_rejected_unless_dropped(tmp_path, suffix):
    path = tmp_path / f"t.{suffix}"
    WRITERS[suffix](pa.table({"tags": [{"a": 1, "b": [2]}], "n": [3]}), path)
    with pytest.raises(ValueError, match=r"nested.*drop=\['tags'\]"):
        open_source(path)
    assert read_source(path, drop=["tags"]).to_pydict() == {"n": [3]}


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl"])
def test_truncated_file_error_names_the_file(tmp_path, suffix):
    path = tmp_path / f"t.{suffix}"
    WRITERS[suffix](make_random_table(0), path)
    with pytest.raises((ValueError, OSError), match=path.name):
        read_source(write_file(path, path.read_bytes()[:-20]))


def test_int96_timestamps_do_not_overflow(tmp_path):
    table = pa.table({"t": [dt.datetime(9999, 12, 31)]})
    pq.write_table(table, tmp_path / "t.pq", use_deprecated_int96_timestamps=True)
    assert read_source(tmp_path / "t.pq") == table


def test_unnamed_pandas_index_is_not_a_column(tmp_path):
    pd.DataFrame({"a": [1, 2, 3]}, index=[7, 3, 9]).to_parquet(tmp_path / "t.parquet")
    assert read_source(tmp_path / "t.parquet").column_names == ["a"]


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_peak_arrow_memory_is_below_a_tenth_of_the_table_size(tmp_path, suffix):
    rng, path = np.random.default_rng(0), tmp_path / f"t.{suffix}"
    long_strings = pa.DictionaryArray.from_arrays(rng.integers(0, 2, 500_000), ["a" * 30, "b" * 30])
    table = pa.table(
        {"a": rng.random(500_000), "b": rng.random(500_000), "c": long_strings.cast("string")}
    )
    if suffix == "csv":
        pyarrow.csv.write_csv(table, path)
    else:
        pq.write_table(
            table, path, row_group_size=len(table), data_page_size=2**16, use_dictionary=["c"]
        )
    source, baseline_bytes = open_source(path), pa.total_allocated_bytes()
    measurements = [
        (len(batch), pa.total_allocated_bytes() - baseline_bytes)
        for batch in iter_source_batches(source, 2**18)
    ]
    assert sum(n_rows for n_rows, _ in measurements) == len(table)
    assert max(n_bytes for _, n_bytes in measurements) < 2**21 < table.nbytes / 10


def test_parquet_reader_respects_its_memory_limit(tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "t.parquet"
    numbers = {f"x{n}": rng.random(5000) for n in range(100)}
    table = pa.table(numbers | {"word": rng.choice(["a", "b"], 5000)})
    pq.write_table(table, path, row_group_size=3000)
    source = limit_reader_memory(open_source(path), 2**20)
    batches = source.partitions[0].iter_batches(source.schema, 2**19)
    n_rows, baseline_bytes = 0, pa.total_allocated_bytes()
    for batch in batches:
        assert pa.total_allocated_bytes() - baseline_bytes < 2**20 < table.nbytes / 3
        assert pa.table(batch) == table.slice(n_rows, len(batch))
        n_rows += len(batch)
    assert n_rows == len(table)


NUMBERS_AS_TEXT = {
    "row 70 .*'oops' is not one": ["1", "2"] * 35 + ["oops"] + ["3"] * 29,
    "row 0 .*'0.5' as text": [f"{n}.5" for n in range(100)],
    "row 0 .*unit": [f"{n} km/h" for n in range(100)],
}


@pytest.mark.parametrize("message", NUMBERS_AS_TEXT)
@pytest.mark.parametrize("suffix", ["parquet", "arrow", "table", "stream"])
def test_numbers_stored_as_text_are_rejected_unless_declared(tmp_path, suffix, message):
    def make_input(table):
        if suffix not in WRITERS:
            return table if suffix == "table" else table.to_reader(40)
        WRITERS[suffix](table, tmp_path / f"t.{suffix}")
        return tmp_path / f"t.{suffix}"

    table = pa.table({"v": NUMBERS_AS_TEXT[message]})
    with pytest.raises(ValueError, match=f"{message}.*column_types"):
        read_source(make_input(table))
    assert read_source(make_input(table), column_types={"v": "text"}) == table
    assert read_source(make_input(pa.table({"v": table["v"].dictionary_encode()}))) == table


@pytest.mark.parametrize("values", [["10115", "80331"], ["007", "12", "13", "none"], list("12ABC")])
def test_ids_stored_as_text_remain_text(values):
    assert read_source(pa.table({"v": values * 20}))["v"].to_pylist() == values * 20


def test_json_keys_and_types_may_first_occur_after_the_inference_sample(read_text):
    head_line = json.dumps({"a": 1, "id": "012", "padding": "p" * 300}) + "\n"
    last_line = '\n{"a": 1.5, "id": "13", "late": "x", "padding": [1]}'
    columns = read_text(head_line * 1000 + last_line, "t.jsonl", drop=["padding"])
    assert columns == {
        "a": [1] * 1000 + [1.5],
        "id": ["012"] * 1000 + ["13"],
        "late": [None] * 1000 + ["x"],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"a":1}\n\n{"a":2}\n{"a":"two"}\n', "line 4.*'two'"), ('[{"a":1}]', "line 1.*one object")],
)
def test_invalid_json_error_names_the_line(read_text, content, message):
    with pytest.raises(ValueError, match=message):
        read_text(content, "t.jsonl")


LIBSVM = "# ranking\n+1 qid:7 1:0.5 3:-2e1 # doc a\r\n\n0 qid:7\n2 qid:9\t3:4 0:1 \n"


@pytest.mark.parametrize("batch_bytes", [50, 2**20])
def test_absent_libsvm_entries_are_zero(read_text, batch_bytes):
    assert read_text(LIBSVM, "t.svm", batch_bytes=batch_bytes) == {
        "label": [1, 0, 2],
        "qid": [7, 7, 9],
        "x0": [0, 0, 1],
        "x1": [0.5, 0, 0],
        "x2": [0, 0, 0],
        "x3": [-20, 0, 4],
    }


def test_libsvm_files_may_omit_features(tmp_path):
    write_file(tmp_path / "a.txt", "1 0:1\n")
    write_file(tmp_path / "b.txt", "0.5 1:2\n")
    assert read_source(tmp_path, format="libsvm").to_pydict() == {
        "label": [1, 0.5],
        "x0": [1, 0],
        "x1": [0, 2],
    }
    assert read_source(tmp_path, ["x9", "x1"], format="libsvm").to_pydict() == {
        "x9": [0, 0],
        "x1": [0, 2],
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 1:1\n# c\n0 2:1 1:1 2:3\n", "line 3.*index 2 occurs more than once"),
        ("1 1:1\n0 -1:1\n", "line 2"),
        ("1,2 1:1\n", "line 1"),
        ("1 99999999999:1\n", "limit"),
    ],
)
def test_invalid_libsvm_is_rejected(read_text, content, message):
    with pytest.raises(ValueError, match=message):
        read_text(content, "t.libsvm")


def test_mutated_libsvm_is_rejected_or_matches_a_naive_parser(read_text):
    rng, n_accepted = random.Random(0), 0
    for _ in range(120):
        text = bytearray(LIBSVM.encode())
        for _ in range(rng.randint(1, 2)):
            text[rng.randrange(len(text))] = rng.choice(b"0123456789 :.-e#\n\xff\0q")
        try:
            columns = read_text(bytes(text), "t.svm", columns=["label", "x1", "x3"])
        except ValueError as error:
            assert "t.svm: On line" in str(error)  # noqa: PT017
            continue
        rows = [tokens for line in text.splitlines() if (tokens := line.split(b"#")[0].split())]
        assert columns["label"] == [float(tokens[0]) for tokens in rows]
        pairs = [
            [token.split(b":") for token in tokens[1:] if b"qid" not in token] for tokens in rows
        ]
        assert columns["x3"] == [
            sum(float(value) for index, value in row if int(index) == 3) for row in pairs
        ]
        n_accepted += 1
    assert n_accepted > 20


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zarr_array_is_read_by_rows(tmp_path, set_partition_bytes, zarr_format):
    values = np.arange(60, dtype="float32").reshape(20, 3)
    zarr.create_array(tmp_path / "x", data=values, chunks=(6, 2), zarr_format=zarr_format)
    set_partition_bytes(100)
    table = read_source(tmp_path / "x", ["x2", "x0"], batch_bytes=32)
    assert table == pa.table({"x2": values[:, 2], "x0": values[:, 0]})


def test_zarr_array_must_have_two_dimensions(tmp_path):
    zarr.create_array(tmp_path / "x", data=np.arange(3))
    with pytest.raises(ValueError, match="2-D"):
        open_source(tmp_path / "x")
