"""The division of the columns into batches, for histograms that exceed the memory budget.

A batch is a range of the layout's bins. Its histogram also starts with the first byte field, whose
bins sum to the totals of the node.
"""

import itertools
from typing import NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BYTE_CODES, BinLayout


class ColumnBatch(NamedTuple):
    """The columns whose bins are in the range from `start` to `stop`."""

    start: int
    stop: int
    #: A column's index in the batch's histogram is its `start` minus this offset.
    offset: int
    #: All columns of the batch, and its dense and sparse ones, in ascending order.
    columns: np.ndarray
    dense_columns: np.ndarray
    sparse_columns: np.ndarray
    #: The cumulative bin counts of the sparse columns, which are last in the histogram.
    sparse_ends: np.ndarray

    @classmethod
    def from_bin_range(cls, layout: BinLayout, start: int, stop: int) -> ColumnBatch:
        locations = layout.columns
        columns = np.flatnonzero((start <= locations["start"]) & (locations["start"] < stop))
        is_sparse = locations["width"][columns] == 0
        ends = np.cumsum(locations["radix"][columns[is_sparse]], dtype=np.int64)
        offset = max(0, start - BYTE_CODES)
        return cls(start, stop, offset, columns, columns[~is_sparse], columns[is_sparse], ends)

    @property
    def bin_ranges(self) -> tuple[range, ...]:
        """The ranges of the layout's bins that the batch's histogram consists of."""
        return (
            (range(BYTE_CODES), range(self.start, self.stop)) if self.start else (range(self.stop),)
        )


def count_min_batch_bins(layout: BinLayout) -> int:
    """Return the smallest histogram size at which every column fits in a batch."""
    return BYTE_CODES + max(BYTE_CODES, int(layout.columns["radix"].max(initial=0)))


def split_columns(layout: BinLayout, max_bins: int | None) -> list[ColumnBatch]:
    """Return batches whose histograms have at most `max_bins` >= `count_min_batch_bins` bins."""
    n_bins = layout.n_histogram_bins
    bounds = [0, n_bins]
    if max_bins is not None:
        field_bounds = np.unique(np.append(layout.columns["start"], [BYTE_CODES, n_bins]))
        bounds = [0]
        while bounds[-1] < n_bins:
            limit = bounds[-1] + max_bins - BYTE_CODES
            bounds.append(int(field_bounds[np.searchsorted(field_bounds, limit, "right") - 1]))
    return [ColumnBatch.from_bin_range(layout, *pair) for pair in itertools.pairwise(bounds)]
