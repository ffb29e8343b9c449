"""The rules by which batches join the event log, on models that need no JVM."""

import math
import time

import local
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.errors import HeldError, InputError
from spark_cf.events.reconciliation import AmbiguousBatchError
from spark_cf.events.row_counts import RowCounts
from spark_cf.store import persistence
from spark_cf.training import update
from spark_cf.training.batch_transfer import inherit_batches, list_kept_batches, restore_event_log
from spark_cf.training.fit import fit_model, prepare_training_data

DAY = 86_400
MARCH = 1_709_251_200
FAST_SETTINGS = {"rank": 2, "maxIter": 1, "numPartitions": 3, "ranking": "exposure"}
BASE_USER = 99
BASE_ROWS = [(BASE_USER, item, 3.0, MARCH, 1.0) for item in range(4)]  # so the log is never empty

small_ids = st.integers(0, 2)
timed_rows = st.tuples(
    small_ids,
    small_ids,
    st.sampled_from([None, 1.0, 4.0]),
    st.sampled_from([MARCH + day * DAY for day in range(6)]),
    st.sampled_from([-1, 1, 2]),
)


def fit_base(rows=(), **settings):
    return local.fit_model([*BASE_ROWS, *rows], **FAST_SETTINGS | settings)


def fit_sources(rows_by_name, **settings):
    """Fit on several sources at once, as `train` does on a directory."""
    tables = [local.to_row_source(rows).table.to_pandas() for rows in rows_by_name.values()]
    rows = pd.concat(table.assign(source_index=index) for index, table in enumerate(tables))
    algorithm = ALGORITHMS["gals"]
    settings = algorithm.settings_class.from_dict(FAST_SETTINGS | settings)
    training_data = prepare_training_data(
        LocalBackend(), local.to_row_source(rows), algorithm, settings, source_names=[*rows_by_name]
    )
    return fit_model(training_data, algorithm, settings)


def get_values(model, column="weight"):
    interactions = local.get_interactions(model, column)
    return {pair: value for pair, (value,) in interactions.items() if pair[0] != BASE_USER}


def count_records(model):
    return sum(model.get_event_log().records.map(len).collect())


def drop_batch(model, batch_index):
    return update.apply_changes(model, model.get_event_log().drop_batches([batch_index]))


def create_purchases(day, users, weight=1):
    return [(user, day, None, MARCH + day * DAY + user, weight) for user in users]


