"""The minimum and maximum of a block's columns, with which a filter skips blocks without I/O.

A block's bounds are one base64 string in the manifest, so that opening a dataset does not parse
them. storage/README.md describes the encoding.
"""

import base64
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees_storage.dataset.manifest import (
    CODES,
    ColumnLayout,
    Manifest,
    get_array_dtype,
    wrap_parse_errors,
)
from dtrees_storage.filters import ColumnBounds
from dtrees_storage.sources.schema import cast_column

_MAX_COLUMNS = 64
_MAX_TEXT_LENGTH = 40  # In characters. A UUID has 36.
_TEXT_SEPARATOR = b"\xff"  # UTF-8 never contains this byte.
_SURROGATES = range(0xD800, 0xE000)
_HAS_VALUES, _HAS_NULLS, _HAS_NAN, _IS_UNKNOWN = 1, 2, 4, 8


class BlockBounds(NamedTuple):
    """The bounds of one column in one block, in their stored form."""

    flags: int
    minimum: bytes
    maximum: bytes


def select_bounded_columns(layout: ColumnLayout, shard_key: str | None) -> list[int]:
    """Return the indices of the columns that have bounds. This order is part of the format."""

    def get_priority(column: int) -> tuple[bool, ...]:
        data_type = layout.types[column]
        return (
            layout.names[column] != shard_key,
            pa.types.is_floating(data_type),
            data_type == pa.string(),
            not pa.types.is_temporal(data_type),
        )

    return sorted(range(len(layout.names)), key=get_priority)[:_MAX_COLUMNS]


def compute_value_bounds(values: np.ndarray, nulls: np.ndarray | None) -> BlockBounds:
    """Return the bounds of stored `values`, which are zero where the mask `nulls` is true."""
    flags, zero = 0, bytes(values.itemsize)
    if nulls is not None:
        flags = _HAS_NULLS
        if nulls[first_valid := nulls.argmin()]:
            return BlockBounds(flags, zero, zero)
        # Overwriting the nulls with a valid value is several times faster than selecting the rest.
        bits = values.view(f"u{values.itemsize}")
        values = (bits | nulls * bits[first_valid]).view(values.dtype)
    minimum = values.min()
    if not np.isnan(minimum):
        return BlockBounds(flags | _HAS_VALUES, minimum.tobytes(), values.max().tobytes())
    with np.errstate(invalid="ignore"):
        values = values * 1  # np.fmin skips only quiet NaNs, and arithmetic makes a NaN quiet.
    minimum, maximum = np.fmin.reduce(values), np.fmax.reduce(values)
    if np.isnan(minimum):
        return BlockBounds(flags | _HAS_NAN, zero, zero)
    return BlockBounds(flags | _HAS_NAN | _HAS_VALUES, minimum.tobytes(), maximum.tobytes())


def compute_text_bounds(dictionary: pa.Array, has_nulls: bool) -> BlockBounds:
    """Return the bounds of a text column, given its distinct strings."""
    flags = _HAS_NULLS * has_nulls
    if not len(dictionary):
        return BlockBounds(flags, b"", b"")
    minimum, maximum = (scalar.as_py() for scalar in pc.min_max(dictionary).values())
    if len(maximum) > _MAX_TEXT_LENGTH:
        if not (prefix := maximum[:_MAX_TEXT_LENGTH].rstrip(chr(sys.maxunicode))):
            return BlockBounds(_IS_UNKNOWN, b"", b"")
        code_point = ord(prefix[-1]) + 1
        maximum = prefix[:-1] + chr(_SURROGATES.stop if code_point in _SURROGATES else code_point)
    return BlockBounds(flags | _HAS_VALUES, minimum[:_MAX_TEXT_LENGTH].encode(), maximum.encode())


def encode_bounds(layout: ColumnLayout, bounds_by_column: Mapping[int, BlockBounds]) -> str:
    """Encode the bounds of the columns from `select_bounded_columns`, in that order."""
    fixed_parts, text_parts = list[bytes](), list[bytes]()
    for column, (flags, *values) in bounds_by_column.items():
        fixed_parts.append(bytes([flags]))
        (text_parts if layout.locations[column][0] == CODES else fixed_parts).extend(values)
    return base64.b64encode(b"".join(fixed_parts) + _TEXT_SEPARATOR.join(text_parts)).decode()


def decode_bounds(manifest: Manifest, name: str) -> ColumnBounds:
    """Return the bounds of the column `name` in each of `manifest.blocks`, in its current type."""
    column = manifest.layout.column_indices[name]
    data_type = manifest.layout.types[column]
    groups: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    for index, (layout, record) in enumerate(manifest.blocks):
        groups[id(layout), bool(record.bounds)].append(index)
    flags = np.full(len(manifest.blocks), _IS_UNKNOWN, np.uint8)
    # Each minimum is followed by its maximum. Blocks without bounds refer to the first pair.
    pairs, pair_indices = pa.nulls(2, data_type), np.zeros(len(flags), np.intp)
    for (_, has_bounds), indices in groups.items():
        layout = manifest.blocks[indices[0]][0]
        bounded_columns = select_bounded_columns(layout, manifest.shard_key)
        if column >= len(layout.names):  # A later append added the column.
            flags[indices] = _HAS_NULLS
        elif has_bounds and column in bounded_columns:
            with wrap_parse_errors(f"The manifest entry of {manifest.blocks[indices[0]][1].name}"):
                encoded = [base64.b64decode(manifest.blocks[index][1].bounds) for index in indices]
                flags[indices], values = _decode_column(encoded, layout, bounded_columns, column)
            pair_indices[indices] = len(pairs) + 2 * np.arange(len(indices))
            pairs = pa.concat_arrays([pairs, cast_column(name, values, data_type)])
    has_nulls, has_nans, has_values = (
        flags & (flag | _IS_UNKNOWN) != 0 for flag in (_HAS_NULLS, _HAS_NAN, _HAS_VALUES)
    )
    minimum, maximum = pairs.take(pair_indices), pairs.take(pair_indices + 1)
    return ColumnBounds(minimum, maximum, has_nulls, has_nans, has_values)


def _decode_column(
    encoded: list[bytes], layout: ColumnLayout, bounded_columns: list[int], column: int
) -> tuple[np.ndarray, pa.Array]:
    """Return the flags of `column` in each block, and its interleaved minima and maxima."""
    fields: list[tuple] = []
    text_columns = []
    for other_column in bounded_columns:
        fields.append((f"flags {other_column}", np.uint8))
        if (array_name := layout.locations[other_column][0]) == CODES:
            text_columns.append(other_column)
        else:
            fields.append((f"values {other_column}", get_array_dtype(array_name), 2))
    dtype = np.dtype(fields)
    records = np.frombuffer(b"".join(item[: dtype.itemsize] for item in encoded), dtype)
    flags = records[f"flags {column}"]
    nulls = np.repeat(flags & _HAS_VALUES == 0, 2)
    if column not in text_columns:
        values = records[f"values {column}"].flatten()
        return flags, pa.array(values, mask=nulls).view(layout.types[column])
    start = 2 * text_columns.index(column)
    strings = [
        text.decode()
        for item in encoded
        for text in item[dtype.itemsize :].split(_TEXT_SEPARATOR)[start : start + 2]
    ]
    return flags, pa.array(strings, pa.string(), mask=nulls)
