"""Constraints and defaults of the boosting parameters, and their conversion for the trainer."""

import itertools
import json
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from dtrees.binning.bin_mapper import BinningConfig
from dtrees.boosting import checkpoint as version_1
from dtrees.boosting.auto_parameters import (
    MAX_ROUNDS,
    AutoParameters,
    choose_early_stopping_rounds,
)
from dtrees.boosting.params import BoostingParams
from dtrees.data.blocks import BlockTable
from dtrees.estimators.base import encode_parameters, get_class_labels
from dtrees.estimators.parameter_validation import (
    BOOLEAN,
    CLASS_WEIGHT,
    COMMON_CONSTRAINTS,
    FRACTION,
    NON_NEGATIVE,
    NONE,
    POSITIVE,
    Constraint,
    make_choice_constraint,
    make_integer_constraint,
    make_list_constraint,
    make_real_constraint,
    make_type_constraint,
    parse_interaction_constraints,
    parse_monotonic_constraints,
)
from dtrees.losses.pointwise import LOSS_PARAMETERS
from dtrees.model.ensemble import Ensemble
from dtrees.model.feature_list import FeatureList
from dtrees.tree.column_sampler import ColumnSampler
from dtrees.tree.gradient_gain import Regularization
from dtrees.tree.grower import TreeGrower

AUTO = "auto"
#: The values of "auto" when `n_estimators` is set.
FIXED_ROUND_DEFAULTS = {
    "learning_rate": 0.1,
    "max_depth": 6,
    "subsample": 1.0,
    "colsample_bynode": 1.0,
    "multi_strategy": "one_output_per_tree",
    "random_threshold_fraction": 0.0,
    "path_smoothing": 0.0,
}
#: The values of "auto" for regularization, as multiples of the hessian of a typical row.
DEFAULT_PENALTIES = {"reg_lambda": 1.0, "min_child_weight": 1.0, "category_smoothing": 10.0}
#: Replaces the above if path smoothing regularizes small leaves, and for vector leaves, whose cover
#: is a mean over outputs that mostly have tiny hessians.
_SMALL_MIN_CHILD_WEIGHT = 0.001
_DEFAULT_LEAFWISE_LEAVES = 31
_MAX_SYMMETRIC_DEPTH = 16
_QUANTILE = make_real_constraint(0, 1, "()")


def _is_quantile_list(value: Any) -> bool:
    return (
        make_list_constraint("", _QUANTILE.accepts).accepts(value)
        and not isinstance(value, set)
        and len(value) > 0
        and all(lower < upper for lower, upper in itertools.pairwise(value))
    )


BOOSTING_CONSTRAINTS = COMMON_CONSTRAINTS | {
    "n_estimators": make_integer_constraint(1) | NONE,
    "learning_rate": POSITIVE | make_choice_constraint(AUTO),
    "max_depth": make_integer_constraint(1) | make_choice_constraint(AUTO) | NONE,
    "max_leaf_nodes": make_integer_constraint(2) | NONE,
    "grow_policy": make_choice_constraint("depthwise", "leafwise", "symmetric"),
    "multi_strategy": make_choice_constraint(AUTO, "one_output_per_tree", "multi_output_tree"),
    "min_samples_leaf": make_integer_constraint(1, 2**31),
    "random_threshold_fraction": make_real_constraint(0, 1, "[]") | make_choice_constraint(AUTO),
    "path_smoothing": NON_NEGATIVE | make_choice_constraint(AUTO),
    "reg_lambda": NON_NEGATIVE | make_choice_constraint(AUTO),
    "reg_alpha": NON_NEGATIVE,
    "gamma": NON_NEGATIVE,
    "min_child_weight": NON_NEGATIVE | make_choice_constraint(AUTO),
    "max_delta_step": NON_NEGATIVE | NONE,
    "newton": BOOLEAN,
    "subsample": FRACTION | make_choice_constraint(AUTO),
    "sampling_method": make_choice_constraint("uniform", "gradient_based"),
    "split_sample_size": make_integer_constraint(1) | make_choice_constraint(AUTO) | NONE,
    "colsample_bytree": FRACTION,
    "colsample_bylevel": FRACTION,
    "colsample_bynode": FRACTION | make_choice_constraint(AUTO),
    "monotonic_cst": make_list_constraint("a list")
    | make_type_constraint("a dict of 1, -1 and 0", Mapping)
    | NONE,
    "interaction_cst": (
        make_list_constraint("a list of lists of columns", make_list_constraint("").accepts)
        | make_choice_constraint("no_interactions")
        | NONE
    ),
    "max_set_categories": make_integer_constraint(0) | NONE,
    "category_smoothing": NON_NEGATIVE | make_choice_constraint(AUTO),
    "early_stopping_rounds": make_integer_constraint(1) | NONE,
    "eval_metric": make_type_constraint("a metric name", str)
    | make_list_constraint("a list of names")
    | NONE,
    "callbacks": make_list_constraint("a list of functions", callable) | NONE,
    "warm_start": BOOLEAN,
    "class_weight": CLASS_WEIGHT,
    "quantile": _QUANTILE
    | Constraint("a strictly increasing list of such numbers", _is_quantile_list)
    | NONE,
    "huber_delta": POSITIVE
    | make_list_constraint("a list with one value per target", POSITIVE.accepts)
    | NONE,
    "tweedie_power": make_real_constraint(1, 2, "[]") | NONE,
}


