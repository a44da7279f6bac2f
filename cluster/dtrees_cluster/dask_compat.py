"""Every use of Dask's private API. Review this module when upgrading `dask` or `distributed`."""

import asyncio
import pickle
import socket
from collections.abc import Callable
from typing import Any, NamedTuple

import dask.config
from distributed import Client, Scheduler, Security, SpecCluster, Worker, get_worker
from distributed.comm import Comm, connect
from distributed.comm.tcp import TCP
from distributed.core import Status, clean_exception, send_recv
from distributed.protocol import Serialized
from distributed.utils import sync
from distributed.worker import WORKER_ANY_RUNNING
from distributed.worker_state_machine import SecedeEvent

type DaskNode = Client | Scheduler | Worker

#: Returned by a handler that has taken over its comm, so that Dask sends no response.
NO_RESPONSE = Status.dont_reply


class PeerCallError(Exception):
    """The function passed to `run_on_peer` raised. The message is the remote exception's text."""


class TaskStatus(NamedTuple):
    """The scheduler's view of a Dask task."""

    #: The worker to which the task is assigned, or which has its result.
    address: str | None = None
    #: Whether the task was running at the latest heartbeat of that worker.
    is_executing: bool = False
    is_finished: bool = False
    #: The size of the result.
    n_bytes: int = 0
    #: The number of workers that died while the task was assigned to them.
    n_worker_deaths: int = 0


def get_event_loop(node: DaskNode) -> asyncio.AbstractEventLoop:
    loop: Any = node.loop
    return loop.asyncio_loop


def is_closing(node: DaskNode) -> bool:
    return node.status in (Status.closing, Status.closed)


def has_fixed_size(client: Client) -> bool:
    """Return whether the client's cluster is known not to scale adaptively.

    A `SpecCluster` scales in its own process. Any other cluster may be scaled from elsewhere.
    """
    cluster = client.cluster
    if not isinstance(cluster, SpecCluster):
        return False
    return not (cluster._adaptive and cluster._adaptive.periodic_callback)


def get_handlers(server: Scheduler | Worker) -> dict[str, Any]:
    """Return the server's mutable table of RPC handlers, by operation name."""
    return server.handlers


def get_thread_count(worker: Worker) -> int:
    return worker.state.nthreads


def get_thread_counts(scheduler: Scheduler) -> dict[str, int]:
    return {address: worker.nthreads for address, worker in scheduler.workers.items()}


def list_process_workers() -> list[Worker]:
    """Return the workers that run in this process. A `processes=False` cluster has several."""
    return [worker for worker in list(Worker._instances) if worker.status in WORKER_ANY_RUNNING]


def get_memory_limit(worker: Worker) -> int | None:
    """Return the resident size, in bytes, that the process of `worker` must stay below.

    That is the size at which Dask pauses the worker or, if pausing is disabled, terminates it.
    Workers that share a process add up their limits.
    """
    manager = worker.memory_manager
    terminate_fraction = dask.config.get("distributed.worker.memory.terminate")
    fraction = manager.memory_pause_fraction or terminate_fraction or 1
    n_workers = max(1, len(list_process_workers()))
    return int((manager.memory_limit or 0) * fraction * n_workers) or None


def get_event_loop_intervals(scheduler: Scheduler) -> dict[str, float]:
    """Map each worker's address to the recent mean period of a timer on its event loop."""
    return {
        address: worker.metrics["event_loop_interval"]
        for address, worker in scheduler.workers.items()
        if "event_loop_interval" in worker.metrics
    }


def is_worker_paused(scheduler: Scheduler, address: str) -> bool:
    """Return whether Dask has paused the worker for its memory use. Thread-safe."""
    worker = scheduler.workers.get(address)
    return worker is not None and worker.status == Status.paused


def get_heartbeat_ages(scheduler: Scheduler) -> dict[str, float]:
    """Map each worker's address to the seconds by which its heartbeat lags the newest of all."""
    last_seen = {address: worker.last_seen for address, worker in scheduler.workers.items()}
    newest_timestamp = max(last_seen.values(), default=0)
    return {address: newest_timestamp - timestamp for address, timestamp in last_seen.items()}


async def fetch_worker_info(client: Client) -> dict[str, Any]:
    return (await client.scheduler.identity(n_workers=-1))["workers"]


async def ping_scheduler(client: Client) -> None:
    await client.scheduler.identity(n_workers=0)


