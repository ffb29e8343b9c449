"""A stored model as an MLflow pyfunc. It is served by `Recommender`, so it needs no Java."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.errors import InputError, create_unknown_name_error
from spark_cf.events.deletions import Deletions
from spark_cf.files import Location
from spark_cf.model.state import Model
from spark_cf.serving.recommender import Recommender
from spark_cf.store.persistence import VersionRef, load_version, save_version
from spark_cf.store.versions import Store
from spark_cf.training.update import with_event_log

OutputType = Literal["lists", "predictions"]
PathName = str | os.PathLike[str]

# spark-cf's own code is copied into the model, since installing it would bring PySpark.
_REQUIREMENTS = ("numpy", "scipy", "pandas", "pyarrow", "numba", "pydantic", "threadpoolctl")
_TIME_COLUMNS = ("time", "counted_until")
_ITEM_LIST_COLUMNS = ("items", "allowItems", "blockItems")


def log_model(
    store: PathName,
    name: str = "model",
    *,
    version: int | None = None,
    answers: OutputType = "lists",
    **options: Any,
) -> Any:
    """Log a stored model in the active MLflow run, without its ratings.

    Args:
        store: The path or URI of the store.
        name: The name of the logged model.
        version: The version to log; by default the latest.
        answers: Whether the model returns "lists" or "predictions".
        **options: Keywords of `mlflow.pyfunc.log_model`.

    Returns:
        MLflow's `ModelInfo`.

    Raises:
        InputError: If `answers` is unknown, or the version is missing or damaged.
    """
    from mlflow import pyfunc

    return _package_model(pyfunc.log_model, store, version, answers, {"name": name} | options)


def save_model(
    store: PathName,
    path: PathName,
    *,
    version: int | None = None,
    answers: OutputType = "lists",
    **options: Any,
) -> None:
    """Save a stored model as an MLflow model in a local directory, without its ratings.

    Args:
        store: The path or URI of the store.
        path: The directory to create.
        version: The version to save; by default the latest.
        answers: Whether the model returns "lists" or "predictions".
        **options: Keywords of `mlflow.pyfunc.save_model`.

    Raises:
        InputError: If `answers` is unknown, or the version is missing or damaged.
    """
    from mlflow import pyfunc

    _package_model(pyfunc.save_model, store, version, answers, {"path": os.fspath(path)} | options)


def _package_model(
    write_model: Callable,
    store_path: PathName,
    version: int | None,
    output_type: str,
    options: dict[str, Any],
) -> Any:
    if output_type not in _PYFUNC_CLASSES:
        raise create_unknown_name_error("value of answers", output_type, _PYFUNC_CLASSES)
    model, version_ref = load_version(
        Store(LocalBackend(), Location.from_path(store_path)), version
    )
    model_metadata = {"algorithm": model.algorithm, "store_version": version_ref.version}
    default_options = {
        "signature": _build_signature(model, output_type),
        "pip_requirements": [f"{name}=={metadata.version(name)}" for name in _REQUIREMENTS],
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        # `_load_pyfunc` reads the output type from this directory's name.
        data_path = Path(temporary_directory, output_type)
        packaged_store = Store(LocalBackend(), Location.from_path(data_path))
        save_version(_redact_event_log(model), packaged_store, VersionRef())
        return write_model(
            loader_module=__name__,
            data_path=str(data_path),
            code_paths=[str(Path(__file__).parent), *options.pop("code_paths", ())],
            metadata=model_metadata | options.pop("metadata", {}),
            **default_options | options,
        )


def _redact_event_log(model: Model) -> Model:
    """Keep only what serving needs: each user's items, their order and their weights."""
    event_log = model.get_event_log()
    time_columns = () if model.settings.halfLifeDays else _TIME_COLUMNS

    def redact_events(events: CooMatrix) -> CooMatrix:
        # Multiplying by 0 preserves NaN, which marks a missing value.
        redacted = {"rating": np.abs(0 * events.values["rating"])}
        times = {name: events.values[name] for name in time_columns if name in events.values}
        distinct_times = np.unique(np.concatenate([[], *times.values()]))
        for name, values in times.items():
            redacted[name] = distinct_times.searchsorted(values) + 0 * values
        return replace(events, values=events.values | redacted)

    batches = tuple(batch.replace(name="") for batch in event_log.batch_log.batches)
    redacted_log = replace(
        event_log,
        records=event_log.events.map(redact_events),
        batch_log=event_log.batch_log.replace(batches=batches),
        deletions=Deletions(),
    )
    return with_event_log(model, redacted_log)


def _build_signature(model: Model, output_type: str) -> Any:
    from mlflow.models import ModelSignature
    from mlflow.types.schema import Array, ColSpec, DataType, ParamSchema, ParamSpec, Schema

    user_type, item_type = (
        DataType.string if id_type == "string" else DataType.long for id_type in model.id_types
    )
    if output_type == "predictions":
        return ModelSignature(
            Schema([ColSpec(user_type, "user"), ColSpec(item_type, "item")]),
            Schema([ColSpec(DataType.double, "prediction")]),
        )
    item_lists = [ColSpec(Array(item_type), name, required=False) for name in _ITEM_LIST_COLUMNS]
    return ModelSignature(
        Schema([ColSpec(user_type, "user", required=False), *item_lists]),
        Schema([ColSpec(Array(item_type), "items"), ColSpec(Array(DataType.double), "scores")]),
        ParamSchema([ParamSpec("n", "long", 10), ParamSpec("includeSeen", "boolean", False)]),
    )


class _RecommendationPyfunc:
    """Calls `Recommender.recommend` for each row, with its non-null cells as the arguments."""

    def __init__(self, path: str) -> None:
        self.recommender = Recommender.open(path)

    def predict(self, rows: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        if rows.columns.empty:  # MLflow drops the columns that are not in the signature
            raise InputError(
                f"The rows need a column user, or one of {', '.join(_ITEM_LIST_COLUMNS)}."
            )
        params = dict(params or {})
        params["excludeSeen"] = False if params.pop("includeSeen", False) else None
        results = []
        for row in rows.to_dict("records"):
            arguments = {
                name: cell for name, cell in row.items() if np.ndim(cell) or pd.notna(cell)
            }
            recommendations = self.recommender.recommend(**arguments, **params)
            item_ids = [item_id for item_id, _ in recommendations]
            scores = [score for _, score in recommendations]
            results.append((item_ids, scores))
        return pd.DataFrame(results, rows.index, ["items", "scores"])


class _PredictionPyfunc:
    """Calls `Recommender.predict` for each row."""

    def __init__(self, path: str) -> None:
        self.recommender = Recommender.open(path)

    def predict(self, rows: pd.DataFrame, params: dict[str, Any] | None = None) -> pd.DataFrame:
        predictions = map(self.recommender.predict, rows["user"].tolist(), rows["item"].tolist())
        return pd.DataFrame({"prediction": list(predictions)}, rows.index, dtype=float)


_PYFUNC_CLASSES = {"lists": _RecommendationPyfunc, "predictions": _PredictionPyfunc}


def _load_pyfunc(path: str) -> Any:
    """Load the model at `path`. MLflow calls this function by name."""
    return _PYFUNC_CLASSES[Path(path).name](path)
