"""Jobs on a cluster without failures."""

import asyncio
import functools
import gc
import os
import threading
import time

import dask
import numpy as np
import psutil
import pytest
from distributed.utils import offload

from dtrees_cluster.protocol import run_job_on_threads
from dtrees_cluster.remote import last_job_statistics
from tests.cluster.example_job import (
    ExampleJob,
    ExampleSumStep,
    ExampleTask,
    FindOwnersStep,
    check_job_result,
    ignore_message,
    make_task_driver,
    run_all_phases,
    run_job,
    start_job,
    wait_until_freed,
)
from tests.cluster.harness import wait_until


@pytest.fixture(params=["local", "dask"])
def run_on_backend(request):
    """Return a function of (job, driver, listener) that uses two threads per worker."""
    if request.param == "dask":
        return functools.partial(run_job, request.getfixturevalue("cluster").client, n_threads=2)
    return functools.partial(run_job_on_threads, n_threads=2)


def test_steps_process_every_block_once(run_on_backend):
    check_job_result(run_on_backend(ExampleJob(), run_all_phases, ignore_message))


def test_listener_runs_in_order_on_the_calling_thread_and_can_respond(run_on_backend):
    calls = []

    def handle_message(message):
        calls.append((message, threading.current_thread()))
        return message * 2

    def run_driver(worker_group):
        worker_group.notify_listener(1)
        worker_group.notify_listener(2)
        return worker_group.notify_listener(3, should_wait=True)

    assert run_on_backend(ExampleJob(), run_driver, handle_message) == 6
    assert calls == [(message, threading.current_thread()) for message in (1, 2, 3)]


def test_map_yields_each_result_once(run_on_backend):
    results = run_on_backend(ExampleJob(), make_task_driver(20), ignore_message)
    assert sorted(result[:2] for result in results) == [(index, 21) for index in range(20)]


def test_steps_can_follow_a_partly_consumed_map(run_on_backend):
    def run_driver(worker_group):
        next(worker_group.map(map(ExampleTask, range(20))))
        return run_all_phases(worker_group)

    check_job_result(run_on_backend(ExampleJob(), run_driver, ignore_message))


@pytest.mark.parametrize("driver", [run_all_phases, make_task_driver(1)])
def test_worker_exception_type_is_preserved(run_on_backend, driver):
    class CustomError(Exception):
        pass

    def raise_error(context, label):
        raise CustomError("bad gradient")

    with pytest.raises(CustomError, match="bad gradient"):
        run_on_backend(ExampleJob(before_step=raise_error), driver, ignore_message)


