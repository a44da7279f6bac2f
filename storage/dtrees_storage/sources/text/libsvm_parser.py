"""Parse LibSVM lines, `label [qid:Q] index:value ... [# comment]`, to rows in CSR format.

`data` is uint8 of shape (n_bytes,) throughout. It ends with a line terminator, which stops every
scanning loop. A kernel converts the values that one floating-point operation rounds correctly
(Clinger's fast path), and Arrow converts the others.
"""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dtrees_storage.jit import inline, kernel
from dtrees_storage.sources.text.type_inference import RowParseError

_TAB, _LINE_FEED, _CARRIAGE_RETURN, _SPACE, _HASH = b"\t\n\r #"
_PLUS, _MINUS, _POINT, _ZERO, _NINE, _COLON, _LOWERCASE_E = b"+-.09:e"
_LOWERCASE_BIT = 32
_QID_PREFIX, _INFINITY, _NAN = (
    np.frombuffer(word, np.uint8) for word in (b"qid:", b"infinity", b"nan")
)
_MAX_DIGITS = 18  # Any integer of this length fits in int64.
_MAX_EXACT_INTEGER = 2**53
_EXACT_POWERS_OF_TEN = np.array([float(10**exponent) for exponent in range(23)])
_NON_BLANK_LINE = re.compile(rb"\S[^\r\n]*")


class LibsvmRows(NamedTuple):
    """The rows of a chunk of text. Token bounds are pairs of start and stop offsets in `data`."""

    data: np.ndarray
    label_bounds: np.ndarray  # (n_rows, 2) int64
    query_ids: np.ndarray  # (n_rows,) int64, -1 if absent
    row_offsets: np.ndarray  # (n_rows + 1,) int64
    indices: np.ndarray  # (n_entries,) int64, ascending in each row
    values: np.ndarray  # (n_entries,) float64

    def get_labels(self) -> pa.Array:
        return _gather_tokens(self.data, self.label_bounds)


def parse_libsvm(text: bytearray) -> LibsvmRows:
    """Parse complete lines, or raise RowParseError."""
    data = np.frombuffer(text, np.uint8)
    max_rows = np.count_nonzero(data <= _CARRIAGE_RETURN)
    max_entries = np.count_nonzero(data == _COLON)
    rows = LibsvmRows(
        data,
        np.empty((max_rows, 2), np.int64),
        np.empty(max_rows, np.int64),
        np.zeros(max_rows + 1, np.int64),
        np.empty(max_entries, np.int64),
        np.empty(max_entries, np.float64),
    )
    deferred_bounds = np.empty((max_entries, 2), np.int64)
    n_rows, n_deferred, is_sorted, error_offset = _parse_lines(*rows, deferred_bounds)
    if error_offset >= 0:
        line = re.split(rb"[#\r\n]", text[error_offset : error_offset + 60])[0]
        raise RowParseError(
            _count_non_blank_lines(text, error_offset),
            f"{bytes(line).rstrip()!r} does not match the LibSVM format "
            "'label [qid:Q] index:value ...'. Correct or remove the line.",
        )
    n_entries = rows.row_offsets[n_rows]
    rows = LibsvmRows(
        data,
        rows.label_bounds[:n_rows],
        rows.query_ids[:n_rows],
        rows.row_offsets[: n_rows + 1],
        rows.indices[:n_entries],
        rows.values[:n_entries],
    )
    if n_deferred:
        tokens = _gather_tokens(data, deferred_bounds[:n_deferred])
        rows.values[np.isnan(rows.values)] = tokens.cast(pa.float64()).to_numpy()
    return rows if is_sorted else _sort_entries(rows, text)


def scan_indices(text: bytearray) -> np.ndarray:
    """Return the integer before each colon, or -1 for "qid".

    This is several times faster than `parse_libsvm`, but `text` must be valid and have no comments.
    """
    data = np.frombuffer(text, np.uint8)
    colon_offsets = np.flatnonzero(data == _COLON)
    _parse_preceding_integers(data, colon_offsets)
    return colon_offsets


