"""Write partitions as temporary blocks on the workers' scratch disks, and read and fetch them.

`Materializer` copies the columns that a fit needs. `RecomputableOutputs` reruns the tasks whose
blocks were lost with a worker. `BlockReader` gives a training worker access to any block of a job.
"""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import secrets
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.data.blocks import BlockTable, MetadataColumn, RowBatch, RowBlock
from dtrees.data.column_selection import ROW_ID_COLUMN, ColumnSelection
from dtrees.data.filtering import check_filter_matches
from dtrees.data.matrix import ClientLike, check_not_empty, is_dataset
from dtrees.data.memory_blocks import BlockSchema, split_into_blocks, unify_schemas
from dtrees.data.memory_planner import compute_block_bytes, count_decoded_bytes
from dtrees.data.metadata_columns import to_metadata_table
from dtrees.data.partitions import (
    AlignedColumns,
    InputPartition,
    LazyMetadata,
    MisalignedError,
    PartitionedInput,
    Resources,
    align_by_row_count,
    pair_partitions,
    read_chunks,
    run_with_partitions,
)
from dtrees.data.task_executor import (
    DataLostError,
    TaskExecutor,
    TaskSpec,
    recompute_outputs,
    retry_on_data_loss,
)
from dtrees.data.temporary_blocks import (
    PartitionKey,
    deserialize_batch,
    get_block_path,
    is_stored,
    list_stored_partitions,
    load_rows,
    pack_rows,
    release_store,
    serialize_batch,
    unpack_rows,
    write_partition_batches,
)
from dtrees.data.validation import ValidatedInput
from dtrees_cluster.protocol import WorkerResources
from dtrees_storage.progress import start_tasks
from dtrees_storage.temporary import ScratchDirectories, ScratchPaths, wrap_write_errors

#: A partition's key, and the index of one of its blocks.
type BlockKey = tuple[PartitionKey, int]


@dataclass(frozen=True)
class WriteResult:
    """The temporary blocks of one partition. Equality compares only `key`."""

    key: PartitionKey
    #: The number of rows in each block.
    row_counts: Sequence[int] = dataclasses.field(compare=False)
    #: The decoded size of each block's features.
    byte_counts: Sequence[int] = dataclasses.field(compare=False)
    #: None if the partition has no rows.
    schema: BlockSchema | None = dataclasses.field(compare=False)


@contextlib.contextmanager
def open_temporary_store(client: ClientLike) -> Iterator[str]:
    """Yield the token of a new store. On exit, delete its blocks in every process."""
    token = secrets.token_hex(16)
    with contextlib.ExitStack() as stack:
        if client is None:
            stack.callback(release_store, token)
        else:
            from dtrees.data.dask_executor import release_on_exit

            stack.enter_context(release_on_exit(client, token))
        yield token


def write_temporary_blocks(
    token: str,
    partition_index: int,
    blocks: Iterable[RowBatch],
    scratch: ScratchPaths,
    should_compress: bool = False,
) -> WriteResult:
    row_counts: list[int] = []
    byte_counts: list[int] = []
    schema = None

    def pack_blocks() -> Iterator[pa.RecordBatch]:
        nonlocal schema
        for rows in blocks:
            row_counts.append(len(rows.ids))
            byte_counts.append(count_decoded_bytes(rows.features))
            feature_names = getattr(rows.features, "column_names", [""])
            schema = unify_schemas([schema, BlockSchema.from_rows(rows)], feature_names)
            yield pack_rows(rows)

    key = write_partition_batches(token, partition_index, pack_blocks(), scratch, should_compress)
    return WriteResult(key, row_counts, byte_counts, schema)


def locate_stored_partitions(executor: TaskExecutor, token: str) -> dict[PartitionKey, str]:
    """Return the address of one live worker for each partition that is still in store `token`."""
    keys_by_worker = executor.run_on_workers(list_stored_partitions, token)
    return {key: worker for worker, keys in keys_by_worker.items() for key in keys}


