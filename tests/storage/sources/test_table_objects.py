"""PyArrow datasets, Delta Lake versions and Iceberg scans, compared with their own readers."""

import base64
import datetime as dt
import json
import struct
import uuid
import zlib

import deltalake
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.types import DoubleType, LongType
from pyroaring import BitMap

import dtrees
from tests.storage.sources.helpers import read_source, write_file

DAYS = [dt.date(2024, 1, 1), dt.date(2024, 1, 2), None]


def make_rows(start, stop):
    numbers = np.arange(start, stop, dtype=np.int32)
    return pa.table(
        {
            "n": numbers,
            "city": [["a b", "c/d", None][number % 7 % 3] for number in numbers],
            "day": [DAYS[number % 3] for number in numbers],
            "y": np.sin(numbers),
        }
    )


def serialize_bitmap(positions):
    """Return the 64-bit Roaring bitmap of Delta Lake and Iceberg, with its length and checksum."""
    data = struct.pack("<IQI", 1681511377, 1, 0) + BitMap(positions).serialize()
    return struct.pack(">I", len(data)) + data + struct.pack(">I", zlib.crc32(data))


@pytest.fixture
def arrow_dataset(tmp_path):
    rows = make_rows(0, 60)
    partitioning = ds.partitioning(rows.select(["city", "day"]).schema, flavor="hive")
    ds.write_dataset(rows, tmp_path / "hive", format="parquet", partitioning=partitioning)
    return ds.dataset(tmp_path / "hive", partitioning=partitioning)


@pytest.fixture
def catalog(tmp_path):
    uri, warehouse = f"sqlite:///{tmp_path}/catalog.db", f"file://{tmp_path}/warehouse"
    with SqlCatalog("test", uri=uri, warehouse=warehouse) as catalog:
        catalog.create_namespace("db")
        yield catalog


@pytest.fixture
def iceberg_table(catalog):
    table = catalog.create_table("db.events", make_rows(0, 9).schema)
    table.append(make_rows(0, 30))
    with table.update_spec() as update:
        update.add_identity("day")
    table.append(make_rows(30, 60))
    return table


def test_arrow_dataset_keeps_its_schema_partitioning_and_file_order(tmp_path):
    for name, columns in {"07/a": {"n": [1], "extra": [0]}, "7/a": {"N": [2], "k": ["x"]}}.items():
        pq.write_table(pa.table(columns), write_file(tmp_path / name, ""))
    options = {
        "schema": pa.schema({"n": pa.float32(), "k": pa.string()}),
        "partitioning": ds.partitioning(pa.schema({"k": pa.string()})),
    }
    filesystem = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    dataset = ds.dataset(["7/a", "07/a"], filesystem=filesystem, **options)
    assert read_source(dataset).to_pydict() == {"n": [None, 1], "k": ["7", "07"]}
    assert read_source(dataset).equals(dataset.to_table())


def test_arrow_scans_are_ingested_like_their_tables(arrow_dataset, tmp_path):
    pq.write_table(make_rows(0, 9), tmp_path / "groups.parquet", row_group_size=3)
    whole = ds.dataset(tmp_path / "groups.parquet")
    fragments = next(whole.get_fragments()).split_by_row_group()[1:]
    scans = [
        arrow_dataset.filter(ds.field("n") > 20),
        arrow_dataset.filter(ds.field("city") != "a b"),
        ds.FileSystemDataset(fragments, whole.schema, whole.format, whole.filesystem),
        ds.dataset([whole, whole]).filter(ds.field("n") != 4),
    ]
    for index, scan in enumerate(scans):
        dataset = dtrees.ingest(scan, tmp_path / str(index))
        assert dataset.to_arrow().to_pydict() == scan.to_table().to_pydict()


def test_scanner_is_rejected(arrow_dataset, tmp_path):
    with pytest.raises(ValueError, match=r"reads ahead.*dataset\.filter"):
        dtrees.ingest(arrow_dataset.scanner(), tmp_path / "dataset")
    with pytest.raises(ValueError, match=r"reads ahead.*dataset\.filter"):
        dtrees.DecisionTreeRegressor().fit(arrow_dataset.scanner(), "n")


