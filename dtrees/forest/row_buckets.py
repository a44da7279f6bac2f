"""The partition of a tree's bag by node, within a tile and into buckets on scratch."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dtrees.binning.bin_layout import BinnedRows
from dtrees.forest.target_quantization import TargetQuantizer, open_weighted_rows
from dtrees.forest.task_context import TaskContext
from dtrees.training.context import TileContext
from dtrees.training.tiles import Tile
from dtrees.training.workspace import Workspace
from dtrees.tree.node_histogram import RowBuffer
from dtrees.tree.partitioner import SplitTable, find_leaves

_SPILL_ARRAY_NAMES = (*BinnedRows._fields, "samples")


class SampleGrouper:
    """Groups the samples of a tile by node, for the leaves `node_indices` of `split_table`."""

    def __init__(
        self, quantizer: TargetQuantizer, split_table: SplitTable, node_indices: Sequence[int]
    ) -> None:
        self._quantizer, self._split_table = quantizer, split_table
        n_groups = self._n_groups = len(node_indices)
        # The other nodes map to the index `n_groups`, and their rows are skipped.
        self._node_groups = np.full(len(split_table.splits), n_groups, np.min_scalar_type(n_groups))
        self._node_groups[node_indices] = range(n_groups)

    @contextlib.contextmanager
    def open_groups(
        self, context: TileContext, tile: Tile, workspace: Workspace
    ) -> Iterator[tuple[BinnedRows, dict[int, np.ndarray]]]:
        """Yield the tile's binned rows, and the non-empty samples by index in `node_indices`."""
        layout = context.config.bin_mapper.layout
        with open_weighted_rows(context, tile) as arrays:
            binned = BinnedRows.view(arrays["bins"], layout, tile.n_rows)
            samples = self._quantizer.quantize_samples(arrays, workspace)
            leaves = workspace.get_array("positions", (tile.n_rows,), np.uint32)
            find_leaves(binned, layout, self._split_table, leaves)
            groups = self._node_groups.take(leaves.take(samples[:, 0].astype(np.uint32)))
            counts = np.bincount(groups, minlength=self._n_groups)[: self._n_groups]
            starts = [0, *np.cumsum(counts).tolist()]
            samples = samples.take(np.argsort(groups, kind="stable")[: starts[-1]], axis=0)
            indices = np.flatnonzero(counts).tolist()
            yield binned, {index: samples[starts[index] : starts[index + 1]] for index in indices}


class RowBucket:
    """Collects a subtree's rows, and spills them to the worker's store when its buffer is full."""

    def __init__(self, context: TaskContext, n_rows: int, capacity: int, sample_width: int) -> None:
        self._context, self._n_rows, self._sample_width = context, n_rows, sample_width
        self._buffer = RowBuffer(context.layout, min(n_rows, capacity), sample_width, Workspace())
        self._spill_keys: list[int] = []

    def add_rows(self, binned: BinnedRows, samples: np.ndarray) -> None:
        while len(samples) > (n_free_rows := self._buffer.capacity - self._buffer.n_rows):
            self._buffer.append_rows(binned, samples[:n_free_rows])
            self._spill_buffer()
            samples = samples[n_free_rows:]
        self._buffer.append_rows(binned, samples)

    def close_buffer(self) -> None:
        """Spill the remaining rows, so that the buffer's memory is free for depth-first growth."""
        self._spill_buffer()
        del self._buffer

    def collect_rows(self) -> RowBuffer:
        """Return one buffer with all rows, and delete the spilled arrays."""
        context = self._context
        row_buffer = RowBuffer(context.layout, self._n_rows, self._sample_width, context.workspace)
        for key in self._spill_keys:
            names = [name for name in _SPILL_ARRAY_NAMES if context.store.has_array(key, name)]
            with context.store.open(key, names) as arrays:
                empty_array = np.zeros(0, np.uint32)
                *binned, samples = (arrays.get(name, empty_array) for name in _SPILL_ARRAY_NAMES)
                row_buffer.append_rows(BinnedRows(*binned), samples)
            context.store.drop(key)
        return row_buffer

    def _spill_buffer(self) -> None:
        self._spill_keys.append(next(self._context.store_keys))
        arrays = (*self._buffer.binned, self._buffer.samples)
        for name, array in zip(_SPILL_ARRAY_NAMES, arrays, strict=True):
            if array.size:
                self._context.store.put(self._spill_keys[-1], name, array)
        self._buffer.n_rows = 0


def fill_buckets(
    context: TaskContext,
    quantizer: TargetQuantizer,
    split_table: SplitTable,
    row_counts_by_node: Mapping[int, int],
    buffer_rows: int,
) -> list[RowBucket]:
    """Partition the bag into one bucket per node, with buffers of `buffer_rows` rows in total."""
    context.workspace.clear()
    capacity, sample_width = (
        max(1, buffer_rows // len(row_counts_by_node)),
        quantizer.scales.sample_width,
    )
    buckets = [
        RowBucket(context, n_rows, capacity, sample_width) for n_rows in row_counts_by_node.values()
    ]
    grouper = SampleGrouper(quantizer, split_table, list(row_counts_by_node))

    def partition_tile(tile: Tile, thread_index: int) -> None:
        with grouper.open_groups(context, tile, context.workspace) as (binned, groups):
            for index, samples in groups.items():
                buckets[index].add_rows(binned, samples)

    context.for_each_tile(context.get_tiles(), (), partition_tile)
    for bucket in buckets:
        bucket.close_buffer()
    return buckets
