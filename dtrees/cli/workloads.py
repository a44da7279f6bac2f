"""Calls on synthetic data that use the kernels of ordinary fits and predictions.

A kernel is compiled for each combination of argument types. Those depend on the input's container
and dtypes, on its size, and on the parameters, so the workloads vary all of these.
"""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.datasets import dump_svmlight_file

import dtrees
from dtrees.cli.options import open_local_cluster
from dtrees.data.memory_planner import MAX_BLOCK_ROWS
from dtrees_storage.temporary import ScratchDirectories

#: Enough rows for the bitvector predictor, and for the target statistics of categories.
_SMALL_ROWS = 3000
#: Enough rows for several tiles, batches of kernel calls and copies of sampled rows.
_LARGE_ROWS = 2 * MAX_BLOCK_ROWS + 1000
#: A budget under which the large data is paged, and trees grow level by level.
_SMALL_BUDGET = "64MB"
#: Enough rows for the decoder of Parquet dictionaries, and for the chunking of text files.
_FILE_ROWS = 9000
#: The width of a histogram bin, which is part of a kernel's type, depends on the class count.
_MAX_CLASSES = 16
_TREE_FAMILIES = ("DecisionTree", "RandomForest", "ExtraTrees", "Bagging", "AdaBoost")
_REGRESSION_LOSSES = ("absolute_error", "huber", "quantile", "poisson", "gamma", "tweedie")
_BOOSTING_VARIANTS: list[dict[str, Any]] = [
    {"grow_policy": "leafwise"},
    {"grow_policy": "symmetric", "random_threshold_fraction": 0.5},
    {"max_depth": 10, "min_samples_leaf": 2, "path_smoothing": 1.0},
    {"max_depth": 14, "max_bins": 1023},
    {"subsample": 0.8, "colsample_bytree": 0.8, "colsample_bynode": 0.8},
    {"subsample": 0.3},
    {"subsample": 0.3, "sampling_method": "gradient_based"},
]


