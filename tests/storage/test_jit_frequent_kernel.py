"""Tests of `frequent_kernel`.

This kernel cannot be in test_jit.py: the cache would parse the `dtrees_probe` imports in that
file's strings as dependencies.
"""

import numba
import numpy as np
import pytest

from dtrees_storage.jit import frequent_kernel


@frequent_kernel("values", "repeats")
def compute_repeated_sum(values, repeats, start):
    for value in values:
        start += value * len(repeats)
    return start


def test_frequent_kernel_compiles_for_each_type_of_its_varying_parameters():
    for _ in range(2):
        assert compute_repeated_sum(np.array([1, 2], np.int32), (0,), 10) == 13
        assert compute_repeated_sum(np.array([0.5, 2], np.float32), (0,), 10) == 12.5
        assert compute_repeated_sum(np.array([1, 2], np.int32), (0, 0), 10) == 16


def test_bounds_checks_catch_a_change_of_type_in_another_argument(monkeypatch):
    arguments = np.array([1, 2], np.int32), (0,)
    compute_repeated_sum(*arguments, 10)
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", 1)
    with pytest.raises(TypeError, match="float64"):
        compute_repeated_sum(*arguments, 0.5)
