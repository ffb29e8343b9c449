"""A Recommender gives the same results as a batch job. Only the last test starts a JVM."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import local
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from local import assert_same_lists, fit_model, open_recommender, open_store, save_model
from samples import generate_planted_ratings

from spark_cf import GALS, InputError, Recommender
from spark_cf.events.row_source import ArrowRowSource
from spark_cf.kernels.top_k import CandidateScanner, ScoringVectors
from spark_cf.ranking.explanation import explain_rows
from spark_cf.ranking.prediction import predict_table
from spark_cf.store import event_reader, persistence
from spark_cf.store.persistence import VersionRef, save_version
from spark_cf.training.update import sync_to_log

UNKNOWN_ID = 999
RATINGS = generate_planted_ratings().assign(timestamp=lambda rows: 10**9 + 3_600 * rows.index)
STRING_ID_RATINGS = RATINGS.assign(
    user="ü" + RATINGS.user.astype(str), item="i" + RATINGS["item"].astype(str)
)
WEIGHTED_RATINGS = RATINGS.assign(weight=2.0 * (1 + RATINGS.index % 3))
REPEATED_EVENTS = (
    pd.concat([RATINGS, RATINGS[::3].assign(timestamp=lambda rows: rows.timestamp + 10**6)])
    .drop(columns="rating")
    .assign(timestamp=lambda rows: rows.timestamp // 10**6)
)
MODEL_CASES = {
    "blend": ("gals", RATINGS, {}),
    "string ids, no timestamps": (
        "gals",
        STRING_ID_RATINGS.drop(columns="timestamp"),
        {"numPartitions": 3},
    ),
    "repeats": ("gals", REPEATED_EVENTS, {}),
    "with ratings": ("eifcf", RATINGS, {}),
    "exposure": ("gals", STRING_ID_RATINGS, {"ranking": "exposure"}),
    "combined": ("cluma", RATINGS, {"numClusters": 3, "ranking": "combined"}),
    "rating": ("incpp", RATINGS, {"ranking": "rating"}),
}


def apply_update(model, events):
    return local.update_model(model, events, is_accepted=True)


def recommend_in_batch(model, users, n, **filters):
    return local.recommend_with_scores(model, "users", n, users, **filters)


def assert_scores_close(actual, expected):
    assert dict(actual) == pytest.approx(dict(expected), abs=1e-3)


def get_unknown_id(events):
    return type(events.user.tolist()[0])(UNKNOWN_ID)


def create_pair_table(events):
    """Return every pair of five users and five items, with an unknown id on each side."""
    users = [*events.user.unique().tolist()[:5], get_unknown_id(events)]
    items = [*events["item"].unique().tolist()[:5], get_unknown_id(events)]
    return pa.Table.from_pylist([{"user": user, "item": item} for user in users for item in items])


@pytest.fixture(scope="module", params=MODEL_CASES)
def model_case(request, tmp_path_factory):
    """A model, a recommender opened from its store, and its training events."""
    algorithm, events, settings = MODEL_CASES[request.param]
    model = fit_model(events, algorithm, **settings)
    return model, open_recommender(model, tmp_path_factory.mktemp("store")), events


@pytest.fixture(scope="module")
def model():
    return fit_model(RATINGS)


@pytest.fixture(scope="module")
def recommender(model, tmp_path_factory):
    return open_recommender(model, tmp_path_factory.mktemp("store"))


@given(st.integers(0, 99), st.integers(1, 70), st.integers(1, 400), st.booleans())
def test_scanner_gives_single_query_the_same_list_as_in_a_batch(seed, rank, item_count, has_gate):
    rng = np.random.default_rng(seed)
    query_count = 16

    def generate_arrays(row_count):
        vectors = rng.normal(size=(row_count, rank)).round(seed % 4) * 0.3
        arrays = [vectors, rng.normal(size=row_count).round(1)]
        gate = [rng.normal(size=(row_count, 20)), rng.normal(size=row_count)]
        return arrays + gate if has_gate else arrays

    query_arrays = generate_arrays(query_count)
    scanner = CandidateScanner(ScoringVectors(*generate_arrays(item_count)))
    indptr = 3 * np.arange(query_count + 1)
    excluded = rng.integers(item_count, size=indptr[-1])
    top_indices, scores = scanner.select_top_k(ScoringVectors(*query_arrays), 7, indptr, excluded)
    for row in range(query_count):
        query = ScoringVectors(*(values[row : row + 1] for values in query_arrays))
        actual = scanner.select_top_k(query, 7, indptr[row : row + 2], excluded)
        np.testing.assert_array_equal(actual, [top_indices[[row]], scores[[row]]])


@pytest.mark.parametrize(
    ("n", "exclude_seen", "allowed_count", "blocked_count"),
    [(10, True, None, None), (500, False, None, 9), (5, True, 30, 9), (5, True, 0, None)],
)
def test_recommend_is_bit_identical_to_batch(
    model_case, n, exclude_seen, allowed_count, blocked_count
):
    model, recommender, events = model_case
    unknown_id = get_unknown_id(events)

    def select_items(count):
        return None if count is None else [*events["item"].unique().tolist()[:count], unknown_id]

    users = [*events.user.unique().tolist(), unknown_id]
    filters = {
        "excludeSeen": exclude_seen,
        "allowItems": select_items(allowed_count),
        "blockItems": select_items(blocked_count),
    }
    expected = recommend_in_batch(model, users, n, **filters)
    assert {user: recommender.recommend(user, n, **filters) for user in users} == expected
    assert recommender.recommend(n=n, **filters) == expected[unknown_id]


def test_similar_matches_batch(model_case):
    model, recommender, events = model_case
    blocked = events["item"].unique().tolist()[:9]
    expected = local.recommend_with_scores(model, "similar items", 5, blockItems=blocked)
    assert {item: recommender.similar(item, 5, blockItems=blocked) for item in expected} == expected
    assert recommender.similar(UNKNOWN_ID) == []


def test_predict_matches_batch(model_case):
    model, recommender, events = model_case
    pairs = create_pair_table(events)
    expected = predict_table(model, pairs, ("user", "item"), cold_is_nan=False).to_pylist()
    actual = [recommender.predict(**pair) for pair in pairs.to_pylist()]
    assert actual == pytest.approx(expected, 1e-5)


def test_explain_matches_batch(model_case):
    model, recommender, events = model_case
    pairs = create_pair_table(events)
    partitions, _ = explain_rows(model, ArrowRowSource(pairs))
    tables = [table for partition in partitions.collect() for table in partition]
    expected_rows = [row for table in tables for row in table.to_pylist()]
    assert len(expected_rows) == len(pairs)
    for expected in expected_rows:
        actual = recommender.explain(expected["user"], expected["item"])
        assert actual["score"] == pytest.approx(expected["score"], abs=1e-5)
        assert_scores_close(actual["parts"], expected["parts"])
        assert_scores_close(actual["because"], (reason.values() for reason in expected["because"]))


def test_explain_with_new_items_sums_to_list_score_and_cites_basket(model_case):
    _, recommender, events = model_case
    basket = events["item"].unique().tolist()[:3]
    for user in (None, events.user.tolist()[0]):
        for item, score in recommender.recommend(user, 3, items=basket):
            explanation = recommender.explain(user, item, items=basket)
            assert sum(explanation["parts"].values()) == pytest.approx(score, abs=1e-4)
            if user is None:
                assert dict(explanation["because"]).keys() <= set(basket)


def test_from_model_matches_opened_store(model_case):
    model, opened, events = model_case
    in_memory = Recommender.from_model(model)
    basket = events["item"].unique().tolist()[:3]
    for user in (*events.user.unique().tolist(), None):
        assert in_memory.recommend(user) == opened.recommend(user)
        assert in_memory.recommend(user, items=basket) == opened.recommend(user, items=basket)
    for pair in create_pair_table(events).to_pylist():
        assert in_memory.predict(**pair) == opened.predict(**pair)
        assert in_memory.explain(**pair) == opened.explain(**pair)


def test_blend_reads_basket_oldest_first(model, recommender):
    basket = [5, 6, 7]
    timestamps = RATINGS.timestamp.max() + np.arange(len(basket))
    events = pd.DataFrame({"user": UNKNOWN_ID, "item": basket, "timestamp": timestamps})
    settings = model.settings.with_values(itemGrowth=1e9)
    updated = apply_update(replace(model, settings=settings), events)
    # The user's row and events come from the update, and the items from the original model.
    tables = replace(updated.tables, items=model.tables.items)
    reference_model = replace(updated, tables=tables, parameters=model.parameters)
    expected = recommend_in_batch(reference_model, [UNKNOWN_ID], 100)[UNKNOWN_ID]
    assert_scores_close(recommender.recommend(n=100, items=basket), expected)
    assert recommender.recommend(items=basket) != recommender.recommend(items=basket[::-1])


def test_cold_start_strategy_drop_applies_to_cold_users_but_not_baskets(tmp_path):
    recommender = open_recommender(fit_model(RATINGS, coldStartStrategy="drop"), tmp_path)
    assert recommender.recommend(UNKNOWN_ID) == recommender.recommend(items=[UNKNOWN_ID]) == []
    assert np.isnan(recommender.predict(UNKNOWN_ID, 1))
    assert np.isnan(recommender.predict(1, UNKNOWN_ID))
    assert len(recommender.recommend(items=[1])) == 10


@pytest.mark.parametrize(
    ("algorithm", "events", "settings"),
    [
        ("gals", RATINGS, {"missingScheme": "activity"}),
        ("gals", WEIGHTED_RATINGS, {"halfLifeDays": 60}),
        (
            "gals",
            WEIGHTED_RATINGS.assign(
                weight=WEIGHTED_RATINGS.weight.where(RATINGS.index % 9 > 0, -2)
            ),
            {},
        ),
        ("eifcf", RATINGS, {"ranking": "combined"}),
    ],
    ids=["unweighted", "decay", "negative weights", "ratings"],
)
def test_recommend_with_new_items_matches_update(tmp_path, algorithm, events, settings):
    model = fit_model(events, algorithm, itemGrowth=1e9, popularityWeight=0, **settings)
    recommender = open_recommender(model, tmp_path)
    known_user = 3
    new_items = [5, 6, 5, int(events["item"][events.user == known_user].iloc[0])]
    for user in (known_user, UNKNOWN_ID):
        new_events = pd.DataFrame({"user": user, "item": new_items}).assign(
            weight=2.0, rating=np.nan, timestamp=events.timestamp.max()
        )
        expected = recommend_in_batch(apply_update(model, new_events), [user], 200)[user]
        actual = recommender.recommend(user, 200, items=[*new_items, UNKNOWN_ID])
        # For a known user, the update also solves the explicit factors, by another method.
        tolerance = 0.05 if algorithm == "eifcf" and user == known_user else 1e-3
        assert dict(actual) == pytest.approx(dict(expected), abs=tolerance)


def test_recommend_excludes_basket_items_unless_exclude_seen_is_false(recommender):
    assert dict(recommender.recommend(n=100, items=[1, 2])).keys() == {0, *range(3, 80)}
    assert len(recommender.recommend(n=100, items=[1, 2], excludeSeen=False)) == 80


def test_recommend_ignores_empty_or_unknown_new_items(recommender):
    assert recommender.recommend(3, items=[]) == recommender.recommend(3)
    assert recommender.recommend(3, items=[UNKNOWN_ID]) == recommender.recommend(3)


def test_recommend_converts_ids_to_integers(recommender):
    for user in ("3", 3.0, np.int16(3), np.str_("3")):
        assert recommender.recommend(user) == recommender.recommend(3)
    for items in (["1", "2"], np.array([1, 2]), iter([1.0, 2.0]), pd.Series([1, 2])):
        assert recommender.recommend(items=items) == recommender.recommend(items=[1, 2])


def test_recommend_converts_ids_to_strings(tmp_path):
    recommender = open_recommender(fit_model(RATINGS.astype({"user": str})), tmp_path)
    assert recommender.recommend(3) == recommender.recommend("3")
    assert recommender.recommend("3") != recommender.recommend("03") == recommender.recommend()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"user": "03"}, "not exactly (a whole number|an integer)"),
        ({"user": 1.5}, "not exactly (a whole number|an integer)"),
        ({"user": True}, "single ids"),
        ({"user": [1]}, "single ids"),
        ({"user": 2**70}, "64 bits"),
        ({"user": "\ud800"}, "not valid UTF-8"),
        ({"items": "tea"}, "as a list"),
        ({"items": [1, None]}, "null id"),
        ({"blockItems": [1, "a"]}, "one type"),
        ({"n": 0}, "from 1 to"),
        ({"excludeSeen": "no"}, "True or False"),
    ],
)
def test_recommend_raises_input_error_for_invalid_argument(
    recommender, arguments, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        recommender.recommend(**arguments)


def test_open_aggregates_events_across_segments(tmp_path, monkeypatch):
    events = WEIGHTED_RATINGS.drop(columns="rating")[:900]
    # User 500 and item 500 have one event each, which the first update cancels.
    only_events = pd.DataFrame(
        {"user": [500, 1], "item": [1, 500], "weight": 1.0, "timestamp": 10**9}
    )
    cancellations = pd.concat([events[:40], only_events]).assign(weight=lambda rows: -rows.weight)
    model = fit_model(pd.concat([events, only_events]), numPartitions=3)
    _, version_ref = save_version(model, open_store(tmp_path), VersionRef())
    for delay, batch in enumerate((cancellations, events[30:60]), start=1):
        model = apply_update(model, batch.assign(timestamp=batch.timestamp + delay))
        _, version_ref = save_version(model, open_store(tmp_path), version_ref)
    assert len(open_store(tmp_path).read_manifest().events) == 3

    for chunk_size in (7, 100_000):
        monkeypatch.setattr(event_reader, "EVENTS_PER_CHUNK", chunk_size)
        recommender = Recommender.open(tmp_path)
        assert_same_lists(recommender, model, 100)
        for row, is_seen in ((0, False), (35, True), (50, True)):
            scores_by_item = dict(recommender.recommend(events.user[row], 100))
            assert (events["item"][row] not in scores_by_item) == is_seen


def test_open_reads_event_files_that_are_not_sorted_by_user(model, tmp_path, monkeypatch):
    monkeypatch.setattr(event_reader, "EVENTS_PER_CHUNK", 500)
    save_model(model, tmp_path)
    for file in tmp_path.glob("data/*events*/*.parquet"):
        pq.write_table(pq.read_table(file).sort_by("item"), file)
    assert_same_lists(Recommender.open(tmp_path), model)


def test_items_added_after_rollback_target_are_suppressed_unless_allowed(model, tmp_path):
    updated = apply_update(model, RATINGS[:100].assign(item=500))
    restored = sync_to_log(model, updated.get_event_log(), is_rollback=True)
    recommender = open_recommender(restored, tmp_path)
    assert_same_lists(recommender, restored, 100)
    assert 500 not in dict(recommender.recommend(n=100)) | dict(recommender.similar(1, 100))
    assert 500 in dict(recommender.recommend(allowItems=[500]))


def test_open_serves_format_1_store():
    store_directory = Path(__file__).parent / "stores" / "format-1"
    recommender = Recommender.open(store_directory)
    model, _ = persistence.load_version(open_store(store_directory))
    assert_same_lists(recommender, model)
    assert not recommender.reload()
    for user, item, _, expected in json.loads(store_directory.with_suffix(".json").read_text()):
        assert recommender.predict(user, item) == pytest.approx(expected, abs=1e-5)


SERVER_SCRIPT = """
import os, signal, sys
from numba.core import event
from spark_cf import Recommender

