"""The copy of a round's sampled rows, on which its trees grow.

A worker copies the sampled rows of its transposed tiles into a few row-major sample tiles. These
have the same arrays as any other tile, so the histogram steps do not distinguish them.

With a `SplitSampler`, the sample for round r is drawn during the pass that sums the leaves of round
r - 1. Its probabilities therefore come from the margins before that round's update, which the
sample tiles then receive like any other tile. A worker that lacks the sample for its current blocks
draws the same rows from the same margins, in a pass of its own.
"""

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dtrees.binning.bin_layout import RECORD_PADDING, BinLayout, BinnedRows
from dtrees.binning.transposed_bins import (
    gather_records,
    gather_sparse_bins,
    restore_row_major,
    view_transposed,
)
from dtrees.boosting.margins import ROW_ARRAY_NAMES, compute_derivatives, open_updated_tile
from dtrees.boosting.projection import GradientProjector
from dtrees.boosting.sampling import NO_WEIGHTS, RowSampler, RowSelection, SplitSampler
from dtrees.losses.base import Loss, QuadraticApproximation
from dtrees.numerics.kernel_batch import call_kernel
from dtrees.numerics.random import derive_row_salt
from dtrees.training.context import CACHE_PRIORITIES, TrainingContext
from dtrees.training.tiles import Tile
from dtrees.training.workspace import Workspace
from dtrees.tree.histogram import TileArrays
from dtrees.tree.partitioner import SplitTable
from dtrees_storage.jit import inline, kernel
from dtrees_storage.paging.page_cache import ArraySpec

#: Added to the page cache priorities of a sample tile's arrays, which every level of a tree reads.
_SAMPLE_PRIORITY = 10
#: A smaller tile saves another thread less time than it takes to store the tile.
_MIN_ROWS_PER_TILE = 25_000
#: The number of rows in a thread's buffers, and of the current selection that it has copied.
_N_BUFFERED, _N_COPIED = range(2)


@dataclass(frozen=True)
class SampleSpec:
    """Determines the sampled rows of one round."""

    loss: Loss
    uses_newton_step: bool
    n_trees: int
    projector: GradientProjector | None
    seed: int
    round_index: int
    subsampler: RowSampler
    #: If None, the sample consists of all rows that `subsampler` selects.
    split_sampler: SplitSampler | None = None
    #: The number of updates that were broadcast after the margins that determine the sample.
    n_deferred_updates: int = field(default=0, compare=False)

    @property
    def sample_loss(self) -> Loss:
        """The loss of the sample tiles. A sample lacks the other rows of a sampled row's query."""
        return self.loss if self.loss.is_pointwise else QuadraticApproximation()

    def get_tiles(self, context: TrainingContext, block_indices: Sequence[int]) -> list[Tile]:
        """Return the sample tiles of `block_indices`, and draw them first if necessary."""
        if context.sample_key == (self, list(block_indices)):
            return context.sample_tiles
        tiles, root_table = context.get_tiles(block_indices), SplitTable.from_roots(self.n_trees)
        builder = SampleBuilder(self, context, block_indices)
        is_uniform = self.split_sampler is None and self.subsampler.probability_scales is None

        def process_tile(tile: Tile, workspace: Workspace) -> None:
            derivatives = None
            with open_updated_tile(
                context, tile, root_table, n_deferred_updates=self.n_deferred_updates
            ) as arrays:
                if not (is_uniform and self.loss.is_pointwise):
                    derivatives = compute_derivatives(
                        self.loss, self.uses_newton_step, context, arrays, workspace
                    )
                    if self.projector:
                        workspace.require_unbatched()
                        derivatives = self.projector.compute_norms(derivatives, workspace)
                builder.add_tile(tile, arrays, derivatives, workspace)

        context.process_tiles(tiles, ROW_ARRAY_NAMES, process_tile)
        builder.finish()
        return context.sample_tiles


