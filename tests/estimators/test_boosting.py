"""The gradient boosting estimators: scikit-learn conformance, persistence and parameters."""

import datetime
import pickle
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import dtrees
from dtrees import GradientBoostingClassifier, GradientBoostingRegressor
from dtrees.model import serialization
from tests.boosting.problems import (
    has_same_trees,
    is_same_model,
    make_discrete_data,
    make_mixed_frame,
)

pytestmark = pytest.mark.usefixtures("single_thread")


class SingleQueryRanker(dtrees.GradientBoostingRanker):
    """A ranker that puts all rows in one query, because scikit-learn's checks pass no `group`."""

    def fit(self, X, y, sample_weight=None):
        return super().fit(X, y, sample_weight, group=make_single_query_group(y))

    def score(self, X, y):
        return super().score(X, y, group=make_single_query_group(y))


def make_single_query_group(y):
    return None if y is None else np.zeros(len(np.asarray(y)))


def get_expected_failed_checks(model):
    names = (
        f"check_sample_weight_equivalence_on_{input_format}_data"
        for input_format in ("dense", "sparse")
    )
    reason = "Repeating a row changes the ranks in its query, but weighting it does not."
    return dict.fromkeys(names, reason) if isinstance(model, SingleQueryRanker) else {}


@parametrize_with_checks(
    [
        GradientBoostingClassifier(n_estimators=8, learning_rate=0.4),
        GradientBoostingRegressor(n_estimators=8, learning_rate=0.4),
        SingleQueryRanker(n_estimators=3),
    ],
    expected_failed_checks=get_expected_failed_checks,
)
def test_estimators_pass_the_scikit_learn_checks(estimator, check):
    check(estimator)


def test_grid_search_tunes_a_classifier_in_a_pipeline():
    X, y = make_discrete_data(600)
    pipeline = make_pipeline(StandardScaler(), GradientBoostingClassifier(n_estimators=10))
    parameter_grid = {"gradientboostingclassifier__learning_rate": [1e-6, 0.2]}
    search = GridSearchCV(pipeline, parameter_grid, cv=2, scoring="neg_log_loss").fit(X, y > 0)
    assert [*search.best_params_.values()] == [0.2]


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["no", "yes"], object),
        np.array([False, True]),
        np.array([-7, 3, 100], np.int8),
        np.array([2**63, 2**63 + 1], np.uint64),
        np.array([1.0, 5.0], np.float32),
        np.array([datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)], "datetime64[D]"),
        np.array([b"\xff", b"a"], object),
    ],
    ids=lambda classes: str(classes[0]),
)
def test_predicted_labels_keep_their_values_and_dtype_after_loading(classes, tmp_path):
    class_indices = np.arange(60) % len(classes)
    X, y = class_indices[:, np.newaxis], classes[class_indices]
    GradientBoostingClassifier(n_estimators=5).fit(X, y).save(tmp_path / "model")
    predicted = dtrees.load(tmp_path / "model").predict(X)
    assert predicted.dtype == y.dtype
    assert (predicted == y).all()


