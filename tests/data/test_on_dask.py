"""Reading, ingest and prediction on worker processes, with worker failures."""

import functools
import itertools
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client

from dtrees.data.ingest import ingest
from dtrees.data.inputs import FitInput, open_inputs
from dtrees.data.partitions import Resources
from dtrees.inference.output_writer import OutputWriter
from dtrees.inference.prediction import RowMapper
from dtrees_cluster.errors import BlocksLostError, NoWorkersError
from dtrees_storage.sources.options import ReadOptions
from tests.cluster.harness import FileBarrier, shared_cluster, wait_until
from tests.data.input_formats import (
    FEATURES,
    FRAME,
    INPUT_FORMATS,
    LABELS,
    MATRIX,
    TARGET,
    get_expected_schema_and_rows,
)
from tests.data.table_readers import (
    make_expected_rows,
    read_input_rows,
    read_table_rows,
    write_files,
)
from tests.inference.stub_predictors import (
    NAMED_FEATURES,
    POSITIONAL_FEATURES,
    predict_array,
    predict_table,
)

__all__ = ["shared_cluster"]

EXPECTED_ROWS = make_expected_rows(MATRIX, TARGET)


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.resize(2)
    return shared_cluster


@pytest.fixture
def barrier(tmp_path):
    yield FileBarrier(tmp_path)
    FileBarrier(tmp_path).release()


def wait_for_blocked_worker(barrier, cluster):
    """Return the address of a worker whose task is waiting at `barrier`."""
    return cluster.get_address(barrier.wait_for_arrivals(1)[0])


def count_block_files(cluster):
    """Return the number of temporary block files on each worker."""
    directories = cluster.client.run(lambda dask_worker: dask_worker.local_directory)
    return [len(list(Path(directory).rglob("*.arrows"))) for directory in directories.values()]


def wait_at_barrier(barrier, chunk):
    barrier.wait()
    return chunk


def make_blocking_array(barrier):
    """Return MATRIX as a Dask array whose chunks wait at `barrier` when they are computed."""
    X = da.from_array(MATRIX, (100, 4))
    return X.map_blocks(functools.partial(wait_at_barrier, barrier), meta=X._meta)


def open_input_on_client(client, X, y=TARGET):
    return open_inputs([FitInput(X, y)], n_threads=1, client=client)


@pytest.mark.parametrize("input_format", INPUT_FORMATS)
def test_every_input_format_produces_the_same_rows_on_workers(input_format, cluster, tmp_path):
    with open_input_on_client(
        cluster.client, *INPUT_FORMATS[input_format](tmp_path / "data")
    ) as opened:
        (table,) = opened.tables
        assert (table.schema, read_table_rows(table, opened)) == get_expected_schema_and_rows(
            input_format
        )
    assert count_block_files(cluster) == [0, 0]


@pytest.mark.parametrize("input_format", ["parquet", "categories and an empty partition"])
def test_filters_are_applied_on_workers(input_format, cluster, tmp_path):
    X, y = INPUT_FORMATS[input_format](tmp_path / "data")
    options = ReadOptions(filters=[("id", ">", FRAME["id"].iloc[50])])
    expected = read_input_rows(FRAME[FRAME["id"] > FRAME["id"].iloc[50]], "label")
    inputs = [FitInput(X, y)]
    with open_inputs(inputs, n_threads=1, client=cluster.client, read_options=options) as opened:
        assert read_table_rows(opened.tables[0], opened) == expected


def test_the_active_client_is_used_unless_the_data_is_in_memory(cluster):
    with Client(cluster.address) as active_client:
        with open_input_on_client(None, MATRIX) as opened:
            assert opened.client is None
        with open_input_on_client(None, da.from_array(MATRIX)) as opened:
            assert opened.client is active_client


def test_in_memory_rows_are_scattered_and_not_pickled_with_the_table(cluster):
    with open_input_on_client(cluster.client, np.ones((100_000, 4)), np.ones(100_000)) as opened:
        assert count_block_files(cluster) == [1, 1]
        assert len(pickle.dumps(opened.tables)) < 2000


@pytest.fixture
def disable_work_stealing(cluster):
    """Stop Dask from moving queued tasks to an idle worker, which depends on timing."""

    async def call_extension(method_name, dask_scheduler):
        await getattr(dask_scheduler.extensions["stealing"], method_name)()

    cluster.client.run_on_scheduler(call_extension, "stop")
    yield
    cluster.client.run_on_scheduler(call_extension, "start")


@pytest.mark.usefixtures("disable_work_stealing")
def test_persisted_partitions_are_materialized_on_their_workers(cluster):
    first_worker, second_worker = cluster.workers
    arrays = [
        cluster.client.persist(da.ones((n_rows, 4), chunks=(1000, 4)) * n_rows, workers=[worker])
        for n_rows, worker in [(1000, first_worker), (2000, second_worker)]
    ]
    cluster.client.gather(cluster.client.futures_of(arrays))
    X = da.concatenate(arrays)
    # The target is on the same workers. Dask may run a task wherever any of its inputs is stored.
    with open_input_on_client(cluster.client, X, X[:, 0]) as opened:
        blocks = opened.tables[0].blocks
        flags_by_worker = cluster.client.run(lambda: [block.is_readable() for block in blocks])
    assert flags_by_worker == {
        first_worker: [True, False, False],
        second_worker: [False, True, True],
    }


