import numpy as np
import pytest

from dtrees import GradientBoostingClassifier, GradientBoostingRegressor
from dtrees.model.tree import LEAF
from tests.boosting.problems import make_continuous_data

pytestmark = pytest.mark.usefixtures("single_thread")

POLICIES = ["depthwise", "leafwise", "symmetric"]


def iter_path_features(tree):
    """Yield, per leaf, the set of split features on the path from the root."""
    parents = tree.compute_parents()
    for node in np.flatnonzero(tree.feature == LEAF):
        features = set()
        while node:
            node = parents[node]
            features.add(int(tree.feature[node]))
        yield features


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    "options",
    [{}, {"loss": "absolute_error"}, {"newton": False, "loss": "huber"}, {"reg_alpha": 2.0}],
    ids=str,
)
def test_monotonic_constraints_hold_with_missing_values(policy, options):
    rng = np.random.default_rng(len(policy) + len(str(options)))
    X = rng.normal(size=(1500, 4))
    y = np.sin(3 * X[:, 0]) + X[:, 0] + np.cos(3 * X[:, 1]) - X[:, 1] + X[:, 0] * X[:, 2]
    X[rng.random(X.shape) < 0.15] = np.nan
    model = GradientBoostingRegressor(
        n_estimators=15, learning_rate=0.4, grow_policy=policy, monotonic_cst=[1, -1, 0, 0]
    ).set_params(**options)
    model.fit(X, y + rng.normal(size=len(y)))
    for feature, sign in ((0, 1), (1, -1)):
        rows = np.repeat(X[:60], 200, axis=0)
        rows[:, feature] = np.tile(np.linspace(-4, 4, 200), 60)
        increments = sign * np.diff(model.predict(rows).reshape(60, 200))
        assert increments.min() >= 0
        assert increments.sum(axis=1).mean() > 1


def test_monotonic_constraints_are_rejected_for_more_than_two_classes():
    X, y = make_continuous_data(300)
    model = GradientBoostingClassifier(n_estimators=2, monotonic_cst={0: 1})
    with pytest.raises(ValueError, match="two classes"):
        model.fit(X, np.digitize(y, [-1, 1]))


@pytest.mark.parametrize("policy", POLICIES)
def test_each_path_uses_features_from_one_interaction_group(policy):
    groups = [{0, 1}, {1, 2, 3}, {4, 5, 6, 7}]
    model = GradientBoostingRegressor(
        n_estimators=20, grow_policy=policy, interaction_cst=groups[:2]
    )
    path_feature_sets = [
        features
        for tree in model.fit(*make_continuous_data(2000)).ensemble_.trees
        for features in iter_path_features(tree)
    ]
    assert all(any(features <= group for group in groups) for features in path_feature_sets)
    assert any(len(features) > 1 for features in path_feature_sets)


def test_columns_are_sampled_per_tree_level_and_node():
    def fit_and_list_features_by_level(**fractions):
        model = GradientBoostingRegressor(n_estimators=30, max_depth=4, **fractions).fit(
            *make_continuous_data(2000)
        )
        return [
            [set(tree.feature[tree.compute_depths() == depth]) - {LEAF} for depth in range(4)]
            for tree in model.ensemble_.trees
        ]

    features_by_tree = [
        set.union(*levels) for levels in fit_and_list_features_by_level(colsample_bytree=0.25)
    ]
    assert max(map(len, features_by_tree)) == 2
    assert len(set.union(*features_by_tree)) == 8
    level_sampled_trees = fit_and_list_features_by_level(colsample_bylevel=0.25)
    assert max(len(level) for levels in level_sampled_trees for level in levels) == 2
    assert max(len(set.union(*levels)) for levels in level_sampled_trees) > 2
    node_sampled_trees = fit_and_list_features_by_level(colsample_bynode=0.125)
    assert max(len(levels[3]) for levels in node_sampled_trees) > 2
    assert len(set.union(*(levels[0] for levels in node_sampled_trees))) >= 6
