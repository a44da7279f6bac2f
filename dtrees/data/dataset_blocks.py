"""Read a Dataset without copying it: as blocks for training, or as a `Source` in row order."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from dtrees.data.blocks import BlockTable, RowBatch, group_into_blocks, map_metadata
from dtrees.data.column_selection import ROW_ID_COLUMN, ColumnSelection
from dtrees.data.matrix import resolve_client
from dtrees.data.memory_blocks import combine_metadata_chunks
from dtrees.data.memory_planner import (
    compute_block_bytes,
    count_blocks,
    estimate_row_bytes,
)
from dtrees.data.task_executor import TaskExecutor, TaskSpec
from dtrees.data.validation import ValidatedInput
from dtrees_storage.dataset.block_reader import (
    DatasetBlock,
    check_blocks_are_current,
    group_windows,
)
from dtrees_storage.dataset.dataset import BaseDataset
from dtrees_storage.dataset.roots import LocalRoot, WorkerCredentials
from dtrees_storage.dataset.row_selection import BlockMapper, map_blocks_in_process
from dtrees_storage.paging.bin_cache import discard_outdated_entries
from dtrees_storage.sources.source import Partition, Source, TablePartition

#: The number of blocks whose metadata is read to estimate the size of text.
_N_LOCAL_SAMPLES, _N_REMOTE_SAMPLES = 64, 4


class _BlockProbe:
    """Tests whether this process can read blocks, with one request for each remote root.

    A remote root has the same files for every process that can read one of them. If another block
    is missing, reading it raises an error that names the file.
    """

    def __init__(self) -> None:
        self._readable_locations: set[str] = set()

    def __reduce__(self) -> tuple[type[_BlockProbe], tuple[()]]:
        return _BlockProbe, ()  # Another process may lack the access that this one has.

    def is_readable(self, block: DatasetBlock) -> bool:
        location = block.files.root.location
        if location in self._readable_locations:
            return True
        is_readable = block.is_readable()
        if is_readable and not _has_local_root(block):
            self._readable_locations.add(location)
        return is_readable


@dataclass(frozen=True)
class DatasetBlockGroup:
    """A `RowBlock` that consists of one or more blocks of a Dataset."""

    blocks: Sequence[DatasetBlock]
    selection: ColumnSelection
    identity: str | None
    row_bytes: int
    #: Unpickling this field registers the roots' credentials in the worker process.
    credentials: WorkerCredentials
    #: Shared by all groups of a table.
    probe: _BlockProbe

    @property
    def name(self) -> str:
        return _describe_blocks(self.blocks)

    @property
    def max_rows(self) -> int:
        return _count_max_rows(self.blocks)

    @property
    def n_bytes(self) -> int:
        return self.max_rows * self.row_bytes

    @property
    def n_features(self) -> int:
        return len(self.selection.feature_columns)

    def is_readable(self) -> bool:
        return all(map(self.probe.is_readable, self.blocks))

    def read(self, features: Sequence[int]) -> RowBatch:
        if self.identity:
            discard_outdated_entries(self.identity)
        selection = self.selection.select_features(features)
        ids, tables = zip(*(block.read(selection.columns) for block in self.blocks), strict=True)
        table = pa.concat_tables(tables)
        return RowBatch(
            np.concatenate(ids),
            selection.extract_features(table),
            combine_metadata_chunks(selection.extract_metadata_columns(table)),
        )


def check_has_rows(dataset: BaseDataset) -> None:
    """Raise ValueError if `dataset` is empty, or if its filters match no row."""
    if not dataset.blocks:
        n_rows = dataset.snapshot.manifest.n_rows
        raise ValueError(
            f"The view has 0 rows: none of the dataset's {n_rows:,} rows matches "
            f"{' and '.join(dataset.describe_filters()):.500}. Change the filter or the cutoff."
            if n_rows
            else "The dataset has 0 rows: all were deleted. Append rows first."
        )


def make_dataset_table(
    validated: ValidatedInput, n_threads: int, thread_budget: int, is_distributed: bool
) -> BlockTable:
    """Return a `BlockTable` in which the small blocks of a Dataset are grouped into larger blocks.

    If `is_distributed`, a local root may be a different disk on each worker, so only blocks that
    are known to share a disk are grouped.
    """
    dataset, selection = validated.X, validated.selection
    # Otherwise a removed block is reported as unreadable, or a fit waits for a worker that has it.
    check_blocks_are_current(dataset.blocks)
    column_types = {field.name: field.type for field in dataset.schema}
    feature_types = [column_types[name] for name in selection.feature_columns]
    n_rows = _count_max_rows(dataset.blocks)
    row_bytes = _measure_row_bytes(dataset.blocks, feature_types)
    n_blocks = count_blocks(
        n_rows, n_rows * row_bytes, n_threads, compute_block_bytes(thread_budget)
    )
    credentials, probe = _export_credentials(dataset), _BlockProbe()
    key_prefix = dataset.snapshot.cache_key_prefix
    description = f"{dataset.identity} {list(selection.feature_columns)} {selection.options}"
    blocks = [
        DatasetBlockGroup(
            group,
            selection,
            None if dataset.is_temporary else key_prefix + _compute_identity(description, group),
            row_bytes,
            credentials,
            probe,
        )
        for group in _group_blocks(dataset.blocks, -(-n_rows // n_blocks), is_distributed)
    ]
    metadata_types = map_metadata(column_types.__getitem__, selection.metadata_columns)
    return validated.make_block_table(feature_types, metadata_types, blocks)


@dataclass(frozen=True)
class DatasetPartition:
    """A `Partition` of the blocks, from any shards, that together cover a range of row ids."""

    blocks: Sequence[DatasetBlock]
    n_bytes: int
    #: If `n_bytes` exceeds this size, the partition is read in several passes, at most one per
    #: block.
    max_buffer_bytes: int
    credentials: WorkerCredentials

    @property
    def name(self) -> str:
        return _describe_blocks(self.blocks)

    def iter_batches(self, schema: pa.Schema, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        n_passes = min(len(self.blocks), -(-self.n_bytes // self.max_buffer_bytes))
        first_id, n_rows = self.blocks[0].first_position, _count_max_rows(self.blocks)
        boundaries = [first_id + n_rows * index // n_passes for index in range(n_passes + 1)]
        for id_range in itertools.pairwise(boundaries):
            table = self._read_id_range(schema, np.array(id_range, np.uint64))
            yield from TablePartition(table, self.name).iter_batches(schema, batch_bytes)

    def _read_id_range(self, schema: pa.Schema, id_range: np.ndarray) -> pa.Table:
        """Return the rows with `id_range[0] <= id < id_range[1]`, sorted by id."""
        tables = []
        for block in self.blocks:
            ids, table = block.read([name for name in schema.names if name != ROW_ID_COLUMN])
            table = pa.table([*table.columns, ids], [*table.column_names, ROW_ID_COLUMN])
            row_indices = np.arange(*np.searchsorted(ids, id_range))
            tables.append(table if len(row_indices) == len(ids) else table.take(row_indices))
        return pa.concat_tables(tables).sort_by(ROW_ID_COLUMN) if len(tables) > 1 else tables[0]


def make_dataset_source(dataset: BaseDataset, columns: Sequence[str], thread_budget: int) -> Source:
    """Return a `Source` that reads `columns`, which may include `ROW_ID_COLUMN`, in row order."""
    full_schema = dataset.schema.append(pa.field(ROW_ID_COLUMN, pa.uint64()))
    schema = pa.schema(map(full_schema.field, columns))
    row_bytes, credentials = (
        _measure_row_bytes(dataset.blocks, schema.types),
        _export_credentials(dataset),
    )
    partitions = tuple(
        DatasetPartition(
            blocks, row_bytes * _count_max_rows(blocks), thread_budget // 4, credentials
        )
        for blocks in group_windows(dataset.blocks)
    )
    return Source(schema, partitions)


def locate_partitions(
    partitions: Sequence[Partition], executor: TaskExecutor
) -> dict[int, frozenset[str]]:
    """Map partition indices to the addresses of the workers that can read the partition.

    Partitions that every worker can read are omitted.
    """
    blocks_by_partition = {
        index: partition.blocks
        for index, partition in enumerate(partitions)
        if isinstance(partition, DatasetPartition)
    }
    return _locate_blocks(blocks_by_partition, executor)


def resolve_filters(dataset: BaseDataset, executor: TaskExecutor) -> None:
    """Evaluate the filters of a view with `executor`, unless an earlier call has."""
    dataset.resolve_blocks(make_block_mapper(executor, dataset))


def make_block_mapper(executor: TaskExecutor, dataset: BaseDataset) -> BlockMapper:
    """Return a `BlockMapper` that runs each block's task on a worker that can read the block."""
    credentials = _export_credentials(dataset)

    def map_blocks[Result](
        function: Callable[[DatasetBlock], Result], blocks: Sequence[DatasetBlock]
    ) -> list[Result]:
        workers = _locate_blocks({index: [block] for index, block in enumerate(blocks)}, executor)
        tasks = [
            TaskSpec(
                functools.partial(_call_on_block, function, block, credentials),
                workers=workers.get(index),
            )
            for index, block in enumerate(blocks)
        ]
        return executor.run_tasks("filter", tasks)

    return map_blocks


