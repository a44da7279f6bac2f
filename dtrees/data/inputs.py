"""Open the training and evaluation sets as tables of blocks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from dtrees.data.allocator import limit_retained_memory
from dtrees.data.block_conversion import convert_if_small, plan_block_conversion
from dtrees.data.blocks import BlockTable
from dtrees.data.budget_advice import advise_fit_budget
from dtrees.data.category_orders import parse_category_order, read_category_orders
from dtrees.data.column_selection import ExpectedInput
from dtrees.data.deferred_rows import DeferredRows, get_first_rows
from dtrees.data.group_shuffle import GroupShuffler
from dtrees.data.materialization import Materializer
from dtrees.data.matrix import ClientLike, is_dataset, is_in_memory, resolve_client
from dtrees.data.memory_blocks import make_memory_table
from dtrees.data.partitions import Resources
from dtrees.data.streams import ArrowStream, provide_scratch
from dtrees.data.validation import FitInput, ValidatedInput, validate_input
from dtrees.model.feature_list import FeatureList
from dtrees.model.features import Feature, InputSchema
from dtrees_storage.resources import resolve_budget
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.temporary import ScratchPaths


@dataclass(frozen=True)
class OpenedInputs:
    """The result of `open_inputs`: one `BlockTable` per input, and the client to train on."""

    tables: Sequence[BlockTable]
    #: None for a local fit.
    client: ClientLike
    #: Recomputes temporary blocks after a worker is lost. None if no block is temporary.
    rebuild_blocks: Callable[[Sequence[int]], None] | None


@contextlib.contextmanager
def open_inputs(
    inputs: Sequence[FitInput],
    *,
    client: ClientLike = None,
    memory_budget: int | str | None = None,
    n_threads: int,
    scratch: ScratchPaths = None,
    read_options: ReadOptions | None = None,
    model_features: Sequence[Feature] | None = None,
    schema: InputSchema | None = None,
    should_group_by_query: bool = False,
    has_class_labels: bool = False,
    max_counted_categories: int = 0,
) -> Iterator[OpenedInputs]:
    """Open each input as a `BlockTable` that is valid until the context exits.

    Inputs are converted to match `model_features` and `schema` or, if `model_features` is None, the
    features of the first input. Later inputs inherit the first input's metadata column names and
    `drop`. If `should_group_by_query` is true, all rows of a group are in the same block.

    `has_class_labels` and `max_counted_categories`, the most categories of a feature whose
    histogram has a count for each class, affect only the budget that a `BudgetError` suggests.
    """
    client = resolve_client(client, *(fit_input.X for fit_input in inputs))
    options = read_options or ReadOptions()
    resources = Resources(client, memory_budget, n_threads, scratch)
    expected_input = first_input = None
    if model_features is not None:
        expected_input = ExpectedInput.from_features(model_features, schema)
    tables: list[BlockTable] = []
    with contextlib.ExitStack() as exit_stack:
        exit_stack.enter_context(limit_retained_memory(memory_budget))
        materializer = Materializer(resources, exit_stack)
        shuffler = GroupShuffler(resources, exit_stack, materializer)
        for fit_input in inputs:
            validated = validate_input(fit_input, options, expected_input, first_input, client)
            if not tables:
                exit_stack.enter_context(
                    advise_fit_budget(validated, has_class_labels, max_counted_categories)
                )
            exit_stack.enter_context(provide_scratch(validated.X, scratch))
            tables.append(_open_table(validated, resources, materializer))
            may_use_orders = model_features is None or any(
                feature.is_ordered
                for feature in FeatureList.from_features(model_features).categorical.values()
            )
            if len(tables) == 1 and may_use_orders:
                tables[0] = _add_category_orders(tables[0], validated, client)
            if should_group_by_query and "group" in tables[0].metadata_columns:
                tables[-1] = shuffler.group_by_query(tables[-1], validated)
            if first_input is None and len(inputs) > 1:
                first_input, first_schema = validated, validated.input_schema
                if model_features is None:
                    expected_input = ExpectedInput.from_fields(tables[0].schema, first_schema)
                else:
                    expected_input = ExpectedInput.from_features(model_features, first_schema)
        has_temporary_blocks = materializer.outputs or shuffler.shuffles
        yield OpenedInputs(
            tables, client, shuffler.rebuild_blocks if has_temporary_blocks else None
        )


def _add_category_orders(
    table: BlockTable, validated: ValidatedInput, client: ClientLike
) -> BlockTable:
    if validated.header.is_matrix or validated.header.index_range is not None:
        return table
    columns = validated.selection.feature_columns
    X = (
        validated.X.empty_table
        if isinstance(validated.X, ArrowStream)
        else get_first_rows(validated.X)
    )
    orders = read_category_orders(X, validated.header, columns, validated.options, client)
    orders_by_feature = {
        name: parse_category_order(orders[column], table.schema.field(name).type)
        for name, column in zip(validated.selection.feature_names, columns, strict=True)
        if column in orders
    }
    return replace(table, category_orders=orders_by_feature)


def _open_table(
    validated: ValidatedInput, resources: Resources, materializer: Materializer
) -> BlockTable:
    client, n_threads = resources.client, resources.n_threads
    budget = resolve_budget(resources.memory_budget)
    metadata_values = {
        metadata_kind: convert_if_small(values, budget)
        for metadata_kind, values in validated.metadata_values.items()
    }
    validated = replace(validated, metadata_values=metadata_values)
    if (
        client is None
        and is_in_memory(validated.X)
        and not any(isinstance(values, DeferredRows) for values in metadata_values.values())
        and not plan_block_conversion(validated.X, validated.selection, budget)
    ):
        return make_memory_table(validated, n_threads, budget)
    if is_dataset(validated.X):
        from dtrees.data.dataset_blocks import check_has_rows, make_dataset_table, resolve_filters

        executor = resources.make_input_executor(validated.X, validated.selection)
        resolve_filters(validated.X, executor)
        check_has_rows(validated.X)
        if not validated.metadata_values:
            n_threads = n_threads if client is None else max(1, sum(client.nthreads().values()))
            thread_budget = executor.task_budget_bytes
            return make_dataset_table(validated, n_threads, thread_budget, client is not None)
    if validated.header.stored_types and not validated.metadata_values:
        from dtrees.data.file_blocks import make_file_table

        executor = resources.make_input_executor(validated.X, validated.selection)
        if table := make_file_table(validated, executor):
            return table
    return materializer.materialize_input(validated)
