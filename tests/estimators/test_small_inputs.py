import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import dtrees
from dtrees.estimators.base import TreeEstimator

FRAME = pd.DataFrame({"count": np.arange(40) % 7, "price": np.linspace(0, 1, 40, dtype="f4")})


@pytest.fixture(scope="module")
def model():
    return dtrees.DecisionTreeRegressor(n_jobs=1).fit(FRAME, np.arange(40.0))


def test_row_of_numbers_skips_column_selection(model, monkeypatch):
    monkeypatch.setattr(TreeEstimator, "_make_row_mapper", None)
    row = {"count": 5, "price": FRAME["price"][12]}
    assert model.predict(row).tolist() == model.predict(FRAME[12:13]).tolist() == [12.0]


@pytest.mark.parametrize(
    "row",
    [
        {"price": 0.3, "count": 5},
        {"count": None, "price": 0.3},
        {"count": "5", "price": 0.3},
        {"count": True, "price": 0.3},
    ],
)
def test_dicts_and_frames_predict_as_an_arrow_table(model, row):
    expected = model.predict(pa.Table.from_pylist([row])).tolist()
    assert model.predict(row).tolist() == expected
    assert model.predict(pd.DataFrame([row])).tolist() == expected
    assert model.predict(pd.DataFrame([row]).convert_dtypes()).tolist() == expected
