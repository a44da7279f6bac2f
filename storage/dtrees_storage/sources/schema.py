"""Column schemas: name matching, canonical types, type promotion, casts and size limits."""

import difflib
import importlib.util
import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees_storage.sources.options import ColumnType
from dtrees_storage.sources.positional_names import PositionalNames

MAX_COLUMNS = 100_000
MAX_VALUE_BYTES = 2 * 2**20
MAX_ROW_BYTES = 16 * 2**20  # For text files, whose parser buffers an entire row.

_MAX_LISTED_NAMES = 10

TEXT_DICTIONARY = pa.dictionary(pa.int32(), pa.string())

#: The name of the virtual column that has all the features of a LibSVM file. The control character
#: prevents a collision with a user's column name.
SPARSE_COLUMN = "\x1fsparse features"
#: The type of `SPARSE_COLUMN`: the entries of each row, by ascending feature index.
SPARSE_TYPE = pa.large_list(pa.struct([("index", pa.int64()), ("value", pa.float64())]))

_TEXT_TYPES = (pa.string(), pa.large_string(), TEXT_DICTIONARY)
_BINARY_AND_VIEW_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view(), pa.string_view())
# The Arrow type IDs of bool, all signed and unsigned integers, float32 and float64.
_CANONICAL_NUMERIC_TYPE_IDS = frozenset(
    pa.from_numpy_dtype(np.dtype(code)).id for code in "?bhiqBHIQfd"
)
_TIME_UNITS = ("s", "ms", "us", "ns")
_ALL_NULL_METADATA = {b"empty": b"true"}  # Marks an all-null field with a placeholder type.


def find_categorical_columns(schema: pa.Schema) -> frozenset[str]:
    return frozenset(field.name for field in schema if pa.types.is_dictionary(field.type))


def find_index_columns(schema: pa.Schema) -> frozenset[str]:
    """Return the columns in which pandas stored the index of a data frame."""
    index_columns = (schema.pandas_metadata or {}).get("index_columns", ())
    # pandas describes a RangeIndex by a dict, and stores no column for it.
    return frozenset(name for name in index_columns if isinstance(name, str))


def find_period_frequencies(schema: pa.Schema) -> dict[str, str]:
    """Return the frequency of each column of pandas periods, which Arrow stores as ordinals."""
    frequencies = {}
    for field in schema:
        dtype = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        metadata = field.metadata or {}
        if getattr(dtype, "extension_name", None) == "pandas.period":
            frequencies[field.name] = dtype.freq
        elif metadata.get(b"ARROW:extension:name") == b"pandas.period":
            # pandas has not registered the extension type with Arrow in this process.
            frequencies[field.name] = json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    return frequencies


def check_period_frequency(column: str, actual: str | None, expected: str | None) -> None:
    """Raise ValueError if the frequencies differ, because the ordinals are then incomparable."""
    if actual != expected:
        actual_text, expected_text = (
            f"periods of frequency {frequency!r}" if frequency else "no periods"
            for frequency in (actual, expected)
        )
        raise ValueError(
            f"Column {column!r} contains {actual_text}, but earlier rows had {expected_text}. "
            "Convert the column with asfreq, to_period or to_timestamp."
        )


def normalize_text(text: pa.Array) -> pa.Array:
    """Trim whitespace, apply Unicode NFC and replace empty strings by null."""
    text = pc.utf8_trim_whitespace(text.cast(pa.string()))
    if pc.string_is_ascii(text).false_count:
        encoded = text.dictionary_encode()
        nfc_values = [
            unicodedata.normalize("NFC", value) for value in encoded.dictionary.to_pylist()
        ]
        text = pa.array(nfc_values, pa.string()).take(encoded.indices)
    return mask_missing(text, pc.equal(pc.binary_length(text), pa.scalar(0, pa.int32())))


