"""Lookup of metrics by name, and `MetricSet`, which evaluates several metrics in one pass."""

import difflib
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import numpy as np

from dtrees.metrics import curves, multilabel, pointwise
from dtrees.metrics.base import (
    LossSummarizer,
    Metric,
    PredictionBatch,
    TaskType,
    compute_root_mean_loss,
    compute_weighted_mean,
    predicts_probabilities,
)
from dtrees.metrics.curves import (
    Refinement,
    compute_roc_curve,
    count_max_score_bins,
    find_refinements,
    summarize_scores,
)
from dtrees.metrics.pointwise import get_confusion_matrix, summarize_confusion
from dtrees.metrics.quantiles import COVERAGE, MEDIAN, bind_to_quantiles, find_quantile_index
from dtrees.metrics.ranking import NdcgSummarizer
from dtrees.metrics.report import ConfusionMatrix, Report, RocCurve

type Summaries = tuple[Any, ...]

_MAX_ROC_CURVE_POINTS = 200
_MAX_REFINEMENT_PASSES = 4
#: The limbs of an `ExactBincount` for float64 weights of similar magnitudes.
_TYPICAL_WEIGHT_LIMBS = 4

#: These tasks share most metrics with a more general task, which error messages name instead.
_SPECIALIZED_TASKS = ("multilabel", "multiquantile", "soft-label")
_DEFAULT_REGRESSION_METRICS = ("rmse", "mse", "mae", "mape", "r2")
_CLASS_SCORES = (pointwise.precision, pointwise.recall, pointwise.f1)

_ALIASES = {
    "cross_entropy": "log_loss",
    "logloss": "log_loss",
    "mlogloss": "log_loss",
    "binary_logloss": "log_loss",
    "multi_logloss": "log_loss",
    "hinge": "hinge_loss",
    "error": "error_rate",
    "merror": "error_rate",
    "auc": "roc_auc",
    "roc_auc_ovr": "roc_auc",
    "aucpr": "average_precision",
    "l2": "mse",
    "squared_error": "mse",
    "mean_squared_error": "mse",
    "root_mean_squared_error": "rmse",
    "l1": "mae",
    "absolute_error": "mae",
    "mean_absolute_error": "mae",
    "mean_absolute_percentage_error": "mape",
    "poisson": "poisson_deviance",
    "mean_poisson_deviance": "poisson_deviance",
    "gamma": "gamma_deviance",
    "mean_gamma_deviance": "gamma_deviance",
    "tweedie": "tweedie_deviance",
    "mean_tweedie_deviance": "tweedie_deviance",
    "quantile": "pinball_loss",
    "pinball": "pinball_loss",
    "mean_pinball_loss": "pinball_loss",
    "huber": "huber_loss",
}
#: The option that an "@" suffix sets for each metric, such as the cutoff in "ndcg@10".
_SUFFIX_OPTIONS = {
    "pinball_loss": "quantile",
    "tweedie_deviance": "power",
    "huber_loss": "delta",
    "ndcg": "cutoff",
    "ndcg_exp": "cutoff",
}


