"""The conversion of gradients and hessians to integers.

Gradients and hessians are quantized to integers, whose sums do not depend on row order. Each output
has a power-of-two scale for its gradients and another for its hessians, chosen so that the sum of
all magnitudes cannot overflow. A row's gradient and hessian are stored either as one int64 each, or
packed into the two 32-bit halves of one int64 with unbiased stochastic rounding. The bound on the
sum is computed from the number of values with each binary exponent, because these counts merge
exactly across workers.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dtrees.numerics.elementary import to_bits
from dtrees.numerics.intrinsics import allocate_on_stack
from dtrees.numerics.random import generate_random_bits
from dtrees_storage.jit import inline, kernel

#: The number of biased float32 exponents. Exponent 0 is used by zeros and subnormal values, and
#: exponent 255 by infinities and NaNs.
N_EXPONENTS = 256
_EXPONENT_BIAS = 127
#: The exclusive upper bound of the magnitudes with each biased exponent.
EXPONENT_UPPER_BOUNDS = np.ldexp(1.0, np.arange(N_EXPONENTS) - _EXPONENT_BIAS + 1)
#: Training sets with fewer rows use int64 sums without stochastic rounding, so that their results
#: match a manual calculation.
_MIN_ROWS_FOR_PACKED_32 = 500
_MAX_ROWS_FOR_PACKED_32 = 2**30
#: Up to this row count, the scales of the packed format are powers of 16, which change less often
#: between rounds. Larger training sets need the precision of powers of 2.
_MAX_ROWS_FOR_COARSE_SCALES = 2**17
#: Adding this offset to an integer-valued float64 puts the integer in the low mantissa bits. This
#: replaces a float64 to int64 conversion, for which AVX2 has no instruction.
_FLOAT_TO_INT_OFFSET = 1.5 * 2.0**52
# Consecutive rows increment separate counters, to avoid store-to-load dependencies.
_N_COUNTER_SETS = 8
_N_COUNTERS = _N_COUNTER_SETS * N_EXPONENTS


@dataclass(frozen=True)
class GradientQuantizer:
    """The storage format and the scales of quantized gradients and hessians."""

    #: Whether a row's gradient and hessian share one int64, as its high and low 32 bits.
    is_packed_32: bool
    #: Per output: (log2 of the gradient scale, log2 of the hessian scale).
    scale_exponents: tuple[tuple[int, int], ...]

    @classmethod
    def from_exponent_counts(
        cls, counts: np.ndarray, n_rows: int, max_underflow_fraction: float | None
    ) -> GradientQuantizer:
        """Choose the format and scales from (outputs, 2, N_EXPONENTS) `counts` over all rows.

        If `max_underflow_fraction` is None, the packed format is not used.
        """
        if counts[..., -1].any():
            raise ValueError(
                "Gradients or hessians have become infinite or NaN. Decrease learning_rate, set "
                "max_delta_step, rescale the target and weights, or check the custom loss."
            )
        scale_exponents = np.empty((len(counts), 2), np.int64)
        is_packed_32 = _MIN_ROWS_FOR_PACKED_32 <= n_rows <= _MAX_ROWS_FOR_PACKED_32
        is_packed_32 &= max_underflow_fraction is not None
        if is_packed_32:
            limits = 2.0**31 - n_rows, 2.0**32 - n_rows  # Rounding can add 1 per row.
            exponent_step = 4 if n_rows <= _MAX_ROWS_FOR_COARSE_SCALES else 1
            is_packed_32 = _choose_scale_exponents(
                counts, limits, exponent_step, max_underflow_fraction, scale_exponents
            )
        if not is_packed_32:
            _choose_scale_exponents(counts, (2.0**61, 2.0**61), 4, 1.0, scale_exponents)
        return cls(is_packed_32, tuple((pair[0], pair[1]) for pair in scale_exponents.tolist()))

    @classmethod
    def make_placeholder(cls, n_outputs: int) -> GradientQuantizer:
        """Return an arbitrary quantizer, for a pass whose only purpose is to count exponents."""
        return cls(True, ((0, 0),) * n_outputs)

    @property
    def n_channels(self) -> int:
        return 1 if self.is_packed_32 else 2

    @cached_property
    def scales(self) -> np.ndarray:
        return np.ldexp(1.0, np.array(self.scale_exponents))

    def dequantize(self, sums: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert `sums` to gradient and hessian sums. Sum i uses the scales of `outputs[i]`."""
        pair = (sums >> 32, sums & (2**32 - 1)) if self.is_packed_32 else (sums[::2], sums[1::2])
        return pair[0] / self.scales[outputs, 0], pair[1] / self.scales[outputs, 1]


@kernel
def _choose_scale_exponents(
    counts: np.ndarray,
    limits: tuple[float, float],
    exponent_step: int,
    max_underflow_fraction: float,
    scale_exponents: np.ndarray,
) -> bool:
    """Fill (outputs, 2) `scale_exponents` so that gradient and hessian sums stay within `limits`.

    `counts` is (outputs, 2, N_EXPONENTS). Exponents are rounded down to a multiple of
    `exponent_step`, so that they rarely change between rounds. Return whether at most the fraction
    `max_underflow_fraction` of the nonzero values underflows.
    """
    has_enough_precision = True
    for output in range(len(counts)):
        for derivative_index in range(2):
            exponent_counts, sum_bound = counts[output, derivative_index], 0.0
            for index in range(N_EXPONENTS):
                sum_bound += exponent_counts[index] * EXPONENT_UPPER_BOUNDS[index]
            max_exponent = math.frexp(limits[derivative_index] / sum_bound)[1] - 1
            exponent = max_exponent // exponent_step * exponent_step
            n_underflows = n_nonzero = 0
            for index in range(1, N_EXPONENTS):
                # A value underflows if it is scaled to less than 2.
                n_underflows += exponent_counts[index] * (index + exponent <= _EXPONENT_BIAS)
                n_nonzero += exponent_counts[index]
            scale_exponents[output, derivative_index] = exponent
            has_enough_precision &= n_underflows <= max_underflow_fraction * n_nonzero
    return has_enough_precision


