"""The lookup of strings among text categories, exactly or after normalization."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees.model.value_table import ByteStrings, ValueTable, find_first_occurrences, is_null
from dtrees.numerics.intrinsics import prevent_vectorization
from dtrees_storage.jit import inline, kernel
from dtrees_storage.sources.schema import normalize_literals, normalize_text

# The results of `classify_strings`. No normalization changes the first three classes. The next two
# can be changed only by `normalize_literals`, and the last by `normalize_text` too.
IS_NULL, IS_TEXT, IS_NUMBER, IS_ZERO_PADDED, MAY_BE_LITERAL, MAY_BE_IRREGULAR_TEXT = range(6)
_SPACE, _MINUS, _POINT, _ZERO, _NINE, _LOWER_E, _LOWER_F, _LOWER_T = b" -.09eft"
_LOWER_CASE_BIT, _NON_ASCII_BIT = 0x20, 0x80


class _Aliases(NamedTuple):
    """The normalized forms of the categories that `normalize` changes."""

    normalize: Callable[[pa.Array], pa.Array]
    table: ValueTable
    #: The code for each key of `table`, or -1 if several categories have that form.
    codes: np.ndarray


class TextIndex:
    """Finds strings in `categories`.

    An exact match takes precedence. Otherwise a value matches a category if the two are equal after
    `normalize_text`, or else after `normalize_literals`, and no other category has that form.
    """

    def __init__(self, categories: pa.Array) -> None:
        self._categories, self._table = categories, ValueTable(categories)

    def find_indices(self, values: pa.Array) -> np.ndarray:
        """Return each value's int32 index in the categories, or -1 if it is null or unseen."""
        codes = self._table.find_indices(values)
        if np.count_nonzero(codes < 0) == values.null_count:
            return codes
        if len(rows := self._select_inexact_matches(values, np.flatnonzero(codes < 0))):
            encoded = values.take(rows).dictionary_encode()
            codes[rows] = self._find_normalized(encoded.dictionary)[encoded.indices.to_numpy()]
        return codes

    def _select_inexact_matches(self, values: pa.Array, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` whose values may match a category after normalization.

        Normalization is slow, and most unmatched values of an id column are simply unseen.
        """
        text_aliases, literal_aliases = (aliases.table for aliases in self._aliases)
        # A value that is its own form can match only an alias. Literal aliases are not IS_TEXT.
        min_class = IS_TEXT if text_aliases else IS_NUMBER if literal_aliases else IS_ZERO_PADDED
        classes = classify_strings(values, rows)
        selection = np.flatnonzero(classes >= min_class)
        if not len(rows := rows[selection]):
            return rows
        classes, candidates = classes[selection], values.take(rows)
        may_match = classes > IS_ZERO_PADDED
        unpadded = pc.ascii_ltrim(candidates, "0")
        for table in filter(None, (text_aliases, literal_aliases)):
            may_match |= table.find_indices(candidates) >= 0
        for table in filter(None, (self._table, literal_aliases)):
            may_match |= table.find_indices(unpadded) >= 0
        return rows[may_match]

    def _find_normalized(self, values: pa.Array) -> np.ndarray:
        codes = np.full(len(values), -1, np.int32)
        for aliases in self._aliases:
            queries = aliases.normalize(values)
            # Normalization is idempotent, so a category that equals a query is its own form.
            new_codes = self._table.find_indices(queries)
            alias_indices = aliases.table.find_indices(queries)
            new_codes[alias_indices >= 0] = aliases.codes[alias_indices[alias_indices >= 0]]
            codes = np.where(codes < 0, new_codes, codes)
        return codes

    @functools.cached_property
    def _aliases(self) -> list[_Aliases]:
        candidate_codes = np.flatnonzero(classify_strings(self._categories) >= IS_ZERO_PADDED)
        candidates, result = self._categories.take(candidate_codes), []
        for normalize in (normalize_text, normalize_literals):
            forms = normalize(candidates)
            equal_codes = self._table.find_indices(forms)
            changed = np.flatnonzero(equal_codes != candidate_codes)
            forms = forms.take(changed)
            codes = np.where(equal_codes[changed] < 0, candidate_codes[changed], -1)
            first_indices = find_first_occurrences(forms)
            codes[
                first_indices[(first_indices >= 0) & (first_indices < np.arange(len(forms)))]
            ] = -1
            result.append(_Aliases(normalize, ValueTable(forms), codes))
        return result


def classify_strings(text: pa.Array, rows: np.ndarray | None = None) -> np.ndarray:
    """Return the class, such as IS_TEXT, of each string or of the strings at `rows`."""
    rows = np.arange(len(text)) if rows is None else rows
    classes = np.empty(len(rows), np.uint8)
    _classify_bytes(*ByteStrings.from_arrow(text), rows, classes)
    return classes


@kernel
def _classify_bytes(
    data: np.ndarray,
    offsets: np.ndarray,
    validity: np.ndarray,
    first_bit: int,
    rows: np.ndarray,
    classes: np.ndarray,
) -> None:
    """Fill `classes` for `rows`, both (n_strings,), from the fields of `ByteStrings`."""
    for index in range(len(rows)):
        row = np.uint64(rows[index])
        start, stop = offsets[row], offsets[row + np.uint64(1)]
        if is_null(validity, first_bit + rows[index]):
            classes[index] = IS_NULL
        elif start == stop:
            classes[index] = MAY_BE_IRREGULAR_TEXT
        else:
            classes[index] = _classify_string(data, start, stop)


@inline
def _classify_string(data: np.ndarray, start: int, stop: int) -> int:
    all_bits, is_number, has_point = 0, True, False
    for position in range(start, stop):
        prevent_vectorization()  # Most strings are shorter than a vector.
        byte = data[np.uint64(position)]
        all_bits |= byte
        is_number &= (byte >= _MINUS) & (byte <= _NINE)
        has_point |= byte == _POINT
    first, last = data[np.uint64(start)], data[np.uint64(stop - 1)]
    if all_bits & _NON_ASCII_BIT or first <= _SPACE or last <= _SPACE:
        return MAY_BE_IRREGULAR_TEXT
    if is_number:
        # Only "0", "00" and so on have no other bits. Their form keeps a zero.
        if has_point or first == _MINUS or all_bits == _ZERO:
            return MAY_BE_LITERAL
        return IS_ZERO_PADDED if first == _ZERO else IS_NUMBER
    initial, length = first | _LOWER_CASE_BIT, stop - start
    may_be_true = (initial == _LOWER_T) & (length == 4)
    may_be_false = (initial == _LOWER_F) & (length == 5)
    may_be_boolean = (may_be_true | may_be_false) & (last | _LOWER_CASE_BIT == _LOWER_E)
    return MAY_BE_LITERAL if may_be_boolean else IS_TEXT
