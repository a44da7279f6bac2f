"""Metrics of the predicted indicator matrix of a multi-label classifier."""

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dtrees.metrics.base import PredictionBatch, compute_average
from dtrees.metrics.pointwise import (
    ClassScore,
    Confusion,
    compute_class_totals,
    divide_or_nan,
)


@dataclass(frozen=True, eq=False)
class LabelConfusions:
    """The 2 x 2 confusion matrix of each label."""

    confusions: tuple[Confusion, ...]

    def __add__(self, other: LabelConfusions) -> LabelConfusions:
        return LabelConfusions(
            tuple(map(operator.add, self.confusions, other.confusions, strict=True))
        )


def summarize_label_confusions(batch: PredictionBatch) -> LabelConfusions:
    return LabelConfusions(
        tuple(
            Confusion.from_classes(targets, margins > 0, 2, batch.weights)
            for targets, margins in zip(batch.targets, batch.margins, strict=True)
        )
    )


def compute_exact_matches(batch: PredictionBatch) -> np.ndarray:
    """Return (1, rows): 1 if all labels of the row are predicted correctly, else 0."""
    return (batch.targets == (batch.margins > 0)).all(axis=0, keepdims=True).astype(np.float64)


def average_over_labels(finalize: Callable[[Confusion], float], summary: LabelConfusions) -> float:
    """Return the unweighted mean over the labels of the binary metric `finalize`."""
    return compute_average(list(map(finalize, summary.confusions)))


def compute_macro_average(score: ClassScore, summary: LabelConfusions) -> float:
    """Return the unweighted mean of `score`. As in scikit-learn, an undefined score counts as 0."""
    return average_over_labels(functools.partial(_compute_positive_score, score), summary)


def compute_micro_average(score: ClassScore, summary: LabelConfusions) -> float:
    """Return `score` of the sum of all labels' confusion matrices."""
    return _compute_positive_score(score, functools.reduce(operator.add, summary.confusions))


def compute_weighted_average(score: ClassScore, summary: LabelConfusions) -> float:
    """Return the mean of `score`, weighted by the total weight of each label's positive rows."""
    scores = [_compute_positive_score(score, confusion) for confusion in summary.confusions]
    supports = [compute_class_totals(confusion)[1][1] for confusion in summary.confusions]
    weighted_sum = math.fsum(map(operator.mul, scores, supports, strict=True))
    return divide_or_nan(weighted_sum, math.fsum(supports))


def _compute_positive_score(score: ClassScore, confusion: Confusion) -> float:
    """Return `score` for the positive class, or NaN if the total weight is 0."""
    true_positives, actual, predicted = compute_class_totals(confusion)
    return score(true_positives[1], actual[1], predicted[1]) if any(actual) else math.nan
