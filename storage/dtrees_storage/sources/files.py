"""Expand paths, directories, globs and URLs into a list of files, each at a fixed version."""

import contextlib
import functools
import glob
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import fsspec
import pyarrow as pa
import xxhash
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from dtrees_storage.sources.hive_paths import (
    get_url_directory,
    parse_hive_values,
    split_partition_path,
)
from dtrees_storage.sources.options import FileFormat, ReadOptions
from dtrees_storage.sources.remote import (
    Download,
    FileVersion,
    SourceChangedError,
    check_version,
    get_thread_filesystem,
    get_version,
    has_protocol,
    map_requests,
    preserve_url_encoding,
    supports_range_requests,
)
from dtrees_storage.sources.source import add_filename_to_errors
from dtrees_storage.sources.table_formats import (
    DeltaSnapshot,
    DeltaTableFinder,
    RowSelection,
    TableColumns,
)
from dtrees_storage.urls import open_filesystem, redact_errors, redact_secrets

type Locations = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

ZARR_METADATA = ("zarr.json", ".zarray")
#: The number of bytes at the end of a file that `SourceFile.footer_checksum` covers.
MAX_FOOTER_BYTES = 2**20

_FORMAT_BY_EXTENSION: dict[str, FileFormat] = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".arrows", ".feather", ".ipc"), "arrow"),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".libsvm", ".svm", ".svmlight"), "libsvm"),
}
_COMPRESSION_BY_EXTENSION = {
    ".gz": "gzip",
    ".bz2": "bz2",
    ".zst": "zstd",
    ".lz4": "lz4",
    ".xz": "xz",
    ".zip": "zip",
}
_DATA_EXTENSIONS = (*_FORMAT_BY_EXTENSION, *_COMPRESSION_BY_EXTENSION, ".txt")
# Names that start with ".", "~$" or "_", except for Hive partition directories like "_key=value".
_HIDDEN_NAME = re.compile(r"\.|~\$|_[^=]*$")
# Files that Hadoop, Flume, Spark, WinSCP, rclone, gsutil or a browser is still writing. ".part"
# matches only after a data extension, because Dask names complete CSV files "0.part".
_INCOMPLETE_FILE = re.compile(
    r"\.(_COPYING_|tmp|in-?progress|partial|filepart|crdownload|gstmp)$"
    rf"|({'|'.join(map(re.escape, _DATA_EXTENSIONS))})\.part$",
    re.IGNORECASE,
)