@given(st.lists(timed_rows, max_size=25), st.randoms(use_true_random=False))
def test_overlapping_time_windows_in_any_order_equal_single_fit(rows, random):
    windows = [(0, 2), (1, 3), (3, 5), (2, 2)]
    random.shuffle(windows)
    sources = {"base": BASE_ROWS}
    for first, last in windows:
        if window_rows := [row for row in rows if first <= (row[3] - MARCH) // DAY <= last]:
            sources[f"days {first} to {last}"] = window_rows
    model = fit_base()
    for name, window_rows in list(sources.items())[1:]:
        model = local.update_model(model, window_rows, name=name)
        assert RowCounts.from_update(model.summary["lastUpdate"]).to_dict()["read"] == len(
            window_rows
        )

    columns = ("rating", "time", "weight")
    expected = local.get_interactions(fit_base(rows), *columns)
    assert local.get_interactions(model, *columns) == expected
    assert local.get_interactions(fit_sources(sources), *columns) == expected


def test_corrected_row_replaces_the_original_until_its_batch_is_dropped():
    rows = create_purchases(1, range(4))
    model = local.update_model(fit_base(), rows, name="a.csv")
    corrected_rows = [*create_purchases(1, [0], weight=10), *rows[1:]]
    model = local.update_model(model, corrected_rows, name="a.csv")
    assert get_values(model) == {(0, 1): 10, (1, 1): 1, (2, 1): 1, (3, 1): 1}
    counts = model.summary["lastUpdate"]
    assert (counts["newEvents"], counts["repeatedEvents"], counts["removedEvents"]) == (1, 3, 1)

    model = local.update_model(drop_batch(model, 2), corrected_rows, name="a.csv")
    assert get_values(model) == {(user, 1): 1 for user in range(4)}


def test_compaction_discards_removed_records_and_makes_their_removal_final():
    model = local.update_model(fit_base(), create_purchases(1, range(4)), name="table")
    model = local.update_model(model, create_purchases(1, [3]), name="table", is_snapshot=True)
    assert get_values(model) == {(3, 1): 1}
    compacted = update.with_event_log(model, model.get_event_log().discard_undo_records())
    assert count_records(compacted) == count_records(model) - 3
    with pytest.raises(InputError, match="cannot be dropped"):
        drop_batch(compacted, 2)


def test_source_overwritten_each_day_keeps_earlier_days_despite_late_event():
    model = local.update_model(fit_base(), create_purchases(1, range(6)), name="today.csv")
    tuesday = [(7, 7, None, MARCH + DAY + 1, 1), *create_purchases(2, range(6))]
    for rows in (tuesday, [*tuesday, *create_purchases(2, [8])]):
        model = local.update_model(model, rows, name="today.csv")
    assert len(get_values(model)) == 14


def test_source_rewritten_with_other_rows_in_same_time_range_is_ambiguous():
    model = local.update_model(fit_base(), create_purchases(1, range(4)), name="a.csv")
    other_rows = [(user, 5, *values) for user, _, *values in create_purchases(1, range(4))]
    with pytest.raises(AmbiguousBatchError, match=r"--accept.*--replace"):
        local.update_model(model, other_rows, name="a.csv")
    for resolution, expected_items in (("new", {1, 5}), ("duplicate", {5})):
        resolved = local.update_model(model, other_rows, name="a.csv", resolution=resolution)
        assert {item for _, item in get_values(resolved)} == expected_items


def test_dropped_night_of_growing_table_is_not_applied_again():
    rows = []
    model = fit_base()
    for day in range(1, 6):
        rows += create_purchases(day, range(2))
        model = local.update_model(model, rows, name="table", is_snapshot=True)
        if day == 4:
            model = drop_batch(model, 2)
    assert {item for _, item in get_values(model)} == {1, 3, 4, 5}


def test_event_that_two_sources_have_outlasts_dropping_either():
    rows = create_purchases(1, range(3))
    model = local.update_model(fit_base(), rows, name="a.csv")
    model = local.update_model(model, rows, name="b.csv")
    assert get_values(drop_batch(model, 1)) == get_values(drop_batch(model, 2)) == get_values(model)
    assert get_values(drop_batch(drop_batch(model, 1), 2)) == {}


def test_equal_row_in_sources_that_mostly_differ_is_two_events():
    sources = {
        name: [(user, 1, None, MARCH + DAY, 1) for user in users]
        for name, users in (("am.csv", (1, 2, 3)), ("pm.csv", (1, 4, 5)))
    }
    model = fit_base()
    for name, rows in sources.items():
        model = local.update_model(model, rows, name=name)
    assert get_values(model)[1, 1] == get_values(fit_sources(sources))[1, 1] == 2


def test_untimed_rating_that_returns_to_earlier_value_is_ambiguous():
    model = local.fit_model([(1, 1, 5.0), (2, 2, 3.0)], **FAST_SETTINGS)
    model = local.update_model(model, [(1, 1, 1.0)], name="b.csv")
    with pytest.raises(AmbiguousBatchError):
        local.update_model(model, [(1, 1, 5.0)], name="c.csv")
    for resolution, expected in (("new", 5), ("duplicate", 1)):
        resolved = local.update_model(model, [(1, 1, 5.0)], name="c.csv", resolution=resolution)
        assert get_values(resolved, "rating")[1, 1] == expected
    sources = {"a.csv": [(1, 1, 1.0)], "b.csv": [(1, 1, 5.0)]}
    assert get_values(fit_sources(sources), "rating") == {(1, 1): 5}


def test_event_id_identifies_an_event_across_sources_and_users():
    def create_rows(*rows):
        return pd.DataFrame(rows, columns=["line", "user", "item", "weight"])

    settings = FAST_SETTINGS | {"eventIdCol": "line"}
    model = local.fit_model(create_rows((1, 1, 1, 1), (2, 1, 1, 1), (2, 1, 1, 1)), **settings)
    assert get_values(model) == {(1, 1): 2}
    batch = create_rows(("1", 1, 1, 1), ("2", 7, 1, 4), ("3", 1, 1, 1))
    updated = local.update_model(model, batch)
    assert get_values(updated) == {(1, 1): 2, (7, 1): 4}
    assert get_values(drop_batch(updated, 1)) == {(1, 1): 2}
    with pytest.raises(InputError, match="eventIdCol"):
        local.update_model(model, create_rows((8, 1, 1, 1), (8, 1, 2, 1)))


def test_new_training_keeps_only_the_batches_that_its_input_lacks():
    monday = create_purchases(1, range(3))
    tuesday = create_purchases(2, range(3))
    model = local.update_model(fit_base(), monday, name="monday.csv")
    model = local.update_model(model, tuesday, name="tuesday.csv")
    for export, expected_names in (
        ([], ["monday.csv", "tuesday.csv"]),
        (monday, ["tuesday.csv"]),
        (monday + tuesday, []),
    ):
        inherited = inherit_batches(fit_base(export), model)
        assert get_values(inherited) == get_values(model)
        assert list_kept_batches(inherited.get_event_log()) == expected_names


def test_absorbed_batch_returns_with_an_older_export_and_expires_with_a_later_window():
    monday = create_purchases(1, range(3))
    model = local.update_model(fit_base(), monday, name="monday.csv")
    model = inherit_batches(fit_base(monday), model)
    assert get_values(inherit_batches(fit_base(), model)) == get_values(model)
    later_window = local.fit_model(create_purchases(5, range(3)), **FAST_SETTINGS)
    assert get_values(inherit_batches(later_window, model)) == get_values(later_window)


def test_kept_untimed_rating_does_not_override_a_later_one_that_the_input_has():
    model = fit_base(weightCol=None)
    model = local.update_model(model, [(1, 1, 1.0, None, 1)], name="monday.csv")
    model = local.update_model(model, [(1, 1, 5.0, None, 1)], name="tuesday.csv")
    inherited = inherit_batches(fit_base([(1, 1, 5.0, None, 1)], weightCol=None), model)
    assert local.get_interactions(inherited, "rating")[1, 1][0] == 5


def test_absorbed_row_is_paired_with_the_equal_row_of_its_own_source():
    morning = create_purchases(1, range(0, 8, 2))
    evening = [morning[0], *create_purchases(1, range(1, 9, 2))]
    model = local.update_model(fit_sources({"am": morning}), evening, name="pm")
    model = inherit_batches(fit_sources({"am": morning, "pm": evening}), model)
    rewritten = local.update_model(model, evening[:-1], name="pm")
    assert get_values(rewritten)[0, 1] == 2


def test_new_training_of_untimed_counts_that_may_include_a_batch_is_held():
    model = local.fit_model([(1, 1, None, None, 2)], **FAST_SETTINGS)
    model = local.update_model(model, [(1, 1, None, None, 3)])
    same_export = local.fit_model([(1, 1, None, None, 2)], **FAST_SETTINGS)
    assert get_values(inherit_batches(same_export, model)) == {(1, 1): 5}
    with pytest.raises(HeldError, match="--keep-batches"):
        inherit_batches(local.fit_model([(1, 1, None, None, 5)], **FAST_SETTINGS), model)


def test_restored_log_has_earlier_training_and_the_changes_since():
    table = create_purchases(1, range(3))
    good_model = fit_sources({"base": BASE_ROWS, "table": table})
    bad_model = fit_sources({"bad": create_purchases(8, range(5)), "table": table})
    new_table = [*table[1:], *create_purchases(2, [5])]
    bad_model = local.update_model(bad_model, new_table, name="table", is_snapshot=True)
    restored = update.sync_to_log(good_model, restore_event_log(good_model, bad_model))
    assert get_values(restored).keys() == {(1, 1), (2, 1), (5, 2)}


def test_restored_log_keeps_row_that_rolled_off_after_a_snapshot():
    table = create_purchases(1, range(3))
    base_model = fit_sources({"base": BASE_ROWS, "table": table})
    table += create_purchases(2, [5])
    model = local.update_model(base_model, table, name="table", is_snapshot=True)
    model = inherit_batches(fit_base(), model)
    table += create_purchases(3, [6])
    model = local.update_model(model, table, name="table", is_snapshot=True)
    updated_base = local.update_model(base_model, table, name="table", is_snapshot=True)
    model = local.update_model(model, create_purchases(9, range(3)), name="table")
    restored = update.sync_to_log(base_model, restore_event_log(base_model, model))
    assert get_values(restored) == get_values(updated_base) | {(user, 9): 1 for user in range(3)}


def test_obsolete_untimed_ratings_are_no_evidence_that_an_input_has_their_batch():
    monday = [(user, 1, 1.0, None, 1) for user in range(3)]
    tuesday = [(user, 1, 5.0, None, 1) for user in range(2)]
    model = local.update_model(fit_base(weightCol=None), monday, name="monday.csv")
    model = local.update_model(model, tuesday, name="tuesday.csv")
    for sources in ({"monday.csv": monday, "tuesday.csv": tuesday}, {"tuesday.csv": tuesday}):
        model = inherit_batches(fit_sources({"base": BASE_ROWS} | sources, weightCol=None), model)
    assert get_values(model, "rating") == {(0, 1): 5, (1, 1): 5, (2, 1): 1}


def test_order_of_untimed_ratings_survives_an_export_that_has_both():
    monday = [(1, 1, 1.0, None, 1)]
    tuesday = [(1, 1, 5.0, None, 1)]
    model = local.update_model(fit_base(weightCol=None), monday, name="monday.csv")
    model = local.update_model(model, tuesday, name="tuesday.csv")
    for export in (monday + tuesday, tuesday):
        model = inherit_batches(fit_base(export, weightCol=None), model)
    assert get_values(model, "rating") == {(1, 1): 5}


def get_play_count(model):
    return local.get_interactions(model, "weight")[1, 1][0]


@pytest.mark.parametrize(
    ("counts", "dates", "expected"),
    [
        ("increments", None, 28),
        ("increments", [2, 2, 4, 3], 28),
        ("totals", None, 6),
        ("totals", [2, 3, 5, 4], 5),
    ],
)
def test_update_adds_increments_and_replaces_totals(counts, dates, expected):
    model = local.fit_model([(1, 1, None, dates and MARCH, 10)], counts=counts)
    for number, count in enumerate([3, 4, 5, 6]):
        batch = [(1, 1, None, dates and MARCH + dates[number] * DAY, count)]
        model = local.update_model(local.update_model(model, batch), batch)
    assert get_play_count(model) == expected


def test_identical_rows_count_within_batch_and_across_named_batches():
    duplicate_rows = [(1, 1, None, MARCH, 1)] * 2
    model = local.fit_model(duplicate_rows)
    assert (
        get_play_count(local.update_model(model, [*duplicate_rows, (2, 2, None, MARCH, 1)]))
        == get_play_count(model)
        == 2
    )
    for name in ("monday", "tuesday", "monday"):
        model = local.update_model(model, [(1, 1, None, None, 5)], name=name, is_distinct=True)
    assert get_play_count(model) == 12


def test_rewritten_untimed_batch_is_held_only_if_ambiguous():
    rows = [(user, 1, None, None, 2) for user in range(1, 5)]
    model = local.update_model(local.fit_model(BASE_ROWS), rows, name="today")
    assert (
        get_play_count(local.update_model(model, [*rows, (7, 7, None, None, 1)], name="today")) == 2
    )
    assert get_play_count(local.update_model(model, [(1, 1, None, None, 3)], name="today")) == 5
    with pytest.raises(HeldError, match="3 of the 4 rows"):
        local.update_model(model, rows[:3], name="today")


def test_repeated_full_export_does_not_grow_log():
    rows = list(BASE_ROWS)
    sizes = []
    model = local.fit_model(rows)
    for night in range(8):
        rows.append((1, night, 2.0, MARCH + night, 1))
        model = local.update_model(model, rows)
        sizes.append(count_records(model))
    assert sizes == list(range(len(BASE_ROWS) + 1, len(rows) + 1))
    assert get_values(model) == {(1, night): 1 for night in range(8)}


@pytest.mark.parametrize(
    "timestamp",
    [MARCH * 1000, MARCH * 10**9, pd.Timestamp("2024-03-01"), pd.Timestamp("2024-03-01").date()],
    ids=["milliseconds", "nanoseconds", "timestamp", "date"],
)
def test_duplicate_is_detected_across_time_units(timestamp):
    row = pd.DataFrame({"user": [1], "item": [1], "timestamp": [timestamp], "weight": [4]})
    model = local.update_model(
        local.fit_model(row), [(1, 1, None, MARCH, 4), (1, 1, None, MARCH + 1, 1)]
    )
    assert get_play_count(model) == 5


def test_deleted_user_rows_are_dropped_unless_later_or_readmitted():
    model = update.delete_users(
        local.fit_model([*BASE_ROWS, (1, 1, 2.0, MARCH, 1)]), local.to_row_source([(1,), (7,)])
    )
    assert model.summary["lastUpdate"]["unmatchedUsers"] == 1
    batch = [
        (1, 1, 2.0, MARCH, 1),
        (1, 2, 2.0, None, 1),
        (1, 3, 2.0, math.ceil(time.time()) + DAY, 1),
    ]
    model = local.update_model(model, batch)
    assert model.summary["lastUpdate"]["deletedRows"] == 2
    assert [item for user, item in local.get_interactions(model) if user == 1] == [3]
    model = local.update_model(update.readmit_users(model, local.to_row_source([(1,)])), batch)
    assert {
        pair: weight
        for pair, (weight,) in local.get_interactions(model, "weight").items()
        if pair[0] == 1
    } == {(1, item): 1 for item in (1, 2, 3)}


def test_save_applies_store_tombstones_to_new_model(tmp_path):
    rows = pd.DataFrame({"user": [1, 1, 2, 2], "item": [1, 2, 1, 2]})
    store = local.open_store(tmp_path)
    model = update.delete_users(local.fit_model(rows), local.to_row_source([(1,)]))
    persistence.save_version(
        update.delete_ratings(model, local.to_row_source([(2, 2)])),
        store,
        persistence.VersionRef(),
    )
    persistence.save_version(local.fit_model(rows.astype(str)), store, persistence.VersionRef())
    stored, _ = persistence.load_version(store)
    assert (list(local.get_interactions(stored)), stored.summary["deletedRows"]) == (
        [("2", "1")],
        3,
    )
