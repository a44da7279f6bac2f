"""The bins of all columns, stored as arrays because a matrix may have millions of columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dtrees.binning.bin_layout import BIN_INFO, BinInfo


@dataclass(frozen=True)
class BinnedColumn:
    """The bins of one feature. If the column has a missing bin, that bin has the highest index."""

    #: The index in `BinMapper.features`.
    feature_index: int
    bin_info: BinInfo
    #: For a number or integer feature: values <= cuts[i] are in bins 0 to i.
    cuts: np.ndarray | None = None
    #: For a target-encoded feature: (folds + 1, categories + 1) bins. The last row is for data
    #: outside the training set, and the last column for missing values. A column with paired bins
    #: has only the last row, to which a training row adds the parity of its fold.
    #: If both `cuts` and `category_bins` are None, the bin is the category code.
    category_bins: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class BinnedColumns(Sequence[BinnedColumn]):
    """A sequence of `BinnedColumn`. All arrays but `cut_bits` have one element per column."""

    feature_indices: np.ndarray
    #: BIN_INFO records.
    bin_infos: np.ndarray
    #: Whether a column's cuts are int64 and not float64.
    has_integer_cuts: np.ndarray
    #: Column i has the cuts from `cut_offsets[i]` to `cut_offsets[i + 1]`.
    cut_offsets: np.ndarray
    #: The cuts of all columns, viewed as int64.
    cut_bits: np.ndarray
    #: The columns of categorical features, by ascending index. They have no cuts.
    categorical: Mapping[int, BinnedColumn] = field(default_factory=dict)

    @classmethod
    def from_columns(cls, columns: Sequence[BinnedColumn]) -> BinnedColumns:
        """Return `columns` itself if it is a BinnedColumns."""
        if isinstance(columns, BinnedColumns):
            return columns
        all_cuts = [np.zeros(0) if column.cuts is None else column.cuts for column in columns]
        return cls(
            np.array([column.feature_index for column in columns], np.int64),
            np.array([column.bin_info for column in columns], BIN_INFO),
            np.array([cuts.dtype == np.int64 for cuts in all_cuts], bool),
            np.cumsum([0, *map(len, all_cuts)]),
            np.concatenate([np.zeros(0, np.int64), *(cuts.view(np.int64) for cuts in all_cuts)]),
            {index: column for index, column in enumerate(columns) if column.cuts is None},
        )

    @classmethod
    def merge(cls, parts: Sequence[BinnedColumns]) -> BinnedColumns:
        """Return the columns of `parts` that have several bins, stably sorted by feature index."""
        categorical: dict[int, BinnedColumn] = {}
        n_columns = 0
        for part in parts:
            categorical |= {n_columns + index: column for index, column in part.categorical.items()}
            n_columns += len(part)
        columns = cls(
            np.concatenate([part.feature_indices for part in parts]),
            np.concatenate([part.bin_infos for part in parts]),
            np.concatenate([part.has_integer_cuts for part in parts]),
            np.cumsum(np.concatenate([[0], *(part.cut_counts for part in parts)])),
            np.concatenate([part.cut_bits for part in parts]),
            categorical,
        )
        order = np.argsort(columns.feature_indices, kind="stable")
        radices = columns.bin_infos["n_bins"] + columns.bin_infos["has_missing"]
        return columns.take(order[radices[order] > 1])

    def __len__(self) -> int:
        return len(self.feature_indices)

    def __getitem__(self, key: Any) -> Any:
        index = range(len(self))[key]
        if isinstance(index, range):
            return list(map(self.__getitem__, index))
        if index in self.categorical:
            return self.categorical[index]
        cuts = self.cut_bits[self.cut_offsets[index] : self.cut_offsets[index + 1]]
        return BinnedColumn(
            int(self.feature_indices[index]),
            BinInfo(*self.bin_infos[index].item()),
            cuts if self.has_integer_cuts[index] else cuts.view(np.float64),
        )

    def __iter__(self) -> Iterator[BinnedColumn]:
        return map(self.__getitem__, range(len(self)))

    @property
    def cut_counts(self) -> np.ndarray:
        return np.diff(self.cut_offsets)

    @property
    def is_categorical(self) -> np.ndarray:
        mask = np.zeros(len(self), bool)
        mask[list(self.categorical)] = True
        return mask

    @property
    def is_target_encoded(self) -> np.ndarray:
        mask, columns = np.zeros(len(self), bool), self.categorical.values()
        mask[list(self.categorical)] = [column.category_bins is not None for column in columns]
        return mask

    def find_zero_bins(self) -> np.ndarray:
        """Return each column's number of negative cuts."""
        is_integer = self.has_integer_cuts.repeat(self.cut_counts)
        is_negative = np.where(is_integer, self.cut_bits < 0, self.cut_bits.view(np.float64) < 0)
        return np.diff(np.searchsorted(np.flatnonzero(is_negative), self.cut_offsets))

    def take(self, indices: np.ndarray) -> BinnedColumns:
        """Return the columns at `indices`."""
        cut_counts = self.cut_counts[indices]
        cut_offsets = np.cumulative_sum(cut_counts, include_initial=True)
        cut_indices = np.repeat(self.cut_offsets[indices] - cut_offsets[:-1], cut_counts)
        cut_indices += np.arange(len(cut_indices))
        categorical_indices = np.flatnonzero(self.is_categorical[indices]).tolist()
        return BinnedColumns(
            self.feature_indices[indices],
            self.bin_infos.take(indices),
            self.has_integer_cuts[indices],
            cut_offsets,
            self.cut_bits[cut_indices],
            {index: self.categorical[indices[index]] for index in categorical_indices},
        )

    def replace_categorical(self, columns: Sequence[BinnedColumn]) -> BinnedColumns:
        """Return the `merge` of the numeric columns and `columns`."""
        if not (columns or self.categorical):
            return self
        numeric_columns = self.take(np.flatnonzero(~self.is_categorical))
        return self.merge([numeric_columns, self.from_columns(columns)])
