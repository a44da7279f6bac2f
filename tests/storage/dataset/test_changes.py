import logging
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dtrees import ingest, open_dataset
from dtrees_storage.dataset import transaction
from dtrees_storage.dataset.manifest import ConcurrentWriteError
from dtrees_storage.dataset.roots import LocalRoot
from dtrees_storage.dataset.zarr_codec import StoredArray
from dtrees_storage.paging.bin_cache import BinCache
from dtrees_storage.resources import BudgetError
from tests.storage.dataset import test_version_1
from tests.storage.dataset.tables import (
    TYPES,
    assert_tables_equal,
    ingest_partitions,
    make_events,
    make_random_table,
    read_all_files,
)
from tests.storage.filesystems import disable_locks

ID, USER = pc.field("id"), pc.field("user")


def ingest_days(roots, n_shards=1):
    """Return the rows of `make_events(300)` in three windows of 100."""
    return ingest_partitions(make_events(), roots, (100, 200), shard_key="user", n_shards=n_shards)


def list_block_names(dataset):
    return [block.name for block in dataset.blocks]


def assert_rows(dataset, expected):
    """Check the rows and positions of the stored dataset, and that it has no unused file."""
    for handle in (dataset, open_dataset(dataset.roots[0])):
        assert_tables_equal(handle.to_arrow(), expected)
    positions = [position for block in dataset.blocks for position in block.read([])[0]]
    assert sorted(positions) == list(range(len(expected)))
    stored_blocks = [
        path for root in dataset.roots for path in Path(root).glob("segment-*/shard-*")
    ]
    assert sorted(f"{path.parent.name}/{path.name}" for path in stored_blocks) == sorted(
        list_block_names(dataset)
    )
    assert len(list(Path(dataset.roots[0]).glob("manifest-*"))) == 1


@pytest.fixture
def read_arrays(monkeypatch):
    """The names of the arrays that have been read."""
    names, read_chunks = [], StoredArray._read_chunks

    def record_and_read(self, *arguments):
        names.append(self.name)
        return read_chunks(self, *arguments)

    monkeypatch.setattr(StoredArray, "_read_chunks", record_and_read)
    return names


@pytest.mark.parametrize("n_shards", [1, 3])
def test_delete_reads_and_rewrites_only_partly_matching_blocks(
    roots, n_shards, read_arrays, caplog
):
    dataset = ingest_days(roots, n_shards)
    old_names = list_block_names(dataset)
    with caplog.at_level(logging.INFO, "dtrees"):
        assert dataset.delete([("id", "<", 150)]) is dataset
    assert "Deleted 150 rows" in caplog.text
    assert {name.rpartition("/")[0] for name in read_arrays} == set(old_names[n_shards:-n_shards])
    assert list_block_names(dataset)[-n_shards:] == old_names[-n_shards:]
    assert_rows(dataset, make_events(150, 150))


@pytest.mark.parametrize("n_shards", [1, 3])
def test_changes_preserve_every_type_and_identity_depends_only_on_rows(tmp_path, n_shards):
    table = make_random_table(np.random.default_rng(0), 90, TYPES).append_column("id", [range(90)])
    first, second = ID.isin(range(0, 90, 4)), (ID >= 20) & (ID < 65)
    dataset = ingest_partitions(table, tmp_path / "a", (30, 60), n_shards=n_shards).delete(first)
    identity = dataset.identity
    assert dataset.compact().identity == identity
    assert len(dataset.blocks) == n_shards
    assert_rows(dataset.delete(second), table.filter(~(first | second)))
    assert dataset.identity == ingest(table, tmp_path / "b").delete(first | second).identity


def test_identity_after_deleting_appended_rows_is_the_identity_before_the_append(roots):
    dataset = ingest_days(roots, 2)
    identity = dataset.identity
    assert dataset.append(make_events(50, 300)).compact().delete(ID >= 300).identity == identity


def test_hash_split_keeps_each_row_in_its_view_through_changes(roots):
    dataset = ingest_days(roots, 2)
    expected = dataset.split()[1].to_arrow().filter(USER != "user3")
    assert dataset.delete(USER == "user3").compact().split()[1].to_arrow() == expected


def test_dataset_may_become_empty_and_does_not_reuse_ids(roots):
    dataset = ingest_days(roots, 2).delete(ID >= 0).compact()
    assert_rows(dataset, make_events()[:0])
    assert_rows(dataset.append(make_events(5)), make_events(5))
    assert dataset.snapshot.manifest.next_id == 305


def test_write_that_changes_no_row_changes_no_file(roots):
    dataset = ingest_days(roots, 2).compact()
    files = read_all_files(*roots)
    dataset.compact().delete(USER == "user1x").append(make_events()[:0], replace=ID < 0)
    assert read_all_files(*roots) == files


