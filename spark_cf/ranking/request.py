"""A batch job's ranking request: validated, with its ids and pairs partitioned like the model."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from spark_cf.engine import ids
from spark_cf.engine.columns import Columns
from spark_cf.engine.coo_matrix import CooMatrix, downcast_indices
from spark_cf.engine.keyed_table import EntityType
from spark_cf.engine.partitioned import LocalPartitioned, Partitioned
from spark_cf.engine.placement import ExecutionPlan
from spark_cf.errors import InputError
from spark_cf.events.column_mapping import ColumnMapping
from spark_cf.events.column_names import BASKET_COLUMN, is_owner_column
from spark_cf.events.event_log import repartition_by_user
from spark_cf.events.ingestion import ingest_rows, read_distinct_ids
from spark_cf.events.row_source import RowSource
from spark_cf.limits import MAX_LIST_LENGTH
from spark_cf.model.state import Model
from spark_cf.ranking.approximate import import_faiss
from spark_cf.ranking.category_limits import MaxPer, parse_max_per
from spark_cf.ranking.seen_filter import ExcludeSeen, SeenFilter, parse_exclude_seen
from spark_cf.settings import Settings

RequestType = Literal["users", "items", "baskets", "related", "similar items", "similar users"]


@dataclass(frozen=True)
class RankingRequest:
    """A validated request for lists.

    Attributes:
        query_entity: The entity type of the rows that get a list. A basket is a user.
        k: The length of the lists.
        output_columns: The output's names for the query id and the candidate id.
        subset: The ids of the queries; None for every row of their table.
        serves_cold_queries: Whether unknown ids in `subset` get a list.
        exclude_seen: Which seen pairs are excluded.
        allowed_items: The only items that any query may get.
        blocked_items: Items that no query may get.
        is_similarity: Whether the candidates are the rows most similar to each query.
        allowed_pairs: The only (query, candidate) pairs, sorted and partitioned by query.
        blocked_pairs: Excluded pairs, in the same layout.
        max_per: The category limits.
        baskets: The events of the baskets that are the queries.
        basket_type: The type of the baskets' ids.
        is_related: Whether each query is an item, to be ranked as a single-item basket.
    """

    query_entity: EntityType
    k: int
    output_columns: tuple[str, str]
    subset: Partitioned[Columns] | None = None
    serves_cold_queries: bool = False
    exclude_seen: SeenFilter | bool = False
    allowed_items: Partitioned[Columns] | None = None
    blocked_items: Partitioned[Columns] | None = None
    is_similarity: bool = False
    allowed_pairs: Partitioned[CooMatrix] | None = None
    blocked_pairs: Partitioned[CooMatrix] | None = None
    max_per: MaxPer = ()
    baskets: Partitioned[CooMatrix] | None = None
    basket_type: str = "bigint"
    is_related: bool = False

    @property
    def candidate_entity(self) -> EntityType:
        if self.is_similarity:
            return self.query_entity
        return "item" if self.is_related or self.query_entity == "user" else "user"

    @property
    def has_baskets(self) -> bool:
        return bool(self.baskets) or self.is_related

    @cached_property
    def query_count(self) -> int | None:
        """The number of queries; None if they are every row of their table."""
        queries = self.subset
        if self.baskets:
            queries = self.baskets.map(lambda events: events.row_labels)
        return sum(queries.map(lambda rows: len(rows["key"])).collect()) if queries else None


@dataclass(frozen=True)
class RecommendArguments:
    """A caller's unvalidated arguments. `queries` holds a subset of ids, or the baskets' rows."""

    request_type: RequestType
    k: int
    queries: RowSource | None = None
    exclude_seen: ExcludeSeen = None
    allow_items: RowSource | None = None
    block_items: RowSource | None = None
    max_per: Any = None


class _IdColumn(NamedTuple):
    name: str
    id_type: str


def validate_list_length(k: Any) -> int:
    """Return `k` as an int, or raise InputError if it is not a valid length for a list."""
    if isinstance(k, bool) or not isinstance(k, int | np.integer) or not 1 <= k <= MAX_LIST_LENGTH:
        raise InputError(f"The length of a list must be from 1 to {MAX_LIST_LENGTH:,}, not {k!r}.")
    return int(k)


def serves_cold_queries(settings: Settings) -> bool:
    """Return whether an unknown id gets a baseline list and prediction."""
    return settings.coldStartStrategy == "baseline"


def build_ranking_request(model: Model, arguments: RecommendArguments) -> RankingRequest:
    """Validate `arguments`, and read and partition their ids."""
    settings = model.settings
    request_type = arguments.request_type
    is_similarity = request_type in ("similar items", "similar users")
    if is_similarity and settings.similarity == "approximate":
        import_faiss()  # fail on the driver before any job runs, whatever the size of the request
    query_entity: EntityType = (
        "user" if request_type in ("users", "baskets", "similar users") else "item"
    )
    column_names = {"user": settings.userCol, "item": settings.itemCol}
    query_column = BASKET_COLUMN if request_type == "baskets" else column_names[query_entity]
    lists_users = request_type in ("items", "similar users")
    request = RankingRequest(
        query_entity,
        validate_list_length(arguments.k),
        (query_column, column_names["user" if lists_users else "item"]),
        serves_cold_queries=serves_cold_queries(settings) and not is_similarity,
        exclude_seen=parse_exclude_seen(arguments.exclude_seen, settings),
        is_similarity=is_similarity,
        max_per=parse_max_per(arguments.max_per, model.parameters.catalogue_metadata),
        is_related=request_type == "related",
    )

    # The column that pairs with the item column in per-query filters.
    user_column = None
    if request_type in ("users", "items"):
        user_column = _IdColumn(settings.userCol, model.get_id_type("user"))
    if request_type == "baskets":
        assert arguments.queries
        baskets, basket_type = _read_baskets(model, arguments.queries)
        request = replace(request, baskets=baskets, basket_type=basket_type)
        user_column = _IdColumn(BASKET_COLUMN, basket_type)
    elif arguments.queries:
        subset = read_distinct_ids(
            arguments.queries,
            query_column,
            model.get_id_type(query_entity),
            model.plan.get_partitioner(query_entity),
        )
        request = replace(request, subset=subset)

    allowed_items, allowed_pairs = _read_item_filter(
        model, arguments.allow_items, "allowItems", user_column, query_entity
    )
    blocked_items, blocked_pairs = _read_item_filter(
        model, arguments.block_items, "blockItems", user_column, query_entity
    )
    return replace(
        request,
        allowed_items=allowed_items,
        allowed_pairs=allowed_pairs,
        blocked_items=blocked_items,
        blocked_pairs=blocked_pairs,
    )


def _read_item_filter(
    model: Model,
    rows: RowSource | None,
    argument_name: str,
    user_column: _IdColumn | None,
    query_entity: EntityType,
) -> tuple[Partitioned[Columns] | None, Partitioned[CooMatrix] | None]:
    """Read `rows` as (items for all queries, None), or with `user_column` as (None, pairs)."""
    if rows is None:
        return None, None
    item_column = _IdColumn(model.settings.itemCol, model.get_id_type("item"))
    if user_column and rows.has_column(user_column.name):
        if query_entity == "item":
            return None, _read_pairs(rows, item_column, user_column, model.plan, query_entity)
        return None, _read_pairs(rows, user_column, item_column, model.plan, query_entity)
    _reject_user_columns(rows, argument_name, model.settings, user_column)
    return read_distinct_ids(rows, item_column.name, item_column.id_type, model.plan.items), None


def _reject_user_columns(
    rows: RowSource, argument_name: str, settings: Settings, user_column: _IdColumn | None
) -> None:
    """Raise InputError if `rows` look like pairs, whose items must not apply to all queries."""
    for column in (settings.userCol, BASKET_COLUMN):
        if rows.has_column(column):
            alternative = f", or pairs of {user_column.name} and item" if user_column else ""
            raise InputError(
                f"{argument_name} has the column '{column}', but these lists are not for "
                f"{column}s. Pass only the items{alternative}."
            )
    if user_column is None or len(rows.columns) <= 1:
        return
    for column in rows.columns:
        if column.lower() != settings.itemCol.lower() and is_owner_column(column):
            raise InputError(
                f"{argument_name} has the column '{column}'. To filter per {user_column.name}, "
                f"name it '{user_column.name}'. To apply the items to every list, drop it."
            )


def _read_baskets(model: Model, rows: RowSource) -> tuple[Partitioned[CooMatrix], str]:
    """Return the baskets' sorted events, partitioned like users, and the type of their ids."""
    time_column = model.settings.timestampCol
    if not (time_column and rows.has_column(time_column)):
        time_column = None
    mapping = ColumnMapping(BASKET_COLUMN, model.settings.itemCol, time=time_column)
    basket_type = mapping.infer_id_types(rows)[0]
    id_types = basket_type, model.get_id_type("item")
    chunks, statistics = ingest_rows(rows, mapping, id_types, skip_invalid=True)
    statistics.require_valid_rows("Fix the baskets.")
    if statistics.row_count == 0:
        no_labels, _ = ids.encode_ids(pa.array([], ids.ARROW_ID_TYPES[basket_type]))
        no_indices = np.empty(0, np.uint16)
        chunks = LocalPartitioned([[CooMatrix(no_labels, no_labels, no_indices, no_indices, {})]])
    return repartition_by_user(model.plan.users, chunks).persist(), basket_type


