"""Jobs with workers that are slow, paused, too small, or fail to open the job."""

import contextlib
import functools
import itertools
import logging
import os
import time
from collections import Counter
from dataclasses import dataclass

import dask
import pytest

from dtrees_cluster.errors import NoWorkersError
from tests.cluster.example_job import (
    ExampleContext,
    ExampleJob,
    ExampleSumStep,
    FindOwnersStep,
    check_job_result,
    make_task_driver,
    run_job,
)
from tests.cluster.harness import wait_until


@dataclass(frozen=True)
class LimitedJob(ExampleJob):
    """A job that reads the variables FAIL_TO_OPEN and MAX_THREADS of each worker's environment."""

    def create_context(self, resources):
        if "FAIL_TO_OPEN" in os.environ:
            raise PermissionError("The scratch directory is read-only.")
        return LimitedContext(self, resources)


class LargeJob(ExampleJob):
    @property
    def block_costs(self):
        return [1_000_000] * self.n_blocks


class LimitedContext(ExampleContext):
    def apply_update(self, update):
        super().apply_update(update)
        self.n_threads = int(os.environ.get("MAX_THREADS", self.n_threads))


def run_rounds_until_stopped(worker_group):
    """Pass the block count of each process to the listener after each round, until it is true."""
    for round_index in itertools.count():
        round_sum = worker_group.sum(ExampleSumStep(round_index, n_columns=1))
        assert round_sum.tolist() == [[0], [21 * (round_index + 1)]]
        owners = worker_group.merge(FindOwnersStep("evaluation"))
        block_counts = Counter(owner.pid for owner in owners.values())
        if worker_group.notify_listener(block_counts, should_wait=True):
            return
        worker_group.broadcast(round_index)
        time.sleep(0.01)


def run_script(cluster, job, script):
    """Run rounds until the generator `script` ends. Each `yield` returns a round's block counts."""
    deadline = time.monotonic() + 60

    def resume_script(block_counts):
        assert time.monotonic() < deadline
        try:
            script.send(block_counts)
        except StopIteration:
            return True

    next(script)
    return run_job(cluster.client, job, run_rounds_until_stopped, resume_script)


def wait_for_block_count(pid, n_blocks):
    while (yield)[pid] != n_blocks:
        pass


def wait_for_log(caplog, text):
    while text not in caplog.text:
        yield


@pytest.fixture(autouse=True)
def capture_info(caplog):
    caplog.set_level(logging.INFO, "dtrees")


def test_slow_worker_loses_the_blocks_that_only_it_stores(cluster, tmp_path, caplog):
    def delay_step(context, label):
        time.sleep(0.2 * (os.getpid() == pid and label.startswith("round")))

    address, pid = next((address, process.pid) for address, process in cluster.workers.items())
    job = ExampleJob(directory=tmp_path.name, before_step=delay_step)
    for index, worker in enumerate(cluster.workers):
        job.write_blocks(cluster.get_directory(worker), [2 * index, 2 * index + 1])
    run_script(cluster, job, wait_for_block_count(pid, 0))
    assert f"Worker {address} is slow" in caplog.text


def test_throttled_worker_has_blocks_only_after_it_recovers(cluster, caplog):
    def end_throttling_if_excluded():
        if not (yield)[pid]:
            throttling.close()
            yield from wait_for_block_count(pid, 3)

    def run_attempt():  # Dask takes a second or more to report the lag of an event loop.
        run_script(cluster, ExampleJob(), end_throttling_if_excluded())
        return f"Worker {address} has recovered" in caplog.text

    cluster.resize(0)
    restore_tick = functools.partial(dask.config.set, {"distributed.admin.tick.interval": "20ms"})
    address, _ = cluster.add_workers(2, prepare=restore_tick)
    pid = cluster.workers[address].pid
    with contextlib.ExitStack() as throttling:
        throttling.enter_context(cluster.throttle(address))
        wait_until(run_attempt)
    cluster.resize(0)


