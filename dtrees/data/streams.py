"""Inputs that only this process can read: Arrow streams, PyArrow datasets and Polars lazy frames.

A stream is copied to scratch in partitions of one block. Tasks can then read it in parallel, again
after a worker is lost, and on a cluster.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from dtrees.data.memory_planner import (
    MIN_BYTES_PER_THREAD,
    coalesce_batches,
    compute_batch_bytes,
    count_decoded_bytes,
    estimate_row_bytes,
    estimate_thread_overhead,
)
from dtrees_storage.chunked_arrays import combine_table_chunks
from dtrees_storage.sources.arrow_scans import get_scan_schema, open_scan_reader
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import find_columns
from dtrees_storage.sources.tables import is_arrow_scan
from dtrees_storage.temporary import (
    ScratchDirectories,
    ScratchPaths,
    open_ipc_stream,
    wrap_write_errors,
    write_ipc_stream,
)

#: The size of a row with strings, whose lengths are not known before they are read.
_ASSUMED_TEXT_ROW_BYTES = 4000
#: DuckDB holds about three vectors of 2,048 rows, whatever batch size is requested.
_DUCKDB_BUFFERED_ROWS = 3 * 2048
#: The query plan and the scan state of DuckDB and Polars, as measured.
_ENGINE_BYTES_PER_COLUMN = 8000


class LazyPartition:
    """Rows that only this process can load. A Dask executor loads them just before sending them.

    This is not a dataclass, because Dask traverses the fields of dataclass arguments.
    """

    def __init__(self, load_table: Callable[[], Any], n_rows: int, n_bytes: int) -> None:
        self.load_table = load_table
        self.n_rows = n_rows
        self.n_bytes = n_bytes


@dataclass(eq=False)
class ArrowStream:
    """An Arrow stream, a PyArrow dataset, a DuckDB relation or a Polars `LazyFrame`."""

    _producer: Any
    #: Has no rows. An ordered dictionary column has the longest dictionary that has been read.
    empty_table: pa.Table
    scratch: ScratchDirectories | None = None
    #: A PyArrow dataset skips the partitions that fail the `filters` of these options.
    options: ReadOptions | None = None
    _partitions: list[LazyPartition] | None = None

    @classmethod
    def from_input(cls, data: Any) -> ArrowStream:
        """Read the schema of `data`, but no rows. An `ArrowStream` is returned unchanged."""
        if isinstance(data, ArrowStream):
            return data
        if is_lazy_frame(data):
            return cls(data, data.collect_schema().to_frame().to_arrow())
        if _is_relation(data):
            return cls(data, data.limit(0).to_arrow_table())
        if is_arrow_scan(data):
            return cls(data, pa.Table.from_batches([], get_scan_schema(data)))
        reader = pa.RecordBatchReader.from_stream(data)
        return cls(reader, pa.Table.from_batches([], reader.schema))

    @property
    def is_repeatable(self) -> bool:
        """Whether the stream is a query, which each call of `collect_batches` runs again."""
        return is_lazy_frame(self._producer) or _is_relation(self._producer)

    def estimate_copy_bytes(self, columns: Sequence[str]) -> int:
        """Return the memory to copy `columns` to scratch, with an engine's buffers for a scan."""
        n_bytes = MIN_BYTES_PER_THREAD + estimate_thread_overhead(len(columns))
        if _is_relation(self._producer):  # A relation produces all its columns.
            types = self.empty_table.schema.types
            n_bytes += _DUCKDB_BUFFERED_ROWS * estimate_row_bytes(types)
            return n_bytes + _ENGINE_BYTES_PER_COLUMN * len(types)
        return n_bytes + is_lazy_frame(self._producer) * _ENGINE_BYTES_PER_COLUMN * len(columns)

    def collect_batches(self, columns: Sequence[str], batch_bytes: int) -> Iterator[pa.RecordBatch]:
        """Consume the stream. `batch_bytes` applies only if the producer accepts a batch size."""
        producer, schema = self._producer, self.empty_table.schema
        selected_names = set(find_columns(columns, schema.names).values())
        indices = [index for index, name in enumerate(schema.names) if name in selected_names]
        if is_lazy_frame(producer):
            # Select by index, because Polars interprets names such as "*" as patterns.
            frame = producer.select(sys.modules["polars"].nth(indices))
            batch_rows = _compute_batch_rows(self.empty_table.select(indices).schema, batch_bytes)
            for chunk in frame.collect_batches(chunk_size=batch_rows, lazy=True):
                yield from chunk.to_arrow().to_batches()
            return
        if is_arrow_scan(producer):
            selected_schema = self.empty_table.select(indices).schema
            batch_rows = _compute_batch_rows(selected_schema, batch_bytes)
            yield from open_scan_reader(producer, self.options, selected_schema.names, batch_rows)
            return
        if _is_relation(producer):
            producer = producer.to_arrow_reader(_compute_batch_rows(schema, batch_bytes))
        for batch in producer:
            yield batch.select(indices)

    def copy_to_scratch(
        self, columns: Sequence[str], convert: Callable[[pa.Table], pa.Table], block_bytes: int
    ) -> list[LazyPartition]:
        """Return partitions of `columns`. Later calls return the partitions of the first call."""
        if self._partitions is None:
            row_bytes = estimate_row_bytes(
                filter(pa.types.is_primitive, self.empty_table.schema.types)
            )
            batches = self.collect_batches(columns, compute_batch_bytes(block_bytes, row_bytes))
            tables = coalesce_batches(self._record_dictionaries(batches), block_bytes)
            self._partitions = [
                self._write_partition(index, convert(table)) for index, table in enumerate(tables)
            ]
        return self._partitions

    def _record_dictionaries(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        schema = self.empty_table.schema
        ordered_names = [field.name for field in schema if getattr(field.type, "ordered", False)]
        lengths = dict.fromkeys(ordered_names, 0)
        for batch in batches:
            for name in lengths.keys() & batch.schema.names if lengths else ():
                if len(batch[name].dictionary) > lengths[name]:
                    lengths[name] = len(batch[name].dictionary)
                    self.empty_table = self.empty_table.set_column(
                        schema.names.index(name), batch.field(name), batch[name][:0]
                    )
            yield batch

    def _write_partition(self, index: int, table: pa.Table) -> LazyPartition:
        assert self.scratch
        directories = self.scratch.directories
        path = directories[index % len(directories)] / f"stream-{index}.arrows"
        with wrap_write_errors(path.parent), pa.OSFile(str(path), "wb") as file:
            write_ipc_stream(file, combine_table_chunks(table), should_compress=False)
        load_table = functools.partial(_read_table, path)
        return LazyPartition(load_table, len(table), count_decoded_bytes(table))


@contextlib.contextmanager
def provide_scratch(X: object, scratch: ScratchPaths) -> Iterator[None]:
    """If `X` is an `ArrowStream` without scratch directories, give it some until the exit."""
    if isinstance(X, ArrowStream) and X.scratch is None:
        with ScratchDirectories(scratch) as X.scratch:
            yield
    else:
        yield


def is_lazy_frame(data: object) -> bool:
    """Return whether `data` is a Polars `LazyFrame`. A `DataFrame` has only `collect_schema`."""
    return hasattr(type(data), "collect_schema") and hasattr(type(data), "collect_batches")


def _is_relation(data: object) -> bool:
    # A DuckDB relation's own Arrow stream has batches of a million rows.
    return hasattr(type(data), "to_arrow_reader") and hasattr(type(data), "limit")


def _compute_batch_rows(schema: pa.Schema, batch_bytes: int) -> int:
    fixed_types = list(filter(pa.types.is_primitive, schema.types))
    n_rows = max(1, batch_bytes // max(1, estimate_row_bytes(fixed_types)))
    max_text_rows = max(1, batch_bytes // _ASSUMED_TEXT_ROW_BYTES)
    return n_rows if len(fixed_types) == len(schema) else min(n_rows, max_text_rows)


def _read_table(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as file:
        return open_ipc_stream(file.read_buffer()).read_all()
