"""Detect the delimiter and the header of a CSV or whitespace-separated file.

Ambiguous input raises a ValueError that names the option which resolves it.
"""

import codecs
import contextlib
import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dtrees_storage.sources.options import WHITESPACE, ReadOptions
from dtrees_storage.sources.schema import MAX_ROW_BYTES
from dtrees_storage.sources.tables import make_default_names
from dtrees_storage.sources.text.chunking import HEAD_BYTES, TextFile
from dtrees_storage.sources.text.type_inference import ENCODING_HINT, MISSING_TOKENS

_WHITESPACE_FIELD = re.compile(r'"(?:[^"]|"")*"[^ \t]*|[^ \t]+')
_NUMBER = re.compile(r"[-+]?(?:[.,]?\d+(?:[.,]\d*)*(?:e[-+]?\d+)?|inf)", re.IGNORECASE)
_LIBSVM_LINE = re.compile(r"[-+\d.e]+(?:\s+(?:qid|\d+):[-+\d.e]+)+\s*(?:#.*)?", re.IGNORECASE)
_COMMENT_PREFIX = re.compile(r"[ \t]*#[ \t]*")
_PADDING = re.compile(r"\S[ \t]{2,}\S")
_WHITESPACE_HINT = r"Pass delimiter='\s+' for a table, or delimiter=',' for one column of text."
_DELIMITERS = ",;\t|"
_MAX_SAMPLE_ROWS = 50
_MIN_SAMPLE_LINES = 4
# A number, date, time or boolean. Such a value is unlikely to be a column name.
_NON_TEXT_VALUE = re.compile(r"[-+]?[.,]?\d[\d.,:/ T+-]*(e[-+]?\d+)?Z?|true|false", re.IGNORECASE)
_EXCEL_SEP_DIRECTIVE = re.compile(rb'"?sep=([ -~\t])"?[\r\n]+')
_HTML_START = re.compile(r"\s*<(!doctype html|html)[\s>]", re.IGNORECASE)
_UNDERLINE = re.compile(r"[-= \t]*(---|===)[-=\s]*")
# NUL, or a byte that is not valid UTF-8 and was decoded with errors="surrogateescape".
_INVALID_CHARACTER = re.compile("[\0\udc80-\udcff]")


class _WhitespaceLine(NamedTuple):
    text: str
    fields: list[str]


def _split_on_whitespace(lines: Sequence[str]) -> list[list[str]]:
    """Return the unquoted fields of each line, with `_adjust_header` applied to the header."""
    parsed_lines = _parse_whitespace_lines(lines)
    if nonblank_lines := [line for line in parsed_lines if line.fields]:
        nonblank_lines[0].fields[:] = _adjust_header(nonblank_lines[0], nonblank_lines[1:])
    return [list(map(_unquote, line.fields)) for line in parsed_lines]


def _is_whitespace_table(
    lines: Sequence[str], is_csv_expected: bool, has_other_delimiter: bool
) -> bool:
    """Whether the sample `lines` have several whitespace-separated columns.

    Raise ValueError if that is ambiguous. `is_csv_expected` means that the file has a CSV extension
    and `column_names` is None. `has_other_delimiter` means that one of `_DELIMITERS` splits most
    rows, but not the first, into the same number of fields. The file may then be a CSV table below
    a title line, so weak evidence for whitespace is ignored.
    """
    parsed_lines = [line for line in _parse_whitespace_lines(lines) if line.fields]
    if not parsed_lines:
        return False
    header, rows = parsed_lines[0], parsed_lines[1:] or parsed_lines
    if all(_LIBSVM_LINE.fullmatch(line.text.strip()) for line in parsed_lines):
        raise ValueError("The lines have the form 'label index:value ...'. Pass format='libsvm'.")
    n_fields = _get_modal_field_count(rows)
    regular_rows = [row for row in rows if len(row.fields) == n_fields]
    if n_fields < 2 or any(
        re.search("^[,;|]|[,;|]$", field) for row in rows for field in row.fields
    ):
        return False
    n_padded_rows = sum(bool(_PADDING.search(row.text)) for row in rows)
    is_padded = 2 * n_padded_rows > len(rows) and bool(_PADDING.search(header.text))
    n_numeric_columns = sum(_is_numeric_column(regular_rows, index) for index in range(n_fields))
    is_quoted = any(field.startswith('"') for field in regular_rows[0].fields)
    if len(_adjust_header(header, rows)) != n_fields:
        # The first line may be a title if the rows are entirely numeric, or if the second line has
        # no number and so may be the header. Otherwise each row may be a single value, such as the
        # date "2 January 2024".
        may_have_title = n_numeric_columns == n_fields or not any(
            map(_NUMBER.fullmatch, rows[0].fields)
        )
        if not has_other_delimiter and (is_padded or (n_numeric_columns > 1 and may_have_title)):
            raise ValueError(
                f"The first line has {len(header.fields)} whitespace-separated fields, but the "
                f"rows have {n_fields}. Skip a title with skip_rows=, and quote values that "
                "contain spaces; or pass delimiter=',' for one column of text."
            )
        return False
    if _is_aligned([header, *regular_rows]) or is_padded:
        return True
    if n_numeric_columns > 1 or (is_quoted and header.text.lstrip().startswith('"')):
        return True
    if has_other_delimiter or not n_numeric_columns or len(regular_rows) < len(rows):
        return False
    if is_csv_expected:
        # The header "loan term" with the row "36 months" is one column, but "name age" with
        # "Ann 31" is two, and the two cases cannot be distinguished.
        raise ValueError(
            f"The spaces in {rows[0].text[:60]!r} could separate columns. {_WHITESPACE_HINT}"
        )
    return True


