"""The sequence of a model's features, without an object for each column of a matrix."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dtrees.model.features import Feature, FeatureKind


@dataclass(frozen=True, eq=False)
class FeatureList(Sequence[Feature]):
    """Feature i is `explicit[i]` or, if that is absent, `Feature(names[i], kind, dtype)`.

    It compares equal to a list or tuple of the same features.
    """

    #: A `PositionalNames` for a matrix.
    names: Sequence[str]
    #: "number" or "integer", so that every categorical feature is in `explicit`.
    kind: FeatureKind = "number"
    dtype: str = "double"
    explicit: Mapping[int, Feature] = field(default_factory=dict)

    @classmethod
    def from_features(cls, features: Sequence[Feature]) -> FeatureList:
        """Return `features` itself if it is a FeatureList."""
        if isinstance(features, FeatureList):
            return features
        return cls([feature.name for feature in features], explicit=dict(enumerate(features)))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, key: Any) -> Any:
        index = range(len(self.names))[key]
        if isinstance(index, range):
            return tuple(map(self.__getitem__, index))
        return self.explicit.get(index) or Feature(self.names[index], self.kind, self.dtype)

    def __iter__(self) -> Iterator[Feature]:
        return map(self.__getitem__, range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FeatureList | list | tuple) and list(self) == list(other)

    @property
    def categorical(self) -> dict[int, Feature]:
        """The features of kind "category", by ascending index."""
        items = sorted(self.explicit.items())
        return {index: feature for index, feature in items if feature.kind == "category"}

    def compute_kind_mask(self, kind: FeatureKind) -> np.ndarray:
        """Return a mask of the features whose kind is `kind`."""
        mask = np.full(len(self), self.kind == kind)
        mask[list(self.explicit)] = [feature.kind == kind for feature in self.explicit.values()]
        return mask

    def compute_table_sizes(self) -> np.ndarray:
        """Return each feature's `table_size`."""
        sizes, categorical = np.zeros(len(self), np.int64), self.categorical
        sizes[list(categorical)] = [feature.table_size for feature in categorical.values()]
        return sizes

    def replace_features(self, features_by_index: Mapping[int, Feature]) -> FeatureList:
        """Return a copy with `features_by_index`, whose names must be unchanged."""
        return replace(self, explicit={**self.explicit, **features_by_index})
