"""Type checks for inputs, and row and column operations on a `FeatureMatrix`.

The type checks do not import pandas, Polars, Dask or Zarr.
"""

import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np
import pyarrow as pa
import scipy.sparse

from dtrees.model.features import Column, is_text
from dtrees.model.row_encoder import check_column_indices
from dtrees_storage.chunked_arrays import combine_dictionary_chunks
from dtrees_storage.sources.positional_names import to_index_array
from dtrees_storage.sources.python_objects import promote_objects
from dtrees_storage.sources.tables import (
    check_not_opaque_object,
    convert_pandas_scalars,
    is_arrow_scan,
    is_file_input,
    is_stream,
    make_default_names,
    to_arrow,
)

if TYPE_CHECKING:
    from distributed import Client

#: Any supported input: an array, sparse matrix, table, path, Dataset or Dask collection.
type InputData = Any
#: The features of a block of rows: an Arrow table, a 2-D array or a sparse matrix.
type FeatureMatrix = pa.Table | np.ndarray | scipy.sparse.csr_matrix
type ClientLike = Client | None

#: For a longer column, a copy costs more than the overhead of processing the column on its own.
_MAX_STACKED_ROWS = 2**13
_MIN_STACKED_COLUMNS, _MAX_STACKED_COLUMNS = 4, 64
_MAX_STACKED_VALUES = 2**17
_STACKED_TYPE_IDS = {pa.from_numpy_dtype(np.dtype(code)).id for code in "bBhHiIqQfd"}


def is_sparse(data: object) -> TypeGuard[scipy.sparse.csr_matrix]:
    return scipy.sparse.issparse(data)


def is_dask(data: object) -> bool:
    return "dask" in sys.modules and hasattr(type(data), "__dask_graph__")


def is_dataset(data: object) -> bool:
    """Return whether `data` is a Dataset, without importing the module that defines the class."""
    module = sys.modules.get("dtrees_storage.dataset.dataset")
    return isinstance(data, getattr(module, "BaseDataset", ()))


def is_pandas(data: object) -> bool:
    return hasattr(type(data), "iloc") and not is_dask(data)


def is_polars_frame(data: object) -> bool:
    return hasattr(type(data), "get_columns")


def is_stream_input(data: object) -> bool:
    """Return whether `data` is an `ArrowStream`, or an input that one can wrap."""
    return hasattr(type(data), "collect_batches") or is_stream(data) or is_arrow_scan(data)


def is_in_memory(data: object) -> bool:
    return not (is_file_input(data) or is_dask(data) or is_dataset(data) or is_stream_input(data))


def resolve_client(client: ClientLike, *data: InputData) -> ClientLike:
    """Return `client`, or else the active client unless all of `data` is in this process."""
    if client is None:
        distributed = sys.modules.get("distributed")
        if distributed is None or all(is_in_memory(X) or is_stream_input(X) for X in data):
            return None
        try:
            client = distributed.default_client()
        except ValueError:
            return None
    if not hasattr(client, "run_on_scheduler"):
        raise ValueError(f"client must be a distributed.Client, not {client!r}.")
    if client.status in ("closing", "closed"):
        raise ValueError("The Dask client is closed. Create a new distributed.Client.")
    if client.asynchronous:
        raise ValueError(
            "The Dask client is asynchronous, and this call would block its event loop. Pass a "
            "client created with asynchronous=False, or make the call with asyncio.to_thread."
        )
    return client


def get_column(features: FeatureMatrix, index: int) -> Column:
    """Return one column as a dense array."""
    if isinstance(features, pa.Table):
        return features.column(index)
    if is_sparse(features):
        return features[:, [index]].toarray()[:, 0]
    return features[:, index]


