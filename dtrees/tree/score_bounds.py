"""Cheap upper bounds on the split scores of sparse columns, by which the search skips most of them.

A skipped column cannot have the best split, so the bounds do not affect the model.

One child of a split on a sparse column contains only bins other than the default bin. A column
whose other bins are lighter than `min_child_weight` therefore has no valid split. Otherwise, by the
Cauchy-Schwarz inequality, no split scores more than giving every bin its own leaf.
"""

from typing import NamedTuple

import numpy as np

from dtrees.numerics.intrinsics import allocate_on_stack
from dtrees.tree.column_batches import ColumnBatch
from dtrees.tree.extra_sums import read_component
from dtrees.tree.gradient_gain import NewtonObjective, compute_min_child_hessian, read_bin_sums
from dtrees_storage.jit import inline, kernel

#: Above this bin count, a bound is too loose to be worth computing.
_MAX_BOUNDED_BINS = 40
_CHUNK_BINS = 1024
#: Exceeds the relative rounding error of a score and of its bound.
_ROUNDING_FACTOR = 1 + 2.0**-30
#: Added to a hessian, so that an empty bin has a score of 0 instead of NaN.
_TINY = 2.0**-500


class BinFormat(NamedTuple):
    """The sums in a bin, as described in `dtrees.tree.extra_sums`."""

    n_channels: int
    n_pairs: int
    n_extra_gradients: int


@kernel
def bound_sparse_columns(
    histogram: np.ndarray,
    node_sums: np.ndarray,
    column_mask: np.ndarray,
    batch: ColumnBatch,
    bin_format: BinFormat,
    objective: NewtonObjective,
    columns: np.ndarray,
    bounds: np.ndarray,
) -> int:
    """List the sparse columns in `column_mask` that may have a valid split, and return their count.

    `columns` receives their indices, and `bounds` an upper bound on the scores that each has under
    an unconstrained objective. The default bins of `histogram` must be zero.
    """
    bin_size, ends = bin_format.n_channels * bin_format.n_pairs, batch.sparse_ends
    if not len(ends):
        return 0
    sparse_bins = histogram[len(histogram) - ends[-1] * bin_size :]
    min_hessian = compute_min_child_hessian(objective)
    n_splittable = _find_splittable_columns(sparse_bins, ends, bin_format, min_hessian, columns)
    n_columns = 0
    for position in columns[:n_splittable]:
        column, start = batch.sparse_columns[position], ends[position - 1] if position else 0
        if column_mask[column]:
            bins, n_bins, bound = sparse_bins[start * bin_size :], ends[position] - start, np.inf
            if n_bins <= _MAX_BOUNDED_BINS:
                bound = _bound_column(bins, n_bins, node_sums, bin_format, objective)
            columns[n_columns], bounds[n_columns] = column, bound
            n_columns += 1
    return n_columns


@inline
def _find_splittable_columns(
    bins: np.ndarray,
    ends: np.ndarray,
    bin_format: BinFormat,
    min_hessian: int,
    positions: np.ndarray,
) -> int:
    """List the `positions` in `ends` of the columns whose hessians sum to at least `min_hessian`.

    Return their count. Prefix sums avoid a loop of unpredictable length for each column.
    """
    stride = np.uint64(bin_format.n_channels * bin_format.n_pairs)
    hessians = bins[bin_format.n_channels - 1 :]
    hessian_mask = 2**32 - 1 if bin_format.n_channels == 1 else -1
    prefix_sums, position, n_splittable = (
        allocate_on_stack(_CHUNK_BINS, np.int64),
        np.uint64(0),
        np.uint64(0),
    )
    running_sum = previous_sum = 0
    for start in range(0, ends[-1], _CHUNK_BINS):
        stop = min(start + _CHUNK_BINS, ends[-1])
        chunk = hessians[np.uint64(start) * stride :]
        for index in range(np.uint64(stop - start)):
            running_sum += chunk[index * stride]
            prefix_sums[index] = running_sum
        while position < len(ends) and ends[position] <= stop:
            prefix_sum = prefix_sums[ends[position] - 1 - start]
            positions[n_splittable] = position
            n_splittable += np.uint64((prefix_sum - previous_sum) & hessian_mask >= min_hessian)
            position, previous_sum = position + np.uint64(1), prefix_sum
    return int(np.int64(n_splittable))


@inline
def _bound_column(
    bins: np.ndarray,
    n_bins: int,
    node_sums: np.ndarray,
    bin_format: BinFormat,
    objective: NewtonObjective,
) -> float:
    """Return the bound on one column's scores."""
    n_channels, n_pairs, n_extra_gradients = bin_format
    node_gradient, node_hessian = read_bin_sums(node_sums, 0, n_channels)
    default_gradient, default_hessian, bound = node_gradient, node_hessian, 0.0
    for index in range(n_bins):
        gradient, hessian = read_bin_sums(bins, index * n_pairs, n_channels)
        default_gradient, default_hessian = default_gradient - gradient, default_hessian - hessian
        bound += np.float64(gradient) * gradient / (hessian + _TINY)
    penalty = objective.regularization.reg_lambda / objective.hessian_unit + _TINY
    bound += np.float64(default_gradient) * default_gradient / (default_hessian + penalty)
    parent_score = 0.0
    for component in range(2, 2 + n_extra_gradients):
        default_gradient = read_component(node_sums, 0, component, n_channels, n_pairs)
        parent_score += np.float64(default_gradient) * default_gradient / (node_hessian + penalty)
        for index in range(n_bins):
            gradient = read_component(bins, index, component, n_channels, n_pairs)
            hessian = read_bin_sums(bins, index * n_pairs, n_channels)[1]
            default_gradient -= gradient
            bound += np.float64(gradient) * gradient / (hessian + _TINY)
        bound += np.float64(default_gradient) * default_gradient / (default_hessian + penalty)
    unit = objective.gradient_unit / objective.hessian_unit * objective.gradient_unit
    return (bound * _ROUNDING_FACTOR - parent_score) * unit
