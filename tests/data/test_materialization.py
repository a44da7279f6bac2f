from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import scipy.sparse

from dtrees.data.materialization import BlockReader
from dtrees_cluster.protocol import WorkerResources
from dtrees_storage.temporary import ScratchDirectories
from tests.data.input_formats import FRAME, MATRIX, TARGET
from tests.data.table_readers import convert_to_tuples, make_table

REMOTE_BLOCK = SimpleNamespace(is_readable=lambda: False)


@pytest.mark.parametrize(
    "X", [MATRIX, MATRIX > 0, scipy.sparse.csr_matrix(MATRIX), FRAME.astype({"city": "category"})]
)
def test_a_remote_block_is_fetched_once_and_cached_on_disk(X, tmp_path):
    (block,) = make_table(X, TARGET, group=FRAME["city"]).blocks
    fetched_indices = []

    def fetch_block(block_index):
        fetched_indices.append(block_index)
        return source_reader.export_block(block_index)

    with ScratchDirectories(tmp_path) as scratch, ThreadPoolExecutor(3) as pool:
        resources = WorkerResources(None, fetch_block)
        source_reader = BlockReader([block], resources, scratch)
        caching_reader = BlockReader([REMOTE_BLOCK], resources, scratch)
        assert (source_reader.list_readable_blocks(), caching_reader.list_readable_blocks()) == (
            [0],
            [],
        )
        feature_subsets = [[0, 1, 2, 3], [2, 0], [1]]
        batches = pool.map(caching_reader.read_block, [0] * 3, feature_subsets)
        for features, rows in zip(feature_subsets, batches, strict=True):
            assert convert_to_tuples(rows) == convert_to_tuples(block.read(features))
        assert (fetched_indices, caching_reader.list_readable_blocks()) == ([0], [0])
        (path,) = tmp_path.rglob("*.arrows")
        assert (
            path.read_bytes()
            == bytes(caching_reader.export_block(0))
            == bytes(source_reader.export_block(0))
        )
        caching_reader.close()
        assert not path.exists()
