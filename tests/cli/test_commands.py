"""The `dtrees` command, run in a temporary directory with `train.csv` and `test.csv`."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.metrics import roc_auc_score

import dtrees
from dtrees.cli.main import translate_to_flags
from dtrees.cli.options import ExecutionOptions
from tests.estimators.fitted_models import FEATURES, TEST, TRAIN

SET_5_TREES = "--set n_estimators=5"
TRAIN_COMMAND = f"train train.csv --target answer --out m.dtrees {SET_5_TREES}"


@pytest.fixture(autouse=True)
def create_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TRAIN[[*FEATURES, "answer"]].to_csv("train.csv", index=False)
    TEST.to_csv("test.csv", index=False)


def test_train_predict_and_evaluate_agree_with_scikit_learn_auc(run_cli):
    train_output = run_cli("train train.csv --target answer --out m.dtrees --eval-set test.csv")
    assert "Task: classification" in train_output.err
    assert "boosting" in train_output.err
    assert "\r" not in train_output.err
    assert "log_loss" in train_output.out
    run_cli("predict m.dtrees test.csv --out scores.csv --keep id")
    scores = pd.read_csv("scores.csv")
    assert list(scores) == ["id", "prediction", "proba_no", "proba_yes"]
    report = run_cli("evaluate m.dtrees test.csv --target answer --json")
    expected = roc_auc_score(TEST.answer, scores.proba_yes)
    assert report["metrics"]["roc_auc"] == pytest.approx(expected, abs=1e-5)
    assert expected > 0.9
    assert report["confusion_matrix"]["labels"] == ["no", "yes"]


@pytest.mark.parametrize(
    ("flags", "heading", "expected"),
    [
        ("--target a --target b", "labels", ["a", "b"]),
        ("--target a --set loss=quantile --set quantile=[0.1,0.9]", "quantiles", [0.1, 0.9]),
    ],
)
def test_info_lists_labels_and_quantiles(run_cli, flags, heading, expected):
    pd.DataFrame({"x": range(12), "a": [0, 1] * 6, "b": [0, 0, 1] * 4}).to_csv("y.csv", index=False)
    run_cli(f"train y.csv --out m {SET_5_TREES} {flags}")
    assert run_cli("info m --json")[heading] == expected
    assert f"{heading}: {expected[0]}, {expected[1]}" in run_cli("info m").out


@pytest.mark.parametrize(
    ("flags", "expected_columns", "metric"),
    [
        (
            "--target a --target b",
            ["prediction_a", "prediction_b", "proba_a", "proba_b"],
            "subset_accuracy",
        ),
        (
            "--set loss=quantile --set quantile=[0.1,0.9] --target rate",
            ["prediction_0.1", "prediction_0.9"],
            "coverage",
        ),
        ("--set loss=log_loss --target rate", ["prediction"], "log_loss"),
        ("--set loss=log_loss --target a", ["prediction", "proba_0", "proba_1"], "log_loss"),
    ],
)
def test_task_is_inferred_for_multilabel_quantile_and_soft_targets(
    run_cli, flags, expected_columns, metric
):
    x = np.arange(40)
    pd.DataFrame({"x": x, "a": x % 2, "b": x > 9, "rate": x / 40}).to_csv("rows.csv", index=False)
    run_cli(f"train rows.csv --out m.dtrees {SET_5_TREES} {flags}")
    run_cli("predict m.dtrees rows.csv --out scores.csv")
    assert list(pd.read_csv("scores.csv")) == expected_columns
    target_flags = flags[flags.index("--target") :]
    assert metric in run_cli(f"evaluate m.dtrees rows.csv {target_flags} --json")["metrics"]


@pytest.mark.parametrize(
    ("target", "extra_flags", "task"),
    [
        (TRAIN.answer == "yes", "", "classification"),
        (TRAIN.grade, "", "classification"),
        (TRAIN.grade * 1.0, "", "classification"),
        (TRAIN.grade / 2, "", "regression"),
        (TRAIN.id, "", "regression"),
        (TRAIN.id[:12], "", "regression"),
        (TRAIN.grade, "--set loss=poisson", "regression"),
        (TRAIN.grade, "--task regression", "regression"),
        (TRAIN.grade, "--task ranking --group town", "ranking"),
    ],
)
def test_the_task_is_inferred_from_the_target_unless_specified(run_cli, target, extra_flags, task):
    TRAIN[FEATURES][: len(target)].assign(y=target).to_parquet("rows.parquet")
    result = run_cli(f"train rows.parquet --target y --out m {SET_5_TREES} {extra_flags} --json")
    assert result["task"] == task


@pytest.mark.parametrize(
    ("model_type", "class_prefix"),
    [
        ("boosting", "GradientBoosting"),
        ("forest", "RandomForest"),
        ("extra-trees", "ExtraTrees"),
        ("bagging", "Bagging"),
        ("adaboost", "AdaBoost"),
        ("tree", "DecisionTree"),
    ],
)
def test_train_writes_the_same_file_as_the_python_api(run_cli, model_type, class_prefix):
    parameters = {"max_bins": 16} | ({} if model_type == "tree" else {"n_estimators": 3})
    set_flags = " ".join(f"--set {key}={value}" for key, value in parameters.items())
    run_cli(f"train test.csv --target answer --out m --model {model_type} {set_flags} "
        "--drop amount --drop grade --sample-weight weight")  # fmt: skip
    model = getattr(dtrees, f"{class_prefix}Classifier")(**parameters)
    model.fit("test.csv", "answer", "weight", drop=["amount", "grade"]).save("expected")
    assert Path("m").read_bytes() == Path("expected").read_bytes()


def test_set_values_are_parsed_as_python_literals_json_or_strings(run_cli):
    run_cli(f"{TRAIN_COMMAND} --set max_depth=None --set newton=false --set grow_policy=leafwise "
        """--set 'monotonic_cst={"size": 1}' --set categorical_features=day""")  # fmt: skip
    model = dtrees.load("m.dtrees")
    assert (model.max_depth, model.newton, model.grow_policy) == (None, False, "leafwise")
    assert model.monotonic_cst == {"size": 1}
    assert model.ensemble_.features[FEATURES.index("day")].kind == "category"


def test_train_reports_the_out_of_bag_score_of_a_forest(run_cli):
    train_output = run_cli(f"{TRAIN_COMMAND} --model forest --set oob_score=true --json")
    expected = dtrees.load("m.dtrees").oob_score_
    assert train_output["validation"] == {"out_of_bag": {"accuracy": expected}}


def test_read_options_apply_to_train_predict_evaluate_and_info(run_cli):
    rows = TRAIN[["size", "town", "answer"]]
    rows.to_csv("utf16.txt", sep=";", decimal=",", header=False, index=False, encoding="utf-16")
    read_flags = "--no-header --delimiter ';' --decimal , --encoding utf-16"
    run_cli(f"train utf16.txt --target x2 --out m {SET_5_TREES} {read_flags}")
    run_cli(f"predict m utf16.txt --out scores.parquet {read_flags}")
    expected = (pd.read_parquet("scores.parquet").prediction == rows.answer).mean()
    report = run_cli(f"evaluate m utf16.txt --target x2 --metric accuracy {read_flags} --json")
    assert report["metrics"] == {"accuracy": pytest.approx(expected)}
    columns = run_cli(f"info utf16.txt {read_flags} --json")["columns"]
    assert [column["type"] for column in columns] == ["double", "string", "string"]


def test_ingest_info_verify_and_train_accept_a_dataset(run_cli):
    run_cli("ingest train.csv --out one --out two --shard-key town --drop noise")
    info = run_cli("info two --json")
    assert (info["n_rows"], info["shard_key"], len(info["columns"])) == (600, "town", 4)
    run_cli(f"train one --target answer --out m {SET_5_TREES}")
    assert run_cli("info m --json")["classes"] == ["no", "yes"]
    assert "trees: 5" in run_cli("info m").out
    for path, files in {"m": Path().glob("m"), "one": Path().glob("[ot][nw][eo]/**/*")}.items():
        assert run_cli(f"verify {path} --json")["intact"]
        largest_file = max(filter(Path.is_file, files), key=lambda file: file.stat().st_size)
        largest_file.write_bytes(largest_file.read_bytes()[:-9] + b"different")
        with pytest.raises(SystemExit):
            run_cli(f"verify {path}")


def test_explain_and_export_match_the_python_api(run_cli):
    run_cli(TRAIN_COMMAND)
    model = dtrees.load("m.dtrees")
    assert run_cli("explain m.dtrees --json")["importances"] == model.importances().to_pylist()
    assert run_cli("explain m.dtrees test.csv --target answer").out.split()[3] == "size"
    assert run_cli("explain m.dtrees --rules --tree 1").out == model.rules(1) + "\n"
    assert run_cli("explain m.dtrees --graphviz").out.startswith("digraph")
    run_cli("predict m.dtrees test.csv --shap --out shap.csv")
    shap_sums = pd.read_csv("shap.csv").sum(axis=1)
    np.testing.assert_allclose(shap_sums, model.predict_margin("test.csv"), atol=1e-9)
    run_cli("export m.dtrees --out m.json")
    model.export("expected.json", "xgboost")
    assert Path("m.json").read_bytes() == Path("expected.json").read_bytes()


def test_csv_output_escapes_spreadsheet_formulas(run_cli):
    TRAIN[FEATURES].assign(y=np.where(TRAIN.grade, "=1+1", "@a"), note="+b").to_parquet("r.parquet")
    run_cli(f"train r.parquet --target y --drop note --out m {SET_5_TREES}")
    run_cli("predict m r.parquet --keep note --out scores.csv")
    values = pd.read_csv("scores.csv")[["note", "prediction"]].to_numpy()
    assert set(values.flat) == {"'+b", "'=1+1", "'@a"}


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("train absent.csv --target y --out new", 1, "absent.csv"),
        ("train train.csv --target anser --out new", 1, "answer"),
        ("train train.csv --out new", 2, "--target"),
        ("train train.csv --target answer --out new --set max_dept=3", 2, "'max_depth'"),
        ("train train.csv --target answer --out new --set max_depth=-3", 1, "max_depth must"),
        ("train train.csv --target answer --out new --set depth", 2, "NAME=VALUE"),
        ("train train.csv --target answer --out new --model tree --eval-set a", 2, "--eval-set"),
        ("train train.csv --target answer --out no/new", 1, "no does not exist"),
        ("train train.csv --target answer --out m.dtrees", 1, "--overwrite"),
        ("train train.csv --target answer --out train.csv --overwrite", 1, "an input"),
        ("train train.csv --target answer --out test.csv --overwrite", 1, "not a model"),
        ("predict m.dtrees test.csv --out test.csv --overwrite", 1, "exists"),
        ("predict train.csv test.csv --out new.csv", 1, "not a dtrees model"),
        ("export m.dtrees --out m.dtrees --format onnx --overwrite", 1, "an input"),
        ("export m.dtrees --out new.bin", 2, "--format"),
        ("explain m.dtrees test.csv", 2, "--target"),
        ("explain m.dtrees --tree 1", 2, "--rules"),
        ("explain m.dtrees --metric roc_auc", 2, "DATA"),
        ("predict absent test.csv --out new.csv", 1, "absent: No such file"),
        ("evaluate m.dtrees train.csv --target anser", 1, "answer"),
        ("verify train.csv", 1, "with dtrees ingest"),
        ("train test.csv --target grade --out new --task ranking", 1, "--group"),
        (
            f"train test.csv --target id --out new {SET_5_TREES} --set early_stopping_rounds=2",
            1,
            "--eval",
        ),
    ],
)
def test_a_failure_prints_one_line_and_changes_no_file(
    run_cli, capsys, command, exit_code, message
):
    run_cli(TRAIN_COMMAND)
    contents_before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(SystemExit) as exc_info:
        run_cli(command)
    output = capsys.readouterr()
    (error,) = (line for line in output.err.splitlines() if not line.startswith("Task:"))
    assert (exc_info.value.code, output.out) == (exit_code, "")
    assert error.startswith("error: ")
    assert message in error
    assert {path: path.read_bytes() for path in Path().iterdir()} == contents_before


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("pass skip_rows=2. Or header=False", "pass --skip-rows 2. Or --no-header"),
        ("Choose with delimiter=.", "Choose with --delimiter."),
        ("with drop=['$(a) b'].", "with --drop '$(a) b'."),
        ("with column_types={'zip': 'text'}.", "with --column-type zip=text."),
        ("Pass column_names=; or", "Pass --column-name; or"),
        ("in a/format=csv/b.csv", "in a/format=csv/b.csv"),
    ],
)
def test_python_arguments_in_messages_are_translated_to_flags(message, expected):
    assert translate_to_flags(message) == expected


def test_local_workers_listen_on_loopback_only_and_give_the_same_model(run_cli):
    run_cli(TRAIN_COMMAND)
    evaluate_command = "evaluate m.dtrees test.csv --target answer --json"
    expected = run_cli(evaluate_command)
    existing_children = set(psutil.Process().children(recursive=True))
    with ExecutionOptions(None, 1, None, None).open_client() as client:
        process_tree = {psutil.Process(), *psutil.Process().children(recursive=True)}
        processes = process_tree - existing_children
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
        address = client.scheduler.address
        command = f"train train.csv --target answer --out remote {SET_5_TREES}"
        assert "Dashboard: http://127.0.0.1:" in run_cli(f"{command} --scheduler {address}").err
        assert client.get_events("dtrees")
        assert run_cli(f"{evaluate_command} --scheduler {address}") == expected
        assert not any(client.run(lambda: "sklearn" in sys.modules).values())
    assert Path("remote").read_bytes() == Path("m.dtrees").read_bytes()


def test_train_prints_the_log_and_the_report_on_request(run_cli):
    assert "Fitting" not in run_cli(TRAIN_COMMAND).err
    output = run_cli(f"{TRAIN_COMMAND} --overwrite --log-level info --report")
    assert f"INFO Fitting GradientBoostingClassifier on up to {len(TRAIN):,} rows" in output.err
    assert "paged out" in output.out


def test_help_does_not_import_numerical_or_io_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "dtrees.cli", "train", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--no-header" in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"numpy", "pyarrow", "sklearn", "numba", "dask", "fsspec"}


def test_output_and_errors_contain_no_url_credentials(run_cli, capsys):
    url = "memory://user:hunter2@bucket/model"
    assert "memory://***@bucket/model" in run_cli(TRAIN_COMMAND.replace("m.dtrees", url)).out
    assert run_cli(f"verify {url} --json")["path"] == "memory://***@bucket/model"
    with pytest.raises(SystemExit):
        run_cli(TRAIN_COMMAND.replace("m.dtrees", url))
    assert "memory://***@bucket/model exists" in capsys.readouterr().err


def test_warm_start_adds_trees_to_the_existing_output_model(run_cli):
    run_cli(f"{TRAIN_COMMAND} --set max_depth=2")
    command = "train train.csv --target answer --out m.dtrees --overwrite --set warm_start=true"
    assert run_cli(f"{command} --set n_estimators=8 --json")["n_trees"] == 8
    expected = dtrees.GradientBoostingClassifier(n_estimators=8, max_depth=2)
    expected = expected.fit("train.csv", "answer").predict_proba(TEST)
    np.testing.assert_array_equal(dtrees.load("m.dtrees").predict_proba(TEST), expected)
    with pytest.raises(SystemExit, match="2"):
        run_cli(f"{command} --model forest")
    assert dtrees.load("m.dtrees").n_estimators_ == 8


def test_predict_requires_base_margin_or_no_base_margin(run_cli, capsys):
    model = dtrees.GradientBoostingRegressor(n_estimators=3)
    model.fit(TRAIN[["noise"]], TRAIN.amount, base_margin=TRAIN.offset).save("m.dtrees")
    with pytest.raises(SystemExit, match="1"):
        run_cli("predict m.dtrees test.csv --out scores.csv")
    assert "--no-base-margin" in capsys.readouterr().err
    run_cli("predict m.dtrees test.csv --out with.csv --base-margin offset")
    run_cli("predict m.dtrees test.csv --out without.csv --no-base-margin")
    difference = pd.read_csv("with.csv").prediction - pd.read_csv("without.csv").prediction
    np.testing.assert_allclose(difference, TEST.offset)
