"""Random sequences of changes to sources and of commands, against a plain Python reference.

For a long run, which continues after a failure and saves the steps of each one:

    STATEFUL_SECONDS=3600 STATEFUL_SEED=1000 pytest -s tests/test_stateful.py -k long_run
"""

import os
from collections import Counter

import pytest
from stateful.runner import SCHEMAS, generate_example, run_example, run_for_duration

QUICK_STEP_COUNT = 7
# A product that held every batch would otherwise never differ from the reference.
MAX_HELD_BATCH_FRACTION = 0.15
MAX_HELD_TRAINING_FRACTION = 0.25


def assert_holds_are_rare(statistics):
    assert statistics["holds"] <= MAX_HELD_BATCH_FRACTION * statistics["batches"]
    assert statistics["held trainings"] <= MAX_HELD_TRAINING_FRACTION * statistics["trainings"]


def test_log_equals_reference_for_every_schema():
    statistics = Counter()
    for seed in range(len(SCHEMAS)):
        if failure := run_example(generate_example(seed, QUICK_STEP_COUNT), statistics):
            pytest.fail(failure.format_report(), pytrace=False)
    assert_holds_are_rare(statistics)


@pytest.mark.skipif("STATEFUL_SECONDS" not in os.environ, reason="needs STATEFUL_SECONDS")
def test_log_equals_reference_in_long_run(tmp_path):
    duration_seconds = float(os.environ["STATEFUL_SECONDS"])
    first_seed = int(os.environ.get("STATEFUL_SEED", "0"))
    statistics = run_for_duration(duration_seconds, first_seed, tmp_path)
    print("".join(f"\n{value:>8,} {name}" for name, value in sorted(statistics.items())))
    assert statistics["failures"] == 0, f"The steps of each failure are in {tmp_path}."
    assert_holds_are_rare(statistics)
