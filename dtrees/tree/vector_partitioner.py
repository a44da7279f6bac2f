"""Routing of transposed tiles through finished trees, CHUNK_ROWS rows per vector operation.

A row's node is identified by one byte, its leaf id. The root has id 0. At a split, branch 0 keeps
the id and branch 1 gets the next unused one. Each level looks up the split of every row in byte
tables, so its cost depends on the number of distinct columns and not on the number of nodes:

    leaf id                  2   0   1   2   0
    slot                     1   1   2   1   1      looked up: which column to compare
    column in slot 1        17  90   4  63  12
    column in slot 2         8  55  31   2  70
    selected bin            17  90  31  63  12
    cut                     40  25  30  40  25      looked up
    id of branch 1           5   3   4   5   3      looked up
    new leaf id              2   3   4   5   0

This covers splits on ordered columns in byte fields. A row at a split on a set of categories, a
2-byte field or a sparse column is advanced by scalar code. So are all rows in the levels that
follow once a tree has run out of ids.
"""

from typing import Any, NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BinLayout, BinnedRows
from dtrees.binning.transposed_bins import CHUNK_ROWS, view_transposed
from dtrees.numerics.intrinsics import allocate_on_stack, prefetch, view_pointer
from dtrees.numerics.simd import (
    BYTE_TABLE_SIZE,
    WIDE_LANES,
    WORD_BITS,
    Vector,
    add_saturating,
    compare_bins_greater,
    convert_lanes,
    count_trailing_zeros,
    load_wide_vector,
    look_up_bytes,
    multiply_high,
    select_lanes,
    store_vector,
)
from dtrees.tree.partitioner import UNSPLIT, SplitLookup, SplitTable, find_sparse_bin
from dtrees_storage.jit import inline, kernel

_N_IDS = 256
#: The slot of a split that is not vectorized. A leaf has slot 0, and columns have the other slots.
_SCALAR_SLOT = 255
#: The tables of a level, which are indexed by leaf id. A row takes branch 1 if
#: `uint8(bin - first_bin) < n_bins`, where both values describe the bins of branch 1.
_SLOT, _FIRST_BIN, _N_BINS, _NEW_ID = range(4)
_N_TABLES = 4
_CACHE_LINE_BYTES = 64
#: The next chunks are prefetched only if a tree is likely to read most of their fields.
_MAX_PREFETCHED_RECORD_BYTES = 64

