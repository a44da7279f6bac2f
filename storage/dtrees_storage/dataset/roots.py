"""Dataset roots: the directories or URLs that store a dataset, and their storage options.

Options that may contain a secret are kept in a per-process registry, and a pickle contains only
their random registry key. The options themselves are pickled only in a message to a worker process.
"""

import abc
import contextlib
import itertools
import os
import posixpath
import random
import secrets
import shutil
import sys
import threading
import time
from collections.abc import Buffer, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from dtrees_storage.atomic import (
    flush_to_disk,
    get_local_path,
    has_atomic_upload,
    replace_file,
    start_writeback,
    upload_atomically,
)
from dtrees_storage.dataset.manifest import (
    MAX_DOCUMENT_BYTES,
    ConcurrentWriteError,
    CorruptDatasetError,
)
from dtrees_storage.partial_files import PARTIAL_NAME_PATTERN
from dtrees_storage.urls import REDACTED, open_filesystem, redact_errors, redact_secrets

# String options that are not secrets. Any other option is treated as a secret, unless its value is
# a number, a boolean or None.
_PUBLIC_TEXT_OPTIONS = frozenset(
    {"account_name", "addressing_style", "default_cache_type", "endpoint_url", "host", "mode"}
    | {"key_filename", "known_hosts", "profile", "project", "region_name", "signature_version"}
    | {"verify"}
)
_PICKLER_PACKAGES = ("pickle", "cloudpickle", "copyreg")
# Modules that call pickle to send a message to a worker process.
_WORKER_TRANSPORT_MODULES = (
    "dask.local",
    "distributed.protocol.pickle",
    "joblib.externals.loky.backend.reduction",
    "joblib.pool",
    "loky.backend.reduction",
    "multiprocessing.reduction",
)

_options_registry: dict[str, dict[str, Any]] = {}
_registry_lock = threading.Lock()

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Location = str | os.PathLike[str]
type OptionsLike = Mapping[str, Any] | StorageOptions | None
ByteRange = tuple[int, int]  # Start and stop, in bytes.

_MAX_PUBLISH_ATTEMPTS = 8
_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_GAP_BYTES = 1 << 20  # Byte ranges at most this far apart are downloaded in one request.

MAX_ROOTS = 256
_BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs", "memory")  # The URL's host is a bucket name.


class StorageOptions:
    """The `storage_options` of a root, stored by registry key if they may contain a secret."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        options = dict(options or {})
        self._key = None if _is_public_option("", options) else _register_options(options)
        self._public_options = None if self._key else options

    def resolve(self) -> dict[str, Any] | None:
        """Return the options, or None if they are secret and not in this process's registry."""
        return _options_registry.get(self._key) if self._key else self._public_options

    def export_credentials(self) -> WorkerCredentials:
        key, options = self._key, self.resolve()
        return WorkerCredentials({key: options} if key and options is not None else {})

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {"_key": self._key, "_public_options": self._public_options}
        if _is_pickling_for_worker():
            state["_credentials"] = self.export_credentials()
        return state


