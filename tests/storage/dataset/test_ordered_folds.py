"""Splits at a cutoff, and ordered folds compared with scikit-learn's TimeSeriesSplit."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.model_selection import TimeSeriesSplit

from dtrees import ingest
from tests.storage.dataset.tables import ingest_partitions

RANKS = np.random.default_rng(0).permutation(203)
DAYS = np.datetime64("2013-01-01") + RANKS
KEYS = {
    "rank": RANKS.astype(np.uint8),
    "float": RANKS.astype(np.float32) / 2 - 20,
    "date": DAYS,
    "timestamp": pa.array(DAYS + np.timedelta64(1, "ns"), pa.timestamp("ns", "Asia/Tokyo")),
    "date_text": DAYS.astype(str),
    "time_text": [f"{day} 10:00" for day in DAYS],
    "us_text": [f"{day:%m/%d/%Y}" for day in DAYS.tolist()],
    "flag": RANKS > 5,
    "sparse": pa.array(np.where(RANKS == 0, np.nan, RANKS), mask=RANKS == 1),
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return ingest_partitions(pa.table(KEYS), tmp_path_factory.mktemp("keys"), [120])


def read_ranks(view):
    return sorted(view.select("rank").to_arrow()["rank"].to_pylist())


@pytest.mark.parametrize(
    ("by", "gap", "n_gap_rows"),
    [
        ("rank", None, 0),
        ("rank", 3.5, 3),
        ("float", 1.5, 3),
        ("date", 3, 3),
        ("date", np.timedelta64(84, "h"), 3),
        ("timestamp", pd.Timedelta(days=3), 3),
        ("date_text", 3, 3),
        ("time_text", datetime.timedelta(days=3), 3),
    ],
)
def test_folds_equal_time_series_split(dataset, monkeypatch, by, gap, n_gap_rows):
    # With few chunks per block, the search for the cutoffs needs several passes.
    monkeypatch.setattr("dtrees_storage.dataset.ordered_folds._MAX_CHUNKS", 0)
    monkeypatch.setattr("dtrees_storage.dataset.ordered_folds._MIN_CHUNKS_PER_BLOCK", 4)
    folds = dataset.folds(3, by=by, ordered=True, gap=gap)
    expected = TimeSeriesSplit(3, gap=n_gap_rows).split(RANKS)
    assert [list(map(read_ranks, fold)) for fold in folds] == [list(map(list, f)) for f in expected]


@pytest.mark.parametrize(
    ("row_counts", "expected_test_days"),
    [
        ([5, 4, 6, 3, 6, 6], [[2, 3], [4, 5]]),
        ([30, 1, 1, 1], [[1], [2, 3]]),
        ([1, 1, 1, 30], [[2], [3]]),
    ],
)
def test_equal_keys_stay_together_and_no_fold_is_empty(tmp_path, row_counts, expected_test_days):
    dataset = ingest({"day": np.repeat(np.arange(len(row_counts)), row_counts)}, tmp_path)
    folds = dataset.folds(2, by="day", ordered=True)
    for (train, test), days in zip(folds, expected_test_days, strict=True):
        assert test.to_arrow()["day"].unique().to_pylist() == days
        assert len(train) == sum(row_counts[: days[0]])
    with pytest.raises(ValueError, match=f"distinct values of by='day', not {len(row_counts)}"):
        dataset.folds(len(row_counts), by="day", ordered=True)


@pytest.mark.parametrize(
    ("by", "at"),
    [
        ("rank", 30.5),
        ("date", "2013-02-01"),
        ("timestamp", datetime.date(2013, 2, 1)),
        ("date_text", pd.Timestamp("2013-02-01")),
        ("time_text", "2013-02-01"),
    ],
)
def test_split_at_a_cutoff_gives_the_earlier_rows_and_the_rest(dataset, by, at):
    train, test = dataset.split(by=by, at=at)
    assert (read_ranks(train), read_ranks(test)) == (list(range(31)), list(range(31, 203)))


def test_rows_with_a_missing_key_are_in_the_test_view(dataset):
    train, test = dataset.split(by="sparse", at=1000)
    assert (read_ranks(train), read_ranks(test)) == (list(range(2, 203)), [0, 1])
    assert train.identity != test.identity


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("split", {"at": 3}, "at requires by"),
        ("split", {"by": "rank", "at": 3, "test_size": 0.25}, "test_size applies only"),
        ("split", {"by": "rank", "at": 3, "random_state": 1}, "random_state applies only"),
        ("folds", {"gap": 1}, "gap requires ordered=True"),
        ("folds", {"ordered": True}, "ordered=True requires by"),
        ("folds", {"by": "rank", "ordered": True, "random_state": 1}, "random_state applies"),
        ("folds", {"by": "rank", "ordered": True, "n_splits": 203}, "over 203 rows"),
        ("folds", {"by": "rank", "ordered": True, "gap": -1}, "not negative"),
        ("folds", {"by": "rank", "ordered": True, "gap": 100}, "no training rows"),
        ("folds", {"by": "rank", "ordered": True, "gap": datetime.timedelta(1)}, "Pass a number"),
        ("folds", {"by": "timestamp", "ordered": True, "gap": 7}, "Pass a timedelta"),
        ("folds", {"by": "us_text", "ordered": True}, "not an ISO 8601 date"),
        ("folds", {"by": "flag", "ordered": True}, "boolean"),
        ("folds", {"by": "sparse", "ordered": True}, "missing in 2 rows"),
    ],
)
def test_invalid_arguments_are_rejected(dataset, method, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(dataset, method)(**options)