def test_driver_exception_type_is_preserved(cluster):
    with pytest.raises(ZeroDivisionError, match="Raised on the scheduler"):
        run_job(cluster.client, driver=lambda worker_group: 1 // 0)
    wait_until_freed(cluster.client)


def test_unpicklable_exception_becomes_runtime_error_with_its_message(cluster):
    def raise_error(context, label):
        raise ValueError("contains a lock", threading.Lock())

    with pytest.raises(RuntimeError, match="contains a lock"):
        run_job(cluster.client, ExampleJob(before_step=raise_error))


def test_blocks_are_distributed_evenly(cluster):
    owners = check_job_result(run_job(cluster.client))["evaluation"]
    pids = [owner.pid for owner in owners.values()]
    assert [pids.count(process.pid) for process in cluster.workers.values()] == [2, 2, 2]


def test_job_runs_with_more_workers_than_blocks(cluster):
    check_job_result(run_job(cluster.client, ExampleJob(n_blocks=1)), n_blocks=1)


@pytest.mark.parametrize(("n_threads", "expected"), [(None, {1, 2}), (3, {3})])
def test_pool_size_defaults_to_the_worker_thread_count(cluster, n_threads, expected):
    class PoolSizeStep(FindOwnersStep):
        def run(self, context, block_indices):
            return {os.getpid(): context.resources.thread_pool.n_threads}

    def run_driver(worker_group):
        return worker_group.merge(PoolSizeStep("bin"))

    (address,) = cluster.add_workers(nthreads=2)
    assert set(run_job(cluster.client, driver=run_driver, n_threads=n_threads).values()) == expected
    cluster.kill(address)


@pytest.mark.parametrize("merge_above", [0, "1GB"])
def test_sums_wrap_on_overflow_and_are_memory_aligned(cluster, merge_above):
    class OverflowStep:
        phase = "round"

        def run(self, context, block_indices):
            return np.broadcast_to(np.int64(2**62 + 2**61 + 2**60), (2,))

    def run_driver(worker_group):
        step_sum = worker_group.sum(OverflowStep())
        return step_sum.tolist(), step_sum.flags.aligned

    cluster.resize(4)
    with dask.config.set({"dtrees.merge-above": merge_above}):
        assert run_job(cluster.client, driver=run_driver) == ([-(2**62)] * 2, True)


def test_scheduler_receives_no_more_bytes_from_eight_workers_than_from_two(cluster):
    def sum_tree_levels(worker_group):
        steps = [ExampleSumStep(0, n_columns=3584 << level) for level in range(7)]
        return [int(worker_group.sum(step)[1, -1]) for step in steps]

    bytes_received = {}
    for n_workers in (2, 8):
        cluster.resize(n_workers)
        last_elements = run_job(cluster.client, ExampleJob(n_blocks=8), sum_tree_levels)
        assert last_elements == [((7168 << level) - 1) * 36 for level in range(7)]
        bytes_received[n_workers] = last_job_statistics(cluster.client)["bytes_received"]
    assert bytes_received[2] == pytest.approx(2 * 127 * 7168 * 8, rel=0.01)
    assert bytes_received[8] <= bytes_received[2]


def test_scheduler_responds_while_the_driver_is_busy(cluster, barrier):
    future = start_job(cluster.client, driver=lambda worker_group: barrier.wait())
    barrier.wait_for_arrivals(1)
    assert cluster.client.submit(sum, [1, 2]).result() == 3
    barrier.release()
    future.result()


def test_fifty_jobs_leak_no_descriptors_threads_or_objects(cluster):
    def measure_process():
        gc.collect()
        modules = (str(type(instance).__module__) for instance in gc.get_objects())
        n_objects = sum(module.startswith("dtrees_") for module in modules)
        return psutil.Process().num_fds(), threading.active_count(), n_objects

    def measure_cluster():
        wait_until_freed(cluster.client)
        worker_usage = cluster.client.run(measure_process)
        scheduler_usage = cluster.client.run_on_scheduler(measure_process)
        return np.array([scheduler_usage, *map(worker_usage.get, cluster.workers)])

    async def start_library_threads():
        """Start the pool threads of asyncio and Dask, which otherwise start at any time."""
        await asyncio.to_thread(int)
        await offload(int)

    cluster.resize(4)
    cluster.client.run(start_library_threads)
    cluster.client.run_on_scheduler(start_library_threads)
    with dask.config.set({"dtrees.merge-above": 0}):
        run_job(cluster.client)
        initial_usage, n_client_descriptors = measure_cluster(), psutil.Process().num_fds()
        for _ in range(50):
            run_job(cluster.client, n_threads=2)
    # Dask's connection pools grow by a few connections per worker when heartbeats overlap.
    tolerance = np.array([3 * len(cluster.workers), 0, 0])
    wait_until(lambda: (measure_cluster() <= initial_usage + tolerance).all())
    assert psutil.Process().num_fds() <= n_client_descriptors + 3


def test_slow_listener_causes_no_client_timeout(cluster):
    def handle_message(message):
        time.sleep(2.2 if message == 0 else 0)

    with dask.config.set({"dtrees.client-silence": "1.5s"}):
        check_job_result(run_job(cluster.client, listener=handle_message))
