"""Benchmark the communication of many workers: `python -m benchmarks.worker_scaling NAME`.

Prints a Markdown table. Uses the test suite's clusters, whose workers are processes with one
thread, and therefore requires the `test` extra.
"""

import argparse
import contextlib
import dataclasses
import functools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil

import dtrees
from benchmarks.config import LEARNING_RATE, MAX_DEPTH, BenchmarkConfig
from benchmarks.datasets import generate_reference_arrays
from benchmarks.report import format_table
from dtrees_cluster import comm, dask_compat, messages
from dtrees_cluster.load_balancer import LoadBalancer
from dtrees_cluster.peers import PeerExchange
from dtrees_cluster.remote import last_job_statistics
from tests.cluster.example_job import ExampleJob, ExampleSumStep, run_job
from tests.cluster.harness import Cluster
from tests.integration.fits import serialize_model

#: A table's header, then its rows. The generator function's docstring is the table's title.
type TableRows = Iterator[Sequence[str]]

_PARAMETERS: dict[str, Any] = {
    "max_depth": MAX_DEPTH,
    "learning_rate": LEARNING_RATE,
    "split_sample_size": None,
}
_ROWS_PER_PARTITION = 2000
_WORKER_MEMORY_LIMIT = "800MB"


class _TrafficCounter:
    """Counts the connections, serving threads and sent messages of the worker in this process."""

    def __init__(self) -> None:
        self.reset()
        self._wrap_method(comm.SocketConnection, "__init__", self._count_connection)
        self._wrap_method(comm.SocketConnection, "send", self._count_message)
        self._wrap_method(PeerExchange, "discard_partial_results", self._start_step)

    def reset(self) -> None:
        self.counts: Counter[str] = Counter()
        self._n_step_messages = 0
        self._requests: set[tuple[int, messages.FetchPartialResult]] = set()

    @staticmethod
    def _wrap_method(cls: type, name: str, observe: Callable[..., None]) -> None:
        method = getattr(cls, name)

        def observe_and_call(*args: Any, **kwargs: Any) -> Any:
            observe(*args)
            return method(*args, **kwargs)

        setattr(cls, name, observe_and_call)

    def _count_connection(self, *_: Any) -> None:
        self.counts["connections"] += 1

    def _start_step(self, _: PeerExchange) -> None:
        self._n_step_messages = 0

    def _count_message(self, connection: comm.Connection, message: Any) -> None:
        match message:
            case messages.FetchPartialResult() if (id(connection), message) not in self._requests:
                self._requests.add((id(connection), message))
                self._n_step_messages += 1
            case messages.FetchPartialResult() | messages.ReductionPending() | None:
                self.counts["polls"] += 1
            case messages.RemoteResult() | messages.StepResult() if message.value is not None:
                self._n_step_messages += 1
        n_threads = sum(thread.name == "dtrees-peer" for thread in threading.enumerate())
        self.counts |= Counter(messages=self._n_step_messages, threads=n_threads)


_get_traffic_counter = functools.cache(_TrafficCounter)


def _pop_traffic_counts() -> Counter[str]:
    counts = _get_traffic_counter().counts
    _get_traffic_counter().reset()
    return counts


def _disable_load_balancing() -> None:
    """Keep blocks on every worker, although the workers compete for the cores of one machine."""
    for name in ("record_step", "exclude"):
        setattr(LoadBalancer, name, lambda *args, **kwargs: None)


def _iter_clusters(worker_counts: Sequence[int]) -> Iterator[Cluster]:
    """Yield one cluster repeatedly, after growing it to each of `worker_counts`."""
    with contextlib.closing(Cluster()) as cluster:
        cluster.client.run_on_scheduler(_disable_load_balancing)
        for n_workers in sorted(worker_counts):
            cluster.add_workers(n_workers - len(cluster.workers), memory_limit=_WORKER_MEMORY_LIMIT)
            yield cluster
        for process in cluster.workers.values():
            process.kill()  # A worker that outlives the scheduler logs errors.


def _make_partitions(n_partitions: int, seed: int) -> dd.DataFrame:
    n_rows = n_partitions * _ROWS_PER_PARTITION
    X, y = generate_reference_arrays(n_rows, BenchmarkConfig.n_features, seed)
    return dd.from_pandas(pd.DataFrame(X).add_prefix("x").assign(label=y), n_partitions)


