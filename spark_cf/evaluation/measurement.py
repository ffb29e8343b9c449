"""Evaluates a recommender's predictions and lists, in the partitions that hold the test data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

import numpy as np

from spark_cf.engine.columns import Columns, concat_rows, search_keys
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import KeyedTable
from spark_cf.engine.partitioned import LocalPartitioned, Partitioned
from spark_cf.errors import InputError, create_unknown_name_error
from spark_cf.evaluation.adapters import ModelAdapter, drop_seen_pairs
from spark_cf.evaluation.aggregation import (
    ALL_USERS,
    COLD_USERS,
    Metrics,
    aggregate_list_metrics,
    aggregate_rating_metrics,
)
from spark_cf.events.column_mapping import ColumnMapping
from spark_cf.events.event_log import repartition_by_user
from spark_cf.events.ingestion import ingest_rows
from spark_cf.events.row_source import RowSource
from spark_cf.ranking.list_evaluation import (
    IS_KNOWN_USER,
    PartitionMetrics,
    evaluate_lists,
    rank_by_score,
    select_relevant_pairs,
)
from spark_cf.ranking.metrics import METRICS, RANKING_METRICS, RATING_METRICS
from spark_cf.ranking.request import validate_list_length
from spark_cf.ranking.seen_filter import ExcludeSeen, SeenFilter, parse_exclude_seen

EvaluationProtocol = Literal["catalogue", "test"]


@dataclass(frozen=True)
class EvaluationOptions:
    """How lists are evaluated.

    Attributes:
        k: The length of each list.
        protocol: Whether to rank the whole catalogue, or only each user's test items.
        min_relevant_rating: The lowest relevant rating. None means the mean training rating.
        exclude_seen: The training items to exclude. None means the model's own default.
    """

    k: int = 10
    protocol: EvaluationProtocol = "catalogue"
    min_relevant_rating: float | None = None
    exclude_seen: ExcludeSeen | SeenFilter = None

    def __post_init__(self) -> None:
        validate_list_length(self.k)
        protocols = get_args(EvaluationProtocol)
        if self.protocol not in protocols:
            raise create_unknown_name_error("protocol", self.protocol, protocols)


@dataclass(frozen=True)
class EvaluationResult:
    """The metrics of all users, those of known and of cold users, and each user's own."""

    metrics: Metrics
    group_metrics: dict[str, Metrics] = field(default_factory=dict)
    partition_metrics: Partitioned[PartitionMetrics] | None = None


def validate_metric_names(metric_names: Sequence[str]) -> None:
    """Raise InputError for the first of `metric_names` that is unknown."""
    for name in metric_names:
        if name not in METRICS:
            raise create_unknown_name_error("metric", name, METRICS)


def evaluate_adapter(
    adapter: ModelAdapter,
    test_rows: RowSource,
    options: EvaluationOptions,
    metric_names: Sequence[str] = (),
) -> EvaluationResult:
    """Evaluate `adapter` on `test_rows`.

    The result has at least `metric_names`, or if that is empty, every metric that applies.

    Raises:
        InputError: If `test_rows` is invalid, or a requested metric or protocol does not apply.
    """
    rating_metric_names = sorted(set(metric_names) & set(RATING_METRICS))
    if rating_metric_names and not adapter.predicts_ratings:
        cause = "GALS predicts" if adapter.predict_pairs else "A table of lists has"
        raise InputError(
            f"{cause} no ratings, so it has no {rating_metric_names[0]}. "
            f"Use {', '.join(RANKING_METRICS)}."
        )
    if options.protocol == "test" and not adapter.predict_pairs:
        raise InputError("protocol='test' needs a model that scores pairs, not lists.")
    test_pairs = read_test_pairs(adapter, test_rows)

    metrics: Metrics = {}
    needs_errors = adapter.predicts_ratings and (rating_metric_names or not metric_names)
    if needs_errors or options.protocol == "test":
        assert adapter.predict_pairs
        predictions = adapter.predict_pairs(test_pairs)
        metrics = aggregate_rating_metrics(predictions, adapter.predicts_ratings)
        if rating_metric_names and "rmse" not in metrics:
            raise InputError("The test data has no ratings to compute rmse or mae on.")
    if metric_names and set(metric_names).isdisjoint(RANKING_METRICS):
        return EvaluationResult(metrics)
    result = _evaluate_ranking(adapter, test_pairs, options)
    return replace(result, metrics=metrics | result.metrics)


