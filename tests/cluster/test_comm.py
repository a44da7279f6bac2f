import socket
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from dtrees_cluster.comm import SocketConnection


@pytest.fixture
def transfer_message():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        ThreadPoolExecutor(1) as executor,
        closing(SocketConnection(socket.create_connection(server.getsockname()))) as sender,
        closing(SocketConnection(server.accept()[0])) as receiver,
    ):

        def transfer(message):
            executor.submit(sender.send, message, is_transient=True)
            return receiver.receive()

        yield transfer


@pytest.mark.parametrize(("n_bytes", "is_retained"), [(1000, True), (20_000_000, False)])
def test_a_connection_retains_only_a_small_buffer(transfer_message, n_bytes, is_retained):
    array = transfer_message(np.ones(n_bytes, np.uint8))
    assert array.sum() == n_bytes
    while array.base is not None:
        array = array.base
    reference = weakref.ref(array)
    del array
    assert (reference() is not None) == is_retained


def test_a_large_pickle_arrives_unchanged(transfer_message):
    payload = np.random.default_rng(0).bytes(3_000_000)
    assert transfer_message(payload) == payload
