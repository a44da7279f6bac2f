"""Blocks that are views of in-memory data, and the schema that unifies the types of blocks."""

import functools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from dtrees.data.blocks import (
    BlockTable,
    MetadataColumn,
    RowBatch,
    map_metadata,
)
from dtrees.data.column_selection import ColumnSelection
from dtrees.data.matrix import (
    FeatureMatrix,
    canonicalize_matrix,
    get_canonical_dtype,
    slice_rows,
    take_columns,
    take_rows,
)
from dtrees.data.memory_planner import (
    compute_block_bounds,
    compute_block_bytes,
    count_decoded_bytes,
)
from dtrees.data.metadata_columns import ARGUMENT_NAMES
from dtrees.data.validation import ValidatedInput
from dtrees_storage.chunked_arrays import combine_chunks
from dtrees_storage.sources.positional_names import to_index_array
from dtrees_storage.sources.schema import cast_column, find_common_type, get_canonical_type


@dataclass(frozen=True)
class MemoryBlock:
    """A `RowBlock` that is a view of consecutive rows in this process's memory."""

    first_id: int
    source: FeatureMatrix
    #: The block's rows in `source`, or None for all. A slice of a table has an overhead for each
    #: column, so it is created only when the block is read.
    bounds: tuple[int, int] | None
    #: The column index in `source` of each feature.
    feature_indices: np.ndarray
    metadata_columns: Mapping[MetadataColumn, Sequence[pa.ChunkedArray]]
    identity = None

    @property
    def name(self) -> str:
        return f"rows {self.first_id} to {self.first_id + self.max_rows - 1}"

    @property
    def max_rows(self) -> int:
        return self.bounds[1] - self.bounds[0] if self.bounds else self.source.shape[0]

    @property
    def n_features(self) -> int:
        return len(self.feature_indices)

    @functools.cached_property
    def n_bytes(self) -> int:
        metadata_bytes = _count_metadata_bytes(self.metadata_columns)
        return count_decoded_bytes(self._slice_rows(self.source), self.n_features) + metadata_bytes

    def is_readable(self) -> bool:
        return True

    def read(self, features: Sequence[int], row_indices: np.ndarray | None = None) -> RowBatch:
        """Read `features` of all rows, or of those at `row_indices` in this block."""
        column_indices = self.feature_indices[to_index_array(features)]
        ids = np.arange(self.first_id, self.first_id + self.max_rows, dtype=np.uint64)
        # Select a table's columns before its rows, and a matrix's rows before its columns, so that
        # only the requested values are copied.
        is_table = isinstance(self.source, pa.Table)
        source = take_columns(self.source, column_indices) if is_table else self.source
        data, metadata = self._slice_rows(source), self.metadata_columns
        if row_indices is not None:
            ids, data = ids[row_indices], take_rows(data, row_indices)
            metadata = map_metadata(operator.methodcaller("take", row_indices), metadata)
        if not is_table:
            data = canonicalize_matrix(take_columns(data, column_indices))
        return RowBatch(ids, data, combine_metadata_chunks(metadata))

    def _slice_rows(self, source: FeatureMatrix) -> FeatureMatrix:
        return slice_rows(source, *self.bounds) if self.bounds else source


def split_into_blocks(
    data: FeatureMatrix,
    selection: ColumnSelection,
    metadata_values: Mapping[MetadataColumn, pa.Table],
    n_threads: int,
    task_budget_bytes: int,
    first_id: int = 0,
) -> Iterator[MemoryBlock]:
    """Split `data`, a result of `selection.convert`, and `metadata_values` into row blocks."""
    metadata_columns = {
        metadata_kind: table.columns for metadata_kind, table in metadata_values.items()
    }
    if isinstance(data, pa.Table):
        metadata_columns |= selection.extract_metadata_columns(data)
        data, feature_indices = (
            selection.extract_features(data),
            np.arange(len(selection.feature_columns)),
        )
    else:
        feature_indices = selection.feature_indices
    block_bytes = compute_block_bytes(task_budget_bytes)
    metadata_bytes = _count_metadata_bytes(metadata_columns)
    bounds = compute_block_bounds(
        data, n_threads, len(feature_indices), block_bytes, metadata_bytes
    )
    for start, stop in bounds:
        metadata = map_metadata(operator.itemgetter(slice(start, stop)), metadata_columns)
        if isinstance(data, pa.Table) and len(bounds) > 1:
            yield MemoryBlock(first_id + start, data, (start, stop), feature_indices, metadata)
        else:
            rows = slice_rows(data, start, stop)
            yield MemoryBlock(first_id + start, rows, None, feature_indices, metadata)


def _count_metadata_bytes(metadata: Mapping[MetadataColumn, Sequence[pa.ChunkedArray]]) -> int:
    return sum(column.nbytes for columns in metadata.values() for column in columns)


def combine_metadata_chunks(
    columns: Mapping[MetadataColumn, Sequence[pa.ChunkedArray]],
) -> dict[MetadataColumn, list[pa.Array]]:
    """Combine each column's chunks. The keys are sorted, so that all blocks have the same order."""
    return {
        metadata_kind: list(map(combine_chunks, columns[metadata_kind]))
        for metadata_kind in sorted(columns)
    }