async def open_comm(node: DaskNode, address: str) -> Comm:
    """Connect to `address` with the node's security settings."""
    return await connect(address, **node.connection_args)


async def call_handler(comm: Comm, operation: str, **arguments: Any) -> Any:
    return await send_recv(comm, op=operation, **arguments)


def detach_socket(comm: Comm) -> socket.socket | None:
    """Close a plain TCP comm and return a duplicate of its socket. Return None for other comms."""
    if type(comm) is not TCP or not comm.stream:
        return None
    duplicate = comm.stream.socket.dup()
    comm.abort()
    return duplicate


def disable_deserialization(comm: Comm) -> None:
    """Prepare `comm` for `read_bytes` and `write_bytes`."""
    comm.deserialize = comm.allow_offload = False


async def read_bytes(comm: Comm) -> bytes:
    return (await comm.read()).frames[0]


async def write_bytes(comm: Comm, payload: bytes) -> None:
    await comm.write(Serialized({}, [payload]))


def _encode_call(function: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, bytes]:
    """Return the arguments of a worker's "run" handler, as `Client.run` sends them."""
    return {"function": pickle.dumps(function), "args": pickle.dumps(args)}


async def run_on_worker(
    node: DaskNode, address: str, function: Callable[..., Any], *args: Any
) -> Any:
    """Call `function(*args)` on a worker's event loop over a new comm. Re-raise its exception."""
    comm = await open_comm(node, address)
    try:
        response = await call_handler(comm, "run", **_encode_call(function, args))
    finally:
        comm.abort()
    if response["status"] == "error":
        raise clean_exception(**response)[1] or ConnectionError
    return response["result"]


def run_on_peer(address: str, function: Callable[..., Any], *args: Any, timeout: float) -> Any:
    """From a Dask task, call `function(*args)` on another worker, bypassing the scheduler.

    Raises OSError if the worker is unreachable or does not respond within `timeout` seconds, and
    PeerCallError if `function` raises.
    """
    worker = get_worker()

    async def send_request() -> dict[str, Any]:
        call = worker.rpc(address).run(**_encode_call(function, args))
        return await asyncio.wait_for(call, timeout)

    response = sync(worker.loop, send_request)
    if response["status"] != "OK":
        raise PeerCallError(response["exception_text"])
    return response["result"]


async def run_on_all_workers(
    scheduler: Scheduler, function: Callable[..., Any], *args: Any
) -> None:
    """From the scheduler, call `function(*args)` on every worker. Ignore unreachable workers."""
    message = {"op": "run", **_encode_call(function, args)}
    await scheduler.broadcast(msg=message, on_error="ignore")


def are_co_aligned(first: Any, second: Any) -> bool:
    """Return whether two Dask DataFrames or Series are known to have the same partitioning."""
    # Imported lazily, because dask.dataframe imports pandas.
    from dask.dataframe.dask_expr import _expr

    return _expr.are_co_aligned(first.expr, second.expr)


def get_client_security(scheduler: Scheduler) -> Security:
    """Return settings with which a client connects with the scheduler's own certificate."""

    class SchedulerSecurity(Security):
        def get_connection_args(self, role: str) -> dict[str, Any]:
            return dict(scheduler.connection_args)

    return SchedulerSecurity()


def get_task_status(scheduler: Scheduler, key: Any) -> TaskStatus:
    """Return the status of the task `key`. Must be called on the scheduler's event loop."""
    if (task := scheduler.tasks.get(key)) is None:
        return TaskStatus()
    worker = task.processing_on or next(iter(task.who_has or ()), None)
    return TaskStatus(
        address=worker.address if worker else None,
        is_executing=bool(worker and task in worker.executing),
        is_finished=task.state == "memory",
        n_bytes=task.nbytes,
        n_worker_deaths=task.suspicious,
    )


def is_task_cancelled(worker: Worker, key: Any) -> bool:
    """Return whether the running task `key` was released, or `worker` is closing."""
    task = worker.state.tasks.get(key)
    return task is None or task.state == "cancelled" or is_closing(worker)


def mark_long_running(worker: Worker, key: Any) -> None:
    """Free the task slot of the coroutine task `key`, as `secede` does for a task on a thread."""
    event = SecedeEvent(key=key, compute_duration=0, stimulus_id=f"secede-{key}")
    worker.handle_stimulus(event)
