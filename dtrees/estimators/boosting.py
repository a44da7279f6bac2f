"""The gradient boosting estimators."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

from dtrees.boosting import checkpoint as version_1
from dtrees.boosting.checkpoint import BoostingCheckpoint
from dtrees.boosting.session import BoostingSession, Callback
from dtrees.data.blocks import BlockTable
from dtrees.data.inputs import FitInput
from dtrees.data.matrix import ClientLike, InputData
from dtrees.estimators.base import (
    ColumnLike,
    ColumnNames,
    PathLike,
    ReadOptionsLike,
    check_has_target,
    check_warm_start_size,
    decode_parameters,
    get_storage_options,
)
from dtrees.estimators.boosting_fit import run_boosting
from dtrees.estimators.boosting_parameters import (
    AUTO,
    BOOSTING_CONSTRAINTS,
    DEFAULT_PENALTIES,
    check_loss_parameters,
    count_rounds,
)
from dtrees.estimators.docstrings import complete_docstrings
from dtrees.estimators.models import BaseClassifier, BaseModel, BaseRegressor
from dtrees.estimators.multilabel import (
    check_indicator_types,
    check_label_order,
    describe_labels,
    get_target_names,
)
from dtrees.estimators.parameter_validation import (
    FUNCTION,
    check_parameters,
    make_choice_constraint,
    parse_eval_sets,
)
from dtrees.inference.outputs import (
    OutputFunction,
    compute_predictions,
    get_label_names,
    get_quantile_names,
    is_multilabel,
    is_multiquantile,
    squeeze_margins,
)
from dtrees.inference.prediction import OutputColumns
from dtrees.losses.base import Loss
from dtrees.losses.pointwise import (
    CLASSIFICATION_LOSSES,
    LOSS_PARAMETERS,
    REGRESSION_LOSSES,
    get_classification_losses,
    get_multilabel_loss,
    make_regression_loss,
)
from dtrees.losses.ranking import LambdaMart
from dtrees.model.ensemble import Ensemble


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class BaseGradientBoosting(BaseModel):
    """Base class of the gradient boosting estimators.

    Parameters
    ----------
    n_estimators : int or None
        The number of boosting rounds. `None` finds the number by early stopping, and changes what
        `"auto"` means.
    learning_rate : float or "auto"
        The factor applied to each tree's leaf values.
    max_depth : int, "auto" or None
        The maximum depth of a tree; `None` for no limit.
    max_leaf_nodes : int or None
        The maximum number of leaves in a tree. `None` means 31 with `grow_policy="leafwise"`, and
        otherwise no limit.
    grow_policy : str
        `"depthwise"`, `"leafwise"` or `"symmetric"`.
    multi_strategy : str
        With several classes, targets or quantiles: `"one_output_per_tree"`, `"multi_output_tree"`
        for one tree with vector leaves per round, or `"auto"`.
    reg_lambda : float or "auto"
        The L2 penalty on leaf values. `"auto"` is 1 hessian unit, except in default multiclass
        fits.
    reg_alpha : float
        The L1 penalty on leaf values.
    gamma : float
        The gain that a split must exceed, on XGBoost's scale.
    min_child_weight : float or "auto"
        The minimum sum of hessians in a leaf. `"auto"` is 1 hessian unit, or 0.01 in the ranker,
        but 0.001 with vector leaves or `path_smoothing`.
    min_samples_leaf : int
        The minimum number of rows in a leaf. Only rows with a positive weight count, among those
        that the splits are chosen on.
    path_smoothing : float or "auto"
        Shrinks each node's value toward its parent's: their difference is divided by
        `1 + path_smoothing / n`, where `n` is the parent's cover, expressed in rows.
    random_threshold_fraction : float or "auto"
        The fraction of the rounds in which each feature offers one random split per node, instead
        of its best split.
    max_delta_step : float or None
        The maximum absolute value of a leaf, before the learning rate is applied; 0 for no limit.
        `None` clips the final leaf values at 10 for log loss and ranking, and at 2 for Poisson,
        gamma and Tweedie.
    newton : bool
        Whether split search uses hessians. `False` chooses splits from the gradients only and then
        refits the leaf values, as in Friedman's algorithm.
    subsample : float or "auto"
        The fraction of rows that is sampled in each round.
    sampling_method : str
        `"uniform"` or `"gradient_based"`, which samples rows with large gradients more often and
        reweights the sampled rows to avoid bias. `"gradient_based"` requires `subsample` below 1.
    split_sample_size : int, "auto" or None
        The expected number of rows on which a tree's splits are chosen, sampled by their gradients.
        Leaf values are then fitted on all rows. `None` chooses splits on all rows, and so does
        `"auto"` for small data.
    colsample_bytree : float
        The fraction of features that a tree may use.
    colsample_bylevel : float
        The fraction of the tree's features that a level may use.
    colsample_bynode : float or "auto"
        The fraction of the level's features that a node may use.
    monotonic_cst : dict, list or None
        Monotonic constraints: 1 (increasing), -1 (decreasing) or 0, as a dict by feature or a list
        with an entry for each feature.
    interaction_cst : list of lists, str or None
        Interaction constraints: lists of features that may occur on the same root-to-leaf path, or
        `"no_interactions"`.
    max_set_categories : int or None
        Features with more categories than this are split by target statistics; `None` for no limit.
    category_smoothing : float or "auto"
        Added to each category's hessian when a node orders categories to form sets. Larger values
        shrink rare categories toward the node's mean gradient. `"auto"` is 10 hessian units.
    early_stopping_rounds : int or None
        Stop after this many rounds without improvement. If `n_estimators` is set, this requires an
        `eval_set`.
    eval_metric : str, list of str or None
        A metric name or a list of names. Early stopping uses the last metric other than
        `"coverage"`. `None` selects the default metric of the loss.
    callbacks : list of callable or None
        A list of functions to call after each round.
    warm_start : bool
        Make `fit` add rounds until there are `n_estimators`.

    Attributes
    ----------
    params_ : dict
        The parameters of an equivalent fit without early stopping, with `"auto"` and the number of
        rounds filled in. A penalty that differs between targets, or between splits and leaves,
        stays `"auto"`.
    n_estimators_ : int
        The number of rounds in the model.
    learning_rate_ : float
        The learning rate that was used.
    best_iteration_ : int or None
        The 1-based round with the best validation score, or `None` without early stopping. After a
        refit on all rows, `n_estimators_` is usually larger.
    evals_result_ : dict
        Each round's metrics: `{"validation_0": {"rmse": [...]}}`.
    """

    n_estimators: int | None = None
    learning_rate: float | str = AUTO
    max_depth: int | str | None = AUTO
    max_leaf_nodes: int | None = None
    grow_policy: str = "depthwise"
    multi_strategy: str = AUTO
    reg_lambda: float | str = AUTO
    reg_alpha: float = 0.0
    gamma: float = 0.0
    min_child_weight: float | str = AUTO
    min_samples_leaf: int = 1
    path_smoothing: float | str = AUTO
    random_threshold_fraction: float | str = AUTO
    max_delta_step: float | None = None
    newton: bool = True
    subsample: float | str = AUTO
    sampling_method: str = "uniform"
    split_sample_size: int | str | None = AUTO
    colsample_bytree: float = 1.0
    colsample_bylevel: float = 1.0
    colsample_bynode: float | str = AUTO
    monotonic_cst: Mapping[str | int, int] | Sequence[int] | None = None
    interaction_cst: Sequence[Sequence[str | int]] | str | None = None
    max_set_categories: int | None = 32
    category_smoothing: float | str = AUTO
    early_stopping_rounds: int | None = None
    eval_metric: str | Sequence[str] | None = None
    callbacks: Sequence[Callback] | None = None
    warm_start: bool = False

    _default_penalties = DEFAULT_PENALTIES
    _max_counted_categories = 0

    def fit(
        self,
        X: InputData,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        *,
        group: ColumnLike = None,
        base_margin: ColumnLike = None,
        drop: ColumnNames = (),
        eval_set: Any = None,
        client: ClientLike = None,
        checkpoint: PathLike | None = None,
        read_options: ReadOptionsLike = None,
    ) -> Self:
        """Train the model.

        Parameters
        ----------
        eval_set : tuple, dict or list
            The validation data: `(X, y)`, a dict with the keys `X`, `y`, `sample_weight`, `group`,
            `base_margin` and `filters`, or a list of either. The `filters` in `read_options` apply
            only to the training rows.

        Returns
        -------
        self
            The fitted estimator.
        """
        check_parameters(self.get_params(deep=False), self._constraints)
        training_input = FitInput(X, y, sample_weight, group, base_margin, drop)
        inputs = [training_input, *parse_eval_sets(eval_set)]
        previous_model = self._get_warm_start_model()
        self._check_arguments(inputs)
        storage_options = get_storage_options(read_options)
        checkpoint_file = BoostingCheckpoint(checkpoint, storage_options) if checkpoint else None
        custom_loss = getattr(self, "loss", None)
        custom_loss = custom_loss if callable(custom_loss) else None
        session = BoostingSession(
            self.callbacks or (), checkpoint_file, self.verbose, previous_model, custom_loss
        )
        with self._open_fit_inputs(inputs, client, read_options, previous_model) as runner:
            target_metadata = self._describe_targets(inputs, runner.tables, previous_model)
            result, metadata = run_boosting(self, session, runner)
        metadata |= target_metadata
        bin_mapper, classes = result.metadata.bin_mapper, result.metadata.classes
        labels = classes and classes.labels
        self._finish_fit(result.ensemble, runner.tables[0], bin_mapper, labels, **metadata)
        return self

    def _make_losses(self, parameters: Any, n_targets: int) -> tuple[Loss, Loss]:
        """Return the `BoostingParams.losses` for `n_targets` target columns."""
        raise NotImplementedError

    def _get_training_task(self, n_targets: int) -> str:
        """Return the `BoostingParams.task` for `n_targets` target columns."""
        return self._task

    def _describe_targets(
        self,
        inputs: Sequence[FitInput],
        tables: Sequence[BlockTable],
        previous_model: Ensemble | None,
    ) -> dict[str, Any]:
        """Validate the target columns, and return their entries of the model's metadata."""
        n_targets, *eval_counts = (
            self._check_target_count(table, previous_model) for table in tables
        )
        for index, count in enumerate(eval_counts):
            if count != n_targets:
                raise ValueError(
                    f"y has {n_targets} columns, but y of evaluation set {index} has {count}. "
                    "Pass the same targets in eval_set."
                )
        return {}

    def _check_target_count(self, table: BlockTable, model: Ensemble | None) -> int:
        n_targets = len(table.metadata_columns["target"])
        if self._task == "ranking":
            return super()._check_target_count(table, model)
        if model and n_targets != (expected_count := _count_targets(model)):
            raise ValueError(
                f"y has {n_targets} columns, but the fitted {type(self).__name__} expects "
                f"{expected_count}."
            )
        return n_targets

    def _get_warm_start_model(self) -> Ensemble | None:
        """Return the fitted model to add rounds to, or None if this is not a warm start."""
        if not (self.warm_start and hasattr(self, "ensemble_")):
            return None
        check_warm_start_size(self.n_estimators, self.n_estimators_)
        n_targets, n_outputs = _count_targets(self.ensemble_), self.ensemble_.n_outputs
        loss = self._make_losses(self, n_targets)[n_outputs > 1]
        if is_multiquantile(self.ensemble_) and loss.count_outputs(n_targets) != n_outputs:
            raise ValueError(
                f"With warm_start, loss must be 'quantile' with a list of {n_outputs} quantiles, "
                "as in the fitted model. Restore loss and quantile, or set warm_start=False."
            )
        if loss.link != self.ensemble_.link:
            raise ValueError(
                "With warm_start, loss must have the link function of the fitted model, "
                f"{self.ensemble_.link!r}. Restore the previous loss, or set warm_start=False."
            )
        return self.ensemble_

    def _check_arguments(self, inputs: Sequence[FitInput]) -> None:
        check_has_target(inputs[0])
        check_loss_parameters(self.get_params(deep=False))
        uses_early_stopping = self.n_estimators is None or self.early_stopping_rounds
        has_custom_loss = self._task == "regression" and callable(getattr(self, "loss", None))
        if has_custom_loss and uses_early_stopping and not self.eval_metric:
            raise ValueError(
                "A custom loss has no default metric for early stopping. Set eval_metric to a "
                "metric that the loss minimizes, such as 'rmse' or 'mae', or set n_estimators."
            )
        if self.n_estimators and self.early_stopping_rounds and len(inputs) == 1:
            raise ValueError(
                "early_stopping_rounds requires validation data. Pass eval_set, or leave "
                "n_estimators unset to validate on a split of the training rows."
            )

    def _set_fitted_attributes(self, ensemble: Ensemble) -> None:
        super()._set_fitted_attributes(ensemble)
        self.params_ = decode_parameters(ensemble.metadata["resolved"])
        # `params_` sets n_estimators, so disable early stopping: a refit with `params_` would
        # otherwise require an eval_set.
        self.params_["early_stopping_rounds"] = None
        # A model that was saved by dtrees 0.1 lacks these parameters.
        self.params_ = version_1.ADDED_PARAMETERS | self.params_
        for name, (loss, _) in LOSS_PARAMETERS.items():
            if name in self.params_ and self.params_["loss"] != loss:
                self.params_[name] = None
        # Copy these parameters from the estimator, because the JSON metadata cannot represent a
        # function or every type of class label.
        for name in ("loss", "class_weight"):
            if callable(value := getattr(self, name, None)) or isinstance(value, Mapping):
                self.params_[name] = value
        self.n_estimators_ = count_rounds(ensemble)
        self.learning_rate_ = self.params_["learning_rate"]
        self.best_iteration_ = ensemble.metadata["best_iteration"]
        self.evals_result_ = {
            name: {metric: np.array(values, float).tolist() for metric, values in metrics.items()}
            for name, metrics in ensemble.metadata["history"].items()
        }


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class GradientBoostingRegressor(BaseRegressor, BaseGradientBoosting):
    """Gradient-boosted trees for regression on one or several targets.

    Parameters
    ----------
    loss : str or callable
        `"squared_error"`, `"absolute_error"`, `"huber"`, `"quantile"`, `"poisson"`, `"gamma"`,
        `"tweedie"`, `"log_loss"` (for targets from 0 to 1) or a function.
    quantile : float, list of float or None
        The quantile of the quantile loss, between 0 and 1. `None` is 0.5. A strictly increasing
        list predicts several quantiles of a single target.
    huber_delta : float, list of float or None
        The absolute residual above which the Huber loss is linear: a number, or a list with one
        value per target. `None` is the 90th percentile of each target's nonzero absolute residuals
        at the base score.
    tweedie_power : float or None
        The power of the Tweedie loss, from 1 (Poisson) to 2 (gamma). `None` is 1.5.

    Examples
    --------
    >>> from dtrees import GradientBoostingRegressor
    >>> X, y = [[x] for x in range(100)], [1.0] * 50 + [5.0] * 50
    >>> model = GradientBoostingRegressor(n_estimators=100).fit(X, y)
    >>> model.predict([[10], [90]]).round(1).tolist()
    [1.0, 5.0]
    """

    loss: str | Callable[..., Any] = "squared_error"
    quantile: float | Sequence[float] | None = None
    huber_delta: float | Sequence[float] | None = None
    tweedie_power: float | None = None

    _constraints = BOOSTING_CONSTRAINTS | {
        "loss": make_choice_constraint(*REGRESSION_LOSSES) | FUNCTION
    }

    def _make_losses(self, parameters: Any, n_targets: int) -> tuple[Loss, Loss]:
        return make_regression_loss(parameters), make_regression_loss(parameters)

    @property
    def _output_names(self) -> list[Any] | None:
        names = super()._output_names
        return get_quantile_names(self._model) if names and is_multiquantile(self._model) else names

    def _get_output_function(self) -> OutputFunction:
        # The result is 2-D for any list of quantiles, including a list of one.
        return Ensemble.apply_link if is_multiquantile(self._model) else compute_predictions

    def _get_output_columns(self) -> OutputColumns:
        return get_quantile_names(self._model) if is_multiquantile(self._model) else None


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class GradientBoostingClassifier(BaseClassifier, BaseGradientBoosting):
    """Gradient-boosted trees for binary, multiclass and multi-label classification.

    Parameters
    ----------
    loss : str or callable
        `"log_loss"`, `"hinge"` or a function.
    class_weight : dict, "balanced" or None
        A dict from labels to weights, or `"balanced"`. It multiplies the weights of training rows,
        but not those of `eval_set`. It does not apply to a multi-label `y`.

    Examples
    --------
    >>> from dtrees import GradientBoostingClassifier
    >>> X, y = [[x] for x in range(100)], ["low"] * 50 + ["high"] * 50
    >>> model = GradientBoostingClassifier(n_estimators=10).fit(X, y)
    >>> model.predict([[10], [90]]).tolist()
    ['low', 'high']
    """

    loss: str | Callable[..., Any] = "log_loss"
    class_weight: Mapping[Any, float] | str | None = None

    _constraints = BOOSTING_CONSTRAINTS | {
        "loss": make_choice_constraint(*CLASSIFICATION_LOSSES) | FUNCTION
    }

    def decision_function(self, X: InputData, **options: Any) -> Any:
        """Compute the margins, as `predict_margin` does.

        Parameters
        ----------
        **options : dict
            `base_margin` and `read_options`, as in `predict_margin`.
        """
        return self.predict_margin(X, **options)

    def staged_decision_function(
        self, X: InputData, *, base_margin: ColumnLike = None, read_options: ReadOptionsLike = None
    ) -> Iterator[np.ndarray]:
        """Yield the result of `decision_function` after each boosting round."""
        return self._predict_staged(X, squeeze_margins, base_margin, read_options)

    def _has_probabilities(self) -> bool:
        return self.loss != "hinge"

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.loss != "hinge" and self.class_weight is None
        return tags

    def _make_losses(self, parameters: Any, n_targets: int) -> tuple[Loss, Loss]:
        if n_targets > 1:
            return get_multilabel_loss(parameters.loss), get_multilabel_loss(parameters.loss)
        return get_classification_losses(parameters.loss)

    def _get_training_task(self, n_targets: int) -> str:
        return "multilabel" if n_targets > 1 else self._task

    def _check_target_count(self, table: BlockTable, model: Ensemble | None) -> int:
        if (n_targets := super()._check_target_count(table, model)) > 1:
            check_indicator_types(table)
        return n_targets

    def _describe_targets(
        self,
        inputs: Sequence[FitInput],
        tables: Sequence[BlockTable],
        previous_model: Ensemble | None,
    ) -> dict[str, Any]:
        metadata = super()._describe_targets(inputs, tables, previous_model)
        if len(tables[0].metadata_columns["target"]) == 1:
            return metadata
        if self.class_weight is not None:
            raise ValueError(
                f"class_weight={self.class_weight!r} does not apply to a multi-label y. Set "
                "class_weight=None, and weight the rows with sample_weight."
            )
        labels = describe_labels(get_target_names(inputs[0].target), tables[0])
        if previous_model:
            labels = previous_model.metadata["multilabel"]
        for labeled_input in inputs:
            check_label_order(labeled_input.target, labels["names"])
        return metadata | {"multilabel": labels}

    def _set_fitted_attributes(self, ensemble: Ensemble) -> None:
        super()._set_fitted_attributes(ensemble)
        if is_multilabel(ensemble):
            self.classes_ = np.arange(ensemble.n_outputs)

    @property
    def _output_names(self) -> list[Any] | None:
        return get_label_names(self._model) if is_multilabel(self._model) else super()._output_names


