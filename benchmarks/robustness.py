"""Compare default fits on non-i.i.d. rows with LightGBM's: `python -m benchmarks.robustness`.

Each model is trained on generated rows that are duplicated, oversampled, autocorrelated or sorted,
and scored on new rows from the same distribution: by log loss, or by RMSE for regression.
"""

import argparse
import itertools
from collections.abc import Callable

import numpy as np
from scipy.signal import lfilter
from sklearn.metrics import log_loss, root_mean_squared_error

import dtrees

_N_TEST_ROWS = 30_000
#: (n_rows, n_features, noise_std) of each training set.
SHAPES = [(1500, 8, 1.0), (6000, 12, 1.5), (3000, 5, 0.5)]
#: The lag-1 autocorrelation of the features and of the noise, by scenario.
AUTOCORRELATIONS = {"autocorrelated, 0.9": 0.9, "autocorrelated, 0.98": 0.98}


def oversample_minority(y: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return row indices in which the minority is resampled to half of all rows.

    The minority is the positive class, or the top decile of a continuous `y`.
    """
    minority = np.flatnonzero(y > np.quantile(y, 0.9) if y.dtype.kind == "f" else y)
    return np.r_[np.arange(len(y)), rng.choice(minority, len(y) - 2 * len(minority))]


#: Each returns the indices of the training rows, given their targets.
RESAMPLINGS: dict[str, Callable[[np.ndarray, np.random.Generator], np.ndarray]] = {
    "independent": lambda y, rng: np.arange(len(y)),
    "sorted by target": lambda y, rng: np.argsort(y, kind="stable"),
    "tiled twice": lambda y, rng: np.tile(np.arange(len(y)), 2),
    "three adjacent copies": lambda y, rng: np.repeat(np.arange(len(y)), 3),
    "five shuffled copies": lambda y, rng: rng.permutation(5 * len(y)) % len(y),
    "bootstrap resample": lambda y, rng: rng.integers(0, len(y), len(y)),
    "oversampled": oversample_minority,
}
SCENARIOS = [*RESAMPLINGS, *AUTOCORRELATIONS]


def generate_data(
    scenario: str, is_classification: bool, shape: tuple[int, int, float], seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return X_train, y_train, X_test and y_test."""
    (n_rows, n_features, noise_std), rng = shape, np.random.default_rng(seed)
    correlation = AUTOCORRELATIONS.get(scenario, 0.0)
    innovations = rng.normal(size=(n_rows + _N_TEST_ROWS, n_features + 1))
    series = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], innovations, axis=0)
    X = series[:, 1:]
    y = X[:, 0] + X[:, 1] * X[:, 2] / 2 + np.sin(2 * X[:, 3]) / 2 + noise_std * series[:, 0]
    if is_classification:
        y = y > np.quantile(y, 0.9 if scenario == "oversampled" else 0.5)
    indices = RESAMPLINGS.get(scenario, RESAMPLINGS["independent"])(y[:n_rows], rng)
    return X[indices], y[indices], X[n_rows:], y[n_rows:]


def compute_loss_ratio(
    X: np.ndarray, y: np.ndarray, X_test: np.ndarray, y_test: np.ndarray
) -> float:
    """Return the test loss of the default dtrees model divided by that of LightGBM's default."""
    from lightgbm import LGBMClassifier, LGBMRegressor

    if y.dtype.kind == "f":
        models = dtrees.GradientBoostingRegressor(n_jobs=1), LGBMRegressor(n_jobs=1, verbose=-1)
        losses = [
            root_mean_squared_error(y_test, model.fit(X, y).predict(X_test)) for model in models
        ]
    else:
        models = dtrees.GradientBoostingClassifier(n_jobs=1), LGBMClassifier(n_jobs=1, verbose=-1)
        losses = [log_loss(y_test, model.fit(X, y).predict_proba(X_test)) for model in models]
    return losses[0] / losses[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--scenarios", nargs="*", choices=SCENARIOS, default=SCENARIOS)
    arguments = parser.parse_args()
    print("| rows | task | mean loss over LightGBM's | worst | fits worse than LightGBM |")
    print("| --- | --- | --- | --- | --- |")
    for scenario, task in itertools.product(arguments.scenarios, ("regression", "classification")):
        ratios = np.array(
            [
                compute_loss_ratio(*generate_data(scenario, task != "regression", shape, seed))
                for shape, seed in itertools.product(SHAPES, arguments.seeds)
            ]
        )
        summary = f"{ratios.mean():.3f} | {ratios.max():.3f} | {(ratios > 1).sum()}"
        print(f"| {scenario} | {task} | {summary} of {len(ratios)} |", flush=True)


if __name__ == "__main__":
    main()
