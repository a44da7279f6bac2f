"""`Source`, a schema with independently readable partitions, and the file reader protocol."""

import contextlib
import dataclasses
import lzma
import math
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from dtrees_storage.sources.options import ColumnType
from dtrees_storage.sources.remote import SourceChangedError
from dtrees_storage.sources.schema import (
    cast_column,
    find_promotions,
    get_canonical_type,
    get_observed_type,
    make_field,
)
from dtrees_storage.temporary import serialize_ipc_stream
from dtrees_storage.urls import redact_errors, redact_secrets

_MAX_ATTEMPTS_BEFORE_SCAN = 2
_SCAN_BATCH_BYTES = 2**20
# The exceptions that parsers and decompressors raise for a malformed file.
_CONTENT_ERRORS = (
    ValueError,
    EOFError,
    pa.ArrowNotImplementedError,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zlib.error,
)

PARTITION_BYTES = 32 * 2**20  # The target decoded size of a partition.
_TYPICAL_THREAD_COUNT = 8


class Partition(Protocol):
    """Consecutive rows of a source. Picklable, and yields the same rows on every read."""

    @property
    def name(self) -> str: ...

    @property
    def n_bytes(self) -> int:
        """Estimated decoded size."""

    def iter_batches(self, schema: pa.Schema, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        """Yield batches of about `batch_bytes`. `schema` is a subset of the source's schema.

        Text columns may be string, large_string or dictionary<int32, string>.
        """


@dataclass(frozen=True)
class SourceDescription:
    """Column metadata of a file source, before column selection."""

    names: Sequence[str]
    #: The schema of a Parquet or Arrow file or a Delta Lake table, without Hive-style keys.
    stored_schema: pa.Schema | None = None
    is_csv: bool = False
    #: Whether the names were generated from column indices (x0, x1, ...).
    is_positional: bool = False
    #: Whether an absent entry is zero, as in LibSVM text.
    is_sparse: bool = False
    #: The feature indices of LibSVM files, from the lowest to the highest that occurs.
    index_range: range | None = None
    #: The Hive keys in the locations' own paths, and whether each has one value in all files.
    enclosing_keys: Mapping[str, bool] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """A schema, and partitions that can be read on any host in any order."""

    schema: pa.Schema
    partitions: tuple[Partition, ...]
    #: Describes the first file that has columns. None for in-memory tables and streams.
    description: SourceDescription | None = None

    @property
    def n_bytes(self) -> int:
        return sum(partition.n_bytes for partition in self.partitions)


@dataclass(frozen=True)
class TablePartition:
    """A partition backed by an in-memory table."""

    table: pa.Table
    name: str

    @property
    def n_bytes(self) -> int:
        return self.table.nbytes

    def iter_batches(self, schema: pa.Schema, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        for batch in iter_table_batches(self.table.select(schema.names), batch_bytes):
            yield cast_batch(batch.columns, schema)

    def __reduce__(self) -> tuple[object, ...]:
        # Pickling a slice of a table would serialize the full buffers.
        return _deserialize_partition, (serialize_ipc_stream(self.table), self.name)


class SchemaPromotionError(ValueError):
    """A partition contains values that the inferred types cannot represent.

    `schema` contains the promoted type of each affected column.
    """

    def __init__(self, schema: pa.Schema) -> None:
        super().__init__(schema)
        self.schema = schema

    def __str__(self) -> str:
        return f"Columns {self.schema.names} require wider types than the inferred types."


def run_with_type_promotion[Result](source: Source, function: Callable[[Source], Result]) -> Result:
    """Call `function(source)`, and retry with promoted types after each SchemaPromotionError."""
    n_attempts = 0
    while True:
        try:
            return function(source)
        except SchemaPromotionError as error:
            source = _promote_source(source, error.schema)
        n_attempts += 1
        if n_attempts == _MAX_ATTEMPTS_BEFORE_SCAN:
            # Without a full scan, `function` could be restarted once per column.
            source = _scan_for_promotions(source)


def cast_batch(columns: Sequence[pa.Array], schema: pa.Schema) -> pa.RecordBatch:
    arrays = list(map(cast_column, schema.names, columns, schema.types, strict=True))
    return pa.RecordBatch.from_arrays(arrays, schema.names)


def get_canonical_schema(table: pa.Table) -> pa.Schema:
    """Return the schema of a table in canonical types, with all text as `pa.string()`."""
    types = map(get_canonical_type, table.column_names, table.schema.types, strict=True)
    return pa.schema(zip(table.column_names, types, strict=True))


def iter_table_batches(table: pa.Table, batch_bytes: int) -> Iterator[pa.RecordBatch]:
    """Split `table` into non-empty batches of at most about `batch_bytes`."""
    batches = table.to_batches(count_rows_within(batch_bytes, table.num_rows, table.nbytes))
    return (batch for batch in batches if batch.num_rows)


def count_rows_within(limit_bytes: int, n_rows: int, n_bytes: int) -> int:
    """Return the number of rows that fit in `limit_bytes`, if `n_rows` rows occupy `n_bytes`.

    The result is at most `n_rows`, and at least 1.
    """
    return max(1, min(n_rows, limit_bytes * n_rows // max(1, n_bytes)))


@contextlib.contextmanager
def add_filename_to_errors(file_name: str) -> Iterator[None]:
    """Prefix errors with `file_name`, and redact the credentials of any URL in them."""
    with redact_errors():
        try:
            yield
        except UnicodeError as error:
            hint = "Pass the file's encoding as encoding=."
            raise ValueError(f"{redact_secrets(file_name)}: {error}. {hint}") from None
        except _CONTENT_ERRORS as error:
            raise ValueError(f"{redact_secrets(file_name)}: {error}") from None
        except OSError as error:
            if error.filename or isinstance(error, SourceChangedError):
                raise
            raise OSError(f"{redact_secrets(file_name)}: {error}") from error


def _deserialize_partition(data: pa.Buffer, name: str) -> TablePartition:
    return TablePartition(pa.ipc.open_stream(data).read_all(), name)


def _promote_source(source: Source, required_schema: pa.Schema) -> Source:
    observed_types = {field.name: get_observed_type(field) for field in source.schema}
    promotions = find_promotions(
        observed_types, zip(required_schema.names, required_schema.types, strict=True)
    )
    fields = (
        make_field(field.name, promotions[field.name]) if field.name in promotions else field
        for field in source.schema
    )
    return replace(source, schema=pa.schema(fields))


def _scan_for_promotions(source: Source) -> Source:
    """Read every partition, and return `source` with types that can represent all values."""
    for partition in source.partitions:
        try:
            for _ in partition.iter_batches(source.schema, _SCAN_BATCH_BYTES):
                pass
        except SchemaPromotionError as error:
            source = _promote_source(source, error.schema)
    return source


class ColumnSpec(NamedTuple):
    """A column to read."""

    name: str  # The column's name in the file that is being read.
    dtype: pa.DataType  # The type inferred so far, or `pa.null()` if all values were missing.
    declared_type: ColumnType | None  # From `ReadOptions.column_types`.


class RowRange(NamedTuple):
    """The rows to read from a span of row groups or record batches."""

    n_rows: int
    #: The index of the first row within the span. None if all rows of the span are read.
    start: int | None = None
    #: For part of a Parquet row group, one row per column: its leaf index, then its `PageRange`.
    pages: np.ndarray | None = None


class Span(NamedTuple):
    """A half-open range of a file. The unit is bytes, rows, row groups or record batches."""

    start: int
    stop: int
    n_bytes: int  # Estimated decoded size.
    max_buffer_bytes: float = math.inf  # The reader's memory limit, excluding its batches.
    rows: RowRange | None = None  # Set by a `RandomAccessReader`.

    def merge(self, other: Span) -> Span | None:
        """Return one span if `other` follows this span and all rows of both are read."""
        if not (self.rows and other.rows and self.stop == other.start):
            return None
        if self.rows.start is not None or other.rows.start is not None:
            return None
        rows = RowRange(self.rows.n_rows + other.rows.n_rows)
        return self._replace(stop=other.stop, n_bytes=self.n_bytes + other.n_bytes, rows=rows)

    def slice_rows(self, start: int, stop: int, pages: np.ndarray | None = None) -> Span:
        """Return a span that reads only the rows from `start` to `stop`."""
        assert self.rows
        n_bytes = self.n_bytes * (stop - start) // self.rows.n_rows
        return self._replace(n_bytes=n_bytes, rows=RowRange(stop - start, start, pages))


class FileReader(Protocol):
    """Reads one file. No file handle stays open between calls."""

    has_inferred_types: bool  # Whether later rows may need wider types than `get_types` returned.

    @property
    def names(self) -> list[str]:
        """The names of all columns. Empty if the file is blank."""

    def get_types(self, columns: Sequence[ColumnSpec]) -> list[pa.DataType]:
        """Return the canonical type of each column, or `pa.null()` if all values are missing."""

    def plan_spans(self, columns: Sequence[ColumnSpec]) -> list[Span]:
        """Split the file into spans, of at most `PARTITION_BYTES` if the format allows."""

    def read(
        self, span: Span, columns: Sequence[ColumnSpec], batch_bytes: int
    ) -> Iterator[list[pa.Array]]:
        """Yield the rows of `span` in batches of about `batch_bytes`, one array per column."""


class ChunkSlices(NamedTuple):
    """The result of `RandomAccessReader.slice_chunk`."""

    spans: list[Span]
    #: The estimated bytes that are decoded to read all `spans`, including skipped rows.
    total_bytes: int
    #: The estimated size of the largest buffer that is decoded at once.
    peak_bytes: int


@runtime_checkable
class RandomAccessReader(Protocol):
    """A `FileReader` that can read any chunk, meaning a row group or record batch, on its own."""

    def list_chunks(self, span: Span, columns: Sequence[ColumnSpec]) -> list[Span] | None:
        """Return a span with `rows` for each non-empty chunk of `span`.

        Return None if this file does not allow efficient random access.
        """

    def slice_chunk(
        self, chunk: Span, columns: Sequence[ColumnSpec], row_offsets: Sequence[int]
    ) -> ChunkSlices | None:
        """Split `chunk` at `row_offsets`, from 0 to its row count. Return None if unsupported."""


def get_stored_types(schema: pa.Schema, columns: Sequence[ColumnSpec]) -> list[pa.DataType]:
    """Implement `FileReader.get_types` for a format that stores its `schema`."""
    return [
        get_canonical_type(column.name, schema.field(column.name).type, column.declared_type)
        for column in columns
    ]


def get_undeclared_fields(schema: pa.Schema, columns: Sequence[ColumnSpec]) -> list[pa.Field]:
    """Return the fields of those `columns` that have no entry in `ReadOptions.column_types`."""
    return [schema.field(column.name) for column in columns if not column.declared_type]


def split_into_spans(length: int, n_bytes: int) -> list[Span]:
    """Split `range(length)` evenly into spans of at most about `PARTITION_BYTES` each.

    `length` counts bytes, rows or record batches, and `n_bytes` is their total decoded size.
    """
    n_spans = max(1, -(-n_bytes // PARTITION_BYTES))
    # Round `n_spans` up to 1, 2, 4 or a multiple of 8, so that the spans divide evenly among
    # typical thread counts. The actual thread count must not affect the partitioning.
    multiple = min(_TYPICAL_THREAD_COUNT, 1 << (n_spans - 1).bit_length())
    n_spans = min(length, n_spans + -n_spans % multiple)
    return [
        Span(length * index // n_spans, length * (index + 1) // n_spans, n_bytes // n_spans)
        for index in range(n_spans)
    ]
