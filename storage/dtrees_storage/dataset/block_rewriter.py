"""The tasks of a deletion or a compaction, which write stored rows to new blocks.

Rows keep their stored ids and their stored types. A column's digest depends on the bits of its
values, so the digests of a block stay valid when its rows move to another block.
"""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dtrees_storage.dataset.block_reader import BlockFiles, DatasetBlock
from dtrees_storage.dataset.block_writer import BlockEncoder, BlockSummary, Capacity, WriteBuffer
from dtrees_storage.dataset.bounds import select_bounded_columns
from dtrees_storage.dataset.ingest import IngestPlan
from dtrees_storage.dataset.manifest import (
    BlockRecord,
    ColumnLayout,
    check_field,
    compute_digest,
    decode_bitmap,
    digest_null_column,
    encode_bitmap,
    format_block_name,
    parse_digest,
    wrap_parse_errors,
)
from dtrees_storage.dataset.roots import get_shard_root
from dtrees_storage.filters import BoundFilter, Match


class NewBlock(NamedTuple):
    layout: ColumnLayout
    record: BlockRecord
    file_count: int


class WindowDeletion(NamedTuple):
    """The result of deleting rows from one window."""

    removed_names: list[str]
    new_blocks: list[NewBlock]
    #: The digest of the deleted rows in each of the dataset's columns, then that of their ids. The
    #: ids are relative to the window's `first_id`.
    digests: np.ndarray
    bitmap: str | None  # The window's new entry in `Manifest.bitmaps`.


def delete_from_window(
    plan: IngestPlan,
    part: int,
    row_filter: BoundFilter,
    window: Sequence[DatasetBlock],
    matches: Sequence[int],
) -> WindowDeletion:
    """Write the rows that remain in the blocks of `window`. `matches` has their `Match` values."""
    removed_names, new_blocks, deleted_offsets = [], [], []
    digests = np.zeros(len(plan.layout.names) + 1, np.uint64)
    needs_bitmap = len(window) > 1 and set(matches) != {Match.ALL}
    for index, (block, match) in enumerate(zip(window, matches, strict=True)):
        if match == Match.NONE:
            continue
        is_deleted = np.ones(block.n_stored_rows, bool)
        if match == Match.SOME:
            is_deleted = row_filter.compute_mask(block.read_stored(row_filter.columns)[1])
        if not is_deleted.any():
            continue
        removed_names.append(block.name)
        digests += _read_digests(plan, block)
        if needs_bitmap:
            deleted_offsets.append(_read_offsets(block)[is_deleted])
        if len(rows := np.flatnonzero(~is_deleted)):
            new_block, summary = _write_block(
                plan, (block.shard, part, index), block.record.first_id, _load_block(block), rows
            )
            new_blocks.append(new_block)
            digests -= _pad_digests(plan, summary.digests.tolist(), summary.id_digest)
    bitmap = None
    if removed_names and len(window) - len(removed_names) + len(new_blocks) > 1:
        n_rows, old_bitmap = sum(block.n_stored_rows for block in window), window[0].bitmap
        offsets = decode_bitmap(old_bitmap) if old_bitmap else np.arange(n_rows)
        is_live = np.isin(offsets, np.concatenate(deleted_offsets), invert=True, kind="table")
        bitmap = encode_window_bitmap(offsets[is_live])
    return WindowDeletion(removed_names, new_blocks, digests, bitmap)


def encode_window_bitmap(offsets: np.ndarray) -> str | None:
    """Return the bitmap of a window with these distinct `offsets`, or None if it has no gaps."""
    return encode_bitmap(offsets) if offsets.max() >= len(offsets) else None


def add_bounds(plan: IngestPlan, block: DatasetBlock) -> BlockRecord:
    """Return the record of a block of format version 1, with the fields of the current version."""
    summary = _summarize_block(plan, block)
    return block.record._replace(bounds=summary.bounds, text_bytes=summary.text_bytes)


def export_block(block: DatasetBlock) -> pa.Table:
    """Read `block` for `merge_blocks` on a worker that cannot read it."""
    table = _read_block(block)
    # The dictionaries are slices of one array, which would be pickled once for each of them.
    return table.cast(block.files.layout.schema.append(table.field(-1)))


def merge_blocks(
    plan: IngestPlan,
    part: int,
    first_id: int,
    layout: ColumnLayout,
    needs_bitmap: bool,
    blocks: Sequence[DatasetBlock],
    exported_names: Sequence[str],
    *exported_tables: pa.Table,
) -> tuple[NewBlock, str | None]:
    """Write `blocks`, which have the same shard, as one block of the window at `first_id`.

    `exported_tables` are the `export_block` of the blocks in `exported_names`. Return the new
    block, and the bitmap of its offsets if `needs_bitmap`.
    """
    tables = dict(zip(exported_names, exported_tables, strict=True))

    def read_offsets(block: DatasetBlock) -> np.ndarray:
        table = tables.get(block.name)
        offsets = _read_offsets(block) if table is None else table.column(-1).to_numpy()
        return offsets + (block.record.first_id - first_id)

    # Two blocks of one shard never interleave, but within a window they are in no particular order.
    inputs = sorted(((read_offsets(block), block) for block in blocks), key=lambda item: item[0][0])
    offsets = np.concatenate([offsets for offsets, _ in inputs])
    input_tables = (tables.get(block.name) or _read_block(block) for _, block in inputs)
    loaded_rows = _load_rows(layout, input_tables, offsets)
    name_indices = blocks[0].shard, part, 0
    new_block, _ = _write_block(plan, name_indices, first_id, loaded_rows, np.arange(len(offsets)))
    return new_block, encode_bitmap(offsets) if needs_bitmap else None