def test_large_job_omits_a_throttled_worker_whose_event_loop_does_not_lag(cluster):
    def run_driver(worker_group):
        owners = worker_group.merge(FindOwnersStep("sketch"))
        task_pids = {pid for _, _, pid in make_task_driver(3)(worker_group)}
        return {owner.pid for owner in owners.values()}, task_pids

    def run_attempt():  # On a loaded machine, a probe can find both workers short of CPU time.
        pids = run_job(cluster.client, LargeJob(), run_driver)
        return pids if len(pids[0]) == 1 else None

    cluster.resize(2)
    slow_address, fast_address = cluster.workers
    with cluster.throttle(slow_address):
        owner_pids, task_pids = wait_until(run_attempt)
    assert owner_pids == task_pids == {cluster.workers[fast_address].pid}
    cluster.kill(slow_address)  # The scheduler would reuse the probe's result in the next test.


def test_paused_worker_has_blocks_only_after_it_resumes(cluster, caplog):
    def resume_and_pause():
        assert sorted((yield).values()) == [3, 3]
        cluster.unpause(address)
        yield from wait_for_block_count(pid, 2)
        cluster.pause(address)
        yield from wait_for_block_count(pid, 0)

    address, pid = next((address, process.pid) for address, process in cluster.workers.items())
    cluster.pause(address)
    try:
        run_script(cluster, ExampleJob(), resume_and_pause())
    finally:
        cluster.unpause(address)
    assert caplog.text.count(f"Worker {address} is paused") == 2
    assert f"Worker {address} has recovered" in caplog.text


def test_steps_run_if_every_worker_is_paused(cluster):
    try:
        for address in cluster.workers:
            cluster.pause(address)
        check_job_result(run_job(cluster.client))
    finally:
        for address in cluster.workers:
            cluster.unpause(address)


def test_blocks_follow_the_threads_that_contexts_use(cluster):
    cluster.resize(2)
    (address,) = cluster.add_workers(nthreads=4, environment={"MAX_THREADS": "1"})
    owners = check_job_result(run_job(cluster.client, LimitedJob()))
    pid = cluster.workers[address].pid
    cluster.kill(address)
    assert [owner.pid for owner in owners["bin"].values()].count(pid) == 4
    assert [owner.pid for owner in owners["evaluation"].values()].count(pid) == 2


def test_worker_without_threads_only_exports_its_blocks(cluster, tmp_path, caplog):
    job = LimitedJob(directory=tmp_path.name)
    (address,) = cluster.add_workers(environment={"MAX_THREADS": "0"})
    job.write_blocks(cluster.get_directory(address), range(6))
    owners = check_job_result(run_job(cluster.client, job))["evaluation"]
    cluster.kill(address)
    assert all(owner.was_fetched for owner in owners.values())
    assert caplog.text.count(f"Worker {address} is not used: its memory budget") == 1


def test_failure_to_open_stops_a_job_only_at_its_start(cluster, caplog):
    def add_workers():
        yield
        cluster.add_workers(environment={"FAIL_TO_OPEN": "1"})
        yield from wait_for_log(caplog, "PermissionError: The scratch directory is read-only.")
        (address,) = cluster.add_workers()
        yield from wait_for_log(caplog, f"Worker {address} joined")
        for worker in [*old_workers, address]:
            cluster.kill(worker)
        while True:
            yield

    cluster.resize(1)
    old_workers = list(cluster.workers)
    with (
        dask.config.set({"dtrees.wait-for-workers": "0.2s"}),
        pytest.raises(NoWorkersError, match=r"failed to open the job .*read-only"),
    ):
        run_script(cluster, LimitedJob(), add_workers())
    assert caplog.text.count("is not used") == 1
    assert f"Worker {old_workers[0]} was lost" in caplog.text
    with pytest.raises(PermissionError):
        run_job(cluster.client, LimitedJob())
    cluster.resize(0)
