r"""The bitvector predictor, for many rows and trees of at most a few thousand leaves.

Every split is evaluated on masks with one bit per row, so one instruction processes up to 512 rows.
Each leaf has a mask, and initially every row's bit is set in the mask of leaf 0. An edge is a
branch of a split other than branch 0. For each edge, the rows that take it are moved from a source
mask to the next unused mask. After the last edge, mask k contains the rows that reach leaf k.

          a              a: from mask 0 to mask 1
        /   \            b: from mask 0 to mask 2
       b     c           c: from mask 1 to mask 3
      / \   / \
     0   2 1   3

To evaluate the splits, each column is binned once by the model's thresholds (cuts), in tables of up
to CUTS_PER_TABLE cuts. A bin index exceeds a cut index if its high nibble is greater, or if the
high nibbles are equal and its low nibble is greater. Each table therefore needs only
MASKS_PER_CUT_TABLE masks, which fit in the CPU cache, instead of one mask per cut.

Splits b and c above are terminal: their children are two leaves. Such splits need no leaf masks.
Their edges only set the lowest bit of a row's leaf index, whose other bits are the mask's index.

A sparse matrix instead has one mask per cut, which is computed from the stored entries. A
categorical edge has a mask of its own, which is transposed from each row's bits for 64 edges.

Trees are added in groups of _GROUP_SIZE, so that a row's margins are loaded and stored once per
group. Each output's additions stay in tree order, as in `traverse_trees`.
"""

from typing import Any

import numpy as np

from dtrees.model.bitvector_model import (
    ALL_ROWS,
    FIRST_CUT_MASK,
    HIGH_AT_LEAST,
    HIGH_OR_MISSING,
    LOW_GREATER,
    MASKS_PER_CUT_TABLE,
    MISSING_BIN,
    NO_ROWS,
    BitvectorModel,
)
from dtrees.model.predictor import flatten_matrix
from dtrees.model.row_encoder import SparseEntries
from dtrees.numerics.intrinsics import allocate_on_stack, prevent_vectorization, select_branchless
from dtrees.numerics.simd import (
    FAN_OUT,
    LANES,
    MASK_BITS,
    MASK_WORDS,
    WORD_BITS,
    compare_bins_greater,
    count_less_than_unordered,
    load_mask,
    load_vector,
    shift_in_bits,
    store_mask,
    store_vector,
)
from dtrees_storage.jit import inline, kernel
from dtrees_storage.resources import allocate_aligned_zeros

_GROUP_SIZE = 8
_GROUP_OFFSET_COUNT = _GROUP_SIZE * MASK_BITS

_StridedRows = tuple[np.ndarray, int, int, int]  # data, row_stride, column_stride, n_rows
_ONE = np.uint64(1)


def predict_dense(model: BitvectorModel, matrix: np.ndarray, margins: np.ndarray) -> None:
    """Add the leaf values of an encoded `matrix` to (n_rows, n_outputs) `margins`."""
    cut_arrays = model.cut_columns, model.cuts[matrix.dtype]
    _predict_dense_blocks(
        *flatten_matrix(matrix),
        cut_arrays,
        model.category_arrays,
        model.tree_arrays,
        _allocate_buffers(model),
        margins,
    )


def predict_sparse(model: BitvectorModel, entries: SparseEntries, margins: np.ndarray) -> None:
    """Like `predict_dense`, for a `model` that was built with `is_sparse`."""
    entry_arrays = entries.rows, entries.columns, entries.values.astype(np.float64, copy=False)
    cut_arrays = model.cut_columns, model.cuts[np.dtype(np.float64)]
    buffers = _allocate_buffers(model)
    _predict_sparse_blocks(entry_arrays, cut_arrays, model.tree_arrays, buffers, margins)


