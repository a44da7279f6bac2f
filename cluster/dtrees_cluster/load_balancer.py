"""The policy that derives workers' speeds from step timings. It has no clock and does no I/O.

Moving a block costs rebuilding it on another worker, and the remaining duration of a job is not
known. Blocks therefore move once the imbalance has cost as much time as the move would, which is
at most twice the time lost by a policy that knows the future.
"""

import statistics
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

#: A measurement window consists of whole rounds, and lasts at least this long.
_MIN_WINDOW_SECONDS = 0.2
#: A move must save `_MIN_GAIN` of the duration of each of the last `_N_WINDOWS` windows, so a
#: single stall, such as a compilation or a garbage collection, causes none.
_N_WINDOWS = 3
_MIN_GAIN = 0.1
#: Speeds per thread within this ratio of the median count as equal.
_EQUAL_SPEED_RATIO = 0.8
#: Workers below this ratio probably stall, which a smaller load does not shorten as predicted. They
#: keep a share only if it is predicted to save `_MIN_VERY_SLOW_GAIN` of the time without them.
_VERY_SLOW_RATIO, _MIN_VERY_SLOW_GAIN = 0.4, 0.2
#: An estimate of the time to replay a round's update, as a fraction of the time of that round.
_REPLAY_FRACTION = 0.25
#: The lower bound on the time lost before a move. Each move doubles it, up to the second value.
_MIN_LOST_SECONDS, _MAX_MIN_LOST_SECONDS = 0.25, 60.0
#: The lower bound on the duration of an exclusion, and its factor for each repetition.
_MIN_EXCLUSION_SECONDS, _EXCLUSION_BACKOFF = 1.0, 4
#: Without evidence of recovery, an exclusion lasts this many times the duration of a rebuild.
_MIN_REBUILDS_PER_TRIAL = 3.5

#: Takes (n_workers,) speeds, and returns the (n_workers,) loads that they would result in.
type LoadFunction = Callable[[np.ndarray], np.ndarray]


class HasThreads(Protocol):
    n_threads: int


class _Window[Worker](NamedTuple):
    seconds: float
    #: For each step, the seconds that each worker took.
    steps: list[Mapping[Worker, float]]


@dataclass
class _Exclusion:
    start_time: float
    min_seconds: float
    #: Whether the worker lacked CPU time or memory at any observation, and at the latest one.
    was_starved: bool = False
    is_starved: bool = False


