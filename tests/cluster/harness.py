"""Real Dask clusters for tests, with fault injection.

Import the `cluster` and `shared_cluster` fixtures into a test module or a conftest.py. Workers are
separate processes without nannies, so only the test restarts them. They start quickly, because
they are forked from a server that has already loaded Dask and the kernels.
"""

import asyncio
import contextlib
import ctypes
import functools
import logging
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import dask
import pytest
from distributed import Client, LocalCluster, Scheduler, Status, Worker
from distributed.comm import inproc

from dtrees_cluster.remote import get_worker_info

PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
PROCESS_CONTEXT.set_forkserver_preload(["tests.cluster.preloaded"])
_CLONE_NEWNET = 0x40000000
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def wait_until(condition: Callable[[], object], timeout: float = 60):
    """Poll `condition` for at most `timeout` seconds, and return its first true value.

    The interval grows from 10 to 100 ms, because many conditions send requests to the cluster.
    """
    start_time = time.monotonic()
    while not (value := condition()):
        elapsed_seconds = time.monotonic() - start_time
        assert elapsed_seconds < timeout, f"The condition was still false after {timeout} s."
        time.sleep(min(max(elapsed_seconds / 4, 0.01), 0.1))
    return value


def run_in_background(function: Callable, *args, **kwargs) -> Future:
    """Call `function` on a daemon thread, so that a failed test can still exit."""
    future = Future()

    def run_and_set_result():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_and_set_result, daemon=True).start()
    return future


@dataclass(frozen=True)
class FileBarrier:
    """Blocks every caller of `wait`, in any process, until the test calls `release`."""

    directory: Path

    def wait(self, is_cancelled: Callable[[], bool] = bool) -> None:
        (self.directory / f"arrived-{os.getpid()}").touch()
        wait_until(lambda: (self.directory / "released").exists() or is_cancelled(), 120)

    def list_arrivals(self) -> list[int]:
        """Return the ids of the processes that have called `wait`."""
        return [int(path.name.split("-")[1]) for path in self.directory.glob("arrived-*")]

    def wait_for_arrivals(self, n_processes: int) -> list[int]:
        wait_until(lambda: len(self.list_arrivals()) >= n_processes)
        return self.list_arrivals()

    def release(self) -> None:
        (self.directory / "released").touch()


def _run_server(make_server, directory, prepare, environment):
    async def run_until_closed():
        async with make_server() as server:
            await server.finished()

    os.chdir(directory)
    os.environ.update(environment)
    logging.getLogger("distributed").setLevel(logging.ERROR)
    if prepare:
        prepare()
    asyncio.run(run_until_closed())
    os._exit(0)


class Cluster:
    """A scheduler process, worker processes and a client that is not the default client.

    Each process has its own working directory, so a relative path simulates a local disk.
    `prepare` is called in a process before its server starts.
    """

    def __init__(self, n_workers=0, *, security=None, prepare=None, host="127.0.0.1"):
        self._directory = tempfile.TemporaryDirectory(prefix="dtrees-cluster-")
        self._processes = []
        #: The live workers' processes, by address.
        self.workers = {}
        self._options = {**LOOPBACK, "security": security, "protocol": "tls" if security else "tcp"}
        scheduler_file = str(Path(self._directory.name, "scheduler.json"))
        options = {**self._options, "host": host, "port": 0, "scheduler_file": scheduler_file}
        make_server = functools.partial(Scheduler, dashboard=False, **options)
        self.scheduler = self._spawn(make_server, prepare=prepare)
        # Poll here, because Client polls for the scheduler file at a much longer interval.
        wait_until(Path(scheduler_file).exists)
        self.client = Client(
            scheduler_file=scheduler_file, security=security, set_as_default=False, timeout=60
        )
        self.address = self.client.scheduler.address
        self.add_workers(n_workers)

    def add_workers(self, count=1, *, directory=None, prepare=None, environment=None, **options):
        """Start workers, by default single-threaded. Return their addresses once registered."""
        options = {
            **self._options,
            "nthreads": 1,
            "local_directory": self._directory.name,
            **options,
        }
        processes_by_name = {}
        for _ in range(count):
            name = uuid.uuid4().hex
            make_server = functools.partial(Worker, self.address, name=name, **options)
            processes_by_name[name] = self._spawn(make_server, directory, prepare, environment)
        wait_until(lambda: processes_by_name.keys() <= self._get_addresses_by_name().keys())
        addresses = self._get_addresses_by_name()
        self.workers.update(
            {addresses[name]: process for name, process in processes_by_name.items()}
        )
        return [addresses[name] for name in processes_by_name]

    def get_address(self, pid: int) -> str:
        return next(address for address, process in self.workers.items() if process.pid == pid)

    def get_directory(self, address) -> Path:
        return self.workers[address].directory

    def kill(self, address):
        process = self.workers.pop(address)
        process.kill()
        process.join()
        wait_until(lambda: address not in self._get_addresses_by_name().values())

    def restart(self, address):
        """Kill a worker and start another in the same working directory."""
        directory = self.get_directory(address)
        self.kill(address)
        return self.add_workers(directory=directory)[0]

    def retire(self, address):
        self.client.retire_workers([address], close_workers=True)
        # The worker process exits by itself once its running tasks have finished.
        del self.workers[address]

    def suspend(self, address):
        os.kill(self.workers[address].pid, signal.SIGSTOP)

    def resume(self, address):
        os.kill(self.workers[address].pid, signal.SIGCONT)

    @contextlib.contextmanager
    def throttle(self, address) -> Iterator[None]:
        """Run a worker at a fifth of its speed, by suspending it for 80 ms of every 100 ms."""

        def suspend_periodically():
            while not stop_event.wait(0.02):
                self.suspend(address)
                time.sleep(0.08)
                self.resume(address)

        stop_event = threading.Event()
        future = run_in_background(suspend_periodically)
        try:
            yield
        finally:
            stop_event.set()
            future.result()

    def pause(self, address):
        """Put a worker in the state that Dask enters at high memory use, until `unpause`."""
        self._set_status(address, Status.paused)

    def unpause(self, address):
        self._set_status(address, Status.running)

    def resize(self, n_workers):
        """Kill, resume or start workers until exactly `n_workers` are running."""
        for address, process in list(self.workers.items()):
            if process.is_alive() and len(self.workers) <= n_workers:
                self.resume(address)
            else:
                self.kill(address)
        self.add_workers(n_workers - len(self.workers))

    def close(self):
        self.client.close()
        for process in reversed(self._processes):  # Workers would log the loss of the scheduler.
            process.kill()
            process.join()
        self._directory.cleanup()

    def _set_status(self, address, status):
        def set_status(dask_worker):
            dask_worker.memory_manager.memory_pause_fraction = False
            dask_worker.status = status

        self.client.run(set_status, workers=[address])
        wait_until(lambda: get_worker_info(self.client)[address]["status"] == status.name)

    def _get_addresses_by_name(self):
        workers = get_worker_info(self.client)
        return {info["name"]: address for address, info in workers.items()}

    def _spawn(self, make_server, directory=None, prepare=None, environment=None):
        directory = directory or Path(tempfile.mkdtemp(dir=self._directory.name))
        args = (make_server, directory, prepare, environment or {})
        process = PROCESS_CONTEXT.Process(target=_run_server, args=args, daemon=True)
        process.start()
        process.directory = directory
        self._processes.append(process)
        return process


