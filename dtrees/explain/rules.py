"""Trees as indented text and as a table of decision rules, with feature names and categories."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dtrees.model.categories import get_category_branches
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import (
    INT64_MIN,
    Feature,
    get_physical_type,
    is_text,
    parse_arrow_type,
    round_down_to_float32,
)
from dtrees.model.tree import LEAF, Tree

_MAX_SHOWN_CATEGORIES = 12
_MAX_SHOWN_OUTPUTS = 5
_RULES_SCHEMA = pa.schema(
    {
        "tree": pa.int32(),
        "leaf": pa.int32(),
        "rule": pa.large_string(),
        "cover": pa.float32(),
        "output": pa.int32(),
        "values": pa.list_(pa.float64()),
    }
)


@dataclass(frozen=True)
class BranchCondition:
    """The condition on one feature under which a row takes a branch.

    A numeric value must satisfy `low < value <= high`, where None means unbounded. A category's
    code must be in `codes`. A missing value satisfies the condition if `is_missing_allowed` is
    true.
    """

    feature: Feature
    is_missing_allowed: bool
    low: float | None = None
    high: float | None = None
    codes: frozenset[int] = frozenset()

    def __and__(self, other: BranchCondition) -> BranchCondition:
        return BranchCondition(
            self.feature,
            self.is_missing_allowed and other.is_missing_allowed,
            max((low for low in (self.low, other.low) if low is not None), default=None),
            min((high for high in (self.high, other.high) if high is not None), default=None),
            self.codes & other.codes,
        )

    def describe(self, max_categories: int | None = None) -> str:
        """Format the condition as text.

        If `max_categories` is None, the text is exact. Otherwise thresholds are rounded and at most
        `max_categories` categories are listed.
        """
        name = _quote_unprintable(self.feature.name)
        if self.feature.kind == "category":
            text = self._describe_categories(name, max_categories)
        else:
            text = self._describe_range(name, is_rounded=max_categories is not None)
        if text is None:
            return (
                f"{name} is missing" if self.is_missing_allowed else f"{name} has no possible value"
            )
        return f"{text} or missing" if self.is_missing_allowed else text

    def _describe_range(self, name: str, is_rounded: bool) -> str | None:
        """Format `low < name <= high`, or return None if the range is empty."""
        low, high = self.low, None if self.high == math.inf else self.high
        if low is not None and low >= (math.inf if high is None else high):
            return None
        if low is None and high is None:
            return f"{name} is present"
        if self.feature.dtype == "bool" and (low is None or high is None):
            return f"{name} is {'false' if low is None else 'true'}"
        if high is None:
            return f"{name} > {self._format_threshold(low, is_rounded)}"
        upper_bound_text = f"{name} <= {self._format_threshold(high, is_rounded)}"
        if low is None:
            return upper_bound_text
        return f"{self._format_threshold(low, is_rounded)} < {upper_bound_text}"

    def _describe_categories(self, name: str, max_categories: int | None) -> str | None:
        categories, codes = self.feature.categories, self.codes
        if not codes:
            return None
        if len(codes) == len(categories):
            return f"{name} is present"
        if self.feature.is_ordered and 1 < len(codes) == max(codes) - min(codes) + 1:
            return self._describe_category_range(name)
        # Unseen categories are treated as missing values, so the "not in" form is correct only if
        # `is_missing_allowed` is true.
        is_negated = self.is_missing_allowed and 2 * len(codes) > len(categories)
        listed_codes = sorted(set(range(len(categories))) - codes if is_negated else codes)
        labels = list(map(_format_category, categories.take(listed_codes[:max_categories])))
        if len(listed_codes) == 1:
            return f"{name} {'!=' if is_negated else '='} {labels[0]}"
        if len(labels) < len(listed_codes):
            labels.append(f"and {len(listed_codes) - len(labels):,} more")
        return f"{name} {'not in' if is_negated else 'in'} {{{', '.join(labels)}}}"

    def _describe_category_range(self, name: str) -> str:
        """Format consecutive `codes` of an ordered feature as an inclusive range."""
        categories, first_code, last_code = (
            self.feature.categories,
            min(self.codes),
            max(self.codes),
        )
        first, last = map(_format_category, categories.take([first_code, last_code]))
        if last_code == len(categories) - 1:
            return f"{name} >= {first}"
        return f"{first} <= {name} <= {last}" if first_code else f"{name} <= {last}"

    def _format_threshold(self, threshold: float | None, is_rounded: bool) -> str:
        """Format the simplest threshold that is equivalent for the feature's dtype.

        If `is_rounded`, a float threshold is then rounded.
        """
        assert threshold is not None
        dtype = self.feature.dtype
        if self.feature.kind == "integer":
            return _format_integer(int(threshold), parse_arrow_type(dtype))
        if re.fullmatch(r"u?int\d+", dtype) and math.isfinite(threshold):
            return str(math.floor(threshold))
        value: Any = threshold
        if dtype == "float" or _is_float32_boundary(threshold):
            value = round_down_to_float32(np.array([threshold]))[0]
        # Large values keep 3 decimals, because 7 significant digits may not distinguish thresholds
        # such as 1e9 + 0.25 and 1e9 + 0.5.
        if is_rounded:
            value = float(f"{value:.7g}" if abs(value) < 1e4 else f"{value:.3f}")
        return str(value).removesuffix(".0")


def _build_branch_conditions(
    tree: Tree, node_index: int, n_children: int, features: Sequence[Feature]
) -> list[BranchCondition]:
    feature, missing_branch = features[tree.feature[node_index]], int(tree.missing[node_index])
    if feature.kind == "category":
        branch_table = get_category_branches(tree, node_index, feature)
        code_sets = (
            frozenset(np.flatnonzero(branch_table == branch).tolist())
            for branch in range(n_children)
        )
        return [
            BranchCondition(feature, branch == missing_branch, codes=codes)
            for branch, codes in enumerate(code_sets)
        ]
    thresholds = tree.integer_threshold if feature.kind == "integer" else tree.threshold
    threshold = thresholds[node_index].item()
    return [
        BranchCondition(feature, missing_branch == 0, high=threshold),
        BranchCondition(feature, missing_branch == 1, low=threshold),
    ]


def _quote_unprintable(text: str) -> str:
    """Quote `text` if it contains non-printable characters, such as line breaks or escape codes."""
    return text if text.isprintable() else repr(text)


def _is_float32_boundary(threshold: float) -> bool:
    """Return whether `threshold` and the next larger float64 round to different float32 values."""
    with np.errstate(over="ignore", under="ignore"):
        return bool(np.float32(threshold) < np.float32(np.nextafter(threshold, np.inf)))


def _format_category(category: pa.Scalar) -> str:
    return repr(category.as_py()) if is_text(category.type) else str(category)


def _format_integer(threshold: int, dtype: pa.DataType) -> str:
    """Format the int64 threshold of an "integer" feature as a value of `dtype`."""
    if not pa.types.is_temporal(dtype):
        return str(threshold - INT64_MIN if dtype == pa.uint64() else threshold)
    if pa.types.is_duration(dtype):
        return f"{threshold} {dtype.unit}"
    text = pa.array([threshold], get_physical_type(dtype)).view(dtype).cast(pa.string())[0].as_py()
    return re.sub(r"\.0+(?!\d)", "", text)


class NodeInfo(NamedTuple):
    node_index: int
    parent: int
    depth: int
    condition: BranchCondition | None  # The branch from the parent; None for the root
    is_terminal: bool  # A leaf, or a split at `max_depth`


def format_rules(
    ensemble: Ensemble,
    tree_index: int = 0,
    *,
    max_depth: int | None = None,
    output_names: Sequence[Any] | None = None,
) -> str:
    """Format one tree with a line per branch. `output_names` label the leaf values."""
    selected_tree, lines = get_tree(ensemble, tree_index), []
    for node_info in traverse_depth_first(ensemble, selected_tree, max_depth):
        line = (
            node_info.condition.describe(_MAX_SHOWN_CATEGORIES)
            if node_info.condition
            else "all rows"
        )
        if node_info.is_terminal:
            leaf_text = ", ".join(
                format_terminal_node(ensemble, selected_tree, node_info.node_index, output_names)
            )
            line += f" -> {leaf_text} (cover {selected_tree.weight[node_info.node_index]:g})"
        if node_info.condition or node_info.is_terminal:
            lines.append("|   " * (node_info.depth - 1) + line)
    return "\n".join(lines)


def build_rules_table(ensemble: Ensemble, tree_indices: Sequence[int] | None = None) -> pa.Table:
    """Return a row per leaf of `tree_indices` (default: all), merging conditions by feature."""
    indices = range(len(ensemble.trees)) if tree_indices is None else tree_indices
    tables = [
        pa.Table.from_pylist(list(_generate_rules(ensemble, index)), _RULES_SCHEMA)
        for index in indices
    ]
    return pa.concat_tables([_RULES_SCHEMA.empty_table(), *tables])


def get_tree(ensemble: Ensemble, index: int) -> Tree:
    n_trees = len(ensemble.trees)
    if not -n_trees <= index < n_trees:
        raise ValueError(
            f"Tree index {index} is out of range: the model's tree count is {n_trees}. "
            f"Pass a tree index in range({n_trees})."
        )
    return ensemble.trees[index]


def traverse_depth_first(
    ensemble: Ensemble, tree: Tree, max_depth: int | None = None
) -> Iterator[NodeInfo]:
    n_children = tree.count_children()
    stack: list[tuple[int, int, int, BranchCondition | None]] = [(0, 0, 0, None)]
    while stack:
        node, parent, depth, condition = stack.pop()
        is_terminal = tree.feature[node] == LEAF or depth == max_depth
        yield NodeInfo(node, parent, depth, condition, is_terminal)
        if not is_terminal:
            conditions = _build_branch_conditions(tree, node, n_children[node], ensemble.features)
            children = list(enumerate(conditions, int(tree.child[node])))
            stack += [
                (child, node, depth + 1, child_condition)
                for child, child_condition in reversed(children)
            ]


def format_terminal_node(
    ensemble: Ensemble, tree: Tree, node_index: int, output_names: Sequence[Any] | None
) -> list[str]:
    """Return a string for each value of a leaf, or ["..."] for a split at `max_depth`.

    If `output_names` is given, the values are labeled, and only the _MAX_SHOWN_OUTPUTS values with
    the largest magnitude are included. A boosted tree's vector of margin increments is signed and
    in output order, which distinguishes it from a forest's probabilities.
    """
    if tree.feature[node_index] != LEAF:
        return ["..."]
    values = dict(enumerate(tree.values[tree.child[node_index]].tolist(), tree.output))
    if output_names is None:
        return [f"{value:.6g}" for value in values.values()]
    top_outputs = sorted(values, key=lambda output: -abs(values[output]))[:_MAX_SHOWN_OUTPUTS]
    is_margin_vector = tree.width > 1 and "resolved" in ensemble.metadata
    value_format = "+.6g" if is_margin_vector else ".6g"
    texts = [
        f"{_quote_unprintable(str(output_names[output]))}: {values[output]:{value_format}}"
        for output in (sorted(top_outputs) if is_margin_vector else top_outputs)
    ]
    return texts + ["..."] * (len(top_outputs) < len(values))


def _generate_rules(ensemble: Ensemble, tree_index: int) -> Iterator[dict[str, Any]]:
    """Yield a row of _RULES_SCHEMA for each leaf of a tree."""
    tree = get_tree(ensemble, tree_index)
    conditions_by_depth: list[dict[int, BranchCondition]] = [{}]  # Keyed by feature index
    for node_info in traverse_depth_first(ensemble, tree):
        if node_info.condition:
            parent_conditions = conditions_by_depth[node_info.depth - 1]
            feature_index = int(tree.feature[node_info.parent])
            previous_condition = parent_conditions.get(feature_index)
            condition = (
                previous_condition & node_info.condition
                if previous_condition
                else node_info.condition
            )
            conditions_by_depth[node_info.depth :] = [
                parent_conditions | {feature_index: condition}
            ]
        if node_info.is_terminal:
            condition_texts = [
                f"({feature_condition.describe()})"
                if feature_condition.is_missing_allowed
                else feature_condition.describe()
                for feature_condition in conditions_by_depth[node_info.depth].values()
            ]
            yield {
                "tree": tree_index,
                "leaf": node_info.node_index,
                "rule": " and ".join(condition_texts) or "all rows",
                "cover": tree.weight[node_info.node_index],
                "output": tree.output,
                "values": tree.values[tree.child[node_info.node_index]],
            }
