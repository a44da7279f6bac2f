"""Blocking request-response connections between threads of a Dask cluster's processes.

A connection starts as an ordinary Dask comm to an RPC handler, so it uses Dask's ports and
security. A second comm carries heartbeats, so that a failure is detected while the connection's
own thread is busy.
"""

import asyncio
import collections
import contextlib
import io
import pickle
import socket
import struct
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Generator, Sequence
from concurrent.futures import CancelledError, Future
from queue import Empty, SimpleQueue
from typing import Any, Self

import cloudpickle
import numpy as np
from distributed import Scheduler, Worker
from distributed.comm import Comm

from dtrees_cluster import dask_compat
from dtrees_cluster.messages import WorkerRequest

#: Pickle length in bytes, number of out-of-band buffers, and whether the message is transient.
_HEADER = struct.Struct("<QQ?")
HEARTBEAT_INTERVAL_SECONDS = 0.25
_CONNECT_TIMEOUT_SECONDS = 120
_HANDLER_NAME = "dtrees"
#: The size limit of a connection's reused buffer. A scheduler retains one for each worker.
_MAX_REUSED_BUFFER_BYTES = 16 * 2**20
#: A message up to this size is joined into one frame, which saves system calls but copies it.
_MAX_JOINED_BYTES = 2**17

#: The consecutive parts of a serialized message. They may share memory with its arrays.
type Frames = Sequence[bytes | memoryview]


def serialize_message(message: Any, *, is_transient: bool = False) -> Frames:
    """Return frames that can be sent on any number of connections. See `Connection.send`."""
    buffers: list[pickle.PickleBuffer] = []
    # cloudpickle is slow, and plain pickle can serialize the messages sent at every step.
    pickler = pickle if is_transient or isinstance(message, WorkerRequest) else cloudpickle
    body = pickler.dumps(message, protocol=5, buffer_callback=buffers.append)
    buffer_views = [buffer.raw() for buffer in buffers]
    header = _HEADER.pack(len(body), len(buffer_views), is_transient and len(buffer_views) == 1)
    buffer_sizes = struct.pack(f"<{len(buffer_views)}Q", *map(len, buffer_views))
    frames: Frames = [header + buffer_sizes, body, *buffer_views]
    return frames if sum(map(len, frames)) > _MAX_JOINED_BYTES else [b"".join(frames)]


class ConnectionClosedError(ConnectionError):
    """The connection was closed by either end, the peer process died, or a call timed out."""


