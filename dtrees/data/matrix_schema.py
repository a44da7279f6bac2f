"""The schema of columns that all have one type, without an Arrow field for each column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from dtrees_storage.sources.positional_names import PositionalNames


@dataclass(frozen=True, eq=False)
class MatrixSchema:
    """Implements the parts of `pyarrow.Schema` that a `BlockTable` needs."""

    names: PositionalNames
    dtype: pa.DataType

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[pa.Field]:
        return map(self.field, self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MatrixSchema | pa.Schema) and list(self) == list(other)

    @property
    def types(self) -> list[pa.DataType]:
        return [self.dtype] * len(self)

    def field(self, name: str) -> pa.Field:
        return pa.field(name, self.dtype)


type FeatureSchema = pa.Schema | MatrixSchema


def make_feature_schema(names: Sequence[str], types: Sequence[pa.DataType]) -> FeatureSchema:
    """Return a MatrixSchema if `names` are positional and all `types` are one numeric type."""
    dtype = types[0]
    is_numeric = pa.types.is_primitive(dtype) and not pa.types.is_temporal(dtype)
    if isinstance(names, PositionalNames) and is_numeric and types.count(dtype) == len(types):
        return MatrixSchema(names, dtype)
    return pa.schema(zip(names, types, strict=True))
