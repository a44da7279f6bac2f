import contextlib
import io
import pickle

import fsspec
import joblib
import pyarrow.parquet as pq
import pytest
from aiobotocore.client import AioBaseClient
from botocore.exceptions import ClientError

from dtrees import Dataset, DecisionTreeRegressor, ingest, load, open_dataset
from dtrees_storage.atomic import read_file, write_atomically
from dtrees_storage.dataset.dataset import is_dataset
from dtrees_storage.dataset.ingest import IngestOptions, write_partitions_on_threads
from dtrees_storage.dataset.manifest import ConcurrentWriteError, CorruptDatasetError
from dtrees_storage.urls import open_filesystem
from tests.cluster.harness import Cluster
from tests.data.table_readers import make_table
from tests.storage.dataset.tables import make_events, make_source


def test_dataset_on_s3_round_trips_and_stores_no_credentials(s3, bucket, options):
    source = io.BytesIO()
    pq.write_table(make_events(), source)
    write_atomically(f"{bucket}/source.parquet", source.getvalue(), options)
    roots = [f"{bucket}/a [1]", f"{bucket}/b/"]
    ingest(f"{bucket}/source.parquet", roots, shard_key="user", storage_options=options)
    assert is_dataset(roots[1], options)
    dataset = pickle.loads(pickle.dumps(open_dataset(roots[1], options)))
    assert dataset.to_arrow() == make_events()
    stored_json = b"".join(s3.cat_file(name) for name in s3.find(bucket) if name.endswith(".json"))
    displayed_text = (
        repr(dataset) + dataset._repr_html_() + repr(dataset.snapshot) + repr(dataset.blocks)
    )
    for secret in ("dummy", "127.0.0.1"):
        assert secret not in stored_json.decode() + displayed_text


def test_s3_enforces_overwrite_rules_and_detects_missing_files(s3, bucket, options):
    ids = make_events().select(["id"])
    s3.pipe_file(f"{bucket}/foreign/thesis.txt", b"mine")
    with pytest.raises(FileExistsError, match="never overwritten"):
        ingest(ids, f"{bucket}/foreign", overwrite=True, storage_options=options)
    ingest(ids, f"{bucket}/[data]", storage_options=options)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        ingest(ids, f"{bucket}/[data]", storage_options=options)
    dataset = ingest(ids[:9], f"{bucket}/[data]", overwrite=True, storage_options=options)
    dataset.verify()
    (chunk,) = [name for name in s3.find(bucket) if name.endswith("c.0.0")]
    s3.rm_file(chunk)
    with pytest.raises(CorruptDatasetError, match=r"c\.0\.0 is missing"):
        dataset.to_arrow()


@pytest.mark.parametrize("n_concurrent_writes", [1, 2])
def test_concurrent_append_is_rejected_after_another_writer_commits(
    s3, bucket, options, n_concurrent_writes
):
    ids = make_events().select(["id"])
    dataset = ingest(ids[:10], bucket, storage_options=options)

    def write_after_concurrent_appends(plan, partitions):
        for write_index in range(n_concurrent_writes):
            open_dataset(bucket, options).append(ids[10 + write_index : 11 + write_index])
        return write_partitions_on_threads(plan, partitions)

    with pytest.raises(ConcurrentWriteError, match="retry the operation"):
        dataset.append_source(make_source(ids[100:]), IngestOptions(write_after_concurrent_appends))
    assert open_dataset(bucket, options).to_arrow() == ids[: 10 + n_concurrent_writes]
    assert sum("segment-" in name for name in s3.ls(bucket)) == 1 + n_concurrent_writes


def test_files_that_another_client_writes_after_a_glob_are_found(s3, bucket, options):
    table = make_events().select(["id", "amount"])
    model = DecisionTreeRegressor(max_depth=1).fit(table, "id")
    s3.pipe_file(f"{bucket}/first", b"")
    for filesystem in (fsspec.filesystem("s3", **options), open_filesystem(bucket, options)[0]):
        assert len(filesystem.glob(f"{bucket}/*")) == 1
    other_options = options | {"max_concurrency": 1}  # A separate filesystem instance.
    model.save(f"{bucket}/model", other_options)
    ingest(table, f"{bucket}/data", storage_options=other_options)
    s3.pipe_file(f"{bucket}/scores.csv", b"other data")
    assert read_file(f"{bucket}/scores.csv", options) == b"other data"
    assert load(f"{bucket}/model", options).n_features_in_ == 1
    assert open_dataset(f"{bucket}/data", options).to_arrow() == table
    with pytest.raises(FileExistsError, match="not an earlier output"):
        model.predict_to(table, f"{bucket}/scores.csv", read_options={"storage_options": options})


