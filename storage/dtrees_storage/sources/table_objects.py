"""List the data files of PyArrow datasets and of Delta Lake and Iceberg table objects."""

import functools
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from dtrees_storage.filters import bind_filter
from dtrees_storage.sources.arrow_scans import get_dataset_filter, list_fragments
from dtrees_storage.sources.files import SourceFile, list_files
from dtrees_storage.sources.listed_files import (
    make_immutable_file,
    make_versioned_file,
    select_rows,
)
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.remote import map_requests
from dtrees_storage.sources.table_formats import DeltaSnapshot, TableColumns
from dtrees_storage.sources.tables import is_delta_table, is_iceberg_input, is_path_like
from dtrees_storage.urls import redact_errors


@redact_errors()
def list_source_files(data: Any, options: ReadOptions) -> list[SourceFile]:
    """List the files of an input for which `is_file_input` is true, in the order of its rows."""
    if is_path_like(data):
        return list_files(data, options)
    version = options.delta_version
    if version is not None and not (is_delta_table(data) and data.version() == version):
        raise ValueError(
            f"delta_version={version} applies to the path of a Delta Lake table, but the input is "
            f"a {type(data).__name__}. Omit delta_version, and open the table at that version."
        )
    if is_delta_table(data):
        files = list(_list_delta_files(data))
    elif is_iceberg_input(data):
        from dtrees_storage.sources.iceberg import list_iceberg_files  # It imports pyiceberg.

        files = list_iceberg_files(data)
    else:
        files = _list_dataset_files(data)
    if not files:
        raise ValueError(f"The {type(data).__name__} has no rows to read.")
    return files


def _list_delta_files(table: Any) -> Iterator[SourceFile]:
    uri = table.table_uri.rstrip("/")
    is_local = urlsplit(uri).scheme == "file"
    snapshot = DeltaSnapshot(table, unquote(uri.removeprefix("file://")))
    if not is_local:
        import pyarrow.fs
        from deltalake.fs import DeltaStorageHandler

        # deltalake has no public accessor for the credentials that the table was opened with.
        handler = DeltaStorageHandler(table.table_uri, table._storage_options)
        filesystem = pyarrow.fs.PyFileSystem(handler)
    for path, size, columns, rows in snapshot.select_files(snapshot.root):
        if is_local:
            yield make_versioned_file(LocalFileSystem(), path, columns, rows)
        else:
            relative_path = path.removeprefix(f"{snapshot.root}/")
            open_file = functools.partial(_open_input_file, filesystem, relative_path)
            yield make_immutable_file(open_file, path, size, columns, rows)


def _open_input_file(filesystem: Any, path: str) -> pa.NativeFile:
    return filesystem.open_input_file(path)


def _list_dataset_files(dataset: Any) -> list[SourceFile]:
    import pyarrow.dataset
    from fsspec.implementations.arrow import ArrowFSWrapper

    is_local = dataset.filesystem.type_name == "local"
    filesystem = (
        LocalFileSystem()
        if is_local
        else ArrowFSWrapper(dataset.filesystem, skip_instance_cache=True)
    )
    schema = dataset.schema
    column_mapping = {name: name for name in schema.names}  # PyArrow matches names exactly.
    expression = get_dataset_filter(dataset)
    row_filter = None if expression is None else bind_filter(expression, schema)

    def make_file(fragment: Any) -> SourceFile:
        values = pyarrow.dataset.get_partition_keys(fragment.partition_expression)
        types = {name: schema.field(name).type for name in values if name in column_mapping}
        partition_values = {
            name: pa.scalar(values[name], getattr(dtype, "value_type", dtype))
            for name, dtype in types.items()
        }
        path = os.path.abspath(fragment.path) if is_local else fragment.path  # noqa: PTH100
        columns = TableColumns(schema, partition_values, column_mapping=column_mapping)
        rows = select_rows(row_filter, partition_values)
        return make_versioned_file(filesystem, path, columns, rows)

    return map_requests(make_file, list(list_fragments(dataset)), filesystem)
