"""Reader for CSV, TSV and whitespace-separated files."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dtrees_storage.chunked_arrays import combine_chunks
from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.options import WHITESPACE, ReadOptions
from dtrees_storage.sources.schema import TEXT_DICTIONARY, get_column_type
from dtrees_storage.sources.source import ColumnSpec
from dtrees_storage.sources.text.chunking import TextChunk, TextFile, TextReader
from dtrees_storage.sources.text.dialect import detect_dialect
from dtrees_storage.sources.text.scanning import collapse_whitespace, has_leading_zeros
from dtrees_storage.sources.text.type_inference import (
    ENCODING_HINT,
    MISSING_TOKENS,
    RowParseError,
    normalize_dictionary,
    parse_strings,
)

_TOTALS_LABEL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)
# The minimum number of summands, over all columns, to reject an unlabeled row of totals. Fewer
# values may add up to the last value by chance.
_MIN_SUMMAND_COUNT = 8
_SUM_RELATIVE_TOLERANCE = 1e-4

# Arrow matches null values case-sensitively, so list the common spellings of each token.
_NULL_VALUES = sorted(
    {"NaN", *MISSING_TOKENS, *map(str.upper, MISSING_TOKENS), *map(str.title, MISSING_TOKENS)}
)
_NUMBER_WITH_DOT = re.compile(r"-?\d*\.\d+")
_AMBIGUOUS_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


def _check_no_totals_row(
    columns: Sequence[ColumnSpec],
    arrays: Sequence[pa.Array],
    read_all_batches: Callable[[list[ColumnSpec]], Iterable[list[pa.Array]]],
) -> None:
    """Raise if the last row of `arrays`, the final chunk of a file, is a row of totals.

    `read_all_batches` rereads the entire file, and is called only if a value in the last row may be
    the sum of its column.
    """
    if not len(arrays[0]):
        return
    for column, values in zip(columns, arrays, strict=True):
        is_text = not column.declared_type and get_column_type(values.type) == "text"
        if is_text and _ends_with_totals_label(values):
            raise _make_totals_error(values, column.name, "text")
    candidates = [
        (column, values)
        for column, values in zip(columns, arrays, strict=True)
        if _may_end_with_sum(values)
    ]
    if candidates and not any(column.declared_type for column, _ in candidates):
        last_values = np.array([values[-1].as_py() for _, values in candidates], np.float64)
        n_summands = _count_summands(
            last_values, read_all_batches([column for column, _ in candidates])
        )
        if n_summands.sum() >= _MIN_SUMMAND_COUNT:
            column, values = candidates[n_summands.argmax()]
            raise _make_totals_error(values, column.name, "number")


def _ends_with_totals_label(text: pa.Array) -> bool:
    label = text[-1].as_py() or ""
    is_label = len(text) > 1 and _TOTALS_LABEL.fullmatch(label) is not None
    return is_label and pc.equal(text, label).true_count == 1


def _may_end_with_sum(values: pa.Array) -> bool:
    """Whether the last value's magnitude is at least the sum of all other magnitudes."""
    if not (_has_numeric_type(values) and values[-1].is_valid):
        return False
    magnitudes = np.abs(_to_summable_floats(values))
    return (
        magnitudes[-1] > 0
        and magnitudes[-1] * (1 + _SUM_RELATIVE_TOLERANCE) >= magnitudes[:-1].sum()
    )


def _count_summands(last_values: np.ndarray, batches: Iterable[list[pa.Array]]) -> np.ndarray:
    """Return, per column, the number of non-zero values that sum to its entry in `last_values`.

    `batches` include the last row. The count is 0 if the other rows have a different sum, or fewer
    than 3 non-zero values.
    """
    sums, n_nonzero = np.zeros(len(last_values)), np.zeros(len(last_values), np.int64)
    for arrays in batches:
        for index, values in enumerate(arrays):
            if _has_numeric_type(values):
                numbers = _to_summable_floats(values)
                sums[index] += numbers.sum()
                n_nonzero[index] += np.count_nonzero(numbers)
    is_total = np.isclose(sums - last_values, last_values, rtol=_SUM_RELATIVE_TOLERANCE, atol=0)
    return np.where(is_total & (n_nonzero > 3), n_nonzero - 1, 0)


def _has_numeric_type(values: pa.Array) -> bool:
    return pa.types.is_integer(values.type) or pa.types.is_floating(values.type)


