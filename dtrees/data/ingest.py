"""The public `ingest`, `open_dataset` and `Dataset`, which add Dask support to `dtrees_storage`.

The storage package plans and commits a write. This module opens any input as a source, and chooses
between threads and Dask workers.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import pyarrow as pa

from dtrees.data.category_orders import read_category_orders
from dtrees.data.column_selection import ColumnSelection
from dtrees.data.dask_collections import (
    get_text_column_types,
    list_object_columns,
    make_empty_partition,
    project_columns,
    to_delayed_partitions,
)
from dtrees.data.dataset_blocks import make_dataset_source, resolve_filters, select_block_mapper
from dtrees.data.filter_literals import prepare_dataset_filter
from dtrees.data.header import (
    InputHeader,
    inherit_value_options,
    inspect_input,
    make_file_header,
    make_source_metadata,
    open_filtered_dataset,
)
from dtrees.data.ingest_tasks import (
    DaskPartition,
    ExecutorWorkers,
    convert_partition,
    write_partitions,
)
from dtrees.data.matrix import (
    ClientLike,
    InputData,
    is_dask,
    is_dataset,
    is_pandas,
    resolve_client,
)
from dtrees.data.partitions import Resources
from dtrees.data.source_metadata import (
    check_omitted_columns,
    describe_omitted_columns,
    extend_source_metadata,
    list_undescribed_columns,
    prune_category_orders,
)
from dtrees.data.streams import is_lazy_frame
from dtrees_storage.dataset import dataset as storage
from dtrees_storage.dataset.block_reader import DatasetBlock
from dtrees_storage.dataset.changes import append_rows, compact_blocks, delete_rows
from dtrees_storage.dataset.ingest import (
    IngestOptions,
    ingest_source,
    make_ingest_options,
)
from dtrees_storage.dataset.roots import Location
from dtrees_storage.dataset.row_filters import PredicateFilter
from dtrees_storage.dataset.transaction import Snapshot
from dtrees_storage.filters import Filter
from dtrees_storage.resources import parse_bytes, resolve_budget
from dtrees_storage.sources.arrow_scans import open_scan_reader
from dtrees_storage.sources.discovery import open_source
from dtrees_storage.sources.hive import open_appended_source
from dtrees_storage.sources.options import ColumnType, ReadOptions
from dtrees_storage.sources.schema import (
    check_period_frequency,
    get_canonical_type,
    make_field,
    resolve_declared_types,
    select_columns,
)
from dtrees_storage.sources.source import Source
from dtrees_storage.sources.tables import is_arrow_scan

#: LibSVM files that exceed both limits are rejected.
_MAX_SPARSE_COLUMNS, _MAX_DENSIFIED_BYTES = 10_000, 10**9


class Dataset(storage.BaseDataset):  # noqa: D101 - the docstring is copied below.
    __doc__ = storage.BaseDataset.__doc__

    def append(
        self,
        data: InputData,
        *,
        replace: Filter | None = None,
        columns: str | Sequence[str] | None = None,
        drop: str | Sequence[str] = (),
        client: ClientLike = None,
        memory_budget: int | str | None = None,
        n_jobs: int | None = None,
        **read_options: Any,
    ) -> Self:
        """Append rows to the dataset, and optionally delete those that they replace, atomically.

        Column types are promoted if the new rows require it. Views that were created earlier do
        not include the new rows.

        Parameters
        ----------
        data : path, list of paths, table, array, Dask collection or Dataset
            The new rows, in any form that `ingest` accepts. They must have the dataset's columns,
            in any order. Any other column is added to the dataset with a logged warning, and is
            missing in older rows. One that `ingest` excluded is an error unless it is in `columns`.
        replace : pyarrow.compute.Expression or list of tuples, optional
            A filter, as for `filter`. The stored rows that match it are deleted in the same
            commit, as by `delete`. Every new row must match it, so that repeating the call
            duplicates no row. It is an error if `data` is empty and rows would be deleted.
        columns : str or list of str, optional
            The columns of `data` to store. By default, all.
        drop : str or list of str, default=()
            Columns of `data` to omit.
        client : distributed.Client, optional
            The Dask client to run on, as for `ingest`.
        memory_budget : int or str, optional
            The memory limit of each process, as for `ingest`.
        n_jobs : int, optional
            The number of threads when no client is used. By default, all cores.
        **read_options
            Fields of `ReadOptions`. Options that affect values, such as `missing_values`, default
            to the values that were passed to `ingest`.

        Returns
        -------
        Dataset
            This object, which now includes the new rows.
        """
        self._check_not_view("append to")
        replace = None if replace is None else prepare_dataset_filter(self, replace)
        stored_options = self.source_metadata.get("read_options", {})
        options = inherit_value_options(self.make_append_options(**read_options), stored_options)
        data = open_filtered_dataset(data, options)
        client = resolve_client(client, data, *([] if replace is None else [self]))
        ingest_options = _resolve_ingest_options(data, client, memory_budget, n_jobs)
        source = open_appended_source(
            lambda options: _open_input(data, options, columns, drop, ingest_options),
            options,
            self.schema,
        )
        if columns is None:
            check_omitted_columns(self, source.schema.names)
        for name, frequency in self.source_metadata.get("period_frequencies", {}).items():
            actual_frequency = _make_header(data, source, options).period_frequencies.get(name)
            check_period_frequency(name, actual_frequency, frequency)

        def update_metadata(snapshot: Snapshot) -> Mapping[str, Any]:
            latest = Dataset(snapshot)
            if not (names := list_undescribed_columns(latest, source.schema.names)):
                return latest.source_metadata
            header = _make_header(data, source, options)
            orders = read_category_orders(data, header, names, options, client)
            return extend_source_metadata(
                latest, make_source_metadata(header, names, options, orders)
            )

        snapshot = append_rows(source, self.snapshot, ingest_options, replace, update_metadata)
        return self._set_snapshot(snapshot)

    def delete(
        self,
        filters: Filter,
        *,
        client: ClientLike = None,
        memory_budget: int | str | None = None,
        n_jobs: int | None = None,
    ) -> Self:
        """Delete the rows that match a filter, atomically, and remove them from the disks.

        Only the blocks that contain such rows are rewritten. Views and other objects that were
        opened earlier raise an error if they read one of those blocks. The number of deleted rows
        is logged to the ``dtrees`` logger, at level INFO.

        Parameters
        ----------
        filters : pyarrow.compute.Expression or list of tuples
            The rows to delete, as for `filter`. A row for which the filter is null is kept.
        client : distributed.Client, optional
            The Dask client to run on. By default, the active client, if there is one.
        memory_budget : int or str, optional
            The memory limit of each process, as for `ingest`.
        n_jobs : int, optional
            The number of threads when no client is used. By default, all cores.

        Returns
        -------
        Dataset
            This object, without the deleted rows.

        Raises
        ------
        OSError
            If a file with deleted rows cannot be removed. Repeating the call tries again.

        Examples
        --------
        >>> data.delete([("day", "<", "2013-02-01")])  # doctest: +SKIP
        """
        self._check_not_view("delete from")
        filters = prepare_dataset_filter(self, filters)
        options = _resolve_ingest_options(self, client, memory_budget, n_jobs)
        snapshot = delete_rows(
            self.snapshot,
            filters,
            options,
            lambda latest: prune_category_orders(Dataset(latest), filters),
        )
        return self._set_snapshot(snapshot)

    def compact(
        self,
        *,
        client: ClientLike = None,
        memory_budget: int | str | None = None,
        n_jobs: int | None = None,
    ) -> Self:
        """Merge the small blocks that many appends or deletions leave, atomically.

        The rows, their order, their shards, the splits and `identity` do not change. Blocks that
        are more than half full are not rewritten. Views and other objects that were opened earlier
        raise an error if they read a merged block.

        Parameters
        ----------
        client : distributed.Client, optional
            The Dask client to run on. By default, the active client, if there is one.
        memory_budget : int or str, optional
            The memory limit of each process, as for `ingest`. A tight limit gives smaller blocks.
        n_jobs : int, optional
            The number of threads when no client is used. By default, all cores.

        Returns
        -------
        Dataset
            This object.
        """
        self._check_not_view("compact")
        options = _resolve_ingest_options(self, client, memory_budget, n_jobs)
        return self._set_snapshot(compact_blocks(self.snapshot, options))

    def _bind_predicate(self, filters: Filter) -> PredicateFilter:
        return super()._bind_predicate(prepare_dataset_filter(self, filters))

    def _map_blocks[Result](
        self, function: Callable[[DatasetBlock], Result], blocks: Sequence[DatasetBlock]
    ) -> list[Result]:
        return select_block_mapper(self, blocks)(function, blocks)


def ingest(
    data: InputData,
    roots: Location | Sequence[Location],
    *,
    shard_key: str | None = None,
    n_shards: int | None = None,
    overwrite: bool = False,
    columns: str | Sequence[str] | None = None,
    drop: str | Sequence[str] = (),
    client: ClientLike = None,
    memory_budget: int | str | None = None,
    n_jobs: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **read_options: Any,
) -> Dataset:
    """Store data as a `Dataset` of hash-sharded Zarr blocks.

    The commit is atomic: after a failure, no partial dataset is visible.

    Parameters
    ----------
    data : path, list of paths, table, array, Dask collection or Dataset
        The rows to store. A path may be a file, a directory, a glob pattern or a URL.
    roots : path or list of paths
        The directories or URLs to write to, ideally one per disk. Dask workers that share no file
        system each write to these paths on their own disks, and the client writes the manifest.
    shard_key : str, optional
        A column whose hash selects each row's shard, so rows with equal values share a shard.
        By default, a hash of the row's position is used.
    n_shards : int, optional
        The number of shards. By default, one per root, or up to four per root for a large input
        with a `shard_key`.
    overwrite : bool, default=False
        Whether to replace an existing dataset in `roots`.
    columns : str or list of str, optional
        The columns to store. By default, all.
    drop : str or list of str, default=()
        Columns to omit.
    client : distributed.Client, optional
        The Dask client to run on. By default, the active client, unless `data` is in memory.
        Without a client, the ingest runs in this process.
    memory_budget : int or str, optional
        The memory that each process may use, in bytes or as a string such as ``"2GB"``. By default,
        a fraction of the available memory, or of each worker's memory limit.
    n_jobs : int, optional
        The number of threads when no client is used. By default, all cores.
    storage_options : dict, optional
        fsspec options, such as credentials, for the URLs in `data` and `roots`.
    **read_options
        Fields of `ReadOptions`, such as `delimiter`, `column_types` or `filters`.

    Returns
    -------
    Dataset
        The new dataset.

    See Also
    --------
    open_dataset : Open an existing dataset.
    Dataset.append : Add rows to a dataset.

    Examples
    --------
    >>> import tempfile
    >>> import pyarrow as pa
    >>> import dtrees
    >>> table = pa.table({"user": [1, 2, 1], "amount": [9.5, 3.0, 4.25]})
    >>> with tempfile.TemporaryDirectory() as root:
    ...     dataset = dtrees.ingest(table, root, shard_key="user", n_shards=2)
    ...     dataset.n_rows, dataset.n_shards
    (3, 2)
    """
    options = ReadOptions(storage_options=storage_options, **read_options)
    data = open_filtered_dataset(data, options)
    ingest_options = _resolve_ingest_options(data, client, memory_budget, n_jobs)
    source = _open_input(data, options, columns, drop, ingest_options)
    header = _make_header(data, source, options)
    # A DataFrame index that is listed in `columns` is stored as an ordinary column.
    if columns is not None:
        header = dataclasses.replace(header, index_columns=frozenset())
    names = source.schema.names
    category_orders = read_category_orders(data, header, names, options, client)
    snapshot = ingest_source(
        source,
        roots,
        ingest_options,
        shard_key=shard_key,
        n_shards=n_shards,
        overwrite=overwrite,
        storage_options=storage_options,
        source_metadata=make_source_metadata(header, names, options, category_orders)
        | describe_omitted_columns(columns, drop),
    )
    return Dataset(snapshot)


def open_dataset(
    root: Location | Sequence[Location], storage_options: Mapping[str, Any] | None = None
) -> Dataset:
    """Open a dataset that `ingest` wrote.

    Parameters
    ----------
    root : path or list of paths
        Any one of the dataset's roots, or the list of all of them if they have been moved relative
        to each other.
    storage_options : dict, optional
        fsspec options, such as credentials, for roots that are URLs.

    Returns
    -------
    Dataset
        The latest committed state of the dataset.
    """
    return Dataset(storage.open_dataset(root, storage_options).snapshot)


def _resolve_ingest_options(
    data: InputData, client: ClientLike, memory_budget: int | str | None, n_jobs: int | None
) -> IngestOptions:
    local_options = make_ingest_options(memory_budget, n_jobs)
    client = resolve_client(client, data)
    if client is None and not is_dask(data):
        return local_options
    executor = Resources(client, memory_budget, local_options.n_threads).make_executor()
    if is_dataset(data):
        resolve_filters(data, executor)  # Only the workers may be able to read its blocks.
    process_bytes = parse_bytes(memory_budget) if memory_budget else executor.task_budget_bytes
    return IngestOptions(
        functools.partial(write_partitions, executor),
        memory_budget=executor.task_budget_bytes,
        n_threads=1,  # `memory_budget` is the budget of one single-threaded task.
        should_verify_local_blocks=True,
        n_tasks_per_budget=process_bytes // executor.task_budget_bytes,
        workers=None if client is None else ExecutorWorkers(executor),
    )


def _make_header(data: InputData, source: Source, options: ReadOptions) -> InputHeader:
    """Return the header of `data` without converting it again or consuming a stream."""
    if source.description:
        return make_file_header(source.description, options)
    if is_pandas(data) or is_dask(data) or is_dataset(data) or isinstance(data, pa.Table):
        return inspect_input(data, dataclasses.replace(options, filters=None))[1]
    return InputHeader(source.schema.names)


def _open_input(
    data: InputData,
    options: ReadOptions,
    columns: str | Sequence[str] | None,
    drop: str | Sequence[str],
    ingest_options: IngestOptions,
) -> Source:
    columns = [columns] if isinstance(columns, str) else columns
    drop = [drop] if isinstance(drop, str) else drop
    if is_dask(data):
        return _open_dask_collection(data, options, columns, drop)
    if is_dataset(data):
        names = select_columns(data.schema.names, columns, drop).values()
        thread_budget = resolve_budget(ingest_options.memory_budget) // ingest_options.n_threads
        return make_dataset_source(data, list(names), thread_budget)
    if is_lazy_frame(data):
        data = data.collect_batches(lazy=True)  # An Arrow stream.
    elif is_arrow_scan(data):
        data = open_scan_reader(data, options)
    source = open_source(data, options, columns=columns, drop=drop)
    is_sparse = source.description and source.description.is_sparse
    is_wide = len(source.schema) > _MAX_SPARSE_COLUMNS
    if is_sparse and is_wide and source.n_bytes > _MAX_DENSIFIED_BYTES:
        raise ValueError(
            f"A dataset stores every zero, so these {len(source.schema):,} LibSVM columns would "
            f"expand to {source.n_bytes / 1e9:,.0f} GB. Pass the LibSVM files to fit or predict, "
            "which keep them sparse, or select columns with columns=[...]."
        )
    return source


def _open_dask_collection(
    collection: Any, options: ReadOptions, columns: Sequence[str] | None, drop: Sequence[str]
) -> Source:
    """Return a `Source` whose schema is derived from the dtypes of `collection`.

    Reading a partition raises `SchemaPromotionError` if its values need wider types.
    """
    collection, header = inspect_input(collection, options)
    selected_columns = select_columns(header.names, columns, drop)
    source_names = list(selected_columns.values())
    collection = project_columns(collection, source_names)
    identity_mapping = {name: name for name in source_names}
    column_types: Mapping[str, ColumnType] = {
        **get_text_column_types(collection),
        **resolve_declared_types(options.column_types, header.names, identity_mapping),
    }
    selection = ColumnSelection(list(selected_columns), source_names, column_types=column_types)
    untyped_columns = set(list_object_columns(collection)).difference(column_types)
    declared_schema = convert_partition(make_empty_partition(collection), selection).schema
    schema = pa.schema(
        make_field(
            field.name,
            pa.null() if name in untyped_columns else get_canonical_type(name, field.type),
        )
        for field, name in zip(declared_schema, source_names, strict=True)
    )
    partitions = tuple(
        DaskPartition(delayed, f"partition {index}", selection)
        for index, delayed in enumerate(to_delayed_partitions(collection))
    )
    return Source(schema, partitions)
