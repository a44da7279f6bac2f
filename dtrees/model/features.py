"""A model's features and input schema, and the conversion of columns to numeric values."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees_storage.chunked_arrays import combine_chunks
from dtrees_storage.hashing import NANOSECONDS_PER_UNIT
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.text.type_inference import is_number

#: The `ReadOptions` fields that affect how values are parsed, and so are stored with the model. The
#: other fields, such as the delimiter, apply only to the file being read.
VALUE_OPTIONS = ("decimal", "thousands", "date_format", "missing_values")
# The constructor of each `InputSchema` field that is stored as a JSON list.
_FIELD_PARSERS: dict[str, Callable[[Any], Any]] = {
    "column_labels": tuple,
    "base_margin_columns": tuple,
    "features_with_missing": frozenset,
}

type FeatureKind = Literal["number", "integer", "category"]
type Column = pa.Array | pa.ChunkedArray | np.ndarray

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


@dataclass(frozen=True)
class InputSchema:
    """Properties of the training input that determine how later inputs are converted."""

    #: Whether the feature names come from the training columns, rather than being generated.
    has_names: bool = True
    #: For a data frame whose column labels are not strings, `str(label)` for each feature.
    column_labels: tuple[str, ...] = ()
    #: The column count of the training input, if its column names look like generated positional
    #: names, such as "x1" or "1". Otherwise None.
    column_count: int | None = None
    #: The frequency of each feature that had a pandas period dtype. None if unknown.
    period_frequencies: Mapping[str, str] | None = None
    #: The `VALUE_OPTIONS` that were set in the `read_options` argument of `fit`.
    read_options: Mapping[str, Any] = field(default_factory=dict)
    has_base_margin: bool = False
    #: The column names passed to `fit` for the base margin, the weights and the groups. Each field
    #: is empty or None if its argument was omitted or was an array.
    base_margin_columns: tuple[str, ...] = ()
    weight_column: str | None = None
    group_column: str | None = None
    #: Whether the training input was a SciPy matrix or LibSVM text, where absent entries are 0.
    is_sparse: bool = False
    #: The indices of the features that had a missing value in training. None if unknown.
    features_with_missing: frozenset[int] | None = None

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        """Read the schema from `Ensemble.metadata`. Release 0.1.0 did not store "input_schema"."""
        if "input_schema" not in metadata:
            columns = tuple(metadata.get("base_margin") or ())
            has_names = metadata.get("has_names", True)
            return cls(has_names, has_base_margin=bool(columns), base_margin_columns=columns)
        stored_fields = dict(metadata["input_schema"])
        for name in stored_fields.keys() & _FIELD_PARSERS.keys():
            stored_fields[name] = _FIELD_PARSERS[name](stored_fields[name])
        return cls(**stored_fields)

    def to_json(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults."""
        defaults = vars(type(self)())
        return {
            name: _encode_json_value(value)
            for name, value in vars(self).items()
            if value != defaults[name]
        }


def _encode_json_value(value: Any) -> Any:
    if isinstance(value, frozenset):
        return sorted(value)
    return list(value) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Feature:
    """An input column of a model.

    Attributes
    ----------
    name : str
        The column name.
    kind : {"number", "integer", "category"}
        A "number" is compared as float64, an "integer" exactly as int64 (see
        `convert_to_integers`), and a "category" by its index in `categories`.
    dtype : str
        The Arrow type of the training column as a string, such as "double".
    categories : pyarrow.Array or None
        The categories of a "category" feature.
    is_ordered : bool
        Whether `categories` is in an order that the input declared, which splits preserve.
    table_indices : pyarrow.Int32Array or None
        Each category's index in the feature's branch tables. Categories that no split separates
        may share an index. If None, the index is that in `categories`.
    """

    name: str
    kind: FeatureKind = "number"
    dtype: str = "double"
    categories: pa.Array = None
    is_ordered: bool = False
    table_indices: pa.Array = None

    def __post_init__(self) -> None:
        if self.kind != "category":
            object.__setattr__(self, "categories", None)
        elif not isinstance(self.categories, pa.Array):
            object.__setattr__(self, "categories", pa.array(self.categories))

    @property
    def table_size(self) -> int:
        """The length of the branch table of a split on this feature, or 0 if it is numeric."""
        if self.table_indices is None:
            return len(self.categories or ())
        return int(self.table_indices.to_numpy().max(initial=-1)) + 1

    def find_table_indices(self, codes: np.ndarray) -> np.ndarray:
        """Convert indices in `categories` to indices in a branch table. -1 is unchanged."""
        if self.table_indices is None:
            return codes
        return np.where(codes < 0, codes, self.table_indices.to_numpy()[codes])

    def find_table_codes(self) -> np.ndarray:
        """Return the index in `categories` of the first category of each branch table entry."""
        if self.table_indices is None:
            return np.arange(self.table_size)
        return np.unique(self.table_indices.to_numpy(), return_index=True)[1]