@dataclass(frozen=True, repr=False)
class SourceFile:
    """One version of a file, or of the directory of a Zarr array."""

    filesystem: fsspec.AbstractFileSystem
    path: str  # An HTTP URL may contain credentials, so messages use `name`.
    version: FileVersion
    hive_values: dict[str, Any]  # From key=value directories; see `parse_hive_types`.
    is_directory: bool = False
    #: The first keys of `hive_values`, whose directories are part of the user's location.
    enclosing_keys: tuple[str, ...] = ()
    hive_root: str = ""  # The directory above those of `enclosing_keys`.
    table_columns: TableColumns | None = None
    row_selection: RowSelection | None = None
    local_copy: Download | None = None
    #: For a Zarr array, the version of each metadata and chunk file, by relative path.
    member_versions: Mapping[str, FileVersion] = field(default_factory=dict)
    #: If set, `open` also detects a rewrite that preserves the size and the modification time.
    footer_checksum: int | None = None

    def __repr__(self) -> str:
        return f"SourceFile({self.name!r})"

    @property
    def name(self) -> str:
        return redact_secrets(self.path)

    @property
    def size(self) -> int:
        assert self.version.size is not None  # `list_files` resolves unknown sizes.
        return self.version.size

    @property
    def is_empty(self) -> bool:
        """Whether the file has no bytes.

        If the filesystem reported size 0, `list_files` read the file to determine its real size.
        """
        return not self.is_directory and self.size == 0

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, LocalFileSystem)

    @property
    def compression(self) -> str | None:
        return _parse_extensions(self.path)[1]

    @property
    def extension_format(self) -> FileFormat | None:
        """The format that the file extension implies."""
        return "zarr" if self.is_directory else _parse_extensions(self.path)[0]

    @property
    def has_conditional_reads(self) -> bool:
        """Whether reads fail after a modification, because s3fs sends the ETag in If-Match."""
        return has_protocol(self.filesystem, "s3") and self.version.tag_key == "ETag"

    def open(self) -> pa.NativeFile:
        """Open the file without decompressing it. Raise SourceChangedError if it was modified."""
        if self.local_copy:
            return pa.OSFile(str(self.local_copy.get_local_path()))
        with contextlib.ExitStack() as cleanup:
            stream = cleanup.enter_context(self._open_stream())
            if self.has_conditional_reads:
                check_version(self.path, self.version, get_version(stream.details))
            else:
                self.check_unchanged()
            if self.footer_checksum is not None and self.footer_checksum != _hash_footer(stream):
                raise SourceChangedError(
                    f"{self.name} changed after the source was opened: its footer is different. "
                    "Retry when no process writes to it."
                )
            cleanup.pop_all()
        return stream if self.is_local else pa.PythonFile(stream, mode="r")

    def add_footer_checksum(self) -> SourceFile:
        """Return a copy of this object with `footer_checksum` set."""
        with self.open() as stream:
            return replace(self, footer_checksum=_hash_footer(stream))

    @contextlib.contextmanager
    def detect_changes(self) -> Iterator[None]:
        """Raise SourceChangedError on exit if the file changed, in place of any other error."""
        try:
            yield
        except SourceChangedError:
            raise
        except Exception:
            self.check_unchanged()  # A concurrent write may have been the cause.
            raise
        if not self.has_conditional_reads:
            self.check_unchanged()  # A truncated text file ends early without an error.

    def check_unchanged(self) -> None:
        """Raise SourceChangedError if the file's current version differs from `self.version`."""
        if not (self.local_copy or self.is_directory):
            check_version(self.path, self.version, _fetch_version(self.filesystem, self.path))

    def check_members_unchanged(self, relative_paths: Sequence[str]) -> None:
        """Raise SourceChangedError if a file in `relative_paths` changed after the listing.

        A file that was created or deleted also counts as changed.
        """

        def check_member(relative_path: str) -> None:
            path = f"{self.path}/{relative_path}"
            try:
                actual_version = _fetch_version(self.filesystem, path)
            except FileNotFoundError:
                actual_version = None
            check_version(path, self.member_versions.get(relative_path), actual_version)

        map_requests(check_member, relative_paths, self.filesystem)

    def _open_stream(self) -> pa.NativeFile | fsspec.spec.AbstractBufferedFile:
        if self.is_local:
            return pa.OSFile(self.path)
        filesystem = get_thread_filesystem(self.filesystem)
        options = {"size": self.size} if has_protocol(filesystem, "http") else {}
        # Readers request large ranges, so a cache would only waste memory.
        return filesystem.open(self.path, cache_type="none", **options)


@redact_errors()
def list_files(locations: Locations, options: ReadOptions) -> list[SourceFile]:
    """List the files of each location, sorted by path. The order of `locations` is preserved."""
    files = []
    get_lister = functools.cache(functools.partial(_FileLister, options=options))
    for location in [locations] if isinstance(locations, str | os.PathLike) else locations:
        filesystem, path = open_filesystem(location, options.storage_options)
        filesystem = preserve_url_encoding(filesystem, path)
        files_by_path = {file.path: file for file in get_lister(filesystem).list_location(path)}
        if not files_by_path:
            is_local = isinstance(filesystem, LocalFileSystem)
            raise FileNotFoundError(
                f"No data file was found at {redact_secrets(path)!r}. "
                f"Check the path{'' if is_local else ' and the credentials'}."
            )
        sorted_files = [files_by_path[file_path] for file_path in sorted(files_by_path)]
        files += map_requests(_resolve_version, sorted_files, filesystem)
    if options.delta_version is not None and not any(file.table_columns for file in files):
        raise ValueError(
            f"delta_version={options.delta_version} was passed, but {files[0].name} is not part "
            "of a Delta Lake table. Omit delta_version."
        )
    return _remove_unshared_keys(files)


