"""The base classes that combine the mixins, and the methods of regressors and classifiers."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.metadata_routing import UNUSED
from sklearn.utils.metaestimators import available_if

from dtrees.data.matrix import InputData
from dtrees.estimators.base import ColumnLike, ReadOptionsLike
from dtrees.estimators.docstrings import complete_docstrings
from dtrees.estimators.drift import DriftMixin
from dtrees.estimators.evaluation import EvaluationMixin
from dtrees.estimators.inspection import InspectionMixin, PlottingMixin
from dtrees.estimators.prediction import PredictionMixin, is_boosted
from dtrees.inference.outputs import (
    LabelOutput,
    LabelTableOutput,
    OutputFunction,
    compute_indicators,
    compute_probabilities,
    get_label_names,
    is_multilabel,
    make_multilabel_table,
)
from dtrees.inference.prediction import OutputColumns


class BaseModel(PredictionMixin, EvaluationMixin, DriftMixin, InspectionMixin, PlottingMixin):
    """Base class of every public estimator."""

    # Request group and base_margin by default in scikit-learn's metadata routing, because a fit
    # that ignored them would be wrong.
    __metadata_request__fit: ClassVar = {"group": True, "base_margin": True}


@complete_docstrings
class BaseRegressor(RegressorMixin, BaseModel):
    """Base class of the regressors."""

    _task = "regression"
    _supports_multi_output = True
    # Cancel the request inherited from EvaluationMixin, because `score` has no `group` parameter.
    __metadata_request__score: ClassVar = {"group": UNUSED}

    def predict(
        self, X: InputData, *, base_margin: ColumnLike = None, read_options: ReadOptionsLike = None
    ) -> Any:
        """Predict the targets.

        Returns
        -------
        ndarray of shape (n_rows,), (n_rows, n_targets) or (n_rows, n_quantiles)
            The predictions. The result is lazy if `X` is a Dask collection.
        """
        make_output, get_columns = self._get_output_function(), self._get_output_columns
        return self._predict(X, make_output, base_margin, read_options, get_columns)

    def score(
        self,
        X: InputData,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        *,
        base_margin: ColumnLike = None,
        **options: Any,
    ) -> float:
        """Compute the coefficient of determination, R².

        For a model with a list of quantiles, compute the negative mean pinball loss instead.

        Parameters
        ----------
        **options : dict
            `client` and `read_options`, as in `evaluate`.
        """
        # Bypass RegressorMixin.score, which does not accept files or column names.
        return BaseModel.score(self, X, y, sample_weight, base_margin=base_margin, **options)


@complete_docstrings
class BaseClassifier(ClassifierMixin, BaseModel):
    """Base class of the classifiers.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted. For a multi-label model, the indices of the columns of `y`.
    """

    _task = "classification"
    # Cancel the request inherited from EvaluationMixin, because `score` has no `group` parameter.
    __metadata_request__score: ClassVar = {"group": UNUSED}

    def predict(
        self, X: InputData, *, base_margin: ColumnLike = None, read_options: ReadOptionsLike = None
    ) -> Any:
        """Predict the most probable class of each row.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_labels)
            The labels, or the indicator matrix of a multi-label model. The result is lazy if `X` is
            a Dask collection.
        """
        make_output, get_columns = self._get_output_function(), self._get_output_columns
        return self._predict(X, make_output, base_margin, read_options, get_columns)

    @available_if(lambda self: self._has_probabilities())
    def predict_proba(
        self, X: InputData, *, base_margin: ColumnLike = None, read_options: ReadOptionsLike = None
    ) -> Any:
        """Predict the probability of each class.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The probabilities, in the order of `classes_`. The result is lazy if `X` is a Dask
            collection.
        """
        get_columns = self._get_probability_columns
        return self._predict(X, compute_probabilities, base_margin, read_options, get_columns)

    @available_if(lambda self: is_boosted(self) and self._has_probabilities())
    def staged_predict_proba(
        self, X: InputData, *, base_margin: ColumnLike = None, read_options: ReadOptionsLike = None
    ) -> Iterator[np.ndarray]:
        """Predict the probability of each class after each boosting round.

        Yields
        ------
        ndarray of shape (n_rows, n_classes)
            The result of `predict_proba` for the rounds so far.
        """
        return self._predict_staged(X, compute_probabilities, base_margin, read_options)

    def score(
        self,
        X: InputData,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        *,
        base_margin: ColumnLike = None,
        **options: Any,
    ) -> float:
        """Compute the accuracy.

        For a multi-label model, a row is correct only if all its labels are, as in scikit-learn.

        Parameters
        ----------
        **options : dict
            `client` and `read_options`, as in `evaluate`.
        """
        # Bypass ClassifierMixin.score, which does not accept files or column names.
        return BaseModel.score(self, X, y, sample_weight, base_margin=base_margin, **options)

    def _has_probabilities(self) -> bool:
        return True

    def _get_output_function(self) -> OutputFunction:
        return compute_indicators if is_multilabel(self._model) else LabelOutput(self._classes)

    def _get_output_columns(self) -> OutputColumns:
        return get_label_names(self._model) if is_multilabel(self._model) else None

    def _get_probability_columns(self) -> OutputColumns:
        return self._get_output_columns() if is_multilabel(self._model) else self._classes

    def _get_table_output_function(self) -> OutputFunction:
        if is_multilabel(self._model):
            return make_multilabel_table
        return LabelTableOutput(self._labels, self._has_probabilities())

    @property
    def _classes(self) -> np.ndarray:
        """`classes_`, after checking that the model is fitted. `_labels` is the Arrow version."""
        self._check_fitted()
        return self.classes_
