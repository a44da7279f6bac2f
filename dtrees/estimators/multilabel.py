"""The names and types of the target columns of a multi-label classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.data.blocks import BlockTable
from dtrees.data.metadata_columns import parse_column_names
from dtrees.training.labels import MULTILABEL_REQUIREMENT


def get_target_names(y: Any) -> list[str] | None:
    """Return the names in `y` or of its columns, or None unless they are distinct strings."""
    is_arrow_table = isinstance(y, pa.Table | pa.RecordBatch)
    columns = y.column_names if is_arrow_table else getattr(y, "columns", ())
    names = parse_column_names(y) or parse_column_names(list(columns))
    return names if names and len(set(names)) == len(names) else None


def describe_labels(names: list[str] | None, table: BlockTable) -> dict[str, Any]:
    """Return the "multilabel" entry of the model's metadata. See docs/model-format.md."""
    dtypes = [dtype.to_pandas_dtype() for dtype in table.metadata_columns["target"]]
    return {"names": names, "dtype": np.result_type(*dtypes).name}


def check_indicator_types(table: BlockTable) -> None:
    """Raise ValueError if a target column has a type that cannot represent an indicator."""
    type_predicates = pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating
    for index, dtype in enumerate(table.metadata_columns["target"]):
        if not any(has_type(dtype) for has_type in type_predicates):
            raise ValueError(
                f"Column {index} (zero-based) of y has the type {dtype}. {MULTILABEL_REQUIREMENT}"
            )


def check_label_order(y: Any, expected_names: Sequence[Any] | None) -> None:
    """Raise ValueError if the columns of `y` are `expected_names` in a different order."""
    names, expected_names = get_target_names(y) or [], list(expected_names or ())
    if names != expected_names and set(names) == set(expected_names):
        raise ValueError(
            f"y has the columns {names}, but the model's labels are {expected_names}. "
            "Pass the columns in that order."
        )
