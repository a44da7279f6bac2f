"""Workers that die, become unresponsive, leave or join, in every phase of a fit."""

import dask
import pytest

import dtrees
from dtrees_cluster.errors import NoWorkersError
from tests.cluster.harness import wait_until
from tests.integration import fits, probes
from tests.integration.fits import PARTITIONS, ROWS, call_after_round


def start_blocked_fit(cluster, barrier, phase, **options):
    """Start a fit. Return its future and the address of a worker that is blocked in `phase`."""
    cluster.client.run(probes.block_at_phase, barrier, phase)
    future = fits.start_fit(PARTITIONS, cluster.client, **options)
    wait_until(lambda: barrier.list_arrivals() or (future.done() and future.result()))
    return future, cluster.get_address(barrier.wait_for_arrivals(1)[0])


@pytest.mark.parametrize("phase", probes.PHASES)
@pytest.mark.parametrize("failure_mode", ["kill", "restart", "retire"])
def test_fit_recovers_from_the_loss_of_a_worker(cluster, barrier, failure_mode, phase):
    future, failed_worker = start_blocked_fit(cluster, barrier, phase)
    getattr(cluster, failure_mode)(failed_worker)
    barrier.release()
    assert future.result() == fits.get_expected_model()


@pytest.mark.parametrize("phase", ["round", "leaf sums"])
def test_sampled_fit_recovers_from_the_loss_and_arrival_of_workers(cluster, barrier, phase):
    expected = fits.fit_model(ROWS, None, split_sample_size=500)
    future, failed_worker = start_blocked_fit(cluster, barrier, phase, split_sample_size=500)
    cluster.kill(failed_worker)
    (new_worker,) = cluster.add_workers(prepare=probes.track_contexts)
    wait_until(lambda: cluster.client.run(probes.count_blocks_per_context)[new_worker])
    barrier.release()
    assert future.result() == expected


def test_fit_with_vector_leaves_recovers_from_the_loss_of_a_worker(cluster, barrier):
    def add_classes(rows):
        return rows.assign(label=rows["label"] + (rows["visits"] % 2).astype(str))

    options = {"multi_strategy": "multi_output_tree", "eval_rows": add_classes(fits.EVAL_ROWS)}
    expected = fits.fit_model(add_classes(ROWS), None, **options)
    cluster.client.run(probes.block_at_phase, barrier, "leaf sums")
    future = fits.start_fit(add_classes(PARTITIONS), cluster.client, **options)
    cluster.kill(cluster.get_address(barrier.wait_for_arrivals(1)[0]))
    barrier.release()
    assert future.result() == expected


@pytest.mark.parametrize("phase", probes.PHASES)
@pytest.mark.usefixtures("short_timeout")
def test_fit_continues_without_an_unresponsive_worker(cluster, barrier, phase):
    callbacks = call_after_round(fits.N_ROUNDS - 1, lambda: cluster.resume(failed_worker))
    future, failed_worker = start_blocked_fit(cluster, barrier, phase, callbacks=callbacks)
    cluster.suspend(failed_worker)
    barrier.release()
    assert future.result() == fits.get_expected_model()
    probes.wait_until_freed(cluster.client)


@pytest.mark.parametrize("phase", probes.PHASES)
def test_new_worker_is_assigned_blocks(cluster, barrier, phase):
    def count_new_worker_blocks():
        return cluster.client.run(probes.count_blocks_per_context)[new_worker]

    block_counts = []
    cluster.resize(2)
    count_at_end = call_after_round(
        fits.N_ROUNDS, lambda: block_counts.extend(count_new_worker_blocks())
    )
    # Otherwise a fast fit could end before a worker that joined during ingest is ready.
    wait_for_new_worker = (
        call_after_round(1, lambda: wait_until(count_new_worker_blocks))
        if phase == "ingest"
        else []
    )
    future, _ = start_blocked_fit(
        cluster, barrier, phase, callbacks=[*wait_for_new_worker, *count_at_end]
    )
    (new_worker,) = cluster.add_workers(prepare=probes.track_contexts)
    if phase != "ingest":  # Contexts are created only after ingest.
        wait_until(count_new_worker_blocks)
    barrier.release()
    assert future.result() == fits.get_expected_model()
    assert block_counts[0] > 0


@pytest.mark.parametrize("input_type", ["frame", "files", "dataset"])
def test_fit_recovers_from_the_replacement_of_all_workers(cluster, files, tmp_path, input_type):
    def replace_workers():
        cluster.resize(0)
        cluster.add_workers()

    X = {"frame": ROWS, "files": files}.get(input_type)
    X = dtrees.ingest(ROWS, tmp_path / "data", n_shards=7) if X is None else X
    cluster.resize(1)
    callbacks = call_after_round(3, replace_workers)
    assert fits.fit_model(X, cluster.client, callbacks=callbacks) == fits.get_expected_model()


def test_fit_with_automatic_round_count_recovers_from_worker_loss(cluster):
    def fit_model(X, client, callbacks=None):
        model = dtrees.GradientBoostingClassifier(learning_rate=0.5, callbacks=callbacks)
        return fits.serialize_model(model.fit(X, "label", client=client))

    callbacks = call_after_round(3, lambda: cluster.kill(next(iter(cluster.workers))))
    assert fit_model(PARTITIONS, cluster.client, callbacks) == fit_model(ROWS, None)


@pytest.mark.usefixtures("short_timeout")
def test_worker_that_is_unresponsive_at_the_start_is_excluded(cluster):
    failed_worker = next(iter(cluster.workers))
    cluster.suspend(failed_worker)
    callbacks = call_after_round(1, lambda: cluster.resume(failed_worker))
    assert fits.fit_model(ROWS, cluster.client, callbacks=callbacks) == fits.get_expected_model()


@pytest.mark.parametrize("phase", ["ingest", "round"])
@pytest.mark.usefixtures("short_timeout")
def test_new_worker_completes_the_fit_when_all_others_are_unresponsive(cluster, barrier, phase):
    cluster.resize(1)
    callbacks = call_after_round(fits.N_ROUNDS, lambda: cluster.resume(failed_worker))
    future, failed_worker = start_blocked_fit(cluster, barrier, phase, callbacks=callbacks)
    cluster.suspend(failed_worker)
    barrier.release()
    cluster.add_workers()
    assert future.result() == fits.get_expected_model()


@pytest.mark.parametrize("phase", ["ingest", "round"])
@pytest.mark.usefixtures("short_timeout")
def test_fit_times_out_when_all_workers_are_unresponsive(cluster, barrier, phase):
    cluster.resize(1)
    with dask.config.set({"dtrees.wait-for-workers": "2s"}):
        future, failed_worker = start_blocked_fit(cluster, barrier, phase)
        cluster.suspend(failed_worker)
        with pytest.raises(NoWorkersError, match=r"2 s.*dtrees\.wait-for-workers"):
            future.result()
    barrier.release()
    cluster.resume(failed_worker)
    probes.wait_until_freed(cluster.client)
