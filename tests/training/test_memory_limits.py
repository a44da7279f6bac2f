"""The division of a worker's memory budget."""

import pytest

from dtrees.data.memory_planner import MemoryLimits

MB = 10**6


@pytest.mark.parametrize(
    ("budget_mb", "n_threads", "reserved_mb", "expected_mb"),
    [
        (64, 2, 14, 31),  # The allocators retain 11 + 2 * 4 MB, which exceeds 15% of the budget.
        (1000, 2, 100, 750),  # 15% of the budget covers what the allocators retain.
        (1000, 64, 100, 633),  # 11 + 64 * 4 MB.
        (30, 1, 20, 0),
    ],
)
def test_the_page_cache_capacity_excludes_the_memory_that_allocators_retain(
    budget_mb, n_threads, reserved_mb, expected_mb
):
    limits = MemoryLimits(budget_mb * MB * 85 // 100, n_threads, 0, 0)
    assert limits.compute_cache_capacity(reserved_mb * MB) == expected_mb * MB
