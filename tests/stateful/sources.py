"""The steps that change input files and a Delta table, and the batches that they leave pending."""

from dataclasses import dataclass
from itertools import count

from stateful import generator
from stateful.generator import Edit, require_condition
from stateful.reference import Batch, find_retracted_rows, is_overlap_decidable

INPUT_DIRECTORY = "incoming"
TABLE = "table"
_FILE_EDITS = (
    "append_rows",
    "append_rows",
    "correct_value",
    "correct_item",
    "delete_row",
    "start_new_day",
    "roll_window",
)
_TABLE_COMMITS = (
    ("append", "append_rows"),
    ("append", "append_rows"),
    ("update", "correct_value"),
    ("delete", "delete_row"),
    ("merge", "correct_value"),
    ("merge", "append_rows"),
    ("overwrite", "correct_value"),
    ("overwrite", "start_new_day"),
    ("overwrite", "roll_window"),
    ("optimize", None),
)


@dataclass(eq=False)
class Change:
    """A batch that no command has read yet.

    Attributes:
        path: The source's path, relative to the example's directory.
        kind: The step that made it, for the statistics.
        flag: The flag that states the truth if the batch is held as ambiguous.
    """

    batch: Batch
    path: str
    kind: str
    flag: str


class Sources:
    """The input directory and the table. `paths` and `contents` are keyed by source identity."""

    def __init__(self, directory, rows, reference, trace):
        self.paths = {}
        self.contents = {}
        self.pending = []
        self.has_table_cursor = False
        self._directory = directory
        self._rows = rows
        self._schema = rows.schema
        self._reference = reference
        self._trace = trace
        self._file_numbers = count(1)
        self._modified_times = count(generator.START_TIME, generator.HOUR)

    def add_file(self):
        self._create_file(self._rows.create_content(), "add_file", "--accept")

    def add_file_with_equal_row(self):
        """Add a file in which one separate event has the same fields as a stored one."""
        row = self._rows.choose_element(self._reference.compute_events())
        rows = [self._rows.create_equal_event(row), *self._rows.create_content()]
        rows += [
            self._rows.create_competing_event(row._replace(user=user)) for user in ("u0", "u1")
        ]
        self._create_file(rows, "add_file_with_equal_row", "--accept")

    def add_file_with_competing_row(self):
        """Add a file with another value for a stored pair, at the same time."""
        row = self._rows.choose_element(self._reference.compute_events())
        rows = [self._rows.create_competing_event(row), *self._rows.create_content()]
        self._create_file(rows, "add_file_with_competing_row", "--accept")

    def add_overlapping_file(self):
        """Add an export that starts within another file. That file may be removed."""
        source = self._choose_file()
        rows = sorted(self.contents[source], key=lambda row: row.time or 0)
        rows = rows[self._rows.random.randint(0, 2) :] + self._rows.create_rows(2)
        self._create_file(rows, "add_overlapping_file", "--replace")
        if self._rows.random.random() < 0.3:
            self._delete_file(source)

    def resend_file(self):
        rows = self.contents[self._choose_file()]
        self._create_file(rows[:: self._rows.random.choice((1, -1))], "resend_file", "--replace")

    def edit_file(self):
        source = self._choose_file()
        kind = self._rows.random.choice(_FILE_EDITS)
        edit = getattr(self._rows, kind)(self.contents[source])
        path = self.paths[source]
        self._write_source(source, path, edit, kind)
        if path.endswith(".gz"):  # An outdated original would be a second, overlapping source.
            self._unlink_file(path.removesuffix(".gz"))

    def compress_file(self):
        """Write a compressed copy of a file, and either remove the original or leave it."""
        source = self._choose_file()
        path = self.paths[source]
        require_condition(not path.endswith(".gz"))
        self._write_source(source, f"{path}.gz", Edit(self.contents[source], True), "compress_file")
        if self._rows.random.random() < 0.5:
            self._unlink_file(path)

    def rotate_file(self):
        """Rename a file, and start a new one under its old name, as logrotate does."""
        source = self._choose_file()
        old_path = self.paths[source]
        edit = self._rows.start_new_day(self.contents[source])
        self._move_file(source)
        self._write_source(f"{old_path} after {self.paths[source]}", old_path, edit, "rotate_file")

    def rename_file(self):
        self._move_file(self._choose_file())

    def remove_file(self):
        self._delete_file(self._choose_file())

    def commit_to_table(self):
        old_rows = self.contents.get(TABLE, [])
        operation, kind = self._rows.random.choice(_TABLE_COMMITS)
        if not old_rows:
            operation = kind = "append"
            edit = Edit(self._rows.create_content(), is_correction=True)
        else:
            edit = getattr(self._rows, kind)(old_rows) if kind else Edit(old_rows, True)
        # With no cursor, a job reads only the latest version, and misses what was overwritten.
        require_condition(self.has_table_cursor or operation != "overwrite")
        is_exact = operation != "overwrite"
        self._record_change(TABLE, TABLE, edit, f"delta_{operation}", is_exact=is_exact)
        self._trace.append(f"delta {operation} ({kind}): {self._format_rows(edit.rows)}")
        table_path = self._directory / TABLE
        generator.commit_to_table(table_path, self._schema, operation, old_rows, edit.rows)

    def write_file(self, path, rows):
        self._trace.append(f"write {path}: {self._format_rows(rows)}")
        generator.write_file(self._directory / path, self._schema, rows, next(self._modified_times))

    def withdraw_change(self, change):
        """Remove the file of a held change. The rows that it supplied earlier stay in the log."""
        self.pending.remove(change)
        self._delete_file(change.batch.source)

    def list_files(self):
        """Return the sources in the input directory, oldest first."""
        sources = self.paths.keys() - {TABLE}
        return sorted(sources, key=lambda key: (self._directory / self.paths[key]).stat().st_mtime)

    def require_decidable_overlaps(self, source, rows, added_rows):
        """Skip the step unless invariant 2 tells which of `added_rows` other sources have."""
        if self._schema.has_event_ids:
            return
        exclude_erased = self._reference.exclude_erased
        added_fields = {row.fields for row in added_rows}
        is_untimed_counts = self._schema.has_counts and not self._schema.is_timed
        # A source can be compared by its current content, or with the rows that rolled off it.
        others = [*self.contents.items(), *self._reference.replay_sources().items()]
        for other_source, other_rows in others:
            if other_source != source and any(row.fields in added_fields for row in other_rows):
                compared_rows = exclude_erased(rows), exclude_erased(other_rows)
                require_condition(is_overlap_decidable(*compared_rows, is_untimed_counts))

    def _choose_file(self):
        pending_sources = {change.batch.source for change in self.pending}
        return self._rows.choose_element(set(self.list_files()) - pending_sources)

    def _generate_path(self):
        return f"{INPUT_DIRECTORY}/file{next(self._file_numbers)}.csv"

    def _create_file(self, rows, kind, flag):
        path = self._generate_path()
        self._write_source(path, path, Edit(rows, is_correction=flag == "--replace"), kind)

    def _move_file(self, source):
        old_path = self.paths[source]
        new_path = self._generate_path() + (".gz" if old_path.endswith(".gz") else "")
        self._record_change(source, new_path, Edit(self.contents[source], True), "rename_file")
        self._trace.append(f"mv {old_path} {new_path}")
        (self._directory / old_path).rename(self._directory / new_path)
        self._unlink_file(old_path.removesuffix(".gz"))

    def _delete_file(self, source):
        path = self.paths.pop(source)
        self._unlink_file(path)
        self._unlink_file(path.removesuffix(".gz"))

    def _unlink_file(self, path):
        if (self._directory / path).exists():
            self._trace.append(f"rm {path}")
            (self._directory / path).unlink()

    def _write_source(self, source, path, edit, kind):
        self._record_change(source, path, edit, kind)
        self.write_file(path, edit.rows)

    def _record_change(self, source, path, edit, kind, is_exact=False):
        old_rows = set(self.contents.get(source, ()))
        rows = frozenset(edit.rows)
        added_rows = rows - old_rows
        removed_rows = set()
        if is_exact:
            removed_rows = old_rows - rows
        else:
            self._require_decidable_edit(old_rows, edit)
            if edit.is_correction:
                removed_rows = find_retracted_rows(old_rows, rows)
        self.require_decidable_overlaps(source, rows, added_rows)
        self._require_current_rows(rows, changed_rows=rows ^ old_rows)

        batch = Batch(source, rows, added_rows, frozenset(removed_rows))
        is_new = not edit.is_correction and not rows & old_rows
        self.pending.append(Change(batch, path, kind, "--accept" if is_new else "--replace"))
        self.paths[source] = path
        self.contents[source] = edit.rows

    def _require_decidable_edit(self, old_rows, edit):
        """Skip a correction that changes most rows, or a new day that has most of the old pairs."""
        exclude_erased = self._reference.exclude_erased
        visible_old_rows = exclude_erased(old_rows)
        visible_rows = exclude_erased(edit.rows)
        require_condition(len(visible_rows) > 2)
        if not old_rows:
            return
        if edit.is_correction:
            require_condition(2 * len(visible_old_rows & visible_rows) > len(visible_old_rows))
            # The rows of an erased user may or may not count towards the time range.
            retracted_rows = exclude_erased(find_retracted_rows(old_rows, edit.rows))
            require_condition(retracted_rows == find_retracted_rows(visible_old_rows, visible_rows))
        elif not self._schema.is_timed:
            pairs = {row.pair for row in visible_rows}
            retained_count = sum(row.pair in pairs for row in visible_old_rows)
            require_condition(2 * retained_count < len(visible_old_rows))

    def _require_current_rows(self, rows, changed_rows):
        """Skip a change to a dropped event, or a batch with an outdated row for an event id."""
        batches = [*self._reference.batches, *(change.batch for change in self.pending)]
        dropped_ids = {
            row.event_id
            for batch in batches
            if batch.is_dropped
            for row in batch.rows | batch.removed
        }
        require_condition(dropped_ids.isdisjoint(row.event_id for row in changed_rows))
        if self._schema.has_event_ids:
            require_condition(all(rows.isdisjoint(batch.removed) for batch in batches))

    def _format_rows(self, rows):
        def format_row(row):
            hours = "" if row.time is None else f",{(row.time - generator.START_TIME) // 3600}h"
            return f"{row.user},{row.item},{row.value}{hours}#{row.event_id}"

        return " ".join(map(format_row, rows))
