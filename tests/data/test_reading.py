"""The readers of ratings, ids, titles, baskets, rules and catalogues, in this process."""

import bz2
import gzip
import json
import logging
import subprocess
import sys
from datetime import UTC, datetime

import pandas as pd
import pytest

from spark_cf.errors import InputError
from spark_cf.io import csv_parser, readers
from spark_cf.io.csv_dialect import SAMPLE_CHARACTERS

VALID_LINE = b"1,2,3\n"
LINE_COUNT_BEYOND_SAMPLE = SAMPLE_CHARACTERS // len(VALID_LINE) + 1


@pytest.fixture
def read_ids(local_backend, write_file, to_tuples):
    def read_ids(text, side="user"):
        rows = readers.read_ids(local_backend, write_file(text), side=side)
        assert rows.columns == [side]
        return sorted(row[0] for row in to_tuples(rows))

    return read_ids


def test_read_source_parses_and_describes_spreadsheet_export(
    read_source, write_file, to_tuples, caplog
):
    text = (
        "\ufeffExport of ratings;;;;;\r\n;;;;;\r\nNote; Score; Product ID; Customer; Action; Weight"
        '\r\nx; 4,5; "a; ""b"""; é; rate; 1\r\n  \r\n; ; 2; bob; view; 2,5\r\n;;;;;\r\n'
    )
    with caplog.at_level(logging.INFO, "spark_cf"):
        source = read_source(write_file(text))
    assert to_tuples(source.rows) == [
        ("é", 'a; "b"', 4.5, "rate", 1),
        ("bob", "2", None, "view", 2.5),
    ]
    description = json.loads(json.dumps(source.description))
    assert description["columns"]["item"] == "Product ID"
    assert description["rows"] == 2
    assert description["ignored_columns"] == ["Note"]
    assert "user = 'Customer'" in caplog.messages[-1]


def test_reading_csv_requires_no_heavy_dependency(write_file):
    script = """
import sys

class ImportBlocker:
    def find_spec(self, name, path, target=None):
        if name in ("pyspark", "py4j", "pandas", "clevercsv", "numba", "scipy", "deltalake"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, ImportBlocker())
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.io.readers import read_source

assert read_source(LocalBackend(), sys.argv[1]).description["rows"] == 1
"""
    subprocess.run([sys.executable, "-c", script, write_file("1,2,3,2024-01-31\n")], check=True)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_text_requires_encoding_option(parse_text, encoding):
    content = "user,item\n€,1\né,2\n".encode(encoding)
    with pytest.raises(InputError, match=r"--encoding \(encoding=\)"):
        parse_text(content)
    assert parse_text(content, encoding=encoding) == [("€", "1"), ("é", "2")]


def test_quoted_line_break_stays_in_its_record(read_source, write_file, to_tuples):
    path = write_file('user,item,review\n1,2,"good\n3,4,x"\n5,6,ok\n7,8\n')
    source = read_source(path, drop_bad_rows=True)
    assert to_tuples(source.rows) == [("1", "2"), ("5", "6")]
    assert source.description["dropped_rows"] == 1


def test_multiline_record_is_parsed_across_blocks(parse_text, monkeypatch):
    monkeypatch.setattr(csv_parser, "BLOCK_BYTES", 7)
    records = "".join(f'{user},2,"a\n\n3,4,""b""\n"\n' for user in range(20))
    assert parse_text(f"user,item,review\n{records}") == [(str(user), "2") for user in range(20)]


def test_unbalanced_quote_invalidates_only_its_row(parse_text):
    text = 'user,item,note\n1,2,"oops\n3,4,x\n5,6,"fine"\n'
    assert parse_text(text, drop_bad_rows=True) == [("3", "4"), ("5", "6")]


def test_invalid_rows_beyond_sample_raise_or_are_dropped(read_source, write_file, to_tuples):
    invalid_lines = [
        b"1,2,NaN",
        b"1,2",
        b"1,2,3,4",
        b",2,3",
        b"1,NULL,3",
        b"1,2,Infinity",
        b"1,2,1e99",
        b"1,2,4d",
        b'1,2,"1,234"',
        b"\xe9,2,3",
        b"x" * 1001 + b",2,3",
    ]
    last_lines = b"\n".join([*invalid_lines, b'"a,b",2,3'])
    path = write_file(VALID_LINE * LINE_COUNT_BEYOND_SAMPLE + last_lines)
    with pytest.raises(InputError, match=r"11 bad rows.*ratings.csv has '1,2,NaN'"):
        read_source(path)
    source = read_source(path, drop_bad_rows=True)
    assert source.description["dropped_rows"] == len(invalid_lines)
    assert to_tuples(source.rows) == [("1", "2", 3)] * LINE_COUNT_BEYOND_SAMPLE + [("a,b", "2", 3)]


