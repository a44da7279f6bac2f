"""Selection of an input's feature and metadata columns, by name or by position.

The selected values are converted to the types that they had in the training input.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees.data.blocks import MetadataColumn
from dtrees.data.deferred_rows import DeferredRows
from dtrees.data.header import InputHeader, get_value_options, inherit_value_options
from dtrees.data.matrix import convert_array_to_table, is_matrix, is_numeric_matrix, is_sparse
from dtrees.data.matrix_schema import FeatureSchema, MatrixSchema
from dtrees.data.metadata_columns import (
    ARGUMENT_NAMES,
    convert_periods_to_times,
    decode_metadata_column,
)
from dtrees.data.sparse_features import extract_sparse_features, parse_sparse_names
from dtrees.model.categories import has_numeric_text, reject_numeric_column
from dtrees.model.feature_list import FeatureList
from dtrees.model.features import Feature, InputSchema, add_column_name_to_errors
from dtrees_storage.sources.options import ColumnType, ReadOptions
from dtrees_storage.sources.positional_names import (
    PositionalNames,
    append_names,
    exclude_names,
    parse_name_indices,
    take_names,
)
from dtrees_storage.sources.schema import (
    SPARSE_COLUMN,
    check_period_frequency,
    find_columns,
    get_canonical_type,
    get_column_type,
    is_canonical_number,
    mask_missing,
    match_columns,
    normalize_text,
)
from dtrees_storage.sources.source import ColumnSpec
from dtrees_storage.sources.tables import to_arrow
from dtrees_storage.sources.text.type_inference import (
    RowParseError,
    is_number,
    make_numeric_text_validator,
    parse_numbers,
    parse_strings,
    parse_times,
)

_GENERATED_NAME_PATTERN = re.compile(r"x?\d+")

#: The name of a Dataset's virtual row id column. The control character prevents a collision with a
#: user's column name.
ROW_ID_COLUMN = "\x1frow id"
#: The metadata kinds whose text columns are parsed as numbers.
NUMERIC_METADATA_KINDS: Sequence[MetadataColumn] = ("weight", "base_margin")
_DEFAULT_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class NumberTypes(Mapping[str, ColumnType]):
    """Maps each of `names` to "number", without a dict entry for each name."""

    names: PositionalNames

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __getitem__(self, name: str) -> ColumnType:
        if name not in self.names:
            raise KeyError(name)
        return "number"


@dataclass(frozen=True)
class ExpectedInput:
    """The features and column types that an input must have to match the training input."""

    column_types: Mapping[str, ColumnType]
    schema: InputSchema
    #: The categories of each categorical feature of a trained model.
    categories: Mapping[str, pa.Array] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_features(cls, features: Sequence[Feature], schema: InputSchema | None) -> Self:
        features, schema = FeatureList.from_features(features), schema or InputSchema()
        explicit = features.explicit.values()
        categories = {
            feature.name: feature.categories for feature in explicit if feature.categories
        }
        dtypes = {features.dtype, *(feature.dtype for feature in explicit)}
        are_numbers = all(_parse_column_type(dtype) == "number" for dtype in dtypes)
        if isinstance(features.names, PositionalNames) and are_numbers:
            return cls(NumberTypes(features.names), schema, categories)
        column_types = {feature.name: _parse_column_type(feature.dtype) for feature in features}
        return cls(column_types, schema, categories)

    @classmethod
    def from_fields(cls, fields: FeatureSchema, schema: InputSchema) -> Self:
        if isinstance(fields, MatrixSchema):
            return cls(NumberTypes(fields.names), schema)
        return cls({column.name: _parse_column_type(str(column.type)) for column in fields}, schema)

    @property
    def names(self) -> Sequence[str]:
        types = self.column_types
        return types.names if isinstance(types, NumberTypes) else list(types)

    def get_types_by_column(self, columns: Sequence[str]) -> Mapping[str, ColumnType]:
        """Return `column_types` with the keys `columns`, which are the features' input columns."""
        if isinstance(self.column_types, NumberTypes) and isinstance(columns, PositionalNames):
            return NumberTypes(columns)
        return dict(zip(columns, self.column_types.values(), strict=True))


