"""The marginal histograms of the columns that share a byte field, and the totals of a histogram."""

from typing import NamedTuple

import numpy as np

from dtrees.binning.bin_layout import BYTE_CODES, BinLayout
from dtrees.tree.column_batches import ColumnBatch
from dtrees_storage.jit import inline


class FeatureBundles(NamedTuple):
    """The columns that share a byte field as the digits of one mixed-radix code."""

    #: The bundled columns, sorted by field, then from the most to the least significant digit.
    columns: np.ndarray
    #: Per column, the index of its first bin in `unbundled_bins`, or 0 if it is not bundled.
    bin_offsets: np.ndarray
    #: The bin count of `GradientSplitWorkspace.unbundled_bins`. The first `BYTE_CODES` bins are
    #: temporary storage for `unbundle_histogram`.
    n_bins: int

    @classmethod
    def from_layout(cls, layout: BinLayout) -> FeatureBundles:
        locations = layout.columns
        columns = np.flatnonzero(locations["n_codes"] != locations["radix"])
        divisors, fields = locations["divisor"][columns], locations["byte"][columns]
        columns = columns[np.lexsort((-divisors.astype(int), fields))]
        cumulative_bin_counts = np.cumsum([BYTE_CODES, *locations["radix"][columns].tolist()])
        bin_offsets = np.zeros(len(locations), np.int64)
        bin_offsets[columns] = cumulative_bin_counts[:-1]
        return cls(columns, bin_offsets, int(cumulative_bin_counts[-1]))


@inline
def sum_histogram(histogram: np.ndarray, node_sums: np.ndarray) -> None:
    """Sum the first `BYTE_CODES` bins, which count every row exactly once, into `node_sums`."""
    for channel in range(len(node_sums)):
        node_sums[channel] = sum_channel(
            histogram[: BYTE_CODES * len(node_sums)], channel, len(node_sums)
        )


@inline
def unbundle_histogram(
    histogram: np.ndarray,
    locations: np.ndarray,
    bundles: FeatureBundles,
    batch: ColumnBatch,
    n_channels: int,
    unbundled_bins: np.ndarray,
) -> None:
    """Write the marginal histogram of each bundled column of `batch` to `unbundled_bins`.

    Each iteration computes the marginal histogram of a field's most significant remaining digit. It
    then writes the joint histogram of the less significant digits to the start of `unbundled_bins`,
    where the next iteration reads it.
    """
    for column in bundles.columns:
        location = locations[column]
        if not batch.start <= location.start < batch.stop:
            continue
        field_bins = histogram[(location.start - batch.offset) * n_channels :]
        is_most_significant = location.divisor * location.radix == location.n_codes
        slice_size = location.divisor * n_channels
        joint_bins = field_bins if is_most_significant else unbundled_bins
        bins = unbundled_bins[bundles.bin_offsets[column] * n_channels :]
        for bin_index in range(location.radix):
            joint_slice = joint_bins[bin_index * slice_size : (bin_index + 1) * slice_size]
            for channel in range(n_channels):
                bins[bin_index * n_channels + channel] = sum_channel(
                    joint_slice, channel, n_channels
                )
            for index in range(slice_size):
                unbundled_bins[index] = joint_slice[index] + (
                    unbundled_bins[index] if bin_index else 0
                )


@inline
def sum_channel(bins: np.ndarray, channel: int, n_channels: int) -> int:
    """Sum one channel over all bins. `n_channels` must be a power of two."""
    channel_sum = 0
    for index in range(len(bins)):
        channel_sum += bins[index] if index & (n_channels - 1) == channel else 0
    return channel_sum
