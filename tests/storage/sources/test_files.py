import datetime as dt

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dtrees_storage.sources.discovery import open_source
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.tables import is_path_like
from dtrees_storage.sources.text.jsonl import JsonLinesReader
from tests.storage.sources.helpers import read_source, write_file


def test_only_paths_and_lists_of_paths_are_path_like(tmp_path):
    assert all(map(is_path_like, ["a.csv", tmp_path, ["a", tmp_path]]))
    assert not any(map(is_path_like, [[], [["a"]], [1], {"a": [1]}]))


@pytest.mark.parametrize("pattern", ["", "/*", "/**", "/**/*.csv"])
def test_directory_is_read_in_order_without_markers_and_hidden_files(tmp_path, pattern):
    directory = tmp_path / "my [2024] данные"
    files = {"b/1.csv": "n\n2\n", "a.csv": "n\n1\n", "c.csv": "", "d.csv": "n\n", "e.csv": "n\n3"}
    for name, content in files.items():
        write_file(directory / name, content)
    for name in ("_SUCCESS", ".a.csv.crc", "._a.csv", "_temporary/0.csv", ".git/x.csv"):
        write_file(directory / name, "ignored\n9\n")
    assert read_source(f"{directory}{pattern}").to_pydict() == {"n": [1, 2, 3]}


def test_path_list_is_read_in_order_without_glob_expansion(tmp_path):
    paths = [write_file(tmp_path / "b[1].csv", "n\n2\n"), write_file(tmp_path / "_a.csv", "n\n1\n")]
    assert read_source(paths).to_pydict() == {"n": [2, 1]}


@pytest.mark.parametrize("name", ["absent.csv", "*.csv", ""])
def test_location_without_files_is_rejected(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=tmp_path.name):
        open_source(tmp_path / name)


def test_small_files_are_coalesced_into_partitions(tmp_path):
    for index in range(300):
        pq.write_table(pa.table({"n": [index]}), tmp_path / f"{index:03}.parquet")
    assert len(open_source(tmp_path).partitions) == 2
    assert read_source(tmp_path)["n"].to_pylist() == list(range(300))


def test_hive_directories_become_columns(tmp_path):
    root = tmp_path / "run=5" / "table"
    directories = ["n=1/day=2024-01-02/c=NA", "n=2/day=__HIVE_DEFAULT_PARTITION__/c=a%2Fb"]
    for index, directory in enumerate(directories):
        (root / directory).mkdir(parents=True)
        pq.write_table(pa.table({"v": [index]}), root / directory / "0.parquet")
    expected = {"v": [0, 1], "n": [1, 2], "day": [dt.date(2024, 1, 2), None], "c": ["NA", "a/b"]}
    assert read_source(root).to_pydict() == expected
    assert read_source(root, ["n"], column_types={"n": "text"}).to_pydict() == {"n": ["1", "2"]}


def test_files_may_differ_in_column_order_case_and_type(tmp_path):
    first_columns = {"a": pa.array([1], pa.int8()), "b": pa.nulls(1), "t": [dt.date(2024, 1, 2)]}
    pq.write_table(pa.table(first_columns), tmp_path / "1.parquet")
    write_file(tmp_path / "2.csv", "T,b,A\n2024-01-02 03:00,x,2.5\n")
    times = [dt.datetime(2024, 1, 2), dt.datetime(2024, 1, 2, 3)]
    assert read_source(tmp_path).to_pydict() == {"a": [1, 2.5], "b": [None, "x"], "t": times}


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
@pytest.mark.parametrize(
    ("second_columns", "conflicting_name"),
    [({"k": [1], "a": ["x"]}, "a"), ({"k": [1]}, "a"), ({"k": [1], "a": [1], "z": [1]}, "z")],
)
def test_schema_conflict_names_both_files_and_drop_resolves_it(
    tmp_path, suffix, second_columns, conflicting_name
):
    for name, columns in {"1": {"k": [0], "a": [1]}, "2": second_columns}.items():
        frame = pa.table(columns).to_pandas()
        getattr(frame, f"to_{suffix}")(tmp_path / f"{name}.{suffix}", index=False)
    with pytest.raises(ValueError, match=rf"2\.{suffix}.*'{conflicting_name}'.*1\.{suffix}"):
        open_source(tmp_path)
    assert read_source(tmp_path, drop=[conflicting_name])["k"].to_pylist() == [0, 1]


