"""The features that a tree, a level or a node may split on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dtrees.binning.bin_layout import compute_field_masks
from dtrees.binning.bin_mapper import BinMapper
from dtrees.numerics.random import derive_salt, mix_bits
from dtrees.tree.nodes import NodeTable
from dtrees.tree.sibling_subtraction import HistogramBatch
from dtrees_storage.jit import inline, kernel

#: Returns the mask of the columns that each node of `batch.node_range` may split on, or a single
#: row that applies to all nodes.
type MaskFunction = Callable[[HistogramBatch], np.ndarray]

#: Above this fraction, building all histograms is faster than selecting the fields of each row.
_MAX_FRACTION_TO_SELECT_FIELDS = 0.6
#: With more features, only those that have a column are sampled.
_MAX_LISTED_FEATURES = 4096
#: In a larger sample, each feature is selected independently, which needs no selection algorithm.
_MAX_EXACT_SAMPLE_SIZE = 4096


@dataclass(frozen=True)
class ColumnSampler:
    """Column subsampling and interaction constraints.

    `level_fraction` applies to the features that `tree_fraction` selected, and `node_fraction` to
    the features that `level_fraction` selected, like XGBoost's `colsample_by*` parameters.
    """

    n_features: int
    tree_fraction: float = 1.0
    level_fraction: float = 1.0
    node_fraction: float = 1.0
    #: (n_groups, n_features) mask. All features on a root-to-leaf path must be in one group.
    interaction_groups: np.ndarray | None = None

    @functools.cached_property
    def is_unrestricted(self) -> bool:
        fractions = self.tree_fraction, self.level_fraction, self.node_fraction
        return self.interaction_groups is None and fractions == (1, 1, 1)

    def make_mask_function(self, node_table: NodeTable, bin_mapper: BinMapper) -> MaskFunction:
        features = bin_mapper.feature_index_by_column
        if self.is_unrestricted:
            full_mask = _get_full_mask(len(features))
            return lambda batch: full_mask
        return lambda batch: self.sample_columns(node_table, batch.node_range, features)

    def sample_columns(
        self, node_table: NodeTable, node_range: range, feature_index_by_column: np.ndarray
    ) -> np.ndarray:
        """Return an (n_nodes, n_columns) mask of the columns allowed for each of `node_range`."""
        node_records = node_table.nodes[node_range.start : node_range.stop]
        features = self._list_candidates(feature_index_by_column)
        if self.tree_fraction == self.level_fraction == 1:
            mask = np.ones((len(node_range), len(features)), bool)
        else:
            root_hashes = node_table.nodes["path_hash"][: node_table.level_ends[0]]
            mask, scope = (
                self._sample_tree_features(root_hashes, features),
                f"level {node_table.depth}",
            )
            mask = _sample_features(mask, features, self.level_fraction, root_hashes, scope)
            mask = mask[node_records["tree"]]
        if self.interaction_groups is not None:
            mask &= _find_compatible_features(
                self.interaction_groups, node_table, node_records, feature_index_by_column
            )[:, features]
        mask = _sample_features(
            mask, features, self.node_fraction, node_records["path_hash"], "node"
        )
        return self._to_column_masks(mask, feature_index_by_column)

    def select_fields(self, node_table: NodeTable, bin_mapper: BinMapper) -> np.ndarray | None:
        """Return (n_trees, n_byte_fields) masks of the fields that the trees need, or None for all.

        Sampling by level or by node excludes no field, because sibling subtraction needs the
        parent's histograms of its children's columns.
        """
        if self.tree_fraction > _MAX_FRACTION_TO_SELECT_FIELDS:
            return None
        root_hashes = node_table.nodes["path_hash"][: node_table.level_ends[0]]
        column_features = bin_mapper.feature_index_by_column
        masks = self._sample_tree_features(root_hashes, self._list_candidates(column_features))
        return compute_field_masks(bin_mapper.layout, self._to_column_masks(masks, column_features))

    def _list_candidates(self, feature_index_by_column: np.ndarray) -> np.ndarray:
        """Return the feature indices to sample from. In wide data, most features have no column."""
        is_wide = self.n_features > _MAX_LISTED_FEATURES
        return feature_index_by_column if is_wide else np.arange(self.n_features)

    def _to_column_masks(
        self, masks: np.ndarray, feature_index_by_column: np.ndarray
    ) -> np.ndarray:
        is_wide = self.n_features > _MAX_LISTED_FEATURES
        return masks if is_wide else masks.take(feature_index_by_column, axis=1)

    def _sample_tree_features(self, root_hashes: np.ndarray, features: np.ndarray) -> np.ndarray:
        mask = np.ones((len(root_hashes), len(features)), bool)
        return _sample_features(mask, features, self.tree_fraction, root_hashes, "tree")


def _sample_features(
    mask: np.ndarray, features: np.ndarray, fraction: float, path_hashes: np.ndarray, scope: str
) -> np.ndarray:
    """Keep a random `fraction` of the true elements in each row of `mask`, in place, and return it.

    At least one is kept. The `features` with the smallest hashes of `path_hashes[row]`, the feature
    index and `scope` are selected, so the result is deterministic.
    """
    if fraction < 1:
        keys, salt = np.empty(len(features), np.uint64), _derive_scope_salt(scope)
        _keep_smallest_hashes(mask, features, fraction, path_hashes.copy(), salt, keys)
    return mask


@functools.lru_cache(maxsize=1)
def _get_full_mask(n_columns: int) -> np.ndarray:
    """Return a shared mask, which must not be modified."""
    return np.ones((1, n_columns), bool)


@functools.cache
def _derive_scope_salt(scope: str) -> np.uint64:
    return np.uint64(derive_salt("features", scope))


@kernel
def _keep_smallest_hashes(
    mask: np.ndarray,
    features: np.ndarray,
    fraction: float,
    path_hashes: np.ndarray,
    salt: np.uint64,
    keys: np.ndarray,
) -> None:
    """Update (rows, features) `mask` in place. `keys` is a (features,) workspace."""
    for row in range(len(mask)):
        row_mask, path_hash, n_keys = mask[row], path_hashes[row], 0
        for is_allowed in row_mask:
            n_keys += is_allowed
        threshold = np.uint64(fraction * 2.0**64)
        if n_keys and fraction * n_keys <= _MAX_EXACT_SAMPLE_SIZE:
            n_keys = 0
            for index in range(len(features)):
                keys[n_keys] = _hash_feature(features[index], path_hash, salt)
                n_keys += row_mask[index]
            threshold = _select_key(keys[:n_keys], max(1, int(fraction * n_keys + 1e-9)) - 1)
        for index in range(len(features)):
            row_mask[index] &= _hash_feature(features[index], path_hash, salt) <= threshold


@inline
def _hash_feature(feature: int, path_hash: np.uint64, salt: np.uint64) -> np.uint64:
    return mix_bits(path_hash + mix_bits(np.uint64(feature) ^ salt))


@inline
def _select_key(keys: np.ndarray, rank: int) -> np.uint64:
    """Return the element of `keys` with `rank` smaller elements, by quickselect. Reorder `keys`."""
    start, last = 0, len(keys) - 1
    while True:
        pivot, boundary = keys[last], start
        for index in range(start, last):
            key = keys[index]
            keys[index], keys[boundary] = keys[boundary], key
            boundary += key < pivot
        keys[last], keys[boundary] = keys[boundary], pivot
        if boundary == rank:
            return pivot
        start, last = (boundary + 1, last) if boundary < rank else (start, boundary - 1)


def _find_compatible_features(
    groups: np.ndarray,
    node_table: NodeTable,
    node_records: np.ndarray,
    feature_index_by_column: np.ndarray,
) -> np.ndarray:
    """Return an (n_nodes, n_features) mask of the features that interaction constraints allow.

    A node may use the features of each group that contains all split features of its ancestors.
    """
    contains_path = np.ones((len(node_records), len(groups)), bool)
    for _ in range(node_table.depth):
        node_records = node_table.nodes[node_records["parent"]]
        contains_path &= groups.T[feature_index_by_column[node_records["column"]]]
    return contains_path @ groups
