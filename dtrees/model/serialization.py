"""The model file format of docs/model-format.md: a version, compressed sections and a checksum.

Saving and loading both validate the ensemble, because the kernels do no bounds checks.
"""

import json
import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from dtrees.model.distributions import FeatureDistributions
from dtrees.model.ensemble import Ensemble
from dtrees.model.feature_list import FeatureList
from dtrees.model.feature_serialization import decode_features, encode_features
from dtrees.model.tree import LEAF, Tree
from dtrees.model.validation import MAX_TREES, check_condition, validate_ensemble
from dtrees_storage.atomic import read_file, write_atomically
from dtrees_storage.jit import inline, kernel
from dtrees_storage.urls import redact_secrets

MAGIC = b"\x89DTREES\n"
VERSION = 2
# The maximum ratio of decoded size to file size, which bounds the memory that loading needs.
# When saving, a file that would exceed this ratio is padded with zeros.
MAX_COMPRESSION_RATIO = 256

_PREFIX = struct.Struct("<8sI")  # MAGIC, VERSION
_SECTION_HEADER = struct.Struct("<QQ")  # Decoded size, compressed size
_CHECKSUM_BYTES = 16
_CODEC = pa.Codec("zstd", compression_level=1)

# The `Tree` fields that are stored for split nodes only, in file order.
_SPLIT_SECTION_DTYPES = {"threshold": "<f8", "missing": "<u2", "gain": "<f4"}
_N_SHAPE_FIELDS = 5  # Per tree: n_nodes, len(branches), len(values), width, output


