"""The row filters of a view: ranges of a key's hash, and predicates on columns."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from dtrees_storage.dataset.bounds import decode_bounds
from dtrees_storage.dataset.manifest import Manifest
from dtrees_storage.filters import BoundFilter, Match
from dtrees_storage.hashing import hash_keys, hash_uint64

type ViewFilter = RowFilter | PredicateFilter


@dataclass(frozen=True)
class RowFilter:
    """Selects rows by the hash of their key, mapped to [0, 1).

    Field names are stored in pickles.
    """

    by: str | None  # The name of the key column. If None, the stored id is the key.
    salt: int
    low: float
    high: float
    inside: bool  # Whether to select the hashes inside [low, high), rather than those outside.

    @property
    def columns(self) -> Sequence[str]:
        return [] if self.by is None else [self.by]

    @property
    def fraction(self) -> float:
        """The expected fraction of keys that the filter selects."""
        return self.high - self.low if self.inside else 1 - (self.high - self.low)

    def compute_mask(self, stored_ids: np.ndarray, arrays: Mapping[str, pa.Array]) -> np.ndarray:
        key_hashes = hash_uint64(stored_ids) if self.by is None else hash_keys(arrays[self.by])
        # Rehash, so that the split is independent of sharding by the same key.
        uniforms = (hash_uint64(key_hashes ^ np.uint64(self.salt)) >> np.uint64(11)) * 2.0**-53
        return ((self.low <= uniforms) & (uniforms < self.high)) == self.inside

    def classify_blocks(self, manifest: Manifest) -> tuple[np.ndarray, np.ndarray]:
        """Return which of `manifest.blocks` may have a selected row, and which have no other."""
        return np.ones(len(manifest.blocks), bool), np.zeros(len(manifest.blocks), bool)

    def to_json(self) -> Sequence[Any]:
        return astuple(self)


def compute_split_salt(random_state: int, depth: int) -> int:
    """Hash `random_state` and the nesting `depth`, so that nested splits are independent."""
    if not isinstance(random_state, numbers.Integral):
        raise ValueError(f"random_state must be an integer, not {random_state!r}.")
    return xxhash.xxh3_64_intdigest(f"split {int(random_state)} {depth}".encode())


@dataclass(frozen=True)
class PredicateFilter:
    """Selects the rows that match a filter or, if `is_negated`, all other rows."""

    bound_filter: BoundFilter
    is_negated: bool = False

    @property
    def columns(self) -> Sequence[str]:
        return self.bound_filter.columns

    def negate(self) -> PredicateFilter:
        return replace(self, is_negated=not self.is_negated)

    def compute_mask(self, stored_ids: np.ndarray, arrays: Mapping[str, pa.Array]) -> np.ndarray:
        table = pa.table({name: arrays[name] for name in self.columns})
        return self.bound_filter.compute_mask(table) != self.is_negated

    def classify_blocks(self, manifest: Manifest) -> tuple[np.ndarray, np.ndarray]:
        """Return which of `manifest.blocks` may have a selected row, and which have no other."""
        bounds = {name: decode_bounds(manifest, name) for name in self.columns}
        matches = self.bound_filter.classify(bounds, len(manifest.blocks))
        may_match, all_match = matches != Match.NONE, matches == Match.ALL
        return (~all_match, ~may_match) if self.is_negated else (may_match, all_match)

    def to_json(self) -> Sequence[Any]:
        types = list(map(str, self.bound_filter.schema.types))
        return self.bound_filter.digest, types, self.is_negated

    def __str__(self) -> str:
        return f"{'not ' * self.is_negated}{self.bound_filter.expression}"
