"""The plan of a boosting estimator's fit: "auto" parameters, validation split and stages."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dtrees.boosting import checkpoint as version_1
from dtrees.boosting.auto_parameters import (
    AutoParameters,
    choose_parameters,
    fit_with_internal_split,
    plan_split,
)
from dtrees.boosting.dependence import (
    Dependence,
    compute_split_keys,
    detect_dependence,
    summarize_rows,
)
from dtrees.boosting.params import BoostingParams
from dtrees.boosting.session import BoostingResult, BoostingSession, StagePlan
from dtrees.boosting.trainer import Stage, TrainingMetadata
from dtrees.estimators.base import (
    encode_parameters,
)
from dtrees.estimators.boosting_parameters import (
    AUTO,
    FIXED_ROUND_DEFAULTS,
    count_rounds,
    make_boosting_params,
    resolve_parameters,
)
from dtrees.inference.evaluation import reduce_blocks
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature
from dtrees.training.checkpoint import CHECKPOINT_VERSION
from dtrees.training.data_statistics import FitStatistics
from dtrees.training.job import JobRunner


def run_boosting(
    estimator: Any, session: BoostingSession, runner: JobRunner
) -> tuple[BoostingResult, dict[str, Any]]:
    """Resolve the "auto" parameters and train. Return the result and the model's metadata."""
    table, previous_model = runner.tables[0], session.initial_ensemble
    parameters = estimator.get_params(deep=False) | {"random_state": estimator._resolve_seed()}
    auto_values = FIXED_ROUND_DEFAULTS | (estimator.params_ if previous_model else {})
    previous_penalties = previous_model.metadata.get("penalties", {}) if previous_model else {}
    if previous_model and parameters.get("huber_delta", 0) is None:
        parameters["huber_delta"] = auto_values["huber_delta"]
    checkpoint_version = session.checkpoint.version if session.checkpoint else CHECKPOINT_VERSION
    if checkpoint_version == 1:
        parameters = version_1.fill_version_1_defaults(parameters, estimator._default_penalties)
    n_targets = len(table.metadata_columns["target"])
    is_classifier = estimator._get_training_task(n_targets) == "classification"
    features = estimator._get_features(table, previous_model)
    needs_validation_split = estimator.n_estimators is None and len(runner.tables) == 1
    may_target_encode = estimator.max_set_categories is not None and bool(features.categorical)
    n_rows, dependence, split_plan = 0, Dependence(), None
    if needs_validation_split or may_target_encode:
        n_rows, dependence = _detect_row_dependence(runner, features, is_classifier)
    if checkpoint_version == 1:  # Version 1 treats all rows as independent.
        dependence = Dependence()
    if distinct_rows := dependence.distinct_rows:
        # Duplicate rows are assigned to the same side of the split and to the same fold.
        key_function = functools.partial(
            compute_split_keys, distinct_rows=distinct_rows, is_classifier=is_classifier
        )
        runner = replace(runner, compute_split_keys=key_function)
    if needs_validation_split:
        has_groups = "group" in table.metadata_columns
        split_plan = plan_split(
            n_rows, dependence, has_groups, parameters["random_state"], checkpoint_version
        )

    def plan_stages(
        statistics: FitStatistics,
    ) -> StagePlan[tuple[BoostingResult, dict[str, Any]]]:
        all_rows = statistics.all_rows
        if estimator.n_estimators:
            defaults = AutoParameters(auto_values, previous_penalties)
        elif checkpoint_version == 1:
            defaults = AutoParameters(version_1.choose_version_1_parameters(all_rows), {})
        else:
            allows_long_steps = parameters.get("loss") == "log_loss" and (
                estimator.reg_lambda == estimator.path_smoothing == AUTO
            )
            defaults = choose_parameters(all_rows, dependence, len(features), allows_long_steps)
        resolved_parameters = resolve_parameters(parameters, defaults.values, checkpoint_version)
        params = make_boosting_params(
            estimator,
            resolved_parameters,
            defaults,
            table,
            features,
            previous_model,
            checkpoint_version,
        )
        if split_plan:
            result = yield from fit_with_internal_split(
                params, statistics, dependence, split_plan, defaults.should_skip_refit
            )
        else:
            result = yield Stage(params)
        if not result.metadata.has_split_sample:
            resolved_parameters["split_sample_size"] = None
        resolved_parameters |= _resolve_penalties(params, result.metadata)
        return result, _make_metadata(result, resolved_parameters, defaults, previous_model)

    holdout = split_plan.holdout if split_plan else None
    return session.fit(runner, is_classifier, holdout, plan_stages)


def _detect_row_dependence(
    runner: JobRunner, features: Sequence[Feature], is_classifier: bool
) -> tuple[int, Dependence]:
    """Count the rows of the training table, and detect duplicate and time-ordered rows."""
    table = runner.tables[0]
    if not (max_rows := sum(block.max_rows for block in table.blocks)):
        return 0, Dependence()
    summarize = functools.partial(summarize_rows, max_rows=max_rows, is_classifier=is_classifier)
    summary = reduce_blocks(runner.with_tables(table), summarize, operator.add)
    return summary.distinct_rows.n_rows, detect_dependence(summary, features)


def _resolve_penalties(params: BoostingParams, metadata: TrainingMetadata) -> dict[str, float]:
    """Convert the "auto" penalties from hessian units to absolute values.

    Return an empty dict if the hessian unit differs between targets, or between split search and
    leaf values (with `newton=False`).
    """
    hessian_units = {*metadata.hessian_units.tolist(), *([] if params.uses_newton_step else [1.0])}
    if len(hessian_units) > 1:
        return {}
    penalties = params.scale_penalties(hessian_units.pop() * metadata.weight_unit)
    return {name: getattr(penalties, name) for name in params.relative_penalties}


def _make_metadata(
    result: BoostingResult,
    resolved_parameters: dict[str, Any],
    defaults: AutoParameters,
    previous_model: Ensemble | None,
) -> dict[str, Any]:
    """Return the boosting entries of the model file's metadata."""
    n_previous_rounds = count_rounds(previous_model)
    history: dict[str, dict[str, list[float | None]]] = {}
    for round_metrics in result.history:
        for set_name, metric_values in round_metrics.items():
            for metric, value in metric_values.items():
                series = history.setdefault(set_name, {}).setdefault(metric, [])
                series.append(value if np.isfinite(value) else None)  # JSON has no NaN.
    resolved_parameters = resolved_parameters | {"n_estimators": count_rounds(result.ensemble)}
    if delta := result.metadata.loss.metric_options.get("delta"):
        resolved_parameters["huber_delta"] = delta
    return {
        "resolved": encode_parameters(resolved_parameters),
        "history": history,
        "hessian_units": result.metadata.hessian_units.tolist(),
        "best_iteration": result.best_round and n_previous_rounds + result.best_round,
        **({"penalties": defaults.penalties} if defaults.penalties else {}),
    }