def _sort_entries(rows: LibsvmRows, text: bytearray) -> LibsvmRows:
    """Sort each row by feature index. Raise RowParseError if a row repeats an index."""
    row_indices = np.repeat(np.arange(len(rows.query_ids)), np.diff(rows.row_offsets))
    order = np.lexsort((rows.indices, row_indices))
    indices = rows.indices[order]
    duplicates = np.flatnonzero((np.diff(row_indices) == 0) & (np.diff(indices) == 0))
    if len(duplicates):
        raise RowParseError(
            _count_non_blank_lines(text, rows.label_bounds[row_indices[duplicates[0]], 0]),
            f"feature index {indices[duplicates[0]]} occurs more than once. Remove the duplicate "
            "index:value pairs.",
        )
    return rows._replace(indices=indices, values=rows.values[order])


def _count_non_blank_lines(text: bytearray, stop: int) -> int:
    return len(_NON_BLANK_LINE.findall(text, 0, stop))


def _gather_tokens(data: np.ndarray, bounds: np.ndarray) -> pa.Array:
    """Copy the ASCII tokens at the ascending (n_tokens, 2) `bounds` to a string array."""
    if not len(bounds):
        return pa.array([], pa.string())
    # The elements of this array alternate between a token and the text up to the next token.
    buffers = [None, pa.py_buffer(bounds.astype(np.int32)), pa.py_buffer(data)]
    elements = pa.Array.from_buffers(pa.string(), bounds.size - 1, buffers)
    return elements.take(np.arange(0, bounds.size, 2))


@kernel
def _parse_lines(
    data: np.ndarray,
    label_bounds: np.ndarray,
    query_ids: np.ndarray,
    row_offsets: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    deferred_bounds: np.ndarray,
) -> tuple[int, int, bool, int]:
    """Fill the arrays of a `LibsvmRows`, which must be large enough.

    A value that is not converted is stored as NaN, and appended to `deferred_bounds`. Return the
    row count, the deferred value count, whether the indices ascend strictly in every row, and the
    offset of the first invalid line or -1.
    """
    position = n_rows = n_entries = n_deferred = 0
    is_sorted = True
    while position < len(data):
        position = line_start = _skip_blanks(data, position)
        previous_index = -1
        if not _is_row_end(data[position]):
            position, _ = _parse_number(data, position)
            if position < 0:
                return 0, 0, False, line_start
            label_bounds[n_rows, 0] = line_start
            label_bounds[n_rows, 1] = position
            position = _skip_blanks(data, position)
            query_ids[n_rows] = -1
            if _match_prefix(data, position, _QID_PREFIX, 0) == len(_QID_PREFIX):
                position, query_id = _parse_integer(data, position + len(_QID_PREFIX))
                if query_id < 0 or not _is_token_end(data[position]):
                    return 0, 0, False, line_start
                query_ids[n_rows] = query_id
                position = _skip_blanks(data, position)
            while not _is_row_end(data[np.uint64(position)]):
                position, index = _parse_integer(data, position)
                if index < 0 or data[np.uint64(position)] != _COLON:
                    return 0, 0, False, line_start
                value_start = position + 1
                position, value = _parse_number(data, value_start)
                if position < 0:
                    return 0, 0, False, line_start
                if np.isnan(value):
                    deferred_bounds[n_deferred, 0] = value_start + (data[value_start] == _PLUS)
                    deferred_bounds[n_deferred, 1] = position
                    n_deferred += 1
                indices[np.uint64(n_entries)] = index
                values[np.uint64(n_entries)] = value
                n_entries += 1
                is_sorted &= index > previous_index
                previous_index = index
                position = _skip_blanks(data, position)
            n_rows += 1
            row_offsets[n_rows] = n_entries
        while data[position] != _LINE_FEED and data[position] != _CARRIAGE_RETURN:
            position += 1
        position += 1
    return n_rows, n_deferred, is_sorted, -1


