"""The random forest, extra trees and bagging estimators."""

import functools
import json
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from dtrees.data.inputs import FitInput
from dtrees.data.matrix import ClientLike, InputData
from dtrees.estimators.base import (
    ColumnLike,
    ColumnNames,
    PathLike,
    ReadOptionsLike,
    check_warm_start_size,
    encode_parameters,
    get_storage_options,
)
from dtrees.estimators.docstrings import complete_docstrings
from dtrees.estimators.models import BaseRegressor
from dtrees.estimators.parameter_validation import (
    BOOLEAN,
    FRACTION,
    NONE,
    make_choice_constraint,
    make_integer_constraint,
)
from dtrees.estimators.trees import (
    CLASSIFIER_CONSTRAINTS,
    REGRESSOR_CONSTRAINTS,
    TREE_CONSTRAINTS,
    BaseTreeModel,
    BaseWeightedClassifier,
    convert_count_or_fraction,
)
from dtrees.forest.bootstrap import decode_sampler
from dtrees.forest.out_of_bag import LeafChecksumStep, OutOfBagStep, validate_checksums
from dtrees.forest.preparation import PreparedData, TreeTrainingConfig
from dtrees.forest.trainer import ForestCheckpoint, ForestParams, fit_forest
from dtrees.model.ensemble import Ensemble

