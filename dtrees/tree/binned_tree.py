"""An impurity tree that splits on bin indices, its pruning, and its conversion to a model tree.

A tree is pruned to a maximum leaf count in best-first order, or by minimal cost-complexity pruning
(Breiman et al., 1984).
"""

import heapq
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dtrees.model.tree import Tree
from dtrees.tree.criteria import SUMS, WEIGHT, ImpuritySplitParams, TreeParams, find_pure_class
from dtrees.tree.nodes import TreeConverter, select_best_first_splits
from dtrees.tree.partitioner import SPLIT, UNSPLIT, SplitTable
from dtrees_storage.jit import frequent_kernel, inline, kernel

#: A node of a `BinnedTree`. Its leading fields are a SPLIT record.
BINNED_NODE = np.dtype(
    [
        *SPLIT.descr,
        ("n_children", np.int32),
        ("sums_index", np.int32),  # Row of `BinnedTree.sums`, or -1 - class index for a pure node.
        ("weight", np.float64),
        ("gain", np.float64),
    ]
)

#: `prune_by_cost` multiplies `ccp_alpha` by this factor. `compute_pruning_path` reads gains that
#: were rounded to float32, and each alpha that it returns must still prune its subtree.
_ALPHA_ROUNDING_FACTOR = 1 + 2.0**-21


@dataclass(frozen=True)
class BinnedTree:
    """A tree of `BINNED_NODE` records. Node 0 is the root, and parents precede their children."""

    nodes: np.ndarray
    branches: np.ndarray
    #: Each row holds one node's channel sums, and is selected by the node's `sums_index`. Internal
    #: nodes are only guaranteed to have a row if the tree will be pruned.
    sums: np.ndarray

    def to_split_table(self) -> SplitTable:
        node_bytes = self.nodes.view(np.uint8).reshape(len(self.nodes), -1)
        splits = node_bytes[:, : SPLIT.itemsize].copy().view(SPLIT)[:, 0]
        return SplitTable(splits, self.branches, (1, len(splits)))

    def renumber_nodes(self, is_split: np.ndarray | None = None) -> BinnedTree:
        """Order the nodes breadth-first, keeping only the splits that `is_split` selects."""
        is_split = self.nodes["column"] != UNSPLIT if is_split is None else is_split
        nodes = np.empty_like(self.nodes)
        n_nodes = _renumber_breadth_first(self.nodes, is_split, nodes)
        return BinnedTree(nodes[:n_nodes], self.branches, self.sums)

    def to_tree(
        self, converter: TreeConverter, params: ImpuritySplitParams, uses_hard_voting: bool
    ) -> Tree:
        """Convert a tree in breadth-first order to a model tree.

        With `uses_hard_voting`, each leaf predicts probability 1 for its majority class.
        """
        nodes, splits = self.nodes, np.empty(len(self.nodes), SPLIT)
        n_classes = params.n_outputs * params.is_classifier
        n_value_rows = min(len(nodes), n_classes + len(self.sums) * (not uses_hard_voting))
        values = np.zeros((n_value_rows, params.n_outputs))
        class_rows = np.empty(n_classes, np.int64)
        n_value_rows = _fill_splits_and_values(
            nodes, self.sums, params, uses_hard_voting, class_rows, splits, values
        )
        values = values[:n_value_rows].copy()
        return converter.convert_tree(splits, self.branches, values, nodes["weight"], nodes["gain"])


@frequent_kernel()
def _renumber_breadth_first(nodes: np.ndarray, is_split: np.ndarray, renumbered: np.ndarray) -> int:
    """Copy the reachable nodes to `renumbered` and return their count. Arrays are (n_nodes,)."""
    # Until a node is visited, its `child` field holds its old index.
    renumbered[0].child, index, n_enqueued = 0, 0, 1
    while index < n_enqueued:
        old_index = renumbered[index].child
        renumbered[index] = nodes[old_index]
        node = renumbered[index]
        if is_split[old_index]:
            for branch in range(node.n_children):
                renumbered[n_enqueued + branch].child = node.child + branch
            node.child = n_enqueued
            n_enqueued += node.n_children
        else:
            node.column = node.child = UNSPLIT
        index += 1
    return n_enqueued


@frequent_kernel()
def _fill_splits_and_values(
    nodes: np.ndarray,
    sums: np.ndarray,
    params: ImpuritySplitParams,
    uses_hard_voting: bool,
    class_rows: np.ndarray,
    splits: np.ndarray,
    values: np.ndarray,
) -> int:
    """Fill `splits` and the leaf means `values` (max_rows, n_outputs). Return the rows used.

    Each leaf's `child` in `splits` is its row of `values`. Leaves that predict a single class share
    one row, which is recorded in the workspace `class_rows` (n_classes,).
    """
    n_value_rows = 0
    for class_index in range(len(class_rows)):
        class_rows[class_index] = -1
    for index in range(len(nodes)):
        node, split = nodes[index], splits[index]
        split.column, split.child = node.column, node.child
        split.cut, split.missing_branch = node.cut, node.missing_branch
        if node.column != UNSPLIT:
            continue
        sums_index = node.sums_index
        class_index = (
            -1 - sums_index
            if sums_index < 0
            else _find_leaf_class(sums[sums_index], params, uses_hard_voting)
        )
        if class_index >= 0 and class_rows[class_index] >= 0:
            split.child = class_rows[class_index]
            continue
        if class_index >= 0:
            class_rows[class_index], values[n_value_rows, class_index] = n_value_rows, 1.0
        else:
            for output in range(params.n_outputs):
                quantized_mean = sums[sums_index, SUMS + output] / sums[sums_index, WEIGHT]
                values[n_value_rows, output] = (
                    quantized_mean * params.dequantization_factors[SUMS + output]
                )
        split.child = n_value_rows
        n_value_rows += 1
    return n_value_rows