def _remove_unshared_keys(files: list[SourceFile]) -> list[SourceFile]:
    """Remove the enclosing keys that some of `files` lack, which are not the keys of one table."""
    enclosing_keys = {key for file in files for key in file.enclosing_keys}
    unshared = {key for key in enclosing_keys if any(key not in file.hive_values for file in files)}

    def remove_keys(file: SourceFile) -> SourceFile:
        removed = unshared.intersection(file.enclosing_keys)
        values = {key: value for key, value in file.hive_values.items() if key not in removed}
        keys = tuple(key for key in file.enclosing_keys if key not in removed)
        return replace(file, hive_values=values, enclosing_keys=keys)

    return list(map(remove_keys, files)) if unshared else files


class _FileLister:
    """Lists the data files at paths or globs of one filesystem.

    A file may be yielded more than once, because `**` matches both the file and its parent
    directories. `base` is the directory below which key=value directories become Hive columns.
    """

    def __init__(self, filesystem: fsspec.AbstractFileSystem, options: ReadOptions) -> None:
        self._filesystem, self._is_zarr = filesystem, options.format == "zarr"
        self._delta_table_finder = DeltaTableFinder(filesystem, options.delta_version)

    def list_location(self, path: str) -> Iterator[SourceFile]:
        # A path that exists is never expanded as a glob, even if it contains brackets.
        if self._filesystem.exists(path):
            info = self._filesystem.info(path) | {"name": path}
            if not has_protocol(self._filesystem, "http"):
                path = path.rstrip("/")
                files = self._list_match(info, path, is_explicit=True)
                directory = path if _is_directory(info) else posixpath.dirname(path)
                yield from self._add_enclosing_keys(files, directory)
            elif self._is_zarr:  # HTTP reports every URL as a file.
                yield self._list_zarr_array(path.rstrip("/"), {})
            else:
                file = SourceFile(self._filesystem, path, get_version(info), {})
                yield from self._add_enclosing_keys([file], get_url_directory(path))
        elif glob.has_magic(_remove_query(path)):
            base, _ = _split_glob(self._filesystem, path)
            yield from self._add_enclosing_keys(self._list_glob(path), base)

    def _add_enclosing_keys(
        self, files: Iterable[SourceFile], directory: str
    ) -> Iterator[SourceFile]:
        """Add the keys of the key=value directories that end the path `directory` to `files`."""
        root, values = split_partition_path(directory)
        if not values or not {".", ".."}.isdisjoint(directory.split("/")):
            root, values = split_partition_path(self._resolve_links(directory))
        for file in files:
            keys = tuple(key for key in values if key not in file.hive_values)
            if keys and not file.table_columns:  # A Delta Lake log has the partition values.
                hive_values = values | file.hive_values
                file = replace(file, hive_values=hive_values, enclosing_keys=keys, hive_root=root)
            yield file

    def _list_glob(self, path: str) -> Iterator[SourceFile]:
        base, pattern = _split_glob(self._filesystem, path)
        matches = self._filesystem.glob(f"{base.replace('[', '[[]')}/{pattern}", detail=True)
        for match, info in matches.items():
            if not _is_hidden(match[len(base) :], info, pattern):
                yield from self._list_match(info, base)
        # A Delta Lake log may list files that the glob did not return, because they were committed
        # after the glob ran or have been deleted.
        regex = re.compile(glob_translate(pattern))
        for snapshot in self._delta_table_finder.snapshots:
            for directory in {base, self._resolve_links(base)}:
                for data_path in snapshot.paths:
                    relative_path = data_path.removeprefix(f"{directory}/")
                    if relative_path != data_path and regex.match(relative_path):
                        yield from self._list_delta_table_files(snapshot, data_path, directory)

    def _list_match(
        self, info: dict[str, Any], base: str, is_explicit: bool = False
    ) -> Iterator[SourceFile]:
        """List the data files at or below `info["name"]`.

        They are taken from the snapshot of an enclosing Delta Lake table if there is one, and
        otherwise from the filesystem. `is_explicit` means that the user passed this exact path.
        """
        path = info["name"].rstrip("/")
        is_directory = _is_directory(info)
        may_be_in_table = is_directory or _parse_extensions(path)[0] in (None, "parquet")
        candidate_paths = [path, self._resolve_links(path)] if may_be_in_table else []
        for candidate_path in dict.fromkeys(candidate_paths):
            directory = candidate_path if is_directory else candidate_path.rpartition("/")[0]
            if snapshot := self._delta_table_finder.find_enclosing_table(directory):
                files = list(self._list_delta_table_files(snapshot, candidate_path, base))
                if is_explicit and not files and candidate_path != snapshot.root:
                    raise FileNotFoundError(
                        f"The current snapshot of the Delta Lake table {snapshot.root} has no "
                        f"data file at {path}. Pass the table's directory, or select an "
                        "earlier version with delta_version=."
                    )
                yield from files
                return
        yield from self._walk_entry(info, base)

    def _walk_entry(self, info: dict[str, Any], base: str) -> Iterator[SourceFile]:
        path = info["name"].rstrip("/")
        if _is_link(info):
            target_info = self._filesystem.info(path) | {"name": path, "islink": False}
            yield from self._list_match(target_info, base)
        elif _is_directory(info):
            yield from self._walk_directory(path, base)
        elif info["type"] == "other":
            raise ValueError(
                f"{path} is a pipe, socket or device, but a source is read more than once. "
                "Save the data to a regular file."
            )
        else:
            hive_values = parse_hive_values(path, base)
            yield SourceFile(self._filesystem, path, get_version(info), hive_values)

    def _walk_directory(self, path: str, base: str) -> Iterator[SourceFile]:
        entries = {
            entry["name"].rstrip("/").rpartition("/")[2]: entry
            for entry in self._filesystem.ls(path, detail=True)
            if entry["name"].rstrip("/") != path
        }
        if any(name in entries for name in ZARR_METADATA):
            yield self._list_zarr_array(path, parse_hive_values(path, base))
        elif snapshot := self._delta_table_finder.find_table(path, entries):
            yield from self._list_delta_table_files(snapshot, path, base)
        else:
            for name, entry in entries.items():
                if not _is_hidden(name, entry):
                    yield from self._walk_entry(entry, base)

    def _list_delta_table_files(
        self, snapshot: DeltaSnapshot, path: str, base: str
    ) -> Iterator[SourceFile]:
        # Only key=value directories above the table root are parsed. The log contains the
        # partition values of the table itself.
        hive_values = parse_hive_values(f"{snapshot.root}/", base)
        version = FileVersion(None)  # `_resolve_version` fetches the version later.
        for data_path, _, columns, rows in snapshot.select_files(path):
            file = SourceFile(self._filesystem, data_path, version, hive_values)
            yield replace(file, table_columns=columns, row_selection=rows)

    def _list_zarr_array(self, path: str, hive_values: dict[str, Any]) -> SourceFile:
        versions = {
            member_path.removeprefix(f"{path}/"): version
            for member_path, version in self._list_member_versions(path)
        }
        file = SourceFile(self._filesystem, path, FileVersion(0), hive_values, is_directory=True)
        return replace(file, member_versions=versions)

    def _list_member_versions(self, directory: str) -> Iterator[tuple[str, FileVersion]]:
        for path, info in self._filesystem.find(directory, detail=True).items():
            if _is_link(info) or info.get("size") is None:
                info = self._filesystem.info(path)
            if info["type"] == "directory":
                yield from self._list_member_versions(path)
            else:
                yield path, get_version(info)

    def _resolve_links(self, path: str) -> str:
        return os.path.realpath(path) if isinstance(self._filesystem, LocalFileSystem) else path


