"""Ctrl-C, sent to the process group as a terminal does."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from dtrees.cli.main import main

CHILD = """
import time
from dtrees_storage.temporary import ScratchDirectories
scratch = ScratchDirectories()
print(scratch.directories[0], flush=True)
time.sleep(60)
"""
# With "stalled", the main thread never runs Python's signal handler, as in a long kernel.
PROGRAM = f"""
import signal, subprocess, sys, time
import dtrees_storage.temporary
from dtrees.cli import interrupts, main

@main.commands.command()
def work():
    interrupts.call_with_interrupts_blocked(
        lambda: subprocess.Popen([sys.executable, "-c", {CHILD!r}])
    )
    if is_stalled:
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        time.sleep(60)
    finally:
        print("cleaned up", flush=True)

is_stalled = sys.argv.pop() == "stalled"
signal.signal(signal.SIGINT, signal.default_int_handler)
main.main()
"""


@pytest.mark.parametrize(("mode", "expected"), [("normal", "cleaned up\n"), ("stalled", "")])
def test_ctrl_c_prints_one_line_and_leaves_no_process_or_scratch(tmp_path, mode, expected):
    with subprocess.Popen(
        [sys.executable, "-c", PROGRAM, "work", mode],
        env=os.environ | {"DTREES_SCRATCH": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        assert process.stdout.readline().startswith(str(tmp_path))
        assert len(psutil.Process(process.pid).children()) == 1
        os.killpg(process.pid, signal.SIGINT)
        # The pipes reach their end only when the child has exited too.
        assert process.communicate(timeout=30) == (expected, "error: Interrupted.\n")
    assert process.returncode == 130
    assert not list(tmp_path.iterdir())


def test_the_subprocess_of_compile_does_not_receive_ctrl_c(monkeypatch):
    blocked_signals = set()

    def record_signal_mask(command, env):
        blocked_signals.update(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr("dtrees.cli.interrupts._stderr_descriptors", [2])
    monkeypatch.setattr("dtrees_storage.kernel_cache.list_portable_cpus", lambda _: ["generic"])
    monkeypatch.setattr(subprocess, "run", record_signal_mask)
    main(["compile"])
    assert signal.SIGINT in blocked_signals
