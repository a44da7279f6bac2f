"""Convert the statistics of Parquet row groups to the bounds that a filter classifies."""

import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from dtrees_storage.filters import ColumnBounds

if TYPE_CHECKING:
    import pyarrow.parquet as pq


def read_column_bounds(
    chunks: Sequence[pq.ColumnChunkMetaData], dtype: pa.DataType
) -> ColumnBounds | None:
    """Return the bounds of a column that Arrow reads as `dtype`, or None if it is unsupported."""
    dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
    if chunks[0].physical_type not in _list_physical_types(dtype):
        return None
    lows, highs, null_counts = zip(*map(_read_statistics, chunks), strict=True)
    return ColumnBounds(
        _make_array(lows, dtype),
        _make_array(highs, dtype),
        has_nulls=np.array([count != 0 for count in null_counts]),
        # Writers leave NaN out of the minimum and maximum, and do not count it.
        has_nans=np.full(len(chunks), pa.types.is_floating(dtype)),
        has_values=np.array(null_counts, object) != [chunk.num_values for chunk in chunks],
    )


def _list_physical_types(dtype: pa.DataType) -> tuple[str, ...]:
    """Return the physical types whose raw statistics are values of `dtype`."""
    if dtype in (pa.string(), pa.large_string(), pa.string_view()):
        return ("BYTE_ARRAY",)
    if pa.types.is_integer(dtype) or pa.types.is_temporal(dtype):
        return ("INT64" if dtype.bit_width == 64 else "INT32",)
    return ("BOOLEAN", "FLOAT", "DOUBLE") if pa.types.is_primitive(dtype) else ()


def _read_statistics(chunk: pq.ColumnChunkMetaData) -> tuple[Any, Any, int | None]:
    """Return the minimum, maximum and null count, each None if it is unknown."""
    if not chunk.is_stats_set:  # Also if the writer is known to have sorted values wrongly.
        return None, None, None
    statistics = chunk.statistics
    null_count = statistics.null_count if statistics.has_null_count else None
    if statistics.has_min_max:
        low, high = statistics.min_raw, statistics.max_raw
        if isinstance(low, bytes):
            with contextlib.suppress(UnicodeDecodeError):  # Truncation may split a character.
                return low.decode(), high.decode(), null_count
        elif not (math.isnan(low) or math.isnan(high)):  # Old writers compared with NaN.
            return low, high, null_count
    return None, None, null_count


def _make_array(values: Sequence[Any], dtype: pa.DataType) -> pa.Array:
    if pa.types.is_integer(dtype) or pa.types.is_temporal(dtype):
        # Unsigned integers are stored in the bits of signed ones.
        unsigned = [None if value is None else value % 2**dtype.bit_width for value in values]
        return pa.array(unsigned, f"uint{dtype.bit_width}").view(dtype)
    return pa.array(values, dtype if pa.types.is_primitive(dtype) else pa.string())
