"""Repartition a table for ranking, so that no query spans two blocks.

`GroupShuffler` selects the cheapest method. It keeps the blocks if their groups are already
disjoint, creates `IndexedBlock` views if the rows are in memory, and otherwise runs a
`RangeShuffle` on disk.

A range is an interval of group keys, and becomes one output block. A span is a sequence of
consecutive ranges. A shard is the rows that one task writes for one span.

Partitioning every block into every range at once would create a number of shards that is quadratic
in the row count, so the shuffle has stages. The first stage partitions each block into at most
`FAN_OUT` spans. Each later stage reads a span's shards, about one block per task, and partitions
them into spans that are `FAN_OUT` times narrower, until each span is one range. The final stage
concatenates the shards of each range.

`distributed.shuffle` is not used, because the shuffle must also run locally without Dask, move
dense and CSR matrices as well as tables, and order rows deterministically, so that a block that is
recomputed after a worker loss is identical to the original.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees.data.blocks import (
    BlockTable,
    RowBatch,
    RowBlock,
    group_into_blocks,
)
from dtrees.data.materialization import (
    BlockKey,
    Materializer,
    TemporaryBlock,
    WriteResult,
    fetch_blocks,
    locate_stored_partitions,
    open_temporary_store,
    write_temporary_blocks,
)
from dtrees.data.matrix import is_dataset
from dtrees.data.memory_blocks import MemoryBlock
from dtrees.data.memory_planner import (
    MIN_SUGGESTED_BUDGET,
    compute_block_bytes,
    compute_block_rows,
    convert_to_budget,
    count_blocks,
)
from dtrees.data.metadata_columns import decode_metadata_column
from dtrees.data.partitions import Resources
from dtrees.data.task_executor import (
    BlockTaskRunner,
    DataLostError,
    TaskExecutor,
    TaskSpec,
    ThreadExecutor,
    recompute_outputs,
    retry_on_data_loss,
)
from dtrees.data.temporary_blocks import (
    get_block_path,
    is_stored,
    load_rows,
    pack_rows,
)
from dtrees.data.validation import ValidatedInput
from dtrees_storage.chunked_arrays import combine_chunks
from dtrees_storage.hashing import hash_keys
from dtrees_storage.resources import BudgetError, resolve_budget
from dtrees_storage.temporary import ScratchPaths

if TYPE_CHECKING:
    from dtrees.data.dataset_blocks import DatasetBlockGroup

#: The maximum number of shards that one task writes.
FAN_OUT = 32
_SHUFFLE_PHASE = "shuffle"
#: The name of the operation in the error messages of `retry_on_data_loss`.
_OPERATION_NAME = "Grouping rows by query"
#: The maximum number of source blocks for which `IndexedBlock` is used if the groups are unsorted.
#: In that case every `IndexedBlock` reads from every source block, so the cost is quadratic in the
#: block count.
_MAX_UNSORTED_BLOCKS = 128
#: Limits the uint32 row indices of `IndexedBlock` to 1/8 of the memory budget.
_MIN_BUDGET_BYTES_PER_INDEXED_ROW = 32
#: The shuffle's timeout, as a multiple of the Dask setting `dtrees.worker-silence`.
_TIMEOUT_FACTOR = 3
#: The number of copies of a block that exist while it is concatenated, and while it is binned.
N_BLOCK_COPIES = 3
_SAMPLE_ROWS_PER_BLOCK = 256
#: Memory that Arrow's built-in pool retains for each thread that decodes Parquet or LZ4.
_DECODER_OVERHEAD_BYTES = 16_000_000
#: The memory per row for the sort orders, gains and gradients of a ranking loss.
_RANKING_BYTES_PER_ROW = 96


@dataclass(frozen=True)
class RangePartitioner:
    """Assigns each row to a range by the key of its group, so no query spans two ranges."""

    compute_keys: Callable[[pa.Array], np.ndarray]
    #: The smallest key of each range except the first. Shape (n_ranges - 1,), ascending.
    boundaries: np.ndarray

    def __len__(self) -> int:
        return len(self.boundaries) + 1

    def merge_ranges(self, start: int, n_ranges: int, width: int) -> Self:
        """Return a partitioner that merges every `width` consecutive ranges into one range.

        It covers the `n_ranges` ranges that begin at range index `start`.
        """
        boundary_slice = slice(start + width - 1, start + n_ranges - 1, width)
        return replace(self, boundaries=self.boundaries[boundary_slice])

    def assign_ranges(self, groups: pa.Array) -> np.ndarray:
        """Return the range index of each row."""
        return np.searchsorted(self.boundaries, self.compute_keys(groups), side="right")

    def partition_rows(self, groups: pa.Array) -> dict[int, np.ndarray]:
        """Return the ascending row indices of each non-empty range, by range index."""
        range_indices = self.assign_ranges(groups).astype(np.min_scalar_type(len(self)))
        order = np.argsort(range_indices, kind="stable").astype(np.uint32)
        row_counts = np.bincount(range_indices)
        non_empty = np.flatnonzero(row_counts)
        row_indices = np.split(order, np.cumsum(row_counts[non_empty]))[:-1]
        return dict(zip(non_empty.tolist(), row_indices, strict=True))


@dataclass(frozen=True)
class BlockGroupStats:
    """The size of a non-empty block, and a summary of its `group` column."""

    n_rows: int
    n_bytes: int
    #: `_SAMPLE_ROWS_PER_BLOCK` group values, sampled with replacement.
    sample: pa.Array
    #: `min_group` and `max_group` are -inf and inf if the group values are not numeric.
    min_group: float
    max_group: float

    @classmethod
    def from_rows(cls, rows: RowBatch, n_bytes: int) -> Self:
        (groups,) = rows.metadata_columns["group"]
        is_missing = pc.is_null(groups, nan_is_null=True).to_numpy(zero_copy_only=False)
        if is_missing.any():
            raise ValueError(
                f"In row {rows.ids[is_missing].min()} (counting from 0), group is missing. "
                "Set a query id in every row, or remove the rows without one."
            )
        rng = np.random.default_rng(rows.ids[0])
        sample = groups.take(rng.integers(len(groups), size=_SAMPLE_ROWS_PER_BLOCK))
        is_numeric = pa.types.is_integer(groups.type) or pa.types.is_floating(groups.type)
        values = _get_numeric_keys(groups) if is_numeric else np.array([-np.inf, np.inf])
        return cls(len(groups), n_bytes, sample, values.min(), values.max())


class GroupStats:
    """The combined `BlockGroupStats` of a table. `task_budget_bytes` is per thread."""

    def __init__(
        self,
        blocks: Sequence[BlockGroupStats],
        n_threads: int,
        task_budget_bytes: int,
        resources: Resources,
    ) -> None:
        self._task_budget_bytes, self._resources = task_budget_bytes, resources
        self._sample = pa.concat_arrays([block.sample for block in blocks])
        #: The number of rows that each sampled value represents.
        self._sample_weights = np.repeat(
            [block.n_rows / _SAMPLE_ROWS_PER_BLOCK for block in blocks], _SAMPLE_ROWS_PER_BLOCK
        )
        self.n_rows = sum(block.n_rows for block in blocks)
        n_bytes = sum(block.n_bytes for block in blocks)
        self._row_bytes = n_bytes / self.n_rows
        #: The target row count of one block.
        self.block_rows = compute_block_rows(
            self.n_rows, n_bytes, compute_block_bytes(task_budget_bytes)
        )
        group_intervals = sorted((block.min_group, block.max_group) for block in blocks)
        interval_pairs = list(itertools.pairwise(group_intervals))
        #: Whether no query spans two blocks.
        self.has_disjoint_groups = all(
            previous_max < next_min for (_, previous_max), (next_min, _) in interval_pairs
        )
        #: Whether the blocks' group intervals overlap only at their endpoints.
        self.is_sorted = all(
            previous_max <= next_min for (_, previous_max), (next_min, _) in interval_pairs
        )
        n_blocks = count_blocks(self.n_rows, n_bytes, n_threads)
        self._n_ranges = max(n_blocks, -(-self.n_rows // self.block_rows))

    def make_partitioner(self) -> RangePartitioner:
        """Split at quantiles of the groups' hashes, or of their values if the blocks are sorted."""
        compute_keys = _get_numeric_keys if self.is_sorted else hash_keys
        keys = compute_keys(self._sample)
        order = np.argsort(keys)
        target_ranks = np.arange(1, self._n_ranges) * self.n_rows / self._n_ranges
        indices = np.searchsorted(np.cumsum(self._sample_weights[order]), target_ranks)
        return RangePartitioner(compute_keys, np.unique(keys[order[indices]]))

    def check_range_size(
        self, partitioner: RangePartitioner, range_index: int, n_rows: int
    ) -> None:
        """Raise `BudgetError` if a large query makes a range of `n_rows` exceed the task budget."""
        required_bytes = n_rows * (N_BLOCK_COPIES * self._row_bytes + _RANKING_BYTES_PER_ROW)
        if required_bytes > self._task_budget_bytes and n_rows > N_BLOCK_COPIES * self.block_rows:
            query = self._find_largest_query(partitioner.assign_ranges(self._sample) == range_index)
            memory_budget = resolve_budget(self._resources.memory_budget)
            # With a larger budget, a local call may use more of its threads.
            n_threads = max(self._resources.n_threads, memory_budget // self._task_budget_bytes)
            suggested_bytes = max(MIN_SUGGESTED_BUDGET, math.ceil(n_threads * required_bytes))
            raise BudgetError(
                f"The query {query!r} is too large for the memory budget of "
                f"{memory_budget / 1e6:,.1f}MB. Its block of {n_rows:,} rows needs "
                f"{math.ceil(required_bytes / 1e6)}MB for each thread. Increase "
                "memory_budget, as in "
                f"memory_budget='{math.ceil(convert_to_budget(suggested_bytes) / 1e6)}MB', "
                "use fewer threads, or split the query into smaller queries."
            )

    def _find_largest_query(self, sample_mask: np.ndarray) -> object:
        encoded = self._sample.dictionary_encode()
        weights = np.bincount(encoded.indices.to_numpy(), self._sample_weights * sample_mask)
        return encoded.dictionary[weights.argmax()].as_py()


def _get_numeric_keys(groups: pa.Array) -> np.ndarray:
    return groups.to_numpy()


class GroupShuffler:
    """Groups tables by query. Its temporary blocks exist until `stores` is closed."""

    def __init__(self, resources: Resources, stores: ExitStack, materializer: Materializer) -> None:
        self._resources, self._stores, self._materializer = resources, stores, materializer
        self.shuffles: list[RangeShuffle] = []

    def group_by_query(self, table: BlockTable, validated: ValidatedInput) -> BlockTable:
        """Return a table of the same rows and row ids, in which no query spans two blocks."""
        if "group" not in table.metadata_columns:
            raise ValueError(
                "An eval_set for ranking needs group. Pass it as a dict with the keys X, y and "
                "group."
            )
        blocks = self._group_in_memory(table.blocks) or self._group_on_disk(table.blocks, validated)
        return replace(table, blocks=blocks)

    def rebuild_blocks(self, block_indices: Sequence[int]) -> None:
        """Recompute the lost source blocks, and then the lost shuffled blocks."""
        self._materializer.rebuild_blocks(block_indices)
        for shuffle in self.shuffles:
            shuffle.recover()

    @functools.cached_property
    def _executor(self) -> TaskExecutor:
        return self._resources.make_executor(exchanges_blocks=True)

    def _group_in_memory(self, blocks: Sequence[RowBlock]) -> Sequence[RowBlock] | None:
        """Group `blocks` by query without copying rows.

        Return None if `blocks` are not in memory, or if `IndexedBlock` views would be too slow or
        exceed the memory budget.
        """
        if not all(isinstance(block, MemoryBlock) for block in blocks):
            return None
        memory_budget = resolve_budget(self._resources.memory_budget)
        block_stats = [_compute_block_stats(index, block) for index, block in enumerate(blocks)]
        stats = GroupStats(
            list(filter(None, block_stats)),
            self._resources.n_threads,
            memory_budget,
            self._resources,
        )
        if stats.has_disjoint_groups:
            return blocks
        is_indexing_fast = stats.is_sorted or len(blocks) <= _MAX_UNSORTED_BLOCKS
        if not is_indexing_fast or stats.n_rows * _MIN_BUDGET_BYTES_PER_INDEXED_ROW > memory_budget:
            return None
        return _make_indexed_blocks(cast(Sequence[MemoryBlock], blocks), stats)

    def _group_on_disk(
        self, blocks: Sequence[RowBlock], validated: ValidatedInput
    ) -> Sequence[RowBlock]:
        executor = self._executor
        if validated.should_compress and isinstance(executor, ThreadExecutor):
            executor.reserve_overhead(_DECODER_OVERHEAD_BYTES)
        rebuild_sources = self._materializer.rebuild_blocks
        source = BlockTaskRunner(blocks, executor, rebuild_sources, self._get_shuffle_timeout())
        results = retry_on_data_loss(
            _OPERATION_NAME, lambda _: source.map_blocks("survey", _compute_block_stats)
        )
        block_stats = list(filter(None, results))
        if not block_stats or _is_sharded_by_query(blocks, validated):
            return blocks
        stats = GroupStats(
            block_stats, executor.n_threads, executor.task_budget_bytes, self._resources
        )
        if stats.has_disjoint_groups:
            return blocks
        if isinstance(executor, ThreadExecutor):
            max_block_bytes = max(block.n_bytes for block in block_stats)
            executor.require_task_budget(N_BLOCK_COPIES * max_block_bytes, "shuffling a block")
        token = self._stores.enter_context(open_temporary_store(self._resources.client))
        shuffle = RangeShuffle(source, stats, token, self._resources, validated.should_compress)
        self.shuffles.append(shuffle)
        return shuffle.list_blocks()

    def _get_shuffle_timeout(self) -> float:
        if self._resources.client is None:
            return 0
        # Imported lazily, because `config` imports Dask.
        from dtrees_cluster.config import ClusterConfig

        return _TIMEOUT_FACTOR * ClusterConfig.from_dask_config().worker_timeout


def _compute_block_stats(_block_index: int, block: RowBlock) -> BlockGroupStats | None:
    rows = _read_decoded_block(block)
    return BlockGroupStats.from_rows(rows, pack_rows(rows).nbytes) if len(rows.ids) else None


def _is_sharded_by_query(blocks: Sequence[RowBlock], validated: ValidatedInput) -> bool:
    """Return whether X is a Dataset with `shard_key == group` and no shard spans two `blocks`.

    Here, a shard is a shard of the Dataset, not a `ShuffleShard`.
    """
    if not is_dataset(validated.X) or validated.metadata_values:
        return False
    if validated.X.shard_key not in validated.selection.metadata_columns["group"]:
        return False
    indices_by_shard = defaultdict(set)
    for index, block_group in enumerate(cast("Sequence[DatasetBlockGroup]", blocks)):
        for block in block_group.blocks:
            indices_by_shard[block.shard].add(index)
    return all(len(indices) == 1 for indices in indices_by_shard.values())


@dataclass(frozen=True)
class IndexedBlock:
    """A `RowBlock` that indexes rows of in-memory blocks, and copies them only when it is read."""

    name: str
    #: Each source block, with the indices of the rows to take from it.
    sources: Sequence[tuple[MemoryBlock, np.ndarray]]
    identity = None

    @property
    def max_rows(self) -> int:
        return sum(len(row_indices) for _, row_indices in self.sources)

    @functools.cached_property
    def n_bytes(self) -> int:
        return sum(
            block.n_bytes * len(row_indices) // block.max_rows
            for block, row_indices in self.sources
        )

    @property
    def n_features(self) -> int:
        return self.sources[0][0].n_features

    def is_readable(self) -> bool:
        return True

    def read(self, features: Sequence[int]) -> RowBatch:
        batches = (block.read(features, row_indices) for block, row_indices in self.sources)
        return RowBatch.concatenate(list(map(_decode_dictionaries, batches)))


def _make_indexed_blocks(blocks: Sequence[MemoryBlock], stats: GroupStats) -> list[RowBlock]:
    partitioner, sources_by_range = stats.make_partitioner(), defaultdict(list)
    for block in blocks:
        groups = combine_chunks(block.metadata_columns["group"][0])
        for range_index, row_indices in partitioner.partition_rows(groups).items():
            sources_by_range[range_index].append((block, row_indices))
    indexed_blocks: list[RowBlock] = []
    for range_index, sources in sources_by_range.items():
        indexed_blocks.append(IndexedBlock(f"range {range_index} of queries", sources))
        stats.check_range_size(partitioner, range_index, indexed_blocks[-1].max_rows)
    return indexed_blocks


class ShuffleShard(NamedTuple):
    """The rows that one task wrote for one span, as a temporary block on `worker`."""

    block_key: BlockKey
    n_rows: int
    worker: str


class ShuffleOutput(NamedTuple):
    result: WriteResult
    #: The range index, in the task's partitioner, of each written block. Empty ranges have no
    #: block.
    range_indices: list[int]


#: The shards of each span, by the index of the span's first range.
type ShardsBySpan = dict[int, list[ShuffleShard]]


@dataclass(frozen=True)
class ShuffleStage:
    """The task functions of one stage, which write their shards to the store `token`."""

    token: str
    scratch: ScratchPaths
    #: The timeout in seconds for fetching shards. If it expires, the worker is considered lost.
    timeout: float
    should_compress: bool

    def partition_block(
        self, partitioner: RangePartitioner, task_index: int, block: RowBlock
    ) -> ShuffleOutput:
        return self._write_shards(partitioner, task_index, _read_decoded_block(block))

    def partition_shards(
        self, partitioner: RangePartitioner, task_index: int, shards: Sequence[ShuffleShard]
    ) -> ShuffleOutput:
        return self._write_shards(partitioner, task_index, self._read_shards(shards))

    def _write_shards(
        self, partitioner: RangePartitioner, task_index: int, rows: RowBatch
    ) -> ShuffleOutput:
        # Return the memory that earlier tasks have freed to the operating system.
        pa.default_memory_pool().release_unused()
        indices_by_range = partitioner.partition_rows(rows.metadata_columns["group"][0])
        blocks = (
            rows if len(indices_by_range) == 1 else rows.take(indices)
            for indices in indices_by_range.values()
        )
        result = write_temporary_blocks(
            self.token, task_index, blocks, self.scratch, self.should_compress
        )
        return ShuffleOutput(result, list(indices_by_range))

    def _read_shards(self, shards: Sequence[ShuffleShard]) -> RowBatch:
        """Concatenate `shards` in the given order, regardless of which workers store them."""
        remote_keys = defaultdict(list)
        for shard in shards:
            if not is_stored(shard.block_key[0]):
                remote_keys[shard.worker].append(shard.block_key)
        fetched: dict[BlockKey, RowBatch] = {}
        for worker, keys in remote_keys.items():
            fetched.update(zip(keys, fetch_blocks(worker, keys, timeout=self.timeout), strict=True))
        batches = [
            fetched[key] if key in fetched else load_rows(get_block_path(*key))
            for key in (shard.block_key for shard in shards)
        ]
        return RowBatch.concatenate(batches)


class RangeShuffle:
    """Shuffles `source`, on construction, into one block per non-empty range in store `token`.

    Each intermediate stage has its own temporary store, which is deleted when the next stage ends.
    """

    def __init__(
        self,
        source: BlockTaskRunner,
        stats: GroupStats,
        token: str,
        resources: Resources,
        should_compress: bool,
    ) -> None:
        self._source, self._executor, self._stats = source, source.executor, stats
        self._token, self._client, self._scratch = token, resources.client, resources.scratch
        self._should_compress = should_compress
        self._partitioner = stats.make_partitioner()
        self._results = self._write_ranges(range(len(self._partitioner)))

    def list_blocks(self) -> list[RowBlock]:
        n_features = self._source.blocks[0].n_features
        return [
            TemporaryBlock(
                _get_block_name(index),
                result.key,
                0,
                0,
                result.row_counts[0],
                result.byte_counts[0],
                n_features,
                None,
            )
            for index, result in self._results.items()
        ]

    def recover(self) -> None:
        """Recompute the blocks that no live worker stores. This shuffles the whole source again."""
        locations = locate_stored_partitions(self._executor, self._token)
        lost_results = {
            index: result for index, result in self._results.items() if result.key not in locations
        }
        recompute_outputs(
            lost_results,
            lambda indices: list(self._write_ranges(indices).values()),
            _get_block_name,
        )

    def _write_ranges(self, range_indices: Sequence[int]) -> dict[int, WriteResult]:
        """Write a block for each non-empty range in the ascending `range_indices`."""
        return retry_on_data_loss(
            _OPERATION_NAME, functools.partial(self._run_stages, range_indices)
        )

    def _run_stages(self, range_indices: Sequence[int], n_failures: int) -> dict[int, WriteResult]:
        # Double the timeout after each failure, because the lost worker may only have been slow.
        timeout = self._source.timeout * 2**n_failures
        span_width = 1
        while span_width * FAN_OUT < len(self._partitioner):
            span_width *= FAN_OUT
        with ExitStack() as stores:

            def open_stage() -> ShuffleStage:
                token = stores.enter_context(open_temporary_store(self._client))
                return ShuffleStage(token, self._scratch, timeout, self._should_compress)

            spans = self._partition_source(open_stage(), span_width)
            while span_width > 1:
                span_width //= FAN_OUT
                with stores.pop_all():  # Deletes the previous stage's shards on exit.
                    spans = self._partition_spans(open_stage(), spans, span_width)
            spans = {index: spans[index] for index in range_indices if index in spans}
            return self._merge_shards(
                ShuffleStage(self._token, self._scratch, timeout, self._should_compress), spans
            )

    def _partition_source(self, stage: ShuffleStage, span_width: int) -> ShardsBySpan:
        partitioner = self._partitioner.merge_ranges(0, len(self._partitioner), span_width)
        partition_block = functools.partial(stage.partition_block, partitioner)
        outputs = self._source.map_blocks(_SHUFFLE_PHASE, partition_block)
        return self._group_shards(stage, [0] * len(outputs), outputs, span_width)

    def _partition_spans(
        self, stage: ShuffleStage, spans: ShardsBySpan, span_width: int
    ) -> ShardsBySpan:
        """Split each of `spans` into spans of `span_width` ranges."""
        span_starts: list[int] = []
        task_inputs, block_rows = [], self._stats.block_rows
        for start, span_shards in spans.items():
            partitioner = self._partitioner.merge_ranges(start, span_width * FAN_OUT, span_width)
            for shards in group_into_blocks(span_shards, lambda shard: shard.n_rows, block_rows):
                task_inputs.append((partitioner, len(span_starts), shards))
                span_starts.append(start)
        return self._group_shards(
            stage, span_starts, self._run_tasks(stage, task_inputs), span_width
        )

    def _merge_shards(self, stage: ShuffleStage, spans: ShardsBySpan) -> dict[int, WriteResult]:
        """Concatenate the shards of each span into one block. Each span must be a single range."""
        for range_index, shards in spans.items():
            n_rows = sum(shard.n_rows for shard in shards)
            self._stats.check_range_size(self._partitioner, range_index, n_rows)
        single_range = self._partitioner.merge_ranges(0, 1, 1)
        outputs = self._run_tasks(stage, [(single_range, index, spans[index]) for index in spans])
        return {index: output.result for index, output in zip(spans, outputs, strict=True)}

    def _run_tasks(
        self,
        stage: ShuffleStage,
        task_inputs: Iterable[tuple[RangePartitioner, int, list[ShuffleShard]]],
    ) -> list[ShuffleOutput]:
        tasks = [
            TaskSpec(functools.partial(stage.partition_shards, *arguments))
            for arguments in task_inputs
        ]
        return self._executor.run_tasks(_SHUFFLE_PHASE, tasks)

    def _group_shards(
        self,
        stage: ShuffleStage,
        span_starts: Sequence[int],
        outputs: Sequence[ShuffleOutput],
        span_width: int,
    ) -> ShardsBySpan:
        """Group a stage's shards by span. `span_starts[i]` is the first range index of task i."""
        locations, spans = locate_stored_partitions(self._executor, stage.token), defaultdict(list)
        for start, (result, range_indices) in zip(span_starts, outputs, strict=True):
            if (worker := locations.get(result.key)) is None:
                raise DataLostError("A worker was lost with the shards that it had written.")
            for block_index, range_index in enumerate(range_indices):
                n_rows = result.row_counts[block_index]
                shard = ShuffleShard((result.key, block_index), n_rows, worker)
                spans[start + range_index * span_width].append(shard)
        return spans


def _get_block_name(range_index: int) -> str:
    return f"block {range_index} of the rows grouped by query"


def _read_decoded_block(block: RowBlock) -> RowBatch:
    if not block.is_readable():
        raise DataLostError(f"The worker that stored {block.name} was lost.")
    return _decode_dictionaries(block.read(range(block.n_features)))


def _decode_dictionaries(rows: RowBatch) -> RowBatch:
    """Decode dictionary features. Otherwise every shard would contain the full dictionaries."""
    if not isinstance(table := rows.features, pa.Table):
        return rows
    columns = [decode_metadata_column(column) for column in table.columns]
    return replace(rows, features=pa.table(columns, table.column_names))
