"""Scratch directories and spill files, and their cleanup after a process is killed.

Acquiring a file lock does not prove that the owner has exited: on NFS with `nolock` or Lustre with
`localflock`, a host can acquire a lock that another host holds. Each directory therefore has an
owner file, which identifies the owner process and whose modification time is a heartbeat.
"""

import contextlib
import errno
import functools
import json
import os
import shutil
import socket
import struct
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing.util import Finalize
from pathlib import Path
from typing import NamedTuple, Self

import platformdirs
import psutil
import pyarrow as pa
import xxhash
from filelock import FileLock, Timeout

from dtrees_storage.urls import redact_secrets

HEARTBEAT_INTERVAL_SECONDS = 60.0
HEARTBEAT_TIMEOUT_SECONDS = 3600.0

type ScratchPaths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None

_DIRECTORY_PREFIX = "dtrees-scratch-"
_LOCK_FILE = "owner.lock"
_OWNER_FILE = "dtrees-scratch"  # Cleanup never removes a directory that has no owner file.
_MEMORY_FILESYSTEM_TYPES = {"tmpfs", "ramfs"}
_PERSISTENT_TEMP_DIRECTORY = "/var/tmp"
#: The default if no disk is writable. It cannot be created, so only calls that need scratch fail.
_NO_DISK_PATH = Path(os.devnull, "dtrees")
_MAX_IN_MEMORY_SPILL_BYTES = 8 * 2**20
_SPILL_BUFFER_BYTES = 2**12  # Each seek discards the buffer, so a larger one amplifies reads.
_MESSAGE_PREFIX = struct.Struct("<QQ")  # The compressed and the uncompressed size.