@functools.cache
def parse_arrow_type(dtype: str) -> pa.DataType:
    """Parse the `dtype` of a number or integer feature."""
    match = re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", dtype)
    return pa.timestamp(*match.groups()) if match else pa.type_for_alias(dtype)


def get_physical_type(dtype: pa.DataType) -> pa.DataType:
    """Return the integer storage type of a temporal type, or any other type unchanged."""
    if not pa.types.is_temporal(dtype):
        return dtype
    return pa.int32() if dtype.bit_width == 32 else pa.int64()


def is_text(dtype: pa.DataType) -> bool:
    return dtype in (pa.string(), pa.large_string(), pa.string_view())


def convert_to_floats(column: Column) -> np.ndarray:
    """Return `column` as float32 if its type casts losslessly, otherwise as float64.

    Nulls become NaN.
    """
    if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
        fits_float32 = np.can_cast(column.dtype, np.float32)
        return column.astype(np.float32 if fits_float32 else np.float64, copy=False)
    values = decode_column(column)
    if values.null_count == len(values) and not _is_numeric(values.type):
        return np.full(len(values), np.nan, np.float32)
    if not _is_numeric(values.type):
        raise make_type_error(_select_non_numeric_text(values), "numbers")
    fits_float32 = values.type == pa.float32() or values.type.bit_width <= 16
    dtype = pa.float32() if fits_float32 else pa.float64()
    # Even a cast to the same type releases the GIL, which is slow for thousands of short columns.
    floats = values if values.type == dtype else values.cast(dtype, safe=False)
    return floats.to_numpy(zero_copy_only=False)


def convert_to_integers(column: Column, dtype: str) -> tuple[np.ndarray, np.ndarray | None]:
    """Return `column` as int64 in the unit of `dtype`, and its missing-value mask.

    The mask is None if no value is missing. If `dtype` is "uint64", 2^63 is subtracted so that the
    values fit in int64. Non-integer values are rounded up and out-of-range values are clipped,
    which preserves the result of `value <= threshold`.
    """
    values, target_type = decode_column(column), parse_arrow_type(dtype)
    is_missing = values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
    if is_missing.all():
        integers = np.zeros(len(values), np.int64)
    elif pa.types.is_temporal(target_type):
        integers = _convert_time_unit(values, target_type)
    else:
        integers = _convert_numbers_to_int64(values, is_uint64=target_type == pa.uint64())
    return integers, is_missing if is_missing.any() else None


@contextlib.contextmanager
def add_column_name_to_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot use column {name!r}: {error}") from error


