"""The second-order objective: leaf values, and the scores of all cuts of a column.

A histogram bin holds the sums of quantized gradients and hessians. With `n_channels == 2`, they are
two int64 values. With `n_channels == 1`, they are packed into one int64, with the gradient in the
high 32 bits. `bins` is 1-D, with at least n_bins * n_channels elements. Cut i sends bins 0 to i to
the left child.
"""

from typing import NamedTuple

import numpy as np

from dtrees.numerics.simd import (
    INT32_LANE_INDICES,
    LANE_INDICES,
    LANES,
    Vector,
    bitcast_to_int64,
    broadcast_last_lane,
    compute_prefix_sums,
    convert_to_float64,
    fill_vector,
    load_vector,
    partition_lanes,
    reduce_max,
    select_lanes,
    store_vector,
)
from dtrees.tree.nodes import NODE_FIELDS
from dtrees_storage.jit import inline

GRADIENT_NODE = np.dtype(
    [
        *NODE_FIELDS,
        ("gradient", np.int64),
        ("hessian", np.int64),
        ("score", np.int64),  # The best score so far, as returned by `score_cuts`.
        ("left_gradient", np.int64),  # Sums of the left child of the best split.
        ("left_hessian", np.int64),
        ("value", np.float64),  # The leaf value, before multiplication by the learning rate.
        ("lower_bound", np.float64),  # Bounds on the values of the node and its descendants.
        ("upper_bound", np.float64),
    ]
)
_HESSIAN_MASK = 2**32 - 1
#: A gain below this fraction of the split's score is treated as rounding error.
_GAIN_TOLERANCE = 2.0**-44


class Regularization(NamedTuple):
    """Regularization of one tree. The field names are estimator parameters."""

    reg_lambda: float
    reg_alpha: float
    gamma: float
    min_child_weight: float
    #: The maximum absolute leaf value, or inf for no limit.
    max_delta_step: float
    category_smoothing: float


@inline
def get_regularization(table: np.ndarray, tree_index: int) -> Regularization:
    """Return row `tree_index` of `table` (n_trees, len(Regularization._fields))."""
    row = table[tree_index]
    return Regularization(row[0], row[1], row[2], row[3], row[4], row[5])


class NewtonObjective(NamedTuple):
    """The regularization and quantization units that one tree's scores depend on."""

    regularization: Regularization
    #: The float value of one quantized unit of gradient and of hessian.
    gradient_unit: float
    hessian_unit: float
    #: Whether leaf values are always -gradient / (hessian + reg_lambda): there is no `reg_alpha`,
    #: `max_delta_step` or monotonic constraint.
    is_unconstrained: bool


class CumulativeSums(NamedTuple):
    """Per-thread buffers, each of shape (max_bins + LANES,)."""

    #: Per cut, the int64 sums of the bins that go to the left child.
    gradients: np.ndarray
    hessians: np.ndarray
    #: Per cut, the bits of a float64 score. Non-negative floats sort like their int64 bit patterns,
    #: and an integer maximum is faster to compute.
    scores: np.ndarray


@inline
def read_bin_sums(bins: np.ndarray, index: int, n_channels: int) -> tuple[int, int]:
    """Return the gradient and hessian sums of bin `index`."""
    if n_channels == 1:
        return bins[index] >> 32, bins[index] & _HESSIAN_MASK
    return bins[2 * index], bins[2 * index + 1]


@inline
def compact_bins(
    bins: np.ndarray,
    n_bins: int,
    n_channels: int,
    compacted_bins: np.ndarray,
    bin_indices: np.ndarray,
) -> int:
    """Copy bin 0 and all non-empty bins to `compacted_bins`, and return their count.

    Their original indices are written to `bin_indices`. Both output arrays need `LANES` elements of
    padding, because whole vectors are stored.
    """
    bin_indices[0], n_copied = 0, min(1, n_bins)
    for channel in range(n_channels):
        compacted_bins[channel] = bins[channel]
    vector_end = 1 + max(0, n_bins - 1) // LANES * LANES if n_channels == 1 else 1
    for start in range(1, vector_end, LANES):
        vector = load_vector(bins, start)
        indices = load_vector(INT32_LANE_INDICES, 0) + start
        store_vector(bin_indices, n_copied, partition_lanes(indices, vector != 0)[0])
        vector, n_nonzero = partition_lanes(vector, vector != 0)
        store_vector(compacted_bins, n_copied, vector)
        n_copied += n_nonzero
    for index in range(vector_end, n_bins):
        source_offset, last_channel = np.uint64(index * n_channels), np.uint64(n_channels - 1)
        target_offset = np.uint64(n_copied * n_channels)
        sums = bins[source_offset], bins[source_offset + last_channel]
        compacted_bins[target_offset], compacted_bins[target_offset + last_channel] = sums
        bin_indices[np.uint64(n_copied)] = index
        n_copied += (bins[source_offset] | bins[source_offset + last_channel]) != 0
    return n_copied


