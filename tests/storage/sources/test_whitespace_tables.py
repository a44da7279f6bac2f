import io

import numpy as np
import pandas as pd
import pytest

from tests.storage.sources.helpers import read_source, write_file

EXPECTED = {"city": ["Rome", "Amsterdam", "Oslo"], "n": [1, 200, 30], "price": [1.5, None, -20.25]}
TABLES = {
    "column -t": "city       n    price\nRome       1    1.5\nAmsterdam  200  NA\n"
    "Oslo       30   -20.25\n",
    "single spaces": "city n price\nRome 1 1.5\nAmsterdam 200 NA\nOslo 30 -20.25",
    "R without row names": '"city" "n" "price"\n"Rome" 1 1.5\n"Amsterdam" 200 NA\n'
    '"Oslo" 30 -20.25\n',
    "underlined header": "city       n    price\n---------  ---  -----\nRome       1    1.5\n"
    "Amsterdam  200  NA\nOslo       30   -20.25\n",
    "pandas": pd.DataFrame(EXPECTED).to_string(index=False),
    "blank lines and CRLF": "\r\n city n  price \r\n  \r\nRome 1 1.5 \r\nAmsterdam 200 NA\r\n"
    " Oslo  30 -20.25\r\n\r\n",
}


@pytest.mark.parametrize("batch_bytes", [2, 2**20])
@pytest.mark.parametrize("variant", TABLES)
def test_runs_of_spaces_separate_columns(read_text, variant, batch_bytes):
    assert read_text(TABLES[variant], batch_bytes=batch_bytes) == EXPECTED


@pytest.mark.parametrize(
    ("content", "labels"),
    [
        ('"a" "b"\n"1" "x, y" 1\n"2" "z \\"w\\"" 2\n', [1, 2]),
        ('a b\n1 "x, y" 1\n2 "z ""w""" 2\n', [1, 2]),
        ('             a b\nfoo     "x, y" 1\nbar  "z ""w""" 2\n', ["foo", "bar"]),
    ],
)
def test_row_labels_are_an_unnamed_column(read_text, content, labels):
    assert read_text(content) == {"Unnamed: 0": labels, "a": ["x, y", 'z "w"'], "b": [1, 2]}


@pytest.mark.parametrize("number_format", ["%.18e", "%12.4f", "%-10g"])
@pytest.mark.parametrize("header", ["", "a b c"])
def test_savetxt_output_is_parsed_to_the_same_values_as_by_loadtxt(
    tmp_path, set_partition_bytes, number_format, header
):
    path = tmp_path / "data.txt"
    values = np.random.default_rng(0).normal(size=(200, 3)) * [1, 10, 1000]
    np.savetxt(path, values, fmt=number_format, header=header)
    set_partition_bytes(1000)
    table = read_source(path) if header else read_source(path, header=False)
    assert table.column_names == (header.split() or ["x0", "x1", "x2"])
    np.testing.assert_array_equal(np.column_stack(table.columns), np.loadtxt(path))


@pytest.mark.parametrize("name", ["data.csv", "data.txt"])
@pytest.mark.parametrize(
    "content",
    [
        "full name\nAnn Lee\nBo Chen\n",
        "city\nNew York\nSan Jose\nRome\n",
        "term\n36 months\n60 months\n",
        "address\n1 Main\n2 Oak\n",
        "period\n2 to 5\n6 to 10\n",
        "street address\n12 Main Street\n7 Oak\n9 Elm\n",
        "review text\nGood.  Cheap\nAwful.  Slow\nok then\nnot bad\n",
        '"full name"\n"Lee, Ann"\n"Chen, Bo"\n',
    ],
)
def test_one_column_with_spaces_is_not_split(read_text, content, name):
    assert read_text(content, name) == pd.read_csv(io.StringIO(content)).to_dict("list")


def test_timestamps_are_one_column(read_text):
    content = "created at\n2024-01-02 03:04:05\n2024-01-03 04:05:06\n"
    assert list(read_text(content)) == ["created at"]


def test_ambiguous_csv_is_rejected_unless_delimiter_is_specified(read_text):
    content = "loan term\n36 months\n60 months\n"
    with pytest.raises(ValueError, match=r"could separate columns.*delimiter="):
        read_text(content)
    assert read_text(content, delimiter=",") == {"loan term": ["36 months", "60 months"]}
    assert read_text(content, delimiter=r"\s+") == {"loan": [36, 60], "term": ["months"] * 2}


def test_space_delimiter_keeps_empty_fields_and_accepts_padding(read_text):
    expected = {"a": [1, 3], "b": [None, 4], "c": [2, 5]}
    assert read_text("a b c\n1  2\n3 4 5\n", delimiter=" ") == expected
    assert read_text(TABLES["column -t"], delimiter=" ") == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1.5 2.5\n3.5 4.5\n", "header=False"),
        ("Results\na b\n1 2\n3 4\n5 6\n", "skip_rows="),
        ("1 0:1.5 3:2\n0 1:4 2:1\n", "format='libsvm'"),
        (
            "a  b  c\n1  2  3\n\n4     6\n7  8  9\n",
            "line 4, the row has 2 fields, but the file has 3",
        ),
        ('a b c\n1 2 x\n\n3 4 "y\n5 6 z"\n7 8 w\n', "line 4, a quote is not closed"),
        ("    city  n\nNew York  5\nSan Jose  6\n", "quote values that contain spaces"),
        ("                 at  n\n2024-01-02 03:04:05  5\n2024-01-03 03:04:05  6\n", "quote"),
    ],
)
def test_irregular_table_is_rejected(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read_source(write_file(tmp_path / "data.txt", content))
