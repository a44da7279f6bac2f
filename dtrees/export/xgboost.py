"""Export to XGBoost's JSON format.

Every XGBoost version from 2.1 on either predicts correctly from the exported file or refuses to
load it. The exception is the "sort" link: versions before 3.4 return the margins unsorted.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from dtrees.export.conversion import (
    encode_metadata,
    find_category_splits,
    find_high_precision_features,
    index_category_variants,
    round_thresholds,
    simplify_ensemble,
)
from dtrees.model.categories import compute_category_codes
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature
from dtrees.model.predictor import compute_offsets
from dtrees.model.tree import LEAF, NODE_DTYPES, Tree

_NO_PARENT = 2**31 - 1
_FLOAT32_MAX = np.finfo(np.float32).max
#: JSON has no infinity. This value overflows to infinity when XGBoost parses it as float32.
_JSON_INFINITY = 1e39
_DEFAULT_LOSS_PARAMS = {"reg_loss_param": {"scale_pos_weight": "1"}}
# For each link: the objective, and the `base_score` that corresponds to a margin of zero.
# `ensemble.base` is added to the leaf values rather than stored in `base_score`, because XGBoost
# ignores `base_score` if it is given a `base_margin`.
_OBJECTIVES: dict[str, tuple[dict[str, Any], float]] = {
    "identity": ({"name": "reg:squarederror", **_DEFAULT_LOSS_PARAMS}, 0.0),
    "logistic": ({"name": "binary:logistic", **_DEFAULT_LOSS_PARAMS}, 0.5),
    "exp": ({"name": "count:poisson", "poisson_regression_param": {"max_delta_step": "0.7"}}, 1.0),
    "softmax": ({"name": "multi:softprob"}, 0.0),
    "sort": ({"name": "reg:quantileerror"}, 0.0),
}

#: The largest numeric category that is used as its own code. For each split, XGBoost allocates a
#: bitset with one bit per code up to the largest, so this limit keeps a bitset within 16 KB.
_MAX_VALUE_AS_CODE = 2**17 - 1
_INT64_TYPE_TAG = 15  # The "type" of an int64 column in the "cats" entry.

#: XGBoost supports only integer and text categories. A text key is in UTF-8.
type CategoryKey = int | bytes
type CodesByFeature = Mapping[int, CategoryCodes]


@dataclass(frozen=True)
class CategoryCodes:
    """The mapping between XGBoost's category codes and the categories of one feature."""

    #: The `CategoryKey` of each XGBoost code, including the sentinels (see `_add_sentinels`).
    keys: list[Any]
    #: The codes that represent a category. All other codes are treated as missing values.
    codes: np.ndarray
    #: For each of `codes`, an index into the feature's branch tables.
    indices: np.ndarray

    @classmethod
    def from_feature(cls, feature: Feature) -> Self:
        categories = feature.categories
        indices = feature.find_table_indices(np.arange(len(categories)))
        if len(categories) and _can_use_values_as_codes(feature):
            codes = categories.cast(pa.int64()).to_numpy()
            return cls(_add_sentinels(list(range(codes.max() + 1))), codes, indices)
        if pa.types.is_integer(categories.type) and categories.type != pa.uint64():
            return cls(_add_sentinels(categories.to_pylist()), np.arange(len(indices)), indices)
        variants = index_category_variants(categories.cast(pa.large_string()))
        keys = [text.encode() for text in variants]
        return cls(_add_sentinels(keys), np.arange(len(keys)), indices[list(variants.values())])

    def select_codes(self, is_selected: np.ndarray) -> list[int]:
        """Return the sorted codes of the table entries where `is_selected` is true."""
        return np.sort(self.codes[is_selected[self.indices]]).tolist()


def _has_numeric_categories(feature: Feature) -> bool:
    predicates = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    return feature.kind == "category" and any(
        predicate(feature.categories.type) for predicate in predicates
    )


