"""The conversion of sketches to the coarse histograms that a model stores for `check_drift`."""

import numpy as np
import pyarrow as pa

from dtrees.binning.category_sketch import CategorySketch, is_missing_token
from dtrees.binning.cut_selection import SortedValues, sum_weights_by_value
from dtrees.binning.midpoints import compute_float_midpoints
from dtrees.model.categories import compute_category_codes
from dtrees.model.distributions import (
    FIRST_VALUE_BIN,
    MISSING_BIN,
    N_SHARED_BINS,
    NOVEL_BIN,
    Histograms,
)
from dtrees_storage.jit import kernel

#: Deciles, for which the usual thresholds of the population stability index are meant.
_MAX_VALUE_BINS = 10
_MAX_LISTED_CATEGORIES = 20


def build_numeric_histograms(
    feature_indices: np.ndarray,
    sample: SortedValues,
    extra_zero_weights: np.ndarray,
    total_weight: int,
    ranges: np.ndarray,
) -> Histograms:
    """Return the histograms of the float64 `sample`, whose other rows are missing values.

    `extra_zero_weights` is as in `select_intervals`. `ranges` (columns, 2) has the minima and the
    maxima of at least the rows that were not sampled.
    """
    n_columns, width = sample.values.shape
    gaps = np.empty((2, n_columns * _MAX_VALUE_BINS))
    edge_counts = np.empty(n_columns, np.int64)
    bin_weights = np.zeros((n_columns, FIRST_VALUE_BIN + _MAX_VALUE_BINS), np.int64)
    workspace = np.empty(width), np.empty(width, np.int64)
    n_edges = _fill_bins(sample, extra_zero_weights, *workspace, gaps, edge_counts, bin_weights)
    bin_weights[:, MISSING_BIN] = total_weight - bin_weights.sum(axis=1)
    bin_counts = FIRST_VALUE_BIN + edge_counts + 1
    is_used = np.arange(bin_weights.shape[1]) < bin_counts[:, np.newaxis]
    has_values = sample.counts > 0
    largest_values = sample.values[np.arange(n_columns), sample.counts - 1]
    return Histograms(
        feature_indices.astype(np.int64),
        edge_counts,
        bin_counts,
        # Adding 0.0 converts -0.0, whose presence depends on the order of the rows.
        np.minimum(ranges[:, 0], np.where(has_values, sample.values[:, 0], np.inf)) + 0.0,
        np.maximum(ranges[:, 1], np.where(has_values, largest_values, -np.inf)) + 0.0,
        _choose_edges(*gaps[:, :n_edges]),
        (bin_weights[is_used] / total_weight).astype(np.float32),
    )


def _choose_edges(lower_values: np.ndarray, upper_values: np.ndarray) -> np.ndarray:
    """Return an edge in each [lower, upper): 0 or a float32 if possible, which compress well."""
    midpoints = compute_float_midpoints(lower_values, upper_values)
    with np.errstate(over="ignore", under="ignore"):
        rounded = midpoints.astype(np.float32)
    edges = np.where((lower_values < rounded) & (rounded < upper_values), rounded, midpoints)
    return np.where(lower_values == 0, 0.0, edges)


@kernel
def _fill_bins(
    sample: SortedValues,
    extra_zero_weights: np.ndarray,
    values: np.ndarray,
    weights: np.ndarray,
    gaps: np.ndarray,
    edge_counts: np.ndarray,
    bin_weights: np.ndarray,
) -> int:
    """Cut each column at the gap nearest to each decile, or at every gap if it has few values.

    Append the values below and above each cut to `gaps` (2, cuts), fill `edge_counts` (columns,)
    and `bin_weights` (columns, bins), and return the number of cuts. `values` and `weights` are
    workspaces as long as a column.
    """
    n_edges = 0
    for column in range(len(edge_counts)):
        n_values, total_weight = sum_weights_by_value(sample, column, values, weights), 0
        for index in range(np.uint64(n_values)):
            weights[index] += extra_zero_weights[column] if values[index] == 0 else 0
            total_weight += weights[index]
        decile_weight, next_decile = total_weight / _MAX_VALUE_BINS, 1
        first_edge = n_edges
        cumulative_weight = previous_bins_weight = 0
        for index in range(n_values - 1):
            cumulative_weight += weights[index]
            # The gap after this value is the nearest one to the deciles up to `limit`.
            limit = cumulative_weight + weights[index + 1] / 2 if index < n_values - 2 else np.inf
            should_cut = n_values <= _MAX_VALUE_BINS
            while next_decile * decile_weight <= limit and next_decile < _MAX_VALUE_BINS:
                next_decile += 1
                should_cut = True
            if should_cut:
                bin_index = FIRST_VALUE_BIN + n_edges - first_edge
                bin_weights[column, bin_index] = cumulative_weight - previous_bins_weight
                previous_bins_weight = cumulative_weight
                gaps[0, n_edges] = values[index]
                gaps[1, n_edges] = values[index + 1]
                n_edges += 1
        edge_counts[column] = n_edges - first_edge
        last_bin = FIRST_VALUE_BIN + edge_counts[column]
        bin_weights[column, last_bin] = total_weight - previous_bins_weight
    return n_edges


