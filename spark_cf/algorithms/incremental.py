"""The incremental update of any model: re-solving the changed rows exactly.

Every changed user is solved on their whole history. An item is solved only once the fraction
`itemGrowth` of its interactions has changed. That filter keeps popular items from dominating the
cost.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from spark_cf.engine.columns import (
    Columns,
    lookup_rows,
    overwrite_rows,
    search_keys,
    select_columns,
    sum_by_key,
)
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.keyed_table import EntityTables, EntityType, KeyedTable
from spark_cf.events.event_log import ChangeSet, EventLog
from spark_cf.kernels.hashing import compute_group_offsets
from spark_cf.model.component import CHANGE_COUNT, IS_NEW, ModelComponent
from spark_cf.model.confidence import ConfidenceFunction
from spark_cf.model.matrices import TrainingMatrices
from spark_cf.model.popularity import Popularity
from spark_cf.model.state import PENDING_CHANGE_COUNT, Model, ModelParameters, Staleness
from spark_cf.model.update_counts import CHANGE_COUNT_KEYS

IS_SELECTED = "mark"  # the temporary column of the rows to train

_TEMPORARY_COLUMNS = (IS_NEW, CHANGE_COUNT, IS_SELECTED)
# Indices into CHANGE_COUNT_KEYS. The first is indexed by is_new_user + 2 × is_new_item.
_REGION_INDICES = np.array([3, 0, 1, 2])
_DELETED_INDEX = CHANGE_COUNT_KEYS.index("deleted")
# If the solved items have a larger fraction of the changes, the users are solved a second time.
_MAX_STALE_ITEM_FRACTION = 0.1


def solve_changed_rows(
    update: IncrementalUpdate,
    tables: EntityTables | None = None,
    skipped_component: type[ModelComponent] | None = None,
) -> Model:
    """Re-solve the changed users, and then the items that pass the filter.

    Args:
        update: The previous model and the changes.
        tables: The tables to start from, instead of `update.tables`.
        skipped_component: A component that is already up to date in `tables`.
    """
    tables = _select_rows_to_solve(update, tables or update.tables)
    user_counts = _count_selection(tables.users)
    item_counts = _count_selection(tables.items)
    components = [
        component
        for component in update.parameters.components
        if type(component) is not skipped_component
    ]

    user_matrices = update.select_matrices(tables, lambda user, _: user, user_counts.pair_count)
    users = _solve_selected_rows(components, user_matrices, "user", tables.users, tables.items)
    items = tables.items
    if item_counts.selected_count:
        item_matrices = update.select_matrices(tables, lambda _, item: item, item_counts.pair_count)
        items = _solve_selected_rows(components, item_matrices, "item", items, users)
        if item_counts.change_count > _MAX_STALE_ITEM_FRACTION * user_counts.change_count:
            users = _solve_selected_rows(components, user_matrices, "user", users, items)

    return update.build_model(
        EntityTables(users, items),
        usersSolved=user_counts.selected_count,
        itemsSolved=item_counts.selected_count,
        itemsSkipped=item_counts.skipped_count,
    )


def _select_rows_to_solve(update: IncrementalUpdate, tables: EntityTables) -> EntityTables:
    """Add IS_SELECTED to `tables`, and reset the pending changes of the selected rows."""
    item_growth = update.previous_model.settings.itemGrowth
    is_rollback = update.is_rollback

    def select_rows(entity: EntityType, rows: Columns) -> Columns:
        pending_counts = rows[PENDING_CHANGE_COUNT]
        if is_rollback:
            is_selected = rows[IS_NEW]
        else:
            is_selected = rows[CHANGE_COUNT] > 0
            if entity == "item":
                is_selected &= pending_counts >= item_growth * (rows["count"] - pending_counts)
        return rows | {
            IS_SELECTED: is_selected,
            PENDING_CHANGE_COUNT: np.where(is_selected, 0, pending_counts),
        }

    return tables.map(select_rows)


class _SelectionCounts(NamedTuple):
    selected_count: int
    skipped_count: int  # of changed rows that are not selected
    pair_count: int  # of the selected rows
    change_count: int  # of the selected rows


def _count_selection(table: KeyedTable) -> _SelectionCounts:
    def count_partition(rows: Columns) -> tuple:
        is_selected = rows[IS_SELECTED]
        change_counts = rows[CHANGE_COUNT]
        return (
            is_selected.sum(),
            (change_counts[~is_selected] > 0).sum(),
            rows["count"][is_selected].sum(),
            change_counts[is_selected].sum(),
        )

    return _SelectionCounts(*map(int, table.sum(count_partition)))


def _solve_selected_rows(
    components: list[ModelComponent],
    matrices: TrainingMatrices,
    entity: EntityType,
    source: KeyedTable,
    destination: KeyedTable,
) -> KeyedTable:
    """Return `source` with its selected rows re-solved by each of `components` in order."""
    selected_rows = source.filter(lambda rows: rows[IS_SELECTED])
    solved_columns: list[str] = []
    for component in components:
        solution = component.solve_rows(matrices, entity, selected_rows, destination)
        if solution:
            selected_rows = selected_rows.join(solution)
            solved_columns += component.columns

    def overwrite_solved_rows(rows: Columns, solved_rows: Columns) -> Columns:
        return overwrite_rows(rows, select_columns(solved_rows, solved_columns))

    return source.map(overwrite_solved_rows, selected_rows)


@dataclass
class IncrementalUpdate:
    """A model and a change set of its event log: the input of an algorithm's update.

    In a rollback, only the rows that the restored model lacks are solved.
    """

    previous_model: Model
    change_set: ChangeSet
    is_rollback: bool = False

    @property
    def event_log(self) -> EventLog:
        """The event log after the changes."""
        return self.change_set.event_log

    @cached_property
    def tables(self) -> EntityTables:
        """The previous tables, aligned to the new event log's rows and counts.

        They have the extra columns IS_NEW and CHANGE_COUNT. The factors of new rows are zero.
        """
        components = self.previous_model.parameters.components
        is_rollback = self.is_rollback

        def align_rows(
            entity: EntityType, rows: Columns, stored_rows: Columns, change_counts: Columns
        ) -> Columns:
            keys = rows["key"]
            previous_rows = lookup_rows([stored_rows], keys)
            _, is_known = search_keys(stored_rows["key"], keys)
            rows = rows | lookup_rows([change_counts], keys) | {IS_NEW: ~is_known}
            pending_counts = previous_rows[PENDING_CHANGE_COUNT] + rows[CHANGE_COUNT]
            aligned_rows = previous_rows | rows | {PENDING_CHANGE_COUNT: pending_counts}
            for component in components:
                aligned_rows |= component.copy_forward(entity, rows, previous_rows, is_rollback)
            return aligned_rows

        change_count_tables = self._count_changes_per_row()
        return self.event_log.statistics.tables.map(
            align_rows, self.previous_model.tables, change_count_tables
        )

    def _count_changes_per_row(self) -> EntityTables:
        def count_changes(labels: Columns, indices: np.ndarray) -> Columns:
            counts = np.diff(compute_group_offsets(indices, len(labels["key"])))
            return {"key": labels["key"], CHANGE_COUNT: counts}

        plan = self.event_log.plan
        changes = self.change_set.changes
        user_counts = changes.map(lambda pairs: count_changes(pairs.row_labels, pairs.row_indices))
        item_counts = changes.map(
            lambda pairs: count_changes(pairs.column_labels, pairs.column_indices)
        )
        return EntityTables(
            plan.users.create_table(user_counts),
            plan.items.shuffle_to_table(item_counts, sum_by_key),
        )

    @cached_property
    def change_counts(self) -> dict[str, int]:
        """The number of changed pairs under each of CHANGE_COUNT_KEYS."""

        def count_regions(
            pairs: CooMatrix, users: Columns, item_chunks: list[Columns]
        ) -> np.ndarray:
            users = lookup_rows([users], pairs.row_labels["key"])
            items = lookup_rows(item_chunks, pairs.column_labels["key"])
            is_new_user = users[IS_NEW][pairs.row_indices]
            is_new_item = items[IS_NEW][pairs.column_indices]
            regions = _REGION_INDICES[is_new_user + 2 * is_new_item]
            key_indices = np.where(pairs.values.get("deleted", False), _DELETED_INDEX, regions)
            return np.bincount(key_indices, minlength=len(CHANGE_COUNT_KEYS))

        users, items = self.tables.select(IS_NEW)
        changes = self.change_set.changes
        counts = changes.map(count_regions, users.partitions, items.fetch_item_rows(changes))
        return dict(zip(CHANGE_COUNT_KEYS, counts.reduce(np.add).tolist(), strict=True))

    @cached_property
    def staleness(self) -> Staleness:
        """The previous model's staleness, plus this update's changes."""
        previous = self.previous_model.staleness
        change_count = previous.change_count + sum(self.change_counts.values())
        return previous.replace(change_count=change_count)

    @cached_property
    def parameters(self) -> ModelParameters:
        """The previous parameters, with the new event log's rating range and user count."""
        previous = self.previous_model.parameters
        if self.is_rollback:
            return previous.replace(popularity=Popularity(has_suppressed_rows=True))
        statistics = self.event_log.statistics
        scale = previous.scale
        if statistics.rated_count:
            scale = scale.replace(
                min_rating=statistics.min_rating, max_rating=statistics.max_rating
            )
        ranking = previous.ranking.replace(user_count=statistics.size.users)
        return previous.replace(scale=scale, ranking=ranking)

    def select_matrices(
        self,
        tables: EntityTables,
        predicate: Callable[[np.ndarray, np.ndarray], np.ndarray],
        max_pair_count: int,
    ) -> TrainingMatrices:
        """Return the training matrices of a subset of the event log's pairs.

        Args:
            tables: Tables with the column IS_SELECTED.
            predicate: Maps the IS_SELECTED of each pair's user and item to whether it is kept.
            max_pair_count: An upper bound on the size of the subset, which decides its placement.
        """

        def select_pairs(pairs: CooMatrix, users: Columns, item_chunks: list[Columns]) -> CooMatrix:
            items = lookup_rows(item_chunks, pairs.column_labels["key"])
            is_user_selected = users[IS_SELECTED].take(pairs.row_indices)
            is_item_selected = items[IS_SELECTED].take(pairs.column_indices)
            # Confidences can depend on the user's total count, which filtering would lose.
            user_counts = np.diff(pairs.compute_indptr())
            pairs = pairs.drop_ids(**pairs.values)
            pairs = replace(pairs, row_labels=pairs.row_labels | {"count": user_counts})
            return pairs.filter(predicate(is_user_selected, is_item_selected)).drop_empty_labels()

        event_log = self.event_log
        interactions = event_log.interactions
        users, items = tables.select(IS_SELECTED)
        selected_pairs = interactions.map(
            select_pairs, users.partitions, items.fetch_item_rows(interactions)
        )
        plan = event_log.plan.adapt_for_update(max_pair_count)
        implicit_factors = self.parameters.implicit_factors
        confidence = implicit_factors.confidence if implicit_factors else ConfidenceFunction()
        return TrainingMatrices(
            event_log, plan, plan.persist_ratings(selected_pairs), self.parameters.scale, confidence
        )

    def build_model(self, tables: EntityTables, **extra_counts: int) -> Model:
        """Return the updated model, with `extra_counts` added to the counts of its last update."""

        def drop_temporary_columns(_: EntityType, rows: Columns) -> Columns:
            return {name: values for name, values in rows.items() if name not in _TEMPORARY_COLUMNS}

        event_log = self.event_log
        tables = tables.map(drop_temporary_columns)
        self.parameters.require_finite(tables)
        model = replace(
            self.previous_model,
            size=event_log.statistics.size,
            tables=tables,
            parameters=self.parameters,
            staleness=self.staleness,
            get_event_log=lambda: event_log,
        )
        return model.with_last_update(self.change_counts | extra_counts)
