"""Chaos test: fits on a cluster whose workers fail, slow down, pause and join at random times."""

import contextlib
import faulthandler
import functools
import logging
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd

import dtrees
from benchmarks.config import BenchmarkConfig
from benchmarks.datasets import generate_reference_arrays
from tests.cluster.harness import Cluster, run_in_background, wait_until

#: Takes a client and a list of callbacks, and returns the serialized model.
type FitFunction = Callable[[Any, list[Any]], bytes]

N_WORKERS = 3
_N_FILES = 8
_EVENT_TYPES = ("kills", "suspensions", "joins", "stragglers", "Dask pauses")
_N_EVENTS = 3  # Four worker failures in one step would raise RepeatedFaultError.
_EARLY_EVENT_PROBABILITY = 0.4
_MAX_JITTER_SECONDS = 0.02
_HEARTBEAT_TIMEOUT = 1.0
#: The maximum delay after a Dask pause, during which the next event waits. Blocks leave after 1 s.
_MAX_PAUSE_DELAY_SECONDS = 2.0
_FIT_TIMEOUT = 90
_N_ROUNDS = 30
_BOOSTING_PARAMETERS: dict[str, Any] = {"subsample": 0.8, "colsample_bynode": 0.7}
_FOREST_PARAMETERS: dict[str, Any] = {"n_estimators": 12, "max_depth": 10, "random_state": 0}
#: One fit in this many is a forest.
_FOREST_INTERVAL = 3
#: The log messages that are counted, to show that blocks did leave and return.
_COUNTED_MESSAGES = ("is slow", "is paused", "has recovered")


def run_fits(cluster: Cluster, fit_indices: Iterable[int], n_rows: int) -> Counter[str]:
    """Run fits with fault injection. Count their results, their events and their log messages.

    A fit's index determines its estimator, its input format and the seed of its events.
    """
    counts = Counter({"identical models": 0, "different models": 0, "errors": 0, "hangs": 0})
    with (
        tempfile.TemporaryDirectory() as directory,
        dask.config.set({"dtrees.worker-silence": _HEARTBEAT_TIMEOUT}),
        _count_log_messages(counts),
    ):
        inputs = _make_inputs(n_rows, Path(directory))
        path = Path(directory, "model")
        fits = {
            is_forest: [
                functools.partial(_fit_and_serialize, is_forest, data, inputs[0], path)
                for data in inputs
            ]
            for is_forest in (False, True)
        }

        @functools.cache
        def get_expected_model(is_forest: bool) -> bytes:
            model = fits[is_forest][0](None, [])
            fits[is_forest][0](cluster.client, [])  # Loads the kernels on the cluster.
            return model

        time_first_round = functools.cache(functools.partial(_time_first_round, cluster))
        for fit_index in fit_indices:
            cluster.resize(N_WORKERS)
            is_forest = fit_index % _FOREST_INTERVAL == _FOREST_INTERVAL - 1
            fit, expected = fits[is_forest][fit_index % len(inputs)], get_expected_model(is_forest)
            # A forest has no rounds, so all its events must fall within this duration.
            max_delay = time_first_round(fit) * (0.4 if is_forest else 0.8)
            injector = _FaultInjector(cluster, np.random.default_rng(fit_index), not is_forest)
            with contextlib.closing(injector):
                future = run_in_background(fit, cluster.client, [injector.on_round_end])
                counts.update(injector.inject_events(future, max_delay))
                counts[_classify_result(future, expected, fit_index)] += 1
            counts["forests"] += is_forest
    return counts


