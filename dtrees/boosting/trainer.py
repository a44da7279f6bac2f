"""The boosting training loop with early stopping, which runs locally or in the Dask scheduler.

A fit has one or more stages, such as early stopping and the refit. They run in one job, so that
they share the statistics, the sketches and the bins. `BoostingSession` chooses each stage.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from dtrees.binning.bin_mapper import BinMapper
from dtrees.boosting.aggregation import GradientAggregator
from dtrees.boosting.booster import (
    Booster,
    RoundResult,
    TargetValidationStep,
    compute_huber_delta,
    initialize_margins,
)
from dtrees.boosting.checkpoint import compute_version_1_huber_delta
from dtrees.boosting.evaluation import EvaluationStep
from dtrees.boosting.params import BoostingParams
from dtrees.boosting.projection import GradientProjector
from dtrees.boosting.sampling import SamplingPlan
from dtrees.boosting.units import Unit, compute_hessian_units, compute_weight_unit
from dtrees.data.allocator import release_if_grown
from dtrees.data.blocks import Holdout
from dtrees.losses.base import CustomLoss, Loss
from dtrees.losses.pointwise import Huber
from dtrees.metrics.base import Metric, TaskType, WeightedSums, compute_average
from dtrees.metrics.registry import MetricSet, get_metric
from dtrees.model.ensemble import Link
from dtrees.training.checkpoint import compute_data_fingerprint
from dtrees.training.context import EndOfStage
from dtrees.training.data_statistics import DataStatistics, FitStatistics
from dtrees.training.labels import ClassInfo
from dtrees.training.preparation import (
    BinningStep,
    compute_fit_statistics,
    sketch_features,
)
from dtrees.training.target_encoding import TargetReader, apply_target_encoding
from dtrees.tree.extra_sums import ExtraSums
from dtrees.tree.histogram_plan import HistogramMemoryPlan
from dtrees_cluster.protocol import WorkerGroup


def _finalize_relative_metric(
    finalize: Callable[[WeightedSums], float], baseline: WeightedSums, sums: WeightedSums
) -> float:
    """Divide each target's metric by its value in `baseline`, and return the mean ratio."""
    ratios = [
        finalize(WeightedSums(sums.weight, (total,)))
        / finalize(WeightedSums(baseline.weight, (baseline_total,)))
        for total, baseline_total in zip(sums.totals, baseline.totals, strict=True)
        if baseline_total > 0  # Skip a target whose baseline error is 0, to avoid dividing by 0.
    ]
    return compute_average(ratios) if ratios else finalize(sums)


class EarlyStopping:
    """Tracks `metric` on the last evaluation set. Disabled if `stopping_rounds` is None.

    Only an improvement of more than `tolerance` times the first round's value resets the count
    of rounds without improvement. `best_round` is 1-based and ignores `tolerance`.
    """

    def __init__(self, stopping_rounds: int | None, metric: Metric, tolerance: float) -> None:
        self._stopping_rounds, self._metric, self._tolerance = stopping_rounds, metric, tolerance
        self._n_rounds = self._last_improved_round = 0
        self._best_value = self._improvement_threshold = math.inf
        self.best_round = None if stopping_rounds is None else 0
        self.should_stop = False

    def record_round(self, metrics: dict[str, dict[str, float]]) -> None:
        if self._stopping_rounds is None:
            return
        self._n_rounds += 1
        value = [*metrics.values()][-1][self._metric.name]
        if math.isnan(value):
            raise ValueError(
                f"{self._metric.name} is undefined on the evaluation set, so early stopping "
                "cannot use it. Pass an evaluation set with every class and a positive total "
                "weight, or choose a different eval_metric."
            )
        value = -value if self._metric.greater_is_better else value
        if self._n_rounds == 1:
            self._min_improvement = self._tolerance * abs(value) if self._tolerance else 0.0
        if self._n_rounds == 1 or value < self._best_value:
            self.best_round, self._best_value = self._n_rounds, value
        if value < self._improvement_threshold:
            self._last_improved_round = self._n_rounds
            self._improvement_threshold = value - self._min_improvement
        self.should_stop = self._n_rounds - self._last_improved_round >= self._stopping_rounds


@dataclass(frozen=True)
class TrainingMetadata:
    """The driver's report before the first round.

    The listener replies with the list of rounds that were restored from the checkpoint.
    """

    bin_mapper: BinMapper
    classes: ClassInfo | None
    base_score: np.ndarray
    loss: Loss
    #: The fingerprint of the binned rows, or None unless `BoostingDriver.needs_fingerprint`.
    fingerprint: str | None
    weight_unit: float
    #: (outputs,): the hessian of a typical row whose weight is 1.
    hessian_units: np.ndarray
    #: Whether the splits of the first round are chosen on a sample.
    has_split_sample: bool


