"""Convert a tile's targets and weights to the fixed-point statistics of one tree.

Pending broadcast updates are applied to the weights first: the WeightNormalizer, then one update
per AdaBoost round.
"""

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, Protocol

import numpy as np

from dtrees.binning.bin_layout import BinnedRows
from dtrees.forest.bootstrap import BootstrapSampler
from dtrees.numerics.elementary import log_array
from dtrees.numerics.summation import compute_exact_sum
from dtrees.training.context import TileContext, TrainingContext
from dtrees.training.tiles import Tile
from dtrees.training.workspace import Workspace
from dtrees.tree.criteria import SUMS, WEIGHT, ChannelScales, count_channels
from dtrees.tree.histogram import TileArrays
from dtrees.tree.node_histogram import add_sample, get_sample_row
from dtrees.tree.partitioner import SplitTable, find_leaves
from dtrees_storage.jit import kernel

#: Quantized sums over all rows are below 2^_SUM_BITS, so int64 does not overflow even if a bag
#: draws every row MAX_DRAW_COUNT times.
_SUM_BITS = 58
#: Keeps the scale factor finite in float64 when a sum is extremely small.
_MAX_SCALE_EXPONENT = 900
_EMPTY_WEIGHTS = np.zeros(0)


class WeightUpdate(Protocol):
    """An entry of `TileContext.update_log` that changes the row weights."""

    def update_weights(self, context: TileContext, tile: Tile, arrays: TileArrays) -> None:
        """Modify `arrays["weights"]` in place."""


@contextlib.contextmanager
def open_weighted_rows(context: TileContext, tile: Tile) -> Iterator[TileArrays]:
    """Apply the pending weight updates, and open a tile's bins and row arrays for reading."""
    apply_weight_updates(context, tile)
    with context.store.open(tile.key, ["bins", *tile.row_arrays]) as arrays:
        yield arrays


def apply_weight_updates(context: TileContext, tile: Tile) -> None:
    """Apply the entries of the update log that the tile's weights do not include yet."""
    updates: list[WeightUpdate] = context.update_log[tile.n_updates :]
    if not updates:
        return
    if "weights" not in tile.row_arrays:
        context.store.put(tile.key, "weights", np.ones(tile.n_rows))
        tile.row_arrays += ("weights",)
    with context.store.open(tile.key, ["bins", "targets"], ["weights"]) as arrays:
        for update in updates:
            update.update_weights(context, tile, arrays)
            tile.n_updates += 1


class TargetMoments(NamedTuple):
    """Exact weighted sums over all rows. Each array has one Fraction per target."""

    weight: Fraction
    sums: np.ndarray
    absolute_sums: np.ndarray
    squared_sums: np.ndarray
    #: The sums of y * log(y). Empty unless the criterion is Poisson.
    y_log_y_sums: np.ndarray

    def compute_scales(self, n_classes: int | None, weight_unit: float) -> ChannelScales:
        """Return the quantization factor of each channel. `n_classes` is None for a regressor."""
        n_outputs = n_classes or len(self.sums)
        factors = np.full(count_channels(bool(n_classes), n_outputs), _compute_scale(self.weight))
        if not n_classes:
            bounds = [*self.absolute_sums, self.squared_sums.sum()]
            for channel, bound in enumerate(bounds, SUMS):
                factors[channel] = _compute_scale(bound or self.weight)
        return ChannelScales(bool(n_classes), n_outputs, factors, weight_unit)


def _compute_scale(bound: Fraction) -> float:
    """Return the largest power of two that scales `bound` to less than 2^_SUM_BITS."""
    return math.ldexp(1, min(_SUM_BITS - math.frexp(bound)[1], _MAX_SCALE_EXPONENT))


@dataclass(frozen=True)
class TargetMomentsStep:
    """Computes the TargetMoments of the training rows. A worker without tiles returns None."""

    is_poisson: bool
    #: If set, each positive weight is replaced by max(weight * fraction, 1). The result then bounds
    #: the sums of a WeightedBootstrapSampler with this `fraction`, which can draw a row of
    #: arbitrarily small weight and assign it a weight of 1.
    fraction: float | None = None
    phase = "round"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> TargetMoments | None:
        def sum_tile(tile: Tile) -> TargetMoments | None:
            with open_weighted_rows(context, tile) as arrays:
                # A classifier needs only the total weight, so no target is selected.
                targets = arrays["targets"][: None if context.config.classes is None else 0]
                return self._sum_targets(targets, arrays.get("weights"))

        tiles = context.get_tiles(block_indices)
        return context.reduce_tiles(tiles, ["targets", "weights"], sum_tile, self.merge, None)

    def merge(
        self, first: TargetMoments | None, second: TargetMoments | None
    ) -> TargetMoments | None:
        if first is None or second is None:
            return first or second
        return TargetMoments(*map(operator.add, first, second, strict=True))

    def _sum_targets(self, targets: np.ndarray, weights: np.ndarray | None) -> TargetMoments:
        if weights is not None and self.fraction:
            weights = np.maximum(weights * self.fraction, weights > 0)
        y_log_y = targets[:0]
        if self.is_poisson:
            if (targets < 0).any():
                raise ValueError(
                    f"The target y contains {targets.min():g}, but criterion='poisson' allows no "
                    "negative values. Use criterion='squared_error'."
                )
            y_log_y = targets * log_array(np.where(targets > 0, targets, 1))
        terms = targets, np.abs(targets), targets * targets, y_log_y
        sums = ([compute_exact_sum(values, weights) for values in term] for term in terms)
        weight = Fraction(targets.shape[1]) if weights is None else compute_exact_sum(weights)
        return TargetMoments(weight, *(np.array(term_sums, object) for term_sums in sums))


