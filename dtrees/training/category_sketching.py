"""The steps that count the values of categorical features, and the selection of their categories.

One pass counts a batch of features. If a feature's sampled strings exceed its byte limit, a second
pass counts their digests, and a third reads only the strings of the most frequent digests.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees.binning.bin_layout import BinInfo
from dtrees.binning.bin_mapper import (
    MAX_BINNED_CATEGORIES,
    BinningConfig,
)
from dtrees.binning.binned_columns import BinnedColumn
from dtrees.binning.category_sketch import CategorySketch, find_missing_codes
from dtrees.binning.cut_selection import UNIT_ROW_WEIGHT
from dtrees.binning.sketch_histograms import build_category_histogram
from dtrees.binning.value_counts import CountLimits, ValueCounter, ValueCounts, merge_counts
from dtrees.data.allocator import release_unused_memory
from dtrees.data.blocks import Holdout
from dtrees.data.matrix import get_column
from dtrees.data.memory_planner import count_useful_threads, iterate_batches, require_usable_bytes
from dtrees.model.distributions import Histograms
from dtrees.model.features import (
    Feature,
    add_column_name_to_errors,
    convert_to_arrow,
    decode_column,
)
from dtrees.model.value_table import hash_strings
from dtrees.training.context import TrainingContext
from dtrees.training.data_statistics import SAMPLE_ROWS, DataStatistics, PrioritySampler
from dtrees.training.labels import read_weights
from dtrees_cluster.protocol import WorkerGroup
from dtrees_storage.sources.schema import MAX_VALUE_BYTES

#: The text of a feature's categories is limited to this many bytes per category that the feature
#: may have, or to `_MIN_TEXT_LIMIT_BYTES` if that is more.
_TEXT_BYTES_PER_CATEGORY, _MIN_TEXT_LIMIT_BYTES = 64, 4 * 2**20
#: Up to this row count, a value that occurs once in the sample has too few rows in the whole data
#: for a target statistic.
_MAX_ROWS_TO_DROP_SINGLETONS = 16 * SAMPLE_ROWS
_BYTES_PER_COUNTED_VALUE = 24
#: Batches are sized for features that reach their limits. If that takes more passes than this, or
#: one feature exceeds a batch, a first pass over all features finishes those with few values.
_MIN_PASSES_FOR_TRIAL = 2
#: The low bits of a string's digest are its length, and the others are a hash.
_LENGTH_MASK = np.uint64(2 * MAX_VALUE_BYTES - 1)


class CategoricalBins(NamedTuple):
    """The categorical features' part of a `BinMapper`. All keys are feature indices."""

    fitted_columns: dict[int, tuple[Feature, BinnedColumn]]
    features_with_missing: set[int]
    missing_bin_category_codes: dict[int, np.ndarray]
    histograms: list[Histograms]


def sketch_categories(
    worker_group: WorkerGroup,
    binning: BinningConfig,
    statistics: DataStatistics,
    sampler: PrioritySampler,
    holdout: Holdout | None,
) -> CategoricalBins:
    """Select the categories of each categorical feature, and give each category one bin."""
    limits = {
        index: _choose_limits(binning, feature)
        for index, feature in binning.features.categorical.items()
    }
    feature_bytes = {
        index: _estimate_counter_bytes(binning.features[index], limits[index], statistics)
        for index in limits
    }
    result, max_bytes = CategoricalBins({}, set(), {}, []), statistics.usable_bytes // 3
    if (
        sum(feature_bytes.values()) > _MIN_PASSES_FOR_TRIAL * max_bytes
        or max(feature_bytes.values(), default=0) > max_bytes
    ):
        step = CategoryCountStep(limits, sampler, holdout)
        small_counts, totals = _count_small_features(
            worker_group, step, max_bytes // statistics.n_threads
        )
        for index in [*small_counts]:
            counts = small_counts.pop(index)
            sketch = CategorySketch.from_counts(counts, limits[index].capacity, min_weight=0)
            _add_feature(result, binning, index, sketch, totals, statistics.n_weighted_rows)
            del feature_bytes[index]
        release_unused_memory()
    for index, n_bytes in feature_bytes.items():
        purpose = f"the distinct values of column {binning.features[index].name!r}"
        require_usable_bytes(statistics.usable_bytes, 3 * n_bytes, purpose)
    for indices in iterate_batches(
        np.array([*feature_bytes]), np.array([*feature_bytes.values()]), max_bytes
    ):
        step = CategoryCountStep({index: limits[index] for index in indices}, sampler, holdout)
        sketches, totals = _sketch_batch(worker_group, step, binning, statistics.n_rows)
        for index in indices:
            sketch = sketches.pop(index)
            _add_feature(result, binning, index, sketch, totals, statistics.n_weighted_rows)
        release_unused_memory()
    return result


