import errno
import os
import socket
import stat
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace

import psutil
import pytest

from dtrees_storage import temporary
from dtrees_storage.temporary import ScratchDirectories, resolve_scratch_paths
from tests.storage.filesystems import disable_locks

OWNER_SCRIPT = """
import sys
from dtrees_storage.temporary import ScratchDirectories
scratch = ScratchDirectories(sys.argv[1])
(scratch.directories[0] / "data").touch()
print(scratch.directories[0].name, flush=True)
sys.stdin.read()
"""


def start_owner_process(parent):
    command = [sys.executable, "-c", OWNER_SCRIPT, parent]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_directories_are_private_created_on_first_use_and_removed(tmp_path):
    with ScratchDirectories([tmp_path / "a", tmp_path / "b"]) as scratch:
        assert not list(tmp_path.iterdir())
        directories = scratch.directories
        assert [directory.parent.name for directory in directories] == ["a", "b"]
        assert {stat.S_IMODE(directory.stat().st_mode) for directory in directories} == {0o700}
    assert not list(tmp_path.glob("*/*"))


def test_paths_argument_overrides_the_environment_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("DTREES_SCRATCH", f"{tmp_path / 'a'}{os.pathsep}{tmp_path / 'b'}")
    assert ScratchDirectories().parents == (tmp_path / "a", tmp_path / "b")
    assert ScratchDirectories(str(tmp_path)).parents == (tmp_path,)


@pytest.mark.parametrize(("filesystem_type", "is_chosen"), [("ext4", True), ("tmpfs", False)])
def test_default_is_the_temp_directory_unless_it_is_in_memory(
    tmp_path, monkeypatch, filesystem_type, is_chosen
):
    mounts = [SimpleNamespace(mountpoint=str(tmp_path.parent), fstype=filesystem_type)]
    monkeypatch.delenv("DTREES_SCRATCH", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert (resolve_scratch_paths(None) == (tmp_path,)) is is_chosen


@pytest.mark.parametrize(("filesystem_type", "expected"), [("ext4", "worker"), ("tmpfs", "temp")])
def test_worker_directory_is_the_default_unless_it_is_in_memory(
    tmp_path, monkeypatch, filesystem_type, expected
):
    mounts = [SimpleNamespace(mountpoint=str(tmp_path / "worker"), fstype=filesystem_type)]
    monkeypatch.delenv("DTREES_SCRATCH", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert resolve_scratch_paths(None, str(tmp_path / "worker")) == (tmp_path / expected,)


def test_without_a_disk_only_calls_that_write_scratch_fail(tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint="/", fstype="tmpfs")]
    monkeypatch.delenv("DTREES_SCRATCH", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    temporary.SpillFile().close()
    with ScratchDirectories() as scratch, pytest.raises(OSError, match=r"tmpfs.*DTREES_SCRATCH"):
        _ = scratch.directories


def test_live_process_keeps_its_directory_and_removes_it_at_exit(tmp_path):
    with start_owner_process(tmp_path) as owner:
        directory = tmp_path / owner.stdout.readline().strip()
        ScratchDirectories(tmp_path)
        assert (directory / "data").exists()
    assert not directory.exists()


def test_next_run_removes_only_the_directories_of_killed_processes(tmp_path):
    (tmp_path / "dtrees-scratch-of-mine").mkdir()
    with start_owner_process(tmp_path) as owner:
        directory = tmp_path / owner.stdout.readline().strip()
        owner.kill()
    assert directory.exists()
    ScratchDirectories(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["dtrees-scratch-of-mine"]


def test_cleanup_keeps_other_directories_of_the_same_process(tmp_path):
    with ScratchDirectories(tmp_path) as first, ScratchDirectories(tmp_path) as second:
        assert all(directory.exists() for directory in first.directories + second.directories)


def test_error_for_an_unusable_path_names_it_and_suggests_a_fix(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"file.*DTREES_SCRATCH"):
        _ = ScratchDirectories(tmp_path / "file").directories
    with pytest.raises(ValueError, match="on this machine"):
        ScratchDirectories("memory://scratch")


def clean_up_from_another_host(parent, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another-host")
        patch.setattr(psutil, "pid_exists", lambda pid: False)
        with ScratchDirectories(parent) as scratch:
            assert scratch.directories[0].exists()


def expire_heartbeat(directory):
    os.utime(directory / "dtrees-scratch", (0, 0))


@pytest.mark.parametrize("error_code", [None, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_live_scratch_is_kept_without_working_locks(tmp_path, monkeypatch, error_code):
    disable_locks(monkeypatch, error_code)
    with ScratchDirectories(tmp_path) as live, ScratchDirectories(tmp_path) as sibling:
        (directory,) = live.directories
        clean_up_from_another_host(tmp_path, monkeypatch)
        expire_heartbeat(directory)  # Simulates a suspended process.
        assert sorted(sibling.directories + live.directories) == sorted(tmp_path.iterdir())


def test_scratch_of_another_host_is_removed_once_its_heartbeat_expires(tmp_path, monkeypatch):
    with start_owner_process(tmp_path) as owner:
        directory = tmp_path / owner.stdout.readline().strip()
        expire_heartbeat(directory)
        clean_up_from_another_host(tmp_path, monkeypatch)
        assert directory.exists()  # The owner process still holds the lock.
        owner.kill()
    clean_up_from_another_host(tmp_path, monkeypatch)
    assert not directory.exists()


def test_an_idle_owner_renews_its_heartbeat(tmp_path, monkeypatch):
    monkeypatch.setattr(temporary, "HEARTBEAT_INTERVAL_SECONDS", 0.01)
    disable_locks(monkeypatch)
    with ScratchDirectories(tmp_path) as scratch:
        (directory,) = scratch.directories
        expire_heartbeat(directory)
        while (directory / "dtrees-scratch").stat().st_mtime == 0:
            time.sleep(0.01)
        clean_up_from_another_host(tmp_path, monkeypatch)
        assert directory.exists()
