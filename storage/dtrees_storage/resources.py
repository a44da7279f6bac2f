"""Process resources: the thread count, the memory budget, cgroup limits and aligned buffers."""

import bisect
import contextlib
import contextvars
import functools
import math
import mmap
import numbers
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import psutil
from joblib import cpu_count

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_MOUNT_POINT = Path("/sys/fs/cgroup")
_CGROUP_UNLIMITED = 2**62  # cgroup v1 reports no limit as a number near 2**63.
# Maps a controller name (empty in cgroup v2) to its limit files, its usage file, and the prefix
# of its keys in memory.stat.
_CGROUP_FILES = {
    "": (("memory.max", "memory.high"), "memory.current", ""),
    "memory": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}

_ALIGNMENT_BYTES = 64  # The size of a cache line and of the widest SIMD vector.
_MIN_MMAP_BYTES = 1 << 15
_HUGE_PAGE_BYTES = 1 << 21
_DEFAULT_BUDGET_FRACTION = 0.5  # The remainder is for compiled code, the model and later calls.
_SIZE_PATTERN = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_SUGGESTION_PATTERN = re.compile(r"(?<=memory_budget=')\d+(?=MB')")

_later_step_bytes = contextvars.ContextVar("later_step_bytes", default=0)
_budget_lock = threading.RLock()

_reserved_budgets: list[int] = []  # The budget of each active `reserve_budget` context.
_unreserved_bytes = 0  # The memory headroom minus `_reserved_budgets`.


def count_cpus() -> int:
    """Return the number of CPUs that the affinity mask and the cgroup quota allow."""
    return _count_cpus_within_quota(os.process_cpu_count())


@functools.cache
def _count_cpus_within_quota(n_affinity_cpus: int | None) -> int:
    """Cache `cpu_count` for each affinity, because it takes longer than predicting one row."""
    return cpu_count()


def resolve_thread_count(n_jobs: int | None) -> int:
    """Convert `n_jobs` to a thread count: None, 0 and -1 mean all CPUs, -2 all CPUs but one.

    joblib limits its workers through NUMBA_NUM_THREADS, among others. OMP_NUM_THREADS is ignored,
    because a Dask `LocalCluster` sets it to 1 in the process that starts the cluster.
    """
    if n_jobs and n_jobs > 0:
        return n_jobs
    n_cpus, limit = count_cpus(), os.environ.get("NUMBA_NUM_THREADS", "")
    if limit.isdecimal() and int(limit):
        n_cpus = min(n_cpus, int(limit))
    return max(1, n_cpus + 1 + (n_jobs or -1))


def iter_cgroup_headroom() -> Iterator[int]:
    """Yield the bytes available below the memory limit of this cgroup and of each ancestor."""
    if not _CGROUP_MEMBERSHIP_FILE.exists():
        return
    for membership in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controller, path = membership.split(":", 2)
        if controller in _CGROUP_FILES:
            cgroup = PurePosixPath(path.lstrip("/"))
            for ancestor in (cgroup, *cgroup.parents):
                directory = _CGROUP_MOUNT_POINT / controller / ancestor
                # A container sees only part of the hierarchy, and some cgroups have no limit files.
                with contextlib.suppress(OSError):
                    yield from _read_cgroup_headroom(directory, *_CGROUP_FILES[controller])


def _read_cgroup_headroom(
    directory: Path, limit_files: tuple[str, ...], usage_file: str, stat_prefix: str
) -> Iterator[int]:
    """Yield the cgroup's memory limit minus its usage, or nothing if it has no limit.

    The page cache is not counted as usage, because the kernel can reclaim it.
    """
    limit_strings = ((directory / name).read_text().strip() for name in limit_files)
    limit = min(
        (int(value) for value in limit_strings if value != "max"), default=_CGROUP_UNLIMITED
    )
    if limit >= _CGROUP_UNLIMITED:
        return
    stats = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
    page_cache_bytes = sum(
        int(stats.get(stat_prefix + key, 0)) for key in ("active_file", "inactive_file")
    )
    yield limit - (int((directory / usage_file).read_text()) - page_cache_bytes)


