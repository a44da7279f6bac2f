"""The compilation cache, tested by running a generated package in subprocesses."""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from filelock import FileLock

from dtrees_storage.jit import get_cpu_features
from dtrees_storage.kernel_cache import PORTABLE_CPU_FEATURES, list_portable_cpus

CALLER = """
from dtrees_probe.callee import add_shift
from dtrees_storage.jit import kernel

@kernel
def shift_first_value(values):
    return add_shift(values[0])
"""
CALLEE = """
import dtrees_probe.constants
from dtrees_storage.jit import inline

@inline
def add_shift(value):
    return value + dtrees_probe.constants.SHIFT
"""
# Skips garbage collection, SciPy and interpreter shutdown, which would dominate the run time.
PROGRAM = """
import contextlib, gc, json, os, sys
gc.disable()
sys.modules["scipy"] = None
import numpy as np
from dtrees_storage.jit import compile_in_subprocess
from dtrees_probe.caller import shift_first_value

mode, *dtypes = sys.argv[1:]
if mode == "exit_during_save":
    os.replace = lambda *_: os._exit(0)
if mode == "short_timeout":
    sys.modules["dtrees_storage.kernel_cache"]._LOCK_TIMEOUT_SECONDS = 0.2
if read_only_directory := os.environ.get("READ_ONLY_DIRECTORY"):  # Root ignores permissions.
    cache = sys.modules["dtrees_storage.kernel_cache"]
    create = cache._try_create_writable
    cache._try_create_writable = lambda path: str(path) != read_only_directory and create(path)
print(flush=True)
sys.stdin.read()
with compile_in_subprocess() if mode == "subprocess" else contextlib.nullcontext():
    values = [shift_first_value(np.full(8, 5, dtype)) for dtype in dtypes]
print(json.dumps([values, sum(shift_first_value.stats.cache_misses.values())]), flush=True)
os._exit(0)
"""


class ProbePackage:
    """A package whose kernel returns 5 + SHIFT. Kernel, callee and SHIFT are in separate files."""

    def __init__(self, parent):
        self.directory = parent / "dtrees_probe"
        self.directory.mkdir()
        self.write_modules(__init__="", caller=CALLER, callee=CALLEE, constants="SHIFT = 1")

    def write_modules(self, **modules):
        for bytecode in self.directory.rglob("*.pyc"):
            bytecode.unlink()  # Python's bytecode cache would miss an edit within the same second.
        for name, text in modules.items():
            (self.directory / f"{name}.py").write_text(text)

    def run_kernel(self, *dtypes, mode="default", **environment):
        """Return the kernel's values and how many times the process compiled it."""
        return self.run_concurrently([dtypes], mode, **environment)[0]

    def run_concurrently(self, dtypes_by_process, mode="default", **environment):
        with contextlib.ExitStack() as stack:
            processes = [
                stack.enter_context(self._start_process([mode, *dtypes], environment))
                for dtypes in dtypes_by_process
            ]
            for process in processes:
                process.stdout.readline()
            for process in processes:
                process.stdin.close()
            outputs = [process.stdout.read() for process in processes]
        assert not any(process.returncode for process in processes)
        return [tuple(json.loads(output or "[]")) for output in outputs]

    def _start_process(self, arguments, environment):
        inherited = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
        return subprocess.Popen(
            [sys.executable, "-c", PROGRAM, *arguments],
            cwd=self.directory.parent,
            env=inherited | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )


@pytest.fixture
def package(tmp_path):
    return ProbePackage(tmp_path)


def test_kernel_is_recompiled_if_an_imported_file_or_numba_boundscheck_changes(package):
    assert package.run_kernel("i8") == ([6], 1)
    package.write_modules(unrelated="SHIFT = 9")
    assert package.run_kernel("i8") == ([6], 0)
    package.write_modules(callee=CALLEE.replace("value +", "value -"))
    assert package.run_kernel("i8") == ([4], 1)
    package.write_modules(constants="SHIFT = 2")
    assert package.run_kernel("i8") == ([3], 1)
    assert package.run_kernel("i8", NUMBA_BOUNDSCHECK="1") == ([3], 1)


def test_concurrent_processes_compile_each_signature_once(package):
    results = package.run_concurrently([("i8", "f4"), ("f4", "u1"), ("u1", "i8")])
    assert [values for values, _ in results] == [[6, 6]] * 3
    assert sum(n_compiled for _, n_compiled in results) == 3
    assert package.run_kernel("i8", "f4", "u1") == ([6, 6, 6], 0)


def test_read_only_cache_of_a_portable_cpu_is_used_and_extended(package, tmp_path):
    cpu = list_portable_cpus(get_cpu_features())[-1]
    package.run_kernel("i8", NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=PORTABLE_CPU_FEATURES[cpu])
    read_only, writable = package.directory / "__pycache__", tmp_path / "home"
    environment = {"READ_ONLY_DIRECTORY": str(read_only), "XDG_CACHE_HOME": str(writable)}
    assert package.run_kernel("i8", "f4", mode="subprocess", **environment) == ([6, 6], 0)
    assert [len(list(path.rglob("*.nbc"))) for path in (read_only, writable)] == [1, 1]


def test_kill_during_save_does_not_restore_stale_code(package):
    package.run_kernel("i8")
    package.write_modules(constants="SHIFT = 2")
    assert package.run_kernel("i8", mode="exit_during_save") == ()
    assert package.run_kernel("i8") == ([7], 1)


def test_stalled_lock_holder_blocks_neither_loading_nor_compilation(package):
    package.run_kernel("i8")
    with FileLock(package.directory / "__pycache__" / "kernels.lock"):
        assert package.run_kernel("i8") == ([6], 0)
        assert package.run_kernel("f4", "u1", mode="short_timeout") == ([6, 6], 2)
    assert package.run_kernel("i8", "f4", "u1") == ([6, 6, 6], 0)


def test_stale_code_is_removed_after_an_edit(package):
    package.run_kernel("i8", "f4")
    package.write_modules(constants="SHIFT = 2")
    package.run_kernel("i8")
    assert len(list(package.directory.rglob("*.nbc"))) == 1
