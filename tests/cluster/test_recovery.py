"""Jobs during which workers die, become unresponsive, leave or join."""

import asyncio
import ctypes
import itertools
import os
import time
from types import SimpleNamespace

import dask
import pytest

from dtrees_cluster.errors import BlocksLostError, NoWorkersError, RepeatedFaultError
from dtrees_cluster.remote import last_job_statistics
from tests.cluster.example_job import (
    ExampleJob,
    ExampleSumStep,
    FindOwnersStep,
    check_job_result,
    ignore_message,
    make_blocking_job,
    make_task_driver,
    run_all_phases,
    run_job,
    start_job,
)


@pytest.fixture
def make_local_disk_job(cluster, tmp_path):
    """Return a factory of jobs whose six blocks are on the workers' local disks, two on each."""

    def make_job(**options):
        job = ExampleJob(directory=tmp_path.name, **options)
        for index, address in enumerate(cluster.workers):
            job.write_blocks(cluster.get_directory(address), [2 * index, 2 * index + 1])
        return job

    return make_job


def get_first_address(cluster):
    return next(iter(cluster.workers))


def get_peer_exchange(context):
    return context.resources.fetch_block.__self__


def count_owners(owners):
    return len({owner.pid for owner in owners.values()})


def call_after_round(round_index, action):
    """Return a listener that calls `action` after the round."""

    def handle_message(message):
        if message == round_index:
            action()

    return handle_message


def make_driver_awaiting_owners(n_workers):
    """Return a driver that broadcasts until `n_workers` own blocks, and then checks a sum."""

    def run_driver(worker_group):
        worker_group.merge(FindOwnersStep("bin"))
        for round_index in itertools.count():
            owners = worker_group.merge(FindOwnersStep("evaluation"))
            if count_owners(owners) == n_workers:
                break
            worker_group.notify_listener(round_index, should_wait=True)
            worker_group.broadcast(round_index)
            time.sleep(0.01)
        round_sum = worker_group.sum(ExampleSumStep(round_index, n_columns=1))
        assert round_sum.tolist() == [[0], [21 * (round_index + 1)]]
        return owners

    return run_driver


def test_worker_loss_reassigns_only_its_blocks(cluster):
    failed_worker = get_first_address(cluster)
    failed_pid = cluster.workers[failed_worker].pid
    listener = call_after_round(0, lambda: cluster.kill(failed_worker))
    owners = check_job_result(run_job(cluster.client, listener=listener))
    for block_index, owner in owners["bin"].items():
        assert (owners["evaluation"][block_index] == owner) == (owner.pid != failed_pid)
    assert last_job_statistics(cluster.client)["workers_lost"] == 1


def test_error_on_a_closing_worker_is_treated_as_worker_loss(cluster):
    async def wait_forever():
        await asyncio.Event().wait()

    def start_closing(dask_worker):
        dask_worker.extensions["slow"] = SimpleNamespace(close=wait_forever)
        dask_worker.loop.add_callback(dask_worker.close)

    def raise_missing_file(context, label):
        if label == "round-1" and os.getpid() == pid:
            raise FileNotFoundError

    address = get_first_address(cluster)
    pid = cluster.workers[address].pid
    listener = call_after_round(0, lambda: cluster.client.run(start_closing, workers=[address]))
    job = ExampleJob(before_step=raise_missing_file)
    try:
        check_job_result(run_job(cluster.client, job, listener=listener))
    finally:
        cluster.kill(address)


def test_new_worker_replays_the_update_log_and_fetches_its_blocks(cluster, make_local_disk_job):
    listener = call_after_round(2, cluster.add_workers)
    cluster.resize(2)
    job = make_local_disk_job()
    for block_index, address in zip((4, 5), cluster.workers, strict=True):
        job.write_blocks(cluster.get_directory(address), [block_index])
    owners = run_job(cluster.client, job, make_driver_awaiting_owners(3), listener)
    new_pid = list(cluster.workers.values())[-1].pid
    assert [owner.pid for owner in owners.values() if owner.was_fetched] == [new_pid, new_pid]


def test_resumed_worker_is_assigned_blocks_again(cluster, barrier, short_timeout):
    job = make_blocking_job(barrier, "bin")
    listener = call_after_round(0, lambda: cluster.resume(address))
    future = start_job(cluster.client, job, make_driver_awaiting_owners(3), listener)
    address = cluster.get_address(barrier.wait_for_arrivals(1)[0])
    cluster.suspend(address)
    barrier.release()
    assert count_owners(future.result()) == 3


