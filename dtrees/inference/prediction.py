"""Apply a prediction function to any input, and return or write the results.

For in-memory input, this module imports neither Dask nor Zarr.
"""

import collections
import contextlib
import functools
import itertools
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.data.allocator import limit_retained_memory, release_unused_memory
from dtrees.data.block_conversion import plan_block_conversion
from dtrees.data.blocks import MetadataColumn, RowBatch
from dtrees.data.column_selection import ColumnSelection, ExpectedInput, select_input_columns
from dtrees.data.header import inherit_value_options, inspect_input
from dtrees.data.materialization import (
    RecomputableOutputs,
    WriteResult,
    open_temporary_store,
    write_temporary_blocks,
)
from dtrees.data.matrix import (
    InputData,
    is_dask,
    is_in_memory,
    is_sparse,
    resolve_client,
    to_table_or_matrix,
)
from dtrees.data.memory_blocks import unify_schemas
from dtrees.data.memory_planner import OUTPUT_COPIES, compute_block_bytes
from dtrees.data.partitions import (
    PartitionedInput,
    Resources,
    read_chunks,
    run_with_partitions,
)
from dtrees.data.streams import provide_scratch
from dtrees.data.task_executor import TaskExecutor, ThreadExecutor, compute_dask_task_budget
from dtrees.data.validation import find_base_margin_columns
from dtrees.inference.batches import BatchPredictor, concatenate_results
from dtrees.inference.destination import Destination
from dtrees.inference.output_writer import OutputWriter, cast_table
from dtrees.inference.outputs import (
    PredictionFunction,
    convert_offsets,
    get_margins,
    is_base_margin_array,
)
from dtrees.model.features import Feature, InputSchema
from dtrees_storage.resources import resolve_budget
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import match_columns
from dtrees_storage.temporary import ScratchPaths

type OutputColumns = Sequence[Any] | np.ndarray | None

#: A result with more values per row goes through scratch, because a worker cannot hold the results
#: of its partitions within its budget.
_MAX_IN_MEMORY_RESULT_WIDTH = 2
_RELEASE_INTERVAL_BYTES = 2**23
#: Larger blocks are predicted no faster, and leave the other threads idle while the first is read.
_SUFFICIENT_BLOCK_ROWS = 32_768
_DEFAULT_READ_OPTIONS = ReadOptions()
_DEFAULT_RESOURCES = Resources()
_DEFAULT_SCHEMA = InputSchema()


@dataclass(frozen=True)
class ConvertedRows:
    """Rows that `map_rows` has converted to the model's schema, and will not convert again."""

    data: Any