@dataclass(frozen=True)
class Stage:
    """The training of one model. The held-out rows are used if `params.has_internal_holdout`."""

    params: BoostingParams
    should_run_callbacks: bool = True
    #: Whether another stage may follow, for which the workers keep the bins.
    may_be_refitted: bool = False


@dataclass(frozen=True)
class StageReport:
    """The driver's report after the last round of a stage."""

    #: None without early stopping.
    best_round: int | None


@dataclass(frozen=True)
class BoostingDriver:
    """Runs a whole fit.

    The driver reports the `FitStatistics` to the listener. In each stage, it then reports phase
    names, the `TrainingMetadata`, each `RoundResult` and a `StageReport`. The reply to the
    statistics and to a `StageReport` is the next `Stage`, or None.
    """

    is_classifier: bool
    holdout: Holdout | None
    needs_fingerprint: bool

    def __call__(self, worker_group: WorkerGroup) -> None:
        statistics = compute_fit_statistics(worker_group, self.is_classifier, self.holdout)
        stage, sketched_mapper = worker_group.notify_listener(statistics, should_wait=True), None
        while stage:
            holdout = self.holdout if stage.params.has_internal_holdout else None
            trainer = _StageTrainer(
                stage, statistics, holdout, self.needs_fingerprint, sketched_mapper
            )
            report = StageReport(trainer.train(worker_group))
            sketched_mapper = trainer.sketched_mapper
            if stage := worker_group.notify_listener(report, should_wait=True):
                worker_group.broadcast(EndOfStage())


