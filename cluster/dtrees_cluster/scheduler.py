"""The scheduler's side of a job.

`JobsPlugin` starts a `JobSupervisor` for each submission, which connects every worker and runs the
driver on a thread.
"""

import asyncio
import contextlib
import math
import pickle
import threading
import uuid
from collections.abc import Awaitable
from typing import Any

import cloudpickle
from dask.system import CPU_COUNT
from distributed import Scheduler, SchedulerPlugin

from dtrees_cluster import dask_compat
from dtrees_cluster.admission import AdmissionQueue
from dtrees_cluster.comm import (
    HEARTBEAT_INTERVAL_SECONDS,
    CommEndpoint,
    Connection,
    ConnectionClosedError,
)
from dtrees_cluster.dashboard import DashboardReporter
from dtrees_cluster.event_queue import EventQueue
from dtrees_cluster.events import observe_events
from dtrees_cluster.membership import (
    WorkerError,
    WorkerHandle,
    WorkerRegistry,
)
from dtrees_cluster.messages import (
    JobSubmission,
    RemoteError,
    RemoteResult,
)
from dtrees_cluster.placeholder_tasks import PlaceholderTasks
from dtrees_cluster.scheduler_client import SchedulerClient
from dtrees_cluster.thread_pool import SpinThreadPool
from dtrees_cluster.worker_group import DaskWorkerGroup

SUBMIT_TOPIC = "submit"
#: A job requests one worker per `_TARGET_BLOCKS_PER_WORKER` blocks from an adaptive cluster: at
#: least `_MIN_TARGET_WORKERS`, but no more workers than blocks.
_MIN_TARGET_WORKERS = 4
_TARGET_BLOCKS_PER_WORKER = 32


class JobsPlugin(SchedulerPlugin):
    """Accepts job submissions, and prevents an adaptive cluster from scaling down during a job."""

    name = "dtrees"
    idempotent = True

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._supervisors: dict[asyncio.Task[None], JobSupervisor] = {}
        self._endpoint = CommEndpoint.from_server(scheduler)
        self._admission_queue = AdmissionQueue(scheduler)
        # Awaiting here would let a concurrent registration start a second plugin.
        self._client_task = asyncio.create_task(SchedulerClient.connect(scheduler))
        self._endpoint.accept_callbacks[SUBMIT_TOPIC] = self._start_job

    async def before_close(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.client_connection.close()
        await asyncio.gather(*self._supervisors)
        await (await self._client_task).close()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self._notify_supervisors()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        self._notify_supervisors()

    def valid_workers_downscaling(self, scheduler: Scheduler, workers: list[Any]) -> list[Any]:
        # This covers a new worker until its placeholder task has started.
        return [] if self._supervisors else workers

    def _notify_supervisors(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.state_changed.set()

    def _start_job(self, client_connection: Connection) -> None:
        if self._client_task.done() and self._client_task.exception():
            self._client_task = asyncio.create_task(SchedulerClient.connect(self._scheduler))
        supervisor = JobSupervisor(self._scheduler, self._admission_queue, client_connection)
        task = asyncio.create_task(supervisor.run(self._client_task))
        self._supervisors[task] = supervisor
        task.add_done_callback(self._supervisors.pop)


class JobSupervisor:
    """Manages one job, for the lifetime of the connection to its client."""

    def __init__(
        self, scheduler: Scheduler, admission_queue: AdmissionQueue, client_connection: Connection
    ) -> None:
        self.client_connection = client_connection
        #: Set when a worker joins or leaves, or the client disconnects.
        self.state_changed = asyncio.Event()
        self._scheduler = scheduler
        self._endpoint = CommEndpoint.from_server(scheduler)
        self._admission_queue = admission_queue
        self._job_id = uuid.uuid4().hex
        self._workers: dict[str, WorkerHandle] = {}
        self._events = EventQueue()
        self._client_timeout = math.inf
        self._target_worker_count = 0

    async def run(self, client_task: Awaitable[SchedulerClient]) -> None:
        """Start the driver's thread, then monitor the workers and the client's heartbeats."""
        connection = self.client_connection
        try:
            self._scheduler_client = await client_task
        except BaseException:
            connection.close()
            raise
        placeholder_tasks = PlaceholderTasks(self._scheduler_client)
        connection.add_close_callback(lambda: self._endpoint.call_soon(self.state_changed.set))
        self._sync_workers()
        threading.Thread(target=self._serve_client, name="dtrees-driver", daemon=True).start()
        try:
            while not connection.is_closed and connection.heartbeat_age <= self._client_timeout:
                self.state_changed.clear()
                self._sync_workers()
                if self._target_worker_count:
                    thread_counts = dask_compat.get_thread_counts(self._scheduler)
                    placeholder_tasks.update(thread_counts, self._target_worker_count)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self.state_changed.wait(), HEARTBEAT_INTERVAL_SECONDS)
        finally:
            connection.close()
            self._events.put(None)
            for worker in self._workers.values():
                worker.close()
            placeholder_tasks.release()

    def _sync_workers(self) -> None:
        """Keep one open handle for each of the scheduler's workers."""
        heartbeat_ages = dask_compat.get_heartbeat_ages(self._scheduler)
        for address, worker in list(self._workers.items()):
            if worker.is_closed or address not in heartbeat_ages:
                self._workers.pop(address).close()
        for address, heartbeat_age in heartbeat_ages.items():
            if address not in self._workers:
                self._workers[address] = WorkerHandle(address, self._events, heartbeat_age)
                self._workers[address].start(self._endpoint, self._job_id)

    def _serve_client(self) -> None:
        connection = self.client_connection
        with (
            contextlib.suppress(ConnectionClosedError),
            contextlib.closing(self._events),
            contextlib.closing(connection),
        ):
            connection.send(self._run_job(connection.receive()))
            connection.receive()  # Wait for the client to receive the result and disconnect.

    def _run_job(self, submission: JobSubmission) -> RemoteResult | RemoteError:
        n_blocks = len(submission.block_costs)
        n_workers = max(math.ceil(n_blocks / _TARGET_BLOCKS_PER_WORKER), _MIN_TARGET_WORKERS)
        # The dashboard draws a request for more workers in red, which looks like an error.
        self._target_worker_count = 1 if submission.has_fixed_size else min(n_blocks, n_workers)
        self._client_timeout = submission.config.client_timeout
        try:
            with observe_events(self.client_connection.send):
                return RemoteResult(self._run_driver(submission))
        except WorkerError as error:
            return error.remote_error
        except BaseException as error:
            return RemoteError.from_exception(error, "the scheduler")

    def _run_driver(self, submission: JobSubmission) -> bytes:
        registry = WorkerRegistry(submission, self._events)
        reporter = DashboardReporter(self._scheduler, self._endpoint, self._job_id)
        thread_pool = SpinThreadPool(CPU_COUNT)
        self.client_connection.add_close_callback(thread_pool.cancelled.set)
        with (
            contextlib.closing(thread_pool),
            self._admission_queue.admit_job(
                registry, submission.has_capacity, thread_pool.cancelled
            ),
        ):
            worker_group = DaskWorkerGroup(
                submission,
                registry,
                self.client_connection,
                thread_pool,
                reporter,
                self._scheduler_client,
            )
            try:
                result = cloudpickle.dumps(pickle.loads(submission.driver)(worker_group))
                worker_group.close_contexts()
                worker_group.statistics.emit_totals()
                return result
            finally:
                reporter.record_end(
                    steps=worker_group.statistics.n_steps,
                    bytes_received=registry.bytes_received,
                    workers_lost=registry.n_lost_workers,
                )
