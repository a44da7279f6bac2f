"""The scheduler's view of a job's workers: their state, connections and failure detection."""

import functools
import threading
import time
import uuid
from collections.abc import Sequence
from queue import Empty
from typing import Any, NamedTuple, cast

from distributed import Scheduler

from dtrees_cluster import dask_compat, messages
from dtrees_cluster.cancellation import JobCancelledError
from dtrees_cluster.comm import (
    CommEndpoint,
    Connection,
    ConnectionClosedError,
    Frames,
    serialize_message,
)
from dtrees_cluster.config import check_version_and_install
from dtrees_cluster.cpu_probe import CpuProbe
from dtrees_cluster.errors import PackageMismatchError
from dtrees_cluster.event_queue import EventQueue
from dtrees_cluster.events import logger
from dtrees_cluster.messages import (
    BlockAssignment,
    JobSubmission,
    ReductionRound,
    RemoteError,
    WorkerRequest,
)
from dtrees_cluster.worker import start_session

_REGISTRATION_TIMEOUT_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.1

#: A worker, and either a message from that worker or a WorkerAdded or WorkerRemoved event.
type WorkerEvent = tuple[WorkerHandle, Any]


class WorkerAdded(NamedTuple):
    """The first event for a worker, queued before the scheduler connects to it."""


class WorkerRemoved(NamedTuple):
    """Queued when a worker's connection closes or cannot be opened."""


class WorkerError(Exception):
    """Propagates a worker's exception through the driver without unpickling it."""

    def __init__(self, remote_error: RemoteError) -> None:
        super().__init__(remote_error.traceback_text)
        self.remote_error = remote_error


class WorkerHandle:
    """The scheduler's proxy for one worker in one job. Its messages arrive in `events`."""

    def __init__(self, address: str, events: EventQueue, initial_heartbeat_age: float) -> None:
        self.address = address
        self.is_closed = False
        self._events = events
        self._connection: Connection | None = None
        self._connected = threading.Event()
        self._start_time = time.monotonic()
        self._initial_heartbeat_age = initial_heartbeat_age
        self.endpoint: CommEndpoint
        self.cpu_probe: CpuProbe

        # Only the driver's thread uses the attributes below.
        self.has_opened_context = False
        #: The threads that the worker's context uses. With 0, the worker only exports blocks.
        self.n_threads = 0
        self.readable_block_indices: Sequence[int] = ()
        self.assignment = BlockAssignment((), ())
        self.is_assignment_sent = True
        self.n_updates_sent = 0
        self.sent_rounds: tuple[ReductionRound, ...] = ()
        #: Whether the worker has an open context and its heartbeats have not timed out.
        self.is_active = False
        #: Whether the scheduler is waiting for a response from the worker.
        self.is_busy = True

    @property
    def heartbeat_age(self) -> float:
        if self._connection:
            return self._connection.heartbeat_age
        return max(self._initial_heartbeat_age, time.monotonic() - self._start_time)

    @property
    def is_paused(self) -> bool:
        return dask_compat.is_worker_paused(cast("Scheduler", self.endpoint.node), self.address)

    @property
    def bytes_received(self) -> int:
        return self._connection.bytes_received if self._connection else 0

    def start(self, endpoint: CommEndpoint, job_id: str) -> None:
        self.endpoint, self.cpu_probe = endpoint, CpuProbe(endpoint, self.address)
        self._events.put((self, WorkerAdded()))
        args = (endpoint, job_id)
        threading.Thread(
            target=self._try_connect, args=args, name="dtrees-connect", daemon=True
        ).start()

    def set_assignment(self, assignment: BlockAssignment) -> None:
        self.assignment, self.is_assignment_sent = assignment, False

    def send(self, frames: Frames) -> None:
        """Send a serialized `WorkerRequest` without blocking."""
        assert self._connection
        self.is_busy = True
        self._events.send(self._connection, frames)

    def close(self) -> None:
        """Close the connection, which cancels the job on the worker. Thread-safe."""
        if not self.is_closed:
            self.is_closed = True
            self._events.put((self, WorkerRemoved()))
        self._connected.set()
        if self._connection:
            self._connection.close()

    def _try_connect(self, endpoint: CommEndpoint, job_id: str) -> None:
        try:
            self._connect(endpoint, job_id)
        except Exception as error:
            # A connection failure (OSError) only removes the worker. Other errors are reported,
            # including PackageMismatchError, which is a subclass of OSError. The handle then stays
            # open, because it would be replaced by a new one, which would fail in the same way.
            if isinstance(error, PackageMismatchError) or not isinstance(error, OSError):
                self._events.put((self, RemoteError.from_exception(error, "the scheduler")))
            else:
                self.close()

    def _connect(self, endpoint: CommEndpoint, job_id: str) -> None:
        """Start a session on the worker, and wait for it to connect back."""
        topic = uuid.uuid4().hex

        def run_remotely(*call_args: Any) -> Any:
            coroutine = dask_compat.run_on_worker(endpoint.node, self.address, *call_args)
            return endpoint.run_coroutine(coroutine, lambda: self.is_closed)

        install = functools.partial(run_remotely, start_session, job_id, topic)
        endpoint.accept_callbacks[topic] = self._accept_connection
        try:
            check_version_and_install(f"Worker {self.address}", run_remotely, install)
            self._connected.wait(_REGISTRATION_TIMEOUT_SECONDS)
        finally:
            del endpoint.accept_callbacks[topic]
        if self._connection is None:
            raise ConnectionClosedError

    def _accept_connection(self, connection: Connection) -> None:
        self._connection = connection
        self._events.add_connection(self, connection)
        connection.add_close_callback(self.close)
        if self.is_closed:
            connection.close()
        self._connected.set()