def _parse_whitespace_lines(lines: Sequence[str]) -> list[_WhitespaceLine]:
    # R's write.table escapes a quote with a backslash.
    texts = (line.rstrip("\r\n").replace('\\"', '""') for line in lines)
    return [_WhitespaceLine(text, _WHITESPACE_FIELD.findall(text)) for text in texts]


def _unquote(field: str) -> str:
    is_quoted = len(field) > 1 and field[0] == field[-1] == '"'
    return field[1:-1].replace('""', '"').strip() if is_quoted else field


def _get_modal_field_count(rows: Sequence[_WhitespaceLine | _SampleRow]) -> int:
    """Return the most frequent field count, or 0 if there are no rows."""
    return Counter(len(row.fields) for row in rows).most_common(1)[0][0] if rows else 0


def _adjust_header(header: _WhitespaceLine, rows: Sequence[_WhitespaceLine]) -> list[str]:
    """Return the fields of `header`, adjusted to the field count of `rows` if possible.

    The "#" that `np.savetxt` writes before a header is removed. R and pandas write no name for the
    column of row labels, so an empty name is inserted.
    """
    n_fields = _get_modal_field_count(rows)
    if prefix := _COMMENT_PREFIX.match(header.text):
        fields = _WHITESPACE_FIELD.findall(header.text, prefix.end())
        if len(fields) == n_fields:
            return fields
    if len(header.fields) == n_fields - 1 and _has_row_labels(header, rows):
        return ['""', *header.fields]
    return header.fields


def _has_row_labels(header: _WhitespaceLine, rows: Sequence[_WhitespaceLine]) -> bool:
    """Whether the first field of each row is a label, rather than the start of a longer value."""
    labels = [row.fields[0] for row in rows]
    if len(set(labels)) < len(labels):
        return False
    if all(line.fields[0].startswith('"') for line in (header, *rows)):
        return True
    if len(header.fields) > 1 and labels == list(map(str, range(1, len(rows) + 1))):
        return True
    # In a printed table, the header is indented past the row labels. A right-aligned header above
    # values like "New York" is indented too, so also require padded or integer labels.
    indent = len(header.text) - len(header.text.lstrip())
    if any(row.text.index(row.fields[0]) + len(row.fields[0]) > indent for row in rows):
        return False
    is_padded = any(re.match(r"\s*\S+\s{2}", row.text) for row in rows)
    return is_padded or all(map(str.isdecimal, labels))


def _is_numeric_column(rows: Sequence[_WhitespaceLine], index: int) -> bool:
    """Whether more than half of the non-missing values in column `index` are numbers."""
    values = [row.fields[index] for row in rows if row.fields[index].lower() not in MISSING_TOKENS]
    return 2 * sum(bool(_NUMBER.fullmatch(value)) for value in values) > len(values)


