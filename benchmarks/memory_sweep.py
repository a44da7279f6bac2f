"""Run random cases, and check the peak RSS growth of every process against `memory_budget`.

Each case runs in its own process after a warm-up on a few rows. The calling process may also hold
the fitted model or the returned arrays. A case that is refused is repeated once, with the budget
that the error names. Requires Linux, because the peak RSS is read from /proc.
"""

import argparse
import collections
import contextlib
import dataclasses
import gc
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
import scipy.sparse
from numba.core import event

import dtrees
from dtrees.data.allocator import release_unused_memory
from dtrees_storage.resources import BudgetError

MB = 10**6
_SHAPES = ("tall", "narrow", "wide", "sparse", "ids", "long_strings")
_CLASSIFIERS = ("GradientBoostingClassifier",) * 3 + (
    "RandomForestClassifier",
    "DecisionTreeClassifier",
    "AdaBoostClassifier",
)
_OTHER_ESTIMATORS = ("GradientBoostingRegressor", "GradientBoostingRanker", "ExtraTreesRegressor")
_METHODS = ("fit",) * 7 + (
    *("predict", "predict_proba", "predict_to", "evaluate"),
    *("shap_values", "shap_values_to", "staged_predict", "apply"),
)
_METHODS_WITH_CLIENT = ("fit", "predict_to", "evaluate", "shap_values_to")
_FILE_CONTAINERS = ("parquet", "parquet", "csv", "dataset")
_TABLE_CONTAINERS = ("arrow", "pandas", "polars", "arrow_stream", "lazy_frame", "duckdb")
#: The smallest budget is too small for most cases, so that refusals are tested too.
_BUDGETS_MB = (8, 32, 48, 64, 64, 96, 96, 128)
_MAX_INPUT_BYTES = 130 * MB
_MAX_ROWS = 1_500_000
_SPARSE_VALUES_PER_ROW = 40
_WARM_UP_ROWS = 2000
_ROWS_PER_QUERY = 50
#: A run that compiled a kernel is repeated, because the budget excludes the compiler.
_MAX_RUNS = 3
_TIMEOUT_SECONDS = 1200


@dataclasses.dataclass(frozen=True)
class Case:
    index: int
    shape: str
    n_rows: int
    n_numeric_columns: int
    dtype: str
    n_text_columns: int
    string_length: int
    n_distinct_strings: int
    #: 0 for regression and ranking.
    n_classes: int
    estimator: str
    method: str
    has_eval_set: bool
    container: str
    budget_mb: int
    #: The threads of the calling process, or of each Dask worker.
    n_threads: int
    n_workers: int

    def __str__(self) -> str:
        text = f" + {self.n_text_columns} x {self.string_length} B text"
        return (
            f"{self.estimator}.{self.method}{' + eval_set' * self.has_eval_set}, {self.container}, "
            f"{self.shape} {self.n_rows:,} x {self.n_numeric_columns:,} {self.dtype}"
            f"{text * bool(self.n_text_columns)}, {self.n_classes} classes, "
            f"{self.n_workers} workers, {self.n_threads} threads"
        )


