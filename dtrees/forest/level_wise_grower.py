"""Growth of a tree's top levels from histograms, with one or more passes per level."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BYTE_CODES, BinnedRows
from dtrees.binning.bin_mapper import BinMapper
from dtrees.forest.column_histograms import ColumnHistogramStep, compute_field_starts
from dtrees.forest.memory_plan import ForestMemoryPlan
from dtrees.forest.preparation import TreeSpec
from dtrees.tree.binned_tree import BINNED_NODE, BinnedTree
from dtrees.tree.column_sampler import ColumnSampler
from dtrees.tree.criteria import (
    COUNT,
    INVALID_SCORE,
    SUMS,
    WEIGHT,
    ImpuritySplitParams,
    ImpuritySplitWorkspace,
    is_splittable,
)
from dtrees.tree.grower import GrowPolicy, TreeGrower
from dtrees.tree.histogram_cache import HistogramCache, StepRunner
from dtrees.tree.impurity_splitter import (
    SplitResult,
    count_required_draws,
    draw_columns,
    find_split,
    search_histogram,
)
from dtrees.tree.nodes import NODE_FIELDS, NodeTable
from dtrees.tree.partitioner import SPLIT, UNSPLIT
from dtrees.tree.sibling_subtraction import HistogramBatch, complete_group, locate_histogram
from dtrees.tree.sparse_index import EMPTY_SPARSE_INDEX, SparseIndex
from dtrees_storage.jit import kernel

_LEVEL_WISE_NODE = np.dtype([*NODE_FIELDS, ("node_index", np.int64), ("depth", np.int64)])
#: A node whose sampled features are all constant samples this many times as many in the next pass.
_EXTRA_DRAW_FACTOR = 8
#: The rows, sparse index and samples for a search that reads only a histogram.
_NO_ROWS = (
    BinnedRows(np.zeros(0, np.uint8), np.zeros(0, np.uint32), np.zeros(0, np.uint32)),
    EMPTY_SPARSE_INDEX,
    np.zeros((0, SUMS), np.int64),
)


class SubtreeRoot(NamedTuple):
    """A node whose subtree is deferred to depth-first growth."""

    node_index: int
    path_hash: int
    depth: int
    n_rows: int


class LevelWiseGrower:
    """Grows trees from complete histograms, or from batches of columns if `plan` specifies so."""

    def __init__(
        self, runner: StepRunner, bin_mapper: BinMapper, plan: ForestMemoryPlan, n_tasks: int = 1
    ) -> None:
        """Use the histogram memory of one of `n_tasks` concurrent growers."""
        self._runner, self._bin_mapper, self._batch_bins = runner, bin_mapper, plan.batch_bins
        max_nodes_per_batch = max(2, plan.histogram_plan.max_nodes_per_batch // n_tasks)
        self._histogram_cache = HistogramCache(runner, bin_mapper.layout, max_nodes_per_batch)

    def grow_tree(
        self, spec: TreeSpec, max_subtree_rows: int
    ) -> tuple[BinnedTree, list[SubtreeRoot]]:
        """Return the top levels of a tree and the deferred nodes.

        A splittable node other than the root is deferred if it has at most `max_subtree_rows` rows.
        With `max_leaf_nodes`, no node is deferred, because the limit applies to the whole tree.
        Each node's `sums_index` is its index, and thus identifies it after pruning.
        """
        tree_params, bin_mapper = spec.tree_params, self._bin_mapper
        splitter = _LevelWiseSplitter(spec, 0 if tree_params.max_leaf_nodes else max_subtree_rows)
        policy: GrowPolicy = "leafwise" if tree_params.is_leafwise else "depthwise"
        column_sampler = ColumnSampler(len(bin_mapper.features))
        grower = TreeGrower(policy, None, tree_params.max_leaf_nodes, column_sampler)
        node_table = NodeTable(1, _LEVEL_WISE_NODE, spec.salt)
        if self._batch_bins:
            searcher = _BatchSearcher(
                self._runner, bin_mapper, self._batch_bins, splitter, node_table
            )
            is_split = grower.grow_levels(
                node_table, searcher.search_frontier, splitter.initialize_children
            )
        else:
            self._histogram_cache.reset_for_new_trees(node_table, spec.quantizer, None)
            is_split = grower.grow_from_histograms(
                node_table, self._histogram_cache, splitter, bin_mapper
            )
        split_table, nodes = node_table.to_split_table(), np.empty(len(is_split), BINNED_NODE)
        for name in SPLIT.names or ():
            nodes[name] = split_table.splits[name]
        for name in ("n_children", "weight", "gain"):
            nodes[name] = node_table.nodes[name]
        nodes["column"][~is_split], nodes["sums_index"] = UNSPLIT, np.arange(len(nodes))
        binned_tree = BinnedTree(nodes, split_table.branches, splitter.node_sums)
        return binned_tree, splitter.subtree_roots


class _LevelWiseSplitter:
    """Adapts the impurity split search to TreeGrower, and records each node's channel sums."""

    def __init__(self, spec: TreeSpec, max_subtree_rows: int) -> None:
        n_channels = spec.split_params.n_channels
        #: (nodes, channels). Empty until the root's histogram is built.
        self.node_sums = np.zeros((0, n_channels), np.int64)
        self.subtree_roots: list[SubtreeRoot] = []
        self.spec, self._max_subtree_rows = spec, max_subtree_rows
        self._split_workspaces: dict[int, ImpuritySplitWorkspace] = {}
        #: The children's sums of the splits that `record_split` stored, by node index.
        self._child_sums: dict[int, np.ndarray] = {}
        #: The same for the other splits, which are binary, as (frontier nodes, 2, channels).
        self._binary_child_sums = np.zeros((1, 2, n_channels), np.int64)

    def iterate_column_batches(self) -> tuple[None]:
        return (None,)

    def find_splits(
        self, nodes: np.ndarray, batch: HistogramBatch, column_mask: np.ndarray, thread_index: int
    ) -> dict[int, np.ndarray]:
        params, branch_tables = self.spec.split_params, {}
        if thread_index not in self._split_workspaces:
            self._split_workspaces[thread_index] = self.spec.create_split_workspace()
        workspace = self._split_workspaces[thread_index]
        if not len(self.node_sums):  # The first `BYTE_CODES` bins count every row exactly once.
            histogram = batch.built[nodes[0]["built_index"]]
            self.initialize_root(nodes, histogram.reshape(-1, params.n_channels)[:BYTE_CODES])
        arguments = batch, nodes, self.node_sums, self._binary_child_sums, params, workspace
        index = -1
        while (index := _search_nodes(*_NO_ROWS, *arguments, index + 1)) >= 0:
            branch_tables[index] = self._record_children(nodes[index], workspace)
        return branch_tables

    def count_draws(self, node_index: int) -> int:
        """Return the node's required draws. They are an upper bound until the root has its sums."""
        n_rows = int(self.node_sums[node_index][COUNT]) if len(self.node_sums) else 0
        max_features = self.spec.split_params.max_features
        return count_required_draws(n_rows, max_features, len(self.spec.candidates))

    def record_split(
        self, node: np.void, split: SplitResult, workspace: ImpuritySplitWorkspace
    ) -> np.ndarray | None:
        """Store the result of the last search in `node`, and return its branch table, if any."""
        for name in ("column", "cut", "missing_branch", "n_children", "gain"):
            node[name] = getattr(split, name)
        if split.column == UNSPLIT:
            return None
        branches = self._record_children(node, workspace)
        is_ordered = self.spec.split_params.bin_locations[split.column]["is_ordered"]
        return None if is_ordered else branches

    def _record_children(self, node: np.void, workspace: ImpuritySplitWorkspace) -> np.ndarray:
        """Store the children's sums of the last search, and return a copy of its branch table."""
        self._child_sums[node["node_index"]] = workspace.child_sums[: node["n_children"]].copy()
        n_bins = self.spec.split_params.bin_locations[node["column"]]["n_bins"]
        return workspace.branches[:n_bins].copy()

    def initialize_root(self, nodes: np.ndarray, bins: np.ndarray) -> None:
        """Initialize the root from (n_bins, n_channels) `bins` that count every row once."""
        self.node_sums = bins.sum(axis=0, keepdims=True)
        _initialize_nodes(nodes, self.node_sums, self.spec.split_params)

    def initialize_children(self, nodes: np.ndarray, first_child: int) -> None:
        children = nodes[first_child:]
        parents = np.ascontiguousarray(children["parent"])  # In ascending order.
        is_later_child = np.diff(parents, prepend=-1) == 0
        # The parents are in the last level, so their indices count from its end.
        child_sums = self._binary_child_sums[parents - first_child, is_later_child.astype(np.intp)]
        for parent, sums in self._child_sums.items():
            start, stop = parents.searchsorted([parent, parent + 1])
            child_sums[start:stop] = sums[: stop - start]
        self._child_sums.clear()
        self._binary_child_sums = np.zeros((len(children), 2, child_sums.shape[1]), np.int64)
        self.node_sums = np.concatenate([self.node_sums, child_sums])
        children["node_index"] = np.arange(first_child, len(nodes))
        children["depth"] = nodes[first_child - 1]["depth"] + 1
        _initialize_nodes(children, child_sums, self.spec.split_params)
        is_within_subtree_limit = child_sums[:, COUNT] <= self._max_subtree_rows
        for index in np.flatnonzero(children["needs_search"] & is_within_subtree_limit):
            node = children[index]
            node["needs_search"] = False
            fields = node["node_index"], node["path_hash"], node["depth"], child_sums[index, COUNT]
            self.subtree_roots.append(SubtreeRoot(*map(int, fields)))


