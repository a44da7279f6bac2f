"""A page cache of named arrays for each block: resident if they fit, streamed from disk otherwise.

`BlockStore` is the interface. `BlockStore.open` returns `PinnedPages`, which loads and saves
through the `Pager`. The `Prefetcher` reads ahead on slow disks.
"""

import itertools
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dtrees_storage.paging.disk import Disk, EvictionPolicy, Page, PageGroup, UnsavedPagesError
from dtrees_storage.temporary import ScratchDirectories

# The number of blocks prefetched per disk. With two, a disk is not idle while a block is processed.
_PREFETCH_BLOCKS_PER_DISK = 2
#: A page is reused for an array of at least this fraction of its size, which avoids page faults.
_MIN_REUSED_FRACTION = 0.7
ArraySpec = tuple[tuple[int, ...], DTypeLike]


def _interleave_blocks(nonresident_pages: dict[int, list[Page]]) -> list[int]:
    """Order the blocks so that the resident blocks and each disk's blocks are evenly spaced."""
    groups = defaultdict(list)
    for block_index, pages in nonresident_pages.items():
        largest_page = max(pages, key=lambda page: page.n_bytes, default=None)
        groups[largest_page and (largest_page.name, largest_page.disk)].append(block_index)
    positions = {
        block_index: (rank + 0.5) / len(group)
        for group in groups.values()
        for rank, block_index in enumerate(group)
    }
    return sorted(positions, key=positions.__getitem__)


class Prefetcher:
    """Background page reads that are in progress, or complete and not yet consumed."""

    def __init__(self, pager: Pager) -> None:
        self.reads: dict[Page, tuple[np.ndarray, Future[None]]] = {}
        self._eviction_policy, self._lock = pager.eviction_policy, pager.lock
        self._call_with_eviction = pager.call_with_eviction

    def iter_blocks(
        self, nonresident_pages: dict[int, list[Page]], disks: list[Disk]
    ) -> Iterator[int]:
        """Yield the block keys, prefetching the nonresident pages of the next few blocks."""
        block_order = _interleave_blocks(nonresident_pages)
        read_queue = [
            nonresident_pages[block_index]
            for block_index in block_order
            if nonresident_pages[block_index]
        ]
        depth = _PREFETCH_BLOCKS_PER_DISK * len(disks)
        position = 0
        for block_index in block_order:
            if any(disk.is_slow for disk in disks):
                with self._lock:
                    # If the read `depth + 2` entries earlier is still unconsumed, the caller
                    # skipped that block, so cancel the read to release its buffer.
                    for page in read_queue[position - depth - 2] if position >= depth + 2 else ():
                        self.cancel_read(page)
                for page in itertools.chain(*read_queue[position : position + depth + 1]):
                    self._call_with_eviction(self._start_read, page)
            position += bool(nonresident_pages[block_index])
            yield block_index

    def _start_read(self, page: Page) -> None:
        """Start reading `page` if its disk is slow and prefetches use at most half the capacity."""
        if page.array is not None or page.pin_count or page in self.reads or not page.is_saved:
            return
        prefetch_bytes = sum(other.n_bytes for other in self.reads) + page.n_bytes
        has_capacity = 2 * prefetch_bytes <= self._eviction_policy.capacity
        if page.disk is not None and page.disk.is_slow and has_capacity:
            buffer = self._eviction_policy.acquire_buffer(page.n_bytes)
            self.reads[page] = buffer, page.disk.read_executor.submit(page.load, buffer)

    def cancel_read(self, page: Page) -> None:
        """Cancel the read of `page`, if any, and ignore its result. The caller holds the lock."""
        if page in self.reads:
            buffer, future = self.reads.pop(page)
            future.cancel()
            future.add_done_callback(lambda _: self._release_buffer(buffer))

    def cancel_all_reads(self) -> None:
        for page in list(self.reads):
            self.cancel_read(page)

    def _release_buffer(self, buffer: np.ndarray) -> None:
        with self._lock:
            self._eviction_policy.release_buffer(buffer)


