"""The setup that single trees, forests and AdaBoost share.

The setup determines the classes, fits the bins, plans memory, and creates each tree's sampler
and TreeSpec.
"""

import operator
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtrees.binning.bin_mapper import BinMapper, BinningConfig
from dtrees.forest.bootstrap import (
    BootstrapSampler,
    WeightedBootstrapSampler,
    WeightNormalizer,
    WeightRangeStep,
    round_significands,
)
from dtrees.forest.memory_plan import ForestMemoryPlan
from dtrees.forest.target_quantization import (
    TargetMoments,
    TargetMomentsStep,
    TargetQuantizer,
    open_weighted_rows,
)
from dtrees.model.tree import Tree
from dtrees.numerics.elementary import exp_array, log_array
from dtrees.numerics.random import derive_salt, hash_array
from dtrees.numerics.summation import compute_exact_sum
from dtrees.training.context import TrainingContext
from dtrees.training.data_statistics import DataStatistics
from dtrees.training.labels import ClassInfo
from dtrees.training.preparation import BinningStep, fit_bin_mapper, summarize_targets
from dtrees.training.tiles import Tile
from dtrees.tree.binned_tree import BinnedTree
from dtrees.tree.criteria import (
    LN_2,
    ChannelScales,
    ImpuritySplitParams,
    ImpuritySplitWorkspace,
    TreeParams,
)
from dtrees.tree.nodes import TreeConverter
from dtrees.tree.partitioner import UNSPLIT
from dtrees_cluster.protocol import WorkerGroup

#: The number of significand bits that `_WeightHistogramStep` keeps. The relative rounding error is
#: at most 0.4%.
_WEIGHT_HISTOGRAM_BITS = 7
#: Bounds the bisection of log(draw_rate), so that exp() stays finite in float64.
_MAX_LOG_DRAW_RATE = 700.0
_BISECTION_STEPS = 30


@dataclass(frozen=True)
class TreeSpec:
    """All parameters that determine one tree, independent of the grower and the worker."""

    tree_params: TreeParams
    split_params: ImpuritySplitParams
    quantizer: TargetQuantizer
    #: The binned column of each candidate feature, or UNSPLIT for a constant feature.
    candidates: np.ndarray
    #: Seeds the random choices of the tree's nodes.
    salt: int
    uses_hard_voting: bool

    def convert_tree(self, tree: BinnedTree, converter: TreeConverter) -> Tree:
        return tree.to_tree(converter, self.split_params, self.uses_hard_voting)

    def create_split_workspace(self) -> ImpuritySplitWorkspace:
        return ImpuritySplitWorkspace.from_params(self.split_params, self.candidates)


@dataclass(frozen=True)
class TreeSpecFactory:
    """The parameters that trees share. Unlike a spec, it has no array per column to send."""

    tree_params: TreeParams
    scales: ChannelScales
    n_rows: int
    total_weight: float
    #: The number of random candidate features per tree, or None for all.
    features_per_tree: int | None = None
    uses_hard_voting: bool = False

    def create_specs(
        self, bin_mapper: BinMapper, samplers: Sequence[BootstrapSampler]
    ) -> Iterator[TreeSpec]:
        """Yield a spec for each of `samplers`, which must have the same `fraction`."""
        bag_weight = self.total_weight * samplers[0].fraction
        split_params = self.tree_params.make_split_params(
            bin_mapper.layout, self.scales, self.n_rows, bag_weight
        )
        n_features, features_by_column = (
            len(bin_mapper.features),
            bin_mapper.feature_index_by_column,
        )
        all_candidates = np.full(n_features, UNSPLIT, np.int32)
        all_candidates[features_by_column] = np.arange(len(features_by_column))
        for sampler in samplers:
            candidates = all_candidates
            if self.features_per_tree is not None and self.features_per_tree < n_features:
                salt = derive_salt("features", sampler.seed, sampler.tree_index)
                hashes = hash_array(np.arange(n_features, dtype=np.uint64), salt)
                candidates = candidates[np.argsort(hashes)[: self.features_per_tree]]
            yield TreeSpec(
                self.tree_params,
                split_params,
                TargetQuantizer(self.scales, sampler),
                candidates,
                derive_salt("nodes", sampler.seed, sampler.tree_index),
                self.uses_hard_voting,
            )


