from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics

from dtrees.metrics.base import PredictionBatch
from tests.metrics.blocks import evaluate_metric, make_classification_batch

TASKS = {2: "binary", 4: "multiclass"}


def test_metrics_of_a_known_confusion_matrix():
    classes = np.array([[1] * 5 + [0] * 2 + [1] * 3 + [0] * 3], np.uint16)
    batch = PredictionBatch(classes, np.array([[1.0] * 7 + [-1.0] * 6]), "logistic")
    expected = {"precision": 5 / 7, "recall": 5 / 8, "accuracy": 8 / 13, "f1": 2 / 3}
    assert {name: evaluate_metric(name, "binary", batch, [4, 9]) for name in expected} == expected


@pytest.mark.parametrize("n_classes", TASKS)
def test_metrics_of_predicted_classes_match_scikit_learn(n_classes, weights):
    batch, probabilities = make_classification_batch(n_classes, weights)
    args = batch.targets[0], probabilities > 0.5 if n_classes == 2 else probabilities.argmax(1)
    expected = {
        "accuracy": metrics.accuracy_score(*args, sample_weight=weights),
        "error_rate": metrics.zero_one_loss(*args, sample_weight=weights),
        "balanced_accuracy": metrics.balanced_accuracy_score(*args, sample_weight=weights),
    }
    for average in ["macro", "weighted"] + ["binary"] * (n_classes == 2):
        scores = metrics.precision_recall_fscore_support(
            *args, average=average, sample_weight=weights
        )
        for name, score in zip(["precision", "recall", "f1"], scores, strict=False):
            expected[f"{name}_{average}".removesuffix("_binary")] = score
    actual = {name: evaluate_metric(name, TASKS[n_classes], batch, [100]) for name in expected}
    assert actual == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("n_classes", TASKS)
def test_metrics_of_scores_match_scikit_learn(n_classes, weights):
    batch, probabilities = make_classification_batch(n_classes, weights)
    args = batch.targets[0], probabilities
    expected = {
        "log_loss": metrics.log_loss(*args, sample_weight=weights),
        "roc_auc": metrics.roc_auc_score(*args, sample_weight=weights, multi_class="ovr"),
        "average_precision": metrics.average_precision_score(*args, sample_weight=weights),
        "hinge_loss": metrics.hinge_loss(args[0], batch.margins.T.squeeze(), sample_weight=weights),
    }
    actual = {name: evaluate_metric(name, TASKS[n_classes], batch, [100]) for name in expected}
    assert actual == pytest.approx(expected, rel=1e-11)


@pytest.mark.parametrize("name", ["log_loss", "roc_auc", "f1"])
@pytest.mark.parametrize(("link", "scale"), [("identity", 1.0), ("normalize", 8.0)])
def test_metrics_of_forest_probabilities_match_equivalent_logistic_margins(name, link, scale):
    boosting_batch, probabilities = make_classification_batch(2)
    class_weights = scale * np.array([1.0 - probabilities, probabilities])
    forest_batch = replace(
        boosting_batch, margins=class_weights, link=link, margins_are_probabilities=True
    )
    assert evaluate_metric(name, "binary", forest_batch) == pytest.approx(
        evaluate_metric(name, "binary", boosting_batch)
    )


def test_log_loss_clips_probabilities_like_scikit_learn():
    classes, margins = np.array([[0, 1, 1, 0]], np.uint16), np.array([[900.0, -900.0, 50.0, -3.0]])
    expected = metrics.log_loss(classes[0], expit(margins[0]))
    actual = evaluate_metric("log_loss", "binary", PredictionBatch(classes, margins, "logistic"))
    assert actual == pytest.approx(expected, rel=1e-12)


def test_a_hinge_model_has_an_auc_but_no_log_loss():
    batch = replace(make_classification_batch(2)[0], link="identity")
    expected = metrics.roc_auc_score(batch.targets[0], batch.margins[0])
    assert evaluate_metric("roc_auc", "binary", batch) == pytest.approx(expected, rel=1e-12)
    with pytest.raises(ValueError, match="needs probabilities"):
        evaluate_metric("log_loss", "binary", batch)


def test_averages_exclude_an_absent_class():
    classes = np.array([[0, 0, 2, 2]], np.uint16)
    batch = PredictionBatch(classes, np.eye(3)[:, [0, 2, 2, 2]], "identity")
    assert evaluate_metric("f1_macro", "multiclass", batch) == pytest.approx((2 / 3 + 4 / 5) / 2)
    assert evaluate_metric("roc_auc", "multiclass", batch) == 0.75


def test_auc_is_nan_and_precision_is_zero_for_a_single_class():
    batch = PredictionBatch(np.zeros((1, 3), np.uint16), -np.ones((1, 3)), "logistic")
    assert np.isnan(evaluate_metric("roc_auc", "binary", batch))
    assert evaluate_metric("precision", "binary", batch) == 0.0


@pytest.mark.parametrize(("margin", "expected_f1"), [(-1.0, np.nan), (1.0, 0.0)])
def test_recall_without_positive_rows_is_nan(margin, expected_f1):
    batch = PredictionBatch(np.zeros((1, 3), np.uint16), np.full((1, 3), margin), "logistic")
    assert np.isnan(evaluate_metric("recall", "binary", batch))
    np.testing.assert_equal(evaluate_metric("f1", "binary", batch), expected_f1)
