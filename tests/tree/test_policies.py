import numpy as np
import pytest

from dtrees import GradientBoostingRegressor
from dtrees.model.tree import LEAF
from dtrees.tree.histogram import HistogramStep
from tests.boosting.problems import make_continuous_data, make_discrete_data, make_mixed_frame
from tests.tree import reference

pytestmark = pytest.mark.usefixtures("single_thread")


def fit_single_tree(X, y, **parameters):
    return GradientBoostingRegressor(n_estimators=1, learning_rate=1, **parameters).fit(X, y)


@pytest.mark.parametrize("max_leaves", [2, 7, 30])
def test_leafwise_growth_matches_the_best_first_reference(max_leaves):
    X, y = make_discrete_data(450, 4)
    model = fit_single_tree(X, y, grow_policy="leafwise", max_leaf_nodes=max_leaves)
    assert model.ensemble_.trees[0].n_leaves == max_leaves
    np.testing.assert_allclose(
        model.predict(X), reference.fit_best_first(X, y, max_leaves), atol=1e-6
    )


def test_leafwise_growth_runs_at_most_two_histogram_steps_per_tree_level(monkeypatch):
    steps, original_run = [], HistogramStep.run
    monkeypatch.setattr(HistogramStep, "run", lambda *args: steps.append(1) or original_run(*args))
    tree = fit_single_tree(
        *make_continuous_data(30_000), grow_policy="leafwise", max_leaf_nodes=255
    ).ensemble_.trees[0]
    assert tree.n_leaves == 255
    assert len(steps) <= 2 * tree.compute_depths().max()


def test_symmetric_growth_matches_the_exhaustive_search_reference():
    X, y = make_discrete_data(450, 4)
    model = fit_single_tree(X, y, grow_policy="symmetric", max_depth=2)
    np.testing.assert_allclose(model.predict(X), reference.fit_symmetric(X, y, 2), atol=1e-6)


def test_each_symmetric_level_splits_on_one_feature_with_mixed_column_types():
    frame, y = make_mixed_frame(3000)
    model = GradientBoostingRegressor(n_estimators=5, grow_policy="symmetric").fit(frame, y)
    for tree in model.ensemble_.trees:
        assert tree.n_leaves == 64
        assert len(set(zip(tree.compute_depths(), tree.feature, strict=True))) == 7
    assert "category" in {model.ensemble_.features[f].kind for f in tree.feature if f != LEAF}


def test_depthwise_growth_respects_max_leaf_nodes():
    tree = fit_single_tree(*make_discrete_data(), max_leaf_nodes=11).ensemble_.trees[0]
    assert (tree.n_leaves, tree.compute_depths().max()) == (11, 4)


def test_node_count_can_exceed_the_uint16_range():
    X, y = make_continuous_data(45_000)
    model = GradientBoostingRegressor(
        n_estimators=2, learning_rate=0.5, max_depth=None, reg_lambda=0, max_bins=16
    ).fit(X, y)
    assert model.ensemble_.trees[0].n_nodes > 2**16
    # Each round halves the residual of every row that is alone in its leaf.
    expected = y - (y - y.mean()) / 4
    assert np.quantile(np.abs(model.predict(X) - expected), 0.95) < 1e-3


def test_threshold_is_midway_between_the_values_in_the_node():
    X = np.array([[0, 0], [0, 10], *([1, value] for value in range(11))], float)
    tree = fit_single_tree(X, [0, 10, *[100] * 11], max_depth=2, reg_lambda=0).ensemble_.trees[0]
    assert tree.threshold[tree.feature == 1].tolist() == [4.5]
