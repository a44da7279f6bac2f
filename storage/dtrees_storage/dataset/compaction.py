"""Choose the windows that a compaction merges, from the manifest alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from dtrees_storage.dataset.block_reader import DatasetBlock
from dtrees_storage.dataset.block_writer import Capacity
from dtrees_storage.dataset.manifest import MAX_WINDOW_SPAN, ColumnLayout

_MAX_MERGED_FILL = 0.5


class MergeGroup(NamedTuple):
    """Consecutive windows that become one window, with one block for each shard."""

    blocks: list[DatasetBlock]
    end_id: int  # The `first_id` of the next window.

    @property
    def first_id(self) -> int:
        return self.blocks[0].record.first_id

    @property
    def layout(self) -> ColumnLayout:
        layouts = (block.files.layout for block in self.blocks)
        return max(layouts, key=lambda layout: len(layout.names))

    @property
    def needs_bitmap(self) -> bool:
        n_rows = sum(block.n_stored_rows for block in self.blocks)
        return len(self.split_by_shard()) > 1 and self.end_id - self.first_id > n_rows

    def split_by_shard(self) -> list[list[DatasetBlock]]:
        blocks_by_shard = defaultdict(list)
        for block in self.blocks:
            blocks_by_shard[block.shard].append(block)
        return list(blocks_by_shard.values())


def group_small_windows(
    windows: Sequence[list[DatasetBlock]], next_id: int, capacity: Capacity
) -> Iterator[MergeGroup]:
    """Yield maximal runs of two or more windows that can merge, from left to right.

    A window with a shard that fills more than half a block is in no run. So an append does not
    cause a full block to be rewritten, and a second compaction finds nothing to merge.
    """
    end_ids = [*(window[0].record.first_id for window in windows[1:]), next_id]
    start = 0
    while start < len(windows):
        first_id, layout = windows[start][0].record.first_id, windows[start][0].files.layout
        stop, sizes = start, _ShardSizes()
        while stop < len(windows) and end_ids[stop] - first_id <= MAX_WINDOW_SPAN:
            window = windows[stop]
            window_layout = window[0].files.layout
            window_sizes = _ShardSizes().add_blocks(window)
            # Casting to a promoted type would change the digests.
            is_compatible = window_layout is layout or all(
                map(pa.DataType.equals, window_layout.types, layout.types, strict=False)
            )
            layout = max(layout, window_layout, key=lambda layout: len(layout.names))
            if (
                not is_compatible
                or window_sizes.compute_fill(window_layout, capacity) > _MAX_MERGED_FILL
                or sizes.add_blocks(window).compute_fill(layout, capacity) > 1
            ):
                break
            stop += 1
        if stop - start > 1:
            blocks = [block for window in windows[start:stop] for block in window]
            yield MergeGroup(blocks, end_ids[stop - 1])
        start = max(stop, start + 1)


class _ShardSizes:
    """The number of rows and of text bytes in each shard of some blocks."""

    def __init__(self) -> None:
        self._sizes: dict[int, tuple[int, int]] = {}

    def add_blocks(self, blocks: Sequence[DatasetBlock]) -> _ShardSizes:
        for block in blocks:
            n_rows, text_bytes = self._sizes.get(block.shard, (0, 0))
            record = block.record
            self._sizes[block.shard] = n_rows + record.n_rows, text_bytes + record.text_bytes
        return self

    def compute_fill(self, layout: ColumnLayout, capacity: Capacity) -> float:
        """Return the fraction of a block that the largest shard would fill."""
        return max(
            max(
                n_rows / capacity.n_rows,
                (n_rows * layout.row_bytes + text_bytes) / capacity.n_bytes,
            )
            for n_rows, text_bytes in self._sizes.values()
        )
