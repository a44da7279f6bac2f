import errno
import itertools
import os
import subprocess
import sys

import pytest

from dtrees import ingest, open_dataset
from tests.storage.dataset import crash_injection
from tests.storage.dataset.crash_injection import (
    EXPECTED_TABLES_BY_ACTION,
    OLD_TABLE,
    get_roots,
    prepare_dataset,
    run_write,
)


def read_rows(directory):
    try:
        dataset = open_dataset(directory / "b")
    except FileNotFoundError:
        return None
    dataset.verify()
    return dataset.to_arrow()


def check_and_recover_dataset(action, directory):
    """Assert that the dataset has its pre-write or post-write rows.

    Retry the interrupted write if it was not committed, and return whether it was committed.
    """
    expected_before_write, expected_after_write = EXPECTED_TABLES_BY_ACTION[action]
    rows = read_rows(directory)
    is_committed = rows is not None and rows == expected_after_write
    if not is_committed:
        assert rows == expected_before_write
        run_write(action, directory)
        assert read_rows(directory) == expected_after_write
    return is_committed


@pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")
@pytest.mark.parametrize("action", EXPECTED_TABLES_BY_ACTION)
def test_write_is_atomic_under_sigkill_at_each_rename_or_remove(tmp_path, action):
    subprocess.run([sys.executable, crash_injection.__file__, tmp_path, action], check=True)
    directories = sorted((tmp_path / action).iterdir(), key=lambda directory: int(directory.name))
    is_committed = [check_and_recover_dataset(action, directory) for directory in directories]
    assert is_committed == sorted(is_committed)
    assert is_committed.count(False) > 10
    assert is_committed.count(True) > 1
    for directory in directories:  # The next write removes the files of a killed writer.
        ingest(OLD_TABLE, get_roots(directory), overwrite=True)
        prefixes = sorted(path.name[:8] for path in directory.glob("*/*") if path.suffix != ".lock")
        assert prefixes == ["dtrees-r", "dtrees-r", "manifest", "segment-", "segment-"]


@pytest.mark.parametrize("function_name", ["replace", "fsync"])
@pytest.mark.parametrize("action", ["ingest", "append"])
def test_write_is_atomic_under_enospc(tmp_path, monkeypatch, action, function_name):
    def make_failing_function(first_failing_call):
        original_function, call_numbers = getattr(os, function_name), itertools.count(1)

        def call_or_fail(*arguments):
            if next(call_numbers) >= first_failing_call:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return original_function(*arguments)

        return call_or_fail

    error_codes = []
    for first_failing_call in itertools.count(1, 1 if function_name == "replace" else 3):
        directory = tmp_path / str(first_failing_call)
        prepare_dataset(action, directory)
        with monkeypatch.context() as patch:
            patch.setattr(os, function_name, make_failing_function(first_failing_call))
            try:
                run_write(action, directory)
                break
            except OSError as error:
                error_codes.append(error.errno)
        n_segments = len(list(directory.glob("a/segment-*")))
        is_committed = check_and_recover_dataset(action, directory)
        assert n_segments == (action == "append") + is_committed
    assert len(error_codes) > 5
    assert set(error_codes) == {errno.ENOSPC}