def test_materialization_recovers_from_a_killed_worker(cluster, barrier):
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(
            read_input_rows, make_blocking_array(barrier), TARGET, client=cluster.client
        )
        cluster.kill(wait_for_blocked_worker(barrier, cluster))
        barrier.release()
        assert future.result() == EXPECTED_ROWS


def test_materialization_skips_an_unresponsive_worker(cluster, barrier):
    def count_rows():
        with open_input_on_client(cluster.client, make_blocking_array(barrier)) as opened:
            opened.rebuild_blocks([])
            cluster.resume(suspended_worker)
            return sum(block.max_rows for block in opened.tables[0].blocks)

    with dask.config.set({"dtrees.worker-silence": "1.5s"}), ThreadPoolExecutor(1) as pool:
        future = pool.submit(count_rows)
        cluster.suspend(suspended_worker := wait_for_blocked_worker(barrier, cluster))
        barrier.release()
        try:
            assert future.result(30) == 600
        finally:
            cluster.resume(suspended_worker)


def test_blocks_on_a_newly_unresponsive_worker_are_rebuilt_on_another_worker(cluster):
    suspended_worker, live_worker = cluster.workers
    with (
        dask.config.set({"dtrees.worker-silence": "1.5s"}),
        open_input_on_client(cluster.client, da.from_array(MATRIX, (100, 4))) as opened,
    ):
        cluster.suspend(suspended_worker)
        opened.rebuild_blocks([])
        cluster.resume(suspended_worker)
        blocks = opened.tables[0].blocks
        assert cluster.client.run(lambda: all(block.is_readable() for block in blocks))[live_worker]


def test_lost_blocks_are_rebuilt_from_dask_collections_files_and_in_memory_data(cluster, tmp_path):
    inputs = [
        FitInput(write_files(FRAME, tmp_path / "parquet"), "label"),
        FitInput(write_files(FRAME, tmp_path / "csv", suffix="csv"), "label"),
        FitInput(FEATURES, LABELS),
        FitInput(*INPUT_FORMATS["same partition count, different lengths"](None)),
    ]
    with open_inputs(inputs, n_threads=1, client=cluster.client) as opened:
        cluster.resize(0)
        cluster.add_workers(1)
        for table in opened.tables:
            assert read_table_rows(table, opened) == make_expected_rows(FEATURES, LABELS)


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="Requires procfs.")
def test_a_worker_without_the_parquet_files_fetches_their_blocks(cluster, tmp_path, monkeypatch):
    worker_with_files, other_worker = cluster.workers
    write_files(FRAME, tmp_path / "rows")
    shutil.copytree(tmp_path / "rows", cluster.get_directory(worker_with_files) / "rows")
    monkeypatch.chdir(tmp_path)
    with open_input_on_client(cluster.client, "/proc/self/cwd/rows", "label") as opened:
        blocks = opened.tables[0].blocks
        assert count_block_files(cluster) == [0, 0]
        assert cluster.client.run(lambda: {block.is_readable() for block in blocks}) == {
            worker_with_files: {True},
            other_worker: {False},
        }
        assert read_table_rows(opened.tables[0], opened) == make_expected_rows(FEATURES, LABELS)


def test_a_rebuild_that_produces_different_rows_raises(cluster):
    X = da.from_array(MATRIX, (100, 4)).map_blocks(lambda chunk: chunk + os.getpid())
    with open_input_on_client(cluster.client, X) as opened:
        cluster.kill(next(iter(cluster.workers)))
        with pytest.raises(ValueError, match=r"partition \d was lost.*different rows"):
            read_table_rows(opened.tables[0], opened)


def test_block_files_are_removed_after_an_error_in_a_task(cluster):
    def fail_on_last_chunk(chunk, block_id=None):
        return chunk if block_id[0] < 5 else 1 / 0

    X = da.from_array(MATRIX, (100, 4))
    with pytest.raises(ZeroDivisionError):
        read_input_rows(
            X.map_blocks(fail_on_last_chunk, meta=X._meta), TARGET, client=cluster.client
        )
    assert count_block_files(cluster) == [0, 0]


def test_block_files_are_removed_when_the_client_disconnects(cluster):
    client = Client(cluster.address, set_as_default=False)
    with open_input_on_client(client, da.from_array(MATRIX, (100, 4))):
        assert sum(count_block_files(cluster)) == 6
        client.close()
        wait_until(lambda: count_block_files(cluster) == [0, 0], 10)
    plugins = cluster.client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.plugins))
    assert not [name for name in plugins if "dtrees-cleanup" in name]


