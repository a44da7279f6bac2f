import numpy as np
import pytest

from dtrees.binning.bin_layout import BinInfo, compute_bin_layout
from dtrees.tree.column_screening import bound_dense_columns
from dtrees.tree.gradient_gain import NewtonObjective, Regularization

NARROW_COLUMNS = [BinInfo(n_bins, n_bins % 3 == 0) for n_bins in (255, 256, 2, 3, 99, 200, 254) * 2]
WIDE_COLUMNS = [BinInfo(1001, True), BinInfo(40, True), BinInfo(301, False)]
GRADIENT_UNIT, HESSIAN_UNIT = 2.0**-20, 2.0**-24


def compute_max_score(bins, info, gradients, hessians, regularization):
    """Return the best score of any cut and direction of missing values, from the rows."""
    is_left = bins <= np.arange(info.n_bins)[:, np.newaxis]
    masks = np.concatenate([is_left, is_left | (bins == info.n_bins)])
    child_masks = np.array([masks, ~masks])
    gradient_sums = child_masks @ gradients * GRADIENT_UNIT
    hessian_sums = child_masks @ hessians * HESSIAN_UNIT
    is_valid = hessian_sums.min(axis=0) >= max(regularization.min_child_weight, HESSIAN_UNIT)
    curvatures = hessian_sums[:, is_valid] + regularization.reg_lambda
    return (gradient_sums[:, is_valid] ** 2 / curvatures).sum(axis=0).max(initial=-np.inf)


def compute_bounds_and_scores(infos, n_rows, max_hessian, reg_lambda, min_child_weight):
    rng, layout = np.random.default_rng(n_rows), compute_bin_layout(infos)
    gradients = rng.integers(-(2**31) // n_rows + 1, 2**31 // n_rows, n_rows)
    hessians = rng.integers(max_hessian // 2, max_hessian + 1, n_rows)
    regularization = Regularization(reg_lambda, 0.0, 0.0, min_child_weight, np.inf, 0.0)
    packed_sums, scores = (gradients << 32) + hessians, []
    starts = np.cumsum([0, *(info.radix for info in infos)])
    histogram = np.zeros(starts[-1] + 256, np.int64)
    for info, start in zip(infos, starts[:-1], strict=True):
        bins = rng.integers(info.radix, size=n_rows)
        np.add.at(histogram, start + bins, packed_sums)
        scores.append(compute_max_score(bins, info, gradients, hessians, regularization))
    objective = NewtonObjective(regularization, GRADIENT_UNIT, HESSIAN_UNIT, True)
    columns, bounds = np.arange(len(infos)), np.empty(len(infos))
    bound_dense_columns(
        histogram, packed_sums.sum(), layout.columns, objective, columns, starts[:-1], bounds
    )
    return bounds, np.array(scores)


@pytest.mark.parametrize("n_rows", [2, 9, 300])
@pytest.mark.parametrize(("reg_lambda", "min_child_weight"), [(0.0, 0.0), (1.0, 50.0)])
def test_bounds_are_slightly_above_the_best_scores(n_rows, reg_lambda, min_child_weight):
    bounds, scores = compute_bounds_and_scores(
        NARROW_COLUMNS, n_rows, (2**32 - 1) // n_rows, reg_lambda, min_child_weight
    )
    assert (bounds >= scores).all()
    np.testing.assert_allclose(bounds, scores, rtol=1e-5)


@pytest.mark.parametrize("infos", [NARROW_COLUMNS, WIDE_COLUMNS])
@pytest.mark.parametrize("max_hessian", [1, 3, 2**20])
@pytest.mark.parametrize("reg_lambda", [0.0, 1e-30, 1e30])
def test_bounds_hold_for_extreme_hessians_and_penalties(infos, max_hessian, reg_lambda):
    bounds, scores = compute_bounds_and_scores(infos, 50, max_hessian, reg_lambda, 0.0)
    assert (bounds >= scores).all()
