import numpy as np
import pytest
from sklearn import ensemble as sklearn_ensemble

import dtrees
from dtrees.forest import trainer
from dtrees.forest.bootstrap import BootstrapSampler
from dtrees.forest.trainer import ForestCheckpoint
from dtrees.numerics.random import compute_row_keys
from tests.forest.problems import (
    have_equal_trees,
    make_labels,
    make_mixed_data,
    make_numeric_data,
    make_weights,
)

pytestmark = pytest.mark.usefixtures("single_thread")


def compute_draw_counts(model, n_rows):
    keys = compute_row_keys(np.arange(n_rows, dtype=np.uint64))
    return [BootstrapSampler(*bag).draw_counts(keys) for bag in model.ensemble_.metadata["bags"]]


@pytest.mark.parametrize("estimator_name", ["RandomForest", "ExtraTrees", "Bagging"])
@pytest.mark.parametrize("task", ["Classifier", "Regressor"])
def test_holdout_score_is_comparable_to_scikit_learn(estimator_name, task):
    X, y = make_numeric_data(6000)
    y = make_labels(y, 3) if task == "Classifier" else y
    actual, expected = (
        getattr(library, estimator_name + task)(n_estimators=30, random_state=0)
        .fit(X[:2000], y[:2000])
        .score(X[2000:], y[2000:])
        for library in (dtrees, sklearn_ensemble)
    )
    assert actual > expected - 0.015


@pytest.mark.parametrize(
    ("sampler", "probabilities"),
    [
        (BootstrapSampler(1.0, True), [0.3679, 0.3679, 0.1839, 0.0613]),
        (BootstrapSampler(0.3, False), [0.7, 0.3, 0, 0]),
    ],
)
def test_draw_counts_are_poisson_or_bernoulli(sampler, probabilities):
    draw_counts = sampler.draw_counts(compute_row_keys(np.arange(200_000, dtype=np.uint64)))
    np.testing.assert_allclose(
        np.bincount(draw_counts, minlength=4)[:4] / 200_000, probabilities, atol=0.004
    )


@pytest.mark.parametrize("sampling", [{}, {"bootstrap": False, "max_samples": 300}], ids=str)
def test_bagging_and_out_of_bag_predictions_match_single_trees_on_the_bags(sampling):
    X, y = make_numeric_data(600, n_features=3)
    X = X[:, :1]  # With one feature, no two splits tie.
    model = dtrees.BaggingRegressor(max_depth=3, oob_predictions=True, **sampling).fit(X, y)
    draw_counts = np.array(compute_draw_counts(model, 600))
    tree = dtrees.DecisionTreeRegressor(max_depth=3)
    cumulative_predictions = [
        model.ensemble_.take_first_trees(n + 1).predict_margins(X)[:, 0] * 10 for n in range(10)
    ]
    tree_predictions = np.diff(cumulative_predictions, axis=0, prepend=0)
    for actual, counts in zip(tree_predictions, draw_counts, strict=True):
        expected = tree.fit(X, y, counts).predict(X)
        np.testing.assert_allclose(actual[counts > 0], expected[counts > 0], atol=1e-9)
    expected = np.ma.array(tree_predictions, mask=draw_counts > 0).mean(axis=0)
    np.testing.assert_allclose(model.oob_prediction_, expected.filled(np.nan), atol=1e-9)
    oob_targets = y[~np.ma.getmaskarray(expected)]
    assert model.oob_score_ == pytest.approx(1 - ((expected - y) ** 2).mean() / oob_targets.var())


def test_out_of_bag_accuracy_is_close_to_holdout_accuracy():
    X, y = make_mixed_data(8000)
    y = make_labels(y, 2)
    model = dtrees.RandomForestClassifier(n_estimators=60, oob_score=True).fit(X[:4000], y[:4000])
    assert model.oob_score_ == pytest.approx(model.score(X[4000:], y[4000:]), abs=0.02)
    assert not hasattr(model, "oob_decision_function_")


def test_hard_voting_counts_the_most_probable_class_of_each_tree():
    X, y = make_numeric_data(500)
    parameters, y = {"n_estimators": 7, "max_depth": 3}, make_labels(y, 3)
    soft_model = dtrees.RandomForestClassifier(**parameters).fit(X, y, make_weights(500))
    hard_model = dtrees.RandomForestClassifier(**parameters, voting="hard").fit(
        X, y, make_weights(500)
    )
    trees_and_leaves = zip(soft_model.ensemble_.trees, soft_model.apply(X).T, strict=True)
    votes = [
        np.eye(3)[tree.values[tree.child[leaves]].argmax(axis=1)]
        for tree, leaves in trees_and_leaves
    ]
    np.testing.assert_allclose(hard_model.predict_proba(X), np.mean(votes, axis=0))