def get_row_major_tiles(context: TrainingContext, block_indices: Sequence[int]) -> list[Tile]:
    """Return the training tiles, which are converted if the fit has stopped copying samples."""
    tiles, layout = context.get_tiles(block_indices), context.config.bin_mapper.layout

    def convert_tile(tile: Tile, thread_index: int) -> None:
        with context.store.open(tile.key, ["bins"]) as arrays:
            bins = restore_row_major(arrays["bins"], layout, tile.n_rows)
        context.store.drop(tile.key, ["bins"])
        context.store.put(tile.key, "bins", bins)
        tile.is_transposed = False

    if context.config.has_transposed_tiles and (
        transposed_tiles := [tile for tile in tiles if tile.is_transposed]
    ):
        context.drop_sample()
        context.store.set_priority("bins", CACHE_PRIORITIES["bins"])
        context.for_each_tile(transposed_tiles, ["bins"], convert_tile)
    return tiles


class _SampleFormat(NamedTuple):
    """The properties that all rows of a sample tile share."""

    #: After a worker is lost, only some tiles have been routed through the last update's trees,
    #: which may also have widened their positions.
    level: int
    n_updates: int
    #: The name, leading dimensions and dtype of each array. The weights are last, if there are any.
    arrays: tuple[tuple[str, tuple[int, ...], np.dtype], ...]


class _BufferedRows(NamedTuple):
    """A range of the rows in one thread's buffers."""

    thread_index: int
    start: int
    stop: int


