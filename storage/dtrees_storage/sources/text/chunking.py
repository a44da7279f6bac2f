"""Chunked reading of text files, and the base class of the text readers."""

import codecs
import contextlib
import lzma
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.schema import MAX_ROW_BYTES, MAX_VALUE_BYTES, promote_type
from dtrees_storage.sources.source import ColumnSpec, Span, split_into_spans
from dtrees_storage.sources.text.scanning import find_normalized_rows_end, normalize_rows
from dtrees_storage.sources.text.type_inference import (
    RowParseError,
    find_numeric_text,
    format_text_type_hint,
    may_contain_numbers,
)

HEAD_BYTES = 2**18  # Size of the sample from which dialects and types are inferred.

# The maximum number of bytes to search for a row boundary. The window must be able to contain the
# longest quoted field, whose size can double when its quotes are escaped.
_MAX_WINDOW_BYTES = HEAD_BYTES + 2 * MAX_VALUE_BYTES
_ASSUMED_COMPRESSION_RATIO = 5
_LINE_END = re.compile(rb"[\r\n]")

_CHUNK_BYTES = 2**21  # Larger chunks exceed the CPU cache and parse no faster.
_CHUNK_BYTES_PER_COLUMN = 2**12  # Amortizes the per-column overhead in wide files.
# The chunk size is `batch_bytes` divided by this factor, because parsing keeps the raw text, the
# parsed fields and the columns in memory at the same time.
_PARSING_MEMORY_FACTOR = 2
_STRING_TYPE = pa.string()


class TextChunk(NamedTuple):
    offset: int  # The byte offset of `data` in the decompressed UTF-8 text.
    data: bytearray  # Complete rows, each with a line terminator.
    is_last: bool  # Whether the chunk ends the file.


#: Maps a column name to the first chunk of the file and the column's values in that chunk.
type _FirstChunkCache = dict[str, tuple[TextChunk, pa.Array]]


