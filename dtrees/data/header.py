"""Open an input and describe it with an `InputHeader`, without loading its rows.

LibSVM files have no header, so they are scanned for their feature indices.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from dtrees.data.deferred_rows import DeferredRows, defer_conversion
from dtrees.data.filtering import filter_input
from dtrees.data.matrix import (
    is_dask,
    is_dataset,
    is_in_memory,
    is_matrix,
    is_pandas,
    is_sparse,
    is_stream_input,
)
from dtrees.data.streams import ArrowStream
from dtrees.model.features import VALUE_OPTIONS
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.positional_names import PositionalNames
from dtrees_storage.sources.schema import (
    find_categorical_columns,
    find_columns,
    find_index_columns,
    find_period_frequencies,
)
from dtrees_storage.sources.source import SourceDescription
from dtrees_storage.sources.tables import is_path_like


def get_value_options(options: ReadOptions) -> dict[str, Any]:
    """Return the `VALUE_OPTIONS` that are set in `options`, as JSON values."""
    value_options = {name: value for name in VALUE_OPTIONS if (value := getattr(options, name))}
    if "missing_values" in value_options:
        value_options["missing_values"] = [str(token) for token in options.missing_values]
    return value_options


def inherit_value_options(options: ReadOptions, stored_options: Mapping[str, Any]) -> ReadOptions:
    """Return `options` with its unset value options taken from `stored_options`.

    `stored_options` is a result of `get_value_options`. The two `missing_values` lists are merged.
    """
    if not stored_options:
        return options
    explicit, inherited = get_value_options(options), dict(stored_options)
    # `decimal` and `thousands` define one number format, so setting either overrides both.
    if explicit.keys() & {"decimal", "thousands"}:
        inherited |= {"decimal": None, "thousands": None}
    tokens = [*stored_options.get("missing_values", ()), *explicit.get("missing_values", ())]
    merged: dict[str, Any] = inherited | explicit | {"missing_values": list(dict.fromkeys(tokens))}
    return replace(options, **merged)


@dataclass(frozen=True)
class InputHeader:
    """The column names and properties of an input that are known without reading all rows."""

    names: Sequence[str]
    #: False for matrices, and for pandas DataFrames that have no string column label.
    has_names: bool = True
    is_matrix: bool = False
    n_rows: int | None = None
    #: Columns that the input's schema or dtypes declare as categorical.
    categorical: frozenset[str] = frozenset()
    #: Whether the names are generated from indices, as for an array or a CSV file without a header.
    is_positional: bool = False
    #: Columns that store the index of a data frame. They are read as features only if a trained
    #: model has features with these names.
    index_columns: frozenset[str] = frozenset()
    #: The frequency of each column that has a pandas period dtype.
    period_frequencies: Mapping[str, str] = field(default_factory=dict)
    #: The column types stored in Parquet or Arrow files. Empty for text files, whose types are
    #: inferred by parsing. None if the input is not a set of files.
    stored_types: Mapping[str, pa.DataType] | None = None
    #: Whether an absent entry means zero, as in SciPy sparse matrices and LibSVM files.
    is_sparse: bool = False
    #: The feature indices of LibSVM files, from the lowest to the highest that occurs.
    index_range: range | None = None
    #: Columns of CSV text that have no entry in `ReadOptions.column_types`, in which "NA" is
    #: parsed as a missing value.
    csv_columns: frozenset[str] = frozenset()
    #: For a Dataset, the `VALUE_OPTIONS` that were set when it was ingested.
    value_options: Mapping[str, Any] = field(default_factory=dict)
    #: Hive keys of the one partition that is read. Like `index_columns`, they are features only if
    #: a trained model has them, but a Dataset stores them as ordinary columns.
    constant_keys: frozenset[str] = frozenset()

    def count_columns(self) -> int:
        """Return the number of columns that are matched by position."""
        return len(self.names) - len(self.constant_keys)


def inspect_input(X: Any, options: ReadOptions) -> tuple[Any, InputHeader]:
    """Return `X` as a table, matrix, Dask collection, Dataset or paths, with its `InputHeader`.

    An input in memory whose conversion would copy many values is returned as `DeferredRows`. Any
    input but files is returned with `options.filters` applied; the file readers apply it later.
    """
    if is_in_memory(X):
        X = filter_input(defer_conversion(X), options)
        if isinstance(X, DeferredRows):
            return X, replace(_make_in_memory_header(X.first_row), n_rows=len(X))
        return X, _make_in_memory_header(X)
    if is_stream_input(X):
        X = filter_input(ArrowStream.from_input(X), options)
        return X, replace(_make_in_memory_header(X.empty_table), n_rows=None)
    if is_dask(X):
        from dtrees.data.dask_collections import make_empty_partition, merge_column_chunks

        X = filter_input(merge_column_chunks(X), options)
        return X, replace(_make_in_memory_header(make_empty_partition(X)), n_rows=None)
    X = open_filtered_dataset(X, options)
    if is_dataset(X):
        return X, _parse_source_metadata(X.schema.names, X.source_metadata)
    # Imported lazily, because `discovery` imports every file reader.
    from dtrees_storage.sources.discovery import describe_source

    return X, make_file_header(describe_source(X, options), options)


def make_file_header(description: SourceDescription, options: ReadOptions) -> InputHeader:
    declared_columns = find_columns(options.column_types, description.names).values()
    header = InputHeader(
        description.names,
        is_positional=description.is_positional,
        stored_types={field.name: field.type for field in description.stored_schema or ()},
        is_sparse=description.is_sparse,
        index_range=description.index_range,
        constant_keys=frozenset(filter(description.enclosing_keys.get, description.enclosing_keys)),
        csv_columns=frozenset(description.names if description.is_csv else ()).difference(
            declared_columns
        ),
    )
    return (
        _add_schema_metadata(header, description.stored_schema)
        if description.stored_schema
        else header
    )


def make_source_metadata(
    header: InputHeader,
    names: Sequence[str],
    options: ReadOptions,
    category_orders: Mapping[str, Sequence[str]],
) -> dict[str, Any]:
    """Return the properties of `header` to store as JSON in a Dataset with the columns `names`."""
    header_name_by_name = find_columns(names, header.names)

    def select_names(subset: Collection[str]) -> list[str]:
        return [name for name, header_name in header_name_by_name.items() if header_name in subset]

    frequencies = header.period_frequencies
    metadata = {
        "categorical": select_names(header.categorical),
        "category_orders": category_orders,
        "index_columns": select_names(header.index_columns),
        "csv_columns": select_names(header.csv_columns),
        "period_frequencies": {
            name: frequencies[header_name_by_name[name]] for name in select_names(frequencies)
        },
        "is_sparse": header.is_sparse,
        "read_options": get_value_options(inherit_value_options(options, header.value_options)),
    }
    return {key: value for key, value in metadata.items() if value}


def _parse_source_metadata(names: Sequence[str], metadata: Mapping[str, Any]) -> InputHeader:
    """Rebuild the header of a Dataset from the result of `make_source_metadata`."""
    return InputHeader(
        names,
        categorical=frozenset(metadata.get("categorical", ())),
        index_columns=frozenset(metadata.get("index_columns", ())),
        csv_columns=frozenset(metadata.get("csv_columns", ())),
        period_frequencies=metadata.get("period_frequencies", {}),
        is_sparse=metadata.get("is_sparse", False),
        value_options=metadata.get("read_options", {}),
    )


def open_filtered_dataset(data: Any, options: ReadOptions) -> Any:
    """Return a Dataset, or the one at a path, as a view of the rows that pass `options.filters`.

    Any other `data` is returned unchanged.
    """
    data = open_if_dataset(data, options.storage_options)
    return (
        data.filter(options.filters) if options.filters is not None and is_dataset(data) else data
    )


def open_if_dataset(data: Any, storage_options: Mapping[str, Any] | None) -> Any:
    """Open `data` if it is the path of a Dataset, and otherwise return it unchanged."""
    if not is_path_like(data):
        return data
    first_path = data[0] if isinstance(data, list | tuple) else data
    if os.path.isfile(first_path):  # noqa: PTH113 - `first_path` may be a URL.
        return data
    from dtrees_storage.dataset import dataset

    is_dataset_root = dataset.is_dataset(first_path, storage_options)
    return dataset.open_dataset(data, storage_options) if is_dataset_root else data


def _make_in_memory_header(data: Any) -> InputHeader:
    n_rows, n_columns = data.shape
    if is_matrix(data):
        return InputHeader(
            PositionalNames(range(n_columns)),
            has_names=False,
            is_matrix=True,
            n_rows=n_rows,
            is_positional=True,
            is_sparse=is_sparse(data),
        )
    if isinstance(data, pa.Table):
        return _add_schema_metadata(InputHeader(data.column_names, n_rows=n_rows), data.schema)
    if not is_pandas(data):
        # A Polars frame needs no `categorical` set, because its categories are always strings.
        return InputHeader(data.columns, n_rows=n_rows)
    column_labels = list(data.columns)
    has_names = any(isinstance(label, str) for label in column_labels)
    names = list(map(str, column_labels))
    categorical, frequencies = set(), {}
    for name, dtype in zip(names, data.dtypes, strict=True):
        if hasattr(dtype, "categories"):
            categorical.add(name)
            dtype = dtype.categories.dtype
        if hasattr(dtype, "freq"):
            frequencies[name] = dtype.name.removeprefix("period[").removesuffix("]")
    return InputHeader(
        names,
        has_names=has_names,
        n_rows=n_rows,
        categorical=frozenset(categorical),
        is_positional=not has_names and names == list(map(str, range(n_columns))),
        period_frequencies=frequencies,
    )


def _add_schema_metadata(header: InputHeader, schema: pa.Schema) -> InputHeader:
    return replace(
        header,
        categorical=find_categorical_columns(schema),
        index_columns=find_index_columns(schema),
        period_frequencies=find_period_frequencies(schema),
    )