def fail_manifest_writes(monkeypatch, code, status, failure_count):
    """Fail the next `failure_count` manifest uploads. Return a list that records their requests."""
    make_api_call, requests = AioBaseClient._make_api_call, []

    async def call_or_fail(client, operation, parameters):
        is_commit = operation == "PutObject" and "manifest" in parameters["Key"]
        if is_commit and len(requests) < failure_count:
            requests.append(parameters)
            response = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
            raise ClientError(response, operation)
        return await make_api_call(client, operation, parameters)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", call_or_fail)
    return requests


def test_a_conditional_write_is_retried_after_status_409(bucket, options, monkeypatch):
    requests = fail_manifest_writes(monkeypatch, "ConditionalRequestConflict", 409, 2)
    ingest(make_events(10), bucket, storage_options=options)
    assert len(requests) == 2
    assert open_dataset(bucket, options).to_arrow() == make_events(10)


def test_blocks_are_kept_for_a_commit_that_completes_after_its_timeout(
    s3, bucket, options, monkeypatch
):
    dataset = ingest(make_events(10), bucket, storage_options=options)
    requests = fail_manifest_writes(monkeypatch, "GatewayTimeout", 504, 1)
    with pytest.raises(OSError, match="GatewayTimeout"):
        dataset.append(make_events(10, 10))
    s3.call_s3("put_object", **requests[0])
    assert open_dataset(bucket, options).to_arrow() == make_events(20)


def test_stored_pickle_contains_no_secret_and_reading_it_suggests_open_dataset(
    bucket, options, tmp_path, monkeypatch
):
    dataset = ingest(make_events(10), bucket, storage_options=options)
    joblib.dump(dataset, tmp_path / "dataset")
    objects = [dataset, dataset.split()[0], dataset.blocks, dataset.snapshot]
    for data in [(tmp_path / "dataset").read_bytes(), *map(pickle.dumps, objects)]:
        assert b"dummy" not in data
    # An empty registry simulates a new process.
    monkeypatch.setattr("dtrees_storage.dataset.roots._options_registry", {})
    restored = joblib.load(tmp_path / "dataset")
    assert repr(restored) == repr(dataset)
    with pytest.raises(PermissionError, match=r"open_dataset\(dataset.roots, storage_options="):
        restored.to_arrow()
    assert open_dataset(restored.roots, options).to_arrow() == make_events(10)


def test_dask_workers_receive_credentials(bucket, options):
    table = make_events().select(["id", "amount"])
    expected = DecisionTreeRegressor(max_depth=2).fit(table, "id").predict(table)
    # Distinct options have distinct registry keys, so each call must send its own credentials.
    ingest_options, read_options, fit_options, copy_options = (
        options | {"max_concurrency": count} for count in range(2, 6)
    )
    with contextlib.closing(Cluster(1)) as cluster:
        client = cluster.client
        ingest(table, f"{bucket}/a", client=client, storage_options=ingest_options)
        dataset = open_dataset(f"{bucket}/a", read_options)
        assert client.submit(Dataset.to_arrow, dataset).result() == table
        assert b"dummy" not in client.submit(pickle.dumps, dataset).result()
        dataset = open_dataset(f"{bucket}/a", fit_options)
        model = DecisionTreeRegressor(max_depth=2).fit(dataset, "id", client=client)
        dataset = open_dataset(f"{bucket}/a", copy_options)
        copy = ingest(dataset, f"{bucket}/b", client=client, storage_options=options)
    assert model.predict(table).tolist() == expected.tolist()
    assert copy.to_arrow() == table


def test_a_worker_probes_one_block_of_a_remote_root(s3, bucket, options, monkeypatch):
    table = make_events().select(["id", "amount"])
    dataset = ingest(table, bucket, n_shards=4, storage_options=options)
    # Prevent the grouping of small blocks.
    monkeypatch.setattr("dtrees.data.dataset_blocks.count_blocks", lambda *arguments: len(table))
    blocks = make_table(dataset, "id").blocks
    assert len(blocks) == 4
    assert blocks[0].is_readable()
    make_api_call, operations = AioBaseClient._make_api_call, []

    async def record_call(client, operation, parameters):
        operations.append(operation)
        return await make_api_call(client, operation, parameters)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", record_call)
    worker_blocks = pickle.loads(pickle.dumps(blocks))
    assert all(block.is_readable() for block in worker_blocks)
    assert operations == ["HeadObject"]
    s3.rm_file(f"{bucket}/{dataset.blocks[-1].files.group_file}")
    with pytest.raises(CorruptDatasetError, match=r"zarr\.json is missing"):
        worker_blocks[-1].read([0])


def test_parts_are_written_to_s3_and_replaced(s3, bucket, options):
    table = make_events().select(["id", "amount"])
    model = DecisionTreeRegressor(max_depth=1).fit(table, "id")
    arguments = {"parts": True, "overwrite": True, "read_options": {"storage_options": options}}
    for rows in (table, table[:7]):
        model.predict_to(rows, f"{bucket}/[scores]", keep="id", **arguments)
    (path,) = s3.find(bucket)
    assert pq.read_table(io.BytesIO(s3.cat_file(path)))["id"] == table["id"][:7]