def fetch_blocks(
    worker: str,
    block_keys: Sequence[BlockKey],
    *,
    executor: TaskExecutor | None = None,
    timeout: float = 0,
) -> list[RowBatch]:
    """Fetch temporary blocks from `worker`. Raise `DataLostError` if it does not send them.

    The client passes its `executor`, since it may have no route to the workers except through the
    scheduler. A Dask task passes a `timeout` in seconds instead, and connects to `worker` directly.
    """
    if executor is not None:
        payloads = executor.run_on_workers(_read_payloads, block_keys, worker=worker).get(worker)
        if payloads is None:
            raise DataLostError(f"Worker {worker} did not send the requested blocks.")
    else:
        from dtrees_cluster.dask_compat import PeerCallError, run_on_peer

        try:
            payloads = run_on_peer(worker, _read_payloads_in_thread, block_keys, timeout=timeout)
        except (OSError, PeerCallError) as error:
            raise DataLostError(
                f"Worker {worker} did not send the requested blocks: {error!r}."
            ) from None
    return [unpack_rows(deserialize_batch(payload)) for payload in payloads]


def _read_payloads(block_keys: Sequence[BlockKey]) -> list[np.ndarray]:
    return [np.fromfile(get_block_path(*block_key), np.uint8) for block_key in block_keys]


async def _read_payloads_in_thread(block_keys: Sequence[BlockKey]) -> list[np.ndarray]:
    return await asyncio.to_thread(_read_payloads, block_keys)


class RecomputableOutputs:
    """Runs one write task per partition, and reruns the tasks whose temporary blocks are lost."""

    def __init__(
        self, executor: TaskExecutor, phase: str, tasks: Sequence[TaskSpec], names: Sequence[str]
    ) -> None:
        self._executor, self._phase, self._tasks = executor, phase, tasks
        self.names = names
        self.results = self._run_tasks(range(len(tasks)))
        self._locations: dict[PartitionKey, str] = {}

    def recover(self) -> None:
        """Recompute the partitions that no live worker stores."""
        locations = self._locate_partitions()
        lost_results = {
            index: result
            for index, result in enumerate(self.results)
            if result.row_counts and result.key not in locations
        }
        recompute_outputs(lost_results, self._run_tasks, self.names.__getitem__)

    def iter_blocks(self) -> Iterator[RowBatch]:
        """Fetch the blocks to this process one at a time, in source order."""
        self._locations = self._locate_partitions()
        n_blocks = sum(len(result.row_counts) for result in self.results)
        progress = start_tasks(n_blocks, "output block")
        for name, result in zip(self.names, self.results, strict=True):
            for block_index in range(len(result.row_counts)):
                fetch_block = functools.partial(self._fetch_block, result.key, block_index)
                yield retry_on_data_loss(f"Fetching {name}", fetch_block)
                progress.advance()

    def _fetch_block(self, key: PartitionKey, block_index: int, n_failures: int) -> RowBatch:
        if n_failures:
            self.recover()
            self._locations = self._locate_partitions()
        if key not in self._locations:
            raise DataLostError(f"No live worker stores partition {key.partition_index}.")
        return fetch_blocks(self._locations[key], [(key, block_index)], executor=self._executor)[0]

    def _run_tasks(self, indices: Iterable[int]) -> list[WriteResult]:
        return self._executor.run_tasks(self._phase, [self._tasks[index] for index in indices])

    def _locate_partitions(self) -> dict[PartitionKey, str]:
        if not self.results:
            return {}
        return locate_stored_partitions(self._executor, self.results[0].key.token)


