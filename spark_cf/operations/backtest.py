"""Test data on which `retrain` can compare a candidate with the serving model.

The serving model was trained on the whole event log. So the test data is either a holdout that
the user supplies, or is held out of the log while the serving model's training is repeated.
"""

from __future__ import annotations

import logging
from typing import NamedTuple

from spark_cf.engine.columns import Columns, concat_rows, search_keys
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import Partitioned
from spark_cf.errors import InputError
from spark_cf.events.column_mapping import ColumnMapping
from spark_cf.events.event_log import EventLog, repartition_by_user
from spark_cf.events.ingestion import ingest_rows
from spark_cf.events.row_source import RowSource
from spark_cf.model.state import Model
from spark_cf.operations.reports import Report
from spark_cf.settings import Settings
from spark_cf.training.fit import refit_model
from spark_cf.training.update import sync_to_log
from spark_cf.validation.model_gate import check_candidate, split_holdout

logger = logging.getLogger("spark_cf")


class Backtest:
    """A baseline that repeats the serving model's fit and updates without some held-out pairs."""

    def __init__(self, serving_model: Model) -> None:
        logger.info("Evaluating the new model against the serving model")
        settings = serving_model.settings
        self._train_log, self._test_pairs = split_holdout(
            serving_model.get_event_log(), settings.seed
        )
        fitted_log = _truncate_log(self._train_log, serving_model.staleness.fitted_batch_count)
        self._baseline_model = refit_model(serving_model, settings, fitted_log)
        if fitted_log is not self._train_log:
            self._baseline_model = sync_to_log(self._baseline_model, self._train_log)

    def evaluate_settings(self, settings: Settings, tolerance: float) -> Report:
        """Fit a candidate with `settings`, and return the quality gate's report on it."""
        candidate_model = refit_model(self._baseline_model, settings, self._train_log)
        result = check_candidate(self._baseline_model, candidate_model, self._test_pairs, tolerance)
        return result.to_report("pairs held out while the serving model's training was repeated")


def _truncate_log(event_log: EventLog, batch_count: int) -> EventLog:
    """Return the first `batch_count` batches of `event_log`, or all if those cannot be fitted."""
    if len(event_log.batch_log.batches) <= batch_count:
        return event_log
    change_set = event_log.drop_batches(
        range(batch_count, len(event_log.batch_log.batches)), is_forced=True
    )
    statistics = change_set.event_log.statistics
    has_lost_all_ratings = event_log.statistics.rated_count and not statistics.rated_count
    if has_lost_all_ratings or not statistics.size.ratings:
        return event_log
    return change_set.event_log


class _HoldoutPartition(NamedTuple):
    unseen_pairs: CooMatrix
    known_pair_count: int  # of holdout pairs whose user and item are both in the model


def select_unseen_pairs(serving_model: Model, holdout: RowSource) -> Partitioned[CooMatrix]:
    """Return the pairs in `holdout` whose user is known and that are not in the event log.

    Raises:
        InputError: If no pair has a known user and a known item, or none is unseen.
    """
    columns = ColumnMapping.from_settings(holdout, serving_model.settings)
    rating_columns = ColumnMapping(columns.user, columns.item, columns.rating)
    chunks, _ = ingest_rows(holdout, rating_columns, serving_model.id_types, skip_invalid=False)

    plan = serving_model.plan
    pairs = repartition_by_user(plan.users, chunks).persist()
    interactions = plan.backend.colocate_with(serving_model.get_event_log().interactions, pairs)
    item_rows = serving_model.tables.items.select().fetch_item_rows(pairs)
    partitions = pairs.map(_filter_partition, interactions, item_rows).persist()

    counts = partitions.map(
        lambda partition: (partition.known_pair_count, len(partition.unseen_pairs))
    ).collect()
    known_pair_count, unseen_pair_count = map(sum, zip(*counts, strict=True))
    if not known_pair_count:
        raise InputError("No row of the holdout has a user and an item that the model knows.")
    if not unseen_pair_count:
        raise InputError("The serving model was trained on every rating of the holdout.")
    return partitions.map(lambda partition: partition.unseen_pairs)


def _filter_partition(
    pairs: CooMatrix, interactions: CooMatrix, item_chunks: list[Columns]
) -> _HoldoutPartition:
    _, is_known_user = search_keys(interactions.row_labels["key"], pairs.row_labels["key"])
    _, is_known_item = search_keys(concat_rows(item_chunks)["key"], pairs.column_labels["key"])
    has_known_user = is_known_user.take(pairs.row_indices)
    has_known_item = is_known_item.take(pairs.column_indices)
    is_unseen = has_known_user & ~pairs.isin(interactions)
    return _HoldoutPartition(
        unseen_pairs=pairs.filter(is_unseen).drop_empty_labels(),
        known_pair_count=(has_known_user & has_known_item).sum(),
    )
