"""The counting of an input's values in a model's training histograms, and their comparison.

Workers import this module, so it must not import scikit-learn.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dtrees.binning.category_sketch import is_missing_token
from dtrees.binning.sketch_histograms import assign_category_bins
from dtrees.binning.value_counts import canonicalize_values, normalize_values
from dtrees.data.blocks import RowBatch
from dtrees.data.matrix import FeatureMatrix, get_column, is_sparse, iter_stacked_columns
from dtrees.display.drift_report import DriftReport
from dtrees.inference.evaluation import ReductionMemory, reduce_blocks
from dtrees.model.categories import compute_category_codes
from dtrees.model.distributions import (
    FIRST_VALUE_BIN,
    MISSING_BIN,
    NOVEL_BIN,
    FeatureDistributions,
    Histograms,
)
from dtrees.model.feature_list import FeatureList
from dtrees.model.features import (
    Column,
    Feature,
    add_column_name_to_errors,
    convert_to_arrow,
    convert_to_floats,
    convert_to_integers,
    parse_arrow_type,
)
from dtrees.training.job import JobRunner
from dtrees.training.labels import read_combined_weights
from dtrees_storage.jit import inline, kernel

#: The index raises smaller fractions to this, so that an empty bin has a finite term.
_MIN_FRACTION = 1e-4
#: A matrix is converted to float64 in chunks of about this many values.
_CHUNK_VALUES = 2**16


class _BinTable(NamedTuple):
    """The bins of every feature. Both offset arrays have a last element for the total."""

    bin_offsets: np.ndarray
    edge_offsets: np.ndarray
    edges: np.ndarray
    minima: np.ndarray
    maxima: np.ndarray


def compute_drift(
    runner: JobRunner, features: FeatureList, distributions: FeatureDistributions
) -> DriftReport:
    """Compare the rows of `runner` with `distributions`."""
    counter = _BinCounter(features, distributions.histograms)
    if "weight" in runner.tables[0].metadata_columns:
        max_weight = reduce_blocks(runner, _find_max_weight, max, should_read_features=False)
        if not max_weight:
            raise ValueError("Every sample_weight is zero. At least one weight must be positive.")
        counter = replace(counter, max_weight=max_weight)
    memory = ReductionMemory(8 * len(counter.histograms.fractions), "the histograms of check_drift")
    # The copy has no cached arrays, which would be pickled.
    totals = reduce_blocks(runner, replace(counter), operator.add, memory=memory)
    n_rows, total_weight = totals[-2:].tolist()
    histograms, starts = counter.histograms, counter.table.bin_offsets[:-1]
    actual, expected = totals[:-2] / total_weight, histograms.fractions.astype(np.float64)
    is_rare = _find_rare_features(features, distributions.histograms)
    min_fraction = max(_MIN_FRACTION, 0.5 / min(n_rows, distributions.n_rows))
    floors = np.maximum(min_fraction, is_rare * distributions.rare_fraction)
    floors = floors.repeat(histograms.bin_counts)
    # Equal distributions give exactly 0 if both have the precision of the stored one.
    raised_actual = np.maximum(actual.astype(np.float32), floors)
    raised_expected = np.maximum(expected, floors)
    terms = (raised_actual - raised_expected) * np.log(raised_actual / raised_expected)
    is_numeric = ~features.compute_kind_mask("category")
    columns = {
        "psi": np.add.reduceat(terms, starts),
        "missing": actual[starts + MISSING_BIN],
        "training_missing": np.where(is_rare, np.nan, expected[starts + MISSING_BIN]),
        "unseen": np.where(is_numeric, np.nan, actual[starts + NOVEL_BIN]),
        "training_unseen": np.where(is_numeric, np.nan, expected[starts + NOVEL_BIN]),
        "out_of_range": np.where(is_numeric & ~is_rare, actual[starts + NOVEL_BIN], np.nan),
    }
    lacks_weights = distributions.is_weighted and counter.max_weight is None
    return DriftReport(features.names, columns, n_rows, distributions.n_rows, lacks_weights)


def _find_max_weight(rows: RowBatch) -> float:
    return float(read_combined_weights(rows).max())


def _find_rare_features(features: FeatureList, stored_histograms: Histograms) -> np.ndarray:
    """Return a mask of the features that have no stored histogram."""
    is_rare = np.ones(len(features), bool)
    is_rare[stored_histograms.feature_indices] = False
    return is_rare


def _compute_mask(features: FeatureList, predicate: Callable[[Feature], bool]) -> np.ndarray:
    """Return `predicate` of each feature's type, without creating an object for each feature."""
    mask = np.full(len(features), predicate(Feature("", features.kind, features.dtype)))
    mask[list(features.explicit)] = list(map(predicate, features.explicit.values()))
    return mask


