import numpy as np
import pytest

from dtrees.tree.gradient_gain import GRADIENT_NODE, Regularization
from dtrees.tree.gradient_splitter import GradientSplitter
from dtrees.tree.nodes import NodeTable
from dtrees.tree.partitioner import UNSPLIT
from dtrees.tree.sibling_subtraction import HistogramBatch
from tests.tree.binned_data import (
    BIN_INFOS,
    compute_branches,
    compute_histogram,
    enumerate_left_masks,
    make_binned_data,
)

N_ROWS = 300
#: The values of one quantized unit of gradient and of hessian.
UNITS = np.array([[2.0**-8, 2.0**-9]])
NO_REGULARIZATION = Regularization(0.0, 0.0, 0.0, 0.0, np.inf, 0.0)


def compute_value_and_score(sums, regularization):
    """Return the optimal value and the score of (..., 2) gradient and hessian sums."""
    gradient, curvature = sums[..., 0], np.maximum(sums[..., 1] + regularization.reg_lambda, 1e-9)
    alpha, max_delta_step = regularization.reg_alpha, regularization.max_delta_step
    thresholded_gradient = np.sign(gradient) * np.maximum(abs(gradient) - alpha, 0)
    value = np.clip(-thresholded_gradient / curvature, -max_delta_step, max_delta_step)
    return value, -(2 * gradient * value + 2 * alpha * abs(value) + curvature * value**2)


def compute_gains(left_masks, derivatives, regularization, monotonic_sign):
    left_sums, right_sums = left_masks @ derivatives, ~left_masks @ derivatives
    left_value, left_score = compute_value_and_score(left_sums, regularization)
    right_value, right_score = compute_value_and_score(right_sums, regularization)
    min_hessian = np.minimum(left_sums[..., 1], right_sums[..., 1])
    is_valid = (min_hessian > 0) & (min_hessian >= regularization.min_child_weight)
    is_valid &= monotonic_sign * (right_value - left_value) >= 0
    parent_score = compute_value_and_score(derivatives.sum(axis=0), regularization)[1]
    return np.where(is_valid, left_score + right_score - parent_score, 0)


def search_root(data, statistics, regularization, n_channels=2, monotonic_sign=0, columns=None):
    """Return the splitter, node table and root's bin-to-branch table (None if it has none)."""
    n_columns = data.bins.shape[1]
    signs = np.full(n_columns, monotonic_sign, np.int8)
    splitter = GradientSplitter(data.layout, signs, [regularization])
    splitter.begin_round(UNITS, n_channels, np.array([regularization]), uses_random_cuts=False)
    if n_channels == 1:
        statistics = (statistics[:, :1] << 32) + statistics[:, 1:]
    node_table = NodeTable(1, GRADIENT_NODE, 0)
    column_mask = np.isin(np.arange(n_columns), columns or range(n_columns))[np.newaxis]
    histograms = compute_histogram(data, statistics)[np.newaxis]
    batch = HistogramBatch(np.array([[0, 1, -1]]), histograms, histograms[:0])
    branches = splitter.find_splits(node_table.nodes, batch, column_mask, 0)
    return splitter, node_table, branches.get(0)


def make_statistics(rng):
    return rng.integers([-1000, 1], 1000, (N_ROWS, 2))


def check_best_split(
    storage_format, seed, regularization, n_channels=2, monotonic_sign=0, columns=None
):
    rng = np.random.default_rng(seed)
    data, statistics = make_binned_data(rng, storage_format, N_ROWS), make_statistics(rng)
    splitter, node_table, branches = search_root(
        data, statistics, regularization, n_channels, monotonic_sign, columns
    )
    derivatives = statistics * UNITS
    left_masks = np.concatenate(
        [enumerate_left_masks(data, column) for column in columns or range(data.bins.shape[1])]
    )
    expected_gain = compute_gains(left_masks, derivatives, regularization, monotonic_sign).max()
    assert node_table.nodes["gain"][0] == pytest.approx(expected_gain, rel=1e-9)

    if branches is not None:
        node_table.add_branches(0, branches)
    node_table.split_nodes()
    splitter.initialize_children(node_table.nodes, 1)
    is_left = compute_branches(data, node_table.splits[0], branches) == 0
    actual_gain = compute_gains(is_left, derivatives, regularization, monotonic_sign)
    assert actual_gain == pytest.approx(expected_gain, rel=1e-9)
    child_sums = np.array([is_left, ~is_left]) @ statistics
    assert node_table.nodes[["gradient", "hessian"]][1:].tolist() == [*map(tuple, child_sums)]
    expected_values = compute_value_and_score(child_sums * UNITS, regularization)[0]
    np.testing.assert_allclose(node_table.nodes["value"][1:], expected_values, rtol=1e-12)


@pytest.mark.parametrize("storage_format", BIN_INFOS)
@pytest.mark.parametrize("n_channels", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_best_split_matches_exhaustive_search(storage_format, n_channels, seed):
    check_best_split(storage_format, seed, NO_REGULARIZATION, n_channels)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("reg_lambda", 30.0),
        ("reg_alpha", 5.0),
        ("min_child_weight", 120.0),
        ("max_delta_step", 0.2),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_regularized_split_matches_exhaustive_search(name, value, seed):
    check_best_split("bundled", seed, NO_REGULARIZATION._replace(**{name: value}))


@pytest.mark.parametrize("monotonic_sign", [-1, 1])
def test_monotonic_split_matches_exhaustive_search(monotonic_sign):
    check_best_split("bundled", 0, NO_REGULARIZATION, monotonic_sign=monotonic_sign)


@pytest.mark.parametrize("column", range(len(BIN_INFOS["bundled"])))
def test_column_mask_restricts_the_search(column):
    check_best_split("bundled", 0, NO_REGULARIZATION, columns=[column])


def test_split_requires_a_gain_above_gamma():
    rng = np.random.default_rng(0)
    data, statistics = make_binned_data(rng, "bundled", N_ROWS), make_statistics(rng)

    def search_root_with_gamma(gamma):
        return search_root(data, statistics, NO_REGULARIZATION._replace(gamma=gamma))[1].nodes[0]

    gain = search_root_with_gamma(0.0)["gain"]
    assert search_root_with_gamma(np.nextafter(gain, 0))["column"] != UNSPLIT
    assert search_root_with_gamma(gain)["column"] == UNSPLIT