@dataclass(frozen=True)
class TextFile:
    """A possibly compressed text file, read as UTF-8. Offsets refer to the UTF-8 bytes."""

    file: SourceFile
    encoding: str
    delimiter: str | None = None  # Set for CSV, where quoted fields may contain newlines.
    start: int = 0  # Offset of the first data row.

    def read_head(self, n_bytes: int) -> bytes:
        with self._open_at(0) as stream:
            return stream.read(n_bytes)

    def plan_spans(self) -> list[Span]:
        """Split the file at arbitrary byte offsets, which `iter_chunks` aligns to row starts.

        A compressed or non-UTF-8 file is not seekable, so it has a single span.
        """
        if self._is_seekable:
            return split_into_spans(self.file.size, self.file.size)
        ratio = _ASSUMED_COMPRESSION_RATIO if self.file.compression else 1
        return [Span(0, self.file.size, self.file.size * ratio)]

    def iter_chunks(
        self, span: Span | None = None, chunk_bytes: int = HEAD_BYTES
    ) -> Generator[TextChunk]:
        """Yield the rows of `span`, or of the entire file if it is None."""
        offset, stop = self._find_span_offsets(span) if span else (self.start, None)
        data = bytearray()
        with self._open_at(offset) as stream:
            new_bytes = _read_bounded(stream, chunk_bytes, offset, stop)
            while new_bytes:
                data += new_bytes
                # Grow geometrically, so that rescanning a long row takes linear time in total.
                n_bytes = max(chunk_bytes, len(data) - len(new_bytes))
                new_bytes = _read_bounded(stream, n_bytes, offset + len(data), stop)
                if offset == 0 and data.startswith(codecs.BOM_UTF8):
                    offset, data = len(codecs.BOM_UTF8), data[len(codecs.BOM_UTF8) :]
                if not new_bytes:
                    data += b"\n"
                rows_end = self._find_last_row_end(data)
                # `data` cannot be resized while a profiler holds a frame that has a view of it.
                data, remainder = data[:rows_end], data[rows_end:]
                if data:
                    yield TextChunk(offset, data, not new_bytes and stop is None)
                offset, data = offset + rows_end, remainder
                if len(data) > (MAX_ROW_BYTES if new_bytes else 0):
                    raise ValueError(
                        f"Line {self.find_line_number(offset)} opens a quote that is never "
                        f"closed, or exceeds the limit of {MAX_ROW_BYTES:,} bytes. Close the "
                        "quote or shorten the row."
                    )

    def find_rows_end(
        self, data: bytearray, max_rows: int = 2**62, is_in_quotes: bool = False
    ) -> int:
        """Return the offset after the last complete row.

        For CSV, `normalize_rows` modifies `data` in place. `max_rows` and `is_in_quotes` apply only
        to CSV.
        """
        if self.delimiter is None:
            return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        array = np.frombuffer(data, np.uint8)
        return normalize_rows(array, ord(self.delimiter), is_in_quotes, max_rows)

    def _find_last_row_end(self, data: bytearray) -> int:
        """Return the result of `find_rows_end`, using the vectorized CSV scan if possible."""
        array = np.frombuffer(data, np.uint8)
        rows_end = self.delimiter and find_normalized_rows_end(array, ord(self.delimiter))
        return rows_end or self.find_rows_end(data)

    def find_row_line_number(self, chunk: TextChunk, row: int) -> int:
        """Return the 1-based line number at which row index `row` of `chunk` ends.

        Blank lines do not count as rows.
        """
        if self.delimiter is not None:
            return self.find_line_number(chunk.offset + self.find_rows_end(chunk.data, row + 1) - 1)
        line_ends = [line.end() for line in re.finditer(rb"\S[^\r\n]*", chunk.data)]
        return self.find_line_number(chunk.offset + line_ends[row])

    def find_line_number(self, offset: int) -> int:
        """Return the 1-based line number at `offset`.

        This rereads the file, so use it only for error messages.
        """
        line_number, last_byte = 1, b""
        with self._open_at(0) as stream:
            while offset and (data := stream.read(min(offset, HEAD_BYTES))):
                line_number += (
                    data.count(b"\n") + data.count(b"\r") - (last_byte + data).count(b"\r\n")
                )
                offset, last_byte = offset - len(data), data[-1:]
        return line_number

    @property
    def _is_utf8(self) -> bool:
        return codecs.lookup(self.encoding).name in ("utf-8", "utf-8-sig")

    @property
    def _is_seekable(self) -> bool:
        return self._is_utf8 and not self.file.compression

    @contextlib.contextmanager
    def _open_at(self, offset: int) -> Iterator[pa.NativeFile]:
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(self.file.open())
            if self._is_seekable:
                stream.seek(min(offset, self.file.size))
                yield stream
                return
            stream = stack.enter_context(_open_decompressed(stream, self.file.compression))
            if not self._is_utf8:
                stream = pa.transcoding_input_stream(stream, self.encoding, "utf-8")
            stream.read(offset)
            yield stream

    def _find_span_offsets(self, span: Span) -> tuple[int, int | None]:
        """Return the start and stop offsets of the rows of `span`. A stop of None means EOF.

        Adjacent spans compute the same boundary independently. A span without a row boundary is
        empty, and its rows belong to the preceding span.
        """
        start = self._find_row_boundary(span) if span.start else self.start
        if start is None:
            return 0, 0
        later_spans = (
            other_span for other_span in self.plan_spans() if other_span.start >= span.stop
        )
        boundaries = map(self._find_row_boundary, later_spans)
        return start, next((boundary for boundary in boundaries if boundary is not None), None)

    def _find_row_boundary(self, span: Span) -> int | None:
        """Return an offset within `span` that is unambiguously the start of a row, or None."""
        if span.start < self.start:
            return None
        with self._open_at(span.start) as stream:
            window = stream.read(HEAD_BYTES)
            if self.delimiter and not self._contains_closing_quote(window):
                window += stream.read(_MAX_WINDOW_BYTES - HEAD_BYTES)
        if span.start + len(window) == self.file.size:
            window += b"\n"
        if not (line_end := _LINE_END.search(window, 0, HEAD_BYTES)):
            return None
        row_offset = self._find_row_start(window[line_end.end() :]) if self.delimiter else 0
        boundary = None if row_offset is None else span.start + line_end.end() + row_offset
        return boundary if boundary and boundary < span.stop else None

    def _contains_closing_quote(self, window: bytes) -> bool:
        """Whether a row ends in `window`, assuming that its second line starts inside quotes."""
        line_end = _LINE_END.search(window)
        remainder = bytearray(window[line_end.end() :] if line_end else b"")
        return b'"' in remainder and self.find_rows_end(remainder, 1, is_in_quotes=True) > 0

    def _find_row_start(self, window: bytes) -> int | None:
        """Return the offset of a row start in `window`, or None if it is ambiguous.

        `window` begins at the start of a line, which may be inside a quoted field. An offset is
        accepted only if it starts a row both when `window` begins inside quotes and when it does
        not.
        """
        row_end = b'"' in window and self.find_rows_end(bytearray(window), 1, is_in_quotes=True)
        if not row_end:
            # `window` can contain the longest quoted field. No quoted field ends in it, so it
            # begins outside quotes.
            return 0
        return row_end if self.find_rows_end(bytearray(window[:row_end])) == row_end else None