class _FaultInjector:
    """Injects `_N_EVENTS` random events into one fit.

    `on_round_end` runs as the fit's callback, and `inject_events` on another thread.
    """

    def __init__(self, cluster: Cluster, rng: np.random.Generator, has_rounds: bool) -> None:
        self._cluster, self._rng = cluster, rng
        is_early = rng.random(_N_EVENTS) < (_EARLY_EVENT_PROBABILITY if has_rounds else 1)
        #: The round after which each event occurs. 0 means at a random time before round 1 ends.
        self._event_rounds = np.sort(
            np.where(is_early, 0, rng.integers(1, _N_ROUNDS // 2, _N_EVENTS))
        )
        self._n_started = self._n_completed = self._current_round = 0
        #: For each worker with a fault, the callbacks that end the fault.
        self._faults: dict[str, contextlib.ExitStack] = {}
        #: The workers that are suspended or paused.
        self._stopped_workers: list[str] = []

    def on_round_end(self, progress: Any) -> None:
        """Block the fit until the events due have started, or, near its end, have all completed."""
        self._current_round = progress.round
        n_due = np.count_nonzero(self._event_rounds <= progress.round)
        wait_until(lambda: self._n_started >= n_due)
        if progress.round == _N_ROUNDS * 2 // 3:
            wait_until(lambda: self._n_completed == _N_EVENTS)

    def inject_events(self, future: Future[bytes], max_early_delay: float) -> Iterator[str]:
        """Yield the phase and the type of each event as it is injected.

        A fault may last until the fit ends. If no worker is running, a new one joins.
        """
        deadline = time.monotonic() + _FIT_TIMEOUT
        for event_round in self._event_rounds:
            while self._current_round < event_round and not wait([future], 0.002).done:
                if time.monotonic() > deadline:
                    return
                if not self._running_workers:
                    yield self._apply_event("joins")
            if not event_round:
                time.sleep(self._rng.uniform(0, max_early_delay))
            if future.done():
                return
            self._n_started += 1
            time.sleep(self._rng.uniform(0, _MAX_JITTER_SECONDS) if event_round else 0)
            if self._current_round:
                yield "events after round 1"
            event_type = str(self._rng.choice(_EVENT_TYPES)) if self._running_workers else "joins"
            yield self._apply_event(event_type)
            if event_type == "Dask pauses" and self._current_round:
                wait([future], self._rng.uniform(0, _MAX_PAUSE_DELAY_SECONDS))
            self._n_completed += 1
        for address in list(self._faults):
            if not wait([future], self._rng.uniform(0, 3 * _HEARTBEAT_TIMEOUT)).done:
                self._end_fault(address)
                yield "faults ended"
        if not self._running_workers:
            yield self._apply_event("joins")

    def close(self) -> None:
        for address in list(self._faults):
            self._end_fault(address)

    @property
    def _running_workers(self) -> list[str]:
        return [worker for worker in self._cluster.workers if worker not in self._stopped_workers]

    def _apply_event(self, event_type: str) -> str:
        cluster = self._cluster
        if event_type == "joins":
            cluster.add_workers()
            return event_type
        address = str(self._rng.choice(self._running_workers))
        self._end_fault(address)  # It may be a straggler.
        if event_type == "kills":
            cluster.kill(address)
            return event_type
        fault = self._faults[address] = contextlib.ExitStack()
        if event_type == "stragglers":
            fault.enter_context(cluster.throttle(address))
            return event_type
        is_pause = event_type == "Dask pauses"
        (cluster.pause if is_pause else cluster.suspend)(address)
        fault.callback(cluster.unpause if is_pause else cluster.resume, address)
        self._stopped_workers.append(address)
        fault.callback(self._stopped_workers.remove, address)
        return event_type

    def _end_fault(self, address: str) -> None:
        if fault := self._faults.pop(address, None):
            fault.close()


@contextlib.contextmanager
def _count_log_messages(counts: Counter[str]) -> Iterator[None]:
    """Count the `_COUNTED_MESSAGES` of the dtrees logger, and discard all its records."""

    def count_and_discard(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        counts.update(f'log: "{text}"' for text in _COUNTED_MESSAGES if text in message)
        return False

    logger = logging.getLogger("dtrees")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addFilter(count_and_discard)
    try:
        yield
    finally:
        logger.removeFilter(count_and_discard)
        logger.setLevel(level)


def _make_inputs(n_rows: int, directory: Path) -> list[Any]:
    """Return the same rows as a DataFrame, Parquet files, a Dask frame and a Dataset."""
    X, y = generate_reference_arrays(n_rows, BenchmarkConfig.n_features)
    frame = pd.DataFrame(X).add_prefix("x").assign(label=y)
    (files := directory / "files").mkdir()
    for index, rows in enumerate(np.array_split(np.arange(n_rows), _N_FILES)):
        frame.iloc[rows].to_parquet(files / f"{index}.parquet", index=False)
    dataset = dtrees.ingest(files, directory / "dataset", n_shards=7)
    return [frame, files, dd.read_parquet(files), dataset]


def _fit_and_serialize(
    is_forest: bool, data: Any, frame: pd.DataFrame, path: Path, client: Any, callbacks: list[Any]
) -> bytes:
    """Fit on `data`, and return the model file. Boosting evaluates on a tenth of `frame`."""
    if is_forest:
        forest = dtrees.RandomForestClassifier(**_FOREST_PARAMETERS)
        forest.fit(data, "label", client=client).save(path)
    else:
        model = dtrees.GradientBoostingClassifier(
            n_estimators=_N_ROUNDS, **_BOOSTING_PARAMETERS, callbacks=callbacks
        )
        eval_set = frame[: len(frame) // 10], "label"
        model.fit(data, "label", eval_set=eval_set, client=client).save(path)
    return path.read_bytes()


def _time_first_round(cluster: Cluster, fit: FitFunction) -> float:
    """Return the seconds of a fault-free fit until its first round ends, or of a whole forest."""
    start_time = time.monotonic()
    fit(cluster.client, [lambda progress: True])  # Stops the fit.
    return time.monotonic() - start_time


def _classify_result(future: Future[bytes], expected: bytes, fit_index: int) -> str:
    if not wait([future], _FIT_TIMEOUT).done:
        print(f"Fit {fit_index} did not finish within {_FIT_TIMEOUT} s.", file=sys.stderr)
        faulthandler.dump_traceback()
        return "hangs"
    if error := future.exception():
        print(f"Fit {fit_index} failed.", file=sys.stderr)
        traceback.print_exception(error)
        return "errors"
    if future.result() != expected:
        print(f"Fit {fit_index} gave a different model.", file=sys.stderr)
        return "different models"
    return "identical models"