def _is_aligned(lines: Sequence[_WhitespaceLine]) -> bool:
    """Whether padding makes the last fields of all lines start, or end, at the same offset."""
    texts = [line.text.rstrip() for line in lines]
    last_field_starts = {
        len(text) - len(line.fields[-1]) for text, line in zip(texts, lines, strict=True)
    }
    is_last_field_aligned = len(last_field_starts) == 1 or len(set(map(len, texts))) == 1
    return is_last_field_aligned and any(map(_PADDING.search, texts))


class CsvDialect(NamedTuple):
    delimiter: str
    names: list[str]
    n_fields: int  # Field count per row. Exceeds `len(names)` if rows have trailing delimiters.
    data_offset: int  # The byte offset of the first data row.
    sample_rows: list[list[str]]  # The fields of the first data rows.


class _SampleRow(NamedTuple):
    fields: list[str]
    line_number: int  # 1-based number of the row's last line.


def detect_dialect(text_file: TextFile, options: ReadOptions) -> CsvDialect:
    """Detect the delimiter, the column names and the data offset from the first lines."""
    lines, data_offset = _read_head_lines(text_file, options.skip_rows)
    delimiter, n_skipped_lines = options.delimiter, options.skip_rows
    if lines and (sep_directive := _EXCEL_SEP_DIRECTIVE.fullmatch(lines[0])):
        delimiter = delimiter or sep_directive[1].decode()
        data_offset, n_skipped_lines = data_offset + len(lines.pop(0)), n_skipped_lines + 1
    decoded_lines = [line.decode(errors="surrogateescape") for line in lines]
    if decoded_lines and "\0" in decoded_lines[0]:
        raise ValueError(
            f"The file is not UTF-8 text. {ENCODING_HINT} For a binary file, pass format=."
        )
    if delimiter is None and _HTML_START.match("".join(decoded_lines[:_MIN_SAMPLE_LINES])):
        raise ValueError(
            "The file is an HTML page, such as a directory index or login form. Pass a data file."
        )
    if delimiter is None:
        delimiter = _detect_delimiter(
            decoded_lines, options, text_file.file.extension_format == "csv"
        )
    elif delimiter == " " and _has_padded_rows(decoded_lines):
        delimiter = WHITESPACE
    rows = _split_rows(decoded_lines, delimiter)
    if not rows:
        if any(line.strip(f'{delimiter}" \t\r\n') for line in decoded_lines):
            raise ValueError("The first row is too long to be a header. Check skip_rows.")
        return CsvDialect(delimiter, [], 0, data_offset, [])
    second_line = decoded_lines[rows[1].line_number - 1] if rows[1:] else ""
    if delimiter == WHITESPACE and _UNDERLINE.fullmatch(second_line):
        # Treat a line of "-" or "=" characters below the header as part of the header.
        rows[:2] = [rows[0]._replace(line_number=rows[1].line_number)]
    if options.header is None and options.column_names is None:
        _check_no_title_row(rows, n_skipped_lines)
        if not _has_text_above_numbers(rows[0].fields, rows[1:]):
            _check_header_is_not_data(rows)
            _check_no_second_header(rows, n_skipped_lines)
    header = rows.pop(0) if _has_header(rows[0].fields, options) else None
    if header:
        data_offset += sum(map(len, lines[: header.line_number]))
    sample_rows, n_fields = [row.fields for row in rows], _get_modal_field_count(rows)
    names = _resolve_column_names(header, sample_rows, n_fields, options)
    return CsvDialect(delimiter, names, max(len(names), n_fields), data_offset, sample_rows)


def _read_head_lines(text_file: TextFile, skip_rows: int) -> tuple[list[bytes], int]:
    """Return the first complete lines after `skip_rows`, and the offset at which they start."""
    n_bytes = HEAD_BYTES // 4
    while True:
        head = text_file.read_head(n_bytes)
        head_without_bom = head.removeprefix(codecs.BOM_UTF8)
        lines = head_without_bom.splitlines(keepends=True)
        if len(head) < n_bytes:
            break
        lines.pop()  # The last line may be incomplete.
        n_nonblank = sum(1 for line in lines[skip_rows:] if line.strip(b",;| \t\r\n"))
        if n_nonblank >= _MIN_SAMPLE_LINES or (n_nonblank and n_bytes > MAX_ROW_BYTES):
            break
        if n_bytes > MAX_ROW_BYTES:
            raise ValueError(f"No row ends within the limit of {MAX_ROW_BYTES:,} bytes.")
        n_bytes *= 4
    return lines[skip_rows:], len(head) - len(head_without_bom) + sum(map(len, lines[:skip_rows]))


