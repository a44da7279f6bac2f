import numpy as np
import pyarrow as pa
import pytest
import scipy.sparse

from dtrees.binning.encoder import BinEncoder
from dtrees.binning.transposed_bins import restore_row_major
from tests.binning.bin_mappers import build_bin_mapper, decode_bins

N_ROWS = 3000


def make_mixed_layout_matrix():
    """Return two-byte, bundled, mostly zero and mostly missing columns."""
    rng = np.random.default_rng(0)
    dense = rng.normal(size=(N_ROWS, 3))
    low_cardinality = rng.integers(0, [2, 2, 3, 7, 40], (N_ROWS, 5))
    sparse = np.round(rng.normal(0, 60, (N_ROWS, 60))) * (rng.random((N_ROWS, 60)) < 0.08)
    X = np.hstack(
        [dense, low_cardinality, sparse, np.where(sparse[:, :3] == 0, np.nan, sparse[:, :3])]
    )
    X[rng.random(X.shape) < 0.002] = np.nan
    return X.astype(np.float32)


def compute_reference_bins(X, bin_mapper):
    return np.column_stack(
        [
            np.where(
                np.isnan(X[:, column.feature_index]),
                len(column.cuts) + 1,
                (X[:, [column.feature_index]].astype(float) > column.cuts).sum(axis=1),
            )
            for column in bin_mapper.columns
        ]
    )


@pytest.mark.parametrize(
    "convert_matrix",
    [
        np.asarray,
        np.asfortranarray,
        lambda X: X.astype(float),
        scipy.sparse.csr_matrix,
        lambda X: pa.table(list(X.T), [f"x{index}" for index in range(X.shape[1])]),
    ],
    ids=["rows", "columns", "float64", "sparse", "table"],
)
def test_bins_match_a_linear_search_for_every_container(convert_matrix):
    X = make_mixed_layout_matrix()
    bin_mapper = build_bin_mapper(convert_matrix(X), max_bins=600)
    assert set(bin_mapper.layout.columns["width"]) == {0, 1, 2}
    assert bin_mapper.layout.columns["divisor"].max() > 1
    assert bin_mapper.fingerprint == build_bin_mapper(X, max_bins=600).fingerprint
    buffer = BinEncoder(bin_mapper).encode(convert_matrix(X), N_ROWS, 0)
    buffer = restore_row_major(buffer, bin_mapper.layout, N_ROWS)
    assert np.array_equal(
        decode_bins(buffer, bin_mapper.layout, N_ROWS), compute_reference_bins(X, bin_mapper)
    )


def test_eight_binary_columns_share_a_byte():
    X = np.random.default_rng(0).integers(0, 2, (100, 24))
    assert build_bin_mapper(X).layout.record_bytes == 3


def test_sparse_buffer_size_is_proportional_to_the_stored_values():
    X = scipy.sparse.random(2000, 3000, 0.002, "csr", rng=0)
    buffer = BinEncoder(build_bin_mapper(X)).encode(X, 2000, 0)
    assert buffer.nbytes <= 4 * X.nnz + 6 * 2000
