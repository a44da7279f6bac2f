"""Random access to the rows of a Parquet row group, by skipping data pages.

PyArrow reads a column chunk only from its first page, and does not expose page offsets. This module
finds the offsets in the page headers, and gives PyArrow a view of the file in which the chunk
starts at a later page. PyArrow still decompresses, verifies and decodes the pages.
"""

import io
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

if TYPE_CHECKING:
    import pyarrow.parquet as pq

# The type codes of Thrift's compact protocol that occur in page headers.
_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12
# The field ids of PageHeader in parquet.thrift.
_UNCOMPRESSED_SIZE, _COMPRESSED_SIZE, _CRC = 2, 3, 4
_DATA_PAGE, _DICTIONARY_PAGE, _DATA_PAGE_V2 = 5, 7, 8
# The field ids of DataPageHeader and DictionaryPageHeader, and then those of DataPageHeaderV2.
_NUM_VALUES, _ENCODING, _LEVEL_ENCODING = 1, 2, 3
_ENCODING_V2, _DEFINITION_BYTES, _REPETITION_BYTES, _IS_COMPRESSED = 4, 5, 6, 7
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8  # Values of the Encoding enum.
# Page statistics contain two values, which writers limit to about 4 KiB each.
_MAX_HEADER_BYTES = 2**14
# Arrow hashes each dictionary value to build a dictionary array, which pays off only if the rows
# decode to at least this multiple of the dictionary's size.
_MIN_DICTIONARY_EXPANSION = 2


class Page(NamedTuple):
    """The header of a data page or a dictionary page."""

    #: The file offsets of the header and of the data that follows it.
    offset: int
    data_offset: int
    compressed_bytes: int
    uncompressed_bytes: int
    n_values: int
    encoding: int
    checksum: int | None
    #: The size of the levels of a version 2 data page, or None for any other page.
    level_bytes: int | None
    has_rle_levels: bool
    is_compressed: bool

    @property
    def is_dictionary_encoded(self) -> bool:
        return self.encoding in (_PLAIN_DICTIONARY, _RLE_DICTIONARY)


class PageRange(NamedTuple):
    """The pages of a column chunk that contain a range of rows."""

    #: The size of the dictionary page, or 0 if no page in the range is dictionary-encoded.
    dictionary_bytes: int
    #: The byte range of the data pages, relative to the start of the chunk.
    start: int
    stop: int
    #: The number of rows in the first page that precede the range.
    n_skipped_rows: int
    #: 1 if the rows are strings that are cheaper to read as a dictionary array, and otherwise 0.
    is_dictionary_preferred: int


