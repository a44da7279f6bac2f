"""The sharing of branch table entries between categories that a fit cannot separate."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dtrees.binning.bin_mapper import BinMapper
from dtrees.model.categories import compute_category_codes
from dtrees.model.features import Feature

#: Smaller branch tables take too little space to be worth the indirection.
_MAX_UNSHARED_CATEGORIES = 255


def assign_table_indices(bin_mapper: BinMapper, previous_features: Sequence[Feature]) -> BinMapper:
    """Set `table_indices` of the target-encoded features above `_MAX_UNSHARED_CATEGORIES`.

    Categories share an index if they have the same bin in every column. In a warm start, they must
    also share an index in `previous_features`, which is otherwise empty.
    """
    columns_by_feature = defaultdict(list)
    for column in bin_mapper.columns.categorical.values():
        columns_by_feature[column.feature_index].append(column)
    features = {}
    for index, feature in bin_mapper.features.categorical.items():
        columns = columns_by_feature[index]
        keys = [
            column.category_bins[-1, :-1] for column in columns if column.category_bins is not None
        ]
        if feature.table_size <= _MAX_UNSHARED_CATEGORIES or len(keys) < len(columns):
            continue
        missing_codes = bin_mapper.missing_bin_category_codes.get(index, ())
        keys.append(np.isin(np.arange(len(feature.categories)), missing_codes))
        if previous_features:
            previous = previous_features[index]
            codes = compute_category_codes(feature.categories, previous.categories)
            keys.append(previous.find_table_indices(codes) + 1)
        features[index] = replace(feature, table_indices=pa.array(_rank_rows(keys), pa.int32()))
    return replace(bin_mapper, features=bin_mapper.features.replace_features(features))


def _rank_rows(keys: Sequence[np.ndarray]) -> np.ndarray:
    """Return the dense lexicographic rank of each row of the non-negative columns `keys`."""
    ranks = np.zeros(len(keys[0]), np.int64)
    for key in keys:
        ranks = np.unique(ranks * (int(key.max()) + 1) + key, return_inverse=True)[1]
    return ranks