class _LoadedRows(NamedTuple):
    buffer: WriteBuffer
    offsets: np.ndarray  # The uint32 stored id of each row, relative to its window.


def _read_offsets(block: DatasetBlock) -> np.ndarray:
    with block.open_decoder() as decoder:
        return decoder.read_row_offsets().astype(np.uint32)


def _read_block(block: DatasetBlock) -> pa.Table:
    """Return the stored columns of `block` in their stored types, followed by its offsets."""
    names = block.files.layout.names
    with block.open_decoder() as decoder:
        offsets = decoder.read_row_offsets().astype(np.uint32)
        return pa.table([*decoder.read_columns(range(len(names))), offsets], [*names, ""])


def _load_block(block: DatasetBlock) -> _LoadedRows:
    table = _read_block(block)
    return _load_rows(block.files.layout, [table], table.column(-1).to_numpy())


def _load_rows(
    layout: ColumnLayout, tables: Iterable[pa.Table], offsets: np.ndarray
) -> _LoadedRows:
    """Copy results of `_read_block` to one buffer. The columns that they lack are null."""

    def iter_batches() -> Iterator[pa.RecordBatch]:
        for table in tables:
            for batch in table.to_batches():
                columns = batch.columns[:-1]
                columns += [pa.nulls(len(batch), dtype) for dtype in layout.types[len(columns) :]]
                yield pa.record_batch(columns, layout.names)

    buffer = WriteBuffer(layout, Capacity(len(offsets), sys.maxsize))
    next(buffer.iter_windows(iter_batches()))
    return _LoadedRows(buffer, offsets)


def _make_encoder(plan: IngestPlan, loaded_rows: _LoadedRows, rows: np.ndarray) -> BlockEncoder:
    buffer, offsets = loaded_rows
    bounded_columns = select_bounded_columns(buffer.layout, plan.shard_key)
    return BlockEncoder(buffer, rows, offsets[rows], bounded_columns)


def _write_block(
    plan: IngestPlan,
    name_indices: tuple[int, int, int],
    first_id: int,
    loaded_rows: _LoadedRows,
    rows: np.ndarray,
) -> tuple[NewBlock, BlockSummary]:
    """Write `rows` durably. `name_indices` are the block's shard, part and index in that part."""
    shard, part, _ = name_indices
    root, name = get_shard_root(shard, plan.roots), format_block_name(plan.segment, *name_indices)
    has_offsets = plan.n_shards > 1 or int(loaded_rows.offsets[rows[-1]]) >= len(rows)
    files = BlockFiles(root, name, loaded_rows.buffer.layout, len(rows), has_offsets)
    written_block = _make_encoder(plan, loaded_rows, rows).write_files(files)
    root.flush(written_block.file_names)
    record = written_block.make_record(files, shard, part, first_id)
    return NewBlock(files.layout, record, len(written_block.file_names)), written_block.summary


def _summarize_block(plan: IngestPlan, block: DatasetBlock) -> BlockSummary:
    encoder = _make_encoder(plan, _load_block(block), np.arange(block.n_stored_rows))
    return encoder.compute_summary(block.files)


def _read_digests(plan: IngestPlan, block: DatasetBlock) -> np.ndarray:
    """Return the digests of `block`, as in `WindowDeletion`. Only version 1 must read values."""
    root, group_file = block.files.root, block.files.group_file
    encoded = root.read(group_file)
    with wrap_parse_errors(root.get_location(group_file)):
        check_field(compute_digest(encoded) == block.record.checksum, "checksum")
        attributes = json.loads(encoded)["attributes"]
        if "digests" in attributes:
            digests = list(map(parse_digest, attributes["digests"]))
            check_field(len(digests) == len(block.files.layout.names), "number of digests")
            return _pad_digests(plan, digests, parse_digest(attributes["id_digest"]))
    summary = _summarize_block(plan, block)
    return _pad_digests(plan, summary.digests.tolist(), summary.id_digest)


def _pad_digests(plan: IngestPlan, digests: list[int], id_digest: int) -> np.ndarray:
    """Append the digests of the columns that a block lacks, and `id_digest`."""
    n_absent_columns = len(plan.layout.names) - len(digests)
    padding = [int(digest_null_column(id_digest))] * n_absent_columns
    return np.array([*digests, *padding, id_digest], np.uint64)
