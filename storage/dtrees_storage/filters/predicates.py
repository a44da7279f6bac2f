"""The syntax tree of a filter, and conversions to and from PyArrow expressions."""

import operator
import reprlib
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPERATOR_BY_FUNCTION = {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
_EXPECTED_FORMS = (
    "Pass a list of (column, operator, value) tuples such as [('day', '>=', '2024-01-31')], a list "
    "of such lists, or a PyArrow expression."
)


@dataclass(frozen=True)
class Comparison:
    """`column operator value`, where `operator` is a key of `COMPARISONS`."""

    column: str
    operator: str
    value: Any


@dataclass(frozen=True)
class IsIn:
    """Whether `column` is one of `values`. False for null."""

    column: str
    values: Any


@dataclass(frozen=True)
class IsNull:
    column: str
    nan_is_null: bool = True


@dataclass(frozen=True)
class Logical:
    """A Kleene operator. "not" has one operand."""

    operator: Literal["and", "or", "not"]
    operands: tuple[Predicate, ...]


@dataclass(frozen=True)
class Opaque:
    """A part of a PyArrow expression that has no other representation in this tree."""

    columns: tuple[str, ...]


type Condition = Comparison | IsIn | IsNull
type Predicate = Condition | Logical | Opaque
#: A PyArrow expression, the list form of `pandas.read_parquet`, or the result of `parse_where`.
type Filter = pc.Expression | Sequence[Any] | Predicate


def negate(predicate: Predicate) -> Logical:
    return Logical("not", (predicate,))


def parse_filter(row_filter: Filter) -> Predicate:
    """Return the syntax tree of `row_filter`. Raise ValueError if it is malformed."""
    if isinstance(row_filter, Comparison | IsIn | IsNull | Logical):
        return row_filter
    if isinstance(row_filter, pc.Expression):
        return _parse_expression(row_filter)
    if not isinstance(row_filter, list | tuple) or not row_filter:
        raise ValueError(f"{reprlib.repr(row_filter)} is not a filter. {_EXPECTED_FORMS}")
    if _is_condition(row_filter):
        raise ValueError(f"A condition must be in a list: [{reprlib.repr(tuple(row_filter))}].")
    conjunctions = [row_filter] if _is_condition(row_filter[0]) else row_filter
    return Logical("or", tuple(map(_parse_conjunction, conjunctions)))


def list_filter_columns(row_filter: Filter) -> tuple[str, ...]:
    """Return the names of the columns that `row_filter` reads. Raise ValueError if malformed."""
    names = tuple(dict.fromkeys(_iter_columns(parse_filter(row_filter))))
    if not names:
        raise ValueError(f"The filter {row_filter} refers to no column. Use pc.field(name).")
    return names


def restrict_filter(row_filter: Filter, columns: Collection[str]) -> Filter | None:
    """Return a filter on `columns` that every match of `row_filter` passes, or None."""
    if all(name in columns for name in list_filter_columns(row_filter)):
        return row_filter

    def restrict(predicate: Predicate, is_negated: bool) -> Predicate | None:
        if not isinstance(predicate, Logical):
            if isinstance(predicate, Opaque) or predicate.column not in columns:
                return None
            return negate(predicate) if is_negated else predicate
        if predicate.operator == "not":
            return restrict(predicate.operands[0], not is_negated)
        operands = [restrict(operand, is_negated) for operand in predicate.operands]
        known_operands = tuple(filter(None, operands))
        if (predicate.operator == "and") != is_negated:  # De Morgan's laws hold with nulls too.
            return Logical("and", known_operands) if known_operands else None
        return Logical("or", known_operands) if len(known_operands) == len(operands) else None

    return restrict(parse_filter(row_filter), False)


def build_expression(predicate: Predicate) -> pc.Expression:
    """Convert a tree that has Arrow literals and no `Opaque` node."""
    match predicate:
        case Comparison(column, name, value):
            return COMPARISONS[name](pc.field(column), value)
        case IsIn(column, values):
            return pc.field(column).isin(values)
        case IsNull(column, nan_is_null):
            return pc.field(column).is_null(nan_is_null=nan_is_null)
        case Logical(name, (operand,)):
            return ~build_expression(operand) if name == "not" else build_expression(operand)
        case Logical(name, operands):
            # Arrow recurses over an expression, so a long list becomes a balanced tree.
            middle = len(operands) // 2
            left = build_expression(Logical(name, operands[:middle]))
            right = build_expression(Logical(name, operands[middle:]))
            return left & right if name == "and" else left | right
    raise ValueError("Only comparisons of a column with a value can be converted.")


def serialize_expression(expression: pc.Expression) -> pa.Buffer:
    """Return the Arrow IPC file by which PyArrow pickles `expression`."""
    try:
        return expression.__reduce__()[1][0]
    except pa.ArrowNotImplementedError as error:
        raise ValueError(f"A filter must refer to columns by name ({error}).") from None


def _iter_columns(predicate: Predicate) -> Iterator[str]:
    if isinstance(predicate, Logical):
        for operand in predicate.operands:
            yield from _iter_columns(operand)
    else:
        yield from predicate.columns if isinstance(predicate, Opaque) else [predicate.column]


def _is_condition(item: object) -> bool:
    return isinstance(item, list | tuple) and len(item) > 0 and isinstance(item[0], str)


def _parse_conjunction(conditions: object) -> Predicate:
    if not isinstance(conditions, list | tuple) or not conditions or _is_condition(conditions):
        raise ValueError(
            f"{reprlib.repr(conditions)} is not a list of conditions. {_EXPECTED_FORMS}"
        )
    return Logical("and", tuple(map(_parse_condition, conditions)))


def _parse_condition(condition: Any) -> Predicate:
    if not _is_condition(condition) or len(condition) != 3:
        raise ValueError(f"{reprlib.repr(condition)} is not a condition. {_EXPECTED_FORMS}")
    column, name, value = condition
    if name not in (operators := ("=", *COMPARISONS, "in", "not in")):
        raise ValueError(
            f"The filter on {column!r} has the operator {name!r}. Use one of {list(operators)}."
        )
    if name not in ("in", "not in"):
        return Comparison(column, "==" if name == "=" else name, value)
    # An iterator is rejected, because a filter is parsed more than once.
    if isinstance(value, str | bytes | Mapping | Iterator) or not isinstance(value, Iterable):
        raise ValueError(
            f"The operator {name!r} on {column!r} requires a list of values, "
            f"not {reprlib.repr(value)}."
        )
    return IsIn(column, value) if name == "in" else negate(IsIn(column, value))


def _parse_expression(expression: pc.Expression) -> Predicate:
    """Read the tree from the serialized form, because PyArrow has no API to inspect it.

    The schema's metadata lists the nodes in prefix order, and the columns contain the literals.
    """
    batch = pa.ipc.open_file(serialize_expression(expression)).get_batch(0)
    stack: list[list[Any]] = [[]]  # The arguments of each call that has not ended.
    for key, value in _iter_metadata(batch.schema):
        if key == "call":
            stack.append([])
        elif key == "end":
            arguments = stack.pop()
            stack[-1].append(_parse_call(value, arguments))
        elif key == "nested_field_ref":
            raise ValueError("A filter cannot refer to a nested field. Flatten the column.")
        else:
            stack[-1].append(value if key == "field_ref" else batch.column(int(value))[0])
    return _to_predicate(stack[0][0])


def _iter_metadata(schema: pa.Schema) -> Iterator[tuple[str, str]]:
    """Yield the metadata from the schema's FlatBuffer, because `Schema.metadata` drops repeats."""
    data = schema.serialize().to_pybytes()[8:]  # Skips the continuation marker and the length.

    def read_integer(offset: int, code: str = "i") -> int:
        return struct.unpack_from(f"<{code}", data, offset)[0]

    def follow_field(table: int, field_index: int) -> int:
        offset = table + read_integer(table - read_integer(table) + 4 + 2 * field_index, "H")
        return offset + read_integer(offset)

    def read_string(offset: int) -> str:
        return data[offset + 4 : offset + 4 + read_integer(offset)].decode()

    vector = follow_field(follow_field(read_integer(0), 2), 2)  # Message.header.custom_metadata
    for offset in range(vector + 4, vector + 4 + 4 * read_integer(vector), 4):
        entry = offset + read_integer(offset)
        yield read_string(follow_field(entry, 0)), read_string(follow_field(entry, 1))


def _parse_call(function: str, arguments: list[Any]) -> Predicate:
    """Convert a call. An argument is a column name, a scalar, a predicate or, last, its options."""
    match function, arguments:
        case "invert", [operand]:
            return negate(_to_predicate(operand))
        case "and_kleene" | "or_kleene", _:
            name: Literal["and", "or"] = "and" if function == "and_kleene" else "or"
            operands: list[Predicate] = []
            for operand in map(_to_predicate, arguments):
                if isinstance(operand, Logical) and operand.operator == name:
                    operands += operand.operands
                else:
                    operands.append(operand)
            return Logical(name, tuple(operands))
        case "is_valid", [str(column)]:
            return negate(IsNull(column, nan_is_null=False))
        case "is_null", [str(column), options]:
            return IsNull(column, options["nan_is_null"].as_py())
        case "is_in", [str(column), options] if not options["value_set"].values.null_count:
            # The other behaviours differ from `IsIn` in their result for a null input.
            if options["null_matching_behavior"].as_py() in (0, 1):
                return IsIn(column, options["value_set"].values)
        case _, [str(column), pa.Scalar() as value] if function in _OPERATOR_BY_FUNCTION:
            return Comparison(column, _OPERATOR_BY_FUNCTION[function], value)
    return Opaque(tuple(name for item in arguments for name in _iter_columns(_to_predicate(item))))


def _to_predicate(argument: Any) -> Predicate:
    if isinstance(argument, str):
        return Opaque((argument,))
    return Opaque(()) if isinstance(argument, pa.Scalar) else argument
