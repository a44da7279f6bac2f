"""Impurity-based split search, shared by depth-first and level-wise growth.

Both build identical trees, because a node's random choices depend only on its path hash, not on the
order in which nodes are searched.

Nearly all nodes of a fully grown tree have few samples. For such nodes, filling and clearing a
column's bins is slower than comparing all pairs of samples. A SIMD prefilter therefore scores
`LANES` columns at once by pairwise comparison, and excludes all but the best column from the full
search. The prefilter computes the same scores as the full search, so it does not change the tree.

`dtrees.tree.criteria` describes the shared arguments, and `dtrees.tree.node_histogram` describes
`samples`.
"""

from typing import NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BYTE_CODES, BinnedRows
from dtrees.numerics.intrinsics import prevent_vectorization
from dtrees.numerics.random import mix_bits
from dtrees.numerics.simd import (
    LANE_INDICES,
    LANES,
    Vector,
    count_trailing_zeros,
    fill_vector,
    load_vector,
    select_lanes,
)
from dtrees.tree.criteria import (
    COUNT,
    FIELDS_PER_PASS,
    INVALID_SCORE,
    MAX_PREFILTER_SAMPLES,
    SUMS,
    WEIGHT,
    ImpuritySplitParams,
    ImpuritySplitWorkspace,
    compute_impurity_gain,
    find_best_cut,
    find_first_max,
    has_single_sum,
    list_active_channels,
    rescale_score,
    score_children,
    score_cuts,
)
from dtrees.tree.gradient_splitter import sort_by_key
from dtrees.tree.node_histogram import (
    accumulate_column,
    accumulate_entries,
    accumulate_fields,
    clear_bins,
    extract_column_bins,
    get_sample_row,
    should_use_single_pass,
)
from dtrees.tree.partitioner import UNSPLIT, BinLocation, make_bin_decoder, read_bin
from dtrees.tree.sparse_index import (
    EMPTY_SPARSE_INDEX,
    SparseIndex,
    is_column_absent,
    mark_columns,
    should_mark_columns,
    should_read_entries,
)
from dtrees_storage.jit import inline, kernel

#: The increment of the SplitMix64 generator: 2**64 divided by the golden ratio.
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)

#: The maximum sample count for the prefilter if `has_random_cuts` is false. Its cost is then
#: quadratic in the sample count.
_MAX_PAIRWISE_SAMPLES = 32
_LANE_BITS = 1 << LANE_INDICES

#: With more than two classes or more than one target, the search tries one category order per
#: active channel, up to this number of orders.
_MAX_CATEGORY_ORDERINGS = 8

_EMPTY_ROWS = BinnedRows(np.zeros(0, np.uint8), np.zeros(0, np.uint32), np.zeros(0, np.uint32))
_EMPTY_SAMPLES = np.zeros((0, SUMS), np.int64)
_NO_FIELD_STARTS = np.zeros(0, np.int64)


class SplitResult(NamedTuple):
    """The best split among the searched columns. `column` is UNSPLIT if there is no valid one."""

    column: int
    cut: int
    missing_branch: int
    n_children: int
    gain: float
    #: The value that the search maximizes. It is also set if `gain` is below `min_gain`.
    score: float
    has_varying_column: bool


def search_histogram(
    histogram: np.ndarray,
    node_sums: np.ndarray,
    path_hash: np.uint64,
    n_required_draws: int,
    params: ImpuritySplitParams,
    workspace: ImpuritySplitWorkspace,
    field_starts: np.ndarray = _NO_FIELD_STARTS,
) -> SplitResult:
    """Call `find_split` for a node's (n_bins * n_channels,) histogram."""
    no_rows = _EMPTY_ROWS, EMPTY_SPARSE_INDEX, _EMPTY_SAMPLES
    return _search_histogram(
        *no_rows, histogram, field_starts, node_sums, path_hash, n_required_draws, params, workspace
    )


@kernel
def _search_histogram(
    empty_rows: BinnedRows,
    empty_index: SparseIndex,
    empty_samples: np.ndarray,
    histogram: np.ndarray,
    field_starts: np.ndarray,
    node_sums: np.ndarray,
    path_hash: np.uint64,
    n_required_draws: int,
    params: ImpuritySplitParams,
    workspace: ImpuritySplitWorkspace,
) -> SplitResult:
    """Slice `empty_samples` to a constant length, which eliminates the code that reads samples."""
    return find_split(
        empty_rows,
        empty_index,
        empty_samples[:0],
        histogram,
        field_starts,
        node_sums,
        path_hash,
        n_required_draws,
        params,
        workspace,
    )


