"""A decoder for the Parquet string chunks whose pages are all dictionary-encoded.

Arrow's reader inserts every dictionary value into a hash table, and copies the whole dictionary
into every batch. This decoder does neither, and its batches share one dictionary.
"""

import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from dtrees_storage.jit import inline, kernel
from dtrees_storage.sources.parquet_pages import Page, list_pages

if TYPE_CHECKING:
    import pyarrow.parquet as pq

#: Arrow's codec for each compression in the footer. "LZ4" has two incompatible framings.
_CODECS = {"UNCOMPRESSED": None, "SNAPPY": "snappy", "ZSTD": "zstd", "GZIP": "gzip"}
#: With fewer values per page, the Python code for each page takes longer than Arrow's reader.
_MIN_PAGE_VALUES = 8192
#: The size of the length before a plain string, or before the levels of a version 1 page.
_LENGTH_BYTES = 4
#: The bytes after a page's data, into which `_load_word` may read.
_PADDING_BYTES = 8
_MAX_BIT_WIDTH, _MAX_VARINT_BITS = 32, 35
_CORRUPT = -1


def open_dictionary_decoder(
    stream: pa.NativeFile, chunk: pq.ColumnChunkMetaData, is_nullable: bool
) -> DictionaryDecoder | None:
    """Return a decoder for a `chunk` of strings that are not nested, or None to use Arrow's."""
    if chunk.num_values < _MIN_PAGE_VALUES or chunk.compression not in _CODECS:
        return None
    try:
        dictionary_page, pages = list_pages(stream, chunk)
    except ValueError:
        return None
    if (
        dictionary_page is None
        or chunk.num_values < _MIN_PAGE_VALUES * (len(pages) - 1)
        or not all(page.is_dictionary_encoded for page in pages)
        or (is_nullable and not all(page.has_rle_levels for page in pages))
    ):
        return None
    return DictionaryDecoder(stream, chunk, [dictionary_page, *pages], is_nullable)


class DictionaryDecoder:
    """Reads consecutive rows of a chunk. It holds the dictionary and one undecoded page."""

    def __init__(
        self,
        stream: pa.NativeFile,
        chunk: pq.ColumnChunkMetaData,
        pages: Sequence[Page],
        is_nullable: bool,
    ) -> None:
        self._stream, self.name, self._is_nullable = stream, chunk.path_in_schema, is_nullable
        self._codec = (name := _CODECS[chunk.compression]) and pa.Codec(name)
        self._pages = iter(pages[1:])
        self._dictionary = self._read_dictionary(pages[0])
        # The current page, its data, and the rows and non-null values that were read from it.
        self._page, self._data = pages[0]._replace(n_values=0), np.empty(0, np.uint8)
        self._n_read_rows = self._n_read_values = 0

    def read(self, n_rows: int) -> pa.DictionaryArray:
        """Return the next `n_rows` rows. Raise ValueError if the chunk is corrupt."""
        buffer = pa.allocate_buffer(4 * n_rows)
        indices, is_valid = np.frombuffer(buffer, np.uint32), np.ones(n_rows, np.uint8)
        start, n_nulls = 0, n_rows
        while start < n_rows:
            if self._n_read_rows == self._page.n_values:
                self._load_next_page()
                continue
            stop = min(n_rows, start + self._page.n_values - self._n_read_rows)
            n_nulls -= self._decode_rows(indices[start:stop], is_valid[start:stop])
            start = stop
        validity = pa.py_buffer(np.packbits(is_valid, bitorder="little")) if n_nulls else None
        index_array = pa.Array.from_buffers(pa.int32(), n_rows, [validity, buffer], n_nulls)
        return pa.DictionaryArray.from_arrays(index_array, self._dictionary, safe=False)

    def _load_next_page(self) -> None:
        if (page := next(self._pages, None)) is None:
            raise ValueError(f"Column {self.name!r} has fewer rows than the footer specifies.")
        self._page, self._data = page, self._read_page(page)
        self._n_read_rows = self._n_read_values = 0

    def _decode_rows(self, indices: np.ndarray, is_valid: np.ndarray) -> int:
        """Decode the next rows of the current page, and return the number that are not null."""
        levels, values = self._data[:0], self._data
        if self._page.level_bytes is not None:
            levels, values = values, values[self._page.level_bytes :]
        elif self._is_nullable:
            levels = values[_LENGTH_BYTES:]
            values = levels[int.from_bytes(values[:_LENGTH_BYTES].tobytes(), "little") :]
        n_valid = len(indices)
        if self._is_nullable:
            if _decode_runs(levels, 1, self._n_read_rows, is_valid) not in (0, 1):
                raise self._make_error(self._page, "invalid definition levels")
            n_valid = int(np.count_nonzero(is_valid))
        if n_valid:
            bit_width = int(values[0]) if len(values) else 0
            max_index = _decode_runs(values[1:], bit_width, self._n_read_values, indices[:n_valid])
            if not 0 <= max_index < len(self._dictionary):
                raise self._make_error(self._page, "invalid dictionary indices")
        if n_valid < len(indices):
            _spread_values(indices, is_valid, n_valid)
        self._n_read_rows += len(indices)
        self._n_read_values += n_valid
        return n_valid

    def _read_dictionary(self, page: Page) -> pa.Array:
        data = self._read_page(page)
        if (n_text_bytes := page.uncompressed_bytes - _LENGTH_BYTES * page.n_values) >= 0:
            offsets, text = np.zeros(page.n_values + 1, np.int32), np.empty(n_text_bytes, np.uint8)
            if _decode_strings(data, offsets, text) != _CORRUPT:
                buffers = pa.py_buffer(offsets), pa.py_buffer(text)
                return pa.StringArray.from_buffers(page.n_values, *buffers)
        raise self._make_error(page, "invalid string lengths")

    def _read_page(self, page: Page) -> np.ndarray:
        """Return the verified and decompressed bytes of `page`, followed by `_PADDING_BYTES`."""
        stored = memoryview(self._stream.read_at(page.compressed_bytes, page.data_offset))
        if page.checksum is not None and zlib.crc32(stored) != page.checksum % 2**32:
            raise self._make_error(page, "a CRC checksum mismatch")
        n_level_bytes = page.level_bytes or 0  # Version 2 never compresses the levels.
        levels, values = stored[:n_level_bytes], stored[n_level_bytes:]
        if self._codec and page.is_compressed:
            n_bytes = page.uncompressed_bytes - n_level_bytes
            values = self._codec.decompress(values, n_bytes) if n_bytes > 0 else values[:0]
        data = bytearray().join([levels, values, bytes(_PADDING_BYTES)])
        if len(data) != page.uncompressed_bytes + _PADDING_BYTES:
            raise self._make_error(page, "a size that differs from its header")
        return np.frombuffer(data, np.uint8)

    def _make_error(self, page: Page, description: str) -> ValueError:
        return ValueError(
            f"The file is corrupt: the page of column {self.name!r} at byte {page.offset} has "
            f"{description}."
        )


