"""Print a hash of the saved model for every estimator, loss and growth policy.

A change that must not alter behavior prints the same lines before and after:

    python -m benchmarks.model_hashes > before.txt
"""

import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from distributed import Client, LocalCluster

import dtrees

FEATURES = ["number", "with_missing", "count", "day", "color", "store"]
REGRESSION_LOSSES = (
    "squared_error",
    "absolute_error",
    "huber",
    "quantile",
    "poisson",
    "gamma",
    "tweedie",
)
BOOSTING_OPTIONS: list[dict[str, Any]] = [
    {"grow_policy": "leafwise"},
    {"grow_policy": "symmetric"},
    {"subsample": 0.5, "colsample_bytree": 0.8, "colsample_bylevel": 0.8, "colsample_bynode": 0.8},
    {"subsample": 0.3, "sampling_method": "gradient_based"},
    {"monotonic_cst": {"number": 1}, "interaction_cst": [["number", "color"]]},
    {"newton": False, "reg_alpha": 1.0, "max_bins": 1000},
    {"class_weight": "balanced"},
    {"loss": "hinge"},
    {"n_estimators": None, "learning_rate": 0.5},
]
TREE_OPTIONS: list[dict[str, Any]] = [
    {"criterion": "entropy", "categorical_split": "multiway"},
    {"criterion": "gain_ratio", "max_leaf_nodes": 20},
    {"criterion": "goodness", "ccp_alpha": 0.001},
]

#: The estimator's name, its parameters, and the arguments of `fit` as column names.
type Case = tuple[str, dict[str, Any], dict[str, Any]]


def make_table(n_rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    number, store = rng.normal(size=n_rows), rng.integers(200, size=n_rows)
    color, count = rng.integers(4, size=n_rows), rng.poisson(3, n_rows)
    signal = number + np.sin(store) + (color == 1) * count / 3 + rng.normal(size=n_rows)
    return pd.DataFrame(
        {
            "number": number,
            "with_missing": np.where(signal > 2, np.nan, rng.random(n_rows)),
            "count": count,
            "day": np.datetime64("2024-01-01") + rng.integers(400, size=n_rows),
            "color": np.array(["red", "green", "blue", "NA"])[color],
            "store": np.char.add("s", store.astype(str)),
            "amount": np.exp(signal / 3),
            "signal": signal,
            "label": signal > 0.5,
            "grade": np.digitize(signal, [0, 1.5]),
            "weight": rng.random(n_rows) + 0.1,
            "offset": rng.normal(0, 0.1, n_rows),
            "query": rng.integers(n_rows // 20, size=n_rows),
        }
    )


def list_cases() -> Iterator[Case]:
    for name in dtrees.__all__:
        size_limit = {"max_depth": 10} if "DecisionTree" in name else {"n_estimators": 3}
        if name.endswith(("Classifier", "Regressor")):
            target = "grade" if name.endswith("Classifier") else "amount"
            yield name, size_limit, {"y": target}
            yield name, size_limit, {"y": target, "sample_weight": "weight"}
    size_limit = {"n_estimators": 3}
    for loss in REGRESSION_LOSSES:
        arguments = {"y": "amount", "base_margin": "offset"}
        yield "GradientBoostingRegressor", size_limit | {"loss": loss}, arguments
    for options in BOOSTING_OPTIONS:
        yield "GradientBoostingClassifier", size_limit | options, {"y": "label"}
    for options in TREE_OPTIONS:
        yield "DecisionTreeClassifier", {"max_depth": 6} | options, {"y": "grade"}
    yield "GradientBoostingRegressor", size_limit, {"y": ["amount", "signal"]}
    yield "GradientBoostingRanker", size_limit, {"y": "grade", "group": "query"}
    yield "RandomForestRegressor", size_limit | {"oob_score": True}, {"y": ["amount", "signal"]}
    yield "DecisionTreeRegressor", {"max_depth": 6, "criterion": "poisson"}, {"y": "amount"}


def hash_model(model: Any, directory: Path) -> str:
    model.save(directory / "model.dtrees")
    return hashlib.sha256((directory / "model.dtrees").read_bytes()).hexdigest()[:16]


def print_hashes(
    label: str, data: Any, columns: list[str], cases: list[Case], directory: Path, **options: Any
) -> None:
    client = options.pop("client", None)
    for name, parameters, arguments in cases:
        used_columns = {*FEATURES, *np.hstack(list(arguments.values()))}
        drop = [column for column in columns if column not in used_columns]
        model = getattr(dtrees, name)(**parameters, **options)
        model.fit(data, **arguments, drop=drop, client=client)
        print(hash_model(model, directory), label, name, parameters, arguments, flush=True)


def main() -> None:
    small_table, large_table = make_table(20_000), make_table(600_000)
    columns, cases = list(small_table.columns), list(list_cases())
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        print_hashes("threads", small_table, columns, cases, directory)
        matrix = scipy.sparse.random_array((5000, 60), density=0.05, format="csr", rng=0)
        for estimator in (dtrees.GradientBoostingRegressor, dtrees.RandomForestRegressor):
            model = estimator(n_estimators=3).fit(matrix, matrix @ np.arange(60))
            print(hash_model(model, directory), "sparse", estimator.__name__)
        dataset = dtrees.ingest(large_table, directory / "dataset", shard_key="query", n_shards=2)
        print(dataset.identity, "dataset")
        print_hashes("paged", dataset, columns, cases[::4], directory, memory_budget="80MB")
        small_table.to_parquet(path := directory / "rows.parquet", row_group_size=4000)
        with (
            LocalCluster(
                n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
            ) as cluster,
            Client(cluster) as client,
        ):
            print_hashes("dask", path, columns, cases, directory, client=client)


if __name__ == "__main__":
    main()
