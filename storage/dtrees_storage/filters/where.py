"""The parser of filters in the syntax of an SQL WHERE clause."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple, NoReturn

from dtrees_storage.filters.predicates import (
    COMPARISONS,
    Comparison,
    IsIn,
    IsNull,
    Logical,
    Predicate,
    negate,
)

_TOKEN = re.compile(
    r"""(?P<date>\d{4}-\d\d-\d\d(?:[T ]\d\d:[\d:.]+(?:Z|[+-][\d:]+)?)?)
    |(?P<number>[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?(?![\w.]))
    |(?P<word>\w[\w.]*)
    |(?P<quoted>'(?:[^']|'')*'|"(?:[^"]|"")*"|`(?:[^`]|``)*`)
    |(?P<symbol>[<>=!]=|<>|\S)""",
    re.VERBOSE,
)
_OPERATOR_ALIASES = {"=": "==", "<>": "!="}
_CONSTANTS = {"true": True, "false": False}


class _Token(NamedTuple):
    kind: str
    text: str
    offset: int


def parse_where(text: str) -> Predicate:
    """Parse a filter such as ``day >= '2024-01-31' and (origin in ('JFK', 'LGA') or x is null)``.

    A condition starts with a column name, which may be quoted. Strings must be quoted; ISO 8601
    dates need not be. `is null` is also true for NaN. Raise ValueError for a syntax error.
    """
    parser = _Parser(text)
    try:
        predicate = parser.parse_disjunction()
    except RecursionError:
        raise ValueError("The filter is nested too deeply. Remove parentheses.") from None
    if parser.token.kind != "end":
        parser.raise_syntax_error("'and', 'or' or the end")
    return predicate


class _Parser:
    """A recursive descent parser. `token` is the next token."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._matches = _TOKEN.finditer(text)
        self._advance()

    def parse_disjunction(self) -> Predicate:
        return self._parse_chain("or", lambda: self._parse_chain("and", self._parse_operand))

    def raise_syntax_error(self, expected: str) -> NoReturn:
        token = self.token
        actual = f"{token.text!r} at character {token.offset + 1}" if token.text else "the end"
        raise ValueError(f"Invalid filter {self._text!r}: expected {expected}, but found {actual}.")

    def _parse_chain(
        self, operator: Literal["and", "or"], parse_operand: Callable[[], Predicate]
    ) -> Predicate:
        operands = [parse_operand()]
        while self._accept(operator):
            operands.append(parse_operand())
        return Logical(operator, tuple(operands)) if len(operands) > 1 else operands[0]

    def _parse_operand(self) -> Predicate:
        if self._accept("not"):
            return negate(self._parse_operand())
        if self._accept("("):
            predicate = self.parse_disjunction()
            self._expect(")")
            return predicate
        if self.token.kind not in ("word", "quoted"):
            self.raise_syntax_error("a column name")
        return self._parse_condition(self._consume_text())

    def _parse_condition(self, column: str) -> Predicate:
        operator = _OPERATOR_ALIASES.get(self.token.text, self.token.text)
        if operator in COMPARISONS:
            self._advance()
            return Comparison(column, operator, self._parse_value())
        is_null_test = self._accept("is")
        is_negated = self._accept("not")
        condition: Predicate
        if is_null_test:
            self._expect("null")
            condition = IsNull(column)
        elif self._accept("in"):
            condition = IsIn(column, self._parse_values())
        else:
            self.raise_syntax_error("a comparison such as '>=', 'in', 'not in' or 'is null'")
        return negate(condition) if is_negated else condition

    def _parse_values(self) -> tuple[object, ...]:
        is_bracketed = self._accept("[")
        if not is_bracketed:
            self._expect("(")
        values = [self._parse_value()]
        while self._accept(","):
            values.append(self._parse_value())
        self._expect("]" if is_bracketed else ")")
        return tuple(values)

    def _parse_value(self) -> object:
        kind, text, _ = self.token
        if kind == "date" or (kind == "quoted" and text[0] != "`"):
            return self._consume_text()
        if kind == "number":
            self._advance()
            return int(text) if text.lstrip("+-").isdecimal() else float(text)
        if text.lower() == "null":
            self.raise_syntax_error("'is null' or 'is not null'")
        if text.lower() not in _CONSTANTS:
            self.raise_syntax_error("a number, a date or a 'quoted string'")
        return _CONSTANTS[self._consume_text().lower()]

    def _advance(self) -> None:
        if match := next(self._matches, None):
            self.token = _Token(match.lastgroup or "", match.group(), match.start())
        else:
            self.token = _Token("end", "", len(self._text))

    def _consume_text(self) -> str:
        kind, text, _ = self.token
        self._advance()
        return text[1:-1].replace(2 * text[0], text[0]) if kind == "quoted" else text

    def _accept(self, text: str) -> bool:
        if is_next := self.token.text.lower() == text:
            self._advance()
        return is_next

    def _expect(self, text: str) -> None:
        if not self._accept(text):
            self.raise_syntax_error(repr(text))
