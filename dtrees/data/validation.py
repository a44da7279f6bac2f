"""Validation of one input and its arguments, which determines the columns to read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from dtrees.data.blocks import BlockTable, MetadataColumn, RowBlock
from dtrees.data.column_selection import (
    ColumnSelection,
    ExpectedInput,
    has_generated_names,
    select_input_columns,
)
from dtrees.data.filtering import check_filter_matches, compute_row_mask, take_matching_rows
from dtrees.data.header import InputHeader, get_value_options, inherit_value_options, inspect_input
from dtrees.data.matrix import ClientLike, InputData, check_not_empty, is_dask, is_in_memory
from dtrees.data.matrix_schema import make_feature_schema
from dtrees.data.metadata_columns import (
    ARGUMENT_NAMES,
    check_column_count,
    check_length,
    is_zero,
    parse_column_names,
    to_metadata_table,
    validate_metadata_values,
)
from dtrees.model.features import InputSchema
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import find_columns, match_columns

#: scikit-learn's estimator checks match this message.
MISSING_TARGET_MESSAGE = "This estimator requires y to be passed, but the target y is None."


@dataclass(frozen=True)
class FitInput:
    """The data arguments of `fit`, of one `eval_set`, or of an evaluation or inspection method.

    Each metadata argument is None, an array of values, or one or more column names of `X`.
    """

    X: InputData
    target: Any = None
    weight: Any = None
    group: Any = None
    base_margin: Any = None
    drop: Sequence[str | int] | str | None = ()
    #: False if only the features and the base margin are needed.
    requires_target: bool = True
    #: The argument `by` of `evaluate`.
    segment: Any = None
    #: Fields of `ReadOptions` that differ for this input, such as an `eval_set`'s `filters`.
    option_overrides: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ValidatedInput:
    """A `FitInput` whose `X` has been opened and whose column names have been resolved."""

    X: InputData
    header: InputHeader
    selection: ColumnSelection
    #: Metadata passed as arrays, not as column names: Arrow tables, `DeferredRows` or, if X is not
    #: in memory, Dask collections.
    metadata_values: Mapping[MetadataColumn, Any]
    drop: Sequence[str]
    options: ReadOptions
    input_schema: InputSchema

    @property
    def should_compress(self) -> bool:
        """Whether temporary copies are compressed, as for Parquet and Arrow files and tables."""
        return bool(self.header.stored_types) or isinstance(self.X, pa.Table)

    def make_block_table(
        self,
        feature_types: Sequence[pa.DataType],
        metadata_types: Mapping[MetadataColumn, Sequence[pa.DataType]],
        blocks: Sequence[RowBlock],
    ) -> BlockTable:
        """Return the `BlockTable` for the `blocks` that were created from this input."""
        header, selection = self.header, self.selection
        columns = []
        if header.categorical or header.csv_columns:
            columns = list(
                zip(selection.feature_names, selection.feature_columns, feature_types, strict=True)
            )
        declared_categorical = (
            name
            for name, column, dtype in columns
            if column in header.categorical and dtype != pa.string()
        )
        csv_features = (name for name, column, _ in columns if column in header.csv_columns)
        return BlockTable(
            make_feature_schema(selection.feature_names, feature_types),
            header.has_names,
            frozenset(declared_categorical),
            metadata_types,
            blocks,
            self.input_schema,
            frozenset(csv_features),
        )


def validate_input(
    fit_input: FitInput,
    options: ReadOptions,
    expected_input: ExpectedInput | None,
    training_input: ValidatedInput | None,
    client: ClientLike,
) -> ValidatedInput:
    """Validate the column names, shapes and known lengths of `fit_input`.

    If `fit_input` is an evaluation set, `training_input` is the validated training set. The
    filter in `options` then does not apply, because a training window would exclude its rows.
    """
    if training_input and options.filters is not None:
        options = replace(options, filters=None)
    if fit_input.option_overrides:
        options = replace(options, **fit_input.option_overrides)
    options = inherit_value_options(
        options, expected_input.schema.read_options if expected_input else {}
    )
    # A frame is filtered last, together with the arrays that have a value for each of its rows.
    needs_mask = options.filters is not None and is_in_memory(fit_input.X)
    X, header = inspect_input(
        fit_input.X, replace(options, filters=None) if needs_mask else options
    )
    metadata_columns, metadata_values = _parse_metadata_arguments(
        replace(fit_input, X=X), header, expected_input, training_input, client
    )
    dropped = _find_dropped_columns(fit_input.drop, header, training_input, expected_input)
    selection = select_input_columns(header, metadata_columns, dropped, expected_input, options)
    check_not_empty((1 if header.n_rows is None else header.n_rows, len(selection.feature_columns)))
    for metadata_kind, values in metadata_values.items():
        if is_dask(values) and is_in_memory(X):
            metadata_values[metadata_kind] = values = to_metadata_table(
                metadata_kind, values.compute()
            )
        if header.n_rows is not None and not is_dask(values):
            check_length(metadata_kind, len(values), header.n_rows)
    if needs_mask:
        mask = compute_row_mask(X, options)
        check_filter_matches(int(mask.sum()), options)
        X, header = take_matching_rows(X, mask), replace(header, n_rows=int(mask.sum()))
        for metadata_kind, values in metadata_values.items():
            metadata_values[metadata_kind] = take_matching_rows(values, mask)
    elif options.filters is not None and metadata_values:
        name = ARGUMENT_NAMES[next(iter(metadata_values))]
        raise ValueError(
            f"With filters, {name} can be an array only if X is in memory. Make {name} a column of "
            "X, and pass its name."
        )
    schema = _make_input_schema(header, selection, metadata_values, expected_input)
    return ValidatedInput(X, header, selection, metadata_values, dropped, options, schema)


def find_base_margin_columns(schema: InputSchema, header: InputHeader) -> list[str]:
    """Return the columns of `header` for the base margins that the model was trained with."""
    names = schema.base_margin_columns
    matches_by_name = {} if header.is_matrix else find_columns(names, header.names)
    if schema.has_base_margin and not (names and len(matches_by_name) == len(names)):
        absent_names = [name for name in names if name not in matches_by_name]
        cause = f"X has no column {absent_names[0]!r}" if absent_names else "none was passed"
        raise ValueError(
            f"The model was trained with base_margin, but {cause}. Pass base_margin as a column "
            "name or as one value per row, or pass base_margin=0 to omit the offset."
        )
    return list(matches_by_name.values())


def _make_input_schema(
    header: InputHeader,
    selection: ColumnSelection,
    metadata_values: Mapping[MetadataColumn, Any],
    expected_input: ExpectedInput | None,
) -> InputSchema:
    """Return `expected_input.schema`, or a new schema, with this input's metadata columns."""
    if expected_input:
        schema = replace(
            expected_input.schema, is_sparse=expected_input.schema.is_sparse or header.is_sparse
        )
    else:
        frequencies = {}
        if header.period_frequencies:
            pairs = zip(selection.feature_names, selection.feature_columns, strict=True)
            frequencies = {
                name: header.period_frequencies[column]
                for name, column in pairs
                if column in header.period_frequencies
            }
        has_positional_names = not header.is_matrix and has_generated_names(
            selection.feature_columns
        )
        schema = InputSchema(
            has_names=header.has_names,
            column_labels=()
            if header.has_names or header.is_matrix
            else tuple(selection.feature_columns),
            column_count=header.count_columns() if has_positional_names else None,
            period_frequencies=frequencies,
            is_sparse=header.is_sparse,
        )
    columns = selection.metadata_columns
    return replace(
        schema,
        read_options=get_value_options(selection.options),
        has_base_margin="base_margin" in columns or "base_margin" in metadata_values,
        base_margin_columns=tuple(columns.get("base_margin", ())),
        weight_column=columns.get("weight", [None])[0],
        group_column=columns.get("group", [None])[0],
    )