def _to_summable_floats(values: pa.Array) -> np.ndarray:
    """Convert to float64, replacing missing values and values that could overflow a sum by 0."""
    numbers = values.to_numpy(zero_copy_only=False).astype(np.float64)
    return np.where(np.abs(numbers) < 1e290, numbers, 0)


def _make_totals_error(values: pa.Array, name: str, column_type: str) -> RowParseError:
    return RowParseError(
        len(values) - 1,
        f"{values[-1].as_py()!r} in column {name!r} looks like a row of totals. Remove the row, "
        f"or keep it as data with column_types={{{name!r}: {column_type!r}}}.",
    )


class CsvReader(TextReader):
    """Reads a CSV, TSV or whitespace-separated file.

    Arrow parses each chunk with the types inferred so far. If that fails, the fields are read as
    strings and converted by `parse_strings`.
    """

    def __init__(self, file: SourceFile, options: ReadOptions) -> None:
        self._options = options
        self._dialect = dialect = detect_dialect(TextFile(file, options.encoding), options)
        self._column_indices = {name: index for index, name in enumerate(dialect.names)}
        self.names = dialect.names
        # Whitespace-separated files have one row per line. Runs of whitespace are collapsed to one
        # space before parsing.
        is_whitespace = dialect.delimiter == WHITESPACE
        self._delimiter = " " if is_whitespace else dialect.delimiter
        field_delimiter = None if is_whitespace else dialect.delimiter
        self.text_file = TextFile(file, options.encoding, field_delimiter, dialect.data_offset)

    def get_types(self, columns: Sequence[ColumnSpec]) -> list[pa.DataType]:
        types = super().get_types(columns)
        has_separator_option = self._options.decimal or self._options.thousands
        if self._dialect.delimiter != "," and not has_separator_option:
            new_float_names = [
                column.name
                for column, dtype in zip(columns, types, strict=True)
                if dtype == pa.float64() and column.dtype != pa.float64()
            ]
            self._check_decimal_separator(new_float_names)
        return types

    def parse_chunk(
        self, chunk: TextChunk, columns: Sequence[ColumnSpec], batch_bytes: int = 1
    ) -> Iterator[list[pa.Array]]:
        arrays = self._parse_columns(chunk, columns)
        if chunk.is_last:
            _check_no_totals_row(columns, arrays, self._read_all_batches)
        yield arrays

    def _read_all_batches(self, columns: Sequence[ColumnSpec]) -> Iterator[list[pa.Array]]:
        for chunk in self.text_file.iter_chunks():
            with self.add_line_number_to_errors(chunk):
                yield self._parse_columns(chunk, columns)

    def _parse_columns(self, chunk: TextChunk, columns: Sequence[ColumnSpec]) -> list[pa.Array]:
        if self._dialect.delimiter == WHITESPACE:
            chunk = chunk._replace(data=_collapse_whitespace(chunk.data))
        try:
            arrays = self._parse_with_arrow(chunk, columns, self._get_parse_types(chunk, columns))
        except pa.ArrowInvalid:
            arrays = self._read_as_strings(chunk, columns)
        return list(map(self._parse_text_column, arrays, columns, strict=True))

    def _parse_text_column(self, values: pa.Array, column: ColumnSpec) -> pa.Array:
        if values.type == TEXT_DICTIONARY:
            return normalize_dictionary(values, self._options)
        if values.type == pa.string():
            return parse_strings(values, column, self._options)
        return values

    def _get_parse_types(
        self, chunk: TextChunk, columns: Sequence[ColumnSpec]
    ) -> list[pa.DataType]:
        """Return the type as which Arrow should parse each column.

        The type is string if Arrow's conversion could differ from that of `parse_strings`.
        """
        options = self._options
        if options.missing_values or options.decimal == "," or options.thousands:
            return [pa.string()] * len(columns)
        has_zero_padding = has_leading_zeros(
            np.frombuffer(chunk.data, np.uint8), ord(self._delimiter)
        )
        return [
            _get_parse_type(column.dtype, has_zero_padding, options.date_format)
            for column in columns
        ]

    def _read_as_strings(self, chunk: TextChunk, columns: Sequence[ColumnSpec]) -> list[pa.Array]:
        """Read all fields as strings, and convert Arrow's errors to RowParseError."""
        try:
            return self._parse_with_arrow(chunk, columns, [pa.string()] * len(columns))
        except pa.ArrowInvalid as error:
            row_match = re.search(r"Row #(\d+)", str(error))
            row = int(row_match[1]) - 1 if row_match else 0
            if "UTF8" in str(error):
                raise RowParseError(row, f"the text is not valid UTF-8. {ENCODING_HINT}") from None
            count_match = re.search(r"Expected (\d+) columns, got (\d+)", str(error))
            n_fields = count_match[2] if count_match else "too many"
            raise RowParseError(
                row,
                f"the row has {n_fields} fields, but the file has {len(self.names)} columns. "
                f"Correct or remove the row, quote fields that contain {self._delimiter!r}, or "
                "check delimiter= and skip_rows=.",
            ) from None

    def _parse_with_arrow(
        self, chunk: TextChunk, columns: Sequence[ColumnSpec], types: Sequence[pa.DataType]
    ) -> list[pa.Array]:
        selected_types = {
            self._column_indices[column.name]: dtype
            for column, dtype in zip(columns, types, strict=True)
        }
        # Trailing delimiters create unnamed fields, which are read to verify that they are empty.
        trailing_types = dict.fromkeys(range(len(self.names), self._dialect.n_fields), pa.string())
        arrays = _read_csv(
            chunk.data, self._delimiter, self._dialect.n_fields, selected_types | trailing_types
        )
        for values in arrays[len(columns) :]:
            if (row := pc.index(pc.equal(pc.utf8_trim_whitespace(values), ""), False).as_py()) >= 0:
                reason = "there is a value after the last column"
                raise RowParseError(row, f"{reason}. Remove the value, or add a column name.")
        return arrays[: len(columns)]

    def _check_decimal_separator(self, names: Sequence[str]) -> None:
        """Raise if every dot in the sample could be a thousands separator, as in 1.234."""
        rows = [
            fields for fields in self._dialect.sample_rows if len(fields) == self._dialect.n_fields
        ]
        numbers_with_dot = [
            value for fields in rows for value in fields if _NUMBER_WITH_DOT.fullmatch(value)
        ]
        if not all(map(_AMBIGUOUS_THOUSANDS.fullmatch, numbers_with_dot)):
            return
        for name in names:
            values = (fields[self._column_indices[name]] for fields in rows)
            for value in filter(_NUMBER_WITH_DOT.fullmatch, values):
                raise ValueError(
                    f"In column {name!r}, the dot of {value!r} could be a decimal or a thousands "
                    "separator. Pass decimal='.' or thousands='.'."
                )


