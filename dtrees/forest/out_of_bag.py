"""Out-of-bag scores and predictions, and the validation of stored bags for a warm start.

A tree's bag depends on the positions and weights of the training rows, which a model does not
store. To verify that a warm start has the same rows, each bag is drawn again and its row weights
are summed per leaf. A checksum of these sums must equal the checksum of the tree's leaf weights.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dtrees.data.blocks import RowBatch
from dtrees.data.matrix import take_rows
from dtrees.forest.bootstrap import BootstrapSampler, WeightedBootstrapSampler, WeightNormalizer
from dtrees.forest.forest_exchange import merge_with_forest
from dtrees.forest.preparation import TreeTrainingConfig, summarize_rows
from dtrees.metrics.base import PredictionBatch, WeightedSums, compute_weighted_mean
from dtrees.metrics.pointwise import compute_r2, sum_moments
from dtrees.model.ensemble import Ensemble
from dtrees.model.tree import Tree
from dtrees.numerics.random import compute_row_keys, derive_salt, hash_array
from dtrees.numerics.summation import compute_exact_sum
from dtrees.training.context import TrainingContext
from dtrees.training.labels import ClassInfo, read_combined_weights, read_targets
from dtrees_cluster.cancellation import raise_if_cancelled
from dtrees_cluster.protocol import WorkerGroup

#: Leaf indices and predictions use at most 1/8 of the usable memory budget.
_MEMORY_BUDGET_DIVISOR = 8
#: Rows are stratified by their expected draw count, with these boundaries. A row with a higher
#: expected count is out of bag less often, so the score reweights each stratum to avoid
#: underrepresenting such rows.
_STRATUM_EDGES = (2, 4, 8, 16)
#: The score is NaN unless the strata that contain a row with an out-of-bag prediction account for
#: this fraction of the total weight.
_MIN_SCORED_FRACTION = 0.9

#: The relative tolerance allows for the rounding of leaf weights, which are stored as float32.
_CHECKSUM_TOLERANCE = 2.0**-22


class OutOfBagResult(NamedTuple):
    #: An object array with, per stratum, the metric's WeightedSums over the predicted rows.
    stratum_sums: np.ndarray
    #: An object array with, per stratum, the total `sample_weight` of all rows as a Fraction.
    stratum_weights: np.ndarray
    #: Pairs of row ids and (rows, outputs) predictions. Empty unless `should_keep_predictions` is
    #: true.
    prediction_batches: list[tuple[np.ndarray, np.ndarray]]

    def compute_score(self, is_classifier: bool) -> float:
        """Return the accuracy or mean R² of the rows that have an out-of-bag prediction.

        The sums of each stratum are rescaled to the total weight of all its rows. See
        `_MIN_SCORED_FRACTION` for when the score is NaN.
        """
        scaled_sums = [
            WeightedSums(weight, tuple(total * weight / sums.weight for total in sums.totals))
            for sums, weight in zip(self.stratum_sums, self.stratum_weights, strict=True)
            if sums.weight
        ]
        scored_weight = sum(sums.weight for sums in scaled_sums)
        if scored_weight / self.stratum_weights.sum() < _MIN_SCORED_FRACTION:
            return math.nan
        merged_sums = functools.reduce(operator.add, scaled_sums)
        return compute_weighted_mean(merged_sums) if is_classifier else compute_r2(merged_sums)

    def concatenate_predictions(self) -> np.ndarray:
        row_ids, predictions = map(np.concatenate, zip(*self.prediction_batches, strict=True))
        return predictions[np.argsort(row_ids)]


@dataclass(frozen=True)
class OutOfBagStep:
    """A `ForestStep` that scores the forest on out-of-bag rows."""

    samplers: Sequence[BootstrapSampler]
    classes: ClassInfo | None
    normalizer: WeightNormalizer | None
    should_keep_predictions: bool

    def run_driver(self, forest: Ensemble, worker_group: WorkerGroup) -> OutOfBagResult:
        return merge_with_forest(worker_group, self, forest)

    def run(
        self, context: TrainingContext, block_indices: Sequence[int], forest: Ensemble
    ) -> OutOfBagResult:
        def score_block(block_index: int) -> OutOfBagResult:
            rows = context.read_block(block_index, range(len(forest.features)))
            weights = _read_draw_weights(rows, self.classes, self.normalizer)
            keys, means = compute_row_keys(rows.ids), np.zeros((len(rows.ids), forest.n_outputs))
            for batch, leaf_indices in iterate_leaves(context, forest, rows):
                prediction_sums, tree_counts = means[batch], np.zeros((len(leaf_indices), 1))
                for tree, sampler, node_indices in zip(
                    forest.trees, self.samplers, leaf_indices.T, strict=True
                ):
                    raise_if_cancelled()
                    draw_counts, _ = sampler.draw_rows(keys[batch], weights[batch])
                    oob_indices = np.flatnonzero(draw_counts == 0)
                    prediction_sums[oob_indices] += tree.values[
                        tree.child[node_indices[oob_indices]]
                    ]
                    tree_counts[oob_indices] += 1
                # `prediction_sums` is a view of `means`. A row that is in every bag becomes NaN.
                prediction_sums /= np.where(tree_counts, tree_counts, np.nan)
            batches = [(rows.ids, means)] if self.should_keep_predictions else []
            return OutOfBagResult(*self._summarize_strata(rows, means, weights), batches)

        return context.reduce_blocks(block_indices, score_block, self.merge)

    def merge(self, first: OutOfBagResult, second: OutOfBagResult) -> OutOfBagResult:
        return OutOfBagResult(*map(operator.add, first, second, strict=True))

    def _summarize_strata(
        self, rows: RowBatch, predictions: np.ndarray, draw_weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `stratum_sums` and `stratum_weights` for the (rows, outputs) `predictions`."""
        sampler, weights = self.samplers[-1], read_combined_weights(rows)
        strata, n_strata = np.zeros(len(predictions), np.intp), 1
        if isinstance(sampler, WeightedBootstrapSampler):
            strata = np.digitize(draw_weights * sampler.draw_rate, _STRATUM_EDGES)
            n_strata += len(_STRATUM_EDGES)
        targets, stratum_sums, stratum_weights = read_targets(rows, self.classes), [], []
        summarize_batch = sum_moments if self.classes is None else _sum_correct_weights
        for stratum in range(n_strata):
            is_scored = (strata == stratum) & ~np.isnan(predictions[:, 0])
            batch = PredictionBatch(
                targets[:, is_scored], predictions[is_scored].T, "identity", weights[is_scored]
            )
            stratum_sums.append(summarize_batch(batch))
            stratum_weights.append(compute_exact_sum(weights[strata == stratum]))
        return np.array(stratum_sums, object), np.array(stratum_weights, object)


