"""`BlockTable` and `RowBlock`, the input types of the trainers, and holdout splits."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import numpy as np
import pyarrow as pa

from dtrees.data.matrix import concatenate_rows, take_rows
from dtrees.data.matrix_schema import FeatureSchema
from dtrees.model.features import InputSchema
from dtrees.numerics.random import derive_salt, hash_array
from dtrees_storage.chunked_arrays import combine_table_chunks
from dtrees_storage.hashing import hash_keys

MetadataColumn = Literal["target", "weight", "group", "base_margin", "segment", "split_key"]
#: A split key assigns a row to a fold and to one side of a `Holdout`. It is the row's id, or the id
#: of the first copy of a duplicated row. This bit, which is 0 in every id, prevents holding it out.
TRAINING_ONLY_BIT = np.uint64(1 << 63)


def group_into_blocks[Item](
    items: Iterable[Item], count_rows: Callable[[Item], int], block_rows: int
) -> Iterator[list[Item]]:
    """Group consecutive `items` into lists of at most `block_rows` rows.

    An item with more than `block_rows` rows forms its own list.
    """
    group: list[Item] = []
    available_rows = block_rows
    for item in items:
        if group and count_rows(item) > available_rows:
            yield group
            group, available_rows = [], block_rows
        group.append(item)
        available_rows -= count_rows(item)
    yield group


@dataclass(frozen=True)
class RowBatch:
    """The contents of one block. May be empty."""

    #: uint64 row ids.
    ids: np.ndarray
    #: The requested features in order: an Arrow table, a 2-D NumPy array or a SciPy CSR matrix.
    features: Any
    #: The Arrow columns of each metadata kind. Only a target or base margin can have several.
    metadata_columns: Mapping[MetadataColumn, Sequence[pa.Array]]

    @classmethod
    def concatenate(cls, batches: Sequence[RowBatch]) -> RowBatch:
        """Copy `batches` into one batch with contiguous columns."""
        metadata_columns = {}
        for metadata_kind in batches[0].metadata_columns:
            chunks = zip(*(batch.metadata_columns[metadata_kind] for batch in batches), strict=True)
            metadata_columns[metadata_kind] = list(map(pa.concat_arrays, chunks))
        features = concatenate_rows([batch.features for batch in batches])
        features = combine_table_chunks(features) if isinstance(features, pa.Table) else features
        return cls(np.concatenate([batch.ids for batch in batches]), features, metadata_columns)

    def take(self, indices: np.ndarray | slice) -> RowBatch:
        metadata = map_metadata(lambda column: take_rows(column, indices), self.metadata_columns)
        return RowBatch(self.ids[indices], take_rows(self.features, indices), metadata)


def map_metadata[Item, Result](
    function: Callable[[Item], Result], metadata: Mapping[MetadataColumn, Sequence[Item]]
) -> dict[MetadataColumn, list[Result]]:
    """Apply `function` to every column of every metadata kind."""
    return {
        metadata_kind: list(map(function, columns)) for metadata_kind, columns in metadata.items()
    }


class RowBlock(Protocol):
    """A picklable reference to rows that are read together."""

    @property
    def name(self) -> str: ...

    @property
    def max_rows(self) -> int:
        """An upper bound on the row count: a train/test split filters rows as they are read."""

    @property
    def n_bytes(self) -> int:
        """The decoded size of all the features of `max_rows` rows."""

    @property
    def n_features(self) -> int: ...

    @property
    def identity(self) -> str | None:
        """The bin cache key, which two blocks share only if their row ids and features are equal.

        None disables the bin cache for this block.
        """

    def is_readable(self) -> bool:
        """Return whether this process can read the block without fetching it from a worker."""

    def read(self, features: Sequence[int]) -> RowBatch:
        """Read the feature columns at the indices `features`, and all metadata columns."""


@dataclass(frozen=True)
class BlockTable:
    """The training set or an evaluation set."""

    #: The features, in the training set's order. Unnamed features are called "x0", "x1" and so on.
    schema: FeatureSchema
    has_names: bool
    #: Non-text features that the input's schema or dtypes declare as categorical.
    declared_categorical: frozenset[str]
    #: The types of the columns of each metadata kind.
    metadata_columns: Mapping[MetadataColumn, Sequence[pa.DataType]]
    blocks: Sequence[RowBlock]
    #: The schema that a model trained on this table stores.
    input_schema: InputSchema
    #: CSV features that are not declared as text, in which "NA" is parsed as a missing value.
    csv_features: frozenset[str]
    #: For the training set, the declared order of each ordered categorical feature. An empty array
    #: means that the order is by value.
    category_orders: Mapping[str, pa.Array] = field(default_factory=dict)
    #: The size of the rows that were decoded into this process's memory, and count as its budget.
    resident_bytes: int = 0

    @property
    def n_table_columns(self) -> int:
        """The feature count if the blocks are read as Arrow tables, and 0 for matrices."""
        return len(self.schema) if isinstance(self.schema, pa.Schema) else 0

    @property
    def has_text(self) -> bool:
        return isinstance(self.schema, pa.Schema) and pa.string() in self.schema.types


@dataclass(frozen=True)
class Holdout:
    """A rule that divides rows into training rows and held-out rows.

    Rows are assigned by the hash of their group if they have a group column, and otherwise by split
    key. Without a group column, only the first copy of a held-out duplicated row is selected, and
    the other copies are in neither set, so that oversampling does not change the validation
    distribution.
    """

    #: The held-out fraction times 2^64, which is compared with the uint64 hash of a key.
    threshold: int
    salt: int
    #: If 0, each key is sampled independently. Otherwise one range of consecutive keys is held out
    #: in each interval of this many keys.
    interval_length: int

    @classmethod
    def from_fraction(cls, fraction: float, seed: int, interval_length: int = 0) -> Holdout:
        if not 0 < fraction < 1:
            raise ValueError(
                f"The holdout fraction must be in the interval (0, 1), not {fraction}."
            )
        return cls(int(fraction * 2**64), derive_salt("holdout", seed), interval_length)

    def split_rows(self, rows: RowBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the training rows, and of the held-out rows."""
        if groups := rows.metadata_columns.get("group"):
            is_held_out = self._compute_holdout_mask(hash_keys(groups[0]))
            return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
        keys = get_split_keys(rows)
        is_held_out = self._compute_holdout_mask(keys) & (keys < TRAINING_ONLY_BIT)
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out & (keys == rows.ids))

    def _compute_holdout_mask(self, keys: np.ndarray) -> np.ndarray:
        if not self.interval_length:
            return hash_array(keys, self.salt) < np.uint64(self.threshold)
        range_length = self.interval_length * self.threshold >> 64
        interval_indices, offsets = np.divmod(keys, np.uint64(self.interval_length))
        # The range starts at a random offset in each interval, so that the held-out ranges do not
        # align with a seasonal pattern in the data.
        n_range_starts = np.uint64(self.interval_length - range_length + 1)
        range_starts = hash_array(interval_indices, self.salt) % n_range_starts
        return (range_starts <= offsets) & (offsets < range_starts + np.uint64(range_length))


