"""Metrics of a model that predicts several quantiles of one target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dtrees.metrics.base import LossSummarizer, Metric, PredictionBatch, compute_weighted_mean
from dtrees.metrics.pointwise import compute_pinball_losses

MEDIAN = 0.5
#: The tolerance of a quantile lookup. It covers the rounding errors of float32 and `np.linspace`.
_QUANTILE_TOLERANCE = 1e-7


def _compute_coverage_mask(batch: PredictionBatch) -> np.ndarray:
    """Return (1, rows): 1 if the target is within the predicted quantiles, inclusive, else 0."""
    lowest, highest = batch.predictions[0], batch.predictions[-1]
    return ((lowest <= batch.targets) & (batch.targets <= highest)).astype(np.float64)


COVERAGE = Metric("coverage", None, LossSummarizer(_compute_coverage_mask), compute_weighted_mean)


@dataclass(frozen=True)
class _SingleQuantileSummarizer:
    """Applies `summarize` to the predictions of the quantile at `index`."""

    summarize: Callable[[PredictionBatch], Any]
    index: int

    def __call__(self, batch: PredictionBatch) -> Any:
        return self.summarize(
            replace(batch, margins=batch.predictions[[self.index]], link="identity")
        )


def find_quantile_index(quantiles: Sequence[float], quantile: float) -> int | None:
    """Return the index of `quantile` in `quantiles`, or None if it is absent."""
    distances = np.abs(np.subtract(quantiles, quantile))
    return int(distances.argmin()) if distances.min() <= _QUANTILE_TOLERANCE else None


def bind_to_quantiles(
    metric: Metric, quantiles: tuple[float, ...], selected_quantile: float | None
) -> Metric:
    """Adapt `COVERAGE` or a regression metric to the predictions of `quantiles`.

    The pinball loss is that of `selected_quantile`, or the mean over `quantiles` if that is None.
    Any other regression metric evaluates the predicted median.
    """
    if metric is COVERAGE:
        if len(quantiles) < 2:
            raise ValueError(
                f"coverage requires two or more quantiles, but quantile={list(quantiles)}."
            )
        return metric
    if metric.name == "pinball_loss" and selected_quantile is None:
        return replace(metric, summarize=LossSummarizer(compute_pinball_losses, (quantiles,)))
    quantile = MEDIAN if selected_quantile is None else selected_quantile
    if (index := find_quantile_index(quantiles, quantile)) is None:
        raise ValueError(
            f"{metric.name} evaluates the prediction of quantile {quantile}, which is not in "
            f"quantile={list(quantiles)}. Add it to quantile, or use the metric 'pinball_loss'."
        )
    return replace(metric, summarize=_SingleQuantileSummarizer(metric.summarize, index))
