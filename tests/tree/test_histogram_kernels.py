import numpy as np
import pytest

from dtrees.binning.bin_layout import BinInfo
from dtrees.training.workspace import Workspace
from dtrees.tree.histogram_kernels import (
    accumulate_tile,
    allocate_partition_buffer,
)
from dtrees.tree.partitioner import SplitLookup
from tests.tree.binned_data import (
    BIN_INFOS,
    compute_histogram,
    compute_positions,
    make_binned_data,
    make_split_table,
)


def check_accumulate_tile(
    storage_format,
    *,
    n_rows=501,
    depth=4,
    n_channels=1,
    should_skip_zeros=False,
    is_first_call=True,
):
    rng = np.random.default_rng(0)
    data = make_binned_data(rng, storage_format, n_rows)
    split_table = make_split_table(rng, data.layout, n_trees=2, depth=depth)
    statistics = rng.integers(-(2**40), 2**40, (2, n_rows, n_channels))
    statistics[rng.random(statistics.shape) < 0.3] = 0
    expected_positions = compute_positions(data, split_table, depth)
    # Request the non-empty leaves, which are the roots if depth is 0. Omit every third leaf, to
    # check that the rows of a node that is not requested are ignored.
    requested_nodes = [
        (tree, node)
        for tree in range(2)
        for index, node in enumerate(np.unique(expected_positions[tree]).tolist())
        if index % 3 != 1
    ]
    histograms = rng.integers(
        0, 100, (len(requested_nodes), data.layout.n_histogram_bins * n_channels)
    )
    expected = histograms * (not is_first_call) + [
        compute_histogram(data, statistics[tree] * (expected_positions[tree, :, None] == node))
        for tree, node in requested_nodes
    ]

    level = max(0, depth - 1)
    positions = compute_positions(data, split_table, level)
    accumulate_tile(
        data.binned.records.base,
        data.layout,
        SplitLookup.from_level(level, split_table, data.layout),
        positions,
        statistics.reshape(2, -1),
        (0,) * n_channels,
        should_skip_zeros,
        np.array([node for _, node in requested_nodes], np.int64),
        np.array([tree for tree, _ in requested_nodes], np.int32),
        np.zeros((0, 0), bool),
        allocate_partition_buffer(Workspace(), n_rows, len(split_table.splits)),
        histograms,
        np.array([not is_first_call], np.int64),
    )
    np.testing.assert_array_equal(positions, expected_positions)
    np.testing.assert_array_equal(histograms, expected)


@pytest.mark.parametrize("storage_format", BIN_INFOS)
@pytest.mark.parametrize("depth", [0, 4])
@pytest.mark.parametrize("n_channels", [1, 2])
def test_histograms_match_the_reference(storage_format, depth, n_channels):
    check_accumulate_tile(storage_format, depth=depth, n_channels=n_channels)


@pytest.mark.parametrize("depth", [0, 4])
@pytest.mark.parametrize("n_channels", [1, 2])
def test_skipping_zero_rows_does_not_change_histograms(depth, n_channels):
    check_accumulate_tile("bundled", depth=depth, n_channels=n_channels, should_skip_zeros=True)


@pytest.mark.parametrize("storage_format", BIN_INFOS)
def test_later_calls_add_to_existing_histograms(storage_format):
    check_accumulate_tile(storage_format, is_first_call=False)


@pytest.mark.parametrize("n_fields", [*range(1, 18), 32, 33])
def test_histograms_match_for_any_number_of_fields_in_a_pass(monkeypatch, n_fields):
    monkeypatch.setitem(BIN_INFOS, "bytes", [BinInfo(255, True)] * n_fields)
    check_accumulate_tile("bytes", n_rows=100, depth=1)


@pytest.mark.parametrize("n_rows", [1, 7, 8, 17, 70_001])
@pytest.mark.parametrize("depth", [0, 1])
def test_histograms_match_for_partial_vectors_and_multiple_chunks(n_rows, depth):
    check_accumulate_tile("wide", n_rows=n_rows, depth=depth)