def count_rounds(ensemble: Ensemble | None) -> int:
    return sum(tree.width for tree in ensemble.trees) // ensemble.n_outputs if ensemble else 0


def resolve_parameters(
    parameters: Mapping[str, Any], defaults: Mapping[str, Any], checkpoint_version: int
) -> dict[str, Any]:
    """Return a copy of `parameters` with the defaults filled in.

    `defaults` replaces "auto" for the keys of `FIXED_ROUND_DEFAULTS`; the penalties remain "auto".
    With leaf-wise growth, `max_depth="auto"` becomes None instead.

    None is replaced for the parameter of the selected loss, for `max_leaf_nodes` with leaf-wise
    growth, and for `early_stopping_rounds` if `n_estimators` is None.
    """
    resolved_parameters = dict(parameters)
    if resolved_parameters["grow_policy"] == "leafwise":
        defaults = {**defaults, "max_depth": None}
        resolved_parameters["max_leaf_nodes"] = (
            resolved_parameters["max_leaf_nodes"] or _DEFAULT_LEAFWISE_LEAVES
        )
    if parameters["monotonic_cst"] is not None:  # Vector leaves do not support it.
        defaults = {**defaults, "multi_strategy": "one_output_per_tree"}
    elif parameters.get("loss") == "quantile" and np.ndim(parameters["quantile"]):
        defaults = {**defaults, "multi_strategy": "multi_output_tree"}
    resolved_parameters |= {
        name: defaults[name] for name in FIXED_ROUND_DEFAULTS if resolved_parameters[name] == AUTO
    }
    for name, (loss, default) in LOSS_PARAMETERS.items():
        if resolved_parameters.get("loss") == loss and resolved_parameters[name] is None:
            resolved_parameters[name] = default
    if (
        resolved_parameters["n_estimators"] is None
        and resolved_parameters["early_stopping_rounds"] is None
    ):
        resolved_parameters["early_stopping_rounds"] = choose_early_stopping_rounds(
            resolved_parameters["learning_rate"], checkpoint_version
        )
    return resolved_parameters


def check_loss_parameters(parameters: Mapping[str, Any]) -> None:
    """Raise ValueError if a parameter of another loss is set with loss="squared_error".

    With any other `loss` the parameter is ignored, so that a grid search can vary `loss`.
    """
    if parameters.get("loss") != "squared_error":
        return
    # Estimators saved by dtrees 0.1 have non-None defaults for quantile and tweedie_power.
    if version_1.has_default_loss_parameters(encode_parameters(parameters)):
        parameters = {"huber_delta": parameters["huber_delta"]}
    for name, (loss, _) in LOSS_PARAMETERS.items():
        if parameters.get(name) is not None:
            raise ValueError(
                f"{name}={parameters[name]!r} has no effect with loss='squared_error', which "
                f"predicts the mean. Set loss={loss!r}, or leave {name} unset."
            )


