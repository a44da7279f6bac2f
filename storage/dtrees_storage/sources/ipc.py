"""The reader of Arrow IPC files and streams, which includes Feather version 2."""

import itertools
from collections.abc import Iterator, Sequence

import pyarrow as pa

from dtrees_storage.sources.arrays import find_first_dictionary, slice_array
from dtrees_storage.sources.files import MAX_FOOTER_BYTES, SourceFile
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import (
    drop_index_columns,
    open_ipc_reader,
)
from dtrees_storage.sources.source import (
    ChunkSlices,
    ColumnSpec,
    RowRange,
    Span,
    count_rows_within,
    get_stored_types,
    get_undeclared_fields,
    split_into_spans,
)
from dtrees_storage.sources.text.type_inference import NumericTextValidator

IPC_FILE_MAGIC = b"ARROW1"
_MAX_INDEXED_BATCHES = MAX_FOOTER_BYTES // 24  # An IPC footer has 24 bytes per record batch.


class IpcReader:
    """Reads Arrow IPC. Spans are ranges of record batches; the stream format has only one span."""

    has_inferred_types = False

    def __init__(self, file: SourceFile, options: ReadOptions) -> None:
        self._file = file
        with file.open() as stream:
            self._is_random_access = stream.read(len(IPC_FILE_MAGIC)) == IPC_FILE_MAGIC
            stream.seek(0)
            reader = open_ipc_reader(stream, self._is_random_access)
            self._n_batches = reader.num_record_batches if self._is_random_access else 1
            self.stored_schema = reader.schema
        self.names = drop_index_columns(self.stored_schema.names)

    def get_types(self, columns: Sequence[ColumnSpec]) -> list[pa.DataType]:
        for column in columns:
            _reject_extension_categorical(self.stored_schema, column.name)
        return get_stored_types(self.stored_schema, columns)

    def read_dictionary(self, name: str) -> pa.Array | None:
        """Return the first dictionary of a column, or None if the file has none."""
        if not pa.types.is_dictionary(self.stored_schema.field(name).type):
            return None
        span, column = Span(0, self._n_batches, 0), ColumnSpec(name, pa.null(), None)
        return find_first_dictionary(self._iter_batches(span, [column]))

    def plan_spans(self, columns: Sequence[ColumnSpec]) -> list[Span]:
        n_bytes = self._file.size * len(columns) // len(self.stored_schema)
        return split_into_spans(self._n_batches, n_bytes)

    def list_chunks(self, span: Span, columns: Sequence[ColumnSpec]) -> list[Span] | None:
        if not self._is_random_access or self._n_batches > _MAX_INDEXED_BATCHES:
            return None
        # The footer has no row counts or decoded sizes, so read the first column and every column
        # whose size depends on its values.
        measured_columns, row_bits = list(columns[:1]), 0
        for column in columns[1:]:
            if pa.types.is_primitive(dtype := self.stored_schema.field(column.name).type):
                row_bits += dtype.bit_width
            else:
                measured_columns.append(column)
        chunks = []
        for index, batch in enumerate(self._iter_batches(span, measured_columns), span.start):
            if n_rows := batch.num_rows:
                n_bytes = sum(map(_count_expanded_bytes, batch.columns)) + n_rows * row_bits // 8
                chunks.append(Span(index, index + 1, n_bytes, rows=RowRange(n_rows)))
        return chunks

    def slice_chunk(
        self, chunk: Span, columns: Sequence[ColumnSpec], row_offsets: Sequence[int]
    ) -> ChunkSlices:
        spans = list(itertools.starmap(chunk.slice_rows, itertools.pairwise(row_offsets)))
        return ChunkSlices(spans, len(spans) * chunk.n_bytes, chunk.n_bytes)

    def read(
        self, span: Span, columns: Sequence[ColumnSpec], batch_bytes: int
    ) -> Iterator[list[pa.Array]]:
        fields = get_undeclared_fields(self.stored_schema, columns)
        first_row = span.rows and span.rows.start
        validator = NumericTextValidator(fields, first_row or 0, f"0 at record batch {span.start}")
        for batch in self._iter_batches(span, columns):
            if span.rows and first_row is not None:
                arrays = [
                    slice_array(values, first_row, span.rows.n_rows) for values in batch.columns
                ]
                batch = pa.record_batch(arrays, batch.schema)
            validator.check_rows(batch)
            batch_rows = count_rows_within(batch_bytes, batch.num_rows, batch.nbytes)
            for start in range(0, batch.num_rows, batch_rows):
                yield [batch.column(column.name).slice(start, batch_rows) for column in columns]

    def _iter_batches(self, span: Span, columns: Sequence[ColumnSpec]) -> Iterator[pa.RecordBatch]:
        field_indices = [self.stored_schema.get_field_index(column.name) for column in columns]
        options = pa.ipc.IpcReadOptions(included_fields=field_indices, use_threads=False)
        with self._file.open() as stream:
            if self._is_random_access:
                reader = pa.ipc.open_file(stream, options=options)
                batches = map(reader.get_batch, range(span.start, span.stop))
            else:
                batches = pa.ipc.open_stream(stream, options=options)
            for batch in batches:
                batch.validate(full=True)  # Arrow does not validate offsets on read.
                yield batch


def _reject_extension_categorical(schema: pa.Schema, name: str) -> None:
    """Raise ValueError if PyArrow would read the codes of a pandas categorical as its values."""
    if not isinstance(dtype := schema.field(name).type, pa.ExtensionType):
        return
    for column in (schema.pandas_metadata or {}).get("columns", ()):
        if (column.get("field_name"), column.get("pandas_type")) == (name, "categorical"):
            raise ValueError(
                f"Column {name!r} is a categorical of {dtype.extension_name} values, which PyArrow "
                "cannot read. Convert it with column.cat.rename_categories(str) and write the file "
                f"again, or exclude it with drop=[{name!r}]."
            )


def _count_expanded_bytes(values: pa.Array) -> int:
    """Return the size of `values`, or of a dictionary array's decoded values if that is larger."""
    if not isinstance(values, pa.DictionaryArray):
        return values.nbytes
    return max(
        values.nbytes, len(values) * values.dictionary.nbytes // max(1, len(values.dictionary))
    )