class _BatchCounts(NamedTuple):
    counts_by_feature: dict[int, ValueCounts]
    #: The number of sampled rows, and their total weight.
    sample_totals: np.ndarray


@dataclass(frozen=True)
class CategoryCountStep:
    """Counts the values of the training rows. The keys of both mappings are feature indices."""

    limits: Mapping[int, CountLimits]
    sampler: PrioritySampler
    #: If set, the held-out rows are ignored.
    holdout: Holdout | None
    #: If set, the digests of the sampled strings are counted instead.
    should_count_digests: bool = False
    #: If not empty, only the sampled strings that have these digests are counted.
    selected_digests: Mapping[int, np.ndarray] = field(default_factory=dict)
    #: If set, a feature is no longer read once its counts are incomplete.
    is_trial: bool = False
    phase = "sketch"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> _BatchCounts:
        is_complete = not (self.should_count_digests or self.selected_digests)
        thread_counters = [
            {index: ValueCounter(limits, is_complete) for index, limits in self.limits.items()}
            for _ in range(min(context.n_threads, len(block_indices)))
        ]
        thread_totals = np.zeros((len(thread_counters), 2), np.int64)

        def process_block(block_index: int, thread_index: int) -> None:
            counters = thread_counters[thread_index]
            thread_totals[thread_index] += self._count_block(context, block_index, counters)

        def merge_threads(index: int) -> ValueCounts:
            parts = [part for counters in thread_counters for part in counters.pop(index).parts]
            return merge_counts(parts, self.limits[index])

        context.for_each_block([*filter(context.job.is_training, block_indices)], process_block)
        totals = thread_totals.sum(axis=0)
        n_threads = min(context.n_threads, count_useful_threads(int(totals[0])))
        counts = context.thread_pool.map(merge_threads, [*self.limits], n_threads)
        return _BatchCounts(dict(zip(self.limits, counts, strict=True)), totals)

    def merge(self, first: _BatchCounts, second: _BatchCounts) -> _BatchCounts:
        counts_by_feature = {
            index: merge_counts([counts, second.counts_by_feature[index]], self.limits[index])
            for index, counts in first.counts_by_feature.items()
        }
        return _BatchCounts(counts_by_feature, first.sample_totals + second.sample_totals)

    def _count_block(
        self, context: TrainingContext, block_index: int, counters: Mapping[int, ValueCounter]
    ) -> tuple[int, int]:
        """Add a block to `counters`, and return its `_BatchCounts.sample_totals`."""
        indices = [
            index
            for index, counter in counters.items()
            if (counter.merged.is_complete if self.is_trial else not counter.merged.has_overflowed)
        ]
        rows = context.read_training_rows(block_index, indices, self.holdout)
        if (weights := read_weights(rows)) is not None and not weights.all():
            rows, weights = rows.take(np.flatnonzero(weights)), weights[weights != 0]
        sample_indices, weights = self.sampler.sample_rows(rows, weights)
        if weights is None:
            weights = np.full(len(sample_indices), UNIT_ROW_WEIGHT)
        for position, index in enumerate(indices):
            values = convert_to_arrow(get_column(rows.features, position))
            selection: np.ndarray | slice = slice(None)
            if self.should_count_digests:
                values = _compute_digests(values)
            elif self.selected_digests:
                digests = _compute_digests(values).take(sample_indices)
                selection = np.flatnonzero(
                    pc.is_in(digests, pa.array(self.selected_digests[index]))
                )
            counters[index].add_values(values, sample_indices[selection], weights[selection])
        return len(weights), int(weights.sum())


