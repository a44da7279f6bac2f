import ctypes
import errno
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from dtrees_storage.paging import disk
from tests.storage.paging.corruptions import CORRUPTIONS

PAGE_BYTES = 1 << 16


@pytest.fixture
def reads(monkeypatch):
    """A list that receives the path and the thread name of every page read."""
    log, read_file = [], disk.read_into_buffer

    def read_and_log(path, data):
        log.append((path, threading.current_thread().name))
        return read_file(path, data)

    monkeypatch.setattr(disk, "read_into_buffer", read_and_log)
    return log


@pytest.fixture(params=[False, True], ids=["warm", "slow"])
def simulated_disk_speed(request, monkeypatch):
    monkeypatch.setattr(disk.Disk, "is_slow", request.param)


def fill_store(store, n_blocks, name="bins", size=PAGE_BYTES):
    for block_index in range(n_blocks):
        store.put(block_index, name, np.full(size, block_index, np.uint8))


def check_all_blocks(store, n_blocks, names=("bins",)):
    for block_index in store.scan(range(n_blocks), names):
        with store.open(block_index, read=names) as arrays:
            assert all((array == block_index).all() for array in arrays.values())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.usefixtures("simulated_disk_speed")
def test_random_operations_match_a_dict(make_store, tmp_path, seed):
    rng = np.random.default_rng(seed)
    store, expected = make_store(PAGE_BYTES, n_disks=2), {}
    store.set_priority("b", priority=1)
    for _ in range(400):
        block_index, name, action = rng.integers(6), "abc"[rng.integers(3)], rng.integers(6)
        assert store.has_array(block_index, name) == ((block_index, name) in expected)
        if action < 2:
            shape = [(), (0, 3), (7,), (300, 28), (9000,)][rng.integers(5)]
            dtype = ["u1", "u2", "f8"][rng.integers(3)]
            expected[block_index, name] = rng.integers(99, size=shape).astype(dtype)
            store.put(block_index, name, expected[block_index, name])
        elif action == 2:
            store.drop(block_index, [name])
            expected.pop((block_index, name), None)
        elif action == 3:
            store.resize(rng.integers(8 * PAGE_BYTES))
        else:
            for block_index in store.scan(range(6), [name]):
                if (block_index, name) in expected and rng.random() < 0.8:
                    with store.open(
                        block_index, **{"edit" if action == 4 else "read": [name]}
                    ) as arrays:
                        array = arrays[name]
                        np.testing.assert_array_equal(
                            array, expected[block_index, name], strict=True
                        )
                        assert array.size == 0 or array.ctypes.data % 64 == 0
                        if action == 4:
                            array += 1
                            expected[block_index, name] += 1
    store.close()
    assert store.n_bytes == 0
    assert not list(tmp_path.rglob("*.page"))


@pytest.mark.usefixtures("simulated_disk_speed")
def test_threads_concurrently_edit_separate_blocks_and_read_a_shared_block(make_store):
    store = make_store(16 * PAGE_BYTES, n_disks=2)
    fill_store(store, 32)
    store.put(99, "common", np.ones(PAGE_BYTES, np.uint8))

    def add_shared_block(block_index):
        with (
            store.open(block_index, edit=["bins"]) as own_arrays,
            store.open(99, read=["common"]) as common_arrays,
        ):
            own_arrays["bins"] += common_arrays["common"]
            assert store.n_bytes <= 16 * PAGE_BYTES

    with ThreadPoolExecutor(3) as pool:
        for _ in range(10):
            list(pool.map(add_shared_block, store.scan(range(32), ["bins"])))
    for block_index in range(32):
        with store.open(block_index, read=["bins"]) as arrays:
            assert (arrays["bins"] == block_index + 10).all()


def test_array_within_capacity_is_copied_and_not_written_to_disk(make_store, tmp_path):
    store, original = make_store(PAGE_BYTES), np.zeros(PAGE_BYTES, np.uint8)
    store.put(0, "bins", original)
    original += 1
    check_all_blocks(store, 1)
    assert not list(tmp_path.iterdir())


def test_cyclic_scan_interleaves_resident_and_streamed_blocks(make_store, reads):
    store = make_store(6 * PAGE_BYTES)  # Five resident pages and one streaming buffer.
    fill_store(store, 10)
    was_read = []
    for block_index in store.scan(range(10), ["bins"]):
        reads.clear()
        with store.open(block_index, read=["bins"]):
            was_read.append(bool(reads))
    assert was_read == [False, True] * 5


def test_higher_priority_arrays_evict_lower_priority_arrays(make_store, reads):
    store = make_store(6 * PAGE_BYTES)
    store.set_priority("positions", priority=1)
    fill_store(store, 5, "bins")
    fill_store(store, 5, "positions")
    check_all_blocks(store, 5, ["positions"])
    assert not reads


def test_pages_become_resident_after_the_capacity_grows(make_store, reads):
    store = make_store(PAGE_BYTES)
    fill_store(store, 5)
    store.resize(6 * PAGE_BYTES)
    check_all_blocks(store, 5)
    reads.clear()
    check_all_blocks(store, 5)
    assert not reads


def test_steady_state_streaming_allocates_no_buffer_and_creates_no_file(
    make_store, tmp_path, monkeypatch
):
    monkeypatch.setattr(disk.Disk, "is_slow", False)
    store = make_store(8 * PAGE_BYTES)
    fill_store(store, 20)

    def scan_and_list_inodes():
        for block_index in store.scan(range(20), ["bins"]):
            with store.open(
                block_index, read=["bins"], create={"gradients": ((999 + block_index,), "i8")}
            ):
                pass
        return {path: path.stat().st_ino for path in tmp_path.rglob("*.page")}

    inodes_by_path = [scan_and_list_inodes() for _ in range(3)][-1]
    monkeypatch.setattr(disk, "allocate_bytes", None)
    assert scan_and_list_inodes() == inodes_by_path


