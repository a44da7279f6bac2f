"""The tasks and drivers that train single trees and forests, and forest checkpoints.

A forest runs one single-threaded task per tree, or per batch of small trees. For a single large
tree, the top levels are grown from the histograms of all workers, and the subtrees in tasks.
"""

import contextlib
import itertools
import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dtrees.data.allocator import release_unused_memory
from dtrees.forest.bootstrap import BootstrapSampler, WeightedBootstrapSampler
from dtrees.forest.hybrid_grower import HybridGrower, Subtree, finalize_top_levels
from dtrees.forest.level_wise_grower import LevelWiseGrower, SubtreeRoot
from dtrees.forest.memory_plan import ForestMemoryPlan
from dtrees.forest.preparation import (
    PreparedData,
    TreeSpecFactory,
    TreeTrainingConfig,
    create_bootstrap_sampler,
    prepare_training_data,
)
from dtrees.forest.task_context import acquire_task_context
from dtrees.forest.tile_exchange import share_tiles
from dtrees.forest.tree_assembler import TopTree, TreeAssembler
from dtrees.model import serialization
from dtrees.model.categories import reindex_branch_tables
from dtrees.model.ensemble import Ensemble
from dtrees.model.tree import Tree
from dtrees.training.checkpoint import (
    CHECKPOINT_VERSION,
    FitListener,
    ThrottledCheckpoint,
    compute_data_fingerprint,
)
from dtrees.training.context import TrainingContext
from dtrees.training.job import JobRunner
from dtrees.tree.binned_tree import BinnedTree
from dtrees.tree.nodes import TreeConverter
from dtrees.tree.partitioner import SplitTable
from dtrees_cluster.protocol import WorkerGroup
from dtrees_storage.paging.page_cache import BlockStore
from dtrees_storage.progress import format_count
from dtrees_storage.resources import resolve_budget
from dtrees_storage.temporary import ScratchDirectories

#: One tree has a subtree task per thread, because each task reads all rows. On a cluster it has at
#: least this many, because a task's subtrees pass through the scheduler together.
_MIN_CLUSTER_TASKS = 16

#: Up to this many rows, one thread grows a tree faster than a worker group.
MAX_SINGLE_THREAD_ROWS = 20_000
#: For load balancing, the rows are divided into at least this many subtrees, in total and for each
#: thread.
_MIN_SUBTREE_COUNT, _MIN_SUBTREES_PER_THREAD = 16, 4
#: Up to this `max_depth`, a single tree with complete histograms has no subtree tasks.
_MAX_SHALLOW_DEPTH = 8
#: The memory for a single tree's finished subtrees in the user's process. The rest is spilled.
_SUBTREE_CACHE_BYTES = 4_000_000
#: A task grows small trees with up to this many rows in total, if enough tasks remain to balance.
_MAX_ROWS_PER_TASK, _MIN_TASK_COUNT = 16_384, 16
#: A forest's memory usage is extrapolated from the first trees to finish, up to this count.
_SIZE_ESTIMATE_TREE_COUNT = 2


@dataclass(frozen=True)
class GrowTreesTask:
    """Grows one tree per sampler, and returns the trees by index."""

    spec_factory: TreeSpecFactory
    samplers: Sequence[BootstrapSampler]
    memory_plan: ForestMemoryPlan

    def run(self, context: TrainingContext) -> dict[int, Tree]:
        specs = self.spec_factory.create_specs(context.config.bin_mapper, self.samplers)
        with acquire_task_context(context) as task_context:
            grower = HybridGrower(task_context, self.memory_plan)
            return {spec.quantizer.sampler.tree_index: grower.grow_tree(spec) for spec in specs}


@dataclass(frozen=True)
class GrowSubtreesTask:
    """Grows the subtrees at `subtree_roots`, for a tree whose root has `total_weight`."""

    tree_task: GrowTreesTask
    split_table: SplitTable
    subtree_roots: Sequence[SubtreeRoot]
    total_weight: float

    def run(self, context: TrainingContext) -> list[Subtree]:
        task = self.tree_task
        (spec,) = task.spec_factory.create_specs(context.config.bin_mapper, task.samplers)
        with acquire_task_context(context) as task_context:
            grower = HybridGrower(task_context, task.memory_plan)
            roots = self.subtree_roots
            return list(grower.grow_subtrees(spec, self.split_table, roots, self.total_weight))


@dataclass(frozen=True)
class _ThreadCountStep:
    """Counts the threads that the memory budgets of the workers allow."""

    phase = "round"
    merge = staticmethod(operator.add)

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> int:
        return context.n_threads


