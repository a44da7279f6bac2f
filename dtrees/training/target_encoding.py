"""The encoding of categories by target statistics.

Target encoding orders categories by their mean target, so that they are split by a threshold. With
many categories, a search over category subsets overfits, and so does a mean that includes the row's
own target. A training row is therefore encoded with means over the other folds (cross-fitting), and
any other row with means over all folds.

An order by mean target hides a category's interactions with other features. A cross-fitted feature
may therefore also have a column for set splits on its frequent categories (see `set_columns`).

With base margins, the means are taken on what the margins leave unexplained.
"""

import functools
import math
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dtrees.binning.bin_layout import BinInfo
from dtrees.binning.bin_mapper import (
    MAX_BINNED_CATEGORIES,
    N_FOLDS,
    BinMapper,
    BinningConfig,
    assign_folds,
)
from dtrees.binning.binned_columns import BinnedColumn
from dtrees.binning.category_sketch import merge_missing_codes
from dtrees.binning.cut_selection import select_cut_intervals
from dtrees.binning.midpoints import compute_float_midpoints
from dtrees.data.allocator import release_unused_memory
from dtrees.data.blocks import Holdout, RowBatch
from dtrees.data.matrix import get_column
from dtrees.data.memory_planner import count_useful_threads, iterate_batches, require_usable_bytes
from dtrees.model.categories import compute_category_codes
from dtrees.model.ensemble import LINKS, Link
from dtrees.model.features import Feature
from dtrees.numerics.elementary import exp_array
from dtrees.training.context import TrainingContext
from dtrees.training.data_statistics import DataStatistics
from dtrees.training.labels import ClassInfo, read_combined_weights, read_numbers, read_targets
from dtrees.training.set_columns import SetCandidate, build_set_columns
from dtrees_cluster.protocol import WorkerGroup
from dtrees_storage.jit import kernel

#: The weight, in rows, of the prior that shrinks a category's mean toward the global mean.
_PRIOR_ROWS = 20
#: The bin limit of a cross-fitted encoding. With more bins, a tree could distinguish the folds of a
#: frequent category, which would leak their targets.
_MAX_ENCODED_BINS = 32
#: With this many cross-fitted features, their columns dominate the time of a round, and each adds
#: little accuracy. They then have so few bins that two columns are bundled into one byte.
_MIN_FEATURES_TO_BUNDLE, _MAX_BUNDLED_BINS = 12, 16
#: A target-encoded feature has one column per class or target, up to this limit.
_MAX_ENCODED_OUTPUTS = 16
#: The cuts are quantiles of the means of as many folds as fit this limit, and at least one fold.
_MAX_SAMPLED_MEANS = 2**16
#: Per category: the size of one output's int64 sums, and the peak memory of encoding one output.
_SUM_BYTES_PER_CATEGORY = 2 * N_FOLDS * 8
_PEAK_BYTES_PER_CATEGORY = 3 * _SUM_BYTES_PER_CATEGORY
#: The limit on the sums of one pass, which a scheduler receives whatever its workers' budgets.
_MAX_BATCH_BYTES = 64 * 2**20
#: The fixed-point sums of a target encoding are below 2^_SUM_BITS.
_SUM_BITS = 61
#: Base margins are clipped to this magnitude before `exp`, so that weighted exposures are finite.
_MAX_LOG_EXPOSURE = 300


