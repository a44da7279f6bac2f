"""Split any input into partitions that tasks can read, and align metadata columns with them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from dtrees.data.block_conversion import measure_row_bytes, plan_block_conversion
from dtrees.data.blocks import MetadataColumn
from dtrees.data.column_selection import ColumnSelection
from dtrees.data.deferred_rows import DeferredRows, get_first_rows
from dtrees.data.matrix import (
    ClientLike,
    InputData,
    is_dask,
    is_dataset,
    is_in_memory,
    is_numeric_matrix,
    slice_rows,
    to_table_or_matrix,
)
from dtrees.data.memory_planner import (
    DASK_OVERHEAD_BYTES,
    MIN_SUGGESTED_BUDGET,
    TEXT_OVERHEAD_BYTES,
    coalesce_batches,
    compute_batch_bytes,
    compute_block_bounds,
    compute_block_bytes,
    compute_block_rows,
    count_decoded_bytes,
    estimate_row_bytes,
    estimate_thread_overhead,
)
from dtrees.data.metadata_columns import check_length
from dtrees.data.streams import ArrowStream, LazyPartition
from dtrees.data.task_executor import TaskExecutor, TaskSpec, ThreadExecutor
from dtrees_cluster.cancellation import raise_if_cancelled
from dtrees_storage.resources import check_budget, resolve_budget, suggest_budget
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.source import Partition, Source, run_with_type_promotion
from dtrees_storage.sources.tables import is_file_input
from dtrees_storage.temporary import ScratchPaths

#: The estimated number of rows that a task buffers for wide data, including both the pending
#: batches and their concatenated copies. With a small budget, blocks have fewer rows.
_BUFFERED_ROWS = 16_000
_MIN_READER_BYTES = 12_000_000
_MIN_TEXT_BUDGET = 44_000_000

#: A `SourcePartition`, a `LazyPartition`, an in-memory table or matrix, or a Dask `Delayed` that
#: computes one.
type InputPartition = Any
#: Maps each metadata kind that is passed as an array, not as a column name, to one slice per
#: partition of X.
type AlignedColumns = Mapping[MetadataColumn, Sequence[Any]]


@dataclass(frozen=True)
class Resources:
    """The Dask client, memory budget, thread count and scratch directories of one call."""

    #: None to run on `n_threads` threads of this process.
    client: ClientLike = None
    memory_budget: int | str | None = None
    n_threads: int = 1
    scratch: ScratchPaths = None

    def make_executor(
        self, column_bytes: int = 0, *, exchanges_blocks: bool = False
    ) -> TaskExecutor:
        """Return an executor whose tasks also need `column_bytes` each, or raise `BudgetError`."""
        if self.client is None:
            return ThreadExecutor(self.memory_budget, self.n_threads, column_bytes)
        from dtrees.data.dask_executor import DaskExecutor

        reserved_bytes = exchanges_blocks * DASK_OVERHEAD_BYTES
        return DaskExecutor(self.client, self.memory_budget, column_bytes, reserved_bytes)

    def make_input_executor(
        self, X: InputData, selection: ColumnSelection, n_output_columns: int = 0
    ) -> TaskExecutor:
        """Like `make_executor`, for tasks that read `X` and produce `n_output_columns`."""
        is_array = is_numeric_matrix(get_first_rows(X)) or (is_dask(X) and hasattr(X, "chunks"))
        n_columns = 0 if is_array else len(selection.columns)
        column_bytes = estimate_thread_overhead(
            n_columns + n_output_columns, n_columns if is_file_input(X) else 0, n_output_columns
        )
        if not isinstance(X, ArrowStream):
            return self.make_executor(column_bytes, exchanges_blocks=True)
        stream_bytes = X.estimate_copy_bytes(selection.columns)
        with suggest_budget(stream_bytes):
            executor = self.make_executor(column_bytes, exchanges_blocks=True)
        budget = resolve_budget(self.memory_budget)
        check_budget(budget, stream_bytes, "reading this stream", MIN_SUGGESTED_BUDGET)
        return executor


class SourcePartition:
    """A storage partition, and the schema of the columns to read from it.

    This is not a dataclass, because Dask traverses the fields of dataclass arguments.
    """

    def __init__(self, partition: Partition, schema: pa.Schema) -> None:
        self.partition = partition
        self.schema = schema


class LazyMetadata(LazyPartition):
    """The metadata values of one partition. A local task converts a slice at a time."""

    def __init__(self, values: DeferredRows, rows: range, row_bytes: int) -> None:
        super().__init__(lambda: self[:], len(rows), len(rows) * row_bytes)
        self._values, self._rows = values, rows

    def __len__(self) -> int:
        return self.n_rows

    def __getitem__(self, rows: slice) -> pa.Table:
        return self._values.convert_rows(self._rows[rows])


@dataclass(frozen=True)
class PartitionedInput:
    """The partitions of `X` in source order, with the name of each for error messages."""

    partitions: Sequence[InputPartition]
    names: Sequence[str]
    selection: ColumnSelection
    #: The row count of each partition. None if counting requires reading the partitions.
    row_counts: Sequence[int] | None = None
    #: Maps a partition index to the workers that can read the partition. Partitions that every
    #: worker can read are omitted.
    workers: Mapping[int, frozenset[str]] = dataclasses.field(default_factory=dict)
    #: The partitions of each metadata column that is computed in the same Dask graph as X.
    co_aligned_columns: AlignedColumns = dataclasses.field(default_factory=dict)

    def make_tasks(self, function: Callable[..., Any], *columns: Sequence[Any]) -> list[TaskSpec]:
        """Return a task `function(index, partition, *values)` for each partition.

        `values` are the items of `columns` at the partition's index.
        """
        return [
            TaskSpec(functools.partial(function, index), arguments, self.workers.get(index))
            for index, arguments in enumerate(zip(self.partitions, *columns, strict=True))
        ]

    def count_rows(self, executor: TaskExecutor) -> Sequence[int]:
        """Return the row count of each partition, reading the partitions if it is unknown."""
        if self.row_counts is None:
            return self.map_partitions("count", _count_partition_rows, executor)
        return self.row_counts

    def map_partitions[Result](
        self, phase: str, function: Callable[[InputPartition, int], Result], executor: TaskExecutor
    ) -> list[Result]:
        """Return `function(partition, block_bytes)` for each partition."""
        block_bytes = compute_block_bytes(executor.task_budget_bytes)
        tasks = [
            TaskSpec(function, [partition, block_bytes], self.workers.get(index))
            for index, partition in enumerate(self.partitions)
        ]
        return executor.run_tasks(phase, tasks)


def run_with_partitions[Result](
    X: InputData,
    selection: ColumnSelection,
    options: ReadOptions,
    executor: TaskExecutor,
    function: Callable[[PartitionedInput], Result],
    metadata_values: Mapping[MetadataColumn, Any] | None = None,
) -> Result:
    """Call `function` with the partitions of `X`.

    If a file needs wider column types than were inferred, `function` is called again with the
    promoted types.
    """
    if isinstance(X, ArrowStream):
        return function(_partition_stream(X, selection, executor))
    if is_in_memory(X):
        return function(_partition_in_memory_data(X, selection, executor))
    if is_dask(X):
        return function(_partition_dask_collection(X, selection, metadata_values or {}))
    # Imported lazily, so that in-memory inputs load neither the dataset modules nor the file
    # readers.
    if is_dataset(X):
        from dtrees.data.dataset_blocks import (
            locate_partitions,
            make_dataset_source,
            resolve_filters,
        )

        resolve_filters(X, executor)
        source = make_dataset_source(X, selection.columns, executor.task_budget_bytes)
        workers = locate_partitions(source.partitions, executor)
        return function(replace(_partition_source(source, selection), workers=workers))
    return run_with_type_promotion(
        open_file_source(X, selection, options, executor),
        lambda promoted: function(_partition_source(promoted, selection)),
    )


def open_file_source(
    X: InputData, selection: ColumnSelection, options: ReadOptions, executor: TaskExecutor
) -> Source:
    """Open the files `X`, and divide the task budget of `executor` between readers and batches."""
    from dtrees_storage.sources.discovery import limit_reader_memory, open_source

    source = open_source(X, selection.get_read_options(options), columns=selection.columns)
    if isinstance(executor, ThreadExecutor) and pa.string() in source.schema.types:
        check_budget(executor.memory_budget, _MIN_TEXT_BUDGET, "reading text", MIN_SUGGESTED_BUDGET)
        executor.reserve_overhead(TEXT_OVERHEAD_BYTES)
    task_budget = executor.task_budget_bytes
    buffer_bytes = min(_BUFFERED_ROWS * estimate_row_bytes(source.schema.types), task_budget // 2)
    reader_bytes = max(_MIN_READER_BYTES, (task_budget - buffer_bytes) // 2)
    return limit_reader_memory(source, reader_bytes)


def read_chunks(
    partition: InputPartition,
    selection: ColumnSelection,
    block_bytes: int,
    sufficient_rows: int | None = None,
) -> Iterator[Any]:
    """Yield the rows of `partition` as non-empty tables or matrices.

    A `SourcePartition` is read in tables of about `block_bytes`. An in-memory partition is yielded
    as one chunk.
    """
    if isinstance(partition, SourcePartition):
        batch_bytes = compute_batch_bytes(block_bytes, estimate_row_bytes(partition.schema.types))
        if batch_bytes > block_bytes // 2:  # The reader's copies of a batch need the other half.
            batch_bytes = block_bytes = block_bytes // 2
        batches = map(
            _pass_unless_cancelled, partition.partition.iter_batches(partition.schema, batch_bytes)
        )
        yield from coalesce_batches(batches, block_bytes, sufficient_rows)
        pa.default_memory_pool().release_unused()
    elif isinstance(partition, LazyPartition):
        yield selection.convert_input(partition.load_table())
    elif (data := to_table_or_matrix(partition)).shape[0]:
        yield selection.convert_input(data)


def _count_partition_rows(partition: InputPartition, block_bytes: int) -> int:
    if not isinstance(partition, SourcePartition):
        return partition.shape[0]
    first_column = pa.schema([partition.schema.field(0)])
    batches = partition.partition.iter_batches(first_column, compute_batch_bytes(block_bytes))
    return sum(map(len, map(_pass_unless_cancelled, batches)))


def _pass_unless_cancelled(batch: pa.RecordBatch) -> pa.RecordBatch:
    """For use with `map`, which unlike a generator keeps no reference to the last batch."""
    raise_if_cancelled()
    return batch


def _partition_in_memory_data(
    X: Any, selection: ColumnSelection, executor: TaskExecutor
) -> PartitionedInput:
    block_bytes = compute_block_bytes(executor.task_budget_bytes)
    if converter := plan_block_conversion(X, selection, executor.task_budget_bytes):
        n_rows, row_bytes = X.shape[0], converter.row_bytes
        block_rows = compute_block_rows(1, row_bytes, block_bytes)
        bounds = list(itertools.pairwise([*range(0, n_rows, block_rows), n_rows]))
        load_rows: Callable[[int, int], Any] = converter.convert_rows
    else:
        data = selection.convert_input(X)
        row_bytes = count_decoded_bytes(data) // max(1, data.shape[0])
        bounds = compute_block_bounds(data, executor.n_threads, max_bytes=block_bytes)
        # A slice of a table has an overhead for each column, so it is created when it is read.
        load_rows = functools.partial(slice_rows, data)
    row_counts = [stop - start for start, stop in bounds]
    partitions = [
        LazyPartition(functools.partial(load_rows, *rows), count, count * row_bytes)
        for rows, count in zip(bounds, row_counts, strict=True)
    ]
    selection = replace(selection, should_validate_text=False)
    return _partition_by_rows(partitions, row_counts, selection)


def _partition_stream(
    stream: ArrowStream, selection: ColumnSelection, executor: TaskExecutor
) -> PartitionedInput:
    # The other half of the budget is for the stream's own batches, whose size it may choose.
    block_bytes = compute_block_bytes(executor.task_budget_bytes // 2)
    partitions = stream.copy_to_scratch(selection.columns, selection.convert_input, block_bytes)
    return _partition_by_rows(partitions, [item.n_rows for item in partitions], selection)


def _partition_by_rows(
    partitions: Sequence[InputPartition], row_counts: Sequence[int], selection: ColumnSelection
) -> PartitionedInput:
    bounds = itertools.pairwise([0, *itertools.accumulate(row_counts)])
    names = [f"rows {start} to {stop - 1}" for start, stop in bounds]
    return PartitionedInput(partitions, names, selection, row_counts)


def _partition_dask_collection(
    X: Any, selection: ColumnSelection, metadata_values: Mapping[MetadataColumn, Any]
) -> PartitionedInput:
    from dtrees.data import dask_collections

    X = dask_collections.project_columns(X, selection.columns)
    column_types = {**dask_collections.get_text_column_types(X), **selection.column_types}
    partitions, co_aligned_columns = dask_collections.partition_co_aligned(X, metadata_values)
    return PartitionedInput(
        partitions,
        [f"partition {index}" for index in range(len(partitions))],
        replace(selection, column_types=column_types),
        dask_collections.get_known_row_counts(X),
        co_aligned_columns=co_aligned_columns,
    )


def _partition_source(source: Source, selection: ColumnSelection) -> PartitionedInput:
    return PartitionedInput(
        [SourcePartition(partition, source.schema) for partition in source.partitions],
        [partition.name for partition in source.partitions],
        selection,
    )


class MisalignedError(ValueError):
    """A partition of X and the matching partition of a metadata column differ in length.

    The error reaches the user only after `align_by_row_count`, when it means that the input has
    changed.
    """

    def __str__(self) -> str:
        return (
            "The row count of the input changed between two reads. Write the input to storage "
            "first, for example with dtrees.ingest."
        )


def pair_partitions(
    partitioned: PartitionedInput, metadata_values: Mapping[MetadataColumn, Any]
) -> AlignedColumns | None:
    """Pair the partitions of X and of Dask `metadata_values` one to one, without counting rows.

    Return None if `align_by_row_count` must be used instead. The row counts are not verified here:
    the task that reads a pair of partitions raises `MisalignedError` if their lengths differ.
    """
    if not all(map(is_dask, metadata_values.values())):
        return None
    aligned = dict(partitioned.co_aligned_columns)
    for metadata_kind in metadata_values.keys() - aligned.keys():
        from dtrees.data.dask_collections import get_known_row_counts, to_delayed_partitions

        aligned[metadata_kind] = to_delayed_partitions(metadata_values[metadata_kind])
        if len(aligned[metadata_kind]) != len(partitioned.partitions):
            return None
        if get_known_row_counts(metadata_values[metadata_kind]) and partitioned.row_counts:
            # All row counts are known, so `align_by_row_count` needs no pass over the data.
            return None
    return aligned


def align_by_row_count(
    partitioned: PartitionedInput,
    metadata_values: Mapping[MetadataColumn, Any],
    executor: TaskExecutor,
) -> AlignedColumns:
    """Repartition each metadata column like X, counting rows where the counts are unknown."""
    row_counts = partitioned.count_rows(executor)
    aligned = {}
    for metadata_kind, values in metadata_values.items():
        if is_dask(values):
            co_aligned = partitioned.co_aligned_columns.get(metadata_kind)
            aligned[metadata_kind] = _align_dask_collection(
                metadata_kind, values, co_aligned, row_counts, executor
            )
        else:
            check_length(metadata_kind, len(values), sum(row_counts))
            bounds = itertools.pairwise([0, *itertools.accumulate(row_counts)])
            aligned[metadata_kind] = _split_values(values, bounds)
    return aligned


def _split_values(values: pa.Table | DeferredRows, bounds: Iterable[tuple[int, int]]) -> list[Any]:
    if isinstance(values, pa.Table):
        return [values[start:stop] for start, stop in bounds]
    row_bytes, _ = measure_row_bytes(values)
    return [LazyMetadata(values, range(start, stop), row_bytes) for start, stop in bounds]


def _align_dask_collection(
    metadata_kind: MetadataColumn,
    values: Any,
    partitions: Sequence[Any] | None,
    target_counts: Sequence[int],
    executor: TaskExecutor,
) -> list[Any]:
    from dtrees.data import dask_collections

    partitions = partitions or dask_collections.to_delayed_partitions(values)
    row_counts = dask_collections.get_known_row_counts(values) or executor.run_tasks(
        "count", [TaskSpec(len, [partition]) for partition in partitions]
    )
    check_length(metadata_kind, sum(row_counts), sum(target_counts))
    return dask_collections.repartition_column(metadata_kind, partitions, row_counts, target_counts)
