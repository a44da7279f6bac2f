"""Compare the test score of each loss, growth policy and constraint with a peer library's."""

import argparse
import importlib
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator
from scipy.special import huber
from scipy.stats import sem
from sklearn import metrics

from benchmarks.config import (
    MAX_BINS,
    MIN_CHILD_WEIGHT,
    N_THREADS,
    QUANTILE,
    REG_LAMBDA,
    ROWS_PER_QUERY,
)
from benchmarks.metrics import compute_ndcg
from benchmarks.report import format_table

N_ROWS = 20_000
N_TEST_ROWS = 40_000
N_ROUNDS = 60
MAX_DEPTH = 5
LEARNING_RATE = 0.15
_MIN_SEEDS = 5
_MAX_SEEDS = 30
_MAX_STANDARD_ERROR = 0.3  # In percent.
_HUBER_DELTA = 0.5

_N_FEATURES = 10
#: The signal increases with feature 0 and decreases with feature 1.
_MONOTONE_DIRECTIONS = (1, -1) + (0,) * (_N_FEATURES - 2)
#: The signal is a sum of one function per group of features.
_INTERACTION_GROUPS = [[0, 1], [2, 3], [4, 5, 6], [7, 8, 9]]

#: The arguments of `fit`: "X", "y" and, for ranking, "group".
type FitArguments = dict[str, Any]

_SHARED = {"n_estimators": N_ROUNDS, "learning_rate": LEARNING_RATE, "max_depth": MAX_DEPTH}
_NEWTON = _SHARED | {"reg_lambda": REG_LAMBDA, "min_child_weight": MIN_CHILD_WEIGHT, "n_jobs": 1}
_LIGHTGBM = {"num_leaves": 2**MAX_DEPTH, "min_child_samples": 1, "verbose": -1}
_CATBOOST = {"l2_leaf_reg": REG_LAMBDA, "border_count": MAX_BINS - 1, "bootstrap_type": "No"}
_CATBOOST |= {"random_strength": 0, "leaf_estimation_iterations": 1, "score_function": "L2"}
_CATBOOST |= {"thread_count": 1, "verbose": False, "allow_writing_files": False}
#: Each library's module, class name prefix, and equivalent of the shared parameters.
_LIBRARIES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "dtrees": ("dtrees", "GradientBoosting", _NEWTON),
    "XGBoost": ("xgboost", "XGB", _NEWTON),
    "LightGBM": ("lightgbm", "LGBM", _NEWTON | _LIGHTGBM),
    "CatBoost": ("catboost", "CatBoost", _SHARED | _CATBOOST),
    "scikit-learn": ("sklearn.ensemble", "GradientBoosting", _SHARED),
}


@dataclass(frozen=True)
class Task:
    """A dataset generator, and the metric by which predictions on it are scored."""

    class_suffix: str
    generate_data: Callable[[Generator, int], FitArguments]
    metric: str
    compute_score: Callable[[np.ndarray, np.ndarray], float]
    predict_method: str = "predict"
    greater_is_better: bool = False


@dataclass(frozen=True)
class Case:
    """One row of the report: dtrees and `peer` on `task`, with equivalent parameters."""

    title: str
    task: Task
    peer: str
    parameters: dict[str, Any] = field(default_factory=dict)
    #: None if the peer accepts `parameters` unchanged.
    peer_parameters: dict[str, Any] | None = None
    #: Lower for scikit-learn, whose exact split search is too slow for `N_ROWS`.
    n_rows: int = N_ROWS


def _generate_gaussian(rng: Generator, n_rows: int) -> FitArguments:
    X, signal = _generate_signal(rng, n_rows)
    return {"X": X, "y": signal + rng.normal(0, 0.3, n_rows)}


def _generate_heavy_tailed(rng: Generator, n_rows: int) -> FitArguments:
    X, signal = _generate_signal(rng, n_rows)
    return {"X": X, "y": signal + 0.3 * rng.standard_t(2.5, n_rows)}


def _generate_two_targets(rng: Generator, n_rows: int) -> FitArguments:
    X, signal = _generate_signal(rng, n_rows)
    return {"X": X, "y": np.c_[signal, np.abs(signal)] + rng.normal(0, 0.3, (n_rows, 2))}


def _generate_poisson(rng: Generator, n_rows: int) -> FitArguments:
    X, signal = _generate_signal(rng, n_rows)
    return {"X": X, "y": rng.poisson(np.exp(1 + signal / 2))}


def _generate_gamma(rng: Generator, n_rows: int) -> FitArguments:
    X, signal = _generate_signal(rng, n_rows)
    return {"X": X, "y": rng.gamma(10, np.exp(signal / 2) / 10)}


def _generate_tweedie(rng: Generator, n_rows: int) -> FitArguments:
    """Sample a compound Poisson-gamma target, which has a point mass at zero."""
    X, signal = _generate_signal(rng, n_rows)
    return {"X": X, "y": rng.gamma(2 * rng.poisson(np.exp(signal / 2)), 0.5)}


