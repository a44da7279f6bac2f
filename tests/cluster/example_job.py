"""A small job whose result depends on every block and every broadcast update."""

import functools
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dtrees_cluster.remote import run_on_dask
from dtrees_cluster.statistics import ContextUsage
from tests.cluster.harness import FileBarrier, run_in_background, wait_until

N_ROUNDS = 3
_open_contexts = []


@dataclass(frozen=True)
class ExampleJob:
    """A job in which block b contains the number b + 1.

    If `directory` is set, a worker can read block b only if it has the file `directory`/b.
    """

    n_blocks: int = 6
    directory: str | None = None
    #: Called on each worker, with the context and a label, before each step or task.
    before_step: Callable | None = None

    @property
    def block_costs(self):
        return [1] * self.n_blocks

    def get_block_name(self, block_index):
        return f"shard-{block_index}"

    def create_context(self, resources):
        return ExampleContext(self, resources)

    def write_blocks(self, worker_directory, block_indices):
        (worker_directory / self.directory).mkdir(exist_ok=True)
        for block_index in block_indices:
            (worker_directory / self.directory / str(block_index)).touch()


class ExampleContext:
    def __init__(self, job, resources):
        self.job, self.resources = job, resources
        self.n_threads = resources.thread_pool.n_threads
        self.update_log, self.retained_block_indices, self.values, self.fetched_block_indices = (
            [],
            (),
            {},
            set(),
        )
        _open_contexts.append(self)

    def get_usage(self):
        return ContextUsage(self.n_threads)

    def list_readable_blocks(self):
        block_indices, directory = range(self.job.n_blocks), self.job.directory
        return [
            block_index
            for block_index in block_indices
            if not directory or Path(directory, str(block_index)).exists()
        ]

    def export_block(self, block_index):
        assert block_index in self.list_readable_blocks()
        return np.array([block_index + 1])

    def apply_update(self, update):
        self.update_log.append(update)

    def retain_blocks(self, block_indices):
        self.retained_block_indices = tuple(block_indices)
        self.values = {
            block_index: self.values[block_index]
            for block_index in block_indices
            if block_index in self.values
        }

    def close(self):
        _open_contexts.remove(self)

    def read_block(self, block_index):
        if block_index not in self.values:
            if block_index not in self.list_readable_blocks():
                self.fetched_block_indices.add(block_index)
            read = (
                self.resources.fetch_block
                if block_index in self.fetched_block_indices
                else self.export_block
            )
            self.values[block_index] = int(read(block_index)[0])
        return self.values[block_index]

    def sum_blocks(self, label, block_indices):
        assert block_indices
        assert tuple(block_indices) == self.retained_block_indices
        if self.job.before_step:
            self.job.before_step(self, label)
        return sum(
            self.resources.thread_pool.map(self.read_block, block_indices, len(block_indices))
        )


@dataclass(frozen=True)
class ExampleSumStep:
    round_index: int
    n_columns: int
    phase = "round"

    def run(self, context, block_indices):
        assert context.update_log == list(range(self.round_index))
        block_sum = context.sum_blocks(f"round-{self.round_index}", block_indices)
        return np.arange(2 * self.n_columns).reshape(2, -1) * block_sum * (self.round_index + 1)


class BlockOwner(NamedTuple):
    pid: int
    was_fetched: bool


@dataclass(frozen=True)
class FindOwnersStep:
    """Returns the BlockOwner of each block."""

    phase: str

    def run(self, context, block_indices):
        context.sum_blocks(self.phase, block_indices)
        return {
            block_index: BlockOwner(os.getpid(), block_index in context.fetched_block_indices)
            for block_index in block_indices
        }

    def merge(self, first, second):
        return first | second


@dataclass(frozen=True)
class ExampleTask:
    """Returns its index, the sum of all blocks and the id of the process that ran it."""

    index: int

    def run(self, context):
        if context.job.before_step:
            context.job.before_step(context, f"task-{self.index}")
        return self.index, sum(map(context.read_block, range(context.job.n_blocks))), os.getpid()


def run_all_phases(worker_group):
    """Run every phase and send each round's index to the listener. Return sums and block owners."""
    owners = {phase: worker_group.merge(FindOwnersStep(phase)) for phase in ("sketch", "bin")}
    sums = []
    for round_index in range(N_ROUNDS):
        sums.append(worker_group.sum(ExampleSumStep(round_index, n_columns=5)).copy())
        worker_group.notify_listener(round_index, should_wait=True)
        worker_group.broadcast(round_index)
    return sums, owners | {"evaluation": worker_group.merge(FindOwnersStep("evaluation"))}


def make_task_driver(n_tasks):
    return lambda worker_group: list(worker_group.map(map(ExampleTask, range(n_tasks))))


def make_blocking_job(barrier: FileBarrier, label_prefix: str, make_job=ExampleJob):
    """Return a job whose workers wait at `barrier` before the steps with `label_prefix`."""

    def wait_at_barrier(context, label):
        if label.startswith(label_prefix):
            barrier.wait(context.resources.thread_pool.cancelled.is_set)

    return make_job(before_step=wait_at_barrier)


def ignore_message(message):
    pass


def check_job_result(result, n_blocks=6):
    """Compare a result of `run_all_phases` with the closed form. Return the owners by phase."""
    sums, owners_by_phase = result
    assert len(sums) == N_ROUNDS
    for round_index, round_sum in enumerate(sums):
        factor = n_blocks * (n_blocks + 1) // 2 * (round_index + 1)
        np.testing.assert_array_equal(round_sum, np.arange(round_sum.size).reshape(2, -1) * factor)
    assert all(sorted(owners) == list(range(n_blocks)) for owners in owners_by_phase.values())
    return owners_by_phase


def run_job(client, job=None, driver=run_all_phases, listener=ignore_message, **options):
    return run_on_dask(client, job or ExampleJob(), driver, listener, **options)


start_job = functools.partial(run_in_background, run_job)


def count_leaked_resources():
    job_threads = [thread for thread in threading.enumerate() if thread.name.startswith("dtrees")]
    return len(job_threads) + len(_open_contexts)


def wait_until_freed(client):
    wait_until(
        lambda: (
            not client.run_on_scheduler(count_leaked_resources)
            and not any(client.run(count_leaked_resources).values())
        )
    )
