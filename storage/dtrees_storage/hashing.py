"""Non-cryptographic 64-bit hashes of shard and split keys, and digests of whole columns.

Keys are hashed by value with XXH3, so that int64 7, int8 7 and float 7.0 map to the same shard.

The digest of a column is the sum over its rows of `_mix_bits(value) * _BASE ** row_position`,
modulo 2 ** 64. It is independent of partitioning and sharding: the digest of a column is the sum
of the digests of its blocks, and adding n to every row position multiplies it by `_BASE ** n`.
"""

import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from dtrees_storage.jit import inline, kernel

_NULL_HASH = np.uint64(xxhash.xxh3_64_intdigest(b""))
_STRING_AND_BINARY_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
NANOSECONDS_PER_UNIT = {"day": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}

# From the XXH3 specification, for inputs of 4 to 8 bytes with the default secret and seed 0.
_XXH3_SECRET = np.uint64(0x1CAD21F72C81017C ^ 0xDB979083E96DD4DE)
_XXH3_MULTIPLIER = np.uint64(0x9FB21C651E98DF25)

# Column digests are stored in manifests, so changing these constants changes the dataset format.
_BASE = 0xD1342543DE82EF95
_MIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)
_MIX_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
_NULL_MULTIPLIER = np.uint64(0x94D049BB133111EB)
_POWER_TABLE_BITS = 16


def hash_uint64(values: np.ndarray) -> np.ndarray:
    """Return XXH3-64 of the eight little-endian bytes of each uint64."""
    hashes = np.array(values, dtype=np.uint64)
    _hash_values_in_place(hashes)
    return hashes


