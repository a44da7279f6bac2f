"""An exact hash table over the buffers of an Arrow array. Unlike `pc.index_in`, it is reusable.

The table uses linear probing, and is at most half full. A slot is 0 if it is empty. Otherwise its
low bits, as many as index a slot, are 1 + the index of a key, and its other bits are those of the
key's hash. A probe therefore rarely reads a key that is not equal to the value.
"""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from dtrees.numerics.intrinsics import (
    allocate_on_stack,
    load_uint32,
    load_uint64,
    prefetch,
    prevent_vectorization,
)
from dtrees_storage.jit import inline, kernel

#: The number of values whose slots are prefetched before the first of them is probed.
_BATCH_SIZE = 64
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_OFFSET_DTYPES = {pa.string().id: np.int32, pa.large_string().id: np.int64}


class ByteStrings(NamedTuple):
    """The values of an Arrow array as byte strings."""

    data: np.ndarray  # (n_bytes,) uint8
    offsets: np.ndarray  # (n_values + 1,) int64
    validity: np.ndarray  # Arrow's uint8 bitmap, or empty if no value is null
    first_bit: int  # The position of the first value in `validity`

    @classmethod
    def from_arrow(cls, values: pa.Array) -> Self:
        """View `values`, whose type must satisfy `is_hashable_type`."""
        buffers, start = values.buffers(), values.offset
        stop = start + len(values) + 1
        if (dtype := _OFFSET_DTYPES.get(values.type.id)) and len(values):
            offsets = np.frombuffer(buffers[1], dtype, stop)[start:].astype(np.int64)
        else:
            offsets = np.arange(start, stop) * (0 if dtype else values.type.byte_width)
        validity = buffers[0] if values.null_count else None
        return cls(_view_bytes(buffers[-1]), offsets, _view_bytes(validity), start)


class ValueTable:
    """Finds the first occurrence of values in `keys`. It is immutable, so threads may share it."""

    def __init__(self, keys: pa.Array) -> None:
        self._keys = ByteStrings.from_arrow(keys)
        self._slots = _insert_keys(self._keys)[0]

    def __len__(self) -> int:
        return len(self._keys.offsets) - 1

    def find_indices(self, values: pa.Array) -> np.ndarray:
        """Return each value's int32 index in the keys, or -1 if it is null or absent."""
        indices = np.empty(len(values), np.int32)
        _probe_slots(self._slots, *self._keys[:2], *ByteStrings.from_arrow(values), False, indices)
        return indices


def is_hashable_type(dtype: pa.DataType) -> bool:
    """Return whether two values of `dtype` are equal exactly if their `ByteStrings` are."""
    return dtype.id in _OFFSET_DTYPES or pa.types.is_integer(dtype)


def find_first_occurrences(values: pa.Array) -> np.ndarray:
    """Return the int32 index of the first element equal to each of `values`, or -1 for a null."""
    if is_hashable_type(values.type):
        return _insert_keys(ByteStrings.from_arrow(values))[1]
    codes = values.dictionary_encode().indices.fill_null(-1).to_numpy()
    # Codes are numbered in order of first occurrence.
    is_first = np.diff(np.maximum.accumulate(codes), prepend=-1) > 0
    return np.append(np.flatnonzero(is_first), -1).astype(np.int32)[codes]


