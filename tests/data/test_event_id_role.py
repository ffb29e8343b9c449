"""The role event_id, which only an option or a previous source assigns."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from spark_cf.errors import InputError

TEXT = "event_id,user,item\n007,ann,tea\n,bob,tea\nNaN,cy,tea\n"


def test_event_id_is_never_inferred(read_source, write_file):
    assert read_source(write_file(TEXT)).rows.columns == ["user", "item"]


def test_missing_event_id_is_null(parse_text):
    assert [row[2] for row in parse_text(TEXT, event_id_col="event_id")] == ["007", None, None]


@pytest.mark.parametrize("values", [[7, None], [7.0, float("nan")]])
def test_numeric_event_id_is_integer(read_rows, tmp_path, values):
    pq.write_table(pa.table({"user": [1, 2], "item": [3, 4], "line": values}), tmp_path / "a.pq")
    assert read_rows(tmp_path, event_id_col="line") == [(1, 3, 7), (2, 4, None)]


@pytest.mark.parametrize("column", ["event_id", "line"])
def test_later_source_inherits_event_id_column(read_source, parse_text, write_file, column):
    like = read_source(write_file(TEXT.replace("event_id", column)), event_id_col=column).reading
    assert parse_text(f"user,item,{column}\nann,jam,8\n", like) == [("ann", "jam", "8")]
    with pytest.raises(InputError, match="--event-id-col none"):
        parse_text("user,item\nann,jam\n", like)
    assert parse_text("user,item\nann,jam\n", like, event_id_col="none") == [("ann", "jam")]
