"""The split search of each node, on gradient and hessian histograms.

Among splits with equal gain, the search prefers the lowest column index, then the split that sends
missing values to the right child, then the lowest cut.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BinLayout
from dtrees.numerics.simd import LANES
from dtrees.tree.column_batches import ColumnBatch, split_columns
from dtrees.tree.column_screening import bound_dense_columns
from dtrees.tree.extra_sums import CutSequence, ExtraSums, apply_extra_sums, copy_first_pairs
from dtrees.tree.feature_bundles import (
    FeatureBundles,
    sum_channel,
    sum_histogram,
    unbundle_histogram,
)
from dtrees.tree.gradient_gain import (
    CumulativeSums,
    NewtonObjective,
    Regularization,
    compact_bins,
    compute_bounded_value,
    compute_cumulative_sums,
    compute_min_child_hessian,
    compute_parent_score,
    convert_score_to_gain,
    get_regularization,
    read_bin_sums,
    score_cuts,
)
from dtrees.tree.paired_bins import merge_bin_pairs
from dtrees.tree.partitioner import UNSPLIT
from dtrees.tree.random_cuts import draw_cut, merge_at_random_cut
from dtrees.tree.score_bounds import BinFormat, bound_sparse_columns
from dtrees.tree.sibling_subtraction import HistogramBatch, complete_group, locate_histogram
from dtrees_storage.jit import frequent_kernel, inline, kernel
from dtrees_storage.resources import allocate_aligned_zeros

_NO_EXTRA_SUMS = ExtraSums()
_NO_BRANCHES = np.zeros((1, 0), np.uint16), np.zeros(0, np.int64)
#: Bounding `LANES` columns takes about as long as searching this many.
_MAX_UNSCREENED_COLUMNS = 2


class GradientSplitParams(NamedTuple):
    """Parameters of the split search for one boosting iteration."""

    bin_locations: np.ndarray
    bundles: FeatureBundles
    #: Per column, the sign of a monotonic constraint, or 0.
    monotonic_signs: np.ndarray
    #: (n_trees, len(Regularization._fields)) float64: a row for each tree's `Regularization`.
    regularization: np.ndarray
    is_unconstrained: bool
    #: The number of int64 values per pair of sums, and the number of pairs per bin.
    n_channels: int
    n_pairs: int
    extra_sums: ExtraSums
    #: (n_trees, 2) factors that convert quantized gradient and hessian sums to floats.
    dequantization_factors: np.ndarray
    #: Per column, the `penalty_factor` of `merge_bin_pairs`, or 0 if its bins are not paired.
    penalty_factors: np.ndarray
    #: Whether each column offers one random cut instead of all cuts.
    uses_random_cuts: bool
    #: The columns that the histograms contain.
    batch: ColumnBatch


class GradientSplitWorkspace(NamedTuple):
    """Per-thread buffers for the split search."""

    cumulative_sums: CumulativeSums
    #: The sums of the node being searched, in the format of one histogram bin.
    node_sums: np.ndarray
    #: The marginal histograms of the bundled columns.
    unbundled_bins: np.ndarray
    sort_keys: np.ndarray  # float64, one per category.
    #: Per scored cut, the index of the last bin that goes left. For an ordered column,
    #: `compacted_bins` contains the gradient and hessian sums of those bins. For a column with
    #: paired bins, it contains the sums of each pair.
    bin_indices: np.ndarray
    compacted_bins: np.ndarray
    #: The result of `merge_at_random_cut`.
    merged_bins: np.ndarray
    #: The gradient and hessian sums of a column whose bins have extra sums.
    first_pairs: np.ndarray
    #: The buffers of `apply_extra_sums`.
    extra_buffers: np.ndarray
    #: The bins of a sparse column, including its default bin.
    sparse_bins: np.ndarray
    #: The results of `_list_candidates`.
    candidates: np.ndarray
    score_bounds: np.ndarray
    #: The offset of each candidate's bins, for `bound_dense_columns`.
    candidate_starts: np.ndarray


class GradientSplitter:
    """The `Splitter` for gradient boosting."""

    params: GradientSplitParams

    def __init__(
        self,
        layout: BinLayout,
        monotonic_signs: np.ndarray,
        regularization: Sequence[Regularization],
        extra_sums: ExtraSums = _NO_EXTRA_SUMS,
        max_batch_bins: int | None = None,
    ) -> None:
        """`regularization` has one element per tree of a boosting iteration.

        If `max_batch_bins` is set, the columns are searched in batches of that many bins.
        """
        self._batches = split_columns(layout, max_batch_bins)
        is_unconstrained = not monotonic_signs.any() and not any(
            tree_regularization.reg_alpha or tree_regularization.max_delta_step < np.inf
            for tree_regularization in regularization
        )
        bundles = FeatureBundles.from_layout(layout)
        dequantization_factors = np.ones((1, 2))
        regularization_table = np.array(regularization, np.float64)
        self.params = GradientSplitParams(
            layout.columns,
            bundles,
            monotonic_signs,
            regularization_table,
            is_unconstrained,
            2,
            extra_sums.n_pairs,
            extra_sums,
            dequantization_factors,
            layout.penalty_factors,
            uses_random_cuts=False,
            batch=self._batches[0],
        )
        self._max_bins = int(layout.columns["radix"].max(initial=1)) + LANES
        category_counts = layout.columns["n_bins"][layout.columns["is_ordered"] == 0]
        self._max_categories = int(category_counts.max(initial=0))
        self._workspaces: dict[int, GradientSplitWorkspace] = {}

    def begin_round(
        self,
        dequantization_factors: np.ndarray,
        n_channels: int,
        regularization: np.ndarray,
        uses_random_cuts: bool,
    ) -> None:
        """Set these fields of `params`. `reg_alpha` and `max_delta_step` must not change."""
        self.params = self.params._replace(
            dequantization_factors=dequantization_factors,
            n_channels=n_channels,
            regularization=regularization,
            uses_random_cuts=uses_random_cuts,
        )

    def iterate_column_batches(self) -> Iterable[tuple[range, ...] | None]:
        """Select each batch of columns and yield its `bin_ranges`, or None for all bins."""
        return (None,) if len(self._batches) == 1 else map(self._select_batch, self._batches)

    def _select_batch(self, batch: ColumnBatch) -> tuple[range, ...]:
        self.params = self.params._replace(batch=batch)
        return batch.bin_ranges

    def get_workspace(self, thread_index: int) -> GradientSplitWorkspace:
        if thread_index not in self._workspaces:
            max_bins, max_bin_size = self._max_bins, 2 * self.params.n_pairs
            n_columns = max(len(batch.columns) for batch in self._batches)
            has_sparse = any(len(batch.sparse_columns) for batch in self._batches)
            self._workspaces[thread_index] = GradientSplitWorkspace(
                CumulativeSums(*(allocate_aligned_zeros(max_bins) for _ in CumulativeSums._fields)),
                node_sums=np.empty(max_bin_size, np.int64),
                unbundled_bins=allocate_aligned_zeros(max_bin_size * self.params.bundles.n_bins),
                sort_keys=np.empty(max_bins),
                bin_indices=allocate_aligned_zeros(max_bins, np.int32),
                compacted_bins=allocate_aligned_zeros(2 * max_bins),
                merged_bins=allocate_aligned_zeros(3 * max_bin_size + LANES),
                first_pairs=allocate_aligned_zeros(2 * max_bins),
                extra_buffers=np.empty((3, max_bins)),
                sparse_bins=allocate_aligned_zeros(max_bins * max_bin_size * has_sparse),
                candidates=np.empty(n_columns, np.int64),
                score_bounds=np.empty(n_columns),
                candidate_starts=np.empty(n_columns, np.int64),
            )
        return self._workspaces[thread_index]

    def find_splits(
        self, nodes: np.ndarray, batch: HistogramBatch, column_mask: np.ndarray, thread_index: int
    ) -> dict[int, np.ndarray]:
        workspace = self.get_workspace(thread_index)
        if not self._max_categories:
            _find_splits(nodes, batch, column_mask, self.params, workspace, *_NO_BRANCHES)
            return {}
        node_range = batch.node_range
        branches = np.empty((len(node_range), self._max_categories), np.uint16)
        n_branches = np.zeros(len(node_range), np.int64)
        _find_splits(nodes, batch, column_mask, self.params, workspace, branches, n_branches)
        counts = enumerate(n_branches.tolist())
        return {node_range[index]: branches[index, :count] for index, count in counts if count}

    def initialize_children(self, nodes: np.ndarray, first_child: int) -> None:
        _initialize_children(nodes, first_child, self.params)


@inline
def make_objective(node: np.void, params: GradientSplitParams) -> NewtonObjective:
    factors = (
        params.dequantization_factors[node["tree"], 0],
        params.dequantization_factors[node["tree"], 1],
    )
    regularization = get_regularization(params.regularization, node["tree"])
    return NewtonObjective(regularization, factors[0], factors[1], params.is_unconstrained)


@inline
def prepare_node(
    node: np.void,
    histogram: np.ndarray,
    params: GradientSplitParams,
    workspace: GradientSplitWorkspace,
) -> None:
    """Fill `workspace.node_sums` and `workspace.unbundled_bins` from `histogram`.

    If `node` is a root, also initialize its bounds, sums and value.
    """
    node_sums = workspace.node_sums[: params.n_channels * params.n_pairs]
    sum_histogram(histogram, node_sums)
    locations, bundles, batch = params.bin_locations, params.bundles, params.batch
    unbundle_histogram(
        histogram, locations, bundles, batch, len(node_sums), workspace.unbundled_bins
    )
    if node["parent"] < 0:
        objective = make_objective(node, params)
        node["lower_bound"] = -objective.regularization.max_delta_step
        node["upper_bound"] = objective.regularization.max_delta_step
        _set_node_sums(node, read_bin_sums(node_sums, 0, params.n_channels), objective)


@inline
def get_column_bins(
    histogram: np.ndarray,
    column: int,
    params: GradientSplitParams,
    workspace: GradientSplitWorkspace,
) -> tuple[np.ndarray, int]:
    """Return the array that contains the bins of `column`, and their offset.

    The data pass skips a sparse column's default bin, so the column is copied, and that bin is set
    to the node's sums minus the column's other bins.
    """
    location, n_channels = params.bin_locations[column], params.n_channels * params.n_pairs
    if params.bundles.bin_offsets[column]:
        return workspace.unbundled_bins, params.bundles.bin_offsets[column] * n_channels
    start = (location["start"] - params.batch.offset) * n_channels
    if location["width"]:
        return histogram, start
    bins = histogram[start : start + location["radix"] * n_channels]
    for index in range(len(bins)):
        workspace.sparse_bins[index] = bins[index]
    for channel in range(n_channels):
        remainder = workspace.node_sums[channel] - sum_channel(bins, channel, n_channels)
        workspace.sparse_bins[location["default"] * n_channels + channel] = remainder
    return workspace.sparse_bins, 0


@inline
def read_missing_sums(cuts: CutSequence) -> tuple[int, int]:
    if cuts.missing_bin < 0:
        return 0, 0
    return read_bin_sums(cuts.bins, cuts.missing_bin * cuts.n_pairs, cuts.n_channels)


@inline
def make_cut_sequence(
    bins: np.ndarray,
    group_indices: np.ndarray,
    group_size: int,
    missing_bin: int,
    missing_goes_left: int,
    params: GradientSplitParams,
) -> CutSequence:
    bin_format = params.n_channels, params.n_pairs
    return CutSequence(bins, group_indices, group_size, missing_bin, missing_goes_left, *bin_format)


@inline
def score_cut_sequence(
    cuts: CutSequence,
    column: int,
    node: np.void,
    params: GradientSplitParams,
    workspace: GradientSplitWorkspace,
) -> int:
    """Like `score_cuts` on `workspace.cumulative_sums`, but include the extra sums."""
    objective, cumulative_sums = make_objective(node, params), workspace.cumulative_sums
    missing_left_sums = read_missing_sums(cuts) if cuts.missing_goes_left else (0, 0)
    n_cuts, monotonic_sign = len(cuts.group_indices), params.monotonic_signs[column]
    score = score_cuts(cumulative_sums, n_cuts, missing_left_sums, monotonic_sign, node, objective)
    if params.n_pairs == 1:
        return score
    return apply_extra_sums(
        cuts,
        params.extra_sums,
        workspace.node_sums,
        (node["hessian"], missing_left_sums[1]),
        objective,
        cumulative_sums,
        workspace.extra_buffers,
    )


@inline
def record_split(
    node: np.void, cumulative_sums: CumulativeSums, cut: int, missing_left_sums: tuple[int, int]
) -> None:
    node["cut"], node["n_children"] = cut, 2
    node["left_gradient"] = cumulative_sums.gradients[cut] + missing_left_sums[0]
    node["left_hessian"] = cumulative_sums.hessians[cut] + missing_left_sums[1]


@frequent_kernel()
def _find_splits(
    nodes: np.ndarray,
    batch: HistogramBatch,
    column_mask: np.ndarray,
    params: GradientSplitParams,
    workspace: GradientSplitWorkspace,
    branches: np.ndarray,
    n_branches: np.ndarray,
) -> None:
    """Search each node of `batch` that has `needs_search` set, while its histogram is in the cache.

    column_mask  (n_nodes or 1, n_columns), where n_nodes is the length of `batch.node_range`
    branches     (n_nodes, max_categories) output: the branch per bin of a categorical split. It is
                 (1, 0) if all columns are ordered.
    n_branches   (n_nodes,) zeros; receives the size of each row of `branches` that is written
    """
    for group in range(len(batch.groups)):
        complete_group(batch, group, nodes)
        for index in range(batch.groups[group, 0], batch.groups[group, 1]):
            node, row = nodes[index], index - batch.groups[0, 0]
            if not node.needs_search:
                continue
            mask, previous_column = column_mask[min(row, len(column_mask) - 1)], node.column
            node_branches = branches[min(row, len(branches) - 1)]
            histograms, histogram_row = locate_histogram(batch, node)
            _search_node(node, histograms[histogram_row], mask, params, workspace, node_branches)
            if node.column != UNSPLIT and node.column != previous_column:
                location = params.bin_locations[node.column]
                if not location.is_ordered:
                    n_branches[row] = location.n_bins


@inline
def _search_node(
    node: Any,
    histogram: np.ndarray,
    mask: np.ndarray,
    params: GradientSplitParams,
    workspace: GradientSplitWorkspace,
    branches: np.ndarray,
) -> None:
    """Search the columns of `params.batch` that are in `mask`.

    `node` keeps its split from an earlier batch of columns unless this one has a better split.
    """
    prepare_node(node, histogram, params, workspace)
    objective = make_objective(node, params)
    parent_score = compute_parent_score(node, objective)
    # The scores of a constrained objective are gains.
    score_offset = 0.0 if params.is_unconstrained else parent_score
    for position in range(_list_candidates(histogram, mask, objective, params, workspace)):
        column, bound = workspace.candidates[position], workspace.score_bounds[position]
        if bound - score_offset < np.int64(node.score).view(np.float64):
            continue
        bins, start = get_column_bins(histogram, column, params, workspace)
        _search_column(node, column, bins[start:], params, workspace, branches)
    node.gain = convert_score_to_gain(node.score, parent_score, objective)
    if node.gain <= objective.regularization.gamma:
        node.column = UNSPLIT


@inline
def _list_candidates(
    histogram: np.ndarray,
    mask: np.ndarray,
    objective: NewtonObjective,
    params: GradientSplitParams,
    workspace: GradientSplitWorkspace,
) -> int:
    """List the columns to search and upper bounds on their scores, and return their count.

    The dense column with the largest finite bound is first, since its score excludes most others.
    """
    batch, locations, node_sums = params.batch, params.bin_locations, workspace.node_sums
    columns, bounds, starts = (
        workspace.candidates,
        workspace.score_bounds,
        workspace.candidate_starts,
    )
    should_screen = params.n_channels * params.n_pairs == 1 and not params.uses_random_cuts
    n_dense = best = 0
    for group in range(3):  # The ordered columns in `histogram`, the bundled ones, and the others.
        first, bins = n_dense, workspace.unbundled_bins if group else histogram
        for column in batch.dense_columns:
            location, bundle_offset = locations[column], params.bundles.bin_offsets[column]
            if mask[column] and group == (int(bundle_offset > 0) if location.is_ordered else 2):
                columns[n_dense], bounds[n_dense] = column, np.inf
                starts[n_dense] = bundle_offset if group else location.start - batch.offset
                n_dense += 1
        if should_screen and group < 2:
            n_last = (n_dense - first) % LANES
            screened = columns[first : n_dense - n_last * (n_last <= _MAX_UNSCREENED_COLUMNS)]
            bound_dense_columns(
                bins, node_sums[0], locations, objective, screened, starts[first:], bounds[first:]
            )
    max_bound = 0.0
    for position in range(n_dense):
        if max_bound < bounds[position] < np.inf:
            best, max_bound = position, bounds[position]
    if best:
        columns[0], columns[best] = columns[best], columns[0]
        bounds[0], bounds[best] = max_bound, bounds[0]
    bin_format = BinFormat(params.n_channels, params.n_pairs, params.extra_sums.n_gradients)
    columns, bounds = columns[n_dense:], bounds[n_dense:]
    return int(
        n_dense
        + bound_sparse_columns(
            histogram, node_sums, mask, batch, bin_format, objective, columns, bounds
        )
    )


@inline
def _search_column(
    node: np.void,
    column: int,
    bins: np.ndarray,
    params: GradientSplitParams,
    workspace: GradientSplitWorkspace,
    branches: np.ndarray,
) -> None:
    """Store the column's best cut in `node`, if it is preferable to the node's current split.

    Scores are float64 bit patterns, as returned by `score_cuts`. The score of a column with paired
    bins is reduced by the penalty of `merge_bin_pairs`.
    """
    location, cumulative_sums = params.bin_locations[column], workspace.cumulative_sums
    n_bins, random_cut = int(np.int64(location.n_bins)), -1
    if params.uses_random_cuts and location.is_ordered and n_bins > 2:
        node_sums = workspace.node_sums[: params.n_channels * params.n_pairs]
        random_cut = merge_at_random_cut(
            bins, location, column, node["path_hash"], node_sums, workspace.merged_bins
        )
        bins, n_bins = workspace.merged_bins, 2
    n_cuts, penalty = _accumulate_cuts(bins, n_bins, column, node, params, workspace)
    if not n_cuts:
        return
    is_paired = params.penalty_factors[column] > 0
    bins_per_category = 2 if is_paired else 1
    missing_sums = (0, 0)
    if location.radix > location.n_bins:
        missing_sums = read_bin_sums(bins, n_bins * params.n_pairs, params.n_channels)
    has_missing = missing_sums[0] != 0 or missing_sums[1] != 0
    groups, missing_bin = workspace.bin_indices[:n_cuts], n_bins if has_missing else -1
    for missing_goes_left in range(1 + has_missing):
        cuts = make_cut_sequence(
            bins, groups, bins_per_category, missing_bin, missing_goes_left, params
        )
        missing_left_sums = missing_sums if missing_goes_left else (0, 0)
        score = score_cut_sequence(cuts, column, node, params, workspace)
        if params.uses_random_cuts and not (location.is_ordered or is_paired) and n_cuts > 2:
            score = cumulative_sums.scores[draw_cut(node["path_hash"], column, n_cuts - 1)]
        # A negative float has a negative bit pattern, which is below every valid score.
        penalized_score = np.float64(np.int64(score).view(np.float64) - penalty).view(np.int64)
        if penalized_score > node["score"] - (column < node["column"]):
            node["score"], node["column"] = penalized_score, column
            cut = 0
            while cumulative_sums.scores[cut] != score:
                cut += 1
            record_split(node, cumulative_sums, cut, missing_left_sums)
            right_has_more_weight = 2 * node["left_hessian"] < node["hessian"]
            node["missing_branch"] = 1 - missing_goes_left if has_missing else right_has_more_weight
            if location.is_ordered:
                node["cut"] = _find_gap_midpoint(workspace.bin_indices[cut:n_cuts], n_bins)
                if random_cut >= 0:  # Convert a cut of the two merged bins.
                    node["cut"] = location.n_bins - 1 if node["cut"] else random_cut
            else:
                for category in range(location.n_bins):
                    branches[category] = node["missing_branch"]
                for rank in range(n_cuts):
                    first_bin = workspace.bin_indices[rank] * bins_per_category
                    last_bin = first_bin + bins_per_category - 1
                    branches[first_bin] = branches[last_bin] = rank > node["cut"]


@inline
def _accumulate_cuts(
    bins: np.ndarray,
    n_bins: int,
    column: int,
    node: np.void,
    params: GradientSplitParams,
    workspace: GradientSplitWorkspace,
) -> tuple[int, float]:
    """Fill `cumulative_sums` and `bin_indices` of `workspace` for the cuts of one column.

    Return the number of cuts, and the penalty on their gains.
    """
    n_channels, buffer = params.n_channels, workspace.compacted_bins
    if params.n_pairs > 1:
        copy_first_pairs(bins, n_bins, n_channels, params.n_pairs, workspace.first_pairs)
        bins = workspace.first_pairs
    if params.bin_locations[column].is_ordered:
        n_cuts = compact_bins(bins, n_bins, n_channels, buffer, workspace.bin_indices)
        compute_cumulative_sums(buffer, n_cuts, n_channels, workspace.cumulative_sums)
        return n_cuts, 0.0
    penalty_factor, penalty = params.penalty_factors[column], 0.0
    if penalty_factor:
        n_bins, objective = n_bins // 2, make_objective(node, params)
        penalty = merge_bin_pairs(bins, n_bins, n_channels, node, objective, penalty_factor, buffer)
        if penalty == np.inf:
            return 0, penalty
        bins = buffer
    return _accumulate_sorted_categories(bins, n_bins, node, params, workspace), penalty


@inline
def _find_gap_midpoint(occupied_bins: np.ndarray, n_bins: int) -> int:
    """Return the cut midway between `occupied_bins[0]` and `occupied_bins[1]`.

    If `occupied_bins` has one element, return the last cut, which sends non-missing values left.
    """
    return (occupied_bins[0] + occupied_bins[1] - 1) // 2 if len(occupied_bins) > 1 else n_bins - 1


@kernel
def _accumulate_sorted_categories(
    bins: np.ndarray,
    n_bins: int,
    node: np.void,
    params: GradientSplitParams,
    workspace: GradientSplitWorkspace,
) -> int:
    """Sort the non-empty categories by gradient / hessian, and write their cumulative sums.

    `category_smoothing` shrinks the ratio of a category with a small hessian sum toward the node's
    ratio. Return the number of non-empty categories.
    """
    node_ratio = node["gradient"] / max(node["hessian"], 1)
    objective = make_objective(node, params)
    smoothing = objective.regularization.category_smoothing / objective.hessian_unit
    n_occupied = 0
    for category in range(n_bins):
        gradient, hessian = read_bin_sums(bins, category, params.n_channels)
        if gradient or hessian:
            smoothed_hessian = max(hessian, 1) + smoothing
            workspace.sort_keys[n_occupied] = (gradient - node_ratio * hessian) / smoothed_hessian
            workspace.bin_indices[n_occupied] = category
            n_occupied += 1
    sort_by_key(workspace.sort_keys, workspace.bin_indices, n_occupied)
    sums = (0, 0)
    for rank in range(n_occupied):
        gradient, hessian = read_bin_sums(bins, workspace.bin_indices[rank], params.n_channels)
        sums = (sums[0] + gradient, sums[1] + hessian)
        workspace.cumulative_sums.gradients[rank], workspace.cumulative_sums.hessians[rank] = sums
    return n_occupied


@inline
def sort_by_key(keys: np.ndarray, values: np.ndarray, n_items: int) -> None:
    """Sort `keys[:n_items]` in place, and apply the same permutation to `values`.

    This is a Shell sort, because Numba compiles it quickly.
    """
    gap = 1
    while gap < n_items // 3:
        gap = 3 * gap + 1
    while gap:
        for start in range(gap, n_items):
            key, value, index = keys[start], values[start], start
            while index >= gap and keys[index - gap] > key:
                keys[index], values[index] = (keys[index - gap], values[index - gap])
                index -= gap
            keys[index], values[index] = key, value
        gap //= 3


@frequent_kernel()
def _initialize_children(nodes: np.ndarray, first_child: int, params: GradientSplitParams) -> None:
    """Set the sums, values and monotonic bounds of the sibling pairs in `nodes[first_child:]`."""
    for index in range(first_child, len(nodes), 2):
        left, right, parent = nodes[index], nodes[index + 1], nodes[nodes[index].parent]
        objective = make_objective(parent, params)
        left.lower_bound = right.lower_bound = parent.lower_bound
        left.upper_bound = right.upper_bound = parent.upper_bound
        _set_node_sums(left, (parent.left_gradient, parent.left_hessian), objective)
        _set_node_sums(
            right, (parent.gradient - left.gradient, parent.hessian - left.hessian), objective
        )
        if parent.gain == 0:  # Symmetric growth also splits nodes whose gain is zero.
            left.value = right.value = parent.value
        midpoint = (left.value + right.value) / 2
        monotonic_sign = params.monotonic_signs[parent.column]
        if monotonic_sign > 0:
            left.upper_bound = right.lower_bound = midpoint
        elif monotonic_sign < 0:
            left.lower_bound = right.upper_bound = midpoint


@inline
def _set_node_sums(node: np.void, sums: tuple[int, int], objective: NewtonObjective) -> None:
    """Store the (gradient, hessian) `sums` in `node`, and set the fields that depend on them."""
    node["gradient"], node["hessian"] = sums
    node["weight"] = sums[1] * objective.hessian_unit
    node["value"] = compute_bounded_value(sums[0], sums[1], node, objective)
    # A split requires two children that each satisfy `min_child_weight`.
    node["needs_search"] = sums[1] // 2 >= compute_min_child_hessian(objective)
