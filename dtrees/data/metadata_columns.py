"""Parsing of the metadata arguments: `y`, `sample_weight`, `group`, `base_margin` and `by`.

Each is either column names, or values that are converted to Arrow columns.
"""

import functools
import numbers
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.data.blocks import MetadataColumn
from dtrees.data.deferred_rows import MAX_EAGER_VALUES, DeferredRows
from dtrees.data.matrix import (
    get_canonical_dtype,
    is_dask,
    is_dataset,
    is_pandas,
    is_polars_frame,
    is_sparse,
    slice_rows,
)
from dtrees_storage.sources.python_objects import promote_objects
from dtrees_storage.sources.schema import (
    cast_column,
    get_column_type,
    is_interval,
)

#: The public parameter name of each metadata kind, for error messages.
ARGUMENT_NAMES: Mapping[MetadataColumn, str] = {
    "target": "y",
    "weight": "sample_weight",
    "group": "group",
    "base_margin": "base_margin",
    "segment": "by",
}
#: The largest offset of an array of type `pa.string()`.
_MAX_STRING_BYTES = 2**31 - 1
_SINGLE_COLUMN_KINDS = ("weight", "group", "segment")


def parse_column_names(argument: object) -> list[str]:
    """Return the names in a string or in a list or tuple of strings, or [] for other values."""
    if isinstance(argument, list | tuple) and all(isinstance(item, str) for item in argument):
        return argument if isinstance(argument, list) else list(argument)
    return [argument] if isinstance(argument, str) else []


def is_zero(argument: object) -> bool:
    """Return whether `argument` is the scalar 0, which as `base_margin` means no offset."""
    return isinstance(argument, numbers.Real) and argument == 0


def validate_metadata_values(metadata_kind: MetadataColumn, argument: Any) -> Any:
    """Validate the shape of `argument`.

    Return it as an Arrow table, as a Dask collection or, if it has many rows, as `DeferredRows`.
    """
    if is_dataset(argument):
        raise ValueError(
            f"{ARGUMENT_NAMES[metadata_kind]} cannot be a Dataset. Pass the name of a column of X, "
            "or load the values with to_arrow()."
        )
    is_sequence = isinstance(argument, list | tuple) or _is_columnar(argument)
    is_sequence |= isinstance(argument, np.ndarray) and argument.ndim > 0
    if is_sequence and not is_dask(argument) and len(argument) > MAX_EAGER_VALUES:
        _check_shape(metadata_kind, _to_values(metadata_kind, slice_rows(argument, 0, 1)))
        return DeferredRows(argument, functools.partial(_convert_values, metadata_kind))
    values = _to_values(metadata_kind, argument)
    _check_shape(metadata_kind, values)
    return values if is_dask(values) else to_metadata_table(metadata_kind, values)


def _to_values(metadata_kind: MetadataColumn, argument: Any) -> Any:
    is_supported = is_dask(argument) or _is_columnar(argument)
    return argument if is_supported else _to_array(metadata_kind, argument)


def _convert_values(metadata_kind: MetadataColumn, argument: Any) -> pa.Table:
    return to_metadata_table(metadata_kind, _to_values(metadata_kind, argument))


def _check_shape(metadata_kind: MetadataColumn, values: Any) -> None:
    if (n_dimensions := _count_dimensions(values)) not in (1, 2):
        raise ValueError(
            f"{ARGUMENT_NAMES[metadata_kind]} must be a column name or contain one value per row, "
            f"but it has {n_dimensions} dimensions."
        )
    if n_dimensions == 2:
        check_column_count(metadata_kind, values.shape[1])
        if metadata_kind == "target" and values.shape[1] == 1:
            _warn_about_column_vector()


def to_metadata_table(metadata_kind: MetadataColumn, values: Any) -> pa.Table:
    """Convert the values of `metadata_kind`, or one partition of them, to an Arrow table."""
    try:
        columns = [decode_metadata_column(_to_arrow(column)) for column in _get_columns(values)]
    except (pa.ArrowException, OverflowError, TypeError) as error:
        prefix = "Unknown label type: " if metadata_kind == "target" else ""
        raise ValueError(
            f"{prefix}{ARGUMENT_NAMES[metadata_kind]} does not contain values of one supported "
            f"type ({error}). Convert all values to numbers or all to strings."
        ) from None
    if metadata_kind == "segment" and isinstance(dtype := columns[0].type, pa.BaseExtensionType):
        storage = columns[0].cast(dtype.storage_type)
        is_period = dtype.extension_name == "pandas.period"
        columns = [convert_periods_to_times(storage, dtype.freq) if is_period else storage]
    return pa.table(columns, [str(index) for index in range(len(columns))])


def convert_periods_to_times(ordinals: pa.Array | pa.ChunkedArray, frequency: str) -> pa.Array:
    """Return the start time of each pandas period, which is a more readable key than `ordinals`."""
    import pandas

    values = ordinals.fill_null(pandas.NaT.value).to_numpy()
    return pa.array(pandas.PeriodIndex.from_ordinals(values, freq=frequency).start_time)


