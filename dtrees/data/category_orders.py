"""The declared orders of an input's ordered categoricals, which conversion to blocks discards.

An order is a list of categories as text, so that a Dataset can store it as JSON. It is empty if the
input declares a column as ordered without storing the order, as Parquet does for numbers.
"""

import operator
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from dtrees.data.header import InputHeader
from dtrees.data.matrix import (
    ClientLike,
    InputData,
    is_dask,
    is_dataset,
    is_pandas,
    is_polars_frame,
)
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import cast_column, find_columns
from dtrees_storage.sources.tables import to_arrow


def read_category_orders(
    X: InputData,
    header: InputHeader,
    columns: Sequence[str],
    options: ReadOptions,
    client: ClientLike,
) -> dict[str, list[str]]:
    """Return the order of each of `columns` that is an ordered categorical in `X`."""
    if header.is_matrix:
        return {}
    stored_names = find_columns(columns, header.names)
    orders = _read_stored_orders(X, header, set(stored_names.values()), options, client)
    return {
        name: _convert_to_text(name, orders[stored_name])
        for name, stored_name in stored_names.items()
        if stored_name in orders
    }


def parse_category_order(order: Sequence[str], dtype: pa.DataType) -> pa.Array:
    """Cast `order` to `dtype`. If that fails, return an empty array, which means by value."""
    try:
        return cast_column("", pa.array(order, pa.string()), dtype).unique()
    except ValueError:
        return pa.array([], dtype)


def _read_stored_orders(
    X: InputData, header: InputHeader, names: set[str], options: ReadOptions, client: ClientLike
) -> dict[str, Any]:
    """Return a sequence of categories for each ordered column, including at least `names`."""
    if is_dataset(X):
        return X.source_metadata.get("category_orders", {})
    if header.stored_types is not None:
        from dtrees_storage.sources.discovery import read_dictionaries

        ordered_names = [name for name in names if _is_ordered(header.stored_types.get(name))]
        return read_dictionaries(X, options, ordered_names) if ordered_names else {}
    if isinstance(X, pa.Table):
        return {
            field.name: _get_dictionary(X.column(index))
            for index, field in enumerate(X.schema)
            if _is_ordered(field.type)
        }
    if is_polars_frame(X):
        dtypes = X.schema.items()
        return {
            name: dtype.categories.to_list()
            for name, dtype in dtypes
            if type(dtype).__name__ == "Enum"
        }
    if not (is_pandas(X) or is_dask(X)):
        return {}
    return {
        str(label): _read_series_categories(X[label], client)
        for label, dtype in X.dtypes.items()
        if str(label) in names and _is_ordered(getattr(dtype, "pyarrow_dtype", dtype))
    }


def _is_ordered(dtype: object) -> bool:
    return bool(getattr(dtype, "ordered", False))


def _get_dictionary(column: pa.ChunkedArray) -> Any:
    """Return the longest dictionary of the chunks of `column`."""
    return max((chunk.dictionary for chunk in column.chunks), key=len, default=[])


def _read_series_categories(series: Any, client: ClientLike) -> Any:
    """Return the categories of a pandas or Dask Series, from partition 0 if they are unknown."""
    is_pandas_categorical = hasattr(series.dtype, "categories")
    if is_dask(series) and not (is_pandas_categorical and series.cat.known):
        first_rows = series.partitions[0].map_partitions(operator.methodcaller("head", 1))
        series = first_rows.compute(scheduler=client)
    if is_pandas_categorical:
        return series.dtype.categories
    return _get_dictionary(pa.chunked_array(pa.array(series)))


def _convert_to_text(name: str, categories: Any) -> list[str]:
    return to_arrow({name: categories}, column_types={name: "text"})[0].drop_null().to_pylist()
