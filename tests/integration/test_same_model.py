"""A distributed fit produces the same model as a local fit, for any partitioning of the rows."""

import os

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, get_task_stream
from distributed.diagnostics.task_stream import rectangles
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

import dtrees
from tests.integration import fits
from tests.integration.fits import (
    EVAL_ROWS,
    PARTITIONS,
    ROWS,
    make_classifier,
    serialize_model,
    split_rows,
)

NUMERIC_COLUMNS = ["size", "age", "visits"]


def to_dask_frame(partitions):
    return dd.from_map(
        lambda index: partitions[index], range(len(partitions)), meta=partitions[-1][:0]
    )


def test_model_is_independent_of_input_type_and_worker_count(cluster, files, tmp_path):
    client = cluster.client
    inputs = {"frame": ROWS, "files": files, "Dask frame": PARTITIONS}
    for n_shards in (1, 7):
        root = tmp_path / str(n_shards)
        inputs[f"{n_shards} shards"] = dtrees.ingest(files, root, n_shards=n_shards, client=client)
    # Repeat the rows, so that there are enough blocks for all workers.
    X = np.tile(ROWS[NUMERIC_COLUMNS].to_numpy(), (10, 1))
    y = np.tile(ROWS["label"] == "yes", 10)
    arrays = [(X, y), (da.from_array(X, (7000, 2)), da.from_array(y, 9000))]
    expected_array_bytes = serialize_model(make_classifier().fit(X, y, eval_set=(X[:500], y[:500])))
    for n_workers in (3, 2, 1):
        cluster.resize(n_workers)
        for name, training_input in inputs.items():
            assert fits.fit_model(training_input, client) == fits.get_expected_model(), (
                name,
                n_workers,
            )
        for pair in arrays:
            model = make_classifier().fit(*pair, eval_set=(X[:500], y[:500]), client=client)
            assert serialize_model(model) == expected_array_bytes


def test_model_is_independent_of_thread_count_memory_budget_and_recursive_halving(cluster):
    cluster.resize(4)
    with dask.config.set({"dtrees.merge-above": 0}):
        model_bytes = fits.fit_model(PARTITIONS, cluster.client, n_jobs=2, memory_budget="68MB")
    assert model_bytes == fits.get_expected_model()


def test_classes_and_missing_values_may_be_absent_from_partitions(cluster):
    rows = ROWS.assign(label=ROWS["label"].where(ROWS["visits"] < 7, "rare"))
    rows = rows.sort_values(["label", "age"], ignore_index=True)
    model = make_classifier().fit(dd.from_pandas(rows, 6), "label", client=cluster.client)
    assert list(model.classes_) == ["no", "rare", "yes"]
    assert serialize_model(model) == serialize_model(make_classifier().fit(rows, "label"))


def test_validation_split_of_duplicate_rows_across_workers_matches_a_local_fit(cluster):
    rows = pd.concat([ROWS[:600]] * 3, ignore_index=True)
    model = make_classifier(n_estimators=None, learning_rate=0.5, early_stopping_rounds=3)
    expected = serialize_model(model.fit(rows, "label"))
    for X in (rows, dd.from_pandas(rows, 5)):
        assert serialize_model(model.fit(X, "label", client=cluster.client)) == expected


def test_empty_partitions_and_idle_workers_have_no_effect(cluster, tmp_path):
    partitions = [ROWS[:0], ROWS, ROWS[:0]]
    for rows in (to_dask_frame(partitions), fits.write_files(partitions, tmp_path / "files")):
        assert fits.fit_model(rows, cluster.client) == fits.get_expected_model()


def test_partitions_may_have_different_categories(cluster):
    rows = ROWS.sort_values("town", ignore_index=True)
    partitions = [partition.astype({"town": "category"}) for partition in split_rows(rows)]
    dask_frame = to_dask_frame(partitions).clear_divisions()
    dask_frame["town"] = dask_frame["town"].cat.as_unknown()
    assert fits.fit_model(dask_frame, cluster.client) == fits.fit_model(rows, None)


