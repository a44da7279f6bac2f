"""The AdaBoost estimators."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dtrees.data.inputs import FitInput
from dtrees.data.matrix import ClientLike, InputData
from dtrees.estimators.base import ColumnLike, ColumnNames, ReadOptionsLike
from dtrees.estimators.docstrings import complete_docstrings
from dtrees.estimators.models import BaseRegressor
from dtrees.estimators.parameter_validation import (
    POSITIVE,
    make_choice_constraint,
    make_integer_constraint,
)
from dtrees.estimators.trees import (
    CLASSIFIER_CONSTRAINTS,
    REGRESSOR_CONSTRAINTS,
    TREE_CONSTRAINTS,
    BaseTreeClassifier,
    BaseTreeModel,
)
from dtrees.forest.adaboost import LOSSES, AdaBoostDriver, WeightedTree, predict_weighted_medians
from dtrees.inference.outputs import MarginFunction
from dtrees.inference.prediction import RowMapper
from dtrees.model.ensemble import Ensemble
from dtrees.model.tree import Tree
from dtrees_storage.progress import show_progress

_CONSTRAINTS = TREE_CONSTRAINTS | {
    "n_estimators": make_integer_constraint(1),
    "learning_rate": POSITIVE,
}


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class BaseAdaBoost(BaseTreeModel):
    """Base class of the AdaBoost estimators.

    Parameters
    ----------
    n_estimators : int
        The maximum number of rounds.
    learning_rate : float
        The factor applied to each tree's weight.

    Attributes
    ----------
    estimator_weights_ : ndarray of shape (n_trees,)
        The weight of each tree.
    estimator_errors_ : ndarray of shape (n_trees,)
        The weighted training error of each tree.
    """

    n_estimators: int = 50
    learning_rate: float = 1.0

    def fit(
        self,
        X: InputData,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        *,
        drop: ColumnNames = (),
        client: ClientLike = None,
        read_options: ReadOptionsLike = None,
    ) -> Self:
        """Train the model.

        Returns
        -------
        self
            The fitted estimator.
        """
        training_input, loss = FitInput(X, y, sample_weight, drop=drop), getattr(self, "loss", None)
        weighted_trees: list[WeightedTree] = []

        def handle_message(message: str | WeightedTree) -> None:
            if isinstance(message, str):
                return progress.set_phase(message)
            weighted_trees.append(message)
            return progress.advance()

        with (
            self._open_training_data(training_input, client, read_options) as (runner, config),
            show_progress("checking rows", self.n_estimators, "round", self.verbose) as progress,
        ):
            learning_rate, seed = float(self.learning_rate), self._resolve_seed()
            driver = AdaBoostDriver(config, self.n_estimators, learning_rate, loss, seed)
            prepared_data = runner.run(driver, handle_message)
        trees = [_scale_gains(weighted_tree) for weighted_tree in weighted_trees]
        weights = [weighted_tree.estimator_weight for weighted_tree in weighted_trees]
        errors = [weighted_tree.error for weighted_tree in weighted_trees]
        features, base_scores = prepared_data.bin_mapper.features, np.zeros(prepared_data.n_outputs)
        ensemble = self._apply_estimator_weights(Ensemble(features, trees, base_scores), weights)
        # "says" is the model format's key for the estimator weights.
        metadata = {"says": weights, "errors": errors, "is_additive": loss is None}
        self._finish_tree_fit(ensemble, runner, prepared_data, **metadata)
        return self

    def _apply_estimator_weights(self, ensemble: Ensemble, weights: list[float]) -> Ensemble:
        """Return `ensemble` unchanged. The classifier overrides this to weight its trees' votes."""
        return ensemble

    def _set_fitted_attributes(self, ensemble: Ensemble) -> None:
        super()._set_fitted_attributes(ensemble)
        n_trees = len(ensemble.trees)
        self.estimator_weights_ = np.array(ensemble.metadata["says"], float).reshape(n_trees)
        self.estimator_errors_ = np.array(ensemble.metadata["errors"], float).reshape(n_trees)


