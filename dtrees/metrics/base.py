"""The metric interface (summarize, merge, finalize) and its two exact accumulators."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any, Literal

import numpy as np

from dtrees.model.ensemble import LINKS
from dtrees.numerics.summation import compute_exact_sum
from dtrees_storage.jit import kernel

type TaskType = Literal[
    "binary", "multiclass", "regression", "ranking", "multilabel", "multiquantile", "soft-label"
]

#: A limb is one base-2^26 digit of a fixed-point weight. The int64 sum of a limb cannot overflow
#: with fewer than 2^37 rows.
_LIMB_BITS = 26
_LIMB_BASE = float(1 << _LIMB_BITS)
#: Five limbs keep at least 104 bits below the leading bit of the largest weight.
_MAX_LIMBS = 5
#: The lowest exponent for which 2^(26 * exponent) is a normal float64.
_MIN_LIMB_EXPONENT = -39
#: A decorator that suppresses NumPy's overflow and invalid-value warnings. They are redundant,
#: because `compute_exact_sum` raises an error for an infinite loss.
ignore_overflow_warnings = np.errstate(over="ignore", invalid="ignore")


@dataclass(frozen=True, eq=False)
class PredictionBatch:
    """The targets and predicted margins of one block of rows, which may be empty.

    A classifier with the identity link (hinge loss) predicts scores but no probabilities, unless
    `margins_are_probabilities` is true (forests). The rows of a query are contiguous and in one
    block.
    """

    targets: np.ndarray  # (targets, rows) float64, or (1, rows) uint16 class indices
    margins: np.ndarray  # (outputs, rows) float64; binary classification may have one output
    link: str
    weights: np.ndarray | None = None  # (rows,) float64, non-negative
    groups: np.ndarray | None = None  # (rows,) int64 query ids
    margins_are_probabilities: bool = False

    @cached_property
    def predictions(self) -> np.ndarray:
        """The margins transformed by the link function `link`, with shape (outputs, rows)."""
        return LINKS[self.link](self.margins.T).T

    @cached_property
    def total_weight(self) -> Fraction:
        if self.weights is None:
            return Fraction(self.margins.shape[1])
        return compute_exact_sum(self.weights)

    @property
    def has_probabilities(self) -> bool:
        return predicts_probabilities(self.link, self.margins_are_probabilities)


def predicts_probabilities(link: str, margins_are_probabilities: bool) -> bool:
    return margins_are_probabilities or link != "identity"


@dataclass(frozen=True)
class Metric:
    """A metric whose value is bitwise identical for any partitioning and order of the rows.

    `summarize` returns a picklable summary of bounded size that merges with `+`. Metrics with
    equal `summarize` share one summary. `finalize` returns NaN if the metric is undefined.
    """

    name: str
    #: None if neither direction is better, so that the metric cannot be optimized.
    greater_is_better: bool | None
    summarize: Callable[[PredictionBatch], Any]
    finalize: Callable[[Any], float]


@dataclass(frozen=True, eq=False)
class ExactBincount:
    """A weighted `np.bincount` in fixed point, which does not depend on the order of the rows.

    The weight of a bin is the sum over i of limbs[i, bin] * 2^(26 * (exponent - i)). Limbs start at
    fixed powers of 2^26 and never carry into each other. A merge with larger weights can therefore
    drop the lowest limbs, and still gives the same result as counting all rows at once.
    """

    limbs: np.ndarray  # (limbs, bins) int64
    exponent: int

    @classmethod
    def from_indices(
        cls, indices: np.ndarray, n_bins: int, weights: np.ndarray | None
    ) -> ExactBincount:
        """Sum (rows,) `weights`, or ones if None, by (rows,) int64 bin `indices`."""
        if weights is None:
            return cls(np.bincount(indices, minlength=n_bins)[None], 0)
        exponent = _get_leading_exponent(weights.max(initial=0.0))
        limbs = np.zeros((_MAX_LIMBS, n_bins), np.int64)
        _accumulate_limbs(indices, weights * math.ldexp(1.0, -_LIMB_BITS * exponent), limbs)
        return cls(_trim_zero_limbs(limbs), exponent)

    def __add__(self, other: ExactBincount) -> ExactBincount:
        indices = np.arange(self.limbs.shape[1])
        return merge_bincounts([(self, indices), (other, indices)], len(indices))

    def to_array(self) -> np.ndarray:
        totals = np.zeros(self.limbs.shape[1])
        for limb_index, limbs in enumerate(self.limbs):
            totals += limbs * math.ldexp(1.0, _LIMB_BITS * (self.exponent - limb_index))
        return totals


def merge_bincounts(parts: list[tuple[ExactBincount, np.ndarray]], n_bins: int) -> ExactBincount:
    """Add bincounts. Each item of `parts` is (bincount, the output index of each of its bins)."""
    exponent = max(bincount.exponent for bincount, _ in parts)
    n_limbs = max(exponent - bincount.exponent + len(bincount.limbs) for bincount, _ in parts)
    limbs = np.zeros((min(n_limbs, _MAX_LIMBS), n_bins), np.int64)
    for bincount, indices in parts:
        aligned_limbs = limbs[exponent - bincount.exponent :]
        for totals, addends in zip(aligned_limbs, bincount.limbs, strict=False):
            np.add.at(totals, indices, addends)
    return ExactBincount(_trim_zero_limbs(limbs), exponent)


def _trim_zero_limbs(limbs: np.ndarray) -> np.ndarray:
    n_used = len(limbs)
    while n_used > 1 and not limbs[n_used - 1].any():
        n_used -= 1
    return limbs if n_used == len(limbs) else limbs[:n_used].copy()


def _get_leading_exponent(weight: float) -> int:
    """Return floor(log(`weight`) / log(2^26)), but at least `_MIN_LIMB_EXPONENT`."""
    exponent = (math.frexp(weight)[1] - 1) // _LIMB_BITS
    return max(exponent, _MIN_LIMB_EXPONENT) if weight else _MIN_LIMB_EXPONENT


@kernel
def _accumulate_limbs(indices: np.ndarray, weights: np.ndarray, limbs: np.ndarray) -> None:
    """Add (rows,) `weights` below 2^26 to (limbs, bins) `limbs`, at (rows,) bin `indices`."""
    for row in range(len(indices)):
        remainder = weights[row]
        for limb_index in range(_MAX_LIMBS):
            limb = np.floor(remainder)
            limbs[limb_index, indices[row]] += np.int64(limb)
            remainder = (remainder - limb) * _LIMB_BASE


@dataclass(frozen=True)
class WeightedSums:
    """The total `weight` of some rows, and the exact weighted `totals` of values in those rows."""

    weight: Fraction
    totals: tuple[Fraction, ...]

    def __add__(self, other: WeightedSums) -> WeightedSums:
        totals = tuple(map(operator.add, self.totals, other.totals, strict=True))
        return WeightedSums(self.weight + other.weight, totals)

    def compute_means(self) -> list[float]:
        return [float(total / self.weight) if self.weight else math.nan for total in self.totals]


@dataclass(frozen=True)
class LossSummarizer:
    """Sums the (targets, rows) result of `compute_losses(batch, *options)` for each target."""

    compute_losses: Callable[..., np.ndarray]
    options: tuple[float | tuple[float, ...], ...] = ()

    @ignore_overflow_warnings
    def __call__(self, batch: PredictionBatch) -> WeightedSums:
        losses = self.compute_losses(batch, *self.options)
        totals = tuple(compute_exact_sum(target_losses, batch.weights) for target_losses in losses)
        return WeightedSums(batch.total_weight, totals)


def compute_average(values: list[float]) -> float:
    """Return the arithmetic mean of `values`, or NaN if the list is empty."""
    return math.fsum(values) / len(values) if values else math.nan


def compute_weighted_mean(sums: WeightedSums) -> float:
    """Return the weighted mean of each target's values, averaged over the targets."""
    return compute_average(sums.compute_means())


def compute_root_mean_loss(sums: WeightedSums) -> float:
    """Return the square root of each target's weighted mean loss, averaged over the targets."""
    return compute_average([math.sqrt(value) for value in sums.compute_means()])
