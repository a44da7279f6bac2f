import os
import secrets
import subprocess
import sys

import fsspec
import pytest

SERVER_SCRIPT = """
import gc, logging, sys
gc.disable()
from moto.server import ThreadedMotoServer
logging.disable()
server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
server.start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def disable_fsync(monkeypatch):
    """No test simulates power loss, and thousands of fsync calls take minutes on a busy disk."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("dtrees_storage.dataset.roots.start_writeback", lambda path: None)


@pytest.fixture
def roots(tmp_path):
    return [tmp_path / "disk 1" / "[événements]", tmp_path / "disk 2" / "[événements]"]


@pytest.fixture(scope="session")
def options():
    """Yield the `storage_options` of a local S3 server."""
    command = [sys.executable, "-c", SERVER_SCRIPT]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield {
            "endpoint_url": f"http://127.0.0.1:{int(server.stdout.readline())}",
            "key": "dummy-key",
            "secret": "dummy-secret",
            "client_kwargs": {"region_name": "us-east-1"},
            "config_kwargs": {"proxies": {}},
        }
        server.kill()


@pytest.fixture
def s3(options):
    return fsspec.filesystem("s3", use_listings_cache=False, **options)


@pytest.fixture
def bucket(s3):
    name = f"bucket-{secrets.token_hex(4)}"
    s3.call_s3("create_bucket", Bucket=name)
    return f"s3://{name}"