def test_repeated_replace_duplicates_no_row(roots):
    dataset, new_rows = ingest_days(roots, 2), make_events(20, 90)
    day = (ID >= 90) & (ID < 200)
    dataset.append(new_rows, replace=day).append(new_rows, replace=day)
    assert_rows(dataset, pa.concat_tables([make_events().filter(~day), new_rows]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.append(make_events(11), replace=ID < 10), "id=10.*not match replace"),
        (lambda data: data.append(make_events()[:0], replace=ID < 10), "no rows.*10 stored rows"),
        (lambda data: data.append(make_events(), replace=[]), "filter"),
        (lambda data: data.delete([("name", "==", 1)]), "'name'"),
        (lambda data: data.delete(None), "filter"),
        (lambda data: data.filter(ID < 5).delete(ID < 10), "whole dataset"),
        (lambda data: data.select("id").compact(), "whole dataset"),
    ],
)
def test_invalid_change_is_rejected_and_changes_no_file(tmp_path, change, message):
    dataset = ingest(make_events(), tmp_path)
    files = read_all_files(tmp_path)
    with pytest.raises((ValueError, TypeError), match=message):
        change(dataset)
    assert read_all_files(tmp_path) == files


def test_new_column_is_missing_in_older_rows(tmp_path, caplog):
    new_rows = make_events(2, 300).add_column(0, "tag", [["a", "b"]])
    tags = [None] * 300 + ["a", "b"]
    expected = make_events(302).append_column("tag", [tags])
    dataset = ingest_days(tmp_path / "a", 2).delete(ID == 5).append(new_rows)
    assert "added the columns ['tag']" in caplog.text
    reference = ingest(expected, tmp_path / "b").delete(ID == 5)
    assert dataset.identity == reference.identity
    assert dataset.delete(ID < 120).identity == reference.delete(ID < 120).identity
    assert_rows(dataset.compact(), expected[120:])
    assert_rows(dataset.delete(pc.field("tag").is_null()), expected[300:])


@pytest.mark.parametrize("selection", [{"drop": "secret"}, {"columns": ["x"]}])
def test_column_that_the_ingest_excluded_is_added_only_on_request(tmp_path, selection):
    table = pa.table({"x": [1], "secret": ["a"]})
    dataset = ingest(table, tmp_path, **selection)
    with pytest.raises(ValueError, match=r"excluded it. Omit it with drop=\['secret'\]"):
        dataset.append(table)
    dataset.append(table, **selection).append(table, columns=["x", "secret"]).append(table)
    assert dataset.to_arrow().to_pydict() == {"x": [1] * 4, "secret": [None, None, "a", "a"]}


def test_new_column_keeps_its_category_order_and_a_deleted_category_is_erased(tmp_path):
    order = ["small", "medium", "large"]
    frame = pd.DataFrame({"x": range(3), "size": pd.Categorical(order, order, ordered=True)})
    dataset = ingest(frame[["x"]], tmp_path).append(frame).delete([("size", "==", "medium")])
    assert dataset.source_metadata["category_orders"] == {"size": ["small", "large"]}
    assert b"medium" not in b"".join(read_all_files(tmp_path).values())
    assert dataset.append(frame).source_metadata["category_orders"] == {"size": order}


def test_deleted_text_leaves_the_dictionaries_and_the_bounds(tmp_path):
    dataset = ingest(pa.table({"user": ["a", "zz secret", None]}), tmp_path)
    assert b"zz secret" in b"".join(read_all_files(tmp_path).values())
    dataset.delete(USER > "b")
    assert b"zz secret" not in b"".join(read_all_files(tmp_path).values())
    reference = ingest(pa.table({"user": ["a", None]}), tmp_path / "reference")
    assert dataset.blocks[0].record.bounds == reference.blocks[0].record.bounds


def test_compaction_keeps_full_blocks_shards_and_promoted_types(tmp_path):
    dataset = ingest(
        pa.table({"key": np.zeros(70_000, "int8")}), tmp_path, shard_key="key", n_shards=2
    )
    (full_block,) = list_block_names(dataset)
    for dtype in ("int8", "int8", "int64", "int64"):
        dataset.append(pa.table({"key": np.arange(8, dtype=dtype)}))

    def list_key_shards():
        keys = ((block.read(["key"])[1]["key"].unique(), block.shard) for block in dataset.blocks)
        return {(key, shard) for unique_keys, shard in keys for key in unique_keys.to_pylist()}

    expected, key_shards, identity = dataset.to_arrow(), list_key_shards(), dataset.identity
    assert_rows(dataset.compact(), expected)
    assert (list_key_shards(), dataset.identity) == (key_shards, identity)
    assert (list_block_names(dataset)[0], len(dataset.blocks)) == (full_block, 5)


def test_rewriting_respects_the_memory_budget(tmp_path):
    table = pa.table({"id": range(12), "text": [str(index % 10) * 10**6 for index in range(12)]})
    dataset = ingest_partitions(table, tmp_path, (4, 8)).compact(memory_budget="25MB")
    assert [block.n_stored_rows for block in dataset.blocks] == [8, 4]
    dataset.delete(ID == 0, memory_budget="25MB").append(table[:2]).compact()
    with pytest.raises(BudgetError, match="largest block"):
        dataset.delete(ID == 5, memory_budget="25MB")


