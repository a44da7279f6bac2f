"""The scheduler's side of `WorkerGroup.map`: each task is a Dask task.

Dask queues the tasks, chooses their workers and reruns those of a worker that dies. This module
adds what Dask lacks. It prepares the worker contexts, resubmits the tasks of paused and
unresponsive workers, excludes slow workers from the last tasks, and has blocks reassigned when a
task cannot fetch one.
"""

import functools
import itertools
import math
import pickle
import time
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle
from distributed import Future

from dtrees_cluster import messages
from dtrees_cluster.config import RetryCounter
from dtrees_cluster.dask_compat import TaskStatus
from dtrees_cluster.membership import WorkerError, WorkerHandle, WorkerRegistry, WorkerRemoved
from dtrees_cluster.placement import BlockAssigner
from dtrees_cluster.protocol import Task
from dtrees_cluster.scheduler_client import SchedulerClient
from dtrees_cluster.statistics import JobStatistics
from dtrees_cluster.straggler_filter import StragglerFilter
from dtrees_cluster.task_gate import run_task

#: Below Dask's default of 0, so that the user's tasks and reading tasks wait for one task at most.
_TASK_PRIORITY = -1
#: Limits the results that the scheduler holds at a time. A larger result is fetched alone.
_MAX_FETCH_BYTES = 16 * 2**20


