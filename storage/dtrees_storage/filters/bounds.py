"""Decide from the bounds of a block's columns whether none, some or all of its rows match.

A comparison is monotonic, so PyArrow evaluates it on the minima and maxima of all blocks at once,
with the casts that it applies to rows. Null and NaN are evaluated as further values.
"""

import contextlib
import enum
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees_storage.filters.evaluation import evaluate_expression
from dtrees_storage.filters.predicates import (
    Comparison,
    Condition,
    IsIn,
    IsNull,
    Logical,
    Opaque,
    Predicate,
    build_expression,
    parse_filter,
)


class Match(enum.IntEnum):
    """The rows of a block that pass a filter. `SOME` means that the rows must be evaluated."""

    NONE = 0
    SOME = 1
    ALL = 2


class ColumnBounds(NamedTuple):
    """What one column may contain. Each array has an entry per block.

    `minimum` and `maximum` enclose the values other than null and NaN, and need not occur: a
    truncated text maximum must be rounded up. A null bound is unknown. Each flag must be true
    unless the block is known to have no such entry.
    """

    minimum: pa.Array
    maximum: pa.Array
    has_nulls: np.ndarray
    has_nans: np.ndarray
    has_values: np.ndarray  # Entries other than null and NaN.

    @classmethod
    def from_constants(cls, values: pa.Array) -> ColumnBounds:
        """Return the bounds of blocks that each repeat one of `values`."""
        is_null = values.is_null().to_numpy(zero_copy_only=False)
        is_missing = values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        return cls(values, values, is_null, is_missing & ~is_null, ~is_missing)


class _Outcomes(NamedTuple):
    """For each block, whether a predicate may have each result in some row."""

    true: np.ndarray
    false: np.ndarray
    null: np.ndarray

    def negate(self) -> _Outcomes:
        return _Outcomes(self.false, self.true, self.null)

    def intersect(self, other: _Outcomes) -> _Outcomes:
        """Apply Kleene's "and"."""
        null = (self.null & (other.true | other.null)) | (other.null & self.true)
        return _Outcomes(self.true & other.true, self.false | other.false, null)


def classify_blocks(
    expression: pc.Expression, schema: pa.Schema, bounds: Mapping[str, ColumnBounds], n_blocks: int
) -> np.ndarray:
    """Return a `Match` per block. `schema` has just the columns that `expression` reads."""
    typed_bounds = {
        field.name: _cast_bounds(bounds.get(field.name), field.type, n_blocks) for field in schema
    }
    outcomes = _find_outcomes(parse_filter(expression), typed_bounds, n_blocks)
    matches = np.where(outcomes.false | outcomes.null, Match.SOME, Match.ALL).astype(np.int8)
    matches[~outcomes.true] = Match.NONE
    # Any expression can be evaluated on a block whose columns are constant, such as a partition.
    is_constant = np.all([_is_constant(column) for column in typed_bounds.values()], axis=0)
    if len(indices := np.flatnonzero(is_constant & (matches == Match.SOME))):
        rows = pa.table({name: column.minimum for name, column in typed_bounds.items()})
        with contextlib.suppress(pa.ArrowInvalid):  # Reading the rows reports the error.
            is_match = _fill_nulls(evaluate_expression(expression, rows.take(indices)), False)
            matches[indices] = np.where(is_match, Match.ALL, Match.NONE)
    return matches


def concatenate_bounds(
    parts: Sequence[ColumnBounds | None], block_counts: Sequence[int], dtype: pa.DataType
) -> ColumnBounds:
    """Join the bounds of several files as `dtype`. None stands for unknown bounds."""
    typed_parts = (
        _cast_bounds(part, dtype, count) for part, count in zip(parts, block_counts, strict=True)
    )
    lows, highs, *flags = zip(*typed_parts, strict=True)
    return ColumnBounds(
        pa.concat_arrays(lows), pa.concat_arrays(highs), *map(np.concatenate, flags)
    )


def _cast_bounds(bounds: ColumnBounds | None, dtype: pa.DataType, n_blocks: int) -> ColumnBounds:
    """Cast `bounds` to `dtype`. They become unknown unless the cast preserves their order."""
    unknown, is_float = pa.nulls(n_blocks, dtype), pa.types.is_floating(dtype)
    if bounds is None or not _is_order_preserved(bounds.minimum.type, dtype):
        is_possible = np.ones(n_blocks, bool)
        return ColumnBounds(unknown, unknown, is_possible, is_possible & is_float, is_possible)
    has_nulls, has_nans, has_values = (np.asarray(flags, bool) for flags in bounds[2:])

    def cast_bound(values: pa.Array) -> pa.Array:
        is_known = has_values & ~_fill_nulls(values.is_null(nan_is_null=True), True)
        try:
            return pc.if_else(is_known, values.cast(dtype), unknown)
        except pa.ArrowInvalid, pa.ArrowNotImplementedError:
            return unknown

    minimum, maximum = cast_bound(bounds.minimum), cast_bound(bounds.maximum)
    return ColumnBounds(minimum, maximum, has_nulls, has_nans & is_float, has_values)


