"""Fits with paused workers, and with a worker that has less memory than the plan assumes."""

import functools
import time

import dask
import pytest

import dtrees
from dtrees_cluster.errors import NoWorkersError
from tests.integration import fits


def test_fit_avoids_paused_workers_and_ingest_times_out_without_others(cluster, files, tmp_path):
    first_worker, *other_workers = cluster.workers
    try:
        cluster.pause(first_worker)
        assert fits.fit_model(fits.ROWS, cluster.client) == fits.get_expected_model()
        for address in other_workers:
            cluster.pause(address)
        with (
            dask.config.set({"dtrees.wait-for-workers": "0.2s"}),
            pytest.raises(NoWorkersError, match=r"paused 3 worker.*memory_limit"),
        ):
            dtrees.ingest(files, tmp_path / "dataset", client=cluster.client)
    finally:
        for address in cluster.workers:
            cluster.unpause(address)


def test_late_worker_with_too_little_memory_is_not_used(cluster, caplog):
    def add_small_worker():
        options = {f"distributed.worker.memory.{key}": False for key in ("pause", "spill")}
        prepare = functools.partial(dask.config.set, options)
        addresses.extend(cluster.add_workers(memory_limit="10MB", prepare=prepare))

    def wait_for_warning(progress):
        time.sleep(0.02)  # The scheduler reads the worker's responses only between rounds.
        return "is not used" in caplog.text

    addresses = []
    callbacks = [*fits.call_after_round(1, add_small_worker), wait_for_warning]
    fits.fit_model(fits.PARTITIONS, cluster.client, n_estimators=1000, callbacks=callbacks)
    cluster.kill(*addresses)
    assert f"Worker {addresses[0]} is not used: its memory budget is too small" in caplog.text
