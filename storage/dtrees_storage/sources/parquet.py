"""The reader of Parquet files."""

import base64
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from dtrees_storage.filters import ColumnBounds
from dtrees_storage.sources.arrays import find_first_dictionary, join_columns, slice_array
from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.parquet_dictionaries import DictionaryDecoder, open_dictionary_decoder
from dtrees_storage.sources.parquet_footer import FooterCache, ParquetFooter, open_parquet_file
from dtrees_storage.sources.parquet_pages import (
    PageIndex,
    PageRange,
    PageView,
    get_chunk_offset,
    measure_dictionary_value,
)
from dtrees_storage.sources.parquet_statistics import read_column_bounds
from dtrees_storage.sources.schema import (
    drop_index_columns,
)
from dtrees_storage.sources.source import (
    PARTITION_BYTES,
    ChunkSlices,
    ColumnSpec,
    RowRange,
    Span,
    count_rows_within,
    get_stored_types,
    get_undeclared_fields,
)
from dtrees_storage.sources.text.type_inference import NumericTextValidator
from dtrees_storage.temporary import SpillFile

if TYPE_CHECKING:
    import pyarrow.parquet as pq

_MIN_BUFFER_BYTES = 2**14
# Common Parquet writers fall back to plain encoding when a dictionary exceeds this size.
_DICTIONARY_PAGE_BYTES = 2**20
_DATA_PAGE_BYTES = 2**20  # The default size of a Parquet data page.
_BYTES_PER_DECODER = 2**15  # Estimated fixed overhead of Arrow's reader for one column.
# The assumed decoded size of a dictionary index, and of any other value narrower than 64 bits.
_SPILL_OVERHEAD_BYTES = 8_000_000  # What the allocators retain of the decoded column groups.
_DEFAULT_VALUE_BYTES = 4
_NUMBER_BYTES = {"INT32": 4, "FLOAT": 4, "INT64": 8, "INT96": 8, "DOUBLE": 8}
# A batch may exceed the requested size up to this multiple of its compressed dictionaries, if the
# reader's memory limit is at least the second multiple of that size.
_BATCH_BYTES_PER_DICTIONARY_BYTE, _BUFFER_BYTES_PER_BATCH_BYTE = 4, 16
_STRING_TYPE = "BYTE_ARRAY"
_N_SAMPLED_STRINGS = 256
# A block's columns are decoded in about this many groups, which limits the page buffers in memory.
_N_COLUMN_GROUPS = 32
# The overhead of a spilled batch is negligible with this many rows. More only fragment the heap.
_SUFFICIENT_SPILLED_ROWS = 8192


