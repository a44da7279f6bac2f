"""The load balancer in simulated jobs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from dtrees_cluster.load_balancer import LoadBalancer
from dtrees_cluster.placement import UNASSIGNED, assign_blocks

STEPS_PER_ROUND = 8
BLOCKS_PER_WORKER = 12
#: The seconds that a thread needs for one block: in a step, to bin it, and to replay one round.
STEP_SECONDS, BIN_SECONDS, REPLAY_SECONDS = 0.001, 0.03, 0.001


def run_at_full_speed(now, seconds):
    return seconds


def make_slowdown(factor, start=0.0, stop=np.inf):
    return lambda now, seconds: seconds * (factor if start <= now < stop else 1)


def run_throttled(now, seconds):
    """Return the duration of work in a process that runs for the first 20 ms of every 100 ms."""
    n_periods, offset = divmod(now, 0.1)
    n_periods, offset = divmod(n_periods * 0.02 + min(offset, 0.02) + seconds, 0.02)
    return n_periods * 0.1 + offset - now


@dataclass(eq=False)
class SimulatedWorker:
    #: Takes the start time and the seconds of work, and returns the duration.
    get_duration: Callable[[float, float], float] = run_at_full_speed
    n_threads: int = 1


class SimulatedJob:
    def __init__(self, workers, n_blocks=None, is_cpu_visible=True):
        self.workers, self.now, self.n_rounds, self.n_moves = workers, 0.0, 0, 0
        self.balancer, self.is_cpu_visible = LoadBalancer(), is_cpu_visible
        self.owners = np.full(n_blocks or BLOCKS_PER_WORKER * len(workers), UNASSIGNED)
        self.reassign()
        self.run_step("bin", self.block_counts * BIN_SECONDS)

    @property
    def block_counts(self):
        return np.bincount(self.owners, minlength=len(self.workers))

    def assign(self, speeds):
        is_readable = np.ones((len(self.workers), len(self.owners)), bool)
        return assign_blocks(np.ones(len(self.owners)), speeds, is_readable, self.owners)

    def reassign(self):
        self.owners = self.assign(self.balancer.get_speeds(self.workers))
        self.balancer.set_loads(dict(zip(self.workers, self.block_counts, strict=True)), self.now)

    def run_step(self, phase, work_seconds):
        seconds = {
            worker: worker.get_duration(self.now, work / worker.n_threads)
            for worker, work in zip(self.workers, work_seconds, strict=True)
            if work
        }
        self.balancer.record_step(phase, seconds)
        self.now += max(seconds.values())

    def run_rounds(self, n_rounds):
        for _ in range(n_rounds):
            rebuild_seconds = self.rebalance() * (BIN_SECONDS + self.n_rounds * REPLAY_SECONDS)
            for index in range(STEPS_PER_ROUND):
                extra_seconds = rebuild_seconds * (index == 0)
                self.run_step("round", self.block_counts * STEP_SECONDS + extra_seconds)
            self.n_rounds += 1
        return self

    def rebalance(self):
        """Return the number of blocks that each worker receives."""
        balancer, workers = self.balancer, self.workers

        def predict_loads(speeds):
            return np.bincount(self.assign(speeds), minlength=len(workers))

        def try_readmit(worker):
            is_starved = self.is_cpu_visible and worker.get_duration(self.now, 0.2) > 0.3
            return balancer.try_readmit(worker, self.now, is_starved, predict_loads)

        has_readmitted = any(map(try_readmit, list(balancer.exclusions)))
        if not has_readmitted and not balancer.update_speeds(predict_loads, self.now):
            return 0
        old_owners = self.owners
        self.reassign()
        self.n_moves += 1
        return np.bincount(self.owners[self.owners != old_owners], minlength=len(workers))


def make_workers(n_healthy, *get_durations):
    functions = [run_at_full_speed] * n_healthy + list(get_durations)
    return [SimulatedWorker(function) for function in functions]


@pytest.mark.parametrize("n_healthy", [1, 7])
def test_throttled_worker_costs_little_more_than_its_absence(n_healthy):
    job = SimulatedJob(make_workers(n_healthy, run_throttled)).run_rounds(100)
    without_worker = SimulatedJob(make_workers(n_healthy), len(job.owners)).run_rounds(100)
    assert (job.block_counts[-1], job.n_moves) == (0, 1)
    assert job.now <= 1.3 * without_worker.now


@pytest.mark.parametrize(("factor", "block_counts"), [(2, [16, 8]), (3, [18, 6]), (9, [24, 0])])
def test_steadily_slow_worker_keeps_a_share_unless_that_saves_little(factor, block_counts):
    job = SimulatedJob(make_workers(1, make_slowdown(factor))).run_rounds(100)
    assert (job.block_counts.tolist(), job.n_moves) == (block_counts, 1)


@pytest.mark.parametrize("n_workers", [2, 16])
def test_noise_and_single_stalls_move_no_block(n_workers):
    rng = np.random.default_rng(0)

    def run_with_noise(now, seconds):
        return seconds * rng.lognormal(0, 0.3) + 0.5 * (rng.random() < 0.002)

    assert SimulatedJob(make_workers(0, *[run_with_noise] * n_workers)).run_rounds(300).n_moves == 0


def test_compilation_in_the_first_rounds_moves_no_block():
    def compile_kernels(now, seconds):
        return seconds + 10 * (job is None or job.n_rounds < 2)

    job = None
    job = SimulatedJob(make_workers(1, compile_kernels))
    assert job.run_rounds(30).n_moves == 0


@pytest.mark.parametrize("get_duration", [run_throttled, make_slowdown(5, start=1)])
def test_equally_slow_workers_keep_their_blocks(get_duration):
    assert SimulatedJob(make_workers(0, *[get_duration] * 3)).run_rounds(50).n_moves == 0


def test_slowdown_that_costs_less_than_the_replay_moves_no_block():
    job = SimulatedJob(make_workers(1, make_slowdown(2, start=50, stop=55)))
    assert job.run_rounds(600).n_moves == 0
    assert job.now > 55


@pytest.mark.parametrize("is_cpu_visible", [True, False])
@pytest.mark.parametrize("get_duration", [run_throttled, make_slowdown(2)])
def test_recovered_worker_gets_its_blocks_back(get_duration, is_cpu_visible):
    job = SimulatedJob(make_workers(1, get_duration), None, is_cpu_visible).run_rounds(30)
    assert job.block_counts[1] < BLOCKS_PER_WORKER
    job.workers[1].get_duration = run_at_full_speed
    assert job.run_rounds(80).block_counts.tolist() == [BLOCKS_PER_WORKER] * 2


@pytest.mark.parametrize("is_cpu_visible", [True, False])
def test_worker_whose_share_was_less_than_one_block_gets_blocks_back(is_cpu_visible):
    job = SimulatedJob(make_workers(1, make_slowdown(12)), 4, is_cpu_visible).run_rounds(10)
    assert job.block_counts.tolist() == [4, 0]
    job.workers[1].get_duration = run_at_full_speed
    assert job.run_rounds(300).block_counts.tolist() == [2, 2]


def test_worker_that_is_slow_for_an_unknown_cause_is_rarely_retried():
    job = SimulatedJob(make_workers(1, run_throttled), is_cpu_visible=False).run_rounds(600)
    without_worker = SimulatedJob(make_workers(1), len(job.owners)).run_rounds(600)
    assert job.n_moves <= 7
    assert job.now <= 1.3 * without_worker.now


def test_speeds_are_compared_per_thread():
    job = SimulatedJob([SimulatedWorker(n_threads=1), SimulatedWorker(n_threads=7)]).run_rounds(100)
    assert (job.block_counts.tolist(), job.n_moves) == ([3, 21], 0)


def test_excluded_worker_is_used_if_it_is_the_only_one():
    job = SimulatedJob(make_workers(1, run_throttled)).run_rounds(20)
    assert job.balancer.get_speeds(job.workers).tolist() == [1, 0]
    assert job.balancer.get_speeds(job.workers[1:])[0] > 0
