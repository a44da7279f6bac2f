"""Every representation of a table produces the same model, or an error that names the cause."""

import gzip
import re
import unicodedata

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import zarr

import dtrees
from dtrees_storage.sources.text.chunking import HEAD_BYTES
from tests.integration.inputs.helpers import (
    N_ROWS,
    fit_classifier,
    make_binary_column,
    separates_classes,
)
from tests.storage.sources.helpers import write_file

NAMES = ["città", "code", "count", "price", "day", "y"]
PARAMETERS = {"random_state": 0, "colsample_bynode": 1.0}


def make_rows():
    rng = np.random.default_rng(0)
    for _ in range(N_ROWS):
        city, code, count, price, day = rng.integers([3, 2, 9, 9000, 28])
        score = (city == 1) + code + (count > 4) + (price > 4000) + (day > 12)
        yield [
            ("Zürich", "NA", "Köln")[city],
            ("007", "7")[code],
            str(count or ""),
            f"{price}.5",
            f"2024-03-{day + 1:02}",
            ("no", "sì")[int(score > 2)],
        ]


HEADER = ",".join(NAMES) + "\n"
ROWS = "".join(",".join(row) + "\n" for row in make_rows())
REFERENCE_CSV = HEADER + ROWS
SEMICOLON_CSV = REFERENCE_CSV.replace(",", ";")

DIALECT_VARIANTS = {
    "semicolons": SEMICOLON_CSV,
    "tabs": REFERENCE_CSV.replace(",", "\t"),
    "pipes": REFERENCE_CSV.replace(",", "|"),
    "crlf": REFERENCE_CSV.replace("\n", "\r\n"),
    "cr": REFERENCE_CSV.replace("\n", "\r"),
    "bom": "\ufeff" + REFERENCE_CSV,
    "quoted line breaks": REFERENCE_CSV.replace("Köln", '"Köln\n"'),
    "blank rows": REFERENCE_CSV.replace("\n", "\n\n"),
    "only delimiters": REFERENCE_CSV.replace("\n", "\n,,,,,\n"),
    "trailing delimiter": REFERENCE_CSV.replace("\n", ",\n"),
    "spaces": REFERENCE_CSV.replace(",", " , "),
    "decomposed accents": unicodedata.normalize("NFD", REFERENCE_CSV),
    **{token: REFERENCE_CSV.replace(",,", f",{token},") for token in ("?", "n/a", "NULL")},
}
AMBIGUOUS_FILES = {
    "title": ("Sales\nBy,Ann\n" + REFERENCE_CSV, "skip_rows=2", {"skip_rows": 2}),
    "no header": (ROWS, "column_names=", {"column_names": NAMES}),
    "decimal commas": (SEMICOLON_CSV.replace(".", ","), "decimal=", {"decimal": ","}),
    "thousands": (
        re.sub(r"(\d)(\d{3}\.)", r"\1,\2", SEMICOLON_CSV),
        "thousands=",
        {"thousands": ","},
    ),
    "day first": (
        re.sub(r"2024-03-(\d\d)", r"\1/03/2024", REFERENCE_CSV),
        "date_format=",
        {"date_format": "%d/%m/%Y"},
    ),
    "typo": (REFERENCE_CSV.replace(",,", ",lO,", 1), r"line \d+.*'lO'", {"missing_values": ["lO"]}),
    "cp1252": (REFERENCE_CSV.encode("cp1252"), "encoding=", {"encoding": "cp1252"}),
    "utf-16": (REFERENCE_CSV.encode("utf-16"), "encoding=", {"encoding": "utf-16"}),
    "duplicate names": (
        REFERENCE_CSV.replace("day", "count"),
        "Duplicate.*column_names|no column 'day'",
        {"column_names": NAMES, "header": True},
    ),
}
PRICE_SUM = sum(float(row[3]) for row in make_rows())
INVALID_FILES = {
    "units": (HEADER + ",,pieces,EUR,,\n" + ROWS, "line 2.*'pieces'"),
    "labelled total": (f"{REFERENCE_CSV}Total,,,{PRICE_SUM},,no\n", f"line {N_ROWS + 2}.*totals"),
    "unlabelled total": (f"{REFERENCE_CSV},,,{PRICE_SUM},,no\n", f"line {N_ROWS + 2}.*totals"),
}


@pytest.fixture(scope="module")
def reference_path(tmp_path_factory):
    return write_file(tmp_path_factory.mktemp("clean") / "t.csv", REFERENCE_CSV)


@pytest.fixture(scope="module")
def table(reference_path):
    options = pyarrow.csv.ConvertOptions(column_types={"code": pa.string()})
    return pyarrow.csv.read_csv(reference_path, convert_options=options)


