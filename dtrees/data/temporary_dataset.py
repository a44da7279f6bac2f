"""A `Dataset` copy of any input that lasts for one call, so that views can divide its rows."""

import contextlib
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import pyarrow as pa

from dtrees.data import dask_collections
from dtrees.data.blocks import MetadataColumn
from dtrees.data.deferred_rows import DeferredRows
from dtrees.data.ingest import Dataset, ingest
from dtrees.data.matrix import (
    InputData,
    convert_array_to_table,
    is_dask,
    is_in_memory,
    is_matrix,
    is_numeric_matrix,
    is_pandas,
    is_polars_frame,
    is_sparse,
    to_table_or_matrix,
)
from dtrees.data.metadata_columns import (
    ARGUMENT_NAMES,
    check_length,
    to_metadata_table,
    validate_metadata_values,
)
from dtrees.data.partitions import Resources
from dtrees.data.task_executor import TaskExecutor
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.tables import make_default_names, to_arrow
from dtrees_storage.temporary import ScratchDirectories


class _TemporaryDataset(Dataset):
    is_temporary = True


@contextlib.contextmanager
def open_temporary_dataset(
    data: InputData, drop: Sequence[str], options: ReadOptions, resources: Resources
) -> Iterator[Dataset]:
    """Ingest `data` into the scratch directories. On exit, delete the files on every host."""
    with contextlib.ExitStack() as stack:
        directories = stack.enter_context(ScratchDirectories(resources.scratch)).directories
        if resources.client is not None:
            stack.callback(
                _remove_on_workers, resources.make_executor(), list(map(str, directories))
            )
        dataset = ingest(
            data,
            [directory / "dataset" for directory in directories],
            drop=drop,
            client=resources.client,
            memory_budget=resources.memory_budget,
            n_jobs=resources.n_threads,
            **{field.name: getattr(options, field.name) for field in fields(options)},
        )
        yield _TemporaryDataset(dataset.snapshot)


def _remove_on_workers(executor: TaskExecutor, directories: Sequence[str]) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # The cluster may have failed.
        executor.run_on_workers(_remove_directories, directories)


def _remove_directories(directories: Sequence[str]) -> None:
    """Delete the directories that a worker created, because it does not share the client's disk."""
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)


def attach_columns(
    data: InputData, values_by_kind: Mapping[MetadataColumn, Any]
) -> tuple[InputData, dict[MetadataColumn, list[str]]]:
    """Return `data` as a table with the values as further columns, and their names by kind.

    `data` is not modified.
    """
    if is_in_memory(data):
        data = _to_table(to_table_or_matrix(data))
    elif is_dask(data) and values_by_kind:
        data = dask_collections.merge_column_chunks(data)
    names_by_kind: dict[MetadataColumn, list[str]] = {}
    columns_by_name: dict[str, Any] = {}
    for metadata_kind, values in values_by_kind.items():
        split_columns = _split_in_memory_values if is_in_memory(data) else _split_dask_values
        columns = split_columns(data, metadata_kind, values)
        names = [f"<{ARGUMENT_NAMES[metadata_kind]} {index}>" for index in range(len(columns))]
        names_by_kind[metadata_kind] = names
        columns_by_name |= dict(zip(names, columns, strict=True))
    return _append_columns(data, columns_by_name) if columns_by_name else data, names_by_kind


def _to_table(data: Any) -> Any:
    if is_sparse(data):
        raise ValueError(
            "data is a sparse matrix, and a Dataset would store every zero. Use scikit-learn's "
            "cross_validate, which keeps it sparse, or convert it with toarray()."
        )
    if is_numeric_matrix(data):
        return to_arrow(data)
    return convert_array_to_table(data, range(data.shape[1]), {}) if is_matrix(data) else data


def _split_in_memory_values(data: Any, metadata_kind: MetadataColumn, values: Any) -> list[Any]:
    table = validate_metadata_values(metadata_kind, values)
    if is_dask(table):
        table = to_metadata_table(metadata_kind, table.compute())
    elif isinstance(table, DeferredRows):
        table = table.convert_all()
    check_length(metadata_kind, len(table), data.shape[0])
    return table.columns


def _split_dask_values(data: Any, metadata_kind: MetadataColumn, values: Any) -> list[Any]:
    """Return each column of `values` as a Dask collection with the partitions of `data`."""
    if dask_collections.are_co_aligned(data, values):
        return [values] if values.ndim == 1 else [values[name] for name in values.columns]
    is_array = is_dask(data) and not dask_collections.is_dask_frame(data)
    if not is_array or dask_collections.is_dask_frame(values):
        raise ValueError(
            f"{ARGUMENT_NAMES[metadata_kind]} cannot be matched with the rows of data. Make it a "
            "column of data, and pass its name."
        )
    import dask.array

    array = dask.array.asarray(values)
    row_counts = dask_collections.get_known_row_counts(data)
    if not row_counts or not dask_collections.get_known_row_counts(array):
        raise ValueError(
            f"data or {ARGUMENT_NAMES[metadata_kind]} has unknown chunk sizes. Call "
            "compute_chunk_sizes() on it first."
        )
    check_length(metadata_kind, len(array), len(data))
    array = array.rechunk({0: tuple(row_counts)})
    return [array] if array.ndim == 1 else list(array.T)


def _append_columns(data: Any, columns: Mapping[str, Any]) -> Any:
    if is_dask(data):
        import dask.dataframe

        if not dask_collections.is_dask_frame(data):
            data = dask.dataframe.from_dask_array(data, make_default_names(data.shape[1]))
        return data.assign(**columns)
    if is_pandas(data):
        wrap_column = sys.modules["pandas"].arrays.ArrowExtensionArray
        return data.assign(**{name: wrap_column(column) for name, column in columns.items()})
    if is_polars_frame(data):
        return data.hstack(sys.modules["polars"].from_arrow(pa.table(columns)))
    for name, column in columns.items():
        data = data.append_column(name, column)
    return data
