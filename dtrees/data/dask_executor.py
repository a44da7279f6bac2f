"""The task executor for Dask clusters, and cluster-wide cleanup of temporary blocks.

Tasks are ordinary Dask tasks, so Dask reruns the tasks of a worker that dies. Dask waits five
minutes for an unresponsive worker, however, so `WorkerMonitor` detects such workers earlier and
`DaskExecutor` resubmits their tasks.
"""

import asyncio
import contextlib
import functools
import importlib.metadata
import itertools
import math
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import pyarrow as pa
from distributed import Client, Future, KilledWorker, Scheduler, SchedulerPlugin, get_worker

from dtrees.data.allocator import call_with_limited_retention, release_if_grown
from dtrees.data.matrix import count_bytes, is_matrix
from dtrees.data.memory_planner import (
    MIN_BYTES_PER_THREAD,
    MIN_SUGGESTED_BUDGET,
    compute_block_bytes,
)
from dtrees.data.streams import LazyPartition
from dtrees.data.task_executor import (
    MAX_ATTEMPTS,
    POLL_INTERVAL_SECONDS,
    TaskSpec,
    describe_reading,
    make_delayed_task,
)
from dtrees.data.temporary_blocks import release_store
from dtrees_cluster.config import DISTRIBUTION, ClusterConfig, check_version_and_install
from dtrees_cluster.cpu_probe import find_starved_workers
from dtrees_cluster.dask_compat import run_on_all_workers
from dtrees_cluster.errors import NoWorkersError, RepeatedFaultError, SchedulerLostError
from dtrees_cluster.remote import (
    call_ignoring_errors,
    call_with_timeout,
    get_worker_info,
    release_task_thread,
    require_running,
)
from dtrees_storage.progress import start_tasks
from dtrees_storage.resources import check_budget, parse_bytes

#: Limits the size of the data that the client scatters for one batch of tasks.
_SCATTER_BYTES_PER_WORKER = 64 * 2**20
#: From this many bytes to scatter per worker, all workers are first probed for CPU starvation.
_MIN_PROBED_BYTES_PER_WORKER = 32 * 2**20
#: The memory limit, in bytes, that is assumed for a worker without a `memory_limit`.
_DEFAULT_MEMORY_LIMIT = 4 * 2**30
#: The fraction of a worker's memory limit that tasks may use. The remainder is for imported modules
#: and the partitions that Dask stores.
_MEMORY_LIMIT_FRACTION = 0.3
#: How long the client waits for cleanup. An unresponsive worker cleans up when it resumes.
_CLEANUP_TIMEOUT_SECONDS = 3

# Strong references to running cleanup tasks, because the event loop keeps only weak references.
_cleanup_tasks: set[asyncio.Task[Any]] = set()

# On a worker, the semaphores of the tasks that are running, by worker address and executor id.
_semaphores: WeakValueDictionary[tuple[str, str], threading.Semaphore] = WeakValueDictionary()
_semaphores_lock = threading.Lock()

#: The scheduler's description of a worker, with "nthreads", "memory_limit" and "last_seen".
type WorkerInfo = dict[str, Any]


class _TaskLimit(NamedTuple):
    """The maximum number of one executor's tasks that each worker runs at a time."""

    executor_id: str
    max_tasks: int

    def get_semaphore(self) -> threading.Semaphore:
        key = (get_worker().address, self.executor_id)
        with _semaphores_lock:
            return _semaphores.setdefault(key, threading.Semaphore(self.max_tasks))


