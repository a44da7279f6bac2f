"""Deletion, replacement and compaction on workers that share no disk."""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dtrees import ingest
from dtrees_storage.paging.bin_cache import BinCache
from tests.cluster.harness import shared_cluster
from tests.data.test_on_dask import cluster, worker_local_root
from tests.storage.dataset.tables import make_events

__all__ = ["cluster", "shared_cluster", "worker_local_root"]

ID = pc.field("id")


def read_local_blocks(blocks):
    return [block.read(["id", "user"]) for block in blocks if block.is_readable()]


def put_cache_entry(key):
    BinCache("cache").put(key, np.arange(9))


def test_changes_run_where_the_blocks_are_and_remove_them_there(cluster, worker_local_root):
    client, expected = cluster.client, make_events(120)
    directories = [cluster.get_directory(address) for address in cluster.workers]

    def count_files(pattern):
        return [len(list(directory.glob(pattern))) for directory in directories]

    count_blocks = functools.partial(count_files, f"{worker_local_root.name}/segment-*/shard-*")
    dataset = ingest(expected[:20], worker_local_root, n_shards=2, client=client)
    for start in range(20, 120, 20):
        dataset.append(expected[start : start + 20], client=client)
    for index, segment in enumerate(dataset.snapshot.manifest.segments):  # Alternate the disks.
        paths = [directory / worker_local_root.name / segment.name for directory in directories]
        if not paths[index % 2].exists():
            paths[index % 2].parent.mkdir(exist_ok=True)
            paths[1 - index % 2].rename(paths[index % 2])
    assert count_blocks() == [6, 6]
    client.run(put_cache_entry, dataset.snapshot.cache_key_prefix + "tile")
    assert count_files("cache/**/*.bins") == [1, 1]
    with pytest.raises(ValueError, match="not match replace"):
        dataset.append(expected, replace=ID < 10, client=client)
    dataset.append(expected[110:], replace=ID >= 110, client=client).delete(ID < 30, client=client)
    assert count_files("cache/**/*.bins") == [0, 0]
    assert sum(count_blocks()) == len(dataset.blocks) == 12
    dataset.compact(client=client)
    assert sum(count_blocks()) == 2
    parts = [
        part for parts in client.run(read_local_blocks, dataset.blocks).values() for part in parts
    ]
    order = np.argsort(np.concatenate([positions for positions, _ in parts]))
    table = pa.concat_tables([table for _, table in parts]).take(order)
    assert table.to_pydict() == expected[30:].select(["id", "user"]).to_pydict()