def round_down_to_float32(thresholds: np.ndarray) -> np.ndarray:
    """Return float32 thresholds that preserve `x <= threshold` for every float32 x."""
    with np.errstate(over="ignore", under="ignore"):
        nearest = thresholds.astype(np.float32)
        return np.where(nearest > thresholds, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _select_non_numeric_text(values: pa.Array) -> pa.Array:
    """Return the non-numeric strings in `values` for an error message, or `values` if none."""
    if not is_text(values.type):
        return values
    non_numeric = values.filter(pc.invert(is_number(values.cast(pa.string()), ReadOptions())))
    return non_numeric if len(non_numeric) else values


def _convert_numbers_to_int64(values: pa.Array, is_uint64: bool) -> np.ndarray:
    if pa.types.is_integer(values.type):
        clipped = values.fill_null(0).to_numpy()
        if is_uint64:
            clipped = np.maximum(clipped, 0).astype(np.uint64)
        elif clipped.dtype == np.uint64:
            clipped = np.minimum(clipped, np.uint64(INT64_MAX))
    else:
        limits = np.iinfo(np.uint64 if is_uint64 else np.int64)
        clipped = _ceil_and_saturate(convert_to_floats(values), limits)
    integers = clipped.astype(np.int64, copy=False)
    return integers ^ INT64_MIN if is_uint64 else integers


def _ceil_and_saturate(numbers: np.ndarray, limits: np.iinfo) -> np.ndarray:
    ceilings = np.ceil(np.nan_to_num(numbers.astype(np.float64)))
    overflows = ceilings >= float(limits.max)
    integers = np.where(overflows, 0, np.maximum(ceilings, float(limits.min))).astype(limits.dtype)
    integers[overflows] = limits.max
    return integers


def _convert_time_unit(values: pa.Array, target_type: pa.DataType) -> np.ndarray:
    """Return temporal `values` as int64 in the unit of `target_type`, rounded up and saturated."""
    if _get_temporal_kind(values.type) != _get_temporal_kind(target_type):
        raise make_type_error(values, f"{_get_temporal_kind(target_type)} ({target_type})")
    physical_values = values.view(get_physical_type(values.type))
    ticks = physical_values.fill_null(0).to_numpy().astype(np.int64, copy=False)
    source_unit_ns = _get_unit_nanoseconds(values.type)
    target_unit_ns = _get_unit_nanoseconds(target_type)
    if source_unit_ns == target_unit_ns:
        return ticks
    if source_unit_ns < target_unit_ns:
        quotient, remainder = np.divmod(ticks, target_unit_ns // source_unit_ns)
        return quotient + (remainder > 0)
    scale_factor = source_unit_ns // target_unit_ns
    max_ticks = INT64_MAX // scale_factor
    return np.select(
        [ticks > max_ticks, ticks < -max_ticks], [INT64_MAX, INT64_MIN], ticks * scale_factor
    )


def _get_temporal_kind(dtype: pa.DataType) -> str | None:
    """Describe a temporal `dtype`. Two types are comparable if their descriptions are equal."""
    if pa.types.is_timestamp(dtype) and dtype.tz:
        return "timestamps with a time zone"
    if pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
        return "dates or timestamps without a time zone"
    if pa.types.is_time(dtype):
        return "times of day"
    return "durations" if pa.types.is_duration(dtype) else None


def _get_unit_nanoseconds(dtype: pa.DataType) -> int:
    if pa.types.is_date(dtype):
        return NANOSECONDS_PER_UNIT["day" if dtype == pa.date32() else "ms"]
    return NANOSECONDS_PER_UNIT[dtype.unit]


def _is_numeric(dtype: pa.DataType) -> bool:
    predicates = (
        pa.types.is_floating,
        pa.types.is_integer,
        pa.types.is_boolean,
        pa.types.is_decimal,
    )
    return any(predicate(dtype) for predicate in predicates)


def convert_to_arrow(column: Column) -> pa.Array:
    if isinstance(column, pa.ChunkedArray):
        return combine_chunks(column)
    if isinstance(column, pa.Array):
        return column
    try:
        return pa.array(column.astype(column.dtype.newbyteorder("="), copy=False), from_pandas=True)
    except (pa.ArrowException, OverflowError) as error:
        raise ValueError(f"its values have mixed or unsupported types ({error})") from error


def decode_column(column: Column) -> pa.Array:
    """Return `column` as one Arrow array without dictionary encoding."""
    values = convert_to_arrow(column)
    return values.dictionary_decode() if pa.types.is_dictionary(values.type) else values


def make_type_error(values: pa.Array, expected_description: str) -> ValueError:
    """Return an error that quotes the first non-null element of `values`.

    The message starts with "it", because `add_column_name_to_errors` prepends the column name.
    """
    actual_type = "text" if is_text(values.type) else values.type
    example = str(values.drop_null()[0])[:40]
    return ValueError(
        f"it contains {actual_type} such as {example!r} where the model expects "
        f"{expected_description}; convert the column to its type in the training data"
    )
