"""Atomic, durable file writes on local and fsspec filesystems."""

import contextlib
import ctypes
import os
import posixpath
import shutil
import sys
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dtrees_storage.partial_files import (
    create_partial_file,
    create_remote_staging_directory,
    make_partial_name,
)
from dtrees_storage.urls import open_filesystem, redact_errors

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_PREFIX_BYTES = 64
_SYNC_FILE_RANGE_WRITE = 2  # From Linux's fcntl.h.
_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def write_atomically(
    path_or_url: str | os.PathLike[str],
    data: bytes,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Replace the content of a file or URL with `data`.

    If the write fails or the process is killed, the file contains either its old bytes or `data`.
    The next write removes the partial file of a killed process.
    """
    location = os.fspath(path_or_url)
    path = get_local_path(location)
    if path is None:
        with redact_errors():
            filesystem, remote_path = open_filesystem(location, storage_options)
            upload_output(
                filesystem, remote_path, lambda target: filesystem.pipe_file(target, data)
            )
    else:
        path = path.resolve()  # Write through a symbolic link instead of replacing it.
        with _report_path_in_errors(path), create_partial_file(path.parent) as partial_path:
            _write_and_rename(partial_path, path, [data], should_fsync=True)
        flush_to_disk(path.parent)


def read_file(
    path_or_url: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
    validate_prefix: Callable[[bytes], None] | None = None,
) -> bytes:
    """Return the content of a file or URL. Raise FileNotFoundError if it does not exist.

    `validate_prefix` receives the first 64 bytes, and may raise before the whole file is read.
    """
    location = os.fspath(path_or_url)
    if path := get_local_path(location):
        with path.open("rb") as file:
            prefix = file.read(_PREFIX_BYTES)
            if validate_prefix:
                validate_prefix(prefix)
            return prefix + file.read()
    with redact_errors():
        filesystem, remote_path = open_filesystem(location, storage_options)
        if not has_atomic_upload(filesystem):
            # Between the two renames of `_replace_via_backup`, only the backup file exists. A
            # writer may be in that interval now, or may have been killed in it.
            for candidate_path in (remote_path, _get_backup_path(remote_path)):
                with contextlib.suppress(FileNotFoundError):
                    return _read_remote_file(filesystem, candidate_path, validate_prefix)
        return _read_remote_file(filesystem, remote_path, validate_prefix)


def has_atomic_upload(filesystem: AbstractFileSystem) -> bool:
    """Return whether `filesystem` makes an uploaded file visible only when it is complete.

    This is assumed for object stores and for other filesystems without a native rename.
    """
    # Imported lazily: fsspec is slow to import, and is needed only for remote files.
    import fsspec

    return filesystem.async_impl or type(filesystem).mv is fsspec.AbstractFileSystem.mv


def upload_output(
    filesystem: AbstractFileSystem, path: str, upload: Callable[[str], object]
) -> None:
    """Like `upload_atomically`, but first remove the partial files of killed calls."""
    if has_atomic_upload(filesystem):
        upload(path)
        return
    with create_remote_staging_directory(filesystem, path) as staging_directory:
        _upload_and_rename(filesystem, staging_directory, path, upload)


def upload_atomically(
    filesystem: AbstractFileSystem, path: str, upload: Callable[[str], object]
) -> None:
    """Replace `path` on an fsspec filesystem with the file that `upload(target_path)` writes."""
    if has_atomic_upload(filesystem):
        upload(path)
    else:
        _upload_and_rename(filesystem, posixpath.dirname(path), path, upload)


def _upload_and_rename(
    filesystem: AbstractFileSystem, directory: str, path: str, upload: Callable[[str], object]
) -> None:
    partial_path = posixpath.join(directory, make_partial_name())
    try:
        upload(partial_path)
        try:
            filesystem.mv(partial_path, path)
        except Exception:  # The exception type for an existing target depends on the filesystem.
            if not (filesystem.isfile(path) and filesystem.exists(partial_path)):
                raise
            _replace_via_backup(filesystem, partial_path, path)
    except BaseException:
        with contextlib.suppress(Exception):
            filesystem.rm_file(partial_path)
        raise
    _remove_backup(filesystem, path)


def get_local_path(location: str) -> Path | None:
    """Return the local path of `location`, or None for a remote URL."""
    location = location.removeprefix("file://")
    return None if "://" in location else Path(location).expanduser()


def replace_file(path: Path, chunks: Iterable[Buffer], *, should_fsync: bool) -> None:
    """Write `chunks` to a temporary file in the directory of `path`, then rename it to `path`.

    If `should_fsync` is true, call fsync on the file before the rename.
    """
    partial_path = path.with_name(make_partial_name())
    try:
        with _report_path_in_errors(path):
            _write_and_rename(partial_path, path, chunks, should_fsync)
    finally:
        with contextlib.suppress(OSError):
            partial_path.unlink()


def flush_to_disk(path: Path) -> None:
    """Call fsync on a file or a directory."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a directory.
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def start_writeback(path: Path) -> None:
    """Make Linux start writing the data of a file to the disk, without waiting for it.

    The result is ignored, because only a later `flush_to_disk` makes the file durable.
    """
    if sync_file_range := getattr(_libc, "sync_file_range", None):
        descriptor = os.open(path, os.O_RDONLY)
        offset = n_bytes = ctypes.c_int64(0)  # The whole file.
        sync_file_range(descriptor, offset, n_bytes, _SYNC_FILE_RANGE_WRITE)
        os.close(descriptor)


def _write_and_rename(
    partial_path: Path, path: Path, chunks: Iterable[Buffer], should_fsync: bool
) -> None:
    with partial_path.open("wb") as file:
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, partial_path)
        file.writelines(chunks)
        if should_fsync:
            file.flush()
            os.fsync(file.fileno())
    partial_path.replace(path)


@contextlib.contextmanager
def _report_path_in_errors(path: Path) -> Iterator[None]:
    """Re-raise an OSError with `path` as its filename, instead of a partial file's path."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def _read_remote_file(
    filesystem: AbstractFileSystem, path: str, validate_prefix: Callable[[bytes], None] | None
) -> bytes:
    if validate_prefix:
        with filesystem.open(path, "rb", cache_type="none") as file:
            validate_prefix(file.read(_PREFIX_BYTES))
    return filesystem.cat_file(path)


def _replace_via_backup(filesystem: AbstractFileSystem, partial_path: str, path: str) -> None:
    """Rename `path` to a backup file, then rename `partial_path` to `path`.

    This is for filesystems whose `mv` rejects an existing target, such as WebHDFS, DBFS and SMB.
    """
    _remove_backup(filesystem, path)
    try:
        filesystem.mv(path, _get_backup_path(path))
        filesystem.mv(partial_path, path)
    except BaseException:
        with contextlib.suppress(Exception):  # If this fails, `read_file` reads the backup.
            if not filesystem.exists(path):
                filesystem.mv(_get_backup_path(path), path)
        raise


def _remove_backup(filesystem: AbstractFileSystem, path: str) -> None:
    if filesystem.exists(backup_path := _get_backup_path(path)):
        filesystem.rm_file(backup_path)


def _get_backup_path(path: str) -> str:
    directory, name = posixpath.split(path)
    return posixpath.join(directory, f".{name}.backup")
