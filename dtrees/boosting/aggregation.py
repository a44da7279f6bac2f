"""The driver's side of the steps that sum gradients: which rows they sum, and at which scale."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dtrees.boosting.gradients import GradientStatistics
from dtrees.boosting.leaf_values import LeafSumsStep, OutputExponentsStep
from dtrees.boosting.params import BoostingParams
from dtrees.boosting.projection import GradientProjector
from dtrees.boosting.quantization import N_EXPONENTS, GradientQuantizer
from dtrees.boosting.sample_tiles import SampleSpec
from dtrees.boosting.sampling import RowSampler, SamplingPlan, SplitSampler, sum_squared_magnitudes
from dtrees.losses.base import Loss
from dtrees.tree.extra_sums import ExtraSums
from dtrees.tree.partitioner import SplitTable
from dtrees_cluster.protocol import SumStep, WorkerGroup

_MAX_FLOAT32_EXPONENT = 126


class QuantizedSums(NamedTuple):
    #: The gradients that were summed, with their quantizer.
    gradients: GradientStatistics
    sums: np.ndarray
    #: (trees, 2, N_EXPONENTS), over the rows that were summed.
    exponent_counts: np.ndarray


@dataclass(eq=False)
class GradientAggregator:
    """Runs the steps that sum quantized derivatives, and plans the sample of each round."""

    worker_group: WorkerGroup
    params: BoostingParams
    loss: Loss
    n_outputs: int
    n_rows: int
    sampling_plan: SamplingPlan
    #: None unless each round grows one tree with vector leaves.
    projector: GradientProjector | None
    extra_sums: ExtraSums

    def __post_init__(self) -> None:
        self.n_trees = 1 if self.projector else self.n_outputs
        self.leaf_width = self.n_outputs // self.n_trees
        self.root_table = SplitTable.from_roots(self.n_trees)
        self.placeholder_quantizer = GradientQuantizer.make_placeholder(self.n_trees)
        #: The sample for the upcoming split search, or None if splits are not sampled.
        #: `sum_all_rows` replaces it.
        self.next_sample: SampleSpec | None = None
        self._previous_quantizers: dict[str, GradientQuantizer] = {}

    def equalize_outputs(self) -> None:
        """Scale the outputs in the projections by the inverse of their gradients' magnitudes."""
        assert self.projector is not None
        counts = self.worker_group.sum(OutputExponentsStep(self.loss, self.n_outputs))
        counts = counts.reshape(-1, 2, N_EXPONENTS)[:, 0]
        squares, has_gradients = sum_squared_magnitudes(counts), counts[:, 1:].any(axis=1)
        exponents = np.frexp(squares.max() / squares)[1] // 2 * has_gradients
        exponents = exponents.clip(max=_MAX_FLOAT32_EXPONENT)
        self.projector = replace(self.projector, scale_exponents=tuple(exponents.tolist()))

    def start_sampling(self) -> None:
        """Plan the first round's sample, if the fit samples splits. The margins must be final."""
        if self.sampling_plan.split_sample_size:
            self._initial_counts = self.update_exponent_counts()
            self.next_sample = self._plan_split_sample(self.params.first_round)

    def update_exponent_counts(self) -> np.ndarray:
        """Count the exponents of all rows' derivatives, which determine the next sample's scale."""
        gradients = replace(self.make_gradients(0), should_count_exponents=True)
        sums = self.worker_group.sum(LeafSumsStep(gradients, self.root_table))
        self._latest_counts = _get_exponent_counts(sums, gradients)
        return self._latest_counts

    def make_gradients(self, round_index: int) -> GradientStatistics:
        """Return the gradients of all rows, with the placeholder quantizer."""
        params, quantizer = self.params, self.placeholder_quantizer
        return GradientStatistics(
            self.loss,
            quantizer,
            RowSampler(),
            params.uses_newton_step,
            params.seed,
            round_index,
            self.projector,
            self.extra_sums,
        )

    def make_sampled_gradients(self, round_index: int) -> GradientStatistics:
        """Return the gradients of the rows on which the round's splits are chosen."""
        params, gradients = self.params, self.make_gradients(round_index)
        if self.next_sample:
            return replace(gradients, sample=self.next_sample)
        if params.subsample == 1:
            return gradients
        sampler = RowSampler(params.subsample)
        if params.uses_gradient_sampling:
            counts = self.update_exponent_counts()
            sampler = RowSampler.from_exponent_counts(params.subsample, counts)
        if self.sampling_plan.copies_subsample:
            gradients = replace(gradients, sample=self._make_sample(round_index, sampler))
        return replace(gradients, sampler=sampler)

    def sum_all_rows(self, split_table: SplitTable, round_index: int) -> QuantizedSums:
        """Sum all rows by node. If this round is sampled, also draw the next round's sample."""
        gradients = self.make_gradients(round_index)
        if not self.next_sample:
            make_step = partial(LeafSumsStep, split_table=split_table)
            return self.sum_quantized("all rows", gradients, make_step)
        sample = self._plan_split_sample(round_index + 1)
        if "all rows" not in self._previous_quantizers:
            quantizer = self._choose_quantizer("all rows", gradients, self._latest_counts)
            self._previous_quantizers["all rows"] = quantizer
        make_step = partial(LeafSumsStep, split_table=split_table, next_sample=sample)
        result = self.sum_quantized("all rows", gradients, make_step)
        self._latest_counts = result.exponent_counts
        self.next_sample = sample and replace(sample, n_deferred_updates=1)
        return result

    def sum_quantized(
        self,
        cache_key: str,
        gradients: GradientStatistics,
        make_step: Callable[[GradientStatistics], SumStep],
    ) -> QuantizedSums:
        """Run `make_step(gradients)` with the quantizer that suits the gradients.

        The quantizer depends on the exponent counts of the gradients, but rarely changes between
        rounds. The step therefore runs with the previous quantizer for `cache_key` while it counts
        exponents, and is repeated if the counts select a different quantizer.
        """
        quantizer = self._previous_quantizers.get(cache_key, self.placeholder_quantizer)
        while True:
            candidate = replace(gradients, quantizer=quantizer, should_count_exponents=True)
            sums = self.worker_group.sum(make_step(candidate))
            counts = _get_exponent_counts(sums, candidate)
            quantizer = self._choose_quantizer(cache_key, gradients, counts)
            if quantizer == candidate.quantizer:
                # The previous object has cached its scales.
                self._previous_quantizers[cache_key] = candidate.quantizer
                gradients = replace(candidate, should_count_exponents=False)
                return QuantizedSums(gradients, sums[: -candidate.n_extra_sums], counts)

    def _choose_quantizer(
        self, cache_key: str, gradients: GradientStatistics, counts: np.ndarray
    ) -> GradientQuantizer:
        n_rows, n_counted_rows = self.n_rows, int(counts[0, 0].sum())
        if (self.next_sample or self.projector) and cache_key != "tree":
            # Leaf sums are cheap in any format, and the int64 scales change least often.
            return GradientQuantizer.from_exponent_counts(counts, n_rows, None)
        if self.next_sample:
            n_rows = n_counted_rows
        elif n_counted_rows < n_rows:
            # The rows outside a copied subsample count as zeros, as they do without the copy.
            counts = counts.copy()
            counts[..., 0] += n_rows - n_counted_rows
        # The values of vector leaves do not come from the histograms.
        max_underflow_fraction = 1.0 if self.projector else self.loss.max_underflow_fraction
        if self.params.has_weights or self.params.class_weight is not None:
            # A weighted derivative may underflow because its weight is small, even if the row's
            # error is large, so use the strict default of the base class.
            max_underflow_fraction = Loss.max_underflow_fraction
        return GradientQuantizer.from_exponent_counts(counts, n_rows, max_underflow_fraction)

    def _plan_split_sample(self, round_index: int) -> SampleSpec | None:
        params, counts = self.params, self._latest_counts
        size = self.sampling_plan.compute_sample_size(
            round_index * params.learning_rate, self._initial_counts, counts
        )
        if size is None:
            return None
        # A gradient-based `subsample` needs no sampler, because this sample is a smaller one.
        fraction = 1.0 if params.uses_gradient_sampling else params.subsample
        sampler = SplitSampler.from_exponent_counts(size / fraction, counts)
        return replace(self._make_sample(round_index, RowSampler(fraction)), split_sampler=sampler)

    def _make_sample(self, round_index: int, subsampler: RowSampler) -> SampleSpec:
        uses_newton_step, seed = self.params.uses_newton_step, self.params.seed
        return SampleSpec(
            self.loss, uses_newton_step, self.n_trees, self.projector, seed, round_index, subsampler
        )


def _get_exponent_counts(sums: np.ndarray, gradients: GradientStatistics) -> np.ndarray:
    """Return a copy of the counts at the end of a step's result, which the next step overwrites."""
    return sums[-gradients.n_extra_sums :].reshape(-1, 2, N_EXPONENTS).copy()
