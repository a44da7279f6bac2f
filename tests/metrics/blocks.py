"""Synthetic prediction batches, and their evaluation in blocks."""

import functools
import operator
from dataclasses import replace

import numpy as np
from scipy.special import expit, softmax

from dtrees.metrics.base import PredictionBatch
from dtrees.metrics.registry import MetricSet, get_metric


def split_batch(batch, bounds):
    return [
        replace(
            batch,
            targets=batch.targets[:, rows],
            margins=batch.margins[:, rows],
            weights=None if batch.weights is None else batch.weights[rows],
            groups=None if batch.groups is None else batch.groups[rows],
        )
        for rows in map(slice, [0, *bounds], [*bounds, None], strict=True)
    ]


def summarize_blocks(metric, blocks):
    merge = MetricSet.merge if isinstance(metric, MetricSet) else operator.add
    return functools.reduce(merge, map(metric.summarize, blocks))


def evaluate_metric(name, task, batch, bounds=(), **options):
    metric = get_metric(name, task, **options)
    return metric.finalize(summarize_blocks(metric, split_batch(batch, bounds)))


def make_classification_batch(n_classes, weights=None, n_rows=600):
    """Return a batch, and its probabilities in scikit-learn's format."""
    rng = np.random.default_rng(n_classes)
    classes = rng.integers(n_classes, size=(1, n_rows), dtype=np.uint16)
    if n_classes == 2:
        margins = (rng.normal(size=(1, n_rows)) + classes - 0.7).round(1)
        return PredictionBatch(classes, margins, "logistic", weights), expit(margins[0])
    margins = rng.normal(size=(n_classes, n_rows)) + (classes == np.arange(n_classes)[:, None])
    return PredictionBatch(classes, margins, "softmax", weights), softmax(margins.T, axis=1)


def make_regression_batch(n_targets, weights=None, n_rows=600):
    rng = np.random.default_rng(n_targets)
    margins = rng.normal(size=(n_targets, n_rows))
    return PredictionBatch(rng.gamma(3.0, np.exp(margins) / 3.0), margins, "exp", weights)


def make_ranking_batch(weights=None, n_rows=600):
    """Return queries of 20 rows with tied scores. The first query has no relevant row."""
    rng = np.random.default_rng(0)
    groups = np.arange(n_rows) // 20
    relevance = rng.integers(4, size=(1, n_rows)) * (groups > 0).astype(float)
    scores = (relevance + 2.0 * rng.normal(size=n_rows)).round()
    return PredictionBatch(relevance, scores, "identity", weights, groups)


def make_skewed_weights(n_rows=600):
    rng = np.random.default_rng(7)
    return 10.0 ** rng.uniform(-6, 6, n_rows) * (rng.random(n_rows) < 0.9)
