"""Detection of starved workers: those whose process is throttled or shares its cores.

A probe runs a busy loop on a worker, outside the steps of a job, and measures its CPU time.
"""

import asyncio
import math
import statistics
import time
from concurrent.futures import Future
from weakref import WeakKeyDictionary

from distributed import Scheduler

from dtrees_cluster import dask_compat
from dtrees_cluster.comm import CommEndpoint

#: Linux's default period of a CPU quota. A probe spans two, or one if the worker is not starved.
_QUOTA_PERIOD_SECONDS = 0.1
_PROBE_TIMEOUT_SECONDS = 1.0
_PROBE_INTERVAL_SECONDS = 2.0
#: An event loop lags if it is this many times slower than the median. A worker is starved if it
#: gets less than `_MAX_STARVED_RATIO` of the median CPU time.
_MIN_LAG_RATIO, _MAX_STARVED_RATIO = 2.0, 0.4
#: A worker has recovered when it gets this fraction of a core. On an overloaded cluster no worker
#: does, so `_MIN_RECOVERY_RATIO` times its lowest fraction also suffices.
_RECOVERED_FRACTION, _MIN_RECOVERY_RATIO = 0.7, 2.5
#: `find_starved_workers` reuses a non-empty result for this long, so that training does not wait
#: for the workers that reading has just probed.
_MAX_RESULT_AGE_SECONDS = 3.0

#: For each scheduler in this process, the time and the result of its latest probe of all workers.
_latest_results: WeakKeyDictionary[Scheduler, tuple[float, dict[str, float]]] = WeakKeyDictionary()


async def find_starved_workers(
    dask_scheduler: Scheduler, is_large_job: bool = False
) -> dict[str, float]:
    """Return the fraction of a core that each starved worker gets, by address.

    This needs no step timings. Unless `is_large_job`, it returns at once if no event loop lags.
    Dask reports a lag only after a second or more, which misses a recent slowdown.
    """
    result_time, result = _latest_results.get(dask_scheduler, (-math.inf, {}))
    if result and time.monotonic() - result_time < _MAX_RESULT_AGE_SECONDS:
        return result
    addresses = list(dask_scheduler.workers)
    if len(addresses) < 2 or not (is_large_job or _has_lagging_worker(dask_scheduler)):
        return {}
    responses = await asyncio.gather(*(_probe_worker(dask_scheduler, key) for key in addresses))
    fractions = {key: value for key, value in zip(addresses, responses, strict=True) if value}
    min_fraction = _MAX_STARVED_RATIO * statistics.median_high(fractions.values() or [0.0])
    result = {key: value for key, value in fractions.items() if value < min_fraction}
    _latest_results[dask_scheduler] = time.monotonic(), result
    return result


def _has_lagging_worker(scheduler: Scheduler) -> bool:
    intervals = list(dask_compat.get_event_loop_intervals(scheduler).values()) or [0.0]
    return max(intervals) > _MIN_LAG_RATIO * statistics.median_low(intervals)


class CpuProbe:
    """Probes one worker periodically, without blocking the caller."""

    def __init__(self, endpoint: CommEndpoint, address: str) -> None:
        self._endpoint, self._address = endpoint, address
        self._future: Future[float | None] | None = None
        self._next_start_time = -math.inf
        #: The lowest fraction of a core that the worker has been found to get.
        self.min_fraction = 1.0

    def poll_starvation(self) -> bool | None:
        """Return whether the worker is starved, once for each finished probe.

        Otherwise return None, and start a probe if one is due.
        """
        if (future := self._future) and future.done():
            self._future, self._next_start_time = None, time.monotonic() + _PROBE_INTERVAL_SECONDS
            if fraction := future.result():
                self.min_fraction = min(self.min_fraction, fraction)
                return fraction < min(_RECOVERED_FRACTION, _MIN_RECOVERY_RATIO * self.min_fraction)
        elif not future and time.monotonic() >= self._next_start_time:
            probe = _probe_worker(self._endpoint.node, self._address)
            self._future = self._endpoint.submit_coroutine(probe)
        return None


async def _probe_worker(node: dask_compat.DaskNode, address: str) -> float | None:
    """Return the fraction of a core that the worker gets, or None if it does not respond."""
    try:
        call = dask_compat.run_on_worker(node, address, _measure_in_thread)
        return await asyncio.wait_for(call, _PROBE_TIMEOUT_SECONDS)
    except Exception:  # For example, the worker lacks this package, which the job will report.
        return None


async def _measure_in_thread() -> float:
    return await asyncio.to_thread(_measure_cpu_fraction)


def _measure_cpu_fraction() -> float:
    # The time of the whole process, because a thread that waits for the GIL is not starved.
    start_time, start_cpu_time = time.monotonic(), time.process_time()
    for n_periods in (1, 2):
        while (seconds := time.monotonic() - start_time) < n_periods * _QUOTA_PERIOD_SECONDS:
            pass
        if (fraction := (time.process_time() - start_cpu_time) / seconds) >= _RECOVERED_FRACTION:
            break
    return min(fraction, 1.0)
