"""Checks of an update: of its batch before it is applied, and of the resulting model."""

from __future__ import annotations

import numpy as np

from spark_cf.engine.columns import (
    Columns,
    concat_rows,
    filter_rows,
    lookup_rows,
    search_keys,
    select_columns,
    sum_by_key,
)
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.ids import merge_ids
from spark_cf.engine.partitioned import Partitioned
from spark_cf.events.holdout import Holdout
from spark_cf.kernels.top_k import score_pairs, select_top_k
from spark_cf.model.state import Model
from spark_cf.ranking.metrics import (
    compute_rmse,
    compute_standard_error,
    sum_squared_errors_by_user,
)
from spark_cf.validation.range_checks import check_batch_ranges
from spark_cf.validation.result import PASSED, CheckResult, FailureCode
from spark_cf.validation.scale_checks import check_batch_scale
from spark_cf.validation.thresholds import THRESHOLDS

# For each item of a batch: its distinct users that the model has not seen, and those that it has.
_NEW_USER_COUNT = "new"
_KNOWN_USER_COUNT = "known"

_MAX_SAMPLED_USERS = 400
_MAX_SAMPLED_INTERACTIONS = 60_000
_MAX_CHANGED_ITEMS = 1_000  # for each partition; these are the likeliest to have entered the lists


def validate_batch(model: Model, events: Partitioned[CooMatrix]) -> None:
    """Raise HeldError unless the batch `events` passes the range, scale and shilling checks."""
    statistics = model.get_event_log().statistics
    check_batch_ranges(events, statistics, model.settings, model.predicts_ratings).raise_if_failed()
    check_batch_scale(model, events).raise_if_failed()
    check_shilling_attack(model, events).raise_if_failed()


def validate_updated_model(
    previous_model: Model, updated_model: Model, changes: Partitioned[CooMatrix]
) -> None:
    """Raise HeldError unless `updated_model` passes `check_training_loss`."""
    check_training_loss(previous_model, updated_model, changes).raise_if_failed()


def check_shilling_attack(model: Model, events: Partitioned[CooMatrix]) -> CheckResult:
    """Fail if many new accounts target an item that known users rarely interact with.

    An item's expected number of new accounts follows from its fraction of the stored interactions,
    or of known users' interactions in `events`, whichever is larger.
    """
    users, items = model.tables
    item_counts = items.partitioner.shuffle_to_table(
        events.map(_count_item_users, users.select().partitions), _merge_item_counts
    )
    new_total, known_total = item_counts.sum(
        lambda counts: (counts[_NEW_USER_COUNT].sum(), counts[_KNOWN_USER_COUNT].sum())
    )
    min_accounts = max(
        THRESHOLDS.min_attack_accounts, THRESHOLDS.min_attack_user_fraction * model.size.users
    )
    if new_total < min_accounts:
        return PASSED
    stored_total = model.size.ratings

    def select_targets(counts: Columns, stored_items: Columns) -> Columns:
        new_counts = counts[_NEW_USER_COUNT]
        known_counts = counts[_KNOWN_USER_COUNT]
        stored_counts = _lookup_interaction_counts(stored_items, counts["key"])
        expected_counts = new_total * np.maximum(
            (stored_counts + 1) / stored_total,
            known_counts / (known_total + THRESHOLDS.known_count_smoothing),
        )
        limits = np.maximum(min_accounts, THRESHOLDS.min_attack_excess_ratio * expected_counts)
        is_majority = new_counts > stored_counts + known_counts
        return filter_rows(counts, (new_counts >= limits) & is_majority)

    targets = concat_rows(item_counts.partitions.map(select_targets, items.partitions).collect())
    target_count = len(targets["key"])
    if target_count == 0:
        return PASSED
    top_index = int(targets[_NEW_USER_COUNT].argmax())
    account_count = targets[_NEW_USER_COUNT][top_index]
    # Publicity for one item has the same pattern, and it changes lists only if it ranks high.
    (popularity_rank,) = items.sum(lambda rows: ((rows["count"] > account_count).sum(),))
    if target_count == 1 and popularity_rank >= THRESHOLDS.max_attack_popularity_rank:
        return PASSED
    return CheckResult(
        FailureCode.SHILLING_ATTACK,
        f"The batch looks like a flood of new accounts: {account_count:,} of them interacted with "
        f"item {targets['id'][top_index].as_py()!r:.40}, against "
        f"{targets[_KNOWN_USER_COUNT][top_index]:,} known users. Targeted items: {target_count:,}.",
    )


def _count_item_users(events: CooMatrix, stored_users: Columns) -> Columns:
    pairs = events.filter(events.is_first_in_cell())
    _, is_known_user = search_keys(stored_users["key"], pairs.row_labels["key"])
    is_known = is_known_user.take(pairs.row_indices)
    item_count = len(pairs.column_labels["key"])
    return select_columns(pairs.column_labels, ["id"]) | {
        _NEW_USER_COUNT: np.bincount(pairs.column_indices[~is_known], minlength=item_count),
        _KNOWN_USER_COUNT: np.bincount(pairs.column_indices[is_known], minlength=item_count),
    }


def _merge_item_counts(chunks: list[Columns]) -> Columns:
    labels, _ = merge_ids(chunks)
    counts = [select_columns(chunk, [_NEW_USER_COUNT, _KNOWN_USER_COUNT]) for chunk in chunks]
    return labels | sum_by_key(counts)


