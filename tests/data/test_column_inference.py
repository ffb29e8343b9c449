"""Dialect detection, and the assignment of roles to columns."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spark_cf.errors import InputError
from spark_cf.io import readers
from spark_cf.io.options import ReadOptions

TIMESTAMP = 1_600_000_000
TAOBAO_ROWS = f"11,501,2400001,pv,{TIMESTAMP}\n12,502,2400002,buy,{TIMESTAMP}\n"


@pytest.mark.parametrize(
    ("text", "expected_first_row", "expected_count"),
    [
        ("1::2::3.5::978300760\n", ("1", "2", 3.5, 978300760), 1),
        ("1\t2\t3\t881250949", ("1", "2", 3, 881250949), 1),
        (" 1 2 3\n41   5  4 \n", ("1", "2", 3), 2),
        ("1;2;4,5\n", ("1", "2", 4.5), 1),
        ("```csv\nuser,item\n1,2\n```\n", ("1", "2"), 1),
        ("1, 2, 4\n1, 3, 5\n", ("1", "2", 4), 2),
        ("ann,Film Stars\nbob,up\n", ("ann", "Film Stars"), 2),
        ("ann,heat\nbob,up\n", ("ann", "heat"), 2),
        ("user_a,item_a\nuser_b,item_b\n", ("user_a", "item_a"), 2),
        (f"1|2|{TIMESTAMP}\n", ("1", "2", TIMESTAMP), 1),
        ("1,2,,1970-01-02\n", ("1", "2", None, 86_400), 1),
        ("My ratings of 2024\n\n1,2,3\n4,5,1\n", ("1", "2", 3), 2),
        ("\ufeffsep=;\r\nUser ID;Movie-Id;Stars\r\n1;2;3\r\n", ("1", "2", 3), 1),
        ("Exported,2024-01-31\nuser,item,rating\n1,2,3\n1,3,3\n", ("1", "2", 3), 2),
        (",title,item_id,USER\n0,Up,2,1\n", ("1", "2"), 1),
        ("user,item\n1,2\n\ufeffuser,item\nuser,item\n3,4\n\x1a", ("1", "2"), 2),
        ('user,item\n"a \\"b\\" \\\\",c\\d\n', ('a "b" \\', "c\\d"), 1),
        (
            f"user_id:token\titem_id:token\trating:float\ttimestamp:float\n1\t2\t3\t{TIMESTAMP}",
            ("1", "2", 3, TIMESTAMP),
            1,
        ),
        ("shopper,article_code\nann,tea\n", ("ann", "tea"), 1),
    ],
)
def test_reader_detects_delimiter_preamble_and_header(
    parse_text, text, expected_first_row, expected_count
):
    rows = parse_text(text)
    assert (rows[0], len(rows)) == (expected_first_row, expected_count)


@settings(max_examples=100)
@given(
    delimiter=st.sampled_from(",;\t| "),
    column_names=st.permutations(["userId", "item_id", "RATING", "Time", "note"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from(["", "\ufeff", "Ratings, as of 2024\n\n"]),
    texts=st.lists(st.text("ab7 ,;|'\"é", min_size=1), min_size=1, max_size=4),
)
def test_reader_round_trips_rows_in_any_csv_dialect(
    parse_text, delimiter, column_names, quoting, line_end, title, texts
):
    buffer = io.StringIO()
    writer = csv.DictWriter(
        buffer, column_names, delimiter=delimiter, quoting=quoting, lineterminator=line_end
    )
    writer.writeheader()
    writer.writerows(
        {"userId": f"{text}x", "item_id": 1, "RATING": 4, "Time": 5, "note": text} for text in texts
    )
    assert parse_text(title + buffer.getvalue()) == [
        (f"{text}x".strip(), "1", 4, 5) for text in texts
    ]


@pytest.mark.parametrize(
    ("text", "expected_columns"),
    [
        ("User_ID,Anime_ID,Feedback\n1,2,8", "User_ID Anime_ID rating=Feedback"),
        ("user,game,Hours\n1,Doom,273.5", "user game weight=Hours"),
        ("user,item,hours,rating\n1,2,273.5,4", "user item rating=rating"),
        ("user,item,feedback\n1,2,nice", "user item"),
        (
            "InvoiceNo,StockCode,Description,Quantity,InvoiceDate,UnitPrice,CustomerID\n"
            "536365,85123A,HEART,-6,12/13/2010 8:26,2.55,17850.0",
            "CustomerID StockCode timestamp=InvoiceDate weight=Quantity",
        ),
        ("client,uid,title,sku,content\nweb,1,Tea,2,good", "uid sku"),
        ("user,account_id,item,artist_id\n1,2,3,4", "user item"),
        ("user,item,time,date\n1,2,12:30,2024-01-31", "user item timestamp=date"),
        ("user,item,rating,score\n1,2,PG,4", "user item rating=score"),
        ("order_id,customer,product,categoryId,is_test\n9,1,2,7,False", "customer product"),
    ],
)
def test_roles_are_inferred_from_names_and_values(read_source, write_file, text, expected_columns):
    columns = read_source(write_file(text)).description["columns"]
    labels = [
        name if role in ("user", "item") else f"{role}={name}" for role, name in columns.items()
    ]
    assert " ".join(labels) == expected_columns


@pytest.mark.parametrize(
    ("text", "options", "expected_message", "overrides", "expected_first_row"),
    [
        ("1,2,4,17\n", {}, "--timestamp-col 4", {"timestamp_col": 4}, ("1", "2", 4, 17)),
        ("1,2,4,17\n", {}, "--timestamp-col none", {"timestamp_col": "none"}, ("1", "2", 4)),
        ("1,2,click\n", {}, "--event-col 3", {"event_col": 3}, ("1", "2", "click")),
        ("1,2,3500\n", {}, "--rating-col 3.*--weight-col 3", {"weight_col": 3}, ("1", "2", 3500)),
        (
            TAOBAO_ROWS,
            {"timestamp_col": 5, "event_col": 4},
            "2400001.*--rating-col 3.*--rating-col none",
            {"rating_col": "none"},
            ("11", "501", TIMESTAMP, "pv"),
        ),
        ("2024-01-31,1,2\n", {}, "--user-col", {"timestamp_col": 1}, ("1", "2", 1706659200)),
        ("a,b\n1,2\n3,4\n", {}, "--user-col", {"user_col": "a", "item_col": "B"}, ("1", "2")),
        ("who,what\nu1,i1\nu2,i2\n", {}, "--header", {"header": False}, ("who", "what")),
        (
            "buyer_ref,thing\nann,tea\n",
            {},
            "--user-col",
            {"user_col": 1, "item_col": 2},
            ("ann", "tea"),
        ),
        ("user,user,item\n1,2,3\n", {}, "-col 1.*-col 2", {"user_col": 2}, ("2", "3")),
        (
            "user,movie_id,book_id\n1,2,3\n",
            {},
            "movie_id.*book_id",
            {"item_col": "book_id"},
            ("1", "3"),
        ),
        ("user,title,show_id\n1,Up,3\n", {}, "title.*show_id", {"item_col": "show_id"}, ("1", "3")),
        (
            "user,item,spent\n1,2,9\n",
            {},
            "--rating-col spent.*--weight-col spent",
            {"weight_col": "spent"},
            ("1", "2", 9),
        ),
        ("user,item,rate\n1,2,99\n", {}, "--rating-col none", {"rating_col": "none"}, ("1", "2")),
        ("wer,was\n" + "ann,tea\n" * 2, {}, "--header", {"header": False}, ("wer", "was")),
        (
            '"a"||"b||c"\n',
            {"header": True},
            "--delimiter",
            {"header": False, "delimiter": "||"},
            ("a", "b||c"),
        ),
        ("1~2~3\n", {}, "--delimiter", {"delimiter": "~"}, ("1", "2", 3)),
    ],
)
def test_ambiguity_error_names_option_that_resolves_it(
    parse_text, text, options, expected_message, overrides, expected_first_row
):
    with pytest.raises(InputError, match=expected_message):
        parse_text(text, **options)
    assert parse_text(text, **options | overrides)[0] == expected_first_row


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("user_id,user_pseudo_id,item\n,a.1,2\n7,b.2,3\n", "--user-col user_pseudo_id"),
        ('user,item,plays\n1,2,3\n1,3,"1,234"\n', "--decimal"),
        (b"user,item\n1,2\n\xe9,3\n", "--encoding"),
        ("user,item,rating\n1,2,4\n1,3,4,5\n1,4,3,5\n", "3 fields"),
    ],
)
def test_error_omits_drop_bad_rows_hint_when_option_or_dialect_is_wrong(
    parse_text, text, expected_message
):
    with pytest.raises(InputError, match=expected_message) as error_info:
        parse_text(text)
    assert "drop-bad-rows" not in str(error_info.value)


@pytest.mark.parametrize("heading", ["1:", "17", "movie 1\n9,1,2005-01-06\nmovie 2"])
def test_section_headings_raise_input_error_despite_drop_bad_rows(parse_text, heading):
    with pytest.raises(InputError, match="on every line"):
        parse_text(f"{heading}\n501,3,2005-01-06\n502,5,2005-01-07\n", drop_bad_rows=True)


@pytest.mark.parametrize(
    ("first_text", "options", "later_text", "expected_row"),
    [
        (
            "u,i,grade\n1,2,3\n",
            {"user_col": "u", "item_col": "i", "rating_col": "grade"},
            "grade;i;u\n4;5;6",
            ("6", "5", 4),
        ),
        (
            "user,item,grade\n1,2,3\n",
            {"rating_col": "grade"},
            "user,item,rating\n4,5,1",
            ("4", "5", 1),
        ),
        ("1,2,3\n", {"user_col": 2, "item_col": 1}, "4\t5\t1", ("5", "4", 1)),
        ("1,2,3\n", {"user_col": 2, "item_col": 1}, "user,item,rating\n4,5,1", ("4", "5", 1)),
        ("1,2,300\n", {"weight_col": 3}, "4,5,1", ("4", "5", 1)),
        ("user,item,rating\n1,2,3", {}, "4,5,1", ("4", "5", 1)),
        ("user,item,rating\n1,2,3", {"rating_col": "none"}, "user,item,rating\n4,5,1", ("4", "5")),
        ("1~2~3\n", {"delimiter": "~"}, "4~5~1", ("4", "5", 1)),
        ("1~2~3\n", {"delimiter": "~"}, "4,5,1", ("4", "5", 1)),
        ("1;2;4,5\n", {}, "4;5;1,250", ("4", "5", 1.25)),
        ("1;2;4,5\n", {}, "4,5,1.5", ("4", "5", 1.5)),
        ("1,2,13/01/1970", {}, "4,5,02/01/1970", ("4", "5", 86_400)),
        ("1,2,1970-01-02", {"time_zone": "Asia/Tokyo"}, "4,5,1970-01-02", ("4", "5", 54_000)),
        ("user,item,date\n1,2,45000", {}, "user,item,time\n4,5,25570", ("4", "5", 86_400)),
        (f"1,2,{TIMESTAMP}000", {"time_unit": "ms"}, f"4,5,{TIMESTAMP}", ("4", "5", TIMESTAMP)),
        ("1,2,01/02/24", {"date_format": "dd/MM/yy"}, "4,5,1970-01-02", ("4", "5", 86_400)),
        ("é,2".encode("cp1252"), {"encoding": "cp1252"}, "€,5".encode("cp1252"), ("€", "5")),
    ],
)
def test_like_applies_previous_schema_to_later_source(
    read_source, write_file, parse_text, first_text, options, later_text, expected_row
):
    source = read_source(write_file(first_text), **options)
    like = json.loads(json.dumps(source.reading))
    assert parse_text(later_text, like) == [expected_row]
    assert read_source(write_file(later_text), like).rows.columns == source.rows.columns


@pytest.mark.parametrize(
    ("first_text", "later_text", "expected_message", "overrides"),
    [
        ("user,item,rating\n1,2,3", "user,item\n4,5", "no rating column", {"rating_col": "none"}),
        (
            "user,item,rating,score\n1,2,3,4",
            "user,item,score\n4,5,1",
            "no rating",
            {"rating_col": "score"},
        ),
        (
            f"user,item,plays,ts\n1,2,3,{TIMESTAMP}",
            "user,item,plays\n4,5,1",
            "no timestamp",
            {"timestamp_col": "none"},
        ),
        (f"1,2,3,{TIMESTAMP}", f"4,5,{TIMESTAMP}", "no rating", {"rating_col": "none"}),
        ("item,user\n1,2", "4,5", "no header", {"user_col": 1, "item_col": 2}),
        (f"1,2,3,{TIMESTAMP}", "4,5,1,16", "cut short", {"timestamp_col": "none"}),
    ],
)
def test_like_raises_for_incompatible_source_unless_option_overrides(
    read_source, write_file, parse_text, first_text, later_text, expected_message, overrides
):
    like = read_source(write_file(first_text)).reading
    with pytest.raises(InputError, match=expected_message):
        parse_text(later_text, like)
    assert parse_text(later_text, like, **overrides)[0][:2] == ("4", "5")


def test_read_pairs_uses_previous_column_positions(
    local_backend, read_source, write_file, to_tuples
):
    like = read_source(write_file("ann,tea,3\n"), user_col=2, item_col=1).reading
    assert "ann" not in json.dumps(like)
    for text in ("4,5\n", "4,5,1\n"):
        assert to_tuples(readers.read_pairs(local_backend, write_file(text), like=like)) == [
            ("5", "4")
        ]
    users = readers.read_ids(local_backend, write_file("4,5,1\n6,5,2\n"), like=like)
    assert to_tuples(users) == [("5",)]


@pytest.mark.parametrize("text", ["who\n7\n", "7\n", "item,who\n1,7\n"])
def test_read_ids_uses_previous_column_name(
    local_backend, read_source, write_file, to_tuples, text
):
    like = read_source(write_file("who,item\n1,2\n"), user_col="who").reading
    assert to_tuples(readers.read_ids(local_backend, write_file(text), like=like)) == [("7",)]


def test_allow_missing_columns_accepts_source_without_previous_rating(
    local_backend, read_source, write_file
):
    like = read_source(write_file("user,item,rating\n1,2,3\n")).reading
    path = write_file("user,item,price\n4,5,9\n")
    source = readers.read_source(local_backend, path, like=like, allow_missing_columns=True)
    assert source.description["columns"] == {"user": "user", "item": "item"}


def test_unknown_column_option_suggests_closest_name(parse_text):
    with pytest.raises(InputError, match="Did you mean 'points'"):
        parse_text("user,item,points\n1,2,3\n", rating_col="pionts")


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"delimeter": ";"}, "Did you mean 'delimiter'"),
        ({"encoding": "klingon"}, r"--encoding \(encoding=\) cannot be 'klingon'"),
        ({"decimal": ";"}, "--decimal"),
        ({"time_zone": "Paris"}, "--time-zone"),
    ],
)
def test_with_overrides_raises_input_error_for_invalid_option(overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        ReadOptions().with_overrides(overrides)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("user,item,quantity,weight\n1,2,1,250\n", "--weight-col quantity"),
        ("user,item,clicked\n1,2,true\n1,3,false\n", "--event-col clicked"),
        ("user,item,timestamp\n1,2,1.701E+12\n", "rounded by a spreadsheet"),
    ],
)
def test_ambiguous_feedback_or_rounded_timestamp_raises_input_error(
    parse_text, text, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        parse_text(text)


@pytest.mark.parametrize(
    "text",
    [
        "user,item,date,time\n1,2,2024-01-31,12:28\n",
        "user,item,timestamp\n1,2,202401311228\n",
        "user,item,created_at,purchased_at\n1,2,2020-01-01,2024-01-31 12:28\n",
    ],
)
def test_event_timestamp_is_selected_and_joined_with_time_of_day(parse_text, text):
    assert parse_text(text) == [("1", "2", 1_706_704_080)]
