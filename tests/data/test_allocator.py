from pathlib import Path
from unittest import mock

import pyarrow as pa
import pyarrow.csv
import pytest

import dtrees
from dtrees.data import allocator
from dtrees.data.allocator import limit_retained_memory


def test_a_small_budget_keeps_csv_strings_out_of_the_default_arrow_pool(tmp_path):
    default_pool = pa.default_memory_pool()
    if default_pool.backend_name == "system":
        pytest.skip("Arrow's default pool is already malloc.")
    n_rows, path = 4000, tmp_path / "rows.csv"
    table = pa.table({"text": [f"{row:k>2000}" for row in range(n_rows)], "y": range(n_rows)})
    pyarrow.csv.write_csv(table, path)
    model = dtrees.GradientBoostingRegressor(n_estimators=1, memory_budget="64MB", verbose=False)
    initial_bytes = default_pool.total_bytes_allocated()
    model.fit(path, "y")
    assert default_pool.total_bytes_allocated() - initial_bytes < table.nbytes // 10


def is_huge_page_setting_enabled():
    status_path = Path("/proc/self/status")
    return status_path.exists() and "THP_enabled:\t1" in status_path.read_text()


def test_huge_pages_are_disabled_until_the_last_small_budget_call_ends():
    if not is_huge_page_setting_enabled():
        pytest.skip("This process cannot use transparent huge pages.")
    with limit_retained_memory("1GB"):
        assert is_huge_page_setting_enabled()
    first, second = limit_retained_memory("64MB"), limit_retained_memory("64MB")
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not is_huge_page_setting_enabled()
    assert is_huge_page_setting_enabled()


@pytest.mark.parametrize(
    ("memory_budget", "growth_bytes", "expected_release_count"),
    [(None, 10**6, 0), ("1GB", 10**6, 0), (None, 10**7, 1), ("1GB", 10**7, 1), ("64MB", 0, 1)],
)
def test_release_is_skipped_only_for_a_large_budget_and_little_growth(
    monkeypatch, memory_budget, growth_bytes, expected_release_count
):
    pool, resident_bytes = mock.Mock(), 10**9
    monkeypatch.setattr(allocator, "_measure_resident_bytes", lambda: resident_bytes)
    monkeypatch.setattr(allocator, "_unlimited_initial_sizes", [])
    with limit_retained_memory(memory_budget):
        resident_bytes += growth_bytes
        with mock.patch.object(pa, "default_memory_pool", return_value=pool):
            allocator.release_unused_memory()
    assert pool.release_unused.call_count == expected_release_count
