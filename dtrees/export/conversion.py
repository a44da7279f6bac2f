"""Conversions that both exporters need: float32 thresholds, binary splits and text encoding."""

import json
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.model.ensemble import Ensemble
from dtrees.model.features import (
    INT64_MAX,
    INT64_MIN,
    Feature,
    parse_arrow_type,
    round_down_to_float32,
)
from dtrees.model.tree import LEAF, Tree
from dtrees_storage.sources.schema import normalize_text

_DTYPES_EXACT_IN_FLOAT32 = {"float", "halffloat", "bool", "int8", "uint8", "int16", "uint16"}
_FLOAT64_TOLERANCE = 2.0**-50
#: A threshold is a midpoint between two times. If the times are whole hours (in any time zone),
#: minutes or seconds, the thresholds are multiples of these steps, respectively.
_TIME_STEPS = (np.timedelta64(15, "m"), np.timedelta64(30, "s"), np.timedelta64(500, "ms"))


def find_high_precision_features(ensemble: Ensemble) -> list[Feature]:
    """Return the features whose splits separate values that are equal after rounding to float32."""
    return [
        feature
        for feature, thresholds in _group_thresholds(ensemble)
        if _exceeds_float32_precision(feature, thresholds)
    ]


def round_thresholds(ensemble: Ensemble) -> Ensemble:
    """Round the thresholds to float32, and convert "integer" features to "number" features."""
    features = ensemble.features
    # The extra last element is selected by the feature index LEAF, which is -1.
    feature_kinds = np.array([feature.kind for feature in features] + ["leaf"])
    return replace(
        ensemble,
        features=[
            Feature(feature.name) if feature.kind == "integer" else feature for feature in features
        ],
        trees=[
            _round_tree_thresholds(tree, features, feature_kinds[tree.feature])
            for tree in ensemble.trees
        ],
    )


def _group_thresholds(ensemble: Ensemble) -> Iterator[tuple[Feature, np.ndarray]]:
    """Yield (feature, sorted distinct thresholds) for each used non-categorical feature."""
    packed = ensemble.packed
    node_features = np.concatenate(
        [np.empty(0, np.int32), *(tree.feature for tree in ensemble.trees)]
    )
    order = np.argsort(node_features, kind="stable")
    node_groups = np.split(order, np.searchsorted(node_features[order], packed.used_features))[1:]
    for index, nodes in zip(packed.used_features.tolist(), node_groups, strict=True):
        feature = ensemble.features[index]
        if feature.kind == "integer":
            thresholds = packed.integer_thresholds[index]
            # A threshold of INT64_MAX only separates missing from non-missing values, so its
            # precision is irrelevant.
            yield feature, thresholds[thresholds != INT64_MAX]
        elif feature.kind == "number":
            yield feature, np.unique(packed.nodes["threshold"][nodes])


def _exceeds_float32_precision(feature: Feature, thresholds: np.ndarray) -> bool:
    """Return whether two distinct `thresholds` round to the same float32.

    For a temporal feature, return whether any threshold and that threshold plus one time step round
    to the same float32.
    """
    if feature.dtype in _DTYPES_EXACT_IN_FLOAT32:
        return False
    if feature.kind == "number":
        # Midpoints that are mathematically equal may differ in their last bits.
        is_duplicate = np.isclose(thresholds[1:], thresholds[:-1], rtol=_FLOAT64_TOLERANCE, atol=0)
        distinct_thresholds = np.delete(thresholds, np.flatnonzero(is_duplicate))
        return _has_duplicates(round_down_to_float32(distinct_thresholds))
    rounded = _round_integer_thresholds(thresholds, feature)
    dtype = parse_arrow_type(feature.dtype)
    if pa.types.is_temporal(dtype):
        next_times = thresholds + _infer_time_step(thresholds, dtype)
        return bool(np.any(rounded == _round_integer_thresholds(next_times, feature)))
    return _has_duplicates(rounded)


def _has_duplicates(thresholds: np.ndarray) -> bool:
    return len(np.unique(thresholds)) < len(thresholds)


