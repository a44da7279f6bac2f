"""The hash table of values and the lookup of text, against Python dictionaries."""

import random
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pytest

from dtrees.model import categories as categories_module
from dtrees.model import text_index
from dtrees.model.categories import compute_category_codes
from dtrees.model.value_table import ValueTable, find_first_occurrences, hash_strings

FRAGMENTS = [
    "",
    "0",
    "0",
    "7",
    " ",
    "\t",
    "\xa0",
    ".",
    "-",
    "true",
    "TRUE",
    "False",
    "é",
    "e\u0301",
]


def normalize_text(value):
    return unicodedata.normalize("NFC", value.strip()) or None


def normalize_literal(value):
    value = re.sub(r"^(-?)0*(\d+)(\.0*)?$", r"\1\2", normalize_text(value) or "")
    return value.lower() if value.lower() in ("true", "false") else value or None


def find_expected_code(value, categories):
    for normalize in [str, normalize_text, normalize_literal] if value is not None else []:
        codes = [code for code, key in enumerate(categories) if normalize(key) == normalize(value)]
        if len(codes) == 1 and normalize(value) is not None:
            return codes[0]
    return -1


@pytest.mark.parametrize("dtype", [pa.string(), pa.large_string(), pa.dictionary("int8", "string")])
def test_text_matches_exactly_or_by_a_unique_normalized_form(dtype):
    rng = random.Random(0)

    def make_strings(count):
        return ["".join(rng.choices(FRAGMENTS, k=rng.randint(1, 3))) for _ in range(count)]

    for _ in range(20):
        categories, values = [*dict.fromkeys(make_strings(25))], [*make_strings(60), None] * 2
        codes = compute_category_codes(pa.array(values, dtype)[3:], pa.array(categories))
        assert codes.tolist() == [find_expected_code(value, categories) for value in values[3:]]


def test_strings_that_differ_in_one_byte_or_in_length_are_distinct():
    keys = ["a" * length for length in range(20)]
    keys += [f"{key[:index]}\0{key[index + 1 :]}" for key in keys for index in range(len(key))]
    table = ValueTable(pa.array(keys[::2]))
    expected = [-1 if index % 2 else index // 2 for index in range(len(keys))]
    assert table.find_indices(pa.array(keys)).tolist() == expected
    assert len(set(hash_strings(pa.array(keys)))) == len(keys)


def test_equal_tags_do_not_make_a_match():
    # A table of this size has 12 tag bits, so hundreds of these probes find an equal tag.
    keys = np.arange(400_000)
    indices = ValueTable(pa.array(keys)).find_indices(pa.array(np.arange(2_000_000)))
    assert np.array_equal(indices[: len(keys)], keys)
    assert (indices[len(keys) :] == -1).all()


@pytest.mark.parametrize("dtype", [pa.int8(), pa.uint64(), pa.float64(), pa.string()])
def test_first_occurrences_skip_nulls(dtype):
    values = pa.array([9, None, 5, 0, 5, None, 9, 0]).cast(dtype)[1:]
    assert find_first_occurrences(values).tolist() == [-1, 1, 2, 1, -1, 5, 2]


def test_unseen_plain_values_are_not_normalized_and_the_index_is_freed(monkeypatch):
    categories = pa.array(["a", "007", " b"])
    assert compute_category_codes(pa.array(["7", "b"]), categories).tolist() == [1, 2]
    monkeypatch.setattr(text_index, "ValueTable", None)
    monkeypatch.setattr(text_index.TextIndex, "_find_normalized", None)
    assert compute_category_codes(pa.array(["c", "a", "12"]), categories).tolist() == [-1, 0, -1]
    key = id(categories)
    del categories
    assert key not in categories_module._caches_by_array_id