def select_block_mapper(dataset: BaseDataset, blocks: Sequence[DatasetBlock]) -> BlockMapper:
    """Return a `BlockMapper` on the active Dask client if this process cannot read `blocks`."""
    if all(map(_BlockProbe().is_readable, blocks)) or not (client := resolve_client(None, dataset)):
        return map_blocks_in_process
    from dtrees.data.dask_executor import DaskExecutor  # Imports Dask.

    return make_block_mapper(DaskExecutor(client, None), dataset)


def _call_on_block[Result](
    function: Callable[[DatasetBlock], Result], block: DatasetBlock, _credentials: WorkerCredentials
) -> Result:
    """Unpickling `_credentials` registers them in the worker process."""
    return function(block)


def _locate_blocks(
    blocks_by_partition: dict[int, Sequence[DatasetBlock]], executor: TaskExecutor
) -> dict[int, frozenset[str]]:
    local_blocks = {
        index: blocks for index, blocks in blocks_by_partition.items() if _has_local_root(blocks[0])
    }
    if not local_blocks:
        return {}
    indices_by_worker = executor.run_on_workers(_find_readable_partitions, local_blocks)
    n_workers = len(indices_by_worker)
    workers_by_partition = {
        index: frozenset(
            worker for worker, indices in indices_by_worker.items() if index in indices
        )
        for index in local_blocks
    }
    for index, workers in workers_by_partition.items():
        if not workers:
            check_blocks_are_current(local_blocks[index])
    return {
        index: workers
        for index, workers in workers_by_partition.items()
        if len(workers) < n_workers
    }


