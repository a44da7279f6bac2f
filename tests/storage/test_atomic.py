import errno
import itertools
import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest

from dtrees_storage.atomic import read_file, write_atomically
from dtrees_storage.partial_files import create_partial_file
from dtrees_storage.temporary import compute_host_id
from tests.storage.filesystems import NoReplaceFileSystem


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model [1].bin"
    path.write_bytes(b"old")
    return path


@pytest.mark.parametrize("prefix", ["", "file://"])
def test_write_replaces_content_and_leaves_no_temporary_file(path, prefix):
    write_atomically(f"{prefix}{path}", b"new")
    assert path.read_bytes() == b"new"
    assert list(path.parent.iterdir()) == [path]


def test_permissions_and_symlinks_are_preserved(path):
    path.chmod(0o600)
    link = path.with_name("latest")
    link.symlink_to(path)
    write_atomically(link, b"new")
    assert link.is_symlink()
    assert path.read_bytes() == b"new"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_enospc_keeps_the_old_content_and_the_error_names_the_file(path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*model \[1\]"):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_missing_directory_is_named_in_the_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        write_atomically(tmp_path / "absent" / "model", b"new")


def test_a_kill_before_the_rename_keeps_the_old_content_until_the_next_write(path):
    script = (
        "import os, sys; from dtrees_storage.atomic import write_atomically;"
        "os.fsync = lambda _: os.kill(os.getpid(), 9); write_atomically(sys.argv[1], b'new')"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert path.read_bytes() == b"old"
    assert len(list(path.parent.iterdir())) == 2
    write_atomically(path, b"new")
    assert list(path.parent.iterdir()) == [path]


def test_filesystem_with_rename_writes_a_partial_file_first(path):
    old_inode = path.stat().st_ino
    write_atomically(f"local://{path}", b"new")
    assert path.read_bytes() == b"new"
    assert path.stat().st_ino != old_inode
    assert list(path.parent.iterdir()) == [path]


def test_urls_are_written_through_fsspec():
    write_atomically("memory://atomic/model", b"old")
    write_atomically("memory://atomic/model", b"new")
    assert fsspec.filesystem("memory").cat("/atomic/*") == {"/atomic/model": b"new"}


def test_file_is_replaced_when_mv_rejects_an_existing_target(path):
    for content in (b"first", b"second"):
        write_atomically(f"noreplace://{path}", content)
        assert path.read_bytes() == content
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("is_permanent", [False, True])
@pytest.mark.parametrize("successful_move_count", [0, 1])
def test_failed_replacement_via_backup_keeps_the_old_content(
    path, monkeypatch, successful_move_count, is_permanent
):
    # The first call has index -1 and is not counted: it fails because the target exists.
    move, call_indices = NoReplaceFileSystem.mv, itertools.count(-1)

    def move_or_fail(filesystem, source, target):
        index = next(call_indices)
        if index == successful_move_count or (is_permanent and index > successful_move_count):
            raise ConnectionResetError
        move(filesystem, source, target)

    with monkeypatch.context() as patch:
        patch.setattr(NoReplaceFileSystem, "mv", move_or_fail)
        with pytest.raises(ConnectionResetError):
            write_atomically(f"noreplace://{path}", b"new")
    assert read_file(f"noreplace://{path}") == b"old"
    assert path.exists() or is_permanent
    write_atomically(f"noreplace://{path}", b"new")
    assert read_file(f"noreplace://{path}") == b"new"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("prefix", ["", "memory://", "noreplace://"])
def test_reading_a_missing_file_raises_file_not_found(tmp_path, prefix):
    with pytest.raises(FileNotFoundError, match=r"/absent\b"):
        read_file(f"{prefix}{tmp_path}/absent")


def make_partial_file(directory, host, pid, age_seconds=0, suffix=""):
    path = directory / f".dtrees-{host}-{pid}-{'0' * 16}.partial{suffix}"
    path.touch()
    os.utime(path, (time.time() - age_seconds,) * 2)
    return path


@pytest.mark.parametrize(
    ("prefix", "staging_name"),
    [("", ".dtrees.partial"), ("local://", ".model [1].bin.dtrees.partial")],
)
def test_only_the_partial_files_of_dead_writers_are_removed(path, prefix, staging_name):
    directory, host, other_host = path.parent / staging_name, compute_host_id(), "f" * 16
    directory.mkdir()
    make_partial_file(directory, host, 999_999_999)
    make_partial_file(directory, other_host, 1, age_seconds=4000)
    make_partial_file(directory, other_host, 1, suffix=".part")
    make_partial_file(directory, other_host, 2, suffix=".part-without-owner")
    live_paths = [
        make_partial_file(directory, host, os.getpid(), age_seconds=4000),
        make_partial_file(directory, other_host, 999_999_999, age_seconds=60),
        make_partial_file(directory, other_host, 999_999_999, age_seconds=4000, suffix=".part"),
    ]
    write_atomically(f"{prefix}{path}", b"new")
    assert set(directory.iterdir()) == set(live_paths)


@pytest.mark.parametrize("prefix", ["", "local://"])
def test_a_write_does_not_list_the_destination_directory(path, prefix, monkeypatch):
    scan_directory, listed_paths = os.scandir, []

    def record_and_scan(directory):
        listed_paths.append(os.fspath(directory))
        return scan_directory(directory)

    monkeypatch.setattr(os, "scandir", record_and_scan)
    write_atomically(f"{prefix}{path}", b"new")
    assert listed_paths
    assert str(path.parent) not in listed_paths


def test_concurrent_writers_share_a_directory(tmp_path):
    paths = [tmp_path / str(index) for index in range(40)]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(write_atomically, paths, itertools.repeat(b"new")))
    assert set(tmp_path.iterdir()) == set(paths)


def test_the_staging_directory_of_another_user_is_not_used(path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
    with create_partial_file(path.parent) as partial_path:
        assert partial_path.parent == path.parent
    assert list(path.parent.iterdir()) == [path]