class SampleBuilder:
    """Replaces the context's sample tiles, and reuses their pages.

    Each thread collects rows in its workspace, and stores them when they fill a tile. The rows that
    remain at the end are divided into tiles of equal size, whose pages fit the next round too.
    """

    def __init__(
        self, spec: SampleSpec, context: TrainingContext, block_indices: Sequence[int]
    ) -> None:
        self._spec, self._context, self._block_indices = spec, context, list(block_indices)
        self._layout, self._capacity = context.config.bin_mapper.layout, context.config.tile_rows
        #: By thread: the format of its buffers, and the columns _N_BUFFERED and _N_COPIED.
        self._formats: dict[int, _SampleFormat] = {}
        self._counts = np.zeros((context.n_threads, 2), np.int64)
        #: By thread: arrays of the number of sparse bins of each row, and of those bins. They may
        #: be ahead of the buffers.
        self._sparse_parts: dict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        self._n_tiles = itertools.count()
        self._tiles: dict[int, Tile] = {}
        context.sample_key = None

    def add_tile(
        self, tile: Tile, arrays: TileArrays, derivatives: np.ndarray | None, workspace: Workspace
    ) -> None:
        """Copy the sampled rows of the transposed `tile`.

        `derivatives` is (2, trees, rows) and unweighted.
        """
        layout, thread_index = self._layout, workspace.thread_indices[0]
        if layout.has_sparse or not self._spec.loss.is_pointwise:
            workspace.require_unbatched()
        selection = self._select_rows(arrays, derivatives, workspace)
        sources = {name: arrays[name] for name in ("keys", "positions", "targets", "margins")}
        if not self._spec.loss.is_pointwise:
            assert derivatives is not None
            sources["targets"], sources["margins"] = derivatives[:, 0], np.zeros((1, tile.n_rows))
        templates = sources | ({"weights": selection.weights} if len(selection.weights) else {})
        specs = [(name, array.shape[:-1], array.dtype) for name, array in templates.items()]
        sample_format = _SampleFormat(tile.level, tile.n_updates, tuple(specs))
        if self._counts[thread_index, _N_BUFFERED] and self._formats[thread_index] != sample_format:
            self._flush_buffers(thread_index)
        self._formats |= dict.fromkeys(workspace.thread_indices, sample_format)
        if layout.has_sparse:
            transposed = view_transposed(arrays["bins"], layout, tile.n_rows)
            row_indices = selection.indices[: selection.size[0]]
            self._sparse_parts[thread_index].append(
                gather_sparse_bins(transposed, layout, row_indices)
            )
        buffers = {"weights": NO_WEIGHTS} | self._get_buffers(workspace, sample_format)
        call_kernel(
            _append_rows,
            layout,
            *selection,
            arrays["bins"],
            *sources.values(),
            *[buffers[name] for name in ("weights", "bins", *sources)],
            workspace.select_thread_row(self._counts),
            prepare_retry=self._flush_buffers,
            thread_index=thread_index,
        )

    def finish(self) -> None:
        """Store the remaining rows, and mark the context's sample as complete."""
        context, row_counts = self._context, self._counts[:, _N_BUFFERED].tolist()
        rows_by_format: dict[_SampleFormat, list[tuple[int, int]]] = defaultdict(list)
        for thread_index, sample_format in self._formats.items():
            if row_counts[thread_index]:
                rows_by_format[sample_format] += [(thread_index, row_counts[thread_index])]
        tile_rows = [
            rows for counts in rows_by_format.values() for rows in self._divide_into_tiles(counts)
        ]
        indexed_rows = [(next(self._n_tiles), rows) for rows in tile_rows]
        context.thread_pool.map(
            lambda item: self._store_tile(*item), indexed_rows, context.n_threads
        )
        for tile in context.sample_tiles[len(self._tiles) :]:
            context.store.drop(tile.key)
        context.sample_tiles = [self._tiles[index] for index in range(len(self._tiles))]
        context.sample_key = self._spec, self._block_indices

    def _select_rows(
        self, arrays: TileArrays, derivatives: np.ndarray | None, workspace: Workspace
    ) -> RowSelection:
        spec, weights, row_keys = self._spec, arrays.get("weights", NO_WEIGHTS), arrays["keys"]
        subsample_salt = derive_row_salt("subsample", spec.seed, spec.round_index)
        if spec.split_sampler is None:
            return spec.subsampler.select_rows(
                derivatives, weights, row_keys, subsample_salt, workspace
            )
        assert derivatives is not None
        salt = derive_row_salt("split sample", spec.seed, spec.round_index)
        selection = spec.split_sampler.sample_rows(derivatives, weights, row_keys, salt, workspace)
        if spec.subsampler.fraction < 1:
            spec.subsampler.filter_rows(selection, row_keys, subsample_salt)
        return selection

    def _get_buffers(self, workspace: Workspace, sample_format: _SampleFormat) -> TileArrays:
        n_bytes = self._capacity * self._layout.record_bytes + RECORD_PADDING
        return {"bins": workspace.get_array("sample bins", (n_bytes,), np.uint8)} | {
            name: workspace.get_array(f"sample {name}", (*dimensions, self._capacity), dtype)
            for name, dimensions, dtype in sample_format.arrays
        }

    def _divide_into_tiles(
        self, row_counts: list[tuple[int, int]]
    ) -> Iterator[list[_BufferedRows]]:
        """Yield the rows of each tile, given the (thread index, row count) of several buffers."""
        n_rows = sum([count for _, count in row_counts])
        n_tiles = min(self._context.n_threads, n_rows // _MIN_ROWS_PER_TILE)
        tile_size = -(-n_rows // max(n_tiles, -(-n_rows // self._capacity)))
        rows, n_free_rows = [], tile_size
        for thread_index, count in row_counts:
            start = 0
            while start < count:
                stop = min(count, start + n_free_rows)
                rows += [_BufferedRows(thread_index, start, stop)]
                start, n_free_rows = stop, n_free_rows - (stop - start)
                if not n_free_rows:
                    yield rows
                    rows, n_free_rows = [], tile_size
        if rows:
            yield rows

    def _flush_buffers(self, thread_index: int) -> None:
        n_rows = int(self._counts[thread_index, _N_BUFFERED])
        self._store_tile(next(self._n_tiles), [_BufferedRows(thread_index, 0, n_rows)])
        self._counts[thread_index, _N_BUFFERED] = 0
        if self._layout.has_sparse:
            remaining_rows = _BufferedRows(thread_index, n_rows, sys.maxsize)
            self._sparse_parts[thread_index] = [self._slice_sparse_bins(remaining_rows)]

    def _slice_sparse_bins(self, rows: _BufferedRows) -> tuple[np.ndarray, np.ndarray]:
        """Return the number of sparse bins of each of `rows`, and those bins."""
        parts = self._sparse_parts[rows.thread_index]
        counts, bins = map(np.concatenate, zip(*parts, strict=True))
        first_bin, counts = counts[: rows.start].sum(), counts[rows.start : rows.stop]
        return counts, bins[first_bin : first_bin + counts.sum()]

    def _store_tile(self, index: int, row_ranges: Sequence[_BufferedRows]) -> None:
        context, layout = self._context, self._layout
        level, n_updates, array_formats = sample_format = self._formats[row_ranges[0].thread_index]
        n_rows = sum([stop - start for _, start, stop in row_ranges])
        old_tiles = context.sample_tiles
        key = old_tiles[index].key if index < len(old_tiles) else context.allocate_tile_key()
        self._tiles[index] = Tile(context.store, key, n_rows, 0, (), False, n_updates, level)
        context.store.raise_block_priority(key, _SAMPLE_PRIORITY)
        sparse_parts = list(map(self._slice_sparse_bins, row_ranges)) if layout.has_sparse else []
        n_bytes = BinnedRows.count_bytes(layout, n_rows, sum(len(bins) for _, bins in sparse_parts))
        specs: dict[str, ArraySpec] = {"bins": ((n_bytes,), np.uint8)}
        specs |= {name: ((*shape, n_rows), dtype) for name, shape, dtype in array_formats}
        if "weights" not in specs:  # The tile whose key is reused may have had weights.
            context.store.drop(key, ["weights"])
        sources = [
            (self._get_buffers(context.workspaces[thread_index], sample_format), start, stop)
            for thread_index, start, stop in row_ranges
        ]
        with context.store.open(key, create=specs) as arrays:
            for name, _, _ in array_formats:
                parts = [buffers[name][..., start:stop] for buffers, start, stop in sources]
                np.concatenate(parts, axis=-1, out=arrays[name])
            binned, width = BinnedRows.view(arrays["bins"], layout, n_rows), layout.record_bytes
            parts = [
                buffers["bins"][start * width : stop * width] for buffers, start, stop in sources
            ]
            np.concatenate(parts, out=binned.records[: n_rows * width])
            binned.records[n_rows * width :] = 0
            if sparse_parts:
                counts, bins = zip(*sparse_parts, strict=True)
                np.cumsum(np.concatenate([[0], *counts]), out=binned.sparse_indptr)
                np.concatenate(bins, out=binned.sparse_bins)


@kernel
def _append_rows(
    layout: BinLayout,
    size: np.ndarray,
    row_indices: np.ndarray,
    weights: np.ndarray,
    bins: np.ndarray,
    keys: np.ndarray,
    positions: np.ndarray,
    targets: np.ndarray,
    margins: np.ndarray,
    weight_buffer: np.ndarray,
    record_buffer: np.ndarray,
    key_buffer: np.ndarray,
    position_buffer: np.ndarray,
    target_buffer: np.ndarray,
    margin_buffer: np.ndarray,
    counts: np.ndarray,
) -> bool:
    """Copy as many rows of a `RowSelection` as fit in the buffers. Return whether any remain."""
    n_buffered, n_copied = counts[_N_BUFFERED], counts[_N_COPIED]
    n_rows = min(size[0] - n_copied, len(key_buffer) - n_buffered)
    rows, record_bytes = row_indices[n_copied : n_copied + n_rows], layout.record_bytes
    gather_records(bins, record_bytes, rows, record_buffer[n_buffered * record_bytes :])
    _gather_elements(keys, rows, key_buffer[n_buffered:])
    for index in range(len(positions)):
        _gather_elements(positions[index], rows, position_buffer[index][n_buffered:])
    for index in range(len(targets)):
        _gather_elements(targets[index], rows, target_buffer[index][n_buffered:])
    for index in range(len(margins)):
        _gather_elements(margins[index], rows, margin_buffer[index][n_buffered:])
    for index in range(n_rows if len(weights) else 0):
        weight_buffer[n_buffered + index] = weights[n_copied + index]
    has_remaining_rows = n_copied + n_rows < size[0]
    counts[_N_BUFFERED] += n_rows
    counts[_N_COPIED] = n_copied + n_rows if has_remaining_rows else 0
    return has_remaining_rows


@inline
def _gather_elements(source: np.ndarray, indices: np.ndarray, target: np.ndarray) -> None:
    for index in range(len(indices)):
        target[index] = source[indices[index]]