def encode_sections(sections: Iterable[np.ndarray]) -> bytes:
    """Return the bytes of a model file. Each 1-D section is byte-shuffled, then compressed."""
    chunks, decoded_size = [_PREFIX.pack(MAGIC, VERSION)], 0
    for section in sections:
        byte_planes = section.view(np.uint8)
        if section.itemsize > 1:
            byte_planes = np.empty(section.nbytes, np.uint8)
            _shuffle_bytes(section.view(np.uint8), byte_planes, section.itemsize, False)
        compressed = _CODEC.compress(byte_planes, asbytes=True)
        chunks += [_SECTION_HEADER.pack(len(byte_planes), len(compressed)), compressed]
        decoded_size += len(byte_planes)
    min_file_size = -(-decoded_size // MAX_COMPRESSION_RATIO)
    chunks.append(bytes(max(0, min_file_size - sum(map(len, chunks)))))
    body = b"".join(chunks)
    return body + xxhash.xxh3_128_digest(body)


@kernel
def _shuffle_bytes(
    elements: np.ndarray, byte_planes: np.ndarray, item_size: int, is_inverse: bool
) -> None:
    """Copy byte k of each element to the k-th plane of `byte_planes`, or back if `is_inverse`."""
    # Passing a literal lets the compiler vectorize the loop.
    if item_size == 8:
        _copy_byte_planes(elements, byte_planes, 8, is_inverse)
    elif item_size == 4:
        _copy_byte_planes(elements, byte_planes, 4, is_inverse)
    else:
        _copy_byte_planes(elements, byte_planes, item_size, is_inverse)


@inline
def _copy_byte_planes(
    elements: np.ndarray, byte_planes: np.ndarray, item_size: int, is_inverse: bool
) -> None:
    length = len(elements) // item_size
    for index in range(length):
        for byte in range(item_size):
            element_index = np.uint64(index * item_size + byte)
            plane_index = np.uint64(byte * length + index)
            if is_inverse:
                elements[element_index] = byte_planes[plane_index]
            else:
                byte_planes[plane_index] = elements[element_index]


def check_prefix(data: bytes) -> None:
    """Raise ValueError unless `data` starts with MAGIC and a supported format version."""
    has_magic = len(data) >= _PREFIX.size and data.startswith(MAGIC)
    check_condition(has_magic, "it is not a dtrees model")
    _, version = _PREFIX.unpack_from(data)
    check_condition(
        1 <= version <= VERSION,
        f"it has format version {version}, but this release supports only versions 1 to "
        f"{VERSION}; upgrade dtrees",
    )


class SectionReader:
    """Validates a file's version and checksum, then decodes its sections in order."""

    def __init__(self, data: bytes) -> None:
        check_prefix(data)
        body = memoryview(data)[:-_CHECKSUM_BYTES]
        if xxhash.xxh3_128_digest(body) != data[-_CHECKSUM_BYTES:]:
            raise ValueError(
                "it is corrupt or truncated (checksum mismatch); copy or save it again"
            )
        self._remaining = body[_PREFIX.size :]
        self._remaining_decoded_bytes = MAX_COMPRESSION_RATIO * len(data)

    def read_section(self, dtype: str, length: int | None = None) -> np.ndarray:
        """Decode the next section as an array of `dtype`, with `length` elements if given."""
        decoded_size, compressed_size = _SECTION_HEADER.unpack(
            self._read_bytes(_SECTION_HEADER.size)
        )
        self._remaining_decoded_bytes -= decoded_size
        if self._remaining_decoded_bytes < 0:
            raise ValueError(
                f"its decoded size exceeds {MAX_COMPRESSION_RATIO} times the file size"
            )
        item_size = np.dtype(dtype).itemsize
        length = decoded_size // item_size if length is None else length
        if decoded_size != length * item_size:
            raise ValueError(f"a section has {decoded_size} bytes, expected {length * item_size}")
        try:
            decoded = _CODEC.decompress(self._read_bytes(compressed_size), decoded_size)
        except OSError as error:
            raise ValueError(f"cannot decompress a section ({error})") from error
        section = np.empty(length, dtype)
        _shuffle_bytes(section.view(np.uint8), np.frombuffer(decoded, np.uint8), item_size, True)
        return section

    def _read_bytes(self, n_bytes: int) -> memoryview:
        if n_bytes > len(self._remaining):
            raise ValueError("a section extends past the end of the file")
        data, self._remaining = self._remaining[:n_bytes], self._remaining[n_bytes:]
        return data


def save_model(
    ensemble: Ensemble,
    path: str | os.PathLike[str],
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Write `ensemble` to a path or URL atomically."""
    write_atomically(path, to_bytes(ensemble), storage_options)


def load_model(
    path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None
) -> Ensemble:
    try:
        return from_bytes(read_file(path, storage_options, check_prefix))
    except ValueError as error:
        raise ValueError(f"Cannot load {redact_secrets(os.fspath(path))!r}: {error}") from error


def to_bytes(ensemble: Ensemble) -> bytes:
    try:
        validate_ensemble(ensemble)
    except ValueError as error:
        raise ValueError(f"Cannot save the model: {error}") from error
    return encode_sections(_build_sections(ensemble))


def _build_sections(ensemble: Ensemble) -> Iterator[np.ndarray]:
    """Yield the sections in the order of docs/model-format.md."""
    trees = ensemble.trees
    feature_fields, feature_sections = encode_features(ensemble.feature_list)
    has_binary_branches = all(tree.branches.max() <= 1 for tree in trees if len(tree.branches))
    header = {
        **feature_fields,
        "link": ensemble.link,
        "divisor": ensemble.divisor,
        "metadata": ensemble.metadata,
        "has_binary_branches": has_binary_branches,
    }
    distribution_sections: list[np.ndarray] = []
    if ensemble.distributions:
        header["distributions"], distribution_sections = ensemble.distributions.encode()
    yield np.frombuffer(json.dumps(header, separators=(",", ":")).encode(), np.uint8)
    yield _concatenate_as([ensemble.base], "<f8")
    shapes = ([tree.n_nodes, len(tree.branches), *tree.values.shape, tree.output] for tree in trees)
    yield _concatenate_as(shapes, "<u4")
    # LEAF is -1, so adding 1 makes every feature index non-negative.
    features = _concatenate_as((tree.feature for tree in trees), "<i4") + 1
    yield features
    yield _concatenate_as((tree.weight for tree in trees), "<f4")
    split_indices, leaf_indices = np.flatnonzero(features != 0), np.flatnonzero(features == 0)
    children = _concatenate_as((tree.child for tree in trees), "<i4")
    # `child` is delta-encoded, in one section for the splits and one for the leaves.
    for node_indices in (split_indices, leaf_indices):
        yield np.diff(children.take(node_indices), prepend=np.int32(0))
    for name, dtype in _SPLIT_SECTION_DTYPES.items():
        yield _concatenate_as((getattr(tree, name) for tree in trees), dtype).take(split_indices)
    if has_binary_branches:
        branches = _concatenate_as((tree.branches for tree in trees), "u1")
        yield np.packbits(branches, bitorder="little")
    else:
        yield _concatenate_as((tree.branches for tree in trees), "<u2")
    yield _concatenate_as((tree.values.ravel() for tree in trees), "<f8")
    yield from feature_sections
    yield from distribution_sections


def _concatenate_as(arrays: Iterable[Any], dtype: str) -> np.ndarray:
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype, casting="unsafe")


def from_bytes(data: bytes) -> Ensemble:
    """Decode the result of `to_bytes`. Raise ValueError if `data` is not a valid model."""
    reader = SectionReader(data)
    header_json, base = reader.read_section("u1").tobytes(), reader.read_section("<f8")
    try:
        header = json.loads(header_json)
        trees = _read_trees(
            reader, "has_binary_branches" in header and header["has_binary_branches"]
        )
        features = FeatureList.from_features(decode_features(header, reader.read_section))
        distributions = None
        if "distributions" in header:
            distributions = FeatureDistributions.decode(
                header["distributions"], reader.read_section, features
            )
        link, divisor, metadata = header["link"], header["divisor"], header["metadata"]
        ensemble = Ensemble(features, trees, base, link, divisor, metadata, distributions)
        validate_ensemble(ensemble)
    except (KeyError, TypeError, OverflowError, RecursionError, pa.ArrowException) as error:
        raise ValueError(f"its header is malformed ({error!r:.200})") from error
    return ensemble


def _read_trees(reader: SectionReader, has_binary_branches: bool) -> list[Tree]:
    shapes = reader.read_section("<u4")
    check_condition(
        len(shapes) <= MAX_TREES * _N_SHAPE_FIELDS, f"it has more than {MAX_TREES:,} trees"
    )
    n_nodes, n_branches, n_value_rows, widths, outputs = shapes.reshape(
        -1, _N_SHAPE_FIELDS
    ).T.tolist()
    check_condition(all(n_nodes) and all(widths), "a tree is empty")
    n_values = [row_count * width for row_count, width in zip(n_value_rows, widths, strict=True)]
    nodes: dict[str, list[Any]] = {
        name: _split_by_sizes(array, n_nodes)
        for name, array in _read_nodes(reader, sum(n_nodes)).items()
    }
    branches = _split_by_sizes(
        _read_branches(reader, sum(n_branches), has_binary_branches), n_branches
    )
    values = _split_by_sizes(reader.read_section("<f8", sum(n_values)), n_values)
    values = [array.reshape(-1, width) for array, width in zip(values, widths, strict=True)]
    arguments = nodes | {"branches": branches, "values": values, "output": outputs}
    return list(map(Tree, *(arguments[field.name] for field in fields(Tree)), strict=True))


def _read_branches(reader: SectionReader, length: int, is_binary: bool) -> np.ndarray:
    if not is_binary:
        return reader.read_section("<u2", length)
    bits = reader.read_section("u1", -(-length // 8))
    return np.unpackbits(bits, count=length, bitorder="little")


def _read_nodes(reader: SectionReader, n_nodes: int) -> dict[str, np.ndarray]:
    feature = reader.read_section("<i4", n_nodes) - 1
    weight = reader.read_section("<f4", n_nodes)
    nodes = {"feature": feature, "weight": weight, "child": np.empty(n_nodes, np.int32)}
    split_indices, leaf_indices = np.flatnonzero(feature != LEAF), np.flatnonzero(feature == LEAF)
    for node_selection in (split_indices, leaf_indices):
        deltas = reader.read_section("<i4", len(node_selection))
        nodes["child"][node_selection] = np.cumsum(deltas, dtype=np.int32)
    for name, dtype in _SPLIT_SECTION_DTYPES.items():
        nodes[name] = np.zeros(n_nodes, dtype)
        nodes[name][split_indices] = reader.read_section(dtype, len(split_indices))
    return nodes


def _split_by_sizes(array: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
    return [array[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]
