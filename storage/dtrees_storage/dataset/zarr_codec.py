"""Zarr v3 arrays that store all their chunks in one file, using Zarr's sharding codec.

This module encodes the chunks itself, because zarr-python takes 0.5 ms per chunk and runs all
encoding on one shared thread.
"""

import functools
import itertools
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa
from numcodecs import Blosc, blosc

from dtrees_storage.dataset.manifest import (
    check_field,
    encode_json,
    parse_integer,
    wrap_parse_errors,
)
from dtrees_storage.dataset.roots import Root

# Multithreaded Blosc writes its blocks in nondeterministic order, which would change checksums.
# Importing zarr also sets this flag.
blosc.use_threads = False

_TARGET_CHUNK_BYTES = 1 << 18  # Small enough to stay in the CPU cache between encoding steps.
_SAMPLE_BYTES = 4096
_MAX_COMPRESSED_FRACTION = 0.75
_BLOSC_HEADER = struct.Struct("<4xI4xI")  # The decoded and the encoded size.
_CRC = struct.Struct("<I")
_LZ4 = Blosc("lz4", 5, Blosc.BITSHUFFLE, blocksize=32768)
# A Blosc header records the compression settings, so `_LZ4` also decodes uncompressed frames.
_UNCOMPRESSED = Blosc("lz4", 0, Blosc.NOSHUFFLE)

ChunkRecord = tuple[int, int]  # A chunk's stored size and its CRC-32C.


