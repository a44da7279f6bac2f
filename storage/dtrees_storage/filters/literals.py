"""Convert the values in a filter to the types of their columns, without changing its meaning."""

import contextlib
import datetime
import math
import numbers
import reprlib
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees_storage.filters.predicates import Comparison, IsIn, IsNull, Logical, Opaque, Predicate
from dtrees_storage.hashing import NANOSECONDS_PER_UNIT

# Microseconds come first, because nanoseconds cover only the years 1677 to 2262.
_TIMESTAMP_TYPES = [pa.timestamp(unit, zone) for unit in ("us", "ns") for zone in (None, "UTC")]


def convert_literals(predicate: Predicate, schema: pa.Schema) -> Predicate:
    """Return an equivalent tree with Arrow values. Raise ValueError for a value of a wrong type."""
    if isinstance(predicate, Logical):
        operands = tuple(convert_literals(operand, schema) for operand in predicate.operands)
        return replace(predicate, operands=operands)
    if isinstance(predicate, IsNull | Opaque):
        return predicate
    field = schema.field(predicate.column)
    if isinstance(predicate, IsIn):
        return _convert_set(field, predicate.values)
    if _is_missing(predicate.value):
        raise ValueError(
            f"The filter compares {field.name!r} with {predicate.value!r}. To select missing "
            f"values, use ({field.name!r}, 'in', [None]), or 'not in' to exclude them."
        )
    if field.type == pa.null():  # The comparison is null in every row.
        return replace(predicate, value=pa.scalar(None, pa.bool_()))
    value = _convert_value(field, predicate.value)
    if _is_discrete(field.type):
        return _compare_discrete(field, predicate.operator, value)
    return replace(predicate, value=pa.scalar(value))


def _convert_set(field: pa.Field, values: Any) -> Predicate:
    dtype = field.type
    if isinstance(values, np.ndarray) and values.dtype.kind in "biufU":
        values = values.tolist()
    values = list(values)
    valid_values = [value for value in values if not _is_missing(value)]
    members = set()
    if dtype != pa.null():
        members = {_convert_value(field, value) for value in valid_values}
    if _is_discrete(dtype):
        lowest, highest = _get_integer_range(dtype)
        integers = (int(item) for item in members if lowest <= item <= highest and item % 1 == 0)
        array = _make_discrete_array(sorted(integers), dtype)
    else:
        array = pa.array(sorted(members), dtype)
    if pa.types.is_floating(dtype) and 0 in members:  # Arrow's sets distinguish the two zeros.
        array = pa.concat_arrays([array, pa.array([0.0, -0.0], dtype)])
    is_in = IsIn(field.name, array)
    return is_in if len(valid_values) == len(values) else Logical("or", (is_in, IsNull(field.name)))


def _compare_discrete(field: pa.Field, operator: str, value: Any) -> Comparison:
    """Compare with the nearest representable value: `x < 1.5` is `x <= 1` for an integer."""
    lowest, highest = _get_integer_range(field.type)
    is_in_range = lowest <= value <= highest
    if is_in_range and value % 1 == 0:
        integer = int(value)
    elif is_in_range and operator[0] in "<>":
        operator, integer = "<=" if operator[0] == "<" else ">", math.floor(value)
    else:
        is_true = operator == "!=" or operator[0] == ("<" if value > highest else ">")
        operator, integer = ">=" if is_true else "<", lowest
    return Comparison(field.name, operator, _make_discrete_array([integer], field.type)[0])