def _distribute_subtrees(
    worker_group: WorkerGroup,
    tree_task: GrowTreesTask,
    top: BinnedTree,
    roots: list[SubtreeRoot],
    n_threads: int,
) -> dict[int, float]:
    """Grow the subtrees in tasks with about equal row counts, and send each to the listener.

    Return their net gains by node index.
    """
    n_tasks = min(len(roots), max(n_threads, worker_group.is_on_scheduler * _MIN_CLUSTER_TASKS))
    roots_by_task: list[list[SubtreeRoot]] = [[] for _ in range(n_tasks)]
    task_row_counts = np.zeros(n_tasks)
    for root in sorted(roots, key=lambda root: -root.n_rows):
        roots_by_task[task_row_counts.argmin()].append(root)
        task_row_counts[task_row_counts.argmin()] += root.n_rows
    split_table, total_weight, net_gains = top.to_split_table(), top.nodes["weight"][0], {}
    tasks = [
        GrowSubtreesTask(tree_task, split_table, task_roots, total_weight)
        for task_roots in roots_by_task
    ]
    share_tiles(worker_group)
    for subtrees in worker_group.map(tasks):
        while subtrees:
            subtree = subtrees.pop()
            net_gains[subtree.node_index] = subtree.net_gain
            worker_group.notify_listener(subtree)
    return net_gains


@dataclass(frozen=True)
class SingleTreeDriver:
    """Fits one tree, and returns the prepared data, its top levels and the impurity of its root.

    Reports phase names, then each Subtree.
    """

    config: TreeTrainingConfig
    seed: int

    def __call__(self, worker_group: WorkerGroup) -> tuple[PreparedData, TopTree, float]:
        tree_params = self.config.tree_params
        requires_level_wise = bool(tree_params.max_leaf_nodes) and not tree_params.is_leafwise
        histogram_row_threshold = 0 if requires_level_wise else MAX_SINGLE_THREAD_ROWS
        prepared = prepare_training_data(worker_group, self.config, histogram_row_threshold)
        moments = prepared.compute_target_moments(worker_group)
        factory = prepared.create_spec_factory(moments, prepared.compute_scales(moments))
        task = GrowTreesTask(factory, [BootstrapSampler(seed=self.seed)], prepared.memory_plan)
        worker_group.notify_listener("growing")
        if prepared.memory_plan.uses_histograms:
            top = _grow_data_parallel(worker_group, prepared, task)
        else:
            share_tiles(worker_group)
            (trees,) = worker_group.map([task])
            top = TopTree(trees[0], {}, prepared.classes is not None)
        return prepared, top, prepared.compute_root_impurity(moments)


def _grow_data_parallel(
    worker_group: WorkerGroup, prepared: PreparedData, task: GrowTreesTask
) -> TopTree:
    """Grow the top levels from all workers' histograms, then any remaining subtrees as tasks."""
    bin_mapper, plan = prepared.bin_mapper, prepared.memory_plan
    (spec,) = task.spec_factory.create_specs(bin_mapper, task.samplers)
    n_threads = worker_group.merge(_ThreadCountStep())
    n_subtrees = max(_MIN_SUBTREE_COUNT, _MIN_SUBTREES_PER_THREAD * n_threads)
    max_subtree_rows = min(plan.buffer_rows, math.ceil(prepared.n_rows / n_subtrees))
    if spec.split_params.max_depth <= _MAX_SHALLOW_DEPTH and not plan.batch_bins:
        max_subtree_rows = 0
    top, roots = LevelWiseGrower(worker_group, bin_mapper, plan).grow_tree(spec, max_subtree_rows)
    net_gains = _distribute_subtrees(worker_group, task, top, roots, n_threads) if roots else {}
    return finalize_top_levels(top, spec, net_gains, TreeConverter(bin_mapper))


def fit_tree(
    job_runner: JobRunner, config: TreeTrainingConfig, seed: int, set_phase: Callable[[str], None]
) -> tuple[PreparedData, Tree, float]:
    """Return the prepared data, a single tree and the impurity of its root."""
    # On a cluster, `scratch` names directories of the workers.
    scratch_paths = job_runner.scratch if job_runner.inputs.client is None else None
    with (
        ScratchDirectories(scratch_paths) as scratch,
        contextlib.closing(BlockStore(_SUBTREE_CACHE_BYTES, scratch)) as store,
    ):
        assembler = TreeAssembler(store, itertools.count())

        def handle_message(message: str | Subtree) -> None:
            if isinstance(message, Subtree):
                assembler.add_subtree(message.node_index, message.tree)
            else:
                set_phase(message)

        prepared, top, impurity = job_runner.run(SingleTreeDriver(config, seed), handle_message)
        if top.subtree_ids:
            release_unused_memory()
        return prepared, assembler.assemble_tree(top, prepared.bin_mapper.features), impurity


