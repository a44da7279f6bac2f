"""`split_holdout`, which splits a table by a hash of the row id or the group."""

import numpy as np
import pytest
import scipy.sparse

from dtrees.data.blocks import split_holdout
from dtrees.data.ingest import ingest
from tests.data.input_formats import FRAME, MATRIX, TARGET
from tests.data.table_readers import make_table, read_table_rows


def read_holdout_ids(table, seed=0):
    return [row_id for row_id, _, _ in read_table_rows(split_holdout(table, 0.25, seed)[1])]


@pytest.mark.parametrize("X", [MATRIX, scipy.sparse.csr_matrix(MATRIX), FRAME], ids=type)
def test_each_row_is_in_either_the_training_or_the_holdout_table(X):
    table = make_table(X, TARGET)
    train, holdout = map(read_table_rows, split_holdout(table, 0.25, 0))
    assert sorted(train + holdout) == read_table_rows(table)
    assert 115 < len(holdout) < 185


def test_the_split_depends_on_the_seed_and_not_on_the_storage_layout(tmp_path):
    dataset_table = make_table(ingest(FRAME, tmp_path / "data", n_shards=3), "label")
    expected = read_holdout_ids(make_table(MATRIX, TARGET))
    assert read_holdout_ids(dataset_table) == expected != read_holdout_ids(dataset_table, seed=1)
    tables = (dataset_table, *split_holdout(dataset_table, 0.25, 0))
    assert len({table.blocks[0].identity for table in tables}) == 3


@pytest.mark.parametrize("dtype", [np.int8, np.float32, str, bytes])
def test_a_group_is_never_split(dtype):
    groups = np.arange(600) % 60 - 30
    holdout_ids = read_holdout_ids(make_table(MATRIX, TARGET, group=groups.astype(dtype)))
    assert 0 < len(holdout_ids) == 10 * len(set(groups[holdout_ids])) < 300
    if dtype not in (str, bytes):
        assert holdout_ids == read_holdout_ids(make_table(MATRIX, TARGET, group=groups))


def test_a_fraction_of_one_is_rejected():
    with pytest.raises(ValueError, match="fraction"):
        split_holdout(make_table(MATRIX, TARGET), 1, 0)
