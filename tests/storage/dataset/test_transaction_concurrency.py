"""Concurrent writers on filesystems whose file locks provide no mutual exclusion."""

import errno
import functools
import json
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from dtrees import ingest, open_dataset
from dtrees_storage.dataset import roots as roots_module
from dtrees_storage.dataset import transaction
from dtrees_storage.dataset.ingest import IngestOptions, ingest_source, write_partitions_on_threads
from dtrees_storage.dataset.manifest import ConcurrentWriteError
from dtrees_storage.dataset.roots import LocalRoot, RemoteRoot, parse_root
from dtrees_storage.temporary import encode_owner
from tests.storage.dataset.tables import make_events, make_source
from tests.storage.filesystems import disable_locks

SEED_COUNT = 6
URL_PREFIX_BY_BACKEND = {
    "local": "",
    "no_hard_links": "",
    "object_store": "memory://",
    "no_replace_rename": "noreplace://",
}


class RandomScheduler:
    """Runs one writer at a time, and switches between them at random file operations."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._switch_probability = self._random.choice([0.01, 0.03, 0.1, 0.5])
        self._semaphores = {}
        self._thread_state = threading.local()

    def wrap_operation(self, operation):
        @functools.wraps(operation)
        def switch_and_call(*args, **kwargs):
            index = getattr(self._thread_state, "index", None)
            if index is not None and self._random.random() < self._switch_probability:
                self._resume_random_writer()
                self._semaphores[index].acquire()
            return operation(*args, **kwargs)

        return switch_and_call

    def run_writers(self, writers):
        """Return whether each writer reported success."""
        self._semaphores = {index: threading.Semaphore(0) for index in range(len(writers))}
        with ThreadPoolExecutor(len(writers)) as pool:
            futures = [pool.submit(self._run_writer, *item) for item in enumerate(writers)]
            self._resume_random_writer()
        return [future.result() for future in futures]

    def _run_writer(self, index, writer):
        self._semaphores[index].acquire()
        self._thread_state.index = index
        try:
            writer()
        except OSError:
            return False
        finally:
            del self._semaphores[index]
            self._resume_random_writer()
        return True

    def _resume_random_writer(self):
        if self._semaphores:
            self._random.choice(list(self._semaphores.values())).release()


@pytest.fixture(params=URL_PREFIX_BY_BACKEND)
def base_url(request, tmp_path, monkeypatch):
    def reject_link(*args):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    disable_locks(monkeypatch)
    monkeypatch.setattr(roots_module, "_INITIAL_BACKOFF_SECONDS", 0)
    if request.param == "no_hard_links":
        monkeypatch.setattr(os, "link", reject_link)
    return f"{URL_PREFIX_BY_BACKEND[request.param]}{tmp_path}"


def run_interleaved(writers, seed):
    scheduler = RandomScheduler(seed)
    with pytest.MonkeyPatch.context() as patch:
        for root_class in (LocalRoot, RemoteRoot):
            for name in (
                "list_names",
                "exists",
                "read",
                "write",
                "remove",
                "_write_partial_file",
                "_rename_file",
            ):
                patch.setattr(root_class, name, scheduler.wrap_operation(getattr(root_class, name)))
        return scheduler.run_writers(writers)


def make_rows(value):
    return pa.table({"value": [value] * 4})


def read_values(root):
    """Return one value per committed `make_rows` table, in commit order."""
    dataset = open_dataset(root)
    dataset.verify()
    values = dataset.to_arrow()["value"].to_pylist()
    assert values == [value for value in values[::4] for _ in range(4)]
    return values[::4]


def test_dataset_contains_exactly_the_successful_interleaved_appends(base_url):
    for seed in range(SEED_COUNT):
        root = f"{base_url}/{seed}"
        ingest(make_rows(0), root)
        writers = [functools.partial(open_dataset(root).append, make_rows(i)) for i in (1, 2, 3)]
        successes = run_interleaved(writers, seed)
        assert any(successes)
        assert sorted(read_values(root)) == [0, *(i for i in (1, 2, 3) if successes[i - 1])]


def test_interleaved_overwrites_leave_one_complete_dataset(base_url):
    for seed in range(SEED_COUNT):
        roots = [f"{base_url}/{seed}/a", f"{base_url}/{seed}/b"]
        dataset = ingest(make_rows(0), roots)
        writers = [
            functools.partial(dataset.append, make_rows(1)),
            functools.partial(ingest, make_rows(2), roots[0], overwrite=True),
            functools.partial(ingest, make_rows(3), roots, overwrite=True),
        ]
        successes = run_interleaved(writers, seed)
        expected_values = [[value] for value in (2, 3) if successes[value - 1]]
        assert read_values(roots[0]) in (expected_values or [[0, 1]])


def test_concurrent_ingests_that_share_a_root_do_not_corrupt_the_committed_dataset(base_url):
    for seed in range(SEED_COUNT):
        first_roots = [f"{base_url}/{seed}/{index}" for index in range(2)]
        shared_root = f"{base_url}/{seed}/shared"
        writers = [
            functools.partial(ingest, make_rows(index), [root, shared_root], overwrite=True)
            for index, root in enumerate(first_roots)
        ]
        successes = run_interleaved(writers, seed)
        assert not all(successes)
        for index, root in enumerate(first_roots):
            assert not successes[index] or read_values(root) == [index]


@pytest.mark.parametrize("base_url", ["local", "no_hard_links", "no_replace_rename"], indirect=True)
def test_rename_does_not_overwrite_a_concurrently_published_file(base_url, monkeypatch):
    root = parse_root(base_url, None)
    rename = type(root)._rename_file

    def publish_and_rename(self, source, target):
        monkeypatch.setattr(type(root), "_rename_file", rename)
        root.publish_file(target, b"first")
        rename(self, source, target)

    monkeypatch.setattr(type(root), "_rename_file", publish_and_rename)
    with pytest.raises(FileExistsError):
        root.publish_file("manifest", b"second")
    assert (root.list_names(), root.read("manifest")) == (["manifest"], b"first")


@pytest.mark.parametrize("error_code", [None, errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_failed_writer_keeps_the_uncommitted_segment_of_another_writer(
    roots, monkeypatch, error_code
):
    def interrupt_write(plan, partitions):
        raise InterruptedError

    def write_and_start_second_writer(plan, partitions):
        results = write_partitions_on_threads(plan, partitions)
        with pytest.raises(InterruptedError):
            open_dataset(roots).append_source(
                make_source(make_events()), IngestOptions(interrupt_write)
            )
        return results

    disable_locks(monkeypatch, error_code)
    dataset = ingest(make_events(), roots)
    dataset.append_source(
        make_source(make_events(10, 300)), IngestOptions(write_and_start_second_writer)
    )
    assert open_dataset(roots).to_arrow() == make_events(310)


@pytest.mark.parametrize("pattern", ["zarr.json", "*/zarr.json", "*/text/c.0", "*/int64/c.0.0"])
def test_a_segment_with_a_deleted_file_is_not_committed(roots, pattern):
    def write_and_delete_file(plan, partitions):
        results = write_partitions_on_threads(plan, partitions)
        next((roots[1] / plan.segment).glob(pattern)).unlink()
        return results

    dataset = ingest(make_events(), roots)
    with pytest.raises(ConcurrentWriteError, match="deleted files"):
        dataset.append_source(
            make_source(make_events(50, 300)), IngestOptions(write_and_delete_file)
        )
    assert open_dataset(roots).to_arrow() == make_events()


def test_an_append_is_not_committed_to_a_dataset_that_was_deleted_and_ingested_again(tmp_path):
    root = tmp_path / "data"

    def recreate_and_write(plan, partitions):
        shutil.rmtree(root)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(transaction, "acquire_lock", lambda path: lambda: None)
            ingest(make_events(5), root)
        return write_partitions_on_threads(plan, partitions)

    dataset = ingest(make_events(), root)
    with pytest.raises(ConcurrentWriteError):
        dataset.append_source(make_source(make_events(10, 300)), IngestOptions(recreate_and_write))
    assert open_dataset(root).to_arrow() == make_events(5)


@pytest.mark.parametrize("is_same_host", [True, False])
def test_segment_of_an_exited_writer_is_removed_before_writing_only_on_the_same_host(
    tmp_path, is_same_host
):
    with subprocess.Popen([sys.executable, "-c", ""]) as process:
        owner = json.loads(encode_owner()) | {"pid": process.pid}
    segment = tmp_path / "segment-000001-0123456789abcdef"
    segment.mkdir()
    (segment / ".owner.json").write_text(json.dumps(owner | ({} if is_same_host else {"host": ""})))

    def check_segment_and_write(plan, partitions):
        assert segment.exists() != is_same_host
        return write_partitions_on_threads(plan, partitions)

    ingest_source(make_source(make_events()), tmp_path, IngestOptions(check_segment_and_write))
    assert not segment.exists()