def hash_strings(text: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a uint64 hash of each string, which is 0 for a null. `text` may be a dictionary."""
    if isinstance(text, pa.ChunkedArray):
        return np.concatenate([np.empty(0, np.uint64), *map(hash_strings, text.chunks)])
    if isinstance(text, pa.DictionaryArray):
        if len(text.dictionary) > len(text):
            return hash_strings(text.dictionary_decode())
        return take_or_last(np.append(hash_strings(text.dictionary), np.uint64(0)), text.indices)
    hashes = np.empty(len(text), np.uint64)
    _fill_hashes(*ByteStrings.from_arrow(text), hashes)
    return hashes


def take_codes(codes: np.ndarray, indices: pa.Array) -> np.ndarray:
    """Return the int32 `codes` at the integer `indices`, or -1 where an index is null."""
    return take_or_last(np.append(codes, np.int32(-1)), indices)


def take_or_last(table: np.ndarray, indices: pa.Array) -> np.ndarray:
    """Return `table[indices]`, with the last element of `table` for a null or negative index."""
    result = np.empty(len(indices), table.dtype)
    indices = indices if indices.type == pa.int32() else indices.cast(pa.int32())
    validity, data = indices.buffers()
    bits_dtype = f"u{table.itemsize}"  # Types of the same size share a compiled kernel.
    _gather_values(
        table.view(bits_dtype),
        _view_bytes(data)[4 * indices.offset :][: 4 * len(indices)].view(np.uint32),
        _view_bytes(validity if indices.null_count else None),
        indices.offset,
        result.view(bits_dtype),
    )
    return result


def _view_bytes(buffer: pa.Buffer | None) -> np.ndarray:
    """Return a read-only view, so that the kernels are compiled for only one array type."""
    return np.frombuffer(memoryview(buffer or b"").toreadonly(), np.uint8)


def _insert_keys(keys: ByteStrings) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots of a table of `keys`, and the index of each key's first occurrence."""
    indices = np.empty(len(keys.offsets) - 1, np.int32)
    # Small tables are sparser, because each collision is a mispredicted branch.
    n_slots = max(2 * len(indices), min(8 * len(indices), 2**15))
    slots = np.zeros(1 << n_slots.bit_length(), np.uint32)
    _probe_slots(slots, *keys[:2], *keys, True, indices)
    return slots, indices


@kernel
def _probe_slots(
    slots: np.ndarray,
    key_data: np.ndarray,
    key_offsets: np.ndarray,
    data: np.ndarray,
    offsets: np.ndarray,
    validity: np.ndarray,
    first_bit: int,
    should_insert: bool,
    indices: np.ndarray,
) -> None:
    """Set `indices` (n_values,) to the index of the key that is equal to each value, or to -1.

    The keys and the values are the fields of `ByteStrings`. If `should_insert`, they must be the
    same array, and each absent value is inserted into `slots`.
    """
    mask = np.uint32(len(slots) - 1)
    hashes = allocate_on_stack(_BATCH_SIZE, np.uint64)
    for first_row in range(0, len(indices), _BATCH_SIZE):
        n_rows = min(_BATCH_SIZE, len(indices) - first_row)
        for index in range(n_rows):
            row = np.uint64(first_row + index)
            hashes[index] = _hash_bytes(data, offsets[row], offsets[row + np.uint64(1)])
            prefetch(slots, np.int64((hashes[index] >> np.uint64(32)) & mask))
        for index in range(n_rows):
            row = np.uint64(first_row + index)
            indices[row] = -1
            if is_null(validity, first_bit + first_row + index):
                continue
            start, length = offsets[row], offsets[row + np.uint64(1)] - offsets[row]
            tag = np.uint32(np.uint32(hashes[index]) & ~mask)
            slot = np.uint32((hashes[index] >> np.uint64(32)) & mask)
            while slots[slot]:
                key_end = np.uint32(slots[slot] ^ tag)
                if key_end <= mask:
                    key_start = key_offsets[np.uint32(key_end - 1)]
                    if key_offsets[key_end] - key_start == length and _are_bytes_equal(
                        data, start, key_data, key_start, length
                    ):
                        indices[row] = key_end - 1
                        break
                slot = np.uint32((slot + 1) & mask)
            if should_insert and not slots[slot]:
                slots[slot] = tag | np.uint32(row + np.uint64(1))
                indices[row] = row


@kernel
def _fill_hashes(
    data: np.ndarray, offsets: np.ndarray, validity: np.ndarray, first_bit: int, hashes: np.ndarray
) -> None:
    """Fill `hashes` (n_values,) from the fields of `ByteStrings`."""
    for row in range(len(hashes)):
        value_hash = _hash_bytes(data, offsets[row], offsets[row + 1])
        hashes[row] = np.uint64(0) if is_null(validity, first_bit + row) else value_hash


@kernel
def _gather_values(
    table: np.ndarray, indices: np.ndarray, validity: np.ndarray, first_bit: int, result: np.ndarray
) -> None:
    """Set `result` to `table[indices]`, both (n_values,). A null selects the last element."""
    last_index = np.uint32(len(table) - 1)
    for row in range(len(indices)):
        prevent_vectorization()  # Vector gathers are slower than scalar loads.
        null_bits = np.uint32(-np.int32(is_null(validity, first_bit + row)))
        result[row] = table[min(np.uint32(indices[row] | null_bits), last_index)]


@inline
def is_null(validity: np.ndarray, bit: int) -> bool:
    return len(validity) > 0 and not validity[np.uint64(bit >> 3)] >> (bit & 7) & 1


@inline
def _hash_bytes(data: np.ndarray, start: int, stop: int) -> np.uint64:
    state = np.uint64(stop - start) * _MULTIPLIER
    position = start
    while position + 8 < stop:
        state = _mix_word(state ^ load_uint64(data, position))
        position += 8
    return _mix_word(_mix_word(state ^ _load_last_word(data, start, stop)))


@inline
def _are_bytes_equal(
    data: np.ndarray, start: int, other_data: np.ndarray, other_start: int, length: int
) -> bool:
    difference = _load_last_word(data, start, start + length)
    difference ^= _load_last_word(other_data, other_start, other_start + length)
    offset = 0
    while offset + 8 < length and not difference:
        difference = load_uint64(data, start + offset) ^ load_uint64(
            other_data, other_start + offset
        )
        offset += 8
    return not difference


@inline
def _mix_word(word: np.uint64) -> np.uint64:
    product = word * _MULTIPLIER
    return product ^ (product >> np.uint64(32))


@inline
def _load_last_word(data: np.ndarray, start: int, stop: int) -> np.uint64:
    """Return a word that contains each of the last 8 bytes of `data[start:stop]`, or all bytes."""
    if stop - start >= 4:
        high_bits = np.uint64(load_uint32(data, stop - 4)) << np.uint64(32)
        return np.uint64(load_uint32(data, max(start, stop - 8))) | high_bits
    if stop == start:
        return np.uint64(0)
    middle = np.int64(data[np.uint64((start + stop) >> 1)])
    return np.uint64(
        data[np.uint64(start)] | middle << 8 | np.int64(data[np.uint64(stop - 1)]) << 16
    )