def _allocate_buffers(model: BitvectorModel) -> tuple[np.ndarray, ...]:
    """Return (masks, leaf_masks, leaf_indices, bins), zeroed and aligned to cache lines.

    The first two are flat uint64 arrays. `leaf_indices` has MASK_BITS elements per tree of a group.
    `bins` shares its memory, because it is used only before the trees.
    """
    # n masks provide n bits of storage per row. A leaf index needs up to 16 bits.
    n_index_masks = 16 * _GROUP_SIZE
    leaf_start = MASK_WORDS * model.n_masks
    index_start = leaf_start + MASK_WORDS * model.n_leaf_masks
    words = allocate_aligned_zeros(index_start + MASK_WORDS * n_index_masks, np.uint64)
    words[ALL_ROWS * MASK_WORDS : (ALL_ROWS + 1) * MASK_WORDS] = ~np.uint64(0)
    index_dtype = np.uint8 if 2 * model.n_leaf_masks <= 256 else np.uint16
    bins = words[index_start:].view(np.uint8)
    return words[:leaf_start], words[leaf_start:index_start], bins.view(index_dtype), bins


@kernel
def _predict_dense_blocks(
    data: np.ndarray,
    row_stride: int,
    column_stride: int,
    cut_arrays: tuple[np.ndarray, ...],
    category_arrays: tuple[np.ndarray, ...],
    tree_arrays: tuple[np.ndarray, ...],
    buffers: tuple[np.ndarray, ...],
    margins: np.ndarray,
) -> None:
    """Add leaf values to (n_rows, n_outputs) `margins`, MASK_BITS rows at a time.

    `data` and the strides come from `flatten_matrix`, and `buffers` from `_allocate_buffers`.
    """
    masks, _, _, bins = buffers
    first_category_mask = FIRST_CUT_MASK + MASKS_PER_CUT_TABLE * len(cut_arrays[0])
    for first_row in range(0, len(margins), MASK_BITS):
        block_margins = margins[first_row : first_row + MASK_BITS]
        rows = data[first_row * row_stride :], row_stride, column_stride, len(block_margins)
        _compute_numeric_masks(rows, cut_arrays, bins, masks)
        _compute_category_masks(rows, category_arrays, masks, first_category_mask)
        _add_trees(tree_arrays, buffers, block_margins)


@kernel
def _predict_sparse_blocks(
    entry_arrays: tuple[np.ndarray, ...],
    cut_arrays: tuple[np.ndarray, ...],
    tree_arrays: tuple[np.ndarray, ...],
    buffers: tuple[np.ndarray, ...],
    margins: np.ndarray,
) -> None:
    """Like `_predict_dense_blocks`, for the fields of a `SparseEntries`."""
    rows, columns, values = entry_arrays
    sparse_columns, cuts = cut_arrays
    masks, entry, n_steps = buffers[0], 0, 0
    for column_index in range(len(sparse_columns)):
        while sparse_columns[column_index].n_cuts > 1 << n_steps:
            n_steps += 1
    for first_row in range(0, len(margins), MASK_BITS):
        for index in range(FIRST_CUT_MASK * MASK_WORDS, len(masks)):
            masks[np.uint64(index)] = 0
        while entry < len(rows) and rows[entry] < first_row + MASK_BITS:
            column = sparse_columns[np.uint64(columns[entry])]
            if column.n_cuts:
                _set_bin_bit(column, cuts, n_steps, values[entry], rows[entry] - first_row, masks)
            entry += 1
        for column_index in range(len(sparse_columns)):
            if sparse_columns[column_index].n_cuts:
                _accumulate_bin_masks(sparse_columns[column_index], masks)
        _add_trees(tree_arrays, buffers, margins[first_row : first_row + MASK_BITS])


@inline
def _set_bin_bit(
    column: Any, cuts: np.ndarray, n_steps: int, value: float, row: int, masks: np.ndarray
) -> None:
    """Set the bit of `row` in mask `first_mask + 1 + bin`. NaN sets the last and the first.

    The binary search takes `n_steps` steps for every column, so that its loop is predictable.
    """
    position, size = np.int64(column.first_cut), np.int64(column.n_cuts)
    for _ in range(n_steps):
        half = size >> 1
        middle = position + half
        position = select_branchless(cuts[np.uint64(middle)] >= value, position, middle)
        size -= half
    bin_index = position - column.first_cut + (not cuts[np.uint64(position)] >= value)
    word, bit = column.first_mask * MASK_WORDS + (row >> 6), _ONE << np.uint64(row & 63)
    masks[np.uint64(word + (1 + bin_index) * MASK_WORDS)] |= bit
    if value != value:
        masks[np.uint64(word)] |= bit


