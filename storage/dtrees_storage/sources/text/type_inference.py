"""Parse number and time literals, infer the types of string columns, and detect numeric text.

Ambiguous columns raise an error, so that numbers are never silently read as categories.
"""

import contextlib
import datetime
import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees_storage.sources.options import ColumnType, ReadOptions
from dtrees_storage.sources.schema import (
    find_columns,
    find_common_type,
    get_column_type,
    mask_missing,
    normalize_text,
)
from dtrees_storage.sources.source import ColumnSpec
from dtrees_storage.sources.text.scanning import has_empty_or_padded_values

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_FORMAT_PATTERNS = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"\d\d?[-/.] ?\d\d?[-/.] ?\d{4}",
    r"\d\d?/\d\d?/\d\d",
    r"[0-3]\d[-.][0-3]\d[-.]\d\d",
    rf"\d\d?(st|nd|rd|th|\.)?[- /]?{_MONTH}[-., /]*\d\d(\d\d)?",
    rf"{_MONTH}[-. /]+\d\d?(st|nd|rd|th)?[-, /]+\d\d(\d\d)?",
)
_DATE_PATTERN = (
    r"(?i)^([a-z]+day,? |[a-z]{3},? )?"  # An optional weekday.
    rf"({'|'.join(_DATE_FORMAT_PATTERNS)})"
    r"(,?[ T]+\d\d?([:.]\d.*)?)?$"  # An optional time of day.
)
_TIME_OF_DAY_PATTERN = r"^([01]?\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,9})?)?$"
_ISO_TYPES = (
    pa.date32(),
    *(pa.timestamp(unit, zone) for zone in (None, "UTC") for unit in ("us", "ns")),
)
_N_PROBE_VALUES = 16  # Parsed first, because a cast fails much faster on a short array.

_MINUS = "\N{MINUS SIGN}"
_SPACES = r" \x{a0}\x{202f}\x{2009}"
_NUMBER_AFFIXES = rf"[-+{_MINUS}()$€£¥₹%{_SPACES}]*"
_GROUP_SEPARATOR = rf"[,.'\x{{2019}}_{_SPACES}]"
_GROUPED_DIGITS = rf"\d{{1,3}}({_GROUP_SEPARATOR}\d{{2,3}})*{_GROUP_SEPARATOR}\d{{3}}([.,]\d+)?"
_DIGITS = rf"{_GROUPED_DIGITS}|\d*[.,]?\d+(e[-+]?\d+)?"
_FORMATTED_NUMBER = rf"(?i)^{_NUMBER_AFFIXES}({_DIGITS}){_NUMBER_AFFIXES}$"

# `_is_mostly_matching` treats mismatches as outliers up to the larger of these two limits.
_MAX_MISMATCH_COUNT = 3
_MAX_MISMATCH_FRACTION = 0.1
# More distinct numbers than this are evidence that a text column is numeric, not categorical.
_MAX_NUMERIC_CATEGORIES = 20
_MAX_DISTINCT_UNITS = 3
_PREFILTER_SAMPLE_SIZE = 128
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_NUMBER_LIKE = re.compile(r"\W*\d[\d.,' ]*([eE][-+]?\d+)?\D{0,12}")
# A prefilter for `_NUMBER_WITH_UNIT`, whose Unicode letter class takes milliseconds to compile.
_NUMBER_WITH_SUFFIX = r"^[-+]?\d[\d.,]*\D+$"
_NUMBER_WITH_UNIT = r"^[-+]?\d[\d.,]* ?(?P<unit>[\pL°][\pL²³/. ]{0,11})$"

# Strings that represent a missing value, matched case-insensitively. They do not apply to text
# columns, where "NA" may be a category (the country code of Namibia).
MISSING_TOKENS = frozenset(
    ("", "?", "-", "--", ".", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "nat", "null")
) | {"(null)", "none", "\\n", "\N{EN DASH}", "\N{EM DASH}"}
ENCODING_HINT = "Pass the file's encoding, such as encoding='cp1252' or encoding='utf-16'."

_FIRST_NON_ASCII = 128


def is_date(text: pa.Array) -> pa.Array:
    """Return a mask of the values that match a common date format."""
    return pc.match_substring_regex(text, _DATE_PATTERN)


