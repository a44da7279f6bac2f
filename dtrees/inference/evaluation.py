"""Map-reduce over the blocks of an input, and its two uses: sampling rows and computing metrics.

Workers import this module, so it must not import scikit-learn.
"""

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.data.blocks import BlockTable, RowBatch, split_holdout
from dtrees.data.memory_planner import (
    RESULT_COPIES,
    compute_block_bytes,
    compute_output_rows,
    convert_to_budget,
)
from dtrees.inference.outputs import PredictionFunction, compute_class_indices, is_multilabel
from dtrees.metrics.base import PredictionBatch
from dtrees.metrics.registry import MetricSet, Summaries
from dtrees.training.context import TrainingContext
from dtrees.training.job import JobRunner
from dtrees.training.labels import check_indicators, read_class_indices, read_numbers, read_weights
from dtrees_cluster.protocol import WorkerGroup
from dtrees_storage.progress import start_tasks


@dataclass(frozen=True)
class ReductionMemory:
    """The memory that a reduction needs besides its blocks."""

    #: The size of a merged result, and a description of it for the error if it does not fit.
    result_bytes: int = 0
    purpose: str = ""
    #: If not 0, the function predicts this many outputs per row, and accepts any slice of a block.
    n_outputs: int = 0


_NO_EXTRA_MEMORY = ReductionMemory()


def reduce_blocks[Result](
    runner: JobRunner,
    function: Callable[[RowBatch], Result],
    merge: Callable[[Result, Result], Result],
    should_read_features: bool = True,
    memory: ReductionMemory = _NO_EXTRA_MEMORY,
) -> Result:
    """Apply `function` to each non-empty block, and combine the results with `merge`.

    `function` is unpickled only on the workers, never on the scheduler.
    """
    n_features = len(runner.tables[0].schema) if should_read_features else 0
    result = runner.run(MapReduceStep(merge, n_features, memory), user_function=function)
    if result is None:
        raise ValueError("X has no rows.")
    return result


