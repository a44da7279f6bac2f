"""Pages, their checksummed files on the scratch disks, and the eviction policy.

Training scans all blocks cyclically, a pattern for which LRU eviction gives no hits. A page
therefore stays resident until a page of higher priority or a streaming buffer needs its memory.
"""

import contextlib
import errno
import itertools
import math
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from dtrees_storage.resources import BufferPool, allocate_bytes
from dtrees_storage.temporary import wrap_write_errors

# A read that blocks on the device increases the disk's slow-read score. Any other read
# decrements the score.
_SLOW_READ_INCREMENT = 3
_SLOW_READ_THRESHOLD = 8
_MAX_SLOW_READ_SCORE = 16
_MIN_WAIT_SECONDS = 2e-4  # Approximately the overhead of submitting a read to another thread.
_NO_BUFFER = np.zeros(0, np.uint8)
_file_numbers = itertools.count()  # Process-wide, so that stores can share scratch directories.


class Disk:
    """One scratch directory, with a thread for prefetching from it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.read_executor = ThreadPoolExecutor(1, thread_name_prefix="dtrees-reader")
        self.bytes_read = self.bytes_written = 0
        self._slow_read_score = 0

    @property
    def is_slow(self) -> bool:
        """Whether recent reads blocked on the device.

        Only slow disks are prefetched. A read from the OS page cache is a memory copy, which is
        fastest on the thread that uses the data.
        """
        return self._slow_read_score >= _SLOW_READ_THRESHOLD

    def read(self, path: Path, data: np.ndarray, expected_checksum: int) -> None:
        """Fill the uint8 array `data` from the start of a file, and verify its checksum."""
        start_time, start_cpu_time = time.perf_counter(), time.thread_time()
        n_read = read_into_buffer(path, data)
        self.bytes_read += n_read
        cpu_seconds = time.thread_time() - start_cpu_time
        wait_seconds = time.perf_counter() - start_time - cpu_seconds
        is_slow_read = wait_seconds > max(cpu_seconds / 2, _MIN_WAIT_SECONDS)
        increment = _SLOW_READ_INCREMENT if is_slow_read else -1
        self._slow_read_score = min(max(self._slow_read_score + increment, 0), _MAX_SLOW_READ_SCORE)
        if n_read < len(data):
            raise _make_read_error(path, errno.EIO, "is truncated")
        if compute_checksum(data) != expected_checksum:
            raise _make_read_error(path, errno.EIO, "has an invalid checksum")

    def write(self, path: Path, data: np.ndarray) -> None:
        """Overwrite `path` in place, since truncation would free its page cache and disk blocks."""
        with (
            wrap_write_errors(self.directory),
            open(path, "wb", 0, opener=_open_without_truncating) as file,
        ):
            remaining = data.data
            while remaining:
                remaining = remaining[file.write(remaining) :]
        self.bytes_written += data.size


def read_into_buffer(path: Path, data: np.ndarray) -> int:
    """Read up to `len(data)` bytes into `data`, and return the number read.

    Every page read calls this function. benchmarks/disks.py patches it to throttle reads.
    """
    n_read = 0
    try:
        with path.open("rb", 0) as file:
            while n_read < len(data) and (chunk_bytes := file.readinto(data.data[n_read:])):
                n_read += chunk_bytes
    except OSError as error:
        raise _make_read_error(path, error.errno, f"cannot be read ({error.strerror})") from error
    return n_read


def compute_checksum(data: np.ndarray) -> int:
    hasher = xxhash.xxh3_64()
    # `update` releases the GIL, but `xxh3_64_intdigest` does not in every xxhash version.
    hasher.update(data.data)
    return hasher.intdigest()


def _open_without_truncating(path: str, flags: int) -> int:
    return os.open(path, flags & ~os.O_TRUNC, 0o600)


def _make_read_error(path: Path, error_code: int | None, reason: str) -> OSError:
    return OSError(
        error_code,
        f"The scratch file {path} {reason}. Retry. If the error recurs, check the disk or "
        "choose another directory with scratch= or DTREES_SCRATCH.",
    )


@dataclass(slots=True, eq=False)
class Page:
    """One array of one block, which is resident, in a file, or both."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    priority: int
    n_bytes: int = field(init=False)  # Exceeds the size of the array after `reshape`.
    array: np.ndarray | None = None  # Set while resident, to a view of `buffer`.
    buffer: np.ndarray = field(default_factory=lambda: _NO_BUFFER)
    address: int = 0  # The address of `buffer`.
    pin_count: int = 0  # A pinned page is never evicted.
    is_saved: bool = False  # Whether the file is up to date.
    cached_path: Path | None = None  # A file of the bin cache that starts with the same bytes.
    disk: Disk | None = None
    group: PageGroup | None = None
    _path: Path | None = None
    _is_hard_link: bool = False
    _checksum: int = 0

    def __post_init__(self) -> None:
        self.n_bytes = math.prod(self.shape) * self.dtype.itemsize

    def view_buffer(self, buffer: np.ndarray) -> np.ndarray:
        """View the first `n_bytes` of `buffer` as an array with this page's shape and dtype."""
        return np.ndarray(self.shape, self.dtype, buffer)

    def reshape(self, shape: tuple[int, ...]) -> None:
        """Reinterpret the start of the page's bytes as an array of `shape`, which must fit."""
        self.leave_group()
        self.shape = shape
        if self.array is not None:
            self.array = self.view_buffer(self.buffer)

    def leave_group(self) -> None:
        if self.group:
            self.group.is_valid, self.group = False, None

    def load(self, buffer: np.ndarray) -> None:
        """Read the page's file into the first `n_bytes` of `buffer`."""
        assert self.disk is not None
        assert self._path is not None
        self.disk.read(self._path, buffer[: self.n_bytes], self._checksum)

    def save(self, buffer: np.ndarray, choose_disk: Callable[[Page], Disk]) -> None:
        """Write the first `n_bytes` of `buffer` to the file, or hard-link it to `cached_path`."""
        if self.disk is None or self._path is None:
            self.disk = choose_disk(self)
            self._path = self.disk.directory / f"{next(_file_numbers)}.page"
        cached_path, data = self.cached_path, buffer[: self.n_bytes]
        if self._is_hard_link or cached_path is not None:
            self.remove_file()  # Writing through a link would modify the cached file.
        self._checksum = compute_checksum(data)
        self._is_hard_link = cached_path is not None and _try_link_file(self._path, cached_path)
        if not self._is_hard_link:
            self.disk.write(self._path, data)

    def remove_file(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)