def normalize_literals(text: pa.Array) -> pa.Array:
    """Apply `normalize_text`, then convert "12.0" and "012" to "12", and "TRUE" to "true"."""
    text = normalize_text(text)
    # The regular expression is slow, and changes only strings with a leading zero or a point.
    has_leading_zero = pc.or_(pc.starts_with(text, "0"), pc.starts_with(text, "-0"))
    may_change = pc.or_(has_leading_zero, pc.match_substring(text, ".")).fill_null(False)
    if may_change.true_count:
        numbers = text.filter(may_change)
        numbers = pc.replace_substring_regex(numbers, r"^(-?)0*(\d+)(\.0*)?$", r"\1\2")
        text = pc.replace_with_mask(text, may_change, numbers)
    lowercase = pc.ascii_lower(text)
    return pc.if_else(pc.is_in(lowercase, pa.array(["true", "false"])), lowercase, text)


def mask_missing(values: pa.Array, is_missing: pa.Array) -> pa.Array:
    return pc.if_else(is_missing, None, values) if is_missing.true_count else values


def match_columns(requested: Iterable[str], available: Sequence[str]) -> list[str]:
    """Return the name in `available` for each `requested` name, or raise ValueError.

    An exact match takes precedence. Otherwise case, surrounding whitespace and Unicode
    normalization form are ignored.
    """
    requested = list(requested)
    matches_by_name = find_columns(requested, available)
    for name in requested:
        if name not in matches_by_name:
            raise ValueError(f"There is no column {name!r}. {_suggest_column(name, available)}")
    return [matches_by_name[name] for name in requested]


def find_columns(requested: Iterable[str], available: Sequence[str]) -> dict[str, str]:
    """Match names like `match_columns`, but return a dict that omits names without a match."""
    requested = list(requested)
    if isinstance(available, PositionalNames):
        # A generated name is in normal form, so it can only match the normal form of a request.
        generated_names = (name for name in map(_normalize_name, requested) if name in available)
        available = [*available.leading_names, *generated_names, *available.trailing_names]
    available_set = set(available)
    if available_set.issuperset(requested):
        return {name: name for name in requested}
    # A column that is matched exactly is not a candidate for inexact matches.
    candidates = defaultdict(list)
    for name in sorted(available_set.difference(requested)):
        candidates[_normalize_name(name)].append(name)
    matches_by_name = {}
    for name in requested:
        matches = [name] if name in available_set else candidates.pop(_normalize_name(name), [])
        if len(matches) > 1:
            raise ValueError(
                f"Column name {name!r} is ambiguous: it matches {matches}. Pass the exact name."
            )
        if matches:
            matches_by_name[name] = matches[0]
    return matches_by_name


def select_columns(
    available: Sequence[str], columns: Sequence[str] | None, drop: Sequence[str]
) -> dict[str, str]:
    """Map the name of each selected column to its name in `available`."""
    # If `columns` is given, `drop` may name absent columns.
    matched_drop_names = find_columns(drop, available).values()
    dropped_names = set(match_columns(drop, available) if columns is None else matched_drop_names)
    stored_names = available if columns is None else match_columns(columns, available)
    pairs = zip(available if columns is None else columns, stored_names, strict=True)
    selected_names = {
        str(name): stored_name for name, stored_name in pairs if stored_name not in dropped_names
    }
    check_column_count(len(selected_names))
    name_counts = Counter(available)
    for stored_name in selected_names.values():
        if name_counts[stored_name] > 1:
            raise ValueError(
                f"Duplicate column name {stored_name!r}. Make the names unique (for a CSV file, "
                f"with column_names=[...]), or exclude these columns with drop=[{stored_name!r}]."
            )
    return selected_names


