"""A decision tree stored as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

LEAF = -1
NODE_DTYPES = {
    "feature": np.int32,
    "child": np.int32,
    "threshold": np.float64,
    "missing": np.uint16,
    "weight": np.float32,
    "gain": np.float32,
}
_FIELD_DTYPES = [
    (name, np.dtype(dtype)) for name, dtype in (NODE_DTYPES | {"values": np.float64}).items()
]


@dataclass(frozen=True, eq=False)
class Tree:
    """A decision tree, as arrays that are indexed by node.

    Node 0 is the root. Siblings have consecutive indices, which are greater than their parent's.

    Attributes
    ----------
    feature : ndarray of shape (n_nodes,)
        The index of the split feature, or `LEAF`.
    child : ndarray of shape (n_nodes,)
        For a split, the index of its first child. For a leaf, the index of its row in `values`.
        Several leaves may refer to the same row.
    threshold : ndarray of shape (n_nodes,)
        `x <= threshold` takes branch 0, and larger values take branch 1. For an "integer" or
        "category" feature, the bits are reinterpreted as int64 (see `integer_threshold`). For
        "integer", that is the threshold. For "category", it is the offset in `branches` of a table
        that maps each category code, or its entry in `Feature.table_indices`, to a branch.
    missing : ndarray of shape (n_nodes,)
        The branch that missing values take.
    branches : ndarray of uint8 or uint16
        The concatenated branch tables of the categorical splits.
    values : ndarray of shape (n_value_rows, width)
        The leaf values, which are added to `margins[:, output : output + width]`.
    weight : ndarray of shape (n_nodes,)
        The cover: the training weight that reached each node.
    gain : ndarray of shape (n_nodes,)
        The improvement of the objective at each split.
    output : int
        The index of the first output that the tree contributes to.
    """

    feature: np.ndarray
    child: np.ndarray
    threshold: np.ndarray
    missing: np.ndarray
    branches: np.ndarray
    values: np.ndarray
    weight: np.ndarray
    gain: np.ndarray
    output: int = 0

    def __post_init__(self) -> None:
        fits_uint8 = self.branches.dtype == np.uint8 or self.branches.max(initial=0) < 256
        fields_by_name = vars(self)  # Bypasses `frozen`.
        branch_dtype = np.dtype(np.uint8 if fits_uint8 else np.uint16)
        for name, dtype in (*_FIELD_DTYPES, ("branches", branch_dtype)):
            array = fields_by_name[name]
            # `np.require` is too slow to call for every array of a loaded model.
            if not (type(array) is np.ndarray and array.dtype == dtype and array.flags.carray):
                fields_by_name[name] = np.require(array, dtype, ["C", "A", "W", "E"])
        object.__setattr__(self, "output", int(self.output))

    @classmethod
    def from_leaf_values(
        cls, values: Sequence[float], weight: float = 1.0, output: int = 0
    ) -> Tree:
        """Return a tree with a single leaf."""
        zero = np.zeros(1)
        leaf_values = np.array([values])
        return cls(
            zero + LEAF, zero, zero, zero, np.empty(0), leaf_values, zero + weight, zero, output
        )

    def __eq__(self, other: object) -> bool:
        """Compare all arrays bitwise."""
        return isinstance(other, Tree) and self._get_array_bytes() == other._get_array_bytes()

    @property
    def n_nodes(self) -> int:
        return len(self.feature)

    @property
    def n_leaves(self) -> int:
        return int(np.count_nonzero(self.feature == LEAF))

    @property
    def width(self) -> int:
        """The number of values per leaf, which is the number of outputs that the tree adds to."""
        return self.values.shape[1]

    @property
    def integer_threshold(self) -> np.ndarray:
        """An int64 view of `threshold`, for splits on "integer" and "category" features."""
        return self.threshold.view(np.int64)

    def count_children(self) -> np.ndarray:
        """Return the number of children of each node.

        Siblings are consecutive, so a split's count is the difference between its `child` index and
        the next larger `child` index of a split (or `n_nodes`).
        """
        split_nodes = np.flatnonzero(self.feature != LEAF)
        split_nodes = split_nodes[np.argsort(self.child[split_nodes], kind="stable")]
        n_children = np.zeros(self.n_nodes, np.int32)
        n_children[split_nodes] = np.diff(self.child[split_nodes], append=self.n_nodes)
        return n_children

    def compute_parents(self) -> np.ndarray:
        """Return the parent index of each node, with 0 for the root."""
        split_nodes = np.flatnonzero(self.feature != LEAF)
        first_children = np.zeros(self.n_nodes, np.int32)
        first_children[self.child[split_nodes]] = self.child[split_nodes]
        parent_by_first_child = np.zeros(self.n_nodes, np.int32)
        parent_by_first_child[self.child[split_nodes]] = split_nodes
        # The running maximum is the index of each node's first sibling.
        return parent_by_first_child[np.maximum.accumulate(first_children)]

    def compute_depths(self) -> np.ndarray:
        return self.reduce_along_paths(np.add, np.ones(self.n_nodes, np.int32))

    def reduce_along_paths(self, operation: np.ufunc, node_values: np.ndarray) -> np.ndarray:
        """Return, for each node, the reduction of `node_values` over the path from the root.

        The path includes the node and excludes the root. Pointer jumping takes log2(depth) passes.
        """
        reduced, ancestors = node_values.copy(), self.compute_parents()
        reduced[0] = operation.identity
        while ancestors.any():
            reduced, ancestors = operation(reduced, reduced[ancestors]), ancestors[ancestors]
        return reduced

    def get_branch_table(self, node_index: int, table_size: int) -> np.ndarray:
        """Return the branch table of the categorical split `node_index`."""
        return self.branches[self.integer_threshold[node_index] :][:table_size]

    def _get_array_bytes(self) -> list[tuple[tuple[int, ...], bytes]]:
        arrays = [np.asarray(getattr(self, field.name)) for field in fields(self)]
        return [(array.shape, array.tobytes()) for array in arrays]
