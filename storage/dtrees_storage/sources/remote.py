"""Access to fsspec filesystems: file versions, thread safety and temporary downloads."""

import copy
import hashlib
import re
import secrets
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import xxhash
from fsspec import AbstractFileSystem

from dtrees_storage.temporary import ScratchDirectories
from dtrees_storage.urls import redact_secrets

# The keys of fsspec's `info` whose values change with the file content, most specific first.
# "created" is for the memory filesystem, which creates a new object on every write.
_TAG_KEYS = (
    *("ETag", "generation", "etag", "blob_id", "CRC"),
    *("mtime", "Last-Modified", "LastModified", "last_modified", "modificationTime"),
    *("modified", "modify", "created"),
)

MAX_CONCURRENT_REQUESTS = 16

_HTTP_PARTIAL_CONTENT = 206
_ENCODED_URL_WITH_QUERY = re.compile(r"https?://[!-~]*\?[!-~]*")
_SINGLE_CONNECTION_PROTOCOLS = ("sftp", "ftp")
_CONNECT_LOCK = threading.Lock()  # SSH servers drop connections if many authenticate at once.
# Each ScratchDirectories instance keeps a file descriptor open, so all downloads of a process share
# a single instance.
_shared_scratch = weakref.WeakValueDictionary[str, ScratchDirectories]()


class SourceChangedError(OSError):
    """A file differs from the version that was listed when the source was opened."""


class FileVersion(NamedTuple):
    """Identifies the content of a file by properties that are equal on every host.

    Inode numbers and change times are excluded, because they differ between hosts.
    """

    size: int | None
    tag_key: str = ""  # The first of `_TAG_KEYS` that the filesystem reports, or "" if none.
    tag: str = ""  # The value for `tag_key`, such as an ETag or a modification time.

    def __str__(self) -> str:
        return f"size {self.size}" + (f" and {self.tag_key} {self.tag}" if self.tag_key else "")


def get_version(info: Mapping[str, Any]) -> FileVersion:
    """Return the version of a file, given fsspec's `info` or a listing entry."""
    for key in _TAG_KEYS:
        if info.get(key) not in (None, ""):
            # Some stores quote an ETag in response headers but not in listings.
            return FileVersion(info.get("size"), key, str(info[key]).strip('"'))
    return FileVersion(info.get("size"))


def check_version(path: str, expected: FileVersion | None, actual: FileVersion | None) -> None:
    """Raise SourceChangedError if the versions differ. None means an absent file."""
    if expected == actual:
        return
    # A filesystem may report different tag keys in `ls` and in `info`. The tags are then not
    # comparable, so equal sizes are accepted.
    if expected and actual and expected.size == actual.size and expected.tag_key != actual.tag_key:
        return
    raise SourceChangedError(
        f"{redact_secrets(path)} changed after the source was opened, or is a different file on "
        f"this host: expected {expected or 'no file'}, found {actual or 'no file'}. Retry when no "
        "process writes to it. On a cluster, use shared storage, or copies that preserve the "
        "modification time (rsync -a)."
    )


def has_protocol(filesystem: AbstractFileSystem, *protocols: str) -> bool:
    aliases = filesystem.protocol
    return not set(protocols).isdisjoint([aliases] if isinstance(aliases, str) else aliases)


def get_thread_filesystem(filesystem: AbstractFileSystem) -> AbstractFileSystem:
    """Return an equivalent of `filesystem` that the current thread may use."""
    if not has_protocol(filesystem, *_SINGLE_CONNECTION_PROTOCOLS):
        return filesystem
    # SFTP and FTP filesystems wrap a single connection that is not thread-safe. `copy.copy` calls
    # the constructor, which returns the instance that fsspec caches for the current thread.
    with _CONNECT_LOCK:
        return copy.copy(filesystem)


def preserve_url_encoding(filesystem: AbstractFileSystem, url: str) -> AbstractFileSystem:
    """Return a filesystem that sends the query of `url` without percent-encoding it again.

    Re-encoding the query can invalidate the signature of a presigned URL.
    """
    if not (has_protocol(filesystem, "http") and _ENCODED_URL_WITH_QUERY.fullmatch(url)):
        return filesystem
    return type(filesystem)(**{"encoded": True, **filesystem.storage_options})


def map_requests[Item, Result](
    send_request: Callable[[Item], Result], items: Sequence[Item], filesystem: AbstractFileSystem
) -> list[Result]:
    """Call `send_request` on each item, concurrently if `filesystem` is remote and thread-safe."""
    if len(items) < 2 or has_protocol(filesystem, "file", *_SINGLE_CONNECTION_PROTOCOLS):
        return list(map(send_request, items))
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(send_request, items))


def supports_range_requests(filesystem: AbstractFileSystem, url: str, size: int) -> bool:
    """Whether the HTTP server returns byte ranges of `url`, and reports `size` as its length."""
    import aiohttp  # Imported lazily: only HTTP sources need aiohttp.

    headers = filesystem.kwargs.get("headers") or {}
    headers = {**headers, "Range": "bytes=0-0", "Accept-Encoding": "identity"}
    try:
        with filesystem.open(url, block_size=0, size=size, headers=headers) as stream:
            response = stream.r
    except aiohttp.ClientResponseError:
        return False
    content_range = response.headers.get("Content-Range", "")
    return response.status == _HTTP_PARTIAL_CONTENT and content_range.endswith(f"/{size}")


class Download:
    """A temporary local copy of a file that lacks a reliable size, a version or random access.

    `version` contains the checksum of the content. The local copy is deleted when this object is
    garbage-collected. An unpickled instance downloads the file again on first use, and raises
    SourceChangedError if the checksum differs.
    """

    def __init__(
        self, filesystem: AbstractFileSystem, path: str, version: FileVersion | None = None
    ) -> None:
        self._filesystem, self._path = filesystem, path
        self._local_path: Path | None = None
        self._lock = threading.Lock()
        if version is None:
            self._local_path, version = self._fetch_file()
        self.version = version

    def get_local_path(self) -> Path:
        with self._lock:
            if self._local_path is None:
                local_path, actual_version = self._fetch_file()
                check_version(self._path, self.version, actual_version)
                self._local_path = local_path
            return self._local_path

    def __reduce__(self) -> tuple[object, ...]:
        return Download, (self._filesystem, self._path, self.version)

    def _fetch_file(self) -> tuple[Path, FileVersion]:
        self._scratch = _shared_scratch.setdefault("downloads", ScratchDirectories())
        local_path = self._scratch.directories[0] / secrets.token_hex(16)
        weakref.finalize(self, local_path.unlink, missing_ok=True)
        get_thread_filesystem(self._filesystem).get_file(self._path, str(local_path))
        with local_path.open("rb") as stream:
            checksum = hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
        return local_path, FileVersion(local_path.stat().st_size, "checksum", checksum)
