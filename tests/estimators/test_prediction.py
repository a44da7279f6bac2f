"""`predict`, `predict_to`, `apply` and the staged predictions of the estimators."""

import subprocess
import sys

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dtrees
from tests.estimators.fitted_models import (
    BOOSTED_MODEL_NAMES,
    CLASSIFIER_NAMES,
    ESTIMATOR_NAMES,
    FEATURES,
    TEST,
    TRAIN,
    get_fitted_model,
    get_fitted_ranker,
    get_offset_model,
    get_target_name,
    make_estimator,
    write_parquet_files,
)

BOOSTING_CLASSIFIER = "GradientBoostingClassifier"


@pytest.fixture(scope="module")
def parquet_directory(tmp_path_factory):
    return write_parquet_files(TEST[TEST.columns[::-1]], tmp_path_factory.mktemp("rows") / "files")


@pytest.mark.parametrize("estimator_name", [*ESTIMATOR_NAMES, "ranker"])
def test_predict_to_writes_the_kept_columns_and_the_predictions(
    estimator_name, parquet_directory, tmp_path
):
    model = get_fitted_ranker() if estimator_name == "ranker" else get_fitted_model(estimator_name)
    assert model.predict_to(parquet_directory, tmp_path / "scores.parquet", keep="id") == len(TEST)
    expected = pd.DataFrame({"id": TEST.id, "prediction": model.predict(TEST)})
    if estimator_name in CLASSIFIER_NAMES:
        expected[["proba_no", "proba_yes"]] = model.predict_proba(TEST)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "scores.parquet"), expected)


def test_predict_to_has_a_column_for_each_target_and_no_probabilities_for_hinge(tmp_path):
    regressor = make_estimator("GradientBoostingRegressor").fit(
        TRAIN[FEATURES], TRAIN[["amount", "grade"]]
    )
    regressor.predict_to(TEST, tmp_path / "targets.parquet")
    written = pd.read_parquet(tmp_path / "targets.parquet")
    np.testing.assert_array_equal(
        written[["prediction_0", "prediction_1"]], regressor.predict(TEST)
    )
    classifier = make_estimator(BOOSTING_CLASSIFIER, loss="hinge").fit(
        TRAIN[FEATURES], TRAIN.answer
    )
    classifier.predict_to(TEST, tmp_path / "hinge.csv")
    assert list(pd.read_csv(tmp_path / "hinge.csv")) == ["prediction"]


def test_the_training_base_margin_column_is_used_for_every_input_type(parquet_directory, tmp_path):
    get_offset_model().save(tmp_path / "model.dtrees")
    model = dtrees.load(tmp_path / "model.dtrees")
    expected = model.predict(TEST[FEATURES], base_margin=0) + TEST.offset
    model.predict_to(parquet_directory, tmp_path / "scores.parquet")
    for predictions in (
        model.predict(TEST),
        model.predict(parquet_directory),
        model.predict(dd.from_pandas(TEST, npartitions=2)).compute(),
        model.predict(TEST[FEATURES], base_margin=TEST.offset),
        pd.read_parquet(tmp_path / "scores.parquet").prediction,
        list(model.staged_predict(TEST))[-1],
        list(model.staged_predict(TEST[FEATURES], base_margin=TEST.offset))[-1],
    ):
        np.testing.assert_array_equal(predictions, expected)


def test_an_absent_or_invalid_base_margin_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="offset"):
        get_offset_model().predict(TEST[FEATURES])
    with pytest.raises(ValueError, match="base_margin is missing"):
        get_offset_model().predict(TEST.assign(offset=np.nan))
    with pytest.raises(ValueError, match="name of a column"):
        get_offset_model().predict_to(TEST, tmp_path / "scores.csv", base_margin=TEST.offset)


@pytest.mark.parametrize("estimator_name", BOOSTED_MODEL_NAMES)
def test_each_stage_matches_a_model_fitted_with_that_many_rounds(estimator_name, parquet_directory):
    target = "grade" if estimator_name in CLASSIFIER_NAMES else get_target_name(estimator_name)
    model = get_fitted_model(estimator_name, target)
    three_round_model = make_estimator(estimator_name, n_estimators=3).fit(
        TRAIN[FEATURES], TRAIN[target]
    )
    methods = ["predict"]
    if estimator_name in CLASSIFIER_NAMES:
        methods += ["predict_proba", "decision_function"]
    for method in methods:
        stages = list(getattr(model, f"staged_{method}")(TEST))
        assert len(stages) == 6
        np.testing.assert_allclose(
            stages[2], getattr(three_round_model, method)(TEST), 1e-12, 1e-12
        )
        np.testing.assert_allclose(stages[5], getattr(model, method)(TEST), 1e-12, 1e-12)
    np.testing.assert_array_equal(
        list(model.staged_predict(parquet_directory))[2], three_round_model.predict(TEST)
    )


@pytest.mark.parametrize("estimator_name", ESTIMATOR_NAMES)
def test_only_boosted_models_have_staged_predict(estimator_name):
    assert hasattr(make_estimator(estimator_name), "staged_predict") == (
        estimator_name in BOOSTED_MODEL_NAMES
    )


@pytest.mark.parametrize("estimator_name", ESTIMATOR_NAMES)
def test_apply_returns_the_leaf_indices_of_rules_table(estimator_name, parquet_directory):
    model = get_fitted_model(estimator_name)
    leaves = model.apply(TRAIN)
    assert leaves.shape == ((600,) if "DecisionTree" in estimator_name else (600, 6))
    first_tree_leaves = leaves.reshape(600, -1)[:, 0]
    assert set(first_tree_leaves) == set(model.rules_table([0])["leaf"].to_pylist())
    np.testing.assert_array_equal(model.apply(parquet_directory), model.apply(TEST))


@pytest.mark.parametrize("estimator_name", ESTIMATOR_NAMES)
def test_single_row_predictions_match_batch_predictions(estimator_name):
    X = TRAIN[["size", "noise"]].to_numpy()
    model = make_estimator(estimator_name).fit(X, TRAIN[get_target_name(estimator_name)].to_numpy())
    predict = model.predict_proba if estimator_name in CLASSIFIER_NAMES else model.predict
    row_predictions = np.concatenate([predict(X[row : row + 1]) for row in range(20)])
    np.testing.assert_array_equal(row_predictions, predict(X.tolist())[:20])


def test_loading_and_predicting_imports_neither_dask_nor_zarr(tmp_path):
    get_fitted_model(BOOSTING_CLASSIFIER).save(tmp_path / "model.dtrees")
    TEST.to_parquet(tmp_path / "rows.parquet")
    script = (
        "import sys, dtrees, pyarrow.parquet as pq\n"
        "model = dtrees.load('model.dtrees')\n"
        "model.predict_proba(pq.read_table('rows.parquet'))\n"
        "model.predict_to('rows.parquet', 'scores.csv')\n"
        "print(sorted({'dask', 'distributed', 'zarr', 'matplotlib'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).strip() == b"[]"
