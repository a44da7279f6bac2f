import pytest

from tests.cluster.harness import barrier, shared_cluster, short_timeout
from tests.integration import fits, probes

__all__ = ["barrier", "shared_cluster", "short_timeout"]


@pytest.fixture
def cluster(shared_cluster):
    """The module's cluster, reset to three running workers that track their contexts."""
    shared_cluster.resize(3)
    shared_cluster.client.run(probes.track_contexts)
    return shared_cluster


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    return fits.write_files(fits.split_rows(fits.ROWS), tmp_path_factory.mktemp("rows") / "files")
