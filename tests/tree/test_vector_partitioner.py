import numba
import numpy as np
import pytest

from dtrees.binning.transposed_bins import (
    CHUNK_ROWS,
    restore_row_major,
)
from dtrees.numerics import simd
from dtrees.tree.vector_partitioner import VectorLookup, route_transposed_rows
from tests.binning.bin_mappers import transpose_bins
from tests.tree.binned_data import BIN_INFOS, compute_positions, make_binned_data, make_split_table


@pytest.mark.parametrize("storage_format", BIN_INFOS)
@pytest.mark.parametrize(("n_rows", "depth"), [(1, 5), (CHUNK_ROWS, 0), (403, 5), (1500, 14)])
def test_routing_matches_the_reference(storage_format, n_rows, depth):
    rng = np.random.default_rng(0)
    data = make_binned_data(rng, storage_format, n_rows)
    layout, split_table = data.layout, make_split_table(rng, data.layout, n_trees=3, depth=depth)
    buffer = transpose_bins(data.binned.records.base, layout, n_rows)
    lookup = VectorLookup.from_split_table(split_table, layout)
    assert lookup.trees["n_scalar_levels"].any() == (depth == 14)
    positions = np.full((3, n_rows), 7, np.uint16)
    route_transposed_rows(buffer, layout, lookup, positions)
    np.testing.assert_array_equal(positions, compute_positions(data, split_table, depth))


@pytest.mark.parametrize("storage_format", BIN_INFOS)
def test_transposition_is_invertible(storage_format):
    data = make_binned_data(np.random.default_rng(0), storage_format, 403)
    buffer = data.binned.records.base
    restored = restore_row_major(transpose_bins(buffer, data.layout, 403), data.layout, 403)
    np.testing.assert_array_equal(restored, buffer)


def test_byte_lookup_without_avx2_matches_numpy(monkeypatch):
    @numba.njit
    def look_up_all(table, indices, results):
        for start in range(0, len(indices), simd.WIDE_LANES):
            entries = simd.look_up_bytes(table, 3, simd.load_wide_vector(indices, start))
            simd.store_vector(results, start, entries)

    monkeypatch.setattr(simd, "has_avx2", lambda _: False)
    table, indices = np.arange(50, 70, dtype=np.uint8), np.arange(256, dtype=np.uint8)
    look_up_all(table, indices, results := np.empty_like(indices))
    np.testing.assert_array_equal(results, np.where(indices < 128, table[3 + indices % 16], 0))
