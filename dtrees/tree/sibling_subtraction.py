"""Which histograms of a level are built from rows, and which are computed by subtraction.

In each group of siblings, the node with the largest weight takes over the cache slot of its parent,
from which its siblings' histograms are subtracted in place. The other histograms are searched where
the step returned them, and are copied to a slot only if the next level may need them. The sums are
exact integers, so cache hits do not affect the model.
"""

from typing import NamedTuple

import numpy as np

from dtrees_storage.jit import frequent_kernel, inline

#: The owner of a free cache slot.
NO_NODE = -1


class HistogramBatch(NamedTuple):
    """The histograms of consecutive groups of siblings, each valid after `complete_group`."""

    #: (n_groups, 3): the start and the stop of the group's node indices, and the cache slot from
    #: which its built histograms are subtracted, or -1.
    groups: np.ndarray
    #: (n, n_bins * n_channels) arrays, indexed by a node's `built_index` and `cache_slot`.
    built: np.ndarray
    cached: np.ndarray

    @property
    def node_range(self) -> range:
        return range(self.groups[0, 0], self.groups[-1, 1])


@inline
def complete_group(batch: HistogramBatch, group: int, nodes: np.ndarray) -> None:
    """Write the group's cache slots. Call this once, just before the search reads them."""
    minuend_slot = batch.groups[group, 2]
    for node in nodes[batch.groups[group, 0] : batch.groups[group, 1]]:
        if node.built_index < 0:
            continue
        built = batch.built[node.built_index]
        if minuend_slot >= 0:
            minuend = batch.cached[minuend_slot]
            for index in range(len(built)):
                minuend[index] -= built[index]
        if node.cache_slot >= 0:
            copy = batch.cached[node.cache_slot]
            for index in range(len(built)):
                copy[index] = built[index]


@inline
def locate_histogram(batch: HistogramBatch, node: np.void) -> tuple[np.ndarray, int]:
    """Return the array with the histogram of a node that has `needs_search` set, and its row."""
    if node["built_index"] >= 0:
        return batch.built, node["built_index"]
    return batch.cached, node["cache_slot"]


@frequent_kernel("nodes")
def complete_groups(batch: HistogramBatch, nodes: np.ndarray) -> None:
    for group in range(len(batch.groups)):
        complete_group(batch, group, nodes)


@frequent_kernel("nodes")
def plan_sibling_groups(
    nodes: np.ndarray,
    splits: np.ndarray,
    frontier_start: int,
    start: int,
    stop: int,
    should_cache: bool,
    slot_owners: np.ndarray,
    groups: np.ndarray,
    node_indices: np.ndarray,
    tree_indices: np.ndarray,
) -> tuple[int, int]:
    """Set `built_index` and `cache_slot` of the frontier nodes `nodes[start:stop]`.

    slot_owners   (n_slots,) the node whose histogram is in each cache slot, or NO_NODE
    groups        (>= stop - start, 3) output, as in `HistogramBatch`. Each root is its own group,
                  and a group in which no node has `needs_search` is omitted.
    node_indices  (>= stop - start,) output: the nodes to build, whose trees are `tree_indices`

    Return the number of groups and the number of nodes to build.
    """
    _release_slots(nodes, splits, frontier_start, slot_owners)
    n_groups = n_built = free_slot = 0
    while start < stop:
        parent, end, heaviest = nodes[start].parent, start + 1, start
        needs_search = nodes[start].needs_search
        while end < stop and parent >= 0 and nodes[end].parent == parent:
            heaviest = end if nodes[end].weight > nodes[heaviest].weight else heaviest
            needs_search |= nodes[end].needs_search
            end += 1
        minuend_slot = -1
        if parent >= 0 and nodes[parent].n_children == end - start and nodes[heaviest].needs_search:
            minuend_slot = nodes[parent].cache_slot
        if minuend_slot >= 0:
            nodes[parent].cache_slot, nodes[heaviest].cache_slot = -1, minuend_slot
            slot_owners[minuend_slot] = heaviest
        for index in range(start, end):
            node = nodes[index]
            node.built_index = -1
            if node.cache_slot >= 0 or not (node.needs_search or minuend_slot >= 0):
                continue
            node.built_index = n_built
            node_indices[n_built], tree_indices[n_built] = index, node.tree
            n_built += 1
            while free_slot < len(slot_owners) and slot_owners[free_slot] != NO_NODE:
                free_slot += 1
            if should_cache and node.needs_search and free_slot < len(slot_owners):
                node.cache_slot, slot_owners[free_slot] = free_slot, index
        groups[n_groups, 0], groups[n_groups, 1], groups[n_groups, 2] = start, end, minuend_slot
        n_groups += needs_search != 0
        start = end
    return n_groups, n_built


@inline
def _release_slots(
    nodes: np.ndarray, splits: np.ndarray, frontier_start: int, slot_owners: np.ndarray
) -> None:
    """Free each slot whose owner is neither in the frontier nor the parent of a node to search."""
    for slot, owner in enumerate(slot_owners):
        if owner == NO_NODE or owner >= frontier_start:
            continue
        first_child, is_needed = splits[owner].child, False
        if first_child >= frontier_start:
            for child in nodes[first_child : first_child + nodes[owner].n_children]:
                is_needed |= child.needs_search != 0
        if not is_needed:
            nodes[owner].cache_slot, slot_owners[slot] = -1, NO_NODE
