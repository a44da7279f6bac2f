"""Delete, replace and compact the rows of a dataset, each in one commit.

A change writes the rows that remain of the blocks that it touches to a new segment, and commits a
manifest without those blocks. The transaction then removes their files.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees_storage.dataset.block_reader import DatasetBlock, group_windows, list_blocks
from dtrees_storage.dataset.block_rewriter import (
    NewBlock,
    WindowDeletion,
    add_bounds,
    delete_from_window,
    encode_window_bitmap,
    export_block,
    merge_blocks,
)
from dtrees_storage.dataset.compaction import group_small_windows
from dtrees_storage.dataset.ingest import (
    IngestOptions,
    IngestPlan,
    find_incomplete_blocks,
    plan_append,
    plan_rewrite_threads,
    write_segment,
)
from dtrees_storage.dataset.manifest import (
    BlockRecord,
    PartitionResult,
    decode_bitmap,
    encode_source_metadata,
)
from dtrees_storage.dataset.roots import LocalRoot, get_shard_root
from dtrees_storage.dataset.row_filters import PredicateFilter
from dtrees_storage.dataset.transaction import Snapshot, Transaction, make_deleted_error
from dtrees_storage.dataset.workers import (
    LocalWorkers,
    Task,
    intersect_locations,
    locate_files,
)
from dtrees_storage.filters import BoundFilter, Filter, Match, bind_filter
from dtrees_storage.hashing import shift_digests
from dtrees_storage.progress import format_count
from dtrees_storage.sources.source import Source, run_with_type_promotion

_logger = logging.getLogger("dtrees")

#: Returns the `source_metadata` to commit, given the latest snapshot.
type UpdateMetadata = Callable[[Snapshot], Mapping[str, Any]]


def append_rows(
    source: Source,
    snapshot: Snapshot,
    options: IngestOptions,
    replaced_rows: Filter | None = None,
    update_metadata: UpdateMetadata | None = None,
) -> Snapshot:
    """Append `source` to the latest snapshot, and delete its rows that match `replaced_rows`."""

    def write_and_commit(source: Source) -> Snapshot:
        with Transaction(snapshot.roots, base=snapshot, workers=options.workers) as transaction:
            latest = transaction.base
            plan = plan_append(source, transaction, options)
            if replaced_rows is not None:
                plan = replace(plan, required_filter=bind_filter(replaced_rows, plan.layout.schema))
            results = write_segment(plan, replace(source, schema=plan.schema), options)
            change = _Change(transaction, plan, options, results)
            n_new_rows = change.manifest.n_rows - latest.manifest.n_rows
            n_deleted_rows = change.delete_rows(plan.required_filter) if plan.required_filter else 0
            if n_deleted_rows and not n_new_rows:
                raise ValueError(
                    f"The new data has no rows, but replace matches "
                    f"{format_count(n_deleted_rows, 'stored row')}, so nothing was changed. To "
                    "delete those rows, call delete with the same filter."
                )
            new_snapshot = change.commit(update_metadata) if n_new_rows else latest
        old_names, new_names = latest.manifest.layout.names, new_snapshot.manifest.layout.names
        if added_names := new_names[len(old_names) :]:
            _logger.warning(
                "The append added the columns %.200r to %s. They are missing in older rows.",
                added_names,
                latest.roots[0].location,
            )
        if replaced_rows is not None:
            _report_deletion(transaction, n_deleted_rows)
        return new_snapshot

    return run_with_type_promotion(source, write_and_commit)


def delete_rows(
    snapshot: Snapshot,
    deleted_rows: Filter,
    options: IngestOptions,
    update_metadata: UpdateMetadata | None = None,
) -> Snapshot:
    """Delete the rows of the latest snapshot that match `deleted_rows`."""
    with Transaction(snapshot.roots, base=snapshot, workers=options.workers) as transaction:
        row_filter = bind_filter(deleted_rows, transaction.base.manifest.layout.schema)
        change = _start_change(transaction, options)
        n_deleted_rows = change.delete_rows(row_filter)
        new_snapshot = change.commit(update_metadata) if n_deleted_rows else transaction.base
    _report_deletion(transaction, n_deleted_rows)
    return new_snapshot


def compact_blocks(snapshot: Snapshot, options: IngestOptions) -> Snapshot:
    """Merge the small blocks of the latest snapshot, and add bounds to blocks that have none."""
    with Transaction(snapshot.roots, base=snapshot, workers=options.workers) as transaction:
        latest, change = transaction.base, _start_change(transaction, options)
        change.add_missing_bounds()
        change.merge_small_windows()
        is_changed = change.manifest.blocks != latest.manifest.blocks
        new_snapshot = change.commit() if is_changed else latest
    _logger.info(
        "Compacted %s from %s to %s.",
        latest.roots[0].location,
        format_count(len(latest.manifest.blocks), "block"),
        f"{len(new_snapshot.manifest.blocks):,}",
    )
    return new_snapshot


def _start_change(transaction: Transaction, options: IngestOptions) -> _Change:
    empty_source = Source(transaction.base.manifest.layout.schema, ())
    return _Change(transaction, plan_append(empty_source, transaction, options), options, [])


def _report_deletion(transaction: Transaction, n_rows: int) -> None:
    location = transaction.base.roots[0].location
    _logger.info("Deleted %s from %s.", format_count(n_rows, "row"), location)
    if transaction.cleanup_errors:
        raise OSError(
            f"The change to {location} is complete, but files with deleted rows may remain "
            f"({transaction.cleanup_errors[0]}). Fix the cause, then repeat the call."
        )


class _Change:
    """Builds the manifest of one transaction, whose segment has the appended `results`."""

    def __init__(
        self,
        transaction: Transaction,
        plan: IngestPlan,
        options: IngestOptions,
        results: Sequence[PartitionResult],
    ) -> None:
        self._transaction, self._plan, self._options = transaction, plan, options
        self._results = list(results)  # Those of rewriting tasks are added.
        self._workers = options.workers or LocalWorkers()
        self._locations: dict[str, frozenset[str] | None] = {}  # By block name.
        self.manifest = plan.build_manifest(results, transaction.base.manifest)

    def delete_rows(self, row_filter: BoundFilter) -> int:
        """Delete the matching rows, except those that were just appended. Return their number."""
        blocks = self._list_blocks()
        may_match, all_match = PredicateFilter(row_filter).classify_blocks(self.manifest)
        classes = np.select([~may_match, all_match], [Match.NONE, Match.ALL], Match.SOME)
        matches = dict(zip((block.name for block in blocks), classes.tolist(), strict=True))
        first_new_id = self._transaction.base.manifest.next_id
        windows = [
            window
            for window in group_windows(blocks)
            if window[0].record.first_id < first_new_id
            and any(matches[block.name] != Match.NONE for block in window)
        ]
        # Each window stays on one worker, as its readers expect.
        self._locate_blocks([block for window in windows for block in window])
        tasks = [
            Task(
                functools.partial(
                    delete_from_window,
                    self._plan,
                    part,
                    row_filter,
                    window,
                    [matches[block.name] for block in window],
                ),
                workers=self._find_common_workers(window),
            )
            for part, window in enumerate(windows, len(self._results))
        ]
        rewritten_blocks = [block for block in blocks if matches[block.name] == Match.SOME]
        results: list[WindowDeletion] = self._run_tasks("delete", tasks, rewritten_blocks)
        digests, bitmaps = np.zeros(len(self.manifest.digests) + 1, np.uint64), {}
        for window, result in zip(windows, results, strict=True):
            if result.removed_names:
                digests += shift_digests(result.digests, window[0].record.first_id)
                bitmaps[window[0].record.first_id] = result.bitmap
        n_old_rows = self.manifest.n_rows
        self._replace_blocks(
            [name for result in results for name in result.removed_names],
            [block for result in results for block in result.new_blocks],
            bitmaps,
        )
        n_deleted_rows = n_old_rows - self.manifest.n_rows
        self.manifest = self.manifest.subtract_rows(n_deleted_rows, digests[:-1], int(digests[-1]))
        return n_deleted_rows

    def add_missing_bounds(self) -> None:
        blocks = [block for block in self._list_blocks() if not block.record.bounds]
        self._locate_blocks(blocks)
        tasks = [
            Task(functools.partial(add_bounds, self._plan, block), (), self._locations[block.name])
            for block in blocks
        ]
        records: list[BlockRecord] = self._run_tasks("compact", tasks, blocks)
        self.manifest = self.manifest.update_records({record.name: record for record in records})

    def merge_small_windows(self) -> None:
        groups = list(
            group_small_windows(
                group_windows(self._list_blocks()), self.manifest.next_id, self._plan.block_capacity
            )
        )
        blocks = [block for group in groups for block in group.blocks]
        self._locate_blocks(blocks)
        tasks, results = [], []
        for part, group in enumerate(groups):
            workers = self._find_common_workers(group.blocks)
            is_colocated = workers != frozenset()
            workers = workers if is_colocated else self._find_main_workers(group.blocks)
            merge = functools.partial(
                merge_blocks, self._plan, part, group.first_id, group.layout, group.needs_bitmap
            )
            for shard_blocks in group.split_by_shard():
                if is_colocated:
                    tasks.append(Task(functools.partial(merge, shard_blocks, ()), (), workers))
                else:
                    results.append(self._transfer_and_merge(merge, shard_blocks, workers))
        results += self._run_tasks("compact", tasks, blocks)
        shard_bitmaps = defaultdict(list)
        for new_block, bitmap in results:
            if bitmap:
                shard_bitmaps[new_block.record.first_id].append(bitmap)
        bitmaps: dict[int, str | None] = {block.record.first_id: None for block in blocks}
        for first_id, parts in shard_bitmaps.items():
            bitmaps[first_id] = encode_window_bitmap(np.concatenate([*map(decode_bitmap, parts)]))
        new_blocks = [new_block for new_block, _ in results]
        self._replace_blocks([block.name for block in blocks], new_blocks, bitmaps)

    def commit(self, update_metadata: UpdateMetadata | None = None) -> Snapshot:
        if self._locations:
            self._check_written_blocks()
        manifest = self.manifest
        if update_metadata:
            metadata_json = encode_source_metadata(update_metadata(self._transaction.base))
            manifest = replace(manifest, source_metadata_json=metadata_json)
        return self._transaction.commit(manifest)

    def _list_blocks(self) -> list[DatasetBlock]:
        return list_blocks(replace(self._transaction.base, manifest=self.manifest))

    def _locate_blocks(self, blocks: Sequence[DatasetBlock]) -> None:
        paths = [(block.files.root, block.files.group_file) for block in blocks]
        locations = locate_files(self._workers, paths)
        self._locations.update(zip((block.name for block in blocks), locations, strict=True))

    def _find_common_workers(self, blocks: Sequence[DatasetBlock]) -> frozenset[str] | None:
        return intersect_locations([self._locations[block.name] for block in blocks])

    def _find_main_workers(self, blocks: Sequence[DatasetBlock]) -> frozenset[str] | None:
        """Return the workers of the disk that has the most rows of `blocks`, if any is local."""
        row_counts: defaultdict[frozenset[str], int] = defaultdict(int)
        for block in blocks:
            if location := self._locations[block.name]:
                row_counts[location] += block.n_stored_rows
        return max(row_counts, key=row_counts.__getitem__, default=None)

    def _run_tasks(
        self, phase: str, tasks: Sequence[Task], loaded_blocks: Sequence[DatasetBlock]
    ) -> list[Any]:
        """Run `tasks` within the memory budget. Each may have one of `loaded_blocks` in memory."""
        if not tasks:
            return []
        sizes = (
            block.n_stored_rows * block.files.layout.row_bytes + block.record.text_bytes
            for block in loaded_blocks
        )
        n_threads = plan_rewrite_threads(self._plan, self._options, max(sizes, default=0))
        return (self._options.workers or LocalWorkers(n_threads)).run_tasks(phase, tasks)

    def _transfer_and_merge(
        self, merge: Callable[..., Any], blocks: list[DatasetBlock], workers: frozenset[str] | None
    ) -> Any:
        """Merge `blocks` on `workers`. Those on other disks pass through this process."""
        exported = [
            block
            for block in blocks
            if intersect_locations([workers, self._locations[block.name]]) != workers
        ]
        export_tasks = [
            Task(functools.partial(export_block, block), (), self._locations[block.name])
            for block in exported
        ]
        tables: list[pa.Table] = self._run_tasks("compact", export_tasks, exported)
        function = functools.partial(merge, blocks, [block.name for block in exported])
        return self._run_tasks("compact", [Task(function, tables, workers)], blocks)[0]

    def _replace_blocks(
        self,
        removed_names: Sequence[str],
        new_blocks: Sequence[NewBlock],
        bitmaps: Mapping[int, str | None],
    ) -> None:
        self.manifest = (
            self.manifest.update_records(dict.fromkeys(removed_names))
            .add_blocks([(block.layout, block.record) for block in new_blocks])
            .update_bitmaps(bitmaps)
        )
        self._results += [
            PartitionResult(record.part, (record,), b"", (file_count,))
            for _, record, file_count in new_blocks
        ]
        if self._options.workers:
            self._transaction.locations.update(
                filter(None, map(self._locations.get, removed_names))
            )

    def _check_written_blocks(self) -> None:
        """Raise an error if a new block was lost, as with a worker, while the old ones exist."""
        plan, find = (
            self._plan,
            functools.partial(find_incomplete_blocks, self._plan, self._results),
        )
        local_roots = [root for root in plan.roots if isinstance(root, LocalRoot)]
        lost_blocks = find([root for root in plan.roots if root not in local_roots])
        if candidates := set(find(local_roots)):
            responses = self._workers.broadcast(functools.partial(find, local_roots))
            lost_blocks += candidates.intersection(*responses.values())
        if lost_blocks:
            root = get_shard_root(lost_blocks[0].shard, plan.roots)
            raise make_deleted_error(root.get_location(lost_blocks[0].name))
