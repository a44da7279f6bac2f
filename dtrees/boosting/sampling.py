"""The probabilities with which rows are sampled: for `subsample`, and for the split search."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dtrees.boosting.quantization import EXPONENT_UPPER_BOUNDS
from dtrees.numerics.intrinsics import allocate_on_stack, view_pointer
from dtrees.numerics.kernel_batch import call_kernel
from dtrees.numerics.random import generate_random_bits
from dtrees.numerics.simd import (
    LANES,
    WORD_BITS,
    compare_bins_greater,
    count_trailing_zeros,
    load_vector,
    partition_lanes,
    store_vector,
)
from dtrees.training.workspace import Workspace
from dtrees.tree.gradient_gain import Regularization
from dtrees_storage.jit import inline, kernel

#: The minimum probability in gradient-based sampling, relative to `RowSampler.fraction`. It bounds
#: the inverse-probability weight of a row.
_MIN_PROBABILITY_RATIO = 0.25
#: The fraction of the split sample that is drawn in proportion to the hessians. Those rows keep the
#: hessian sums accurate, and represent the rows whose gradients grow after they are sampled.
_HESSIAN_FRACTION = 0.25
#: The sampling kernel processes this many rows at a time, so that its buffers stay in the L1 cache.
_CHUNK_ROWS = 1024

#: The initial automatic sample has at least this many rows, this many per leaf, and this fraction.
_MIN_AUTO_SIZE, _MIN_AUTO_ROWS_PER_LEAF, _MIN_AUTO_FRACTION = 160_000, 600, 1 / 64
#: `min_samples_leaf` counts sampled rows, so an average leaf gets this multiple of it.
_MIN_AUTO_LEAF_RATIO = 30
#: The automatic size is all rows unless the initial sample is below this fraction of the rows.
_MAX_INITIAL_FRACTION = 0.16
#: Once the automatic size exceeds this fraction, sampling saves no time, and all rows are used.
_MAX_AUTO_FRACTION = 0.5
#: The automatic size is constant until the learning rates of the rounds add up to this value.
_LEARNING_RATE_SUM_BEFORE_GROWTH = 10
#: The automatic size is also constant until the squared gradients have shrunk by this factor.
_MIN_RESIDUAL_REDUCTION = 1.5
#: Within these limits, copying a `subsample` is faster than skipping the other rows at each level.
_MAX_COPIED_FRACTION = 0.6
_MIN_ROWS_TO_COPY = 100_000

#: The mean of log-uniform values in [bound / 2, bound) is 0.72 * bound.
_MEAN_MAGNITUDES = 0.72 * EXPONENT_UPPER_BOUNDS

_NOT_SELECTED = np.uint32(2**32 - 1)

NO_WEIGHTS = np.zeros(0)


class RowSelection(NamedTuple):
    """The sampled rows of a tile, in a thread's workspace."""

    #: (1,) int64: the number of valid elements of the other arrays.
    size: np.ndarray
    #: The ascending uint32 row indices, followed by room for LANES more.
    indices: np.ndarray
    #: The float64 weights of those rows, or NO_WEIGHTS.
    weights: np.ndarray

    @classmethod
    def allocate(
        cls, row_keys: np.ndarray, has_weights: bool, workspace: Workspace
    ) -> RowSelection:
        shape = row_keys.shape
        return cls(
            workspace.get_array("sample size", (1,), np.int64),
            workspace.get_array("sampled rows", (shape[0] + LANES,), np.uint32),
            workspace.get_array("sampled weights", shape, np.float64)
            if has_weights
            else NO_WEIGHTS,
        )


