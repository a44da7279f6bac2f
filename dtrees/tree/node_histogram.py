"""Per-column histograms of a single node, and the in-memory rows that they are built from.

`samples` is an int64 array of shape (n_samples, sample_width). Column 0 holds the row index in its
low 32 bits and, for a classifier, the channel index of the row's class in its high 32 bits. Column
`WEIGHT` holds the weight. For a regressor, the columns from `SUMS` on hold each weighted target,
followed by the weighted sum of the squared targets.

`bins` holds the histogram of one column, and is all zeros between uses. Only its non-empty bins are
read and cleared, which is faster for nodes with few samples.
"""

import numpy as np

from dtrees.binning.bin_layout import BYTE_CODES, RECORD_PADDING, BinLayout, BinnedRows
from dtrees.numerics.intrinsics import add_channels, load_channels, prefetch, prevent_vectorization
from dtrees.numerics.simd import WORD_BITS, compare_bins_greater, count_trailing_zeros
from dtrees.training.workspace import Workspace
from dtrees.tree.criteria import (
    CHANNELS_PER_VECTOR,
    COUNT,
    FIELDS_PER_PASS,
    SUMS,
    WEIGHT,
    ImpuritySplitParams,
)
from dtrees.tree.partitioner import UNSPLIT, BinLocation, make_bin_decoder, read_bin
from dtrees.tree.sparse_index import (
    SparseIndex,
    find_entry_sample,
    get_entries,
    get_first_sample_index,
)
from dtrees_storage.jit import frequent_kernel, inline

_PREFETCH_DISTANCE_SAMPLES = np.uint64(24)
_MIN_SAMPLES_FOR_SINGLE_PASS = 200
_CACHE_LINE_BYTES = 64
_ONE = np.uint64(1)


@inline
def get_sample_row(samples: np.ndarray, index: int) -> np.uint64:
    return np.uint64(np.uint32(samples[index, 0]))


@inline
def add_sample(sums: np.ndarray, offset: np.uint64, samples: np.ndarray, index: int) -> None:
    """Add the channels of `samples[index]` to `sums`, starting at `offset`."""
    class_channel, weight = np.uint64(samples[index, 0] >> 32), samples[index, WEIGHT]
    sums[offset] += 1
    sums[offset + np.uint64(WEIGHT)] += weight
    if samples.shape[1] == SUMS:
        sums[offset + class_channel] += weight
    elif samples.shape[1] == SUMS + 2:
        sums[offset + np.uint64(SUMS)] += samples[index, SUMS]
        sums[offset + np.uint64(SUMS + 1)] += samples[index, SUMS + 1]
    else:
        for channel in range(np.uint64(SUMS), np.uint64(samples.shape[1])):
            prevent_vectorization()
            sums[offset + channel] += samples[index, channel]


@inline
def accumulate_column(
    binned: BinnedRows,
    samples: np.ndarray,
    location: BinLocation,
    params: ImpuritySplitParams,
    bins: np.ndarray,
    occupied_bins: np.ndarray,
    bin_flags: np.ndarray,
) -> np.int64:
    """Add `samples` to `bins` (radix * n_channels,), and return the number of non-empty bins.

    The indices of the non-empty bins are written to `occupied_bins` in ascending order. `bin_flags`
    has one byte per bin, and is all zeros before and after the call.
    """
    decoder, n_samples = make_bin_decoder(location, params.record_bytes), np.uint64(len(samples))
    if decoder.is_unbundled_byte and params.n_channels == CHANNELS_PER_VECTOR:
        for index in range(n_samples):
            record_offset = get_sample_row(samples, index) * decoder.record_bytes
            bin_index = np.uint64(binned.records[record_offset + decoder.byte])
            add_channels(bins, bin_index, load_sample_channels(samples, index))
            bin_flags[bin_index] = 1
    else:
        for index in range(n_samples):
            _prefetch_record(binned, samples, index, decoder.record_bytes, decoder.byte)
            bin_index = read_bin(binned, get_sample_row(samples, index), decoder, location)
            add_sample(bins, bin_index * np.uint64(params.n_channels), samples, index)
            bin_flags[bin_index] = 1
    return _list_flagged_bins(bin_flags, location, occupied_bins)


