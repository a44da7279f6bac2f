"""Exact path-dependent TreeSHAP by quadrature, in one depth-first pass per tree and row block.

For a feature on the path to a leaf, `zero_fraction` is the product of the cover fractions at
its splits, and `one_fraction` is 1 if the row follows the path at all of them, else 0. Shapley
weights are Beta integrals, so the leaf's contribution to that feature is

    value * integral over t in [0, 1] of slope * (product of `factor` over the path's features),
    factor = zero_fraction * (1 - t) + one_fraction * t,
    slope = (one_fraction - zero_fraction) / factor.

The integrand is a polynomial, so Gauss-Legendre quadrature is exact. Descending an edge
replaces one factor of the product. Ascending an edge multiplies the change in slope by the sum of
`value * product` over the subtree's leaves, and adds that to the contribution of the edge's
feature. If a path splits on a feature repeatedly, these changes sum to the slope at the last split.
A path is "hot" for the rows that follow it and "cold" for the others, as usual in TreeSHAP.

Those sums take time in proportion to the points times the outputs. For wide vector leaves it is
faster to integrate at each leaf, once per path feature, and then multiply by the leaf's values.

Workers import this module, so it must not import scikit-learn.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dtrees.data.matrix import is_sparse
from dtrees.inference.outputs import split_offsets
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature, convert_to_floats
from dtrees.model.predictor import get_leaf_value_index, get_split_column, select_branch
from dtrees.model.tree import LEAF, Tree
from dtrees_cluster.cancellation import raise_if_cancelled
from dtrees_storage.jit import inline, kernel

_MAX_BLOCK_ROWS = 128
#: Limits a thread's (features, outputs, rows) float64 array of a block's values to 4 MiB.
_MAX_CONTRIBUTIONS = 2**19
# The maximum element count of `ShapPath.product` plus `ShapPath.subtree_sum`. This limit reduces
# the rows per block for very deep trees.
_MAX_PATH_VALUES = 2**21
# The number of passes over `ShapPath.subtree_sum` per leaf: one at the leaf, and two at each of two
# edges.
_SUBTREE_SUM_PASSES = 5
#: `add_contributions` returns after this many edges times leaf width, so that Ctrl-C takes effect.
_MAX_STEPS_PER_CALL = 2**15


class ShapPath(NamedTuple):
    """The traversal state at each level of the current root-to-node path.

    The feature of a level is the one that its parent node splits on. In `previous_level` and
    `last_level`, 0 means that the path has no earlier split on the feature.
    """

    node_index: np.ndarray  # (n_levels,)
    next_branch: np.ndarray  # (n_levels,)
    previous_level: np.ndarray  # (n_levels,) the previous level with the same feature
    last_level: np.ndarray  # (n_columns,) the deepest level of each feature
    zero_fraction: np.ndarray  # (n_levels,)
    one_fraction: np.ndarray  # (n_levels, n_rows)
    row_branch: np.ndarray  # (n_levels, n_rows) the branch that each row takes at `node`
    product: np.ndarray  # (n_levels, n_points, n_rows)
    # (n_levels, width, n_points, n_rows) the sum of leaf value * product over the subtree's leaves
    subtree_sum: np.ndarray
    integral: np.ndarray  # (n_rows,) the integral for one leaf and one feature

    @classmethod
    def allocate(
        cls, n_levels: int, n_points: int, width: int, n_rows: int, n_columns: int
    ) -> ShapPath:
        """Return the state at the root. Trees wider than `width` are integrated at each leaf."""
        node, next_branch, previous_level = np.zeros((3, n_levels), np.int64)
        return cls(
            node,
            next_branch,
            previous_level,
            last_level=np.zeros(n_columns, np.int64),
            zero_fraction=np.ones(n_levels),
            one_fraction=np.ones((n_levels, n_rows)),
            row_branch=np.empty((n_levels, n_rows), np.int64),
            product=np.ones((n_levels, n_points, n_rows)),
            subtree_sum=np.empty((n_levels, width, n_points, n_rows)),
            integral=np.empty(n_rows),
        )


@kernel
def add_contributions(
    model_arrays: tuple[np.ndarray, ...],
    node_arrays: tuple[np.ndarray, np.ndarray],
    quadrature: tuple[np.ndarray, np.ndarray],
    columns: np.ndarray,
    path: ShapPath,
    contributions: np.ndarray,
    cursor: np.ndarray,
    max_steps: int,
) -> bool:
    """Add SHAP values to `contributions`, of shape (n_columns, n_outputs, n_rows).

    Start at `cursor`, which is a tree index and a level of `path`. After about `max_steps` edges,
    update `cursor` and return False. Return True after the last tree.

    `model_arrays` contains the arrays of a `PackedEnsemble`. `node_arrays` contains each node's
    child count and cover fraction. `quadrature` contains the points and the weights, each of shape
    (n_points,). `columns` is the encoded input, of shape (n_columns, n_rows).
    """
    nodes, trees, values, branches = model_arrays
    n_children, cover_fractions = node_arrays
    points, weights = quadrature
    level, n_steps = cursor[1], 0
    for tree_index in range(cursor[0], len(trees)):
        tree = trees[tree_index]
        width = np.int64(tree.width)
        uses_subtree_sums = width <= path.subtree_sum.shape[1]
        if level == 0:
            path.node_index[0], path.next_branch[0] = tree.root, 0
        while True:
            n_steps += 1
            if n_steps > max_steps and level > 0:
                cursor[0], cursor[1] = tree_index, level
                return False
            node, branch = path.node_index[level], path.next_branch[level]
            if n_children[node] == 0:
                leaf_values = values[tree.values + get_leaf_value_index(nodes[node]) * tree.width :]
                if uses_subtree_sums:
                    _initialize_leaf_sums(path, level, width, leaf_values)
                else:
                    _add_leaf_contributions(
                        path, level, nodes, tree, leaf_values, quadrature, contributions
                    )
            elif branch == 0:
                column = columns[get_split_column(nodes[node])]
                _route_rows(path, level, nodes[node], branches, column)
            if branch < n_children[node]:
                child = nodes[node].child + branch
                level += 1
                column_index = get_split_column(nodes[node])
                _extend_path(path, level, column_index, child, cover_fractions[child], points)
            elif level > 0:
                column_index = get_split_column(nodes[path.node_index[level - 1]])
                path.last_level[column_index] = path.previous_level[level]
                if uses_subtree_sums:
                    feature_contributions = contributions[column_index, tree.output :]
                    _unwind_path(path, level, width, points, weights, feature_contributions)
                level -= 1
            else:
                break
    return True


@inline
def _initialize_leaf_sums(path: ShapPath, level: int, width: int, leaf_values: np.ndarray) -> None:
    for offset in range(width):
        value = leaf_values[offset]
        for point in range(path.product.shape[1]):
            subtree_sum = path.subtree_sum[level, offset, point]
            product = path.product[level, point]
            for row in range(len(subtree_sum)):
                subtree_sum[row] = value * product[row]


@inline
def _add_leaf_contributions(
    path: ShapPath,
    leaf_level: int,
    nodes: np.ndarray,
    tree: Any,
    leaf_values: np.ndarray,
    quadrature: tuple[np.ndarray, np.ndarray],
    contributions: np.ndarray,
) -> None:
    """Add one leaf's terms to the (n_columns, n_outputs, n_rows) `contributions`."""
    integral = path.integral
    for level in range(1, leaf_level + 1):
        column_index = get_split_column(nodes[path.node_index[level - 1]])
        if path.last_level[column_index] != level:
            continue
        _integrate_slope(path, level, leaf_level, quadrature)
        for offset in range(tree.width):
            value = leaf_values[offset]
            output_contributions = contributions[column_index, tree.output + offset]
            for row in range(len(integral)):
                output_contributions[row] += value * integral[row]