@dataclass(frozen=True)
class SamplingPlan:
    """How a fit selects the rows of its histograms. It is independent of the workers."""

    #: The expected size of the first sample for the split search, or None for all rows.
    split_sample_size: int | None
    #: The size at which sampling ends, if the size is automatic and so grows. Otherwise None.
    size_limit: float | None
    #: Whether trees whose splits are not sampled grow on a copy of the `subsample`. Otherwise the
    #: histogram steps visit all rows and skip the others, which gives the same model.
    copies_subsample: bool

    @classmethod
    def from_parameters(
        cls,
        split_sample_size: int | str | None,
        subsample: float,
        n_rows: int,
        max_leaves: int,
        min_leaf_rows: int = 1,
    ) -> SamplingPlan:
        """Resolve `split_sample_size`, for trees of up to `max_leaves` leaves."""
        copies_subsample = subsample <= _MAX_COPIED_FRACTION and n_rows >= _MIN_ROWS_TO_COPY
        if isinstance(split_sample_size, str):
            leaf_rows = max(_MIN_AUTO_ROWS_PER_LEAF, _MIN_AUTO_LEAF_RATIO * min_leaf_rows)
            size = max(_MIN_AUTO_SIZE, leaf_rows * max_leaves, _MIN_AUTO_FRACTION * n_rows)
            size_limit = _MAX_AUTO_FRACTION * subsample * n_rows
            if size < min(_MAX_INITIAL_FRACTION * n_rows, size_limit):
                return cls(int(size), size_limit, copies_subsample)
        elif split_sample_size is not None and split_sample_size < subsample * n_rows:
            return cls(int(split_sample_size), None, copies_subsample)
        return cls(None, None, copies_subsample)

    @property
    def needs_transposed_tiles(self) -> bool:
        return self.copies_subsample or self.split_sample_size is not None

    def compute_sample_size(
        self, learning_rate_sum: float, initial_counts: np.ndarray, counts: np.ndarray
    ) -> float | None:
        """Return the size of a round's sample, or None if splits must come from all rows.

        The automatic size grows in two cases, in which a small sample would raise the final loss.
        Late rounds fit weak effects, which the sampling error hides. And if the trees explain most
        of the target, the error of imprecise splits is large compared to the remaining loss.

        The (outputs, 2, N_EXPONENTS) counts are from all rows, before the first round and now.
        """
        if self.split_sample_size is None or self.size_limit is None:
            return self.split_sample_size
        squares = sum_squared_magnitudes(np.array([initial_counts[:, 0], counts[:, 0]]))
        residual_reduction = _sum_in_order(squares[0] / squares[1]) / len(counts)
        round_factor = max(1.0, learning_rate_sum / _LEARNING_RATE_SUM_BEFORE_GROWTH)
        residual_factor = max(1.0, residual_reduction / _MIN_RESIDUAL_REDUCTION)
        growth = round_factor * round_factor * residual_factor
        size = float(self.split_sample_size * growth)
        return size if size < self.size_limit else None


