"""The conversion of an in-memory input by block, if converting it whole would exceed the budget."""

import itertools
from dataclasses import replace
from typing import Any

import pyarrow as pa

from dtrees.data.column_selection import ColumnSelection
from dtrees.data.deferred_rows import DeferredRows
from dtrees.data.matrix import count_bytes, is_numeric_matrix, is_sparse, to_table_or_matrix
from dtrees.data.memory_planner import count_decoded_bytes
from dtrees_storage.sources.text.type_inference import (
    NumericTextValidator,
    find_numeric_text,
    may_contain_numbers,
)

_SAMPLE_ROWS = 64
#: An input is not sampled if it would fit with values of this size, which is that of a long string.
_MAX_EXPECTED_VALUE_BYTES = 2000
#: An in-memory input is converted at once if the copy takes at most this fraction of the budget.
_CONVERSION_BUDGET_DIVISOR = 8
_INDEX_BYTES = 4


class BlockConverter:
    """Converts ranges of the rows of `X` as `selection.convert_input` converts all of them."""

    def __init__(self, X: Any, selection: ColumnSelection) -> None:
        self._should_validate_text = not selection.training_types
        self._selection = replace(selection, should_validate_text=False)
        self.rows = DeferredRows(X.data if isinstance(X, DeferredRows) else X, self._convert)
        #: The size of a converted row, and the part of it that is not a view of `X`.
        self.row_bytes = self.copied_row_bytes = 0

    def convert_rows(self, start: int, stop: int) -> Any:
        block = self.rows.convert_rows(range(start, stop))
        if self._should_validate_text and isinstance(block, pa.Table):
            for name in self._selection.feature_columns:
                self._reject_numeric_text(block, name, start)
        return block

    def _convert(self, rows: Any) -> Any:
        return self._selection.convert_input(to_table_or_matrix(rows))

    def _reject_numeric_text(self, block: pa.Table, name: str, first_row: int) -> None:
        """Raise ValueError if column `name` has numbers as text, in `block` and as a whole."""
        field = block.field(name)
        if pa.types.is_primitive(field.type) or name in self._selection.column_types:
            return
        try:
            NumericTextValidator([field], first_row).check_rows(block)
        except ValueError:
            n_rows = len(self.rows)
            step = -(-n_rows // max(len(block), _SAMPLE_ROWS))
            sample = self.rows.convert_rows(range(0, n_rows, step))[name]
            if may_contain_numbers(sample) and find_numeric_text([block[name], sample]):
                raise


def plan_block_conversion(
    X: Any, selection: ColumnSelection, memory_budget: int
) -> BlockConverter | None:
    """Return a converter for `X`, or None if `memory_budget` allows converting it at once."""
    max_bytes, n_rows = memory_budget // _CONVERSION_BUDGET_DIVISOR, X.shape[0]
    if is_numeric_matrix(X) and not selection.options.missing_values:
        return None
    if n_rows * len(selection.feature_columns) * _MAX_EXPECTED_VALUE_BYTES <= max_bytes:
        return None
    converter = BlockConverter(X, selection)
    row_bytes, copied_row_bytes = measure_row_bytes(converter.rows)
    converter.row_bytes, converter.copied_row_bytes = row_bytes, copied_row_bytes
    return converter if copied_row_bytes * n_rows > max_bytes else None


def convert_if_small(values: Any, memory_budget: int) -> Any:
    """Convert deferred metadata `values` if `memory_budget` allows it, and return others as is."""
    if not isinstance(values, DeferredRows):
        return values
    copied_bytes = measure_row_bytes(values)[1] * len(values)
    fits = copied_bytes <= memory_budget // _CONVERSION_BUDGET_DIVISOR
    return values.convert_all() if fits else values


def measure_row_bytes(rows: DeferredRows) -> tuple[int, int]:
    """Estimate the size of a converted row, and the part of it that is copied, from a sample."""
    n_rows = len(rows)
    if is_sparse(matrix := rows.data):
        row_bytes = matrix.nnz * (matrix.dtype.itemsize + _INDEX_BYTES) // n_rows + _INDEX_BYTES
        return row_bytes, row_bytes
    sample = range(n_rows // 2, min(n_rows, n_rows // 2 + _SAMPLE_ROWS))
    first = rows.convert_sample(sample)
    if not isinstance(first, pa.Table):
        return (count_bytes(first) // len(sample),) * 2
    pairs = zip(first.columns, rows.convert_sample(sample).columns, strict=True)
    copied_bytes = sum(itertools.starmap(_count_copied_bytes, pairs))
    return -(-count_decoded_bytes(first) // len(sample)), -(-copied_bytes // len(sample))


def _count_copied_bytes(first: pa.ChunkedArray, second: pa.ChunkedArray) -> int:
    """Compare two conversions of a column, which share the buffers that are views of the input."""
    addresses, other_addresses = (
        [getattr(buffer, "address", 0) for buffer in column.chunk(0).buffers()[1:]]
        for column in (first, second)
    )
    # The size of a dictionary does not grow with the row count, so a sample would overstate it.
    if addresses == other_addresses or pa.types.is_dictionary(first.type):
        return 0
    has_shared_values = addresses[-1] == other_addresses[-1]  # Only string offsets are copied.
    return _INDEX_BYTES * len(first) if has_shared_values else first.nbytes
