"""Buffer the rows of a partition in column-major arrays, and write them as blocks."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees_storage.dataset.block_reader import (
    ROW_OFFSETS,
    TEXT,
    TEXT_OFFSETS,
    VALIDITY,
    BlockFiles,
    BlockMetadata,
)
from dtrees_storage.dataset.bounds import (
    BlockBounds,
    compute_text_bounds,
    compute_value_bounds,
    encode_bounds,
)
from dtrees_storage.dataset.manifest import (
    CODES,
    MAX_TEXT_BYTES,
    BlockRecord,
    ColumnLayout,
    compute_digest,
    get_array_dtype,
)
from dtrees_storage.dataset.zarr_codec import StoredArray, encode_group_metadata
from dtrees_storage.hashing import (
    compute_position_weights,
    compute_string_hashes,
    digest_columns,
    digest_dictionary_columns,
    digest_nulls,
)
from dtrees_storage.jit import kernel

_N_SAMPLED_STRINGS = 256
_MIN_DISTINCT_STRINGS = 250  # In a sample, this indicates a cardinality of several thousand.


class Capacity(NamedTuple):
    """The maximum row count and decoded size of a write buffer or a block."""

    n_rows: int
    n_bytes: int

    def count_rows_within_capacity(self, row_bytes: np.ndarray) -> int:
        """Count the leading rows within both limits. `row_bytes` is each row's decoded size."""
        sizes = row_bytes[: self.n_rows]
        if sizes.sum() <= self.n_bytes:
            return len(sizes)
        return int(sizes.cumsum().searchsorted(self.n_bytes, "right"))