def _hash_footer(stream: pa.NativeFile) -> int:
    n_bytes = min(stream.size(), MAX_FOOTER_BYTES)
    checksum = xxhash.xxh3_64_intdigest(stream.read_at(n_bytes, stream.size() - n_bytes))
    stream.seek(0)  # `read_at` leaves the position undefined.
    return checksum


def _resolve_version(file: SourceFile) -> SourceFile:
    """Fetch `file.version` if the listing had no size, and download the file if necessary."""
    if file.is_directory:
        return file
    with add_filename_to_errors(file.path):
        if file.version.size is None:
            file = replace(file, version=_fetch_version(file.filesystem, file.path))
        if not _requires_download(file):
            return file
        download = Download(file.filesystem, file.path)
        if _fetch_version(file.filesystem, file.path) != file.version:
            # Either the file changed during the download, or the server reports the request time as
            # the modification time. Compare two downloads to distinguish these cases.
            check_version(file.path, download.version, Download(file.filesystem, file.path).version)
        return replace(file, version=download.version, local_copy=download)


def _requires_download(file: SourceFile) -> bool:
    """Whether `file` has an unreliable size, or is an HTTP URL without a tag or range requests."""
    # procfs and some FUSE filesystems report size 0 for files that have content.
    if file.version.size == 0 and file.is_local:
        with pa.OSFile(file.path) as stream:
            return bool(stream.read(1))
    if not file.version.size:
        return True
    return has_protocol(file.filesystem, "http") and not (
        file.version.tag_key and supports_range_requests(file.filesystem, file.path, file.size)
    )