@kernel
def _search_nodes(
    no_rows: BinnedRows,
    no_index: SparseIndex,
    no_samples: np.ndarray,
    batch: HistogramBatch,
    nodes: np.ndarray,
    node_sums: np.ndarray,
    child_sums: np.ndarray,
    params: ImpuritySplitParams,
    workspace: ImpuritySplitWorkspace,
    first_index: int,
) -> int:
    """Complete `batch`, and store the best split of its nodes from `first_index` on. Return -1.

    `node_sums` is (nodes, channels). The output `child_sums` is (frontier nodes, 2, channels).
    After a split on an unordered column, return the node's index instead, so that the caller can
    copy its variable-sized results from `workspace` and resume at the next index.
    """
    frontier_start = len(node_sums) - len(child_sums)
    for group in range(len(batch.groups)):
        start, stop = batch.groups[group, 0], batch.groups[group, 1]
        if start >= first_index:
            complete_group(batch, group, nodes)
        for index in range(max(start, first_index), stop):
            node, sums = nodes[index], node_sums[index]
            if not node.needs_search:
                continue
            histograms, row = locate_histogram(batch, node)
            n_candidates = len(workspace.candidates)
            # Slices of a constant length of 0 eliminate the code that reads samples.
            split = find_split(
                no_rows,
                no_index,
                no_samples[:0],
                histograms[row],
                sums[:0],
                sums,
                node.path_hash,
                count_required_draws(sums[COUNT], params.max_features, n_candidates),
                params,
                workspace,
            )
            node.column = split.column
            node.cut = split.cut
            node.missing_branch = split.missing_branch
            node.n_children = split.n_children
            node.gain = split.gain
            if split.column == UNSPLIT:
                continue
            if not params.bin_locations[split.column].is_ordered:
                return index
            for branch in range(2):
                for channel in range(len(sums)):
                    value = workspace.child_sums[branch, channel]
                    child_sums[index - frontier_start, branch, channel] = value
    return -1


