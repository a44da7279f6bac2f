"""A small table and cached estimators fitted to it, which tests must not modify."""

import functools

import numpy as np
import pandas as pd

import dtrees

FEATURES = ["size", "town", "day", "noise"]
TOWNS = np.array(["Oslo", "Rome", "Lima", "Kyiv"])
ESTIMATOR_NAMES = [name for name in dtrees.__all__ if name.endswith(("Classifier", "Regressor"))]
CLASSIFIER_NAMES = [name for name in ESTIMATOR_NAMES if name.endswith("Classifier")]
REGRESSOR_NAMES = [name for name in ESTIMATOR_NAMES if name.endswith("Regressor")]
ADDITIVE_MODEL_NAMES = [name for name in ESTIMATOR_NAMES if name != "AdaBoostRegressor"]
BOOSTED_MODEL_NAMES = [name for name in ESTIMATOR_NAMES if "Boost" in name]


def make_rows(n_rows=600, seed=0):
    rng = np.random.default_rng(seed)
    size, town = rng.normal(size=n_rows), rng.integers(4, size=n_rows)
    days = rng.integers(100, size=n_rows)
    amount = 2 * size + (town == 1) + (days > 50) + rng.normal(0, 0.5, n_rows)
    return pd.DataFrame(
        {
            "size": np.where(rng.random(n_rows) < 0.05, np.nan, size).astype(np.float32),
            "town": TOWNS[town],
            "day": np.datetime64("2024-01-01") + days,
            "noise": rng.random(n_rows, np.float32),
            "id": np.arange(n_rows),
            "weight": rng.random(n_rows) + 0.1,
            "offset": rng.normal(0, 0.3, n_rows),
            "query": rng.integers(n_rows // 10, size=n_rows),
            "amount": amount,
            "answer": np.where(amount > 1, "yes", "no"),
            "grade": np.digitize(amount, [0, 2]),
        }
    )


TRAIN, TEST = make_rows(), make_rows(seed=1)


def get_target_name(name):
    return "amount" if name.endswith("Regressor") else "answer"


def make_estimator(name, **parameters):
    defaults = {"max_depth": 4} if "DecisionTree" in name else {"n_estimators": 6}
    return getattr(dtrees, name)(**defaults | parameters)


@functools.cache
def get_fitted_model(name, target=None):
    return make_estimator(name).fit(TRAIN[FEATURES], TRAIN[target or get_target_name(name)])


@functools.cache
def get_offset_model():
    rows = TRAIN[[*FEATURES, "offset", "amount"]]
    return make_estimator("GradientBoostingRegressor").fit(rows, "amount", base_margin="offset")


@functools.cache
def get_fitted_ranker():
    ranker = make_estimator("GradientBoostingRanker")
    return ranker.fit(TRAIN[FEATURES], TRAIN.grade, group=TRAIN["query"])


def write_parquet_files(rows, directory, n_files=3):
    directory.mkdir()
    for file_index, row_indices in enumerate(np.array_split(np.arange(len(rows)), n_files)):
        rows.iloc[row_indices].to_parquet(directory / f"{file_index:02}.parquet", index=False)
    return directory
