"""A cache of binned blocks on the scratch disks, for later fits in the same process."""

import contextlib
import errno
import itertools
import logging
import os
import re
import shutil
import threading
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path

import google_crc32c
import numpy as np

from dtrees_storage.paging.disk import read_into_buffer
from dtrees_storage.resources import parse_bytes, view_as_bytes
from dtrees_storage.temporary import ScratchDirectories, ScratchPaths, resolve_scratch_paths

_CHECKSUM_BYTES = 4
_SAMPLE_BYTES = 1 << 16
# Below this ratio, decompression takes longer than reading the uncompressed bytes.
_MIN_COMPRESSION_RATIO = 2
_COMPRESSION_LEVEL = 1

_FREE_DISK_FRACTION = 0.25  # The default capacity, as a fraction of the free disk space.

_cache_lock = threading.Lock()
_logical_clock = itertools.count()  # Orders the accesses to cache entries.
_cache_indexes: dict[tuple[Path, ...], _CacheIndex] = {}
_KEY_PREFIX_PATTERN = re.compile(r"dataset (\w+) deleted (\d+) ")
# For each dataset key, the highest number of deleted rows that this process has seen.
_deleted_row_counts: dict[str, int] = {}


@dataclass(frozen=True)
class CachedArray:
    """An array in a file: its raw or Blosc-compressed bytes, followed by their CRC-32C."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    is_compressed: bool
    n_bytes: int  # The file size.

    def read(self) -> np.ndarray:
        file_bytes = np.empty(self.n_bytes, np.uint8)
        payload, trailer = file_bytes[:-_CHECKSUM_BYTES], file_bytes[-_CHECKSUM_BYTES:]
        n_read = read_into_buffer(self.path, file_bytes)
        if n_read < self.n_bytes or trailer.tobytes() != _compute_crc(payload):
            raise OSError(errno.EIO, f"The cached block {self.path} has an invalid checksum.")
        if not self.is_compressed:
            return payload.view(self.dtype).reshape(self.shape)
        from numcodecs import blosc

        array = np.empty(self.shape, self.dtype)
        blosc.decompress(payload, view_as_bytes(array))
        return array


def _write_array(path: Path, array: np.ndarray) -> CachedArray:
    """Write a C-contiguous numeric array to a new file, compressed if a sample compresses well."""
    payload = view_as_bytes(array)
    sample = payload[:_SAMPLE_BYTES]
    is_compressed = len(sample) > 0 and (
        len(_compress_bytes(sample, array.itemsize)) * _MIN_COMPRESSION_RATIO <= len(sample)
    )
    if is_compressed:
        payload = _compress_bytes(payload, array.itemsize)
    with path.open("xb") as file:
        file.write(payload.data)
        file.write(_compute_crc(payload))
    return CachedArray(
        path, array.shape, array.dtype, is_compressed, len(payload) + _CHECKSUM_BYTES
    )


def _remove_file(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        logging.getLogger("dtrees").warning("A file of the bin cache was not removed: %s", error)


def _compress_bytes(data: np.ndarray, item_size: int) -> np.ndarray:
    # Imported lazily: numcodecs is slow to import, and only fits on a Dataset use the cache.
    from numcodecs import blosc

    encoded = blosc.compress(data, b"lz4", _COMPRESSION_LEVEL, blosc.BITSHUFFLE, typesize=item_size)
    return np.frombuffer(encoded, np.uint8)


def _compute_crc(data: np.ndarray) -> bytes:
    return google_crc32c.value(data).to_bytes(_CHECKSUM_BYTES, "little")


def format_key_prefix(dataset_key: str, n_deleted_rows: int) -> str:
    """Return the start of the keys of a dataset's entries. `dataset_key` is alphanumeric."""
    return f"dataset {dataset_key} deleted {n_deleted_rows} "


def discard_outdated_entries(key: str) -> None:
    """Remove the entries of a dataset that predate a deletion, and reject them from now on.

    `key` starts with the `format_key_prefix` of a snapshot of that dataset.
    """
    if not (match := _KEY_PREFIX_PATTERN.match(key)):
        return
    with _cache_lock:
        if int(match[2]) > _deleted_row_counts.get(match[1], 0):
            _deleted_row_counts[match[1]] = int(match[2])
            for index in _cache_indexes.values():
                index.remove_outdated_entries()


def _is_outdated(key: str) -> bool:
    match = _KEY_PREFIX_PATTERN.match(key)
    return match is not None and int(match[2]) < _deleted_row_counts.get(match[1], 0)


