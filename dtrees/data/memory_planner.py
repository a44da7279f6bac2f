"""The division of a memory budget: block sizes, thread counts and the page cache capacity.

All sizes are in decoded bytes. A block's size follows from the budget of the thread that reads it,
so a smaller budget gives more and smaller blocks.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.data.allocator import release_if_grown
from dtrees.data.matrix import concatenate_rows, count_bytes, is_sparse
from dtrees_storage.chunked_arrays import combine_table_chunks
from dtrees_storage.resources import check_budget

MAX_BLOCK_ROWS = 131_072
#: The preferred size of a block, if the budget allows it.
BLOCK_BYTES = 16 * 2**20
#: The fraction of `memory_budget` for arrays. The rest is for allocator overhead and Python
#: objects.
USABLE_FRACTION = 0.85
#: The memory that a reader needs regardless of its batch size.
MIN_BYTES_PER_THREAD = 24_000_000
#: A refusal suggests at least this budget. It covers the minimums of the steps that have not run
#: yet, which depend on the data: the sketches, target statistics and the smallest tiles.
MIN_SUGGESTED_BUDGET = 96_000_000
#: The memory of a Dask worker for the messages that its connections retain, and for the kernels
#: that it loads when it gets its first block.
DASK_OVERHEAD_BYTES = 44_000_000
#: Memory that Arrow's allocator retains for each thread that reads strings.
TEXT_OVERHEAD_BYTES = 36_000_000

#: The ratio of a thread's budget to the size limit of a block. The budget must also cover the read
#: buffers, the pending batches and their concatenation.
_BLOCKS_PER_THREAD_BUDGET = 8
#: A budget that is too small for one such block per thread reduces the thread count instead.
_MIN_BLOCK_BYTES = 2 * 2**20
#: Each block requires a pass over all histograms. So a large budget raises the preferred size up to
#: this value, and for wide data up to `_PREFERRED_MIN_ROWS` rows.
_LARGE_BLOCK_BYTES, _PREFERRED_MIN_ROWS = 64 * 2**20, 2048
_MIN_ROWS_PER_THREAD = 8000
_BATCHES_PER_BLOCK = 4
#: Each batch has an overhead per column. Without a minimum row count, the read time would be
#: quadratic in the column count.
_MIN_BATCH_ROWS = 1024
#: Two results of a reduction exist during a merge, and may take two thirds of the usable budget.
RESULT_COPIES = 3
#: The number of arrays of a batch's output size that prediction or evaluation holds at once: the
#: margins, the temporaries of the link function, the result and its conversion.
OUTPUT_COPIES = 5
#: The offset and a short value, for a string whose length is not known before it is read.
_MIN_STRING_BYTES = 16
#: During binning, a row is in memory three times: as stored, as decoded and as converted.
_RAW_ROW_COPIES = 3
#: The bytes per row for the row id, the target and the weight as training converts them.
_ROW_OVERHEAD_BYTES = 32
#: Freed memory that malloc and Arrow's allocator retain during training, as measured on Linux.
_RETAINED_BYTES, _RETAINED_BYTES_PER_THREAD = 11_000_000, 4_000_000
#: The machine code of the kernels that a fit loads.
KERNEL_CODE_BYTES = 7_000_000
#: The cuts, their search index and the thresholds of the model; the layout of a column.
_METADATA_BYTES_PER_BIN, _METADATA_BYTES_PER_COLUMN = 40, 350
#: Arrow's objects for one column of one table or record batch, regardless of its row count.
_BYTES_PER_CHUNK = 1000
#: A thread holds a block as this many tables at once: read, selected, converted and serialized.
_TABLES_PER_THREAD = 6
#: A file reader's metadata and buffers for one column, as measured for Parquet.
_READER_BYTES_PER_COLUMN = 18_000
#: The same for a file writer.
_WRITER_BYTES_PER_COLUMN = 6000
#: `MIN_BYTES_PER_THREAD` includes the overhead of this many columns.
_MAX_NARROW_COLUMNS = 200
#: A budget that suffices for any fit on wide data: a constant, and for each feature its overhead
#: in a table and the metadata of 255 bins.
_WIDE_FIT_BYTES, _WIDE_FIT_BYTES_PER_FEATURE = 36_000_000, 30_000
#: The columns of a sparse matrix that are assumed to have 255 bins, and the budget for each other.
_MAX_FREQUENT_SPARSE_FEATURES, _FIT_BYTES_PER_RARE_FEATURE = 4096, 850
#: The budget for a class's gradients in the smallest tiles, and for its count in one bin.
_FIT_BYTES_PER_CLASS, _FIT_BYTES_PER_CLASS_COUNT = 60_000, 110


def estimate_table_overhead(n_columns: int) -> int:
    """Return the memory of a table or record batch of `n_columns`, other than its values."""
    return _BYTES_PER_CHUNK * n_columns


def estimate_thread_overhead(
    n_columns: int, n_file_columns: int = 0, n_output_columns: int = 0
) -> int:
    """Return the memory that a thread needs for tables of `n_columns`, besides their values.

    `n_file_columns` of them are read from files, and `n_output_columns` of them may be written.
    """
    table_bytes = estimate_table_overhead(max(0, n_columns - _MAX_NARROW_COLUMNS))
    reader_bytes = _READER_BYTES_PER_COLUMN * max(0, n_file_columns - _MAX_NARROW_COLUMNS)
    writer_bytes = _WRITER_BYTES_PER_COLUMN * max(0, n_output_columns - _MAX_NARROW_COLUMNS)
    return _TABLES_PER_THREAD * table_bytes + reader_bytes + writer_bytes


def estimate_fit_budget(n_features: int, is_sparse: bool, n_classes: int, n_categories: int) -> int:
    """Return a budget that suffices for every step of a fit on `n_features` features.

    `n_categories` is the size of the largest feature whose histogram has a count for each class.
    """
    n_dense = min(n_features, _MAX_FREQUENT_SPARSE_FEATURES) if is_sparse else n_features
    feature_bytes = _WIDE_FIT_BYTES + _WIDE_FIT_BYTES_PER_FEATURE * n_dense
    feature_bytes += _FIT_BYTES_PER_RARE_FEATURE * (n_features - n_dense)
    class_bytes = n_classes * max(_FIT_BYTES_PER_CLASS, _FIT_BYTES_PER_CLASS_COUNT * n_categories)
    return max(MIN_SUGGESTED_BUDGET, feature_bytes + class_bytes)


def estimate_bin_metadata_bytes(radices: np.ndarray) -> int:
    """Return the memory that describes columns with `radices` bins, in each process of a fit."""
    return _METADATA_BYTES_PER_BIN * int(radices.sum()) + _METADATA_BYTES_PER_COLUMN * len(radices)


def add_reading_bytes(metadata_bytes: int) -> int:
    """Return the usable budget of which a third remains for reading beside `metadata_bytes`."""
    return metadata_bytes + metadata_bytes // 2


def compute_block_bytes(thread_budget: int) -> int:
    """Return the size limit of a block for a thread that has `thread_budget` bytes."""
    return max(_MIN_BLOCK_BYTES, thread_budget // _BLOCKS_PER_THREAD_BUDGET)


def compute_batch_bytes(block_bytes: int, row_bytes: int = 0) -> int:
    """Return the size of the batches to request from a reader, for `coalesce_batches`."""
    batch_bytes = min(block_bytes, BLOCK_BYTES) // _BATCHES_PER_BLOCK
    return min(block_bytes, max(batch_bytes, _MIN_BATCH_ROWS * row_bytes))


def compute_output_rows(block_bytes: int, output_row_bytes: int) -> int:
    """Return the number of rows of a block to predict at once, given the output size of a row."""
    return compute_block_rows(1, output_row_bytes, block_bytes // 2)


def compute_block_rows(n_rows: int, n_bytes: int, max_bytes: int = BLOCK_BYTES) -> int:
    """Return the row count of a block, given that `n_rows` rows occupy `n_bytes`.

    Only a block of one row can exceed `max_bytes`, a result of `compute_block_bytes`.
    """
    n_bytes = max(1, n_bytes, n_rows * _ROW_OVERHEAD_BYTES)
    preferred_bytes = max(BLOCK_BYTES, min(_LARGE_BLOCK_BYTES, max_bytes * 2 // 5))
    preferred_rows = max(_PREFERRED_MIN_ROWS, preferred_bytes * n_rows // n_bytes)
    return max(1, min(MAX_BLOCK_ROWS, preferred_rows, max_bytes * n_rows // n_bytes))


def count_blocks(n_rows: int, n_bytes: int, n_threads: int, max_bytes: int = BLOCK_BYTES) -> int:
    """Return the block count, rounded up to a multiple of `n_threads` if there are enough rows."""
    n_blocks = -(-n_rows // compute_block_rows(n_rows, n_bytes, max_bytes))
    if n_rows > n_threads * _MIN_ROWS_PER_THREAD:
        return min(n_rows, -(-n_blocks // n_threads) * n_threads)
    return max(n_blocks, count_useful_threads(n_rows)) if n_rows else 0


def count_useful_threads(n_rows: int) -> int:
    """Return the largest thread count for `n_rows` at which Python overhead does not dominate."""
    return max(1, n_rows // _MIN_ROWS_PER_THREAD)


def estimate_row_bytes(types: Iterable[pa.DataType]) -> int:
    """Return the size of a row whose strings are short. Use a measured size where there is one."""
    return sum(
        _MIN_STRING_BYTES if dtype == pa.string() or dtype.num_fields else -(-dtype.bit_width // 8)
        for dtype in types
    )


def count_decoded_bytes(data: Any, n_columns: int | None = None) -> int:
    """Return the size of a table or matrix. `n_columns` overrides a dense array's column count.

    A dictionary column counts as the strings that it decodes to, at their mean length.
    """
    if not isinstance(data, pa.Table):
        return count_bytes(data, n_columns)
    types = data.schema.types
    if all(map(pa.types.is_primitive, types)):  # `nbytes` takes microseconds for each chunk.
        return len(data) * sum(dtype.bit_width for dtype in types) // 8
    if not any(map(_has_shared_values, set(types))):
        return data.nbytes
    return sum(_count_chunk_bytes(chunk) for column in data.columns for chunk in column.chunks)


def _has_shared_values(dtype: pa.DataType) -> bool:
    """Return whether the `nbytes` of a slice includes the values of other rows."""
    return pa.types.is_dictionary(dtype) or dtype in (pa.string_view(), pa.binary_view())


def _count_chunk_bytes(chunk: pa.Array) -> int:
    if not (len(chunk) and _has_shared_values(chunk.type)):
        return chunk.nbytes if len(chunk) else 0
    if isinstance(chunk, pa.DictionaryArray):
        return len(chunk) * _count_chunk_bytes(chunk.dictionary) // max(1, len(chunk.dictionary))
    # A view is four int32 values, of which the first is the length of the string.
    views = np.frombuffer(chunk.buffers()[1], np.int32, 4 * len(chunk), 16 * chunk.offset)
    return int(views[::4].sum(dtype=np.int64)) + 8 * len(chunk)


def coalesce_batches(
    batches: Iterable[pa.RecordBatch], block_bytes: int, sufficient_rows: int | None = None
) -> Iterator[pa.Table]:
    """Concatenate or slice `batches` into tables of about one block.

    At least half a block stays buffered, so that the last table is not much smaller than the
    others. Small batches of many columns are copied together, because each has an overhead.
    """
    buffered: list[pa.Table] = []
    n_rows = n_bytes = 0
    for batch in batches:
        buffered.append(pa.Table.from_batches([batch]))
        n_rows, n_bytes = n_rows + len(batch), n_bytes + count_decoded_bytes(buffered[-1])
        if (len(buffered) - 2) * estimate_table_overhead(batch.num_columns) > block_bytes // 2:
            buffered = [combine_table_chunks(concatenate_rows(buffered))]
        while n_rows >= 1.5 * (block_rows := compute_block_rows(n_rows, n_bytes, block_bytes)):
            table = concatenate_rows(buffered)
            yield table[:block_rows]
            buffered = [table[block_rows:]]
            n_rows, n_bytes = n_rows - block_rows, count_decoded_bytes(buffered[0])
            del table
            release_if_grown(block_bytes)
        if sufficient_rows and n_rows >= sufficient_rows:  # The consumer prefers a low latency.
            yield concatenate_rows(buffered)
            buffered, n_rows, n_bytes = [], 0, 0
            release_if_grown(block_bytes)
    if n_rows:
        yield concatenate_rows(buffered)


def compute_block_bounds(
    data: Any,
    n_threads: int,
    n_columns: int | None = None,
    max_bytes: int = BLOCK_BYTES,
    metadata_bytes: int = 0,
) -> list[tuple[int, int]]:
    """Return the (start, stop) row range of each block of `data`.

    Dense blocks have equal row counts, and sparse blocks have similar non-zero counts. Blocks of a
    table are split further where long strings make them exceed `max_bytes`. `metadata_bytes` is
    the size of the metadata columns, such as a text `group`, that are not part of `data`.
    """
    n_rows = data.shape[0]
    if not n_rows:
        return []
    n_bytes = count_decoded_bytes(data, n_columns)
    n_blocks = count_blocks(n_rows, n_bytes + metadata_bytes, n_threads, max_bytes)
    row_offsets = [n_rows * index // n_blocks for index in range(n_blocks + 1)]
    if is_sparse(data):
        row_offsets = _balance_nonzeros(row_offsets, data.indptr)
    bounds = list(itertools.pairwise(row_offsets))
    if isinstance(data, pa.Table) and n_bytes > max_bytes:
        return [part for rows in bounds for part in _bisect_rows(data, *rows, max_bytes)]
    return bounds


def _bisect_rows(
    table: pa.Table, start: int, stop: int, max_bytes: int
) -> Iterator[tuple[int, int]]:
    if stop - start == 1 or count_decoded_bytes(table[start:stop]) <= max_bytes:
        yield start, stop
    else:
        yield from _bisect_rows(table, start, (start + stop) // 2, max_bytes)
        yield from _bisect_rows(table, (start + stop) // 2, stop, max_bytes)


def _balance_nonzeros(row_offsets: list[int], indptr: np.ndarray) -> list[int]:
    """Move `row_offsets` to equalize non-zero counts, then split blocks above `MAX_BLOCK_ROWS`."""
    quantiles = np.linspace(0, indptr[-1], len(row_offsets))[1:-1]
    balanced_offsets = sorted({0, *np.searchsorted(indptr, quantiles).tolist(), row_offsets[-1]})
    bounds = itertools.pairwise(balanced_offsets)
    return [
        *(offset for row_range in bounds for offset in range(*row_range, MAX_BLOCK_ROWS)),
        row_offsets[-1],
    ]


def iterate_batches(
    indices: np.ndarray, item_bytes: np.ndarray, max_bytes: int
) -> Iterator[list[int]]:
    """Yield runs of `indices` whose `item_bytes` sum to at most `max_bytes`, or single indices."""
    return (indices[batch].tolist() for batch in iterate_batch_slices(item_bytes, max_bytes))


def iterate_batch_slices(item_bytes: np.ndarray, max_bytes: int) -> Iterator[slice]:
    """Yield slices of `item_bytes` that sum to at most `max_bytes`, or have a single item."""
    cumulative_bytes, start = np.cumsum(item_bytes), 0
    while start < len(item_bytes):
        limit = (cumulative_bytes[start - 1] if start else 0) + max_bytes
        stop = max(start + 1, int(np.searchsorted(cumulative_bytes, limit, side="right")))
        yield slice(start, stop)
        start = stop


def require_usable_bytes(usable_bytes: int, required_bytes: int, purpose: str) -> None:
    """Raise BudgetError if `required_bytes` exceeds `usable_bytes`.

    The error message converts both values to the equivalent `memory_budget`.
    """
    if required_bytes > usable_bytes:
        budget = int(usable_bytes / USABLE_FRACTION)
        check_budget(budget, convert_to_budget(required_bytes), purpose, MIN_SUGGESTED_BUDGET)


def convert_to_budget(usable_bytes: int) -> int:
    """Return a `memory_budget` of which at least `usable_bytes` are usable."""
    return int(usable_bytes / USABLE_FRACTION) + 2


def subtract_fixed_overhead(usable_bytes: int, n_threads: int, extra_bytes: int = 0) -> int:
    """Return the part of `usable_bytes` that remains beside retained memory and `extra_bytes`.

    The part of the budget outside `usable_bytes` covers that overhead, unless the budget is small.
    """
    overhead_bytes = _RETAINED_BYTES + n_threads * _RETAINED_BYTES_PER_THREAD + extra_bytes
    return min(usable_bytes, int(usable_bytes / USABLE_FRACTION) - overhead_bytes)


@dataclass(frozen=True)
class MemoryLimits:
    """The division of a training worker's memory budget among its threads and its page cache."""

    usable_bytes: int
    n_threads: int
    #: The memory that a thread needs to read and bin a block, and so the minimum `usable_bytes`.
    bytes_per_thread: int
    #: Bytes per thread that Arrow retains for text columns. They limit only the thread count.
    overhead_bytes: int

    @classmethod
    def from_budget(
        cls,
        memory_budget: int,
        block_sizes: Iterable[tuple[int, int]],
        has_text: bool,
        n_threads: int,
        n_table_columns: int = 0,
    ) -> MemoryLimits:
        """Limit `n_threads` so that reading takes at most two thirds of the usable budget.

        `block_sizes` has the row count and the size in bytes of each block. `n_table_columns` is 0
        if the blocks are matrices.
        """
        usable_bytes = int(memory_budget * USABLE_FRACTION)
        bytes_per_thread = _RAW_ROW_COPIES * max(
            (n_bytes + n_rows * _ROW_OVERHEAD_BYTES for n_rows, n_bytes in block_sizes), default=0
        )
        bytes_per_thread += estimate_thread_overhead(n_table_columns)
        overhead_bytes = TEXT_OVERHEAD_BYTES * has_text
        max_threads = usable_bytes * 2 // 3 // max(1, bytes_per_thread + overhead_bytes)
        return cls(
            usable_bytes, max(1, min(n_threads, max_threads)), bytes_per_thread, overhead_bytes
        )

    def count_reducing_threads(self, result_bytes: int, purpose: str) -> int:
        """Return the number of threads that can each read a block and merge it into a result.

        Raise `BudgetError` if one thread cannot. A merge holds two results of `result_bytes`.
        """
        require_usable_bytes(self.usable_bytes, RESULT_COPIES * result_bytes, purpose)
        thread_bytes = 2 * self.bytes_per_thread + self.overhead_bytes + 2 * result_bytes
        return max(1, min(self.n_threads, self.usable_bytes // max(1, thread_bytes)))

    def compute_cache_capacity(self, reserved_bytes: int) -> int:
        """Return the page cache capacity in bytes, after subtracting `reserved_bytes`."""
        return max(0, subtract_fixed_overhead(self.usable_bytes, self.n_threads) - reserved_bytes)