def test_features_and_target_may_be_partitioned_differently(cluster):
    X, y = ROWS.drop(columns="label"), ROWS["label"]
    model = make_classifier().fit(dd.from_pandas(X, 4), dd.from_pandas(y, 7), client=cluster.client)
    assert serialize_model(model) == serialize_model(make_classifier().fit(X, y))


def test_early_stopping_uses_the_auc_of_all_rows(cluster):
    # After sorting, most partitions contain one class, so a per-partition AUC is undefined.
    eval_rows = EVAL_ROWS.sort_values("label", ignore_index=True)
    options = {"n_estimators": 200, "learning_rate": 1.0, "early_stopping_rounds": 2}
    model = make_classifier(**options, eval_metric="auc").fit(
        PARTITIONS, "label", eval_set=(dd.from_pandas(eval_rows, 6), "label"), client=cluster.client
    )
    history = model.evals_result_["validation_0"]["auc"]
    assert len(history) == model.best_iteration_ + 2 < 200
    auc = roc_auc_score(eval_rows["label"], model.predict_proba(eval_rows)[:, 1])
    assert max(history) == pytest.approx(auc, abs=1e-3)
    expected = fits.fit_model(ROWS, None, eval_rows=eval_rows, eval_metric="auc", **options)
    assert serialize_model(model) == expected


@pytest.mark.parametrize(
    "parameters",
    [
        {"loss": "absolute_error", "grow_policy": "leafwise"},
        {"loss": "quantile", "quantile": 0.9, "grow_policy": "symmetric"},
        {"loss": "huber", "sampling_method": "gradient_based"},
    ],
    ids=lambda parameters: parameters["loss"],
)
def test_base_scores_and_quantile_leaves_use_all_rows(cluster, parameters):
    rows = ROWS.sort_values("size", ignore_index=True).assign(weight=ROWS["visits"] / 7)

    def fit_regressor(X, client):
        model = dtrees.GradientBoostingRegressor(**fits.PARAMETERS | parameters)
        return serialize_model(model.fit(X, "size", "weight", client=client))

    assert fit_regressor(dd.from_pandas(rows, 6), cluster.client) == fit_regressor(rows, None)


@pytest.mark.parametrize(
    ("estimator", "y", "expected_columns"),
    [
        (
            dtrees.GradientBoostingRegressor(loss="quantile", quantile=[0.1, 0.9]),
            "size",
            [0.1, 0.9],
        ),
        (dtrees.GradientBoostingClassifier(), ["is_old", "is_yes"], ["is_old", "is_yes"]),
        (dtrees.GradientBoostingRegressor(loss="log_loss"), ["rate", "is_old"], [0, 1]),
    ],
    ids=["quantiles", "multilabel", "soft labels"],
)
def test_multi_output_models_and_metrics_match_a_local_fit(cluster, estimator, y, expected_columns):
    rows = ROWS.assign(
        is_old=ROWS["age"] > 0, is_yes=ROWS["label"] == "yes", rate=1 / (1 + ROWS["visits"])
    )
    partitions, client = dd.from_pandas(rows, 3), cluster.client
    estimator.set_params(**fits.PARAMETERS | {"n_estimators": 2})
    expected, model = clone(estimator).fit(rows, y), clone(estimator)
    assert serialize_model(model.fit(partitions, y, client=client)) == serialize_model(expected)
    assert model.evaluate(partitions, y, client=client) == expected.evaluate(rows, y)
    assert list(model.predict(partitions).columns) == expected_columns


def test_queries_may_span_partitions(cluster):
    def fit_ranker(X, client):
        model = dtrees.GradientBoostingRanker(**fits.PARAMETERS)
        return serialize_model(model.fit(X, "visits", group="town", client=client))

    assert fit_ranker(PARTITIONS, cluster.client) == fit_ranker(ROWS, None)