@inline
def _integrate_slope(
    path: ShapPath, level: int, leaf_level: int, quadrature: tuple[np.ndarray, np.ndarray]
) -> None:
    """Set `path.integral` to that of the slope at `level` times the product at `leaf_level`."""
    points, weights = quadrature
    integral, is_hot = path.integral, path.one_fraction[level]
    for row in range(len(integral)):
        integral[row] = 0.0
    for point in range(len(points)):
        hot_scale = weights[point] * _compute_hot_slope(path.zero_fraction[level], points[point])
        cold_scale = weights[point] * _compute_cold_slope(points[point])
        product = path.product[leaf_level, point]
        for row in range(len(integral)):
            integral[row] += product[row] * (hot_scale if is_hot[row] else cold_scale)


@inline
def _route_rows(
    path: ShapPath, level: int, node: Any, branches: np.ndarray, column: np.ndarray
) -> None:
    """Store in `path.row_branch[level]` the branch that each row takes at `node`."""
    row_branches = path.row_branch[level]
    for row in range(len(column)):
        row_branches[row] = select_branch(node, branches, column[row])


@inline
def _extend_path(
    path: ShapPath,
    level: int,
    column_index: int,
    child: int,
    cover_fraction: float,
    points: np.ndarray,
) -> None:
    """Descend to `child` at `level`, replacing the factor of `column_index` in the product."""
    branch, previous_level = path.next_branch[level - 1], path.last_level[column_index]
    path.node_index[level], path.next_branch[level], path.previous_level[level] = (
        child,
        0,
        previous_level,
    )
    path.next_branch[level - 1] += 1
    path.last_level[column_index] = level
    path.zero_fraction[level] = zero_fraction = path.zero_fraction[previous_level] * cover_fraction
    is_hot = path.one_fraction[level]
    was_hot = path.one_fraction[previous_level]
    row_branches = path.row_branch[level - 1]
    for row in range(len(is_hot)):
        is_hot[row] = was_hot[row] * (row_branches[row] == branch)
    for point in range(len(points)):
        t = points[point]
        previous_hot_factor = path.zero_fraction[previous_level] * (1 - t) + t
        hot_scale = (zero_fraction * (1 - t) + t) / previous_hot_factor
        cold_scale = zero_fraction * (1 - t) / previous_hot_factor
        product, parent_product = path.product[level, point], path.product[level - 1, point]
        for row in range(len(product)):
            row_cold_scale = cold_scale if was_hot[row] else cover_fraction
            product[row] = parent_product[row] * (hot_scale if is_hot[row] else row_cold_scale)


