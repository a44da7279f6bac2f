"""A Dask client inside the scheduler's process, which submits the tasks of all jobs."""

import contextlib
import functools
import itertools
import pickle
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from distributed import Client, Future, Scheduler

from dtrees_cluster import dask_compat
from dtrees_cluster.comm import CommEndpoint

#: Tasks are submitted in graphs of this size, so that none blocks the scheduler for long.
_MAX_GRAPH_TASKS = 256


class SchedulerClient:
    """Submits tasks, inspects them and fetches their results, from any thread of the scheduler."""

    def __init__(self, scheduler: Scheduler, client: Client) -> None:
        self._scheduler = scheduler
        self._client = client
        self._endpoint = CommEndpoint.from_server(scheduler)
        self._serial_numbers = itertools.count()

    @classmethod
    async def connect(cls, scheduler: Scheduler) -> Self:
        client = await Client(
            scheduler.address,
            name="dtrees",
            security=dask_compat.get_client_security(scheduler),
            asynchronous=True,
            set_as_default=False,
        )
        # The scheduler may share a process with the user's client, which already shows these.
        for topic in ("print", "warn"):
            client.unsubscribe_topic(topic)
        return cls(scheduler, client)

    async def close(self) -> None:
        await self._client.close()

    @staticmethod
    def create_group_name(prefix: str) -> str:
        """Return a unique name for a group of tasks, which the dashboard labels with `prefix`."""
        return f"dtrees-{prefix}-{uuid.uuid4().hex}"

    def submit_calls(
        self, group_name: str, calls: Iterable[Callable[[], object]], **options: Any
    ) -> list[Future]:
        """Submit one task per call, with the `options` of `Client.map`."""

        # A local function is pickled by value. On a worker that lacks this package, the task then
        # fails while it runs. A failure to unpickle the task itself could crash the worker.
        def run_call(pickled_call: bytes) -> object:
            return pickle.loads(pickled_call)()

        futures = []
        for batch in itertools.batched(map(pickle.dumps, calls), _MAX_GRAPH_TASKS, strict=False):
            keys = [(group_name, next(self._serial_numbers)) for _ in batch]
            futures += self._client.map(run_call, batch, key=keys, **options)
        return futures

    def submit_coroutine(
        self, group_name: str, function: Callable[[Any], Awaitable[None]], **options: Any
    ) -> Future:
        """Submit a task that awaits `function(key)` on a worker's event loop."""

        # This function is local for the reason that `submit_calls` gives.
        async def run_call(pickled_call: bytes) -> None:
            await pickle.loads(pickled_call)()

        key = (group_name, next(self._serial_numbers))
        pickled_call = pickle.dumps(functools.partial(function, key))
        return self._client.submit(run_call, pickled_call, key=key, **options)

    def fetch_statuses[Key](
        self, futures: Mapping[Key, Future]
    ) -> dict[Key, dask_compat.TaskStatus]:
        """Return the status of each task. Must not be called on the event loop."""

        async def read_statuses() -> dict[Key, dask_compat.TaskStatus]:
            return {
                key: dask_compat.get_task_status(self._scheduler, future.key)
                for key, future in futures.items()
            }

        return self._endpoint.run_coroutine(read_statuses())

    def fetch_paused_flags(self) -> dict[str, bool]:
        """Return whether each worker is paused. Must not be called on the event loop."""

        async def read_flags() -> dict[str, bool]:
            return {
                address: dask_compat.is_worker_paused(self._scheduler, address)
                for address in self._scheduler.workers
            }

        return self._endpoint.run_coroutine(read_flags())

    def fetch_results(
        self, futures: Sequence[Future], is_cancelled: Callable[[], bool]
    ) -> list[Any] | None:
        """Return the results, or None if one is lost or `is_cancelled()` becomes true first."""

        async def gather_results() -> list[Any] | None:
            with contextlib.suppress(Exception):
                return await self._client.gather(futures, direct=True)
            return None

        with contextlib.suppress(ConnectionError):
            return self._endpoint.run_coroutine(gather_results(), is_cancelled)
        return None