def make_memory_table(validated: ValidatedInput, n_threads: int, memory_budget: int) -> BlockTable:
    selection = validated.selection
    data, metadata_values = selection.convert_input(validated.X), validated.metadata_values
    blocks = list(
        split_into_blocks(data, selection, metadata_values, n_threads, memory_budget // n_threads)
    )
    features = blocks[0].source
    if isinstance(features, pa.Table):
        feature_types = [get_canonical_type(field.name, field.type) for field in features.schema]
    else:
        feature_types = [_get_matrix_type(features)] * len(selection.feature_columns)
    metadata_types = map_metadata(lambda column: column.type, blocks[0].metadata_columns)
    return validated.make_block_table(feature_types, metadata_types, blocks)


@dataclass(frozen=True, slots=True)
class _ObservedType:
    dtype: pa.DataType
    #: If False, the column contains only nulls, and any other observed type overrides `dtype`.
    has_values: bool = True

    @classmethod
    def from_column(cls, column: pa.Array | pa.ChunkedArray, dtype: pa.DataType) -> Self:
        return cls(dtype, column.null_count < len(column))


@dataclass(frozen=True)
class BlockSchema:
    """The column types of one or more blocks.

    The partitions of a Dask collection may have different column types, which `merge` unifies.
    """

    #: One type per feature for a table, or a single type for a matrix.
    features: tuple[_ObservedType, ...]
    metadata_columns: tuple[tuple[MetadataColumn, _ObservedType], ...]

    @classmethod
    def from_rows(cls, rows: RowBatch) -> Self:
        if isinstance(rows.features, pa.Table):
            features = [
                _ObservedType.from_column(column, get_canonical_type("", column.type))
                for column in rows.features.columns
            ]
        else:
            features = [_ObservedType(_get_matrix_type(rows.features))]
        metadata_columns = [
            (metadata_kind, _ObservedType.from_column(column, column.type))
            for metadata_kind, columns in rows.metadata_columns.items()
            for column in columns
        ]
        # Equal types share an object, because the client holds the schema of every partition.
        distinct: dict[_ObservedType, _ObservedType] = {}
        return cls(
            tuple(distinct.setdefault(item, item) for item in features), tuple(metadata_columns)
        )

    def get_feature_types(self, n_features: int) -> list[pa.DataType]:
        return [observed.dtype for observed in self.features] * (n_features // len(self.features))

    def get_metadata_types(self) -> dict[MetadataColumn, list[pa.DataType]]:
        types: dict[MetadataColumn, list[pa.DataType]] = {}
        for metadata_kind, observed in self.metadata_columns:
            types.setdefault(metadata_kind, []).append(observed.dtype)
        return types

    def merge(self, other: BlockSchema, feature_names: Sequence[str]) -> BlockSchema:
        n_types = max(len(self.features), len(other.features))
        self_types = self._broadcast_features(n_types)
        other_types = other._broadcast_features(n_types)
        features = map(_unify_types, feature_names[:n_types], self_types, other_types, strict=True)
        pairs = zip(self.metadata_columns, other.metadata_columns, strict=True)
        metadata_columns = (
            (metadata_kind, _unify_types(ARGUMENT_NAMES[metadata_kind], first, second))
            for (metadata_kind, first), (_, second) in pairs
        )
        return BlockSchema(tuple(features), tuple(metadata_columns))

    def cast_rows(self, rows: RowBatch, feature_indices: Sequence[int]) -> RowBatch:
        """Cast `rows`, which contain the features at `feature_indices`, to this schema."""
        features, metadata_types = rows.features, self.get_metadata_types()
        if isinstance(features, pa.Table):
            types = [self.features[index].dtype for index in feature_indices]
            if features.schema.types != types:
                columns = zip(features.column_names, features.columns, types, strict=True)
                features = pa.table(
                    {
                        name: cast_column(name, combine_chunks(column), dtype)
                        for name, column, dtype in columns
                    }
                )
        elif len(self.features) == 1:
            features = features.astype(self.features[0].dtype.to_pandas_dtype(), copy=False)
        metadata_columns = {
            metadata_kind: [
                column
                if column.type == dtype
                else cast_column(ARGUMENT_NAMES[metadata_kind], column, dtype)
                for column, dtype in zip(columns, metadata_types[metadata_kind], strict=True)
            ]
            for metadata_kind, columns in rows.metadata_columns.items()
        }
        return RowBatch(rows.ids, features, metadata_columns)

    def _broadcast_features(self, n_features: int) -> tuple[_ObservedType, ...]:
        """Return one type per feature, repeating the single type of a matrix."""
        return self.features * (n_features // len(self.features))


def unify_schemas(
    schemas: Iterable[BlockSchema | None], feature_names: Sequence[str]
) -> BlockSchema | None:
    """Return a schema to which all of `schemas` can be cast, or None if all are None."""
    unified: BlockSchema | None = None
    for schema in filter(None, dict.fromkeys(schemas)):
        unified = unified.merge(schema, feature_names) if unified else schema
    return unified


def _get_matrix_type(matrix: FeatureMatrix) -> pa.DataType:
    return pa.from_numpy_dtype(get_canonical_dtype(matrix.dtype))


def _unify_types(name: str, first: _ObservedType, second: _ObservedType) -> _ObservedType:
    if not (first.has_values and second.has_values):
        return second if second.has_values else first
    if (dtype := find_common_type(first.dtype, second.dtype)) is None:
        raise ValueError(
            f"Column {name!r} is {first.dtype} in one partition and {second.dtype} in another. "
            "Cast it to one type with astype."
        )
    return _ObservedType(dtype)