class WorkerMonitor:
    """Detects paused workers, and those whose heartbeat is older than `dtrees.worker-silence`.

    A paused worker starts no task and accepts no scattered data, but still serves its blocks.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._config = ClusterConfig.from_dask_config()
        #: The workers that the latest call of `get_responsive_workers` omitted.
        self.unresponsive_workers: set[str] = set()
        #: The local time at which each (address, last_seen) heartbeat was first observed.
        self._heartbeat_seen_at: dict[tuple[str, float], float] = {}
        #: For each responsive worker that is paused, the local time at which that was first seen.
        self._pause_seen_at: dict[str, float] = {}

    def get_responsive_workers(self) -> dict[str, WorkerInfo]:
        workers, now = get_worker_info(self._client), time.monotonic()
        heartbeats = [(address, info["last_seen"]) for address, info in workers.items()]
        self._heartbeat_seen_at = {
            heartbeat: self._heartbeat_seen_at.get(heartbeat, now) for heartbeat in heartbeats
        }
        newest_heartbeat = max((last_seen for _, last_seen in heartbeats), default=0)
        # The lag behind the newest heartbeat detects an unresponsive worker at the first poll. If
        # all workers are unresponsive, none lags, so the local clock is checked too.
        self.unresponsive_workers = {
            address
            for (address, last_seen), seen_at in self._heartbeat_seen_at.items()
            if max(newest_heartbeat - last_seen, now - seen_at) > self._config.worker_timeout
        }
        for address in self.unresponsive_workers:
            del workers[address]
        self._pause_seen_at = {
            address: self._pause_seen_at.get(address, now)
            for address, info in workers.items()
            if info["status"] == "paused"
        }
        return workers

    def has_long_pause(self, addresses: Iterable[str]) -> bool:
        """Return whether one of the workers has been paused for `dtrees.worker-silence`."""
        now = time.monotonic()
        return any(
            now - self._pause_seen_at.get(address, now) > self._config.worker_timeout
            for address in addresses
        )

    def wait_for_workers(
        self, restrictions: Collection[frozenset[str]] = ()
    ) -> dict[str, WorkerInfo]:
        """Return the responsive workers that are not paused, or raise `NoWorkersError`.

        Wait until there is one, and while all those of a set in `restrictions` are paused.
        """
        deadline = time.monotonic() + self._config.wait_for_workers
        with contextlib.ExitStack() as stack:
            for n_polls in itertools.count():
                workers = self.get_responsive_workers()
                for address in self._pause_seen_at:
                    del workers[address]
                if workers and not any(
                    allowed.isdisjoint(workers) and not allowed.isdisjoint(self._pause_seen_at)
                    for allowed in restrictions
                ):
                    return workers
                if not n_polls:  # A pending task makes an adaptive cluster start a worker.
                    stack.callback(self._client.submit(int, pure=False).release)
                if time.monotonic() > deadline:
                    break
                time.sleep(POLL_INTERVAL_SECONDS)
        raise NoWorkersError.from_timeout(self._config.wait_for_workers, len(self._pause_seen_at))

    def call_while_responsive(
        self, workers: Iterable[str], method: Callable[..., Any], *arguments: Any
    ) -> Any:
        """Call `method` of the client. Raise `CancelledError` if any of `workers` times out."""

        def check_workers() -> None:
            if not self.get_responsive_workers().keys() >= set(workers):
                raise CancelledError

        return call_with_timeout(
            self._client, method, *arguments, timeout=math.inf, on_poll=check_workers
        )


class DaskExecutor:
    """A `TaskExecutor` that tolerates workers that die, become unresponsive or join."""

    def __init__(
        self,
        client: Client,
        memory_budget: int | str | None,
        column_bytes: int = 0,
        reserved_bytes: int = 0,
    ) -> None:
        """Exclude `reserved_bytes` of each worker's `memory_budget` from its tasks."""
        release_task_thread()
        self._client, self._memory_budget = client, memory_budget
        self._monitor = WorkerMonitor(client)
        #: Workers that have been unresponsive at any time. Each causes at most one resubmission,
        #: because a worker that is only slow could otherwise prevent all progress.
        self._skipped_workers: set[str] = set()
        #: Whether the current batch omits workers because they lack CPU time.
        self._has_starved_workers = False
        workers = self._monitor.wait_for_workers().values()
        self._check_versions()
        thread_counts = [info["nthreads"] for info in workers]
        self._task_limit: _TaskLimit | None = None
        if memory_budget is None:
            self.task_budget_bytes = min(
                _compute_default_task_budget(info, column_bytes) for info in workers
            )
        else:
            max_tasks, self.task_budget_bytes = _divide_worker_budget(
                parse_bytes(memory_budget), max(thread_counts), column_bytes, reserved_bytes
            )
            self._task_limit = _TaskLimit(secrets.token_hex(16), max_tasks)
            thread_counts = [min(n_threads, max_tasks) for n_threads in thread_counts]
        self.n_threads = sum(thread_counts)
        # A worker holds the scattered data both as received and as deserialized.
        worker_budget = self.task_budget_bytes * min(thread_counts)
        self._scatter_bytes_per_worker = min(_SCATTER_BYTES_PER_WORKER, worker_budget // 8)

    def run_tasks(self, phase: str, tasks: Sequence[TaskSpec]) -> list[Any]:
        results: dict[int, Any] = {}
        n_failures, self._progress = 0, start_tasks(len(tasks), f"{phase} task")
        starved_workers: Collection[str] | None = None
        while len(results) < len(tasks):
            # Update `_skipped_workers` before `wait_for_workers` too, because that call removes the
            # workers that have resumed from `unresponsive_workers`.
            self._skipped_workers |= self._monitor.unresponsive_workers
            restrictions = {
                task.workers
                for index, task in enumerate(tasks)
                if task.workers and index not in results
            }
            workers = list(self._monitor.wait_for_workers(restrictions))
            self._skipped_workers |= self._monitor.unresponsive_workers
            if starved_workers is None:
                starved_workers = self._find_starved_workers(tasks, len(workers))
            avoided_workers = set(starved_workers).difference(*restrictions)
            workers = [worker for worker in workers if worker not in avoided_workers] or workers
            self._has_starved_workers = bool(avoided_workers)
            n_finished = len(results)
            batch = _select_batch(tasks, results, len(workers) * self._scatter_bytes_per_worker)
            self._run_batch(phase, batch, workers, results)
            n_failures = 0 if len(results) > n_finished else n_failures + 1
            if n_failures == MAX_ATTEMPTS:
                raise RepeatedFaultError(
                    f"The {phase} tasks were cancelled in {MAX_ATTEMPTS} consecutive attempts. If "
                    "the data was scattered to a worker that has since died, scatter it again."
                )
        return [results[index] for index in range(len(tasks))]

    def run_on_workers[Result](
        self, function: Callable[..., Result], *arguments: Any, worker: str | None = None
    ) -> dict[str, Result]:
        responsive_workers = self._monitor.get_responsive_workers()
        workers = [address for address in responsive_workers if worker in (None, address)]
        responses = self._collect_responses(workers, _run_in_thread, function, *arguments)
        return {address: _unwrap_response(response) for address, response in responses.items()}

    def _find_starved_workers(self, tasks: Sequence[TaskSpec], n_workers: int) -> Collection[str]:
        """Return the workers that would receive scattered data, and later export it, slowly."""
        n_bytes = sum(sum(map(_count_argument_bytes, task.arguments)) for task in tasks)
        if n_workers < 2 or not n_bytes:
            return ()
        is_large_job = n_bytes >= _MIN_PROBED_BYTES_PER_WORKER * n_workers
        client = self._client
        return call_with_timeout(
            client, client.run_on_scheduler, find_starved_workers, is_large_job=is_large_job
        )

    def _collect_responses(
        self, workers: list[str], function: Callable[..., Any], *arguments: Any
    ) -> dict[str, Any]:
        """Call `function` on `workers`, and return each result or exception by worker address.

        Workers that are unresponsive, or whose call fails with `OSError`, are omitted.
        """
        while workers:
            with contextlib.suppress(CancelledError):
                run_function = functools.partial(
                    self._client.run, workers=workers, on_error="return"
                )
                responses = self._monitor.call_while_responsive(
                    workers, run_function, function, *arguments
                )
                return {
                    address: response
                    for address, response in responses.items()
                    if not isinstance(response, OSError)
                }
            responsive = self._monitor.get_responsive_workers()
            workers = [address for address in responsive if address in workers]
        return {}

    def _check_versions(self) -> None:
        """Raise `PackageMismatchError` unless the scheduler and workers have this dtrees version.

        This runs before any task is submitted, because a task that cannot be unpickled may crash
        its worker.
        """
        run_on_scheduler = functools.partial(
            call_with_timeout, self._client, self._client.run_on_scheduler
        )
        check_version_and_install("The scheduler", run_on_scheduler, lambda: None)
        workers = list(self._monitor.get_responsive_workers())
        versions = self._collect_responses(workers, importlib.metadata.version, DISTRIBUTION)
        for address, version in versions.items():
            get_version = functools.partial(_unwrap_response, version)
            check_version_and_install(f"Worker {address}", get_version, lambda: None)

    def _run_batch(
        self, phase: str, batch: dict[int, TaskSpec], workers: list[str], results: dict[int, Any]
    ) -> None:
        """Add the results of `batch` to `results`. Return early if tasks must be resubmitted."""
        task_indices: dict[Future, int] = {}
        done_queue: SimpleQueue[Future] = SimpleQueue()
        try:
            arguments = self._scatter_large_arguments(batch, workers)
            required_workers = self._submit_tasks(phase, batch, arguments, workers, task_indices)
            for future in task_indices:
                future.add_done_callback(done_queue.put)
            while not results.keys() >= batch.keys():
                if futures := _drain_queue(done_queue):
                    values = self._monitor.call_while_responsive(
                        workers, self._client.gather, futures
                    )
                    results.update(zip(map(task_indices.__getitem__, futures), values, strict=True))
                    self._progress.advance(len(futures))
                elif self._is_stalled(required_workers) or self._monitor.has_long_pause(workers):
                    return
        except KilledWorker as error:
            raise RepeatedFaultError(
                f"Task {error.task} killed every worker that ran it, most likely by running out "
                "of memory. Use smaller partitions, or workers with a higher memory_limit."
            ) from error
        except CancelledError:
            require_running(self._client)
        finally:
            if pending_futures := [
                future for future in task_indices if task_indices[future] not in results
            ]:
                call_ignoring_errors(self._client, self._client.cancel, pending_futures)

    def _is_stalled(self, required_workers: set[str]) -> bool:
        """Return whether tasks may be waiting for a worker that has left or stopped responding.

        An unresponsive worker is ignored if it is already in `_skipped_workers`.
        """
        responsive = self._monitor.get_responsive_workers().keys()
        unresponsive = self._monitor.unresponsive_workers
        connected = responsive | unresponsive
        return not (
            connected and required_workers <= connected and unresponsive <= self._skipped_workers
        )

    def _scatter_large_arguments(
        self, batch: dict[int, TaskSpec], workers: list[str]
    ) -> dict[int, list[Any]]:
        """Return each task's arguments, with tables and matrices replaced by scattered futures.

        Tasks are assigned round-robin to `workers`. The data is scattered because embedding it in
        the task graph would overload the scheduler.
        """
        arguments = {index: list(task.arguments) for index, task in batch.items()}
        for worker_index, worker in enumerate(workers):
            slots = [
                (task_arguments, argument_index)
                for task_arguments in list(arguments.values())[worker_index :: len(workers)]
                for argument_index, argument in enumerate(task_arguments)
                if _is_large_argument(argument)
            ]
            if not slots:
                continue
            release_if_grown(compute_block_bytes(self.task_budget_bytes // 2))
            values = [_load_argument(task_arguments[index]) for task_arguments, index in slots]
            scatter = functools.partial(
                self._client.scatter, workers=[worker], hash=False, timeout=1
            )
            try:
                futures = self._monitor.call_while_responsive([worker], scatter, values)
            except SchedulerLostError:
                raise
            except (OSError, KeyError) as error:
                raise CancelledError from error  # The worker has just died.
            for (task_arguments, argument_index), future in zip(slots, futures, strict=True):
                task_arguments[argument_index] = future
            values.clear()  # Dask's reference cycles keep the list alive.
        return arguments

    def _submit_tasks(
        self,
        phase: str,
        batch: dict[int, TaskSpec],
        arguments: dict[int, list[Any]],
        workers: list[str],
        task_indices: dict[Future, int],
    ) -> set[str]:
        """Add the futures to `task_indices`. Return the workers to which tasks are restricted."""
        # An empty set means no restriction, which lets Dask move a task to any worker.
        is_restricted = self._has_starved_workers or self._monitor.unresponsive_workers
        default_workers = frozenset(workers if is_restricted else ())
        indices_by_restriction = defaultdict(list)
        for index, task in batch.items():
            allowed_workers = (task.workers or frozenset()).intersection(workers) or default_workers
            indices_by_restriction[allowed_workers].append(index)
        for allowed_workers, indices in indices_by_restriction.items():
            delayed_tasks = [
                make_delayed_task(
                    phase,
                    functools.partial(
                        _call_within_budget,
                        self._memory_budget,
                        self._task_limit,
                        batch[i].function,
                    ),
                    arguments[i],
                )
                for i in indices
            ]
            futures = self._client.compute(delayed_tasks, workers=list(allowed_workers) or None)
            task_indices.update(zip(futures, indices, strict=True))
        return set().union(*indices_by_restriction)


def _compute_default_task_budget(worker_info: WorkerInfo, column_bytes: int) -> int:
    memory_limit = worker_info["memory_limit"] or _DEFAULT_MEMORY_LIMIT
    thread_budget = int(_MEMORY_LIMIT_FRACTION * memory_limit) // worker_info["nthreads"]
    return max(thread_budget - column_bytes, 2 * MIN_BYTES_PER_THREAD)


def _divide_worker_budget(
    worker_budget: int, n_threads: int, column_bytes: int, reserved_bytes: int
) -> tuple[int, int]:
    """Return how many tasks a worker with `n_threads` may run at a time, and the budget of each."""
    min_task_bytes = MIN_BYTES_PER_THREAD + column_bytes
    purpose = describe_reading(column_bytes)
    check_budget(worker_budget, reserved_bytes + min_task_bytes, purpose, MIN_SUGGESTED_BUDGET)
    max_tasks = min(n_threads, (worker_budget - reserved_bytes) // min_task_bytes)
    return max_tasks, (worker_budget - reserved_bytes) // max_tasks - column_bytes


def _call_within_budget[Result](
    memory_budget: int | str | None,
    task_limit: _TaskLimit | None,
    function: Callable[..., Result],
    *arguments: Any,
) -> Result:
    """Call a Dask task's `function`, once its worker runs fewer tasks than `task_limit` allows."""
    with task_limit.get_semaphore() if task_limit else contextlib.nullcontext():
        return call_with_limited_retention(memory_budget, function, *arguments)


async def _run_in_thread[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    """Call `function` without blocking the worker's event loop."""
    return await asyncio.to_thread(function, *arguments)


def _is_large_argument(argument: object) -> bool:
    return isinstance(argument, pa.Table | LazyPartition) or is_matrix(argument)


def _load_argument(argument: Any) -> Any:
    return argument.load_table() if isinstance(argument, LazyPartition) else argument


def _count_argument_bytes(argument: Any) -> int:
    if isinstance(argument, LazyPartition):
        return argument.n_bytes
    return count_bytes(argument) if _is_large_argument(argument) else 0


def _select_batch(
    tasks: Sequence[TaskSpec], results: dict[int, Any], available_bytes: int
) -> dict[int, TaskSpec]:
    """Select unfinished tasks until their large arguments total at least `available_bytes`."""
    batch = {}
    for index, task in enumerate(tasks):
        if index not in results and available_bytes > 0:
            batch[index] = task
            available_bytes -= sum(map(_count_argument_bytes, task.arguments))
    return batch


def _drain_queue(queue: SimpleQueue[Future]) -> list[Future]:
    """Return all queued futures, waiting up to `POLL_INTERVAL_SECONDS` for the first."""
    futures = []
    with contextlib.suppress(Empty):
        futures.append(queue.get(timeout=POLL_INTERVAL_SECONDS))
        while True:
            futures.append(queue.get_nowait())
    return futures


def _unwrap_response(response: Any, *_request: object) -> Any:
    """Return `response`, or raise it if it is an exception.

    `_request` is the function and arguments that `check_version_and_install` passes. They are
    ignored, because the call has already been made.
    """
    if isinstance(response, Exception):
        raise response
    return response


@contextlib.contextmanager
def release_on_exit(client: Client, token: str) -> Iterator[None]:
    """Release the temporary store `token` on every worker on exit, or if the client disconnects."""
    try:
        call_with_timeout(client, client.register_plugin, _CleanupPlugin(client.id, token))
        yield
    finally:
        call_ignoring_errors(client, client.run_on_scheduler, _run_cleanup, token)


class _CleanupPlugin(SchedulerPlugin):
    def __init__(self, client_id: str, token: str) -> None:
        self.name = _get_plugin_name(token)
        self._client_id = client_id
        self._token = token

    def valid_workers_downscaling(self, scheduler: Scheduler, workers: list[Any]) -> list[Any]:
        # Prevent downscaling: Dask does not track temporary blocks, so it considers the workers
        # that store them idle.
        return []

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client_id:
            _start_cleanup(scheduler, self._token)


def _get_plugin_name(token: str) -> str:
    return f"dtrees-cleanup-{token}"


async def _run_cleanup(token: str, dask_scheduler: Scheduler) -> None:
    await asyncio.wait([_start_cleanup(dask_scheduler, token)], timeout=_CLEANUP_TIMEOUT_SECONDS)


def _start_cleanup(scheduler: Scheduler, token: str) -> asyncio.Task[Any]:
    with contextlib.suppress(ValueError):
        scheduler.remove_plugin(_get_plugin_name(token))
    task = asyncio.create_task(run_on_all_workers(scheduler, _run_in_thread, release_store, token))
    _cleanup_tasks.add(task)
    task.add_done_callback(_cleanup_tasks.discard)
    return task
