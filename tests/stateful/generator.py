"""Generates events and edits of a source's rows, and writes them as files and Delta commits."""

import gzip
import os
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

from stateful.reference import Row

HOUR = 3600
DAY = 24 * HOUR
START_TIME = 1_709_251_200  # 2024-03-01, so that every event precedes every erasure
USERS = [f"u{number}" for number in range(9)]
ITEMS = [f"i{number}" for number in range(12)]
VALUES = range(1, 6)
# Few distinct times, so that events coincide and time ranges share their bounds.
HOURS = (6, 10, 14, 18)
_MAX_ROW_ATTEMPTS = 200


class StepNotApplicableError(Exception):
    """The step has no target in this state, or the invariants would not determine its result."""


def require_condition(condition):
    if not condition:
        raise StepNotApplicableError


@dataclass(frozen=True)
class Schema:
    """The columns that all sources of one example have."""

    is_timed: bool
    has_counts: bool
    has_event_ids: bool

    @property
    def value_column(self):
        return "count" if self.has_counts else "rating"

    def to_table(self, rows):
        """Return `rows` as an Arrow table with the schema's columns."""
        columns = {
            "user": pa.array([row.user for row in rows], pa.string()),
            "item": pa.array([row.item for row in rows], pa.string()),
            self.value_column: pa.array([row.value for row in rows], pa.int64()),
        }
        if self.is_timed:
            columns["timestamp"] = pa.array([row.time for row in rows], pa.int64())
        if self.has_event_ids:
            columns["event_id"] = pa.array([row.event_id for row in rows], pa.int64())
        return pa.table(columns)


class Edit(NamedTuple):
    """A source's new content. If `is_correction` is false, the rows that it lacks rolled off."""

    rows: list[Row]
    is_correction: bool


class RowGenerator:
    """Creates rows that equal no earlier row, except on purpose. `random` is set for each step."""

    def __init__(self, schema):
        self.schema = schema
        self.random = None
        self._day = 0
        self._event_ids = count(1)
        self._used_fields = set()

    def choose_element(self, elements):
        require_condition(elements)
        return self.random.choice(sorted(elements))

    def create_rows(self, row_count, days_late=0):
        return [
            self._create_unique_row(lambda: self._draw_row(self._day - days_late))
            for _ in range(row_count)
        ]

    def create_content(self):
        """Return the rows of a new source, for the current day or the next."""
        self._day += self.random.randint(0, 1)
        return self.create_rows(self.random.randint(4, 8))

    def create_equal_event(self, row):
        """Return a separate event with the same fields as `row`."""
        return row._replace(event_id=next(self._event_ids))

    def create_competing_event(self, row):
        """Return a separate event for the pair and the time of `row`, with another value."""
        return self.create_equal_event(self.change_value(row))

    def change_value(self, row):
        return self._create_unique_row(lambda: row._replace(value=self.random.choice(VALUES)))

    def append_rows(self, rows):
        self._day += self.random.randint(0, 1)
        new_rows = self.create_rows(self.random.randint(1, 3)) + self._create_late_rows()
        if rows and self.random.random() < 0.2:
            new_rows.append(self.create_equal_event(self.random.choice(rows)))
        return Edit(rows + new_rows, is_correction=True)

    def correct_value(self, rows):
        target = self.choose_element(rows)
        return _replace_row(rows, target, self.change_value(target))

    def correct_item(self, rows):
        target = self.choose_element(rows)
        corrected = self._create_unique_row(lambda: target._replace(item=self.random.choice(ITEMS)))
        return _replace_row(rows, target, corrected)

    def delete_row(self, rows):
        target = self.choose_element(rows)
        return Edit([row for row in rows if row != target], is_correction=True)

    def start_new_day(self, rows):
        self._day += 1
        new_rows = self.create_rows(self.random.randint(4, 8)) + self._create_late_rows()
        return Edit(new_rows, is_correction=False)

    def roll_window(self, rows):
        require_condition(self.schema.is_timed)
        start_time = self.choose_element(sorted({row.time for row in rows})[1:])
        self._day += 1
        retained_rows = [row for row in rows if row.time >= start_time]
        new_rows = self.create_rows(self.random.randint(2, 4))
        new_rows += self._create_late_rows()
        # One late row that replaces one old row would be a correction.
        first_time = min(row.time for row in new_rows)
        require_condition(sum(first_time <= row.time < start_time for row in rows) != 1)
        return Edit(retained_rows + new_rows, is_correction=False)

    def _create_late_rows(self):
        return self.create_rows(int(self.random.random() < 0.25), self.random.randint(1, 3))

    def _draw_row(self, day):
        choose = self.random.choice
        time = START_TIME + day * DAY + choose(HOURS) * HOUR if self.schema.is_timed else None
        return Row(choose(USERS), choose(ITEMS), choose(VALUES), time, next(self._event_ids))

    def _create_unique_row(self, draw_row):
        for _ in range(_MAX_ROW_ATTEMPTS):
            row = draw_row()
            if row.fields not in self._used_fields:
                self._used_fields.add(row.fields)
                return row
        raise StepNotApplicableError


def _replace_row(rows, target, replacement):
    return Edit([replacement if row == target else row for row in rows], is_correction=True)


def write_file(path, schema, rows, modified_time):
    """Write `rows` as CSV, compressed if `path` ends in .gz."""
    table = schema.to_table(rows)
    lines = [table.column_names, *(record.values() for record in table.to_pylist())]
    content = "".join(",".join(map(str, line)) + "\n" for line in lines).encode()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(gzip.compress(content, mtime=0) if path.suffix == ".gz" else content)
    os.utime(path, (modified_time, modified_time))


def commit_to_table(path, schema, operation, old_rows, new_rows):
    """Change the Delta table from `old_rows` to `new_rows` in one commit of type `operation`.

    The table has a `row_key` column, which spark-cf ignores, so that a predicate can select one of
    two equal rows.
    """

    def to_table(rows):
        row_keys = pa.array([row.event_id for row in rows], pa.int64())
        return schema.to_table(rows).append_column("row_key", row_keys)

    added_rows = [row for row in new_rows if row not in old_rows]
    absent_keys = ", ".join(str(row.event_id) for row in old_rows if row not in new_rows)
    predicate = f"row_key IN ({absent_keys})"
    match operation:
        case "append":
            write_deltalake(path, to_table(added_rows), mode="append")
        case "overwrite":
            write_deltalake(path, to_table(new_rows), mode="overwrite")
        case "delete":
            DeltaTable(path).delete(predicate)
        case "update":
            new_values = {schema.value_column: added_rows[0].value}
            DeltaTable(path).update(new_values=new_values, predicate=predicate)
        case "merge":
            merger = DeltaTable(path).merge(
                to_table(added_rows), "old.row_key = new.row_key", "new", "old"
            )
            merger.when_matched_update_all().when_not_matched_insert_all().execute()
        case "optimize":
            DeltaTable(path).optimize.compact()
