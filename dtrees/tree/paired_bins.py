"""The gain penalty of a set split on a column with two bins per category.

The best subset of k categories has a gain of about 0.64 * k times the dispersion of the gradients,
even if the categories are unrelated to the target. A column with paired bins stores the rows of
category i in bin 2 * i or 2 * i + 1, depending on the parity of their cross-fitting fold. The
differences within the pairs estimate the dispersion in each node. The estimate needs no row counts,
and accounts for weights, row sampling, and rows that are copies or belong to one group.
"""

import numpy as np

from dtrees.tree.gradient_gain import NewtonObjective, read_bin_sums
from dtrees_storage.jit import kernel


@kernel
def merge_bin_pairs(
    bins: np.ndarray,
    n_pairs: int,
    n_channels: int,
    node: np.void,
    objective: NewtonObjective,
    penalty_factor: float,
    merged_bins: np.ndarray,
) -> float:
    """Write the sum of each pair of `bins` to `merged_bins`, and return the gain penalty.

    The penalty is `penalty_factor` times an upper bound on the dispersion, for each non-empty pair
    after the first.

    `bins` is (2 * n_pairs * n_channels,) and `merged_bins` is (n_pairs * n_channels,). Return inf,
    without writing `merged_bins`, if no pair has two non-empty bins, or if even a split into single
    categories would gain no more than the penalty.
    """
    node_ratio = node["gradient"] / max(node["hessian"], 1)
    between_squares = within_squares = 0.0
    n_occupied = n_complete = 0
    for pair in range(n_pairs):
        even_gradient, even_hessian = read_bin_sums(bins, 2 * pair, n_channels)
        odd_gradient, odd_hessian = read_bin_sums(bins, 2 * pair + 1, n_channels)
        hessian = np.float64(even_hessian + odd_hessian)
        if not hessian:
            continue
        deviation = even_gradient + odd_gradient - node_ratio * hessian
        between_squares += deviation * deviation / hessian
        n_occupied += 1
        contrast = np.float64(even_gradient) * odd_hessian - np.float64(odd_gradient) * even_hessian
        hessian_product = np.float64(even_hessian) * odd_hessian
        is_complete = hessian_product > 0
        within_squares += is_complete * contrast * contrast / (max(hessian_product, 1.0) * hessian)
        n_complete += is_complete
    if not n_complete:
        return np.inf
    # An estimate from few pairs is imprecise, and the search would favor the nodes where it is low.
    error_factor = 1 + 1 / np.sqrt(n_complete)
    dispersion_bound = within_squares / n_complete * error_factor * error_factor * error_factor
    penalty = penalty_factor * (n_occupied - 1) * dispersion_bound
    if between_squares <= penalty:
        return np.inf
    for pair in range(n_pairs):
        for channel in range(n_channels):
            even_index = 2 * pair * n_channels + channel
            pair_sum = bins[even_index] + bins[even_index + n_channels]
            merged_bins[pair * n_channels + channel] = pair_sum
    return penalty * objective.gradient_unit / objective.hessian_unit * objective.gradient_unit