class MetricSet:
    """Several metrics, with each shared summary computed only once.

    `refinement_passes` contains the result of `find_refinements` for each earlier pass.
    """

    def __init__(
        self, metrics: Iterable[Metric], refinement_passes: Sequence[Sequence[Refinement]] = ()
    ) -> None:
        self.metrics, self._refinement_passes = tuple(metrics), refinement_passes
        self._summarizers = tuple(dict.fromkeys(metric.summarize for metric in self.metrics))

    def summarize(self, batch: PredictionBatch) -> Summaries:
        return tuple(
            summarize_scores(batch, self._refinement_passes)
            if summarize is summarize_scores
            else summarize(batch)
            for summarize in self._summarizers
        )

    def estimate_summary_bytes(self, n_outputs: int, n_rows: int, has_weights: bool) -> int:
        """Return the size of the summaries of `n_rows` rows, of which only two kinds are large."""
        count_bytes = 8 * (_TYPICAL_WEIGHT_LIMBS if has_weights else 1)
        n_bytes = 0
        if summarize_scores in self._summarizers:  # A bin has a key, a flag and two counts.
            n_bins = count_max_score_bins(n_outputs, n_rows) * (1 + len(self._refinement_passes))
            n_bytes += n_bins * (9 + 2 * count_bytes)
        if summarize_confusion in self._summarizers:
            n_bytes += min(n_rows, n_outputs**2) * (8 + count_bytes)
        return n_bytes

    def refine(self, summaries: Summaries) -> MetricSet | None:
        """Return the metric set for another pass over the data.

        Return None if no histogram needs refinement or `_MAX_REFINEMENT_PASSES` is reached.
        """
        histograms = self._index_by_summarizer(summaries).get(summarize_scores)
        if histograms is None or len(self._refinement_passes) == _MAX_REFINEMENT_PASSES:
            return None
        if not (refinements := find_refinements(histograms)):
            return None
        return MetricSet(self.metrics, [*self._refinement_passes, refinements])

    @staticmethod
    def merge(first: Summaries, second: Summaries) -> Summaries:
        return tuple(map(operator.add, first, second, strict=True))

    def finalize(self, summaries: Summaries) -> dict[str, float]:
        by_summarizer = self._index_by_summarizer(summaries)
        return {
            metric.name: metric.finalize(by_summarizer[metric.summarize]) for metric in self.metrics
        }

    def make_report(self, summaries: Summaries, labels: Sequence[Any] | None = None) -> Report:
        """Return the metrics, with the confusion matrix and ROC curve if they are available.

        `labels[i]` is the label of class index i.
        """
        by_summarizer = self._index_by_summarizer(summaries)
        confusion_matrix, roc_points = None, None
        if summarize_confusion in by_summarizer:
            weights = get_confusion_matrix(by_summarizer[summarize_confusion])
            confusion_matrix = ConfusionMatrix.from_weights(weights, labels)
        if (scores := by_summarizer.get(summarize_scores)) and len(scores.histograms) == 1:
            roc_points = compute_roc_curve(scores.histograms[0], _MAX_ROC_CURVE_POINTS)
        return Report(
            self.finalize(summaries),
            confusion_matrix,
            RocCurve(*roc_points) if roc_points else None,
        )

    def _index_by_summarizer(self, summaries: Summaries) -> dict[Callable[..., Any], Any]:
        return dict(zip(self._summarizers, summaries, strict=True))


@dataclass(frozen=True)
class _MetricOptions:
    quantile: float = MEDIAN
    #: The quantile of each output, in a "multiquantile" task.
    quantiles: tuple[float, ...] = ()
    power: float = 1.5
    #: A scalar, or one value per target.
    delta: float | tuple[float, ...] = 1.0
    cutoff: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.quantile <= 1:
            raise ValueError(f"quantile must be from 0 to 1, not {self.quantile}.")
        if 0 < self.power < 1 or not math.isfinite(self.power):
            raise ValueError(f"power must be at most 0 or at least 1, not {self.power}.")
        if not np.min(self.delta) > 0:
            raise ValueError(f"delta must be positive, not {self.delta}.")
        if self.cutoff is not None and (self.cutoff < 1 or self.cutoff % 1):
            raise ValueError(f"cutoff must be a positive integer, not {self.cutoff:g}.")


def get_metric(name: str, task: TaskType, **options: Any) -> Metric:
    """Return the metric called `name`, which may be an alias. `Metric.name` is `name` unchanged.

    The options are the fields of `_MetricOptions`; inapplicable options are ignored.
    An "@" suffix in `name` overrides the option, as in "ndcg@10" or "pinball_loss@0.9".
    """
    if not isinstance(name, str):
        raise ValueError(f"Specify a metric by its name, such as 'rmse', not as {name!r}.")
    base_name, separator, _ = name.lower().replace("-", "_").partition("@")
    base_name = _ALIASES.get(base_name, base_name)
    if base_name not in _make_task_metrics(task):
        raise ValueError(_format_unknown_metric_error(name, base_name, task))
    if separator:
        options |= _parse_suffix_option(name, base_name)
    metric = _make_task_metrics(task, **options)[base_name]
    if task == "multiquantile":
        metric = bind_to_quantiles(metric, options["quantiles"], options.get("quantile"))
    return replace(metric, name=name)


