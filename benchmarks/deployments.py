"""Check fits on managed clusters: `python -m benchmarks.deployments gateway|jobqueue`.

Each check runs twice, and must fail when the fit's placeholder tasks are disabled. All servers
listen on 127.0.0.1. Requires the `deployments` extra.
"""

import argparse
import contextlib
import getpass
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import dask.array as da
import numpy as np
from distributed import Client

import dtrees
from dtrees_cluster.errors import ClusterError

_HOST = "127.0.0.1"
_IDLE_TIMEOUT_SECONDS = 15
_FIT_SECONDS = 3 * _IDLE_TIMEOUT_SECONDS
_N_ROUNDS = 30
_N_PARTITIONS = 6
_MAX_WORKERS = 3
_WAIT_SECONDS = 60

_GATEWAY_CONFIG = """
c.DaskGateway.address = "{host}:{api_port}"
c.Proxy.address = "{host}:{port}"
c.Proxy.api_token = "{password}"
c.SimpleAuthenticator.password = "{password}"
c.DaskGateway.backend_class = "dask_gateway_server.backends.local.UnsafeLocalBackend"
c.UnsafeLocalBackend.clusters_directory = {directory!r}
c.ClusterConfig.idle_timeout = {idle_timeout}
c.ClusterConfig.environment = {environment!r}
c.ClusterConfig.scheduler_cmd = [{python!r}, "-m", "distributed.cli.dask_scheduler"]
c.ClusterConfig.worker_cmd = [
    {python!r}, "-m", "distributed.cli.dask_worker", "--no-nanny", "--host", "{host}"
]
"""

#: Takes whether the fit has placeholder tasks. Returns whether the check passed, and what happened.
type DeploymentCheck = Callable[[bool], tuple[bool, str]]


