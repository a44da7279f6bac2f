"""Metrics for each segment: the rows that have the same value in one column.

The metadata columns are read first, to count the rows of each segment. The counts bound the size
of each segment's summaries, which for ROC-AUC can be megabytes. One pass then predicts the rows and
summarizes all segments. If the summaries exceed the budget, each of several passes takes a range of
segments, so that the results do not depend on the budget.

Workers import this module, so it must not import scikit-learn.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees.data.blocks import RowBatch
from dtrees.data.memory_planner import RESULT_COPIES
from dtrees.inference.evaluation import (
    BlockEvaluator,
    MapReduceStep,
    ReductionMemory,
    split_by_output_size,
)
from dtrees.metrics.base import PredictionBatch
from dtrees.metrics.registry import MetricSet, Summaries
from dtrees.metrics.segment_report import SegmentReport
from dtrees.training.context import TrainingContext
from dtrees.training.job import JobRunner
from dtrees_cluster.protocol import WorkerGroup
from dtrees_storage.progress import start_tasks
from dtrees_storage.resources import resolve_budget

MAX_SEGMENTS = 10_000
#: The segment index that stands for all rows.
_OVERALL = -1
#: A pass's summaries may take the usable budget divided by this number, and so may its buffers.
_BUDGET_DIVISOR = RESULT_COPIES + 1
#: The Python objects of a segment's summaries take this size, and again this size for each output.
_OBJECT_BYTES = 1024
#: A segment's buffer is summarized at this size at the latest.
_MAX_BUFFER_BYTES = 1 << 21
#: The fields of `PredictionBatch` whose last axis is the rows.
_ROW_ARRAYS = ("targets", "margins", "weights", "groups")


def evaluate_segments(runner: JobRunner, evaluator: BlockEvaluator, by: str) -> SegmentReport:
    """Compute the metrics of all rows and of each segment. `by` is the name of the key column."""
    counts, usable_bytes = runner.run(_count_segments_and_memory, user_function=_count_segment_rows)
    if counts is None:
        raise ValueError("X has no rows.")
    order = pc.array_sort_indices(counts.keys).to_numpy()
    keys, row_counts = counts.keys.take(order), counts.row_counts[order]
    max_pass_bytes = min(usable_bytes, resolve_budget(runner.memory_budget)) // _BUDGET_DIVISOR
    values: list[dict[str, float]] = [{}] * len(keys)
    has_weights = "weight" in runner.tables[0].metadata_columns

    def estimate_bytes(index: int, metric_set: MetricSet) -> int:
        n_rows = int(row_counts.sum() if index == _OVERALL else row_counts[index])
        summary_bytes = metric_set.estimate_summary_bytes(evaluator.n_outputs, n_rows, has_weights)
        return summary_bytes + _OBJECT_BYTES * (1 + evaluator.n_outputs)

    pending = deque((index, evaluator.metric_set) for index in range(_OVERALL, len(keys)))
    while pending:
        metric_sets: dict[int, MetricSet] = {}
        total_bytes = max_bytes = 0
        while pending:
            n_bytes = estimate_bytes(*pending[0])
            if metric_sets and total_bytes + n_bytes > max_pass_bytes:
                break
            metric_sets.update([pending.popleft()])
            total_bytes, max_bytes = total_bytes + n_bytes, max(max_bytes, n_bytes)
        step = _SummaryStep(keys, metric_sets, total_bytes, max_bytes)
        summaries_by_index = runner.run(step, user_function=evaluator)
        for index, metric_set in metric_sets.items():
            summaries = summaries_by_index.pop(index)
            if refined_metric_set := metric_set.refine(summaries):
                pending.appendleft((index, refined_metric_set))
            elif index == _OVERALL:
                overall = metric_set.make_report(summaries, evaluator.get_label_list())
            else:
                values[index] = metric_set.finalize(summaries)
    return SegmentReport(overall, by, keys, row_counts, values)


def _get_segment_keys(rows: RowBatch) -> pa.Array:
    """Return the key of each row, with NaN replaced by null and -0.0 by 0.0."""
    (keys,) = rows.metadata_columns["segment"]
    if pa.types.is_floating(keys.type):
        return pa.array(keys.to_numpy(zero_copy_only=False) + 0.0, from_pandas=True)
    return keys.cast(pa.string()) if pa.types.is_null(keys.type) else keys


@dataclass(frozen=True, eq=False)
class _SegmentCounts:
    keys: pa.Array  # (segments,) distinct values, which may include null
    row_counts: np.ndarray  # (segments,) int64

    @classmethod
    def from_keys(cls, keys: pa.Array, row_counts: np.ndarray | None = None) -> _SegmentCounts:
        """Sum `row_counts`, or ones if None, by key. Raise ValueError above `MAX_SEGMENTS`."""
        encoded = keys.dictionary_encode("encode")
        if len(encoded.dictionary) > MAX_SEGMENTS:
            raise ValueError(
                f"by has more than {MAX_SEGMENTS:,} distinct values, which is the maximum number "
                "of segments. Pass a coarser column, such as the date of a timestamp or a range "
                "of a number, or filter the rows."
            )
        totals = np.bincount(encoded.indices.to_numpy(), row_counts)
        return cls(encoded.dictionary, totals.astype(np.int64))

    def __add__(self, other: _SegmentCounts) -> _SegmentCounts:
        keys = pa.concat_arrays([self.keys, other.keys])
        return self.from_keys(keys, np.concatenate([self.row_counts, other.row_counts]))


def _count_segment_rows(rows: RowBatch) -> _SegmentCounts:
    return _SegmentCounts.from_keys(_get_segment_keys(rows))


class _UsableBytesStep:
    """A step that returns the smallest usable budget of the workers."""

    phase = "evaluation"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> int:
        return context.usable_bytes

    def merge(self, first: int, second: int) -> int:
        return min(first, second)


def _count_segments_and_memory(worker_group: WorkerGroup) -> tuple[_SegmentCounts | None, int]:
    """Return the segments' row counts, and the bytes that every worker and the driver can use."""
    counts = worker_group.merge(MapReduceStep(_SegmentCounts.__add__, 0, ReductionMemory()))
    usable_bytes = worker_group.merge(_UsableBytesStep())
    if worker_group.is_on_scheduler:
        usable_bytes = min(usable_bytes, resolve_budget(None))
    return counts, usable_bytes


