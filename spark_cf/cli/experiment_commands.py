"""The commands that evaluate models: demo, evaluate, compare and tune. They always use Spark."""

from __future__ import annotations

import logging
import tomllib
from typing import Any

import pyarrow as pa
import tomli_w
from pyspark.sql import DataFrame

from spark_cf.cli.job import CommandResult
from spark_cf.cli.parsing import split_names
from spark_cf.cli.spark_job import SparkJob
from spark_cf.data.generate import SHAPES, generate_ratings
from spark_cf.data.reading import read_titles
from spark_cf.data.splits import Split, k_fold, last_n_split, random_split
from spark_cf.errors import InputError
from spark_cf.evaluation.aggregation import COLD_USERS, KNOWN_USERS
from spark_cf.evaluation.measurement import EvaluationOptions
from spark_cf.experiments.comparison import ModelResult, compare_models, format_verdict
from spark_cf.experiments.list_reader import read_lists
from spark_cf.experiments.samples import collect_titles, sample_users
from spark_cf.experiments.tuning import import_optuna, tune_settings
from spark_cf.experiments.windows import split_time_windows
from spark_cf.io.readers import ValidatedSource
from spark_cf.ml.als_import import load_als_model
from spark_cf.ml.evaluate import evaluate
from spark_cf.operations.inputs import add_event_settings
from spark_cf.spark.readers import to_dataframe

logger = logging.getLogger("spark_cf")

_LIST_METRICS = ("ndcg", "ndcgStdError", "coverage", "topShare")
_TABLE_METRICS = (
    *_LIST_METRICS,
    "map",
    "f1",
    "rmse",
    "mae",
    "coldUsers",
    "unservedUsers",
    "seconds",
)
_DEFAULT_RANDOM_TEST_FRACTION = 0.2

_DEMO_ALGORITHM = "eifcf"
_DEMO_BASELINES = ("trending", "item-to-item", "popularity", "biases")
_DEMO_USERS = [1, 2, 3]
_DEMO_LIST_LENGTH = 5


def run_demo(job: SparkJob) -> CommandResult:
    """Compare one algorithm with the baselines on generated ratings, and show a few lists."""
    logger.info("Generating ratings. The first run after an install also compiles, so is slower.")
    ratings = generate_ratings(job.spark, "demo").localCheckpoint()
    splits = split_time_windows(ratings, window_count=1)
    results = compare_models(splits, [_DEMO_ALGORITHM, *_DEMO_BASELINES])
    model = next(result.model for result in results if result.name == _DEMO_ALGORITHM)
    lists = model.recommendForUserSubset(_DEMO_USERS, _DEMO_LIST_LENGTH).orderBy("user").collect()
    return {
        "accuracy": _tabulate_models(results),
        "recommendations": [
            {"user": user, "items": [entry["item"] for entry in entries]} for user, entries in lists
        ],
        "data": f"{SHAPES['demo'].ratings:,} generated ratings, tested on the latest tenth",
    }


def run_evaluate(job: SparkJob) -> CommandResult:
    """Evaluate a stored model, a saved ALSModel or a file of lists on the input."""
    options = job.options
    if (options.als and options.lists) or not (options.als or options.lists or options.store):
        raise InputError("evaluate needs one of --store, --als and --lists.")
    model: Any
    train = None
    if options.als or options.lists:
        if options.als:
            model = load_als_model(job.spark, options.als)
        else:
            model = read_lists(job.spark, options.lists)
        test = _to_table(job, job.read_source(keep_on_driver=True))
        if options.trained_on:
            train = _to_table(job, job.read_source(options.trained_on, keep_on_driver=True))
    elif options.trained_on:
        raise InputError("A store has its own training data. Omit --trained-on.")
    else:
        model = job.load_spark_model()
        test = _to_table(job, job.read_scoring_input())
    return evaluate(
        model,
        test,
        options.top,
        metrics=_parse_names(options.metrics),
        protocol=options.protocol,
        relevant_from=options.relevant_from,
        excludeSeen=False if options.include_seen else None,
        train=train,
        eventWeights=_parse_event_weights(options.event_weights),
    )


