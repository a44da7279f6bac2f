import pytest

from dtrees_storage.sources import discovery, parquet, source, zarr_array
from tests.storage.sources.helpers import read_source, write_file


@pytest.fixture
def set_partition_bytes(monkeypatch):
    """Return a function that sets the partition size, so that small files are split too."""

    def set_partition_bytes(n_bytes):
        for module in (discovery, parquet, source, zarr_array):
            monkeypatch.setattr(module, "PARTITION_BYTES", n_bytes)

    return set_partition_bytes


@pytest.fixture
def read_text(tmp_path):
    def read_text(content, name="data.csv", **options):
        return read_source(write_file(tmp_path / name, content), **options).to_pydict()

    return read_text