def _is_time_feature(feature: Feature) -> bool:
    return feature.kind == "integer" and pa.types.is_temporal(parse_arrow_type(feature.dtype))


@dataclass(frozen=True)
class _BinCounter:
    """Sums a block's integer weights by bin, so that the order of the blocks does not matter."""

    features: FeatureList
    stored_histograms: Histograms
    #: None if the rows have no weights.
    max_weight: float | None = None

    @cached_property
    def histograms(self) -> Histograms:
        """A histogram for every feature. That of a rare feature separates 0 from other values."""
        is_rare = _find_rare_features(self.features, self.stored_histograms)
        rare_histograms = Histograms.from_zero_features(np.flatnonzero(is_rare))
        return Histograms.merge([self.stored_histograms, rare_histograms])

    @cached_property
    def table(self) -> _BinTable:
        """The range of a float32 feature includes the float64 values that round into it."""
        histograms = self.histograms
        is_float32 = _compute_mask(self.features, lambda feature: feature.dtype == "float")
        bounds = histograms.minima.copy(), histograms.maxima.copy()
        for values, direction in zip(bounds, (-np.inf, np.inf), strict=True):
            mask = is_float32 & np.isfinite(values)
            with np.errstate(over="ignore", under="ignore"):
                neighbors = np.nextafter(values[mask].astype(np.float32), np.float32(direction))
            values[mask] = (values[mask] + neighbors) / 2
        return _BinTable(
            np.cumulative_sum(histograms.bin_counts, include_initial=True),
            np.cumulative_sum(histograms.edge_counts, include_initial=True),
            histograms.edges,
            *bounds,
        )

    @cached_property
    def _float32_table(self) -> _BinTable:
        """The table for float32 input, in which a training value may have been rounded outward."""
        table = self.table
        with np.errstate(over="ignore", under="ignore"):
            minima = np.minimum(table.minima, self.histograms.minima.astype(np.float32))
            maxima = np.maximum(table.maxima, self.histograms.maxima.astype(np.float32))
        return table._replace(minima=minima, maxima=maxima)

    @cached_property
    def _bins_by_code(self) -> dict[int, np.ndarray]:
        """By feature index: the bin of each category, followed by that of unseen values."""
        bins_by_code, table = {}, self.table
        for index, feature in self.features.categorical.items():
            listed_codes = table.edges[slice(*table.edge_offsets[index : index + 2])]
            bins = assign_category_bins(feature.categories, listed_codes.astype(np.intp))
            bins_by_code[index] = np.append(bins, np.uint8(NOVEL_BIN))
        return bins_by_code

    @cached_property
    def _is_time(self) -> np.ndarray:
        return _compute_mask(self.features, _is_time_feature)

    def __call__(self, rows: RowBatch) -> np.ndarray:
        """Return the weight of each bin, then the count of the weighted rows, and their weight."""
        matrix, weights = rows.features, np.ones(len(rows.ids), np.int64)
        if self.max_weight:
            # With 26 bits for a weight, int64 holds the sum of 10^11 rows.
            weights = np.ceil(read_combined_weights(rows) / self.max_weight * 2**26)
            weights = weights.astype(np.int64)
        offsets = self.table.bin_offsets
        totals = np.zeros(offsets[-1] + 2, np.int64)
        totals[-2:] = np.count_nonzero(weights), weights.sum()
        is_converted = self._is_time.copy()
        is_converted[list(self._bins_by_code)] = True
        if isinstance(matrix, pa.Table):  # A feature that was always missing may have any type.
            is_converted |= self.table.minima > self.table.maxima
        self._count_numbers(matrix, np.flatnonzero(~is_converted), weights, totals)
        for index in np.flatnonzero(is_converted).tolist():
            totals[offsets[index] : offsets[index + 1]] = 0
            with add_column_name_to_errors(self.features.names[index]):
                self._count_column(get_column(matrix, index), index, weights, totals)
        return totals

    def _count_numbers(
        self, matrix: FeatureMatrix, indices: np.ndarray, weights: np.ndarray, totals: np.ndarray
    ) -> None:
        """Count the columns at `indices`. The bins of the other columns may be overwritten."""
        if isinstance(matrix, pa.Table):
            for positions, column in iter_stacked_columns(matrix, indices):
                with add_column_name_to_errors(self.features.names[indices[positions[0]]]):
                    values = convert_to_floats(column).reshape(len(weights), -1)
                self._count_dense(values, indices[positions], weights, totals)
        elif is_sparse(matrix):
            arrays = matrix.indices.astype(np.int32), matrix.indptr.astype(np.int64)
            values, table = matrix.data.astype(np.float64), self._get_table(matrix)
            _count_sparse_rows(values, *arrays, weights, weights.sum(), table, totals)
        else:
            self._count_dense(matrix, np.arange(matrix.shape[1]), weights, totals)

    def _count_dense(
        self, matrix: np.ndarray, indices: np.ndarray, weights: np.ndarray, totals: np.ndarray
    ) -> None:
        chunk_rows, table = max(1, _CHUNK_VALUES // len(indices)), self._get_table(matrix)
        for start in range(0, len(matrix), chunk_rows):
            rows = slice(start, start + chunk_rows)
            chunk = np.array(matrix[rows], np.float64, order="C")
            _count_dense_rows(chunk, indices, weights[rows], table, totals)

    def _get_table(self, matrix: Any) -> _BinTable:
        return self._float32_table if matrix.dtype == np.float32 else self.table

    def _count_column(
        self, column: Column, index: int, weights: np.ndarray, totals: np.ndarray
    ) -> None:
        """Count a feature that has categories, times, or no training values."""
        feature, table = self.features[index], self.table
        if feature.kind == "category":
            bins = self._bins_by_code[index][compute_category_codes(column, feature.categories)]
        elif table.minima[index] > table.maxima[index]:
            bins = np.full(len(weights), NOVEL_BIN)
        else:
            ticks, is_missing = convert_to_integers(column, feature.dtype)
            values = np.where(False if is_missing is None else is_missing, np.nan, ticks)
            self._count_dense(values[:, np.newaxis], np.array([index]), weights, totals)
            return
        if len(novel_rows := np.flatnonzero(bins == NOVEL_BIN)):
            novel = normalize_values(canonicalize_values(convert_to_arrow(column).take(novel_rows)))
            is_null = novel.is_null().to_numpy(zero_copy_only=False)
            bins[novel_rows[is_null | is_missing_token(novel)]] = MISSING_BIN
        np.add.at(totals[table.bin_offsets[index] :], bins, weights)


@inline
def _find_bin(table: _BinTable, feature: int, value: float) -> int:
    """Return the index of the bin of `value` among the bins of all features."""
    bin_index = FIRST_VALUE_BIN
    for edge in range(table.edge_offsets[feature], table.edge_offsets[feature + 1]):
        bin_index += value > table.edges[np.uint64(edge)]
    if value < table.minima[feature] or value > table.maxima[feature]:
        bin_index = NOVEL_BIN
    return table.bin_offsets[feature] + (bin_index if value == value else MISSING_BIN)


@kernel
def _count_dense_rows(
    matrix: np.ndarray,
    feature_indices: np.ndarray,
    weights: np.ndarray,
    table: _BinTable,
    totals: np.ndarray,
) -> None:
    """Add `weights` (rows,) to `totals`, at the bins of `matrix` (rows, len(feature_indices))."""
    for row in range(len(weights)):
        for column in range(len(feature_indices)):
            totals[_find_bin(table, feature_indices[column], matrix[row, column])] += weights[row]


@kernel
def _count_sparse_rows(
    values: np.ndarray,
    indices: np.ndarray,
    indptr: np.ndarray,
    weights: np.ndarray,
    total_weight: int,
    table: _BinTable,
    totals: np.ndarray,
) -> None:
    """Fill the zeroed `totals` from a canonical CSR matrix with all features."""
    for row in range(len(weights)):
        for position in range(indptr[row], indptr[row + 1]):
            totals[_find_bin(table, indices[position], values[position])] += weights[row]
    for feature in range(len(table.minima)):
        zero_weight = total_weight
        for bin_index in range(table.bin_offsets[feature], table.bin_offsets[feature + 1]):
            zero_weight -= totals[bin_index]
        totals[_find_bin(table, feature, 0.0)] += zero_weight
