import pandas as pd
import pytest

from tests.storage.sources.helpers import read_source


def test_error_for_a_categorical_of_periods_names_remedies_that_work(tmp_path):
    months = pd.period_range("2020-01", periods=2, freq="M")
    frame = pd.DataFrame({"month": pd.Categorical(months), "period": months, "y": [3, 4]})
    frame.to_feather(path := tmp_path / "rows.feather")
    with pytest.raises(ValueError, match=r"'month'.*pandas\.period.*rename_categories\(str\)"):
        read_source(path)
    # A monthly period is stored as the number of months since January 1970.
    assert read_source(path, drop=["month"]).to_pydict() == {"period": [600, 601], "y": [3, 4]}
    frame.assign(month=frame["month"].cat.rename_categories(str)).to_feather(path)
    assert read_source(path)["month"].to_pylist() == ["2020-01", "2020-02"]
