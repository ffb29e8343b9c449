"""Conversion and validation of ids, numbers and timestamps."""

from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spark_cf.errors import InputError

NOON = datetime(2024, 1, 31, 12, tzinfo=UTC)
TIMESTAMP = int(NOON.timestamp())


@pytest.fixture
def read_parquet_column(read_source, tmp_path):
    """A function that writes columns to Parquet, and returns the first one as it is read."""

    def read_parquet_column(columns, **options):
        pq.write_table(pa.table({"user": [1, 2], "item": [1, 2]} | columns), tmp_path / "a.parquet")
        table = read_source(tmp_path / "a.parquet", **options).rows.get_local_table()
        return table[next(iter(columns))].to_pylist()

    return read_parquet_column


@pytest.mark.parametrize(
    "token", ["NA", "nan", "None", "null", "#N/A", "<NA>", "undefined", "-", " "]
)
def test_missing_value_token_is_rejected_as_id(parse_text, read_parquet_column, token):
    with pytest.raises(InputError, match=r"the user is empty.*--drop-bad-rows"):
        parse_text(f"user,item\n1,2\n{token},3\n")
    assert read_parquet_column({"item": ["Nan", token]}, drop_bad_rows=True) == ["Nan"]


def test_id_loses_zero_fraction_unless_column_has_fractional_ids(parse_text):
    assert parse_text("user,item\n101.0,1.0\n101,1.5\n007,1\n7,1\n") == [
        ("101", "1.0"),
        ("101", "1.5"),
        ("007", "1"),
        ("7", "1"),
    ]


def test_id_in_scientific_notation_raises_input_error(parse_text):
    with pytest.raises(InputError, match="rounded"):
        parse_text("user,item\n1,9.78045E+12\n")


def test_weight_column_accepts_zero_and_negative_values(parse_text):
    assert [row[2] for row in parse_text("user,item,qty\n1,2,0\n1,2,-6\n1,2,−1\n")] == [0, -6, -1]


def test_point_among_decimal_commas_requires_decimal_option(parse_text):
    text = "user;item;weight\n1;2;0,5\n1;3;1.250\n"
    with pytest.raises(InputError, match="--decimal"):
        parse_text(text)
    assert [row[2] for row in parse_text(text, decimal=",")] == [0.5, 1250]


@pytest.mark.parametrize(
    ("complete", "truncated"),
    [
        *((f"{TIMESTAMP}", f"{TIMESTAMP}"[:length]) for length in (2, 9)),
        *((f"{TIMESTAMP}000", f"{TIMESTAMP}000"[:length]) for length in (11, 12)),
        *(
            ("2024-01-31 12:00:00", prefix)
            for prefix in ("2024", "2024-01-31 12", "2024-01-31 12:0")
        ),
        ("20240131", "202401"),
        ("2024-01-31", "2024-01-3"),
    ],
)
def test_truncated_timestamp_is_invalid_row(parse_text, complete, truncated):
    with pytest.raises(InputError, match="1 bad row in 3"):
        parse_text(f"user,item,time\n1,2,{complete}\n1,3,{complete}\n1,4,{truncated}")


@pytest.mark.parametrize(
    ("text", "options", "expected_seconds"),
    [
        ("7", {}, 7),
        ("20240131120000", {}, TIMESTAMP),
        ("45322,5", {"time_unit": "spreadsheet"}, TIMESTAMP),
        ("45322,50000", {}, TIMESTAMP),
        ("1500", {"time_unit": "ms"}, 1.5),
        ("31/01/24 12:00", {"date_format": "dd/MM/yy HH:mm"}, TIMESTAMP),
        ("Wed Jan 31 13:00:00 +0100 2024", {"date_format": "EEE MMM d HH:mm:ss Z yyyy"}, TIMESTAMP),
        ("2024-01-31T12h", {"date_format": "yyyy-MM-dd'T'HH'h'"}, TIMESTAMP),
        ("2024-01-31 13:00:00", {"time_zone": "Europe/Paris"}, TIMESTAMP),
        ("31.01.2024 13:00", {"time_zone": "Europe/Paris"}, TIMESTAMP),
        ("2024-01-31 12:00:00 UTC", {"time_zone": "Europe/Paris"}, TIMESTAMP),
        ("2024-03-10 02:30:00", {"time_zone": "America/New_York"}, 1710055800),
    ],
)
def test_timestamp_parser_applies_unit_format_and_time_zone(
    parse_text, text, options, expected_seconds
):
    assert parse_text(f"user;item;time\n1;2;{text}", **options) == [("1", "2", expected_seconds)]


@given(
    times=st.lists(st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1)), min_size=1),
    date_format=st.sampled_from(
        ["%Y-%m-%dT%X", "%Y/%m/%d %X", "%d %b %Y %X", "%m/%d/%Y %I:%M:%S %p"]
    ),
)
def test_parsed_dates_equal_python_timestamps(parse_text, times, date_format):
    times = [time.replace(microsecond=0, tzinfo=UTC) for time in [*times, NOON]]
    rows = parse_text("user,item,time\n" + "".join(f"1,2,{time:{date_format}}\n" for time in times))
    assert [row[2] for row in rows] == [time.timestamp() for time in times]


@pytest.mark.parametrize(
    ("columns", "expected_values"),
    [
        ({"user": [1.0, 2.0]}, [1, 2]),
        ({"user": pa.array(["é", " 1"]).dictionary_encode()}, ["é", " 1"]),
        ({"user": pa.array([2**64 - 1, 1], "u8")}, [str(2**64 - 1), "1"]),
        ({"user": [Decimal(1), Decimal(2)]}, [1, 2]),
        ({"rating": [0.5, None], "note": [[1], []]}, [0.5, None]),
        ({"rating": [True, False]}, [1, 0]),
        ({"timestamp": [NOON.replace(microsecond=250_000), None]}, [TIMESTAMP + 0.25, None]),
        ({"timestamp": [date(1970, 1, 2), None]}, [86_400, None]),
        ({"timestamp": [TIMESTAMP * 1000, TIMESTAMP * 10**9]}, [TIMESTAMP, TIMESTAMP]),
        ({"timestamp": [20240131, None]}, [TIMESTAMP - 43_200, None]),
    ],
)
def test_parquet_column_is_converted_to_role_type(read_parquet_column, columns, expected_values):
    assert read_parquet_column(columns) == expected_values


@pytest.mark.parametrize(
    ("columns", "expected_message"),
    [
        ({"user": [None, "a"]}, "1 bad row"),
        ({"user": pa.array([b"\xe9", b"a"]).view(pa.string())}, "1 bad row"),
        ({"user": [1, 1.5]}, "1 bad row"),
        ({"rating": [1, 1e99]}, "1 bad row"),
        ({"rating": [1, float("nan")]}, "1 bad row"),
        ({"user": [[1], [2]]}, "'user' has type list"),
    ],
)
def test_invalid_parquet_value_raises_input_error(read_parquet_column, columns, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_parquet_column(columns)
