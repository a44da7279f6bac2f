"""Histograms of selected columns, with a different selection for each node.

A node that samples few features needs only their histograms. A node whose complete histogram
exceeds the budget is searched in several batches of columns.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dtrees.binning.bin_layout import BinLayout, BinnedRows
from dtrees.forest.row_buckets import SampleGrouper
from dtrees.forest.target_quantization import TargetQuantizer
from dtrees.numerics.intrinsics import add_channels, prevent_vectorization
from dtrees.training.context import TrainingContext
from dtrees.training.tiles import Tile
from dtrees.tree.criteria import CHANNELS_PER_VECTOR
from dtrees.tree.node_histogram import add_sample, get_sample_row, load_sample_channels
from dtrees.tree.partitioner import UNSPLIT, SplitTable
from dtrees_storage.jit import inline, kernel

#: A selected column. `target` is its first bin in the node's histogram. `mask` selects its code
#: from the little-endian uint16 at `byte`. The other fields are copied from BIN_LOCATION.
_FIELD = np.dtype([(name, np.uint32) for name in ("byte", "start", "n_codes", "mask", "target")])
#: The histograms of this many fields fit the L2 cache.
_FIELDS_PER_PASS = 32


def compute_field_starts(layout: BinLayout, columns: np.ndarray) -> np.ndarray:
    """Return the first bin of each of `columns` in a node's histogram, and then its bin count.

    Bin 0 holds the node's sums. An UNSPLIT column has no bins.
    """
    sizes = np.zeros(len(columns) + 1, np.int64)
    is_column = columns != UNSPLIT
    sizes[1:][is_column] = layout.columns["n_codes"][columns[is_column]]
    return 1 + np.cumsum(sizes)


@dataclass(frozen=True)
class ColumnHistogramStep:
    """The pass that builds the concatenated histograms of the nodes of `columns_by_node`."""

    quantizer: TargetQuantizer
    split_table: SplitTable
    columns_by_node: Mapping[int, np.ndarray]
    phase = "round"

    def run(self, context: TrainingContext, block_indices: Sequence[int]) -> np.ndarray:
        layout, n_channels = context.config.bin_mapper.layout, self.quantizer.n_channels
        grouper = SampleGrouper(self.quantizer, self.split_table, list(self.columns_by_node))
        node_fields, offsets = [], [0]
        for columns in self.columns_by_node.values():
            field_starts = compute_field_starts(layout, columns)
            node_fields.append(_describe_fields(layout, columns, field_starts))
            offsets.append(offsets[-1] + int(field_starts[-1]) * n_channels)
        sums_by_thread: dict[int, np.ndarray] = {}

        def process_tile(tile: Tile, thread_index: int) -> None:
            workspace = context.workspaces[thread_index]
            if thread_index not in sums_by_thread:
                sums_by_thread[thread_index] = workspace.get_array(
                    "histograms", (offsets[-1],), np.int64
                )
                sums_by_thread[thread_index].fill(0)
            with grouper.open_groups(context, tile, workspace) as (binned, groups):
                for index, samples in groups.items():
                    histogram = sums_by_thread[thread_index][offsets[index] : offsets[index + 1]]
                    _accumulate_samples(
                        binned,
                        layout.record_bytes,
                        samples,
                        *node_fields[index],
                        n_channels,
                        histogram,
                    )

        tiles = context.get_tiles(block_indices)
        context.for_each_tile(tiles, self.quantizer.prefetched_arrays, process_tile)
        sums, *other_sums = list(sums_by_thread.values()) or [np.zeros(offsets[-1], np.int64)]
        for thread_sums in other_sums:
            sums += thread_sums
        return sums


def _describe_fields(
    layout: BinLayout, columns: np.ndarray, field_starts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `_FIELD` records of the dense and of the sparse `columns`, in storage order."""
    indices = np.flatnonzero(columns != UNSPLIT)
    locations, fields = layout.columns.take(columns[indices]), np.empty(len(indices), _FIELD)
    for name in ("byte", "start", "n_codes"):
        fields[name] = locations[name]
    fields["mask"], fields["target"] = (1 << 8 * locations["width"]) - 1, field_starts[indices]
    fields = fields.take(np.argsort(fields["start"]))
    return fields[fields["mask"] != 0], fields[fields["mask"] == 0]


@kernel
def _accumulate_samples(
    binned: BinnedRows,
    record_bytes: int,
    samples: np.ndarray,
    dense_fields: np.ndarray,
    sparse_fields: np.ndarray,
    n_channels: int,
    histogram: np.ndarray,
) -> None:
    """Add one node's `samples` to its (n_bins * n_channels,) `histogram`."""
    for index in range(len(samples)):
        add_sample(histogram, np.uint64(0), samples, index)
        if len(sparse_fields):
            _add_sparse_bins(binned, samples, index, sparse_fields, n_channels, histogram)
    for first_field in range(0, len(dense_fields), _FIELDS_PER_PASS):
        fields = dense_fields[first_field : first_field + _FIELDS_PER_PASS]
        for index in range(len(samples)):
            record = binned.records[get_sample_row(samples, index) * np.uint64(record_bytes) :]
            if n_channels == CHANNELS_PER_VECTOR:
                channels = load_sample_channels(samples, index)
                for field in fields:
                    add_channels(histogram, _read_target_bin(record, field), channels)
            else:
                for field in fields:
                    prevent_vectorization()
                    offset = _read_target_bin(record, field) * np.uint64(n_channels)
                    add_sample(histogram, offset, samples, index)


@inline
def _read_target_bin(record: np.ndarray, field: np.void) -> np.uint64:
    byte = np.uint64(field["byte"])
    code = np.uint64(record[byte]) | np.uint64(record[byte + np.uint64(1)]) << np.uint64(8)
    return np.uint64(field["target"]) + (code & np.uint64(field["mask"]))


@inline
def _add_sparse_bins(
    binned: BinnedRows,
    samples: np.ndarray,
    index: int,
    fields: np.ndarray,
    n_channels: int,
    histogram: np.ndarray,
) -> None:
    """Find each stored bin of `samples[index]` in `fields` by binary search, and add the sample."""
    row = np.int64(get_sample_row(samples, index))
    for stored_bin in binned.sparse_bins[binned.sparse_indptr[row] : binned.sparse_indptr[row + 1]]:
        low, size = np.uint64(0), np.uint64(len(fields))
        while size > 1:
            half = size >> np.uint64(1)
            low += half * np.uint64(fields[low + half].start <= stored_bin)
            size -= half
        code = np.int64(stored_bin) - np.int64(fields[low].start)
        if 0 <= code < fields[low].n_codes:
            offset = np.uint64((code + fields[low].target) * n_channels)
            add_sample(histogram, offset, samples, index)
