"""Check a filter against a schema, and apply it to rows and to the bounds of blocks."""

import contextlib
import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from dtrees_storage.filters.bounds import ColumnBounds, classify_blocks
from dtrees_storage.filters.evaluation import evaluate_expression
from dtrees_storage.filters.literals import convert_literals
from dtrees_storage.filters.predicates import (
    Filter,
    build_expression,
    list_filter_columns,
    parse_filter,
    serialize_expression,
)

_MAX_LISTED_NAMES = 10
_EVALUATION_ERRORS = (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError)


@dataclass(frozen=True, eq=False)
class BoundFilter:
    """A filter that is valid for `schema`, which has just the columns that it reads. Picklable.

    A row passes if `expression` is true, and not if it is null. As in `pandas.read_parquet`, null
    therefore fails every comparison including "!=", NaN passes only "!=", and both pass "not in".
    In the list form, None or NaN among the values of "in" or "not in" stands for both.
    """

    expression: pc.Expression
    schema: pa.Schema
    #: A hash of the entire expression. `str(expression)` abbreviates long sets.
    digest: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BoundFilter) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(self.schema.names)

    def compute_mask(self, table: pa.Table | pa.RecordBatch) -> np.ndarray:
        """Return whether each row passes. `table` may have more columns, and encoded text."""
        try:
            arrays = [_cast_values(table.column(field.name), field.type) for field in self.schema]
            result = evaluate_expression(self.expression, pa.table(arrays, schema=self.schema))
        except _EVALUATION_ERRORS as error:
            raise ValueError(
                f"The filter on {list(self.columns)} failed: {error}. PyArrow casts a column to "
                "compare it with a value of another type; (column, operator, value) tuples do not."
            ) from None
        return result.fill_null(False).to_numpy()

    def classify(self, bounds: Mapping[str, ColumnBounds], n_blocks: int) -> np.ndarray:
        """Return a `Match` for each block. A column that is not in `bounds` may have any value."""
        return classify_blocks(self.expression, self.schema, bounds, n_blocks)


def bind_filter(row_filter: Filter, schema: pa.Schema) -> BoundFilter:
    """Check `row_filter` against `schema`, and convert its values to the types of their columns.

    A PyArrow expression is evaluated as it is, unless PyArrow rejects the type of a value.

    Raises
    ------
    ValueError
        If the filter is malformed, names an unknown column, or has a value of the wrong type.
    """
    schema = pa.schema(_get_field(schema, name) for name in list_filter_columns(row_filter))
    expression = row_filter
    if not isinstance(row_filter, pc.Expression) or _find_expression_error(row_filter, schema):
        predicate = convert_literals(parse_filter(row_filter), schema)
        with contextlib.suppress(ValueError):  # An `Opaque` node keeps the error of `row_filter`.
            expression = build_expression(predicate)
    if error := _find_expression_error(expression, schema):
        types = ", ".join(f"{field.name!r} is {field.type}" for field in schema)
        raise ValueError(f"The filter is invalid: {error}. Check its types: {types}.")
    digest = xxhash.xxh3_128_hexdigest(serialize_expression(expression))
    return BoundFilter(expression, schema, digest)


class FilterEvaluator:
    """Applies a filter to tables whose types may differ, such as Dask partitions. Picklable."""

    def __init__(self, row_filter: Filter) -> None:
        self._row_filter = row_filter
        self.columns = list_filter_columns(row_filter)
        self._bound_filters: dict[tuple[pa.DataType, ...], BoundFilter] = {}

    def bind(self, schema: pa.Schema) -> BoundFilter:
        """Like `bind_filter`, with a cache."""
        types = tuple(_get_field(schema, name).type for name in self.columns)
        if types not in self._bound_filters:
            # The dict is replaced, because another thread may be pickling it.
            bound_filter = bind_filter(self._row_filter, schema)
            self._bound_filters = self._bound_filters | {types: bound_filter}
            return bound_filter
        return self._bound_filters[types]

    def compute_mask(self, table: pa.Table) -> np.ndarray:
        try:
            bound_filter = self.bind(table.schema)
        except ValueError:  # The type of a column without values may be a mere placeholder.
            schema = pa.schema(
                field.with_type(pa.null()) if column.null_count == len(column) else field
                for field, column in zip(table.schema, table.columns, strict=True)
            )
            if schema == table.schema:
                raise
            bound_filter = self.bind(schema)
        return bound_filter.compute_mask(table)


def _find_expression_error(expression: pc.Expression, schema: pa.Schema) -> str | None:
    row = pa.table([pa.nulls(1, field.type) for field in schema], schema=schema)
    try:
        dtype = evaluate_expression(expression, row).type
    except _EVALUATION_ERRORS as error:
        return str(error).partition("\n")[0]
    return None if dtype == pa.bool_() else f"its result is {dtype} instead of a boolean"


def _get_field(schema: pa.Schema, name: str) -> pa.Field:
    """Return the field as which a column is evaluated."""
    if schema.get_field_index(name) < 0:
        raise ValueError(
            f"The filter refers to {name!r}, but there is no such column. "
            f"{_suggest_column(name, schema.names)}"
        )
    dtype = schema.field(name).type
    if pa.types.is_dictionary(dtype):
        dtype = dtype.value_type
    return pa.field(name, pa.string() if dtype in (pa.large_string(), pa.string_view()) else dtype)


def _suggest_column(name: str, names: Sequence[str]) -> str:
    names_by_lowercase = {candidate.lower(): candidate for candidate in names}
    if matches := difflib.get_close_matches(name.lower(), names_by_lowercase, n=1):
        return f"Did you mean {names_by_lowercase[matches[0]]!r}?"
    listed_names = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    return f"The columns are {listed_names}{', ...' if len(names) > _MAX_LISTED_NAMES else '.'}"


def _cast_values(
    values: pa.Array | pa.ChunkedArray, dtype: pa.DataType
) -> pa.Array | pa.ChunkedArray:
    if values.type == dtype:
        return values
    return pa.nulls(len(values), dtype) if values.null_count == len(values) else values.cast(dtype)
