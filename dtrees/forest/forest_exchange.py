"""The delivery of a fitted forest to the steps that score the training rows with it.

The scheduler sends each tree to one worker, and the other workers fetch it from there.
"""

import itertools
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from dtrees.model.ensemble import Ensemble
from dtrees.model.tree import Tree
from dtrees.training.context import TrainingContext
from dtrees_cluster.protocol import WorkerGroup

#: The trees are divided into at most this many slices. Every worker sends a request for each.
_MAX_SLICES = 32


class ForestStep[Result](Protocol):
    """Like `Step`, but `run` also receives the forest."""

    def run(
        self, context: TrainingContext, block_indices: Sequence[int], forest: Ensemble
    ) -> Result: ...

    def merge(self, first: Result, second: Result, /) -> Result: ...


def merge_with_forest[Result](
    worker_group: WorkerGroup, step: ForestStep[Result], forest: Ensemble
) -> Result:
    """Like `worker_group.merge(step)`."""
    if worker_group.is_on_scheduler:
        slices = itertools.batched(forest.trees, -(-len(forest.trees) // _MAX_SLICES), strict=False)
        addresses = dict(worker_group.map(itertools.starmap(_StoreTreesTask, enumerate(slices))))
        result = worker_group.merge(_FetchingStep(step, replace(forest, trees=()), addresses))
        if result is not None:
            return result
    # The step carries all trees if it runs locally, or if a worker was lost with its slices.
    result = worker_group.merge(_FetchingStep(step, forest, {}))
    assert result is not None
    return result


@dataclass(frozen=True)
class _TreeRequest:
    """The `PeerRequest` for a slice of the trees, and its key in `shared_values`."""

    slice_index: int

    def export(self, context: TrainingContext) -> Sequence[Tree] | None:
        return context.shared_values.get(self)


@dataclass(frozen=True)
class _StoreTreesTask:
    """Stores a slice of the trees on any worker, and returns its index and the worker's address."""

    slice_index: int
    trees: Sequence[Tree]

    def run(self, context: TrainingContext) -> tuple[int, str]:
        context.shared_values[_TreeRequest(self.slice_index)] = self.trees
        return self.slice_index, context.resources.address


@dataclass(frozen=True)
class _FetchingStep[Result]:
    """Appends the slices to `forest`, and runs `step`. The result is None if a slice is lost."""

    step: ForestStep[Result]
    forest: Ensemble
    addresses_by_slice: Mapping[int, str]
    phase = "evaluation"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> Result | None:
        slices, locations = {}, list(self.addresses_by_slice.items())
        random.SystemRandom().shuffle(locations)  # Otherwise all workers would ask the same one.
        for index, address in locations:
            request = _TreeRequest(index)
            trees = request.export(context) or context.resources.fetch_from_worker(address, request)
            if trees is None:
                return None
            slices[index] = trees
        fetched_trees = [tree for index in sorted(slices) for tree in slices[index]]
        forest = replace(self.forest, trees=[*self.forest.trees, *fetched_trees])
        return self.step.run(context, block_indices, forest)

    def merge(self, first: Result | None, second: Result | None) -> Result | None:
        return None if first is None or second is None else self.step.merge(first, second)
