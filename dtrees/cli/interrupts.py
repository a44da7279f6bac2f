"""Ctrl-C handling for the command's process and the local workers that it starts.

A terminal sends SIGINT to the whole process group. The workers block it, so that only this process
reacts: the interrupted call cleans up, and then `exit_if_interrupted` ends every process.
"""

import contextlib
import os
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

EXIT_CODE = 130
#: The time that the interrupted call gets to clean up. A kernel or a network call can take longer.
_CLEANUP_TIMEOUT_SECONDS = 1.2

_interrupted = threading.Event()
_exit_lock = threading.Lock()
_stderr_descriptors: list[int] = []  # A duplicate of stderr, once the handler is installed.


def install_handler() -> None:
    """Handle SIGINT from now on, unless the parent process has disabled it."""
    if signal.getsignal(signal.SIGINT) is not signal.default_int_handler or not sys.stderr:
        return
    _stderr_descriptors.append(os.dup(2))
    # Python runs handlers only between bytecodes, but it writes to the wakeup socket at once.
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.detach())
    threading.Thread(target=_exit_after_timeout, args=[receiver], daemon=True).start()
    signal.signal(signal.SIGINT, _handle_interrupt)


def call_with_interrupts_blocked[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on a thread that blocks SIGINT, as do the threads and processes it starts."""
    future: Future[Result] = Future()

    def run_function() -> None:
        if _stderr_descriptors and os.name == "posix":
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future.result()


def exit_if_interrupted() -> None:
    """After Ctrl-C, kill the child processes, remove all scratch, print one line and exit.

    This skips the shutdown of Dask and of the interpreter, which can take several seconds.
    """
    if not _interrupted.is_set():
        return
    with _exit_lock:
        try:
            _kill_children_and_remove_scratch()
            erase_line = b"\r\x1b[K" if os.isatty(_stderr_descriptors[0]) else b""
            os.write(_stderr_descriptors[0], erase_line + b"error: Interrupted.\n")
        finally:
            os._exit(EXIT_CODE)


def _handle_interrupt(*_: object) -> None:
    # Libraries print tracebacks if KeyboardInterrupt is raised in a finalizer or a C callback.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    _interrupted.set()
    signal.signal(signal.SIGINT, lambda *_: None)
    raise KeyboardInterrupt


def _exit_after_timeout(receiver: socket.socket) -> None:
    while receiver.recv(1)[0] != signal.SIGINT:
        pass
    time.sleep(_CLEANUP_TIMEOUT_SECONDS)
    _interrupted.set()
    exit_if_interrupted()


def _kill_children_and_remove_scratch() -> None:
    import psutil

    children = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            # The resource tracker removes the workers' semaphores, and then exits by itself.
            if "multiprocessing.resource_tracker" not in " ".join(child.cmdline()):
                child.suspend()
                children.append(child)
    directories = []
    # No process has scratch before this module is imported, and importing it is slow.
    if temporary := sys.modules.get("dtrees_storage.temporary"):
        with contextlib.suppress(AttributeError):  # The import itself was interrupted.
            for process in (*children, psutil.Process()):
                directories += temporary.list_scratch_directories(process)
    for child in children:
        with contextlib.suppress(psutil.Error):
            child.kill()
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)