class PageIndex:
    """The pages of one column chunk that has no repeated values."""

    def __init__(
        self, stream: pa.NativeFile, chunk: pq.ColumnChunkMetaData, value_bytes: int
    ) -> None:
        """Read the page headers. Raise ValueError if one is malformed or unsupported.

        `value_bytes` is the decoded size of a value that is not in plain encoding.
        """
        self._is_text = chunk.physical_type == "BYTE_ARRAY"
        dictionary_page, pages = list_pages(stream, chunk)
        if not pages:
            raise ValueError("The chunk has no data pages.")
        offsets = [page.offset for page in pages]
        offsets.append(pages[-1].data_offset + pages[-1].compressed_bytes)
        self._offsets = np.array(offsets) - get_chunk_offset(chunk)
        self._dictionary_bytes = int(self._offsets[0])
        self._decoded_dictionary_bytes = (
            dictionary_page.uncompressed_bytes if dictionary_page else 0
        )
        row_counts = [page.n_values for page in pages]
        page_sizes = [
            max(page.uncompressed_bytes, page.n_values * value_bytes * (page.encoding != _PLAIN))
            for page in pages
        ]
        is_encoded = [page.is_dictionary_encoded for page in pages]
        # The rows, decoded bytes and dictionary-encoded pages before each page, and in total.
        totals = np.zeros((3, len(self._offsets)), np.int64)
        np.array([row_counts, page_sizes, is_encoded]).cumsum(axis=1, out=totals[:, 1:])
        self._first_rows, self._first_bytes, self._encoded_counts = totals

    def find_pages(self, row_offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Find the pages of the non-empty row ranges between consecutive `row_offsets`.

        Return the `PageRange` fields of shape (n_fields, n_ranges), and each range's estimated
        size in bytes, including the dictionary and the other rows of its pages.
        """
        first = self._first_rows.searchsorted(row_offsets[:-1], side="right") - 1
        stop = self._first_rows.searchsorted(row_offsets[1:])
        n_encoded_pages = self._encoded_counts[stop] - self._encoded_counts[first]
        needs_dictionary = n_encoded_pages > 0
        n_bytes = self._first_bytes[stop] - self._first_bytes[first]
        is_repetitive = n_bytes >= _MIN_DICTIONARY_EXPANSION * self._decoded_dictionary_bytes
        fields = (
            self._dictionary_bytes * needs_dictionary,
            self._offsets[first],
            self._offsets[stop],
            row_offsets[:-1] - self._first_rows[first],
            self._is_text & is_repetitive & (n_encoded_pages == stop - first),
        )
        return np.array(fields), n_bytes + self._decoded_dictionary_bytes * needs_dictionary

    def count_bytes_before(self, row_offsets: np.ndarray) -> np.ndarray:
        """Estimate the decoded size of the rows before each of `row_offsets`."""
        return np.interp(row_offsets, self._first_rows, self._first_bytes)

    def count_rows_within(self, n_bytes: int) -> int:
        """Estimate the largest row count at which no range of rows exceeds `n_bytes`."""
        fits = self._first_bytes + n_bytes <= self._first_bytes[-1]
        stop_rows = np.interp(self._first_bytes + n_bytes, self._first_bytes, self._first_rows)
        return max(1, int((stop_rows - self._first_rows).min(initial=2**62, where=fits)))


def list_pages(
    stream: pa.NativeFile, chunk: pq.ColumnChunkMetaData
) -> tuple[Page | None, list[Page]]:
    """Return the dictionary page and the data pages of `chunk`.

    Raise ValueError if a header is malformed or unsupported.
    """
    dictionary_page, pages = None, []
    offset = start = get_chunk_offset(chunk)
    stop = start + chunk.total_compressed_size
    while offset < stop:
        page, is_dictionary = _read_page_header(stream, offset)
        if not is_dictionary:
            pages.append(page)
        elif offset == start:
            dictionary_page = page
        else:
            raise ValueError(f"The dictionary page at byte {offset} is not the first page.")
        offset = page.data_offset + page.compressed_bytes
    if sum(page.n_values for page in pages) != chunk.num_values:
        raise ValueError("The page headers and the footer have different value counts.")
    return dictionary_page, pages


def measure_dictionary_value(stream: pa.NativeFile, chunk: pq.ColumnChunkMetaData) -> int:
    """Return the mean size of a value in the dictionary of `chunk`, or 0 if it is unreadable."""
    try:
        page, is_dictionary = _read_page_header(stream, get_chunk_offset(chunk))
    except ValueError:
        return 0
    return page.uncompressed_bytes // max(1, page.n_values) if is_dictionary else 0


class PageView(io.RawIOBase):
    """A view of a Parquet file that contains only the pages passed to the last `select_pages`."""

    def __init__(self, stream: pa.NativeFile) -> None:
        self._stream = stream
        self._position = 0
        #: The offset in the view, the offset in the file and the size of each byte range.
        self._segments: Sequence[tuple[int, int, int]] = ()

    def select_pages(self, chunk: pq.ColumnChunkMetaData, pages: PageRange) -> None:
        """Make `pages` appear contiguously at the offset of `chunk`."""
        offset = get_chunk_offset(chunk)
        self._segments = [
            (offset, offset, pages.dictionary_bytes),
            (offset + pages.dictionary_bytes, offset + pages.start, pages.stop - pages.start),
        ]

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._stream.size())[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        parts = []
        for view_offset, file_offset, n_bytes in self._segments:
            start = self._position - view_offset
            if size and 0 <= start < n_bytes:
                length = n_bytes - start if size < 0 else min(size, n_bytes - start)
                parts.append(self._stream.read_at(length, file_offset + start))
                self._position, size = self._position + length, size - length
        return b"".join(parts)


def get_chunk_offset(chunk: pq.ColumnChunkMetaData) -> int:
    """Return the file offset of the first page of `chunk`."""
    # Some writers store 0 for an absent dictionary page.
    return min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)


def _read_page_header(stream: pa.NativeFile, offset: int) -> tuple[Page, bool]:
    """Return the page at `offset` and whether it is a dictionary page, or raise ValueError."""
    try:
        header, n_bytes = _parse_struct(stream.read_at(_MAX_HEADER_BYTES, offset), 0)
        is_dictionary, is_v2 = _DICTIONARY_PAGE in header, _DATA_PAGE_V2 in header
        fields = header[
            _DICTIONARY_PAGE if is_dictionary else _DATA_PAGE_V2 if is_v2 else _DATA_PAGE
        ]
        page = Page(
            offset,
            offset + n_bytes,
            header[_COMPRESSED_SIZE],
            header[_UNCOMPRESSED_SIZE],
            fields[_NUM_VALUES],
            fields[_ENCODING_V2 if is_v2 else _ENCODING],
            header.get(_CRC),
            fields[_DEFINITION_BYTES] + fields[_REPETITION_BYTES] if is_v2 else None,
            has_rle_levels=is_v2 or fields.get(_LEVEL_ENCODING) == _RLE,
            is_compressed=not is_v2 or fields.get(_IS_COMPRESSED, True),
        )
        sizes = page.compressed_bytes, page.uncompressed_bytes, page.n_values, page.level_bytes or 0
        if not 0 <= min(sizes) <= max(sizes) < 2**31:
            raise ValueError(f"The page at byte {offset} has an invalid size.")
    except LookupError, TypeError, RecursionError:
        raise ValueError(f"Unsupported page header at byte {offset}.") from None
    return page, is_dictionary


def _parse_struct(data: bytes, offset: int) -> tuple[dict[int, Any], int]:
    """Return the fields of a compact Thrift struct by id, except binaries, and its end offset."""
    fields: dict[int, Any] = {}
    field_id = 0
    while field_header := data[offset]:
        id_delta, type_code = divmod(field_header, 16)
        field_id, offset = field_id + id_delta, offset + 1
        if id_delta and type_code in (_I32, _I64, _I16):
            zigzag, offset = _parse_varint(data, offset)
            fields[field_id] = (zigzag >> 1) ^ -(zigzag & 1)
        elif id_delta and type_code == _STRUCT:
            fields[field_id], offset = _parse_struct(data, offset)
        elif id_delta and type_code == _BINARY:
            length, offset = _parse_varint(data, offset)
            offset += length
        elif id_delta and type_code in (_TRUE, _FALSE):
            fields[field_id] = type_code == _TRUE
        else:
            raise ValueError(f"Unsupported Thrift field header {field_header:#x}.")
    return fields, offset + 1


def _parse_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the unsigned LEB128 integer at `offset`, and its end offset."""
    value = shift = 0
    while (byte := data[offset]) >= 0x80:
        value |= (byte & 0x7F) << shift
        shift, offset = shift + 7, offset + 1
    return value | byte << shift, offset + 1
