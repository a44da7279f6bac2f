"""Read a Parquet file as part of a table whose metadata define its columns and its live rows."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.hive import ConstantColumnReader
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.parquet import ParquetReader
from dtrees_storage.sources.parquet_footer import FooterCache, ParquetFooter
from dtrees_storage.sources.schema import drop_index_columns, find_columns
from dtrees_storage.sources.source import ColumnSpec, Span, get_stored_types
from dtrees_storage.sources.table_formats import RowSelection, TableColumns

# A column that the file lacks may have the name under which the file stores a renamed column.
_CONSTANT_PREFIX = "\x1f"
_SCAN_BATCH_BYTES = 2**20


def open_table_file(
    file: SourceFile, options: ReadOptions, footers: FooterCache | None = None
) -> TableFileReader | RowSelectionReader:
    """Return the reader of a file that has `table_columns`."""
    assert file.table_columns
    footers = footers or FooterCache()
    footer = footers.get_footer(file)
    reader = TableFileReader(ParquetReader(file, options, footers), footer, file.table_columns)
    return RowSelectionReader(reader, footer, file.row_selection) if file.row_selection else reader


class TableFileReader(ConstantColumnReader):
    """Reads a data file with the table's schema. An absent column has its default, or is null."""

    file_reader: ParquetReader

    def __init__(self, reader: ParquetReader, footer: ParquetFooter, table: TableColumns) -> None:
        self.stored_schema = table.schema
        #: Also has the columns that only a row filter reads.
        self.full_schema = pa.schema([*table.schema, *table.hidden_fields])
        self._stored_names = _match_stored_names(table, footer.schema)
        constants = {}
        for field in self.full_schema:
            if field.name in table.partition_values:
                value = table.partition_values[field.name]
            elif field.name not in self._stored_names:
                value = table.default_values.get(field.name, pa.scalar(None, field.type))
            else:
                continue
            self._stored_names[field.name] = _CONSTANT_PREFIX + field.name
            constants[_CONSTANT_PREFIX + field.name] = value
        super().__init__(reader, constants)

    @property
    def names(self) -> list[str]:
        return drop_index_columns(self.stored_schema.names)

    def get_types(self, columns: Sequence[ColumnSpec]) -> list[pa.DataType]:
        return get_stored_types(self.stored_schema, columns)

    def get_stored_columns(self, columns: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        return super().get_stored_columns(self._convert_to_stored_names(columns))

    def read(
        self, span: Span, columns: Sequence[ColumnSpec], batch_bytes: int
    ) -> Iterator[list[pa.Array]]:
        return super().read(span, self._convert_to_stored_names(columns), batch_bytes)

    def read_dictionary(self, name: str) -> pa.Array | None:
        stored_name = self._stored_names[name]
        is_stored = stored_name in self.file_reader.names
        return self.file_reader.read_dictionary(stored_name) if is_stored else None

    def _convert_to_stored_names(self, columns: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        return [column._replace(name=self._stored_names[column.name]) for column in columns]


def _match_stored_names(table: TableColumns, file_schema: pa.Schema) -> dict[str, str]:
    """Map the name of each column that the file stores to its name in the file."""
    names_by_id = {
        int(field_id): field.name
        for field in (file_schema if table.field_ids else ())
        if (field_id := (field.metadata or {}).get(b"PARQUET:field_id"))
    }
    if names_by_id:
        field_ids = table.field_ids.items()
        return {name: names_by_id[key] for name, key in field_ids if key in names_by_id}
    if table.column_mapping is not None:
        mapping = table.column_mapping
        return {mapping[name]: name for name in file_schema.names if name in mapping}
    if table.field_ids:
        raise ValueError(
            "The file has no field IDs, and its table has no name mapping, so its columns cannot "
            "be identified. Rewrite the file with the table's engine."
        )
    return find_columns(table.schema.names, file_schema.names)


class RowSelectionReader:
    """Omits the rows that a `RowSelection` excludes. It offers no random access to rows."""

    has_inferred_types = False

    def __init__(self, reader: TableFileReader, footer: ParquetFooter, rows: RowSelection) -> None:
        self.table_reader, self._metadata, self._rows = reader, footer.metadata, rows
        self.stored_schema = reader.stored_schema

    @property
    def names(self) -> list[str]:
        return self.table_reader.names

    def get_types(self, columns: Sequence[ColumnSpec]) -> list[pa.DataType]:
        return self.table_reader.get_types(columns)

    def read_dictionary(self, name: str) -> pa.Array | None:
        return self.table_reader.read_dictionary(name)

    def plan_spans(self, columns: Sequence[ColumnSpec]) -> list[Span]:
        return self.table_reader.plan_spans(self._add_filter_columns(columns))

    def read(
        self, span: Span, columns: Sequence[ColumnSpec], batch_bytes: int
    ) -> Iterator[list[pa.Array]]:
        for arrays, _, mask in self._read_with_masks(span, columns, batch_bytes):
            arrow_mask = pa.array(mask)
            yield [values.filter(arrow_mask) for values in arrays[: len(columns)]]

    def iter_positions(self) -> Iterator[np.ndarray]:
        """Yield the ascending positions in the file of the selected rows, in batches."""
        for span in self.plan_spans([]):
            for _, positions, mask in self._read_with_masks(span, [], _SCAN_BATCH_BYTES):
                yield positions[mask]

    def _read_with_masks(
        self, span: Span, columns: Sequence[ColumnSpec], batch_bytes: int
    ) -> Iterator[tuple[list[pa.Array], np.ndarray, np.ndarray]]:
        """Yield each batch's arrays, its positions in the file, and which rows are selected."""
        load_deleted_positions, row_filter, stop = self._rows
        deleted = load_deleted_positions() if load_deleted_positions else np.empty(0, np.int64)
        columns = self._add_filter_columns(columns)
        start = sum(self._metadata.row_group(index).num_rows for index in range(span.start))
        if stop is not None and start >= stop:
            return
        for arrays in self.table_reader.read(span, columns, batch_bytes):
            positions = np.arange(start, start + len(arrays[0]))
            mask = np.ones(len(positions), bool) if stop is None else positions < stop
            deleted_slice = slice(*np.searchsorted(deleted, [start, start + len(positions)]))
            mask[deleted[deleted_slice] - start] = False
            if row_filter:
                mask &= row_filter.compute_mask(pa.table(arrays, [name for name, _, _ in columns]))
            start += len(positions)
            yield arrays, positions, mask

    def _add_filter_columns(self, columns: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        """Append the columns that the row filter reads. Return at least one column."""
        schema, row_filter = self.table_reader.full_schema, self._rows.row_filter
        names: Sequence[str] = row_filter.columns if row_filter else ()
        if not (names or columns):
            names = schema.names[:1]
        requested_names = {column.name for column in columns}
        # The declared type only disables the check for numbers that are stored as text.
        return [*columns] + [
            ColumnSpec(name, schema.field(name).type, "text")
            for name in names
            if name not in requested_names
        ]