def test_prediction_runs_on_workers(cluster, tmp_path):
    client, expected = cluster.client, 2 * FRAME["size"]
    mapper = RowMapper(NAMED_FEATURES, Resources(client))
    for input_format in ("parquet", "dataset", "pandas", "categories and an empty partition"):
        X, _ = INPUT_FORMATS[input_format](tmp_path / input_format)
        mapper.write_predictions(X, predict_table, tmp_path / "out.parquet", ["id"], overwrite=True)
        predictions = pd.read_parquet(tmp_path / "out.parquet")
        assert predictions.equals(pd.DataFrame({"id": FRAME["id"], "prediction": expected}))
    assert list(mapper.map_rows(tmp_path / "parquet", predict_array)) == list(expected)
    lazy_predictions = RowMapper(POSITIONAL_FEATURES).map_rows(
        da.from_array(MATRIX, 100), predict_array
    )
    assert list(client.compute(lazy_predictions).result()) == list(2 * MATRIX[:, 0])
    assert count_block_files(cluster) == [0, 0]


def test_predictions_lost_with_a_worker_are_recomputed(cluster, tmp_path, monkeypatch):
    def replace_workers_and_write(writer, tables):
        first_table = next(tables)
        cluster.resize(0)
        cluster.add_workers(1)
        original_write(writer, itertools.chain([first_table], tables))

    original_write = OutputWriter.write
    monkeypatch.setattr(OutputWriter, "write", replace_workers_and_write)
    X = dd.from_pandas(FRAME, 3)
    RowMapper(NAMED_FEATURES, Resources(cluster.client)).write_predictions(
        X, predict_table, tmp_path / "predictions"
    )
    assert list(pd.read_parquet(tmp_path / "predictions")["prediction"]) == list(2 * FRAME["size"])


def test_ingest_and_append_run_on_workers(cluster, tmp_path):
    dataset = ingest(FRAME[:200], tmp_path / "data", shard_key="id", client=cluster.client)
    dataset.append(write_files(FRAME[200:400], tmp_path / "files"), client=cluster.client)
    dataset.append(dd.from_pandas(FRAME[400:], 3), client=cluster.client)
    assert dataset.to_arrow().to_pylist() == FRAME.to_dict("records")


@pytest.fixture
def worker_local_root(tmp_path, monkeypatch):
    """A path that resolves to a different directory in each process, as on separate machines."""
    if not Path("/proc/self/cwd").exists():
        pytest.skip("This system has no /proc.")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os.path, "realpath", lambda path, strict=False: os.fspath(path))
    return Path("/proc/self/cwd", tmp_path.name)


def test_ingest_rewrites_partitions_lost_with_a_worker_local_disk(
    cluster, barrier, worker_local_root
):
    def has_written_blocks(address):
        return any((cluster.get_directory(address) / worker_local_root.name).rglob("zarr.json"))

    X = da.concatenate([da.from_array(MATRIX, (100, 4)), make_blocking_array(barrier)[:100]])
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(ingest, X, worker_local_root, client=cluster.client)
        barrier.wait_for_arrivals(1)
        cluster.kill(wait_until(lambda: next(filter(has_written_blocks, cluster.workers), None)))
        barrier.release()
    predictions = RowMapper(POSITIONAL_FEATURES, Resources(cluster.client)).map_rows(
        future.result(), predict_array
    )
    assert list(predictions) == [*2 * MATRIX[:, 0], *2 * MATRIX[:100, 0]]


def test_a_view_of_a_worker_local_dataset_is_filtered_on_the_workers(cluster, worker_local_root):
    dataset = ingest(dd.from_pandas(FRAME, 3), worker_local_root, n_shards=2, client=cluster.client)
    median = FRAME["size"].median()
    view, expected = dataset.filter([("size", ">", median)]), FRAME["size"] > median
    assert read_input_rows(view, "label", client=cluster.client) == make_expected_rows(
        FEATURES[expected], LABELS[expected]
    )
    with cluster.client.as_current():
        assert len(dataset.split(by="size", at=median)[0]) == sum(FRAME["size"] < median)


def test_a_worker_local_dataset_is_read_in_place_and_lost_shards_are_reported(
    cluster, worker_local_root
):
    dataset = ingest(dd.from_pandas(FRAME, 6), worker_local_root, n_shards=2, client=cluster.client)
    assert not any(block.is_readable() for block in dataset.blocks)
    assert read_input_rows(dataset, "label", client=cluster.client) == make_expected_rows(
        FEATURES, LABELS
    )
    mapper = RowMapper(NAMED_FEATURES, Resources(cluster.client))
    assert list(mapper.map_rows(dataset, predict_array)) == list(2 * FRAME["size"])
    cluster.kill(next(iter(cluster.workers)))
    with (
        dask.config.set({"dtrees.worker-silence": "1s", "dtrees.wait-for-workers": "1s"}),
        pytest.raises(BlocksLostError, match=r"shard 0, 1 \(/proc/self/cwd"),
    ):
        read_input_rows(dataset, "label", client=cluster.client)


def test_a_cluster_without_workers_raises_after_the_timeout(shared_cluster):
    shared_cluster.resize(0)
    with dask.config.set({"dtrees.wait-for-workers": "0.1s"}), pytest.raises(NoWorkersError):
        read_input_rows(MATRIX, TARGET, client=shared_cluster.client)
