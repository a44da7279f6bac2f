"""Default parameters and the internal validation split, used when `n_estimators` is None."""

from dataclasses import replace
from typing import Any, NamedTuple

from dtrees.boosting.dependence import Dependence
from dtrees.boosting.params import BoostingParams
from dtrees.boosting.session import BoostingResult, StagePlan
from dtrees.boosting.trainer import Stage
from dtrees.data.blocks import Holdout
from dtrees.training.data_statistics import DataStatistics, FitStatistics

MAX_ROUNDS = 5000
_TOLERANCE, _MANY_CLASS_TOLERANCE = 2e-4, 1e-3
#: The defaults change at these numbers of distinct rows.
_SIZE_TIERS = 3_000, 30_000, 300_000
#: With fewer features, half of them is a single feature.
_MIN_FEATURES_FOR_HALF = 4
_MAX_FEW_CLASSES = 32
#: The number of rounds if no validation set can be held out.
ROUNDS_WITHOUT_VALIDATION = 100
_MIN_ROWS_TO_SPLIT = 50
_HELD_OUT_FRACTION = 0.15
#: Applies below the first size tier, where early stopping on fewer rows is too noisy.
_SMALL_TABLE_HELD_OUT_FRACTION = 0.25
_MAX_HELD_OUT_ROWS = 200_000
#: The refit on all rows is skipped above this distinct row count, because the held-out rows are
#: then too small a fraction of the table to justify it.
_MAX_ROWS_TO_REFIT = 1_000_000
#: Replaces `_MAX_ROWS_TO_REFIT` if row ranges are held out, because a range may contain all rows of
#: one season or entity. Above this row count, less than 1% of the rows are held out.
_MAX_ROWS_TO_REFIT_WITH_RANGES = 20_000_000
#: Autocorrelated rows are held out in contiguous ranges. Longer ranges leak less information from
#: the training rows, but sample fewer parts of the series.
_MIN_HELD_OUT_RANGES = 2
_PREFERRED_RANGE_COUNT = 8
_MAX_PREFERRED_RANGE_ROWS = 2**13
_CORRELATION_LENGTHS_PER_RANGE = 5
#: Ranges contain few independent observations, so more rows are held out.
_HELD_OUT_FRACTION_IN_RANGES = 0.3
#: The lower bound on n_rounds * learning_rate after a split by ranges. Early stopping on such a
#: split is noisy, and too few rounds reduce accuracy more than too many rounds.
_MIN_TOTAL_LEARNING_RATE = 2
#: The upper bound on the held-out fraction of the split keys, which must be below 1.
_MAX_KEY_FRACTION = 0.99
#: With an oversampled class, the last rounds reduce the validation loss only by overfitting that
#: class. The refit's round count is then based on the first round whose loss is within this
#: relative tolerance of the minimum, which improves the ranking of that class.
_OVERSAMPLED_TOLERANCE = 0.03


class AutoParameters(NamedTuple):
    """The values of "auto" and the stopping rule of one fit."""

    #: Values of estimator parameters.
    values: dict[str, Any]
    #: The penalties that differ from the estimator's defaults, in hessian units.
    penalties: dict[str, float]
    #: The minimum improvement for early stopping, as a fraction of the first round's metric.
    tolerance: float = _TOLERANCE
    should_skip_refit: bool = False


def choose_parameters(
    statistics: DataStatistics,
    dependence: Dependence,
    n_features: int,
    allows_long_steps: bool,
) -> AutoParameters:
    """Choose by the numbers of distinct rows and of classes. docs/guide.md lists the rules.

    `allows_long_steps` is whether the loss and the penalties are stable at a learning rate of 1.
    """
    n_distinct = dependence.count_distinct_rows(statistics.n_rows)
    n_classes = len(statistics.label_weights)
    size_tier = sum(n_distinct >= min_rows for min_rows in _SIZE_TIERS)
    values: dict[str, Any] = {
        "learning_rate": (0.08, 0.06, 0.06, 0.1)[size_tier],
        "max_depth": (6, 6, 7, 8)[size_tier],
        "subsample": 0.8,
        "colsample_bynode": 0.7 if size_tier < 2 or n_features < _MIN_FEATURES_FOR_HALF else 0.5,
        "multi_strategy": "multi_output_tree" if n_classes > 2 else "one_output_per_tree",
        "random_threshold_fraction": (0.75, 0.5, 0.0, 0.0)[size_tier],
        "path_smoothing": (100.0, 100.0, 50.0, 0.0)[size_tier],
    }
    penalties = {}
    if statistics.n_rows < _MIN_ROWS_TO_SPLIT:  # A tiny table is fitted without regularization.
        values |= {"subsample": 1.0, "colsample_bynode": 1.0}
        values |= {"random_threshold_fraction": 0.0, "path_smoothing": 0.0}
    if n_classes > _MAX_FEW_CLASSES and allows_long_steps:
        return _adapt_to_many_classes(values, n_distinct)
    if n_classes > 2:
        # Softmax hessians are doubled, which halves each step.
        values["learning_rate"] = (0.2, 0.25, 0.3, 0.3)[size_tier]
        if statistics.n_rows >= _MIN_ROWS_TO_SPLIT:
            values["random_threshold_fraction"] = (0.9, 0.9, 0.9, 0.5)[size_tier]
            values["path_smoothing"] = 50.0
        penalties["reg_lambda"] = 0.5
    return AutoParameters(values, penalties)


