"""Cluster shutdown, and clusters on which the package is missing or has another version."""

import contextlib
import sys
from pathlib import Path

import pytest

from dtrees_cluster.errors import ClusterError, PackageMismatchError
from tests.cluster.example_job import (
    check_job_result,
    count_leaked_resources,
    make_blocking_job,
    run_job,
    start_job,
)
from tests.cluster.harness import Cluster, start_in_process_cluster, wait_until


def test_closing_the_cluster_cancels_its_jobs(barrier):
    with start_in_process_cluster(1, "inproc") as client:
        future = start_job(client, make_blocking_job(barrier, "round"))
        barrier.wait_for_arrivals(1)
    with pytest.raises(ClusterError):
        future.result()
    wait_until(lambda: not count_leaked_resources())


class ImportBlocker:
    def find_spec(self, name, path, target=None):
        if name == "dtrees_cluster":
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def hide_package():
    for name in [name for name in sys.modules if name.startswith("dtrees_cluster")]:
        del sys.modules[name]
    sys.meta_path.insert(0, ImportBlocker())


def install_other_version():
    metadata = Path("dask_dtrees-0.0.1.dist-info/METADATA").resolve()
    metadata.parent.mkdir()
    metadata.write_text("Name: dask-dtrees\nVersion: 0.0.1\n")
    sys.path.insert(0, str(Path.cwd()))


PACKAGE_MISMATCHES = [
    (hide_package, "cannot import dask-dtrees"),
    (install_other_version, "has dask-dtrees 0.0.1"),
]


@pytest.mark.parametrize(("prepare", "message"), PACKAGE_MISMATCHES)
def test_package_mismatch_error_names_the_worker(cluster, prepare, message):
    (address,) = cluster.add_workers(prepare=prepare)
    with pytest.raises(PackageMismatchError, match=f"Worker {address} {message}"):
        run_job(cluster.client)
    assert cluster.client.submit(sum, [1, 2], workers=[address]).result() == 3
    cluster.kill(address)
    check_job_result(run_job(cluster.client))


@pytest.mark.parametrize(("prepare", "message"), PACKAGE_MISMATCHES)
def test_package_mismatch_error_names_the_scheduler(prepare, message):
    with contextlib.closing(Cluster(1, prepare=prepare)) as cluster:
        with pytest.raises(PackageMismatchError, match=f"The scheduler {message}"):
            run_job(cluster.client)
        assert cluster.client.submit(sum, [1, 2]).result() == 3
