"""Routing of binned rows through splits. A row's position is the index of its current node."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BYTE_CODES, BinLayout, BinnedRows, view_binned_rows
from dtrees.numerics.intrinsics import prefetch, prevent_vectorization, select_branchless
from dtrees.numerics.simd import FAN_OUT, find_first_in_range
from dtrees_storage.jit import frequent_kernel, inline, kernel

#: The `column` of a node that has no split.
UNSPLIT = -1
SPLIT = np.dtype(
    [
        ("column", np.int32),  # The index of the split column, or UNSPLIT for a leaf.
        ("child", np.int32),  # The index of the first child. Siblings have consecutive indices.
        # For an ordered column, the last bin that takes branch 0. For an unordered column, the
        # offset of the split's bin-to-branch table in `SplitTable.branches`.
        ("cut", np.int32),
        ("missing_branch", np.int32),  # The branch of the missing bin.
    ]
)
#: A row's position increases by `increments[offset + code]`. `code` is the little-endian uint16 at
#: offset `byte` of the row's record, ANDed with `mask`. `start`, `n_codes` and `default` are copied
#: from BIN_LOCATION for a sparse column, and are 0 otherwise.
_LOOKUP_NODE = np.dtype(
    [(name, np.uint32) for name in ("byte", "offset", "mask", "start", "n_codes", "default")]
)
_PREFETCH_DISTANCE_BYTES = 4096
_UNROLL_ROWS = 4

#: The type of a BIN_LOCATION record. Kernels read its fields as attributes, which mypy would reject
#: for `np.void`.
BinLocation = Any

_RECIPROCAL_SHIFT = np.uint64(16)  # The fractional bit count of `BinDecoder`'s reciprocals.
#: The number of rows that traverse a tree together, so that the CPU overlaps their cache misses.
_INTERLEAVED_ROWS = 64


def make_empty_splits(n_nodes: int) -> np.ndarray:
    """Return `n_nodes` SPLIT records with every field set to UNSPLIT."""
    return np.full(n_nodes * SPLIT.itemsize // 4, UNSPLIT, np.int32).view(SPLIT)


@dataclass(frozen=True)
class SplitTable:
    """The bin-index splits of trees that are grown together. The first nodes are the roots."""

    splits: np.ndarray  # (n_nodes,) of SPLIT.
    #: The concatenated uint16 bin-to-branch tables of the splits on unordered columns.
    branches: np.ndarray
    #: The end index of each level, starting with the roots.
    level_ends: tuple[int, ...]

    @classmethod
    def from_roots(cls, n_trees: int) -> SplitTable:
        return cls(make_empty_splits(n_trees), np.zeros(0, np.uint16), (n_trees,))

    @property
    def position_dtype(self) -> type:
        return np.uint16 if len(self.splits) <= 2**16 else np.uint32

    def is_valid_for(self, layout: BinLayout) -> bool:
        """Return whether the table is a valid set of binary splits on the columns of `layout`.

        Kernels do not check bounds, so a table that was read from a file must pass this check.
        """
        parents = np.flatnonzero(self.splits["child"] != UNSPLIT)
        splits = self.splits[parents]
        is_in_range = (splits["child"] > parents) & (splits["child"] < len(self.splits) - 1)
        is_in_range &= (splits["column"] >= 0) & (splits["column"] < len(layout.columns))
        is_in_range &= (splits["cut"] >= 0) & np.isin(splits["missing_branch"], (0, 1))
        expected_ends = sorted({*self.level_ends, len(self.splits)})
        if not is_in_range.all() or list(self.level_ends) != expected_ends:
            return False
        locations = layout.columns[splits["column"]]
        branch_table_ends = (splits["cut"] + locations["n_bins"])[locations["is_ordered"] == 0]
        return (
            branch_table_ends.max(initial=0) <= len(self.branches)
            and self.branches.max(initial=0) <= 1
        )


class SplitLookup(NamedTuple):
    """Lookup tables that advance a row by one level without a conditional branch.

    The position of a row at a leaf is unchanged.
    """

    nodes: np.ndarray  # (n_nodes,) of _LOOKUP_NODE.
    #: Per split and code, the index of the selected child minus the index of the split node.
    increments: np.ndarray
    #: The number of levels by which rows advance.
    n_levels: int
    #: Whether all split columns are in 1-byte fields, and whether any split column is sparse.
    is_single_byte: bool
    has_sparse: bool

    @classmethod
    def from_level(cls, level: int, split_table: SplitTable, layout: BinLayout) -> SplitLookup:
        """Build the lookup that advances positions from `level` to the table's last level."""
        splits, first_child = split_table.splits, split_table.level_ends[level]
        n_codes, *flags = _summarize_splits(splits, first_child, layout.columns)
        lookup_nodes = np.zeros(len(splits), _LOOKUP_NODE)
        increments: np.ndarray = np.empty(BYTE_CODES + n_codes, split_table.position_dtype)
        _fill_lookup(
            lookup_nodes, increments, splits, first_child, split_table.branches, layout.columns
        )
        return cls(lookup_nodes, increments, len(split_table.level_ends) - 1 - level, *flags)