def _parse_metadata_arguments(
    fit_input: FitInput,
    header: InputHeader,
    expected_input: ExpectedInput | None,
    training_input: ValidatedInput | None,
    client: ClientLike,
) -> tuple[dict[MetadataColumn, Sequence[str]], dict[MetadataColumn, Any]]:
    """Return two dicts: the metadata kinds passed as column names, and those passed as arrays."""
    metadata_columns: dict[MetadataColumn, Sequence[str]] = {}
    metadata_values = {}
    for metadata_kind in ARGUMENT_NAMES:
        argument = getattr(fit_input, metadata_kind)
        if argument is None:
            if inherited := _inherit_columns(
                metadata_kind, fit_input, header, expected_input, training_input
            ):
                metadata_columns[metadata_kind] = inherited
        elif names := _find_named_columns(metadata_kind, argument, header):
            metadata_columns[metadata_kind] = names
        elif not (metadata_kind == "base_margin" and is_zero(argument)):
            if is_dask(fit_input.X) or is_dask(argument):
                from dtrees.data.dask_collections import align_by_index

                argument = align_by_index(metadata_kind, fit_input.X, argument, client)
            metadata_values[metadata_kind] = validate_metadata_values(metadata_kind, argument)
    if fit_input.requires_target and "target" not in [*metadata_columns, *metadata_values]:
        raise ValueError(MISSING_TARGET_MESSAGE)
    return metadata_columns, metadata_values


