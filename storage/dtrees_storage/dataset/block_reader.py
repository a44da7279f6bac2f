"""Read blocks as Arrow columns, applying the row filters of a view.

A row has a stored id, which never changes and which a split hashes. The row id that a reader sees
is the row's position among the live rows that pass the filters of its `RowSelection`.
"""

import contextlib
import functools
import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from dtrees_storage.dataset.manifest import (
    CODES,
    MAX_BLOCK_BYTES,
    MAX_TEXT_BYTES,
    BlockRecord,
    ColumnLayout,
    CorruptDatasetError,
    check_field,
    compute_digest,
    decode_bitmap,
    get_array_dtype,
    parse_integer,
    wrap_parse_errors,
)
from dtrees_storage.dataset.roots import Root, get_shard_root
from dtrees_storage.dataset.row_filters import RowFilter as RowFilter
from dtrees_storage.dataset.row_filters import ViewFilter
from dtrees_storage.dataset.transaction import Snapshot, find_latest_generation, read_snapshot
from dtrees_storage.dataset.zarr_codec import ChunkRecord, StoredArray
from dtrees_storage.sources.schema import cast_column, match_columns

# The stored names of a block's auxiliary arrays. storage/README.md describes their content.
ROW_OFFSETS, VALIDITY, TEXT, TEXT_OFFSETS = "offsets", "valid", "text", "text_bounds"
_ASSUMED_ROW_TEXT_BYTES = 1024


class DatasetChangedError(OSError):
    """A write that committed after a dataset was opened has removed one of its blocks."""


class BlockMetadata(NamedTuple):
    """The block attributes that determine its array shapes. Field names are stored JSON keys."""

    columns_with_nulls: list[int]  # The column index of each row of VALIDITY.
    dictionary_sizes: list[int]  # For each text column, its number of strings in TEXT_OFFSETS.
    text_bytes: int

    @property
    def dictionary_starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.dictionary_sizes)]


