"""The driver's interface to Dask workers: steps, their reductions, and retries."""

import functools
import itertools
import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from dtrees_cluster import messages
from dtrees_cluster.comm import (
    Connection,
)
from dtrees_cluster.config import RetryCounter
from dtrees_cluster.dashboard import DashboardReporter
from dtrees_cluster.membership import (
    WorkerHandle,
    WorkerRegistry,
    WorkerRemoved,
)
from dtrees_cluster.messages import (
    PeerLost,
    ReductionPending,
    StepResult,
    SumSlice,
    WorkerAction,
)
from dtrees_cluster.placement import BlockAssigner
from dtrees_cluster.protocol import Step, SumStep, Task
from dtrees_cluster.reduction import MAX_SCHEDULER_INPUTS, plan_rounds
from dtrees_cluster.scheduler_client import SchedulerClient
from dtrees_cluster.statistics import JobStatistics
from dtrees_cluster.task_map import TaskMap
from dtrees_cluster.thread_pool import SpinThreadPool

#: A larger update is sent as an array, which the request to each worker does not copy.
_MAX_COPIED_UPDATE_BYTES = 2**16


class _StepInterruptedError(Exception):
    """A worker that the step needs has died or is unresponsive."""


class _StepTiming(NamedTuple):
    """The time that one worker took for one step, excluding waits for other workers."""

    compute_seconds: float
    #: From request to response on the scheduler's clock, so it includes stalls of the process.
    response_seconds: float


