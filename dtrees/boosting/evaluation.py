"""The step that computes the metrics of the evaluation sets after each round."""

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from dtrees.boosting.margins import ROW_ARRAY_NAMES, open_updated_tile
from dtrees.metrics.base import PredictionBatch
from dtrees.metrics.registry import MetricSet, Summaries
from dtrees.training.context import TrainingContext
from dtrees.training.tiles import Tile
from dtrees.training.workspace import Workspace
from dtrees.tree.histogram import TileArrays
from dtrees.tree.partitioner import SplitTable

_SUMMARIZED_ARRAYS = {"targets", "margins", "weights"}

type _TableSummaries = dict[int, Summaries]


@dataclass(frozen=True)
class EvaluationStep:
    """Summarizes the metrics by table index. Evaluation set `i` is table `i + 1`."""

    metric_set: MetricSet
    link: str
    n_outputs: int
    n_eval_sets: int
    phase = "evaluation"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> _TableSummaries:
        root_table = SplitTable.from_roots(self.n_outputs // context.config.leaf_width)

        tiles = context.get_tiles(block_indices, is_training=False)
        groups: dict[int, Sequence[Tile]] = {}  # By the key of the first tile.

        def update_margins(tile: Tile, workspace: Workspace) -> None:
            with open_updated_tile(context, tile, root_table):
                pass

        def summarize_group(first_tile: Tile) -> _TableSummaries:
            with open_updated_tile(context, first_tile, root_table) as arrays:
                if len(group := groups[first_tile.key]) > 1:
                    arrays = _concatenate_tiles(group, [*arrays.keys() & _SUMMARIZED_ARRAYS])
                weights, queries = arrays.get("weights"), arrays.get("queries")
                targets, margins = arrays["targets"], arrays["margins"]
                batch = PredictionBatch(targets, margins, self.link, weights, queries)
                return {first_tile.table_index: self.metric_set.summarize(batch)}

        for table_index in range(1, self.n_eval_sets + 1):
            table_tiles = [tile for tile in tiles if tile.table_index == table_index]
            group_size = 1
            if len(table_tiles) > 1 and not context.store.is_paging:
                context.process_tiles(table_tiles, ROW_ARRAY_NAMES, update_margins)
                group_size = _choose_group_size(table_tiles, context)
            for group in itertools.batched(table_tiles, group_size, strict=False):
                groups[group[0].key] = group
        first_tiles = [group[0] for group in groups.values()]
        return context.reduce_tiles(first_tiles, ROW_ARRAY_NAMES, summarize_group, self.merge, {})

    def merge(self, first: _TableSummaries, second: _TableSummaries) -> _TableSummaries:
        merged = {key: MetricSet.merge(first[key], second[key]) for key in first.keys() & second}
        return first | second | merged

    def finalize(self, summaries: _TableSummaries) -> dict[str, dict[str, float]]:
        indices = range(self.n_eval_sets)
        if empty_indices := [index for index in indices if index + 1 not in summaries]:
            raise ValueError(
                f"Evaluation set {empty_indices[0]} has no rows. Remove it from eval_set."
            )
        return {
            f"validation_{index}": self.metric_set.finalize(summaries[index + 1])
            for index in indices
        }


def _choose_group_size(tiles: Sequence[Tile], context: TrainingContext) -> int:
    """Return the number of tiles to summarize at once.

    A holdout has one small tile per block, whose summary would take mostly Python time. A group and
    its copy need no more memory than a full tile. Query codes are valid only within a tile.
    """
    if context.config.is_grouped:
        return 1
    max_size = context.config.tile_rows // (2 * max([tile.n_rows for tile in tiles]))
    return max(1, min(max_size, len(tiles) // context.n_threads))


def _concatenate_tiles(tiles: Sequence[Tile], names: Sequence[str]) -> TileArrays:
    with ExitStack() as stack:
        parts = [stack.enter_context(tile.store.open(tile.key, names)) for tile in tiles]
        return {name: np.concatenate([part[name] for part in parts], axis=-1) for name in names}