def read_test_pairs(adapter: ModelAdapter, test_rows: RowSource) -> Partitioned[CooMatrix]:
    """Return all of `test_rows`, with duplicates, partitioned like the users of `adapter`."""

    def keep_if_present(column: str | None) -> str | None:
        return column if column and test_rows.has_column(column) else None

    mapping = ColumnMapping.from_settings(test_rows, adapter.settings)
    mapping = replace(
        mapping,
        time=None,
        weight=keep_if_present(mapping.weight),
        event=keep_if_present(mapping.event),
        user_missing=None,
        item_missing=None,
    )
    chunks, statistics = ingest_rows(test_rows, mapping, adapter.id_types, skip_invalid=True)
    statistics.require_valid_rows("Fix the test data.")
    statistics.require_rows("The test data has")
    return repartition_by_user(adapter.plan.users, chunks).persist()


def _evaluate_ranking(
    adapter: ModelAdapter, test_pairs: Partitioned[CooMatrix], options: EvaluationOptions
) -> EvaluationResult:
    k = options.k
    min_rating = options.min_relevant_rating
    if min_rating is None:
        min_rating = adapter.mean_rating
    if min_rating is None:
        min_rating = _compute_mean_rating(test_pairs)
    seen_filter = parse_exclude_seen(options.exclude_seen, adapter.settings)
    metrics = {"users": 0, "top": k, "relevantFrom": min_rating, "excludeSeen": bool(seen_filter)}

    if seen_filter and adapter.get_event_log:
        on_driver = isinstance(test_pairs, LocalPartitioned)
        unseen_pairs = drop_seen_pairs(test_pairs, adapter.get_event_log(), seen_filter)
        test_pairs = adapter.plan.backend.persist_at(unseen_pairs, on_driver)
    relevant_pairs = select_relevant_pairs(test_pairs, min_rating)
    if relevant_pairs is None:
        return EvaluationResult(metrics)

    if options.protocol == "test" and adapter.predict_pairs:
        lists = adapter.predict_pairs(test_pairs).map(lambda pairs: _rank_by_prediction(pairs, k))
    else:
        lists = adapter.recommend_items(relevant_pairs, k, seen_filter)
    catalogue_size = adapter.item_count or _count_distinct_items(lists, test_pairs)
    tables = adapter.entity_tables
    if tables:
        metrics["coldItemShare"] = _compute_cold_item_fraction(relevant_pairs, tables.items)
        relevant_pairs = relevant_pairs.map(_mark_known_users, tables.users.select().partitions)

    partition_metrics = evaluate_lists(lists, relevant_pairs, k).persist()
    group_metrics = aggregate_list_metrics(partition_metrics, catalogue_size)
    metrics |= group_metrics.pop(ALL_USERS)
    if not tables:
        return EvaluationResult(metrics, {}, partition_metrics)
    metrics["coldUsers"] = group_metrics.get(COLD_USERS, {}).get("users", 0)
    return EvaluationResult(metrics, group_metrics, partition_metrics)


def _rank_by_prediction(pairs: CooMatrix, k: int) -> CooMatrix:
    scores = pairs.values["prediction"]
    return rank_by_score(pairs.drop_ids(score=scores).filter(~np.isnan(scores)), k)


def _mark_known_users(pairs: CooMatrix, training_users: Columns) -> CooMatrix:
    _, is_known = search_keys(training_users["key"], pairs.row_labels["key"])
    return replace(pairs, row_labels=pairs.row_labels | {IS_KNOWN_USER: is_known})


def _compute_mean_rating(pairs: Partitioned[CooMatrix]) -> float:
    def sum_ratings(partition: CooMatrix) -> np.ndarray:
        ratings = partition.values["rating"]
        return np.array([np.nansum(ratings, dtype=float), np.isfinite(ratings).sum()])

    rating_sum, rating_count = pairs.map(sum_ratings).reduce(np.add)
    return float(rating_sum / max(1, rating_count))


def _count_distinct_items(lists: Partitioned[CooMatrix], test_pairs: Partitioned[CooMatrix]) -> int:
    item_keys = lists.map(
        lambda left, right: np.union1d(left.column_labels["key"], right.column_labels["key"]),
        test_pairs,
    )
    return len(item_keys.reduce(np.union1d))


def _compute_cold_item_fraction(
    relevant_pairs: Partitioned[CooMatrix], training_items: KeyedTable
) -> float:
    """Return the fraction of `relevant_pairs` whose item is not in `training_items`."""

    def count_cold_pairs(pairs: CooMatrix, item_chunks: list[Columns]) -> np.ndarray:
        _, is_known = search_keys(concat_rows(item_chunks)["key"], pairs.column_labels["key"])
        return np.array([(~is_known[pairs.column_indices]).sum(), len(pairs)])

    item_rows = training_items.select().fetch_item_rows(relevant_pairs)
    cold_count, pair_count = relevant_pairs.map(count_cold_pairs, item_rows).reduce(np.add)
    return float(cold_count / pair_count)