def _is_order_preserved(source_type: pa.DataType, target_type: pa.DataType) -> bool:
    def get_family(dtype: pa.DataType) -> str:
        if pa.types.is_integer(dtype) or pa.types.is_floating(dtype):
            return "number"
        return "text" if dtype in (pa.string(), pa.large_string()) else str(dtype.id)

    families = get_family(source_type), get_family(target_type)
    is_date_promotion = pa.types.is_date(source_type) and pa.types.is_timestamp(target_type)
    return families[0] == families[1] or is_date_promotion or source_type == pa.null()


def _is_constant(bounds: ColumnBounds) -> np.ndarray:
    """Whether all rows equal `bounds.minimum`, which is null if the block has no values."""
    return ~bounds.has_nans & (~bounds.has_values | (~bounds.has_nulls & _has_one_value(bounds)))


def _has_one_value(bounds: ColumnBounds) -> np.ndarray:
    if bounds.minimum.type == pa.null():
        return np.zeros(len(bounds.minimum), bool)
    is_equal = _fill_nulls(pc.equal(bounds.minimum, bounds.maximum), False)
    if pa.types.is_floating(bounds.minimum.type):  # Bounds do not distinguish -0.0 from 0.0.
        return is_equal & _fill_nulls(pc.not_equal(bounds.minimum, 0), False)
    return is_equal


def _find_outcomes(
    predicate: Predicate, bounds: Mapping[str, ColumnBounds], n_blocks: int
) -> _Outcomes:
    if isinstance(predicate, Logical):
        operands = (_find_outcomes(operand, bounds, n_blocks) for operand in predicate.operands)
        if predicate.operator == "or":
            return functools.reduce(_Outcomes.intersect, map(_Outcomes.negate, operands)).negate()
        outcomes = functools.reduce(_Outcomes.intersect, operands)
        return outcomes.negate() if predicate.operator == "not" else outcomes
    if not isinstance(predicate, Opaque):
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError):
            return _find_condition_outcomes(predicate, bounds[predicate.column])
    return _Outcomes(*np.ones((3, n_blocks), bool))


def _find_condition_outcomes(condition: Condition, bounds: ColumnBounds) -> _Outcomes:
    may_be_true, may_be_false = _find_value_outcomes(condition, bounds)
    may_be_null = isinstance(condition, Comparison) and not condition.value.is_valid
    outcomes = {
        True: bounds.has_values & may_be_true,
        False: bounds.has_values & may_be_false,
        None: bounds.has_values & may_be_null,
    }
    for value, is_present in ((None, bounds.has_nulls), (math.nan, bounds.has_nans)):
        if is_present.any():
            result = _evaluate_condition(condition, pa.array([value], bounds.minimum.type))
            outcomes[result[0].as_py()] |= is_present
    return _Outcomes(*outcomes.values())


def _find_value_outcomes(
    condition: Condition, bounds: ColumnBounds
) -> tuple[np.ndarray | bool, np.ndarray | bool]:
    """Return whether `condition` may be true, and may be false, for a value within `bounds`."""
    if isinstance(condition, IsNull):
        return False, True
    if isinstance(condition, IsIn):
        is_member = _fill_nulls(_evaluate_condition(condition, bounds.minimum), False)
        return _overlaps_set(condition.values, bounds), ~(is_member & _has_one_value(bounds))

    def compare_bound(bound: pa.Array, operator: str, if_unknown: bool) -> np.ndarray:
        comparison = Comparison(condition.column, operator, condition.value)
        return _fill_nulls(_evaluate_condition(comparison, bound), if_unknown)

    operator, low, high = condition.operator, bounds.minimum, bounds.maximum
    if operator[0] in "<>":
        first, last = (low, high) if operator[0] == "<" else (high, low)
        return compare_bound(first, operator, True), ~compare_bound(last, operator, False)
    may_equal = compare_bound(low, "<=", True) & compare_bound(high, ">=", True)
    may_differ = compare_bound(low, "!=", True) | compare_bound(high, "!=", True)
    return (may_equal, may_differ) if operator == "==" else (may_differ, may_equal)


def _overlaps_set(values: pa.Array, bounds: ColumnBounds) -> np.ndarray:
    """Return whether one of `values` is within the bounds of each block."""
    members = values.cast(bounds.minimum.type)
    if not members.cast(values.type).equals(values):  # Also for NaN, which has many encodings.
        raise pa.ArrowInvalid("The set cannot be represented in the column's type.")
    # Ranks give values of any type the order of integers.
    combined = pa.chunked_array([bounds.minimum, bounds.maximum, members])
    ranks = pc.rank(combined, tiebreaker="dense").to_numpy().astype(np.int64)
    low, high, member_ranks = np.split(ranks, [len(bounds.minimum), 2 * len(bounds.minimum)])
    low[_fill_nulls(bounds.minimum.is_null(), True)] = 0  # Null has the highest rank.
    member_ranks.sort()
    return np.less(member_ranks.searchsorted(low), member_ranks.searchsorted(high, "right"))


def _evaluate_condition(condition: Condition, values: pa.Array) -> pa.ChunkedArray:
    return evaluate_expression(build_expression(condition), pa.table({condition.column: values}))


def _fill_nulls(flags: pa.Array | pa.ChunkedArray, value: bool) -> np.ndarray:
    return flags.fill_null(value).to_numpy(zero_copy_only=False)
