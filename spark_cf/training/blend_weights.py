"""The fit of the blend's weights, on temporal splits of a sample of the users.

The sample is selected by key and processed on the driver, so the weights do not depend on the
placement or on the partitioning.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from spark_cf.engine.columns import select_columns
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import LocalPartitioned, Partitioned
from spark_cf.events.aggregation import aggregate_events
from spark_cf.events.holdout import Holdout
from spark_cf.events.statistics import InteractionStatistics
from spark_cf.kernels.blend import BASE, FACTOR_SCORE, HISTORY_FEATURE_NAMES
from spark_cf.kernels.sequences import SIMILARITY_NAMES
from spark_cf.model.blend import Blend
from spark_cf.model.implicit_factors import MISSING_WEIGHTS
from spark_cf.model.state import Model
from spark_cf.ranking.features.event_times import EventTimeQuantiles
from spark_cf.ranking.features.registry import get_features
from spark_cf.training.softmax_regression import RankingExamples, fit_softmax_regression
from spark_cf.training.temporal_split import LATEST_FRACTION, TemporalSplit, split_events

# Above _MAX_UNSAMPLED_EVENTS, the sample has _SAMPLE_FRACTION of the events, within these bounds.
_MAX_UNSAMPLED_EVENTS = 1_500_000
_SAMPLE_FRACTION = 0.1
_MIN_SAMPLED_EVENTS = 1_000_000
_MAX_SAMPLED_EVENTS = 4_000_000
# An earlier split is added while there are fewer validation users, if the sample is small.
_TARGET_VALIDATION_USERS = 1_000
_MAX_EVENTS_FOR_EXTRA_SPLITS = 500_000
_MIN_USERS_FOR_ABLATION = _TARGET_VALIDATION_USERS // 2
_MIN_SIMILARITY_GAIN = 0.002  # in log-likelihood per label, for similarities to be worth storing
_MIN_REPEAT_FRACTION = 0.01  # of the pairs, above which repeated events are modelled
# The rating's sigmoid multiplies the factor score, whose logarithm is a feature, so their weights
# are proportional.
_RATING_TO_FACTOR_WEIGHT_RATIO = 1.2
_RATING_WEIGHT_DECIMALS = 4


def sample_user_events(model: Model) -> Partitioned[CooMatrix]:
    """Return all events of a deterministic sample of the users."""
    event_log = model.get_event_log()
    event_count = event_log.statistics.event_count
    sample_size = event_count
    if event_count > _MAX_UNSAMPLED_EVENTS:
        sample_size = np.clip(
            _SAMPLE_FRACTION * event_count, _MIN_SAMPLED_EVENTS, _MAX_SAMPLED_EVENTS
        )
    user_sample = Holdout(sample_size / event_count, model.settings.seed)

    def sample_partition(events: CooMatrix) -> CooMatrix:
        events_without_ids = replace(
            events,
            row_labels=select_columns(events.row_labels, [MISSING_WEIGHTS]),
            column_labels=select_columns(events.column_labels, [MISSING_WEIGHTS]),
        )
        sample = events_without_ids.take(user_sample.sample_indices(events)).drop_empty_labels()
        # With the full counts, a user-normalised weight is unchanged when pairs are held out.
        user_count = len(sample.row_labels["key"])
        pair_counts = np.bincount(sample.row_indices, sample.is_first_in_cell(), user_count)
        return replace(sample, row_labels=sample.row_labels | {"count": pair_counts})

    return event_log.events.map(sample_partition)


def fit_blend_weights(
    model: Model, blend: Blend, event_times: EventTimeQuantiles, events: CooMatrix
) -> tuple[Blend, int]:
    """Fit the weights on `events` from `sample_user_events`.

    Returns:
        `blend` with its weights and user statistics, and the number of validation users.
    """
    blend = _add_user_statistics(model, blend, event_times, events)
    prior_means, prior_stds = build_prior(blend, model.get_event_log().statistics)
    is_similarity = _build_feature_mask(blend, SIMILARITY_NAMES)
    is_history_feature = _build_feature_mask(blend, HISTORY_FEATURE_NAMES)

    splits = []
    batches: list[RankingExamples] = []
    for train_events, validation_events in split_events(events, event_times, model.settings.seed):
        split = TemporalSplit(model, blend, train_events, validation_events)
        splits.append(split)
        batches += split.build_examples(prior_means, include_history_items=False)
        has_enough_users = sum(map(len, batches)) >= _TARGET_VALIDATION_USERS
        if has_enough_users or len(events) > _MAX_EVENTS_FOR_EXTRA_SPLITS:
            break
    examples = RankingExamples.concat(batches)

    weights, uses_similarities = _fit_with_ablation(
        examples, prior_means, prior_stds * ~is_history_feature, is_similarity
    )
    if not uses_similarities:
        blend = blend.replace(neighbour_count=0)
        prior_stds = prior_stds * ~is_similarity

    history_weights = weights
    if blend.repeat_count_column == "events":
        repeat_batches = [
            batch
            for split in splits
            for batch in split.build_examples(weights, include_history_items=True)
        ]
        history_weights, _ = fit_softmax_regression(
            RankingExamples.concat(repeat_batches), weights, prior_stds, history_items_only=True
        )

    blend = blend.replace(
        weights=blend.to_feature_weights(weights * ~is_history_feature),
        rating_weight=_compute_rating_weight(model, float(weights[FACTOR_SCORE, BASE])),
    )
    if blend.repeat_count_column:
        blend = blend.replace(history_item_weights=blend.to_feature_weights(history_weights))
    return blend, len(examples)


def build_prior(blend: Blend, statistics: InteractionStatistics) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights' prior means and standard deviations, by feature and by w, a or b.

    Both are 0 for a feature that is not applicable, which fixes its weights at 0.
    """
    features = get_features(blend.feature_vector_names)
    means = np.zeros((len(features), 3))
    stds = np.zeros((len(features), 3))
    for index, feature in enumerate(features):
        if feature.is_applicable(blend, statistics):
            prior = feature.prior
            means[index, BASE] = prior.get_mean(blend.has_timestamps)
            stds[index] = (prior.std, prior.activity_std, prior.popularity_std)
    return means, stds


