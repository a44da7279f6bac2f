import datetime as dt
import pickle
import tempfile
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from dtrees_storage.sources.discovery import open_source
from dtrees_storage.sources.schema import MAX_COLUMNS, match_columns
from dtrees_storage.sources.tables import to_arrow
from tests.storage.sources.helpers import read_source

COLUMNS = {"n": [1, None], "s": ["a", None], "b": [True, None]}


@pytest.mark.parametrize(
    "make_table",
    [
        dict,
        pa.table,
        pa.record_batch,
        pl.DataFrame,
        lambda columns: pl.DataFrame(columns).cast({"s": pl.Categorical}),
        lambda columns: pd.DataFrame(columns, index=[5, 3]).convert_dtypes(),
        lambda columns: pd.DataFrame(columns).astype({"n": "Int64", "s": "category"}),
        lambda columns: pa.table(columns).to_reader(1),
        lambda columns: duckdb.from_arrow(pa.table(columns)),
    ],
)
def test_each_table_type_converts_to_the_same_columns(make_table):
    assert to_arrow(make_table(COLUMNS)).to_pydict() == COLUMNS
    assert read_source(make_table(COLUMNS)) == pa.table(COLUMNS)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (pa.array(np.array([1.5], "float16")), pa.array([1.5], pa.float32())),
        (pa.array([Decimal("1003.858")]), pa.array([1003.858])),
        (pa.array([Decimal(2**60 + 1)]), pa.array([2**60 + 1])),
        (pa.array([2**64 - 1], pa.uint64()),) * 2,
        (pa.array([1], pa.timestamp("ns", "Asia/Tokyo")),) * 2,
        (pa.array([1], pa.duration("ms")),) * 2,
        (pa.array([86_400_000], pa.date64()), pa.array([dt.date(1970, 1, 2)])),
        (pa.array([7, 7]).dictionary_encode(), pa.array([7, 7])),
        (pa.array([b"a"]), pa.array(["a"])),
        (pa.array(["a"], pa.string_view()), pa.array(["a"])),
        (pa.RunEndEncodedArray.from_arrays([2], [1.5]), pa.array([1.5, 1.5])),
        (pa.nulls(1), pa.nulls(1, pa.float64())),
    ],
)
def test_columns_are_cast_to_canonical_types(values, expected):
    assert read_source(pa.table({"v": values})) == pa.table({"v": expected})


def test_contiguous_numeric_columns_are_not_copied():
    array = np.asfortranarray(np.ones((4, 2)))
    assert np.shares_memory(to_arrow(array)["x1"].chunk(0).to_numpy(), array)


def test_rows_of_mixed_values_keep_their_types():
    assert to_arrow([[1, "a"], [2, "b"]]).to_pydict() == {"x0": [1, 2], "x1": ["a", "b"]}


@pytest.mark.parametrize(
    ("values", "column_type", "expected"),
    [
        ([12, 7], "text", ["12", "7"]),
        ([12.0, np.nan, 1e15, 0.5], "text", ["12", None, "1000000000000000", "0.5"]),
        (["a", 12, None], "text", ["a", "12", None]),
        ([np.nan], "time", [None]),
        (["2024-01-02"], "time", [dt.datetime(2024, 1, 2)]),
        (["1.5", None], "number", [1.5, None]),
    ],
)
def test_declared_type_converts_a_column(values, column_type, expected):
    table = to_arrow(pd.DataFrame({"v": values}), column_types={"v": column_type})
    assert table["v"].to_pylist() == expected


@pytest.mark.parametrize(
    ("values", "column_type"),
    [
        (["a", 1], None),
        ([[1], [2]], None),
        ([1j, 2j], None),
        ([b"\xff", b""], None),
        (["a", "b"], "number"),
        ([1, 2], "time"),
    ],
)
def test_unsupported_column_is_rejected_unless_dropped(values, column_type):
    frame = pd.DataFrame({"bad": values, "n": [1, 2]})
    column_types = {"bad": column_type} if column_type else {}
    with pytest.raises(ValueError, match=r"drop=\['bad'\]"):
        to_arrow(frame, column_types=column_types)
    assert to_arrow(frame, drop=["bad"], column_types=column_types).column_names == ["n"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.ones(3), "2-D"),
        (np.ones((1, MAX_COLUMNS + 1)), "limit"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "Duplicate"),
    ],
)
def test_invalid_table_is_rejected(data, message):
    with pytest.raises(ValueError, match=message):
        to_arrow(data)


@pytest.mark.parametrize("as_stream", [False, True])
def test_pickled_partition_contains_only_its_rows(set_partition_bytes, as_stream):
    table = pa.table({"n": np.arange(10_000)})
    set_partition_bytes(8000)
    source = open_source(table.to_reader(500) if as_stream else table)
    assert len(source.partitions) == (10 if as_stream else 16)
    assert len(pickle.dumps(source.partitions[3])) < table.nbytes / 5
    batches = [
        batch
        for partition in source.partitions * 2
        for batch in partition.iter_batches(source.schema, 999)
    ]
    assert pa.Table.from_batches(batches) == pa.concat_tables([table, table])


def test_large_stream_is_spilled_to_the_scratch_directory(tmp_path, monkeypatch):
    directories, create_file = [], tempfile.TemporaryFile
    monkeypatch.setenv("DTREES_SCRATCH", str(tmp_path / "new"))
    monkeypatch.setattr(
        tempfile,
        "TemporaryFile",
        lambda **kwargs: directories.append(kwargs["dir"]) or create_file(**kwargs),
    )
    compressible = pa.table({"n": np.zeros(1_200_000)})
    assert open_source(compressible.to_reader()).n_bytes == 9_600_000
    assert directories == []  # The compressed stream is small enough to stay in memory.
    source = open_source(pa.table({"n": np.random.default_rng(0).random(1_200_000)}).to_reader())
    assert source.n_bytes == 9_600_000
    assert directories == [str((tmp_path / "new").resolve())]


def test_names_match_exactly_or_after_normalization():
    available = ["a", "A", " Price", "cafe\N{COMBINING ACUTE ACCENT}"]
    assert match_columns(["A", "price", "CAFÉ"], available) == available[1:]


@pytest.mark.parametrize(
    ("requested", "message"),
    [
        (["prise"], "Did you mean 'price'"),
        (["AB"], "is ambiguous"),
        (["price", "PRICE"], "no column"),
    ],
)
def test_unknown_or_ambiguous_name_is_rejected(requested, message):
    with pytest.raises(ValueError, match=message):
        match_columns(requested, ["price", "ab", "Ab"])
