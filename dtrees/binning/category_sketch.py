"""The selection of a feature's categories from the counts of its values."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dtrees.binning.value_counts import (
    ValueCounts,
    canonicalize_values,
    normalize_values,
    sum_duplicate_weights,
)
from dtrees.model.categories import compute_category_codes
from dtrees.model.features import Feature, is_text
from dtrees_storage.sources.schema import cast_column

#: The default `na_values` of `pandas.read_csv`, except for the empty string.
_CSV_MISSING_TOKENS = (
    *("#N/A", "#N/A N/A", "#NA", "<NA>", "N/A", "n/a", "NA", "NULL", "null", "None"),
    *("NaN", "nan", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
)


@dataclass(frozen=True)
class CategorySketch:
    """The distinct values of a categorical feature, and their weights in the row sample."""

    #: The categories, sorted by normalized value, and the integer weight of each.
    values: pa.Array
    weights: np.ndarray
    #: Whether `values` has the categories of all rows, rather than only frequent ones.
    is_complete: bool
    #: Whether any value is missing, or is treated as missing because it is not a category.
    has_missing: bool
    #: The number of categories to keep. Any less frequent categories are treated as missing.
    capacity: int
    #: The weight of the sampled values that are neither missing nor in `values`.
    dropped_weight: int = 0

    @classmethod
    def from_counts(cls, counts: ValueCounts, capacity: int, min_weight: float) -> CategorySketch:
        """Merge the values that are equal after normalization.

        Unless `counts.is_complete`, the categories with less than `min_weight` are dropped.
        """
        values, weights = canonicalize_values(counts.values), counts.weights
        normalized = normalize_values(values)
        has_missing = counts.has_null or normalized.null_count > 0 or not counts.is_complete
        if not normalized.equals(values):
            # The shortest raw string is kept, because exported models do not normalize text.
            table = pa.table({"length": pc.binary_length(values), "raw": values})
            order = pc.sort_indices(table, [("length", "ascending"), ("raw", "ascending")])
            order = order.to_numpy()
            rows, weights = sum_duplicate_weights(normalized.take(order), weights[order])
            normalized = normalized.take(order[rows])
            values = values.take(order[rows]) if counts.is_complete else normalized
        rows = np.flatnonzero(counts.is_complete | (weights >= min_weight))
        rows = rows[pc.sort_indices(normalized.take(rows)).to_numpy()]
        values, dropped_weight = values.take(rows), int(weights.sum() - weights[rows].sum())
        return cls(values, weights[rows], counts.is_complete, has_missing, capacity, dropped_weight)

    def select_categories(self) -> pa.Array:
        """Return at most `capacity` categories, sorted by value."""
        if len(self.values) <= self.capacity:
            return self.values
        return self.values.take(np.sort(np.argsort(-self.weights, kind="stable")[: self.capacity]))

    def extend_categories(self, categories: pa.Array) -> pa.Array:
        """Return `categories`, followed by the most frequent other categories up to `capacity`."""
        if not len(categories):
            return self.select_categories()
        new_categories = self._find_new_categories(categories)
        n_available = max(0, self.capacity - len(categories))
        return pa.concat_arrays([categories, self._take_most_frequent(new_categories, n_available)])

    def select_ordered_categories(self, feature: Feature, may_drop: bool) -> pa.Array:
        """Return the categories of an ordered `feature`, including those that have no rows.

        Numbers and times that `feature.categories` lacks are inserted by value, if it is ascending.
        Any other such value raises ValueError. Unless `may_drop`, all of `feature.categories` are
        kept, even above `capacity`.
        """
        categories = canonicalize_values(feature.categories)
        if not len(categories) and feature.dtype != "string":
            return self.select_categories()
        if len(new_categories := self._find_new_categories(categories)):
            if is_text(categories.type) or not categories.equals(categories.sort()):
                raise ValueError(
                    "it is an ordered categorical, but its declared order lacks the value "
                    f"{new_categories[0].as_py()!r}; declare all categories in every file and "
                    "partition, or make the column unordered"
                )
            categories = self.extend_categories(categories).sort()
        return self._take_most_frequent(categories, self.capacity) if may_drop else categories

    def _find_new_categories(self, categories: pa.Array) -> pa.Array:
        """Return the selected categories that match none of `categories`, cast to their type."""
        observed = self.select_categories()
        new_categories = observed.filter(compute_category_codes(observed, categories) < 0)
        if new_categories.type == categories.type:
            return new_categories
        try:
            return cast_column("", new_categories, categories.type).unique()
        except ValueError as error:
            raise ValueError(
                f"its new categories have type {new_categories.type}, and cannot be converted to "
                f"{categories.type}; convert the column to its type in the training data"
            ) from error

    def _take_most_frequent(self, categories: pa.Array, count: int) -> pa.Array:
        """Return the `count` of `categories` with the largest weights, in their original order."""
        if len(categories) <= count:
            return categories
        weights = np.append(self.weights, 0)[compute_category_codes(categories, self.values)]
        return categories.take(np.sort(np.argsort(-weights, kind="stable")[:count]))


def is_missing_token(values: pa.Array) -> np.ndarray:
    """Return a mask of the strings, such as "NA", that `pandas.read_csv` parses as missing."""
    if not is_text(values.type):
        return np.zeros(len(values), bool)
    return pc.is_in(values, pa.array(_CSV_MISSING_TOKENS)).to_numpy(zero_copy_only=False)


def find_missing_codes(categories: pa.Array, sketch: CategorySketch, is_csv: bool) -> np.ndarray:
    """Return the codes of the categories, such as "NA", that are merged with missing values.

    With merging, a CSV file and its `pandas.read_csv` DataFrame produce the same predictions.
    Unless `is_csv`, the categories are merged only if the column has a single representation of
    missing values, so that no information is lost.
    """
    codes = np.flatnonzero(is_missing_token(categories))
    if is_csv or not len(codes):
        return codes
    observed_values = sketch.values if sketch.is_complete else categories
    token_count = np.count_nonzero(is_missing_token(observed_values))
    return codes if token_count + sketch.has_missing <= 1 else codes[:0]


def merge_missing_codes(
    codes: np.ndarray, missing_bin_category_codes: np.ndarray | None
) -> np.ndarray:
    """Replace -1 and every code in `missing_bin_category_codes` by the first of those codes."""
    if missing_bin_category_codes is None:
        return codes
    return np.where(
        (codes < 0) | np.isin(codes, missing_bin_category_codes),
        missing_bin_category_codes[0],
        codes,
    )