@kernel
def quantize_gradients(
    gradients: np.ndarray,
    hessians: np.ndarray,
    weights: np.ndarray,
    row_keys: np.ndarray,
    salt: np.uint32,
    scales: np.ndarray,
    statistics: np.ndarray,
) -> None:
    """Apply `weights` in place to (rows,) float32 derivatives, and quantize them.

    `statistics` is the (rows * channels,) int64 output. `weights` is empty for unweighted rows.
    A float32 times a small integer weight is exact in float64, so such a weight is equivalent to
    repeating the row.
    """
    n_rows, gradient_scale, hessian_scale = len(row_keys), scales[0], scales[1]
    if len(statistics) == n_rows:  # The packed format has one channel.
        for row in range(n_rows):
            gradient, hessian = _apply_weight(gradients, hessians, weights, row)
            random_bits = generate_random_bits(row_keys[row], salt)
            quantized_gradient = _round_stochastically(
                gradient * gradient_scale, random_bits >> np.uint32(16)
            )
            quantized_hessian = _round_stochastically(
                hessian * hessian_scale, random_bits & np.uint32(0xFFFF)
            )
            statistics[row] = (quantized_gradient << 32) + quantized_hessian
    else:
        for row in range(n_rows):
            gradient, hessian = _apply_weight(gradients, hessians, weights, row)
            statistics[2 * row] = _round_to_int64(gradient * gradient_scale)
            statistics[2 * row + 1] = _round_to_int64(hessian * hessian_scale)


@inline
def _apply_weight(
    gradients: np.ndarray, hessians: np.ndarray, weights: np.ndarray, row: int
) -> tuple[float, float]:
    """Multiply the row's derivatives by its weight in place, and return them as float64."""
    gradient, hessian = np.float64(gradients[row]), np.float64(hessians[row])
    if len(weights):
        gradient, hessian = gradient * weights[row], hessian * weights[row]
        gradients[row], hessians[row] = gradient, hessian
    return gradient, hessian


@inline
def _round_to_int64(value: float) -> np.int64:
    """Return `int64(rint(value))`, converting the high and low 32 bits in turn so it vectorizes."""
    high_offset = _FLOAT_TO_INT_OFFSET * 2.0**32
    high = value + high_offset
    low = value - (high - high_offset) + _FLOAT_TO_INT_OFFSET
    return (to_bits(high) << 32) + (to_bits(low) - to_bits(_FLOAT_TO_INT_OFFSET))


@inline
def _round_stochastically(value: float, random_bits: np.uint32) -> np.int64:
    """Round `value` up with probability equal to its fractional part, using 16 `random_bits`."""
    return round_small_value(np.floor(value + (np.int32(random_bits) + 0.5) * 2.0**-16))


@inline
def round_small_value(value: float) -> np.int64:
    """Return `int64(rint(value))`, for a magnitude below 2^51."""
    return to_bits(value + _FLOAT_TO_INT_OFFSET) - to_bits(_FLOAT_TO_INT_OFFSET)


@kernel
def count_exponents(derivatives: np.ndarray, counts: np.ndarray) -> None:
    """Count the exponents of (2, outputs, rows) `derivatives` in flat (outputs, 2, N_EXPONENTS)."""
    for output in range(derivatives.shape[1]):
        for derivative_index in range(2):
            start = (2 * output + derivative_index) * N_EXPONENTS
            _accumulate_exponent_counts(derivatives[derivative_index, output], counts[start:])


@inline
def _accumulate_exponent_counts(values: np.ndarray, counts: np.ndarray) -> None:
    """Increment (N_EXPONENTS,) `counts` at the biased exponent of each of the float32 `values`."""
    counters = allocate_on_stack(_N_COUNTERS, np.uint32)
    for index in range(_N_COUNTERS):
        counters[index] = 0
    n_unrolled = len(values) - len(values) % _N_COUNTER_SETS
    for start in range(np.uint64(0), np.uint64(n_unrolled), np.uint64(_N_COUNTER_SETS)):
        for counter_set in range(np.uint64(_N_COUNTER_SETS)):
            exponent_index = _get_biased_exponent(values[start + counter_set])
            counters[counter_set * np.uint64(N_EXPONENTS) + exponent_index] += 1
    for value in values[n_unrolled:]:
        counters[_get_biased_exponent(value)] += 1
    for counter_set in range(_N_COUNTER_SETS):
        for exponent in range(N_EXPONENTS):
            counts[exponent] += counters[counter_set * N_EXPONENTS + exponent]


@inline
def _get_biased_exponent(value: np.float32) -> np.uint64:
    return np.uint64(np.uint8(np.float32(value).view(np.uint32) >> 23))
