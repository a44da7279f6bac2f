import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from xxhash import xxh3_64_intdigest as xxh3

from dtrees import ingest, open_dataset
from dtrees_storage.dataset.dataset import is_dataset
from dtrees_storage.dataset.ingest import IngestOptions, ingest_source, write_partition
from dtrees_storage.sources.source import TablePartition
from tests.storage.dataset.tables import (
    ingest_partitions,
    make_events,
    make_source,
    open_uncommitted,
    plan_for_schema,
    read_all_files,
)


def test_rows_are_sharded_by_key_and_shards_are_assigned_to_roots_round_robin(roots):
    dataset = ingest_partitions(make_events(), roots, [100], shard_key="user", n_shards=5)
    assert {block.shard for block in dataset.blocks} == set(range(5))
    for block in dataset.blocks:
        users = block.read(["user"])[1]["user"].to_pylist()
        assert {xxh3(user.encode()) % 5 for user in users} == {block.shard}
        assert (roots[block.shard % 2] / block.name).is_dir()


def test_partition_index_and_offset_are_hashed_without_a_shard_key(roots):
    dataset = ingest_partitions(make_events(), roots, [100])
    assert dataset.n_shards == 2
    for block in dataset.blocks:
        keys = [
            (block.partition_index << 40) + row - 100 * block.partition_index
            for row in block.read([])[0].tolist()
        ]
        assert {xxh3(key.to_bytes(8, "little")) % 2 for key in keys} == {block.shard}


def test_blocks_are_filled_to_the_row_limit_and_convert_to_numpy_without_a_copy(tmp_path):
    dataset = ingest(pa.table({"x": np.arange(300_000, dtype="float32")}), tmp_path)
    assert [block.n_stored_rows for block in dataset.blocks] == [131_072, 131_072, 37_856]
    row_ids, rows = dataset.blocks[1].read(["x"])
    assert row_ids.dtype == np.uint64
    np.testing.assert_array_equal(rows["x"].chunk(0).to_numpy(zero_copy_only=True), row_ids)


def test_row_ids_follow_the_sorted_order_of_file_paths(tmp_path, roots):
    for name, start in [("b", 300), ("a", 0), ("c", 600)]:
        pq.write_table(make_events(300, start), tmp_path / f"{name}.parquet")
    dataset = ingest(tmp_path / "*.parquet", roots, shard_key="user", drop=["amount"])
    assert dataset.to_arrow() == make_events(900).drop_columns("amount")


def test_late_csv_type_promotion_restarts_the_ingest(tmp_path):
    (tmp_path / "x.csv").write_text("x;y\n" + "1;2\n" * 400_000 + "1.5;2\n")
    dataset = ingest(tmp_path / "x.csv", tmp_path / "data", delimiter=";")
    assert dataset.to_arrow()["x"][-2:].to_pylist() == [1, 1.5]
    assert len(list((tmp_path / "data").glob("segment-*"))) == 1


def test_partitions_can_be_pickled_and_written_in_any_order(roots):
    def write_in_reverse_order(plan, partitions):
        tasks = pickle.loads(pickle.dumps([(plan, *item) for item in enumerate(partitions)]))
        return pickle.loads(pickle.dumps([write_partition(*task) for task in reversed(tasks)]))

    ingest_source(
        make_source(make_events(), [0, 100, 200]), roots, IngestOptions(write_in_reverse_order)
    )
    assert open_dataset(roots[0]).to_arrow() == make_events()


def test_missing_partition_result_prevents_the_commit(roots):
    ingest_options = IngestOptions(
        lambda plan, partitions: [write_partition(plan, 0, partitions[0])]
    )
    with pytest.raises(ValueError, match="1 results for 2 partitions"):
        ingest_source(make_source(make_events(), [100]), roots, ingest_options)


def test_concurrent_or_repeated_writes_of_a_partition_produce_identical_files(roots):
    plan = plan_for_schema(make_events().schema, roots, shard_key="user")
    partition = TablePartition(make_events(), "all")
    with ThreadPoolExecutor(3) as pool:
        (result,) = set(pool.map(lambda _: write_partition(plan, 0, partition), range(3)))
    dataset, files = open_uncommitted(plan, [result]), read_all_files(*roots)
    assert dataset.to_arrow() == make_events()
    shutil.rmtree(roots[1])
    assert [block.is_readable() for block in dataset.blocks] == [True, False]
    assert write_partition(plan, 0, partition) == result
    assert read_all_files(*roots) == files


