"""The model that every algorithm produces: a user table, an item table, and their parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from spark_cf.engine.columns import Columns
from spark_cf.engine.ids import IdTypes
from spark_cf.engine.keyed_table import EntityTables, EntityType, KeyedTable
from spark_cf.engine.placement import DatasetSize, ExecutionPlan
from spark_cf.errors import InputError
from spark_cf.events.event_log import EventLog
from spark_cf.frozen_model import FrozenModel
from spark_cf.kernels.top_k import ScoringVectors, compute_dot_products, score_pairs
from spark_cf.model.blend import Blend
from spark_cf.model.catalogue_table import CatalogueMetadata
from spark_cf.model.clusters import CoClusters
from spark_cf.model.component import ModelComponent
from spark_cf.model.explicit_factors import ExplicitFactors, StaticDynamicFactors
from spark_cf.model.implicit_factors import ImplicitFactors
from spark_cf.model.matrices import RatingScale
from spark_cf.model.popularity import Popularity
from spark_cf.model.update_counts import UpdateCounts
from spark_cf.settings import Settings

PENDING_CHANGE_COUNT = "stale"  # the column of each row's pairs changed since it was last solved

# Positive, so that a low predicted rating lowers a score more than a high one raises it.
SIGMOID_GATE_OFFSET = 0.3
_VARIETY_SMOOTHING_USERS = 10  # `variety` barely distinguishes items with fewer users
_MIN_NORM = 1e-12


class FactorRanking(FrozenModel):
    """The ranking score of the factors.

    With z the standardised predicted rating, and
    e = P_u·Q_i + popularity_weight × the fraction of users who have the item, `mode` selects:

        combined    e × sigmoid(rating_weight × z + SIGMOID_GATE_OFFSET)
        exposure    e
        rating      z

    e is divided by (1 + the item's user count / _VARIETY_SMOOTHING_USERS) ** variety.
    """

    mode: Annotated[Literal["combined", "rating", "exposure"], Field(alias="by")]
    popularity_weight: Annotated[float, Field(alias="popularity")] = 0.0
    rating_weight: Annotated[float, Field(alias="rating")] = 0.0
    user_count: Annotated[int, Field(alias="users")] = 1
    rating_offset: Annotated[float, Field(alias="offset")] = 0.0  # the global offset of z
    variety: float = 0.0

    def get_scoring_vectors(self, rows: Columns, entity: EntityType) -> ScoringVectors:
        """Return the users' or the items' terms of the ranking score."""
        if self.mode == "rating":
            return ExplicitFactors.get_scoring_vectors(rows, entity, self.rating_offset)

        popularity_weight = self.popularity_weight if entity == "item" else 0.0
        user_fractions = Popularity.compute_user_fractions(rows, self.user_count)
        offsets = (popularity_weight * user_fractions).astype(np.float32)
        factors = ImplicitFactors.get_factors(rows)
        if self.variety and entity == "item":
            damping = (1 + rows["popularity"] / _VARIETY_SMOOTHING_USERS) ** -self.variety
            damping = damping.astype(np.float32)
            factors = factors * damping[:, None]
            offsets = offsets * damping
        if self.mode == "exposure" or self.rating_weight == 0:
            return ScoringVectors(factors, offsets)

        rating_terms = ExplicitFactors.get_scoring_vectors(rows, entity, self.rating_offset)
        gate_vectors = rating_terms.vectors
        gate_offsets = self.rating_weight * rating_terms.offsets
        if entity == "user":
            gate_vectors = self.rating_weight * gate_vectors
            gate_offsets = gate_offsets + SIGMOID_GATE_OFFSET
        return ScoringVectors(factors, offsets, gate_vectors, gate_offsets)


class ModelParameters(FrozenModel):
    """All model state other than table rows. An update solves the components in field order."""

    scale: RatingScale
    ranking: FactorRanking
    popularity: Popularity = Popularity()
    implicit_factors: Annotated[ImplicitFactors | None, Field(alias="exposure")] = None
    explicit_factors: Annotated[ExplicitFactors | None, Field(alias="rating")] = None
    static_and_dynamic: StaticDynamicFactors | None = None
    clusters: CoClusters | None = None
    blend: Blend | None = None  # if set, it ranks users' recommendations instead of `ranking`
    catalogue_metadata: Annotated[CatalogueMetadata | None, Field(alias="features")] = None

    @property
    def components(self) -> list[ModelComponent]:
        """The components that the model has, in field order."""
        return [value for _, value in self if isinstance(value, ModelComponent)]

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of all components."""
        return tuple(name for component in self.components for name in component.columns)

    @property
    def prediction_columns(self) -> tuple[str, ...]:
        """The columns that `get_prediction_vectors` reads."""
        if self.explicit_factors:
            return ExplicitFactors.columns
        return ImplicitFactors.columns + Popularity.columns

    def get_prediction_vectors(self, rows: Columns, entity: EntityType) -> ScoringVectors:
        """Return the terms of z, or of the ranking score if the model predicts no ratings."""
        if self.explicit_factors:
            return ExplicitFactors.get_scoring_vectors(rows, entity, self.explicit_factors.offset)
        return self.ranking.get_scoring_vectors(rows, entity)

    def compute_factor_contributions(
        self, users: Columns, items: Columns, item_indices: np.ndarray
    ) -> Columns:
        """Split the ranking score of user k and item `item_indices[k]` into named contributions."""
        user_terms = self.ranking.get_scoring_vectors(users, "user")
        item_terms = self.ranking.get_scoring_vectors(items, "item")
        user_indices = np.arange(len(item_indices))
        scores = score_pairs(user_terms, user_indices, item_terms, item_indices)
        if self.ranking.mode == "rating":
            return {"rating": self.scale.to_ratings(scores)}
        factor_scores = compute_dot_products(
            user_terms.vectors, user_indices, item_terms.vectors, item_indices
        )
        popularity_scores = item_terms.offsets[item_indices]
        return {
            "taste": factor_scores,
            "popularity": popularity_scores,
            "rating": scores - (factor_scores + popularity_scores),
        }

    def get_similarity_vectors(self, rows: Columns) -> ScoringVectors:
        """Return unit-length factors, whose dot products are cosine similarities."""
        factors = ImplicitFactors.get_factors(rows) if self.implicit_factors else rows["factors"]
        norms = np.linalg.norm(factors, axis=1, keepdims=True)
        offsets = np.zeros(len(factors), np.float32)
        return ScoringVectors(factors / np.maximum(norms, _MIN_NORM), offsets)

    def get_rating_scale_vectors(self, rows: Columns, entity: EntityType) -> ScoringVectors:
        """Return terms such that rating = mean + both offsets + the vectors' dot product."""
        terms = self.get_prediction_vectors(rows, entity)
        if self.explicit_factors is None:
            return ScoringVectors(terms.vectors, np.zeros(len(terms.offsets), np.float32))
        standard_deviation = self.scale.standard_deviation
        return ScoringVectors(
            np.float32(standard_deviation**0.5) * terms.vectors,
            np.float32(standard_deviation) * terms.offsets,
        )

    def require_finite(self, tables: EntityTables) -> None:
        """Raise InputError if a component's column in `tables` has a NaN or an infinity."""
        column_names = self.columns

        def count_non_finite_columns(rows: Columns) -> tuple[int]:
            return (sum(not np.isfinite(rows[name]).all() for name in column_names),)

        if any(table.sum(count_non_finite_columns)[0] for table in tables):
            raise InputError("The factors are not finite. Raise regParam, or lower stepSize.")


class Staleness(FrozenModel):
    """The size of the event log at the last full fit, and the pairs changed since."""

    fitted_pair_count: Annotated[int, Field(alias="fitted_pairs")]
    fitted_batch_count: Annotated[int, Field(alias="fitted_batches")]
    change_count: Annotated[int, Field(alias="changes")] = 0


@dataclass(frozen=True)
class Model:
    """A fitted model.

    Besides the components' columns, a table row has its `id`, the counts of `events.statistics`,
    and PENDING_CHANGE_COUNT.

    `summary` is the documented report, and is stored in the manifest. Code that depends on one of
    its values uses a typed property below instead of a key.
    """

    algorithm: str
    settings: Settings
    id_types: IdTypes
    size: DatasetSize
    plan: ExecutionPlan
    tables: EntityTables
    parameters: ModelParameters
    staleness: Staleness
    get_event_log: Callable[[], EventLog]  # lazy: a loaded model reads it on first use
    summary: dict[str, Any] = field(default_factory=dict)
    # Partitioned like the item table. `model.catalogue_table` describes its columns.
    catalogue: KeyedTable | None = None

    @property
    def predicts_ratings(self) -> bool:
        """Whether the model has explicit factors."""
        return self.parameters.explicit_factors is not None

    def get_id_type(self, entity: EntityType) -> str:
        """Return the type of the user ids or of the item ids."""
        user_id_type, item_id_type = self.id_types
        return user_id_type if entity == "user" else item_id_type

    def get_row_count(self, entity: EntityType) -> int:
        """Return the number of users or of items."""
        return self.size.users if entity == "user" else self.size.items

    @property
    def selected_settings(self) -> dict[str, Any]:
        """The values that the fit used for its data-dependent settings, by setting name."""
        return dict(self.summary.get("chosen", {}))

    @property
    def implicit_rank(self) -> int:
        """The rank of the implicit factors, or 0 if the fit learnt none."""
        if self.parameters.implicit_factors is None:
            return 0
        return self.selected_settings.get("exposureRank" if self.predicts_ratings else "rank", 0)

    @property
    def last_update(self) -> UpdateCounts:
        """The counts of the latest update. They are 0 after a full fit."""
        return UpdateCounts(self.summary.get("lastUpdate", {}))

    @property
    def deleted_row_count(self) -> int:
        """The number of training rows that were excluded by earlier deletions."""
        return self.summary.get("deletedRows", 0)

    def with_summary(self, **entries: Any) -> Model:
        """Return a copy with `entries` added to the summary."""
        return replace(self, summary=self.summary | entries)

    def with_selected_settings(self, **values: Any) -> Model:
        """Return a copy with `values` added to `selected_settings`."""
        return self.with_summary(chosen=self.selected_settings | values)

    def with_last_update(self, counts: Mapping[str, int]) -> Model:
        """Return a copy whose `last_update` is `counts`."""
        return self.with_summary(lastUpdate=dict(counts))

    def merge_last_update(self, counts: Mapping[str, int]) -> Model:
        """Return a copy with `counts` merged into `last_update`, replacing equal keys."""
        return self.with_last_update({**self.last_update.to_dict(), **counts})
