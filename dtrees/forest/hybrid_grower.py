"""Growth of trees and subtrees within one task.

A tree whose rows fit in memory is grown depth-first. Otherwise its top levels are grown level-wise.
One more pass partitions the rows into a bucket per remaining subtree, and each subtree is grown in
memory.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BinnedRows
from dtrees.forest.bootstrap import BootstrapSampler
from dtrees.forest.level_wise_grower import LevelWiseGrower, SubtreeRoot
from dtrees.forest.memory_plan import ForestMemoryPlan
from dtrees.forest.preparation import TreeSpec
from dtrees.forest.row_buckets import RowBucket, fill_buckets
from dtrees.forest.target_quantization import open_weighted_rows
from dtrees.forest.task_context import TaskContext
from dtrees.forest.tree_assembler import TopTree, TreeAssembler
from dtrees.model.tree import Tree
from dtrees.training.tiles import Tile
from dtrees.tree.binned_tree import BinnedTree, prune_by_cost, prune_tree
from dtrees.tree.criteria import ImpuritySplitWorkspace
from dtrees.tree.depth_first_grower import grow_depth_first
from dtrees.tree.node_histogram import RowBuffer
from dtrees.tree.nodes import TreeConverter, compute_root_path_hash
from dtrees.tree.partitioner import SplitTable


class Subtree(NamedTuple):
    """A pruned subtree that replaces the node `node_index` of the unpruned top levels."""

    node_index: int
    tree: Tree
    #: The result of `prune_by_cost`, which the pruning of the top levels needs.
    net_gain: float


class HybridGrower:
    """Grows trees whose specs differ only in their bags, candidates and salts."""

    def __init__(self, context: TaskContext, plan: ForestMemoryPlan) -> None:
        self._context, self._plan = context, plan
        self._split_workspace: ImpuritySplitWorkspace | None = None
        self._bag: RowBuffer | None = None

    def grow_tree(self, spec: TreeSpec) -> Tree:
        grow = self._grow_in_memory if self._plan.fits_in_memory else self._grow_out_of_core
        if (tree := grow(spec)) is None:  # The bag is empty, so fit a single leaf on all rows.
            split_params = spec.split_params._replace(max_depth=0)
            quantizer = replace(spec.quantizer, sampler=BootstrapSampler())
            tree = grow(replace(spec, split_params=split_params, quantizer=quantizer))
        assert tree is not None
        return tree

    def grow_subtrees(
        self,
        spec: TreeSpec,
        split_table: SplitTable,
        roots: Sequence[SubtreeRoot],
        total_weight: float,
    ) -> Iterator[Subtree]:
        """Yield the subtrees at `roots`, for a tree whose root has `total_weight`."""
        context, plan = self._context, self._plan

        def grow_subtree(root: SubtreeRoot, bucket: RowBucket) -> Subtree:
            tree = self._grow_rows(spec, bucket.collect_rows(), root.path_hash, root.depth)
            tree = tree.renumber_nodes()
            tree, net_gain = prune_by_cost(tree, spec.tree_params.ccp_alpha, total_weight)
            return Subtree(
                root.node_index, spec.convert_tree(tree, context.tree_converter), net_gain
            )

        for batch in itertools.batched(roots, plan.max_buckets, strict=False):
            row_counts = {root.node_index: root.n_rows for root in batch}
            buckets = fill_buckets(
                context, spec.quantizer, split_table, row_counts, plan.bucket_rows
            )
            yield from map(grow_subtree, batch, buckets, strict=True)
        context.workspace.clear()

    def _grow_in_memory(self, spec: TreeSpec) -> Tree | None:
        context = self._context
        if self._bag is None:
            sample_width = spec.quantizer.scales.sample_width
            n_rows = sum(tile.n_rows for tile in context.get_tiles())
            self._bag = RowBuffer(context.layout, n_rows, sample_width, context.workspace)
        rows = self._bag
        rows.n_rows = 0

        def append_tile(tile: Tile, thread_index: int) -> None:
            with open_weighted_rows(context, tile) as arrays:
                binned = BinnedRows.view(arrays["bins"], context.layout, tile.n_rows)
                rows.append_rows(binned, spec.quantizer.quantize_samples(arrays, context.workspace))

        context.for_each_tile(context.get_tiles(), (), append_tile)
        if not rows.n_rows:
            return None
        path_hash = compute_root_path_hash(0, np.uint64(spec.salt))
        tree = prune_tree(self._grow_rows(spec, rows, path_hash, 0), spec.tree_params)
        return spec.convert_tree(tree, context.tree_converter)

    def _grow_out_of_core(self, spec: TreeSpec) -> Tree | None:
        context, plan, bin_mapper = self._context, self._plan, self._context.config.bin_mapper
        n_tasks = plan.histogram_plan.n_threads
        top, roots = LevelWiseGrower(context, bin_mapper, plan, n_tasks).grow_tree(
            spec, plan.buffer_rows
        )
        if not (total_weight := top.nodes["weight"][0]):
            return None
        assembler, net_gains = TreeAssembler(context.store, context.store_keys), {}
        for subtree in self.grow_subtrees(spec, top.to_split_table(), roots, total_weight):
            assembler.add_subtree(subtree.node_index, subtree.tree)
            net_gains[subtree.node_index] = subtree.net_gain
        top_tree = finalize_top_levels(top, spec, net_gains, context.tree_converter)
        return assembler.assemble_tree(top_tree, bin_mapper.features)

    def _grow_rows(self, spec: TreeSpec, rows: RowBuffer, path_hash: int, depth: int) -> BinnedTree:
        if self._split_workspace is None:
            self._split_workspace = spec.create_split_workspace()
        self._split_workspace.candidates[:] = spec.candidates
        return grow_depth_first(
            rows,
            path_hash,
            depth,
            spec.split_params,
            self._split_workspace,
            self._context.workspace,
        )


def finalize_top_levels(
    top: BinnedTree, spec: TreeSpec, net_gains: Mapping[int, float], converter: TreeConverter
) -> TopTree:
    """Prune and convert the result of `LevelWiseGrower`, given the net gain of each subtree."""
    if net_gains:
        top, _ = prune_by_cost(top, spec.tree_params.ccp_alpha, top.nodes["weight"][0], net_gains)
    else:
        top = prune_tree(top, spec.tree_params)
    original_indices = enumerate(top.nodes["sums_index"].tolist())
    subtree_ids = {leaf: index for leaf, index in original_indices if index in net_gains}
    return TopTree(spec.convert_tree(top, converter), subtree_ids, spec.split_params.is_classifier)