class Pager:
    """Moves pages between memory and disk. All reads and writes run outside `lock`."""

    def __init__(self, capacity: int, scratch: ScratchDirectories) -> None:
        self.lock = threading.RLock()
        self.eviction_policy = EvictionPolicy(capacity)
        self.prefetcher = Prefetcher(self)
        self._write_finished = threading.Condition(self.lock)
        self.disks: list[Disk] = []  # Empty until the first page is written to disk.
        self._scratch = scratch
        self._file_counts_by_name: Counter[str] = Counter()

    def page_in(
        self, page: Page, buffers: dict[Page, np.ndarray], *, should_load: bool
    ) -> np.ndarray:
        """Return the array of the pinned `page`, and make the page resident if it fits.

        If a nonresident page does not fit or is also pinned by another caller, the array is a view
        of a streaming buffer, which is added to `buffers`. If `should_load` is false, the page's
        file is not read.
        """

        def reserve_buffer() -> tuple[np.ndarray | None, Future[None] | None]:
            resident_buffer = self.eviction_policy.admit_page(page) if page.pin_count == 1 else None
            if resident_buffer is not None or not should_load:
                self.prefetcher.cancel_read(page)
            future = None
            if resident_buffer is None and page in self.prefetcher.reads:
                buffers[page], future = self.prefetcher.reads.pop(page)
            elif resident_buffer is None:
                buffers[page] = self.eviction_policy.acquire_buffer(page.n_bytes)
            return resident_buffer, future

        reservation = self.call_with_eviction(lambda: page.array is None and reserve_buffer())
        if not reservation:
            assert page.array is not None
            return page.array
        resident_buffer, future = reservation
        if resident_buffer is not None:
            return self._make_page_resident(page, resident_buffer, should_load)
        if future is not None:
            future.result()
        elif should_load:
            page.load(buffers[page])
        return page.view_buffer(buffers[page])

    def call_with_eviction[Result](self, function: Callable[..., Result], *args: Any) -> Result:
        """Call `function` with the lock held, and save the pages that it evicts without it."""
        while True:
            with self.lock:
                try:
                    return function(*args)
                except UnsavedPagesError as error:
                    buffers = {page: page.buffer for page in error.pages}
                if not buffers:
                    self._write_finished.wait()
                    continue
                self.eviction_policy.n_writers += 1
                for page in buffers:
                    # A thread that opens the page for editing during the write resets `is_saved`.
                    page.pin_count, page.is_saved = page.pin_count + 1, True
                    page.leave_group()
            self._save_pinned_pages(buffers)

    def _save_pinned_pages(self, buffers: dict[Page, np.ndarray]) -> None:
        unsaved_pages = list(buffers)
        try:
            while unsaved_pages:
                unsaved_pages[-1].save(buffers[unsaved_pages[-1]], self.choose_disk)
                unsaved_pages.pop()
        finally:
            with self.lock:
                for page in buffers:
                    page.pin_count -= 1
                    page.is_saved &= page not in unsaved_pages
                    if page.array is None:  # It was discarded during the write.
                        page.remove_file()
                self.eviction_policy.n_writers -= 1
                self._write_finished.notify_all()

    def discard_page(self, page: Page) -> None:
        """Free the page's memory and file."""
        with self.lock:
            self.prefetcher.cancel_read(page)
            self.eviction_policy.release_page(page)
            page.remove_file()

    def _make_page_resident(
        self, page: Page, resident_buffer: np.ndarray, should_load: bool
    ) -> np.ndarray:
        try:
            if should_load:
                page.load(resident_buffer)
        except BaseException:
            with self.lock:
                self.eviction_policy.release_buffer(resident_buffer)
            raise
        with self.lock:
            self.eviction_policy.mark_resident(page, resident_buffer)
        return page.view_buffer(resident_buffer)

    def choose_disk(self, page: Page) -> Disk:
        """Assign the files of each array name round-robin, so that a scan uses all disks."""
        with self.lock:
            self.disks = self.disks or [Disk(directory) for directory in self._scratch.directories]
            for disk in self.disks:
                if page.cached_path and disk.directory.parent in page.cached_path.parents:
                    return disk  # A hard link cannot cross filesystems.
            self._file_counts_by_name[page.name] += 1
            return self.disks[self._file_counts_by_name[page.name] % len(self.disks)]


