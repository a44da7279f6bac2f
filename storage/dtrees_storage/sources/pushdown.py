"""Apply `ReadOptions.filters` to files: skip partitions and row groups, and mask the other rows."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dtrees_storage.filters import ColumnBounds, FilterEvaluator, Match, bind_filter
from dtrees_storage.filters.bounds import concatenate_bounds
from dtrees_storage.filters.predicates import list_filter_columns, restrict_filter
from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.hive import ConstantColumnReader
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.parquet import ParquetReader
from dtrees_storage.sources.schema import (
    cast_column,
    find_columns,
    get_canonical_type,
    promote_type,
)
from dtrees_storage.sources.source import ColumnSpec, FileReader, Span
from dtrees_storage.sources.table_reader import RowSelectionReader


def prune_files(
    files: list[SourceFile], options: ReadOptions, read_names: Callable[[SourceFile], Sequence[str]]
) -> list[SourceFile]:
    """Omit the files whose partition values fail `options.filters`, without opening them.

    A stored column takes precedence over a Hive key of the same name, so `read_names` is called
    for the first remaining file. If no file remains, the first is kept to provide the schema.
    """
    if options.filters is None or not files:
        return files
    constants = _collect_constants(files, list_filter_columns(options.filters), options)
    remaining_files = _select_files(files, constants, options)
    hive_names = find_columns(constants, list(files[0].hive_values))
    if hive_names and len(remaining_files) < len(files):
        stored_names = next(filter(None, map(read_names, remaining_files or files)), ())
        for name in find_columns(hive_names, stored_names):
            del constants[name]
        remaining_files = _select_files(files, constants, options)
    return remaining_files or files[:1]


def get_stored_reader(
    reader: FileReader, columns: list[ColumnSpec]
) -> tuple[FileReader, list[ColumnSpec]]:
    """Return the reader of the file's format, and the columns that it reads for `columns`."""
    while isinstance(reader, ConstantColumnReader):
        columns = reader.get_stored_columns(columns)
        reader = reader.file_reader
    return reader, columns


def _get_constants(file: SourceFile) -> dict[str, pa.Scalar]:
    """Return the Hive keys that could be parsed, and the partition values of a table."""
    values = {
        **file.hive_values,
        **(file.table_columns.partition_values if file.table_columns else {}),
    }
    return {name: value for name, value in values.items() if isinstance(value, pa.Scalar)}


def _collect_constants(
    files: Sequence[SourceFile], names: Sequence[str], options: ReadOptions
) -> dict[str, pa.Array]:
    """Return a value per file for each of `names` that is a partition column of all `files`."""
    constants, values_by_file = {}, list(map(_get_constants, files))
    for name, key in find_columns(names, list(values_by_file[0])).items():
        declared_name = find_columns([key], list(options.column_types)).get(key, "")
        # The column is absent from a file, has several types, or cannot be read.
        with contextlib.suppress(KeyError, ValueError, pa.ArrowException):
            values = pa.concat_arrays([pa.repeat(item[key], 1) for item in values_by_file])
            dtype = get_canonical_type(key, values.type, options.column_types.get(declared_name))
            constants[name] = cast_column(key, values, dtype).cast(dtype)
    return constants


def _select_files(
    files: list[SourceFile], constants: Mapping[str, pa.Array], options: ReadOptions
) -> list[SourceFile]:
    assert options.filters is not None
    if (partition_filter := restrict_filter(options.filters, constants)) is None:
        return files
    try:
        bound_filter = bind_filter(partition_filter, pa.table(constants).schema)
    except ValueError:  # A stored column may have the right type. Otherwise it is raised later.
        return files
    bounds = {name: ColumnBounds.from_constants(values) for name, values in constants.items()}
    return list(itertools.compress(files, bound_filter.classify(bounds, len(files)) != Match.NONE))


class SpanStatistics(NamedTuple):
    """The bounds of the filter's columns in each row group of a span, or else in the whole span."""

    #: The row count of each row group. [1] if the span cannot be divided.
    row_counts: list[int]
    bounds: dict[str, ColumnBounds]

    @classmethod
    def from_span(
        cls, file: SourceFile, reader: FileReader, span: Span, stored_names: Mapping[str, str]
    ) -> SpanStatistics:
        """`stored_names` maps each column of the filter to its name in `reader`."""
        if isinstance(reader, RowSelectionReader):  # Bounds also hold for a subset of the rows.
            reader = reader.table_reader
        format_reader, _ = get_stored_reader(reader, [])
        # Each part of a downloaded file would download it again.
        parquet_reader = (
            format_reader
            if isinstance(format_reader, ParquetReader) and not file.local_copy
            else None
        )
        row_counts = parquet_reader.count_rows(span) if parquet_reader else [1]
        constants, bounds = _get_constants(file), {}
        for name, stored_name in stored_names.items():
            if stored_name in constants:
                values = pa.repeat(constants[stored_name], len(row_counts))
                bounds[name] = ColumnBounds.from_constants(values)
            elif parquet_reader:
                # For a column that the file lacks, another one is returned as text.
                _, (column,) = get_stored_reader(reader, [ColumnSpec(stored_name, pa.null(), None)])
                if not column.declared_type and (
                    stored := parquet_reader.read_bounds(span, column)
                ):
                    bounds[name] = stored
        return cls(row_counts, bounds)


@dataclass(frozen=True)
class SourceFilter:
    """A filter, and the columns of a source that it reads."""

    evaluator: FilterEvaluator
    #: Maps each column of the filter to its name in the source, which may differ in case.
    source_names: Mapping[str, str]
    #: The type of each of those columns, by its name in the source.
    types: Mapping[str, pa.DataType]

    def select_spans(
        self, spans: Sequence[Span], statistics: Sequence[SpanStatistics]
    ) -> Iterator[tuple[int, Span, bool]]:
        """Yield an index into `spans`, a part of it that may match, and whether it needs a mask."""
        schema = pa.schema((name, self.types[key]) for name, key in self.source_names.items())
        bound_filter = self.evaluator.bind(schema)
        if not spans:
            return
        chunk_counts = [len(item.row_counts) for item in statistics]
        bounds = {
            field.name: concatenate_bounds(
                [item.bounds.get(field.name) for item in statistics], chunk_counts, field.type
            )
            for field in bound_filter.schema
        }
        matches = iter(bound_filter.classify(bounds, sum(chunk_counts)).tolist())
        for index, (span, (row_counts, _)) in enumerate(zip(spans, statistics, strict=True)):
            start = 0
            for match, group in itertools.groupby(itertools.islice(matches, len(row_counts))):
                stop = start + len(list(group))
                n_rows = sum(row_counts[start:stop])
                if match != Match.NONE and n_rows:
                    n_bytes = span.n_bytes * n_rows // sum(row_counts)
                    part = Span(span.start + start, span.start + stop, n_bytes)
                    yield index, part if len(row_counts) > 1 else span, match == Match.SOME
                start = stop

    def compute_mask(
        self, arrays: Mapping[str, pa.Array], types: Mapping[str, pa.DataType], is_inferred: bool
    ) -> np.ndarray:
        """Evaluate the filter. Both mappings are keyed by the names in the source.

        A column with an inferred type is promoted for this batch only, which cannot change a
        comparison: a value that suits integers or dates suits floats or timestamps, and no text.
        """
        columns = {}
        for name, key in self.source_names.items():
            dtype = promote_type(types[key], arrays[key].type) if is_inferred else types[key]
            columns[name] = cast_column(key, arrays[key], dtype)
        return self.evaluator.compute_mask(pa.table(columns))