@kernel
def count_required_draws(n_rows: int, max_features: int, n_candidates: int) -> int:
    """Return the number of features that a node searches, unless they are all constant."""
    # Two rows have only one partition, so any non-constant column is optimal.
    return 1 if n_rows == 2 else min(max_features or n_candidates, n_candidates)


@kernel
def draw_columns(
    path_hash: np.uint64, candidates: np.ndarray, swap_indices: np.ndarray, columns: np.ndarray
) -> None:
    """Fill `columns` with the first of `candidates` in the order in which a node samples them."""
    for step in range(len(columns)):
        _sample_feature(step, path_hash, candidates, swap_indices)
        columns[step] = candidates[step]
    _restore_candidates(len(columns), candidates, swap_indices)


@inline
def _sample_feature(
    step: int, path_hash: np.uint64, candidates: np.ndarray, swap_indices: np.ndarray
) -> None:
    """Perform iteration `step` of a Fisher-Yates shuffle of `candidates`, and record the swap."""
    random_bits = mix_bits(path_hash - _GOLDEN_GAMMA * np.uint64(step + 1))
    index = np.uint64(step)
    other_index = np.uint64(step + _scale_to_range(random_bits, len(candidates) - step))
    candidates[index], candidates[other_index] = candidates[other_index], candidates[index]
    swap_indices[index] = other_index


@inline
def _restore_candidates(n_drawn: int, candidates: np.ndarray, swap_indices: np.ndarray) -> None:
    """Undo the first `n_drawn` steps of the shuffle."""
    for step in range(n_drawn - 1, -1, -1):
        index, other_index = np.uint64(step), np.uint64(swap_indices[np.uint64(step)])
        candidates[index], candidates[other_index] = candidates[other_index], candidates[index]


@inline
def _compute_column_seed(path_hash: np.uint64, column: int) -> np.uint64:
    return mix_bits(path_hash + _GOLDEN_GAMMA * np.uint64(column + 1))


@inline
def _scale_to_range(random_bits: np.uint64, limit: int) -> np.int64:
    """Map 64 random bits to an integer in [0, limit)."""
    return np.int64((random_bits >> np.uint64(32)) * np.uint64(limit) >> np.uint64(32))


@inline
def _sample_cut(min_bin: np.uint64, max_bin: np.uint64, seed: np.uint64) -> np.int64:
    """Return a random cut in [min_bin, max_bin)."""
    return np.int64(min_bin) + _scale_to_range(seed, np.int64(max_bin - min_bin))


@inline
def _should_prefilter(n_samples: int, n_features: int, params: ImpuritySplitParams) -> bool:
    max_samples = MAX_PREFILTER_SAMPLES if params.has_random_cuts else _MAX_PAIRWISE_SAMPLES
    return n_features > 1 and 0 < n_samples <= max_samples


@inline
def _prefilter_features(
    binned: BinnedRows,
    samples: np.ndarray,
    node_sums: np.ndarray,
    channel: np.uint64,
    path_hash: np.uint64,
    n_features: int,
    params: ImpuritySplitParams,
    workspace: ImpuritySplitWorkspace,
) -> None:
    """Score the first `n_features` candidates with SIMD. Set `is_excluded` for all but the best.

    Categorical features, and features with missing values in this node, are never excluded.
    """
    best_score, best_draw_index = INVALID_SCORE, -1
    for first_draw_index in range(0, n_features, LANES):
        scored_lane_mask = np.int64(0)
        for lane in range(min(LANES, n_features - first_draw_index)):
            draw_index = np.uint64(first_draw_index + lane)
            column, is_varying, is_excludable = workspace.candidates[draw_index], False, True
            if column != UNSPLIT:
                is_varying, is_excludable = _gather_lane(
                    binned, samples, column, path_hash, lane, params, workspace
                )
            workspace.is_excluded[draw_index] = is_excludable
            scored_lane_mask |= np.int64(is_varying & is_excludable) << lane
        if not scored_lane_mask:
            continue
        scores = _score_lanes(samples, node_sums, channel, params, workspace.simd_buffer)
        scores = select_lanes(
            (load_vector(_LANE_BITS, 0) & scored_lane_mask) > 0, scores, INVALID_SCORE
        )
        score, lane = find_first_max(scores, load_vector(LANE_INDICES, 0))
        if score > best_score:
            best_score, best_draw_index = score, first_draw_index + lane
        elif best_draw_index < 0:  # Keep a non-constant column, so `find_split` stops sampling.
            best_draw_index = first_draw_index + count_trailing_zeros(scored_lane_mask)
    if best_draw_index >= 0:
        workspace.is_excluded[best_draw_index] = False