@inline
def compute_cumulative_sums(
    bins: np.ndarray, n_bins: int, n_channels: int, cumulative_sums: CumulativeSums
) -> None:
    """Write the cumulative gradient and hessian sums of the first `n_bins` bins."""
    gradients, hessians = cumulative_sums.gradients, cumulative_sums.hessians
    gradient = hessian = 0
    if n_channels == 1:
        # The last vector may include bins of the next column. Sums past `n_bins` are never used.
        vector_end, carry = min(n_bins + LANES - 1, len(bins)) // LANES * LANES, fill_vector(0)
        for index in range(0, vector_end, LANES):
            prefix_sums = compute_prefix_sums(load_vector(bins, index))
            sums, carry = prefix_sums + carry, broadcast_last_lane(prefix_sums) + carry
            store_vector(gradients, index, sums >> 32)
            store_vector(hessians, index, sums & _HESSIAN_MASK)
        for index in range(vector_end, n_bins):
            gradient, hessian = read_bin_sums(bins, index, 1)
            gradients[index] = gradient + (gradients[index - 1] if index else 0)
            hessians[index] = hessian + (hessians[index - 1] if index else 0)
    else:
        for index in range(np.uint64(n_bins)):
            gradient += bins[index + index]
            hessian += bins[index + index + np.uint64(1)]
            gradients[index], hessians[index] = gradient, hessian


@inline
def compute_bounded_value(
    gradient: int, hessian: int, node: np.void, objective: NewtonObjective
) -> float:
    """Return the leaf value that minimizes the objective within the node's bounds."""
    sums = gradient * objective.gradient_unit, hessian * objective.hessian_unit
    value = compute_newton_value(sums[0], sums[1], objective.regularization)
    return min(max(value, node["lower_bound"]), node["upper_bound"])


@inline
def compute_newton_value(gradient: float, hessian: float, regularization: Regularization) -> float:
    """Return the Newton step, with the gradient soft-thresholded by `reg_alpha`."""
    alpha = regularization.reg_alpha
    thresholded_gradient = max(gradient - alpha, 0.0) + min(gradient + alpha, 0.0)
    curvature = hessian + regularization.reg_lambda
    return -thresholded_gradient / curvature if curvature > 0 else 0.0


@inline
def compute_score(value: float, gradient: int, hessian: int, objective: NewtonObjective) -> float:
    """Return twice the objective decrease for a leaf with `value`, `gradient` and `hessian`."""
    sums = gradient * objective.gradient_unit, hessian * objective.hessian_unit
    return compute_float_score(value, sums[0], sums[1], objective.regularization)


@inline
def compute_float_score(
    value: float, gradient: float, hessian: float, regularization: Regularization
) -> float:
    """Like `compute_score`, for sums that are not quantized."""
    linear_term = gradient * value + regularization.reg_alpha * abs(value)
    return -(2 * linear_term + (hessian + regularization.reg_lambda) * value * value)


@inline
def compute_parent_score(node: np.void, objective: NewtonObjective) -> float:
    return compute_score(node["value"], node["gradient"], node["hessian"], objective)


@inline
def convert_score_to_gain(
    score_bits: int, parent_score: float, objective: NewtonObjective
) -> float:
    """Convert a score from `score_cuts` to the gain over `parent_score`, or 0 if negligible.

    For a constrained objective, the scores of `score_cuts` are already gains.
    """
    score = np.int64(score_bits).view(np.float64)
    if objective.is_unconstrained:
        return score - parent_score if score - parent_score > _GAIN_TOLERANCE * score else 0.0
    return score