def iter_stacked_columns(
    features: FeatureMatrix, indices: np.ndarray
) -> Iterator[tuple[np.ndarray, Column]]:
    """Yield the columns at `indices` in any order, with their positions in `indices`.

    Short numeric columns of a table that have the same type are stacked into row-major matrices,
    with the values that `convert_to_floats` would return. Other columns are yielded one by one.
    """
    positions_by_type: dict[int | None, list[int]] = {None: list(range(len(indices)))}
    if isinstance(features, pa.Table) and 0 < len(features) <= _MAX_STACKED_ROWS:
        positions_by_type, types = {}, features.schema.types
        for position, index in enumerate(indices.tolist()):
            type_id = types[index].id if types[index].id in _STACKED_TYPE_IDS else None
            positions_by_type.setdefault(type_id, []).append(position)
    width = min(_MAX_STACKED_COLUMNS, _MAX_STACKED_VALUES // max(1, features.shape[0]))
    for type_id, positions in positions_by_type.items():
        if type_id is None or len(positions) < _MIN_STACKED_COLUMNS:
            for position in positions:
                yield np.array([position]), get_column(features, int(indices[position]))
            continue
        for group in map(np.array, itertools.batched(positions, width, strict=False)):
            table = take_columns(features, indices[group]).combine_chunks()
            (batch,) = table.to_batches()
            yield group, batch.to_tensor(null_to_nan=True).to_numpy()


def concatenate_rows(parts: Sequence[Any], sparse_format: str = "csr") -> Any:
    """Concatenate tables or matrices. If any is sparse, the result has `sparse_format`."""
    if isinstance(parts[0], pa.Table):
        return _concatenate_tables(parts)
    if any(map(is_sparse, parts)):
        parts = [part if is_sparse(part) else scipy.sparse.csr_matrix(part) for part in parts]
        return scipy.sparse.vstack(parts, sparse_format)
    return np.concatenate(parts)


def _concatenate_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate `tables`, promoting the columns whose types differ.

    Text columns are cast explicitly, because Arrow cannot unify all string and dictionary types.
    """
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    for index, fields in enumerate(zip(*(table.schema for table in tables), strict=True)):
        value_types = (getattr(field.type, "value_type", field.type) for field in fields)
        if len(set(fields)) > 1 and any(map(is_text, value_types)):
            text_field = fields[0].with_type(pa.large_string())
            tables = [
                table.set_column(index, text_field, table.column(index).cast(text_field.type))
                for table in tables
            ]
    return pa.concat_tables(tables, promote_options="permissive")


def take_rows(data: Any, indices: np.ndarray | slice) -> Any:
    """Return the rows at `indices` of a table, a column or a matrix."""
    if isinstance(indices, slice):
        if not is_sparse(data):
            return data[indices]
        return slice_rows(data, *indices.indices(data.shape[0])[:2])
    if isinstance(data, np.ndarray) and data.flags.c_contiguous:
        # `take` is faster than indexing, but would first copy a non-contiguous array in full.
        return data.take(indices, axis=0)
    if isinstance(data, pa.Table):
        return combine_dictionary_chunks(data).take(indices)
    return data.take(indices) if isinstance(data, pa.Array) else data[indices]


def count_bytes(data: Any, n_columns: int | None = None) -> int:
    """Return the size of `data` in bytes. `n_columns` overrides a dense array's column count."""
    if isinstance(data, pa.Table):
        return data.nbytes
    if is_sparse(data):
        return data.nnz * (data.data.itemsize + data.indices.itemsize)
    return len(data) * (n_columns or data.shape[1]) * data.itemsize


def is_row_major(features: FeatureMatrix) -> bool:
    """Return whether `features` is a dense array in row-major order."""
    return isinstance(features, np.ndarray) and abs(features.strides[0]) > abs(features.strides[1])


def flatten_for_kernel(values: np.ndarray) -> np.ndarray:
    """Flatten to an aligned, read-only array, so that Numba compiles a kernel once per dtype."""
    flat = np.require(values, requirements=["C", "A"]).reshape(-1).view()
    flat.flags.writeable = False
    return flat


def replace_column(rows: FeatureMatrix, index: int, values: pa.Array) -> FeatureMatrix:
    """Return a copy of `rows` with column `index` set to `values`, an array of the same type."""
    if isinstance(rows, pa.Table):
        return rows.set_column(index, rows.column_names[index], values)
    column = values.to_numpy(zero_copy_only=False)[:, np.newaxis]
    parts = [rows[:, :index], column, rows[:, index + 1 :]]
    if is_sparse(rows):
        return scipy.sparse.hstack(parts, "csr")
    return np.hstack(parts)


def to_table_or_matrix(X: InputData) -> Any:
    """Return `X` as a DataFrame, Arrow table, 2-D array or CSR matrix, zero-copy if possible."""
    if is_polars_frame(X) or (is_pandas(X) and X.ndim == 2):
        return X
    if isinstance(X, list | tuple) and X and all(isinstance(row, Mapping) for row in X):
        names = dict.fromkeys(name for row in X for name in row)
        X = {name: [row.get(name) for row in X] for name in names}
    is_column_mapping = isinstance(X, Mapping) and not is_sparse(X)  # SciPy's DOK format is a dict.
    if is_column_mapping or (isinstance(X, np.ndarray) and X.dtype.names):
        return to_arrow(X)
    # A Series also exports an Arrow stream, but is 1-D. A stream reader has no `shape`.
    if hasattr(X, "__arrow_c_stream__") and len(getattr(X, "shape", (0, 0))) == 2:
        return X if isinstance(X, pa.Table) else pa.table(X)
    matrix: Any = X if is_sparse(X) else _to_array(X)
    if matrix.dtype.kind == "c":
        raise ValueError(
            "Complex data not supported. Pass the real and imaginary parts as columns."
        )
    if matrix.ndim != 2:
        raise ValueError(
            f"Expected 2D array, got {matrix.ndim}D array of shape {matrix.shape} instead. Reshape "
            "your data with X.reshape(-1, 1) if it is one feature or X.reshape(1, -1) if it is "
            "one row."
        )
    if is_sparse(matrix):
        matrix = matrix.tocsr()
        check_column_indices(matrix.indices, matrix.shape[1])
    return matrix


def check_not_empty(shape: tuple[int, int]) -> None:
    """Raise ValueError, with scikit-learn's message, if `shape` has no rows or no columns."""
    for count, noun in zip(shape, ("sample", "feature"), strict=True):
        if not count:
            raise ValueError(
                f"Found X with 0 {noun}(s) (shape={shape}) while a minimum of 1 is required."
            )


def is_matrix(data: object) -> bool:
    return isinstance(data, np.ndarray) or is_sparse(data)


def is_numeric_matrix(data: Any) -> bool:
    return is_matrix(data) and data.dtype.kind in "biuf" and not np.ma.is_masked(data)


def get_canonical_dtype(dtype: np.dtype) -> np.dtype:
    """Return the closest dtype that both Arrow and the kernels support."""
    if dtype.kind == "f":
        return np.dtype(np.float32 if dtype.itemsize <= 4 else np.float64)
    return dtype.newbyteorder("=")


def canonicalize_matrix(matrix: Any) -> Any:
    """Cast `matrix` to its canonical dtype. If sparse, sort its indices and sum duplicates."""
    if not is_sparse(matrix):
        return np.asarray(matrix, get_canonical_dtype(matrix.dtype))
    if not matrix.has_canonical_format:
        matrix = matrix.copy()
        matrix.sum_duplicates()
    return matrix.astype(get_canonical_dtype(matrix.dtype), copy=False)


def convert_array_to_table(
    array: np.ndarray, indices: Sequence[int], column_types: Mapping[int, str]
) -> pa.Table:
    """Convert the columns at `indices` of an object, string, time or masked array to Arrow.

    The strings of a column in `column_types` are not parsed as numbers.
    """
    columns = [_convert_array_column(array[:, index], column_types.get(index)) for index in indices]
    return to_arrow(dict(zip(make_default_names(len(columns)), columns, strict=True)))


def slice_rows(data: Any, start: int, stop: int) -> Any:
    """Return a view of the rows from `start` to `stop`."""
    if not is_sparse(data):
        return (data.iloc if is_pandas(data) else data)[start:stop]
    nonzeros = slice(data.indptr[start], data.indptr[stop])
    indptr = data.indptr[start : stop + 1] - nonzeros.start
    return make_csr_view(data.data[nonzeros], data.indices[nonzeros], indptr, data.shape[1])


def make_csr_view(
    values: np.ndarray, indices: np.ndarray, indptr: np.ndarray, n_columns: int
) -> Any:
    """Wrap arrays as a CSR matrix. SciPy's constructor would copy views of larger arrays."""
    matrix = scipy.sparse.csr_matrix((len(indptr) - 1, n_columns), dtype=values.dtype)
    matrix.data, matrix.indices = values, indices
    matrix.indptr = indptr.astype(indices.dtype, copy=False)
    return matrix


def take_columns(data: Any, indices: Sequence[int] | np.ndarray) -> Any:
    """Return the columns at `indices`, as a view if they are consecutive in a dense array."""
    index_array = to_index_array(indices)
    if isinstance(data, pa.Table):
        return data.select(index_array.tolist())
    if is_sparse(data) and not len(index_array):
        return scipy.sparse.csr_matrix((data.shape[0], 0), dtype=get_canonical_dtype(data.dtype))
    if len(index_array) and (np.diff(index_array) != 1).any():
        return canonicalize_matrix(data[:, index_array])
    start = index_array[0] if len(index_array) else 0
    return data if len(index_array) == data.shape[1] else data[:, start : start + len(index_array)]


def _to_array(X: InputData) -> np.ndarray:
    rows = X if isinstance(X, list | tuple) else [X]
    is_masked = any(isinstance(row, np.ma.MaskedArray) for row in rows)
    array = np.ma.asarray(X) if is_masked else np.asarray(X)
    check_not_opaque_object(X, array)
    if array.dtype.kind in "US" and isinstance(X, list | tuple):
        return np.array(X, object)  # np.asarray converts numbers in mixed rows to strings.
    return array


def _convert_array_column(values: np.ndarray, column_type: str | None) -> Any:
    """Convert one column of an object or string array to a single type.

    Values that share a non-string type keep that type. Strings and mixed types are parsed as
    numbers if all are numeric and `column_type` is None, and otherwise become text.
    """
    if values.dtype.kind not in "OUST":
        return values
    values = promote_objects(values.astype(object, copy=False), column_type == "text")
    if (converted := convert_pandas_scalars(values)) is not values:
        return converted
    try:
        arrow_array = pa.array(values, from_pandas=True)
    except pa.ArrowException, OverflowError, TypeError:
        arrow_array = None
    if arrow_array is not None and arrow_array.type not in (pa.string(), pa.binary()):
        return arrow_array
    if column_type is None and (numbers := _parse_numbers(values, arrow_array)) is not None:
        return numbers
    if arrow_array is not None:
        return arrow_array
    return to_arrow({"values": values}, column_types={"values": "text"}).column(0)


def _parse_numbers(values: np.ndarray, text: pa.Array | None) -> Any:
    """Return `values` as integers or floats, or None if a string is not a number.

    `text` is `values` as an Arrow string or binary array, or None if their types are mixed.
    """
    try:
        if text is None:
            return values.astype(np.float64)  # Raises TypeError unless all are text or numbers.
        floats = text.cast(pa.float64())
    except ValueError:
        return None
    try:
        return text.cast(pa.int64())
    except ValueError:
        return floats