for path in sys.argv[1:]:
    recommender = Recommender.open(path)
    known_user = "ü1" if path.endswith("strings") else 1
    item = recommender.recommend()[0][0]
    with event.install_recorder("numba:compiler_lock") as compilations:
        for user in (known_user, None):
            assert recommender.recommend(user)
            assert recommender.recommend(user, items=[item, item])
            assert recommender.explain(user, item)
            assert recommender.explain(user, item, items=[item])
            assert recommender.recommend(
                user, 1, excludeSeen=False, allowItems=[item], blockItems=[]
            )
        assert recommender.similar(item)
        assert recommender.predict(known_user, item)
        assert recommender.predict(999, 999)
    assert not compilations.buffer
assert not {"pyspark", "py4j", "faiss"} & sys.modules.keys()
if os.fork() == 0:  # as a pre-fork server does
    signal.alarm(60)
    os._exit(not Recommender.open(path).recommend())
assert os.wait()[1] == 0
"""


def test_server_imports_no_pyspark_and_compiles_nothing_during_requests(tmp_path):
    models = {
        "factors": fit_model(RATINGS, "eifcf", ranking="combined"),
        "decay": fit_model(WEIGHTED_RATINGS, halfLifeDays=60),
        "strings": fit_model(STRING_ID_RATINGS, "eifcf", numPartitions=3),
    }
    for name, model in models.items():
        save_model(model, tmp_path / name)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent.parent), "PATH": ""}
    command = [sys.executable, "-c", SERVER_SCRIPT, *(tmp_path / name for name in models)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_open_serves_partitioned_model_saved_from_spark(spark, tmp_path):
    estimator = GALS(placement="partitioned", numPartitions=2, maxIter=2)
    model = estimator.fit(spark.createDataFrame(RATINGS))
    model.save(tmp_path)
    recommender = Recommender.open(tmp_path)
    for user, entries in model.recommendForAllUsers(5).collect():
        assert recommender.recommend(user, 5) == [tuple(entry) for entry in entries]
