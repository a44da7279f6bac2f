"""Run the tasks of an ingest, or of a change to a Dataset, on a `TaskExecutor`."""

import contextlib
import functools
import secrets
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from dtrees.data.column_selection import ColumnSelection
from dtrees.data.dataset_blocks import locate_partitions
from dtrees.data.matrix import (
    is_dask,
    is_numeric_matrix,
    to_table_or_matrix,
)
from dtrees.data.task_executor import (
    DataLostError,
    TaskExecutor,
    TaskSpec,
    recompute_outputs,
    retry_on_data_loss,
)
from dtrees_storage.dataset.ingest import (
    IngestPlan,
    find_incomplete_blocks,
    write_partition,
)
from dtrees_storage.dataset.manifest import PartitionResult
from dtrees_storage.dataset.roots import LocalRoot
from dtrees_storage.dataset.workers import Task
from dtrees_storage.sources.schema import (
    find_promotions,
    get_canonical_type,
    get_observed_type,
)
from dtrees_storage.sources.source import Partition, SchemaPromotionError, TablePartition
from dtrees_storage.sources.tables import to_arrow

_ABORT_TIMEOUT_SECONDS = 10

# `_writer_counts` is the number of running write tasks of each ingest in this process, and
# `_aborted_tokens` lists the aborted ingests. Both identify an ingest by its token.
_writers_changed = threading.Condition()
_writer_counts: Counter[str] = Counter()
_aborted_tokens: deque[str] = deque(maxlen=1000)


class DaskPartition:
    """A `Partition` of a Dask collection.

    This is not a dataclass, because Dask traverses the fields of dataclass arguments.
    """

    # The actual size is unknown, so assume Dask's recommended partition size. The estimate affects
    # only the default `n_shards` and the memory that is reserved for each reader.
    n_bytes = 100 * 2**20

    def __init__(self, data: Any, name: str, selection: ColumnSelection) -> None:
        #: A `Delayed`, or its computed value inside a task.
        self.data = data
        self.name = name
        self.selection = selection

    def iter_batches(self, schema: pa.Schema, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        data = self.data.compute() if is_dask(self.data) else self.data
        table = convert_partition(data, self.selection)
        schema_types = {field.name: get_observed_type(field) for field in schema}
        partition_types = (
            (name, get_canonical_type(name, table[name].type))
            for name in schema_types
            if table[name].null_count < len(table)
        )
        if promotions := find_promotions(schema_types, partition_types):
            raise SchemaPromotionError(pa.schema(promotions))
        yield from TablePartition(table, self.name).iter_batches(schema, batch_bytes)


def convert_partition(data: Any, selection: ColumnSelection) -> pa.Table:
    data = to_table_or_matrix(data)
    if is_numeric_matrix(data):
        data = to_arrow(data, columns=selection.feature_columns)
    return selection.extract_features(selection.convert_input(data))


def _raise_merged_promotions(schemas: Iterable[pa.Schema]) -> None:
    """Raise one `SchemaPromotionError` with the types that all of `schemas` require, if any."""
    types: dict[str, pa.DataType] = defaultdict(pa.null)
    for schema in schemas:
        types |= find_promotions(types, zip(schema.names, schema.types, strict=True))
    if types:
        raise SchemaPromotionError(pa.schema(types))


def write_partitions(
    executor: TaskExecutor, plan: IngestPlan, partitions: Sequence[Partition]
) -> list[PartitionResult]:
    """Write `partitions` as tasks. On return, the client or a live worker can read every block."""
    token, workers_by_partition = secrets.token_hex(16), locate_partitions(partitions, executor)
    run_write_task = functools.partial(_run_write_task, token, plan)
    tasks = [
        _make_write_task(
            functools.partial(run_write_task, index), partition, workers_by_partition.get(index)
        )
        for index, partition in enumerate(partitions)
    ]

    def recover_lost_partitions(_n_failures: int) -> None:
        if lost_indices := _find_lost_partitions(executor, plan, results):
            recompute_outputs(
                {index: results[index] for index in lost_indices},
                lambda indices: executor.run_tasks("ingest", [tasks[index] for index in indices]),
                lambda index: partitions[index].name,
            )
            # Another worker may have been lost during the recomputation, so raise to make
            # `retry_on_data_loss` repeat the check.
            raise DataLostError(
                f"The last attempt lost the partitions {lost_indices}. To prevent this, pass roots "
                "that are on shared storage."
            )

    with _stop_writers_on_error(executor, token):
        results = executor.run_tasks("ingest", tasks)
        errors = [result for result in results if isinstance(result, SchemaPromotionError)]
        _raise_merged_promotions(error.schema for error in errors)
        retry_on_data_loss("Ingest", recover_lost_partitions)
    return results


type _WriteFunction = Callable[[Partition], PartitionResult | SchemaPromotionError]


def _make_write_task(
    write_function: _WriteFunction, partition: Partition, workers: frozenset[str] | None
) -> TaskSpec:
    """Return the task that writes `partition`.

    The partition's table or `Delayed` is a separate task argument, so that the executor scatters
    the table or Dask computes the `Delayed`.
    """
    make_partition: Callable[[Any], Partition]
    if isinstance(partition, TablePartition):
        make_partition = functools.partial(TablePartition, name=partition.name)
        data = partition.table
    elif isinstance(partition, DaskPartition):
        make_partition = functools.partial(
            DaskPartition, name=partition.name, selection=partition.selection
        )
        data = partition.data
    else:
        return TaskSpec(functools.partial(write_function, partition), workers=workers)
    return TaskSpec(
        functools.partial(_make_and_write_partition, write_function, make_partition), [data]
    )


def _make_and_write_partition(
    write_function: _WriteFunction, make_partition: Callable[[Any], Partition], data: Any
) -> PartitionResult | SchemaPromotionError:
    return write_function(make_partition(data))


def _run_write_task(
    token: str, plan: IngestPlan, index: int, partition: Partition
) -> PartitionResult | SchemaPromotionError:
    try:
        with _register_writer(token):
            return write_partition(plan, index, partition, lambda: token in _aborted_tokens)
    except SchemaPromotionError as error:
        # Return the error instead of raising it, so that one restart of the ingest applies the type
        # promotions of all partitions.
        return error


@contextlib.contextmanager
def _register_writer(token: str) -> Iterator[None]:
    with _writers_changed:
        _writer_counts[token] += 1
    try:
        yield
    finally:
        with _writers_changed:
            _writer_counts[token] -= 1
            if not _writer_counts[token]:
                del _writer_counts[token]
            _writers_changed.notify_all()


@contextlib.contextmanager
def _stop_writers_on_error(executor: TaskExecutor, token: str) -> Iterator[None]:
    """After an error, stop the tasks of `token`, so that the transaction can remove their files."""
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError, RuntimeError):  # The cluster itself may have failed.
            executor.run_on_workers(_stop_writers, token)
        raise


