"""The operations that are benchmarked.

A job prepares its input, runs the operation inside `context.timer()`, and returns the model to
evaluate, if there is one.
"""

import contextlib
import pickle
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import datasets, disks
from benchmarks.config import N_THREADS, BenchmarkConfig
from benchmarks.datasets import LabeledData

N_SINGLE_ROWS = 1_000
N_SHAP_ROWS = 2_000
_CHUNKS_PER_WORKER = 4

type Timer = Callable[[], contextlib.AbstractContextManager[object]]


@dataclass(frozen=True)
class JobContext:
    adapter: Any  # A LibraryAdapter, with the optional methods that the job calls.
    client: Any  # None unless the cell uses Dask.
    timer: Timer
    #: The pickled model, shared by all measurements of the same variant and config.
    model_cache_path: Path

    @property
    def config(self) -> BenchmarkConfig:
        return self.adapter.config

    @cached_property
    def training_data(self) -> LabeledData:
        return datasets.load_data(self.config)

    @cached_property
    def test_data(self) -> LabeledData:
        return datasets.load_data(self.config, is_test=True)

    @cached_property
    def model(self) -> Any:
        """The fitted model, after one prediction: some libraries build their predictor lazily."""
        if not self.model_cache_path.exists():
            self.cache_model(self._fit_model())
        model = pickle.loads(self.model_cache_path.read_bytes())
        self.adapter.predict(model, self.test_data.X[:1000])
        return model

    def cache_model(self, model: Any) -> Any:
        """Store `model` for the inference cells of the same config, and return it."""
        self.model_cache_path.write_bytes(pickle.dumps(model))
        return model

    def make_temporary_path(self, name: str) -> Path:
        return Path(tempfile.mkdtemp(dir=self.adapter.scratch)) / name

    def _fit_model(self) -> Any:
        if self.config.input_format in datasets.FILE_FORMATS:
            return self.adapter.fit_from_file(datasets.get_data_file(self.config))
        return self.adapter.fit(self.training_data)


type Job = Callable[[JobContext], Any]


def fit_in_memory(context: JobContext) -> Any:
    data = context.training_data
    eval_data = context.test_data if "early_stopping_rounds" in context.config.parameters else None
    with context.timer():
        model = context.adapter.fit(data, eval_data)
    return context.cache_model(model)


def fit_on_dask(context: JobContext) -> Any:
    X, y = (_scatter_evenly(array, context.client) for array in context.training_data[:2])
    with context.timer():
        return context.adapter.fit_on_dask(X, y, context.client)


def fit_from_file(context: JobContext) -> Any:
    path = datasets.get_data_file(context.config)
    with context.timer():
        model = context.adapter.fit_from_file(path)
    return context.cache_model(model)


def fit_from_command_line(context: JobContext) -> Any:
    data_path = datasets.get_data_file(context.config)
    model_path = context.make_temporary_path("model.ubj")
    command = context.adapter.make_training_command(data_path, model_path)
    with context.timer():
        subprocess.run(command, check=True, capture_output=True)
    return context.adapter.load(model_path)


def fit_out_of_core(context: JobContext) -> Any:
    directory = datasets.get_reference_parquet(context.config.n_rows, context.config.n_features)
    if context.config.is_cache_cold:
        disks.evict_from_page_cache(directory)
    with disks.throttle_page_reads(context.config), context.timer():
        return context.adapter.fit_out_of_core(directory, context.client)


def ingest_file(context: JobContext) -> None:
    path = datasets.get_data_file(context.config)
    output_path = context.make_temporary_path("copy")
    with context.timer():
        context.adapter.ingest(path, output_path)


def save_and_load(context: JobContext) -> Any:
    model, path = context.model, context.make_temporary_path("model.ubj")
    with context.timer():
        context.adapter.save(model, path)
        return context.adapter.load(path)


def predict_from_file(context: JobContext) -> Any:
    model, path = context.model, datasets.get_data_file(context.config, is_test=True)
    with context.timer():
        context.adapter.predict_from_file(model, path)
    return model


def _make_inference_job(operation: Callable[[Any, Any, LabeledData], object]) -> Job:
    """Return a job that times `operation(adapter, model, test_data)`."""

    def run_job(context: JobContext) -> Any:
        model, data = context.model, context.test_data
        with context.timer():
            operation(context.adapter, model, data)
        return model

    return run_job


predict_batch = _make_inference_job(lambda adapter, model, data: adapter.predict(model, data.X))
predict_single_rows = _make_inference_job(
    lambda adapter, model, data: [
        adapter.predict_row(model, row) for row in data.X[:N_SINGLE_ROWS, None]
    ]
)
evaluate_model = _make_inference_job(lambda adapter, model, data: adapter.evaluate(model, data))
compute_shap_values = _make_inference_job(
    lambda adapter, model, data: adapter.compute_shap_values(model, data.X[:N_SHAP_ROWS])
)


def cache_inputs(job: Job, config: BenchmarkConfig) -> None:
    """Generate the data of `job` in advance, so that the measured process only has to load them."""
    datasets.load_data(config, is_test=True)
    if job is predict_from_file:
        datasets.get_data_file(config, is_test=True)
    if job is fit_out_of_core:
        datasets.get_reference_parquet(config.n_rows, config.n_features)
    elif config.input_format in datasets.FILE_FORMATS:
        datasets.get_data_file(config)
    else:
        datasets.load_data(config)


@contextlib.contextmanager
def start_cluster(config: BenchmarkConfig, result: dict[str, Any]) -> Iterator[Any]:
    """Yield a client of single-threaded workers. Count their pauses and restarts in `result`."""
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=N_THREADS,
            threads_per_worker=1,
            memory_limit=config.worker_memory or "auto",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        addresses = set(client.nthreads())
        yield client
        events = [event for address in addresses for _, event in client.get_events(address)]
        n_pauses = sum(event.get("status") == "paused" for event in events)
        n_restarts = len(addresses - set(client.nthreads()))
        result["note"] = f"{n_pauses} pauses, {n_restarts} restarts"


def _scatter_evenly(array: np.ndarray, client: Any) -> Any:
    """Return `array` as a persisted Dask array with the same number of rows on each worker."""
    import dask.array as da
    from distributed import wait

    workers = sorted(client.nthreads())
    chunks = []
    for index, chunk in enumerate(np.array_split(array, _CHUNKS_PER_WORKER * len(workers))):
        future = client.scatter(chunk, workers=[workers[index % len(workers)]], hash=False)
        chunks.append(da.from_delayed(future, chunk.shape, chunk.dtype))
    persisted = da.concatenate(chunks).persist()
    wait(persisted)
    return persisted
