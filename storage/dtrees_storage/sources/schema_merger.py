"""Merge the schemas of a source's files, and list the ranges of those files to read."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from dtrees_storage.filters import FilterEvaluator
from dtrees_storage.sources.files import SourceFile
from dtrees_storage.sources.options import ColumnType, ReadOptions
from dtrees_storage.sources.pushdown import SourceFilter, SpanStatistics
from dtrees_storage.sources.schema import (
    find_columns,
    find_common_type,
    match_columns,
    resolve_declared_types,
    select_columns,
)
from dtrees_storage.sources.source import ColumnSpec, FileReader, Span
from dtrees_storage.sources.zarr_array import make_zarr_span_files


class FileRange(NamedTuple):
    """A span of one file."""

    file: SourceFile
    span: Span
    # Maps a column's name in the source schema to its name in `file`, if the names differ.
    stored_names: Mapping[str, str]
    #: Whether some rows of `span` may fail the partition's `row_filter`.
    needs_mask: bool = False
    #: The number of rows that pass, once they have been counted for a block that is read in place.
    n_matching_rows: int | None = None


def _make_ranges(
    file: SourceFile, spans: list[Span], stored_names: dict[str, str]
) -> list[FileRange]:
    # Merge the spans of a downloaded file, because each partition would download the entire file.
    if file.local_copy and spans:
        spans = [Span(spans[0].start, spans[-1].stop, sum(span.n_bytes for span in spans))]
    files = make_zarr_span_files(file, spans) if file.is_directory else [file] * len(spans)
    return [FileRange(*pair, stored_names) for pair in zip(files, spans, strict=True)]


class SchemaMerger:
    """Merges the schemas of a source's files one at a time, and collects their ranges."""

    def __init__(
        self,
        options: ReadOptions,
        columns: Sequence[str] | None,
        drop: Sequence[str],
        filter_names: Sequence[str],
    ) -> None:
        self._filter_names = filter_names
        self._statistics: list[SpanStatistics] = []  # With a filter, one for each of `ranges`.
        self._options, self._columns, self._drop = options, columns, drop
        self._type_origins: dict[str, str] = {}  # The file that determined each column's type.
        self.seen_names: dict[str, None] = {}  # An ordered set of the column names of all files.
        self.types: dict[str, pa.DataType] = {}
        self.declared_types: dict[str, ColumnType] = {}
        self.ranges: list[FileRange] = []

    def add_file(self, file: SourceFile, reader: FileReader) -> None:
        if not reader.names:
            return
        self.seen_names |= dict.fromkeys(reader.names)
        if self.types:
            selected_names = self._select_from_later_file(reader)
        else:
            selected_names = self._select_from_first_file(file, reader)
        columns = [
            ColumnSpec(stored_name, self.types[name], self.declared_types.get(name))
            for name, stored_name in selected_names.items()
        ]
        if not columns:
            return
        for name, dtype in zip(selected_names, self._get_file_types(reader, columns), strict=True):
            self._merge_type(name, dtype, file, reader.has_inferred_types)
        stored_names = {
            name: stored_name for name, stored_name in selected_names.items() if name != stored_name
        }
        ranges = _make_ranges(file, reader.plan_spans(columns), stored_names)
        self.ranges += ranges
        if self._filter_names:
            names = {name: selected_names[key] for name, key in self._match_filter_names().items()}
            self._statistics += [
                SpanStatistics.from_span(file, reader, item.span, names) for item in ranges
            ]

    def apply_filter(self) -> tuple[SourceFilter | None, list[FileRange]]:
        """Bind the filter to the merged types, and return it with the ranges that may match."""
        if self._options.filters is None:
            return None, self.ranges
        names = self._match_filter_names()
        types = {name: self.types[name] for name in names.values()}
        row_filter = SourceFilter(FilterEvaluator(self._options.filters), names, types)
        parts = row_filter.select_spans([item.span for item in self.ranges], self._statistics)
        return row_filter, [
            self.ranges[index]._replace(span=span, needs_mask=needs_mask)
            for index, span, needs_mask in parts
        ]

    def _match_filter_names(self) -> dict[str, str]:
        source_names = match_columns(self._filter_names, list(self.types))
        return dict(zip(self._filter_names, source_names, strict=True))

    def _select_from_first_file(self, file: SourceFile, reader: FileReader) -> dict[str, str]:
        """Initialize the schema, and map each selected column name to its name in `file`."""
        dropped_names = list(find_columns(self._drop, reader.names))
        selected_names = select_columns(reader.names, self._columns, dropped_names)
        column_types = self._options.column_types
        self.declared_types = resolve_declared_types(column_types, reader.names, selected_names)
        self.types = dict.fromkeys(selected_names, pa.null())
        self._type_origins = dict.fromkeys(selected_names, file.name)
        return selected_names

    def _select_from_later_file(self, reader: FileReader) -> dict[str, str]:
        """Map each column name to its name in `reader`. Raise for an absent or extra column."""
        matches_by_name = find_columns([*self.types, *self._drop], reader.names)
        matched_names = set(matches_by_name.values())
        unmatched_names = [name for name in self.types if name not in matches_by_name]
        if self._columns is None:
            unmatched_names += [name for name in reader.names if name not in matched_names]
        if unmatched_names:
            origins = self._type_origins
            other_file = origins.get(unmatched_names[0]) or next(iter(origins.values()))
            raise ValueError(
                f"Column {unmatched_names[0]!r} is in only one of this file and {other_file}. "
                f"Add the column to both files, or exclude it with drop=[{unmatched_names[0]!r}]."
            )
        return select_columns(reader.names, list(self.types), ())

    def _get_file_types(self, reader: FileReader, columns: list[ColumnSpec]) -> list[pa.DataType]:
        try:
            return reader.get_types(columns)
        except ValueError as error:
            if not self.ranges:
                raise
            first_file_name = self.ranges[0].file.name
            raise ValueError(f"{error} The source's first file is {first_file_name}.") from None

    def _merge_type(
        self, name: str, dtype: pa.DataType, file: SourceFile, is_inferred: bool
    ) -> None:
        merged_type = find_common_type(self.types[name], dtype)
        if merged_type is None and is_inferred and dtype == pa.string():
            merged_type = dtype
        if merged_type is None:
            raise ValueError(
                f"Column {name!r} has type {dtype} in this file but {self.types[name]} in "
                f"{self._type_origins[name]}. Use the same type in both files, pass "
                f"column_types={{{name!r}: 'text'}}, or exclude the column with drop=[{name!r}]."
            )
        if merged_type != self.types[name]:
            self.types[name], self._type_origins[name] = merged_type, file.name