@inline
def _unwind_path(
    path: ShapPath,
    level: int,
    width: int,
    points: np.ndarray,
    weights: np.ndarray,
    contributions: np.ndarray,
) -> None:
    """Ascend from `level`, and add to the (width, n_rows) `contributions` of its feature."""
    previous_level = path.previous_level[level]
    is_hot, was_hot = path.one_fraction[level], path.one_fraction[previous_level]
    is_first_child = path.next_branch[level - 1] == 1
    for point in range(len(points)):
        t = points[point]
        previous_hot_slope = _compute_hot_slope(path.zero_fraction[previous_level], t)
        hot_scale = weights[point] * (
            _compute_hot_slope(path.zero_fraction[level], t) - previous_hot_slope
        )
        cold_scale = weights[point] * (_compute_cold_slope(t) - previous_hot_slope)
        for offset in range(width):
            subtree_sum = path.subtree_sum[level, offset, point]
            output_contributions = contributions[offset]
            for row in range(len(subtree_sum)):
                row_cold_scale = cold_scale * was_hot[row]
                scale = hot_scale if is_hot[row] else row_cold_scale
                output_contributions[row] += subtree_sum[row] * scale
            parent_sum = path.subtree_sum[level - 1, offset, point]
            for row in range(len(subtree_sum)):
                parent_sum[row] = (
                    subtree_sum[row] if is_first_child else parent_sum[row] + subtree_sum[row]
                )


@inline
def _compute_hot_slope(zero_fraction: float, t: float) -> float:
    """Return `slope`, as defined in the module docstring, for `one_fraction` = 1."""
    return (1 - zero_fraction) / (zero_fraction * (1 - t) + t)