def _try_link_file(path: Path, cached_path: Path) -> bool:
    # Linking fails if `cached_path` was evicted or is on another filesystem.
    with contextlib.suppress(OSError):
        path.hardlink_to(cached_path)
        return True
    return False


class PageGroup:
    """Resident pages of the same dtype and leading dimensions, which are pinned as one.

    The group becomes invalid when a page is saved, released or reshaped, or joins another group.
    """

    def __init__(self, block_indices: list[int], pages: list[Page]) -> None:
        self.block_indices, self.dtype = block_indices, pages[0].dtype
        #: The last element is the int64 vector of the pages' last dimensions.
        self.shape = *pages[0].shape[:-1], np.array([page.shape[-1] for page in pages])
        self.addresses = np.array([page.address for page in pages])
        self.is_valid, self.pin_count = True, 0
        self._unmodified_pages = pages
        for page in pages:
            if page.group:
                page.group.is_valid = False
            page.group = self

    def mark_modified(self) -> None:
        # A page leaves its group before it is saved, so once is enough.
        for page in self._unmodified_pages:
            page.is_saved, page.cached_path = False, None
        self._unmodified_pages = []


class UnsavedPagesError(Exception):
    """An eviction must be retried after `pages`, and those that other threads write, are saved."""

    def __init__(self, pages: list[Page]) -> None:
        self.pages = pages


