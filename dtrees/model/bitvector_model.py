"""Conversion of a packed ensemble to the mask operations of `bitvector_predictor`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dtrees.model.features import round_down_to_float32
from dtrees.model.predictor import (
    COLUMN_SHIFT,
    IS_CATEGORY,
    IS_LEAF,
    MISSING_RIGHT,
    TABLE_SHIFT,
    PackedEnsemble,
    compute_offsets,
    get_leaf_value_index,
    group_by_column,
)
from dtrees.numerics.simd import FAN_OUT, WORD_BITS
from dtrees_storage.jit import inline, kernel

MISSING_BIN = FAN_OUT**2 - 1
# Indices into `masks`. The two constant masks come first, then MASKS_PER_CUT_TABLE masks for each
# cut table, then WORD_BITS masks for each category table.
ALL_ROWS, NO_ROWS, FIRST_CUT_MASK = 0, 1, 2
# Offsets within the masks of a cut table. For a nibble value d, the mask at
# - LOW_GREATER + d contains the rows whose low nibble is greater than d;
# - HIGH_AT_LEAST + d contains the non-missing rows whose high nibble is at least d;
# - HIGH_OR_MISSING + d contains the rows of HIGH_AT_LEAST + d and the rows with a missing value.
# Both HIGH ranges end with an always-empty mask at d = FAN_OUT, which an edge reads as `high + 1`.
LOW_GREATER = 0
HIGH_OR_MISSING = FAN_OUT
HIGH_AT_LEAST = 2 * FAN_OUT + 1
MASKS_PER_CUT_TABLE = 3 * FAN_OUT + 2
# `source` is the index of the leaf mask that an edge moves rows from. A row takes the edge if its
# bit is set in `masks[high + 1] | (masks[high] & masks[low])`.
EDGE_DTYPE = np.dtype([("source", np.uint32), ("high", np.uint32), ("low", np.uint32)], align=True)
# A tree's inner edges are followed by its terminal edges. `first_leaf` is the offset of its leaf
# index 0 in `value_offsets` and `first_values`. `width` and `output` are as in `Tree`.
TREE_DTYPE = np.dtype(
    [
        (name, np.int64)
        for name in (
            "first_edge",
            "first_terminal_edge",
            "edge_stop",
            "first_leaf",
            "width",
            "output",
        )
    ]
)
# A column of a sparse matrix. Its masks, from `first_mask` on, contain the non-missing rows, no
# rows, and for each cut the rows that are greater or missing.
SPARSE_COLUMN_DTYPE = np.dtype(
    [(name, np.int32) for name in ("first_mask", "first_cut", "n_cuts", "n_negative_cuts")]
)
CUTS_PER_TABLE = MISSING_BIN - 1

# Prediction time is linear in the numbers of nodes and tables. Above these limits,
# `traverse_trees` is faster.
_MAX_TREE_NODES = 4095
_MAX_CUT_TABLES_PER_TREE = 8
_MAX_CATEGORY_TABLES_PER_TREE = 16
_MAX_COMPARED_TABLE_SIZE = 256
# Bounds the masks and the temporary arrays of the conversion.
_NODES_PER_PART = 2**16
# The time of a block, in the units of one level of one row in `traverse_trees`.
_EDGE_COST, _MASK_COST = 1.7, 2.0


class BitvectorModel(NamedTuple):
    """Consecutive trees of an ensemble as mask operations."""

    #: (trees, edges, values, value_offsets, first_values). `values` is as in PackedEnsemble.
    #: `value_offsets` is the offset in `values` for each leaf index of each tree. `first_values`
    #: is `values[value_offsets]`, which saves scalar leaves an indirection.
    tree_arrays: tuple[np.ndarray, ...]
    #: The column of each cut table or, for sparse input, a SPARSE_COLUMN_DTYPE for each column.
    cut_columns: np.ndarray
    #: By input dtype, the concatenated search trees or, for sparse input, the sorted cuts.
    cuts: dict[np.dtype, np.ndarray]
    #: (column_indices, table_offsets, tables). A table has a word for missing values, then one per
    #: category, with a bit for each of WORD_BITS edges.
    category_arrays: tuple[np.ndarray, ...]
    n_masks: int
    n_leaf_masks: int


class BitvectorEnsemble(NamedTuple):
    parts: list[BitvectorModel]
    #: For fewer rows, `traverse_trees` is faster than one block.
    min_rows: int


def build_bitvector_ensemble(
    packed: PackedEnsemble, table_sizes: np.ndarray, is_sparse: bool
) -> BitvectorEnsemble | None:
    """Return the ensemble as mask operations, or None if `traverse_trees` would be faster.

    `table_sizes` has each encoded column's `Feature.table_size`. With `is_sparse`, the result
    predicts from `SparseEntries`, and every split must be on a "number" feature.
    """
    node_offsets = np.append(packed.trees["root"].astype(np.int64), len(packed.nodes))
    if not len(packed.trees) or np.diff(node_offsets).max() > _MAX_TREE_NODES:
        return None
    parts, block_cost = [], 0.0
    for trees in _partition_trees(node_offsets):
        offsets = node_offsets[trees.start : trees.stop + 1]
        part = _build_part(packed, packed.trees[trees], offsets, table_sizes, is_sparse)
        if part is None:
            return None
        parts.append(part)
        block_cost += _EDGE_COST * len(part.tree_arrays[1]) + _MASK_COST * part.n_masks
    row_cost = int(packed.trees["min_depth"].sum()) + len(packed.trees)
    return BitvectorEnsemble(parts, int(block_cost / row_cost))


def _partition_trees(node_offsets: np.ndarray) -> Iterator[slice]:
    """Yield ranges of trees with similar node counts, of about _NODES_PER_PART at most."""
    n_parts = -(-node_offsets[-1] // _NODES_PER_PART)
    bounds = node_offsets.searchsorted(np.arange(n_parts + 1) * node_offsets[-1] // n_parts)
    return map(slice, bounds[:-1], bounds[1:], strict=True)


def _build_part(
    packed: PackedEnsemble,
    packed_trees: np.ndarray,
    node_offsets: np.ndarray,
    table_sizes: np.ndarray,
    is_sparse: bool,
) -> BitvectorModel | None:
    n_nodes = node_offsets[-1] - node_offsets[0]
    trees, edges = np.empty(len(packed_trees), TREE_DTYPE), np.empty(n_nodes, EDGE_DTYPE)
    targets, value_offsets = np.empty((2, n_nodes), np.int64), np.zeros(2 * n_nodes, np.int64)
    workspace = np.empty((2, _MAX_TREE_NODES + 1), np.int64)
    n_edges, n_leaves = _list_edges(
        packed.nodes, packed_trees, node_offsets, workspace, trees, edges, targets, value_offsets
    )
    edges, value_offsets = edges[:n_edges].copy(), value_offsets[:n_leaves].copy()
    splits, edge_branches = packed.nodes.take(targets[0, :n_edges]), targets[1, :n_edges]
    if is_sparse:
        cut_columns, cuts, n_masks = _build_sparse_columns(edges, splits, len(table_sizes))
    else:
        cut_columns, cuts, n_masks = _build_cut_tables(edges, splits)
    category_columns, bit_indices = _assign_category_masks(
        edges, splits, edge_branches, packed.branches, table_sizes, n_masks
    )
    cut_cost = 0 if is_sparse else len(cut_columns) / _MAX_CUT_TABLES_PER_TREE
    if cut_cost + len(category_columns) / _MAX_CATEGORY_TABLES_PER_TREE > len(trees):
        return None
    sizes = table_sizes[category_columns] + 1
    table_offsets, tables = compute_offsets(sizes), np.zeros(sizes.sum(), np.uint64)
    if len(tables):
        edge_arrays = splits, edge_branches, bit_indices
        _fill_category_tables(edge_arrays, packed.branches, table_offsets, sizes, tables)
    if (trees["width"] == 1).all():  # Lets the trees of each output form groups.
        trees = trees[np.argsort(trees["output"], kind="stable")]
    return BitvectorModel(
        (trees, edges, packed.values, value_offsets, packed.values[value_offsets]),
        cut_columns,
        {array.dtype: array for array in (cuts, round_down_to_float32(cuts))},
        (category_columns, table_offsets, tables),
        n_masks + WORD_BITS * len(category_columns),
        int((trees["first_terminal_edge"] - trees["first_edge"]).max()) + 1,
    )


@kernel
def _list_edges(
    nodes: np.ndarray,
    packed_trees: np.ndarray,
    node_offsets: np.ndarray,
    workspace: np.ndarray,
    trees: np.ndarray,
    edges: np.ndarray,
    targets: np.ndarray,
    value_offsets: np.ndarray,
) -> tuple[int, int]:
    """Fill `trees`, `edges["source"]` and `value_offsets`. Return the last two's used lengths.

    `targets`, of shape (2, n_nodes), receives each edge's split node and branch. `workspace` has
    two rows, each longer than any tree.
    """
    parents, mask_indices = workspace[0], workspace[1]
    n_edges, n_leaves = 0, 0
    for tree_index in range(len(trees)):
        root, tree = node_offsets[tree_index], trees[tree_index]
        tree_nodes = nodes[root : node_offsets[tree_index + 1]]
        _compute_parents(tree_nodes, root, parents)
        width = np.int64(packed_trees[tree_index].width)
        tree.width, tree.output = width, packed_trees[tree_index].output
        tree.first_edge, tree.first_leaf, mask_indices[0] = n_edges, n_leaves, 0
        for is_terminal_pass in (False, True):
            tree.first_terminal_edge = n_edges
            for index in range(len(tree_nodes)):
                parent = parents[index]
                branch = root + index - tree_nodes[parent].child if index else 0
                is_terminal = index > 0 and _is_terminal(tree_nodes, parents, index - branch)
                if is_terminal != is_terminal_pass:
                    continue
                mask_indices[index] = mask_indices[parent]
                if branch:
                    edges[n_edges].source = mask_indices[parent]
                    targets[0, n_edges], targets[1, n_edges] = root + parent, branch
                    n_edges += 1
                    if not is_terminal:
                        mask_indices[index] = n_edges - tree.first_edge
                if tree_nodes[index].bitfield == IS_LEAF:
                    leaf_index = 2 * mask_indices[index] + branch * is_terminal
                    row_offset = get_leaf_value_index(tree_nodes[index]) * width
                    first_value = np.int64(packed_trees[tree_index].values)
                    value_offsets[n_leaves + leaf_index] = first_value + row_offset
        tree.edge_stop = n_edges
        n_leaves += 2 * (tree.first_terminal_edge - tree.first_edge + 1)
    return n_edges, n_leaves


@inline
def _compute_parents(tree_nodes: np.ndarray, root: int, parents: np.ndarray) -> None:
    """Store each node's parent index in `parents`: 0 for the root, and -1 after the last node."""
    for index in range(len(tree_nodes) + 1):
        parents[index] = -1
    parents[0] = 0
    for index in range(len(tree_nodes)):
        if parents[index] < 0:
            parents[index] = parents[index - 1]
        if tree_nodes[index].bitfield != IS_LEAF:
            parents[tree_nodes[index].child - root] = index


