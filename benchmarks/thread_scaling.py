"""Measure what limits a boosting fit on many cores: the GIL, and interpreted calls per round.

Neither figure depends on the number of cores of this machine. The GIL is sampled on Unix only.
"""

import argparse
import contextlib
import ctypes
import hashlib
import signal
import sys
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np

import dtrees
from dtrees.numerics.native_calls import view_words

_SAMPLE_INTERVAL_SECONDS = 0.001
_WARM_UP_ROUNDS, _COUNTED_ROUNDS = 10, 10
_SPLIT_SAMPLE_SIZES = {"sampled splits": "auto", "splits on all rows": None}

#: The number of samples without the GIL, and with it.
_sample_counts = np.zeros(2, np.int64)
_COUNTS_ADDRESS = _sample_counts.ctypes.data
_get_thread_state: Any = numba.types.ExternalFunction("PyThreadState_GetUnchecked", numba.int64())


@numba.cfunc("void(int32)")
def _count_sample(signal_number: int) -> None:
    view_words(_COUNTS_ADDRESS, 2)[int(_get_thread_state() != 0)] += 1


@contextlib.contextmanager
def sample_gil() -> Iterator[np.ndarray]:
    """Yield the counts of a timer in CPU time, by whether the interrupted thread held the GIL."""
    _sample_counts[:] = 0
    ctypes.CDLL(None).signal(signal.SIGPROF, _count_sample.ctypes)
    signal.setitimer(signal.ITIMER_PROF, _SAMPLE_INTERVAL_SECONDS, _SAMPLE_INTERVAL_SECONDS)
    try:
        yield _sample_counts
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def make_data(n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n_rows, 28), np.float32)
    logits = X[:, 0] * X[:, 1] + X[:, 2] + np.sin(3 * X[:, 3])
    return X, logits > rng.logistic(size=n_rows)


def fit_model(X: np.ndarray, y: np.ndarray, n_rounds: int, **parameters: Any) -> Any:
    return dtrees.GradientBoostingClassifier(
        n_estimators=n_rounds, max_depth=8, learning_rate=0.1, **parameters
    ).fit(X, y)


def count_calls(X: np.ndarray, y: np.ndarray, **parameters: Any) -> tuple[int, str]:
    """Return the calls per round that Python code makes on all threads, and the model's digest."""
    monitoring, tool_id, n_calls, n_rounds = sys.monitoring, sys.monitoring.PROFILER_ID, 0, 0

    def count_call(*arguments: object) -> None:
        nonlocal n_calls
        n_calls += 1

    def toggle_counting(progress: object) -> None:
        nonlocal n_rounds
        n_rounds += 1
        is_counting = _WARM_UP_ROUNDS <= n_rounds < _WARM_UP_ROUNDS + _COUNTED_ROUNDS
        monitoring.set_events(tool_id, monitoring.events.CALL * is_counting)

    monitoring.use_tool_id(tool_id, "dtrees")
    monitoring.register_callback(tool_id, monitoring.events.CALL, count_call)
    n_estimators = _WARM_UP_ROUNDS + _COUNTED_ROUNDS
    model = fit_model(X, y, n_estimators, callbacks=[toggle_counting], **parameters)
    monitoring.free_tool_id(tool_id)
    digest = hashlib.sha256(model.predict_proba(X[:100_000]).tobytes()).hexdigest()[:12]
    return n_calls // _COUNTED_ROUNDS, digest


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.thread_scaling", description=__doc__)
    parser.add_argument("--gil-rows", type=int, nargs="*", default=[4_000_000, 20_000_000])
    parser.add_argument("--call-rows", type=int, nargs="*", default=[4_000_000, 8_000_000])
    arguments = parser.parse_args()
    X, y = make_data(max(arguments.gil_rows + arguments.call_rows))
    has_different_models = False
    for name, size in _SPLIT_SAMPLE_SIZES.items():
        for n_rows in arguments.call_rows:
            results = {
                n_jobs: count_calls(X[:n_rows], y[:n_rows], n_jobs=n_jobs, split_sample_size=size)
                for n_jobs in (1, 32, 64)
            }
            has_different_models |= len({digest for _, digest in results.values()}) > 1
            print(f"{n_rows:,} rows, {name}: (calls per round, digest) by threads {results}")
        for n_rows in arguments.gil_rows:
            fit_model(X[:2_000_000], y[:2_000_000], 4, n_jobs=1, split_sample_size=size)
            with sample_gil() as counts:
                fit_model(X[:n_rows], y[:n_rows], 100, n_jobs=1, split_sample_size=size)
            share = counts[1] / counts.sum()
            print(f"{n_rows:,} rows, {name}: GIL held in {share:.2%} of {counts.sum():,} samples")
    return int(has_different_models)


if __name__ == "__main__":
    sys.exit(main())
