"""One epoch of parallel SGD for biased matrix factorisation.

z = offset + b_u + b_i + x_u·y_i, where x = αP + U and y = αQ + V. The L2 penalty is on U and V.

Ratings are partitioned by user, and each partition updates its own copy of the items. Summing the
copies' changes overshoots, and averaging them converges too slowly. After n ratings, a parameter
has made the fraction 1 − e^(−cn) of its progress to the optimum, where c is the learning rate times
the curvature. So item i's summed change is scaled by serial progress over total parallel progress:

    (1 − e^(−c n_i)) / Σ_p (1 − e^(−c n_ip))
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from spark_cf.engine.blocks import LOSS, CsrBlock, PartitionedBlocks
from spark_cf.engine.columns import Columns
from spark_cf.engine.iteration import Aggregator
from spark_cf.engine.keyed_table import EntityTables, EntityType
from spark_cf.kernels.hashing import salt_keys
from spark_cf.kernels.sgd import SGDState, run_sgd_epoch
from spark_cf.model.explicit_factors import ExplicitFactors

DEFAULT_LEARNING_RATE = 0.03
MAX_UPDATES = "limit"  # the optional column of how many ratings may train a row in one epoch

_PROGRESS = "covered"  # the column of 1 − e^(−cn), for the factors and for the bias
_MAX_LEARNING_RATE_BOOST = 5
_UNLIMITED_UPDATES = 2**62
_MAX_MOMENT_SAMPLE_ROWS = 4096  # per partition


@dataclass(frozen=True)
class EpochOptions:
    """The hyperparameters of one epoch."""

    component: ExplicitFactors
    learning_rate: float
    shuffle_salt: tuple[int, ...]
    # A row with fewer ratings gets a higher learning rate, or it would converge after the others.
    boost_threshold: float = 0

    def compute_row_rates(
        self, entity: EntityType, rows: Columns
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's learning rate, and its per-rating L2 penalties on factors and bias."""
        component = self.component
        rating_counts = np.maximum(rows["rated"], 1)
        factor_l2 = component.l2_per_rating + component.l2_per_row / rating_counts
        bias_l2 = component.bias_l2[entity] / rating_counts
        boosts = self.boost_threshold / (rating_counts + component.bias_l2[entity])
        learning_rates = self.learning_rate * np.clip(boosts, 1, _MAX_LEARNING_RATE_BOOST)
        # With a higher rate, the penalty would step past the prior mean and oscillate.
        max_learning_rates = 1 / np.maximum(factor_l2, bias_l2)
        return np.minimum(learning_rates, max_learning_rates), factor_l2, bias_l2


def run_parallel_epoch(
    blocks: PartitionedBlocks,
    tables: EntityTables,
    prior_tables: EntityTables,
    options: EpochOptions,
) -> tuple[EntityTables, float]:
    """Run one epoch, and return the new tables and the sum of squared errors.

    Args:
        blocks: The standardised ratings, by user.
        tables: The current factors and biases.
        prior_tables: Each row's `rated` count, its implicit factors if the component has a
            `prior_scale`, and optionally MAX_UPDATES.
        options: The epoch's hyperparameters.
    """
    second_moment, total_weight = tables.users.aggregate(_SECOND_MOMENT, prior_tables.users)
    curvature = np.linalg.eigvalsh(np.nan_to_num(second_moment) / max(total_weight, 1))[-1]

    def compute_progress(update_counts: np.ndarray, items: Columns) -> np.ndarray:
        learning_rates, factor_l2, bias_l2 = options.compute_row_rates("item", items)
        decay_rates = learning_rates[:, None] * np.c_[factor_l2 + curvature, bias_l2 + 1]
        return -np.expm1(-decay_rates * update_counts[:, None]).astype(np.float32)

    def train_block(block: CsrBlock, users: Columns, items: Columns) -> tuple[Columns, Columns]:
        item_counts = block.count_column_entries()
        user_state = _create_state(options, "user", users, block.count_row_entries())
        item_state = _create_state(options, "item", items, item_counts)
        user_order = np.argsort(salt_keys(block.row_keys, *options.shuffle_salt))
        targets = block.values - options.component.offset
        (user_factors, user_biases), (item_factors, item_biases), loss = run_sgd_epoch(
            block.indptr, block.column_indices, targets, user_state, item_state, user_order
        )
        user_count = len(user_factors)
        new_users = {
            "factors": user_factors,
            "bias": user_biases,
            "loss": np.full(user_count, loss / max(1, user_count)),
        }
        update_counts = np.minimum(item_counts, item_state.max_updates)
        item_changes = {
            "factors": item_factors - items["factors"],
            "bias": item_biases - items["bias"],
            _PROGRESS: compute_progress(update_counts, items),
            "count": update_counts,
        }
        return new_users, item_changes

    def apply_item_changes(items: Columns, changes: Columns) -> Columns:
        scales = compute_progress(changes["count"], items) / np.maximum(changes[_PROGRESS], 1e-20)
        return {
            "factors": items["factors"] + scales[:, :1] * changes["factors"],
            "bias": items["bias"] + scales[:, 1] * changes["bias"],
        }

    users, items = blocks.solve_and_sum(
        train_block,
        (tables.users, prior_tables.users),
        (tables.items, prior_tables.items),
        apply_item_changes,
        aggregators=(_SECOND_MOMENT, LOSS),
    )
    items = items.compute()
    (squared_error_sum,) = users.aggregate(LOSS)
    return EntityTables(users, items), squared_error_sum


def _sum_second_moment(users: Columns, prior_rows: Columns) -> tuple:
    """Return Σ n_u x_u x_uᵀ and Σ n_u over a sample of `users`, where n_u counts ratings."""
    stride = 1 + len(users["factors"]) // _MAX_MOMENT_SAMPLE_ROWS
    factors = users["factors"][::stride]
    weights = prior_rows["rated"][::stride].astype(np.float32)
    return ((factors.T * weights) @ factors).astype(float), weights.sum(dtype=float)


_SECOND_MOMENT = Aggregator("second_moment", _sum_second_moment)


def _create_state(
    options: EpochOptions, entity: EntityType, rows: Columns, block_counts: np.ndarray
) -> SGDState:
    """Return the kernel's state for `rows`, which have `block_counts` ratings in this block."""
    if MAX_UPDATES in rows:  # divided among the partitions in proportion to their ratings
        max_updates = np.ceil(rows[MAX_UPDATES] * block_counts / np.maximum(rows["rated"], 1))
        max_updates = max_updates.astype(np.int64)
    else:
        max_updates = np.full(len(block_counts), _UNLIMITED_UPDATES)
    prior_means = options.component.compute_prior_means(rows, entity, rows["factors"].shape[1])
    learning_rates, factor_l2, bias_l2 = options.compute_row_rates(entity, rows)
    return SGDState(
        rows["factors"], rows["bias"], prior_means, learning_rates, factor_l2, bias_l2, max_updates
    )
