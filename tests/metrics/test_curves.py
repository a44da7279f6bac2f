import pickle

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import average_precision_score, roc_auc_score

from dtrees.metrics.base import PredictionBatch
from dtrees.metrics.curves import ScoreHistogram, compute_sort_keys
from dtrees.metrics.registry import MetricSet, get_metric
from tests.metrics.blocks import make_skewed_weights, split_batch, summarize_blocks

N_ROWS = 270_000  # Twice as many scores as bins.
# Each case maps a standard normal signal to (true log odds, predicted margins).
CASES = {
    "near 0": lambda signal: (2 * signal - 4, 3 * signal - 40),
    "near 1": lambda signal: (2 * signal, signal + 20),
    "near 0 and 1": lambda signal: (3 * signal, 12 * signal),
    "narrow band": lambda signal: (signal, np.where(abs(signal) < 3, 0.3 + 1e-9 * signal, signal)),
    "rare positives": lambda signal: (2 * signal - 11, 2 * signal - 11),
    "one common score": lambda signal: [np.where(np.sin(99 * signal) > 0.5, 0.7, signal)] * 2,
}


@pytest.mark.parametrize("case", CASES)
def test_auc_is_close_to_scikit_learn_with_more_scores_than_bins(case):
    rng = np.random.default_rng(0)
    log_odds, margins = CASES[case](rng.normal(size=N_ROWS))
    classes = (rng.random(N_ROWS) < expit(log_odds)).astype(np.uint16)
    weights = rng.lognormal(size=N_ROWS) if case == "near 0" else None
    batch = PredictionBatch(classes[None], margins[None], "logistic", weights)
    metric_set = MetricSet(get_metric(name, "binary") for name in ["auc", "aucpr"])
    summaries = summarize_blocks(metric_set, split_batch(batch, [100_000, 150_000]))
    args = classes, batch.predictions[0]
    expected = {
        "auc": roc_auc_score(*args, sample_weight=weights),
        "aucpr": average_precision_score(*args, sample_weight=weights),
    }
    assert metric_set.finalize(summaries) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_saturated_histogram_does_not_depend_on_blocks_or_merge_order(seed):
    rng = np.random.default_rng(seed)
    keys = compute_sort_keys(rng.normal(size=600).round(seed % 4 + 1), are_probabilities=False)
    is_positive = rng.random(600) < 0.3
    weights = np.sort(make_skewed_weights() ** (seed % 7))  # Blocks differ widely in scale.

    def make_histogram(rows):
        return ScoreHistogram.from_keys(keys[rows], is_positive[rows], weights[rows], capacity=32)

    histograms = list(
        map(make_histogram, np.split(np.arange(600), np.sort(rng.integers(600, size=9))))
    )
    while len(histograms) > 1:
        histograms.append(histograms.pop(rng.integers(len(histograms))) + histograms.pop(0))
    expected = make_histogram(slice(None))
    assert expected.bins.is_mixed.any()
    assert len(expected.bins.keys) <= 40
    assert pickle.dumps(histograms[0]) == pickle.dumps(expected)
