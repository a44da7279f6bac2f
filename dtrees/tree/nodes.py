"""Node tables and conversion to model trees, for trees that split on bin indices."""

import numpy as np

from dtrees.binning.bin_mapper import BinMapper
from dtrees.model.features import INT64_MAX
from dtrees.model.tree import LEAF, Tree
from dtrees.numerics.random import mix_bits
from dtrees.tree.partitioner import SPLIT, UNSPLIT, SplitTable
from dtrees_storage.jit import frequent_kernel, inline, kernel

#: The leading fields of every splitter's node dtype.
NODE_FIELDS = [
    ("path_hash", np.uint64),  # Hash of the path from the root; seeds the node's random choices.
    # The sum of the row weights, or of the hessians in boosting. The histogram of the sibling with
    # the largest weight is computed by subtraction from the parent's histogram.
    ("weight", np.float64),
    # The next five fields describe the node's best split, which `NodeTable.split_nodes` applies.
    # `column`, `cut` and `missing_branch` have the same meaning as in SPLIT.
    ("gain", np.float64),
    ("column", np.int32),
    ("cut", np.int32),
    ("missing_branch", np.int32),
    ("n_children", np.int32),
    ("parent", np.int32),
    ("tree", np.int32),
    ("needs_search", np.int64),  # Whether to search the node for a split.
    # The location of the node's histogram in a `HistogramBatch`. Each is -1 if it is not there.
    ("built_index", np.int32),
    ("cache_slot", np.int32),
]
_INITIAL_CAPACITY = 512
_ALL_NODES, _NO_BRANCHES = np.zeros(0, bool), np.zeros(0, np.uint16)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_INFINITY_BITS = np.float64(np.inf).view(np.int64)


