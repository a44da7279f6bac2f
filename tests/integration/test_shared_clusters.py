"""Fits with an unusable client, inside a Dask task, beside other fits, and on large workers."""

import asyncio
import threading
import time

import pytest
from distributed import Client, get_client

from dtrees.data.dask_executor import DaskExecutor
from dtrees.data.task_executor import TaskSpec
from tests.cluster.harness import wait_until
from tests.integration import fits
from tests.integration.fits import PARTITIONS


@pytest.fixture
def empty_cluster(shared_cluster):
    shared_cluster.resize(0)
    return shared_cluster


def test_closed_client_is_rejected(empty_cluster):
    with Client(empty_cluster.address, set_as_default=False) as client:
        pass
    with pytest.raises(ValueError, match="client is closed"):
        fits.fit_model(PARTITIONS, client)


@pytest.mark.parametrize("is_default", [False, True])
def test_asynchronous_client_is_rejected_on_its_event_loop(empty_cluster, is_default):
    async def run_fit():
        async with Client(empty_cluster.address, asynchronous=True) as client:
            with pytest.raises(ValueError, match="client is asynchronous"):
                fits.fit_model(PARTITIONS, None if is_default else client)

    asyncio.run(run_fit())


def test_fit_runs_inside_the_only_task_thread(empty_cluster):
    empty_cluster.add_workers()
    future = empty_cluster.client.submit(lambda: fits.fit_model(fits.PARTITIONS, get_client()))
    assert future.result(timeout=100) == fits.get_expected_model()


def test_fit_waits_until_earlier_fits_leave_a_sufficient_default_budget(
    empty_cluster, barrier, caplog
):
    empty_cluster.add_workers(memory_limit="1GB")
    n_paused_fits, futures = threading.Semaphore(0), []
    callbacks = fits.call_after_round(1, lambda: (n_paused_fits.release(), barrier.wait()))
    # The fits start in turn, so that they reserve a half and a quarter of the free memory.
    for fit_index in range(3):
        futures.append(fits.start_fit(PARTITIONS, empty_cluster.client, callbacks=callbacks))
        assert fit_index == 2 or n_paused_fits.acquire(timeout=60)
    wait_until(lambda: "Waiting for an earlier fit" in caplog.text)
    barrier.release()
    assert [future.result() for future in futures] == [fits.get_expected_model()] * 3


def test_worker_with_many_threads_runs_as_many_tasks_as_the_budget_allows(empty_cluster, tmp_path):
    def count_running_tasks(index):
        (tmp_path / str(index)).touch()
        time.sleep(0.05)
        n_running = len(list(tmp_path.iterdir()))
        (tmp_path / str(index)).unlink()
        return n_running

    empty_cluster.add_workers(nthreads=96)
    executor = DaskExecutor(empty_cluster.client, "75MB")  # A task needs at least 24 MB.
    tasks = [TaskSpec(count_running_tasks, [index]) for index in range(12)]
    assert max(executor.run_tasks("read", tasks)) <= executor.n_threads == 3
    assert executor.task_budget_bytes == 25_000_000
