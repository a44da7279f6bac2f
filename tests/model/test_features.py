import datetime
import decimal

import numpy as np
import pyarrow as pa
import pytest

from dtrees.model.categories import compute_category_codes
from dtrees.model.features import convert_to_floats, convert_to_integers

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


@pytest.mark.parametrize(
    ("column", "dtype"),
    [
        (pa.array([1, None, 0], pa.int8()), np.float32),
        (pa.array([1, None, 0], pa.int32()), np.float64),
        (pa.array([True, None, False]), np.float32),
        (pa.array(np.array([1, np.nan, 0], np.float16)), np.float32),
        (pa.chunked_array([[1.0], [None, 0.0]]), np.float64),
        (pa.array([decimal.Decimal(1), None, decimal.Decimal(0)]), np.float64),
        (pa.array([1, None, 0]).dictionary_encode(), np.float64),
        (np.array([1, None, 0.0], object), np.float64),
        (np.array([1, np.nan, 0], ">f4"), np.float32),
    ],
)
def test_numeric_columns_convert_to_floats_losslessly(column, dtype):
    np.testing.assert_array_equal(
        convert_to_floats(column), np.array([1, np.nan, 0], dtype), strict=True
    )


def test_floats_are_not_copied():
    values = np.arange(5, dtype=np.float32)
    assert convert_to_floats(values) is values
    assert np.shares_memory(convert_to_floats(pa.chunked_array([values])), values)


@pytest.mark.parametrize("column", [pa.nulls(2), pa.nulls(2, pa.string()), np.full(2, np.nan)])
def test_all_missing_column_is_valid_for_any_feature_kind(column):
    assert np.isnan(convert_to_floats(column)).all()
    assert convert_to_integers(column, "timestamp[ns]")[1].all()
    assert compute_category_codes(column, pa.array(["a"])).tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("column", "dtype", "expected"),
    [
        (np.array([2**60, 2**60 + 1]), "int64", [2**60, 2**60 + 1]),
        (np.array([0, 2**64 - 1], np.uint64), "uint64", [INT64_MIN, INT64_MAX]),
        (np.array([5, 2**64 - 1], np.uint64), "int64", [5, INT64_MAX]),
        (np.array([-5, 5], np.int8), "uint64", [INT64_MIN, INT64_MIN + 5]),
        (np.array([1.5, -1.5, np.inf, -1e30]), "int64", [2, -1, INT64_MAX, INT64_MIN]),
        (np.array([2.0**63, -1.0, 1e30]), "uint64", [0, INT64_MIN, INT64_MAX]),
        (pa.array([1000, 1001, -999], pa.timestamp("ms")), "timestamp[s]", [1, 2, 0]),
        (
            pa.array([2, 2**40, -(2**40)], pa.timestamp("s")),
            "timestamp[ns]",
            [2 * 10**9, INT64_MAX, INT64_MIN],
        ),
        (pa.array([7], pa.timestamp("s", "Asia/Tokyo")), "timestamp[ms, tz=+01:00]", [7000]),
        (pa.array([datetime.date(1970, 1, 3)]), "timestamp[s]", [172_800]),
        (np.array(["1970-01-03"], "datetime64[us]"), "date32[day]", [2]),
        (np.array([3], "timedelta64[s]"), "duration[ms]", [3000]),
        (pa.array([datetime.time(0, 1)]), "time32[s]", [60]),
    ],
)
def test_conversion_to_the_training_unit_rounds_up_and_saturates(column, dtype, expected):
    integers, is_missing = convert_to_integers(column, dtype)
    assert (integers.dtype, integers.tolist(), is_missing) == (np.int64, expected, None)


def test_nat_is_missing():
    _, is_missing = convert_to_integers(
        np.array(["NaT", "2020-01-01"], "datetime64[ns]"), "timestamp[s]"
    )
    assert is_missing.tolist() == [True, False]


@pytest.mark.parametrize(
    ("column", "dtype"),
    [
        (pa.array([1], pa.timestamp("s")), "timestamp[s, tz=UTC]"),
        (pa.array([1], pa.timestamp("s", "UTC")), "timestamp[s]"),
        (pa.array([1], pa.duration("s")), "timestamp[s]"),
        (pa.array([1], pa.timestamp("s")), "int64"),
        (pa.array([1]), "date32[day]"),
        (pa.array(["1"]), "int64"),
    ],
)
def test_incomparable_types_raise(column, dtype):
    with pytest.raises(ValueError, match="where the model expects"):
        convert_to_integers(column, dtype)


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["a", None, "new", "b"]),
        pa.array(["a", None, "new", "b"], pa.large_string()),
        pa.DictionaryArray.from_arrays([2, None, 0, 1], ["new", "b", "a"]),
        pa.DictionaryArray.from_arrays([2, 3, 0, 1], ["new", "b", "a", None, "c"]),
        pa.chunked_array(
            [pa.array(chunk).dictionary_encode() for chunk in (["a", None], ["new", "b"])]
        ),
        np.array(["a", np.nan, "new", "b"], object),
        np.array(["a", "", "new", "b"]),
    ],
)
def test_text_is_encoded_by_value(column):
    codes = compute_category_codes(column, pa.array(["b", "a"]))
    assert (codes.dtype, codes.tolist()) == (np.int32, [1, -1, -1, 0])


@pytest.mark.parametrize(
    ("column", "categories", "expected"),
    [
        (np.array([3.0, 3.5, np.nan, -0.0]), [0, 3], [1, -1, -1, 0]),
        (np.array([3, 2**53 + 1]), [2.0**53, 3.0], [1, -1]),
        (np.array([-0.0]), [0.0], [0]),
        (np.array([True, False]), [False, True], [1, 0]),
        (np.array([7.0, np.nan]), ["nan", "7"], [1, -1]),
        (pa.array(["7", None]), [5, 7], [1, -1]),
    ],
)
def test_equal_numbers_of_different_types_match_the_same_category(column, categories, expected):
    assert compute_category_codes(column, pa.array(categories)).tolist() == expected


@pytest.mark.parametrize(
    ("column", "categories", "expected"),
    [
        ([" b", "a\t", "", "A"], ["a", "b"], [1, 0, -1, -1]),
        (["e\N{COMBINING ACUTE ACCENT}"], ["e", "é"], [1]),
        (["b"], [" a", " b"], [1]),
        (["12.0", "7", "1.10", "true"], ["007", "1.1", "12", "True"], [2, 0, -1, 3]),
        (["1.0", " 1", "1.00", "01"], ["1", "1.0"], [1, 0, -1, -1]),
        (["12.0", " 7"], [7, 12], [1, 0]),
        ([1e15, 12.0], ["12.0", "1000000000000000"], [1, 0]),
    ],
)
def test_categories_match_after_text_normalization(column, categories, expected):
    assert compute_category_codes(pa.array(column), pa.array(categories)).tolist() == expected


def test_non_numeric_text_for_numeric_categories_raises():
    with pytest.raises(ValueError, match="text such as 'red'"):
        compute_category_codes(pa.array(["red"]), pa.array([1, 2]))
