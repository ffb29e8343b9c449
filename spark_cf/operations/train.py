"""The `train` and `retrain` jobs, which publish a new fit only if it passes the quality gate."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from spark_cf.algorithms.context import TrainingData
from spark_cf.algorithms.registry import ALGORITHMS, Algorithm
from spark_cf.cold_start.regression import attach_catalogue, transfer_catalogue
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.errors import InputError
from spark_cf.events.reconciliation import Resolution
from spark_cf.events.row_source import RowSource
from spark_cf.io.distributed_reader import SparkRequiredError
from spark_cf.model.state import Model
from spark_cf.operations.backtest import Backtest, select_unseen_pairs
from spark_cf.operations.reports import Report
from spark_cf.operations.retry import retry_on_conflict
from spark_cf.settings import DATA_SETTINGS, Settings
from spark_cf.store.ingestion_state import IngestionState
from spark_cf.store.manifest import Manifest
from spark_cf.store.persistence import (
    VersionRef,
    save_version,
)
from spark_cf.store.recovery import History, StoreState, read_store_state, recover_history
from spark_cf.store.versions import Store
from spark_cf.training.batch_transfer import keep_update_batches, list_kept_batches
from spark_cf.training.fit import fit_model, prepare_training_data, refit_model
from spark_cf.training.update import sync_to_log
from spark_cf.validation.export_checks import check_export_distribution, check_export_size
from spark_cf.validation.model_gate import check_candidate, split_holdout
from spark_cf.validation.result import PASSED

logger = logging.getLogger("spark_cf")

_FORCED_BASIS = "none: --force"
# The entries of the model's summary that each job copies to its report.
_TRAIN_SUMMARY_KEYS = (
    "chosen",
    "warnings",
    "duplicates",
    "droppedRows",
    "rows",
    "deletedRows",
    "catalogue",
)
_RETRAIN_SUMMARY_KEYS = ("chosen", "warnings", "catalogue")
# Ingestion applies these to the stored weights, so a refit cannot change them.
_INGESTION_SETTINGS = ("eventWeights", "userWeightCol", "itemWeightCol")


@dataclass(frozen=True)
class GateOptions:
    """The options of the quality gate.

    Attributes:
        tolerance: The fraction by which RMSE and NDCG may be worse than the serving model's.
        force: Whether to publish regardless of the result.
    """

    tolerance: float
    force: bool = False


def train(
    store: Store,
    rows: RowSource,
    source_names: Sequence[str],
    inputs: IngestionState,
    algorithm: Algorithm,
    settings: Settings,
    gate_options: GateOptions,
    catalogue: RowSource | None = None,
    *,
    resolutions: Mapping[str, Resolution] | None = None,
    keep_batches: bool | None = None,
    kept_source_names: Collection[str] = (),
) -> Report:
    """Fit a model to `rows`, and publish it unless the quality gate rejects it.

    The store's deletions apply to `rows`, and its update batches that `rows` lack are kept. That
    also holds for the deletions and batches that other jobs publish during the fit.

    Args:
        store: A new or existing store.
        rows: The training events.
        source_names: The sources of `rows`, as for `prepare_training_data`.
        inputs: The inferred schema and the file records of `rows`.
        algorithm: The algorithm to fit.
        settings: The settings of `algorithm`.
        gate_options: Used if the store already has a version.
        catalogue: The item features. The default is the serving model's catalogue, if any.
        resolutions: The reading of each source whose overlap with another is ambiguous.
        keep_batches: As for `keep_update_batches`.
        kept_source_names: As for `keep_update_batches`.

    Raises:
        HeldError: The sources' overlap with each other, or with the store's batches, is ambiguous.
    """
    store.require_writable()
    state = retry_on_conflict(lambda: read_store_state(store))
    input_data = prepare_training_data(
        store.backend, rows, algorithm, settings, state.deletions, source_names, resolutions
    )
    _require_local_capacity(input_data, settings)

    def merge_history() -> tuple[StoreState, History, TrainingData]:
        latest_state = read_store_state(store)
        history = recover_history(store, latest_state)
        event_log = input_data.event_log
        if latest_state.deletions and latest_state.latest_version != state.latest_version:
            event_log = event_log.apply_deletions(latest_state.deletions).event_log
        merged = replace(input_data, event_log=event_log)
        if history.model:
            merged = keep_update_batches(
                merged, settings, history.model, keep_batches, kept_source_names
            )
        return latest_state, history, merged

    fitted_state, fitted_history, training_data = retry_on_conflict(merge_history)
    report: Report = {
        "algorithm": algorithm.name,
        **training_data.event_log.statistics.size.to_dict(),
    }
    if fitted_state.manifest:
        report["gate"] = _run_training_gate(
            fitted_state.manifest, input_data, training_data, algorithm, settings, gate_options
        )
        if not report["gate"]["passed"]:
            row_counts = input_data.row_counts["rows"]
            held_rows = row_counts | {"applied": 0, "held": row_counts["applied"]}
            return report | {
                "published": False,
                "version": fitted_state.manifest.version,
                "rows": held_rows,
            }
    fitted_model = fit_model(training_data, algorithm, settings)
    if catalogue:
        fitted_model = attach_catalogue(fitted_model, catalogue)

    def publish_model() -> tuple[Model, VersionRef]:
        model = fitted_model
        history = fitted_history
        if store.get_latest_version() != fitted_state.latest_version:
            _, history, latest_data = merge_history()
            model = sync_to_log(model, latest_data.event_log)
        if not catalogue and history.model:
            metadata = history.model.parameters.catalogue_metadata
            model = transfer_catalogue(model, history.model.catalogue, metadata)
        merged_inputs = history.version_ref.inputs.merge(inputs)
        version_ref = replace(history.version_ref, uid=VersionRef().uid, inputs=merged_inputs)
        return save_version(model, store, version_ref, "train")

    saved_model, saved_ref = retry_on_conflict(publish_model)
    summary = _select_summary(saved_model, _TRAIN_SUMMARY_KEYS)
    return {
        "version": saved_ref.version,
        "published": True,
        **report,
        **summary,
        "warnings": [*summary["warnings"], *fitted_history.warnings],
        "keptBatches": list_kept_batches(saved_model.get_event_log()),
        **saved_model.size.to_dict(),
    }


def retrain(
    store: Store,
    serving_version: tuple[Model, VersionRef],
    setting_overrides: dict[str, Any],
    holdout: RowSource | None,
    gate_options: GateOptions,
    catalogue: RowSource | None = None,
) -> Report:
    """Refit the serving model to its event log, and publish it unless the gate rejects it.

    Args:
        store: The store to publish to.
        serving_version: The result of `load_version(store)`.
        setting_overrides: Replacements for stored settings.
        holdout: Ratings on which to compare the models. Without them, a backtest is run.
        gate_options: The options of the quality gate.
        catalogue: Item features that replace the stored ones.
    """
    serving_model, version_ref = serving_version
    settings = serving_model.settings.with_values(**setting_overrides)
    event_log = serving_model.get_event_log()
    for name in _INGESTION_SETTINGS:
        if getattr(settings, name) != getattr(serving_model.settings, name):
            raise InputError(
                f"The stored weights were computed with the previous {name}. "
                "Use train to change it."
            )

    candidate_model = None
    if holdout is not None:
        test_pairs = select_unseen_pairs(serving_model, holdout)
        candidate_model = refit_model(serving_model, settings, event_log)
        result = check_candidate(serving_model, candidate_model, test_pairs, gate_options.tolerance)
        gate_report = result.to_report("the holdout")
    elif settings == serving_model.settings and serving_model.staleness.change_count == 0:
        gate_report = PASSED.to_report("none: the ratings and settings are those of the last fit")
    elif gate_options.force:
        gate_report = PASSED.to_report(_FORCED_BASIS)
    else:
        gate_report = Backtest(serving_model).evaluate_settings(settings, gate_options.tolerance)
    if gate_options.force:
        gate_report["passed"] = True
    if not gate_report["passed"]:
        return {"published": False, "version": version_ref.version, "gate": gate_report}

    model = candidate_model or refit_model(serving_model, settings, event_log)
    if catalogue:
        model = attach_catalogue(model, catalogue)
    model, version_ref = save_version(model, store, version_ref, "retrain")
    return {
        "published": True,
        "version": version_ref.version,
        "gate": gate_report,
        **model.size.to_dict(),
        **_select_summary(model, _RETRAIN_SUMMARY_KEYS),
    }


def _select_summary(model: Model, keys: Iterable[str]) -> Report:
    return {key: model.summary[key] for key in keys if key in model.summary}


def _require_local_capacity(training_data: TrainingData, settings: Settings) -> None:
    """Reject a fit on the local backend if automatic placement would distribute it."""
    plan = training_data.event_log.plan
    is_local = isinstance(plan.backend, LocalBackend)
    if is_local and settings.placement == "auto" and not plan.ratings_on_driver:
        size = training_data.event_log.statistics.size
        raise SparkRequiredError(
            f"A fit of {size.ratings:,} ratings, {size.users:,} users and {size.items:,} items "
            "needs more than half of this machine's memory."
        )


def _run_training_gate(
    serving_manifest: Manifest,
    input_data: TrainingData,
    training_data: TrainingData,
    algorithm: Algorithm,
    settings: Settings,
    gate_options: GateOptions,
) -> Report:
    """Check the new input against the serving model's, and then compare the two methods on it.

    `training_data` is `input_data` with the kept batches, which count toward its size.
    """
    if gate_options.force:
        return PASSED.to_report(_FORCED_BASIS)

    statistics = training_data.event_log.statistics
    size_result = check_export_size(statistics, serving_manifest.size)
    if not size_result.passed:
        return size_result.to_report("the size of the input")
    parameters = serving_manifest.parameters
    serving_scale = parameters.scale if parameters.explicit_factors else None
    input_statistics = input_data.event_log.statistics
    shape_result = check_export_distribution(input_statistics, serving_manifest.size, serving_scale)
    if not shape_result.passed:
        return shape_result.to_report("the shape of the input")

    baseline_algorithm = ALGORITHMS[serving_manifest.algorithm]
    baseline_settings = _derive_baseline_settings(serving_manifest, settings)
    is_same_method = (
        baseline_algorithm is algorithm and baseline_settings.model_dump() == settings.model_dump()
    )
    baseline_lacks_ratings = baseline_algorithm.predicts_ratings and not statistics.rated_count
    if is_same_method or baseline_lacks_ratings:
        return PASSED.to_report("the size of the input: the method is not a new choice")

    train_log, test_pairs = split_holdout(training_data.event_log, settings.seed)
    logger.info("Evaluating the new settings against the serving model's")
    train_split = replace(training_data, event_log=train_log)
    baseline_model = fit_model(train_split, baseline_algorithm, baseline_settings)
    candidate_model = fit_model(train_split, algorithm, settings)
    result = check_candidate(baseline_model, candidate_model, test_pairs, gate_options.tolerance)
    return result.to_report("pairs held out of the input")


def _derive_baseline_settings(serving_manifest: Manifest, new_settings: Settings) -> Settings:
    """Return the serving model's settings, with those that describe the input replaced."""
    method_settings = {
        name: value
        for name, value in serving_manifest.settings.items()
        if name not in DATA_SETTINGS
    }
    data_settings = new_settings.model_dump(include=DATA_SETTINGS)
    settings_class = ALGORITHMS[serving_manifest.algorithm].settings_class
    return settings_class.from_dict(method_settings | data_settings)
