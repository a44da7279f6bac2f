"""Inputs on which other tree libraries crash, hang or silently return wrong results."""

import unicodedata

import dask.dataframe as dd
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

pytestmark = pytest.mark.usefixtures("single_thread")

HIGH_LEARNING_RATE = {"learning_rate": 1}
ROW_INDICES = np.arange(N_ROWS)
#: Sorted by label, so each 80-row partition has its own class, categories and missing fraction.
SORTED_FRAME = pd.DataFrame(
    {
        "n": np.where(ROW_INDICES < 30, np.nan, ROW_INDICES % 50 + ROW_INDICES // 80 * 20),
        "word": [f"w{row // 30 + row % 2}" for row in ROW_INDICES],
        "y": ROW_INDICES // 80,
    }
)
CLASS_PARTITIONS = [SORTED_FRAME[start : start + 80] for start in (0, 80, 160)]


def write_multiple_files(directory):
    for index, partition in enumerate([*CLASS_PARTITIONS, SORTED_FRAME[:0]]):
        partition.astype({"word": "category"}).to_parquet(directory / f"{index}.parquet")
    (directory / "0-empty.parquet").touch()
    return directory, "y"


def write_single_file(directory):
    SORTED_FRAME.to_parquet(directory / "all.parquet", row_group_size=7)
    return directory / "all.parquet", "y"


def make_dask_frame(directory):
    partitions = [CLASS_PARTITIONS[0], SORTED_FRAME[:0], *CLASS_PARTITIONS[1:]]
    return dd.from_map(lambda index: partitions[index], range(4), meta=SORTED_FRAME[:0]), "y"


def make_misaligned_dask_inputs(directory):
    return dd.from_pandas(SORTED_FRAME[["n", "word"]], 3), dd.from_pandas(SORTED_FRAME["y"], 5)


@pytest.mark.parametrize(
    "make_input",
    [write_multiple_files, write_single_file, make_dask_frame, make_misaligned_dask_inputs],
)
def test_model_is_unaffected_by_empty_or_skewed_partitions(tmp_path, make_input):
    model = fit_classifier(*make_input(tmp_path))
    assert model.classes_.tolist() == [0, 1, 2]
    np.testing.assert_array_equal(
        model.predict_proba(SORTED_FRAME), fit_classifier(SORTED_FRAME).predict_proba(SORTED_FRAME)
    )


def test_unseen_category_is_treated_as_missing():
    model = fit_classifier(pd.DataFrame({"v": make_binary_column("a", None)}), IS_HIGH)
    assert separates_classes(model, pd.DataFrame({"v": make_binary_column("a", "new")}))


def test_columns_are_matched_by_name():
    frame = pd.DataFrame({"a": make_binary_column(0, 1), "b": np.zeros(N_ROWS)})
    model = fit_classifier(frame, IS_HIGH)
    assert separates_classes(model, frame[["b", "a"]].rename(columns={"a": " A "}))
    with pytest.raises(ValueError, match="no column 'a'"):
        model.predict(frame[["b"]])


@pytest.mark.parametrize("labels", [(" no", "yes"), (False, True), (-7, 2**62 + 1), (1.0, 3.0)])
def test_predicted_labels_keep_their_value_and_type(labels):
    frame, y = pd.DataFrame({"v": make_binary_column(0, 1)}), make_binary_column(*labels)
    predicted = fit_classifier(frame, y, HIGH_LEARNING_RATE).predict(frame).tolist()
    assert list(map(repr, predicted)) == list(map(repr, y))


@pytest.mark.parametrize(
    "pair", [(2**62, 2**62 + 1), (pd.Timestamp(2**60), pd.Timestamp(2**60 + 1))]
)
def test_large_ids_and_nanoseconds_keep_their_precision_in_a_csv_file(tmp_path, pair):
    frame = pd.DataFrame({"v": make_binary_column(*pair), "y": IS_HIGH})
    frame.to_csv(tmp_path / "t.csv", index=False)
    assert separates_classes(fit_classifier(tmp_path / "t.csv"), frame)


@pytest.mark.parametrize(
    ("frame_values", "csv_values"),
    [
        ((" Private", " State-gov"), ("Private", "State-gov")),
        (("a", unicodedata.normalize("NFD", "Köln")), ("a", "Köln")),
        ((7, 12), ("7.0", "12.0")),
        ((7, 12), ("007", "012")),
    ],
)
def test_categories_and_labels_match_between_frame_and_csv(tmp_path, frame_values, csv_values):
    path = tmp_path / "t.csv"
    frame = pd.DataFrame({"v": make_binary_column(*frame_values)}, dtype="category")
    frame["y"] = make_binary_column(*frame_values)
    path.write_text(
        "v,y\n" + "".join(f"{value},{value}\n" for value in make_binary_column(*csv_values))
    )
    options = {"read_options": {"header": True}}
    for model in (
        fit_classifier(frame, "y", HIGH_LEARNING_RATE),
        fit_classifier(path, "y", HIGH_LEARNING_RATE, **options),
    ):
        assert model.evaluate(frame, "y", metrics="accuracy")["accuracy"] == 1
        assert model.evaluate(path, "y", metrics="accuracy", **options)["accuracy"] == 1


def test_text_ids_match_a_file_that_formats_them_as_floats(tmp_path):
    path = tmp_path / "t.csv"
    frame = pd.DataFrame({"v": make_binary_column("7", "12")}, dtype="category")
    frame["y"] = make_binary_column("7", "12")
    path.write_text(
        "v,y\n" + "".join(f"{value},{value}\n" for value in make_binary_column("7.0", "12.0"))
    )
    for model in (
        fit_classifier(frame, "y", HIGH_LEARNING_RATE),
        fit_classifier(path, "y", HIGH_LEARNING_RATE | {"categorical_features": ["v"]}),
    ):
        for data in (frame, path):
            assert model.evaluate(data, "y", metrics="accuracy")["accuracy"] == 1
    # Undeclared IDs are numeric, even if stored as text.
    assert separates_classes(fit_classifier(path), frame)
