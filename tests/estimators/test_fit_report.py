"""`fit_report_` and the `dtrees` logger."""

import json
import logging
import pickle

import numpy as np
import pytest

import dtrees
from dtrees.display.fit_report import FitReport, WorkerReport

X = np.random.default_rng(0).random((200, 3))
y = X[:, 0]


@pytest.mark.parametrize("family", ["GradientBoosting", "RandomForest", "AdaBoost", "DecisionTree"])
def test_report_covers_the_fit_and_is_not_stored(family, tmp_path):
    parameters = {} if family == "DecisionTree" else {"n_estimators": 2}
    estimator_class = getattr(dtrees, f"{family}Regressor")
    first, second = (estimator_class(n_jobs=1, **parameters).fit(X, y) for _ in range(2))
    report = first.fit_report_
    assert sum(report.phase_seconds.values()) == pytest.approx(report.seconds)
    assert min(report.phase_seconds.values()) >= 0
    assert report.phase_seconds["training"] > 0
    assert json.loads(json.dumps(report.to_dict()))["workers"]["local"]["n_threads"] == 1
    assert report.bytes_paged_out == report.bytes_sent == 0
    assert pickle.dumps(first) == pickle.dumps(second)
    first.save(tmp_path / "model")
    assert dtrees.load(tmp_path / "model").fit_report_ is None
    assert pickle.loads(pickle.dumps(first)).fit_report_ is None


def test_plan_and_paging_are_logged_and_reported(caplog):
    rows = np.random.default_rng(0).random((1_200_000, 1))
    caplog.set_level(logging.INFO, "dtrees")
    model = dtrees.GradientBoostingRegressor(
        n_estimators=1, max_depth=1, split_sample_size=None, n_jobs=1, memory_budget="32MB"
    )
    report = model.fit(rows, rows[:, 0]).fit_report_
    assert "1,200,000 rows of 1 feature," in caplog.text
    assert "1 thread on 1 worker, with a memory budget of 32 MB." in caplog.text
    assert caplog.text.count("started paging") == 1
    assert report.bytes_paged_out > 0 < report.bytes_paged_in
    assert not logging.getLogger("dtrees").handlers


@pytest.mark.parametrize(("family", "unit"), [("GradientBoosting", "round"), ("Bagging", "tree")])
def test_resume_is_logged_without_credentials(family, unit, caplog, tmp_path):
    caplog.set_level(logging.INFO, "dtrees")
    model = getattr(dtrees, f"{family}Regressor")(n_estimators=2)
    for n_resumes in (0, 1):
        model.fit(X, y, checkpoint=f"memory://user:secret@bucket/{tmp_path.name}")
        assert caplog.text.count(f"which contains 2 {unit}s") == n_resumes
    assert "secret" not in caplog.text


def test_display_lists_the_limiting_workers_first_and_escapes_addresses():
    workers = {f"tcp://{index}": WorkerReport(wait_seconds=100 - index) for index in range(99)}
    workers["<b>"] = WorkerReport(8, 2_500_000_000, 3, 200, bytes_sent=999_999, status="lost")
    report = FitReport(4.0, {"reading": 1.0, "training": 3.0}, 7, workers)
    lines = [" ".join(line.split()) for line in repr(report).splitlines()]
    assert lines[0] == "Fit in 4.00 s: 7 steps, nothing paged, 1 MB sent"
    assert lines[4] == "training 3.00 s 75%"
    assert lines[7] == "<b> (lost) 8 2.5 GB 3.00 s 200.00 s 0 B 0 B 1 MB"
    assert lines[8].startswith("tcp://98 ")
    assert lines[-1] == "and 88 more"
    assert "<b>" not in report._repr_html_()
