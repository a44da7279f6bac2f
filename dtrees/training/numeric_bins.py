"""The selection of the bins of numeric features from their sketch, in batches of columns.

A batch is a matrix with one row for each column, so that NumPy sorts all its columns in one call.
Sparse columns are batched with others of a similar number of stored values, and padded.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dtrees.binning.bin_layout import BIN_INFO
from dtrees.binning.bin_mapper import BinningConfig
from dtrees.binning.binned_columns import BinnedColumns
from dtrees.binning.cut_selection import (
    UNIT_ROW_WEIGHT,
    CutIntervals,
    SortedValues,
    select_intervals,
)
from dtrees.binning.midpoints import (
    align_to_float32,
    compute_float_midpoints,
    compute_integer_midpoints,
)
from dtrees.binning.rare_columns import RareColumnRule
from dtrees.binning.sketch_histograms import build_numeric_histograms
from dtrees.data.matrix import concatenate_rows, is_sparse
from dtrees.model.distributions import Histograms
from dtrees.model.features import INT64_MIN
from dtrees.training.sketch_step import NumericSketch

#: A batch has about this many values, or a single column.
BATCH_VALUES = 2**17
#: The ratio of the longest to the shortest sparse column in a batch is at most this.
_MAX_LENGTH_RATIO = 1.5
#: Below this magnitude, float64 represents the midpoint of any two integers exactly.
_FLOAT64_EXACT_MIDPOINT_LIMIT = 2**52


class _ColumnSamples(NamedTuple):
    """The sampled rows of a batch. One zero in `sorted` stands for a column's implicit zeros."""

    sorted: SortedValues
    #: The number and the total weight of the zeros that `sorted` lacks.
    n_extra_zeros: np.ndarray
    extra_zero_weights: np.ndarray