def has_generated_names(names: Iterable[str]) -> bool:
    """Return whether all `names` have the form of generated names, such as "x1" or "1"."""
    if isinstance(names, PositionalNames):
        names = names.leading_names + names.trailing_names
    return all(map(_GENERATED_NAME_PATTERN.fullmatch, names))


def find_feature_columns(
    expected_input: ExpectedInput,
    header: InputHeader,
    candidates: Sequence[str],
    targets: Sequence[str],
) -> Sequence[str]:
    """Return the name of the input column for each expected feature.

    `candidates` are the columns that are not metadata, index or dropped columns. If features are
    matched by position, there must be exactly one candidate per feature.
    """
    names = list(expected_input.schema.column_labels) or expected_input.names
    if header.index_range is not None:
        columns = _find_libsvm_features(names, header, expected_input.schema)
    elif _is_matched_by_name(names, header, targets, expected_input.schema):
        columns = match_columns(names, header.names)
        if header.is_positional and len(candidates) == len(names) and {*candidates} != {*columns}:
            raise ValueError(
                f"X has no column names, so its feature columns are ambiguous: {columns} as in "
                f"training, or {list(candidates)}. Name the columns with column_names=[...]."
            )
    else:
        columns = _match_by_position(len(names), header, candidates)
    if target := next((name for name in targets if name in columns), None):
        raise ValueError(
            f"Column {target!r} is a feature of the model, so it cannot be the target y. Pass "
            "the name of the target column."
        )
    frequencies = expected_input.schema.period_frequencies
    if frequencies is not None and (frequencies or header.period_frequencies):
        for name, column in zip(expected_input.column_types, columns, strict=True):
            actual_frequency = header.period_frequencies.get(column)
            check_period_frequency(column, actual_frequency, frequencies.get(name))
    return columns


def _parse_column_type(dtype: str) -> ColumnType:
    if "string" in dtype:
        return "text"
    return "time" if dtype.startswith(("time", "date", "duration")) else "number"


def _is_matched_by_name(
    names: Sequence[str], header: InputHeader, targets: Sequence[str], schema: InputSchema
) -> bool:
    """Return whether to find the features `names` in `header` by name rather than by position."""
    if header.is_matrix or not (schema.has_names or schema.column_labels):
        return False
    matched_names = find_columns(names, header.names).values()
    # Generated column names encode positions, so they identify the same columns only if `header`
    # has the column layout of the training data.
    if header.is_positional:
        has_same_column_count = schema.column_count in (None, header.count_columns())
        return (
            has_same_column_count
            and len(matched_names) == len(names)
            and set(matched_names).isdisjoint(targets)
        )
    if matched_names:
        return True
    if schema.has_names and not header.has_names and has_generated_names(names):
        # The training file had no header, and this input is a DataFrame with numbered columns.
        return False
    # No name matches. Fall back to positions only if `names` are "x0", "x1"... or "0", "1"...
    return names not in (PositionalNames(range(len(names))), list(map(str, range(len(names)))))


def _match_by_position(
    n_features: int, header: InputHeader, candidates: Sequence[str]
) -> Sequence[str]:
    if len(candidates) != n_features:
        # scikit-learn's estimator checks match the first sentence of this message.
        preview = ", ".join(map(repr, candidates[:10])) + (", ..." if len(candidates) > 10 else "")
        detail = "" if header.is_matrix else f" Its columns ({preview}) are matched by position."
        raise ValueError(
            f"X has {len(candidates)} features, but dtrees is expecting {n_features} features "
            f"as input.{detail} Pass exactly the training features, in the same order."
        )
    return candidates