class WriteBuffer:
    """A reusable buffer for one window of rows, in the array layout of a block.

    A window is the range of a partition's rows that fills the buffer once. Window boundaries depend
    only on the values, not on the batch sizes or the Arrow encoding.
    """

    def __init__(self, layout: ColumnLayout, capacity: Capacity) -> None:
        self.layout, self._capacity = layout, capacity
        # Each array has shape (n_columns, capacity.n_rows). Null values are stored as 0.
        self.arrays = {
            name: _allocate_matrix(len(columns), capacity.n_rows, get_array_dtype(name))
            for name, columns in layout.arrays.items()
        }
        self.row_bytes = _allocate_matrix(1, capacity.n_rows, np.dtype(np.int32))[0]
        self.window_start = 0  # The index of the window's first row in the partition.
        self.n_rows = self._n_bytes = 0
        # The OS allocates a page only on its first write, so columns without nulls use no memory.
        self._nulls = np.zeros((len(layout.names), capacity.n_rows), bool)
        self.has_nulls = np.zeros(len(layout.names), bool)
        # Set for each window: the concatenated dictionaries of the text columns, and their offsets.
        self.dictionary = pa.array([], pa.large_string())
        self.dictionary_starts = np.zeros(1, np.int64)
        self._dictionary_chunks = {column: list[pa.Array]() for column in layout.text_columns}
        self._dictionary_sizes = dict.fromkeys(layout.text_columns, 0)

    def iter_windows(self, batches: Iterable[pa.RecordBatch]) -> Iterator[None]:
        """Consume `batches`, yielding each time the buffer is full and once for the remainder."""
        for batch in batches:
            columns, row_bytes = self._prepare_batch(batch)
            n_copied = 0
            while n_copied < len(row_bytes):
                max_rows, max_bytes = self._capacity
                remaining_capacity = Capacity(max_rows - self.n_rows, max_bytes - self._n_bytes)
                # An empty buffer accepts one row, even if it exceeds the capacity.
                min_rows = int(self.n_rows == 0)
                n_rows = (
                    remaining_capacity.count_rows_within_capacity(row_bytes[n_copied:]) or min_rows
                )
                self._append_rows(columns, n_copied, row_bytes[n_copied : n_copied + n_rows])
                n_copied += n_rows
                if n_copied < len(row_bytes):
                    yield from self._yield_window_and_reset()
        if self.n_rows:
            yield from self._yield_window_and_reset()

    def get_column(self, column: int, rows: slice | np.ndarray) -> pa.Array:
        """Return `rows` of a column. Text is dictionary-encoded."""
        array_name, array_row = self.layout.locations[column]
        nulls = self._nulls[column, rows] if self.has_nulls[column] else None
        values = pa.array(self.arrays[array_name][array_row][rows], mask=nulls)
        if array_name == CODES:
            dictionary = self._dictionary_chunks[column][0]
            return pa.DictionaryArray.from_arrays(values, dictionary, safe=False)
        return values.view(self.layout.types[column])

    def get_null_mask(
        self, columns: np.ndarray | list[int], rows: slice | np.ndarray
    ) -> np.ndarray:
        """Return a boolean mask of shape (len(columns), n_selected_rows)."""
        if isinstance(rows, slice):
            return np.ascontiguousarray(self._nulls[columns, rows])
        return self._nulls[np.asarray(columns, np.intp)[:, np.newaxis], rows]

    def _prepare_batch(self, batch: pa.RecordBatch) -> tuple[list[pa.Array], np.ndarray]:
        """Return the columns of `batch`, with text as from `_encode_text`, and each row's size."""
        columns = batch.columns
        row_bytes = np.full(batch.num_rows, self.layout.row_bytes, np.int64)
        for column in self.layout.text_columns:
            text = columns[column] = _encode_text(columns[column])
            if not isinstance(text, pa.DictionaryArray):
                row_bytes += pc.binary_length(text).fill_null(0).to_numpy()
            elif len(text.dictionary):
                lengths = pc.binary_length(text.dictionary).to_numpy().astype(np.int64)
                _add_string_lengths(row_bytes, _get_codes(text), lengths)
        return columns, row_bytes

    def _append_rows(self, columns: list[pa.Array], start: int, row_bytes: np.ndarray) -> None:
        n_rows = len(row_bytes)
        if not n_rows:
            return
        rows = slice(self.n_rows, self.n_rows + n_rows)
        for name, array in self.arrays.items():
            for column, target in zip(self.layout.arrays[name], array[:, rows], strict=True):
                values = columns[column]
                if name == CODES:
                    self._append_text(column, values.slice(start, n_rows), target)
                else:
                    target[:] = _view_values(values, target.dtype, start, n_rows)
                if values.null_count:
                    # Zero the nulls as integers: their undefined bytes may be NaN or inf as
                    # floats, and NaN * 0 is NaN.
                    bits = target.view(f"u{target.itemsize}")
                    bits *= self._record_nulls(column, rows, values.slice(start, n_rows))
        self.row_bytes[rows] = row_bytes
        self.n_rows += n_rows
        self._n_bytes += int(row_bytes.sum())

    def _append_text(self, column: int, text: pa.Array, codes: np.ndarray) -> None:
        """Extend the column's dictionary with the values of `text`, and fill `codes`."""
        if isinstance(text, pa.DictionaryArray):
            codes[:], dictionary = _view_values(text, codes.dtype, 0, len(text)), text.dictionary
        else:
            codes[:], dictionary = np.arange(len(text)), text.fill_null("")
        codes += self._dictionary_sizes[column]
        self._dictionary_chunks[column].append(dictionary.cast(pa.large_string()))
        self._dictionary_sizes[column] += len(dictionary)

    def _record_nulls(self, column: int, rows: slice, values: pa.Array) -> np.ndarray:
        """Store the null mask of `values` at `rows`. Return 1 for valid rows and 0 for nulls."""
        is_valid = _unpack_bitmap(values.buffers()[0], values.offset, len(values))
        self._nulls[column, rows] = is_valid == 0
        self.has_nulls[column] = True
        return is_valid

    def _yield_window_and_reset(self) -> Iterator[None]:
        for column in self._dictionary_chunks:
            self._merge_dictionaries(column)
        if dictionaries := [chunks[0] for chunks in self._dictionary_chunks.values()]:
            self.dictionary = pa.concat_arrays(dictionaries)
            self.dictionary_starts = np.cumsum([0, *map(len, dictionaries)])
        yield
        self.window_start += self.n_rows
        self.n_rows = self._n_bytes = 0
        self._nulls[self.has_nulls] = False
        self.has_nulls[:] = False
        for column in self._dictionary_chunks:
            self._dictionary_chunks[column], self._dictionary_sizes[column] = [], 0

    def _merge_dictionaries(self, column: int) -> None:
        """Concatenate and deduplicate the dictionary chunks of `column`, and remap its codes."""
        encoded = pa.concat_arrays(self._dictionary_chunks[column]).dictionary_encode()
        self._dictionary_chunks[column] = [encoded.dictionary]
        if len(encoded.dictionary) < len(encoded):
            codes = self.arrays[CODES][self.layout.locations[column][1], : self.n_rows]
            codes[:] = encoded.indices.to_numpy().take(codes)


