"""Hashing, key search, counting sort, and random numbers derived from keys.

A random number depends only on its key and salts, so results are independent of partitioning.
"""

from typing import Any

import numpy as np
from numpy import uint64

from spark_cf.kernels.jit import as_indices, as_writable, jit_inline, jit_kernel

_GOLDEN_GAMMA = uint64(0x9E3779B97F4A7C15)  # The increment of SplitMix64.
_MAX_INTERPOLATION_STEPS = 12
_DRAW_BATCH_ROWS = 1024  # Keeps temporary arrays in the CPU cache.


def splitmix64(state: Any) -> Any:
    """Apply one step of SplitMix64, a pseudorandom bijection on uint64."""
    state = state + _GOLDEN_GAMMA
    state = (state ^ (state >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> uint64(27))) * uint64(0x94D049BB133111EB)
    return state ^ (state >> uint64(31))


_inline_splitmix64 = jit_inline(splitmix64)


def hash_strings(offsets: np.ndarray, string_bytes: np.ndarray) -> np.ndarray:
    """Return a 64-bit key for each string `string_bytes[offsets[i]:offsets[i + 1]]`."""
    keys = np.empty(len(offsets) - 1, uint64)
    _hash_strings(np.array(offsets, np.int64), np.array(string_bytes, np.uint8), keys)
    return keys


@jit_kernel
def _hash_strings(offsets: Any, string_bytes: Any, keys: Any) -> None:
    for row in range(len(keys)):
        key = _inline_splitmix64(uint64(offsets[row + 1] - offsets[row]))
        for offset in range(offsets[row], offsets[row + 1]):
            key = _inline_splitmix64(key ^ uint64(string_bytes[offset]))
        keys[row] = key


def add_row_hashes(hashes: np.ndarray, values: np.ndarray, salt: int) -> None:
    """Add to each of `hashes`, in place, a weighted sum of the 32-bit words in its row of `values`.

    The weights are derived from `salt`. A row of zeros adds nothing.
    """
    if values.itemsize < 4:
        values = values.astype(np.int32)
    if values.size:
        words = np.require(values, None, ["C", "W"]).reshape(len(hashes), -1).view(np.uint32)
        weights = salt_keys(np.arange(words.shape[1], dtype=uint64), salt) | uint64(1)
        _add_weighted_words(hashes, words, weights)


@jit_kernel
def _add_weighted_words(hashes: Any, words: Any, weights: Any) -> None:
    for row in range(len(hashes)):
        weighted_sum = uint64(0)
        for column in range(len(weights)):
            weighted_sum += uint64(words[row, column]) * weights[column]
        hashes[row] += weighted_sum


def sum_hashes(hashes: np.ndarray) -> int:
    """Hash the multiset `hashes`. The hash of a union is the sum of its operands', modulo 2⁶⁴."""
    return int(_sum_mixed_hashes(hashes))


@jit_kernel
def _sum_mixed_hashes(hashes: Any) -> Any:
    checksum = uint64(0)
    for row_hash in hashes:
        checksum += _inline_splitmix64(row_hash)
    return checksum


def salt_keys(keys: np.ndarray, *salts: int) -> np.ndarray:
    """Rehash `keys`. Each sequence of `salts` gives an independent hash function."""
    combined_salt = np.zeros(1, uint64)
    for salt in salts:
        combined_salt = splitmix64(combined_salt ^ uint64(salt % 2**64))
    return splitmix64(keys ^ combined_salt)


def draw_uniform(keys: np.ndarray, *salts: int) -> np.ndarray:
    """Return one uniform sample from [0, 1) for each key."""
    # The top 53 bits fill the significand of a float64.
    return (salt_keys(keys, *salts) >> uint64(11)) * 2.0**-53


def draw_normal(keys: np.ndarray, width: int, *salts: int) -> np.ndarray:
    """Return `width` standard normal samples for each key, by the Box-Muller transform."""
    pair_count = (width + 1) // 2
    samples = np.empty((len(keys), 2 * pair_count), np.float32)
    seeds = salt_keys(keys, *salts)
    increments = np.arange(pair_count, dtype=uint64) * _GOLDEN_GAMMA
    for start in range(0, len(keys), _DRAW_BATCH_ROWS):
        row_slice = slice(start, start + _DRAW_BATCH_ROWS)
        random_words = splitmix64(seeds[row_slice, None] + increments).view(np.uint32)
        # The top 23 bits, centred in their interval, give a float32 strictly between 0 and 1.
        uniforms = ((random_words >> 9).astype(np.float32) + 0.5) * np.float32(2.0**-23)
        radius = np.sqrt(-2 * np.log(uniforms[:, ::2]))
        angle = uniforms[:, 1::2] * (2 * np.pi)
        samples[row_slice, :pair_count] = radius * np.cos(angle)
        samples[row_slice, pair_count:] = radius * np.sin(angle)
    return samples[:, :width]


def find_key_indices(keys: np.ndarray, requested_keys: np.ndarray) -> np.ndarray:
    """Return each requested key's index in the sorted `keys`, or len(keys) if it is absent."""
    indices = np.empty(len(requested_keys), np.int64)
    _search_by_interpolation(
        as_writable(keys, uint64), as_writable(requested_keys, uint64), indices
    )
    return indices


@jit_kernel
def _search_by_interpolation(keys: Any, requested_keys: Any, indices: Any) -> None:
    """Search by interpolation, which is fast for uniform keys, and fall back to bisection."""
    key_density = len(keys) / 2.0**64
    for row, key in enumerate(requested_keys):
        low = 0
        high = len(keys)
        probe = int(key * key_density)
        remaining_steps = _MAX_INTERPOLATION_STEPS
        indices[row] = len(keys)
        while low < high:
            probe = min(max(probe, low), high - 1) if remaining_steps > 0 else (low + high) // 2
            if keys[probe] == key:
                indices[row] = probe
                break
            if keys[probe] < key:
                low = probe + 1
            else:
                high = probe
            probe += int((float(key) - float(keys[probe])) * key_density)
            remaining_steps -= 1


def compute_group_offsets(group_indices: np.ndarray, group_count: int) -> np.ndarray:
    """Return the offset of each group in the sorted `group_indices`, followed by their length."""
    counts = np.zeros(group_count + 1, np.int64)
    _count_group_sizes(as_indices(group_indices), counts)
    return np.cumsum(counts)


@jit_kernel
def _count_group_sizes(group_indices: Any, counts: Any) -> None:
    for group in group_indices:
        counts[group + 1] += 1


def argsort_groups(group_indices: np.ndarray, group_count: int) -> np.ndarray:
    """Return the stable argsort of integers below `group_count`, by counting sort."""
    group_indices = as_indices(group_indices)
    order = np.empty(len(group_indices), np.intp)
    _fill_sort_order(group_indices, compute_group_offsets(group_indices, group_count), order)
    return order


@jit_kernel
def _fill_sort_order(group_indices: Any, next_offsets: Any, order: Any) -> None:
    for index in range(len(group_indices)):
        order[next_offsets[group_indices[index]]] = index
        next_offsets[group_indices[index]] += 1
