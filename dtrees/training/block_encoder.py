"""The binning of one block, whose features are read at most once for all of its tiles."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dtrees.binning.bin_mapper import N_FOLDS, BinMapper, assign_folds
from dtrees.binning.encoder import BinEncoder
from dtrees.binning.transposed_bins import take_transposed_rows
from dtrees.data.blocks import Holdout, RowBatch
from dtrees.data.matrix import get_column


class BlockBins(NamedTuple):
    """The bins of all rows of a block, as a transposed tile."""

    buffer: np.ndarray
    bin_mapper: BinMapper


@dataclass(eq=False)
class BlockEncoder:
    """Bins subsets of a block's rows."""

    encoder: BinEncoder
    #: Reads the block's metadata columns, and the features at the given indices.
    read_rows: Callable[[Sequence[int]], RowBatch]
    is_training: bool
    holdout: Holdout | None
    #: The bins from the previous stage of the fit, of which only the target encodings are replaced.
    previous_bins: BlockBins | None
    #: Returns the category codes of the feature at the given index, or None if they are not cached.
    get_codes: Callable[[int], np.ndarray | None] = lambda feature_index: None
    #: Set if `encode_rows` has binned the whole block.
    block_bins: BlockBins | None = None

    @functools.cached_property
    def rows(self) -> RowBatch:
        """The block, with the features that `encode_rows` needs."""
        features, encoded_indices = (
            self.encoder.bin_mapper.features,
            self.encoder.target_encoded_features,
        )
        indices = encoded_indices if self.previous_bins else range(len(features))
        columns = {
            index: _make_dictionary_array(codes, features[index].categories)
            for index in encoded_indices
            if (codes := self.get_codes(index)) is not None
        }
        if not columns:
            return self.read_rows(indices)
        uncached_indices = [index for index in indices if index not in columns]
        rows = self.read_rows(uncached_indices)
        for position, index in enumerate(uncached_indices):
            columns[index] = get_column(rows.features, position)
        return replace(rows, features=pa.table({str(index): columns[index] for index in indices}))

    def read_all_features(self) -> RowBatch:
        """Return the block with all features. Must be called before any other use of `rows`."""
        self.previous_bins = None
        self.rows = self.read_rows(range(len(self.encoder.bin_mapper.features)))
        return self.rows

    def encode_rows(self, row_indices: np.ndarray | slice) -> np.ndarray:
        """Return the buffer of a transposed tile of the rows at `row_indices`."""
        n_rows = len(self.rows.ids)
        if isinstance(row_indices, slice):
            if not self.previous_bins:
                rows = self.rows.take(row_indices)
                return self.encoder.encode(rows.features, len(rows.ids), self._assign_folds(rows))
            row_indices = np.arange(n_rows)[row_indices]
        # Bins are smaller than features, so they are cheaper to gather.
        self.block_bins = self.block_bins or BlockBins(
            self._encode_block(), self.encoder.bin_mapper
        )
        buffer, bin_mapper = self.block_bins
        return take_transposed_rows(
            buffer, bin_mapper.layout, n_rows, row_indices.astype(np.uint32)
        )

    def _encode_block(self) -> np.ndarray:
        arguments = self.rows.features, len(self.rows.ids), self._assign_folds(self.rows)
        if self.previous_bins:
            return self.encoder.reencode(*self.previous_bins, *arguments)
        return self.encoder.encode(*arguments)

    def _assign_folds(self, rows: RowBatch) -> np.ndarray | int:
        """Return the cross-fitting folds, which are N_FOLDS for evaluation and held-out rows."""
        if not (self.is_training and self.encoder.target_encoded_features):
            return N_FOLDS
        folds = assign_folds(rows, self.encoder.bin_mapper.folds_follow_groups)
        if self.holdout:
            folds[self.holdout.split_rows(rows)[1]] = N_FOLDS
        return folds


def _make_dictionary_array(codes: np.ndarray, categories: pa.Array) -> pa.Array:
    """Return a column for which `compute_category_codes` returns `codes` without any lookup."""
    validity = pa.py_buffer(np.packbits(codes >= 0, bitorder="little"))
    indices = pa.Array.from_buffers(pa.int32(), len(codes), [validity, pa.py_buffer(codes)])
    return pa.DictionaryArray.from_arrays(indices, categories, safe=False)
