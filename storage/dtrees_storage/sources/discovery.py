"""Detect the format and schema of files, tables and streams, and open them as a `Source`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from dtrees_storage.filters import list_filter_columns
from dtrees_storage.sources.files import Locations, SourceFile
from dtrees_storage.sources.hive import ConstantColumnReader, find_enclosing_keys, parse_hive_types
from dtrees_storage.sources.ipc import IPC_FILE_MAGIC, IpcReader
from dtrees_storage.sources.options import ColumnType, FileFormat, ReadOptions
from dtrees_storage.sources.parquet import ParquetReader
from dtrees_storage.sources.parquet_footer import FooterCache
from dtrees_storage.sources.positional_names import PositionalNames
from dtrees_storage.sources.pushdown import (
    SourceFilter,
    get_stored_reader,
    prune_files,
)
from dtrees_storage.sources.remote import MAX_CONCURRENT_REQUESTS, map_requests
from dtrees_storage.sources.schema import (
    check_period_frequency,
    find_columns,
    find_period_frequencies,
    find_promotions,
    get_observed_type,
    make_field,
    match_columns,
)
from dtrees_storage.sources.schema_merger import FileRange, SchemaMerger
from dtrees_storage.sources.source import (
    PARTITION_BYTES,
    ColumnSpec,
    FileReader,
    SchemaPromotionError,
    Source,
    SourceDescription,
    TablePartition,
    add_filename_to_errors,
    cast_batch,
    get_canonical_schema,
    iter_table_batches,
    split_into_spans,
)
from dtrees_storage.sources.table_filter import TableFilter, filter_rows
from dtrees_storage.sources.table_objects import list_source_files
from dtrees_storage.sources.table_reader import RowSelectionReader, TableFileReader, open_table_file
from dtrees_storage.sources.tables import is_file_input, is_stream, to_arrow
from dtrees_storage.sources.text.csv import CsvReader
from dtrees_storage.sources.text.jsonl import JsonLinesReader
from dtrees_storage.sources.text.libsvm import LibsvmReader, list_libsvm_columns, scan_libsvm_files
from dtrees_storage.sources.text.type_inference import make_numeric_text_validator
from dtrees_storage.sources.zarr_array import ZarrReader
from dtrees_storage.temporary import SpillFile, SpillRecord

_SPILL_RECORD_BYTES = 2**20

# Without this limit, many small files would form one partition and not be read in parallel.
_MAX_FILES_PER_PARTITION = 256

_DEFAULT_OPTIONS = ReadOptions()

type _Promotions = dict[str, pa.DataType]  # Maps a column name to its promoted type.
type _TableConverter = Callable[[object], pa.Table]

_READERS: dict[FileFormat, Callable[[SourceFile, ReadOptions], FileReader]] = {
    "arrow": IpcReader,
    "csv": CsvReader,
    "jsonl": JsonLinesReader,
    "libsvm": LibsvmReader,
    "zarr": ZarrReader,
}
_MAGIC_BYTES: dict[bytes, FileFormat] = {
    b"PAR1": "parquet",
    IPC_FILE_MAGIC: "arrow",
    b"\xff\xff\xff\xff": "arrow",  # The continuation marker that starts an IPC stream.
    b'{"': "jsonl",
}
_WORKBOOK_MAGIC_BYTES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # ZIP (.xlsx) and OLE2 (.xls).

_READERS_WITH_STORED_SCHEMA = (ParquetReader, IpcReader, TableFileReader, RowSelectionReader)


def _open_stream(data: object, convert_to_arrow: _TableConverter, options: ReadOptions) -> Source:
    """Copy a single-pass Arrow stream to a spill file, so that its partitions can be reread."""
    stream = pa.RecordBatchReader.from_stream(data)
    schema = get_canonical_schema(convert_to_arrow(pa.Table.from_batches([], stream.schema)))
    selected_names = set(find_columns(schema.names, stream.schema.names).values())
    selected_schema = pa.schema(field for field in stream.schema if field.name in selected_names)
    validator = make_numeric_text_validator(selected_schema, options.column_types)
    table_filter = None if options.filters is None else TableFilter(options)
    if table_filter:
        table_filter.check_schema(stream.schema.empty_table())
    spill_file = SpillFile()
    record_groups: list[list[SpillRecord]] = []
    group_bytes = PARTITION_BYTES  # Makes the first batch start a new group.
    for batch in stream:
        validator.check_rows(batch)
        table = convert_to_arrow(batch)
        if table_filter:
            table = table.filter(table_filter.compute_mask(batch))
        for record_batch in iter_table_batches(table, _SPILL_RECORD_BYTES):
            if group_bytes >= PARTITION_BYTES:
                record_groups.append([])
                group_bytes = 0
            record_groups[-1].append(spill_file.append(record_batch))
            group_bytes += record_groups[-1][-1].n_decoded_bytes
    partitions = (
        _SpilledPartition(spill_file, records, f"stream part {index}")
        for index, records in enumerate(record_groups)
    )
    return Source(schema, tuple(partitions))


@dataclass(frozen=True)
class _SpilledPartition:
    """A partition of a stream whose batches are stored in a spill file."""

    spill_file: SpillFile
    records: list[SpillRecord]
    name: str

    @property
    def n_bytes(self) -> int:
        return sum(record.n_decoded_bytes for record in self.records)

    def iter_batches(self, schema: pa.Schema, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        for record in self.records:
            partition = TablePartition(self.spill_file.read(record), self.name)
            yield from partition.iter_batches(schema, batch_bytes)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the rows, because other processes cannot open the spill file."""
        tables = [self.spill_file.read(record) for record in self.records]
        if len({str(table.schema) for table in tables}) > 1:
            tables = [table.cast(get_canonical_schema(table)) for table in tables]
        return TablePartition, (pa.concat_tables(tables), self.name)


