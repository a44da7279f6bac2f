"""Filters on a Dataset either agree with pandas or raise an error."""

from datetime import date

import pandas as pd
import pyarrow.compute as pc
import pytest

import dtrees

FRAME = pd.DataFrame(
    {
        "id": range(3),
        "size": pd.Categorical(["small", "medium", "large"], ["small", "medium", "large"], True),
        "grade": pd.Categorical(["a", "b", "c"], ordered=True),
        "day": ["01/31/2024", "02/01/2024", "02/02/2024"],
        "iso_day": ["2024-01-31", "2024-02-01", "2024-02-02"],
        "month": pd.period_range("2024-01", periods=3, freq="M"),
        "time": pd.date_range("2024-01-31 22:00", periods=3, freq="h", tz="America/New_York"),
    }
)


@pytest.fixture
def dataset(tmp_path):
    return dtrees.ingest(FRAME, tmp_path, n_jobs=1)


def list_ids(dataset):
    return dataset.to_arrow()["id"].to_pylist()


def test_range_that_ignores_the_order_of_categories_is_rejected(dataset):
    row_filter = [("size", "<", "large")]
    for call in (
        lambda: dataset.filter(pc.field("size") < "large"),
        lambda: dataset.split(by="size", at="large"),
        lambda: dataset.delete(row_filter),
        lambda: dataset.append(FRAME, replace=row_filter),
        lambda: dtrees.DecisionTreeRegressor().fit(
            FRAME, "id", read_options={"filters": row_filter}
        ),
    ):
        with pytest.raises(ValueError, match=r"\('size', 'in', \['small', 'medium'\]\)"):
            call()
    assert list_ids(dataset.filter([("grade", "<", "c")])) == [0, 1]


def test_range_of_dates_whose_text_is_not_chronological_is_rejected(dataset):
    for call in (
        lambda: dataset.delete([("day", "<", "2024-02-01")]),
        lambda: dataset.split(by="day", at=date(2024, 2, 1)),
        lambda: dataset.split(by="iso_day", at="2024-2-1"),
    ):
        with pytest.raises(ValueError, match="not in chronological order"):
            call()
    assert list_ids(dataset.filter([("iso_day", "<", "2024-02-01")])) == [0]
    assert list_ids(dataset.filter([("day", "==", "02/01/2024")])) == [1]


def test_periods_are_compared_with_periods_and_text(dataset):
    assert list(map(list_ids, dataset.split(by="month", at="2024-02"))) == [[0], [1, 2]]
    with pytest.raises(ValueError, match="asfreq"):
        dataset.filter([("month", "<", pd.Period("2024-02-01"))])
    dataset.append(FRAME[:1], replace=[("month", "in", FRAME["month"][:1])])
    assert list_ids(dataset.delete([("month", "==", pd.Period("2024-02"))])) == [2, 0]


def test_append_in_another_time_zone_keeps_the_meaning_of_a_date(dataset):
    dataset.append(FRAME.assign(time=FRAME["time"].dt.tz_convert("UTC")))
    assert list_ids(dataset.delete([("time", "<", "2024-02-01")])) == [2, 2]


def test_numpy_time_is_rejected_for_a_column_with_a_time_zone(dataset):
    with pytest.raises(ValueError, match="UTC offset"):
        dataset.filter([("time", "<", FRAME["time"][1].to_datetime64())])


def test_fit_on_a_stale_dataset_says_to_open_it_again(dataset):
    view = dataset.select(["id", "size"])
    dataset.delete([("id", "==", 0)])
    with pytest.raises(OSError, match="Open it again"):
        dtrees.DecisionTreeRegressor().fit(view, "id")
