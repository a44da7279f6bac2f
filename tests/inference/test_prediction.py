"""`RowMapper`, with a stub in place of a model."""

import functools
import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from dtrees.data.partitions import Resources
from dtrees.inference.prediction import RowMapper
from tests.data.input_formats import FRAME, INPUT_FORMATS, MATRIX, TABLE_FORMATS
from tests.data.table_readers import write_files
from tests.inference.stub_predictors import (
    NAMED_FEATURES,
    POSITIONAL_FEATURES,
    predict_array,
    predict_table,
    predict_with_shape,
)

EXPECTED_OUTPUT = pd.DataFrame(
    {"id": FRAME["id"], "city": FRAME["city"], "prediction": 2 * FRAME["size"]}
)


def write_stub_predictions(X, destination, keep=("id", "city"), **options):
    return RowMapper(NAMED_FEATURES, Resources(n_threads=2)).write_predictions(
        X, predict_table, destination, keep, **options
    )


@pytest.mark.parametrize("input_format", INPUT_FORMATS)
def test_map_rows_preserves_row_order_for_every_input_format(input_format, tmp_path):
    X, _ = INPUT_FORMATS[input_format](tmp_path / "data")
    is_table = input_format in TABLE_FORMATS
    features = NAMED_FEATURES if is_table else POSITIONAL_FEATURES
    expected = 2 * (FRAME["size"] if is_table else MATRIX[:, 0])
    result = RowMapper(features, Resources(n_threads=2)).map_rows(X, predict_array)
    assert hasattr(result, "compute") == hasattr(X, "compute")
    np.testing.assert_array_equal(result.compute() if hasattr(X, "compute") else result, expected)


@pytest.mark.parametrize("X", [MATRIX, scipy.sparse.csr_array(MATRIX)], ids=type)
def test_matrices_are_passed_to_the_function_without_a_copy(X):
    assert RowMapper(POSITIONAL_FEATURES).map_rows(X, lambda data: data) is X


def test_frames_are_matched_by_name_or_else_by_position():
    reordered = FRAME[FRAME.columns[::-1]].assign(nested=[[0]] * 600)
    np.testing.assert_array_equal(
        RowMapper(NAMED_FEATURES).map_rows(reordered, predict_array), EXPECTED_OUTPUT["prediction"]
    )
    named = pd.DataFrame(MATRIX, columns=list("abcd"))
    np.testing.assert_array_equal(
        RowMapper(POSITIONAL_FEATURES).map_rows(named, predict_array), 2 * MATRIX[:, 0]
    )
    with pytest.raises(ValueError, match="no column 'city'"):
        RowMapper(NAMED_FEATURES).map_rows(FRAME.drop(columns="city"), predict_array)


@pytest.mark.parametrize("shape", [(3,), (3, 2)])
def test_lazy_results_may_be_multidimensional(shape):
    function = functools.partial(predict_with_shape, shape)
    for X in (da.from_array(MATRIX, 200), dd.from_pandas(pd.DataFrame(MATRIX), 3)):
        np.testing.assert_array_equal(
            RowMapper(POSITIONAL_FEATURES).map_rows(X, function).compute(), function(MATRIX)
        )


def test_lazy_labels_can_be_assigned_to_their_frame():
    frame = dd.from_pandas(FRAME.set_index("id"), 3)
    labels = RowMapper(NAMED_FEATURES).map_rows(
        frame, lambda data: np.where(predict_array(data) > 100, "large", "small")
    )
    result = frame.assign(predicted=labels).compute()
    assert list(result["predicted"] == "large") == list(FRAME["size"] > 50)


