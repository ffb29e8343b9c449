"""What a feature of the blend declares."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

import numpy as np

from spark_cf.engine.columns import Columns, sum_by_key
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import KeyedTable
from spark_cf.engine.partitioned import Partitioned
from spark_cf.errors import InputError
from spark_cf.events.event_log import EventLog
from spark_cf.events.statistics import InteractionStatistics
from spark_cf.model.blend import Blend, get_value_column
from spark_cf.model.matrices import RatingScale
from spark_cf.ranking.features.event_times import EventTimeQuantiles
from spark_cf.settings import Settings


@dataclass(frozen=True)
class Prior:
    """The Gaussian prior of a feature's weights, in the feature's own units.

    A standard deviation of 0 fixes that weight at its mean.

    Attributes:
        mean: The mean of the base weight, which is also the weight if too few events are held out.
        std: The standard deviation of the base weight.
        activity_std: That of the weight's slope in the user's activity, whose mean is 0.
        popularity_std: That of the weight's slope in the item's popularity, whose mean is 0.
        untimed_mean: If given, it replaces `mean` for events without timestamps.
    """

    mean: float
    std: float
    _: KW_ONLY
    activity_std: float = 0.0
    popularity_std: float = 0.0
    untimed_mean: float | None = None

    def get_mean(self, has_timestamps: bool) -> float:
        """Return the mean of the base weight for events with or without timestamps."""
        return self.mean if has_timestamps or self.untimed_mean is None else self.untimed_mean


@dataclass(frozen=True)
class FeatureContext:
    """The inputs from which a feature computes its columns.

    It refers to the session, so a function that runs on workers must not capture it.
    """

    blend: Blend
    event_log: EventLog
    event_times: EventTimeQuantiles
    rating_scale: RatingScale
    settings: Settings


@dataclass(frozen=True)
class Feature:
    """An input of the blend: its name, its prior, its item columns, and how to maintain them.

    `fit`, `update` and `erase` run on the driver, and return the item table with the feature's
    `columns` set. Features with equal `columns` share them, and are maintained by a single call.

    Attributes:
        name: Its key in the weights and in an explanation's `parts`.
        prior: The prior of its weights.
        requires_timestamps: Whether its weights are 0 for events without timestamps.
    """

    name: str
    prior: Prior
    _: KW_ONLY
    requires_timestamps: bool = False

    @property
    def columns(self) -> tuple[str, ...]:
        """The keys of the item columns that it stores."""
        return ()

    def is_applicable(self, blend: Blend, statistics: InteractionStatistics) -> bool:
        """Return whether the data supports this feature. If it does not, the weights are 0."""
        return blend.has_timestamps or not self.requires_timestamps

    def fit(self, context: FeatureContext, items: KeyedTable) -> KeyedTable:
        """Return `items` with the feature's columns computed from `context.event_log`.

        It is called on the training part of each temporal split, and then on the whole log.
        """
        return items

    def update(
        self, context: FeatureContext, items: KeyedTable, changes: Partitioned[CooMatrix]
    ) -> KeyedTable:
        """Return `items` after the interactions in `changes` were added or changed.

        The columns of new items are zero on entry. The default recomputes all rows.
        """
        return self.fit(context, items)

    def erase(
        self, context: FeatureContext, items: KeyedTable, changes: Partitioned[CooMatrix]
    ) -> KeyedTable:
        """Return `items` with no remaining effect of removed events.

        It is called in place of `update` if any of `changes` is a deletion or a dropped batch.
        The default recomputes all rows.
        """
        return self.fit(context, items)


class ItemFeature(Feature, ABC):
    """The base class of a custom feature that has one value per item.

    Implement `compute_sums` and `compute_values`, which run on the workers, and pass an instance to
    `register_feature`. Scoring reads only the stored values, so workers need no registration.
    """

    @property
    def value_column(self) -> str:
        """The key of the float32 item column that the scorer reads."""
        return get_value_column(self.name)

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.value_column,)

    @abstractmethod
    def compute_sums(self, interactions: CooMatrix) -> Columns:
        """Compute per-item sums over one partition of the users.

        Args:
            interactions: An entry per (user, item) pair, sorted by user. `column_indices` index
                the items in `column_labels`. `values` has "rating" (NaN if unrated) and, if the
                data has them, "time", "last", "weight" and "events".

        Returns:
            Named arrays with a row per item of `column_labels`. They are summed over partitions.
        """

    @abstractmethod
    def compute_values(self, sums: Columns) -> np.ndarray:
        """Compute the feature from the totals of `compute_sums`.

        Args:
            sums: The totals for some items. They are zero for an item with no interactions.

        Returns:
            One finite number per item.
        """

    def fit(self, context: FeatureContext, items: KeyedTable) -> KeyedTable:
        partition_sums = context.event_log.interactions.map(self._compute_keyed_sums)
        sums = items.partitioner.shuffle_to_table(partition_sums, sum_by_key, align_with=items)
        return items.map(self._set_values, sums)

    def _compute_keyed_sums(self, interactions: CooMatrix) -> Columns:
        return self.compute_sums(interactions) | {"key": interactions.column_labels["key"]}

    def _set_values(self, item_rows: Columns, sums: Columns) -> Columns:
        values = np.asarray(self.compute_values(sums), np.float32)
        expected_shape = item_rows["key"].shape
        if values.shape != expected_shape:
            problem = f"an array of shape {values.shape}, expected {expected_shape}"
        elif not np.isfinite(values).all():
            problem = f"the non-finite value {values[~np.isfinite(values)][0]}"
        else:
            return item_rows | {self.value_column: values}
        raise InputError(f"compute_values of the feature '{self.name}' returned {problem}.")