def get_default_metrics(
    task: TaskType, link: str, *, margins_are_probabilities: bool = False, **options: Any
) -> list[Metric]:
    """Return a report's default metrics.

    For regression, each of the options `quantile`, `power` and `delta` adds the loss that uses it.
    """
    loss = "log_loss" if predicts_probabilities(link, margins_are_probabilities) else "hinge_loss"
    averaged_names = ["precision_macro", "recall_macro", "f1_macro", "f1_weighted"]
    names = {
        "binary": [
            "accuracy",
            "precision",
            "recall",
            "f1",
            "roc_auc",
            "average_precision",
            loss,
        ],
        "multiclass": ["accuracy", *averaged_names, "roc_auc", loss],
        "multilabel": [
            "accuracy",
            "subset_accuracy",
            "precision_macro",
            "recall_macro",
            "f1_macro",
            "f1_micro",
            "roc_auc",
            "average_precision",
            loss,
        ],
        "regression": [*_DEFAULT_REGRESSION_METRICS],
        "soft-label": [*_DEFAULT_REGRESSION_METRICS, loss],
        "multiquantile": ["pinball_loss"],
        "ranking": ["ndcg", "ndcg@1", "ndcg@5", "ndcg@10"],
    }[task]
    if task == "regression":
        names += _get_option_metric_names(options)
    elif task == "multiquantile":
        if len(options["quantiles"]) > 1:
            names.append("coverage")
        if find_quantile_index(options["quantiles"], MEDIAN) is not None:
            names += _DEFAULT_REGRESSION_METRICS
    return [get_metric(name, task, **options) for name in names]


def _get_option_metric_names(options: dict[str, float]) -> list[str]:
    deviance_name = {1.0: "poisson_deviance", 2.0: "gamma_deviance"}.get(options.get("power", 0.0))
    names_by_option = {option: name for name, option in _SUFFIX_OPTIONS.items()}
    names_by_option["power"] = deviance_name or "tweedie_deviance"
    return [names_by_option[option] for option in options]


def _make_task_metrics(task: TaskType, **option_values: Any) -> dict[str, Metric]:
    options = _MetricOptions(**option_values)
    if task == "regression":
        metrics = _make_regression_metrics(options)
    elif task == "multiquantile":
        metrics = [*_make_regression_metrics(options), COVERAGE]
    elif task == "soft-label":
        log_loss = _make_loss_metric("log_loss", pointwise.compute_cross_entropies)
        metrics = [*_make_regression_metrics(options), log_loss]
    elif task == "multilabel":
        metrics = _make_multilabel_metrics()
    elif task == "ranking":
        cutoff = None if options.cutoff is None else int(options.cutoff)
        metrics = [
            Metric(
                "ndcg",
                True,
                NdcgSummarizer(cutoff, uses_exponential_gain=False),
                compute_weighted_mean,
            ),
            Metric(
                "ndcg_exp",
                True,
                NdcgSummarizer(cutoff, uses_exponential_gain=True),
                compute_weighted_mean,
            ),
        ]
    else:
        metrics = _make_classification_metrics() + _make_precision_recall_f1_metrics(task)
    return {metric.name: metric for metric in metrics}


def _make_regression_metrics(options: _MetricOptions) -> list[Metric]:
    relative_errors = LossSummarizer(pointwise.compute_relative_errors)
    return [
        _make_loss_metric("mse", pointwise.compute_squared_errors),
        Metric(
            "rmse", False, LossSummarizer(pointwise.compute_squared_errors), compute_root_mean_loss
        ),
        _make_loss_metric("mae", pointwise.compute_absolute_errors),
        Metric("mape", False, relative_errors, pointwise.compute_mape),
        Metric("r2", True, pointwise.sum_moments, pointwise.compute_r2),
        _make_loss_metric("poisson_deviance", pointwise.compute_deviances, 1.0),
        _make_loss_metric("gamma_deviance", pointwise.compute_deviances, 2.0),
        _make_loss_metric("tweedie_deviance", pointwise.compute_deviances, options.power),
        _make_loss_metric("pinball_loss", pointwise.compute_pinball_losses, options.quantile),
        _make_loss_metric("huber_loss", pointwise.compute_huber_losses, options.delta),
    ]


