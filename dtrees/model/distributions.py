"""The training distribution of each feature, as a coarse histogram, and its model file sections."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dtrees.model.feature_list import FeatureList

#: Every histogram starts with these bins. A novel value is out of range, or an unseen category.
MISSING_BIN, NOVEL_BIN, FIRST_VALUE_BIN = range(3)
#: A category without a bin of its own is in the shared bin `code % N_SHARED_BINS`.
N_SHARED_BINS = 10
_FRACTION_SUM_TOLERANCE = 1e-4


class Histograms(NamedTuple):
    """The concatenated histograms of several features.

    After the first two bins, a numeric feature has a bin for the values up to each of its edges,
    and one for the larger values. The edges of a categorical feature are the codes of the
    categories that have their own bins, which are followed by the shared bins.
    """

    feature_indices: np.ndarray
    edge_counts: np.ndarray
    bin_counts: np.ndarray
    #: float64. The range is (inf, -inf) if the feature is categorical or has no values.
    minima: np.ndarray
    maxima: np.ndarray
    #: float64, ascending within a feature.
    edges: np.ndarray
    #: float32: each bin's fraction of the training weight.
    fractions: np.ndarray

    @classmethod
    def merge(cls, parts: Sequence[Histograms]) -> Histograms:
        """Concatenate at least one part, and sort the features by index."""
        merged = cls(*map(np.concatenate, zip(*parts, strict=True)))
        order = np.argsort(merged.feature_indices)
        return cls(
            merged.feature_indices[order],
            merged.edge_counts[order],
            merged.bin_counts[order],
            merged.minima[order],
            merged.maxima[order],
            merged.edges[_reorder_runs(merged.edge_counts, order)],
            merged.fractions[_reorder_runs(merged.bin_counts, order)],
        )

    @classmethod
    def from_zero_features(cls, feature_indices: np.ndarray) -> Histograms:
        """Return the histograms of numeric features that are always 0."""
        n_features = len(feature_indices)
        fractions = np.tile(np.array([0, 0, 1], np.float32), n_features)
        edge_counts, zeros = np.zeros(n_features, np.int64), np.zeros(n_features)
        bin_counts = edge_counts + FIRST_VALUE_BIN + 1
        return cls(feature_indices, edge_counts, bin_counts, zeros, zeros, np.zeros(0), fractions)


def _reorder_runs(lengths: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the indices that arrange consecutive runs of `lengths` elements in `order`."""
    shifts = np.cumsum(lengths)[order] - np.cumsum(lengths[order])
    return np.arange(lengths.sum()) + shifts.repeat(lengths[order])


@dataclass(frozen=True, eq=False)
class FeatureDistributions:
    """The reference with which `check_drift` compares new rows."""

    #: Sorted by feature index. Only the rare numeric features of wide data are absent.
    histograms: Histograms
    #: The number of training rows with a positive weight.
    n_rows: int
    #: Whether the positive weights differed.
    is_weighted: bool
    #: A feature without a histogram was not 0 in less than this fraction of the sampled rows.
    rare_fraction: float

    def encode(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        """Return the header field and the sections of the model file."""
        histograms = self.histograms
        header = {name: value for name, value in vars(self).items() if name != "histograms"}
        return header, [
            np.diff(histograms.feature_indices, prepend=0).astype("<u4"),
            histograms.edge_counts.astype("u1"),
            np.concatenate([histograms.minima, histograms.maxima, histograms.edges], dtype="<f8"),
            histograms.fractions.astype("<f4"),
        ]

    @classmethod
    def decode(
        cls,
        header: Mapping[str, Any],
        read_section: Callable[[str, int | None], np.ndarray],
        features: FeatureList,
    ) -> FeatureDistributions:
        """Invert `encode`. The result must then be checked with `describe_error`."""
        indices = np.cumsum(read_section("<u4", None), dtype=np.int64)
        edge_counts = read_section("u1", len(indices)).astype(np.int64)
        bin_counts = _count_bins(indices, edge_counts, features)
        values = read_section("<f8", 2 * len(indices) + int(edge_counts.sum()))
        minima, maxima, edges = np.split(values, [len(indices), 2 * len(indices)])
        fractions = read_section("<f4", int(bin_counts.sum()))
        histograms = Histograms(indices, edge_counts, bin_counts, minima, maxima, edges, fractions)
        return cls(histograms, **header)

    def describe_error(self, features: FeatureList) -> str | None:
        """Return the first invariant that is violated, or None."""
        indices, edge_counts, bin_counts, minima, maxima, edges, fractions = self.histograms
        categorical = features.categorical
        has_row_count = type(self.n_rows) is int and 0 < self.n_rows < 2**63
        if not (has_row_count and type(self.is_weighted) is bool and 0 <= self.rare_fraction <= 1):
            return "n_rows, is_weighted or rare_fraction is invalid"
        if (np.diff(indices, prepend=-1, append=len(features)) <= 0).any():
            return "the feature indices are not ascending or are out of range"
        if not np.isin(list(categorical), indices).all():
            return "a categorical feature has no histogram"
        if not ((minima <= maxima) | ((minima == np.inf) & (maxima == -np.inf))).all():
            return "a range is invalid"
        edge_features = indices.repeat(edge_counts)
        is_ascending = (edges[:-1] < edges[1:]) | (edge_features[:-1] < edge_features[1:])
        if np.isnan(edges).any() or not is_ascending.all():
            return "the edges are not ascending"
        is_code = np.isin(edge_features, list(categorical))
        sizes = np.array([len(feature.categories) for feature in categorical.values()])
        limits = sizes[np.searchsorted(list(categorical), edge_features[is_code])]
        codes = edges[is_code]
        if not ((codes >= 0) & (codes < limits) & (codes == np.floor(codes))).all():
            return "a category code is out of range"
        if not ((fractions >= 0) & (fractions <= 1)).all():
            return "a fraction is not in [0, 1]"
        sums = np.add.reduceat(fractions, np.cumsum(bin_counts) - bin_counts)
        if (np.abs(sums - 1) > _FRACTION_SUM_TOLERANCE).any():
            return "a feature's fractions do not sum to 1"
        return None


def _count_bins(indices: np.ndarray, edge_counts: np.ndarray, features: FeatureList) -> np.ndarray:
    is_categorical = np.isin(indices, list(features.categorical))
    return FIRST_VALUE_BIN + edge_counts + np.where(is_categorical, N_SHARED_BINS, 1)