def _compact_dictionary(text: pa.DictionaryArray) -> pa.DictionaryArray:
    """Drop unused dictionary values, and renumber the others in order of first use."""
    encoded_indices = text.indices.dictionary_encode()
    dictionary = text.dictionary.take(encoded_indices.dictionary)
    return pa.DictionaryArray.from_arrays(encoded_indices.indices, dictionary, safe=False)


def _encode_text(text: pa.Array) -> pa.Array:
    """Dictionary-encode `text`, unless its strings are mostly distinct.

    Those would be hashed twice, because the buffer deduplicates the dictionary of each window.
    """
    if not pa.types.is_dictionary(text.type):
        n_distinct = len(text[:_N_SAMPLED_STRINGS].unique())
        return text if n_distinct >= _MIN_DISTINCT_STRINGS else text.dictionary_encode()
    if text.dictionary.null_count:
        return text.dictionary_decode().dictionary_encode()
    # Each batch may contain the dictionary of an entire file, which the buffer must not accumulate.
    return text if text.dictionary.nbytes <= text.indices.nbytes else _compact_dictionary(text)


def _get_codes(text: pa.DictionaryArray) -> np.ndarray:
    """Return read-only int32 codes, with -1 for nulls."""
    codes = text.indices.cast(pa.int32())
    return (codes.fill_null(-1) if codes.null_count else codes).to_numpy()


@kernel
def _add_string_lengths(row_bytes: np.ndarray, codes: np.ndarray, lengths: np.ndarray) -> None:
    """Add `lengths[codes[row]]` to `row_bytes[row]` for each row whose code is not -1 (null)."""
    for row in range(len(codes)):
        if 0 <= codes[row] < len(lengths):
            row_bytes[row] += lengths[codes[row]]


def _view_values(values: pa.Array, dtype: np.dtype, start: int, n_rows: int) -> np.ndarray:
    """View the value buffer of `values`. The values of null rows are undefined."""
    buffer, start = values.buffers()[1], values.offset + start
    if dtype.kind == "b":
        return _unpack_bitmap(buffer, start, n_rows)
    return np.frombuffer(buffer, dtype, n_rows, start * dtype.itemsize)


