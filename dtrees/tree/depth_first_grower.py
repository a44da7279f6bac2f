"""Depth-first growth of a tree or subtree from in-memory rows.

Samples are partitioned at each split, so the rows of a small subtree stay in the CPU cache.
"""

from typing import NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BinnedRows
from dtrees.numerics.intrinsics import prevent_vectorization
from dtrees.numerics.random import mix_bits
from dtrees.training.workspace import Workspace
from dtrees.tree.binned_tree import BINNED_NODE, BinnedTree
from dtrees.tree.criteria import (
    COUNT,
    WEIGHT,
    ImpuritySplitParams,
    ImpuritySplitWorkspace,
    find_pure_class,
    is_splittable,
)
from dtrees.tree.impurity_splitter import count_required_draws, find_split
from dtrees.tree.node_histogram import RowBuffer, add_sample, get_sample_row
from dtrees.tree.partitioner import UNSPLIT, BinLocation, make_bin_decoder, read_bin
from dtrees.tree.sparse_index import (
    SparseIndex,
    build_sparse_index,
    find_entry_sample,
    get_entries,
    should_read_entries,
)
from dtrees_cluster.cancellation import raise_if_cancelled
from dtrees_storage.jit import frequent_kernel, inline

#: A node that has not been searched yet. `start` is the index of its first sample in the sample
#: buffer `buffer_index`.
_STACK_ENTRY = np.dtype(
    [
        ("path_hash", np.uint64),
        *((name, np.int64) for name in ("node", "start", "depth", "buffer_index")),
    ]
)
#: Indices into `_GrowthBuffers` and `n_used`. `n_used[i]` is the number of elements in use in
#: buffer i. `stack_sums` shares the count `n_used[_STACK]`, so `n_used` omits `_STACK_SUMS`.
_NODES, _BRANCHES, _SUMS, _STACK, _STACK_SUMS = range(5)
_INITIAL_CAPACITY = 1024
#: The results of `_grow_nodes` that are not indices of buffers.
_FINISHED, _PAUSED = -1, -2
#: `_grow_nodes` pauses after reading about this many bins, so that Ctrl-C can take effect.
_MAX_READS_PER_CALL = 2**23


class _GrowthBuffers(NamedTuple):
    """The arrays of a `BinnedTree`, a stack of unvisited nodes, and those nodes' channel sums."""

    nodes: np.ndarray
    branches: np.ndarray
    sums: np.ndarray
    stack: np.ndarray
    stack_sums: np.ndarray