class TreeConverter:
    """Converts splits on bins, which are specific to one fit, to splits on feature values."""

    def __init__(self, bin_mapper: BinMapper) -> None:
        self._bin_mapper, columns = bin_mapper, bin_mapper.columns
        # Float and integer thresholds share one array, viewed as int64. Each numeric column's last
        # threshold is inf or INT64_MAX, for the split that sends all non-missing values left.
        last_thresholds = np.where(columns.has_integer_cuts, INT64_MAX, _INFINITY_BITS)
        self._thresholds = np.insert(
            columns.cut_bits, columns.cut_offsets, np.append(0, last_thresholds)
        )
        self._threshold_starts = columns.cut_offsets + np.arange(1, len(columns) + 2)
        # `_features` and `_is_numeric` have an extra last element, which UNSPLIT (-1) indexes.
        self._features = np.append(bin_mapper.feature_index_by_column, LEAF).astype(np.int32)
        self._is_numeric = np.append(~columns.is_categorical, False)
        self._table_sizes = np.zeros(len(columns), int)
        #: By column: the bin of each branch table entry, then that of missing values. A column is
        #: absent if its splits already store one branch per entry.
        self._table_bins: dict[int, np.ndarray] = {}
        for index, column in columns.categorical.items():
            feature = bin_mapper.features[column.feature_index]
            self._table_sizes[index] = feature.table_size
            if column.category_bins is not None:
                codes = np.append(feature.find_table_codes(), -1)
                self._table_bins[index] = column.category_bins[-1, codes]
            elif feature.is_ordered:
                self._table_bins[index] = np.arange(column.bin_info.radix)

    def extract_tree(
        self,
        split_table: SplitTable,
        nodes: np.ndarray,
        values: np.ndarray,
        weight: np.ndarray,
        gain: np.ndarray,
        first_output_index: int,
    ) -> Tree:
        """Build a tree from the ascending indices `nodes`.

        A node whose children are not in `nodes` becomes a leaf.

        `values` is (n_nodes, n_leaf_outputs), and `weight` and `gain` are (n_nodes,). All three are
        indexed like `split_table.splits`, not like `nodes`.
        """
        splits, leaves = np.empty(len(nodes), SPLIT), np.empty(len(nodes), np.int64)
        n_leaves = _renumber_splits(split_table.splits, nodes, splits, leaves)
        return self.convert_tree(
            splits,
            split_table.branches,
            values[leaves[:n_leaves]],
            weight[nodes],
            gain[nodes],
            first_output_index,
        )

    def convert_tree(
        self,
        splits: np.ndarray,
        branches: np.ndarray,
        values: np.ndarray,
        weight: np.ndarray,
        gain: np.ndarray,
        first_output_index: int = 0,
    ) -> Tree:
        """Build a tree from all of `splits`. A leaf's `child` is its row of `values`."""
        features, thresholds = np.empty(len(splits), np.int32), np.empty(len(splits), np.int64)
        missing_branches = np.empty(len(splits), np.uint16)
        weights, gains = np.empty(len(splits), np.float32), np.empty(len(splits), np.float32)
        has_categorical_splits = _convert_nodes(
            splits,
            (np.ascontiguousarray(weight, np.float64), np.ascontiguousarray(gain, np.float64)),
            (self._features, self._is_numeric, self._threshold_starts, self._thresholds),
            (features, thresholds, missing_branches, weights, gains),
        )
        branch_tables = np.empty(0, np.uint8)
        if has_categorical_splits:
            nodes = np.flatnonzero((features != LEAF) & ~self._is_numeric.take(splits["column"]))
            thresholds[nodes], missing_branches[nodes], branch_tables = (
                self._convert_categorical_splits(splits.take(nodes), branches)
            )
        return Tree(
            features,
            splits["child"].copy(),
            thresholds.view(np.float64),
            missing_branches,
            branch_tables,
            values,
            weights,
            gains,
            first_output_index,
        )

    def _convert_categorical_splits(
        self, splits: np.ndarray, branches: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Convert splits on categorical features to category-to-branch tables.

        Return the offset of each split's table, its missing branch, and the concatenated tables.
        """
        sizes = self._table_sizes[splits["column"]]
        missing_branches = splits["missing_branch"].copy()
        starts = np.cumsum(sizes) - sizes
        branch_tables = np.zeros(sizes.sum(), np.uint16)
        if len(branches):
            _copy_tables(branches, splits["cut"].astype(np.int64), sizes, branch_tables)
        for index in np.flatnonzero(np.isin(splits["column"], list(self._table_bins))):
            column, cut = splits["column"][index], splits["cut"][index]
            bins, bin_info = self._table_bins[column], self._bin_mapper.columns[column].bin_info
            goes_right = bins > cut if bin_info.is_ordered else branches[cut:].take(bins)
            branch_tables[starts[index] :][: sizes[index]] = goes_right[:-1]
            if not bin_info.has_missing:
                missing_branches[index] = goes_right[-1]
        for feature, category_codes in self._bin_mapper.missing_bin_category_codes.items():
            codes = self._bin_mapper.features[feature].find_table_indices(category_codes)
            uses_feature = self._features[splits["column"]] == feature
            missing_branches[uses_feature] = branch_tables[starts[uses_feature] + codes[0]]
            branch_tables[starts[uses_feature, np.newaxis] + codes] = missing_branches[
                uses_feature, np.newaxis
            ]
        return starts, missing_branches, branch_tables


@kernel
def _renumber_splits(
    splits: np.ndarray, nodes: np.ndarray, tree_splits: np.ndarray, leaves: np.ndarray
) -> int:
    """Copy `splits[nodes]` to `tree_splits`, in the format of `TreeConverter.convert_tree`.

    Write the elements of `nodes` that are leaves to `leaves`, and return their count. The first
    children must be in the same order as their parents.
    """
    child = n_leaves = 0
    for index, node in enumerate(nodes):
        tree_splits[index] = splits[node]
        split = tree_splits[index]
        while child < len(nodes) - 1 and nodes[child] < split.child:
            child += 1
        if nodes[child] == split.child:
            split.child = child
        else:
            split.column, split.child, leaves[n_leaves] = UNSPLIT, n_leaves, node
            n_leaves += 1
    return n_leaves


@kernel
def _copy_tables(
    branches: np.ndarray, offsets: np.ndarray, sizes: np.ndarray, tables: np.ndarray
) -> None:
    """Concatenate each `branches[offset:][:size]` into `tables`. A short slice leaves a gap."""
    start = 0
    for split in range(len(offsets)):
        for index, branch in enumerate(branches[offsets[split] :][: sizes[split]]):
            tables[start + index] = branch
        start += sizes[split]


@frequent_kernel()
def _convert_nodes(
    splits: np.ndarray,
    statistics: tuple[np.ndarray, ...],
    column_tables: tuple[np.ndarray, ...],
    tree_arrays: tuple[np.ndarray, ...],
) -> bool:
    """Fill the (n_nodes,) `tree_arrays`, and return whether a split is on a categorical column."""
    features_by_column, is_numeric, threshold_starts, column_thresholds = column_tables
    features, thresholds, missing_branches, weights, gains = tree_arrays
    (node_weights, node_gains), has_categorical_splits = statistics, False
    for node in range(len(splits)):
        split = splits[node]
        is_split = split.column != UNSPLIT
        has_categorical_splits |= is_split and not is_numeric[split.column]
        threshold_index = (threshold_starts[split.column] + split.cut) * is_numeric[split.column]
        features[node] = features_by_column[split.column]
        thresholds[node] = column_thresholds[threshold_index]
        missing_branches[node] = split.missing_branch * is_split
        weights[node] = np.minimum(node_weights[node], _FLOAT32_MAX)
        gains[node] = np.minimum(node_gains[node], _FLOAT32_MAX) if is_split else 0.0
    return has_categorical_splits


class NodeTable:
    """The nodes of trees that grow together.

    All trees share one array, so that one pass over the data builds the histograms of all trees.
    The roots come first, then each level in turn. `level_ends` holds the end index of each level.
    """

    def __init__(self, n_trees: int, node_dtype: np.dtype, salt: int) -> None:
        self.level_ends = [n_trees]
        #: The index of the last level, and its nodes.
        self.depth, self.frontier = 0, range(n_trees)
        # Copying bytes is much faster than copying structured records.
        self._node_bytes = self._split_bytes = bytearray()
        self._reserve_nodes(max(_INITIAL_CAPACITY, 2 * n_trees), node_dtype)
        self._branches = [_NO_BRANCHES]
        self._n_branches = 0
        #: One record per node. A record in `splits` is UNSPLIT until `split_nodes` applies it.
        self.nodes, self.splits = self._nodes[:n_trees], self._splits[:n_trees]
        _initialize_roots(self.nodes, np.uint64(salt))

    def add_branches(self, node_index: int, branches: np.ndarray) -> None:
        """Store `branches`, the bin-to-branch table of a node's split on an unordered column."""
        self._nodes["cut"][node_index] = self._n_branches
        self._branches.append(branches)
        self._n_branches += len(branches)

    def split_nodes(self, is_selected: np.ndarray = _ALL_NODES) -> bool:
        """Append a level with the children of the frontier nodes, and return whether there are any.

        A node has children if it has a best split, and if it is in the mask `is_selected`, if any.
        """
        first_parent, start = self.frontier.start, self.frontier.stop
        stop = _add_children(self._nodes, self._splits, first_parent, start, is_selected)
        if stop == start:
            return False
        if stop > len(self._nodes):
            self._reserve_nodes(4 * stop, self._nodes.dtype)
            _add_children(self._nodes, self._splits, first_parent, start, is_selected)
        self.level_ends.append(stop)
        self.depth, self.frontier = self.depth + 1, range(start, stop)
        self.nodes, self.splits = self._nodes[:stop], self._splits[:stop]
        return True

    def to_split_table(self) -> SplitTable:
        table = self.view_split_table()
        splits = np.frombuffer(self._split_bytes[: table.splits.nbytes], SPLIT)
        return SplitTable(splits, table.branches, table.level_ends)

    def view_split_table(self) -> SplitTable:
        """Like `to_split_table`, but return a view that is valid until `split_nodes` is called."""
        if len(self._branches) > 1:
            self._branches = [np.concatenate(self._branches)]
        return SplitTable(self.splits, self._branches[0], tuple(self.level_ends))

    def _reserve_nodes(self, capacity: int, node_dtype: np.dtype) -> None:
        """Extend the buffers with zeroed nodes, and with splits whose fields are all UNSPLIT."""
        self._node_bytes = self._node_bytes.ljust(capacity * node_dtype.itemsize, b"\x00")
        self._split_bytes = self._split_bytes.ljust(capacity * SPLIT.itemsize, b"\xff")
        self._nodes = np.frombuffer(self._node_bytes, node_dtype)
        self._splits = np.frombuffer(self._split_bytes, SPLIT)


@kernel
def compute_root_path_hash(tree_index: int, salt: np.uint64) -> np.uint64:
    return mix_bits(np.uint64(tree_index) ^ salt)


@kernel
def _initialize_roots(roots: np.ndarray, salt: np.uint64) -> None:
    for tree in range(len(roots)):
        root = roots[tree]
        root.path_hash, root.tree = compute_root_path_hash(tree, salt), tree
        root.parent, root.column, root.needs_search = -1, UNSPLIT, True
        root.cache_slot = -1


@frequent_kernel("nodes")
def _add_children(
    nodes: np.ndarray, splits: np.ndarray, start: int, stop: int, is_selected: np.ndarray
) -> int:
    """Apply the best splits of `nodes[start:stop]`, and return the end index of their children.

    The children start at `stop`. Those that exceed the capacity of `nodes` are only counted.
    `is_selected` is (stop,), or empty to select all nodes.
    """
    end = stop
    for index in range(start, stop):
        parent, split = nodes[index], splits[index]
        if parent.column == UNSPLIT or (len(is_selected) and not is_selected[index]):
            continue
        split.column, split.child = parent.column, end
        split.cut, split.missing_branch = parent.cut, parent.missing_branch
        for branch, child in enumerate(nodes[end : end + parent.n_children]):
            child.path_hash = mix_bits(parent.path_hash + np.uint64(branch + 1))
            child.parent, child.tree, child.column = index, parent.tree, UNSPLIT
            child.cache_slot = -1
        end += parent.n_children
    return end


def select_best_first_splits(
    nodes: np.ndarray, splits: np.ndarray, n_trees: int, max_leaves: int
) -> np.ndarray:
    """Return a mask of the nodes that best-first growth splits, up to `max_leaves` per tree.

    `nodes` holds each node's best split, and `splits` holds the splits that have been applied. If
    two gains are equal, the node with the lower index is split first.
    """
    is_selected, heap = np.zeros(len(nodes), bool), np.empty(len(nodes), np.int64)
    _simulate_best_first_growth(nodes, splits, n_trees, max_leaves, heap, is_selected)
    return is_selected


@kernel
def _simulate_best_first_growth(
    nodes: np.ndarray,
    splits: np.ndarray,
    n_trees: int,
    max_leaves: int,
    heap: np.ndarray,
    is_selected: np.ndarray,
) -> None:
    """Set `is_selected`, using `heap` as a max-heap of leaves by gain. Arrays are (n_nodes,)."""
    for root in range(n_trees):
        n_leaves, heap_size, heap[0] = 1, 1, root
        while heap_size and n_leaves < max_leaves:
            heap_size -= 1
            index = _pop_heap(heap, heap_size, nodes)
            n_children = nodes[index].n_children
            if nodes[index].column == UNSPLIT or n_leaves + n_children - 1 > max_leaves:
                continue
            is_selected[index] = True
            n_leaves += n_children - 1
            if splits[index].column != UNSPLIT:
                for child in range(splits[index].child, splits[index].child + n_children):
                    _sift_up(heap, heap_size, child, nodes)
                    heap_size += 1


@inline
def _pop_heap(heap: np.ndarray, last_index: int, nodes: np.ndarray) -> int:
    """Remove and return `heap[0]`.

    Move the vacant index down to a leaf of the heap, then insert `heap[last_index]` from there.
    """
    top_node, vacant_index = heap[0], 0
    while 2 * vacant_index + 1 < last_index:
        child = 2 * vacant_index + 1
        if child + 1 < last_index and _has_higher_priority(heap[child + 1], heap[child], nodes):
            child += 1
        heap[vacant_index], vacant_index = heap[child], child
    _sift_up(heap, vacant_index, heap[last_index], nodes)
    return top_node


@inline
def _sift_up(heap: np.ndarray, vacant_index: int, node_index: int, nodes: np.ndarray) -> None:
    while vacant_index and _has_higher_priority(node_index, heap[(vacant_index - 1) // 2], nodes):
        heap[vacant_index], vacant_index = heap[(vacant_index - 1) // 2], (vacant_index - 1) // 2
    heap[vacant_index] = node_index


@inline
def _has_higher_priority(node_index: int, other_node_index: int, nodes: np.ndarray) -> bool:
    return nodes[node_index].gain > nodes[other_node_index].gain or (
        nodes[node_index].gain == nodes[other_node_index].gain and node_index < other_node_index
    )