def _split_rows(lines: Sequence[str], delimiter: str) -> list[_SampleRow]:
    """Parse the first `_MAX_SAMPLE_ROWS` non-blank rows."""
    if delimiter == WHITESPACE:
        numbered_fields = enumerate(_split_on_whitespace(_take_sample_lines(lines)), start=1)
        return [
            _SampleRow(fields, line_number) for line_number, fields in numbered_fields if fields
        ]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    all_rows = (_SampleRow(list(map(str.strip, fields)), reader.line_num) for fields in reader)
    rows: list[_SampleRow] = []
    with contextlib.suppress(csv.Error):  # Stop at a field that exceeds `csv.field_size_limit`.
        rows.extend(
            itertools.islice((row for row in all_rows if any(row.fields)), _MAX_SAMPLE_ROWS)
        )
    return rows


def _take_sample_lines(lines: Sequence[str]) -> Sequence[str]:
    """Truncate `lines` to at most `_MAX_SAMPLE_ROWS` non-blank lines, keeping blank lines."""
    nonblank_indices = (index for index, line in enumerate(lines) if line.strip())
    return lines[: next(itertools.islice(nonblank_indices, _MAX_SAMPLE_ROWS, None), None)]


def _has_padded_rows(lines: Sequence[str]) -> bool:
    """Whether the field count is constant with the delimiter WHITESPACE, but varies with " "."""
    space_field_counts, whitespace_field_counts = (
        {len(row.fields) for row in _split_rows(lines, delimiter)}
        for delimiter in (" ", WHITESPACE)
    )
    return len(whitespace_field_counts) == 1 < len(space_field_counts)


def _detect_delimiter(lines: Sequence[str], options: ReadOptions, has_csv_extension: bool) -> str:
    """Return the candidate in `_DELIMITERS` with the highest score, or WHITESPACE.

    Candidates are ranked first by whether they split both the first row and the other rows, then by
    the fraction of rows with the modal field count. The fallback for a single column is ",".
    """
    scores = {}
    sample_text = "".join(lines[: 4 * _MAX_SAMPLE_ROWS])
    for delimiter in filter(sample_text.__contains__, _DELIMITERS):
        rows = _split_rows(lines, delimiter)
        n_fields = _get_modal_field_count(rows[1:] or rows)
        if n_fields > 1 or (rows and len(rows[0].fields) > 1):
            n_regular_rows = sum(len(row.fields) == n_fields > 1 for row in rows)
            scores[delimiter] = (
                len(rows[0].fields) > 1 and n_fields > 1,
                n_regular_rows / len(rows),
            )
    best_delimiters = [
        delimiter for delimiter, score in scores.items() if score == max(scores.values())
    ]
    splits_header, regular_fraction = max(scores.values(), default=(False, 0.0))
    names = options.column_names
    skip_whitespace_detection = options.thousands == " " or (names is not None and len(names) == 1)
    if not (splits_header or skip_whitespace_detection):
        is_csv_expected = has_csv_extension and names is None
        if _is_whitespace_table(_take_sample_lines(lines), is_csv_expected, regular_fraction > 0.5):
            return WHITESPACE
    if len(best_delimiters) > 1:
        raise ValueError(
            f"Each of {best_delimiters} could be the delimiter. Choose with delimiter=."
        )
    return best_delimiters[0] if best_delimiters else ","


def _find_nonempty_indices(rows: Sequence[list[str]], n_fields: int) -> set[int]:
    """Return the column indices that are non-empty in any row with exactly `n_fields` fields."""
    regular_rows = (fields for fields in rows if len(fields) == n_fields)
    return {index for fields in regular_rows for index, field in enumerate(fields) if field}


def _check_no_title_row(rows: Sequence[_SampleRow], n_skipped_lines: int) -> None:
    """Raise if the first row has an empty or absent field in a column that contains data.

    Column 0 is exempt, because pandas writes no name for an unnamed index.
    """
    data_rows = [row.fields for row in rows[1:]]
    required_indices = _find_nonempty_indices(data_rows, _get_modal_field_count(rows[1:])) - {0}
    complete_rows = (
        row
        for row in rows
        if required_indices <= _find_nonempty_indices([row.fields], len(row.fields))
    )
    first_complete_row = next(complete_rows, None)
    if first_complete_row is not rows[0]:
        skip_rows = (
            n_skipped_lines + first_complete_row.line_number - 1 if first_complete_row else "N"
        )
        raise ValueError(
            f"Line {n_skipped_lines + rows[0].line_number} ({_format_row(rows[0])}) does not name "
            f"every column. If a title precedes the header, pass skip_rows={skip_rows}. Otherwise "
            "pass header=True, header=False or the correct delimiter=."
        )


