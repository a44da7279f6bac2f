import numpy as np
import pytest

from dtrees.training.workspace import Workspace
from dtrees.tree.column_batches import count_min_batch_bins, split_columns
from dtrees.tree.gathered_rows import HistogramRequest, OpenTile, add_tile_group
from dtrees_cluster.thread_pool import SpinThreadPool
from tests.tree.binned_data import BIN_INFOS, compute_histogram, make_binned_data


@pytest.mark.parametrize("storage_format", BIN_INFOS)
@pytest.mark.parametrize("should_skip_zeros", [False, True])
def test_batches_of_tile_groups_match_the_reference(storage_format, should_skip_zeros):
    rng = np.random.default_rng(0)
    # Nodes 0 to 2 belong to the first tree, and 3 to 5 to the second. Node 5 has no rows.
    slots, tree_indices = np.int32([0, -1, 1, 2, 3, 4]), np.int32([0, 0, 1, 1, 1])
    tiles, expected = [], 0
    for n_rows in (7000, 1, 300):
        data = make_binned_data(rng, storage_format, n_rows)
        positions = rng.integers([[0], [3]], [[3], [5]], (2, n_rows), np.uint16)
        statistics = rng.integers(-(2**40), 2**40, (2, n_rows, 1))
        statistics[rng.random(statistics.shape) < 0.1] = 0
        tiles.append(OpenTile(data.binned, positions, statistics[..., 0].copy()))
        expected += np.array(
            [
                compute_histogram(data, statistics[tree] * (positions[tree, :, None] == node))
                for tree, node in zip(tree_indices, np.flatnonzero(slots >= 0), strict=True)
            ]
        )
    layout, thread_pool, all_fields = data.layout, SpinThreadPool(3), np.zeros((0, 0), bool)
    min_bins = count_min_batch_bins(layout)
    batches = split_columns(layout, min_bins)
    assert sorted(np.concatenate([batch.columns for batch in batches])) == list(
        range(len(layout.columns))
    )
    assert all(sum(map(len, batch.bin_ranges)) <= min_bins for batch in batches)
    for batch in [*split_columns(layout, None), *batches]:
        bins = np.concatenate(batch.bin_ranges)
        request = HistogramRequest(
            layout, slots, tree_indices, all_fields, batch.bin_ranges, 1, should_skip_zeros
        )
        histograms = rng.integers(0, 100, (5, len(bins)))
        add_tile_group(tiles[:1], request, histograms, True, Workspace(), thread_pool, 3)
        add_tile_group(tiles[1:], request, histograms, False, Workspace(), thread_pool, 3)
        np.testing.assert_array_equal(histograms, expected[:, bins])
    thread_pool.close()
