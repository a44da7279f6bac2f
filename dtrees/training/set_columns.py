"""The columns for set splits on the frequent categories of target-encoded features.

Such a column has paired bins (see `dtrees.tree.paired_bins`). It costs a histogram update for each
row and a search over its bins for each node, so the columns and their total bins are limited.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from dtrees.binning.bin_layout import BYTE_CODES, BinInfo
from dtrees.binning.binned_columns import BinnedColumn

#: A category may have its own pair of bins if it has the weight of this many average rows. All
#: other categories share one pair.
_MIN_SET_ROWS = 8
_MAX_COLUMNS = 6
#: The limit on the bins of a column, and the bins that are divided among all candidates.
_MAX_COLUMN_BINS, _TOTAL_BINS = 4096, 8192


class SetCandidate(NamedTuple):
    """The frequent categories of one feature."""

    feature_index: int
    #: The number of categories, plus 1 for missing values.
    n_codes: int
    #: The frequent codes in descending order of weight, and their weights in average rows.
    codes: np.ndarray
    row_counts: np.ndarray
    #: An unbiased estimate of the target variance that those categories explain, in any unit.
    effect: float

    @classmethod
    def from_sums(cls, feature_index: int, fold_sums: np.ndarray, n_rows: int) -> Self:
        """`fold_sums` is (2, folds, categories + 1): the weights and the weighted targets."""
        weights = fold_sums[0].sum(axis=0)
        row_counts = weights / (weights.sum() / n_rows)
        codes = np.flatnonzero(np.rint(row_counts) >= _MIN_SET_ROWS)
        codes = codes[np.argsort(-weights[codes], kind="stable")[: _MAX_COLUMN_BINS // 2 - 1]]
        mean = fold_sums[1].sum() / weights.sum()
        # The noise of the even folds is independent of that of the odd folds.
        even, odd = (fold_sums[:, parity::2, codes].sum(axis=1) for parity in (0, 1))
        products = (even[1] - mean * even[0]) * (odd[1] - mean * odd[0]) / weights[codes]
        return cls(
            feature_index, len(weights), codes, row_counts[codes], math.fsum(products.tolist())
        )


def build_set_columns(candidates: Sequence[SetCandidate]) -> list[BinnedColumn]:
    """Return the columns of the `candidates` with the largest effects.

    A feature with a large main effect is the most likely to have interactions too.
    """
    candidates = [candidate for candidate in candidates if len(candidate.codes)]
    bins_per_candidate = _TOTAL_BINS >> (len(candidates) - 1).bit_length()
    max_bins = min(_MAX_COLUMN_BINS, max(BYTE_CODES, bins_per_candidate))
    selected = sorted(candidates, key=lambda candidate: -candidate.effect)[:_MAX_COLUMNS]
    return [_build_column(candidate, max_bins // 2 - 1) for candidate in selected]


def _build_column(candidate: SetCandidate, max_categories: int) -> BinnedColumn:
    codes = np.sort(candidate.codes[:max_categories])
    even_bins = np.zeros((1, candidate.n_codes), np.uint16)
    even_bins[0, codes] = 2 * (1 + np.arange(len(codes)))
    factor = _choose_penalty_factor(candidate.row_counts[:max_categories])
    n_bins = 2 * (len(codes) + 1)
    bin_info = BinInfo(n_bins, has_missing=False, is_ordered=False, penalty_factor=factor)
    return BinnedColumn(candidate.feature_index, bin_info, category_bins=even_bins)


def _choose_penalty_factor(row_counts: np.ndarray) -> float:
    """Return `BinInfo.penalty_factor` for categories with the given `row_counts`.

    A factor above 0.64 rejects splits on noise. One above 1.3 also rejects those that add more
    estimation error than they remove bias, which matters most for thousands of categories. With
    few categories of many rows, a split on noise adds little error, and a tree needs such splits
    to find an interaction between features that have no main effects. The constants are empirical.
    """
    count_factor = 1.8 * len(row_counts) / (len(row_counts) + 300)
    size_factor = 0.9 * 400 / (float(np.median(row_counts)) + 400)
    return max(count_factor, size_factor)
