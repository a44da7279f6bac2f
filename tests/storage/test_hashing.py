import datetime
import struct

import numpy as np
import pyarrow as pa
import pytest
from xxhash import xxh3_64_intdigest as xxh3

from dtrees_storage.hashing import hash_keys, hash_uint64


def hash_integer(value):
    return xxh3((value % 2**64).to_bytes(8, "little"))


def test_hash_uint64_matches_the_xxhash_library():
    values = np.random.default_rng(0).integers(2**64, size=20_000, dtype=np.uint64)
    values[:3] = 0, 1, 2**64 - 1
    assert hash_uint64(values).tolist() == [hash_integer(value) for value in values.tolist()]


@pytest.mark.parametrize("data_type", ["int8", "int16", "int32", "int64", "float32", "float64"])
def test_integral_value_has_the_same_hash_in_every_type(data_type):
    keys = pa.array([5, -3, None, 0, 127]).cast(data_type)[1:]
    assert hash_keys(keys).tolist() == [
        hash_integer(-3),
        xxh3(b""),
        hash_integer(0),
        hash_integer(127),
    ]


def test_large_numbers_hash_by_value():
    assert hash_keys(pa.array([2**63 + 2048], pa.uint64())).tolist() == [hash_integer(2**63 + 2048)]
    assert hash_keys(pa.array([2.0**63 + 2048])).tolist() == [hash_integer(2**63 + 2048)]
    assert hash_keys(pa.array([2**60 + 1])).tolist() == [hash_integer(2**60 + 1)]


def test_non_integral_floats_hash_as_float64_and_nan_as_null():
    keys = pa.array([0.5, np.inf, -0.0, np.nan], pa.float32())
    expected = [xxh3(struct.pack("<d", value)) for value in (0.5, np.inf)]
    assert hash_keys(keys).tolist() == [*expected, hash_integer(0), xxh3(b"")]


def test_booleans_hash_as_zero_and_one():
    assert hash_keys(pa.array([True, False])).tolist() == [hash_integer(1), hash_integer(0)]


@pytest.mark.parametrize("data_type", [pa.date32(), pa.timestamp("s"), pa.timestamp("ns", "UTC")])
def test_timestamp_hashes_as_nanoseconds_in_every_unit(data_type):
    keys = pa.array([datetime.date(1970, 1, 3), None]).cast(data_type)
    assert hash_keys(keys).tolist() == [hash_integer(2 * 86_400 * 10**9), xxh3(b"")]


def test_text_hashes_as_utf8_in_every_arrow_encoding():
    values = ["naïve", None, "x" * 500, "naïve"]
    expected = [xxh3((value or "").encode()) for value in values]
    dictionary_encoded = pa.DictionaryArray.from_arrays(
        [2, None, 1, 2], ["unused", "x" * 500, "naïve"]
    )
    chunked = pa.chunked_array([values[:1], [], values[1:]])
    for keys in (
        pa.array(values),
        pa.array(values, pa.large_string()),
        dictionary_encoded,
        chunked,
    ):
        assert hash_keys(keys).tolist() == expected