def hash_keys(keys: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return the uint64 XXH3 hash of each key.

    Text is hashed as UTF-8, integral numbers and temporal values (in nanoseconds) as 64-bit
    integers, other floats as their float64 bits, and null or NaN as b"".
    """
    if isinstance(keys, pa.ChunkedArray):
        return np.concatenate([np.empty(0, np.uint64), *map(hash_keys, keys.chunks)])
    if pa.types.is_dictionary(keys.type):
        hashes_by_code = np.append(_hash_dictionary(keys.dictionary), _NULL_HASH)
        return hashes_by_code[keys.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if _is_string_or_binary(keys.type):
        return hash_keys(keys.dictionary_encode())
    hashes = hash_uint64(_convert_to_uint64(keys))
    hashes[pc.is_null(keys, nan_is_null=True).to_numpy(zero_copy_only=False)] = _NULL_HASH
    return hashes


def _hash_dictionary(dictionary: pa.Array) -> np.ndarray:
    if not _is_string_or_binary(dictionary.type):
        return hash_keys(dictionary)
    byte_strings = dictionary.cast(pa.large_binary()).fill_null(b"").to_pylist()
    return np.fromiter(map(xxhash.xxh3_64_intdigest, byte_strings), np.uint64, len(dictionary))


def _is_string_or_binary(data_type: pa.DataType) -> bool:
    return data_type in _STRING_AND_BINARY_TYPES or pa.types.is_fixed_size_binary(data_type)


def _convert_to_uint64(keys: pa.Array) -> np.ndarray:
    if pa.types.is_floating(keys.type):
        return _convert_floats_to_uint64(keys.cast(pa.float64()).fill_null(0).to_numpy())
    if pa.types.is_temporal(keys.type):
        ticks = keys.view(pa.int32() if keys.type.bit_width == 32 else pa.int64())
        nanoseconds_per_tick = NANOSECONDS_PER_UNIT[getattr(keys.type, "unit", "day")]
        return _convert_to_uint64(ticks) * np.uint64(nanoseconds_per_tick)
    return keys.cast(pa.int64(), safe=False).fill_null(0).to_numpy().view(np.uint64)


def _convert_floats_to_uint64(values: np.ndarray) -> np.ndarray:
    """Convert integral values in [-2**63, 2**64) to integers, and others to their float64 bits."""
    is_integral = (values == np.trunc(values)) & (values >= -(2.0**63)) & (values < 2.0**64)
    magnitudes = np.where(is_integral, np.abs(values), 0).astype(np.uint64)
    integers = np.where(values < 0, -magnitudes, magnitudes)
    return np.where(is_integral, integers, values.view(np.uint64))


@kernel
def _hash_values_in_place(values: np.ndarray) -> None:
    """Replace each of `values`, uint64 of shape (n_rows,), with its XXH3-64 hash."""
    for row in range(len(values)):
        state = _rotate_left(values[row], 32) ^ _XXH3_SECRET
        state ^= _rotate_left(state, 49) ^ _rotate_left(state, 24)
        state *= _XXH3_MULTIPLIER
        state ^= (state >> np.uint64(35)) + np.uint64(8)
        state *= _XXH3_MULTIPLIER
        values[row] = state ^ (state >> np.uint64(28))


@inline
def _rotate_left(value: np.uint64, n_bits: int) -> np.uint64:
    return (value << np.uint64(n_bits)) | (value >> np.uint64(64 - n_bits))


def compute_position_weights(row_positions: np.ndarray) -> np.ndarray:
    """Return `_BASE ** row_positions` modulo 2 ** 64: each row's multiplier in a column digest.

    Each of `row_positions` must be less than 2 ** 32.
    """
    position_weights = np.empty(len(row_positions), np.uint64)
    _look_up_powers(
        row_positions, _get_power_table(0), _get_power_table(_POWER_TABLE_BITS), position_weights
    )
    return position_weights


def shift_digests(digests: np.ndarray, n_rows: int) -> np.ndarray:
    """Return `digests` as if `n_rows` were added to the position of every row."""
    return digests * np.uint64(pow(_BASE, n_rows, 1 << 64))


def digest_columns(values: np.ndarray, position_weights: np.ndarray) -> np.ndarray:
    """Digest the bit patterns of each column in `values`, of shape (n_columns, n_rows)."""
    digests = np.empty(len(values), np.uint64)
    _digest_columns(
        np.ascontiguousarray(values).view(f"u{values.itemsize}"), position_weights, digests
    )
    return digests


def digest_dictionary_columns(
    codes: np.ndarray,
    nulls: np.ndarray,
    string_hashes: np.ndarray,
    dictionary_starts: np.ndarray,
    position_weights: np.ndarray,
) -> np.ndarray:
    """Digest dictionary-encoded columns, using each row's string hash as its value (0 for null)."""
    digests = np.empty(len(codes), np.uint64)
    _digest_dictionary_columns(
        codes, nulls, string_hashes, dictionary_starts, position_weights, digests
    )
    return digests


def digest_nulls(nulls: np.ndarray, position_weights: np.ndarray) -> np.ndarray:
    """Return the term to add to each column's digest to distinguish its nulls from zeros."""
    return np.einsum("lr,r->l", nulls.view(np.uint8), position_weights) * _NULL_MULTIPLIER


def compute_string_hashes(text: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return a uint64 hash of each string, given the UTF-8 bytes and the int64 offsets.

    These are the `string_hashes` of `digest_dictionary_columns`. They are not XXH3 hashes.
    """
    hashes = np.empty(len(offsets) - 1, np.uint64)
    _fill_string_hashes(text, offsets, hashes)
    return hashes


@functools.cache
def _get_power_table(shift: int) -> np.ndarray:
    """Return `_BASE ** (index << shift)` modulo 2 ** 64 for every 16-bit index."""
    factors = np.full(1 << _POWER_TABLE_BITS, pow(_BASE, 1 << shift, 1 << 64), np.uint64)
    factors[0] = 1
    return factors.cumprod()


@kernel
def _look_up_powers(
    exponents: np.ndarray, low_powers: np.ndarray, high_powers: np.ndarray, powers: np.ndarray
) -> None:
    """Set `powers` (n_rows,) to `_BASE ** exponents`.

    `low_powers` and `high_powers` (65536,) are indexed by the low and high 16 bits of an exponent.
    """
    for index in range(len(exponents)):
        exponent = exponents[index]
        powers[index] = (
            low_powers[np.uint16(exponent)] * high_powers[np.uint16(exponent >> _POWER_TABLE_BITS)]
        )


@kernel
def _digest_columns(values: np.ndarray, position_weights: np.ndarray, digests: np.ndarray) -> None:
    """Fill `digests` (n_columns,) from `values` (n_columns, n_rows).

    `position_weights` has shape (n_rows,).
    """
    for column in range(len(values)):
        column_values = values[column]
        digest = np.uint64(0)
        for row in range(len(column_values)):
            digest += _mix_bits(np.uint64(column_values[row])) * position_weights[row]
        digests[column] = digest


@kernel
def _digest_dictionary_columns(
    codes: np.ndarray,
    nulls: np.ndarray,
    string_hashes: np.ndarray,
    dictionary_starts: np.ndarray,
    position_weights: np.ndarray,
    digests: np.ndarray,
) -> None:
    """Fill `digests` (n_columns,) from `codes` and `nulls` (n_columns, n_rows).

    `string_hashes[dictionary_starts[column] + code]` is the hash of the string with that code.
    `position_weights` has shape (n_rows,).
    """
    for column in range(len(codes)):
        digest = np.uint64(0)
        for row in range(codes.shape[1]):
            index = np.uint64(dictionary_starts[column] + codes[column, row])
            digest += (
                _mix_bits(np.uint64(0) if nulls[column, row] else string_hashes[index])
                * position_weights[row]
            )
        digests[column] = digest


@kernel
def _fill_string_hashes(text: np.ndarray, offsets: np.ndarray, hashes: np.ndarray) -> None:
    """Fill `hashes` (n_strings,) from `text` (n_bytes,) and `offsets` (n_strings + 1,)."""
    for index in range(len(hashes)):
        state = _MIX_INCREMENT
        for position in range(offsets[index], offsets[index + 1]):
            state = _mix_bits(state ^ np.uint64(text[position]))
        hashes[index] = state


@inline
def _mix_bits(value: np.uint64) -> np.uint64:
    value += _MIX_INCREMENT
    value = (value ^ (value >> np.uint64(32))) * _MIX_MULTIPLIER
    return value ^ (value >> np.uint64(29))
