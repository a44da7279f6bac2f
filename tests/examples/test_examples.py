"""Run each example at a small size, and compare its output with an independent reference."""

import ast
import importlib
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import LocalCluster
from matplotlib import pyplot
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.tree import DecisionTreeRegressor
from threadpoolctl import threadpool_limits
from xgboost import XGBClassifier, XGBRegressor

import dtrees
from tests.cluster.harness import PROCESS_CONTEXT

pytestmark = pytest.mark.usefixtures("single_thread")

#: At equal parameters, AUC and log loss on the click data differ from XGBoost's by up to 0.008
#: in either direction, because small differences in bins lead to different trees.
CLICKS_TOLERANCE = 0.01


@pytest.fixture(autouse=True)
def example_environment(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    yield
    pyplot.close("all")


@pytest.fixture
def run_example(capsys):
    def run_main(name, **sizes):
        importlib.import_module(name).main(**sizes)
        return capsys.readouterr().out

    return run_main


def parse_floats(label, output):
    return list(map(float, re.findall(rf"{label}\s+(\d+\.\d+)", output)))


def make_clicks(n_rows, seed, **options):
    return importlib.import_module("clicks").make_clicks(n_rows, seed, **options).to_pandas()


def split_clicks(n_rows, test_size):
    """Return the training and test rows of an example that calls `Dataset.split`."""
    files = importlib.import_module("clicks").write_clicks(Path("files"), n_rows)
    views = dtrees.ingest(files, "dataset").split(test_size=test_size)
    return [view.to_arrow().to_pandas() for view in views]


def encode_clicks(frame):
    """Return the features for XGBoost. A site that is not in `SITES` becomes a missing value."""
    sites = importlib.import_module("clicks").SITES
    return frame.filter(like="signal_").assign(
        site=pd.Categorical(frame.site.where(frame.site.isin(sites)), sites),
        is_phone=frame.device == "phone",
    )


def fit_xgboost(train, validation=None, **parameters):
    eval_set = None if validation is None else [(encode_clicks(validation), validation.clicked)]
    # By default XGBoost splits off one category at a time, whereas dtrees splits by sets.
    model = XGBClassifier(enable_categorical=True, max_cat_to_onehot=4, n_jobs=1, **parameters)
    return model.fit(encode_clicks(train), train.clicked, eval_set=eval_set, verbose=False)


def assert_metrics_match(output, reference_model, test):
    proba = reference_model.predict_proba(encode_clicks(test))[:, 1]
    actual = parse_floats("roc_auc", output) + parse_floats("log_loss", output)
    expected = [roc_auc_score(test.clicked, proba), log_loss(test.clicked, proba)]
    assert actual == pytest.approx(expected, abs=CLICKS_TOLERANCE)


def test_readable_tree_recovers_the_generating_rules(run_example):
    output = run_example("readable_tree", n_rows=3000)
    assert "opened > 2024-11-01" in output
    assert "purpose = 'holiday'" in output
    assert "amount > 9050" in output  # The midpoint of 9,000 and the next amount.

    loans = importlib.import_module("readable_tree").make_loans(3000)
    conditions = [loans.opened > "2024-11-01", loans.purpose != "holiday", loans.amount > 9000]
    leaves = (loans.outcome == "unpaid").groupby(np.select(conditions, [3, 2, 1], default=0))
    assert parse_floats("unpaid:", output) == pytest.approx(list(leaves.mean()), abs=1e-6)
    assert re.findall(r"cover (\d+)", output) == list(map(str, leaves.size()))
    assert Path("readable_tree.png").exists()


def test_bias_and_variance_match_scikit_learn_and_xgboost(run_example):
    output = run_example("bias_and_variance", n_samples=3)
    biases, variances = parse_floats("squared bias", output), parse_floats("variance", output)
    assert variances[0] > variances[1] > variances[2]

    example = importlib.import_module("bias_and_variance")
    samples = [example.generate_sample(seed) for seed in range(3)]
    references = [
        (DecisionTreeRegressor(), 0.001),
        (RandomForestRegressor(50, random_state=0), 0.005),  # Its bootstrap samples differ.
        (XGBRegressor(n_estimators=50, max_depth=2, learning_rate=0.1, n_jobs=1), 0.002),
    ]
    for bias, variance, (model, tolerance) in zip(biases, variances, references, strict=True):
        predictions = np.array([model.fit(X, y).predict(example.GRID) for X, y in samples])
        errors = predictions.mean(axis=0) - np.sin(example.GRID[:, 0])
        assert bias == pytest.approx((errors**2).mean(), abs=tolerance)
        assert variance == pytest.approx(predictions.var(axis=0).mean(), abs=tolerance)
    assert Path("bias_and_variance.png").exists()


def test_staged_predictions_rmse_matches_scikit_learn(run_example):
    output = run_example("staged_predictions", n_rows=300)
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (600, 1))
    y = X[:, 0] * np.sin(X[:, 0]) + rng.normal(0, 1, 600)
    model = HistGradientBoostingRegressor(
        max_depth=2, learning_rate=0.2, l2_regularization=1, min_samples_leaf=1
    )
    with threadpool_limits(1):
        expected = root_mean_squared_error(y[300:], model.fit(X[:300], y[:300]).predict(X[300:]))
    assert parse_floats("Test RMSE:", output) == pytest.approx([expected], abs=0.02)
    assert Path("staged_predictions.png").exists()


