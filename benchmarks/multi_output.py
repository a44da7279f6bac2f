"""Time and test loss with many outputs: `python -m benchmarks.multi_output [SECTION ...]`.

Every fit has one thread, and its CPU time is reported. The data are generated from --seed.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss, mean_pinball_loss, root_mean_squared_error
from threadpoolctl import threadpool_limits

from dtrees import GradientBoostingClassifier, GradientBoostingRegressor

N_FEATURES, N_TEST_ROWS = 24, 10_000
QUANTILES = [0.1, 0.5, 0.9]
#: The peers stop after this many rounds without improvement on the last 15% of the training rows.
PEER_STOPPING_ROUNDS = 10

type Row = list[object]


def make_signals(kind: str, n_rows: int, n_outputs: int, seed: int) -> tuple[np.ndarray, ...]:
    """Return features, and outputs that depend on "shared" factors or on "separate" features."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n_rows + N_TEST_ROWS, N_FEATURES), np.float32)
    if kind == "shared":
        factors = np.tanh(X[:, :16] @ rng.normal(size=(16, 12)) / 3)
        return X, 1.4 * factors @ rng.normal(size=(12, n_outputs))
    first, second, third = (X[:, rng.integers(N_FEATURES, size=n_outputs)] for _ in range(3))
    return X, 1.5 * first + np.sin(2 * second) + 0.7 * second * third


def make_classes(kind: str, n_rows: int, n_classes: int, seed: int) -> tuple[np.ndarray, ...]:
    if kind == "clusters":
        options = {"n_informative": 12, "n_clusters_per_class": 1, "random_state": seed}
        return make_classification(n_rows + N_TEST_ROWS, N_FEATURES, n_classes=n_classes, **options)
    X, logits = make_signals(kind, n_rows, n_classes, seed)
    y = (logits + np.random.default_rng(seed + 1).gumbel(size=logits.shape)).argmax(axis=1)
    y[:n_classes] = np.arange(n_classes)  # The peers require every class in their training rows.
    return X, y


def fit_xgboost(X: np.ndarray, y: np.ndarray) -> Any:
    from xgboost import XGBClassifier

    n_rows = int(0.85 * len(y))
    model = XGBClassifier(n_estimators=5000, early_stopping_rounds=PEER_STOPPING_ROUNDS, n_jobs=1)
    return model.fit(X[:n_rows], y[:n_rows], eval_set=[(X[n_rows:], y[n_rows:])], verbose=False)


def fit_lightgbm(X: np.ndarray, y: np.ndarray) -> Any:
    from lightgbm import LGBMClassifier, early_stopping

    n_rows, callbacks = int(0.85 * len(y)), [early_stopping(PEER_STOPPING_ROUNDS, verbose=False)]
    model = LGBMClassifier(n_estimators=5000, n_jobs=1, verbose=-1)
    validation = {"eval_X": X[n_rows:], "eval_y": y[n_rows:]}
    return model.fit(X[:n_rows], y[:n_rows], **validation, callbacks=callbacks)


def fit_dtrees(X: np.ndarray, y: np.ndarray, **parameters: Any) -> Any:
    estimator = GradientBoostingRegressor if y.dtype.kind == "f" else GradientBoostingClassifier
    return estimator(n_jobs=1, **parameters).fit(X, y)


def measure_fit(fit: Callable[..., Any], X: np.ndarray, y: np.ndarray) -> tuple[Any, float]:
    """Fit all but the test rows, and return the model and the CPU seconds."""
    start_time = time.process_time()
    model = fit(X[:-N_TEST_ROWS], y[:-N_TEST_ROWS])
    return model, time.process_time() - start_time


def measure_classifier(fit: Callable[..., Any], X: np.ndarray, y: np.ndarray) -> Row:
    model, seconds = measure_fit(fit, X, y)
    probabilities = model.predict_proba(X[-N_TEST_ROWS:])
    loss = log_loss(y[-N_TEST_ROWS:], probabilities, labels=model.classes_)
    return [f"{seconds:.1f} s, {loss:.3f}"]


