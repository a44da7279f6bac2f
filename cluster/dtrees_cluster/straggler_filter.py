"""The policy that excludes slow workers from the last tasks of a `map` call. It does no I/O.

A slow worker adds throughput while many tasks remain. Near the end, it would still be running one
when the other workers have finished all the rest.
"""

import statistics
from collections.abc import Callable, Collection

from dtrees_cluster.load_balancer import HasThreads

#: Tasks differ in size, so only a worker below this fraction of the usual speed is a straggler.
_MAX_STRAGGLER_SPEED = 0.4
#: A straggler is excluded once the other workers need less than this many times the duration of one
#: of its tasks for all pending tasks. The margin covers the fetches of its first task.
_MIN_REMAINING_DURATIONS = 2


class StragglerFilter[Worker: HasThreads]:
    """Selects the workers that may start tasks.

    `get_initial_speed` returns a worker's relative speed per thread, until its tasks are timed.
    """

    def __init__(self, get_initial_speed: Callable[[Worker], float]) -> None:
        self._get_initial_speed = get_initial_speed
        self._warm_workers: set[Worker] = set()
        self._latest_seconds: dict[Worker, float] = {}
        #: Exclusions are permanent, because each change resubmits the tasks that have not started.
        self._excluded_workers: set[Worker] = set()

    def record_task(self, worker: Worker, seconds: float) -> None:
        """Record a task's duration. A worker's first task is ignored, because it loads the data."""
        if worker in self._warm_workers and seconds > 0:
            self._latest_seconds[worker] = seconds
        self._warm_workers.add(worker)

    def find_excluded_workers(self, workers: Collection[Worker], n_pending: int) -> set[Worker]:
        """Return those of `workers` that must start none of `n_pending` tasks, but never all."""
        speeds = {worker: self._get_initial_speed(worker) for worker in workers}
        seconds = {key: value for key, value in self._latest_seconds.items() if key in speeds}
        if len(seconds) > 1:
            usual_seconds = statistics.median_low(seconds.values())
            speeds |= {worker: usual_seconds / value for worker, value in seconds.items()}
        stragglers = {worker for worker in workers if speeds[worker] < _MAX_STRAGGLER_SPEED}
        n_other_threads = sum(worker.n_threads for worker in workers if worker not in stragglers)
        self._excluded_workers |= {
            worker
            for worker in stragglers
            if n_pending * speeds[worker] <= _MIN_REMAINING_DURATIONS * n_other_threads
        }
        excluded_workers = self._excluded_workers.intersection(workers)
        return excluded_workers if len(excluded_workers) < len(workers) else set()
