"""The report's sample users: their latest items, their test items, and each model's list."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Row, Window
from pyspark.sql import functions as F

from spark_cf.data.splits import Split
from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.ids import hash_ids
from spark_cf.evaluation.measurement import EvaluationOptions, read_test_pairs
from spark_cf.events.row_source import ArrowRowSource
from spark_cf.experiments.comparison import ModelResult
from spark_cf.ranking.seen_filter import parse_exclude_seen

_USER_COUNT = 3
_ITEMS_PER_LIST = 5
_REASONS_PER_ITEM = 2

Id = int | str


class Explanation(NamedTuple):
    """The features, and the items of the user's history, that add most to an item's score."""

    features: list[str]
    seed_items: list[Id]


@dataclass(frozen=True)
class RecommendedItem:
    """An entry of a sample user's list. It is a hit if the user has the item in the test data."""

    item: Id
    explanation: Explanation
    is_hit: bool


@dataclass(frozen=True)
class UserSample:
    """One user's latest training items, first test items, and list from each model by name."""

    user: Id
    latest_items: list[Id]
    test_items: list[Id]
    lists: dict[str, list[RecommendedItem]]

    def collect_item_ids(self) -> set[Id]:
        """Return every item that the report shows for this user."""
        item_ids = {*self.latest_items, *self.test_items}
        for entries in self.lists.values():
            for entry in entries:
                item_ids |= {entry.item, *entry.explanation.seed_items}
        return item_ids


def sample_users(
    results: list[ModelResult], split: Split, options: EvaluationOptions
) -> list[UserSample]:
    """Return a few users of `split`, with the list that each of `results` gives them."""
    train, test = split
    users = _select_users(train, test)
    latest_items = _collect_first_items(train, users, F.desc("time"))
    test_items = _collect_first_items(test, users, F.asc_nulls_last("time"))
    # The queries are read as test pairs, so each user needs an item. Only the users are used.
    queries = pa.table({"user": users, "item": [latest_items[user][0] for user in users]})
    explanations = {result.name: _explain_lists(result, queries, options) for result in results}

    recommended_items = {item for pairs in explanations.values() for _, item in pairs}
    is_recommended = F.col("user").isin(users) & F.col("item").isin(list(recommended_items))
    hits = set(map(tuple, test.where(is_recommended).select("user", "item").distinct().collect()))

    samples = []
    for user in users:
        lists = {
            model_name: [
                RecommendedItem(item, explanation, (user, item) in hits)
                for (list_user, item), explanation in pairs.items()
                if list_user == user
            ]
            for model_name, pairs in explanations.items()
        }
        samples.append(UserSample(user, latest_items[user], test_items[user], lists))
    return samples


def collect_titles(samples: list[UserSample], titles: DataFrame | None) -> dict[str, str]:
    """Return the title of each item in `samples` by its id as a string, from (item, title) rows."""
    if titles is None:
        return {}
    item_ids = [str(item) for sample in samples for item in sample.collect_item_ids()]
    string_titles = titles.select(F.col("item").cast("string"), "title")
    return dict(map(tuple, string_titles.where(F.col("item").isin(item_ids)).collect()))


def _select_users(train: DataFrame, test: DataFrame) -> list[Id]:
    """Prefer users with test rows and a full history, then go by id hash, never by any result."""
    test_users = test.select("user", F.lit(True).alias("is_tested")).distinct()
    user_counts = train.groupBy("user").count().join(test_users, "user", "left")
    ordered_users = user_counts.orderBy(
        F.desc("is_tested"), F.least("count", F.lit(_ITEMS_PER_LIST)).desc(), F.xxhash64("user")
    )
    return [row["user"] for row in ordered_users.limit(_USER_COUNT).collect()]


def _collect_first_items(ratings: DataFrame, users: list[Id], order: Column) -> dict[Id, list[Id]]:
    """Return the first few items of each of `users`, by an `order` on each pair's latest `time`."""
    timestamp = F.col("timestamp") if "timestamp" in ratings.columns else F.lit(0)
    user_ratings = ratings.where(F.col("user").isin(users))
    pairs = user_ratings.groupBy("user", "item").agg(F.max(timestamp).alias("time"))
    rank = F.row_number().over(Window.partitionBy("user").orderBy(order, "item"))
    top_pairs = pairs.withColumn("rank", rank).where(F.col("rank") <= _ITEMS_PER_LIST)
    rows = top_pairs.orderBy("rank").collect()
    return {user: [row["item"] for row in rows if row["user"] == user] for user in users}


def _explain_lists(
    result: ModelResult, queries: pa.Table, options: EvaluationOptions
) -> dict[tuple[Id, Id], Explanation]:
    """Return the explanation of each (user, item) that `result` recommends, in rank order."""
    adapter = result.adapter
    query_pairs = read_test_pairs(adapter, ArrowRowSource(queries))
    seen_filter = parse_exclude_seen(options.exclude_seen, adapter.settings)
    partitions = adapter.recommend_items(query_pairs, min(options.k, _ITEMS_PER_LIST), seen_filter)
    lists = CooMatrix.concat(partitions.collect())
    if len(lists) == 0:
        return {}

    query_ids = queries["user"].combine_chunks()
    users_by_key = dict(zip(hash_ids(query_ids), query_ids.to_pylist(), strict=True))
    user_ids = [users_by_key[key] for key in lists.row_labels["key"][lists.row_indices]]
    item_ids = _lookup_item_ids(result, lists.column_labels["key"][lists.column_indices])
    pairs = list(zip(user_ids, item_ids, strict=True))

    if adapter.find_seed_items:
        seed_keys, has_seed = adapter.find_seed_items(lists)
        seed_ids = iter(_lookup_item_ids(result, seed_keys[has_seed]))
        return {
            pair: Explanation([], [next(seed_ids)])
            if is_seeded
            else Explanation(["popularity"], [])
            for pair, is_seeded in zip(pairs, has_seed, strict=True)
        }
    rows = result.model.explain(pa.table({"user": user_ids, "item": item_ids})).collect()
    rows_by_pair = {(row["user"], row["item"]): row for row in rows}
    return {pair: _summarise_explanation(rows_by_pair[pair]) for pair in pairs}


def _lookup_item_ids(result: ModelResult, item_keys: np.ndarray) -> list[Id]:
    rows = result.model.state.tables.items.select("id").collect_rows(np.unique(item_keys))
    return rows["id"].take(np.searchsorted(rows["key"], item_keys)).to_pylist()


def _summarise_explanation(row: Row) -> Explanation:
    """Return the largest positive contributions in a `row` of `CFModel.explain`."""
    contributions = row["parts"]
    features = [name for name, contribution in contributions.items() if contribution > 0]
    top_features = sorted(features, key=contributions.get)[::-1][:_REASONS_PER_ITEM]
    seed_items = [reason["item"] for reason in row["because"][:_REASONS_PER_ITEM]]
    return Explanation(top_features, seed_items)
