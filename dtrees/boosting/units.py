"""Estimate the typical magnitude, or unit, of the sample weights and of the hessians.

The default regularization is multiplied by these units, so that the model does not depend on the
scale of the weights or of the targets.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from dtrees.boosting.booster import Booster
from dtrees.data.blocks import Holdout, RowBatch
from dtrees.losses.pointwise import Huber, Tweedie
from dtrees.numerics.elementary import exp_array, log_array
from dtrees.numerics.summation import compute_exact_sum
from dtrees.training.context import TrainingContext
from dtrees.training.labels import ClassInfo, read_combined_weights, read_numbers
from dtrees_cluster.protocol import WorkerGroup

#: Values are treated as counts if they are integer multiples of their minimum and mean / minimum is
#: at most this value.
_MAX_MEAN_COUNT = 16
#: The relative tolerance of the test for integer multiples. It accepts counts that were rescaled in
#: float32.
_COUNT_TOLERANCE = 1e-6
#: A unit is at most this multiple of the geometric mean, which limits the influence of outliers.
_MAX_RATIO_TO_GEOMETRIC_MEAN = 4


class Unit(NamedTuple):
    """The typical magnitude of positive values. Scaling the values scales `value` equally."""

    value: float = 1.0
    #: Whether the summarized values are small integer multiples of `value`.
    is_count: bool = True


def compute_weight_unit(
    worker_group: WorkerGroup, classes: ClassInfo | None, holdout: Holdout | None
) -> Unit:
    """Return the unit of the training rows' weights, including their class weights."""
    return _compute_units(worker_group, UnitSummaryStep(holdout, classes))[0]


def compute_hessian_units(
    booster: Booster, weight_unit: Unit, holdout: Holdout | None
) -> np.ndarray:
    """Return, for each output, the hessian of a typical row whose weight is 1.

    The result is not multiplied by `weight_unit.value`. It is 1 for a custom loss function, and for
    the losses whose hessians do not depend on the scale of the target.
    """
    loss = booster.loss
    if isinstance(loss, Tweedie):
        target_units = _compute_units(
            booster.worker_group, UnitSummaryStep(holdout, weight_unit=weight_unit)
        )
        typical_targets = [unit.value for unit in target_units]
        return exp_array((2 - loss.power) * log_array(np.array(typical_targets)))
    if isinstance(loss, Huber):
        median_residuals = booster.compute_residual_quantile(
            0.5, is_absolute=True, should_skip_zeros=True
        )
        return np.asarray(loss.delta) / np.maximum(median_residuals, np.asarray(loss.delta))
    return np.ones(booster.n_outputs)


@dataclass(frozen=True)
class ValueSummary:
    """Exact weighted sums over the positive values of one column."""

    weight_sum: Fraction = Fraction()
    weighted_sum: Fraction = Fraction()
    weighted_log_sum: Fraction = Fraction()
    minimum: float = math.inf
    #: Whether every value is an integer multiple of the column's `UnitSummaryStep.divisors` entry.
    is_divisible: bool = True

    def __add__(self, other: ValueSummary) -> ValueSummary:
        return ValueSummary(
            self.weight_sum + other.weight_sum,
            self.weighted_sum + other.weighted_sum,
            self.weighted_log_sum + other.weighted_log_sum,
            min(self.minimum, other.minimum),
            self.is_divisible and other.is_divisible,
        )


@dataclass(frozen=True)
class UnitSummaryStep:
    """Summarizes the training rows' weights, or each of their targets."""

    holdout: Holdout | None
    classes: ClassInfo | None = None
    #: None to summarize the weights. Otherwise the targets are summarized.
    weight_unit: Unit | None = None
    #: If set, only `is_divisible` is computed, with one divisor per column.
    divisors: Sequence[float] | None = None
    phase = "sketch"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> list[ValueSummary]:
        def summarize_block(block_index: int) -> list[ValueSummary]:
            if not context.job.is_training(block_index):
                return []
            return list(
                self._summarize_columns(context.read_training_rows(block_index, [], self.holdout))
            )

        return context.reduce_blocks(block_indices, summarize_block, self.merge)

    def merge(self, first: list[ValueSummary], second: list[ValueSummary]) -> list[ValueSummary]:
        if not (first and second):
            return first or second
        return [left + right for left, right in zip(first, second, strict=True)]

    def _summarize_columns(self, rows: RowBatch) -> Iterator[ValueSummary]:
        weights = read_combined_weights(rows, self.classes)
        if self.weight_unit is None:
            columns, weights = weights[np.newaxis], np.ones(len(weights))
        elif self.weight_unit.is_count:
            columns = read_numbers(rows, "target")
        else:
            # Treat the target as a rate and the weight as its exposure: summarize rate * exposure,
            # as in the equivalent count model with a log(exposure) offset.
            columns = read_numbers(rows, "target") * (weights / self.weight_unit.value)
            weights = np.ones(len(weights))
        for index, column in enumerate(columns):
            is_positive = (column > 0) & (weights > 0)
            values, value_weights = column[is_positive], weights[is_positive]
            if self.divisors is not None:
                ratios = values / self.divisors[index]
                errors = np.abs(ratios - np.rint(ratios))
                yield ValueSummary(is_divisible=bool((errors <= _COUNT_TOLERANCE * ratios).all()))
                continue
            yield ValueSummary(
                compute_exact_sum(value_weights),
                compute_exact_sum(values, value_weights),
                compute_exact_sum(log_array(values), value_weights),
                float(values.min(initial=math.inf)),
            )


def _compute_units(worker_group: WorkerGroup, step: UnitSummaryStep) -> list[Unit]:
    """Return the unit of each column that `step` summarizes.

    The unit of counts is their minimum, so that integer weights are equivalent to repeated rows.
    The unit of other values is the mean of the positive values, capped at
    `_MAX_RATIO_TO_GEOMETRIC_MEAN` times their geometric mean.
    """
    summaries = worker_group.merge(step)
    minimums = [summary.minimum for summary in summaries]
    # The second pass over the data runs only if a column may contain counts.
    get_divisibility_summaries = functools.cache(
        lambda: worker_group.merge(replace(step, divisors=minimums))
    )
    hessian_units = [Unit()] * len(summaries)
    for index, summary in enumerate(summaries):
        if not summary.weight_sum:
            continue
        mean = float(summary.weighted_sum / summary.weight_sum)
        max_mean = _MAX_MEAN_COUNT * (1 + _COUNT_TOLERANCE) * summary.minimum
        if mean <= max_mean and get_divisibility_summaries()[index].is_divisible:
            hessian_units[index] = Unit(summary.minimum)
        else:
            mean_log = float(summary.weighted_log_sum / summary.weight_sum)
            geometric_mean = exp_array(np.array([mean_log]))[0]
            capped_mean = min(mean, _MAX_RATIO_TO_GEOMETRIC_MEAN * float(geometric_mean))
            hessian_units[index] = Unit(capped_mean, is_count=False)
    return hessian_units