@dataclass(frozen=True)
class FilePartition:
    """A partition that consists of spans of one or more files."""

    ranges: tuple[FileRange, ...]
    options: ReadOptions
    declared_types: Mapping[str, ColumnType]
    max_buffer_bytes: float = math.inf
    #: Shared by all partitions of a source.
    footers: FooterCache = dataclasses.field(default_factory=FooterCache, compare=False)
    row_filter: SourceFilter | None = None

    @property
    def name(self) -> str:
        n_other_files = len(self.ranges) - 1
        return self.ranges[0].file.name + (f" and {n_other_files} more" if n_other_files else "")

    @property
    def n_bytes(self) -> int:
        return sum(file_range.span.n_bytes for file_range in self.ranges)

    def iter_batches(self, schema: pa.Schema, batch_bytes: int) -> Iterator[pa.RecordBatch]:
        # Once a column needs a wider type, the remaining rows are scanned but not yielded. The
        # error then lists all promotions for this partition, so the caller restarts only once.
        promotions: _Promotions = {}
        for file_range in self.ranges:
            with add_filename_to_errors(file_range.file.path):
                batches = self._read_range(file_range, schema, batch_bytes, promotions)
                yield from _iter_verified_batches(file_range.file, batches)
        if promotions:
            raise SchemaPromotionError(pa.schema(promotions))

    def open_stored_columns(
        self, file_range: FileRange, schema: pa.Schema
    ) -> tuple[FileReader, list[ColumnSpec]]:
        """Return the reader of the file's format, and the columns that it reads for `schema`."""
        types = {field.name: get_observed_type(field) for field in schema}
        return get_stored_reader(
            *self._open_range(file_range, self._add_filter_types(file_range, types))
        )

    def _add_filter_types(
        self, file_range: FileRange, types: Mapping[str, pa.DataType]
    ) -> dict[str, pa.DataType]:
        """Return `types`, followed by the other columns that the mask of `file_range` reads."""
        filter_types = self.row_filter.types if self.row_filter and file_range.needs_mask else {}
        return {**types, **filter_types, **types}

    def _open_range(
        self, file_range: FileRange, types: Mapping[str, pa.DataType]
    ) -> tuple[FileReader, list[ColumnSpec]]:
        file, stored_names = file_range.file, file_range.stored_names
        columns = [
            ColumnSpec(stored_names.get(name, name), dtype, self.declared_types.get(name))
            for name, dtype in types.items()
        ]
        reader = _open_format_reader(file, self.options, self.footers)
        return _add_hive_columns(reader, file), columns

    def _read_range(
        self, file_range: FileRange, schema: pa.Schema, batch_bytes: int, promotions: _Promotions
    ) -> Iterator[pa.RecordBatch]:
        """Add required type promotions to `promotions`. Yield batches only while there are none."""
        span = file_range.span._replace(max_buffer_bytes=self.max_buffer_bytes)
        types = {field.name: get_observed_type(field) for field in schema} | promotions
        read_types = self._add_filter_types(file_range, types)
        reader, columns = self._open_range(file_range, read_types)
        for read_arrays in reader.read(span, columns, batch_bytes):
            arrays = read_arrays[: len(types)]
            if reader.has_inferred_types:
                array_types = zip(types, (values.type for values in arrays), strict=True)
                new_promotions = find_promotions(types, array_types)
                types.update(new_promotions)
                promotions.update(new_promotions)
            if promotions:
                continue
            if self.row_filter and file_range.needs_mask:
                arrays_by_name = dict(zip(read_types, read_arrays, strict=True))
                mask = self.row_filter.compute_mask(
                    arrays_by_name, read_types, reader.has_inferred_types
                )
                arrays = filter_rows(pa.record_batch(arrays, schema.names), mask).columns
            if len(arrays[0]):
                yield cast_batch(arrays, schema)