@dataclass(frozen=True)
class TreeTrainingConfig:
    """The learning task and the parameters of its trees."""

    binning: BinningConfig
    tree_params: TreeParams
    #: The number of regression targets, or 0 for a classifier.
    n_targets: int
    class_weight: Mapping[Any, float] | str | None = None
    #: The classes of the previous model, for a warm start.
    classes: Sequence[Any] | None = None
    #: Whether to normalize the row weights and draw bags by weight. False for unweighted rows.
    should_normalize_weights: bool = False


@dataclass(frozen=True)
class PreparedData:
    """The result of `prepare_training_data`."""

    config: TreeTrainingConfig
    n_rows: int
    classes: ClassInfo | None
    bin_mapper: BinMapper
    memory_plan: ForestMemoryPlan
    normalizer: WeightNormalizer | None

    @property
    def n_outputs(self) -> int:
        return self.config.n_targets if self.classes is None else len(self.classes.labels)

    def compute_target_moments(
        self, worker_group: WorkerGroup, fraction: float | None = None
    ) -> TargetMoments:
        is_poisson = self.config.tree_params.criterion == "poisson"
        moments = worker_group.merge(TargetMomentsStep(is_poisson, fraction))
        assert moments is not None
        if is_poisson and not all(moments.sums):
            raise ValueError(
                "criterion='poisson' needs a positive value in each target of y, but a target has "
                "a weighted sum of 0. Use criterion='squared_error'."
            )
        return moments

    def compute_scales(
        self, moments: TargetMoments, uses_sample_weight_scale: bool = True
    ) -> ChannelScales:
        """Return the factors that quantize the weights and targets.

        If `uses_sample_weight_scale`, node weights and gains have the scale of `sample_weight`.
        Otherwise, they have the scale of the normalized weights.
        """
        weight_unit = self.normalizer.unit if self.normalizer and uses_sample_weight_scale else 1.0
        return moments.compute_scales(None if self.classes is None else self.n_outputs, weight_unit)

    def create_spec_factory(
        self,
        moments: TargetMoments,
        scales: ChannelScales,
        features_per_tree: int | None = None,
        uses_hard_voting: bool = False,
    ) -> TreeSpecFactory:
        tree_params, total_weight = self.config.tree_params, float(moments.weight)
        return TreeSpecFactory(
            tree_params, scales, self.n_rows, total_weight, features_per_tree, uses_hard_voting
        )

    def compute_root_impurity(self, moments: TargetMoments) -> float:
        """Return the impurity of all rows, in the units of the trees' gains."""
        criterion = self.config.tree_params.criterion
        if self.classes is not None:
            fractions = self.classes.fractions[self.classes.fractions > 0]
            is_gini = criterion in ("gini", "goodness")
            class_impurities = 1 - fractions if is_gini else -log_array(fractions) / LN_2
            return float(sum(fractions * class_impurities))
        means = moments.sums / moments.weight
        if criterion == "poisson":
            y_log_y_means = moments.y_log_y_sums / moments.weight
            return float((y_log_y_means - means * log_array(means)).mean())
        return max(0.0, float((moments.squared_sums / moments.weight - means * means).mean()))


def summarize_rows(
    worker_group: WorkerGroup, config: TreeTrainingConfig
) -> tuple[DataStatistics, ClassInfo | None, WeightNormalizer | None]:
    """Validate the targets and weights, and return the statistics, classes and normalizer."""
    statistics, classes = summarize_targets(
        worker_group, not config.n_targets, config.class_weight, config.classes
    )
    normalizer = (
        worker_group.merge(WeightRangeStep(classes)) if config.should_normalize_weights else None
    )
    return statistics, classes, normalizer


