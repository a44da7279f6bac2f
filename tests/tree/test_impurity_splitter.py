"""`find_split` is inlined into other kernels, so it is tested through its two callers."""

import numpy as np
import pytest
from scipy.special import xlogy

from dtrees.training.workspace import Workspace
from dtrees.tree.criteria import (
    COUNT,
    SUMS,
    WEIGHT,
    ChannelScales,
    ImpuritySplitWorkspace,
    TreeParams,
    count_channels,
)
from dtrees.tree.depth_first_grower import grow_depth_first
from dtrees.tree.impurity_splitter import count_required_draws, search_histogram
from dtrees.tree.node_histogram import RowBuffer
from tests.tree.binned_data import (
    BIN_INFOS,
    compute_branches,
    compute_histogram,
    enumerate_left_masks,
    make_binned_data,
)

QUANTIZATION_SCALE = 2**20
#: Each case is (criterion, n_outputs), where n_outputs is the number of classes or targets.
SINGLE_SUM_CASES = [("gini", 2), ("squared_error", 1)]
GENERAL_CASES = [("gini", 5), ("entropy", 2), ("entropy", 3), ("squared_error", 3), ("poisson", 1)]


class RootNode:
    """Random weighted rows. Weights and targets are integers, so quantization is exact."""

    def __init__(self, storage_format, n_rows, criterion, n_outputs, **options):
        rng = np.random.default_rng(n_rows)
        self.data, self.criterion = make_binned_data(rng, storage_format, n_rows), criterion
        self.weights = rng.integers(1, 5, n_rows)
        is_classifier = criterion in ("gini", "entropy")
        labels = rng.integers(0, n_outputs, n_rows)
        if is_classifier:
            self.targets = channel_values = np.eye(n_outputs, dtype=int)[labels]
        else:
            self.targets = rng.integers(1, 50, (n_rows, n_outputs))
            channel_values = np.column_stack([self.targets, (self.targets**2).sum(axis=1)])

        n_channels = count_channels(is_classifier, n_outputs)
        scales = ChannelScales(
            is_classifier, n_outputs, np.full(n_channels, float(QUANTIZATION_SCALE))
        )
        self.statistics = np.zeros((n_rows, n_channels), np.int64)
        self.statistics[:, COUNT], self.statistics[:, WEIGHT] = 1, QUANTIZATION_SCALE * self.weights
        self.statistics[:, SUMS : SUMS + channel_values.shape[1]] = (
            QUANTIZATION_SCALE * self.weights[:, None] * channel_values
        )
        self.samples = self.statistics[:, : scales.sample_width].copy()
        self.samples[:, COUNT] = np.arange(n_rows) + is_classifier * (SUMS + labels << 32)
        self.params = TreeParams(criterion, max_depth=1, **options).make_split_params(
            self.data.layout, scales, n_rows, float(self.weights.sum())
        )
        candidates = np.arange(self.data.bins.shape[1], dtype=np.int32)
        self.workspace = ImpuritySplitWorkspace.from_params(self.params, candidates)

    def search_samples(self, path_hash=0):
        """Split the root with `grow_depth_first`, and return the gain and each row's branch."""
        rows = RowBuffer(self.data.layout, *self.samples.shape, Workspace())
        rows.append_rows(self.data.binned, self.samples)
        tree = grow_depth_first(rows, path_hash, 0, self.params, self.workspace, Workspace())
        branches = compute_branches(self.data, tree.nodes[0], tree.branches)
        np.testing.assert_array_equal(tree.nodes["weight"][1:], np.bincount(branches, self.weights))
        return tree.nodes["gain"][0], branches

    def search_histogram(self, path_hash=0):
        """Split the root with `search_histogram`, and return the gain and each row's branch."""
        n_candidates = len(self.workspace.candidates)
        column, cut, missing_branch, _, gain, *_ = search_histogram(
            compute_histogram(self.data, self.statistics),
            self.statistics.sum(axis=0),
            np.uint64(path_hash),
            count_required_draws(len(self.samples), self.params.max_features, n_candidates),
            self.params,
            self.workspace,
        )
        split = {"column": column, "cut": cut, "missing_branch": missing_branch}
        return gain, compute_branches(self.data, split, self.workspace.branches)

    def compute_weighted_impurity(self, masks):
        """Return weight times impurity for the rows of each of `masks` (..., n_rows)."""
        weights, targets = masks * self.weights.astype(float), self.targets
        sums = weights @ targets
        means = sums / weights.sum(axis=-1, keepdims=True)
        if self.criterion == "entropy":
            return -xlogy(sums, means).sum(axis=-1) / np.log(2)
        if self.criterion == "poisson":
            return (weights @ xlogy(targets, targets) - xlogy(sums, means)).mean(axis=-1)
        squared_errors = weights @ targets**2 - sums * means
        return (np.sum if self.criterion == "gini" else np.mean)(squared_errors, axis=-1)

    def compute_gain(self, *child_masks):
        return self.compute_weighted_impurity(True) - sum(
            map(self.compute_weighted_impurity, child_masks)
        )

    def check_best_split(self):
        columns = range(self.data.bins.shape[1])
        masks = np.concatenate([enumerate_left_masks(self.data, column) for column in columns])
        min_counts = np.minimum(masks.sum(axis=1), (~masks).sum(axis=1))
        masks = masks[min_counts >= self.params.min_samples_leaf]
        expected_gain = pytest.approx(self.compute_gain(masks, ~masks).max(), rel=1e-8)
        for gain, branches in (self.search_samples(), self.search_histogram()):
            assert gain == expected_gain
            assert self.compute_gain(branches == 0, branches == 1) == expected_gain


