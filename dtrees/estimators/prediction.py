"""The prediction methods that all estimators share."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.utils.metaestimators import available_if

from dtrees.data.matrix import ClientLike, InputData, is_dask, is_pandas
from dtrees.estimators.base import ColumnLike, ColumnNames, PathLike, ReadOptionsLike, TreeEstimator
from dtrees.estimators.docstrings import complete_docstrings
from dtrees.inference.batches import MAX_UNPLANNED_VALUES
from dtrees.inference.outputs import (
    OutputFunction,
    PredictionFunction,
    compute_predictions,
    convert_offsets,
    find_first_tree_leaves,
    get_margins,
    is_base_margin_array,
    make_prediction_table,
    squeeze_margins,
)
from dtrees.inference.prediction import OutputColumns, RowMapper, needs_no_conversion
from dtrees.model.ensemble import Ensemble
from dtrees.model.tree import Tree

_NUMBER_TYPES = {float, int, np.float32, np.float64}


def is_boosted(estimator: TreeEstimator) -> bool:
    """Return whether `estimator` is trained in rounds, so that it has staged predictions."""
    return hasattr(estimator, "learning_rate")


@complete_docstrings
class PredictionMixin(TreeEstimator):
    """Methods that apply the fitted model to unlabeled rows."""

    def predict_margin(
        self, X: InputData, *, base_margin: ColumnLike = None, read_options: ReadOptionsLike = None
    ) -> Any:
        """Compute the raw model output (the margin), before the link function is applied.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_outputs)
            The margins. The result is lazy if `X` is a Dask collection.
        """
        return self._predict(X, squeeze_margins, base_margin, read_options)

    @available_if(is_boosted)
    def staged_predict(
        self, X: InputData, *, base_margin: ColumnLike = None, read_options: ReadOptionsLike = None
    ) -> Iterator[np.ndarray]:
        """Predict after each boosting round.

        Yields
        ------
        ndarray
            The result of `predict` for the rounds so far.
        """
        return self._predict_staged(X, self._get_output_function(), base_margin, read_options)

    def apply(self, X: InputData, *, read_options: ReadOptionsLike = None) -> Any:
        """Find the leaf that each row reaches in each tree.

        Returns
        -------
        ndarray of shape (n_rows, n_trees), or (n_rows,) for a decision tree
            The node indices of the leaves. The result is lazy if `X` is a Dask collection.
        """
        is_ensemble = hasattr(self, "n_estimators")
        find_leaves = Ensemble.predict_leaves if is_ensemble else find_first_tree_leaves
        n_threads = self._get_batch_thread_count(X)
        function = functools.partial(find_leaves, self._model, n_threads=n_threads)
        return self._make_row_mapper([], read_options).map_rows(X, function)

    def predict_to(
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
        """Stream predictions to a Parquet or CSV file, in the order of the input rows.

        The output columns are those in `keep`, `prediction` and, for a classifier,
        `proba_<label>`. With several targets, quantiles or labels, each has its own
        `prediction_<name>`. `base_margin` must be column names or 0.

        Returns
        -------
        int
            The number of rows written.
        """
        function = PredictionFunction(
            self._model, self._margin_function, self._get_table_output_function(), n_threads=1
        )
        base_margin_columns = self._get_base_margin_columns(base_margin, requires_names=True)
        mapper = self._make_row_mapper(base_margin_columns, read_options, client)
        return mapper.write_predictions(X, function, destination, keep, overwrite, parts)

    def _get_output_function(self) -> OutputFunction:
        """Return the function that converts margins to the result of `predict`."""
        return compute_predictions

    def _get_output_columns(self) -> OutputColumns:
        """Return the column names of a lazy result of `predict`, or None to use indices."""
        return None

    def _get_table_output_function(self) -> OutputFunction:
        """Return the function that converts margins to the table that `predict_to` writes."""
        return make_prediction_table

    def _predict(
        self,
        X: InputData,
        make_output: OutputFunction,
        base_margin: ColumnLike,
        read_options: ReadOptionsLike,
        get_output_columns: Callable[[], OutputColumns] | None = None,
    ) -> Any:
        """Compute the margins of `X`, add `base_margin`, and convert them with `make_output`."""
        ensemble = self._model
        schema = ensemble.input_schema
        # Fast path: call overhead dominates the latency of a single row.
        if base_margin is None and not schema.has_base_margin:
            matrix = X if type(X) is np.ndarray else _convert_small_input(X, ensemble)
            if (
                needs_no_conversion(matrix, ensemble.n_features, schema, read_options)
                and (n_rows := matrix.shape[0]) * ensemble.n_outputs <= MAX_UNPLANNED_VALUES
            ):
                n_threads = 1 if n_rows == 1 else self._n_threads
                return make_output(ensemble, self._margin_function(ensemble, matrix, n_threads))
        mapper = self._make_row_mapper(self._get_base_margin_columns(base_margin), read_options)
        n_threads = self._get_batch_thread_count(X)
        function = PredictionFunction(ensemble, self._margin_function, make_output, n_threads)
        output_columns = get_output_columns() if get_output_columns else None
        return mapper.predict_rows(X, function, base_margin, output_columns)

    def _predict_margins(self, ensemble: Ensemble, X: InputData, mapper: RowMapper) -> Any:
        n_threads = self._get_batch_thread_count(X)
        function = PredictionFunction(ensemble, self._margin_function, get_margins, n_threads)
        return mapper.map_rows(X, function)

    def _predict_staged(
        self,
        X: InputData,
        make_output: OutputFunction,
        base_margin: ColumnLike,
        read_options: ReadOptionsLike,
    ) -> Iterator[np.ndarray]:
        """Yield the result of `_predict` after each boosting round."""
        if is_dask(X):
            raise ValueError(
                "Staged predictions do not support a Dask collection as X. Pass X.compute()."
            )
        ensemble, base_margin_columns = self._model, self._get_base_margin_columns(base_margin)
        mapper = self._make_row_mapper(base_margin_columns, read_options)
        with mapper.open_for_passes(X, ensemble.n_outputs) as (X, do_margins_fit):
            if not do_margins_fit:  # Predict with all the trees so far, in batches of rows.
                n_threads = self._get_batch_thread_count(X)
                for stage in self._iter_stage_ensembles():
                    function = PredictionFunction(
                        stage, self._margin_function, make_output, n_threads
                    )
                    yield mapper.predict_rows(X, function, base_margin)
                return
            offsets: np.ndarray | float = 0.0
            if base_margin_columns or (
                base_margin_columns is None and ensemble.input_schema.has_base_margin
            ):
                # The margins of an ensemble without trees are the base_margin columns of X.
                offsets = self._predict_margins(_make_partial_ensemble(ensemble, []), X, mapper)
            for margins in self._iter_staged_margins(X, replace(mapper, base_margin=[])):
                if is_base_margin_array(base_margin):
                    offsets = convert_offsets(base_margin, margins)
                yield make_output(ensemble, margins + offsets)

    def _iter_stage_ensembles(self) -> Iterator[Ensemble]:
        """Yield the model as it was after each boosting round."""
        ensemble = self._model
        for n_trees, tree in enumerate(ensemble.trees, 1):
            if tree.output + tree.width == ensemble.n_outputs:
                yield ensemble.take_first_trees(n_trees)

    def _iter_staged_margins(self, X: InputData, mapper: RowMapper) -> Iterator[np.ndarray]:
        ensemble = self._model
        margins, trees = ensemble.base, []
        for tree in ensemble.trees:
            trees.append(tree)
            if tree.output + tree.width == ensemble.n_outputs:  # The last tree of a round.
                round_ensemble, trees = _make_partial_ensemble(ensemble, trees), []
                margins = margins + self._predict_margins(round_ensemble, X, mapper)
                yield margins


def _convert_small_input(X: InputData, ensemble: Ensemble) -> InputData:
    """Return a small data frame or one-row dict of numbers as an array, and any other `X` itself.

    `X` must have exactly the features of `ensemble`, and they must all have kind "number".
    """
    is_dict = type(X) is dict
    if not (is_dict or (is_pandas(X) and X.ndim == 2 and X.size <= MAX_UNPLANNED_VALUES)):
        return X
    schema, names = ensemble.input_schema, list(X) if is_dict else X.columns.tolist()
    has_model_columns = (
        schema.has_names
        and not schema.column_labels
        and len(names) == ensemble.n_features
        and ensemble.has_only_number_features
        and names == ensemble.row_encoder.names
    )
    if not has_model_columns:
        return X
    if not is_dict:
        return X.to_numpy()
    values = list(X.values())
    # NumPy stores an integer beyond 64 bits as an object, which disables the fast path.
    return np.array([values]) if set(map(type, values)) <= _NUMBER_TYPES else X


def _make_partial_ensemble(ensemble: Ensemble, trees: Sequence[Tree]) -> Ensemble:
    """Return an ensemble that contains only `trees`, with a base score of zero."""
    return replace(ensemble, trees=trees, base=np.zeros(ensemble.n_outputs))
