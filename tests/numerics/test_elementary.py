import math

import numba
import numpy as np
import pytest

from dtrees.numerics.elementary import (
    exp_array,
    exp_of_non_positive,
    log1p,
    log_array,
    sigmoid_array,
)

UNIFORM_VALUES = np.random.default_rng(0).uniform(-1, 1, 20_000)
POSITIVE_VALUES = np.append(2 ** (UNIFORM_VALUES * 1048 - 25), 1 + UNIFORM_VALUES / 2)
inf, nan = np.inf, np.nan
log1p_scalar = numba.njit(lambda value: log1p(value))


def log1p_array(values):
    return np.array([log1p_scalar(float(value)) for value in values])


@pytest.mark.parametrize(
    ("function", "reference", "values", "max_ulps"),
    [
        (exp_array, math.exp, np.append(UNIFORM_VALUES * 727 - 18, UNIFORM_VALUES), 2),
        (log_array, math.log, POSITIVE_VALUES, 2),
        (log1p_array, math.log1p, np.append(POSITIVE_VALUES, UNIFORM_VALUES), 2),
        (
            sigmoid_array,
            lambda x: 1 / (1 + math.exp(-x)),
            np.append(UNIFORM_VALUES * 700, UNIFORM_VALUES),
            4,
        ),
    ],
)
def test_results_match_libm_within_the_ulp_tolerance(function, reference, values, max_ulps):
    np.testing.assert_array_max_ulp(function(values), list(map(reference, values)), max_ulps)


@pytest.mark.parametrize(
    ("function", "values", "expected"),
    [
        (exp_array, [0, inf, -inf, nan, 709.79, -745.2, -745], [1, inf, 0, nan, inf, 0, 5e-324]),
        (log_array, [1, 0, -0.0, inf, -inf, nan, -1], [0, -inf, -inf, inf, nan, nan, nan]),
        (log1p_array, [0, 5e-324, -1, inf, nan, -2], [0, 5e-324, -inf, inf, nan, nan]),
        (sigmoid_array, [0, inf, -inf, nan, 800, -800], [0.5, 1, 0, nan, 1, 0]),
    ],
)
def test_special_values_are_exact(function, values, expected):
    np.testing.assert_array_equal(function(values), expected)


def test_float32_exp_matches_libm_within_2_ulps():
    exp_scalar = numba.njit(lambda value: exp_of_non_positive(value))
    values = np.float32([0, *-np.abs(UNIFORM_VALUES[:2000]), *-80 * np.abs(UNIFORM_VALUES[:2000])])
    results = np.float32([exp_scalar(value) for value in values])
    np.testing.assert_array_max_ulp(results, np.float32(list(map(math.exp, values))), 2)
    assert exp_scalar.nopython_signatures[0].return_type == numba.float32
    assert 0 < exp_scalar(np.float32(-inf)) < 1e-34
    assert math.isnan(exp_scalar(np.float32(nan)))
