"""Filtered views, compared with PyArrow's filter of the same table."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest

from dtrees import ingest, open_dataset
from dtrees_storage.dataset.block_reader import BlockFiles, DatasetChangedError
from tests.storage.dataset.tables import ingest_partitions, make_events

EVENTS = make_events(400)
ID, USER, AMOUNT = map(pc.field, EVENTS.column_names)


@pytest.fixture(scope="module", params=[1, 3], ids="{} shards".format)
def dataset(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("events")
    return ingest_partitions(
        EVENTS, root, [100, 200, 300], shard_key="user", n_shards=request.param
    )


@pytest.fixture
def opened_partitions(monkeypatch):
    """The source partition index of each block that is opened."""
    indices, read_group = [], BlockFiles.read_group

    def record_read(files, checksum):
        indices.append(int(files.name.split("-")[-2]))
        return read_group(files, checksum)

    monkeypatch.setattr(BlockFiles, "read_group", record_read)
    return indices


def read_ids_by_position(view):
    pairs = (block.read(["id"]) for block in view.blocks)
    return {
        position: row_id
        for positions, table in pairs
        for position, row_id in zip(positions.tolist(), table["id"].to_pylist(), strict=True)
    }


@pytest.mark.parametrize(
    "expression",
    [
        (ID >= 150) & (ID < 310),
        AMOUNT > 0.5,
        AMOUNT.is_null(),
        USER == "user7",
        USER.isin(["user7", "user8", "user9", "user10"]) | (ID >= 300),
        ID < 0,
    ],
)
def test_a_view_has_the_matching_rows_with_consecutive_ids(dataset, expression):
    view, expected = dataset.filter(expression), EVENTS.filter(expression)
    assert view.head(70) == expected[:70]
    assert view.to_arrow() == expected
    assert len(view) == sum(block.max_rows for block in view.blocks) == len(expected)
    assert read_ids_by_position(view) == dict(enumerate(expected["id"].to_pylist()))


def test_only_partially_matching_blocks_are_evaluated_and_only_once(dataset, opened_partitions):
    view = dataset.filter([("id", ">=", 150), ("id", "<", 300)])
    assert repr(view).startswith("Dataset: at most 200 rows")
    assert "where ((id >= 150) and (id < 300))" in repr(view)
    assert "(id &gt;= 150)" in view._repr_html_()
    assert view
    assert opened_partitions == []
    assert len(view.select("user")) == len(view) == 150
    assert view.split()[0].blocks
    assert opened_partitions == [1] * dataset.n_shards
    assert repr(view).startswith("Dataset: 150 rows")
    view.to_arrow()
    assert set(opened_partitions) == {1, 2}


def test_head_reads_no_block_after_its_rows(dataset, opened_partitions):
    assert dataset.head(0) == EVENTS[:0]
    assert opened_partitions == []
    assert dataset.head() == EVENTS[:5]
    assert dataset.filter(AMOUNT > 0).select("user").head(60).shape == (60, 1)
    assert set(opened_partitions) == {0, 1}
    with pytest.raises(ValueError, match="n must be an integer of 0 or more"):
        dataset.head(-1)


@pytest.mark.parametrize("by", [None, "amount"])
def test_a_filter_commutes_with_a_hash_split_and_only_the_filter_renumbers(dataset, by):
    expected = dataset.split(0.5, by=by)[1].to_arrow().filter(ID >= 130)["id"].to_pylist()
    filtered_first = dataset.filter(ID >= 130).split(0.5, by=by)[1]
    split_first = dataset.split(0.5, by=by)[1].filter(ID >= 130)
    assert read_ids_by_position(filtered_first) == {row_id - 130: row_id for row_id in expected}
    assert read_ids_by_position(split_first) == dict(enumerate(expected))
    assert len(filtered_first) == len(split_first) == len(expected)
    assert filtered_first.identity != split_first.identity


def test_filters_nest_use_unselected_columns_and_pickle(dataset):
    view = dataset.select("user").filter(ID < 250).filter([("amount", "<", 0)])
    unresolved_pickle = pickle.dumps(view)
    expected = EVENTS.filter((ID < 250) & (AMOUNT < 0)).select(["user"])
    assert view.to_arrow() == pickle.loads(unresolved_pickle).to_arrow() == expected
    assert pickle.loads(unresolved_pickle).identity == view.identity


def test_identity_depends_on_the_filter_and_its_columns_but_not_on_storage(dataset, tmp_path):
    def get_identity(source, values):
        return source.select("user").filter(ID.isin(values)).identity

    values, other_values = list(range(300)), [*range(150), 350, *range(151, 300)]
    reversed_ids = EVENTS.set_column(0, "id", EVENTS["id"][::-1])
    identity = get_identity(dataset, values)
    assert identity == get_identity(ingest(EVENTS, tmp_path / "same"), values)
    assert identity != get_identity(ingest(reversed_ids, tmp_path / "reversed"), values)
    assert identity != get_identity(dataset, other_values)


def test_a_selective_filter_drops_the_text_of_other_rows(dataset):
    tables = [block.read(["user"])[1] for block in dataset.filter(ID.isin([3, 4])).blocks]
    strings = [text for table in tables for text in table["user"].chunk(0).dictionary.to_pylist()]
    assert sorted(strings) == ["user3", "user4"]


def test_a_view_skips_deleted_rows_and_reads_a_new_column_as_null(tmp_path):
    dataset = ingest(EVENTS[:300], tmp_path, n_shards=3)
    dataset.append(EVENTS[300:].append_column("note", [["new"] * 100])).delete(AMOUNT < 0)
    expected = EVENTS.filter(AMOUNT.is_null() | (AMOUNT >= 0)).filter((ID >= 50) & (ID < 300))
    view = dataset.filter(pc.field("note").is_null() & (ID >= 50))
    assert read_ids_by_position(view) == dict(enumerate(expected["id"].to_pylist()))
    assert view.head(2)["note"].to_pylist() == [None, None]


def test_a_version_1_dataset_is_filtered_by_reading_its_blocks():
    dataset = open_dataset(Path(__file__).with_name("version-1") / "a")
    view = dataset.filter([("amount", "<", 3), ("user", "!=", "007")])
    expected_ids = [2, 4, 6, 8, 10, 200]
    assert read_ids_by_position(view) == dict(enumerate(expected_ids))


def test_a_reader_of_removed_blocks_is_told_to_open_the_dataset_again(tmp_path):
    dataset = ingest(EVENTS, tmp_path)
    ingest(EVENTS[:10], tmp_path, overwrite=True)
    for read in (dataset.to_arrow, dataset.verify, dataset.filter(ID > 5).__len__):
        with pytest.raises(DatasetChangedError, match="changed after it was opened"):
            read()
    dataset = open_dataset(tmp_path)
    shutil.rmtree(tmp_path / dataset.blocks[0].name)
    with pytest.raises(OSError, match="is missing"):
        dataset.head()


def test_numpy_does_not_treat_a_dataset_as_a_sequence(dataset, opened_partitions):
    assert np.asarray(dataset.filter(AMOUNT > 0)).shape == ()
    assert opened_partitions == []