@kernel
def _decode_runs(data: np.ndarray, bit_width: int, n_skipped: int, values: np.ndarray) -> int:
    """Fill `values` from Parquet's RLE and bit-packing hybrid, after its first `n_skipped` values.

    `data` ends with padding. Return the largest value, or _CORRUPT.
    """
    if bit_width > _MAX_BIT_WIDTH:
        return _CORRUPT
    mask, max_value = np.uint64((1 << bit_width) - 1), np.uint64(0)
    position, size, run_start = 0, len(data) - _PADDING_BYTES, -n_skipped
    while run_start < len(values):
        header, shift, has_more_bytes = 0, 0, True
        while has_more_bytes:
            if position >= size or shift >= _MAX_VARINT_BITS:
                return _CORRUPT
            header |= (data[position] & 0x7F) << shift
            has_more_bytes = data[position] >= 0x80
            position, shift = position + 1, shift + 7
        is_packed = header & 1
        run_stop = run_start + (header >> 1) * (8 if is_packed else 1)
        run = values[max(0, run_start) : max(0, run_stop)]
        if is_packed:
            bit = 8 * position + bit_width * max(0, -run_start)
            # The last run may omit the bytes of its unused values.
            if len(run) and bit + bit_width * len(run) > 8 * size:
                return _CORRUPT
            for index in range(len(run)):
                value = _load_word(data, bit >> 3) >> np.uint64(bit & 7) & mask
                run[index], max_value = value, max(max_value, value)
                bit += bit_width
            position += (header >> 1) * bit_width
        else:
            value = _load_word(data, position) & mask
            position += (bit_width + 7) >> 3
            if position > size:
                return _CORRUPT
            max_value = max(max_value, value)
            for index in range(len(run)):
                run[index] = value
        run_start = run_stop
    return int(np.int64(max_value))


@kernel
def _spread_values(values: np.ndarray, is_valid: np.ndarray, n_valid: int) -> None:
    """Move the first `n_valid` of `values` to the rows where `is_valid` is 1. Others become 0."""
    for row in range(len(values) - 1, -1, -1):
        flag = is_valid[np.uint64(row)]
        n_valid -= flag
        values[np.uint64(row)] = values[np.uint64(n_valid)] * flag


@kernel
def _decode_strings(data: np.ndarray, offsets: np.ndarray, text: np.ndarray) -> int:
    """Convert plain strings to Arrow's `offsets` and `text`. Return their length, or _CORRUPT.

    `data` has the size of `text`, a length for each string, and padding.
    """
    n_bytes = 0
    for index in range(1, len(offsets)):
        start = n_bytes + _LENGTH_BYTES * index
        length = int(np.int64(np.uint32(_load_word(data, start - _LENGTH_BYTES))))
        if n_bytes + length > len(text):
            return _CORRUPT
        for offset in range(length):
            text[np.uint64(n_bytes + offset)] = data[np.uint64(start + offset)]
        n_bytes += length
        offsets[index] = n_bytes
    return n_bytes


@inline
def _load_word(data: np.ndarray, start: int) -> np.uint64:
    """Return 8 bytes as a little-endian integer. LLVM merges the loop into one load."""
    word = np.uint64(0)
    for offset in range(8):
        word |= np.uint64(data[np.uint64(start + offset)]) << np.uint64(8 * offset)
    return word