@dataclass(eq=False)
class _StageTrainer:
    """Runs one stage in `BoostingDriver`."""

    stage: Stage
    fit_statistics: FitStatistics
    holdout: Holdout | None
    needs_fingerprint: bool
    #: The result of `sketch_features` for all rows, or None if no stage has computed it yet.
    sketched_mapper: BinMapper | None

    def __post_init__(self) -> None:
        self.params = self.stage.params
        all_rows, training_rows, _ = self.fit_statistics
        self.statistics = training_rows if self.holdout else all_rows

    def train(self, worker_group: WorkerGroup) -> int | None:
        """Return the best round, or None without early stopping."""
        booster, classes, weight_unit = self._create_booster(worker_group)
        params, bin_mapper, loss = self.params, booster.bin_mapper, booster.loss
        fingerprint, version = None, params.binning.checkpoint_version
        if self.needs_fingerprint:
            fingerprint = compute_data_fingerprint(worker_group, bin_mapper, version)
            if weight_unit.value != 1:  # The fingerprint covers only the normalized weights.
                fingerprint += f" {weight_unit.value!r}"
        if classes is None:
            target_sums = worker_group.merge(TargetValidationStep(loss, params.n_targets))
            means = (target_sums / booster.total_weight).astype(np.float64)
        else:
            means = classes.fractions
        base_score = np.zeros(booster.n_outputs)
        if not params.first_round:
            has_base_margins = params.n_base_margins > 0 and params.task != "ranking"
            base_score = initialize_margins(booster, means, has_base_margins)
        if isinstance(loss, Huber) and loss.delta is None:
            compute_delta = compute_version_1_huber_delta if version == 1 else compute_huber_delta
            loss = booster.aggregator.loss = replace(loss, delta=compute_delta(booster))
        hessian_units = np.array(
            params.hessian_units or compute_hessian_units(booster, weight_unit, self.holdout)
        )
        booster.set_hessian_units(hessian_units)
        metadata = TrainingMetadata(
            bin_mapper,
            classes,
            base_score,
            loss,
            fingerprint,
            weight_unit.value,
            hessian_units,
            booster.aggregator.sampling_plan.split_sample_size is not None,
        )
        return self._run_rounds(booster, worker_group.notify_listener(metadata, should_wait=True))

    def _create_booster(self, worker_group: WorkerGroup) -> tuple[Booster, ClassInfo | None, Unit]:
        """Bin the data, and return the booster, the classes and the weight unit."""
        params, statistics, holdout, classes = self.params, self.statistics, self.holdout, None
        if params.task == "classification":
            classes = ClassInfo.from_label_weights(
                statistics.label_weights, params.class_weight, params.classes
            )
        loss = params.losses[0]
        n_outputs = loss.count_outputs(params.n_targets)
        if classes and len(classes.labels) > 2:
            n_outputs, loss = len(classes.labels), params.losses[1]
        self._validate_output_count(loss, n_outputs)
        weight_unit = Unit()
        if (params.has_weights or params.class_weight) and not params.is_resuming_version_1:
            weight_unit = compute_weight_unit(worker_group, classes, holdout)
        bin_mapper = apply_target_encoding(
            worker_group,
            self._sketch_features(worker_group, loss),
            params.binning,
            statistics,
            TargetReader.from_statistics(
                statistics,
                classes,
                n_outputs if classes else params.n_targets,
                self._get_offset_link(loss),
            ),
            holdout,
        )
        projector, extra_sums = None, ExtraSums(min_rows=params.min_samples_leaf)
        if params.uses_vector_leaves and n_outputs > 1:
            projector = GradientProjector.from_loss(loss, n_outputs, extra_sums.min_rows > 1)
            extra_sums = extra_sums._replace(n_gradients=projector.n_projections - 1)
        max_leaves = params.grower.compute_max_leaves(statistics.n_rows)
        sampling_plan = SamplingPlan.from_parameters(
            params.split_sample_size,
            params.subsample,
            statistics.n_rows,
            max_leaves,
            params.min_samples_leaf,
        )
        aggregator = GradientAggregator(
            worker_group,
            params,
            loss,
            n_outputs,
            statistics.n_rows,
            sampling_plan,
            projector,
            extra_sums,
        )
        plan = HistogramMemoryPlan.from_statistics(
            statistics,
            bin_mapper.layout,
            2 * extra_sums.n_pairs,
            aggregator.n_trees,
            params.grower.compute_max_level_width(statistics.n_rows),
            sampling_plan.needs_transposed_tiles,
            aggregator.leaf_width,
            worker_group.is_on_scheduler,
            bin_mapper.count_category_bytes(),
        )
        config = plan.create_config(bin_mapper, classes)
        should_keep_bins = self.stage.may_be_refitted and not params.is_resuming_version_1
        config = replace(config, holdout=holdout, should_keep_bins=should_keep_bins)
        config = replace(config, is_grouped=params.task == "ranking")
        config = replace(config, has_transposed_tiles=sampling_plan.needs_transposed_tiles)
        config = replace(config, leaf_width=aggregator.leaf_width)
        if sampling_plan.split_sample_size or projector:
            config = replace(config, margin_dtype=loss.compact_margin_dtype)
        worker_group.broadcast(replace(config, weight_unit=weight_unit.value))
        release_if_grown(0)  # Pickling the categories frees large buffers.
        worker_group.notify_listener("binning")
        worker_group.sum(BinningStep())
        total_weight = _sum_weights(statistics, classes) / Fraction(weight_unit.value)
        booster = Booster(
            aggregator,
            bin_mapper,
            total_weight,
            plan,
            weight_unit.value,
            statistics.usable_bytes,
        )
        return booster, classes, weight_unit

    def _get_offset_link(self, loss: Loss) -> Link | None:
        """Return the link that converts base margins to predicted targets, if there is one."""
        params = self.params
        # Ranking, hinge and custom regression margins need not be on the scale of the target.
        is_known = loss.link != "identity" or (
            params.task == "regression" and not isinstance(loss, CustomLoss)
        )
        has_offsets = params.n_base_margins and not params.is_resuming_version_1
        return loss.link if has_offsets and is_known else None

    def _sketch_features(self, worker_group: WorkerGroup, loss: Loss) -> BinMapper:
        binning = replace(self.params.binning, min_leaf_rows=self.params.count_min_leaf_rows(loss))
        all_rows = self.fit_statistics.all_rows
        if self.params.is_resuming_version_1:  # Version 1 sketches each stage's training rows.
            return sketch_features(worker_group, binning, self.statistics, self.holdout)
        if self.sketched_mapper is None:
            self.sketched_mapper = sketch_features(worker_group, binning, all_rows)
        return self.sketched_mapper

    def _validate_output_count(self, loss: Loss, n_outputs: int) -> None:
        """Validate the parameters that depend on `n_outputs`, before the data is binned."""
        params = self.params
        self._make_evaluation_step(loss, n_outputs)  # Raises for an invalid metric name.
        deltas = loss.delta if isinstance(loss, Huber) else None
        if isinstance(deltas, tuple) and len(deltas) != n_outputs:
            raise ValueError(
                f"huber_delta has {len(deltas)} values, but y has {n_outputs} "
                "columns. Pass a scalar, or one value per column."
            )
        if params.n_base_margins not in (0, n_outputs):
            raise ValueError(
                f"base_margin has {params.n_base_margins} columns, but the model has "
                f"{n_outputs} margins per row. Pass one column per margin."
            )
        if params.task == "classification" and n_outputs > 1 and params.monotonic_constraints.any():
            raise ValueError(
                f"monotonic_cst requires two classes, but y has {n_outputs} classes. "
                "Remove monotonic_cst, or train one binary model per class."
            )
        if params.uses_vector_leaves and n_outputs > 1 and params.monotonic_constraints.any():
            raise ValueError(
                "monotonic_cst is not supported with multi_strategy='multi_output_tree'. "
                "Set multi_strategy='one_output_per_tree'."
            )

    def _run_rounds(self, booster: Booster, restored_rounds: Sequence[RoundResult]) -> int | None:
        params, worker_group = self.params, booster.worker_group
        evaluation_step = self._make_evaluation_step(booster.loss, booster.n_outputs)
        stops_on_default_metric = params.early_stopping_rounds and not params.metrics
        # The targets of the logistic link are probabilities, so they have the same scale.
        has_target_scales = params.n_targets > 1 and booster.loss.link != "logistic"
        if has_target_scales and booster.aggregator.projector:
            booster.aggregator.equalize_outputs()
        if has_target_scales and stops_on_default_metric and not params.is_resuming_version_1:
            evaluation_step = _add_relative_metric(worker_group, evaluation_step)
        metrics = evaluation_step.metric_set.metrics
        metric = _find_stopping_metric(metrics) or metrics[-1]
        early_stopping = EarlyStopping(
            params.early_stopping_rounds, metric, params.early_stopping_tolerance
        )
        booster.start_rounds(restored_rounds)
        for restored_round in restored_rounds:
            early_stopping.record_round(restored_round.metrics)
        for round_index in range(len(restored_rounds), params.n_rounds):
            if early_stopping.should_stop:
                break
            result = booster.grow_round(params.first_round + round_index)
            worker_group.broadcast(result.update)
            if params.n_eval_sets:
                metric_values = evaluation_step.finalize(worker_group.merge(evaluation_step))
                result = replace(result, metrics=metric_values)
            early_stopping.record_round(result.metrics)
            # A reply of True from the callbacks stops the stage.
            should_wait = self.stage.should_run_callbacks
            should_stop = worker_group.notify_listener(result, should_wait=should_wait)
            if should_wait and should_stop:
                break
        return early_stopping.best_round

    def _make_evaluation_step(self, loss: Loss, n_outputs: int) -> EvaluationStep:
        params = self.params
        task: TaskType = "binary" if n_outputs == 1 else "multiclass"
        task = loss.metric_task or (task if params.task == "classification" else params.task)
        metrics = [get_metric(name, task, **loss.metric_options) for name in params.metrics or ()]
        if not metrics or (params.early_stopping_rounds and not _find_stopping_metric(metrics)):
            metrics.append(get_metric(loss.metric, task, **loss.metric_options))
        return EvaluationStep(MetricSet(metrics), loss.link, n_outputs, params.n_eval_sets)