def test_error_suggests_drop_bad_rows_for_any_number_of_missing_ids(parse_text):
    with pytest.raises(InputError, match=r"3 bad rows in 4.*--drop-bad-rows"):
        parse_text("user,item\n1,2\n,3\n,4\n,5\n")


def test_timestamps_in_mixed_formats_become_utc_seconds(parse_text):
    noon = int(datetime(2024, 1, 31, 12, tzinfo=UTC).timestamp())
    expected_seconds = {
        "2024-01-31T12:00:00": noon,
        "2024-01-31 13:00:00+01:00": noon,
        "2024-01-31T12:00:00.500Z": noon + 0.5,
        "2024-03-10 02:30:00": 1710037800,  # This time does not exist in New York.
        "2024/1/31": noon - 43_200,
        "31.01.2024 12:00": noon,
        "01/02/2024 12:00:00 AM": noon + 43_200,
        "31 Jan 2024 1:00 pm": noon + 3_600,
        "January 31, 2024": noon - 43_200,
        f"{noon}250": noon + 0.25,
    }
    invalid_times = ["2024-02-30", "2024-01-31 soon", "2024/1/31 25:00"]
    lines = [f"{time};1;{time}" for time in [*expected_seconds, *invalid_times]]
    rows = parse_text("\n".join(["user;item;time", *lines, "none;1;"]), drop_bad_rows=True)
    assert {user: seconds for user, _, seconds in rows} == expected_seconds | {"none": None}


def test_ambiguous_date_order_requires_option(parse_text):
    text = "1,2,3,01/02/2024\n"
    with pytest.raises(InputError, match=r"01/02/2024.*--day-first"):
        parse_text(text)
    assert parse_text(text, date_format="MM/dd/yyyy") == [("1", "2", 3, 1704153600)]


def test_directory_may_mix_dialects_and_codecs_but_not_roles(read_rows, write_file, tmp_path):
    write_file("user,item,rating\n1,2,3\n", "a.csv")
    write_file(gzip.compress(b"rating\titem\tuser\n5\t6\t7\n"), "more/b.csv.gz")
    write_file(bz2.compress(b"8;9;1\n"), "more/c.csv.bz2")
    write_file("", "_SUCCESS")
    assert read_rows(tmp_path) == [("1", "2", 3), ("7", "6", 5), ("8", "9", 1)]
    assert read_rows(tmp_path / "*.csv") == [("1", "2", 3)]
    write_file("8,9\n", "d.csv")
    with pytest.raises(InputError, match="do not have the same columns"):
        read_rows(tmp_path)


def test_pandas_parquet_is_read_without_file_extension(read_rows, tmp_path):
    times = pd.to_datetime(["2024-01-02"] * 2)
    pd.DataFrame({"user": [1.0, 1.5], "item": 2, "time": times}).to_parquet(tmp_path / "ratings")
    assert read_rows(tmp_path / "ratings", drop_bad_rows=True) == [(1, 2, 1704153600)]


def test_malformed_json_line_is_invalid_row(read_rows, write_file):
    path = write_file('{"user": 1, "item": 2}\n{"user": 1, "it\n', "ratings.jsonl")
    with pytest.raises(InputError, match=r"""1 bad row in 2.*'\{"user": 1, "it'"""):
        read_rows(path)


def test_json_types_are_merged_across_blocks(read_rows, write_file, monkeypatch):
    monkeypatch.setattr("spark_cf.io.json_scan._BLOCK_CHARACTERS", 1)
    text = '{"user": 1, "item": 2}\n{"user": "a", "item": 3, "rating": 4}\n'
    assert read_rows(write_file(text, "ratings.jsonl")) == [("1", 2, None), ("a", 3, 4)]


