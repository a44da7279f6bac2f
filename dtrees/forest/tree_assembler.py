"""The assembly of a model tree from its top levels and subtrees, with one copy of it in memory.

Subtrees wait in a page cache, which spills them to scratch. They are then copied, one at a time, to
their indices in the breadth-first order of the whole tree. Leaf values and branch tables are
numbered in that order too, so the result equals a tree that was grown in one piece.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dtrees.model.features import Feature
from dtrees.model.tree import LEAF, NODE_DTYPES, Tree
from dtrees_storage.jit import kernel
from dtrees_storage.paging.page_cache import BlockStore

_ARRAY_NAMES = (*NODE_DTYPES, "branches", "values")


class TopTree(NamedTuple):
    """The top levels of a tree."""

    tree: Tree
    #: By leaf of `tree`: the id of the subtree that replaces it.
    subtree_ids: Mapping[int, int]
    is_classifier: bool


class _StoredSubtree(NamedTuple):
    key: int
    #: The number of nodes at each depth.
    level_sizes: np.ndarray
    has_uint16_branches: bool


class TreeAssembler:
    """Collects the subtrees of one tree in `store`, under unused `keys`."""

    def __init__(self, store: BlockStore, keys: Iterator[int]) -> None:
        self._store, self._keys = store, keys
        self._subtrees: dict[int, _StoredSubtree] = {}

    def add_subtree(self, subtree_id: int, subtree: Tree) -> None:
        key = next(self._keys)
        for name in _ARRAY_NAMES:
            if getattr(subtree, name).size:
                self._store.put(key, name, getattr(subtree, name))
        has_uint16_branches = subtree.branches.dtype == np.uint16
        level_sizes = _count_level_nodes(subtree)
        self._subtrees[subtree_id] = _StoredSubtree(key, level_sizes, has_uint16_branches)

    def assemble_tree(self, top: TopTree, features: Sequence[Feature]) -> Tree:
        """Return the whole tree, and delete the stored subtrees."""
        tree = self._attach_subtrees(top, features) if top.subtree_ids else top.tree
        while self._subtrees:
            self._store.drop(self._subtrees.popitem()[1].key)
        return tree

    def _attach_subtrees(self, top: TopTree, features: Sequence[Feature]) -> Tree:
        subtrees = {
            leaf: self._subtrees[subtree_id] for leaf, subtree_id in top.subtree_ids.items()
        }
        level_starts, n_nodes = _locate_levels(top.tree, subtrees)
        arrays: dict[str, np.ndarray] = {
            name: np.empty(n_nodes, dtype) for name, dtype in NODE_DTYPES.items()
        }
        table_sizes = np.zeros(len(features), np.int64)
        for part, indices in self._iterate_parts(top.tree, subtrees, level_starts):
            _copy_nodes(part, indices, top.is_classifier, arrays)
            for index in (
                np.unique(part.feature[part.feature != LEAF]) if len(part.branches) else ()
            ):
                if features[index].kind == "category":
                    table_sizes[index] = features[index].table_size
        table_offsets, class_rows = arrays["threshold"].view(np.int64), np.full(top.tree.width, -1)
        n_value_rows, n_branches = _number_values_and_tables(
            arrays["feature"], arrays["child"], table_offsets, table_sizes, class_rows
        )
        is_uint16 = any(subtree.has_uint16_branches for subtree in subtrees.values())
        branches = np.empty(n_branches, np.uint16 if is_uint16 else top.tree.branches.dtype)
        values = np.empty((n_value_rows, top.tree.width))
        for part, indices in self._iterate_parts(top.tree, subtrees, level_starts):
            # The top's values for replaced leaves are skipped, or overwritten by one-leaf subtrees.
            leaves = np.flatnonzero(arrays["feature"][indices] == LEAF)
            values[arrays["child"][indices[leaves]]] = part.values[part.child[leaves]]
            for node in np.flatnonzero(table_sizes[part.feature] * (part.feature != LEAF)).tolist():
                table = part.get_branch_table(node, table_sizes[part.feature[node]])
                branches[table_offsets[indices[node]] :][: len(table)] = table
        return Tree(**arrays, branches=branches, values=values)  # type: ignore[arg-type]

    def _iterate_parts(
        self, top: Tree, subtrees: Mapping[int, _StoredSubtree], level_starts: Sequence[np.ndarray]
    ) -> Iterator[tuple[Tree, np.ndarray]]:
        """Yield the top and then each subtree, with the index of each node in the whole tree."""
        yield top, np.array([starts[0] for starts in level_starts])
        for leaf, (key, sizes, _) in subtrees.items():
            indices = np.repeat(level_starts[leaf] - (np.cumsum(sizes) - sizes), sizes)
            indices += np.arange(len(indices))
            names = [name for name in _ARRAY_NAMES if self._store.has_array(key, name)]
            with self._store.open(key, names) as stored:
                arrays = {"branches": np.zeros(0, np.uint8)} | stored
                yield Tree(**arrays), indices  # type: ignore[arg-type]


def _count_level_nodes(tree: Tree) -> np.ndarray:
    """Return the number of nodes at each depth of a tree in breadth-first order."""
    splits = np.flatnonzero(tree.feature != LEAF)
    first_children, level_starts = np.append(tree.child[splits], tree.n_nodes), [0]
    while level_starts[-1] < tree.n_nodes:
        level_starts.append(first_children[splits.searchsorted(level_starts[-1])])
    return np.diff(level_starts)


def _locate_levels(
    top: Tree, subtrees: Mapping[int, _StoredSubtree]
) -> tuple[list[np.ndarray], int]:
    """Return the first index of each level of each node of `top`, and the whole tree's node count.

    A node without a subtree has one level, of one node. Within a level of the whole tree, nodes are
    ordered from left to right, which is the preorder of `top`.
    """
    depths, n_children = top.compute_depths(), top.count_children()
    level_sizes = [
        subtrees[node].level_sizes if node in subtrees else np.ones(1, np.int64)
        for node in range(top.n_nodes)
    ]
    total_sizes = np.zeros(depths.max() + max(map(len, level_sizes)), np.int64)
    level_starts, stack = level_sizes.copy(), [0]
    while stack:
        node = stack.pop()
        sizes_so_far = total_sizes[depths[node] :][: len(level_sizes[node])]
        level_starts[node] = sizes_so_far.copy()
        sizes_so_far += level_sizes[node]
        stack.extend(reversed(range(top.child[node], top.child[node] + n_children[node])))
    first_indices = np.cumsum(total_sizes) - total_sizes
    for starts, depth in zip(level_starts, depths, strict=True):
        starts += first_indices[depth:][: len(starts)]
    return level_starts, int(total_sizes.sum())


def _copy_nodes(
    part: Tree, indices: np.ndarray, is_classifier: bool, arrays: Mapping[str, np.ndarray]
) -> None:
    """Copy `part` to `indices` of `arrays`. A leaf's `child` becomes its only class, or else -1."""
    for name, array in arrays.items():
        array[indices] = getattr(part, name)
    is_pure = is_classifier & (np.count_nonzero(part.values, axis=1) == 1)
    row_classes, is_leaf = np.where(is_pure, part.values.argmax(axis=1), -1), part.feature == LEAF
    arrays["child"][indices[is_leaf]] = row_classes[part.child[is_leaf]]
    arrays["child"][indices[~is_leaf]] = indices[part.child[~is_leaf]]


@kernel
def _number_values_and_tables(
    feature: np.ndarray,
    child: np.ndarray,
    table_offsets: np.ndarray,
    table_sizes: np.ndarray,
    class_rows: np.ndarray,
) -> tuple[int, int]:
    """Assign each leaf's row of values and each branch table's offset, and return both totals.

    The leaves of a single class share the row in `class_rows` (n_classes,), initially all -1.
    """
    n_value_rows = n_branches = 0
    for node in range(len(feature)):
        if feature[node] != LEAF:
            if table_sizes[feature[node]]:
                table_offsets[node] = n_branches
                n_branches += table_sizes[feature[node]]
        elif child[node] >= 0 and class_rows[child[node]] >= 0:
            child[node] = class_rows[child[node]]
        else:
            if child[node] >= 0:
                class_rows[child[node]] = n_value_rows
            child[node] = n_value_rows
            n_value_rows += 1
    return n_value_rows, n_branches
