"""Lists of users to delete, which are read completely or rejected."""

import pytest

from spark_cf.errors import InputError
from spark_cf.io.options import ReadOptions
from spark_cf.io.user_lists import read_user_list

STORED_IDS = {"visitor", "item", "ann", "bob", "Jane Doe", "Jane", *"123456"}


@pytest.fixture
def read_users(local_backend, read_source, write_file, to_tuples):
    """A function that reads a list for a store with `STORED_IDS`. Keywords are read options."""
    like = read_source(write_file("1,2,3\n", "training.csv")).reading

    def read_users(text, **options):
        path = write_file(text)
        lookup = STORED_IDS.intersection
        users = read_user_list(local_backend, path, ReadOptions(**options), like, lookup)
        return [user for (user,) in to_tuples(users)]

    return read_users


@pytest.mark.parametrize(
    ("text", "options", "expected_users"),
    [
        ("visitor\nann\n", {}, ["visitor", "ann"]),
        ("visitor\n", {}, ["visitor"]),
        ("item\nann\n", {}, ["item", "ann"]),
        ("customer\nann\n", {}, ["ann"]),
        ("ann\n1\n2\n3\n", {}, ["ann", "1", "2", "3"]),
        ("Jane Doe\nJohn Roe\n", {}, ["Jane Doe", "John Roe"]),
        ("visitor\nann\n", {"header": True}, ["ann"]),
        ("1\n2\n", {"header": True}, ["1", "2"]),
        ("user,reason\nann,request\n", {}, ["ann"]),
        ("1,2,3\n4,5,6\n", {"user_col": 1}, ["1", "4"]),
        ("user,reason\nann,request\n,request\n", {"drop_bad_rows": True}, ["ann"]),
        ("", {}, []),
    ],
)
def test_every_listed_id_is_read(read_users, text, options, expected_users):
    assert read_users(text, **options) == expected_users


@pytest.mark.parametrize("drop_bad_rows", [False, True])
@pytest.mark.parametrize(
    "text",
    [
        "1,2,3\n4,5,6\n",
        "1,2\n3,4\n5,6\n",
        "visitor,ann,bob\ncy,dan,eve\n",
        "ann bob cy\ndan eve flo\n",
        "cy\nann,bob\ndan\neve\n",
        "1\n2\n3,4,5\n6\n",
    ],
)
def test_line_of_several_ids_raises_input_error(read_users, text, drop_bad_rows):
    with pytest.raises(InputError, match="one on a line"):
        read_users(text, drop_bad_rows=drop_bad_rows)
