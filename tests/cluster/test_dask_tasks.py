"""How a job appears to Dask, and how it shares a cluster with other tasks and jobs."""

import collections
import contextlib
import functools
import logging
import os
import time

import dask
import pytest
from distributed import Client, get_client
from distributed.core import Status

from dtrees_cluster import dask_compat
from dtrees_cluster.errors import RepeatedFaultError
from tests.cluster import example_job
from tests.cluster.example_job import (
    ExampleJob,
    ExampleTask,
    check_job_result,
    make_blocking_job,
    make_task_driver,
    run_job,
    start_job,
    wait_until_freed,
)
from tests.cluster.harness import PROCESS_CONTEXT, wait_until


def count_tasks(client, prefix="dtrees-"):
    """Return the number of the scheduler's tasks whose name starts with `prefix`, by state."""

    def count_states(dask_scheduler):
        tasks = dask_scheduler.tasks.values()
        return collections.Counter(t.state for t in tasks if t.prefix.name.startswith(prefix))

    return client.run_on_scheduler(count_states)


def get_adaptive_target(client):
    return client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.adaptive_target())


@contextlib.contextmanager
def pause_workers(client, addresses):
    def set_paused(is_paused, dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = 1e-9 if is_paused else 0.8
        dask_worker.status = Status.paused if is_paused else Status.running

    client.run(set_paused, True, workers=addresses)
    try:
        yield
    finally:
        client.run(set_paused, False, workers=addresses)


def test_running_job_keeps_the_scheduler_busy_and_occupies_no_task_thread(cluster, barrier):
    client = cluster.client
    future = start_job(client, make_blocking_job(barrier, "round"))
    wait_until(lambda: count_tasks(client, "dtrees-fit") == {"processing": 3})
    # The first call can return None merely because tasks have changed state.
    assert not client.run_on_scheduler(
        lambda dask_scheduler: dask_scheduler.check_idle() or dask_scheduler.check_idle()
    )
    for address in cluster.workers:
        assert client.submit(abs, -1, workers=[address], pure=False).result() == 1
    barrier.release()
    check_job_result(future.result())
    wait_until(lambda: not count_tasks(client))


def test_adaptive_target_is_one_worker_per_32_blocks_during_a_job(cluster, barrier):
    cluster.resize(0)
    future = start_job(cluster.client, ExampleJob(5 * 32), lambda worker_group: barrier.wait())
    wait_until(lambda: get_adaptive_target(cluster.client) == 5)
    cluster.add_workers(nthreads=4)
    wait_until(lambda: get_adaptive_target(cluster.client) == 5)
    barrier.release()
    future.result()
    wait_until(lambda: get_adaptive_target(cluster.client) == 0)
    cluster.resize(0)


def run_blocking_tasks(address, barrier):
    run_job(Client(address), make_blocking_job(barrier, "task"), make_task_driver(20))


def test_tasks_are_removed_when_the_client_dies(cluster, barrier):
    process = PROCESS_CONTEXT.Process(target=run_blocking_tasks, args=(cluster.address, barrier))
    process.start()
    try:
        wait_until(lambda: count_tasks(cluster.client, "dtrees-grow").total() == 20)
        barrier.wait_for_arrivals(3)
    finally:
        process.kill()
        process.join()
    wait_until(lambda: not count_tasks(cluster.client))
    wait_until_freed(cluster.client)
    for address in cluster.workers:
        assert cluster.client.submit(abs, -1, workers=[address], pure=False).result() == 1


def test_consumed_results_are_released(cluster):
    def run_driver(worker_group):
        for n_consumed, _ in enumerate(worker_group.map(map(ExampleTask, range(6))), 1):
            worker_group.notify_listener(n_consumed, should_wait=True)

    def check_task_count(n_consumed):
        wait_until(lambda: count_tasks(cluster.client, "dtrees-grow").total() <= 6 - n_consumed)

    run_job(cluster.client, driver=run_driver, listener=check_task_count)


def test_n_threads_limits_the_concurrent_tasks_of_a_worker(cluster):
    class CountingTask:
        def run(self, context):
            running_tasks = vars(context).setdefault("running_tasks", set())
            running_tasks.add(self)
            time.sleep(0.05)
            n_running = len(running_tasks)
            running_tasks.remove(self)
            return n_running

    def run_driver(worker_group):
        return max(worker_group.map(CountingTask() for _ in range(12)))

    cluster.resize(0)
    cluster.add_workers(nthreads=4)
    assert run_job(cluster.client, driver=run_driver, n_threads=2) == 2
    cluster.resize(0)


@pytest.mark.parametrize("n_paused", [1, 3])
def test_tasks_finish_while_workers_are_paused(cluster, barrier, n_paused):
    future = start_job(cluster.client, make_blocking_job(barrier, "task"), make_task_driver(12))
    barrier.wait_for_arrivals(3)
    with pause_workers(cluster.client, list(cluster.workers)[:n_paused]):
        barrier.release()
        results = future.result(timeout=60)
    assert sorted(result[:2] for result in results) == [(index, 21) for index in range(12)]


def test_task_that_kills_each_restarted_worker_raises(cluster):
    cluster.resize(1)
    job = ExampleJob(before_step=lambda context, label: os._exit(1))
    future = start_job(cluster.client, job, make_task_driver(1))
    for n_deaths in range(1, 5):
        wait_until(lambda: not any(process.is_alive() for process in cluster.workers.values()))
        cluster.resize(int(n_deaths < 4))
    with pytest.raises(RepeatedFaultError, match=r"tasks.*\[0\]"):
        future.result(timeout=60)


def test_job_inside_the_only_task_thread_runs_its_tasks(cluster):
    cluster.resize(1)
    future = cluster.client.submit(lambda: run_job(get_client(), driver=make_task_driver(2)))
    assert len(future.result(timeout=60)) == 2
    cluster.resize(0)


def has_no_open_context(dask_worker):
    return not example_job._open_contexts


def test_job_without_capacity_waits_for_the_earlier_job(cluster, barrier, caplog):
    first = start_job(cluster.client, make_blocking_job(barrier, "round"))
    barrier.wait_for_arrivals(3)
    with caplog.at_level(logging.WARNING, "dtrees"):
        second = start_job(cluster.client, has_capacity=has_no_open_context)
        wait_until(lambda: "Waiting for an earlier fit" in caplog.text)
    check_job_result(run_job(cluster.client))
    assert not second.done()
    barrier.release()
    for future in (first, second):
        check_job_result(future.result())


def test_job_started_by_a_listener_does_not_wait_for_its_parent(cluster):
    def run_nested_job(message):
        check_job_result(run_job(cluster.client, has_capacity=has_no_open_context))

    run_job(
        cluster.client,
        driver=lambda worker_group: worker_group.notify_listener(0, should_wait=True),
        listener=run_nested_job,
    )


@pytest.mark.parametrize(("pause", "expected_limit"), [(0.5, 500_000_000), (False, 950_000_000)])
def test_memory_limit_follows_the_configured_thresholds(cluster, pause, expected_limit):
    prepare = functools.partial(dask.config.set, {"distributed.worker.memory.pause": pause})
    (address,) = cluster.add_workers(prepare=prepare, memory_limit="1GB")
    limits = cluster.client.run(lambda dask_worker: dask_compat.get_memory_limit(dask_worker))
    cluster.kill(address)
    assert limits[address] == expected_limit