def test_slow_disks_are_detected_and_prefetched_by_one_thread_each(make_store, monkeypatch):
    threads_by_disk, read_file = {}, disk.read_into_buffer

    def read_slowly(path, data):
        threads_by_disk.setdefault(path.parent, []).append(threading.current_thread())
        time.sleep(0.002)
        return read_file(path, data)

    monkeypatch.setattr(disk, "read_into_buffer", read_slowly)
    store = make_store(12 * PAGE_BYTES, n_disks=2)
    fill_store(store, 40)
    check_all_blocks(store, 40)
    check_all_blocks(store, 40)
    threads_by_disk.clear()
    check_all_blocks(store, 40)
    first_disk_threads, second_disk_threads = threads_by_disk.values()
    assert abs(len(first_disk_threads) - len(second_disk_threads)) <= 1
    assert len(set(first_disk_threads)) == len(set(second_disk_threads)) == 1
    assert len({first_disk_threads[0], second_disk_threads[0], threading.current_thread()}) == 3
    assert store.n_bytes <= 12 * PAGE_BYTES


def test_reads_from_the_os_page_cache_run_on_the_calling_thread(make_store, reads, monkeypatch):
    monkeypatch.setattr(time, "thread_time", time.perf_counter)  # The measured I/O wait is zero.
    store = make_store(8 * PAGE_BYTES)
    fill_store(store, 40)
    check_all_blocks(store, 40)
    assert {thread for _, thread in reads} == {threading.current_thread().name}


def test_dropping_blocks_reduces_the_resident_set_size(make_store):
    store, process = make_store(1 << 30), psutil.Process()
    fill_store(store, 128, size=1 << 18)
    initial_rss = process.memory_info().rss
    for block_index in range(0, 128, 2):
        store.drop(block_index)
    assert initial_rss - process.memory_info().rss > 0.9 * (64 << 18)


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
@pytest.mark.usefixtures("simulated_disk_speed")
def test_corrupt_file_raises_an_error_that_names_it(make_store, tmp_path, corrupt):
    store = make_store(4 * PAGE_BYTES)
    fill_store(store, 10)
    path = max(tmp_path.rglob("*.page"), key=lambda path: int(path.stem))
    corrupt(path)
    with pytest.raises(OSError, match=re.escape(str(path))):
        check_all_blocks(store, 10)
    store.close()
    assert store.n_bytes == 0


def test_full_disk_error_suggests_a_fix_and_stored_arrays_remain_readable(
    make_store, tmp_path, monkeypatch
):
    def raise_disk_full(path, flags):
        raise OSError(errno.ENOSPC, "No space left on device")

    store = make_store(2 * PAGE_BYTES)
    fill_store(store, 2)
    monkeypatch.setattr(disk, "_open_without_truncating", raise_disk_full)
    with pytest.raises(OSError, match=rf"{re.escape(str(tmp_path))}.*disk is full.*scratch="):
        store.put(2, "bins", np.zeros(PAGE_BYTES, np.uint8))
    assert not store.has_array(2, "bins")
    check_all_blocks(store, 2)


@pytest.mark.parametrize("capacity", [0, PAGE_BYTES])
def test_an_array_whose_creation_failed_does_not_exist(make_store, capacity):
    store = make_store(capacity)
    with pytest.raises(ZeroDivisionError), store.open(0, create={"margins": ((9,), "f8")}):
        raise ZeroDivisionError
    with pytest.raises(KeyError, match="Block 0 has no array named 'margins'"):
        store.open(0, read=["margins"])
    assert store.n_bytes == 0


@pytest.mark.parametrize("action", ["edit", "drop"])
def test_another_thread_can_use_a_page_while_its_eviction_writes_it(
    make_store, monkeypatch, action
):
    def use_page():
        if action == "drop":
            store.drop(1)
        else:
            with store.open(1, edit=["bins"]) as arrays:
                arrays["bins"][:] = 7

    def write_and_use_page(self, path, data):
        write_file(self, path, data)
        paths.append(path)
        if len(paths) == 1:
            executor.submit(use_page).result(30)

    store, write_file, paths = make_store(2 * PAGE_BYTES), disk.Disk.write, []
    fill_store(store, 2)
    monkeypatch.setattr(disk.Disk, "write", write_and_use_page)
    with ThreadPoolExecutor(1) as executor:
        store.resize(PAGE_BYTES)
    if action == "drop":
        assert not paths[0].exists()
    else:
        with store.open(1, read=["bins"]) as arrays:
            assert (arrays["bins"] == 7).all()
        assert (store.bytes_read, store.bytes_written) == (PAGE_BYTES, 3 * PAGE_BYTES)


def test_a_pinned_group_is_not_evicted_and_its_edits_are_saved(make_store):
    store = make_store(2 * PAGE_BYTES)
    fill_store(store, 2)
    store.resize(0)
    assert store.get_group([0, 1], "bins") is None
    store.resize(2 * PAGE_BYTES)
    check_all_blocks(store, 2)
    group = store.pin_group([0, 1], "bins", is_edited=True)
    store.resize(0)
    assert store.get_group([0, 1], "bins") is group
    ctypes.memset(int(group.addresses[1]), 9, PAGE_BYTES)
    group.pin_count -= 1
    store.resize(0)
    assert not group.is_valid
    with store.open(1, read=["bins"]) as arrays:
        assert (arrays["bins"] == 9).all()
