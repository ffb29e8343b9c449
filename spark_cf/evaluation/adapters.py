"""One interface to everything that can be evaluated: a model, a baseline, or external lists."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.ids import IdTypes
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.engine.partitioned import Partitioned
from spark_cf.engine.placement import ExecutionPlan
from spark_cf.evaluation.item_to_item import ItemToItemModel
from spark_cf.events.event_log import EventLog
from spark_cf.model.state import Model
from spark_cf.ranking.list_evaluation import RANK, compute_ranked_lists, rank_by_score
from spark_cf.ranking.prediction import Predictor, predict_entries
from spark_cf.ranking.seen_filter import SeenFilter, select_seen_pairs
from spark_cf.settings import Settings


@dataclass(frozen=True)
class ModelAdapter:
    """What evaluation needs from a recommender.

    The last four attributes describe the training data, and are None where it is unknown.

    Attributes:
        settings: Names the columns of the test data.
        id_types: The types in which test ids are matched.
        plan: The partitioning that test pairs must have.
        recommend_items: Maps (queries, k, seen filter) to ranked lists for the queries' users.
        predict_pairs: Adds the values `prediction` and `cold` to pairs. None if there are only
            lists.
        predicts_ratings: Whether those predictions are on the rating scale.
        find_seed_items: Explains lists that no `Model` can; see `ItemToItemModel`.
    """

    settings: Settings
    id_types: IdTypes
    plan: ExecutionPlan
    recommend_items: Callable[
        [Partitioned[CooMatrix], int, SeenFilter | bool], Partitioned[CooMatrix]
    ]
    predict_pairs: Callable[[Partitioned[CooMatrix]], Partitioned[CooMatrix]] | None = None
    predicts_ratings: bool = False
    find_seed_items: Callable[[CooMatrix], tuple[np.ndarray, np.ndarray]] | None = None
    get_event_log: Callable[[], EventLog] | None = None
    entity_tables: EntityTables | None = None
    item_count: int | None = None
    mean_rating: float | None = None


def adapt_model(model: Model) -> ModelAdapter:
    """Return the adapter of a spark-cf `model`."""
    return ModelAdapter(
        settings=model.settings,
        id_types=model.id_types,
        plan=model.plan,
        recommend_items=partial(compute_ranked_lists, model),
        predict_pairs=lambda pairs: predict_entries(model, Predictor.from_model(model), pairs),
        predicts_ratings=model.predicts_ratings,
        get_event_log=model.get_event_log,
        entity_tables=model.tables,
        item_count=model.size.items,
        mean_rating=model.parameters.scale.mean,
    )


def fit_item_to_item(fallback_model: Model) -> ModelAdapter:
    """Fit the item-to-item baseline on the event log of `fallback_model`, and return its adapter.

    `fallback_model` serves cold users and pads short lists.
    """
    item_model = ItemToItemModel.from_event_log(fallback_model.get_event_log())

    def recommend_items(
        queries: Partitioned[CooMatrix], k: int, seen_filter: SeenFilter | bool
    ) -> Partitioned[CooMatrix]:
        def pad_lists(scored_pairs: CooMatrix, fallback: CooMatrix) -> CooMatrix:
            # Similarity scores are positive, so these rank below them and keep their order.
            fallback = fallback.drop_ids(score=-1.0 - fallback.values[RANK])
            return rank_by_score(CooMatrix.concat([scored_pairs, fallback]), k)

        fallback_lists = compute_ranked_lists(fallback_model, queries, k, seen_filter)
        seen_pairs = select_seen_pairs(item_model.event_log, seen_filter)
        return item_model.score_top_items(queries, k, seen_pairs).map(pad_lists, fallback_lists)

    return replace(
        adapt_model(fallback_model),
        recommend_items=recommend_items,
        predict_pairs=None,
        find_seed_items=item_model.find_seed_items,
    )


def drop_seen_pairs(
    pairs: Partitioned[CooMatrix], event_log: EventLog, seen_filter: SeenFilter | bool
) -> Partitioned[CooMatrix]:
    """Return `pairs` without the interactions of `event_log` that `seen_filter` excludes."""
    seen_pairs = select_seen_pairs(event_log, seen_filter)
    if seen_pairs is None:
        return pairs
    return pairs.map(
        lambda partition, seen: partition.filter(~partition.isin(seen)).drop_empty_labels(),
        event_log.plan.backend.colocate_with(seen_pairs, pairs),
    )
