"""Default fits on rows that are duplicated, oversampled, autocorrelated or sorted."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.signal import lfilter
from sklearn.metrics import log_loss, mean_squared_error

import dtrees
from dtrees import GradientBoostingClassifier, GradientBoostingRegressor
from dtrees.boosting.dependence import _compute_correlation_length, _compute_ranks
from dtrees.data.blocks import Holdout
from tests.boosting.problems import has_same_trees

pytestmark = pytest.mark.usefixtures("single_thread")

#: Parameters for a short fit that still overfits if the validation rows leak.
FAST_PARAMS = {"learning_rate": 0.2, "n_jobs": 1}


def make_series(n_rows, correlation=0.0, n_series=1):
    """Return features and a noisy target, from `n_series` interleaved autoregressive series."""
    innovations = np.random.default_rng(0).normal(size=(n_rows // n_series, n_series, 6))
    series = lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], innovations, axis=0)
    series = series.reshape(-1, 6)
    return series[:, 1:], series[:, 0] + series[:, 1]


@pytest.fixture
def get_split_ids(monkeypatch):
    """Return a function that returns the training and the validation row ids of a default fit."""
    recorded_ids, split_rows = (set(), set()), Holdout.split_rows

    def record_split(holdout, rows):
        split_indices = split_rows(holdout, rows)
        for ids, indices in zip(recorded_ids, split_indices, strict=True):
            ids.update(rows.ids[indices].tolist())
        return split_indices

    def fit_and_get_ids(X, y, **arguments):
        estimator_class = (
            GradientBoostingRegressor if y.dtype.kind == "f" else GradientBoostingClassifier
        )
        for ids in recorded_ids:
            ids.clear()
        estimator_class(callbacks=[lambda progress: True]).fit(X, y, **arguments)
        return [np.array(sorted(ids), int) for ids in recorded_ids]

    monkeypatch.setattr(Holdout, "split_rows", record_split)
    return fit_and_get_ids


def count_ranges(ids):
    return 1 + np.count_nonzero(np.diff(ids) > 1)


RESAMPLINGS = {
    "adjacent": np.repeat(np.arange(1000), 3),
    "tiled": np.tile(np.arange(1000), 2),
    "shuffled": np.random.default_rng(0).permutation(4000) % 1000,
    "bootstrap": np.random.default_rng(0).integers(0, 1000, 1500),
}


@pytest.mark.parametrize("max_distinct_rows", [2**16, 400], ids=["complete", "sampled"])
@pytest.mark.parametrize("resampling", RESAMPLINGS)
def test_validation_rows_are_distinct_and_have_no_copy_in_training(
    resampling, max_distinct_rows, get_split_ids, monkeypatch
):
    monkeypatch.setattr("dtrees.boosting.dependence._MAX_DISTINCT_ROWS", max_distinct_rows)
    (X, y), source_rows = make_series(1000), RESAMPLINGS[resampling]
    training_ids, validation_ids = (
        source_rows[ids] for ids in get_split_ids(X[source_rows], y[source_rows] > 0)
    )
    assert {*training_ids} | {*validation_ids} == {*source_rows}
    assert not {*training_ids} & {*validation_ids}
    assert (
        len({*validation_ids})
        == len(validation_ids)
        == pytest.approx(0.25 * len({*source_rows}), rel=0.3)
    )


def test_log_loss_with_an_oversampled_class_is_lower_than_lightgbm():
    X, y = make_series(10_000)
    labels = y > 1.8
    rows = np.r_[np.arange(1500), np.repeat(np.flatnonzero(labels[:1500]), 8)]
    actual, expected = (
        log_loss(labels[1500:], model.fit(X[rows], labels[rows]).predict_proba(X[1500:]))
        for model in (
            GradientBoostingClassifier(**FAST_PARAMS),
            lightgbm.LGBMClassifier(n_jobs=1, verbose=-1),
        )
    )
    assert actual < expected


@pytest.mark.parametrize("n_series", [1, 20])
def test_mse_on_later_rows_of_a_series_is_lower_than_lightgbm(n_series):
    X, y = make_series(20_000, 0.97, n_series)
    actual, expected = (
        mean_squared_error(y[4000:], model.fit(X[:4000], y[:4000]).predict(X[4000:]))
        for model in (
            GradientBoostingRegressor(n_jobs=1),
            lightgbm.LGBMRegressor(n_jobs=1, verbose=-1),
        )
    )
    assert actual < expected


def test_a_repeated_series_is_held_out_in_ranges_without_its_copies(get_split_ids):
    X, y = make_series(2000, 0.9)
    training_ids, validation_ids = get_split_ids(np.tile(X, (2, 1)), np.tile(y, 2))
    assert count_ranges(validation_ids) <= 8
    assert not {*training_ids % 2000} & {*validation_ids}


def test_held_out_range_count_decreases_with_correlation_length(get_split_ids):
    short_ids, long_ids = (
        get_split_ids(*make_series(2000, correlation))[1] for correlation in (0.7, 0.99)
    )
    assert count_ranges(long_ids) <= 2 < count_ranges(short_ids) <= 8


def test_date_column_alone_selects_a_range_split(get_split_ids):
    frame = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=2000)})
    assert count_ranges(get_split_ids(frame, make_series(2000, 0.9)[1])[1]) <= 8


@pytest.mark.parametrize("sort_key", ["target", "feature", "store", "rounded_features"])
def test_validation_split_of_a_sorted_table_matches_a_shuffled_table(sort_key, get_split_ids):
    X, y = make_series(2000)
    expected = get_split_ids(X, y)[1]
    X[:, 1] += 2 * X[:, 0]
    if sort_key in ("store", "rounded_features"):
        # 100 runs of 20 rows, each with common features and a common effect on the target.
        stores = np.arange(2000) // 20
        X, y = X[stores], y[stores] + y / 4
        X = np.column_stack([stores, X, y[::-1] > 0]) if sort_key == "store" else X.round()
    else:
        order = np.argsort(y if sort_key == "target" else X[:, 0])
        X, y = X[order], y[order]
    np.testing.assert_array_equal(get_split_ids(X, y)[1], expected)


@pytest.mark.parametrize(("n_levels", "n_rows"), [(2, 400), (5, 1500)])
@pytest.mark.parametrize("error_rate", [0, 0.05])
def test_every_value_combination_of_a_discrete_table_is_learned(n_levels, n_rows, error_rate):
    rng = np.random.default_rng(0)
    X = rng.integers(0, n_levels, (n_rows, 3))
    expected = (rng.random((n_levels,) * 3) < 0.5)[*X.T]
    model = GradientBoostingClassifier(**FAST_PARAMS).fit(
        X, expected ^ (rng.random(n_rows) < error_rate)
    )
    assert model.score(X, expected) > 0.98


def test_very_frequent_rows_are_never_held_out(get_split_ids):
    X, y = make_series(1000)
    source_rows = np.r_[np.arange(1000), np.arange(1000), np.repeat(np.arange(8), 500)]
    assert source_rows[get_split_ids(X[source_rows], y[source_rows])[1]].min() >= 8


def test_groups_determine_the_split_of_duplicated_rows(get_split_ids):
    X, y = make_series(1000, 0.9)
    groups = np.arange(2000) % 37
    training_ids, validation_ids = get_split_ids(np.tile(X, (2, 1)), np.tile(y, 2), group=groups)
    assert len(training_ids) + len(validation_ids) == 2000
    assert not {*groups[training_ids]} & {*groups[validation_ids]}


def test_target_encoding_does_not_leak_through_duplicates():
    rng = np.random.default_rng(0)
    shops, y = rng.integers(0, 1000, 2000), rng.normal(size=2000)
    X = np.column_stack([shops, rng.normal(size=2000)])
    model = GradientBoostingRegressor(n_estimators=1, max_depth=1, categorical_features=[0])
    model.fit(np.tile(X, (3, 1)), np.tile(y, 3))
    # The target is noise. If duplicates leaked into the encoding, a stump would explain about 30%.
    assert model.ensemble_.trees[0].gain[0] < 0.02 * 3 * len(y)


@pytest.mark.parametrize(("correlation", "max_distinct_rows"), [(0, 300), (0.9, 2**16)])
def test_model_does_not_depend_on_the_input_type(
    correlation, max_distinct_rows, tmp_path, monkeypatch
):
    monkeypatch.setattr("dtrees.boosting.dependence._MAX_DISTINCT_ROWS", max_distinct_rows)
    X, y = make_series(600, correlation)
    X, y = np.tile(np.maximum(X, 0).astype(np.float32), (2, 1)), np.tile(y, 2)
    frame = pd.DataFrame(X.astype(float), columns=[f"x{index}" for index in range(5)]).assign(y=y)
    dataset = dtrees.ingest(frame, tmp_path / "dataset", n_shards=3)
    expected = GradientBoostingRegressor(**FAST_PARAMS).fit(X, y)
    for rows, target in ((scipy.sparse.csr_array(X), y), (frame, "y"), (dataset, "y")):
        actual = GradientBoostingRegressor(**FAST_PARAMS | {"n_jobs": 2}).fit(rows, target)
        assert actual.evals_result_ == expected.evals_result_
        assert has_same_trees(actual, expected)


def test_correlation_length_of_a_worked_example():
    # The ranks 1, 3, 5, 7 deviate from their mean by -3, -1, 1, 3, and have 3 differences of 2.
    ranks = _compute_ranks(np.array([0.1, 0.2, 0.4, 0.8]))
    assert _compute_correlation_length(ranks, 1) == 2 * 20 / 12
