"""Impurity criteria, and the parameters and workspace of the impurity split search.

The statistics of a set of rows are int64 values called channels: the row count at index `COUNT`,
the total weight at `WEIGHT`, and from `SUMS` on, one weighted sum per class or target. A regressor
has one additional channel: the weighted sum of squared targets.

A cut divides a sequence of bins into a left and a right child. Higher scores are better. The
kernels share these arguments:

    bins             (n_bins * n_channels,) channels of each bin of one column
    bin_order        indices of the non-empty bins, in the order in which they are scanned
    node_sums        (n_channels,) channels of the node
    active_channels  indices of the class or target channels that can be nonzero in a child
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BYTE_CODES, BinLayout
from dtrees.numerics.elementary import log
from dtrees.numerics.intrinsics import prevent_vectorization
from dtrees.numerics.simd import (
    LANE_INDICES,
    LANES,
    WORD_BITS,
    Vector,
    convert_to_float64,
    fill_vector,
    load_vector,
    reduce_max,
    select_lanes,
)
from dtrees_storage.jit import inline
from dtrees_storage.resources import allocate_aligned_zeros

COUNT, WEIGHT, SUMS = 0, 1, 2
#: Classifiers and regressors share these criterion codes, because Gini impurity is the variance of
#: the one-hot labels, and the decrease in Poisson deviance has the formula of information gain.
VARIANCE, ENTROPY, GAIN_RATIO, GOODNESS = range(4)
CLASSIFICATION_CRITERIA = {
    "gini": VARIANCE,
    "entropy": ENTROPY,
    "log_loss": ENTROPY,
    "gain_ratio": GAIN_RATIO,
    "goodness": GOODNESS,
}
REGRESSION_CRITERIA = {"squared_error": VARIANCE, "poisson": ENTROPY}
LN_2 = 0.6931471805599453

#: The number of channels in one SIMD addition. Channel counts are padded to a multiple of this
#: value, which also reduces the number of kernel specializations that Numba compiles.
CHANNELS_PER_VECTOR = 4
_UNLIMITED = 2**62

#: The sample count of the largest node that the SIMD prefilter in `impurity_splitter` processes.
#: The prefilter stores one vector of bins per sample, plus one vector of cuts.
MAX_PREFILTER_SAMPLES = 256
#: The histograms of this many byte fields approximately fit the L1 cache.
FIELDS_PER_PASS = 6

#: The score of a split that violates a constraint.
INVALID_SCORE = -np.inf


@dataclass(frozen=True)
class ChannelScales:
    """Powers of two that quantize weights and weighted sums to integers."""

    is_classifier: bool
    n_outputs: int
    #: (n_channels,) multipliers that convert each channel's float values to quantized units.
    factors: np.ndarray
    #: Converts row weights to the unit of the tree's node weights and gains.
    weight_unit: float = 1.0

    @property
    def n_channels(self) -> int:
        return count_channels(self.is_classifier, self.n_outputs)

    @property
    def sample_width(self) -> int:
        """The number of columns of `samples`, as described in `dtrees.tree.node_histogram`."""
        return SUMS if self.is_classifier else SUMS + self.n_outputs + 1


def count_channels(is_classifier: bool, n_outputs: int) -> int:
    """Return the number of channels, padded to a multiple of `CHANNELS_PER_VECTOR`."""
    return -(-(SUMS + n_outputs + (not is_classifier)) // CHANNELS_PER_VECTOR) * CHANNELS_PER_VECTOR


class ImpuritySplitParams(NamedTuple):
    """`TreeParams` resolved for one dataset, in the quantized units that kernels use."""

    bin_locations: np.ndarray
    record_bytes: int
    criterion: int
    is_classifier: bool
    n_outputs: int
    n_channels: int
    #: (n_channels,) factors that convert a quantized sum / weight ratio to a mean.
    dequantization_factors: np.ndarray
    #: Factors that convert a quantized weight to a node weight, and a score to a gain.
    weight_unit: float
    gain_unit: float
    max_depth: int
    min_samples_split: int
    min_samples_leaf: int
    min_weight_leaf: int
    min_gain: float
    #: The number of features sampled per node, or 0 to search all features without sampling.
    max_features: int
    has_random_cuts: bool
    is_multiway: bool
    #: If a node's mean row count per non-empty category is below this value, the categories are
    #: shuffled instead of sorted by mean target.
    rows_per_category: int
    #: True if the tree will be pruned, since any internal node may then become a leaf.
    needs_internal_sums: bool


@dataclass(frozen=True)
class TreeParams:
    """Hyperparameters of one tree.

    `min_samples_split` and `min_samples_leaf` are row counts if int, and fractions if float.
    """

    criterion: str
    max_depth: int | None = None
    max_leaf_nodes: int | None = None
    is_leafwise: bool = True
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1
    min_weight_fraction_leaf: float = 0.0
    min_impurity_decrease: float = 0.0
    ccp_alpha: float = 0.0
    max_features: int = 0
    has_random_cuts: bool = False
    is_multiway: bool = False
    rows_per_category: int = 0

    def make_split_params(
        self, layout: BinLayout, scales: ChannelScales, n_rows: int, total_weight: float
    ) -> ImpuritySplitParams:
        """Resolve the parameters for `n_rows` rows whose weights sum to about `total_weight`."""
        criterion = (CLASSIFICATION_CRITERIA | REGRESSION_CRITERIA)[self.criterion]
        weight_unit = scales.weight_unit / float(scales.factors[WEIGHT])
        uses_entropy = criterion in (ENTROPY, GAIN_RATIO)
        gain_divisor = (LN_2 if uses_entropy else 1) if scales.is_classifier else scales.n_outputs
        min_leaf_rows = resolve_row_count(self.min_samples_leaf, n_rows)
        return ImpuritySplitParams(
            layout.columns,
            layout.record_bytes,
            criterion,
            scales.is_classifier,
            scales.n_outputs,
            scales.n_channels,
            scales.factors[WEIGHT] / scales.factors,
            weight_unit,
            weight_unit / gain_divisor,
            # A tree's depth is less than its leaf count, so `max_leaf_nodes` also limits it.
            min(self.max_depth or _UNLIMITED, self.max_leaf_nodes or _UNLIMITED),
            max(resolve_row_count(self.min_samples_split, n_rows), 2 * min_leaf_rows),
            min_leaf_rows,
            math.ceil(self.min_weight_fraction_leaf * total_weight * float(scales.factors[WEIGHT])),
            self.min_impurity_decrease * total_weight * scales.weight_unit,
            self.max_features,
            self.has_random_cuts,
            self.is_multiway,
            self.rows_per_category,
            bool(self.ccp_alpha or self.max_leaf_nodes),
        )


def resolve_row_count(count_or_fraction: int | float, n_rows: int) -> int:
    return (
        math.ceil(count_or_fraction * n_rows)
        if isinstance(count_or_fraction, float)
        else min(count_or_fraction, _UNLIMITED // 2)
    )


class ImpuritySplitWorkspace(NamedTuple):
    """Per-thread buffers for `find_split`."""

    #: The column of each feature that the tree may use, or UNSPLIT for a constant feature.
    candidates: np.ndarray
    #: Per sampled feature, the index in `candidates` that the Fisher-Yates shuffle swapped it with.
    swap_indices: np.ndarray
    #: Per sampled feature, whether the SIMD prefilter excluded it from the full search.
    is_excluded: np.ndarray
    #: The output arrays of `accumulate_column`. Each has two rows: one for the best column so far,
    #: and one for the column being searched.
    bins: np.ndarray
    occupied_bins: np.ndarray
    #: One byte per bin, in which `accumulate_column` marks the non-empty bins.
    bin_flags: np.ndarray
    #: The histograms of `FIELDS_PER_PASS` byte fields, and each field's offset in a record.
    histogram: np.ndarray
    field_offsets: np.ndarray
    #: A column's non-empty bins in scan order, and the keys by which categories are sorted.
    sorted_bins: np.ndarray
    sort_keys: np.ndarray
    active_channels: np.ndarray
    #: Holds the bins that the prefilter gathers, or the cumulative sums of `find_best_cut`.
    simd_buffer: np.ndarray
    #: Outputs: the channels of each child and, for a categorical split, the branch of each bin.
    child_sums: np.ndarray
    branches: np.ndarray

    @classmethod
    def from_params(
        cls, params: ImpuritySplitParams, candidates: np.ndarray
    ) -> ImpuritySplitWorkspace:
        n_bins = int(params.bin_locations["radix"].max(initial=2))
        return cls(
            candidates.copy(),
            np.empty_like(candidates),
            np.empty(len(candidates), bool),
            allocate_aligned_zeros(2 * n_bins * params.n_channels).reshape(2, -1),
            np.empty((2, n_bins), np.uint64),
            np.zeros(n_bins + WORD_BITS, np.uint8),
            allocate_aligned_zeros(FIELDS_PER_PASS * BYTE_CODES * CHANNELS_PER_VECTOR),
            np.empty(FIELDS_PER_PASS, np.uint64),
            np.empty(n_bins, np.uint64),
            np.empty(n_bins),
            np.empty(params.n_channels, np.uint64),
            allocate_aligned_zeros(max((MAX_PREFILTER_SAMPLES + 1) * LANES, 3 * (n_bins + LANES))),
            np.empty((n_bins if params.is_multiway else 2, params.n_channels), np.int64),
            np.empty(n_bins, np.uint16),
        )


@inline
def is_splittable(node_sums: np.ndarray, depth: int, params: ImpuritySplitParams) -> bool:
    """Return False if the node has too few rows, is at `max_depth`, or contains only one class."""
    if node_sums[COUNT] < params.min_samples_split or depth >= params.max_depth:
        return False
    return not params.is_classifier or find_pure_class(node_sums, params.n_outputs) < 0


@inline
def find_pure_class(node_sums: np.ndarray, n_classes: int) -> int:
    """Return the index of the only class with nonzero weight, or -1 if the node is not pure."""
    for class_index in range(n_classes):
        if node_sums[SUMS + class_index]:
            return class_index if node_sums[SUMS + class_index] == node_sums[WEIGHT] else -1
    return -1


@inline
def list_active_channels(
    node_sums: np.ndarray, params: ImpuritySplitParams, active_channels: np.ndarray
) -> int:
    """Fill `active_channels` (n_channels,) and return the number of active channels.

    A channel that is zero in `node_sums` is zero in every child, unless its terms can be negative.
    """
    has_signed_sums, n_active = params.criterion == VARIANCE and not params.is_classifier, 0
    for channel in range(SUMS, SUMS + params.n_outputs):
        active_channels[n_active] = channel
        n_active += has_signed_sums | (node_sums[channel] != 0)
    return n_active


@inline
def has_single_sum(active_channels: np.ndarray, params: ImpuritySplitParams) -> bool:
    """Return whether a cut's score depends on only one of the class or target channels.

    This is true for the VARIANCE criterion with one target, or with two classes in the node.
    """
    return params.criterion == VARIANCE and len(active_channels) == 1 + params.is_classifier


@inline
def find_best_cut(
    bins: np.ndarray,
    bin_order: np.ndarray,
    first_cut: int,
    node_sums: np.ndarray,
    active_channels: np.ndarray,
    params: ImpuritySplitParams,
    workspace: ImpuritySplitWorkspace,
) -> tuple[float, int]:
    """Return the score and the index i >= `first_cut` of the best cut.

    Cut i sends `bin_order[: i + 1]` to the left child. On a tie, the lowest index is returned.
    """
    if has_single_sum(active_channels, params):
        return _find_best_cut_single_sum(
            bins, bin_order, first_cut, node_sums, active_channels[0], params, workspace.simd_buffer
        )
    return _find_best_cut_general(
        bins, bin_order, first_cut, node_sums, active_channels, params, workspace.child_sums[:2]
    )


@inline
def _find_best_cut_single_sum(
    bins: np.ndarray,
    bin_order: np.ndarray,
    first_cut: int,
    node_sums: np.ndarray,
    channel: np.uint64,
    params: ImpuritySplitParams,
    cumulative_sums: np.ndarray,
) -> tuple[float, int]:
    """Implement `find_best_cut` with SIMD, for nodes where `has_single_sum` is true.

    The cumulative counts, weights and target sums are first written to three sections of
    `cumulative_sums`, so that `LANES` cuts can be scored at once.
    """
    section_size, count, weight, target_sum = len(bin_order) + LANES, 0, 0, 0
    for index in range(len(bin_order)):
        offset = bin_order[index] * np.uint64(params.n_channels)
        count += bins[offset]
        weight += bins[offset + np.uint64(WEIGHT)]
        target_sum += bins[offset + channel]
        cumulative_sums[index] = count
        cumulative_sums[np.uint64(section_size + index)] = weight
        cumulative_sums[np.uint64(2 * section_size + index)] = target_sum
    best_scores, best_indices = fill_vector(INVALID_SCORE), fill_vector(0)
    for start in range(first_cut, len(bin_order), LANES):
        counts, indices = load_vector(cumulative_sums, start), load_vector(LANE_INDICES, 0) + start
        weights = load_vector(cumulative_sums, section_size + start)
        target_sums = load_vector(cumulative_sums, 2 * section_size + start)
        scores = score_cuts(counts, weights, target_sums, node_sums, channel, params)
        is_better = (scores > best_scores) & (indices <= len(bin_order) - 1)
        best_scores = select_lanes(is_better, scores, best_scores)
        best_indices = select_lanes(is_better, indices, best_indices)
    score, index = find_first_max(best_scores, best_indices)
    return rescale_score(score, node_sums, channel, params), index


@inline
def score_cuts(
    left_count: Vector,
    left_weight: Vector,
    left_sum: Vector,
    node_sums: np.ndarray,
    channel: np.uint64,
    params: ImpuritySplitParams,
) -> Vector:
    """Score `LANES` cuts from the sums of their left children. Requires `has_single_sum`.

    The scores omit a factor that is constant within the node, which `rescale_score` applies.
    """
    right_count, right_weight = node_sums[COUNT] - left_count, node_sums[WEIGHT] - left_weight
    left_float_weight = convert_to_float64(left_weight)
    right_float_weight = convert_to_float64(right_weight)
    right_sum = node_sums[channel] - left_sum
    # `contrast` is the difference of the children's means times the product of their weights.
    contrast = (
        convert_to_float64(left_sum) * right_float_weight
        - convert_to_float64(right_sum) * left_float_weight
    )
    has_rows = (left_count >= params.min_samples_leaf) & (right_count >= params.min_samples_leaf)
    has_weight = (left_weight >= params.min_weight_leaf) & (right_weight >= params.min_weight_leaf)
    return select_lanes(
        has_rows & has_weight,
        contrast * contrast / (left_float_weight * right_float_weight),
        INVALID_SCORE,
    )


@inline
def rescale_score(
    score: Any, node_sums: np.ndarray, channel: np.uint64, params: ImpuritySplitParams
) -> Any:
    """Convert a scalar or vector result of `score_cuts` to the scale of `score_children`.

    A classifier's score is doubled, because the node's two classes contribute equally to it.
    """
    dequantization_factor = params.dequantization_factors[channel]
    return (
        score
        / node_sums[WEIGHT]
        * dequantization_factor
        * dequantization_factor
        * (1 + params.is_classifier)
    )


@inline
def find_first_max(scores: Vector, indices: Vector) -> tuple[float, int]:
    """Return the maximum of `scores`, and the lowest of `indices` among the lanes that equal it."""
    max_score = reduce_max(scores)
    return max_score, -reduce_max(select_lanes(scores >= max_score, 0 - indices, -(2**62)))


@inline
def _find_best_cut_general(
    bins: np.ndarray,
    bin_order: np.ndarray,
    first_cut: int,
    node_sums: np.ndarray,
    active_channels: np.ndarray,
    params: ImpuritySplitParams,
    child_sums: np.ndarray,
) -> tuple[float, int]:
    """Score one cut at a time under any criterion. `child_sums` is a (2, n_channels) buffer."""
    left_sums, right_sums, best_score, best_index = child_sums[0], child_sums[1], INVALID_SCORE, 0
    left_sums[COUNT] = left_sums[WEIGHT] = 0
    for channel in active_channels:
        prevent_vectorization()
        left_sums[channel] = 0
    for index in range(len(bin_order)):
        offset = bin_order[index] * np.uint64(params.n_channels)
        for channel in (np.uint64(COUNT), np.uint64(WEIGHT)):
            left_sums[channel] += bins[offset + channel]
            right_sums[channel] = node_sums[channel] - left_sums[channel]
        for channel in active_channels:
            left_sums[channel] += bins[offset + channel]
            right_sums[channel] = node_sums[channel] - left_sums[channel]
        if index >= first_cut:
            score = score_children(child_sums, node_sums, active_channels, params.criterion, params)
            if score > best_score:
                best_score, best_index = score, index
    return best_score, best_index


@inline
def score_children(
    child_sums: np.ndarray,
    node_sums: np.ndarray,
    active_channels: np.ndarray,
    criterion: int,
    params: ImpuritySplitParams,
) -> float:
    """Score a split by the divergence of the children's sums from their expected values.

    A child's expected sums are `node_sums` times its fraction of the weight. `child_sums` is
    (n_children, n_channels). Return `INVALID_SCORE` if a child violates `min_samples_leaf` or
    `min_weight_leaf`.
    """
    score = split_information = 0.0
    for child in range(len(child_sums)):
        weight, divergence = child_sums[child, WEIGHT], 0.0
        weight_fraction = weight / node_sums[WEIGHT]
        if child_sums[child, COUNT] < params.min_samples_leaf or weight < params.min_weight_leaf:
            return INVALID_SCORE
        for channel in active_channels:
            observed, expected = child_sums[child, channel], weight_fraction * node_sums[channel]
            if criterion == VARIANCE:
                deviation = (observed - expected) * params.dequantization_factors[channel]
                divergence += deviation * deviation
            elif criterion == GOODNESS:
                divergence += abs(observed - expected)
            elif observed:
                divergence += (
                    observed * log(observed / expected) * params.dequantization_factors[channel]
                )
            elif not params.is_classifier:
                return INVALID_SCORE  # A Poisson mean of zero has infinite deviance for y > 0.
        score += divergence / weight if criterion == VARIANCE else divergence
        if criterion == GAIN_RATIO:
            split_information -= weight_fraction * log(weight_fraction)
    return score / split_information if criterion == GAIN_RATIO else score


@inline
def compute_impurity_gain(
    child_sums: np.ndarray,
    node_sums: np.ndarray,
    active_channels: np.ndarray,
    params: ImpuritySplitParams,
) -> float:
    """Return the weighted impurity decrease, or -1 if a regressor's targets are constant."""
    if not (params.is_classifier or _has_target_variance(child_sums, node_sums, params)):
        return -1.0
    criterion = ENTROPY if params.criterion in (ENTROPY, GAIN_RATIO) else VARIANCE
    score = score_children(child_sums, node_sums, active_channels, criterion, params)
    return max(0.0, score) * params.gain_unit


