"""The accuracy of sampled splits at convergence: `python -m benchmarks.split_sampling`.

Each generated problem is fitted with early stopping and otherwise default parameters, once with
`split_sample_size=None` and once with the automatic size. Both models are scored on new rows.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit, softmax
from sklearn.model_selection import train_test_split

import dtrees
from benchmarks.accuracy import read_table
from benchmarks.config import ROWS_PER_QUERY
from dtrees.boosting import sampling

_N_FEATURES = 12
_N_VALIDATION_ROWS = 500_000
_N_TEST_ROWS = 2_000_000
#: The sampling fraction for the flights, which are too few for the automatic size.
_FLIGHTS_FRACTION = 0.07


class Problem(NamedTuple):
    estimator: str
    metric: str
    #: Returns the keyword arguments of `fit` for the given number of rows.
    generate: Callable[[Generator, int], dict[str, Any]]
    parameters: dict[str, Any] | None = None


def _generate_signal(rng: Generator, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return normal features, of which three are noise, and a smooth function of them."""
    X = rng.standard_normal((n_rows, _N_FEATURES), np.float32)
    x = X.T
    signal = 0.7 * x[0] + 0.5 * x[1] * x[2] + 0.6 * np.sin(2 * x[3]) + 0.6 * x[4] * (x[5] > 0)
    return X, signal + 0.4 * np.abs(x[6] - x[7]) - 0.2 * x[8] ** 2


def _sample_labels(rng: Generator, logit: np.ndarray) -> np.ndarray:
    return (rng.random(len(logit)) < expit(logit)).astype(np.int8)


def _generate_balanced(rng: Generator, n_rows: int) -> dict[str, Any]:
    X, signal = _generate_signal(rng, n_rows)
    return {"X": X, "y": _sample_labels(rng, 1.5 * signal)}


def _generate_rare_positives(rng: Generator, n_rows: int) -> dict[str, Any]:
    X, signal = _generate_signal(rng, n_rows)
    return {"X": X, "y": _sample_labels(rng, signal - 7.9)}


def _generate_rare_flags(rng: Generator, n_rows: int) -> dict[str, Any]:
    """Add 24 flags, set in 1 of 1,000 to 1 of 50,000 rows, that change the logit by 5."""
    X, signal = _generate_signal(rng, n_rows)
    flags = rng.random((n_rows, 24), np.float32) < np.geomspace(1e-3, 2e-5, 24, dtype=np.float32)
    logit = signal - 2 + flags @ np.tile(np.float32([5, 5, -5]), 8)
    return {"X": np.column_stack([X, flags]), "y": _sample_labels(rng, logit)}


def _generate_heavy_tails(rng: Generator, n_rows: int) -> dict[str, Any]:
    X, signal = _generate_signal(rng, n_rows)
    return {"X": X, "y": np.exp(0.6 * signal + rng.standard_normal(n_rows))}


def _generate_with_noise(rng: Generator, n_rows: int, noise_std: float) -> dict[str, Any]:
    X, signal = _generate_signal(rng, n_rows)
    return {"X": X, "y": signal + noise_std * rng.standard_normal(n_rows)}


def _generate_skewed_weights(rng: Generator, n_rows: int) -> dict[str, Any]:
    return _generate_balanced(rng, n_rows) | {"sample_weight": rng.lognormal(0, 2, n_rows)}


def _generate_categories(rng: Generator, n_rows: int) -> dict[str, Any]:
    """Add categorical columns whose frequencies follow a power law."""
    X, signal = _generate_signal(rng, n_rows)
    frame = pd.DataFrame(X).add_prefix("x")
    for n_categories in (12, 30, 300, 5000):
        codes = (n_categories * rng.random(n_rows) ** 3).astype(int)
        effects = np.random.default_rng(n_categories).normal(0, 0.6, n_categories)[codes]
        signal = signal + effects * (X[:, 9] if n_categories == 30 else 1)
        labels = [f"c{code}" for code in range(n_categories)]
        frame[f"c{n_categories}"] = pd.Categorical.from_codes(codes, labels)
    return {"X": frame, "y": _sample_labels(rng, signal)}


def _generate_classes(rng: Generator, n_rows: int) -> dict[str, Any]:
    X, signal = _generate_signal(rng, n_rows)
    probabilities = softmax([signal, X[:, 9] - signal, X[:, 0] * X[:, 10] - 4], axis=0)
    return {"X": X, "y": (probabilities.cumsum(axis=0)[:-1] < rng.random(n_rows)).sum(axis=0)}