class BlockReader:
    """Thread-safe access to a job's blocks by index.

    A block that another worker stores is fetched once and then cached on a scratch disk.
    """

    def __init__(
        self, blocks: Sequence[RowBlock], resources: WorkerResources, scratch: ScratchDirectories
    ) -> None:
        self._blocks = blocks
        self._fetch_block = resources.fetch_block
        self._scratch = scratch
        self._cached_paths: dict[int, Path] = {}
        self._block_locks: dict[int, threading.Lock] = {}

    def list_readable_blocks(self) -> list[int]:
        """Return the indices of the blocks that can be read without fetching."""
        return [index for index in range(len(self._blocks)) if self._is_local(index)]

    def export_block(self, block_index: int) -> np.ndarray:
        """Serialize a readable block for another worker."""
        if block_index in self._cached_paths:
            return np.fromfile(self._cached_paths[block_index], np.uint8)
        block = self._blocks[block_index]
        rows = block.read(range(block.n_features))
        # The receiver stores the payload on its scratch disk.
        return serialize_batch(pack_rows(rows), isinstance(rows.features, pa.Table))

    def read_block(self, block_index: int, feature_indices: Sequence[int]) -> RowBatch:
        """Read the given features and all metadata columns. The arrays may be read-only."""
        with self._block_locks.setdefault(block_index, threading.Lock()):
            if not self._is_local(block_index):
                self._cached_paths[block_index] = self._download_block(block_index)
        if block_index in self._cached_paths:
            return load_rows(self._cached_paths[block_index], feature_indices)
        return self._blocks[block_index].read(feature_indices)

    def close(self) -> None:
        while self._cached_paths:
            self._cached_paths.popitem()[1].unlink(missing_ok=True)

    def _is_local(self, block_index: int) -> bool:
        return block_index in self._cached_paths or self._blocks[block_index].is_readable()

    def _download_block(self, block_index: int) -> Path:
        payload = self._fetch_block(block_index)
        directory = self._scratch.directories[block_index % len(self._scratch.directories)]
        path = directory / f"fetched-{secrets.token_hex(8)}.arrows"
        with wrap_write_errors(directory):
            path.write_bytes(payload)
        return path


@dataclass(frozen=True)
class TemporaryBlock:
    """A `RowBlock` that is readable in any process whose temporary store contains `key`."""

    name: str
    key: PartitionKey
    block_index: int
    #: Converts the stored partition-relative row ids to global ids. 0 for a Dataset and for
    #: shuffled blocks, whose stored row ids are already global.
    id_offset: int
    max_rows: int
    n_bytes: int
    n_features: int
    #: The table's schema, to which rows are cast when they are read. None if no cast is needed.
    schema: BlockSchema | None

    @property
    def identity(self) -> None:
        """Return None to disable the bin cache, so that the fit leaves no scratch files."""

    def is_readable(self) -> bool:
        return is_stored(self.key)

    def read(self, features: Sequence[int]) -> RowBatch:
        rows = load_rows(get_block_path(self.key, self.block_index), features)
        rows = replace(rows, ids=rows.ids + np.uint64(self.id_offset))
        return self.schema.cast_rows(rows, features) if self.schema else rows


