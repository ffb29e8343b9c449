"""Generates examples from seeds, runs them, and shrinks those that fail."""

import tempfile
import time
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count, product
from pathlib import Path
from random import Random

from stateful.generator import Schema
from stateful.machine import (
    FIRST_STEPS,
    SOURCE_STEP_WEIGHTS,
    STORE_STEP_WEIGHTS,
    ExampleEndedError,
    StoreMachine,
)

SCHEMAS = [Schema(*flags) for flags in product((True, False), repeat=3)]
_STEP_COUNT = 20
_SEED_BITS = 32
# A long run shrinks only its first failures, so that a frequent one does not use up the duration.
_MAX_SHRUNK_FAILURES = 20


@dataclass(frozen=True)
class Example:
    """A schema, and the name and the seed of each step."""

    schema: Schema
    steps: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Failure:
    """An example up to its failing step, the error, and the files and commands that led to it."""

    example: Example
    message: str
    trace: list[str]

    @property
    def category(self):
        return self.message.partition(":")[0]

    def format_report(self):
        return "\n".join([repr(self.example), *self.trace, self.message])


def generate_example(seed, step_count=_STEP_COUNT):
    """Return the example of `seed`. Consecutive seeds cycle through the schemas."""
    random = Random(seed)
    weights = SOURCE_STEP_WEIGHTS | STORE_STEP_WEIGHTS
    # Disabling some kinds of step makes long sequences of the others likely.
    enabled_names = [name for name in weights if random.random() < 0.75]
    names = random.choices(enabled_names, [weights[name] for name in enabled_names], k=step_count)
    names = [random.choice(FIRST_STEPS), *names, "apply_pending_changes"]
    steps = tuple((name, random.getrandbits(_SEED_BITS)) for name in names)
    return Example(SCHEMAS[seed % len(SCHEMAS)], steps)


def run_example(example, statistics):
    """Return the example's Failure or None, and add its counts to the Counter `statistics`."""
    trace = []
    statistics["examples"] += 1
    with tempfile.TemporaryDirectory() as directory:
        machine = StoreMachine(Path(directory), example.schema, statistics, trace)
        for step_count, step in enumerate(example.steps, start=1):
            try:
                machine.run_step(*step)
            except ExampleEndedError:
                break
            except Exception as error:
                message = (
                    str(error) if isinstance(error, AssertionError) else traceback.format_exc()
                )
                return Failure(replace(example, steps=example.steps[:step_count]), message, trace)
    return None


def shrink_failure(failure):
    """Remove each step without which the example still fails in the same way."""
    for index in reversed(range(1, len(failure.example.steps))):
        steps = failure.example.steps
        if index >= len(steps):
            continue
        remaining_steps = (*steps[:index], *steps[index + 1 :], ("apply_pending_changes", 0))
        candidate = run_example(replace(failure.example, steps=remaining_steps), Counter())
        if candidate and candidate.category == failure.category:
            failure = candidate
    return failure


def run_for_duration(duration_seconds, first_seed, output_directory):
    """Run consecutive seeds, save each failure in `output_directory`, and return the statistics."""
    statistics = Counter(failures=0, holds=0)
    deadline = time.monotonic() + duration_seconds
    for seed in count(first_seed):
        if time.monotonic() >= deadline:
            break
        if failure := run_example(generate_example(seed), statistics):
            statistics["failures"] += 1
            if statistics["failures"] <= _MAX_SHRUNK_FAILURES:
                failure = shrink_failure(failure)
            path = output_directory / f"seed-{seed}.txt"
            path.write_text(failure.format_report() + "\n")
            print(f"Seed {seed} failed: {failure.category}. See {path}", flush=True)
    return statistics
