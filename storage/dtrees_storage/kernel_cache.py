"""The files of the kernel cache: their directories, CPU targets, and locks.

Each file contains one overload of one kernel. Its name includes digests of the source code, the
argument types and the CPU, and it is written atomically, so the cache needs no index.
"""

import contextlib
import functools
import hashlib
import itertools
import logging
import os
import secrets
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs
import psutil
from filelock import FileLock, Timeout

_X86_64_V2 = "+cx16,+popcnt,+sahf,+sse3,+sse4.1,+sse4.2,+ssse3"
_X86_64_V3 = f"{_X86_64_V2},+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+xsave"
#: The LLVM features of each CPU name whose code runs on many CPU models, fastest first.
PORTABLE_CPU_FEATURES = {
    "x86-64-v4": f"{_X86_64_V3},+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl",
    "x86-64-v3": _X86_64_V3,
    "x86-64-v2": _X86_64_V2,
    "generic": "+neon",  # Any 64-bit ARM CPU.
}

_LOCK_TIMEOUT_SECONDS = 30  # Much longer than the compile time of any kernel.
_RUN_MARKER_PREFIX = "compiling."
_RUN_MARKER_LIFETIME_SECONDS = 86_400


@functools.cache
def list_portable_cpus(cpu_features: str) -> list[str]:
    """Return the portable CPU names whose code runs on a CPU with `cpu_features`, fastest first.

    The list is empty if NUMBA_CPU_NAME selects one target explicitly.
    """
    if os.environ.get("NUMBA_CPU_NAME"):
        return []
    return [
        name
        for name, required_features in PORTABLE_CPU_FEATURES.items()
        if set(required_features.split(",")) <= set(cpu_features.split(","))
    ]


@dataclass(frozen=True)
class CacheDirectory:
    """A directory of cached kernels."""

    path: Path
    is_writable: bool
    #: Whether the directory is inside the temporary directory. Another user may be able to replace
    #: it there, so the owner of every file is checked after opening it.
    is_temporary: bool = False

    def read(self, name: str) -> bytes | None:
        """Return the content of a file, or None if it is missing, unreadable or untrusted."""
        with contextlib.suppress(OSError), (self.path / name).open("rb") as file:
            if not self.is_temporary or _is_private(os.fstat(file.fileno())):
                return file.read()
        return None

    def write(self, name: str, data: bytes) -> None:
        """Write a file atomically. A failure, such as a full disk, only causes a later miss."""
        temporary_path = self.path / f"{secrets.token_hex(8)}.tmp"
        opener = functools.partial(os.open, mode=0o600 if self.is_temporary else 0o666)
        with contextlib.suppress(OSError):
            try:
                with open(temporary_path, "xb", opener=opener) as file:
                    file.write(data)
                temporary_path.replace(self.path / name)
            finally:
                temporary_path.unlink(missing_ok=True)

    def remove_files(self, pattern: str, is_stale: Callable[[Path], bool]) -> None:
        for path in self.path.glob(pattern):
            with contextlib.suppress(OSError):
                if is_stale(path):
                    path.unlink()

    @contextlib.contextmanager
    def lock(self, is_cached: Callable[[], bool]) -> Iterator[None]:
        """Lock the directory, so that concurrent processes do not compile the same kernel twice.

        After a timeout, continue without the lock. If the lock holder has not cached this kernel by
        then, assume that it is stalled: later calls use a zero timeout until one acquires the lock.
        """
        lock = _get_directory_lock(self.path, os.getpid())
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock)
                lock.timeout = _LOCK_TIMEOUT_SECONDS
            except Timeout:
                if not is_cached():
                    lock.timeout = 0
            except OSError:  # The filesystem does not support locks.
                pass
            yield


@functools.cache
def list_cache_directories(source_directory: Path, configured_root: str) -> list[CacheDirectory]:
    """Return the directories to search for the kernels of the modules in `source_directory`.

    The candidates are under `configured_root` (NUMBA_CACHE_DIR), in `__pycache__`, in the user's
    cache directory, and in the temporary directory. The list ends at the first writable one.
    """
    digest = hashlib.sha256(os.fsencode(source_directory)).hexdigest()[:16]
    name = f"{source_directory.name}-{digest}"

    def iter_candidates() -> Iterator[tuple[Path, bool]]:
        if configured_root:
            yield Path(configured_root, name).absolute(), False
        yield source_directory / "__pycache__", False
        with contextlib.suppress(RuntimeError):  # The user has no home directory.
            if (user_root := platformdirs.user_cache_path("dtrees")).is_absolute():
                yield user_root / "kernels" / name, False
        with contextlib.suppress(OSError):  # No temporary directory is writable.
            yield _create_private_root() / name, True

    directories = []
    for path, is_temporary in iter_candidates():
        directories.append(CacheDirectory(path, _try_create_writable(path), is_temporary))
        if directories[-1].is_writable:
            break
    return directories


def _try_create_writable(directory: Path) -> bool:
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return False
    return True


def _create_private_root() -> Path:
    """Return a directory in the temporary directory that only this user can write.

    Any user can create the predictable name first, so each untrusted name is skipped.
    """
    prefix = f"dtrees-kernels-{os.getuid() if os.name == 'posix' else 0}"
    for index in itertools.count():
        root = Path(tempfile.gettempdir(), f"{prefix}-{index}")
        with contextlib.suppress(FileExistsError):
            root.mkdir(0o700)
            break
        if stat.S_ISDIR((status := root.lstat()).st_mode) and _is_private(status):
            break
    return root


def _is_private(status: os.stat_result) -> bool:
    """Return whether only this user can write a file. Windows has per-user temporary files."""
    is_shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return os.name != "posix" or (status.st_uid == os.getuid() and not is_shared)


@functools.cache
def _get_directory_lock(directory: Path, pid: int) -> FileLock:
    """Return a lock per `directory` and `pid`: a forked child cannot use its parent's lock."""
    return FileLock(directory / "kernels.lock", _LOCK_TIMEOUT_SECONDS, thread_local=False)


@functools.cache
def log_compilation_once(configured_root: str) -> None:
    """Log that kernels are being compiled, unless another process of this run has logged it.

    A run is a process group, such as a script with its local Dask or joblib workers.
    """
    directory = list_cache_directories(Path(__file__).parent, configured_root)[-1]
    if not directory.is_writable:
        message = "dtrees is compiling kernels. To reuse them, set NUMBA_CACHE_DIR to a directory."
    elif _try_mark_run(directory):
        message = "dtrees is compiling kernels; later runs will reuse them."
    else:
        return
    logging.getLogger("dtrees").warning(message)


def _try_mark_run(directory: CacheDirectory) -> bool:
    """Create the marker file of this process group. Return False if it already exists."""
    expiry_time = time.time() - _RUN_MARKER_LIFETIME_SECONDS
    directory.remove_files(f"{_RUN_MARKER_PREFIX}*", lambda p: p.stat().st_mtime < expiry_time)
    try:
        leader = psutil.Process(os.getpgrp() if os.name == "posix" else os.getpid())
        name = f"{_RUN_MARKER_PREFIX}{leader.pid}.{leader.create_time():.0f}"
        (directory.path / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    except OSError, psutil.Error:  # The group's leader has exited, or the disk is full.
        pass
    return True
