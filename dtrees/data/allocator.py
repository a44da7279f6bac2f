"""Control of the memory that Arrow's and C's allocators retain after it is freed."""

import contextlib
import ctypes
import functools
import os
import platform
import threading
from collections.abc import Callable, Iterator
from typing import Any

import psutil
import pyarrow as pa

from dtrees_storage.resources import parse_bytes

#: Arrow's default allocator is faster than malloc, but retains tens of megabytes for each thread.
#: That is a significant part of a budget below this size.
_MIN_BUDGET_FOR_DEFAULT_POOL = 256_000_000
#: With a small budget, freed memory is released whenever the growth exceeds this many blocks.
_MAX_FRAGMENTED_BLOCKS = 4
#: With any other budget, freed memory is not released until the process has grown by this size.
#: A release scans the whole heap, and would take a tenth of the time of a small fit.
_MIN_GROWTH_FOR_RELEASE_BYTES = 4 * 2**20

#: The `prctl` options of Linux that control transparent huge pages for one process.
_PR_SET_THP_DISABLE, _PR_GET_THP_DISABLE = 41, 42

_lock = threading.Lock()
#: The pool that was the default on entry to each active `limit_retained_memory` context.
_previous_pools: list[pa.MemoryPool] = []
#: The resident memory on entry to each of those contexts.
_initial_sizes: list[int] = []
#: The resident memory on entry to each active context whose budget is not small.
_unlimited_initial_sizes: list[int] = []
#: Restores the huge page setting when the last of those contexts exits.
_huge_page_stack = contextlib.ExitStack()


@contextlib.contextmanager
def limit_retained_memory(memory_budget: int | str | None) -> Iterator[None]:
    """If `memory_budget` is small, make Arrow use malloc and disable huge pages until the exit."""
    if memory_budget is None or parse_bytes(memory_budget) >= _MIN_BUDGET_FOR_DEFAULT_POOL:
        _unlimited_initial_sizes.append(initial_size := _measure_resident_bytes())
        try:
            yield
        finally:
            _unlimited_initial_sizes.remove(initial_size)
        return
    with _lock:
        if not _initial_sizes:
            _huge_page_stack.enter_context(_disable_huge_pages())
        _previous_pools.append(pa.default_memory_pool())
        pa.set_memory_pool(pa.system_memory_pool())
        _initial_sizes.append(_measure_resident_bytes())
    try:
        yield
    finally:
        with _lock:  # The context that exits last restores the original pool.
            pa.set_memory_pool(_previous_pools.pop())
            _initial_sizes.pop()
            if not _initial_sizes:
                _huge_page_stack.close()


@contextlib.contextmanager
def _disable_huge_pages() -> Iterator[None]:
    """On Linux, disable transparent huge pages in this process until the exit.

    Arrow's Parquet and LZ4 code uses the built-in pool regardless of `pa.set_memory_pool`. That
    pool requests huge pages, so each partly used range of 2 MiB is resident in full.
    """

    def call_prctl(option: int, value: int = 0) -> int:
        return ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))

    with contextlib.ExitStack() as stack:
        if platform.system() == "Linux" and call_prctl(_PR_GET_THP_DISABLE) == 0:
            call_prctl(_PR_SET_THP_DISABLE, 1)
            stack.callback(call_prctl, _PR_SET_THP_DISABLE, 0)
        yield


def prolong_limit() -> contextlib.AbstractContextManager[None]:
    """Return a context that keeps an active `limit_retained_memory` in effect until its exit."""
    return limit_retained_memory(1 if _initial_sizes else None)


def measure_growth() -> int:
    """Return the growth of resident memory while `limit_retained_memory` is active, or else 0."""
    initial_sizes = _initial_sizes[:1]
    return _measure_resident_bytes() - initial_sizes[0] if initial_sizes else 0


def _measure_resident_bytes() -> int:
    return _get_process(os.getpid()).memory_info().rss


#: Creating a `Process` takes longer than reading its memory. A forked child has another `pid`.
_get_process = functools.cache(psutil.Process)


def call_with_limited_retention[Result](
    memory_budget: int | str | None, function: Callable[..., Result], *arguments: Any
) -> Result:
    """Call a Dask task's `function`, and release what it freed if `memory_budget` is small."""
    with limit_retained_memory(memory_budget):
        try:
            return function(*arguments)
        finally:
            if _initial_sizes:
                release_unused_memory()


def release_if_grown(block_bytes: int) -> None:
    """Call `release_unused_memory` if the process has grown by several blocks of `block_bytes`."""
    if measure_growth() > _MAX_FRAGMENTED_BLOCKS * block_bytes:
        release_unused_memory()


def release_unused_memory() -> None:
    """Return the free memory of the Arrow and C allocators to the operating system."""
    if not _initial_sizes and (initial_sizes := _unlimited_initial_sizes.copy()):
        growth_bytes = _measure_resident_bytes() - min(initial_sizes)
        if growth_bytes < _MIN_GROWTH_FOR_RELEASE_BYTES:
            return
    for pool in (pa.default_memory_pool(), *_previous_pools[:1]):
        pool.release_unused()
    if platform.system() == "Linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
