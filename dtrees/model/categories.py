"""Encode a column as indices into a feature's categories, even if their Arrow types differ."""

import contextlib
import datetime
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from dtrees.model.feature_list import FeatureList
from dtrees.model.features import (
    Column,
    Feature,
    convert_to_arrow,
    decode_column,
    is_text,
    make_type_error,
)
from dtrees.model.text_index import TextIndex
from dtrees.model.tree import Tree
from dtrees.model.value_table import ValueTable, is_hashable_type, take_codes, take_or_last
from dtrees_storage.sources.schema import cast_column, mask_missing, normalize_literals
from dtrees_storage.sources.text.type_inference import is_date

_NUMBER_PATTERN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE | re.ASCII)
_ISO_TIME_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d)|\d\d:\d\d", re.ASCII)
_BOOLEANS_BY_TEXT = {"true": True, "false": False}
# The code of a key that is equal to more than one category.
_AMBIGUOUS_CODE = -1
_MAX_COMBINED_BYTES = 4 * 2**20
_MISSING_CODE = pa.scalar(-1, pa.int32())
#: With more dictionary entries per row, it is faster to decode the rows and look them up.
MAX_ENTRIES_PER_ROW = 4
#: Parquet writers limit a dictionary to about half of this size.
_MAX_CACHED_DICTIONARY_BYTES = 2 * 2**20


@dataclass
class _LookupCache:
    """The state that the lookups in one array of categories share."""

    index: TextIndex | ValueTable | None = None
    #: The digest and the codes of the latest dictionary, which the blocks of a row group share.
    dictionary_codes: tuple[object, np.ndarray] | None = None


_caches_by_array_id: dict[int, _LookupCache] = {}


def compute_category_codes(column: Column, categories: pa.Array) -> np.ndarray:
    """Return each value's index in `categories` as int32, or -1 if it is missing or unseen.

    Raise ValueError if the values are not comparable with `categories`, or if a value matches more
    than one category.
    """
    if isinstance(column, pa.ChunkedArray) and column.num_chunks > 1:
        # Combining chunks saves the overhead of calls, but would hash their dictionaries.
        is_dictionary = pa.types.is_dictionary(column.type)
        if is_dictionary or column.nbytes > _MAX_COMBINED_BYTES:
            chunks = column.chunks
            return np.concatenate([compute_category_codes(chunk, categories) for chunk in chunks])
    values = convert_to_arrow(column)
    if isinstance(values, pa.DictionaryArray):
        dictionary, indices = values.dictionary, values.indices
        if is_same_array(dictionary, categories):
            return take_codes(np.arange(len(categories), dtype=np.int32), indices)
        if len(dictionary) <= MAX_ENTRIES_PER_ROW * len(values):
            return take_or_last(_look_up_dictionary(dictionary, categories), indices)
    return _look_up_codes(decode_column(values), categories)


def reindex_branch_tables(
    trees: Sequence[Tree], old_features: Sequence[Feature], new_features: Sequence[Feature]
) -> list[Tree]:
    """Return `trees`, which split on `old_features`, as equivalent trees on `new_features`.

    A category that `old_features` lacks takes the branch of missing values, as it did when unseen.
    """
    # By feature index: for each new table entry, the old entry, or -1 for the missing branch.
    source_indices = {
        index: _find_old_entries(old, new_features[index])
        for index, old in FeatureList.from_features(old_features).categorical.items()
        if old.table_size
    }
    table_sizes = {index: old_features[index].table_size for index in source_indices}
    if all(
        np.array_equal(source_indices[index], np.arange(size))
        for index, size in table_sizes.items()
    ):
        return list(trees)

    def reindex_tree(tree: Tree) -> Tree:
        offsets, tables, offset = tree.integer_threshold.copy(), [tree.branches[:0]], 0
        for node in np.flatnonzero(np.isin(tree.feature, list(source_indices))).tolist():
            old_table = tree.get_branch_table(node, table_sizes[tree.feature[node]])
            table = np.append(old_table, tree.missing[node])[source_indices[tree.feature[node]]]
            offsets[node], offset = offset, offset + len(table)
            tables.append(table)
        return replace(tree, threshold=offsets.view(np.float64), branches=np.concatenate(tables))

    return list(map(reindex_tree, trees))


