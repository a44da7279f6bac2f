"""A worker's state for one fit.

A worker bins its blocks on first use and splits them into tiles. A tile is a range of binned rows
with their targets and weights, and is the unit of paging within the memory budget.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from dtrees.binning.bin_mapper import BinMapper
from dtrees.binning.encoder import BinEncoder
from dtrees.binning.transposed_bins import restore_row_major
from dtrees.data.allocator import limit_retained_memory, measure_growth, release_unused_memory
from dtrees.data.blocks import (
    BlockTable,
    Holdout,
    RowBatch,
    RowBlock,
)
from dtrees.data.materialization import BlockReader
from dtrees.data.matrix import take_columns
from dtrees.data.memory_planner import USABLE_FRACTION, MemoryLimits
from dtrees.data.task_executor import count_process_workers
from dtrees.model.ensemble import Ensemble
from dtrees.numerics.kernel_batch import spin_wait
from dtrees.numerics.random import compute_row_keys
from dtrees.training.block_cache import BlockCache
from dtrees.training.block_encoder import BlockEncoder
from dtrees.training.labels import ClassInfo, read_numbers, read_targets, read_weights
from dtrees.training.thread_budget import NO_REQUIREMENT, MemoryRequirement
from dtrees.training.tiles import Tile, TileFunction, try_run_as_batch
from dtrees.training.workspace import Workspace
from dtrees_cluster.cancellation import make_cancellable
from dtrees_cluster.protocol import (
    WorkerResources,
)
from dtrees_cluster.statistics import ContextUsage
from dtrees_storage.paging.bin_cache import BinCache
from dtrees_storage.paging.page_cache import BlockStore
from dtrees_storage.resources import count_cpus, reserve_budget
from dtrees_storage.temporary import ScratchDirectories, ScratchPaths, resolve_scratch_paths

#: The page cache's fraction of the usable budget before binning, when it contains only split keys.
_SPLIT_KEY_FRACTION = 1 / 32
#: A page cache that must shrink frees this fraction of the budget more than is required.
_SHRINK_MARGIN_FRACTION = 0.04
#: The growth of a Dask worker that the page cache's limit cannot react to: the imports before its
#: first task, and the kernels that it loads after the cache has filled.
_UNMEASURED_DASK_BYTES = 20_000_000

#: The page cache priority of a tile's arrays. More frequently accessed arrays have higher values.
CACHE_PRIORITIES = {"positions": 3, "statistics": 2, "bins": 1}
#: A round reads each array of a transposed tile once, so the arrays that it also writes come first.
_TRANSPOSED_CACHE_PRIORITIES = {"margins": 2, "bins": 0}

#: Takes rows with all their features, and returns their uint64 split keys.
type SplitKeyFunction = Callable[[RowBatch], np.ndarray]
type _Merge[Result] = Callable[[Result, Result], Result]


@dataclass(frozen=True)
class TrainingConfig:
    """The first broadcast update of a stage: the parameters that convert blocks to tiles."""

    bin_mapper: BinMapper
    classes: ClassInfo | None
    tile_rows: int
    #: The memory that a worker reserves for histograms and other temporary arrays.
    reserved_bytes: int
    #: The maximum thread count for which `reserved_bytes` is sufficient.
    n_threads: int
    requirement: MemoryRequirement = NO_REQUIREMENT
    #: Whether rows are sorted by query, with one tile per block.
    is_grouped: bool = False
    #: If set, the held-out training rows form the evaluation set. Class weights and `weight_unit`
    #: also apply to them.
    holdout: Holdout | None = None
    #: Whether to keep each block's bins after an `EndOfStage`. The next stage's `bin_mapper` may
    #: then differ only in its target encodings.
    should_keep_bins: bool = False
    #: The divisor of the training rows' weights, applied after the class weights.
    weight_unit: float = 1.0
    #: Whether the training tiles are transposed, because trees grow on copies of sampled rows.
    has_transposed_tiles: bool = False
    #: The type of the training tiles' margins, in boosting.
    margin_dtype: type = np.float64
    #: The number of outputs per tree, in boosting.
    leaf_width: int = 1


@dataclass(frozen=True)
class JobInputs:
    """The data and resource limits of a fit."""

    #: The training set, then the evaluation sets.
    tables: Sequence[BlockTable]
    memory_budget: int | str | None = None
    scratch: ScratchPaths = None
    #: An already fitted model. Its margins are the rows' initial margins in a warm start.
    previous_model: Ensemble | None = None
    #: A user-supplied callable. It is stored in the job and not in a step, because steps are
    #: deserialized on the scheduler, which must not need the user's code.
    user_function: Callable[..., Any] | None = None
    #: If None, a training row's split key is its id.
    compute_split_keys: SplitKeyFunction | None = None

    @cached_property
    def blocks(self) -> list[RowBlock]:
        return [block for table in self.tables for block in table.blocks]

    @cached_property
    def block_table_indices(self) -> list[int]:
        return [index for index, table in enumerate(self.tables) for _ in table.blocks]

    def is_training(self, block_index: int) -> bool:
        return self.block_table_indices[block_index] == 0


class EndOfStage:
    """A broadcast update that discards the tiles and the update log, before a new config."""


@dataclass(frozen=True)
class TileLocations:
    """A broadcast update that tells each worker where to fetch the tiles of other workers."""

    #: The blocks whose tiles each worker has shared, by worker address.
    block_indices: Mapping[str, Sequence[int]]


class PeerRequest(Protocol):
    """An argument of `WorkerResources.fetch_from_worker`."""

    def export(self, context: TrainingContext) -> Any:
        """Return the requested state, or None if `context` lacks it. Runs beside steps."""


def _split_into_tiles(
    rows: RowBatch, table_index: int, config: TrainingConfig
) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Yield the table index and the rows of each tile of a block.

    Tiles have near-equal sizes of at most `config.tile_rows`. If `config.is_grouped`, each table
    has one tile instead, sorted by query.
    """
    indices_by_table: dict[int, Any] = {table_index: range(len(rows.ids))}
    if config.holdout:
        indices_by_table = dict(enumerate(config.holdout.split_rows(rows)))
    for tile_table_index, indices in indices_by_table.items():
        if config.is_grouped and len(indices):
            indices = np.asarray(indices)
            order = np.lexsort((rows.ids[indices], _encode_query_ids(rows)[indices]))
            yield tile_table_index, indices[order]
            continue
        n_tiles = -(-len(indices) // config.tile_rows)
        for index in range(n_tiles):
            tile_slice = slice(
                len(indices) * index // n_tiles, len(indices) * (index + 1) // n_tiles
            )
            yield tile_table_index, indices[tile_slice] if config.holdout else tile_slice


def read_row_arrays(
    rows: RowBatch, config: TrainingConfig, is_training: bool, previous_model: Ensemble | None
) -> dict[str, np.ndarray]:
    """Return the arrays of a Tile by name, except for "bins"."""
    classes = config.classes
    targets, weights = read_targets(rows, classes), read_weights(rows)
    if is_training or config.holdout:
        if classes is not None and classes.weights is not None:
            weights = classes.weights[targets[0]] * (1.0 if weights is None else weights)
        if weights is not None:
            weights = weights / config.weight_unit
    offsets = read_numbers(rows, "base_margin") if "base_margin" in rows.metadata_columns else None
    if previous_model is not None:
        base_margin = None if offsets is None else previous_model.base + offsets.T
        offsets = previous_model.predict_margins(rows.features, base_margin=base_margin).T
    queries = _encode_query_ids(rows) if config.is_grouped else None
    optional_arrays = {"weights": weights, "offsets": offsets, "queries": queries}
    present_arrays = {name: array for name, array in optional_arrays.items() if array is not None}
    return {"keys": compute_row_keys(rows.ids), "targets": targets, **present_arrays}


def _encode_query_ids(rows: RowBatch) -> np.ndarray:
    (groups,) = rows.metadata_columns["group"]
    return groups.dictionary_encode("encode").indices.to_numpy().astype(np.int64)


class _ThreadReducer[Item, Result]:
    """Keeps one partial result per thread, so that threads need no lock."""

    def __init__(self, summarize: Callable[[Item], Result], merge: _Merge[Result]) -> None:
        self._summarize, self._merge = summarize, merge
        self.thread_results: dict[int, Result] = {}

    def add_item(self, item: Item, thread_index: int) -> None:
        result = self._summarize(item)
        if thread_index in self.thread_results:
            result = self._merge(self.thread_results[thread_index], result)
        self.thread_results[thread_index] = result


class TileContext(Protocol):
    """The state needed to open a tile. Implemented by TrainingContext and TaskContext."""

    config: TrainingConfig
    store: BlockStore
    update_log: list[Any]


class TrainingContext:
    """One worker's state for a fit. Implements `WorkerContext`."""

    config: TrainingConfig
    tile_locations: TileLocations

    def __init__(self, job: JobInputs, resources: WorkerResources) -> None:
        self.job, self.resources = job, resources
        self.thread_pool = resources.thread_pool
        self.thread_pool.spin_wait = spin_wait
        # With more threads than CPUs, a spinning thread would delay one that has work.
        self.thread_pool.may_spin = self.thread_pool.n_threads <= count_cpus()
        #: All broadcast updates since the latest TrainingConfig, in order.
        self.update_log: list[Any] = []
        #: Copies of sampled training rows, and the key that identifies them once they are complete.
        self.sample_tiles: list[Tile] = []
        self.sample_key: object = None
        #: The tiles that tasks read and other workers may fetch, by block index. Their arrays are
        #: final, and `retain_blocks` keeps them.
        self.shared_tiles: dict[int, list[Tile]] = {}
        #: Other values that workers may fetch from this one, by key.
        self.shared_values: dict[Any, Any] = {}
        self._tiles: dict[int, list[Tile]] = {}
        self._tile_keys = itertools.count()
        self._category_bytes = 0
        scratch_paths = resolve_scratch_paths(job.scratch, resources.local_directory)
        release_unused_memory()  # Release the memory that was freed after reading the source.
        with contextlib.ExitStack() as stack:
            stack.enter_context(limit_retained_memory(job.memory_budget))
            is_dask_worker = resources.local_directory is not None
            n_workers = count_process_workers() if is_dask_worker else 1
            memory_budget = stack.enter_context(
                reserve_budget(job.memory_budget, resources.memory_limit, n_workers)
            )
            self._memory_budget = memory_budget
            self._max_measured_growth = memory_budget - is_dask_worker * _UNMEASURED_DASK_BYTES
            self._headroom_bytes = int(memory_budget * (1 - USABLE_FRACTION))
            if job.memory_budget is not None:  # The default is measured after the rows are loaded.
                memory_budget -= max(table.resident_bytes for table in job.tables)
            block_sizes = ((block.max_rows, block.n_bytes) for block in job.blocks)
            has_text = any(table.has_text for table in job.tables)
            n_columns = max(table.n_table_columns for table in job.tables)
            self.memory_limits = MemoryLimits.from_budget(
                memory_budget, block_sizes, has_text, self.thread_pool.n_threads, n_columns
            )
            scratch = stack.enter_context(ScratchDirectories(scratch_paths))
            self._reader = BlockReader(job.blocks, resources, scratch)
            split_key_bytes = int(self.memory_limits.usable_bytes * _SPLIT_KEY_FRACTION)
            self.store = BlockStore(split_key_bytes, scratch)
            stack.callback(self._reader.close)
            stack.callback(self.store.close)
            self._exit_stack = stack.pop_all()
        self._bin_cache = BinCache(scratch_paths)
        self.block_cache = BlockCache(self.store)
        self.usable_bytes = self.memory_limits.usable_bytes
        self.n_threads = self.memory_limits.n_threads
        self.workspaces = [Workspace(index) for index in range(self.n_threads)]
        for name, priority in CACHE_PRIORITIES.items():
            self.store.set_priority(name, priority)

    def get_usage(self) -> ContextUsage:
        store = self.store
        paging = (True, store.bytes_written, store.bytes_read) if store.is_paging else ()
        return ContextUsage(self.n_threads, self._memory_budget, *paging)

    def list_readable_blocks(self) -> Sequence[int]:
        return self._reader.list_readable_blocks()

    def export_block(self, request: int | PeerRequest) -> Any:
        if isinstance(request, int):
            return self._reader.export_block(request)
        return request.export(self)

    def apply_update(self, update: Any) -> None:
        if isinstance(update, TrainingConfig):
            self._category_bytes = update.bin_mapper.count_category_bytes()
            n_threads, reserved_bytes = update.requirement.fit_threads(
                self.memory_limits, update.n_threads, update.reserved_bytes, self._category_bytes
            )
            self.config = replace(update, reserved_bytes=reserved_bytes)
            self.n_threads = min(self.n_threads, n_threads)
            if update.has_transposed_tiles:
                for name, priority in _TRANSPOSED_CACHE_PRIORITIES.items():
                    self.store.set_priority(name, priority)
        elif isinstance(update, TileLocations):
            self.tile_locations = update
        elif isinstance(update, EndOfStage):
            self.drop_sample()
            self._drop_tiles(list(self._tiles))
            self.update_log.clear()
            self._reserve_memory_for_reading()
        else:
            self.update_log.append(update)
            self.enforce_budget()

    def retain_blocks(self, block_indices: Sequence[int]) -> None:
        self._drop_tiles(self._tiles.keys() - {*block_indices, *self.shared_tiles})
        self.block_cache.retain_blocks(block_indices)

    def enforce_budget(self, pending_bytes: int = 0) -> None:
        """Shrink the page cache unless the usable budget has room for `pending_bytes` more."""
        self._limit_page_cache(self.store.capacity, self._headroom_bytes + pending_bytes)

    def allocate_tile_key(self) -> int:
        return next(self._tile_keys)

    def drop_sample(self) -> None:
        self.sample_key = None
        while self.sample_tiles:
            self.store.drop(self.sample_tiles.pop().key)

    def close(self) -> None:
        self._exit_stack.close()
        self.workspaces.clear()
        self.update_log.clear()
        self.shared_values.clear()

    def read_block(self, block_index: int, features: Sequence[int]) -> RowBatch:
        """Read `features` and the metadata columns, including the job's split keys, if any."""
        read_rows = functools.partial(self._reader.read_block, block_index)
        if not (self.job.compute_split_keys and self.job.is_training(block_index)):
            return read_rows(features)
        if (keys := self.block_cache.get_array(block_index, "split_keys")) is None:
            rows = read_rows(range(self.job.blocks[block_index].n_features))
            keys = self.job.compute_split_keys(rows)
            self.block_cache.put_array(block_index, "split_keys", keys)
            rows = replace(rows, features=take_columns(rows.features, features))
        else:
            rows = read_rows(features)
        return replace(
            rows, metadata_columns={**rows.metadata_columns, "split_key": [pa.array(keys)]}
        )

    def read_training_rows(
        self, block_index: int, features: Sequence[int], holdout: Holdout | None
    ) -> RowBatch:
        """Like `read_block`, but return only the training rows of `holdout` if it is set."""
        rows = self.read_block(block_index, features)
        return rows.take(holdout.split_rows(rows)[0]) if holdout else rows

    def get_tiles(self, block_indices: Sequence[int], *, is_training: bool = True) -> list[Tile]:
        """Return the blocks' training tiles if `is_training`, otherwise their evaluation tiles."""
        if unbinned_indices := [
            block_index for block_index in block_indices if block_index not in self._tiles
        ]:
            self._bin_blocks(unbinned_indices)
        tiles = [tile for block_index in block_indices for tile in self._tiles[block_index]]
        return [tile for tile in tiles if (tile.table_index == 0) == is_training]

    def for_each_block(
        self,
        block_indices: Sequence[int],
        process: Callable[[int, int], object],
        max_threads: int | None = None,
    ) -> None:
        """Call `process(block_index, thread_index)` for each block, in parallel."""
        n_threads = min(max_threads or self.n_threads, len(block_indices))
        with make_cancellable(process, self.thread_pool.cancelled) as process_block:
            self.thread_pool.parallel_for(block_indices, process_block, n_threads)

    def for_each_tile(
        self,
        tiles: Sequence[Tile],
        array_names: Sequence[str],
        process: Callable[[Tile, int], object],
    ) -> None:
        """Call `process(tile, thread_index)` for each tile, while prefetching `array_names`."""
        n_threads = min(self.n_threads, len(tiles))
        self.thread_pool.parallel_for(self.scan_tiles(tiles, array_names), process, n_threads)

    def process_tiles(
        self, tiles: Sequence[Tile], array_names: Sequence[str], process: TileFunction
    ) -> None:
        """Like `for_each_tile`, but with `try_run_as_batch` if that is possible."""
        workspaces = self.workspaces[: self.n_threads]
        if len(tiles) < 2 or not try_run_as_batch(tiles, process, workspaces, self.thread_pool):
            self.for_each_tile(
                tiles, array_names, lambda tile, index: process(tile, workspaces[index])
            )

    def scan_tiles(self, tiles: Sequence[Tile], array_names: Sequence[str]) -> Iterator[Tile]:
        """Yield each tile once, in any order, while prefetching `array_names`."""
        tiles_by_key = {tile.key: tile for tile in tiles}
        return map(tiles_by_key.__getitem__, self.store.scan(tiles_by_key, array_names))

    def reduce_blocks[Result](
        self,
        block_indices: Sequence[int],
        summarize: Callable[[int], Result],
        merge: _Merge[Result],
    ) -> Result:
        """Reduce `summarize(block_index)` over one or more blocks with `merge`, in any order."""
        reducer = _ThreadReducer(summarize, merge)
        self.for_each_block(block_indices, reducer.add_item)
        return functools.reduce(merge, reducer.thread_results.values())

    def reduce_tiles[Result](
        self,
        tiles: Sequence[Tile],
        array_names: Sequence[str],
        summarize: Callable[[Tile], Result],
        merge: _Merge[Result],
        initial: Result,
    ) -> Result:
        """Reduce `initial` and each `summarize(tile)`, while prefetching `array_names`."""
        reducer = _ThreadReducer(summarize, merge)
        self.for_each_tile(tiles, array_names, reducer.add_item)
        return functools.reduce(merge, reducer.thread_results.values(), initial)

    def _drop_tiles(self, block_indices: Iterable[int]) -> None:
        for block_index in block_indices:
            for tile in self._tiles.pop(block_index):
                self.store.drop(tile.key)

    def _reserve_memory_for_reading(self) -> None:
        """Free the workspaces and resize the page cache, so that raw rows fit in the budget."""
        for workspace in self.workspaces:
            workspace.clear()
        release_unused_memory()
        limits = self.memory_limits
        reading_bytes = self.n_threads * (limits.bytes_per_thread + limits.overhead_bytes)
        self._resize_page_cache(reading_bytes)

    def _resize_page_cache(self, reserved_bytes: int) -> None:
        capacity = self.memory_limits.compute_cache_capacity(reserved_bytes + self._category_bytes)
        self._limit_page_cache(capacity, reserved_bytes)

    def _limit_page_cache(self, capacity: int, pending_bytes: int) -> None:
        """Set the cache's capacity, or a lower one if the measured growth requires it.

        The budget must hold the full cache and `pending_bytes` that are not yet allocated. The plan
        can only estimate the memory of allocators and libraries, which is a large part of a small
        budget. `measure_growth` is 0 for larger budgets.
        """

        def compute_max_capacity(growth: int) -> int:
            return self._max_measured_growth - pending_bytes - (growth - self.store.n_bytes)

        if capacity and (growth := measure_growth()) and compute_max_capacity(growth) < capacity:
            release_unused_memory()
            # The margin prevents a release in every later call.
            margin_bytes = int(self._max_measured_growth * _SHRINK_MARGIN_FRACTION)
            capacity = max(0, min(capacity, compute_max_capacity(measure_growth()) - margin_bytes))
        if capacity != self.store.capacity:
            self.store.resize(capacity)

    def _bin_blocks(self, block_indices: list[int]) -> None:
        with self.reserve_reading_memory():
            bin_block = functools.partial(self._bin_own_block, BinEncoder(self.config.bin_mapper))
            self.for_each_block(block_indices, bin_block)
            del bin_block  # Frees the encoder's index of the cuts.

    def _bin_own_block(self, encoder: BinEncoder, block_index: int, thread_index: int) -> None:
        self._tiles[block_index] = self.bin_block(encoder, block_index)

    @contextlib.contextmanager
    def reserve_reading_memory(self) -> Iterator[None]:
        """Free memory for a block per thread, and on exit return it to the page cache."""
        self._reserve_memory_for_reading()
        yield
        release_unused_memory()
        # A tile of queries is a whole block, whose sort orders take about as much as reading it.
        query_bytes = self.config.is_grouped * self.n_threads * self.memory_limits.bytes_per_thread
        self._resize_page_cache(self.config.reserved_bytes + query_bytes)

    def bin_block(self, encoder: BinEncoder, block_index: int) -> list[Tile]:
        """Read and bin a block, and return its new tiles. Call within `reserve_reading_memory`."""
        self.enforce_budget(self.memory_limits.bytes_per_thread // 2)
        job, config = self.job, self.config
        block_encoder = BlockEncoder(
            encoder,
            functools.partial(self.read_block, block_index),
            job.is_training(block_index),
            config.holdout,
            self.block_cache.pop_bins(block_index),
            functools.partial(self.block_cache.get_codes, block_index),
        )
        if job.previous_model:
            rows = block_encoder.read_all_features()
        else:  # With a cache key, the features are read only on a bin cache miss.
            has_cache_key = self._get_cache_key(block_index, 0) is not None
            rows = self.read_block(block_index, []) if has_cache_key else block_encoder.rows
            rows = replace(rows, features=np.zeros((len(rows.ids), 0)))
        tiles: list[Tile] = []
        for table_index, row_indices in _split_into_tiles(
            rows, job.block_table_indices[block_index], config
        ):
            is_training, tile_rows = table_index == 0, rows.take(row_indices)
            arrays = read_row_arrays(tile_rows, config, is_training, job.previous_model)
            is_transposed = is_training and config.has_transposed_tiles
            key, n_rows = self.allocate_tile_key(), len(tile_rows.ids)
            cache_key = self._get_cache_key(block_index, len(tiles))
            tiles.append(Tile(self.store, key, n_rows, table_index, tuple(arrays), is_transposed))
            if (bins := cache_key and self._bin_cache.get(cache_key)) is None:
                bins = block_encoder.encode_rows(row_indices)
                if not is_transposed:
                    bins = restore_row_major(bins, config.bin_mapper.layout, n_rows)
                if cache_key:
                    self._bin_cache.put(cache_key, bins)
            cached_path = cache_key and self._bin_cache.get_cached_path(cache_key)
            self.store.put(key, "bins", bins, cached_path=cached_path)
            for array_name, array in arrays.items():
                self.store.put(key, array_name, array)
        if config.should_keep_bins and block_encoder.block_bins:
            self.block_cache.put_bins(block_index, block_encoder.block_bins)
        if not config.should_keep_bins:
            self.block_cache.drop_codes(block_index)
        return tiles

    def _get_cache_key(self, block_index: int, tile_index: int) -> Any:
        """Return the tile's key in the bin cache, or None if it is not cacheable."""
        identity, config = self.job.blocks[block_index].identity, self.config
        # The key identifies neither the group column nor the targets, on which split keys depend.
        # Both can determine a tile's rows and their folds.
        has_groups = "group" in self.job.tables[0].metadata_columns
        has_folds = config.bin_mapper.columns.is_target_encoded.any()
        depends_on_groups = config.is_grouped or (has_groups and (config.holdout or has_folds))
        if identity is None or depends_on_groups or self.job.compute_split_keys:
            return None
        tile_id = self.job.is_training(block_index), config.holdout, config.tile_rows, tile_index
        suffix = " transposed" if config.has_transposed_tiles else ""
        return f"{identity} {config.bin_mapper.fingerprint} {tile_id}{suffix}"