@dataclass(frozen=True)
class TargetReader:
    """Reads the terms of the encoded means, which are sum(weighted targets) / sum(weights)."""

    classes: ClassInfo | None
    #: The indices of the classes or targets to encode.
    output_indices: np.ndarray
    #: The link function of the base margins, or None to ignore them.
    link: Link | None

    @classmethod
    def from_statistics(
        cls,
        statistics: DataStatistics,
        classes: ClassInfo | None,
        n_outputs: int,
        link: Link | None = None,
    ) -> TargetReader:
        return cls(classes, _select_encoded_outputs(statistics, classes, n_outputs), link)

    def read_terms(self, rows: RowBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the (1 or outputs, rows) weights and the (outputs, rows) weighted targets.

        With the "exp" link, the mean is the target per unit of exposure. With any other link, it is
        the mean difference between the target and the prediction of the base margins.
        """
        weights, outputs = read_combined_weights(rows)[np.newaxis], self.output_indices
        targets = read_targets(rows, self.classes)
        targets = targets[outputs] if self.classes is None else targets == outputs[:, np.newaxis]
        if self.link is None:
            return weights, weights * targets
        margins = read_numbers(rows, "base_margin")
        # A binary classifier encodes class 1, and has only one margin.
        margin_indices = outputs if len(margins) > 1 else [0]
        if self.link == "exp":
            log_exposures = margins[margin_indices].clip(-_MAX_LOG_EXPOSURE, _MAX_LOG_EXPOSURE)
            return weights * exp_array(log_exposures), weights * targets
        predictions = LINKS[self.link](np.ascontiguousarray(margins.T)).T[margin_indices]
        return weights, weights * (targets - predictions)


def apply_target_encoding(
    worker_group: WorkerGroup,
    bin_mapper: BinMapper,
    binning: BinningConfig,
    statistics: DataStatistics,
    reader: TargetReader,
    holdout: Holdout | None = None,
) -> BinMapper:
    """Return `bin_mapper` with each target-encoded feature's column replaced by its encodings.

    The encodings exclude the rows that `holdout` holds out, and so must `statistics`.
    """
    max_categories = MAX_BINNED_CATEGORIES
    if binning.max_set_categories is not None:
        max_categories = min(max_categories, binning.max_set_categories)
    # Symmetric trees have no set splits, and neither has a cross-fitted feature in version 1.
    allows_set_splits = binning.checkpoint_version > 1 and not binning.should_order_all_categories
    old_columns = bin_mapper.columns.categorical.values()
    uses_cross_fitting = {
        column.feature_index: column.bin_info.n_bins > max_categories
        for column in old_columns
        if not column.bin_info.is_ordered
        and (binning.should_order_all_categories or column.bin_info.n_bins > max_categories)
    }
    if not uses_cross_fitting:
        return bin_mapper

    candidates: dict[int, SetCandidate] = {}
    has_many_features = sum(uses_cross_fitting.values()) >= _MIN_FEATURES_TO_BUNDLE
    if has_many_features and binning.checkpoint_version > 1:
        binning = replace(binning, max_bins=min(binning.max_bins, _MAX_BUNDLED_BINS))

    def build_columns(sums: _FeatureSums) -> list[BinnedColumn]:
        index, n_rows = sums.feature_index, statistics.n_rows
        if allows_set_splits and sums.has_first_output:
            candidates[index] = SetCandidate.from_sums(index, sums.fold_sums[:, 0].copy(), n_rows)
        return [
            _build_target_encoded_column(
                index, fold_sums.copy(), n_rows, binning, uses_cross_fitting[index]
            )
            for fold_sums in sums.fold_sums.swapaxes(0, 1)
        ]

    step = TargetEncodingStep(
        {index: bin_mapper.features[index] for index in uses_cross_fitting},
        bin_mapper.missing_bin_category_codes,
        bin_mapper.folds_follow_groups,
        reader,
        _choose_scales(worker_group, statistics, reader, holdout),
        holdout,
    )
    columns = [column for column in old_columns if column.feature_index not in step.features]
    n_threads = min(statistics.n_threads, count_useful_threads(statistics.n_rows))
    for batch in _iterate_fold_sums(worker_group, step, statistics):
        for new_columns in worker_group.thread_pool.map(build_columns, batch, n_threads):
            columns += new_columns
        batch.clear()  # Frees the sums before the next pass.
        release_unused_memory()
    columns += build_set_columns([candidates[index] for index in sorted(candidates)])
    return replace(bin_mapper, columns=bin_mapper.columns.replace_categorical(columns))


class _FeatureSums(NamedTuple):
    feature_index: int
    #: (2, outputs, folds, categories + 1), for consecutive outputs.
    fold_sums: np.ndarray
    has_first_output: bool


def _iterate_fold_sums(
    worker_group: WorkerGroup, step: TargetEncodingStep, statistics: DataStatistics
) -> Iterator[list[_FeatureSums]]:
    """Yield the sums of each pass, which covers as many features as fit the budget.

    A feature that does not fit takes several passes, each for a batch of its outputs.
    """
    usable_bytes, outputs = statistics.usable_bytes, step.reader.output_indices
    n_codes = {index: len(feature.categories) + 1 for index, feature in step.features.items()}
    largest_index = max(n_codes, key=n_codes.__getitem__)
    purpose = f"the categories of {step.features[largest_index].name!r} (see max_categories)"
    require_usable_bytes(usable_bytes, _PEAK_BYTES_PER_CATEGORY * n_codes[largest_index], purpose)
    # Each thread has its own sums, and the remaining memory is for blocks and for the new columns.
    max_sums = (
        min(usable_bytes // 4 // statistics.n_threads, _MAX_BATCH_BYTES) // _SUM_BYTES_PER_CATEGORY
    )
    sum_counts = len(outputs) * np.array([*n_codes.values()])
    for indices in iterate_batches(np.array([*n_codes]), sum_counts, max_sums):
        batch_step = replace(step, features={index: step.features[index] for index in indices})
        batch_size = max(1, max_sums // sum(n_codes[index] for index in indices))
        for start in range(0, len(outputs), batch_size):
            reader = replace(step.reader, output_indices=outputs[start : start + batch_size])
            output_step = replace(batch_step, reader=reader)
            yield [
                _FeatureSums(index, fold_sums, start == 0)
                for index, fold_sums in output_step.split_sums(
                    worker_group.sum(output_step)
                ).items()
            ]


def _choose_scales(
    worker_group: WorkerGroup,
    statistics: DataStatistics,
    reader: TargetReader,
    holdout: Holdout | None,
) -> tuple[float, float]:
    """Return the scales of the weights and weighted targets, with which no sum overflows int64."""
    if reader.link is None:
        weight_exponent = math.frexp(float(statistics.total_weight))[1]
        target_exponent = weight_exponent + math.frexp(statistics.max_abs_target)[1]
    else:
        bounds = statistics.n_rows * worker_group.merge(_MaxTermsStep(reader, holdout))
        weight_exponent, target_exponent = np.frexp(bounds)[1].tolist()
    target_shift = min(_SUM_BITS - target_exponent, sys.float_info.max_exp - 1)
    return math.ldexp(1, _SUM_BITS - weight_exponent), math.ldexp(1, target_shift)


@dataclass(frozen=True)
class _MaxTermsStep:
    """Finds the largest magnitudes of the two results of `TargetReader.read_terms`."""

    reader: TargetReader
    holdout: Holdout | None
    phase = "sketch"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> np.ndarray:
        def summarize_block(block_index: int) -> np.ndarray:
            if not context.job.is_training(block_index):
                return np.zeros(2)
            terms = self.reader.read_terms(
                context.read_training_rows(block_index, [], self.holdout)
            )
            return np.array([np.abs(values).max(initial=0) for values in terms])

        return context.reduce_blocks(block_indices, summarize_block, self.merge)

    def merge(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.maximum(first, second)


@dataclass(frozen=True)
class TargetEncodingStep:
    """Sums the weights and weighted targets per feature, fold and category, in fixed point.

    Missing values are summed at the first of a feature's `missing_bin_category_codes`, or at index
    -1 if it has none. The keys of both mappings are feature indices.
    """

    features: Mapping[int, Feature]
    missing_bin_category_codes: Mapping[int, np.ndarray]
    folds_follow_groups: bool
    reader: TargetReader
    scales: tuple[float, float]
    holdout: Holdout | None
    phase = "sketch"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> np.ndarray:
        block_indices = [*filter(context.job.is_training, block_indices)]
        n_codes = sum(len(feature.categories) + 1 for feature in self.features.values())
        n_sums = 2 * len(self.reader.output_indices) * N_FOLDS * n_codes
        max_threads = context.usable_bytes // (3 * 8 * n_sums)
        n_threads = max(1, min(context.n_threads, len(block_indices), max_threads))
        thread_sums = [np.zeros(n_sums, np.int64) for _ in range(n_threads)]

        # A lookup index lives as long as its array object, so these views free them after the step.
        features = {
            index: replace(feature, categories=feature.categories.slice(0))
            for index, feature in self.features.items()
        }
        step = replace(self, features=features)

        def process_block(block_index: int, thread_index: int) -> None:
            sums_by_feature = step._split_interleaved_sums(thread_sums[thread_index])
            step._accumulate_block(context, block_index, sums_by_feature)

        context.thread_pool.parallel_for(block_indices, process_block, n_threads)
        return functools.reduce(operator.iadd, thread_sums)

    def split_sums(self, sums: np.ndarray) -> dict[int, np.ndarray]:
        """View the step's result as (2, outputs, folds, categories + 1) for each feature index."""
        return {
            index: part.transpose(3, 0, 2, 1)
            for index, part in self._split_interleaved_sums(sums).items()
        }

    def _split_interleaved_sums(self, sums: np.ndarray) -> dict[int, np.ndarray]:
        """View `sums` in its memory order, in which a row updates only one cache line."""
        n_outputs = len(self.reader.output_indices)
        n_codes = np.array([len(feature.categories) + 1 for feature in self.features.values()])
        parts = np.split(sums, 2 * n_outputs * N_FOLDS * np.cumsum(n_codes[:-1]))
        return {
            index: part.reshape(n_outputs, -1, N_FOLDS, 2)
            for index, part in zip(self.features, parts, strict=True)
        }

    def _accumulate_block(
        self, context: TrainingContext, block_index: int, sums_by_feature: Mapping[int, np.ndarray]
    ) -> None:
        cache = context.block_cache
        uncached_indices = [
            index for index in self.features if not cache.has_codes(block_index, index)
        ]
        block = context.read_block(block_index, uncached_indices)
        selection = self.holdout.split_rows(block)[0] if self.holdout else slice(None)
        rows = replace(block, features=np.zeros((len(block.ids), 0))).take(selection)
        folds = assign_folds(rows, self.folds_follow_groups)
        terms = np.empty((2, len(self.reader.output_indices), len(folds)), np.int64)
        for integers, values, scale in zip(
            terms, self.reader.read_terms(rows), self.scales, strict=True
        ):
            integers[:] = np.rint(values * scale)
        positions = {index: position for position, index in enumerate(uncached_indices)}
        for index, feature in self.features.items():
            if (codes := cache.get_codes(block_index, index)) is None:
                column = get_column(block.features, positions[index])
                codes = compute_category_codes(column, feature.categories)
                if isinstance(block.features, pa.Table):  # Only a table can take them as a column.
                    cache.put_codes(block_index, index, codes)
            codes = merge_missing_codes(
                codes[selection], self.missing_bin_category_codes.get(index)
            )
            _add_terms(
                sums_by_feature[index], terms, folds, np.require(codes, np.int32, ["C", "W"])
            )


@kernel
def _add_terms(sums: np.ndarray, terms: np.ndarray, folds: np.ndarray, codes: np.ndarray) -> None:
    """Add `terms` (2, outputs, rows) to `sums` (outputs, categories + 1, folds, 2).

    `folds` and `codes` are (rows,), and code -1 selects the last index.
    """
    last_code = np.uint64(sums.shape[1] - 1)
    for output in range(terms.shape[1]):
        for row in range(len(codes)):
            fold, code = np.uint64(folds[row]), min(np.uint64(np.uint32(codes[row])), last_code)
            sums[output, code, fold, 0] += terms[0, output, row]
            sums[output, code, fold, 1] += terms[1, output, row]


def _select_encoded_outputs(
    statistics: DataStatistics, classes: ClassInfo | None, n_outputs: int
) -> np.ndarray:
    """Return the indices of at most `_MAX_ENCODED_OUTPUTS` targets or classes to encode.

    These are the first targets of a regressor, class 1 of a classifier with one output, and
    otherwise the classes with the largest total weight.
    """
    if classes is None or n_outputs == 1:
        return np.arange(min(n_outputs, _MAX_ENCODED_OUTPUTS)) + (classes is not None)
    labels = classes.labels.to_pylist()
    weights = [float(statistics.label_weights.get(label, 0)) for label in labels]
    return np.sort(np.argsort(np.negative(weights), kind="stable")[:_MAX_ENCODED_OUTPUTS])


def _build_target_encoded_column(
    feature_index: int,
    fold_sums: np.ndarray,
    n_rows: int,
    binning: BinningConfig,
    uses_cross_fitting: bool,
) -> BinnedColumn:
    """Return the column of one output, from its (2, folds, categories + 1) `fold_sums`."""
    all_fold_sums = fold_sums.sum(axis=1)
    total_weight, total_target = all_fold_sums.sum(axis=1).astype(np.float64)
    prior_weight, prior_mean = _PRIOR_ROWS * total_weight / n_rows, total_target / total_weight
    means = np.empty((N_FOLDS + 1, fold_sums.shape[-1]))
    for fold in range(N_FOLDS + 1):
        is_excluded = uses_cross_fitting and fold < N_FOLDS
        weights, targets = all_fold_sums - fold_sums[:, fold] if is_excluded else all_fold_sums
        means[fold] = (targets + prior_weight * prior_mean) / (weights + prior_weight)
    if uses_cross_fitting:
        folds = slice(min(N_FOLDS, max(1, _MAX_SAMPLED_MEANS // means.shape[1])))
        sample, n_bins = means[folds].ravel(), min(binning.max_bins, _MAX_ENCODED_BINS)
        intervals = select_cut_intervals(sample, fold_sums[0, folds].ravel(), sample[:0], n_bins)
        bins: np.ndarray = np.zeros(means.shape, np.uint8)
        for cut in compute_float_midpoints(*intervals):  # Faster than a binary search of few cuts.
            bins += (means > cut).view(np.uint8)
    else:
        bins = np.argsort(np.argsort(means, kind="stable"))
    bin_info = BinInfo(int(bins.max()) + 1, has_missing=False)
    # The fingerprint of a version 1 checkpoint covers the bytes of uint16 bins.
    dtype = np.uint8 if uses_cross_fitting and binning.checkpoint_version > 1 else np.uint16
    return BinnedColumn(feature_index, bin_info, category_bins=bins.astype(dtype))
