"""Evaluate `ReadOptions.filters` on in-memory tables and on the batches of streams."""

from typing import Any

import numpy as np
import pyarrow as pa

from dtrees_storage.filters import FilterEvaluator
from dtrees_storage.sources.options import ReadOptions
from dtrees_storage.sources.schema import find_columns
from dtrees_storage.sources.tables import to_arrow

_LARGE_TYPE_BY_VIEW_TYPE = {
    pa.string_view().id: pa.large_string(),
    pa.binary_view().id: pa.large_binary(),
}


class TableFilter:
    """Converts the columns that a filter reads as `to_arrow` does, and evaluates it. Picklable."""

    def __init__(self, options: ReadOptions) -> None:
        assert options.filters is not None
        self._evaluator = FilterEvaluator(options.filters)
        self.columns = self._evaluator.columns
        self._column_types = {
            name: options.column_types[declared_name]
            for name, declared_name in find_columns(
                self.columns, list(options.column_types)
            ).items()
        }

    def check_schema(self, empty_table: pa.Table) -> None:
        """Raise ValueError if the filter does not suit a stream, before that is consumed."""
        table = self._convert_columns(empty_table)
        if pa.null() not in empty_table.schema.types:  # It would be converted to float64.
            self._evaluator.bind(table.schema)

    def compute_mask(self, data: Any) -> np.ndarray:
        return self._evaluator.compute_mask(self._convert_columns(data))

    def _convert_columns(self, data: Any) -> pa.Table:
        return to_arrow(data, columns=self.columns, column_types=self._column_types)


def filter_rows[Rows: (pa.Table, pa.RecordBatch)](rows: Rows, mask: np.ndarray) -> Rows:
    """Like `rows.filter(mask)`, which does not support the view types that Polars exports."""
    for index, dtype in enumerate(rows.schema.types):
        if large_type := _LARGE_TYPE_BY_VIEW_TYPE.get(dtype.id):
            field = rows.field(index).with_type(large_type)
            rows = rows.set_column(index, field, rows.column(index).cast(large_type))
    return rows.filter(mask)
