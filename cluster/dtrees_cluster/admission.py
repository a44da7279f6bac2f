"""The order in which jobs start, so that a job waits for memory instead of being refused."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator

from distributed import Scheduler, Worker

from dtrees_cluster import dask_compat
from dtrees_cluster.cancellation import JobCancelledError
from dtrees_cluster.comm import CommEndpoint
from dtrees_cluster.events import logger
from dtrees_cluster.membership import WorkerRegistry

_START_POLL_SECONDS = 0.02
_CAPACITY_POLL_SECONDS = 1.0
#: A worker that does not respond within this time does not delay a job.
_CAPACITY_TIMEOUT_SECONDS = 5

#: Called on each worker. Returns whether it has memory for a job.
type CapacityCheck = Callable[[Worker], bool]


class AdmissionQueue:
    """The jobs of one scheduler. A job waits only for earlier ones, so no two can deadlock."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._endpoint = CommEndpoint.from_server(scheduler)
        self._registries: list[WorkerRegistry] = []

    @contextlib.contextmanager
    def admit_job(
        self,
        registry: WorkerRegistry,
        has_capacity: CapacityCheck | None,
        cancelled: threading.Event,
    ) -> Iterator[None]:
        """Wait until `has_capacity` is true on every worker, or all earlier jobs have ended."""
        self._registries.append(registry)
        try:
            if has_capacity:
                self._wait_for_capacity(registry, has_capacity, cancelled)
            yield
        finally:
            self._registries.remove(registry)

    def _wait_for_capacity(
        self, registry: WorkerRegistry, has_capacity: CapacityCheck, cancelled: threading.Event
    ) -> None:
        has_logged = False
        while (registries := list(self._registries))[0] is not registry:
            poll_seconds = _START_POLL_SECONDS
            # A job has reserved its memory only once it has started.
            if all(earlier.has_started for earlier in registries[: registries.index(registry)]):
                if self._endpoint.run_coroutine(self._check_workers(has_capacity)):
                    return
                if not has_logged:
                    logger.warning(
                        "Waiting for an earlier fit to finish, because the workers have too little "
                        "free memory for another default memory_budget."
                    )
                has_logged, poll_seconds = True, _CAPACITY_POLL_SECONDS
            if cancelled.wait(poll_seconds):
                raise JobCancelledError

    async def _check_workers(self, has_capacity: CapacityCheck) -> bool:
        async def check_worker(address: str) -> bool:
            call = dask_compat.run_on_worker(self._scheduler, address, _call_check, has_capacity)
            # The job itself handles a worker that is lost or lacks this package.
            with contextlib.suppress(OSError, ImportError):
                return await asyncio.wait_for(call, _CAPACITY_TIMEOUT_SECONDS)
            return True

        return all(await asyncio.gather(*map(check_worker, self._scheduler.workers)))


def _call_check(has_capacity: CapacityCheck, dask_worker: Worker) -> bool:
    return has_capacity(dask_worker)
