"""In-memory inputs whose conversion copies them, and which can be converted a block at a time.

The type of a column of Python objects depends on all its values. So each block is converted
together with the type rows of the whole input: those with the first value of each kind in a column.
Every block then has the types that converting the whole input would give.
"""

import bisect
import datetime
import decimal
import functools
import itertools
import re
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import scipy.sparse

from dtrees.data.matrix import is_pandas, is_sparse, slice_rows, to_table_or_matrix

#: An input of at most this many values is converted at once, because its copy fits in any budget.
MAX_EAGER_VALUES = 2**15
#: The number of values that a scan of the input holds at once.
_SCAN_VALUES = 2**16
#: The integers at which Arrow's choice among float64, int64, uint64 and an error changes.
_INTEGER_LIMITS = (-(2**63), -(2**53), 0, 2**53 + 1, 2**63, 2**64)
_DIGITS_PATTERN = re.compile(r"\d+")
#: Stands for the value of a key that a record does not have.
_ABSENT = object()


class DeferredRows:
    """`data`, and the function `convert` that turns it, or rows of it, into a table or matrix.

    This is not a dataclass, because Dask traverses the fields of dataclass arguments.
    """

    def __init__(self, data: Any, convert: Callable[[Any], Any]) -> None:
        self.data, self._convert = data, convert
        self._lock = threading.Lock()

    def __len__(self) -> int:
        if _is_column_mapping(self.data):
            return len(next(iter(self.data.values())))
        return self.data.shape[0] if hasattr(self.data, "shape") else len(self.data)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.first_row.shape[1]

    @functools.cached_property
    def first_row(self) -> Any:
        """The first row, converted. It has every column, but not necessarily its final type."""
        has_records = isinstance(self.data, list | tuple) and isinstance(self.data[0], Mapping)
        return self.convert_rows(range(1)) if has_records else self.convert_sample(range(1))

    def convert_all(self) -> Any:
        return self._convert(self.data)

    def convert_sample(self, rows: range) -> Any:
        """Convert `rows` to the types of their own values, without a scan for the type rows."""
        return self._convert(_take_rows(self.data, rows))

    def convert_rows(self, rows: range) -> Any:
        """Return `rows` of the result of `convert_all`."""
        if not self._type_rows:
            return self.convert_sample(rows)
        converted = self._convert(_take_rows(self.data, [*self._type_rows, *rows]))
        return slice_rows(converted, len(self._type_rows), converted.shape[0])

    @property
    def _type_rows(self) -> list[int]:
        with self._lock:  # Otherwise the task of every thread would scan the input.
            return self._scanned_type_rows

    @functools.cached_property
    def _scanned_type_rows(self) -> list[int]:
        if isinstance(self.data, list | tuple) and isinstance(self.data[0], Mapping):
            names = dict.fromkeys(itertools.chain.from_iterable(self.data))
            columns: Iterator[Any] = (_RowValues(self.data, name) for name in names)
        else:
            columns = _iter_object_columns(self.data)
        return sorted({row for column in columns for row in _find_type_rows(column)})


def defer_conversion(X: Any) -> Any:
    """Return `to_table_or_matrix(X)` or, if that would copy many values, a `DeferredRows`."""
    if isinstance(X, DeferredRows):
        return X
    is_large = _count_copied_values(X) > MAX_EAGER_VALUES
    return DeferredRows(X, to_table_or_matrix) if is_large else to_table_or_matrix(X)


def get_first_rows(X: Any) -> Any:
    """Return a table or matrix that has the columns of `X`, or else `X` itself."""
    return X.first_row if isinstance(X, DeferredRows) else X


def _count_copied_values(X: Any) -> int:
    """Return 0 for an irregular input, which `to_table_or_matrix` must reject or broadcast."""
    if is_sparse(X):
        return X.nnz if X.format != "csr" and X.ndim == 2 else 0
    if isinstance(X, np.ndarray):
        return len(X) * len(X.dtype.names) if X.dtype.names and X.ndim == 1 else 0
    if isinstance(X, Mapping):
        lengths = {len(column) if _is_sequence(column) else 0 for column in X.values()}
        return len(X) * lengths.pop() if len(lengths) == 1 else 0
    if not (isinstance(X, list | tuple) and X):
        return 0
    if all(issubclass(row_type, Mapping) for row_type in set(map(type, X))):
        return sum(map(len, X))
    lengths = {len(row) if _is_sequence(row) else 0 for row in X}
    return len(X) * lengths.pop() if len(lengths) == 1 else 0


def _is_sequence(values: object) -> bool:
    return (
        isinstance(values, list | tuple | range | pa.Array | pa.ChunkedArray)
        or len(getattr(values, "shape", ())) == 1
    )


def _is_column_mapping(data: object) -> bool:
    return isinstance(data, Mapping) and not is_sparse(data)  # SciPy's DOK format is a dict.