class Connection(ABC):
    """A blocking connection on which only one thread sends and receives.

    Any thread may call `close`, which unblocks that thread.
    """

    def __init__(self) -> None:
        self.is_closed = False
        self.bytes_received = 0
        self.bytes_sent = 0
        #: Seconds since the last heartbeat from the peer. Tracked only on accepted connections.
        self.heartbeat_age = 0.0
        self._close_callbacks: list[Callable[[], object]] = []
        self._close_lock = threading.Lock()
        self._transient_buffer = np.empty(0, np.uint8)
        #: The suspended `_read_message` call, if a message has arrived only in part.
        self._reader: Generator[None, None, Any] | None = None

    def send(self, message: Any, *, is_transient: bool = False) -> None:
        """Send a copy of `message`.

        With `is_transient`, `message` must be serializable by plain pickle, and the receiver may
        reuse one buffer for its array. The received array is then valid only until the next message
        arrives.
        """
        self.send_frames(serialize_message(message, is_transient=is_transient))

    @abstractmethod
    def send_frames(self, frames: Frames) -> None: ...

    def receive(self) -> Any:
        reader, self._reader = self._reader or self._read_message(), None
        try:
            next(reader)
        except StopIteration as stop:
            return stop.value
        self._reader = reader
        raise BlockingIOError

    @abstractmethod
    def set_timeout(self, seconds: float | None) -> None:
        """Make calls that block for `seconds` raise ConnectionClosedError."""

    def add_close_callback(self, callback: Callable[[], object]) -> None:
        """Call `callback` once, on the thread that calls `close`, or now if already closed."""
        with self._close_lock:
            if not self.is_closed:
                self._close_callbacks.append(callback)
                return
        callback()

    def close(self) -> None:
        with self._close_lock:
            self.is_closed = True
            callbacks, self._close_callbacks = self._close_callbacks, []
        for callback in callbacks:
            callback()
        self._transient_buffer = np.empty(0, np.uint8)

    @abstractmethod
    def _read_into(self, buffer: memoryview) -> int:
        """Read at least one byte into `buffer`, and return the number of bytes."""

    def _read_message(self) -> Generator[None, None, Any]:
        """Return the next message. Yield whenever a non-blocking socket has no data."""
        header = yield from self._fill_buffer(bytearray(_HEADER.size))
        pickle_size, n_buffers, is_transient = _HEADER.unpack(header)
        body = yield from self._fill_buffer(bytearray(8 * n_buffers + pickle_size))
        buffers = []
        for size in struct.unpack_from(f"<{n_buffers}Q", body):
            buffer = yield from self._fill_buffer(self._get_buffer(size, is_transient))
            buffers.append(buffer)
        return pickle.loads(memoryview(body)[8 * n_buffers :], buffers=buffers)

    def _fill_buffer(self, buffer: Any) -> Generator[None, None, Any]:
        remainder = memoryview(buffer)
        self.bytes_received += len(remainder)
        while remainder:
            try:
                remainder = remainder[self._read_into(remainder) :]
            except BlockingIOError:
                yield
        return buffer

    def _get_buffer(self, size: int, is_transient: bool) -> np.ndarray:
        if not is_transient or size > _MAX_REUSED_BUFFER_BYTES:
            return np.empty(size, np.uint8)
        # Reuse the buffer: the page faults of a new allocation take longer than the transfer.
        if size > (buffer := self._transient_buffer).size:
            buffer = self._transient_buffer = np.empty(size, np.uint8)
        return buffer[:size]


