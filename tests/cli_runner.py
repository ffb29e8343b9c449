"""Runs spark-cf's commands in the test process, on a given engine."""

import json
import os
import time

import local
from samples import RATINGS
from typer.testing import CliRunner

from spark_cf.cli.app import build_app
from spark_cf.store.persistence import load_version

TEST_ROW_COUNT = 1500
ONE_HOUR = 3600

_APP = build_app()


class CommandRunner:
    """Runs command lines in which `@` stands for `directory`, which has train.csv and test.csv."""

    def __init__(self, directory, engine):
        self.directory = directory
        self.engine = engine
        RATINGS[TEST_ROW_COUNT:].to_csv(directory / "train.csv", index=False)
        RATINGS[:TEST_ROW_COUNT].to_csv(directory / "test.csv", index=False)

    def __call__(self, command_line, exit_code=0):
        """Assert the exit code. Return the parsed report with --json, and else all the output."""
        command, *flags = command_line.replace("@", f"{self.directory}/").split()
        result = CliRunner().invoke(_APP, [command, "--engine", self.engine, *flags])
        assert result.exit_code == exit_code, result.output
        assert "Traceback" not in result.output
        return json.loads(result.stdout) if "--json" in flags else result.output

    def write_file(self, name, text, age_seconds=ONE_HOUR, mode="w"):
        """Write `text` under `directory`, with a modification time `age_seconds` in the past."""
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open(mode) as file:
            file.write(text)
        modified_time = time.time() - age_seconds
        os.utime(path, (modified_time, modified_time))

    def read_stored_values(self, column="rating"):
        """Return `column` of the interactions in @store, keyed by "user-item"."""
        model, _ = load_version(local.open_store(self.directory / "store"))
        interactions = local.get_interactions(model, column)
        return {f"{user}-{item}": value for (user, item), (value,) in interactions.items()}
