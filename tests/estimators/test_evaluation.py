"""`evaluate`, `score` and `cross_validate`, compared with scikit-learn's metrics."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import dtrees
from tests.cluster.harness import shared_cluster
from tests.estimators.fitted_models import (
    CLASSIFIER_NAMES,
    ESTIMATOR_NAMES,
    FEATURES,
    REGRESSOR_NAMES,
    TEST,
    TRAIN,
    get_fitted_model,
    get_fitted_ranker,
    get_offset_model,
    get_target_name,
    make_estimator,
    make_rows,
    write_parquet_files,
)

__all__ = ["shared_cluster"]

BOOSTING_CLASSIFIER, BOOSTING_REGRESSOR = "GradientBoostingClassifier", "GradientBoostingRegressor"


@pytest.fixture(scope="module")
def parquet_directory(tmp_path_factory):
    return write_parquet_files(TEST, tmp_path_factory.mktemp("rows") / "files")


@pytest.fixture(scope="module")
def dataset(parquet_directory):
    return dtrees.ingest(parquet_directory, parquet_directory.parent / "dataset", n_shards=3)


def compute_reference_ndcg(rows):
    queries = rows.assign(score=get_fitted_ranker().predict(rows)).groupby("query")
    return np.mean(
        [
            metrics.ndcg_score([query.grade], [query.score])
            if len(query) > 1
            else query.grade.any()
            for _, query in queries
        ]
    )


@pytest.mark.parametrize("name", CLASSIFIER_NAMES)
@pytest.mark.parametrize("target", ["answer", "grade"])
def test_classification_metrics_match_scikit_learn(name, target):
    model, y, weights = get_fitted_model(name, target), TEST[target], {"sample_weight": TEST.weight}
    report, probabilities = model.evaluate(TEST, target, "weight"), model.predict_proba(TEST)
    predicted = model.predict(TEST)
    scores = probabilities[:, 1] if target == "answer" else probabilities
    assert report["accuracy"] == pytest.approx(metrics.accuracy_score(y, predicted, **weights))
    assert report["log_loss"] == pytest.approx(
        metrics.log_loss(y, probabilities, **weights), abs=1e-9
    )
    auc = metrics.roc_auc_score(y, scores, multi_class="ovr", **weights)
    assert report["roc_auc"] == pytest.approx(auc, abs=1e-5)
    assert report.confusion_matrix.labels == tuple(model.classes_)
    expected = metrics.confusion_matrix(y, predicted, **weights)
    np.testing.assert_allclose(report.confusion_matrix.counts, expected)


@pytest.mark.parametrize("name", REGRESSOR_NAMES)
def test_regression_metrics_match_scikit_learn(name):
    model = get_fitted_model(name)
    report = model.evaluate(TEST[FEATURES], TEST.amount, TEST.weight, metrics=["mae", "r2"])
    predictions = model.predict(TEST)
    expected = {
        "mae": metrics.mean_absolute_error(TEST.amount, predictions, sample_weight=TEST.weight),
        "r2": metrics.r2_score(TEST.amount, predictions, sample_weight=TEST.weight),
    }
    assert report.to_dict() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_score_is_the_same_for_arrays_column_names_files_and_datasets(
    name, parquet_directory, dataset
):
    model, target = get_fitted_model(name), get_target_name(name)
    metric = metrics.r2_score if name in REGRESSOR_NAMES else metrics.accuracy_score
    expected = metric(TEST[target], model.predict(TEST))
    assert model.score(TEST[FEATURES], TEST[target]) == pytest.approx(expected)
    for X in (TEST, parquet_directory, dataset):
        assert model.score(X, target) == pytest.approx(expected)


def test_evaluation_on_a_cluster_is_identical_to_local_evaluation(
    shared_cluster, parquet_directory, dataset
):
    shared_cluster.resize(2)
    model, client = get_fitted_model(BOOSTING_CLASSIFIER), shared_cluster.client
    expected = model.evaluate(TEST, "answer", "weight").to_dict()
    for X in (parquet_directory, dataset, dd.from_pandas(TEST, npartitions=3)):
        assert model.evaluate(X, "answer", "weight", client=client).to_dict() == expected
    report = model.evaluate(dataset, "answer", by="town", client=client)
    assert report.segments == model.evaluate(TEST, "answer", by="town").segments
    importances = model.permutation_importances(
        parquet_directory, "answer", max_rows=200, client=client
    )
    assert importances == model.permutation_importances(TEST, "answer", max_rows=200)
    ndcg = get_fitted_ranker().score(parquet_directory, "grade", group="query", client=client)
    assert ndcg == pytest.approx(compute_reference_ndcg(TEST))


def test_ndcg_is_computed_over_complete_queries_that_span_blocks(parquet_directory, dataset):
    for X in (TEST, parquet_directory, dataset):
        assert get_fitted_ranker().score(X, "grade", group="query") == pytest.approx(
            compute_reference_ndcg(TEST)
        )


def test_metrics_use_the_training_weight_column_if_present_and_ignore_class_weight():
    rows = TRAIN[[*FEATURES, "weight", "answer"]]
    model = make_estimator(BOOSTING_CLASSIFIER, class_weight={"yes": 9}).fit(
        rows, "answer", "weight"
    )
    predicted = model.predict(TEST)
    weighted = metrics.accuracy_score(TEST.answer, predicted, sample_weight=TEST.weight)
    unweighted = metrics.accuracy_score(TEST.answer, predicted)
    assert model.evaluate(TEST, "answer")["accuracy"] == pytest.approx(weighted)
    assert model.score(TEST, TEST.answer) == pytest.approx(weighted)
    assert model.score(TEST.drop(columns="weight"), "answer") == pytest.approx(unweighted)
    assert model.score(TEST, "answer", np.ones(len(TEST))) == pytest.approx(unweighted)


def test_evaluate_defaults_to_the_training_base_margin_column(parquet_directory):
    model = get_offset_model()
    without_offset = model.predict(TEST, base_margin=0)
    expected = metrics.mean_squared_error(TEST.amount, without_offset + TEST.offset)
    assert model.evaluate(parquet_directory, "amount")["mse"] == pytest.approx(expected)
    report = model.evaluate(TEST[FEATURES], TEST.amount, base_margin=np.zeros(len(TEST)))
    assert report["mse"] == pytest.approx(metrics.mean_squared_error(TEST.amount, without_offset))
    with pytest.raises(ValueError, match="offset"):
        model.evaluate(TEST[FEATURES], TEST.amount)


def test_the_report_uses_the_loss_parameters_from_fit_time():
    model = make_estimator(BOOSTING_REGRESSOR, loss="quantile", quantile=0.9).fit(
        TRAIN[FEATURES], TRAIN.amount
    )
    expected = metrics.mean_pinball_loss(TEST.amount, model.predict(TEST), alpha=0.9)
    model.set_params(quantile=0.1)
    assert model.evaluate(TEST, "amount")["pinball_loss"] == pytest.approx(expected)


def test_text_labels_that_look_like_numbers_are_read_as_text(tmp_path):
    labels = np.array(["1", "2", "other"])
    model = make_estimator(BOOSTING_CLASSIFIER).fit(TRAIN[FEATURES], labels[TRAIN.grade])
    rows = TEST.assign(label=labels[TEST.grade])[TEST.grade < 2]
    rows.to_csv(tmp_path / "rows.csv", index=False)
    expected = metrics.accuracy_score(rows.label, model.predict(rows))
    assert model.score(tmp_path / "rows.csv", "label") == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "X", "y", "options", "message"),
    [
        (BOOSTING_CLASSIFIER, TEST, TEST.town, {}, "not among the classes"),
        (BOOSTING_CLASSIFIER, TEST, "town", {}, "'town' is a feature"),
        (BOOSTING_CLASSIFIER, TEST, "answer", {"metrics": "rmse"}, "for regression"),
        (BOOSTING_CLASSIFIER, TEST, "answer", {"metrics": []}, "metrics is empty"),
        (BOOSTING_CLASSIFIER, TEST[:0], "answer", {}, "0 sample"),
        (BOOSTING_REGRESSOR, TEST, ["amount", "grade"], {}, "y has 2 columns"),
        (
            BOOSTING_REGRESSOR,
            TEST,
            "amount",
            {"base_margin": ["id", "offset"]},
            "base_margin has 2 columns",
        ),
    ],
)
def test_invalid_evaluation_arguments_are_rejected(name, X, y, options, message):
    with pytest.raises(ValueError, match=message):
        get_fitted_model(name).evaluate(X, y, **options)


def test_evaluating_a_ranker_requires_group():
    with pytest.raises(ValueError, match="need group"):
        get_fitted_ranker().evaluate(TEST, "grade")


def test_evaluate_requires_a_fitted_model():
    with pytest.raises(ValueError, match="not fitted"):
        make_estimator(BOOSTING_CLASSIFIER).evaluate(TEST, "answer")


def test_cross_validation_scores_each_fold_with_a_model_fitted_on_the_other_folds(tmp_path):
    rows = make_rows(900)[[*FEATURES, "weight", "query", "amount"]]
    data = dtrees.ingest(rows, tmp_path / "dataset")
    paths_before = sorted(tmp_path.rglob("*"))
    options = {"sample_weight": "weight", "group": "query"}
    scores = dtrees.cross_validate(
        make_estimator(BOOSTING_REGRESSOR), data, "amount", cv=3, **options
    )
    for fold, (_, test_fold) in enumerate(data.folds(3, by="query")):
        test = test_fold.to_arrow().to_pandas()
        train = pd.concat([rows, test]).drop_duplicates(keep=False)
        assert set(train["query"]).isdisjoint(test["query"])
        model = make_estimator(BOOSTING_REGRESSOR).fit(train, "amount", **options)
        predictions = model.predict(test)
        expected = metrics.mean_squared_error(test.amount, predictions, sample_weight=test.weight)
        # Gradient quantization rounds by row id, and the frame's ids differ from the dataset's.
        assert scores["mse"][fold] == pytest.approx(expected, rel=1e-7)
    assert sorted(tmp_path.rglob("*")) == paths_before


@pytest.mark.parametrize("band_width", [1e-6, 1e-11])
def test_auc_is_accurate_when_many_distinct_scores_fall_in_one_histogram_bin(band_width):
    rng = np.random.default_rng(0)
    signal, is_in_band = rng.normal(size=400_000), np.arange(400_000) % 2 == 0
    offsets = np.where(is_in_band, 0.3 + band_width * signal, rng.normal(size=400_000))
    rows, y = np.zeros((400_000, 1)), signal > 0
    model = make_estimator(BOOSTING_CLASSIFIER, n_estimators=1).fit([[0], [0]], [False, True])
    scores = model.predict_proba(rows, base_margin=offsets)[:, 1]
    report = model.evaluate(rows, y, base_margin=offsets, metrics=["auc", "aucpr"])
    assert report["auc"] == pytest.approx(metrics.roc_auc_score(y, scores), abs=1e-5)
    assert report["aucpr"] == pytest.approx(metrics.average_precision_score(y, scores), abs=1e-5)