@inline
def _gather_lane(
    binned: BinnedRows,
    samples: np.ndarray,
    column: int,
    path_hash: np.uint64,
    lane: int,
    params: ImpuritySplitParams,
    workspace: ImpuritySplitWorkspace,
) -> tuple[bool | np.bool, bool]:
    """Write each sample's bin in `column` to one lane of `workspace.simd_buffer`.

    With `has_random_cuts`, a random cut is written after the last sample's bin. Return
    `is_varying` (the samples are not all in one bin) and `is_excludable` (the column is ordered,
    and no sample has a missing value). An unordered column is not read, and returns (True, False).
    """
    location, offset = params.bin_locations[np.uint32(column)], np.uint64(lane)
    if not location["is_ordered"]:
        return True, False
    decoder = make_bin_decoder(location, params.record_bytes)
    min_bin, max_bin = np.uint64(2**16), np.uint64(0)
    for index in range(len(samples)):
        prevent_vectorization()
        bin_index = read_bin(binned, get_sample_row(samples, index), decoder, location)
        workspace.simd_buffer[offset] = bin_index
        min_bin, max_bin = min(min_bin, bin_index), max(max_bin, bin_index)
        offset += np.uint64(LANES)
    if params.has_random_cuts:
        workspace.simd_buffer[offset] = _sample_cut(
            min_bin, max_bin, _compute_column_seed(path_hash, column)
        )
    return min_bin < max_bin, max_bin < location["n_bins"]


@inline
def _score_lanes(
    samples: np.ndarray,
    node_sums: np.ndarray,
    channel: np.uint64,
    params: ImpuritySplitParams,
    simd_buffer: np.ndarray,
) -> Vector:
    """Return the score of each lane's column, from the bins that `_gather_lane` wrote.

    With `has_random_cuts`, only the random cut is scored. Otherwise each sample's bin is scored as
    a cut, and the maximum is returned.
    """
    n_samples, best_scores = len(samples), fill_vector(INVALID_SCORE)
    for cut_index in range(n_samples * params.has_random_cuts, n_samples + params.has_random_cuts):
        cuts = load_vector(simd_buffer, cut_index * LANES)
        left_count, left_weight, left_sum = fill_vector(0), fill_vector(0), fill_vector(0)
        for index in range(n_samples):
            is_left = load_vector(simd_buffer, index * LANES) <= cuts
            sample_weight = samples[index, WEIGHT]
            if params.is_classifier:
                sample_sum = sample_weight * (samples[index, 0] >> 32 == np.int64(channel))
            else:
                sample_sum = samples[index, SUMS]
            left_count = select_lanes(is_left, left_count + 1, left_count)
            left_weight = select_lanes(is_left, left_weight + sample_weight, left_weight)
            left_sum = select_lanes(is_left, left_sum + sample_sum, left_sum)
        scores = score_cuts(left_count, left_weight, left_sum, node_sums, channel, params)
        best_scores = select_lanes(scores > best_scores, scores, best_scores)
    return rescale_score(best_scores, node_sums, channel, params)


