"""Write a source as a new dataset, or as new rows of one: plan, write partitions, commit.

An `IngestPlan` specifies the layout and the buffer sizes. `IngestOptions.write_partitions` then
writes the partitions, by default on this process's threads. They are independent, so any process
can write them in any order. A transaction commits the manifest that lists their blocks.
"""

import contextlib
import difflib
import functools
import math
import numbers
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees_storage.dataset.block_reader import BlockFiles, DatasetBlock, list_blocks
from dtrees_storage.dataset.block_writer import BlockEncoder, Capacity, WriteBuffer
from dtrees_storage.dataset.bounds import select_bounded_columns
from dtrees_storage.dataset.manifest import (
    MAX_BLOCK_BYTES,
    MAX_BLOCK_ROWS,
    MAX_SHARDS,
    BlockRecord,
    ColumnLayout,
    Manifest,
    PartitionResult,
    encode_source_metadata,
    format_block_name,
    make_segment_name,
)
from dtrees_storage.dataset.roots import (
    LocalRoot,
    Location,
    OptionsLike,
    Root,
    WorkerCredentials,
    get_shard_root,
    parse_roots,
)
from dtrees_storage.dataset.transaction import Snapshot, Transaction, make_deleted_error
from dtrees_storage.dataset.workers import LocalWorkers, Task, Workers, locate_files
from dtrees_storage.filters import BoundFilter
from dtrees_storage.hashing import hash_keys, hash_uint64, shift_digests
from dtrees_storage.progress import show_task_progress, start_tasks
from dtrees_storage.resources import check_budget, resolve_budget, resolve_thread_count
from dtrees_storage.sources.discovery import limit_reader_memory
from dtrees_storage.sources.schema import (
    cast_column,
    find_common_type,
    get_observed_type,
    match_columns,
)
from dtrees_storage.sources.source import Partition, Source, run_with_type_promotion

_MIN_THREAD_BYTES = 24 * 10**6
_MIN_BYTES_PER_COLUMN = 40_000
_MIN_READER_BYTES = 8 * 10**6
_READER_BYTES_PER_COLUMN = 3_200_000  # Parquet buffers a page and a dictionary per column.
# A reader may hold a small partition three times: compressed, decompressed and decoded.
_READER_COPY_COUNT = 3
_ALLOCATOR_OVERHEAD_BYTES = 48 * 10**6
_OVERHEAD_BYTES_PER_ROW = 48  # The size, hash and offset of each buffered row.
_MAX_BUFFER_BYTES = 256 << 20
_BUFFER_FRACTION = Fraction(2, 5)  # The part of a thread's memory that its write buffer takes.
_BATCH_BYTES = 8 << 20
_BATCH_ROWS = 8192  # With fewer rows, the per-column overhead of a batch would dominate.
# A block takes about ten fsync calls. Concurrent calls share the disk's cache flushes, and keep the
# disk busy while another thread waits for a small file.
_N_FLUSH_THREADS = 16
_TARGET_SHARD_BYTES = 1 << 30
_MAX_DEFAULT_SHARDS_PER_ROOT = 4
# Hashing distributes the rows of a full write buffer slightly unevenly over the shards. The buffer
# capacity is multiplied by this factor so that the largest shard still fits in one block.
_SHARD_FILL_FACTOR = 0.97

_ROW_OFFSET_BITS = 40  # Without a shard key, a row's key is (partition_index << 40) + offset.

#: Schedules an asynchronous `root.flush(file_names, block_name)`.
type FlushFunction = Callable[[Root, list[str], str], None]


