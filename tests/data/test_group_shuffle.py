"""Grouping rows by query, so that no query spans two blocks."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dtrees
from dtrees.data import group_shuffle
from dtrees.data.inputs import FitInput, open_inputs
from dtrees_storage.resources import BudgetError
from tests.data.ranking_data import FEATURES, ROWS, make_ranker, make_search_results, write_files

SORTED_ROWS = ROWS.sort_values("qid", ignore_index=True)
GROUP_CONVERTERS = {
    "integers": lambda qid: qid,
    "integers above 2**53": lambda qid: qid + 2**62,
    "floats": lambda qid: qid / 7 - 50,
    "text": lambda qid: "query " + qid.astype(str),
    "categories": lambda qid: ("query " + qid.astype(str)).astype("category"),
    "timestamps": lambda qid: pd.to_datetime(qid, unit="s"),
}


def check_grouping(X, rows, **options):
    """Assert that each row occurs once with its id, and that each query is in one block.

    Return whether the blocks were shuffled on disk.
    """
    fit_input = FitInput(X, "label", group="qid")
    with open_inputs([fit_input], n_threads=2, should_group_by_query=True, **options) as opened:
        batches = [block.read([0, 3]) for block in opened.tables[0].blocks]
        block_names = [block.name for block in opened.tables[0].blocks]
        assert len(batches) > 1
        assert (
            sum(rows["qid"].iloc[batch.ids].nunique() for batch in batches) == rows["qid"].nunique()
        )
        assert sorted(np.concatenate([batch.ids for batch in batches])) == list(range(len(rows)))
        for batch in batches:
            expected = rows.iloc[batch.ids]
            np.testing.assert_array_equal(batch.features.to_pandas(), expected[["x0", "x3"]])
            np.testing.assert_array_equal(batch.metadata_columns["target"][0], expected["label"])
        assert max(len(batch.ids) for batch in batches) < 2 * len(rows) / len(batches)
        return all("grouped by query" in name for name in block_names)


@pytest.mark.parametrize("group_type", GROUP_CONVERTERS)
@pytest.mark.parametrize("base_rows", [ROWS, SORTED_ROWS], ids=["unsorted", "sorted"])
def test_no_query_spans_two_blocks_for_any_group_type(group_type, base_rows, tmp_path):
    rows = base_rows.assign(qid=GROUP_CONVERTERS[group_type](base_rows["qid"]))
    assert not check_grouping(rows, rows)
    assert check_grouping(write_files(rows, tmp_path / "files"), rows)


def test_a_multi_stage_shuffle_deletes_its_scratch_files(tmp_path, monkeypatch):
    monkeypatch.setattr(group_shuffle, "FAN_OUT", 2)
    rows = make_search_results(44_000)
    assert check_grouping(write_files(rows, tmp_path / "files"), rows, scratch=tmp_path / "scratch")
    assert not list((tmp_path / "scratch").rglob("*.arrows"))


def test_partitions_with_disjoint_groups_are_not_shuffled():
    partitions = [
        dd.from_pandas(partition, 1)
        for _, partition in SORTED_ROWS.groupby(SORTED_ROWS["qid"] // 300)
    ]
    assert not check_grouping(dd.concat(partitions), SORTED_ROWS)


@pytest.mark.parametrize(("shard_key", "is_shuffled"), [("qid", False), ("x0", True), (None, True)])
def test_a_dataset_is_shuffled_unless_it_is_sharded_by_group(shard_key, is_shuffled, tmp_path):
    dataset = dtrees.ingest(ROWS, tmp_path / "data", shard_key=shard_key, n_shards=2)
    assert check_grouping(dataset, ROWS) == is_shuffled


def test_in_memory_rows_are_shuffled_on_disk_if_their_indices_exceed_the_budget():
    n_rows = 800_000
    fit_input = FitInput(
        np.zeros((n_rows, 1), np.int8), np.zeros(n_rows), group=np.arange(n_rows) % 999
    )
    with open_inputs(
        [fit_input], n_threads=1, memory_budget="24MB", should_group_by_query=True
    ) as opened:
        groups = [block.read([]).metadata_columns["group"][0] for block in opened.tables[0].blocks]
        assert opened.rebuild_blocks
        assert (sum(map(len, groups)), sum(len(column.unique()) for column in groups)) == (
            n_rows,
            999,
        )


@pytest.mark.parametrize("group_type", ["floats", "text"])
@pytest.mark.parametrize("use_files", [False, True])
def test_a_missing_group_raises_with_the_row_id(group_type, use_files, tmp_path):
    rows = ROWS.assign(qid=GROUP_CONVERTERS[group_type](ROWS["qid"]).where(ROWS.index != 12_345))
    X = write_files(rows, tmp_path / "files") if use_files else rows
    with pytest.raises(ValueError, match=r"In row 12345 .* group is missing"):
        make_ranker().fit(X, "label", group="qid")


def test_an_eval_set_without_group_raises():
    X, y = ROWS[FEATURES].to_numpy(), ROWS["label"]
    with pytest.raises(ValueError, match="dict with the keys X, y and group"):
        make_ranker().fit(X, y, group=ROWS["qid"], eval_set=(X, y))


@pytest.mark.parametrize("use_files", [False, True])
def test_a_query_larger_than_the_budget_raises_with_its_id(use_files, tmp_path):
    rows = make_search_results(250_000)
    rows.loc[rows.index % 10 > 0, "qid"] = -7
    X = write_files(rows, tmp_path / "files") if use_files else rows
    with pytest.raises(BudgetError, match=r"query -7 is too large.*Increase memory_budget"):
        make_ranker(memory_budget="30MB").fit(X, "label", group="qid")
    make_ranker(memory_budget="100MB", n_jobs=1, n_estimators=1).fit(X, "label", group="qid")