def test_saving_and_pickling_preserve_the_model(tmp_path):
    frame, y = make_mixed_frame(2000)
    model = GradientBoostingClassifier(
        n_estimators=4, class_weight={True: 2.0}, monotonic_cst={"month": 1}
    ).fit(frame, y > 1, eval_set=(frame, y > 1))
    model.save(tmp_path / "model")
    for restored in (dtrees.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert is_same_model(restored, model)
        assert restored.get_params() == model.get_params()
        assert restored.evals_result_ == model.evals_result_
        assert restored.feature_names_in_.tolist() == frame.columns.tolist()
        np.testing.assert_array_equal(restored.predict_proba(frame), model.predict_proba(frame))


def test_partial_dependence_works_after_loading_a_model_with_a_random_state_instance(tmp_path):
    X, y = make_discrete_data(200)
    model = GradientBoostingRegressor(n_estimators=2, random_state=np.random.RandomState(0))
    model.fit(X, y).save(tmp_path / "model")
    dependence = dtrees.load(tmp_path / "model").partial_dependence(X, 0)
    np.testing.assert_array_equal(dependence.average, model.partial_dependence(X, 0).average)


@pytest.mark.parametrize("name", ["Perceptron", "Dataset", "ingest"])
def test_load_rejects_a_file_with_an_unknown_estimator_class(name, tmp_path):
    ensemble = GradientBoostingRegressor(n_estimators=1).fit(*make_discrete_data(50)).ensemble_
    serialization.save_model(
        replace(ensemble, metadata=ensemble.metadata | {"estimator": name}), tmp_path / "m"
    )
    with pytest.raises(ValueError, match="does not describe an estimator"):
        dtrees.load(tmp_path / "m")


def test_warm_start_matches_a_single_fit_with_the_same_n_estimators(tmp_path):
    frame, y = make_mixed_frame(3000)
    frame, parameters = frame.drop(columns="shop"), {"subsample": 0.6, "loss": "huber"}
    GradientBoostingRegressor(n_estimators=3, **parameters).fit(frame, y).save(tmp_path / "model")
    warm_started_model = dtrees.load(tmp_path / "model").set_params(warm_start=True, n_estimators=7)
    expected = GradientBoostingRegressor(n_estimators=7, **parameters).fit(frame, y)
    assert has_same_trees(warm_started_model.fit(frame, y), expected)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"loss": "huberr"}, "Did you mean 'huber'"),
        ({"learning_rate": 0}, r"learning_rate must be a number in \(0, inf\)"),
        ({"max_bins": 65_536}, "max_bins must be an integer from 2 to 65,535"),
        ({"subsample": float("nan")}, "subsample must be"),
        ({"n_estimators": 2.5}, "n_estimators must be"),
        ({"memory_budget": "lots"}, "not an amount of memory"),
        ({"eval_metric": "auc"}, "'auc' is for binary"),
        ({"early_stopping_rounds": 3}, "Pass eval_set"),
        ({"monotonic_cst": {"colour": 1}}, "have no order"),
        ({"monotonic_cst": {"prize": 1}}, "'price'"),
        ({"monotonic_cst": [1]}, "1 entries, but there are 8"),
        ({"categorical_features": [8]}, "from 0 to 7"),
        ({"grow_policy": "symmetric", "max_depth": None}, "16 or less"),
        ({"quantile": 0.9}, "Set loss='quantile'"),
        ({"quantile": 0.5}, "Set loss='quantile'"),
        ({"huber_delta": 2}, "Set loss='huber'"),
        ({"tweedie_power": 1.5}, "Set loss='tweedie'"),
        ({"loss": "huber", "huber_delta": [1, 2]}, "2 values, but y has 1"),
        ({"loss": "gamma"}, "needs positive targets"),
        ({"loss": lambda y, margins: (margins[1:], margins[1:])}, "returned shape"),
        ({"loss": lambda y, margins: (margins * np.nan, 1)}, "infinite or NaN"),
    ],
)
def test_invalid_parameters_raise_a_descriptive_error(parameters, message):
    with pytest.raises(ValueError, match=message):
        GradientBoostingRegressor(n_estimators=2).set_params(**parameters).fit(
            *make_mixed_frame(200)
        )


@pytest.mark.parametrize(
    "parameters",
    [
        {"loss": "huber", "quantile": 0.9},
        {"loss": "quantile"},
        {"loss": "tweedie", "newton": False},
        {"loss": lambda y, margins: (margins - y, 1), "eval_metric": "rmse"},
    ],
)
@pytest.mark.parametrize("n_targets", [1, 2])
def test_refitting_with_the_resolved_parameters_gives_the_same_predictions(parameters, n_targets):
    X, y = make_discrete_data(200)
    y = np.column_stack([np.exp(y), 50 * y**2])[:, :n_targets].squeeze()
    weights = np.linspace(1, 30, len(y))
    model = GradientBoostingRegressor(learning_rate=0.5, **parameters).fit(X, y, weights)
    refitted = type(model)(**model.params_).fit(X, y, weights)
    np.testing.assert_allclose(refitted.predict(X), model.predict(X), rtol=1e-9)


def test_an_unknown_label_in_eval_set_is_named_in_the_error():
    X = np.arange(4.0)[:, np.newaxis]
    with pytest.raises(ValueError, match="'c' is not among the classes"):
        GradientBoostingClassifier(n_estimators=1).fit(X, [*"abab"], eval_set=(X, [*"abca"]))


def test_constant_and_all_missing_features_produce_a_constant_model():
    frame = pd.DataFrame({"constant": [1.0] * 4, "empty": [np.nan] * 4})
    for policy in ("depthwise", "leafwise", "symmetric"):
        model = GradientBoostingRegressor(n_estimators=2, grow_policy=policy)
        assert model.fit(frame, [1, 2, 3, 6]).predict(frame).tolist() == [3] * 4


def test_progress_is_shown_only_on_a_terminal_or_with_verbose(capsys, monkeypatch):
    monkeypatch.setattr("dtrees_storage.progress._DELAY_SECONDS", 1e-3)
    GradientBoostingRegressor(n_estimators=3).fit(*make_discrete_data())
    assert not capsys.readouterr().err
    GradientBoostingRegressor(n_estimators=3, verbose=True).fit(*make_discrete_data())
    assert "3/3" in capsys.readouterr().err.splitlines()[-1]
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    GradientBoostingRegressor(n_estimators=300).fit(*make_discrete_data())
    assert "\rboosting" in capsys.readouterr().err