def acquire_lock(path: Path) -> Callable[[], None]:
    """Lock `path` if its filesystem supports locks, and return the function that releases it.

    Raise `filelock.Timeout` if the lock is held.
    """
    # Disable the SoftFileLock fallback: such a lock is never released if its holder is killed on
    # another host.
    lock = FileLock(path, blocking=False, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise
    except OSError, NotImplementedError:
        pass
    return lock.release


def encode_owner() -> bytes:
    """Return the content of an owner file for this process."""
    start_time = psutil.Process().create_time()
    owner = {"host": compute_host_id(), "pid": os.getpid(), "start_time": start_time}
    return json.dumps(owner).encode()


def has_owner_exited(owner_file: Path) -> bool:
    """Return True only if the process in `owner_file` ran on this host and has exited."""
    owner = _read_local_owner(owner_file)
    return owner is not None and get_process_start_time(owner[0]) is None


def has_heartbeat_expired(owner_file: Path) -> bool:
    """Return whether `owner_file` was last modified at least HEARTBEAT_TIMEOUT_SECONDS ago.

    Return False if the owner process still exists on this host, because it may be suspended.
    """
    if time.time() - owner_file.stat().st_mtime < HEARTBEAT_TIMEOUT_SECONDS:
        return False
    owner = _read_local_owner(owner_file)
    return owner is None or get_process_start_time(owner[0]) != owner[1]


def start_heartbeat(
    owner_file: Path, touch: Callable[[Path], object] = os.utime
) -> Callable[[], None]:
    """Touch `owner_file` periodically on a new thread. Return a function that stops the thread."""
    stop_event = threading.Event()

    def send_heartbeats() -> None:
        while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            with contextlib.suppress(OSError):
                touch(owner_file)

    def stop_heartbeat() -> None:
        stop_event.set()
        if thread is not threading.current_thread():  # A finalizer can run on any thread.
            thread.join()

    # A non-daemon thread would block interpreter exit, because the bin cache's heartbeat runs until
    # the process exits.
    thread = threading.Thread(target=send_heartbeats, name="scratch-heartbeat", daemon=True)
    thread.start()
    return stop_heartbeat


def _read_local_owner(owner_file: Path) -> tuple[int, float] | None:
    """Return the owner's PID and start time, or None if unreadable or from another host."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        owner = json.loads(owner_file.read_bytes())
        if owner["host"] == compute_host_id():
            return int(owner["pid"]), owner["start_time"]
    return None


def get_process_start_time(pid: int) -> float | None:
    """Return the start time of process `pid`: None if it has exited, 0.0 if it is inaccessible."""
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    except psutil.Error:
        return 0.0 if psutil.pid_exists(pid) else None


def compute_host_id() -> str:
    """Hash the scope in which a PID is unique: host name, Linux boot ID and PID namespace."""
    identifiers = [socket.gethostname()]
    with contextlib.suppress(OSError):
        identifiers.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        identifiers.append(str(Path("/proc/self/ns/pid").readlink()))
    return xxhash.xxh3_64_hexdigest("\n".join(identifiers).encode())


def write_ipc_stream(
    sink: pa.NativeFile, rows: pa.Table | pa.RecordBatch, should_compress: bool
) -> None:
    """Write `rows` to `sink`. If `should_compress`, each buffer is compressed with LZ4."""
    compression = "lz4" if should_compress else None
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
        writer.write(rows)


def serialize_ipc_stream(
    rows: pa.Table | pa.RecordBatch, should_compress: bool = False
) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    write_ipc_stream(sink, rows, should_compress)
    return sink.getvalue()


def open_ipc_stream(
    source: pa.NativeFile | pa.Buffer, field_indices: Sequence[int] = ()
) -> pa.RecordBatchReader:
    """Open a stream that decompresses on the calling thread. By default, all fields are read."""
    options = pa.ipc.IpcReadOptions(included_fields=list(field_indices), use_threads=False)
    return pa.ipc.open_stream(source, options=options)


class ScratchDirectories:
    """A private directory inside each path that `resolve_scratch_paths(paths)` returns."""

    def __init__(self, paths: ScratchPaths = None) -> None:
        self.parents = resolve_scratch_paths(paths)
        self._directories: dict[Path, Path] = {}
        self._finalizers: list[Finalize] = []
        self._lock = threading.Lock()
        for parent in self.parents:
            _remove_stale_directories_once(parent)

    @property
    def directories(self) -> list[Path]:
        """The private directories, created on first use."""
        with self._lock:
            for parent in self.parents:
                if parent not in self._directories:
                    self._directories[parent] = self._create_directory(parent)
            return list(self._directories.values())

    def close(self) -> None:
        """Remove the directories and their contents."""
        with self._lock:
            while self._finalizers:
                self._finalizers.pop()()
            self._directories.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _create_directory(self, parent: Path) -> Path:
        _remove_stale_directories(parent)
        with wrap_write_errors(parent):
            parent.mkdir(parents=True, exist_ok=True)
            directory = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX, dir=parent))
            cleanup = contextlib.ExitStack()
            cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
            # Unlike atexit, `Finalize` runs when a Dask worker exits, and not in a forked child.
            self._finalizers.append(Finalize(self, cleanup.close, exitpriority=0))
            # The lock is released before `rmtree` runs, because network filesystems cannot remove
            # a directory that contains an open file.
            cleanup.callback(acquire_lock(directory / _LOCK_FILE))
            (directory / _OWNER_FILE).write_bytes(encode_owner())
            cleanup.callback(start_heartbeat(directory / _OWNER_FILE))
        return directory


def resolve_scratch_paths(
    paths: ScratchPaths, worker_directory: str | None = None
) -> tuple[Path, ...]:
    """Return `paths` as distinct absolute paths.

    If `paths` is None or empty, use DTREES_SCRATCH or, if that is unset, a directory on a disk: by
    preference `worker_directory`, the `local_directory` of a Dask worker.
    """
    if isinstance(paths, str | os.PathLike):
        paths = [paths]
    requested_paths = paths or [*filter(None, os.getenv("DTREES_SCRATCH", "").split(os.pathsep))]
    if urls := [directory for directory in requested_paths if "://" in str(directory)]:
        url = redact_secrets(str(urls[0]))
        raise ValueError(f"scratch must be a directory on this machine, not {url}.")
    parents = [Path(directory).expanduser().resolve() for directory in requested_paths]
    return tuple(dict.fromkeys(parents)) or (
        _select_default_parent(worker_directory, _get_temp_directory()),
    )


@contextlib.contextmanager
def wrap_write_errors(directory: Path) -> Iterator[None]:
    """Re-raise an OSError from a scratch write, adding `directory` and a suggested fix."""
    try:
        yield
    except OSError as error:
        if directory == _NO_DISK_PATH:
            raise OSError(
                "dtrees needs a directory for temporary files, but each default directory is "
                "read-only or in memory (tmpfs). Choose one with scratch= or DTREES_SCRATCH."
            ) from None
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = "the scratch disk is full" if is_full else error.strerror or error
        raise OSError(
            error.errno,
            f"Cannot write to {directory}: {cause}. Free disk space, increase memory_budget, or "
            "choose other directories with scratch= or DTREES_SCRATCH.",
        ) from error


def _get_temp_directory() -> str | None:
    with contextlib.suppress(FileNotFoundError):  # No candidate directory is writable.
        return tempfile.gettempdir()
    return None


@functools.cache
def _select_default_parent(worker_directory: str | None, temp_directory: str | None) -> Path:
    """Return the first usable of the arguments, /var/tmp and the user's cache directory.

    A directory is unusable if it is read-only, or if it is on tmpfs or ramfs, where paging out
    would free no memory.
    """
    candidates = [worker_directory, temp_directory, _PERSISTENT_TEMP_DIRECTORY]
    with contextlib.suppress(RuntimeError):  # The user has no home directory.
        candidates.append(platformdirs.user_cache_dir("dtrees"))
    for candidate in candidates:
        if candidate and Path(candidate).is_absolute():
            directory = Path(candidate).resolve()
            ancestor = next(filter(os.path.exists, (directory, *directory.parents)))
            if os.access(ancestor, os.W_OK) and not _is_on_memory_filesystem(directory):
                return directory
    return _NO_DISK_PATH


def _is_on_memory_filesystem(directory: Path) -> bool:
    fs_types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    enclosing_types = (
        fs_types[path] for path in (directory, *directory.parents) if path in fs_types
    )
    return next(enclosing_types, None) in _MEMORY_FILESYSTEM_TYPES


def _remove_stale_directories(parent: Path) -> None:
    """Remove this user's unlocked directories whose owner exited or whose heartbeat expired."""
    with contextlib.suppress(OSError):
        for directory in parent.glob(f"{_DIRECTORY_PREFIX}*"):
            with contextlib.suppress(OSError):  # The directory is locked or already removed.
                owner_file = directory / _OWNER_FILE
                if _is_current_user_scratch_directory(directory) and (
                    has_owner_exited(owner_file) or has_heartbeat_expired(owner_file)
                ):
                    release_lock = acquire_lock(directory / _LOCK_FILE)
                    release_lock()
                    shutil.rmtree(directory, ignore_errors=True)


_remove_stale_directories_once = functools.cache(_remove_stale_directories)


def list_scratch_directories(process: psutil.Process) -> list[Path]:
    """Return the scratch directories of a running process, which holds their lock files open."""
    with contextlib.suppress(psutil.Error):
        paths = [Path(file.path) for file in process.open_files()]
        return [
            path.parent
            for path in paths
            if path.name == _LOCK_FILE and path.parent.name.startswith(_DIRECTORY_PREFIX)
        ]
    return []


def _is_current_user_scratch_directory(directory: Path) -> bool:
    """Return whether `directory` belongs to this user, is not a symlink, and has an owner file."""
    is_owned = os.name == "nt" or directory.lstat().st_uid == os.getuid()
    return is_owned and not directory.is_symlink() and (directory / _OWNER_FILE).exists()


class SpillRecord(NamedTuple):
    """The location of one record batch in a `SpillFile`."""

    offset: int
    n_bytes: int
    n_decoded_bytes: int


class _SpooledFile(tempfile.SpooledTemporaryFile[bytes]):
    """A file that is in memory while it is small, and needs `directory` only after that."""

    def __init__(self, directory: Path) -> None:
        super().__init__(
            _MAX_IN_MEMORY_SPILL_BYTES, buffering=_SPILL_BUFFER_BYTES, dir=str(directory)
        )
        self._directory = directory

    def rollover(self) -> None:
        with wrap_write_errors(self._directory):
            self._directory.mkdir(parents=True, exist_ok=True)
            super().rollover()


class SpillFile:
    """Compressed record batches in a temporary file, with random access.

    Small files stay in memory. The file is unlinked, so the operating system removes it even after
    a crash.
    """

    def __init__(self) -> None:
        self._file = _SpooledFile(resolve_scratch_paths(None)[0])
        self._lock = threading.Lock()
        self.close = weakref.finalize(self, self._file.close)

    def append(self, batch: pa.RecordBatch) -> SpillRecord:
        data = serialize_ipc_stream(batch, should_compress=True)
        return SpillRecord(self._file.tell(), self._file.write(data), batch.nbytes)

    def read(self, record: SpillRecord) -> pa.Table:
        return open_ipc_stream(self._read_bytes(record.offset, record.n_bytes)).read_all()

    def spill_batches(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        """Write `batches` of one schema now, and return an iterator that reads them in order.

        Unlike `append`, this takes no memory per batch and little time per small batch. Nothing may
        be written after the first read.
        """
        codec, start, schema = pa.Codec("lz4_raw"), self._file.tell(), None
        for index, batch in enumerate(batches):
            if index == 0 and not any(map(_may_contain_dictionary, batch.schema.types)):
                schema = batch.schema
            message = serialize_ipc_stream(batch) if schema is None else batch.serialize()
            data = codec.compress(message)
            self._file.write(_MESSAGE_PREFIX.pack(len(data), len(message)))
            self._file.write(data)
        return self._read_batches(start, self._file.tell(), codec, schema)

    def _read_batches(
        self, offset: int, stop: int, codec: pa.Codec, schema: pa.Schema | None
    ) -> Iterator[pa.RecordBatch]:
        """Read IPC messages of `schema` or, if it is None, IPC streams of one batch each."""

        def read_batch() -> pa.RecordBatch:  # A function, so that no buffer outlives its batch.
            nonlocal offset
            prefix = self._read_bytes(offset, _MESSAGE_PREFIX.size)
            n_bytes, n_message_bytes = _MESSAGE_PREFIX.unpack(prefix)
            data = self._read_bytes(offset + len(prefix), n_bytes)
            offset += len(prefix) + n_bytes
            message = codec.decompress(data, n_message_bytes)
            if schema is None:
                return open_ipc_stream(message).read_next_batch()
            return pa.ipc.read_record_batch(message, schema)

        while offset < stop:
            yield read_batch()

    def _read_bytes(self, offset: int, n_bytes: int) -> pa.Buffer:
        data = pa.allocate_buffer(n_bytes)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(data)
        return data


def _may_contain_dictionary(dtype: pa.DataType) -> bool:
    return isinstance(dtype, pa.DictionaryType | pa.BaseExtensionType) or dtype.num_fields > 0
