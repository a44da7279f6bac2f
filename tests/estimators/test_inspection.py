"""Importances, partial dependence, SHAP values, rules and export of fitted estimators."""

import json

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xgboost
from sklearn import inspection

import dtrees
from tests.estimators.fitted_models import (
    ADDITIVE_MODEL_NAMES,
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

pytestmark = pytest.mark.usefixtures("single_thread")

BOOSTING_CLASSIFIER, BOOSTING_REGRESSOR = "GradientBoostingClassifier", "GradientBoostingRegressor"
MATRIX = np.nan_to_num(TRAIN[["size", "noise", "weight"]].to_numpy(np.float32))


@pytest.fixture(scope="module")
def parquet_directory(tmp_path_factory):
    return write_parquet_files(TEST, tmp_path_factory.mktemp("rows") / "files")


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_gain_and_permutation_importances_rank_the_strongest_feature_first(name):
    model = get_fitted_model(name)
    assert model.feature_importances_.sum() == pytest.approx(1)
    table = model.importances().to_pandas().set_index("feature")
    assert list(table) == ["gain", "count", "cover"]
    assert table.index[0] == "size"
    np.testing.assert_array_equal(table.gain[FEATURES], model.feature_importances_)
    permutation_table = model.permutation_importances(TEST, get_target_name(name), n_repeats=2)
    assert permutation_table["feature"][0].as_py() == "size"


def test_permutation_importances_match_scikit_learn():
    model = get_fitted_model(BOOSTING_REGRESSOR)
    table = model.permutation_importances(TEST, "amount", n_repeats=20).to_pandas()
    expected = inspection.permutation_importance(
        model, TEST[FEATURES], TEST.amount, n_repeats=20, random_state=0
    )
    means = table.set_index("feature").permutation[FEATURES]
    np.testing.assert_allclose(means, expected.importances_mean, rtol=0.05, atol=0.005)


def test_permutation_shuffles_across_files_that_are_sorted_by_the_feature(tmp_path):
    rows = TEST.sort_values("size", ignore_index=True)
    directory = write_parquet_files(rows, tmp_path / "sorted", n_files=12)
    options = {"metric": "log_loss", "max_rows": 300}
    model = get_fitted_model(BOOSTING_CLASSIFIER)
    table = model.permutation_importances(directory, "answer", **options)
    assert table == model.permutation_importances(rows, "answer", **options)
    assert table["permutation"][0].as_py() > 0.2


def test_permutation_importances_of_a_ranker_are_the_same_for_files_and_frames(parquet_directory):
    options = {"group": "query", "max_rows": 300}
    table = get_fitted_ranker().permutation_importances(parquet_directory, "grade", **options)
    assert table == get_fitted_ranker().permutation_importances(TEST, "grade", **options)
    assert table["feature"][0].as_py() == "size"


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_partial_dependence_is_the_mean_prediction_with_a_column_held_fixed(name):
    model = get_fitted_model(name)
    predict = (
        (lambda X: model.predict_proba(X)[:, 1]) if name in CLASSIFIER_NAMES else model.predict
    )
    result = model.partial_dependence(TEST, ["town", "day"], n_points=4)
    towns, days = (grid.to_pylist() for grid in result.grids)
    assert towns == ["Kyiv", "Lima", "Oslo", "Rome"]
    expected = [[predict(TEST.assign(town=town, day=day)).mean() for day in days] for town in towns]
    np.testing.assert_allclose(result.average, expected)


def test_the_partial_dependence_grid_is_the_quantiles_of_the_sampled_rows():
    def compute_grid(**options):
        model = get_fitted_model(BOOSTING_REGRESSOR)
        return model.partial_dependence(TEST, "size", **options).grids[0].to_numpy()

    sizes, levels = TEST["size"].dropna().to_numpy(), np.array([1, 3, 5, 7]) / 8
    expected = np.quantile(sizes, levels, method="inverted_cdf")
    np.testing.assert_array_equal(compute_grid(n_points=4), expected)

    # All sizes are distinct, so a grid with enough points lists the sampled values.
    sample = compute_grid(n_points=len(TEST), max_rows=200)
    assert set(sample) < set(sizes)
    grid = compute_grid(n_points=4, max_rows=200)
    np.testing.assert_array_equal(grid, np.quantile(sample, levels, method="inverted_cdf"))

    # The sample is uniform: each grid point's rank is within 3 standard errors of its level.
    standard_errors = np.sqrt(levels * (1 - levels) * (1 / len(sample) - 1 / len(sizes)))
    ranks = (sizes[:, np.newaxis] <= grid).mean(axis=0)
    np.testing.assert_array_less(abs(ranks - levels), 3 * standard_errors)


def test_partial_dependence_is_the_same_for_every_input(parquet_directory):
    model = get_fitted_model(BOOSTING_CLASSIFIER, "grade")
    expected = model.partial_dependence(TEST, "size", n_points=4, max_rows=200)
    assert expected.average.shape == (4, 3)
    for X in (parquet_directory, dd.from_pandas(TEST, npartitions=2)):
        result = model.partial_dependence(X, "size", n_points=4, max_rows=200)
        np.testing.assert_array_equal(result.average, expected.average)


def test_sparse_and_dask_matrices_give_the_same_explanations_as_dense_matrices():
    model, y = make_estimator(BOOSTING_REGRESSOR).fit(MATRIX, TRAIN.amount), TRAIN.amount.to_numpy()
    for X in (scipy.sparse.csr_array(MATRIX), da.from_array(MATRIX, (250, 3))):
        assert model.permutation_importances(X, y) == model.permutation_importances(MATRIX, y)
        averages = (model.partial_dependence(matrix, 0).average for matrix in (X, MATRIX))
        np.testing.assert_array_equal(*averages)
        values = np.asarray(model.shap_values(X))[:, :3]
        np.testing.assert_array_equal(values, model.shap_values(MATRIX).values)


@pytest.mark.parametrize("name", ADDITIVE_MODEL_NAMES)
def test_shap_values_sum_to_the_margins(name):
    model = get_fitted_model(name, "grade")
    explanation = model.shap_values(TEST)
    assert explanation.feature_names == FEATURES
    shap_sums = explanation.base_values + explanation.values.sum(axis=1)
    np.testing.assert_allclose(shap_sums, model.predict_margin(TEST), atol=1e-9)


def test_streamed_and_lazy_shap_values_match_in_memory_values(parquet_directory, tmp_path):
    model = get_offset_model()
    expected = model.shap_values(TEST).to_arrow().to_pandas()
    assert list(expected) == ["shap_size", "shap_town", "shap_day", "shap_noise", "base_value"]
    np.testing.assert_allclose(expected.sum(axis=1), model.predict(TEST), atol=1e-9)
    dataset = dtrees.ingest(parquet_directory, tmp_path / "dataset", n_shards=3)
    assert model.shap_values_to(dataset, tmp_path / "shap.parquet", keep="id") == len(TEST)
    for frame in (
        pd.read_parquet(tmp_path / "shap.parquet").drop(columns="id"),
        model.shap_values(dataset).to_arrow().to_pandas(),
        model.shap_values(dd.from_pandas(TEST, npartitions=2)).compute(),
    ):
        pd.testing.assert_frame_equal(frame, expected)


def test_multiclass_shap_column_names_include_the_class_label():
    explanation = get_fitted_model(BOOSTING_CLASSIFIER, "grade").shap_values(TEST)
    table = explanation.to_arrow()
    np.testing.assert_array_equal(table["shap_town_2"], explanation.values[:, 1, 2])
    np.testing.assert_array_equal(table["base_value_1"], explanation.base_values[:, 1])


@pytest.mark.parametrize("name", ADDITIVE_MODEL_NAMES)
def test_predictions_of_an_xgboost_export_match_the_model(name, tmp_path):
    model = make_estimator(name).fit(MATRIX, TRAIN[get_target_name(name)])
    model.export(tmp_path / "model.json", format="xgboost")
    assert json.loads((tmp_path / "model.json").read_text())["learner"]
    actual = xgboost.Booster(model_file=tmp_path / "model.json").inplace_predict(MATRIX)
    expected = (
        model.predict_proba(MATRIX)[:, 1] if name in CLASSIFIER_NAMES else model.predict(MATRIX)
    )
    np.testing.assert_allclose(
        actual.reshape(len(expected), -1)[:, -1], expected, rtol=1e-5, atol=1e-6
    )


def test_adaboost_regressor_rejects_shap_values_and_export(tmp_path):
    model = get_fitted_model("AdaBoostRegressor")
    with pytest.raises(ValueError, match="weighted median"):
        model.shap_values(TEST)
    with pytest.raises(ValueError, match="weighted median"):
        model.export(tmp_path / "model.onnx", "onnx")
    assert not list(tmp_path.iterdir())


def test_rules_contain_the_class_labels():
    rows = pd.DataFrame({"town": ["Oslo", "Rome"] * 5, "answer": ["no", "yes"] * 5})
    rules = dtrees.DecisionTreeClassifier().fit(rows, "answer").rules().splitlines()
    (rome_rule,) = (line for line in rules if line.startswith("town = 'Rome'"))
    assert "-> yes: 1" in rome_rule


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.partial_dependence(TEST, "sise"), "size"),
        (lambda model: model.partial_dependence(TEST, FEATURES), "one feature or two distinct"),
        (lambda model: model.partial_dependence(TEST.assign(size=np.nan), "size"), "no values"),
        (lambda model: model.permutation_importances(TEST, "amount", n_repeats=0), "n_repeats"),
        (lambda model: model.rules(99), "index 99 is out of range"),
    ],
)
def test_invalid_inspection_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call(get_fitted_model(BOOSTING_REGRESSOR))