@dataclass(frozen=True)
class BlockFiles:
    """The files of one block: a Zarr group whose attributes list its arrays and their chunks."""

    root: Root
    name: str
    layout: ColumnLayout
    n_rows: int
    # Whether the block stores a ROW_OFFSETS array, because its stored ids may have gaps. The field
    # name is stored in pickles.
    scattered: bool

    @functools.cached_property
    def group_file(self) -> str:
        return f"{self.name}/zarr.json"

    def get_arrays(self, metadata: BlockMetadata) -> dict[str, StoredArray]:
        """Return the nonempty arrays of the block by name. Empty arrays are not stored."""
        specs: dict[str, tuple[tuple[int, ...], DTypeLike]] = {
            name: ((len(columns), self.n_rows), get_array_dtype(name))
            for name, columns in self.layout.arrays.items()
        }
        specs[ROW_OFFSETS] = (self.n_rows * self.scattered,), np.uint32
        specs[VALIDITY] = (len(metadata.columns_with_nulls), (self.n_rows + 7) // 8), np.uint8
        specs[TEXT] = (metadata.text_bytes,), np.uint8
        if metadata.dictionary_sizes:
            specs[TEXT_OFFSETS] = (sum(metadata.dictionary_sizes) + 1,), np.int32
        return {
            name: StoredArray(self.root, f"{self.name}/{name}", shape, np.dtype(dtype))
            for name, (shape, dtype) in specs.items()
            if shape[0]
        }

    def read_group(self, checksum: str) -> tuple[BlockMetadata, dict[str, list[ChunkRecord]]]:
        """Read the block's zarr.json, and return its metadata and each array's chunk records."""
        encoded = self.root.read(self.group_file)
        with wrap_parse_errors(self.root.get_location(self.group_file)):
            check_field(compute_digest(encoded) == checksum, "checksum")
            attributes = json.loads(encoded)["attributes"]
            metadata = self._parse_metadata(attributes)
            return metadata, {
                name: array.parse_records(attributes["chunks"][name])
                for name, array in self.get_arrays(metadata).items()
            }

    def _parse_metadata(self, attributes: dict[str, Any]) -> BlockMetadata:
        columns_with_nulls, dictionary_sizes, text_bytes = (
            attributes[name] for name in BlockMetadata._fields
        )
        check_field(
            len(dictionary_sizes) == len(self.layout.text_columns), "number of dictionaries"
        )
        check_field(columns_with_nulls == sorted(set(columns_with_nulls)), "columns with nulls")
        last_column = len(self.layout.names) - 1
        return BlockMetadata(
            [parse_integer(column, "column", 0, last_column) for column in columns_with_nulls],
            [parse_integer(size, "dictionary size", 0, self.n_rows) for size in dictionary_sizes],
            parse_integer(text_bytes, "text size", 0, MAX_TEXT_BYTES),
        )


class BlockDecoder:
    """Decodes the arrays of one block, after verifying its metadata against `checksum`."""

    def __init__(self, files: BlockFiles, checksum: str) -> None:
        self._files, self._layout = files, files.layout
        self._metadata, self._chunks = files.read_group(checksum)
        self.arrays = files.get_arrays(self._metadata)

    def read_row_offsets(self) -> np.ndarray:
        """Return the stored ids relative to the block's `first_id`."""
        if self._files.scattered:
            return self._read_range(ROW_OFFSETS, 0, self._files.n_rows).astype(np.uint64)
        return np.arange(self._files.n_rows, dtype=np.uint64)

    def read_columns(self, columns: Sequence[int]) -> list[pa.Array]:
        values, bitmaps = self._read_values(columns), self._read_validity(columns)
        with wrap_parse_errors(self._files.root.get_location(self._files.name)):
            dictionaries = self._read_dictionaries(columns)
            return [
                self._build_array(
                    column, values[column], bitmaps.get(column), dictionaries.get(column)
                )
                for column in columns
            ]

    def read_matrix(self, array_name: str, array_row_indices: np.ndarray) -> np.ndarray:
        """Return stored values of shape (len(array_row_indices), n_rows), with zeros for nulls."""
        return self.arrays[array_name].read_matrix(self._chunks[array_name], array_row_indices)

    def read_null_mask(self, columns: np.ndarray) -> np.ndarray:
        """Return a boolean mask of shape (len(columns), n_rows)."""
        nulls = np.zeros((len(columns), self._files.n_rows), bool)
        columns_with_nulls = np.array(self._metadata.columns_with_nulls, np.int64)
        _, indices, array_row_indices = np.intersect1d(
            columns, columns_with_nulls, return_indices=True
        )
        if len(array_row_indices):
            bitmaps = self.read_matrix(VALIDITY, array_row_indices)
            nulls[indices] = np.unpackbits(~bitmaps, 1, self._files.n_rows, "little")
        return nulls

    def read_dictionary_range(self, array_row_indices: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """Read the dictionaries of the CODES rows in the range that `array_row_indices` spans.

        Return their concatenated strings, and the index in those strings at which the dictionary
        of each of `array_row_indices` starts.
        """
        starts = np.array(self._metadata.dictionary_starts)
        start, stop = int(starts[array_row_indices.min()]), int(starts[array_row_indices.max() + 1])
        with wrap_parse_errors(self._files.root.get_location(self._files.name)):
            text_offsets = self._read_range(TEXT_OFFSETS, start, stop + 1)
            byte_start, byte_stop = int(text_offsets[0]), int(text_offsets[-1])
            check_field(0 <= byte_start <= byte_stop <= self._metadata.text_bytes, "text bounds")
            text = self._read_range(TEXT, byte_start, byte_stop) if byte_stop > byte_start else b""
            buffers = [None, pa.py_buffer(text_offsets - byte_start), pa.py_buffer(text)]
            strings = pa.Array.from_buffers(pa.string(), stop - start, buffers)
            strings.validate(full=True)
        return strings, starts[array_row_indices] - start

    def _read_values(self, columns: Sequence[int]) -> dict[int, np.ndarray]:
        rows_by_array: defaultdict[str, dict[int, int]] = defaultdict(dict)
        for column in columns:
            array_name, array_row = self._layout.locations[column]
            rows_by_array[array_name][column] = array_row
        values: dict[int, np.ndarray] = {}
        for array_name, array_row_indices in rows_by_array.items():
            values |= self._read_array_rows(array_name, array_row_indices)
        return values

    def _read_validity(self, columns: Sequence[int]) -> dict[int, np.ndarray]:
        array_row_indices = {
            column: row for row, column in enumerate(self._metadata.columns_with_nulls)
        }
        selected_rows = {
            column: array_row_indices[column] for column in columns if column in array_row_indices
        }
        return self._read_array_rows(VALIDITY, selected_rows) if selected_rows else {}

    def _read_dictionaries(self, columns: Sequence[int]) -> dict[int, pa.Array]:
        locations = self._layout.locations
        rows = {column: locations[column][1] for column in columns if locations[column][0] == CODES}
        if not rows:
            return {}
        strings, starts = self.read_dictionary_range(np.array(list(rows.values())))
        sizes = (self._metadata.dictionary_sizes[row] for row in rows.values())
        return dict(zip(rows, map(strings.slice, starts.tolist(), sizes, strict=True), strict=True))

    def _build_array(
        self,
        column: int,
        values: np.ndarray,
        bitmap: np.ndarray | None,
        dictionary: pa.Array | None,
    ) -> pa.Array:
        """Build `column` from its values, its validity bitmap and its text dictionary."""
        if values.dtype == bool:
            values = np.packbits(values, bitorder="little")
        buffers = [None if bitmap is None else pa.py_buffer(bitmap), pa.py_buffer(values)]
        if dictionary is None:
            return pa.Array.from_buffers(self._layout.types[column], self._files.n_rows, buffers)
        codes = pa.Array.from_buffers(pa.int32(), self._files.n_rows, buffers)
        return pa.DictionaryArray.from_arrays(codes, dictionary, safe=True)

    def _read_array_rows(
        self, array_name: str, rows_by_column: dict[int, int]
    ) -> dict[int, np.ndarray]:
        """Read the given row of `array_name` for each column, and return the rows by column."""
        values = self.arrays[array_name].read_rows(
            self._chunks[array_name], list(rows_by_column.values())
        )
        return dict(zip(rows_by_column, values, strict=True))

    def _read_range(self, array_name: str, start: int, stop: int) -> np.ndarray:
        return self.arrays[array_name].read_range(self._chunks[array_name], start, stop)


@dataclass(frozen=True)
class DatasetBlock:
    """A block of a dataset or view: the smallest unit that is read or assigned to a worker."""

    record: BlockRecord
    files: BlockFiles = field(repr=False, compare=False)
    # The dataset's current layout. After an append its types may be wider than in `files.layout`.
    layout: ColumnLayout = field(repr=False, compare=False)
    #: The root that has the manifests, and the generation of the manifest that lists this block.
    first_root: Root = field(repr=False, compare=False)
    generation: int
    #: The number of rows that have a row id: those that pass `numbering_filters` and `bitmap`.
    max_rows: int
    #: The row id of the first row of the block's window.
    first_position: int
    #: Whether other blocks have rows between this block's rows.
    is_interleaved: bool
    #: If the block is interleaved, the offsets of the rows of its window that have a row id, from
    #: `encode_bitmap`. None if the window has no gaps.
    bitmap: str | None = field(repr=False)
    #: If the block is not interleaved, the filters that are applied before rows are numbered.
    numbering_filters: tuple[ViewFilter, ...] = ()
    #: The filters that are applied after rows are numbered.
    filters: tuple[ViewFilter, ...] = ()

    @property
    def name(self) -> str:
        """The path of the block within its root. Two ingests or appends never share a path."""
        return self.record.name

    @property
    def partition_index(self) -> int:
        """The index of the source partition from which the rows were read."""
        return self.record.part

    @property
    def shard(self) -> int:
        return self.record.shard

    @property
    def n_stored_rows(self) -> int:
        """The number of rows before any filter is applied."""
        return self.record.n_rows

    def is_readable(self) -> bool:
        """Return whether this host can access the block's zarr.json, which is written last."""
        return self.files.root.exists(self.files.group_file)

    def measure_text_bytes(self) -> int:
        """Return the size of all dictionaries, or a high estimate if this host cannot read them."""
        try:
            return self.files.read_group(self.record.checksum)[0].text_bytes
        except OSError:
            return min(MAX_BLOCK_BYTES, _ASSUMED_ROW_TEXT_BYTES * self.n_stored_rows)

    def read(self, columns: Sequence[str]) -> tuple[np.ndarray, pa.Table]:
        """Read columns of the rows that pass the filters.

        Parameters
        ----------
        columns : sequence of str
            The column names. May be empty.

        Returns
        -------
        row_ids : numpy.ndarray of uint64
            The ascending row ids.
        table : pyarrow.Table
            The rows. Text columns are dictionary-encoded.
        """
        filter_columns = _list_filter_columns((*self.numbering_filters, *self.filters))
        offsets, arrays = self._read_arrays([*columns, *filter_columns])
        row_ids, row_indices = self._select_rows(offsets, arrays)
        selected_arrays = [arrays[name] for name in columns]
        if len(row_indices) < len(offsets):
            selected_arrays = [_take_rows(array, row_indices) for array in selected_arrays]
        return row_ids, pa.table(selected_arrays, names=list(columns))

    def read_stored(self, columns: Sequence[str]) -> tuple[np.ndarray, pa.Table]:
        """Like `read`, but ignore all filters, and return the stored ids."""
        offsets, arrays = self._read_arrays(columns)
        table = pa.table([arrays[name] for name in columns], names=list(columns))
        return offsets + np.uint64(self.record.first_id), table

    def select_rows(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids of the rows that pass the filters, and their indices in the block."""
        columns = _list_filter_columns((*self.numbering_filters, *self.filters))
        return self._select_rows(*self._read_arrays(columns))

    def count_rows(self) -> int:
        """Return the number of rows that pass the filters."""
        return len(self.select_rows()[0])

    def find_matching_offsets(self, filters: Sequence[ViewFilter]) -> np.ndarray:
        """Return the offsets from `first_id` of the stored rows that pass `filters`."""
        offsets, arrays = self._read_arrays(_list_filter_columns(filters))
        return offsets[self._compute_mask(filters, offsets, arrays)]

    def verify(self) -> None:
        with self.open_decoder() as decoder:
            decoder.read_row_offsets()
            decoder.read_columns(range(len(self.files.layout.names)))
            for array in decoder.arrays.values():
                array.verify_metadata()

    @contextlib.contextmanager
    def open_decoder(self) -> Iterator[BlockDecoder]:
        """Yield a decoder. If a later write removed the block, raise `DatasetChangedError`."""
        try:
            yield BlockDecoder(self.files, self.record.checksum)
        except OSError as error:
            if not check_blocks_are_current([self]) and isinstance(error, CorruptDatasetError):
                error.add_note("If the dataset changed after it was opened, open it again.")
            raise

    def _select_rows(
        self, offsets: np.ndarray, arrays: dict[str, pa.Array]
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.is_interleaved:
            indices = np.flatnonzero(self._compute_mask(self.numbering_filters, offsets, arrays))
            positions = np.arange(len(indices), dtype=np.uint64)
        elif self.bitmap is None:
            indices, positions = np.arange(len(offsets)), offsets
        else:
            window_offsets, block_offsets = decode_bitmap(self.bitmap), offsets.view(np.int64)
            ranks = window_offsets.searchsorted(block_offsets)
            indices = np.flatnonzero(window_offsets.take(ranks, mode="clip") == block_offsets)
            positions = ranks[indices].astype(np.uint64)
        if self.filters:
            mask = self._compute_mask(self.filters, offsets, arrays)[indices]
            indices, positions = indices[mask], positions[mask]
        return positions + np.uint64(self.first_position), indices

    def _compute_mask(
        self, filters: Sequence[ViewFilter], offsets: np.ndarray, arrays: dict[str, pa.Array]
    ) -> np.ndarray:
        mask = np.ones(len(offsets), bool)
        for view_filter in filters:
            mask &= view_filter.compute_mask(offsets + np.uint64(self.record.first_id), arrays)
        return mask

    def _read_arrays(self, names: Sequence[str]) -> tuple[np.ndarray, dict[str, pa.Array]]:
        """Return the offsets and the columns `names` of all stored rows, in their current types."""
        names, column_indices = list(dict.fromkeys(names)), self.layout.column_indices
        is_exact_match = all(name in column_indices for name in names)
        stored_names = names if is_exact_match else match_columns(names, list(column_indices))
        columns = [column_indices[name] for name in stored_names]
        # An append adds new columns at the end, so the block's columns are a prefix of `layout`.
        stored_columns = [column for column in columns if column < len(self.files.layout.names)]
        with self.open_decoder() as decoder:
            offsets, arrays = decoder.read_row_offsets(), decoder.read_columns(stored_columns)
        if self.files.layout is not self.layout:
            arrays_by_column = dict(zip(stored_columns, arrays, strict=True))
            arrays = [self._promote_column(index, arrays_by_column.get(index)) for index in columns]
        return offsets, dict(zip(names, arrays, strict=True))

    def _promote_column(self, column: int, values: pa.Array | None) -> pa.Array:
        """Convert stored `values`, or None if the block lacks `column`, to the current type."""
        data_type = self.layout.types[column]
        if values is None:
            values = pa.nulls(self.n_stored_rows, data_type)
        elif data_type == self.files.layout.types[column]:
            return values
        values = cast_column(self.layout.names[column], values, data_type)
        return values.dictionary_encode() if data_type == pa.string() else values


def _list_filter_columns(filters: Sequence[ViewFilter]) -> list[str]:
    return [name for view_filter in filters for name in view_filter.columns]


def _take_rows(array: pa.Array, indices: np.ndarray) -> pa.Array:
    array = array.take(indices)
    # Otherwise a few selected rows would keep the text of the whole block in memory.
    if isinstance(array, pa.DictionaryArray) and len(array.dictionary) > len(array):
        codes = array.indices.dictionary_encode()
        return pa.DictionaryArray.from_arrays(
            codes.indices, array.dictionary.take(codes.dictionary)
        )
    return array


def list_blocks(snapshot: Snapshot) -> list[DatasetBlock]:
    """Return the blocks of all live rows, in the order of `manifest.blocks`."""
    manifest, blocks, position = snapshot.manifest, [], 0
    bitmaps = dict(manifest.bitmaps)
    for first_id, group in itertools.groupby(manifest.blocks, lambda item: item[1].first_id):
        window = list(group)
        for layout, record in window:
            root = get_shard_root(record.shard, snapshot.roots)
            block = DatasetBlock(
                record,
                BlockFiles(root, record.name, layout, record.n_rows, record.has_offsets),
                manifest.layout,
                snapshot.roots[0],
                snapshot.generation,
                max_rows=record.n_rows,
                first_position=position,
                is_interleaved=len(window) > 1,
                bitmap=bitmaps.get(first_id),
            )
            blocks.append(block)
        position += sum(record.n_rows for _, record in window)
    return blocks


def group_windows(blocks: Iterable[DatasetBlock]) -> list[list[DatasetBlock]]:
    """Group consecutive blocks that have the same `first_id`, and whose rows may interleave."""
    windows = itertools.groupby(blocks, lambda block: block.record.first_id)
    return [list(window) for _, window in windows]


def check_blocks_are_current(blocks: Sequence[DatasetBlock]) -> bool:
    """Raise `DatasetChangedError` if a later manifest omits one of the `blocks` of a snapshot.

    Return False if this host cannot read the manifest.
    """
    if not blocks:
        return True
    first_root, generation = blocks[0].first_root, blocks[0].generation
    try:
        if (latest_generation := find_latest_generation(first_root)) <= generation:
            return latest_generation > 0
        snapshot = read_snapshot(first_root)
    except OSError:
        return False
    if snapshot is None:
        return False
    current_names = {record.name for _, record in snapshot.manifest.blocks}
    if removed_block := next((item for item in blocks if item.name not in current_names), None):
        raise DatasetChangedError(
            f"The dataset in {first_root.location} changed after it was opened: a delete, "
            f"replacement, compaction or overwrite removed {removed_block.name}. Open it again "
            "with dtrees.open_dataset, and repeat any select, filter or split."
        )
    return True