def get_category_branches(tree: Tree, node_index: int, feature: Feature) -> np.ndarray:
    """Return the branch of each of `feature.categories` at the split `node_index`."""
    table = tree.get_branch_table(node_index, feature.table_size)
    return table if feature.table_indices is None else table[feature.table_indices.to_numpy()]


def has_numeric_text(text: pa.Array) -> bool:
    """Return whether any string in `text` parses as a number."""
    stripped = pc.utf8_trim_whitespace(text)
    return pc.match_substring_regex(stripped, f"(?i)^(?:{_NUMBER_PATTERN.pattern})$").true_count > 0


def reject_numeric_column(column: pa.ChunkedArray) -> None:
    """Raise ValueError if every non-null value of a text file's `column` is a number.

    Call this for a feature without numeric categories: such a column probably contains category
    codes, which would all be treated as unseen.
    """
    distinct_values = column.unique().cast(pa.string()).drop_null()
    # A column with nulls and only one distinct number is accepted, because that number may be a
    # rare unseen category.
    has_enough_distinct_values = len(distinct_values) > bool(column.null_count)
    if has_enough_distinct_values and all(
        _NUMBER_PATTERN.fullmatch(value.as_py()) for value in distinct_values
    ):
        raise ValueError(
            f"it contains only numbers such as {distinct_values[0]}, but no training category is a "
            "number; pass the categories rather than their codes, or declare the column as 'text' "
            "in column_types"
        )


def _find_old_entries(old: Feature, new: Feature) -> np.ndarray:
    new_categories = new.categories.take(new.find_table_codes())
    return old.find_table_indices(compute_category_codes(new_categories, old.categories))


def is_same_array(first: pa.Array, second: pa.Array) -> bool:
    """Return whether the two arrays are views of the same memory."""
    if (len(first), first.offset, first.type) != (len(second), second.offset, second.type):
        return False
    first_addresses, second_addresses = (
        [buffer.address if buffer else None for buffer in array.buffers()]
        for array in (first, second)
    )
    return first_addresses == second_addresses


def _fill_null_codes(codes: pa.Array) -> np.ndarray:
    return (codes.fill_null(_MISSING_CODE) if codes.null_count else codes).to_numpy()


def _get_cache(categories: pa.Array) -> _LookupCache:
    """Return the cache of `categories`, which exists until they are freed."""
    key = id(categories)
    if (cache := _caches_by_array_id.get(key)) is None:
        cache = _caches_by_array_id.setdefault(key, _LookupCache())
        weakref.finalize(categories, _caches_by_array_id.pop, key, None)
    return cache


def _get_index(categories: pa.Array) -> TextIndex | ValueTable:
    """Return the index of text or integer `categories`."""
    cache = _get_cache(categories)
    if cache.index is None:
        if is_text(categories.type):
            # The index gets another Python object, because a reference would keep this one alive.
            cache.index = TextIndex(categories.cast(pa.string()).slice(0))
        else:
            cache.index = ValueTable(categories)
    return cache.index


def _look_up_dictionary(dictionary: pa.Array, categories: pa.Array) -> np.ndarray:
    """Return the code of each entry of `dictionary`, followed by -1. Do not modify the result."""
    cache, digest = _get_cache(categories), _compute_digest(dictionary)
    if (cached := cache.dictionary_codes) and cached[0] == digest:
        return cached[1]
    codes = np.append(_look_up_codes(dictionary, categories), np.int32(-1))
    if digest:
        cache.dictionary_codes = digest, codes
    return codes