def sample_rows(runner: JobRunner, max_rows: int, seed: int, n_outputs: int = 1) -> RowBatch:
    """Return a uniform sample of about `max_rows` rows, sorted by row ID.

    A group's rows are all included or all excluded. The sample does not depend on the partitioning
    or the storage format. Raise `BudgetError` if the budget cannot hold the sample together with
    `n_outputs` predictions for each of its rows.
    """
    n_rows = reduce_blocks(runner, _count_rows, operator.add, should_read_features=False)
    table, n_sampled_rows = runner.tables[0], min(n_rows, max_rows)
    row_bytes = sum(block.n_bytes for block in table.blocks) // n_rows + 16 * (1 + n_outputs)
    purpose = f"a sample of {n_sampled_rows:,} rows (max_rows)"
    memory = ReductionMemory(n_sampled_rows * row_bytes * 3 // 2, purpose)
    if n_rows > max_rows:
        runner = runner.with_tables(split_holdout(table, max_rows / n_rows, seed)[1])
    rows = RowBatch.concatenate(reduce_blocks(runner, _wrap_in_list, operator.add, memory=memory))
    return rows.take(np.argsort(rows.ids))


@dataclass(frozen=True)
class MapReduceStep:
    """A step that maps the job's `user_function` over the blocks and merges the results.

    An instance is also a `Driver`: calling it runs this step once. A result of None means that
    there were no rows.
    """

    combine: Callable[[Any, Any], Any]
    n_features: int
    memory: ReductionMemory
    phase = "evaluation"

    def __call__(self, worker_group: WorkerGroup) -> Any:
        return worker_group.merge(self)

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> Any:
        memory, function = self.memory, context.job.user_function
        assert function is not None
        n_threads = context.memory_limits.count_reducing_threads(
            memory.result_bytes, memory.purpose
        )
        thread_results = [None] * n_threads
        thread_budget = (context.usable_bytes - 2 * memory.result_bytes) // n_threads

        progress = start_tasks(len(block_indices), "block")

        def process_block(block_index: int, thread_index: int) -> None:
            rows = context.read_block(block_index, range(self.n_features))
            for batch in split_by_output_size(rows, memory.n_outputs, thread_budget):
                thread_results[thread_index] = self.merge(
                    thread_results[thread_index], function(batch)
                )
            progress.advance()

        context.for_each_block(block_indices, process_block, n_threads)
        return functools.reduce(self.merge, thread_results)

    def merge(self, first: Any, second: Any) -> Any:
        if first is None or second is None:
            return second if first is None else first
        return self.combine(first, second)


def split_by_output_size(rows: RowBatch, n_outputs: int, thread_budget: int) -> Iterator[RowBatch]:
    """Yield non-empty slices of `rows` whose predictions fit. One output is never split."""
    n_rows = len(rows.ids)
    batch_rows = compute_output_rows(compute_block_bytes(thread_budget), 8 * n_outputs)
    if n_outputs > 1 and n_rows > batch_rows:
        for start in range(0, n_rows, batch_rows):
            yield rows.take(slice(start, start + batch_rows))
    elif n_rows:
        yield rows


def _count_rows(rows: RowBatch) -> int:
    return len(rows.ids)


def _wrap_in_list(rows: RowBatch) -> list[RowBatch]:
    return [rows]


@dataclass(frozen=True)
class BlockEvaluator:
    """Computes the mergeable summaries of `metric_set` for one block of rows."""

    predict_margins: PredictionFunction
    metric_set: MetricSet
    class_labels: pa.Array | None
    should_group_by_query: bool
    #: If True, a row whose label is not in `class_labels` counts as misclassified instead of
    #: raising ValueError. Accuracy is the only metric that is valid in this mode.
    should_allow_unknown_labels: bool = False

    @property
    def n_outputs(self) -> int:
        return self.predict_margins.ensemble.n_outputs

    def get_label_list(self) -> list[Any] | None:
        return None if self.class_labels is None else self.class_labels.to_pylist()

    def estimate_memory(self, table: BlockTable) -> ReductionMemory:
        summary_bytes = self.metric_set.estimate_summary_bytes(
            self.n_outputs,
            sum(block.max_rows for block in table.blocks),
            has_weights="weight" in table.metadata_columns,
        )
        return ReductionMemory(summary_bytes, "the summaries of these metrics", self.n_outputs)

    def estimate_max_budget(self) -> int:
        """Return a budget that holds the summaries of any number of weighted rows."""
        summary_bytes = self.metric_set.estimate_summary_bytes(self.n_outputs, sys.maxsize, True)
        return convert_to_budget(RESULT_COPIES * summary_bytes)

    def __call__(self, rows: RowBatch) -> Summaries:
        return self.metric_set.summarize(self.predict_rows(rows)[0])

    def predict_rows(self, rows: RowBatch) -> tuple[PredictionBatch, np.ndarray | slice]:
        """Return the targets and predictions, and their indices in `rows`."""
        ensemble, class_labels = self.predict_margins.ensemble, self.class_labels
        margins = self.predict_margins(rows.features).T
        if "base_margin" in rows.metadata_columns:
            margins = margins + read_numbers(rows, "base_margin")
        if class_labels is None:
            targets = read_numbers(rows, "target")
            if is_multilabel(ensemble):
                check_indicators(targets)
        elif self.should_allow_unknown_labels:
            # Map an unknown label to a class other than the predicted one: to 1 if class 0 is
            # predicted, otherwise to 0.
            targets = read_class_indices(
                rows, class_labels, fallback_indices=compute_class_indices(margins.T) == 0
            )
        else:
            targets = read_class_indices(rows, class_labels)
        predictions = PredictionBatch(
            targets,
            np.ascontiguousarray(margins),
            ensemble.link,
            read_weights(rows),
            margins_are_probabilities=ensemble.metadata.get("margins_are_probabilities", False),
        )
        if self.should_group_by_query:
            return _sort_by_query(predictions, rows)
        return predictions, slice(None)


def compute_summaries(runner: JobRunner, evaluator: BlockEvaluator) -> tuple[MetricSet, Summaries]:
    """Return the summaries of all rows, and the metric set that finalizes them."""
    memory = evaluator.estimate_memory(runner.tables[0])
    summaries = reduce_blocks(runner, evaluator, MetricSet.merge, memory=memory)
    # Metrics that are computed from histograms may need more passes with finer bins.
    while refined_metric_set := evaluator.metric_set.refine(summaries):
        del summaries
        evaluator = replace(evaluator, metric_set=refined_metric_set)
        summaries = reduce_blocks(runner, evaluator, MetricSet.merge, memory=memory)
    return evaluator.metric_set, summaries


def _sort_by_query(
    predictions: PredictionBatch, rows: RowBatch
) -> tuple[PredictionBatch, np.ndarray]:
    query_codes = rows.metadata_columns["group"][0].dictionary_encode("encode").indices.to_numpy()
    # A query's id is the id of one of its rows, so that it is unique across blocks.
    query_ids = np.empty(len(query_codes), np.int64)
    query_ids[query_codes] = rows.ids
    order = np.lexsort((rows.ids, query_codes))
    sorted_predictions = replace(
        predictions,
        targets=predictions.targets[:, order],
        margins=predictions.margins[:, order],
        weights=None if predictions.weights is None else predictions.weights[order],
        groups=query_ids[query_codes[order]],
    )
    return sorted_predictions, order
