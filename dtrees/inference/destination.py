"""The path or URL that predictions are written to, and its errors."""

import contextlib
import errno
import os
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dtrees.data.temporary_blocks import open_task_scratch
from dtrees_storage.atomic import get_local_path
from dtrees_storage.temporary import ScratchPaths, wrap_write_errors
from dtrees_storage.urls import open_filesystem, redact_secrets

_DISK_FULL_CODES = (errno.ENOSPC, errno.EDQUOT)


class Destination:
    """A location on an fsspec filesystem. Not a dataclass, which Dask would traverse."""

    def __init__(
        self,
        location: str | os.PathLike[str],
        overwrite: bool,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        location, self._overwrite = os.fspath(location), overwrite
        self.display_name, local_path = redact_secrets(location), get_local_path(location)
        self.is_local = local_path is not None
        url = location if local_path is None else str(local_path.resolve())
        self.filesystem, self.path = open_filesystem(url, storage_options)
        #: The last component in lower case, or "" after a trailing slash.
        self.filename = posixpath.basename(location).lower()

    @property
    def is_csv(self) -> bool:
        return self.filename.endswith((".csv", ".csv.gz"))

    def list_names(self) -> list[str]:
        """List the directory. A file lists itself, and a missing directory is empty."""
        self.filesystem.invalidate_cache()
        try:
            paths = self.filesystem.ls(self.path, detail=False)
        except FileNotFoundError:
            return []
        # On an object store, the key of a directory marker ends with a slash.
        paths = [path.rstrip("/") for path in paths if path != f"{self.path}/"]
        return list(map(posixpath.basename, paths))

    def require_replaceable(self, has_output: bool, has_other_files: bool) -> None:
        """Raise FileExistsError unless the existing files may be overwritten."""
        if has_other_files:
            raise FileExistsError(
                f"{self.display_name} exists and is not an earlier output in the same format. "
                "Choose another destination, or remove it."
            )
        if has_output and not self._overwrite:
            raise FileExistsError(f"{self.display_name} exists. Pass overwrite=True to replace it.")

    @contextlib.contextmanager
    def wrap_disk_full_errors(self) -> Iterator[None]:
        """Add the destination and the remedy to the error of a full disk."""
        try:
            yield
        except OSError as error:
            if not _is_raw_disk_full_error(error):
                raise
            raise OSError(
                error.errno,
                f"Cannot write to {self.display_name}: the disk is full. Free disk space, or "
                "choose a destination on another disk.",
            ) from error


@contextlib.contextmanager
def create_upload_path(scratch: ScratchPaths) -> Iterator[Path]:
    """Yield a path on a scratch disk, for a file that is written and then uploaded."""
    with open_task_scratch(scratch) as directories:
        directory = directories.directories[0]
        try:
            yield directory / "upload"
        except OSError as error:
            if not _is_raw_disk_full_error(error):
                raise
            with wrap_write_errors(directory):
                raise


def _is_raw_disk_full_error(error: OSError) -> bool:
    """Return whether a disk is full, and the message does not yet say which one."""
    return error.errno in _DISK_FULL_CODES and "Cannot write to" not in str(error)
