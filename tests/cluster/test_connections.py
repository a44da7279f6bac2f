"""The driver's non-blocking I/O, and the limits on transfers between workers."""

import socket
import threading
from contextlib import ExitStack, closing
from queue import Empty
from types import SimpleNamespace

import numpy as np
import pytest

from dtrees_cluster import dask_compat, peers
from dtrees_cluster.comm import SocketConnection, serialize_message
from dtrees_cluster.event_queue import EventQueue
from dtrees_cluster.peers import PeerExchange
from tests.cluster.example_job import check_job_result, run_job
from tests.cluster.harness import run_in_background, start_in_process_cluster, wait_until

TIMEOUT_SECONDS = 60
#: Larger than the kernel's socket buffers.
LARGE_ARRAY_BYTES = 20_000_000


@pytest.fixture
def open_connections():
    """A function that returns both ends of a new loopback connection."""
    with socket.create_server(("127.0.0.1", 0)) as server, ExitStack() as stack:
        lock = threading.Lock()

        def open_pair():
            with lock:
                sockets = socket.create_connection(server.getsockname()), server.accept()[0]
            return [stack.enter_context(closing(SocketConnection(end))) for end in sockets]

        yield open_pair


@pytest.fixture
def events():
    with closing(EventQueue()) as event_queue:
        yield event_queue


def test_a_worker_that_stops_within_a_message_does_not_block_the_driver(events, open_connections):
    (stopped, stopped_worker), (running, running_worker) = open_connections(), open_connections()
    events.add_connection("stopped", stopped)
    events.add_connection("running", running)
    (response,) = serialize_message("late response")
    stopped_worker.send_frames([response[:-3]])
    with pytest.raises(Empty):
        events.get(0.01)
    request = np.arange(LARGE_ARRAY_BYTES // 8)
    events.send(stopped, serialize_message(request))
    running_worker.send("response")
    assert events.get(TIMEOUT_SECONDS) == ("running", "response")

    def resume_worker():
        received = stopped_worker.receive()
        stopped_worker.send_frames([response[-3:]])
        return received

    future = run_in_background(resume_worker)
    assert events.get(TIMEOUT_SECONDS) == ("stopped", "late response")
    np.testing.assert_array_equal(future.result(), request)


def test_a_file_descriptor_can_be_reused_after_a_connection_closes(events, open_connections):
    for index in range(3):
        connection, worker = open_connections()
        events.add_connection(index, connection)
        worker.send("response")
        assert events.get(TIMEOUT_SECONDS) == (index, "response")
        connection.close()
        worker.close()


@pytest.fixture
def start_peer(open_connections, monkeypatch):
    """A function that starts a PeerExchange, and returns it and its accepted connections."""
    monkeypatch.setattr(peers, "_LONG_POLL_SECONDS", 0.01)
    endpoints = {}

    def connect(address, job_id, timeout):
        connection, accepted_connection = open_connections()
        endpoints[address].connections.append(accepted_connection)
        endpoints[address].accept_callbacks[job_id](accepted_connection)
        return connection

    def start(address, export_block=abs, max_exports=2):
        endpoints[address] = SimpleNamespace(connect=connect, accept_callbacks={}, connections=[])
        exchange = stack.enter_context(closing(PeerExchange(endpoints[address], "job")))
        exchange.timeout = TIMEOUT_SECONDS
        exchange.start_serving(export_block, max_exports)
        return exchange, endpoints[address].connections

    with ExitStack() as stack:
        yield start


def test_fetching_from_many_workers_leaves_8_connections_open(start_peer):
    client, _ = start_peer("client")
    connections = []
    for index in range(20):
        _, accepted_connections = start_peer(str(index))
        assert [client.fetch_from_worker(str(index), -value) for value in (1, 2)] == [1, 2]
        connections += accepted_connections
    expected = [True] * 12 + [False] * 8
    wait_until(lambda: [connection.is_closed for connection in connections] == expected)


def test_exports_beyond_the_limit_wait_and_fail_only_if_all_exports_hang(start_peer):
    requests, released = [], threading.Event()

    def export_block(request):
        requests.append(request)
        released.wait(TIMEOUT_SECONDS)
        return request

    (client, _), (server, connections) = start_peer("client"), start_peer("server", export_block)
    futures = [run_in_background(client.fetch_from_worker, "server", index) for index in range(5)]
    wait_until(lambda: sum(connection.bytes_sent > 0 for connection in connections) >= 3)
    assert len(requests) == 2
    released.set()
    assert [future.result() for future in futures] == list(range(5))

    released.clear()
    futures = [run_in_background(client.fetch_from_worker, "server", index) for index in range(2)]
    wait_until(lambda: len(requests) == 7)
    server.timeout = 0.01
    assert client.fetch_from_worker("server", 2) is None
    released.set()
    assert [future.result() for future in futures] == [0, 1]


def test_a_job_requests_no_workers_from_a_local_cluster_that_is_not_adaptive():
    def record_task_names(message):
        prefixes = client.cluster.scheduler.task_prefixes
        wait_until(lambda: "dtrees-fit" in prefixes)
        task_names.update(list(prefixes))

    task_names = set()
    with start_in_process_cluster(1, "inproc") as client:
        check_job_result(run_job(client, listener=record_task_names))
        assert task_names == {"dtrees-fit"}
        adaptive = client.cluster.adapt(minimum=1, maximum=1)
        assert not dask_compat.has_fixed_size(client)
        adaptive.stop()
        assert dask_compat.has_fixed_size(client)
