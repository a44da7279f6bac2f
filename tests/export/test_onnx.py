import numpy as np
import pandas as pd
import pytest

import dtrees
from dtrees.model.ensemble import Ensemble
from dtrees.model.features import Feature
from tests.export.runtimes import load_onnx, parse_strict_json
from tests.model.random_models import make_stump


def test_text_categories_match_after_trimming_in_nfc_and_nfd(tmp_path):
    towns = ["New York", "  New York ", " Zürich", "Zu\u0308rich  ", None]
    frame = pd.DataFrame({"town": towns * 10})
    model = dtrees.DecisionTreeRegressor().fit(frame, [1, 1, 2, 2, 3] * 10)
    session = load_onnx(model.ensemble_, tmp_path)
    for values, expected in [
        ([*towns[:4], "Zürich", "New", ""], [1, 1, 2, 2, 2, 3, 3]),
        (["", " "], [3, 3]),
        ([], []),
    ]:
        assert session.run(None, {"town": np.array(values, object)})[0].ravel().tolist() == expected


def test_the_metadata_is_strict_json(tmp_path):
    model = Ensemble([Feature("x")], [make_stump(0.0)], [0.0], metadata={"loss": np.inf})
    text = load_onnx(model, tmp_path).get_modelmeta().custom_metadata_map["dtrees"]
    assert parse_strict_json(text) == {"loss": "Infinity"}


@pytest.mark.parametrize("has_text", [False, True])
def test_missing_values_read_option_is_applied_to_inputs(tmp_path, has_text):
    values = np.array([-3, -999, 5, -998], np.float32)
    columns = {"v": values, **({"text": np.array(["a"] * 4, object)} if has_text else {})}
    options = {"missing_values": ["-999", "none"]}
    model = dtrees.DecisionTreeRegressor().fit(columns, [0, 8, 4, 0], read_options=options)
    inputs = columns if has_text else {"X": values[:, np.newaxis]}
    (actual,) = load_onnx(model.ensemble_, tmp_path).run(["prediction"], inputs)
    assert actual.ravel().tolist() == [0, 8, 4, 0]