class ParquetReader:
    """Reads a Parquet file page by page. Spans are ranges of row groups."""

    has_inferred_types = False

    def __init__(
        self, file: SourceFile, options: ReadOptions, footers: FooterCache | None = None
    ) -> None:
        self._file = file
        footer = footers.get_footer(file) if footers else ParquetFooter(file)
        self._metadata, self._schema = footer.metadata, footer.schema
        self._leaf_indices = footer.leaf_indices

    @functools.cached_property
    def names(self) -> list[str]:
        return drop_index_columns(self._schema.names)

    @property
    def stored_schema(self) -> pa.Schema:
        """The Arrow schema that the writer stored in the file metadata.

        Without an "ARROW:schema" entry, return `ParquetFile.schema_arrow`, which restores the
        stored dictionary types only for string columns.
        """
        serialized = (self._metadata.metadata or {}).get(b"ARROW:schema")
        if serialized is None:
            return self._schema
        return pa.ipc.read_schema(pa.py_buffer(base64.b64decode(serialized)))

    def get_types(self, columns: Sequence[ColumnSpec]) -> list[pa.DataType]:
        return get_stored_types(self._schema, columns)

    def read_dictionary(self, name: str) -> pa.Array | None:
        """Return the first dictionary of a column, or None if the file has no rows.

        The result is empty unless the values are strings, because Arrow decodes other dictionaries.
        """
        if not pa.types.is_dictionary(self._schema.field(name).type):
            return pa.nulls(0)
        row_groups = list(range(self._metadata.num_row_groups))
        with self._file.open() as stream:
            parquet_file = open_parquet_file(stream, metadata=self._metadata)
            batches = _iter_batches(parquet_file, row_groups, self._leaf_indices[name], 1024)
            return find_first_dictionary(batches)

    def plan_spans(self, columns: Sequence[ColumnSpec]) -> list[Span]:
        spans: list[Span] = []
        leaf_indices = self._list_leaves(columns)
        for index in range(self._metadata.num_row_groups):
            n_bytes = self._estimate_decoded_bytes(index, leaf_indices)
            if spans and spans[-1].n_bytes + n_bytes <= PARTITION_BYTES:
                spans[-1] = Span(spans[-1].start, index + 1, spans[-1].n_bytes + n_bytes)
            else:
                spans.append(Span(index, index + 1, n_bytes))
        return spans

    def count_rows(self, span: Span) -> list[int]:
        """Return the row count of each row group of `span`."""
        return [self._metadata.row_group(index).num_rows for index in range(span.start, span.stop)]

    def read_bounds(self, span: Span, column: ColumnSpec) -> ColumnBounds | None:
        """Return the statistics of `column` in each row group of `span`, if they are usable."""
        leaf_index = self._leaf_indices[column.name][0]
        row_groups = map(self._metadata.row_group, range(span.start, span.stop))
        chunks = [row_group.column(leaf_index) for row_group in row_groups]
        return read_column_bounds(chunks, self._schema.field(column.name).type)

    def list_chunks(self, span: Span, columns: Sequence[ColumnSpec]) -> list[Span] | None:
        leaf_indices = self._list_leaves(columns)
        with self._file.open() as stream:
            return [
                Span(
                    index,
                    index + 1,
                    self._estimate_decoded_bytes(index, leaf_indices, stream),
                    rows=RowRange(n_rows),
                )
                for index in range(span.start, span.stop)
                if (n_rows := self._metadata.row_group(index).num_rows)
            ]

    def slice_chunk(
        self, chunk: Span, columns: Sequence[ColumnSpec], row_offsets: Sequence[int]
    ) -> ChunkSlices | None:
        leaf_indices, offsets = self._list_leaves(columns), np.array(row_offsets)
        if len(leaf_indices) > len(columns):
            return None
        pages = np.empty((len(offsets) - 1, len(columns), 1 + len(PageRange._fields)), np.int64)
        pages[:, :, 0] = leaf_indices
        sizes = np.empty(pages.shape[:2], np.int64)
        byte_offsets = np.zeros(len(offsets))
        with self._file.open() as stream:
            for column_index, leaf_index in enumerate(leaf_indices):
                if not (page_index := self._index_pages(stream, chunk.start, leaf_index)):
                    return None
                fields, sizes[:, column_index] = page_index.find_pages(offsets)
                pages[:, column_index, 1:] = fields.T
                byte_offsets += page_index.count_bytes_before(offsets)
        spans = [
            chunk.slice_rows(*rows, pages[index])._replace(n_bytes=int(n_bytes))
            for index, (rows, n_bytes) in enumerate(
                zip(itertools.pairwise(row_offsets), np.diff(byte_offsets), strict=True)
            )
        ]
        return ChunkSlices(spans, int(sizes.sum()), int(sizes.max()))

    def read(
        self, span: Span, columns: Sequence[ColumnSpec], batch_bytes: int
    ) -> Iterator[list[pa.Array]]:
        row_counts = [self._metadata.row_group(index).num_rows for index in range(span.stop)]
        row_groups = [index for index in range(span.start, span.stop) if row_counts[index]]
        if not row_groups:
            return
        first_row = sum(row_counts[: span.start])
        batches: Iterable[pa.RecordBatch]
        if span.rows and span.rows.pages is not None:
            first_row += span.rows.start or 0
            batches = self._read_pages(span.start, columns, span.rows).to_batches()
        elif span.rows:
            batches = self._read_row_groups(row_groups, columns, span.rows.n_rows)
        else:
            column_groups = self._group_columns(columns, row_groups, span.max_buffer_bytes)
            if len(column_groups) == 1:
                batches = self._stream_batches(
                    row_groups, columns, batch_bytes, span.max_buffer_bytes
                )
            else:
                batches = self._stream_by_column_group(
                    row_groups, column_groups, batch_bytes, span.max_buffer_bytes
                )
        validator = NumericTextValidator(get_undeclared_fields(self._schema, columns), first_row)
        for batch in batches:
            validator.check_rows(batch)
            arrays_by_name = dict(zip(batch.schema.names, batch.columns, strict=True))
            yield [arrays_by_name[column.name] for column in columns]

    def _read_row_groups(
        self, row_groups: list[int], columns: Sequence[ColumnSpec], n_rows: int
    ) -> Iterator[pa.RecordBatch]:
        dictionary_leaves = self._select_dictionary_encoded(self._list_leaves(columns), row_groups)
        other_columns = [
            column
            for column in columns
            if self._leaf_indices[column.name][0] not in dictionary_leaves
        ]
        group_size = -(-len(columns) // _N_COLUMN_GROUPS)
        with self._file.open() as stream:
            parquet_file = self._open_parquet(stream, _DATA_PAGE_BYTES, dictionary_leaves)
            read_leaves = functools.partial(parquet_file.reader.read_row_groups, row_groups)
            batch_lists = [
                read_leaves(self._list_leaves(group), use_threads=False).to_batches()
                for group in itertools.batched(other_columns, group_size, strict=False)
            ]
            for leaves in map(list, itertools.batched(dictionary_leaves, group_size, strict=False)):
                batches = self._decode_batches(
                    stream, parquet_file, row_groups, leaves, leaves, n_rows
                )
                batch_lists.append(list(batches))
        if any(sum(map(len, batches)) != n_rows for batches in batch_lists):
            raise _make_row_count_error(row_groups[0])
        return _join_streams(list(map(iter, batch_lists)))

    def _read_pages(
        self, row_group_index: int, columns: Sequence[ColumnSpec], rows: RowRange
    ) -> pa.Table:
        """Decode one column at a time, so that only one column's page buffers are in memory."""
        assert rows.pages is not None
        leaf_indices = self._list_leaves(columns)
        selected_pages = rows.pages[np.isin(rows.pages[:, 0], leaf_indices)].tolist()
        pages_by_leaf = {leaf_index: PageRange(*fields) for leaf_index, *fields in selected_pages}
        dictionary_leaves = [
            leaf_index
            for leaf_index, pages in pages_by_leaf.items()
            if pages.is_dictionary_preferred
        ]
        row_group, arrays = self._metadata.row_group(row_group_index), []
        with self._file.open() as stream:
            view = PageView(stream)
            parquet_file = self._open_parquet(
                pa.PythonFile(view, mode="r"), _DATA_PAGE_BYTES, dictionary_leaves
            )
            for leaf_index in leaf_indices:
                pages = pages_by_leaf[leaf_index]
                view.select_pages(row_group.column(leaf_index), pages)
                arrays.append(
                    _read_column(
                        parquet_file, row_group_index, leaf_index, pages.n_skipped_rows, rows.n_rows
                    )
                )
        return pa.table(arrays, [column.name for column in columns])

    def _stream_batches(
        self,
        row_groups: list[int],
        columns: Sequence[ColumnSpec],
        batch_bytes: int,
        max_buffer_bytes: float,
    ) -> Iterator[pa.RecordBatch]:
        leaf_indices = self._list_leaves(columns)
        dictionary_leaves = self._select_dictionary_encoded(leaf_indices, row_groups)
        with self._file.open() as stream:
            # Pages that exceed the buffer are read without a copy. A remote read takes a request.
            buffer_bytes = 0 if self._file.is_local else batch_bytes // len(leaf_indices)
            parquet_file = self._open_parquet(stream, buffer_bytes, dictionary_leaves)
            # Every batch carries the whole dictionaries, whose handling dominates small batches.
            chunks = map(self._metadata.row_group(row_groups[0]).column, dictionary_leaves)
            dictionary_bytes = sum(map(_get_compressed_dictionary_bytes, chunks))
            preferred_bytes = min(
                _BATCH_BYTES_PER_DICTIONARY_BYTE * dictionary_bytes,
                max_buffer_bytes / _BUFFER_BYTES_PER_BATCH_BYTE,
            )
            batch_bytes = max(batch_bytes, int(preferred_bytes))
            batch_rows = self._count_batch_rows(
                stream, row_groups, leaf_indices, dictionary_leaves, batch_bytes
            )
            yield from self._decode_batches(
                stream, parquet_file, row_groups, leaf_indices, dictionary_leaves, batch_rows
            )

    def _decode_batches(
        self,
        stream: pa.NativeFile,
        parquet_file: pq.ParquetFile,
        row_groups: list[int],
        leaf_indices: list[int],
        dictionary_leaves: list[int],
        batch_rows: int,
    ) -> Iterator[pa.RecordBatch]:
        """Decode `leaf_indices`. Arrow decodes the chunks that have no `DictionaryDecoder`."""
        if not dictionary_leaves:
            yield from _iter_batches(parquet_file, row_groups, leaf_indices, batch_rows)
            return
        for index in row_groups:
            decoders = {
                leaf_index: decoder
                for leaf_index in dictionary_leaves
                if (decoder := self._open_decoder(stream, index, leaf_index))
            }
            if other_leaves := [leaf for leaf in leaf_indices if leaf not in decoders]:
                batches = _iter_batches(parquet_file, [index], other_leaves, batch_rows)
            else:
                n_rows = self._metadata.row_group(index).num_rows
                batches = _iter_columnless_batches(n_rows, batch_rows)
            for batch in _share_dictionaries(batches):
                yield _append_decoded_columns(batch, decoders.values()) if decoders else batch

    def _open_decoder(
        self, stream: pa.NativeFile, row_group_index: int, leaf_index: int
    ) -> DictionaryDecoder | None:
        """Return a decoder for a chunk of a local column of strings, or None to use Arrow's."""
        column = self._metadata.schema.column(leaf_index)
        is_nested = self._leaf_indices.get(column.path) != [leaf_index]
        if is_nested or not self._file.is_local:  # Each remote page would take two requests.
            return None
        dtype = self._schema.field(column.path).type
        value_type = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
        if value_type not in (pa.string(), pa.large_string()):
            return None
        chunk = self._metadata.row_group(row_group_index).column(leaf_index)
        return open_dictionary_decoder(stream, chunk, column.max_definition_level > 0)

    def _stream_by_column_group(
        self,
        row_groups: list[int],
        column_groups: list[Sequence[ColumnSpec]],
        batch_bytes: int,
        max_buffer_bytes: float,
    ) -> Iterator[pa.RecordBatch]:
        """Decode one group of columns at a time to a spill file, then reassemble the batches."""
        leaf_groups = list(map(self._list_leaves, column_groups))
        leaf_indices = list(itertools.chain.from_iterable(leaf_groups))
        # Each spilled batch has an overhead. No page buffers exist during the join, so it can use
        # their memory to read several output batches at once, while the previous ones are in use.
        n_joined_batches = max(1, int(max_buffer_bytes - _SPILL_OVERHEAD_BYTES) // 3 // batch_bytes)
        with contextlib.closing(SpillFile()) as spill_file:
            with self._file.open() as stream:
                batch_rows = self._count_batch_rows(
                    stream, row_groups, leaf_indices, [], batch_bytes
                )
                spilled_rows = batch_rows * min(
                    n_joined_batches, -(-_SUFFICIENT_SPILLED_ROWS // batch_rows)
                )
                parquet_file = self._open_parquet(stream, 0, ())
                streams = [
                    spill_file.spill_batches(
                        _iter_batches(parquet_file, row_groups, leaves, spilled_rows)
                    )
                    for leaves in leaf_groups
                ]
            yield from _slice_batches(_join_streams(streams), batch_rows)

    def _count_batch_rows(
        self,
        stream: pa.NativeFile,
        row_groups: list[int],
        leaf_indices: list[int],
        dictionary_leaves: list[int],
        batch_bytes: int,
    ) -> int:
        """Return a row count that decodes to at most about `batch_bytes` in all `row_groups`."""
        # The pages of distinct numbers can exceed their decoded size, because of a dictionary.
        widths = {
            leaf_index: width
            for leaf_index in leaf_indices
            if (width := _NUMBER_BYTES.get(self._metadata.schema.column(leaf_index).physical_type))
        }
        expanded_leaves = sorted(set(leaf_indices).difference(dictionary_leaves, widths))
        row_counts, sizes = [], []
        limits = []
        for index in row_groups:
            row_group = self._metadata.row_group(index)
            row_counts.append(row_group.num_rows)
            sizes.append(
                row_group.num_rows * sum(widths.values())
                + self._estimate_decoded_bytes(index, dictionary_leaves)
                + self._estimate_decoded_bytes(index, expanded_leaves, stream)
            )
            if sizes[-1] <= batch_bytes:
                continue
            limits.append(count_rows_within(batch_bytes, row_counts[-1], sizes[-1]))
            # Long strings may be concentrated in a few pages. In a remote file, each page header
            # would take a request.
            for leaf_index in expanded_leaves if self._file.is_local else ():
                is_text = row_group.column(leaf_index).physical_type == _STRING_TYPE
                if is_text and (page_index := self._index_pages(stream, index, leaf_index)):
                    limits.append(page_index.count_rows_within(batch_bytes))
        return min([count_rows_within(batch_bytes, sum(row_counts), sum(sizes)), *limits])

    def _list_leaves(self, columns: Iterable[ColumnSpec]) -> list[int]:
        return [leaf_index for column in columns for leaf_index in self._leaf_indices[column.name]]

    def _index_pages(
        self, stream: pa.NativeFile, row_group_index: int, leaf_index: int
    ) -> PageIndex | None:
        if self._metadata.schema.column(leaf_index).max_repetition_level:
            return None
        chunk = self._metadata.row_group(row_group_index).column(leaf_index)
        value_bytes = self._measure_value_bytes(stream, chunk, row_group_index, leaf_index)
        try:
            return PageIndex(stream, chunk, value_bytes)
        except ValueError:
            return None  # If the file is corrupt, Arrow raises when it reads the chunk.

    def _open_parquet(
        self, stream: pa.NativeFile, buffer_bytes: int, dictionary_leaf_indices: Sequence[int]
    ) -> pq.ParquetFile:
        return open_parquet_file(
            stream,
            metadata=self._metadata,
            read_dictionary=dictionary_leaf_indices,
            # Without these two options, Arrow loads entire row groups.
            pre_buffer=False,
            buffer_size=max(_MIN_BUFFER_BYTES, buffer_bytes),
            page_checksum_verification=True,
        )

    def _group_columns(
        self, columns: Sequence[ColumnSpec], row_groups: list[int], max_buffer_bytes: float
    ) -> list[Sequence[ColumnSpec]]:
        """Group `columns` so that Arrow's page buffers per group fit `max_buffer_bytes`."""
        row_group_metadata = [self._metadata.row_group(index) for index in row_groups]
        buffer_sizes = [
            max(
                _estimate_buffer_bytes(row_group.column(leaf_index))
                for row_group in row_group_metadata
            )
            for leaf_index in self._list_leaves(columns)
        ]
        if sum(buffer_sizes) <= max_buffer_bytes:
            return [columns]
        # Use half of `max_buffer_bytes`, because the allocator does not immediately reuse the
        # memory of the previous group.
        group_size = max(1, int(max_buffer_bytes // 2 // max(buffer_sizes)))
        return list(itertools.batched(columns, group_size, strict=False))

    def _estimate_decoded_bytes(
        self, row_group_index: int, leaf_indices: list[int], stream: pa.NativeFile | None = None
    ) -> int:
        """Estimate the size of columns. With `stream`, include the expansion of encoded strings."""
        row_group = self._metadata.row_group(row_group_index)
        n_rows, n_bytes = row_group.num_rows, 0
        for leaf_index in leaf_indices:
            chunk = row_group.column(leaf_index)
            value_bytes = self._measure_value_bytes(stream, chunk, row_group_index, leaf_index)
            n_bytes += max(chunk.total_uncompressed_size, value_bytes * n_rows)
        return n_bytes

    def _measure_value_bytes(
        self,
        stream: pa.NativeFile | None,
        chunk: pq.ColumnChunkMetaData,
        row_group_index: int,
        leaf_index: int,
    ) -> int:
        """Estimate the decoded size of a value of `chunk`, unless it is in plain encoding."""
        physical_type = chunk.physical_type
        if physical_type != _STRING_TYPE or stream is None:
            return _NUMBER_BYTES.get(physical_type, _DEFAULT_VALUE_BYTES)
        value_bytes = measure_dictionary_value(stream, chunk) if chunk.has_dictionary_page else 0
        if "DELTA_BYTE_ARRAY" in chunk.encodings:  # No header has the size of the shared prefixes.
            parquet_file = self._open_parquet(stream, 0, ())
            samples = _iter_batches(
                parquet_file, [row_group_index], [leaf_index], _N_SAMPLED_STRINGS
            )
            for sample in itertools.islice(samples, 1):
                value_bytes = max(value_bytes, sample.nbytes // len(sample))
        if chunk.is_stats_set and chunk.statistics.has_null_count:
            n_valid = chunk.num_values - chunk.statistics.null_count
            value_bytes = value_bytes * n_valid // max(1, chunk.num_values)
        return max(_DEFAULT_VALUE_BYTES, value_bytes)

    def _select_dictionary_encoded(
        self, leaf_indices: list[int], row_groups: list[int]
    ) -> list[int]:
        return [index for index in leaf_indices if self._is_dictionary_encoded(index, row_groups)]

    def _is_dictionary_encoded(self, leaf_index: int, row_groups: Sequence[int]) -> bool:
        """Whether `leaf_index` is a string column that is dictionary-encoded in all `row_groups`.

        A column chunk that is much larger than a full dictionary page is assumed to have fallen
        back to plain encoding.
        """
        chunks = (
            self._metadata.row_group(row_group).column(leaf_index) for row_group in row_groups
        )
        return all(
            chunk.physical_type == _STRING_TYPE
            and chunk.has_dictionary_page
            and not any(encoding.startswith("DELTA") for encoding in chunk.encodings)
            and chunk.total_uncompressed_size < _DICTIONARY_PAGE_BYTES + 2 * chunk.num_values
            for chunk in chunks
        )


def _iter_batches(
    parquet_file: pq.ParquetFile, row_groups: list[int], leaf_indices: list[int], batch_rows: int
) -> Iterator[pa.RecordBatch]:
    # Select columns by leaf index, because Arrow interprets a dot in a column name as nesting.
    return parquet_file.reader.iter_batches(batch_rows, row_groups, leaf_indices, use_threads=False)


def _append_decoded_columns(
    batch: pa.RecordBatch, decoders: Iterable[DictionaryDecoder]
) -> pa.RecordBatch:
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    return pa.record_batch(
        columns | {decoder.name: decoder.read(len(batch)) for decoder in decoders}
    )


def _iter_columnless_batches(n_rows: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
    """Yield batches that have only a row count. Arrow yields none if no column is selected."""
    for start in range(0, n_rows, batch_rows):
        yield pa.record_batch({"": pa.nulls(min(batch_rows, n_rows - start))}).select([])


def _get_compressed_dictionary_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    return chunk.data_page_offset - get_chunk_offset(chunk)


def _share_dictionaries(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Replace each dictionary that equals the previous batch's, so that its copy is freed."""
    dictionaries: dict[int, pa.Array] = {}
    for batch in batches:
        arrays = batch.columns
        for index, values in enumerate(arrays):
            if not isinstance(values, pa.DictionaryArray):
                continue
            if index in dictionaries and values.dictionary.equals(dictionaries[index]):
                arrays[index] = pa.DictionaryArray.from_arrays(
                    values.indices, dictionaries[index], ordered=values.type.ordered, safe=False
                )
            else:
                dictionaries[index] = values.dictionary
        yield pa.RecordBatch.from_arrays(arrays, schema=batch.schema) if dictionaries else batch


def _read_column(
    parquet_file: pq.ParquetFile, row_group: int, leaf_index: int, start: int, n_rows: int
) -> pa.ChunkedArray:
    """Return `n_rows` values of a column, from the row `start`."""
    arrays = []
    # Arrow ends a batch early where the dictionary changes.
    for batch in _iter_batches(parquet_file, [row_group], [leaf_index], start + n_rows):
        if start < len(batch):
            arrays.append(slice_array(batch.column(0), start, n_rows))
            n_rows -= len(arrays[-1])
        start = max(0, start - len(batch))
        if not n_rows:
            return pa.chunked_array(arrays)
    raise _make_row_count_error(row_group)


def _make_row_count_error(row_group: int) -> ValueError:
    return ValueError(f"Row group {row_group} has fewer rows than the footer specifies.")


def _join_streams(streams: Sequence[Iterator[pa.RecordBatch]]) -> Iterator[pa.RecordBatch]:
    """Join the columns of `streams`. Arrow ends a batch early where a dictionary changes."""
    remainders: list[pa.RecordBatch | None] = [None] * len(streams)
    while True:
        pairs = zip(remainders, streams, strict=True)
        batches = [
            batch for remainder, stream in pairs if (batch := remainder or next(stream, None))
        ]
        if len(batches) < len(streams):
            if batches:
                raise ValueError("The columns have different row counts.")
            return
        n_rows = min(map(len, batches))
        remainders = [batch[n_rows:] if len(batch) > n_rows else None for batch in batches]
        yield join_columns([batch[:n_rows] if len(batch) > n_rows else batch for batch in batches])
        del batches


def _slice_batches(batches: Iterable[pa.RecordBatch], n_rows: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield from (batch.slice(start, n_rows) for start in range(0, len(batch), n_rows))


def _estimate_buffer_bytes(chunk: pq.ColumnChunkMetaData) -> int:
    """Estimate Arrow's memory for `chunk`: a compressed page, a decoded page and a dictionary."""
    chunk_bytes = chunk.total_uncompressed_size
    dictionary_bytes = min(chunk_bytes, _DICTIONARY_PAGE_BYTES) if chunk.has_dictionary_page else 0
    return _BYTES_PER_DECODER + 2 * min(chunk_bytes, _DATA_PAGE_BYTES) + dictionary_bytes
