"""The measurements of a job: its time by phase, and the time and bytes of each worker."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dtrees_cluster.events import Event, emit_event

#: The address of the only worker of a job on threads.
LOCAL_ADDRESS = "local"


class ContextUsage(NamedTuple):
    """The resources of a worker context, and its paging since it was created."""

    n_threads: int = 0
    memory_budget: int = 0
    is_paging: bool = False
    bytes_paged_out: int = 0
    bytes_paged_in: int = 0


@dataclass(frozen=True)
class FirstStepFinished(Event):
    """The job's first step has finished, so the resources of its workers are known."""

    usages: list[ContextUsage]


@dataclass(frozen=True)
class PagingStarted(Event):
    address: str
    memory_budget: int


@dataclass
class WorkerStatistics:
    """One worker's totals for a job."""

    #: The time that the worker spent running steps on its blocks, and tasks per thread.
    compute_seconds: float = 0.0
    #: The rest of those steps' duration: waiting for slower workers, transfers and reductions.
    wait_seconds: float = 0.0
    #: The bytes sent to the scheduler and to other workers, except for the results of tasks.
    bytes_sent: int = 0
    task_result_bytes: int = 0
    usage: ContextUsage = field(default_factory=ContextUsage)


@dataclass
class JobStatistics(Event):
    """The totals of a job, which are emitted when it succeeds."""

    n_steps: int = 0
    #: The duration of the steps by `Step.phase`, of "tasks", of the "startup" before the first
    #: step, and of the "driver" between steps.
    phase_seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    #: The statistics of each worker, by address. Lost workers are included.
    workers: defaultdict[str, WorkerStatistics] = field(
        default_factory=lambda: defaultdict(WorkerStatistics)
    )
    lost_addresses: list[str] = field(default_factory=list)
    slow_addresses: list[str] = field(default_factory=list)
    _start_time: float = field(default_factory=time.perf_counter)

    def record_usage(self, address: str, usage: ContextUsage) -> None:
        worker = self.workers[address]
        if usage.is_paging and not worker.usage.is_paging:
            emit_event(PagingStarted(address, usage.memory_budget))
        worker.usage = usage

    def record_step(self, phase: str, seconds: float, compute_seconds: Mapping[str, float]) -> None:
        """Record a step that has just finished. `compute_seconds` is by worker address."""
        if not self.n_steps:
            self.phase_seconds["startup"] = time.perf_counter() - self._start_time - seconds
            emit_event(FirstStepFinished([worker.usage for worker in self.workers.values()]))
        self.n_steps += 1
        self.phase_seconds[phase] += seconds
        for address, worker_seconds in compute_seconds.items():
            worker = self.workers[address]
            worker.compute_seconds += worker_seconds
            worker.wait_seconds += max(seconds - worker_seconds, 0.0)

    def record_task(
        self, address: str, seconds: float, usage: ContextUsage, n_bytes: int = 0
    ) -> None:
        """Record a task that took `seconds` on one thread, during `measure_tasks`."""
        self.record_usage(address, usage)
        worker = self.workers[address]
        worker.compute_seconds += seconds / max(usage.n_threads, 1)
        worker.task_result_bytes += n_bytes

    def measure_tasks[Result](self, results: Iterable[Result]) -> Iterator[Result]:
        """Yield `results`. Record the duration, and each worker's idle part of it as waiting."""
        start_time = time.perf_counter()
        initial_seconds = {key: worker.compute_seconds for key, worker in self.workers.items()}
        yield from results
        seconds = time.perf_counter() - start_time
        self.phase_seconds["tasks"] += seconds
        for address, worker in self.workers.items():
            task_seconds = worker.compute_seconds - initial_seconds.get(address, 0.0)
            if task_seconds or address not in self.lost_addresses:
                worker.wait_seconds += max(seconds - task_seconds, 0.0)

    def emit_totals(self) -> None:
        measured_seconds = sum(self.phase_seconds.values())
        self.phase_seconds["driver"] = time.perf_counter() - self._start_time - measured_seconds
        emit_event(self)