_CONSTRAINTS = TREE_CONSTRAINTS | {
    "n_estimators": make_integer_constraint(1),
    "bootstrap": BOOLEAN,
    "max_samples": make_integer_constraint(1) | FRACTION | NONE,
    "oob_score": BOOLEAN,
    "oob_predictions": BOOLEAN,
    "warm_start": BOOLEAN,
    "voting": make_choice_constraint("soft", "hard"),
}
#: In a node with fewer rows per category than this, categories are shuffled instead of sorted by
#: target. Sorted categories would overfit, and their gain would exceed that of other features.
_MIN_ROWS_PER_CATEGORY = 30
#: These parameters may change when a fit resumes from a checkpoint.
_CHECKPOINT_EXCLUDED_PARAMETERS = ("n_estimators", "oob_score", "oob_predictions")
_OOB_ATTRIBUTES = ("oob_score_", "oob_decision_function_", "oob_prediction_")


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class BaseForest(BaseTreeModel):
    """Base class of the forests and of bagging.

    Parameters
    ----------
    n_estimators : int
        The number of trees.
    bootstrap : bool
        Whether rows are drawn with replacement.
    max_samples : int, float or None
        The expected number of rows that are sampled for each tree, by weight: a count, a fraction
        of the rows with positive weight, or `None` for the number of rows with positive weight.
    oob_score : bool
        Whether to compute `oob_score_`.
    oob_predictions : bool
        Whether to store each row's out-of-bag prediction.
    warm_start : bool
        Make `fit` add trees until there are `n_estimators`.

    Attributes
    ----------
    oob_score_ : float
        The accuracy or R² of the out-of-bag predictions, with `oob_score=True`.
    """

    n_estimators: int = 100
    bootstrap: bool = True
    max_samples: int | float | None = None
    oob_score: bool = False
    oob_predictions: bool = False
    warm_start: bool = False

    _has_random_thresholds: ClassVar[bool] = False
    #: Whether features are sampled once for each tree, instead of at each node.
    _should_sample_features_per_tree: ClassVar[bool] = False

    def fit(
        self,
        X: InputData,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        *,
        drop: ColumnNames = (),
        client: ClientLike = None,
        checkpoint: PathLike | None = None,
        read_options: ReadOptionsLike = None,
    ) -> Self:
        """Train the forest.

        Returns
        -------
        self
            The fitted estimator.
        """
        training_input = FitInput(X, y, sample_weight, drop=drop)
        previous_model = getattr(self, "ensemble_", None) if self.warm_start else None
        training_data = self._open_training_data(
            training_input, client, read_options, previous_model
        )
        with training_data as (runner, config):
            params = self._make_forest_params(config, previous_model)
            checkpoint_file = self._open_checkpoint(checkpoint, read_options, params)
            if checkpoint_file and checkpoint_file.version == 1:
                params = params.convert_to_version_1()
            samplers = (
                list(map(decode_sampler, previous_model.metadata["bags"])) if previous_model else []
            )
            uses_oob = self.oob_score or self.oob_predictions
            if previous_model and uses_oob:
                checksum_step = LeafChecksumStep(config, samplers)
                checksums = runner.run(functools.partial(checksum_step.run_driver, previous_model))
                validate_checksums(previous_model.trees, checksums)
            prepared_data, new_samplers, ensemble = fit_forest(
                runner, params, previous_model, checkpoint_file, self.verbose
            )
            samplers += new_samplers
            classes, oob_result = prepared_data.classes, None
            if uses_oob:
                should_keep_predictions = bool(self.oob_predictions)
                step = OutOfBagStep(
                    samplers, classes, prepared_data.normalizer, should_keep_predictions
                )
                oob_result = runner.run(functools.partial(step.run_driver, ensemble))
        metadata = {
            # "bags" is the model format's key for the row sampler of each tree.
            "bags": [list(vars(sampler).values()) for sampler in samplers],
            "importance_per_tree": True,
        }
        if oob_result:
            score = oob_result.compute_score(is_classifier=classes is not None)
            metadata["oob_score"] = None if np.isnan(score) else score
        self._finish_tree_fit(ensemble, runner, prepared_data, **metadata)
        if oob_result and self.oob_predictions:
            self._set_oob_predictions(oob_result.concatenate_predictions(), prepared_data)
        return self

    def _get_tree_parameters(self, n_features: int) -> dict[str, Any]:
        # A nonzero max_features makes each node search its features in random order, so that ties
        # between features are broken randomly even if all features are searched.
        is_per_tree = self._should_sample_features_per_tree
        return super()._get_tree_parameters(n_features) | {
            "max_features": n_features if is_per_tree else self._resolve_max_features(n_features),
            "has_random_cuts": self._has_random_thresholds,
            "rows_per_category": _MIN_ROWS_PER_CATEGORY,
        }

    def _make_forest_params(
        self, config: TreeTrainingConfig, previous_model: Ensemble | None
    ) -> ForestParams:
        n_previous_trees = len(previous_model.trees) if previous_model else 0
        check_warm_start_size(self.n_estimators, n_previous_trees)
        max_samples = (
            1.0 if self.max_samples is None else convert_count_or_fraction(self.max_samples)
        )
        uses_all_rows = not self.bootstrap and isinstance(max_samples, float) and max_samples == 1
        if uses_all_rows and (self.oob_score or self.oob_predictions):
            raise ValueError(
                "No row is out of bag when each tree trains on all rows. Set bootstrap=True, or "
                "set max_samples to fewer than all rows."
            )
        n_features = len(config.binning.features)
        return ForestParams(
            config,
            range(n_previous_trees, self.n_estimators),
            self._resolve_seed(),
            bool(self.bootstrap),
            max_samples,
            self._resolve_max_features(n_features)
            if self._should_sample_features_per_tree
            else None,
            getattr(self, "voting", None) == "hard",
        )

    def _open_checkpoint(
        self, path: PathLike | None, read_options: ReadOptionsLike, params: ForestParams
    ) -> ForestCheckpoint | None:
        if not path:
            return None
        parameters = self.get_params(deep=False) | dict.fromkeys(_CHECKPOINT_EXCLUDED_PARAMETERS)
        parameters |= {"random_state": params.seed, "estimator": type(self).__name__}
        if self.max_categories == "auto":  # A version 1 checkpoint lacks this parameter.
            del parameters["max_categories"]
        parameters_json = json.dumps(encode_parameters(parameters))
        return ForestCheckpoint(path, get_storage_options(read_options), parameters_json)

    def _set_oob_predictions(self, values: np.ndarray, prepared_data: PreparedData) -> None:
        if prepared_data.classes:
            self.oob_decision_function_ = values
        else:
            self.oob_prediction_ = values[:, 0] if prepared_data.n_outputs == 1 else values

    def _set_fitted_attributes(self, ensemble: Ensemble) -> None:
        super()._set_fitted_attributes(ensemble)
        for name in _OOB_ATTRIBUTES:
            self.__dict__.pop(name, None)
        if "oob_score" in ensemble.metadata:
            # NaN is stored as None, because JSON cannot represent NaN.
            score = ensemble.metadata["oob_score"]
            self.oob_score_ = np.nan if score is None else float(score)


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class BaseForestClassifier(BaseWeightedClassifier, BaseForest):
    """Base class of the forest classifiers.

    Parameters
    ----------
    voting : str
        `"soft"` averages the trees' probabilities, and `"hard"` counts their votes.

    Attributes
    ----------
    oob_decision_function_ : ndarray of shape (n_rows, n_classes)
        Each row's out-of-bag probabilities, with `oob_predictions=True`.
    """

    voting: str = "soft"

    _constraints = _CONSTRAINTS | CLASSIFIER_CONSTRAINTS


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class BaseForestRegressor(BaseRegressor, BaseForest):
    """Base class of the forest regressors.

    Attributes
    ----------
    oob_prediction_ : ndarray of shape (n_rows,) or (n_rows, n_targets)
        Each row's out-of-bag prediction, with `oob_predictions=True`.
    """

    _constraints = _CONSTRAINTS | REGRESSOR_CONSTRAINTS


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class RandomForestClassifier(BaseForestClassifier):
    """A random forest for classification.

    Each tree is trained on a bootstrap sample, and each node searches `max_features` features.

    Examples
    --------
    >>> from dtrees import RandomForestClassifier
    >>> X, y = [[x] for x in range(100)], ["low"] * 50 + ["high"] * 50
    >>> model = RandomForestClassifier(n_estimators=10).fit(X, y)
    >>> model.predict([[10], [90]]).tolist()
    ['low', 'high']
    """

    max_features: int | float | str | None = "sqrt"


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class RandomForestRegressor(BaseForestRegressor):
    """A random forest for regression on one or several targets.

    Each tree is trained on a bootstrap sample, and each node searches `max_features` features.

    Examples
    --------
    >>> from dtrees import RandomForestRegressor
    >>> X, y = [[x] for x in range(100)], [1.0] * 50 + [5.0] * 50
    >>> model = RandomForestRegressor(n_estimators=10).fit(X, y)
    >>> model.predict([[10], [90]]).round(1).tolist()
    [1.0, 5.0]
    """

    max_features: int | float | str | None = 1.0


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class ExtraTreesClassifier(BaseForestClassifier):
    """Extremely randomized trees for classification.

    Each node compares one random threshold for each of `max_features` features.

    Examples
    --------
    >>> from dtrees import ExtraTreesClassifier
    >>> X, y = [[x] for x in range(100)], ["low"] * 50 + ["high"] * 50
    >>> model = ExtraTreesClassifier(n_estimators=10).fit(X, y)
    >>> model.predict([[10], [90]]).tolist()
    ['low', 'high']
    """

    max_features: int | float | str | None = "sqrt"
    bootstrap: bool = False

    _has_random_thresholds = True


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class ExtraTreesRegressor(BaseForestRegressor):
    """Extremely randomized trees for regression on one or several targets.

    Each node compares one random threshold for each of `max_features` features.

    Examples
    --------
    >>> from dtrees import ExtraTreesRegressor
    >>> X, y = [[x] for x in range(100)], [1.0] * 50 + [5.0] * 50
    >>> model = ExtraTreesRegressor(n_estimators=10).fit(X, y)
    >>> model.predict([[10], [90]]).round(1).tolist()
    [1.0, 5.0]
    """

    max_features: int | float | str | None = 1.0
    bootstrap: bool = False

    _has_random_thresholds = True


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class BaggingClassifier(BaseForestClassifier):
    """Bagged decision trees for classification.

    Each tree is trained on its own sample of the rows and of the features.

    Examples
    --------
    >>> from dtrees import BaggingClassifier
    >>> X, y = [[x] for x in range(100)], ["low"] * 50 + ["high"] * 50
    >>> model = BaggingClassifier(n_estimators=10).fit(X, y)
    >>> model.predict([[10], [90]]).tolist()
    ['low', 'high']
    """

    n_estimators: int = 10
    max_features: int | float | str | None = 1.0

    _should_sample_features_per_tree = True


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class BaggingRegressor(BaseForestRegressor):
    """Bagged decision trees for regression on one or several targets.

    Each tree is trained on its own sample of the rows and of the features.

    Examples
    --------
    >>> from dtrees import BaggingRegressor
    >>> X, y = [[x] for x in range(100)], [1.0] * 50 + [5.0] * 50
    >>> model = BaggingRegressor(n_estimators=10).fit(X, y)
    >>> model.predict([[10], [90]]).round(1).tolist()
    [1.0, 5.0]
    """

    n_estimators: int = 10
    max_features: int | float | str | None = 1.0

    _should_sample_features_per_tree = True