def limit_reader_memory(source: Source, n_bytes: int) -> Source:
    """Limit the memory of each partition's file reader, excluding its batches, to `n_bytes`."""
    partitions = (
        replace(partition, max_buffer_bytes=n_bytes)
        if isinstance(partition, FilePartition)
        else partition
        for partition in source.partitions
    )
    return replace(source, partitions=tuple(partitions))


def _coalesce_ranges(ranges: Iterable[FileRange]) -> Iterator[tuple[FileRange, ...]]:
    """Group consecutive ranges, limited by `PARTITION_BYTES` and `_MAX_FILES_PER_PARTITION`."""
    group: list[FileRange] = []
    group_bytes = 0
    for file_range in ranges:
        is_too_large = group_bytes + file_range.span.n_bytes > PARTITION_BYTES
        if group and (is_too_large or len(group) == _MAX_FILES_PER_PARTITION):
            yield tuple(group)
            group, group_bytes = [], 0
        group.append(file_range)
        group_bytes += file_range.span.n_bytes
    if group:
        yield tuple(group)


def _iter_verified_batches(
    file: SourceFile, batches: Iterator[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Yield each batch only after verifying that `file` did not change while it was read."""
    with file.detect_changes():
        for batch in batches:
            if not file.has_conditional_reads:
                file.check_unchanged()
            yield batch


def open_source(
    data: Any,
    options: ReadOptions = _DEFAULT_OPTIONS,
    *,
    columns: Sequence[str] | None = None,
    drop: Sequence[str] = (),
) -> Source:
    """Infer the schema of files, a table or a stream, and split it into partitions.

    If `columns` is given, the schema has those names in that order, matched by `match_columns`.
    Columns that are dropped or not selected are never decoded, unless `options.filters` reads them.
    """
    if is_file_input(data):
        source = _open_files(data, options, columns, drop)
    else:
        convert_to_arrow = functools.partial(
            to_arrow, columns=columns, drop=drop, column_types=options.column_types
        )
        source = (_open_stream if is_stream(data) else _open_table)(data, convert_to_arrow, options)
    if not source.schema.names:
        raise ValueError("The data has no columns to read.")
    return source


def _open_table(data: object, convert_to_arrow: _TableConverter, options: ReadOptions) -> Source:
    table = convert_to_arrow(data)
    if options.filters is not None:
        table = table.filter(TableFilter(options).compute_mask(data))
    make_numeric_text_validator(table.schema, options.column_types).check_rows(table)
    partitions = (
        TablePartition(table[span.start : span.stop], f"rows {span.start} to {span.stop - 1}")
        for span in split_into_spans(table.num_rows, table.nbytes)
    )
    return Source(get_canonical_schema(table), tuple(partitions))


def _open_files(
    data: Locations, options: ReadOptions, columns: Sequence[str] | None, drop: Sequence[str]
) -> Source:
    all_files = list_source_files(data, options)
    files = _select_matching_files(all_files, options)
    filter_names = () if options.filters is None else list_filter_columns(options.filters)
    # The columns that only the filter reads are merged like the others, and then removed.
    hidden_names = list(find_columns(filter_names, drop).values())
    drop = [name for name in drop if name not in hidden_names]
    if columns is not None and filter_names:
        selected_names = find_columns(filter_names, columns)
        unselected_names = [name for name in filter_names if name not in selected_names]
        columns, hidden_names = [*columns, *unselected_names], hidden_names + unselected_names
    # A LibSVM file omits zero features, so the columns are determined from all files.
    if libsvm_files := _select_libsvm_files(files, options):
        names = list_libsvm_columns(libsvm_files, options, columns)
        options = replace(options, column_names=names)
    merger = SchemaMerger(options, columns, drop, filter_names)
    description, frequencies = None, dict[str, str]()
    footers = FooterCache()
    for file, reader in _open_readers(files, options, footers):
        with add_filename_to_errors(file.path):
            merger.add_file(file, reader)
            if description is None and reader.names:
                keys = find_enclosing_keys(all_files, file)
                description = replace(_describe_file(reader, options), enclosing_keys=keys)
                frequencies = find_period_frequencies(description.stored_schema or ())
            elif frequencies and reader.names:
                stored_schema = _describe_file(reader, options).stored_schema
                file_frequencies = find_period_frequencies(stored_schema or ())
                for name in frequencies.keys() & merger.types.keys():
                    check_period_frequency(name, file_frequencies.get(name), frequencies[name])
    if not merger.types:
        raise ValueError(f"{files[0].name} has no rows or no columns to read.")
    if columns is None:
        match_columns(drop, list(merger.seen_names))  # Raises for a name that is in no file.
    hidden_names = list(find_columns(hidden_names, list(merger.types)).values())
    # Declaring a hidden column as text exempts it from the check for numbers stored as strings.
    text_names = (name for name in hidden_names if merger.types[name] == pa.string())
    declared_types = merger.declared_types
    declared_types |= dict.fromkeys(text_names, "text")
    fields = [
        make_field(name, dtype, declared_types.get(name))
        for name, dtype in merger.types.items()
        if name not in hidden_names
    ]
    row_filter, selected_ranges = merger.apply_filter()
    options = replace(options, filters=None)  # `row_filter` has it, in a form that is quick to use.
    partitions = (
        FilePartition(ranges, options, declared_types, footers=footers, row_filter=row_filter)
        for ranges in _coalesce_ranges(selected_ranges)
    )
    return Source(pa.schema(fields), tuple(partitions), description)


def _select_matching_files(files: list[SourceFile], options: ReadOptions) -> list[SourceFile]:
    """Return the non-empty files that `options.filters` may match, with their Hive keys parsed."""

    def read_names(file: SourceFile) -> list[str]:
        with add_filename_to_errors(file.path):
            return _open_format_reader(file, options).names

    if not (nonempty_files := [file for file in files if not file.is_empty]):
        raise ValueError(f"{files[0].name} has no rows or no columns to read.")
    return prune_files(parse_hive_types(nonempty_files, options), options, read_names)


def _open_readers(
    files: list[SourceFile], options: ReadOptions, footers: FooterCache
) -> Iterator[tuple[SourceFile, FileReader]]:
    """Open readers in order. Remote files are opened concurrently to hide request latency."""

    def open_file(file: SourceFile) -> tuple[SourceFile, FileReader]:
        with add_filename_to_errors(file.path):
            return _open_reader_with_hive_columns(file, options, footers)

    for group in itertools.batched(files, MAX_CONCURRENT_REQUESTS, strict=False):
        if group[0].is_local:  # Open local files lazily, to hold one file's metadata at a time.
            yield from map(open_file, group)
        else:
            yield from map_requests(open_file, group, group[0].filesystem)


def _open_reader_with_hive_columns(
    file: SourceFile, options: ReadOptions, footers: FooterCache | None = None
) -> tuple[SourceFile, FileReader]:
    """Return `file` without the Hive keys that are also stored columns, and its reader.

    `FilePartition` can then add the Hive columns without accessing `reader.names`, which requires a
    scan of the entire file for JSON Lines.
    """
    reader = _open_format_reader(file, options, footers)
    hive_values = {key: value for key, value in file.hive_values.items() if key not in reader.names}
    file = replace(file, hive_values=hive_values)
    return file, _add_hive_columns(reader, file)


def _add_hive_columns(reader: FileReader, file: SourceFile) -> FileReader:
    return ConstantColumnReader(reader, file.hive_values) if file.hive_values else reader


def _select_libsvm_files(files: Sequence[SourceFile], options: ReadOptions) -> list[SourceFile]:
    return [file for file in files if (options.format or file.extension_format) == "libsvm"]


def _open_format_reader(
    file: SourceFile, options: ReadOptions, footers: FooterCache | None = None
) -> FileReader:
    if file.table_columns:
        return open_table_file(file, options, footers)
    file_format = options.format or file.extension_format or _detect_format(file)
    if file_format == "parquet":
        return ParquetReader(file, options, footers)
    return _READERS[file_format](file, options)


def _detect_format(file: SourceFile) -> FileFormat:
    """Detect the format by magic bytes. Hive and Spark may write files without an extension."""
    with file.open() as stream:
        head = stream.read(8)
    if head.startswith(_WORKBOOK_MAGIC_BYTES) and not file.compression:
        raise ValueError("Workbooks and archives cannot be read. Save the table as CSV.")
    return next(
        (file_format for magic, file_format in _MAGIC_BYTES.items() if head.startswith(magic)),
        "csv",
    )


def describe_source(locations: Locations, options: ReadOptions) -> SourceDescription:
    """Describe the first file that has columns, or all files if they are LibSVM text."""
    all_files = list_source_files(locations, options)
    files = _select_matching_files(all_files, options)
    if libsvm_files := _select_libsvm_files(files, options):
        summary = scan_libsvm_files(libsvm_files, options)
        hive_keys = tuple(libsvm_files[0].hive_values)
        names = PositionalNames(range(summary.index_range.stop), summary.metadata_names, hive_keys)
        keys = find_enclosing_keys(all_files, libsvm_files[0])
        return SourceDescription(
            names, is_sparse=True, index_range=summary.index_range, enclosing_keys=keys
        )
    for file in files:
        with add_filename_to_errors(file.path):
            opened_file, reader = _open_reader_with_hive_columns(file, options)
            if reader.names:
                keys = find_enclosing_keys(all_files, opened_file)
                return replace(_describe_file(reader, options), enclosing_keys=keys)
    raise ValueError(f"{files[0].name} has no rows or no columns to read.")


def read_dictionaries(
    locations: Locations, options: ReadOptions, names: Sequence[str]
) -> dict[str, pa.Array]:
    """Return the first dictionary of each of the columns `names` in Parquet or Arrow files.

    The result has an empty array for a column that has no dictionary in any file.
    """
    dictionaries: dict[str, pa.Array] = {}
    for file in _select_matching_files(list_source_files(locations, options), options):
        if len(dictionaries) == len(names):
            break
        with add_filename_to_errors(file.path):
            reader = _open_format_reader(file, options)
            if isinstance(reader, _READERS_WITH_STORED_SCHEMA):
                for name in set(names).intersection(reader.names).difference(dictionaries):
                    if (dictionary := reader.read_dictionary(name)) is not None:
                        dictionaries[name] = dictionary
    return dict.fromkeys(names, pa.nulls(0)) | dictionaries


def _describe_file(reader: FileReader, options: ReadOptions) -> SourceDescription:
    format_reader = reader.file_reader if type(reader) is ConstantColumnReader else reader
    is_csv = isinstance(format_reader, CsvReader)
    is_headerless = is_csv and options.header is False and options.column_names is None
    return SourceDescription(
        reader.names,
        format_reader.stored_schema
        if isinstance(format_reader, _READERS_WITH_STORED_SCHEMA)
        else None,
        is_csv,
        is_positional=is_headerless or isinstance(format_reader, ZarrReader),
        is_sparse=isinstance(format_reader, LibsvmReader),
    )