def fit_and_predict(client: Client | None, on_round: Callable[[], object] = bool) -> np.ndarray:
    """Return a model's predictions. On a cluster, a callback extends the fit to `_FIT_SECONDS`."""

    def handle_round(progress: Any) -> None:
        on_round()
        time.sleep(_FIT_SECONDS / _N_ROUNDS if client else 0)

    X = np.random.default_rng(0).standard_normal((6000, 5))
    y = X[:, 0] * X[:, 1] + X[:, 2]
    rows = da.from_array(X, (len(X) // _N_PARTITIONS, -1)) if client else X
    model = dtrees.GradientBoostingRegressor(n_estimators=_N_ROUNDS, callbacks=[handle_round])
    return model.fit(rows, y, client=client).predict(X)


def disable_placeholder_tasks() -> None:
    from dtrees_cluster.placeholder_tasks import PlaceholderTasks

    PlaceholderTasks.update = lambda *arguments: None


def wait_until(condition: Callable[[], object]) -> bool:
    """Return whether `condition()` becomes true within `_WAIT_SECONDS`."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while not (is_true := bool(condition())) and time.monotonic() < deadline:
        time.sleep(0.5)
    return is_true


def find_free_port() -> int:
    with socket.create_server((_HOST, 0)) as server:
        return server.getsockname()[1]


@contextlib.contextmanager
def start_gateway() -> Iterator[Any]:
    """Start a dask-gateway-server with the local backend, and yield a `Gateway` that uses it."""
    from dask_gateway import BasicAuth, Gateway

    def is_serving() -> bool:
        with contextlib.suppress(Exception):
            return gateway.list_clusters() is not None
        return False

    port, password = find_free_port(), secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as directory:
        config_path = Path(directory, "config.py")
        config_path.write_text(
            _GATEWAY_CONFIG.format(
                host=_HOST,
                port=port,
                api_port=find_free_port(),
                password=password,
                directory=directory,
                idle_timeout=_IDLE_TIMEOUT_SECONDS,
                environment={
                    name: os.environ[name] for name in {"HOME", "NUMBA_CACHE_DIR"} & {*os.environ}
                },
                python=sys.executable,
            )
        )
        command = [sys.executable, "-m", "dask_gateway_server", "-f", config_path]
        with (
            subprocess.Popen([*command, "--log-level=WARN"], cwd=directory) as server,
            Gateway(
                f"http://{_HOST}:{port}", auth=BasicAuth(getpass.getuser(), password)
            ) as gateway,
        ):
            try:
                if not wait_until(is_serving):
                    raise TimeoutError(f"dask-gateway-server did not start in {_WAIT_SECONDS} s.")
                yield gateway
            finally:
                server.terminate()


def check_gateway(has_placeholders: bool) -> tuple[bool, str]:
    """Check that a fit outlasts Gateway's idle timeout, which then shuts the cluster down."""
    expected = fit_and_predict(None)
    with start_gateway() as gateway, gateway.new_cluster() as cluster:
        cluster.scale(1)
        with cluster.get_client(set_as_default=False) as client:
            # A task keeps the cluster busy until its worker has started.
            startup_task = client.submit(int)
            if not has_placeholders:
                client.run_on_scheduler(disable_placeholder_tasks)
            startup_task.result()
            start_time, round_times = time.monotonic(), []
            try:
                predictions = fit_and_predict(client, lambda: round_times.append(time.monotonic()))
            except ClusterError as error:
                return (
                    False,
                    f"{type(error).__name__} after {len(round_times)} of {_N_ROUNDS} rounds",
                )
            n_timeouts = (time.monotonic() - start_time) / _IDLE_TIMEOUT_SECONDS
            is_identical = np.array_equal(predictions, expected)
            has_stopped = wait_until(lambda: not gateway.list_clusters())
    return is_identical and has_stopped, (
        f"the fit lasted {n_timeouts:.1f} idle timeouts; identical to a local fit: {is_identical}; "
        f"stopped when idle afterwards: {has_stopped}"
    )


def check_jobqueue(has_placeholders: bool) -> tuple[bool, str]:
    """Check that an adaptive cluster grows from zero workers during a fit, and shrinks after it."""
    from dask_jobqueue.local import LocalCluster

    from dtrees_cluster.placeholder_tasks import PlaceholderTasks

    expected, worker_counts = fit_and_predict(None), []
    with (
        # The scheduler runs in this process, so its class must be restored.
        mock.patch.object(PlaceholderTasks, "update", PlaceholderTasks.update),
        tempfile.TemporaryDirectory() as directory,
        LocalCluster(
            cores=1,
            memory="2GB",
            nanny=False,
            local_directory=directory,
            scheduler_options={"host": _HOST, "dashboard_address": f"{_HOST}:0"},
            worker_extra_args=["--host", _HOST, "--dashboard-address", f"{_HOST}:0"],
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        if not has_placeholders:
            disable_placeholder_tasks()
        cluster.adapt(minimum=0, maximum=_MAX_WORKERS)
        workers = cluster.scheduler.workers
        predictions = fit_and_predict(client, lambda: worker_counts.append(len(workers)))
        has_scaled_down = wait_until(lambda: not workers)
    is_identical = np.array_equal(predictions, expected)
    return is_identical and has_scaled_down and worker_counts[-1] == _MAX_WORKERS, (
        f"workers at the first round: {worker_counts[0]}, at the last: {worker_counts[-1]}; "
        f"identical to a local fit: {is_identical}; no worker afterwards: {has_scaled_down}"
    )


def main() -> None:
    checks: dict[str, DeploymentCheck] = {"gateway": check_gateway, "jobqueue": check_jobqueue}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=checks)
    check = checks[parser.parse_args().name]
    outcomes = []
    for has_placeholders in (True, False):
        has_passed, details = check(has_placeholders)
        label = "With" if has_placeholders else "Without"
        print(f"{label} placeholder tasks: {'passed' if has_passed else 'failed'} ({details})")
        outcomes.append(has_passed)
    sys.exit(outcomes != [True, False])


if __name__ == "__main__":
    main()
