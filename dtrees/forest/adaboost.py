"""AdaBoost: SAMME (Zhu et al., 2009) for classification and R2 (Drucker, 1997) for regression.

After each round, the driver broadcasts an update with which workers reweight their rows in place.
Rows are not resampled. Each update also divides the weights by their previous sum, so that the
decrease of the sum does not compound over the rounds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import numpy as np

from dtrees.binning.bin_layout import BinnedRows
from dtrees.data.matrix import take_rows
from dtrees.forest.bootstrap import BootstrapSampler
from dtrees.forest.level_wise_grower import LevelWiseGrower
from dtrees.forest.preparation import (
    PreparedData,
    TreeSpec,
    TreeTrainingConfig,
    prepare_training_data,
)
from dtrees.forest.target_quantization import open_weighted_rows
from dtrees.model.ensemble import Ensemble
from dtrees.model.tree import Tree
from dtrees.numerics.elementary import exp_array, log_array
from dtrees.numerics.summation import compute_exact_sum
from dtrees.training.context import TileContext, TrainingContext
from dtrees.training.tiles import Tile
from dtrees.tree.binned_tree import BinnedTree, prune_tree
from dtrees.tree.criteria import SUMS, WEIGHT
from dtrees.tree.histogram import TileArrays
from dtrees.tree.nodes import TreeConverter
from dtrees.tree.partitioner import UNSPLIT, SplitTable, find_leaves
from dtrees_cluster.protocol import WorkerGroup

#: The AdaBoost.R2 losses, as functions of the absolute error divided by the maximum error.
LOSSES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": np.asarray,
    "square": np.square,
    "exponential": lambda errors: 1 - exp_array(-errors),
}
#: Boosting stops below this sum of row weights, because the weights are about to underflow.
_MIN_TOTAL_WEIGHT = 1e-280
_MAX_TREE_PREDICTIONS_PER_CHUNK = 2**19


@dataclass(frozen=True)
class WeightedTree:
    """A tree with its estimator weight and its weighted training error."""

    tree: Tree
    estimator_weight: float
    error: float


@dataclass(frozen=True)
class _AdaBoostUpdate:
    """Multiplies each row's weight by exp(-estimator_weight * (1 - loss)) / total_weight.

    For a classifier, the loss is 1 if the row is misclassified and 0 otherwise.
    """

    split_table: SplitTable
    #: Each node's predicted class index or value.
    node_values: np.ndarray
    #: A key of LOSSES, or None for a classifier.
    loss: str | None = None
    #: The regression tree's maximum absolute error over the rows of positive weight.
    max_error: float = 1.0
    estimator_weight: float = 0.0
    total_weight: float = 1.0

    def predict_tile(self, context: TileContext, tile: Tile, arrays: TileArrays) -> np.ndarray:
        layout, leaf_indices = context.config.bin_mapper.layout, np.empty(tile.n_rows, np.uint32)
        binned = BinnedRows.view(arrays["bins"], layout, tile.n_rows)
        find_leaves(binned, layout, self.split_table, leaf_indices)
        return self.node_values.take(leaf_indices)

    def compute_losses(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        assert self.loss is not None
        return LOSSES[self.loss](np.minimum(np.abs(predictions - targets) / self.max_error, 1))

    def update_weights(self, context: TileContext, tile: Tile, arrays: TileArrays) -> None:
        predictions = self.predict_tile(context, tile, arrays)
        arrays["weights"] *= self.compute_weight_factors(predictions, arrays["targets"][0])

    def compute_weight_factors(self, predictions: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if self.loss is None:
            factors = exp_array([-self.estimator_weight, 0]) / self.total_weight
            return factors.take(predictions != targets)
        losses = self.compute_losses(predictions, targets)
        return exp_array(self.estimator_weight * (losses - 1)) / self.total_weight


@dataclass(frozen=True)
class _RegressionErrorStep:
    """Computes the maximum absolute error, or the total weighted loss if `is_max_error_known`."""

    update: _AdaBoostUpdate
    is_max_error_known: bool
    phase = "round"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> float | Fraction:
        def compute_error(tile: Tile) -> float | Fraction:
            with open_weighted_rows(context, tile) as arrays:
                predictions = self.update.predict_tile(context, tile, arrays)
                targets, weights = arrays["targets"][0], arrays.get("weights")
                if self.is_max_error_known:
                    losses = self.update.compute_losses(predictions, targets)
                    return compute_exact_sum(losses, weights)
                has_positive_weight = True if weights is None else weights > 0
                return np.abs(predictions - targets).max(initial=0, where=has_positive_weight)

        tiles, array_names = context.get_tiles(block_indices), ["bins", "targets", "weights"]
        initial: float | Fraction = 0
        return context.reduce_tiles(tiles, array_names, compute_error, self.merge, initial)

    def merge(self, first: float | Fraction, second: float | Fraction) -> float | Fraction:
        return first + second if self.is_max_error_known else max(first, second)


@dataclass(frozen=True)
class AdaBoostDriver:
    """Runs the boosting rounds, and reports phase names and each WeightedTree to the listener."""

    config: TreeTrainingConfig
    n_rounds: int
    learning_rate: float
    #: A key of LOSSES, or None for a classifier.
    loss: str | None
    seed: int

    def __call__(self, worker_group: WorkerGroup) -> PreparedData:
        prepared = prepare_training_data(worker_group, self.config, histogram_row_threshold=0)
        worker_group.notify_listener("boosting")
        self._run_rounds(worker_group, prepared)
        return prepared

    def _run_rounds(self, worker_group: WorkerGroup, prepared: PreparedData) -> None:
        bin_mapper, converter = prepared.bin_mapper, TreeConverter(prepared.bin_mapper)
        grower = LevelWiseGrower(worker_group, bin_mapper, prepared.memory_plan)
        # For a regressor this is 1, which gives the error limit (0.5) and the odds of AdaBoost.R2.
        n_other_classes = max(1, prepared.n_outputs - 1)
        for round_index in range(self.n_rounds):
            moments = prepared.compute_target_moments(worker_group)
            if round_index and moments.weight < _MIN_TOTAL_WEIGHT:
                break  # The weights underflowed, because of a very large learning_rate.
            scales = prepared.compute_scales(moments, uses_sample_weight_scale=round_index == 0)
            sampler = BootstrapSampler(seed=self.seed, tree_index=round_index)
            factory = prepared.create_spec_factory(moments, scales, None, self.loss is None)
            (spec,) = factory.create_specs(bin_mapper, [sampler])
            tree, _ = grower.grow_tree(spec, max_subtree_rows=0)
            tree = prune_tree(tree, spec.tree_params)
            if self.loss is None:
                update, error = _evaluate_classifier(tree, prepared.n_outputs)
            else:
                update, error = self._evaluate_regressor(worker_group, tree, spec, moments.weight)
            # Boosting stops at a tree with zero error, which is kept, or at a tree that is no
            # better than chance, which is discarded unless it is the first tree of a regressor.
            can_continue = 0 < error < n_other_classes / (n_other_classes + 1)
            if not can_continue and error and round_index:
                break
            if not can_continue and error and self.loss is None:
                raise ValueError(
                    "The first tree is no better than chance, so AdaBoost cannot start. Increase "
                    "max_depth, or add features that separate the classes."
                )
            estimator_weight = 1.0
            if can_continue:
                odds = (1 - error) / error * n_other_classes
                estimator_weight = self.learning_rate * float(log_array([odds])[0])
            model_tree = spec.convert_tree(tree, converter)
            worker_group.notify_listener(WeightedTree(model_tree, estimator_weight, error))
            if not can_continue:
                break
            update = replace(update, estimator_weight=estimator_weight)
            worker_group.broadcast(replace(update, total_weight=float(moments.weight)))

    def _evaluate_regressor(
        self,
        worker_group: WorkerGroup,
        tree: BinnedTree,
        spec: TreeSpec,
        total_weight: Fraction,
    ) -> tuple[_AdaBoostUpdate, float]:
        """Return the tree's weight update, and its weighted mean loss over the training rows."""
        node_sums = tree.sums[tree.nodes["sums_index"]]
        node_means = (
            node_sums[:, SUMS]
            / node_sums[:, WEIGHT]
            * spec.split_params.dequantization_factors[SUMS]
        )
        update = _AdaBoostUpdate(tree.to_split_table(), node_means, self.loss)
        max_error = float(worker_group.merge(_RegressionErrorStep(update, False)))
        # Treat a maximum error at the level of rounding error as an exact fit.
        if max_error <= 2.0**-40 * np.abs(node_means).max():
            return update, 0.0
        update = replace(update, max_error=max_error)
        return update, float(worker_group.merge(_RegressionErrorStep(update, True)) / total_weight)