@pytest.fixture(scope="module")
def model(table):
    return fit_classifier(table, "y", PARAMETERS)


@pytest.fixture
def assert_same_model(model, table):
    def assert_same_model(data, **options):
        refitted = fit_classifier(data, "y", PARAMETERS, **options)
        expected = model.predict_proba(table)
        assert refitted.classes_.tolist() == ["no", "sì"]
        np.testing.assert_equal(get_tree_arrays(refitted), get_tree_arrays(model))
        np.testing.assert_array_equal(refitted.predict_proba(table), expected)
        np.testing.assert_array_equal(model.predict_proba(data, **options), expected)

    return assert_same_model


def get_tree_arrays(model):
    return [vars(tree) for tree in model.ensemble_.trees]


def test_reference_model_uses_every_column(model):
    assert (model.feature_importances_ > 0).all()


@pytest.mark.parametrize("variant", DIALECT_VARIANTS)
def test_model_is_independent_of_the_csv_dialect(tmp_path, assert_same_model, variant):
    assert_same_model(write_file(tmp_path / "t.csv", DIALECT_VARIANTS[variant]))


@pytest.mark.parametrize("variant", AMBIGUOUS_FILES)
def test_ambiguous_csv_error_names_the_resolving_option(
    tmp_path, model, assert_same_model, variant
):
    content, message, options = AMBIGUOUS_FILES[variant]
    path = write_file(tmp_path / "t.csv", content)
    for function in (fit_classifier, model.predict):
        with pytest.raises(ValueError, match=message):
            function(path)
    assert_same_model(path, read_options=options)


@pytest.mark.parametrize("variant", INVALID_FILES)
def test_non_data_row_error_names_the_line(tmp_path, model, variant):
    content, message = INVALID_FILES[variant]
    for function in (fit_classifier, model.predict):
        with pytest.raises(ValueError, match=message):
            function(write_file(tmp_path / "t.csv", content))


WRITERS = {
    "a [b] 表.PARQUET": pq.write_table,
    "t.arrow": pyarrow.feather.write_feather,
    "t.tsv.gz": lambda table, path: write_file(
        path, gzip.compress(DIALECT_VARIANTS["tabs"].encode())
    ),
    "t.jsonl": lambda table, path: pl.from_arrow(table).write_ndjson(path),
    "dataset": dtrees.ingest,
}


@pytest.mark.parametrize("name", WRITERS)
def test_model_is_independent_of_the_file_format(tmp_path, table, assert_same_model, name):
    WRITERS[name](table, tmp_path / name)
    assert_same_model(tmp_path / name)


@pytest.mark.parametrize("convert", [pl.from_arrow, pa.Table.to_pandas, duckdb.from_arrow])
def test_model_is_independent_of_the_data_frame_library(table, assert_same_model, convert):
    assert_same_model(convert(table))


def test_hive_partition_key_is_used_as_a_feature(tmp_path):
    for value, label in (("a", False), ("b", True)):
        write_file(tmp_path / f"key={value}" / "part.csv", "y\n" + f"{label}\n" * N_ROWS)
    write_file(tmp_path / "_SUCCESS", "done")
    assert separates_classes(
        fit_classifier(tmp_path), pa.table({"key": make_binary_column("a", "b")})
    )


def test_libsvm_and_zarr_predictions_match_those_for_a_numpy_array(tmp_path):
    X = np.random.default_rng(0).integers(3, size=(N_ROWS, 2)).astype(float)
    y = (X.sum(axis=1) > 2).astype(int)
    lines = (f"{label} 0:{a} 1:{b}\n" for label, (a, b) in zip(y, X, strict=True))
    libsvm_path = write_file(tmp_path / "t.svm", "".join(lines))
    zarr.create_array(tmp_path / "x", data=X)
    expected = fit_classifier(X, y, PARAMETERS).predict_proba(X)
    for data, target in ((libsvm_path, "label"), (tmp_path / "x", y)):
        np.testing.assert_array_equal(
            fit_classifier(data, target, PARAMETERS).predict_proba(data), expected
        )


@pytest.mark.parametrize(("head_value", "tail_value"), [("1", "1.5"), ("", "2")])
def test_column_promoted_after_the_inference_sample_is_used_as_a_feature(
    tmp_path, head_value, tail_value
):
    padding = "p" * (HEAD_BYTES // N_ROWS)
    rows = f"{padding},{head_value},0\n" * N_ROWS + f"{padding},{tail_value},1\n" * N_ROWS
    path = write_file(tmp_path / "t.csv", "padding,v,y\n" + rows)
    assert (
        fit_classifier(path, drop="padding").predict(path).tolist() == [0] * N_ROWS + [1] * N_ROWS
    )