class _Dataset:
    """Random rows in every kind of container, and a target for each task."""

    def __init__(self, n_rows: int, n_columns: int = 6) -> None:
        rng = np.random.default_rng(0)
        self.array = rng.normal(size=(n_rows, n_columns))
        score = self.array[:, :3].sum(axis=1) + rng.normal(size=n_rows)
        self.target = np.exp(score / 4)
        self.labels = [np.argsort(np.argsort(score)) * n // n_rows for n in (2, 3, 12)]
        self.weights = rng.uniform(0.5, 2, n_rows)
        self.groups = np.arange(n_rows) // 20
        self.matrix = sparse.random_array((n_rows, 40), density=0.03, format="csr", rng=rng)
        self.frame = pd.DataFrame(self.array).add_prefix("x")
        self.frame["missing"] = np.where(score > 2, np.nan, score).astype(np.float32)
        self.frame["integer"] = rng.integers(1000, size=n_rows)
        self.frame["flag"] = score > 1
        self.frame["time"] = pd.to_datetime(rng.integers(10**9, size=n_rows), unit="s")
        self.frame["category"] = pd.Categorical.from_codes(self.labels[1] ^ 1, list("abcd"))
        for n_categories in (10, 400):
            self.frame[f"text{n_categories}"] = rng.integers(n_categories, size=n_rows).astype(str)

    def iter_inputs(self) -> Iterator[Any]:
        for dtype in (np.float64, np.float32):
            yield self.array.astype(dtype)
            yield np.asfortranarray(self.array, dtype)
            yield pd.DataFrame(self.array.astype(dtype)).add_prefix("x")
            yield self.matrix.astype(dtype)
        yield self.frame

    def iter_tasks(self, family: str, **parameters: Any) -> Iterator[tuple[Any, np.ndarray]]:
        """Yield an estimator and its target for regression, and for each number of classes."""
        yield _make_estimator(f"{family}Regressor", **parameters), self.target
        for labels in self.labels:
            yield _make_estimator(f"{family}Classifier", **parameters), labels


def run_workload(name: str) -> None:
    functions = {
        "boosting": _run_boosting,
        "trees": _run_trees,
        "files": _run_files,
        "dask": _run_on_dask,
    }
    with ScratchDirectories() as scratch:
        functions[name](scratch.directories[0])


def _make_estimator(name: str, **parameters: Any) -> Any:
    # With two threads, steps also use the kernels that synchronize threads.
    defaults = {"n_jobs": 2, "verbose": False} | ({} if "Decision" in name else {"n_estimators": 3})
    return getattr(dtrees, name)(**defaults | parameters)


def _fit_and_predict(model: Any, X: Any, y: Any, **arguments: Any) -> None:
    model.fit(X, y, **arguments)
    for n_rows in (1, 100, _SMALL_ROWS, _SMALL_ROWS, 1):
        model.predict(X[:n_rows])
        if hasattr(model, "predict_proba"):
            model.predict_proba(X[:n_rows])


def _run_family(family: str, data: _Dataset, directory: Path) -> None:
    """Fit each task on each container, then evaluate, explain and reload the model."""
    for X in data.iter_inputs():
        for model, y in data.iter_tasks(family):
            _fit_and_predict(model, X, y)
            model.evaluate(X, y)
            model.check_drift(X)
            if family != "AdaBoost":
                model.shap_values(X[:2])
            model.save(directory / "model")
            dtrees.load(directory / "model").predict(X)
    for X in (data.array, data.frame, data.matrix):
        for model, y in data.iter_tasks(family):
            _fit_and_predict(model, X, y, sample_weight=data.weights)
            model.evaluate(X, y, sample_weight=data.weights)
            model.check_drift(X, sample_weight=data.weights)
    for n_classes, n_rows in itertools.product(range(3, _MAX_CLASSES + 1), (150, _SMALL_ROWS)):
        model = _make_estimator(f"{family}Classifier")
        X, y = data.array[:n_rows], data.array[:n_rows, 0].argsort().argsort() * n_classes // n_rows
        _fit_and_predict(model, X, y)
        if family == "GradientBoosting":
            model.set_params(n_estimators=None, learning_rate=1.0, early_stopping_rounds=1)
            _fit_and_predict(model, X, y)


def _run_boosting(directory: Path) -> None:
    small, large, family = _Dataset(_SMALL_ROWS), _Dataset(_LARGE_ROWS), "GradientBoosting"
    _run_family(family, small, directory)
    for index, X in enumerate((small.array, small.frame, small.matrix)):
        for model, y in small.iter_tasks(family, n_estimators=None, learning_rate=1.0):
            _fit_and_predict(model, X, y)
        for variant in _BOOSTING_VARIANTS:
            for model, y in small.iter_tasks(family, **variant):
                _fit_and_predict(model, X, y, eval_set=(X, y))
        model.fit(X, y, checkpoint=directory / f"checkpoint-{index}")
        ranker = _make_estimator(f"{family}Ranker")
        _fit_and_predict(ranker, X, small.labels[1], group=small.groups)
        ranker.evaluate(X, small.labels[1], group=small.groups)
    make_regressor = functools.partial(_make_estimator, f"{family}Regressor")
    for data in (small, large):
        for loss in _REGRESSION_LOSSES:
            eval_set = data.array, data.target
            make_regressor(loss=loss).fit(*eval_set, eval_set=eval_set)
    _fit_and_predict(make_regressor(), small.array, small.array[:, :2])
    make_regressor(monotonic_cst=[1, 0, 0, 0, 0, 0]).fit(small.array, small.target)
    wide = _Dataset(_SMALL_ROWS, n_columns=300)
    for model, y in wide.iter_tasks(family, max_depth=8):
        _fit_and_predict(model, wide.array, y)
    _run_large_boosting(large)
    ranker.fit(large.array, large.labels[1], group=large.groups)


def _run_large_boosting(data: _Dataset) -> None:
    sampled = {"split_sample_size": 20_000}
    for X, variant in itertools.product((data.array, data.frame, data.matrix), ({}, sampled)):
        for model, y in data.iter_tasks("GradientBoosting", **variant):
            model.fit(X, y, eval_set=(X, y))
    default = {"n_estimators": None, "learning_rate": 1.0, "early_stopping_rounds": 1}
    for variant in (*_BOOSTING_VARIANTS, default, default | sampled):
        model = _make_estimator("GradientBoostingClassifier", **variant)
        model.fit(data.array, data.labels[0])
    for variant in ({}, sampled):
        for model, y in data.iter_tasks("GradientBoosting", **variant):
            model.fit(data.array, y, sample_weight=data.weights)


def _run_trees(directory: Path) -> None:
    small, large = _Dataset(_SMALL_ROWS), _Dataset(_LARGE_ROWS)
    for family in _TREE_FAMILIES:
        _run_family(family, small, directory)
    variants: list[dict[str, Any]] = [{"max_leaf_nodes": 8}, {"max_samples": 0.5, "max_depth": 4}]
    for variant in (*variants, {"oob_score": True, "n_estimators": 30, "max_depth": 4}):
        for model, y in small.iter_tasks("RandomForest", **variant):
            _fit_and_predict(model, small.frame, y)
    _fit_and_predict(_make_estimator("RandomForestRegressor"), small.array, small.array[:, :2])
    _run_large_trees(large)


def _run_large_trees(data: _Dataset) -> None:
    budgets = (None, _SMALL_BUDGET)
    for family, budget in itertools.product(("DecisionTree", "RandomForest", "AdaBoost"), budgets):
        for X in (data.array, data.frame, data.matrix):
            tasks = data.iter_tasks(family, memory_budget=budget, max_depth=5)
            for model, y in itertools.islice(tasks, 2):
                model.fit(X, y)


def _write_files(data: _Dataset, directory: Path) -> list[Path]:
    notes = np.resize(np.array(['"quoted", text', None, "two\nlines"]), len(data.frame))
    table = data.frame.assign(y=data.labels[0])
    table.insert(0, "note", notes)  # CSV rows that start with an empty field have their own scan.
    paths = [directory / f"rows.{suffix}" for suffix in ("parquet", "arrow", "csv", "jsonl")]
    table.to_parquet(paths[0])
    table.to_feather(paths[1])
    table.to_csv(paths[2], index=False)
    table.to_json(paths[3], orient="records", lines=True, date_format="iso")
    return paths


def _run_files(directory: Path, **arguments: Any) -> None:
    data = _Dataset(_FILE_ROWS)
    paths = _write_files(data, directory)
    dtrees.ingest(paths[0], directory / "dataset", **arguments)
    dtrees.ingest(paths[2], directory / "sharded", shard_key="integer", **arguments)
    families = ("GradientBoosting", "RandomForest")
    for path, family in itertools.product([*paths, directory / "dataset"], families):
        model = _make_estimator(f"{family}Classifier").fit(path, "y", **arguments)
        model.evaluate(path, "y", **arguments)
        model.check_drift(path, **arguments)
        for suffix in ("parquet", "csv"):
            model.predict_to(path, directory / f"scores.{suffix}", overwrite=True, **arguments)
    ranker = _make_estimator("GradientBoostingRanker")
    ranker.fit(paths[0], "y", group="integer", **arguments)
    dump_svmlight_file(data.matrix, data.labels[0], str(path := directory / "rows.libsvm"))
    _make_estimator("GradientBoostingClassifier").fit(path, "label", **arguments)


def _run_on_dask(directory: Path) -> None:
    """Run on a cluster, whose kernels are those of threads except for the conversion of inputs."""
    data = _Dataset(_SMALL_ROWS)
    with open_local_cluster(2) as client:
        _run_files(directory, client=client)
        for family in ("GradientBoosting", "RandomForest"):
            for X in (data.array, data.array.astype(np.float32), data.frame, data.matrix):
                for model, y in itertools.islice(data.iter_tasks(family), 2):
                    model.fit(X, y, client=client).evaluate(X, y, client=client)
