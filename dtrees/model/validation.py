"""The limits and invariants of a model, which the kernels rely on instead of bounds checks."""

import numpy as np
import pyarrow as pa

from dtrees.model.ensemble import LINKS, Ensemble
from dtrees.model.feature_list import FeatureList
from dtrees.model.features import Feature, parse_arrow_type
from dtrees.model.tree import LEAF, Tree
from dtrees_storage.jit import inline, kernel
from dtrees_storage.sources.positional_names import PositionalNames

MAX_FEATURES = 2**24
MAX_OUTPUTS = 2**16
MAX_TREES = 2**24
MAX_NODES = 2**32 - 1

# The values of `table_sizes` for the features that are not categorical.
_NUMBER, _INTEGER = -1, -2
# The kernels return an index into this tuple, or one of the two negative statuses below.
_TREE_ERRORS = (
    "a feature index is out of range",
    "a leaf's value index is out of range",
    "a child index is out of range",
    "a node has no parent",
    "a split has the wrong number of children",
    "a missing-value branch is out of range",
    "a threshold is NaN",
    "a branch table is out of range",
    "branch tables overlap",
    "a category's branch is out of range",
)
(
    _HAS_CATEGORY_SPLITS,
    _NO_ERROR,
    _BAD_FEATURE,
    _BAD_VALUE_INDEX,
    _BAD_CHILD,
    _NO_PARENT,
    _BAD_CHILD_COUNT,
    _BAD_MISSING_BRANCH,
    _NAN_THRESHOLD,
    _BAD_TABLE,
    _OVERLAPPING_TABLES,
    _BAD_BRANCH,
) = range(-2, len(_TREE_ERRORS))


def validate_ensemble(ensemble: Ensemble) -> None:
    """Raise ValueError if `ensemble` violates a limit or an invariant of the file format."""
    trees = ensemble.trees
    check_limit(len(ensemble.features), MAX_FEATURES, "features")
    check_limit(ensemble.n_outputs, MAX_OUTPUTS, "outputs")
    check_limit(len(trees), MAX_TREES, "trees")
    node_counts = [len(tree.feature) for tree in trees]
    check_limit(sum(node_counts), MAX_NODES, "nodes")
    check_condition(
        ensemble.base.ndim == 1 and ensemble.n_outputs > 0, "base must be a non-empty 1-D array"
    )
    check_condition(ensemble.link in LINKS, f"link {ensemble.link!r:.40} is not in {list(LINKS)}")
    check_condition(0 < ensemble.divisor < np.inf, f"divisor {ensemble.divisor} is not in (0, inf)")
    check_condition(isinstance(ensemble.metadata, dict), "metadata is not a dict")
    features = ensemble.feature_list
    _check_features(features)
    if ensemble.distributions and (message := ensemble.distributions.describe_error(features)):
        raise ValueError(f"in the training distributions, {message}")
    table_sizes = np.full(len(features), _NUMBER, np.int32)
    table_sizes[features.compute_kind_mask("integer")] = _INTEGER
    for index, feature in features.categorical.items():
        table_sizes[index] = feature.table_size
    is_first_child, n_outputs = np.empty(1 + max(node_counts, default=0), bool), ensemble.n_outputs
    for tree_index, tree in enumerate(trees):
        if message := _describe_tree_error(tree, n_outputs, table_sizes, is_first_child):
            raise ValueError(f"in tree {tree_index}, {message}")


def check_condition(condition: bool | np.bool_, message: str) -> None:
    if not condition:
        raise ValueError(message)


def check_limit(count: int, limit: int, item_name: str) -> None:
    check_condition(count <= limit, f"it has {count:,} {item_name}, but the limit is {limit:,}")


def _check_features(features: FeatureList) -> None:
    names = features.names
    if isinstance(names, PositionalNames):
        names = (*names.leading_names, *names.trailing_names)
    check_condition(all(isinstance(name, str) for name in names), "a feature name is not a string")
    check_condition(features.kind != "category", "the default feature kind is 'category'")
    if len(features.explicit) < len(features):
        _check_feature(Feature("default", features.kind, features.dtype))
    for feature in features.explicit.values():
        _check_feature(feature)


def _check_feature(feature: Feature) -> None:
    check_condition(
        isinstance(feature.dtype, str), f"the dtype of feature {feature.name!r} is not a string"
    )
    if feature.kind == "integer":
        dtype = parse_arrow_type(feature.dtype)
        is_integral = pa.types.is_integer(dtype) or pa.types.is_temporal(dtype)
        is_valid = is_integral and not pa.types.is_interval(dtype)
    elif feature.kind == "category":
        is_valid = feature.categories.null_count == 0 and _has_valid_table_indices(feature)
    else:
        is_valid = feature.kind == "number"
    check_condition(is_valid, f"feature {feature.name!r} has an invalid kind, dtype or category")