# 20 rows use the SIMD prefilter, 100 use `accumulate_column`, and 300 use `accumulate_fields`.
@pytest.mark.parametrize("n_rows", [20, 100, 300])
@pytest.mark.parametrize("storage_format", BIN_INFOS)
@pytest.mark.parametrize(("criterion", "n_outputs"), SINGLE_SUM_CASES)
def test_single_sum_split_matches_exhaustive_search(storage_format, n_rows, criterion, n_outputs):
    RootNode(storage_format, n_rows, criterion, n_outputs).check_best_split()


@pytest.mark.parametrize("storage_format", ["bundled", "wide", "sparse"])
@pytest.mark.parametrize(("criterion", "n_outputs"), GENERAL_CASES)
def test_general_split_matches_exhaustive_search(storage_format, criterion, n_outputs):
    RootNode(storage_format, 250, criterion, n_outputs).check_best_split()


@pytest.mark.parametrize("n_rows", [30, 250])
@pytest.mark.parametrize(("criterion", "n_outputs"), SINGLE_SUM_CASES + GENERAL_CASES)
def test_min_samples_leaf_restricts_the_search(n_rows, criterion, n_outputs):
    RootNode("wide", n_rows, criterion, n_outputs, min_samples_leaf=0.4).check_best_split()


def test_multiway_split_uses_the_column_with_the_highest_gain():
    node = RootNode("categorical", 200, "entropy", 3, is_multiway=True)
    gains = [node.compute_gain(*(bins == np.unique(bins)[:, None])) for bins in node.data.bins.T]
    for gain, branches in (node.search_samples(), node.search_histogram()):
        assert gain == pytest.approx(max(gains), rel=1e-8)
        np.testing.assert_array_equal(branches, node.data.bins[:, np.argmax(gains)])


@pytest.mark.parametrize("n_rows", [20, 300])
@pytest.mark.parametrize("has_random_cuts", [False, True])
def test_random_choices_are_identical_for_samples_and_histograms(n_rows, has_random_cuts):
    node = RootNode("bytes", n_rows, "gini", 2, max_features=10, has_random_cuts=has_random_cuts)
    gains = set()
    for path_hash in range(10):
        gain, branches = node.search_samples(path_hash)
        histogram_gain, histogram_branches = node.search_histogram(path_hash)
        assert gain == histogram_gain
        np.testing.assert_array_equal(branches, histogram_branches)
        assert gain == pytest.approx(node.compute_gain(branches == 0, branches == 1), rel=1e-8)
        gains.add(gain)
    assert len(gains) > 1