class BinCache:
    """One fit's handle on the process-wide cache in the scratch directories `paths`.

    The capacity is DTREES_CACHE_SIZE, by default a quarter of the free disk space. A fit evicts
    only entries last used before the fit started, so that cyclic scans of data larger than the
    cache still get hits. A failed write is ignored. A corrupt entry is logged and counts as a miss.
    """

    def __init__(self, paths: ScratchPaths = None) -> None:
        parents = resolve_scratch_paths(paths)
        size_setting = os.environ.get("DTREES_CACHE_SIZE")
        self._capacity = (
            0 if size_setting == "0" else parse_bytes(size_setting) if size_setting else None
        )
        with _cache_lock:
            if parents not in _cache_indexes:
                _cache_indexes[parents] = _CacheIndex(ScratchDirectories(parents))
            self._index = _cache_indexes[parents]
            self._open_time = next(_logical_clock)

    def get(self, key: str) -> np.ndarray | None:
        """Return a new copy of the array, or None on a miss."""
        with _cache_lock:
            entry = self._index.look_up(key)
        try:
            return entry.read() if entry else None
        except OSError as error:
            with _cache_lock:
                # If the entry is no longer in the index, another fit evicted it: it is not corrupt.
                if self._index.look_up(key) is entry:
                    logging.getLogger("dtrees").warning("%s It will be recomputed.", error)
                    self._index.remove(key)
            return None

    def put(self, key: str, array: np.ndarray) -> None:
        """Store a copy of a numeric array, unless that would exceed the capacity."""
        with contextlib.suppress(OSError):
            with _cache_lock:
                self._index.remove(key)
                if not self._index.reserve(array.nbytes, self._capacity, self._open_time):
                    return
            self._index.write(key, np.asarray(array, order="C"))

    def get_cached_path(self, key: str) -> Path | None:
        """Return the entry's file path for `BlockStore.put`, or None if missing or compressed."""
        with _cache_lock:
            entry = self._index.look_up(key)
        return entry.path if entry and not entry.is_compressed else None


class _CacheIndex:
    """The LRU index of one cache. Hold `_cache_lock` to call any method except `write`."""

    def __init__(self, scratch: ScratchDirectories) -> None:
        self._scratch = scratch
        # Maps each key to its array and its last access time, in LRU order.
        self._entries: OrderedDict[str, tuple[CachedArray, int]] = OrderedDict()
        self._n_bytes = 0
        self._write_counter = itertools.count()

    def look_up(self, key: str) -> CachedArray | None:
        if key not in self._entries:
            return None
        entry, _ = self._entries.pop(key)
        self._entries[key] = entry, next(_logical_clock)
        return entry

    def remove(self, key: str) -> None:
        if key in self._entries:
            entry, _ = self._entries.pop(key)
            self._n_bytes -= entry.n_bytes
            _remove_file(entry.path)

    def remove_outdated_entries(self) -> None:
        for key in list(filter(_is_outdated, self._entries)):
            self.remove(key)

    def reserve(self, n_bytes: int, capacity: int | None, cutoff_time: int) -> bool:
        """Reserve `n_bytes` for `write`, and return whether that succeeded.

        Evict only entries whose last access was before `cutoff_time`.
        """
        if capacity is None:
            free_bytes = min(shutil.disk_usage(path).free for path in self._scratch.directories)
            capacity = int((free_bytes + self._n_bytes) * _FREE_DISK_FRACTION)
        while self._n_bytes + n_bytes > capacity:
            oldest_key = next(iter(self._entries), None)
            if (
                n_bytes > capacity
                or oldest_key is None
                or self._entries[oldest_key][1] > cutoff_time
            ):
                return False
            self.remove(oldest_key)
        self._n_bytes += n_bytes
        return True

    def write(self, key: str, array: np.ndarray) -> None:
        """Write `array` to a file, and replace its reservation with the actual file size."""
        try:
            entry = self._write_to_next_disk(array)
        finally:
            with _cache_lock:
                self._n_bytes -= array.nbytes
        with _cache_lock:
            self.remove(key)
            self._entries[key] = entry, next(_logical_clock)
            self._n_bytes += entry.n_bytes
            if _is_outdated(key):  # The fit started before a deletion.
                self.remove(key)

    def _write_to_next_disk(self, array: np.ndarray) -> CachedArray:
        directories, file_number = self._scratch.directories, next(self._write_counter)
        path = directories[file_number % len(directories)] / f"{file_number}.bins"
        try:
            return _write_array(path, array)
        except BaseException:
            _remove_file(path)
            raise
