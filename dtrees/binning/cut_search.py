"""The search for the bin of a float among its column's cuts.

The range of a column's cuts is divided into equal-width buckets, and a table contains the number of
cuts in the buckets before each one. A binary search then covers only the cuts in the value's own
bucket, which is usually one comparison. The bucket index is monotonic in the value despite
rounding, so the result is exact.
"""

from typing import Any, NamedTuple

import numpy as np

from dtrees.model.features import round_down_to_float32
from dtrees_storage.jit import inline, kernel

_BUCKETS_PER_CUT = 8
#: The number of buckets beyond each end of the indexed range.
_MARGIN_BUCKETS = 2

_COLUMN_INDEX = np.dtype(
    [
        # The bucket of a value is (value - origin) * scale, clipped to [0, n_buckets - 1]. The
        # bucket of NaN is n_buckets.
        ("origin", np.float64),
        ("scale", np.float64),
        ("n_buckets", np.int64),
        ("first_bucket", np.int64),  # The column's offset in `CutIndex.bucket_starts`.
        ("first_cut", np.int64),  # The column's offset in `CutIndex.cuts`.
        ("n_cuts", np.int64),
        # A power of two that exceeds the number of cuts in any bucket.
        ("search_size", np.int64),
    ]
)


class CutIndex(NamedTuple):
    """The cuts of all columns, indexed for values of the type `cuts.dtype`."""

    #: One _COLUMN_INDEX record per column.
    columns: np.ndarray
    #: uint16: the lowest bin of each bucket. For the bucket of NaN, this is the missing bin.
    bucket_starts: np.ndarray
    #: Each column's cuts are padded with infinity, so that a search can start at any bin.
    cuts: np.ndarray

    @classmethod
    def from_cuts(cls, cuts: np.ndarray, n_cuts: np.ndarray, dtype: np.dtype) -> CutIndex:
        """Index the float64 `cuts`, of which column i has `n_cuts[i]` consecutive, sorted ones.

        `dtype` is float32 or float64.
        """
        columns = np.zeros(len(n_cuts), _COLUMN_INDEX)
        columns["n_cuts"] = n_cuts
        columns["n_buckets"] = _BUCKETS_PER_CUT * n_cuts + 2 * _MARGIN_BUCKETS
        padded_sizes, table_sizes = 2 * n_cuts + 2, columns["n_buckets"] + 1
        columns["first_cut"] = np.cumsum(padded_sizes) - padded_sizes
        columns["first_bucket"] = np.cumsum(table_sizes) - table_sizes
        all_cuts = np.full(padded_sizes.sum(), np.inf, dtype)
        run_lengths = np.column_stack([n_cuts, padded_sizes - n_cuts]).ravel()
        is_cut = np.tile([True, False], len(n_cuts)).repeat(run_lengths)
        all_cuts[is_cut] = round_down_to_float32(cuts) if dtype == np.float32 else cuts
        # The first and the last cut are excluded from the range, because they may be outliers.
        n_excluded = n_cuts > 3
        first_cuts = all_cuts[columns["first_cut"] + n_excluded]
        last_cuts = all_cuts[columns["first_cut"] + np.maximum(n_cuts - 1 - n_excluded, 0)]
        with np.errstate(all="ignore"):
            scales = (_BUCKETS_PER_CUT * n_cuts / (last_cuts - first_cuts)).astype(dtype)
            origins = first_cuts - _MARGIN_BUCKETS / scales
        is_valid = np.isfinite(origins) & np.isfinite(scales) & (scales > 0)
        columns["origin"] = np.where(is_valid, origins, 0)
        columns["scale"] = np.where(is_valid, scales, 1)
        index = cls(columns, np.zeros(table_sizes.sum(), np.uint16), all_cuts)
        _fill_buckets(index)
        return index


@inline
def _get_bucket_parameters(index: CutIndex, column: int) -> tuple[float, float, float, float]:
    """Return the origin, the scale and the indices of the last bucket and of NaN's bucket."""
    record, to_float = index.columns[column], index.cuts.dtype.type
    last_bucket, nan_bucket = to_float(record.n_buckets - 1), to_float(record.n_buckets)
    return to_float(record.origin), to_float(record.scale), last_bucket, nan_bucket


@inline
def _compute_bucket(value: float, parameters: tuple[float, float, float, float]) -> np.int32:
    origin, scale, last_bucket, nan_bucket = parameters
    bucket: Any = (value - origin) * scale
    bucket = bucket if bucket > np.float32(0) else np.float32(0)
    bucket = bucket if bucket < last_bucket else last_bucket
    return np.int32(bucket if value == value else nan_bucket)


@kernel
def _fill_buckets(index: CutIndex) -> None:
    """Fill the zeroed `index.bucket_starts`, and set each column's `search_size`."""
    for column in range(len(index.columns)):
        record, parameters = index.columns[column], _get_bucket_parameters(index, column)
        starts = index.bucket_starts[record.first_bucket :]
        for cut in index.cuts[record.first_cut : record.first_cut + record.n_cuts]:
            starts[_compute_bucket(cut, parameters) + 1] += 1
        n_lower_cuts = max_bucket_cuts = 0
        for bucket in range(np.uint64(record.n_buckets + 1)):
            max_bucket_cuts = max(max_bucket_cuts, starts[bucket])
            n_lower_cuts += starts[bucket]
            starts[bucket] = n_lower_cuts
        record.search_size = 2
        while record.search_size <= max_bucket_cuts:
            record.search_size *= 2
        starts[record.n_buckets] = record.n_cuts + 1


@inline
def search_bins(index: CutIndex, column: int, values: Any, n_values: int, bins: Any) -> None:
    """Set the uint32 `bins[i]` to the number of cuts below `values[i]`, or to the missing bin.

    `values` and `bins` are arrays or pointers, with at least `n_values` elements.
    """
    record, parameters = index.columns[column], _get_bucket_parameters(index, column)
    starts, cuts = index.bucket_starts[record.first_bucket :], index.cuts[record.first_cut :]
    for position in range(n_values):
        bins[position] = _compute_bucket(values[position], parameters)
    step = np.uint64(record.search_size // 2)
    if step == 1:  # Pass the usual step as a constant, which LLVM folds into the loop.
        _start_search(starts, cuts, np.uint64(1), values, n_values, bins)
    else:
        _start_search(starts, cuts, step, values, n_values, bins)
    while step > 1:
        step >>= np.uint64(1)
        for position in range(n_values):
            bins[position] = _narrow_search(cuts, np.uint64(bins[position]), step, values[position])


@inline
def _start_search(
    starts: np.ndarray, cuts: np.ndarray, step: np.uint64, values: Any, n_values: int, bins: Any
) -> None:
    """Replace each bucket index in `bins` by the result of the first step of its search."""
    for position in range(n_values):
        bins[position] = _narrow_search(
            cuts, np.uint64(starts[bins[position]]), step, values[position]
        )


@inline
def _narrow_search(cuts: np.ndarray, start: np.uint64, step: np.uint64, value: float) -> np.uint64:
    """Return `start + step` if the `step` cuts from `start` are below `value`, else `start`."""
    return start + (step & -np.uint64(cuts[start + step - np.uint64(1)] < value))