@inline
def _has_target_variance(
    child_sums: np.ndarray, node_sums: np.ndarray, params: ImpuritySplitParams
) -> bool:
    """Return whether the targets vary by more than their quantization error.

    Each row adds an error of up to one quantized unit to each channel. The first test compares each
    child's mean with the node's mean, and is the more sensitive. The second test uses the sum of
    squares, and detects variance that no single split reduces, as in XOR.
    """
    squares_channel = SUMS + params.n_outputs
    squared_error = (
        node_sums[squares_channel] * params.dequantization_factors[squares_channel] * (1 - 2.0**-44)
    )
    rounding_error = params.dequantization_factors[squares_channel]
    for channel in range(SUMS, squares_channel):
        quantized_mean, dequantization_factor = (
            node_sums[channel] / node_sums[WEIGHT],
            params.dequantization_factors[channel],
        )
        for child in range(len(child_sums)):
            expected_sum = quantized_mean * child_sums[child, WEIGHT]
            tolerance = (
                2 * node_sums[COUNT] * (1 + abs(quantized_mean)) + abs(expected_sum) * 2.0**-48
            )
            if abs(child_sums[child, channel] - expected_sum) > tolerance:
                return True
        abs_mean = abs(quantized_mean) * dequantization_factor
        squared_error -= abs_mean * abs_mean * node_sums[WEIGHT]
        rounding_error += abs_mean * (abs_mean + 2 * dequantization_factor)
    return squared_error > 2 * node_sums[COUNT] * rounding_error