def _take_rows(data: Any, rows: Sequence[int]) -> Any:
    """Return `rows` of `data` in the same kind of container, as a view if possible."""
    if _is_column_mapping(data):
        return {name: _take_rows(column, rows) for name, column in data.items()}
    if isinstance(rows, range) and is_sparse(data):
        return _slice_sparse_rows(data, rows.start, rows.stop)
    indexable = data.iloc if is_pandas(data) else data
    if isinstance(rows, range):
        return indexable[rows.start : rows.stop : rows.step]
    if isinstance(data, list | tuple | range):
        return [data[row] for row in rows]
    return data.take(rows) if isinstance(data, pa.Array | pa.ChunkedArray) else indexable[rows]


def _slice_sparse_rows(matrix: Any, start: int, stop: int) -> Any:
    """Copy consecutive rows of a sparse matrix of any format, without copying the others."""
    shape = stop - start, matrix.shape[1]
    if matrix.format == "csr":
        return slice_rows(matrix, start, stop)
    if matrix.format == "dia":
        return scipy.sparse.dia_matrix((matrix.data, matrix.offsets + start), shape)
    if matrix.format == "bsr":
        height = matrix.blocksize[0]
        indptr = matrix.indptr[start // height : -(-stop // height) + 1]
        blocks = slice(indptr[0], indptr[-1])
        arrays = matrix.data[blocks], matrix.indices[blocks], indptr - indptr[0]
        rows = scipy.sparse.bsr_matrix(arrays, (height * (len(indptr) - 1), shape[1])).tocsr()
        return rows[start % height : start % height + shape[0]]
    if matrix.format != "coo":
        return matrix[start:stop]
    parts = []
    for offset in range(0, matrix.nnz, _SCAN_VALUES):
        rows = matrix.row[offset : offset + _SCAN_VALUES]
        parts.append(offset + np.flatnonzero((start <= rows) & (rows < stop)))
    entries = np.concatenate(parts)
    coordinates = matrix.row[entries] - start, matrix.col[entries]
    return scipy.sparse.coo_matrix((matrix.data[entries], coordinates), shape)


class _RowValues:
    """The values at `key` in each of `rows`, which are all records or all sequences."""

    def __init__(self, rows: Sequence[Any], key: Any) -> None:
        self._rows, self._key = rows, key

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: slice) -> list[Any]:
        if isinstance(self._rows[0], Mapping):
            return [row.get(self._key, _ABSENT) for row in self._rows[rows]]
        return [row[self._key] for row in self._rows[rows]]


def _iter_object_columns(data: Any) -> Iterator[Any]:
    """Yield each column whose type depends on its values."""
    if isinstance(data, list | tuple) and _is_sequence(data[0]):
        yield from (_RowValues(data, index) for index in range(len(data[0])))
    elif isinstance(data, list | tuple):
        yield data
    elif _is_column_mapping(data) or (is_pandas(data) and data.ndim == 2):
        for _, column in data.items():
            yield from _iter_object_columns(column)
    elif is_pandas(data) and data.dtype == object:
        yield data.to_numpy()
    elif isinstance(data, np.ndarray) and data.dtype.names:
        for name in data.dtype.names:
            yield from _iter_object_columns(data[name])
    elif isinstance(data, np.ndarray) and data.dtype.kind in "OUST":
        yield from np.asarray(data).reshape(len(data), -1).T


def _find_type_rows(column: Any) -> list[int]:
    """Return the index of the first value of each kind, or nothing if there is only one kind."""
    first_rows: dict[object, int] = {}
    # The types whose further values cannot be of a kind that affects the column's type.
    settled_types: set[type] = set()
    for start in range(0, len(column), _SCAN_VALUES):
        values = column[start : start + _SCAN_VALUES]
        if set(map(type, values)) <= settled_types:
            continue
        for row, value in enumerate(values, start):
            if type(value) not in settled_types:
                kind = _classify_value(value)
                first_rows.setdefault((type(value), kind), row)
                if kind is None:
                    settled_types.add(type(value))
    return list(first_rows.values()) if len(first_rows) > 1 else []


def _classify_value(value: Any) -> Hashable:
    """Return the property of `value`, besides its type, that can affect the type of its column.

    Return None if no other value of its type can then affect it.
    """
    if isinstance(value, float | np.floating):
        return "nan" if np.isnan(value) else None
    if isinstance(value, int | np.integer):
        return bisect.bisect(_INTEGER_LIMITS, int(value))
    if isinstance(value, str | bytes):  # The strings of an array are parsed if all are numbers.
        try:
            number = float(value)
        except ValueError:
            return None
        pattern = _DIGITS_PATTERN.sub("0", repr(value))
        return pattern, bisect.bisect(_INTEGER_LIMITS, number)
    if isinstance(value, datetime.datetime):
        return value.tzinfo is None
    return value.as_tuple().exponent if isinstance(value, decimal.Decimal) else None
