"""The split search of symmetric trees, which apply one split to all nodes of a level.

Among splits with equal gain, the search prefers the lowest column index, then the lowest cut, then
the split that sends missing values to the right child.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from dtrees.tree.column_sampler import MaskFunction
from dtrees.tree.extra_sums import copy_first_pairs
from dtrees.tree.gradient_gain import (
    Regularization,
    compute_cumulative_sums,
    compute_parent_score,
    convert_score_to_gain,
)
from dtrees.tree.gradient_splitter import (
    GradientSplitParams,
    GradientSplitter,
    GradientSplitWorkspace,
    get_column_bins,
    make_cut_sequence,
    make_objective,
    prepare_node,
    read_missing_sums,
    record_split,
    score_cut_sequence,
)
from dtrees.tree.histogram_cache import HistogramCache
from dtrees.tree.nodes import NodeTable
from dtrees.tree.partitioner import UNSPLIT
from dtrees.tree.random_cuts import draw_cut
from dtrees.tree.sibling_subtraction import HistogramBatch, complete_groups, locate_histogram
from dtrees_storage.jit import frequent_kernel, kernel

#: Scoring fewer cuts does not amortize the hand-off to another thread.
_MIN_SCORES_PER_THREAD = 30_000


def find_symmetric_splits(
    node_table: NodeTable,
    histogram_cache: HistogramCache,
    splitter: GradientSplitter,
    sample_columns: MaskFunction,
) -> None:
    """For each tree, assign the split with the highest total gain to all of its frontier nodes.

    Every column must be ordered, because a category subset is specific to one node.
    """
    n_trees, thread_pool = node_table.level_ends[0], histogram_cache.thread_pool

    def score_batch(
        bin_ranges: Sequence[range] | None, gains: np.ndarray, selected_columns: np.ndarray | None
    ) -> None:
        def score_nodes(batch: HistogramBatch, thread_index: int) -> None:
            if selected_columns is None:
                mask = sample_columns(batch)
            else:
                all_columns = np.arange(len(splitter.params.bin_locations))
                trees = node_table.nodes["tree"][batch.node_range.start : batch.node_range.stop]
                mask = all_columns == selected_columns[trees, np.newaxis]
            complete_groups(batch, node_table.nodes)
            should_record, n_columns = selected_columns is not None, len(cut_starts) - 1

            def score_columns(bounds: tuple[int, int], thread_index: int) -> None:
                arguments = splitter.params, splitter.get_workspace(thread_index), cut_starts, gains
                _score_symmetric_splits(
                    node_table.nodes, batch, mask, *arguments, *bounds, should_record
                )

            n_scores = len(batch.node_range) * int(cut_starts[-1])
            n_parts = min(thread_pool.n_threads, n_columns, n_scores // _MIN_SCORES_PER_THREAD)
            n_parts = 1 if should_record else max(1, n_parts)
            bounds = [n_columns * part // n_parts for part in range(n_parts + 1)]
            thread_pool.parallel_for(itertools.pairwise(bounds), score_columns, n_parts)

        node_table.nodes["needs_search"][node_table.frontier.start :] = True
        # One thread adds a column's gains in order of node, so that the sums are deterministic.
        histogram_cache.for_each_batch(score_nodes, bin_ranges, is_sequential=True)

    # Per tree, the best (gain, -column, index of the split in the flattened gains of its batch).
    best_splits = [(0.0, 1, 0)] * n_trees
    for bin_ranges in splitter.iterate_column_batches():
        columns, (cut_starts, gains) = (
            splitter.params.batch.columns,
            _allocate_gains(splitter, n_trees),
        )
        score_batch(bin_ranges, gains, None)  # Initializes the roots, even if `columns` is empty.
        if not len(columns):
            continue
        if splitter.params.uses_random_cuts:
            _keep_random_cuts(gains, node_table.nodes, node_table.depth, columns, cut_starts)
        for tree, tree_gains in enumerate(gains.mT):
            index = int(tree_gains.argmax())
            column = int(columns[np.searchsorted(cut_starts, index // 2, side="right") - 1])
            best_splits[tree] = max(best_splits[tree], (tree_gains.flat[index], -column, index))
    best_gains, negated_columns, indices = map(np.array, zip(*best_splits, strict=True))
    gammas = splitter.params.regularization[:, Regularization._fields.index("gamma")]
    selected_columns = np.where(best_gains > gammas, -negated_columns, UNSPLIT)
    for bin_ranges in splitter.iterate_column_batches():
        if len(trees := np.flatnonzero(np.isin(selected_columns, splitter.params.batch.columns))):
            cut_starts, gains = _allocate_gains(splitter, n_trees)
            gains[trees, indices[trees] % 2, indices[trees] // 2] = 1
            score_batch(bin_ranges, gains, selected_columns)


def _allocate_gains(splitter: GradientSplitter, n_trees: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `cut_starts` and zeroed `gains` of `_score_symmetric_splits` for the current batch."""
    n_cuts = splitter.params.bin_locations["n_bins"][splitter.params.batch.columns]
    cut_starts = np.append(0, np.cumsum(n_cuts, dtype=np.int64))
    return cut_starts, np.zeros((n_trees, 2, cut_starts[-1] + 1))