class DaskWorkerGroup:
    """The WorkerGroup of a driver that runs on the scheduler."""

    is_on_scheduler = True

    def __init__(
        self,
        submission: messages.JobSubmission,
        registry: WorkerRegistry,
        client_connection: Connection,
        thread_pool: SpinThreadPool,
        reporter: DashboardReporter,
        scheduler_client: SchedulerClient,
    ) -> None:
        self.thread_pool = thread_pool
        self._timings: dict[WorkerHandle, _StepTiming] = {}
        self._config = submission.config
        self._registry = registry
        self._client_connection = client_connection
        self._reporter = reporter
        self._scheduler_client = scheduler_client
        self._assigner = BlockAssigner(submission, registry, self._call_client)
        self.statistics = JobStatistics(
            lost_addresses=registry.lost_addresses, slow_addresses=self._assigner.slow_addresses
        )
        self._use_new_workers = False
        self._attempt_ids = itertools.count()
        self._sum_buffer = np.empty(0, np.int64)
        self._retry_counter = RetryCounter(self._assigner.format_block_names)

    def sum(self, step: SumStep) -> np.ndarray:
        run_attempt = functools.partial(self._run_sum_step, cloudpickle.dumps(step))
        return self._run_with_retries(step.phase, run_attempt)

    def merge[Result](self, step: Step[Result]) -> Result:
        make_action = functools.partial(messages.RunStep, cloudpickle.dumps(step))

        def run_attempt() -> Result:
            results = itertools.chain.from_iterable(self._run_on_owners(make_action))
            return functools.reduce(step.merge, results)

        return self._run_with_retries(step.phase, run_attempt)

    def map[Result](self, tasks: Iterable[Task[Result]]) -> Iterator[Result]:
        self._reporter.record_phase("tasks", len(self._registry.active_workers))
        task_map = TaskMap(
            tasks,
            self._scheduler_client,
            self._registry,
            self._assigner,
            self._config.worker_timeout,
            self.statistics,
        )
        return self.statistics.measure_tasks(task_map.iter_results())

    def broadcast(self, update: Any) -> None:
        pickled_update: Any = cloudpickle.dumps(update)
        if len(pickled_update) > _MAX_COPIED_UPDATE_BYTES:
            pickled_update = np.frombuffer(pickled_update, np.uint8)
        self._registry.update_log.append(pickled_update)
        self._use_new_workers = True

    def notify_listener(self, message: Any, *, should_wait: bool = False) -> Any:
        self._client_connection.send(messages.ListenerMessage(message, should_wait))
        return self._client_connection.receive() if should_wait else None

    def close_contexts(self) -> None:
        """Close the context of every active worker, and wait for the responses."""
        self._registry.drain_events()
        self._assigner.wait_until_idle()
        for worker in self._registry.active_workers:
            self._registry.send_request(worker, messages.CloseContext())
        while any(worker.is_busy for worker in self._registry.active_workers):
            match self._registry.poll_event():
                case worker, StepResult() as response:
                    self._record_totals(worker, response)

    def _call_client(self, request: messages.RebuildBlocks | messages.FormatBlockNames) -> Any:
        self._client_connection.send(request)
        return self._client_connection.receive()

    def _run_with_retries[Result](self, phase: str, run_attempt: Callable[[], Result]) -> Result:
        self._retry_counter = RetryCounter(self._assigner.format_block_names)
        self._registry.reset_timeout()
        while True:
            self._assigner.update_assignments(self._use_new_workers)
            self._use_new_workers = False
            self._timings, start_time = {}, time.perf_counter()
            self._reporter.record_phase(phase, len(self._assigner.owner_workers))
            try:
                result = run_attempt()
            except _StepInterruptedError:
                self._use_new_workers = True
            else:
                self._record_step(phase, time.perf_counter() - start_time)
                return result

    def _record_step(self, phase: str, step_seconds: float) -> None:
        compute_seconds = {
            worker.address: timing.compute_seconds for worker, timing in self._timings.items()
        }
        self.statistics.record_step(phase, step_seconds, compute_seconds)
        self._assigner.record_step(
            phase, {worker: timing.response_seconds for worker, timing in self._timings.items()}
        )

    def _record_response(
        self, worker: WorkerHandle, response: StepResult, elapsed_seconds: float
    ) -> None:
        response_seconds = max(elapsed_seconds - response.peer_seconds, 0.0)
        self._timings[worker] = _StepTiming(response.compute_seconds, response_seconds)
        self._record_totals(worker, response)

    def _record_totals(self, worker: WorkerHandle, response: StepResult) -> None:
        self.statistics.record_usage(worker.address, response.usage)
        self.statistics.workers[worker.address].bytes_sent = response.total_bytes_sent

    def _run_sum_step(self, pickled_step: bytes) -> np.ndarray:
        # Small arrays come to the scheduler directly, which saves the latency of the rounds. The
        # threshold decreases as the worker count grows, so that their total size is bounded.
        n_extra_workers = len(self._assigner.owner_workers) - MAX_SCHEDULER_INPUTS
        max_response_bytes = (
            self._config.merge_above / n_extra_workers if n_extra_workers > 0 else math.inf
        )
        results = self._run_on_owners(
            lambda attempt_id: messages.RunSumStep(pickled_step, attempt_id, max_response_bytes)
        )
        first = next(results)
        if not isinstance(first, SumSlice):
            return functools.reduce(operator.iadd, results, first)
        n_elements = math.prod(first.shape)
        if n_elements > self._sum_buffer.size:
            self._sum_buffer = np.empty(n_elements, np.int64)
        for _, start, values in itertools.chain([first], results):
            self._sum_buffer[start : start + values.size] = values
        return self._sum_buffer[:n_elements].reshape(first.shape)

    def _run_on_owners(self, make_action: Callable[[int], WorkerAction]) -> Iterator[Any]:
        """Run one attempt of a step, and yield the owners' results in order of arrival."""
        owners, attempt_id = self._assigner.owner_workers, next(self._attempt_ids)
        if not all(worker.is_active for worker in owners):
            raise _StepInterruptedError
        rounds_by_rank = plan_rounds(tuple(worker.address for worker in owners))
        start_time = time.perf_counter()
        self._registry.send_step(owners, make_action(attempt_id), rounds_by_rank)
        pending_workers, peer_failure_reason = set(owners), ""
        while pending_workers:
            match self._registry.poll_event():
                case worker, StepResult() as response if worker in pending_workers:
                    self._record_response(worker, response, time.perf_counter() - start_time)
                    pending_workers.remove(worker)
                    yield response.value
                case worker, WorkerRemoved() if worker in pending_workers:
                    self._retry_counter.record_worker_failure(worker.assignment.block_indices)
                    raise _StepInterruptedError
                case worker, PeerLost(reason):
                    # A peer can notice a worker's death first. Wait for the other responses, so
                    # that the failure is counted against that worker's blocks.
                    pending_workers.discard(worker)
                    peer_failure_reason = reason
                case worker, ReductionPending() if peer_failure_reason:
                    pending_workers.discard(worker)
                case worker, ReductionPending():
                    self._registry.send_request(worker, messages.ContinueReduction())
                    self._require_responsive(pending_workers)
                case None:
                    self._require_responsive(pending_workers)
        if peer_failure_reason:
            self._retry_counter.record_peer_failure(peer_failure_reason)
            self._registry.double_timeout()
            raise _StepInterruptedError

    def _require_responsive(self, pending_workers: Iterable[WorkerHandle]) -> None:
        """Interrupt the step if a worker was deactivated, which discards its response."""
        if not all(worker.is_active and worker.is_busy for worker in pending_workers):
            self._registry.double_timeout()
            raise _StepInterruptedError