@dataclass(frozen=True)
class TargetQuantizer:
    """Implements `RowStatistics` for one tree.

    The statistics are recomputed in each pass, so that tiles store no per-tree state.
    """

    scales: ChannelScales
    sampler: BootstrapSampler
    n_extra_sums = 0
    prefetched_arrays = ("bins", "targets", "weights", "keys")

    @property
    def n_channels(self) -> int:
        return self.scales.n_channels

    @property
    def may_skip_rows(self) -> bool:
        return self.sampler.may_skip_rows

    def get_tiles(self, context: TrainingContext, block_indices: Sequence[int]) -> list[Tile]:
        return context.get_tiles(block_indices)

    def quantize_samples(self, arrays: TileArrays, workspace: Workspace) -> np.ndarray:
        """Return the (samples, sample_width) int64 samples of in-bag rows with positive weight."""
        counts, weights = self.sampler.draw_rows(
            arrays["keys"], arrays.get("weights", _EMPTY_WEIGHTS)
        )
        shape, factors = (len(counts), self.scales.sample_width), self.scales.factors
        samples = workspace.get_array("tile_samples", shape, np.int64)
        return samples[: _quantize_samples(counts, weights, arrays["targets"], factors, samples)]

    @contextlib.contextmanager
    def open(
        self,
        context: TrainingContext,
        tile: Tile,
        split_table: SplitTable,
        workspace: Workspace,
        extra_sums: np.ndarray,
    ) -> Iterator[TileArrays]:
        workspace.require_unbatched()
        layout = context.config.bin_mapper.layout
        positions = workspace.get_array("positions", (1, tile.n_rows), np.uint32)
        statistics = workspace.get_array("statistics", (1, tile.n_rows * self.n_channels), np.int64)
        statistics.fill(0)
        with open_weighted_rows(context, tile) as arrays:
            samples = self.quantize_samples(arrays, workspace)
            _scatter_samples(samples, self.n_channels, statistics[0])
            binned = BinnedRows.view(arrays["bins"], layout, tile.n_rows)
            find_leaves(binned, layout, split_table, positions[0])
            tile.level = len(split_table.level_ends) - 1
            yield {"bins": arrays["bins"], "statistics": statistics, "positions": positions}


@kernel
def _quantize_samples(
    counts: np.ndarray,
    weights: np.ndarray,
    targets: np.ndarray,
    factors: np.ndarray,
    samples: np.ndarray,
) -> np.int64:
    """Write the rows of positive weight to `samples`, and return the sample count.

    `counts` is (rows,), `weights` (rows,) or empty, `targets` (targets, rows) and `factors`
    (channels,). `samples` is (rows, sample_width) int64. Column 0 stores the row index in its low
    32 bits and, for a classifier, the channel index of the row's class in its high 32 bits.
    """
    n_samples = np.uint64(0)
    for row in range(len(counts)):
        weight = counts[row] * (weights[row] if len(weights) else 1.0)
        samples[n_samples, 0] = row
        samples[n_samples, WEIGHT] = max(1, np.int64(np.rint(weight * factors[WEIGHT])))
        if samples.shape[1] == SUMS:
            samples[n_samples, 0] += (SUMS + np.int64(targets[0, row])) << 32
        else:
            squared_sum, last_channel = 0.0, SUMS + len(targets)
            for channel in range(SUMS, last_channel):
                target = targets[channel - SUMS, row]
                samples[n_samples, channel] = np.int64(np.rint(weight * target * factors[channel]))
                squared_sum += weight * target * target
            samples[n_samples, last_channel] = np.int64(
                np.rint(squared_sum * factors[last_channel])
            )
        n_samples += np.uint64(weight > 0)
    return np.int64(n_samples)


@kernel
def _scatter_samples(samples: np.ndarray, n_channels: int, statistics: np.ndarray) -> None:
    """Add each sample to its row of the flattened (rows, channels) `statistics`."""
    for index in range(len(samples)):
        offset = get_sample_row(samples, index) * np.uint64(n_channels)
        add_sample(statistics, offset, samples, index)