@inline
def find_split(
    binned: BinnedRows,
    sparse_index: SparseIndex,
    samples: np.ndarray,
    histogram: np.ndarray,
    field_starts: np.ndarray,
    node_sums: np.ndarray,
    path_hash: np.uint64,
    n_required_draws: int,
    params: ImpuritySplitParams,
    workspace: ImpuritySplitWorkspace,
) -> SplitResult:
    """Find a node's best split from `samples`, or from `histogram` if `samples` is empty.

    If `samples` is not empty, `histogram` is used as a temporary buffer. If the first
    `n_required_draws` sampled features are all constant in the node, sampling continues until a
    feature is not constant. On a tie, the feature that was sampled first is selected.

    If `field_starts` is not empty, `workspace.candidates` are already sampled, and `field_starts`
    has the first bin of each in `histogram`.

    The children's sums are written to `workspace.child_sums` and, for a categorical split, the
    bin-to-branch table to `workspace.branches`.
    """
    n_active = list_active_channels(node_sums, params, workspace.active_channels)
    active_channels = workspace.active_channels[:n_active]
    best_score, best_column = INVALID_SCORE, UNSPLIT
    n_best_occupied = best_ordering = best_cut_index = 0
    buffer_index, n_drawn, has_varying_column, candidates = 0, 0, False, workspace.candidates
    should_sample = params.max_features > 0 and not len(field_starts)
    if should_sample:
        for index in range(n_required_draws):
            _sample_feature(index, path_hash, candidates, workspace.swap_indices)
    is_indexed = len(samples) > 0 and len(sparse_index.rows) > 0
    has_marks = is_indexed and should_mark_columns(sparse_index, len(samples), n_required_draws)
    if has_marks:
        mark_columns(sparse_index, binned, samples, True)
    is_prefiltered = (
        not is_indexed
        and has_single_sum(active_channels, params)
        and _should_prefilter(len(samples), n_required_draws, params)
    )
    allows_multi_column_pass = not (is_prefiltered or is_indexed) and should_use_single_pass(
        len(samples), params
    )
    if is_prefiltered:
        _prefilter_features(
            binned,
            samples,
            node_sums,
            active_channels[0],
            path_hash,
            n_required_draws,
            params,
            workspace,
        )
    while n_drawn < len(candidates) and (n_drawn < n_required_draws or not has_varying_column):
        draw_index, is_required_draw = n_drawn, n_drawn < n_required_draws
        n_drawn += 1
        if is_required_draw and is_prefiltered and workspace.is_excluded[draw_index]:
            continue
        if should_sample and not is_required_draw:
            _sample_feature(draw_index, path_hash, candidates, workspace.swap_indices)
        uses_multi_column_pass = is_required_draw and allows_multi_column_pass
        if uses_multi_column_pass and draw_index % FIELDS_PER_PASS == 0:
            columns = candidates[draw_index : min(draw_index + FIELDS_PER_PASS, n_required_draws)]
            accumulate_fields(binned, samples, columns, params, workspace.field_offsets, histogram)
        column = candidates[draw_index]
        if column == UNSPLIT or (
            is_indexed and is_column_absent(sparse_index, column, samples, has_marks)
        ):
            continue
        location = params.bin_locations[column]
        bins = workspace.bins[buffer_index]
        occupied_bins = workspace.occupied_bins[buffer_index]
        is_sparse = is_indexed and not location.width
        if is_sparse and should_read_entries(sparse_index, column, len(samples)):
            n_occupied = accumulate_entries(
                sparse_index,
                samples,
                node_sums,
                column,
                params,
                bins,
                occupied_bins,
                workspace.bin_flags,
            )
        elif len(samples) and not (uses_multi_column_pass and location.width == 1):
            n_occupied = accumulate_column(
                binned, samples, location, params, bins, occupied_bins, workspace.bin_flags
            )
        else:
            if len(samples):
                field_start = draw_index % FIELDS_PER_PASS * BYTE_CODES
            else:
                field_start = field_starts[draw_index] if len(field_starts) else location.start
            n_occupied = extract_column_bins(
                histogram, field_start, node_sums, location, bins, occupied_bins
            )
        if n_occupied > 1:
            has_varying_column, seed = True, _compute_column_seed(path_hash, column)
            score, ordering_index, cut_index = _search_column(
                bins,
                occupied_bins[:n_occupied],
                location,
                seed,
                node_sums,
                active_channels,
                params,
                workspace,
            )
            if score > best_score:
                best_score, best_column = score, column
                best_ordering, best_cut_index = ordering_index, cut_index
                # Keep this column's bins, and clear and reuse the previous best column's buffer.
                buffer_index, n_best_occupied, n_occupied = (
                    1 - buffer_index,
                    n_occupied,
                    n_best_occupied,
                )
        clear_bins(
            workspace.bins[buffer_index],
            workspace.occupied_bins[buffer_index, :n_occupied],
            active_channels,
            params,
        )
    if has_marks:
        mark_columns(sparse_index, binned, samples, False)
    if should_sample:
        _restore_candidates(n_drawn, candidates, workspace.swap_indices)
    if best_column == UNSPLIT:
        return SplitResult(UNSPLIT, 0, 0, 0, 0.0, best_score, has_varying_column)
    bins = workspace.bins[1 - buffer_index]
    occupied_bins = workspace.occupied_bins[1 - buffer_index, :n_best_occupied]
    cut, missing_branch, n_children = _finalize_split(
        bins,
        occupied_bins,
        best_column,
        _compute_column_seed(path_hash, best_column),
        best_ordering,
        best_cut_index,
        node_sums,
        active_channels,
        params,
        workspace,
    )
    clear_bins(bins, occupied_bins, active_channels, params)
    gain = compute_impurity_gain(
        workspace.child_sums[:n_children], node_sums, active_channels, params
    )
    best_column = best_column if gain >= params.min_gain else UNSPLIT
    return SplitResult(best_column, cut, missing_branch, n_children, gain, best_score, True)


