import pytest

from dtrees.data.memory_planner import MemoryLimits
from dtrees.training.thread_budget import MemoryRequirement

GB = 10**9


@pytest.mark.parametrize(
    ("usable_gb", "expected"),
    [(20, (4, 6)), (10, (4, 6)), (9, (4, 6)), (7, (3, 5)), (4, (1, 3)), (3, (0, 0))],
)
def test_smaller_worker_uses_the_threads_that_fit(usable_gb, expected):
    # The plan needs 2 GB, and 1.5 GB for each thread, of which 1 GB is reserved.
    requirement = MemoryRequirement(10 * GB, GB, GB // 2)
    limits = MemoryLimits(usable_gb * GB, n_threads=8, bytes_per_thread=1000, overhead_bytes=0)
    assert requirement.fit_threads(limits, 4, 6 * GB, 0) == (expected[0], expected[1] * GB)


def test_smaller_worker_that_cannot_read_a_block_has_no_threads():
    limits = MemoryLimits(GB, n_threads=1, bytes_per_thread=2 * GB, overhead_bytes=0)
    assert MemoryRequirement(10 * GB).fit_threads(limits, 1, 0, 0) == (0, 0)
