"""The level-by-level growth loop for all growth policies.

Leaf-wise growth does not need one pass over the data per leaf. Each iteration simulates best-first
growth over the nodes that have been searched so far. The simulation selects some splits whose
children do not exist yet, and all of those splits are applied as one level. New nodes only add
competing splits, so a split that one simulation rejects is never selected later. When a simulation
selects no new split, the selected splits form the best-first tree.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from dtrees.binning.bin_mapper import BinMapper
from dtrees.tree.column_sampler import ColumnSampler
from dtrees.tree.histogram_cache import HistogramCache
from dtrees.tree.nodes import NodeTable, select_best_first_splits
from dtrees.tree.partitioner import UNSPLIT
from dtrees.tree.sibling_subtraction import HistogramBatch

GrowPolicy = Literal["depthwise", "leafwise", "symmetric"]


class Splitter(Protocol):
    """Finds splits in histograms. Only the splitter interprets the histogram channels."""

    def iterate_column_batches(self) -> Iterable[Sequence[range] | None]:
        """Select each batch of columns in turn, and yield its bin ranges, or None for all bins."""

    def find_splits(
        self, nodes: np.ndarray, batch: HistogramBatch, column_mask: np.ndarray, thread_index: int
    ) -> dict[int, np.ndarray]:
        """Complete `batch`, and store the best split of each of its nodes with `needs_search`.

        `column_mask` has a row per node of `batch.node_range`, or one row for all. The sums of a
        root are first initialized from its histogram. Return the bin-to-branch table of each split
        on an unordered column, keyed by the node's index in `nodes`.
        """

    def initialize_children(self, nodes: np.ndarray, first_child: int) -> None:
        """Initialize the new nodes `nodes[first_child:]` from their parents' splits."""


@dataclass(frozen=True)
class TreeGrower:
    """Grows trees one level at a time under a growth policy and its depth and leaf limits."""

    policy: GrowPolicy
    max_depth: int | None
    max_leaves: int | None
    column_sampler: ColumnSampler

    def grow_from_histograms(
        self,
        node_table: NodeTable,
        histogram_cache: HistogramCache,
        splitter: Splitter,
        bin_mapper: BinMapper,
    ) -> np.ndarray:
        """Like `grow_levels`, but search each node of `histogram_cache` with `splitter`."""
        sample_columns = self.column_sampler.make_mask_function(node_table, bin_mapper)
        branches_by_node: dict[int, np.ndarray] = {}

        def search_batch(batch: HistogramBatch, thread_index: int) -> None:
            mask = sample_columns(batch)
            if branches := splitter.find_splits(node_table.nodes, batch, mask, thread_index):
                branches_by_node.update(branches)

        def search_frontier() -> None:
            should_cache = node_table.depth + 1 != self.max_depth
            for bin_ranges in splitter.iterate_column_batches():
                histogram_cache.for_each_batch(search_batch, bin_ranges, should_cache=should_cache)
            for node in sorted(branches_by_node):
                branches = branches_by_node.pop(node)
                # A later batch of columns may have replaced a split on an unordered column.
                if not bin_mapper.layout.columns["is_ordered"][node_table.nodes["column"][node]]:
                    node_table.add_branches(node, branches)

        return self.grow_levels(node_table, search_frontier, splitter.initialize_children)

    def grow_levels(
        self,
        node_table: NodeTable,
        search_frontier: Callable[[], None],
        initialize_children: Callable[[np.ndarray, int], None],
    ) -> np.ndarray:
        """Grow the trees of `node_table`, and return a mask of the nodes that are split.

        Leaf-wise growth may apply a split and later deselect it in favor of a split with a higher
        gain. Deselected splits remain in `node_table`, but the mask excludes them.
        """
        while node_table.depth != self.max_depth:
            search_frontier()
            if not self._split_frontier(node_table):
                break
            initialize_children(node_table.nodes, node_table.frontier.start)
        if self.policy == "leafwise" and self.max_leaves:
            return select_best_first_splits(
                node_table.nodes, node_table.splits, node_table.level_ends[0], self.max_leaves
            )
        return node_table.splits["column"] != UNSPLIT

    def compute_max_leaves(self, n_rows: int) -> int:
        """Return an upper bound on the number of leaves of a binary tree."""
        return min(n_rows, 2 ** min(self.max_depth or 40, 40), self.max_leaves or n_rows)

    def compute_max_level_width(self, n_rows: int) -> int:
        """Return an upper bound on the number of nodes searched per level of a binary tree."""
        depth_bound = 2 ** min(self.max_depth - 1, 40) if self.max_depth else n_rows
        return min(n_rows, depth_bound, 2 * (self.max_leaves or n_rows))

    def _split_frontier(self, node_table: NodeTable) -> bool:
        """Apply the frontier's splits that `max_leaves` allows, and return whether any exist."""
        if self.max_leaves is None:
            return node_table.split_nodes()
        if self.policy != "leafwise":
            return node_table.split_nodes(_apply_leaf_limit(self.max_leaves, node_table))
        nodes, splits, n_trees = node_table.nodes, node_table.splits, node_table.level_ends[0]
        is_selected = select_best_first_splits(nodes, splits, n_trees, self.max_leaves)
        return node_table.split_nodes(is_selected)


def _apply_leaf_limit(max_leaves: int, node_table: NodeTable) -> np.ndarray:
    """Return a mask of the frontier's best splits that keep each tree within `max_leaves`."""
    nodes, start = node_table.nodes, node_table.frontier.start
    parents = start + np.flatnonzero(nodes["column"][start:] != UNSPLIT)
    is_leaf, is_selected = node_table.splits["column"] == UNSPLIT, np.zeros(len(nodes), bool)
    for tree, n_leaves in enumerate(np.bincount(nodes["tree"][is_leaf])):
        candidates = parents[nodes["tree"][parents] == tree]
        candidates = candidates[np.argsort(-nodes["gain"][candidates], kind="stable")]
        leaf_counts = n_leaves + np.cumsum(nodes["n_children"][candidates] - 1)
        is_selected[candidates] = leaf_counts <= max_leaves
    return is_selected
