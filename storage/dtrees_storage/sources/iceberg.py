"""List the data files of an Iceberg scan, with the columns and rows to read from each.

pyiceberg only plans the scan. Its batch reader is not used, because it decodes whole files, and
submits all of them to a thread pool at once.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fsspec.implementations.local import LocalFileSystem
from pyiceberg.expressions import AlwaysTrue
from pyiceberg.expressions.visitors import bind, extract_field_ids
from pyiceberg.io import FileIO
from pyiceberg.io.pyarrow import expression_to_pyarrow, schema_to_pyarrow
from pyiceberg.manifest import DataFile, FileFormat
from pyiceberg.schema import Schema
from pyiceberg.table import FileScanTask, Table
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import NestedField

from dtrees_storage.filters import BoundFilter, bind_filter
from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.listed_files import (
    make_immutable_file,
    make_versioned_file,
    select_rows,
)
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.parquet_footer import open_parquet_file
from dtrees_storage.sources.source import add_filename_to_errors
from dtrees_storage.sources.table_formats import RowSelection, TableColumns
from dtrees_storage.sources.table_reader import RowSelectionReader, open_table_file

_LOCAL_PREFIX = re.compile(r"file:(//)?|(?=/)")
_READER_HINT = "Pass scan.to_arrow_batch_reader() instead, which holds whole files in memory."


def list_iceberg_files(table_or_scan: Any) -> list[SourceFile]:
    """List the files of a pyiceberg table or scan, in the row order of `scan.to_arrow()`."""
    scan = table_or_scan.scan() if isinstance(table_or_scan, Table) else table_or_scan
    fields = scan.projection().fields
    row_filter, hidden_fields = _convert_row_filter(scan, fields)
    columns = _describe_columns(scan, fields, hidden_fields)
    tasks = list(scan.plan_files())
    files = (_make_file(scan, task, columns, row_filter) for task in tasks)
    if scan.limit is None:
        return list(files)
    return list(_apply_limit(files, (task.file.record_count for task in tasks), scan.limit))


def _convert_row_filter(
    scan: Any, fields: Sequence[NestedField]
) -> tuple[BoundFilter | None, list[NestedField]]:
    """Return the scan's row filter, and the columns that it reads in addition to `fields`."""
    # A filter uses the current column names, even if `fields` are those of an earlier snapshot.
    schema = scan.table_metadata.schema()
    expression = bind(schema, scan.row_filter, scan.case_sensitive)
    field_ids = extract_field_ids(expression)
    if expression == AlwaysTrue() or not field_ids:  # `AlwaysFalse` plans no files.
        return None, []
    if nested_ids := field_ids.difference(field.field_id for field in schema.fields):
        name = schema.find_column_name(min(nested_ids))
        raise ValueError(f"The Iceberg row_filter reads the nested field {name!r}. {_READER_HINT}")
    hidden_fields = [
        field.model_copy(update={"name": f"_filter_field_{field.field_id}"})
        for field in map(
            schema.find_field, sorted(field_ids.difference(field.field_id for field in fields))
        )
    ]
    all_fields = [*fields, *hidden_fields]
    arrow_expression = expression_to_pyarrow(expression, Schema(*all_fields))
    return bind_filter(arrow_expression, _to_arrow_schema(all_fields)), hidden_fields


def _describe_columns(
    scan: Any, fields: Sequence[NestedField], hidden_fields: Sequence[NestedField]
) -> TableColumns:
    """Return the `TableColumns` that all files share, without partition values."""
    all_fields = [*fields, *hidden_fields]
    names_by_id = {field.field_id: field.name for field in all_fields}
    column_mapping = None
    if (name_mapping := scan.table_metadata.name_mapping()) is not None:
        column_mapping = {
            stored_name: names_by_id[entry.field_id]
            for entry in name_mapping
            for stored_name in entry.names
            if entry.field_id in names_by_id
        }
    return TableColumns(
        _to_arrow_schema(fields),
        partition_values={},
        column_mapping=column_mapping,
        field_ids={field.name: field.field_id for field in all_fields},
        default_values={
            field.name: pa.scalar(field.initial_default, arrow_field.type)
            for field, arrow_field in zip(all_fields, _to_arrow_schema(all_fields), strict=True)
            if field.initial_default is not None
        },
        hidden_fields=tuple(_to_arrow_schema(hidden_fields)),
    )