@inline
def _search_column(
    bins: np.ndarray,
    occupied_bins: np.ndarray,
    location: BinLocation,
    seed: np.uint64,
    node_sums: np.ndarray,
    active_channels: np.ndarray,
    params: ImpuritySplitParams,
    workspace: ImpuritySplitWorkspace,
) -> tuple[float, int, int]:
    """Return the score, ordering index (see `_sort_bins`) and cut index of the best split."""
    if params.is_multiway and not location["is_ordered"]:
        _copy_multiway_sums(bins, occupied_bins, workspace.child_sums)
        child_sums = workspace.child_sums[: len(occupied_bins)]
        return (
            score_children(child_sums, node_sums, active_channels, params.criterion, params),
            0,
            0,
        )
    n_non_missing = len(occupied_bins) - (occupied_bins[-1] == location["n_bins"])
    has_one_ordering = len(active_channels) <= 1 + params.is_classifier
    if location["is_ordered"]:
        n_orderings = 1 + (1 < n_non_missing < len(occupied_bins))
    elif has_one_ordering or _should_shuffle_categories(occupied_bins, node_sums, params):
        n_orderings = 1
    else:
        n_orderings = min(len(active_channels), _MAX_CATEGORY_ORDERINGS)
    first_ordering = np.int64(seed & np.uint64(1)) % n_orderings if params.has_random_cuts else 0
    best_score, best_ordering, best_cut_index = INVALID_SCORE, 0, 0
    for ordering_index in range(
        first_ordering, first_ordering + 1 if params.has_random_cuts else n_orderings
    ):
        sorted_bins = occupied_bins
        # With the missing bin first, cut index 0 separates missing from non-missing values.
        # Ordering 0 has the same split as its last cut, so start at index 1.
        first_cut_index = ordering_index * location["is_ordered"]
        end_cut_index = len(occupied_bins) - 1
        if ordering_index or not location["is_ordered"]:
            _sort_bins(
                bins,
                occupied_bins,
                location,
                seed,
                ordering_index,
                node_sums,
                active_channels,
                params,
                workspace,
            )
            sorted_bins = workspace.sorted_bins
        if params.has_random_cuts:
            first_cut_index += _sample_cut_index(occupied_bins, n_non_missing, location, seed)
            end_cut_index = first_cut_index + 1
        score, cut_index = find_best_cut(
            bins,
            sorted_bins[:end_cut_index],
            first_cut_index,
            node_sums,
            active_channels,
            params,
            workspace,
        )
        if score > best_score:
            best_score, best_ordering, best_cut_index = score, ordering_index, cut_index
    return best_score, best_ordering, best_cut_index


@inline
def _sample_cut_index(
    occupied_bins: np.ndarray, n_non_missing: int, location: BinLocation, seed: np.uint64
) -> int:
    """Return the index of the last bin that a random cut sends left.

    The index refers to `occupied_bins` for an ordered column, and otherwise to the shuffled
    categories.
    """
    if not location["is_ordered"]:
        return _scale_to_range(seed, len(occupied_bins) - 1)
    cut, cut_index = _sample_cut(occupied_bins[0], occupied_bins[n_non_missing - 1], seed), 0
    while cut_index + 2 < n_non_missing and np.int64(occupied_bins[cut_index + 1]) <= cut:
        cut_index += 1
    return cut_index


@inline
def _should_shuffle_categories(
    occupied_bins: np.ndarray, node_sums: np.ndarray, params: ImpuritySplitParams
) -> bool:
    return params.has_random_cuts or node_sums[COUNT] < params.rows_per_category * len(
        occupied_bins
    )


