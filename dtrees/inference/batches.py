"""Prediction in batches of rows whose converted inputs and outputs fit in a memory budget."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.data.block_conversion import BlockConverter, plan_block_conversion
from dtrees.data.column_selection import ColumnSelection
from dtrees.data.matrix import slice_rows
from dtrees.data.memory_planner import OUTPUT_COPIES, compute_output_rows
from dtrees.data.sparse_features import append_column
from dtrees.inference.outputs import PredictionFunction
from dtrees_cluster.cancellation import make_cancellable
from dtrees_storage.resources import resolve_budget

#: A call with at most this many input values or margins fits in any budget, so it is not planned.
MAX_UNPLANNED_VALUES = 2**15
#: The ratio of a thread's budget to the memory for one batch of an in-memory input.
_BATCH_BUDGET_DIVISOR = 3


class BatchPredictor:
    """Applies a prediction function to the selected columns of a batch of rows.

    `selection` is None for a matrix that needs no conversion. This is not a dataclass, because Dask
    traverses the fields of dataclasses in task arguments.
    """

    def __init__(
        self, function: Callable[[Any], Any], n_features: int, selection: ColumnSelection | None
    ) -> None:
        self._function, self._n_features, self._selection = function, n_features, selection
        self._n_margins = (
            function.ensemble.n_outputs if isinstance(function, PredictionFunction) else 1
        )

    @property
    def selection(self) -> ColumnSelection:
        assert self._selection
        return self._selection

    @functools.cached_property
    def empty_result(self) -> Any:
        """A result with zero rows, from which callers read the output columns and dtypes."""
        return self._example_result[:0]

    @property
    def output_row_bytes(self) -> int:
        """The size of one row of the result, or of the margins if they are larger."""
        return max(self._example_result.nbytes, 8 * self._n_margins)

    def iter_block_results(
        self, blocks: Iterable[Any], block_bytes: int, n_threads: int
    ) -> Iterator[tuple[Any, Any]]:
        """Yield each batch of the converted `blocks` with its result, in order.

        With several threads, blocks are predicted while the caller's thread reads the next one.
        """
        batches = (batch for block in blocks for batch in self._split_block(block, block_bytes))

        def predict_batch(batch: Any) -> tuple[Any, Any]:
            return batch, self._predict_converted(batch)

        if n_threads < 2:
            yield from map(predict_batch, batches)
            return
        with (
            ThreadPoolExecutor(n_threads, "dtrees-predict") as executor,
            make_cancellable(predict_batch) as predict,
        ):
            yield from executor.map(predict, batches, buffersize=n_threads)

    def _split_block(self, block: Any, block_bytes: int) -> Iterator[Any]:
        return _iter_row_slices(block, compute_output_rows(block_bytes, self.output_row_bytes))

    def iter_results(self, X: Any, memory_budget: int | str | None) -> Iterator[Any]:
        """Convert and predict the in-memory `X`, and yield at least one result.

        A function that does not return an array receives all rows at once.
        """
        batch_rows, converter = self._plan_batches(X, memory_budget)
        if converter:
            n_rows = X.shape[0]
            bounds = itertools.pairwise([*range(0, n_rows, batch_rows), n_rows])
            batches = itertools.starmap(converter.convert_rows, bounds)
            yield from map(self._predict_converted, batches)
        else:
            data = self._selection.convert_input(X) if self._selection else X
            yield from map(self._predict_converted, _iter_row_slices(data, batch_rows))

    def _plan_batches(
        self, X: Any, memory_budget: int | str | None
    ) -> tuple[int, BlockConverter | None]:
        """Return the rows per batch, and a converter if each batch is converted separately."""
        n_rows, n_converted_columns = X.shape[0], self._n_features if self._selection else 0
        is_small = n_rows * max(n_converted_columns, self._n_margins) <= MAX_UNPLANNED_VALUES
        # Even a few strings can exceed an explicit budget, which costs no time to resolve.
        if is_small and (memory_budget is None or not self._selection):
            return n_rows, None
        budget = resolve_budget(memory_budget)
        converter = plan_block_conversion(X, self._selection, budget) if self._selection else None
        batch_bytes = budget // _BATCH_BUDGET_DIVISOR
        if not converter and n_rows * OUTPUT_COPIES * 8 * self._n_margins <= batch_bytes:
            return n_rows, None
        if not isinstance(self._example_result, np.ndarray):
            return n_rows, None
        input_row_bytes = 3 * converter.copied_row_bytes if converter else 0
        row_bytes = input_row_bytes + OUTPUT_COPIES * self.output_row_bytes
        return max(1, batch_bytes // row_bytes), converter

    @functools.cached_property
    def _example_result(self) -> Any:
        return self._function(np.full((1, self._n_features), np.nan, np.float32))

    def _predict_converted(self, data: Any) -> Any:
        if not (self._selection and isinstance(data, pa.Table)):
            return self._function(data)
        rows = self._selection.extract_features(data)
        for offsets in self._selection.extract_metadata_columns(data).get("base_margin", ()):
            rows = append_column(rows, "base_margin", offsets)
        return self._function(rows)


def _iter_row_slices(data: Any, batch_rows: int) -> Iterator[Any]:
    n_rows = data.shape[0]
    if n_rows <= batch_rows:
        yield data
        return
    for start in range(0, n_rows, batch_rows):
        yield slice_rows(data, start, min(n_rows, start + batch_rows))


def concatenate_results(n_rows: int, results: Iterable[Any]) -> Any:
    """Concatenate `results`, of `n_rows` in total, while holding only one of them at a time.

    There must be at least one result. A result that is not an array must be the only one.
    """
    output, start = None, 0
    for result in results:
        if not isinstance(result, np.ndarray) or len(result) == n_rows:
            return result
        if output is None:
            output = np.empty((n_rows, *result.shape[1:]), result.dtype)
        output[start : start + len(result)] = result
        start += len(result)
    return output
