"""The worker's side of `WorkerGroup.map`: Dask tasks that use a job's worker context."""

import threading
import time
from collections.abc import Mapping

import cloudpickle
from distributed import Reschedule, Worker, get_worker

from dtrees_cluster import dask_compat
from dtrees_cluster.cancellation import cancel_on
from dtrees_cluster.messages import PeerLost, RemoteError, TaskResult
from dtrees_cluster.peers import PeerLostError
from dtrees_cluster.protocol import WorkerContext
from dtrees_cluster.thread_pool import SpinThreadPool

_POLL_INTERVAL_SECONDS = 0.1
#: A task that exceeds the concurrency limit for this long is rescheduled, because Dask cannot move
#: a task to an idle worker once it occupies a thread.
_MAX_SLOT_WAIT_SECONDS = 2

_condition = threading.Condition()
#: The open gates of this process, by worker address and map id.
_open_gates: dict[tuple[str, str], TaskGate] = {}


class TaskGate:
    """Gives the Dask tasks of one `map` call access to a worker context, between requests."""

    def __init__(self, worker: Worker, context: WorkerContext, thread_pool: SpinThreadPool) -> None:
        self.n_running = 0
        #: The limit that `n_jobs` and the memory budget set.
        self.max_running = context.n_threads
        self._worker = worker
        self._context = context
        self._thread_pool = thread_pool
        self._key = (worker.address, "")
        #: Once set, tasks fail at once, so that they do not each wait for the lost peer.
        self._peer_failure: PeerLost | None = None

    def open(self, map_id: str) -> None:
        """Let up to `max_running` tasks of `map_id` run at a time."""
        with _condition:
            self._key = (self._worker.address, map_id)
            _open_gates[self._key] = self
            _condition.notify_all()

    def close(self) -> None:
        """Start no more tasks, and wait for those that are running."""
        with _condition:
            # A new session of the same job may have replaced this gate.
            if _open_gates.get(self._key) is self:
                del _open_gates[self._key]
            _condition.wait_for(lambda: not self.n_running)

    def execute_task(self, pickled_task: bytes) -> bytes:
        """Return a pickled TaskResult, PeerLost or RemoteError."""
        if self._peer_failure:
            return cloudpickle.dumps(self._peer_failure)
        start_time = time.perf_counter()
        try:
            with cancel_on(self._thread_pool.cancelled):
                result = cloudpickle.loads(pickled_task).run(self._context)
            seconds, usage = time.perf_counter() - start_time, self._context.get_usage()
            return cloudpickle.dumps(TaskResult(result, self._worker.address, seconds, usage))
        except PeerLostError as error:
            self._peer_failure = PeerLost(str(error))
            return cloudpickle.dumps(self._peer_failure)
        except BaseException as error:
            if dask_compat.is_closing(self._worker) or self._thread_pool.cancelled.is_set():
                raise Reschedule from error
            process_name = f"worker {self._worker.address}"
            return cloudpickle.dumps(RemoteError.from_exception(error, process_name))

    def execute_on_pool(self, pickled_tasks: Mapping[int, bytes]) -> dict[int, bytes]:
        """Call `execute_task` on the job's own threads, which run even if the worker is paused."""
        outcomes = self._thread_pool.map(
            self.execute_task, pickled_tasks.values(), self.max_running
        )
        return dict(zip(pickled_tasks, outcomes, strict=True))


def run_task(map_id: str, pickled_task: bytes) -> bytes:
    """As a Dask task, wait until the worker's gate admits the task, and execute it."""
    worker, deadline = get_worker(), time.monotonic() + _MAX_SLOT_WAIT_SECONDS
    with _condition:
        key = (worker.address, map_id)
        while not (gate := _open_gates.get(key)) or gate.n_running >= gate.max_running:
            is_cancelled = dask_compat.is_task_cancelled(worker, worker.get_current_task())
            if is_cancelled or (gate and time.monotonic() > deadline):
                raise Reschedule
            _condition.wait(_POLL_INTERVAL_SECONDS)
        gate.n_running += 1
    try:
        return gate.execute_task(pickled_task)
    finally:
        with _condition:
            gate.n_running -= 1
            _condition.notify_all()
