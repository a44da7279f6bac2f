"""Measure the time, peak memory and test predictions of one variant of one cell.

`python -m benchmarks` runs this module in a subprocess, with a JSON request as its argument.
"""

import contextlib
import hashlib
import json
import pickle
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks import jobs
from benchmarks.cells import CELLS
from benchmarks.config import BenchmarkConfig
from benchmarks.report import Measurement

#: A job is repeated until either limit is reached, and its minimum time is reported.
_MIN_TOTAL_SECONDS = 1.0
_MAX_RUNS = 10


def measure_variant(
    cell_name: str, variant: str, config: BenchmarkConfig, directory: Path
) -> Measurement:
    """Run the cell's job after a warm-up, so that imports and kernel loading are not timed."""
    cell = CELLS[cell_name]
    result: Measurement = {"config": asdict(config)}
    runs: list[Measurement] = []

    def time_run() -> contextlib.AbstractContextManager[None]:
        runs.append({})
        return record_time_and_memory(runs[-1])

    def make_context(config: BenchmarkConfig, timer: jobs.Timer) -> jobs.JobContext:
        model_path = directory / hashlib.sha256(f"{variant}{config}".encode()).hexdigest()
        adapter = cell.variants[variant].make_adapter(config, scratch)
        return jobs.JobContext(adapter, client, timer, model_path)

    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=directory)))
        client = stack.enter_context(jobs.start_cluster(config, result)) if cell.uses_dask else None
        cell.job(make_context(config.make_warmup_config(), contextlib.nullcontext))
        context = make_context(config, time_run)
        while len(runs) < _MAX_RUNS and sum(run["seconds"] for run in runs) < _MIN_TOTAL_SECONDS:
            model = cell.job(context)
        result |= {} if model is None else _evaluate_model(context, model)
    return result | runs[0] | {"seconds": min(run["seconds"] for run in runs)}


@contextlib.contextmanager
def record_time_and_memory(result: Measurement) -> Iterator[None]:
    """Store the `seconds`, `peak_bytes` and `growth_bytes` of the `with` block in `result`.

    Memory is the peak resident set size (VmHWM), summed over this process and its descendants.
    Linux tracks it, so no sampling thread is needed. Other platforms record only `seconds`.
    """
    for path in _list_status_files():
        path.with_name("clear_refs").write_text("5")  # Resets VmHWM to the current RSS.
    initial_bytes = _read_peak_bytes()
    start_time = time.perf_counter()
    yield
    result["seconds"] = time.perf_counter() - start_time
    if peak_bytes := _read_peak_bytes():
        result.update(peak_bytes=peak_bytes, growth_bytes=peak_bytes - initial_bytes)


def _list_status_files() -> list[Path]:
    parent = psutil.Process()
    processes = [parent, *parent.children(recursive=True)] if sys.platform == "linux" else []
    return [Path(f"/proc/{process.pid}/status") for process in processes]


def _read_peak_bytes() -> int:
    text = "".join(path.read_text() for path in _list_status_files())
    return sum(int(kibibytes) * 1024 for kibibytes in re.findall(r"VmHWM:\s*(\d+)", text))


def _evaluate_model(context: jobs.JobContext, model: Any) -> Measurement:
    predictions = np.asarray(context.adapter.predict(model, context.test_data.X), np.float64)
    context.adapter.save(model, path := context.make_temporary_path("model.ubj"))
    return {
        "model_megabytes": path.stat().st_size / 1e6,
        # The parent process computes the error, so that only it has to import scikit-learn.
        "targets_and_predictions": (context.test_data.y, predictions),
        "digest": hashlib.sha256(predictions.tobytes()).hexdigest()[:12],
    }


if __name__ == "__main__":
    cell_name, variant, fields, output = json.loads(sys.argv[1])
    config = BenchmarkConfig(**fields)
    result = measure_variant(cell_name, variant, config, Path(output).parent)
    Path(output).write_bytes(pickle.dumps(result))
