"""Count the kernels that ordinary calls still compile after `dtrees compile`.

    export NUMBA_CACHE_DIR=$(mktemp -d)
    dtrees compile && python -m benchmarks.compile_coverage

The data and the parameters differ from those of the command's workloads. The exit status is 1 if
any call compiles a kernel.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from scipy import sparse
from sklearn import datasets

import dtrees

_FAMILIES = (
    "GradientBoosting",
    "DecisionTree",
    "RandomForest",
    "ExtraTrees",
    "Bagging",
    "AdaBoost",
)
_LARGE_ROWS = 400_000

#: A name, the task's class suffix, X and y.
type Problem = tuple[str, str, Any, Any]


def main() -> None:
    cache_directory, n_calls, n_misses = Path(os.environ["NUMBA_CACHE_DIR"]), 0, 0
    known_files = set(cache_directory.rglob("*.nbc"))
    with tempfile.TemporaryDirectory() as directory:
        for name in _run_calls(Path(directory)):
            new_files = set(cache_directory.rglob("*.nbc")) - known_files
            known_files |= new_files
            n_calls, n_misses = n_calls + 1, n_misses + bool(new_files)
            if new_files:
                print(
                    f"{name}: {sorted(path.name.split('.')[1] for path in new_files)}", flush=True
                )
    print(f"{n_misses} of {n_calls} fits with their predictions compiled a kernel.")
    sys.exit(bool(n_misses))


def _run_calls(directory: Path) -> Iterator[str]:
    """Make each call, and then yield its name."""
    small_problems, large_problems = (
        _make_small_problems(directory),
        _make_large_problems(directory),
    )
    yield from _fit_problems(small_problems, _FAMILIES, None)
    yield from _fit_problems(large_problems, _FAMILIES[:3], None, max_depth=6)
    options = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options) as cluster, Client(cluster, set_as_default=False) as client:
        yield from _fit_problems(small_problems, _FAMILIES[:3], client)
        yield from _fit_problems(large_problems, _FAMILIES[:3], client, max_depth=6)


def _fit_problems(
    problems: list[Problem], families: tuple[str, ...], client: Client | None, **parameters: Any
) -> Iterator[str]:
    for name, suffix, X, y in problems:
        for family in families:
            model = getattr(dtrees, family + suffix)(**parameters)
            if family != "DecisionTree" and (parameters or client or family != _FAMILIES[0]):
                model.set_params(n_estimators=5)
            if name.startswith("sampled") and family == "GradientBoosting":
                model.set_params(split_sample_size=50_000)
            model.fit(X, y, client=client).evaluate(X, y, client=client)
            model.predict(X)
            yield f"{family}{suffix} on {name}{' with Dask' if client else ''}"


def _make_table(n_rows: int) -> pd.DataFrame:
    X, y = datasets.make_classification(n_rows, 8, random_state=1)
    rng = np.random.default_rng(1)
    table = pd.DataFrame(X.round(2)).add_prefix("c").assign(y=np.where(y, "yes", "no"))
    table.loc[::7, "c0"] = np.nan
    return table.assign(
        city=rng.zipf(1.5, n_rows).astype(str), kind=rng.choice(["a", "b", None], n_rows)
    )


def _make_small_problems(directory: Path) -> list[Problem]:
    table = _make_table(5000)
    table.to_csv(directory / "small.csv", index=False)
    digits, digit_labels = datasets.load_digits(return_X_y=True)
    matrix = sparse.random_array((2500, 500), density=0.01, format="csr", rng=1)
    return [
        ("iris", "Classifier", *datasets.load_iris(return_X_y=True)),
        ("cancer", "Classifier", *datasets.load_breast_cancer(return_X_y=True, as_frame=True)),
        ("diabetes", "Regressor", *datasets.load_diabetes(return_X_y=True)),
        ("digits", "Classifier", digits.astype(np.float32), digit_labels),
        ("a sparse matrix", "Regressor", matrix, matrix.sum(axis=1)),
        ("a table", "Classifier", table.drop(columns="y"), table.y),
        ("a CSV file", "Classifier", directory / "small.csv", "y"),
    ]


def _make_large_problems(directory: Path) -> list[Problem]:
    _make_table(_LARGE_ROWS).to_parquet(path := directory / "large.parquet")
    X, y = datasets.make_friedman1(_LARGE_ROWS, random_state=1)
    return [
        ("a large array", "Regressor", X.astype(np.float32), y),
        ("a large Parquet file", "Classifier", path, "y"),
        ("sampled rows", "Classifier", path, "y"),
    ]


if __name__ == "__main__":
    main()
