"""The client's side of a job on Dask: submission, and scheduler calls with timeouts."""

import asyncio
import contextlib
import functools
import pickle
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextvars import ContextVar
from typing import Any

import cloudpickle
from distributed import Client, secede

from dtrees_cluster import dask_compat, messages
from dtrees_cluster.admission import CapacityCheck
from dtrees_cluster.comm import (
    HEARTBEAT_INTERVAL_SECONDS,
    CommEndpoint,
    Connection,
    ConnectionClosedError,
)
from dtrees_cluster.config import ClusterConfig, check_version_and_install
from dtrees_cluster.dashboard import EVENT_TOPIC
from dtrees_cluster.errors import SchedulerLostError
from dtrees_cluster.events import Event, emit_event
from dtrees_cluster.protocol import Driver, Job, Listener
from dtrees_cluster.scheduler import SUBMIT_TOPIC, JobsPlugin

_CLEANUP_TIMEOUT_SECONDS = 4
_MAX_BLOCK_NAMES = 20

_is_job_running = ContextVar("is_job_running", default=False)


def run_on_dask[Result](
    client: Client,
    job: Job,
    driver: Driver[Result],
    listener: Listener,
    *,
    n_threads: int | None = None,
    rebuild: Callable[[Sequence[int]], object] | None = None,
    has_capacity: CapacityCheck | None = None,
) -> Result:
    """Run `driver` on the scheduler, with a worker context on every worker.

    Each context uses `n_threads` threads, by default the Dask worker's thread count. `listener` and
    `rebuild` are called on this thread; `rebuild` receives the blocks that no live worker can read.
    While earlier jobs run, the job waits until `has_capacity` is true on every worker.
    The job is removed from the cluster when this call returns or raises.
    """
    if not len(job.block_costs):
        raise ValueError("A job on Dask needs at least one block, but job.block_costs is empty.")
    submission = messages.JobSubmission(
        cloudpickle.dumps(job),
        cloudpickle.dumps(driver),
        list(job.block_costs),
        n_threads,
        rebuild is not None,
        ClusterConfig.from_dask_config(),
        # A job that a listener starts must not wait for the listener's own job.
        None if _is_job_running.get() else has_capacity,
        dask_compat.has_fixed_size(client),
    )
    release_task_thread()
    with (
        contextlib.closing(_connect_to_scheduler(client, submission.config)) as connection,
        _is_job_running.set(True),
    ):
        send = _wrap_connection_errors()(connection.send)
        receive = _wrap_connection_errors()(connection.receive)
        send(submission)
        while True:
            match receive():
                case messages.ListenerMessage(message, needs_response):
                    response = listener(message)
                    if needs_response:
                        send(response)
                case Event() as event:
                    emit_event(event)
                case messages.RebuildBlocks(block_indices) if rebuild:
                    rebuild(block_indices)
                    send(None)
                case messages.FormatBlockNames(block_indices):
                    send(_format_block_names(job, block_indices))
                case messages.RemoteResult(result):
                    return pickle.loads(result)
                case remote_error:
                    raise remote_error.to_exception()


def last_job_statistics(client: Client) -> dict[str, Any]:
    """Return the statistics of the job that finished most recently on a cluster.

    Parameters
    ----------
    client : distributed.Client
        A client of a cluster on which at least one job has finished.

    Returns
    -------
    dict
        ``steps`` is the number of steps, ``workers_lost`` the number of workers that disconnected
        during the job, and ``bytes_received`` the bytes that the scheduler received from workers.
    """
    return [event for _, event in client.get_events(EVENT_TOPIC) if event["action"] == "end"][-1]


def release_task_thread() -> None:
    """If called from a Dask task, let its worker run another task, which it may wait for."""
    # `secede` raises ValueError outside a worker, AttributeError on a worker's other threads, and
    # KeyError if the task has seceded before.
    with contextlib.suppress(ValueError, AttributeError, KeyError):
        secede()


def call_with_timeout(
    client: Client,
    method: Callable[..., Any],
    *args: Any,
    timeout: float | None = None,
    on_poll: Callable[[], object] = bool,
    **kwargs: Any,
) -> Any:
    """Call a method of `client`, and raise SchedulerLostError after `timeout` seconds.

    `timeout` defaults to `dtrees.scheduler-silence`. `on_poll` is called periodically and may raise
    to stop waiting. The request is never cancelled, so a scheduler that recovers still executes it.
    """

    async def send_request() -> Any:
        return await method(*args, **kwargs)

    require_running(client)
    future = CommEndpoint(client).submit_coroutine(send_request())
    remaining_seconds = timeout or ClusterConfig.from_dask_config().scheduler_timeout
    while not wait([future], HEARTBEAT_INTERVAL_SECONDS).done:
        remaining_seconds -= HEARTBEAT_INTERVAL_SECONDS
        if remaining_seconds <= 0:
            raise SchedulerLostError
        require_running(client)
        on_poll()
    if future.exception():
        require_running(client)
    return future.result()


def call_ignoring_errors(client: Client, method: Callable[..., Any], *args: Any) -> None:
    """Call a cleanup method of `client` with a short timeout, and ignore connection errors.

    Cleanup must neither mask nor delay an exception that is already propagating.
    """
    timeout = min(_CLEANUP_TIMEOUT_SECONDS, ClusterConfig.from_dask_config().scheduler_timeout)
    with contextlib.suppress(OSError, RuntimeError):
        call_with_timeout(client, method, *args, timeout=timeout)


def get_worker_info(client: Client) -> dict[str, Any]:
    """Return the scheduler's description of every worker, by address."""

    async def send_request() -> dict[str, Any]:
        if client.scheduler is None:
            raise SchedulerLostError
        return await dask_compat.fetch_worker_info(client)

    return call_with_timeout(client, send_request)


def require_running(client: Client) -> None:
    if client.status != "running":
        raise SchedulerLostError


def _connect_to_scheduler(client: Client, config: ClusterConfig) -> Connection:
    check_version_and_install(
        "The scheduler",
        functools.partial(call_with_timeout, client, client.run_on_scheduler),
        lambda: call_with_timeout(client, client.register_plugin, JobsPlugin()),
    )
    endpoint = CommEndpoint(client)
    connection = endpoint.connect(client.scheduler.address, SUBMIT_TOPIC)
    endpoint.close_after(connection, _wait_until_unresponsive(client, config.scheduler_timeout))
    return connection


async def _wait_until_unresponsive(client: Client, timeout: float) -> None:
    """Ping the scheduler, and return when it has not responded for `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while (remaining_seconds := deadline - time.monotonic()) > 0 and client.scheduler:
        with contextlib.suppress(OSError):
            await asyncio.wait_for(dask_compat.ping_scheduler(client), remaining_seconds)
            deadline = time.monotonic() + timeout
        await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)


@contextlib.contextmanager
def _wrap_connection_errors() -> Iterator[None]:
    """Convert ConnectionClosedError to SchedulerLostError."""
    try:
        yield
    except ConnectionClosedError as error:
        raise SchedulerLostError from error


def _format_block_names(job: Job, block_indices: Sequence[int]) -> str:
    names = ", ".join(
        job.get_block_name(block_index) for block_index in block_indices[:_MAX_BLOCK_NAMES]
    )
    n_omitted = len(block_indices) - _MAX_BLOCK_NAMES
    return f"{names} and {n_omitted} more" if n_omitted > 0 else names