class LoadBalancer[Worker: HasThreads]:
    """Maintains each worker's speed, in units of a median thread. An excluded worker has 0.

    A worker's load is the total cost of its blocks. `now` is the time of a monotonic clock.
    """

    def __init__(self) -> None:
        #: The measured speed per thread, relative to the median. The default is 1.
        self.relative_speeds: dict[Worker, float] = {}
        self.exclusions: dict[Worker, _Exclusion] = {}
        self._exclusion_counts: Counter[Worker] = Counter()
        #: The estimated time for a median thread to bin one unit of load and replay the update log.
        self._unit_rebuild_seconds = 0.0
        self._has_rounds = False
        self._min_lost_seconds = _MIN_LOST_SECONDS
        self.set_loads({}, 0.0)

    def set_loads(self, loads: Mapping[Worker, float], now: float) -> None:
        """Record a new assignment of blocks to all usable workers, and discard the timings."""
        self._loads = loads
        self._windows: deque[_Window[Worker]] = deque(maxlen=_N_WINDOWS)
        self._steps: list[Mapping[Worker, float]] = []
        self._window_start_time = now
        self._lost_seconds = 0.0
        for worker, load in loads.items():
            # Without blocks, a worker has no timings that could show its recovery.
            if not load and self.is_slow(worker) and worker not in self.exclusions:
                self.exclude(worker, now)

    def record_step(self, phase: str, seconds: Mapping[Worker, float]) -> None:
        unit_seconds = [
            seconds[worker] * worker.n_threads / load
            for worker, load in self._loads.items()
            if load and worker in seconds
        ]
        if not unit_seconds:
            return
        if phase == "bin":
            if self._has_rounds:  # A new stage starts, with an empty update log.
                self._unit_rebuild_seconds, self._has_rounds = 0.0, False
            self._unit_rebuild_seconds += statistics.median_low(unit_seconds)
        elif phase == "round":
            self._unit_rebuild_seconds += _REPLAY_FRACTION * statistics.median_low(unit_seconds)
            self._has_rounds = True
            self._steps.append(seconds)

    def get_speeds(self, workers: Sequence[Worker]) -> np.ndarray:
        """Return the (n_workers,) speeds. Exclusions are ignored if they cover all `workers`."""
        speeds = np.array([w.n_threads * self.relative_speeds.get(w, 1.0) for w in workers])
        is_included = np.array([worker not in self.exclusions for worker in workers])
        return speeds * is_included if is_included.any() else speeds

    def is_slow(self, worker: Worker) -> bool:
        return self.relative_speeds.get(worker, 1.0) < 1

    def exclude(self, worker: Worker, now: float, is_starved: bool = False) -> None:
        """Set the worker's speed to 0, until `try_readmit` succeeds."""
        # The time in which the worker's contribution would repay the rebuilding of its share.
        seconds = self._unit_rebuild_seconds * sum(self._loads.values()) / worker.n_threads
        backoff = _EXCLUSION_BACKOFF ** self._exclusion_counts[worker]
        seconds = max(seconds, _MIN_EXCLUSION_SECONDS) * backoff
        self.exclusions[worker] = _Exclusion(now, seconds, is_starved, is_starved)
        self._exclusion_counts[worker] += 1

    def try_readmit(
        self, worker: Worker, now: float, is_starved: bool | None, predict_loads: LoadFunction
    ) -> bool:
        """End the worker's exclusion if it is due, and return whether it was.

        `is_starved` is a new observation of whether the worker lacks CPU time or memory, if there
        is one. A worker that no longer does gets its full share. Otherwise the cause is unknown, so
        it gets a trial at its last measured speed, but of at least one block, which costs little if
        it is still slow.
        """
        exclusion = self.exclusions[worker]
        if is_starved is not None:
            exclusion.is_starved = is_starved
            exclusion.was_starved |= is_starved
        seconds = now - exclusion.start_time
        if exclusion.is_starved or seconds < exclusion.min_seconds:
            return False
        if exclusion.was_starved:
            self.relative_speeds.pop(worker, None)
        elif seconds < _MIN_REBUILDS_PER_TRIAL * self._estimate_rebuild_seconds():
            return False
        del self.exclusions[worker]
        workers = list(self._loads)
        index = workers.index(worker)
        while self.is_slow(worker) and not predict_loads(self.get_speeds(workers))[index]:
            self.relative_speeds[worker] = min(2 * self.relative_speeds[worker], 1.0)
        return True

    def update_speeds(self, predict_loads: LoadFunction, now: float) -> dict[Worker, float] | None:
        """Change the speeds if reassigning blocks pays. Call this between rounds.

        The arrays of `predict_loads` have the order of the workers in `set_loads`.
        Return the measured speed per thread of each worker that is not excluded, relative to the
        median, or None if the speeds are unchanged.
        """
        if not self._close_window(now) or len(self._loads) < 2:
            return None
        workers, loads = list(self._loads), np.array(list(self._loads.values()))
        timings = _Timings(self._windows, workers, loads, self.get_speeds(workers))
        gains, speeds, new_loads = timings.find_best_speeds(predict_loads)
        if not timings.is_significant(gains):
            self._lost_seconds = 0.0
            return None
        # The minimum excludes stalls that occurred only once.
        self._lost_seconds += gains.min() * (1 if self._lost_seconds else _N_WINDOWS)
        receive_times = (new_loads - loads)[speeds > 0] / speeds[speeds > 0]
        move_seconds = self._unit_rebuild_seconds * receive_times.max()
        if self._lost_seconds < max(move_seconds, self._min_lost_seconds):
            return None
        self._min_lost_seconds = min(2 * self._min_lost_seconds, _MAX_MIN_LOST_SECONDS)
        measured_speeds = {}
        for index in np.flatnonzero(timings.speeds):
            worker = workers[index]
            measured_speeds[worker] = timings.speeds[index] / worker.n_threads
            self.relative_speeds[worker] = measured_speeds[worker]
            if self.is_slow(worker) and not new_loads[index]:
                self.exclude(worker, now)
        return measured_speeds

    def _estimate_rebuild_seconds(self) -> float:
        """Return the time in which the workers would rebuild all blocks."""
        n_threads = sum(worker.n_threads for worker in self._loads)
        return self._unit_rebuild_seconds * sum(self._loads.values()) / n_threads

    def _close_window(self, now: float) -> bool:
        """End the current window if it is long enough. Return whether there is new evidence."""
        seconds = now - self._window_start_time
        if not self._steps:
            self._window_start_time = now
        if not self._steps or seconds < _MIN_WINDOW_SECONDS:
            return False
        self._windows.append(_Window(seconds, self._steps))
        self._steps, self._window_start_time = [], now
        return len(self._windows) == _N_WINDOWS