def _unpack_bitmap(bitmap: pa.Buffer, start: int, n_rows: int) -> np.ndarray:
    packed = np.frombuffer(bitmap, np.uint8, offset=start // 8)
    return np.unpackbits(packed, count=start % 8 + n_rows, bitorder="little")[start % 8 :]


def _allocate_matrix(n_columns: int, n_rows: int, dtype: np.dtype) -> np.ndarray:
    # Arrow's pool reuses the memory for the next partition, which avoids page faults.
    buffer = pa.allocate_buffer(n_columns * n_rows * dtype.itemsize)
    return np.frombuffer(buffer, dtype).reshape(n_columns, n_rows)


class BlockSummary(NamedTuple):
    """What the manifest needs to know about the rows of a block."""

    digests: np.ndarray  # The digest of each column, with row ids relative to `first_id`.
    id_digest: int  # The sum of the position weights of those ids.
    bounds: str
    text_bytes: int


class WrittenBlock(NamedTuple):
    checksum: str
    summary: BlockSummary
    file_names: list[str]

    def make_record(self, files: BlockFiles, shard: int, part: int, first_id: int) -> BlockRecord:
        return BlockRecord(
            files.name,
            shard,
            part,
            first_id,
            files.n_rows,
            self.checksum,
            files.scattered,
            self.summary.bounds,
            self.summary.text_bytes,
        )


class BlockEncoder:
    """Encodes the rows of `buffer` at the ascending indices `rows` as a block.

    `offsets` are their uint32 row ids relative to the block's `first_id`. Each chunk's digests and
    bounds are computed while it is in the CPU cache. Call only one method, once.
    """

    def __init__(
        self,
        buffer: WriteBuffer,
        rows: np.ndarray,
        offsets: np.ndarray,
        bounded_columns: Sequence[int],
    ) -> None:
        first_row, last_row = int(rows[0]), int(rows[-1])
        is_consecutive = last_row - first_row + 1 == len(rows)
        self._rows = slice(first_row, last_row + 1) if is_consecutive else rows.astype(np.intp)
        self._buffer, self._position_weights = buffer, compute_position_weights(offsets)
        self._digests = np.zeros(len(buffer.layout.names), np.uint64)
        self._bounds = dict.fromkeys(bounded_columns, BlockBounds(0, b"", b""))
        self._null_masks: dict[int, np.ndarray] = {}  # Of the bounded columns that have nulls.
        # Arrays that are encoded in advance. The others are sliced from `buffer` per chunk.
        self._encoded_arrays = {ROW_OFFSETS: offsets}
        columns_with_nulls, dictionary_sizes = self._encode_nulls(), self._encode_text()
        text_bytes = len(self._encoded_arrays.get(TEXT, ()))
        self._metadata = BlockMetadata(columns_with_nulls, dictionary_sizes, text_bytes)

    def write_files(self, files: BlockFiles) -> WrittenBlock:
        """Write the block's arrays, and then its zarr.json."""
        arrays = files.get_arrays(self._metadata)
        chunks = {
            name: array.write(self._iter_chunks(name, array)) for name, array in arrays.items()
        }
        summary = self._get_summary()
        attributes = self._metadata._asdict() | {
            "chunks": chunks,
            "digests": [f"{digest:016x}" for digest in summary.digests.tolist()],
            "id_digest": f"{summary.id_digest:016x}",
        }
        files.root.write(files.group_file, [encoded := encode_group_metadata(attributes)])
        file_names = [
            name for array in arrays.values() for name in (array.data_file, array.metadata_file)
        ]
        return WrittenBlock(compute_digest(encoded), summary, [*file_names, files.group_file])

    def compute_summary(self, files: BlockFiles) -> BlockSummary:
        """Return the summary that `write_files(files)` would, without writing."""
        for name, array in files.get_arrays(self._metadata).items():
            for _ in self._iter_chunks(name, array):
                pass
        return self._get_summary()

    def _get_summary(self) -> BlockSummary:
        layout, weights = self._buffer.layout, self._position_weights
        n_bytes = int(self._buffer.row_bytes[self._rows].sum()) if layout.text_columns else 0
        text_bytes = max(0, n_bytes - len(weights) * layout.row_bytes)
        bounds = encode_bounds(layout, self._bounds)
        return BlockSummary(self._digests, int(weights.sum()), bounds, text_bytes)

    def _iter_chunks(self, name: str, array: StoredArray) -> Iterator[np.ndarray]:
        for chunk_slice in array.get_chunk_slices():
            if name in self._encoded_arrays:
                yield self._encoded_arrays[name][chunk_slice]
                continue
            values = self._select_rows(self._buffer.arrays[name][chunk_slice])
            columns = self._buffer.layout.arrays[name][chunk_slice]
            self._digests[columns] += digest_columns(values, self._position_weights)
            for index, column in enumerate(columns):
                if column in self._bounds:
                    nulls = self._null_masks.get(column)
                    self._bounds[column] = compute_value_bounds(values[index], nulls)
            yield values

    def _select_rows(self, values: np.ndarray) -> np.ndarray:
        if isinstance(self._rows, slice):
            return np.ascontiguousarray(values[:, self._rows])
        # The indices are in range; mode="clip" is faster than the default bounds check.
        return values.take(self._rows, axis=1, mode="clip")

    def _encode_nulls(self) -> list[int]:
        """Encode the VALIDITY array, and return the indices of the columns that have nulls."""
        columns = np.flatnonzero(self._buffer.has_nulls)
        nulls = self._buffer.get_null_mask(columns, self._rows)
        has_nulls = nulls.any(axis=1)
        columns, nulls = columns[has_nulls], nulls[has_nulls]
        self._digests[columns] += digest_nulls(nulls, self._position_weights)
        self._null_masks = {
            column: nulls[index]
            for index, column in enumerate(columns.tolist())
            if column in self._bounds
        }
        self._encoded_arrays[VALIDITY] = np.packbits(~nulls, axis=1, bitorder="little")
        return columns.tolist()

    def _encode_text(self) -> list[int]:
        """Encode the CODES, TEXT and TEXT_OFFSETS arrays, and return each dictionary's size."""
        buffer, columns = self._buffer, self._buffer.layout.text_columns
        if not columns:
            return []
        codes = np.array(self._select_rows(buffer.arrays[CODES]))
        nulls = buffer.get_null_mask(columns, self._rows)
        new_codes = np.full(len(buffer.dictionary), -1, np.int32)
        used_indices = np.empty(len(new_codes), np.int64)
        new_starts = np.zeros(len(columns) + 1, np.int64)
        _renumber_codes(codes, nulls, buffer.dictionary_starts, new_codes, used_indices, new_starts)
        strings = buffer.dictionary.take(used_indices[: new_starts[-1]])
        text, text_offsets = _flatten_strings(strings)
        for index, column in enumerate(columns):
            if column in self._bounds:
                dictionary = strings[new_starts[index] : new_starts[index + 1]]
                self._bounds[column] = compute_text_bounds(dictionary, column in self._null_masks)
        self._encoded_arrays |= {
            CODES: codes,
            TEXT: text,
            TEXT_OFFSETS: text_offsets.astype(np.int32),
        }
        hashes = compute_string_hashes(text, text_offsets)
        digests = digest_dictionary_columns(
            codes, nulls, hashes, new_starts, self._position_weights
        )
        self._digests[columns] += digests
        return np.diff(new_starts).tolist()


@kernel
def _renumber_codes(
    codes: np.ndarray,
    nulls: np.ndarray,
    old_starts: np.ndarray,
    new_codes: np.ndarray,
    used_indices: np.ndarray,
    new_starts: np.ndarray,
) -> None:
    """Renumber `codes` (n_columns, n_rows) in place, in order of first use in each column.

    `nulls` has the shape of `codes`. `new_codes` (n_values,) is a workspace filled with -1.
    `used_indices` (n_values,) receives the indices of the used dictionary values.
    `old_starts` (n_columns + 1,) contains each column's offset in the dictionary, and `new_starts`
    receives each column's offset in `used_indices`.
    """
    n_used = 0
    for column in range(len(codes)):
        for row in range(codes.shape[1]):
            if nulls[column, row]:
                codes[column, row] = 0
                continue
            index = np.uint64(old_starts[column] + codes[column, row])
            if new_codes[index] < 0:
                new_codes[index] = n_used - new_starts[column]
                used_indices[n_used] = index
                n_used += 1
            codes[column, row] = new_codes[index]
        new_starts[column + 1] = n_used


def _flatten_strings(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated UTF-8 bytes of `strings`, and their int64 offsets."""
    # Appending an empty string ensures that the offsets buffer and the data buffer both exist.
    strings = pa.concat_arrays([strings, pa.array([""], pa.large_string())])
    _, text_offsets, text = strings.buffers()
    text_offsets = np.frombuffer(text_offsets, np.int64, len(strings))
    if text_offsets[-1] > MAX_TEXT_BYTES:
        raise ValueError(f"A row's text exceeds {MAX_TEXT_BYTES:,} bytes. Drop text columns.")
    return np.frombuffer(text, np.uint8, text_offsets[-1]).copy(), text_offsets.copy()
