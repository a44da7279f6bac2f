"""Apply `ReadOptions.filters` to frames, streams and Dask collections."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.data.deferred_rows import DeferredRows, get_first_rows
from dtrees.data.filter_literals import check_frame_filter
from dtrees.data.matrix import is_dask, is_matrix, is_pandas
from dtrees.data.streams import ArrowStream
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import find_columns
from dtrees_storage.sources.table_filter import TableFilter, filter_rows


def filter_input(X: Any, options: ReadOptions) -> Any:
    """Return the matching rows of a frame, a stream or a Dask collection.

    Only a frame is evaluated now, and its matching rows are copied.
    """
    if options.filters is None or isinstance(X, _FilteredStream):
        return X
    if isinstance(X, ArrowStream):
        table_filter = TableFilter(options)
        table_filter.check_schema(X.empty_table)
        arguments: dict[str, Any] = {item.name: getattr(X, item.name) for item in fields(X)}
        arguments |= {"_partitions": None, "options": options}
        return _FilteredStream(**arguments, table_filter=table_filter)
    if is_dask(X):
        return _filter_dask_collection(X, TableFilter(options))
    return take_matching_rows(X, compute_row_mask(X, options))


def compute_row_mask(X: Any, options: ReadOptions) -> np.ndarray:
    """Return whether each row of the in-memory input `X` passes `options.filters`."""
    _reject_matrix(get_first_rows(X))
    data = X.convert_all() if isinstance(X, DeferredRows) else X
    if is_pandas(data) and options.filters is not None:
        check_frame_filter(data, options.filters)
    return TableFilter(options).compute_mask(data)


def take_matching_rows(data: Any, mask: np.ndarray) -> Any:
    """Return the rows of a pandas, Polars or Arrow table for which `mask` is true."""
    if mask.all():
        return data
    data = data.convert_all() if isinstance(data, DeferredRows) else data
    if isinstance(data, pa.Table):
        return filter_rows(data, mask)
    return data.iloc[mask] if is_pandas(data) else data.filter(mask)


def check_filter_matches(n_rows: int, options: ReadOptions) -> None:
    """Raise ValueError if an input that requires rows has none after `options.filters`."""
    if options.filters is not None and not n_rows:
        raise ValueError("No row matches filters. Check its values against those of the data.")


def _reject_matrix(data: object) -> None:
    if is_matrix(data):
        raise ValueError(
            "filters refers to columns by name, but X is an array. Pass a table, or select the "
            "rows with X[mask] and omit filters."
        )


def _filter_dask_collection(X: Any, table_filter: TableFilter) -> Any:
    from dtrees.data.dask_collections import make_empty_partition, project_columns

    empty_partition = make_empty_partition(X)
    _reject_matrix(empty_partition)
    table_filter.compute_mask(empty_partition)  # Raises now for an unknown column.
    names = find_columns(table_filter.columns, list(map(str, X.columns))).values()
    # With a separate mask, Dask can still skip the columns that are not selected later.
    mask = project_columns(X, list(names)).map_partitions(
        _compute_partition_mask, table_filter, meta=(None, bool)
    )
    return X[mask]


def _compute_partition_mask(partition: Any, table_filter: TableFilter) -> Any:
    import pandas as pd

    return pd.Series(table_filter.compute_mask(partition), partition.index)


@dataclass(eq=False)
class _FilteredStream(ArrowStream):
    """A stream whose rows are filtered before they are copied to scratch."""

    table_filter: TableFilter = field(kw_only=True)

    def collect_batches(self, columns: Sequence[str], batch_bytes: int) -> Iterator[pa.RecordBatch]:
        names = self.empty_table.column_names
        selected_names = set(find_columns(columns, names).values())
        filter_names = find_columns(self.table_filter.columns, names).values()
        for batch in super().collect_batches([*selected_names, *filter_names], batch_bytes):
            selected = batch.select([name for name in batch.schema.names if name in selected_names])
            if len(matching_rows := filter_rows(selected, self.table_filter.compute_mask(batch))):
                yield matching_rows
