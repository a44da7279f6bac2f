"""The step that sketches numeric columns from a sample of rows and a sample of distinct values.

Both samples are selected by hash, so a sketch is independent of the partitioning of the rows.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees.binning.cut_selection import MAX_SAMPLED_VALUES_PER_BIN
from dtrees.binning.sketch import DistinctSampler, RangeSampler
from dtrees.data.allocator import release_if_grown
from dtrees.data.blocks import Holdout, RowBatch
from dtrees.data.matrix import (
    concatenate_rows,
    get_column,
    is_row_major,
    is_sparse,
    iter_stacked_columns,
    take_columns,
    take_rows,
)
from dtrees.model.features import Column, convert_to_floats, convert_to_integers
from dtrees.training.context import TrainingContext
from dtrees.training.data_statistics import PrioritySampler
from dtrees.training.labels import read_weights

#: A matrix is transposed in chunks of about this many values, which stay in the CPU cache.
_TRANSPOSED_VALUES = 2**15
_MIN_TRANSPOSED_ROWS = 256


@dataclass(frozen=True)
class SketchSpec:
    """The parameters of the sketch of features whose values convert to the same type."""

    feature_indices: np.ndarray
    #: The dtype of the features if their kind is "integer", or None if it is "number".
    integer_dtype: str | None
    #: The size of each sample of distinct values, or None for only the minimum and maximum.
    capacity: int | None
    sampler: PrioritySampler

    def convert_values(self, values: Column) -> tuple[np.ndarray, np.ndarray | None]:
        """Return floats with NaN for missing values, or integers and an optional missing mask.

        `values` is a column or a matrix.
        """
        if self.integer_dtype is None:
            return convert_to_floats(values), None
        if not isinstance(values, np.ndarray):
            return convert_to_integers(values, self.integer_dtype)
        integers, is_missing = convert_to_integers(values.ravel(), self.integer_dtype)
        is_missing = None if is_missing is None else is_missing.reshape(values.shape)
        return integers.reshape(values.shape), is_missing


@dataclass(frozen=True)
class SketchStep:
    """Returns one NumericSketch for each of `specs`, from one pass over the rows."""

    specs: Sequence[SketchSpec]
    #: If set, the held-out rows are treated like the rows of an evaluation set.
    holdout: Holdout | None = None
    phase = "sketch"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> list[NumericSketch]:
        n_threads = max(1, min(context.n_threads, len(block_indices)))
        thread_sketches = [list(map(NumericSketch, self.specs)) for _ in range(n_threads)]
        indices: Any = np.sort(np.concatenate([spec.feature_indices for spec in self.specs]))

        def add_rows(sketches: list[NumericSketch], rows: RowBatch, is_training: bool) -> None:
            for sketch in sketches:
                features = rows.features
                if len(sketches) > 1:
                    columns = np.searchsorted(indices, sketch.spec.feature_indices)
                    features = take_columns(features, columns)
                sketch.add_rows(replace(rows, features=features), is_training)

        def process_block(block_index: int, thread_index: int) -> None:
            rows, sketches = context.read_block(block_index, indices), thread_sketches[thread_index]
            if self.holdout:
                training_indices, held_out_indices = self.holdout.split_rows(rows)
                add_rows(sketches, rows.take(held_out_indices), is_training=False)
                rows = rows.take(training_indices)
            add_rows(sketches, rows, context.job.is_training(block_index))
            del rows
            # The small samples, which stay, keep malloc from reusing the blocks' memory.
            release_if_grown(context.usable_bytes // 8)

        context.for_each_block(block_indices, process_block)
        return functools.reduce(self.merge, thread_sketches)

    def merge(self, first: list[NumericSketch], second: list[NumericSketch]) -> list[NumericSketch]:
        """Add `second` to `first` in place, and return `first`."""
        for sketch, other in zip(first, second, strict=True):
            sketch.sampled_batches += other.sampled_batches
            sketch.distinct.update(other.distinct)
            sketch.ranges.update(other.ranges)
        return first


class NumericSketch:
    """The sampled rows and distinct values of the features of a SketchSpec."""

    def __init__(self, spec: SketchSpec) -> None:
        self.spec, n_columns = spec, len(spec.feature_indices)
        #: The features and int64 weights of each block's sampled rows. Arrays are column-major.
        self.sampled_batches: list[tuple[Any, np.ndarray | None]] = []
        self._n_sampled_rows = 0
        # Distinct values add nothing to a sample of all rows, but determine an integer's kind.
        self._needs_distinct = spec.sampler.threshold < np.inf or spec.integer_dtype is not None
        dtype = np.int64 if spec.integer_dtype else np.float64
        #: A DistinctSampler or RangeSampler. Its `has_missing` may exclude the sampled rows.
        self.distinct: Any = (
            DistinctSampler(n_columns, spec.capacity, dtype, spec.integer_dtype == "uint64")
            if spec.capacity and self._needs_distinct
            else RangeSampler(n_columns, dtype)
        )
        #: Together with the sampled rows, this has the exact range of each column.
        self.ranges: Any = RangeSampler(n_columns, dtype) if spec.capacity else self.distinct
        self._needs_ranges = spec.sampler.threshold < np.inf and self.ranges is not self.distinct

    def add_rows(self, rows: RowBatch, is_training: bool) -> None:
        features, weights = rows.features, read_weights(rows)
        weights = weights if is_training else np.zeros(len(rows.ids))
        indices, integer_weights = self.spec.sampler.sample_rows(rows, weights)
        if len(indices):
            self.sampled_batches.append((_copy_rows(features, indices), integer_weights))
            self._skip_continuous_features(len(indices))
        # Evaluation rows and zero-weight rows do not affect the cuts, but their missing values
        # require a missing bin.
        has_zero_weights = weights is not None and not weights.all()
        if has_zero_weights or (len(indices) < len(rows.ids) and not self._needs_distinct):
            self.distinct.has_missing[_find_columns_with_missing(features)] = True
        if self._needs_distinct:
            if weights is not None and has_zero_weights:
                features = take_rows(features, np.flatnonzero(weights))
            self._record_distinct_values(features)

    def _skip_continuous_features(self, n_new_rows: int) -> None:
        """Stop sampling the distinct values of the features whose cuts will not depend on them.

        The test runs once, when the `n_new_rows` last sampled rows make the sample large enough.
        """
        spec = self.spec
        if not (spec.capacity and self._needs_distinct) or spec.integer_dtype:
            return
        max_values = MAX_SAMPLED_VALUES_PER_BIN * spec.capacity
        n_tested_rows = 2 * max_values
        self._n_sampled_rows += n_new_rows
        is_due = self._n_sampled_rows - n_new_rows < n_tested_rows <= self._n_sampled_rows
        if not is_due or is_sparse(self.sampled_batches[-1][0]):
            return
        sample = concatenate_rows([batch[:n_tested_rows] for batch, _ in self.sampled_batches])
        columns = (get_column(sample, index) for index in range(sample.shape[1]))
        sorted_columns = map(np.sort, map(convert_to_floats, columns))
        n_gaps = [np.count_nonzero(values[:-1] < values[1:]) for values in sorted_columns]
        self.distinct.skip_columns(np.greater_equal(n_gaps, max_values))

    def _record_distinct_values(self, features: Any) -> None:
        n_rows, n_columns = features.shape
        if is_sparse(features):
            n_stored_values = np.bincount(features.indices, minlength=n_columns)
            zero_columns = np.flatnonzero(n_stored_values < n_rows)
            zeros = np.zeros(len(zero_columns), features.dtype)
            self._record_entries(*self.spec.convert_values(features.data), features.indices)
            self._record_entries(*self.spec.convert_values(zeros), zero_columns)
        elif is_row_major(features):
            self._record_matrix(features, np.arange(n_columns))
        elif self.spec.integer_dtype:
            for index in range(n_columns):
                self._record_matrix(get_column(features, index), np.array([index]))
        else:
            for columns, values in iter_stacked_columns(features, np.arange(n_columns)):
                self._record_matrix(values, columns)

    def _record_matrix(self, matrix: Column, columns: np.ndarray) -> None:
        values, is_missing = self.spec.convert_values(matrix)
        if is_missing is None:
            values = values.reshape(-1, len(columns))
            self.distinct.add_matrix(values, columns)
            if self._needs_ranges and len(values):
                self.ranges.add_range(values, columns)
        else:
            self._record_entries(values.ravel(), is_missing.ravel(), np.tile(columns, len(values)))

    def _record_entries(
        self, values: np.ndarray, is_missing: np.ndarray | None, columns: np.ndarray
    ) -> None:
        if is_missing is not None:
            self.distinct.has_missing[columns[is_missing]] = True
            values, columns = values[~is_missing], columns[~is_missing]
        self.distinct.add_entries(values, columns)
        if self._needs_ranges:
            self.ranges.add_entries(values, columns)


def _copy_rows(features: Any, indices: np.ndarray) -> Any:
    """Return the rows at the ascending `indices`, in column-major order if they are an array."""
    if not isinstance(features, np.ndarray):
        return take_rows(features, indices)
    copy = np.empty((len(indices), features.shape[1]), features.dtype, "F")
    chunk_rows = max(_MIN_TRANSPOSED_ROWS, _TRANSPOSED_VALUES // features.shape[1])
    for start in range(0, len(indices), chunk_rows):
        rows = slice(start, start + chunk_rows)
        copy[rows] = take_rows(features, rows if len(indices) == len(features) else indices[rows])
    return copy


def _find_columns_with_missing(features: Any) -> np.ndarray:
    if isinstance(features, pa.Table):
        null_flags = (pc.any(pc.is_null(column, nan_is_null=True)) for column in features.columns)
        return np.flatnonzero([has_nulls.as_py() for has_nulls in null_flags])
    if is_sparse(features):
        return features.indices[np.isnan(features.data)]
    return np.flatnonzero(np.isnan(features).any(axis=0))
