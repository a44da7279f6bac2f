import numpy as np
import pandas as pd
import pytest

from tests.integration.inputs.helpers import (
    IS_HIGH,
    N_ROWS,
    fit_classifier,
    make_binary_column,
    separates_classes,
)

MAX_FLOAT = np.finfo(float).max


@pytest.fixture(params=["frame", "csv"])
def make_table(request, tmp_path):
    def make_table(**columns):
        frame = pd.DataFrame({"price": make_binary_column(0, 1), "y": IS_HIGH} | columns)
        frame.to_csv(tmp_path / "t.csv", index=False)
        return frame if request.param == "frame" else tmp_path / "t.csv"

    return make_table


def make_column_with_value_in_row_7(value):
    return [value if row == 7 else float(IS_HIGH[row]) for row in range(N_ROWS)]


@pytest.mark.parametrize("pair", [(MAX_FLOAT, np.inf), (-np.inf, -MAX_FLOAT), (np.nan, np.inf)])
def test_infinities_are_distinct_from_finite_and_missing_values(make_table, pair):
    data = make_table(price=make_binary_column(*pair))
    assert separates_classes(fit_classifier(data), data)


def test_unseen_infinities_are_ordered_outside_the_training_range(make_table):
    model = fit_classifier(make_table())
    assert separates_classes(model, make_table(price=make_binary_column(-np.inf, np.inf)))


@pytest.mark.parametrize(
    ("columns", "arguments", "message"),
    [
        ({"y": make_column_with_value_in_row_7(np.nan)}, {}, "row 7.*missing"),
        ({"y": make_column_with_value_in_row_7(np.inf)}, {}, "row 7.*infinite"),
        ({"y": make_column_with_value_in_row_7(0.5)}, {}, "continuous.*regressor"),
        ({"w": make_column_with_value_in_row_7(-1)}, {"sample_weight": "w"}, "row 7.*negative"),
        ({"price": [], "y": []}, {}, "0 sample"),
        ({}, {"y": "prise"}, "Did you mean 'price'"),
        ({}, {"drop": "prise"}, "Did you mean 'price'"),
        ({}, {"parameters": {"learning_rate": -1}}, "learning_rate"),
        ({}, {"read_options": {"decimal": ";"}}, "decimal"),
    ],
)
def test_invalid_input_is_rejected_before_the_first_round(make_table, columns, arguments, message):
    def fail_on_first_round(*_):
        pytest.fail("Training began.")

    parameters = {"callbacks": [fail_on_first_round], **arguments.get("parameters", {})}
    with pytest.raises(ValueError, match=message):
        fit_classifier(make_table(**columns), **arguments | {"parameters": parameters})


def test_one_non_numeric_value_does_not_make_a_column_categorical(make_table):
    prices = [str(price) for price in make_binary_column(0, 1)]
    data = make_table(price=[*prices[:7], "oops", *prices[8:]])
    with pytest.raises(ValueError, match=r"(row 7|line 9).*'oops'.*column_types"):
        fit_classifier(data)
    model = fit_classifier(data, read_options={"column_types": {"price": "text"}})
    assert model.ensemble_.features[0].categories.to_pylist() == ["0", "1", "oops"]
    assert separates_classes(model, make_table())


def test_zero_padded_months_are_parsed_as_numbers(tmp_path):
    path = tmp_path / "t.csv"
    pd.DataFrame({"month": make_binary_column("02", "11"), "y": IS_HIGH}).to_csv(path, index=False)
    assert separates_classes(
        fit_classifier(path), pd.DataFrame({"month": make_binary_column(1, 12)})
    )
