"""Metrics that are sums over rows: per-row losses, R2, and scores from the confusion matrix."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from dtrees.metrics.base import (
    ExactBincount,
    PredictionBatch,
    WeightedSums,
    compute_average,
    ignore_overflow_warnings,
    merge_bincounts,
)
from dtrees.numerics.elementary import exp, exp_array, log, log_array, sigmoid_array
from dtrees.numerics.summation import compute_exact_sum
from dtrees.training.labels import check_probabilities
from dtrees_storage.jit import inline, kernel

#: MAPE treats a target of smaller magnitude as zero, since dividing by it could overflow.
_MIN_DIVISOR = 1e-200
#: The multiplier of Veltkamp's algorithm, which splits a float64 into two 26-bit halves.
_VELTKAMP_FACTOR = 2.0**27 + 1.0
#: The log loss clips probabilities to this distance from 0 and 1, as in scikit-learn.
_MIN_PROBABILITY = 2.0**-52


def compute_squared_errors(batch: PredictionBatch) -> np.ndarray:
    errors = _compute_residuals(batch)
    return np.square(errors, out=errors)


def compute_absolute_errors(batch: PredictionBatch) -> np.ndarray:
    errors = _compute_residuals(batch)
    return np.abs(errors, out=errors)


def compute_relative_errors(batch: PredictionBatch) -> np.ndarray:
    """Return (targets + 1, rows): the relative errors, then a mask of rows with a zero target."""
    magnitudes = np.abs(batch.targets)
    is_zero = magnitudes < _MIN_DIVISOR
    errors = compute_absolute_errors(batch) / np.where(is_zero, np.inf, magnitudes)
    return np.vstack([errors, is_zero.any(axis=0)])


def compute_mape(sums: WeightedSums) -> float:
    """Return the mean absolute percentage error, or NaN if a target of positive weight is 0."""
    return math.nan if sums.totals[-1] else compute_average(sums.compute_means()[:-1])


def compute_pinball_losses(
    batch: PredictionBatch, quantile: float | tuple[float, ...]
) -> np.ndarray:
    """Return (outputs, rows) losses. `quantile` is a scalar, or one value per output."""
    errors, quantiles = _compute_residuals(batch), np.reshape(quantile, (-1, 1))
    return np.maximum(quantiles * errors, (quantiles - 1.0) * errors)


def compute_huber_losses(batch: PredictionBatch, delta: float | tuple[float, ...]) -> np.ndarray:
    errors = compute_absolute_errors(batch)
    clipped = np.minimum(errors, np.reshape(delta, (-1, 1)))
    return clipped * (errors - 0.5 * clipped)


def compute_deviances(batch: PredictionBatch, power: float) -> np.ndarray:
    """Return Tweedie deviances. `power` 1 is Poisson and 2 is gamma."""
    if power == 0:
        return compute_squared_errors(batch)
    targets, means = batch.targets, batch.predictions
    _check_deviance_domain(targets, means, power)
    if power == 1:
        ratios = np.where(targets > 0, targets / means, 1.0)
        return 2.0 * (targets * log_array(ratios) - targets + means)
    if power == 2:
        ratios = targets / means
        return 2.0 * (ratios - 1.0 - log_array(ratios))
    saturated_term = _compute_power(np.maximum(targets, 0.0), 2 - power) / (
        (1 - power) * (2 - power)
    )
    fitted_term = _compute_power(means, 1 - power) * (means / (2 - power) - targets / (1 - power))
    return 2.0 * (saturated_term + fitted_term)


def _check_deviance_domain(targets: np.ndarray, means: np.ndarray, power: float) -> None:
    min_target, min_mean = targets.min(initial=1.0), means.min(initial=1.0)
    if (power >= 1 and min_target < 0) or (power >= 2 and min_target == 0):
        raise ValueError(
            f"A deviance of power {power:g} is undefined for the target {min_target:g}. "
            "Choose a different metric, such as rmse."
        )
    if min_mean <= 0:
        raise ValueError(
            f"A deviance requires positive predictions, but the smallest is {min_mean:g}. "
            "Fit with the poisson, gamma or tweedie loss, or choose a different metric."
        )


def _compute_power(values: np.ndarray, exponent: float) -> np.ndarray:
    return exp_array(exponent * log_array(values))


def _compute_residuals(batch: PredictionBatch) -> np.ndarray:
    return np.subtract(batch.targets, batch.predictions, dtype=np.float64)


@ignore_overflow_warnings
def sum_moments(batch: PredictionBatch) -> WeightedSums:
    """Return three weighted sums per target y: of the squared error, of y and of y^2.

    The products in the sums of y and y^2 are exact, because the variance computed from them is
    subject to cancellation when the mean is large.
    """
    weights = batch.weights
    totals: list[Fraction] = []
    for target, squared_errors in zip(batch.targets, compute_squared_errors(batch), strict=True):
        terms = target[None] if weights is None else _multiply_terms(target[None], weights)
        totals.append(compute_exact_sum(squared_errors, weights))
        totals += compute_exact_sum(terms), compute_exact_sum(_multiply_terms(terms, target))
    return WeightedSums(batch.total_weight, tuple(totals))


def compute_r2(moments: WeightedSums) -> float:
    """Return R2 averaged over the targets, from the result of `sum_moments`.

    As in scikit-learn, a constant target scores 1 if it is predicted exactly, and otherwise 0.
    """
    if not moments.weight:
        return math.nan
    scores = []
    for start in range(0, len(moments.totals), 3):
        residual_ss, target_sum, sum_of_squares = moments.totals[start : start + 3]
        total_ss = sum_of_squares - target_sum * target_sum / moments.weight
        scores.append(float(1 - residual_ss / total_ss if total_ss > 0 else residual_ss == 0))
    return compute_average(scores)


def _multiply_terms(terms: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Multiply (terms, rows) `terms` by (rows,) `factors` exactly, into (2 * terms, rows)."""
    products = np.empty((2 * len(terms), len(factors)))
    factors = np.require(factors, np.float64, ["C", "W"])
    for term, rounded, errors in zip(terms, products[::2], products[1::2], strict=True):
        _multiply_exactly(np.require(term, np.float64, ["C", "W"]), factors, rounded, errors)
    return products


