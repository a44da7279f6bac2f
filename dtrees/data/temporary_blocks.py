"""The per-process store of temporary blocks, and their Arrow IPC format.

A block is one record batch, both in scratch files and between workers. Its columns are the row ids,
the metadata columns and the features. A matrix is stored row-major as one list column (two for
CSR), so it is never transposed. Files are memory-mapped, so only the columns in use are read.
The blocks of Parquet and Arrow inputs are compressed.

Arrow parses the whole schema of a stream to read any column. A serialized block therefore has one
IPC stream for the ids and metadata columns, and one per `_STREAM_COLUMNS` feature columns. It ends
with the offsets of the feature streams and their count, as int64.

Blocks are addressed by `PartitionKey`, not by path, so a reference stays valid when the block is
recomputed on another worker.
"""

import contextlib
import itertools
import json
import sys
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from dtrees.data.allocator import prolong_limit
from dtrees.data.blocks import MetadataColumn, RowBatch
from dtrees.data.matrix import FeatureMatrix, is_sparse, make_csr_view, take_columns
from dtrees_cluster.cancellation import JobCancelledError
from dtrees_storage.chunked_arrays import combine_chunks, combine_table_chunks
from dtrees_storage.sources.arrays import join_columns
from dtrees_storage.temporary import (
    ScratchDirectories,
    ScratchPaths,
    open_ipc_stream,
    resolve_scratch_paths,
    wrap_write_errors,
    write_ipc_stream,
)

_STREAM_COLUMNS = 32


def pack_rows(rows: RowBatch) -> pa.RecordBatch:
    """Convert `rows` to one record batch, in the format that the module docstring describes."""
    metadata_columns = [
        (metadata_kind, column)
        for metadata_kind, columns in rows.metadata_columns.items()
        for column in columns
    ]
    features, header = _pack_features(rows.features)
    names, columns = zip(("ids", pa.array(rows.ids)), *metadata_columns, *features, strict=True)
    header["n_metadata_columns"] = len(metadata_columns)
    return pa.record_batch(list(columns), list(names), metadata={"header": json.dumps(header)})


def unpack_rows(batch: pa.RecordBatch) -> RowBatch:
    """Invert `pack_rows`, without copying."""
    return _unpack_parts(*_split_batch(batch))


def serialize_batch(batch: pa.RecordBatch, should_compress: bool = False) -> np.ndarray:
    """Return the content of a block file as a uint8 array, which Dask sends without copying."""
    sink = pa.BufferOutputStream()
    _write_streams(sink, batch, should_compress)
    return np.frombuffer(sink.getvalue(), np.uint8)


def deserialize_batch(payload: np.ndarray) -> pa.RecordBatch:
    """Invert `serialize_batch`. `payload` is copied only if it is not 8-byte aligned."""
    aligned = payload.copy() if payload.ctypes.data % 8 else payload
    data = pa.py_buffer(aligned)
    return join_columns([open_ipc_stream(data).read_next_batch(), *_read_features(data, None)])


def load_rows(path: Path, feature_indices: Sequence[int] | None = None) -> RowBatch:
    """Read a block file. If `feature_indices` is given, no other feature is decompressed.

    Selecting `feature_indices` from a matrix may copy those columns.
    """
    with pa.memory_map(str(path)) as file:
        data = file.read_buffer()
    head, stored_indices = open_ipc_stream(data).read_next_batch(), None
    if feature_indices is not None and "dtype" not in _parse_header(head):
        # Arrow returns the fields in their stored order.
        stored_indices = sorted(set(map(int, feature_indices)))
        feature_indices = np.searchsorted(stored_indices, feature_indices).tolist()
    rows = _unpack_parts(
        head, join_columns(_read_features(data, stored_indices) or [head.select([])])
    )
    if feature_indices is None:
        return rows
    return replace(rows, features=take_columns(rows.features, feature_indices))


def _parse_header(batch: pa.RecordBatch) -> dict[str, Any]:
    return json.loads(batch.schema.metadata[b"header"])


def _split_batch(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, pa.RecordBatch]:
    """Return the ids and metadata columns with the header, and the feature columns."""
    n_head_columns = 1 + _parse_header(batch)["n_metadata_columns"]
    features = batch.select(range(n_head_columns, batch.num_columns))
    return batch.select(range(n_head_columns)), features


