"""Multi-label classification, and soft labels."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit
from sklearn import metrics

import dtrees
from dtrees import GradientBoostingClassifier, GradientBoostingRegressor
from tests.boosting.problems import has_same_trees, make_discrete_data

X, SIGNAL = make_discrete_data(600)
Y = np.column_stack([SIGNAL > 0, SIGNAL + X[:, 3] > 7, SIGNAL < -1.5]).astype(int)
LABELS = pd.DataFrame(Y.astype(bool), columns=["news", "sport", "art"])
PROBABILITIES = expit(SIGNAL)
WEIGHTS = np.random.default_rng(0).integers(0, 4, len(Y))
PARAMETERS = {"n_estimators": 4, "learning_rate": 0.5, "max_depth": 3, "n_jobs": 1}


def make_classifier(**parameters):
    return GradientBoostingClassifier(**PARAMETERS | parameters)


def make_regressor(**parameters):
    return GradientBoostingRegressor(loss="log_loss", **PARAMETERS | parameters)


def test_probabilities_match_one_binary_classifier_per_label():
    model = make_classifier().fit(X, Y, WEIGHTS)
    expected = np.column_stack(
        [make_classifier().fit(X, y, WEIGHTS).predict_proba(X)[:, 1] for y in Y.T]
    )
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-5)
    np.testing.assert_array_equal(model.predict(X), (expected > 0.5).astype(int), strict=True)
    np.testing.assert_allclose(list(model.staged_predict_proba(X))[-1], expected, atol=1e-5)


@pytest.mark.parametrize("n_labels", [2, 3])
def test_metrics_match_scikit_learn(n_labels):
    targets, options = Y[:, :n_labels], {"sample_weight": WEIGHTS}
    model = make_classifier().fit(X, targets)
    predictions, probabilities = model.predict(X), model.predict_proba(X)

    def average_over_labels(metric, outputs):
        return np.mean(
            [metric(*pair, **options) for pair in zip(targets.T, outputs.T, strict=True)]
        )

    expected = {
        "log_loss": average_over_labels(metrics.log_loss, probabilities),
        "accuracy": average_over_labels(metrics.accuracy_score, predictions),
        "balanced_accuracy": average_over_labels(metrics.balanced_accuracy_score, predictions),
        "error_rate": metrics.hamming_loss(targets, predictions, **options),
        "subset_accuracy": metrics.accuracy_score(targets, predictions, **options),
        "roc_auc": metrics.roc_auc_score(targets, probabilities, **options),
        "average_precision": metrics.average_precision_score(targets, probabilities, **options),
    }
    for average in ("macro", "micro", "weighted"):
        scores = metrics.precision_recall_fscore_support(
            targets, predictions, average=average, zero_division=0, **options
        )
        names = [f"{name}_{average}" for name in ("precision", "recall", "f1")]
        expected |= zip(names, scores[:3], strict=True)
    report = model.evaluate(X, targets, WEIGHTS, metrics=list(expected))
    assert report.to_dict() == pytest.approx(expected)
    assert model.score(X, targets, WEIGHTS) == pytest.approx(expected["subset_accuracy"])


def test_default_fit_encodes_categories_for_each_label_and_accepts_a_constant_label():
    shops = np.random.default_rng(0).integers(0, 40, 1000)
    frame = pd.DataFrame({"shop": [f"shop {shop}" for shop in shops]})
    targets = np.column_stack([shops % 2 == 0, shops % 3 == 0, shops < 0])
    model = GradientBoostingClassifier(learning_rate=1, n_jobs=1)
    model.fit(frame, targets)
    assert list(model.evals_result_["validation_0"]) == ["log_loss"]
    np.testing.assert_array_equal(model.predict(frame), targets, strict=True)


def test_saved_model_keeps_label_names_and_continues_like_one_fit(tmp_path):
    make_classifier(n_estimators=2).fit(X, LABELS).save(tmp_path / "model")
    model = dtrees.load(tmp_path / "model").set_params(warm_start=True, n_estimators=4)
    assert has_same_trees(model.fit(X, Y), make_classifier().fit(X, Y))
    model.predict_to(X, tmp_path / "scores.parquet")
    scores = pd.read_parquet(tmp_path / "scores.parquet")
    assert list(scores) == [f"{kind}_{name}" for kind in ("prediction", "proba") for name in LABELS]
    np.testing.assert_array_equal(scores.iloc[:, :3], model.predict_proba(X) > 0.5, strict=True)
    np.testing.assert_array_equal(scores.iloc[:, 3:], model.predict_proba(X))
    for method in (model.fit, model.evaluate):
        with pytest.raises(ValueError, match="Pass the columns in that order"):
            method(X, LABELS.iloc[:, ::-1])
        with pytest.raises(ValueError, match=r"y has 1 columns.*expects 3"):
            method(X, Y[:, 0])
        with pytest.raises(ValueError, match=r"contains 2\.0.*multi-label"):
            method(X, 2 * Y)


def test_partial_dependence_covers_both_of_two_labels():
    model = make_classifier().fit(X[:, :1], LABELS[["news", "art"]])
    dependence = model.partial_dependence(X[:, :1], 0)
    assert dependence.output_names == ["news", "art"]
    expected = model.predict_proba(np.reshape(dependence.grids[0], (-1, 1)))
    np.testing.assert_allclose(dependence.average, expected)


def test_custom_loss_receives_the_indicator_matrix():
    def compute_derivatives(y, margins):
        return expit(margins) - y, expit(margins) * expit(-margins)

    probabilities = make_classifier(loss=compute_derivatives).fit(X, Y).predict_proba(X)
    expected = make_classifier().fit(X, Y).predict_proba(X)
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("parameters", "targets", "message"),
    [
        ({}, Y * [1, 2, 1], r"Column 1 \(zero-based\) of y contains 2.0.*one classifier per"),
        ({}, LABELS.astype(str), "has the type string.*multi-label"),
        ({}, Y / 2, r"GradientBoostingRegressor\(loss='log_loss'\)"),
        ({}, PROBABILITIES, r"continuous.*GradientBoostingRegressor\(loss='log_loss'\)"),
        ({"loss": "hinge"}, Y, "loss='hinge' does not support a multi-label y"),
        ({"class_weight": "balanced"}, Y, "class_weight='balanced' does not apply"),
        ({"eval_metric": "f1"}, Y, "Did you mean 'f1_macro'"),
    ],
)
def test_invalid_targets_and_inapplicable_options_are_rejected(parameters, targets, message):
    with pytest.raises(ValueError, match=message):
        make_classifier(**parameters).fit(X, targets)


def test_evaluation_set_must_have_the_same_number_of_labels():
    with pytest.raises(ValueError, match="y has 3 columns, but y of evaluation set 0 has 1"):
        make_classifier().fit(X, Y, eval_set=(X, Y[:, 0]))


def test_soft_label_leaves_are_newton_steps_from_the_mean():
    targets = np.array([[0.1, 1.0], [0.3, 0.5], [0.6, 0.25], [1.0, 0.0]])
    model = make_regressor(n_estimators=1, learning_rate=1, min_child_weight=0)
    model.fit([[0], [0], [1], [1]], targets)
    means, leaf_sums = targets.mean(axis=0), targets.reshape(2, 2, 2).sum(axis=1)
    steps = (leaf_sums - 2 * means) / (2 * means * (1 - means) + 1)
    np.testing.assert_allclose(model.predict([[0], [1]]), expit(logit(means) + steps), atol=1e-6)


def test_soft_labels_are_equivalent_to_weighted_hard_labels():
    penalties = {"reg_lambda": 1, "min_child_weight": 1}
    rows, labels = np.vstack([X, X]), np.repeat([0, 1], len(X))
    weights = np.concatenate([1 - PROBABILITIES, PROBABILITIES])
    expected = make_classifier(**penalties).fit(rows, labels, weights).predict_proba(rows)[:, 1]
    model = make_regressor(**penalties).fit(X, PROBABILITIES)
    np.testing.assert_allclose(model.predict(rows), expected, atol=1e-5)
    expected_loss = metrics.log_loss(labels, expected, sample_weight=weights)
    assert model.evaluate(X, PROBABILITIES)["log_loss"] == pytest.approx(expected_loss, abs=1e-6)


@pytest.mark.parametrize("offset", [-0.5, 0.5])
def test_soft_labels_outside_the_unit_interval_are_rejected(offset):
    with pytest.raises(ValueError, match="requires targets from 0 to 1"):
        make_regressor().fit(X, PROBABILITIES + offset)
    with pytest.raises(ValueError, match="requires targets from 0 to 1"):
        make_regressor().fit(X, PROBABILITIES).evaluate(X, PROBABILITIES + offset)