def parse_times(text: pa.Array, date_format: str | None) -> pa.Array | None:
    """Parse dates, timestamps or times of day. Return None if any value is invalid.

    `date_format` is tried first, then ISO 8601.
    """
    if date_format:
        with contextlib.suppress(ValueError):
            return _parse_with_format(text, date_format)
    probe = text.drop_null()[:_N_PROBE_VALUES]
    if pc.all(pc.match_substring_regex(probe, _TIME_OF_DAY_PATTERN)).as_py():
        zero_padded = pc.replace_substring_regex(text, r"^(\d):", r"0\1:")
        timestamps = _parse_iso_times(pc.binary_join_element_wise("1970-01-01", zero_padded, " "))
        return None if timestamps is None else timestamps.cast(pa.time64(timestamps.type.unit))
    parsed_probe = _parse_iso_times(probe)
    return (
        None
        if parsed_probe is None
        else _parse_iso_times(text, _ISO_TYPES.index(parsed_probe.type))
    )


def find_first_invalid_time(text: pa.Array, date_format: str | None) -> int:
    """Return the index of the first value at which `parse_times` fails, by binary search."""
    low, high = pc.index(text.is_valid(), True).as_py(), len(text)
    while high - low > 1:
        middle = (low + high) // 2
        if parse_times(text[:middle], date_format) is None:
            high = middle
        else:
            low = middle
    return low


def _parse_iso_times(text: pa.Array, first_type_index: int = 0) -> pa.Array | None:
    for dtype in _ISO_TYPES[first_type_index:]:
        with contextlib.suppress(pa.ArrowInvalid):
            return text.cast(dtype)
    return None


def _parse_with_format(text: pa.Array, date_format: str) -> pa.Array:
    # Arrow's strptime parses 31 February as a date in March, and does not support %f.
    encoded = text.dictionary_encode()
    timestamps = [
        datetime.datetime.strptime(value, date_format) for value in encoded.dictionary.to_pylist()
    ]
    time_zone = "UTC" if "%z" in date_format else None
    times = pa.array(timestamps, pa.timestamp("us", time_zone)).take(encoded.indices)
    return times if re.search("%[HIMSXcz]", date_format) else times.cast(pa.date32())


def is_number(text: pa.Array, options: ReadOptions) -> pa.Array:
    """Return a mask of the values that are numbers with the separators of `options`."""
    decimal_point, integer_part = re.escape(_get_decimal_separator(options)), r"\d+"
    if options.thousands:
        separator = _get_thousands_pattern(options)
        integer_part = rf"(\d+|[1-9]\d{{0,2}}({separator}\d{{2,3}})*{separator}\d{{3}})"
    finite_pattern = rf"({integer_part}({decimal_point}\d*)?|{decimal_point}\d+)(e[-+]?\d+)?"
    return pc.match_substring_regex(text, rf"(?i)^[-+{_MINUS}]?({finite_pattern}|inf|infinity)$")


def is_formatted_number(text: pa.Array) -> pa.Array:
    """Return a mask of the values that are numbers in any locale, such as 1.234,5, $3 or 12%."""
    return pc.match_substring_regex(text, _FORMATTED_NUMBER)


def is_padded_id(text: pa.Array) -> pa.Array:
    """Return a mask of zero-padded IDs like 007.

    Two-digit values like 07 are excluded, because they may be a month, a day or an hour.
    """
    is_padded = pc.and_(pc.starts_with(text, "0"), pc.greater(pc.binary_length(text), 2))
    return pc.and_(is_padded, pc.ascii_is_decimal(text))


def parse_numbers(text: pa.Array, options: ReadOptions, should_keep_ids: bool) -> pa.Array | None:
    """Parse values that match `is_number` as int64 or float64.

    If `should_keep_ids` is set and all values are integers, return None if any of them is
    zero-padded or overflows int64. The caller then keeps the column as text.
    """
    if options.thousands:
        text = pc.replace_substring_regex(text, _get_thousands_pattern(options), "")
    if _get_decimal_separator(options) == ",":
        text = pc.replace_substring(text, ",", ".")
    text = pc.ascii_ltrim(pc.replace_substring(text, _MINUS, "-"), "+")
    if not pc.all(pc.ascii_is_decimal(pc.ascii_ltrim(text, "-"))).as_py():
        return text.cast(pa.float64())
    if should_keep_ids and is_padded_id(text).true_count:
        return None
    try:
        return text.cast(pa.int64())
    except pa.ArrowInvalid:
        return None if should_keep_ids else text.cast(pa.float64())


