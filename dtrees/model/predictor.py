"""The general predictor, for trees of any size and any kind of split.

`pack_ensemble` stores all trees in one array of 16-byte nodes, whose splits take only floats.
`row_encoder` converts the input, chunk by chunk, to a float matrix with a column for each used
feature. An integer feature is encoded as its rank among the model's thresholds, a category as
its code, and a missing value as NaN.

`traverse_trees` advances a tile of cursors, each a (row, tree) pair, one level at a time. The
cursors are independent, so the CPU overlaps their cache misses, and numeric splits need no
conditional jump. A tile contains many rows of one tree or, for a small input, all rows of several
trees.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtrees.model.feature_list import FeatureList
from dtrees.model.tree import LEAF, Tree
from dtrees.numerics.intrinsics import allocate_on_stack, prefetch, prevent_vectorization
from dtrees_storage.jit import inline, kernel

# A packed node. `child` is an index into the concatenated nodes of all trees. `bitfield` is
# `column << COLUMN_SHIFT` combined with the flags below.
# - At a categorical split, the bits of `threshold` are `table_offset << TABLE_SHIFT` combined with
#   the branch for missing values. `table_offset` is the start of the split's branch table in
#   `PackedEnsemble.branches`.
# - At a leaf, `child` is the leaf's own index and `threshold` is NaN, so a row stays at the leaf.
#   The NaN payload is the index of the leaf's row in `Tree.values`.
PACKED_NODE_DTYPE = np.dtype(
    [("threshold", np.float64), ("child", np.uint32), ("bitfield", np.uint32)], align=True
)
MISSING_RIGHT, IS_CATEGORY, IS_LEAF = 1, 2, 4
COLUMN_SHIFT, TABLE_SHIFT = 3, 16
_NAN_BITS = np.int64(0x7FF8 << 48)
# A packed tree. `root` and `values` are offsets into `PackedEnsemble.nodes` and
# `PackedEnsemble.values`. `width` and `output` are as in `Tree`. `min_depth` is the depth of a
# balanced binary tree with the same node count.
PACKED_TREE_DTYPE = np.dtype(
    [
        *((name, np.uint64) for name in ("root", "values", "width", "output")),
        ("min_depth", np.int64),
    ],
    align=True,
)

_TILE_SIZE = 256
_LEVELS_PER_COMPACTION = 4
_MAX_SCANNED_COLUMNS_PER_TREE = 32
_ONE = np.uint64(1)


@dataclass(frozen=True)
class PackedEnsemble:
    """The trees of an ensemble as the flat arrays that the kernels read."""

    nodes: np.ndarray  # (n_nodes,) PACKED_NODE_DTYPE
    trees: np.ndarray  # (n_trees,) PACKED_TREE_DTYPE
    values: np.ndarray  # The concatenated leaf values of all trees
    branches: np.ndarray  # The concatenated branch tables of all trees
    used_features: np.ndarray  # (n_columns,) the feature index of each encoded column
    integer_thresholds: dict[int, np.ndarray]  # The sorted thresholds of each integer feature


def pack_ensemble(features: FeatureList, trees: Sequence[Tree]) -> PackedEnsemble:
    used_features = _find_used_features(features, trees)
    # The bitfield for each feature index. LEAF is -1, so it selects the extra last element.
    feature_bitfields = np.zeros(len(features) + 1, np.uint32)
    feature_bitfields[used_features] = np.arange(len(used_features)) << COLUMN_SHIFT
    feature_bitfields[list(features.categorical)] |= IS_CATEGORY
    feature_bitfields[LEAF] = IS_LEAF

    node_counts = np.array([tree.n_nodes for tree in trees], np.int64)
    tree_records = np.zeros(len(trees), PACKED_TREE_DTYPE)
    tree_records["root"] = roots = compute_offsets(node_counts)
    tree_records["values"] = compute_offsets([tree.values.size for tree in trees])
    tree_records["width"] = [tree.width for tree in trees]
    tree_records["output"] = [tree.output for tree in trees]
    tree_records["min_depth"] = np.frexp(node_counts // 2)[1]
    nodes = np.empty(node_counts.sum(), PACKED_NODE_DTYPE)
    threshold_bits = nodes["threshold"].view(np.int64)
    branch_offsets = compute_offsets([len(tree.branches) for tree in trees])
    for tree, root, branch_offset in zip(trees, roots, branch_offsets, strict=True):
        tree_arrays = tree.feature, tree.child, tree.integer_threshold, tree.missing
        _pack_nodes(*tree_arrays, feature_bitfields, root, branch_offset, nodes, threshold_bits)
    is_integer_column = features.compute_kind_mask("integer")[used_features]
    integer_thresholds = {
        int(used_features[column]): thresholds
        for column, thresholds in _rank_integer_thresholds(nodes, is_integer_column).items()
    }
    values = _share_concatenated_field(trees, "values", np.float64)
    branches = _share_concatenated_field(trees, "branches", np.uint8)
    return PackedEnsemble(nodes, tree_records, values, branches, used_features, integer_thresholds)


def compute_offsets(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the exclusive prefix sums of `sizes`."""
    counts = np.asarray(sizes, np.int64)
    return np.cumsum(counts) - counts