@kernel
def _initialize_nodes(
    nodes: np.ndarray, node_sums: np.ndarray, params: ImpuritySplitParams
) -> None:
    """Set `weight` and `needs_search` of `nodes` from their (nodes, channels) `node_sums`."""
    for index in range(len(nodes)):
        nodes[index].weight = node_sums[index, WEIGHT] * params.weight_unit
        nodes[index].needs_search = is_splittable(node_sums[index], nodes[index].depth, params)


@dataclass
class _NodeSearch:
    """The state of a node's search after its first `n_drawn` sampled features."""

    node_index: int
    n_drawn: int = 0
    best_score: float = INVALID_SCORE
    has_varying_column: bool = False
    #: The branch table of the best split, if its column is unordered.
    branches: np.ndarray | None = None


class _BatchSearcher:
    """Searches each node's sampled columns in order, with at most `batch_bins` bins per pass."""

    def __init__(
        self,
        runner: StepRunner,
        bin_mapper: BinMapper,
        batch_bins: int,
        splitter: _LevelWiseSplitter,
        node_table: NodeTable,
    ) -> None:
        self._runner, self._layout, self._batch_bins = runner, bin_mapper.layout, batch_bins
        self._splitter, self._node_table, self._spec = splitter, node_table, splitter.spec
        self._workspace = splitter.spec.create_split_workspace()

    def search_frontier(self) -> None:
        node_table, quantizer = self._node_table, self._spec.quantizer
        needs_search = node_table.nodes["needs_search"]
        searches = [_NodeSearch(index) for index in node_table.frontier if needs_search[index]]
        pending, split_table = deque(searches), node_table.to_split_table()
        while pending:
            batch = self._take_batch(pending)
            columns_by_node = {search.node_index: columns for search, columns, _ in batch}
            sums = self._runner.sum(ColumnHistogramStep(quantizer, split_table, columns_by_node))
            for search, columns, field_starts in batch:
                histogram, sums = np.split(sums, [field_starts[-1] * quantizer.n_channels])
                if self._search_columns(search, columns, field_starts, histogram):
                    pending.append(search)
        for search in searches:
            if search.branches is not None:
                node_table.add_branches(search.node_index, search.branches)

    def _take_batch(
        self, pending: deque[_NodeSearch]
    ) -> list[tuple[_NodeSearch, np.ndarray, np.ndarray]]:
        """Remove searches from `pending`, and return them with their columns and field starts."""
        batch: list[tuple[_NodeSearch, np.ndarray, np.ndarray]] = []
        n_free_bins = self._batch_bins
        while pending:
            columns = self._draw_next_columns(pending[0])
            field_starts = compute_field_starts(self._layout, columns)
            n_columns = int(np.searchsorted(field_starts, n_free_bins, "right")) - 1
            if batch and n_columns < 1:
                break
            n_columns = max(1, n_columns)
            columns, field_starts = columns[:n_columns].copy(), field_starts[: n_columns + 1].copy()
            batch.append((pending.popleft(), columns, field_starts))
            n_free_bins -= field_starts[-1]
        return batch

    def _draw_next_columns(self, search: _NodeSearch) -> np.ndarray:
        candidates, end = self._workspace.candidates, self._splitter.count_draws(search.node_index)
        if search.n_drawn >= end:
            end = _EXTRA_DRAW_FACTOR * search.n_drawn
        columns = candidates[:end].copy()
        if self._spec.split_params.max_features:
            path_hash = self._node_table.nodes["path_hash"][search.node_index]
            draw_columns(path_hash, candidates, self._workspace.swap_indices, columns)
        return columns[search.n_drawn :]

    def _search_columns(
        self,
        search: _NodeSearch,
        columns: np.ndarray,
        field_starts: np.ndarray,
        histogram: np.ndarray,
    ) -> bool:
        """Advance `search` over `columns`, and return whether the node needs more columns."""
        splitter, params, nodes = self._splitter, self._spec.split_params, self._node_table.nodes
        if not len(splitter.node_sums):
            splitter.initialize_root(nodes, histogram[np.newaxis, : params.n_channels])
        node, sums = nodes[search.node_index], splitter.node_sums[search.node_index]
        if not node["needs_search"]:
            return False
        n_required_draws = splitter.count_draws(search.node_index)
        n_draws = min(max(0, n_required_draws - search.n_drawn), len(columns))
        workspace = self._workspace._replace(candidates=columns)
        split = search_histogram(
            histogram, sums, node["path_hash"], n_draws, params, workspace, field_starts
        )
        if split.score > search.best_score:
            search.best_score = split.score
            search.branches = splitter.record_split(node, split, workspace)
        search.n_drawn += len(columns)
        search.has_varying_column |= split.has_varying_column
        max_draws = n_required_draws if search.has_varying_column else len(self._spec.candidates)
        return search.n_drawn < max_draws
