"""Validation and parsing of estimator parameters and of `eval_set`."""

import difflib
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import numpy as np
import pyarrow as pa

from dtrees.binning.bin_mapper import MAX_BINNED_CATEGORIES
from dtrees.data.blocks import BlockTable
from dtrees.data.inputs import FitInput
from dtrees.data.matrix_schema import MatrixSchema
from dtrees.model.categories import compute_category_codes
from dtrees.model.feature_list import FeatureList
from dtrees.model.features import Feature, FeatureKind, is_text
from dtrees_storage.sources.schema import match_columns

_EVAL_SET_KEYS = ("X", "y", "sample_weight", "group", "base_margin", "filters")


def parse_eval_sets(eval_set: Any) -> list[FitInput]:
    """Parse an `(X, y)` pair, a dict with the keys `_EVAL_SET_KEYS`, or a list of either."""
    if eval_set is None:
        return []
    is_list = isinstance(eval_set, list | tuple) and all(
        isinstance(item, tuple | Mapping) for item in eval_set
    )
    return [_parse_eval_set(item) for item in (eval_set if is_list else [eval_set])]


def _parse_eval_set(eval_set: Any) -> FitInput:
    if isinstance(eval_set, Mapping) and "X" in eval_set and eval_set.keys() <= set(_EVAL_SET_KEYS):
        X, target, weight, group, base_margin, filters = map(eval_set.get, _EVAL_SET_KEYS)
        overrides = {} if filters is None else {"filters": filters}
        return FitInput(X, target, weight, group, base_margin, option_overrides=overrides)
    if isinstance(eval_set, tuple | list) and len(eval_set) == 2:
        return FitInput(*eval_set)
    raise ValueError(
        f"eval_set must be a pair (X, y), a dict with the keys {', '.join(_EVAL_SET_KEYS)} "
        "(only X is required), or a list of those."
    )


@dataclass(frozen=True)
class Constraint:
    """A predicate on the value of a parameter. Combine alternatives with `|`."""

    description: str
    accepts: Callable[[Any], bool]
    #: The valid string values. The error message suggests the closest match.
    choices: tuple[str, ...] = ()

    def check(self, name: str, value: object) -> None:
        if not self.accepts(value):
            is_string = isinstance(value, str)
            matches = difflib.get_close_matches(str(value), self.choices, 1) if is_string else []
            hint = f" Did you mean {matches[0]!r}?" if matches else ""
            raise ValueError(f"{name} must be {self.description}, not {value!r}.{hint}")

    def __or__(self, other: Constraint) -> Constraint:
        return Constraint(
            f"{self.description} or {other.description}",
            lambda value: self.accepts(value) or other.accepts(value),
            self.choices + other.choices,
        )


def check_parameters(parameters: Mapping[str, Any], constraints: Mapping[str, Constraint]) -> None:
    for name, value in parameters.items():
        constraints[name].check(name, value)


def check_positive_integers(**arguments: object) -> None:
    for name, value in arguments.items():
        make_integer_constraint(1).check(name, value)


def make_integer_constraint(minimum: int, maximum: float = math.inf) -> Constraint:
    description = f"an integer from {minimum}" + (f" to {maximum:,}" if maximum < math.inf else "")
    return Constraint(description, lambda value: is_integer(value) and minimum <= value <= maximum)


def make_real_constraint(low: float, high: float, brackets: str) -> Constraint:
    """Accept numbers in an interval. `brackets` marks its open and closed ends, as in "(]"."""

    def accepts(value: Any) -> bool:
        if not isinstance(value, numbers.Real) or isinstance(value, bool):
            return False
        number = float(value)
        return (
            low < number < high
            or (number, brackets[0]) == (low, "[")
            or (number, brackets[1]) == (high, "]")
        )

    return Constraint(f"a number in {brackets[0]}{low:g}, {high:g}{brackets[1]}", accepts)


def make_choice_constraint(*choices: str) -> Constraint:
    description = ", ".join(map(repr, choices))
    return Constraint(
        description, lambda value: isinstance(value, str) and value in choices, choices
    )


def make_type_constraint(description: str, *types: type) -> Constraint:
    return Constraint(description, lambda value: isinstance(value, types))


def make_list_constraint(
    description: str, accepts_item: Callable[[Any], bool] = lambda item: True
) -> Constraint:
    def accepts_all(value: Any) -> bool:
        is_list = isinstance(value, Sequence | set) or np.ndim(value) == 1
        return is_list and not isinstance(value, str) and all(map(accepts_item, value))

    return Constraint(description, accepts_all)


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


NONE = Constraint("None", lambda value: value is None)
BOOLEAN = make_type_constraint("True or False", bool, np.bool_)
FRACTION = make_real_constraint(0, 1, "(]")
POSITIVE = make_real_constraint(0, math.inf, "()")
NON_NEGATIVE = make_real_constraint(0, math.inf, "[)")
FUNCTION = Constraint("a function", callable)
CLASS_WEIGHT = (
    Constraint(
        "a dict from labels to non-negative weights",
        lambda value: isinstance(value, Mapping) and all(map(NON_NEGATIVE.accepts, value.values())),
    )
    | make_choice_constraint("balanced")
    | NONE
)

#: The constraints on the parameters that every estimator has.
COMMON_CONSTRAINTS = {
    "max_bins": make_integer_constraint(2, 65_535),
    "max_categories": make_integer_constraint(1, 1_000_000) | make_choice_constraint("auto"),
    "categorical_features": (
        make_type_constraint("a column name", str)
        | make_list_constraint("a list of names, indices or booleans")
        | NONE
    ),
    "random_state": make_integer_constraint(0)
    | make_type_constraint("a RandomState", np.random.RandomState)
    | NONE,
    "n_jobs": Constraint("an integer other than 0", lambda value: is_integer(value) and value != 0)
    | NONE,
    "memory_budget": POSITIVE | make_type_constraint("a string such as '2GB'", str) | NONE,
    "scratch": make_type_constraint("a directory", str, os.PathLike)
    | make_list_constraint("a list of directories")
    | NONE,
    "verbose": BOOLEAN | make_integer_constraint(0) | NONE,
}


