"""Run a callback before each file operation on a dataset, to simulate kills and concurrency."""

import contextlib
import itertools
import os
import threading

import pytest

from dtrees_storage.dataset import roots


class SimulatedKillError(Exception):
    pass


def _wrap(function, callback):
    def call_with_callback(*arguments, **keywords):
        callback()
        return function(*arguments, **keywords)

    return call_with_callback


class _InterceptedFileSystem:
    def __init__(self, filesystem, callback):
        self._filesystem = filesystem
        self.pipe_file = _wrap(filesystem.pipe_file, callback)
        self.rm_file = _wrap(filesystem.rm_file, callback)

    def __getattr__(self, name):
        return getattr(self._filesystem, name)


@contextlib.contextmanager
def intercept_writes(callback):
    """Call `callback()` before each operation that changes a directory or an object store."""
    open_filesystem = roots.open_filesystem

    def open_intercepted_filesystem(*arguments):
        filesystem, path = open_filesystem(*arguments)
        return _InterceptedFileSystem(filesystem, callback), path

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(roots, "open_filesystem", open_intercepted_filesystem)
        for name in ("link", "mkdir", "rename", "replace", "rmdir", "unlink"):
            patch.setattr(os, name, _wrap(getattr(os, name), callback))
        yield


@contextlib.contextmanager
def intercept_reads(callback):
    """Call `callback()` before each read of a file."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("read", "read_ranges"):
            patch.setattr(roots.Root, name, _wrap(getattr(roots.Root, name), callback))
        yield


class Trigger:
    """A callback that runs `action` once: at the first call that reaches `call_index`."""

    def __init__(self, call_index, action):
        self.has_fired = False
        self._call_index, self._action = call_index, action
        self._calls, self._lock = itertools.count(), threading.Lock()
        self._error = None

    def __call__(self):
        with self._lock:
            is_due = next(self._calls) == self._call_index
        if is_due:
            self.has_fired = True
            try:
                self._action()
            except BaseException as error:  # The intercepted code might suppress it.
                self._error = error

    def raise_action_error(self):
        if self._error:
            raise self._error


def run_until_killed(write, operation_index):
    """Run `write()`, failing its file operations from `operation_index` on. Return if any failed.

    No error handler can then clean up, so the files are left as after a SIGKILL. Unlike the forked
    processes of crash_injection.py, this also works with an S3 client.
    """
    trigger = Trigger(operation_index, lambda: None)

    def fail_if_killed():
        trigger()
        if trigger.has_fired:
            raise SimulatedKillError

    with intercept_writes(fail_if_killed):
        try:
            write()
        except SimulatedKillError, OSError:
            if not trigger.has_fired:
                raise
    return trigger.has_fired