def draw_case(seed: int, index: int) -> Case:
    rng = np.random.default_rng([seed, index])

    def choose(*options: Any) -> Any:
        return options[rng.integers(len(options))]

    shape, method, budget_mb = choose(*_SHAPES), choose(*_METHODS), choose(*_BUDGETS_MB)
    if shape == "sparse" and method.startswith("shap"):
        method = "predict_to"  # SHAP values are dense.
    if method in ("predict_proba", "staged_predict"):
        estimator = choose(*_CLASSIFIERS[: 3 if method == "staged_predict" else None])
    else:
        estimator = choose(*_CLASSIFIERS, *_OTHER_ESTIMATORS)
    if shape == "sparse" and estimator.endswith("Ranker"):
        estimator = "GradientBoostingRegressor"
    class_counts = (2, 5) if shape in ("wide", "sparse") else (2, 2, 5, 30, 300)
    n_classes = choose(*class_counts) if estimator.endswith("Classifier") else 0
    n_numeric_columns = {
        "tall": choose(28, 60),
        "wide": choose(500, 2000),
        "sparse": choose(10_000, 100_000, 1_000_000),
    }.get(shape, choose(3, 6))
    dtype = choose("float32", "float32", "float64", "int32")
    n_text_columns = {"ids": choose(1, 4), "long_strings": 1}.get(shape, 0)
    string_length = choose(300, 2000, 10_000) if shape == "long_strings" else choose(8, 36)
    if shape == "sparse":
        container, row_bytes = choose("csr", "libsvm"), 12 * _SPARSE_VALUES_PER_ROW
    else:
        matrices = () if n_text_columns else ("numpy",)
        container = choose(*_FILE_CONTAINERS, *_TABLE_CONTAINERS, *matrices)
        row_bytes = np.dtype(dtype).itemsize * n_numeric_columns + 8
        row_bytes += n_text_columns * (string_length + 4)
    # The input or the output, whichever is larger, exceeds the budget where that is affordable.
    target_bytes = min(_MAX_INPUT_BYTES, max(budget_mb, 32) * MB * 3 // 2)
    target_bytes //= 3 if container in ("csv", "libsvm") else 1
    output_bytes = 8 * max(1, n_classes) * (n_numeric_columns if method.startswith("shap") else 1)
    n_rows = min(_MAX_ROWS, target_bytes // max(row_bytes, output_bytes))
    n_workers = choose(0, 0, 2) if method in _METHODS_WITH_CLIENT else 0
    return Case(
        index,
        shape,
        n_rows,
        n_numeric_columns,
        dtype,
        n_text_columns,
        string_length,
        choose(100, 100_000, 10**9),
        n_classes,
        estimator,
        method,
        method == "fit" and estimator.startswith("Gradient") and choose(False, True),
        container,
        budget_mb,
        choose(1, 2) if n_workers else choose(1, 2, 4),
        n_workers,
    )


def write_input(case: Case, n_rows: int, directory: Path) -> None:
    """Write the rows as `rows.arrow` or `rows.npz`, and in the case's file format if it has one."""
    directory.mkdir()
    rng = np.random.default_rng(case.index)
    signal = rng.random(n_rows)
    noisy_signal = (signal + 0.2 * rng.random(n_rows)) % 1
    y = (noisy_signal * (case.n_classes or 4)).astype(np.int64)
    y[: case.n_classes] = np.arange(case.n_classes)[:n_rows]
    if case.shape == "sparse":
        X = _make_sparse_matrix(case, signal, rng)
        scipy.sparse.save_npz(directory / "rows.npz", X, compressed=False)
        np.save(directory / "y.npy", y)
        if case.container == "libsvm":
            from sklearn.datasets import dump_svmlight_file

            dump_svmlight_file(X, y, str(directory / "rows.libsvm"))
        return
    values = rng.random((case.n_numeric_columns, n_rows), np.float32)
    values[0] = signal
    columns = {f"c{i}": (1000 * column).astype(case.dtype) for i, column in enumerate(values)}
    for index in range(case.n_text_columns):
        ids = pa.array(rng.integers(case.n_distinct_strings, size=n_rows)).cast(pa.string())
        columns[f"text{index}"] = pc.utf8_lpad(
            pc.utf8_replace_slice(ids, 0, 0, "k"), case.string_length, "k"
        )
    if case.estimator.endswith("Ranker"):
        columns["query"] = np.arange(n_rows) // _ROWS_PER_QUERY
    table = pa.table({**columns, "y": y})
    with pa.ipc.new_file(directory / "rows.arrow", table.schema) as writer:
        writer.write_table(table, max(1, n_rows * MB // table.nbytes))
    if case.container == "parquet":
        pq.write_table(table, directory / "rows.parquet")
    elif case.container == "csv":
        pyarrow.csv.write_csv(table, directory / "rows.csv")
    elif case.container == "dataset":
        dtrees.ingest(table, directory / "rows.dataset")


def _make_sparse_matrix(case: Case, signal: np.ndarray, rng: np.random.Generator) -> Any:
    shape = len(signal), _SPARSE_VALUES_PER_ROW
    indices = (case.n_numeric_columns * rng.random(shape) ** 3).astype(np.int32)
    values = rng.integers(1, 10, shape).astype(np.float64)
    indices[:, 0], values[:, 0] = 0, np.round(100 * signal)
    indices[0, 1] = case.n_numeric_columns - 1  # A LibSVM file then has the full width.
    indptr = np.arange(0, indices.size + 1, _SPARSE_VALUES_PER_ROW, np.int32)
    X = scipy.sparse.csr_matrix(
        (values.ravel(), indices.ravel(), indptr), (len(signal), case.n_numeric_columns)
    )
    X.sum_duplicates()
    return X


class LoadedInput:
    """An input in the case's container. `make_features` returns a new stream on every call."""

    def __init__(self, case: Case, directory: Path) -> None:
        self._container, self._path = case.container, directory / "rows.arrow"
        self.y: Any = "label" if case.container == "libsvm" else "y"
        self.group: Any = "query" if case.estimator.endswith("Ranker") else None
        self._data: Any = str(directory / f"rows.{case.container}")
        if case.container == "csr":
            self._data = scipy.sparse.load_npz(directory / "rows.npz")
            self.y = np.load(directory / "y.npy")
        elif case.container not in (*_FILE_CONTAINERS, "libsvm", "arrow_stream"):
            self._data = self._convert_table(_open_reader(self._path).read_all().combine_chunks())

    def make_features(self) -> Any:
        return _open_reader(self._path) if self._container == "arrow_stream" else self._data

    def _convert_table(self, table: pa.Table) -> Any:
        if self._container == "numpy":
            self.y, self.group = table["y"].to_numpy(), self.group and table["query"].to_numpy()
            return np.column_stack([table[name] for name in table.column_names if name[0] == "c"])
        if self._container == "pandas":
            return table.to_pandas()
        if self._container == "duckdb":
            import duckdb

            # The default buffer takes 30 MB, which is DuckDB's setting and not that of dtrees.
            connection = duckdb.connect().execute("SET streaming_buffer_size = '1MB'")
            return connection.from_arrow(table)
        if self._container in ("polars", "lazy_frame"):
            import polars as pl

            frame = pl.DataFrame(table)
            return frame if self._container == "polars" else frame.lazy()
        return table


def _open_reader(path: Path) -> pa.RecordBatchReader:
    file = pa.ipc.open_file(pa.OSFile(str(path)))
    batches = map(file.get_batch, range(file.num_record_batches))
    return pa.RecordBatchReader.from_batches(file.schema, batches)


def call_method(model: Any, method: str, case: Case, data: LoadedInput, client: Any) -> int:
    """Call `method`, and return the size of the fitted model or of the returned arrays."""
    X, options = data.make_features(), {"client": client}
    labeled_options = options if data.group is None else {**options, "group": data.group}
    if method == "fit":
        if case.has_eval_set:
            eval_set = {"X": data.make_features(), "y": data.y, "group": data.group}
            labeled_options = {**labeled_options, "eval_set": [eval_set]}
        ensemble = model.fit(X, data.y, **labeled_options).ensemble_
        # Iterating over all features would create an object for each, and raise the peak.
        features = ensemble.features.categorical.values()
        return sum(map(_count_array_bytes, [*ensemble.trees, *features]))
    if method == "evaluate":
        model.evaluate(X, data.y, **labeled_options)
        return 8 * case.n_classes**2  # The confusion matrix.
    if method.endswith("_to"):
        getattr(model, method)(X, "output.parquet", overwrite=True, **options)
        return 0
    result = getattr(model, method)(X)
    if method == "staged_predict":  # The caller holds one result while the next is computed.
        return 2 * max(stage.nbytes for stage in result)
    return result.nbytes if method != "shap_values" else result.values.nbytes


def _count_array_bytes(instance: Any) -> int:
    values = (getattr(instance, field.name) for field in dataclasses.fields(instance))
    return sum(getattr(value, "nbytes", 0) for value in values)


@contextlib.contextmanager
def start_cluster(case: Case) -> Iterator[tuple[Any, dict[str, int]]]:
    """Yield a client or None, and the ids of the cluster's processes by name."""
    if not case.n_workers:
        yield None, {}
        return
    from distributed import Client

    Path("scheduler.json").unlink(missing_ok=True)  # An earlier run of the case leaves it.
    common = ["--host", "127.0.0.1", "--scheduler-file", "scheduler.json", "--no-dashboard"]
    common += ["--dashboard-address", "127.0.0.1:0"]
    worker = ["distributed.cli.dask_worker", "--no-nanny", "--nthreads", str(case.n_threads)]
    commands = {"scheduler": ["distributed.cli.dask_scheduler", "--port", "0"]}
    commands |= {f"worker {i}": [*worker, "--memory-limit", "1GB"] for i in range(case.n_workers)}
    with contextlib.ExitStack() as stack:
        process_ids = {}
        for name, command in commands.items():
            process = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-m", *command, *common], stderr=subprocess.DEVNULL
                )
            )
            stack.callback(process.kill)
            process_ids[name] = process.pid
        client = stack.enter_context(Client(scheduler_file="scheduler.json", timeout=120))
        client.wait_for_workers(case.n_workers, timeout=120)
        yield client, process_ids


def prepare_process() -> None:
    """Free unused memory, and start to record compilations."""
    if not hasattr(event, "memory_sweep_recorder"):
        # The recorder is stored on a module that every process imports under the same name.
        vars(event)["memory_sweep_recorder"] = event.RecordingListener()
        event.register("numba:compile", vars(event)["memory_sweep_recorder"])
    gc.collect()
    release_unused_memory()


def has_compiled() -> bool:
    return bool(vars(event)["memory_sweep_recorder"].buffer)


def _read_status_bytes(process_id: int, key: str) -> int:
    status = Path(f"/proc/{process_id}/status").read_text()
    return 1024 * int(status.split(f"{key}:")[1].split()[0])


def measure_case(case: Case, budget: str) -> dict[str, Any]:
    """Run `case` in the current directory. Return a refusal, or each process's RSS growth."""
    parameters = {"n_estimators": 2, "max_depth": 6 if case.n_classes <= 5 else 3}
    estimator_class = getattr(dtrees, case.estimator)
    if case.estimator.startswith("Decision"):
        del parameters["n_estimators"]
    model = estimator_class(**parameters, n_jobs=case.n_threads, verbose=False)
    with start_cluster(case) as (client, process_ids):
        small_input = LoadedInput(case, Path("small").resolve())
        for method in dict.fromkeys(["fit", case.method]):
            call_method(model, method, case, small_input, client)
        large_input = LoadedInput(case, Path("large").resolve())
        process_ids["caller"] = os.getpid()
        prepare_process()
        workers = client.run(prepare_process).keys() if client else set()
        baselines = {}
        for name, process_id in process_ids.items():
            Path(f"/proc/{process_id}/clear_refs").write_text("5")  # Resets VmHWM.
            baselines[name] = _read_status_bytes(process_id, "VmRSS")
        model.set_params(memory_budget=budget)
        try:
            result_bytes = call_method(model, case.method, case, large_input, client)
        except BudgetError as error:
            return {"refusal": str(error)}
        growth = {
            name: _read_status_bytes(process_id, "VmHWM") - baselines[name]
            for name, process_id in process_ids.items()
        }
        growth["caller"] -= result_bytes
        worker_flags = client.run(has_compiled) if client else {}
        return {
            "growth": growth,
            "has_lost_worker": worker_flags.keys() != workers,
            "has_compiled": has_compiled() or any(worker_flags.values()),
        }


def run_in_subprocess(seed: int, case: Case, budget_mb: int, directory: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.memory_sweep", "--seed", str(seed)]
    command += ["--only", str(case.index), "--measure", directory, f"{budget_mb}MB"]
    for _ in range(_MAX_RUNS):
        process = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
        if process.returncode:
            return {"error": process.stderr[-1500:]}
        if not (result := json.loads(process.stdout.splitlines()[-1])).get("has_compiled"):
            break
    return result


def check_case(seed: int, case: Case) -> tuple[str, str]:
    """Return the status of `case`, which is "ok" or the kind of failure, and its measurements."""
    budget_mb, prefix = case.budget_mb, ""
    with tempfile.TemporaryDirectory(prefix="dtrees-memory-sweep-") as directory:
        write_input(case, _WARM_UP_ROWS, Path(directory, "small"))
        write_input(case, case.n_rows, Path(directory, "large"))
        result = run_in_subprocess(seed, case, budget_mb, directory)
        if message := result.get("refusal"):
            advice = re.search(r"memory_budget='(\d+)MB'", message)
            if not advice or f" {budget_mb:.1f}MB" not in message:
                return "BAD MESSAGE", message
            prefix, budget_mb = f"refused {budget_mb} MB; ", int(advice[1])
            result = run_in_subprocess(seed, case, budget_mb, directory)
    if "error" in result:
        return "ERROR", result["error"]
    if "refusal" in result:
        return "REFUSED TWICE", f"{message} Then: {result['refusal']}"
    growth = ", ".join(f"{name} {n_bytes / MB:.0f}" for name, n_bytes in result["growth"].items())
    detail = f"{prefix}budget {budget_mb} MB: {growth}"
    if result["has_lost_worker"]:
        return "LOST WORKER", detail
    return "ok" if max(result["growth"].values()) <= budget_mb * MB else "OVER BUDGET", detail


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.memory_sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=40, help="the number of cases")
    parser.add_argument("--only", type=int, nargs="+", metavar="INDEX", help="run these cases")
    parser.add_argument("--list", action="store_true", help="print the cases without running them")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    cases = [draw_case(arguments.seed, index) for index in arguments.only or range(arguments.cases)]
    if arguments.measure:
        directory, budget = arguments.measure
        with contextlib.chdir(directory):
            print(json.dumps(measure_case(cases[0], budget)))
        return 0
    status_counts: collections.Counter[str] = collections.Counter()
    for case in cases:
        print(f"{case.index:3} {case}", flush=True)
        if not arguments.list:
            status, detail = check_case(arguments.seed, case)
            status_counts[status] += 1
            print(f"    {status}: {detail}", flush=True)
    print(", ".join(f"{count} {status}" for status, count in status_counts.items()))
    return int(status_counts.keys() - {"ok"} != set())


if __name__ == "__main__":
    sys.exit(main())