def test_append_accesses_no_file_of_an_earlier_segment(tmp_path, monkeypatch):
    dataset, names = ingest_days(tmp_path), []
    segment, get_location = dataset.snapshot.manifest.dataset_id, LocalRoot.get_location
    monkeypatch.setattr(
        LocalRoot, "get_location", lambda root, name: names.append(name) or get_location(root, name)
    )
    dataset.append(make_events(5, 300))
    assert names
    assert not [name for name in names if name.startswith(segment)]


def test_version_1_dataset_can_be_changed_and_gains_bounds(tmp_path, read_arrays):
    shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "copy")
    dataset = open_dataset(tmp_path / "copy" / "b")
    expected = pa.concat_tables([test_version_1.INGESTED_ROWS, test_version_1.APPENDED_ROWS])
    identity, old_names = dataset.identity, list_block_names(dataset)
    assert (dataset.compact().identity, list_block_names(dataset)) == (identity, old_names)
    read_arrays.clear()
    dataset.delete(ID < 0)
    assert not read_arrays
    assert_rows(dataset.delete(ID < 150), expected[150:])
    assert dataset.delete(ID >= 0).snapshot.manifest.digests == (0, 0, 0, 0)


def test_manifest_pickled_by_release_0_1_has_the_fields_of_version_2():
    directory = Path(__file__).with_name("version-1")
    unpickled = pickle.loads(directory.with_suffix(".pickle").read_bytes()).snapshot.manifest
    assert unpickled == open_dataset(directory / "a").snapshot.manifest


def test_failed_removal_is_reported_and_repeated_by_the_next_write(roots, monkeypatch):
    dataset, unlink = ingest_days(roots, 2), os.unlink

    def reject_data_files(path, **options):
        if path == "c.0":
            raise PermissionError(path)
        unlink(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", reject_data_files)
        with pytest.raises(OSError, match=r"is complete, but files.*shard-000"):
            dataset.delete(ID < 50)
        dataset.append(make_events(5, 300))  # Only logs a warning.
    assert_rows(dataset.delete(ID < 50), make_events(255, 50))


def test_write_after_a_kill_between_commit_and_cleanup_removes_the_rows(roots, monkeypatch):
    dataset = ingest_days(roots, 2)
    with monkeypatch.context() as patch:
        patch.setattr(transaction.Transaction, "_remove_unused_files", lambda self: None)
        dataset.delete(ID < 50)
    assert_rows(dataset.delete(ID < 0), make_events(250, 50))


def test_deletion_removes_bin_cache_files_and_rejects_later_ones(tmp_path):
    dataset, cache = ingest_days(tmp_path / "data"), BinCache(tmp_path)
    old_key = dataset.snapshot.cache_key_prefix + "tile"
    cache.put(old_key, np.arange(9))
    assert list(tmp_path.rglob("*.bins"))
    new_key = dataset.delete(ID == 1).snapshot.cache_key_prefix + "tile"
    assert not list(tmp_path.rglob("*.bins"))
    for key in (old_key, new_key):
        cache.put(key, np.arange(9))
    assert (cache.get(old_key), cache.get(new_key).sum()) == (None, 36)


def run_before_next_call(monkeypatch, owner, name, action):
    original = getattr(owner, name)

    def run_action_and_call(*arguments):
        monkeypatch.setattr(owner, name, original)
        action()
        return original(*arguments)

    disable_locks(monkeypatch)
    monkeypatch.setattr(owner, name, run_action_and_call)


def test_append_succeeds_if_its_segment_is_compacted_before_it_confirms_the_commit(
    roots, monkeypatch
):
    dataset = ingest_days(roots)
    publish_file = LocalRoot.publish_file

    def publish_and_compact(*arguments):
        monkeypatch.setattr(LocalRoot, "publish_file", publish_file)
        publish_file(*arguments)
        open_dataset(roots).compact()

    disable_locks(monkeypatch)
    monkeypatch.setattr(LocalRoot, "publish_file", publish_and_compact)
    dataset.append(make_events(5, 300))
    assert_rows(open_dataset(roots), make_events(305))


@pytest.mark.parametrize("step", [(StoredArray, "_read_chunks"), (LocalRoot, "publish_file")])
def test_delete_that_loses_a_race_is_rejected(roots, monkeypatch, step):
    dataset = ingest_days(roots)
    run_before_next_call(
        monkeypatch, *step, lambda: open_dataset(roots).append(make_events(5, 300)).compact()
    )
    with pytest.raises(ConcurrentWriteError, match="retry"):
        dataset.delete(ID < 50)
    assert_rows(open_dataset(roots), make_events(305))


def test_changes_on_s3_leave_only_the_current_blocks(s3, bucket, options):
    ids = make_events().select(["id"])
    dataset = ingest(ids[:20], bucket, storage_options=options)
    dataset.append(ids[10:30], replace=ID >= 10).compact()
    assert open_dataset(bucket, options).to_arrow() == ids[:30]
    assert len([name for name in s3.find(bucket) if name.endswith("c.0.0")]) == 1