class Materializer:
    """Writes inputs as temporary blocks, which exist until `stores` is closed."""

    def __init__(self, resources: Resources, stores: contextlib.ExitStack) -> None:
        self._resources, self._stores = resources, stores
        self.outputs: list[RecomputableOutputs] = []

    def materialize_input(self, validated: ValidatedInput) -> BlockTable:
        selection, metadata_values = validated.selection, validated.metadata_values
        if is_dataset(validated.X):  # A Dataset split keeps its parent's row ids.
            selection = replace(selection, keep=[ROW_ID_COLUMN])
        executor = self._resources.make_input_executor(validated.X, selection)
        write_input = functools.partial(self._write_input, validated, executor)
        outputs = run_with_partitions(
            validated.X, selection, validated.options, executor, write_input, metadata_values
        )
        schema = unify_schemas(
            (result.schema for result in outputs.results), selection.feature_columns
        )
        n_features = len(selection.feature_columns)
        check_filter_matches(int(bool(schema)), validated.options)
        check_not_empty((int(bool(schema)), n_features))
        assert schema
        self.outputs.append(outputs)
        blocks = list(_iter_temporary_blocks(outputs, schema, selection))
        feature_types = schema.get_feature_types(n_features)
        return validated.make_block_table(feature_types, schema.get_metadata_types(), blocks)

    def rebuild_blocks(self, block_indices: Sequence[int]) -> None:
        """Recompute all lost blocks.

        `block_indices` is ignored, because `recover` asks the workers which blocks they store.
        """
        for outputs in self.outputs:
            outputs.recover()

    def _write_input(
        self, validated: ValidatedInput, executor: TaskExecutor, partitioned: PartitionedInput
    ) -> RecomputableOutputs:
        """Write the partitions. Count rows only if `pair_partitions` cannot align the metadata."""
        if (aligned_columns := pair_partitions(partitioned, validated.metadata_values)) is not None:
            with contextlib.suppress(MisalignedError):
                return self._write_partitions(
                    executor, partitioned, aligned_columns, validated.should_compress
                )
        aligned_columns = align_by_row_count(partitioned, validated.metadata_values, executor)
        return self._write_partitions(
            executor, partitioned, aligned_columns, validated.should_compress
        )

    def _write_partitions(
        self,
        executor: TaskExecutor,
        partitioned: PartitionedInput,
        aligned_columns: AlignedColumns,
        should_compress: bool,
    ) -> RecomputableOutputs:
        n_partitions = len(partitioned.partitions)
        with contextlib.ExitStack() as stack:  # On failure, the store is deleted immediately.
            writer = _PartitionWriter(
                stack.enter_context(open_temporary_store(self._resources.client)),
                self._resources.scratch,
                partitioned.selection,
                tuple(aligned_columns),
                executor.task_budget_bytes,
                -(-executor.n_threads // max(1, n_partitions)),
                should_compress,
            )
            tasks = partitioned.make_tasks(writer.write, *aligned_columns.values())
            outputs = RecomputableOutputs(executor, "ingest", tasks, partitioned.names)
            self._stores.push(stack.pop_all())
        return outputs


@dataclass(frozen=True)
class _PartitionWriter:
    """The task function that converts one input partition to temporary blocks."""

    token: str
    scratch: ScratchPaths
    selection: ColumnSelection
    #: The metadata kinds that are passed as arrays, not as column names, in the order of `write`'s
    #: arguments.
    metadata_kinds: Sequence[MetadataColumn]
    task_budget_bytes: int
    #: The number of threads per partition. The block count of a large chunk is a multiple of it.
    n_threads: int
    should_compress: bool

    def write(
        self, partition_index: int, partition: InputPartition, *metadata_values: Any
    ) -> WriteResult:
        metadata = {
            metadata_kind: values
            if isinstance(values, LazyMetadata)
            else to_metadata_table(metadata_kind, values)
            for metadata_kind, values in zip(self.metadata_kinds, metadata_values, strict=True)
        }
        blocks = self._read_blocks(partition, metadata)
        return write_temporary_blocks(
            self.token, partition_index, blocks, self.scratch, self.should_compress
        )

    def _read_blocks(
        self, partition: InputPartition, metadata: dict[MetadataColumn, pa.Table | LazyMetadata]
    ) -> Iterator[RowBatch]:
        start = 0
        for chunk in read_chunks(
            partition, self.selection, compute_block_bytes(self.task_budget_bytes)
        ):
            stop = start + chunk.shape[0]
            if any(len(values) < stop for values in metadata.values()):
                raise MisalignedError
            chunk_metadata = {
                metadata_kind: values[start:stop] for metadata_kind, values in metadata.items()
            }
            for block in split_into_blocks(
                chunk, self.selection, chunk_metadata, self.n_threads, self.task_budget_bytes, start
            ):
                rows = block.read(range(block.n_features))
                if ROW_ID_COLUMN in self.selection.keep:
                    rows = replace(
                        rows, ids=chunk[ROW_ID_COLUMN].to_numpy()[rows.ids - np.uint64(start)]
                    )
                yield rows
            start = stop
        if any(len(values) != start for values in metadata.values()):
            raise MisalignedError


def _iter_temporary_blocks(
    outputs: RecomputableOutputs, schema: BlockSchema, selection: ColumnSelection
) -> Iterator[TemporaryBlock]:
    n_features, has_global_ids = len(selection.feature_columns), ROW_ID_COLUMN in selection.keep
    id_offsets = itertools.accumulate(
        (0 if has_global_ids else sum(result.row_counts) for result in outputs.results), initial=0
    )
    for name, result, id_offset in zip(outputs.names, outputs.results, id_offsets, strict=False):
        target_schema = None if result.schema == schema else schema
        for index, size in enumerate(zip(result.row_counts, result.byte_counts, strict=True)):
            block_name = f"block {index} of {name}"
            yield TemporaryBlock(
                block_name, result.key, index, id_offset, *size, n_features, target_schema
            )
