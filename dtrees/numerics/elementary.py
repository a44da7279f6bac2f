"""exp and log from IEEE 754 basic operations, so that results are identical on every CPU.

NumPy and libm select their algorithm by CPU. This module's exp and log functions are accurate to
2 ULP, and their conditionals compile to select instructions, so loops over them vectorize.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from dtrees_storage.jit import inline, kernel

# ln 2 = _LN2_HIGH + _LN2_LOW. The significand of _LN2_HIGH has trailing zero bits, so its product
# with an exponent is exact.
_LN2_HIGH = float.fromhex("0x1.62e42feep-1")
_LN2_LOW = float.fromhex("0x1.a39ef35793c76p-33")
_LOG2_E = float.fromhex("0x1.71547652b82fep+0")
_EXPONENT_BIAS = 1023
# Adding this constant to x rounds x to an integer, and leaves round(x) + 2 * _EXPONENT_BIAS in the
# low bits of the sum's significand.
_ROUNDING_CONSTANT = 1.5 * 2.0**52 + 2 * _EXPONENT_BIAS
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_SMALLEST_NORMAL = 2.0**-1022
_EXP_COEFFICIENTS = tuple(1 / math.factorial(power) for power in range(2, 14))
# The float32 counterparts. The exponent bias of float32 is 127.
_FLOAT32_LN2_HIGH = np.float32(float.fromhex("0x1.62ep-1"))
_FLOAT32_LN2_LOW = np.float32(_LN2_HIGH - float(_FLOAT32_LN2_HIGH) + _LN2_LOW)
_FLOAT32_ROUNDING_CONSTANT = np.float32(1.5 * 2.0**23 + 127)
_FLOAT32_EXP_COEFFICIENTS = tuple(map(np.float32, _EXP_COEFFICIENTS[:6]))
# Keeps results and their products with probabilities normal, because subnormal numbers are slow.
_MIN_FLOAT32_ARGUMENT = np.float32(-80)
_LOG_COEFFICIENTS = tuple(2 / (2 * power + 3) for power in range(12))


@inline
def exp(x: float) -> float:
    x = np.float64(x)
    x = 710.0 if x > 710.0 else x
    x = -746.0 if x < -746.0 else x
    offset_exponent = x * _LOG2_E + _ROUNDING_CONSTANT
    exponent = offset_exponent - _ROUNDING_CONSTANT
    remainder = (x - exponent * _LN2_HIGH) - exponent * _LN2_LOW
    exp_remainder = 1.0 + (
        remainder + remainder * remainder * _evaluate_polynomial(remainder, _EXP_COEFFICIENTS)
    )
    # 2^exponent is applied as two factors, because a single factor may overflow or be subnormal.
    doubly_biased_exponent = to_bits(offset_exponent) & 0xFFF
    first_biased_exponent = doubly_biased_exponent >> 1
    return (
        exp_remainder
        * _from_bits(first_biased_exponent << 52)
        * _from_bits((doubly_biased_exponent - first_biased_exponent) << 52)
    )


@inline
def exp_of_non_positive(x: float) -> float:
    """Return exp(x) for x <= 0, in the floating-point type of `x`."""
    if isinstance(x, np.float32):
        return _exp_float32(x)
    return exp(x)


@inline
def _exp_float32(x: np.float32) -> np.float32:
    """Return exp(x) for x <= 0, but at least exp(_MIN_FLOAT32_ARGUMENT), in float32 arithmetic."""
    x = _MIN_FLOAT32_ARGUMENT if x < _MIN_FLOAT32_ARGUMENT else x
    offset_exponent = x * np.float32(_LOG2_E) + _FLOAT32_ROUNDING_CONSTANT
    exponent = offset_exponent - _FLOAT32_ROUNDING_CONSTANT
    remainder = (x - exponent * _FLOAT32_LN2_HIGH) - exponent * _FLOAT32_LN2_LOW
    terms, squared = _FLOAT32_EXP_COEFFICIENTS, remainder * remainder
    high = (terms[2] + terms[3] * remainder) + (terms[4] + terms[5] * remainder) * squared
    polynomial = (terms[0] + terms[1] * remainder) + high * squared
    power_of_two = np.uint32(np.float32(offset_exponent).view(np.uint32) << 23).view(np.float32)
    return (np.float32(1) + (remainder + squared * polynomial)) * power_of_two


@inline
def log(x: float) -> float:
    x = np.float64(x)
    is_subnormal = x < _SMALLEST_NORMAL
    bits = to_bits(x * (2.0**54 if is_subnormal else 1.0))
    scaled_exponent = (bits - _SQRT_HALF_BITS) >> 52
    remainder = _from_bits(bits - (scaled_exponent << 52)) - 1.0  # In [sqrt(1/2) - 1, sqrt(2) - 1).
    exponent = np.float64(np.int32(scaled_exponent)) - (54.0 if is_subnormal else 0.0)
    # log(1 + remainder) = 2 atanh(ratio), arranged so that the largest term, remainder, is exact.
    ratio = remainder / (2.0 + remainder)
    ratio_squared = ratio * ratio
    correction = ratio * (
        remainder - ratio_squared * _evaluate_polynomial(ratio_squared, _LOG_COEFFICIENTS)
    )
    logarithm = exponent * _LN2_HIGH + (remainder - (correction - exponent * _LN2_LOW))
    logarithm = logarithm if x < np.inf else x
    logarithm = -np.inf if x == 0.0 else logarithm
    return np.nan if x < 0.0 else logarithm


@inline
def log1p(x: float) -> float:
    x = np.float64(x)
    one_plus_x = 1.0 + x
    rounding_error = (x - (one_plus_x - 1.0)) / one_plus_x
    return log(one_plus_x) + (rounding_error if abs(rounding_error) < np.inf else 0.0)


@inline
def sigmoid(x: float) -> float:
    exp_negative_abs = exp(-abs(x))
    return (1.0 if x >= 0.0 else exp_negative_abs) / (1.0 + exp_negative_abs)


def exp_array(values: ArrayLike) -> np.ndarray:
    return _apply_elementwise(_exp_in_place, values)


def log_array(values: ArrayLike) -> np.ndarray:
    return _apply_elementwise(_log_in_place, values)


def sigmoid_array(values: ArrayLike) -> np.ndarray:
    return _apply_elementwise(_sigmoid_in_place, values)


def _apply_elementwise(
    in_place_kernel: Callable[[np.ndarray], None], values: ArrayLike
) -> np.ndarray:
    values_copy = np.array(values, np.float64, order="C")
    in_place_kernel(values_copy.reshape(-1))
    return values_copy


@kernel
def _exp_in_place(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = exp(values[index])


@kernel
def _log_in_place(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = log(values[index])


@kernel
def _sigmoid_in_place(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = sigmoid(values[index])


@inline
def _evaluate_polynomial(x: float, coefficients: tuple[float, ...]) -> float:
    """Evaluate a polynomial with 12 `coefficients`, ordered from the constant term upward.

    Estrin's scheme has shorter dependency chains than Horner's method.
    """
    x_squared = x * x
    x_fourth = x_squared * x_squared
    low = (coefficients[0] + coefficients[1] * x) + (
        coefficients[2] + coefficients[3] * x
    ) * x_squared
    middle = (coefficients[4] + coefficients[5] * x) + (
        coefficients[6] + coefficients[7] * x
    ) * x_squared
    high = (coefficients[8] + coefficients[9] * x) + (
        coefficients[10] + coefficients[11] * x
    ) * x_squared
    return low + (middle + high * x_fourth) * x_fourth


@inline
def to_bits(x: float) -> np.int64:
    return np.float64(x).view(np.int64)


@inline
def _from_bits(bits: np.int64) -> np.float64:
    return np.int64(bits).view(np.float64)