@frequent_kernel("lookup", "positions")
def advance_rows(
    bins: np.ndarray, layout: BinLayout, lookup: SplitLookup, positions: np.ndarray
) -> None:
    """Advance `positions` (n_trees, n_rows) to the last level, in place."""
    binned = view_binned_rows(bins, layout, positions.shape[1])
    for tree in range(len(positions)):
        advance_tree(binned, layout, lookup, positions[tree])


@kernel
def advance_tree(
    binned: BinnedRows, layout: BinLayout, lookup: SplitLookup, positions: np.ndarray
) -> None:
    """Advance one tree's `positions` (n_rows,) to the last level, in place."""
    for _ in range(lookup.n_levels):
        _advance_one_level(binned, layout, lookup, positions)


@inline
def _advance_one_level(
    binned: BinnedRows, layout: BinLayout, lookup: SplitLookup, positions: np.ndarray
) -> None:
    records, record_offset = binned.records, np.uint64(0)
    lookup_nodes, increments = lookup.nodes, lookup.increments
    n_unrolled_rows = np.uint64(
        len(positions) // _UNROLL_ROWS * _UNROLL_ROWS * lookup.is_single_byte
    )
    for first_row in range(np.uint64(0), n_unrolled_rows, np.uint64(_UNROLL_ROWS)):
        prefetch(records, record_offset + np.uint64(_PREFETCH_DISTANCE_BYTES))
        prefetch(records, record_offset + np.uint64(_PREFETCH_DISTANCE_BYTES + 64))
        for row_offset in range(np.uint64(_UNROLL_ROWS)):
            node = lookup_nodes[positions[first_row + row_offset]]
            positions[first_row + row_offset] += increments[
                np.uint64(node.offset) + records[record_offset + node.byte]
            ]
            record_offset += np.uint64(layout.record_bytes)
    for row in range(n_unrolled_rows, np.uint64(len(positions))):
        prefetch(records, record_offset + np.uint64(_PREFETCH_DISTANCE_BYTES))
        node = lookup_nodes[positions[row]]
        code = np.uint64(records[record_offset + node.byte + np.uint64(1)]) << np.uint64(8)
        code = (code | records[record_offset + node.byte]) & node.mask
        if lookup.has_sparse:
            code += find_sparse_bin(binned, row, node)
        positions[row] += increments[node.offset + code]
        record_offset += np.uint64(layout.record_bytes)