def split_holdout(table: BlockTable, fraction: float, seed: int) -> tuple[BlockTable, BlockTable]:
    """Return the training rows and about `fraction` held-out rows of `table`, as two tables."""
    holdout = Holdout.from_fraction(fraction, seed)

    def select_rows(is_held_out: bool) -> BlockTable:
        blocks = [_HoldoutBlock(block, holdout, is_held_out) for block in table.blocks]
        return replace(table, blocks=blocks)

    return select_rows(False), select_rows(True)


def get_split_keys(rows: RowBatch) -> np.ndarray:
    """Return the uint64 keys by which rows are assigned to folds and to the validation set."""
    keys = rows.metadata_columns.get("split_key")
    return keys[0].to_numpy() if keys else rows.ids


@dataclass(frozen=True)
class _HoldoutBlock:
    """The held-out rows of `block` or, if not `is_held_out`, its training rows."""

    block: RowBlock
    holdout: Holdout
    is_held_out: bool

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def max_rows(self) -> int:
        return self.block.max_rows

    @property
    def n_features(self) -> int:
        return self.block.n_features

    @property
    def n_bytes(self) -> int:
        return self.block.n_bytes

    def is_readable(self) -> bool:
        return self.block.is_readable()

    @property
    def identity(self) -> str | None:
        return (identity := self.block.identity) and f"{identity} {self.holdout} {self.is_held_out}"

    def read(self, features: Sequence[int]) -> RowBatch:
        rows = self.block.read(features)
        training_indices, held_out_indices = self.holdout.split_rows(rows)
        return rows.take(held_out_indices if self.is_held_out else training_indices)
