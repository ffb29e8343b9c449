"""Runs spark-cf's commands on one store, and compares its event log with the reference's."""

import io
import json
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout

import local
from typer.main import get_command

from spark_cf.cli.app import build_app
from spark_cf.events.event_log import to_arrow_tables
from spark_cf.store.persistence import load_version
from stateful.reference import compute_rating_bounds, compute_weights

HELD_EXIT_CODE = 3
INVALID_EXIT_CODE = 2
_RATING_TOLERANCE = 1e-5
_ROW_OUTCOMES = ("applied", "duplicate", "deleted", "invalid", "held")
# Typer's CliRunner converts the application for every call, which takes longer than an update.
_COMMAND = get_command(build_app())


class StoreDriver:
    """In a command line, `@` stands for `directory`. Each command is appended to `trace`."""

    def __init__(self, directory, schema, trace):
        self._directory = directory
        self._schema = schema
        self._trace = trace

    def run_command(self, command_line, exit_codes=(0,)):
        """Return the command's report, after checking its exit code and its row counts."""
        self._trace.append(f"$ {command_line}")
        report_path = self._directory / "report.json"
        full_line = f"{command_line} --store @store --engine local --json --report {report_path}"
        arguments = full_line.replace("@", f"{self._directory}/").split()
        output = io.StringIO()
        with redirect_stdout(output), redirect_stderr(output):
            _COMMAND.main([*arguments, "--verbose"], standalone_mode=False)
        report = json.loads(report_path.read_text())
        keys = ("exitCode", "version", "restored", "rows", "held", "error")
        self._trace.append(f"  { {key: report[key] for key in keys if report.get(key)} }")
        assert report["exitCode"] in exit_codes, f"Unexpected exit code:\n{output.getvalue()}"
        if report["command"] in ("train", "update") and "error" not in report:
            rows = report["rows"]
            assert min(rows.values()) >= 0, f"A row count is negative: {rows}"
            assert rows["read"] == sum(map(rows.get, _ROW_OUTCOMES)), f"Wrong row total: {rows}"
        return report

    def list_versions(self):
        return self._open_store().list_versions()

    def find_difference(self, reference):
        """Return how the stored log differs from `reference`, or None if it does not."""
        model, _ = load_version(self._open_store())
        actual = self._read_events(model)
        events = reference.compute_events()
        # The invariants leave open whether the log has these rows, so the stored log decides.
        surplus = actual - Counter(row.fields for row in events)
        for row, arrival in reference.compute_events(with_optional_rows=True).items():
            if row in events:
                events[row] = arrival
            elif surplus[row.fields] > 0:
                events[row] = arrival
                surplus[row.fields] -= 1
        expected = Counter(row.fields for row in events)
        if actual != expected:
            missing = list((expected - actual).elements())
            unexpected = list((actual - expected).elements())
            return f"The events differ: {missing} are missing, and {unexpected} are unexpected."
        return self._compare_interactions(model, events)

    def _open_store(self):
        return local.open_store(self._directory / "store")

    def _read_events(self, model):
        value_column = "weight" if self._schema.has_counts else "rating"
        return Counter(
            (row["user"], row["item"], row.get(value_column, 1), row.get("time"))
            for partition in model.get_event_log().events.collect()
            for table in to_arrow_tables(partition)
            for row in table.to_pylist()
        )

    def _compare_interactions(self, model, events):
        if self._schema.has_counts:
            actual = local.get_interactions(model, "weight")
            bounds = {pair: (weight, weight) for pair, weight in compute_weights(events).items()}
        else:
            actual = local.get_interactions(model, "rating")
            bounds = compute_rating_bounds(events)
        if actual.keys() != bounds.keys():
            return f"The pairs differ: {actual.keys() ^ bounds.keys()}."
        for pair, (lowest, highest) in bounds.items():
            (value,) = actual[pair]
            if not lowest - _RATING_TOLERANCE <= value <= highest + _RATING_TOLERANCE:
                return f"An interaction differs: {pair} has {value}, not {lowest} to {highest}."
        return None
