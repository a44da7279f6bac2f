"""The budget to suggest when a fit is refused. It also covers the steps that have not run.

Those of a classifier depend on its classes and categories, which are counted in the first rows.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from dtrees.data.deferred_rows import DeferredRows
from dtrees.data.matrix import is_dask
from dtrees.data.memory_planner import (
    MIN_BYTES_PER_THREAD,
    compute_block_bytes,
    count_decoded_bytes,
    estimate_fit_budget,
)
from dtrees.data.partitions import PartitionedInput, read_chunks, run_with_partitions
from dtrees.data.streams import ArrowStream
from dtrees.data.task_executor import ThreadExecutor
from dtrees.data.validation import ValidatedInput
from dtrees_storage.resources import BudgetError
from dtrees_storage.sources.schema import get_column_type

#: The limit on the input that is read, so that a refusal is quick.
_MAX_SAMPLE_BYTES = 128_000_000
#: A feature has at most this many categories, and a target fewer classes.
_MAX_DISTINCT_VALUES = 2**16
_BLOCK_BYTES = compute_block_bytes(MIN_BYTES_PER_THREAD)
_LABEL_BATCH_ROWS = 8192
_INCOMPLETE_REMARK = " Thousands of classes, or many classes and many categories, may need more."


class _DistinctCounts(NamedTuple):
    by_column: dict[str, int]
    #: False if there are rows that were not counted.
    is_complete: bool


@contextlib.contextmanager
def advise_fit_budget(
    validated: ValidatedInput, has_class_labels: bool, max_counted_categories: int
) -> Iterator[None]:
    """Increase the suggestion of a `BudgetError`, so that it covers all features and classes."""
    try:
        yield
    except BudgetError as error:
        n_features, is_sparse = len(validated.selection.feature_columns), validated.header.is_sparse
        n_classes, n_categories, is_complete = 0, 0, True
        if has_class_labels:
            n_classes, n_categories, is_complete = _count_classes_and_categories(validated)
        budget = estimate_fit_budget(
            n_features, is_sparse, n_classes, min(n_categories, max_counted_categories)
        )
        error.increase_suggestion(budget, "" if is_complete else _INCOMPLETE_REMARK)
        raise


def _count_classes_and_categories(validated: ValidatedInput) -> tuple[int, int, bool]:
    """Return the class count, the largest category count, and whether all rows were counted."""
    target_names = validated.selection.metadata_columns.get("target", ())
    numeric_names = {*target_names, *validated.header.categorical}
    counts = _DistinctCounts({}, is_complete=False)
    # The input may be invalid, or readable only on the workers.
    with contextlib.suppress(OSError, ValueError):
        counts = _count_input_values(validated, numeric_names.__contains__) or counts
    n_classes = max((counts.by_column.pop(name, 0) for name in target_names), default=0)
    targets, is_complete = validated.metadata_values.get("target"), counts.is_complete
    if isinstance(targets, pa.Table | DeferredRows):
        labels = _count_distinct_values(_iter_label_batches(targets), lambda name: True)
        n_classes, is_complete = max(labels.by_column.values()), is_complete and labels.is_complete
    return n_classes, max(counts.by_column.values(), default=0), is_complete


def _iter_label_batches(targets: pa.Table | DeferredRows) -> Iterator[pa.Table]:
    targets = DeferredRows(targets, pa.table) if isinstance(targets, pa.Table) else targets
    for start in range(0, len(targets), _LABEL_BATCH_ROWS):
        yield targets.convert_rows(range(start, min(len(targets), start + _LABEL_BATCH_ROWS)))


def _count_input_values(
    validated: ValidatedInput, is_counted: Callable[[str], bool]
) -> _DistinctCounts | None:
    """Return None if reading `validated.X` would consume it or run a Dask graph."""
    X, selection = validated.X, validated.selection
    if is_dask(X) or (isinstance(X, ArrowStream) and not X.is_repeatable):
        return None
    if isinstance(X, ArrowStream):
        batches = map(pa.table, X.collect_batches(selection.columns, _BLOCK_BYTES))
        return _count_distinct_values(map(selection.convert_input, batches), is_counted)

    def count_values(partitioned: PartitionedInput) -> _DistinctCounts:
        chunks = (read_chunks(item, selection, _BLOCK_BYTES) for item in partitioned.partitions)
        return _count_distinct_values(itertools.chain.from_iterable(chunks), is_counted)

    executor = ThreadExecutor(2 * MIN_BYTES_PER_THREAD, n_threads=1)
    return run_with_partitions(X, selection, validated.options, executor, count_values)


def _count_distinct_values(
    blocks: Iterable[Any], is_counted: Callable[[str], bool]
) -> _DistinctCounts:
    """Count the values of the text columns, and of others for which `is_counted` is true."""
    hashes: dict[str, set[int]] = {}
    n_bytes = 0
    for block in blocks:
        if not isinstance(block, pa.Table) or n_bytes > _MAX_SAMPLE_BYTES:
            break
        for field, column in zip(block.schema, block.columns, strict=True):
            if is_counted(field.name) or get_column_type(field.type) == "text":
                column_hashes = hashes.setdefault(field.name, set())
                if len(column_hashes) < _MAX_DISTINCT_VALUES:
                    column_hashes.update(map(hash, column.unique().to_pylist()))
        n_bytes += count_decoded_bytes(block)
    counts = {name: min(len(values), _MAX_DISTINCT_VALUES) for name, values in hashes.items()}
    return _DistinctCounts(counts, n_bytes <= _MAX_SAMPLE_BYTES)
