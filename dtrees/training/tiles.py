"""Tiles of binned rows, and the batch that processes many resident tiles as one."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtrees.numerics.kernel_batch import KernelBatch
from dtrees.training.workspace import BatchWorkspace, UnbatchableError, Workspace
from dtrees_cluster.thread_pool import SpinThreadPool
from dtrees_storage.paging.disk import PageGroup
from dtrees_storage.paging.page_cache import ArraySpec, BlockStore

#: Processes a tile with a thread's workspace.
type TileFunction = Callable[[Tile, Workspace], object]


@dataclass
class Tile:
    """A range of binned rows. `store` contains the following arrays under `key`.

    bins     the buffer of a BinnedRows, as in `transposed_bins` if `is_transposed`
    keys     (rows,) uint32 row keys, which seed random draws
    targets  (targets, rows) float64, or (1, rows) uint16 class indices
    weights  (rows,) float64, optional
    offsets  (outputs, rows) float64 initial margins, optional
    queries  (rows,) int64 query codes, for ranking
    """

    store: BlockStore
    key: int
    n_rows: int
    #: The index in `TrainingJob.tables`, which is 0 for training rows. Held-out rows have 1.
    table_index: int
    #: The names of the tile's arrays, excluding "bins".
    row_arrays: tuple[str, ...]
    is_transposed: bool = False
    #: The number of entries of the update log that have been applied to the tile's arrays.
    n_updates: int = 0
    #: The tree level of the current split table that the "positions" array corresponds to.
    level: int = 0
    #: The parameters that "statistics" was computed with.
    statistics_key: object = None

    def require_unbatched(self) -> None:
        """Like `Workspace.require_unbatched`. Must also precede `store.put` and `store.drop`."""
        if isinstance(self.store, _BatchStore):
            raise UnbatchableError


def try_run_as_batch(
    tiles: Sequence[Tile],
    process: TileFunction,
    workspaces: Sequence[Workspace],
    thread_pool: SpinThreadPool,
) -> bool:
    """Call `process` once to record its kernel calls, and then make those for each tile.

    `process` receives a tile that stands for all `tiles`: its `n_rows` is a vector, and its arrays
    are `ArrayBatch` objects. Return False, with no tile modified, if the tiles differ in state, if
    an array is not resident, or if `process` calls `require_unbatched`.
    """
    states = [
        (tile.table_index, tile.is_transposed, tile.n_updates, tile.level, tile.statistics_key)
        for tile in tiles
    ]
    if states.count(states[0]) < len(states):
        return False
    batch, workspaces = KernelBatch(len(tiles)), workspaces[: len(tiles)]
    store = _BatchStore(tiles[0].store, [tile.key for tile in tiles], batch)
    vectors: dict[str, Any] = {"store": store, "n_rows": np.array([tile.n_rows for tile in tiles])}
    merged_tile = Tile(**vars(tiles[0]) | vectors)
    try:
        process(merged_tile, BatchWorkspace(batch, workspaces))
        for tile in tiles:
            tile.n_updates, tile.level = merged_tile.n_updates, merged_tile.level
            tile.statistics_key = merged_tile.statistics_key
        batch.run(thread_pool, len(workspaces))
    except UnbatchableError:
        return False
    finally:
        for group in store.pinned_groups:
            group.pin_count -= 1
    return True


class _BatchStore:
    """The part of the interface of `BlockStore` that opens all tiles of a batch at once."""

    def __init__(self, store: BlockStore, keys: list[int], batch: KernelBatch) -> None:
        self._store, self._keys, self._batch = store, keys, batch
        self.pinned_groups: list[PageGroup] = []

    def has_array(self, key: int, name: str) -> bool:
        return self._store.has_array(key, name)

    def open(
        self,
        key: int,
        read: Sequence[str] = (),
        edit: Sequence[str] = (),
        create: Mapping[str, ArraySpec] | None = None,
    ) -> contextlib.nullcontext[dict[str, Any]]:
        """Return the arrays, which stay pinned until the batch has run."""
        arrays, create = {}, create or {}
        for name in dict.fromkeys((*read, *edit, *create)):
            if name in create:
                self._create_arrays(name, *create[name])
            group = self._store.pin_group(self._keys, name, is_edited=name in (*edit, *create))
            if group is None:
                raise UnbatchableError
            self.pinned_groups.append(group)
            arrays[name] = self._batch.view_arrays(group.addresses, group.shape, group.dtype, group)
        return contextlib.nullcontext(arrays)

    def _create_arrays(self, name: str, shape: Any, dtype: Any) -> None:
        """Give the tiles' arrays `name` the `shape`, whose last element is a vector."""
        group = self._store.get_group(self._keys, name)
        if group is None or group.dtype != dtype or group.shape[:-1] != shape[:-1]:
            raise UnbatchableError
        for index in np.flatnonzero(group.shape[-1] != shape[-1]).tolist():
            if group in self.pinned_groups:  # A recorded call refers to the array's memory.
                raise UnbatchableError
            spec = (*shape[:-1], int(shape[-1][index])), dtype
            with self._store.open(self._keys[index], create={name: spec}):
                pass