@inline
def _accumulate_bin_masks(column: Any, masks: np.ndarray) -> None:
    """Convert the masks that `_set_bin_bit` wrote to the layout of SPARSE_COLUMN_DTYPE."""
    first_bin, all_rows = column.first_mask + 1, load_mask(masks, ALL_ROWS)
    greater_rows = load_mask(masks, NO_ROWS)
    for mask_index in range(first_bin + column.n_cuts, first_bin - 1, -1):
        greater_rows = greater_rows | load_mask(masks, mask_index)
        store_mask(masks, mask_index, greater_rows)
    zero_rows = greater_rows ^ all_rows
    for mask_index in range(first_bin + 1, first_bin + 1 + column.n_negative_cuts):
        store_mask(masks, mask_index, load_mask(masks, mask_index) | zero_rows)
    store_mask(masks, first_bin, load_mask(masks, NO_ROWS))
    store_mask(masks, column.first_mask, load_mask(masks, column.first_mask) ^ all_rows)


@inline
def _compute_numeric_masks(
    rows: _StridedRows, cut_arrays: tuple[np.ndarray, ...], bins: np.ndarray, masks: np.ndarray
) -> None:
    data, row_stride, column_stride, n_rows = rows
    column_indices, cuts = cut_arrays
    for table_index in range(len(column_indices)):
        column = data[column_indices[table_index] * column_stride :]
        _bin_column(column, row_stride, n_rows, cuts, table_index * (FAN_OUT + 1), bins)
        _compute_nibble_masks(bins, masks, FIRST_CUT_MASK + table_index * MASKS_PER_CUT_TABLE)


@inline
def _bin_column(
    column: np.ndarray, stride: int, n_rows: int, cuts: np.ndarray, table_row: int, bins: np.ndarray
) -> None:
    """Store each row's bin in `bins`, using the search tree that starts at `table_row` of `cuts`.

    NaN is assigned MISSING_BIN.
    """
    values = allocate_on_stack(MASK_BITS, cuts.dtype)
    root_cuts = allocate_on_stack(FAN_OUT, cuts.dtype)
    high_nibbles = allocate_on_stack(MASK_BITS, np.uint32)
    for row in range(n_rows):
        values[row] = column[np.uint64(row * stride)]
    for index in range(FAN_OUT):
        root_cuts[index] = cuts[(table_row + FAN_OUT) * FAN_OUT + index]
    # All rows search the same root level, so this loop vectorizes over the rows.
    for row in range(n_rows):
        count = np.int32(FAN_OUT - 1)
        for index in range(FAN_OUT - 1):
            count = np.int32(count - np.int32(root_cuts[index] >= values[row]))
        high_nibbles[row] = count * FAN_OUT
    table = cuts[table_row * FAN_OUT :]
    for row in range(n_rows):
        first_bin = high_nibbles[row]
        bins[row] = first_bin + count_less_than_unordered(table, first_bin, values[row])


@inline
def _compute_nibble_masks(bins: np.ndarray, masks: np.ndarray, first_mask: int) -> None:
    """Compute the masks of one cut table from `bins`, and store them starting at `first_mask`."""
    low_greater = first_mask + LOW_GREATER
    high_or_missing = first_mask + HIGH_OR_MISSING
    high_at_least = first_mask + HIGH_AT_LEAST
    store_mask(masks, high_or_missing, load_mask(masks, ALL_ROWS))
    for nibble in range(1, FAN_OUT):
        _store_greater_mask(bins, 0x0F, nibble - 1, masks, low_greater + nibble - 1)
        _store_greater_mask(bins, 0xFF, FAN_OUT * nibble - 1, masks, high_or_missing + nibble)
    # The mask at `high_at_least` temporarily stores the rows with a missing value.
    _store_greater_mask(bins, 0xFF, MISSING_BIN - 1, masks, high_at_least)
    missing_rows = load_mask(masks, high_at_least)
    for nibble in range(FAN_OUT):
        store_mask(
            masks, high_at_least + nibble, load_mask(masks, high_or_missing + nibble) ^ missing_rows
        )


