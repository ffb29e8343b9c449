"""Random initial factors. They depend on the seed and the row's key, never on the partitioning."""

import numpy as np

from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityTables, EntityType
from spark_cf.kernels.hashing import draw_normal
from spark_cf.model.implicit_factors import IMPLICIT_FACTORS, ImplicitFactors

INITIAL_STD = 0.1
_PERTURBATION_SCALE = 0.1  # relative to random initial factors

# Each use of random numbers has its own salt, so that the draws are independent.
_IMPLICIT_SALT = 3
_EXPLICIT_SALT = 4


def initialise_implicit_factors(
    component: ImplicitFactors, count_tables: EntityTables, rank: int, seed: int
) -> EntityTables:
    """Return random item factors and zero user factors, with their missing-cell weights."""

    def initialise_rows(entity: EntityType, rows: Columns) -> Columns:
        factors = np.zeros((len(rows["key"]), rank), np.float32)
        if entity == "item":
            factors += INITIAL_STD * draw_normal(rows["key"], rank, seed, _IMPLICIT_SALT)
        return component.with_missing_weights(entity, rows | {IMPLICIT_FACTORS: factors})

    return count_tables.map(initialise_rows)


def draw_explicit_noise(entity: EntityType, keys: np.ndarray, rank: int, seed: int) -> np.ndarray:
    """Return `rank` standard normal values for each of `keys`."""
    return draw_normal(keys, rank, seed, _EXPLICIT_SALT, entity == "item")


def initialise_explicit_factors(bias_tables: EntityTables, rank: int, seed: int) -> EntityTables:
    """Return random factors, with the biases of `bias_tables`."""

    def initialise_rows(entity: EntityType, rows: Columns) -> Columns:
        factors = INITIAL_STD * draw_explicit_noise(entity, rows["key"], rank, seed)
        return {"factors": factors, "bias": rows["bias"]}

    return bias_tables.map(initialise_rows)


def perturb_explicit_factors(tables: EntityTables, rank: int, seed: int) -> EntityTables:
    """Add small noise to the factors, because ALS cannot move a dimension that is exactly zero."""
    # Rounding decides the sign of a singular vector. Normalising it by the vector's skew keeps the
    # sum with the noise reproducible.
    (skews,) = tables.items.sum(lambda rows: ((rows["factors"] ** 3).sum(0, float),))
    signs = np.where(skews < 0, -1, 1).astype(np.float32)

    def perturb_rows(entity: EntityType, rows: Columns) -> Columns:
        random_factors = INITIAL_STD * draw_explicit_noise(entity, rows["key"], rank, seed)
        factors = signs * rows["factors"] + _PERTURBATION_SCALE * random_factors
        return {"factors": factors, "bias": rows["bias"]}

    return tables.map(perturb_rows)
