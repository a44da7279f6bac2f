"""Find the blocks that contain the rows of a view, and number those rows consecutively."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from dtrees_storage.dataset.block_reader import DatasetBlock, group_windows, list_blocks
from dtrees_storage.dataset.manifest import decode_bitmap, encode_bitmap
from dtrees_storage.dataset.row_filters import PredicateFilter, ViewFilter
from dtrees_storage.dataset.transaction import Snapshot
from dtrees_storage.dataset.workers import Task, run_on_threads
from dtrees_storage.resources import resolve_thread_count


class BlockMapper(Protocol):
    """Returns `function(block)` for each block, from processes that can read the blocks."""

    def __call__[Result](
        self, function: Callable[[DatasetBlock], Result], blocks: Sequence[DatasetBlock], /
    ) -> list[Result]: ...


def map_blocks_in_process[Result](
    function: Callable[[DatasetBlock], Result], blocks: Sequence[DatasetBlock]
) -> list[Result]:
    """Map `blocks` on threads of this process."""
    if len(blocks) < 2:
        return list(map(function, blocks))
    tasks = [Task(function, [block]) for block in blocks]
    return run_on_threads(tasks, resolve_thread_count(None))


class _Window(NamedTuple):
    """The blocks of one window whose bounds do not exclude a match."""

    blocks: list[DatasetBlock]
    #: Those that must be read to number the window's rows.
    evaluated_blocks: list[DatasetBlock]


class _Matches(NamedTuple):
    n_rows: int
    bitmap: str | None  # The offsets of the matching rows, if the block is interleaved.


class RowSelection:
    """The rows that pass a view's filters up to its last predicate. Their positions are row ids.

    Later filters are hash splits, which keep those ids. So the views from `select` and from a hash
    split share their parent's selection, and the work of evaluating it.
    """

    def __init__(self, snapshot: Snapshot, view_filters: Sequence[ViewFilter]) -> None:
        self.filters = tuple(view_filters)
        while self.filters and not isinstance(self.filters[-1], PredicateFilter):
            self.filters = self.filters[:-1]
        self._snapshot = snapshot
        self._blocks: tuple[DatasetBlock, ...] | None = None

    def resolve_blocks(
        self, view_filters: Sequence[ViewFilter], map_blocks: BlockMapper
    ) -> Sequence[DatasetBlock]:
        """Return the blocks of a view. Only the first call reads blocks, with `map_blocks`."""
        if self._blocks is None:
            matches = _evaluate_blocks(self._windows, map_blocks)
            windows = _number_rows(self._windows, lambda _: matches)
            self._blocks = tuple(itertools.chain.from_iterable(windows))
        return self._add_splits(self._blocks, view_filters)

    def iter_windows(self, view_filters: Sequence[ViewFilter]) -> Iterator[Sequence[DatasetBlock]]:
        """Yield the blocks of a view by window. A window is read only when it is requested."""
        if self._blocks is None:
            windows = _number_rows(
                self._windows, lambda window: _evaluate_blocks([window], map_blocks_in_process)
            )
        else:
            windows = iter(group_windows(self._blocks))
        return (self._add_splits(window, view_filters) for window in windows)

    def estimate_row_count(self) -> tuple[int, bool]:
        """Return an upper bound of the row count, and whether it is exact. Reads no block."""
        if self._blocks is not None:
            return sum(block.max_rows for block in self._blocks), True
        blocks = [block for window in self._windows for block in window.blocks]
        is_exact = not any(block.numbering_filters for block in blocks)
        return sum(block.max_rows for block in blocks), is_exact

    @functools.cached_property
    def _windows(self) -> list[_Window]:
        blocks = list_blocks(self._snapshot)
        if not self.filters:
            return [_Window(window, []) for window in group_windows(blocks)]
        classes = [item.classify_blocks(self._snapshot.manifest) for item in self.filters]
        may_match, all_match = np.array(classes).swapaxes(0, 1)  # (n_filters, n_blocks) each.
        candidates = [
            replace(block, numbering_filters=tuple(itertools.compress(self.filters, ~is_true)))
            for block, is_true, is_candidate in zip(
                blocks, all_match.T, may_match.all(axis=0), strict=True
            )
            if is_candidate
        ]
        sizes = {window[0].record.first_id: len(window) for window in group_windows(blocks)}
        return [
            _plan_window(window, sizes[window[0].record.first_id])
            for window in group_windows(candidates)
        ]

    def _add_splits(
        self, blocks: Sequence[DatasetBlock], view_filters: Sequence[ViewFilter]
    ) -> Sequence[DatasetBlock]:
        splits = tuple(view_filters[len(self.filters) :])
        return tuple(replace(block, filters=splits) for block in blocks) if splits else blocks


def _plan_window(candidates: list[DatasetBlock], n_stored_blocks: int) -> _Window:
    is_partial = any(block.numbering_filters for block in candidates)
    if len(candidates) == 1:
        blocks = [replace(candidates[0], is_interleaved=False, bitmap=None)]
        return _Window(blocks, blocks if is_partial else [])
    # A new bitmap also needs the offsets of the blocks in which all rows match.
    needs_bitmap = is_partial or len(candidates) < n_stored_blocks
    return _Window(candidates, candidates if needs_bitmap else [])


def _evaluate_blocks(windows: Sequence[_Window], map_blocks: BlockMapper) -> dict[str, _Matches]:
    blocks = [block for window in windows for block in window.evaluated_blocks]
    results = map_blocks(_find_matches, blocks) if blocks else []
    return {block.name: result for block, result in zip(blocks, results, strict=True)}


def _find_matches(block: DatasetBlock) -> _Matches:
    offsets = block.find_matching_offsets(block.numbering_filters)
    return _Matches(len(offsets), encode_bitmap(offsets) if block.is_interleaved else None)


def _number_rows(
    windows: Sequence[_Window], get_matches: Callable[[_Window], Mapping[str, _Matches]]
) -> Iterator[list[DatasetBlock]]:
    """Yield the blocks with matching rows of each window that has any, with their positions."""
    position = 0
    for window in windows:
        blocks = window.blocks
        if window.evaluated_blocks:
            blocks = _apply_matches(blocks, get_matches(window))
        if blocks and blocks[0].first_position != position:
            blocks = [replace(block, first_position=position) for block in blocks]
        position += sum(block.max_rows for block in blocks)
        if blocks:
            yield blocks


def _apply_matches(
    window: Sequence[DatasetBlock], matches: Mapping[str, _Matches]
) -> list[DatasetBlock]:
    blocks = [
        replace(block, max_rows=n_rows)
        for block in window
        if (n_rows := matches[block.name].n_rows)
    ]
    if len(blocks) < 2:  # Evaluating the filters on each read needs no memory for each row.
        return [replace(block, is_interleaved=False, bitmap=None) for block in blocks]
    offsets = [decode_bitmap(bitmap) for block in blocks if (bitmap := matches[block.name].bitmap)]
    window_bitmap = encode_bitmap(np.concatenate(offsets))
    return [replace(block, bitmap=window_bitmap, numbering_filters=()) for block in blocks]