def test_delta_version_is_read_from_a_path_or_an_object(tmp_path):
    for number in range(3):
        deltalake.write_deltalake(tmp_path, pa.table({"n": [number]}), mode="overwrite")
    deltalake.DeltaTable(tmp_path).create_checkpoint()
    for version in range(3):
        assert read_source(tmp_path, delta_version=version).to_pydict() == {"n": [version]}
        assert read_source(deltalake.DeltaTable(tmp_path, version)).to_pydict() == {"n": [version]}
    with pytest.raises(ValueError, match="delta_version=3"):
        read_source(tmp_path, delta_version=3)
    with pytest.raises(ValueError, match="Omit delta_version"):
        read_source(deltalake.DeltaTable(tmp_path), delta_version=0)
    with pytest.raises(ValueError, match="not part of a Delta Lake table"):
        read_source(write_file(tmp_path.with_suffix(".csv"), "n\n1\n"), delta_version=0)


@pytest.mark.parametrize("mode", ["name", "id"])
def test_delta_column_mapping_is_applied(tmp_path, mode):
    rows, configuration = make_rows(0, 9), {"delta.columnMapping.mode": mode}
    deltalake.write_deltalake(tmp_path, rows, partition_by="city", configuration=configuration)
    for data in (tmp_path, deltalake.DeltaTable(tmp_path)):
        assert read_source(data).sort_by("n").to_pydict() == rows.to_pydict()


def test_delta_deletion_vectors_are_applied(tmp_path):
    path, deleted = tmp_path / "my table", [0, 7, 2500, 2998]
    deltalake.write_deltalake(
        path,
        pa.table({"n": range(3000), "y": range(3000), "k": ["a b%"] * 3000}),
        partition_by="k",
        configuration={"delta.enableDeletionVectors": "true"},
        writer_properties=deltalake.WriterProperties(max_row_group_size=1000),
    )
    actions = map(json.loads, (path / "_delta_log" / f"{0:020}.json").read_text().splitlines())
    (add,) = (action["add"] for action in actions if "add" in action)
    file_id, bitmap = uuid.UUID(int=12345), serialize_bitmap(deleted)
    write_file(path / "ab" / f"deletion_vector_{file_id}.bin", b"\1" + bitmap)
    vector = {"storageType": "u", "pathOrInlineDv": "ab" + base64.z85encode(file_id.bytes).decode()}
    vector |= {"offset": 1, "sizeInBytes": len(bitmap) - 8, "cardinality": len(deleted)}
    actions = [
        {"remove": {"path": add["path"], "dataChange": True}},
        {"add": add | {"deletionVector": vector}},
    ]
    write_file(path / "_delta_log" / f"{1:020}.json", "\n".join(map(json.dumps, actions)))
    expected = np.delete(np.arange(3000), deleted)
    for data in (path, deltalake.DeltaTable(path)):
        assert read_source(data, batch_bytes=999)["n"].to_pylist() == expected.tolist()
        assert len(read_source(data, ["k"])) == len(expected)
    model = dtrees.DecisionTreeRegressor(min_samples_leaf=2000).fit(path, "y")
    assert model.predict(path) == pytest.approx(np.full(len(expected), expected.mean()))


def test_iceberg_scans_match_pyiceberg_after_deletion_and_schema_evolution(iceberg_table):
    table, old_snapshot = iceberg_table, iceberg_table.current_snapshot().snapshot_id
    table.delete("n in (3, 40)")
    with table.update_schema() as update:
        update.rename_column("y", "old_y")
        update.update_column("n", LongType())
    with table.update_schema() as update:
        update.add_column("y", DoubleType())
    rows = make_rows(60, 70)
    table.append(rows.append_column("old_y", rows["n"].cast("double")))
    scans = [
        table.scan(),
        table.scan(snapshot_id=old_snapshot, row_filter="old_y > 0"),
        table.scan(row_filter="city != 'c/d' and day >= '2024-01-02'", selected_fields=("y", "n")),
        table.scan(row_filter="y is null", selected_fields=("day",)),
        table.scan(row_filter="N > 10", case_sensitive=False, limit=25),
        table.scan(limit=12),
    ]
    for scan in scans:
        assert read_source(scan).to_pydict() == scan.to_arrow().to_pydict()
    assert read_source(table).equals(read_source(table.scan()))
    with pytest.raises(ValueError, match="no rows"):
        read_source(table.scan(row_filter="n > 100"))
    with pytest.raises(ValueError, match=r"Iceberg table.*catalog\.load_table"):
        read_source(table.location())


