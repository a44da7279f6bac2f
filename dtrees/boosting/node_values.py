"""The values of a grown tree's nodes: refitting, pruning, smoothing and monotonic constraints.

`values`, `gradients` and `hessians` are (leaf width, nodes), where row i of a node belongs to
output `tree * leaf_width + i`. `penalties` is (outputs, regularization fields). `nodes`, `splits`
and `is_split` are (nodes,), and parents precede their children.
"""

from itertools import pairwise

import numpy as np

from dtrees.tree.gradient_gain import compute_float_score, compute_newton_value, get_regularization
from dtrees.tree.nodes import NodeTable
from dtrees.tree.partitioner import UNSPLIT
from dtrees_storage.jit import kernel


@kernel
def compute_newton_values(
    nodes: np.ndarray,
    splits: np.ndarray,
    gradients: np.ndarray,
    hessians: np.ndarray,
    penalties: np.ndarray,
    values: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Fill `values` with regularized Newton steps, and add their scores to (nodes,) `scores`.

    `gradients` and `hessians` contain the sums of the leaves on entry, and of all nodes on return.
    """
    for row in range(len(values)):
        gradient_sums, hessian_sums = gradients[row], hessians[row]
        for index in range(len(nodes) - 1, -1, -1):
            regularization = get_regularization(penalties, nodes[index].tree * len(values) + row)
            if splits[index].column != UNSPLIT:
                left = splits[index].child
                gradient_sums[index] = gradient_sums[left] + gradient_sums[left + 1]
                hessian_sums[index] = hessian_sums[left] + hessian_sums[left + 1]
            gradient, hessian = gradient_sums[index], hessian_sums[index]
            value = compute_newton_value(gradient, hessian, regularization)
            max_step = regularization.max_delta_step
            values[row, index] = value = min(max(value, -max_step), max_step)
            scores[index] += compute_float_score(value, gradient, hessian, regularization)


@kernel
def refit_nodes(
    nodes: np.ndarray,
    splits: np.ndarray,
    is_split: np.ndarray,
    hessians: np.ndarray,
    scores: np.ndarray,
    penalties: np.ndarray,
    is_symmetric: bool,
) -> None:
    """Recompute the nodes' covers and gains, after `compute_newton_values` on all rows.

    A node's cover is the mean of its hessian sums. A split is removed from `is_split` if a child's
    cover violates `min_child_weight`, or if no split of its subtree has a gain above `gamma`. A
    symmetric tree keeps all splits, with a gain of 0 where `min_child_weight` is violated.
    """
    for index in range(len(nodes) - 1, -1, -1):
        node, left, hessian_sum = nodes[index], splits[index].child, 0.0
        for row in range(len(hessians)):
            hessian_sum += hessians[row, index]
        node.weight = hessian_sum / len(hessians)
        if not is_split[index]:
            continue
        regularization = get_regularization(penalties, node.tree)
        gain = -scores[index] + scores[left] + scores[left + 1]
        min_hessian = min(nodes[left].weight, nodes[left + 1].weight)
        has_min_weight = min_hessian > 0 and min_hessian >= regularization.min_child_weight
        node.gain = max(gain, 0.0) if has_min_weight else 0.0
        has_gain = gain > regularization.gamma or is_split[left] or is_split[left + 1]
        # The rounding error of one output's score can exceed the gain of a much smaller output.
        has_gain |= len(hessians) > 1 and regularization.gamma == 0
        is_split[index] = is_symmetric or (has_min_weight and has_gain)
    for index in range(len(nodes)):
        if nodes[index].parent >= 0:
            is_split[index] &= is_split[nodes[index].parent]


def merge_symmetric_leaves(
    node_table: NodeTable, values: np.ndarray, gammas: float | np.ndarray
) -> None:
    """Give the children of each split without gain their parent's values, after `refit_nodes`.

    The gains of a level are first set to 0, unless their total or that of a deeper level exceeds
    the tree's element of `gammas`.
    """
    nodes, n_trees = node_table.nodes, node_table.level_ends[0]
    levels = [slice(start, stop) for start, stop in pairwise([0, *node_table.level_ends])]
    gains, has_gain = nodes["gain"], np.zeros(n_trees, bool)
    gains[node_table.splits["column"] == UNSPLIT] = 0
    for level in reversed(levels):
        has_gain |= np.bincount(nodes["tree"][level], gains[level], n_trees) > gammas
        gains[level] *= has_gain[nodes["tree"][level]]
    for level in levels[1:]:
        parents = nodes["parent"][level]
        values[:, level] = np.where(gains[parents] > 0, values[:, level], values[:, parents])


@kernel
def average_children(
    nodes: np.ndarray, splits: np.ndarray, is_split: np.ndarray, values: np.ndarray
) -> None:
    """Set the values of each split node to the means of its children's, weighted by cover."""
    for index in range(len(nodes) - 1, -1, -1):
        if is_split[index]:
            left, weight = splits[index].child, nodes[index].weight
            left_fraction = nodes[left].weight / weight if weight else 0.5
            for row in range(len(values)):
                left_term = left_fraction * values[row, left]
                values[row, index] = left_term + (1 - left_fraction) * values[row, left + 1]


@kernel
def smooth_paths(
    nodes: np.ndarray, relative_smoothing: float, values: np.ndarray, smoothed_values: np.ndarray
) -> None:
    """Fill `smoothed_values` by hierarchical shrinkage (Agarwal et al., 2022).

    The difference between a child's value and its parent's is divided by
    `1 + relative_smoothing / fraction`, where `fraction` is the parent's fraction of the cover.
    """
    for index in range(len(nodes)):
        parent = nodes[index].parent
        if parent < 0:
            for row in range(len(values)):
                smoothed_values[row, index] = values[row, index]
            continue
        cover, root_cover = nodes[parent].weight, nodes[nodes[index].tree].weight
        factor = cover / (cover + relative_smoothing * root_cover) if cover > 0 else 0.0
        for row in range(len(values)):
            difference = values[row, index] - values[row, parent]
            smoothed_values[row, index] = smoothed_values[row, parent] + factor * difference


@kernel
def enforce_monotonic_constraints(
    nodes: np.ndarray, splits: np.ndarray, constraints: np.ndarray, values: np.ndarray
) -> None:
    """Clip the (nodes,) `values` of scalar leaves to satisfy the (columns,) `constraints`.

    Bounds propagate top-down: a split on a constrained column bounds both children by the midpoint
    of their values.
    """
    for index in range(len(nodes)):
        node = nodes[index]
        if node.parent < 0:
            node.lower_bound, node.upper_bound = -np.inf, np.inf
        values[index] = min(max(values[index], node.lower_bound), node.upper_bound)
        if splits[index].column != UNSPLIT:
            left_index = splits[index].child
            left, right = nodes[left_index], nodes[left_index + 1]
            midpoint = (values[left_index] + values[left_index + 1]) / 2
            midpoint = min(max(midpoint, node.lower_bound), node.upper_bound)
            direction = constraints[splits[index].column]
            left.lower_bound = midpoint if direction < 0 else node.lower_bound
            left.upper_bound = midpoint if direction > 0 else node.upper_bound
            right.lower_bound = midpoint if direction > 0 else node.lower_bound
            right.upper_bound = midpoint if direction < 0 else node.upper_bound


def drop_zero_gain_splits(node_table: NodeTable, is_split: np.ndarray) -> np.ndarray:
    """Return `is_split`, with False for each node whose subtree has no split of positive gain.

    A symmetric tree has such nodes, because it applies one split to every node of a level.
    """
    has_gain = is_split & (node_table.nodes["gain"] > 0)
    for start, stop in reversed(list(pairwise(node_table.level_ends))):
        has_gain[node_table.nodes["parent"][start:stop][has_gain[start:stop]]] = True
    return has_gain


def map_pruned_nodes(nodes: np.ndarray, is_split: np.ndarray) -> np.ndarray:
    """Map each pruned node to the leaf that replaces it, and every other node to itself."""
    retained_ancestors = np.arange(len(nodes))
    _fill_retained_ancestors(nodes, is_split, retained_ancestors)
    return retained_ancestors


@kernel
def _fill_retained_ancestors(
    nodes: np.ndarray, is_split: np.ndarray, retained_ancestors: np.ndarray
) -> None:
    """Set the `retained_ancestors` entry of each pruned node to the leaf that replaces the node.

    All arrays are (nodes,), and parents precede their children.
    """
    for index in range(len(nodes)):
        parent = nodes[index].parent
        if parent >= 0 and not is_split[parent]:
            retained_ancestors[index] = retained_ancestors[parent]


@kernel
def export_nodes(
    nodes: np.ndarray,
    retained_ancestors: np.ndarray,
    values: np.ndarray,
    factors: tuple[float, float],
    shrunk_values: np.ndarray,
    tree_indices: np.ndarray,
    covers: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Fill the last four arrays for a `RoundResult`. `factors` is (learning rate, weight unit).

    A pruned node has the tree index -1, and the values of the leaf that replaces it.
    """
    learning_rate, weight_unit = factors
    for index in range(len(nodes)):
        node, ancestor = nodes[index], retained_ancestors[index]
        tree_indices[index] = node.tree if ancestor == index else -1
        covers[index], gains[index] = node.weight * weight_unit, node.gain * weight_unit
        for row in range(len(values)):
            shrunk_values[row, index] = learning_rate * values[row, ancestor]