def _choose_limits(binning: BinningConfig, feature: Feature) -> CountLimits:
    capacity = binning.resolve_max_categories(feature)
    max_bytes = max(_MIN_TEXT_LIMIT_BYTES, _TEXT_BYTES_PER_CATEGORY * capacity)
    return CountLimits(capacity, max_bytes if binning.checkpoint_version > 1 else math.inf)


def _estimate_counter_bytes(
    feature: Feature, limits: CountLimits, statistics: DataStatistics
) -> int:
    """Return the peak size of a feature's counters, whose unmerged parts add half of the text."""
    n_rows, n_threads = statistics.n_rows, statistics.n_threads
    n_values = min(limits.capacity * n_threads, n_rows) + min(SAMPLE_ROWS, n_rows)
    text_bytes = min(limits.max_bytes, statistics.usable_bytes) if "string" in feature.dtype else 0
    return _BYTES_PER_COUNTED_VALUE * n_values + int(1.5 * text_bytes) * n_threads


def _count_small_features(
    worker_group: WorkerGroup, step: CategoryCountStep, thread_bytes: int
) -> _BatchCounts:
    """Return the complete counts of the features that fit an equal part of `thread_bytes`.

    Complete counts are the same under any limits, so they do not depend on the budget.
    """
    text_bytes = thread_bytes // len(step.limits) // 3
    capacity = text_bytes // _BYTES_PER_COUNTED_VALUE
    trial_limits = {
        index: CountLimits(min(capacity, limits.capacity), min(text_bytes, limits.max_bytes))
        for index, limits in step.limits.items()
    }
    all_counts, totals = worker_group.merge(replace(step, limits=trial_limits, is_trial=True))
    complete_counts = {index: counts for index, counts in all_counts.items() if counts.is_complete}
    return _BatchCounts(complete_counts, totals)


def _sketch_batch(
    worker_group: WorkerGroup, step: CategoryCountStep, binning: BinningConfig, n_rows: int
) -> tuple[dict[int, CategorySketch], np.ndarray]:
    """Return the sketch of each feature of `step`, and `_BatchCounts.sample_totals`."""
    counts_by_feature, totals = worker_group.merge(step)
    n_sampled, total_weight = totals
    uncounted_weights: dict[int, int] = {}

    def get_min_weight(index: int) -> float:
        """Return the weight below which a value rounds to one average row, or 0 to keep it."""
        is_target_encoded = step.limits[index].capacity == MAX_BINNED_CATEGORIES
        is_automatic = is_target_encoded and binning.max_categories == "auto"
        should_drop = is_automatic and n_rows <= _MAX_ROWS_TO_DROP_SINGLETONS
        return 1.5 * total_weight / max(1, n_sampled) * should_drop

    def build_sketch(index: int) -> CategorySketch:
        counts, capacity = counts_by_feature.pop(index), step.limits[index].capacity
        sketch = CategorySketch.from_counts(counts, capacity, get_min_weight(index))
        dropped_weight = sketch.dropped_weight + uncounted_weights.get(index, 0)
        return replace(sketch, dropped_weight=dropped_weight)

    if indices := [index for index, counts in counts_by_feature.items() if counts.has_overflowed]:
        long_text_step = replace(step, limits={index: step.limits[index] for index in indices})
        frequent_counts, uncounted_weights = _count_frequent_strings(
            worker_group, long_text_step, get_min_weight
        )
        counts_by_feature |= frequent_counts
        del frequent_counts
    indices = [*step.limits]
    sketches = worker_group.thread_pool.map(build_sketch, indices, count_useful_threads(n_rows))
    return dict(zip(indices, sketches, strict=True)), totals