def _find_used_features(features: FeatureList, trees: Sequence[Tree]) -> np.ndarray:
    """Return the indices of the features to encode, which are those that any tree splits on.

    If that is more than half of `features`, and all `features` have kind "number", return every
    index instead, so that an input matrix can be used without copying a subset of its columns.
    """
    # LEAF is -1, so leaves set the extra last element, which `[:LEAF]` excludes.
    is_used = np.zeros(len(features) + 1, bool)
    for tree in trees:
        is_used[tree.feature] = True
    used_features = np.flatnonzero(is_used[:LEAF])
    if 2 * len(used_features) > len(features) and features.compute_kind_mask("number").all():
        return np.arange(len(features))
    return used_features


@kernel
def _pack_nodes(
    feature: np.ndarray,
    child: np.ndarray,
    integer_threshold: np.ndarray,
    missing: np.ndarray,
    feature_bitfields: np.ndarray,
    root: int,
    branch_offset: int,
    nodes: np.ndarray,
    threshold_bits: np.ndarray,
) -> None:
    """Store one tree's arrays in `nodes[root:]`. `threshold_bits` views `nodes["threshold"]`."""
    for index in range(len(feature)):
        node, bitfield = nodes[root + index], feature_bitfields[feature[index]]
        bits = integer_threshold[index]
        if bitfield == IS_LEAF:
            node.child, node.bitfield = root + index, bitfield
            bits = _NAN_BITS | child[index]
        else:
            node.child = root + child[index]
            node.bitfield = bitfield | MISSING_RIGHT * (missing[index] > 0)
            if bitfield & IS_CATEGORY:
                bits = (branch_offset + bits) << TABLE_SHIFT | missing[index]
        threshold_bits[root + index] = bits


def _rank_integer_thresholds(
    nodes: np.ndarray, is_integer_column: np.ndarray
) -> dict[int, np.ndarray]:
    """Replace the int64 thresholds in `nodes` by their ranks, and return them sorted by column."""
    if not is_integer_column.any():
        return {}
    bitfields = nodes["bitfield"]
    splits = np.flatnonzero(is_integer_column[bitfields >> COLUMN_SHIFT] & (bitfields != IS_LEAF))
    thresholds_by_column = {}
    for column, indices in group_by_column(bitfields[splits] >> COLUMN_SHIFT):
        thresholds = nodes["threshold"].view(np.int64)[splits[indices]]
        thresholds_by_column[column], ranks = np.unique(thresholds, return_inverse=True)
        nodes["threshold"][splits[indices]] = ranks
    return thresholds_by_column


def group_by_column(columns: np.ndarray) -> list[tuple[int, np.ndarray]]:
    """Return each distinct value of `columns` with the ascending indices of its occurrences."""
    order = np.argsort(columns, kind="stable")
    distinct_columns, starts = np.unique(columns[order], return_index=True)
    return list(zip(distinct_columns.tolist(), np.split(order, starts)[1:], strict=True))


