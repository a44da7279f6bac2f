"""A model's features as header fields and sections of the model file.

Neither a matrix's columns nor a feature's categories take a JSON value each. Equal features have
the same encoding, however their `FeatureList` represents them.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dtrees.model.feature_list import FeatureList
from dtrees.model.features import Feature, get_physical_type, is_text, parse_arrow_type
from dtrees.model.validation import MAX_FEATURES, check_condition, check_limit
from dtrees_storage.sources.positional_names import (
    POSITIONAL_NAME_PATTERN,
    PositionalNames,
    to_index_array,
)

#: Decodes the next section, given its dtype and, if known, its length.
type ReadSection = Callable[[str, int | None], np.ndarray]


def encode_features(features: FeatureList) -> tuple[dict[str, Any], list[np.ndarray]]:
    """Return the header fields and the sections that describe `features`."""
    sections: list[np.ndarray] = []
    names, default_type = _compress_names(features.names), _find_most_common_type(features)
    if names is None or default_type is None:
        return {"features": [_encode_feature(feature, sections) for feature in features]}, sections
    has_same_default = default_type == (features.kind, features.dtype)
    candidates = sorted(features.explicit) if has_same_default else range(len(features))
    indices = [
        index
        for index in candidates
        if (features[index].kind, features[index].dtype) != default_type
    ]
    defaults = {
        "kind": default_type[0],
        "dtype": default_type[1],
        "leading_names": names.leading_names,
        "name_ranges": _find_ranges(names.indices),
        "trailing_names": names.trailing_names,
        "exceptions": indices,
    }
    descriptions = [_encode_feature(features[index], sections) for index in indices]
    return {"features": descriptions, "default_features": defaults}, sections


def _compress_names(names: Sequence[str]) -> PositionalNames | None:
    """Return `names` around their first run of generated names, or None if there is none."""
    if isinstance(names, PositionalNames) and len(names.indices):
        other_names = (*names.leading_names, *names.trailing_names)
        if not any(map(POSITIONAL_NAME_PATTERN.fullmatch, other_names)):
            return names
    is_generated = [bool(POSITIONAL_NAME_PATTERN.fullmatch(name)) for name in names]
    if not any(is_generated):
        return None
    start = is_generated.index(True)
    stop = [*is_generated, False].index(False, start)
    indices = np.array([int(name[1:]) for name in names[start:stop]])
    return PositionalNames(indices, tuple(names[:start]), tuple(names[stop:]))


def _find_most_common_type(features: FeatureList) -> tuple[str, str] | None:
    """Return the most common (kind, dtype) of the non-categorical features, if there are any."""
    counts: Counter[tuple[str, str]] = Counter(
        (feature.kind, feature.dtype)
        for feature in features.explicit.values()
        if feature.kind != "category"
    )
    counts[features.kind, features.dtype] += len(features) - len(features.explicit)
    return max(sorted(+counts), key=counts.__getitem__, default=None)


def _find_ranges(indices: range | np.ndarray) -> list[list[int]]:
    """Return [start, stop] for each run of consecutive integers in the non-empty `indices`."""
    if isinstance(indices, range) and indices.step == 1:
        return [[indices.start, indices.stop]]
    array = to_index_array(indices)
    run_ends = np.flatnonzero(np.diff(array) != 1)
    return np.c_[array[np.r_[0, run_ends + 1]], array[np.r_[run_ends, -1]] + 1].tolist()


def _encode_feature(feature: Feature, sections: list[np.ndarray]) -> dict[str, Any]:
    """Return the JSON description of `feature`, and append its arrays to `sections`."""
    description: dict[str, Any] = {
        "name": feature.name,
        "kind": feature.kind,
        "dtype": feature.dtype,
    }
    if feature.kind != "category":
        return description
    # Parse the type now, so that an unsupported type fails when saving instead of loading.
    dtype = parse_arrow_type(str(feature.categories.type))
    description["category_type"] = str(dtype)
    values = feature.categories.view(get_physical_type(dtype))
    if is_text(dtype):
        values = values.cast(pa.large_string())
        _, offset_buffer, text_buffer = values.buffers()
        offsets = np.frombuffer(offset_buffer or bytes(8), np.int64)[values.offset :][
            : len(values) + 1
        ]
        text = np.frombuffer(text_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
        sections += [np.diff(offsets).astype("<u4"), text]
    elif _is_fixed_width_number(values.type):
        sections.append(values.to_numpy(zero_copy_only=False, writable=True))
    else:
        description["categories"] = values.to_pylist()
    if feature.is_ordered:
        description["is_ordered"] = True
    if feature.table_indices is not None:
        description["has_table_indices"] = True
        sections.append(feature.table_indices.to_numpy().astype("<i4"))
    return description


def _is_fixed_width_number(dtype: pa.DataType) -> bool:
    return pa.types.is_integer(dtype) or pa.types.is_floating(dtype)


def decode_features(header: Mapping[str, Any], read_section: ReadSection) -> Sequence[Feature]:
    """Invert `encode_features`. Also reads version 1, whose categories are all in `header`."""
    listed = [_decode_feature(read_section, **description) for description in header["features"]]
    if "default_features" not in header:
        return listed
    defaults = header["default_features"]
    ranges = [range(start, stop) for start, stop in defaults["name_ranges"]]
    check_limit(sum(map(len, ranges)), MAX_FEATURES, "features")
    check_condition(
        all(0 <= run.start < run.stop <= 10**18 for run in ranges), "a name range is invalid"
    )
    indices = ranges[0] if len(ranges) == 1 else np.concatenate(list(map(to_index_array, ranges)))
    names = PositionalNames(
        indices, tuple(defaults["leading_names"]), tuple(defaults["trailing_names"])
    )
    explicit = dict(zip(defaults["exceptions"], listed, strict=True))
    check_condition(
        all(
            type(index) is int and 0 <= index < len(names) and names[index] == feature.name
            for index, feature in explicit.items()
        ),
        "a feature's index or name is invalid",
    )
    return FeatureList(names, defaults["kind"], defaults["dtype"], explicit)


def _decode_feature(
    read_section: ReadSection,
    name: str,
    kind: Any,
    dtype: str,
    category_type: str = "string",
    categories: Sequence[Any] | None = None,
    is_ordered: bool = False,
    has_table_indices: bool = False,
    table_indices: Sequence[int] | np.ndarray | None = None,
) -> Feature:
    if kind != "category":
        return Feature(name, kind, dtype)
    category_dtype = parse_arrow_type(category_type)
    physical_type = get_physical_type(category_dtype)
    if categories is None:
        values = _read_categories(read_section, physical_type)
    else:
        values = pa.array(categories, physical_type)
    if has_table_indices:
        table_indices = read_section("<i4", len(values))
    indices = None if table_indices is None else pa.array(table_indices, pa.int32())
    return Feature(name, kind, dtype, values.view(category_dtype), bool(is_ordered), indices)


def _read_categories(read_section: ReadSection, dtype: pa.DataType) -> pa.Array:
    if _is_fixed_width_number(dtype):
        return pa.array(read_section(pa.array([], dtype).to_numpy().dtype.str, None))
    check_condition(is_text(dtype), f"a feature of type {dtype} has no categories")
    lengths = read_section("<u4", None)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(read_section("u1", int(offsets[-1])))]
    values = pa.Array.from_buffers(pa.large_string(), len(lengths), buffers)
    values.validate(full=True)
    return values.cast(dtype)
