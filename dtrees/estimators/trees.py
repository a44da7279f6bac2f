"""The decision tree estimators, and the base classes that forests and AdaBoost share."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils import Bunch
from sklearn.utils.metadata_routing import UNUSED

from dtrees.binning.bin_mapper import BinningConfig
from dtrees.data.blocks import BlockTable
from dtrees.data.inputs import FitInput
from dtrees.data.matrix import ClientLike, InputData
from dtrees.estimators.base import (
    ColumnLike,
    ColumnNames,
    ReadOptionsLike,
    check_has_target,
    get_class_labels,
)
from dtrees.estimators.docstrings import complete_docstrings
from dtrees.estimators.models import BaseClassifier, BaseModel, BaseRegressor
from dtrees.estimators.parameter_validation import (
    CLASS_WEIGHT,
    COMMON_CONSTRAINTS,
    FRACTION,
    NON_NEGATIVE,
    NONE,
    check_parameters,
    is_integer,
    make_choice_constraint,
    make_integer_constraint,
    make_real_constraint,
)
from dtrees.forest.preparation import PreparedData, TreeTrainingConfig
from dtrees.forest.trainer import fit_tree
from dtrees.model.ensemble import Ensemble
from dtrees.training.job import JobRunner
from dtrees.tree.binned_tree import compute_pruning_path
from dtrees.tree.criteria import CLASSIFICATION_CRITERIA, REGRESSION_CRITERIA, TreeParams
from dtrees_storage.progress import show_progress

TREE_CONSTRAINTS = COMMON_CONSTRAINTS | {
    "max_depth": make_integer_constraint(1) | NONE,
    "max_leaf_nodes": make_integer_constraint(2) | NONE,
    "min_samples_split": make_integer_constraint(2) | FRACTION,
    "min_samples_leaf": make_integer_constraint(1) | FRACTION,
    "min_weight_fraction_leaf": make_real_constraint(0, 0.5, "[]"),
    "min_impurity_decrease": NON_NEGATIVE,
    "max_features": make_integer_constraint(1)
    | FRACTION
    | make_choice_constraint("sqrt", "log2")
    | NONE,
    "ccp_alpha": NON_NEGATIVE,
    "categorical_split": make_choice_constraint("binary", "multiway"),
}
CLASSIFIER_CONSTRAINTS = {
    "criterion": make_choice_constraint(*CLASSIFICATION_CRITERIA),
    "class_weight": CLASS_WEIGHT,
}
REGRESSOR_CONSTRAINTS = {"criterion": make_choice_constraint(*REGRESSION_CRITERIA)}
type ClassWeight = Mapping[Any, float] | str | None

_CONSTRAINTS = TREE_CONSTRAINTS | {"grow_policy": make_choice_constraint("leafwise", "depthwise")}


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class BaseTreeModel(BaseModel):
    """Base class of the estimators whose trees split by impurity.

    Parameters
    ----------
    criterion : str
        The split criterion: `"gini"`, `"entropy"`, `"log_loss"`, `"gain_ratio"` or `"goodness"` for
        classifiers, and `"squared_error"` or `"poisson"` for regressors.
    max_depth : int or None
        The maximum depth of a tree; `None` for no limit.
    max_leaf_nodes : int or None
        The maximum number of leaves in a tree; `None` for no limit.
    min_samples_split : int or float
        The minimum number of rows in a node that is split: a count or a fraction.
    min_samples_leaf : int or float
        The minimum number of rows in a leaf: a count or a fraction.
    min_weight_fraction_leaf : float
        The minimum fraction of the total weight in a leaf, up to 0.5.
    min_impurity_decrease : float
        A node is split only if the decrease in impurity, multiplied by the node's fraction of the
        total weight, is at least this value.
    max_features : int, float, str or None
        The number of features sampled for each node, or in bagging for each tree: a count, a
        fraction, `"sqrt"`, `"log2"`, or `None` for all.
    ccp_alpha : float
        The penalty per leaf in minimal cost-complexity pruning.
    categorical_split : str
        `"binary"` splits categories into two sets, and `"multiway"` creates one branch per
        category.
    """

    criterion: str = "squared_error"
    max_depth: int | None = None
    max_leaf_nodes: int | None = None
    min_samples_split: int | float = 2
    min_samples_leaf: int | float = 1
    min_weight_fraction_leaf: float = 0.0
    min_impurity_decrease: float = 0.0
    max_features: int | float | str | None = None
    ccp_alpha: float = 0.0
    categorical_split: str = "binary"

    __metadata_request__fit: ClassVar = {"group": UNUSED, "base_margin": UNUSED}

    @contextlib.contextmanager
    def _open_training_data(
        self,
        training_input: FitInput,
        client: ClientLike,
        read_options: ReadOptionsLike,
        previous_model: Ensemble | None = None,
    ) -> Iterator[tuple[JobRunner, TreeTrainingConfig]]:
        check_parameters(self.get_params(deep=False), self._constraints)
        check_has_target(training_input)
        inputs = [training_input]
        with self._open_fit_inputs(inputs, client, read_options, previous_model) as runner:
            yield runner, self._make_training_config(runner.tables[0], previous_model)

    def _make_training_config(
        self, table: BlockTable, previous_model: Ensemble | None
    ) -> TreeTrainingConfig:
        n_targets = self._check_target_count(table, previous_model)
        features = self._get_features(table, previous_model)
        class_weight = getattr(self, "class_weight", None)
        return TreeTrainingConfig(
            BinningConfig(
                features,
                int(self.max_bins),
                has_fixed_features=previous_model is not None,
                csv_features=table.csv_features,
                max_categories=self.max_categories,
            ),
            TreeParams(**self._get_tree_parameters(len(features))),
            0 if isinstance(self, BaseClassifier) else n_targets,
            class_weight,
            get_class_labels(previous_model),
            "weight" in table.metadata_columns or class_weight is not None,
        )

    def _get_tree_parameters(self, n_features: int) -> dict[str, Any]:
        """Return the arguments of `TreeParams`.

        `max_features=None` becomes 0, which disables feature sampling.
        """
        return {
            "criterion": self.criterion,
            "max_depth": self.max_depth and int(self.max_depth),
            "max_leaf_nodes": self.max_leaf_nodes and int(self.max_leaf_nodes),
            "min_samples_split": convert_count_or_fraction(self.min_samples_split),
            "min_samples_leaf": convert_count_or_fraction(self.min_samples_leaf),
            "min_weight_fraction_leaf": float(self.min_weight_fraction_leaf),
            "min_impurity_decrease": float(self.min_impurity_decrease),
            "ccp_alpha": float(self.ccp_alpha),
            "max_features": 0
            if self.max_features is None
            else self._resolve_max_features(n_features),
            "is_multiway": self.categorical_split == "multiway",
        }

    def _resolve_max_features(self, n_features: int) -> int:
        """Convert `max_features` to a feature count from 1 to `n_features`."""
        max_features = 1.0 if self.max_features is None else self.max_features
        if isinstance(max_features, str):
            feature_count = (
                math.isqrt(n_features) if max_features == "sqrt" else n_features.bit_length() - 1
            )
        else:
            feature_count = int(
                max_features if is_integer(max_features) else max_features * n_features
            )
        return min(n_features, max(1, feature_count))

    def _finish_tree_fit(
        self, ensemble: Ensemble, runner: JobRunner, prepared_data: PreparedData, **metadata: Any
    ) -> None:
        labels = prepared_data.classes.labels if prepared_data.classes else None
        metadata |= {"margins_are_probabilities": labels is not None}
        self._finish_fit(ensemble, runner.tables[0], prepared_data.bin_mapper, labels, **metadata)


@dataclass(kw_only=True, repr=False, eq=False)
class BaseTreeClassifier(BaseClassifier, BaseTreeModel):
    """Base class of the classifiers whose trees split by impurity."""

    criterion: str = "gini"


@dataclass(kw_only=True, repr=False, eq=False)
class BaseWeightedClassifier(BaseTreeClassifier):
    """Base class of the tree and forest classifiers that have `class_weight`.

    Parameters
    ----------
    class_weight : dict, "balanced" or None
        A dict from labels to weights, or `"balanced"`.
    """

    class_weight: ClassWeight = None


def convert_count_or_fraction(size: float) -> int | float:
    """Convert `size` to a Python int if it is a row count, or to a float if it is a fraction."""
    return int(size) if is_integer(size) else float(size)


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class BaseDecisionTree(BaseTreeModel):
    """Base class of the single decision trees.

    Parameters
    ----------
    grow_policy : str
        The order in which nodes are split if `max_leaf_nodes` is set: `"leafwise"` splits the leaf
        with the highest gain first, and `"depthwise"` splits one level at a time.
    """

    grow_policy: str = "leafwise"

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
        """Train the tree.

        Returns
        -------
        self
            The fitted estimator.
        """
        training_input = FitInput(X, y, sample_weight, drop=drop)
        with (
            self._open_training_data(training_input, client, read_options) as (runner, config),
            show_progress("checking rows", verbose=self.verbose) as progress,
        ):
            seed = self._resolve_seed()
            prepared_data, tree, impurity = fit_tree(runner, config, seed, progress.set_phase)
        features, base_scores = prepared_data.bin_mapper.features, np.zeros(prepared_data.n_outputs)
        ensemble = Ensemble(features, [tree], base_scores)
        self._finish_tree_fit(ensemble, runner, prepared_data, impurity=impurity)
        return self

    def cost_complexity_pruning_path(
        self, X: InputData, y: ColumnLike, sample_weight: ColumnLike = None, **options: Any
    ) -> Bunch:
        """Compute the path of minimal cost-complexity pruning.

        Parameters
        ----------
        **options : dict
            Passed to `fit`.

        Returns
        -------
        sklearn.utils.Bunch
            `ccp_alphas`, the values of `ccp_alpha` at which subtrees are pruned, and `impurities`,
            the total impurity of the leaves at each value.
        """
        estimator = clone(self).set_params(ccp_alpha=0.0)
        unpruned_model = estimator.fit(X, y, sample_weight, **options).ensemble_
        alphas, impurities = compute_pruning_path(
            unpruned_model.trees[0], unpruned_model.metadata["impurity"]
        )
        return Bunch(ccp_alphas=alphas, impurities=impurities)

    def get_depth(self) -> int:
        """Return the depth of the deepest leaf."""
        return int(self._model.trees[0].compute_depths().max())

    def get_n_leaves(self) -> int:
        """Return the number of leaves."""
        return self._model.trees[0].n_leaves

    def _get_tree_parameters(self, n_features: int) -> dict[str, Any]:
        is_leafwise = self.grow_policy == "leafwise"
        return super()._get_tree_parameters(n_features) | {"is_leafwise": is_leafwise}


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class DecisionTreeClassifier(BaseWeightedClassifier, BaseDecisionTree):
    """A decision tree for classification.

    Examples
    --------
    >>> from dtrees import DecisionTreeClassifier
    >>> X, y = [[x] for x in range(100)], ["low"] * 50 + ["high"] * 50
    >>> model = DecisionTreeClassifier(max_depth=2).fit(X, y)
    >>> model.predict([[10], [90]]).tolist()
    ['low', 'high']
    """

    _constraints = _CONSTRAINTS | CLASSIFIER_CONSTRAINTS


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class DecisionTreeRegressor(BaseRegressor, BaseDecisionTree):
    """A decision tree for regression on one or several targets.

    Examples
    --------
    >>> from dtrees import DecisionTreeRegressor
    >>> X, y = [[x] for x in range(100)], [1.0] * 50 + [5.0] * 50
    >>> model = DecisionTreeRegressor(max_depth=2).fit(X, y)
    >>> model.predict([[10], [90]]).round(1).tolist()
    [1.0, 5.0]
    """

    _constraints = _CONSTRAINTS | REGRESSOR_CONSTRAINTS
