"""Splits that are chosen on a sample, and the copies of `subsample`."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit

import dtrees
from dtrees.boosting import booster
from dtrees.boosting.quantization import N_EXPONENTS, count_exponents
from dtrees.boosting.sampling import SamplingPlan, SplitSampler
from dtrees.model.tree import LEAF
from dtrees.numerics.random import compute_row_keys, derive_row_salt
from dtrees.training.workspace import Workspace
from dtrees.tree import column_sampler
from dtrees.tree.histogram_plan import HistogramMemoryPlan
from dtrees_storage.paging import disk
from dtrees_storage.paging.page_cache import BlockStore
from tests.boosting.problems import (
    has_same_trees,
    is_same_model,
    make_continuous_data,
    make_mixed_frame,
)

pytestmark = pytest.mark.usefixtures("single_thread")

Classifier, Regressor = dtrees.GradientBoostingClassifier, dtrees.GradientBoostingRegressor
X, SIGNAL = make_continuous_data(6000)
Y = SIGNAL + np.random.default_rng(1).normal(size=len(X))
WEIGHTS = np.random.default_rng(2).lognormal(size=len(X))
SAMPLED = {"n_estimators": 4, "split_sample_size": 600, "learning_rate": 0.5}


def compute_absolute_loss_derivatives(y, margins):
    return np.tanh(margins - y), np.ones(len(y))


#: For each case: the estimator class, its parameters, and the edges that convert y to labels.
CASES = {
    "binary": (Classifier, {"subsample": 0.5, "colsample_bytree": 0.7}, [1]),
    "multiclass": (Classifier, {"grow_policy": "leafwise"}, [0, 1, 2]),
    "quantile": (Regressor, {"loss": "quantile", "max_bins": 999}, None),
    "symmetric": (Regressor, {"grow_policy": "symmetric", "newton": False}, None),
    "custom": (Regressor, {"loss": compute_absolute_loss_derivatives}, None),
    "ranking": (dtrees.GradientBoostingRanker, {}, [0, 1, 2]),
}


@pytest.fixture(scope="module", params=CASES)
def fit_case(request):
    """Return a function that fits the case's estimator on a weighted frame."""
    estimator_class, case_parameters, edges = CASES[request.param]
    frame, y = make_mixed_frame(4000)
    frame = frame.assign(y=np.digitize(y, edges) if edges else y)
    is_ranking = request.param == "ranking"
    arguments = {"group": np.arange(len(y)) // 20} if is_ranking else {}
    arguments |= {} if is_ranking else {"sample_weight": 1 + frame["month"] / 7}

    def fit_model(checkpoint=None, **parameters):
        model = estimator_class(**SAMPLED | case_parameters | parameters)
        return model.fit(frame, "y", checkpoint=checkpoint, **arguments)

    return fit_model


def page_everything(monkeypatch, tile_rows):
    plan = HistogramMemoryPlan(tile_rows, 6, 0, 2)
    monkeypatch.setattr(HistogramMemoryPlan, "from_statistics", lambda *_: plan)
    monkeypatch.setattr(BlockStore, "resize", lambda *_: None)  # Keeps the initial capacity of 0.


def test_sampled_model_does_not_depend_on_threads_tiles_or_paging(fit_case, monkeypatch):
    expected = fit_case(n_jobs=1)
    assert not has_same_trees(fit_case(split_sample_size=None), expected)
    page_everything(monkeypatch, tile_rows=450)
    assert is_same_model(fit_case(n_jobs=2), expected)


def test_sampled_fit_resumes_to_the_same_model(fit_case, tmp_path):
    def interrupt(progress):
        if progress.round == n_saved_rounds:
            raise KeyboardInterrupt

    expected = fit_case(n_estimators=5)
    for n_saved_rounds in (1, 2, 3):
        checkpoint = tmp_path / f"checkpoint-{n_saved_rounds}"
        with pytest.raises(KeyboardInterrupt):
            fit_case(checkpoint, callbacks=[interrupt], n_estimators=5)
        assert is_same_model(fit_case(checkpoint, n_estimators=5), expected), n_saved_rounds


@pytest.mark.parametrize("sampling_method", ["uniform", "gradient_based"])
def test_copying_the_subsample_does_not_change_the_model(fit_case, sampling_method, monkeypatch):
    parameters = {"split_sample_size": None, "subsample": 0.4, "sampling_method": sampling_method}
    expected = fit_case(**parameters)
    monkeypatch.setattr(SamplingPlan, "from_parameters", lambda *_: SamplingPlan(None, None, True))
    assert is_same_model(fit_case(**parameters), expected)


def test_sampled_sparse_input_equals_dense_storage(monkeypatch):
    matrix = scipy.sparse.random(3000, 200, 0.03, "csr", rng=0)
    y = matrix @ np.random.default_rng(0).normal(size=200)
    model = Regressor(**SAMPLED).fit(matrix, y)
    assert min(tree.n_leaves for tree in model.ensemble_.trees) > 3
    monkeypatch.setattr("dtrees.binning.bin_layout._SPARSE_ROW_COST", np.inf)
    assert has_same_trees(Regressor(**SAMPLED).fit(matrix.toarray(), y), model)


@pytest.mark.parametrize("is_classifier", [False, True])
@pytest.mark.parametrize("subsample", [1, 0.5])
def test_leaf_values_covers_and_gains_come_from_all_rows(is_classifier, subsample):
    y = Y > 0 if is_classifier else Y
    model = (Classifier if is_classifier else Regressor)(
        **SAMPLED, reg_lambda=2, subsample=subsample
    )
    model.fit(X, y, WEIGHTS)
    margins = np.full(len(y), model.ensemble_.base[0])
    for tree, leaf_indices in zip(model.ensemble_.trees, model.apply(X).T, strict=True):
        predictions = expit(margins) if is_classifier else margins
        hessians = predictions * (1 - predictions) if is_classifier else 1
        gradient_sums = np.bincount(leaf_indices, WEIGHTS * (predictions - y))
        hessian_sums = np.bincount(leaf_indices, WEIGHTS * hessians)
        leaves, expected = tree.feature == LEAF, -0.5 * gradient_sums / (hessian_sums + 2)
        assert leaves.sum() > 10
        np.testing.assert_allclose(tree.values[tree.child[leaves], 0], expected[leaves], atol=1e-5)
        np.testing.assert_allclose(tree.weight[leaves], hessian_sums[leaves], rtol=1e-5)
        scores = gradient_sums**2 / (hessian_sums + 2)
        root_score = gradient_sums.sum() ** 2 / (hessian_sums.sum() + 2)
        # Negative gains of internal splits are stored as 0.
        assert tree.gain.sum() == pytest.approx(scores.sum() - root_score, rel=0.01)
        margins += expected[leaf_indices]


def test_quantile_leaves_come_from_all_rows():
    parameters = SAMPLED | {"n_estimators": 1, "learning_rate": 1}
    model = Regressor(**parameters, loss="quantile", quantile=0.75).fit(X, Y)
    leaf_indices, predictions = model.apply(X)[:, 0], model.predict(X)
    assert len(np.unique(leaf_indices)) > 10
    for leaf_index in np.unique(leaf_indices):
        is_in_leaf = leaf_indices == leaf_index
        expected = np.quantile(Y[is_in_leaf], 0.75, method="inverted_cdf")
        np.testing.assert_allclose(predictions[is_in_leaf], expected, atol=1e-5)


@pytest.mark.parametrize("grow_policy", ["depthwise", "leafwise"])
def test_min_child_weight_and_gamma_hold_on_all_rows(grow_policy):
    parameters = SAMPLED | {"n_estimators": 20, "split_sample_size": 300, "learning_rate": 0.1}
    model = Regressor(**parameters, min_child_weight=150, gamma=5, grow_policy=grow_policy)
    model.fit(X, Y)
    for tree, leaf_indices in zip(model.ensemble_.trees, model.apply(X).T, strict=True):
        assert np.bincount(leaf_indices)[tree.feature == LEAF].min() >= 150
        splits = np.flatnonzero(tree.feature != LEAF)
        children = tree.feature[tree.child[splits]], tree.feature[tree.child[splits] + 1]
        assert (tree.gain[splits[(children[0] == LEAF) & (children[1] == LEAF)]] > 5).all()
    assert sum(tree.n_leaves for tree in model.ensemble_.trees) > 100


@pytest.mark.parametrize("grow_policy", ["depthwise", "leafwise", "symmetric"])
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error"])
def test_constraints_hold_for_the_refitted_leaves(grow_policy, loss):
    parameters = SAMPLED | {"n_estimators": 10, "grow_policy": grow_policy, "loss": loss}
    model = Regressor(**parameters, monotonic_cst={0: 1, 2: -1}, max_delta_step=0.3).fit(X, Y)
    assert max(np.abs(tree.values).max() for tree in model.ensemble_.trees) <= 0.5 * 0.3
    for feature_index, sign in {0: 1, 2: -1}.items():
        grid = np.repeat(X[:200, np.newaxis], 30, axis=1)
        grid[..., feature_index] = np.linspace(-3, 3, 30)
        steps = sign * np.diff(model.predict(grid.reshape(-1, X.shape[1])).reshape(200, 30))
        assert steps.min() >= 0
        assert steps.max() > 0


@pytest.mark.parametrize("offset", [0, 1e9])
def test_sampled_fit_recovers_a_step_function_at_any_offset(offset):
    steps = np.digitize(X[:, :2], [-1, 0, 1]).astype(float)
    y = offset + steps @ [1.0, 0.25]
    model = Regressor(**SAMPLED | {"n_estimators": 30}).fit(steps, y)
    np.testing.assert_allclose(model.predict(steps), y, atol=1e-3, rtol=0)


@pytest.mark.parametrize("y", [np.zeros(len(X)), np.r_[1e12, Y[1:]]], ids=["constant", "outlier"])
def test_leaves_are_exact_for_degenerate_targets(y):
    model = Regressor(**SAMPLED | {"n_estimators": 1, "learning_rate": 1}, reg_lambda=0).fit(X, y)
    leaf_indices = model.apply(X)[:, 0]
    expected = np.bincount(leaf_indices, y)[leaf_indices] / np.bincount(leaf_indices)[leaf_indices]
    np.testing.assert_allclose(model.predict(X), expected, atol=1e-7 * y.mean(), rtol=1e-6)


def test_sample_has_the_expected_size_and_unbiased_sums():
    rng, n_rows = np.random.default_rng(0), 50_001
    derivatives = np.float32([rng.standard_t(2, (2, n_rows)), rng.lognormal(size=(2, n_rows))])
    weights, keys = rng.lognormal(size=n_rows), compute_row_keys(np.arange(n_rows, dtype=np.uint64))
    weights[::5] = 0
    counts = np.zeros((2, 2, N_EXPONENTS), np.int64)
    count_exponents(np.float32(derivatives * weights), counts.reshape(-1))
    sampler, sizes, sums = SplitSampler.from_exponent_counts(2000, counts), [], []
    for round_index in range(100):
        salt = derive_row_salt("test", round_index)
        (size,), *arrays = sampler.sample_rows(derivatives, weights, keys, salt, Workspace())
        indices, sampled_weights = (array[:size] for array in arrays)
        sizes.append(len(indices))
        sums.append(np.abs(derivatives[..., indices]) @ sampled_weights)
    assert np.mean(sizes) == pytest.approx(2000, rel=0.1)
    np.testing.assert_allclose(np.mean(sums, axis=0), np.abs(derivatives) @ weights, rtol=0.01)


@pytest.mark.parametrize("size", ["auto", len(X)])
def test_small_data_is_not_sampled(size):
    model = Regressor(n_estimators=3, split_sample_size=size).fit(X, Y)
    assert has_same_trees(model, Regressor(n_estimators=3, split_sample_size=None).fit(X, Y))
    assert model.params_["split_sample_size"] is None


def test_paged_round_moves_at_most_55_bytes_per_row(monkeypatch):
    features, signal = make_continuous_data(40_000, n_columns=28)
    n_bytes, totals = [], []

    def count_bytes(method):
        def count_and_call(self, path, data, *arguments):
            n_bytes.append(data.nbytes)
            method(self, path, data, *arguments)

        return count_and_call

    for name in ("read", "write"):
        monkeypatch.setattr(disk.Disk, name, count_bytes(getattr(disk.Disk, name)))
    # The capacity suffices for the sample and the streaming buffers, but for no other tile.
    resize, make_plan = BlockStore.resize, HistogramMemoryPlan.from_statistics
    monkeypatch.setattr(BlockStore, "resize", lambda store, size: resize(store, min(size, 200_000)))
    monkeypatch.setattr(
        HistogramMemoryPlan,
        "from_statistics",
        lambda *args: replace(make_plan(*args), tile_rows=2048),
    )
    callbacks = [lambda _: totals.append(sum(n_bytes))]
    Classifier(n_estimators=6, split_sample_size=1000, n_jobs=1, callbacks=callbacks).fit(
        features, signal > 0
    )
    assert 40 < np.mean(np.diff(totals)) / len(features) <= 55


@pytest.mark.parametrize("grow_policy", ["depthwise", "symmetric"])
def test_skipping_unsampled_columns_does_not_change_the_model(grow_policy, monkeypatch):
    features, signal = make_continuous_data(2000, n_columns=90)
    features[:, 70:], features[:, 60:70] = features[:, 70:] > 0, features[:, 60:70].round(1)
    labels = np.digitize(signal + features[:, 60:].sum(axis=1) / 3, [2.5, 4])
    model = Classifier(n_estimators=2, colsample_bytree=0.55, grow_policy=grow_policy)
    with mock.patch.object(
        column_sampler, "compute_field_masks", wraps=column_sampler.compute_field_masks
    ) as spy:
        expected = model.fit(features, labels).predict_proba(features)
    assert spy.called
    monkeypatch.setattr(column_sampler, "_MAX_FRACTION_TO_SELECT_FIELDS", 0)
    np.testing.assert_array_equal(model.fit(features, labels).predict_proba(features), expected)


def test_automatic_size_grows_with_late_rounds_and_shrinking_residuals():
    plan = SamplingPlan.from_parameters("auto", 1.0, 64_000_000, 256)
    counts = np.zeros((1, 2, N_EXPONENTS), np.int64)
    counts[..., 127] = 64_000_000
    assert plan.compute_sample_size(10, counts, counts) == 1_000_000
    assert plan.compute_sample_size(30, counts, counts) == 9_000_000
    assert plan.compute_sample_size(60, counts, counts) is None
    halved_residuals = np.roll(counts, -1, axis=-1)
    assert plan.compute_sample_size(0, counts, halved_residuals) == pytest.approx(4e6 / 1.5)
    explicit_plan = SamplingPlan.from_parameters(5000, 1.0, 64_000_000, 256)
    assert explicit_plan.compute_sample_size(60, counts, halved_residuals) == 5000


@pytest.mark.parametrize("subsample", [1.0, 0.9])
def test_fit_that_stops_sampling_is_deterministic_and_resumes(subsample, monkeypatch, tmp_path):
    def fit_model(checkpoint=None, **parameters):
        model = Regressor(n_estimators=9, learning_rate=0.5, subsample=subsample, **parameters)
        return model.fit(X, Y, checkpoint=checkpoint)

    plan = SamplingPlan(600, 3000, copies_subsample=subsample < 1)
    monkeypatch.setattr(SamplingPlan, "from_parameters", lambda *_: plan)
    monkeypatch.setattr("dtrees.boosting.sampling._LEARNING_RATE_SUM_BEFORE_GROWTH", 1)
    with mock.patch.object(booster, "refit_nodes", wraps=booster.refit_nodes) as spy:
        expected = fit_model()
    assert 3 <= spy.call_count <= 5
    assert expected.params_["split_sample_size"] == "auto"
    page_everything(monkeypatch, tile_rows=2000)
    for n_saved_rounds in range(2, 7):
        path = tmp_path / str(n_saved_rounds)
        fit_model(path, callbacks=[lambda progress, last=n_saved_rounds: progress.round == last])
        assert is_same_model(fit_model(path), expected)


def test_a_few_huge_weights_do_not_stop_the_splits_of_other_rows():
    weights = np.r_[np.full(3, 1e6), np.ones(len(X) - 3)]
    models = [
        Regressor(n_estimators=30, learning_rate=0.3, split_sample_size=size).fit(
            X, SIGNAL, weights
        )
        for size in (1000, None)
    ]
    assert models[0].score(X, SIGNAL) > models[1].score(X, SIGNAL) - 0.05


def test_symmetric_trees_apply_gamma_to_the_gains_of_all_rows():
    parameters = {"n_estimators": 1, "split_sample_size": 100, "grow_policy": "symmetric"}
    model, noise = Regressor(**parameters, gamma=50), Y - SIGNAL
    assert np.ptp(model.fit(X, noise).predict(X)) == 0
    assert model.ensemble_.trees[0].n_leaves > 1
    assert np.ptp(model.fit(X, noise + 5 * (X[:, 0] > 0)).predict(X)) > 0.4
