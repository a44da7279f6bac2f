import numpy as np
import pyarrow as pa
import pytest

from dtrees.training.data_statistics import SAMPLE_ROWS
from tests.binning.bin_mappers import build_bin_mapper

N_ROWS = 4 * SAMPLE_ROWS


def compute_cuts(values, **options):
    return build_bin_mapper(values[:, np.newaxis], **options).columns[0].cuts


def compute_max_rank_error(values, cuts, weights=None):
    """Return the maximum rank distance from an exact quantile to its nearest cut.

    A value that occurs repeatedly has a range of ranks, within which the distance is not positive.
    """
    order = np.argsort(values)
    sorted_values = values[order]
    ranks = np.cumsum(np.r_[0, np.ones(len(values)) if weights is None else weights[order]])
    ranks /= ranks[-1]
    quantiles = sorted_values[np.searchsorted(ranks[1:], np.arange(1, 255) / 255)]
    low, high = (
        ranks[np.searchsorted(sorted_values, quantiles, side)] for side in ("left", "right")
    )
    cut_ranks = ranks[np.searchsorted(sorted_values, cuts, "right")][:, np.newaxis]
    return np.maximum(low - cut_ranks, cut_ranks - high).min(axis=0).max()


@pytest.mark.parametrize(
    "make_values",
    [
        lambda rng: np.arange(N_ROWS, dtype=float),
        lambda rng: rng.lognormal(0, 4, N_ROWS),
        lambda rng: rng.zipf(1.3, N_ROWS).astype(float),
        lambda rng: rng.normal(size=N_ROWS) * (rng.random(N_ROWS) < 0.1),
        lambda rng: np.round(rng.normal(0, 60, N_ROWS)),
    ],
    ids=["sorted", "skewed", "zipf", "mostly zero", "rounded"],
)
def test_cuts_are_within_one_bin_of_exact_quantiles(make_values):
    values = make_values(np.random.default_rng(0))
    cuts = compute_cuts(values)
    assert 150 < len(cuts) <= 254
    assert compute_max_rank_error(values, cuts) <= 1 / 255


def test_quantiles_are_weighted():
    values = np.random.default_rng(0).normal(size=N_ROWS)
    weights = np.exp(3 * values)
    assert compute_max_rank_error(values, compute_cuts(values, weights=weights), weights) <= 1 / 255


def test_cuts_separate_every_rare_value():
    values = np.zeros(N_ROWS)
    values[::5000] = np.arange(len(values[::5000]))
    assert np.array_equal(compute_cuts(values), np.arange(values.max()) + 0.5)


def test_a_frequent_interior_value_has_a_dedicated_bin():
    values = np.r_[np.arange(-500.0, 501), np.zeros(1000)]
    assert {-0.5, 0.5} <= set(compute_cuts(values, max_bins=10))


@pytest.mark.parametrize("max_bins", [2, 3, 16, 256, 257, 65_535])
def test_the_bin_count_equals_max_bins(max_bins):
    values = np.random.default_rng(0).normal(size=200_000)
    assert len(compute_cuts(values, max_bins=max_bins)) == max_bins - 1


def test_infinities_and_adjacent_floats_map_to_distinct_bins():
    values = np.array([-np.inf, -1e308, -0.0, 0.0, 5e-324, 1.0, np.nextafter(1, 2), 1e308, np.inf])
    bins = np.searchsorted(compute_cuts(values), values)
    assert bins.tolist() == [0, 1, 2, 2, 3, 4, 5, 6, 7]


def test_rows_of_zero_weight_do_not_affect_the_cuts():
    assert compute_cuts(np.array([1.0, 2, 7]), weights=[1, 0, 1]).tolist() == [4]


def test_cuts_do_not_depend_on_thread_count_or_dtype():
    rng = np.random.default_rng(0)
    values = rng.integers(0, 10**6, N_ROWS) * (rng.random(N_ROWS) < 0.001)
    expected = compute_cuts(values, n_threads=1)
    for dtype in (np.float32, np.float64, np.int32, np.uint64):
        assert np.array_equal(compute_cuts(values.astype(dtype), n_threads=3), expected)


def test_the_most_frequent_categories_are_kept_above_max_categories():
    frequent_categories = [f"common {index}" for index in range(100)]
    table = pa.table({"id": [f"a{index}" for index in range(30_000)] + 3 * frequent_categories})
    categories = build_bin_mapper(table).features[0].categories.to_pylist()
    assert len(categories) == 8191
    assert set(frequent_categories) <= set(categories)


@pytest.mark.parametrize("order", ["C", "F"])
def test_missing_and_rare_values_are_found_beside_continuous_columns(order, monkeypatch):
    monkeypatch.setattr("dtrees.training.data_statistics.SAMPLE_ROWS", 500)
    X = np.random.default_rng(0).normal(size=(20_000, 3)).astype(np.float32, order=order)
    X[:, 2] = np.sign(X[:, 2])
    X[-1] = np.nan, 0, 5
    bin_mapper = build_bin_mapper(X, max_bins=8)
    assert bin_mapper.features_with_missing == {0}
    assert bin_mapper.columns[2].cuts.tolist() == [0, 3]