def _to_arrow_schema(fields: Sequence[NestedField]) -> pa.Schema:
    schema = schema_to_pyarrow(Schema(*fields), include_field_ids=False)
    return pa.schema(field.with_nullable(True) for field in schema)


def _make_file(
    scan: Any, task: FileScanTask, columns: TableColumns, row_filter: BoundFilter | None
) -> SourceFile:
    uri, delete_files = task.file.file_path, task.delete_files
    for file in (task.file, *delete_files):
        if file.file_format not in (FileFormat.PARQUET, FileFormat.PUFFIN):
            raise ValueError(
                f"The Iceberg table has the {file.file_format.name} file {file.file_path}, but "
                f"only Parquet files can be read directly. {_READER_HINT}"
            )
    columns = columns._replace(partition_values=_get_partition_values(scan, task.file, columns))
    deletes = [(file.file_path, file.file_format == FileFormat.PUFFIN) for file in delete_files]
    load_positions = functools.partial(_read_deleted_positions, scan.io, deletes, uri)
    rows = select_rows(row_filter, columns.partition_values, load_positions if deletes else None)
    if prefix := _LOCAL_PREFIX.match(uri):
        return make_versioned_file(LocalFileSystem(), uri[prefix.end() :], columns, rows)
    open_file = functools.partial(_open_file, scan.io, uri)
    return make_immutable_file(open_file, uri, task.file.file_size_in_bytes, columns, rows)


def _get_partition_values(scan: Any, file: DataFile, columns: TableColumns) -> dict[str, pa.Scalar]:
    """Return the values of the identity partitions, which `file` may not store."""
    fields = (*columns.schema, *columns.hidden_fields)
    fields_by_id = {columns.field_ids[field.name]: field for field in fields}
    return {
        field.name: pa.scalar(file.partition[index], field.type)
        for index, partition in enumerate(scan.table_metadata.specs()[file.spec_id].fields)
        if isinstance(partition.transform, IdentityTransform)
        and (field := fields_by_id.get(partition.source_id)) is not None
    }


def _apply_limit(
    files: Iterable[SourceFile], row_counts: Iterable[int], limit: int
) -> Iterator[SourceFile]:
    """Yield the files with the first `limit` selected rows. `row_counts` include all rows."""
    for file, n_rows in zip(files, row_counts, strict=True):
        if limit <= 0:
            return
        stop = limit
        if file.row_selection:
            with add_filename_to_errors(file.path):
                n_rows, stop = _count_selected_rows(file, limit)
        if n_rows > limit:
            rows = (file.row_selection or RowSelection())._replace(stop=stop)
            file = replace(file, row_selection=rows)
        limit -= n_rows
        yield file


def _count_selected_rows(file: SourceFile, limit: int) -> tuple[int, int]:
    """Count until there are over `limit` rows. Also return the position of the first extra row."""
    reader, n_rows = open_table_file(file, ReadOptions()), 0
    assert isinstance(reader, RowSelectionReader)
    for positions in reader.iter_positions():
        if n_rows + len(positions) > limit:
            return n_rows + len(positions), int(positions[limit - n_rows])
        n_rows += len(positions)
    return n_rows, -1


def _open_file(io: FileIO, uri: str) -> Any:
    return io.new_input(uri).open()


def _read_deleted_positions(
    io: FileIO, delete_files: Sequence[tuple[str, bool]], data_uri: str
) -> np.ndarray:
    """Return the sorted positions that `delete_files`, pairs (uri, is_puffin), delete."""
    parts = [np.empty(0, np.int64)]
    for uri, is_puffin in delete_files:
        with _open_file(io, uri) as stream:
            if is_puffin:
                vectors = deletion_vectors_from_puffin_file(PuffinFile(stream.read()))
                parts += [
                    vector.to_vector().to_numpy().astype(np.int64)
                    for vector in vectors
                    if vector.referenced_data_file == data_uri
                ]
            else:
                batches = open_parquet_file(stream).iter_batches(columns=["file_path", "pos"])
                parts += [
                    batch["pos"].filter(pc.equal(batch["file_path"], data_uri)).to_numpy()
                    for batch in batches
                ]
    return np.sort(np.concatenate(parts))