def _get_decimal_separator(options: ReadOptions) -> str:
    return options.decimal or ("," if options.thousands == "." else ".")


def _get_thousands_pattern(options: ReadOptions) -> str:
    equivalent_characters = {" ": _SPACES, "'": r"'\x{2019}"}
    return f"[{equivalent_characters.get(options.thousands or '', options.thousands)}]"


class NumericTextIssue(NamedTuple):
    """Evidence that a text column is numeric: an example row and an error message fragment."""

    row: int
    description: str


class NumericTextValidator:
    """Rejects numeric data in the string columns of a source that stores its types.

    Dictionary columns are exempt, because they are explicitly categorical. In error messages, the
    first checked row has the index `first_row`, and `row_numbering_start` describes where row
    indices start.
    """

    def __init__(
        self, fields: Iterable[pa.Field], first_row: int = 0, row_numbering_start: str = "0"
    ) -> None:
        self._names = [field.name for field in fields if field.type in _STRING_TYPES]
        self._row_numbering_start = row_numbering_start
        self._first_row = self._next_row = first_row
        self._first_values: dict[str, pa.Array] = {}

    def check_rows(self, rows: pa.Table | pa.RecordBatch) -> None:
        """Raise ValueError if a string column of the next batch, `rows`, is numeric.

        The first batch is included in each check, because `rows` alone may be too small a sample.
        """
        for name in self._names if len(rows) else ():
            text = rows.column(name)
            first_values = self._first_values.setdefault(name, text)
            if not may_contain_numbers(text):
                continue
            if issue := find_numeric_text([text] if first_values is text else [text, first_values]):
                is_in_batch = issue.row < len(text)
                row = issue.row + (self._next_row if is_in_batch else self._first_row - len(text))
                raise ValueError(
                    f"In row {row} (counting from {self._row_numbering_start}), column {name!r} "
                    f"{issue.description}. Convert the column to numbers, "
                    f"{format_text_type_hint(name)}"
                )
        self._next_row += len(rows)


def make_numeric_text_validator(
    schema: pa.Schema, declared_names: Iterable[str]
) -> NumericTextValidator:
    """Return a validator for the columns of `schema` that are not in `declared_names`."""
    excluded_names = set(find_columns(declared_names, schema.names).values())
    return NumericTextValidator(field for field in schema if field.name not in excluded_names)