def _adapt_to_many_classes(values: dict[str, Any], n_rows: int) -> AutoParameters:
    """Use few rounds, whose cost grows with the classes. Large penalties keep them stable."""
    values = values | {
        "learning_rate": 1.0,
        "max_depth": 6 if n_rows < _SIZE_TIERS[-1] else 8,
        "subsample": 1.0,
        "colsample_bynode": 1.0,
        "random_threshold_fraction": 0.5,
        "path_smoothing": float(min(n_rows // 20, 2000)),
    }
    penalties = {"reg_lambda": float(min(max(n_rows // 2000, 5), 20))}
    return AutoParameters(values, penalties, _MANY_CLASS_TOLERANCE, n_rows >= _SIZE_TIERS[0])


def choose_early_stopping_rounds(learning_rate: float, checkpoint_version: int) -> int:
    """Return 3 / `learning_rate` clipped to [25, 500], or 10 from a `learning_rate` of 1.

    A version 1 checkpoint stores the result, and has only the first rule.
    """
    if learning_rate >= 1 and checkpoint_version > 1:
        return 10
    return max(25, min(500, round(3 / learning_rate)))


class SplitPlan(NamedTuple):
    holdout: Holdout
    #: The held-out fraction of all distinct rows.
    row_fraction: float
    needs_refit: bool


def plan_split(
    n_rows: int, dependence: Dependence, has_groups: bool, seed: int, checkpoint_version: int
) -> SplitPlan:
    """Choose the fraction of the distinct rows to hold out, and a random or range split."""
    n_distinct = max(1, dependence.count_distinct_rows(n_rows))
    dependence = Dependence() if has_groups else dependence
    is_small = n_distinct < _SIZE_TIERS[0] and checkpoint_version > 1
    max_fraction = _SMALL_TABLE_HELD_OUT_FRACTION if is_small else _HELD_OUT_FRACTION
    max_fraction = _HELD_OUT_FRACTION_IN_RANGES if dependence.key_span else max_fraction
    row_fraction = key_fraction = min(max_fraction, _MAX_HELD_OUT_ROWS / n_distinct)
    # Only the sampled distinct rows can be held out.
    if dependence.distinct_rows is not None:
        sampled_fraction = len(dependence.distinct_rows.counts) / n_distinct
        key_fraction = min(row_fraction / sampled_fraction, _MAX_KEY_FRACTION)
        row_fraction = key_fraction * sampled_fraction
    n_held_out = row_fraction * n_distinct
    rows_per_range = max(
        _CORRELATION_LENGTHS_PER_RANGE * dependence.correlation_length,
        min(n_held_out / _PREFERRED_RANGE_COUNT, _MAX_PREFERRED_RANGE_ROWS),
    )
    n_ranges = max(_MIN_HELD_OUT_RANGES, round(n_held_out / rows_per_range))
    interval_length = -(-dependence.key_span // n_ranges)
    max_rows_to_refit = _MAX_ROWS_TO_REFIT_WITH_RANGES if interval_length else _MAX_ROWS_TO_REFIT
    holdout = Holdout.from_fraction(key_fraction, seed, interval_length)
    return SplitPlan(holdout, row_fraction, n_distinct <= max_rows_to_refit)


def fit_with_internal_split(
    params: BoostingParams,
    statistics: FitStatistics,
    dependence: Dependence,
    plan: SplitPlan,
    should_skip_refit: bool,
) -> StagePlan[BoostingResult]:
    """Choose the number of rounds by early stopping on held-out rows, then refit on all rows.

    For a large table, with `should_skip_refit`, or if a callback stops the fit, return the
    early-stopped model without a refit.

    If no valid split exists, fit `ROUNDS_WITHOUT_VALIDATION` rounds on all rows.
    """
    refit_params = replace(params, n_rounds=ROUNDS_WITHOUT_VALIDATION, early_stopping_rounds=None)
    if statistics.all_rows.n_rows < _MIN_ROWS_TO_SPLIT or not statistics.is_valid_split:
        return (yield Stage(refit_params))
    classes = sorted(statistics.all_rows.label_weights) or None
    params = replace(params, classes=classes, has_internal_holdout=True)
    # Held-out ranges may contain all rows of a season or an entity, so they are always refitted.
    needs_refit = plan.needs_refit and bool(plan.holdout.interval_length or not should_skip_refit)
    trial_result = yield Stage(params, may_be_refitted=needs_refit)
    if not needs_refit or trial_result.was_interrupted:
        return trial_result
    assert trial_result.best_round is not None
    n_rounds = trial_result.best_round
    if classes and not params.metrics and dependence.is_oversampled():
        n_rounds = _find_first_near_best_round(trial_result)
    # The optimal number of rounds grows in proportion to the number of training rows.
    n_rounds = round(n_rounds / (1 - plan.row_fraction))
    if plan.holdout.interval_length:
        n_rounds = max(n_rounds, round(_MIN_TOTAL_LEARNING_RATE / params.learning_rate))
    # Reuse the loss of the trial, including the Huber delta that it may have estimated.
    losses = (trial_result.metadata.loss,) * 2
    refit_params = replace(refit_params, n_rounds=n_rounds, losses=losses)
    refit_result = yield Stage(refit_params, should_run_callbacks=False)
    return replace(refit_result, history=trial_result.history, best_round=trial_result.best_round)


def _find_first_near_best_round(trial_result: BoostingResult) -> int:
    """Return the first round whose loss is within `_OVERSAMPLED_TOLERANCE` of the minimum."""
    losses = [loss for metrics in trial_result.history for loss in metrics["validation_0"].values()]
    max_loss = (1 + _OVERSAMPLED_TOLERANCE) * min(losses)
    return next(round_number for round_number, loss in enumerate(losses, 1) if loss <= max_loss)