def _find_named_columns(
    metadata_kind: MetadataColumn, argument: Any, header: InputHeader
) -> list[str]:
    """Return the column names in `argument`, or [] if it contains a value for each row."""
    names = parse_column_names(argument)
    if isinstance(argument, str) or not names:
        return names
    are_values = len(names) == header.n_rows or len(set(names)) < len(names)
    # The strings are values if there is one per row, if any is repeated, or if none matches a
    # column. Otherwise, those without a match are treated as misspelled column names.
    if are_values or not find_columns(names, header.names):
        return []
    check_column_count(metadata_kind, len(names))
    return names


def _inherit_columns(
    metadata_kind: MetadataColumn,
    fit_input: FitInput,
    header: InputHeader,
    expected_input: ExpectedInput | None,
    training_input: ValidatedInput | None,
) -> Sequence[str]:
    """Return the columns that training used for `metadata_kind`, for a call that omits it."""
    if expected_input and metadata_kind == "base_margin":
        return find_base_margin_columns(expected_input.schema, header)
    if expected_input is None or header.is_matrix or metadata_kind == "segment":
        return []
    if metadata_kind == "target":
        return (
            training_input.selection.metadata_columns.get(metadata_kind, [])
            if training_input
            else []
        )
    name = (
        expected_input.schema.weight_column
        if metadata_kind == "weight"
        else expected_input.schema.group_column
    )
    is_inherited = name is not None and fit_input.requires_target
    return list(find_columns([str(name)], header.names).values()) if is_inherited else []


def _find_dropped_columns(
    drop: Sequence[str | int] | str | None,
    header: InputHeader,
    training_input: ValidatedInput | None,
    expected_input: ExpectedInput | None,
) -> list[str]:
    """Return the names in `header` that match `drop`.

    A name without a match raises ValueError only if `expected_input` is None, as for a new model's
    training set.
    """
    column_labels = [drop] if isinstance(drop, str | int) else [] if drop is None else drop
    names = [
        f"x{label}" if header.is_matrix and not isinstance(label, str) else str(label)
        for label in column_labels
    ]
    if expected_input is None:
        return match_columns(names, header.names) if names else []
    if header.is_matrix and len(header.names) == len(expected_input.column_types):
        return []  # The matrix already contains only the expected features.
    names += training_input.drop if training_input else ()
    return list(find_columns(names, header.names).values()) if names else []
