"""Fits with TLS, separate networks, in-process workers, adaptive scaling and a cold cache."""

import contextlib
import functools
import os
from pathlib import Path

import dask
import dask.dataframe as dd
import numba
from distributed import Security
from numba.core import event

import dtrees
from dtrees.boosting import booster
from dtrees_cluster.dashboard import EVENT_TOPIC
from dtrees_storage.jit import kernel
from tests.cluster.harness import (
    Cluster,
    run_on_separate_networks,
    start_in_process_cluster,
    wait_until,
)
from tests.integration import fits, probes
from tests.integration.fits import PARTITIONS


def check_fit_with_all_transfers(cluster):
    """Check a fit that needs block fetches, recursive halving and recovery from a worker loss.

    One worker stores all the rows, and another is killed after round 3.
    """
    client, (source_worker, failed_worker, *_) = cluster.client, cluster.workers
    partitions = [
        client.scatter(partition, workers=[source_worker])
        for partition in fits.split_rows(fits.ROWS)
    ]
    rows = dd.from_delayed(partitions, meta=fits.ROWS[:0])
    callbacks = fits.call_after_round(3, lambda: cluster.kill(failed_worker))
    with dask.config.set({"dtrees.merge-above": 0}):
        assert fits.fit_model(rows, client, callbacks=callbacks) == fits.get_expected_model()
    probes.wait_until_freed(client)


def fit_forest(X, client) -> bytes:
    model = dtrees.RandomForestClassifier(n_estimators=4, random_state=0)
    return fits.serialize_model(model.fit(X, "label", client=client))


def test_fit_runs_over_mutual_tls():
    with contextlib.closing(Cluster(4, security=Security.temporary())) as cluster:
        assert cluster.address.startswith("tls://")
        check_fit_with_all_transfers(cluster)
        assert fit_forest(PARTITIONS, cluster.client) == fit_forest(fits.ROWS, None)


def test_fit_runs_across_separate_networks_and_disks():
    run_on_separate_networks(check_fit_with_all_transfers, n_workers=4)


def test_fit_runs_on_an_in_process_cluster():
    with start_in_process_cluster(4, "inproc") as client:
        for merge_above in (0, "1GB"):
            with dask.config.set({"dtrees.merge-above": merge_above}):
                assert fits.fit_model(PARTITIONS, client) == fits.get_expected_model()


def test_model_on_sixteen_workers_matches_a_local_fit():
    partitions = dd.from_pandas(fits.ROWS, 16)
    with start_in_process_cluster(16, "inproc") as client:
        model_bytes = fits.fit_model(partitions, client)
        events = [details for _, details in client.get_events(EVENT_TOPIC)]
    assert model_bytes == fits.get_expected_model()
    assert {details["workers"] for details in events if details["action"] == "phase"} == {16}


def test_adaptive_cluster_scales_up_for_a_fit_and_down_only_after_it():
    def wait_for_scale_up():
        wait_until(lambda: len(workers) == 3)
        assert not client.sync(client.scheduler.workers_to_close, target=0)

    with start_in_process_cluster(0) as client:
        workers = client.cluster.scheduler.workers
        client.cluster.adapt(minimum=0, maximum=3, interval="20ms", wait_count=1)
        callbacks = fits.call_after_round(1, wait_for_scale_up)
        assert fits.fit_model(PARTITIONS, client, callbacks=callbacks) == fits.get_expected_model()
        wait_until(lambda: not workers)


def reset_kernel_cache(cache_directory: Path) -> None:
    """Give one of the driver's kernels an empty cache, and record what this process compiles."""
    os.environ["NUMBA_CACHE_DIR"] = str(cache_directory)
    numba.core.config.reload_config()
    booster.export_nodes = kernel(booster.export_nodes.py_func)
    booster.passes = event.RecordingListener()
    event.register("numba:run_pass", booster.passes)


def list_compiled_functions() -> set[str]:
    return {pass_event.data["qualname"] for _, pass_event in booster.passes.buffer}


def test_scheduler_compiles_no_kernel_in_its_own_process(tmp_path):
    expected = fits.get_expected_model()
    prepare = functools.partial(reset_kernel_cache, tmp_path)
    with contextlib.closing(Cluster(1, prepare=prepare)) as cluster:
        assert fits.fit_model(PARTITIONS, cluster.client) == expected
        assert not cluster.client.run_on_scheduler(list_compiled_functions)
    assert list(tmp_path.rglob("*export_nodes*.nbc"))
