"""Global feature effects: importances and partial dependence."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees.data.matrix import get_column, replace_column
from dtrees.display.plots import (
    BLUE,
    GREY,
    Axes,
    add_legend,
    get_literal_text_properties,
    get_or_create_axes,
    truncate_label,
)
from dtrees.model.categories import compute_category_codes
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature, decode_column
from dtrees.model.tree import LEAF

if TYPE_CHECKING:
    from matplotlib.axis import Axis

_MAX_NAME_LENGTH = 50
_MAX_CATEGORY_LENGTH = 24
#: The number of colors in Matplotlib's default cycle.
_MAX_LEGEND_ENTRIES = 10
type ImportanceType = Literal["gain", "count", "cover"]
IMPORTANCE_TYPES: tuple[ImportanceType, ...] = ("gain", "count", "cover")


def compute_permutation_importances(
    ensemble: Ensemble, X: Any, compute_loss: Callable[[Any], float], n_repeats: int, seed: int
) -> pa.Table:
    """Return the mean and standard deviation of the increase in loss per feature, largest first."""
    baseline_loss, rng = compute_loss(X), np.random.default_rng(seed)
    if np.isnan(baseline_loss):
        raise ValueError("metric is undefined (NaN) on X. Pass more rows or another metric.")
    permutations = [rng.permutation(X.shape[0]) for _ in range(n_repeats)]
    loss_increases = np.zeros((len(ensemble.features), n_repeats))
    for index in ensemble.packed.used_features.tolist():  # Unused features have importance 0.
        column = decode_column(get_column(X, index))
        for repeat, permutation in enumerate(permutations):
            permuted_X = replace_column(X, index, column.take(permutation))
            loss_increases[index, repeat] = compute_loss(permuted_X) - baseline_loss
    names = [feature.name for feature in ensemble.features]
    table = pa.table(
        {"feature": names, "permutation": loss_increases.mean(1), "std": loss_increases.std(1)}
    )
    return table.sort_by([("permutation", "descending")])


def compute_importances(ensemble: Ensemble, by: ImportanceType = "gain") -> np.ndarray:
    """Return each feature's fraction of the total split gain, split count or split cover.

    If `ensemble.metadata["importance_per_tree"]` is true, the values of each tree are first
    normalized to sum to 1, as in scikit-learn's forests.
    """
    feature_totals = np.zeros(len(ensemble.features))
    normalize_per_tree = ensemble.metadata.get("importance_per_tree", False)
    for tree in ensemble.trees:
        is_split = tree.feature != LEAF
        node_values = is_split if by == "count" else tree.gain if by == "gain" else tree.weight
        split_values = node_values[is_split].astype(np.float64)
        np.add.at(
            feature_totals,
            tree.feature[is_split],
            _normalize_to_unit_sum(split_values) if normalize_per_tree else split_values,
        )
    return _normalize_to_unit_sum(feature_totals)


def build_importance_table(ensemble: Ensemble) -> pa.Table:
    """Return the feature names and all IMPORTANCE_TYPES, sorted by descending gain."""
    columns: dict[str, Any] = {by: compute_importances(ensemble, by) for by in IMPORTANCE_TYPES}
    table = pa.table({"feature": [feature.name for feature in ensemble.features], **columns})
    return table.sort_by([("gain", "descending")])


def _normalize_to_unit_sum(values: np.ndarray) -> np.ndarray:
    return values / (values.sum() or 1.0)


@dataclass(frozen=True, eq=False)
class PartialDependence:
    """The mean prediction over a grid of values of one or two features.

    This is the return type of an estimator's `partial_dependence` method.

    Attributes
    ----------
    features : sequence of Feature
        The one or two features that were varied.
    grids : sequence of pyarrow.Array
        The grid values of each feature.
    average : ndarray
        The mean predictions, with one axis per grid and, if the model has several outputs, a last
        axis of length n_outputs.
    output_names : sequence or None
        The labels of the outputs, or None if there is one output.
    """

    features: Sequence[Feature]
    grids: Sequence[pa.Array]
    average: np.ndarray
    output_names: Sequence[Any] | None

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot a curve per output for one feature, or a heatmap for two features.

        Of more than 10 outputs, the 10 with the largest range are labeled, and the others are grey.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to plot on. By default a new figure is created.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that contain the plot.

        Raises
        ------
        ValueError
            If there are two features and several outputs.
        """
        if len(self.grids) == 2 and self.output_names is not None:
            raise ValueError(
                f"A plot of two features requires one output, not {len(self.output_names)}. "
                "Plot one feature at a time, or plot a slice of the average attribute."
            )
        ax = get_or_create_axes(ax)
        (self._plot_curves if len(self.grids) == 1 else self._plot_heatmap)(ax)
        return ax

    def _plot_curves(self, ax: Axes) -> None:
        style = "o" if self.features[0].kind == "category" else ".-"
        coordinates = self._configure_axis(0, ax.xaxis)
        ax.set_ylabel("mean prediction")
        if self.output_names is None:
            ax.plot(coordinates, self.average, style, color=BLUE)
            return
        outputs_by_range = np.argsort(-np.ptp(self.average, axis=0), kind="stable")
        labeled_outputs = np.sort(outputs_by_range[:_MAX_LEGEND_ENTRIES])
        for output in outputs_by_range[_MAX_LEGEND_ENTRIES:]:
            ax.plot(coordinates, self.average[:, output], style, color=GREY, alpha=0.3)
        lines = ax.plot(coordinates, self.average[:, labeled_outputs], style)
        add_legend(ax, lines, [self.output_names[output] for output in labeled_outputs])

    def _plot_heatmap(self, ax: Axes) -> None:
        coordinates = self._configure_axis(0, ax.xaxis), self._configure_axis(1, ax.yaxis)
        ax.figure.colorbar(ax.pcolormesh(*coordinates, self.average.T), label="mean prediction")

    def _configure_axis(self, grid_index: int, axis: Axis) -> np.ndarray:
        """Set the label and ticks of `axis` for a grid, and return the grid's coordinates."""
        feature, grid = self.features[grid_index], self.grids[grid_index]
        dtype, text_properties = grid.type, get_literal_text_properties()
        axis.set_label_text(truncate_label(feature.name, _MAX_NAME_LENGTH), **text_properties)
        label_style: dict[str, Any] = {"rotation": 35, "ha": "right"} if grid_index == 0 else {}
        if feature.kind == "category" or dtype == pa.bool_() or pa.types.is_time(dtype):
            tick_labels = [
                truncate_label(value, _MAX_CATEGORY_LENGTH) for value in grid.to_pylist()
            ]
            axis.set_ticks(range(len(grid)), tick_labels, **label_style, **text_properties)
            return np.arange(len(grid))
        if pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
            from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

            axis.set_major_locator(locator := AutoDateLocator())
            axis.set_major_formatter(ConciseDateFormatter(locator))
        return grid.to_numpy(zero_copy_only=False)