def count_traffic(arguments: argparse.Namespace) -> TableRows:
    """The largest counts of any worker, in a fit that equals the fit on threads"""
    # Under `python -m`, this module is __main__, and its functions would be pickled by value, with
    # a new counter for each call.
    from benchmarks.worker_scaling import _pop_traffic_counts

    def fit_model(data: Any, eval_data: Any, client: Any) -> tuple[bytes, Any]:
        model = dtrees.GradientBoostingClassifier(
            **_PARAMETERS, n_estimators=arguments.trees, eval_metric="auc"
        )
        model.fit(data, "label", eval_set=(eval_data, "label"), client=client)
        return serialize_model(model), model.evals_result_

    data, eval_data = (_make_partitions(max(arguments.workers), seed) for seed in (0, 1))
    expected = fit_model(data.compute(), eval_data.compute(), None)
    yield (
        "workers",
        "connections",
        "serving threads",
        "messages sent per step",
        "polls",
        "steps",
        "MB received by the scheduler",
        "MB of memory",
    )
    for cluster in _iter_clusters(arguments.workers):
        n_workers = len(cluster.workers)
        cluster.client.run(_pop_traffic_counts)
        result = fit_model(data, eval_data, cluster.client)
        assert result == expected, f"The fit on {n_workers} workers differs from the local fit."
        worker_counts = cluster.client.run(_pop_traffic_counts).values()
        assert all(counts["messages"] for counts in worker_counts), "A worker had no blocks."
        statistics = last_job_statistics(cluster.client)
        n_bytes = sum(process.memory_full_info().pss for process in _list_processes(cluster))
        yield (
            str(n_workers),
            *(
                str(max(counts[name] for counts in worker_counts))
                for name in ("connections", "threads", "messages", "polls")
            ),
            str(statistics["steps"]),
            f"{statistics['bytes_received'] / 1e6:.1f}",
            f"{n_bytes / 1e6:,.0f}",
        )


def _list_processes(cluster: Cluster) -> list[psutil.Process]:
    """Return the scheduler, the workers and the client."""
    pids = [process.pid for process in (cluster.scheduler, *cluster.workers.values())]
    return [*map(psutil.Process, pids), psutil.Process()]


def _measure_seconds(cluster: Cluster, function: Callable[[], object]) -> np.ndarray:
    """Return the wall time of `function`, then the CPU time of each of `_list_processes`."""

    def read_clocks() -> np.ndarray:
        cpu_seconds = (sum(process.cpu_times()[:2]) for process in _list_processes(cluster))
        return np.array([time.perf_counter(), *cpu_seconds])

    start_seconds = read_clocks()
    function()
    return read_clocks() - start_seconds


def measure_step_overhead(arguments: argparse.Namespace) -> TableRows:
    """The CPU time of a step that computes nothing and returns a root histogram of 57 kB"""

    def run_driver(worker_group: Any) -> np.ndarray:
        def read_clocks() -> np.ndarray:
            return np.array([time.thread_time(), time.process_time()])

        worker_group.sum(step)
        start_seconds = read_clocks()
        for _ in range(n_steps):
            worker_group.sum(step)
        return read_clocks() - start_seconds

    step, n_steps = ExampleSumStep(0, n_columns=3584), arguments.steps
    # The scheduler's process also handles heartbeats, whose cost depends on the wall time.
    yield "workers", "driver's thread ms", "scheduler's process ms"
    for cluster in _iter_clusters(arguments.workers):
        seconds = run_job(cluster.client, ExampleJob(len(cluster.workers)), run_driver)
        yield str(len(cluster.workers)), *(f"{value:.2f}" for value in 1000 * seconds / n_steps)


#: For each variant, the arguments of the `mock.patch.object` call that selects it.
_TRANSPORTS: dict[str, tuple[Any, str, Any]] = {
    "sockets": (comm, "_MAX_REUSED_BUFFER_BYTES", comm._MAX_REUSED_BUFFER_BYTES),
    "event-loop": (dask_compat, "detach_socket", lambda _: None),
    "no-buffer-limit": (comm, "_MAX_REUSED_BUFFER_BYTES", math.inf),
    "no-buffer-reuse": (comm, "_MAX_REUSED_BUFFER_BYTES", 0),
}


def _select_transport(name: str) -> None:
    mock.patch.stopall()
    mock.patch.object(*_TRANSPORTS[name]).start()


def compare_transports(arguments: argparse.Namespace) -> TableRows:
    """The median seconds of interleaved fits on two workers"""
    X, y = generate_reference_arrays(arguments.rows, arguments.columns)
    model = dtrees.GradientBoostingClassifier(**_PARAMETERS, n_estimators=arguments.trees)
    timings: dict[str, list[np.ndarray]] = {name: [] for name in arguments.transports}
    with contextlib.closing(Cluster(2)) as cluster:
        fit_model = functools.partial(model.fit, X, y, client=cluster.client)
        fit_model()
        for name in arguments.transports * arguments.repeats:
            cluster.client.run(_select_transport, name)
            cluster.client.run_on_scheduler(_select_transport, name)
            _select_transport(name)
            timings[name].append(_measure_seconds(cluster, fit_model))
    yield "transport", "wall", "scheduler CPU", "total CPU", "range of total CPU"
    for name, seconds in timings.items():
        wall_seconds, scheduler_seconds = np.median(seconds, axis=0)[:2]
        totals = np.sum(np.array(seconds)[:, 1:], axis=1)
        medians = (f"{value:.2f}" for value in (wall_seconds, scheduler_seconds, np.median(totals)))
        yield name, *medians, f"{totals.min():.2f} to {totals.max():.2f}"