def _infer_time_step(thresholds: np.ndarray, dtype: pa.DataType) -> int:
    """Return the largest of `_TIME_STEPS`, in units of `dtype`, that divides `thresholds`, or 1."""
    if dtype == pa.date32():
        return 1
    tick = np.timedelta64(1, "ms" if dtype == pa.date64() else dtype.unit)
    steps = (max(1, int(step // tick)) for step in _TIME_STEPS)
    return next((step for step in steps if not np.any(thresholds % step)), 1)


def _round_integer_thresholds(thresholds: np.ndarray, feature: Feature) -> np.ndarray:
    if pa.types.is_temporal(parse_arrow_type(feature.dtype)):
        # Inputs are rounded to the nearest float32. Round the thresholds the same way, so
        # that a time that equals its threshold still takes branch 0.
        rounded = thresholds.astype(np.float32)
    else:
        # Round down, by clearing all but the 24 most significant bits (the float32 precision).
        offset = -INT64_MIN if feature.dtype == "uint64" else 0
        values = [threshold + offset for threshold in thresholds.tolist()]
        shifts = [max(0, value.bit_length() - 24) for value in values]
        truncated = [value >> shift << shift for value, shift in zip(values, shifts, strict=True)]
        rounded = np.array([float(value) for value in truncated], np.float32)
    return np.where(thresholds == INT64_MAX, np.float32(np.inf), rounded)


def _round_tree_thresholds(tree: Tree, features: Sequence[Feature], node_kinds: np.ndarray) -> Tree:
    threshold = np.where(node_kinds == "leaf", 0.0, tree.threshold)
    threshold[node_kinds == "number"] = round_down_to_float32(threshold[node_kinds == "number"])
    for index in np.unique(tree.feature[node_kinds == "integer"]):
        is_feature_split = tree.feature == index
        threshold[is_feature_split] = _round_integer_thresholds(
            tree.integer_threshold[is_feature_split], features[index]
        )
    return replace(tree, threshold=threshold)


def index_category_variants(categories: pa.Array) -> dict[str, int]:
    """Map each spelling of a category to its index in `categories`.

    The spellings are the stored text, which takes precedence, and its trimmed NFC and NFD forms.
    """
    variants = {text: index for index, text in enumerate(categories.to_pylist())}
    for index, text in enumerate(normalize_text(categories).to_pylist()):
        if text is not None:
            variants.setdefault(text, index)
            variants.setdefault(unicodedata.normalize("NFD", text), index)
    return variants


def encode_metadata(metadata: Mapping[str, Any]) -> str:
    """Return strict JSON, encoding non-finite floats as "NaN", "Infinity" or "-Infinity"."""
    return json.dumps(json.loads(json.dumps(metadata), parse_constant=str))


def simplify_ensemble(ensemble: Ensemble) -> Ensemble:
    """Return an equivalent ensemble with binary splits, `divisor` 1 and no "normalize" link."""
    is_normalized = ensemble.link == "normalize"
    divisor = _compute_constant_margin_sum(ensemble) if is_normalized else ensemble.divisor
    trees = [_binarize_tree(tree, ensemble.features) for tree in ensemble.trees]
    if divisor != 1.0:
        trees = [replace(tree, values=tree.values / divisor) for tree in trees]
    return replace(
        ensemble,
        trees=trees,
        base=ensemble.base / divisor,
        link="identity" if is_normalized else ensemble.link,
        divisor=1.0,
    )


def find_category_splits(tree: Tree, features: Sequence[Feature]) -> dict[int, np.ndarray]:
    """Map the node index of each categorical split to its branch table.

    `Feature.find_table_indices` converts category codes to indices into such a table.
    """
    categorical_indices = [
        index
        for index in np.unique(tree.feature[tree.feature != LEAF]).tolist()
        if features[index].kind == "category"
    ]
    nodes = np.flatnonzero(np.isin(tree.feature, categorical_indices)).tolist()
    return {
        node: tree.get_branch_table(node, features[tree.feature[node]].table_size) for node in nodes
    }


def _compute_constant_margin_sum(ensemble: Ensemble) -> float:
    """Return the sum of a row's margins, or raise ValueError if that sum depends on the row.

    With a constant sum, the "normalize" link is equivalent to a division by that sum.
    """
    margin_sum = ensemble.base.sum()
    for tree in ensemble.trees:
        leaf_sums = tree.values.sum(axis=1)[tree.child[tree.feature == LEAF]]
        if not np.allclose(leaf_sums, leaf_sums[0], rtol=1e-7, atol=0):
            raise ValueError(
                "Cannot export a model with link='normalize' whose leaves have unequal totals: "
                f"the leaf sums of one tree range from {leaf_sums.min()} to {leaf_sums.max()}."
            )
        margin_sum += leaf_sums[0]
    if margin_sum == 0:
        raise ValueError("Cannot export a model with link='normalize' whose margins sum to 0.")
    return margin_sum


def _binarize_tree(tree: Tree, features: Sequence[Feature]) -> Tree:
    """Replace each multiway split by a balanced binary tree over its range of branches."""
    n_children = tree.count_children()
    if n_children.max() <= 2:
        return tree
    branch_tables = find_category_splits(tree, features)
    # For each new node: (original node, first branch, last branch + 1). The loop appends the
    # children to `spans` while iterating over it, which is a breadth-first traversal.
    spans = [(0, 0, n_children[0])]
    # Each element of `new_nodes` is (child, threshold bits, missing branch, weight). For a
    # categorical split, the threshold bits are the offset of its table in the new `branches` array.
    new_nodes, branches, n_branches = [], [], 0
    for node, branch_start, branch_stop in spans:
        first_child, middle = tree.child[node], (branch_start + branch_stop) // 2
        if tree.feature[node] == LEAF:
            new_nodes.append((first_child, 0, 0, tree.weight[node]))
            continue
        threshold_bits = tree.integer_threshold[node]
        if node in branch_tables:
            branches.append((middle <= branch_tables[node]) & (branch_tables[node] < branch_stop))
            threshold_bits, n_branches = n_branches, n_branches + len(branch_tables[node])
        weight = tree.weight[first_child + branch_start : first_child + branch_stop].sum()
        new_nodes.append((len(spans), threshold_bits, tree.missing[node] >= middle, weight))
        for start, stop in ((branch_start, middle), (middle, branch_stop)):
            is_single_branch = stop - start == 1
            spans.append(
                (first_child + start, 0, n_children[first_child + start])
                if is_single_branch
                else (node, start, stop)
            )
    original_nodes, branch_starts, branch_stops = np.array(spans).T
    child, thresholds, missing, weights = map(np.array, zip(*new_nodes, strict=True))
    return replace(
        tree,
        feature=tree.feature[original_nodes],
        child=child,
        threshold=thresholds.astype(np.int64).view(np.float64),
        missing=missing,
        branches=np.concatenate(branches),
        weight=weights,
        gain=np.where(
            branch_stops - branch_starts == n_children[original_nodes], tree.gain[original_nodes], 0
        ),
    )