class EvictionPolicy:
    """Shares `capacity` bytes between resident pages and buffers. Callers hold `Pager.lock`.

    It writes no file. A method that would evict an unsaved page raises UnsavedPagesError instead.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.n_bytes = 0  # The total size of resident pages, acquired buffers and idle buffers.
        self.n_writers = 0  # The number of threads that are saving resident pages.
        self._pool = BufferPool()
        self._pages_by_priority: dict[int, dict[Page, None]] = {}

    def admit_page(self, page: Page) -> np.ndarray | None:
        """Allocate a buffer for `page`, evicting only pages of lower priority.

        Return None, and evict nothing, if evicting those pages would not free enough memory.
        """
        excess_bytes = self.n_bytes + page.n_bytes - self.capacity
        victims = self._select_victims(excess_bytes, priority_limit=page.priority)
        if sum(victim.n_bytes for victim in victims) < excess_bytes:
            return None
        self._evict_pages(victims)
        return self._allocate_buffer(page.n_bytes)

    def mark_resident(self, page: Page, buffer: np.ndarray) -> None:
        """Record that `page` is resident in `buffer`, the result of `admit_page`."""
        page.buffer, page.array, page.address = buffer, page.view_buffer(buffer), buffer.ctypes.data
        self._pages_by_priority.setdefault(page.priority, {})[page] = None

    def release_page(self, page: Page) -> None:
        """Free the memory of `page`, if it is resident, without saving its content."""
        if page.array is not None:
            page.leave_group()
            page.buffer, page.array = _NO_BUFFER, None
            self.n_bytes -= page.n_bytes
            del self._pages_by_priority[page.priority][page]

    def acquire_buffer(self, n_bytes: int) -> np.ndarray:
        """Return a buffer of at least `n_bytes` through which a nonresident page is streamed.

        The capacity is exceeded only if pinned pages and acquired buffers alone exceed it.
        """
        buffer = self._pool.take(n_bytes)
        if buffer is None:
            self.n_bytes -= self._pool.free_smaller_buffer(n_bytes)
            self.free_capacity(n_bytes)
            buffer = self._allocate_buffer(n_bytes)
        return buffer

    def release_buffer(self, buffer: np.ndarray) -> None:
        """Return `buffer` to the pool, or free it if the capacity is exceeded."""
        if self.n_bytes > self.capacity:
            self.n_bytes -= len(buffer)
        else:
            self._pool.add(buffer)

    def free_capacity(self, n_bytes: int) -> None:
        """Evict pages, then free idle buffers, until `n_bytes` of the capacity are available.

        Idle buffers are freed last, because streaming the next block would reallocate them.
        """
        excess_bytes = self.n_bytes + n_bytes - self.capacity
        self._evict_pages(self._select_victims(excess_bytes, priority_limit=np.inf))
        if self.n_writers and self.n_bytes + n_bytes > self.capacity:
            raise UnsavedPagesError([])
        self.n_bytes -= self._pool.free(self.n_bytes + n_bytes - self.capacity)

    def free_idle_buffers(self) -> None:
        self.n_bytes -= self._pool.free(self.n_bytes)

    def _allocate_buffer(self, n_bytes: int) -> np.ndarray:
        buffer = allocate_bytes(n_bytes)
        self.n_bytes += n_bytes
        return buffer

    def _select_victims(self, excess_bytes: int, priority_limit: float) -> list[Page]:
        victims = []
        for page in self._iter_eviction_order(priority_limit):
            if excess_bytes <= 0:
                break
            if not (page.pin_count or (page.group and page.group.pin_count)):
                victims.append(page)
                excess_bytes -= page.n_bytes
        return victims

    def _iter_eviction_order(self, priority_limit: float) -> Iterator[Page]:
        """Yield resident pages below `priority_limit`: lowest priority first, then newest first."""
        for priority in sorted(self._pages_by_priority):
            if priority < priority_limit:
                yield from reversed(self._pages_by_priority[priority])

    def _evict_pages(self, pages: list[Page]) -> None:
        if unsaved_pages := [page for page in pages if not page.is_saved]:
            raise UnsavedPagesError(unsaved_pages)
        for page in pages:
            self.release_page(page)
