"""The test metric of each loss."""

from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn import metrics

from benchmarks.config import QUANTILE, ROWS_PER_QUERY, BenchmarkConfig


def compute_error(config: BenchmarkConfig, y: np.ndarray, predictions: np.ndarray) -> float:
    """Return the test error for `config.loss`. Lower is always better."""
    if config.estimator != "GradientBoosting":
        # A few full-depth trees predict probabilities of 0 and 1, for which log loss is infinite.
        return metrics.root_mean_squared_error(y, predictions)
    return float(_ERROR_FUNCTIONS[config.loss](y, predictions))


def compute_ndcg(y: np.ndarray, scores: np.ndarray) -> float:
    """Return NDCG@10 with exponential gains, for consecutive queries of `ROWS_PER_QUERY` rows."""
    gains, scores = (values.reshape(-1, ROWS_PER_QUERY) for values in (2**y - 1, scores))
    return metrics.ndcg_score(gains, scores, k=10)


def _compute_log_loss(likelihoods: np.ndarray) -> float:
    return -np.log(likelihoods.clip(1e-15)).mean()


_ERROR_FUNCTIONS: dict[str, Callable[[np.ndarray, np.ndarray], float]] = {
    "logistic": lambda y, proba: _compute_log_loss(np.where(y, proba, 1 - proba)),
    "softmax": lambda y, proba: _compute_log_loss(proba[np.arange(len(y)), y]),
    "hinge": lambda y, labels: np.mean(y != labels),
    "squared_error": metrics.root_mean_squared_error,
    "absolute_error": metrics.mean_absolute_error,
    "huber": metrics.mean_absolute_error,
    "quantile": partial(metrics.mean_pinball_loss, alpha=QUANTILE),
    "poisson": metrics.mean_poisson_deviance,
    "gamma": metrics.mean_gamma_deviance,
    "tweedie": partial(metrics.mean_tweedie_deviance, power=1.5),
    "lambdamart": lambda y, scores: 1 / compute_ndcg(y, scores),
}