def test_larger_than_memory_matches_xgboost_and_predicts_every_row(run_example):
    output = run_example("larger_than_memory", n_rows=50_000)
    train, test = split_clicks(50_000, test_size=0.1)
    reference_model = fit_xgboost(train, n_estimators=50, max_depth=6, learning_rate=0.1)
    assert_metrics_match(output, reference_model, test)
    assert "Wrote 50,000 predictions" in output


def test_worker_failure_changes_no_tree(run_example, monkeypatch):
    # Importing the packages in each spawned worker would take longer than the fits.
    for module_name in ("distributed.nanny", "distributed.process"):
        monkeypatch.setattr(f"{module_name}.get_mp_context", lambda: PROCESS_CONTEXT)
    output = run_example("worker_failure", n_rows=20_000, n_rounds=6)
    assert "Killing a worker after round 3" in output
    assert output.endswith("True\n")


def test_tuned_model_matches_xgboost_with_the_best_parameters(run_example):
    output = run_example("tuning", n_rows=50_000, n_trials=2)
    best_parameters = ast.literal_eval(re.search("Best parameters: (.*)", output)[1])
    train, test = split_clicks(50_000, test_size=0.2)
    assert_metrics_match(output, fit_xgboost(train, n_estimators=60, **best_parameters), test)


def test_end_to_end_matches_xgboost_and_writes_predictions_by_id(run_example, monkeypatch):
    # Starting worker processes would take longer than the fit.
    # The result is the same for any worker count, and each of the thousands of steps costs less
    # with one.
    overrides = {"processes": False, "protocol": "tcp", "n_workers": 1, "threads_per_worker": 1}
    monkeypatch.setattr(
        "end_to_end.LocalCluster", lambda **options: LocalCluster(**options | overrides)
    )
    output = run_example("end_to_end", n_rows=20_000)
    assert "signal_0" in output

    # The documented defaults for 20,000 rows.
    defaults = {"max_depth": 6, "learning_rate": 0.04, "subsample": 0.8, "colsample_bynode": 0.5}
    train, validation = make_clicks(20_000, seed=0), make_clicks(4000, seed=1)
    model = fit_xgboost(train, validation, n_estimators=1000, early_stopping_rounds=75, **defaults)
    test = make_clicks(4000, seed=1000)
    expected_auc = roc_auc_score(test.clicked, model.predict_proba(encode_clicks(test))[:, 1])
    assert float(output.split()[0]) == pytest.approx(expected_auc, abs=CLICKS_TOLERANCE)

    sites = [*importlib.import_module("clicks").SITES, "a new site"]
    rows, scores = make_clicks(4000, seed=2000, sites=sites), pd.read_parquet("scores.parquet")
    assert list(scores) == ["id", "prediction", "proba_False", "proba_True"]
    assert list(scores.id) == list(rows.id)
    category_effects = rows.site.map(sites.index) % 3 - (rows.device == "phone")
    true_proba = expit(rows.signal_0 + rows.signal_1 * rows.signal_2 + category_effects - 1)
    expected_error = np.abs(model.predict_proba(encode_clicks(rows))[:, 1] - true_proba).mean()
    actual_error = np.abs(scores.proba_True - true_proba).mean()
    assert actual_error == pytest.approx(expected_error, abs=CLICKS_TOLERANCE)


def test_daily_retraining_selects_the_same_rows_as_pandas(run_example):
    output = run_example("daily_retraining", window_days=14)
    flights = importlib.import_module("flights").read_flights().to_pandas(date_as_object=False)
    n_stored, n_train, n_validation, n_tomorrow = (
        flights.date.between(f"2013-{first}", f"2013-{last}").sum()
        for first, last in [
            ("01-02", "06-30"),
            ("06-17", "06-23"),
            ("06-24", "06-30"),
            ("07-01", "07-01"),
        ]
    )
    assert f"{n_stored:,} flights: {n_train:,} to train on and {n_validation:,} to" in output
    assert re.findall(r"^2013-06-(\d+)", output, re.MULTILINE) == list(map(str, range(24, 31)))
    assert len(pd.read_parquet("tomorrow.parquet")) == n_tomorrow