class ForestCheckpoint(ThrottledCheckpoint):
    """The finished trees of an incomplete forest, stored as a model file."""

    format_name = "dtrees-forest-checkpoint"

    def __init__(
        self,
        path: str | os.PathLike[str],
        storage_options: Mapping[str, Any] | None,
        parameters: str,
    ) -> None:
        super().__init__(path, storage_options)
        self._trees: dict[int, Tree] = {}
        self._stored_header = self._read_checkpoint()
        #: The format version, which determines the bins, bags and fingerprint. An existing
        #: checkpoint keeps its version.
        self.version: int = (
            self._stored_header["version"] if self._stored_header else CHECKPOINT_VERSION
        )
        self._header = {"format": self.format_name, "version": self.version}
        self._header["parameters"] = parameters
        if self._stored_header:
            self._validate_fingerprints(self._stored_header, parameters=parameters)

    def restore_trees(self, prepared: PreparedData, data_fingerprint: str) -> dict[int, Tree]:
        """Validate `data_fingerprint`, and return the stored trees by index."""
        self._header["data"] = data_fingerprint
        self._features = prepared.bin_mapper.features
        self._base_margin = np.zeros(prepared.n_outputs)
        if self._stored_header:
            self._validate_fingerprints(self._stored_header, data=data_fingerprint)
        else:
            self._write_checkpoint()  # Fail before training if the path is not writable.
        return dict(self._trees)

    def add_tree(self, tree_index: int, tree: Tree) -> None:
        self._trees[tree_index] = tree
        self._mark_modified()

    def _write_checkpoint(self) -> None:
        header = self._header | {"trees": list(self._trees)}
        trees = list(self._trees.values())
        ensemble = Ensemble(self._features, trees, self._base_margin, metadata=header)
        serialization.save_model(ensemble, self._path, self._storage_options)

    def _read_checkpoint(self) -> dict[str, Any] | None:
        try:
            ensemble = serialization.load_model(self._path, self._storage_options)
            header = ensemble.metadata
            self._validate_format(header)
            self._trees = dict(zip(header["trees"], ensemble.trees, strict=True))
        except FileNotFoundError:
            return None
        except (LookupError, TypeError, ValueError) as error:
            raise self.make_error(f"is corrupt or is not a checkpoint ({error})") from error
        return header


@dataclass(frozen=True)
class ForestParams:
    config: TreeTrainingConfig
    tree_indices: range
    seed: int
    bootstrap: bool
    #: A row count if int, or a fraction of the rows if float.
    max_samples: int | float
    #: The number of features sampled per tree, or None for all.
    features_per_tree: int | None
    uses_hard_voting: bool

    def convert_to_version_1(self) -> ForestParams:
        """Return parameters that reproduce the bins and unweighted bags of checkpoint version 1."""
        binning = replace(self.config.binning, checkpoint_version=1)
        config = replace(self.config, binning=binning, should_normalize_weights=False)
        return replace(self, config=config)


@dataclass(frozen=True)
class ForestPreparedMessage:
    """The message that the driver sends before it grows the first tree.

    The listener replies with the indices of the trees that it restored from a checkpoint.
    """

    prepared_data: PreparedData
    #: One sampler for each index in `ForestParams.tree_indices`.
    samplers: list[BootstrapSampler]
    #: The hash of the bins and rows, or None unless `ForestDriver.needs_fingerprint` is true.
    data_fingerprint: str | None