@inline
def _compute_cold_slope(t: float) -> float:
    """Return `slope` for `one_fraction` = 0, where `zero_fraction` cancels."""
    return -1 / (1 - t)


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """SHAP values of a set of rows. `base_values + values.sum(axis=1)` equals the margins.

    This is the return type of an estimator's `shap_values` method.

    Attributes
    ----------
    values : ndarray of shape (n_rows, n_features) or (n_rows, n_features, n_outputs)
        The contribution of each feature to each row's margin.
    base_values : ndarray of shape (n_rows,) or (n_rows, n_outputs)
        The expected margin, plus the row's `base_margin` if it has one.
    features : sequence of Feature
        The model's features.
    output_names : sequence or None
        The labels of the last axis, or None if there is one output.
    data : pyarrow.Table, ndarray, sparse matrix or None
        The explained rows, if they were in memory.
    """

    values: np.ndarray
    base_values: np.ndarray
    features: Sequence[Feature]
    output_names: Sequence[Any] | None
    data: Any = None

    @classmethod
    def _from_shap_and_base_values(
        cls,
        shap_and_base_values: np.ndarray,
        features: Sequence[Feature],
        output_names: Sequence[Any] | None,
        data: Any,
    ) -> Explanation:
        """Build an instance from the result of `ShapFunction.compute_shap_and_base_values`."""
        return cls(
            shap_and_base_values[:, :-1], shap_and_base_values[:, -1], features, output_names, data
        )

    @property
    def feature_names(self) -> list[str]:
        """The feature names, which label axis 1 of `values`."""
        return [feature.name for feature in self.features]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<Explanation with SHAP values of shape {self.values.shape}>"

    def to_arrow(self) -> pa.Table:
        """Convert the SHAP values and base values to an Arrow table.

        Returns
        -------
        pyarrow.Table
            The columns `shap_<feature>` and `base_value`. With several outputs, there is one such
            column per output, with the suffix `_<output>`.
        """
        names = get_shap_column_names(self.features)
        columns = [*self.values.swapaxes(0, 1), self.base_values]
        if self.output_names is not None:
            names = [f"{name}_{output}" for name in names for output in self.output_names]
            columns = [output_column for column in columns for output_column in column.T]
        return pa.table(columns, names)

    def to_shap(self) -> Any:
        """Convert to the explanation type of the shap package, which must be installed.

        Returns
        -------
        shap.Explanation
            The input for plots such as `shap.plots.beeswarm`.
        """
        import shap

        output_names = self.output_names and [_escape_mathtext(name) for name in self.output_names]
        return shap.Explanation(
            self.values,
            self.base_values,
            self._convert_data_for_shap(),
            feature_names=list(map(_escape_mathtext, self.feature_names)),
            output_names=output_names,
        )

    def _convert_data_for_shap(self) -> np.ndarray | None:
        """Return `data` as an array. Numeric table columns become floats, and others text."""
        if not isinstance(self.data, pa.Table):
            return self.data.toarray() if is_sparse(self.data) else self.data
        data = np.empty(self.data.shape, object)
        pairs = zip(self.features, self.data.columns, strict=True)
        for index, (feature, column) in enumerate(pairs):
            if feature.kind == "number" or pa.types.is_integer(column.type):
                data[:, index] = convert_to_floats(column)
            else:
                data[:, index] = list(map(_escape_mathtext, column.to_pylist()))
        return data


def get_shap_column_names(features: Sequence[Feature]) -> list[str]:
    """Return the output column names: `shap_<feature>` for each feature, then `base_value`."""
    return [*(f"shap_{feature.name}" for feature in features), "base_value"]


def _escape_mathtext(text: Any) -> str:
    """Escape dollar signs, between which matplotlib would typeset mathtext."""
    return str(text).replace("$", r"\$")


