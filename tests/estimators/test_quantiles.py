"""Several quantiles in one fit."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import dtrees
from dtrees import GradientBoostingRegressor
from tests.boosting.problems import has_same_trees, make_discrete_data

QUANTILES = [0.1, 0.5, 0.9]
X, Y = make_discrete_data(600)
WEIGHTS = np.random.default_rng(0).integers(0, 4, len(Y))


def make_model(**parameters):
    defaults = {"loss": "quantile", "quantile": QUANTILES, "n_estimators": 4, "n_jobs": 1}
    return GradientBoostingRegressor(**defaults | parameters)


@pytest.fixture(scope="module")
def model():
    return make_model(n_estimators=8, learning_rate=1.0).fit(X, Y)


def test_leaf_values_are_the_weighted_quantiles_of_their_rows():
    model = make_model(n_estimators=1, learning_rate=1, max_depth=2, quantile=[0.25, 0.5, 0.875])
    model.set_params(multi_strategy="one_output_per_tree")
    margins = model.fit(X, Y, WEIGHTS).predict_margin(X)
    for quantile, leaves, values in zip(model.quantile, model.apply(X).T, margins.T, strict=True):
        assert len(set(leaves)) == 4
        for is_in_leaf in leaves == np.unique(leaves)[:, np.newaxis]:
            expected = np.quantile(
                Y[is_in_leaf], quantile, weights=WEIGHTS[is_in_leaf], method="inverted_cdf"
            )
            np.testing.assert_allclose(values[is_in_leaf], expected, atol=1e-6)


def test_margins_equal_those_of_separate_fits():
    quantiles = [0.25, 0.5, 0.75]  # Their gradients are quantized without rounding.
    expected = [make_model(quantile=quantile).fit(X, Y).predict(X) for quantile in quantiles]
    margins = (
        make_model(quantile=quantiles, multi_strategy="one_output_per_tree")
        .fit(X, Y)
        .predict_margin(X)
    )
    np.testing.assert_array_equal(margins.T, expected)


def test_predictions_do_not_cross_where_margins_do(model):
    rows = make_discrete_data(600, seed=1)[0]
    margins = model.predict_margin(rows)
    assert (np.diff(margins) < 0).any()
    assert model.predict(rows).tolist() == list(map(sorted, margins.tolist()))
    stages = list(model.staged_predict(rows))
    assert len(stages) == 8
    assert (np.diff(stages) >= 0).all()
    np.testing.assert_allclose(stages[-1], model.predict(rows), atol=1e-12)


def test_metrics_match_scikit_learn(model):
    predictions = model.predict(X)
    pinball_losses = [
        metrics.mean_pinball_loss(Y, column, alpha=quantile, sample_weight=WEIGHTS)
        for quantile, column in zip(QUANTILES, predictions.T, strict=True)
    ]
    is_covered = (predictions[:, 0] <= Y) & (predictions[:, 2] >= Y)
    report = model.evaluate(X, Y, WEIGHTS)
    assert report["pinball_loss"] == pytest.approx(np.mean(pinball_losses))
    assert report["coverage"] == pytest.approx(np.average(is_covered, weights=WEIGHTS))
    expected_r2 = metrics.r2_score(Y, predictions[:, 1], sample_weight=WEIGHTS)
    assert report["r2"] == pytest.approx(expected_r2)
    report = model.evaluate(X, Y, WEIGHTS, metrics="pinball_loss@0.9")
    assert report["pinball_loss@0.9"] == pytest.approx(pinball_losses[2])
    assert model.score(X, Y, WEIGHTS) == pytest.approx(-np.mean(pinball_losses))
    for bound in (predictions[:, 0], predictions[:, 2]):
        assert model.evaluate(X, bound)["coverage"] == 1


def test_metrics_of_an_absent_quantile_are_rejected():
    model = make_model(quantile=[0.1, 0.9]).fit(X, Y)
    assert list(model.evaluate(X, Y)) == ["pinball_loss", "coverage"]
    for name in ("rmse", "pinball_loss@0.3"):
        with pytest.raises(ValueError, match=r"not in quantile=\[0.1, 0.9\]"):
            model.evaluate(X, Y, metrics=name)
    with pytest.raises(ValueError, match="neither a loss nor a score"):
        model.permutation_importances(X, Y, metric="coverage")


def test_list_of_one_quantile_predicts_one_column():
    model = make_model(quantile=[0.9]).fit(X, Y)
    expected = make_model(quantile=0.9).fit(X, Y).predict(X)
    np.testing.assert_array_equal(model.predict(X), expected[:, np.newaxis], strict=True)
    assert list(model.evaluate(X, Y)) == ["pinball_loss"]


@pytest.mark.parametrize("eval_metric", ["coverage", ["pinball_loss", "coverage"]])
def test_early_stopping_follows_the_pinball_loss_instead_of_coverage(eval_metric):
    model = make_model(
        n_estimators=30, learning_rate=0.5, early_stopping_rounds=2, eval_metric=eval_metric
    )
    model.fit(X[:400], Y[:400], eval_set=(X[400:], Y[400:]))
    history, best_index = model.evals_result_["validation_0"], model.best_iteration_ - 1
    assert 0 < best_index == np.argmin(history["pinball_loss"])
    assert history["coverage"][best_index] == model.evaluate(X[400:], Y[400:])["coverage"]


def test_base_margin_shifts_the_quantiles():
    targets, offsets = np.round(Y * 8) / 8, np.arange(len(Y)) % 7.0
    base_margin = np.column_stack([offsets] * 3)
    model = make_model().fit(X, targets + offsets, base_margin=base_margin)
    expected = make_model().fit(X, targets).predict(X) + base_margin
    np.testing.assert_allclose(model.predict(X, base_margin=base_margin), expected, atol=1e-5)


def test_saved_model_continues_like_one_fit(tmp_path):
    expected = make_model().fit(X, Y)
    make_model(n_estimators=2, quantile=np.array(QUANTILES)).fit(X, Y).save(tmp_path / "model")
    model = dtrees.load(tmp_path / "model").set_params(warm_start=True, n_estimators=4)
    assert has_same_trees(model.fit(X, Y), expected)
    assert has_same_trees(GradientBoostingRegressor(**model.params_).fit(X, Y), expected)
    with pytest.raises(ValueError, match="a list of 3 quantiles"):
        model.set_params(quantile=[0.1, 0.9]).fit(X, Y)


def test_checkpoint_resumes_to_the_same_model(tmp_path):
    path = tmp_path / "checkpoint"
    make_model(callbacks=[lambda progress: progress.round == 2]).fit(X, Y, checkpoint=path)
    assert has_same_trees(make_model().fit(X, Y, checkpoint=path), make_model().fit(X, Y))


def test_output_columns_are_named_by_quantile(tmp_path):
    model = make_model(quantile=np.linspace(0.1, 0.4, 4)).fit(X, Y)
    model.predict_to(X, tmp_path / "scores.parquet")
    scores = pd.read_parquet(tmp_path / "scores.parquet")
    assert list(scores) == [f"prediction_0.{digit}" for digit in range(1, 5)]
    np.testing.assert_array_equal(scores, model.predict(X))


@pytest.mark.parametrize("quantile", [[0.9, 0.1], [0.5, 0.5], [0.5, 1], [], [[0.1, 0.9]], {0.5}])
def test_invalid_quantile_lists_are_rejected(quantile):
    with pytest.raises(ValueError, match="strictly increasing"):
        make_model(quantile=quantile).fit(X, Y)


def test_quantile_list_requires_a_single_target_and_the_quantile_loss():
    with pytest.raises(ValueError, match="requires a single target, but y has 3 columns"):
        make_model().fit(X, np.column_stack([Y] * 3))
    with pytest.raises(ValueError, match="Set loss='quantile'"):
        make_model(loss="squared_error", quantile=np.array(QUANTILES)).fit(X, Y)
