"""The base score, and the growth of each round's trees."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial

import numpy as np

from dtrees.binning.bin_mapper import BinMapper
from dtrees.boosting.aggregation import GradientAggregator
from dtrees.boosting.gradients import GradientStatistics
from dtrees.boosting.leaf_values import LeafSumsStep, compute_leaf_quantiles
from dtrees.boosting.margins import MarginUpdate
from dtrees.boosting.node_values import (
    average_children,
    compute_newton_values,
    drop_zero_gain_splits,
    enforce_monotonic_constraints,
    export_nodes,
    map_pruned_nodes,
    merge_symmetric_leaves,
    refit_nodes,
    smooth_paths,
)
from dtrees.boosting.sampling import adjust_penalties_for_sample
from dtrees.data.memory_planner import require_usable_bytes
from dtrees.losses.base import Loss
from dtrees.losses.pointwise import Huber, SquaredError
from dtrees.numerics.random import derive_salt
from dtrees.numerics.summation import compute_exact_sum
from dtrees.training.context import TrainingContext
from dtrees.training.tiles import Tile
from dtrees.tree.gradient_gain import (
    GRADIENT_NODE,
    Regularization,
)
from dtrees.tree.gradient_splitter import GradientSplitter
from dtrees.tree.histogram import HistogramStep
from dtrees.tree.histogram_cache import HistogramCache
from dtrees.tree.histogram_plan import HistogramMemoryPlan
from dtrees.tree.nodes import NodeTable
from dtrees.tree.partitioner import SplitTable, make_empty_splits
from dtrees.tree.symmetric_splitter import find_symmetric_splits
from dtrees_cluster.protocol import SumStep

_MAX_NEWTON_STEPS = 60
_NEWTON_TOLERANCE = 1e-6
#: The default Huber delta is this quantile of the nonzero absolute residuals, so 10% of those
#: residuals start in the linear region of the loss.
HUBER_QUANTILE = 0.9


@dataclass(frozen=True)
class RoundResult:
    """The trees and metrics of one round, as reported to the client process."""

    update: MarginUpdate
    #: `tree_indices`, `covers` and `gains` are (nodes,). The tree index of a pruned node is -1.
    tree_indices: np.ndarray
    covers: np.ndarray
    gains: np.ndarray
    #: Keyed by evaluation set, then by metric name.
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    #: Whether the next round's splits are chosen on a sample.
    samples_next_round: bool = False


@dataclass(eq=False)
class Booster:
    """Grows the trees of each round from the current margins. Runs in `BoostingDriver`."""

    aggregator: GradientAggregator
    bin_mapper: BinMapper
    #: The total training weight, with class weights, divided by `weight_unit` as in the tiles.
    total_weight: Fraction
    plan: HistogramMemoryPlan
    #: The divisor of the weights in the tiles: see `dtrees.boosting.units`.
    weight_unit: float
    #: The usable part of a worker's memory budget.
    usable_bytes: int

    def __post_init__(self) -> None:
        self.worker_group, self.params = self.aggregator.worker_group, self.aggregator.params
        self.n_outputs, self.n_trees = self.aggregator.n_outputs, self.aggregator.n_trees
        self.leaf_width, plan = self.aggregator.leaf_width, self.plan
        self._histogram_cache = HistogramCache(
            self.worker_group, self.bin_mapper.layout, plan.max_nodes_per_batch, plan.gather_limits
        )
        feature_signs = self.params.monotonic_constraints
        self._monotonic_signs = feature_signs[self.bin_mapper.feature_index_by_column]
        self._has_monotonic_constraints = self._monotonic_signs.any()

    @property
    def loss(self) -> Loss:
        return self.aggregator.loss

    def set_hessian_units(self, hessian_units: np.ndarray) -> None:
        """Scale each output's regularization by (outputs,) `hessian_units`.

        Must be called before `start_rounds`.
        """
        params, weight_unit = self.params, self.weight_unit
        leaf_penalties = [params.scale_penalties(unit, weight_unit) for unit in hessian_units]
        self._leaf_penalties = np.array(leaf_penalties)
        # With `newton=False`, the split search uses hessians of 1.
        first_order_penalties = [params.scale_penalties(1.0, weight_unit)] * self.n_outputs
        penalties = leaf_penalties if params.uses_newton_step else first_order_penalties
        self._split_penalties = np.array(penalties)
        if projector := self.aggregator.projector:
            penalties = [projector.adjust_penalties(penalties)]
        self._search_penalties = np.array(penalties)
        self._splitter = GradientSplitter(
            self.bin_mapper.layout,
            self._monotonic_signs,
            penalties,
            self.aggregator.extra_sums,
            self.plan.max_batch_bins,
        )

    def start_rounds(self, restored_rounds: Sequence[RoundResult]) -> None:
        """Prepare for `grow_round`, and broadcast the updates of a checkpoint's rounds."""
        aggregator = self.aggregator
        if not restored_rounds or restored_rounds[-1].samples_next_round:
            aggregator.start_sampling()
        for index, result in enumerate(restored_rounds):
            # The last restored round draws the next sample, at a scale from the round before it.
            if aggregator.next_sample and index == len(restored_rounds) - 2:
                aggregator.update_exponent_counts()
            if aggregator.next_sample and index == len(restored_rounds) - 1:
                aggregator.sum_all_rows(result.update.split_table, self.params.first_round + index)
            self.worker_group.broadcast(result.update)

    def grow_round(self, round_index: int) -> RoundResult:
        """Grow the trees of one round. The caller must broadcast the result's `update`."""
        params, cache = self.params, self._histogram_cache
        salt = derive_salt("paths", params.seed, round_index)
        node_table = NodeTable(self.n_trees, GRADIENT_NODE, salt)
        field_masks = params.grower.column_sampler.select_fields(node_table, self.bin_mapper)
        gradients, root_histograms = self._compute_gradients(round_index, field_masks)
        quantizer = gradients.quantizer
        # The plan assumes two channels per pair of sums, so twice as many packed histograms fit.
        cache.max_nodes_per_batch = self.plan.max_nodes_per_batch * 2 // quantizer.n_channels
        cache.reset_for_new_trees(node_table, gradients, root_histograms, field_masks)
        is_split = self._grow_trees(node_table)
        nodes, split_table = node_table.nodes, node_table.to_split_table()
        unshrunk_values = self._fit_values(node_table, split_table, is_split, gradients)
        values, tree_indices = np.empty(unshrunk_values.shape), np.empty(len(nodes), np.int32)
        covers, gains = np.empty(len(nodes)), np.empty(len(nodes))
        factors = float(params.learning_rate), float(self.weight_unit)
        ancestors = map_pruned_nodes(nodes, is_split)
        export_nodes(
            nodes, ancestors, unshrunk_values, factors, values, tree_indices, covers, gains
        )
        update, is_sampling = MarginUpdate(split_table, values), bool(self.aggregator.next_sample)
        return RoundResult(update, tree_indices, covers, gains, samples_next_round=is_sampling)

    def add_to_margins(self, values: np.ndarray) -> None:
        """Add (outputs,) `values` to the margins of all rows."""
        self.worker_group.broadcast(MarginUpdate.from_constant(values, self.leaf_width))

    def sum_derivatives(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (outputs,) sums of all rows' gradients, and of their hessians."""
        gradients = replace(self.aggregator.make_gradients(0), seed=0)
        roots = np.arange(self.n_trees)
        sums = self._sum_leaf_derivatives(gradients, self.aggregator.root_table, roots, roots)
        return sums[0].ravel(), sums[1].ravel()

    def compute_residual_quantile(
        self,
        quantile: float | tuple[float, ...],
        *,
        is_absolute: bool = False,
        should_skip_zeros: bool = False,
    ) -> np.ndarray:
        """Return the (outputs,) weighted `quantile` of the residuals of all training rows.

        If `is_absolute`, use absolute residuals. If `should_skip_zeros`, exclude residuals of 0.
        """
        leaf_indices = np.arange(self.n_outputs).reshape(self.leaf_width, -1)
        options = {"is_absolute": is_absolute, "should_skip_zeros": should_skip_zeros}
        return compute_leaf_quantiles(
            self.worker_group,
            self.aggregator.root_table,
            leaf_indices,
            np.asarray(quantile),
            float(self.total_weight),
            **options,
        )

    def _compute_gradients(
        self, round_index: int, field_masks: np.ndarray | None
    ) -> tuple[GradientStatistics, np.ndarray | None]:
        """Compute the round's gradients on the workers, and set the splitter's parameters for them.

        Return the gradients and the root histograms, which are built in the same pass. The
        histograms are None if they do not fit in one batch.
        """
        aggregator, roots = self.aggregator, np.arange(self.n_trees)
        fits_in_batch = len(roots) <= self.plan.max_nodes_per_batch and not self.plan.max_batch_bins

        def make_step(candidate: GradientStatistics) -> SumStep:
            has_scales = candidate.quantizer is not aggregator.placeholder_quantizer
            # A step without nodes only counts exponents.
            node_indices = roots if fits_in_batch and has_scales else roots[:0]
            tree_indices = node_indices.astype(np.int32)
            return HistogramStep(
                candidate,
                aggregator.root_table,
                node_indices,
                tree_indices,
                field_masks,
                self.plan.gather_limits,
            )

        gradients, root_histograms, counts = aggregator.sum_quantized(
            "tree", aggregator.make_sampled_gradients(round_index), make_step
        )
        penalties = self._search_penalties
        if aggregator.next_sample:
            penalties = adjust_penalties_for_sample(penalties, counts)
        # The rounds with random thresholds are evenly spaced.
        quantizer, fraction = gradients.quantizer, self.params.random_threshold_fraction
        uses_random_cuts = int((round_index + 1) * fraction) > round_index * fraction
        factors = 1 / quantizer.scales
        self._splitter.begin_round(factors, quantizer.n_channels, penalties, uses_random_cuts)
        return gradients, root_histograms if len(root_histograms) else None

    def _grow_trees(self, node_table: NodeTable) -> np.ndarray:
        grower, cache, splitter = self.params.grower, self._histogram_cache, self._splitter
        if grower.policy != "symmetric":
            return grower.grow_from_histograms(node_table, cache, splitter, self.bin_mapper)
        sample_columns = grower.column_sampler.make_mask_function(node_table, self.bin_mapper)
        search = partial(find_symmetric_splits, node_table, cache, splitter, sample_columns)
        return grower.grow_levels(node_table, search, splitter.initialize_children)

    def _fit_values(
        self,
        node_table: NodeTable,
        split_table: SplitTable,
        is_split: np.ndarray,
        gradients: GradientStatistics,
    ) -> np.ndarray:
        """Return the (leaf width, nodes) values before shrinkage, and prune `is_split` in place."""
        params, loss, nodes = self.params, self.loss, node_table.nodes
        if self.leaf_width > 1:
            self._check_vector_leaf_budget(len(nodes))
        values = nodes["value"][np.newaxis].repeat(self.leaf_width, axis=0)
        should_refit_leaves = loss.leaf_quantile is not None or not params.uses_newton_step
        if self.aggregator.next_sample or (self.leaf_width > 1 and loss.leaf_quantile is None):
            self._refit_on_all_rows(node_table, split_table, is_split, gradients, values)
        if should_refit_leaves:
            values = self._refit_leaves(node_table, split_table, is_split, gradients)
        if params.uses_default_max_delta_step and loss.default_max_delta_step < np.inf:
            values = values.clip(-loss.default_max_delta_step, loss.default_max_delta_step)
        if params.path_smoothing:
            relative_smoothing = params.path_smoothing / float(self.total_weight)
            smoothed_values = np.empty_like(values)
            smooth_paths(nodes, relative_smoothing, values, smoothed_values)
            values = smoothed_values
            self._enforce_monotonic_constraints(node_table, is_split, values)
        return values

    def _check_vector_leaf_budget(self, n_nodes: int) -> None:
        """If `n_nodes` exceed the budget, raise BudgetError with the need of the largest tree."""
        # A pair of sums for each thread, and for the total, its float copy and the values.
        node_bytes = 2 * 16 * self.leaf_width * (self.plan.n_threads + 4)
        if n_nodes * node_bytes > self.usable_bytes:
            # Leaf-wise growth also creates nodes that it prunes.
            grower = replace(self.params.grower, max_leaves=None)
            max_nodes = 2 * grower.compute_max_leaves(self.aggregator.n_rows)
            purpose = f"the vector leaves of up to {max_nodes:,} nodes, which max_depth limits"
            require_usable_bytes(self.usable_bytes, max_nodes * node_bytes, purpose)

    def _refit_on_all_rows(
        self,
        node_table: NodeTable,
        split_table: SplitTable,
        is_split: np.ndarray,
        gradients: GradientStatistics,
        values: np.ndarray,
    ) -> None:
        """Replace the estimates of the split search in `node_table`, `is_split` and `values`."""
        nodes, splits, penalties = node_table.nodes, node_table.splits, self._split_penalties
        result = self.aggregator.sum_all_rows(split_table, gradients.round_index)
        node_sums = result.gradients.dequantize_node_sums(result.sums, nodes["tree"])
        scores, is_symmetric = np.zeros(len(nodes)), self.params.grower.policy == "symmetric"
        compute_newton_values(nodes, splits, *node_sums, penalties, values, scores)
        refit_nodes(nodes, splits, is_split, node_sums[1], scores, penalties, is_symmetric)
        if is_symmetric:
            gammas = Regularization(*penalties[: self.n_trees].T).gamma
            merge_symmetric_leaves(node_table, values, gammas)
        self._enforce_monotonic_constraints(node_table, is_split, values)

    def _refit_leaves(
        self,
        node_table: NodeTable,
        split_table: SplitTable,
        is_split: np.ndarray,
        gradients: GradientStatistics,
    ) -> np.ndarray:
        """Return the nodes' values: residual quantiles, or Newton steps on the true hessians."""
        nodes, is_split = node_table.nodes, drop_zero_gain_splits(node_table, is_split)
        retained_ancestors = map_pruned_nodes(nodes, is_split)
        is_leaf = (retained_ancestors == np.arange(len(retained_ancestors))) & ~is_split
        leaf_indices = np.maximum(np.cumsum(is_leaf) - 1, 0)[retained_ancestors]
        leaves, rows = nodes[is_leaf], np.arange(self.leaf_width)[:, np.newaxis]
        if (quantile := self.loss.leaf_quantile) is not None:
            outputs = leaves["tree"] * self.leaf_width + rows
            leaf_values = compute_leaf_quantiles(
                self.worker_group,
                split_table,
                rows * len(leaves) + leaf_indices,
                np.broadcast_to(quantile, self.n_outputs)[outputs.ravel()],
                float(self.total_weight),
            ).reshape(outputs.shape)
        else:
            sums = self._sum_leaf_derivatives(gradients, split_table, leaf_indices, leaves["tree"])
            leaf_values, splits = np.empty_like(sums[0]), make_empty_splits(len(leaves))
            scores = np.zeros(len(leaves))
            compute_newton_values(leaves, splits, *sums, self._leaf_penalties, leaf_values, scores)
        max_step = self.params.penalties.max_delta_step
        values = leaf_values.clip(-max_step, max_step).take(leaf_indices, axis=1)
        average_children(nodes, node_table.splits, is_split, values)
        self._enforce_monotonic_constraints(node_table, is_split, values)
        return values.take(retained_ancestors, axis=1)

    def _enforce_monotonic_constraints(
        self, node_table: NodeTable, is_split: np.ndarray, values: np.ndarray
    ) -> None:
        if self._has_monotonic_constraints:
            nodes, splits = node_table.nodes, node_table.splits
            average_children(nodes, splits, is_split, values)
            enforce_monotonic_constraints(nodes, splits, self._monotonic_signs, values[0])

    def _sum_leaf_derivatives(
        self,
        gradients: GradientStatistics,
        split_table: SplitTable,
        leaf_indices: np.ndarray,
        tree_indices: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return (leaf width, leaves) sums of the gradients and of the true hessians.

        `leaf_indices` is (nodes,), and leaf i belongs to `tree_indices[i]`.
        """
        make_step = partial(LeafSumsStep, split_table=split_table)
        gradients, node_sums, _ = self.aggregator.sum_quantized(
            "leaf values", replace(gradients, uses_newton_step=True, sample=None), make_step
        )
        node_sums = node_sums.reshape(self.leaf_width, len(leaf_indices), -1)
        sums = np.zeros((self.leaf_width, len(tree_indices), node_sums.shape[2]), np.int64)
        np.add.at(sums.swapaxes(0, 1), leaf_indices, node_sums.swapaxes(0, 1))
        return gradients.dequantize_node_sums(sums, tree_indices)


@dataclass(frozen=True)
class TargetValidationStep:
    """Validates all targets for `loss`, and sums the weighted targets of the training rows."""

    loss: Loss
    n_targets: int
    phase = "bin"
    merge = staticmethod(operator.add)

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> np.ndarray:
        zeros = np.full(self.n_targets, Fraction(), object)

        def sum_targets(tile: Tile) -> np.ndarray:
            names = [name for name in ("targets", "weights") if name in tile.row_arrays]
            with context.store.open(tile.key, names) as arrays:
                targets, weights = arrays["targets"], arrays.get("weights")
                self.loss.validate_targets(targets)
                if tile.table_index:  # The tile belongs to an evaluation set.
                    return zeros
                return np.array([compute_exact_sum(target, weights) for target in targets], object)

        evaluation_tiles = context.get_tiles(block_indices, is_training=False)
        tiles = context.get_tiles(block_indices) + evaluation_tiles
        return context.reduce_tiles(tiles, ("targets", "weights"), sum_targets, self.merge, zeros)


def initialize_margins(
    booster: Booster, target_means: np.ndarray, has_base_margins: bool
) -> np.ndarray:
    """Compute the (outputs,) base score, add it to every row's margins, and return it.

    Huber and quantile-based losses use a quantile of the residuals. Other losses use
    `Loss.compute_base_score`, or Newton's method if that returns None or if `has_base_margins`.
    """
    loss, base_score = booster.loss, booster.loss.compute_base_score(target_means)
    if isinstance(loss, Huber) or loss.leaf_quantile is not None:
        quantile = 0.5 if loss.leaf_quantile is None else loss.leaf_quantile
        base_score = booster.compute_residual_quantile(quantile)
    elif base_score is None or has_base_margins:
        return _search_base_score(booster)
    booster.add_to_margins(base_score)
    return base_score


def compute_huber_delta(booster: Booster) -> float | tuple[float, ...]:
    """Return each target's delta: a quantile of its nonzero absolute residuals."""
    quantiles = booster.compute_residual_quantile(
        HUBER_QUANTILE, is_absolute=True, should_skip_zeros=True
    )
    # A constant target has no nonzero residual, so its delta is arbitrary.
    deltas = np.where(quantiles > 0, quantiles, 1.0).tolist()
    return deltas[0] if len(deltas) == 1 else tuple(deltas)


def _search_base_score(booster: Booster) -> np.ndarray:
    """Find the base score by Newton steps within a trust region, updating the margins.

    After each step, `radius` is increased to at least twice the step size. If the step
    overshoots the minimum, `radius` is instead reduced to half the step size.
    """
    base_score = step = np.zeros(1)
    radius = np.full(1, np.inf if isinstance(booster.loss, SquaredError) else 1.0)
    for _ in range(_MAX_NEWTON_STEPS):
        gradient, hessian = booster.sum_derivatives()
        radius = np.where(gradient * step > 0, np.abs(step) / 2, radius)
        with np.errstate(divide="ignore", invalid="ignore"):
            step = np.clip(np.where(gradient == 0, 0, -gradient / hessian), -radius, radius)
        booster.add_to_margins(step)
        base_score = base_score + step
        if (np.abs(step) <= _NEWTON_TOLERANCE * np.maximum(np.abs(base_score), 1)).all():
            break
        radius = np.maximum(radius, 2 * np.abs(step))
    return base_score
