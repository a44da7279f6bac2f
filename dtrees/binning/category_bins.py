"""The conversion of category codes to bins."""

import numpy as np

from dtrees.binning.bin_mapper import N_FOLDS
from dtrees.binning.binned_columns import BinnedColumn
from dtrees_storage.jit import kernel


def look_up_category_bins(
    codes: np.ndarray, column: BinnedColumn, folds: np.ndarray | int
) -> np.ndarray:
    """Return the uint16 bins of `codes`, in which -1 is missing, for rows in the given `folds`."""
    if column.category_bins is None:
        # As uint32, -1 exceeds every code.
        bins = np.minimum(codes.astype(np.uint32), column.bin_info.n_bins)
        return bins.astype(np.uint16)
    bins = np.empty(len(codes), np.uint16)
    folds = (
        np.full(len(codes), folds)
        if np.ndim(folds) == 0
        else np.require(folds, np.intp, ["C", "W"])
    )
    _gather_bins(column.category_bins, np.require(codes, np.int32, ["C", "W"]), folds, bins)
    if len(column.category_bins) < N_FOLDS:  # A column with paired bins stores only the even bins.
        bins += folds.astype(np.uint16) & 1
    return bins


@kernel
def _gather_bins(table: np.ndarray, codes: np.ndarray, folds: np.ndarray, bins: np.ndarray) -> None:
    """Fill `bins` from `codes` and `folds`, all (rows,), and `BinnedColumn.category_bins`."""
    last_fold, last_code = np.uint64(table.shape[0] - 1), np.uint64(table.shape[1] - 1)
    for row in range(len(bins)):
        code = min(np.uint64(np.uint32(codes[row])), last_code)
        bins[row] = table[min(np.uint64(folds[row]), last_fold), code]