def _build_feature_mask(blend: Blend, names: Sequence[str]) -> np.ndarray:
    """Return a column vector that selects the rows of `names` in a weight array."""
    return np.isin(blend.feature_vector_names, names)[:, None]


def _fit_with_ablation(
    examples: RankingExamples,
    prior_means: np.ndarray,
    prior_stds: np.ndarray,
    is_similarity: np.ndarray,
) -> tuple[np.ndarray, bool]:
    """Fit with the similarity features and, given enough users, without them in parallel.

    Returns:
        The selected weights, and whether they use the similarities.
    """
    masks = [np.ones_like(is_similarity)]
    if len(examples) >= _MIN_USERS_FOR_ABLATION:
        masks.append(~is_similarity)
    fits = LocalPartitioned(masks).map(
        lambda mask: fit_softmax_regression(examples, prior_means * mask, prior_stds * mask)
    )
    results = fits.collect()
    weights, loss = results[0]
    if len(results) > 1:
        ablated_weights, ablated_loss = results[1]
        if ablated_loss < loss + _MIN_SIMILARITY_GAIN:
            return ablated_weights, False
    return weights, True


def _compute_rating_weight(model: Model, factor_weight: float) -> float:
    ranking = model.parameters.ranking
    if ranking.mode != "combined" or ranking.rating_weight <= 0:
        return 0.0
    return round(_RATING_TO_FACTOR_WEIGHT_RATIO * max(0.0, factor_weight), _RATING_WEIGHT_DECIMALS)


def _add_user_statistics(
    model: Model, blend: Blend, event_times: EventTimeQuantiles, events: CooMatrix
) -> Blend:
    """Set the mean item count of recently active users, and the column that counts repeats."""
    interactions = aggregate_events(events, model.get_event_log().batch_log.batch_order)
    item_counts = np.diff(interactions.compute_indptr())
    if event_times.has_distinct_times:
        cutoff_time = event_times.get_cutoff_times(np.array([LATEST_FRACTION]))
        is_recent = interactions.values["last"] >= cutoff_time
        item_counts = item_counts[np.unique(interactions.row_indices[is_recent])]
    mean_log_count = np.log(item_counts[item_counts > 0]).sum() / max(1, len(item_counts))
    blend = blend.replace(mean_user_item_count=float(np.exp(mean_log_count)))

    repeated_pair_count = (interactions.values.get("events", np.ones(1)) > 1).sum()
    if repeated_pair_count > _MIN_REPEAT_FRACTION * len(interactions):
        return blend.replace(repeat_count_column="events")
    assert model.parameters.implicit_factors
    unit_weight = model.parameters.implicit_factors.confidence.unit_weight
    weights = interactions.values.get("weight", np.zeros(1))
    if model.settings.weightCol and (weights > unit_weight).any():
        return blend.replace(repeat_count_column="weight", repeat_count_unit=unit_weight)
    return blend
