"""Reductions among four or more workers."""

import math
import os
import threading
import time
from collections import Counter
from dataclasses import dataclass

import dask
import numpy as np
import pytest

from dtrees_cluster.messages import ReductionPlan
from dtrees_cluster.reduction import plan_rounds, reduce_along_tree, reduce_sum
from dtrees_cluster.remote import last_job_statistics
from tests.cluster.example_job import (
    ExampleJob,
    ExampleSumStep,
    FindOwnersStep,
    check_job_result,
    run_job,
    start_job,
)

WORKER_COUNTS = [*range(4, 18), 31, 33, 100]


@dataclass
class SimulatedPeers:
    """A PeerExchange whose workers take turns on one thread."""

    address: str
    published: dict
    n_elements_sent: Counter

    def publish_partial_result(self, key, result):
        self.published[self.address, key] = result.copy()
        self.n_elements_sent[self.address] += len(result)

    def fetch_partial_result(self, address, key, *, is_transient):
        while (address, key) not in self.published:
            yield
        return self.published.pop((address, key))


def simulate_reduction(n_workers, start_reduction):
    """Run `start_reduction(rank, plan, peers)` for all ranks. Return results and sent sizes."""
    addresses, published, n_elements_sent = tuple(map(str, range(n_workers))), {}, Counter()
    reductions = {
        rank: start_reduction(
            rank, ReductionPlan(0, rounds), SimulatedPeers(str(rank), published, n_elements_sent)
        )
        for rank, rounds in enumerate(plan_rounds(addresses))
    }
    results = {}
    for _ in range(n_workers):
        for rank in reductions.keys() - results:
            try:
                next(reductions[rank])
            except StopIteration as stop:
                results[rank] = stop.value
    assert not published
    return [results[rank] for rank in range(n_workers)], n_elements_sent


@pytest.mark.parametrize("n_elements", [0, 3, 1009])
def test_recursive_halving_leaves_each_worker_an_equal_slice_of_the_sum(n_elements):
    for n_workers in WORKER_COUNTS:
        arrays = np.random.default_rng(0).integers(-(2**63), 2**63, (n_workers, n_elements))
        inputs = arrays.copy()
        slices, n_elements_sent = simulate_reduction(
            n_workers, lambda rank, *args, inputs=inputs: reduce_sum(inputs[rank], *args)
        )
        sizes = [part.values.size for part in slices]
        assert np.concatenate([part.values for part in slices]).tolist() == arrays.sum(0).tolist()
        assert [part.start for part in slices] == np.cumsum([0, *sizes[:-1]]).tolist()
        assert max(sizes) - min(sizes) <= 1
        assert max(n_elements_sent.values()) <= n_elements
        np.testing.assert_array_equal(inputs, arrays)


def test_tree_leaves_the_scheduler_two_or_three_results_that_cover_each_worker_once():
    for n_workers in WORKER_COUNTS:
        responses, _ = simulate_reduction(
            n_workers, lambda rank, *args: reduce_along_tree([rank], list.__add__, *args)
        )
        results = [result for response in responses for result in response]
        assert len(results) in (2, 3)
        assert sorted(rank for result in results for rank in result) == list(range(n_workers))


def test_peer_count_is_logarithmic_and_no_peer_is_fetched_from_twice():
    for n_workers in WORKER_COUNTS:
        for rounds in plan_rounds(tuple(map(str, range(n_workers)))):
            sources = [address for round_ in rounds for address in round_.source_addresses]
            assert len(rounds) <= math.ceil(math.log2(n_workers))
            assert len(set(sources)) == len(sources) <= 2 * len(rounds)


@pytest.fixture
def reduce_every_sum():
    with dask.config.set({"dtrees.merge-above": 0}):
        yield


def get_peer_exchange(context):
    return context.resources.fetch_block.__self__


@pytest.mark.parametrize("n_workers", [5, 6, 7])
def test_job_runs_on_a_worker_count_that_is_not_a_power_of_two(
    shared_cluster, reduce_every_sum, n_workers
):
    def check_serving_threads(context, label):
        assert sum(thread.name == "dtrees-peer" for thread in threading.enumerate()) <= 3

    shared_cluster.resize(n_workers)
    job = ExampleJob(n_workers, before_step=check_serving_threads)
    owners = check_job_result(run_job(shared_cluster.client, job), n_workers)["evaluation"]
    assert len({owner.pid for owner in owners.values()}) == n_workers