def test_adjacent_large_integers_and_timestamps_remain_distinct(cluster):
    y = np.arange(600) // 300
    for column in (2**62 + y, pd.to_datetime(2**60 + y)):
        rows = pd.DataFrame({"x": column, "label": y})
        model = make_classifier(subsample=1.0)
        model.fit(dd.from_pandas(rows, 6), "label", client=cluster.client)
        assert list(model.predict(rows)) == list(y)


def test_automatic_round_count_matches_a_local_fit(cluster, files):
    model = dtrees.GradientBoostingClassifier(learning_rate=0.5)
    # A fit on files uses the default client.
    with Client(cluster.address), get_task_stream() as stream:
        model_bytes = serialize_model(model.fit(files, "label"))
    assert model_bytes == serialize_model(model.fit(ROWS, "label"))
    assert set(rectangles(stream.data)["name"]) == {"dtrees-ingest"}


def test_distributed_warm_start_matches_a_local_fit(cluster):
    def fit_twice(X, client):
        model = make_classifier(n_estimators=3, warm_start=True).fit(X, "label", client=client)
        return model.set_params(n_estimators=fits.N_ROUNDS).fit(X, "label", client=client)

    model = fit_twice(PARTITIONS, cluster.client)
    assert model.n_estimators_ == fits.N_ROUNDS
    assert serialize_model(model) == serialize_model(fit_twice(ROWS, None))


def test_callbacks_run_on_the_client_after_each_round_and_can_stop_the_fit(cluster):
    def fit_with_callbacks(X, client):
        reports = []
        callbacks = [reports.append, lambda progress: progress.round == 3]
        return fits.fit_model(X, client, callbacks=callbacks), reports

    model_bytes, reports = fit_with_callbacks(PARTITIONS, cluster.client)
    assert [progress.round for progress in reports] == [1, 2, 3]
    assert (model_bytes, reports) == fit_with_callbacks(ROWS, None)


def test_custom_loss_is_never_unpickled_on_the_scheduler(cluster):
    scheduler_pid = cluster.scheduler.pid

    class LogisticLoss:
        def __init__(self):
            self.forbidden_pid = scheduler_pid

        def __setstate__(self, state):
            assert os.getpid() != state["forbidden_pid"]

        def __call__(self, y, margins):
            probability = 0.5 + margins / (2 + 2 * np.abs(margins))
            return probability - y, probability * (1 - probability)

    model_bytes = fits.fit_model(PARTITIONS, cluster.client, loss=LogisticLoss())
    assert model_bytes == fits.fit_model(ROWS, None, loss=LogisticLoss())


def test_other_fits_and_tasks_run_concurrently_with_a_fit(cluster, barrier):
    blocked_fit = fits.start_fit(
        PARTITIONS, cluster.client, callbacks=fits.call_after_round(2, barrier.wait)
    )
    barrier.wait_for_arrivals(1)
    with Client(cluster.address, set_as_default=False) as other_client:
        futures = [
            fits.start_fit(PARTITIONS, client)
            for client in (cluster.client, other_client, other_client)
        ]
        assert other_client.submit(sum, [1, 2]).result() == 3
        assert [future.result() for future in futures] == [fits.get_expected_model()] * 3
    barrier.release()
    assert blocked_fit.result() == fits.get_expected_model()


def test_target_statistics_with_groups_and_base_margins_match_a_local_fit(cluster):
    def fit_model(X, client):
        options = {"group": "visits", "base_margin": "size", "client": client}
        return fits.serialize_model(fits.make_classifier().fit(X, "label", **options))

    assert fit_model(fits.PARTITIONS, cluster.client) == fit_model(fits.ROWS, None)


def test_drift_report_is_independent_of_partitions_and_workers(cluster):
    model = make_classifier(n_estimators=1).fit(EVAL_ROWS, "label", "visits")
    report = model.check_drift(PARTITIONS, client=cluster.client)
    assert report.n_rows == np.count_nonzero(ROWS["visits"])
    assert report.to_arrow() == model.check_drift(ROWS).to_arrow()
