"""The default thread count, under CPU affinity, cgroup quotas and joblib's limit."""

import os

import joblib
import pytest
from joblib.externals.loky import get_reusable_executor

from dtrees_storage import resources
from dtrees_storage.resources import resolve_thread_count


@pytest.fixture(autouse=True)
def clear_thread_limits(monkeypatch):
    monkeypatch.delenv("NUMBA_NUM_THREADS", raising=False)
    resources._count_cpus_within_quota.cache_clear()
    yield
    resources._count_cpus_within_quota.cache_clear()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="CPU affinity is not supported.")
def test_default_follows_a_change_of_cpu_affinity():
    cpus = os.sched_getaffinity(0)
    resolve_thread_count(None)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        assert resolve_thread_count(None) == 1
    finally:
        os.sched_setaffinity(0, cpus)


@pytest.mark.parametrize(("n_jobs", "expected"), [(None, 6), (-1, 6), (-2, 5), (-9, 1), (8, 8)])
def test_only_a_positive_n_jobs_exceeds_the_cpu_quota(monkeypatch, n_jobs, expected):
    monkeypatch.setattr(resources, "cpu_count", lambda: 6)  # joblib reads the cgroup's quota.
    assert resolve_thread_count(n_jobs) == expected


def test_processes_of_joblib_divide_the_cpus():
    expected = max(1, joblib.cpu_count() // 2)
    calls = [joblib.delayed(resolve_thread_count)(None)] * 2
    try:
        assert joblib.Parallel(n_jobs=2)(calls) == [expected, expected]
    finally:
        get_reusable_executor().shutdown()