def _measure_row_bytes(blocks: Sequence[DatasetBlock], types: Sequence[pa.DataType]) -> int:
    """Return the size of a row with columns of `types`, from the text in a sample of `blocks`."""
    row_bytes = estimate_row_bytes(types)
    if not blocks or pa.string() not in types:
        return row_bytes
    n_samples = _N_LOCAL_SAMPLES if _has_local_root(blocks[0]) else _N_REMOTE_SAMPLES
    samples = blocks[:: -(-len(blocks) // n_samples)]
    text_bytes = sum(block.measure_text_bytes() for block in samples)
    return row_bytes + text_bytes // sum(block.n_stored_rows for block in samples)


def _export_credentials(dataset: BaseDataset) -> WorkerCredentials:
    """Return the credentials that workers need to read `dataset`; empty if all roots are local."""
    for root in dataset.snapshot.roots:
        if not isinstance(root, LocalRoot):
            return root.storage_options.export_credentials()
    return WorkerCredentials({})


def _find_readable_partitions(blocks_by_partition: dict[int, Sequence[DatasetBlock]]) -> set[int]:
    return {index for index, blocks in blocks_by_partition.items() if _are_readable(blocks)}


def _are_readable(blocks: Sequence[DatasetBlock]) -> bool:
    return all(block.is_readable() for block in blocks)


def _count_max_rows(blocks: Sequence[DatasetBlock]) -> int:
    return sum(block.max_rows for block in blocks)


def _has_local_root(block: DatasetBlock) -> bool:
    return isinstance(block.files.root, LocalRoot)


def _group_blocks(
    blocks: Sequence[DatasetBlock], max_rows: int, is_distributed: bool
) -> Iterator[list[DatasetBlock]]:
    def get_locality_key(block: DatasetBlock) -> tuple[str, int, str]:
        # Blocks are known to share a disk only if one task wrote them to the same root.
        if is_distributed and _has_local_root(block):
            return block.name.partition("/")[0], block.partition_index, block.files.root.location
        return "", 0, ""

    for _, colocated in itertools.groupby(sorted(blocks, key=get_locality_key), get_locality_key):
        yield from group_into_blocks(colocated, lambda block: block.max_rows, max_rows)


def _describe_blocks(blocks: Sequence[DatasetBlock]) -> str:
    shards = ", ".join(map(str, sorted({block.shard for block in blocks})))
    suffix = f" and {len(blocks) - 1} more" if len(blocks) > 1 else ""
    return f"shard {shards} ({blocks[0].files.root.get_location(blocks[0].name)}{suffix})"


def _compute_identity(description: str, blocks: Sequence[DatasetBlock]) -> str:
    lines = [description, *(block.name for block in blocks)]
    return xxhash.xxh3_128_hexdigest("\n".join(lines).encode())