@kernel
def _keep_random_cuts(
    gains: np.ndarray, nodes: np.ndarray, depth: int, columns: np.ndarray, cut_starts: np.ndarray
) -> None:
    """Set `gains` to zero, except at one random cut per tree and column."""
    for tree in range(len(gains)):
        for position in range(len(columns)):
            first_cut, end_cut = cut_starts[position], cut_starts[position + 1]
            level_hash = nodes[tree].path_hash + np.uint64(depth)
            # The last cut only separates the missing values, and is always kept.
            random_cut = first_cut + draw_cut(
                level_hash, columns[position], end_cut - first_cut - 1
            )
            for cut in range(first_cut, end_cut - 1):
                if cut != random_cut:
                    gains[tree, 0, cut] = gains[tree, 1, cut] = 0.0


@frequent_kernel()
def _score_symmetric_splits(
    nodes: np.ndarray,
    batch: HistogramBatch,
    column_mask: np.ndarray,
    params: GradientSplitParams,
    workspace: GradientSplitWorkspace,
    cut_starts: np.ndarray,
    gains: np.ndarray,
    start_position: int,
    stop_position: int,
    should_record: bool,
) -> None:
    """Add the gain of each node's cuts to `gains` (n_trees, missing_goes_left, n_cuts + 1).

    `cut_starts[i]` is the index in `gains` of the first cut of `params.batch.columns[i]`.
    Only the columns with i from `start_position` to `stop_position` are scored.
    If `should_record` is true, instead store in each node the split at which `gains` is nonzero.
    `gradient_splitter._find_splits` describes the shapes of the other arrays.
    """
    cumulative_sums, scores = workspace.cumulative_sums, workspace.cumulative_sums.scores
    first_node = batch.groups[0, 0]
    for index in range(batch.groups[-1, 1] - first_node):
        node = nodes[first_node + index]
        histograms, row = locate_histogram(batch, node)
        histogram = histograms[row]
        prepare_node(node, histogram, params, workspace)
        objective = make_objective(node, params)
        parent_score = compute_parent_score(node, objective)
        for position in range(start_position, stop_position):
            column = params.batch.columns[position]
            if not column_mask[min(index, len(column_mask) - 1), column]:
                continue
            location = params.bin_locations[column]
            bin_array, start = get_column_bins(histogram, column, params, workspace)
            bins = first_pairs = bin_array[start:]
            first_cut, end_cut = cut_starts[position], cut_starts[position + 1]
            n_bins = end_cut - first_cut
            if params.n_pairs > 1:
                first_pairs = workspace.first_pairs
                copy_first_pairs(bins, n_bins, params.n_channels, params.n_pairs, first_pairs)
                for bin_index in range(n_bins):
                    workspace.bin_indices[bin_index] = bin_index
            compute_cumulative_sums(first_pairs, n_bins, params.n_channels, cumulative_sums)
            missing_bin = n_bins if location.radix > n_bins else -1
            for missing_goes_left in range(2):
                cuts = make_cut_sequence(
                    bins, workspace.bin_indices[:n_bins], 1, missing_bin, missing_goes_left, params
                )
                missing_left_sums = read_missing_sums(cuts) if missing_goes_left else (0, 0)
                # Without missing values, both directions have the same `scores`, so reuse them.
                if missing_goes_left == 0 or missing_left_sums != (0, 0):
                    score_cut_sequence(cuts, column, node, params, workspace)
                cut_gains = gains[node.tree, missing_goes_left][first_cut:end_cut]
                if not should_record:
                    for cut in range(end_cut - first_cut):
                        cut_gains[cut] += convert_score_to_gain(
                            scores[cut], parent_score, objective
                        )
                    continue
                for cut in range(end_cut - first_cut):
                    if cut_gains[cut]:
                        node.column, node.missing_branch = column, 1 - missing_goes_left
                        node.gain = convert_score_to_gain(scores[cut], parent_score, objective)
                        record_split(node, cumulative_sums, cut, missing_left_sums)
