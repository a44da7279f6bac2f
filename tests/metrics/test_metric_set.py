import functools
import pickle
from dataclasses import replace

import numpy as np
import pytest

from dtrees.metrics.registry import MetricSet, get_default_metrics, get_metric
from tests.metrics.blocks import (
    make_classification_batch,
    make_ranking_batch,
    make_regression_batch,
    split_batch,
    summarize_blocks,
)

BATCH_FACTORIES = {
    "binary": lambda weights: make_classification_batch(2, weights)[0],
    "multiclass": lambda weights: make_classification_batch(5, weights)[0],
    "regression": lambda weights: make_regression_batch(2, weights),
    "ranking": make_ranking_batch,
}
EXTRA_METRICS = {
    "binary": ["hinge", "balanced_accuracy"],
    "multiclass": ["hinge", "aucpr"],
    "regression": ["poisson", "gamma", "tweedie", "pinball", "huber"],
    "ranking": ["ndcg_exp"],
}


def make_metric_set(task, link):
    extra_metrics = [get_metric(name, task) for name in EXTRA_METRICS[task]]
    return MetricSet(get_default_metrics(task, link) + extra_metrics)


def copy_by_pickle(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("task", BATCH_FACTORIES)
def test_metrics_do_not_depend_on_blocks_or_merge_order(task, weights):
    batch = BATCH_FACTORIES[task](weights)
    metric_set = make_metric_set(task, batch.link)
    expected = metric_set.finalize(metric_set.summarize(batch))
    assert np.isfinite(list(expected.values())).all()
    rng = np.random.default_rng(0)
    for _ in range(5):
        blocks = split_batch(batch, [0, *np.sort(20 * rng.integers(30, size=6))])
        summaries = [
            copy_by_pickle(copy_by_pickle(metric_set).summarize(blocks[index]))
            for index in rng.permutation(8)
        ]
        pickled_before_merge = pickle.dumps(summaries)
        merged = functools.reduce(metric_set.merge, summaries)
        assert copy_by_pickle(metric_set).finalize(merged) == expected
        assert pickle.dumps(summaries) == pickled_before_merge


@pytest.mark.parametrize("task", BATCH_FACTORIES)
def test_metrics_are_nan_for_an_empty_batch_or_zero_total_weight(task):
    batch = BATCH_FACTORIES[task](None)
    metric_set = make_metric_set(task, batch.link)
    for block in split_batch(batch, [0])[0], replace(batch, weights=np.zeros(600)):
        report = metric_set.make_report(summarize_blocks(metric_set, [block, block]))
        assert np.isnan(list(report.values())).all()


def test_default_binary_metrics_share_three_summaries():
    metric_set = MetricSet(get_default_metrics("binary", "logistic"))
    assert len(metric_set.metrics) == 7
    assert len(metric_set.summarize(make_classification_batch(2)[0])) == 3


def test_counts_are_exact_above_uint32_row_count():
    metric_set = MetricSet([get_metric("accuracy", "binary")])
    summaries = metric_set.summarize(make_classification_batch(2, np.full(600, 2.0**26 - 1))[0])
    expected = metric_set.finalize(summaries)
    for _ in range(23):
        summaries = metric_set.merge(summaries, summaries)
    assert metric_set.finalize(summaries) == expected
