"""How well the default lists predict what users do next, on the real data in SPARK_CF_DATA.

The test is the latest tenth of the rows, and lists rank the whole catalogue for the users known in
training. Every test item that the user did not have before is relevant, even one that training
never saw. "Margin" is the blend's lead over the best of the others, in standard errors.
"""

import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from benchmarks.common import (
    DATA_DIRECTORY,
    get_session,
    load_dataset,
    print_row,
    run_sections,
    select_cases,
    split_randomly,
)
from spark_cf import EIFCF, GALS, Recommender

TIMED_DATASETS = (
    "movietweetings-100k",
    "amazon-toys",
    "online-retail",
    "ml-100k",
    "ml-latest-small",
)
HEADER = ("Data", "Users", "Blend", "Factors alone", "Trending", "Item-to-item", "Margin")
PAIR_COLUMNS = ["user", "item"]

Lists = dict[Any, list]


def split_by_time(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    is_test = rows.timestamp > rows.timestamp.quantile(0.9, interpolation="lower")
    return rows[~is_test], rows[is_test]


def fit_default_model(train: pd.DataFrame, blend: bool = True) -> Any:
    get_session()
    estimator, factor_ranking = (EIFCF, "combined") if "rating" in train else (GALS, "exposure")
    return estimator(**{} if blend else {"ranking": factor_ranking}).fit(train)


def get_relevant_items(train: pd.DataFrame, test: pd.DataFrame, repeats: bool = False) -> pd.Series:
    test = test[test.user.isin(train.user)]
    if not repeats:
        test = test[
            ~pd.MultiIndex.from_frame(test[PAIR_COLUMNS]).isin(
                pd.MultiIndex.from_frame(train[PAIR_COLUMNS])
            )
        ]
    return test.groupby("user")["item"].agg(set)


def score_lists(lists: Lists, relevant_items: pd.Series, top: int = 10) -> np.ndarray:
    """Each user's NDCG@10, or Recall@20."""
    hits = np.array(
        [
            [item in expected_items for item in lists[user]]
            for user, expected_items in relevant_items.items()
        ]
    )
    sizes = relevant_items.map(len).to_numpy()
    discounts = 1 / np.log2(np.arange(top) + 2)
    if top == 20:
        return hits.sum(1) / sizes
    return hits @ discounts / np.cumsum(discounts)[np.minimum(sizes, top) - 1]


def recommend_lists(model: Any, users: pd.Index, top: int = 10, repeats: bool = False) -> Lists:
    frame = model.recommendForUserSubset(list(users), top, excludeSeen=not repeats)
    return dict(frame.selectExpr("user", "recommendations.item").toPandas().to_numpy())


def compute_baseline_lists(
    train: pd.DataFrame, users: pd.Index, top: int, repeats: bool
) -> Iterator[Lists]:
    """Cosines to each item's 100 nearest, and then counts over the latest 2% and 10% of rows."""
    (user, user_ids), (item, item_ids) = (pd.factorize(train[name]) for name in PAIR_COLUMNS)
    interactions = sparse.csr_array((np.ones(len(user), np.float32), (user, item))).sign()
    normalised = (interactions / np.sqrt(interactions.sum(0))).tocsc()

    def find_nearest(items: np.ndarray) -> Any:
        cosines = (normalised[:, items].T @ normalised).toarray()
        cosines[np.arange(len(items)), items] *= repeats
        return sparse.csr_array(cosines * (cosines >= np.partition(cosines, -100)[:, [-100]]))

    def rank_items(scores: Any) -> Lists:
        lists_by_user = {}
        for user_indices in np.array_split(user_ids.get_indexer(users), 1 + len(users) // 500):
            values = (
                scores(user_indices) - 1e9 * (not repeats) * interactions[user_indices].toarray()
            )
            top_items = np.argpartition(-values, top)[:, :top]
            top_items = np.take_along_axis(
                top_items, np.argsort(-np.take_along_axis(values, top_items, 1)), 1
            )
            lists_by_user |= zip(
                user_ids[user_indices], item_ids.to_numpy()[top_items], strict=True
            )
        return lists_by_user

    chunks = np.array_split(np.arange(len(item_ids)), 1 + len(item_ids) // 500)
    similarities = sparse.vstack([find_nearest(chunk) for chunk in chunks])
    yield rank_items(lambda user_indices: (interactions[user_indices] @ similarities).toarray())
    times = train.get("timestamp", pd.Series(0, train.index))
    for fraction in (0.02, 0.1):
        counts = np.bincount(item[times >= times.quantile(1 - fraction)], minlength=len(item_ids))
        yield rank_items(lambda _, counts=counts: counts.astype(float))


def evaluate_dataset(
    name: str, train: Any, test: Any, top: int = 10, repeats: bool = False
) -> None:
    relevant_items = get_relevant_items(train, test, repeats)
    models = (
        recommend_lists(fit_default_model(train, blend), relevant_items.index, top, repeats)
        for blend in (True, False)
    )
    all_lists = (*models, *compute_baseline_lists(train, relevant_items.index, top, repeats))
    blend, factors, item_to_item, *trends = (
        score_lists(lists, relevant_items, top) for lists in all_lists
    )
    others = factors, max(trends, key=np.mean), item_to_item
    lead = blend - max(others, key=np.mean)
    margin = lead.mean() / lead.std() * len(lead) ** 0.5
    print_row(
        name,
        len(relevant_items),
        *(f"{values.mean():.4f}" for values in (blend, *others)),
        f"{margin:.1f}",
    )


def benchmark_latest() -> None:
    print_row(*HEADER)
    for name in select_cases(TIMED_DATASETS):
        evaluate_dataset(name, *split_by_time(load_dataset(name)))
    evaluate_dataset(
        "online-retail, with repeats", *split_by_time(load_dataset("online-retail")), repeats=True
    )


def benchmark_earlier() -> None:
    """The two windows before the latest."""
    print_row(*HEADER)
    for name in select_cases(TIMED_DATASETS):
        rows = split_by_time(load_dataset(name))[0]
        for offset in (1, 2):
            rows, test = split_by_time(rows)
            evaluate_dataset(f"{name}, {offset} back", rows, test)


def benchmark_updated() -> None:
    """Fitted on the first half of the rows, and then only updated, a twentieth at a time."""
    train, test = split_by_time(
        load_dataset("movietweetings-100k").sort_values("timestamp", kind="stable")
    )
    half = (len(train) + len(test)) // 2
    model = fit_default_model(train[:half])
    relevant_items = get_relevant_items(train, test)
    step = half // 10
    for start in range(half, len(train), step):
        model = model.update(train[start : start + step])
    print_row(
        "movietweetings-100k, only updated",
        score_lists(recommend_lists(model, relevant_items.index), relevant_items).mean(),
    )


def benchmark_last_item() -> None:
    """Each user's last item. As published, the item before it is given only with the request."""
    rows = load_dataset("beauty")
    offset = rows.groupby("user").timestamp.rank(ascending=False)
    print_row(*HEADER)
    evaluate_dataset("beauty, last item", rows[offset > 1], rows[offset == 1])
    with tempfile.TemporaryDirectory() as store:
        fit_default_model(rows[offset > 2]).save(store)
        recommend = Recommender.open(store).recommend
    lists = {
        user: [recommended for recommended, _ in recommend(user=user, items=[item], n=10)]
        for user, item in rows[offset == 2][PAIR_COLUMNS].to_numpy()
    }
    print_row(
        "beauty, as published",
        score_lists(lists, get_relevant_items(rows[offset > 1], rows[offset == 1])).mean(),
    )


def benchmark_untimed() -> None:
    """gowalla's published split, by Recall@20; and a random 30% of ml-1m, relevant from 4 stars."""
    rows = pd.read_csv(DATA_DIRECTORY / "gowalla" / "ratings.csv")
    print_row(*HEADER)
    evaluate_dataset("gowalla", rows[~rows.is_test][PAIR_COLUMNS], rows[rows.is_test], top=20)
    train, test = split_randomly(load_dataset("ml-1m"), 0.3)
    evaluate_dataset("ml-1m", train, test[test.rating >= 4])


if __name__ == "__main__":
    run_sections(
        __doc__,
        latest=benchmark_latest,
        earlier=benchmark_earlier,
        updated=benchmark_updated,
        last_item=benchmark_last_item,
        untimed=benchmark_untimed,
    )