def _compute_digest(dictionary: pa.Array) -> object:
    """Identify the content of `dictionary` without retaining it. Return None if it is too large."""
    if dictionary.get_total_buffer_size() > _MAX_CACHED_DICTIONARY_BYTES:
        return None
    hashes = [xxhash.xxh3_128_digest(buffer or b"") for buffer in dictionary.buffers()]
    return dictionary.type, dictionary.offset, len(dictionary), hashes


def _look_up_codes(values: pa.Array, categories: pa.Array) -> np.ndarray:
    """Return the index in `categories` of each of `values`, or -1 if it is missing or unseen."""
    if pa.types.is_floating(values.type):
        values = values.cast(pa.float32()) if values.type == pa.float16() else values
        values = mask_missing(values, pc.is_nan(values))
    if values.null_count == len(values) or len(categories) == 0:
        return np.full(len(values), -1, np.int32)
    if is_text(categories.type) and (is_text(values.type) or "binary" in str(values.type)):
        return _look_up_text(values, categories)
    if values.type == categories.type and is_hashable_type(values.type):
        return _get_index(categories).find_indices(values)
    if values.type == categories.type and not pa.types.is_floating(values.type):
        return _fill_null_codes(pc.index_in(values, categories, skip_nulls=True))
    encoded = values.dictionary_encode()
    codes = _look_up_distinct_values(encoded.dictionary, categories)
    return _fill_null_codes(codes.take(encoded.indices))


def _look_up_distinct_values(values: pa.Array, categories: pa.Array) -> pa.Array:
    """Return the codes of distinct `values`. If only one of the arrays is text, it is parsed."""
    if not is_text(categories.type):
        if is_text(values.type):
            values = _cast_values(normalize_literals(values), categories.type)
        return _look_up_keys(values, categories.to_pylist(), categories)
    categories = categories.cast(pa.string())
    if pa.types.is_temporal(values.type):
        parse_category: Callable[[str], object] = _parse_iso_time
    else:
        parse_category = _parse_boolean if values.type == pa.bool_() else _parse_number
    keys = [parse_category(category.strip()) for category in categories.to_pylist()]
    return _look_up_keys(values, keys, categories)


def _look_up_text(values: pa.Array, categories: pa.Array) -> np.ndarray:
    """Return the codes of text `values` in text `categories`, as matched by `TextIndex`.

    If the first category is an ISO 8601 date or time, the remaining values are parsed and compared
    as dates or times.
    """
    if not is_hashable_type(values.type):
        values = _cast_values(values, pa.string())
    codes = _get_index(categories).find_indices(values)
    has_unmatched = np.count_nonzero(codes < 0) > values.null_count
    if has_unmatched and _parse_iso_time(categories[0].as_py().strip()):
        rows = np.flatnonzero(codes < 0)
        encoded = values.take(rows).cast(pa.string()).dictionary_encode()
        time_codes = _look_up_time_text(encoded.dictionary, categories.cast(pa.string()))
        codes[rows] = _fill_null_codes(time_codes.take(encoded.indices))
    return codes


def _look_up_time_text(values: pa.Array, categories: pa.Array) -> pa.Array:
    """Match ISO 8601 strings by value, so that "2020-01-01" equals "2020-01-01T00:00"."""
    times = [value and _parse_iso_time(value.strip()) for value in values.to_pylist()]
    is_parsed = pa.array([bool(time) for time in times])
    if len(unparsed_dates := values.filter(pc.and_not(is_date(values), is_parsed))):
        raise make_type_error(unparsed_dates, _describe_categories(categories))
    keys = [_parse_iso_time(category.strip()) for category in categories.to_pylist()]
    return _match_keys([time or None for time in times], keys, values, categories)