def make_initial_features(table: BlockTable, categorical_features: Any) -> FeatureList:
    """Derive each feature's type from the schema of `table`.

    Fitting the bins later fills in the categories, and may change the kind of an "integer" feature
    to "number" if float64 represents its cuts exactly.
    """
    names = table.schema.names
    columns = [] if categorical_features is None else categorical_features
    columns = [columns] if isinstance(columns, str) else columns
    if len(columns) and all(isinstance(item, bool | np.bool_) for item in columns):
        _check_one_entry_per_feature("categorical_features", columns, names)
        columns = np.flatnonzero(columns)
    indices = find_feature_indices("categorical_features", columns, names)
    categorical_names = {*table.declared_categorical, *(names[index] for index in indices)}

    def make_feature(field: pa.Field) -> Feature:
        order = table.category_orders.get(field.name)
        return _make_feature(field, field.name in categorical_names, order)

    if not isinstance(schema := table.schema, MatrixSchema):
        return FeatureList.from_features(list(map(make_feature, schema)))
    numeric = _make_feature(schema.field(""), is_categorical=False, order=None)
    explicit = {names.index(name): make_feature(schema.field(name)) for name in categorical_names}
    return FeatureList(names, numeric.kind, numeric.dtype, explicit)


def update_category_order(feature: Feature, table: BlockTable) -> Feature:
    """Return a previous model's `feature`, with the order of `table` if that extends its own."""
    order = table.category_orders.get(feature.name)
    if not (feature.is_ordered and order):
        return feature
    codes = compute_category_codes(feature.categories, order)
    if (np.diff(codes[codes >= 0]) <= 0).any():
        raise ValueError(
            f"With warm_start, the categories of {feature.name!r} must keep the order of the "
            "fitted model. Restore that order, or set warm_start=False."
        )
    has_same_type = is_text(order.type) == is_text(feature.categories.type)
    is_extension = has_same_type and (codes >= 0).all() and len(order) <= MAX_BINNED_CATEGORIES
    return replace(feature, categories=order) if is_extension else feature


def find_feature_indices(parameter: str, columns: Iterable[Any], names: Sequence[str]) -> list[int]:
    """Convert feature names or indices to indices. `parameter` is used in error messages."""
    indices = []
    for column in columns:
        if isinstance(column, str):
            try:
                indices.append(names.index(match_columns([column], names)[0]))
            except ValueError as error:
                raise ValueError(f"In {parameter}: {error}") from None
        elif is_integer(column) and 0 <= column < len(names):
            indices.append(int(column))
        else:
            raise ValueError(
                f"{parameter} contains {column!r}. Pass a feature's name, or its index from 0 to "
                f"{len(names) - 1}."
            )
    return indices


def parse_monotonic_constraints(constraints: Any, features: FeatureList) -> np.ndarray:
    """Return 1, -1 or 0 for each feature. `constraints` is a list, a dict by feature or None."""
    names, directions = features.names, np.zeros(len(features), np.int8)
    if constraints is None:
        return directions
    if not isinstance(constraints, Mapping):
        _check_one_entry_per_feature("monotonic_cst", constraints, names)
        constraints = dict(enumerate(constraints))
    indices = find_feature_indices("monotonic_cst", constraints, names)
    for index, direction in zip(indices, constraints.values(), strict=True):
        if direction not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst contains {direction!r}. Use 1, -1 or 0.")
        if direction and features[index].kind == "category" and not features[index].is_ordered:
            raise ValueError(
                f"monotonic_cst constrains {names[index]!r}, whose categories have no order. "
                "Remove the constraint, or make the column numeric or an ordered categorical."
            )
        directions[index] = int(direction)
    return directions


def parse_interaction_constraints(constraints: Any, names: Sequence[str]) -> np.ndarray | None:
    """Return a (n_groups, n_features) mask, or None if `constraints` is None.

    For a list, an extra last group contains the unlisted features. For "no_interactions", each
    feature is its own group.
    """
    if constraints is None:
        return None
    if isinstance(constraints, str):
        return np.eye(len(names), dtype=bool)
    groups = np.zeros((len(constraints) + 1, len(names)), bool)
    for group, columns in zip(groups, constraints, strict=False):
        group[find_feature_indices("interaction_cst", columns, names)] = True
    groups[-1] = ~groups.any(axis=0)
    return groups


def _make_feature(field: pa.Field, is_categorical: bool, order: pa.Array | None) -> Feature:
    name, dtype = field.name, field.type
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    if is_categorical or is_text(dtype):
        type_name = "string" if is_text(dtype) else str(dtype)
        categories = pa.nulls(0) if order is None else order
        return Feature(name, "category", type_name, categories, is_ordered=order is not None)
    needs_int64 = pa.types.is_temporal(dtype) or dtype in (pa.int64(), pa.uint64())
    feature_kind: FeatureKind = "integer" if needs_int64 else "number"
    return Feature(name, feature_kind, str(dtype))


def _check_one_entry_per_feature(parameter: str, values: Any, names: Sequence[str]) -> None:
    if len(values) != len(names):
        raise ValueError(
            f"{parameter} has {len(values)} entries, but there are {len(names)} features. "
            "Pass one entry for each feature, or use column names."
        )
