"""The reader of 2-D Zarr arrays."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from dtrees_storage.sources.files import ZARR_METADATA, SourceFile
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import (
    check_column_count,
    get_canonical_type,
)
from dtrees_storage.sources.source import (
    PARTITION_BYTES,
    ColumnSpec,
    Span,
)
from dtrees_storage.sources.tables import make_default_names

if TYPE_CHECKING:
    import zarr

_zarr_config_lock = threading.Lock()  # Zarr's configuration is global.


class ZarrReader:
    """Reads a 2-D array as columns x0, x1, ... Spans are ranges of rows, aligned to chunks."""

    has_inferred_types = False

    def __init__(self, file: SourceFile, options: ReadOptions) -> None:
        self._file, self._array = file, _open_zarr_array(file)
        check_column_count(self._array.shape[1])
        self._dtype = self._array.dtype.newbyteorder("=")
        self.names = make_default_names(self._array.shape[1])

    def get_types(self, columns: Sequence[ColumnSpec]) -> list[pa.DataType]:
        dtype = pa.from_numpy_dtype(self._dtype)
        return [get_canonical_type(column.name, dtype, column.declared_type) for column in columns]

    def plan_spans(self, columns: Sequence[ColumnSpec]) -> list[Span]:
        row_bytes = len(columns) * self._dtype.itemsize
        row_ranges = self._split_at_chunks(0, self._array.shape[0], PARTITION_BYTES // row_bytes)
        return [Span(start, stop, (stop - start) * row_bytes) for start, stop in row_ranges]

    def read(
        self, span: Span, columns: Sequence[ColumnSpec], batch_bytes: int
    ) -> Iterator[list[pa.Array]]:
        column_indices = [int(column.name[1:]) for column in columns]
        row_bytes = len(columns) * self._dtype.itemsize
        batch_rows = max(1, batch_bytes // row_bytes)
        # Zarr decodes an entire chunk to read any of its rows, so read whole chunks, but at most
        # `PARTITION_BYTES` at a time.
        max_rows = max(1, PARTITION_BYTES // row_bytes)
        row_ranges = (
            (start, min(start + max_rows, chunks_stop))
            for chunks_start, chunks_stop in self._split_at_chunks(
                span.start, span.stop, batch_rows
            )
            for start in range(chunks_start, chunks_stop, max_rows)
        )
        grid = _ChunkGrid(self._array)
        for start, stop in row_ranges:
            try:
                rows = np.asarray(self._array.oindex[start:stop, np.array(column_indices)])
            finally:  # Also check after a decoding error, which a concurrent write may have caused.
                chunk_keys = grid.list_keys(start, stop, column_indices)
                self._file.check_members_unchanged(chunk_keys)
            for offset in range(0, len(rows), batch_rows):
                batch = np.ascontiguousarray(rows[offset : offset + batch_rows].T, self._dtype)
                yield [pa.array(values) for values in batch]

    def _split_at_chunks(self, start: int, stop: int, max_rows: int) -> Iterator[tuple[int, int]]:
        """Split a range of rows into ranges of whole chunks: at most `max_rows`, or one chunk."""
        chunk_stops = np.cumsum(self._array.read_chunk_sizes[0])
        while start < stop:
            first, limit = chunk_stops.searchsorted([start, start + max_rows], side="right")
            range_stop = min(stop, int(chunk_stops[max(first, limit - 1)]))
            yield start, range_stop
            start = range_stop


def make_zarr_span_files(file: SourceFile, spans: Sequence[Span]) -> list[SourceFile]:
    """Return a copy of the Zarr array `file` for each span.

    The `member_versions` of each copy contain only the metadata and the chunks that its span reads,
    which keeps pickled partitions small.
    """
    array, versions = _open_zarr_array(file), file.member_versions
    grid = _ChunkGrid(array)
    files = []
    for span in spans:
        chunk_keys = grid.list_keys(span.start, span.stop, range(array.shape[1]))
        span_versions = {
            key: versions[key] for key in (*ZARR_METADATA, *chunk_keys) if key in versions
        }
        files.append(replace(file, member_versions=span_versions))
    return files


class _ChunkGrid:
    """The files of a 2-D array: its chunks or shards, which may differ in size."""

    def __init__(self, array: zarr.Array) -> None:
        self._encode_key = array.metadata.encode_chunk_key
        self._row_stops, self._column_stops = map(np.cumsum, array.write_chunk_sizes)

    def list_keys(self, start: int, stop: int, column_indices: Sequence[int]) -> list[str]:
        """Return the relative paths of the files of `array[start:stop, column_indices]`."""
        first, last = self._row_stops.searchsorted([start, stop - 1], side="right")
        grid_columns = set(self._column_stops.searchsorted(column_indices, side="right").tolist())
        return [self._encode_key((i, j)) for i in range(first, last + 1) for j in grid_columns]


def _open_zarr_array(file: SourceFile) -> zarr.Array:
    import zarr  # Imported lazily: zarr is slow to import, and most sources do not need it.

    store = file.path if file.is_local else file.filesystem.get_mapper(file.path)
    try:
        array = zarr.open(store, mode="r")
    except ValueError as error:
        if "rectilinear_chunks" not in str(error):
            raise
        with _zarr_config_lock, zarr.config.set({"array.rectilinear_chunks": True}):
            array = zarr.open(store, mode="r")
    file.check_members_unchanged([key for key in ZARR_METADATA if key in file.member_versions])
    if not isinstance(array, zarr.Array) or array.ndim != 2:
        description = f"shape {array.shape}" if isinstance(array, zarr.Array) else "a Zarr group"
        raise ValueError(f"Expected the path of a 2-D Zarr array, got {description}.")
    return array
