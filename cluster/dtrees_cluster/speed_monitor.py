"""Passes the state of a job's workers to the load balancer, and logs its decisions."""

import time
from typing import cast

from distributed import Scheduler

from dtrees_cluster.cpu_probe import find_starved_workers
from dtrees_cluster.events import logger
from dtrees_cluster.load_balancer import LoadBalancer, LoadFunction
from dtrees_cluster.membership import WorkerHandle, WorkerRegistry

#: A worker keeps its blocks during a shorter pause, such as one that a garbage collection ends.
_MIN_PAUSE_SECONDS = 1.0
#: From this many rows per worker, a job is long enough to start with a probe of all workers.
_MIN_PROBED_ROWS_PER_WORKER = 500_000


class SpeedMonitor:
    """Detects slow, paused and recovered workers, and updates their speeds in `balancer`."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self.balancer = LoadBalancer[WorkerHandle]()
        #: The workers that have been slow or paused at any time.
        self.slow_addresses: list[str] = []
        self._registry = registry
        self._pause_start_times: dict[WorkerHandle, float] = {}
        #: The workers that are excluded because they were paused, not because they were slow.
        self._paused_workers: set[WorkerHandle] = set()

    def update_speeds(self, predict_loads: LoadFunction) -> bool:
        """Return whether a speed changed, so that blocks must be reassigned."""
        return (
            self.exclude_paused_workers()
            or self._readmit_workers(predict_loads)
            or self._apply_timings(predict_loads)
        )

    def get_relative_speed(self, worker: WorkerHandle) -> float:
        """Return the speed of one of the worker's threads, where 1 is the usual speed."""
        speed = self.balancer.relative_speeds.get(worker, 1.0)
        is_excluded = worker in self.balancer.exclusions
        return min(speed, worker.cpu_probe.min_fraction) if is_excluded else speed

    def exclude_starved_workers(self, n_rows: float) -> None:
        """Exclude workers before they have any blocks, which is much cheaper than a move."""
        if len(workers := self._registry.active_workers) < 2:
            return
        endpoint = workers[0].endpoint
        is_large_job = n_rows >= _MIN_PROBED_ROWS_PER_WORKER * len(workers)
        scheduler = cast("Scheduler", endpoint.node)
        fractions = endpoint.run_coroutine(find_starved_workers(scheduler, is_large_job))
        for worker in workers:
            if fraction := fractions.get(worker.address):
                worker.cpu_probe.min_fraction = fraction
                self.balancer.exclude(worker, time.monotonic(), is_starved=True)
                self._report_slow_worker(worker, f"is slow, with {fraction:.0%} of a core")

    def exclude_paused_workers(self) -> bool:
        """Exclude the workers that Dask has paused, unless no other worker is in use."""
        workers, now = self._registry.active_workers, time.monotonic()
        included = [worker for worker in workers if worker not in self.balancer.exclusions]
        self._pause_start_times = {
            worker: self._pause_start_times.get(worker, now)
            for worker in included
            if worker.is_paused
        }
        if len(self._pause_start_times) == len(included):
            return False
        paused_workers = [
            worker
            for worker, start_time in self._pause_start_times.items()
            if now - start_time >= _MIN_PAUSE_SECONDS or not worker.assignment.block_indices
        ]
        for worker in paused_workers:
            self.balancer.exclude(worker, now, is_starved=True)
            self._paused_workers.add(worker)
            self._report_slow_worker(worker, "is paused by Dask for its memory use")
        return bool(paused_workers)

    def _readmit_workers(self, predict_loads: LoadFunction) -> bool:
        balancer, now, has_changed = self.balancer, time.monotonic(), False
        for worker in self._registry.active_workers:
            if worker not in balancer.exclusions or worker.is_paused:
                continue
            is_starved = (
                False if worker in self._paused_workers else worker.cpu_probe.poll_starvation()
            )
            if balancer.try_readmit(worker, now, is_starved, predict_loads):
                self._paused_workers.discard(worker)
                state = "is tried again" if balancer.is_slow(worker) else "has recovered"
                logger.info("Worker %s %s, and gets blocks.", worker.address, state)
                has_changed = True
        return has_changed

    def _apply_timings(self, predict_loads: LoadFunction) -> bool:
        balancer = self.balancer
        old_speeds = dict(balancer.relative_speeds)
        speeds = balancer.update_speeds(predict_loads, time.monotonic())
        for worker, speed in (speeds or {}).items():
            old_speed = min(old_speeds.get(worker, 1.0), 1.0)
            if speed < old_speed or worker in balancer.exclusions:
                self._report_slow_worker(worker, f"is slow, at {speed:.0%} of the usual speed")
            elif old_speed < 1 <= speed:
                logger.info("Worker %s has recovered its speed.", worker.address)
        return speeds is not None

    def _report_slow_worker(self, worker: WorkerHandle, state: str) -> None:
        amount = "no" if worker in self.balancer.exclusions else "fewer"
        logger.warning("Worker %s %s, and gets %s blocks.", worker.address, state, amount)
        if worker.address not in self.slow_addresses:
            self.slow_addresses.append(worker.address)