@dataclass(slots=True, eq=False)
class PinnedPages:
    """A context manager that pins and loads pages on entry, and unpins them on exit.

    On exit, it also saves each modified or created page that is not resident. This is a class
    because `contextlib.contextmanager` would more than double the cost of opening resident pages.
    """

    _pager: Pager
    _block_pages: dict[str, Page]  # All pages of the block, by name.
    _pages: dict[str, Page]  # The pages to pin, by name.
    _written_pages: list[Page]  # The pages that are modified or created.
    _created_pages: list[Page]
    _buffers: dict[Page, np.ndarray] = field(default_factory=dict)

    def __enter__(self) -> dict[str, np.ndarray]:
        arrays = {}
        with self._pager.lock:
            for name, page in self._pages.items():
                page.pin_count += 1
                if page.array is not None:
                    arrays[name] = page.array
            for page in self._written_pages:
                page.is_saved, page.cached_path = False, None
        if len(arrays) < len(self._pages):
            self._page_in_nonresident_pages(arrays)
        return arrays

    def __exit__(self, exc_type: type[BaseException] | None, *exc_info: object) -> None:
        has_succeeded = False
        try:
            for page, buffer in self._buffers.items():
                if page in self._written_pages:
                    page.save(buffer, self._pager.choose_disk)
                    page.is_saved = True
            has_succeeded = exc_type is None
        finally:
            self._unpin_pages(has_succeeded)

    def _page_in_nonresident_pages(self, arrays: dict[str, np.ndarray]) -> None:
        try:
            for name, page in self._pages.items():
                if name not in arrays:
                    should_load = page not in self._created_pages
                    arrays[name] = self._pager.page_in(page, self._buffers, should_load=should_load)
        except BaseException:
            self._unpin_pages(has_succeeded=False)
            raise

    def _unpin_pages(self, has_succeeded: bool) -> None:
        eviction_policy = self._pager.eviction_policy
        with self._pager.lock:
            for page in self._pages.values():
                page.pin_count -= 1
            while self._buffers:
                eviction_policy.release_buffer(self._buffers.popitem()[1])
            if not has_succeeded:
                for page in self._created_pages:  # Their arrays may be uninitialized.
                    self._pager.discard_page(self._block_pages.pop(page.name))