class NumericBinFitter:
    """Selects the bins of a sketch's features. Threads may call `fit_columns` concurrently."""

    def __init__(
        self,
        binning: BinningConfig,
        rule: RareColumnRule | None,
        sketch: NumericSketch,
    ) -> None:
        """Take the sampled rows out of `sketch`, so that they are freed once concatenated."""
        self._binning, self._rule, self._spec = binning, rule, sketch.spec
        self._distinct, self._ranges = sketch.distinct, sketch.ranges
        self._is_uint64 = sketch.spec.integer_dtype == "uint64"
        batches, weights = zip(*sketch.sampled_batches, strict=True)
        sketch.sampled_batches = []
        self._n_rows = sum(batch.shape[0] for batch in batches)
        self._weights = None if weights[0] is None else np.concatenate(weights)
        self._total_weight = int(
            self._n_rows * UNIT_ROW_WEIGHT if self._weights is None else self._weights.sum()
        )
        are_arrays = all(isinstance(batch, np.ndarray) for batch in batches)
        #: A tuple of column-major arrays, an Arrow table or a CSC matrix.
        self._rows: Any = batches if are_arrays else concatenate_rows(batches)
        del batches
        lengths = np.full(len(sketch.spec.feature_indices), self._n_rows)
        if is_sparse(self._rows):
            self._rows = self._rows.tocsc()
            lengths = np.diff(self._rows.indptr) + 1
        #: The arguments for `fit_columns`, which are indices into `spec.feature_indices`.
        self.column_batches = _batch_by_length(lengths)

    def fit_columns(self, columns: np.ndarray) -> tuple[BinnedColumns, Histograms]:
        """Return the bins and the histograms of `columns`."""
        samples = (self._read_sparse if is_sparse(self._rows) else self._read_dense)(columns)
        return self._select_bins(columns, samples), self._build_histograms(columns, samples)

    def _build_histograms(self, columns: np.ndarray, samples: _ColumnSamples) -> Histograms:
        """Omit the rare columns of wide data, some of which are not sketched if it is sparse."""
        sample, n_extra_zeros, extra_zero_weights = samples
        sample = sample._replace(values=self._convert_to_floats(sample.values))
        if self._rule:
            n_nonzero_rows = self._n_rows - n_extra_zeros - (sample.values == 0).sum(axis=1)
            is_kept = n_nonzero_rows >= self._rule.compute_min_histogram_rows(self._n_rows)
            if not is_kept.any():
                return Histograms.from_zero_features(np.zeros(0, np.int64))
            weights = sample.weights[is_kept] if len(sample.weights) else sample.weights
            sample = SortedValues(sample.values[is_kept], sample.counts[is_kept], weights)
            columns, extra_zero_weights = columns[is_kept], extra_zero_weights[is_kept]
        extremes, is_unused = self._ranges.get_values(columns)
        ranges = np.where(is_unused[:, :1], [np.inf, -np.inf], self._convert_to_floats(extremes))
        return build_numeric_histograms(
            self._spec.feature_indices[columns],
            sample,
            extra_zero_weights,
            self._total_weight,
            ranges,
        )

    def _select_bins(self, columns: np.ndarray, samples: _ColumnSamples) -> BinnedColumns:
        """Return the bins of `columns`, including constant columns but not dropped ones."""
        sample, n_extra_zeros, extra_zero_weights = samples
        distinct = SortedValues.from_unsorted(*self._distinct.get_values(columns))
        zero = INT64_MIN if self._is_uint64 else 0
        is_version_1 = self._binning.checkpoint_version == 1
        # The layout of a version 1 checkpoint depends on a count that ignores the flipped sign bit.
        n_zeros = n_extra_zeros + (sample.values == (0 if is_version_1 else zero)).sum(axis=1)
        n_missing = self._n_rows - n_extra_zeros - sample.counts
        n_default_rows = np.maximum(n_missing, n_zeros)
        bin_limits = np.full(len(columns), self._binning.max_bins)
        if self._rule:
            has_negative = sample.values[:, 0] < zero
            bin_limits = self._rule.compute_bin_limits(self._n_rows - n_default_rows, has_negative)
        should_prefer_float32 = not (is_version_1 or self._spec.integer_dtype)
        intervals = select_intervals(
            sample, extra_zero_weights, zero, distinct, bin_limits, should_prefer_float32
        )
        has_integer_cuts = self._find_integer_columns(intervals, distinct)
        cut_bits = self._compute_cut_bits(intervals, has_integer_cuts)
        cut_offsets = np.cumulative_sum(intervals.counts, include_initial=True)
        infos = np.zeros(len(columns), BIN_INFO)
        infos["n_bins"], infos["is_ordered"] = intervals.counts + 1, True
        infos["has_missing"] = self._distinct.has_missing[columns] | (n_missing > 0)
        infos["density"] = 1 - n_default_rows / self._n_rows
        feature_indices = self._spec.feature_indices[columns]
        fitted = BinnedColumns(feature_indices, infos, has_integer_cuts, cut_offsets, cut_bits)
        infos["default"] = np.where(n_missing > n_zeros, infos["n_bins"], fitted.find_zero_bins())
        if not (self._rule and self._rule.min_rows):
            return fitted
        return fitted.take(np.flatnonzero(self._n_rows - n_default_rows >= self._rule.min_rows))

    def _read_dense(self, columns: np.ndarray) -> _ColumnSamples:
        convert_values = self._spec.convert_values
        if isinstance(self._rows, pa.Table):
            converted = [convert_values(self._rows.column(index)) for index in columns.tolist()]
            values, is_missing = np.array([column for column, _ in converted]), None
            if any(mask is not None for _, mask in converted):
                no_missing = np.zeros(self._n_rows, bool)
                is_missing = np.array(
                    [no_missing if mask is None else mask for _, mask in converted]
                )
        else:
            selection = slice(columns[0], columns[-1] + 1)
            matrix = np.concatenate([batch.T[selection] for batch in self._rows], axis=1)
            values, is_missing = convert_values(matrix)
        values = np.require(values, requirements=["C", "W"])
        zeros = np.zeros(len(columns), np.int64)
        return _ColumnSamples(
            SortedValues.from_unsorted(values, is_missing, self._weights), zeros, zeros
        )

    def _read_sparse(self, columns: np.ndarray) -> _ColumnSamples:
        starts = self._rows.indptr[columns].astype(np.int64)
        n_stored = self._rows.indptr[columns + 1] - starts
        n_implicit = self._n_rows - n_stored
        offsets = np.arange(n_stored.max() + 1)
        is_stored = offsets < n_stored[:, np.newaxis]
        positions = (starts[:, np.newaxis] + offsets)[is_stored]
        matrix = np.zeros(is_stored.shape, self._rows.dtype)
        matrix[is_stored] = self._rows.data[positions]
        values, is_missing = self._spec.convert_values(matrix)
        has_implicit = n_implicit > 0
        is_absent = offsets >= (n_stored + has_implicit)[:, np.newaxis]
        n_extra_zeros = n_implicit - has_implicit
        weights, extra_zero_weights = None, n_extra_zeros * UNIT_ROW_WEIGHT
        if self._weights is not None:
            weights = np.zeros(is_stored.shape, np.int64)
            weights[is_stored] = self._weights[self._rows.indices[positions]]
            extra_zero_weights = self._weights.sum() - weights.sum(axis=1)
        sample = SortedValues.from_unsorted(
            np.require(values, requirements=["W"]),
            is_absent if is_missing is None else is_absent | is_missing,
            weights,
        )
        return _ColumnSamples(sample, n_extra_zeros, extra_zero_weights)

    def _find_integer_columns(self, intervals: CutIntervals, distinct: SortedValues) -> np.ndarray:
        """Return a mask of the columns that keep the kind "integer".

        An int64 or uint64 feature becomes a "number" if float64 represents its cuts exactly. The
        same values then produce the same model in an integer column and in a float column.
        """
        dtype, n_columns = self._spec.integer_dtype, len(intervals.counts)
        if dtype is None or "int" not in dtype or self._binning.has_fixed_features:
            return np.full(n_columns, dtype is not None)

        def is_inexact(integers: np.ndarray) -> np.ndarray:
            return np.abs(self._convert_to_floats(integers)) >= _FLOAT64_EXACT_MIDPOINT_LIMIT

        is_present = np.arange(distinct.values.shape[1]) < distinct.counts[:, np.newaxis]
        is_integer = (is_inexact(distinct.values) & is_present).any(axis=1)
        is_inexact_cut = is_inexact(intervals.lower_values) | is_inexact(intervals.upper_values)
        is_integer[np.arange(n_columns).repeat(intervals.counts)[is_inexact_cut]] = True
        return is_integer

    def _compute_cut_bits(self, intervals: CutIntervals, is_integer: np.ndarray) -> np.ndarray:
        """Return the cuts as int64: integers if the column `is_integer`, else float64 bits."""
        lower_floats, upper_floats = map(self._convert_to_floats, intervals[:2])
        cuts = compute_float_midpoints(lower_floats, upper_floats)
        if self._binning.checkpoint_version > 1:
            align_to_float32(cuts, lower_floats, upper_floats)
        if not is_integer.any():
            return cuts.view(np.int64)
        integer_cuts = compute_integer_midpoints(*intervals[:2])
        return np.where(is_integer.repeat(intervals.counts), integer_cuts, cuts.view(np.int64))

    def _convert_to_floats(self, values: np.ndarray) -> np.ndarray:
        """Convert results of `SketchSpec.convert_values` to float64."""
        values = (values ^ INT64_MIN).view(np.uint64) if self._is_uint64 else values
        return values.astype(np.float64, copy=False)


def _batch_by_length(lengths: np.ndarray) -> list[np.ndarray]:
    """Group the indices of `lengths`. If all lengths are equal, each group is consecutive."""
    order = np.argsort(lengths, kind="stable")
    sorted_lengths, batches, start = lengths[order].astype(np.int64), [], 0
    while start < len(order):
        max_length = int(_MAX_LENGTH_RATIO * sorted_lengths[start])
        stop = int(np.searchsorted(sorted_lengths, max_length, "right"))
        stop = min(stop, start + max(1, BATCH_VALUES // int(sorted_lengths[stop - 1])))
        batches.append(order[start:stop])
        start = stop
    return batches
