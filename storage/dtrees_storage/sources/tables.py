"""Convert in-memory tables, arrays and Arrow streams to Arrow tables of canonical types."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees_storage.sources.arrow_scans import has_plain_parquet_files
from dtrees_storage.sources.options import ColumnType
from dtrees_storage.sources.python_objects import promote_objects
from dtrees_storage.sources.schema import (
    cast_column,
    drop_index_columns,
    get_canonical_type,
    is_canonical_number,
    make_field,
    resolve_declared_types,
    select_columns,
)


def to_arrow(
    data: Any,
    *,
    columns: Sequence[str] | None = None,
    drop: Sequence[str] = (),
    column_types: Mapping[str, ColumnType] | None = None,
    mixed_columns: Mapping[str, ColumnType] | None = None,
) -> pa.Table:
    """Convert a pandas, Polars or Arrow table, an Arrow stream or a 2-D array.

    If `columns` is given, the result has those names in that order, matched by `match_columns`.
    Other columns are never converted. A column with Python objects of several types is converted
    to text if it is in `mixed_columns` or declared as "text", and raises ValueError otherwise.
    `mixed_columns` maps each name to the type that the column had in training.
    """
    names, get_column = _get_column_accessor(data)
    selected_names = select_columns(drop_index_columns(names), columns, drop)
    declared_types = resolve_declared_types(column_types or {}, names, selected_names)
    column_indices = {name: index for index, name in enumerate(names)}
    arrays = [
        _to_canonical_array(
            name,
            get_column(column_indices[stored_name]),
            declared_types.get(name),
            (mixed_columns or {}).get(name),
        )
        for name, stored_name in selected_names.items()
    ]
    return pa.Table.from_arrays(arrays, list(selected_names))


def is_path_like(data: object) -> bool:
    """Whether `data` is a path, glob or URL, or a non-empty list or tuple of them."""
    items = data if isinstance(data, list | tuple) and data else [data]
    return all(isinstance(item, str | os.PathLike) for item in items)


def is_file_input(data: object) -> bool:
    """Whether `data` is path-like, or an object whose data files can be listed and read."""
    is_table = is_delta_table(data) or is_iceberg_input(data) or _is_parquet_dataset(data)
    return is_table or is_path_like(data)


def is_delta_table(data: object) -> bool:
    return _is_instance(data, "deltalake", "DeltaTable")


def is_iceberg_input(data: object) -> bool:
    """Whether `data` is a pyiceberg table or scan."""
    return _is_instance(data, "pyiceberg.table", "Table", "BaseScan")


def is_arrow_scan(data: object) -> bool:
    """Whether `data` is a PyArrow dataset or scanner that only PyArrow can read."""
    is_scan = _is_instance(data, "pyarrow.dataset", "Dataset", "Scanner")
    return is_scan and not _is_parquet_dataset(data)


def _is_parquet_dataset(data: object) -> bool:
    is_file_dataset = _is_instance(data, "pyarrow.dataset", "FileSystemDataset")
    return is_file_dataset and has_plain_parquet_files(data)


def _is_instance(data: object, module_name: str, *class_names: str) -> bool:
    """Call `isinstance` without importing the module that defines the classes."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(
        data, tuple(getattr(module, name, ()) for name in class_names)
    )


def is_stream(data: object) -> bool:
    """Whether `data` exports an Arrow stream and is not an in-memory table."""
    # Inspect the class, because a DuckDB relation exposes its columns as instance attributes.
    data_type = type(data)
    table_attributes = ("iloc", "get_columns", "num_rows", "to_numpy")
    is_in_memory = any(hasattr(data_type, name) for name in table_attributes)
    return hasattr(data_type, "__arrow_c_stream__") and not is_in_memory


def make_default_names(n_columns: int) -> list[str]:
    return [f"x{index}" for index in range(n_columns)]


def check_not_opaque_object(data: object, array: np.ndarray) -> None:
    """Raise ValueError if NumPy converted `data` to a 0-D object `array`."""
    if array.ndim == 0 and array.dtype == object:
        raise ValueError(
            f"Expected a path, a table or a 2-D array, got {type(data).__name__}. Pass the path of "
            "an open file, or call toarray() on a sparse matrix."
        )


def _get_column_accessor(data: Any) -> tuple[list[str], Callable[[int], Any]]:
    """Return the column names, and a function that returns a column by index."""
    if hasattr(data, "iloc") and data.ndim == 2:
        series = [column for _, column in data.items()]  # `items` is much faster than `iloc`.
        return [str(name) for name in data.columns], series.__getitem__
    if hasattr(data, "to_series") and hasattr(data, "get_columns"):
        return data.columns, lambda index: data.to_series(index).to_arrow()
    if isinstance(data, Mapping):
        return [str(name) for name in data], _get_mapping_columns(data).__getitem__
    if isinstance(data, pa.Table | pa.RecordBatch) or is_stream(data):
        table = pa.table(data) if is_stream(data) else data
        return table.column_names, table.column
    return _get_array_column_accessor(data)