def _read_bounded(stream: pa.NativeFile, n_bytes: int, offset: int, stop: int | None) -> bytes:
    return stream.read(n_bytes if stop is None else max(0, min(n_bytes, stop - offset)))


def _open_decompressed(stream: pa.NativeFile, compression: str | None) -> pa.NativeFile:
    if compression == "xz":
        return pa.PythonFile(lzma.LZMAFile(stream), mode="r")
    if compression == "zip":
        archive = zipfile.ZipFile(stream)
        names = [name for name in archive.namelist() if not re.search("/$|^__MACOSX/", name)]
        if len(names) != 1:
            raise ValueError(
                f"Expected 1 file in the archive, found {len(names)}. Extract the archive first."
            )
        return pa.PythonFile(archive.open(names[0]), mode="r")
    return pa.input_stream(stream, compression=compression)


class TextReader(ABC):
    """Infers column types from the first chunk, and promotes them as later chunks require."""

    has_inferred_types = True
    text_file: TextFile

    def get_types(self, columns: Sequence[ColumnSpec]) -> list[pa.DataType]:
        for chunk in self.text_file.iter_chunks():
            with self.add_line_number_to_errors(chunk):
                return [values.type for values in next(self.parse_chunk(chunk, columns))]
        return [pa.null()] * len(columns)

    def plan_spans(self, columns: Sequence[ColumnSpec]) -> list[Span]:
        return self.text_file.plan_spans()

    def read(
        self, span: Span, columns: Sequence[ColumnSpec], batch_bytes: int
    ) -> Iterator[list[pa.Array]]:
        max_chunk_bytes = max(_CHUNK_BYTES, _CHUNK_BYTES_PER_COLUMN * len(columns))
        first_chunk_cache: _FirstChunkCache = {}
        chunk_bytes = min(max_chunk_bytes, -(-batch_bytes // _PARSING_MEMORY_FACTOR))
        for chunk in self.text_file.iter_chunks(span, chunk_bytes):
            with self.add_line_number_to_errors(chunk):
                for arrays in self.parse_chunk(chunk, columns, batch_bytes):
                    for column, values in zip(columns, arrays, strict=True):
                        is_inferred_text = not column.declared_type and column.dtype == _STRING_TYPE
                        if is_inferred_text and may_contain_numbers(values):
                            self._check_not_numeric(values, column, first_chunk_cache)
                    yield arrays
            columns = [
                column._replace(dtype=promote_type(column.dtype, values.type))
                for column, values in zip(columns, arrays, strict=True)
            ]

    @abstractmethod
    def parse_chunk(
        self, chunk: TextChunk, columns: Sequence[ColumnSpec], batch_bytes: int = 1
    ) -> Iterator[list[pa.Array]]:
        """Yield the rows of `chunk` as one or more batches, all with the same types."""

    def _check_not_numeric(
        self, text: pa.Array, column: ColumnSpec, cache: _FirstChunkCache
    ) -> None:
        """Raise if `column`, whose inferred type is text, contains numeric data.

        This happens if the first chunk consists mostly of unrecognized missing-value tokens, so
        `text` is checked together with the values of the first chunk.
        """
        if column.name not in cache:
            with contextlib.closing(self.text_file.iter_chunks()) as chunks:
                first_chunk = next(chunks)
            with self.add_line_number_to_errors(first_chunk):
                cache[column.name] = first_chunk, next(self.parse_chunk(first_chunk, [column]))[0]
        first_chunk, first_values = cache[column.name]
        if issue := find_numeric_text([first_values, text]):
            message = (
                f"column {column.name!r} {issue.description}. Correct the value, pass "
                "missing-value tokens as missing_values=[...], "
                f"{format_text_type_hint(column.name)}"
            )
            if issue.row >= len(first_values):
                raise RowParseError(issue.row - len(first_values), message)
            with self.add_line_number_to_errors(first_chunk):
                raise RowParseError(issue.row, message)

    @contextlib.contextmanager
    def add_line_number_to_errors(self, chunk: TextChunk) -> Iterator[None]:
        """Convert a RowParseError in `chunk` to a ValueError with the line number in the file."""
        try:
            yield
        except RowParseError as error:
            line_number = self.text_file.find_row_line_number(chunk, error.row)
            raise ValueError(f"On line {line_number}, {error}") from None
