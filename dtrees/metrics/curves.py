"""ROC-AUC, average precision and the ROC curve, from score histograms of bounded size.

Each distinct score has its own bin, up to the histogram's capacity. Beyond the capacity, scores
whose sort keys differ only in the last `shift` bits share a bin, where `shift` is the smallest
value for which the bins fit. The highest scores always have their own bins, even if that exceeds
the capacity, because average precision is sensitive to their order. The bins depend only on the set
of scores.

Only nonempty bins use capacity, so a narrow cluster of scores gets separate bins unless the other
scores exhaust the capacity. In that case a further pass with a `Refinement` subdivides the
cluster's bin.
"""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from dtrees.metrics.base import ExactBincount, PredictionBatch, compute_average, merge_bincounts
from dtrees_storage.jit import inline, kernel

#: The highest `capacity // _EXACT_SCORES_DIVISOR` distinct scores are never merged.
_EXACT_SCORES_DIVISOR = 4

#: The histograms of all classes share `_MAX_TOTAL_BINS` equally, but each histogram's capacity is
#: clipped to [_MIN_BINS, _MAX_BINS].
_MAX_BINS = 1 << 17
_MAX_TOTAL_BINS = 1 << 19
_MIN_BINS = 1 << 12
#: The tolerated ROC-AUC error is this factor divided by the capacity: 1e-4 for `_MAX_BINS`.
_ERROR_BOUND_FACTOR = 13


@dataclass(frozen=True, eq=False)
class ScoreBins:
    keys: np.ndarray  # (bins,) int64, ascending: the sort key of each bin's highest score
    is_mixed: np.ndarray  # (bins,) bool: whether the bin contains more than one distinct score
    shift: int  # The number of low key bits that are ignored when bins are merged
    capacity: int