@inline
def _is_terminal(tree_nodes: np.ndarray, parents: np.ndarray, first_child: int) -> bool:
    """Return whether `first_child` is a leaf and has exactly one sibling, which is a leaf too."""
    return (
        tree_nodes[first_child].bitfield == IS_LEAF
        and tree_nodes[first_child + 1].bitfield == IS_LEAF
        and parents[first_child + 2] != parents[first_child]
    )


def _rank_cuts(splits: np.ndarray, n_columns: int) -> tuple[np.ndarray, ...]:
    """Return the distinct thresholds of numeric `splits`, sorted by column and then by value.

    The result is (cuts, each column's cut count, each split's column, its rank in that column).
    """
    columns = (splits["bitfield"] >> COLUMN_SHIFT).astype(np.int64)
    thresholds, ranks = np.unique(splits["threshold"], return_inverse=True)
    keys, cut_indices = np.unique(columns << 32 | ranks, return_inverse=True)
    cut_counts = np.bincount(keys >> 32, minlength=n_columns)
    cuts = thresholds[keys & (2**32 - 1)]
    return cuts, cut_counts, columns, cut_indices - compute_offsets(cut_counts)[columns]


def _build_cut_tables(edges: np.ndarray, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Set the mask indices of the numeric `edges`. Return (cut_columns, cuts, n_masks)."""
    edge_indices = np.flatnonzero(splits["bitfield"] & IS_CATEGORY == 0)
    splits = splits.take(edge_indices)
    _, cut_counts, columns, ranks = _rank_cuts(splits, 0)
    table_counts = -(-cut_counts // CUTS_PER_TABLE)
    table_indices, cut_indices = np.divmod(ranks, CUTS_PER_TABLE)
    table_indices += compute_offsets(table_counts)[columns]
    first_masks = FIRST_CUT_MASK + MASKS_PER_CUT_TABLE * table_indices
    high_offsets = np.where(splits["bitfield"] & MISSING_RIGHT, HIGH_OR_MISSING, HIGH_AT_LEAST)
    edges["high"][edge_indices] = first_masks + high_offsets + cut_indices // FAN_OUT
    edges["low"][edge_indices] = first_masks + LOW_GREATER + cut_indices % FAN_OUT
    cut_columns = np.repeat(np.arange(len(table_counts)), table_counts)
    # A two-level search tree. The first FAN_OUT rows contain the cuts, padded with infinity. The
    # last row is the root level, and contains the last value of each of the other rows.
    tables = np.full((len(cut_columns), FAN_OUT + 1, FAN_OUT), np.inf)
    tables[table_indices, cut_indices // FAN_OUT, cut_indices % FAN_OUT] = splits["threshold"]
    tables[:, FAN_OUT] = tables[:, :FAN_OUT, -1]
    return cut_columns, tables.ravel(), FIRST_CUT_MASK + MASKS_PER_CUT_TABLE * len(cut_columns)


def _build_sparse_columns(
    edges: np.ndarray, splits: np.ndarray, n_columns: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Like `_build_cut_tables`, for sparse input."""
    cuts, cut_counts, columns, ranks = _rank_cuts(splits, n_columns)
    mask_counts = cut_counts + 2 * (cut_counts > 0)
    sparse_columns = np.empty(n_columns, SPARSE_COLUMN_DTYPE)
    sparse_columns["first_mask"] = FIRST_CUT_MASK + compute_offsets(mask_counts)
    sparse_columns["first_cut"], sparse_columns["n_cuts"] = compute_offsets(cut_counts), cut_counts
    negative_cut_columns = np.repeat(np.arange(n_columns), cut_counts)[cuts < 0]
    sparse_columns["n_negative_cuts"] = np.bincount(negative_cut_columns, minlength=n_columns)
    first_masks = sparse_columns["first_mask"][columns]
    # Both values of `high` are followed by an empty mask, so an edge tests `high & low`.
    edges["high"] = np.where(splits["bitfield"] & MISSING_RIGHT, ALL_ROWS, first_masks)
    edges["low"] = first_masks + 2 + ranks
    return sparse_columns, cuts, FIRST_CUT_MASK + int(mask_counts.sum())


def _assign_category_masks(
    edges: np.ndarray,
    splits: np.ndarray,
    edge_branches: np.ndarray,
    branches: np.ndarray,
    table_sizes: np.ndarray,
    first_mask: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Set the mask indices of the categorical `edges`, from `first_mask` on.

    Return the column of each category table, and each edge's index among the tables' bits, which
    is -1 for a numeric edge.
    """
    edge_indices = np.flatnonzero(splits["bitfield"] & IS_CATEGORY)
    bit_indices = np.full(len(edges), -1)
    table_columns: list[int] = []
    for column, indices in group_by_column(splits["bitfield"][edge_indices] >> COLUMN_SHIFT):
        column_edges = edge_indices[indices]
        set_indices = _index_category_sets(
            splits[column_edges], edge_branches[column_edges], branches, table_sizes[column]
        )
        bit_indices[column_edges] = WORD_BITS * len(table_columns) + set_indices
        table_columns += [column] * (1 + set_indices.max() // WORD_BITS)
    # ALL_ROWS is followed by NO_ROWS, so the edge condition reduces to `masks[low]`.
    edges["high"][edge_indices] = ALL_ROWS
    edges["low"][edge_indices] = first_mask + bit_indices[edge_indices]
    return np.array(table_columns, np.int64), bit_indices


def _index_category_sets(
    splits: np.ndarray, edge_branches: np.ndarray, branches: np.ndarray, table_size: int
) -> np.ndarray:
    """Return an index for each of a column's edges. Edges with equal category sets may share one.

    Equal sets are common in small tables, such as those of a target-encoded feature.
    """
    if table_size > _MAX_COMPARED_TABLE_SIZE:
        return np.arange(len(splits))
    offsets, missing_branches = np.divmod(splits["threshold"].view(np.int64), 1 << TABLE_SHIFT)
    is_taken = np.empty((len(splits), table_size + 1), bool)
    is_taken[:, 0] = missing_branches == edge_branches
    tables = sliding_window_view(branches, table_size)[offsets]
    is_taken[:, 1:] = tables == edge_branches[:, np.newaxis]
    sets = np.packbits(is_taken, axis=1)
    keys = sets.view(f"V{sets.shape[1]}").ravel()
    _, first_edges, set_indices = np.unique(keys, return_index=True, return_inverse=True)
    # In order of first use, the masks are read almost sequentially.
    return np.argsort(np.argsort(first_edges))[set_indices]


@kernel
def _fill_category_tables(
    edge_arrays: tuple[np.ndarray, ...],
    branches: np.ndarray,
    table_offsets: np.ndarray,
    table_sizes: np.ndarray,
    tables: np.ndarray,
) -> None:
    """Set each categorical edge's bit in the entries of the categories that take the edge."""
    splits, edge_branches, bit_indices = edge_arrays
    for edge in range(len(splits)):
        if bit_indices[edge] < 0:
            continue
        table_index, branch = bit_indices[edge] // WORD_BITS, edge_branches[edge]
        shift = np.uint64(bit_indices[edge] % WORD_BITS)
        threshold_bits = np.float64(splits[edge].threshold).view(np.int64)
        split_branches = branches[threshold_bits >> TABLE_SHIFT :]
        missing_branch = threshold_bits & ((1 << TABLE_SHIFT) - 1)
        tables[table_offsets[table_index]] |= np.uint64(missing_branch == branch) << shift
        entries = tables[table_offsets[table_index] + 1 :]
        for code in range(table_sizes[table_index] - 1):
            entries[code] |= np.uint64(split_branches[code] == branch) << shift