class WorkerRegistry:
    """Tracks the state of a job's workers by processing their events on the driver's thread.

    A worker whose heartbeats time out is deactivated, and its late response is discarded. If its
    heartbeats resume, it rejoins with no blocks, like a new worker. A false positive therefore
    costs time but cannot change a result.

    An error in opening a worker's context fails the job only before its first step. A worker that
    fails to open later is rejected: it is removed from `workers`, and the job continues.
    """

    def __init__(self, submission: JobSubmission, events: EventQueue) -> None:
        self.workers: list[WorkerHandle] = []
        #: The pickled updates of all `WorkerGroup.broadcast` calls, in order.
        self.update_log: list[bytes] = []
        #: The heartbeat age, in seconds, at which a worker is deactivated.
        self.timeout = submission.config.worker_timeout
        #: Whether an active worker was removed or deactivated since blocks were last assigned.
        self.has_lost_workers = False
        #: Whether a worker became active or changed its threads since blocks were last assigned.
        self.has_new_workers = False
        #: Whether blocks have been assigned.
        self.has_started = False
        #: The workers that disconnected after they had opened a context.
        self.lost_addresses: list[str] = []
        #: For each connected worker that the job cannot use, a sentence that gives the reason.
        self.rejection_reasons: dict[WorkerHandle, str] = {}
        #: The size of the task results, which arrive through Dask and not through a connection.
        self.task_result_bytes = 0
        self._bytes_from_lost_workers = 0
        self._submission = submission
        self._events = events
        self._unresponsive_workers: set[WorkerHandle] = set()
        self._next_check_time = 0.0

    @property
    def active_workers(self) -> list[WorkerHandle]:
        """The active workers that can run steps and tasks."""
        return [worker for worker in self.source_workers if worker.n_threads]

    @property
    def source_workers(self) -> list[WorkerHandle]:
        """The active workers, including those that can only export blocks."""
        return [worker for worker in self.workers if worker.is_active]

    @property
    def n_lost_workers(self) -> int:
        return len(self.lost_addresses)

    @property
    def bytes_received(self) -> int:
        connection_bytes = sum(worker.bytes_received for worker in self.workers)
        return self._bytes_from_lost_workers + connection_bytes + self.task_result_bytes

    def double_timeout(self) -> None:
        """Double `timeout` before a retry, in case the step itself blocked the heartbeats."""
        self.timeout *= 2

    def reset_timeout(self) -> None:
        self.timeout = self._submission.config.worker_timeout

    def lacks_first_update(self, worker: WorkerHandle) -> bool:
        """Return whether the worker's `n_threads` predates the update that can reduce it."""
        return bool(self.update_log) and not worker.n_updates_sent

    def send_request(self, worker: WorkerHandle, action: messages.WorkerAction) -> None:
        """Send `action` with any new assignment and any unsent updates."""
        worker.send(serialize_message(self._make_request(worker, action, worker.sent_rounds)))

    def send_step(
        self,
        workers: Sequence[WorkerHandle],
        action: messages.WorkerAction,
        rounds_by_rank: Sequence[tuple[ReductionRound, ...]],
    ) -> None:
        """Like `send_request` for each worker, but serialize equal requests only once."""
        frames_by_key: dict[object, Frames] = {}
        for worker, rounds in zip(workers, rounds_by_rank, strict=True):
            request = self._make_request(worker, action, rounds)
            is_shared = request.assignment is None and request.rounds is None
            key = len(request.updates) if is_shared else worker
            if key not in frames_by_key:
                frames_by_key[key] = serialize_message(request)
            worker.send(frames_by_key[key])

    def poll_event(self) -> WorkerEvent | None:
        """Process at most one event.

        Return the event if it is the response or the removal of an active worker, otherwise None.
        A `BlockList` response only updates the worker's state, and a `RemoteError` response raises
        WorkerError unless the worker is rejected.
        """
        if time.monotonic() > self._next_check_time:
            self._check_heartbeats()
        try:
            event = self._events.get(_POLL_INTERVAL_SECONDS)
        except Empty:
            return None
        if event is None:
            # Requeue the cancellation, so that later calls raise too.
            self._events.put(None)
            raise JobCancelledError
        return event if self._handle_event(*event) else None

    def drain_events(self) -> None:
        while self._events.wait_for_event(0):
            self.poll_event()

    def _make_request(
        self,
        worker: WorkerHandle,
        action: messages.WorkerAction,
        rounds: tuple[ReductionRound, ...],
    ) -> WorkerRequest:
        """Return a request with the worker's unsent state, and mark that state as sent."""
        updates: list[bytes] = []
        if not isinstance(action, messages.CloseContext):
            updates = self.update_log[worker.n_updates_sent :]
            worker.n_updates_sent += len(updates)
        assignment = None if worker.is_assignment_sent else worker.assignment
        new_rounds = None if rounds == worker.sent_rounds else rounds
        worker.is_assignment_sent, worker.sent_rounds = True, rounds
        return WorkerRequest(action, updates, assignment, new_rounds, self.timeout)

    def _handle_event(self, worker: WorkerHandle, message: object) -> bool:
        """Update the worker's state. Return whether `poll_event` must return the event."""
        match message:
            case WorkerAdded():
                self.workers.append(worker)
            case WorkerRemoved():
                return self._remove_worker(worker)
            case _ if worker.is_closed:
                pass  # WorkerRemoved may have preceded this message.
            case messages.RegisterWorker(n_threads):
                n_threads = self._submission.n_threads or n_threads
                self.send_request(worker, messages.OpenContext(self._submission.job, n_threads))
            case RemoteError() if worker in self._unresponsive_workers:
                # Its context may lack the request's updates, so it rejoins with a new context.
                worker.close()
            case _ if worker in self._unresponsive_workers:
                worker.is_busy = False
            case RemoteError() if self.has_started and not worker.is_active:
                self.workers.remove(worker)
                cause = message.traceback_text.rstrip().rpartition("\n")[2]
                self._reject_worker(worker, f"it failed to open the job ({cause})")
            case RemoteError():
                worker.is_busy = False
                raise WorkerError(message)
            case messages.BlockList() if self.lacks_first_update(worker):
                self.send_request(worker, messages.ListBlocks())
            case messages.BlockList():
                self._activate_worker(worker, message)
            case _:
                worker.is_busy = False
                return True
        return False

    def _activate_worker(self, worker: WorkerHandle, block_list: messages.BlockList) -> None:
        if not block_list.n_threads:
            self.has_lost_workers |= bool(worker.assignment.block_indices)
            reason = "its memory budget is too small for the plan of this fit"
            self._reject_worker(worker, reason)
        elif self.has_started and not worker.is_active:
            event = "is responsive again" if worker.has_opened_context else "joined"
            logger.info("Worker %s %s.", worker.address, event)
        self.has_new_workers |= not worker.is_active or worker.n_threads != block_list.n_threads
        worker.readable_block_indices, worker.n_threads = block_list
        worker.has_opened_context, worker.is_active, worker.is_busy = True, True, False

    def _reject_worker(self, worker: WorkerHandle, reason: str) -> None:
        if worker not in self.rejection_reasons:
            self.rejection_reasons[worker] = f"Worker {worker.address} is not used: {reason}."
            logger.warning(self.rejection_reasons[worker])

    def _remove_worker(self, worker: WorkerHandle) -> bool:
        self.rejection_reasons.pop(worker, None)
        if worker not in self.workers:
            return False
        was_active, worker.is_active = worker.is_active, False
        self.workers.remove(worker)
        self._unresponsive_workers.discard(worker)
        self._bytes_from_lost_workers += worker.bytes_received
        self.has_lost_workers |= was_active
        if worker.has_opened_context:
            self.lost_addresses.append(worker.address)
            n_blocks = len(worker.assignment.block_indices) * was_active
            logger.warning("Worker %s was lost, with %d blocks.", worker.address, n_blocks)
        return was_active

    def _check_heartbeats(self) -> None:
        """Deactivate workers whose heartbeats timed out, and reactivate those that recovered."""
        self._next_check_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        for worker in self.source_workers:
            if worker.heartbeat_age > self.timeout:
                logger.warning(
                    "Worker %s is unresponsive: no heartbeat for %g s (dtrees.worker-silence).",
                    worker.address,
                    self.timeout,
                )
                worker.is_active, self.has_lost_workers = False, True
                self._unresponsive_workers.add(worker)
        for worker in list(self._unresponsive_workers):
            if not worker.is_busy and worker.heartbeat_age < self._submission.config.worker_timeout:
                self._unresponsive_workers.remove(worker)
                worker.set_assignment(BlockAssignment((), ()))
                self.send_request(worker, messages.ListBlocks())