@dataclass(frozen=True)
class IngestPlan:
    """Everything that a process needs to write one partition. Picklable."""

    schema: pa.Schema  # The source's schema, which is passed to `Partition.iter_batches`.
    layout: ColumnLayout
    roots: tuple[Root, ...]
    segment: str
    shard_key: str | None
    n_shards: int
    n_threads: int  # The number of partitions that one process may write concurrently.
    reader_bytes: int  # The memory limit of each thread's source reader.
    batch_bytes: int  # The target size of each record batch that is read.
    buffer_capacity: Capacity
    block_capacity: Capacity
    # Gives the process that unpickles the plan access to `roots`.
    credentials: WorkerCredentials
    required_filter: BoundFilter | None = None  # The filter that every new row must match.

    def build_manifest(
        self, results: Sequence[PartitionResult], base_manifest: Manifest | None = None
    ) -> Manifest:
        base_manifest = base_manifest or Manifest(self.shard_key, self.n_shards)
        return base_manifest.add_segment(self.segment, self.layout, results)


def plan_ingest(
    source: Source,
    roots: Location | Sequence[Location],
    options: IngestOptions,
    shard_key: str | None = None,
    n_shards: int | None = None,
    storage_options: OptionsLike = None,
) -> IngestPlan:
    """Plan an ingest. `options.memory_budget` and `options.n_threads` apply to each process."""
    layout, parsed_roots = ColumnLayout(source.schema), parse_roots(roots, storage_options)
    shard_key = resolve_key_column("shard_key", shard_key, layout.names)
    n_shards = _resolve_shard_count(n_shards, shard_key, source.n_bytes, len(parsed_roots))
    n_threads, reader_bytes, thread_bytes = _plan_threads(source, options)
    return IngestPlan(
        source.schema,
        layout,
        parsed_roots,
        make_segment_name(0),
        shard_key,
        n_shards,
        n_threads,
        reader_bytes,
        *_plan_buffers(thread_bytes, layout.row_bytes, n_shards),
        parsed_roots[0].storage_options.export_credentials(),
    )


def resolve_key_column(parameter: str, name: str | None, names: Sequence[str]) -> str | None:
    """Return the column in `names` that matches `name`, or None if `name` is None.

    `parameter` is the argument name for the error message.
    """
    if not isinstance(name, str | None):
        raise ValueError(f"{parameter} must be the name of one column, not {name!r:.80}.")
    return None if name is None else match_columns([name], names)[0]


def _resolve_shard_count(
    n_shards: int | None, shard_key: str | None, n_bytes: int, n_roots: int
) -> int:
    if n_shards is None:
        shards_per_root = (
            1 if shard_key is None else math.ceil(n_bytes / _TARGET_SHARD_BYTES / n_roots)
        )
        return n_roots * min(max(shards_per_root, 1), _MAX_DEFAULT_SHARDS_PER_ROOT)
    if not isinstance(n_shards, numbers.Integral) or not 1 <= n_shards <= MAX_SHARDS:
        raise ValueError(f"n_shards must be an integer from 1 to {MAX_SHARDS}, not {n_shards!r}.")
    return int(n_shards)


