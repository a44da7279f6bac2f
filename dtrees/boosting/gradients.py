"""The quantized gradients and hessians of one round, which histogram steps sum."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dtrees.boosting.margins import ROW_ARRAY_NAMES, compute_derivatives, open_updated_tile
from dtrees.boosting.projection import GradientProjector
from dtrees.boosting.quantization import (
    N_EXPONENTS,
    GradientQuantizer,
    count_exponents,
    quantize_gradients,
)
from dtrees.boosting.sample_tiles import SampleSpec, get_row_major_tiles
from dtrees.boosting.sampling import NO_WEIGHTS, RowSampler
from dtrees.losses.base import Loss
from dtrees.numerics.kernel_batch import call_kernel
from dtrees.numerics.random import derive_row_salt, derive_salt
from dtrees.training.context import TrainingContext
from dtrees.training.tiles import Tile
from dtrees.training.workspace import Workspace
from dtrees.tree.extra_sums import ExtraSums
from dtrees.tree.histogram import TileArrays, prepare_positions
from dtrees.tree.partitioner import SplitTable


class QuantizationInputs(NamedTuple):
    """The input arguments of `quantize_gradients`."""

    gradients: np.ndarray
    hessians: np.ndarray
    weights: np.ndarray
    row_keys: np.ndarray
    salt: np.uint32
    scales: np.ndarray


@dataclass(frozen=True)
class GradientStatistics:
    """The `RowStatistics` that compute a tile's quantized gradients and hessians for one round."""

    loss: Loss
    quantizer: GradientQuantizer
    sampler: RowSampler
    #: If False, every hessian is 1 before it is weighted.
    uses_newton_step: bool
    seed: int
    round_index: int
    #: None unless one tree with vector leaves is grown for all outputs.
    projector: GradientProjector | None
    extra_sums: ExtraSums
    #: The rows that histograms are built from, or None for all rows.
    sample: SampleSpec | None = None
    #: Whether to recompute the gradients and append their exponent counts to the step's result.
    should_count_exponents: bool = False

    @property
    def n_channels(self) -> int:
        return self.quantizer.n_channels * self.extra_sums.n_pairs

    @property
    def n_extra_sums(self) -> int:
        return self.should_count_exponents * len(self.quantizer.scale_exponents) * 2 * N_EXPONENTS

    @property
    def may_skip_rows(self) -> bool:
        return self.sampler.fraction < 1 and self.sample is None

    @property
    def prefetched_arrays(self) -> Sequence[str]:
        return (
            ROW_ARRAY_NAMES if self.should_count_exponents else ("bins", "statistics", "positions")
        )

    def get_tiles(self, context: TrainingContext, block_indices: Sequence[int]) -> list[Tile]:
        if self.sample is None:
            return get_row_major_tiles(context, block_indices)
        return self.sample.get_tiles(context, block_indices)

    def open(
        self,
        context: TrainingContext,
        tile: Tile,
        split_table: SplitTable,
        workspace: Workspace,
        extra_sums: np.ndarray,
    ) -> AbstractContextManager[TileArrays]:
        """Open the tile's arrays, and recompute its "statistics" array if that is stale.

        If `should_count_exponents` is true, always recompute, and add the counts to `extra_sums`.
        """
        cache_key = len(context.update_log), self.quantizer, self.sampler, self.uses_newton_step
        if self.should_count_exponents or tile.statistics_key != cache_key:
            tile.statistics_key = cache_key
            return self._recompute_and_open(context, tile, split_table, workspace, extra_sums)
        prepare_positions(tile, split_table.level_ends[0], split_table.position_dtype)
        return tile.store.open(tile.key, ("bins", "statistics"), ("positions",))

    @contextmanager
    def _recompute_and_open(
        self,
        context: TrainingContext,
        tile: Tile,
        split_table: SplitTable,
        workspace: Workspace,
        extra_sums: np.ndarray,
    ) -> Iterator[TileArrays]:
        if self.projector or self.extra_sums.n_pairs > 1:
            workspace.require_unbatched()
        n_trees = split_table.level_ends[0]
        arrays_to_create = {"statistics": ((n_trees, tile.n_rows * self.n_channels), np.int64)}
        loss = self.loss if self.sample is None else self.sample.sample_loss
        with open_updated_tile(context, tile, split_table, arrays_to_create) as arrays:
            derivatives = compute_derivatives(
                loss, self.uses_newton_step, context, arrays, workspace
            )
            tree_derivatives, projections = derivatives, None
            if self.projector:
                tree_derivatives = self.projector.compute_norms(derivatives, workspace)
                salt = derive_salt("projection", self.seed, self.round_index)
                projections = self.projector.project(derivatives[0], salt, workspace)
            for tree, statistics in enumerate(arrays["statistics"]):
                inputs = self.get_quantization_inputs(tree, tree_derivatives, arrays, workspace)
                if self.extra_sums.n_pairs == 1 and projections is None:
                    call_kernel(quantize_gradients, *inputs, statistics)
                else:
                    self._quantize_pairs(inputs, projections, workspace, statistics)
            if self.should_count_exponents:
                call_kernel(count_exponents, tree_derivatives, extra_sums)
            yield arrays

    def get_quantization_inputs(
        self, tree: int, derivatives: np.ndarray, arrays: TileArrays, workspace: Workspace
    ) -> QuantizationInputs:
        """Return the inputs for one tree, from a tile's (2, trees, rows) `derivatives`."""
        gradients, hessians = derivatives[0][tree], derivatives[1][tree]
        weights, row_keys = arrays.get("weights", NO_WEIGHTS), arrays["keys"]
        # A copied sample contains only rows that a uniform sampler selects.
        if self.may_skip_rows or self.sampler.probability_scales:
            salt = derive_row_salt("subsample", self.seed, self.round_index)
            buffer = workspace.get_array("weights", row_keys.shape, np.float64)
            weights = self.sampler.compute_sampled_weights(
                tree, gradients, weights, row_keys, salt, buffer
            )
        salt = derive_row_salt("rounding", self.seed, self.round_index, tree)
        scales = self.quantizer.scales[tree]
        return QuantizationInputs(gradients, hessians, weights, row_keys, salt, scales)

    def dequantize_node_sums(
        self, sums: np.ndarray, tree_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Convert the sums of a `LeafSumsStep` to (leaf width, nodes) gradients and hessians."""
        if self.projector is None:
            gradients, hessians = self.quantizer.dequantize(sums.ravel(), tree_indices)
            return gradients[np.newaxis], hessians[np.newaxis]
        scales = self.projector.compute_output_scales(self.quantizer.scales[0])
        sums = sums.reshape(len(scales), -1, 2)
        return sums[..., 0] / scales[:, :1], sums[..., 1] / scales[:, 1:]

    def _quantize_pairs(
        self,
        inputs: QuantizationInputs,
        projections: np.ndarray | None,
        workspace: Workspace,
        statistics: np.ndarray,
    ) -> None:
        """Fill `statistics` as in `dtrees.tree.extra_sums`, and weight `inputs` in place.

        If there are `projections`, they replace `inputs.gradients`, which contains their bounds.
        """
        pair_inputs, weights, n_rows = [inputs], inputs.weights, len(inputs.row_keys)
        if projections is not None:
            pair_inputs = [inputs._replace(gradients=projections[0])]
            for index in range(1, len(projections), 2):
                pair = projections[index], projections[index + 1]
                salt, scales = inputs.salt ^ np.uint32(index), inputs.scales[[0, 0]]
                pair_inputs.append(
                    QuantizationInputs(*pair, weights, inputs.row_keys, salt, scales)
                )
            if len(weights):
                np.multiply(inputs.gradients, weights, out=inputs.gradients)
        if self.extra_sums.min_rows > 1:
            counts = workspace.get_array("row counts", (2, n_rows), np.float32)
            counts[0], counts[1] = weights != 0 if len(weights) else 1, 0
            pair_inputs.append(
                inputs._replace(
                    gradients=counts[0], hessians=counts[1], weights=NO_WEIGHTS, scales=np.ones(2)
                )
            )
        pairs = statistics.reshape(n_rows, self.extra_sums.n_pairs, self.quantizer.n_channels)
        buffer = workspace.get_array("pair", (n_rows, self.quantizer.n_channels), np.int64)
        for index, arguments in enumerate(pair_inputs):
            quantize_gradients(*arguments, buffer.reshape(-1))
            pairs[:, index] = buffer
        pairs[:, len(pair_inputs) :] = 0
