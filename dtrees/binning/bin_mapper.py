"""The mapping from feature values to bins.

All workers use the same BinMapper throughout a fit. Values <= cuts[i] are in bins 0 to i.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import xxhash

from dtrees.binning.bin_layout import BinLayout, compute_bin_layout
from dtrees.binning.binned_columns import BinnedColumn, BinnedColumns
from dtrees.data.blocks import RowBatch, get_split_keys
from dtrees.model.distributions import FeatureDistributions
from dtrees.model.feature_list import FeatureList
from dtrees.model.features import Feature
from dtrees.numerics.random import derive_salt, hash_array
from dtrees_storage.hashing import hash_keys
from dtrees_storage.sources.positional_names import PositionalNames

#: The number of cross-fitting folds. A training row's target encoding uses the other folds.
N_FOLDS = 8

#: The limit on the categories of a feature that has one uint16 bin for each, and a missing bin.
MAX_BINNED_CATEGORIES = 65_535
#: The automatic `max_categories` without target encoding. A split stores a branch per category.
DEFAULT_MAX_CATEGORIES = 8191


def assign_folds(rows: RowBatch, should_follow_groups: bool) -> np.ndarray:
    """Return each row's cross-fitting fold, from a hash of its group or else of its split key.

    The rows of a group often share their target, which would leak if they were in different folds.
    """
    groups = should_follow_groups and rows.metadata_columns.get("group")
    keys = hash_keys(groups[0]) if groups else get_split_keys(rows)
    return (hash_array(keys, derive_salt("fold")) % np.uint64(N_FOLDS)).astype(np.intp)


@dataclass(frozen=True)
class BinningConfig:
    """The parameters of `fit_bin_mapper`."""

    #: A feature has kind "integer" if float64 cannot represent every value of its dtype.
    features: FeatureList
    max_bins: int
    #: Whether the features come from a previous model, so that their kinds must not change and
    #: categories may only be added.
    has_fixed_features: bool = False
    #: Features with more categories than this are target-encoded with cross-fitting. None disables
    #: cross-fitting.
    max_set_categories: int | None = None
    #: Whether the other categorical features are ordered by mean target, without cross-fitting.
    should_order_all_categories: bool = False
    #: The format version of the checkpoint being resumed, whose bins must be reproduced.
    checkpoint_version: int = 2
    #: The names of the features read from CSV, where "NA" and an empty field are equivalent.
    csv_features: frozenset[str] = frozenset()
    max_categories: int | Literal["auto"] = "auto"
    #: A lower bound on the rows of a leaf. In wide data, a column with fewer rows is dropped.
    min_leaf_rows: float = 0

    def resolve_max_categories(self, feature: Feature) -> int:
        """Return the number of categories that `feature` keeps at most."""
        may_target_encode = self.max_set_categories is not None and not feature.is_ordered
        if self.max_categories == "auto":
            is_raised = may_target_encode and self.checkpoint_version > 1
            return MAX_BINNED_CATEGORIES if is_raised else DEFAULT_MAX_CATEGORIES
        limit = int(self.max_categories)
        return limit if may_target_encode else min(limit, MAX_BINNED_CATEGORIES)


@dataclass(frozen=True)
class BinMapper:
    """The features of a fit and their binned columns.

    A constant feature has no column, and a target-encoded feature may have several columns.
    """

    features: FeatureList
    columns: BinnedColumns
    features_with_missing: frozenset[int] = frozenset()
    #: By feature index: the category codes that share one bin with missing values.
    missing_bin_category_codes: Mapping[int, np.ndarray] = field(default_factory=dict)
    #: Whether the rows of a group are in one fold. False only for a version 1 checkpoint.
    folds_follow_groups: bool = True
    #: A summary of the sketches for the model, which does not affect the bins.
    distributions: FeatureDistributions | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", FeatureList.from_features(self.features))
        object.__setattr__(self, "columns", BinnedColumns.from_columns(self.columns))

    @cached_property
    def layout(self) -> BinLayout:
        return compute_bin_layout(self.columns.bin_infos)

    @property
    def feature_index_by_column(self) -> np.ndarray:
        return self.columns.feature_indices

    def count_category_bytes(self) -> int:
        """Return the size of the categories and their bins, which stay in memory during a fit."""
        arrays = [feature.categories for feature in self.features.categorical.values()]
        arrays += [column.category_bins for column in self.columns.categorical.values()]
        return sum(array.nbytes for array in arrays if array is not None)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that is equal for two mappers only if they produce the same binned blocks."""
        columns, names = self.columns, self.features.names
        hasher = self._hash_columns(columns.categorical.values())
        for array in (columns.feature_indices, columns.has_integer_cuts, columns.cut_bits):
            hasher.update(array.tobytes())
        if names != PositionalNames(range(len(names))):
            hasher.update(repr(list(names)).encode())
        return hasher.hexdigest()

    def compute_version_1_fingerprint(self) -> str:
        """Return the equivalent of `fingerprint` that a version 1 checkpoint stores."""
        return self._hash_columns(self.columns).hexdigest()

    def _hash_columns(self, columns: Iterable[BinnedColumn]) -> xxhash.xxh3_128:
        """Return a hasher that has consumed the layout and `columns`."""
        hasher = xxhash.xxh3_128(self.layout.columns.tobytes())
        for column in columns:
            feature = self.features[column.feature_index]
            categories = None if feature.categories is None else feature.categories.to_pylist()
            hasher.update(
                repr((column.feature_index, feature.name, feature.kind, categories)).encode()
            )
            missing_bin_category_codes = self.missing_bin_category_codes.get(column.feature_index)
            for array in (column.cuts, column.category_bins, missing_bin_category_codes):
                hasher.update(b"" if array is None else array.tobytes())
        return hasher
