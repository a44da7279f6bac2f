import numpy as np
import pytest

from dtrees.binning.bin_layout import BinInfo, compute_bin_layout
from dtrees.tree.partitioner import (
    SplitLookup,
    SplitTable,
    advance_rows,
    find_leaves,
    make_empty_splits,
)
from tests.tree.binned_data import BIN_INFOS, compute_positions, make_binned_data, make_split_table

DEPTH = 5


@pytest.mark.parametrize("storage_format", BIN_INFOS)
@pytest.mark.parametrize("n_rows", [1, 403])
@pytest.mark.parametrize("level", [0, DEPTH - 1, DEPTH])
def test_advance_rows_matches_the_reference_from_any_level(storage_format, n_rows, level):
    rng = np.random.default_rng(0)
    data = make_binned_data(rng, storage_format, n_rows)
    split_table = make_split_table(rng, data.layout, n_trees=3, depth=DEPTH)
    positions = compute_positions(data, split_table, level)
    lookup = SplitLookup.from_level(level, split_table, data.layout)
    advance_rows(data.binned.records.base, data.layout, lookup, positions)
    np.testing.assert_array_equal(positions, compute_positions(data, split_table, DEPTH))


@pytest.mark.parametrize("storage_format", BIN_INFOS)
@pytest.mark.parametrize("depth", [0, DEPTH])
def test_find_leaves_matches_the_reference(storage_format, depth):
    rng = np.random.default_rng(1)
    data = make_binned_data(rng, storage_format, 403)
    split_table = make_split_table(rng, data.layout, n_trees=1, depth=depth)
    leaves = np.full(len(data.bins), 7, np.uint32)
    find_leaves(data.binned, data.layout, split_table, leaves)
    np.testing.assert_array_equal(leaves, compute_positions(data, split_table, depth)[0])


@pytest.mark.parametrize(
    ("last_child", "is_valid"), [(5, True), (1, False), (3, False), (6, False)]
)
def test_validation_requires_children_after_their_parent_and_within_bounds(last_child, is_valid):
    splits = make_empty_splits(7)
    for node, child in {0: 1, 1: 3, 3: last_child}.items():
        splits[node] = (0, child, 1, 0)
    split_table = SplitTable(splits, np.zeros(0, np.uint16), (1, 3, 5, 7))
    assert split_table.is_valid_for(compute_bin_layout([BinInfo(4, False)])) == is_valid