class TaskMap:
    """Runs the tasks of one `map` call, in attempts between which blocks are reassigned."""

    def __init__(
        self,
        tasks: Iterable[Task[Any]],
        client: SchedulerClient,
        registry: WorkerRegistry,
        assigner: BlockAssigner,
        worker_timeout: float,
        statistics: JobStatistics,
    ) -> None:
        self._client, self._registry, self._assigner = client, registry, assigner
        self._worker_timeout, self._statistics = worker_timeout, statistics
        #: The pickled tasks whose results have not been yielded, by index.
        self._pending_tasks = dict(enumerate(map(cloudpickle.dumps, tasks)))
        self._map_id = client.create_group_name("grow")
        self._futures: dict[int, Future] = {}
        self._retry_counter = RetryCounter(lambda indices: f"the tasks with indices {indices}")
        #: The active workers whose task gate was opened in this attempt, by address.
        self._ready_workers: dict[str, WorkerHandle] = {}
        self._removed_addresses: set[str] = set()
        #: The time since which each of the scheduler's other workers has not been ready.
        self._unready_since: dict[str, float] = {}
        self._straggler_filter = StragglerFilter(assigner.get_relative_speed)
        #: The addresses to which tasks are restricted, or None.
        self._allowed_addresses: list[str] | None = None
        #: The tasks that each paused worker runs outside Dask, and the outcomes that have arrived.
        self._direct_indices: dict[WorkerHandle, list[int]] = {}
        self._outcomes: dict[int, bytes] = {}
        #: Whether the attempt only waits for the tasks that have started.
        self._is_draining = False
        self._peer_failure_reason = ""

    def iter_results(self) -> Iterator[Any]:
        try:
            while self._pending_tasks:
                self._assigner.update_assignments(use_new_workers=True)
                self._is_draining, self._peer_failure_reason = False, ""
                self._ready_workers.clear()
                yield from self._run_attempt()
                if self._peer_failure_reason:
                    self._retry_counter.record_peer_failure(self._peer_failure_reason)
                self._registry.double_timeout()
        finally:
            while self._futures:
                self._futures.popitem()[1].release()

    def _run_attempt(self) -> Iterator[Any]:
        while self._pending_tasks and (self._futures or not self._is_draining):
            self._prepare_new_workers()
            if not self._futures:
                self._update_restriction(self._client.fetch_paused_flags())
            if not self._is_draining:
                self._submit_missing_tasks()
            self._poll_event()
            statuses = self._client.fetch_statuses(self._futures)
            self._release_blocked_tasks(statuses)
            yield from self._consume_outcomes()
            for indices in self._batch_finished_tasks(statuses):
                self._fetch_outcomes(indices, {statuses[index].address for index in indices})
                yield from self._consume_outcomes()

    def _prepare_new_workers(self) -> None:
        """Open the gate of each worker that has become active, or start draining."""
        workers = self._registry.active_workers
        new_workers = [worker for worker in workers if worker.address not in self._ready_workers]
        # A new worker fetches blocks, which it must not request from a lost worker.
        self._is_draining |= not workers or bool(new_workers and self._registry.has_lost_workers)
        for worker in new_workers:
            if not self._is_draining and not worker.is_busy:
                addresses = self._assigner.source_addresses
                worker.set_assignment(
                    messages.BlockAssignment(worker.assignment.block_indices, addresses)
                )
                self._open_gate(worker, [])

    def _open_gate(self, worker: WorkerHandle, direct_indices: list[int]) -> None:
        direct_tasks = {index: self._pending_tasks[index] for index in direct_indices}
        action = messages.RunTasks(self._map_id, direct_tasks)
        self._registry.send_request(worker, action)
        self._ready_workers[worker.address] = worker
        self._direct_indices[worker] = direct_indices

    def _submit_missing_tasks(self) -> None:
        indices = sorted(self._pending_tasks.keys() - self._futures.keys())
        calls = (functools.partial(run_task, self._map_id, self._pending_tasks[i]) for i in indices)
        futures = self._client.submit_calls(
            self._map_id, calls, workers=self._allowed_addresses, priority=_TASK_PRIORITY
        )
        self._futures.update(zip(indices, futures, strict=True))

    def _poll_event(self) -> None:
        match self._registry.poll_event():
            case worker, messages.RemoteResult(outcomes):
                self._direct_indices.pop(worker, None)
                self._outcomes.update(outcomes)
            case worker, WorkerRemoved():
                self._removed_addresses.add(worker.address)
                self._retry_counter.record_worker_failure(self._direct_indices.pop(worker, ()))
        self._ready_workers = {
            address: worker
            for address, worker in self._ready_workers.items()
            if worker.is_active and worker.n_threads
        }

    def _has_started(self, status: TaskStatus) -> bool:
        return status.address in self._ready_workers and (status.is_executing or status.is_finished)

    def _release_blocked_tasks(self, statuses: dict[int, TaskStatus]) -> None:
        """Release the tasks that failed or cannot run, so that they are submitted again."""
        is_paused = self._client.fetch_paused_flags()
        unusable_addresses = self._find_unusable_addresses(is_paused)
        has_new_restriction = self._update_restriction(is_paused)
        if any(status.address in unusable_addresses for status in statuses.values()):
            self._registry.double_timeout()  # The task itself may have blocked the heartbeats.
        for index, status in statuses.items():
            # Releasing a task that Dask is about to rerun could leave a worker death uncounted.
            is_rerun = status.n_worker_deaths and status.address in self._ready_workers
            must_move = is_paused.get(status.address or "") or (
                (self._is_draining or has_new_restriction) and not is_rerun
            )
            if (
                self._futures[index].status in ("error", "cancelled")
                or status.address in unusable_addresses
                or (must_move and not self._has_started(status))
            ):
                self._futures.pop(index).release()
                # The job may learn of a worker's death before Dask counts it.
                has_new_death = status.address in self._removed_addresses
                for _ in range(status.n_worker_deaths + has_new_death):
                    self._retry_counter.record_worker_failure([index])
        if not self._is_draining and all(map(is_paused.get, self._ready_workers)):
            self._run_on_paused_workers(statuses)

    def _update_restriction(self, is_paused: dict[str, bool]) -> bool:
        """Set `_allowed_addresses`, and return whether it changed."""
        workers, old_addresses = self._ready_workers.values(), self._allowed_addresses
        stragglers = self._straggler_filter.find_excluded_workers(
            [worker for worker in workers if not is_paused.get(worker.address)],
            len(self._pending_tasks),
        )
        addresses = sorted(worker.address for worker in workers if worker not in stragglers)
        is_restricted = stragglers or self._find_unusable_addresses(is_paused)
        self._allowed_addresses = addresses if is_restricted else None
        return self._allowed_addresses != old_addresses

    def _find_unusable_addresses(self, addresses: Iterable[str]) -> set[str]:
        """Return the workers that are unresponsive, rejected, or not ready within the timeout."""
        now, timeout = time.monotonic(), self._worker_timeout
        self._unready_since = {
            address: self._unready_since.get(address, now)
            for address in addresses
            if address not in self._ready_workers
        }
        unresponsive_workers = (
            worker for worker in self._registry.workers if worker.heartbeat_age > timeout
        )
        for worker in (*unresponsive_workers, *self._registry.rejection_reasons):
            if worker.address in self._unready_since:
                self._unready_since[worker.address] = -math.inf
        return {address for address, since in self._unready_since.items() if now - since > timeout}

    def _run_on_paused_workers(self, statuses: dict[int, TaskStatus]) -> None:
        """Run one task per thread outside Dask, which starts none while all workers are paused.

        The job's own memory may cause the pause, which then lasts until the job ends.
        """
        workers = list(self._ready_workers.values())
        if self._outcomes or any(worker.is_busy for worker in workers):
            return
        indices = (index for index, status in statuses.items() if not self._has_started(status))
        for worker in workers:
            if direct_indices := list(itertools.islice(indices, worker.n_threads)):
                self._open_gate(worker, direct_indices)

    def _batch_finished_tasks(self, statuses: dict[int, TaskStatus]) -> Iterator[list[int]]:
        batch: list[int] = []
        n_bytes = 0
        for index, status in statuses.items():
            if index in self._futures and status.is_finished and self._has_started(status):
                if batch and n_bytes + status.n_bytes > _MAX_FETCH_BYTES:
                    yield batch
                    batch, n_bytes = [], 0
                batch.append(index)
                n_bytes += status.n_bytes
        if batch:
            yield batch

    def _fetch_outcomes(self, indices: list[int], addresses: set[str | None]) -> None:
        def has_lost_holder() -> bool:
            self._poll_event()
            return not addresses <= self._ready_workers.keys()

        futures = {index: self._futures[index] for index in indices if index in self._futures}
        if outcomes := self._client.fetch_results(list(futures.values()), has_lost_holder):
            self._outcomes.update(zip(futures, outcomes, strict=True))

    def _consume_outcomes(self) -> Iterator[Any]:
        while self._outcomes:
            index, outcome = self._outcomes.popitem()
            if index not in self._pending_tasks:
                continue
            if index in self._futures:
                self._futures.pop(index).release()
            n_bytes = len(outcome)
            self._registry.task_result_bytes += n_bytes
            match outcome := pickle.loads(outcome):
                case messages.PeerLost(reason):
                    self._is_draining, self._peer_failure_reason = True, reason
                case messages.RemoteError():
                    raise WorkerError(outcome)
                case messages.TaskResult(value, address, seconds, usage):
                    self._statistics.record_task(address, seconds, usage, n_bytes)
                    if worker := self._ready_workers.get(address):
                        self._straggler_filter.record_task(worker, seconds)
                    del self._pending_tasks[index]
                    self._retry_counter.n_peer_failures = 0
                    self._registry.reset_timeout()
                    yield value
