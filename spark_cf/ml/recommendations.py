"""The methods of `CFModel` that return ranked lists. docs/lists.md describes their filters."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.pandas.types import from_arrow_schema

from spark_cf.events.row_source import RowSource, to_id_table
from spark_cf.model.state import Model
from spark_cf.ranking.recommendations import RecommendationTables, build_recommendation_tables
from spark_cf.ranking.request import RecommendArguments, RequestType, build_ranking_request
from spark_cf.ranking.seen_filter import ExcludeSeen
from spark_cf.spark.dataframes import tables_to_dataframe, to_row_source
from spark_cf.spark.operation import operation_scope

Table = Any  # A Spark or pandas DataFrame, or an Arrow table.
Ids = Table | Iterable[int] | Iterable[str]
MaxPer = Mapping[str, int] | None

# The public name of the `queries` argument, for error messages.
_QUERY_ARGUMENT_NAMES = {
    "users": "dataset",
    "items": "dataset",
    "baskets": "baskets",
    "related": "items",
    "similar items": "items",
    "similar users": "users",
}


class RecommendationMethods(ABC):
    """The mixin that gives `CFModel` its recommendation and similarity methods."""

    @property
    @abstractmethod
    def state(self) -> Model:
        """For spark-cf's own use: the engine's model."""

    @property
    @abstractmethod
    def spark(self) -> SparkSession:
        """The model's session."""

    def recommendForAllUsers(
        self,
        numItems: int,
        *,
        excludeSeen: ExcludeSeen = None,
        allowItems: Ids | None = None,
        blockItems: Ids | None = None,
        maxPer: MaxPer = None,
    ) -> DataFrame:
        """Recommend the top items for every user.

        Args:
            numItems: The maximum length of each list.
            excludeSeen: Which of a user's interactions exclude an item: a bool, event types, a
                maximum age, or a maximum age for each event type. By default all do; with
                `eventWeights`, only the highest-weighted type and those with negative weights.
            allowItems: The only items that may be recommended. With a user column, per user.
            blockItems: Items that may not be recommended. With a user column, per user.
            maxPer: For each catalogue column, the maximum number of items from one category.

        Returns:
            A row for each user, with `recommendations`: an array of (item, rating), best first.
            `rating` is the ranking score.

        Raises:
            InputError: `numItems` is out of range, or a filter is invalid.
        """
        return self._recommend("users", numItems, None, excludeSeen, allowItems, blockItems, maxPer)

    def recommendForUserSubset(
        self,
        dataset: Ids,
        numItems: int,
        *,
        excludeSeen: ExcludeSeen = None,
        allowItems: Ids | None = None,
        blockItems: Ids | None = None,
        maxPer: MaxPer = None,
    ) -> DataFrame:
        """Recommend the top items for the users in `dataset`.

        Args:
            dataset: A table with the user column, or a collection of user ids.
            numItems: The maximum length of each list.
            excludeSeen: As in `recommendForAllUsers`.
            allowItems: The only items that may be recommended. With a user column, per user.
            blockItems: Items that may not be recommended. With a user column, per user.
            maxPer: For each catalogue column, the maximum number of items from one category.

        Returns:
            A row for each user, with `recommendations`: an array of (item, rating), best first.
            An unknown user gets the trending items if `coldStartStrategy` is "baseline", and
            otherwise no row.

        Raises:
            InputError: `numItems` is out of range, or an id or a filter is invalid.
        """
        return self._recommend(
            "users", numItems, dataset, excludeSeen, allowItems, blockItems, maxPer
        )

    def recommendForBaskets(
        self,
        baskets: Table,
        numItems: int,
        *,
        excludeSeen: bool = True,
        allowItems: Ids | None = None,
        blockItems: Ids | None = None,
        maxPer: MaxPer = None,
    ) -> DataFrame:
        """Recommend the top items for anonymous baskets.

        Args:
            baskets: A table with `basket`, the item column and optionally the timestamp column.
            numItems: The maximum length of each list.
            excludeSeen: Whether to exclude the items in the basket.
            allowItems: The only items to recommend. With a basket column, per basket.
            blockItems: Items never to recommend. With a basket column, per basket.
            maxPer: For each catalogue column, the maximum number of items from one category.

        Returns:
            A row for each basket, with `recommendations`: an array of (item, rating), best first.

        Raises:
            InputError: `numItems` is out of range, a column is missing, or a filter is invalid.
        """
        rows = to_row_source(baskets, "The baskets")
        return self._recommend(
            "baskets", numItems, rows, excludeSeen, allowItems, blockItems, maxPer
        )

    def recommendForAllItems(
        self,
        numUsers: int,
        *,
        excludeSeen: ExcludeSeen = None,
        allowItems: Ids | None = None,
        blockItems: Ids | None = None,
    ) -> DataFrame:
        """Recommend the top users for every item.

        Args:
            numUsers: The maximum length of each list.
            excludeSeen: Which interactions with an item exclude a user, as in
                `recommendForAllUsers`.
            allowItems: The only items that get a list, or with a user column the allowed pairs.
            blockItems: Items that get no list, or with a user column the excluded pairs.

        Returns:
            A row for each item, with `recommendations`: an array of (user, rating), best first.

        Raises:
            InputError: `numUsers` is out of range, or a filter is invalid.
        """
        return self._recommend("items", numUsers, None, excludeSeen, allowItems, blockItems)

    def recommendForItemSubset(
        self,
        dataset: Ids,
        numUsers: int,
        *,
        excludeSeen: ExcludeSeen = None,
        allowItems: Ids | None = None,
        blockItems: Ids | None = None,
    ) -> DataFrame:
        """Recommend the top users for the items in `dataset`.

        Args:
            dataset: A table with the item column, or a collection of item ids.
            numUsers: The maximum length of each list.
            excludeSeen: Which interactions with an item exclude a user, as in
                `recommendForAllUsers`.
            allowItems: The only items that get a list, or with a user column the allowed pairs.
            blockItems: Items that get no list, or with a user column the excluded pairs.

        Returns:
            A row for each item, with `recommendations`: an array of (user, rating), best first.
            An unknown item gets the most active users if `coldStartStrategy` is "baseline", and
            otherwise no row.

        Raises:
            InputError: `numUsers` is out of range, or an id or a filter is invalid.
        """
        return self._recommend("items", numUsers, dataset, excludeSeen, allowItems, blockItems)

    def relatedItems(
        self,
        numItems: int,
        *,
        items: Ids | None = None,
        allowItems: Ids | None = None,
        blockItems: Ids | None = None,
        maxPer: MaxPer = None,
    ) -> DataFrame:
        """Recommend "also bought" items: for each item, the list for a basket of it alone.

        Args:
            numItems: The maximum length of each list.
            items: The query items, as a table or a collection of ids. By default, all items.
            allowItems: The only items that may be recommended.
            blockItems: Items that may not be recommended.
            maxPer: For each catalogue column, the maximum number of items from one category.

        Returns:
            A row for each item, with `recommendations`: an array of (item, rating), best first.

        Raises:
            InputError: `numItems` is out of range, or an id or a filter is invalid.
        """
        return self._recommend(
            "related",
            numItems,
            items,
            exclude_seen=True,
            allow_items=allowItems,
            block_items=blockItems,
            max_per=maxPer,
        )

    def similarItems(
        self,
        numItems: int,
        *,
        items: Ids | None = None,
        allowItems: Ids | None = None,
        blockItems: Ids | None = None,
        maxPer: MaxPer = None,
    ) -> DataFrame:
        """Find the nearest neighbours of each item.

        Args:
            numItems: The maximum length of each list.
            items: The query items, as a table or a collection of ids. By default, all items.
            allowItems: The only items that may be recommended.
            blockItems: Items that may not be recommended.
            maxPer: For each catalogue column, the maximum number of items from one category.

        Returns:
            A row for each known item, with `recommendations`: an array of (item, rating), where
            `rating` is the cosine similarity.

        Raises:
            InputError: `numItems` is out of range, or an id or a filter is invalid.
        """
        return self._recommend(
            "similar items",
            numItems,
            items,
            exclude_seen=False,
            allow_items=allowItems,
            block_items=blockItems,
            max_per=maxPer,
        )

    def similarUsers(self, numUsers: int, *, users: Ids | None = None) -> DataFrame:
        """Find the nearest neighbours of each user.

        Args:
            numUsers: The maximum length of each list.
            users: The query users, as a table or a collection of ids. By default, all users.

        Returns:
            A row for each known user, with `recommendations`: an array of (user, rating), where
            `rating` is the cosine similarity.

        Raises:
            InputError: `numUsers` is out of range, or an id is invalid.
        """
        return self._recommend("similar users", numUsers, users, exclude_seen=False)

    def _recommend(self, *args: Any, **kwargs: Any) -> DataFrame:
        """Return the result of `compute_recommendations` as a DataFrame."""
        with operation_scope():
            recommendations = self.compute_recommendations(*args, **kwargs)
            return recommendations_to_dataframe(self.spark, recommendations)

    def compute_recommendations(
        self,
        request_type: RequestType,
        k: int,
        queries: Ids | None = None,
        exclude_seen: ExcludeSeen = None,
        allow_items: Ids | None = None,
        block_items: Ids | None = None,
        max_per: MaxPer = None,
    ) -> RecommendationTables:
        """For spark-cf's own use: return the top `k` for each query, as Arrow tables."""

        def to_optional_source(ids: Ids | None, column: str, argument: str) -> RowSource | None:
            return None if ids is None else to_id_source(ids, column, argument)

        model = self.state
        item_column = model.settings.itemCol
        has_user_queries = request_type in ("users", "similar users")
        query_column = model.settings.userCol if has_user_queries else item_column
        arguments = RecommendArguments(
            request_type,
            k,
            queries=to_optional_source(queries, query_column, _QUERY_ARGUMENT_NAMES[request_type]),
            exclude_seen=exclude_seen,
            allow_items=to_optional_source(allow_items, item_column, "allowItems"),
            block_items=to_optional_source(block_items, item_column, "blockItems"),
            max_per=max_per,
        )
        return build_recommendation_tables(model, build_ranking_request(model, arguments))


def to_id_source(ids: Ids, column: str, argument: str) -> RowSource:
    """Wrap a table, or a flat collection of `ids` as a table with one `column`.

    `argument` names `ids` in error messages.
    """
    if isinstance(ids, RowSource):
        return ids
    table = ids if isinstance(ids, DataFrame) else to_id_table(ids, column, argument)
    return to_row_source(table, argument)


def recommendations_to_dataframe(
    spark: SparkSession, recommendations: RecommendationTables
) -> DataFrame:
    """Convert the result of `compute_recommendations` to a DataFrame."""
    schema = from_arrow_schema(recommendations.schema)
    return tables_to_dataframe(spark, recommendations.tables, schema)