@kernel
def _parse_preceding_integers(data: np.ndarray, offsets: np.ndarray) -> None:
    """Replace each of `offsets` (n_offsets,) with the integer that ends there, or with -1."""
    for index in range(len(offsets)):
        start = offsets[index]
        while start > 0 and _ZERO <= data[np.uint64(start - 1)] <= _NINE:
            start -= 1
        _, offsets[index] = _parse_integer(data, start)


@inline
def _parse_number(data: np.ndarray, position: int) -> tuple[int, float]:
    """Return the end of the token, or -1 if it is not a number, and its value or NaN."""
    first_byte = data[np.uint64(position)]
    start = position + (first_byte == _PLUS) + (first_byte == _MINUS)
    position, mantissa = _accumulate_digits(data, start, 0)
    n_digits = position - start
    exponent = 0
    if data[np.uint64(position)] == _POINT:
        fraction_start = position + 1
        position, mantissa = _accumulate_digits(data, fraction_start, mantissa)
        exponent = fraction_start - position
        n_digits -= exponent
    if not n_digits:
        return _skip_non_finite_number(data, start), np.nan
    if data[np.uint64(position)] | _LOWERCASE_BIT == _LOWERCASE_E:
        sign_byte = data[position + 1]
        exponent_start = position + 1 + (sign_byte == _PLUS) + (sign_byte == _MINUS)
        position, magnitude = _accumulate_digits(data, exponent_start, 0)
        if position == exponent_start:
            return -1, np.nan
        exponent += -magnitude if sign_byte == _MINUS else magnitude
        n_digits = max(n_digits, position - exponent_start)
    if not _is_token_end(data[np.uint64(position)]):
        return -1, np.nan
    if (
        n_digits > _MAX_DIGITS
        or mantissa > _MAX_EXACT_INTEGER
        or abs(exponent) >= len(_EXACT_POWERS_OF_TEN)
    ):
        return position, np.nan
    scale = _EXACT_POWERS_OF_TEN[abs(exponent)]
    value = mantissa / scale if exponent < 0 else mantissa * scale
    return position, -value if first_byte == _MINUS else value


@inline
def _skip_non_finite_number(data: np.ndarray, position: int) -> int:
    """Return the end of a token "inf", "infinity" or "nan" in any letter case, or else -1."""
    length = max(
        _match_prefix(data, position, _INFINITY, _LOWERCASE_BIT),
        _match_prefix(data, position, _NAN, _LOWERCASE_BIT),
    )
    is_complete = length in (len(_NAN), len(_INFINITY))
    return position + length if is_complete and _is_token_end(data[position + length]) else -1


@inline
def _parse_integer(data: np.ndarray, start: int) -> tuple[int, int]:
    """Return the end of the digits, and their value, or -1 if there are none or too many."""
    position, value = _accumulate_digits(data, start, 0)
    return position, value if 0 < position - start <= _MAX_DIGITS else -1


@inline
def _accumulate_digits(data: np.ndarray, position: int, value: int) -> tuple[int, int]:
    """Append the digits at `position` to `value`, which is undefined after `_MAX_DIGITS` digits."""
    while _ZERO <= data[np.uint64(position)] <= _NINE:
        value = value * 10 + (data[np.uint64(position)] - _ZERO)
        position += 1
    return position, value


@inline
def _match_prefix(data: np.ndarray, position: int, word: np.ndarray, case_mask: int) -> int:
    """Return the number of leading bytes of `word` that match `data[position:] | case_mask`."""
    length = 0
    while length < len(word) and data[position + length] | case_mask == word[length]:
        length += 1
    return length


@inline
def _skip_blanks(data: np.ndarray, position: int) -> int:
    while data[np.uint64(position)] == _SPACE or data[np.uint64(position)] == _TAB:
        position += 1
    return position


@inline
def _is_token_end(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB) | _is_row_end(byte)


@inline
def _is_row_end(byte: int) -> bool:
    return (byte == _LINE_FEED) | (byte == _CARRIAGE_RETURN) | (byte == _HASH)