def _make_classification_metrics() -> list[Metric]:
    return [
        _make_loss_metric("log_loss", pointwise.compute_log_losses),
        _make_loss_metric("hinge_loss", pointwise.compute_hinge_losses),
        *_make_accuracy_metrics(),
        *_make_curve_metrics(),
    ]


def _make_accuracy_metrics() -> list[Metric]:
    return [
        Metric("accuracy", True, summarize_confusion, pointwise.compute_accuracy),
        Metric("balanced_accuracy", True, summarize_confusion, pointwise.compute_balanced_accuracy),
        Metric("error_rate", False, summarize_confusion, pointwise.compute_error_rate),
    ]


def _make_curve_metrics() -> list[Metric]:
    return [
        Metric("roc_auc", True, summarize_scores, curves.compute_roc_auc),
        Metric("average_precision", True, summarize_scores, curves.compute_average_precision),
    ]


def _make_multilabel_metrics() -> list[Metric]:
    summarize = multilabel.summarize_label_confusions
    exact_matches = LossSummarizer(multilabel.compute_exact_matches)
    reductions = {
        "_macro": multilabel.compute_macro_average,
        "_micro": multilabel.compute_micro_average,
        "_weighted": multilabel.compute_weighted_average,
    }
    return [
        _make_loss_metric("log_loss", pointwise.compute_cross_entropies),
        *(
            replace(
                metric,
                summarize=summarize,
                finalize=partial(multilabel.average_over_labels, metric.finalize),
            )
            for metric in _make_accuracy_metrics()
        ),
        Metric("subset_accuracy", True, exact_matches, compute_weighted_mean),
        *_make_curve_metrics(),
        *_make_class_score_metrics(summarize, reductions),
    ]


def _make_precision_recall_f1_metrics(task: TaskType) -> list[Metric]:
    reductions = {
        "_macro": pointwise.compute_macro_average,
        "_weighted": pointwise.compute_weighted_average,
    }
    if task == "binary":
        reductions[""] = pointwise.compute_binary_score
    return _make_class_score_metrics(summarize_confusion, reductions)


def _make_class_score_metrics(
    summarize: Callable[[PredictionBatch], Any], reductions: Mapping[str, Callable[..., float]]
) -> list[Metric]:
    """Return precision, recall and F1 for each name suffix in `reductions`."""
    return [
        Metric(score.__name__ + suffix, True, summarize, partial(reduction, score))
        for score in _CLASS_SCORES
        for suffix, reduction in reductions.items()
    ]


def _make_loss_metric(
    name: str, compute_losses: Callable[..., np.ndarray], *options: Any
) -> Metric:
    return Metric(name, False, LossSummarizer(compute_losses, options), compute_weighted_mean)


def _parse_suffix_option(name: str, base_name: str) -> dict[str, float]:
    metric_name, _, suffix = name.partition("@")
    if base_name not in _SUFFIX_OPTIONS:
        raise ValueError(f"The metric {name!r} does not accept an '@' suffix. Use {metric_name!r}.")
    option = _SUFFIX_OPTIONS[base_name]
    try:
        return {option: float(suffix)}
    except ValueError:
        raise ValueError(f"The {option} after '@' in {name!r} must be a number.") from None


def _format_unknown_metric_error(name: str, base_name: str, task: TaskType) -> str:
    names = list(_make_task_metrics(task))
    all_tasks = get_args(TaskType.__value__)
    supported_tasks = [other for other in all_tasks if base_name in _make_task_metrics(other)]
    message = f"There is no metric {name!r}."
    if supported_tasks:
        general_tasks = [other for other in supported_tasks if other not in _SPECIALIZED_TASKS]
        task_names = " and ".join(general_tasks or supported_tasks)
        message = f"The metric {name!r} is for {task_names} tasks, not {task} tasks."
    aliases = [alias for alias, canonical in _ALIASES.items() if canonical in names]
    suggestions = [other for other in names if other.startswith(f"{base_name}_")]
    suggestions += difflib.get_close_matches(base_name, names + aliases, n=1)
    hint = f" Did you mean {suggestions[0]!r}?" if suggestions else ""
    return f"{message}{hint} The choices are {', '.join(names)}."