def prepare_training_data(
    worker_group: WorkerGroup, config: TreeTrainingConfig, histogram_row_threshold: float
) -> PreparedData:
    """Determine the classes, fit the bins, plan memory, and broadcast the results to workers.

    See `ForestMemoryPlan.from_statistics` for `histogram_row_threshold`.
    """
    is_classifier = not config.n_targets
    statistics, classes, normalizer = summarize_rows(worker_group, config)
    n_outputs = len(classes.labels) if classes else config.n_targets
    bin_mapper = fit_bin_mapper(worker_group, config.binning, statistics, classes, n_outputs)
    plan = ForestMemoryPlan.from_statistics(
        statistics,
        bin_mapper,
        config.tree_params,
        is_classifier,
        n_outputs,
        worker_group.is_on_scheduler,
        histogram_row_threshold,
    )
    worker_group.broadcast(plan.histogram_plan.create_config(bin_mapper, classes))
    if normalizer:
        worker_group.broadcast(normalizer)
    worker_group.notify_listener("binning")
    worker_group.sum(BinningStep())
    return PreparedData(config, statistics.n_rows, classes, bin_mapper, plan, normalizer)


def create_bootstrap_sampler(
    worker_group: WorkerGroup,
    prepared: PreparedData,
    moments: TargetMoments,
    max_samples: int | float,
    bootstrap: bool,
) -> BootstrapSampler:
    """Return the sampler for all trees, without its seed and tree index.

    A float `max_samples` is a fraction of the rows that have a positive weight.
    """
    if max_samples > prepared.n_rows:
        raise ValueError(
            f"max_samples is {max_samples:,}, but there are {prepared.n_rows:,} rows. "
            f"Set max_samples to at most {prepared.n_rows:,}."
        )
    normalizer = prepared.normalizer
    n_eligible_rows = normalizer.n_positive if normalizer else prepared.n_rows
    fraction = max_samples if isinstance(max_samples, float) else max_samples / n_eligible_rows
    fraction = max(fraction, 1 / n_eligible_rows)
    if fraction >= 1 and not bootstrap:
        return BootstrapSampler()
    if normalizer is None or (normalizer.is_constant and fraction <= 1):
        return BootstrapSampler(fraction, bootstrap)
    bag_size = fraction * n_eligible_rows
    draws_per_weight = bag_size / float(moments.weight)
    if bootstrap:
        return WeightedBootstrapSampler(draws_per_weight, True, draw_rate=draws_per_weight)
    draw_rate = _solve_draw_rate(worker_group.merge(_WeightHistogramStep()), bag_size)
    return WeightedBootstrapSampler(draws_per_weight, False, draw_rate=draw_rate)


def _solve_draw_rate(weight_histogram: Counter[float], bag_size: float) -> float:
    """Find the rate at which inclusion probabilities 1 - exp(-rate * weight) sum to `bag_size`."""
    weights, counts = np.array(list(weight_histogram.items())).T
    low, high = -_MAX_LOG_DRAW_RATE, _MAX_LOG_DRAW_RATE
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        expected_bag_size = compute_exact_sum(1 - exp_array(-exp_array([middle]) * weights), counts)
        low, high = (middle, high) if expected_bag_size < bag_size else (low, middle)
    return float(exp_array([high])[0])


@dataclass(frozen=True)
class _WeightHistogramStep:
    """Counts the rows by normalized weight, rounded to `_WEIGHT_HISTOGRAM_BITS` bits."""

    phase = "round"
    merge = staticmethod(operator.add)

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> Counter[float]:
        def count_weights(tile: Tile) -> Counter[float]:
            with open_weighted_rows(context, tile) as arrays:
                weights = round_significands(arrays["weights"], _WEIGHT_HISTOGRAM_BITS)
            values, counts = np.unique(weights, return_counts=True)
            return Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))

        tiles = context.get_tiles(block_indices)
        return context.reduce_tiles(tiles, ["weights"], count_weights, self.merge, Counter())