def _get_non_missing_values(rows: Sequence[_SampleRow], index: int) -> list[str]:
    fields = (row.fields[index] for row in rows if index < len(row.fields))
    return [field for field in fields if field.lower() not in MISSING_TOKENS]


def _has_text_above_numbers(first_row: list[str], rows: Sequence[_SampleRow]) -> bool:
    """Whether a column has text in `first_row`, but mostly `_NON_TEXT_VALUE` matches in `rows`."""
    for index, name in enumerate(first_row):
        column_values = _get_non_missing_values(rows, index)
        is_text = name.lower() not in MISSING_TOKENS and not _NON_TEXT_VALUE.fullmatch(name)
        n_non_text = sum(bool(_NON_TEXT_VALUE.fullmatch(field)) for field in column_values)
        if is_text and 2 * n_non_text > len(column_values):
            return True
    return False


def _check_header_is_not_data(rows: Sequence[_SampleRow]) -> None:
    """Raise if the first row appears to be data.

    This is the case if one of its values matches `_NON_TEXT_VALUE`, or if at least half of its
    values recur in their columns.
    """
    first_row, data_rows = rows[0].fields, rows[1:]
    n_repeated = sum(
        name in _get_non_missing_values(data_rows, index) for index, name in enumerate(first_row)
    )
    if any(map(_NON_TEXT_VALUE.fullmatch, first_row)) or 2 * n_repeated >= len(first_row):
        raise ValueError(
            f"The first row ({_format_row(rows[0])}) looks like data, not like a header. Pass "
            "header=False or column_names=[...]; or header=True if the row is a header."
        )


def _check_no_second_header(rows: Sequence[_SampleRow], n_skipped_lines: int) -> None:
    """Raise if the second row resembles a header, which suggests that the first row is a title."""
    if len(rows) < _MAX_SAMPLE_ROWS // 2 or any(map(_NON_TEXT_VALUE.fullmatch, rows[1].fields)):
        return
    n_header_like = 0
    for index, name in enumerate(rows[1].fields):
        column_values = Counter(_get_non_missing_values(rows[2:], index))
        if name in column_values or name.lower() in MISSING_TOKENS:
            return
        # `name` occurs only once, whereas every other value of the column occurs 3 or more times.
        n_header_like += min(column_values.values(), default=0) > 2
    if n_header_like > 1:
        line_number = n_skipped_lines + rows[1].line_number
        raise ValueError(
            f"Line {line_number} ({_format_row(rows[1])}) also looks like a header. If a title "
            f"precedes it, pass skip_rows={line_number - 1}; if it is data, pass header=True."
        )


def _has_header(first_row: list[str], options: ReadOptions) -> bool:
    if options.header is not None:
        return options.header
    return options.column_names is None or first_row == list(options.column_names)


def _resolve_column_names(
    header: _SampleRow | None, sample_rows: list[list[str]], n_fields: int, options: ReadOptions
) -> list[str]:
    n_used_fields = max(_find_nonempty_indices(sample_rows, n_fields), default=-1) + 1
    if options.column_names is not None:
        names = list(options.column_names)
    elif header is None:
        names = make_default_names(n_fields)
    else:
        if _INVALID_CHARACTER.search("".join(header.fields)):
            raise ValueError(f"The header is not valid UTF-8. {ENCODING_HINT}")
        names = [unicodedata.normalize("NFC", field) for field in header.fields]
        while len(names) > n_used_fields and not names[-1]:
            names.pop()
        names = [name or f"Unnamed: {index}" for index, name in enumerate(names)]
    if len(names) < n_used_fields:
        raise ValueError(
            f"Rows have {n_used_fields} fields but there are {len(names)} column names. "
            "Check column_names=[...], skip_rows= and delimiter=."
        )
    return names


def _format_row(row: _SampleRow) -> str:
    return ", ".join(repr(field[:30]) for field in row.fields[:4])
