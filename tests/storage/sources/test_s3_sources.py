import deltalake
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs
import pytest
import zarr
from pyiceberg.catalog.sql import SqlCatalog

from dtrees_storage.sources.discovery import open_source
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.remote import SourceChangedError
from tests.storage.dataset.conftest import bucket, options, s3
from tests.storage.sources.helpers import read_source

__all__ = ["bucket", "options", "s3"]


@pytest.mark.parametrize("has_read_first_batch", [False, True])
def test_replaced_object_of_the_same_size_is_rejected(s3, bucket, options, has_read_first_batch):
    s3.pipe(f"{bucket}/a.csv", b"n\n" + b"1\n" * 1000)
    source = open_source(bucket, ReadOptions(storage_options=options))
    batches = source.partitions[0].iter_batches(source.schema, 200)
    if has_read_first_batch:
        assert set(next(batches)["n"].to_pylist()) == {1}
    s3.pipe(f"{bucket}/a.csv", b"n\n" + b"2\n" * 1000)
    with pytest.raises(SourceChangedError, match="ETag"):
        next(batches)


@pytest.mark.parametrize("pattern", ["", "/*", "/**"])
def test_reopened_source_includes_an_object_added_after_the_first_listing(
    s3, bucket, options, pattern
):
    s3.pipe({f"{bucket}/d/a.csv": b"n\n1\n", f"{bucket}/d/empty.csv": b""})
    s3.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key="d/marker/")
    assert read_source(f"{bucket}/d{pattern}", storage_options=options)["n"].to_pylist() == [1]
    s3.pipe(f"{bucket}/d/b.csv", b"n\n2\n")
    assert read_source(f"{bucket}/d{pattern}", storage_options=options)["n"].to_pylist() == [1, 2]


def test_delta_table_is_read_with_fsspec_storage_options(s3, bucket, options, tmp_path):
    for number in (1, 2):
        rows = pa.table({"n": [number], "k": ["a"]})
        deltalake.write_deltalake(tmp_path, rows, partition_by="k", mode="overwrite")
    s3.put(str(tmp_path), f"{bucket}/table", recursive=True)
    for location in (bucket, f"{bucket}/table/k=a/*.parquet"):
        assert read_source(location, storage_options=options).to_pydict() == {"n": [2], "k": ["a"]}


def test_replaced_zarr_chunk_is_rejected(s3, bucket, options, tmp_path):
    zarr.create_array(tmp_path, shape=(2, 2), chunks=(1, 2), dtype="int8")[:] = [[1, 2], [3, 4]]
    s3.put(str(tmp_path), f"{bucket}/x", recursive=True)
    assert read_source(f"{bucket}/x", storage_options=options).to_pydict() == {
        "x0": [1, 3],
        "x1": [2, 4],
    }
    source = open_source(f"{bucket}/x", ReadOptions(storage_options=options))
    s3.copy(f"{bucket}/x/c/0/0", f"{bucket}/x/c/1/0")
    with pytest.raises(SourceChangedError, match="c/1/0"):
        list(source.partitions[0].iter_batches(source.schema, 999))


def test_table_objects_are_read_with_their_own_credentials(s3, bucket, options, tmp_path):
    rows = pa.table({"n": [1, 2], "city": ["a b", "c/d"]})
    url, key, secret = map(options.get, ["endpoint_url", "key", "secret"])
    credentials = {"access-key-id": key, "secret-access-key": secret, "region": "us-east-1"}
    properties = {f"s3.{name}": value for name, value in (credentials | {"endpoint": url}).items()}
    uri = f"sqlite:///{tmp_path}/catalog.db"
    with SqlCatalog("test", uri=uri, warehouse=f"{bucket}/iceberg", **properties) as catalog:
        catalog.create_namespace("db")
        table = catalog.create_table("db.events", rows.schema)
        table.append(rows)
    delta_options = {f"aws_{name.replace('-', '_')}": value for name, value in credentials.items()}
    delta_options |= {"aws_endpoint_url": url, "allow_http": "true"}
    deltalake.write_deltalake(tmp_path / "delta", rows, partition_by="city")
    s3.put(str(tmp_path / "delta"), f"{bucket}/delta", recursive=True)
    filesystem = pyarrow.fs.S3FileSystem(
        access_key=key, secret_key=secret, endpoint_override=url, region="us-east-1"
    )
    data_directory = f"{table.location()}/data".removeprefix("s3://")
    for data in (
        table,
        deltalake.DeltaTable(f"{bucket}/delta", storage_options=delta_options),
        ds.dataset(data_directory, filesystem=filesystem),
    ):
        assert read_source(data).sort_by("n").to_pydict() == rows.to_pydict()


def test_filters_skip_remote_partitions(s3, bucket, options):
    s3.pipe({f"{bucket}/t/day=1/0.parquet": b"corrupt", f"{bucket}/t/day=2/0.csv": b"n\n1\n2\n"})
    filters = [("day", "==", 2), ("n", ">", 1)]
    for location in (f"{bucket}/t", f"{bucket}/t/day=2"):
        table = read_source(location, storage_options=options, filters=filters)
        assert table.to_pydict() == {"n": [2], "day": [2]}
