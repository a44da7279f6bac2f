"""Press Ctrl-C in a terminal during each command: `python -m benchmarks.interrupts`.

The exit status is 1 unless each command ends within 2 s, with one line, and leaves nothing behind.
"""

import contextlib
import os
import pty
import select
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import dtrees

_N_ROWS = 300_000
_MAX_EXIT_SECONDS = 2
_OUTPUT_TIMEOUT_SECONDS = 120
_TRAIN = "train rows.parquet --target c0 --task regression --out new --set n_estimators=5000"
_INPUTS = " ".join(f"copy{index}.parquet" for index in range(40))
#: A checkpoint is kept for the next run, and so are the marker and the lock of a dataset's root.
_PERSISTENT_PATHS = ("checkpoint", "new", "new/dtrees-root.json", "new/.dtrees.lock")
#: Each command, and the output after which to press Ctrl-C. None is while the workers start.
_CASES = [
    (_TRAIN, "ETA"),
    (f"{_TRAIN} --workers 2", None),
    (f"{_TRAIN} --workers 2 --checkpoint checkpoint --log-level info", "ETA"),
    (f"{_TRAIN} --workers 2 --model forest", "growing"),
    (f"predict model {_INPUTS} --out new.csv --workers 2", "ETA"),
    (f"evaluate model {_INPUTS} --target c0", "ETA"),
    (f"ingest {_INPUTS} --out new", "ETA"),
]


def main() -> None:
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        table = pd.DataFrame(np.random.default_rng(0).random((_N_ROWS, 10))).add_prefix("c")
        table.to_parquet("rows.parquet")
        for name in _INPUTS.split():
            os.link("rows.parquet", name)
        dtrees.GradientBoostingRegressor(n_estimators=50).fit(table[:5000], "c0").save("model")
        Path("scratch").mkdir()
        os.environ["DTREES_SCRATCH"] = os.environ["TMPDIR"] = str(Path("scratch").absolute())
        results = [_interrupt_command(*case) for case in _CASES]
    sys.exit(not all(results))


def _interrupt_command(command: str, trigger: str | None) -> bool:
    allowed_paths = {*Path().rglob("*"), *map(Path, _PERSISTENT_PATHS)}
    arguments = [sys.executable, "-m", "dtrees.cli", *command.split()]
    pid, terminal = pty.fork()
    if not pid:
        os.execv(sys.executable, arguments)
    process, output = psutil.Process(pid), ""
    deadline = time.monotonic() + _OUTPUT_TIMEOUT_SECONDS
    while not (trigger in output if trigger else len(process.children()) > 2):
        output += _read_output(terminal) or ""
        if time.monotonic() > deadline or process.status() == psutil.STATUS_ZOMBIE:
            raise RuntimeError(f"dtrees {command} did not print {trigger!r}: {output}")
    children, start_time, final_output = process.children(recursive=True), time.monotonic(), ""
    os.write(terminal, b"\x03")
    while (text := _read_output(terminal)) is not None:
        final_output += text
    exit_code, seconds = process.wait(), time.monotonic() - start_time
    os.close(terminal)
    psutil.wait_procs(children, timeout=1)
    leftovers = [*filter(_is_running, children), *set(Path().rglob("*")) - allowed_paths]
    print(f"dtrees {command.replace(_INPUTS, '*.parquet')}")
    for line in (output + "\n" + final_output).replace("\x1b[K", "").split("\n"):
        print("   ", next(filter(str.strip, reversed(line.split("\r"))), ""))
    print(f"    exit code {exit_code} after {seconds:.2f} s; left behind: {leftovers}", flush=True)
    is_clean = final_output.count("\n") == 1 and not leftovers
    return is_clean and exit_code == 130 and seconds < _MAX_EXIT_SECONDS


def _read_output(terminal: int) -> str | None:
    """Return the available output, or None once every process has closed the terminal."""
    if not select.select([terminal], [], [], 0.05)[0]:
        return ""
    with contextlib.suppress(OSError):
        return os.read(terminal, 65536).decode(errors="replace") or None
    return None


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    main()