def _can_use_values_as_codes(feature: Feature) -> bool:
    """Return whether every category is an integer from 0 to _MAX_VALUE_AS_CODE.

    Such a category is used as its own code, because XGBoost interprets a numeric input as a code.
    """
    if not _has_numeric_categories(feature):
        return False
    values = feature.categories.to_numpy(zero_copy_only=False).astype(np.float64)
    return np.array_equal(values, np.floor(values.clip(0, _MAX_VALUE_AS_CODE)))


def _encode_categories(codes_by_feature: CodesByFeature, n_features: int) -> dict[str, Any]:
    """Return the model's "cats" entry. `codes_by_feature` is keyed by feature index."""
    if not codes_by_feature:
        return {"enc": [], "feature_segments": [], "sorted_idx": []}
    keys_by_feature = [
        codes_by_feature[index].keys if index in codes_by_feature else []
        for index in range(n_features)
    ]
    return {
        "enc": [_encode_keys(keys) for keys in keys_by_feature],
        "feature_segments": compute_offsets([*map(len, keys_by_feature), 0]).tolist(),
        "sorted_idx": [
            code
            for keys in keys_by_feature
            for code in sorted(range(len(keys)), key=keys.__getitem__)
        ],
    }


def _add_sentinels(keys: list[Any]) -> list[CategoryKey]:
    """Return `keys` followed by the predecessor of each key, without duplicates.

    XGBoost 3.1 and 3.2 assign an unseen value the code of the next larger key. With the
    predecessors added, that key is a sentinel, which is treated as missing, rather than a real
    category.
    """
    return list(dict.fromkeys([*keys, *map(_get_predecessor, keys)]))


def _get_predecessor(key: CategoryKey) -> CategoryKey:
    """Return a key that sorts immediately before `key`, or `key` if it needs no sentinel."""
    if isinstance(key, int):
        return max(key - 1, -(2**63))
    # Only ASCII keys need a sentinel: XGBoost 3.1 and 3.2 cannot load a file with non-ASCII keys.
    return key[:-1] + bytes([key[-1] - 1, 0x7F]) if key.isascii() and key[-1:] > b"\0" else key


def _encode_keys(keys: list[Any]) -> dict[str, Any]:
    if keys and isinstance(keys[0], int):
        return {"type": _INT64_TYPE_TAG, "values": keys}
    offsets = compute_offsets([*map(len, keys), 0]).tolist() if keys else []
    text = b"".join(keys)
    entry = {"offsets": offsets, "utf8_bytes": list(text)}
    # XGBoost before 3.5 reads "values" and sorts by signed bytes, so it would look up non-ASCII
    # text in the wrong order. Without "values" it refuses the file.
    return entry | {"values": list(text)} if text.isascii() else entry


def _compute_default_branches(ensemble: Ensemble, tree: Tree) -> np.ndarray:
    """Return the branch that each node uses for a value that XGBoost considers missing.

    XGBoost treats an absent sparse entry as missing, whereas dtrees treats it as 0. If the training
    input was sparse, the default is therefore the branch that 0 takes, and ValueError is raised if
    a split separates 0 from missing values that occurred in training. Otherwise the default is
    `tree.missing`. `tree` must have binary splits and float thresholds.
    """
    schema = ensemble.input_schema
    if not schema.is_sparse:
        return tree.missing
    zero_branches = _compute_zero_branches(ensemble, tree)
    separates_zero_from_missing = (zero_branches != tree.missing) & (tree.feature != LEAF)
    for feature_index in np.unique(tree.feature[separates_zero_from_missing]).tolist():
        has_missing = (
            schema.features_with_missing is None or feature_index in schema.features_with_missing
        )
        if has_missing and np.any(
            separates_zero_from_missing
            & _find_splits_reachable_by_zero(tree, feature_index, zero_branches)
        ):
            raise ValueError(
                f"Cannot export column {ensemble.features[feature_index].name!r} to XGBoost: the "
                "model separates its NaN values from its zeros, but XGBoost reads an absent sparse "
                "entry as NaN. Export to ONNX, or train again on a dense array or without NaN."
            )
    return zero_branches


