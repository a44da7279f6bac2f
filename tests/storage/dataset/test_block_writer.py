import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import zarr

from dtrees import ingest, open_dataset
from dtrees_storage.dataset.block_writer import Capacity
from dtrees_storage.dataset.ingest import write_partition
from dtrees_storage.sources.source import TablePartition
from tests.storage.dataset.tables import (
    TYPES,
    assert_tables_equal,
    ingest_partitions,
    make_events,
    make_random_table,
    make_source,
    open_uncommitted,
    plan_for_schema,
)


def make_random_case(rng):
    n_rows = int(rng.choice([1, 2, 9, 200, 1500]))
    types = [TYPES[i] for i in rng.integers(len(TYPES), size=rng.integers(1, 9))]
    boundaries = sorted(rng.integers(n_rows + 1, size=rng.integers(3)))
    options = {"shard_key": rng.choice([None, "c0"]), "n_shards": int(rng.choice([1, 1, 2, 5]))}
    return make_random_table(rng, n_rows, types), boundaries, options


@pytest.mark.parametrize("seed", range(25))
def test_random_tables_round_trip_bit_for_bit(tmp_path, seed):
    table, boundaries, options = make_random_case(np.random.default_rng(seed))
    ingest_partitions(table, [tmp_path / "a", tmp_path / "b"], boundaries, **options)
    dataset = open_dataset(tmp_path / "b")
    dataset.verify()
    assert dataset.n_rows == len(table)
    assert_tables_equal(dataset.to_arrow(), table)


@pytest.mark.parametrize("seed", range(100, 140))
def test_rows_and_identity_do_not_depend_on_batches_windows_or_blocks(tmp_path, seed):
    rng = np.random.default_rng(seed)
    table, boundaries, options = make_random_case(rng)
    reference_plan = plan_for_schema(table.schema, tmp_path)
    plan = replace(
        plan_for_schema(table.schema, tmp_path, **options),
        batch_bytes=int(rng.integers(500, 20_000)),
        buffer_capacity=Capacity(int(rng.integers(300, 900)), int(rng.integers(20_000, 90_000))),
        block_capacity=Capacity(int(rng.integers(100, 400)), int(rng.integers(10_000, 40_000))),
    )
    partitions = make_source(table, boundaries).partitions
    dataset = open_uncommitted(
        plan, [write_partition(plan, *item) for item in enumerate(partitions)]
    )
    reference = open_uncommitted(
        reference_plan, [write_partition(reference_plan, 0, TablePartition(table, "all"))]
    )
    assert_tables_equal(dataset.to_arrow(), table)
    assert dataset.identity == reference.identity
    for block in dataset.blocks:
        row_ids, rows = block.read(table.column_names)
        assert len(row_ids) <= plan.block_capacity.n_rows
        assert_tables_equal(rows.cast(table.schema), table.take(row_ids))


def test_wide_tables_group_their_columns_into_few_files_and_chunks(tmp_path):
    values = np.random.default_rng(0).random((200, 1999), np.float32)
    dataset = ingest(values, tmp_path)
    (block,) = dataset.blocks
    assert sum(path.is_file() for path in (tmp_path / block.name).rglob("*")) == 3
    stored = zarr.open_array(tmp_path / block.name / "float32", mode="r")
    assert stored.chunks[0] > 100
    np.testing.assert_array_equal(stored[:].T, values)
    np.testing.assert_array_equal(block.read(["x1998"])[1]["x1998"], values[:, 1998])


def test_long_text_reduces_the_rows_per_block(tmp_path):
    table = pa.table({"text": [f"{i:04}" * 250_000 for i in range(40)], "tag": ["a", "b"] * 20})
    dataset = ingest(table, tmp_path)
    assert max(block.n_stored_rows for block in dataset.blocks) <= 17
    assert dataset.to_arrow() == table
    assert dataset.select("tag").to_arrow() == table.select(["tag"])


def test_zarr_python_reads_a_dataset_as_documented(tmp_path):
    roots = [tmp_path / "a", tmp_path / "b"]
    ingest(make_events(), roots, shard_key="user", n_shards=3)
    manifest = json.loads((roots[0] / "manifest-000001.json").read_text())
    rows = {}
    for block in manifest["segments"][0]["blocks"]:
        root = (roots[0] / manifest["roots"][block["shard"] % 2]).resolve()
        group = zarr.open_group(root / block["name"], mode="r")
        text, bounds = group["text"][:].tobytes(), group["text_bounds"][:]
        valid = np.unpackbits(group["valid"][0], bitorder="little")
        assert group.attrs["columns_with_nulls"] == [2]
        ids, codes, amounts = (group[name][0] for name in ("int64", "codes", "float32"))
        for row, offset in enumerate(group["offsets"][:]):
            rows[block["first_id"] + offset] = {
                "id": ids[row],
                "user": text[bounds[codes[row]] : bounds[codes[row] + 1]].decode(),
                "amount": amounts[row] if valid[row] else None,
            }
    assert [rows[row_id] for row_id in range(300)] == make_events().to_pylist()


def test_zarr_python_reads_compressed_and_uncompressed_chunks_of_one_array(tmp_path):
    noise = np.random.default_rng(0).random(100_000)
    table = pa.table({"noise": noise, "steps": np.arange(100_000.0) // 1000, "flag": noise > 0.5})
    (block,) = ingest(table, tmp_path).blocks
    group = zarr.open_group(tmp_path / block.name.partition("/")[0], mode="r")
    ((_, group),) = group.groups()
    np.testing.assert_array_equal(group["float64"][:], [noise, table["steps"]])
    np.testing.assert_array_equal(group["bool"][0], noise > 0.5)
    (noise_size, _), (steps_size, _) = group.attrs["chunks"]["float64"]
    assert noise_size == noise.nbytes + 20
    assert steps_size < noise.nbytes / 20
