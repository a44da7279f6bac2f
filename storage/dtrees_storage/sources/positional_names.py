"""The generated column names of a matrix, without a string for each column."""

import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

POSITIONAL_NAME_PATTERN = re.compile(r"x(0|[1-9][0-9]{0,17})")


@dataclass(frozen=True, eq=False)
class PositionalNames(Sequence[str]):
    """The sequence of `leading_names`, "x{index}" for each of `indices`, and `trailing_names`.

    It compares equal to a list of the same names.
    """

    indices: range | np.ndarray
    leading_names: tuple[str, ...] = ()
    trailing_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.leading_names) + len(self.indices) + len(self.trailing_names)

    def __getitem__(self, key: Any) -> Any:
        position = range(len(self))[key]
        if isinstance(position, range):
            return [self[item] for item in position]
        position -= len(self.leading_names)
        if position < 0:
            return self.leading_names[position]
        if position < len(self.indices):
            return f"x{self.indices[position]}"
        return self.trailing_names[position - len(self.indices)]

    def __iter__(self) -> Iterator[str]:
        generated_names = map("x{}".format, self.indices)
        return itertools.chain(self.leading_names, generated_names, self.trailing_names)

    def __contains__(self, name: object) -> bool:
        is_listed = name in self.leading_names or name in self.trailing_names
        return is_listed or _parse_index(name) in self.indices

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, PositionalNames | list | tuple) or len(self) != len(other):
            return False
        if isinstance(other, PositionalNames) and self.is_generated and other.is_generated:
            if isinstance(self.indices, range) and isinstance(other.indices, range):
                return self.indices == other.indices
            return np.array_equal(to_index_array(self.indices), to_index_array(other.indices))
        return list(self) == list(other)

    @property
    def is_generated(self) -> bool:
        """Whether there are no leading or trailing names."""
        return not (self.leading_names or self.trailing_names)

    def index(self, name: Any, start: int = 0, stop: int | None = None) -> int:
        if isinstance(self.indices, range) and (index := _parse_index(name)) in self.indices:
            return len(self.leading_names) + self.indices.index(index)
        return list(self).index(name)


def to_index_array(indices: Sequence[int] | np.ndarray) -> np.ndarray:
    """Convert `indices` to an intp array, without iterating over a range in Python."""
    if isinstance(indices, range):
        return np.arange(indices.start, indices.stop, indices.step)
    return np.asarray(indices, np.intp)


def take_names(names: Sequence[str], positions: Sequence[int] | np.ndarray) -> Sequence[str]:
    """Return the elements of `names` at `positions`."""
    if isinstance(positions, range) and positions == range(len(names)):
        return names
    if isinstance(names, PositionalNames) and names.is_generated:
        return PositionalNames(to_index_array(names.indices)[to_index_array(positions)])
    return [names[position] for position in positions]


def exclude_names(names: Sequence[str], excluded_names: Collection[str]) -> Sequence[str]:
    """Return the elements of `names` that are not in `excluded_names`."""
    if not isinstance(names, PositionalNames):
        return [name for name in names if name not in excluded_names]
    if excluded_indices := [index for index in map(_parse_index, excluded_names) if index >= 0]:
        indices = to_index_array(names.indices)
        names = replace(names, indices=indices[~np.isin(indices, excluded_indices)])
    return PositionalNames(
        names.indices,
        tuple(exclude_names(names.leading_names, excluded_names)),
        tuple(exclude_names(names.trailing_names, excluded_names)),
    )


def append_names(names: Sequence[str], new_names: Sequence[str]) -> Sequence[str]:
    """Return `names` and then `new_names`, without duplicates."""
    if not isinstance(names, PositionalNames):
        return list(dict.fromkeys([*names, *new_names]))
    absent_names = (name for name in dict.fromkeys(new_names) if name not in names)
    return replace(names, trailing_names=(*names.trailing_names, *absent_names))


def parse_name_indices(names: Sequence[str]) -> np.ndarray:
    """Return the index in each of the generated `names`, such as 3 for "x3"."""
    if isinstance(names, PositionalNames) and names.is_generated:
        return to_index_array(names.indices)
    return np.array([int(name[1:]) for name in names], np.intp)


def _parse_index(name: object) -> int:
    """Return the index in a generated `name`, or -1 for any other name."""
    match = POSITIONAL_NAME_PATTERN.fullmatch(name) if isinstance(name, str) else None
    return int(match[1]) if match else -1
