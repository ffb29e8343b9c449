"""The state machine: each step changes a source or runs a command, and is then checked."""

from random import Random

from stateful.generator import USERS, RowGenerator, StepNotApplicableError, require_condition
from stateful.reference import Batch, ReferenceLog
from stateful.sources import INPUT_DIRECTORY, TABLE, Sources
from stateful.store_driver import HELD_EXIT_CODE, INVALID_EXIT_CODE, StoreDriver

SOURCE_STEP_WEIGHTS = {
    "add_file": 3,
    "add_file_with_equal_row": 2,
    "add_file_with_competing_row": 1,
    "add_overlapping_file": 2,
    "resend_file": 1,
    "edit_file": 10,
    "compress_file": 1,
    "rename_file": 2,
    "rotate_file": 1,
    "remove_file": 1,
    "commit_to_table": 8,
}
STORE_STEP_WEIGHTS = {
    "train_on_old_export": 1,
    "train_on_fresh_export": 1,
    "train_on_unrelated_export": 1,
    "train_on_directory": 1,
    "train_on_table": 1,
    "roll_back": 2,
    "drop_batch": 4,
    "erase_user": 1,
    "prune_versions": 2,
}
FIRST_STEPS = ("train_on_unrelated_export", "train_on_directory", "train_on_table")
_MAX_ERASED_USERS = 2
_EXPORT_ROW_COUNT = 12
_TRAIN_SETTINGS = "--algorithm gals --set rank=2 --set maxIter=1 --set ranking=exposure"