@dataclass(frozen=True, eq=False)
class _SummaryStep:
    """A step, and its `Driver`, that returns the summaries of each segment in `metric_sets`.

    The job's `user_function` is the `BlockEvaluator`.
    """

    #: The keys of all segments. A segment's index is its position in this array.
    keys: pa.Array
    metric_sets: Mapping[int, MetricSet]
    #: The size of all the summaries, and of the largest segment's summaries.
    total_bytes: int
    max_bytes: int
    phase = "evaluation"

    def __call__(self, worker_group: WorkerGroup) -> dict[int, Summaries]:
        return worker_group.merge(self)

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> dict[int, Summaries]:
        evaluator, limits = context.job.user_function, context.memory_limits
        assert isinstance(evaluator, BlockEvaluator)
        buffer_bytes = limits.usable_bytes // _BUDGET_DIVISOR
        accumulator = _SegmentAccumulator(self.metric_sets, buffer_bytes // len(self.metric_sets))
        # The threads get the bytes that the buffers and the other segments' summaries leave.
        free_bytes = limits.usable_bytes - buffer_bytes - (self.total_bytes - self.max_bytes)
        free_bytes = min(limits.usable_bytes, max(free_bytes, RESULT_COPIES * self.max_bytes))
        n_threads = replace(limits, usable_bytes=free_bytes).count_reducing_threads(
            self.max_bytes, "the summaries of these metrics"
        )
        thread_budget = (free_bytes - 2 * self.max_bytes) // n_threads
        progress = start_tasks(len(block_indices), "block")

        def process_block(block_index: int, thread_index: int) -> None:
            for rows in self._read_selected_rows(context, block_index):
                for batch in split_by_output_size(rows, evaluator.n_outputs, thread_budget):
                    predictions, order = evaluator.predict_rows(batch)
                    accumulator.add_predictions(predictions, self._find_segments(batch)[order])
            progress.advance()

        context.for_each_block(block_indices, process_block, n_threads)
        context.thread_pool.parallel_for(
            self.metric_sets, lambda index, _: accumulator.flush_buffer(index), n_threads
        )
        return accumulator.summaries

    def merge(
        self, first: dict[int, Summaries], second: dict[int, Summaries]
    ) -> dict[int, Summaries]:
        shared_indices = first.keys() & second.keys()
        merged = {index: MetricSet.merge(first[index], second[index]) for index in shared_indices}
        return first | second | merged

    def _read_selected_rows(self, context: TrainingContext, block_index: int) -> Iterator[RowBatch]:
        """Yield the block's rows that are in `metric_sets`. Read no features if there are none."""
        features = range(len(context.job.tables[0].schema))
        if _OVERALL in self.metric_sets:
            yield context.read_block(block_index, features)
            return
        segment_indices = self._find_segments(context.read_block(block_index, []))
        row_indices = np.flatnonzero(np.isin(segment_indices, list(self.metric_sets)))
        if len(row_indices):
            yield context.read_block(block_index, features).take(row_indices)

    def _find_segments(self, rows: RowBatch) -> np.ndarray:
        """Return each row's segment index, as int16, which NumPy sorts in linear time."""
        return pc.index_in(_get_segment_keys(rows), self.keys).to_numpy().astype(np.int16)


class _RecordFormat:
    """Converts batches with the arrays and link of `example` to one record per row, and back."""

    def __init__(self, example: PredictionBatch) -> None:
        arrays = {name: getattr(example, name) for name in _ROW_ARRAYS}
        arrays = {name: array for name, array in arrays.items() if array is not None}
        self._names = list(arrays)
        self._dtype = np.dtype(
            [(name, array.dtype, array.shape[:-1]) for name, array in arrays.items()]
        )
        self._make_batch: Callable[..., PredictionBatch] = functools.partial(
            PredictionBatch,
            link=example.link,
            margins_are_probabilities=example.margins_are_probabilities,
        )

    def pack_rows(self, predictions: PredictionBatch, order: np.ndarray) -> np.ndarray:
        records = np.empty(len(order), self._dtype)
        for name in self._names:
            records[name] = getattr(predictions, name).take(order, axis=-1).T
        return records

    def unpack_rows(self, buffer: bytearray) -> PredictionBatch:
        records = np.frombuffer(buffer, self._dtype)
        return self._make_batch(**{name: records[name].T.copy() for name in self._names})


class _SegmentAccumulator:
    """The summaries of a worker's rows by segment index. Any thread can add predictions.

    A block may have only a few rows of each of thousands of segments, and a summary has a fixed
    cost of about 0.1 ms. Each segment's rows are therefore buffered until they have `buffer_bytes`.
    """

    def __init__(self, metric_sets: Mapping[int, MetricSet], buffer_bytes: int) -> None:
        self.summaries: dict[int, Summaries] = {}
        self._metric_sets = metric_sets
        self._buffer_bytes = min(buffer_bytes, _MAX_BUFFER_BYTES)
        self._buffers = {index: bytearray() for index in metric_sets}
        self._lock = threading.Lock()
        self._format: _RecordFormat | None = None

    def add_predictions(self, predictions: PredictionBatch, segment_indices: np.ndarray) -> None:
        if _OVERALL in self._metric_sets:
            self._add_summaries(_OVERALL, predictions)
        self._format = self._format or _RecordFormat(predictions)
        # The sort is stable, so the rows of a query stay contiguous within each segment.
        records = self._format.pack_rows(predictions, np.argsort(segment_indices, kind="stable"))
        data = records.view(np.uint8).data
        offsets = [0, *(np.bincount(segment_indices).cumsum() * records.itemsize).tolist()]
        full_indices = []
        with self._lock:
            for index, buffer in self._buffers.items():
                if 0 <= index < len(offsets) - 1:
                    buffer.extend(data[offsets[index] : offsets[index + 1]])
                    if len(buffer) >= self._buffer_bytes:
                        full_indices.append(index)
        for index in full_indices:
            self.flush_buffer(index)

    def flush_buffer(self, index: int) -> None:
        with self._lock:
            buffer, self._buffers[index] = self._buffers[index], bytearray()
        if buffer and self._format:
            self._add_summaries(index, self._format.unpack_rows(buffer))

    def _add_summaries(self, index: int, predictions: PredictionBatch) -> None:
        summaries = self._metric_sets[index].summarize(predictions)
        while True:  # Merge outside the lock. Meanwhile, another thread may store its summaries.
            with self._lock:
                if (stored := self.summaries.pop(index, None)) is None:
                    self.summaries[index] = summaries
                    return
            summaries = MetricSet.merge(stored, summaries)
