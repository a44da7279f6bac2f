"""The first pass of a fit: validate targets and weights, and count rows and classes."""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from dtrees.data.blocks import Holdout, RowBatch
from dtrees.data.matrix import is_sparse
from dtrees.numerics.random import compute_row_keys
from dtrees.numerics.summation import compute_exact_sum, count_values
from dtrees.training.context import TrainingContext
from dtrees.training.labels import read_combined_weights, read_labels, read_numbers, read_weights

#: A sample of this size limits the quantile error of every cut to 1/255 with probability 0.999.
SAMPLE_ROWS = 2**18
MAX_CLASSES = 10_000

#: A priority's histogram bucket is the exponent and the top 4 significand bits of its float64.
_PRIORITY_SHIFT = 48
_PRIORITY_BUCKETS = 2**15
#: Integer weights are at most 2^_WEIGHT_BITS, so that the sample's total weight fits in int64.
_WEIGHT_BITS = 40


@dataclass(frozen=True)
class PrioritySampler:
    """Selects the rows whose priority is below `threshold` (Duffield, Lund and Thorup, 2007)."""

    threshold: float
    max_weight: float
    #: Whether `threshold` applies to weights / `max_weight`. False for version 1 checkpoints.
    is_normalized: bool = False

    def sample_rows(
        self, rows: RowBatch, weights: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the sampled rows' indices, and their int64 weights or None if `weights` is None.

        Each weight is divided by its row's sampling probability, `min(1, weight * threshold)`,
        which gives `max(weight, 1 / threshold)`. The results are then quantized.
        """
        if weights is not None and self.is_normalized:
            weights = weights / self.max_weight
        indices = np.flatnonzero(_compute_priorities(rows, weights) < self.threshold)
        if weights is None:
            return indices, None
        if self.is_normalized:
            # Round to nearest, so that scaling all weights by a constant gives the same integers.
            scaled_weights = np.maximum(weights[indices], 1 / self.threshold) / max(
                1, 1 / self.threshold
            )
            return indices, np.maximum(np.rint(scaled_weights * 2.0**_WEIGHT_BITS), 1).astype(
                np.int64
            )
        _, exponent = np.frexp(max(self.max_weight, 1 / self.threshold))
        scaled_weights = np.ldexp(
            np.maximum(weights[indices], 1 / self.threshold), _WEIGHT_BITS - exponent
        )
        return indices, np.ceil(scaled_weights).astype(np.int64)


@dataclass(frozen=True)
class DataStatistics:
    """Totals over the training rows, and the resource limits of the workers."""

    #: The smallest usable memory budget and the largest thread count of any worker.
    usable_bytes: int
    n_threads: int
    #: The minimum `usable_bytes` with which every worker can read its blocks.
    required_usable_bytes: int
    n_rows: int = 0
    total_weight: Fraction = Fraction()
    max_weight: float = 0.0
    max_abs_target: float = 0.0
    #: The total weight per label; empty for regression.
    label_weights: Mapping[Any, Fraction] = field(default_factory=dict)
    #: A histogram of the rows' sampling priorities, or 0 if the table is too small to be sampled.
    priority_counts: np.ndarray | int = 0
    #: The number of stored values per feature for sparse input, or the row count for dense input.
    n_stored_values: np.ndarray | int = 0
    #: The number of rows with a positive weight.
    n_weighted_rows: int = 0

    def create_sampler(self) -> PrioritySampler:
        """Return a sampler that selects about SAMPLE_ROWS rows."""
        bucket = int(np.searchsorted(np.cumsum(self.priority_counts), SAMPLE_ROWS)) + 1
        threshold = float(np.uint64(bucket << _PRIORITY_SHIFT).view(np.float64))
        needs_sampling = 0 < threshold < np.inf and self.n_rows > SAMPLE_ROWS
        return PrioritySampler(threshold if needs_sampling else np.inf, self.max_weight)


class FitStatistics(NamedTuple):
    """The statistics of the training table, with and without the rows of a `Holdout`."""

    all_rows: DataStatistics
    #: Without a holdout, these have no rows.
    training_rows: DataStatistics
    has_held_out_weight: bool = False

    @property
    def is_valid_split(self) -> bool:
        """Whether both sides have positive weight, which a few large groups can prevent."""
        return self.has_held_out_weight and self.training_rows.total_weight > 0


@dataclass(frozen=True)
class StatisticsStep:
    """Computes the FitStatistics."""

    is_classifier: bool
    holdout: Holdout | None = None
    phase = "sketch"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> FitStatistics:
        empty = DataStatistics(
            context.usable_bytes, context.n_threads, context.memory_limits.bytes_per_thread
        )
        may_sample = sum(block.max_rows for block in context.job.tables[0].blocks) > SAMPLE_ROWS

        def summarize_block(block_index: int) -> FitStatistics:
            rows = context.read_block(block_index, [])
            if is_sparse(rows.features):
                n_features = context.job.blocks[block_index].n_features
                rows = context.read_block(block_index, range(n_features))
            all_rows = self._summarize_rows(rows, empty, may_sample)
            # Evaluation blocks are summarized only to validate their targets and weights.
            if not context.job.is_training(block_index):
                return FitStatistics(empty, empty)
            if not self.holdout:
                return FitStatistics(all_rows, empty)
            training_indices, held_out_indices = self.holdout.split_rows(rows)
            training_rows = self._summarize_rows(rows.take(training_indices), empty, may_sample)
            has_held_out_weight = read_combined_weights(rows)[held_out_indices].any()
            return FitStatistics(all_rows, training_rows, bool(has_held_out_weight))

        if not block_indices:
            return FitStatistics(empty, empty)
        return context.reduce_blocks(block_indices, summarize_block, self.merge)

    def merge(self, first: FitStatistics, second: FitStatistics) -> FitStatistics:
        return FitStatistics(
            _merge_statistics(first.all_rows, second.all_rows),
            _merge_statistics(first.training_rows, second.training_rows),
            first.has_held_out_weight or second.has_held_out_weight,
        )

    def _summarize_rows(
        self, rows: RowBatch, empty: DataStatistics, may_sample: bool
    ) -> DataStatistics:
        """Return `empty`, which has the worker's limits, with the totals of `rows`."""
        n_stored_values: np.ndarray | int = len(rows.ids)
        if is_sparse(matrix := rows.features):
            n_stored_values = np.bincount(matrix.indices, minlength=matrix.shape[1])
        weights = read_weights(rows)
        targets = np.ones(1) if self.is_classifier else read_numbers(rows, "target")
        return replace(
            empty,
            n_rows=len(rows.ids),
            total_weight=Fraction(len(rows.ids)) if weights is None else compute_exact_sum(weights),
            max_weight=1.0 if weights is None else float(weights.max(initial=0)),
            max_abs_target=float(np.abs(targets).max(initial=0)),
            label_weights=_sum_label_weights(rows, weights) if self.is_classifier else {},
            priority_counts=_count_priorities(rows, weights) if may_sample else 0,
            n_weighted_rows=len(rows.ids) if weights is None else int(np.count_nonzero(weights)),
            n_stored_values=n_stored_values,
        )


def _merge_statistics(first: DataStatistics, second: DataStatistics) -> DataStatistics:
    label_weights: Any = Counter(first.label_weights)
    label_weights.update(second.label_weights)
    _check_class_count(len(label_weights))
    return DataStatistics(
        min(first.usable_bytes, second.usable_bytes),
        max(first.n_threads, second.n_threads),
        max(first.required_usable_bytes, second.required_usable_bytes),
        first.n_rows + second.n_rows,
        first.total_weight + second.total_weight,
        max(first.max_weight, second.max_weight),
        max(first.max_abs_target, second.max_abs_target),
        dict(label_weights),
        first.priority_counts + second.priority_counts,
        first.n_stored_values + second.n_stored_values,
        first.n_weighted_rows + second.n_weighted_rows,
    )


@dataclass(frozen=True)
class PriorityCountStep:
    """Computes `DataStatistics.priority_counts` for the weights divided by `max_weight`."""

    max_weight: float
    phase = "sketch"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> np.ndarray:
        def count_block(block_index: int) -> np.ndarray:
            if not context.job.is_training(block_index):
                return np.zeros(_PRIORITY_BUCKETS, np.int64)
            rows = context.read_block(block_index, [])
            return _count_priorities(rows, read_combined_weights(rows) / self.max_weight)

        return context.reduce_blocks(block_indices, count_block, operator.add)


def _count_priorities(rows: RowBatch, weights: np.ndarray | None) -> np.ndarray:
    buckets = _compute_priorities(rows, weights).view(np.int64) >> _PRIORITY_SHIFT
    return count_values(buckets, _PRIORITY_BUCKETS)


def _compute_priorities(rows: RowBatch, weights: np.ndarray | None) -> np.ndarray:
    """Return uniform(0, 1) / weight for each row. The rows with the lowest values are sampled."""
    uniform = (compute_row_keys(rows.ids) + 0.5) * 2.0**-32
    with np.errstate(divide="ignore", over="ignore"):
        return uniform if weights is None else uniform / np.abs(weights)


def _sum_label_weights(rows: RowBatch, weights: np.ndarray | None) -> dict[Any, Fraction]:
    labels, label_indices = read_labels(rows)
    _check_class_count(len(labels))
    counts = count_values(label_indices, len(labels))
    if weights is None or not len(labels):
        weight_sums = map(Fraction, counts.tolist())
    else:
        sorted_weights = weights[np.argsort(label_indices.astype(np.uint16), kind="stable")]
        weight_sums = map(compute_exact_sum, np.split(sorted_weights, np.cumsum(counts)[:-1]))
    return dict(zip(labels.to_pylist(), weight_sums, strict=True))


def _check_class_count(n_classes: int) -> None:
    if n_classes > MAX_CLASSES:
        raise ValueError(
            f"The target y has more than {MAX_CLASSES:,} distinct labels, the maximum for a "
            "classifier. To predict numbers, use a regressor."
        )
