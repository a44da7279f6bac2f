"""Benchmark fault tolerance and scheduler load: `python -m benchmarks.resilience NAME`.

Prints a Markdown table. Uses the test suite's clusters, with one thread per worker, and therefore
requires the `test` extra.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from distributed import Client

import dtrees
from benchmarks import chaos, datasets
from benchmarks.config import LEARNING_RATE, MAX_BINS, MAX_DEPTH, BenchmarkConfig
from benchmarks.report import format_table
from tests.cluster.harness import PROCESS_CONTEXT, Cluster

#: A table's header, then its rows. The generator function's docstring is the table's title.
type TableRows = Iterator[Sequence[str]]

_N_FITS = 50
_N_REPEATS = 2
_FOREST_TREE_COUNTS = (4, 24)
_PING_INTERVAL_SECONDS = 0.005


def run_chaos_test(config: BenchmarkConfig, fit_indices: range = range(_N_FITS)) -> TableRows:
    """Fits with random worker kills, suspensions, joins, stragglers and pauses"""
    with contextlib.closing(Cluster(chaos.N_WORKERS)) as cluster:
        counts = chaos.run_fits(cluster, fit_indices, config.n_rows // 50)
    yield "count of", f"{len(fit_indices)} fits"
    yield from ((name, str(count)) for name, count in counts.items())


def measure_straggler(config: BenchmarkConfig) -> TableRows:
    """The reference job with one of two workers suspended for 80 ms of every 100 ms"""

    def time_fit(client: Client) -> list[float]:
        timestamps = [time.perf_counter()]
        callbacks = [lambda progress: timestamps.append(time.perf_counter())]
        _fit_model(config, client, callbacks=callbacks)
        return [
            time.perf_counter() - timestamps[0],
            timestamps[-1] - timestamps[config.n_trees // 2],
            timestamps[1] - timestamps[0],
        ]

    yield "workers", "whole fit, s", "ratio", "second half, s", "ratio", "to round 1, s", "ratio"
    yield from _compare_straggler_cases(functools.partial(_warm_up_cluster, config), time_fit)


def measure_forest_straggler(config: BenchmarkConfig) -> TableRows:
    """Random forests on half the reference rows, with one of two workers at a fifth of its speed"""

    def time_fit(client: Client, n_trees: int, row_fraction: float) -> float:
        X, y = _load_arrays(config.scale_rows(row_fraction).n_rows, config.n_features)
        start_time = time.perf_counter()
        dtrees.RandomForestClassifier(n_estimators=n_trees, random_state=0).fit(X, y, client=client)
        return time.perf_counter() - start_time

    columns = ((f"{n_trees} trees, s", "ratio") for n_trees in _FOREST_TREE_COUNTS)
    yield "workers", *itertools.chain.from_iterable(columns)
    _load_arrays(config.scale_rows(1 / 2).n_rows, config.n_features)
    yield from _compare_straggler_cases(
        lambda client: time_fit(client, 4, 1 / 40),
        lambda client: [time_fit(client, n_trees, 1 / 2) for n_trees in _FOREST_TREE_COUNTS],
    )


def _compare_straggler_cases(
    warm_up: Callable[[Client], object], measure: Callable[[Client], list[float]]
) -> TableRows:
    """Yield a row per case, with the best of each duration and its ratio to that on one worker."""

    def run_case(n_workers: int, slow_seconds: float | None) -> list[float]:
        """If `slow_seconds` is set, a worker has been slow for that long before `measure`."""
        cluster.resize(n_workers)
        warm_up(cluster.client)
        throttle = cluster.throttle(list(cluster.workers)[-1])
        with contextlib.nullcontext() if slow_seconds is None else throttle:
            time.sleep(slow_seconds or 0)
            return measure(cluster.client)

    cases: dict[str, tuple[int, float | None]] = {
        "1": (1, None),
        "2": (2, None),
        "1, and one that was already slow": (2, 2.0),
        "1, and one that slows down as the fit starts": (2, 0.0),
    }
    with contextlib.closing(Cluster()) as cluster:
        timings = [[run_case(*case) for case in cases.values()] for _ in range(_N_REPEATS)]
    best_timings = np.min(timings, axis=0)
    for name, seconds in zip(cases, best_timings, strict=True):
        values = np.column_stack([seconds, seconds / best_timings[0]]).ravel()
        yield name, *(f"{value:.2f}" for value in values)


def measure_worker_loss(config: BenchmarkConfig) -> TableRows:
    """Losing one of three workers halfway through the reference job"""

    def time_fit(n_workers: int) -> tuple[float, float]:
        def record_and_resize(progress: Any) -> None:
            timestamps.append(time.perf_counter())
            if progress.round == config.n_trees // 2:
                cluster.resize(2)

        cluster.resize(n_workers)
        _warm_up_cluster(config, cluster.client)
        timestamps: list[float] = []
        start_time = time.perf_counter()
        _fit_model(config, cluster.client, callbacks=[record_and_resize])
        return time.perf_counter() - start_time, np.diff(timestamps)[config.n_trees // 2 - 1]

    with contextlib.closing(Cluster()) as cluster:
        timings = [(time_fit(2), time_fit(3)) for _ in range(_N_REPEATS)]
    baseline, with_loss = map(min, zip(*timings, strict=True))
    yield "workers", "seconds", "ratio", "seconds of the round after the midpoint"
    for name, (seconds, round_seconds) in ("2 throughout", baseline), ("3, then 2", with_loss):
        yield name, f"{seconds:.2f}", f"{seconds / baseline[0]:.2f}", f"{round_seconds:.2f}"


def measure_scheduler_latency(config: BenchmarkConfig) -> TableRows:
    """Scheduler latency, seen from another process, during the reference job on two workers"""
    # Without preloading, the first fit includes the scheduler's imports, as on a real cluster.
    PROCESS_CONTEXT.set_forkserver_preload([])
    yield "fit on this cluster", "pings", "median ms", "worst ms"
    with contextlib.closing(Cluster(2)) as cluster:
        for name in ("first", "second"):
            connection, child_connection = PROCESS_CONTEXT.Pipe()
            PROCESS_CONTEXT.Process(
                target=_ping_scheduler, args=(cluster.address, child_connection), daemon=True
            ).start()
            connection.recv()
            _fit_model(config, cluster.client)
            connection.send("stop")
            latencies = 1000 * np.array(connection.recv())
            yield name, str(len(latencies)), f"{np.median(latencies):.1f}", f"{latencies.max():.1f}"


def measure_resource_leaks(config: BenchmarkConfig) -> TableRows:
    """Resource usage per process after consecutive fits on 1/20 of the reference rows"""
    yield "process", "fits", "resident MB", "threads", "open files", "scratch files"
    usages: dict[str, list[Sequence[str]]] = {}
    with contextlib.closing(Cluster(2)) as cluster:
        client = cluster.client
        for n_fits in range(1, _N_FITS + 1):
            _fit_model(config.scale_rows(1 / 20), client, n_estimators=10)
            if n_fits in (10, 30, _N_FITS):
                time.sleep(1)  # Workers clean up asynchronously, after `fit` has returned.
                snapshot = {
                    "client": _get_resource_usage(),
                    "scheduler": client.run_on_scheduler(_get_resource_usage),
                }
                worker_usages = map(client.run(_get_resource_usage).get, cluster.workers)
                snapshot |= {
                    f"worker {index}": usage for index, usage in enumerate(worker_usages, 1)
                }
                for name, usage in snapshot.items():
                    usages.setdefault(name, []).append((name, str(n_fits), *usage))
    for rows in usages.values():
        yield from rows


def _fit_model(config: BenchmarkConfig, client: Client, **parameters: Any) -> None:
    defaults = {"learning_rate": LEARNING_RATE, "max_depth": MAX_DEPTH, "max_bins": MAX_BINS}
    parameters = {"n_estimators": config.n_trees, **defaults, **parameters}
    X, y = _load_arrays(config.n_rows, config.n_features)
    dtrees.GradientBoostingClassifier(**parameters).fit(X, y, client=client)


_load_arrays = functools.cache(datasets.load_reference_arrays)


def _warm_up_cluster(config: BenchmarkConfig, client: Client) -> None:
    """Load the kernels on every worker, and the reference arrays on the client."""
    _load_arrays(config.n_rows, config.n_features)
    _fit_model(config.scale_rows(1 / 20), client, n_estimators=2)


def _ping_scheduler(address: str, connection: Any) -> None:
    latencies = []
    with Client(address) as client:
        gc.disable()  # GC pauses in this process would count as scheduler latency.
        connection.send("ready")
        while not connection.poll(_PING_INTERVAL_SECONDS):
            start_time = time.perf_counter()
            client.sync(client.scheduler.echo)
            latencies.append(time.perf_counter() - start_time)
    connection.send(latencies)


def _get_resource_usage(dask_worker: Any = None) -> list[str]:
    gc.collect()
    process = psutil.Process()
    paths = Path(dask_worker.local_directory).rglob("*") if dask_worker else ()
    counts = process.num_threads(), process.num_fds(), sum(path.is_file() for path in paths)
    return [f"{process.memory_info().rss / 1e6:.0f}", *map(str, counts)]


BENCHMARKS: dict[str, Callable[[BenchmarkConfig], TableRows]] = {
    "chaos": run_chaos_test,
    "straggler": measure_straggler,
    "forest-straggler": measure_forest_straggler,
    "loss": measure_worker_loss,
    "ping": measure_scheduler_latency,
    "leaks": measure_resource_leaks,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.resilience", description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplier of the row count")
    parser.add_argument(
        "--fits",
        type=int,
        nargs=2,
        metavar=("START", "STOP"),
        help=f"the range of fit indices for chaos (default: 0 {_N_FITS})",
    )
    arguments = parser.parse_args()
    if arguments.fits and arguments.name != "chaos":
        parser.error("--fits applies only to chaos")
    benchmark, config = BENCHMARKS[arguments.name], BenchmarkConfig().scale_rows(arguments.scale)
    fits = arguments.fits
    rows = list(run_chaos_test(config, range(*fits)) if fits else benchmark(config))
    print(f"### {benchmark.__doc__}\n")
    print(format_table(rows), end="")


if __name__ == "__main__":
    main()
