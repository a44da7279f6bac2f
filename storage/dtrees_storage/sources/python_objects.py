"""Promotion of the Python objects in a column to one type, independent of their order.

Arrow infers the type of a column from its first values. It reads `[1.5, True]` as floats but
rejects `[True, 1.5]`, and it truncates a datetime that follows a date.
"""

import datetime
import sys
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

_BOOLEAN_TYPES = (bool, np.bool_)
_INTEGER_TYPES = (int, np.integer, np.bool_)
_FLOAT_TYPES = (float, np.floating)


def promote_objects(values: Any, is_text: bool) -> Any:
    """Return `values` with mixed numbers, or mixed dates and times, converted to a common type.

    A boolean among numbers becomes 0 or 1 or, if `is_text`, a string. Anything but a list, a tuple
    or an array of objects is returned unchanged, and so are values of one type.
    """
    if not (isinstance(values, list | tuple) or getattr(values, "dtype", None) == "object"):
        return values
    objects = values.to_numpy() if hasattr(values, "to_numpy") else values
    if isinstance(next((value for value in objects if value is not None), ""), str):
        return values  # A column that starts with a string is text in any order.
    converters = _choose_converters(set(map(type, objects)), objects, is_text)
    if not converters:
        return values
    promoted = (
        converters[type(item)](item) if type(item) in converters else item for item in objects
    )
    return np.fromiter(promoted, object, len(objects))


def _choose_converters(
    types: set[type], objects: Collection[Any], is_text: bool
) -> dict[type, Callable[[Any], Any]]:
    """Return a function for each of `types` whose values must be converted."""
    pandas = sys.modules.get("pandas")
    types -= {type(None), *([type(pandas.NA), type(pandas.NaT)] if pandas else [])}
    if len(types) < 2:
        return {}
    floats = {item for item in types if issubclass(item, _FLOAT_TYPES)}
    converters: dict[type, Callable[[Any], Any]] = dict.fromkeys(floats - {float}, float)
    if all(np.isnan(value) for value in objects if type(value) in floats):
        types -= floats  # NaN is a missing value in a column of any type.
    if len(types) < 2:
        return converters
    if all(issubclass(item, _INTEGER_TYPES + _FLOAT_TYPES) for item in types):
        converters |= dict.fromkeys(types - floats - {int}, int)
        if is_text:
            converters |= dict.fromkeys(types.intersection(_BOOLEAN_TYPES), _format_boolean)
    elif all(issubclass(item, datetime.date) for item in types):
        convert = pandas.Timestamp if pandas and pandas.Timestamp in types else _to_datetime
        converters |= dict.fromkeys(types, convert)
    elif pandas and all(issubclass(item, datetime.timedelta) for item in types):
        converters |= dict.fromkeys(types, pandas.Timedelta)
    return converters


def _format_boolean(value: bool) -> str:
    return "true" if value else "false"


def _to_datetime(value: datetime.date) -> datetime.datetime:
    if isinstance(value, datetime.datetime):
        return value
    return datetime.datetime.combine(value, datetime.time())