def _scale_gains(weighted_tree: WeightedTree) -> Tree:
    """Scale a tree's gains to sum to its estimator weight, so that importances are weighted."""
    tree = weighted_tree.tree
    total_gain = np.cumsum(tree.gain, dtype=np.float64)[-1]
    return replace(tree, gain=tree.gain * (weighted_tree.estimator_weight / (total_gain or 1)))


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class AdaBoostClassifier(BaseTreeClassifier, BaseAdaBoost):
    """AdaBoost for classification, with the SAMME algorithm.

    Each tree is trained with higher weights on the rows that the previous tree misclassified.

    Examples
    --------
    >>> from dtrees import AdaBoostClassifier
    >>> X, y = [[x] for x in range(100)], ["low"] * 50 + ["high"] * 50
    >>> model = AdaBoostClassifier(n_estimators=10).fit(X, y)
    >>> model.predict([[10], [90]]).tolist()
    ['low', 'high']
    """

    max_depth: int | None = 1

    _constraints = _CONSTRAINTS | CLASSIFIER_CONSTRAINTS

    def decision_function(self, X: InputData, *, read_options: ReadOptionsLike = None) -> Any:
        """Compute the SAMME scores, as scikit-learn defines them.

        Returns
        -------
        ndarray of shape (n_rows, n_classes), or (n_rows,) for two classes
            The scores.
        """
        return self._predict(X, _compute_samme_scores, None, read_options)

    def staged_decision_function(
        self, X: InputData, *, read_options: ReadOptionsLike = None
    ) -> Iterator[np.ndarray]:
        """Yield the result of `decision_function` after each boosting round."""
        return self._predict_staged(X, _compute_samme_scores, None, read_options)

    def _iter_staged_margins(self, X: InputData, mapper: RowMapper) -> Iterator[np.ndarray]:
        votes: Any = 0.0
        for tree, weight_sum in zip(
            self._model.trees, np.cumsum(self.estimator_weights_), strict=True
        ):
            tree_ensemble = replace(self._model, trees=[tree], divisor=1.0)
            votes = votes + self._predict_margins(tree_ensemble, X, mapper)
            yield votes / weight_sum

    def _iter_stage_ensembles(self) -> Iterator[Ensemble]:
        for n_trees, weight_sum in enumerate(np.cumsum(self.estimator_weights_), 1):
            yield replace(self._model.take_first_trees(n_trees), divisor=weight_sum)

    def _apply_estimator_weights(self, ensemble: Ensemble, weights: list[float]) -> Ensemble:
        pairs = zip(ensemble.trees, weights, strict=True)
        trees = [replace(tree, values=tree.values * weight) for tree, weight in pairs]
        return replace(ensemble, trees=trees, divisor=np.cumsum(weights)[-1])


def _compute_samme_scores(ensemble: Ensemble, vote_fractions: np.ndarray) -> np.ndarray:
    """Convert each class's fraction of the weighted votes to scikit-learn's decision scores."""
    scores = vote_fractions - (1 - vote_fractions) / (ensemble.n_outputs - 1)
    return scores[:, 1] - scores[:, 0] if ensemble.n_outputs == 2 else scores


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class AdaBoostRegressor(BaseRegressor, BaseAdaBoost):
    """AdaBoost for regression, with the AdaBoost.R2 algorithm.

    Each tree is trained with higher weights on the rows with the largest errors. The prediction is
    the weighted median of the trees' predictions.

    Parameters
    ----------
    loss : str
        `"linear"`, `"square"` or `"exponential"`: the loss function used to update the row weights
        after each round.

    Examples
    --------
    >>> from dtrees import AdaBoostRegressor
    >>> X, y = [[x] for x in range(100)], [1.0] * 50 + [5.0] * 50
    >>> model = AdaBoostRegressor(n_estimators=10).fit(X, y)
    >>> model.predict([[10], [90]]).round(1).tolist()
    [1.0, 5.0]
    """

    max_depth: int | None = 3
    loss: str = "linear"

    _constraints = _CONSTRAINTS | REGRESSOR_CONSTRAINTS | {"loss": make_choice_constraint(*LOSSES)}
    _supports_multi_output = False

    @property
    def _margin_function(self) -> MarginFunction:
        return predict_weighted_medians

    def _iter_staged_margins(self, X: InputData, mapper: RowMapper) -> Iterator[np.ndarray]:
        for n_trees in range(1, len(self._model.trees) + 1):
            yield self._predict_margins(self._model.take_first_trees(n_trees), X, mapper)