def test_features_are_sampled_per_tree_in_bagging_and_per_node_in_a_random_forest():
    X, y = make_numeric_data(500)

    def get_split_features(estimator_class):
        trees = estimator_class(n_estimators=10, max_features=2).fit(X, y).ensemble_.trees
        return [frozenset(tree.feature[tree.feature >= 0].tolist()) for tree in trees]

    assert {len(features) for features in get_split_features(dtrees.BaggingRegressor)} == {2}
    assert len(set(get_split_features(dtrees.BaggingRegressor))) > 4
    assert {len(features) for features in get_split_features(dtrees.RandomForestRegressor)} == {6}


def test_an_empty_bag_produces_a_single_leaf_fitted_on_all_rows():
    model = dtrees.RandomForestRegressor(max_samples=1).fit([[0], [1]], [0.0, 4.0])
    values = {value for tree in model.ensemble_.trees for value in tree.values[:, 0]}
    assert values == {0, 2, 4}


def test_a_warm_start_from_a_saved_model_equals_a_single_fit(tmp_path):
    X, y = make_mixed_data(800)
    expected = dtrees.RandomForestRegressor(n_estimators=6, oob_score=True).fit(X, y)
    dtrees.RandomForestRegressor(n_estimators=2, oob_score=True).fit(X, y).save(tmp_path / "model")
    model = dtrees.load(tmp_path / "model").set_params(warm_start=True, n_estimators=6).fit(X, y)
    assert have_equal_trees(model, expected)
    assert model.oob_score_ == expected.oob_score_
    with pytest.raises(ValueError, match="new total"):
        model.set_params(n_estimators=5).fit(X, y)


def test_a_checkpoint_resumes_an_interrupted_fit(tmp_path, monkeypatch):
    X, y = make_mixed_data(800)
    model, path, added_indices = (
        dtrees.ExtraTreesRegressor(n_estimators=8),
        tmp_path / "checkpoint",
        [],
    )
    add_tree = ForestCheckpoint.add_tree

    def add_tree_and_interrupt(checkpoint, tree_index, tree):
        add_tree(checkpoint, tree_index, tree)
        added_indices.append(tree_index)
        if len(added_indices) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(ForestCheckpoint, "add_tree", add_tree_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y, checkpoint=path)
    model.fit(X, y, checkpoint=path)
    assert sorted(added_indices) == list(range(8))
    assert have_equal_trees(model, dtrees.ExtraTreesRegressor(n_estimators=8).fit(X, y))


def test_a_mismatched_checkpoint_is_rejected_and_unmodified(tmp_path):
    X, y = make_numeric_data(100)
    model, path = dtrees.BaggingRegressor(n_estimators=2), tmp_path / "checkpoint"
    model.fit(X, y, checkpoint=path).save(tmp_path / "model")
    original_bytes = path.read_bytes()
    with pytest.raises(ValueError, match="different data"):
        model.fit(X, -y, checkpoint=path)
    with pytest.raises(ValueError, match="different parameters"):
        model.set_params(max_depth=2).fit(X, y, checkpoint=path)
    with pytest.raises(ValueError, match="is not a checkpoint"):
        model.fit(X, y, checkpoint=tmp_path / "model")
    assert path.read_bytes() == original_bytes


def test_a_forest_too_large_for_memory_raises_after_its_first_trees(monkeypatch):
    monkeypatch.setattr(trainer, "get_forest_memory_limit", lambda: 10**8)
    with pytest.raises(ValueError, match=r"100,000 trees .* min_samples_leaf"):
        dtrees.RandomForestRegressor(n_estimators=100_000).fit(*make_numeric_data(1000))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"bootstrap": False, "oob_score": True}, "No row is out of bag"),
        ({"max_samples": 101}, "there are 100 rows"),
        ({"max_features": "sqr"}, "Did you mean 'sqrt'"),
    ],
)
def test_invalid_parameters_raise_descriptive_errors(parameters, message):
    with pytest.raises(ValueError, match=message):
        dtrees.RandomForestRegressor(**parameters).fit(*make_numeric_data(100))