def _evaluate_classifier(binned_tree: BinnedTree, n_classes: int) -> tuple[_AdaBoostUpdate, float]:
    """Return the tree's weight update, and the weighted fraction of rows that it misclassifies."""
    node_sums = binned_tree.sums[binned_tree.nodes["sums_index"]]
    class_sums, total_weight = node_sums[:, SUMS : SUMS + n_classes], int(node_sums[0, WEIGHT])
    correct_weight = int(class_sums[binned_tree.nodes["column"] == UNSPLIT].max(axis=1).sum())
    node_classes = class_sums.argmax(axis=1).astype(np.uint16)
    update = _AdaBoostUpdate(binned_tree.to_split_table(), node_classes)
    return update, (total_weight - correct_weight) / total_weight


def predict_weighted_medians(ensemble: Ensemble, X: Any, n_threads: int = 1) -> np.ndarray:
    """Return the (rows, 1) AdaBoost.R2 predictions: each row's weighted median over the trees.

    The estimator weights are stored in `ensemble.metadata["says"]`.
    """
    X = ensemble.row_encoder.align_columns(X)
    medians = np.empty((X.shape[0], 1))
    chunk_rows = max(1, _MAX_TREE_PREDICTIONS_PER_CHUNK // len(ensemble.trees))
    for start in range(0, len(medians), chunk_rows):
        rows = slice(start, start + chunk_rows)
        leaf_indices = ensemble.predict_leaves(take_rows(X, rows), n_threads)
        medians[rows, 0] = _compute_weighted_medians(ensemble, leaf_indices)
    return medians


def _compute_weighted_medians(ensemble: Ensemble, leaf_indices: np.ndarray) -> np.ndarray:
    trees_and_leaves = zip(ensemble.trees, leaf_indices.T, strict=True)
    predictions = np.column_stack(
        [tree.values[tree.child[nodes], 0] for tree, nodes in trees_and_leaves]
    )
    order, row_indices = np.argsort(predictions, axis=1, kind="stable"), np.arange(len(predictions))
    cumulative_weights = np.cumsum(np.array(ensemble.metadata["says"])[order], axis=1)
    median_ranks = (cumulative_weights >= cumulative_weights[:, -1:] / 2).argmax(axis=1)
    return predictions[row_indices, order[row_indices, median_ranks]]