def assign_category_bins(categories: pa.Array, listed_codes: np.ndarray) -> np.ndarray:
    """Return the bin of each category. A token such as "NA" is missing unless it is listed."""
    bins = FIRST_VALUE_BIN + len(listed_codes) + np.arange(len(categories)) % N_SHARED_BINS
    bins[is_missing_token(categories)] = MISSING_BIN
    bins[listed_codes] = FIRST_VALUE_BIN + np.arange(len(listed_codes))
    return bins.astype(np.uint8)


def build_category_histogram(
    feature_index: int,
    categories: pa.Array,
    missing_codes: np.ndarray,
    sketch: CategorySketch,
    sample_totals: np.ndarray,
    n_rows: int,
) -> Histograms:
    """Return the histogram of a feature whose `missing_codes` are merged with missing values.

    `sample_totals` has the count and the weight of the sampled rows, out of `n_rows`.
    """
    n_sampled_rows, total_weight = sample_totals.tolist()
    weights, is_kept = sketch.weights, np.ones(len(sketch.weights), bool)
    if not categories.equals(sketch.values):
        codes = compute_category_codes(sketch.values, categories)
        weights, is_kept = np.zeros(len(categories), np.int64), codes >= 0
        np.add.at(weights, codes[is_kept], sketch.weights[is_kept])
    order = np.argsort(-weights, kind="stable")[: _MAX_LISTED_CATEGORIES + len(missing_codes)]
    listed_codes = np.sort(order[~np.isin(order, missing_codes)][:_MAX_LISTED_CATEGORIES])
    bin_weights = np.zeros(FIRST_VALUE_BIN + len(listed_codes) + N_SHARED_BINS, np.int64)
    np.add.at(bin_weights, assign_category_bins(categories, listed_codes), weights)
    bin_weights[NOVEL_BIN] = sketch.weights[~is_kept].sum() + sketch.dropped_weight
    bin_weights[MISSING_BIN] += total_weight - bin_weights.sum()
    fractions = bin_weights / total_weight
    shared_fractions = fractions[-N_SHARED_BINS:]
    if not sketch.is_complete and n_sampled_rows < n_rows and bin_weights[-N_SHARED_BINS:].any():
        bias = _estimate_selection_bias(sketch, is_kept, total_weight / n_sampled_rows)
        bias *= (1 - n_sampled_rows / n_rows) / total_weight
        moved_fractions = shared_fractions * min(1, bias / shared_fractions.sum())
        fractions[NOVEL_BIN] += moved_fractions.sum()
        shared_fractions -= moved_fractions
    return Histograms(
        np.array([feature_index]),
        np.array([len(listed_codes)]),
        np.array([len(fractions)]),
        np.array([np.inf]),
        np.array([-np.inf]),
        listed_codes.astype(np.float64),
        fractions.astype(np.float32),
    )


def _estimate_selection_bias(
    sketch: CategorySketch, is_kept: np.ndarray, row_weight: float
) -> float:
    """Return the weight of the sampled rows whose category would not be kept without that row.

    The kept categories are the most frequent in the sample, so they cover more of the sample than
    of the other rows. This leave-one-out estimate of the excess is that of Good and Turing.
    """
    counts = np.rint(sketch.weights / row_weight)
    cutoff = counts[~is_kept].max(initial=int(sketch.dropped_weight > 0))
    if (counts[is_kept] < cutoff).any():  # The categories come from the data of a previous fit.
        return 0.0
    is_tied = counts == cutoff
    drop_probability = 1 - is_kept[is_tied].sum() / max(1, is_tied.sum())
    tied_weight = sketch.weights[is_tied & is_kept].sum()
    return float(tied_weight + drop_probability * sketch.weights[counts == cutoff + 1].sum())
