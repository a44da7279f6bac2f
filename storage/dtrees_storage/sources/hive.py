"""Constant columns that a file does not store, and the types of Hive keys."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.hive_paths import list_key_values
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import find_columns, get_column_type
from dtrees_storage.sources.source import ColumnSpec, FileReader, Source, Span
from dtrees_storage.sources.text.type_inference import RowParseError, parse_strings


def parse_hive_types(files: Sequence[SourceFile], options: ReadOptions) -> list[SourceFile]:
    """Replace the strings in `hive_values` by scalars, with one type per key across all files.

    For files that were selected from inside a table, the table's other partitions also determine
    the types. If the strings of a key cannot be parsed, they are replaced by a ValueError, which is
    raised only if that column is selected.
    """
    keys = list({key: None for file in files for key in file.hive_values})
    keys_by_declared_name = find_columns(options.column_types, keys)
    declared_types = {
        key: options.column_types[name] for name, key in keys_by_declared_name.items()
    }
    values_by_key, table_strings = {}, _list_table_strings(files)
    for key in keys:
        strings = [file.hive_values.get(key) for file in files]
        column = ColumnSpec(key, pa.null(), declared_types.get(key))
        if other_strings := table_strings[key].difference(strings):
            with contextlib.suppress(RowParseError):  # Unread partitions never cause an error.
                values_by_key[key] = _parse_values([*strings, *other_strings], column)
                continue
        try:
            values_by_key[key] = _parse_values(strings, column)
        except RowParseError as error:
            values_by_key[key] = error
    return [
        replace(
            file,
            hive_values={
                key: _get_value_or_error(values_by_key[key], index) for key in file.hive_values
            },
        )
        for index, file in enumerate(files)
    ]


def find_enclosing_keys(files: Sequence[SourceFile], first_file: SourceFile) -> dict[str, bool]:
    """Return `SourceDescription.enclosing_keys`. `first_file` lacks the keys that it stores."""
    return {
        key: len({file.hive_values.get(key) for file in files}) == 1
        for key in first_file.hive_values
        if all(key in file.enclosing_keys for file in files)
    }


def open_appended_source(
    open_source: Callable[[ReadOptions], Source], options: ReadOptions, schema: pa.Schema
) -> Source:
    """Open rows to append to a dataset that has `schema`.

    An enclosing key is omitted unless the dataset has that column. It is parsed as the column's
    type, even if a value such as "007" is otherwise text.
    """
    source = open_source(options)
    if not (source.description and (keys := source.description.enclosing_keys)):
        return source
    key_types = {
        field.name: column_type
        for field in schema
        if field.name in keys
        and field.name in source.schema.names
        and source.schema.field(field.name).type == pa.string()
        and (column_type := get_column_type(field.type)) != "text"
    }
    if key_types:
        source = open_source(replace(options, column_types={**key_types, **options.column_types}))
    omitted_keys = set(keys).difference(schema.names)
    fields = (field for field in source.schema if field.name not in omitted_keys)
    return replace(source, schema=pa.schema(fields))


def _list_table_strings(files: Sequence[SourceFile]) -> dict[str, set[str | None]]:
    """Return the values of each key in the tables that enclose the locations of `files`."""
    filesystems = {
        (file.hive_root, *file.hive_values): file.filesystem
        for file in files
        if file.enclosing_keys
    }
    strings_by_key = defaultdict[str, set[str | None]](set)
    for (root, *keys), filesystem in filesystems.items():
        for key, strings in list_key_values(filesystem, root, keys).items():
            strings_by_key[key] |= strings
    return strings_by_key


def _parse_values(texts: Sequence[str | None], column: ColumnSpec) -> pa.Array:
    """Parse `texts` like a CSV column.

    Return text if parsing would merge distinct strings, such as "1.1" and "1.10".
    """
    strings = pa.array(texts, pa.string())
    values = parse_strings(strings, column, ReadOptions())
    if column.declared_type or values.null_count == len(values):
        return values
    if len(values.drop_null().unique()) < len(strings.filter(values.is_valid()).unique()):
        return parse_strings(strings, column._replace(declared_type="text"), ReadOptions())
    return values


def _get_value_or_error(values: pa.Array | RowParseError, index: int) -> pa.Scalar | ValueError:
    if isinstance(values, RowParseError):
        return ValueError(f"In the key=value directory names, {values}")
    return values[index]


class ConstantColumnReader:
    """Appends constant columns to those of `reader`. `constants` must not name a stored column."""

    def __init__(self, reader: FileReader, constants: Mapping[str, pa.Scalar | ValueError]) -> None:
        self.file_reader, self._constants = reader, constants
        self.has_inferred_types = reader.has_inferred_types

    @property
    def names(self) -> list[str]:
        stored_names = self.file_reader.names
        return [*stored_names, *self._constants] if stored_names else []

    def get_types(self, columns: Sequence[ColumnSpec]) -> list[pa.DataType]:
        stored_columns = self._select_stored_columns(columns)
        stored_types = self.file_reader.get_types(stored_columns)
        types = dict(zip((column.name for column in stored_columns), stored_types, strict=True))
        return [
            types.get(column.name) or self._get_constant(column.name).type for column in columns
        ]

    def plan_spans(self, columns: Sequence[ColumnSpec]) -> list[Span]:
        return self.file_reader.plan_spans(self.get_stored_columns(columns))

    def read(
        self, span: Span, columns: Sequence[ColumnSpec], batch_bytes: int
    ) -> Iterator[list[pa.Array]]:
        if span.rows and all(column.name in self._constants for column in columns):
            yield [pa.repeat(self._get_constant(name), span.rows.n_rows) for name, _, _ in columns]
            return
        stored_columns = self._select_stored_columns(columns)
        for arrays in self.file_reader.read(span, stored_columns, batch_bytes):
            arrays_by_name = dict(
                zip((column.name for column in stored_columns), arrays, strict=True)
            )
            for key in {column.name for column in columns}.difference(arrays_by_name):
                arrays_by_name[key] = pa.repeat(self._get_constant(key), len(arrays[0]))
            yield [arrays_by_name[column.name] for column in columns]

    def get_stored_columns(self, columns: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        """Return the columns that `self.file_reader` reads to produce `columns`."""
        return self._select_stored_columns(columns)

    def _select_stored_columns(self, columns: Sequence[ColumnSpec]) -> list[ColumnSpec]:
        stored_columns = [column for column in columns if column.name not in self._constants]
        # If only constants are selected, one stored column is read to obtain the row count.
        return stored_columns or [ColumnSpec(self.file_reader.names[0], pa.string(), "text")]

    def _get_constant(self, key: str) -> pa.Scalar:
        if isinstance(value := self._constants[key], ValueError):
            raise value
        return value
