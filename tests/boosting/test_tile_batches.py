"""Resident tiles are processed as one batch, which must give the model of the per-tile path."""

import sys

import numpy as np
import pytest
from sklearn.metrics import log_loss

from dtrees import GradientBoostingClassifier, GradientBoostingRegressor
from dtrees.boosting import evaluation
from dtrees.training import context
from dtrees.tree import histogram_plan, symmetric_splitter

RNG = np.random.default_rng(0)
X = RNG.standard_normal((6000, 5))
Y = X[:, 0] * X[:, 1] + RNG.standard_normal(len(X))
WEIGHTS = RNG.lognormal(size=len(X))


def fit_model(monkeypatch, tile_rows, n_jobs, is_classifier=True, **parameters):
    monkeypatch.setattr(histogram_plan, "_MAX_TILE_ROWS", tile_rows)
    estimator_class = GradientBoostingClassifier if is_classifier else GradientBoostingRegressor
    model = estimator_class(n_estimators=6, max_depth=4, n_jobs=n_jobs, **parameters)
    return model.fit(X, Y > 0 if is_classifier else Y, sample_weight=WEIGHTS)


@pytest.mark.parametrize(
    "parameters",
    [
        {"subsample": 1.0},
        {"split_sample_size": 2000, "subsample": 0.8},
        {"is_classifier": False, "loss": "absolute_error"},
    ],
)
def test_batches_on_64_threads_give_the_model_of_single_tiles(monkeypatch, parameters):
    def record_batch(*arguments):
        results.append(try_run_as_batch(*arguments))
        return results[-1]

    results, try_run_as_batch = [], context.try_run_as_batch
    monkeypatch.setattr(context, "try_run_as_batch", record_batch)
    model = fit_model(monkeypatch, 90, 64, **parameters)
    assert np.mean(results) > 0.6
    monkeypatch.setattr(context, "try_run_as_batch", lambda *arguments: False)
    assert model.ensemble_.trees == fit_model(monkeypatch, 1000, 1, **parameters).ensemble_.trees


def test_the_calls_of_a_round_do_not_depend_on_the_number_of_tiles(monkeypatch):
    def count_calls(tile_rows):
        def toggle_counting(progress):
            round_indices.append(len(round_indices))
            is_counting = round_indices[-1] == 4
            sys.setprofile((lambda *event: events.append(event[1])) if is_counting else None)

        round_indices, events = [], []
        fit_model(monkeypatch, tile_rows, 1, subsample=1.0, callbacks=[toggle_counting])
        return events.count("call") + events.count("c_call")

    count_calls(3000)  # Loads the kernels.
    assert count_calls(100) == count_calls(3000) > 0


def test_small_evaluation_tiles_are_summarized_together(monkeypatch):
    def record_group(tiles, names):
        group_sizes.append(len(tiles))
        return concatenate_tiles(tiles, names)

    group_sizes, concatenate_tiles = [], evaluation._concatenate_tiles
    monkeypatch.setattr(evaluation, "_concatenate_tiles", record_group)
    monkeypatch.setattr("dtrees.data.memory_planner.MAX_BLOCK_ROWS", 300)
    model = GradientBoostingClassifier(n_estimators=3, n_jobs=2, eval_metric="log_loss")
    model.fit(X, Y > 0, eval_set=(X[:1800], Y[:1800] > 0))
    expected = log_loss(Y[:1800] > 0, model.predict_proba(X[:1800]))
    assert model.evals_result_["validation_0"]["log_loss"][-1] == pytest.approx(expected)
    assert group_sizes == [3, 3] * 3


def test_symmetric_trees_do_not_depend_on_the_division_of_columns(monkeypatch):
    expected = fit_model(monkeypatch, 6000, 1, grow_policy="symmetric").ensemble_.trees
    monkeypatch.setattr(symmetric_splitter, "_MIN_SCORES_PER_THREAD", 1)
    assert fit_model(monkeypatch, 6000, 4, grow_policy="symmetric").ensemble_.trees == expected
