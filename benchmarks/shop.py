"""A shop's lists: new items, "also bought" and variety on the real data in SPARK_CF_DATA, and what
rules and an index of neighbours cost on generated data. LightFM is included if it can be imported.
"""

from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.common import (
    DATA_DIRECTORY,
    cache_dataframe,
    consume_dataframe,
    get_generated_path,
    get_session,
    load_dataset,
    print_row,
    run_sections,
    select_cases,
    time_call,
)
from benchmarks.future import (
    PAIR_COLUMNS,
    Lists,
    fit_default_model,
    get_relevant_items,
    recommend_lists,
    score_lists,
    split_by_time,
)
from spark_cf import EIFCF, GALS
from spark_cf.data.generate import Shape

CATALOGUES = {"online-retail": "items.csv", "ml-latest-small": "movies.csv"}
VARIETIES = (0, 0.1, 0.2, 0.4, 0.7, 1, 2)


def load_catalogue(name: str) -> pd.DataFrame:
    items = pd.read_csv(DATA_DIRECTORY / name / CATALOGUES[name], dtype=str).fillna("")
    return items.rename(columns={items.columns[0]: "item"})


def collect_lists(frame: DataFrame) -> Lists:
    return dict(frame.select(frame.columns[0], "recommendations.item").toPandas().to_numpy())


def select_top_items(scores: np.ndarray, queries: pd.Index, items: pd.Index) -> Lists:
    top_items = np.argsort(-scores, axis=1, kind="stable")[:, :10]
    return dict(zip(queries, items.to_numpy()[top_items], strict=True))


def build_matrix(rows: pd.DataFrame, users: pd.Index, items: pd.Index) -> sparse.csr_array:
    cells = users.get_indexer(rows.user), items.get_indexer(rows["item"])
    ones = np.ones(len(rows), np.float32)
    return sparse.csr_array((ones, np.int32(cells)), (len(users), len(items))).sign()


