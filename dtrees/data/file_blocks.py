"""Blocks that are read in place from local Parquet and Arrow IPC files, without a copy.

Wide files are instead decoded into memory once, if they take a small part of the memory budget.
"""

import contextlib
import functools
import itertools
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from dtrees.data.blocks import BlockTable, RowBatch, RowBlock, map_metadata
from dtrees.data.column_selection import NUMERIC_METADATA_KINDS, ColumnSelection
from dtrees.data.filtering import check_filter_matches
from dtrees.data.matrix import check_not_empty, concatenate_rows
from dtrees.data.memory_blocks import combine_metadata_chunks, split_into_blocks
from dtrees.data.memory_planner import (
    compute_block_bytes,
    compute_block_rows,
    count_useful_threads,
    estimate_row_bytes,
)
from dtrees.data.partitions import open_file_source
from dtrees.data.task_executor import TaskExecutor, TaskSpec, ThreadExecutor
from dtrees.data.validation import ValidatedInput
from dtrees_storage.chunked_arrays import combine_table_chunks
from dtrees_storage.sources.discovery import FilePartition
from dtrees_storage.sources.schema import get_column_type, make_field
from dtrees_storage.sources.schema_merger import FileRange
from dtrees_storage.sources.source import (
    ColumnSpec,
    RandomAccessReader,
    Span,
    add_filename_to_errors,
)

#: The slices of a row group or record batch may decode this multiple of its size in total, because
#: each slice decodes whole pages, or the whole record batch.
_MAX_READ_AMPLIFICATION = 3
#: The maximum size of the data that is decoded to read one slice, as a multiple of the block size.
_MAX_DECODED_BLOCKS = 2
#: Every pass decodes the rows that a filter then removes, so a copy is faster if it keeps few.
_MIN_MATCHING_FRACTION = 0.5
#: Every pass opens each file of a block again, so a copy is faster if the files are very small.
_MAX_FILES_PER_BLOCK = 32
#: With this many columns, a block has fewer rows than a Parquet page or dictionary, so every pass
#: over blocks that are read in place would decode the file several times.
_MIN_WIDE_COLUMNS = 500
#: Strings are slow to decode, and a fit reads them in up to three passes.
_MIN_RESIDENT_TEXT_COLUMNS = 8
#: The largest fraction of the memory budget that a wide training set may occupy once it is decoded.
_MAX_RESIDENT_FRACTION = 0.25


@dataclass(frozen=True)
class FileBlock:
    """A `RowBlock` that decodes the requested columns of `partition` on each read."""

    partition: FilePartition
    schema: pa.Schema
    selection: ColumnSelection
    first_id: int
    n_bytes: int
    #: Whether the block is read by Dask workers, of which some may not have its files.
    is_distributed: bool

    @property
    def name(self) -> str:
        return self.partition.name

    @property
    def max_rows(self) -> int:
        return sum(map(_count_matching_rows, self.partition.ranges))

    @property
    def n_features(self) -> int:
        return len(self.selection.feature_columns)

    @property
    def identity(self) -> None:
        """Return None to disable the bin cache, so that the fit leaves no scratch files."""

    def is_readable(self) -> bool:
        return not self.is_distributed or self._has_files

    def read(self, features: Sequence[int]) -> RowBatch:
        selection = self.selection.select_features(features)
        ids = np.arange(self.first_id, self.first_id + self.max_rows, dtype=np.uint64)
        if not selection.columns:
            return RowBatch(ids, pa.table([ids], ["ids"]).select([]), {})
        schema = pa.schema(map(self.schema.field, selection.columns))
        table = combine_table_chunks(_read_partition(self.partition, schema))
        return RowBatch(
            ids,
            selection.extract_features(table),
            combine_metadata_chunks(selection.extract_metadata_columns(table)),
        )

    @functools.cached_property
    def _has_files(self) -> bool:
        # Cached, so that a file that is deleted later makes `read` raise FileNotFoundError.
        return all(map(os.path.exists, _list_paths(self.partition)))


