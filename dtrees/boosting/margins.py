"""The margins of a tile's rows: their updates after each round, and the loss's derivatives."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from dtrees.losses.base import Loss, LossBatch, fill_ones
from dtrees.numerics.kernel_batch import call_kernel
from dtrees.training.context import TrainingContext
from dtrees.training.tiles import Tile
from dtrees.training.workspace import Workspace
from dtrees.tree.histogram import PositionUpdater, TileArrays, prepare_positions
from dtrees.tree.partitioner import SplitTable
from dtrees_storage.jit import kernel
from dtrees_storage.paging.page_cache import ArraySpec

#: The arrays to prefetch for `open_updated_tile`.
ROW_ARRAY_NAMES = ("bins", "positions", "margins", "targets", "weights", "keys", "queries")


@dataclass(frozen=True)
class MarginUpdate:
    """An update log entry: one round's trees, and the (leaf width, nodes) margin increments.

    Row i of `node_values` is added to output `tree * leaf_width + i`.
    """

    split_table: SplitTable
    node_values: np.ndarray

    @property
    def n_outputs(self) -> int:
        return self.split_table.level_ends[0] * len(self.node_values)

    @classmethod
    def from_constant(cls, values: np.ndarray, leaf_width: int) -> MarginUpdate:
        node_values = np.array(values, np.float64).reshape(leaf_width, -1)
        return cls(SplitTable.from_roots(node_values.shape[1]), node_values)


@contextmanager
def open_updated_tile(
    context: TrainingContext,
    tile: Tile,
    split_table: SplitTable,
    arrays_to_create: Mapping[str, ArraySpec] | None = None,
    *,
    array_names: Sequence[str] = ROW_ARRAY_NAMES,
    n_deferred_updates: int = 0,
) -> Iterator[TileArrays]:
    """Open a tile's `array_names`, after applying all but the last `n_deferred_updates` updates.

    `split_table` contains the splits of the current round. The tile's row positions may be at any
    level of `split_table`, and are writable unless they are at the last level. `arrays_to_create`
    specifies additional arrays to allocate.
    """
    update_log, n_trees = context.update_log, split_table.level_ends[0]
    pending_updates = update_log[tile.n_updates : len(update_log) - n_deferred_updates]
    largest_table = max(
        [split_table, *(update.split_table for update in pending_updates)],
        key=lambda table: len(table.splits),
    )
    prepare_positions(tile, n_trees, largest_table.position_dtype)
    if not tile.store.has_array(tile.key, "margins"):
        _create_margins(context, tile, n_trees * context.config.leaf_width)
    read_names = [name for name in array_names if tile.store.has_array(tile.key, name)]
    writable_names = ["margins"] if pending_updates else []
    if pending_updates or tile.level < len(split_table.level_ends) - 1:
        read_names.append("bins")
        writable_names.append("positions")
    with tile.store.open(tile.key, read_names, writable_names, arrays_to_create) as arrays:
        for update in pending_updates:
            if tile.level < len(update.split_table.level_ends) - 1:
                PositionUpdater(update.split_table, context).update_positions(tile, arrays)
            node_values = update.node_values.astype(arrays["margins"].dtype, copy=False)
            call_kernel(_add_leaf_values, arrays["margins"], arrays["positions"], node_values)
            tile.n_updates, tile.level = tile.n_updates + 1, 0
        yield arrays


def compute_derivatives(
    loss: Loss,
    uses_newton_step: bool,
    context: TrainingContext,
    arrays: TileArrays,
    workspace: Workspace,
) -> np.ndarray:
    """Return the unweighted gradients and hessians of a tile, as (2, outputs, rows) float32.

    Every hessian is 1 unless `uses_newton_step`. The result is an array of `workspace`.
    """
    if not loss.uses_only_kernels:
        workspace.require_unbatched()
    derivatives = workspace.get_array("derivatives", (2, *arrays["margins"].shape), np.float32)
    query_codes, user_function = arrays.get("queries"), context.job.user_function
    batch = LossBatch(arrays["targets"], arrays["margins"], query_codes, user_function)
    loss.fill_gradients(batch, *derivatives)
    if not uses_newton_step:
        call_kernel(fill_ones, derivatives[1])
    return derivatives


def _create_margins(context: TrainingContext, tile: Tile, n_outputs: int) -> None:
    """Store the tile's initial margins: its base margins ("offsets") if it has any, or zeros."""
    tile.require_unbatched()
    dtype = np.float64 if tile.table_index else context.config.margin_dtype
    margins: np.ndarray = np.zeros((n_outputs, tile.n_rows), dtype)
    if "offsets" in tile.row_arrays:
        with tile.store.open(tile.key, read=["offsets"]) as arrays:
            margins[:] = arrays["offsets"]
        tile.store.drop(tile.key, ["offsets"])
    tile.store.put(tile.key, "margins", margins)


@kernel
def _add_leaf_values(margins: np.ndarray, positions: np.ndarray, node_values: np.ndarray) -> None:
    """Add `node_values` to (outputs, rows) `margins`, and reset `positions` to the roots.

    `node_values` is (leaf width, nodes) and `positions` is (trees, rows).
    """
    for tree in range(len(positions)):
        tree_positions = positions[tree]
        for index in range(len(node_values)):
            output_margins, values = margins[tree * len(node_values) + index], node_values[index]
            for row in range(len(tree_positions)):
                output_margins[row] += values[tree_positions[row]]
        for row in range(len(tree_positions)):
            tree_positions[row] = tree