def test_iceberg_files_without_field_ids_use_the_name_mapping(catalog, tmp_path):
    pq.write_table(pa.table({"a": [1], "b": [2]}), tmp_path / "added.parquet")
    table = catalog.create_table("db.added", pq.read_schema(tmp_path / "added.parquet"))
    table.add_files([str(tmp_path / "added.parquet")])
    with table.update_schema() as update:
        update.rename_column("a", "renamed")
        update.delete_column("b")
    assert read_source(table).to_pydict() == {"renamed": [1]}


def test_iceberg_delete_files_are_applied_and_other_formats_rejected(iceberg_table, tmp_path):
    scan = iceberg_table.scan(row_filter="n < 30", limit=20)
    (task,) = scan.plan_files()
    scan.plan_files = lambda: [task]  # pyiceberg reads delete files, but cannot commit them.
    uri = task.file.file_path
    deletes = pa.table({"file_path": [uri, uri, "other"], "pos": [0, 5, 6]})
    pq.write_table(deletes, tmp_path / "PARQUET")
    bitmap = serialize_bitmap([5, 9])
    blob = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1}
    blob |= {"offset": 4, "length": len(bitmap), "properties": {"referenced-data-file": uri}}
    footer = json.dumps({"blobs": [blob]}).encode()
    trailer = struct.pack("<II", len(footer), 0)
    write_file(tmp_path / "PUFFIN", b"PFA1" + bitmap + b"PFA1" + footer + trailer + b"PFA1")

    def add_delete_file(file_format):
        path, content = str(tmp_path / file_format.name), DataFileContent.POSITION_DELETES
        file = DataFile.from_args(content=content, file_path=path, file_format=file_format)
        task.delete_files.add(file)

    add_delete_file(FileFormat.PARQUET)
    add_delete_file(FileFormat.PUFFIN)
    assert read_source(scan)["n"].to_pylist() == [n for n in range(23) if n not in (0, 5, 9)]
    assert read_source(scan).to_pydict() == scan.to_arrow().to_pydict()
    add_delete_file(FileFormat.ORC)
    with pytest.raises(ValueError, match=r"ORC file.*to_arrow_batch_reader"):
        read_source(scan)


def test_every_method_accepts_table_objects(arrow_dataset, iceberg_table, tmp_path):
    deltalake.write_deltalake(tmp_path / "delta", make_rows(0, 60))
    union, scan = ds.dataset([arrow_dataset]), iceberg_table.scan("n > 9")
    pairs = [
        (arrow_dataset, arrow_dataset.to_table()),
        (union, union.to_table()),
        (deltalake.DeltaTable(tmp_path / "delta"), make_rows(0, 60)),
        (scan, scan.to_arrow()),
    ]
    for index, (data, rows) in enumerate(pairs):
        expected = dtrees.DecisionTreeRegressor(max_depth=3).fit(rows, "y").predict(rows)
        model = dtrees.DecisionTreeRegressor(max_depth=3).fit(data, "y")
        np.testing.assert_array_equal(model.predict(data), expected)
        dataset = dtrees.ingest(data, tmp_path / str(index)).append(data)
        assert dataset.to_arrow().to_pylist() == rows.to_pylist() * 2


def test_filters_skip_the_partitions_of_table_objects(arrow_dataset, iceberg_table, tmp_path):
    filters, expression = [("day", "==", "2024-01-02")], ds.field("day") == DAYS[1]
    scan = iceberg_table.scan("n >= 30 and y > -0.5")
    expected_scan = scan.to_arrow().filter(expression).to_pydict()
    expected = arrow_dataset.to_table(filter=expression).to_pydict()
    for path in tmp_path.glob("**/day=2024-01-01/*.parquet"):
        path.write_bytes(b"not Parquet")
    assert read_source(scan, filters=filters).to_pydict() == expected_scan
    assert read_source(arrow_dataset, filters=filters).to_pydict() == expected
    dataset = dtrees.ingest(ds.dataset([arrow_dataset]), tmp_path / "dataset", filters=filters)
    assert dataset.to_arrow().to_pydict() == expected