@dataclass(frozen=True)
class RowMapper:
    """Converts any input to a model's schema, and applies a function to the converted rows.

    The function receives a 2-D array, a CSR matrix or an Arrow table with the model's `features`,
    followed by the `base_margin` columns.
    """

    features: Sequence[Feature]
    resources: Resources = _DEFAULT_RESOURCES
    schema: InputSchema = _DEFAULT_SCHEMA
    #: The names of the base margin columns. None selects the columns that `schema` records from
    #: training.
    base_margin: Sequence[str] | None = None
    read_options: ReadOptions | None = None

    def map_rows(
        self, X: InputData, function: Callable[[Any], Any], output_columns: OutputColumns = None
    ) -> Any:
        """Return the result of `function` for each row, in input order.

        If `X` is a Dask collection, the result is lazy. If the result is a Dask DataFrame,
        `output_columns` are its column names.
        """
        if is_dask(X):
            X, selection, _ = self._open_input(X, keep=())
            predictor = BatchPredictor(function, len(self.features), selection)
            task = _DaskPredictionTask(predictor, self.resources.memory_budget)
            return _predict_dask_collection(X, task, output_columns)
        with self._open_results(X, function) as (n_rows, results):
            return concatenate_results(n_rows, results)

    def predict_rows(
        self,
        X: InputData,
        function: PredictionFunction,
        base_margin: object,
        output_columns: OutputColumns = None,
    ) -> Any:
        """Like `map_rows`, but add `base_margin` to the margins if it is an array."""
        if not is_base_margin_array(base_margin):
            return self.map_rows(X, function, output_columns)
        if is_dask(X):
            raise ValueError("With a Dask collection, pass base_margin as the name of a column.")
        ensemble = function.ensemble

        def iter_outputs(batches: Iterable[np.ndarray], offsets: np.ndarray) -> Iterator[Any]:
            for margins in batches:
                yield function.make_output(ensemble, margins + offsets[: len(margins)])
                offsets = offsets[len(margins) :]

        with self._open_results(X, replace(function, make_output=get_margins)) as (n_rows, batches):
            shape = n_rows, ensemble.n_outputs
            offsets = convert_offsets(base_margin, np.broadcast_to(0.0, shape))
            outputs = iter_outputs(batches, np.broadcast_to(offsets, shape))
            return concatenate_results(n_rows, outputs)

    @contextlib.contextmanager
    def open_for_passes(self, X: InputData, n_outputs: int) -> Iterator[tuple[InputData, bool]]:
        """Yield `X` in a form that `map_rows` can read repeatedly, and a flag.

        The flag is true if the budget can hold `n_outputs` margins for all rows between passes.
        """
        X, selection, options = self._open_input(X, keep=())
        budget = resolve_budget(self.resources.memory_budget)
        with provide_scratch(X, self.resources.scratch):
            if is_in_memory(X):
                n_rows = X.shape[0]
                has_base_margin = bool(selection.metadata_columns)
                if not (has_base_margin or plan_block_conversion(X, selection, budget)):
                    data = selection.convert_input(X)
                    is_table = isinstance(data, pa.Table)
                    X = ConvertedRows(selection.extract_features(data) if is_table else data)
            else:
                executor = self._resolve_resources(X).make_input_executor(X, selection)
                count_rows = operator.methodcaller("count_rows", executor)
                with self._prepare_for_reading(X):
                    n_rows = sum(run_with_partitions(X, selection, options, executor, count_rows))
            yield X, n_rows * OUTPUT_COPIES * 8 * n_outputs <= budget // 2

    @contextlib.contextmanager
    def _open_results(
        self, X: InputData, function: Callable[[Any], Any]
    ) -> Iterator[tuple[int, Iterator[Any]]]:
        """Yield the row count, and the results of `function` for one or more batches, in order."""
        schema, n_features, resources = self.schema, len(self.features), self.resources
        has_base_margin = schema.has_base_margin if self.base_margin is None else self.base_margin
        selection = None
        if isinstance(X, ConvertedRows):
            X = X.data
        elif has_base_margin or not needs_no_conversion(X, n_features, schema, self.read_options):
            X, selection, options = self._open_input(X, keep=())
        predictor = BatchPredictor(function, n_features, selection)
        if selection is None or is_in_memory(X):
            yield X.shape[0], predictor.iter_results(X, resources.memory_budget)
            return
        resources, empty_result = self._resolve_resources(X), predictor.empty_result
        executor = resources.make_input_executor(X, selection)
        with self._prepare_for_reading(X), contextlib.ExitStack() as stores:

            def predict_partitions(partitioned: PartitionedInput) -> tuple[int, Iterator[Any]]:
                if math.prod(empty_result.shape[1:]) <= _MAX_IN_MEMORY_RESULT_WIDTH:
                    predict = functools.partial(
                        _predict_partition,
                        predictor,
                        _count_partition_threads(partitioned, executor),
                    )
                    results = partitioned.map_partitions("score", predict, executor)
                    batches = collections.deque(itertools.chain.from_iterable(results))
                    return sum(map(len, batches)), _drain_batches(batches)
                outputs = _write_temporary_results(
                    partitioned, predictor, resources, executor, stores
                )
                shape = -1, *empty_result.shape[1:]
                blocks = (rows.features.reshape(shape) for rows in outputs.iter_blocks())
                return _count_output_rows(outputs), (block.copy() for block in blocks)

            n_rows, results = run_with_partitions(
                X, selection, options, executor, predict_partitions
            )
            yield n_rows, results if n_rows else iter([empty_result])

    def write_predictions(
        self,
        X: InputData,
        function: Callable[[Any], pa.Table],
        destination: str | os.PathLike[str],
        keep: Sequence[str] | str | None = (),
        overwrite: bool = False,
        parts: bool = False,
    ) -> int:
        """Write the `keep` columns and the result of `function`, and return the number of rows.

        Partitions are predicted in parallel into temporary blocks, which this process then writes
        to `destination` in input order. With `parts`, each task writes its own file there instead.
        """
        resources = self._resolve_resources(X)
        X, selection, options = self._open_input(X, [keep] if isinstance(keep, str) else keep or ())
        predictor = BatchPredictor(function, len(self.features), selection)
        output_names = _get_output_names(predictor)
        block_bytes = compute_block_bytes(resolve_budget(resources.memory_budget))
        output = Destination(destination, overwrite, options.storage_options)
        if parts:
            from dtrees.inference.part_writer import PartStager, PartWriter  # Imports fsspec.

            part_writer = PartWriter(output)
        else:
            # On a cluster, `scratch` names directories of the workers.
            scratch = resources.scratch if resources.client is None else None
            file_writer = OutputWriter(output, output_names, block_bytes, scratch)
        executor = resources.make_input_executor(X, selection, len(output_names))

        def write_parts(partitioned: PartitionedInput) -> int:
            task = _PredictionTask.from_input(partitioned, predictor, executor)
            stager = PartStager(output, task.block_bytes // 2, resources.scratch)
            tasks = partitioned.make_tasks(functools.partial(task.write_part, stager.stage_part))
            return part_writer.write(stager, tasks, executor, _make_empty_table(predictor))

        def write_file(partitioned: PartitionedInput) -> int:
            with contextlib.ExitStack() as stores:
                outputs = _write_temporary_results(
                    partitioned, predictor, resources, executor, stores
                )
                file_writer.write(_read_predictions_in_order(outputs, predictor, output_names))
            return _count_output_rows(outputs)

        with self._prepare_for_reading(X):
            write_output = write_parts if parts else write_file
            return run_with_partitions(X, selection, options, executor, write_output)

    @contextlib.contextmanager
    def _prepare_for_reading(self, X: InputData) -> Iterator[None]:
        resources = self.resources
        with limit_retained_memory(resources.memory_budget), provide_scratch(X, resources.scratch):
            yield

    def _resolve_resources(self, X: InputData) -> Resources:
        return replace(self.resources, client=resolve_client(self.resources.client, X))

    def _open_input(
        self, X: InputData, keep: Sequence[str]
    ) -> tuple[Any, ColumnSelection, ReadOptions]:
        """Return the opened input, the columns to read from it and the resolved read options."""
        schema, margin_columns = self.schema, self.base_margin
        options = self.read_options or _DEFAULT_READ_OPTIONS
        options = inherit_value_options(options, schema.read_options)
        X, header = inspect_input(X, options)
        if keep and header.is_matrix:
            raise ValueError(
                f"X is an array and has no column {keep[0]!r} to keep. Pass a table, or omit keep."
            )
        keep = match_columns(keep, header.names) if keep else ()
        margin_columns = (
            find_base_margin_columns(schema, header) if margin_columns is None else margin_columns
        )
        metadata: dict[MetadataColumn, Sequence[str]] = (
            {"base_margin": margin_columns} if margin_columns else {}
        )
        # Exclude the `keep` columns from the features only if X has more columns than the model's
        # features and base margins. Otherwise the `keep` columns are also model inputs.
        dropped_columns = (
            keep if len(header.names) > len(self.features) + len(margin_columns) else ()
        )
        expected_input = ExpectedInput.from_features(self.features, schema)
        selection = select_input_columns(header, metadata, dropped_columns, expected_input, options)
        return X, replace(selection, keep=keep), options


def needs_no_conversion(
    X: InputData, n_features: int, schema: InputSchema, read_options: object
) -> bool:
    """Return whether `X` can be passed to the model without conversion.

    That requires a numeric array or CSR matrix with `n_features` columns, and no read option or
    period column that would change its values.
    """
    is_matrix = type(X) is np.ndarray or (is_sparse(X) and X.format == "csr")
    return (
        is_matrix
        and X.shape[1:] == (n_features,)
        and X.dtype.kind in "biuf"
        and read_options is None
        and "missing_values" not in schema.read_options
        and not schema.period_frequencies
    )


def _get_output_names(predictor: BatchPredictor) -> list[str]:
    names = [*predictor.selection.keep, *predictor.empty_result.column_names]
    if duplicate_names := [name for name in predictor.selection.keep if names.count(name) > 1]:
        raise ValueError(
            f"The output would have two columns named {duplicate_names[0]!r}. Remove it from keep."
        )
    return names


def _count_partition_threads(partitioned: PartitionedInput, executor: TaskExecutor) -> int:
    """Return the threads for each partition, which are several if local threads would be idle."""
    if not isinstance(executor, ThreadExecutor):
        return 1
    return max(1, executor.n_threads // max(1, len(partitioned.partitions)))


def _predict_partition(
    predictor: BatchPredictor, n_threads: int, partition: Any, block_bytes: int
) -> list[np.ndarray]:
    blocks = read_chunks(partition, predictor.selection, block_bytes, _SUFFICIENT_BLOCK_ROWS)
    return [result for _, result in predictor.iter_block_results(blocks, block_bytes, n_threads)]


def _drain_batches(batches: collections.deque[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield and remove each batch, so that the batches and their concatenation never coexist."""
    n_freed_bytes = 0
    while batches:
        n_freed_bytes += batches[0].nbytes
        yield batches.popleft()
        if n_freed_bytes > _RELEASE_INTERVAL_BYTES:
            n_freed_bytes = 0
            release_unused_memory()


def _write_temporary_results(
    partitioned: PartitionedInput,
    predictor: BatchPredictor,
    resources: Resources,
    executor: TaskExecutor,
    stores: contextlib.ExitStack,
) -> RecomputableOutputs:
    """Predict the partitions into temporary blocks, which exist until `stores` is closed."""
    token = stores.enter_context(open_temporary_store(resources.client))
    task = _PredictionTask.from_input(partitioned, predictor, executor)
    tasks = partitioned.make_tasks(functools.partial(task.write_blocks, token, resources.scratch))
    return RecomputableOutputs(executor, "score", tasks, partitioned.names)


def _count_output_rows(outputs: RecomputableOutputs) -> int:
    return sum(sum(result.row_counts) for result in outputs.results)


@dataclass(frozen=True)
class _PredictionTask:
    """Predicts one partition, and writes the results as temporary blocks or as a part."""

    predictor: BatchPredictor
    selection: ColumnSelection
    block_bytes: int
    n_threads: int

    @classmethod
    def from_input(
        cls, partitioned: PartitionedInput, predictor: BatchPredictor, executor: TaskExecutor
    ) -> _PredictionTask:
        block_bytes = compute_block_bytes(executor.task_budget_bytes)
        n_threads = _count_partition_threads(partitioned, executor)
        return cls(predictor, partitioned.selection, block_bytes, n_threads)

    def write_blocks(
        self, token: str, scratch: ScratchPaths, partition_index: int, partition: Any
    ) -> WriteResult:
        """Write to the temporary block store `token`."""
        return write_temporary_blocks(
            token, partition_index, self._iter_predictions(partition), scratch
        )

    def write_part[Result](
        self,
        stage_part: Callable[[Iterator[pa.Table]], Result],
        partition_index: int,
        partition: Any,
    ) -> Result:
        return stage_part(map(operator.attrgetter("features"), self._iter_predictions(partition)))

    def _iter_predictions(self, partition: Any) -> Iterator[RowBatch]:
        keep = self.selection.keep
        blocks = read_chunks(partition, self.selection, self.block_bytes, _SUFFICIENT_BLOCK_ROWS)
        for batch, result in self.predictor.iter_block_results(
            blocks, self.block_bytes, self.n_threads
        ):
            if isinstance(result, np.ndarray):
                result = result.reshape(len(result), -1)
            elif keep:
                columns = [*batch.select(keep).columns, *result.columns]
                result = pa.table(columns, [*keep, *result.column_names])
            yield RowBatch(np.zeros(len(result), np.uint64), result, {})


def _read_predictions_in_order(
    outputs: RecomputableOutputs, predictor: BatchPredictor, names: list[str]
) -> Iterator[pa.Table]:
    """Yield the predictions in input order, cast to a common schema.

    If the input has no rows, yield one empty table.
    """
    column_types = unify_schemas((result.schema for result in outputs.results), names)
    if column_types is None:
        yield _make_empty_table(predictor)
        return
    for rows in outputs.iter_blocks():
        yield cast_table(rows.features, column_types)


def _make_empty_table(predictor: BatchPredictor) -> pa.Table:
    kept_columns = [pa.array([], pa.string())] * len(predictor.selection.keep)
    return pa.table([*kept_columns, *predictor.empty_result.columns], _get_output_names(predictor))


class _DaskPredictionTask:
    """Predicts one partition of a Dask collection. Not a dataclass, which Dask would traverse."""

    def __init__(self, predictor: BatchPredictor, memory_budget: int | str | None) -> None:
        self.predictor, self._memory_budget = predictor, memory_budget

    def predict_partition(self, partition: Any) -> np.ndarray:
        if not partition.shape[0]:
            return self.predictor.empty_result
        task_budget = compute_dask_task_budget(self._memory_budget)
        results = self.predictor.iter_results(to_table_or_matrix(partition), task_budget)
        return concatenate_results(partition.shape[0], results)


def _predict_dask_collection(X: Any, task: _DaskPredictionTask, columns: OutputColumns) -> Any:
    """Return a lazy result with a row for each row of the Dask collection `X`.

    If `X` is a DataFrame and the result has at most two dimensions, the result is a Dask Series or
    DataFrame with the index of `X`. Otherwise it is a Dask array.
    """
    import dask

    from dtrees.data.dask_collections import is_dask_frame, project_columns

    empty_result = task.predictor.empty_result
    # Wrap the predictor in a single graph node, so that the model is sent to each worker once.
    delayed_task = dask.delayed(task, traverse=False)
    X = project_columns(X, task.predictor.selection.columns)
    if not is_dask_frame(X):
        return _predict_dask_array(X, delayed_task, empty_result)
    if empty_result.ndim > 2:
        from dask.array import concatenate, from_delayed

        predict, shape = dask.delayed(_predict_dask_partition), (np.nan, *empty_result.shape[1:])
        results = (predict(partition, delayed_task) for partition in X.to_delayed())
        return concatenate([from_delayed(result, shape, meta=empty_result) for result in results])
    from dask.dataframe.utils import make_meta

    meta = _attach_index(empty_result, make_meta(X).index, columns)
    return X.map_partitions(
        _predict_with_index, delayed_task, columns, meta=meta, enforce_metadata=False
    )


def _predict_dask_array(X: Any, delayed_task: Any, empty_result: np.ndarray) -> Any:
    from dask.array import blockwise

    # In blockwise's notation, index 0 is the rows and index 1, which is contracted, is the
    # features. The output's other axes are numbered from 2.
    output_axes = range(2, empty_result.ndim + 1)
    return blockwise(
        _predict_dask_partition,
        (0, *output_axes),
        *(X, (0, 1), delayed_task, None),
        new_axes=dict(zip(output_axes, empty_result.shape[1:], strict=True)),
        concatenate=True,
        meta=empty_result,
        token="dtrees-score",
    )


def _predict_dask_partition(partition: Any, task: _DaskPredictionTask) -> np.ndarray:
    return task.predict_partition(partition)


def _predict_with_index(partition: Any, task: _DaskPredictionTask, columns: OutputColumns) -> Any:
    return _attach_index(task.predict_partition(partition), partition.index, columns)


def _attach_index(values: np.ndarray, index: Any, columns: OutputColumns) -> Any:
    import pandas as pd

    dtype = "str" if values.dtype.kind == "U" else values.dtype
    if values.ndim == 1:
        return pd.Series(values, index, dtype, name="prediction")
    return pd.DataFrame(values, index, columns, dtype, copy=False)
