"""Writing of a Parquet file in memory that does not grow with the number of row groups.

Arrow's writer keeps about 1 kB for each column of each row group until it writes the footer. So
each row group gets its own writer, and its metadata waits in a temporary file.

A footer is a Thrift struct in the compact encoding. Only its two adjacent fields `num_rows` and
`row_groups` depend on the rows, so the footer of an empty file provides the other bytes.
"""

import io
import operator
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa

_MAGIC = b"PAR1"
#: The footer is followed by its length as a uint32, and by `_MAGIC`.
_TRAILER_BYTES = 8
_LIST_FIELD, _STRUCT_TYPE, _MAX_SHORT_LIST_LENGTH = 0x19, 0x0C, 14


def write_row_groups(
    path: Path, schema: pa.Schema, row_groups: Iterable[pa.Table], **options: Any
) -> None:
    """Write each table of `row_groups` as one row group. `options` are for `ParquetWriter`."""
    import pyarrow.parquet as pq

    empty_file = io.BytesIO()
    pq.ParquetWriter(empty_file, schema, **options).close()
    empty_footer = empty_file.getvalue()[len(_MAGIC) : -_TRAILER_BYTES]
    prefix, suffix = empty_footer, b""
    n_rows, n_row_groups, data_end = 0, 0, len(_MAGIC)
    path.write_bytes(_MAGIC)
    with path.open("r+b", buffering=0) as file, tempfile.TemporaryFile(dir=path.parent) as metadata:
        for table in filter(len, row_groups):
            file.seek(0)  # A writer must start at offset 0, where it writes `_MAGIC`.
            with (
                pa.OSFile(os.dup(file.fileno()), "wb") as sink,
                pq.ParquetWriter(sink, schema, **options) as writer,
            ):
                file.seek(data_end)  # `sink` shares this offset.
                writer.write_table(table, len(table))
            footer_end = file.seek(-_TRAILER_BYTES, os.SEEK_CUR)
            data_end = file.seek(footer_end - int.from_bytes(file.read(4), "little"))
            footer = file.read(footer_end - data_end)
            if not n_row_groups:  # The first byte that differs is that of `num_rows`.
                is_equal = list(map(operator.eq, footer, empty_footer, strict=False))
                prefix = footer[: is_equal.index(False)]
                suffix = empty_footer[len(prefix) + len(_encode_counts(0, 0)) :]
            header = prefix + _encode_counts(len(table), 1)
            assert footer.startswith(header)
            assert footer.endswith(suffix)
            metadata.write(footer[len(header) : -len(suffix)])
            n_rows, n_row_groups = n_rows + len(table), n_row_groups + 1
            del table  # Frees the rows before the next row group is read.
        with path.open("r+b") as output:
            output.seek(data_end)
            output.write(prefix + (_encode_counts(n_rows, n_row_groups) if n_rows else b""))
            metadata.seek(0)
            shutil.copyfileobj(metadata, output)
            output.write(suffix)
            output.write((output.tell() - data_end).to_bytes(4, "little") + _MAGIC)
            output.truncate()


def _encode_counts(n_rows: int, n_row_groups: int) -> bytes:
    """Encode the value of `num_rows`, and the field and list headers of `row_groups`."""
    is_short = n_row_groups <= _MAX_SHORT_LIST_LENGTH
    list_header = bytes([_LIST_FIELD, (n_row_groups if is_short else 15) << 4 | _STRUCT_TYPE])
    length = b"" if is_short else _encode_varint(n_row_groups)
    return _encode_varint(2 * n_rows) + list_header + length  # An i64 is zigzag-encoded.


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
