"""A logged model returns its store's results, without Spark and without the ratings."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import local
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from samples import generate_planted_ratings

from spark_cf import Recommender
from spark_cf.mlflow import log_model, save_model
from spark_cf.store import persistence

pytestmark = pytest.mark.slow

RATINGS = generate_planted_ratings().assign(timestamp=lambda rows: 1.6e9 + 1000 * (rows.index // 3))
PLAYS = pd.concat([RATINGS, RATINGS[::4].assign(timestamp=1.7e9)]).drop(columns="rating")
PLAYS = PLAYS.assign(weight=1.0 + PLAYS.item % 3).astype({"user": str, "item": str})
MODELS = {
    "ratings": (RATINGS, "eifcf", {}),
    "plays": (PLAYS, "gals", {}),
    "decayed": (PLAYS, "gals", {"halfLifeDays": 500}),
}
# PySpark, and what spark-cf needs only for training, cannot be imported; nor can our checkout.
SERVER_PROGRAM = """
import json, sys
sys.modules.update(dict.fromkeys(["pyspark", "py4j", "sklearn", "optuna", "matplotlib", "typer"]))
import mlflow.pyfunc, pandas
model = mlflow.pyfunc.load_model(sys.argv[1])
assert sys.modules["spark_cf"].__file__.startswith(sys.argv[1])
print(model.predict(pandas.DataFrame({"user": [3], "item": [5]})).to_json())
"""


@pytest.fixture
def mlflow(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setattr(sys, "path", [*sys.path])  # loading a model adds its code
    import mlflow

    return mlflow


def create_store(case_name, path):
    rows, algorithm, settings = MODELS[case_name]
    model = local.update_model(
        local.fit_model(rows[:-200], algorithm, rank=4, **settings), rows[-200:], is_accepted=True
    )
    persistence.save_version(model, local.open_store(path), persistence.VersionRef())
    return Recommender.open(path)


@pytest.mark.parametrize("case_name", MODELS)
def test_logged_model_returns_same_lists_as_recommender(mlflow, tmp_path, case_name):
    recommender = create_store(case_name, tmp_path / "store")
    rows = MODELS[case_name][0]
    mlflow.set_experiment(case_name)
    with mlflow.start_run():
        model = mlflow.pyfunc.load_model(log_model(tmp_path / "store").model_uri)
    users, items = (rows[name].unique().tolist() for name in ("user", "item"))
    for requests in (
        [{"user": user} for user in users],
        [{"items": items[:2]}, {"items": []}],
        [
            {"user": users[0], "items": items[:3], "blockItems": items[3:40]},
            {"user": users[1], "items": None, "blockItems": None},
        ],
        [{"items": items[:2], "allowItems": items[:4]}],
    ):
        results = model.predict(pd.DataFrame(requests), {"n": 5})
        actual_lists = [list(zip(*row, strict=True)) for row in results.itertuples(index=False)]
        assert actual_lists == [recommender.recommend(n=5, **request) for request in requests]
    with pytest.raises(ValueError, match="need a column user"):
        model.predict(pd.DataFrame({"userId": users}))


def test_saved_model_omits_ratings_and_times_and_loads_without_spark(mlflow, tmp_path):
    recommender = create_store("ratings", tmp_path / "store")
    save_model(tmp_path / "store", tmp_path / "model", answers="predictions")
    (events,) = (pq.read_table(path) for path in tmp_path.glob("model/data/*/data/*-events-*"))
    assert len(events) == len(RATINGS)
    assert not np.any(events["rating"]) and np.max(events["time"]) < len(RATINGS)
    assert "spark" not in (tmp_path / "model" / "requirements.txt").read_text()

    server = [sys.executable, "-c", SERVER_PROGRAM, str(tmp_path / "model")]
    env = os.environ | {"PATH": "", "JAVA_HOME": "", "PYTHONPATH": ""}
    stdout = subprocess.run(
        server, env=env, cwd=tmp_path, check=True, stdout=subprocess.PIPE
    ).stdout
    assert json.loads(stdout)["prediction"]["0"] == pytest.approx(recommender.predict(3, 5))


def test_documented_mlflow_example_runs(mlflow, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    create_store("plays", tmp_path / "models" / "films")
    mlflow.set_experiment("docs")
    page = (Path(__file__).parent.parent / "docs" / "platforms.md").read_text("utf-8")
    exec(re.search(r"(?s)```py\n(.*?)```", page)[1], {})
    assert capsys.readouterr().out.count("scores") == 2
