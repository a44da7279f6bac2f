"""Dask tasks that represent a running job, whose steps Dask cannot see.

Idle timeouts, adaptive scaling and the dashboard are all based on tasks. The placeholder tasks
occupy no task thread, and are cancelled when the job ends, so they add no bar to the task stream.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

import dask.config
from distributed import Future, get_worker

from dtrees_cluster import dask_compat
from dtrees_cluster.scheduler_client import SchedulerClient

_POLL_INTERVAL_SECONDS = 0.25
#: Above Dask's default of 0, so that a placeholder does not queue behind the user's tasks.
_TASK_PRIORITY = 100
_REQUEST_PREFIX = "scale-up"
#: A resource that no worker has. Dask counts the tasks that require it as demand for new workers.
_UNAVAILABLE_RESOURCE = "dtrees-new-worker"


class PlaceholderTasks:
    """A long-running task on each worker, and an unrunnable task for each requested thread."""

    def __init__(self, client: SchedulerClient) -> None:
        self._client = client
        self._worker_group_name = client.create_group_name("fit")
        self._request_group_name = client.create_group_name(_REQUEST_PREFIX)
        self._worker_futures: dict[str, Future] = {}
        self._request_futures: list[Future] = []

    def update(self, thread_counts: Mapping[str, int], target_worker_count: int) -> None:
        """Match the tasks to the workers in `thread_counts`, which is keyed by address."""
        for address, future in list(self._worker_futures.items()):
            if address not in thread_counts or future.cancelled():
                self._worker_futures.pop(address).release()
        for address in thread_counts.keys() - self._worker_futures.keys():
            self._worker_futures[address] = self._client.submit_coroutine(
                self._worker_group_name,
                _wait_until_cancelled,
                workers=[address],
                priority=_TASK_PRIORITY,
            )
        self._request_threads(_count_requested_threads(thread_counts, target_worker_count))

    def release(self) -> None:
        self.update({}, 0)

    def _request_threads(self, n_threads: int) -> None:
        futures = self._request_futures = [
            future for future in self._request_futures if not future.cancelled()
        ]
        while len(futures) > n_threads:
            futures.pop().release()
        if len(futures) < n_threads:
            # Dask requests one thread per `target-duration` of expected task duration.
            duration_key = f"distributed.scheduler.default-task-durations.dtrees-{_REQUEST_PREFIX}"
            dask.config.set({duration_key: dask.config.get("distributed.adaptive.target-duration")})
            futures += self._client.submit_calls(
                self._request_group_name,
                [int] * (n_threads - len(futures)),
                resources={_UNAVAILABLE_RESOURCE: 1},
            )


def _count_requested_threads(thread_counts: Mapping[str, int], target_worker_count: int) -> int:
    """Return the smallest demand in threads that Dask rounds up to `target_worker_count`."""
    if target_worker_count <= len(thread_counts):
        return 0
    mean_threads = sum(thread_counts.values()) / len(thread_counts) if thread_counts else 1
    return int((target_worker_count - 1) * mean_threads) + 1


async def _wait_until_cancelled(key: Any) -> None:
    # A worker that closes logs a warning for each task on a thread, but not for a coroutine.
    worker = get_worker()
    dask_compat.mark_long_running(worker, key)
    while not dask_compat.is_task_cancelled(worker, key):
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