def _sum_weights(statistics: DataStatistics, classes: ClassInfo | None) -> Fraction:
    """Return the sum of the products of the sample weights and the class weights."""
    if classes is None or classes.weights is None:
        return statistics.total_weight
    weights = zip(classes.labels.to_pylist(), classes.weights.tolist(), strict=True)
    terms = (statistics.label_weights.get(label, 0) * Fraction(weight) for label, weight in weights)
    return sum(terms, Fraction())


def _find_stopping_metric(metrics: Sequence[Metric]) -> Metric | None:
    """Return the last metric that can be optimized, or None if there is none."""
    return next((metric for metric in metrics[::-1] if metric.greater_is_better is not None), None)


def _add_relative_metric(worker_group: WorkerGroup, step: EvaluationStep) -> EvaluationStep:
    """Append an early stopping metric that does not depend on the scale of any target.

    Each target's metric is divided by its value before the first round.
    """
    summaries = worker_group.merge(step)
    # Early stopping uses the last evaluation set, whose table index is `step.n_eval_sets`.
    if step.n_eval_sets not in summaries:  # `step.finalize` raises for an empty evaluation set.
        return step
    (metric,) = step.metric_set.metrics
    (baseline,) = summaries[step.n_eval_sets]
    finalize = functools.partial(_finalize_relative_metric, metric.finalize, baseline)
    relative_metric = replace(metric, name=f"relative_{metric.name}", finalize=finalize)
    return replace(step, metric_set=MetricSet([metric, relative_metric]))
