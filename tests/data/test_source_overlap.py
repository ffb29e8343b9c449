"""Rows that are in several files, for the readers that return rows and have no event log."""

import gzip
from collections import Counter

import pytest

from spark_cf.errors import InputError

START_TIME = 1_600_000_000


def format_events(user_indices, with_times=True):
    """Return a CSV file with one play for each user, whose index is also its time offset."""
    lines = [f"u{index},tea,1,{START_TIME + index if with_times else ''}" for index in user_indices]
    return "\n".join(["user,item,plays,time", *lines, ""])


@pytest.fixture
def count_users(read_source, write_file, tmp_path):
    """A function that writes files in order, reads them together and counts each user's rows."""

    def count_users(*contents, **options):
        for index, content in enumerate(contents):
            write_file(content, f"{index}.csv")
        source = read_source(tmp_path, **options)
        table = source.rows.get_local_table()
        assert source.description["rows"] == len(table)
        assert "source_index" not in table.column_names
        return Counter(table["user"].to_pylist())

    return count_users


@pytest.mark.parametrize(
    "text", ["user,item\nann,tea\nann,tea\n", "user,item,rating\nann,tea,4\nann,tea,4\n"]
)
def test_copy_of_file_counts_once(count_users, text):
    assert count_users(text, text) == {"ann": 2}


def test_compressed_copy_of_untimed_counts_counts_once(count_users, write_file):
    text = format_events([1], with_times=False)
    write_file(gzip.compress(text.encode()), "0.csv.gz")
    assert count_users(text) == {"u1": 1}


@pytest.mark.parametrize("options", [{}, {"weight_col": "none"}])
def test_rolling_exports_count_each_event_once(count_users, options):
    exports = [format_events(range(start, start + 10)) for start in (0, 4, 8)]
    assert count_users(*exports, **options) == {f"u{index}": 1 for index in range(18)}


def test_equal_row_among_different_rows_is_two_events(count_users):
    morning, afternoon = (
        "user,item,quantity,date\n" + "".join(f"{user},i1,1,2024-03-01\n" for user in users)
        for users in (["ann", "bob", "cy"], ["ann", "dan", "eve"])
    )
    assert count_users(morning, afternoon)["ann"] == 2


def test_export_of_whole_day_matches_equal_rows_of_both_halves(count_users):
    first_half = [0, 1, 2, 5, 9]
    second_half = [0, 3, 4, 6, 7, 8, 9]
    contents = map(format_events, [first_half, second_half, first_half + second_half])
    assert count_users(*contents) == Counter(f"u{index}" for index in first_half + second_half)


def test_equal_rows_of_one_write_are_separate_events(count_users, write_file):
    for index in range(2):
        write_file(format_events([1]), f"day/part-0000{index}.csv")
    assert count_users(format_events([2])) == {"u1": 2, "u2": 1}


def test_grown_copy_of_large_untimed_counts_counts_once(count_users):
    contents = (format_events(range(count), with_times=False) for count in (60, 70))
    assert count_users(*contents) == {f"u{index}": 1 for index in range(70)}


def test_small_equal_files_of_untimed_counts_raise_input_error(count_users):
    text = format_events([1], with_times=False)
    with pytest.raises(InputError, match="the same events or separate ones"):
        count_users(text, text)


def test_later_file_replaces_row_with_same_event_id(count_users):
    first_text = "line,user,item\n1,ann,tea\n2,bob,tea\n,cy,tea\n"
    second_text = "line,user,item\n1,ann,tea\n2,dan,tea\n,eve,tea\n"
    counts = count_users(first_text, second_text, event_id_col="line")
    assert counts == {"ann": 1, "cy": 1, "dan": 1, "eve": 1}
