import numpy as np
import pandas as pd
import pytest

import dtrees
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import INT64_MAX, INT64_MIN, Feature
from tests.export.runtimes import export_xgboost, load_onnx, load_xgboost
from tests.model.random_models import make_stump

TIMESTAMP_NS = 1_700_000_001_123_456_789
#: Each case is (feature, two thresholds, four inputs). The inputs are, in order: equal to the first
#: threshold, in (first threshold, second threshold], above both thresholds, and missing.
HIGH_PRECISION_CASES = {
    "double": (Feature("c"), [1e9, 1e9 + 1], np.array([[1e9], [1e9 + 1], [1e9 + 2], [np.nan]])),
    "int64": (
        Feature("c", "integer", "int64"),
        [2**60, 2**60 + 1],
        np.array([2**60, 2**60 + 1, 2**60 + 2, INT64_MIN]),
    ),
    "uint64": (
        Feature("c", "integer", "uint64"),
        [0, 1],
        np.array([2**63, 2**63 + 1, 2**63 + 2, 2**64 - 1], np.uint64),
    ),
    "timestamp": (
        Feature("c", "integer", "timestamp[ns]"),
        [TIMESTAMP_NS, TIMESTAMP_NS + 10**15],
        np.array([TIMESTAMP_NS, TIMESTAMP_NS + 1, TIMESTAMP_NS + 10**15 + 1, INT64_MIN]),
    ),
}


@pytest.mark.parametrize("name", HIGH_PRECISION_CASES)
def test_high_precision_thresholds_raise_for_xgboost_and_are_exact_in_onnx(tmp_path, name):
    feature, thresholds, values = HIGH_PRECISION_CASES[name]
    model = Ensemble(
        [feature], [make_stump(thresholds[0], missing=1), make_stump(thresholds[1])], [0.0]
    )
    with pytest.raises(ValueError, match=r"column 'c'.*merge.*ONNX"):
        export_xgboost(model, tmp_path)
    assert not list(tmp_path.iterdir())
    inputs = {"X" if name == "double" else "c": values}
    assert load_onnx(model, tmp_path).run(None, inputs)[0].ravel().tolist() == [2, 3, 4, 3]


def test_one_float32_collision_among_many_thresholds_raises(tmp_path):
    trees = [make_stump(float(threshold)) for threshold in [*range(500), 1e9, 1e9 + 1]]
    with pytest.raises(ValueError, match="merge"):
        export_xgboost(Ensemble([Feature("c")], trees, [0.0]), tmp_path)


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_float32_predictions_match_for_hourly_timestamps_including_at_thresholds(tmp_path, unit):
    times = pd.date_range("2024-01-01", periods=199, freq="h", tz="Asia/Kathmandu", unit=unit)
    frame = pd.DataFrame({"time": times})
    model = dtrees.DecisionTreeRegressor().fit(frame[::2], np.arange(100))
    ticks = times.asi8.astype(np.float32)[:, np.newaxis]
    expected = np.arange(199) // 2
    assert (model.predict(frame) == expected).all()
    assert (load_xgboost(model.ensemble_, tmp_path).inplace_predict(ticks) == expected).all()
    (actual,) = load_onnx(model.ensemble_, tmp_path).run(["prediction"], {"X": ticks})
    assert (actual.ravel() == expected).all()


def test_missing_versus_present_timestamp_split_exports_in_float32(tmp_path):
    model = Ensemble([Feature("c", "integer", "timestamp[ns]")], [make_stump(INT64_MAX, 1)], [0.0])
    actual = load_xgboost(model, tmp_path).inplace_predict(np.array([[TIMESTAMP_NS], [np.nan]]))
    assert actual.tolist() == [1, 2]