def _stop_writers(token: str) -> None:
    """Stop this process's write tasks, which Dask cannot interrupt."""
    with _writers_changed:
        _aborted_tokens.append(token)
        _writers_changed.wait_for(lambda: token not in _writer_counts, _ABORT_TIMEOUT_SECONDS)


def _find_lost_partitions(
    executor: TaskExecutor, plan: IngestPlan, results: Sequence[PartitionResult]
) -> list[int]:
    """Return the indices of partitions with incomplete files on the client and on all workers."""
    if not (incomplete := _find_incomplete_partitions(plan, results)):
        return []
    incomplete_by_worker = executor.run_on_workers(_find_incomplete_partitions, plan, results)
    return sorted(incomplete.intersection(*incomplete_by_worker.values()))


def _find_incomplete_partitions(plan: IngestPlan, results: Sequence[PartitionResult]) -> set[int]:
    local_roots = [root for root in plan.roots if isinstance(root, LocalRoot)]
    return {block.part for block in find_incomplete_blocks(plan, results, local_roots)}


class ExecutorWorkers:
    """The storage package's `Workers`, on a `TaskExecutor`."""

    def __init__(self, executor: TaskExecutor) -> None:
        self._executor = executor

    def run_tasks(self, phase: str, tasks: Sequence[Task]) -> list[Any]:
        token = secrets.token_hex(16)
        specs = [
            TaskSpec(functools.partial(_run_block_task, token, function), arguments, workers)
            for function, arguments, workers in tasks
        ]
        with _stop_writers_on_error(self._executor, token):
            return self._executor.run_tasks(phase, specs)

    def broadcast[Result](self, function: Callable[[], Result]) -> dict[str, Result]:
        return self._executor.run_on_workers(function)


def _run_block_task(token: str, function: Callable[..., Any], *arguments: Any) -> Any:
    with _register_writer(token):
        if token in _aborted_tokens:
            raise InterruptedError("The write was aborted.")
        return function(*arguments)
