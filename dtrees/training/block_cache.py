"""Arrays that are derived from a block's features, and kept so that they are computed once."""

from collections.abc import Sequence

import numpy as np

from dtrees.binning.bin_mapper import BinMapper
from dtrees.training.block_encoder import BlockBins
from dtrees_storage.paging.page_cache import BlockStore

#: Below the page cache priority of every array of a tile, because no round reads these arrays.
_PRIORITY = -1


class BlockCache:
    """Stores each block's "split_keys", "block_bins" and category codes in the page cache.

    The store key of a block is `~block_index`, which is negative and so differs from all tile keys.
    """

    def __init__(self, store: BlockStore) -> None:
        self._store = store
        self._block_indices: set[int] = set()
        self._bin_mappers: dict[int, BinMapper] = {}
        self._coded_features: dict[int, list[int]] = {}

    def get_array(self, block_index: int, name: str) -> np.ndarray | None:
        """Return a copy of the array, or None if it is not cached."""
        if not self._store.has_array(~block_index, name):
            return None
        with self._store.open(~block_index, [name]) as arrays:
            return arrays[name].copy()

    def put_array(self, block_index: int, name: str, array: np.ndarray) -> None:
        self._block_indices.add(block_index)
        self._store.set_priority(name, _PRIORITY)
        self._store.put(~block_index, name, array)

    def put_bins(self, block_index: int, block_bins: BlockBins) -> None:
        self.put_array(block_index, "block_bins", block_bins.buffer)
        self._bin_mappers[block_index] = block_bins.bin_mapper

    def pop_bins(self, block_index: int) -> BlockBins | None:
        """Remove and return the block's bins, or return None if they are not cached."""
        if (buffer := self.get_array(block_index, "block_bins")) is None:
            return None
        self._store.drop(~block_index, ["block_bins"])
        return BlockBins(buffer, self._bin_mappers.pop(block_index))

    def put_codes(self, block_index: int, feature_index: int, codes: np.ndarray) -> None:
        """Store a feature's `codes` for all rows of the block, in which -1 is missing."""
        dtype = np.min_scalar_type(int(codes.max(initial=-1)) + 1)
        self.put_array(block_index, f"codes {feature_index}", (codes + 1).astype(dtype))
        self._coded_features.setdefault(block_index, []).append(feature_index)

    def has_codes(self, block_index: int, feature_index: int) -> bool:
        return self._store.has_array(~block_index, f"codes {feature_index}")

    def get_codes(self, block_index: int, feature_index: int) -> np.ndarray | None:
        """Return the int32 codes that `put_codes` stored, or None if they are not cached."""
        shifted_codes = self.get_array(block_index, f"codes {feature_index}")
        return None if shifted_codes is None else np.subtract(shifted_codes, 1, dtype=np.int32)

    def drop_codes(self, block_index: int) -> None:
        if feature_indices := self._coded_features.pop(block_index, None):
            self._store.drop(~block_index, [f"codes {index}" for index in feature_indices])

    def retain_blocks(self, block_indices: Sequence[int]) -> None:
        for block_index in self._block_indices.difference(block_indices):
            self._block_indices.remove(block_index)
            self._coded_features.pop(block_index, None)
            self._store.drop(~block_index)