@inline
def find_sparse_bin(binned: BinnedRows, row: np.uint64, location: np.void) -> np.uint64:
    """Return the bin of `row` in a sparse column, or the default bin if the row stores none.

    A binary search narrows the row's sparse bins to `FAN_OUT` elements, and one SIMD comparison
    scans those elements. Near the end of `sparse_bins`, a scalar loop avoids an out-of-bounds load.
    """
    sparse_bins, start, n_codes = binned.sparse_bins, location["start"], location["n_codes"]
    low = np.uint64(binned.sparse_indptr[row])
    high = np.uint64(binned.sparse_indptr[row + np.uint64(1)])
    while high - low > FAN_OUT:
        middle = (low + high) >> np.uint64(1)
        if sparse_bins[middle] < start:
            low = middle + np.uint64(1)
        else:
            high = middle + np.uint64(1)
    if low + np.uint64(FAN_OUT) < np.uint64(len(sparse_bins)):
        low += np.uint64(find_first_in_range(sparse_bins, low, start, n_codes))
        return select_branchless(
            low < high, np.uint64(sparse_bins[low] - start), np.uint64(location["default"])
        )
    for index in range(low, high):
        prevent_vectorization()
        if np.uint32(sparse_bins[index] - start) < n_codes:
            return np.uint64(sparse_bins[index] - start)
    return np.uint64(location["default"])


@inline
def _load_split_condition(split: np.void, location: np.void) -> tuple[int, int, int, int]:
    """Load a split into scalars, which stay in registers throughout a loop."""
    return split["cut"], split["missing_branch"], location["n_bins"], location["is_ordered"]


@inline
def _select_branch(
    bin_index: int, condition: tuple[int, int, int, int], branches: np.ndarray
) -> int:
    cut, missing_branch, n_bins, is_ordered = condition
    if is_ordered:
        return missing_branch if bin_index == n_bins else bin_index > cut
    return missing_branch if bin_index == n_bins else branches[cut + bin_index]


@frequent_kernel()
def _summarize_splits(
    splits: np.ndarray, first_child: int, locations: np.ndarray
) -> tuple[int, bool, bool]:
    """Summarize the splits whose children start at `first_child` or later.

    Return the sum of their columns' `n_codes`, and `is_single_byte` and `has_sparse` as defined in
    `SplitLookup`.
    """
    n_codes, is_single_byte, has_sparse = 0, True, False
    for split in splits:
        if split.child >= first_child:
            n_codes += locations[split.column].n_codes
            is_single_byte &= locations[split.column].width == 1
            has_sparse |= locations[split.column].width == 0
    return n_codes, is_single_byte, has_sparse


@frequent_kernel("increments")
def _fill_lookup(
    lookup_nodes: np.ndarray,
    increments: np.ndarray,
    splits: np.ndarray,
    first_child: int,
    branches: np.ndarray,
    locations: np.ndarray,
) -> None:
    """Fill the lookup for the splits whose children start at `first_child` or later.

    `lookup_nodes` (n_nodes,) must be zeroed. `increments` is (BYTE_CODES + n_codes,).
    """
    offset = BYTE_CODES
    for code in range(offset):
        increments[code] = 0
    for node in range(len(splits)):
        lookup_node, split = lookup_nodes[node], splits[node]
        if split.child < first_child:  # The node keeps offset 0, where all increments are 0.
            continue
        location = locations[split.column]
        lookup_node.byte = location.byte
        lookup_node.offset = offset
        lookup_node.mask = (1 << 8 * location.width) - 1
        if not location.width:
            lookup_node.start = location.start
            lookup_node.n_codes = location.n_codes
            lookup_node.default = location.default
        _fill_increments(
            increments[offset : offset + location.n_codes],
            split.child - node,
            split,
            location,
            branches,
        )
        offset += location.n_codes


@inline
def _fill_increments(
    increments: np.ndarray,
    child_offset: int,
    split: np.void,
    location: np.void,
    branches: np.ndarray,
) -> None:
    """Write the position increment of each code of the split column's field.

    `child_offset` is the index of the first child minus the index of the split node. The increments
    are computed per bin, and then expanded in place so that each code has the increment of bin
    `code // divisor % radix`.
    """
    condition = _load_split_condition(split, location)
    radix, divisor = np.int64(location["radix"]), np.int64(location["divisor"])
    for bin_index in range(radix):
        increments[bin_index] = child_offset + _select_branch(bin_index, condition, branches)
    if divisor > 1:
        for bin_index in range(radix - 1, -1, -1):
            for code in range((bin_index + 1) * divisor - 1, bin_index * divisor - 1, -1):
                prevent_vectorization()
                increments[np.uint64(code)] = increments[np.uint64(bin_index)]
    for code in range(radix * divisor, len(increments)):
        prevent_vectorization()
        increments[np.uint64(code)] = increments[np.uint64(code - radix * divisor)]