class TreeExplainer:
    """Computes SHAP values of an ensemble's margins, with state that is reused across batches."""

    def __init__(self, ensemble: Ensemble) -> None:
        trees = ensemble.trees
        cover_fractions = [_compute_cover_fractions(tree) for tree in trees]
        self._ensemble = ensemble
        self._cover_fractions = np.concatenate([np.empty(0), *cover_fractions])
        self._n_children = np.concatenate([np.empty(0, np.int32), *map(Tree.count_children, trees)])
        self._n_levels = 1 + max((int(tree.compute_depths().max()) for tree in trees), default=0)
        # The integrand has degree max_path_features - 1, and quadrature with n points is exact up
        # to degree 2n - 1.
        max_path_features = min(self._n_levels - 1, len(ensemble.packed.used_features))
        points, weights = np.polynomial.legendre.leggauss(max(1, (max_path_features + 1) // 2))
        self._quadrature = (points + 1) / 2, weights / 2
        self._subtree_sum_width = _choose_subtree_sum_width(trees, max_path_features, len(points))
        values_per_row = self._n_levels * len(points) * (1 + self._subtree_sum_width)
        n_contributions = max(1, len(ensemble.packed.used_features)) * ensemble.n_outputs
        max_rows = min(_MAX_PATH_VALUES // values_per_row, _MAX_CONTRIBUTIONS // n_contributions)
        self._rows_per_block = int(np.clip(max_rows, 1, _MAX_BLOCK_ROWS))
        self._max_steps = 1 + _MAX_STEPS_PER_CALL // max((tree.width for tree in trees), default=1)
        self.base_values = _compute_expected_margins(ensemble, cover_fractions)

    def compute_shap_values(
        self, X: Any, n_threads: int = 1, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Return SHAP values of shape (n_rows, n_features, n_outputs).

        Their sum over the features equals the margins minus `base_values`. `out` must be zeros.
        """
        ensemble = self._ensemble
        X = ensemble.row_encoder.align_columns(X)
        shape = X.shape[0], len(ensemble.features), ensemble.n_outputs
        values = np.zeros(shape) if out is None else out

        def explain_chunk(rows: slice, matrix: np.ndarray) -> None:
            for start in range(0, len(matrix), self._rows_per_block):
                row_slice = slice(start, start + self._rows_per_block)
                block_values = self._explain_block(matrix[row_slice])
                values[rows][row_slice, ensemble.packed.used_features] = block_values

        ensemble.row_encoder.for_each_chunk(
            X, explain_chunk, n_threads, min_rows_per_thread=_MAX_BLOCK_ROWS
        )
        return values

    def _explain_block(self, matrix: np.ndarray) -> np.ndarray:
        packed, (n_rows, n_columns) = self._ensemble.packed, matrix.shape
        path = ShapPath.allocate(
            self._n_levels, len(self._quadrature[0]), self._subtree_sum_width, n_rows, n_columns
        )
        contributions = np.zeros((n_columns, self._ensemble.n_outputs, n_rows))
        columns, cursor = np.array(matrix.T, np.float64, order="C"), np.zeros(2, np.int64)
        is_finished = False
        while not is_finished:
            raise_if_cancelled()
            is_finished = add_contributions(
                (packed.nodes, packed.trees, packed.values, packed.branches),
                (self._n_children, self._cover_fractions),
                self._quadrature,
                columns,
                path,
                contributions,
                cursor,
                self._max_steps,
            )
        contributions /= self._ensemble.divisor
        return contributions.transpose(2, 0, 1)


def _choose_subtree_sum_width(trees: Sequence[Tree], n_path_features: int, n_points: int) -> int:
    """Return the largest tree width for which subtree sums are faster than leaf integrals."""
    widths = (
        tree.width
        for tree in trees
        if _SUBTREE_SUM_PASSES * n_points * tree.width <= n_path_features * (n_points + tree.width)
    )
    return max(widths, default=1)


def _compute_cover_fractions(tree: Tree) -> np.ndarray:
    """Return each node's cover divided by the total cover of its parent's children.

    If that total is 0, the children have equal fractions. The root's fraction is 1.
    """
    parents = tree.compute_parents()[1:]
    covers = np.nan_to_num(tree.weight[1:]).astype(np.float64).clip(0)
    covers[np.bincount(parents, covers)[parents] == 0] = 1
    return np.append(1.0, covers / np.bincount(parents, covers)[parents])


def _compute_expected_margins(ensemble: Ensemble, cover_fractions: list[np.ndarray]) -> np.ndarray:
    """Return the cover-weighted mean margin of each output, which is the SHAP base value."""
    margins = ensemble.base.copy()
    for tree, tree_fractions in zip(ensemble.trees, cover_fractions, strict=True):
        is_leaf = tree.feature == LEAF
        leaf_probabilities = tree.reduce_along_paths(np.multiply, tree_fractions)[is_leaf]
        value_weights = np.bincount(tree.child[is_leaf], leaf_probabilities, len(tree.values))
        expected_values = (value_weights[:, np.newaxis] * tree.values).sum(axis=0)
        margins[tree.output :][: tree.width] += expected_values
    return margins / ensemble.divisor


class ShapFunction:
    """A picklable object whose methods compute SHAP values.

    In all methods, `X` contains the feature columns, optionally followed by base margin columns.
    """

    def __init__(
        self, ensemble: Ensemble, output_names: Sequence[Any] | None, n_threads: int
    ) -> None:
        self._features = ensemble.features
        self._output_names = output_names
        self._n_threads = n_threads
        self._explainer = TreeExplainer(ensemble)

    def compute_shap_and_base_values(self, X: Any) -> np.ndarray:
        """Return (n_rows, n_features + 1[, n_outputs]) SHAP values followed by the base value."""
        X, base_margin = split_offsets(X, len(self._features))
        base_values = self._explainer.base_values
        shap_and_base_values = np.zeros((X.shape[0], len(self._features) + 1, len(base_values)))
        self._explainer.compute_shap_values(X, self._n_threads, out=shap_and_base_values[:, :-1])
        shap_and_base_values[:, -1] = base_values
        shap_and_base_values[:, -1] += 0.0 if base_margin is None else base_margin
        return shap_and_base_values[:, :, 0] if self._output_names is None else shap_and_base_values

    def compute_explanation(self, X: Any) -> Explanation:
        """Return an `Explanation` of `X`, whose `data` is the feature columns of `X`."""
        feature_columns, _ = split_offsets(X, len(self._features))
        shap_and_base_values = self.compute_shap_and_base_values(X)
        return Explanation._from_shap_and_base_values(
            shap_and_base_values, self._features, self._output_names, feature_columns
        )

    def compute_table(self, X: Any) -> pa.Table:
        """Return the SHAP values of `X` in the format of `Explanation.to_arrow`."""
        return self.compute_explanation(X).to_arrow()