def _find_libsvm_features(
    names: Sequence[str], header: InputHeader, schema: InputSchema
) -> Sequence[str]:
    """Match the features to LibSVM indices. An index that never occurs is a column of zeros."""
    assert header.index_range is not None
    # Models saved by dtrees 0.1 store neither `features_with_missing` nor `is_sparse`.
    may_be_libsvm_model = schema.is_sparse or schema.features_with_missing is None
    if (
        may_be_libsvm_model
        and schema.has_names
        and has_generated_names(exclude_names(names, {"label", "qid"}))
    ):
        return names
    n_features, indices = len(names), header.index_range
    if not indices or (indices.start == 0 and indices.stop <= n_features):
        return PositionalNames(range(n_features))
    if indices.start > 0 and indices.stop == n_features + 1:
        return PositionalNames(range(1, n_features + 1))
    cause = (
        "which are out of range for"
        if indices.stop > n_features
        else "which could be 0-based or 1-based for"
    )
    raise ValueError(
        f"The LibSVM data has the indices {indices.start} to {indices.stop - 1}, {cause} the "
        f"{n_features} features that the model matches by position. Read it with sklearn.datasets."
        f"load_svmlight_file(path, n_features={n_features}, zero_based=...) as for training."
    )


@dataclass(frozen=True)
class ColumnSelection:
    """The columns to read from an input, and how to convert them."""

    #: The names of the features in the model.
    feature_names: Sequence[str]
    #: The names of the same features in the input.
    feature_columns: Sequence[str]
    metadata_columns: Mapping[MetadataColumn, Sequence[str]] = dataclasses.field(
        default_factory=dict
    )
    #: The declared type of each column, as in `ReadOptions.column_types`.
    column_types: Mapping[str, ColumnType] = dataclasses.field(default_factory=dict)
    #: Additional columns to read, such as those that `predict_to` copies to its output.
    keep: Sequence[str] = ()
    #: The type that each feature had in training, by input column. Empty for the training input.
    training_types: Mapping[str, ColumnType] = dataclasses.field(default_factory=dict)
    #: Text-file columns whose feature had only non-numeric categories in training.
    #: `extract_features` rejects such a column if it contains only numbers.
    non_numeric_columns: frozenset[str] = frozenset()
    #: Only `decimal`, `thousands`, `date_format` and `missing_values` are set.
    options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    #: `feature_columns`, if they are read from the `SPARSE_COLUMN` of LibSVM files.
    sparse_names: PositionalNames | None = None
    #: False for a block of rows whose text has been checked for numbers as part of its column.
    should_validate_text: bool = True
    #: The frequency of the segment column, if it contains pandas periods.
    segment_frequency: str | None = None

    @property
    def columns(self) -> Sequence[str]:
        metadata_names = (name for names in self.metadata_columns.values() for name in names)
        features = self.feature_columns
        if self.sparse_names:
            features = [*self.sparse_names.leading_names, SPARSE_COLUMN]
        return append_names(features, [*metadata_names, *self.keep])

    @property
    def feature_indices(self) -> np.ndarray:
        """The indices of the features in a matrix, whose columns are named "x0", "x1" and so on."""
        return parse_name_indices(self.feature_columns)

    def select_features(self, indices: Sequence[int]) -> ColumnSelection:
        """Return a selection of the features at `indices`, with all metadata columns."""
        names = take_names(self.feature_names, indices)
        columns = take_names(self.feature_columns, indices)
        return replace(self, feature_names=names, feature_columns=columns)

    def get_read_options(self, options: ReadOptions) -> ReadOptions:
        """Return `options` with `self.column_types` as the defaults of its `column_types`.

        A file reader then keeps a value such as "1.50" in a text feature as text.
        """
        return replace(options, column_types={**self.column_types, **options.column_types})

    def convert_input(self, data: Any) -> Any:
        """Return the selected columns of `data` as an Arrow table.

        A numeric matrix is returned with all its columns, and with NaN for `missing_values`.
        """
        if isinstance(data, DeferredRows):
            data = data.convert_all()
        if is_numeric_matrix(data):
            return replace_missing_with_nan(data, self.options)
        columns = list(self.columns)
        if is_matrix(data):
            indices = [int(name[1:]) for name in columns]
            # The strings of a trained model's features are not parsed as numbers here.
            # `extract_features` parses them later, according to `training_types`.
            declared = {name: kind for name, kind in self.column_types.items() if kind == "text"}
            column_types = {**self.training_types, **declared}
            types_by_index = {int(name[1:]): kind for name, kind in column_types.items()}
            data = convert_array_to_table(data, indices, types_by_index).rename_columns(columns)
        table = to_arrow(
            data,
            columns=columns,
            column_types=self.column_types,
            mixed_columns=self.training_types,
        )
        if self.should_validate_text and not self.training_types:
            schema = table.select(self.feature_columns).schema
            make_numeric_text_validator(schema, self.column_types).check_rows(table)
        return table

    def extract_features(self, table: pa.Table) -> Any:
        """Return the features under the model's names, converted to their training types.

        The result is a table, or a CSR matrix if `sparse_names` is set.
        """
        if self.sparse_names:
            matrix = extract_sparse_features(table, self.sparse_names)
            return replace_missing_with_nan(matrix, self.options)
        table = table.select(self.feature_columns)
        for index, dtype in enumerate(table.schema.types):
            name = self.feature_columns[index]
            column_type = self.training_types.get(name)
            if name in self.non_numeric_columns:
                with add_column_name_to_errors(name):
                    reject_numeric_column(table.column(index))
            is_already_numeric = column_type == "number" and is_canonical_number(dtype)
            if self.options.missing_values or (column_type and not is_already_numeric):
                column = table.column(index)
                converted = convert_column(name, column, column_type, self.options)
                table = table if converted is column else table.set_column(index, name, converted)
        return table.rename_columns(list(self.feature_names))

    def extract_metadata_columns(
        self, table: pa.Table
    ) -> dict[MetadataColumn, list[pa.ChunkedArray]]:
        columns = {}
        for metadata_kind, names in self.metadata_columns.items():
            is_numeric = metadata_kind in NUMERIC_METADATA_KINDS
            column_type: ColumnType | None = "number" if is_numeric else None
            options = self.options if is_numeric or metadata_kind == "segment" else _DEFAULT_OPTIONS
            converted = (convert_column(name, table[name], column_type, options) for name in names)
            if metadata_kind == "segment" and (frequency := self.segment_frequency):
                converted = (convert_periods_to_times(column, frequency) for column in converted)
            columns[metadata_kind] = list(
                map(decode_metadata_column, map(pa.chunked_array, converted))
            )
        return columns