def _lookup_interaction_counts(stored_rows: Columns, keys: np.ndarray) -> np.ndarray:
    return lookup_rows([select_columns(stored_rows, ["count"])], keys)["count"]


def check_training_loss(
    previous_model: Model, updated_model: Model, changes: Partitioned[CooMatrix]
) -> CheckResult:
    """Fail if `updated_model` fits a sample of mature users' interactions significantly worse.

    `changes` are the interactions that the update changed.
    """
    interactions = _sample_mature_users(previous_model, updated_model)
    user_count = len(interactions.row_labels["key"])
    if user_count < THRESHOLDS.min_evaluated_users:
        return PASSED
    changed_keys = changes.map(_find_most_changed_items).collect()
    item_keys = np.unique(np.concatenate([interactions.column_labels["key"], *changed_keys]))
    previous_losses = _compute_user_losses(previous_model, interactions, item_keys)
    updated_losses = _compute_user_losses(updated_model, interactions, item_keys)

    tolerance = _compute_loss_tolerance(previous_model, updated_model)
    for output_name, losses in updated_losses.items():
        increases = losses - previous_losses[output_name]
        previous_loss = abs(previous_losses[output_name].mean())
        sampling_margin = THRESHOLDS.update_standard_errors * compute_standard_error(increases)
        if increases.mean() > tolerance * previous_loss + sampling_margin:
            return CheckResult(
                FailureCode.METRIC_REGRESSION,
                f"The update makes the {output_name} of {user_count} sampled users worse by "
                f"{increases.mean() / previous_loss:.0%}, measured on their training data.",
            )
    return PASSED


def _sample_mature_users(previous_model: Model, updated_model: Model) -> CooMatrix:
    """Collect the current interactions of a sample of the users who were mature before."""
    min_interactions = THRESHOLDS.min_mature_user_interactions
    size = previous_model.size
    user_fraction = min(_MAX_SAMPLED_USERS / size.users, _MAX_SAMPLED_INTERACTIONS / size.ratings)
    sampler = Holdout(
        user_fraction, previous_model.settings.seed, min_interactions=min_interactions
    )

    def sample_partition(interactions: CooMatrix, previous_users: Columns) -> CooMatrix:
        ratings = interactions.drop_ids(rating=interactions.values["rating"])
        sample = ratings.take(sampler.sample_indices(interactions)).drop_empty_labels()
        previous_counts = _lookup_interaction_counts(previous_users, sample.row_labels["key"])
        is_mature = previous_counts >= min_interactions
        return sample.filter(is_mature.take(sample.row_indices)).drop_empty_labels()

    samples = updated_model.get_event_log().interactions.map(
        sample_partition, previous_model.tables.users.partitions
    )
    return CooMatrix.concat(samples.collect())


def _find_most_changed_items(changes: CooMatrix) -> np.ndarray:
    item_keys = changes.column_labels["key"]
    change_counts = np.bincount(changes.column_indices, minlength=len(item_keys))
    return item_keys[np.argsort(-change_counts, kind="stable")[:_MAX_CHANGED_ITEMS]]


def _compute_loss_tolerance(previous_model: Model, updated_model: Model) -> float:
    """Return the allowed relative increase in training loss.

    More data leaves less capacity for the old data, and a refit selects its regularization again.
    """
    growth = max(0, updated_model.size.ratings / previous_model.size.ratings - 1)
    tolerance = THRESHOLDS.update_tolerance + THRESHOLDS.update_growth_tolerance * growth
    if updated_model.staleness.change_count == 0:
        tolerance += THRESHOLDS.update_refit_tolerance
    return tolerance


def _compute_user_losses(
    model: Model, interactions: CooMatrix, item_keys: np.ndarray
) -> dict[str, np.ndarray]:
    """Return each user's loss on `interactions`, for each output that `model` has.

    The loss of `lists` is the negated precision of the top items among `item_keys`, and that of
    `predicted ratings` is the RMSE.
    """
    parameters = model.parameters
    user_count = len(interactions.row_labels["key"])
    users = model.tables.users.lookup_rows(interactions.row_labels["key"])
    items = model.tables.items.lookup_rows(item_keys)
    user_indices = interactions.row_indices
    item_indices = np.searchsorted(item_keys, interactions.column_labels["key"]).take(
        interactions.column_indices
    )
    losses = {}
    if parameters.ranking.mode != "rating":
        user_vectors = parameters.ranking.get_scoring_vectors(users, "user")
        item_vectors = parameters.ranking.get_scoring_vectors(items, "item")
        # No item is excluded, because the training items are the relevant ones here.
        empty_indptr = np.zeros(user_count + 1, np.int64)
        top_indices, _ = select_top_k(
            user_vectors, item_vectors, THRESHOLDS.list_length, empty_indptr, item_indices[:0]
        )
        recommended_cells = np.arange(user_count)[:, None] * len(item_keys) + top_indices
        training_cells = user_indices.astype(np.int64) * len(item_keys) + item_indices
        losses["lists"] = -np.isin(recommended_cells, training_cells).mean(1)
    if parameters.explicit_factors:
        user_vectors = parameters.get_prediction_vectors(users, "user")
        item_vectors = parameters.get_prediction_vectors(items, "item")
        scores = score_pairs(user_vectors, user_indices, item_vectors, item_indices)
        errors = parameters.scale.to_ratings(scores) - interactions.values["rating"]
        error_sums, error_counts = sum_squared_errors_by_user(user_indices, errors, user_count)
        losses["predicted ratings"] = compute_rmse(error_sums, np.maximum(error_counts, 1))
    return losses
