"""The estimator methods that explain a fitted model: importances, SHAP values, rules and plots."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from sklearn.utils import estimator_html_repr

from dtrees.data.inputs import FitInput
from dtrees.data.matrix import ClientLike, FeatureMatrix, InputData, is_dask, is_in_memory
from dtrees.display.plots import Axes
from dtrees.estimators.base import ColumnLike, ColumnNames, PathLike, ReadOptionsLike, TreeEstimator
from dtrees.estimators.docstrings import complete_docstrings
from dtrees.estimators.parameter_validation import check_positive_integers, find_feature_indices
from dtrees.explain.feature_effects import (
    PartialDependence,
    build_importance_table,
    compute_importances,
    compute_partial_dependence,
)
from dtrees.explain.plots import (
    plot_importance,
    plot_learning_curves,
    plot_tree,
    render_summary_html,
    summarize_ensemble,
    to_graphviz,
)
from dtrees.explain.rules import build_rules_table, format_rules
from dtrees.explain.shap import Explanation, ShapFunction, get_shap_column_names
from dtrees.inference.evaluation import sample_rows
from dtrees.inference.outputs import (
    check_margin_count,
    compute_predictions,
    convert_offsets,
    get_label_names,
    get_quantile_names,
    is_base_margin_array,
    is_multilabel,
    is_multiquantile,
)
from dtrees.training.labels import read_numbers


@complete_docstrings
class InspectionMixin(TreeEstimator):
    """Methods that describe the fitted model with numbers, tables and text."""

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's fraction of the gain of all splits."""
        return compute_importances(self._model)

    def importances(self) -> pa.Table:
        """Compute each feature's fraction of the total gain, total split count and total cover.

        Returns
        -------
        pyarrow.Table
            A row for each feature, in descending order of gain.
        """
        return build_importance_table(self._model)

    def partial_dependence(
        self,
        X: InputData,
        features: str | int | Sequence[str | int],
        *,
        n_points: int = 20,
        max_rows: int = 10_000,
        base_margin: ColumnLike = None,
        client: ClientLike = None,
        read_options: ReadOptionsLike = None,
    ) -> PartialDependence:
        """Compute the mean prediction with one or two features set to each point of a grid.

        For a classifier, the prediction is the probability of each class; for a binary classifier,
        only the probability of `classes_[1]`.

        Parameters
        ----------
        features : str, int, or a pair of them
            The names or indices of the features.
        n_points : int
            The maximum number of grid points for each feature.

        Returns
        -------
        PartialDependence
            The `grids` and the `average` prediction at each point.
        """
        check_positive_integers(n_points=n_points, max_rows=max_rows)
        ensemble = self._model
        feature_names = ensemble.feature_list.names
        selected_features: Any = features if np.ndim(features) else [features]
        feature_indices = find_feature_indices("features", selected_features, feature_names)
        if not 0 < len(feature_indices) == len(set(feature_indices)) <= 2:
            raise ValueError(
                f"features must be one feature or two distinct features, not {features!r}."
            )
        unlabeled_input = FitInput(X, base_margin=base_margin, requires_target=False)
        with self._open_inputs([unlabeled_input], client, read_options, ensemble) as runner:
            rows = sample_rows(runner, max_rows, self._resolve_seed())
        offsets: Any = 0.0
        if "base_margin" in rows.metadata_columns:
            offsets = read_numbers(rows, "base_margin").T
            check_margin_count(offsets.shape[1], ensemble)

        def predict_values(matrix: FeatureMatrix) -> np.ndarray:
            margins = self._margin_function(ensemble, matrix, self._n_threads)
            return compute_predictions(ensemble, margins + offsets)

        dependence = compute_partial_dependence(
            rows.features,
            feature_indices,
            ensemble.features,
            predict_values,
            n_points,
            self._output_names,
        )
        if self._labels is not None and ensemble.n_outputs == 2:
            return replace(dependence, average=dependence.average[..., 1], output_names=None)
        return dependence

    def shap_values(
        self, X: InputData, *, base_margin: ColumnLike = None, read_options: ReadOptionsLike = None
    ) -> Any:
        """Compute the exact SHAP values of the margins.

        Returns
        -------
        Explanation or Dask collection
            The SHAP values, and base values that include `base_margin`. If `X` is a Dask
            collection, the result is a lazy collection whose last column is the base value.
        """
        features = self._model.features
        shap_function = self._make_shap_function(self._get_batch_thread_count(X))
        base_margin_columns = self._get_base_margin_columns(base_margin, requires_names=is_dask(X))
        mapper = self._make_row_mapper(base_margin_columns, read_options)
        if is_in_memory(X):
            explanation = mapper.map_rows(X, shap_function.compute_explanation)
        else:
            shap_and_base_values = mapper.map_rows(
                X, shap_function.compute_shap_and_base_values, get_shap_column_names(features)
            )
            if is_dask(X):
                return shap_and_base_values
            explanation = Explanation._from_shap_and_base_values(
                shap_and_base_values, features, self._output_names, None
            )
        if not is_base_margin_array(base_margin):
            return explanation
        base_values = explanation.base_values.reshape(-1, self._model.n_outputs)
        base_values = base_values + convert_offsets(base_margin, base_values)
        return replace(explanation, base_values=base_values.reshape(explanation.base_values.shape))

    def shap_values_to(
        self,
        X: InputData,
        destination: PathLike,
        *,
        keep: ColumnNames = (),
        base_margin: ColumnNames | int | None = None,
        overwrite: bool = False,
        parts: bool = False,
        client: ClientLike = None,
        read_options: ReadOptionsLike = None,
    ) -> int:
        """Stream SHAP values to a Parquet or CSV file, in the order of the input rows.

        The output columns are those in `keep`, `shap_<feature>` and `base_value`. `base_margin`
        must be column names or 0.

        Returns
        -------
        int
            The number of rows written.
        """
        compute_table = self._make_shap_function(n_threads=1).compute_table
        base_margin_columns = self._get_base_margin_columns(base_margin, requires_names=True)
        mapper = self._make_row_mapper(base_margin_columns, read_options, client)
        return mapper.write_predictions(X, compute_table, destination, keep, overwrite, parts)

    def rules(self, tree: int = 0, *, max_depth: int | None = None) -> str:
        """Format one tree as text.

        Returns
        -------
        str
            An indented line for each branch.
        """
        return format_rules(self._model, tree, max_depth=max_depth, output_names=self._output_names)

    def rules_table(self, trees: Sequence[int] | None = None) -> pa.Table:
        """List the conditions that lead to each leaf.

        Parameters
        ----------
        trees : list of int
            The indices of the trees; `None` for all.

        Returns
        -------
        pyarrow.Table
            A row for each leaf.
        """
        return build_rules_table(self._model, trees)

    def _make_shap_function(self, n_threads: int) -> ShapFunction:
        return ShapFunction(self._get_additive_model("SHAP"), self._output_names, n_threads)