def test_predicting_in_memory_imports_neither_dask_nor_zarr():
    code = (
        "import sys, pyarrow; from dtrees.inference.prediction import Feature, RowMapper;"
        "assert RowMapper([Feature('a')]).map_rows(pyarrow.table({'a': [1]}), len) == 1;"
        "assert not {'dask', 'distributed', 'zarr'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("input_format", "output_name"),
    [
        ("parquet", "scores"),
        ("pandas", "new/directory/scores.parquet"),
        ("dataset", "scores.csv"),
        ("categories and an empty partition", "scores.csv.gz"),
    ],
)
def test_predictions_are_written_in_order_with_the_kept_columns(
    input_format, output_name, tmp_path
):
    X, _ = INPUT_FORMATS[input_format](tmp_path / "data")
    assert write_stub_predictions(X, tmp_path / output_name) == 600
    read_output = pd.read_csv if "csv" in output_name else pd.read_parquet
    pd.testing.assert_frame_equal(read_output(tmp_path / output_name), EXPECTED_OUTPUT)


def test_predictions_can_be_written_to_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/scores.csv"
    write_stub_predictions(FRAME, url)
    with fsspec.open(url) as file:
        pd.testing.assert_frame_equal(pd.read_csv(file), EXPECTED_OUTPUT)


def test_empty_input_gives_a_file_with_only_a_header(tmp_path):
    assert write_stub_predictions(FRAME[:0], tmp_path / "scores.csv", keep="id") == 0
    assert (tmp_path / "scores.csv").read_text() == '"id","prediction"\n'


def test_csv_output_escapes_spreadsheet_formulas(tmp_path):
    text = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\tx", " =1", "-1", "a=b"]
    write_stub_predictions(
        pd.DataFrame({"size": -1.0, "city": "x", "=h": text}), tmp_path / "s.csv", keep=["=h"]
    )
    result = pd.read_csv(tmp_path / "s.csv")
    assert list(result["'=h"]) == [f"'{value}" for value in text[:6]] + text[6:]
    assert set(result["prediction"]) == {-2}


@pytest.mark.parametrize("output_name", ["scores", "scores.parquet", "scores.csv.gz"])
def test_an_existing_output_is_replaced_only_with_overwrite(output_name, tmp_path):
    write_stub_predictions(FRAME, tmp_path / output_name)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        write_stub_predictions(FRAME[:5], tmp_path / output_name)
    write_stub_predictions(FRAME[:5], tmp_path / output_name, overwrite=True)
    read_output = pd.read_csv if "csv" in output_name else pd.read_parquet
    assert len(read_output(tmp_path / output_name)) == 5


@pytest.mark.parametrize("output_name", ["", "0.parquet", "0.csv", "notes"])
def test_other_files_are_never_overwritten(output_name, tmp_path):
    write_files(FRAME, write_files(FRAME, tmp_path, 1), 1, "csv")
    (tmp_path / "notes").write_text("unrelated")
    contents_before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match="not an earlier output"):
        write_stub_predictions(FRAME, f"{tmp_path}/{output_name}", overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents_before


def test_a_write_failure_preserves_the_existing_output(tmp_path, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError("The disk is full.")

    write_stub_predictions(FRAME[:5], tmp_path / "scores.parquet")
    monkeypatch.setattr("pyarrow.parquet.ParquetWriter.write_table", raise_disk_full)
    with pytest.raises(OSError, match="full"):
        write_stub_predictions(FRAME, tmp_path / "scores.parquet", overwrite=True)
    (output_path,) = tmp_path.iterdir()
    assert len(pd.read_parquet(output_path)) == 5


def test_invalid_arguments_are_rejected_before_any_file_is_written(tmp_path):
    with pytest.raises(ValueError, match="Cannot infer the output format"):
        write_stub_predictions(FRAME, tmp_path / "scores.xlsx")
    with pytest.raises(ValueError, match="two columns named 'prediction'"):
        write_stub_predictions(FRAME.assign(prediction=0), tmp_path / "scores", keep=["prediction"])
    with pytest.raises(ValueError, match="Did you mean 'label'"):
        write_stub_predictions(FRAME, tmp_path / "scores", keep=["lable"])
    assert not list(tmp_path.iterdir())
