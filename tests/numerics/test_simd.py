"""Compare the SIMD operations that have CPU-specific implementations with NumPy."""

import itertools

import numpy as np
import pytest

from dtrees.numerics.simd import (
    LANES,
    convert_to_float64,
    load_vector,
    partition_lanes,
    store_vector,
)
from dtrees_storage.jit import kernel


@kernel
def convert_integers(integers, floats):
    for start in range(0, len(integers), LANES):
        store_vector(floats, start, convert_to_float64(load_vector(integers, start)))


@kernel
def partition_by_sign(values):
    partitioned, count = partition_lanes(load_vector(values, 0), load_vector(values, 0) > 0)
    store_vector(values, 0, partitioned)
    return count


def test_integers_round_to_the_nearest_float():
    rng = np.random.default_rng(0)
    edge_cases = [0, -1, 2**32, -(2**32), 2**53 + 1, 2**53 + 3, 2**63 - 1, -(2**63)]
    random_integers = rng.integers(-(2**63), 2**63, 8000) >> rng.integers(0, 63, 8000)
    integers = np.append(edge_cases, random_integers)
    convert_integers(integers, floats := np.empty(len(integers)))
    assert floats.tobytes() == integers.astype(np.float64).tobytes()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_partition_lanes_is_stable(dtype):
    magnitudes = np.random.default_rng(0).integers(1, np.iinfo(dtype).max, LANES, dtype)
    for signs in itertools.product([1, -1], repeat=LANES):
        values = magnitudes * np.array(signs, dtype)
        expected = [*values[values > 0], *values[values < 0]]
        assert partition_by_sign(values) == signs.count(1)
        assert values.tolist() == expected
