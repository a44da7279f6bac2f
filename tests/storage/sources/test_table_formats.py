import datetime as dt
import json
import sys
from decimal import Decimal

import deltalake
import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

import dtrees
from dtrees.cli.commands import ingest
from dtrees_storage.sources.discovery import open_source
from tests.storage.sources.helpers import read_source, write_file

CURRENT_SNAPSHOT = {"n": [3, 4, 5], "day": ["07", "7", "7"]}


@pytest.fixture
def table_path(tmp_path):
    """A partitioned Delta table whose directories also contain removed and uncommitted files."""
    path = tmp_path / "lake" / "my table"
    overwritten_rows = pa.table({"n": [1, 2], "day": ["07", "7"]})
    deltalake.write_deltalake(path, overwritten_rows, partition_by="day")
    deltalake.write_deltalake(
        path, pa.table(CURRENT_SNAPSHOT), partition_by="day", mode="overwrite"
    )
    pq.write_table(pa.table({"n": [9]}), path / "day=7" / "uncommitted.parquet")
    return path


def append_commit(table_path, action):
    version = deltalake.DeltaTable(table_path).version() + 1
    write_file(table_path / "_delta_log" / f"{version:020}.json", json.dumps(action) + "\n")


@pytest.mark.parametrize(
    "location", ["/my table", "/my table/", "", "/*", "/**", "/**/*.parquet", "/my table/*/*"]
)
def test_only_the_current_snapshot_is_read(table_path, location):
    assert read_source(f"{table_path.parent}{location}").to_pydict() == CURRENT_SNAPSHOT


@pytest.mark.parametrize("location", ["day=7", "day=7/*.parquet", "day=[7]", "../../link/*"])
def test_partition_files_are_listed_from_the_transaction_log(table_path, tmp_path, location):
    (tmp_path / "link").symlink_to(table_path / "day=7")
    assert read_source(f"{table_path}/{location}").to_pydict() == {"n": [4, 5], "day": ["7", "7"]}


def test_explicit_path_of_a_removed_file_is_rejected(table_path):
    removed_paths = deltalake.DeltaTable(table_path, version=0).file_uris()
    with pytest.raises(FileNotFoundError, match="current snapshot"):
        read_source(removed_paths)
    assert (
        read_source(sorted(deltalake.DeltaTable(table_path).file_uris())).to_pydict()
        == CURRENT_SNAPSHOT
    )


@pytest.mark.parametrize("pattern", ["", "/*/*.parquet"])
def test_missing_data_file_is_an_error(table_path, pattern):
    for path in (table_path / "day=07").iterdir():
        path.unlink()
    with pytest.raises(FileNotFoundError, match="day=07"):
        read_source(f"{table_path}{pattern}")


def test_commit_after_opening_does_not_affect_the_source(table_path):
    source = open_source(table_path)
    deltalake.DeltaTable(table_path).delete("n = 4")
    assert sum(map(len, source.partitions[0].iter_batches(source.schema, 999))) == 3


def test_partition_types_and_schema_changes_match_deltalake(tmp_path):
    partitions = {
        "text": ["a b/%20+", None],
        "date": [dt.date(2024, 1, 2), None],
        "time": [dt.datetime(2024, 1, 2, 3, tzinfo=dt.UTC)] * 2,
        "flag": [True, False],
    }
    first_commit = pa.table({"n": [0, 1], **partitions})
    deltalake.write_deltalake(tmp_path, first_commit, partition_by=list(partitions))
    added_columns = {"added": ["x", None], "amount": [Decimal("1.5"), None]}
    second_commit = pa.table({"n": [2, 3], **partitions, **added_columns})
    deltalake.write_deltalake(tmp_path, second_commit, mode="append", schema_mode="merge")
    expected = pa.table(deltalake.DeltaTable(tmp_path).scan().read_all()).to_pylist()
    assert read_source(tmp_path).sort_by("n").to_pylist() == sorted(
        expected, key=lambda row: row["n"]
    )
    assert read_source(tmp_path, ["added"])["added"].null_count == 3


def test_remote_table_is_read_from_its_checkpoint(table_path, tmp_path):
    deltalake.DeltaTable(table_path).create_checkpoint()
    deltalake.DeltaTable(table_path).delete("n = 4")
    (table_path / "_delta_log" / f"{0:020}.json").unlink()
    filesystem, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    filesystem.put(str(table_path), url, recursive=True)
    assert read_source(url)["n"].to_pylist() == [3, 5]
    filesystem.rm(url, recursive=True)


def test_unknown_reader_feature_is_rejected(table_path):
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    features = {"readerFeatures": ["futureFeature"], "writerFeatures": ["futureFeature"]}
    append_commit(table_path, {"protocol": versions | features})
    with pytest.raises(ValueError, match="futureFeature"):
        read_source(table_path)


def test_import_error_for_deltalake_names_the_package_extra(table_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ImportError, match=r"dask-dtrees\[delta\]"):
        read_source(table_path)


def test_fit_predict_and_cli_ingest_read_the_current_snapshot(table_path, tmp_path):
    model = dtrees.DecisionTreeRegressor(max_depth=1).fit(table_path, "n")
    assert model.predict(table_path).tolist() == pytest.approx([3, 4.5, 4.5])
    result = CliRunner().invoke(ingest, [str(table_path), "--out", str(tmp_path / "dataset")])
    assert result.exit_code == 0
    assert dtrees.open_dataset(tmp_path / "dataset").to_arrow().to_pydict() == CURRENT_SNAPSHOT


@pytest.mark.parametrize(
    ("table_format", "marker"),
    [
        ("Iceberg", "metadata/v2.metadata.json"),
        ("Iceberg", "metadata/00001-5f2f8166-244c-4eae-ac36-384ecdec81fc.gz.metadata.json"),
        ("Hudi", ".hoodie/hoodie.properties"),
    ],
)
@pytest.mark.parametrize("location", ["", "t", "t/data", "t/data/*/*", "t/data/k=1/0.parquet"])
def test_iceberg_and_hudi_tables_are_rejected(tmp_path, table_format, marker, location):
    write_file(tmp_path / "t" / marker, "{}")
    pq.write_table(pa.table({"n": [1]}), write_file(tmp_path / "t/data/k=1/0.parquet", ""))
    with pytest.raises(ValueError, match=f"{table_format} table.*current snapshot"):
        read_source(tmp_path / location)


def test_ordinary_metadata_directory_is_not_a_table(tmp_path):
    write_file(tmp_path / "metadata" / "run.metadata.json", "{}")
    write_file(tmp_path / "data" / "0.csv", "n\n1\n")
    assert read_source(tmp_path / "data")["n"].to_pylist() == [1]
