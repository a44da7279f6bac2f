import subprocess
import sys

import numpy as np
import pytest

from dtrees_storage.paging.bin_cache import BinCache
from tests.storage.paging.corruptions import CORRUPTIONS

RANDOM_BINS = np.random.default_rng(0).integers(256, size=(1000, 28), dtype=np.uint8)


@pytest.mark.parametrize(
    "array",
    [
        RANDOM_BINS,
        RANDOM_BINS % 2,
        RANDOM_BINS.T,
        RANDOM_BINS.astype(np.uint16) % 4,
        RANDOM_BINS[:0],
        RANDOM_BINS[0] / 3,
    ],
)
def test_later_fit_reads_the_cached_array(tmp_path, array):
    BinCache(tmp_path).put("key", array)
    np.testing.assert_array_equal(BinCache(tmp_path).get("key"), array, strict=True)
    assert len(list(tmp_path.glob("*/*.bins"))) == 1
    assert BinCache(tmp_path).get("other key") is None


def test_only_compressible_arrays_are_compressed(tmp_path):
    cache = BinCache(tmp_path)
    cache.put("noise", RANDOM_BINS)
    cache.put("flags", RANDOM_BINS % 2)
    flags_bytes, noise_bytes = sorted(path.stat().st_size for path in tmp_path.rglob("*.bins"))
    assert flags_bytes < RANDOM_BINS.nbytes / 4
    assert noise_bytes == RANDOM_BINS.nbytes + 4
    assert cache.get_cached_path("flags") is None


def test_fit_larger_than_the_cache_evicts_only_the_entries_of_earlier_fits(tmp_path, monkeypatch):
    monkeypatch.setenv("DTREES_CACHE_SIZE", "60kB")  # The capacity for two copies of RANDOM_BINS.
    BinCache(tmp_path).put("old", RANDOM_BINS)
    for expected_hits in ("", "ab", "ab"):
        cache, hits = BinCache(tmp_path), ""
        for key in "abcd":
            if cache.get(key) is None:
                cache.put(key, RANDOM_BINS)
            else:
                hits += key
        assert hits == expected_hits
    assert len(list(tmp_path.glob("*/*.bins"))) == 2


def test_size_of_zero_disables_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DTREES_CACHE_SIZE", "0")
    BinCache(tmp_path).put("key", RANDOM_BINS)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_corrupt_entry_is_logged_and_treated_as_a_miss(tmp_path, caplog, corrupt):
    cache = BinCache(tmp_path)
    cache.put("key", RANDOM_BINS)
    (path,) = tmp_path.rglob("*.bins")
    corrupt(path)
    assert cache.get("key") is None
    assert str(path) in caplog.text


def test_put_ignores_an_unwritable_cache_directory(tmp_path):
    (tmp_path / "file").touch()
    cache = BinCache(tmp_path / "file")
    cache.put("key", RANDOM_BINS)
    assert cache.get("key") is None


def test_page_is_hard_linked_to_the_cached_file_and_edits_do_not_modify_that_file(
    tmp_path, make_store
):
    cache, store = BinCache(tmp_path / "1"), make_store(0, n_disks=2)
    cache.put("key", RANDOM_BINS)
    store.put(0, "bins", RANDOM_BINS, cached_path=cache.get_cached_path("key"))
    (page,) = tmp_path.rglob("*.page")
    assert page.samefile(cache.get_cached_path("key"))
    with store.open(0, edit=["bins"]) as arrays:
        arrays["bins"] += 1
    with store.open(0, read=["bins"]) as arrays:
        np.testing.assert_array_equal(arrays["bins"], RANDOM_BINS + 1)
    np.testing.assert_array_equal(cache.get("key"), RANDOM_BINS)


def test_store_does_not_depend_on_the_cached_file_after_its_eviction(tmp_path, make_store):
    cache, store = BinCache(tmp_path / "0"), make_store(RANDOM_BINS.nbytes)
    cache.put("key", RANDOM_BINS)
    store.put(0, "bins", RANDOM_BINS, cached_path=cache.get_cached_path("key"))
    cache.put("key", RANDOM_BINS + 1)
    store.resize(0)
    with store.open(0, read=["bins"]) as arrays:
        np.testing.assert_array_equal(arrays["bins"], RANDOM_BINS)


def test_the_cache_is_removed_at_exit(tmp_path):
    script = """
import sys, numpy
from dtrees_storage.paging.bin_cache import BinCache
BinCache(sys.argv[1]).put("key", numpy.ones(9))
assert BinCache(sys.argv[1]).get("key").sum() == 9
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    assert not list(tmp_path.iterdir())