def compute_partial_dependence(
    X: Any,
    feature_indices: Sequence[int],
    features: Sequence[Feature],
    predict: Callable[[Any], np.ndarray],
    n_points: int,
    output_names: Sequence[Any] | None,
) -> PartialDependence:
    """Average `predict(X)` over a grid of values of the features at `feature_indices`."""
    grids = [
        _build_grid(decode_column(get_column(X, index)), features[index], n_points)
        for index in feature_indices
    ]
    mean_predictions = []
    for grid_point in itertools.product(*grids):
        modified_X = X
        for index, value in zip(feature_indices, grid_point, strict=True):
            modified_X = replace_column(modified_X, index, pa.repeat(value, X.shape[0]))
        mean_predictions.append(predict(modified_X).mean(axis=0))
    average = np.reshape(mean_predictions, (*map(len, grids), *np.shape(mean_predictions[0])))
    selected_features = [features[index] for index in feature_indices]
    return PartialDependence(selected_features, grids, average, output_names)


def _build_grid(column: pa.Array, feature: Feature, n_points: int) -> pa.Array:
    """Select up to `n_points` observed values: the most frequent categories, or quantiles."""
    column = column.filter(pc.is_finite(column)) if pa.types.is_floating(column.type) else column
    values, counts = column.drop_null().value_counts().flatten()
    if not len(values):
        raise ValueError(
            f"The column {feature.name!r} has no values in X to build a grid from. "
            "Pass rows in which this column is finite and not missing."
        )
    sort_keys = values
    if feature.is_ordered:
        # As an unsigned integer, the code -1 of an unseen category sorts last.
        sort_keys = pa.array(compute_category_codes(values, feature.categories).astype(np.uint32))
    order = pc.sort_indices(sort_keys)
    values, counts = values.take(order), counts.take(order).to_numpy()
    if len(values) <= n_points:
        return values
    if feature.kind == "category":
        return values.take(np.sort(np.argsort(-counts, kind="stable")[:n_points]))
    ranks = (np.arange(n_points) + 0.5) / n_points * counts.sum()
    return values.take(np.unique(np.searchsorted(np.cumsum(counts), ranks)))
