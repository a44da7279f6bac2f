"""An interrupted fit frees its cluster resources, and can be resumed from a checkpoint."""

import contextlib
import json
import os
import signal
import zipfile

import dask
import pytest
from distributed import Client

from dtrees_cluster.errors import SchedulerLostError
from tests.cluster.harness import PROCESS_CONTEXT, Cluster, wait_until
from tests.integration import fits, probes
from tests.integration.fits import N_ROUNDS, PARTITIONS, call_after_round

INTERRUPTED_EXIT_CODE, SCHEDULER_LOST_EXIT_CODE = 2, 3


@pytest.fixture
def cluster(shared_cluster):
    """The module's cluster, with two workers. No worker fails here, so a third adds no coverage."""
    shared_cluster.resize(2)
    shared_cluster.client.run(probes.track_contexts)
    return shared_cluster


def fit_with_new_client(address, checkpoint, client_timeout):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with Client(address) as client, dask.config.set({"dtrees.client-silence": client_timeout}):
        try:
            fits.fit_model(PARTITIONS, client, checkpoint=checkpoint)
        except KeyboardInterrupt:
            probes.wait_until_freed(client)  # While this client is still connected.
            os._exit(INTERRUPTED_EXIT_CODE)
        except SchedulerLostError:
            os._exit(SCHEDULER_LOST_EXIT_CODE)


@contextlib.contextmanager
def start_client_process(cluster, checkpoint, client_timeout="1h"):
    args = (cluster.address, checkpoint, client_timeout)
    client_process = PROCESS_CONTEXT.Process(target=fit_with_new_client, args=args, daemon=True)
    client_process.start()
    try:
        yield client_process
    finally:
        client_process.kill()
        client_process.join()


def count_saved_rounds(checkpoint) -> int:
    if not checkpoint.exists():
        return 0
    (stage,) = json.loads(zipfile.Path(checkpoint, "header.json").read_text())["stages"]
    return len(stage["rounds"])


def resume_fit(client, checkpoint) -> list[int]:
    """Check the resumed model, and return the rounds that the resumed fit ran."""
    reports = []
    model_bytes = fits.fit_model(
        PARTITIONS, client, checkpoint=checkpoint, callbacks=[reports.append]
    )
    assert model_bytes == fits.get_expected_model()
    return [progress.round for progress in reports]


@pytest.mark.parametrize("phase", probes.PHASES)
@pytest.mark.parametrize(
    ("signal_number", "exit_code"),
    [(signal.SIGINT, INTERRUPTED_EXIT_CODE), (signal.SIGKILL, -signal.SIGKILL)],
)
def test_fit_ends_when_its_client_is_interrupted_or_killed(
    cluster, barrier, tmp_path, signal_number, exit_code, phase
):
    checkpoint = tmp_path / "checkpoint"
    cluster.client.run(probes.block_at_phase, barrier, phase)
    with start_client_process(cluster, checkpoint) as client_process:
        barrier.wait_for_arrivals(1)
        if phase in ("round", "evaluation"):
            wait_until(lambda: count_saved_rounds(checkpoint))
        os.kill(client_process.pid, signal_number)
        client_process.join()
    assert client_process.exitcode == exit_code
    probes.wait_until_freed(cluster.client)
    barrier.release()
    n_saved_rounds = count_saved_rounds(checkpoint)
    assert resume_fit(cluster.client, checkpoint) == list(range(n_saved_rounds + 1, N_ROUNDS + 1))
    probes.wait_until_freed(cluster.client)


def test_fit_of_an_unresponsive_client_is_cancelled(cluster, barrier):
    cluster.client.run(probes.block_at_phase, barrier, "round")
    with start_client_process(cluster, None, client_timeout="2s") as client_process:
        barrier.wait_for_arrivals(1)
        os.kill(client_process.pid, signal.SIGSTOP)
        wait_until(lambda: not any(cluster.client.run(probes.list_threads).values()))
        os.kill(client_process.pid, signal.SIGCONT)
        client_process.join()
    assert client_process.exitcode == SCHEDULER_LOST_EXIT_CODE
    probes.wait_until_freed(cluster.client)


def test_exception_in_a_callback_frees_cluster_resources(cluster, tmp_path):
    checkpoint = tmp_path / "checkpoint"
    with pytest.raises(ZeroDivisionError):
        fits.fit_model(
            PARTITIONS,
            cluster.client,
            checkpoint=checkpoint,
            callbacks=call_after_round(5, lambda: 1 / 0),
        )
    probes.wait_until_freed(cluster.client)
    cluster.resize(3)
    assert resume_fit(cluster.client, checkpoint) == [6, 7, 8]


def test_exception_in_a_custom_loss_frees_cluster_resources(cluster):
    with pytest.raises(ZeroDivisionError, match="Raised on worker"):
        fits.fit_model(PARTITIONS, cluster.client, loss=lambda y, margins: 1 / 0)
    probes.wait_until_freed(cluster.client)


@pytest.mark.parametrize("phase", probes.PHASES)
def test_fit_resumes_on_another_cluster_after_its_scheduler_is_killed(
    cluster, barrier, tmp_path, phase
):
    with contextlib.closing(Cluster(1)) as failing_cluster:
        failing_cluster.client.run(probes.block_at_phase, barrier, phase)
        future = fits.start_fit(
            PARTITIONS, failing_cluster.client, checkpoint=tmp_path / "checkpoint"
        )
        barrier.wait_for_arrivals(1)
        failing_cluster.scheduler.kill()
        with pytest.raises(SchedulerLostError, match="checkpoint"):
            future.result()
        barrier.release()
        wait_until(
            lambda: not any(worker.is_alive() for worker in failing_cluster.workers.values())
        )
    first_round = resume_fit(cluster.client, tmp_path / "checkpoint")[0]
    assert first_round == (3 if phase == "round" else 2 if phase == "evaluation" else 1)


@pytest.mark.parametrize("phase", ["ingest", "round"])
def test_unresponsive_scheduler_times_out(cluster, barrier, phase):
    cluster.client.run(probes.block_at_phase, barrier, phase)
    with dask.config.set({"dtrees.scheduler-silence": "2s"}):
        future = fits.start_fit(PARTITIONS, cluster.client)
        barrier.wait_for_arrivals(1)
        os.kill(cluster.scheduler.pid, signal.SIGSTOP)
        try:
            with pytest.raises(SchedulerLostError, match=r"dtrees\.scheduler-silence"):
                future.result(60)
        finally:
            os.kill(cluster.scheduler.pid, signal.SIGCONT)
    barrier.release()
    probes.wait_until_freed(cluster.client)