def _unpack_parts(head: pa.RecordBatch, features: pa.RecordBatch) -> RowBatch:
    """Return the rows of a result of `_split_batch`."""
    metadata_columns: dict[MetadataColumn, list[pa.Array]] = {}
    for index in range(1, head.num_columns):
        metadata_columns.setdefault(head.field(index).name, []).append(head.column(index))
    matrix = _unpack_features(features, _parse_header(head))
    return RowBatch(head.column(0).to_numpy(), matrix, metadata_columns)


def _write_streams(sink: pa.NativeFile, batch: pa.RecordBatch, should_compress: bool) -> None:
    (head, features), offsets = _split_batch(batch), []
    write_ipc_stream(sink, head, should_compress)
    for indices in itertools.batched(range(features.num_columns), _STREAM_COLUMNS, strict=False):
        offsets.append(sink.tell())
        write_ipc_stream(sink, features.select(indices), should_compress)
    sink.write(np.array([*offsets, len(offsets)], "<i8").tobytes())


def _read_features(data: pa.Buffer, indices: Sequence[int] | None) -> list[pa.RecordBatch]:
    """Read the feature columns at the ascending `indices`, or all, as a batch per stream."""
    words = np.frombuffer(data, "<i8")  # Arrow pads every message to a multiple of 8 bytes.
    offsets = words[-1 - words[-1] : -1].tolist()
    fields_by_offset: dict[int, list[int]] = {}
    if indices is None:
        fields_by_offset = {offset: [] for offset in offsets}
    for stream_index, field_index in (divmod(index, _STREAM_COLUMNS) for index in indices or ()):
        fields_by_offset.setdefault(offsets[stream_index], []).append(field_index)
    return [
        open_ipc_stream(data[offset:], field_indices).read_next_batch()
        for offset, field_indices in fields_by_offset.items()
    ]


def _pack_features(features: FeatureMatrix) -> tuple[list[tuple[str, pa.Array]], dict[str, Any]]:
    """Return named columns, and the header that `_unpack_features` needs for a matrix."""
    if isinstance(features, pa.Table):
        columns = map(combine_chunks, combine_table_chunks(features).columns)
        return list(zip(features.column_names, columns, strict=True)), {}
    header = {"dtype": features.dtype.name, "n_columns": features.shape[1]}
    if not is_sparse(features):
        values = _view_as_integers(features.ravel())
        return [("values", pa.FixedSizeListArray.from_arrays(values, features.shape[1]))], header
    offsets = pa.array(features.indptr, pa.int64())
    return [
        (name, pa.LargeListArray.from_arrays(offsets, _view_as_integers(array)))
        for name, array in [("values", features.data), ("indices", features.indices)]
    ], header


def _unpack_features(batch: pa.RecordBatch, header: dict[str, Any]) -> FeatureMatrix:
    if "dtype" not in header:
        return pa.Table.from_batches([batch.replace_schema_metadata()])
    values = batch.column(0).values.to_numpy().view(header["dtype"])
    if batch.num_columns == 1:
        return values.reshape(-1, header["n_columns"])
    indices = batch.column(1)
    return make_csr_view(
        values, indices.values.to_numpy(), indices.offsets.to_numpy(), header["n_columns"]
    )


def _view_as_integers(values: np.ndarray) -> pa.Array:
    """View `values` as an Arrow integer array of the same item size, without copying.

    A direct conversion would copy booleans, because Arrow stores them as bits.
    """
    return pa.array(values.view(f"i{values.itemsize}"))


class PartitionKey(NamedTuple):
    """Identifies the temporary blocks of one partition."""

    #: The random id of the temporary store, which is the same in every process.
    token: str
    partition_index: int
    #: A hash of the blocks' contents.
    fingerprint: str


class _TemporaryStore:
    def __init__(self, scratch: ScratchPaths) -> None:
        self.scratch = open_task_scratch(scratch)
        self.block_paths: dict[PartitionKey, list[Path]] = {}
        self._n_files = 0
        # A worker's growth is then measured from its first task, not from the start of training.
        self.exit_stack = contextlib.ExitStack()
        self.exit_stack.enter_context(prolong_limit())
        self.exit_stack.callback(self.scratch.close)

    def create_file(self) -> tuple[Path, pa.NativeFile]:
        """Open a new file, using the scratch directories round-robin."""
        directories = self.scratch.directories
        self._n_files += 1
        path = directories[self._n_files % len(directories)] / f"rows-{self._n_files}.arrows"
        with wrap_write_errors(path.parent):
            return path, pa.OSFile(str(path), "wb")


