"""Reconcile a filter with columns whose stored values compare differently from their meaning.

Filters compare stored values: an ordered categorical by value, a date in a text column as text, and
a pandas period as its ordinal. A deletion with such a filter would remove other rows than intended.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dtrees_storage.dataset.bounds import decode_bounds
from dtrees_storage.dataset.dataset import BaseDataset
from dtrees_storage.filters.predicates import (
    COMPARISONS,
    Comparison,
    Filter,
    IsIn,
    Logical,
    Predicate,
    parse_filter,
)
from dtrees_storage.sources.schema import cast_column

#: Dates whose text order is not chronological: the year is last, or a field has no leading zero.
_UNSORTABLE_DATE_PATTERN = re.compile(
    r"\d\d?([/.-])\d\d?\1\d{4}\b|\d\d?/\d\d?/\d\d\b|\d{4}([/-])(\d\2\d\d?|\d\d\2\d)\b"
)


def prepare_dataset_filter(dataset: BaseDataset, row_filter: Filter) -> Filter:
    """Convert periods to ordinals. Raise ValueError for a range in a misleading order."""
    manifest, metadata = dataset.snapshot.manifest, dataset.source_metadata
    schema, predicate = manifest.layout.schema, parse_filter(row_filter)
    for comparison in _iter_range_comparisons(predicate):
        if (name := comparison.column) not in schema.names:
            continue
        dtype = schema.field(name).type
        if order := metadata.get("category_orders", {}).get(name):
            try:
                categories = cast_column(name, pa.array(order, pa.string()), dtype)
            except ValueError:  # An order of another type is never used.
                continue
            _check_category_order(comparison, categories.to_pylist())
        if dtype == pa.string():
            bounds = decode_bounds(manifest, name)
            texts = pa.concat_arrays([bounds.minimum, bounds.maximum]).unique().to_pylist()
            _check_date_texts(name, [_get_value(comparison), *texts])
    frequencies = metadata.get("period_frequencies")
    if not frequencies or isinstance(row_filter, pc.Expression):  # It cannot contain a period.
        return row_filter
    return _convert_periods(predicate, frequencies)


def check_frame_filter(frame: Any, row_filter: Filter) -> None:
    """Raise ValueError if a range on a pandas `frame` would ignore an order of categories."""
    dtypes = {str(label): dtype for label, dtype in frame.dtypes.items()}
    for comparison in _iter_range_comparisons(parse_filter(row_filter)):
        dtype: Any = dtypes.get(comparison.column)
        if getattr(dtype, "ordered", False):
            _check_category_order(comparison, dtype.categories.tolist())


def _iter_range_comparisons(predicate: Predicate) -> Iterator[Comparison]:
    if isinstance(predicate, Logical):
        for operand in predicate.operands:
            yield from _iter_range_comparisons(operand)
    elif isinstance(predicate, Comparison) and predicate.operator[0] in "<>":
        yield predicate


def _get_value(comparison: Comparison) -> Any:
    value = comparison.value
    return value.as_py() if isinstance(value, pa.Scalar) else value


def _check_category_order(comparison: Comparison, categories: Sequence[Any]) -> None:
    if list(categories) == sorted(categories):
        return
    name, value, members = comparison.column, _get_value(comparison), list(categories)
    if value in categories:
        compare, rank = COMPARISONS[comparison.operator], categories.index(value)
        members = [item for index, item in enumerate(categories) if compare(index, rank)]
    raise ValueError(
        f"Column {name!r} is an ordered categorical, but {comparison.operator!r} would compare its "
        f"values instead of their ranks. Filter by a list of categories, as in "
        f"({name!r}, 'in', {members!r:.200})."
    )


def _check_date_texts(name: str, texts: Sequence[Any]) -> None:
    for text in texts:
        if isinstance(text, str) and _UNSORTABLE_DATE_PATTERN.match(text):
            raise ValueError(
                f"Column {name!r} is compared as text, in which dates such as {text!r:.80} are not "
                "in chronological order. Store dates in the column, or use ISO 8601 text such as "
                "'2024-01-31' in both the column and the filter."
            )


def _convert_periods(predicate: Predicate, frequencies: dict[str, str]) -> Predicate:
    if isinstance(predicate, Logical):
        operands = tuple(_convert_periods(item, frequencies) for item in predicate.operands)
        return replace(predicate, operands=operands)
    if not isinstance(predicate, Comparison | IsIn) or predicate.column not in frequencies:
        return predicate
    name, frequency = predicate.column, frequencies[predicate.column]

    def convert_period(value: Any) -> Any:
        if isinstance(value, str):
            import pandas as pd

            value = pd.Period(value, frequency)
        if not hasattr(value, "ordinal"):
            return value
        if value.freqstr != frequency:
            raise ValueError(
                f"The filter compares {name!r}, which has periods of frequency {frequency!r}, with "
                f"{value!r}. Convert that value with asfreq."
            )
        return value.ordinal

    if isinstance(predicate, IsIn):
        return replace(predicate, values=list(map(convert_period, predicate.values)))
    return replace(predicate, value=convert_period(predicate.value))