@pytest.mark.parametrize(
    ("content", "file_name", "expected_message"),
    [
        ("", "a.csv", "has no rows"),
        ("user,item,rating\n", "a.csv", "has no rows"),
        ("[]", "a.json", "has no rows"),
        ('[{"user": 1, "item": 2}, {"us', "a.json", "not valid JSON"),
        (b"PK\x03\x04", "a.xlsx", "zip archive or a spreadsheet"),
        (b"PAR1 cut short", "a.parquet", "Cannot read"),
        (b"ORC\x00 cut short", "a.orc", "Cannot read"),
        (gzip.compress(b"1,2,3\n" * 50, mtime=0)[:-12], "a.csv.gz", "Cannot read"),
    ],
)
def test_empty_or_corrupt_file_raises_input_error(
    read_source, write_file, content, file_name, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        read_source(write_file(content, file_name))


def test_movielens_directory_provides_ratings_and_titles(
    local_backend, read_rows, write_file, to_tuples, tmp_path
):
    write_file("1::2::5::978300760\n", "ratings.dat")
    write_file('2::"Misérables", Les: II (1995)::Drama|Musical\n'.encode("latin-1"), "movies.dat")
    write_file("1::F::1::10::48067\n", "users.dat")
    assert read_rows(tmp_path) == [("1", "2", 5, 978300760)]
    titles = readers.read_titles(local_backend, tmp_path)
    assert to_tuples(titles) == [("2", '"Misérables", Les: II (1995)')]


@pytest.mark.parametrize(
    ("text", "side", "expected_ids"),
    [
        ("007\n7\n7\n", "user", ["007", "7"]),
        ("", "item", []),
        ("Toy Story\nThe Thing\n", "item", ["The Thing", "Toy Story"]),
        ("id\n1\n", "user", ["1"]),
        ("user,\n1,\n", "user", ["1"]),
        ('Leavers in March\n""\nUser ID\n1\n2\n', "user", ["1", "2"]),
        ("# from the shop\n1\n2\n", "user", ["1", "2"]),
        ("# from the shop\nitem\nplum jam\n", "item", ["plum jam"]),
        ("```csv\nitem\nplum jam\n```\n", "item", ["plum jam"]),
        ("```\n1\n```", "user", ["1"]),
        ("Toy Story\nUp\n1917\n", "item", ["1917", "Toy Story", "Up"]),
        ("Toy Story\nGame\n", "item", ["Game", "Toy Story"]),
        ("item\nToy Story\n1917\n300\n", "item", ["1917", "300", "Toy Story"]),
        ("1\t2\t3\n1\t4\t5\n", "item", ["2", "4"]),
    ],
)
def test_read_ids_returns_distinct_ids_of_list_or_table(read_ids, text, side, expected_ids):
    assert read_ids(text, side) == expected_ids


@pytest.mark.parametrize(
    "text", ["10,11,12", "10,11\n", "10 11 12\n", "10,11,12\n13,14,15\n", "user\n10;11", "[10, 11]"]
)
def test_read_ids_raises_for_several_ids_on_one_line(read_ids, text):
    with pytest.raises(InputError, match="one on a line"):
        read_ids(text)


@pytest.mark.parametrize("text", ["Sold out\n1917\n300\n", "Sold out\nitem\nplum jam\n"])
def test_read_ids_raises_if_first_line_may_be_title_or_id(read_ids, text):
    with pytest.raises(InputError, match="'Sold out' may be a title or an id"):
        read_ids(text, side="item")


@pytest.mark.parametrize(
    ("text", "expected_title"),
    [
        ("title,id\nUp,1\n", "Up"),
        ("1|Up|x|0\n1|Up, Up (1995)|y|1\n", "Up"),
        ("id,title\n1,Les\u00a0Mise\u0301rables\n", "Les Mis\u00e9rables"),
    ],
)
def test_read_titles_returns_one_normalized_title_per_item(
    local_backend, write_file, to_tuples, text, expected_title
):
    titles = readers.read_titles(local_backend, write_file(text))
    assert to_tuples(titles) == [("1", expected_title)]


@pytest.mark.parametrize(
    ("text", "expected_columns"),
    [
        ("sku,price\na,1\na,2\n", {"item": ["a"]}),
        ("customer,sku\n1,a\n", {"user": ["1"], "item": ["a"]}),
        ("basket,sku\n1,a\n", {"basket": ["1"], "item": ["a"]}),
    ],
)
def test_read_rule_returns_items_or_pairs(local_backend, write_file, text, expected_columns):
    rows = readers.read_rule(local_backend, write_file(text))
    assert rows.get_local_table().to_pydict() == expected_columns


def test_read_rule_raises_for_unrecognized_owner_column(local_backend, write_file):
    with pytest.raises(InputError, match="has the column 'email'"):
        readers.read_rule(local_backend, write_file("email,sku\nann,a\n"))


def test_read_catalogue_renames_feature_that_collides_with_item_column(local_backend, write_file):
    rows = readers.read_catalogue(local_backend, write_file("sku,code,rating\na,x,PG\n"), "code")
    assert rows.get_local_table().to_pylist() == [{"code": "a", "code_": "x", "rating": "PG"}]


def test_select_renames_columns_and_adds_null_column(read_source, write_file):
    rows = read_source(write_file("1,2,3\n")).rows.select({"sku": "item", "time": None})
    assert rows.get_local_table().to_pylist() == [{"sku": "2", "time": None}]
