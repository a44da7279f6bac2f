"""Reader for LibSVM text, `label [qid:Q] index:value ...`. Absent entries are zero.

The features can be read as dense columns "x0", "x1" and so on, or as the one `SPARSE_COLUMN`, whose
size depends only on the number of entries.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees_storage.resources import resolve_thread_count
from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.positional_names import POSITIONAL_NAME_PATTERN
from dtrees_storage.sources.schema import (
    MAX_COLUMNS,
    SPARSE_COLUMN,
    SPARSE_TYPE,
)
from dtrees_storage.sources.source import ColumnSpec, Span, add_filename_to_errors
from dtrees_storage.sources.tables import make_default_names
from dtrees_storage.sources.text.chunking import TextChunk, TextFile, TextReader
from dtrees_storage.sources.text.libsvm_parser import LibsvmRows, parse_libsvm, scan_indices
from dtrees_storage.sources.text.type_inference import parse_strings

#: A model stores a few bytes for every feature up to the highest index, whether or not it occurs.
MAX_FEATURES = 100_000_000

_VALUE_BYTES = 8  # Feature values are decoded as float64.
_MAX_SPARSE_BATCH_BYTES = 2**20  # A short entry decodes to four times the size of its text.
_MAX_SCAN_THREADS = 8  # Each needs about 2 MB, which no memory budget accounts for.


class LibsvmReader(TextReader):
    """Reads a LibSVM file. `options.column_names` must be the result of `list_libsvm_columns`."""

    def __init__(self, file: SourceFile, options: ReadOptions) -> None:
        self.names = list(options.column_names or ())
        self.text_file = TextFile(file, options.encoding)

    def plan_spans(self, columns: Sequence[ColumnSpec]) -> list[Span]:
        first_chunk = next(self.text_file.iter_chunks(), TextChunk(0, bytearray(b"\n"), True))
        decoded_bytes = _VALUE_BYTES * len(columns) * len(first_chunk.data.splitlines())
        if any(column.name == SPARSE_COLUMN for column in columns):
            decoded_bytes += 2 * _VALUE_BYTES * first_chunk.data.count(b":")
        decoded_size_ratio = decoded_bytes / len(first_chunk.data)
        spans = self.text_file.plan_spans()
        return [span._replace(n_bytes=int(span.n_bytes * decoded_size_ratio)) for span in spans]

    def read(
        self, span: Span, columns: Sequence[ColumnSpec], batch_bytes: int
    ) -> Iterator[list[pa.Array]]:
        if any(column.name == SPARSE_COLUMN for column in columns):
            batch_bytes = min(batch_bytes, _MAX_SPARSE_BATCH_BYTES)
        return super().read(span, columns, batch_bytes)

    def parse_chunk(
        self, chunk: TextChunk, columns: Sequence[ColumnSpec], batch_bytes: int = 1
    ) -> Iterator[list[pa.Array]]:
        rows = parse_libsvm(chunk.data)
        chunk_arrays = {
            column.name: _read_column(rows, column)
            for column in columns
            if column.name in ("label", "qid", SPARSE_COLUMN)
        }
        dense_names = [column.name for column in columns if column.name not in chunk_arrays]
        if not dense_names:
            yield list(chunk_arrays.values())
            return
        batch_rows = max(1, batch_bytes // (_VALUE_BYTES * len(columns)))
        for start, dense_batch in _iter_dense_batches(rows, dense_names, batch_rows):
            arrays = dict(zip(dense_names, map(pa.array, dense_batch), strict=True))
            for name, values in chunk_arrays.items():
                arrays[name] = values.slice(start, batch_rows)
            yield [arrays[column.name] for column in columns]


class LibsvmSummary(NamedTuple):
    """The columns that occur in LibSVM text."""

    has_qid: bool = False
    min_index: int = MAX_FEATURES
    max_index: int = -1

    @property
    def metadata_names(self) -> tuple[str, ...]:
        return ("label", "qid") if self.has_qid else ("label",)

    @property
    def index_range(self) -> range:
        return range(min(self.min_index, self.max_index + 1), self.max_index + 1)

    def merge(self, other: LibsvmSummary) -> LibsvmSummary:
        return LibsvmSummary(
            self.has_qid or other.has_qid,
            min(self.min_index, other.min_index),
            max(self.max_index, other.max_index),
        )


def scan_libsvm_files(files: Sequence[SourceFile], options: ReadOptions) -> LibsvmSummary:
    """Summarize all rows of `files`, on one thread for each span."""
    stop_event = threading.Event()

    def scan_span(reader: LibsvmReader, span: Span) -> LibsvmSummary:
        summary = LibsvmSummary()
        with add_filename_to_errors(reader.text_file.file.path):
            for index, chunk in enumerate(reader.text_file.iter_chunks(span)):
                # The first chunk is validated, so that a file in another format is rejected now.
                summary = summary.merge(_summarize_chunk(reader, chunk, should_validate=not index))
                if summary.max_index >= MAX_FEATURES:
                    raise ValueError(
                        f"Feature index {summary.max_index:,} exceeds the limit of "
                        f"{MAX_FEATURES:,} columns. Renumber or hash the features."
                    )
                if stop_event.is_set():
                    break
        return summary

    readers = [LibsvmReader(file, options) for file in files]
    n_threads = min(_MAX_SCAN_THREADS, resolve_thread_count(-1))
    with ThreadPoolExecutor(n_threads, "dtrees-scan") as pool:
        try:
            futures = [
                pool.submit(scan_span, reader, span)
                for reader in readers
                for span in reader.text_file.plan_spans()
            ]
            summaries = (future.result() for future in futures)
            return functools.reduce(LibsvmSummary.merge, summaries, LibsvmSummary())
        finally:
            stop_event.set()
            pool.shutdown(cancel_futures=True)


def list_libsvm_columns(
    files: Sequence[SourceFile], options: ReadOptions, columns: Sequence[str] | None
) -> list[str]:
    """Return the column names to use for all `files`.

    If `columns` is given, it determines the features, and only each file's first chunk is scanned.
    """
    if columns is None:
        summary = scan_libsvm_files(files, options)
        if summary.max_index >= MAX_COLUMNS:
            raise ValueError(
                f"Feature index {summary.max_index:,} exceeds the limit of {MAX_COLUMNS:,} dense "
                "columns. Pass the LibSVM files to fit or predict, which keep them sparse, or "
                "select columns."
            )
        return [*summary.metadata_names, *make_default_names(summary.max_index + 1)]
    summary = LibsvmSummary()
    for file in files:
        reader = LibsvmReader(file, options)
        chunks = reader.text_file.iter_chunks()
        with add_filename_to_errors(file.path), contextlib.closing(chunks):
            if first_chunk := next(chunks, None):
                summary = summary.merge(_summarize_chunk(reader, first_chunk, should_validate=True))
    features = (
        name for name in columns if name == SPARSE_COLUMN or POSITIONAL_NAME_PATTERN.fullmatch(name)
    )
    return [*summary.metadata_names, *features]


def _summarize_chunk(
    reader: LibsvmReader, chunk: TextChunk, should_validate: bool
) -> LibsvmSummary:
    if should_validate or b"#" in chunk.data:
        with reader.add_line_number_to_errors(chunk):
            rows = parse_libsvm(chunk.data)
        has_qid, indices = (rows.query_ids >= 0).any(), rows.indices
    else:
        indices = scan_indices(chunk.data)
        if has_qid := indices.min(initial=0) < 0:
            indices = indices[indices >= 0]
    min_index, max_index = indices.min(initial=MAX_FEATURES), indices.max(initial=-1)
    return LibsvmSummary(bool(has_qid), int(min_index), int(max_index))


def _read_column(rows: LibsvmRows, column: ColumnSpec) -> pa.Array:
    """Return "label", "qid" or `SPARSE_COLUMN`."""
    if column.name == "label":
        column = column._replace(declared_type=column.declared_type or "number")
        return parse_strings(rows.get_labels(), column, ReadOptions())
    if column.name == "qid":
        return pa.array(rows.query_ids, mask=rows.query_ids < 0)
    fields = list(SPARSE_TYPE.value_type)
    entries = pa.StructArray.from_arrays([rows.indices, rows.values], fields=fields)
    return pa.LargeListArray.from_arrays(rows.row_offsets, entries)


def _iter_dense_batches(
    rows: LibsvmRows, feature_names: Sequence[str], batch_rows: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the start row of each batch, and its values with shape (n_features, n_batch_rows)."""
    n_rows = len(rows.query_ids)
    feature_indices = pa.array([int(name[1:]) for name in feature_names], pa.int64())
    output_indices = pc.index_in(rows.indices, feature_indices)
    is_selected = output_indices.is_valid().to_numpy(zero_copy_only=False)
    row_indices = np.repeat(np.arange(n_rows), np.diff(rows.row_offsets))[is_selected]
    values, output_indices = rows.values[is_selected], output_indices.drop_null().to_numpy()
    for start in range(0, max(1, n_rows), batch_rows):
        dense_batch = np.zeros((len(feature_names), min(batch_rows, n_rows - start)))
        entries = slice(*np.searchsorted(row_indices, [start, start + batch_rows]))
        dense_batch[output_indices[entries], row_indices[entries] - start] = values[entries]
        yield start, dense_batch
