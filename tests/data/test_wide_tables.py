import numpy as np
import pyarrow as pa
import pytest

import dtrees
from dtrees.data import temporary_blocks
from dtrees.data.blocks import RowBatch
from dtrees.data.matrix import iter_stacked_columns
from dtrees.data.temporary_blocks import (
    deserialize_batch,
    load_rows,
    pack_rows,
    serialize_batch,
    unpack_rows,
)
from dtrees.training.sketch_step import SketchStep

FEATURES = pa.table({f"x{index}": [index, None, -index] for index in range(100)})
ROWS = RowBatch(np.arange(3, dtype=np.uint64), FEATURES, {"target": [pa.array(["a", "b", "c"])]})


@pytest.mark.parametrize("should_compress", [False, True])
@pytest.mark.parametrize(
    ("indices", "expected_streams"), [([], 1), ([40, 33], 2), ([99, 31, 32, 31], 4), (None, 5)]
)
def test_load_rows_opens_only_the_streams_of_the_requested_features(
    tmp_path, monkeypatch, should_compress, indices, expected_streams
):
    (path := tmp_path / "block").write_bytes(serialize_batch(pack_rows(ROWS), should_compress))
    readers, open_stream = [], temporary_blocks.open_ipc_stream

    def record_reader(*arguments):
        readers.append(open_stream(*arguments))
        return readers[-1]

    monkeypatch.setattr(temporary_blocks, "open_ipc_stream", record_reader)
    rows = load_rows(path, indices)
    assert rows.features == (FEATURES if indices is None else FEATURES.select(indices))
    assert (len(rows.features), rows.metadata_columns) == (3, ROWS.metadata_columns)
    assert len(readers) == expected_streams


def test_a_wide_block_survives_serialization():
    rows = unpack_rows(deserialize_batch(serialize_batch(pack_rows(ROWS))))
    assert (rows.features, rows.metadata_columns) == (FEATURES, ROWS.metadata_columns)


@pytest.mark.parametrize("code", "bBhHiIqQfd")
def test_stacked_columns_have_the_float_values_of_each_column(code):
    limits = (np.finfo if code in "fd" else np.iinfo)(code)
    values = np.array([9, limits.min, limits.max, 1, limits.max - 1], code)
    is_null = np.arange(5) == 3
    columns = [pa.array(np.roll(values, shift), mask=is_null) for shift in range(5)]
    table = pa.table([*columns, pa.array(is_null)], list("abcdef"))
    table = pa.concat_tables([table[1:2], table[2:]]) if code.islower() else table[1:]
    (positions, matrix), (last, _) = iter_stacked_columns(table, np.arange(6))
    expected = np.column_stack([np.roll(values, shift) for shift in range(5)])
    expected = expected.astype(np.promote_types(code, np.float32))
    expected[is_null] = np.nan
    assert (positions.tolist(), last.tolist()) == ([0, 1, 2, 3, 4], [5])
    np.testing.assert_array_equal(matrix, expected[1:], strict=True)


def test_float32_samples_that_fit_in_a_third_of_the_budget_take_one_pass(monkeypatch):
    X = np.random.default_rng(0).random((20_000, 100), np.float32)  # 8 MB.
    steps, run_step = [], SketchStep.run

    def record_step(step, *arguments):
        steps.append(step)
        return run_step(step, *arguments)

    monkeypatch.setattr(SketchStep, "run", record_step)
    model = dtrees.GradientBoostingRegressor(n_estimators=1, n_jobs=1, memory_budget="100MB")
    model.fit(X, X[:, 0])
    assert len(steps) == 1
