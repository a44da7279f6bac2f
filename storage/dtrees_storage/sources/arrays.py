"""Operations on Arrow arrays and record batches that the readers of binary formats share."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

# A slice with a smaller fraction of the rows of its array is copied.
_MIN_VIEW_FRACTION = 0.8


def slice_array(values: pa.Array, start: int, n_rows: int) -> pa.Array:
    """Slice `values`. A slice that omits many rows is copied, so that they can be freed."""
    sliced = values.slice(start, n_rows)
    return sliced if len(sliced) >= _MIN_VIEW_FRACTION * len(values) else pa.concat_arrays([sliced])


def find_first_dictionary(batches: Iterable[pa.RecordBatch]) -> pa.Array | None:
    """Return the first non-empty dictionary of the only column of `batches`."""
    return next(filter(len, (batch.column(0).dictionary for batch in batches)), None)


def join_columns(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """Return the columns of `batches`, which have equal row counts, with the first's metadata."""
    if len(batches) == 1:
        return batches[0]
    arrays = [values for batch in batches for values in batch.columns]
    names = [name for batch in batches for name in batch.schema.names]
    return pa.RecordBatch.from_arrays(arrays, names, metadata=batches[0].schema.metadata)
