"""Stores written by release 0.2.0 give the recorded lists, predictions and explanations.

Each has a blend, a catalogue, a deleted user, a deleted rating and three batches. They must never
be regenerated.
"""

import json
import shutil
from pathlib import Path

import local
import pandas as pd
import pytest
from recorded_answers import approximate, query_batch, query_cf_model, query_recommender
from samples import mark_slow_except

from spark_cf import load_model
from spark_cf.store import persistence

STORES = Path(__file__).parent / "stores" / "format-2"
EXPECTED = json.loads((STORES / "expected.json").read_text())
NEXT_BATCH = pd.DataFrame(
    {
        "user": ["u0", "u3", "u50", "u50"],
        "item": ["i26", "i0", "i0", "i5"],
        "rating": [4.0, 5.0, 2.0, 5.0],
        "timestamp": [1_710_000_000, 1_700_000_000, 1_710_000_100, 1_710_000_200],
        "event": "buy",
    }
)


def to_json_types(answers):
    return json.loads(json.dumps(answers))


@pytest.mark.parametrize("name", EXPECTED)
def test_recommender_returns_recorded_answers(name):
    actual = to_json_types(query_recommender(STORES / name))
    assert actual == approximate(EXPECTED[name]["recommender"])


@pytest.mark.parametrize("name", EXPECTED)
def test_batch_ranking_returns_recorded_lists(name):
    assert to_json_types(query_batch(STORES / name)) == approximate(EXPECTED[name]["batch"])


@pytest.mark.parametrize("name", mark_slow_except("eifcf", EXPECTED))
def test_cf_model_returns_recorded_predictions_and_explanations(spark, name):
    actual = to_json_types(query_cf_model(load_model(STORES / name)))
    assert actual == approximate(EXPECTED[name]["cf_model"])


@pytest.mark.parametrize("name", EXPECTED)
def test_update_of_stored_model_returns_recorded_lists(name, tmp_path):
    path = shutil.copytree(STORES / name, tmp_path / name)
    store = local.open_store(path)
    model, version_ref = persistence.load_version(store)
    persistence.save_version(local.update_model(model, NEXT_BATCH), store, version_ref)
    assert to_json_types(query_batch(path)) == approximate(EXPECTED[name]["updated"])
