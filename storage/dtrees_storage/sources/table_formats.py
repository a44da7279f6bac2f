"""Detection of Delta Lake, Iceberg and Hudi tables, and the snapshots of Delta Lake tables.

Their directories may contain deleted or uncommitted data files. The data files of a Delta Lake
table are listed from its transaction log. The paths of Iceberg and Hudi tables are rejected.
"""

import base64
import bisect
import functools
import json
import re
import tempfile
import uuid
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
from fsspec import AbstractFileSystem

from dtrees_storage.sources.remote import has_protocol

if TYPE_CHECKING:
    from deltalake import DeltaTable

    from dtrees_storage.filters import BoundFilter

_LOG_DIRECTORY = "_delta_log"

_SUPPORTED_READER_FEATURES = frozenset(
    {"timestampNtz", "v2Checkpoint", "vacuumProtocolCheck", "variantType", "variantType-preview"}
    | {"columnMapping", "deletionVectors"}
)
_MAX_READER_VERSION = 3
_LOG_FILE_NAME = re.compile(r"(\d{20})\..*(json|parquet)")
# A deletion vector's location is a directory followed by a UUID in this many Z85 characters.
_ENCODED_UUID_LENGTH = 20
_SCAN_HINT = "Pass its rows as an Arrow stream, such as deltalake.DeltaTable(path).scan()."
_HUDI_HINT = (
    "Read its current snapshot with a query in Spark, and pass the result as an Arrow table or "
    "stream, or export it to Parquet files outside that directory."
)
_ICEBERG_HINT = (
    "Only its catalog knows its current snapshot. In Python, pass the pyiceberg table "
    "catalog.load_table(name), or table.scan(...): pip install 'dask-dtrees[iceberg]'."
)

_ICEBERG_METADATA_NAME = re.compile(r"v?\d+(-.*)?(\.gz)?\.metadata\.json(\.gz)?")


class TableColumns(NamedTuple):
    """How the columns of a table are read from one of its data files."""

    schema: pa.Schema
    #: These take precedence over stored columns.
    partition_values: Mapping[str, pa.Scalar]
    #: Maps a name in the file to a name in `schema`. If None, `find_columns` matches the names.
    column_mapping: Mapping[str, str] | None = None
    #: The Parquet field ID of each column. Takes precedence over `column_mapping`.
    field_ids: Mapping[str, int] = {}
    #: The values of columns that the file lacks, if they are not null.
    default_values: Mapping[str, pa.Scalar] = {}
    #: Columns that only `RowSelection.row_filter` reads.
    hidden_fields: tuple[pa.Field, ...] = ()


class RowSelection(NamedTuple):
    """The rows of a data file that belong to a table or a scan. Positions count all its rows."""

    #: Returns ascending positions. It is picklable, and called by the task that reads the file.
    load_deleted_positions: Callable[[], np.ndarray] | None = None
    row_filter: BoundFilter | None = None
    #: Rows from this position on are excluded.
    stop: int | None = None


class DeltaFile(NamedTuple):
    """A data file of a `DeltaSnapshot`."""

    path: str
    size: int
    columns: TableColumns
    rows: RowSelection | None