def _generate_binary(rng: Generator, n_rows: int) -> FitArguments:
    X, signal = _generate_signal(rng, n_rows)
    return {"X": X, "y": (2 * signal + rng.logistic(size=n_rows) > 1).astype(int)}


def _generate_multiclass(rng: Generator, n_rows: int) -> FitArguments:
    X, signal = _generate_signal(rng, n_rows)
    return {"X": X, "y": np.digitize(2 * signal + rng.logistic(size=n_rows), [-2, 0, 2])}


def _generate_ranking(rng: Generator, n_rows: int) -> FitArguments:
    X, signal = _generate_signal(rng, n_rows)
    relevance = np.digitize(signal + rng.normal(0, 0.5, n_rows), [0, 1, 2, 3])
    return {"X": X, "y": relevance, "group": np.arange(n_rows) // ROWS_PER_QUERY}


def _generate_signal(rng: Generator, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return X and the noise-free target that all datasets share.

    Every interacting feature also has a main effect, because greedy splits find a pure interaction
    only by chance.
    """
    X = rng.standard_normal((n_rows, _N_FEATURES), np.float32)
    x = X.T.astype(float)
    signal = np.tanh(x[0] - x[1]) + np.sin(2 * x[2]) / 2 + x[3] * (x[2] > 0) / 2
    return X, signal + np.tanh(x[4] + 0.5) * np.tanh(x[5] + 0.5) + np.abs(x[6]) / 2 + x[7] / 4 - 0.5


def _compute_huber_loss(y: np.ndarray, predictions: np.ndarray) -> float:
    return huber(_HUBER_DELTA, y - predictions).mean()


_tweedie_deviance = partial(metrics.mean_tweedie_deviance, power=1.5)
_pinball_loss = partial(metrics.mean_pinball_loss, alpha=QUANTILE)
_SQUARED = Task("Regressor", _generate_gaussian, "RMSE", metrics.root_mean_squared_error)
_TWO_TARGETS = Task("Regressor", _generate_two_targets, "RMSE", metrics.root_mean_squared_error)
_ABSOLUTE = Task("Regressor", _generate_heavy_tailed, "MAE", metrics.mean_absolute_error)
_HUBER = Task("Regressor", _generate_heavy_tailed, "Huber loss", _compute_huber_loss)
_PINBALL = Task("Regressor", _generate_heavy_tailed, "pinball loss", _pinball_loss)
_POISSON = Task("Regressor", _generate_poisson, "deviance", metrics.mean_poisson_deviance)
_GAMMA = Task("Regressor", _generate_gamma, "deviance", metrics.mean_gamma_deviance)
_TWEEDIE = Task("Regressor", _generate_tweedie, "deviance", _tweedie_deviance)
_LOGISTIC = Task("Classifier", _generate_binary, "log loss", metrics.log_loss, "predict_proba")
_SOFTMAX = Task("Classifier", _generate_multiclass, "log loss", metrics.log_loss, "predict_proba")
_HINGE = Task("Classifier", _generate_binary, "error rate", metrics.zero_one_loss)
_RANKING = Task("Ranker", _generate_ranking, "NDCG@10", compute_ndcg, greater_is_better=True)


def _make_loss_case(loss: str, task: Task, peer: str, objective: str, **peer_options: Any) -> Case:
    parameters: dict[str, Any] = {"loss": loss}
    if task.class_suffix == "Regressor":
        parameters |= {"quantile": QUANTILE, "huber_delta": _HUBER_DELTA}
    return Case(f"{loss} loss", task, peer, parameters, {"objective": objective, **peer_options})


def _make_parameter_case(**parameter: Any) -> Case:
    ((name, value),) = parameter.items()
    return Case(f"{name}={value}", _SQUARED, "XGBoost", parameter)


_LEAFWISE = {"grow_policy": "leafwise", "max_leaf_nodes": 2**MAX_DEPTH, "max_depth": None}
_GRADIENT_SAMPLING = {"subsample": 0.3, "sampling_method": "gradient_based"}
_MONOTONE = {"monotonic_cst": list(_MONOTONE_DIRECTIONS)}
_FIRST_ORDER = {"newton": False, "reg_lambda": 0, "min_child_weight": 0}

CASES = [
    _make_loss_case("squared_error", _SQUARED, "XGBoost", "reg:squarederror"),
    _make_loss_case("absolute_error", _ABSOLUTE, "XGBoost", "reg:absoluteerror"),
    _make_loss_case("absolute_error", _ABSOLUTE, "LightGBM", "l1"),
    _make_loss_case("huber", _HUBER, "LightGBM", "huber", alpha=_HUBER_DELTA),
    _make_loss_case("huber", _HUBER, "XGBoost", "reg:pseudohubererror", huber_slope=_HUBER_DELTA),
    _make_loss_case("quantile", _PINBALL, "XGBoost", "reg:quantileerror", quantile_alpha=QUANTILE),
    _make_loss_case("quantile", _PINBALL, "LightGBM", "quantile", alpha=QUANTILE),
    _make_loss_case("poisson", _POISSON, "XGBoost", "count:poisson"),
    _make_loss_case("gamma", _GAMMA, "XGBoost", "reg:gamma"),
    _make_loss_case("tweedie", _TWEEDIE, "XGBoost", "reg:tweedie"),
    _make_loss_case("hinge", _HINGE, "XGBoost", "binary:hinge"),
    Case("logistic loss", _LOGISTIC, "XGBoost"),
    Case("softmax loss", _SOFTMAX, "XGBoost"),
    Case("two targets", _TWO_TARGETS, "XGBoost"),
    Case("LambdaMART", _RANKING, "XGBoost", {}, {"objective": "rank:ndcg"}),
    Case("LambdaMART", _RANKING, "LightGBM"),
    Case("first-order boosting", _LOGISTIC, "scikit-learn", _FIRST_ORDER, {}, n_rows=3000),
    Case("leaf-wise growth", _SQUARED, "LightGBM", _LEAFWISE, {"max_depth": -1}),
    Case("symmetric trees", _SQUARED, "CatBoost", {"grow_policy": "symmetric"}, {}),
    _make_parameter_case(subsample=0.5),
    Case("gradient sampling", _SQUARED, "XGBoost", _GRADIENT_SAMPLING),
    _make_parameter_case(colsample_bytree=0.7),
    _make_parameter_case(colsample_bylevel=0.5),
    _make_parameter_case(colsample_bynode=0.5),
    _make_parameter_case(reg_alpha=20),
    _make_parameter_case(max_delta_step=0.3),
    Case("class weights", _LOGISTIC, "LightGBM", {"class_weight": {0: 1, 1: 3}}),
    Case(
        "monotone", _SQUARED, "XGBoost", _MONOTONE, {"monotone_constraints": _MONOTONE_DIRECTIONS}
    ),
    Case(
        "interaction constraints",
        _SQUARED,
        "XGBoost",
        {"interaction_cst": _INTERACTION_GROUPS},
        {"interaction_constraints": str(_INTERACTION_GROUPS)},
    ),
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.objectives", description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose title contains this text")
    substring = parser.parse_args().only
    with ProcessPoolExecutor(N_THREADS, multiprocessing.get_context("spawn")) as pool:
        rows = list(pool.map(_run_case, [case for case in CASES if substring in case.title]))
    print(
        f"{N_ROUNDS} rounds of depth {MAX_DEPTH} at a learning rate of {LEARNING_RATE}, on "
        "generated data. A positive improvement means that dtrees is better. Seeds are added until "
        f"its standard error, after the ±, is below {_MAX_STANDARD_ERROR}%, up to {_MAX_SEEDS}.\n"
    )
    header = ("case", "metric", "peer", "dtrees", "peer's score", "improvement", "seeds")
    print(format_table([header, *rows]))


def _run_case(case: Case) -> tuple[str, ...]:
    """Return the formatted report row of `case`."""
    scores = [_fit_and_score(case, seed) for seed in range(_MIN_SEEDS)]
    for seed in range(_MIN_SEEDS, _MAX_SEEDS):
        if _compute_improvement(case.task, scores)[1] < _MAX_STANDARD_ERROR:
            break
        scores.append(_fit_and_score(case, seed))
    means = (f"{mean:.4f}" for mean in np.mean(scores, axis=0))
    improvement = "{:+.2f}% ± {:.2f}".format(*_compute_improvement(case.task, scores))
    return case.title, case.task.metric, case.peer, *means, improvement, str(len(scores))


def _compute_improvement(task: Task, scores: list[list[float]]) -> tuple[float, float]:
    """Return the mean improvement of dtrees over the peer in percent, and its standard error."""
    dtrees_scores, peer_scores = np.transpose(scores)
    improvements = (dtrees_scores / peer_scores - 1) * (100 if task.greater_is_better else -100)
    return improvements.mean(), sem(improvements)


def _fit_and_score(case: Case, seed: int) -> list[float]:
    """Return the test scores of dtrees and of the peer, on data generated from `seed`."""
    task, rng = case.task, np.random.default_rng(seed)
    train, test = task.generate_data(rng, case.n_rows), task.generate_data(rng, N_TEST_ROWS)
    peer_parameters = case.parameters if case.peer_parameters is None else case.peer_parameters
    scores = []
    for library, parameters in (("dtrees", case.parameters), (case.peer, peer_parameters)):
        model = _fit_model(library, task, {"random_state": seed} | parameters, train)
        scores.append(task.compute_score(test["y"], getattr(model, task.predict_method)(test["X"])))
    return scores


def _fit_model(library: str, task: Task, parameters: dict[str, Any], train: FitArguments) -> Any:
    module, class_prefix, defaults = _LIBRARIES[library]
    model_class = getattr(importlib.import_module(module), class_prefix + task.class_suffix)
    model = model_class(**defaults | parameters)
    if (query_ids := train.get("group")) is None:
        return model.fit(train["X"], train["y"])
    group = query_ids if library == "dtrees" else np.bincount(query_ids)  # Peers take group sizes.
    return model.fit(train["X"], train["y"], group=group)


if __name__ == "__main__":
    main()
