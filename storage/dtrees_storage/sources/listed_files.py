"""Create the `SourceFile` of a data file that another library has listed."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from fsspec import AbstractFileSystem

from dtrees_storage.filters import BoundFilter
from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.remote import FileVersion, get_version
from dtrees_storage.sources.table_formats import RowSelection, TableColumns


def select_rows(
    row_filter: BoundFilter | None,
    partition_values: Mapping[str, pa.Scalar],
    load_deleted_positions: Callable[[], np.ndarray] | None = None,
) -> RowSelection | None:
    """Return the `RowSelection` of a file, or None if it is known to keep all rows."""
    if row_filter and row_filter.columns and partition_values.keys() >= set(row_filter.columns):
        row = pa.table({name: pa.repeat(partition_values[name], 1) for name in row_filter.columns})
        if row_filter.compute_mask(row)[0]:
            row_filter = None
    if row_filter or load_deleted_positions:
        return RowSelection(load_deleted_positions, row_filter)
    return None


def make_versioned_file(
    filesystem: AbstractFileSystem,
    path: str,
    columns: TableColumns,
    rows: RowSelection | None = None,
) -> SourceFile:
    """Return a file whose reads are checked against its current size and modification time."""
    version = get_version(filesystem.info(path))
    return SourceFile(filesystem, path, version, {}, table_columns=columns, row_selection=rows)


def make_immutable_file(
    open_file: Callable[[], Any],
    path: str,
    size: int,
    columns: TableColumns,
    rows: RowSelection | None,
) -> SourceFile:
    """Return a file that is read with the picklable `open_file`, and so with its credentials.

    Delta Lake and Iceberg never rewrite a data file, so no request is sent to check its version.
    """
    filesystem = _SingleFileSystem(open_file, size)
    version = FileVersion(size)
    return SourceFile(filesystem, path, version, {}, table_columns=columns, row_selection=rows)


class _SingleFileSystem(AbstractFileSystem):
    """Implements the two methods that a `SourceFile` calls, for one file."""

    cachable = False

    def __init__(self, open_file: Callable[[], Any], size: int) -> None:
        super().__init__()
        self._open_file, self._size = open_file, size

    def info(self, path: str, **kwargs: Any) -> dict[str, Any]:
        return {"name": path, "size": self._size, "type": "file"}

    def open(self, path: str, **kwargs: Any) -> Any:
        return self._open_file()
