"""Atomic writing of predictions to Parquet or CSV. Only a dtrees output can be overwritten."""

import contextlib
import functools
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees.data.allocator import release_if_grown
from dtrees.data.blocks import RowBatch
from dtrees.data.memory_blocks import BlockSchema
from dtrees.data.memory_planner import MAX_BLOCK_ROWS, estimate_table_overhead
from dtrees.inference.destination import Destination, create_upload_path
from dtrees.inference.parquet_writer import write_row_groups
from dtrees_storage.atomic import flush_to_disk, upload_output
from dtrees_storage.partial_files import create_partial_file, remove_abandoned_files
from dtrees_storage.temporary import ScratchPaths, start_heartbeat
from dtrees_storage.urls import redact_errors

#: The key in the Parquet metadata that identifies an output of dtrees.
_OUTPUT_MARKER_KEY = b"dtrees.scores"
_DEFAULT_FILENAME = "scores.parquet"
#: Matches text that a spreadsheet would evaluate. U+FF1D, U+FF0B, U+FF0D and U+FF20 are the
#: full-width forms of =, +, - and @.
_FORMULA_PATTERN = r"^([\t\r]|\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"
_NUMBER_PATTERN = r"^[+-]?\d+(\.\d+)?$"


class OutputWriter:
    """Writes a .parquet, .csv or .csv.gz file, or a directory with one Parquet file."""

    def __init__(
        self,
        destination: Destination,
        column_names: Sequence[str],
        block_bytes: int,
        scratch: ScratchPaths,
    ) -> None:
        #: A Parquet row group has about twice this size, if it has few rows.
        self._block_bytes = block_bytes
        self._destination, self._column_names, self._scratch = destination, column_names, scratch
        filename, self._filesystem = destination.filename, destination.filesystem
        self._compression = "gzip" if filename.endswith(".csv.gz") else None
        self._is_directory = "." not in filename
        if not (self._is_directory or destination.is_csv or filename.endswith((".parquet", ".pq"))):
            raise ValueError(
                f"Cannot infer the output format of {destination.display_name}. The destination "
                "must end with .parquet, .csv or .csv.gz, or with / for a Parquet directory."
            )
        self._path = destination.path + self._is_directory * f"/{_DEFAULT_FILENAME}"
        self._check_destination()

    def write(self, tables: Iterator[pa.Table]) -> None:
        """Write `tables`, which must yield at least one table. All must have the same schema."""
        with self._destination.wrap_disk_full_errors():
            if self._destination.is_local:
                self._write_local_file(tables)
                return
            with create_upload_path(self._scratch) as temporary_path, redact_errors():
                self._write_file(temporary_path, tables)
                upload = functools.partial(self._filesystem.put_file, str(temporary_path))
                with self._destination.wrap_disk_full_errors():
                    upload_output(self._filesystem, self._path, upload)

    def _write_local_file(self, tables: Iterator[pa.Table]) -> None:
        path = Path(self._path)
        # An atomic rename requires the destination's filesystem.
        directory = next(parent for parent in path.parents if parent.exists())
        if self._is_directory:  # A killed call with `parts=True` leaves its files there.
            remove_abandoned_files(path.parent)
        with contextlib.ExitStack() as stack:
            temporary_path = stack.enter_context(create_partial_file(directory))
            stack.callback(start_heartbeat(temporary_path))
            self._write_file(temporary_path, tables)
            flush_to_disk(temporary_path)
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.replace(path)
        flush_to_disk(path.parent)

    def _write_file(self, temporary_path: Path, tables: Iterator[pa.Table]) -> None:
        if self._destination.is_csv:
            with pa.output_stream(str(temporary_path), self._compression) as file:
                _write_csv(file, self._column_names, tables)
        else:
            write_parquet(temporary_path, tables, self._block_bytes)
        self._check_destination()  # The destination may have been created during the write.

    @redact_errors()
    def _check_destination(self) -> None:
        """Raise FileExistsError unless the destination is absent or may be overwritten."""
        self._filesystem.invalidate_cache()
        exists = self._filesystem.exists(self._path)
        names = self._destination.list_names() if self._is_directory else []
        has_other_files = any(
            name != _DEFAULT_FILENAME and not name.startswith(".") for name in names
        )
        self._destination.require_replaceable(
            exists, has_other_files or (exists and not self._is_previous_output())
        )

    def _is_previous_output(self) -> bool:
        """Return whether the file has `_OUTPUT_MARKER_KEY` (Parquet) or the same header (CSV)."""
        if not self._destination.is_csv:
            return is_parquet_output(self._destination, self._path)
        header = io.BytesIO()
        _write_csv(header, self._column_names, [])
        try:
            with self._filesystem.open(self._path, compression=self._compression) as file:
                return file.read(header.tell()) == header.getvalue()
        except OSError, ValueError:
            return False