@dataclass(frozen=True)
class ForestDriver:
    """Grows a forest.

    Reports phase names, ForestPreparedMessage, then each (index, tree) in any order.
    """

    params: ForestParams
    needs_fingerprint: bool

    def __call__(self, worker_group: WorkerGroup) -> None:
        params = self.params
        prepared = prepare_training_data(worker_group, params.config, math.inf)
        # The fingerprint must hash the original weights, so it is computed before
        # `compute_target_moments` normalizes the weights in place.
        fingerprint, version = None, params.config.binning.checkpoint_version
        if self.needs_fingerprint:
            fingerprint = compute_data_fingerprint(worker_group, prepared.bin_mapper, version)
        moments = prepared.compute_target_moments(worker_group)
        base_sampler = create_bootstrap_sampler(
            worker_group, prepared, moments, params.max_samples, params.bootstrap
        )
        samplers = [
            replace(base_sampler, seed=params.seed, tree_index=index)
            for index in params.tree_indices
        ]
        if isinstance(base_sampler, WeightedBootstrapSampler):
            moment_bounds = prepared.compute_target_moments(worker_group, base_sampler.fraction)
            scales = prepared.compute_scales(moment_bounds, uses_sample_weight_scale=False)
        else:
            scales = prepared.compute_scales(moments)
        restored_indices = worker_group.notify_listener(
            ForestPreparedMessage(prepared, samplers, fingerprint), should_wait=True
        )
        samplers = [sampler for sampler in samplers if sampler.tree_index not in restored_indices]
        factory = prepared.create_spec_factory(
            moments, scales, params.features_per_tree, params.uses_hard_voting
        )
        batch_size = min(_MAX_ROWS_PER_TASK // prepared.n_rows, len(samplers) // _MIN_TASK_COUNT)
        batches = itertools.batched(samplers, max(1, batch_size), strict=False)
        tasks = (GrowTreesTask(factory, batch, prepared.memory_plan) for batch in batches)
        share_tiles(worker_group)
        for trees in worker_group.map(tasks):
            for indexed_tree in trees.items():
                worker_group.notify_listener(indexed_tree)


def fit_forest(
    job_runner: JobRunner,
    params: ForestParams,
    previous_model: Ensemble | None,
    checkpoint: ForestCheckpoint | None,
    verbose: bool | int | None,
) -> tuple[PreparedData, list[BootstrapSampler], Ensemble]:
    """Grow the trees `params.tree_indices`.

    Return the prepared data, the new trees' samplers, and an ensemble of the trees of
    `previous_model` followed by the new trees.
    """
    n_trees = len(params.tree_indices)
    listener = _ForestListener(n_trees, checkpoint, get_forest_memory_limit())
    with listener.track_progress(n_trees, "tree", verbose, checkpoint):
        job_runner.run(ForestDriver(params, checkpoint is not None), listener)
    prepared = listener.prepared_data
    features = prepared.bin_mapper.features
    trees = [listener.trees[index] for index in params.tree_indices]
    if previous_model:
        trees[:0] = reindex_branch_tables(previous_model.trees, previous_model.features, features)
    base_margin = np.zeros(prepared.n_outputs)
    ensemble = Ensemble(features, trees, base_margin, divisor=len(trees))
    return prepared, listener.samplers, ensemble


def get_forest_memory_limit() -> int:
    """Return the maximum size of a forest in bytes.

    The limit is half of the available memory, because predicting or saving copies the trees.
    """
    return resolve_budget(None)


@dataclass
class _ForestListener(FitListener):
    """Collects the trees in the client process.

    Raises ValueError if the extrapolated size of the forest exceeds `memory_limit` bytes.
    """

    n_trees: int
    checkpoint: ForestCheckpoint | None
    memory_limit: int
    prepared_data: PreparedData = field(init=False)
    samplers: list[BootstrapSampler] = field(init=False)
    trees: dict[int, Tree] = field(default_factory=dict)
    tree_sizes: list[int] = field(default_factory=list)

    def _handle_result(self, message: ForestPreparedMessage | tuple[int, Tree]) -> set[int] | None:
        if not isinstance(message, ForestPreparedMessage):
            self._add_tree(*message)
            return None
        prepared = self.prepared_data = message.prepared_data
        self.samplers = message.samplers
        if self.checkpoint and message.data_fingerprint:
            self.trees = self.checkpoint.restore_trees(prepared, message.data_fingerprint)
        self.progress.set_phase("growing")
        self.progress.advance(len(self.trees))
        self.progress.reset_rate()
        if self.checkpoint and self.trees:
            self.checkpoint.log_resume(format_count(len(self.trees), "tree"))
        return set(self.trees)

    def _add_tree(self, tree_index: int, tree: Tree) -> None:
        self.trees[tree_index] = tree
        if self.checkpoint:
            self.checkpoint.add_tree(tree_index, tree)
        self.progress.advance()
        if len(self.tree_sizes) < _SIZE_ESTIMATE_TREE_COUNT:
            self.tree_sizes.append(sum(np.asarray(array).nbytes for array in vars(tree).values()))
            self._validate_model_size(tree.n_leaves)

    def _validate_model_size(self, n_leaves: int) -> None:
        estimated_bytes = sum(self.tree_sizes) / _SIZE_ESTIMATE_TREE_COUNT * self.n_trees
        if estimated_bytes > self.memory_limit and len(self.trees) < self.n_trees:
            raise ValueError(
                f"{self.n_trees:,} trees of about {n_leaves:,} leaves require at least "
                f"{estimated_bytes / 1e6:,.0f}MB, but only {self.memory_limit / 1e6:,.0f}MB is "
                "available. Increase min_samples_leaf, or decrease max_depth, max_leaf_nodes, "
                "max_samples or n_estimators."
            )