@dataclasses.dataclass(frozen=True)
class SizingInputs:
    """The inputs of `project_tree_seconds`. docs/scaling.md gives the source of each default."""

    rows: float = 1e9
    threads: int = 8
    #: One thread's time for one row and tree.
    row_nanoseconds: float = 105
    #: The fraction of a worker's time that its threads cannot share.
    serial_fraction: float = 0.0083
    #: The scheduler's time for one tree with two workers, which includes the split searches.
    driver_milliseconds: float = 25
    #: The driver's time for one worker's request and response.
    message_milliseconds: float = 0.1
    #: The time of one round of a reduction, excluding the transfer.
    round_milliseconds: float = 0.5
    steps_per_tree: int = MAX_DEPTH
    megabytes_per_tree: float = 14.7
    gigabits_per_second: float = 10


def project_tree_seconds(n_workers: int, inputs: SizingInputs) -> dict[str, float]:
    """Return the projected seconds of each part of one tree, for four or more equal workers."""
    thread_seconds = inputs.rows / n_workers * inputs.row_nanoseconds / 1e9
    amdahl_factor = inputs.serial_fraction + (1 - inputs.serial_fraction) / inputs.threads
    round_seconds = math.ceil(math.log2(n_workers)) * inputs.round_milliseconds / 1e3
    message_seconds = n_workers * inputs.message_milliseconds / 1e3
    # The histograms cross a worker's link once in the reduction, then the scheduler's link once.
    transfer_seconds = 2 * 8 * inputs.megabytes_per_tree / (1e3 * inputs.gigabits_per_second)
    return {
        "workers' computation": thread_seconds * amdahl_factor,
        "reduction and transfer": inputs.steps_per_tree * round_seconds + transfer_seconds,
        "scheduler": inputs.steps_per_tree * message_seconds + inputs.driver_milliseconds / 1e3,
    }


def project_fit_time(arguments: argparse.Namespace) -> TableRows:
    """A projection, not a measurement, of the milliseconds per tree"""
    names = (field.name for field in dataclasses.fields(SizingInputs))
    inputs = SizingInputs(**{name: getattr(arguments, name) for name in names})
    projections = {count: project_tree_seconds(count, inputs) for count in arguments.workers}
    yield "workers", *projections[arguments.workers[0]], "total"
    for n_workers, seconds in projections.items():
        parts = *seconds.values(), sum(seconds.values())
        yield str(n_workers), *(f"{1000 * part:,.0f}" for part in parts)


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.worker_scaling", description=__doc__)
    subparsers = parser.add_subparsers(required=True)

    def add_benchmark(name: str, benchmark: Callable[..., TableRows], **defaults: Any) -> None:
        subparser = subparsers.add_parser(name, help=benchmark.__doc__)
        subparser.set_defaults(benchmark=benchmark)
        for key, default in defaults.items():
            is_list = isinstance(default, list)
            subparser.add_argument(
                f"--{key.replace('_', '-')}",
                default=default,
                type=type(default[0] if is_list else default),
                nargs="+" if is_list else None,
                choices=_TRANSPORTS if key == "transports" else None,
                help="default: %(default)s",
            )

    worker_counts = [2, 4, 8, 16, 32]
    add_benchmark("counts", count_traffic, workers=worker_counts, trees=3)
    add_benchmark("overhead", measure_step_overhead, workers=worker_counts, steps=200)
    add_benchmark(
        "transport",
        compare_transports,
        transports=["sockets", "event-loop"],
        rows=BenchmarkConfig.n_rows,
        columns=BenchmarkConfig.n_features,
        trees=BenchmarkConfig.n_trees,
        repeats=3,
    )
    sizing_defaults = {
        field.name: field.type(field.default) for field in dataclasses.fields(SizingInputs)
    }
    add_benchmark(
        "sizing", project_fit_time, workers=[4, 16, 32, 64, 100, 128, 200], **sizing_defaults
    )
    return parser


def main() -> None:
    arguments = _make_parser().parse_args()
    rows = list(arguments.benchmark(arguments))
    print(f"### {arguments.benchmark.__doc__}\n")
    print(format_table(rows), end="")


if __name__ == "__main__":
    main()
