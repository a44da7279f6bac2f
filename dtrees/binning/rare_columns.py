"""The limits on the bins of the rare columns of wide data.

The split search visits every bin at every node. With `max_bins` bins for each column, a wide sparse
matrix would have nearly as many bins as stored values.

A column's row count is the number of sampled rows in which it is not zero or, if that is fewer, not
missing. The limits therefore depend on neither the container type nor the partitioning of the rows.
"""

import math
from dataclasses import dataclass

import numpy as np

from dtrees.binning.bin_mapper import BinningConfig

#: Data is wide if it has more features than this.
MAX_NARROW_FEATURES = 1024
#: A rare column's bins may be this many times smaller than those of a dense column.
_RESOLUTION_FACTOR = 8
_MAX_ROWS_PER_BIN = 32
#: A `max_bins` below this does not make the bins of rare columns coarser.
_MIN_DENSE_BINS = 255
_SAMPLING_DEVIATIONS = 4
#: A model stores no histogram of a column that is 0 in all but this fraction of the rows.
_MIN_HISTOGRAM_FRACTION = 0.01


@dataclass(frozen=True)
class RareColumnRule:
    """Gives a column one bin for every `rows_per_bin` rows, up to `max_bins`."""

    max_bins: int
    rows_per_bin: int
    #: A column with fewer sampled rows is dropped, because it cannot fill a leaf.
    min_rows: int

    @classmethod
    def from_binning(
        cls, binning: BinningConfig, n_rows: int, n_sampled_rows: int
    ) -> RareColumnRule | None:
        """Return None if the data is not wide, or if a version 1 checkpoint is being resumed."""
        if len(binning.features) <= MAX_NARROW_FEATURES or binning.checkpoint_version == 1:
            return None
        dense_rows_per_bin = max(1, n_sampled_rows // max(binning.max_bins, _MIN_DENSE_BINS))
        # One child of a split has only the column's non-default rows. In a sample, their count may
        # be below its expectation by some standard deviations.
        min_rows = binning.min_leaf_rows
        if n_sampled_rows < n_rows:
            min_rows *= n_sampled_rows / n_rows
            min_rows -= _SAMPLING_DEVIATIONS * math.sqrt(min_rows)
        rows_per_bin = min(max(1, dense_rows_per_bin // _RESOLUTION_FACTOR), _MAX_ROWS_PER_BIN)
        return cls(binning.max_bins, rows_per_bin, max(0, int(min_rows)))

    def compute_min_histogram_rows(self, n_sampled_rows: int) -> int:
        """Return the number of sampled rows other than 0 that a column needs for a histogram."""
        return max(self.min_rows, math.ceil(_MIN_HISTOGRAM_FRACTION * n_sampled_rows))

    def compute_bin_limits(self, n_rows: np.ndarray, has_negative: np.ndarray) -> np.ndarray:
        """Return each column's maximum bin count, which allows a bin for each sign and for zero."""
        return np.minimum(self.max_bins, 2 + has_negative + n_rows // self.rows_per_bin)