@inline
def _read_category_codes(column: np.ndarray, stride: int, n_rows: int, entry_indices: Any) -> None:
    """Store each row's index into a category table: 0 for NaN, otherwise the code plus 1.

    The order is that of the input of `_transpose_bits`: row `word * WORD_BITS + bit` is at
    `bit * MASK_WORDS + word`. The last row is repeated up to MASK_BITS rows.
    """
    for bit in range(WORD_BITS):
        for word in range(MASK_WORDS):
            code = column[np.uint64(min(word * WORD_BITS + bit, n_rows - 1) * stride)]
            entry_indices[bit * MASK_WORDS + word] = np.int32(code if code >= 0 else -1) + 1


@inline
def _compute_category_masks(
    rows: _StridedRows, category_arrays: tuple[np.ndarray, ...], masks: np.ndarray, first_mask: int
) -> None:
    """Compute WORD_BITS masks per category table, with one table lookup per row."""
    data, row_stride, column_stride, n_rows = rows
    column_indices, table_offsets, tables = category_arrays
    entry_indices = allocate_on_stack(MASK_BITS, np.uint32)
    for table_index in range(len(column_indices)):
        if table_index == 0 or column_indices[table_index] != column_indices[table_index - 1]:
            column = data[column_indices[table_index] * column_stride :]
            _read_category_codes(column, row_stride, n_rows, entry_indices)
        table = tables[table_offsets[table_index] :]
        words = masks[(first_mask + WORD_BITS * table_index) * MASK_WORDS :]
        for start in range(0, MASK_BITS, MASK_WORDS):
            prevent_vectorization()
            for word in range(MASK_WORDS):
                words[start + word] = table[entry_indices[start + word]]
        _transpose_bits(words)


@inline
def _transpose_bits(words: np.ndarray) -> None:
    """Transpose the 64 x 64 bit matrix that each word position of the first 64 masks forms."""
    _transpose_bit_blocks(words, 16, 0x0000FFFF0000FFFF, 0x00000000FFFFFFFF)
    _transpose_bit_blocks(words, 4, 0x0F0F0F0F0F0F0F0F, 0x00FF00FF00FF00FF)
    _transpose_bit_blocks(words, 1, 0x5555555555555555, 0x3333333333333333)


