"""A small dataset, and its locally fitted model: the reference for every distributed fit."""

import functools
import tempfile
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd

import dtrees
from tests.cluster.harness import run_in_background

N_ROUNDS = 8
N_PARTITIONS = 6
PARAMETERS = {"n_estimators": N_ROUNDS, "max_depth": 4, "subsample": 0.7, "colsample_bynode": 0.6}


def make_rows(n_rows: int, seed: int) -> pd.DataFrame:
    """Return numeric columns, missing values, and low- and high-cardinality strings."""
    rng = np.random.default_rng(seed)
    size, age, noise = rng.standard_normal((3, n_rows))
    colour, town = rng.integers(5, size=n_rows), rng.integers(60, size=n_rows)
    logit = size * age + colour % 2 + np.sin(town) + rng.logistic(size=n_rows) / 2
    return pd.DataFrame(
        {
            "size": size,
            "age": np.where(noise > 1, np.nan, age),
            "visits": rng.poisson(3, n_rows),
            "colour": [None if code == 4 else f"colour {code}" for code in colour],
            "town": [f"town {code}" for code in town],
            "label": np.where(logit > 0.5, "yes", "no"),
        }
    )


ROWS, EVAL_ROWS = make_rows(3000, seed=0), make_rows(600, seed=1)
#: A Dask DataFrame that produces six blocks. Small files would be merged into one block, which only
#: one worker would process.
PARTITIONS = dd.from_pandas(ROWS, N_PARTITIONS)


def write_files(partitions, directory: Path) -> Path:
    directory.mkdir()
    for index, partition in enumerate(partitions):
        partition.to_parquet(directory / f"{index}.parquet", index=False)
    return directory


def split_rows(rows: pd.DataFrame, n_partitions: int = N_PARTITIONS) -> list[pd.DataFrame]:
    return [rows.iloc[indices] for indices in np.array_split(range(len(rows)), n_partitions)]


def make_classifier(**parameters):
    return dtrees.GradientBoostingClassifier(**PARAMETERS | parameters)


def serialize_model(model) -> bytes:
    with tempfile.TemporaryDirectory() as directory:
        model.save(Path(directory, "model"))
        return Path(directory, "model").read_bytes()


def fit_model(X, client, *, checkpoint=None, eval_rows=EVAL_ROWS, **parameters) -> bytes:
    """Fit the classifier and return the contents of its model file."""
    options = {"eval_set": (eval_rows, "label"), "client": client, "checkpoint": checkpoint}
    return serialize_model(make_classifier(**parameters).fit(X, "label", **options))


@functools.cache
def get_expected_model() -> bytes:
    return fit_model(ROWS, None)


start_fit = functools.partial(run_in_background, fit_model)


def call_after_round(round_number, action):
    """Return a `callbacks` list that calls `action` after the round and never stops the fit."""

    def handle_round(progress):
        if progress.round == round_number:
            action()

    return [handle_round]