def _has_valid_table_indices(feature: Feature) -> bool:
    """Return whether each category has an index, and the indices cover 0 to their maximum."""
    if (indices := feature.table_indices) is None:
        return True
    if indices.null_count or len(indices) != len(feature.categories):
        return False
    array = indices.to_numpy()
    return bool(((array >= 0) & (array < len(array))).all() and np.bincount(array).all())


def _describe_tree_error(
    tree: Tree, n_outputs: int, table_sizes: np.ndarray, is_first_child: np.ndarray
) -> str | None:
    """Return the first invariant that `tree` violates, or None. `is_first_child` is a workspace."""
    node_arrays = tree.feature, tree.child, tree.threshold, tree.missing, tree.weight, tree.gain
    if {array.shape for array in node_arrays} != {(tree.n_nodes,)} or tree.n_nodes == 0:
        return "the node arrays differ in shape or are empty"
    if tree.values.ndim != 2 or tree.branches.ndim != 1:
        return "values is not 2-D or branches is not 1-D"
    if not 0 <= tree.output < tree.output + tree.width <= n_outputs:
        return f"output is out of range: output={tree.output}, width={tree.width}, {n_outputs=}"
    error = _find_node_error(*node_arrays[:4], len(tree.values), table_sizes, is_first_child)
    if error == _HAS_CATEGORY_SPLITS:
        splits = np.flatnonzero((tree.feature != LEAF) & (table_sizes[tree.feature] >= 0))
        splits = splits[np.argsort(tree.integer_threshold[splits])]
        error = _find_table_error(
            tree.integer_threshold[splits],
            table_sizes[tree.feature[splits]],
            tree.child[splits],
            is_first_child,
            tree.branches,
        )
    return None if error == _NO_ERROR else _TREE_ERRORS[error]


@kernel
def _find_node_error(
    feature: np.ndarray,
    child: np.ndarray,
    threshold: np.ndarray,
    missing: np.ndarray,
    n_value_rows: int,
    table_sizes: np.ndarray,
    is_first_child: np.ndarray,
) -> int:
    """Check a tree's node arrays, and fill `is_first_child`, which also marks index `n_nodes`.

    If they are valid, return _HAS_CATEGORY_SPLITS or _NO_ERROR.
    """
    n_nodes, has_shared_children, status = len(feature), False, _NO_ERROR
    for node in range(n_nodes + 1):
        is_first_child[node] = node == n_nodes
    for node in range(n_nodes):
        if not LEAF <= feature[node] < len(table_sizes):
            return _BAD_FEATURE
        if feature[node] == LEAF:
            if not 0 <= child[node] < n_value_rows:
                return _BAD_VALUE_INDEX
        elif node < child[node] < n_nodes:
            has_shared_children |= is_first_child[child[node]]
            is_first_child[child[node]] = True
        else:
            return _BAD_CHILD
    # A root has no siblings, so the index after it must start a group of siblings.
    if not is_first_child[1]:
        return _NO_PARENT
    if has_shared_children:
        return _BAD_CHILD_COUNT
    for node in range(n_nodes):
        if feature[node] == LEAF:
            continue
        n_children = _count_siblings(is_first_child, child[node])
        table_size = table_sizes[feature[node]]
        if n_children < 2 or (n_children > 2 and table_size < 0):
            return _BAD_CHILD_COUNT
        if missing[node] >= n_children:
            return _BAD_MISSING_BRANCH
        if table_size == _NUMBER and threshold[node] != threshold[node]:
            return _NAN_THRESHOLD
        status = _HAS_CATEGORY_SPLITS if table_size >= 0 else status
    return status


@kernel
def _find_table_error(
    offsets: np.ndarray,
    sizes: np.ndarray,
    first_children: np.ndarray,
    is_first_child: np.ndarray,
    branches: np.ndarray,
) -> int:
    """Check the branch tables of a tree's categorical splits, which are sorted by `offsets`.

    Splits may share a table, but distinct tables must not overlap, which keeps the cost linear in
    `len(branches)`.
    """
    previous_offset, previous_stop, max_branch = 0, 0, np.int64(0)
    for split in range(len(offsets)):
        offset, size = offsets[split], sizes[split]
        if size == 0 or not 0 <= offset <= len(branches) - size:
            return _BAD_TABLE
        if offset != previous_offset or offset + size != previous_stop:
            if offset < previous_stop:
                return _OVERLAPPING_TABLES
            previous_offset, previous_stop = offset, offset + size
            table, table_max = branches[offset:previous_stop], branches[offset]
            for index in range(len(table)):
                table_max = max(table_max, table[index])
            max_branch = np.int64(table_max)
        if max_branch >= _count_siblings(is_first_child, first_children[split]):
            return _BAD_BRANCH
    return _NO_ERROR


@inline
def _count_siblings(is_first_child: np.ndarray, first_child: int) -> int:
    """Return the size of the group of consecutive siblings that starts at `first_child`."""
    count = 1
    while not is_first_child[first_child + count]:
        count += 1
    return count