def decode_metadata_column(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Decode dictionaries and normalize string types, which differ between libraries."""
    dtype = column.type
    if pa.types.is_dictionary(dtype):
        # Arrow cannot decode a dictionary of string views, so cast its values to strings first.
        if dtype.value_type == pa.string_view():
            column = column.cast(pa.dictionary(dtype.index_type, pa.string()))
        if is_interval(dtype.value_type):
            text = cast_column("", pa.chunked_array(column).combine_chunks(), pa.string())
            return decode_metadata_column(text)
        value_type = column.type.value_type
        if value_type == pa.string():  # The decoded text may exceed 32-bit offsets.
            value_type = pa.large_string()
            column = column.cast(pa.dictionary(dtype.index_type, value_type))
        return decode_metadata_column(column.cast(value_type))
    if pa.types.is_nested(dtype):
        raise TypeError(f"its values have the nested type {dtype}")
    is_text = get_column_type(dtype) == "text" or dtype == pa.string_view()
    return _cast_to_string(column) if is_text else column


def _cast_to_string(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Cast text to `pa.string()`. Text beyond its 32-bit offsets gives several chunks."""
    if column.type == pa.string():
        return column
    large_chunks = pa.chunked_array(column.cast(pa.large_string())).chunks
    chunks = [part for chunk in large_chunks for part in _split_large_strings(chunk)]
    is_array = isinstance(column, pa.Array) and len(chunks) == 1
    return chunks[0] if is_array else pa.chunked_array(chunks, pa.string())


def _split_large_strings(strings: pa.LargeStringArray) -> Iterator[pa.StringArray]:
    """Yield string arrays that are views of the values of `strings`."""
    _, offset_buffer, values = strings.buffers()
    if not len(strings) or values is None or values.size <= _MAX_STRING_BYTES:
        yield strings.cast(pa.string())
        return
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, 8 * strings.offset)
    start = 0
    while start < len(strings):
        stop = int(np.searchsorted(offsets, offsets[start] + _MAX_STRING_BYTES, "right")) - 1
        if stop == start:
            raise TypeError("one of its values has more than 2 GiB")
        part_offsets = (offsets[start : stop + 1] - offsets[start]).astype(np.int32)
        validity = strings[start:stop].is_valid().buffers()[1]
        buffers = [validity, pa.py_buffer(part_offsets), values[int(offsets[start]) :]]
        yield pa.Array.from_buffers(pa.string(), stop - start, buffers)
        start = stop


def check_length(metadata_kind: MetadataColumn, n_values: int, n_rows: int) -> None:
    if n_values != n_rows:
        raise ValueError(
            f"Found inconsistent numbers of samples: X has {n_rows:,} rows but "
            f"{ARGUMENT_NAMES[metadata_kind]} has {n_values:,}. "
            "Pass one value per row, or a column name."
        )


def _is_columnar(values: Any) -> bool:
    """Return whether `values` is a pandas, Polars or Arrow object."""
    return is_pandas(values) or hasattr(values, "to_arrow") or _is_arrow(values)


def _is_arrow(values: Any) -> bool:
    return isinstance(values, pa.Array | pa.ChunkedArray | pa.Table | pa.RecordBatch)


def _count_dimensions(values: Any) -> int:
    return len(values.shape) if hasattr(values, "shape") else 1


def _to_array(metadata_kind: MetadataColumn, argument: Any) -> np.ndarray:
    if is_sparse(argument):
        raise ValueError(
            f"{ARGUMENT_NAMES[metadata_kind]} cannot be sparse. Convert it with toarray()."
        )
    array = argument if isinstance(argument, np.ma.MaskedArray) else np.asarray(argument)
    if array.dtype.kind == "c":
        raise ValueError(f"Complex data not supported in {ARGUMENT_NAMES[metadata_kind]}.")
    if array.dtype.kind == "U" and isinstance(argument, list | tuple):
        return np.array(argument, object)  # np.asarray converts NaN to the string "nan".
    return array


def _get_columns(values: Any) -> list[Any]:
    if _count_dimensions(values) == 1:
        return [values]
    if is_pandas(values):
        return [column for _, column in values.items()]
    if is_polars_frame(values):
        return values.get_columns()
    return values.columns if _is_arrow(values) else list(values.T)


def _to_arrow(column: Any) -> pa.Array | pa.ChunkedArray:
    if _is_arrow(column):
        return column
    if is_pandas(column):
        column = column.sparse.to_dense() if hasattr(column, "sparse") else column
    elif hasattr(column, "to_arrow"):
        return column.to_arrow()
    elif column.dtype.kind in "iuf":
        column = column.astype(get_canonical_dtype(column.dtype), copy=False)
    column = promote_objects(column, is_text=False)
    return pa.array(column, from_pandas=column.dtype.kind != "f")


def check_column_count(metadata_kind: MetadataColumn, n_columns: int) -> None:
    if n_columns == 0 or (n_columns > 1 and metadata_kind in _SINGLE_COLUMN_KINDS):
        raise ValueError(
            f"{ARGUMENT_NAMES[metadata_kind]} has {n_columns} columns. Pass one value per row."
        )


def _warn_about_column_vector() -> None:
    from sklearn.exceptions import DataConversionWarning

    message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel() instead."
    warnings.warn(message, DataConversionWarning, stacklevel=2)