class BlockStore:
    """Named arrays for each block, of which at most `capacity_bytes` are in memory.

    The capacity is exceeded only if the open arrays alone exceed it. Threads may use different
    blocks concurrently, and may read the same block.
    """

    def __init__(self, capacity_bytes: int, scratch: ScratchDirectories) -> None:
        self._pager = Pager(capacity_bytes, scratch)
        self._priorities: dict[str, int] = {}
        self._priority_offsets: dict[int, int] = {}
        self._pages_by_block: dict[int, dict[str, Page]] = {}

    @property
    def n_bytes(self) -> int:
        """The current memory usage, including buffers."""
        return self._pager.eviction_policy.n_bytes

    @property
    def bytes_read(self) -> int:
        """The bytes that have been paged in from disk. Valid until `close`."""
        return sum(disk.bytes_read for disk in self._pager.disks)

    @property
    def bytes_written(self) -> int:
        return sum(disk.bytes_written for disk in self._pager.disks)

    @property
    def is_paging(self) -> bool:
        """Whether any page has been moved to disk, which a hard link does without writing."""
        return bool(self._pager.disks)

    def set_priority(self, name: str, priority: int) -> None:
        """Set the priority of future arrays named `name`. Lower priorities are evicted first."""
        self._priorities[name] = priority

    def raise_block_priority(self, block_index: int, offset: int) -> None:
        """Add `offset` to the priorities of the block's future arrays, until it is dropped."""
        self._priority_offsets[block_index] = offset

    def has_array(self, block_index: int, name: str) -> bool:
        return name in self._pages_by_block.get(block_index, ())

    def put(
        self, block_index: int, name: str, array: np.ndarray, *, cached_path: Path | None = None
    ) -> None:
        """Store a copy of `array`.

        `cached_path` is an immutable file that starts with the array's bytes, such as a file of the
        bin cache. Eviction then creates a hard link to it instead of writing a copy.
        """
        with self.open(block_index, create={name: (array.shape, array.dtype)}) as arrays:
            np.copyto(arrays[name], array)
            self._pages_by_block[block_index][name].cached_path = cached_path

    def open(
        self,
        block_index: int,
        read: Sequence[str] = (),
        edit: Sequence[str] = (),
        create: Mapping[str, ArraySpec] | None = None,
    ) -> PinnedPages:
        """Return a context manager that maps names to aligned, C-contiguous, writable arrays.

        The arrays are valid only inside the context. Arrays in `read` must not be modified, and
        arrays in `edit` may be. `create` maps names to (shape, dtype). Each created array is
        uninitialized, and replaces any existing array of the same name.
        """
        block_pages = self._pages_by_block.setdefault(block_index, {})
        pages, edited_pages, created_pages = {}, [], []
        try:
            for name in read:
                pages[name] = block_pages[name]
            for name in edit:
                pages[name] = block_pages[name]
                edited_pages.append(pages[name])
        except KeyError:
            raise KeyError(f"Block {block_index} has no array named {name!r}.") from None
        if create:
            for name, spec in create.items():
                pages[name] = self._get_or_create_page(block_index, name, spec)
                created_pages.append(pages[name])
        return PinnedPages(
            self._pager, block_pages, pages, edited_pages + created_pages, created_pages
        )

    def get_group(self, block_indices: list[int], name: str) -> PageGroup | None:
        """Return the blocks' pages `name`, or None unless they are resident and of one format."""
        blocks = self._pages_by_block
        if (first_page := blocks[block_indices[0]].get(name)) is None:
            return None
        group = first_page.group
        if group and group.is_valid and group.block_indices == block_indices:
            return group
        pages = [blocks[index][name] for index in block_indices if name in blocks[index]]
        page_format = first_page.dtype, first_page.shape[:-1]
        with self._pager.lock:
            pages = [
                page
                for page in pages
                if page.array is not None and (page.dtype, page.shape[:-1]) == page_format
            ]
            return PageGroup(block_indices, pages) if len(pages) == len(block_indices) else None

    def pin_group(self, block_indices: list[int], name: str, is_edited: bool) -> PageGroup | None:
        """Like `get_group`, but prevent eviction until the caller decrements its `pin_count`."""
        with self._pager.lock:
            if group := self.get_group(block_indices, name):
                group.pin_count += 1
                if is_edited:
                    group.mark_modified()
            return group

    def scan(self, block_indices: Iterable[int], names: Sequence[str]) -> Iterator[int]:
        """Yield each block once, in any order, prefetching the arrays `names` from slow disks."""
        if not self._pager.disks:
            return iter(block_indices)
        with self._pager.lock:
            self._pager.prefetcher.cancel_all_reads()
            pages = {
                block_index: self._get_nonresident_pages(block_index, names)
                for block_index in block_indices
            }
        return self._pager.prefetcher.iter_blocks(pages, self._pager.disks)

    def drop(self, block_index: int, names: Iterable[str] | None = None) -> None:
        """Free the memory and files of the arrays `names` (default: all). Ignore unknown names."""
        with self._pager.lock:
            block_pages = self._pages_by_block.get(block_index, {})
            for name in list(block_pages if names is None else names):
                if name in block_pages:
                    self._pager.discard_page(block_pages.pop(name))
            if names is None:
                self._pages_by_block.pop(block_index, None)
                self._priority_offsets.pop(block_index, None)
                self._pager.eviction_policy.free_idle_buffers()

    @property
    def capacity(self) -> int:
        return self._pager.eviction_policy.capacity

    def resize(self, capacity_bytes: int) -> None:
        """Set the capacity. A decrease evicts pages now; an increase loads none until `open`."""
        self._pager.eviction_policy.capacity = capacity_bytes
        self._pager.call_with_eviction(self._pager.eviction_policy.free_capacity, 0)

    def close(self) -> None:
        """Free all arrays and stop the reader threads. The caller closes `scratch`."""
        for block_index in list(self._pages_by_block):
            self.drop(block_index)
        while self._pager.disks:
            self._pager.disks.pop().read_executor.shutdown()
        self.resize(0)

    def _get_nonresident_pages(self, block_index: int, names: Sequence[str]) -> list[Page]:
        block_pages = self._pages_by_block.get(block_index, {})
        return [page for name in names if (page := block_pages.get(name)) and page.array is None]

    def _get_or_create_page(self, block_index: int, name: str, spec: ArraySpec) -> Page:
        """Reuse the existing page, with its memory or file, if the array fills most of it."""
        shape, dtype = spec[0], np.dtype(spec[1])
        block_pages = self._pages_by_block[block_index]
        page = block_pages.get(name)
        if page is not None and page.dtype == dtype and page.shape != shape:
            n_bytes = math.prod(shape) * dtype.itemsize
            if _MIN_REUSED_FRACTION * page.n_bytes <= n_bytes <= page.n_bytes:
                with self._pager.lock:
                    page.reshape(shape)
                return page
        if page is None or page.shape != shape or page.dtype != dtype:
            if dtype.hasobject:
                raise ValueError(f"{name!r} has dtype {dtype}; object arrays cannot be paged.")
            if page is not None:
                self._pager.discard_page(page)
            priority = self._priorities.get(name, 0) + self._priority_offsets.get(block_index, 0)
            page = block_pages[name] = Page(name, shape, dtype, priority)
        return page
