"""The directories of the kernel cache."""

import logging
import os
import stat
import tempfile

import pytest

from dtrees_storage import kernel_cache
from dtrees_storage.kernel_cache import list_cache_directories, list_portable_cpus

HASWELL_FEATURES = (
    "+avx,+avx2,-avx512f,+bmi,+bmi2,+cx16,+f16c,+fma,+lzcnt,+movbe,+popcnt,+sahf,+sse3,+sse4.1,"
    "+sse4.2,+ssse3,+xsave"
)


@pytest.fixture
def source_directory(tmp_path, monkeypatch):
    """Return a package whose `__pycache__` and user cache cannot be created, even by root."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / "file" / "package"


def test_search_ends_at_a_private_temporary_directory(source_directory, tmp_path):
    directories = list_cache_directories(source_directory, "")
    assert directories[0].path == source_directory / "__pycache__"
    assert [directory.is_writable for directory in directories] == [False, False, True]
    root = directories[-1].path.parent
    assert root.parent == tmp_path
    assert stat.S_IMODE(root.stat().st_mode) == 0o700


def test_writable_numba_cache_dir_is_the_only_directory(source_directory, tmp_path):
    (directory,) = list_cache_directories(source_directory, str(tmp_path / "kernels"))
    assert directory.path.parent == tmp_path / "kernels"


def test_shared_or_linked_temporary_directories_are_skipped(source_directory, tmp_path):
    prefix = f"dtrees-kernels-{os.getuid()}"
    (tmp_path / f"{prefix}-0").mkdir()
    (tmp_path / f"{prefix}-0").chmod(0o777)
    (tmp_path / f"{prefix}-1").symlink_to(tmp_path)
    assert list_cache_directories(source_directory, "")[-1].path.parent.name == f"{prefix}-2"


def test_temporary_file_is_read_only_if_no_other_user_can_write_it(source_directory, monkeypatch):
    directory = list_cache_directories(source_directory, "")[-1]
    for name in ("private", "shared"):
        directory.write(name, b"code")
    (directory.path / "shared").chmod(0o666)
    assert (directory.read("private"), directory.read("shared")) == (b"code", None)
    other_uid = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other_uid)
    assert directory.read("private") is None


def test_only_the_first_process_of_a_group_logs_compilation(tmp_path, caplog):
    for _ in range(3):  # Without its cache, each call acts as a new process.
        kernel_cache.log_compilation_once.__wrapped__(str(tmp_path))
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


def test_portable_cpus_need_all_their_features(monkeypatch):
    monkeypatch.delenv("NUMBA_CPU_NAME", raising=False)
    assert list_portable_cpus.__wrapped__(HASWELL_FEATURES) == ["x86-64-v3", "x86-64-v2"]
    assert list_portable_cpus.__wrapped__(HASWELL_FEATURES.replace("+fma", "-fma")) == ["x86-64-v2"]
    assert list_portable_cpus.__wrapped__("") == []
