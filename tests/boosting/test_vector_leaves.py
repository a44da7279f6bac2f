"""One tree per round for all outputs, checked against calculations on the raw rows."""

import numpy as np
import pytest
from scipy.special import softmax

import dtrees
from dtrees import GradientBoostingClassifier as Classifier
from dtrees import GradientBoostingRegressor as Regressor
from dtrees.boosting.projection import GradientProjector
from dtrees.training.workspace import Workspace
from dtrees_storage.resources import BudgetError
from tests.boosting.problems import has_same_trees, is_same_model, make_discrete_data
from tests.tree.reference import iter_left_masks

VECTOR = {"multi_strategy": "multi_output_tree", "n_estimators": 1, "learning_rate": 1}
X, Y = make_discrete_data(1200)
LABELS = np.digitize(Y, [-0.5, 0.5])
WEIGHTS = np.random.default_rng(1).integers(0, 4, len(X)).astype(float)


def compute_leaf_values(leaves, gradients, hessians, reg_lambda):
    """Return each row's Newton step, from (rows, outputs) derivatives."""
    is_same_leaf = leaves[:, np.newaxis] == leaves
    return -(is_same_leaf @ gradients) / (is_same_leaf @ hessians + reg_lambda)


@pytest.mark.parametrize("n_classes", [3, 20])
@pytest.mark.parametrize(
    "parameters",
    [{}, {"split_sample_size": 400}, {"subsample": 0.5}, {"newton": False}],
    ids=str,
)
def test_leaves_are_newton_steps_of_every_class_on_all_rows(n_classes, parameters):
    labels = Y.argsort().argsort() * n_classes // len(Y)
    model = Classifier(**VECTOR, **parameters, max_depth=3, reg_lambda=2).fit(X, labels, WEIGHTS)
    (tree,) = model.ensemble_.trees
    assert tree.values.shape == (8, n_classes)
    priors, weights = softmax(model.ensemble_.base), WEIGHTS[:, np.newaxis]
    gradients = (priors - np.eye(n_classes)[labels]) * weights
    hessians = 2 * priors * (1 - priors) * weights
    expected = compute_leaf_values(model.apply(X).ravel(), gradients, hessians, 2)
    actual = model.predict_margin(X) - model.ensemble_.base
    np.testing.assert_allclose(actual, expected, atol=1e-5)


# 300 rows use two channels per pair of sums, and 1,200 rows use the packed format.
@pytest.mark.parametrize("n_rows", [300, 1200])
@pytest.mark.parametrize("grow_policy", ["depthwise", "symmetric"])
def test_split_maximizes_the_total_gain_of_three_classes(n_rows, grow_policy):
    features, labels = X[:n_rows], LABELS[:n_rows]
    model = Classifier(**VECTOR, max_depth=1, reg_lambda=0, grow_policy=grow_policy)
    leaves = model.fit(features, labels).apply(features).ravel()
    residuals = np.eye(3)[labels] - np.eye(3)[labels].mean(axis=0)

    def compute_gain(goes_left):
        sides = residuals[goes_left], residuals[~goes_left]
        return sum(np.square(side.sum(axis=0)).sum() / max(len(side), 1) for side in sides)

    expected = max(map(compute_gain, iter_left_masks(features)))
    assert compute_gain(leaves == leaves[0]) == pytest.approx(expected)


def test_projections_estimate_the_squared_norm_without_bias():
    gradients = np.random.default_rng(0).normal(1, 1, (40, 1)).astype(np.float32)
    projector, workspace = GradientProjector(3, (0,) * 40), Workspace()
    norms = [np.square(projector.project(gradients, salt, workspace)).sum() for salt in range(3000)]
    assert np.mean(norms) == pytest.approx(np.square(gradients).sum(), rel=0.05)


@pytest.mark.parametrize("scales", [[1e6, 1e-6], [1e15, 1e-15]])
def test_a_target_with_small_values_is_not_ignored(scales):
    features = np.nan_to_num(X[:, :2])
    targets = (features > 5) * scales
    model = Regressor(**VECTOR, max_depth=2, reg_lambda=0).fit(features, targets)
    np.testing.assert_allclose(model.predict(features) / scales, features > 5, atol=1e-6)