def _read_draw_weights(
    rows: RowBatch, classes: ClassInfo | None, normalizer: WeightNormalizer | None
) -> np.ndarray:
    """Return `sample_weight` times `class_weight`, normalized if `normalizer` is not None."""
    weights = read_combined_weights(rows, classes)
    return normalizer.normalize_weights(weights) if normalizer else weights


def iterate_leaves(
    context: TrainingContext, forest: Ensemble, rows: RowBatch
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield slices of `rows` that fit the memory budget, with their (rows, trees) leaf indices."""
    row_bytes = 4 * len(forest.trees) + 16 * forest.n_outputs
    bytes_per_thread = context.usable_bytes // _MEMORY_BUDGET_DIVISOR // context.n_threads
    batch_size = max(1, bytes_per_thread // row_bytes)
    for start in range(0, len(rows.ids), batch_size):
        batch = slice(start, start + batch_size)
        yield batch, forest.predict_leaves(take_rows(rows.features, batch))


def _sum_correct_weights(batch: PredictionBatch) -> WeightedSums:
    is_correct = batch.targets[0] == batch.margins.argmax(axis=0)
    return WeightedSums(batch.total_weight, (compute_exact_sum(is_correct, batch.weights),))


@dataclass(frozen=True)
class LeafChecksumStep:
    """A `ForestStep` that redraws the bag of each tree.

    The result has shape (trees, 2), and contains the `_compute_leaf_checksum` of each bag.
    """

    config: TreeTrainingConfig
    samplers: Sequence[BootstrapSampler]
    classes: ClassInfo | None = None
    normalizer: WeightNormalizer | None = None
    merge = staticmethod(operator.add)

    def run_driver(self, forest: Ensemble, worker_group: WorkerGroup) -> np.ndarray:
        _, classes, normalizer = summarize_rows(worker_group, self.config)
        return merge_with_forest(
            worker_group, replace(self, classes=classes, normalizer=normalizer), forest
        )

    def run(
        self, context: TrainingContext, block_indices: Sequence[int], forest: Ensemble
    ) -> np.ndarray:
        checksums = np.zeros((context.n_threads, len(self.samplers), 2))

        def process_block(block_index: int, thread_index: int) -> None:
            rows = context.read_block(block_index, range(len(self.config.binning.features)))
            weights = _read_draw_weights(rows, self.classes, self.normalizer)
            keys = compute_row_keys(rows.ids)
            for batch, leaf_indices in iterate_leaves(context, forest, rows):
                for tree_index, sampler in enumerate(self.samplers):
                    raise_if_cancelled()
                    counts, multipliers = sampler.draw_rows(keys[batch], weights[batch])
                    checksum = _compute_leaf_checksum(
                        leaf_indices[:, tree_index], counts * multipliers
                    )
                    checksums[thread_index, tree_index] += checksum

        context.for_each_block(block_indices, process_block)
        return checksums.sum(axis=0)


def validate_checksums(trees: Sequence[Tree], checksums: np.ndarray) -> None:
    """Raise ValueError unless the checksum of each tree's leaf weights matches `checksums`.

    The ratios of hash sum to total weight are compared, so the scale of the weights may differ.
    """
    for index, (tree, (hash_sum, weight)) in enumerate(zip(trees, checksums, strict=True)):
        leaf_indices = np.flatnonzero(tree.feature < 0)
        expected_sum, expected_weight = _compute_leaf_checksum(
            leaf_indices, tree.weight[leaf_indices].astype(np.float64)
        )
        difference = abs(hash_sum * expected_weight - expected_sum * weight)
        # A single-leaf tree is skipped, because it may result from an empty bag, in which case its
        # leaf was fitted on all rows.
        if (
            len(leaf_indices) > 1
            and not difference < _CHECKSUM_TOLERANCE * weight * expected_weight
        ):
            raise ValueError(
                f"Out-of-bag results with warm_start=True require the original training rows, but "
                f"tree {index} was fitted on different rows, in a different order, or with a "
                "different sample_weight or class_weight. Pass the original rows and weights, set "
                "oob_score=False and oob_predictions=False, or refit with warm_start=False."
            )


def _compute_leaf_checksum(leaf_indices: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the weighted sum of a hash in [0, 1] of each leaf index, and the total weight."""
    leaf_hashes = hash_array(leaf_indices.astype(np.uint64), derive_salt("leaf")) * 2.0**-64
    return (leaf_hashes * weights).sum(), weights.sum()
