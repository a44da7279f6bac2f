import contextlib
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from dtrees_storage import resources
from dtrees_storage.resources import (
    BudgetError,
    check_budget,
    parse_bytes,
    reserve_budget,
    resolve_budget,
)

MB = 10**6


@pytest.fixture(autouse=True)
def fake_machine(tmp_path, monkeypatch):
    """Simulate 8,000 MB of available memory, cgroups under tmp_path, and a 300 MB process."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=8000 * MB))
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=300 * MB))
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUP_MOUNT_POINT", tmp_path)


def write_files(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("size", "expected"),
    [("256MB", 256 * MB), (" 1.5 GiB", 3 << 29), ("2g", 2000 * MB), ("12", 12), (np.int64(7), 7)],
)
def test_sizes_are_parsed_in_decimal_and_binary_units(size, expected):
    assert parse_bytes(size) == expected


@pytest.mark.parametrize("size", ["", "lots", "-1GB", "1,5GB", 0, 0.5, True, np.nan, np.inf, [1]])
def test_invalid_size_is_rejected(size):
    with pytest.raises(BudgetError, match="such as '2GB'"):
        parse_bytes(size)


def test_explicit_budget_is_not_capped():
    assert resolve_budget("20GB", 1000 * MB) == 20_000 * MB


def test_default_budget_is_half_of_the_available_memory():
    assert resolve_budget(None, None) == 4000 * MB


def test_worker_default_is_half_of_the_headroom_below_the_process_limit():
    assert resolve_budget(None, 800 * MB) == (800 - 300) // 2 * MB
    assert resolve_budget(None, 280 * MB) == 0


def test_workers_of_one_process_get_similar_default_budgets():
    with contextlib.ExitStack() as stack:
        budgets = [stack.enter_context(reserve_budget(None, n_workers=16)) for _ in range(16)]
    assert sum(budgets) <= 4000 * MB
    assert min(budgets) > 4000 * MB / 16 * 0.6


def test_parent_cgroup_limit_applies_and_page_cache_counts_as_available(tmp_path):
    write_files(tmp_path, {"membership": "0::/pod/box"})
    usage = {
        "memory.current": 900 * MB,
        "memory.stat": f"anon 1\nactive_file {200 * MB}\ninactive_file {300 * MB}",
        "memory.high": "max",
    }
    write_files(tmp_path / "pod", usage | {"memory.max": 1000 * MB})
    write_files(tmp_path / "pod/box", usage | {"memory.max": "max"})
    assert resolve_budget(None, None) == 300 * MB


def test_cgroup_v1_limit_applies_when_only_its_own_cgroup_is_mounted(tmp_path):
    write_files(tmp_path, {"membership": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a"})
    files = {
        "memory.limit_in_bytes": 500 * MB,
        "memory.usage_in_bytes": 200 * MB,
        "memory.stat": f"total_inactive_file {100 * MB}",
    }
    write_files(tmp_path / "memory", files)
    assert resolve_budget(None, None) == 200 * MB


def test_concurrent_calls_reserve_and_release_headroom():
    with reserve_budget(None) as first_budget:
        with reserve_budget("1GB"), reserve_budget(None) as third_budget:
            assert (first_budget, third_budget) == (4000 * MB, 1500 * MB)
        assert resolve_budget(None) == 2000 * MB
    assert resolve_budget(None) == 4000 * MB


def test_insufficient_budget_error_names_a_sufficient_budget():
    check_budget(5, 5, "binning")
    with pytest.raises(BudgetError, match=r"binning.*memory_budget='13MB'"):
        check_budget(10 * MB, 12 * MB + 1, "binning")