def _read_pairs(
    rows: RowSource,
    query_column: _IdColumn,
    candidate_column: _IdColumn,
    plan: ExecutionPlan,
    query_entity: EntityType,
) -> Partitioned[CooMatrix]:
    """Read (query, candidate) pairs, sorted and partitioned by query."""

    def encode_column(raw_ids: pa.ChunkedArray, column: _IdColumn) -> tuple[Columns, np.ndarray]:
        if raw_ids.null_count:
            raise InputError(ids.format_null_id_error(column.name))
        labels, indices = ids.encode_ids(ids.convert_ids(raw_ids, column.name, column.id_type))
        return {"key": labels["key"]}, downcast_indices(indices, len(labels["key"]))

    def parse_chunk(table: pa.Table) -> CooMatrix:
        query_labels, query_indices = encode_column(table[0], query_column)
        candidate_labels, candidate_indices = encode_column(table[1], candidate_column)
        return CooMatrix(query_labels, candidate_labels, query_indices, candidate_indices, {})

    columns = {"query": query_column.name, "candidate": candidate_column.name}
    return repartition_by_user(
        plan.get_partitioner(query_entity),
        plan.place_for_sort(rows.map_chunks(columns, parse_chunk)),
        lambda chunks: CooMatrix.concat(chunks).sort_by_row(),
    ).persist()