def make_file_table(validated: ValidatedInput, executor: TaskExecutor) -> BlockTable | None:
    """Return a table whose blocks read the files `validated.X` in place.

    Return None if the files must be copied to temporary blocks instead.
    """
    selection = validated.selection
    source = open_file_source(validated.X, selection, validated.options, executor)
    partitions = [
        partition
        for partition in source.partitions
        if isinstance(partition, FilePartition)
        and all(file.is_local and not file.local_copy for file, *_ in partition.ranges)
    ]
    if len(partitions) < len(source.partitions) or _needs_conversion(selection, source.schema):
        return None
    planner = _BlockPlanner(
        source.schema,
        compute_block_bytes(executor.task_budget_bytes),
        -(-executor.n_threads // max(1, len(partitions))),
    )
    blocks: Sequence[RowBlock] | None
    if resident_table := _load_wide_table(partitions, planner, selection, executor):
        n_threads, budget = executor.n_threads, executor.task_budget_bytes
        blocks = list(split_into_blocks(resident_table, selection, {}, n_threads, budget))
    elif (blocks := _make_file_blocks(partitions, planner, selection, executor)) is None:
        return None
    check_filter_matches(len(blocks), validated.options)
    check_not_empty((len(blocks), len(selection.feature_columns)))
    types = dict(zip(source.schema.names, source.schema.types, strict=True))
    feature_types = [types[name] for name in selection.feature_columns]
    metadata_types = map_metadata(types.__getitem__, selection.metadata_columns)
    table = validated.make_block_table(feature_types, metadata_types, blocks)
    return replace(table, resident_bytes=resident_table.nbytes) if resident_table else table


def _make_file_blocks(
    partitions: Sequence[FilePartition],
    planner: _BlockPlanner,
    selection: ColumnSelection,
    executor: TaskExecutor,
) -> list[FileBlock] | None:
    tasks = [
        TaskSpec(functools.partial(planner.plan_blocks, partition), workers=workers)
        for partition, workers in zip(partitions, _find_workers(partitions, executor), strict=True)
    ]
    blocks: list[FileBlock] = []
    first_id, is_distributed = 0, not isinstance(executor, ThreadExecutor)
    for partition, range_groups in zip(
        partitions, executor.run_tasks("ingest", tasks), strict=True
    ):
        if range_groups is None:
            return None
        for ranges in range_groups:
            n_bytes = planner.count_decoded_bytes(ranges)
            block_partition = replace(partition, ranges=ranges)
            blocks.append(
                FileBlock(
                    block_partition, planner.schema, selection, first_id, n_bytes, is_distributed
                )
            )
            first_id += blocks[-1].max_rows
    n_decoded_rows = sum(_count_rows(item) for block in blocks for item in block.partition.ranges)
    return blocks if first_id >= _MIN_MATCHING_FRACTION * n_decoded_rows else None


def _load_wide_table(
    partitions: Sequence[FilePartition],
    planner: _BlockPlanner,
    selection: ColumnSelection,
    executor: TaskExecutor,
) -> pa.Table | None:
    """Decode a local training set of many columns or strings, or return None for other inputs."""
    has_many_strings = planner.schema.types.count(pa.string()) >= _MIN_RESIDENT_TEXT_COLUMNS
    max_bytes = _MAX_RESIDENT_FRACTION * executor.task_budget_bytes * executor.n_threads
    if (
        not isinstance(executor, ThreadExecutor)
        or selection.training_types
        or not (len(planner.schema) >= _MIN_WIDE_COLUMNS or has_many_strings)
        or sum(partition.n_bytes for partition in partitions) > max_bytes
    ):
        return None
    try:
        chunks = [
            replace(partition, ranges=(chunk,))
            for partition in partitions
            for file_range in partition.ranges
            for chunk in _merge_ranges(planner.list_chunks(partition, file_range))
        ]
    except _CopyRequiredError:
        return None
    if not 0 < sum(planner.count_decoded_bytes(chunk.ranges) for chunk in chunks) <= max_bytes:
        return None
    # Threads take groups of columns, because one row group may contain all the rows. The groups are
    # interleaved, because adjacent columns tend to have the same type and so the same cost.
    fields = list(planner.schema)
    n_groups = min(len(fields), executor.n_threads // math.gcd(executor.n_threads, len(chunks)))
    schemas = [pa.schema(fields[index::n_groups]) for index in range(n_groups)]
    tasks = [TaskSpec(_read_partition, [chunk, schema]) for chunk in chunks for schema in schemas]
    tables = executor.run_tasks("ingest", tasks)
    if not (tables := [table for table in tables if table]):  # A filter may empty a chunk.
        return None
    columns: list[pa.ChunkedArray | None] = [None] * len(fields)
    for index in range(n_groups):
        columns[index::n_groups] = concatenate_rows(tables[index::n_groups]).columns
    return pa.table(columns, planner.schema.names)


def _read_partition(partition: FilePartition, schema: pa.Schema) -> pa.Table:
    batches = partition.iter_batches(schema, batch_bytes=sys.maxsize)
    tables = [pa.Table.from_batches([batch]) for batch in batches]
    return concatenate_rows(tables) if tables else schema.empty_table()


def _needs_conversion(selection: ColumnSelection, schema: pa.Schema) -> bool:
    """Return whether a column is converted to a type that depends on its values."""
    numeric_columns = (
        name
        for metadata_kind in NUMERIC_METADATA_KINDS
        for name in selection.metadata_columns.get(metadata_kind, ())
    )
    required_types = {**selection.training_types, **dict.fromkeys(numeric_columns, "number")}
    return any(
        get_column_type(schema.field(name).type) != column_type
        for name, column_type in required_types.items()
    )


def _find_workers(
    partitions: Sequence[FilePartition], executor: TaskExecutor
) -> list[frozenset[str] | None]:
    """Return the workers that have the files of each partition, or None if all workers do."""
    paths = list(map(_list_paths, partitions))
    absent_paths = executor.run_on_workers(_find_absent_paths, set().union(*paths))
    workers_by_partition = (
        frozenset(worker for worker, absent in absent_paths.items() if absent.isdisjoint(required))
        for required in paths
    )
    return [
        workers if len(workers) < len(absent_paths) else None for workers in workers_by_partition
    ]


def _find_absent_paths(paths: set[str]) -> set[str]:
    return set(itertools.filterfalse(os.path.exists, paths))


def _list_paths(partition: FilePartition) -> set[str]:
    return {file_range.file.path for file_range in partition.ranges}


def _count_rows(file_range: FileRange) -> int:
    assert file_range.span.rows
    return file_range.span.rows.n_rows


def _count_matching_rows(file_range: FileRange) -> int:
    return file_range.n_matching_rows or _count_rows(file_range)


def _drop_unmatched_ranges(
    partition: FilePartition, ranges: Iterable[FileRange]
) -> Iterator[FileRange]:
    """Count the rows that pass the filter, and yield the ranges that have any."""
    for file_range in ranges:
        if not (partition.row_filter and file_range.needs_mask):
            yield file_range
            continue
        schema = pa.schema(itertools.starmap(make_field, partition.row_filter.types.items()))
        batches = replace(partition, ranges=(file_range,)).iter_batches(schema, sys.maxsize)
        if n_rows := sum(map(len, batches)):
            needs_mask = n_rows < _count_rows(file_range)
            yield file_range._replace(needs_mask=needs_mask, n_matching_rows=n_rows)


class _CopyRequiredError(Exception):
    """Reading a file in place would be slow, or would exceed the memory budget."""


@dataclass(frozen=True)
class _BlockPlanner:
    """The task function that splits one partition into blocks.

    A chunk is a Parquet row group or an IPC record batch. Large chunks are split into slices of
    rows, and consecutive small chunks share a block.
    """

    schema: pa.Schema
    block_bytes: int
    #: The number of threads per partition. A large partition has at least this many blocks.
    n_threads: int

    def plan_blocks(self, partition: FilePartition) -> list[tuple[FileRange, ...]] | None:
        """Return the file ranges of each block, or None if `partition` must be copied."""
        try:
            ranges = [
                sliced_range
                for file_range in partition.ranges
                for sliced_range in self._slice_range(partition, file_range)
            ]
        except _CopyRequiredError:
            return None
        ranges = list(_drop_unmatched_ranges(partition, ranges))
        blocks = [tuple(_merge_ranges(group)) for group in self._group_ranges(ranges)]
        return None if any(len(block) > _MAX_FILES_PER_BLOCK for block in blocks) else blocks

    def list_chunks(self, partition: FilePartition, file_range: FileRange) -> list[FileRange]:
        """Split `file_range` into its non-empty chunks."""
        with self._open_range(partition, file_range) as (reader, columns):
            chunks = _list_chunks(reader, file_range.span, columns)
        return [file_range._replace(span=chunk) for chunk in chunks]

    def count_decoded_bytes(self, ranges: Sequence[FileRange]) -> int:
        # The size of a span excludes Hive columns and type promotions.
        return sum(max(item.span.n_bytes, _count_rows(item) * self._row_bytes) for item in ranges)

    def _slice_range(self, partition: FilePartition, file_range: FileRange) -> list[FileRange]:
        """Split `file_range` into ranges that each fit in a block."""
        with self._open_range(partition, file_range) as (reader, columns):
            file = file_range.file.add_footer_checksum()
            spans = [
                span
                for chunk in _list_chunks(reader, file_range.span, columns)
                for span in self._slice_chunk(reader, chunk, columns, partition.n_bytes)
            ]
        return [file_range._replace(file=file, span=span) for span in spans]

    @contextlib.contextmanager
    def _open_range(
        self, partition: FilePartition, file_range: FileRange
    ) -> Iterator[tuple[RandomAccessReader, list[ColumnSpec]]]:
        with add_filename_to_errors(file_range.file.path), file_range.file.detect_changes():
            reader, columns = partition.open_stored_columns(file_range, self.schema)
            if not isinstance(reader, RandomAccessReader):
                raise _CopyRequiredError
            yield reader, columns

    def _slice_chunk(
        self,
        reader: RandomAccessReader,
        chunk: Span,
        columns: Sequence[ColumnSpec],
        partition_bytes: int,
    ) -> list[Span]:
        assert chunk.rows
        n_rows = chunk.rows.n_rows
        n_required_slices = -(-n_rows // self._compute_block_rows(n_rows, chunk.n_bytes))
        n_threads = self.n_threads * chunk.n_bytes // max(1, chunk.n_bytes, partition_bytes)
        n_slices = max(n_required_slices, min(n_threads, count_useful_threads(n_rows)))
        if n_slices == 1:
            return [chunk]
        row_offsets = [n_rows * index // n_slices for index in range(n_slices + 1)]
        slices = reader.slice_chunk(chunk, columns, row_offsets)
        if n_required_slices == 1:
            return slices.spans if slices else [chunk]
        if (
            slices is None
            or slices.total_bytes > _MAX_READ_AMPLIFICATION * chunk.n_bytes
            or slices.peak_bytes > _MAX_DECODED_BLOCKS * self.block_bytes
        ):
            raise _CopyRequiredError
        return slices.spans

    def _group_ranges(self, ranges: Sequence[FileRange]) -> Iterator[list[FileRange]]:
        """Group consecutive `ranges` within the row and byte limits of a block."""
        if not (total_rows := sum(map(_count_rows, ranges))):
            return
        rows_per_thread = -(-total_rows // min(self.n_threads, count_useful_threads(total_rows)))
        group: list[FileRange] = []
        n_rows = n_bytes = 0
        for file_range in ranges:
            n_rows, n_bytes = n_rows + _count_rows(file_range), n_bytes + file_range.span.n_bytes
            if group and n_rows > min(rows_per_thread, self._compute_block_rows(n_rows, n_bytes)):
                yield group
                group, n_rows, n_bytes = [], _count_rows(file_range), file_range.span.n_bytes
            group.append(file_range)
        if group:
            yield group

    def _compute_block_rows(self, n_rows: int, n_bytes: int) -> int:
        # `n_bytes` excludes Hive columns and type promotions.
        n_bytes = max(n_bytes, n_rows * self._row_bytes)
        return compute_block_rows(n_rows, n_bytes, self.block_bytes)

    @functools.cached_property
    def _row_bytes(self) -> int:
        return estimate_row_bytes(self.schema.types)


def _list_chunks(reader: RandomAccessReader, span: Span, columns: list[ColumnSpec]) -> list[Span]:
    if (chunks := reader.list_chunks(span, columns)) is None:
        raise _CopyRequiredError
    return chunks


def _merge_ranges(ranges: Sequence[FileRange]) -> list[FileRange]:
    """Merge adjacent whole chunks of the same file, so that a read opens the file only once."""
    merged = list(ranges[:1])
    for file_range in ranges[1:]:
        previous = merged[-1]
        if previous.file is file_range.file and (span := previous.span.merge(file_range.span)):
            n_rows = _count_matching_rows(previous) + _count_matching_rows(file_range)
            needs_mask = previous.needs_mask or file_range.needs_mask
            merged[-1] = previous._replace(span=span, needs_mask=needs_mask, n_matching_rows=n_rows)
        else:
            merged.append(file_range)
    return merged
