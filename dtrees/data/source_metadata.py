"""Keep a Dataset's `source_metadata` consistent with its columns and rows when they change."""

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from dtrees_storage.dataset.dataset import BaseDataset
from dtrees_storage.filters import Filter, bind_filter
from dtrees_storage.sources.schema import cast_column, find_columns

_COLUMN_LISTS = ("categorical", "index_columns", "csv_columns")
_ORDERS = "category_orders"
_PRUNED_ORDERS = "pruned_category_orders"  # The columns whose order lost a category to a deletion.
_DROPPED_COLUMNS, _HAS_SELECTED_COLUMNS = "dropped_columns", "has_selected_columns"


def describe_omitted_columns(
    columns: str | Sequence[str] | None, drop: str | Sequence[str]
) -> dict[str, Any]:
    """Return the metadata that records the `columns` and `drop` arguments of an ingest."""
    if columns is not None:
        return {_HAS_SELECTED_COLUMNS: True}
    dropped_names = [drop] if isinstance(drop, str) else list(map(str, drop))
    return {_DROPPED_COLUMNS: dropped_names} if dropped_names else {}


def check_omitted_columns(dataset: BaseDataset, names: Sequence[str]) -> None:
    """Raise ValueError if the appended columns `names` include one that the ingest omitted.

    Such a column may be confidential or leak the target, so it is never added by default.
    """
    metadata, stored_names = dataset.source_metadata, set(dataset.schema.names)
    omitted_names = [name for name in names if name not in stored_names]
    if not metadata.get(_HAS_SELECTED_COLUMNS):
        omitted_names = [*find_columns(metadata.get(_DROPPED_COLUMNS, []), omitted_names).values()]
    if omitted_names:
        raise ValueError(
            f"The dataset has no column {omitted_names[0]!r}, because its ingest excluded it. Omit "
            f"it with drop={omitted_names!r:.200}, or add it by listing it in columns."
        )


def list_undescribed_columns(dataset: BaseDataset, names: Sequence[str]) -> list[str]:
    """Return those of the appended columns `names` whose metadata the append must read."""
    described_names = set(dataset.schema.names) - set(
        dataset.source_metadata.get(_PRUNED_ORDERS, ())
    )
    return [name for name in names if name not in described_names]


def extend_source_metadata(dataset: BaseDataset, new_metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Add `new_metadata`, the `make_source_metadata` of the `list_undescribed_columns`."""
    metadata, stored_names = dict(dataset.source_metadata), set(dataset.schema.names)
    for key in _COLUMN_LISTS:
        new_names = [name for name in new_metadata.get(key, ()) if name not in stored_names]
        metadata[key] = [*metadata.get(key, ()), *new_names]
    key = "period_frequencies"
    metadata[key] = new_metadata.get(key, {}) | metadata.get(key, {})
    orders = metadata.setdefault(_ORDERS, {})
    for name, order in new_metadata.get(_ORDERS, {}).items():
        # A deleted category regains its rank if the new order agrees with the stored one.
        stored_order = orders.get(name, [])
        if list(filter(set(stored_order).__contains__, order)) == stored_order:
            orders[name] = order
    return {key: value for key, value in metadata.items() if value}


def prune_category_orders(dataset: BaseDataset, deleted_rows: Filter) -> dict[str, Any]:
    """Return the metadata without the ordered categories that `deleted_rows` selects by value.

    Other categories stay, as they do in a pandas dtype: rows that were not read may have them.
    """
    metadata, row_filter = dict(dataset.source_metadata), bind_filter(deleted_rows, dataset.schema)
    if len(row_filter.columns) != 1:
        return metadata
    (field,) = row_filter.schema
    if order := metadata.get(_ORDERS, {}).get(field.name):
        with contextlib.suppress(ValueError):  # An order of another type is never used.
            categories = cast_column(field.name, pa.array(order, pa.string()), field.type)
            is_deleted = row_filter.compute_mask(pa.table({field.name: categories}))
            if is_deleted.any():
                metadata[_ORDERS][field.name] = list(itertools.compress(order, ~is_deleted))
                metadata[_PRUNED_ORDERS] = sorted({field.name, *metadata.get(_PRUNED_ORDERS, ())})
    return metadata