def check_column_count(n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise ValueError(
            f"{n_columns:,} columns exceed the limit of {MAX_COLUMNS:,}. Select fewer columns."
        )


def drop_index_columns(names: Sequence[str]) -> list[str]:
    """Omit the unnamed index columns that pandas and Dask store, which would leak the row order."""
    return [name for name in names if not name.startswith(("__index_level_", "__null_dask_index"))]


def resolve_declared_types(
    column_types: Mapping[str, ColumnType], available: Sequence[str], selected: Mapping[str, str]
) -> dict[str, ColumnType]:
    """Return `column_types` keyed by the names of the `selected` columns."""
    stored_names = match_columns(column_types, available)
    types_by_stored_name = dict(zip(stored_names, column_types.values(), strict=True))
    return {
        name: types_by_stored_name[stored_name]
        for name, stored_name in selected.items()
        if stored_name in types_by_stored_name
    }


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", str(name).strip().casefold())


def _suggest_column(name: str, available: Sequence[str]) -> str:
    candidates = available[:MAX_COLUMNS]
    original_names = {_normalize_name(candidate): candidate for candidate in candidates}
    if close_matches := difflib.get_close_matches(_normalize_name(name), original_names, n=1):
        return f"Did you mean {original_names[close_matches[0]]!r}?"
    listed_names = ", ".join(repr(candidate[:60]) for candidate in available[:_MAX_LISTED_NAMES])
    return f"The columns are {listed_names}{', ...' if len(available) > _MAX_LISTED_NAMES else '.'}"


def get_column_type(dtype: pa.DataType) -> ColumnType:
    """Classify a canonical type as "text", "time" or "number". Booleans are numbers."""
    if dtype in _TEXT_TYPES:
        return "text"
    return "time" if pa.types.is_temporal(dtype) else "number"


def is_canonical_number(dtype: pa.DataType) -> bool:
    """Whether `dtype` is a boolean or numeric type that needs no conversion."""
    return dtype.id in _CANONICAL_NUMERIC_TYPE_IDS


def is_interval(dtype: pa.DataType) -> bool:
    """Whether `dtype` is the pandas interval type, which is read as text such as "(0, 10]"."""
    return getattr(dtype, "extension_name", None) == "pandas.interval"


def register_interval_type(schema: pa.Schema) -> bool:
    """Make pandas register its interval type with Arrow, if `schema` was read without that type.

    Return whether `schema` must be read again.
    """
    extension_names = (
        (field.metadata or {}).get(b"ARROW:extension:name")
        for field in schema
        if pa.types.is_struct(field.type)
    )
    if b"pandas.interval" not in extension_names or not importlib.util.find_spec("pandas"):
        return False
    import pandas as pd

    pa.array(pd.arrays.IntervalArray.from_breaks([0, 1]))
    return True


def open_ipc_reader(
    stream: pa.NativeFile, is_file_format: bool
) -> pa.RecordBatchFileReader | pa.RecordBatchStreamReader:
    """Open an Arrow IPC file or stream, with the pandas interval type registered if it has one."""
    open_reader = pa.ipc.open_file if is_file_format else pa.ipc.open_stream
    try:
        reader = open_reader(stream)
    except TypeError as error:
        # Arrow passes the dictionary type, not its value type, to the extension's deserializer.
        raise ValueError(
            "PyArrow cannot read the type of a column, as happens for a categorical of intervals "
            "from pd.cut. Convert that column with column.cat.rename_categories(str), which keeps "
            "the order of the categories, and write the file again."
        ) from error
    if not register_interval_type(reader.schema):
        return reader
    stream.seek(0)
    return open_reader(stream)


def get_canonical_type(
    name: str, dtype: pa.DataType, declared_type: ColumnType | None = None
) -> pa.DataType:
    """Return the type in which a column stored as `dtype` is read. Reject nested types."""
    if declared_type is None and is_canonical_number(dtype):
        return dtype
    decoded_type = _get_decoded_type(dtype)
    if pa.types.is_nested(decoded_type) or pa.types.is_interval(decoded_type):
        raise ValueError(
            f"Column {name!r} is nested ({dtype}), but only scalars are supported. "
            f"Flatten the column, or exclude it with drop=[{name!r}]."
        )
    if declared_type == "text":
        return pa.string()
    if (
        declared_type is None
        or decoded_type == pa.null()
        or get_column_type(decoded_type) == declared_type
    ):
        return decoded_type
    # The stored type differs from `declared_type`. `cast_column` raises later unless all values are
    # null or can be converted.
    return _get_placeholder_type(declared_type)


def find_common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """Return the canonical type that represents the values of both types, or None."""
    if first == second or second == pa.null():
        return first
    if first == pa.null():
        return second
    if get_column_type(first) != get_column_type(second):
        return None
    if get_column_type(first) == "text":
        return pa.string()
    if get_column_type(first) == "time":
        return _find_common_temporal_type(first, second)
    promoted_dtype = np.promote_types(first.to_pandas_dtype(), second.to_pandas_dtype())
    if promoted_dtype.kind == "f" and pa.types.is_integer(first) and pa.types.is_integer(second):
        # NumPy promotes uint64 and a signed integer to float64, which would merge large IDs. With
        # int64, `cast_column` raises if a value overflows.
        return pa.int64()
    return pa.from_numpy_dtype(promoted_dtype)


def promote_type(current_type: pa.DataType, new_type: pa.DataType) -> pa.DataType:
    """Return the common type of `current_type` and `new_type`, or string if there is none."""
    return find_common_type(current_type, new_type) or pa.string()


def find_promotions(
    current_types: Mapping[str, pa.DataType], new_types: Iterable[tuple[str, pa.DataType]]
) -> dict[str, pa.DataType]:
    """Return the promoted type of each column whose current type cannot represent its new type."""
    promoted_types = {
        name: promote_type(current_types[name], dtype)
        for name, dtype in new_types
        if dtype != current_types[name]
    }
    return {name: dtype for name, dtype in promoted_types.items() if dtype != current_types[name]}


def make_field(name: str, dtype: pa.DataType, declared_type: ColumnType | None = None) -> pa.Field:
    """Create a field. The null type is replaced by a placeholder type, marked in the metadata."""
    if dtype == pa.null():
        return pa.field(name, _get_placeholder_type(declared_type), metadata=_ALL_NULL_METADATA)
    return pa.field(name, dtype)


def get_observed_type(field: pa.Field) -> pa.DataType:
    """Return the `dtype` from which `make_field` created `field`: `pa.null()` for a placeholder."""
    return pa.null() if field.metadata == _ALL_NULL_METADATA else field.type


def cast_column(name: str, values: pa.Array, dtype: pa.DataType) -> pa.Array:
    """Cast to the canonical `dtype`, or raise ValueError.

    Decimals are rounded to the nearest float, and text may remain dictionary-encoded.
    """
    try:
        values = _cast_array(values, dtype)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise ValueError(
            f"Column {name!r} has type {values.type}, which cannot be read as {dtype} "
            f"({str(error)[:200]}). Convert the column, or exclude it with drop=[{name!r}]."
        ) from None
    if dtype == pa.string() and values.get_total_buffer_size() > MAX_VALUE_BYTES:
        _check_value_sizes(name, values.dictionary if values.type == TEXT_DICTIONARY else values)
    return values


def _get_placeholder_type(declared_type: ColumnType | None) -> pa.DataType:
    """Return the default Arrow type for `declared_type`, or float64 if no type is declared."""
    return {"text": pa.string(), "time": pa.timestamp("us")}.get(declared_type or "", pa.float64())


def _get_decoded_type(dtype: pa.DataType) -> pa.DataType:
    """Unwrap extension, dictionary and run-end types, and return the canonical value type."""
    if is_interval(dtype):
        return pa.string()
    if isinstance(dtype, pa.BaseExtensionType):
        return _get_decoded_type(dtype.storage_type)
    if pa.types.is_dictionary(dtype) or pa.types.is_run_end_encoded(dtype):
        return _get_decoded_type(dtype.value_type)
    if (
        dtype in _TEXT_TYPES
        or dtype in _BINARY_AND_VIEW_TYPES
        or pa.types.is_fixed_size_binary(dtype)
    ):
        return pa.string()
    if pa.types.is_decimal(dtype):
        return pa.int64() if dtype.scale == 0 else pa.float64()
    if pa.types.is_float16(dtype):
        return pa.float32()
    return pa.date32() if pa.types.is_date64(dtype) else dtype


def _find_common_temporal_type(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    first, second = (
        pa.timestamp("s") if dtype == pa.date32() else dtype for dtype in (first, second)
    )
    finer_type = max(first, second, key=lambda dtype: _TIME_UNITS.index(dtype.unit))
    if pa.types.is_timestamp(first) and pa.types.is_timestamp(second):
        if first.tz == second.tz:
            return finer_type
        return pa.timestamp(finer_type.unit, "UTC") if first.tz and second.tz else None
    predicates = (pa.types.is_time, pa.types.is_duration)
    return (
        finer_type
        if any(predicate(first) and predicate(second) for predicate in predicates)
        else None
    )


def _cast_array(values: pa.Array, dtype: pa.DataType) -> pa.Array:
    if values.type == dtype:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), dtype)
    if is_interval(values.type):
        return _cast_array(pa.array(values.to_pandas().astype("str")), dtype)
    if isinstance(values, pa.ExtensionArray):
        return _cast_array(values.storage, dtype)
    if isinstance(values, pa.RunEndEncodedArray):
        return _cast_array(pc.run_end_decode(values), dtype)
    if isinstance(values, pa.DictionaryArray):
        return _cast_dictionary(values, dtype)
    if dtype == pa.string():
        return _cast_to_text(values)
    if pa.types.is_decimal(values.type):
        # Arrow's direct cast may not round to the nearest float, unlike the CSV parser.
        return values.cast(pa.string()).cast(dtype)
    column_types = {get_column_type(_get_decoded_type(values.type)), get_column_type(dtype)}
    if column_types == {"number", "time"}:
        if pc.all(values.is_null(nan_is_null=True)).as_py():
            return pa.nulls(len(values), dtype)
        raise pa.ArrowInvalid("cannot convert between numbers and times")
    return values.cast(dtype)