def _generate_queries(rng: Generator, n_rows: int) -> dict[str, Any]:
    X, signal = _generate_signal(rng, n_rows)
    relevance = np.digitize(signal + rng.logistic(0, 0.6, n_rows), [0, 1.2, 2.4, 3.6])
    return {"X": X, "y": relevance, "group": np.arange(n_rows) // ROWS_PER_QUERY}


PROBLEMS = {
    "balanced classes": Problem("Classifier", "log_loss", _generate_balanced),
    "one positive in 1,000": Problem("Classifier", "log_loss", _generate_rare_positives),
    "rare, strong flags": Problem("Classifier", "log_loss", _generate_rare_flags),
    "heavy-tailed target": Problem("Regressor", "rmse", _generate_heavy_tails),
    "low noise": Problem("Regressor", "rmse", partial(_generate_with_noise, noise_std=0.25)),
    "medium noise": Problem("Regressor", "rmse", partial(_generate_with_noise, noise_std=0.6)),
    "skewed weights": Problem("Classifier", "log_loss", _generate_skewed_weights),
    "many categories": Problem("Classifier", "log_loss", _generate_categories),
    "ranking": Problem("Ranker", "ndcg_exp@10", _generate_queries),
    "three classes, one rare": Problem("Classifier", "log_loss", _generate_classes),
    "90% quantile": Problem(
        "Regressor", "pinball_loss", _generate_heavy_tails, {"loss": "quantile", "quantile": 0.9}
    ),
}


def measure_fit(
    problem: Problem, data: list[dict[str, Any]], **parameters: Any
) -> tuple[float, int, float]:
    """Return the test loss, the round count and the CPU seconds of a fit on `data`.

    `data` contains the training, validation and test rows. The loss of a ranker is 1 - NDCG.
    """
    training, validation, test = data
    estimator_class = getattr(dtrees, f"GradientBoosting{problem.estimator}")
    model = estimator_class(
        random_state=0, n_jobs=1, verbose=0, **problem.parameters or {}, **parameters
    )
    start_time = time.process_time()
    model.fit(**training, eval_set=validation)
    seconds = time.process_time() - start_time
    value = model.evaluate(**test, metrics=[problem.metric])[problem.metric]
    return 1 - value if problem.estimator == "Ranker" else value, model.n_estimators_, seconds


def generate_splits(problem: Problem, n_rows: int, seed: int) -> list[dict[str, Any]]:
    sizes = n_rows, _N_VALIDATION_ROWS, _N_TEST_ROWS
    return [problem.generate(np.random.default_rng([seed, size]), size) for size in sizes]


def split_flights(directory: Path, seed: int) -> list[dict[str, Any]]:
    specs = {spec["name"]: spec for spec in json.loads((directory / "index.json").read_text())}
    X, y = read_table(directory, specs["flights_delay"])
    training, remainder = train_test_split(np.arange(len(y)), test_size=0.3, random_state=seed)
    splits = training, remainder[::3], np.delete(remainder, slice(None, None, 3))
    return [{"X": X.iloc[indices], "y": y[indices]} for indices in splits]


def print_comparison(name: str, problem: Problem, data: list[dict[str, Any]], size: Any) -> None:
    loss, n_rounds, seconds = measure_fit(problem, data, split_sample_size=None)
    sampled_loss, n_sampled_rounds, sampled_seconds = measure_fit(
        problem, data, split_sample_size=size
    )
    columns = name, f"{loss:.5g}", f"{sampled_loss:.5g}", f"{sampled_loss / loss - 1:+.2%}"
    columns += (f"{n_rounds}, {n_sampled_rounds}", f"{seconds / sampled_seconds:.1f}")
    print("|", " | ".join(columns), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", nargs="*", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--rows", type=int, default=3_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tables", type=Path, help="directory of real tables; see accuracy.py")
    arguments = parser.parse_args()
    print("| problem | loss, all rows | loss, sampled | difference | rounds | speed-up |")
    print("| --- | --- | --- | --- | --- | --- |")
    for name in arguments.problems:
        data = generate_splits(PROBLEMS[name], arguments.rows, arguments.seed)
        print_comparison(name, PROBLEMS[name], data, "auto")
    if arguments.tables:
        data = split_flights(arguments.tables, arguments.seed)
        size = round(_FLIGHTS_FRACTION * len(data[0]["y"]))
        problem = PROBLEMS["balanced classes"]
        print_comparison("flights, constant size", problem, data, size)
        with mock.patch.multiple(sampling, _MIN_AUTO_SIZE=size, _MIN_AUTO_ROWS_PER_LEAF=0):
            print_comparison("flights, automatic growth", problem, data, "auto")


if __name__ == "__main__":
    main()