@complete_docstrings
class PlottingMixin(TreeEstimator):
    """Methods that plot the fitted model or render its HTML summary in a notebook."""

    def to_graphviz(self, tree: int = 0, *, max_depth: int | None = None) -> str:
        """Format one tree as a Graphviz graph.

        Returns
        -------
        str
            The graph in the DOT language.
        """
        return to_graphviz(self._model, tree, max_depth=max_depth, output_names=self._output_names)

    def plot_tree(
        self, tree: int = 0, *, max_depth: int | None = 4, ax: Axes | None = None
    ) -> Axes:
        """Draw one tree, and return the axes."""
        return plot_tree(self._model, tree, max_depth, self._output_names, ax)

    def plot_importance(
        self, by: str | pa.Table = "gain", *, max_features: int = 20, ax: Axes | None = None
    ) -> Axes:
        """Draw a bar chart of feature importances, and return the axes.

        Parameters
        ----------
        by : {"gain", "count", "cover"} or pyarrow.Table
            A column of `importances`, or the result of `permutation_importances`.
        max_features : int
            The maximum number of bars.
        """
        check_positive_integers(max_features=max_features)
        if isinstance(by, str):
            table, column = build_importance_table(self._model), by
        else:
            table, column = by, "permutation"
        if column not in table.column_names[1:]:
            raise ValueError(
                "by must be 'gain', 'count', 'cover' or the table from permutation_importances, "
                f"but the importance table has no column {column!r}."
            )
        return plot_importance(table, column, max_features, ax)

    def plot_learning_curves(self, metric: str | None = None, *, ax: Axes | None = None) -> Axes:
        """Draw a metric by boosting round for each evaluation set, and return the axes.

        Parameters
        ----------
        metric : str
            The name of the metric. `None` selects the last metric in `eval_metric`.
        """
        best_iteration = self._model.metadata.get("best_iteration")
        return plot_learning_curves(getattr(self, "evals_result_", {}), metric, best_iteration, ax)

    def _get_summary(self) -> dict[str, str]:
        return summarize_ensemble(self._model, self._get_output_lists())

    def _get_output_lists(self) -> dict[str, list[Any]]:
        """Return the model's "labels", "quantiles" or "classes", or an empty dict."""
        if is_multilabel(self._model):
            return {"labels": get_label_names(self._model)}
        if is_multiquantile(self._model):
            return {"quantiles": get_quantile_names(self._model)}
        return {} if self._labels is None else {"classes": self._labels.to_pylist()}

    def _repr_html_(self) -> str:
        if "ensemble_" not in self.__dict__:
            return estimator_html_repr(self)
        importances = build_importance_table(self._model)
        return render_summary_html(repr(self), self._get_summary(), importances)

    def _repr_mimebundle_(self, **options: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}
