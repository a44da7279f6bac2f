"""Settings that save CPU time in the test processes and in the processes that they start."""

import gc
import os
from collections.abc import Iterator

import pytest
from threadpoolctl import threadpool_limits

# Idle OpenMP and OpenBLAS threads spin by default, which takes the cores from concurrent tests.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Each Dask server would sample its stacks every 10 ms, and time its event loop every 20 ms.
os.environ.setdefault("DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL", "500ms")
os.environ.setdefault("DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED", "False")
# It would also read the host's counters twice a second, and its own memory ten times a second.
os.environ.setdefault("DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL", "10s")
os.environ.setdefault("DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__DISK", "False")
os.environ.setdefault("DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL", "500ms")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Exclude the imported modules and the collected tests from garbage collection."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.enable()


@pytest.fixture
def native_environment() -> dict[str, str]:
    """Return the environment of a process that runs the kernels as users do, for this CPU."""
    has_test_settings = "NUMBA_BOUNDSCHECK" in os.environ
    return {
        name: value
        for name, value in os.environ.items()
        if not (has_test_settings and name.startswith("NUMBA_"))
    }


@pytest.fixture(scope="module")
def single_thread() -> Iterator[None]:
    """Make `n_jobs=None` mean one thread, which saves a quarter of a small fit's CPU time.

    Do not use it in a module that needs the default thread count to test concurrency or memory.
    """
    with pytest.MonkeyPatch.context() as patch, threadpool_limits(1):
        patch.setattr("dtrees_storage.resources.count_cpus", lambda: 1)
        yield
