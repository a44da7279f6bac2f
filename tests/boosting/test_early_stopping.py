import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, mean_squared_error, roc_auc_score

from dtrees import GradientBoostingClassifier, GradientBoostingRegressor
from tests.boosting.problems import (
    has_same_trees,
    make_continuous_data,
    make_discrete_data,
    make_mixed_frame,
)

pytestmark = pytest.mark.usefixtures("single_thread")


def test_evals_result_matches_scikit_learn_for_each_eval_set():
    (frame, y), (eval_frame, eval_y) = make_mixed_frame(4000), make_mixed_frame(1500, seed=1)
    eval_frame.loc[::3, "single"], eval_frame.loc[::5, "shop"] = np.nan, "unseen category"
    weights = np.linspace(0, 2, len(eval_frame))
    eval_sets = [
        (eval_frame, eval_y > 1),
        {"X": eval_frame, "y": eval_y > 1, "sample_weight": weights},
    ]
    model = GradientBoostingClassifier(n_estimators=7, eval_metric=["auc", "log_loss"])
    scores = model.fit(frame, y > 1, eval_set=eval_sets).predict_proba(eval_frame)[:, 1]
    for history, weight in zip(model.evals_result_.values(), (None, weights), strict=True):
        assert len(history["auc"]) == 7
        for name, metric in (("auc", roc_auc_score), ("log_loss", log_loss)):
            expected = metric(eval_y > 1, scores, sample_weight=weight)
            assert history[name][-1] == pytest.approx(expected, abs=1e-9)
    assert has_same_trees(model, GradientBoostingClassifier(n_estimators=7).fit(frame, y > 1))


def test_early_stopping_keeps_the_best_round():
    (X, y), held_out = make_discrete_data(500), make_discrete_data(500, seed=1)
    model = GradientBoostingRegressor(n_estimators=200, learning_rate=0.3, early_stopping_rounds=5)
    history = model.fit(X, y, eval_set=held_out).evals_result_["validation_0"]["rmse"]
    assert model.best_iteration_ == model.n_estimators_ == np.argmin(history) + 1
    assert len(history) == model.best_iteration_ + 5
    mse = mean_squared_error(held_out[1], model.predict(held_out[0]))
    assert mse**0.5 == pytest.approx(min(history))


def test_callback_receives_each_round_and_can_stop_the_fit():
    progress_events = []
    model = GradientBoostingRegressor(
        n_estimators=50,
        callbacks=[lambda progress: progress_events.append(progress) or progress.round == 3],
    ).fit(*make_discrete_data(), eval_set=make_discrete_data(seed=1))
    assert [progress.round for progress in progress_events] == [1, 2, 3]
    assert (
        progress_events[2].metrics["validation_0"]["rmse"]
        == model.evals_result_["validation_0"]["rmse"][2]
    )
    assert model.n_estimators_ == 3


@pytest.mark.parametrize(
    ("reply", "expected_rounds"), [(True, 1), (np.True_, 1), (1, 3), ("stop", 3), (np.ones(2), 3)]
)
def test_only_true_from_a_callback_stops_the_fit(reply, expected_rounds):
    model = GradientBoostingRegressor(n_estimators=3, callbacks=[lambda progress: reply])
    assert model.fit(*make_discrete_data(50)).n_estimators_ == expected_rounds


def test_default_model_is_as_accurate_as_the_mean_on_pure_noise():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(24_000, 8)), rng.standard_t(3, 24_000)
    model = GradientBoostingRegressor().fit(X[:4000], y[:4000])
    mse = mean_squared_error(y[4000:], model.predict(X[4000:]))
    assert mse**0.5 <= 1.005 * (y[4000:] - y[:4000].mean()).std()
    assert model.n_estimators_ < 100


def test_multiclass_fit_converges_with_a_very_rare_class():
    X = np.random.default_rng(0).normal(size=(58_000, 4))
    y = np.where(X[:, 0] > 0.8, "high", "low")
    y[np.argsort(X[:, 1])[:10]], y[X[:, 2] > 2.7] = "rare", "scarce"
    model = GradientBoostingClassifier(n_estimators=60, learning_rate=0.3).fit(X, y)
    assert log_loss(y, model.predict_proba(X)) < 0.003


def test_resolved_params_reproduce_the_default_model():
    X, signal = make_continuous_data(1500)
    y = signal + np.random.default_rng(0).normal(size=len(X))
    model = GradientBoostingRegressor(max_depth=3).fit(X, y)
    assert model.params_["max_depth"] == 3
    assert model.get_params()["n_estimators"] is None
    refitted = GradientBoostingRegressor(**model.params_)
    assert has_same_trees(refitted.fit(X, y), model)
    assert mean_squared_error(signal, model.predict(X)) < 0.45 * signal.var()


def test_internal_validation_split_does_not_leak_groups():
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(300), 8)
    frame = pd.DataFrame(rng.normal(size=(300, 4))[users], columns=[*"abcy"]).assign(user=users)
    frame = frame.assign(visit=rng.random(len(frame))).sample(frac=1, random_state=0)
    model = GradientBoostingRegressor(learning_rate=0.2, path_smoothing=0, n_jobs=1)
    n_rounds_without_groups = model.fit(frame, "y", drop=["user"]).n_estimators_
    assert model.fit(frame, "y", group="user").n_estimators_ < n_rounds_without_groups / 5


def test_default_fit_keeps_classes_with_a_single_row():
    X, y = make_continuous_data(200)
    labels = np.r_[np.arange(2, 22), y[20:] > 0]
    np.testing.assert_array_equal(GradientBoostingClassifier().fit(X, labels).classes_, range(22))


def test_default_fit_with_one_group_runs_100_rounds_on_all_rows():
    X, y = make_continuous_data(200)
    model = GradientBoostingRegressor().fit(X, y, group=np.zeros(200))
    expected = GradientBoostingRegressor(
        n_estimators=100,
        learning_rate=0.08,
        max_depth=6,
        subsample=0.8,
        colsample_bynode=0.7,
        random_threshold_fraction=0.75,
        path_smoothing=100,
        min_child_weight=0.001,
    ).fit(X, y)
    assert has_same_trees(model, expected)
    assert not model.evals_result_
    assert model.score(X, y) > 0.85
