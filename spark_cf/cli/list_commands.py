"""The commands that write a model's scores: recommend, similar, explain and predict."""

from __future__ import annotations

from dataclasses import replace
from datetime import timedelta
from typing import Any

from spark_cf.cli.job import CommandResult, Job
from spark_cf.cli.parsing import parse_named_numbers, parse_non_negative_number
from spark_cf.engine.keyed_table import EntityType
from spark_cf.errors import InputError
from spark_cf.events.row_source import RowSource, split_table
from spark_cf.io.readers import read_baskets, read_ids, read_rule
from spark_cf.model.state import Model
from spark_cf.operations.predict import append_prediction_column
from spark_cf.ranking.explanation import explain_rows
from spark_cf.ranking.recommendations import build_recommendation_tables
from spark_cf.ranking.request import RecommendArguments, RequestType, build_ranking_request
from spark_cf.ranking.seen_filter import ExcludeSeen

_REQUEST_TYPE_BY_KIND: dict[str, RequestType] = {
    "items": "similar items",
    "related": "related",
    "users": "similar users",
}
_MAX_EXCLUSION_DAYS = 1_000_000  # older than any event, and within the range of timedelta


def run_recommend(job: Job) -> CommandResult:
    options = job.options
    exclude_seen = _parse_exclude_seen(options.exclude_seen, options.include_seen)
    if not options.baskets:
        users = _read_query_ids(job, options.users, "user")
        return _write_lists(job, "users", users, exclude_seen)
    if options.users or options.exclude_seen:
        raise InputError("--baskets takes neither --users nor --exclude-seen.")
    baskets = read_baskets(job.backend, options.baskets, _get_id_file_schema(job))
    return _write_lists(job, "baskets", baskets, exclude_seen=not options.include_seen)


def run_similar(job: Job) -> CommandResult:
    options = job.options
    entity: EntityType = "user" if options.kind == "users" else "item"
    if entity == "user" and (options.allow_items or options.block_items or options.max_per):
        raise InputError("Lists of users take no --allow-items, --block-items or --max-per.")
    queries = _read_query_ids(job, options.of, entity)
    request_type = _REQUEST_TYPE_BY_KIND[options.kind]
    return _write_lists(job, request_type, queries, exclude_seen=request_type == "related")


def run_explain(job: Job) -> CommandResult:
    output = job.open_output()
    model = _load_ranking_model(job)
    source = job.read_scoring_input()
    tables, schema = explain_rows(model, source.rows)
    escaped_count = output.write_rows(job.create_output_rows(tables, schema))
    pair_count = source.description["rows"]
    return {"output": str(output.target), "pairs": pair_count, "escaped": escaped_count}


def run_predict(job: Job) -> CommandResult:
    output = job.open_output()
    model = job.load_model()
    source = job.read_scoring_input()
    prediction_column = model.settings.predictionCol
    if source.rows.has_column(prediction_column):
        raise InputError(f"The input already has the model's predictionCol, '{prediction_column}'.")

    pairs = source.rows.get_local_table()
    scored = None if pairs is None else append_prediction_column(model, pairs, ("user", "item"))
    if scored is None:
        rows = job.predict_distributed(model, source.rows)
    else:
        rows = job.create_output_rows(split_table(scored).map(lambda table: [table]), scored.schema)
    escaped_count = output.write_rows(rows)
    pair_count = source.description["rows"]
    return {"output": str(output.target), "pairs": pair_count, "escaped": escaped_count}


def _write_lists(
    job: Job, request_type: RequestType, queries: RowSource | None, exclude_seen: ExcludeSeen
) -> CommandResult:
    """Write a list for each of `queries`, or for every user or item if that is None."""
    options = job.options
    output = job.open_output()
    model = _load_ranking_model(job)
    arguments = RecommendArguments(
        request_type=request_type,
        k=options.top,
        queries=queries,
        exclude_seen=exclude_seen,
        allow_items=_read_item_filter(job, options.allow_items),
        block_items=_read_item_filter(job, options.block_items),
        max_per=parse_named_numbers(options.max_per, "--max-per") if options.max_per else None,
    )
    lists = build_recommendation_tables(model, build_ranking_request(model, arguments))
    rows = job.create_output_rows(lists.tables, lists.schema, lists.max_entry_count)
    escaped_count = output.write_rows(rows)
    query_column = lists.schema.names[0]
    return {
        "output": str(output.target),
        f"{query_column}s": lists.query_count,
        "top": options.top,
        "escaped": escaped_count,
    }


def _load_ranking_model(job: Job) -> Model:
    """Load the model, with the settings that `--variety` and `--similarity` override."""
    model = job.load_model()
    overrides = job.options.model_dump(include={"variety", "similarity"}, exclude_none=True)
    return replace(model, settings=model.settings.with_values(**overrides))


def _get_id_file_schema(job: Job) -> dict[str, Any]:
    """Return the stored schema without its read options.

    A file of ids is UTF-8, as our outputs are, whatever the encoding of the training input.
    """
    return {**(job.stored_schema or {}), "options": {}}


def _read_query_ids(job: Job, source: str | None, entity: EntityType) -> RowSource | None:
    if not source:
        return None
    return read_ids(job.backend, source, None, entity, _get_id_file_schema(job))


def _read_item_filter(job: Job, source: str | None) -> RowSource | None:
    return read_rule(job.backend, source, _get_id_file_schema(job)) if source else None


def _parse_exclude_seen(text: str | None, include_seen: bool) -> ExcludeSeen:
    """Convert `--exclude-seen` and `--include-seen` to a value of `excludeSeen`."""
    if include_seen and text:
        raise InputError("Give --include-seen or --exclude-seen, and not both.")
    if include_seen:
        return False
    if not text:
        return None
    if text == "all":
        return True
    day_count = parse_non_negative_number(text)
    if day_count is None:
        return parse_named_numbers(text, "--exclude-seen")
    return timedelta(days=min(day_count, _MAX_EXCLUSION_DAYS))


COMMANDS = {
    "recommend": run_recommend,
    "similar": run_similar,
    "explain": run_explain,
    "predict": run_predict,
}
