import numpy as np
from scipy import stats

from dtrees.boosting.sampling import RowSampler
from dtrees.numerics.random import compute_row_keys, derive_row_salt, hash_array


def test_hash_array_matches_splitmix64():
    # The expected value is the published first output of SplitMix64 for seed 0.
    assert hash_array(np.array([0x9E3779B97F4A7C15], np.uint64), 0)[0] == 0xE220A8397B1DCDAF


def test_row_sampling_is_independent_across_rounds():
    keys, empty = compute_row_keys(np.arange(100_000, dtype=np.uint64)), np.zeros(0)
    gradients = np.zeros(len(keys), np.float32)
    sample_counts = sum(
        RowSampler(0.3).compute_sampled_weights(
            0, gradients, empty, keys, derive_row_salt("test", round_index), np.empty(len(keys))
        )
        for round_index in range(8)
    )
    observed = np.bincount(sample_counts.astype(int), minlength=9)
    expected = len(keys) * stats.binom.pmf(range(9), 8, 0.3)
    assert stats.chisquare(observed, expected).pvalue > 0.001
