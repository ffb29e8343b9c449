"""The numba options that all kernels share, and conversions to the array layout they expect."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

LANES = 8  # Floats in a SIMD vector. Rows are padded to a multiple of this.
CACHE_LINE_FLOATS = 16
COPY_BATCH_ROWS = 2048  # Rows that NumPy should copy at a time, to stay in the CPU cache.
EMPTY_FLOATS = np.empty(0, np.float32)  # Replaces None, which would compile a kernel again.

_FLOAT_BYTES = 4
_CACHE_LINE_BYTES = CACHE_LINE_FLOATS * _FLOAT_BYTES

# Kernels are serial, because Spark or the driver's threads provide the parallelism. They never
# allocate, so reference counting is disabled. The fast-math flags preserve infinities and NaNs.
_NUMBA_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": {"contract", "reassoc", "arcp", "nsz"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
    "_nrt": False,
}


def jit_kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. Cache it on disk if any cache directory is writable."""
    try:
        return numba.njit(cache=True, **_NUMBA_OPTIONS)(function)
    except RuntimeError:
        return numba.njit(**_NUMBA_OPTIONS)(function)


def jit_inline(function: Callable[..., Any]) -> Any:
    """Compile a function that is inlined into kernels. Python cannot call it."""
    inline_options: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True}
    return numba.njit(**_NUMBA_OPTIONS, **inline_options)(function)


def as_writable(values: Any, dtype: type) -> np.ndarray:
    """Return `values` as a writable C-contiguous array of `dtype`, copying only if necessary.

    numba would compile a kernel again for any other array type. `np.require` does the same
    conversion, but its overhead would be a tenth of a served request.
    """
    array: np.ndarray = np.asarray(values, dtype, "C")
    return array if array.flags.writeable else array.copy()


def as_float32(values: Any) -> np.ndarray:
    """Convert `values` to the float array type of kernels."""
    return as_writable(values, np.float32)


def as_indices(values: Any) -> np.ndarray:
    """Convert `values` to uint32, so that compiled code omits the check for negative indices."""
    return as_writable(values, np.uint32)


def as_indptr(values: Any) -> np.ndarray:
    """Convert CSR row offsets to the type that kernels expect."""
    return as_writable(values, np.int64)


def get_padded_width(width: int) -> int:
    """Round `width` up to a positive multiple of `LANES`."""
    return max(1, (width + LANES - 1) // LANES) * LANES


def pad_columns(*matrices: Any) -> np.ndarray:
    """Stack `matrices` horizontally as float32, zero-padded to `get_padded_width`.

    The result is a new array that is aligned to a cache line.
    """
    row_count = len(matrices[0])
    width = get_padded_width(sum(matrix.shape[1] for matrix in matrices))
    buffer = np.empty(row_count * width + CACHE_LINE_FLOATS, np.float32)
    aligned_offset = -buffer.ctypes.data % _CACHE_LINE_BYTES // _FLOAT_BYTES
    padded = buffer[aligned_offset : aligned_offset + row_count * width].reshape(row_count, width)
    column_offset = 0
    for matrix in matrices:
        padded[:, column_offset : column_offset + matrix.shape[1]] = matrix
        column_offset += matrix.shape[1]
    padded[:, column_offset:] = 0
    return padded