class BinDecoder(NamedTuple):
    """A column's BIN_LOCATION as scalars, which stay in registers throughout a loop."""

    #: Whether the column has its own 1-byte field, whose code is therefore the bin.
    is_unbundled_byte: bool
    byte: np.uint64
    record_bytes: np.uint64
    #: For a bundled column, 1 / divisor and 1 / radix in fixed point, so that `read_bin` needs no
    #: integer division. Both are 0 for other columns.
    divisor_reciprocal: np.uint64
    radix_reciprocal: np.uint64


@inline
def make_bin_decoder(location: BinLocation, record_bytes: int) -> BinDecoder:
    is_bundled = location["n_codes"] != location["radix"]
    divisor_reciprocal = np.uint64(65536 // location["divisor"] + 1 if is_bundled else 0)
    radix_reciprocal = np.uint64(65536 // location["radix"] + 1 if is_bundled else 0)
    is_unbundled_byte = location["width"] == 1 and not is_bundled
    return BinDecoder(
        is_unbundled_byte,
        np.uint64(location["byte"]),
        np.uint64(record_bytes),
        divisor_reciprocal,
        radix_reciprocal,
    )


@inline
def read_bin(
    binned: BinnedRows, row: np.uint64, decoder: BinDecoder, location: BinLocation
) -> np.uint64:
    """Return a row's bin in a one-byte, bundled, two-byte or sparse column."""
    byte_offset = row * decoder.record_bytes + decoder.byte
    code = np.uint64(binned.records[byte_offset])
    if decoder.is_unbundled_byte:
        return code
    if decoder.divisor_reciprocal:
        quotient = code * decoder.divisor_reciprocal >> _RECIPROCAL_SHIFT
        return (
            quotient
            - (quotient * decoder.radix_reciprocal >> _RECIPROCAL_SHIFT) * location["radix"]
        )
    if location["width"]:
        return code | np.uint64(binned.records[byte_offset + np.uint64(1)]) << np.uint64(8)
    return find_sparse_bin(binned, row, location)


def find_leaves(
    binned: BinnedRows, layout: BinLayout, split_table: SplitTable, leaf_indices: np.ndarray
) -> None:
    """Write the index of each row's leaf to `leaf_indices` (n_rows,) uint32, for a single tree."""
    leaf_indices.fill(0)
    if len(split_table.splits) > 1:
        locations, splits = layout.columns, split_table.splits
        _descend_tree(
            binned, locations, layout.record_bytes, splits, split_table.branches, leaf_indices
        )


@kernel
def _descend_tree(
    binned: BinnedRows,
    locations: np.ndarray,
    record_bytes: int,
    splits: np.ndarray,
    branches: np.ndarray,
    positions: np.ndarray,
) -> None:
    """Advance `positions` (n_rows,) until every row is at a leaf."""
    for first_row in range(0, len(positions), _INTERLEAVED_ROWS):
        has_advanced = True
        while has_advanced:
            has_advanced = False
            for row in range(
                np.uint64(first_row), np.uint64(min(first_row + _INTERLEAVED_ROWS, len(positions)))
            ):
                split = splits[positions[row]]
                if split.column != UNSPLIT:
                    location = locations[np.uint32(split.column)]
                    decoder = make_bin_decoder(location, record_bytes)
                    bin_index = np.int64(read_bin(binned, row, decoder, location))
                    condition = _load_split_condition(split, location)
                    positions[row] = split.child + _select_branch(bin_index, condition, branches)
                    has_advanced = True