@inline
def _sort_bins(
    bins: np.ndarray,
    occupied_bins: np.ndarray,
    location: BinLocation,
    seed: np.uint64,
    ordering_index: int,
    node_sums: np.ndarray,
    active_channels: np.ndarray,
    params: ImpuritySplitParams,
    workspace: ImpuritySplitWorkspace,
) -> None:
    """Write `occupied_bins` to `workspace.sorted_bins` in the order in which cuts are scanned.

    For an ordered column, `ordering == 1` moves the missing bin from the end to the front, so that
    missing values go left. Categories are shuffled if `_should_shuffle_categories`, and are
    otherwise sorted by the mean of the channel `active_channels[ordering]`.
    """
    if location["is_ordered"]:
        for index in range(len(occupied_bins)):
            workspace.sorted_bins[index] = occupied_bins[index - ordering_index]
        return
    for index in range(len(occupied_bins)):
        workspace.sorted_bins[index] = occupied_bins[index]
        offset = occupied_bins[index] * np.uint64(params.n_channels)
        if _should_shuffle_categories(occupied_bins, node_sums, params):
            workspace.sort_keys[index] = mix_bits(seed + occupied_bins[index])
        elif len(active_channels):
            workspace.sort_keys[index] = (
                bins[offset + active_channels[ordering_index]] / bins[offset + np.uint64(WEIGHT)]
            )
    sort_by_key(workspace.sort_keys, workspace.sorted_bins, len(occupied_bins))


@inline
def _copy_multiway_sums(
    bins: np.ndarray, occupied_bins: np.ndarray, child_sums: np.ndarray
) -> None:
    """Fill `child_sums` for a split that has one child per bin of `occupied_bins`."""
    for child in range(len(occupied_bins)):
        offset = np.int64(occupied_bins[child]) * child_sums.shape[1]
        for channel in range(child_sums.shape[1]):
            prevent_vectorization()
            child_sums[child, channel] = bins[offset + channel]


@inline
def _sum_binary_children(
    bins: np.ndarray,
    left_bins: np.ndarray,
    node_sums: np.ndarray,
    child_sums: np.ndarray,
    params: ImpuritySplitParams,
) -> None:
    """Fill `child_sums[:2]` for the split that sends `left_bins` to the left child."""
    for channel in range(np.uint64(len(node_sums))):
        left_sum = 0
        if node_sums[channel] or not params.is_classifier:
            for bin_index in left_bins:
                prevent_vectorization()
                left_sum += bins[bin_index * np.uint64(len(node_sums)) + channel]
        child_sums[0, channel], child_sums[1, channel] = left_sum, node_sums[channel] - left_sum


@inline
def _finalize_split(
    bins: np.ndarray,
    occupied_bins: np.ndarray,
    column: int,
    seed: np.uint64,
    ordering_index: int,
    cut_index: int,
    node_sums: np.ndarray,
    active_channels: np.ndarray,
    params: ImpuritySplitParams,
    workspace: ImpuritySplitWorkspace,
) -> tuple[int | np.int64, int | np.int64, int]:
    """Fill `workspace.child_sums` and `workspace.branches` for the selected split.

    Return the cut, the branch of missing values and the number of children. Categories and missing
    values that do not occur in the node go to the child with the largest weight.
    """
    location = params.bin_locations[column]
    child_sums = workspace.child_sums
    sorted_bins = occupied_bins
    is_multiway = params.is_multiway and not location.is_ordered
    if is_multiway:
        _copy_multiway_sums(bins, occupied_bins, child_sums)
    else:
        if ordering_index or not location.is_ordered:
            _sort_bins(
                bins,
                occupied_bins,
                location,
                seed,
                ordering_index,
                node_sums,
                active_channels,
                params,
                workspace,
            )
            sorted_bins = workspace.sorted_bins
        _sum_binary_children(bins, sorted_bins[: cut_index + 1], node_sums, child_sums, params)
    n_children, max_weight_child = len(occupied_bins) if is_multiway else 2, 0
    for child in range(1, n_children):
        max_weight_child = (
            child
            if child_sums[child, WEIGHT] > child_sums[max_weight_child, WEIGHT]
            else max_weight_child
        )
    has_missing = occupied_bins[-1] == location.n_bins
    if location.is_ordered:
        last_left_bin = np.int64(sorted_bins[cut_index])
        first_right_bin = np.int64(sorted_bins[cut_index + 1])
        cut = (last_left_bin + first_right_bin - 1) // 2
        if first_right_bin == location.n_bins:
            cut = first_right_bin - 1
        elif params.has_random_cuts:
            cut = _sample_cut(
                occupied_bins[0], occupied_bins[len(occupied_bins) - 1 - has_missing], seed
            )
        return cut, 1 - ordering_index if has_missing else max_weight_child, 2
    for bin_index in range(location.radix):
        workspace.branches[bin_index] = max_weight_child
    for index in range(len(occupied_bins)):
        workspace.branches[sorted_bins[index]] = index if is_multiway else index > cut_index
    return (
        0,
        np.int64(workspace.branches[location.n_bins]) if has_missing else max_weight_child,
        n_children,
    )
