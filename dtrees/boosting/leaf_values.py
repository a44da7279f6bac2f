"""The passes over all rows that leaf values are fitted from: sums of derivatives, and quantiles."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dtrees.boosting.gradients import GradientStatistics
from dtrees.boosting.margins import ROW_ARRAY_NAMES, compute_derivatives, open_updated_tile
from dtrees.boosting.quantization import (
    N_EXPONENTS,
    count_exponents,
    quantize_gradients,
    round_small_value,
)
from dtrees.boosting.sample_tiles import SampleBuilder, SampleSpec
from dtrees.boosting.sampling import NO_WEIGHTS
from dtrees.losses.base import Loss
from dtrees.numerics.intrinsics import add_channels, load_channels
from dtrees.numerics.kernel_batch import call_kernel
from dtrees.training.context import TrainingContext
from dtrees.training.tiles import Tile
from dtrees.training.workspace import Workspace
from dtrees.tree.histogram import PositionUpdater
from dtrees.tree.partitioner import SplitTable
from dtrees_cluster.protocol import WorkerGroup
from dtrees_storage.jit import inline, kernel

#: Above this leaf count, the radix select uses 4-bit digits, which make the result of each
#: `RadixSelectStep` 16 times smaller.
_MAX_LEAVES_FOR_8_BIT_DIGITS = 1024
_SIGN_BIT = np.uint32(1 << 31)
_RESIDUAL_ARRAY_NAMES = ("positions", "margins", "targets", "weights")
#: Derivatives are quantized in chunks of this many rows, which stay in the L1 cache.
_CHUNK_ROWS = 512


@dataclass(frozen=True)
class LeafSumsStep:
    """The pass that routes all rows through finished trees, and sums their derivatives by node.

    The result has (leaf width, nodes, channels) quantized sums, which are 0 for internal nodes,
    followed by the exponent counts. Vector leaves always have two channels.
    """

    gradients: GradientStatistics
    split_table: SplitTable
    #: A sample to draw in the same pass.
    next_sample: SampleSpec | None = None
    phase = "round"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> np.ndarray:
        tiles, gradients = context.get_tiles(block_indices), self.gradients
        position_updater = PositionUpdater(self.split_table, context)
        position_updater.prepare_lookup(tiles)
        builder = self.next_sample and SampleBuilder(self.next_sample, context, block_indices)
        projector, leaf_width = gradients.projector, context.config.leaf_width
        channels = (0,) * (2 if projector else gradients.quantizer.n_channels)
        n_sums = leaf_width * len(self.split_table.splits) * len(channels)
        sums = np.zeros((context.n_threads, n_sums), np.int64)
        counts = np.zeros((context.n_threads, gradients.n_extra_sums), np.int64)

        def process_tile(tile: Tile, workspace: Workspace) -> None:
            if projector:
                workspace.require_unbatched()
            thread_sums = workspace.select_thread_row(sums)
            buffer = workspace.get_array("statistics", (_CHUNK_ROWS * len(channels),), np.int64)
            with open_updated_tile(context, tile, self.split_table) as arrays:
                derivatives = compute_derivatives(
                    gradients.loss, gradients.uses_newton_step, context, arrays, workspace
                )
                position_updater.update_positions(tile, arrays)
                tree_derivatives = (
                    projector.compute_norms(derivatives, workspace) if projector else derivatives
                )
                if builder:  # The derivatives are then multiplied by the weights in place.
                    builder.add_tile(tile, arrays, tree_derivatives, workspace)
                for tree, positions in enumerate(arrays["positions"]):
                    inputs = gradients.get_quantization_inputs(
                        tree, tree_derivatives, arrays, workspace
                    )
                    if not projector:
                        call_kernel(
                            _accumulate_node_sums, *inputs, positions, channels, buffer, thread_sums
                        )
                        continue
                    scales = projector.compute_output_scales(inputs.scales)
                    output_sums = thread_sums.reshape(leaf_width, -1)
                    _accumulate_output_sums(
                        derivatives,
                        inputs.weights,
                        scales,
                        positions,
                        buffer,
                        output_sums,
                    )
                    if len(inputs.weights):
                        tree_derivatives *= inputs.weights
                call_kernel(count_exponents, tree_derivatives, workspace.select_thread_row(counts))

        context.process_tiles(tiles, ROW_ARRAY_NAMES, process_tile)
        if builder:
            builder.finish()
        return np.append(sums.sum(axis=0), counts.sum(axis=0))


@dataclass(frozen=True)
class OutputExponentsStep:
    """Counts the exponents of the unweighted derivatives, in flat (outputs, 2, N_EXPONENTS)."""

    loss: Loss
    n_outputs: int
    phase = "round"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> np.ndarray:
        counts = np.zeros((context.n_threads, self.n_outputs * 2 * N_EXPONENTS), np.int64)
        root_table = SplitTable.from_roots(self.n_outputs // context.config.leaf_width)

        def process_tile(tile: Tile, thread_index: int) -> None:
            workspace = context.workspaces[thread_index]
            with open_updated_tile(context, tile, root_table) as arrays:
                derivatives = compute_derivatives(self.loss, True, context, arrays, workspace)
                if "weights" in arrays:  # Rows without weight must not affect the model.
                    derivatives *= arrays["weights"] > 0
                count_exponents(derivatives, counts[thread_index])

        context.for_each_tile(context.get_tiles(block_indices), ROW_ARRAY_NAMES, process_tile)
        return counts.sum(axis=0)


@dataclass(frozen=True)
class RadixSelectStep:
    """One pass of a radix select over the float32 sort keys of the residuals.

    The result is (leaves, 2^digit_bits): the total row weight for each value of the current digit.
    Only residuals whose key starts with the leaf's entry in `prefixes` are counted.
    """

    split_table: SplitTable
    #: (leaf width, nodes): the index of the value that each node's rows count toward.
    leaf_indices: np.ndarray
    #: (leaves,): the bits of the quantile's sort key above the current digit.
    prefixes: np.ndarray
    #: The position of the current digit's lowest bit in the sort key.
    shift: int
    digit_bits: int
    #: The factor that converts row weights to integers whose total is below 2^61.
    weight_scale: float
    is_absolute: bool
    should_skip_zeros: bool
    phase = "round"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> np.ndarray:
        tiles = context.get_tiles(block_indices)
        position_updater = PositionUpdater(self.split_table, context)
        n_threads = min(context.n_threads, len(tiles))
        sums = np.zeros((n_threads, len(self.prefixes), 2**self.digit_bits), np.int64)
        node_prefixes = self.prefixes[self.leaf_indices]

        def process_tile(tile: Tile, workspace: Workspace) -> None:
            with open_updated_tile(
                context, tile, self.split_table, array_names=_RESIDUAL_ARRAY_NAMES
            ) as arrays:
                position_updater.update_positions(tile, arrays)
                call_kernel(
                    _accumulate_digit_weights,
                    arrays["targets"],
                    arrays["margins"],
                    arrays["positions"],
                    arrays.get("weights", NO_WEIGHTS),
                    self.weight_scale,
                    self.leaf_indices,
                    node_prefixes,
                    self.shift,
                    self.digit_bits,
                    self.is_absolute,
                    self.should_skip_zeros,
                    workspace.get_array("sort keys", (2, _CHUNK_ROWS), np.uint32),
                    workspace.select_thread_row(sums),
                )

        context.process_tiles(tiles, _RESIDUAL_ARRAY_NAMES, process_tile)
        return sums[0] if n_threads == 1 else sums.sum(axis=0)


def compute_leaf_quantiles(
    worker_group: WorkerGroup,
    split_table: SplitTable,
    leaf_indices: np.ndarray,
    quantile: float | np.ndarray,
    total_weight: float,
    *,
    is_absolute: bool = False,
    should_skip_zeros: bool = False,
) -> np.ndarray:
    """Return each leaf's weighted `quantile` of the residuals, exact to float32.

    `quantile` is a scalar or (leaves,). Each radix digit requires one pass over the rows. The
    result is 0 for a leaf of zero weight.
    """
    prefixes = np.zeros(int(leaf_indices.max()) + 1, np.int64)
    weight_scale, quantile_ranks = math.ldexp(1, 61 - math.frexp(total_weight)[1]), None
    digit_bits = 8 if len(prefixes) <= _MAX_LEAVES_FOR_8_BIT_DIGITS else 4
    options = digit_bits, weight_scale, is_absolute, should_skip_zeros
    for shift in range(32 - digit_bits, -1, -digit_bits):
        step = RadixSelectStep(split_table, leaf_indices, prefixes, shift, *options)
        digit_weights = worker_group.sum(step)
        if quantile_ranks is None:
            leaf_weights = digit_weights.sum(axis=1)
            quantile_ranks = np.clip(
                np.ceil(quantile * leaf_weights).astype(np.int64), 1, leaf_weights
            )
        prefixes = prefixes << digit_bits
        _select_digits(digit_weights, quantile_ranks, prefixes)
    sort_keys = prefixes.astype(np.uint32)
    # Invert the mapping from float32 values to sort keys in `_fill_sort_keys`.
    values = np.where(sort_keys & _SIGN_BIT, sort_keys ^ _SIGN_BIT, ~sort_keys).view(np.float32)
    return np.where(leaf_weights > 0, values, 0).astype(np.float64)


@kernel
def _select_digits(digit_weights: np.ndarray, ranks: np.ndarray, prefixes: np.ndarray) -> None:
    """Add each leaf's digit to `prefixes`, and subtract the weight below it from `ranks`."""
    for leaf in range(len(ranks)):
        digit, rank = 0, ranks[leaf]
        while digit_weights[leaf, digit] < rank:
            rank -= digit_weights[leaf, digit]
            digit += 1
        prefixes[leaf], ranks[leaf] = prefixes[leaf] + digit, rank