def test_rewrite_with_reordered_rows_is_detected(tmp_path):
    plan = plan_for_schema(make_events().schema, tmp_path)
    result = write_partition(plan, 0, TablePartition(make_events(), "all"))
    reshuffled = make_events().take([1, 0, *range(2, 300)])
    assert write_partition(plan, 0, TablePartition(reshuffled, "all")).digests != result.digests
    with pytest.raises(OSError, match="corrupt"):
        open_uncommitted(plan, [result]).to_arrow()


def test_text_encoding_does_not_change_the_partition_result(tmp_path):
    dictionary = pa.array(["unused", "b", None, "a", "b"])
    encoded = pa.DictionaryArray.from_arrays(pa.array([3, 4, 2, None, 1], pa.int32()), dictionary)
    strings = pa.array(["a", "b", None, None, "b"])
    encodings = [
        encoded,
        strings,
        strings.cast(pa.large_string()),
        pa.chunked_array([strings[:2], strings[2:]]),
    ]
    plan = plan_for_schema(pa.schema({"x": pa.string()}), tmp_path)
    assert (
        len({write_partition(plan, 0, TablePartition(pa.table({"x": x}), "x")) for x in encodings})
        == 1
    )


def test_all_files_are_fsynced_before_the_manifest_is_created(roots, monkeypatch):
    flushed_inodes = set()

    def record_fsync(descriptor):
        if not list(roots[0].glob("manifest-*")):
            flushed_inodes.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record_fsync)
    ingest(make_events(), roots)
    paths = [path for root in roots for path in (root, root.parent, *root.rglob("[!.]*"))]
    assert [path for path in paths if path.stat().st_ino not in flushed_inodes] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard_key": "usr"}, "Did you mean 'user'"),
        ({"shard_key": ["user", "id"]}, "one column"),
        ({"n_shards": 0}, "n_shards"),
        ({"n_shards": 10**9}, "n_shards"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"memory_budget": "1MB"}, "memory_budget='25MB'"),
        ({"roots": []}, "roots"),
        ({"roots": ""}, "A root must be"),
        ({"roots": ["a", "a/../a"]}, "overlap"),
        ({"roots": ["a", "a/b"]}, "overlap"),
        ({"roots": "memory://me:secret@directory/data"}, "storage_options"),
        ({"roots": "memory://me:sec/ret@directory/data"}, "storage_options"),
    ],
)
def test_invalid_options_are_rejected_before_any_file_is_created(
    tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        ingest(make_events(), **{"roots": "data", **options})
    assert not list(tmp_path.iterdir())


def test_empty_input_does_not_replace_a_dataset(tmp_path):
    ingest(make_events(), tmp_path)
    with pytest.raises(ValueError, match="no rows"):
        ingest(make_events()[:0], tmp_path, overwrite=True)
    assert open_dataset(tmp_path).n_rows == 300


def test_is_dataset_is_true_only_for_roots(tmp_path, roots):
    ingest(make_events(), roots)
    assert all(map(is_dataset, roots))
    assert not any(map(is_dataset, [tmp_path, tmp_path / "*.csv", __file__, make_events(), [1]]))
    with pytest.raises(FileNotFoundError, match="not a dataset"):
        open_dataset(tmp_path)


MEASURE_PEAK_MEMORY_SCRIPT = """
import os, re, sys
from pathlib import Path
import numpy as np
from dtrees import ingest

def read_status_bytes(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

os.fsync = lambda descriptor: None
os.chdir(sys.argv[1])
ingest(np.ones((9, 2), "float32"), ["warm-a", "warm-b"])
Path("/proc/self/clear_refs").write_text("5")
initial_rss = read_status_bytes("VmRSS")
assert ingest("source.parquet", ["a", "b"], memory_budget="128MB", n_jobs=2).n_rows == 2_000_000
print(read_status_bytes("VmHWM") - initial_rss)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_peak_memory_stays_within_a_budget_smaller_than_the_source(tmp_path):
    column = np.arange(2_000_000, dtype="float32") % 1000
    table = pa.table({f"x{i}": column for i in range(28)})  # 224 MB
    pq.write_table(table, tmp_path / "source.parquet", write_statistics=False)
    rss_growth_bytes = subprocess.check_output(
        [sys.executable, "-c", MEASURE_PEAK_MEMORY_SCRIPT, tmp_path]
    )
    assert int(rss_growth_bytes) < 128e6
