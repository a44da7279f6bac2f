"""The names of unfinished outputs, and their removal after the writer is killed.

A name identifies the writer's host and process. A writer may own further files, whose names add a
suffix to that name. The modification time of the file without a suffix is the writer's heartbeat.

Abandoned files are found by listing their directory. A writer to a directory of any size therefore
uses a hidden staging directory inside it, which exists only while it contains partial files.
"""

import contextlib
import functools
import os
import posixpath
import re
import secrets
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from dtrees_storage.temporary import (
    HEARTBEAT_TIMEOUT_SECONDS,
    compute_host_id,
    get_process_start_time,
)

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

#: Dataset version 1 also allows a name without the host and the PID.
PARTIAL_NAME_PATTERN = re.compile(
    r"(?P<owner>\.(?:dtrees-(?P<host>[0-9a-f]{16})-(?P<pid>[0-9]{1,9})-)?[0-9a-f]{16}\.partial)"
    r"(?P<suffix>\.[\w-]+)?"
)
_STAGING_DIRECTORY_NAME = ".dtrees.partial"


def make_partial_name() -> str:
    """Return a new name for a hidden file, which is abandoned when this process exits."""
    return f".dtrees-{compute_host_id()}-{os.getpid()}-{secrets.token_hex(8)}.partial"


@contextlib.contextmanager
def create_partial_file(directory: Path) -> Iterator[Path]:
    """Yield an empty file that can be renamed into `directory`, and remove it if it remains.

    Also remove the files that killed callers created for `directory`.
    """
    staging_directory, partial_path = directory / _STAGING_DIRECTORY_NAME, None
    try:
        while partial_path is None:
            with contextlib.suppress(FileExistsError):
                staging_directory.mkdir()
            # A concurrent writer removes the staging directory whenever it is empty.
            with contextlib.suppress(FileNotFoundError):
                parent = staging_directory if _is_own_directory(staging_directory) else directory
                partial_path = _create_empty_file(parent)
        remove_abandoned_files(partial_path.parent)
        yield partial_path
    finally:
        with contextlib.suppress(OSError):
            if partial_path:
                partial_path.unlink(missing_ok=True)
            staging_directory.rmdir()


@contextlib.contextmanager
def create_remote_staging_directory(filesystem: AbstractFileSystem, path: str) -> Iterator[str]:
    """Yield the directory for the partial files of `path`, without those of killed callers.

    Each `path` has its own, because `rmdir` is recursive on some filesystems.
    """
    directory, name = posixpath.split(path)
    staging_directory = posixpath.join(directory, f".{name}{_STAGING_DIRECTORY_NAME}")
    # The exception types depend on the filesystem. If `mkdir` fails, so does the caller's write.
    with contextlib.suppress(Exception):
        filesystem.mkdir(staging_directory, create_parents=False)
    try:
        remove_abandoned_remote_files(filesystem, staging_directory)
        yield staging_directory
    finally:
        with contextlib.suppress(Exception):
            if not filesystem.ls(staging_directory, detail=False):
                filesystem.rmdir(staging_directory)


def remove_abandoned_files(directory: Path) -> None:
    """Remove the files of killed writers from a local directory. Errors are ignored."""
    with contextlib.suppress(OSError), os.scandir(directory) as entries:
        names = (entry.name for entry in entries)
        for name in _find_abandoned(names, lambda name: (directory / name).stat().st_mtime):
            with contextlib.suppress(OSError):
                (directory / name).unlink()


def remove_abandoned_remote_files(filesystem: AbstractFileSystem, directory: str) -> None:
    """Like `remove_abandoned_files`, on any filesystem."""
    get_path = functools.partial(posixpath.join, directory)
    with contextlib.suppress(Exception):  # The exception types depend on the filesystem.
        names = _find_abandoned(
            map(posixpath.basename, filesystem.ls(directory, detail=False)),
            lambda name: filesystem.modified(get_path(name)).timestamp(),
        )
        remove_remote_files(filesystem, list(map(get_path, names)))


def remove_remote_files(filesystem: AbstractFileSystem, paths: Sequence[str]) -> None:
    """Remove those of `paths` that exist and can be removed."""
    from dtrees_storage.sources.remote import map_requests  # Imports fsspec, which is slow.

    def remove_file(path: str) -> None:
        with contextlib.suppress(OSError):
            filesystem.rm_file(path)

    map_requests(remove_file, paths, filesystem)


def _is_own_directory(path: Path) -> bool:
    """Return False for another user's directory, whose owner could replace the files in it."""
    status = path.lstat()
    return stat.S_ISDIR(status.st_mode) and (os.name == "nt" or status.st_uid == os.geteuid())


def _create_empty_file(directory: Path) -> Path:
    path = directory / make_partial_name()
    path.touch(exist_ok=False)
    return path


def _find_abandoned(
    names: Iterable[str], get_modification_time: Callable[[str], float]
) -> list[str]:
    matches = list(filter(None, map(PARTIAL_NAME_PATTERN.fullmatch, names)))
    abandoned_owners = {
        owner
        for owner, match in {match["owner"]: match for match in matches}.items()
        if _is_abandoned(match, get_modification_time)
    }
    return [match[0] for match in matches if match["owner"] in abandoned_owners]


def _is_abandoned(match: re.Match[str], get_modification_time: Callable[[str], float]) -> bool:
    is_local = match["host"] == compute_host_id()
    if is_local and get_process_start_time(int(match["pid"])) is None:
        return True
    try:
        age = time.time() - get_modification_time(match["owner"])
    except FileNotFoundError:  # A task wrote this file after its call had ended.
        return True
    except NotImplementedError:
        return False
    # A process that exists on this host may be suspended, so its heartbeat is not consulted.
    return not is_local and age >= HEARTBEAT_TIMEOUT_SECONDS