def test_dropping_an_unknown_column_suggests_the_closest_name(read_text):
    with pytest.raises(ValueError, match="Did you mean 'price'"):
        read_text("n,price\n1,2\n", drop=["prize"])


def test_lossy_promotion_of_large_ids_is_rejected(tmp_path):
    pq.write_table(pa.table({"id": [2**53 + 1]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"id": [0.5]}), tmp_path / "2.parquet")
    with pytest.raises(ValueError, match=r"1\.parquet.*'id'"):
        read_source(tmp_path)


def test_urls_are_read_through_fsspec(tmp_path, set_partition_bytes):
    root, filesystem = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    with filesystem.open(f"{root}/1.parquet", "wb") as sink:
        pq.write_table(pa.table({"n": [0]}), sink)
    filesystem.pipe(f"{root}/2.csv", "\n".join(["n", *map(str, range(1, 100))]).encode())
    set_partition_bytes(50)
    assert read_source(root)["n"].to_pylist() == list(range(100))
    filesystem.rm(root, recursive=True)


@pytest.mark.parametrize(
    "options",
    [
        {"format": "xlsx"},
        {"delimiter": "::"},
        {"header": "yes"},
        {"skip_rows": -1},
        {"encoding": "klingon"},
        {"decimal": ",", "thousands": ","},
        {"column_types": {"a": "int"}},
        {"column_names": "a,b"},
    ],
)
def test_invalid_option_error_names_the_option(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ReadOptions(**options)


def test_options_repr_omits_credentials():
    assert "hunter2" not in repr(ReadOptions(storage_options={"secret": "hunter2"}))


def test_json_in_a_hive_directory_is_scanned_for_columns_once(tmp_path, monkeypatch):
    write_file(tmp_path / "day=1" / "shop=a" / "part.jsonl", '{"n": 5, "shop": "stored"}\n')
    source = open_source(tmp_path)
    monkeypatch.delattr(JsonLinesReader, "names")
    (batch,) = source.partitions[0].iter_batches(source.schema, 999)
    assert batch.to_pylist() == [{"n": 5, "shop": "stored", "day": 1}]


@pytest.mark.parametrize(
    ("hive_values", "expected"),
    [
        (["1.1", "1.10", "2"], ["1.1", "1.10", "2"]),
        (["07", "7"], ["07", "7"]),
        (["1", "1.0"], ["1", "1.0"]),
        (["07", "08"], [7, 8]),
        (["1.5", "NA", "__HIVE_DEFAULT_PARTITION__"], [1.5, None, None]),
    ],
)
def test_distinct_hive_values_remain_distinct_after_parsing(tmp_path, hive_values, expected):
    for index, value in enumerate(hive_values):
        write_file(tmp_path / f"k={value}" / "0.csv", f"n\n{index}\n")
    assert read_source(tmp_path).sort_by("n")["k"].to_pylist() == expected


@pytest.mark.parametrize("pattern", ["", "/**"])
def test_staging_directories_and_incomplete_files_are_skipped(tmp_path, pattern):
    incomplete_names = [
        "a.csv._COPYING_",
        "events.1.tmp",
        "a.csv.part",
        "a.inprogress",
        "a.csv.filepart",
    ]
    for name in [*incomplete_names, ".hive-staging_k=1/0.csv", ".k=2/0.csv"]:
        write_file(tmp_path / "_k=a.tmp" / name, "n\n9\n")
    write_file(tmp_path / "_k=a.tmp" / "0.part", "n\n1\n")
    assert read_source(f"{tmp_path}{pattern}").to_pydict() == {"n": [1], "_k": ["a.tmp"]}
    assert read_source(f"{tmp_path}/*/*.tmp")["n"].to_pylist() == [9]