def hold_out_items(rows: pd.DataFrame, seed: int = 0) -> tuple[pd.DataFrame, pd.DataFrame]:
    items = np.sort(rows["item"].unique())
    is_new = rows["item"].isin(np.random.default_rng(seed).permutation(items)[: len(items) // 5])
    return rows[~is_new], rows[is_new]


def compute_text_baselines(
    train: pd.DataFrame, new: pd.Index, items: pd.DataFrame
) -> Iterator[Lists]:
    """At random, by likeness of text to the user's items, and by LightFM on the same words."""
    users = pd.Index(train.user.unique())
    known = pd.Index(train["item"].unique())
    texts = items.set_index("item").agg(" ".join, axis=1)
    words = TfidfVectorizer(min_df=2, dtype=np.float32).fit(texts)
    known_features, new_features = (
        words.transform(texts.reindex(entry, fill_value="")) for entry in (known, new)
    )
    interactions = build_matrix(train, users, known)
    yield select_top_items(np.random.default_rng(0).random((len(users), len(new))), users, new)
    yield select_top_items((interactions @ known_features @ new_features.T).toarray(), users, new)
    if find_spec("lightfm"):
        from lightfm import LightFM

        peer = LightFM(64, loss="warp", random_state=0)
        peer.fit(sparse.coo_matrix(interactions), item_features=known_features, epochs=30)
        biases, vectors = peer.get_item_representations(new_features)
        yield select_top_items(peer.get_user_representations()[1] @ vectors.T + biases, users, new)


def benchmark_new_items() -> None:
    """A random fifth of the items is left out of training, and only those are ranked."""
    print_row("Data", "Users", "spark-cf", "Random", "Similar text", "LightFM")
    for name in select_cases(CATALOGUES):
        (train, test) = hold_out_items(load_dataset(name))
        items = load_catalogue(name)
        relevant_items = get_relevant_items(train, test)
        new = pd.Index(test["item"].unique())
        model = fit_default_model(train).withItems(items)
        own_results = collect_lists(model.recommendForAllUsers(10, allowItems=list(new)))
        entry = (
            score_lists(lists, relevant_items).mean()
            for lists in (own_results, *compute_text_baselines(train, new, items))
        )
        print_row(name, len(relevant_items), *(f"{ndcg:.4f}" for ndcg in entry))


def benchmark_features() -> None:
    """future.py's three windows, latest first, with and without the catalogue."""
    print_row("Data", "Window", "Users", "Without", "With", "Difference", "Its standard error")
    for name in select_cases(CATALOGUES):
        train = load_dataset(name)
        for window in (1, 2, 3):
            train, test = split_by_time(train)
            relevant_items = get_relevant_items(train, test)
            plain_model = fit_default_model(train)
            models = plain_model, plain_model.withItems(load_catalogue(name))
            plain_ndcg, catalogue_ndcg = (
                score_lists(recommend_lists(model, relevant_items.index), relevant_items)
                for model in models
            )
            statistics = (
                plain_ndcg.mean(),
                catalogue_ndcg.mean(),
                (catalogue_ndcg - plain_ndcg).mean(),
                (catalogue_ndcg - plain_ndcg).std() / len(plain_ndcg) ** 0.5,
            )
            print_row(
                name, window, len(relevant_items), *(f"{statistic:.4f}" for statistic in statistics)
            )


def hold_out_one_item(rows: pd.DataFrame, is_last: bool, seed: int = 0) -> tuple[Any, Any]:
    """The training rows; and for each user with two items, a `query_item` and a held-out one."""
    pairs = (
        rows.groupby(PAIR_COLUMNS, as_index=False).timestamp.min().sample(frac=1, random_state=seed)
    )
    pairs = pairs.sort_values("timestamp", ascending=False, kind="stable") if is_last else pairs
    position = pairs.groupby("user").cumcount()
    query_items = pairs[position == 1].rename(columns={"item": "query_item"})[
        ["user", "query_item"]
    ]
    queries = pairs[position == 0][PAIR_COLUMNS].merge(query_items)
    is_held_out = pd.MultiIndex.from_frame(rows[PAIR_COLUMNS]).isin(
        pd.MultiIndex.from_frame(queries[PAIR_COLUMNS])
    )
    return rows[~is_held_out], queries


def rank_by_cooccurrence(train: pd.DataFrame, query_items: pd.Index) -> Lists:
    """By the number of users who have both; ties go to the more popular item."""
    users = pd.Index(train.user.unique())
    items = train["item"].value_counts().index
    interactions = build_matrix(train, users, items).tocsc()
    lists_by_item = {}
    for item_indices in np.array_split(items.get_indexer(query_items), 1 + len(query_items) // 500):
        counts = (interactions[:, item_indices].T @ interactions).toarray()
        counts[np.arange(len(item_indices)), item_indices] = -1
        lists_by_item |= select_top_items(counts, items[item_indices], items)
    return lists_by_item


def benchmark_related() -> None:
    """One item of each user is held out, to be found in the list of one other of theirs."""
    print_row("Data", "Held out", "Users", "relatedItems", "Counts", "similarItems", "Margin")
    for name in select_cases(("online-retail", "amazon-toys")):
        for is_last in (False, True):
            train, queries = hold_out_one_item(load_dataset(name), is_last)
            model = fit_default_model(train)
            query_items = pd.Index(queries["query_item"].unique())
            relevant_items = pd.Series([{item} for item in queries["item"]], queries["query_item"])
            methods = model.relatedItems, model.similarItems
            own_results, similar = (
                score_lists(collect_lists(method(10, items=list(query_items))), relevant_items)
                for method in methods
            )
            counts = score_lists(rank_by_cooccurrence(train, query_items), relevant_items)
            margin = (
                (own_results - counts).mean()
                / (own_results - counts).std()
                * len(own_results) ** 0.5
            )
            statistics = (f"{entry.mean():.4f}" for entry in (own_results, counts, similar))
            print_row(
                name,
                "the last" if is_last else "any",
                len(own_results),
                *statistics,
                f"{margin:.1f}",
            )


def benchmark_variety() -> None:
    """NDCG@10 on the latest tenth, and the share of the items that are in some user's list."""
    print_row("Data", *(f"variety={value}" for value in VARIETIES))
    for name in select_cases(("online-retail", "amazon-toys", "movietweetings-100k")):
        train, test = split_by_time(load_dataset(name))
        relevant_items = get_relevant_items(train, test)
        model = fit_default_model(train)
        cells = []
        for value in VARIETIES:
            lists = collect_lists(model.setVariety(value).recommendForAllUsers(10))
            coverage = len(np.unique(np.concatenate([*lists.values()]))) / train["item"].nunique()
            cells.append(f"{score_lists(lists, relevant_items).mean():.4f} / {coverage:.0%}")
        print_row(name, *cells)


def benchmark_rules() -> None:
    """Seconds for everyone's top 10 on 10M ratings: medians of three. A rule's pairs are 10M."""
    ratings = cache_dataframe(get_session().read.parquet(get_generated_path("ml-10m")))
    items = ratings.select("item").distinct().toPandas()
    genres = np.random.default_rng(0).zipf(1.5, len(items)).clip(max=20)
    model = EIFCF().fit(ratings).withItems(items.assign(genre=genres))
    pairs = cache_dataframe(
        ratings.select("user", F.pmod(F.hash(*PAIR_COLUMNS), F.lit(len(items))).alias("item"))
    )
    half = items.sample(frac=0.5, random_state=0)
    filter_cases: dict[str, dict] = {
        "None": {},
        "allowItems, half the items": {"allowItems": half},
        "blockItems, half the items": {"blockItems": half},
        "allowItems, pairs": {"allowItems": pairs},
        "blockItems, pairs": {"blockItems": pairs},
        "excludeSeen, a year": {"excludeSeen": timedelta(365)},
        "maxPer, 3 of a genre": {"maxPer": {"genre": 3}},
    }

    def write_lists(filters: dict) -> None:
        consume_dataframe(model.recommendForAllUsers(10, **filters))

    # In turns, and after a round that warms up the JVM, so that no rule pays for that.
    rounds = [
        [time_call(partial(write_lists, filters))[0] for filters in filter_cases.values()]
        for _ in range(4)
    ]
    seconds = dict(zip(filter_cases, np.median(rounds[1:], axis=0), strict=True))
    print_row("Rule", "Seconds", "Ratio")
    for name, duration in seconds.items():
        print_row(name, f"{duration:.2f}", f"{duration / seconds['None']:.2f}")


def benchmark_neighbours() -> None:
    """similarItems(10) on 200,000 items. Recall is of the exact lists' entries."""
    ratings = get_session().read.parquet(get_generated_path(Shape(10**6, 200_000, 10**7)))
    model = GALS(ranking="exposure").fit(ratings)
    lists = {}
    seconds = {}
    consume_dataframe(model.setSimilarity("approximate").similarItems(10))  # starts Spark's workers
    for similarity in ("approximate", "exact"):
        model.setSimilarity(similarity)
        seconds[similarity], frame = time_call(lambda: model.similarItems(10).localCheckpoint())
        lists[similarity] = collect_lists(frame)
    print_row("similarity", "Seconds", "Recall")
    for similarity, lists_by_item in lists.items():
        recalls = (
            np.isin(exact, lists_by_item[item]).mean() for item, exact in lists["exact"].items()
        )
        print_row(similarity, f"{seconds[similarity]:.1f}", f"{np.mean([*recalls]):.3f}")


if __name__ == "__main__":
    run_sections(
        __doc__,
        new_items=benchmark_new_items,
        features=benchmark_features,
        related=benchmark_related,
        variety=benchmark_variety,
        rules=benchmark_rules,
        neighbours=benchmark_neighbours,
    )
