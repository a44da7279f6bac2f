"""The driver's event queue, which also does the network I/O with the workers."""

import collections
import contextlib
import functools
import selectors
import socket
import threading
import time
from collections.abc import Callable
from queue import Empty
from typing import Any

from dtrees_cluster.comm import (
    CommConnection,
    Connection,
    ConnectionClosedError,
    Frames,
    SocketConnection,
)
from dtrees_cluster.messages import RemoteError

_MAX_WAKEUP_BYTES = 4096


class EventQueue:
    """A queue of (source, message) pairs, in which an item of None cancels the job.

    `put` and `add_connection` are thread-safe. Only the driver's thread calls the other methods.
    Messages are transferred while it is in `get`, on non-blocking sockets, so a worker that stops
    in the middle of a message delays neither the other workers nor the detection of its failure.
    """

    def __init__(self) -> None:
        self._events: collections.deque[tuple[Any, Any] | None] = collections.deque()
        #: The calls that other threads have scheduled for the driver's thread.
        self._callbacks: collections.deque[Callable[[], object]] = collections.deque()
        #: The data of each key is the callback for a socket that is ready.
        self._selector = selectors.DefaultSelector()
        self._keys: dict[Connection, selectors.SelectorKey] = {}
        self._wakeup_lock = threading.Lock()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ, self._run_callbacks)

    def put(self, event: tuple[Any, Any] | None) -> None:
        self._call_soon(self._events.append, event)

    def add_connection(self, source: object, connection: Connection) -> None:
        """Queue each message of a newly accepted `connection` as an event of `source`."""
        if isinstance(connection, CommConnection):
            connection.on_message = lambda: self._call_soon(self._receive, source, connection)
        else:
            self._call_soon(self._register_socket, source, connection)

    def send(self, connection: Connection, frames: Frames) -> None:
        """Send what the socket accepts without blocking, and the remainder during `get`."""
        try:
            connection.send_frames(frames)
        except BlockingIOError:
            self._set_mask(connection, selectors.EVENT_READ | selectors.EVENT_WRITE)
        except ConnectionClosedError:
            connection.close()

    def get(self, timeout: float) -> tuple[Any, Any] | None:
        """Remove and return the next event. Raise `queue.Empty` after `timeout` seconds."""
        if not self._events and not self.wait_for_event(timeout):
            raise Empty
        return self._events.popleft()

    def wait_for_event(self, timeout: float) -> bool:
        """Transfer messages for up to `timeout` seconds. Return whether there is an event."""
        deadline = time.monotonic() + timeout
        while not self._events and timeout >= 0:
            for key, mask in self._selector.select(timeout):
                key.data(mask)
            timeout = deadline - time.monotonic()
        return bool(self._events)

    def close(self) -> None:
        for connection in list(self._keys):
            self._unregister_socket(connection)
        self._selector.close()
        self._wakeup_reader.close()
        with self._wakeup_lock:
            self._wakeup_writer.close()

    def _call_soon(self, callback: Callable[..., object], *args: Any) -> None:
        self._callbacks.append(functools.partial(callback, *args))
        # The call fails if the queue is closed, or if many wake-ups are already pending.
        with self._wakeup_lock, contextlib.suppress(OSError):
            self._wakeup_writer.send(b"\0")

    def _run_callbacks(self, mask: int) -> None:
        self._wakeup_reader.recv(_MAX_WAKEUP_BYTES)
        while self._callbacks:
            self._callbacks.popleft()()

    def _register_socket(self, source: object, connection: SocketConnection) -> None:
        if file := connection.open_nonblocking_file():
            callback = functools.partial(self._transfer, source, connection)
            self._keys[connection] = self._selector.register(file, selectors.EVENT_READ, callback)

    def _unregister_socket(self, connection: Connection) -> None:
        if key := self._keys.pop(connection, None):
            file: Any = key.fileobj
            self._selector.unregister(file)
            file.close()

    def _set_mask(self, connection: Connection, mask: int) -> None:
        key = self._keys[connection]
        self._selector.modify(key.fileobj, mask, key.data)

    def _transfer(self, source: object, connection: Connection, mask: int) -> None:
        if mask & selectors.EVENT_WRITE:
            self._set_mask(connection, selectors.EVENT_READ)
            self.send(connection, ())
        if mask & selectors.EVENT_READ:
            self._receive(source, connection)

    def _receive(self, source: object, connection: Connection) -> None:
        try:
            self._events.append((source, connection.receive()))
        except BlockingIOError:
            pass
        except ConnectionClosedError:
            connection.close()
            self._unregister_socket(connection)
        except Exception as error:  # The message could not be unpickled.
            self._events.append((source, RemoteError.from_exception(error, "the scheduler")))