@dataclass(frozen=True)
class StoredArray:
    """A Zarr array chunked along axis 0. In a block, each array row is one dataset column."""

    root: Root
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    @functools.cached_property
    def chunk_shape(self) -> tuple[int, ...]:
        n_rows, *row_shape = self.shape
        max_rows = max(1, _TARGET_CHUNK_BYTES // (math.prod(row_shape) * self.dtype.itemsize))
        return (math.ceil(n_rows / math.ceil(n_rows / max_rows)), *row_shape)

    @property
    def n_chunks(self) -> int:
        return math.ceil(self.shape[0] / self.chunk_shape[0])

    @property
    def data_file(self) -> str:
        return f"{self.name}/c{'.0' * len(self.shape)}"

    @property
    def metadata_file(self) -> str:
        return f"{self.name}/zarr.json"

    def get_chunk_slices(self) -> list[slice]:
        length = self.chunk_shape[0]
        return [slice(start, start + length) for start in range(0, self.shape[0], length)]

    def write(self, chunks: Iterable[np.ndarray]) -> list[ChunkRecord]:
        """Write `chunks`, one per slice in `get_chunk_slices()`. Return their sizes and CRCs."""
        records: list[ChunkRecord] = []
        self.root.write(self.metadata_file, [self._encode_metadata()])
        self.root.write(self.data_file, self._encode_chunks(chunks, records))
        return records

    def parse_records(self, records: Any) -> list[ChunkRecord]:
        """Validate the JSON list of chunk sizes and CRCs, and return it as `ChunkRecord`s."""
        check_field(len(records) == self.n_chunks, "number of chunks")
        max_size = self._chunk_bytes + blosc.MAX_OVERHEAD + _CRC.size
        for size, crc in records:
            parse_integer(size, "chunk size", _CRC.size + 1, max_size)
            parse_integer(crc, "CRC", 0, 2**32 - 1)
        return list(map(tuple, records))

    def read_rows(self, records: Sequence[ChunkRecord], rows: Sequence[int]) -> list[np.ndarray]:
        """Return a view of the array row at each index in `rows`."""
        chunk_length = self.chunk_shape[0]
        chunks = self._read_chunks(records, sorted({row // chunk_length for row in rows}))
        return [chunks[row // chunk_length][row % chunk_length] for row in rows]

    def read_matrix(self, records: Sequence[ChunkRecord], rows: np.ndarray) -> np.ndarray:
        """Copy the rows at the indices `rows` into one array, with no Python loop over rows."""
        chunk_indices, offsets = np.divmod(rows, self.chunk_shape[0])
        unique_indices, inverse = np.unique(chunk_indices, return_inverse=True)
        chunks = self._read_chunks(records, unique_indices.tolist())
        return np.stack(list(chunks.values()))[inverse, offsets]

    def read_range(self, records: Sequence[ChunkRecord], start: int, stop: int) -> np.ndarray:
        """Return `array[start:stop]`."""
        chunk_length = self.chunk_shape[0]
        chunk_indices = range(start // chunk_length, math.ceil(stop / chunk_length))
        chunks = self._read_chunks(records, chunk_indices)
        return np.concatenate(list(chunks.values()))[start % chunk_length :][: stop - start]

    def verify_metadata(self) -> None:
        with wrap_parse_errors(self.root.get_location(self.metadata_file)):
            stored_metadata = self.root.read(self.metadata_file)
            check_field(stored_metadata == self._encode_metadata(), "array metadata")

    @property
    def _chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    def _encode_chunks(
        self, chunks: Iterable[np.ndarray], records: list[ChunkRecord]
    ) -> Iterator[bytes | np.ndarray]:
        """Yield the buffers of the data file, and append each chunk's record to `records`."""
        for rows in chunks:
            frame = self._encode_chunk(rows)
            crc = functools.reduce(google_crc32c.extend, frame, 0)
            records.append((sum(map(len, frame)) + _CRC.size, crc))
            yield from frame
            yield _CRC.pack(crc)
        yield _encode_chunk_index(records)

    def _encode_chunk(self, rows: np.ndarray) -> list[bytes | np.ndarray]:
        """Return a Blosc frame as a list of buffers."""
        if n_padding_rows := self.chunk_shape[0] - len(rows):
            rows = np.concatenate([rows, np.zeros((n_padding_rows, *self.shape[1:]), self.dtype)])
        values = np.ascontiguousarray(rows).reshape(-1)
        if _is_compressible(values):
            return [_LZ4.encode(values)]
        return [_get_uncompressed_header(len(values), self.dtype), values.view(np.uint8)]

    def _read_chunks(
        self, records: Sequence[ChunkRecord], chunk_indices: Sequence[int]
    ) -> dict[int, np.ndarray]:
        offsets = [0, *itertools.accumulate(size for size, _ in records)]
        encoded_index = _encode_chunk_index(records)
        file_size = offsets[-1] + len(encoded_index)
        ranges = [(offsets[chunk], offsets[chunk + 1]) for chunk in chunk_indices]
        stored_ranges = self.root.read_ranges(
            self.data_file, [*ranges, (offsets[-1], file_size)], file_size
        )
        with wrap_parse_errors(self.root.get_location(self.data_file)):
            chunks = {
                chunk: self._decode_chunk(next(stored_ranges), records[chunk][1])
                for chunk in chunk_indices
            }
            check_field(b"".join(stored_ranges) == encoded_index, "chunk index")
        return chunks

    def _decode_chunk(self, encoded_chunk: memoryview, crc: int) -> np.ndarray:
        payload, trailer = encoded_chunk[: -_CRC.size], encoded_chunk[-_CRC.size :]
        check_field(google_crc32c.value(payload) == crc and trailer == _CRC.pack(crc), "checksum")
        check_field(len(payload) >= _BLOSC_HEADER.size, "chunk size")
        sizes = _BLOSC_HEADER.unpack_from(payload)
        check_field(sizes == (self._chunk_bytes, len(payload)), "frame")
        values = _LZ4.decode(payload, memoryview(pa.allocate_buffer(self._chunk_bytes)))
        return np.frombuffer(values, self.dtype).reshape(self.chunk_shape)

    def _encode_metadata(self) -> bytes:
        little_endian, crc32c = _make_extension_spec("bytes", endian="little"), {"name": "crc32c"}
        blosc_options = {
            "cname": "lz4",
            "clevel": 5,
            "shuffle": "bitshuffle",
            "blocksize": _LZ4.blocksize,
        }
        compressor = _make_extension_spec("blosc", typesize=self.dtype.itemsize, **blosc_options)
        sharding = _make_extension_spec(
            "sharding_indexed",
            chunk_shape=self.chunk_shape,
            codecs=[little_endian, compressor, crc32c],
            index_codecs=[little_endian, crc32c],
            index_location="end",
        )
        file_shape = (self.n_chunks * self.chunk_shape[0], *self.shape[1:])
        metadata = {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype.name,
            "fill_value": self.dtype.type(0).item(),
            "chunk_grid": _make_extension_spec("regular", chunk_shape=file_shape),
            "chunk_key_encoding": _make_extension_spec("default", separator="."),
            "codecs": [sharding],
        }
        return encode_json(metadata)


def encode_group_metadata(attributes: dict[str, Any]) -> bytes:
    return encode_json({"zarr_format": 3, "node_type": "group", "attributes": attributes})


def _make_extension_spec(name: str, **configuration: Any) -> dict[str, Any]:
    return {"name": name, "configuration": configuration}


def _is_compressible(values: np.ndarray) -> bool:
    """Estimate whether `values` is compressible, from a sample of eight evenly spaced slices."""
    if values.nbytes <= 2 * _SAMPLE_BYTES:
        return True
    slices = values[: len(values) // 8 * 8].reshape(8, -1)
    sample = np.ascontiguousarray(slices[:, : _SAMPLE_BYTES // 8 // values.itemsize])
    return len(_LZ4.encode(sample)) < _MAX_COMPRESSED_FRACTION * sample.nbytes


@functools.lru_cache(maxsize=64)
def _get_uncompressed_header(n_values: int, dtype: np.dtype) -> bytes:
    """Return the Blosc header of an uncompressed frame, so that the values need not be copied."""
    return _UNCOMPRESSED.encode(np.zeros(n_values, dtype))[: _BLOSC_HEADER.size]


def _encode_chunk_index(records: Sequence[ChunkRecord]) -> bytes:
    """Return the index of Zarr's sharding codec: each chunk's offset and size, then a CRC-32C."""
    sizes = np.array([size for size, _ in records], "<u8")
    index = np.stack([sizes.cumsum() - sizes, sizes], axis=1).tobytes()
    return index + _CRC.pack(google_crc32c.value(index))