def select_input_columns(
    header: InputHeader,
    metadata_columns: Mapping[MetadataColumn, Sequence[str]],
    drop: Sequence[str],
    expected_input: ExpectedInput | None,
    options: ReadOptions,
) -> ColumnSelection:
    """Select the `expected_input` features or, if `expected_input` is None, all candidate columns.

    The candidates are the columns that are not metadata, index or dropped columns.
    """
    if header.is_matrix and metadata_columns:
        metadata_kind, (name, *_) = next(iter(metadata_columns.items()))
        raise ValueError(
            f"X is an array and has no column {name!r}. "
            f"Pass {ARGUMENT_NAMES[metadata_kind]} as an array too."
        )
    metadata_columns = {
        metadata_kind: match_columns(names, header.names)
        for metadata_kind, names in metadata_columns.items()
    }
    excluded = {*drop, *header.index_columns, *header.constant_keys}.union(
        *(names for metadata_kind, names in metadata_columns.items() if metadata_kind != "segment")
    )
    feature_columns = exclude_names(header.names, excluded)
    # A segment column may be a feature. It is excluded only if there are too many candidates.
    segment_names = metadata_columns.get("segment")
    if segment_names and expected_input and len(feature_columns) > len(expected_input.column_types):
        feature_columns = exclude_names(header.names, excluded.union(segment_names))
    training_types: Mapping[str, ColumnType] = {}
    non_numeric_columns: frozenset[str] = frozenset()
    if expected_input is None:
        names = (
            feature_columns if header.has_names else PositionalNames(range(len(feature_columns)))
        )
    else:
        names = expected_input.names
        feature_columns = find_feature_columns(
            expected_input, header, feature_columns, metadata_columns.get("target", ())
        )
        training_types = expected_input.get_types_by_column(feature_columns)
        non_numeric_columns = _find_non_numeric_columns(header, feature_columns, expected_input)
    selection = ColumnSelection(
        names, feature_columns, metadata_columns, training_types=training_types
    )
    column_types = _choose_file_column_types(header, training_types)
    if options.column_types:
        for name, column in find_columns(options.column_types, selection.columns).items():
            column_types[column] = options.column_types[name]
    value_options = get_value_options(inherit_value_options(options, header.value_options))
    selection = replace(
        selection,
        column_types=column_types,
        non_numeric_columns=non_numeric_columns.difference(options.column_types),
        options=ReadOptions(**value_options),
        segment_frequency=header.period_frequencies.get(segment_names[0])
        if segment_names
        else None,
    )
    if header.index_range is not None and _can_stay_sparse(selection):
        return replace(selection, sparse_names=parse_sparse_names(feature_columns))
    return selection