@inline
def _find_leaf_class(
    node_sums: np.ndarray, params: ImpuritySplitParams, uses_hard_voting: bool
) -> int:
    """Return the class that the leaf predicts with probability 1, or -1 if there is none."""
    if not uses_hard_voting:
        return find_pure_class(node_sums, params.n_outputs) if params.is_classifier else -1
    majority_class = 0
    for class_index in range(params.n_outputs):
        majority_class = (
            class_index
            if node_sums[SUMS + class_index] > node_sums[SUMS + majority_class]
            else majority_class
        )
    return majority_class


def prune_tree(tree: BinnedTree, params: TreeParams) -> BinnedTree:
    """Apply `max_leaf_nodes` and `ccp_alpha`, and return the tree in breadth-first order."""
    tree = tree.renumber_nodes()
    if params.max_leaf_nodes:
        is_split = select_best_first_splits(tree.nodes, tree.nodes, 1, params.max_leaf_nodes)
        tree = tree.renumber_nodes(is_split)
    return prune_by_cost(tree, params.ccp_alpha, tree.nodes["weight"][0])[0]


def prune_by_cost(
    tree: BinnedTree,
    ccp_alpha: float,
    total_weight: float,
    net_gains_by_leaf: Mapping[int, float] | None = None,
) -> tuple[BinnedTree, float]:
    """Apply `ccp_alpha` to a breadth-first part of a tree whose root has `total_weight`.

    Return the pruned part and its net gain. `net_gains_by_leaf` has the net gains of the subtrees
    that will replace leaves of the part.
    """
    if not ccp_alpha:
        return tree, 0.0
    subtree_gains = np.zeros(len(tree.nodes))
    if net_gains_by_leaf:
        subtree_gains[list(net_gains_by_leaf)] = list(net_gains_by_leaf.values())
    leaf_cost = ccp_alpha * _ALPHA_ROUNDING_FACTOR * total_weight
    _compute_subtree_gains(tree.nodes, leaf_cost, subtree_gains)
    is_split = (subtree_gains > 0) & (tree.nodes["column"] != UNSPLIT)
    return tree.renumber_nodes(is_split), float(subtree_gains[0])


@kernel
def _compute_subtree_gains(nodes: np.ndarray, leaf_cost: float, subtree_gains: np.ndarray) -> None:
    """Write each node's maximum net gain over all prunings of its subtree to `subtree_gains`.

    The net gain is the sum of the split gains minus `leaf_cost` per added leaf. It is 0 for a node
    that should become a leaf.
    """
    for index in range(len(nodes) - 1, -1, -1):
        node = nodes[index]
        if node.column != UNSPLIT:
            net_gain = node.gain - leaf_cost * (node.n_children - 1)
            for child in range(node.child, node.child + node.n_children):
                net_gain += subtree_gains[child]
            subtree_gains[index] = max(net_gain, 0.0)


def compute_pruning_path(tree: Tree, root_impurity: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the effective alphas, ascending from 0, and the total leaf impurity at each."""
    gains, n_children = tree.gain / np.float64(tree.weight[0]), tree.count_children()
    # Per node, a heap with one (-alpha, gain, n_pruned_leaves) entry for each group of splits in
    # its subtree that is pruned at the same alpha. Pruning a group reduces the tree's leaf count by
    # `n_pruned_leaves`.
    heaps: dict[int, list[tuple[float, float, int]]] = {}
    for node in np.flatnonzero(n_children)[::-1].tolist():
        children = range(tree.child[node], tree.child[node] + n_children[node])
        child_heaps = [heaps.pop(child, []) for child in children]
        heap, *smaller_heaps = sorted(child_heaps, key=len, reverse=True)
        for group in (group for smaller_heap in smaller_heaps for group in smaller_heap):
            heapq.heappush(heap, group)
        gain, n_pruned_leaves = float(gains[node]), len(children) - 1
        while heap and -heap[0][0] >= gain / n_pruned_leaves:
            _, group_gain, group_pruned_leaves = heapq.heappop(heap)
            gain, n_pruned_leaves = gain + group_gain, n_pruned_leaves + group_pruned_leaves
        heapq.heappush(heap, (-gain / n_pruned_leaves, gain, n_pruned_leaves))
        heaps[node] = heap
    groups = np.array([(0, 0, 0), *sorted(heaps.get(0, []), reverse=True)], float)
    pruned_gain = np.cumsum(groups[:, 1])
    return np.abs(groups[:, 0]), np.maximum(root_impurity - pruned_gain[-1] + pruned_gain, 0)