def test_scheduler_receives_three_merged_results_from_six_workers(shared_cluster):
    class LargeResultStep(FindOwnersStep):
        def run(self, context, block_indices):
            return np.full(100_000, len(block_indices), np.uint8)

        def merge(self, first, second):
            return first + second

    def run_driver(worker_group):
        return set(worker_group.merge(LargeResultStep("sketch")).tolist())

    shared_cluster.resize(6)
    assert run_job(shared_cluster.client, driver=run_driver) == {6}
    n_bytes = last_job_statistics(shared_cluster.client)["bytes_received"]
    assert n_bytes == pytest.approx(300_000, rel=0.05)


def test_slow_peer_causes_no_retry_and_only_its_own_compute_time(shared_cluster, reduce_every_sum):
    def delay_one_worker(context, label):
        assert not hasattr(context, "has_run"), "The step was retried."
        context.has_run = True
        time.sleep(2.2 if 0 in context.retained_block_indices else 0)

    def run_driver(worker_group):
        step_sum = worker_group.sum(ExampleSumStep(0, n_columns=50_000))
        worker_group.close_contexts()
        return int(step_sum[0, 1]), list(worker_group.statistics.workers.values())

    shared_cluster.resize(5)
    with dask.config.set({"dtrees.worker-silence": "1.5s"}):
        job = ExampleJob(5, before_step=delay_one_worker)
        block_sum, statistics = run_job(shared_cluster.client, job, run_driver)
    assert block_sum == 15
    assert sum(worker.compute_seconds >= 2.2 for worker in statistics) == 1
    assert all(worker.compute_seconds + worker.wait_seconds >= 2.2 for worker in statistics)
    assert [worker.bytes_sent for worker in statistics] == pytest.approx([800_000] * 5, rel=0.01)


@pytest.mark.parametrize("is_sum", [True, False])
@pytest.mark.parametrize("failure_mode", ["kill", "suspend"])
def test_retry_after_a_failure_in_mid_reduction_ignores_the_earlier_partial_results(
    shared_cluster, barrier, short_timeout, reduce_every_sum, failure_mode, is_sum
):
    def block_first_fetch(context, label):
        def wait_and_fetch(*args, **kwargs):
            barrier.wait()
            return type(peers).fetch_partial_result(peers, *args, **kwargs)

        peers = get_peer_exchange(context)
        peers.fetch_partial_result = wait_and_fetch
        # Keep the stale results, and let some workers request them before they are replaced.
        peers.discard_partial_results = lambda: None
        time.sleep(0.02 * context.retained_block_indices[0])

    class BlockSumStep(ExampleSumStep):
        def merge(self, first, second):
            return first + second

    def run_driver(worker_group):
        reduce_step = worker_group.sum if is_sum else worker_group.merge
        return reduce_step(BlockSumStep(0, n_columns=10)).ravel().tolist()

    shared_cluster.resize(5)
    job = ExampleJob(5, before_step=block_first_fetch)
    future = start_job(shared_cluster.client, job, run_driver)
    failed_address = shared_cluster.get_address(barrier.wait_for_arrivals(1)[0])
    getattr(shared_cluster, failure_mode)(failed_address)
    barrier.release()
    assert future.result() == [15 * index for index in range(20)]
    if failure_mode == "suspend":
        shared_cluster.kill(failed_address)


@pytest.mark.parametrize("failing_method", ["run", "merge"])
def test_exception_in_a_tree_reduction_reaches_the_client(shared_cluster, failing_method):
    class FailingStep(FindOwnersStep):
        def run(self, context, block_indices):
            return threading.Lock() if failing_method == "run" and 3 in block_indices else 0

        def merge(self, first, second):
            if failing_method == "merge":
                raise TypeError(f"cannot merge in process {os.getpid()}")

    shared_cluster.resize(4)
    with pytest.raises(TypeError, match=r"cannot (pickle|merge)"):
        run_job(
            shared_cluster.client,
            ExampleJob(4),
            lambda worker_group: worker_group.merge(FailingStep("bin")),
        )
