"""Random ensembles and rows, and an independent reference implementation of prediction."""

import numpy as np
import pyarrow as pa

from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature
from dtrees.model.tree import Tree

LARGE_INTEGER = 2**60
COLORS = ["red", "green", "blue", "grün", "<b>", 'say "x"']
NUMERIC_FEATURES = [Feature(f"x{index}", "number", "float") for index in range(5)]
MIXED_FEATURES = [
    *NUMERIC_FEATURES[:2],
    Feature("colour", "category", "string", pa.array(COLORS)),
    Feature("id", "integer", "int64"),
    Feature("size", "category", "int64", pa.array([30, 10, 20])),
]


def make_stump(threshold, missing=0, feature=0):
    """Return a tree that predicts 1 on branch 0 and 2 on branch 1.

    An int `threshold` is stored as int64 bits, as for an "integer" or "category" feature.
    """
    return Tree(
        feature=np.array([feature, -1, -1]),
        child=np.array([1, 0, 1]),
        threshold=np.array([threshold, 0, 0]).view(np.float64),
        missing=np.array([missing, 0, 0]),
        branches=np.empty(0, np.uint8),
        values=np.array([[1.0], [2.0]]),
        weight=np.array([4, 1, 3]),
        gain=np.array([1, 0, 0]),
    )


def make_random_tree(rng, features, n_splits, width=1, output=0, multiway=False, max_depth=99):
    """Grow a tree by splitting up to `n_splits` randomly chosen leaves.

    A node's cover is the sum of its children's covers. Integer thresholds are drawn from
    LARGE_INTEGER + range(8).
    """
    nodes = [{"depth": 0, "weight": 1024.0}]
    branches = []
    for _ in range(n_splits):
        splittable_leaves = [
            candidate
            for candidate in nodes
            if "feature" not in candidate and candidate["depth"] < max_depth
        ]
        if not splittable_leaves:
            break
        node = splittable_leaves[rng.integers(len(splittable_leaves))]
        node.update(feature=rng.integers(len(features)), child=len(nodes), gain=rng.random())
        feature, n_children = features[node["feature"]], 2
        if feature.kind == "category":
            n_children = rng.integers(2, len(feature.categories) + 1) if multiway else 2
            node["threshold_bits"] = len(branches)
            branches += list(rng.permutation(len(feature.categories)) % n_children)
        elif feature.kind == "integer":
            node["threshold_bits"] = LARGE_INTEGER + rng.integers(8)
        else:
            node["threshold_bits"] = np.float64(rng.integers(-2000, 2000) / 1000).view(np.int64)
        node["missing"] = rng.integers(n_children)
        fractions = rng.dirichlet(np.full(n_children, 3.0))
        nodes += [
            {"depth": node["depth"] + 1, "weight": node["weight"] * fraction}
            for fraction in fractions
        ]
    leaves = [node for node in nodes if "feature" not in node]
    for value_index, leaf in zip(rng.permutation(len(leaves)), leaves, strict=True):
        leaf.update(feature=-1, child=value_index)
    field_names = ("feature", "child", "missing", "weight", "gain")
    return Tree(
        **{name: np.array([node.get(name, 0) for node in nodes]) for name in field_names},
        threshold=np.array([node.get("threshold_bits", 0) for node in nodes], np.int64).view(
            np.float64
        ),
        branches=np.array(branches, np.uint16),
        values=rng.normal(size=(len(leaves), width)),
        output=output,
    )


def make_random_ensemble(
    seed,
    features=MIXED_FEATURES,
    n_trees=6,
    n_splits=12,
    n_outputs=1,
    width=1,
    multiway=False,
    **options,
):
    rng = np.random.default_rng(seed)
    trees = [
        make_random_tree(rng, features, n_splits, width, index * width % n_outputs, multiway)
        for index in range(n_trees)
    ]
    return Ensemble(features, trees, rng.normal(size=n_outputs), **options)


def make_random_table(seed, features, n_rows):
    """Return rows with missing values, unseen categories and values at or near thresholds."""
    rng = np.random.default_rng(seed)
    columns = {}
    for feature in features:
        if feature.kind == "category":
            categories = feature.categories.to_pylist()
            values = rng.choice([*categories, categories[0] * 7], n_rows)
        elif feature.kind == "integer":
            values = LARGE_INTEGER + rng.integers(-1, 9, n_rows)
        else:
            values = rng.integers(-2100, 2100, n_rows) / 1000
            values = values.astype(np.float32 if feature.dtype == "float" else np.float64)
        columns[feature.name] = pa.array(values, mask=rng.random(n_rows) < 0.1)
    return pa.table(columns)


def select_reference_branch(tree, node, feature, value):
    if feature.kind == "category":
        categories = feature.categories.to_pylist()
        if value in categories:
            return int(tree.branches[tree.threshold.view(np.int64)[node] + categories.index(value)])
    elif value is not None and value == value:
        thresholds = tree.threshold.view(np.int64 if feature.kind == "integer" else np.float64)
        return int(value > thresholds[node].item())
    return int(tree.missing[node])


def find_reference_leaf(tree, features, row):
    node = 0
    while tree.feature[node] >= 0:
        feature = features[tree.feature[node]]
        node = tree.child[node] + select_reference_branch(tree, node, feature, row[feature.name])
    return node


def compute_reference_margins(ensemble, table):
    margins = np.tile(ensemble.base, (len(table), 1))
    for margin, row in zip(margins, table.to_pylist(), strict=True):
        for tree in ensemble.trees:
            leaf_values = tree.values[tree.child[find_reference_leaf(tree, ensemble.features, row)]]
            margin[tree.output : tree.output + len(leaf_values)] += leaf_values
    return margins / ensemble.divisor
