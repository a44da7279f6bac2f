"""Counter-based random numbers: salted hashes of (seed, tree, row id or node path)."""

import numpy as np
import xxhash

from dtrees_storage.jit import inline, kernel


def derive_salt(purpose: str, *components: int | str) -> int:
    """Return a 64-bit hash of `purpose` and `components`, typically the seed and the round.

    Fitted models depend on the `purpose` strings, so those strings must not be changed.
    """
    return xxhash.xxh3_64_intdigest(" ".join(map(str, (purpose, *components))).encode())


def derive_row_salt(purpose: str, *components: int) -> np.uint32:
    """Return a 32-bit salt for `generate_random_bits`."""
    return np.uint32(derive_salt(purpose, *components) >> 32)


@inline
def mix_bits(bits: np.uint64) -> np.uint64:
    """Apply the SplitMix64 finalizer, a bijective hash of 64 bits."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline
def generate_random_bits(key: np.uint32, salt: np.uint32) -> np.uint32:
    """Return 32 uniformly distributed bits for a row `key` and a `salt`.

    The hash uses 32-bit multiplications, because those vectorize on every CPU.
    """
    bits = np.uint32((key ^ salt) * np.uint32(0x21F0AAAD))
    bits = np.uint32((bits ^ (bits >> np.uint32(15))) * np.uint32(0x735A2D97))
    return np.uint32(bits ^ (bits >> np.uint32(15)))


def hash_array(values: np.ndarray, salt: int) -> np.ndarray:
    """Return the salted 64-bit hash of each element of a uint64 array."""
    hashes = np.ascontiguousarray(values ^ np.uint64(salt))
    _mix_bits_in_place(hashes.reshape(-1))
    return hashes


def compute_row_keys(row_ids: np.ndarray) -> np.ndarray:
    """Hash row ids to the uint32 keys from which all random numbers of a row are derived."""
    return hash_array(row_ids, derive_salt("row")).astype(np.uint32)


@kernel
def _mix_bits_in_place(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = mix_bits(values[index])
