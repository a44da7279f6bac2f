"""Reader for JSON Lines files, with one object per line."""

import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.json

from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import check_column_count
from dtrees_storage.sources.source import ColumnSpec
from dtrees_storage.sources.text.chunking import TextChunk, TextFile, TextReader
from dtrees_storage.sources.text.type_inference import ENCODING_HINT, RowParseError, parse_strings


class JsonLinesReader(TextReader):
    """Reads a JSON Lines file.

    Arrow parses each chunk with the types inferred so far. If that fails or `missing_values` is
    set, the chunk is parsed with `json.loads` and `parse_strings` instead.
    """

    def __init__(self, file: SourceFile, options: ReadOptions) -> None:
        self._options = options
        self.text_file = TextFile(file, options.encoding)

    @functools.cached_property
    def names(self) -> list[str]:
        """All object keys. This scans the file, because a key may first occur in any line."""
        keys: dict[str, None] = {}
        for chunk in self.text_file.iter_chunks():
            with self.add_line_number_to_errors(chunk):
                keys |= dict.fromkeys(key for record in _iter_records(chunk) for key in record)
            check_column_count(len(keys))
        return list(keys)

    def parse_chunk(
        self, chunk: TextChunk, columns: Sequence[ColumnSpec], batch_bytes: int = 1
    ) -> Iterator[list[pa.Array]]:
        arrays = None
        if not self._options.missing_values:
            with contextlib.suppress(pa.ArrowInvalid):
                arrays = self._parse_with_arrow(chunk, columns)
        if arrays is None:
            records = list(_iter_records(chunk))
            arrays = [
                self._parse_json_values([record.get(column.name) for record in records], column)
                for column in columns
            ]
        yield arrays

    def _parse_with_arrow(self, chunk: TextChunk, columns: Sequence[ColumnSpec]) -> list[pa.Array]:
        schema = pa.schema((column.name, _get_arrow_parse_type(column.dtype)) for column in columns)
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(chunk.data)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(chunk.data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        table.validate(full=True)  # The parser does not check UTF-8.
        arrays = [values.combine_chunks() for values in table.columns]
        return [
            parse_strings(values, column, self._options) if values.type == pa.string() else values
            for column, values in zip(columns, arrays, strict=True)
        ]

    def _parse_json_values(self, values: list[object], column: ColumnSpec) -> pa.Array:
        for row, value in enumerate(values):
            if isinstance(value, list | dict):
                raise RowParseError(
                    row,
                    f"column {column.name!r} is nested, but only scalars are supported. "
                    f"Flatten the column, or exclude it with drop=[{column.name!r}].",
                )
        strings = [
            value if value is None or isinstance(value, str) else json.dumps(value)
            for value in values
        ]
        options = self._options
        if any(isinstance(value, float) for value in values):
            options = replace(options, decimal=None, thousands=None)  # JSON numbers have no locale.
        return parse_strings(pa.array(strings, pa.string()), column, options)


def _get_arrow_parse_type(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_integer(dtype):
        return pa.int64()
    if pa.types.is_floating(dtype):
        return pa.float64()
    return dtype if dtype == pa.bool_() else pa.string()


def _iter_records(chunk: TextChunk) -> Iterator[dict[str, object]]:
    for row, line in enumerate(filter(bytearray.strip, chunk.data.splitlines())):
        try:
            record = json.loads(line.decode())
        except UnicodeDecodeError:
            raise RowParseError(row, f"the text is not valid UTF-8. {ENCODING_HINT}") from None
        except ValueError, RecursionError:
            record = None
        if not isinstance(record, dict):
            raise RowParseError(row, "expected a complete JSON object. Write one object per line.")
        yield record
