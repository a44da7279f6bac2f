"""The cutoffs of expanding-window folds: exact order statistics of a column, in bounded memory.

In one pass, each block summarizes its sorted distinct keys as a bounded number of chunks, each with
a minimum, a maximum and a row count. The chunks of all blocks give an interval that contains the
key of each requested rank. The next pass summarizes only the keys in those intervals, until each
interval is one key. A column with few distinct keys per block, such as a day, needs one pass.
"""

import datetime
import functools
import itertools
import math
import numbers
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees_storage.dataset.block_reader import DatasetBlock
from dtrees_storage.dataset.row_selection import BlockMapper
from dtrees_storage.hashing import NANOSECONDS_PER_UNIT

type Gap = float | datetime.timedelta | np.timedelta64
#: The inclusive minimum and maximum of the keys to summarize, or None for all keys.
type _Interval = tuple[pa.Scalar, pa.Scalar] | None

#: The number of chunks of one pass, over all blocks and intervals.
_MAX_CHUNKS = 2**18
#: With at least 2 chunks per block, every pass shrinks an interval.
_MIN_CHUNKS_PER_BLOCK = 16
_YEAR_PATTERN = re.compile("[0-9]{4}")
_ISO_DATE_PATTERN = re.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}(?:[T ].+)?")
_ISO_DATE_LENGTH = len("2013-12-01")


class FoldCutoffs(NamedTuple):
    """The training rows have `key < train_stop`, the test rows `test_start <= key < test_stop`."""

    train_stop: pa.Scalar
    test_start: pa.Scalar
    test_stop: pa.Scalar | None  # None in the last fold.


class _BlockSummary(NamedTuple):
    n_missing: int
    #: For each interval, the number of rows with a smaller key, and the chunks of its keys.
    intervals: list[tuple[int, pa.Table]]


def convert_cutoff(cutoff: Any, key: pa.Field) -> Any:
    """Return a date or a midnight as ISO 8601 text if `key` is text, and otherwise `cutoff`."""
    if key.type == pa.string() and isinstance(cutoff, datetime.date):
        date, _, time = cutoff.isoformat().partition("T")
        if time in ("", "00:00:00"):
            return date
    return cutoff


