"""Row weight normalization, and the sampling of each tree's rows (its bag).

A row's random bits depend only on its key, the seed and the tree index, so a bag is independent of
the partitioning of the rows.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtrees.numerics.elementary import exp, exp_array, log_array
from dtrees.numerics.random import derive_row_salt, generate_random_bits, mix_bits
from dtrees.training.context import TileContext, TrainingContext
from dtrees.training.labels import ClassInfo, read_combined_weights
from dtrees.training.tiles import Tile
from dtrees.tree.criteria import LN_2
from dtrees.tree.histogram import TileArrays
from dtrees_storage.jit import inline, kernel

#: The number of significand bits that normalized weights keep. Without rounding, scaling all
#: weights by a constant would change their lowest bits, and thereby which of two tied splits is
#: selected.
_SIGNIFICAND_BITS = 40

MAX_DRAW_COUNT = 12  # At a Poisson rate of 1, higher counts have probability below 2^-32.
#: A rate above this limit is sampled as a sum of Poisson counts with lower rates, so that
#: exp(-rate) does not underflow.
_MAX_POISSON_RATE = 16.0


@dataclass(frozen=True)
class WeightNormalizer:
    """Rescales row weights to at most sqrt(2). The result is invariant to their original scale.

    Implements `WeightUpdate`: the driver broadcasts the normalizer, and workers apply it to tiles.
    """

    #: The smallest positive weight, the largest weight, and the number of positive weights.
    min_weight: float
    max_weight: float
    n_positive: int

    @functools.cached_property
    def unit(self) -> float:
        """The divisor of the weights: `min_weight` times a power of two, near `max_weight`.

        With this divisor, integer multiples of `min_weight` have exact normalized values.
        """
        log_min, log_max = log_array([self.min_weight, self.max_weight])
        return math.ldexp(self.min_weight, round((log_max - log_min) / LN_2))

    @property
    def is_constant(self) -> bool:
        """Whether all positive weights are equal after normalization."""
        return bool(np.ptp(self.normalize_weights(np.r_[self.min_weight, self.max_weight])) == 0)

    def normalize_weights(self, weights: np.ndarray) -> np.ndarray:
        return round_significands(weights / self.unit, _SIGNIFICAND_BITS)

    def update_weights(self, context: TileContext, tile: Tile, arrays: TileArrays) -> None:
        arrays["weights"][:] = self.normalize_weights(arrays["weights"])


@dataclass(frozen=True)
class WeightRangeStep:
    """Computes the WeightNormalizer of weighted rows."""

    classes: ClassInfo | None
    phase = "sketch"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> WeightNormalizer:
        def summarize_block(block_index: int) -> WeightNormalizer:
            weights = read_combined_weights(context.read_block(block_index, []), self.classes)
            positive_weights = weights[weights > 0]
            return WeightNormalizer(
                positive_weights.min(initial=np.inf),
                positive_weights.max(initial=0),
                len(positive_weights),
            )

        return context.reduce_blocks(block_indices, summarize_block, self.merge)

    def merge(self, first: WeightNormalizer, second: WeightNormalizer) -> WeightNormalizer:
        return WeightNormalizer(
            min(first.min_weight, second.min_weight),
            max(first.max_weight, second.max_weight),
            first.n_positive + second.n_positive,
        )


def round_significands(values: np.ndarray, n_bits: int) -> np.ndarray:
    """Round the significands of non-negative float64 `values` to `n_bits` fractional bits."""
    n_dropped_bits = 52 - n_bits
    bits = values.view(np.int64) + (1 << (n_dropped_bits - 1))
    return (bits >> n_dropped_bits << n_dropped_bits).view(np.float64)


@dataclass(frozen=True)
class BootstrapSampler:
    """Draws each row `fraction` times on average.

    The draw count has a Poisson distribution if `with_replacement`, and is 0 or 1 otherwise. A
    model stores the field values by position in `metadata["bags"]`, so their order is fixed.
    """

    fraction: float = 1.0
    with_replacement: bool = False
    seed: int = 0
    tree_index: int = 0

    @property
    def may_skip_rows(self) -> bool:
        return self.with_replacement or self.fraction < 1

    def draw_rows(self, keys: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's uint8 draw count and float64 weight multiplier.

        A row's weight in the tree is the product of the two.
        """
        return self.draw_counts(keys), weights

    def draw_counts(self, keys: np.ndarray) -> np.ndarray:
        """Return the uint8 number of times that each row in `keys` is drawn."""
        if self.fraction == 1 and not self.with_replacement:
            return np.ones(len(keys), np.uint8)
        counts = np.empty(len(keys), np.uint8)
        thresholds = _compute_count_thresholds(self.fraction, self.with_replacement)
        _draw_counts(keys, derive_row_salt("bag", self.seed, self.tree_index), thresholds, counts)
        return counts