def compare_classes(seed: int) -> Iterator[Row]:
    yield ["100 classes", "dtrees", "XGBoost", "LightGBM"]
    for kind in ("shared", "separate", "clusters"):
        X, y = make_classes(kind, 40_000, 100, seed)
        fits = fit_dtrees, fit_xgboost, fit_lightgbm
        yield [kind, *(cell for fit in fits for cell in measure_classifier(fit, X, y))]


def compare_class_counts(seed: int) -> Iterator[Row]:
    yield ["Classes", "Default fit"]
    for n_classes in (100, 1000):
        X, y = make_classes("shared", 40_000, n_classes, seed)
        yield [n_classes, *measure_classifier(fit_dtrees, X, y)]


def compare_strategies(seed: int) -> Iterator[Row]:
    strategies = "one_output_per_tree", "multi_output_tree"
    yield ["Targets", *strategies]
    for n_targets in (3, 12):
        for kind in ("shared", "separate"):
            X, y = make_signals(kind, 5000, n_targets, seed)
            y = y + np.random.default_rng(seed + 1).normal(size=y.shape)
            row: Row = [f"{n_targets}, {kind}"]
            for strategy in strategies:
                model, seconds = measure_fit(partial(fit_dtrees, multi_strategy=strategy), X, y)
                loss = root_mean_squared_error(y[-N_TEST_ROWS:], model.predict(X[-N_TEST_ROWS:]))
                row.append(f"{seconds:.1f} s, {loss:.3f}")
            yield row


def compare_quantiles(seed: int) -> Iterator[Row]:
    yield ["Rows, rounds", "Time over the mean single fit", "Pinball loss over the single fits'"]
    for n_rows, n_rounds in ((20_000, None), (20_000, 300), (300_000, 100)):
        X, signals = make_signals("separate", n_rows, 1, seed)
        y = signals[:, 0] + np.exp(X[:, 0] / 2) * np.random.default_rng(seed + 1).normal(
            size=len(X)
        )
        fit = partial(fit_dtrees, loss="quantile", n_estimators=n_rounds)
        results = [measure_fit(partial(fit, quantile=q), X, y) for q in (*QUANTILES, QUANTILES)]
        predictions = np.column_stack([model.predict(X[-N_TEST_ROWS:]) for model, _ in results])
        losses = [
            mean_pinball_loss(y[-N_TEST_ROWS:], column, alpha=quantile)
            for column, quantile in zip(predictions.T, QUANTILES * 2, strict=True)
        ]
        *single_seconds, joint_seconds = (seconds for _, seconds in results)
        time_ratio, loss_ratio = (
            joint_seconds / np.mean(single_seconds),
            sum(losses[3:]) / sum(losses[:3]),
        )
        yield [f"{n_rows:,}, {n_rounds or 'default'}", f"{time_ratio:.2f}", f"{loss_ratio:.3f}"]


SECTIONS = {
    "classes": compare_classes,
    "class-counts": compare_class_counts,
    "strategies": compare_strategies,
    "quantiles": compare_quantiles,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS)
    parser.add_argument("--seed", type=int, default=7)
    arguments = parser.parse_args()
    X, y = make_classes("shared", 0, 40, 0)  # Compile the kernels before any timing.
    fit_dtrees(X[:1000], y[:1000])
    for parameters in ({}, {"multi_strategy": "multi_output_tree"}):
        fit_dtrees(X[:1000], X[:1000, :3].astype(float), learning_rate=0.5, **parameters)
    fit_dtrees(X[:1000], X[:1000, 0], loss="quantile", quantile=QUANTILES, learning_rate=0.5)
    with threadpool_limits(1):
        for name in arguments.sections or SECTIONS:
            for row in SECTIONS[name](arguments.seed):
                print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