def may_contain_numbers(text: pa.Array | pa.ChunkedArray) -> bool:
    """Whether a sample of `text` may be numeric. A fast prefilter for `find_numeric_text`."""
    values = text.dictionary if isinstance(text, pa.DictionaryArray) else text
    if values.type == pa.string_view():  # Arrow's `take` does not support string_view.
        values = values.cast(pa.large_string())
    sample = set(values[:: len(values) // _PREFILTER_SAMPLE_SIZE + 1].drop_null().to_pylist())
    n_numbers = sum(1 for value in sample if _NUMBER_LIKE.fullmatch(value))
    return n_numbers > 0 and len(sample) - n_numbers <= max(_MAX_MISMATCH_COUNT, n_numbers)


def find_numeric_text(arrays: list[pa.Array | pa.ChunkedArray]) -> NumericTextIssue | None:
    """Return evidence that the concatenated `arrays` are numeric, not categorical, or None."""
    tables = (pa.table({"text": array.cast(pa.large_string())}) for array in arrays)
    strings = pa.concat_tables(tables).column(0)
    if pc.all(pc.ascii_is_decimal(strings), min_count=0).as_py():
        return None  # A text column that contains only digits is treated as IDs.
    encoded = strings.combine_chunks().dictionary_encode()
    dictionary = normalize_text(encoded.dictionary)
    if is_padded_id(dictionary).true_count:
        return None
    values = dictionary.take(encoded.indices)
    is_numeric = is_formatted_number(dictionary).take(encoded.indices)
    if is_numeric.false_count:
        if _is_mostly_matching(values, is_numeric):
            return _make_issue(values, pc.invert(is_numeric), "contains numbers, but {} is not one")
        return _find_numbers_with_units(values)
    has_separator = pc.match_substring_regex(dictionary, "[.,]")
    if has_separator.true_count > _MAX_NUMERIC_CATEGORIES:
        has_separator = has_separator.take(encoded.indices)
        return _make_issue(values, has_separator, "contains numbers such as {} as text")
    return None


def _find_numbers_with_units(values: pa.Array) -> NumericTextIssue | None:
    """Detect a column of many distinct numbers with few distinct units, such as "12 kg".

    A column with few distinct values, such as "36 months" and "60 months", is categorical.
    """
    distinct_values = values.unique().drop_null()
    if len(distinct_values) <= _MAX_NUMERIC_CATEGORIES:
        return None
    if not _is_mostly_matching(
        distinct_values, pc.match_substring_regex(distinct_values, _NUMBER_WITH_SUFFIX)
    ):
        return None
    unit_suffixes = pc.struct_field(pc.extract_regex(distinct_values, _NUMBER_WITH_UNIT), "unit")
    n_units = len(unit_suffixes.drop_null().unique())
    if (
        not _is_mostly_matching(distinct_values, unit_suffixes.is_valid())
        or n_units > _MAX_DISTINCT_UNITS
    ):
        return None
    has_unit = pc.match_substring_regex(values, _NUMBER_WITH_UNIT)
    return _make_issue(values, has_unit, "contains numbers with a unit, such as {}")


def _is_mostly_matching(values: pa.Array, is_match: pa.Array) -> bool:
    """Whether the `values` for which `is_match` is false are outliers rather than categories."""
    n_matches, n_mismatches = is_match.true_count, is_match.false_count
    max_mismatches = max(_MAX_MISMATCH_COUNT, _MAX_MISMATCH_FRACTION * n_matches)
    if n_matches > n_mismatches and n_mismatches <= max_mismatches:
        return True
    # If many distinct values match and few distinct values do not, the mismatches are probably
    # missing-value tokens, regardless of their frequency.
    return (
        len(values.filter(is_match).unique()) > _MAX_NUMERIC_CATEGORIES
        and len(values.filter(pc.invert(is_match)).unique()) <= _MAX_MISMATCH_COUNT
    )


def format_text_type_hint(name: str) -> str:
    """Return the last clause of an error message, which suggests declaring the column as text."""
    return f"or read the column as categories with column_types={{{name!r}: 'text'}}."


def _make_issue(values: pa.Array, is_example: pa.Array, template: str) -> NumericTextIssue:
    row = pc.index(is_example, True).as_py()
    return NumericTextIssue(row, template.format(repr(values[row].as_py()[:60])))


class RowParseError(ValueError):
    """An error in one row of a chunk. The reader converts `row` to a line number."""

    def __init__(self, row: int, message: str) -> None:
        super().__init__(message)
        self.row = row


def parse_strings(strings: pa.Array, column: ColumnSpec, options: ReadOptions) -> pa.Array:
    """Parse as numbers, booleans, times or text, given the declared and inferred column type."""
    text = _normalize_strings(strings, options)
    expected_type = _get_expected_type(column)
    if expected_type == "text":
        return text
    if expected_type != "time" and (floats := _parse_plain_floats(text, options)) is not None:
        return floats
    values = mask_missing(text, pc.is_in(pc.ascii_lower(text), pa.array(list(MISSING_TOKENS))))
    if values.null_count == len(values):
        return pa.nulls(len(values))
    if expected_type != "time":
        if pc.all(is_number(values, options)).as_py():
            should_keep_ids = column.declared_type is None and not pa.types.is_floating(
                column.dtype
            )
            numbers = parse_numbers(values, options, should_keep_ids)
            return text if numbers is None else numbers
        if (booleans := _parse_booleans(values)) is not None:
            return booleans
    times = None if expected_type == "number" else parse_times(values, options.date_format)
    if times is not None:
        if expected_type and not find_common_type(column.dtype, times.type):
            raise RowParseError(
                pc.index(values.is_valid(), True).as_py(),
                f"column {column.name!r} changes from {column.dtype} to {times.type}. "
                f"Use one format, {format_text_type_hint(column.name)}",
            )
        return times
    if expected_type == "number" or (
        expected_type is None and _is_mostly_matching(values, is_formatted_number(values))
    ):
        raise _make_number_error(values, column.name, options)
    if expected_type == "time" or _is_mostly_matching(values, is_date(values)):
        raise _make_time_error(values, column.name, options)
    if issue := _find_numbers_with_units(values):
        reason = f"column {column.name!r} {issue.description}"
        raise RowParseError(
            issue.row, f"{reason}. Remove the unit, {format_text_type_hint(column.name)}"
        )
    return text


def _parse_plain_floats(text: pa.Array, options: ReadOptions) -> pa.Array | None:
    """Return `text` as floats if it has only numbers in Python's notation, some with a point.

    This avoids compiling regular expressions, which dominates the time to read a small file.
    """
    if options.thousands or options.decimal == "," or not len(values := text.drop_null()):
        return None
    _, offsets, data = values.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[values.offset, values.offset + len(values)]]
    characters = data[start:stop].to_pybytes()
    if (
        b"." not in characters
        or characters.translate(None, b"0123456789.eE+-")
        or b"+-" in characters
    ):
        return None
    try:
        return text.cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def normalize_dictionary(strings: pa.DictionaryArray, options: ReadOptions) -> pa.DictionaryArray:
    """Normalize text as `parse_strings` does, processing each distinct value once."""
    dictionary = strings.dictionary
    if (normalized := _normalize_strings(dictionary, options)) is dictionary:
        return strings
    encoded = normalized.dictionary_encode()
    codes = encoded.indices.take(strings.indices)
    return pa.DictionaryArray.from_arrays(codes, encoded.dictionary, safe=False)


def _get_expected_type(column: ColumnSpec) -> ColumnType | None:
    # A boolean column may still be promoted to text by later values.
    is_undetermined = column.dtype in (pa.null(), pa.bool_())
    return column.declared_type or (None if is_undetermined else get_column_type(column.dtype))


def _normalize_strings(strings: pa.Array, options: ReadOptions) -> pa.Array:
    _, offsets, data = strings.buffers()
    data = np.frombuffer(data or b"", np.uint8)
    offsets = np.frombuffer(offsets or b"", np.int32)[strings.offset :][: len(strings) + 1]
    has_non_ascii = data.max(initial=0) >= _FIRST_NON_ASCII
    needs_normalization = has_non_ascii or has_empty_or_padded_values(data, offsets)
    text = normalize_text(strings) if needs_normalization else strings
    if options.missing_values:
        text = mask_missing(text, pc.is_in(text, pa.array(map(str, options.missing_values))))
    return text


def _parse_booleans(values: pa.Array) -> pa.Array | None:
    lowercase = pc.ascii_lower(values)
    is_true = pc.equal(lowercase, "true")
    return is_true if pc.all(pc.or_(is_true, pc.equal(lowercase, "false"))).as_py() else None


def _make_number_error(values: pa.Array, name: str, options: ReadOptions) -> RowParseError:
    row = pc.index(is_number(values, options), False).as_py()
    value = values[row].as_py()[:60]
    if is_formatted_number(values[row : row + 1]).true_count:
        remedy = "Pass decimal=',' or thousands= to match the file's separators, remove any unit"
    else:
        remedy = f"Correct the value, skip a title with skip_rows=, pass missing_values=[{value!r}]"
    reason = f"column {name!r} contains numbers, but {value!r} is not one"
    return RowParseError(row, f"{reason}. {remedy}, {format_text_type_hint(name)}")


def _make_time_error(values: pa.Array, name: str, options: ReadOptions) -> RowParseError:
    row = find_first_invalid_time(values, options.date_format)
    value = values[row].as_py()[:60]
    return RowParseError(
        row,
        f"column {name!r} contains dates or times, but {value!r} does not match "
        f"{options.date_format or 'ISO 8601'}. Correct the value, pass the format as "
        f"in date_format='%d/%m/%Y', {format_text_type_hint(name)}",
    )