@dataclass(frozen=True, repr=False, eq=False)
class WorkerCredentials:
    """Secret storage options. Unpickling adds them to the receiving process's registry.

    The pickle contains the secrets, so it must never be written to a file.
    """

    options_by_key: dict[str, dict[str, Any]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _import_credentials, (self.options_by_key,)


def _import_credentials(options_by_key: dict[str, dict[str, Any]]) -> WorkerCredentials:
    with _registry_lock:
        _options_registry.update(options_by_key)
    return WorkerCredentials(options_by_key)


def _register_options(options: dict[str, Any]) -> str:
    with _registry_lock:
        matching_keys = (key for key, other in _options_registry.items() if other == options)
        key = next(matching_keys, None) or secrets.token_hex(16)
        _options_registry[key] = options
    return key


def _is_public_option(name: str, value: Any) -> bool:
    """Return whether `value`, the value of the storage option `name`, contains no secret."""
    if isinstance(value, dict):
        return all(_is_public_option(*item) for item in value.items())
    if isinstance(value, str):
        return name in _PUBLIC_TEXT_OPTIONS and redact_secrets(value) == value
    return isinstance(value, int | float | None)


def _is_pickling_for_worker() -> bool:
    """Return whether Dask, joblib or multiprocessing called the pickler that is running.

    Dask serializes task arguments with plain `pickle.dumps` and has no earlier hook, so only the
    calling module shows whether the pickle is a message to a worker or may be written to a file.
    """
    frame: FrameType | None = sys._getframe(2)  # The caller of __getstate__.
    while frame is not None:
        module_name = frame.f_globals.get("__name__", "")
        if module_name.partition(".")[0] not in _PICKLER_PACKAGES:
            return module_name in _WORKER_TRANSPORT_MODULES
        frame = frame.f_back
    return False


@dataclass(frozen=True)
class Root(abc.ABC):
    """A directory or URL that stores part of a dataset. All file access goes through a root."""

    location: str
    storage_options: StorageOptions = field(
        default_factory=StorageOptions, repr=False, compare=False
    )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if isinstance(options := state["storage_options"], Mapping):  # Pickled by dtrees 0.1.
            state = state | {"storage_options": StorageOptions(options)}
        self.__dict__.update(state)

    def get_location(self, name: str) -> str:
        return f"{self.location}/{name}"

    def make_corruption_error(self, name: str, reason: str) -> CorruptDatasetError:
        return CorruptDatasetError(self.get_location(name), reason)

    def read(self, name: str) -> bytes:
        """Read an entire metadata file."""
        with self._wrap_read_errors(name):
            size = self._get_file_size(name)
        if size > MAX_DOCUMENT_BYTES:
            raise self.make_corruption_error(name, f"exceeds {MAX_DOCUMENT_BYTES:,} bytes")
        with self._wrap_read_errors(name):
            return b"".join(self._read_ranges(name, [(0, size)]))

    def read_ranges(
        self, name: str, ranges: Sequence[ByteRange], expected_size: int
    ) -> Iterator[memoryview]:
        """Read ascending byte ranges of a file, whose size must be `expected_size`."""
        with self._wrap_read_errors(name):
            if (size := self._get_file_size(name)) != expected_size:
                raise self.make_corruption_error(name, f"has {size:,} bytes, not {expected_size:,}")
            yield from self._read_ranges(name, ranges)

    def publish_file(self, name: str, data: bytes) -> None:
        """Create the top-level file `name` atomically and durably, without a lock.

        Raise FileExistsError if the file exists.
        """
        for attempt in range(_MAX_PUBLISH_ATTEMPTS):
            if self._try_publish_file(name, data):
                return
            time.sleep(_INITIAL_BACKOFF_SECONDS * 2**attempt * random.SystemRandom().random())
        raise ConcurrentWriteError(
            f"Creating {self.get_location(name)} conflicted with another writer in "
            f"{_MAX_PUBLISH_ATTEMPTS} attempts. Retry after that writer has finished."
        )

    def _try_publish_file(self, name: str, data: bytes) -> bool:
        """Create `name` by renaming a partial file. Return False on a conflict, for a retry.

        The rename may overwrite an existing target on some filesystems. To prevent that, each
        writer creates its partial file, deletes all other partial files, and checks for the target.
        So if two writers run concurrently, at least one finds that the target exists or that its
        own partial file was deleted, and neither can overwrite the other's file.
        """
        partial_name = f".{secrets.token_hex(8)}.partial"  # The name that every release deletes.
        try:
            self._write_partial_file(partial_name, data)
            for other_name in filter(PARTIAL_NAME_PATTERN.fullmatch, self.list_names()):
                if other_name != partial_name:
                    self.remove(other_name)
            if self.exists(name):
                raise FileExistsError(self.get_location(name))
            try:
                self._rename_file(partial_name, name)
            # The exception for a deleted source or an existing target depends on the filesystem.
            except Exception:
                if self.exists(partial_name) and not self.exists(name):
                    raise
                return False
        finally:
            with contextlib.suppress(Exception):
                self.remove(partial_name)
        return True

    @contextlib.contextmanager
    def _wrap_read_errors(self, name: str) -> Iterator[None]:
        try:
            with redact_errors():
                yield
        except (FileNotFoundError, NotADirectoryError) as error:
            raise self.make_corruption_error(name, "is missing") from error

    @abc.abstractmethod
    def list_names(self) -> list[str]:
        """List the top-level names, or return an empty list if the root does not exist."""

    @abc.abstractmethod
    def exists(self, name: str) -> bool: ...

    @abc.abstractmethod
    def write(self, name: str, chunks: Iterable[Buffer], *, should_fsync: bool = False) -> None:
        """Write `chunks` to a file atomically, creating its parent directories."""

    @abc.abstractmethod
    def flush(self, names: Iterable[str], top_directory: str = "") -> None:
        """Make written files durable, and their parent directories up to `top_directory`."""

    @abc.abstractmethod
    def list_files(self, directory: str) -> list[str]:
        """List the files below `directory`, recursively, as paths relative to the root."""

    @abc.abstractmethod
    def _write_partial_file(self, name: str, data: bytes) -> None: ...

    @abc.abstractmethod
    def _rename_file(self, source: str, target: str) -> None: ...

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Delete a file or a directory, if it exists."""

    @abc.abstractmethod
    def _get_file_size(self, name: str) -> int: ...

    @abc.abstractmethod
    def _read_ranges(self, name: str, ranges: Sequence[ByteRange]) -> Iterator[memoryview]: ...


class LocalRoot(Root):
    def list_names(self) -> list[str]:
        directory = Path(self.location)
        return [path.name for path in directory.iterdir()] if directory.exists() else []

    def exists(self, name: str) -> bool:
        return os.access(self.get_location(name), os.F_OK)

    def write(self, name: str, chunks: Iterable[Buffer], *, should_fsync: bool = False) -> None:
        path = Path(self.get_location(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, chunks, should_fsync=should_fsync)

    def flush(self, names: Iterable[str], top_directory: str = "") -> None:
        files = [Path(name).relative_to(top_directory) for name in names]
        directories = [directory for file in files for directory in file.parents]
        top_path = Path(self.location, top_directory)
        # With all data queued first, the files share disk cache flushes and journal commits.
        for path in files:
            start_writeback(top_path / path)
        for path in dict.fromkeys(files + directories):
            flush_to_disk(top_path / path)

    def list_files(self, directory: str) -> list[str]:
        return [
            f"{parent.relative_to(self.location).as_posix()}/{name}"
            for parent, _, names in Path(self.get_location(directory)).walk()
            for name in names
        ]

    def _try_publish_file(self, name: str, data: bytes) -> bool:
        if is_published := super()._try_publish_file(name, data):
            flush_to_disk(Path(self.location))
        return is_published

    def _write_partial_file(self, name: str, data: bytes) -> None:
        with Path(self.get_location(name)).open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _rename_file(self, source: str, target: str) -> None:
        try:
            # `link` fails if `target` exists. On NFS the server checks this, so a stale client
            # cache cannot cause an overwrite.
            os.link(self.get_location(source), self.get_location(target))
        except FileExistsError:
            raise
        except OSError:  # The filesystem does not support hard links.
            Path(self.get_location(source)).replace(self.get_location(target))

    def remove(self, name: str) -> None:
        path = Path(self.get_location(name))
        if path.is_dir() and not path.is_symlink():
            errors: list[BaseException] = []  # Remove as much as possible before raising.
            shutil.rmtree(path, onexc=lambda _function, _path, error: errors.append(error))
            for error in errors:
                if not isinstance(error, FileNotFoundError):
                    raise error
        else:
            path.unlink(missing_ok=True)

    def _get_file_size(self, name: str) -> int:
        path = os.path.realpath(self.get_location(name), strict=True)
        is_inside_root = path.startswith(os.path.realpath(self.location) + os.sep)
        if not (is_inside_root and Path(path).is_file()):
            raise self.make_corruption_error(name, "is not a regular file inside its root")
        return Path(path).stat().st_size

    def _read_ranges(self, name: str, ranges: Sequence[ByteRange]) -> Iterator[memoryview]:
        with Path(self.get_location(name)).open("rb") as file:
            for start, stop in ranges:
                # Arrow's memory pool reuses memory, and aligns buffers for zero-copy columns.
                buffer = memoryview(pa.allocate_buffer(stop - start)).cast("B")
                file.seek(start)
                yield buffer[: file.readinto(buffer)]


class RemoteRoot(Root):
    @redact_errors()
    def list_names(self) -> list[str]:
        filesystem, path = self._open_filesystem("")
        try:
            entries = filesystem.ls(path, detail=False)
        except FileNotFoundError:
            return []
        if filesystem.isfile(path):
            raise NotADirectoryError(f"{self.location} is a file, not a directory.")
        entries = [entry.rstrip("/") for entry in entries]
        return [posixpath.basename(entry) for entry in entries if entry != path]

    @redact_errors()
    def exists(self, name: str) -> bool:
        filesystem, path = self._open_filesystem(name)
        return filesystem.exists(path)

    @redact_errors()
    def write(self, name: str, chunks: Iterable[Buffer], *, should_fsync: bool = False) -> None:
        filesystem, path = self._open_filesystem(name)
        _create_parent_directory(filesystem, path)
        data = b"".join(chunks)
        upload_atomically(filesystem, path, lambda target: filesystem.pipe_file(target, data))

    def flush(self, names: Iterable[str], top_directory: str = "") -> None:
        """Do nothing: a completed upload is durable."""

    @redact_errors()
    def list_files(self, directory: str) -> list[str]:
        filesystem, path = self._open_filesystem(directory)
        prefix_length = len(path.lstrip("/"))
        return [directory + file.lstrip("/")[prefix_length:] for file in filesystem.find(path)]

    @redact_errors()
    def _try_publish_file(self, name: str, data: bytes) -> bool:
        filesystem, path = self._open_filesystem(name)
        _create_parent_directory(filesystem, path)
        if not has_atomic_upload(filesystem):
            return super()._try_publish_file(name, data)
        try:
            filesystem.pipe_file(path, data, mode="create")
        except OSError as error:
            status = _get_s3_status(error)
            if status == HTTPStatus.PRECONDITION_FAILED:
                raise FileExistsError(self.get_location(name)) from error
            if status != HTTPStatus.CONFLICT:  # 409 means a concurrent write, so retry.
                raise
            return False
        return True

    def _write_partial_file(self, name: str, data: bytes) -> None:
        filesystem, path = self._open_filesystem(name)
        filesystem.pipe_file(path, data)

    def _rename_file(self, source: str, target: str) -> None:
        filesystem, source_path = self._open_filesystem(source)
        filesystem.mv(source_path, self._open_filesystem(target)[1])

    @redact_errors()
    def remove(self, name: str) -> None:
        filesystem, path = self._open_filesystem(name)
        # Delete each file with `rm_file`, because `rm` would expand brackets in `path` as a glob.
        # Check `isfile` first, because FTP's `find` lists a file as a directory containing itself.
        for file in [path] if filesystem.isfile(path) else filesystem.find(path):
            with contextlib.suppress(FileNotFoundError):
                filesystem.rm_file(file)
        if not filesystem.async_impl:
            for directory in sorted(filesystem.find(path, withdirs=True), reverse=True):
                with contextlib.suppress(FileNotFoundError):
                    filesystem.rmdir(directory)

    def _get_file_size(self, name: str) -> int:
        filesystem, path = self._open_filesystem(name)
        return filesystem.size(path)

    def _read_ranges(self, name: str, ranges: Sequence[ByteRange]) -> Iterator[memoryview]:
        filesystem, path = self._open_filesystem(name)
        for group in _coalesce_ranges(ranges):
            group_start, group_stop = group[0][0], group[-1][1]
            is_empty = group_stop <= group_start
            data = b"" if is_empty else filesystem.cat_file(path, start=group_start, end=group_stop)
            view = memoryview(data)
            yield from (view[start - group_start : stop - group_start] for start, stop in group)

    def _open_filesystem(self, name: str) -> tuple[AbstractFileSystem, str]:
        if (options := self.storage_options.resolve()) is None:
            raise PermissionError(
                f"This process has no credentials for {self.location}: a pickled Dataset does not "
                "contain its storage_options. Reopen it with "
                "dtrees.open_dataset(dataset.roots, storage_options=...), then repeat any select "
                "or split."
            )
        filesystem, path = open_filesystem(self.get_location(name), options)
        return filesystem, path.rstrip("/")


def _create_parent_directory(filesystem: AbstractFileSystem, path: str) -> None:
    if not filesystem.async_impl:  # Object stores have no directories.
        filesystem.makedirs(posixpath.dirname(path), exist_ok=True)


def _get_s3_status(error: OSError) -> int | None:
    """Return the HTTP status of the botocore exception that s3fs translated, if any."""
    response: Any = getattr(error.__cause__, "response", None)
    is_botocore = isinstance(response, dict)
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode") if is_botocore else None


def get_shard_root(shard: int, roots: Sequence[Root]) -> Root:
    return roots[shard % len(roots)]


def _coalesce_ranges(ranges: Sequence[ByteRange]) -> list[list[ByteRange]]:
    """Group consecutive byte ranges that are at most `_MAX_GAP_BYTES` apart."""
    groups: list[list[ByteRange]] = []
    for byte_range in ranges:
        if groups and byte_range[0] - groups[-1][-1][1] <= _MAX_GAP_BYTES:
            groups[-1].append(byte_range)
        else:
            groups.append([byte_range])
    return groups


def parse_roots(
    locations: Location | Sequence[Location], storage_options: OptionsLike
) -> tuple[Root, ...]:
    location_list = [locations] if isinstance(locations, str | os.PathLike) else locations
    if not isinstance(location_list, Sequence) or not 1 <= len(location_list) <= MAX_ROOTS:
        raise ValueError(
            f"roots must be a directory or URL, or a list of 1 to {MAX_ROOTS} of them."
        )
    roots = tuple(parse_root(location, storage_options) for location in location_list)
    for root, other_root in itertools.permutations(roots, 2):
        if root.get_location("").startswith(other_root.get_location("")):
            raise ValueError(
                f"The roots {root.location} and {other_root.location} must not overlap."
            )
    return roots


def parse_root(location: Location, storage_options: OptionsLike) -> Root:
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        description = redact_secrets(repr(location))
        raise ValueError(f"A root must be a directory or a URL, not {description:.80}.")
    location, options = os.fspath(location), storage_options
    if not isinstance(options, StorageOptions):
        options = StorageOptions(options)
    if path := get_local_path(location):
        return LocalRoot(Path(os.path.realpath(path)).as_posix(), options)
    if "::" in location.partition("://")[0] or "::" in _get_path(location) or "?" in location:
        raise ValueError("A root's URL cannot be chained or contain a query. Use storage_options.")
    if f"://{REDACTED}@" in redact_secrets(location):
        raise ValueError("A root's URL cannot contain a password or token. Use storage_options.")
    return RemoteRoot(location.rstrip("/"), options)


def make_reference(root: Root, other_root: Root) -> str:
    """Return the location of `other_root`, relative to `root` if scheme and host are equal.

    A relative reference stays valid when the roots are moved together.
    """
    if _get_origin(root.location) != _get_origin(other_root.location):
        return (
            other_root.location
            if isinstance(other_root, RemoteRoot)
            else f"file://{other_root.location}"
        )
    return posixpath.relpath(_get_path(other_root.location), _get_path(root.location))


def resolve_reference(root: Root, reference: str) -> Root:
    """Return the root for a result of `make_reference`."""
    if "://" not in reference:
        path = posixpath.normpath(posixpath.join(_get_path(root.location), reference))
        reference = _get_origin(root.location) + path
    return parse_root(reference, root.storage_options)


def is_trusted_reference(root: Root, other_root: Root) -> bool:
    """Return whether `other_root` is on the same server or object store service as `root`.

    A stored reference is followed only in that case, because it is opened with the credentials
    of `root`.
    """
    scheme, other_scheme = (item.location.partition("://")[0] for item in (root, other_root))
    is_same_service = scheme == other_scheme and scheme in _BUCKET_SCHEMES
    return is_same_service or _get_origin(root.location) == _get_origin(other_root.location)


def _get_origin(location: str) -> str:
    """Return the scheme and host of a URL, or "" for a local path."""
    return "/".join(location.split("/")[:3]) if "://" in location else ""


def _get_path(location: str) -> str:
    return location.removeprefix(_get_origin(location)) or "/"