def _compute_zero_branches(ensemble: Ensemble, tree: Tree) -> np.ndarray:
    """Return the branch that the value 0 takes at each node."""
    branches = (tree.threshold < 0).astype(tree.missing.dtype)
    for node, branch_table in find_category_splits(tree, ensemble.features).items():
        feature = ensemble.features[tree.feature[node]]
        codes = compute_category_codes(np.zeros(1), feature.categories)
        (index,) = feature.find_table_indices(codes)
        branches[node] = branch_table[index] if index >= 0 else tree.missing[node]
    return branches


def _find_splits_reachable_by_zero(
    tree: Tree, feature_index: int, zero_branches: np.ndarray
) -> np.ndarray:
    """Return a mask of the splits on `feature_index` that a row can reach if the feature is 0."""
    parents = tree.compute_parents()
    is_zero_child = np.arange(tree.n_nodes) == tree.child[parents] + zero_branches[parents]
    is_edge_reachable = (tree.feature[parents] != feature_index) | is_zero_child
    return (tree.feature == feature_index) & tree.reduce_along_paths(
        np.logical_and, is_edge_reachable
    )


def to_xgboost(ensemble: Ensemble) -> bytes:
    used_features = _find_split_features(ensemble)
    _validate_features(ensemble, used_features)
    ensemble = round_thresholds(simplify_ensemble(ensemble))
    features, n_outputs = ensemble.features, ensemble.n_outputs
    codes_by_feature = {
        index: CategoryCodes.from_feature(feature)
        for index, feature in enumerate(features)
        if feature.kind == "category"
    }
    model = _encode_model(ensemble, codes_by_feature)
    if codes_by_feature.keys() & set(used_features):
        _require_xgboost_3_1(model)
    objective, base_score = _encode_objective(ensemble)
    is_multiclass = _is_multiclass(ensemble)
    learner = {
        "gradient_booster": {"name": "gbtree", "model": model},
        "attributes": _encode_attributes(ensemble),
        "feature_names": _get_feature_names(ensemble),
        "feature_types": ["c" if feature.kind == "category" else "float" for feature in features],
        "learner_model_param": {
            # A scalar, because XGBoost before 3.1 silently reads a list as 0.5.
            "base_score": str(base_score),
            "boost_from_average": "0",
            "num_class": str(n_outputs if is_multiclass else 0),
            "num_feature": str(len(features)),
            "num_target": str(1 if is_multiclass else n_outputs),
        },
        "objective": objective,
    }
    document = {"learner": learner, "version": [3, 1, 0]}
    # `ensure_ascii` is off because XGBoost does not decode \u escapes.
    text = json.dumps(document, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return text.encode()


def _encode_objective(ensemble: Ensemble) -> tuple[dict[str, Any], float]:
    """Return the "objective" entry, and the `base_score` that corresponds to a margin of zero."""
    objective, base_score = _OBJECTIVES[ensemble.link]
    if ensemble.link == "softmax":
        objective = objective | {"softmax_multiclass_param": {"num_class": str(ensemble.n_outputs)}}
    elif ensemble.link == "sort":
        quantiles = json.dumps(ensemble.metadata["resolved"]["quantile"])
        objective = objective | {"quantile_loss_param": {"quantile_alpha": quantiles}}
    return objective, base_score


def _find_split_features(ensemble: Ensemble) -> list[int]:
    indices = {index for tree in ensemble.trees for index in np.unique(tree.feature).tolist()}
    return sorted(indices - {LEAF})


def _validate_features(ensemble: Ensemble, used_features: list[int]) -> None:
    if high_precision_features := find_high_precision_features(ensemble):
        raise _make_column_error(
            high_precision_features[0],
            "XGBoost rounds it to float32, which would merge values that the model separates. "
            "Export to ONNX, or convert the column to a coarser unit or subtract a constant from "
            "it, and train again.",
        )
    # If `categorical_features` was not set, any numeric categories came from a column with a
    # categorical dtype. XGBoost matches such a column by value, so the categories need not be valid
    # codes.
    if ensemble.metadata.get("parameters", {}).get("categorical_features") is None:
        return
    for feature in (ensemble.features[index] for index in used_features):
        if _has_numeric_categories(feature) and not _can_use_values_as_codes(feature):
            raise _make_column_error(
                feature,
                "XGBoost reads a number as a category code, and not all of its categories are "
                f"integers from 0 to {_MAX_VALUE_AS_CODE}. Export to ONNX, or train again with the "
                "column as a pandas categorical and without categorical_features.",
            )


def _make_column_error(feature: Feature, reason: str) -> ValueError:
    return ValueError(f"Cannot export column {feature.name!r} to XGBoost: {reason}")


def _get_feature_names(ensemble: Ensemble) -> list[str]:
    """Return the model's "feature_names" entry.

    XGBoost validates a data frame's columns against these names. If the list is empty, XGBoost
    matches columns by position.
    """
    schema = ensemble.input_schema
    # If a model has feature names, XGBoost rejects a DMatrix built from a sparse matrix.
    if schema.is_sparse or not schema.has_names:
        return []
    for feature in ensemble.features:
        if re.search(r"(?![\t\n\r])[\x00-\x1f]", feature.name):
            raise _make_column_error(
                feature, "its name contains a control character. Rename the column and train again."
            )
    return [feature.name for feature in ensemble.features]


def _is_multiclass(ensemble: Ensemble) -> bool:
    """Return whether to declare the outputs as classes ("num_class") rather than as targets.

    If "num_class" is greater than 2, XGBClassifier interprets the outputs as class probabilities.
    """
    has_probabilities = ensemble.metadata.get("margins_are_probabilities", False)
    return ensemble.link == "softmax" or (has_probabilities and ensemble.n_outputs > 2)


def _encode_attributes(ensemble: Ensemble) -> dict[str, str]:
    """Return the model's "attributes" entry: the dtrees metadata and the estimator type.

    Each scikit-learn class of XGBoost rejects a file whose "_estimator_type" differs from its own.
    """
    metadata = ensemble.metadata
    attributes = {"dtrees": encode_metadata(metadata)}
    if metadata.get("estimator") == "GradientBoostingRanker":
        attributes["scikit_learn"] = json.dumps({"_estimator_type": "ranker"})
    elif metadata.get("classes") and ensemble.link == "identity" and not _is_multiclass(ensemble):
        # Prevent XGBClassifier from loading this model: it would interpret raw scores as
        # probabilities, and two outputs as a multilabel prediction.
        attributes["scikit_learn"] = json.dumps({"_estimator_type": "regressor"})
    return attributes


def _require_xgboost_3_1(model: dict[str, Any]) -> None:
    """Modify `model` so that XGBoost versions before 3.1 fail to load it.

    Those versions ignore "cats", and would assign wrong codes to the categories of a data frame.
    The format has no minimum version field, so a message is appended to the integer "num_deleted".
    Versions before 3.1 reject the trailing text and quote it in their error; later versions ignore
    it.
    """
    message = "a model with categorical splits requires XGBoost 3.1 or later"
    first_tree = model["trees"][0]
    first_tree["tree_param"] = first_tree["tree_param"] | {"num_deleted": f"0 ({message})"}


def _encode_model(ensemble: Ensemble, codes_by_feature: CodesByFeature) -> dict[str, Any]:
    has_vector_leaves = _can_use_vector_leaves(ensemble)
    encode_trees = _encode_vector_trees if has_vector_leaves else _encode_scalar_trees
    outputs, trees = zip(*encode_trees(ensemble, codes_by_feature), strict=True)
    outputs_per_round = (0,) if has_vector_leaves else tuple(range(ensemble.n_outputs))
    has_complete_rounds = outputs == outputs_per_round * (len(trees) // len(outputs_per_round))
    # If the trees do not cycle through the outputs in order, declare all of them as one round.
    trees_per_round = len(outputs_per_round if has_complete_rounds else trees)
    return {
        "cats": _encode_categories(codes_by_feature, len(ensemble.features)),
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(0, len(trees) + 1, trees_per_round)),
        "tree_info": outputs,
        "trees": [tree | {"id": index} for index, tree in enumerate(trees)],
    }


def _can_use_vector_leaves(ensemble: Ensemble) -> bool:
    """Return whether there are several outputs, and every tree has a value for each of them."""
    return ensemble.n_outputs > 1 and {tree.width for tree in ensemble.trees} == {
        ensemble.n_outputs
    }


def _encode_vector_trees(
    ensemble: Ensemble, codes_by_feature: CodesByFeature
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield (0, encoded tree) for each tree. `ensemble.base` is added to the first one's leaves."""
    for index, original_tree in enumerate(ensemble.trees):
        tree, conditions, structure = _encode_splits(original_tree, ensemble, codes_by_feature)
        is_leaf = tree.feature == LEAF
        leaf_values = _round_leaf_values(
            tree.values[tree.child[is_leaf]] + (0.0 if index else ensemble.base)
        )
        node_values = np.zeros((tree.n_nodes, tree.width))
        node_values[is_leaf] = leaf_values
        # XGBoost before 3.2 reads a leaf's values from "base_weights". Later versions read the row
        # of "leaf_weights" whose index is the leaf's element of "right_children".
        right_children = np.where(is_leaf, np.cumsum(is_leaf) - 1, structure["right_children"])
        vector_fields = {
            "base_weights": node_values.ravel().tolist(),
            "leaf_weights": leaf_values.ravel().tolist(),
            "parents": [-1, *structure["parents"][1:]],
            "right_children": right_children.tolist(),
            "split_conditions": conditions.tolist(),
            "tree_param": structure["tree_param"] | {"size_leaf_vector": str(tree.width)},
        }
        yield 0, structure | vector_fields


def _encode_scalar_trees(
    ensemble: Ensemble, codes_by_feature: CodesByFeature
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield (output index, encoded tree) for each column of each tree's `values`.

    `ensemble.base[output]` is added to the leaves of the first tree of that output. A
    single-leaf tree is added for each output without trees.
    """
    pending_bases = dict(enumerate(ensemble.base.tolist()))
    outputs_with_trees = {
        tree.output + column for tree in ensemble.trees for column in range(tree.width)
    }
    constant_trees = [
        Tree.from_leaf_values([0.0], output=output)
        for output in pending_bases
        if output not in outputs_with_trees
    ]
    for original_tree in [*ensemble.trees, *constant_trees]:
        tree, conditions, structure = _encode_splits(original_tree, ensemble, codes_by_feature)
        is_leaf = tree.feature == LEAF
        for output, values in enumerate(tree.values.T, tree.output):
            leaf_values = np.zeros(tree.n_nodes)
            leaf_values[is_leaf] = _round_leaf_values(
                values[tree.child[is_leaf]] + pending_bases.pop(output, 0.0)
            )
            node_values = {
                "split_conditions": np.where(is_leaf, leaf_values, conditions).tolist(),
                "base_weights": leaf_values.tolist(),
            }
            yield output, structure | node_values


def _round_leaf_values(values: np.ndarray) -> np.ndarray:
    """Round `values` to float32, and return float64 values whose JSON has at most 9 digits."""
    if (max_magnitude := np.abs(values).max()) > _FLOAT32_MAX:
        raise ValueError(
            f"Cannot export to XGBoost: the leaf value {max_magnitude:g} overflows float32. "
            "Rescale the target and train again."
        )
    with np.errstate(under="ignore"):
        return values.astype(np.float32).astype(bytes).astype(np.float64)


def _encode_splits(
    tree: Tree, ensemble: Ensemble, codes_by_feature: CodesByFeature
) -> tuple[Tree, np.ndarray, dict[str, Any]]:
    """Return `tree` in XGBoost's node order, its split conditions, and its other JSON fields."""
    branch_tables = find_category_splits(tree, ensemble.features)
    conditions, is_swapped = _compute_conditions(tree, list(branch_tables))
    default_branches = _compute_default_branches(ensemble, tree)
    # The left child is branch 1 if `is_swapped`, and branch 0 otherwise.
    default_left = (default_branches == is_swapped) & (tree.feature != LEAF)
    # This permutation is its own inverse, because it only swaps siblings.
    order = np.arange(tree.n_nodes)
    order[tree.child[is_swapped]] += 1
    order[tree.child[is_swapped] + 1] -= 1
    right_codes = {
        int(order[node]): codes
        for node, branch_table in branch_tables.items()
        if (
            codes := codes_by_feature[tree.feature[node]].select_codes(
                branch_table != tree.missing[node]
            )
        )
    }
    tree = replace(tree, **{name: getattr(tree, name)[order] for name in NODE_DTYPES})
    structure = _encode_structure(tree, dict(sorted(right_codes.items())), len(ensemble.features))
    structure["default_left"] = default_left[order].astype(int).tolist()
    return tree, conditions[order], structure


def _compute_conditions(
    tree: Tree, category_node_indices: list[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's condition, and whether branch 0 becomes XGBoost's right child.

    XGBoost goes left if `x < condition`, where dtrees takes branch 0 if `x <= threshold`.
    """
    thresholds = tree.threshold.copy()
    # A categorical split that sends no code to the right is written as a numeric split, with a
    # threshold that sends every code to the left. Other categorical splits ignore the threshold.
    thresholds[category_node_indices] = _FLOAT32_MAX
    with np.errstate(over="ignore", under="ignore"):
        conditions = np.nextafter(thresholds.astype(np.float32), np.float32(np.inf))
    # A threshold of inf sends every value to branch 0, but no condition makes `x < condition` true
    # for x = inf. Use `x < -inf`, which is always false, and swap the children.
    is_swapped = thresholds == np.inf
    conditions[is_swapped] = -np.inf
    # XGBoost sends an unknown code to the left, so the left child must be the missing branch.
    is_swapped[category_node_indices] = tree.missing[category_node_indices] == 1
    return conditions.astype(np.float64).clip(-_JSON_INFINITY, _JSON_INFINITY), is_swapped


def _encode_structure(
    tree: Tree, right_codes: Mapping[int, list[int]], n_features: int
) -> dict[str, Any]:
    is_leaf = tree.feature == LEAF
    sizes = [len(codes) for codes in right_codes.values()]
    return {
        "categories": [code for codes in right_codes.values() for code in codes],
        "categories_nodes": list(right_codes),
        "categories_segments": compute_offsets(sizes).tolist(),
        "categories_sizes": sizes,
        "left_children": np.where(is_leaf, -1, tree.child).tolist(),
        "right_children": np.where(is_leaf, -1, tree.child + 1).tolist(),
        "parents": [_NO_PARENT, *tree.compute_parents()[1:].tolist()],
        "loss_changes": np.where(is_leaf, 0, np.nan_to_num(tree.gain)).tolist(),
        "split_indices": np.where(is_leaf, 0, tree.feature).tolist(),
        "split_type": [int(node in right_codes) for node in range(tree.n_nodes)],
        # A cover of 0 would make XGBoost's SHAP values NaN.
        "sum_hessian": tree.weight.clip(1e-30, _FLOAT32_MAX).tolist(),
        "tree_param": {
            "num_deleted": "0",
            "num_feature": str(n_features),
            "num_nodes": str(tree.n_nodes),
            "size_leaf_vector": "1",
        },
    }
