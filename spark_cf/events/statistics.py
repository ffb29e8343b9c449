"""Counts, moments and ranges of an event log's interactions."""

from __future__ import annotations

from dataclasses import dataclass
from operator import itemgetter

import numpy as np

from spark_cf.engine.columns import Columns, select_columns, sum_by_key
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.ids import merge_ids
from spark_cf.engine.keyed_table import EntityTables
from spark_cf.engine.partitioned import Partitioned
from spark_cf.engine.placement import DatasetSize, ExecutionPlan
from spark_cf.kernels.hashing import compute_group_offsets

COUNT_COLUMNS = ("count", "rated", "positive")


@dataclass(frozen=True)
class InteractionStatistics:
    """Statistics of all interactions.

    For each id, `tables` has the `count` of its interactions, and the numbers that are `rated` and
    `positive` (of non-negative weight).
    """

    tables: EntityTables
    size: DatasetSize
    event_count: int  # approximate: each interaction counts as at least one event
    rated_count: int
    mean_rating: float
    rating_std: float
    min_rating: float
    max_rating: float
    min_time: float  # infinite if there are no timestamps
    max_time: float

    @staticmethod
    def from_interactions(
        plan: ExecutionPlan, interactions: Partitioned[CooMatrix]
    ) -> InteractionStatistics:
        summaries = plan.persist_user_item_results(interactions.map(_summarise_partition))
        users = plan.users.create_table(summaries.map(itemgetter(0)))
        items = plan.items.shuffle_to_table(summaries.map(itemgetter(1)), _sum_counts)
        (item_count,) = items.sum(lambda rows: (len(rows["key"]),))
        records = summaries.map(itemgetter(2)).collect()
        scalars = {
            name: np.array([record[name] for record in records], float) for name in records[0]
        }

        rated_counts = scalars["rated_count"]
        rated_count = int(rated_counts.sum())
        mean_rating = float(rated_counts @ scalars["mean_rating"] / max(1, rated_count))
        between_partitions = rated_counts @ (scalars["mean_rating"] - mean_rating) ** 2
        variance = (scalars["squared_deviation"].sum() + between_partitions) / max(1, rated_count)
        interaction_count = int(scalars["interaction_count"].sum())
        return InteractionStatistics(
            tables=EntityTables(users, items),
            size=DatasetSize(interaction_count, int(scalars["user_count"].sum()), item_count),
            event_count=int(scalars["event_count"].sum()),
            rated_count=rated_count,
            mean_rating=mean_rating,
            rating_std=variance**0.5,
            min_rating=float(scalars["min_rating"].min()) if rated_count else 0.0,
            max_rating=float(scalars["max_rating"].max()) if rated_count else 0.0,
            min_time=float(scalars["min_time"].min()),
            max_time=float(scalars["max_time"].max()),
        )


def _sum_counts(chunks: list[Columns]) -> Columns:
    labels, _ = merge_ids(chunks)
    return labels | sum_by_key([select_columns(chunk, COUNT_COLUMNS) for chunk in chunks])


def _summarise_partition(interactions: CooMatrix) -> tuple[Columns, Columns, dict[str, float]]:
    """Return the counts by user, the counts by item, and scalar statistics."""
    values = interactions.values
    masks = {
        "rated": ~np.isnan(values["rating"]),
        "positive": values.get("weight", np.ones(1)) >= 0,
    }
    # Where a mask selects everything, its count is the total count.
    masks = {name: mask for name, mask in masks.items() if not mask.all()}

    def count_by_label(labels: Columns, indices: np.ndarray) -> Columns:
        label_count = len(labels["key"])
        counts = dict.fromkeys(COUNT_COLUMNS, np.diff(compute_group_offsets(indices, label_count)))
        for name, mask in masks.items():
            counts[name] = np.diff(compute_group_offsets(indices[mask], label_count))
        return labels | counts

    ratings = values["rating"][masks.get("rated", slice(None))]
    mean_rating = ratings.sum(dtype=np.float64) / max(1, len(ratings))
    deviations = ratings - mean_rating
    times = values.get("last", np.empty(0))
    repeat_count = (values.get("events", np.ones(1)) - 1).clip(0).sum(dtype=float)
    scalars = {
        "interaction_count": len(interactions),
        "event_count": len(interactions) + repeat_count,
        "user_count": len(interactions.row_labels["key"]),
        "rated_count": len(ratings),
        "mean_rating": mean_rating,
        "squared_deviation": deviations @ deviations,
        "min_rating": ratings.min(initial=np.inf),
        "max_rating": ratings.max(initial=-np.inf),
        "min_time": np.fmin.reduce(times, initial=np.inf),
        "max_time": np.fmax.reduce(times, initial=-np.inf),
    }
    user_counts = count_by_label(interactions.row_labels, interactions.row_indices)
    item_counts = count_by_label(interactions.column_labels, interactions.column_indices)
    return user_counts, item_counts, scalars