@kernel
def _accumulate_node_sums(
    gradients: np.ndarray,
    hessians: np.ndarray,
    weights: np.ndarray,
    row_keys: np.ndarray,
    salt: np.uint32,
    scales: np.ndarray,
    positions: np.ndarray,
    channels: tuple[int, ...],
    buffer: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Quantize one output's derivatives, and add them to (nodes * channels,) `sums`.

    The first six arguments are those of `quantize_gradients`. `positions` is (rows,), and `buffer`
    is a (_CHUNK_ROWS * channels,) workspace.
    """
    for start in range(0, len(positions), _CHUNK_ROWS):
        chunk = slice(start, start + _CHUNK_ROWS)
        chunk_positions = positions[chunk]
        statistics = buffer[: len(chunk_positions) * len(channels)]
        quantize_gradients(
            gradients[chunk],
            hessians[chunk],
            weights[chunk],
            row_keys[chunk],
            salt,
            scales,
            statistics,
        )
        _add_to_nodes(statistics, chunk_positions, channels, sums)


@kernel
def _accumulate_output_sums(
    derivatives: np.ndarray,
    weights: np.ndarray,
    scales: np.ndarray,
    positions: np.ndarray,
    buffer: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Like `_accumulate_node_sums`, for all outputs of one tree, in the two-channel format.

    `derivatives` is (2, outputs, rows), `scales` is (outputs, 2), `sums` is (outputs, nodes * 2).
    """
    for output in range(len(scales)):
        gradient_scale, hessian_scale = scales[output, 0], scales[output, 1]
        for start in range(0, len(positions), _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            gradients, hessians = derivatives[0, output][chunk], derivatives[1, output][chunk]
            chunk_weights = weights[chunk]
            for row in range(len(gradients)):
                weight = chunk_weights[row] if len(weights) else 1.0
                buffer[2 * row] = round_small_value(gradients[row] * weight * gradient_scale)
                buffer[2 * row + 1] = round_small_value(hessians[row] * weight * hessian_scale)
            _add_to_nodes(buffer, positions[chunk], (0, 0), sums[output])


@inline
def _add_to_nodes(
    statistics: np.ndarray, positions: np.ndarray, channels: tuple[int, ...], sums: np.ndarray
) -> None:
    for row in range(np.uint64(len(positions))):
        add_channels(sums, np.uint64(positions[row]), load_channels(statistics, row, channels))


@kernel
def _accumulate_digit_weights(
    targets: np.ndarray,
    margins: np.ndarray,
    positions: np.ndarray,
    weights: np.ndarray,
    weight_scale: float,
    leaf_indices: np.ndarray,
    node_prefixes: np.ndarray,
    shift: int,
    digit_bits: int,
    is_absolute: bool,
    should_skip_zeros: bool,
    buffers: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each row's integer weight to (leaves, 2^digit_bits) `sums`, at the current digit.

    margins       (outputs, rows)
    targets       (outputs or 1, rows)
    positions     (trees, rows)
    weights       (rows,) or empty
    leaf_indices  (leaf width, nodes), like `node_prefixes`
    buffers       (2, _CHUNK_ROWS) uint32
    """
    keys, matching_rows, prefix_shift = buffers[0], buffers[1], np.uint64(shift + digit_bits)
    for output in range(len(margins)):
        tree, index = divmod(output, len(leaf_indices))
        leaves, prefixes = leaf_indices[index], node_prefixes[index]
        for start in range(0, positions.shape[1], _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            chunk_positions, chunk_weights = positions[tree][chunk], weights[chunk]
            chunk_targets = targets[min(output, len(targets) - 1)][chunk]
            _fill_sort_keys(chunk_targets, margins[output][chunk], is_absolute, keys)
            n_matches = np.uint64(0)
            for row in range(np.uint64(len(chunk_positions))):  # Branch-free, since matches vary.
                matching_rows[n_matches] = row
                prefix = np.uint64(prefixes[chunk_positions[row]])
                n_matches += np.uint64(keys[row] >> prefix_shift == prefix)
            for row in matching_rows[:n_matches]:
                # The keys of -0.0 and 0.0 are adjacent.
                if should_skip_zeros and _SIGN_BIT - 1 <= keys[row] <= _SIGN_BIT:
                    continue
                weight = chunk_weights[row] * weight_scale if len(weights) else weight_scale
                digit = np.uint8((keys[row] >> shift) & (sums.shape[1] - 1))
                sums[np.uint64(leaves[chunk_positions[row]]), digit] += np.int64(weight)


@inline
def _fill_sort_keys(
    targets: np.ndarray, margins: np.ndarray, is_absolute: bool, keys: np.ndarray
) -> None:
    """Write uint32 keys that have the same sort order as the float32 residuals."""
    for row in range(len(margins)):
        residual = np.float32(targets[row] - margins[row])
        bits = np.float32(abs(residual) if is_absolute else residual).view(np.int32)
        keys[row] = bits ^ ((bits >> 31) | (1 << 31))