def make_boosting_params(
    estimator: Any,
    resolved_parameters: Mapping[str, Any],
    auto_parameters: AutoParameters,
    table: BlockTable,
    features: FeatureList,
    previous_model: Ensemble | None,
    checkpoint_version: int,
) -> BoostingParams:
    """Convert the estimator's resolved parameters to the trainer's `BoostingParams`."""
    parameters = SimpleNamespace(**resolved_parameters)
    n_previous_rounds, metrics = count_rounds(previous_model), parameters.eval_metric
    is_symmetric = parameters.grow_policy == "symmetric"
    uses_vector_leaves = parameters.multi_strategy == "multi_output_tree"
    defaults = estimator._default_penalties | auto_parameters.penalties
    if uses_vector_leaves or parameters.path_smoothing:
        defaults["min_child_weight"] = _SMALL_MIN_CHILD_WEIGHT
    stored_parameters = resolved_parameters
    if checkpoint_version == 1:
        stored_parameters = version_1.omit_added_parameters(resolved_parameters)
    relative_penalties = {
        name: defaults[name] for name in defaults if resolved_parameters[name] == AUTO
    }
    n_targets = len(table.metadata_columns["target"])
    return BoostingParams(
        task=estimator._get_training_task(n_targets),
        losses=estimator._make_losses(parameters, n_targets),
        n_targets=n_targets,
        binning=BinningConfig(
            features,
            int(parameters.max_bins),
            bool(previous_model),
            parameters.max_set_categories,
            is_symmetric,
            checkpoint_version,
            csv_features=table.csv_features,
            max_categories=estimator.max_categories,
        ),
        grower=_make_grower(parameters, features.names),
        penalties=_make_regularization(vars(parameters) | relative_penalties),
        relative_penalties=frozenset(relative_penalties),
        uses_default_max_delta_step=parameters.max_delta_step is None,
        monotonic_constraints=parse_monotonic_constraints(parameters.monotonic_cst, features),
        n_rounds=(parameters.n_estimators or MAX_ROUNDS) - n_previous_rounds,
        learning_rate=float(parameters.learning_rate),
        uses_vector_leaves=uses_vector_leaves,
        min_samples_leaf=int(parameters.min_samples_leaf),
        random_threshold_fraction=float(parameters.random_threshold_fraction),
        path_smoothing=float(parameters.path_smoothing),
        uses_newton_step=bool(parameters.newton),
        subsample=float(parameters.subsample),
        uses_gradient_sampling=parameters.sampling_method == "gradient_based",
        split_sample_size=parameters.split_sample_size,
        class_weight=resolved_parameters.get("class_weight"),
        seed=parameters.random_state,
        metrics=[metrics] if isinstance(metrics, str) else metrics,
        early_stopping_rounds=parameters.early_stopping_rounds,
        early_stopping_tolerance=(
            0.0 if estimator.early_stopping_rounds else auto_parameters.tolerance
        ),
        parameters_json=json.dumps(encode_parameters(stored_parameters)),
        has_weights="weight" in table.metadata_columns,
        n_base_margins=len(table.metadata_columns.get("base_margin", ())),
        first_round=n_previous_rounds,
        classes=get_class_labels(previous_model),
        hessian_units=_get_hessian_units(previous_model, resolved_parameters),
    )


def _get_hessian_units(
    previous_model: Ensemble | None, resolved_parameters: Mapping[str, Any]
) -> list[float] | None:
    """Return the hessian units of `previous_model`, or None if it is None or its loss differs."""
    if previous_model is None:
        return None
    previous_parameters, new_parameters = (
        previous_model.metadata["resolved"],
        encode_parameters(resolved_parameters),
    )
    is_same_loss = all(
        previous_parameters.get(name) == new_parameters.get(name)
        for name in ("loss", *LOSS_PARAMETERS)
    )
    return previous_model.metadata.get("hessian_units") if is_same_loss else None


def _make_grower(parameters: SimpleNamespace, feature_names: Sequence[str]) -> TreeGrower:
    max_depth, max_leaves = parameters.max_depth, parameters.max_leaf_nodes
    colsample_fractions = (
        parameters.colsample_bytree,
        parameters.colsample_bylevel,
        parameters.colsample_bynode,
    )
    if parameters.grow_policy == "symmetric":
        if parameters.min_samples_leaf > 1:
            raise ValueError(
                "min_samples_leaf is not supported with grow_policy='symmetric', which splits "
                "every node of a level. Set min_samples_leaf=1, or choose another grow_policy."
            )
        # All nodes of a level have the same split, so `colsample_bynode` is applied per level.
        colsample_fractions = (
            colsample_fractions[0],
            colsample_fractions[1] * colsample_fractions[2],
            1.0,
        )
        # Convert the leaf limit to the depth of the largest complete tree within that limit.
        if max_leaves is not None:
            leaf_limit_depth, max_leaves = int(max_leaves).bit_length() - 1, None
            max_depth = min(max_depth or leaf_limit_depth, leaf_limit_depth)
        if max_depth is None or max_depth > _MAX_SYMMETRIC_DEPTH:
            raise ValueError(
                f"With grow_policy='symmetric', max_depth must be {_MAX_SYMMETRIC_DEPTH} or less, "
                f"not {max_depth}, because a tree has 2^max_depth leaves."
            )
    interaction_groups = parse_interaction_constraints(parameters.interaction_cst, feature_names)
    sampler = ColumnSampler(len(feature_names), *colsample_fractions, interaction_groups)
    max_depth, max_leaves = max_depth and int(max_depth), max_leaves and int(max_leaves)
    return TreeGrower(parameters.grow_policy, max_depth, max_leaves, sampler)


def _make_regularization(parameters: dict[str, Any]) -> Regularization:
    values = parameters | {"max_delta_step": parameters["max_delta_step"] or np.inf}
    return Regularization(*(float(values[name]) for name in Regularization._fields))