def _share_concatenated_field(trees: Sequence[Tree], name: str, min_dtype: type) -> np.ndarray:
    """Return the flat concatenation of the field `name`, without holding the data twice.

    Leaf values and branch tables can be most of a model. Unless the trees' arrays are already
    consecutive views of one buffer, each is replaced by an equal view of the result.
    """
    arrays = [getattr(tree, name) for tree in trees]
    dtype = np.result_type(min_dtype, *{array.dtype for array in arrays})
    if (shared := _find_shared_buffer(arrays, dtype)) is not None:
        return shared
    concatenated, start = np.empty(sum(array.size for array in arrays), dtype), 0
    del arrays  # Lets each original array be freed once it has been copied.
    for tree in trees:
        array = getattr(tree, name)
        view = concatenated[start : start + array.size].reshape(array.shape)
        view[:], start = array, start + array.size
        if array.dtype == dtype:
            object.__setattr__(tree, name, view)
    return concatenated


def _find_shared_buffer(arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray | None:
    """Return the slice of a flat array of `dtype` that `arrays` are consecutive views of."""
    arrays = [array for array in arrays if array.size]
    base = arrays[0].base if arrays else None
    if not (isinstance(base, np.ndarray) and base.ndim == 1 and base.flags.carray):
        return None
    start = stop = arrays[0].ctypes.data - base.ctypes.data
    for array in arrays:
        is_next = array.base is base and array.ctypes.data == base.ctypes.data + stop
        if not (is_next and array.dtype == base.dtype == dtype):
            return None
        stop += array.nbytes
    return base[start // dtype.itemsize : stop // dtype.itemsize]


def flatten_matrix(matrix: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Return (flat read-only view, row stride, column stride), with strides in elements.

    The kernels take these instead of `matrix`, so that one compiled specialization handles both C
    and Fortran order.
    """
    data = matrix.ravel("K")
    data.setflags(write=False)
    n_rows, n_columns = matrix.shape
    return (data, n_columns, 1) if matrix.flags.c_contiguous else (data, 1, n_rows)


@kernel
def traverse_trees(
    nodes: np.ndarray,
    trees: np.ndarray,
    values: np.ndarray,
    branches: np.ndarray,
    data: np.ndarray,
    row_stride: int,
    column_stride: int,
    out: np.ndarray,
    should_return_leaves: bool,
) -> None:
    """Add the leaf values to `out` or, if `should_return_leaves`, store the leaf node indices.

    `nodes`, `trees`, `values` and `branches` are the fields of a `PackedEnsemble`. `data` and the
    strides come from `flatten_matrix`. `out` is either float64 margins of shape (n_rows, n_outputs)
    or int32 indices of shape (n_rows, n_trees).
    """
    n_rows = len(out)
    # Scanning a wide matrix for NaN would take longer than testing the values that are read.
    is_narrow = len(data) <= _MAX_SCANNED_COLUMNS_PER_TREE * len(trees) * n_rows
    is_numeric_without_nan = len(branches) == 0 and is_narrow and not _has_missing_values(data)
    node_indices = allocate_on_stack(_TILE_SIZE, np.uint32)
    row_offsets = allocate_on_stack(_TILE_SIZE, np.uint64)
    leaves = allocate_on_stack(_TILE_SIZE, np.uint32)
    trees_per_tile = max(1, _TILE_SIZE // max(1, n_rows))
    for first_tree in range(0, len(trees), trees_per_tile):
        tree_indices = range(first_tree, min(first_tree + trees_per_tile, len(trees)))
        for first_row in range(0, n_rows, _TILE_SIZE):
            row_indices = range(first_row, min(first_row + _TILE_SIZE, n_rows))
            n_cursors, n_levels = 0, 0
            for tree_index in tree_indices:
                tree = trees[np.uint64(tree_index)]
                n_levels = max(n_levels, tree.min_depth)
                for row in row_indices:
                    node_indices[n_cursors] = tree.root
                    row_offsets[n_cursors] = row * row_stride
                    n_cursors += 1
            _find_leaves(
                nodes,
                branches,
                data,
                column_stride,
                is_numeric_without_nan,
                node_indices,
                row_offsets,
                n_cursors,
                n_levels,
                leaves,
            )
            cursor_id = 0
            for tree_index in tree_indices:
                for row in row_indices:
                    prevent_vectorization()
                    if should_return_leaves:
                        out[row, tree_index] = leaves[cursor_id] - trees[tree_index].root
                    else:
                        _add_leaf_value(
                            trees[np.uint64(tree_index)], nodes[leaves[cursor_id]], values, out, row
                        )
                    cursor_id += 1


@inline
def _find_leaves(
    nodes: np.ndarray,
    branches: np.ndarray,
    data: np.ndarray,
    column_stride: int,
    is_numeric_without_nan: bool,
    node_indices: Any,
    row_offsets: Any,
    n_active: int,
    n_levels: int,
    leaves: Any,
) -> None:
    """Advance `n_active` cursors to their leaves, and store the leaves' node indices in `leaves`.

    `node_indices` contains each cursor's current node, and `row_offsets` the offset of its row in
    `data`. Both have length _TILE_SIZE, as does `leaves`. Cursors that have reached a leaf are
    removed after `n_levels` levels, and then every _LEVELS_PER_COMPACTION levels.
    `is_numeric_without_nan` means that there are no categorical splits and no NaN in `data`, so a
    threshold comparison determines every branch.
    """
    cursor_ids = allocate_on_stack(_TILE_SIZE, np.uint32)
    for index in range(n_active):
        cursor_ids[index] = index
    while n_active:
        for _ in range(n_levels):
            # Passing a literal lets the compiler remove the `is_numeric_without_nan` check from
            # the loop.
            if is_numeric_without_nan:
                _descend_one_level(
                    nodes, branches, data, column_stride, True, node_indices, row_offsets, n_active
                )
            else:
                _descend_one_level(
                    nodes, branches, data, column_stride, False, node_indices, row_offsets, n_active
                )
        n_still_active = 0
        for index in range(n_active):
            node_index, cursor_id = node_indices[index], cursor_ids[index]
            leaves[cursor_id] = node_index
            node_indices[n_still_active] = node_index
            cursor_ids[n_still_active] = cursor_id
            row_offsets[n_still_active] = row_offsets[index]
            n_still_active += nodes[node_index].bitfield != IS_LEAF
        n_active, n_levels = n_still_active, _LEVELS_PER_COMPACTION


@inline
def _descend_one_level(
    nodes: np.ndarray,
    branches: np.ndarray,
    data: np.ndarray,
    column_stride: int,
    is_numeric_without_nan: bool,
    node_indices: Any,
    row_offsets: Any,
    n_active: int,
) -> None:
    for index in range(n_active):
        node = nodes[node_indices[index]]
        value = data[row_offsets[index] + np.uint64(get_split_column(node) * column_stride)]
        branch = (
            np.uint64(value > node.threshold)
            if is_numeric_without_nan
            else select_branch(node, branches, value)
        )
        node_indices[index] = child = node.child + branch
        prefetch(nodes, child)
        prevent_vectorization()  # Vector gathers are 3 times slower than scalar loads here.


@inline
def _has_missing_values(data: np.ndarray) -> bool:
    n_missing = 0
    for index in range(len(data)):
        n_missing += data[index] != data[index]
    return n_missing > 0


@inline
def get_split_column(node: Any) -> int:
    return node.bitfield >> COLUMN_SHIFT


@inline
def select_branch(node: Any, branches: np.ndarray, value: float) -> np.uint64:
    """Return the branch that the encoded `value` takes at a packed `node`."""
    is_missing = value != value
    if node.bitfield & IS_CATEGORY:
        bits = np.float64(node.threshold).view(np.int64)
        if is_missing:
            return np.uint64(bits & ((1 << TABLE_SHIFT) - 1))
        return np.uint64(branches[np.uint64((bits >> TABLE_SHIFT) + np.int64(value))])
    return np.uint64((value > node.threshold) | (is_missing & node.bitfield & MISSING_RIGHT))


@inline
def get_leaf_value_index(leaf: Any) -> np.uint32:
    """Return the row of `Tree.values` that a packed `leaf` refers to."""
    return np.uint32(np.float64(leaf.threshold).view(np.int64))


@inline
def _add_leaf_value(
    tree: Any, leaf: Any, values: np.ndarray, margins: np.ndarray, row: int
) -> None:
    # LLVM vectorizes the loop only if it reads no field of `tree`, which might alias `margins`.
    width, output = tree.width, tree.output
    start = tree.values + get_leaf_value_index(leaf) * width
    if width == _ONE:
        margins[np.uint64(row), output] += values[start]
    else:
        row_margins = margins[np.uint64(row)]
        for offset in range(width):
            row_margins[output + offset] += values[start + offset]