def _cast_dictionary(values: pa.DictionaryArray, dtype: pa.DataType) -> pa.Array:
    dictionary = _cast_array(values.dictionary, dtype)
    if dtype != pa.string() or dictionary.null_count:
        return dictionary.take(values.indices)
    return pa.DictionaryArray.from_arrays(values.indices.cast(pa.int32()), dictionary.cast(dtype))


def _cast_to_text(values: pa.Array) -> pa.Array:
    if pa.types.is_floating(values.type):
        # Format 12.0 as "12", because pandas stores integers as floats if any value is missing.
        values = values.cast(pa.float64()) if values.type == pa.float16() else values
        values = pc.if_else(pc.is_nan(values), None, values)
        is_integer = pc.and_(pc.equal(pc.floor(values), values), pc.less(pc.abs(values), 2.0**63))
        integers = pc.if_else(is_integer, values, None).cast(pa.int64())
        return pc.coalesce(integers.cast(pa.string()), values.cast(pa.string()))
    is_large = values.type in (pa.large_string(), pa.large_binary(), pa.string_view())
    return values.cast(pa.large_string() if is_large else pa.string())


def _check_value_sizes(name: str, text: pa.Array) -> None:
    if (pc.max(pc.binary_length(text)).as_py() or 0) > MAX_VALUE_BYTES:
        raise ValueError(
            f"Column {name!r} contains a value that exceeds the limit of {MAX_VALUE_BYTES:,} "
            f"bytes. Shorten the value, or exclude the column with drop=[{name!r}]."
        )
