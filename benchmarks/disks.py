"""Simulate slow disks and a cold OS page cache."""

import os
import threading
import time
from collections import defaultdict
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from benchmarks.config import BenchmarkConfig


def throttle_page_reads(config: BenchmarkConfig) -> AbstractContextManager[object]:
    """Apply `disk_bytes_per_second` to dtrees's page reads in this process.

    Each scratch directory simulates one disk, which serves one read at a time.
    """
    # Local imports keep these out of the processes that measure other jobs.
    from unittest import mock

    from dtrees_storage.paging import disk

    read_into_buffer = disk.read_into_buffer
    disk_locks: dict[Path, threading.Lock] = defaultdict(threading.Lock)

    def read_with_delay(path: Path, data: np.ndarray) -> int:
        if config.disk_bytes_per_second:
            with disk_locks[path.parent]:
                time.sleep(data.nbytes / config.disk_bytes_per_second)
        return read_into_buffer(path, data)

    return mock.patch.object(disk, "read_into_buffer", read_with_delay)


def evict_from_page_cache(path: Path) -> None:
    """Drop the file `path`, or every file under the directory `path`, from the OS page cache."""
    if path.is_dir():
        for child in path.iterdir():
            evict_from_page_cache(child)
        return
    with path.open("rb") as file:
        os.fdatasync(file.fileno())  # Dirty pages cannot be dropped.
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
