"""Ranking on worker processes, each of which stores its temporary blocks locally."""

import dask
import dask.dataframe as dd
import pytest

import dtrees
from dtrees.data.group_shuffle import RangeShuffle
from tests.cluster.harness import shared_cluster
from tests.data.ranking_data import (
    EVAL_ROWS,
    ROWS,
    compute_reference_ndcg,
    fit_ranker,
    get_reference_model,
    serialize_model,
)
from tests.integration.fits import call_after_round

__all__ = ["shared_cluster"]


@pytest.fixture
def cluster(shared_cluster):
    get_reference_model()  # Compiles the kernels, which could otherwise cause worker timeouts.
    shared_cluster.resize(2)
    return shared_cluster


def test_distributed_fit_matches_a_local_fit(cluster):
    model = fit_ranker(dd.from_pandas(ROWS, 6), client=cluster.client)
    assert serialize_model(model) == serialize_model(get_reference_model())


def test_distributed_ndcg_matches_scikit_learn(cluster):
    model, X = get_reference_model(), dd.from_pandas(EVAL_ROWS, 5)
    report = model.evaluate(X, "label", group="qid", client=cluster.client)
    for name, k in {"ndcg": None, "ndcg@5": 5}.items():
        expected = compute_reference_ndcg(EVAL_ROWS, model.predict(EVAL_ROWS), k)
        assert report[name] == pytest.approx(expected, abs=1e-9)


def test_distributed_fit_on_a_dataset_matches_a_local_fit(cluster, tmp_path):
    data = dtrees.ingest(ROWS, tmp_path / "data", n_shards=4)
    model = fit_ranker(data, client=cluster.client)
    assert serialize_model(model) == serialize_model(get_reference_model())


def test_worker_loss_during_training_does_not_change_the_model(cluster):
    callbacks = call_after_round(2, lambda: cluster.kill(next(iter(cluster.workers))))
    model = fit_ranker(dd.from_pandas(ROWS, 6), client=cluster.client, callbacks=callbacks)
    assert len(cluster.workers) == 1
    assert model.ensemble_.trees == get_reference_model().ensemble_.trees
    assert model.evals_result_ == get_reference_model().evals_result_


def test_worker_loss_during_the_shuffle_does_not_change_the_model(cluster, monkeypatch):
    original_merge_shards, killed_workers = RangeShuffle._merge_shards, []

    def kill_worker_and_merge(shuffle, shuffle_task, shard_groups):
        if not killed_workers:
            killed_workers.append(shard_groups[0][0].worker)
            cluster.kill(killed_workers[0])
        return original_merge_shards(shuffle, shuffle_task, shard_groups)

    monkeypatch.setattr(RangeShuffle, "_merge_shards", kill_worker_and_merge)
    with dask.config.set({"dtrees.worker-silence": "1s"}):
        model = fit_ranker(dd.from_pandas(ROWS, 6), client=cluster.client)
    assert killed_workers
    assert serialize_model(model) == serialize_model(get_reference_model())
