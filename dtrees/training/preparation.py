"""The passes that precede tree growth: compute statistics and fit the bins."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from dtrees.binning.bin_mapper import BinMapper, BinningConfig
from dtrees.binning.binned_columns import BinnedColumns
from dtrees.binning.rare_columns import RareColumnRule
from dtrees.data.allocator import release_unused_memory
from dtrees.data.blocks import Holdout
from dtrees.data.memory_planner import iterate_batch_slices, require_usable_bytes
from dtrees.model.distributions import FeatureDistributions, Histograms
from dtrees.model.feature_list import FeatureList
from dtrees.training.category_sketching import sketch_categories
from dtrees.training.context import TrainingContext
from dtrees.training.data_statistics import (
    SAMPLE_ROWS,
    DataStatistics,
    FitStatistics,
    PriorityCountStep,
    PrioritySampler,
    StatisticsStep,
)
from dtrees.training.labels import ClassInfo
from dtrees.training.numeric_bins import BATCH_VALUES, NumericBinFitter
from dtrees.training.sketch_step import SketchSpec, SketchStep
from dtrees.training.target_encoding import TargetReader, apply_target_encoding
from dtrees_cluster.protocol import LocalWorkerGroup, WorkerGroup

#: A smaller sketch frees too little memory to pay for the page faults that follow its release.
_MIN_VALUES_TO_RELEASE = 2**17
#: Includes the copies that merging the sketches of workers and selecting the cuts need.
_BYTES_PER_SAMPLED_VALUE = 20
#: For each value of the column whose cuts a thread selects.
_WORKSPACE_BYTES_PER_VALUE = 56
#: For the validity bitmaps, the weights and the array objects of the sampled batches.
_OVERHEAD_BYTES_PER_VALUE = 4
_BYTES_PER_DISTINCT_VALUE = 48


@dataclass(frozen=True)
class BinningStep:
    """Bins all blocks eagerly, so that the time is reported under the "bin" phase."""

    phase = "bin"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> np.ndarray:
        return np.array([len(context.get_tiles(block_indices))])


def compute_fit_statistics(
    worker_group: WorkerGroup, is_classifier: bool, holdout: Holdout | None = None
) -> FitStatistics:
    statistics = worker_group.merge(StatisticsStep(is_classifier, holdout))
    if not statistics.all_rows.n_rows:
        raise ValueError("There are no rows to train on. Pass an X with at least one row.")
    if not statistics.all_rows.total_weight:
        raise ValueError("Every sample_weight is zero. At least one weight must be positive.")
    return statistics


def summarize_targets(
    worker_group: WorkerGroup,
    is_classifier: bool,
    class_weight: Mapping[Any, float] | str | None,
    known_labels: Sequence[Any] | None,
) -> tuple[DataStatistics, ClassInfo | None]:
    """Run the first pass of a fit. `known_labels` are the class labels of a previous model."""
    statistics = compute_fit_statistics(worker_group, is_classifier).all_rows
    if not is_classifier:
        return statistics, None
    classes = ClassInfo.from_label_weights(statistics.label_weights, class_weight, known_labels)
    return statistics, classes


def fit_bin_mapper(
    worker_group: WorkerGroup,
    binning: BinningConfig,
    statistics: DataStatistics,
    classes: ClassInfo | None,
    n_outputs: int,
) -> BinMapper:
    """Sketch the features, and apply the target encoding."""
    bin_mapper = sketch_features(worker_group, binning, statistics)
    reader = TargetReader.from_statistics(statistics, classes, n_outputs)
    return apply_target_encoding(worker_group, bin_mapper, binning, statistics, reader)


def sketch_features(
    worker_group: WorkerGroup,
    binning: BinningConfig,
    statistics: DataStatistics,
    holdout: Holdout | None = None,
) -> BinMapper:
    """Sketch the features in batches, and select their bins. The result depends on no target.

    A version 1 checkpoint requires a `holdout`, whose rows `statistics` must then exclude.
    """
    worker_group.notify_listener("sketching")
    sampler = _create_sampler(worker_group, binning, statistics)
    _check_sketch_budget(binning, statistics)
    categorical = sketch_categories(worker_group, binning, statistics, sampler, holdout)
    fitted = categorical.fitted_columns
    features = binning.features.replace_features({index: fitted[index][0] for index in fitted})
    parts = [BinnedColumns.from_columns([column for _, column in fitted.values()])]
    histograms = [Histograms.from_zero_features(np.zeros(0, np.int64)), *categorical.histograms]
    features_with_missing = set(categorical.features_with_missing)
    n_rows = statistics.n_weighted_rows
    rule = RareColumnRule.from_binning(binning, n_rows, min(n_rows, SAMPLE_ROWS))
    value_bytes = _estimate_value_bytes(
        binning, statistics, isinstance(worker_group, LocalWorkerGroup)
    )
    for step in _plan_sketch_steps(binning, statistics, rule, sampler, holdout, value_bytes):
        for sketch in worker_group.merge(step):
            fitter = NumericBinFitter(binning, rule, sketch)
            for columns, column_histograms in worker_group.thread_pool.map(
                fitter.fit_columns, fitter.column_batches, statistics.n_threads
            ):
                parts.append(columns)
                histograms.append(column_histograms)
        del sketch, fitter  # Free the sketches before the next batch is sketched.
        if n_rows * len(features) > _MIN_VALUES_TO_RELEASE:
            release_unused_memory()
    is_integer = np.zeros(len(features), bool)
    for part in parts[1:]:
        features_with_missing.update(part.feature_indices[part.bin_infos["has_missing"]].tolist())
        is_integer[part.feature_indices[part.has_integer_cuts]] = True
    return BinMapper(
        features if binning.has_fixed_features else _convert_to_numbers(features, is_integer),
        BinnedColumns.merge(parts),
        frozenset(features_with_missing),
        categorical.missing_bin_category_codes,
        folds_follow_groups=binning.checkpoint_version > 1,
        distributions=_build_distributions(histograms, statistics, rule),
    )


def _build_distributions(
    histograms: Sequence[Histograms], statistics: DataStatistics, rule: RareColumnRule | None
) -> FeatureDistributions:
    n_rows, rare_fraction = statistics.n_weighted_rows, 0.0
    if rule:
        n_sampled_rows = min(n_rows, SAMPLE_ROWS)
        rare_fraction = min(1.0, rule.compute_min_histogram_rows(n_sampled_rows) / n_sampled_rows)
    is_weighted = statistics.total_weight != n_rows * Fraction(statistics.max_weight)
    return FeatureDistributions(Histograms.merge(histograms), n_rows, is_weighted, rare_fraction)


def _create_sampler(
    worker_group: WorkerGroup, binning: BinningConfig, statistics: DataStatistics
) -> PrioritySampler:
    """Return a row sampler that is invariant to the scale of the weights.

    If `binning.checkpoint_version` is 1, return that version's scale-dependent sampler instead.
    """
    if binning.checkpoint_version == 1:
        return statistics.create_sampler()
    if statistics.n_rows > SAMPLE_ROWS and statistics.max_weight != 1:
        priority_counts = worker_group.sum(PriorityCountStep(statistics.max_weight))
        statistics = replace(statistics, priority_counts=priority_counts)
    return replace(statistics.create_sampler(), is_normalized=True)


def _check_sketch_budget(binning: BinningConfig, statistics: DataStatistics) -> None:
    n_sampled_values = min(int(np.max(statistics.n_stored_values)), SAMPLE_ROWS)
    feature_bytes = (
        _BYTES_PER_SAMPLED_VALUE * n_sampled_values + _BYTES_PER_DISTINCT_VALUE * binning.max_bins
    )
    required_bytes = max(statistics.required_usable_bytes, 3 * feature_bytes)
    require_usable_bytes(statistics.usable_bytes, required_bytes, "this fit")


def _estimate_value_bytes(
    binning: BinningConfig, statistics: DataStatistics, is_local: bool
) -> int:
    """Return the memory of a sampled value, which determines the number of passes over the rows."""
    if np.ndim(statistics.n_stored_values):
        return 2 * _BYTES_PER_SAMPLED_VALUE  # A sparse value also has an index.
    n_values = min(max(statistics.n_weighted_rows, BATCH_VALUES), SAMPLE_ROWS)
    workspace_bytes = _WORKSPACE_BYTES_PER_VALUE * n_values * statistics.n_threads
    if not is_local or workspace_bytes > statistics.usable_bytes // 3:
        return _BYTES_PER_SAMPLED_VALUE
    # The workspaces fit in another third of the budget, and a local sample is never copied.
    features = binning.features
    dtypes = {item.dtype for item in features.explicit.values() if item.kind != "category"}
    if len(features.explicit) < len(features):
        dtypes.add(features.dtype)
    is_float32 = dtypes == {"float"} and not binning.has_fixed_features
    return _OVERHEAD_BYTES_PER_VALUE + (4 if is_float32 else 8)


def _plan_sketch_steps(
    binning: BinningConfig,
    statistics: DataStatistics,
    rule: RareColumnRule | None,
    sampler: PrioritySampler,
    holdout: Holdout | None,
    value_bytes: int,
) -> Iterator[SketchStep]:
    """Yield steps for all numeric features, whose sketches fit in a third of the usable budget."""
    n_values = np.broadcast_to(statistics.n_stored_values, len(binning.features))
    capacity = None if rule else binning.max_bins
    distinct_bytes = _BYTES_PER_DISTINCT_VALUE * (capacity or 2) * statistics.n_threads
    # Twice the mean sampling rate allows for weighted rows.
    sampling_rate = min(1.0, 2 * SAMPLE_ROWS / max(1, statistics.n_weighted_rows))
    # The stored values are an upper bound on the rows that `rule` counts.
    is_sketched = n_values >= (rule.min_rows if rule else 0)
    is_sketched[list(binning.features.categorical)] = False
    indices, masks = np.flatnonzero(is_sketched), _group_numeric_features(binning.features)
    n_sampled_values = np.minimum(n_values[indices] * sampling_rate, SAMPLE_ROWS)
    feature_bytes = value_bytes * n_sampled_values + distinct_bytes
    for batch_slice in iterate_batch_slices(feature_bytes, statistics.usable_bytes // 3):
        batch = indices[batch_slice]
        specs = [
            SketchSpec(batch[mask[batch]], dtype, capacity, sampler)
            for dtype, mask in masks.items()
        ]
        yield SketchStep([spec for spec in specs if len(spec.feature_indices)], holdout)


def _group_numeric_features(features: FeatureList) -> dict[str | None, np.ndarray]:
    """Return a mask of the integer features for each dtype, and of the number features for None."""
    masks: dict[str | None, np.ndarray] = defaultdict(lambda: np.zeros(len(features), bool))
    default_mask = masks[features.dtype if features.kind == "integer" else None]
    default_mask[:], default_mask[list(features.explicit)] = True, False
    for index, feature in features.explicit.items():
        if feature.kind != "category":
            masks[feature.dtype if feature.kind == "integer" else None][index] = True
    return masks


def _convert_to_numbers(features: FeatureList, has_integer_cuts: np.ndarray) -> FeatureList:
    """Change the kind of the int64 and uint64 features without `has_integer_cuts` to "number"."""
    explicit = {index: features[index] for index in np.flatnonzero(has_integer_cuts).tolist()}
    for index, feature in features.explicit.items():
        is_converted = feature.kind == "integer" and "int" in feature.dtype
        explicit.setdefault(index, replace(feature, kind="number") if is_converted else feature)
    return replace(features, kind="number", explicit=explicit)