class DeltaSnapshot:
    """The data files of the loaded version of `table`, as paths below `root`.

    If `table` is a copy of the log, `copy_file` copies one more file, given its relative path.
    """

    def __init__(
        self, table: DeltaTable, root: str, copy_file: Callable[[str], None] | None = None
    ) -> None:
        self.root = root
        self._check_protocol(table)
        self._files = sorted(self._list_files(table, copy_file), key=lambda file: file.path)
        self.paths = [file.path for file in self._files]

    def select_files(self, path: str) -> list[DeltaFile]:
        """Return the data file at `path`, or all data files below the directory `path`."""
        # In sort order, the range [path, path + "\0") contains only `path`. "0" is the character
        # after "/", so [path + "/", path + "0") contains all paths below `path`.
        return self._slice_files(path, f"{path}\0") or self._slice_files(f"{path}/", f"{path}0")

    def _slice_files(self, start: str, stop: str) -> list[DeltaFile]:
        """Return the files with `start <= path < stop`, by binary search."""
        paths = self.paths
        return self._files[bisect.bisect_left(paths, start) : bisect.bisect_left(paths, stop)]

    def _check_protocol(self, table: DeltaTable) -> None:
        protocol = table.protocol()
        if protocol.min_reader_version > _MAX_READER_VERSION:
            raise self._make_unsupported_error(f"reader version {protocol.min_reader_version}")
        if unsupported_features := set(protocol.reader_features or ()) - _SUPPORTED_READER_FEATURES:
            raise self._make_unsupported_error(
                f"the reader features {sorted(unsupported_features)}"
            )

    def _list_files(
        self, table: DeltaTable, copy_file: Callable[[str], None] | None
    ) -> Iterator[DeltaFile]:
        actions, table_columns = pa.table(table.get_add_actions()), _describe_columns(table)
        null_column = pa.nulls(len(actions))
        columns = dict(zip(actions.column_names, actions.columns, strict=True))
        partition_column = columns.get("partition", null_column)
        descriptors = columns.get("deletion_vector", null_column).to_pylist()
        if copy_file:
            for relative_path in set(self._list_deletion_vector_paths(descriptors)):
                copy_file(relative_path)
        deleted_rows = _read_deletion_vectors(table) if any(descriptors) else {}
        for index, uri in enumerate(columns.get("path", null_column).to_pylist()):
            if re.match(r"/|\.\./|[a-z][a-z0-9+.-]*:/", uri):
                raise self._make_unsupported_error(
                    "absolute or parent-relative file paths (as in a shallow clone)"
                )
            partition_values = (
                dict(partition_column[index].items()) if partition_column[index].is_valid else {}
            )
            yield DeltaFile(
                f"{self.root}/{unquote(uri)}",
                columns["size_bytes"][index].as_py(),
                table_columns._replace(partition_values=partition_values),
                deleted_rows[unquote(uri)] if descriptors[index] else None,
            )

    def _list_deletion_vector_paths(self, descriptors: list[dict | None]) -> Iterator[str]:
        for descriptor in filter(None, descriptors):
            storage_type, location = descriptor["storageType"], descriptor["pathOrInlineDv"]
            if storage_type == "i":  # The log contains the vector.
                continue
            directory = location[:-_ENCODED_UUID_LENGTH]
            if storage_type != "u" or not re.fullmatch(r"[\w-]*", directory):
                raise self._make_unsupported_error("deletion vectors outside its directory")
            file_id = uuid.UUID(bytes=base64.z85decode(location[-_ENCODED_UUID_LENGTH:]))
            yield f"{directory}/deletion_vector_{file_id}.bin".lstrip("/")

    def _make_unsupported_error(self, feature: str) -> ValueError:
        return ValueError(
            f"The Delta Lake table {self.root} uses {feature}, so its files cannot be read "
            f"directly. {_SCAN_HINT}"
        )


def _describe_columns(table: DeltaTable) -> TableColumns:
    """Return the `TableColumns` that all files share, without partition values."""
    columns = TableColumns(pa.schema(table.schema().to_arrow()), partition_values={})
    mode = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
    if mode == "none":
        return columns
    metadata = {field.name: field.metadata for field in columns.schema}.items()
    if mode == "id":
        return columns._replace(
            field_ids={name: int(values[b"delta.columnMapping.id"]) for name, values in metadata}
        )
    return columns._replace(
        column_mapping={
            values[b"delta.columnMapping.physicalName"].decode(): name for name, values in metadata
        }
    )


