"""Run a write in a forked process, killing it at its Nth rename or remove for N = 1, 2, ...

Usage: crash_injection.py DIRECTORY. DIRECTORY/ACTION/N is the dataset after a kill at the Nth
rename or remove.
"""

import gc
import itertools
import os
import signal
import sys
from pathlib import Path

import pyarrow as pa

from dtrees import ingest, open_dataset
from dtrees_storage.dataset import roots

OLD_TABLE, NEW_TABLE = pa.table({"x": range(20)}), pa.table({"x": range(20, 50)})
#: The rows of the dataset before and after each action.
EXPECTED_TABLES_BY_ACTION = {
    "ingest": (None, NEW_TABLE),
    "overwrite": (OLD_TABLE, NEW_TABLE),
    "append": (OLD_TABLE, pa.concat_tables([OLD_TABLE, NEW_TABLE])),
}


def get_roots(directory):
    return [directory / "a", directory / "b"]


def prepare_dataset(action, directory):
    if action != "ingest":
        ingest(OLD_TABLE, get_roots(directory))


def run_write(action, directory):
    if action == "append":
        open_dataset(directory / "b").append(NEW_TABLE)
    else:
        ingest(NEW_TABLE, get_roots(directory), overwrite=action == "overwrite")


def install_kill_hook(step):
    steps = itertools.count(1)

    def kill_at_step(event, _):
        if event in ("os.rename", "os.remove") and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(kill_at_step)


def kill_at_every_step(action, directory):
    for step in itertools.count(1):
        prepare_dataset(action, directory / str(step))
        if not (child_pid := os.fork()):
            install_kill_hook(step)
            run_write(action, directory / str(step))
            os._exit(0)
        if (exit_code := os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])) != -signal.SIGKILL:
            assert exit_code == 0
            return


if __name__ == "__main__":
    os.fsync = lambda descriptor: None
    roots.start_writeback = lambda path: None
    ingest(OLD_TABLE, get_roots(Path(sys.argv[1], "warm-up")))  # Loads the kernels before forking.
    gc.freeze()  # Otherwise a full collection in a fork copies every page.
    kill_at_every_step(sys.argv[2], Path(sys.argv[1], sys.argv[2]))