@dataclass(frozen=True)
class RowSampler:
    """Uniform or gradient-based sampling of the rows of one round."""

    fraction: float = 1.0
    #: One factor per output, for gradient-based sampling: a row is sampled with probability
    #: |weighted gradient| * factor, clipped to [fraction * _MIN_PROBABILITY_RATIO, 1], and its
    #: weight is divided by that probability. If None, each row is sampled with probability
    #: `fraction`.
    probability_scales: tuple[float, ...] | None = None

    @classmethod
    def from_exponent_counts(cls, fraction: float, counts: np.ndarray) -> RowSampler:
        """Find the `probability_scales` that sample about `fraction` of the rows.

        `counts` is (outputs, 2, N_EXPONENTS), from all rows before sampling.
        """
        n_sampled, min_probability = (
            fraction * counts[0, 0].sum(),
            fraction * _MIN_PROBABILITY_RATIO,
        )
        scales = _solve_probability_scales(counts[:, 0], n_sampled, min_probability)
        return cls(fraction, tuple(scales.tolist()))

    def compute_sampled_weights(
        self,
        output: int,
        gradients: np.ndarray,
        weights: np.ndarray,
        row_keys: np.ndarray,
        salt: np.uint32,
        sampled_weights: np.ndarray,
    ) -> np.ndarray:
        """Fill and return `sampled_weights`, with 0 for the rows that are not sampled."""
        probability_scale = (
            0.0 if self.probability_scales is None else self.probability_scales[output]
        )
        min_probability = self.fraction * (_MIN_PROBABILITY_RATIO if probability_scale else 1.0)
        call_kernel(
            _fill_sampled_weights,
            gradients,
            weights,
            row_keys,
            salt,
            probability_scale,
            min_probability,
            sampled_weights,
        )
        return sampled_weights

    def select_rows(
        self,
        derivatives: np.ndarray | None,
        weights: np.ndarray,
        row_keys: np.ndarray,
        salt: np.uint32,
        workspace: Workspace,
    ) -> RowSelection:
        """Return the rows that are sampled for at least one output, with unchanged weights.

        `derivatives` is (2, outputs, rows), and is only required for gradient-based sampling.
        """
        selection = RowSelection.allocate(row_keys, len(weights) > 0, workspace)
        if self.probability_scales is None:
            call_kernel(_select_uniformly, row_keys, salt, self._max_bits, *selection[:2])
        else:
            assert derivatives is not None
            workspace.require_unbatched()
            buffer = workspace.get_array("weights", row_keys.shape, np.float64)
            is_sampled = np.zeros(len(row_keys), bool)
            for output, gradients in enumerate(derivatives[0]):
                self.compute_sampled_weights(output, gradients, weights, row_keys, salt, buffer)
                is_sampled |= buffer != 0
            row_indices = np.flatnonzero(is_sampled)
            selection.size[0], selection.indices[: len(row_indices)] = len(row_indices), row_indices
        if len(weights):
            call_kernel(_take_weights, weights, *selection)
        return selection

    def filter_rows(self, selection: RowSelection, row_keys: np.ndarray, salt: np.uint32) -> None:
        """Sample the rows of `selection` uniformly, and divide their weights by `fraction`."""
        fraction = float(self.fraction)
        call_kernel(_filter_uniformly, row_keys, salt, self._max_bits, fraction, *selection)

    @property
    def _max_bits(self) -> np.uint32:
        """The largest random bits of a row that is sampled uniformly."""
        return np.uint32(math.ceil(self.fraction * 2**32) - 1)


@kernel
def _take_weights(
    weights: np.ndarray, size: np.ndarray, row_indices: np.ndarray, sampled_weights: np.ndarray
) -> None:
    for index in range(size[0]):
        sampled_weights[index] = weights[row_indices[index]]


@kernel
def _filter_uniformly(
    row_keys: np.ndarray,
    salt: np.uint32,
    max_bits: np.uint32,
    fraction: float,
    size: np.ndarray,
    row_indices: np.ndarray,
    weights: np.ndarray,
) -> None:
    n_kept = 0
    for index in range(size[0]):
        row = row_indices[index]
        row_indices[n_kept], weights[n_kept] = row, weights[index] / fraction
        n_kept += generate_random_bits(row_keys[row], salt) <= max_bits
    size[0] = n_kept


@kernel
def _select_uniformly(
    row_keys: np.ndarray,
    salt: np.uint32,
    max_bits: np.uint32,
    size: np.ndarray,
    row_indices: np.ndarray,
) -> None:
    """Fill a `RowSelection` with the rows whose random bits are at most `max_bits`."""
    for row in range(len(row_keys)):
        is_selected = generate_random_bits(row_keys[row], salt) <= max_bits
        row_indices[row] = row if is_selected else _NOT_SELECTED
    for row in range(len(row_keys), len(row_indices)):
        row_indices[row] = _NOT_SELECTED
    n_selected = 0
    for start in range(0, len(row_keys), LANES):
        rows = load_vector(row_indices, start)
        rows, n_rows = partition_lanes(rows, rows != _NOT_SELECTED)
        store_vector(row_indices, n_selected, rows)
        n_selected += n_rows
    size[0] = n_selected


