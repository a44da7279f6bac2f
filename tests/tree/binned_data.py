"""Generators of random binned rows and splits, and NumPy reference versions of the kernels."""

import itertools
from typing import NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BinInfo, BinLayout, BinnedRows, compute_bin_layout
from dtrees.tree.partitioner import UNSPLIT, SplitTable, make_empty_splits

#: The columns for each storage format. "bytes" has 39 fields, so that the histogram kernel makes
#: several passes.
BIN_INFOS = {
    "bytes": [BinInfo(20 + column, column % 2 == 0) for column in range(39)],
    "bundled": [BinInfo(n_bins, n_bins % 2 == 1) for n_bins in (2, 3, 4, 5, 7, 12)],
    "wide": [BinInfo(300, True), BinInfo(30, False), BinInfo(260, False)],
    "sparse": [BinInfo(17, column % 2 == 0, default=3, density=0.01) for column in range(36)],
    "categorical": [BinInfo(n_bins, n_bins > 4, is_ordered=False) for n_bins in (4, 5, 6)],
}


class BinnedData(NamedTuple):
    layout: BinLayout
    #: (n_rows, n_columns). A column's missing bin is its `n_bins`.
    bins: np.ndarray
    binned: BinnedRows
    #: Per row, the indices of the histogram bins that the row is added to, padded with -1.
    histogram_bins: np.ndarray


def make_binned_data(rng, storage_format, n_rows):
    layout = compute_bin_layout(BIN_INFOS[storage_format])
    columns = layout.columns
    bins = rng.integers(0, columns["radix"], (n_rows, len(columns)))
    is_sparse = columns["width"] == 0
    assert (is_sparse == (storage_format == "sparse")).all()
    bins = np.where(is_sparse & (rng.random(bins.shape) < 0.5), columns["default"], bins)
    is_stored = is_sparse & (bins != columns["default"])
    histogram_bins = np.where(is_stored, columns["start"] + bins, -1)

    binned = BinnedRows.view(BinnedRows.allocate(layout, n_rows, is_stored.sum()), layout, n_rows)
    records = binned.records[: n_rows * layout.record_bytes].reshape(n_rows, -1)
    if layout.has_sparse:
        binned.sparse_indptr[1:] = np.cumsum(is_stored.sum(axis=1))
        binned.sparse_bins[:] = histogram_bins[is_stored]
        # Every column is sparse, so the only byte field is a constant that counts all rows.
        histogram_bins = np.column_stack([histogram_bins, np.zeros(n_rows, int)])
    for byte in np.unique(columns["byte"][~is_sparse]):
        field_columns = np.flatnonzero(columns["byte"] == byte)
        codes, location = (
            bins[:, field_columns] @ columns["divisor"][field_columns],
            columns[field_columns[0]],
        )
        histogram_bins[:, field_columns[0]] = location["start"] + codes
        for offset in range(location["width"]):
            records[:, byte + offset] = codes >> 8 * offset & 255
    return BinnedData(layout, bins, binned, histogram_bins)


def compute_histogram(data, statistics):
    """Return the flat histogram of `statistics` (n_rows, n_channels)."""
    histogram = np.zeros((data.layout.n_histogram_bins, statistics.shape[1]), np.int64)
    rows, columns = np.nonzero(data.histogram_bins >= 0)
    np.add.at(histogram, data.histogram_bins[rows, columns], statistics[rows])
    return histogram.ravel()


def compute_branches(data, split, branches):
    """Return each row's branch. For an unordered column, `split["cut"]` indexes `branches`."""
    location, bins = data.layout.columns[split["column"]], data.bins[:, split["column"]]
    if location["is_ordered"]:
        row_branches = bins > split["cut"]
    else:
        row_branches = branches.take(split["cut"] + bins, mode="clip")
    return np.where(bins == location["n_bins"], split["missing_branch"], row_branches)


def enumerate_left_masks(data, column):
    """Return an (n_splits, n_rows) mask of the rows that each binary split sends left."""
    location, bins = data.layout.columns[column], data.bins[:, column]
    if not location["is_ordered"]:
        return np.array(list(itertools.product([False, True], repeat=location["radix"])))[:, bins]
    is_below = bins <= np.arange(location["n_bins"])[:, np.newaxis]
    return np.concatenate([is_below, is_below | (bins == location["n_bins"])])


def make_split_table(rng, layout, n_trees, depth):
    """Return random binary trees in which a quarter of each level's nodes are leaves."""
    splits, level_ends, branches = make_empty_splits(n_trees << depth + 1), [n_trees], []
    frontier = np.arange(n_trees)
    for _ in range(depth):
        parents = np.sort(rng.permutation(frontier)[len(frontier) // 4 :])
        frontier = level_ends[-1] + np.arange(2 * len(parents))
        level_ends.append(int(frontier[-1]) + 1)
        for parent, child in zip(parents, frontier[::2], strict=True):
            column = rng.integers(len(layout.columns))
            location = layout.columns[column]
            cut = rng.integers(location["n_bins"]) if location["is_ordered"] else len(branches)
            splits[parent] = column, child, cut, rng.integers(2)
            branches.extend(rng.integers(0, 2, 0 if location["is_ordered"] else location["n_bins"]))
    return SplitTable(splits[: level_ends[-1]], np.array(branches, np.uint16), tuple(level_ends))


def compute_positions(data, split_table, level):
    """Return the (n_trees, n_rows) node of each row at `level`."""
    roots = np.arange(split_table.level_ends[0], dtype=split_table.position_dtype)
    positions = np.repeat(roots[:, np.newaxis], len(data.bins), axis=1)
    for node, split in enumerate(split_table.splits):
        if split["column"] != UNSPLIT and split["child"] < split_table.level_ends[level]:
            children = split["child"] + compute_branches(data, split, split_table.branches)
            np.copyto(positions, children, "unsafe", where=positions == node)
    return positions