def _is_discrete(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_temporal(dtype)


def _get_integer_range(dtype: pa.DataType) -> tuple[int, int]:
    if pa.types.is_unsigned_integer(dtype):
        return 0, 2**dtype.bit_width - 1
    return -(2 ** (dtype.bit_width - 1)), 2 ** (dtype.bit_width - 1) - 1


def _make_discrete_array(integers: list[int], dtype: pa.DataType) -> pa.Array:
    if pa.types.is_integer(dtype):
        return pa.array(integers, dtype)
    return pa.array(integers, pa.int32() if dtype.bit_width == 32 else pa.int64()).view(dtype)


def _is_missing(value: Any) -> bool:
    if isinstance(value, pa.Scalar):
        return value.is_valid is False or (pa.types.is_floating(value.type) and math.isnan(value))
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(np.isnan(value))
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def _convert_value(field: pa.Field, value: Any) -> Any:
    """Return a Python value. For a temporal column, it is an exact multiple of the unit."""
    dtype = field.type
    if pa.types.is_temporal(dtype):
        return _convert_temporal_value(field, value)
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    elif isinstance(value, np.generic) and value.dtype.kind not in "mM":
        value = value.item()
    if dtype == pa.string():
        if isinstance(value, str):
            return value
        raise _make_type_error(field, value, "a quoted string")
    if dtype == pa.bool_():
        if isinstance(value, int) and value in (0, 1):
            return bool(value)
        raise _make_type_error(field, value, "True or False")
    if isinstance(value, np.timedelta64) or not isinstance(value, numbers.Real | Decimal):
        raise _make_type_error(field, value, "a number")
    return value if pa.types.is_integer(dtype) else float(value)


def _convert_temporal_value(field: pa.Field, value: Any) -> Fraction:
    dtype, scalar = field.type, None
    with contextlib.suppress(ValueError, TypeError, OverflowError, pa.ArrowException):
        scalar = _make_temporal_scalar(value, dtype)
    actual_type = pa.null() if scalar is None else scalar.type
    if pa.types.is_duration(dtype):
        is_valid, expected = pa.types.is_duration(actual_type), "a timedelta"
    elif pa.types.is_time(dtype):
        is_valid, expected = pa.types.is_time(actual_type), "a time such as '09:30'"
    else:
        is_valid = pa.types.is_timestamp(actual_type)
        expected = "a date or a timestamp, or an ISO 8601 string such as '2024-01-31'"
    if scalar is None or not is_valid:
        raise _make_type_error(field, value, expected)
    column_zone, value_zone = getattr(dtype, "tz", None), getattr(actual_type, "tz", None)
    if value_zone and not column_zone:
        raise _make_type_error(field, value, "a value without a time zone")
    if column_zone and not value_zone:
        # `Series.values` converts times to UTC and drops their zone, so such a value is ambiguous.
        if column_zone != "UTC" and isinstance(value, np.datetime64) and value.dtype != "M8[D]":
            raise _make_type_error(field, value, "a pandas Timestamp or a value with a UTC offset")
        try:
            scalar = pc.assume_timezone(scalar, column_zone)
        except pa.ArrowInvalid:  # A change of daylight saving time skips or repeats this time.
            raise _make_type_error(field, value, "a value with a UTC offset") from None
    nanoseconds = scalar.value * NANOSECONDS_PER_UNIT[actual_type.unit]
    return Fraction(nanoseconds, NANOSECONDS_PER_UNIT[getattr(dtype, "unit", "day")])


def _make_temporal_scalar(value: Any, dtype: pa.DataType) -> pa.Scalar | None:
    """Convert `value` without loss of precision. A date becomes a timestamp."""
    if isinstance(value, pa.Scalar) and not pa.types.is_temporal(value.type):
        value = value.as_py()
    if isinstance(value, str):
        if pa.types.is_time(dtype):
            return pa.scalar(datetime.time.fromisoformat(value))
        for timestamp_type in _TIMESTAMP_TYPES:
            with contextlib.suppress(pa.ArrowInvalid):
                return pa.scalar(value).cast(timestamp_type)
        return None
    has_zone = getattr(value, "tzinfo", None) is not None
    if hasattr(value, "asm8"):  # Arrow would truncate pandas' nanoseconds.
        value = value.asm8
    if isinstance(value, np.datetime64 | np.timedelta64):
        if np.datetime_data(value.dtype)[0] not in NANOSECONDS_PER_UNIT:
            value = value.astype(f"{value.dtype.char}8[s]")
        scalar = pa.array(np.array([value]))[0]
        return scalar.cast(pa.timestamp(scalar.type.unit, "UTC")) if has_zone else scalar
    scalar = value if isinstance(value, pa.Scalar) else pa.scalar(value)
    return scalar.cast(pa.timestamp("ms")) if pa.types.is_date(scalar.type) else scalar


def _make_type_error(field: pa.Field, value: Any, expected: str) -> ValueError:
    text = reprlib.Repr(maxother=100, maxstring=100).repr(value)
    return ValueError(
        f"The filter compares column {field.name!r} of type {field.type} with {text}. "
        f"Pass {expected}."
    )