@complete_docstrings
@dataclass(kw_only=True, repr=False, eq=False)
class GradientBoostingRanker(BaseGradientBoosting):
    """Gradient-boosted trees for learning to rank, with the LambdaMART loss.

    Examples
    --------
    >>> from dtrees import GradientBoostingRanker
    >>> X, relevance, query = [[0], [1], [2]] * 10, [0, 1, 2] * 10, sorted([*range(10)] * 3)
    >>> model = GradientBoostingRanker(n_estimators=10).fit(X, relevance, group=query)
    >>> model.predict([[2], [0], [1]]).argsort().tolist()
    [1, 2, 0]
    """

    # LambdaMART hessians are far below 1 per row, so the default min_child_weight is lower.
    _default_penalties = DEFAULT_PENALTIES | {"min_child_weight": 0.01}
    _task = "ranking"
    _constraints = BOOSTING_CONSTRAINTS

    def predict(
        self, X: InputData, *, base_margin: ColumnLike = None, read_options: ReadOptionsLike = None
    ) -> Any:
        """Predict a relevance score for each row.

        Returns
        -------
        ndarray of shape (n_rows,)
            The scores. Only their order within a query is meaningful.
        """
        return self._predict(X, squeeze_margins, base_margin, read_options)

    def _make_losses(self, parameters: Any, n_targets: int) -> tuple[Loss, Loss]:
        return LambdaMart(), LambdaMart()

    def _check_arguments(self, inputs: Sequence[FitInput]) -> None:
        super()._check_arguments(inputs)
        if inputs[0].group is None:
            raise ValueError(
                "Ranking needs group: pass each row's query ID, as an array or a column name."
            )


def _count_targets(model: Ensemble) -> int:
    """Return the number of target columns that `model` was trained on."""
    has_single_target = model.metadata["classes"] is not None or is_multiquantile(model)
    return 1 if has_single_target else model.n_outputs
