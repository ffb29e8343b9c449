"""How often the quality gate is wrong, on real data."""

import logging

import numpy as np
import pandas as pd

from benchmarks.common import load_dataset, print_row, run_sections, select_cases
from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.errors import HeldError
from spark_cf.events.row_source import ArrowRowSource, to_arrow_table
from spark_cf.model.state import Model
from spark_cf.operations.backtest import Backtest
from spark_cf.training.fit import fit_model, prepare_training_data, refit_model
from spark_cf.training.update import BatchOptions, apply_batch

BAD_SETTINGS = {"rank": 1, "exposureRank": 1, "regParam": 1000}
SEED_COUNT = 30
TOLERANCE = 0.01
SECONDS_PER_DAY = 86_400


def fit_on_rows(rows: pd.DataFrame, **overrides: object) -> Model:
    algorithm = ALGORITHMS["eifcf" if "rating" in rows else "gals"]
    settings = algorithm.settings_class.from_dict(overrides)
    source = ArrowRowSource(to_arrow_table(rows, "rows"))
    return fit_model(
        prepare_training_data(LocalBackend(), source, algorithm, settings),
        algorithm,
        settings,
    )


def update_with_rows(model: Model, rows: pd.DataFrame, accept: bool = False) -> Model:
    source = ArrowRowSource(to_arrow_table(rows, "rows"))
    return apply_batch(model, source, BatchOptions(is_accepted=accept))


def benchmark_retrains() -> None:
    """ml-100k, shuffled by each seed. A good retrain has the defaults, with another seed."""
    ratings = load_dataset("ml-100k")
    arrivals = (0, 5, 30, 200, 5_000)
    error_counts = np.zeros((len(arrivals), 2), int)
    for seed in select_cases(range(SEED_COUNT)):
        rows = ratings.sample(frac=1, random_state=seed)
        initial = fit_on_rows(rows[max(arrivals) :], seed=seed)
        for errors, count in zip(error_counts, arrivals, strict=True):
            serving = update_with_rows(initial, rows[:count])
            backtest = Backtest(serving)
            is_bad_published, is_good_published = (
                backtest.evaluate_settings(serving.settings.with_values(**changes), TOLERANCE)[
                    "passed"
                ]
                for changes in (BAD_SETTINGS, {"seed": seed + SEED_COUNT})
            )
            errors += [is_bad_published, not is_good_published]
    print_row("Arrivals", f"Bad published, of {SEED_COUNT}", "Good refused")
    for count, errors in zip(arrivals, error_counts, strict=True):
        print_row(count, *errors)


def benchmark_real_days() -> None:
    """Fitted on the first day, then updated with each later one and refitted every 28."""
    print_row("Data", "Days", "Held")
    for name in select_cases(("movietweetings-100k", "online-retail")):
        rows = load_dataset(name)
        (_, initial), *days = rows.groupby(rows.timestamp // SECONDS_PER_DAY)
        model = fit_on_rows(initial)
        held_count = 0
        for number, (_, day) in enumerate(days, 1):
            try:
                model = update_with_rows(model, day)
            except HeldError as error:
                print(f"Day {number}: {error}")
                model = update_with_rows(model, day, accept=True)
                held_count = held_count + 1
            if number % 28 == 0:
                model = refit_model(model, model.settings, model.get_event_log())
        print_row(name, len(days), held_count)


if __name__ == "__main__":
    logging.getLogger("spark_cf").setLevel(logging.ERROR)
    run_sections(__doc__, retrains=benchmark_retrains, real_days=benchmark_real_days)