def _fetch_version(filesystem: fsspec.AbstractFileSystem, path: str) -> FileVersion:
    return get_version(get_thread_filesystem(filesystem).info(path))


def _remove_query(path: str) -> str:
    return re.split("[?#]", path)[0] if path.startswith(("http://", "https://")) else path


def _parse_extensions(path: str) -> tuple[FileFormat | None, str | None]:
    """Return the format and the compression that the extensions of `path` imply."""
    stem, extension = posixpath.splitext(_remove_query(path).lower())
    compression = _COMPRESSION_BY_EXTENSION.get(extension)
    format_extension = posixpath.splitext(stem)[1] if compression else extension
    return _FORMAT_BY_EXTENSION.get(format_extension), compression


def _split_glob(filesystem: fsspec.AbstractFileSystem, path: str) -> tuple[str, str]:
    """Split the glob `path` into a literal base directory and a pattern relative to that base."""
    base = path.rpartition("/")[0]
    while glob.has_magic(base) and not filesystem.exists(base):
        base = base.rpartition("/")[0]
    return base, path[len(base) :].lstrip("/")


def _is_directory(info: Mapping[str, Any]) -> bool:
    # Object stores list a directory marker as an empty file whose key ends in "/".
    return info["type"] == "directory" or info["name"].endswith("/")


def _is_link(info: Mapping[str, Any]) -> bool:
    return bool(info.get("islink")) or info["type"] == "link"


def _is_hidden(relative_path: str, info: Mapping[str, Any], pattern: str = "") -> bool:
    """Whether `relative_path` is a hidden, marker or incomplete file or directory.

    A hidden prefix or an incomplete-file suffix is allowed if the glob `pattern` also contains it.
    """
    is_incomplete = not _is_directory(info) and _INCOMPLETE_FILE.search(relative_path)
    if is_incomplete and not _INCOMPLETE_FILE.search(pattern):
        return True
    requested_prefixes = {component[:1] for component in pattern.split("/")}
    return any(
        (_HIDDEN_NAME.match(component) and component[0] not in requested_prefixes)
        or component.endswith((".crc", "_$folder$"))
        or component.lower() in ("thumbs.db", "desktop.ini")
        for component in relative_path.split("/")
    )
