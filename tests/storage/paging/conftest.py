import pytest

from dtrees_storage.paging.page_cache import BlockStore
from dtrees_storage.temporary import ScratchDirectories


@pytest.fixture
def make_store(tmp_path):
    """A factory of stores that page to the directories tmp_path/0, tmp_path/1, ..."""
    resources = []

    def create_store(capacity, n_disks=1):
        scratch = ScratchDirectories([tmp_path / str(disk) for disk in range(n_disks)])
        store = BlockStore(capacity, scratch)
        resources.extend([store, scratch])
        return store

    yield create_store
    for resource in resources:
        resource.close()