def run_compare(job: SparkJob) -> CommandResult:
    """Compare models on splits of the input, and write the HTML report."""
    from spark_cf.experiments.report import render_report  # matplotlib is slow to import

    options = job.options
    output = job.open_file_output()
    source = job.read_source()
    ratings = to_dataframe(job.spark, source.rows)
    titles = read_titles(job.spark, options.items) if options.items else None
    setting_values = add_event_settings(ratings.columns, job.settings)
    evaluation_options = _build_evaluation_options(options)
    split_method, splits = _split_ratings(ratings, options, options.windows)
    model_names = _parse_names(options.models)
    results = compare_models(splits, model_names, setting_values, evaluation_options)

    split_sizes = [
        {"split": number, "trainRows": train.count(), "testRows": test.count()}
        for number, (train, test) in enumerate(splits, 1)
    ]
    header_fields = {
        "Input": options.input,
        "Rows": f"{source.description['rows']:,}",
        "Split": split_method,
        "Lists": f"top {options.top} of the {options.protocol} items",
        "Seen items": "allowed" if options.include_seen else "excluded",
        "Relevant from": f"{results[0].metrics['relevantFrom']:.3g}",
    }
    samples = sample_users(results, splits[0], evaluation_options)
    item_titles = collect_titles(samples, titles)
    page = render_report(results, header_fields, split_sizes, samples, item_titles)
    output.write_bytes(page.encode())
    return {
        "models": _tabulate_models(results),
        "groups": _tabulate_groups(results),
        "splits": [
            sizes | _get_split_ndcg(results, index) for index, sizes in enumerate(split_sizes)
        ],
        "split": split_method,
        "verdict": format_verdict(results),
        "report": str(output.target),
    }


def run_tune(job: SparkJob) -> CommandResult:
    """Search for settings on one split of the input, and write the best as a configuration."""
    import_optuna()  # fails before the input is read
    options = job.options
    output = job.open_file_output()
    ratings = to_dataframe(job.spark, job.read_source().rows)
    algorithm = job.select_algorithm(ratings.columns)
    fixed_values = add_event_settings(ratings.columns, job.settings)
    split_method, splits = _split_ratings(ratings, options, window_count=1)
    train, validation = splits[0]
    trials = tune_settings(
        algorithm,
        train,
        validation,
        fixed_values,
        options.metric,
        options.trials,
        _build_evaluation_options(options),
    )
    best_values = {
        name: value
        for name, value in (job.settings | trials[0]["settings"]).items()
        if value is not None
    }
    config = job.read_options.model_dump(exclude_defaults=True)
    config |= {"input": options.input, "algorithm": algorithm.name, "set": best_values}
    output.write_bytes(tomli_w.dumps({"train": config}).encode())
    return {
        "trials": trials,
        "best": best_values,
        "split": split_method,
        "config": str(output.target),
    }


def _to_table(job: SparkJob, source: ValidatedSource) -> DataFrame | pa.Table:
    """Return the rows of `source` as Arrow if they are on the driver, and otherwise in Spark."""
    table = source.rows.get_local_table()
    return to_dataframe(job.spark, source.rows) if table is None else table


def _parse_names(text: str | None) -> list[str]:
    return [name.lower() for name in split_names(text)]


def _parse_event_weights(text: str | None) -> dict[str, float] | None:
    try:
        return tomllib.loads(f"weights = {{{text}}}")["weights"] if text else None
    except tomllib.TOMLDecodeError:
        raise InputError(
            f"--event-weights takes event types and weights, as in view=1,buy=10, not '{text}'."
        ) from None


def _build_evaluation_options(options: Any) -> EvaluationOptions:
    exclude_seen = False if options.include_seen else None
    return EvaluationOptions(options.top, options.protocol, options.relevant_from, exclude_seen)


def _split_ratings(
    ratings: DataFrame, options: Any, window_count: int | None
) -> tuple[str, list[Split]]:
    """Return the name of the method that was used, and the (train, test) splits of `ratings`."""
    ratings = ratings.localCheckpoint()
    if options.split == "kfold":
        return "kfold", k_fold(ratings, options.folds, options.seed)
    if options.split == "last":
        return "last", [last_n_split(ratings, options.last)]
    if options.split != "random":
        if splits := split_time_windows(ratings, options.test_share, window_count):
            return "time", splits
        if options.split == "time":
            raise InputError("--split time needs at least two distinct timestamps.")
        logger.info("The input has no distinct timestamps, so it is split at random.")
    test_fraction = options.test_share or _DEFAULT_RANDOM_TEST_FRACTION
    return "random", [random_split(ratings, test_fraction, options.seed)]


def _tabulate_models(results: list[ModelResult]) -> list[dict[str, Any]]:
    return [
        {"model": result.name}
        | {name: result.metrics[name] for name in _TABLE_METRICS if name in result.metrics}
        for result in results
    ]


def _tabulate_groups(results: list[ModelResult]) -> list[dict[str, Any]]:
    return [
        {"model": result.name, "group": group}
        | {name: result.group_metrics[group][name] for name in ("users", *_LIST_METRICS)}
        for group in (KNOWN_USERS, COLD_USERS)
        for result in results
        if group in result.group_metrics
    ]


def _get_split_ndcg(results: list[ModelResult], split_index: int) -> dict[str, float]:
    return {
        result.name: result.split_metrics[split_index]["ndcg"]
        for result in results
        if "ndcg" in result.split_metrics[split_index]
    }


COMMANDS = {
    "demo": run_demo,
    "evaluate": run_evaluate,
    "compare": run_compare,
    "tune": run_tune,
}
