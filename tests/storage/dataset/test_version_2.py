"""version-2/ was written once, in format version 2. Every later release must read it unchanged.

Its 40 rows were ingested over two roots with `shard_key="user"`, then 6 rows were appended with the
new column `score`, and then the rows whose id is a multiple of 5 were deleted.
"""

import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from dtrees import ingest, open_dataset

ALL_ROWS = pa.table(
    {
        "id": range(46),
        "user": (["NA", "007", "東京", None] * 12)[:46],
        "amount": [row_id / 4 if row_id % 7 else None for row_id in range(46)],
        "score": [None] * 40 + [0.5] * 6,
    }
)
IS_DELETED = pc.field("id").isin(range(0, 46, 5))
LIVE_ROWS = ALL_ROWS.filter(~IS_DELETED)


@pytest.fixture
def dataset(tmp_path):
    shutil.copytree(Path(__file__).with_name("version-2"), tmp_path / "copy")
    return open_dataset(tmp_path / "copy" / "b")


def test_version_2_dataset_opens_with_its_stored_rows_bounds_and_digests(dataset, tmp_path):
    dataset.verify()
    assert (dataset.shard_key, dataset.n_shards) == ("user", 2)
    assert dataset.to_arrow() == LIVE_ROWS
    for row_filter in (pc.field("id") > 41, pc.field("user") == "007", pc.field("amount") < 2):
        assert dataset.filter(row_filter).to_arrow() == LIVE_ROWS.filter(row_filter)
    reference = ingest(ALL_ROWS, tmp_path / "reference").delete(IS_DELETED)
    assert dataset.identity == reference.identity
    is_old = pc.field("id") < 40
    assert dataset.delete(is_old).identity == reference.delete(is_old).identity


@pytest.mark.parametrize("name", ["amount", "score"])
def test_the_documented_zarr_code_reads_a_column(dataset, name):
    readme = (Path(__file__).parents[3] / "storage" / "README.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"Plain zarr-python.*?```python\n(.*?)```", readme, re.DOTALL)
    code = code.replace('"disk1/events"', repr(dataset.roots[0])).replace('"amount"', repr(name))
    namespace = {}
    exec(code, namespace)
    np.testing.assert_array_equal(namespace["values"], LIVE_ROWS[name].to_numpy())