def _read_deletion_vectors(table: DeltaTable) -> dict[str, RowSelection]:
    """Return the live rows of each file that has a deletion vector, by relative path."""
    prefix, selections = f"{unquote(table.table_uri).rstrip('/')}/", {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, is_live in zip(batch["filepath"], batch["selection_vector"], strict=True):
            bitmap = zlib.compress(np.packbits(~is_live.values.to_numpy(False)).tobytes())
            path = unquote(uri.as_py()).removeprefix(prefix)
            selections[path] = RowSelection(functools.partial(_decode_positions, bitmap))
    return selections


def _decode_positions(bitmap: bytes) -> np.ndarray:
    return np.flatnonzero(np.unpackbits(np.frombuffer(zlib.decompress(bitmap), np.uint8)))


def _read_snapshot(filesystem: AbstractFileSystem, root: str, version: int | None) -> DeltaSnapshot:
    """Read the log of the table at `root`. If `version` is None, read the latest version."""
    try:
        import deltalake
    except ImportError as error:
        raise ImportError(
            f"{root} is a Delta Lake table. Reading it requires the deltalake package: "
            "pip install 'dask-dtrees[delta]'."
        ) from error
    # deltalake has its own storage clients and credential lookup. Copying the log through fsspec
    # instead applies the user's `storage_options` and supports every fsspec filesystem.
    with tempfile.TemporaryDirectory(prefix="dtrees-delta-") as directory:

        def copy_file(relative_path: str) -> None:
            destination = Path(directory, relative_path)
            destination.parent.mkdir(parents=True, exist_ok=True)
            filesystem.get_file(f"{root}/{relative_path}", str(destination))

        Path(directory, _LOG_DIRECTORY).mkdir()
        for name in _list_log_files(filesystem, f"{root}/{_LOG_DIRECTORY}", version):
            copy_file(f"{_LOG_DIRECTORY}/{name}")
        try:
            return DeltaSnapshot(deltalake.DeltaTable(directory, version), root, copy_file)
        except deltalake.exceptions.DeltaError as error:
            # A Rust backtrace may follow the first line.
            reason = str(error).partition("\n")[0].replace(directory, root)
            suffix = "" if version is None else f" at delta_version={version}"
            raise ValueError(
                f"The log of the Delta Lake table {root} cannot be read{suffix}: {reason}"
            ) from None


def _list_log_files(
    filesystem: AbstractFileSystem, log_directory: str, version: int | None
) -> Iterator[str]:
    """Yield the relative paths of the checkpoints, sidecar files and commits for `version`."""
    try:
        first_version = json.loads(filesystem.cat_file(f"{log_directory}/_last_checkpoint"))[
            "version"
        ]
    except FileNotFoundError, ValueError, KeyError:  # `_last_checkpoint` is optional.
        first_version = 0
    if version is not None and version < first_version:
        first_version = 0
    for path in filesystem.find(log_directory):
        relative_path = path.removeprefix(f"{log_directory}/")
        match = _LOG_FILE_NAME.fullmatch(relative_path)
        if (match and int(match[1]) >= first_version) or relative_path.startswith("_sidecars/"):
            yield relative_path


class DeltaTableFinder:
    """Finds the Delta Lake table that contains a path.

    Snapshots are cached, so that all files of a table are listed from the same table version.
    """

    def __init__(self, filesystem: AbstractFileSystem, version: int | None = None) -> None:
        self._filesystem, self._version = filesystem, version
        self._snapshots: dict[str, DeltaSnapshot | None] = {}

    @property
    def snapshots(self) -> list[DeltaSnapshot]:
        """The Delta tables found so far."""
        return list(filter(None, self._snapshots.values()))

    def find_enclosing_table(self, directory: str) -> DeltaSnapshot | None:
        """Return the Delta table at or above `directory`. Reject Iceberg and Hudi tables."""
        while directory and not directory.endswith(":/"):
            if snapshot := self.find_table(directory):
                return snapshot
            directory = directory.rpartition("/")[0]
        return None

    def find_table(
        self, directory: str, entry_names: Collection[str] | None = None
    ) -> DeltaSnapshot | None:
        """Return the Delta table whose root is `directory`, or None.

        If the caller has already listed `directory`, passing its `entry_names` avoids filesystem
        requests for subdirectories that do not exist.
        """

        def has_subdirectory(name: str) -> bool:
            may_exist = entry_names is None or name in entry_names
            return may_exist and self._is_directory(f"{directory}/{name}")

        if directory not in self._snapshots:
            self._snapshots[directory] = self._open_table(directory, has_subdirectory)
        return self._snapshots[directory]

    def _open_table(
        self, directory: str, has_subdirectory: Callable[[str], bool]
    ) -> DeltaSnapshot | None:
        if has_subdirectory(_LOG_DIRECTORY):
            return _read_snapshot(self._filesystem, directory, self._version)
        if has_subdirectory(".hoodie"):
            raise _make_table_format_error(directory, "Hudi", _HUDI_HINT)
        if has_subdirectory("metadata"):
            paths = self._filesystem.ls(f"{directory}/metadata", detail=False)
            if any(_ICEBERG_METADATA_NAME.fullmatch(path.rpartition("/")[2]) for path in paths):
                raise _make_table_format_error(directory, "Iceberg", _ICEBERG_HINT)
        return None

    def _is_directory(self, path: str) -> bool:
        filesystem = self._filesystem
        try:
            # Over HTTP, `isdir` raises for error statuses other than 404, so call `exists` first.
            is_absent = has_protocol(filesystem, "http") and not filesystem.exists(path)
            return not is_absent and filesystem.isdir(path)
        except PermissionError:  # Credentials may be limited to a prefix below `path`.
            return False


def _make_table_format_error(directory: str, table_format: str, hint: str) -> ValueError:
    return ValueError(
        f"{directory} is an Apache {table_format} table, whose files may contain deleted or "
        f"uncommitted rows. {hint}"
    )
