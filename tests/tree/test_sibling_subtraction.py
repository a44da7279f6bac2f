from types import SimpleNamespace

import numpy as np
import pytest

from dtrees.tree.gradient_gain import GRADIENT_NODE
from dtrees.tree.histogram_cache import HistogramCache
from dtrees.tree.nodes import NodeTable
from dtrees.tree.sibling_subtraction import complete_groups
from dtrees_cluster.thread_pool import SpinThreadPool

N_ROWS, N_BINS = 400, 20


class SimulatedRows:
    """A `StepRunner` whose rows have one random bin each, and take random branches."""

    thread_pool = SpinThreadPool(1)

    def __init__(self, rng):
        self.bins, self.positions = rng.integers(N_BINS, size=N_ROWS), np.zeros(N_ROWS, int)
        self.n_built = 0

    def count_bins(self, node):
        return np.bincount(self.bins[self.positions == node], minlength=N_BINS)

    def sum(self, step):
        self.n_built += len(step.node_indices)
        return np.concatenate([self.count_bins(node) for node in step.node_indices])


def grow_random_tree(max_nodes_per_batch, max_children, search_probability, n_passes):
    """Check every histogram, and return the numbers of histograms built and of nodes split."""
    rng = np.random.default_rng(0)
    rows, table = SimulatedRows(rng), NodeTable(1, GRADIENT_NODE, 0)
    cache = HistogramCache(rows, SimpleNamespace(n_histogram_bins=N_BINS), max_nodes_per_batch)
    cache.reset_for_new_trees(table, SimpleNamespace(n_channels=1), None)

    def check_batch(batch, thread_index):
        complete_groups(batch, table.nodes)
        for start, stop, _ in batch.groups:
            for node in start + np.flatnonzero(table.nodes["needs_search"][start:stop]):
                row, slot = table.nodes[["built_index", "cache_slot"]][node]
                histogram = batch.built[row] if row >= 0 else batch.cached[slot]
                np.testing.assert_array_equal(histogram, rows.count_bins(node))
                searched.append(node)

    for _ in range(6):
        expected = [node for node in table.frontier if table.nodes["needs_search"][node]]
        for _ in range(n_passes):
            searched = []
            cache.for_each_batch(check_batch)
            assert searched == expected
        if table.depth == 5:
            break
        table.nodes["column"][expected] = 0
        table.nodes["n_children"][expected] = rng.integers(2, max_children + 1, len(expected))
        assert table.split_nodes()
        is_moving = np.isin(rows.positions, expected)
        parents = rows.positions[is_moving]
        branches = rng.integers(table.nodes["n_children"][parents])
        rows.positions[is_moving] = table.splits["child"][parents] + branches
        children = table.nodes[table.frontier.start :]
        children["weight"] = [np.sum(rows.positions == node) for node in table.frontier]
        children["needs_search"] = rng.random(len(children)) < search_probability
    return rows.n_built, np.sum(table.splits["child"] >= 0)


@pytest.mark.parametrize("n_passes", [1, 2])
@pytest.mark.parametrize("max_children", [2, 5])
@pytest.mark.parametrize("max_nodes_per_batch", [2, 7, 1000])
def test_histograms_match_the_rows_for_any_batch_size(max_nodes_per_batch, max_children, n_passes):
    grow_random_tree(max_nodes_per_batch, max_children, 0.8, n_passes)


def test_one_histogram_is_built_per_binary_split_if_a_level_fits_in_a_batch():
    n_built, n_splits = grow_random_tree(32, 2, 1.0, n_passes=2)
    assert n_built == 1 + n_splits == 32
