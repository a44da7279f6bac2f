"""The estimator methods that compute metrics on labeled rows."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, ClassVar

import pyarrow as pa

from dtrees.data.inputs import FitInput
from dtrees.data.matrix import ClientLike, FeatureMatrix, InputData
from dtrees.data.metadata_columns import parse_column_names
from dtrees.estimators.base import (
    ColumnLike,
    ReadOptionsLike,
    TreeEstimator,
    parse_read_options,
)
from dtrees.estimators.docstrings import complete_docstrings
from dtrees.estimators.multilabel import check_label_order
from dtrees.estimators.parameter_validation import check_positive_integers
from dtrees.explain.feature_effects import compute_permutation_importances
from dtrees.inference.evaluation import (
    BlockEvaluator,
    compute_summaries,
    sample_rows,
    split_by_output_size,
)
from dtrees.inference.outputs import (
    PredictionFunction,
    check_margin_count,
    get_label_names,
    get_margins,
    is_multilabel,
)
from dtrees.inference.segments import evaluate_segments
from dtrees.losses.base import Loss
from dtrees.losses.pointwise import REGRESSION_LOSSES
from dtrees.metrics.base import TaskType
from dtrees.metrics.registry import MetricSet, get_default_metrics, get_metric
from dtrees.metrics.report import Report
from dtrees.model.features import is_text
from dtrees.training.job import JobRunner
from dtrees_storage.resources import resolve_budget, suggest_budget
from dtrees_storage.sources.options import ReadOptions

type MetricNames = Sequence[str] | str | None

_SCORE_METRICS: dict[TaskType, str] = {
    "binary": "accuracy",
    "multiclass": "accuracy",
    "multilabel": "subset_accuracy",
    "regression": "r2",
    "soft-label": "r2",
    "multiquantile": "pinball_loss",
    "ranking": "ndcg",
}


@complete_docstrings
class EvaluationMixin(TreeEstimator):
    """Methods that compare the fitted model's predictions with targets."""

    # Request group and base_margin by default in scikit-learn's metadata routing, because a score
    # that ignored them would be wrong.
    __metadata_request__score: ClassVar = {"group": True, "base_margin": True}

    def score(
        self,
        X: InputData,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        *,
        group: ColumnLike = None,
        base_margin: ColumnLike = None,
        **options: Any,
    ) -> float:
        """Compute the default metric of the task.

        Parameters
        ----------
        **options : dict
            `client` and `read_options`, as in `evaluate`.

        Returns
        -------
        float
            Accuracy for a classifier, R² for a regressor, and NDCG for a ranker.
        """
        evaluator = self._make_evaluator(self._score_metric, n_threads=1)
        # In cross-validation, a fold may contain a label that is not in the training rows.
        evaluator = replace(evaluator, should_allow_unknown_labels=True)
        labeled_input = FitInput(X, y, sample_weight, group, base_margin)
        with self._open_for_metrics(evaluator, labeled_input, **options) as runner:
            metric_set, summaries = compute_summaries(runner, evaluator)
        value = metric_set.finalize(summaries)[self._score_metric]
        return value if metric_set.metrics[0].greater_is_better else -value

    def evaluate(
        self,
        X: InputData,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        *,
        metrics: MetricNames = None,
        by: ColumnLike = None,
        group: ColumnLike = None,
        base_margin: ColumnLike = None,
        client: ClientLike = None,
        read_options: ReadOptionsLike = None,
    ) -> Report:
        """Compute metrics over all rows, one block at a time.

        `sample_weight`, `group` and `base_margin` default to the columns that `fit` was given, if
        `X` contains them.

        Parameters
        ----------
        by : str or array-like
            The name of any column of `X`, or a value for each row. The metrics are also computed
            for each segment of rows with the same value, for up to 10,000 segments.

        Returns
        -------
        Report
            A mapping from the name of each metric to its value, with methods for plots. With `by`,
            a `SegmentReport`, which also has `segments`, `to_arrow`, `to_pandas` and `plot`.
        """
        evaluator = self._make_evaluator(metrics, n_threads=1)
        labeled_input = FitInput(X, y, sample_weight, group, base_margin, segment=by)
        with self._open_for_metrics(evaluator, labeled_input, client, read_options) as runner:
            if by is not None:
                name = next(iter(parse_column_names(by)), getattr(by, "name", None))
                name = name if isinstance(name, str) and name else "segment"
                return evaluate_segments(runner, evaluator, name)
            metric_set, summaries = compute_summaries(runner, evaluator)
        return metric_set.make_report(summaries, evaluator.get_label_list())

    def permutation_importances(
        self,
        X: InputData,
        y: ColumnLike,
        sample_weight: ColumnLike = None,
        *,
        metric: str | None = None,
        n_repeats: int = 5,
        max_rows: int = 100_000,
        group: ColumnLike = None,
        base_margin: ColumnLike = None,
        client: ClientLike = None,
        read_options: ReadOptionsLike = None,
    ) -> pa.Table:
        """Measure how much a metric degrades when each feature is shuffled.

        Parameters
        ----------
        metric : str
            The name of the metric. `None` selects the metric of `score`.
        n_repeats : int
            The number of times that each feature is shuffled.

        Returns
        -------
        pyarrow.Table
            A row for each feature, in descending order of importance.
        """
        check_positive_integers(n_repeats=n_repeats, max_rows=max_rows)
        evaluator = self._make_evaluator(metric or self._score_metric, self._n_threads)
        metric_set, seed = evaluator.metric_set, self._resolve_seed()
        if metric_set.metrics[0].greater_is_better is None:
            raise ValueError(
                f"metric={metric!r} is neither a loss nor a score, so it cannot rank features. "
                "Choose another metric, or None."
            )
        labeled_input = FitInput(X, y, sample_weight, group, base_margin)
        with self._open_labeled_input(labeled_input, client, read_options) as runner:
            rows = sample_rows(runner, max_rows, seed)
        batch_budget = resolve_budget(self.memory_budget) // 2

        def compute_loss(features: FeatureMatrix) -> float:
            batches = split_by_output_size(
                replace(rows, features=features), self._model.n_outputs, batch_budget
            )
            summaries = functools.reduce(MetricSet.merge, map(evaluator, batches))
            (value,) = metric_set.finalize(summaries).values()
            return -value if metric_set.metrics[0].greater_is_better else value

        return compute_permutation_importances(
            self._model, rows.features, compute_loss, n_repeats, seed
        )

    @property
    def _score_metric(self) -> str:
        return _SCORE_METRICS[self._get_metric_task()]

    def _get_metric_task(self) -> TaskType:
        if is_multilabel(self._model):
            return "multilabel"
        if (labels := self._labels) is not None:
            return "binary" if len(labels) == 2 else "multiclass"
        if self._task == "ranking":
            return "ranking"
        return self._make_fitted_loss().metric_task or "regression"

    @contextlib.contextmanager
    def _open_for_metrics(
        self,
        evaluator: BlockEvaluator,
        labeled_input: FitInput,
        client: ClientLike = None,
        read_options: ReadOptionsLike = None,
    ) -> Iterator[JobRunner]:
        with contextlib.ExitStack() as stack:
            with suggest_budget(evaluator.estimate_max_budget()):
                runner = stack.enter_context(
                    self._open_labeled_input(labeled_input, client, read_options)
                )
            yield runner

    def _make_evaluator(self, metrics: MetricNames, n_threads: int) -> BlockEvaluator:
        predict_margins = PredictionFunction(
            self._model, self._margin_function, get_margins, n_threads
        )
        metric_set = self._make_metric_set(metrics)
        return BlockEvaluator(
            predict_margins, metric_set, self._labels, should_group_by_query=self._task == "ranking"
        )

    def _make_metric_set(self, names: MetricNames) -> MetricSet:
        ensemble, task = self._model, self._get_metric_task()
        options = self._make_fitted_loss().metric_options
        if names is None:
            are_probabilities = ensemble.metadata.get("margins_are_probabilities", False)
            return MetricSet(
                get_default_metrics(
                    task, ensemble.link, margins_are_probabilities=are_probabilities, **options
                )
            )
        if not len(names):
            raise ValueError("metrics is empty. Pass metric names, or None for the defaults.")
        names = [names] if isinstance(names, str) else names
        return MetricSet(get_metric(name, task, **options) for name in names)

    def _make_fitted_loss(self) -> Loss:
        """Return a boosted regressor's built-in loss, or otherwise a loss without options."""
        resolved_parameters = self._model.metadata.get("resolved", {})
        make_loss = REGRESSION_LOSSES.get(resolved_parameters.get("loss"))
        if make_loss is None or self._task != "regression":
            return Loss()
        return make_loss(SimpleNamespace(**resolved_parameters))

    @contextlib.contextmanager
    def _open_labeled_input(
        self, labeled_input: FitInput, client: ClientLike, read_options: ReadOptionsLike
    ) -> Iterator[JobRunner]:
        options = self._resolve_read_options(labeled_input.target, read_options)
        if is_multilabel(self._model):
            check_label_order(labeled_input.target, get_label_names(self._model))
        with self._open_inputs([labeled_input], client, options, self._model) as runner:
            metadata_columns = runner.tables[0].metadata_columns
            if self._task == "ranking" and "group" not in metadata_columns:
                raise ValueError(
                    "Ranking metrics need group: pass query IDs or a column name. In a "
                    "scikit-learn search, pass group as a column name, or call "
                    "sklearn.set_config(enable_metadata_routing=True)."
                )
            self._check_target_count(runner.tables[0], self._model)
            if "base_margin" in metadata_columns:
                check_margin_count(len(metadata_columns["base_margin"]), self._model)
            yield runner

    def _resolve_read_options(self, y: ColumnLike, read_options: ReadOptionsLike) -> ReadOptions:
        """Return `read_options`, with the column `y` typed as text if the class labels are text."""
        options, labels = parse_read_options(read_options) or ReadOptions(), self._labels
        if isinstance(y, str) and labels is not None and is_text(labels.type):
            return replace(options, column_types={y: "text", **options.column_types})
        return options