def grow_depth_first(
    rows: RowBuffer,
    path_hash: int,
    depth: int,
    params: ImpuritySplitParams,
    split_workspace: ImpuritySplitWorkspace,
    workspace: Workspace,
) -> BinnedTree:
    """Grow the subtree of the node with `path_hash` at `depth`. Overwrites `rows.samples`."""
    capacity = _INITIAL_CAPACITY + len(split_workspace.branches)
    # Only the pages in use are resident, so the array starts at a binary tree's maximum size.
    max_nodes = 2 * min(rows.n_rows // params.min_samples_leaf + 1, 2 ** min(params.max_depth, 32))
    buffers = _GrowthBuffers(
        np.empty(max_nodes + len(split_workspace.child_sums), BINNED_NODE),
        np.empty(capacity, np.uint16),
        np.empty((min(_INITIAL_CAPACITY, rows.n_rows), params.n_channels), np.int64),
        np.empty(len(split_workspace.child_sums) + 64, _STACK_ENTRY),
        np.empty((len(split_workspace.child_sums) + 64, params.n_channels), np.int64),
    )
    buffers.stack[0], n_used = (path_hash, 0, 0, depth, 0), np.array([1, 0, 0, 1])
    # Each split reads its samples from one buffer and writes them, grouped by child, to the other.
    second_buffer = workspace.get_array("partitioned samples", rows.samples.shape, np.int64)
    sample_buffers = rows.samples, second_buffer
    binned = rows.binned
    sparse_index = build_sparse_index(binned, params.bin_locations, params.record_bytes)
    status = _PAUSED
    while status != _FINISHED:
        raise_if_cancelled()
        status = _grow_nodes(
            binned, sparse_index, sample_buffers, params, split_workspace, buffers, n_used
        )
        if status >= 0:
            enlarged_buffer = np.concatenate([buffers[status], buffers[status]])
            buffers = buffers._replace(**{buffers._fields[status]: enlarged_buffer})
    n_nodes, n_branches, n_sums, _ = n_used.tolist()
    return BinnedTree(buffers.nodes[:n_nodes], buffers.branches[:n_branches], buffers.sums[:n_sums])


@inline
def _sum_samples(samples: np.ndarray, node_sums: np.ndarray) -> None:
    """Write the channel sums of `samples` to `node_sums` (n_channels,)."""
    for channel in range(len(node_sums)):
        node_sums[channel] = 0
    for index in range(len(samples)):
        add_sample(node_sums, np.uint64(0), samples, index)


@frequent_kernel()
def _grow_nodes(
    binned: BinnedRows,
    sparse_index: SparseIndex,
    sample_buffers: tuple[np.ndarray, np.ndarray],
    params: ImpuritySplitParams,
    workspace: ImpuritySplitWorkspace,
    buffers: _GrowthBuffers,
    n_used: np.ndarray,
) -> int:
    """Pop and split nodes until the stack is empty, and then return _FINISHED.

    If an array of `buffers` is full, return its index instead. Kernels cannot allocate memory, so
    the caller must enlarge that array and call this function again, as after _PAUSED. Each of
    `sample_buffers` is (n_samples, sample_width).
    """
    if n_used[_NODES] == 1:
        _sum_samples(sample_buffers[0], buffers.stack_sums[0])
    n_reads = 0
    while n_used[_STACK]:
        if n_reads > _MAX_READS_PER_CALL:
            return _PAUSED
        full_buffer_index = _find_full_buffer(buffers, n_used, workspace)
        if full_buffer_index >= 0:
            return full_buffer_index
        top = n_used[_STACK] = n_used[_STACK] - 1
        entry, node_sums = buffers.stack[top], buffers.stack_sums[top]
        path_hash, start, depth = entry.path_hash, entry.start, entry.depth
        node, buffer_index = buffers.nodes[entry.node], entry.buffer_index
        samples = sample_buffers[buffer_index][start : start + node_sums[COUNT]]
        column, cut, missing_branch, n_children, gain = UNSPLIT, 0, 0, 0, 0.0
        if is_splittable(node_sums, depth, params):
            n_candidates = len(workspace.candidates)
            n_draws = count_required_draws(len(samples), params.max_features, n_candidates)
            n_reads += len(samples) * n_draws
            column, cut, missing_branch, n_children, gain, _, _ = find_split(
                binned,
                sparse_index,
                samples,
                workspace.histogram,
                n_used[:0],
                node_sums,
                path_hash,
                n_draws,
                params,
                workspace,
            )
        node.column = column
        node.child = UNSPLIT
        node.weight = node_sums[WEIGHT] * params.weight_unit
        node.cut = cut
        node.missing_branch = missing_branch
        node.n_children = n_children
        node.gain = gain
        if column == UNSPLIT or params.needs_internal_sums:
            node.sums_index = _store_sums(node_sums, params, buffers.sums, n_used)
        if column == UNSPLIT:
            continue
        location, node.child = params.bin_locations[column], n_used[_NODES]
        is_in_place = (
            len(sparse_index.rows) > 0
            and location.is_ordered
            and not location.width
            and should_read_entries(sparse_index, column, len(samples))
        )
        for branch in range(n_children):
            child = buffers.stack[top + branch]
            child.buffer_index = buffer_index if is_in_place else 1 - buffer_index
            child.path_hash = mix_bits(path_hash + np.uint64(branch + 1))
            child.node, child.start, child.depth = n_used[_NODES] + branch, start, depth + 1
            start += workspace.child_sums[branch, COUNT]
            for channel in range(params.n_channels):
                prevent_vectorization()
                buffers.stack_sums[top + branch, channel] = workspace.child_sums[branch, channel]
        children, destination = buffers.stack[top:], sample_buffers[1 - buffer_index]
        if is_in_place:
            _partition_entries(sparse_index, samples, children[0].start, node, location)
        else:
            _partition_samples(binned, samples, destination, node, children, params, workspace)
            if len(sparse_index.rows):
                for index in range(children[0].start, start):
                    prevent_vectorization()
                    sparse_index.sample_indices[get_sample_row(destination, index)] = index
        n_used[_NODES] += n_children
        n_used[_STACK] += n_children
        if not location.is_ordered:
            # For a categorical split, `cut` is the offset of its table in `buffers.branches`.
            node.cut = n_used[_BRANCHES]
            for bin_index in range(location.n_bins):
                buffers.branches[n_used[_BRANCHES] + bin_index] = workspace.branches[bin_index]
            n_used[_BRANCHES] += location.n_bins
    return _FINISHED


@inline
def _find_full_buffer(
    buffers: _GrowthBuffers, n_used: np.ndarray, workspace: ImpuritySplitWorkspace
) -> int:
    """Return the index in `buffers` of an array that one more split could overflow, or -1."""
    max_children = len(workspace.child_sums)
    if n_used[_NODES] + max_children > len(buffers.nodes):
        return _NODES
    if n_used[_BRANCHES] + len(workspace.branches) > len(buffers.branches):
        return _BRANCHES
    if n_used[_SUMS] == len(buffers.sums):
        return _SUMS
    if n_used[_STACK] + max_children > len(buffers.stack):
        return _STACK
    return _STACK_SUMS if n_used[_STACK] + max_children > len(buffers.stack_sums) else -1


@inline
def _store_sums(
    node_sums: np.ndarray, params: ImpuritySplitParams, sums: np.ndarray, n_used: np.ndarray
) -> int:
    """Append `node_sums` to `sums` unless the node is pure, and return the node's `sums_index`."""
    class_index = find_pure_class(node_sums, params.n_outputs) if params.is_classifier else -1
    if class_index >= 0:
        return -1 - class_index
    for channel in range(len(node_sums)):
        prevent_vectorization()
        sums[n_used[_SUMS], channel] = node_sums[channel]
    n_used[_SUMS] += 1
    return n_used[_SUMS] - 1


@inline
def _partition_entries(
    sparse_index: SparseIndex,
    samples: np.ndarray,
    first_sample: int,
    node: np.void,
    location: BinLocation,
) -> None:
    """Partition `samples` in place, by moving only the rows that leave the default bin's branch."""
    is_default_right = _is_right(location.default, node, location)
    target = 0 if is_default_right else len(samples) - 1
    for entry in get_entries(sparse_index, node["column"]):
        index = find_entry_sample(sparse_index, entry, np.uint64(first_sample))
        is_right = _is_right(sparse_index.bins[entry] - location.start, node, location)
        if index < np.uint64(len(samples)) and is_right != is_default_right:
            for channel in range(samples.shape[1]):
                prevent_vectorization()
                displaced_value = samples[target, channel]
                samples[target, channel] = samples[index, channel]
                samples[index, channel] = displaced_value
            sparse_index.sample_indices[get_sample_row(samples, index)] = first_sample + np.int64(
                index
            )
            sparse_index.sample_indices[get_sample_row(samples, target)] = first_sample + target
            target += 1 if is_default_right else -1


@inline
def _is_right(bin_index: int, node: np.void, location: BinLocation) -> bool:
    return node["missing_branch"] != 0 if bin_index == location.n_bins else bin_index > node["cut"]


@inline
def _partition_samples(
    binned: BinnedRows,
    samples: np.ndarray,
    destination: np.ndarray,
    node: np.void,
    children: np.ndarray,
    params: ImpuritySplitParams,
    workspace: ImpuritySplitWorkspace,
) -> None:
    """Copy each sample to its child's range of `destination`. The partition is stable."""
    # The split search has finished, so `sorted_bins` is reused for each child's next write index.
    location, write_indices = params.bin_locations[node["column"]], workspace.sorted_bins
    decoder, n_bins = make_bin_decoder(location, params.record_bytes), np.uint64(location.n_bins)
    if location.is_ordered:
        cut, missing_is_right = np.uint64(node["cut"]), node["missing_branch"] != 0
        left_index, right_index = np.uint64(children[0].start), np.uint64(children[1].start)
        for index in range(np.uint64(len(samples))):
            bin_index = read_bin(binned, get_sample_row(samples, index), decoder, location)
            is_right = np.uint64((bin_index > cut) & ((bin_index != n_bins) | missing_is_right))
            _copy_sample(
                samples, index, destination, left_index + (right_index - left_index) * is_right
            )
            left_index, right_index = left_index + np.uint64(1) - is_right, right_index + is_right
        return
    for branch in range(node["n_children"]):
        write_indices[branch] = children[branch].start
    for index in range(np.uint64(len(samples))):
        bin_index = read_bin(binned, get_sample_row(samples, index), decoder, location)
        branch = workspace.branches[bin_index]
        _copy_sample(samples, index, destination, write_indices[branch])
        write_indices[branch] += np.uint64(1)


@inline
def _copy_sample(
    samples: np.ndarray, index: np.uint64, destination: np.ndarray, destination_index: np.uint64
) -> None:
    row_index_and_class, weight = samples[index, 0], samples[index, WEIGHT]
    destination[destination_index, 0], destination[destination_index, WEIGHT] = (
        row_index_and_class,
        weight,
    )
    for channel in range(np.uint64(2), np.uint64(samples.shape[1])):
        prevent_vectorization()
        destination[destination_index, channel] = samples[index, channel]