class StoreMachine:
    """One example: a store in `directory`, its sources, and the reference of its log."""

    def __init__(self, directory, schema, statistics, trace):
        self._directory = directory
        self._schema = schema
        self._statistics = statistics
        self._random = None
        self._rows = RowGenerator(schema)
        self._reference = ReferenceLog(
            schema.has_event_ids, not (schema.is_timed or schema.has_counts)
        )
        self._sources = Sources(directory, self._rows, self._reference, trace)
        self._store = StoreDriver(directory, schema, trace)
        self._training_by_version = {}
        self._exports = {}
        self._latest_changes = {}
        self._compacted_batch_count = 0

    def run_step(self, name, seed):
        """Run one step. Its choices depend only on `seed`, so that other steps can be removed."""
        self._random = self._rows.random = Random(seed)
        try:
            if name in SOURCE_STEP_WEIGHTS:
                self._change_source(name)
            else:
                getattr(self, name)()
        except StepNotApplicableError:
            return
        self._statistics["steps"] += 1
        self._statistics[f"steps: {name}"] += 1

    def apply_pending_changes(self):
        for input_path in (INPUT_DIRECTORY, TABLE):
            if self._list_pending(input_path):
                self._run_update(input_path)

    def train_on_old_export(self):
        self._train_on_export(self._rows.choose_element(self._exports))

    def train_on_fresh_export(self):
        self.apply_pending_changes()
        self._create_and_train_on_export(sorted(self._reference.compute_events()), is_complete=True)

    def train_on_unrelated_export(self):
        self._create_and_train_on_export(self._rows.create_rows(_EXPORT_ROW_COUNT))

    def train_on_directory(self):
        self._apply_pending_edits()
        while len(self._sources.list_files()) < 2:
            self._sources.add_file()
        self._train_on_sources(INPUT_DIRECTORY, self._sources.list_files())

    def train_on_table(self):
        self._apply_pending_edits()
        if TABLE not in self._sources.paths:
            self._sources.commit_to_table()
        self._train_on_sources(TABLE, [TABLE])

    def roll_back(self):
        version = self._rows.choose_element(self._store.list_versions()[:-1])
        training = self._training_by_version[version]
        if training != self._reference.training_index:
            self.apply_pending_changes()
            self._latest_changes.clear()
            self._sources.has_table_cursor = False
        self._reference.training_index = training
        self._run_and_check(f"rollback --version {version}")

    def drop_batch(self):
        self.apply_pending_changes()
        change = self._latest_changes.pop(self._rows.choose_element(self._latest_changes))
        batch = change.batch
        require_condition(self._reference.exclude_erased(batch.added | batch.removed))
        is_compacted = self._reference.batches.index(batch) < self._compacted_batch_count
        # Compaction discards the events that a batch removed, so it cannot be undone.
        can_fail = is_compacted and (batch.removed or self._schema.has_event_ids)
        exit_codes = (0, INVALID_EXIT_CODE) if can_fail else (0,)
        report = self._store.run_command(f"rollback --drop-batch {change.path}", exit_codes)
        batch.is_dropped = report["exitCode"] == 0
        self._check_log()

    def erase_user(self):
        require_condition(len(self._reference.erased_users) < _MAX_ERASED_USERS)
        self.apply_pending_changes()
        user = self._random.choice(USERS)
        (self._directory / "leavers.txt").write_text(f"{user}\n")
        self._reference.erased_users.add(user)
        self._run_and_check("erase --users @leavers.txt")

    def prune_versions(self):
        flag = self._random.choice(("", "--compact"))
        if flag:
            self._compacted_batch_count = len(self._reference.batches)
        self._run_and_check(f"prune --keep {self._random.randint(1, 3)} {flag}")

    def _change_source(self, name):
        getattr(self._sources, name)()
        # Otherwise the change is read later, together with others.
        if self._random.random() < 0.65:
            self.apply_pending_changes()

    def _apply_pending_edits(self):
        """Run `update` first, unless the changes only add rows, which `train` can read as well."""
        kinds = {change.kind for change in self._sources.pending}
        if not kinds <= {"add_file", "add_file_with_competing_row", "append_rows", "delta_append"}:
            self.apply_pending_changes()

    def _list_pending(self, input_path):
        return [change for change in self._sources.pending if change.path.startswith(input_path)]

    def _run_update(self, input_path):
        changes = self._list_pending(input_path)
        self._statistics["batches"] += len(changes)
        self._statistics.update(f"batches: {change.kind}" for change in changes)
        for change in changes:
            # If one run reads several commits, the invariants do not say which are one batch.
            self._latest_changes.pop(change.batch.source, None)
        flags = ""
        resolved_changes = []
        while True:
            previous_events = self._reference.compute_events()
            command_line = f"update --input @{input_path} --settle 0 {flags}"
            report = self._store.run_command(command_line, (0, HELD_EXIT_CODE))
            assert bool(report["held"]) == bool(report["exitCode"]), "A hold must exit 3."
            self._record_update(input_path, report, is_single_batch=len(changes) == 1)
            self._check_log()
            if len(changes) == 1 and not report["held"]:
                self._check_applied_count(report, changes[0], previous_events)
            held_changes = self._list_pending(input_path)
            if not held_changes:
                return
            change = held_changes[0]
            assert change not in resolved_changes, f"{change.path} is still held with {flags}."
            resolved_changes.append(change)
            flags = self._resolve_hold(change, _get_hold_reason(report, change.path))

    def _record_update(self, input_path, report, is_single_batch):
        """Move each pending change that was not held to the reference."""
        changes = self._list_pending(input_path)
        applied_changes = [
            change for change in changes if not _get_hold_reason(report, change.path)
        ]
        assert len(changes) - len(applied_changes) >= len(report["held"]), "An old batch is held."
        for change in applied_changes:
            self._record_batch(change)
            if is_single_batch or input_path != TABLE:
                self._latest_changes[change.batch.source] = change
        if input_path == TABLE and report["held"]:
            # The commits before the held one are applied.
            for change in changes[:-1]:
                if self._store.find_difference(self._reference):
                    self._record_batch(change)
        if input_path != TABLE:
            self._allow_rereading()

    def _allow_rereading(self):
        """Allow an update to read again an unchanged file that only a discarded training read."""
        pending_sources = {change.batch.source for change in self._sources.pending}
        stored_rows = self._reference.replay_sources(with_optional_rows=True)
        for source in self._sources.list_files():
            if source not in pending_sources and not stored_rows[source]:
                rows = frozenset(self._sources.contents[source])
                self._reference.append_batch(Batch(source, rows))

    def _record_batch(self, change):
        self._sources.pending.remove(change)
        self._reference.append_batch(change.batch)
        self._sources.has_table_cursor |= change.path == TABLE

    def _resolve_hold(self, change, reason):
        """Return the flag that applies `change` correctly, or withdraw it and return no flag."""
        is_ambiguous = "--replace" in reason
        self._statistics["holds"] += 1
        self._statistics[f"holds: {change.kind} ({'ambiguous' if is_ambiguous else 'gate'})"] += 1
        if change.path != TABLE and self._random.random() < 0.25:
            self._sources.withdraw_change(change)
            return ""
        flag = change.flag if is_ambiguous else "--accept"
        if flag == "--accept" and (rows := self._reference.get_dropped_rows(change.batch.source)):
            # This flag also applies the source's dropped rows again, which ends the example.
            raise ExampleEndedError(rows)
        return f"{flag} {change.path}"

    def _check_applied_count(self, report, change, previous_events):
        events = self._reference.compute_events().keys()
        new_rows = events - previous_events.keys()
        is_determined = events == self._reference.compute_events(with_optional_rows=True).keys()
        if is_determined and new_rows <= change.batch.added:
            applied_count = report["rows"]["applied"]
            assert applied_count == len(new_rows), f"Wrong rows.applied: expected {len(new_rows)}."

    def _create_and_train_on_export(self, rows, is_complete=False):
        path = f"export{len(self._exports)}.csv"
        self._exports[path] = rows
        self._sources.write_file(path, rows)
        self._train_on_export(path, is_complete)

    def _train_on_export(self, path, is_complete=False):
        if self._training_by_version:
            self.apply_pending_changes()
        rows = frozenset(self._exports[path])
        self._train(path, [Batch(path, rows, rows)], is_complete)

    def _train_on_sources(self, input_path, sources):
        contents = [frozenset(self._sources.contents[source]) for source in sources]
        batches = [
            Batch(source, rows, rows) for source, rows in zip(sources, contents, strict=True)
        ]
        self._train(input_path, batches)

    def _train(self, input_path, batches, is_complete=False):
        """Train on `batches`. `is_complete` says that they have every event of the log."""
        for batch in batches:
            self._sources.require_decidable_overlaps(batch.source, batch.rows, batch.rows)
        rows = self._reference.exclude_erased(row for batch in batches for row in batch.rows)
        require_condition(len(rows - self._reference.get_dropped_rows()) > 2)
        command_line = f"train --input @{input_path} --force {_TRAIN_SETTINGS}"
        command_line += f" --set numPartitions={self._random.randint(2, 3)}"
        if not self._schema.has_counts:
            command_line += " --set ratingRange=[1,5]"
        if self._schema.has_event_ids:
            command_line += " --event-id-col event_id"

        self._statistics["trainings"] += 1
        report = self._store.run_command(command_line, (0, HELD_EXIT_CODE))
        is_held = bool(report["exitCode"])
        if is_held:
            self._statistics["held trainings"] += 1
            self._check_log()
            if not (is_complete and "--no-keep-batches" in report["error"]):
                return
            self._store.run_command(f"{command_line} --no-keep-batches")
        self._reference.start_training(batches, keeps_batches=not is_held)
        for change in self._list_pending(input_path):
            self._sources.pending.remove(change)
        self._sources.has_table_cursor |= input_path == TABLE
        self._latest_changes.clear()
        self._check_log()

    def _run_and_check(self, command_line):
        self._store.run_command(command_line)
        self._check_log()

    def _check_log(self):
        for version in self._store.list_versions():
            self._training_by_version.setdefault(version, self._reference.training_index)
        difference = self._store.find_difference(self._reference)
        assert difference is None, difference


class ExampleEndedError(Exception):
    """The invariants do not determine the log after the next command."""


def _get_hold_reason(report, path):
    return next((reason for name, reason in report["held"].items() if path in name), None)
