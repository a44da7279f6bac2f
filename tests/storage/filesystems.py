"""Local filesystems that behave like network filesystems."""

import os

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem


class NoReplaceFileSystem(LocalFileSystem):
    """Rejects an existing target of `mv`, as fsspec's WebHDFS, DBFS and SMB filesystems do."""

    protocol = "noreplace"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("noreplace://"))

    def mv(self, source, target):
        os.link(source, target)
        self.rm_file(source)


fsspec.register_implementation("noreplace", NoReplaceFileSystem, clobber=True)


def disable_locks(monkeypatch, error_code=None):
    """Make every `flock` call fail with `error_code` if one is given.

    Otherwise make it succeed without locking, which simulates another host on NFS with `nolock`.
    """

    def lock_file(descriptor, operation):
        if error_code:
            raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", lock_file)