#: One vectorized level of one tree. The columns that are not bundled have the first slots.
_LEVEL = np.dtype(
    [
        *((name, np.uint32) for name in ("n_groups", "has_scalar_splits")),
        *((name, np.uint32) for name in ("n_unbundled_columns", "n_columns")),
        # The first id of each group of BYTE_TABLE_SIZE ids that contains a split.
        ("group_starts", np.uint8, _N_IDS // BYTE_TABLE_SIZE),
        ("tables", np.uint8, _N_TABLES * _N_IDS),
        ("node_by_id", np.uint32, _N_IDS),
        # Per slot - 1: the offset of the column's field in a chunk. The bin of a bundled column is
        # `uint16(code * reciprocal) * radix >> 16`, which equals `code // divisor % radix`.
        ("offsets", np.uint32, _N_IDS // 2),
        ("slots", np.uint8, _N_IDS // 2),  # Loading a slot is faster than converting its index.
        ("reciprocals", np.uint16, _N_IDS // 2),
        ("radices", np.uint16, _N_IDS // 2),
    ]
)
_TREE = np.dtype(
    [
        *((name, np.uint32) for name in ("levels_start", "levels_end", "n_scalar_levels", "n_ids")),
        ("node_by_id", np.uint32, _N_IDS),  # After the vectorized levels.
    ]
)
#: The size of a `VectorLookup` for a full tree, which runs out of ids after 8 levels.
LOOKUP_BYTES_PER_TREE = _TREE.itemsize + 8 * _LEVEL.itemsize


class VectorLookup(NamedTuple):
    """The tables that route rows from the roots to the leaves of a `SplitTable`."""

    trees: np.ndarray  # (n_trees,) of _TREE.
    levels: np.ndarray  # The _LEVEL records of all trees.
    id_by_node: np.ndarray  # (n_nodes,) uint8, defined for the nodes of the vectorized levels.
    scalar_lookup: SplitLookup

    @classmethod
    def from_split_table(cls, split_table: SplitTable, layout: BinLayout) -> VectorLookup:
        n_trees, depth = split_table.level_ends[0], len(split_table.level_ends) - 1
        trees = np.zeros(n_trees, _TREE)
        levels = np.zeros(n_trees * min(depth, _N_IDS), _LEVEL)
        id_by_node = np.zeros(len(split_table.splits), np.uint8)
        slot_by_column = np.zeros(len(layout.columns), np.uint8)
        _plan_trees(
            split_table.splits, depth, layout.columns, slot_by_column, trees, levels, id_by_node
        )
        return cls(trees, levels, id_by_node, SplitLookup.from_level(0, split_table, layout))


@kernel
def _plan_trees(
    splits: np.ndarray,
    depth: int,
    locations: np.ndarray,
    slot_by_column: np.ndarray,
    trees: np.ndarray,
    levels: np.ndarray,
    id_by_node: np.ndarray,
) -> None:
    """Fill the zeroed arrays of a `VectorLookup`. `slot_by_column` is a zeroed workspace."""
    n_levels = 0
    for tree_index in range(len(trees)):
        tree = trees[tree_index]
        tree.levels_start, tree.n_ids, tree.node_by_id[0] = n_levels, 1, tree_index
        for level_index in range(depth):
            n_splits = 0
            for node in tree.node_by_id[: tree.n_ids]:
                n_splits += splits[node].column != UNSPLIT
            if not n_splits:
                break
            if tree.n_ids + n_splits > _N_IDS:
                tree.n_scalar_levels = depth - level_index
                break
            _plan_level(splits, locations, slot_by_column, tree, levels[n_levels], id_by_node)
            n_levels += 1
        tree.levels_end = n_levels


@inline
def _plan_level(
    splits: np.ndarray,
    locations: np.ndarray,
    slot_by_column: np.ndarray,
    tree: Any,
    level: Any,
    id_by_node: np.ndarray,
) -> None:
    """Fill `level` with the splits of `tree.node_by_id`, and assign ids to their children."""
    nodes = level.node_by_id[: tree.n_ids]
    for leaf_id in range(len(nodes)):
        nodes[leaf_id] = tree.node_by_id[leaf_id]
    _assign_slots(splits, nodes, locations, False, level, slot_by_column)
    level.n_unbundled_columns = level.n_columns
    _assign_slots(splits, nodes, locations, True, level, slot_by_column)
    for leaf_id in range(len(nodes)):
        split, entries = splits[nodes[leaf_id]], level.tables[leaf_id:]
        if split.column == UNSPLIT:
            continue
        group_start = leaf_id - leaf_id % BYTE_TABLE_SIZE
        if not level.n_groups or level.group_starts[level.n_groups - 1] != group_start:
            level.group_starts[level.n_groups] = group_start
            level.n_groups += 1
        location, slot = locations[split.column], slot_by_column[split.column]
        if slot:
            end_bin = location.radix if split.missing_branch else location.n_bins
            entries[_SLOT * _N_IDS], entries[_NEW_ID * _N_IDS] = slot, tree.n_ids
            entries[_FIRST_BIN * _N_IDS] = split.cut + 1
            entries[_N_BINS * _N_IDS] = end_bin - (split.cut + 1)
        else:
            entries[_SLOT * _N_IDS], level.has_scalar_splits = _SCALAR_SLOT, True
        tree.node_by_id[leaf_id], tree.node_by_id[tree.n_ids] = split.child, split.child + 1
        id_by_node[split.child], id_by_node[split.child + 1] = leaf_id, tree.n_ids
        tree.n_ids += 1
    for node in nodes:
        if splits[node].column != UNSPLIT:
            slot_by_column[splits[node].column] = 0


@inline
def _assign_slots(
    splits: np.ndarray,
    nodes: np.ndarray,
    locations: np.ndarray,
    is_bundled: bool,
    level: Any,
    slot_by_column: np.ndarray,
) -> None:
    """Add the bundled, or the unbundled, columns of the vectorized splits of `nodes` to `level`."""
    for node in nodes:
        column = splits[node].column
        if column == UNSPLIT or slot_by_column[column]:
            continue
        location, index = locations[column], level.n_columns
        is_vectorized = location.width == 1 and location.is_ordered
        if is_vectorized and is_bundled == (location.n_codes != location.radix):
            period = np.int64(location.divisor * location.radix)
            level.offsets[index], level.radices[index] = location.byte * CHUNK_ROWS, location.radix
            level.reciprocals[index] = -(-(1 << 16) // period)
            level.n_columns = level.slots[index] = slot_by_column[column] = index + 1


@kernel
def route_transposed_rows(
    bins: np.ndarray, layout: BinLayout, lookup: VectorLookup, positions: np.ndarray
) -> None:
    """Write the leaf of each row of the transposed tile `bins` to `positions` (n_trees, n_rows)."""
    transposed, record_bytes = (
        view_transposed(bins, layout, positions.shape[1]),
        layout.record_bytes,
    )
    leaf_ids = view_pointer(allocate_on_stack(CHUNK_ROWS, np.uint8), CHUNK_ROWS)
    slots = view_pointer(allocate_on_stack(CHUNK_ROWS, np.uint8), CHUNK_ROWS)
    chunk_bytes = CHUNK_ROWS * record_bytes
    n_prefetched_lines = 0
    if record_bytes <= _MAX_PREFETCHED_RECORD_BYTES:
        n_levels = max(1, int(lookup.trees[-1].levels_end))
        n_prefetched_lines = -(-chunk_bytes // _CACHE_LINE_BYTES // n_levels)
    for first_row in range(0, positions.shape[1], CHUNK_ROWS):
        chunk, prefetch_offset = transposed.records[first_row * record_bytes :], 2 * chunk_bytes
        for tree_index in range(len(positions)):
            tree = lookup.trees[tree_index]
            chunk_positions = positions[tree_index][first_row : first_row + CHUNK_ROWS]
            rows = chunk, transposed, np.uint64(first_row), np.uint64(len(chunk_positions))
            for lane in range(CHUNK_ROWS):
                leaf_ids[lane] = 0
            for level in lookup.levels[tree.levels_start : tree.levels_end]:
                # Spread the prefetches over the levels, so that they overlap with computation.
                for _ in range(n_prefetched_lines):
                    prefetch(chunk, prefetch_offset)
                    prefetch_offset += _CACHE_LINE_BYTES
                for lane in range(0, CHUNK_ROWS, WIDE_LANES):
                    _advance_vectorized_splits(chunk, lane, level, slots, leaf_ids)
                if level.has_scalar_splits:
                    _advance_scalar_splits(rows, level, lookup, slots, leaf_ids)
            for lane in range(len(chunk_positions)):
                chunk_positions[lane] = tree.node_by_id[leaf_ids[lane]]
            for _ in range(tree.n_scalar_levels):
                for lane in range(np.uint64(len(chunk_positions))):
                    node = chunk_positions[lane]
                    chunk_positions[lane] = _find_child(rows, lane, node, lookup.scalar_lookup)


@inline
def _advance_vectorized_splits(
    chunk: np.ndarray, lane: int, level: Any, slots: np.ndarray, leaf_ids: np.ndarray
) -> None:
    """For WIDE_LANES rows from `lane` on, fill `slots` and apply the vectorized splits."""
    ids, fields = load_wide_vector(leaf_ids, lane), chunk[np.uint64(lane) :]
    row_slots, first_bins, n_bins, new_ids = _look_up_group(level, np.uint64(0), ids)
    for index in range(np.uint64(1), np.uint64(level.n_groups)):
        entries = _look_up_group(level, index, ids)
        row_slots, first_bins = row_slots ^ entries[_SLOT], first_bins ^ entries[_FIRST_BIN]
        n_bins, new_ids = n_bins ^ entries[_N_BINS], new_ids ^ entries[_NEW_ID]
    store_vector(slots, lane, row_slots)
    bins = row_slots
    for index in range(np.uint64(level.n_unbundled_columns)):
        is_selected = row_slots == level.slots[index]
        bins = select_lanes(is_selected, load_wide_vector(fields, level.offsets[index]), bins)
    for index in range(np.uint64(level.n_unbundled_columns), np.uint64(level.n_columns)):
        codes = convert_lanes(load_wide_vector(fields, level.offsets[index]), np.uint16)
        digits = multiply_high(codes * level.reciprocals[index], level.radices[index])
        bins = select_lanes(row_slots == level.slots[index], convert_lanes(digits, np.uint8), bins)
    store_vector(leaf_ids, lane, select_lanes(n_bins > bins - first_bins, new_ids, ids))


@inline
def _look_up_group(level: Any, group_index: np.uint64, leaf_ids: Vector) -> tuple[Vector, ...]:
    """Return each table's entries at the `leaf_ids` that are in the group, and 0 for the others."""
    start = level.group_starts[group_index]
    # The sum is below 128, and so selects an entry, only for the ids in this group.
    indices = add_saturating(leaf_ids ^ start, 128 - BYTE_TABLE_SIZE)
    return (
        look_up_bytes(level.tables, _SLOT * _N_IDS + start, indices),
        look_up_bytes(level.tables, _FIRST_BIN * _N_IDS + start, indices),
        look_up_bytes(level.tables, _N_BINS * _N_IDS + start, indices),
        look_up_bytes(level.tables, _NEW_ID * _N_IDS + start, indices),
    )


#: A chunk's bytes, its tile, the index of its first row in the tile, and its row count.
type _ChunkRows = tuple[np.ndarray, BinnedRows, np.uint64, np.uint64]


@inline
def _advance_scalar_splits(
    rows: _ChunkRows, level: Any, lookup: VectorLookup, slots: np.ndarray, leaf_ids: np.ndarray
) -> None:
    """Update the (CHUNK_ROWS,) `leaf_ids` of the rows whose slot is `_SCALAR_SLOT`."""
    for word in range(CHUNK_ROWS // WORD_BITS):
        lane_bits = compare_bins_greater(slots, word, 0xFF, _SCALAR_SLOT - 1)
        while lane_bits:
            lane = np.uint64(word * WORD_BITS) + count_trailing_zeros(lane_bits)
            lane_bits &= lane_bits - np.uint64(1)
            child = _find_child(rows, lane, level.node_by_id[leaf_ids[lane]], lookup.scalar_lookup)
            leaf_ids[lane] = lookup.id_by_node[child]


@inline
def _find_child(rows: _ChunkRows, lane: np.uint64, node_index: int, lookup: SplitLookup) -> int:
    """Return the child of `node_index` that the row `lane` takes, or `node_index` for a leaf."""
    chunk, transposed, first_row, n_rows = rows
    node = lookup.nodes[node_index]
    offset = node.byte * np.uint64(CHUNK_ROWS) + lane
    code = np.uint64(chunk[offset] & node.mask)
    if not lookup.is_single_byte:
        if node.mask > 0xFF:
            code |= np.uint64(chunk[offset + np.uint64(CHUNK_ROWS)]) << np.uint64(8)
        if node.n_codes and lane < n_rows:
            code = find_sparse_bin(transposed, first_row + lane, node)
    return node_index + lookup.increments[node.offset + code]
