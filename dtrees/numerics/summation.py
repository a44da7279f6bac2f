"""Exact summation of floats, so that partial sums can be merged in any order."""

from fractions import Fraction

import numpy as np

from dtrees_storage.jit import kernel

_N_EXPONENTS = 2048
_EXPONENT_BIAS = 1023
_FRACTION_BITS = 52
# Each significand is split into a high and a low limb, whose int64 sums cannot overflow for fewer
# than 2^36 values.
_LOW_LIMB_BITS = 26
# A float64 equals significand * 2^(biased exponent - _SIGNIFICAND_SCALE_BITS).
_SIGNIFICAND_SCALE_BITS = _EXPONENT_BIAS + _FRACTION_BITS


def compute_exact_sum(values: np.ndarray, weights: np.ndarray | None = None) -> Fraction:
    """Return the sum of `values * weights`. Only the products are rounded.

    Raise ValueError if a product is infinite or NaN.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        terms = values if weights is None else values * weights
    limb_sums = np.zeros((_N_EXPONENTS, 2), np.int64)
    _add_significands(
        np.require(terms, np.float64, ["C", "W"]).reshape(-1).view(np.int64), limb_sums
    )
    if limb_sums[-1].any():
        raise ValueError("A sum over rows overflowed float64. Rescale the target or the weights.")
    exponents = np.flatnonzero(limb_sums[:, 0] | limb_sums[:, 1])
    numerator = sum(
        ((high << _LOW_LIMB_BITS) + low) << exponent
        for exponent, (high, low) in zip(
            exponents.tolist(), limb_sums[exponents].tolist(), strict=True
        )
    )
    return Fraction(numerator, 1 << _SIGNIFICAND_SCALE_BITS)


@kernel
def _add_significands(float_bits: np.ndarray, limb_sums: np.ndarray) -> None:
    """Accumulate signed significands by exponent.

    `float_bits` is (n,) float64 viewed as int64. `limb_sums` is (_N_EXPONENTS, 2) int64: the sums
    of the high and low limbs. The last row of `limb_sums` is nonzero if any value is infinite or
    NaN.
    """
    for bits in float_bits:
        exponent = (bits >> _FRACTION_BITS) & (_N_EXPONENTS - 1)
        implicit_bit = min(exponent, 1) << _FRACTION_BITS  # The leading 1, which subnormals lack.
        significand = bits & ((1 << _FRACTION_BITS) - 1) | implicit_bit
        # Infinities and NaN are counted as positive, so that +inf and -inf do not cancel.
        sign = 1 if exponent == _N_EXPONENTS - 1 else 1 | (bits >> 63)
        # Subnormal values have the same scale as the smallest normal exponent.
        exponent_index = np.uint64(max(exponent, 1))
        limb_sums[exponent_index, 0] += sign * (significand >> _LOW_LIMB_BITS)
        limb_sums[exponent_index, 1] += sign * (significand & ((1 << _LOW_LIMB_BITS) - 1))


def count_values(values: np.ndarray, length: int) -> np.ndarray:
    """Like `np.bincount` for integers from 0 to `length - 1`, but without holding the GIL."""
    counts = np.zeros(length, np.int64)
    _increment_counts(np.require(values, np.intp, ["C", "W"]), counts)
    return counts


@kernel
def _increment_counts(values: np.ndarray, counts: np.ndarray) -> None:
    for value in values:
        counts[value] += 1
