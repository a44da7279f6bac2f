from fractions import Fraction

import numpy as np
import pytest

from dtrees.numerics.summation import compute_exact_sum


def test_sum_matches_rational_arithmetic():
    rng = np.random.default_rng(0)
    values = rng.standard_normal(2000) * 10.0 ** rng.integers(-320, 300, 2000)
    assert compute_exact_sum(values) == sum(map(Fraction, values))


def test_small_terms_are_preserved_when_large_terms_cancel():
    assert (
        compute_exact_sum(np.array([1e300, 0.25, -1e300, -0.0]), np.array([2.0, 3.0, 2.0, 1.0]))
        == 0.75
    )


def test_overflowing_product_raises():
    with pytest.raises(ValueError, match="Rescale"):
        compute_exact_sum(np.array([1e300]), np.array([1e300]))