@inline
def accumulate_entries(
    sparse_index: SparseIndex,
    samples: np.ndarray,
    node_sums: np.ndarray,
    column: int,
    params: ImpuritySplitParams,
    bins: np.ndarray,
    occupied_bins: np.ndarray,
    bin_flags: np.ndarray,
) -> np.int64:
    """Like `accumulate_column`, but read only the stored bins of a sparse column."""
    location, n_channels = params.bin_locations[column], np.uint64(params.n_channels)
    first_sample, n_stored = get_first_sample_index(sparse_index, samples), 0
    for entry in get_entries(sparse_index, column):
        index = find_entry_sample(sparse_index, entry, first_sample)
        if index < np.uint64(len(samples)):
            bin_index = np.uint64(sparse_index.bins[entry] - location.start)
            add_sample(bins, bin_index * n_channels, samples, index)
            bin_flags[bin_index] = 1
            n_stored += 1
    bin_flags[location.default] = n_stored < len(samples)
    n_occupied = _list_flagged_bins(bin_flags, location, occupied_bins)
    for channel in range(n_channels):
        default_sum = node_sums[channel]
        if default_sum or not params.is_classifier:
            for bin_index in occupied_bins[:n_occupied]:
                prevent_vectorization()
                default_sum -= bins[bin_index * n_channels + channel]
            bins[location.default * n_channels + channel] = default_sum
    return n_occupied