@inline
def _transpose_bit_blocks(words: np.ndarray, size: int, low_bits: int, low_pair_bits: int) -> None:
    """Transpose each 4 x 4 matrix of blocks of `size` x `size` bits.

    `low_bits` selects every other block of a word, and `low_pair_bits` every other pair of blocks.
    """
    step = size * MASK_WORDS
    for group in range(WORD_BITS // 4):
        start = (group + 3 * (group & -size)) * MASK_WORDS
        first, second = load_vector(words, start), load_vector(words, start + step)
        third, fourth = load_vector(words, start + 2 * step), load_vector(words, start + 3 * step)
        first, third = _swap_bit_blocks(first, third, 2 * size, low_pair_bits)
        second, fourth = _swap_bit_blocks(second, fourth, 2 * size, low_pair_bits)
        first, second = _swap_bit_blocks(first, second, size, low_bits)
        third, fourth = _swap_bit_blocks(third, fourth, size, low_bits)
        store_vector(words, start, first)
        store_vector(words, start + step, second)
        store_vector(words, start + 2 * step, third)
        store_vector(words, start + 3 * step, fourth)


@inline
def _swap_bit_blocks(upper: Any, lower: Any, size: int, low_bits: int) -> tuple[Any, Any]:
    """Swap the odd blocks of `size` bits of `upper` with the even blocks of `lower`."""
    difference = ((upper >> size) ^ lower) & low_bits
    return upper ^ difference * (1 << size), lower ^ difference


@inline
def _store_greater_mask(
    bins: np.ndarray, bit_mask: int, cut: int, masks: np.ndarray, mask_index: int
) -> None:
    """Set mask `mask_index` to the rows for which `bins[row] & bit_mask > cut`."""
    for word in range(MASK_WORDS):
        is_greater = compare_bins_greater(bins, word, bit_mask, cut)
        masks[np.uint64(mask_index * MASK_WORDS + word)] = is_greater


@inline
def _add_trees(
    tree_arrays: tuple[np.ndarray, ...], buffers: tuple[np.ndarray, ...], margins: np.ndarray
) -> None:
    """Add every tree's leaf values to a block of `margins`, given the masks of its splits."""
    trees, edges, values, value_offsets, first_values = tree_arrays
    masks, leaf_masks, leaf_indices, _ = buffers
    offsets = allocate_on_stack(_GROUP_OFFSET_COUNT, np.int64)
    first_tree = 0
    for tree_index in range(len(trees)):
        tree, n_grouped = trees[tree_index], tree_index - first_tree
        tree_leaf_indices = leaf_indices[n_grouped * MASK_BITS :]
        _compute_leaf_indices(tree, edges, masks, leaf_masks, tree_leaf_indices)
        if n_grouped + 1 < _GROUP_SIZE and _has_same_outputs_as_next(trees, tree_index):
            continue
        group, first_tree = trees[first_tree : tree_index + 1], tree_index + 1
        # Passing a literal lets the compiler unroll the loops over the trees.
        if tree.width > 1:
            _look_up_value_offsets(group, value_offsets, leaf_indices, len(margins), offsets)
            if len(group) == _GROUP_SIZE:
                _add_vector_leaves(tree, _GROUP_SIZE, values, offsets, margins)
            else:
                _add_vector_leaves(tree, len(group), values, offsets, margins)
        elif len(group) == _GROUP_SIZE:
            _add_scalar_leaves(group, _GROUP_SIZE, first_values, leaf_indices, margins)
        else:
            for index in range(len(group)):
                tree_leaf_indices = leaf_indices[index * MASK_BITS :]
                _add_scalar_leaves(group[index:], 1, first_values, tree_leaf_indices, margins)


@inline
def _compute_leaf_indices(
    tree: Any,
    edges: np.ndarray,
    masks: np.ndarray,
    leaf_masks: np.ndarray,
    leaf_indices: np.ndarray,
) -> None:
    """Store the leaf index of each row in `leaf_indices`."""
    inner_edges = edges[tree.first_edge : tree.first_terminal_edge]
    terminal_edges = edges[tree.first_terminal_edge : tree.edge_stop]
    store_mask(leaf_masks, 0, load_mask(masks, ALL_ROWS))
    for index in range(len(inner_edges)):
        source = inner_edges[index].source
        source_rows = load_mask(leaf_masks, source)
        edge_rows = source_rows & _match_edge(inner_edges[index], masks)
        store_mask(leaf_masks, source, source_rows ^ edge_rows)
        store_mask(leaf_masks, index + 1, edge_rows)
    odd_rows = load_mask(masks, NO_ROWS)
    for index in range(len(terminal_edges)):
        edge = terminal_edges[index]
        odd_rows = odd_rows | load_mask(leaf_masks, edge.source) & _match_edge(edge, masks)
    _decode_leaf_indices(leaf_masks, len(inner_edges) + 1, leaf_indices)
    _shift_in_mask(leaf_indices, leaf_masks, 0, odd_rows)


@inline
def _match_edge(edge: Any, masks: np.ndarray) -> Any:
    """Return the mask of the rows that satisfy the condition of `edge`."""
    high, low = edge.high, edge.low
    return load_mask(masks, high + 1) | load_mask(masks, high) & load_mask(masks, low)


@inline
def _shift_in_mask(
    leaf_indices: np.ndarray, leaf_masks: np.ndarray, unused_index: int, rows: Any
) -> None:
    """Append each row's bit in `rows` to its leaf index. Overwrites leaf mask `unused_index`."""
    store_mask(leaf_masks, unused_index, rows)
    for word in range(MASK_WORDS):
        shift_in_bits(leaf_indices, word, leaf_masks[np.uint64(unused_index * MASK_WORDS + word)])


@inline
def _decode_leaf_indices(leaf_masks: np.ndarray, n_leaves: int, leaf_indices: np.ndarray) -> None:
    """Convert `leaf_masks` to one leaf index per row, from the highest index bit to the lowest.

    `half` is the value of the current bit. The rows whose leaf index has that bit set are the union
    of the masks from index `half` on. Each of those masks is then merged into the mask at its index
    minus `half`, which clears the bit.
    """
    for row in range(MASK_BITS):
        leaf_indices[row] = 0
    half = 1
    while 2 * half < n_leaves:
        half *= 2
    while n_leaves > 1:
        upper_rows = load_mask(leaf_masks, half)
        for leaf in range(half, n_leaves):
            rows = load_mask(leaf_masks, leaf)
            upper_rows = upper_rows | rows
            store_mask(leaf_masks, leaf - half, load_mask(leaf_masks, leaf - half) | rows)
        _shift_in_mask(leaf_indices, leaf_masks, half, upper_rows)
        n_leaves, half = half, half // 2


@inline
def _add_scalar_leaves(
    trees: np.ndarray,
    n_trees: int,
    leaf_values: np.ndarray,
    leaf_indices: np.ndarray,
    margins: np.ndarray,
) -> None:
    """Add the leaves of the first `n_trees` of `trees`, which have the same output."""
    first_leaves = allocate_on_stack(_GROUP_SIZE, np.int64)
    for index in range(n_trees):
        first_leaves[index] = trees[index].first_leaf
    output = np.uint64(trees[0].output)
    for row in range(len(margins)):
        prevent_vectorization()  # Vector gathers are slower than scalar loads.
        margin = margins[row, output]
        for index in range(n_trees):
            leaf_index = leaf_indices[np.uint64(index * MASK_BITS + row)]
            margin += leaf_values[first_leaves[index] :][leaf_index]
        margins[row, output] = margin


@inline
def _look_up_value_offsets(
    trees: np.ndarray,
    value_offsets: np.ndarray,
    leaf_indices: np.ndarray,
    n_rows: int,
    group_offsets: Any,
) -> None:
    """Fill the `group_offsets` argument of `_add_vector_leaves`."""
    for index in range(len(trees)):
        tree_offsets = value_offsets[trees[index].first_leaf :]
        for position in range(index * MASK_BITS, index * MASK_BITS + n_rows):
            prevent_vectorization()
            group_offsets[position] = tree_offsets[leaf_indices[position]]


@inline
def _has_same_outputs_as_next(trees: np.ndarray, tree_index: int) -> bool:
    if tree_index + 1 == len(trees):
        return False
    tree, next_tree = trees[tree_index], trees[tree_index + 1]
    return tree.width == next_tree.width and tree.output == next_tree.output


@inline
def _add_vector_leaves(
    tree: Any, n_trees: int, values: np.ndarray, group_offsets: Any, margins: np.ndarray
) -> None:
    """Add the leaves of `n_trees` trees that have the width and the output of `tree`.

    `group_offsets[i * MASK_BITS + row]` is the offset in `values` of the row's leaf in tree i.
    """
    width, output = np.int64(tree.width), np.int64(tree.output)
    vectorized_width = width - width % LANES
    for row in range(len(margins)):
        row_margins = margins[row]
        for column in range(0, vectorized_width, LANES):
            sums = load_vector(row_margins, output + column)
            for index in range(n_trees):
                sums = sums + load_vector(values, group_offsets[index * MASK_BITS + row] + column)
            store_vector(row_margins, output + column, sums)
        for column in range(vectorized_width, width):
            prevent_vectorization()
            margin = row_margins[np.uint64(output + column)]
            for index in range(n_trees):
                margin += values[np.uint64(group_offsets[index * MASK_BITS + row] + column)]
            row_margins[np.uint64(output + column)] = margin
