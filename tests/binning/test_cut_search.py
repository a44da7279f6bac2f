import numpy as np
import pytest

from dtrees.binning.cut_search import CutIndex, search_bins
from dtrees_storage.jit import kernel

NORMAL = np.sort(np.random.default_rng(0).normal(size=254))
COLUMN_CUTS = [
    np.zeros(0),
    np.array([0.5]),
    np.array([-np.inf, 0, 1]),
    np.array([-1.7e308, -1e308, -3e38, 3e38, 1e308, 1.7e308]),
    np.arange(9) * 5e-324,
    NORMAL,
    np.exp(20 * NORMAL),
    1e9 + NORMAL,
    np.arange(65_534.0) ** 3,
]


@kernel
def fill_bins(index, column, values, bins):
    search_bins(index, column, values, len(values), bins)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_bins_match_numpy_at_and_around_every_cut(dtype):
    cut_counts = np.array(list(map(len, COLUMN_CUTS)))
    index = CutIndex.from_cuts(np.concatenate(COLUMN_CUTS), cut_counts, np.dtype(dtype))
    for column, cuts in enumerate(COLUMN_CUTS):
        with np.errstate(over="ignore", under="ignore"):
            values = np.r_[cuts, -0.0, np.inf, -np.inf, np.nan].astype(dtype)
            values = np.r_[values, np.nextafter(values, np.inf), np.nextafter(values, -np.inf)]
        expected = np.where(np.isnan(values), len(cuts) + 1, np.searchsorted(cuts, values))
        actual = np.empty(len(values), np.uint32)
        fill_bins(index, column, values, actual)
        np.testing.assert_array_equal(actual, expected)
