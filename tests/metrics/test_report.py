import pickle
from xml.etree import ElementTree

import numpy as np
import pytest
from sklearn import metrics

from dtrees.metrics.registry import MetricSet, get_default_metrics
from dtrees.metrics.report import ConfusionMatrix, Report
from tests.metrics.blocks import make_classification_batch, make_regression_batch


def make_report(task, batch, labels=None):
    metric_set = MetricSet(get_default_metrics(task, batch.link))
    return metric_set.make_report(metric_set.summarize(batch), labels)


def test_a_report_is_a_read_only_mapping_of_floats():
    report = make_report("regression", make_regression_batch(1))
    assert list(report) == ["rmse", "mse", "mae", "mape", "r2"]
    assert {type(value) for value in report.values()} == {float}
    assert pickle.loads(pickle.dumps(report)) == report.to_dict()
    assert (report.confusion_matrix, report.roc_curve) == (None, None)
    with pytest.raises(TypeError):
        report["rmse"] = 0.0
    with pytest.raises(KeyError, match="only rmse, mse"):
        report["auc"]


def test_confusion_matrix_matches_scikit_learn(weights):
    batch, probabilities = make_classification_batch(3, weights)
    report = make_report("multiclass", batch, ["a", "b", "c"])
    args = batch.targets[0], probabilities.argmax(axis=1)
    expected = metrics.confusion_matrix(*args, sample_weight=weights)
    assert report.confusion_matrix.labels == ("a", "b", "c")
    np.testing.assert_allclose(report.confusion_matrix.counts, expected, rtol=1e-12, strict=True)


def test_roc_curve_is_a_subset_of_the_scikit_learn_curve_with_the_same_area():
    batch, _ = make_classification_batch(2, n_rows=5000)
    batch.margins[0, :3000] += np.linspace(0.0, 0.1, 3000)
    report = make_report("binary", batch)
    expected_curve = metrics.roc_curve(
        batch.targets[0], batch.predictions[0], drop_intermediate=False
    )
    points = list(zip(*report.roc_curve, strict=True))
    assert (points[0], points[-1]) == ((0, 0), (1, 1))
    assert len(points) <= 200
    assert set(points) <= set(zip(*expected_curve[:2], strict=True))
    assert metrics.auc(*report.roc_curve) == pytest.approx(report["roc_auc"], abs=1e-3)


def test_text_columns_are_aligned():
    confusion = ConfusionMatrix.from_weights(np.array([[3000.0, 2.0], [3.0, 5.0]]), ["no", "yes"])
    assert repr(Report({"accuracy": 8 / 13, "f1": 0.5}, confusion)).splitlines() == [
        "accuracy  0.61538",
        "f1        0.50000",
        "",
        "true \\ predicted     no  yes",
        "no                3,000    2",
        "yes                   3    5",
    ]


def test_labels_are_escaped_in_html_and_text():
    report = make_report(
        "binary", make_classification_batch(2)[0], ["<b>R&D</b>", "two\nlines\x1b"]
    )
    document = ElementTree.fromstring(report._repr_html_())
    assert "<b>R&D</b>" in [heading.text for heading in document.iter("th")]
    assert document.find("svg/polyline") is not None
    assert "two\\nlines\\x1b" in repr(report)


def test_only_the_largest_of_many_classes_are_shown():
    lines = repr(ConfusionMatrix.from_weights(np.diag(np.arange(40.0)), None)).splitlines()
    assert lines[0].split()[3:] == [str(label) for label in range(28, 40)]
    assert "12 largest of 40" in lines[-1]