@dataclass(frozen=True, eq=False)
class ScoreHistogram:
    bins: ScoreBins
    bincount: ExactBincount  # Negative rows at index 2 * bin, positive rows at 2 * bin + 1.
    n_positive_rows: int

    @classmethod
    def from_keys(
        cls, keys: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None, capacity: int
    ) -> ScoreHistogram:
        unsorted_bins = ScoreBins(keys, np.zeros(len(keys), bool), 0, capacity)
        bins, bin_indices = _merge_bins(unsorted_bins, np.argsort(keys))
        indices = 2 * bin_indices + is_positive
        bincount = ExactBincount.from_indices(indices, 2 * len(bins.keys), weights)
        return cls(bins, bincount, int(np.count_nonzero(is_positive)))

    def __add__(self, other: ScoreHistogram) -> ScoreHistogram:
        left, right = self.bins, other.bins
        keys = np.concatenate([left.keys, right.keys])
        is_mixed = np.concatenate([left.is_mixed, right.is_mixed])
        concatenated = ScoreBins(keys, is_mixed, max(left.shift, right.shift), left.capacity)
        # A stable sort is fast on two sorted runs.
        bins, new_indices = _merge_bins(concatenated, np.argsort(keys, kind="stable"))
        indices = np.repeat(2 * new_indices, 2)
        indices[1::2] += 1
        n_left = 2 * len(left.keys)
        parts = [(self.bincount, indices[:n_left]), (other.bincount, indices[n_left:])]
        bincount = merge_bincounts(parts, 2 * len(bins.keys))
        return ScoreHistogram(bins, bincount, self.n_positive_rows + other.n_positive_rows)

    def get_descending_bins(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each bin's negative weight, positive weight and `is_mixed`, highest bin first."""
        negative_weights, positive_weights = self.bincount.to_array().reshape(-1, 2)[::-1].T
        return negative_weights, positive_weights, self.bins.is_mixed[::-1]


@dataclass(frozen=True, eq=False)
class Refinement:
    """An order-preserving map of keys that subdivides only the selected bins of a histogram."""

    bins: ScoreBins
    is_selected: np.ndarray  # (bins,) bool

    def map_keys(self, keys: np.ndarray) -> np.ndarray:
        """Return keys with the bin index in the high bits and the in-bin offset in the low bits."""
        n_bins = len(self.bins.keys)
        indices = np.searchsorted(self.bins.keys, keys).clip(max=n_bins - 1)
        position_bits = 62 - n_bins.bit_length()
        distances = self.bins.keys[indices] - keys
        scaled_distances = distances >> max(0, self.bins.shift - position_bits)
        # An unselected bin keeps two positions, its highest key and all other keys, so that it is
        # still marked `is_mixed` in the next pass.
        positions = np.where(self.is_selected[indices], scaled_distances, distances > 0)
        return ((indices + 1) << position_bits) - 1 - positions


def compute_sort_keys(scores: np.ndarray, are_probabilities: bool) -> np.ndarray:
    """Return int64 keys with the same order as `scores`.

    The key of a probability p is computed from min(p, 1 - p), so that probabilities near 0 and
    near 1 have equal resolution.
    """
    keys = np.empty(len(scores), np.int64)
    _fill_sort_keys(np.require(scores, np.float64, ["C", "W"]), are_probabilities, keys)
    return keys


@kernel
def _fill_sort_keys(scores: np.ndarray, are_probabilities: bool, keys: np.ndarray) -> None:
    """Fill (rows,) int64 `keys` from (rows,) float64 `scores`."""
    for row in range(len(scores)):
        score = scores[row]
        if are_probabilities:
            distance = _get_signed_bits(0.5) - _get_signed_bits(min(score, 1.0 - score))
            keys[row] = -distance if score < 0.5 else distance
        else:
            keys[row] = _get_signed_bits(score)


@inline
def _get_signed_bits(value: float) -> np.int64:
    """Return the bits of abs(`value`), with the sign of `value`, which preserves the order."""
    bits = np.float64(abs(value)).view(np.int64)
    return -bits if value < 0.0 else bits


def _merge_bins(bins: ScoreBins, order: np.ndarray) -> tuple[ScoreBins, np.ndarray]:
    """Merge `bins` into at most `capacity` bins, plus those of the highest scores.

    The highest scores take up to `capacity // _EXACT_SCORES_DIVISOR` bins. `order` is the argsort
    of `bins.keys`.

    Return the merged bins, and the merged bin index of each input bin.
    """
    keys, is_mixed = bins.keys[order], bins.is_mixed[order]
    shift = _find_min_shift(keys, bins.shift, bins.capacity)
    new_indices = np.empty(len(keys), np.int64)
    n_exact = bins.capacity // _EXACT_SCORES_DIVISOR
    n_bins = _compact_bins(keys, is_mixed, order, shift, n_exact, new_indices)
    merged = ScoreBins(keys[:n_bins].copy(), is_mixed[:n_bins].copy(), shift, bins.capacity)
    return merged, new_indices


@kernel
def _find_min_shift(keys: np.ndarray, shift: int, capacity: int) -> int:
    """Return the smallest shift, at least `shift`, that leaves at most `capacity` distinct keys.

    `keys` is (bins,) and sorted.
    """
    upper_bound = 63
    candidate = shift  # Most merges keep the current shift.
    while shift < upper_bound:
        n_distinct = 1
        for index in range(len(keys) - 1):
            n_distinct += keys[index] >> candidate != keys[index + 1] >> candidate
        if n_distinct <= capacity:
            upper_bound = candidate
        else:
            shift = candidate + 1
        candidate = (shift + upper_bound) // 2
    return shift


@kernel
def _compact_bins(
    keys: np.ndarray,
    is_mixed: np.ndarray,
    order: np.ndarray,
    shift: int,
    n_exact: int,
    new_indices: np.ndarray,
) -> int:
    """Compact sorted `keys` and `is_mixed` in place, fill `new_indices`, and return the bin count.

    The `n_exact` highest distinct keys are not shifted. All arrays are (input bins,).
    """
    first_exact_index = len(keys)
    while first_exact_index > 0 and n_exact > 0:
        first_exact_index -= 1
        n_exact -= first_exact_index == 0 or keys[first_exact_index - 1] != keys[first_exact_index]
    last_bin = -1
    for index in range(len(keys)):
        key, is_bin_mixed = keys[index], is_mixed[index]
        n_ignored_bits = shift if index < first_exact_index else 0
        if last_bin >= 0 and key >> n_ignored_bits == keys[last_bin] >> n_ignored_bits:
            is_bin_mixed |= is_mixed[last_bin] | (key != keys[last_bin])
        else:
            last_bin += 1
        keys[last_bin] = key
        is_mixed[last_bin] = is_bin_mixed
        new_indices[order[index]] = last_bin
    return last_bin + 1


@dataclass(frozen=True, eq=False)
class ClassHistograms:
    """One histogram for binary classification, or one per class (one-vs-rest) or label."""

    histograms: tuple[ScoreHistogram, ...]

    def __add__(self, other: ClassHistograms) -> ClassHistograms:
        return ClassHistograms(
            tuple(map(operator.add, self.histograms, other.histograms, strict=True))
        )


def summarize_scores(
    batch: PredictionBatch, refinement_passes: Sequence[Sequence[Refinement]] = ()
) -> ClassHistograms:
    """Build the score histogram of each class or label, or only of class 1 of two classes.

    `refinement_passes` contains the result of `find_refinements` for each earlier pass.
    """
    targets, scores, weights = batch.targets, batch.predictions, batch.weights
    if weights is not None and not weights.all():
        has_weight = weights > 0
        targets, scores = targets[:, has_weight], scores[:, has_weight]
        weights = weights[has_weight]
    is_multilabel = len(targets) > 1
    is_binary = len(scores) <= 2 and not is_multilabel
    scores_by_class = {1: scores[-1]} if is_binary else dict(enumerate(scores))
    histograms = []
    for index, (class_index, class_scores) in enumerate(scores_by_class.items()):
        keys = compute_sort_keys(class_scores, batch.has_probabilities)
        capacity = _compute_histogram_capacity(len(scores_by_class))
        for refinements in refinement_passes:
            keys = refinements[index].map_keys(keys)
        capacity += len(refinement_passes[-1][index].bins.keys) if refinement_passes else 0
        is_positive = targets[index] == 1 if is_multilabel else targets[0] == class_index
        histograms.append(ScoreHistogram.from_keys(keys, is_positive, weights, capacity))
    return ClassHistograms(tuple(histograms))


def find_refinements(summary: ClassHistograms) -> list[Refinement] | None:
    """Select the bins to subdivide, or return None if the ROC-AUC is within tolerance."""
    tolerance = _ERROR_BOUND_FACTOR / _compute_histogram_capacity(len(summary.histograms))
    error_bounds = list(map(_compute_auc_error_bounds, summary.histograms))
    if all(math.fsum(bin_bounds) <= tolerance for bin_bounds in error_bounds):
        return None
    return [
        Refinement(histogram.bins, bin_bounds > tolerance / (2 * len(bin_bounds)))
        for histogram, bin_bounds in zip(summary.histograms, error_bounds, strict=True)
    ]


def compute_roc_auc(summary: ClassHistograms) -> float:
    return _average_defined_areas(_compute_class_roc_auc, summary)


def compute_average_precision(summary: ClassHistograms) -> float:
    return _average_defined_areas(_compute_class_average_precision, summary)


def compute_roc_curve(
    histogram: ScoreHistogram, n_points: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the false and true positive rates at up to `n_points` points of the ROC curve.

    Return None if the total positive or negative weight is 0.
    """
    negative_weights, positive_weights, _ = histogram.get_descending_bins()
    if not (negative_weights.any() and positive_weights.any()):
        return None
    fpr = _compute_cumulative_fraction(negative_weights)
    tpr = _compute_cumulative_fraction(positive_weights)
    indices = np.searchsorted(fpr + tpr, np.linspace(0.0, 2.0, n_points // 2))
    # Also keep the point before each sampled point, so that a long segment of tied scores keeps
    # both endpoints.
    kept_indices = np.union1d(np.maximum(indices - 1, 0), indices)
    return fpr[kept_indices], tpr[kept_indices]


def count_max_score_bins(n_outputs: int, n_rows: int) -> int:
    """Return an upper bound on the total bin count of the first pass's `ClassHistograms`."""
    capacity = _compute_histogram_capacity(n_outputs)
    return n_outputs * min(n_rows, capacity + capacity // _EXACT_SCORES_DIVISOR)


def _compute_histogram_capacity(n_histograms: int) -> int:
    return min(max(_MAX_TOTAL_BINS // n_histograms, _MIN_BINS), _MAX_BINS)


def _compute_auc_error_bounds(histogram: ScoreHistogram) -> np.ndarray:
    """Return each bin's maximum ROC-AUC error due to its merged scores, lowest bin first."""
    negative_weights, positive_weights, is_mixed = histogram.get_descending_bins()
    if not (is_mixed.any() and negative_weights.any() and positive_weights.any()):
        return np.zeros(len(is_mixed))
    fpr = _compute_cumulative_fraction(negative_weights)
    tpr = _compute_cumulative_fraction(positive_weights)
    pair_fractions = np.diff(fpr) * np.diff(tpr)
    return (is_mixed * pair_fractions / 2)[::-1]


def _average_defined_areas(
    compute_area: Callable[[ScoreHistogram], float], summary: ClassHistograms
) -> float:
    areas = map(compute_area, summary.histograms)
    return compute_average([area for area in areas if not math.isnan(area)])


def _compute_class_roc_auc(histogram: ScoreHistogram) -> float:
    negative_weights, positive_weights, _ = histogram.get_descending_bins()
    if not (negative_weights.any() and positive_weights.any()):
        return math.nan
    tpr = _compute_cumulative_fraction(positive_weights)
    return _compute_weighted_average(tpr[:-1] + tpr[1:], negative_weights) / 2.0


def _compute_class_average_precision(histogram: ScoreHistogram) -> float:
    negative_weights, positive_weights, is_mixed = histogram.get_descending_bins()
    if not positive_weights.any():
        return math.nan
    bin_weights = negative_weights + positive_weights
    true_positives, predicted_positives = np.cumsum(positive_weights), np.cumsum(bin_weights)
    if is_mixed.any():
        # The cumulative sums assume that a bin's scores are tied. If they are distinct, a positive
        # row ranks above half of the other rows in its bin on average, so subtract that half.
        mean_positive_weight = np.minimum(
            true_positives[-1] / histogram.n_positive_rows, positive_weights
        )
        fraction_below = 0.5 * is_mixed * _estimate_untied_fraction(bin_weights)
        true_positives = true_positives - fraction_below * (positive_weights - mean_positive_weight)
        predicted_positives = predicted_positives - fraction_below * (
            bin_weights - mean_positive_weight
        )
    precision = np.divide(
        true_positives,
        predicted_positives,
        out=np.zeros_like(true_positives),
        where=predicted_positives > 0,
    )
    return _compute_weighted_average(precision, positive_weights)


def _estimate_untied_fraction(bin_weights: np.ndarray) -> np.ndarray:
    """Estimate the fraction of each bin's weight that belongs to distinct scores.

    Weight in excess of twice the larger neighboring bin's weight is attributed to one tied score.
    """
    padded = np.pad(bin_weights, 1)
    max_untied = 2.0 * np.maximum(padded[:-2], padded[2:])
    return np.divide(
        max_untied, bin_weights, out=np.ones_like(bin_weights), where=bin_weights > max_untied
    )


def _compute_cumulative_fraction(weights: np.ndarray) -> np.ndarray:
    cumulative = np.concatenate([[0.0], np.cumsum(weights)])
    return cumulative / cumulative[-1]


def _compute_weighted_average(values: np.ndarray, weights: np.ndarray) -> float:
    # `cumsum` adds in the same order on every CPU, unlike `sum` and `dot`.
    return float(np.cumsum(values * weights)[-1] / np.cumsum(weights)[-1])