def test_quantiles_share_a_tree_whose_leaves_are_residual_quantiles():
    quantiles = [0.1, 0.5, 0.9]
    model = Regressor(loss="quantile", quantile=quantiles, n_estimators=1, learning_rate=1)
    leaves = model.set_params(max_depth=2).fit(X, Y).apply(X).ravel()
    expected = [np.quantile(Y[leaves == leaf], quantiles, method="inverted_cdf") for leaf in leaves]
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-5)


def test_rounds_count_once_after_a_warm_start_with_the_other_strategy():
    model = Classifier(n_estimators=2, warm_start=True).fit(X, LABELS)
    first_margins = model.predict_margin(X)
    model.set_params(n_estimators=5, multi_strategy="multi_output_tree").fit(X, LABELS)
    assert [tree.width for tree in model.ensemble_.trees] == [1] * 6 + [3] * 3
    stages = list(model.staged_decision_function(X))
    assert model.n_estimators_ == len(stages) == 5
    np.testing.assert_allclose(stages[1], first_margins)
    np.testing.assert_allclose(stages[4], model.predict_margin(X))


@pytest.mark.parametrize("split_sample_size", [None, 400])
def test_checkpoint_resumes_to_the_same_model(split_sample_size, tmp_path):
    model = Classifier(**VECTOR | {"n_estimators": 5}, split_sample_size=split_sample_size)
    expected = Classifier(**model.get_params()).fit(X, LABELS)
    model.set_params(callbacks=[lambda progress: progress.round == 3])
    model.fit(X, LABELS, checkpoint=tmp_path / "checkpoint")
    model.set_params(callbacks=None).fit(X, LABELS, checkpoint=tmp_path / "checkpoint")
    assert is_same_model(model, expected)


def test_default_multiclass_fit_has_vector_leaves_and_equals_a_fit_with_its_params(tmp_path):
    model = Classifier().fit(X[:300], LABELS[:300])
    assert {tree.width for tree in model.ensemble_.trees} == {3}
    assert has_same_trees(Classifier(**model.params_).fit(X[:300], LABELS[:300]), model)
    model.save(tmp_path / "model")
    assert dtrees.load(tmp_path / "model").n_estimators_ == len(model.ensemble_.trees)


def test_monotonic_constraints_select_scalar_leaves_and_refuse_vector_leaves():
    model = Regressor(loss="quantile", quantile=[0.2, 0.8], monotonic_cst={0: 1}, n_estimators=1)
    assert [tree.width for tree in model.fit(X, Y).ensemble_.trees] == [1, 1]
    with pytest.raises(ValueError, match="Set multi_strategy='one_output_per_tree'"):
        model.set_params(multi_strategy="multi_output_tree").fit(X, Y)


def make_clusters(n_classes):
    rng, labels = np.random.default_rng(0), np.arange(10 * n_classes) % n_classes
    return 4 * rng.normal(size=(n_classes, 5))[labels] + rng.normal(size=(len(labels), 5)), labels


@pytest.mark.parametrize("loss", ["log_loss", "hinge"])
def test_default_fit_separates_many_distant_clusters(loss):
    features, labels = make_clusters(40)
    assert Classifier(loss=loss, max_depth=4).fit(features, labels).score(features, labels) > 0.9


def test_warm_start_keeps_the_penalties_of_a_default_fit():
    model = Classifier().fit(X[:200], LABELS[:200])
    expected = Classifier(**model.params_ | {"n_estimators": model.n_estimators_ + 2})
    model.set_params(warm_start=True, n_estimators=expected.n_estimators).fit(X[:200], LABELS[:200])
    assert model.params_["reg_lambda"] == 0.5
    expected_margins = expected.fit(X[:200], LABELS[:200]).predict_margin(X)
    np.testing.assert_allclose(model.predict_margin(X), expected_margins, atol=1e-4)


def test_tree_whose_sums_exceed_the_budget_is_refused():
    model = Classifier(**VECTOR, max_depth=None, reg_lambda=0, memory_budget="32MB", n_jobs=1)
    with pytest.raises(BudgetError, match=r"vector leaves .* max_depth"):
        model.fit(*make_clusters(400))