class SocketConnection(Connection):
    """A connection on a socket. It bypasses the event loop and does not copy large arrays."""

    def __init__(self, tcp_socket: socket.socket) -> None:
        super().__init__()
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Disable Dask's TCP user timeout, which would also expire if the peer is too busy to
            # read. Heartbeats detect dead hosts instead.
            tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)
        self._socket = tcp_socket
        self._socket_lock = threading.Lock()
        self._unsent_frames: collections.deque[bytes | memoryview] = collections.deque()
        self.set_timeout(None)
        self.add_close_callback(self._close_socket)

    def send_frames(self, frames: Frames) -> None:
        unsent_frames = self._unsent_frames
        unsent_frames.extend(frames)
        while unsent_frames:
            n_bytes = self._call_socket(self._socket.send, unsent_frames[0])
            self.bytes_sent += n_bytes
            if n_bytes < len(frame := unsent_frames.popleft()):
                unsent_frames.appendleft(memoryview(frame)[n_bytes:])

    def set_timeout(self, seconds: float | None) -> None:
        # With MSG_WAITALL, the GIL is reacquired once per array instead of once per packet.
        self._receive_flags = socket.MSG_WAITALL if seconds is None else 0
        self._call_socket(self._socket.settimeout, seconds)

    def open_nonblocking_file(self) -> io.RawIOBase | None:
        """Return a file for a selector, or None if the connection is closed.

        `send_frames` and `receive` then raise BlockingIOError instead of blocking, and their next
        call resumes the transfer. After `close`, the file is readable, and its descriptor stays
        valid until the file is closed too.
        """
        with contextlib.suppress(ConnectionClosedError):
            self.set_timeout(0)
        with self._socket_lock:
            return None if self.is_closed else self._socket.makefile("rb", buffering=0)

    def _read_into(self, buffer: memoryview) -> int:
        if n_bytes := self._call_socket(self._socket.recv_into, buffer, 0, self._receive_flags):
            return n_bytes
        raise ConnectionClosedError

    def _call_socket[Result](self, method: Callable[..., Result], *args: Any) -> Result:
        try:
            with self._socket_lock:
                return method(*args)
        except BlockingIOError:
            raise
        except OSError as error:
            raise ConnectionClosedError(str(error)) from error

    def _close_socket(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        # Wait for a blocked call to return, so that it cannot use a recycled file descriptor.
        with self._socket_lock:
            self._socket.close()


class CommConnection(Connection):
    """A connection that goes through the event loop, for TLS and in-process clusters."""

    def __init__(self, comm: Comm, endpoint: CommEndpoint) -> None:
        super().__init__()
        dask_compat.disable_deserialization(comm)
        #: Called on the event loop for each message, which `receive` then returns without blocking.
        self.on_message: Callable[[], object] = lambda: None
        self._comm = comm
        self._endpoint = endpoint
        self._receive_queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._send_queue: asyncio.Queue[bytes] = asyncio.Queue()
        self._unread_bytes: memoryview | None = None
        self._timeout: float | None = None
        self.add_close_callback(lambda: self._receive_queue.put(None))
        self.add_close_callback(lambda: endpoint.call_soon(comm.abort))

    def send_frames(self, frames: Frames) -> None:
        if self.is_closed:
            raise ConnectionClosedError
        payload = b"".join(frames)
        self.bytes_sent += len(payload)
        self._endpoint.call_soon(self._send_queue.put_nowait, payload)

    def set_timeout(self, seconds: float | None) -> None:
        self._timeout = seconds

    def _read_into(self, buffer: memoryview) -> int:
        payload = self._unread_bytes or self._wait_for_payload()
        buffer[:] = payload[: len(buffer)]
        self._unread_bytes = payload[len(buffer) :] or None
        return len(buffer)

    def _wait_for_payload(self) -> memoryview:
        with contextlib.suppress(Empty):
            if not self.is_closed and (payload := self._receive_queue.get(timeout=self._timeout)):
                return memoryview(payload)
        raise ConnectionClosedError

    async def forward_messages(self) -> None:
        """Move payloads between the comm and the two queues until the comm closes."""
        write_task = asyncio.create_task(self._write_messages())
        try:
            with contextlib.suppress(OSError):
                while True:
                    self._receive_queue.put(await dask_compat.read_bytes(self._comm))
                    self.on_message()
        finally:
            write_task.cancel()

    async def _write_messages(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                await dask_compat.write_bytes(self._comm, await self._send_queue.get())


class CommEndpoint:
    """Thread-safe access to the event loop and comms of a Dask client, scheduler or worker."""

    def __init__(self, node: dask_compat.DaskNode) -> None:
        self.node = node
        self._loop = dask_compat.get_event_loop(node)
        #: Maps each topic to a callback, which is called on the event loop with each accepted
        #: connection.
        self.accept_callbacks: dict[str, Callable[[Connection], object]] = {}
        #: Maps a token to an accepted connection whose heartbeat comm has not connected yet.
        self._awaiting_heartbeat: dict[str, Connection] = {}

    @classmethod
    def from_server(cls, server: Scheduler | Worker) -> Self:
        """Return the endpoint that accepts connections on `server`. The first call creates it."""
        handlers = dask_compat.get_handlers(server)
        if _HANDLER_NAME not in handlers:
            handlers[_HANDLER_NAME] = cls(server)._accept_comm
        return handlers[_HANDLER_NAME].__self__

    def require_open(self) -> None:
        """Raise ConnectionClosedError if the server is closing.

        A closing worker deletes its local directory, so the resulting I/O errors must be treated as
        a worker loss, not as a job failure.
        """
        if dask_compat.is_closing(self.node):
            raise ConnectionClosedError

    def connect(self, address: str, topic: str, timeout: float | None = None) -> Connection:
        """Open a connection to the `topic` callback at `address`. The caller must send first.

        With `timeout`, connecting and each later call fail after blocking for that many seconds.
        Without it, a heartbeat comm detects failures.
        """
        token = None if timeout else uuid.uuid4().hex
        coroutine = self._connect(address, topic, token)
        connection = self.run_coroutine(
            asyncio.wait_for(coroutine, timeout or _CONNECT_TIMEOUT_SECONDS)
        )
        if timeout:
            connection.set_timeout(timeout)
        return connection

    def close_after(self, connection: Connection, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run `coroutine`, then close `connection`. Closing `connection` cancels `coroutine`."""
        self.call_soon(self._bind_task, connection, coroutine)

    def call_soon(self, callback: Callable[..., object], *args: Any) -> None:
        """Schedule `callback(*args)` on the event loop. Do nothing if the loop is closed."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *args)

    def submit_coroutine[Result](self, coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def run_coroutine[Result](
        self, coroutine: Coroutine[Any, Any, Result], is_cancelled: Callable[[], bool] = bool
    ) -> Result:
        """Run `coroutine` on the event loop and return its result.

        Raises ConnectionClosedError if the loop stops or `is_cancelled()` becomes true first.
        """
        future = self.submit_coroutine(coroutine)
        try:
            while self._loop.is_running() and not is_cancelled():
                with contextlib.suppress(TimeoutError):
                    future.exception(HEARTBEAT_INTERVAL_SECONDS)
                if future.done():
                    return future.result()
        except CancelledError:
            pass
        finally:
            self.call_soon(future.cancel)
        raise ConnectionClosedError

    async def _open_comm(self, address: str, topic: str | None, token: str | None) -> Comm:
        """Open a comm to `_accept_comm` at `address`. A heartbeat comm has no topic."""
        comm = await dask_compat.open_comm(self.node, address)
        try:
            if not await dask_compat.call_handler(comm, _HANDLER_NAME, topic=topic, token=token):
                raise ConnectionClosedError(f"{address} has no job with topic={topic!r}.")
        except BaseException:
            comm.abort()
            raise
        return comm

    async def _connect(self, address: str, topic: str, token: str | None) -> Connection:
        connection = self._wrap_comm(await self._open_comm(address, topic, token))
        if token:
            try:
                heartbeat_comm = await self._open_comm(address, None, token)
            except BaseException:
                connection.close()
                raise
            self._bind_task(connection, _send_heartbeats(heartbeat_comm))
            self._bind_task(connection, _receive_heartbeats(heartbeat_comm, connection))
            connection.add_close_callback(lambda: self.call_soon(heartbeat_comm.abort))
        return connection

    async def _accept_comm(self, comm: Comm, topic: str | None, token: str | None) -> object:
        """Handle the RPC of `_open_comm`. `token` pairs a heartbeat comm with its connection."""
        if topic not in self.accept_callbacks and (topic or token not in self._awaiting_heartbeat):
            return False
        callback = self.accept_callbacks.get(topic or "")
        monitored_connection = self._awaiting_heartbeat.pop(token or "", None)
        await comm.write(True)
        if monitored_connection:
            monitored_connection.add_close_callback(lambda: self.call_soon(comm.abort))
            await _receive_heartbeats(comm, monitored_connection)
        elif callback:
            connection = self._wrap_comm(comm)
            callback(connection)
            await self._track_heartbeat_age(connection, token or uuid.uuid4().hex)
        comm.abort()
        return dask_compat.NO_RESPONSE

    async def _track_heartbeat_age(self, connection: Connection, token: str) -> None:
        # Count intervals, not clock time, so that a stall of this loop cannot time out the peer.
        self._awaiting_heartbeat[token] = connection
        try:
            while not connection.is_closed:
                await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)
                connection.heartbeat_age += HEARTBEAT_INTERVAL_SECONDS
        finally:
            self._awaiting_heartbeat.pop(token, None)
            connection.close()

    def _wrap_comm(self, comm: Comm) -> Connection:
        if tcp_socket := dask_compat.detach_socket(comm):
            return SocketConnection(tcp_socket)
        connection = CommConnection(comm, self)
        self._bind_task(connection, connection.forward_messages())
        return connection

    def _bind_task(self, connection: Connection, coroutine: Coroutine[Any, Any, None]) -> None:
        """Implement `close_after`. Must be called on the event loop."""
        task = self._loop.create_task(coroutine)
        task.add_done_callback(lambda _: connection.close())
        connection.add_close_callback(lambda: self.call_soon(task.cancel))


async def _send_heartbeats(heartbeat_comm: Comm) -> None:
    with contextlib.suppress(OSError):
        while True:
            await heartbeat_comm.write(None)
            await asyncio.sleep(HEARTBEAT_INTERVAL_SECONDS)


async def _receive_heartbeats(heartbeat_comm: Comm, connection: Connection) -> None:
    with contextlib.suppress(OSError), contextlib.closing(connection):
        while True:
            await heartbeat_comm.read()
            connection.heartbeat_age = 0.0
