"""One model in memory, which turns each request into a batch of one query for a `Ranker`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from spark_cf.engine.columns import Columns, search_keys, select_columns, take_rows
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import EntityType
from spark_cf.engine.partitioned import LocalPartitioned
from spark_cf.kernels.blend import ItemSequences
from spark_cf.kernels.jit import EMPTY_FLOATS
from spark_cf.kernels.list_filters import select_within_limits
from spark_cf.model.blend import Blend
from spark_cf.model.catalogue_table import is_text_column
from spark_cf.model.popularity import Popularity
from spark_cf.model.state import ModelParameters
from spark_cf.ranking.blend_ranker import BlendRanker
from spark_cf.ranking.category_limits import CategoryEncoder, MaxPer
from spark_cf.ranking.explanation import Explanations, explain_blend_scores, explain_factor_scores
from spark_cf.ranking.filters import (
    NO_INDICES,
    CategoryIndex,
    CategoryLimits,
    CsrIndices,
    ItemFilters,
)
from spark_cf.ranking.fold_in import (
    FACTOR_COLUMNS,
    FoldInSolver,
    compute_item_gram_matrices,
    create_zero_rows,
)
from spark_cf.ranking.history_builder import build_history_index, index_events
from spark_cf.ranking.history_index import EventIndex, UserHistoryIndex
from spark_cf.ranking.inference_items import build_inference_items, build_inference_parameters
from spark_cf.ranking.prediction import Predictor
from spark_cf.ranking.query_batch import QueryBatch, slice_rows
from spark_cf.ranking.ranker import Ranker
from spark_cf.ranking.ranker_config import RankerConfig, is_single_item
from spark_cf.ranking.request import serves_cold_queries
from spark_cf.ranking.results import IS_KNOWN, TopK, create_empty_top_k
from spark_cf.ranking.seen_filter import SeenFilter, parse_exclude_seen
from spark_cf.serving.id_index import IdIndex
from spark_cf.serving.sources import ModelSource
from spark_cf.store.event_reader import EventLogReader, UnsortedEventsError


class Snapshot:
    """A model's tables, histories and rankers. No request reads its `source` again.

    A `user` or an `item` is a row index, or None for an unknown id. `new_items` are the indices of
    the items that a user has interacted with since the model was built, oldest first.
    """

    def __init__(self, source: ModelSource, setting_overrides: dict[str, Any]) -> None:
        self.source = source
        self.settings = source.settings.with_values(**setting_overrides)
        self.default_exclude_seen = parse_exclude_seen(None, self.settings)
        self._serves_cold_users = serves_cold_queries(self.settings)
        users, items = self._load_tables()
        pa.default_memory_pool().release_unused()
        self._load_history(users, items["key"])
        pa.default_memory_pool().release_unused()

        self._rows = {"user": users, "item": select_columns(items, FACTOR_COLUMNS)}
        self._ranker = self._config.create_ranker(items)
        self._single_item_ranker = self._ranker
        if isinstance(self._ranker, BlendRanker):
            self._single_item_ranker = self._config.adapt_for_single_item().create_ranker(
                items, self._ranker.scorer.similarities
            )
        self._similarity_rankers: dict[EntityType, Ranker] = {}
        self._categories: dict[tuple[str, ...], tuple[CategoryEncoder, CategoryIndex]] = {}
        self._prepare_fold_in()
        self._predictor = Predictor.from_tables(
            self.parameters, source.id_types, lambda entity, function: function(self._rows[entity])
        )
        self._user_vectors = self.parameters.get_prediction_vectors(users, "user")
        self._item_vectors = self.parameters.get_prediction_vectors(items, "item")
        self._warm_up()

    def _load_tables(self) -> tuple[Columns, Columns]:
        """Index the ids, and return the users and items with only the columns that are scored."""
        self.parameters: ModelParameters = self.source.parameters
        users, items, catalogue = self.source.read_tables()
        self._catalogue_text: Columns = {}
        if catalogue is not None:
            items = build_inference_items(self.parameters, items, catalogue)
            self.parameters = build_inference_parameters(self.parameters)
            self._catalogue_text = select_columns(catalogue, filter(is_text_column, catalogue))
        user_id_type, item_id_type = self.source.id_types
        self.users = IdIndex(users, user_id_type, self.settings.userCol)
        self.items = IdIndex(items, item_id_type, self.settings.itemCol)
        self.user_ids = users["id"]
        self.item_ids = items["id"].to_numpy(zero_copy_only=False)
        is_suppressed = ~Popularity.is_recommendable(items)
        self.suppressed_items = np.flatnonzero(is_suppressed).astype(np.uint32)
        self._config = RankerConfig(
            self.parameters, self.settings.variety, "user", len(users["key"])
        )
        item_columns = (*self._config.get_scoring_columns(), *Blend.similarity_columns)
        return select_columns(users, FACTOR_COLUMNS), select_columns(items, item_columns)

    def _load_history(self, users: Columns, item_keys: np.ndarray) -> None:
        def index_segments(segments: list) -> tuple[UserHistoryIndex, list[CooMatrix]]:
            reader = EventLogReader(users["key"], item_keys)
            history = build_history_index(
                self.parameters,
                users,
                item_keys,
                reader.merge_segments(segments),
                self.source.batch_log.batch_order,
                typed_event_count=self.source.event_count if self.settings.eventCol else 0,
            )
            return history, reader.zero_weight_events

        try:
            self.history, zero_weight_chunks = index_segments(self.source.stream_event_segments())
        except UnsortedEventsError:
            self.history, zero_weight_chunks = index_segments([self.source.load_events()])

        # A user whose weights sum to zero is cold, but `excludeSeen` still matches their events.
        self._zero_weight_events: EventIndex | None = None
        if zero_weight_chunks:
            events = CooMatrix.concat(zero_weight_chunks).sort_by_cell()
            self._zero_weight_user_keys = events.row_labels["key"]
            self._zero_weight_events = index_events(events, item_keys)

    def _prepare_fold_in(self) -> None:
        implicit = self.parameters.implicit_factors
        items = self._rows["item"]
        gram_matrices = compute_item_gram_matrices(implicit, items) if implicit else None
        self._fold_in_solver = FoldInSolver(self.parameters, items, gram_matrices)
        self._reference_time = self.history.decay_reference_time
        self._new_user_row = create_zero_rows(self._rows["user"], 1)
        if implicit and implicit.missing_scheme != "activity":  # then all new users share them
            self._new_user_row |= implicit.with_missing_weights("user", self._new_user_row)
        self._cold_batch = QueryBatch(
            self._new_user_row | {IS_KNOWN: np.array([False])},
            self.history.extend_user(None, NO_INDICES, self._config.blend),
        )

    def recommend(
        self, user: int | None, new_items: np.ndarray, k: int, filters: ItemFilters
    ) -> TopK:
        """Return one list, which is empty for a cold user that `coldStartStrategy` excludes."""
        batch = self._build_batch(user, new_items)
        if batch is None:
            return create_empty_top_k(1, 1)
        top_indices, scores = self._select_ranker(user, batch).rank(batch, k, filters)
        return top_indices, self._config.convert_scores(scores, batch.rows.get(IS_KNOWN))

    def find_similar(self, entity: EntityType, row: int, k: int, filters: ItemFilters) -> TopK:
        """Return the rows most similar to `row`. The first call copies that entity's vectors."""
        rows = self._rows[entity]
        if entity not in self._similarity_rankers:
            config = RankerConfig(self.parameters, 0, entity, len(rows["key"]), is_similarity=True)
            self._similarity_rankers[entity] = config.create_ranker(rows)
        batch = QueryBatch(slice_rows(rows, slice(row, row + 1)))
        return self._similarity_rankers[entity].rank(batch, k, filters)

    def predict(self, user: int | None, item: int | None) -> float:
        """Return the pair's prediction; NaN for a cold pair that `coldStartStrategy` excludes."""
        if (user is None or item is None) and not self._serves_cold_users:
            return np.nan
        predictions, _ = self._predictor.predict_pairs(
            self._predictor.select_row("user", self._user_vectors, user),
            self._predictor.select_row("item", self._item_vectors, item),
        )
        return float(predictions[0])

    def explain(self, user: int | None, new_items: np.ndarray, item: int) -> Explanations | None:
        """Explain the score of `item`, or return None if the user gets no list."""
        batch = self._build_batch(user, new_items)
        if batch is None:
            return None
        ranker = self._select_ranker(user, batch)
        if isinstance(ranker, BlendRanker):
            sequences = batch.get_latest_items()
            return explain_blend_scores(ranker.scorer, batch.rows, sequences, np.array([item]))

        # Only the rows of the history and of `item`, which comes last, are scored.
        history_items = np.union1d(self.history.select_positive_items(user), new_items)
        item_indices = np.append(history_items, item)
        indptr, local_indices = CsrIndices.from_row(np.arange(len(history_items)))
        explanations = explain_factor_scores(
            self._config.scoring_parameters,
            batch.rows,
            ItemSequences(indptr, local_indices, EMPTY_FLOATS, EMPTY_FLOATS, EMPTY_FLOATS),
            take_rows(self._rows["item"], item_indices),
            np.array([len(history_items)]),
        )
        reasons = explanations.reason_items
        reasons = np.where(reasons < 0, -1, item_indices[reasons])
        return Explanations(explanations.parts, reasons, explanations.reason_contributions)

    def select_seen_items(
        self, user_id: Any, user: int | None, exclude_seen: SeenFilter | bool
    ) -> np.ndarray:
        """Return the items that `exclude_seen` excludes. `user` is the row index of `user_id`."""
        if (
            user is None
            and user_id is not None
            and self._zero_weight_events
            and isinstance(exclude_seen, SeenFilter)
            and exclude_seen.max_age_by_event_type
        ):
            user_keys = self.users.compute_keys([user_id], "user")
            rows, has_events = search_keys(self._zero_weight_user_keys, user_keys)
            if has_events[0]:
                reference_time = self.history.get_reference_time(exclude_seen)
                return self._zero_weight_events.select_items(rows[0], exclude_seen, reference_time)
        return self.history.select_seen_items(user, exclude_seen)

    def get_category_limits(self, max_per: MaxPer) -> CategoryLimits:
        """Return the limits of `max_per`. Each combination of columns is indexed once."""
        columns = tuple(column for column, _ in max_per)
        if columns not in self._categories:
            catalogue = self._catalogue_text
            encoder = CategoryEncoder.from_catalogue(LocalPartitioned([catalogue]), max_per)
            codes = encoder.encode_items(self._rows["item"]["key"], catalogue)
            self._categories[columns] = encoder, CategoryIndex(codes, encoder.category_count)
        encoder, categories = self._categories[columns]
        return CategoryLimits(categories, encoder.encode_limits(max_per))

    def _build_batch(self, user: int | None, new_items: np.ndarray) -> QueryBatch | None:
        """Return the request's batch, with the row that an update with `new_items` would give."""
        if user is None:
            if len(new_items) == 0:
                return self._cold_batch if self._serves_cold_users else None
            row = dict(self._new_user_row)
        else:
            user_slice = slice(user, user + 1)
            row = slice_rows(self._rows["user"], user_slice)
            if len(new_items) == 0:
                return QueryBatch(row, self.history, user_slice)

        history = self.history.extend_user(user, new_items, self._config.blend)
        old_entries = self.history.get_entries(user)
        item_count = len(history.items.indices)
        row["popularity"] = row["popularity"] + (
            item_count - (old_entries.stop - old_entries.start)
        )
        row["count"] = np.array([item_count])
        row = self._fold_in_solver.solve_rows(row, history, self._reference_time, user is None)
        return QueryBatch(row, history)

    def _select_ranker(self, user: int | None, batch: QueryBatch) -> Ranker:
        if user is None and self._config.blend and is_single_item(batch.rows)[0]:
            return self._single_item_ranker
        return self._ranker

    def _warm_up(self) -> None:
        """Compile or load every kernel now, so that no request waits for the JIT compiler."""
        first_item = np.zeros(1, np.uint32)
        for allow_list in (None, first_item):
            filters = ItemFilters(CsrIndices.from_row(NO_INDICES), allow_list=allow_list)
            self.recommend(0, first_item, 1, filters)
            self.recommend(None, first_item, 1, filters)
            self.recommend(None, NO_INDICES, 1, filters)
        select_within_limits(np.zeros((1, 1)), np.zeros((1, 1)), first_item, 1)
        self.explain(0, first_item, 0)
        self.predict(0, 0)
        self.users.find_indices([0], "user")
        self.items.find_indices([0], "item")
