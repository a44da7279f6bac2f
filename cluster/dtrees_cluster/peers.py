"""Transfers between the workers of a job."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Generator, Sequence
from typing import Any

from dtrees_cluster.comm import CommEndpoint, Connection, ConnectionClosedError
from dtrees_cluster.messages import ExportReceived, FetchPartialResult, RemoteError, RemoteResult

#: How long a request waits for its partial result to be published, or for its export to start. This
#: also bounds the time for which a worker stays in a reduction that the scheduler has abandoned.
_LONG_POLL_SECONDS = 0.25
#: The number of idle connections that remain open after an export was fetched.
_MAX_IDLE_CONNECTIONS = 8


class PeerLostError(Exception):
    """Aborts a step because another worker does not respond. The step will be retried."""


class PeerExchange:
    """Transfers blocks, and the partial results of reductions, between the workers of one job.

    A request waits at most `_LONG_POLL_SECONDS` for a computation, so a timeout indicates that the
    peer has failed.
    """

    _export_block: Callable[[Any], Any]
    _export_slots: threading.Semaphore

    def __init__(self, endpoint: CommEndpoint, job_id: str) -> None:
        self.timeout = 0.0
        #: For each block, the address of a worker that can export it.
        self.source_addresses: Sequence[str] = ()
        #: The total duration of all threads' fetches of blocks and other exports.
        self.fetch_seconds = 0.0
        self._bytes_sent_on_closed_connections = 0
        self._lock = threading.Lock()
        self._endpoint = endpoint
        self._job_id = job_id
        #: The address of each idle outgoing connection, from the least recently used one.
        self._idle_connections: dict[Connection, str] = {}
        self._last_export_time = 0.0
        self._server_threads: list[threading.Thread] = []
        self._connections: list[Connection] = []
        self._is_disconnected = False
        self._partial_results: dict[tuple[int, int], Any] = {}
        self._result_published = threading.Condition()

    @property
    def bytes_sent(self) -> int:
        with self._lock:
            open_bytes = sum(connection.bytes_sent for connection in self._connections)
            return self._bytes_sent_on_closed_connections + open_bytes

    def start_serving(self, export_block: Callable[[Any], Any], max_exports: int) -> None:
        """Accept requests. At most `max_exports` results of `export_block` exist at a time."""
        self._export_block, self._export_slots = export_block, threading.Semaphore(max_exports)
        self._endpoint.accept_callbacks[self._job_id] = self._accept_connection

    def fetch_block(self, block_index: int) -> Any:
        return self._fetch_export(self.source_addresses[block_index], block_index)

    def fetch_from_worker(self, address: str, request: Any) -> Any:
        """Return the worker's `export_block(request)`, or None if it does not respond."""
        with contextlib.suppress(PeerLostError):
            return self._fetch_export(address, request)
        return None

    def publish_partial_result(self, key: tuple[int, int], result: Any) -> None:
        """Let one peer fetch `result`, which must stay unmodified until the next step."""
        with self._result_published:
            self._partial_results[key] = result
            self._result_published.notify_all()

    def fetch_partial_result(
        self, address: str, key: tuple[int, int], *, is_transient: bool
    ) -> Generator[None, None, Any]:
        """Return the result that `address` publishes. Yield after each poll that finds none.

        With `is_transient`, the result is an array that the next such call for `address` reuses.
        """
        while (response := self._call_peer(address, FetchPartialResult(key, is_transient))) is None:
            yield
        return _unwrap_response(response)

    def discard_partial_results(self) -> None:
        """Free the results that no peer fetched, because their attempt was abandoned."""
        with self._result_published:
            self._partial_results.clear()

    def retain_connections(self, addresses: Collection[str]) -> None:
        """Close the idle connections to all workers except `addresses`."""
        self._close_idle_connections(lambda _, address: address not in addresses)

    def disconnect(self) -> None:
        """Make all incoming and outgoing requests fail. Thread-safe."""
        # Unregister only once: after that, a new session of the same job may have registered its
        # own callback under `_job_id`.
        if not self._is_disconnected:
            self._endpoint.accept_callbacks.pop(self._job_id, None)
        self._is_disconnected = True
        for connection in list(self._connections):
            connection.close()

    def close(self) -> None:
        """Disconnect, and wait for the exports in progress."""
        self.disconnect()
        for thread in self._server_threads:
            thread.join()

    def _fetch_export(self, address: str, request: Any) -> Any:
        start_time = time.perf_counter()
        try:
            while (response := self._call_peer(address, request)) is None:
                pass
            return _unwrap_response(response)
        finally:
            self._close_idle_connections(lambda index, _: index >= _MAX_IDLE_CONNECTIONS)
            with self._lock:
                self.fetch_seconds += time.perf_counter() - start_time

    def _call_peer(self, address: str, request: Any) -> Any:
        """Send `request` on an idle or new connection, and return the response."""
        connection, is_export = None, not isinstance(request, FetchPartialResult)
        try:
            connection = self._acquire_connection(address)
            connection.set_timeout(self.timeout + _LONG_POLL_SECONDS)
            connection.send(request, is_transient=not is_export)
            response = connection.receive()
            if is_export and isinstance(response, RemoteResult):
                connection.send(ExportReceived())
        except BaseException as error:
            if connection:
                connection.close()  # A late response must not be matched with the next request.
            if isinstance(error, OSError):
                raise PeerLostError(f"{address}: {error!r}") from error
            raise
        with self._lock:
            self._idle_connections[connection] = address
        return response

    def _close_idle_connections(self, should_close: Callable[[int, str], bool]) -> None:
        """`should_close` takes a connection's index, from the most recently used, and address."""
        with self._lock:
            items = enumerate(reversed(self._idle_connections.items()))
            connections = [item[0] for index, item in items if should_close(index, item[1])]
            for connection in connections:
                del self._idle_connections[connection]
        for connection in connections:
            connection.close()

    def _acquire_connection(self, address: str) -> Connection:
        with self._lock:
            for connection, idle_address in reversed(self._idle_connections.items()):
                if idle_address == address:
                    del self._idle_connections[connection]
                    return connection
        return self._track_connection(self._endpoint.connect(address, self._job_id, self.timeout))

    def _track_connection(self, connection: Connection) -> Connection:
        self._connections.append(connection)
        connection.add_close_callback(lambda: self._untrack_connection(connection))
        if self._is_disconnected:
            connection.close()
        return connection

    def _untrack_connection(self, connection: Connection) -> None:
        with self._lock:
            self._connections.remove(connection)
            self._bytes_sent_on_closed_connections += connection.bytes_sent

    def _accept_connection(self, connection: Connection) -> None:
        args = [self._track_connection(connection)]
        thread = threading.Thread(
            target=self._serve_requests, args=args, name="dtrees-peer", daemon=True
        )
        thread.start()
        self._server_threads = [*filter(threading.Thread.is_alive, self._server_threads), thread]

    def _serve_requests(self, connection: Connection) -> None:
        with contextlib.suppress(ConnectionClosedError), contextlib.closing(connection):
            while True:
                request = connection.receive()
                try:
                    if isinstance(request, FetchPartialResult):
                        self._send_partial_result(connection, request)
                    else:
                        self._send_export(connection, request)
                except ConnectionClosedError:
                    raise
                except Exception as error:
                    self._endpoint.require_open()
                    item = f"block {request}" if isinstance(request, int) else "the requested data"
                    process_name = f"the worker that stores {item}"
                    connection.send(RemoteError.from_exception(error, process_name))

    def _send_export(self, connection: Connection, request: Any) -> None:
        """Respond with the export, or with None if the peer must repeat its request."""
        if not self._export_slots.acquire(timeout=_LONG_POLL_SECONDS):
            if time.monotonic() - self._last_export_time > 2 * self.timeout:
                raise ConnectionClosedError  # All exports hang, so the peer must stop polling.
            connection.send(None)
            return
        try:
            self._last_export_time = time.monotonic()
            connection.set_timeout(self.timeout + _LONG_POLL_SECONDS)
            connection.send(RemoteResult(self._export_block(request)))
            # Over TLS, `send` returns while the event loop still holds the message.
            connection.receive()
        finally:
            self._export_slots.release()
            connection.set_timeout(None)

    def _send_partial_result(self, connection: Connection, request: FetchPartialResult) -> None:
        results, response = self._partial_results, None
        with self._result_published:
            if self._result_published.wait_for(lambda: request.key in results, _LONG_POLL_SECONDS):
                response = RemoteResult(results.pop(request.key))
        connection.send(response, is_transient=request.is_transient)


def _unwrap_response(response: RemoteResult | RemoteError) -> Any:
    if isinstance(response, RemoteError):
        raise response.to_exception()
    return response.value
