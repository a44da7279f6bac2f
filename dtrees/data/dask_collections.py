"""Convert Dask arrays and DataFrames to lists of delayed row partitions, and align them."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import dask
import numpy as np
import pyarrow as pa
from dask.delayed import Delayed

from dtrees.data.blocks import MetadataColumn
from dtrees.data.matrix import is_pandas, to_table_or_matrix
from dtrees.data.metadata_columns import ARGUMENT_NAMES, to_metadata_table
from dtrees_storage.sources.options import ColumnType
from dtrees_storage.sources.tables import make_default_names

if TYPE_CHECKING:
    from distributed import Client


def is_dask_frame(collection: object) -> bool:
    """Return whether `collection` is a Dask DataFrame or Series."""
    return hasattr(type(collection), "map_partitions")


def merge_column_chunks(X: Any) -> Any:
    """Check that `X` is a Dask DataFrame or array, and rechunk an array to one column chunk."""
    if not is_dask_frame(X) and not hasattr(X, "rechunk"):
        raise ValueError(f"Dask input must be an array or a DataFrame, not {type(X).__name__}.")
    if is_dask_frame(X) or X.ndim != 2:
        return X
    if math.isnan(X.shape[1]):
        raise ValueError(
            "The Dask array has an unknown column count. Call compute_chunk_sizes() on it first."
        )
    if X.numblocks[1] == 1:
        return X
    # If each chunk spans many rows, merging the column chunks without also splitting the rows could
    # put the whole array in one partition.
    can_split_rows = get_known_row_counts(X) is not None and not X.dtype.hasobject
    max_bytes = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
    is_too_large = can_split_rows and X.chunksize[0] * X.shape[1] * X.itemsize > max_bytes
    return X.rechunk({0: "auto", 1: -1} if is_too_large else {1: -1}, method="tasks")


def make_empty_partition(X: Any) -> Any:
    """Return a table or matrix with the columns of `X` and no rows."""
    if is_dask_frame(X):
        from dask.dataframe.utils import make_meta

        return to_table_or_matrix(make_meta(X))
    return to_table_or_matrix(np.empty((0, *X.shape[1:]), X.dtype))


def project_columns(X: Any, columns: Sequence[str]) -> Any:
    """Select `columns` of a DataFrame, so that Dask need not read the others."""
    if not is_dask_frame(X):
        return X
    selected = set(columns)
    labels = [label for label in X.columns if str(label) in selected]
    return X if len(labels) == len(X.columns) else X[labels]


def get_text_column_types(X: Any) -> dict[str, ColumnType]:
    """Map each string column to "text", which cannot be inferred from an all-null partition."""
    dtypes = X.dtypes.items() if is_dask_frame(X) else ()
    return {str(name): "text" for name, dtype in dtypes if dtype.name in ("str", "string")}


def list_object_columns(X: Any) -> list[str]:
    """Return the names of the columns whose type must be inferred from their values."""
    if is_dask_frame(X):
        return [str(name) for name, dtype in X.dtypes.items() if dtype.name == "object"]
    return make_default_names(X.shape[1]) if X.dtype.kind in "OUS" else []


def to_delayed_partitions(collection: Any) -> list[Delayed]:
    if is_dask_frame(collection):
        return collection.to_delayed()
    # If the graphs of X and y were optimized separately, each would recompute their shared upstream
    # tasks, and random tasks would give X and y different values.
    return list(merge_column_chunks(collection).to_delayed(optimize_graph=False).ravel())


def get_known_row_counts(collection: Any) -> list[int] | None:
    """Return the row count of each partition, or None if that requires computing them."""
    if is_dask_frame(collection) or math.isnan(collection.shape[0]):
        return None
    return [int(row_count) for row_count in collection.chunks[0]]


def partition_co_aligned(
    X: Any, metadata_values: Mapping[MetadataColumn, Any]
) -> tuple[list[Delayed], dict[MetadataColumn, list[Delayed]]]:
    """Partition `X` and the metadata columns that derive from the same DataFrame, in one graph.

    In separate graphs, Dask could partition `X` and a metadata column differently, and would run a
    shared shuffle once per graph, with a different row order each time.
    """
    co_aligned = {
        metadata_kind: values
        for metadata_kind, values in metadata_values.items()
        if are_co_aligned(X, values)
    }
    if not co_aligned:
        return to_delayed_partitions(X), {}
    from dask.dataframe.utils import make_meta

    partition_tuples = X.map_partitions(
        _make_tuple, *co_aligned.values(), meta=make_meta(X), enforce_metadata=False
    ).to_delayed()
    columns = {
        metadata_kind: [partition[index] for partition in partition_tuples]
        for index, metadata_kind in enumerate(co_aligned, 1)
    }
    return [partition[0] for partition in partition_tuples], columns


def align_by_index(
    metadata_kind: MetadataColumn, X: Any, values: Any, client: Client | None
) -> Any:
    """Reorder `values` like `X`, if both have an index. At least one must be a Dask collection.

    Dask may reorder rows: `from_pandas`, for example, sorts by the index. If `X` and `values` have
    the same index labels in different orders, rows are therefore paired by label, or ValueError is
    raised if the pairing is ambiguous or both are Dask collections. In all other cases, rows are
    paired by position.
    """
    have_indexes = all(is_dask_frame(data) or is_pandas(data) for data in (X, values))
    if not have_indexes or are_co_aligned(X, values):
        return values
    scheduler, argument_name = client or "synchronous", ARGUMENT_NAMES[metadata_kind]
    suggestion = f"Make {argument_name} a column of X and pass its name"
    if is_dask_frame(X) and is_dask_frame(values):
        X_hash, values_hash = _hash_index(X, scheduler), _hash_index(values, scheduler)
        if X_hash.labels == values_hash.labels and X_hash.order != values_hash.order:
            raise ValueError(
                f"X and {argument_name} have the same index in different orders. {suggestion}."
            )
        return values
    index = X.index.compute(scheduler=scheduler) if is_dask_frame(X) else X.index
    values = values.compute(scheduler=scheduler) if is_dask_frame(values) else values
    if index.equals(values.index) or len(index) != len(values):
        return values
    if not (index.isin(values.index).all() and values.index.isin(index).all()):
        return values
    # The index 0..n-1 is ambiguous: it may result from sorting the rows by their labels, or from
    # `reset_index`, which discards the labels.
    has_default_index = any(
        np.array_equal(labels, range(len(index))) for labels in (index, values.index)
    )
    if has_default_index or not values.index.is_unique:
        raise ValueError(
            f"X and {argument_name} have the same index labels in different orders, so their rows "
            f"could be paired by label or by position. {suggestion}, or pass "
            f"{argument_name}.to_numpy() in the row order of X."
        )
    if not is_dask_frame(X):
        return values.loc[index]
    # Look up the labels in each partition's task, because a shuffle may order the rows differently
    # in each computation.
    delayed_values = dask.delayed(values, traverse=False)
    return X.map_partitions(_take_by_index, delayed_values, meta=values[:0], enforce_metadata=False)


def repartition_column(
    metadata_kind: MetadataColumn,
    partitions: Sequence[Delayed],
    row_counts: Sequence[int],
    target_counts: Sequence[int],
) -> list[Delayed]:
    """Repartition a metadata column from lengths `row_counts` to lengths `target_counts`."""
    if list(row_counts) == list(target_counts):
        return list(partitions)
    offsets = [0, *itertools.accumulate(row_counts)]
    new_partitions = []
    for start, stop in itertools.pairwise([0, *itertools.accumulate(target_counts)]):
        first_index = min(bisect.bisect_right(offsets, start), len(partitions)) - 1
        stop_index = max(first_index + 1, bisect.bisect_left(offsets, stop))
        offset, source_partitions = start - offsets[first_index], partitions[first_index:stop_index]
        take_range = dask.delayed(_take_row_range, name="dtrees-align")
        new_partitions.append(take_range(metadata_kind, offset, stop - start, *source_partitions))
    return new_partitions


class _IndexHash(NamedTuple):
    #: The row count, and a hash of the labels that is independent of their order.
    labels: tuple[int, int]
    #: A hash of the labels weighted by position.
    order: int


def _hash_index(frame: Any, scheduler: Client | str) -> _IndexHash:
    tasks = [dask.delayed(_hash_labels)(labels) for labels in frame.index.to_delayed()]
    labels_hash = order_hash = offset = 0
    for row_count, hash_sum, weighted_hash_sum in dask.compute(*tasks, scheduler=scheduler):
        labels_hash += hash_sum
        order_hash += weighted_hash_sum + offset * hash_sum
        offset += row_count
    return _IndexHash((offset, labels_hash % 2**64), order_hash % 2**64)


def _hash_labels(index: Any) -> tuple[int, int, int]:
    """Return the length of `index`, the sum of its hashes, and their sum weighted by position."""
    from pandas.util import hash_pandas_object

    hashes = hash_pandas_object(index).to_numpy()
    return len(index), int(hashes.sum()), int(hashes @ np.arange(len(index), dtype=np.uint64))


def _take_by_index(partition: Any, values: Any) -> Any:
    return values.loc[partition.index]


def are_co_aligned(X: object, values: object) -> bool:
    if not (is_dask_frame(X) and is_dask_frame(values)):
        return False
    # Imported lazily, because `dask_compat` imports `distributed`.
    from dtrees_cluster import dask_compat

    return dask_compat.are_co_aligned(X, values)


def _make_tuple(*partitions: Any) -> tuple[Any, ...]:
    return partitions


def _take_row_range(
    metadata_kind: MetadataColumn, offset: int, n_rows: int, *partitions: Any
) -> pa.Table:
    non_empty = [partition for partition in partitions if len(partition)] or partitions[:1]
    tables = [to_metadata_table(metadata_kind, partition) for partition in non_empty]
    table = pa.concat_tables(tables, promote_options="permissive")
    # `take` copies the rows. A slice would keep the buffers of all `partitions` in memory.
    return table.take(np.arange(offset, offset + n_rows))