@dataclass(frozen=True)
class WeightedBootstrapSampler(BootstrapSampler):
    """Draws rows with a probability that increases with their normalized weight.

    A row is in the bag if its Poisson count, with mean `draw_rate * weight`, is positive. Its
    expected weight in the tree is `fraction * weight`. With replacement, the weight in the tree is
    the Poisson count. Without replacement, it is `fraction * weight` divided by the inclusion
    probability, so that weights still apply among rows that are always drawn.
    """

    draw_rate: float = 1.0

    @property
    def may_skip_rows(self) -> bool:
        return True

    def draw_rows(self, keys: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        # The kernels overwrite these Poisson rates with the rows' weights in the tree.
        bag_weights = weights * self.draw_rate
        salt = derive_row_salt("bag", self.seed, self.tree_index)
        if self.with_replacement:
            _draw_with_replacement(keys, salt, bag_weights)
        else:
            _draw_without_replacement(keys, salt, self.fraction / self.draw_rate, bag_weights)
        return (bag_weights > 0).view(np.uint8), bag_weights


def decode_sampler(fields: Sequence[Any]) -> BootstrapSampler:
    """Rebuild a sampler from its field values in a model's metadata."""
    return BootstrapSampler(*fields) if len(fields) == 4 else WeightedBootstrapSampler(*fields)


@functools.lru_cache(16)
def _compute_count_thresholds(fraction: float, with_replacement: bool) -> np.ndarray:
    """Return the CDF of the draw count, scaled to uint32."""
    probabilities = np.r_[1 - fraction, np.ones(MAX_DRAW_COUNT - 1)]
    if with_replacement:
        ratios = fraction / np.arange(1, MAX_DRAW_COUNT)
        probabilities = np.cumprod(np.r_[exp_array([-fraction]), ratios])
    return (np.minimum(np.cumsum(probabilities), 1) * (2**32 - 1)).astype(np.uint32)


@kernel
def _draw_counts(
    keys: np.ndarray, salt: np.uint32, thresholds: np.ndarray, counts: np.ndarray
) -> None:
    """Set the (rows,) `counts` to the number of `thresholds` that each row's random bits exceed."""
    for row in range(len(keys)):
        bits, count = generate_random_bits(keys[row], salt), 0
        for index in range(MAX_DRAW_COUNT):
            count += bits > thresholds[index]
        counts[row] = count


@kernel
def _draw_with_replacement(keys: np.ndarray, salt: np.uint32, rates: np.ndarray) -> None:
    """Overwrite each of the (rows,) `rates` with a Poisson count whose mean is that rate."""
    for row in range(len(keys)):
        bits, remaining_rate, count = generate_random_bits(keys[row], salt), rates[row], 0
        random_state = np.uint64(bits) << np.uint64(32)
        while remaining_rate > 0:
            count += _invert_poisson_cdf(bits, min(remaining_rate, _MAX_POISSON_RATE))
            remaining_rate -= _MAX_POISSON_RATE
            random_state += np.uint64(1)
            bits = np.uint32(mix_bits(random_state) >> np.uint64(32))
        rates[row] = count


@inline
def _invert_poisson_cdf(bits: np.uint32, rate: float) -> int:
    """Map 32 uniform `bits` to a Poisson count of at most ceil(MAX_DRAW_COUNT * max(rate, 1))."""
    probability = exp(-rate)
    cumulative, count = probability, 0
    while bits > cumulative * (2**32 - 1) and count < MAX_DRAW_COUNT * max(rate, 1.0):
        count += 1
        probability *= rate / count
        cumulative += probability
    return count


@kernel
def _draw_without_replacement(
    keys: np.ndarray, salt: np.uint32, scale: float, rates: np.ndarray
) -> None:
    """Replace each of the (rows,) `rates` by the row's weight in the tree, or 0 if not drawn."""
    for row in range(len(keys)):
        exclusion_probability = exp(-rates[row])
        is_drawn = generate_random_bits(keys[row], salt) > exclusion_probability * (2**32 - 1)
        rates[row] = scale * rates[row] / (1 - exclusion_probability) if is_drawn else 0.0