class _Timings:
    """Predicts the duration of recorded steps under other loads.

    A step lasts as long as its slowest worker. Replaying single steps, not averages, shows that a
    worker with long stalls delays a job even if it has few blocks.
    """

    def __init__[Worker: HasThreads](
        self,
        windows: Sequence[_Window[Worker]],
        workers: Sequence[Worker],
        loads: np.ndarray,
        assumed_speeds: np.ndarray,
    ) -> None:
        self._loads = loads
        self._window_seconds = np.array([window.seconds for window in windows])
        self._window_offsets = np.cumsum([0] + [len(window.steps) for window in windows])[:-1]
        self._n_threads = n_threads = np.array([worker.n_threads for worker in workers])
        steps = [step for window in windows for step in window.steps]
        seconds = np.array([[step.get(worker, 0.0) for worker in workers] for step in steps])
        is_measured = loads > 0
        measured = np.maximum(seconds[:, is_measured], 1e-9) / loads[is_measured]
        median_thread = np.quantile(measured * n_threads[is_measured], 0.5, 1, method="lower")
        #: (n_steps, n_workers) seconds per unit of load. Idle workers have their assumed speed.
        self._unit_seconds = median_thread[:, None] / np.where(assumed_speeds, assumed_speeds, 1)
        self._unit_seconds[:, is_measured] = measured
        totals = self._sum_by_window(self._unit_seconds) * n_threads
        median_totals = np.quantile(totals[:, is_measured], 0.5, 1, method="lower")
        ratios = np.median(median_totals[:, None] / totals, axis=0)
        ratios[np.minimum(ratios, 1 / ratios) >= _EQUAL_SPEED_RATIO] = 1.0
        #: The (n_workers,) measured speeds, which are 0 where `assumed_speeds` are.
        self.speeds = ratios * n_threads * (assumed_speeds > 0)

    def find_best_speeds(
        self, predict_loads: LoadFunction
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the (n_windows,) seconds that the best candidate saves, its speeds and loads."""
        best = np.zeros(len(self._window_seconds)), self.speeds, self._loads
        best_score = np.inf
        for speeds in self._iter_candidates():
            # `predict_loads` is slow for many blocks, so first try infinitely divisible ones.
            divided_loads = self._loads.sum() * speeds / speeds.sum()
            if not self.is_significant(self._predict_gains(divided_loads)):
                continue
            loads = predict_loads(speeds)
            gains, score = self._predict_gains(loads), self._predict_seconds(loads).sum()
            if (speeds / self._n_threads < _VERY_SLOW_RATIO)[loads > 0].any():
                score /= 1 - _MIN_VERY_SLOW_GAIN
            if self.is_significant(gains) and score < best_score:
                best, best_score = (gains, speeds, loads), score
        return best

    def is_significant(self, gains: np.ndarray) -> bool:
        return bool((gains >= _MIN_GAIN * self._window_seconds).all())

    def _iter_candidates(self) -> Iterator[np.ndarray]:
        """Yield the measured speeds, then with 0 for the slowest, and for all slow workers."""
        yield self.speeds
        ratios = self.speeds / self._n_threads
        if (is_slow := (ratios > 0) & (ratios < 1)).any():
            yield self.speeds * (ratios > ratios[is_slow].min())
            if is_slow.sum() > 1:
                yield self.speeds * ~is_slow

    def _predict_gains(self, new_loads: np.ndarray) -> np.ndarray:
        return self._predict_seconds(self._loads) - self._predict_seconds(new_loads)

    def _predict_seconds(self, loads: np.ndarray) -> np.ndarray:
        return self._sum_by_window((self._unit_seconds * loads).max(axis=1))

    def _sum_by_window(self, step_values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(step_values, self._window_offsets)