@kernel
def _multiply_exactly(
    left: np.ndarray, right: np.ndarray, rounded: np.ndarray, rounding_errors: np.ndarray
) -> None:
    """Dekker's product of (rows,) arrays: `left * right == rounded + rounding_errors` exactly."""
    for row in range(len(left)):
        left_high, left_low = _split_mantissa(left[row])
        right_high, right_low = _split_mantissa(right[row])
        product = left[row] * right[row]
        error = left_high * right_high - product + left_high * right_low + left_low * right_high
        rounded[row] = product
        rounding_errors[row] = error + left_low * right_low


@inline
def _split_mantissa(value: float) -> tuple[float, float]:
    """Return (high, low) with at most 26 significant bits each, which sum to `value`."""
    scaled = value * _VELTKAMP_FACTOR
    high = scaled - (scaled - value)
    return high, value - high


def compute_log_losses(batch: PredictionBatch) -> np.ndarray:
    if not batch.has_probabilities:
        raise ValueError(
            "log_loss needs probabilities, which a model with the hinge loss does not predict. "
            "Use hinge_loss, accuracy or roc_auc."
        )
    classes, margins = batch.targets[0], batch.margins
    if batch.link == "softmax":
        probabilities = _compute_true_class_probabilities(classes, margins)
    elif len(margins) > 1:
        probabilities = batch.predictions[classes, np.arange(len(classes))]
    else:
        # Recomputing the link is faster than allocating a copy of `batch.predictions`.
        probabilities = sigmoid_array(margins[0]) if batch.link == "logistic" else margins[0].copy()
        probabilities -= classes == 0  # The magnitude is now the probability of the true class.
    _apply_negative_log(probabilities)
    return probabilities[None]