def _get_mapping_columns(data: Mapping[Any, Any]) -> list[Any]:
    """Return the values of a dict of columns, or columns of length one for a dict of scalars."""
    scalar_names = [name for name, value in data.items() if _is_scalar(value)]
    if not scalar_names:
        return list(data.values())
    if len(scalar_names) < len(data):
        raise ValueError(
            f"Column {scalar_names[0]!r} is a single value, but other columns are sequences. Pass "
            "a sequence for every column, or a single value for every column of one row."
        )
    return [value.reshape(1) if hasattr(value, "dtype") else [value] for value in data.values()]


def _is_scalar(value: object) -> bool:
    if isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0:
        return True
    return not hasattr(value, "__iter__")


def _get_array_column_accessor(data: Any) -> tuple[list[str], Callable[[int], Any]]:
    array = np.asanyarray(data)
    if array.dtype.kind == "U" and not isinstance(data, np.ndarray):
        array = np.array(data, dtype=object)  # NumPy cast the numbers in mixed rows to strings.
    if array.dtype.names and array.ndim == 1:
        names = list(array.dtype.names)
        return names, lambda index: array[names[index]]
    check_not_opaque_object(data, array)
    if array.ndim != 2:
        raise ValueError(
            f"Expected a path, a table or a 2-D array, got {type(data).__name__} of shape "
            f"{array.shape}. Reshape your data with array.reshape(-1, 1) if it is one column."
        )
    if isinstance(array, np.matrix):
        array = np.asarray(array)
    return make_default_names(array.shape[1]), lambda index: array[:, index]


def _to_canonical_array(
    name: str, values: Any, declared_type: ColumnType | None, training_type: ColumnType | None
) -> pa.Array | pa.ChunkedArray:
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        is_text = (declared_type or training_type) == "text"
        values = promote_objects(values, is_text)
        values = _convert_to_arrow_array(name, values, is_text or training_type is not None)
    if declared_type is None and is_canonical_number(values.type):
        return values
    canonical_type = get_canonical_type(name, values.type, declared_type)
    dtype = make_field(name, canonical_type, declared_type).type
    chunks = values.chunks if isinstance(values, pa.ChunkedArray) else [values]
    chunks = [cast_column(name, chunk, dtype) for chunk in chunks]
    if len({chunk.type for chunk in chunks}) > 1:
        chunks = [chunk.cast(pa.large_string()) for chunk in chunks]
    return pa.chunked_array(chunks, None if chunks else dtype)


def convert_pandas_scalars(values: Any) -> Any:
    """Convert Python objects that are pandas intervals, periods, timestamps or timedeltas.

    Arrow would reject or truncate these objects. Intervals become strings, and the other types
    become a typed Series. Any other `values` are returned unchanged.
    """
    pandas = sys.modules.get("pandas")
    if pandas is None or not (isinstance(values, list) or getattr(values, "dtype", 0) == "object"):
        return values
    first_valid_value = next((value for value in values if pandas.isna(value) is not True), None)
    if isinstance(first_valid_value, pandas.Interval):
        return [None if pandas.isna(value) else str(value) for value in values]
    is_time = isinstance(first_valid_value, pandas.Timestamp | pandas.Timedelta | pandas.Period)
    return pandas.Series(list(values)) if is_time else values


def _convert_value_to_text(name: str, value: object) -> str | None:
    if type(value) is int:  # Bypass Arrow, because a Python int may overflow int64.
        return str(value)
    # Equal values of other types can differ as text, such as 0.0 and -0.0.
    is_cacheable = type(value) in (bool, str) or (type(value) is float and value != 0)
    return (_cast_repeated_value if is_cacheable else _cast_value)(name, value)


def _cast_value(name: str, value: object) -> str | None:
    return cast_column(name, pa.array([value], from_pandas=True), pa.string())[0].as_py()


#: A cast takes about 0.1 ms, and a column of categories has few distinct values.
_cast_repeated_value = functools.lru_cache(1024, typed=True)(_cast_value)


def _convert_to_arrow_array(
    name: str, values: Any, allow_mixed_types: bool
) -> pa.Array | pa.ChunkedArray:
    if isinstance(dtype := getattr(values, "dtype", None), np.dtype) and dtype.kind in "biuf":
        values = getattr(values, "values", values)  # An ndarray converts faster than a Series.
    elif hasattr(values, "sparse"):
        values = values.sparse.to_dense()
    if isinstance(values, np.ndarray) and not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    values = convert_pandas_scalars(values)
    # `from_pandas=True` converts NaN to null. Float columns skip this conversion, because NaN
    # already represents a missing value.
    is_float = getattr(getattr(values, "dtype", None), "kind", None) == "f"
    try:
        return pa.array(values, from_pandas=not is_float)
    except (pa.ArrowException, OverflowError, TypeError) as error:
        if isinstance(error, OverflowError):
            with contextlib.suppress(pa.ArrowException, OverflowError):
                return pa.array(values, pa.uint64(), from_pandas=True)
        if allow_mixed_types:
            with contextlib.suppress(pa.ArrowException):
                return pa.array(
                    [_convert_value_to_text(name, value) for value in values], pa.string()
                )
        raise ValueError(
            f"Column {name!r} must contain values of one supported type ({error}). "
            f"Convert the column, or exclude it with drop=[{name!r}]."
        ) from None
