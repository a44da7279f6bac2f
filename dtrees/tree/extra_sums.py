"""The sums that a histogram bin may have after its gradient and hessian, and their split scores.

A bin consists of pairs of quantized sums, each in the format that `gradient_gain` describes:

    component  0         1        2 ... 1 + n_gradients    2 + n_gradients
    sum        gradient  hessian  further gradients        row count, if `min_rows` > 1

A tree with vector leaves has further gradients, which share the hessian and the scale of the
first gradient. Components of zeros pad the number of pairs to a power of two.
"""

from typing import NamedTuple

import numpy as np

from dtrees.tree.gradient_gain import (
    CumulativeSums,
    NewtonObjective,
    compute_min_child_hessian,
)
from dtrees_storage.jit import inline, kernel


class ExtraSums(NamedTuple):
    """Describes the components of a bin after the first pair."""

    #: An even number, so that the row count starts a pair.
    n_gradients: int = 0
    #: The minimum row count of a child.
    min_rows: int = 1

    @property
    def n_pairs(self) -> int:
        n_extra_pairs = self.n_gradients // 2 + (self.min_rows > 1)
        return 1 << n_extra_pairs.bit_length()


class CutSequence(NamedTuple):
    """The cuts of one column. Cut i sends the groups of bins 0 to i to the left child."""

    #: The column's bins, with all pairs.
    bins: np.ndarray
    #: Group i is the `group_size` bins from `group_indices[i] * group_size` on.
    group_indices: np.ndarray
    group_size: int
    #: The index of the missing bin, or -1 if there is none.
    missing_bin: int
    missing_goes_left: int
    #: The number of int64 values per pair, and the number of pairs per bin.
    n_channels: int
    n_pairs: int


@inline
def copy_first_pairs(
    bins: np.ndarray, n_bins: int, n_channels: int, n_pairs: int, first_pairs: np.ndarray
) -> None:
    """Copy the gradient and hessian sums of `n_bins` bins to the start of `first_pairs`."""
    last_channel = np.uint64(n_channels - 1)
    for index in range(n_bins):
        source, target = np.uint64(index * n_channels * n_pairs), np.uint64(index * n_channels)
        first_pairs[target] = bins[source]
        first_pairs[target + last_channel] = bins[source + last_channel]


@kernel
def apply_extra_sums(
    cuts: CutSequence,
    extra_sums: ExtraSums,
    node_sums: np.ndarray,
    hessian_sums: tuple[int, int],
    objective: NewtonObjective,
    cumulative_sums: CumulativeSums,
    buffers: np.ndarray,
) -> int:
    """Update the scores of `score_cuts` in `cumulative_sums`, and return their maximum.

    The gains of the further gradients are added, for which `objective` must be unconstrained. A cut
    that leaves fewer than `min_rows` rows in a child gets a score of zero.

    node_sums     the node's sums, in the format of one bin
    hessian_sums  the quantized hessians of the node, and of the missing values that go left
    buffers       (3, at least n_cuts) float64
    """
    n_cuts = len(cuts.group_indices)
    scores = cumulative_sums.scores[:n_cuts].view(np.float64)
    left_sums, left_squares, right_squares = buffers[0][:n_cuts], buffers[1], buffers[2]
    if extra_sums.n_gradients:
        parent_square, unit = 0.0, objective.gradient_unit
        for cut in range(n_cuts):
            left_squares[cut] = right_squares[cut] = 0.0
        for component in range(2, 2 + extra_sums.n_gradients):
            _accumulate_component(cuts, component, left_sums)
            total = _read_component(node_sums, 0, component, cuts) * unit
            parent_square += total * total
            for cut in range(n_cuts):
                left = left_sums[cut] * unit
                left_squares[cut] += left * left
                right_squares[cut] += (total - left) * (total - left)
        _add_gains(buffers, parent_square, hessian_sums, objective, cumulative_sums, scores)
    if extra_sums.min_rows > 1:
        component = 2 + extra_sums.n_gradients
        # Bins outside the groups have no gradients. Their rows are not counted for either child.
        total_count = _accumulate_component(cuts, component, left_sums)
        for cut in range(n_cuts):
            if min(left_sums[cut], total_count - left_sums[cut]) < extra_sums.min_rows:
                scores[cut] = 0.0
    best_score_bits = 0
    for cut in range(n_cuts):
        best_score_bits = max(best_score_bits, cumulative_sums.scores[cut])
    return best_score_bits


@inline
def _add_gains(
    buffers: np.ndarray,
    parent_square: float,
    hessian_sums: tuple[int, int],
    objective: NewtonObjective,
    cumulative_sums: CumulativeSums,
    scores: np.ndarray,
) -> None:
    """Add the gains of the children's squared gradient norms, in rows 1 and 2 of `buffers`."""
    left_squares, right_squares, hessians = buffers[1], buffers[2], cumulative_sums.hessians
    reg_lambda, unit = objective.regularization.reg_lambda, objective.hessian_unit
    parent_score = parent_square / (hessian_sums[0] * unit + reg_lambda)
    min_hessian = compute_min_child_hessian(objective)
    for cut in range(len(scores)):
        left_hessian = hessians[cut] + hessian_sums[1]
        right_hessian = hessian_sums[0] - left_hessian
        left_curvature = left_hessian * unit + reg_lambda
        right_curvature = right_hessian * unit + reg_lambda
        numerator = left_squares[cut] * right_curvature + right_squares[cut] * left_curvature
        score = scores[cut] + (numerator / (left_curvature * right_curvature) - parent_score)
        is_valid = (left_hessian >= min_hessian) & (right_hessian >= min_hessian) & (score > 0)
        scores[cut] = score if is_valid else 0.0


@inline
def _accumulate_component(cuts: CutSequence, component: int, left_sums: np.ndarray) -> float:
    """Fill (n_cuts,) `left_sums`, and return the sum of all groups and the missing bin."""
    missing_sum = 0
    if cuts.missing_bin >= 0:
        missing_sum = _read_component(cuts.bins, cuts.missing_bin, component, cuts)
    running_sum = missing_sum * cuts.missing_goes_left
    for cut in range(len(left_sums)):
        first_bin = cuts.group_indices[cut] * cuts.group_size
        running_sum += _read_component(cuts.bins, first_bin, component, cuts)
        if cuts.group_size > 1:
            running_sum += _read_component(cuts.bins, first_bin + 1, component, cuts)
        left_sums[cut] = running_sum
    return np.float64(running_sum + missing_sum * (1 - cuts.missing_goes_left))


@inline
def _read_component(bins: np.ndarray, bin_index: int, component: int, cuts: CutSequence) -> int:
    return read_component(bins, bin_index, component, cuts.n_channels, cuts.n_pairs)


@inline
def read_component(
    bins: np.ndarray, bin_index: int, component: int, n_channels: int, n_pairs: int
) -> int:
    """Return a `component` after the first pair, of a bin with `n_pairs` of `n_channels` each."""
    if n_channels == 2:
        return bins[np.uint64(2 * bin_index * n_pairs + component)]
    pair = bins[np.uint64(bin_index * n_pairs + (component >> 1))]
    # Adding 2^31 undoes the borrow of a negative low half.
    return int(np.int64(np.int32(pair))) if component & 1 else (pair + 2**31) >> 32