@inline
def _list_flagged_bins(
    bin_flags: np.ndarray, location: BinLocation, occupied_bins: np.ndarray
) -> np.int64:
    """Write the indices of the set `bin_flags` to `occupied_bins`, clear them, and count them."""
    n_occupied = np.uint64(0)
    for word_index in range((location["radix"] + WORD_BITS - 1) // WORD_BITS):
        occupied_mask = compare_bins_greater(bin_flags, word_index, 1, 0)
        while occupied_mask:
            bin_index = np.uint64(word_index * WORD_BITS) + count_trailing_zeros(occupied_mask)
            occupied_bins[n_occupied], bin_flags[bin_index] = bin_index, 0
            n_occupied += _ONE
            occupied_mask &= occupied_mask - _ONE
    return np.int64(n_occupied)


@inline
def should_use_single_pass(n_samples: int, params: ImpuritySplitParams) -> bool:
    """Return whether to use `accumulate_fields` instead of one pass per column."""
    return n_samples >= _MIN_SAMPLES_FOR_SINGLE_PASS and params.n_channels == CHANNELS_PER_VECTOR


@inline
def accumulate_fields(
    binned: BinnedRows,
    samples: np.ndarray,
    columns: np.ndarray,
    params: ImpuritySplitParams,
    field_offsets: np.ndarray,
    histogram: np.ndarray,
) -> None:
    """Write one histogram of `BYTE_CODES` bins per element of `columns` to `histogram`.

    Each histogram is indexed by the first byte of the column's field. A large node's rows do not
    fit the CPU cache, so all `columns` are summed in one pass over the rows.
    """
    for field_index, column in enumerate(columns):
        field_offsets[field_index] = 0 if column == UNSPLIT else params.bin_locations[column].byte
    for offset in range(len(columns) * BYTE_CODES * CHANNELS_PER_VECTOR):
        histogram[offset] = 0
    record_bytes = np.uint64(params.record_bytes)
    for index in range(np.uint64(len(samples))):
        if record_bytes > _CACHE_LINE_BYTES:
            for field_index in range(len(columns)):
                _prefetch_record(binned, samples, index, record_bytes, field_offsets[field_index])
        else:
            _prefetch_record(binned, samples, index, record_bytes, field_offsets[0])
            _prefetch_record(binned, samples, index, record_bytes, record_bytes - _ONE)
        record_offset = get_sample_row(samples, index) * record_bytes
        channels = load_sample_channels(samples, index)
        for field_index in range(FIELDS_PER_PASS):
            if field_index < len(columns):
                code = np.uint64(binned.records[record_offset + field_offsets[field_index]])
                add_channels(histogram, np.uint64(field_index * BYTE_CODES) + code, channels)


@inline
def load_sample_channels(samples: np.ndarray, index: np.uint64) -> tuple[np.int64, ...]:
    """Return a sample's four channels. Requires two classes or one target."""
    weight = samples[index, WEIGHT]
    if samples.shape[1] == SUMS:
        # The class channel is SUMS + class index and SUMS is even, so its lowest bit is the class.
        class_1_weight = weight & -(samples[index, 0] >> 32 & 1)
        return np.int64(1), weight, weight - class_1_weight, class_1_weight
    return np.int64(1), weight, samples[index, SUMS], samples[index, SUMS + 1]


@inline
def _prefetch_record(
    binned: BinnedRows,
    samples: np.ndarray,
    index: np.uint64,
    record_bytes: np.uint64,
    byte_offset: np.uint64,
) -> None:
    prefetch_index = min(index + _PREFETCH_DISTANCE_SAMPLES, np.uint64(len(samples) - 1))
    prefetch(binned.records, get_sample_row(samples, prefetch_index) * record_bytes + byte_offset)


@inline
def extract_column_bins(
    histogram: np.ndarray,
    field_start: int,
    node_sums: np.ndarray,
    location: BinLocation,
    bins: np.ndarray,
    occupied_bins: np.ndarray,
) -> np.int64:
    """Copy one column's bins from `histogram` to `bins`, and return the number of non-empty bins.

    The column's field starts at bin `field_start` of `histogram`. The indices of the non-empty bins
    are written to `occupied_bins` in ascending order.
    """
    n_channels, default_bin_offset = len(node_sums), location["default"] * len(node_sums)
    is_sparse, is_bundled = location["width"] == 0, location["n_codes"] != location["radix"]
    n_occupied = np.uint64(0)
    if n_channels == CHANNELS_PER_VECTOR and not (is_sparse or is_bundled):
        for bin_index in range(np.uint64(location.radix)):
            channels = load_channels(histogram, np.uint64(field_start) + bin_index, (0, 0, 0, 0))
            add_channels(bins, bin_index, channels)
            occupied_bins[n_occupied] = bin_index
            n_occupied += np.uint64(channels[COUNT] != 0)
        return np.int64(n_occupied)
    if is_sparse:
        for channel in range(n_channels):
            prevent_vectorization()
            bins[default_bin_offset + channel] = node_sums[channel]
    for code in range(location["n_codes"]):
        source_offset = np.uint64((field_start + code) * n_channels)
        if histogram[source_offset]:
            bin_index = code // location["divisor"] % location["radix"] if is_bundled else code
            for channel in range(np.uint64(n_channels)):
                prevent_vectorization()
                bins[np.uint64(bin_index * n_channels) + channel] += histogram[
                    source_offset + channel
                ]
                if is_sparse:
                    bins[np.uint64(default_bin_offset) + channel] -= histogram[
                        source_offset + channel
                    ]
    for bin_index in range(location["radix"]):
        occupied_bins[n_occupied] = bin_index
        n_occupied += np.uint64(bins[np.uint64(bin_index * n_channels)] != 0)
    return np.int64(n_occupied)


@inline
def clear_bins(
    bins: np.ndarray,
    occupied_bins: np.ndarray,
    active_channels: np.ndarray,
    params: ImpuritySplitParams,
) -> None:
    """Zero the channels of `occupied_bins` that can be nonzero."""
    n_channels = np.uint64(params.n_channels)
    for bin_index in occupied_bins:
        prevent_vectorization()
        for channel in range(np.uint64(CHANNELS_PER_VECTOR)):
            bins[bin_index * n_channels + channel] = 0
    if n_channels > CHANNELS_PER_VECTOR:
        squares_channel = np.uint64(0 if params.is_classifier else SUMS + params.n_outputs)
        for bin_index in occupied_bins:
            bins[bin_index * n_channels + squares_channel] = 0
            for channel in active_channels:
                prevent_vectorization()
                bins[bin_index * n_channels + channel] = 0


class RowBuffer:
    """Up to `capacity` contiguous binned rows and their samples.

    Instances that share a `Workspace` share memory, so only one of them may be in use at a time.
    """

    def __init__(
        self, layout: BinLayout, capacity: int, sample_width: int, workspace: Workspace
    ) -> None:
        self.capacity, self.n_rows = capacity, 0
        self._record_bytes, self._has_sparse = layout.record_bytes, layout.has_sparse
        n_bytes = capacity * layout.record_bytes + RECORD_PADDING
        self._records = workspace.get_array("RowBuffer records", (n_bytes,), np.uint8)
        self._samples = workspace.get_array("RowBuffer samples", (capacity, sample_width), np.int64)
        self._sparse_indptr = np.zeros((capacity + 1) * layout.has_sparse, np.uint32)
        self._sparse_bins = np.empty(0, np.uint32)

    @property
    def samples(self) -> np.ndarray:
        return self._samples[: self.n_rows]

    @property
    def binned(self) -> BinnedRows:
        indptr = self._sparse_indptr[: self.n_rows + 1]
        records = self._records[: self.n_rows * self._record_bytes + RECORD_PADDING]
        return BinnedRows(records, indptr, self._sparse_bins[: indptr[-1] if len(indptr) else 0])

    def append_rows(self, binned: BinnedRows, samples: np.ndarray) -> None:
        """Append `samples`, and the rows of `binned` that they refer to."""
        assert self.n_rows + len(samples) <= self.capacity
        if self._has_sparse:
            self._reserve_sparse_bins(binned, samples)
        target = BinnedRows(self._records, self._sparse_indptr, self._sparse_bins)
        _copy_rows(binned, samples, self._record_bytes, target, self._samples, self.n_rows)
        self.n_rows += len(samples)

    def _reserve_sparse_bins(self, binned: BinnedRows, samples: np.ndarray) -> None:
        rows, indptr = samples[:, 0].astype(np.uint32), binned.sparse_indptr
        n_new_bins = int((indptr[rows + 1] - indptr[rows]).sum())
        required_size = int(self._sparse_indptr[self.n_rows]) + n_new_bins
        if required_size > len(self._sparse_bins):
            self._sparse_bins = np.pad(
                self._sparse_bins, (0, required_size * 3 // 2 - len(self._sparse_bins))
            )


@frequent_kernel()
def _copy_rows(
    source: BinnedRows,
    samples: np.ndarray,
    record_bytes: int,
    target: BinnedRows,
    target_samples: np.ndarray,
    first_target_row: int,
) -> None:
    """Copy the rows that `samples` refers to into `target`, starting at `first_target_row`.

    The samples are copied to the same rows of `target_samples`, with their new row indices.
    """
    stride = np.uint64(record_bytes)
    for index in range(np.uint64(len(samples))):
        row, target_row = get_sample_row(samples, index), np.uint64(first_target_row) + index
        for byte in range(stride):
            target.records[target_row * stride + byte] = source.records[row * stride + byte]
        target_samples[target_row, 0] = (samples[index, 0] >> 32 << 32) + np.int64(target_row)
        for channel in range(1, samples.shape[1]):
            target_samples[target_row, channel] = samples[index, channel]
        if len(source.sparse_indptr):
            target_index = np.int64(target.sparse_indptr[target_row])
            for sparse_index in range(
                source.sparse_indptr[row], source.sparse_indptr[row + np.uint64(1)]
            ):
                target.sparse_bins[target_index] = source.sparse_bins[sparse_index]
                target_index += 1
            target.sparse_indptr[target_row + np.uint64(1)] = target_index