@kernel
def _fill_sampled_weights(
    gradients: np.ndarray,
    weights: np.ndarray,
    row_keys: np.ndarray,
    salt: np.uint32,
    probability_scale: float,
    min_probability: float,
    sampled_weights: np.ndarray,
) -> None:
    """Fill `sampled_weights`. All arrays are (rows,), but empty `weights` means all ones."""
    for row in range(len(row_keys)):
        weight = weights[row] if len(weights) else 1.0
        probability = min(
            1.0, max(min_probability, abs(gradients[row] * weight) * probability_scale)
        )
        is_sampled = generate_random_bits(row_keys[row], salt) * 2.0**-32 < probability
        sampled_weights[row] = (
            (weight / probability if probability_scale else weight) if is_sampled else 0.0
        )


def sum_squared_magnitudes(counts: np.ndarray) -> np.ndarray:
    """Estimate the sum of the squares of the values that (..., N_EXPONENTS) `counts` describes."""
    return _sum_in_order(np.square(_MEAN_MAGNITUDES) * counts)


def _sum_in_order(values: np.ndarray) -> np.ndarray:
    """Sum the last axis. Unlike `np.sum`, this adds in the same order on every CPU."""
    return np.cumsum(values, axis=-1)[..., -1]


def _solve_probability_scales(
    counts: np.ndarray, n_sampled: float | np.ndarray, min_probability: float
) -> np.ndarray:
    """Find by bisection the scales for which the expected sample size is `n_sampled`.

    `counts` is (..., N_EXPONENTS). A value is sampled with probability `magnitude * scale`, clipped
    to [`min_probability`, 1].
    """
    scales = np.full(counts.shape[:-1], n_sampled, np.float64)
    rows = np.ascontiguousarray(counts).reshape(scales.size, -1)
    _bisect_scales(rows, float(min_probability), scales.reshape(-1))
    return scales


@kernel
def _bisect_scales(counts: np.ndarray, min_probability: float, sizes: np.ndarray) -> None:
    """Replace each of the sample `sizes` with the scale for that row of `counts`."""
    for index in range(len(sizes)):
        low, high = 2.0**-130, 2.0**120
        for _ in range(14):
            middle, size = np.sqrt(low * high), 0.0
            for exponent in range(len(_MEAN_MAGNITUDES)):
                probability = min(max(middle * _MEAN_MAGNITUDES[exponent], min_probability), 1.0)
                size += counts[index, exponent] * probability
            low, high = (low, middle) if size >= sizes[index] else (middle, high)
        sizes[index] = high


@dataclass(frozen=True)
class SplitSampler:
    """Samples the rows on which a round's splits are chosen. All outputs share one sample.

    A row's probability is `weight * (|gradient| * gradient scale + hessian * hessian scale)`,
    summed over the outputs and clipped to 1. Its weight is divided by that probability, so that a
    sum over the sample is an unbiased estimate of the sum over all rows with nonzero derivatives.
    """

    #: Per output: (gradient scale, hessian scale).
    probability_scales: tuple[tuple[float, float], ...]

    @classmethod
    def from_exponent_counts(cls, sample_size: float, counts: np.ndarray) -> SplitSampler:
        """Sample about `sample_size` rows. `counts` is (outputs, 2, N_EXPONENTS), from all rows."""
        fractions = np.array([1 - _HESSIAN_FRACTION, _HESSIAN_FRACTION])
        scales = _solve_probability_scales(counts, sample_size / len(counts) * fractions, 0.0)
        return cls(tuple(map(tuple, scales.tolist())))

    def sample_rows(
        self,
        derivatives: np.ndarray,
        weights: np.ndarray,
        row_keys: np.ndarray,
        salt: np.uint32,
        workspace: Workspace,
    ) -> RowSelection:
        """Return the sampled rows, with their new weights.

        `derivatives` is (2, outputs, rows) and unweighted. `weights` is (rows,) or NO_WEIGHTS.
        """
        selection = RowSelection.allocate(row_keys, True, workspace)
        scales = np.array(self.probability_scales, np.float32)
        call_kernel(_sample_rows, derivatives, weights, row_keys, salt, scales, *selection)
        return selection