def is_parquet_output(destination: Destination, path: str) -> bool:
    """Return whether `write_parquet` wrote the file `path` of the destination's filesystem."""
    import pyarrow.parquet as pq

    try:
        with destination.filesystem.open(path) as file:
            return _OUTPUT_MARKER_KEY in (pq.read_schema(file).metadata or {})
    except OSError, ValueError:
        return False


def write_parquet(path: Path, tables: Iterator[pa.Table], block_bytes: int) -> None:
    first_table = next(tables)
    text_columns = [field.name for field in first_table.schema if field.type == pa.string()]
    schema = first_table.schema.with_metadata({_OUTPUT_MARKER_KEY: b"1"})
    row_groups = _iter_row_groups(itertools.chain(iter([first_table]), tables), block_bytes)
    del first_table  # The exhausted list iterator then holds no reference to it either.
    write_row_groups(path, schema, row_groups, use_dictionary=text_columns)


def cast_table(table: pa.Table, column_types: BlockSchema) -> pa.Table:
    """Cast the columns to `column_types`, and decode their dictionaries."""
    names = table.column_names
    schema = pa.schema(zip(names, column_types.get_feature_types(len(names)), strict=True))
    rows = RowBatch(np.zeros(0, np.uint64), table, {})
    return column_types.cast_rows(rows, range(len(names))).features.cast(schema)


def _iter_row_groups(tables: Iterable[pa.Table], block_bytes: int) -> Iterator[pa.Table]:
    """Concatenate small `tables`, because each row group has metadata for each column."""
    row_group: list[pa.Table] = []
    n_rows = n_bytes = 0
    for table in tables:
        row_group.append(table)
        n_rows += len(table)
        n_bytes += table.nbytes + estimate_table_overhead(table.num_columns)
        del table
        if n_rows > MAX_BLOCK_ROWS // 2 or n_bytes > 2 * block_bytes:
            row_group = [pa.concat_tables(row_group)]  # Frees the inputs' objects for each column.
            yield row_group.pop()
            n_rows = n_bytes = 0
            release_if_grown(block_bytes)
    if row_group:
        yield pa.concat_tables(row_group)


def _write_csv(
    file: pa.NativeFile | io.BytesIO, column_names: Sequence[str], tables: Iterable[pa.Table]
) -> None:
    from pyarrow import csv

    header = _escape_formulas(pa.array(column_names, pa.string())).to_pylist()
    csv.write_csv(pa.table([pa.array([], pa.string())] * len(header), header), file)
    for table in tables:
        columns = [
            _escape_formulas(column) if column.type == pa.string() else column
            for column in table.columns
        ]
        csv.write_csv(pa.table(columns, header), file, csv.WriteOptions(include_header=False))


def _escape_formulas(text: pa.Array) -> pa.Array:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = pc.and_not(
        pc.match_substring_regex(text, _FORMULA_PATTERN),
        pc.match_substring_regex(text, _NUMBER_PATTERN),
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", text, ""), text)
