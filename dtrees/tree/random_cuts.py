"""Random split thresholds, as in extremely randomized trees (Geurts, Ernst and Wehenkel, 2006).

Each column offers one random cut instead of its best cut. The cuts of successive trees then differ,
so their sum is a smoother function, which fits less of the noise in a small table.
"""

import numpy as np

from dtrees.numerics.random import mix_bits
from dtrees.numerics.simd import LANES, fill_vector, load_vector, store_vector
from dtrees_storage.jit import inline

#: Keeps the hashes of columns apart from the path hashes of the node's children.
_COLUMN_SALT = np.uint64(0x9E3779B97F4A7C15)


@inline
def draw_cut(path_hash: np.uint64, column: int, n_cuts: int) -> int:
    """Return a uniformly distributed integer in [0, n_cuts), or 0 if `n_cuts` is 0."""
    random_bits = mix_bits(path_hash + _COLUMN_SALT * np.uint64(column + 1))
    return int(np.int64(random_bits >> np.uint64(32)) * n_cuts >> 32)


@inline
def merge_at_random_cut(
    bins: np.ndarray,
    location: np.void,
    column: int,
    path_hash: np.uint64,
    node_sums: np.ndarray,
    merged_bins: np.ndarray,
) -> int:
    """Draw a cut between the first and the last non-empty bin of an ordered column, and return it.

    `merged_bins` receives three bins: the sums up to the cut, those after it, and the missing bin.
    It needs `LANES` elements of padding. `node_sums` is one bin, whose length must divide `LANES`.
    """
    bin_size, n_bins = len(node_sums), np.int64(location["n_bins"])
    first_index, last_index = 0, n_bins * bin_size - 1
    while first_index < last_index and not bins[np.uint64(first_index)]:
        first_index += 1
    while first_index < last_index and not bins[np.uint64(last_index)]:
        last_index -= 1
    first_bin, last_bin = first_index // bin_size, last_index // bin_size
    cut = first_bin + draw_cut(path_hash, column, last_bin - first_bin)
    left_bins = bins[first_bin * bin_size : (cut + 1) * bin_size]
    vector_end, vector_sum = len(left_bins) // LANES * LANES, fill_vector(0)
    for start in range(0, vector_end, LANES):
        vector_sum = vector_sum + load_vector(left_bins, start)
    lane_sums = merged_bins[3 * bin_size :]
    store_vector(lane_sums, 0, vector_sum)
    for index in range(vector_end, len(left_bins)):
        lane_sums[index - vector_end] += left_bins[index]
    for channel in range(bin_size):
        left_sum = 0
        for lane in range(channel, LANES, bin_size):
            left_sum += lane_sums[lane]
        missing_sum = bins[n_bins * bin_size + channel] if location["radix"] > n_bins else 0
        merged_bins[channel] = left_sum
        merged_bins[bin_size + channel] = node_sums[channel] - left_sum - missing_sum
        merged_bins[2 * bin_size + channel] = missing_sum
    return cut