def _collapse_whitespace(data: bytearray) -> bytearray:
    data = data.replace(b'\\"', b'""')  # R's write.table escapes a quote with a backslash.
    output = bytearray(len(data))
    length = collapse_whitespace(np.frombuffer(data, np.uint8), np.frombuffer(output, np.uint8))
    if length < 0:
        row = sum(1 for line in data[:-length].splitlines() if line.strip()) - 1
        raise RowParseError(row, "a quote is not closed. Add the closing quote on the same line.")
    return output[:length]


def _get_parse_type(
    dtype: pa.DataType, has_zero_padding: bool, date_format: str | None
) -> pa.DataType:
    """Return the type as which Arrow should parse a column whose inferred type is `dtype`.

    `has_zero_padding` means that the chunk may contain a zero-padded ID such as "007", which Arrow
    would parse as the integer 7.
    """
    if dtype == pa.string():
        return TEXT_DICTIONARY
    if pa.types.is_floating(dtype):
        return pa.float64()
    if pa.types.is_integer(dtype):
        return pa.string() if has_zero_padding else pa.int64()
    is_iso_datetime = (dtype == pa.date32() or pa.types.is_timestamp(dtype)) and not date_format
    return dtype if is_iso_datetime or dtype == pa.bool_() else pa.string()


def _read_csv(
    data: bytearray, delimiter: str, n_fields: int, types_by_index: Mapping[int, pa.DataType]
) -> list[pa.Array]:
    names = list(map(str, range(n_fields)))
    types_by_name = {str(index): dtype for index, dtype in types_by_index.items()}
    table = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(data)),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            column_types=types_by_name,
            include_columns=list(types_by_name),
            null_values=_NULL_VALUES,
            true_values=["true", "True", "TRUE"],
            false_values=["false", "False", "FALSE"],
        ),
    )
    return list(map(combine_chunks, table.columns))
