"""The filters of the `dtrees` command, and the commands that change or monitor data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import write_deltalake
from sklearn.metrics import log_loss

import dtrees

pytestmark = pytest.mark.usefixtures("single_thread")

_rng = np.random.default_rng(0)
EVENTS = pd.DataFrame(
    {
        "day": np.repeat(pd.date_range("2024-03-01", periods=6).date, 50),
        "user": np.arange(300) % 10,
        "price": _rng.integers(100, size=300),
    }
).assign(y=lambda events: events.price + _rng.integers(60, size=300) > 80)
EARLY, LATE = EVENTS[:200], EVENTS[200:]
IS_EARLY, IS_LATE = "\"day < '2024-03-05'\"", "\"day >= '2024-03-05'\""
TRAIN_OPTIONS = "--target y --drop day --set n_estimators=3 --json"


@pytest.fixture(autouse=True)
def create_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    EVENTS.to_csv("events.csv", index=False)
    EVENTS.to_parquet("events.parquet")
    dtrees.ingest(EVENTS, "dataset")


@pytest.fixture
def model():
    model = dtrees.GradientBoostingClassifier(n_estimators=3).fit(EARLY, "y", drop="day")
    model.save("model")
    return model


def read_dataset(root="dataset"):
    return dtrees.open_dataset(root).to_arrow().to_pydict()


@pytest.mark.parametrize("data", ["dataset", "events.csv", "events.parquet"])
def test_where_selects_the_rows_of_every_command(run_cli, model, data):
    probabilities = model.predict_proba(LATE)[:, 1]
    expected_loss = pytest.approx(log_loss(LATE.y, probabilities), abs=1e-6)

    summary = run_cli(
        f"train {data} --out new {TRAIN_OPTIONS} --where {IS_EARLY} --eval-where {IS_LATE}"
    )
    assert [metrics["log_loss"] for metrics in summary["validation"].values()] == [expected_loss]
    run_cli(f"predict new {data} --out scores.parquet --where {IS_LATE}")
    np.testing.assert_array_equal(pd.read_parquet("scores.parquet").proba_True, probabilities)
    report = run_cli(f"evaluate new {data} --target y --where {IS_LATE} --json")
    assert report["metrics"]["log_loss"] == expected_loss
    importances = run_cli(f"explain new {data} --target y --where {IS_LATE} --json")
    assert importances["importances"] == model.permutation_importances(LATE, "y").to_pylist()
    run_cli(f"ingest {data} --out late --where {IS_LATE}")
    assert read_dataset("late") == LATE.to_dict("list")


def test_where_does_not_apply_to_eval_set(run_cli, model):
    LATE.to_csv("late.csv", index=False)
    summary = run_cli(
        f"train dataset --out new {TRAIN_OPTIONS} --where {IS_EARLY} --eval-set late.csv"
    )
    (metrics,) = summary["validation"].values()
    assert metrics["log_loss"] == pytest.approx(log_loss(LATE.y, model.predict_proba(LATE)))


@pytest.mark.parametrize("data", ["dataset", "events.parquet"])
def test_task_is_inferred_from_the_selected_rows(run_cli, data):
    command = f"train {data} --target price --out new --set n_estimators=1 --json"
    assert run_cli(f"{command} --where 'price < 3'")["task"] == "classification"


def test_append_delete_and_compact_report_their_changes(run_cli):
    counts = run_cli(
        f"append events.csv --to dataset --where {IS_LATE} --where 'user < 5' --replace {IS_LATE} "
        "--json"
    )
    assert counts == {"n_added": 50, "n_deleted": 100, "n_rows": 250}
    assert run_cli("info dataset --where 'user = 3' --json")["n_rows"] == 30
    output = run_cli("delete dataset --where 'user = 3'").out
    assert output == "Rows: 0 added, 30 deleted, 220 now stored.\n"
    assert run_cli("compact dataset --json") == {"n_blocks_before": 2, "n_blocks": 1, "n_rows": 220}
    expected = pd.concat([EARLY, LATE.query("user < 5")]).query("user != 3")
    assert read_dataset() == expected.to_dict("list")


def test_repeated_conditions_keep_their_precedence(run_cli):
    counts = run_cli(f"delete dataset --where 'user = 1 or user = 2' --where {IS_LATE} --json")
    assert counts["n_deleted"] == 20


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("delete dataset", 2, "Missing option '--where'"),
        ("delete dataset --where ''", 2, "Invalid value for '--where'"),
        ("delete dataset --where 'user = 1) or (user != 1'", 2, "Invalid value for '--where'"),
        ("delete dataset --where 'usr = 1'", 1, "'usr'"),
        ("append events.csv --to dataset --replace ''", 2, "Invalid value for '--replace'"),
        (f"append events.csv --to dataset --replace {IS_LATE}", 1, "new rows with --where."),
        ("train dataset --target y --out new --where 'user > 10'", 1, "Check --where"),
        (f"train dataset --target y --out new --eval-where {IS_LATE}", 2, "Exclude them"),
        ("drift model dataset --plot drift.txt", 2, "must end with .png"),
        ("drift model dataset --plot events.csv", 1, "Pass --overwrite"),
    ],
)
def test_invalid_command_changes_nothing(run_cli, capsys, command, exit_code, message):
    with pytest.raises(SystemExit, match=str(exit_code)):
        run_cli(command)
    assert message in capsys.readouterr().err
    assert read_dataset() == EVENTS.to_dict("list")


def test_evaluate_by_day_agrees_with_scikit_learn(run_cli, model):
    command = "evaluate model dataset --target y --metric log_loss --by day"
    assert run_cli(f"{command} --json")["segments"] == [
        {
            "day": str(day),
            "n_rows": 50,
            "log_loss": pytest.approx(log_loss(rows.y, model.predict_proba(rows)), abs=1e-6),
        }
        for day, rows in EVENTS.groupby("day")
    ]
    assert "2024-03-06" in run_cli(command).out


@pytest.mark.usefixtures("model")
def test_drift_reports_missing_values_and_writes_a_plot(run_cli):
    EVENTS.assign(price=EVENTS.price.mask(EVENTS.user < 2)).to_parquet("new.parquet")
    report = run_cli("drift model new.parquet --where 'user < 5' --plot drift.png --json")
    assert {row["feature"]: row["missing"] for row in report["features"]} == {
        "user": 0,
        "price": 0.4,
    }
    assert Path("drift.png").read_bytes().startswith(b"\x89PNG")
    assert "price" in run_cli("drift model dataset").out


def test_delta_version_selects_an_earlier_snapshot(run_cli):
    for rows in (EARLY, LATE):
        write_deltalake("delta", pa.table(rows.to_dict("list")), mode="append")
    run_cli("ingest delta --delta-version 0 --out first")
    assert read_dataset("first") == EARLY.to_dict("list")
