"""Block sizes in decoded bytes, and text beyond 32-bit offsets."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import dtrees
from dtrees.data.allocator import limit_retained_memory
from dtrees.data.column_selection import ColumnSelection
from dtrees.data.memory_planner import coalesce_batches, compute_block_bounds
from dtrees.data.metadata_columns import to_metadata_table
from dtrees.data.partitions import Resources

BLOCK_BYTES = 2**21
#: The long strings, of 8 MB in total, are in the last 4% of the rows.
SKEWED_TEXT = ["a"] * 20_000 + ["b" * 10_000] * 800


@pytest.mark.parametrize("dtype", [pa.string(), pa.large_string(), pa.string_view()])
def test_no_block_of_skewed_strings_exceeds_the_limit(dtype):
    table = pa.table({"text": pa.array(SKEWED_TEXT, dtype)})
    bounds = compute_block_bounds(table, 1, max_bytes=BLOCK_BYTES)
    assert [row for row_range in bounds for row in range(*row_range)] == list(range(len(table)))
    assert max(len("".join(SKEWED_TEXT[slice(*rows)])) for rows in bounds) <= BLOCK_BYTES
    assert len(bounds) < 20


def test_a_dictionary_counts_as_its_decoded_strings():
    batch = pa.record_batch({"text": pa.array(["b" * 10_000] * 800).dictionary_encode()})
    assert list(map(len, coalesce_batches([batch], BLOCK_BYTES))) == [209, 209, 209, 173]


def test_a_fit_on_many_rows_in_memory_accepts_a_small_budget():
    X = np.tile(np.arange(100, dtype=np.float32), (28, 1500)).T  # 17 MB
    model = dtrees.GradientBoostingRegressor(n_estimators=1, max_depth=2, memory_budget="32MB")
    assert model.fit(X, X[:, 0]).n_features_in_ == 28


def test_a_text_group_may_extend_beyond_2_gib():
    # The zeros are never read, so they take no memory.
    values = pa.py_buffer(np.zeros(3 * 2**30 + 5, np.uint8))
    offsets = pa.py_buffer(np.array([0, 1, 2, 3, 3, 3]) * 2**30 + [0, 0, 0, 0, 0, 5])
    validity = pa.array([True, True, True, False, True]).buffers()[1]
    groups = pa.Array.from_buffers(pa.large_string(), 5, [validity, offsets, values])
    (column,) = to_metadata_table("group", groups).columns
    assert column.type == pa.string()
    assert pc.binary_length(column).to_pylist() == [2**30, 2**30, 2**30, None, 5]


def test_overlapping_calls_restore_the_default_arrow_pool():
    original_backend = pa.default_memory_pool().backend_name
    first, second = limit_retained_memory("64MB"), limit_retained_memory("64MB")
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert pa.default_memory_pool().backend_name == "system"
    assert pa.default_memory_pool().backend_name == original_backend


def test_wide_tables_get_fewer_threads_and_then_a_refusal():
    table = pa.table({f"c{index}": [0.0] for index in range(2200)})
    names = table.column_names
    selection = ColumnSelection(names, names)
    # A thread needs 24 MB, and 12 MB for the 2,000 columns beyond the first 200.
    assert Resources(None, "100MB", 4).make_input_executor(table, selection).n_threads == 2
    with pytest.raises(ValueError, match="number of columns, which needs 36MB"):
        Resources(None, "32MB", 4).make_input_executor(table, selection)