def _plan_threads(source: Source, options: IngestOptions) -> tuple[int, int, int]:
    """Return the thread count, the reader bytes per thread and the buffer bytes per thread."""
    n_columns, memory_budget = len(source.schema), resolve_budget(options.memory_budget)
    partition_bytes = max((partition.n_bytes for partition in source.partitions), default=0)
    min_thread_bytes = _MIN_THREAD_BYTES + _MIN_BYTES_PER_COLUMN * n_columns
    n_tasks, purpose = options.n_tasks_per_budget, f"ingesting {n_columns:,} columns"
    check_budget(n_tasks * memory_budget, n_tasks * min_thread_bytes, purpose)
    max_reader_bytes = _READER_COPY_COUNT * partition_bytes + min_thread_bytes
    reader_bytes = min(_READER_BYTES_PER_COLUMN * n_columns, max_reader_bytes)
    usable_bytes = memory_budget - _ALLOCATOR_OVERHEAD_BYTES
    max_threads = usable_bytes // (min_thread_bytes + reader_bytes)
    n_threads = max(1, min(options.n_threads, len(source.partitions), max_threads))
    # If the reader cannot buffer all columns, it reads subsets of them in several passes.
    if usable_bytes < min_thread_bytes + reader_bytes:
        reader_bytes = max(_MIN_READER_BYTES, (usable_bytes - min_thread_bytes) // 2)
    return n_threads, reader_bytes, max(min_thread_bytes, usable_bytes // n_threads - reader_bytes)


def plan_rewrite_threads(plan: IngestPlan, options: IngestOptions, block_bytes: int) -> int:
    """Return the number of threads that may each rewrite a stored block of up to `block_bytes`."""
    memory_budget, n_tasks = resolve_budget(options.memory_budget), options.n_tasks_per_budget
    required_bytes = int(block_bytes / _BUFFER_FRACTION)
    check_budget(n_tasks * memory_budget, n_tasks * required_bytes, "rewriting the largest block")
    # A merged block, or one of format version 1, may be larger than `block_bytes`.
    thread_bytes = max(required_bytes, int(MAX_BLOCK_BYTES / _BUFFER_FRACTION))
    thread_bytes += _MIN_THREAD_BYTES + _MIN_BYTES_PER_COLUMN * len(plan.layout.names)
    max_threads = (memory_budget - _ALLOCATOR_OVERHEAD_BYTES) // thread_bytes
    return max(1, min(options.n_threads, max_threads))


def _plan_buffers(
    thread_bytes: int, row_bytes: int, n_shards: int
) -> tuple[int, Capacity, Capacity]:
    """Return a thread's batch size in bytes, write buffer capacity and block capacity.

    About half of `thread_bytes` is left for temporary copies.
    """
    preferred_bytes = max(_BATCH_BYTES, _BATCH_ROWS * row_bytes)
    batch_bytes = min(thread_bytes // 16, preferred_bytes, _MAX_BUFFER_BYTES)
    max_bytes = min(int(thread_bytes * _BUFFER_FRACTION), _MAX_BUFFER_BYTES)
    max_rows = max_bytes // (row_bytes + _OVERHEAD_BYTES_PER_ROW)
    block_bytes = min(MAX_BLOCK_BYTES, max_bytes)
    block_capacity = Capacity(min(MAX_BLOCK_ROWS, block_bytes // row_bytes, max_rows), block_bytes)
    fill_factor = _SHARD_FILL_FACTOR if n_shards > 1 else 1
    n_blocks = max(n_shards, batch_bytes // block_bytes) * fill_factor
    n_rows, n_bytes = (int(size * n_blocks) for size in block_capacity)
    return (batch_bytes, Capacity(min(n_rows, max_rows), min(n_bytes, max_bytes)), block_capacity)


@contextlib.contextmanager
def flush_in_background(segment: str) -> Iterator[FlushFunction]:
    """Yield a function that flushes a block of `segment` on a background thread.

    On exit, flush the directories that the blocks share, and wait for all flushes.
    """
    futures: list[Future[None]] = []
    written_roots: set[Root] = set()

    def flush_block(root: Root, file_names: list[str], block_name: str) -> None:
        written_roots.add(root)
        futures.append(pool.submit(root.flush, file_names, block_name))

    with ThreadPoolExecutor(_N_FLUSH_THREADS, "dtrees-flush") as pool:
        yield flush_block
        futures.extend(pool.submit(root.flush, [segment]) for root in written_roots)
    for future in futures:
        future.result()


def write_partition(
    plan: IngestPlan,
    partition_index: int,
    partition: Partition,
    is_stopped: Callable[[], bool] = lambda: False,
) -> PartitionResult:
    """Write a partition's blocks durably. Repeated or concurrent calls write identical files.

    If `is_stopped()` becomes true, raise `InterruptedError` at the next batch.
    """
    with flush_in_background(plan.segment) as flush:
        return _write_blocks(plan, partition_index, partition, flush, is_stopped)


def _write_blocks(
    plan: IngestPlan,
    partition_index: int,
    partition: Partition,
    flush: FlushFunction,
    is_stopped: Callable[[], bool],
) -> PartitionResult:
    """Like `write_partition`, but the caller must wait for the flushes that `flush` schedules."""
    records: list[BlockRecord] = []
    file_counts: list[int] = []
    digests = np.zeros(len(plan.layout.names), "<u8")
    buffer = WriteBuffer(plan.layout, plan.buffer_capacity)
    has_offsets = plan.n_shards > 1
    bounded_columns = select_bounded_columns(plan.layout, plan.shard_key)
    batches = _iter_batches(plan, partition, is_stopped)
    for shard, rows in _iter_block_offsets(plan, partition_index, batches, buffer):
        name = format_block_name(plan.segment, shard, partition_index, len(records))
        root, first_row = get_shard_root(shard, plan.roots), 0 if has_offsets else int(rows[0])
        files = BlockFiles(root, name, plan.layout, len(rows), has_offsets)
        encoder = BlockEncoder(buffer, rows, rows - first_row, bounded_columns)
        written_block, first_id = encoder.write_files(files), buffer.window_start + first_row
        records.append(written_block.make_record(files, shard, partition_index, first_id))
        file_counts.append(len(written_block.file_names))
        digests += shift_digests(written_block.summary.digests, first_id)
        flush(root, written_block.file_names, name)
    return PartitionResult(partition_index, tuple(records), digests.tobytes(), tuple(file_counts))


def find_incomplete_blocks(
    plan: IngestPlan, results: Sequence[PartitionResult], roots: Collection[Root]
) -> list[BlockRecord]:
    """Return the blocks in `roots` whose directories contain fewer files than were written."""
    listed_counts = Counter(
        "/".join(path.split("/")[:2])
        for root in roots
        for path in root.list_files(plan.segment)
        if not path.rpartition("/")[2].startswith(".")
    )
    return [
        block
        for result in results
        for block, file_count in zip(result.blocks, result.file_counts, strict=True)
        if listed_counts[block.name] < file_count
        and get_shard_root(block.shard, plan.roots) in roots
    ]


def _iter_batches(
    plan: IngestPlan, partition: Partition, is_stopped: Callable[[], bool]
) -> Iterator[pa.RecordBatch]:
    for batch in partition.iter_batches(plan.schema, plan.batch_bytes):
        if is_stopped():
            raise InterruptedError(f"Stopped reading {partition.name}.")
        if plan.required_filter:
            _check_required_filter(plan.required_filter, batch, partition.name)
        yield batch


def _check_required_filter(row_filter: BoundFilter, batch: pa.RecordBatch, name: str) -> None:
    if not (is_match := row_filter.compute_mask(batch)).all():
        row = int(is_match.argmin())
        values = ", ".join(f"{column}={batch[column][row]}" for column in row_filter.columns)
        raise ValueError(
            f"A new row ({values:.200}, in {name}) does not match replace, so repeating this "
            "append would duplicate it. Nothing was changed. Widen replace, or select the new rows "
            "with filters=."
        )


def _iter_block_offsets(
    plan: IngestPlan, partition_index: int, batches: Iterator[pa.RecordBatch], buffer: WriteBuffer
) -> Iterator[tuple[int, np.ndarray]]:
    """Fill `buffer` repeatedly, and yield each block's shard and its rows' offsets in `buffer`."""
    for _ in buffer.iter_windows(batches):
        for shard, offsets in enumerate(_assign_shards(plan, partition_index, buffer)):
            while len(offsets):
                row_bytes = buffer.row_bytes.take(offsets[: plan.block_capacity.n_rows])
                n_rows = max(1, plan.block_capacity.count_rows_within_capacity(row_bytes))
                yield shard, offsets[:n_rows]
                offsets = offsets[n_rows:]


def _assign_shards(plan: IngestPlan, partition_index: int, buffer: WriteBuffer) -> list[np.ndarray]:
    """Return, for each shard, the ascending offsets of its rows in `buffer`."""
    if plan.n_shards == 1:
        return [np.arange(buffer.n_rows, dtype=np.uint32)]
    if plan.shard_key is None:
        first_key = (partition_index << _ROW_OFFSET_BITS) + buffer.window_start
        hashes = hash_uint64(np.arange(first_key, first_key + buffer.n_rows, dtype=np.uint64))
    else:
        key_index = plan.layout.column_indices[plan.shard_key]
        hashes = hash_keys(buffer.get_column(key_index, slice(buffer.n_rows)))
    shards = (hashes % np.uint64(plan.n_shards)).astype(np.uint16)
    order = np.argsort(shards, kind="stable").astype(np.uint32)  # NumPy radix-sorts uint16.
    return np.split(order, np.bincount(shards).cumsum()[:-1])


type WritePartitions = Callable[[IngestPlan, Sequence[Partition]], Sequence[PartitionResult]]


def write_partitions_on_threads(
    plan: IngestPlan, partitions: Sequence[Partition]
) -> list[PartitionResult]:
    """Write all partitions in this process. On error or Ctrl-C, threads stop at the next batch."""
    stop_event, n_rows = threading.Event(), 0
    with (
        show_task_progress("ingesting"),
        flush_in_background(plan.segment) as flush,
        ThreadPoolExecutor(plan.n_threads, "dtrees-ingest") as pool,
    ):
        progress = start_tasks(len(partitions), "partition")
        try:
            futures = [
                pool.submit(_write_blocks, plan, index, partition, flush, stop_event.is_set)
                for index, partition in enumerate(partitions)
            ]
            for future in as_completed(futures):
                n_rows += future.result().n_rows
                progress.advance(postfix=f"{n_rows:,} rows")
        finally:
            stop_event.set()
            pool.shutdown(cancel_futures=True)
    return [future.result() for future in futures]


@dataclass(frozen=True)
class IngestOptions:
    """The function that writes partitions, and the memory budget and thread count per process."""

    write_partitions: WritePartitions = write_partitions_on_threads
    memory_budget: int | str | None = None
    n_threads: int = 1
    #: Whether `write_partitions` verifies the blocks in local roots, which may be on other hosts.
    should_verify_local_blocks: bool = False
    #: The number of tasks with `memory_budget` each that share the budget that the user passed.
    n_tasks_per_budget: int = 1
    #: The workers of a cluster, which read and remove stored blocks. None for this process.
    workers: Workers | None = None


def make_ingest_options(memory_budget: int | str | None, n_jobs: int | None) -> IngestOptions:
    """Return options that write partitions on this process's threads.

    `n_jobs` is as in scikit-learn, but None means all cores.
    """
    if n_jobs is None:
        n_jobs = -1
    if not isinstance(n_jobs, numbers.Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a number of threads, or -1 for all, not {n_jobs!r}.")
    return IngestOptions(
        write_partitions_on_threads, memory_budget, resolve_thread_count(int(n_jobs))
    )


def ingest_source(
    source: Source,
    roots: Location | Sequence[Location],
    options: IngestOptions,
    *,
    shard_key: str | None = None,
    n_shards: int | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    source_metadata: Mapping[str, Any] | None = None,
) -> Snapshot:
    """Write a new dataset. `source_metadata` is a JSON object that is stored in its manifests."""
    metadata_json = encode_source_metadata(source_metadata or {})

    def write_and_commit(source: Source) -> Snapshot:
        plan = plan_ingest(source, roots, options, shard_key, n_shards, storage_options)
        with Transaction(plan.roots, overwrite=overwrite, workers=options.workers) as transaction:
            plan = replace(plan, segment=transaction.segment)
            manifest = plan.build_manifest(write_segment(plan, source, options))
            if not manifest.n_rows:
                raise ValueError(
                    "The data has no rows, or none that match filters, so nothing was written."
                )
            return transaction.commit(replace(manifest, source_metadata_json=metadata_json))

    return run_with_type_promotion(source, write_and_commit)


def plan_append(source: Source, transaction: Transaction, options: IngestOptions) -> IngestPlan:
    """Plan the segment of `transaction`, with the columns of both the dataset and `source`."""
    snapshot = transaction.base
    plan = plan_ingest(
        replace(source, schema=_merge_schemas(snapshot, source.schema, options)),
        [root.location for root in snapshot.roots],
        options,
        snapshot.manifest.shard_key,
        snapshot.manifest.n_shards,
        snapshot.roots[0].storage_options,
    )
    return replace(plan, segment=transaction.segment)


def write_segment(
    plan: IngestPlan, source: Source, options: IngestOptions
) -> Sequence[PartitionResult]:
    """Write every partition of `source`, and check that their files exist."""
    partitions = limit_reader_memory(source, plan.reader_bytes).partitions
    results = options.write_partitions(plan, partitions)
    if len(results) != len(partitions):
        raise ValueError(
            f"write_partitions returned {len(results)} results for {len(partitions)} partitions."
        )
    skips_local_roots = options.should_verify_local_blocks
    roots = [root for root in plan.roots if not (skips_local_roots and isinstance(root, LocalRoot))]
    if incomplete_blocks := find_incomplete_blocks(plan, results, roots):
        root = get_shard_root(incomplete_blocks[0].shard, plan.roots)
        raise make_deleted_error(root.get_location(incomplete_blocks[0].name))
    return results


def _merge_schemas(snapshot: Snapshot, new_schema: pa.Schema, options: IngestOptions) -> pa.Schema:
    """Return the dataset's schema with the type promotions and the new columns of `new_schema`."""
    layout = snapshot.manifest.layout
    new_fields = [field for field in new_schema if field.name not in layout.column_indices]
    if missing_names := sorted(set(layout.names) - set(new_schema.names)):
        new_names = [field.name for field in new_fields]
        similar_names = difflib.get_close_matches(missing_names[0], new_names, 1)
        remedy = f"Rename {similar_names[0]!r}" if similar_names else "Add that column"
        raise ValueError(
            f"The new rows are missing the dataset's column {missing_names[0]!r}. {remedy}."
        )
    stored_fields = [
        (field.name, _merge_types(snapshot, field, new_schema.field(field.name), options))
        for field in layout.schema
    ]
    return pa.schema([*stored_fields, *new_fields])


def _merge_types(
    snapshot: Snapshot, stored_field: pa.Field, new_field: pa.Field, options: IngestOptions
) -> pa.DataType:
    """Return a column's type after the append. An all-null column may change to any type."""
    new_type = get_observed_type(new_field)
    common_type = find_common_type(stored_field.type, new_type)
    if common_type is not None and getattr(stored_field.type, "tz", None):
        # A filter interprets a date in the column's time zone, so an append must not change it.
        common_type = pa.timestamp(common_type.unit, stored_field.type.tz)
    if common_type != stored_field.type:
        # Stored blocks are cast on read, so check now that every cast is lossless.
        workers, blocks = options.workers or LocalWorkers(), list_blocks(snapshot)
        paths = [(block.files.root, block.files.group_file) for block in blocks]
        credentials = snapshot.roots[0].storage_options.export_credentials()
        check_block = functools.partial(_check_cast, credentials, stored_field, new_type)
        tasks = [
            Task(functools.partial(check_block, block), (), location)
            for block, location in zip(blocks, locate_files(workers, paths), strict=True)
        ]
        workers.run_tasks("promote", tasks)
    return new_type if common_type is None else common_type


def _check_cast(
    _credentials: WorkerCredentials, field: pa.Field, new_type: pa.DataType, block: DatasetBlock
) -> None:
    """Raise ValueError unless the values of `field` in `block` can be promoted for `new_type`."""
    values = block.read_stored([field.name])[1].column(0).chunk(0)
    if (common_type := find_common_type(field.type, new_type)) is not None:
        cast_column(field.name, values, common_type)
    elif values.null_count < len(values):
        raise ValueError(
            f"Column {field.name!r} has type {field.type} in the dataset but {new_type} in the new "
            "rows. Cast the new rows, or ingest all the data again."
        )