def allocate_aligned_zeros(size: int, dtype: type = np.int64) -> np.ndarray:
    """Return `size` zeros aligned to a cache line, so that no SIMD load spans two lines."""
    padded: np.ndarray = np.zeros(size + _ALIGNMENT_BYTES // np.dtype(dtype).itemsize, dtype)
    start = -padded.ctypes.data % _ALIGNMENT_BYTES // padded.itemsize
    return padded[start : start + size]


def allocate_bytes(n_bytes: int) -> np.ndarray:
    """Return an aligned uint8 buffer of `n_bytes`.

    Large buffers use mmap, because malloc may not return freed memory to the operating system.
    """
    if n_bytes < _MIN_MMAP_BYTES:
        return allocate_aligned_zeros(n_bytes, np.uint8)
    mapping = mmap.mmap(-1, n_bytes, access=mmap.ACCESS_COPY)
    if n_bytes >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # The kernel may be built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, np.uint8)


def view_as_bytes(array: np.ndarray) -> np.ndarray:
    """View a C-contiguous array as flat bytes."""
    return array.reshape(-1).view(np.uint8)


class BufferPool:
    """Idle buffers, kept for reuse because first access to a new buffer causes page faults."""

    def __init__(self) -> None:
        # Sorted by ascending size. Among buffers of equal size, the most recently added is first.
        self._buffers: list[np.ndarray] = []

    def add(self, buffer: np.ndarray) -> None:
        bisect.insort_left(self._buffers, buffer, key=len)

    def take(self, n_bytes: int) -> np.ndarray | None:
        """Remove and return the smallest buffer with a size in [n_bytes, 2 * n_bytes], or None."""
        index = bisect.bisect_left(self._buffers, n_bytes, key=len)
        if index < len(self._buffers) and len(self._buffers[index]) <= 2 * n_bytes:
            return self._buffers.pop(index)
        return None

    def free_smaller_buffer(self, n_bytes: int) -> int:
        """Free the largest buffer smaller than `n_bytes`, if it is larger than `n_bytes / 2`.

        Return the number of bytes freed.
        """
        index = bisect.bisect_left(self._buffers, n_bytes, key=len) - 1
        if index >= 0 and 2 * len(self._buffers[index]) > n_bytes:
            return len(self._buffers.pop(index))
        return 0

    def free(self, n_bytes: int) -> int:
        """Free buffers until `n_bytes` are freed or the pool is empty. Return the bytes freed."""
        freed_bytes = 0
        while self._buffers and freed_bytes < n_bytes:
            freed_bytes += len(self._buffers.pop())
        return freed_bytes


class BudgetError(ValueError):
    """`memory_budget` is invalid, or too small for the operation."""

    def increase_suggestion(self, n_bytes: int, remark: str = "") -> None:
        """Make a message from `check_budget` suggest at least `n_bytes`, and append `remark`."""
        if match := _SUGGESTION_PATTERN.search(message := str(self)):
            megabytes = max(int(match[0]), math.ceil(n_bytes / 1e6))
            self.args = (_SUGGESTION_PATTERN.sub(str(megabytes), message) + remark,)


def parse_bytes(size: int | float | str) -> int:
    """Parse a positive byte count, or a string such as "256MB" (10^6) or "1.5 GiB" (2^30)."""
    n_bytes = math.nan
    if isinstance(size, str) and (match := _SIZE_PATTERN.fullmatch(size)):
        number, prefix, binary_suffix = match.groups("")
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        n_bytes = float(number) * (1024 if binary_suffix else 1000) ** power
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        n_bytes = float(size)
    if not 1 <= n_bytes < math.inf:
        raise BudgetError(
            f"{size!r} is not an amount of memory. Pass a byte count or a string such as '2GB'."
        )
    return round(n_bytes)


def resolve_budget(
    memory_budget: int | str | None, process_limit: int | None = None, n_workers: int = 1
) -> int:
    """Return the budget in bytes. The default is half of the available, unreserved memory.

    `process_limit` is the resident size in bytes that this process must stay below, if any. The
    default is divided by `n_workers`, the number of Dask workers that share this process.
    """
    if memory_budget is not None:
        return parse_bytes(memory_budget)
    with _budget_lock:
        return _compute_default_budget(_measure_headroom(process_limit), n_workers)


@contextlib.contextmanager
def reserve_budget(
    memory_budget: int | str | None, process_limit: int | None = None, n_workers: int = 1
) -> Iterator[int]:
    """Yield the budget in bytes, and reserve it so that concurrent default budgets exclude it."""
    global _unreserved_bytes
    with _budget_lock:
        headroom = _measure_headroom(process_limit)
        default_budget = _compute_default_budget(headroom, n_workers)
        budget = default_budget if memory_budget is None else parse_bytes(memory_budget)
        _unreserved_bytes = headroom - budget
        _reserved_budgets.append(budget)
    try:
        yield budget
    finally:
        with _budget_lock:
            _reserved_budgets.remove(budget)
            _unreserved_bytes += budget


def check_budget(
    memory_budget: int, required_bytes: int, purpose: str, suggested_bytes: int = 0
) -> None:
    """Raise BudgetError, stating the required size, if `required_bytes` exceeds `memory_budget`.

    The message suggests at least `suggested_bytes`, which should cover the later steps of the call.
    """
    if required_bytes > memory_budget:
        suggested_bytes = max(required_bytes, suggested_bytes, _later_step_bytes.get())
        raise BudgetError(
            f"The memory budget of {memory_budget / 1e6:,.1f}MB is too small for {purpose}, which "
            f"needs {math.ceil(required_bytes / 1e6)}MB. Pass "
            f"memory_budget='{math.ceil(suggested_bytes / 1e6)}MB' or more."
        )


@contextlib.contextmanager
def suggest_budget(n_bytes: int) -> Iterator[None]:
    """Make `check_budget` suggest at least `n_bytes` in this thread, to cover later steps."""
    token = _later_step_bytes.set(max(n_bytes, _later_step_bytes.get()))
    try:
        yield
    finally:
        _later_step_bytes.reset(token)


def _compute_default_budget(headroom: int, n_workers: int) -> int:
    return max(0, int(headroom * _DEFAULT_BUDGET_FRACTION) // n_workers)


def _measure_headroom(process_limit: int | None) -> int:
    """Return the bytes that this process can allocate before it reaches any memory limit."""
    headroom_per_limit = [psutil.virtual_memory().available, *iter_cgroup_headroom()]
    if process_limit:
        headroom_per_limit.append(process_limit - psutil.Process().memory_info().rss)
    if _reserved_budgets:
        # Available memory still includes what concurrent calls have reserved but not allocated.
        headroom_per_limit.append(_unreserved_bytes)
    return min(headroom_per_limit)