@inline
def score_cuts(
    cumulative_sums: CumulativeSums,
    n_cuts: int,
    missing_left_sums: tuple[int, int],
    monotonic_sign: int,
    node: np.void,
    objective: NewtonObjective,
) -> int:
    """Write `n_cuts` scores to `cumulative_sums.scores` and return the maximum, as float64 bits.

    `missing_left_sums` is added to every left child. It is the (gradient, hessian) pair of the
    missing bin if missing values go left, and otherwise (0, 0). A cut that violates
    `min_child_weight` or `monotonic_sign` has a score of zero.
    """
    gradients = cumulative_sums.gradients
    hessians = cumulative_sums.hessians
    scores = cumulative_sums.scores
    total_gradient, total_hessian = node["gradient"], node["hessian"]
    min_hessian = compute_min_child_hessian(objective)
    best_score_bits = 0
    if objective.is_unconstrained:
        lane_max_bits = fill_vector(0)
        for cut in range(0, n_cuts, LANES):
            left_sums = (
                load_vector(gradients, cut) + missing_left_sums[0],
                load_vector(hessians, cut) + missing_left_sums[1],
            )
            right_sums = total_gradient - left_sums[0], total_hessian - left_sums[1]
            is_valid = (
                (left_sums[1] >= min_hessian)
                & (right_sums[1] >= min_hessian)
                & (n_cuts - cut > load_vector(LANE_INDICES, 0))
            )
            score_bits = bitcast_to_int64(
                _compute_unconstrained_scores(left_sums, right_sums, objective)
            )
            cut_scores = select_lanes(is_valid, score_bits, 0)
            store_vector(scores, cut, cut_scores)
            lane_max_bits = select_lanes(cut_scores > lane_max_bits, cut_scores, lane_max_bits)
        best_score_bits = reduce_max(lane_max_bits)
    else:
        parent_score = compute_parent_score(node, objective)
        for cut in range(np.uint64(n_cuts)):
            left_sums = gradients[cut] + missing_left_sums[0], hessians[cut] + missing_left_sums[1]
            right_sums = total_gradient - left_sums[0], total_hessian - left_sums[1]
            gain = _compute_constrained_gain(
                left_sums, right_sums, parent_score, monotonic_sign, node, objective
            )
            has_min_weight = min(left_sums[1], right_sums[1]) >= min_hessian
            scores[cut] = np.float64(gain).view(np.int64) if has_min_weight else 0
            best_score_bits = max(best_score_bits, scores[cut])
    return best_score_bits


@inline
def compute_min_child_hessian(objective: NewtonObjective) -> np.int64:
    """Return `min_child_weight` in quantized hessian units, at least 1."""
    quantized_weight = np.ceil(objective.regularization.min_child_weight / objective.hessian_unit)
    return np.int64(min(max(quantized_weight, 1.0), 2.0**62))


@inline
def _compute_unconstrained_scores(
    left_sums: tuple[Vector, Vector], right_sums: tuple[Vector, Vector], objective: NewtonObjective
) -> Vector:
    """Return the sum of gradient**2 / (hessian + reg_lambda) over both children, per lane."""
    left_gradient = convert_to_float64(left_sums[0]) * objective.gradient_unit
    right_gradient = convert_to_float64(right_sums[0]) * objective.gradient_unit
    reg_lambda = objective.regularization.reg_lambda
    left_curvature = convert_to_float64(left_sums[1]) * objective.hessian_unit + reg_lambda
    right_curvature = convert_to_float64(right_sums[1]) * objective.hessian_unit + reg_lambda
    # A common denominator requires one division instead of two, and division is slow.
    left_term = left_gradient * left_gradient * right_curvature
    right_term = right_gradient * right_gradient * left_curvature
    return (left_term + right_term) / (left_curvature * right_curvature)


@inline
def _compute_constrained_gain(
    left_sums: tuple[int, int],
    right_sums: tuple[int, int],
    parent_score: float,
    monotonic_sign: int,
    node: np.void,
    objective: NewtonObjective,
) -> float:
    """Return the gain of one cut, or 0 if it is negligible or violates `monotonic_sign`.

    The node's bounds can make a score negative, and `CumulativeSums.scores` must be non-negative,
    so this function returns the gain instead of the score.
    """
    left_value = compute_bounded_value(left_sums[0], left_sums[1], node, objective)
    right_value = compute_bounded_value(right_sums[0], right_sums[1], node, objective)
    score = compute_score(left_value, left_sums[0], left_sums[1], objective)
    score += compute_score(right_value, right_sums[0], right_sums[1], objective)
    has_gain = score - parent_score > _GAIN_TOLERANCE * abs(score)
    is_valid = has_gain & (monotonic_sign * (right_value - left_value) >= 0)
    return score - parent_score if is_valid & (left_value != right_value) else 0.0
