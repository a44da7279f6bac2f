"""Kernels that scan and normalize raw CSV bytes before Arrow parses them.

`data` is uint8 of shape (n_bytes,) throughout, and `delimiter` is a byte value.
"""

import numpy as np

from dtrees_storage.jit import inline, kernel

_TAB, _LINE_FEED, _CARRIAGE_RETURN, _SPACE, _QUOTE, _ZERO, _NINE, _LOWERCASE_X = b'\t\n\r "09x'
_ASCII_CASE_OFFSET = 32
_LOW_BIT_MASK = np.uint64(0x0101010101010101)  # The lowest bit of each byte.


def find_normalized_rows_end(data: np.ndarray, delimiter: int) -> int | None:
    """Return the offset that `normalize_rows` would return, without modifying `data`.

    Return None if `data` may need normalization. This vectorized scan is several times faster than
    `normalize_rows`.
    """
    # `_may_need_normalization` does not check the start of the first row.
    prefix = data[:2].tobytes()
    if not prefix or prefix[0] in (delimiter, _SPACE, _TAB, _LINE_FEED, _CARRIAGE_RETURN):
        return None
    if prefix.endswith((b'"', b'" ', b'"\t')):
        return None
    parity_words = np.empty(-(-len(data) // 8), "<u8")
    is_in_quotes = parity_words.view(np.uint8)[: len(data)]
    np.equal(data, _QUOTE, out=is_in_quotes.view(bool))
    _accumulate_parity(parity_words)
    if _may_need_normalization(data, is_in_quotes, delimiter):
        return None
    return _find_last_row_end(data, is_in_quotes)


@kernel
def normalize_rows(data: np.ndarray, delimiter: int, is_in_quotes: bool, max_rows: int) -> int:
    """Return the offset after the last complete row, or after row `max_rows`; 0 if there is none.

    As in Arrow, a quote is significant only at the start of a field. `is_in_quotes` is the state at
    offset 0. `data` (uint8, (n_bytes,)) is modified in place: rows of only empty fields become
    empty lines, which Arrow skips, and an opening quote is moved before any leading spaces.
    """
    position = _skip_quoted_text(data, 0) if is_in_quotes else 0
    row_start = 0
    n_rows = 0
    while n_rows < max_rows:
        while position < len(data):
            byte = data[np.uint64(position)]
            if byte > _QUOTE:  # Fast path: quotes and line ends have byte values up to `_QUOTE`.
                position += 1
            elif byte == _QUOTE and _try_open_quoted_field(data, row_start, position, delimiter):
                quoted_end = _skip_quoted_text(data, position + 1)
                position = (
                    len(data)
                    if _is_unterminated_quote(data, position, quoted_end, delimiter)
                    else quoted_end
                )
            elif _is_line_end(byte):
                break
            else:
                position += 1
        if position == len(data):
            break
        if is_in_quotes or not _erase_row_if_blank(data, row_start, position, delimiter):
            n_rows += 1
        is_in_quotes = False
        position += 1
        row_start = position
    return row_start


@kernel
def has_leading_zeros(data: np.ndarray, delimiter: int) -> bool:
    """Whether a field may have a zero prefix, as in 007 or 0x1F, which Arrow parses as integers.

    `data` is uint8, (n_bytes,).
    """
    delimiter_byte = np.uint8(delimiter)
    has_match = len(data) > 2 and _is_zero_prefixed(data[0], data[1], data[2])
    for position in range(len(data) - 3):
        previous_byte = data[position]
        # `<= _QUOTE` includes line ends, tabs, spaces and the opening quote of a field.
        starts_field = (previous_byte == delimiter_byte) | (previous_byte <= _QUOTE)
        is_prefixed = _is_zero_prefixed(data[position + 1], data[position + 2], data[position + 3])
        has_match |= starts_field & is_prefixed
    return has_match


@kernel
def collapse_whitespace(data: np.ndarray, output: np.ndarray) -> int:
    """Copy `data` to `output` with one space between fields, and return the output length.

    Leading and trailing whitespace is removed from each line. `data` and `output` are uint8,
    (n_bytes,). If a quoted field does not end on its line, return -1 minus the offset of its
    opening quote.
    """
    output_length = 0
    position = 0
    is_line_start = True
    while position < len(data):
        byte = data[position]
        if _is_space_or_tab(byte):
            position += 1
            continue
        token_end = position + 1
        if not _is_line_end(byte):
            if byte == _QUOTE:
                token_end = _skip_quoted_text(data, token_end)
                for index in range(position, token_end):
                    if _is_line_end(data[index]):
                        return -1 - position
            while token_end < len(data) and not (
                _is_space_or_tab(data[token_end]) or _is_line_end(data[token_end])
            ):
                token_end += 1
            if not is_line_start:
                output[output_length] = _SPACE
                output_length += 1
        for index in range(position, token_end):
            output[output_length] = data[index]
            output_length += 1
        is_line_start = _is_line_end(byte)
        position = token_end
    return output_length


@kernel
def has_empty_or_padded_values(data: np.ndarray, offsets: np.ndarray) -> bool:
    """Whether any string of an Arrow array is empty or has leading or trailing whitespace.

    `data` is uint8, (n_bytes,). `offsets` is int32, (n_values + 1,).
    """
    for index in range(len(offsets) - 1):
        start = offsets[index]
        stop = offsets[index + 1]
        if start == stop or data[start] <= _SPACE or data[stop - 1] <= _SPACE:
            return True
    return False


@kernel
def _accumulate_parity(words: np.ndarray) -> None:
    """Replace each byte (0 or 1) by the parity of the prefix sum that ends at it, in place.

    `words` is little-endian uint64, (ceil(n_bytes / 8),), so one step processes eight bytes.
    """
    carry = np.uint64(0)
    for index in range(len(words)):
        # The multiplication adds each byte to all higher bytes of the word.
        prefix_sums = words[index] * _LOW_BIT_MASK
        words[index] = (prefix_sums ^ carry) & _LOW_BIT_MASK
        carry ^= (prefix_sums >> np.uint64(56)) * _LOW_BIT_MASK


@kernel
def _may_need_normalization(data: np.ndarray, is_in_quotes: np.ndarray, delimiter: int) -> bool:
    """Whether `data` contains a quote in the middle of a field, or a row that may be blank.

    `data` and `is_in_quotes` are uint8, (n_bytes,). The loop is branch-free so that it vectorizes.
    """
    delimiter_byte = np.uint8(delimiter)
    has_match = False
    for position in range(len(data) - 2):
        first = data[position]
        second = data[position + 1]
        third = data[position + 2]
        opens_mid_field = (third == _QUOTE) & ~_may_precede_or_follow_quote(second, delimiter_byte)
        closes_mid_field = (second == _QUOTE) & ~_may_precede_or_follow_quote(third, delimiter_byte)
        has_match |= (opens_mid_field | closes_mid_field) & (is_in_quotes[position + 1] == 0)
        has_match |= _may_start_blank_row(first, second, third, delimiter_byte)
    return has_match


@kernel
def _find_last_row_end(data: np.ndarray, is_in_quotes: np.ndarray) -> int:
    """Return the offset after the last unquoted line end, or 0. Both arrays are (n_bytes,)."""
    for position in range(len(data) - 1, -1, -1):
        if _is_line_end(data[position]) and not is_in_quotes[position]:
            return position + 1
    return 0


@inline
def _may_precede_or_follow_quote(byte: int, delimiter: int) -> bool:
    return (byte == delimiter) | (byte == _QUOTE) | _is_line_end(byte)


@inline
def _may_start_blank_row(first: int, second: int, third: int, delimiter: int) -> bool:
    """Whether three consecutive bytes may contain a line end and then an empty first field."""
    is_space = _is_space_or_tab(third)
    has_empty_first_field = _is_line_end(second) & (is_space | (third == delimiter))
    return has_empty_first_field | (
        _is_line_end(first) & (second == _QUOTE) & (is_space | (third == _QUOTE))
    )


@inline
def _is_zero_prefixed(first: int, second: int, third: int) -> bool:
    """Whether three consecutive bytes are "0" and two digits, or start with "0x" or "0X"."""
    are_digits = (second >= _ZERO) & (second <= _NINE) & (third >= _ZERO) & (third <= _NINE)
    return (first == _ZERO) & (
        are_digits | (second == _LOWERCASE_X) | (second == _LOWERCASE_X - _ASCII_CASE_OFFSET)
    )


@inline
def _is_space_or_tab(byte: int) -> bool:
    return (byte == _SPACE) | (byte == _TAB)


@inline
def _is_line_end(byte: int) -> bool:
    return (byte == _LINE_FEED) | (byte == _CARRIAGE_RETURN)


@inline
def _try_open_quoted_field(
    data: np.ndarray, row_start: int, quote_offset: int, delimiter: int
) -> bool:
    """Return whether the quote at `quote_offset` opens a field, ignoring leading spaces.

    If so, move the quote in place to the start of the field, where Arrow recognizes it.
    """
    field_start = quote_offset
    while field_start > row_start and data[field_start - 1] == _SPACE and delimiter != _SPACE:
        field_start -= 1
    if field_start > row_start and data[field_start - 1] != delimiter:
        return False
    data[quote_offset] = _SPACE
    data[field_start] = _QUOTE
    return True


@inline
def _skip_quoted_text(data: np.ndarray, position: int) -> int:
    """Return the offset after the first closing quote at or after `position`, or `len(data)`."""
    while position < len(data):
        position += 1
        if data[position - 1] == _QUOTE:
            if position == len(data) or data[position] != _QUOTE:
                break
            position += 1
    return position


@inline
def _is_unterminated_quote(data: np.ndarray, start: int, stop: int, delimiter: int) -> bool:
    """Whether the last quote of `data[start:stop]` opens a field in a later row.

    This is assumed if the quoted text spans lines and more text directly follows that quote.
    """
    if stop == len(data) or data[stop] == delimiter or data[stop] <= _SPACE:
        return False
    has_line_end = False
    for position in range(start, stop):
        has_line_end |= _is_line_end(data[position])
    return has_line_end


@inline
def _erase_row_if_blank(data: np.ndarray, start: int, stop: int, delimiter: int) -> bool:
    """If all fields of `data[start:stop]` are empty, fill it with newlines and return True."""
    n_quotes = 0
    n_fields = 1
    for position in range(start, stop):
        byte = data[position]
        if byte == delimiter:
            if n_quotes == 1:
                return False
            n_fields += 1
            n_quotes = 0
        elif byte == _QUOTE and n_quotes < 2:
            n_quotes += 1
        elif byte != _SPACE and byte != _TAB:
            return False
    if n_quotes and n_fields == 1:
        return False  # A single "" is a missing value in a one-column table.
    for position in range(start, stop):
        data[position] = _LINE_FEED
    return True