def adjust_penalties_for_sample(penalties: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the (outputs, regularization fields) `penalties` for a split search on a sample.

    `counts` is (outputs, 2, N_EXPONENTS), from the sample. `min_child_weight` is raised by the
    sampling error of a hessian sum, so that few splits violate it on all rows.
    """
    # The median nonzero hessian, since the mean would follow rows that are always sampled.
    cumulative_counts = np.cumsum(counts[:, 1, 1:], axis=1)
    median_indices = (2 * cumulative_counts < cumulative_counts[:, -1:]).sum(axis=1)
    row_hessians = _MEAN_MAGNITUDES[1 + median_indices]
    original = Regularization(*penalties.T)
    min_hessians = np.square(np.sqrt(original.min_child_weight) + np.sqrt(row_hessians))
    return np.column_stack(original._replace(min_child_weight=min_hessians))


@kernel
def _sample_rows(
    derivatives: np.ndarray,
    weights: np.ndarray,
    row_keys: np.ndarray,
    salt: np.uint32,
    scales: np.ndarray,
    size: np.ndarray,
    row_indices: np.ndarray,
    sampled_weights: np.ndarray,
) -> None:
    """Fill the `RowSelection` that the last three arguments form."""
    probabilities = view_pointer(allocate_on_stack(_CHUNK_ROWS, np.float32), _CHUNK_ROWS)
    is_sampled = view_pointer(allocate_on_stack(_CHUNK_ROWS, np.uint8), _CHUNK_ROWS)
    n_sampled = 0
    for start in range(0, len(row_keys), _CHUNK_ROWS):
        keys = row_keys[start : start + _CHUNK_ROWS]
        chunk_weights = weights[start : start + _CHUNK_ROWS]
        _compute_probabilities(
            derivatives, start, chunk_weights, scales, probabilities[: len(keys)]
        )
        for row in range(len(keys)):
            # The lowest bit is set, so that a row of probability 0 is never sampled.
            random_integer = np.int32(generate_random_bits(keys[row], salt) >> 1 | 1)
            is_sampled[row] = np.float32(random_integer) <= probabilities[row] * np.float32(2**31)
        for row in range(len(keys), _CHUNK_ROWS):
            is_sampled[row] = False
        for word in range(_CHUNK_ROWS // WORD_BITS):
            row_bits = compare_bins_greater(is_sampled, word, 1, 0)
            while row_bits:
                index = np.uint64(word * WORD_BITS) + count_trailing_zeros(row_bits)
                row_bits &= row_bits - np.uint64(1)
                weight = chunk_weights[index] if len(weights) else 1.0
                row_indices[n_sampled] = np.uint64(start) + index
                sampled_weights[n_sampled] = weight / min(1.0, probabilities[index])
                n_sampled += 1
    size[0] = n_sampled


@inline
def _compute_probabilities(
    derivatives: np.ndarray,
    start: int,
    weights: np.ndarray,
    scales: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    """Fill `probabilities` for the rows from `start` on, without clipping them to 1."""
    for output in range(len(scales)):
        gradients, hessians = derivatives[0, output][start:], derivatives[1, output][start:]
        gradient_scale, hessian_scale = scales[output, 0], scales[output, 1]
        for row in range(len(probabilities)):
            term = abs(gradients[row]) * gradient_scale + hessians[row] * hessian_scale
            probabilities[row] = probabilities[row] + term if output else term
    for row in range(len(weights)):
        probabilities[row] *= weights[row]