@contextlib.contextmanager
def start_in_process_cluster(n_workers: int, protocol: str = "tcp") -> Iterator[Client]:
    """Yield the client of a `processes=False` cluster."""
    dashboard = LOOPBACK["dashboard_address"]
    with (
        # By default, Dask derives in-process addresses from its route to a public host.
        mock.patch.object(inproc.global_manager, "_ip", LOOPBACK["host"]),
        # Each worker would compare the memory of the whole test process with its own limit.
        dask.config.set({f"distributed.worker.memory.{key}": False for key in ("pause", "spill")}),
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            processes=False,
            protocol=protocol,
            host=LOOPBACK["host"] if protocol == "tcp" else None,
            dashboard_address=dashboard,
            worker_dashboard_address=dashboard,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def _run_commands(script: str) -> None:
    for line in script.strip().splitlines():
        subprocess.run(line.split(), check=True, capture_output=True)


def _enter_network_namespace(bridge_pid: int, host_number: int) -> None:
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNET) == 0
    _run_commands(f"""
        ip link add eth0 type veth peer name port{host_number} netns {bridge_pid}
        nsenter -t {bridge_pid} -n ip link set port{host_number} master bridge0 up
        ip address add 10.0.0.{host_number}/24 dev eth0
        ip link set eth0 up
        ip link set lo up
    """)


def _run_in_network_namespaces(scenario: Callable[[Cluster], object], n_workers: int) -> None:
    _run_commands("""
        ip link add bridge0 type bridge
        ip address add 10.0.0.1/24 dev bridge0
        ip link set bridge0 up
        ip link set lo up
    """)

    def get_network_options(host_number):
        prepare = functools.partial(_enter_network_namespace, os.getpid(), host_number)
        return {"host": f"10.0.0.{host_number}", "prepare": prepare}

    with contextlib.closing(Cluster(**get_network_options(2))) as cluster:
        for index in range(n_workers):
            cluster.add_workers(**get_network_options(3 + index))
        scenario(cluster)


def run_on_separate_networks(scenario: Callable[[Cluster], object], n_workers: int) -> None:
    """Call a module-level function with a cluster that has one network namespace per process.

    A bridge connects the namespaces only to each other. Skips the test if they cannot be created.
    """
    unshare_command = ["unshare", "--map-root-user", "--net"]
    probe_script = (
        "ip link add bridge0 type bridge && "
        "ip link add eth0 type veth peer name port0 && nsenter -V"
    )
    if (
        not shutil.which("unshare")
        or subprocess.run(
            [*unshare_command, "sh", "-c", probe_script], capture_output=True
        ).returncode
    ):
        pytest.skip("This user cannot create bridged network namespaces.")
    pickled_call = pickle.dumps(functools.partial(_run_in_network_namespaces, scenario, n_workers))
    command = [
        *unshare_command,
        sys.executable,
        "-c",
        "import pickle, sys; pickle.load(sys.stdin.buffer)()",
    ]
    options = {"stdin": subprocess.PIPE, "cwd": Path(__file__).parents[2], "process_group": 0}
    with subprocess.Popen(command, **options) as process:
        try:
            process.communicate(pickled_call, timeout=150)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # A timeout must not orphan the cluster.
    assert process.returncode == 0


@pytest.fixture(scope="module")
def shared_cluster() -> Iterator[Cluster]:
    with contextlib.closing(Cluster()) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster) -> Cluster:
    """The module's cluster, reset to three running workers."""
    shared_cluster.resize(3)
    return shared_cluster


@pytest.fixture
def barrier(tmp_path) -> Iterator[FileBarrier]:
    yield FileBarrier(tmp_path)
    FileBarrier(tmp_path).release()


@pytest.fixture
def short_timeout() -> Iterator[None]:
    with dask.config.set({"dtrees.worker-silence": "1s"}):
        yield