def _count_frequent_strings(
    worker_group: WorkerGroup, step: CategoryCountStep, get_min_weight: Callable[[int], float]
) -> tuple[dict[int, ValueCounts], dict[int, int]]:
    """Count the most frequent sampled strings of each feature that together fit `step.limits`.

    Also return the total weight of each feature's other strings.
    """
    digest_counts, _ = worker_group.merge(replace(step, should_count_digests=True))
    selected_digests = {}
    for index, counts in digest_counts.items():
        is_frequent, limits = counts.weights >= get_min_weight(index), step.limits[index]
        digests = counts.values.to_numpy()[is_frequent]
        digests = digests[np.lexsort((digests, -counts.weights[is_frequent]))[: limits.capacity]]
        selected_digests[index] = digests[np.cumsum(digests & _LENGTH_MASK) <= limits.max_bytes]
    # Strings with equal digests could exceed the byte limit slightly, so it is not applied again.
    capacities = {index: CountLimits(limits.capacity) for index, limits in step.limits.items()}
    step = replace(step, limits=capacities, selected_digests=selected_digests)
    counts_by_feature = worker_group.merge(step).counts_by_feature
    return counts_by_feature, {
        index: int(digest_counts[index].weights.sum() - counts.weights.sum())
        for index, counts in counts_by_feature.items()
    }


def _compute_digests(values: pa.Array) -> pa.Array:
    """Return the uint64 digest of each string, or null for a null."""
    if isinstance(values, pa.DictionaryArray) and len(values.dictionary) <= len(values):
        return _compute_digests(values.dictionary).take(values.indices)
    if values.null_count == len(values):
        return pa.nulls(len(values), pa.uint64())
    text = decode_column(values)
    hashes = pa.array(hash_strings(text) & ~_LENGTH_MASK)
    return pc.bit_wise_or(hashes, pc.binary_length(text).cast(pa.uint64()))


def _add_feature(
    result: CategoricalBins,
    binning: BinningConfig,
    index: int,
    sketch: CategorySketch,
    sample_totals: np.ndarray,
    n_rows: int,
) -> None:
    with add_column_name_to_errors(binning.features[index].name):
        feature = _fit_categories(binning, binning.features[index], sketch)
    bin_info = BinInfo(len(feature.categories), True, is_ordered=feature.is_ordered)
    result.fitted_columns[index] = feature, BinnedColumn(index, bin_info)
    if sketch.has_missing:
        result.features_with_missing.add(index)
    codes = np.zeros(0, np.intp)
    # In an ordered feature, a category such as "None" keeps its position in the order.
    if binning.checkpoint_version > 1 and not feature.is_ordered:
        is_csv = feature.name in binning.csv_features
        if len(codes := find_missing_codes(feature.categories, sketch, is_csv)):
            result.missing_bin_category_codes[index] = codes
    result.histograms.append(
        build_category_histogram(index, feature.categories, codes, sketch, sample_totals, n_rows)
    )


def _fit_categories(binning: BinningConfig, feature: Feature, sketch: CategorySketch) -> Feature:
    """Return `feature` with the categories of this fit, and without `table_indices`."""
    if binning.checkpoint_version == 1:  # Version 1 ignores orders, and adds no categories.
        is_fixed = binning.has_fixed_features
        categories = feature.categories if is_fixed else sketch.select_categories()
        return replace(feature, categories=categories, is_ordered=False)
    if feature.is_ordered:
        categories = sketch.select_ordered_categories(feature, not binning.has_fixed_features)
    else:
        categories = sketch.extend_categories(feature.categories)
    return replace(feature, categories=categories, table_indices=None)