def _compute_true_class_probabilities(classes: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """Return the softmax of (classes, rows) `margins` at (rows,) `classes`, without transposing."""
    max_margins, exp_sums = margins.max(axis=0), np.zeros(len(classes))
    _add_exponentials(np.ascontiguousarray(margins), max_margins, exp_sums)
    return exp_array(margins[classes, np.arange(len(classes))] - max_margins) / exp_sums


@kernel
def _add_exponentials(margins: np.ndarray, max_margins: np.ndarray, exp_sums: np.ndarray) -> None:
    for output in range(len(margins)):
        output_margins = margins[output]
        for row in range(len(exp_sums)):
            exp_sums[row] += exp(output_margins[row] - max_margins[row])


def compute_cross_entropies(batch: PredictionBatch) -> np.ndarray:
    """Return the (targets, rows) log losses of logistic margins, for targets in [0, 1]."""
    check_probabilities(batch.targets)
    positive_losses, negative_losses = (
        sigmoid_array(sign * batch.margins.ravel()) for sign in (1.0, -1.0)
    )
    _apply_negative_log(positive_losses)
    _apply_negative_log(negative_losses)
    targets = batch.targets.ravel()
    losses = targets * positive_losses + (1.0 - targets) * negative_losses
    return losses.reshape(batch.targets.shape)


@kernel
def _apply_negative_log(probabilities: np.ndarray) -> None:
    """Replace (rows,) `probabilities` by -log of their clipped absolute values."""
    for row in range(len(probabilities)):
        probabilities[row] = -log(
            min(max(abs(probabilities[row]), _MIN_PROBABILITY), 1.0 - _MIN_PROBABILITY)
        )


def compute_hinge_losses(batch: PredictionBatch) -> np.ndarray:
    """Return (1, rows) hinge losses, in the Crammer-Singer form for multiclass margins."""
    classes, margins = batch.targets[0], batch.margins
    if len(margins) == 1:
        true_margins = margins[0] * (2.0 * classes - 1.0)
    else:
        true_class_indices = classes, np.arange(len(classes))
        other_margins = margins.copy()
        other_margins[true_class_indices] = -np.inf
        true_margins = margins[true_class_indices] - other_margins.max(axis=0)
    return np.maximum(1.0 - true_margins, 0.0)[None]


@dataclass(frozen=True, eq=False)
class Confusion:
    """A sparse confusion matrix, whose size is bounded by the row count for any class count."""

    n_classes: int
    #: (entries,) ascending: true class * `n_classes` + predicted class.
    flat_indices: np.ndarray
    bincount: ExactBincount

    @classmethod
    def from_classes(
        cls,
        targets: np.ndarray,
        predictions: np.ndarray,
        n_classes: int,
        weights: np.ndarray | None,
    ) -> Confusion:
        indices = targets.astype(np.int64) * n_classes + predictions
        if n_classes**2 <= len(indices):
            flat_indices = np.arange(n_classes**2)
        else:
            flat_indices, indices = np.unique(indices, return_inverse=True)
        bincount = ExactBincount.from_indices(indices, len(flat_indices), weights)
        return cls(n_classes, flat_indices, bincount)

    def __add__(self, other: Confusion) -> Confusion:
        flat_indices = np.union1d(self.flat_indices, other.flat_indices)
        parts = [
            (confusion.bincount, np.searchsorted(flat_indices, confusion.flat_indices))
            for confusion in (self, other)
        ]
        return Confusion(self.n_classes, flat_indices, merge_bincounts(parts, len(flat_indices)))


def summarize_confusion(batch: PredictionBatch) -> Confusion:
    n_classes = max(len(batch.margins), 2)
    return Confusion.from_classes(
        batch.targets[0], _predict_classes(batch), n_classes, batch.weights
    )


def _predict_classes(batch: PredictionBatch) -> np.ndarray:
    if len(batch.margins) > 1:
        return batch.margins.argmax(axis=0)
    return batch.margins[0] > (0.5 if batch.margins_are_probabilities else 0.0)


def get_confusion_matrix(confusion: Confusion) -> np.ndarray:
    """Return the total weights, indexed by (true class, predicted class)."""
    matrix = np.zeros((confusion.n_classes, confusion.n_classes))
    matrix.flat[confusion.flat_indices] = confusion.bincount.to_array()
    return matrix


def compute_accuracy(confusion: Confusion) -> float:
    true_positives, actual, _ = compute_class_totals(confusion)
    return divide_or_nan(math.fsum(true_positives), math.fsum(actual))


def compute_error_rate(confusion: Confusion) -> float:
    return 1.0 - compute_accuracy(confusion)


def compute_balanced_accuracy(confusion: Confusion) -> float:
    true_positives, actual, _ = compute_class_totals(confusion)
    class_totals = zip(true_positives, actual, strict=True)
    return compute_average([correct / total for correct, total in class_totals if total])


# `precision`, `recall` and `f1` must keep their names: `__name__` is the metric name.
def precision(true_positives: float, actual: float, predicted: float) -> float:
    return true_positives / predicted if predicted else 0.0


def recall(true_positives: float, actual: float, predicted: float) -> float:
    return true_positives / actual if actual else 0.0


def f1(true_positives: float, actual: float, predicted: float) -> float:
    return 2.0 * true_positives / (actual + predicted) if true_positives else 0.0


#: A function of one class's total weights: (true positives, actual, predicted).
type ClassScore = Callable[[float, float, float], float]


def compute_binary_score(score: ClassScore, confusion: Confusion) -> float:
    """Return `score` for the positive class, or NaN if it is undefined.

    Recall is NaN without positive rows. F1 is NaN if no row is positive or predicted positive.
    Precision without positive predictions is 0, as in scikit-learn, because early stopping must
    be able to compare that round with later rounds.
    """
    true_positives, actual, predicted = compute_class_totals(confusion)
    denominators: dict[ClassScore, float] = {recall: actual[1], f1: actual[1] + predicted[1]}
    denominator = denominators.get(score, sum(actual))
    return score(true_positives[1], actual[1], predicted[1]) if denominator else math.nan


def compute_macro_average(score: ClassScore, confusion: Confusion) -> float:
    """Return the unweighted mean of `score` over the classes that occur or are predicted."""
    class_totals = zip(*compute_class_totals(confusion), strict=True)
    return compute_average([score(*totals) for totals in class_totals if any(totals)])


def compute_weighted_average(score: ClassScore, confusion: Confusion) -> float:
    true_positives, actual, predicted = compute_class_totals(confusion)
    scores = map(score, true_positives, actual, predicted, strict=True)
    weighted_sum = math.fsum(value * weight for value, weight in zip(scores, actual, strict=True))
    return divide_or_nan(weighted_sum, math.fsum(actual))


def compute_class_totals(confusion: Confusion) -> tuple[list[float], list[float], list[float]]:
    """Return the true positive, actual and predicted weight of each class."""
    n_classes, weights = confusion.n_classes, confusion.bincount.to_array()
    targets, predictions = np.divmod(confusion.flat_indices, n_classes)
    true_positives, is_correct = np.zeros(n_classes), targets == predictions
    true_positives[targets[is_correct]] = weights[is_correct]

    def sum_by_class(classes: np.ndarray) -> list[float]:
        order = np.argsort(classes)
        offsets = np.searchsorted(classes[order], np.arange(1, n_classes))
        return list(map(math.fsum, np.split(weights[order], offsets)))

    return true_positives.tolist(), sum_by_class(targets), sum_by_class(predictions)


def divide_or_nan(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
