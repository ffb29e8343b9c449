"""Fits, updates and lists on LocalBackend, for tests that need no JVM."""

import pandas as pd

from spark_cf import Recommender
from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.cold_start import regression
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.events.event_log import to_arrow_tables
from spark_cf.events.row_source import ArrowRowSource, to_arrow_table, to_id_table
from spark_cf.files import Location
from spark_cf.ranking.recommendations import build_recommendation_tables
from spark_cf.ranking.request import RecommendArguments, build_ranking_request
from spark_cf.store.persistence import VersionRef, save_version
from spark_cf.store.versions import Store
from spark_cf.training import fit
from spark_cf.training.update import BatchOptions, apply_batch

COLUMN_DTYPES = {"user": "i8", "item": "i8", "rating": "f8", "timestamp": "f8", "weight": "f8"}


def to_row_source(rows, columns="user item rating timestamp weight"):
    """Convert a pandas DataFrame, or tuples that hold the first few of `columns`."""
    if not isinstance(rows, pd.DataFrame):
        names = columns.split()[: len(rows[0]) if rows else None]
        dtypes = {name: COLUMN_DTYPES[name] for name in names}
        rows = pd.DataFrame(rows, columns=names).astype(dtypes)
    return ArrowRowSource(to_arrow_table(rows, "rows"))


def fit_model(rows, algorithm="gals", **settings):
    algorithm = ALGORITHMS[algorithm]
    settings = algorithm.settings_class.from_dict(settings)
    source = to_row_source(rows)
    training_data = fit.prepare_training_data(LocalBackend(), source, algorithm, settings)
    return fit.fit_model(training_data, algorithm, settings)


def update_model(model, rows, **batch_options):
    return apply_batch(model, to_row_source(rows), BatchOptions(**batch_options))


def open_store(path):
    return Store(LocalBackend(), Location.from_path(path))


def get_interactions(model, *columns):
    """Return the values of `columns` for each (user, item) of the model's event log."""
    partitions = model.get_event_log().interactions.collect()
    tables = (table for partition in partitions for table in to_arrow_tables(partition))
    rows = (row for table in tables for row in table.to_pylist())
    return {(row["user"], row["item"]): tuple(row.get(name) for name in columns) for row in rows}


def attach_catalogue(model, catalogue):
    return regression.attach_catalogue(model, to_row_source(catalogue))


def recommend_with_scores(
    model,
    kind="users",
    n=10,
    queries=None,
    *,
    excludeSeen=None,
    allowItems=None,
    blockItems=None,
    maxPer=None,
):
    """Return each query's list of (id, score). `kind` is the request type."""

    def to_id_source(ids, column):
        return None if ids is None else ArrowRowSource(to_id_table(ids, column, column))

    arguments = RecommendArguments(
        kind,
        n,
        to_id_source(queries, "user" if kind.endswith("users") else "item"),
        excludeSeen,
        to_id_source(allowItems, "item"),
        to_id_source(blockItems, "item"),
        maxPer,
    )
    recommendations = build_recommendation_tables(model, build_ranking_request(model, arguments))
    tables = (table for partition in recommendations.tables.collect() for table in partition)
    rows = (row for table in tables for row in table.to_pylist())
    return {row["query"]: [tuple(entry.values()) for entry in row["lists"]] for row in rows}


def recommend_items(model, users=None, n=10, **filters):
    scored_lists = recommend_with_scores(model, "users", n, users, **filters)
    return {user: [item for item, _ in entries] for user, entries in scored_lists.items()}


def save_model(model, path):
    save_version(model, open_store(path), VersionRef())


def assert_same_lists(recommender, model, n=10):
    expected = recommend_with_scores(model, n=n)
    assert {user: recommender.recommend(user, n) for user in expected} == expected


def open_recommender(model, path, **settings):
    """Save `model` at `path`, and open it for serving."""
    save_model(model, path)
    return Recommender.open(path, **settings)