def convert_gap(gap: Gap | None, key: pa.Field) -> float:
    """Return `gap` in the unit of the stored values of `key`, or in nanoseconds for text."""
    key_type = key.type
    if pa.types.is_boolean(key_type):
        raise ValueError(
            f"by={key.name!r} is a boolean column. Ordered folds need dates, timestamps, numbers "
            "or ISO 8601 text."
        )
    if gap is None:
        return 0
    is_text, is_date = key_type == pa.string(), pa.types.is_date(key_type)
    unit = "ns" if is_text else "day" if is_date else getattr(key_type, "unit", None)
    # NumPy registers `timedelta64` as a real number.
    is_duration = isinstance(gap, datetime.timedelta | np.timedelta64)
    if isinstance(gap, datetime.timedelta):
        value: float = gap // datetime.timedelta(microseconds=1) * 1000
        value += getattr(gap, "nanoseconds", 0)  # pandas.Timedelta has this attribute.
    elif isinstance(gap, np.timedelta64):
        value = int(gap.astype("timedelta64[ns]").astype(np.int64))
    else:
        is_number = isinstance(gap, numbers.Real) and not isinstance(gap, bool)
        value = np.asarray(gap).item() if is_number else math.nan
    if not 0 <= value < math.inf:
        raise ValueError(f"gap must be a timedelta or a number that is not negative, not {gap!r}.")
    if unit is None:
        if is_duration:
            raise ValueError(
                f"gap is a timedelta, but by={key.name!r} has type {key_type}. Pass a number in "
                "the unit of that column."
            )
        return value if pa.types.is_floating(key_type) else math.floor(value)
    if not is_duration:
        # The unit of a timestamp depends on the source, and a gap of 7 ns would hide leakage.
        if value and not (is_text or is_date):
            raise ValueError(
                f"gap={gap!r} has no unit, and by={key.name!r} has type {key_type}. Pass a "
                "timedelta, such as datetime.timedelta(days=7)."
            )
        value *= NANOSECONDS_PER_UNIT["day"]
    # For integers, `key < cutoff - gap` is equivalent to `key < cutoff - floor(gap)`.
    return int(value // NANOSECONDS_PER_UNIT[unit])


def compute_fold_cutoffs(
    blocks: Sequence[DatasetBlock], by: str, n_splits: int, gap: float, map_blocks: BlockMapper
) -> list[FoldCutoffs]:
    """Return the folds of scikit-learn's `TimeSeriesSplit` for the rows sorted by the column `by`.

    A boundary between equal keys moves to the first of them. `gap` is a result of `convert_gap`.
    """
    summaries = _summarize_blocks(blocks, by, [None], map_blocks)
    if n_missing := sum(summary.n_missing for summary in summaries):
        raise ValueError(
            f"by={by!r} is missing in {n_missing:,} rows, which would belong to no ordered fold. "
            f"Exclude them first: filter(~pyarrow.compute.field({by!r}).is_null(nan_is_null=True))."
        )
    n_rows = sum(int(summary.intervals[0][1]["count"].to_numpy().sum()) for summary in summaries)
    if n_rows <= n_splits:
        raise ValueError(f"{n_splits} ordered folds need over {n_splits} rows, not {n_rows}.")
    test_size = n_rows // (n_splits + 1)
    ranks = [0, *range(n_rows - n_splits * test_size, n_rows, test_size)]
    keys = _find_keys_by_rank(blocks, by, ranks, summaries, map_blocks)
    if any(left == right for left, right in itertools.pairwise(keys)):
        keys = _separate_keys(blocks, by, keys, map_blocks)
    if keys[0].type == pa.string():
        for key in keys:
            _check_iso_text(by, key.as_py(), _ISO_DATE_PATTERN if gap else _YEAR_PATTERN)
    min_key, *starts = keys
    train_stops = [_subtract_gap(start, gap) if gap else start for start in starts]
    if train_stops[0] is None or not pc.less(min_key, train_stops[0]).as_py():
        raise ValueError(
            f"gap leaves no training rows in the first fold: by={by!r} starts at {min_key}, and "
            f"the test rows start at {starts[0]}. Reduce gap or n_splits."
        )
    return list(map(FoldCutoffs, train_stops, starts, [*starts[1:], None], strict=True))


def _find_keys_by_rank(
    blocks: Sequence[DatasetBlock],
    by: str,
    ranks: Sequence[int],
    summaries: Sequence[_BlockSummary],
    map_blocks: BlockMapper,
) -> list[pa.Scalar]:
    """Return the key at each of `ranks` in sorted order, given `summaries` of all keys."""
    intervals = dict(zip(ranks, _bound_keys(summaries, 0, ranks), strict=True))
    while pending_ranks := [rank for rank, (low, high) in intervals.items() if low != high]:
        pending_intervals = [intervals[rank] for rank in pending_ranks]
        summaries = _summarize_blocks(blocks, by, pending_intervals, map_blocks)
        for index, rank in enumerate(pending_ranks):
            [intervals[rank]] = _bound_keys(summaries, index, [rank])
    return [intervals[rank][0] for rank in ranks]


def _bound_keys(
    summaries: Sequence[_BlockSummary], interval_index: int, ranks: Sequence[int]
) -> list[tuple[pa.Scalar, pa.Scalar]]:
    """Return a lower and an upper bound of the key at each of `ranks`."""
    counts_below, tables = zip(*(item.intervals[interval_index] for item in summaries), strict=True)
    chunks, bounds = pa.concat_tables(tables).combine_chunks(), []
    # Replacing each key by the minimum or maximum of its chunk bounds every order statistic.
    for name in ("min", "max"):
        sorted_chunks = chunks.sort_by(name)
        stops = sum(counts_below) + sorted_chunks["count"].to_numpy().cumsum()
        bounds.append(sorted_chunks[name].take(stops.searchsorted(ranks, "right")))
    return list(zip(*bounds, strict=True))


def _summarize_blocks(
    blocks: Sequence[DatasetBlock], by: str, intervals: Sequence[_Interval], map_blocks: BlockMapper
) -> list[_BlockSummary]:
    n_chunks = max(_MIN_CHUNKS_PER_BLOCK, _MAX_CHUNKS // max(1, len(blocks) * len(intervals)))
    return map_blocks(functools.partial(_summarize_block, by, intervals, n_chunks), blocks)


def _summarize_block(
    by: str, intervals: Sequence[_Interval], n_chunks: int, block: DatasetBlock
) -> _BlockSummary:
    keys, counts, n_missing = _count_keys(block, by)
    row_bounds = np.concatenate([[0], counts.cumsum()])
    results = []
    for interval in intervals:
        start = pc.less(keys, interval[0]).true_count if interval else 0
        stop = pc.less_equal(keys, interval[1]).true_count if interval else len(keys)
        bounds = np.linspace(start, stop, min(n_chunks, stop - start) + 1).round().astype(np.int64)
        minima, maxima = keys.take(bounds[:-1]), keys.take(bounds[1:] - 1)
        chunks = pa.table({"min": minima, "max": maxima, "count": np.diff(row_bounds[bounds])})
        results.append((int(row_bounds[start]), chunks))
    return _BlockSummary(n_missing, results)


def _count_keys(block: DatasetBlock, by: str) -> tuple[pa.Array, np.ndarray, int]:
    """Return the sorted distinct keys, their row counts, and the number of missing keys."""
    column = block.read([by])[1].column(0).combine_chunks()
    valid_keys = column.filter(pc.invert(column.is_null(nan_is_null=True)))
    key_type, n_missing = column.type, len(column) - len(valid_keys)
    if pa.types.is_dictionary(key_type):
        codes, counts = np.unique(valid_keys.indices.to_numpy(), return_counts=True)
        strings = valid_keys.dictionary.take(codes)
        order = pc.sort_indices(strings)
        return strings.take(order), counts[order.to_numpy()], n_missing
    if pa.types.is_temporal(key_type):
        valid_keys = valid_keys.view(pa.type_for_alias(f"int{key_type.bit_width}"))
    # Adding 0 converts -0.0 to 0.0.
    keys, counts = np.unique(valid_keys.to_numpy() + 0, return_counts=True)
    return pa.array(keys).view(key_type), counts, n_missing


def _separate_keys(
    blocks: Sequence[DatasetBlock], by: str, keys: Sequence[pa.Scalar], map_blocks: BlockMapper
) -> list[pa.Scalar]:
    """Move repeated `keys` to adjacent distinct keys, so that no fold is empty."""
    neighbors = map_blocks(functools.partial(_find_neighbor_keys, by, keys), blocks)
    candidates = pa.concat_arrays(neighbors).unique().sort()
    if len(candidates) < len(keys):
        raise ValueError(
            f"{len(keys) - 1} ordered folds need at least {len(keys)} distinct values of "
            f"by={by!r}, not {len(candidates)}. Reduce n_splits, or use a finer key."
        )
    indices = np.array([pc.less(candidates, key).true_count for key in keys])
    steps = np.arange(len(keys))
    offsets = np.minimum(np.maximum.accumulate(indices - steps), len(candidates) - len(keys))
    return list(candidates.take(offsets + steps))


def _find_neighbor_keys(by: str, keys: Sequence[pa.Scalar], block: DatasetBlock) -> pa.Array:
    """Return the `len(keys)` distinct keys of `block` on either side of each of `keys`."""
    block_keys = _count_keys(block, by)[0]
    is_selected = np.zeros(len(block_keys), bool)
    for key in keys:
        index = pc.less(block_keys, key).true_count
        is_selected[max(0, index - len(keys)) : index + len(keys)] = True
    return block_keys.filter(is_selected)


def _check_iso_text(by: str, text: str, pattern: re.Pattern[str]) -> None:
    if not pattern.match(text):
        raise ValueError(
            f"by={by!r} contains the text {text!r:.80}, which is not an ISO 8601 date such as "
            "'2013-12-01', so its order is unknown. Convert the column to dates or numbers."
        )


def _subtract_gap(key: pa.Scalar, gap: float) -> pa.Scalar | None:
    """Return `key - gap`, or None if that is below the range of the type."""
    try:
        if key.type == pa.string():
            return pa.scalar(_subtract_from_iso_text(key.as_py(), gap))
        if pa.types.is_floating(key.type):
            return pa.scalar(key.as_py() - gap, pa.float64())
        value = key.as_py() if pa.types.is_integer(key.type) else key.value
        return pa.scalar(value - gap, key.type)
    except OverflowError, pa.ArrowInvalid:
        return None


def _subtract_from_iso_text(text: str, nanoseconds: float) -> str:
    time = datetime.datetime.fromisoformat(text).replace(tzinfo=None)
    time -= datetime.timedelta(microseconds=nanoseconds // 1000)
    result = time.isoformat(text[_ISO_DATE_LENGTH : _ISO_DATE_LENGTH + 1] or "T")
    # Without trailing zeros, the result does not exceed a less precise spelling of the same time.
    return result[:_ISO_DATE_LENGTH] + result[_ISO_DATE_LENGTH:].rstrip("0:.T ")
