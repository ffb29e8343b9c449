"""Checksums that depend only on values, and not on row order, partitioning or file encoding.

Each hash is salted with its column's name. Checksums and batch fingerprints are stored, so renaming
a column would invalidate existing stores.
"""

import zlib
from collections.abc import Iterable

import numpy as np

from spark_cf.engine.columns import Columns
from spark_cf.engine.coo_matrix import COLUMN_DEFAULTS, CooMatrix
from spark_cf.kernels.hashing import add_row_hashes, sum_hashes

# The label column of missing-data weights. Labels that have it are part of a matrix's checksum.
_MISSING_WEIGHTS = "missing"


def hash_entries(matrix: CooMatrix, names: Iterable[str]) -> np.ndarray:
    """Hash each entry's row key, column key and values in the columns `names`.

    A value that equals its default in `COLUMN_DEFAULTS` hashes as if the column were absent.
    """
    hashes = matrix.compute_cell_keys()
    defaults_hash = np.zeros(1, np.uint64)
    for name in matrix.values.keys() & set(names):
        values = matrix.values[name]
        salt = _compute_salt(name)
        add_row_hashes(hashes, values, salt)
        add_row_hashes(defaults_hash, np.full(1, COLUMN_DEFAULTS[name], values.dtype), salt)
    hashes -= defaults_hash
    return hashes


def compute_matrix_checksum(matrix: CooMatrix) -> int:
    """Return the checksum of the entries of `matrix`, and of any missing-data weights."""
    checksum = sum_hashes(hash_entries(matrix, matrix.values))
    for labels, indices in (
        (matrix.row_labels, matrix.row_indices),
        (matrix.column_labels, matrix.column_indices),
    ):
        if _MISSING_WEIGHTS in labels:
            checksum += sum_hashes(_hash_rows(labels).take(indices))
    return checksum


def compute_rows_checksum(rows: Columns) -> int:
    """Return the checksum of one partition of a keyed table."""
    return sum_hashes(_hash_rows(rows))


def combine_checksums(checksums: Iterable[int | str]) -> str:
    """Add integer or hexadecimal `checksums` modulo 2⁶⁴, and return 16 hexadecimal digits."""
    total = sum(
        checksum if isinstance(checksum, int) else int(checksum, 16) for checksum in checksums
    )
    return f"{total % 2**64:016x}"


def _hash_rows(rows: Columns) -> np.ndarray:
    hashes = rows["key"].copy()  # The key is already a hash of `id`.
    for name in rows.keys() - {"key", "id"}:
        add_row_hashes(hashes, rows[name], _compute_salt(name))
    return hashes


def _compute_salt(column_name: str) -> int:
    return zlib.crc32(column_name.encode())