def _can_stay_sparse(selection: ColumnSelection) -> bool:
    """Return whether all features are numbers, and an absent entry is not a missing value."""
    types, options = selection.training_types, selection.options
    return (
        (isinstance(types, NumberTypes) or set(types.values()) <= {"number"})
        and not any(name in selection.feature_columns for name in selection.column_types)
        and not (options.missing_values and 0 in parse_numeric_missing_values(options))
    )


def _find_non_numeric_columns(
    header: InputHeader, feature_columns: Sequence[str], expected_input: ExpectedInput
) -> frozenset[str]:
    """Return the text-file columns whose feature had only non-numeric categories in training."""
    if header.stored_types is None or not expected_input.categories:
        return frozenset()
    return frozenset(
        column
        for (name, column_type), column in zip(
            expected_input.column_types.items(), feature_columns, strict=True
        )
        if column not in header.stored_types
        and column_type == "text"
        and name in expected_input.categories
        and not has_numeric_text(expected_input.categories[name])
    )


def _choose_file_column_types(
    header: InputHeader, training_types: Mapping[str, ColumnType]
) -> dict[str, ColumnType]:
    """Return the `column_types` for a file reader, so that features keep their training types."""
    if header.stored_types is None or header.index_range is not None:
        return {}
    column_types: dict[str, ColumnType] = {}
    for name, column_type in training_types.items():
        stored_type = get_canonical_type(name, header.stored_types.get(name, pa.null()))
        if stored_type == pa.string():
            column_types[name] = "text"  # `convert_column` parses it if necessary.
        elif stored_type == pa.null() and column_type != "number":
            column_types[name] = column_type
    return column_types


def convert_column(
    name: str, column: pa.ChunkedArray, column_type: ColumnType | None, options: ReadOptions
) -> pa.ChunkedArray | pa.Array:
    """Convert `column`, which has a canonical Arrow type, to `column_type` if that is not None.

    Text is parsed like the fields of a CSV file, and `options.missing_values` become null.
    """
    is_text = get_column_type(column.type) == "text"
    if is_text and column_type not in (None, "text"):
        column = _parse_text_column(
            name, column.cast(pa.string()).combine_chunks(), column_type, options
        )
    elif column_type and column_type != get_column_type(column.type) and _is_all_missing(column):
        # The type of an all-null column is a placeholder, and may differ between blocks.
        return pa.nulls(len(column))
    return _mask_missing_values(column, options) if options.missing_values else column