def _look_up_keys(values: pa.Array, keys: Sequence[Any], categories: pa.Array) -> pa.Array:
    """Return the codes of non-text `values`.

    `keys` contains the Python value of each category, or None if the category could not be parsed.
    """
    if pa.types.is_floating(values.type):
        # Categories are compared at the precision of `values`.
        to_float = np.float32 if values.type == pa.float32() else float
        with np.errstate(over="ignore"):
            keys = [float(to_float(key)) if isinstance(key, int | float) else key for key in keys]
    codes = _match_keys(values.to_pylist(), keys, values, categories)
    if values.type == categories.type == pa.float64() and codes.null_count:
        # Retry unmatched non-integers at float32 precision, in case the categories were float32.
        non_integers = mask_missing(values, pc.equal(pc.floor(values), values))
        rounded = non_integers.cast(pa.float32(), safe=False).cast(pa.float64())
        codes = pc.coalesce(codes, pc.index_in(rounded, categories, skip_nulls=True))
    return codes


def _match_keys(
    queries: Sequence[Any], keys: Sequence[Any], values: pa.Array, categories: pa.Array
) -> pa.Array:
    """Return the index in `keys` of each of `queries`, or null if there is no match.

    Python equality is exact across types: 3 == 3.0, but 2**53 + 1 != 2.0**53. `values` and
    `categories` are the Arrow forms of `queries` and `keys`, and are used only in error messages.
    """
    queries, keys = list(map(_normalize_key, queries)), list(map(_normalize_key, keys))
    codes_by_key: dict[Any, int] = {}
    for code, key in enumerate(keys):
        if key is not None:
            codes_by_key[key] = _AMBIGUOUS_CODE if key in codes_by_key else code
    comparison_types = {_get_comparison_type(key) for key in codes_by_key}
    codes = [codes_by_key.get(query) for query in queries]
    for index, query in enumerate(queries):
        if codes[index] == _AMBIGUOUS_CODE:
            matching_codes = [code for code, key in enumerate(keys) if key == query]
            raise ValueError(
                f"its {values.type} value {values[index]} is ambiguous: it matches the categories "
                f"{categories.take(matching_codes[:5]).to_pylist()}; "
                f"pass the column as {categories.type}"
            )
        is_unseen = codes[index] is None and query is not None
        if is_unseen and _get_comparison_type(query) not in comparison_types:
            raise make_type_error(values[index:], _describe_categories(categories))
    return pa.array(codes, pa.int32())


def _normalize_key(key: Any) -> Any:
    """Convert a date to the datetime of its midnight, so that dates and datetimes can be equal."""
    return datetime.datetime.combine(key, datetime.time()) if type(key) is datetime.date else key


def _get_comparison_type(key: Any) -> tuple[type, bool]:
    """Return (type, has_time_zone). Two keys are comparable only if these pairs are equal."""
    types = (datetime.datetime, datetime.time, datetime.timedelta, bytes, object)
    has_time_zone = getattr(key, "tzinfo", None) is not None
    return next(key_type for key_type in types if isinstance(key, key_type)), has_time_zone


def _parse_number(text: str) -> int | float | None:
    if not _NUMBER_PATTERN.fullmatch(text):
        return None
    return int(text) if len(text) < 40 and text.lstrip("+-").isdigit() else float(text)


def _parse_boolean(text: str) -> bool | None:
    return _BOOLEANS_BY_TEXT.get(text.lower())


def _parse_iso_time(text: str) -> datetime.datetime | datetime.time | None:
    if match := _ISO_TIME_PATTERN.match(text):
        with contextlib.suppress(ValueError):
            return (datetime.datetime if match[1] else datetime.time).fromisoformat(text)
    return None


def _cast_values(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    try:
        return cast_column("", values, dtype).cast(dtype)
    except ValueError as error:
        raise make_type_error(values, f"categories of type {dtype}") from error


def _describe_categories(categories: pa.Array) -> str:
    return f"categories of type {categories.type} such as {str(categories[0])[:40]!r}"