_stores: dict[str, _TemporaryStore] = {}
_stores_lock = threading.Lock()
# The tokens of released stores. A cancelled Dask task keeps running, and must not recreate a store
# that has been released.
_released_tokens: deque[str] = deque(maxlen=1000)


def write_partition_batches(
    token: str,
    partition_index: int,
    batches: Iterable[pa.RecordBatch],
    scratch: ScratchPaths,
    should_compress: bool,
) -> PartitionKey:
    """Write one block per batch. All blocks become readable atomically after the last write."""
    paths, hasher = [], xxhash.xxh3_128()
    for batch in batches:
        with _stores_lock:
            path, file = _open_store(token, scratch).create_file()
        with wrap_write_errors(path.parent), file:
            _write_streams(file, batch, should_compress)
        paths.append(path)
        for column in batch.columns:
            _hash_column(hasher, column)
    key = PartitionKey(token, partition_index, hasher.hexdigest())
    with _stores_lock:
        _open_store(token, scratch).block_paths.setdefault(key, paths)
    return key


def list_stored_partitions(token: str) -> list[PartitionKey]:
    store = _stores.get(token)
    return list(store.block_paths) if store else []


def is_stored(key: PartitionKey) -> bool:
    store = _stores.get(key.token)
    return store is not None and key in store.block_paths


def get_block_path(key: PartitionKey, block_index: int) -> Path:
    if not is_stored(key):
        raise FileNotFoundError(
            f"This process stores no temporary blocks of partition {key.partition_index}."
        )
    return _stores[key.token].block_paths[key][block_index]


def release_store(token: str) -> None:
    """Delete this process's blocks of the store `token`, and reject further writes to it."""
    with _stores_lock:
        _released_tokens.append(token)
        store = _stores.pop(token, None)
    if store:
        store.exit_stack.close()


def _open_store(token: str, scratch: ScratchPaths) -> _TemporaryStore:
    """Return the store `token`, creating it if necessary. The caller must hold `_stores_lock`."""
    if token in _released_tokens:
        raise JobCancelledError
    if token not in _stores:
        _stores[token] = _TemporaryStore(scratch)
    return _stores[token]


def open_task_scratch(scratch: ScratchPaths) -> ScratchDirectories:
    """Open `scratch`, whose default inside a Dask task is the worker's `local_directory`."""
    return ScratchDirectories(resolve_scratch_paths(scratch, _get_worker_directory()))


def _get_worker_directory() -> str | None:
    """Inside a Dask task, return the worker's `local_directory`."""
    distributed = sys.modules.get("distributed")
    if distributed is None:
        return None
    try:
        return distributed.get_worker().local_directory
    except ValueError:
        return None


def _hash_column(hasher: xxhash.xxh3_128, column: pa.Array) -> None:
    """Hash the type, validity and values of `column`, but not the undefined bytes of its nulls."""
    if column.null_count:
        hasher.update(np.packbits(column.is_valid().to_numpy(zero_copy_only=False)).data)
        column = column.drop_null()
    hasher.update(f"{column.type} {len(column)}".encode())
    if not len(column):
        return
    if isinstance(column, pa.DictionaryArray):
        children = [column.indices, column.dictionary]
    elif pa.types.is_nested(column.type):
        children = [pc.list_value_length(column), column.flatten()]
    elif column.type in (pa.string(), pa.large_string()):
        children = [pc.binary_length(column), _view_string_bytes(column)]
    elif pa.types.is_boolean(column.type):
        children = [column.cast(pa.uint8())]
    else:
        hasher.update(_get_value_buffer(column))
        return
    for child in children:
        _hash_column(hasher, child)


def _view_string_bytes(strings: pa.Array) -> pa.Array:
    """Return the concatenated UTF-8 bytes of `strings` as a uint8 array, without copying."""
    _, offset_buffer, data = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32 if strings.type == pa.string() else np.int64)
    start, stop = offsets[strings.offset], offsets[strings.offset + len(strings)]
    return pa.Array.from_buffers(pa.uint8(), stop - start, [None, data], offset=start)


def _get_value_buffer(column: pa.Array) -> pa.Buffer:
    if not pa.types.is_primitive(column.type):
        return pa.record_batch([pa.concat_arrays([column])], ["values"]).serialize()
    width = column.type.byte_width
    return column.buffers()[1].slice(column.offset * width, len(column) * width)