def replace_missing_with_nan(matrix: Any, options: ReadOptions) -> Any:
    """Return the dense or sparse `matrix` with `options.missing_values` replaced by NaN."""
    if not options.missing_values:
        return matrix
    missing_numbers = parse_numeric_missing_values(options)
    if is_sparse(matrix) and 0 in missing_numbers:
        raise ValueError(
            "missing_values includes 0, but the absent entries of a sparse matrix are zeros and "
            "cannot be missing. Pass a dense array."
        )
    values = matrix.data if is_sparse(matrix) else matrix
    is_missing = np.isin(values, missing_numbers.astype(np.result_type(values.dtype, np.float32)))
    if not is_missing.any():
        return matrix
    masked = matrix.astype(np.result_type(values.dtype, np.float32))
    (masked.data if is_sparse(matrix) else masked)[is_missing] = np.nan
    return masked


def _parse_text_column(
    name: str, text: pa.Array, column_type: ColumnType, options: ReadOptions
) -> pa.Array:
    try:
        values = parse_strings(text, ColumnSpec(name, pa.null(), column_type), options)
        # Integers of 2^63 or more are parsed as float64, which loses precision, so try uint64.
        if values.type == pa.float64():
            with contextlib.suppress(pa.ArrowInvalid):
                return mask_missing(text, values.is_null()).cast(pa.uint64())
        return values
    except RowParseError:
        if column_type == "time":
            with add_column_name_to_errors(name):
                raise
    # Parsing failed. A column that was all missing in training is typed as numeric, but may contain
    # text now. No tree splits on such a column, and `convert_to_floats` rejects text in the columns
    # that trees do split on.
    return text


def _is_all_missing(column: pa.ChunkedArray) -> bool:
    return pc.all(column.is_null(nan_is_null=True), min_count=0).as_py()


def _mask_missing_values(column: pa.ChunkedArray | pa.Array, options: ReadOptions) -> pa.Array:
    """Replace the values of `column` that match `options.missing_values` with null."""
    dtype, tokens = column.type, _get_missing_tokens(options)
    if get_column_type(dtype) == "text":
        distinct_values = column.unique().cast(pa.string())
        missing_strings = distinct_values.filter(pc.is_in(normalize_text(distinct_values), tokens))
        if not len(missing_strings):
            return column
        text = column.cast(pa.string())
        return pc.if_else(pc.is_in(text, missing_strings), None, text)
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_integer(dtype) or pa.types.is_floating(dtype):
        comparison_type = dtype if pa.types.is_floating(dtype) else pa.float64()
        missing_numbers = pa.array(parse_numeric_missing_values(options)).cast(
            comparison_type, safe=False
        )
        return mask_missing(
            values, pc.is_in(values.cast(comparison_type, safe=False), missing_numbers)
        )
    for index in range(len(tokens) if get_column_type(dtype) == "time" else 0):
        if (time := parse_times(tokens[index : index + 1], options.date_format)) is not None:
            # The cast fails if `time` is out of range for `dtype`.
            with contextlib.suppress(pa.ArrowException):
                values = mask_missing(values, pc.is_in(values, time.cast(dtype)))
    return values


def _get_missing_tokens(options: ReadOptions) -> pa.Array:
    return pa.array([str(token) for token in options.missing_values], pa.string())


def parse_numeric_missing_values(options: ReadOptions) -> np.ndarray:
    """Return the numeric entries of `options.missing_values` as a float64 array."""
    tokens = _get_missing_tokens(options)
    numbers = parse_numbers(
        tokens.filter(is_number(tokens, options)), options, should_keep_ids=False
    )
    return np.asarray(numbers, np.float64)
