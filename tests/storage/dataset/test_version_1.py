"""version-1/ was written once, in format version 1. Every later release must read it unchanged."""

import pickle
import shutil
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest

from dtrees import open_dataset


def make_rows(ids, users, amounts):
    times = pa.array([1_700_000_000 + row_id for row_id in ids], pa.timestamp("s", "Asia/Tokyo"))
    return pa.table({"id": ids, "user": users, "amount": amounts, "at": times})


#: Ingested over two roots with float32 amounts, which the appended row promoted to float64.
INGESTED_ROWS = make_rows(
    range(200),
    ["NA", "007", "東京", None] * 50,
    [row_id / 4 if row_id % 7 else None for row_id in range(200)],
)
APPENDED_ROWS = make_rows([200], ["NA"], [0.1])


@pytest.fixture
def dataset(tmp_path):
    shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "copy")
    return open_dataset(tmp_path / "copy" / "b")


def test_version_1_dataset_opens_with_its_stored_rows(dataset):
    dataset.verify()
    assert (dataset.shard_key, dataset.n_shards) == ("user", 2)
    assert dataset.to_arrow() == pa.concat_tables([INGESTED_ROWS, APPENDED_ROWS])


def test_source_metadata_is_empty_before_and_after_an_append(dataset):
    assert dataset.source_metadata == {}
    assert dataset.append(APPENDED_ROWS).source_metadata == {}


def test_a_view_pickled_by_release_0_1_loads_and_is_pickled_again_without_its_secret():
    directory = Path(__file__).with_name("version-1")
    fsspec.filesystem("memory").put(str(directory), "/version-1", recursive=True)
    released_pickle = directory.with_suffix(".pickle").read_bytes()
    view = pickle.loads(released_pickle)
    assert view.to_arrow() == pa.concat_tables([INGESTED_ROWS, APPENDED_ROWS]).select(
        ["id", "user"]
    )
    assert view.filter([("id", ">", 198)]).to_arrow()["id"].to_pylist() == [199, 200]
    assert view.source_metadata == {}
    assert b"dummy-token" in released_pickle
    assert b"dummy-token" not in pickle.dumps(view)


def test_appended_rows_are_assigned_to_the_same_shard_as_earlier_rows_with_their_key(dataset):
    dataset.append(INGESTED_ROWS)
    assert dataset.to_arrow() == pa.concat_tables([INGESTED_ROWS, APPENDED_ROWS, INGESTED_ROWS])
    user_shard_pairs = {
        (user, block.shard)
        for block in dataset.blocks
        for user in block.read(["user"])[1]["user"].to_pylist()
    }
    assert len(user_shard_pairs) == 4