def test_long_step_causes_no_worker_timeout(cluster):
    slow_pid = cluster.workers[get_first_address(cluster)].pid

    def busy_wait(context, label):
        deadline = time.monotonic() + 2.2
        while label == "bin" and os.getpid() == slow_pid and time.monotonic() < deadline:
            pass

    with dask.config.set({"dtrees.worker-silence": "1.5s"}):
        owners = check_job_result(run_job(cluster.client, ExampleJob(before_step=busy_wait)))
    assert owners["bin"] == owners["sketch"]


def test_step_that_blocks_heartbeats_still_completes(cluster, make_local_disk_job):
    def hold_gil(context, label):
        if label == "bin" and 0 in context.retained_block_indices:
            ctypes.PyDLL(None).usleep(1_200_000)

    with dask.config.set({"dtrees.worker-silence": "0.5s"}):
        check_job_result(run_job(cluster.client, make_local_disk_job(before_step=hold_gil)))


def test_job_without_workers_times_out(cluster):
    with (
        dask.config.set({"dtrees.wait-for-workers": "0.3s"}),
        pytest.raises(NoWorkersError, match=r"0\.3 s.*dtrees\.wait-for-workers"),
    ):
        run_job(cluster.client, listener=call_after_round(0, lambda: cluster.resize(0)))


@pytest.mark.parametrize(
    ("driver", "expected_name"),
    [(run_all_phases, "shard-3"), (make_task_driver(1), r"tasks.*\[0\]")],
)
def test_error_names_the_block_or_task_that_crashes_workers(cluster, driver, expected_name):
    def crash_worker(context, label):
        if label == "task-0" or (label == "bin" and 3 in context.retained_block_indices):
            os._exit(1)

    cluster.resize(5)
    with pytest.raises(RepeatedFaultError, match=f"{expected_name}.*memory"):
        run_job(cluster.client, ExampleJob(before_step=crash_worker), driver)
    cluster.resize(0)  # The last worker to crash could still appear alive to the next test.


def test_blocks_are_assigned_to_the_workers_that_store_them(cluster, make_local_disk_job):
    owners = check_job_result(run_job(cluster.client, make_local_disk_job()))["evaluation"]
    pids = [process.pid for process in cluster.workers.values()]
    assert owners == {block_index: (pids[block_index // 2], False) for block_index in range(6)}


def test_repeated_peer_connection_failures_raise(cluster):
    def disconnect_peers(context, label):
        get_peer_exchange(context).disconnect()

    cluster.resize(4)
    with (
        dask.config.set({"dtrees.merge-above": 0}),
        pytest.raises(RepeatedFaultError, match="connect to every other"),
    ):
        run_job(cluster.client, ExampleJob(before_step=disconnect_peers))


def test_restarted_worker_provides_its_local_blocks(cluster, make_local_disk_job):
    listener = call_after_round(0, lambda: cluster.restart(get_first_address(cluster)))
    check_job_result(run_job(cluster.client, make_local_disk_job(), listener=listener))


@pytest.mark.parametrize("rebuild", [None, ignore_message])
def test_error_names_the_blocks_that_cannot_be_rebuilt(cluster, make_local_disk_job, rebuild):
    listener = call_after_round(0, lambda: cluster.kill(get_first_address(cluster)))
    with (
        dask.config.set({"dtrees.worker-silence": "0.3s"}),
        pytest.raises(BlocksLostError, match=r"read shard-0, shard-1\."),
    ):
        run_job(cluster.client, make_local_disk_job(), listener=listener, rebuild=rebuild)


@pytest.mark.parametrize("failure_mode", ["kill", "suspend"])
def test_tasks_of_a_lost_worker_are_retried(
    cluster, barrier, short_timeout, make_local_disk_job, failure_mode
):
    def rebuild_blocks(block_indices):
        for directory in directories:
            job.write_blocks(directory, block_indices)

    job = make_blocking_job(barrier, "task", make_local_disk_job)
    directories = [cluster.get_directory(address) for address in cluster.workers]
    future = start_job(cluster.client, job, make_task_driver(9), rebuild=rebuild_blocks)
    getattr(cluster, failure_mode)(cluster.get_address(barrier.wait_for_arrivals(1)[0]))
    barrier.release()
    assert sorted(result[:2] for result in future.result()) == [(index, 21) for index in range(9)]


def test_new_worker_runs_pending_tasks_immediately(cluster, barrier):
    future = start_job(cluster.client, make_blocking_job(barrier, "task"), make_task_driver(4))
    barrier.wait_for_arrivals(3)
    cluster.add_workers()
    barrier.wait_for_arrivals(4)
    barrier.release()
    assert len({pid for *_, pid in future.result()}) == 4
