"""The exchange of binned tiles, so that every worker's tasks can read all rows.

Each block is binned by its owner, and the other workers fetch its tiles before their first task.
If no worker that is asked has them, the block is binned again, which gives the same bits.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dtrees.binning.encoder import BinEncoder
from dtrees.forest.target_quantization import apply_weight_updates
from dtrees.training.context import TileLocations, TrainingContext
from dtrees.training.tiles import Tile
from dtrees_cluster.cancellation import make_cancellable
from dtrees_cluster.protocol import WorkerGroup

#: The number of other workers that are asked for their copy of the tiles of a lost owner.
_MAX_REPLICA_REQUESTS = 2


def share_tiles(worker_group: WorkerGroup) -> None:
    """Bin all blocks, and broadcast their locations. No weight update may follow."""
    worker_group.broadcast(TileLocations(worker_group.merge(_ShareTilesStep())))


@dataclass(frozen=True)
class _ShareTilesStep:
    """Adds each worker's tiles to `shared_tiles`, and returns its blocks by its address."""

    phase = "bin"
    merge = staticmethod(operator.or_)

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> dict[str, list[int]]:
        # Tasks copy the tiles. The copies share one weights array but not `n_updates`, so each task
        # would apply a pending update again.
        tiles = context.get_tiles(block_indices)
        context.for_each_tile(tiles, (), lambda tile, _: apply_weight_updates(context, tile))
        for block_index in block_indices:
            context.shared_tiles[block_index] = context.get_tiles([block_index])
        return {context.resources.address: list(block_indices)}


class _ExportedTile(NamedTuple):
    n_rows: int
    n_updates: int
    #: "bins", followed by `Tile.row_arrays`.
    arrays: dict[str, np.ndarray]

    @classmethod
    def from_tile(cls, tile: Tile) -> _ExportedTile:
        names = ["bins", *tile.row_arrays]
        with tile.store.open(tile.key, names) as arrays:
            return cls(tile.n_rows, tile.n_updates, {name: arrays[name].copy() for name in names})

    def store_tile(self, context: TrainingContext) -> Tile:
        key, (_, *row_arrays) = context.allocate_tile_key(), self.arrays
        for name, array in self.arrays.items():
            context.store.put(key, name, array)
        return Tile(context.store, key, self.n_rows, 0, tuple(row_arrays), n_updates=self.n_updates)


@dataclass(frozen=True)
class _TileRequest:
    """The `PeerRequest` for the shared tiles of one block."""

    block_index: int

    def export(self, context: TrainingContext) -> list[_ExportedTile]:
        """Return no tiles if `context` lacks the block, or if the block has no rows."""
        return list(map(_ExportedTile.from_tile, context.shared_tiles.get(self.block_index, ())))


def load_all_tiles(context: TrainingContext) -> list[Tile]:
    """Return the tiles of all blocks, after fetching those that `context` lacks.

    If it lacks any, no other thread may be using its workspaces.
    """
    block_indices = range(len(context.job.blocks))
    if len(context.shared_tiles) < len(block_indices):
        with context.reserve_reading_memory():
            _TileLoader(context).load_blocks()
    return [tile for block_index in block_indices for tile in context.shared_tiles[block_index]]


class _TileLoader:
    """Adds the missing blocks to the `shared_tiles` of a context."""

    def __init__(self, context: TrainingContext) -> None:
        self._context, locations = context, context.tile_locations.block_indices
        # Each worker starts at its successor, so that all owners serve about equally many at once.
        own_address = context.resources.address
        self._addresses = sorted(locations, key=lambda address: (address <= own_address, address))
        self._owners = {
            block_index: address
            for address in self._addresses
            for block_index in locations[address]
            if block_index not in context.shared_tiles
        }
        #: The workers that are not asked again, because each request could take a timeout.
        self._skipped_addresses = {own_address}

    def load_blocks(self) -> None:
        # The worker's thread pool is not available, because tasks are running.
        with (
            ThreadPoolExecutor(self._context.n_threads, "dtrees-fetch") as executor,
            make_cancellable(self._load_block) as load_block,
        ):
            list(executor.map(load_block, self._owners))

    def _load_block(self, block_index: int) -> None:
        context = self._context
        context.enforce_budget(context.memory_limits.bytes_per_thread // 2)
        if (tiles := self._fetch_tiles(block_index)) is None:
            tiles = context.bin_block(self._encoder, block_index)
            for tile in tiles:
                apply_weight_updates(context, tile)
        context.shared_tiles[block_index] = tiles

    def _fetch_tiles(self, block_index: int) -> list[Tile] | None:
        context = self._context
        for address in self._iter_sources(block_index):
            tiles = context.resources.fetch_from_worker(address, _TileRequest(block_index))
            if tiles:
                return [tile.store_tile(context) for tile in tiles]
            if tiles is None:
                self._skipped_addresses.add(address)
        return None

    def _iter_sources(self, block_index: int) -> Iterator[str]:
        """Yield the block's owner, and then a few workers that may have fetched its tiles."""
        candidates = dict.fromkeys([self._owners[block_index], *self._addresses])
        addresses = (address for address in candidates if address not in self._skipped_addresses)
        return itertools.islice(addresses, 1 + _MAX_REPLICA_REQUESTS)

    @functools.cached_property
    def _encoder(self) -> BinEncoder:
        return BinEncoder(self._context.config.bin_mapper)
