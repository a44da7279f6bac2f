"""Load the blocks of a dataset or view into one Arrow table, in row order."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from dtrees_storage.dataset.block_reader import BlockDecoder, DatasetBlock, group_windows
from dtrees_storage.dataset.manifest import CODES, ColumnLayout, get_array_dtype, wrap_parse_errors
from dtrees_storage.sources.schema import cast_column

_MIN_BATCH_ROWS = 2**15


def load_table(blocks: Sequence[DatasetBlock], schema: pa.Schema) -> pa.Table:
    """Read the columns in `schema` from all `blocks`."""
    batches = [_load_batch(group, schema) for group in _group_blocks(blocks)]
    return pa.Table.from_batches(batches, schema)


def load_first_rows(
    windows: Iterable[Sequence[DatasetBlock]], schema: pa.Schema, n_rows: int
) -> pa.Table:
    """Read the first `n_rows` rows, and consume no more of `windows` than contain them."""
    batches, remaining_windows = [], iter(windows)
    while n_rows and (window := next(remaining_windows, None)):
        batches.append(_load_batch(window, schema, n_rows))
        n_rows -= len(batches[-1])
    return pa.Table.from_batches(batches, schema)


def _group_blocks(blocks: Sequence[DatasetBlock]) -> Iterator[list[DatasetBlock]]:
    """Group consecutive windows that have the same layout, for one record batch per group.

    A group also ends once it spans `_MIN_BATCH_ROWS` rows.
    """
    group: list[DatasetBlock] = []
    for window in group_windows(blocks):
        if group:
            is_full = window[0].first_position - group[0].first_position >= _MIN_BATCH_ROWS
            if is_full or window[0].files.layout is not group[0].files.layout:
                yield group
                group = []
        group += window
    if group:
        yield group


def _load_batch(
    blocks: Sequence[DatasetBlock], schema: pa.Schema, max_rows: int | None = None
) -> pa.RecordBatch:
    """Read the columns in `schema` of the first `max_rows` rows of `blocks`, in row id order.

    Each stored array is merged as a matrix, which for wide data is faster than merging each column.
    """
    layout, columns_by_array = blocks[0].files.layout, defaultdict(list)
    for name in schema.names:
        if (column := layout.column_indices.get(name)) is not None:
            columns_by_array[layout.locations[column][0]].append(column)
    selections = [block.select_rows() for block in blocks]
    sorted_ids = np.sort(np.concatenate([ids for ids, _ in selections]), kind="stable")[:max_rows]
    if not len(sorted_ids):
        return pa.RecordBatch.from_pylist([], schema)
    accumulators = [
        _ColumnAccumulator(layout, *item, len(sorted_ids)) for item in columns_by_array.items()
    ]
    for block, (ids, row_indices) in zip(blocks, selections, strict=True):
        if n_rows := int(ids.searchsorted(sorted_ids[-1], "right")):
            is_prefix = row_indices[n_rows - 1] == n_rows - 1
            source_row_indices = slice(n_rows) if is_prefix else row_indices[:n_rows]
            output_row_indices = _find_indices(ids[:n_rows], sorted_ids)
            with block.open_decoder() as decoder:
                for accumulator in accumulators:
                    accumulator.add_block(decoder, source_row_indices, output_row_indices)
    with wrap_parse_errors(blocks[0].files.root.get_location(blocks[0].name)):
        arrays = dict(item for accumulator in accumulators for item in accumulator.iter_columns())
    columns = [
        cast_column(field.name, arrays[field.name], field.type)
        if field.name in arrays
        else pa.nulls(len(sorted_ids), field.type)
        for field in schema
    ]
    return pa.record_batch(columns, schema=schema)


def _find_indices(ids: np.ndarray, sorted_ids: np.ndarray) -> slice | np.ndarray:
    """Return the indices of ascending `ids` in `sorted_ids`, as a slice if they are contiguous."""
    start = int(sorted_ids.searchsorted(ids[0])) if len(ids) else 0
    candidate_slice = slice(start, start + len(ids))
    is_contiguous = np.array_equal(sorted_ids[candidate_slice], ids)
    return candidate_slice if is_contiguous else sorted_ids.searchsorted(ids)


class _ColumnAccumulator:
    """Gathers selected columns of one stored array from several blocks."""

    def __init__(
        self, layout: ColumnLayout, array_name: str, columns: list[int], n_rows: int
    ) -> None:
        self._layout, self._array_name, self._columns = layout, array_name, np.array(columns)
        self._array_row_indices = np.array([layout.locations[column][1] for column in columns])
        self._values = np.zeros((len(columns), n_rows), get_array_dtype(array_name))
        self._nulls = np.zeros((len(columns), n_rows), bool)
        self._dictionaries: list[pa.Array] = []

    def add_block(
        self,
        decoder: BlockDecoder,
        source_row_indices: slice | np.ndarray,
        output_row_indices: slice | np.ndarray,
    ) -> None:
        values = decoder.read_matrix(self._array_name, self._array_row_indices)
        nulls = decoder.read_null_mask(self._columns)
        if self._array_name == CODES:
            dictionary, starts = decoder.read_dictionary_range(self._array_row_indices)
            values += (starts + sum(map(len, self._dictionaries))).astype(np.int32)[:, np.newaxis]
            self._dictionaries.append(dictionary.cast(pa.large_string()))
        self._values[:, output_row_indices] = values[:, source_row_indices]
        if nulls.any():
            self._nulls[:, output_row_indices] = nulls[:, source_row_indices]

    def iter_columns(self) -> Iterator[tuple[str, pa.Array]]:
        dictionary = pa.concat_arrays(self._dictionaries) if self._dictionaries else None
        for column, values, nulls in zip(self._columns, self._values, self._nulls, strict=True):
            stored_values = pa.array(values, mask=nulls if nulls.any() else None)
            name, dtype = self._layout.names[column], self._layout.types[column]
            if dictionary is None:
                yield name, stored_values.view(dtype)
            else:
                yield name, dictionary.take(stored_values).cast(dtype)
