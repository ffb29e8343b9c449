"""Stores of format 1 open with all their data, and corruption of any table is detected.

The stores were written once by the release of their format, and must never be regenerated.
"""

import json
import shutil
from pathlib import Path

import local
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import generate_planted_ratings

from spark_cf import GALS, InputError, load_model
from spark_cf.operations.rollback import rollback
from spark_cf.ranking.prediction import predict_table
from spark_cf.store import persistence
from spark_cf.training import update

STORES = Path(__file__).parent / "stores" / "format-1-algorithms"
EXPECTED = json.loads((STORES / "expected.json").read_text())
PAIRS = [{"user": user, "item": item} for user in (0, 1, 2, 3, 19, 99) for item in (0, 5, 13, 99)]
# The input of the stores, before user 3 was deleted.
RATINGS = generate_planted_ratings(users=20, items=14, density=0.45).assign(
    timestamp=lambda rows: 1_700_000_000 + rows.index * 1000,
    plays=lambda rows: 1 + rows.index % 3,
    x=lambda rows: 0.2 + rows.user / 100,
    y=1.0,
)
BATCH = pd.DataFrame({"user": [1, 99, 99], "item": [99, 0, 5], "rating": [4.0, 2.0, 5.0]}).assign(
    timestamp=1_710_000_000, plays=1, x=[0.21, 0.3, 0.3], y=1.0
)


def predict_pairs(model):
    return predict_table(model, pa.Table.from_pylist(PAIRS), ("user", "item"), False).to_numpy()


def assert_recorded_results(model, expected):
    np.testing.assert_allclose(predict_pairs(model), expected["predictions"], atol=1e-5)
    actual_lists = local.recommend_items(model, [*range(20), 99], 3)
    assert {str(user): items for user, items in actual_lists.items()} == expected["lists"]


@pytest.mark.parametrize("name", EXPECTED)
def test_format_1_store_returns_recorded_results_before_and_after_update(name, tmp_path):
    store = local.open_store(shutil.copytree(STORES / name, tmp_path / name))
    model, version_ref = persistence.load_version(store)
    assert_recorded_results(model, EXPECTED[name])
    retained_rows = RATINGS[RATINGS.user != 3]
    assert local.get_interactions(model, "rating", "time") == {
        (row.user, row.item): (pytest.approx(row.rating), row.timestamp)
        for row in retained_rows.itertuples()
    }

    replayed = local.update_model(model, RATINGS)
    assert local.get_interactions(replayed, "rating", "weight") == local.get_interactions(
        model, "rating", "weight"
    )
    assert replayed.summary["lastUpdate"]["deletedRows"] == len(RATINGS) - len(retained_rows)

    persistence.save_version(local.update_model(model, BATCH), store, version_ref)
    assert store.read_manifest().format_version == 3
    updated, _ = persistence.load_version(store)
    np.testing.assert_allclose(predict_pairs(updated), EXPECTED[name]["updated"], atol=1e-4)

    rollback(store, drop_batch="batch 1")
    store.prune_versions(1)
    np.testing.assert_allclose(
        predict_pairs(persistence.load_version(store)[0]), predict_pairs(model), atol=1e-5
    )


def corrupt_one_value(file):
    """Change a value but keep valid page checksums, so only the content checksum differs."""
    table = pq.read_table(file)
    name = next(column for column in ("stale", "rating", "time") if column in table.column_names)
    values = table[name].to_numpy().copy()
    values[0] += 1
    pq.write_table(table.set_column(table.column_names.index(name), name, [values]), file)


@pytest.fixture
def intact_store(tmp_path):
    model = update.delete_users(
        local.fit_model(RATINGS, rank=2, numPartitions=2), local.to_row_source([(3,)])
    )
    persistence.save_version(model, store := local.open_store(tmp_path), persistence.VersionRef())
    return store


@pytest.mark.parametrize("table_name", ["users", "items", "events", "deletions"])
def test_load_names_table_with_corrupted_value(intact_store, tmp_path, table_name):
    corrupt_one_value(next(tmp_path.glob(f"data/*-{table_name}-*/*.parquet")))
    with pytest.raises(InputError, match=rf"{table_name}-\w+ is damaged"):
        persistence.load_version(intact_store)[0].get_event_log()


def test_flipped_bit_raises_or_leaves_results_unchanged(intact_store, tmp_path):
    def load_results():
        model, _ = persistence.load_version(intact_store)
        return (
            predict_pairs(model).tolist(),
            local.get_interactions(model, "rating", "time"),
            model.parameters,
        )

    expected = load_results()
    error_count = 0
    rng = np.random.default_rng(0)
    files = sorted([*tmp_path.glob("data/*/*.parquet"), *tmp_path.glob("versions/*/*.json")])
    for file in files * 6:
        content = bytearray(original := file.read_bytes())
        content[rng.integers(len(content))] ^= 1 << rng.integers(8)
        file.write_bytes(content)
        try:
            assert load_results() == expected
        except InputError:
            error_count += 1
        file.write_bytes(original)
    assert error_count > len(files)


@pytest.mark.slow
@pytest.mark.parametrize("shares_disk", [True, False])
def test_load_detects_corruption_in_partitioned_model(split, tmp_path, monkeypatch, shares_disk):
    monkeypatch.setattr("spark_cf.spark.classic.is_local_master", lambda _: shares_disk)
    settings = {"placement": "partitioned", "numPartitions": 1, "popularityWeight": 0}
    GALS(rank=2, maxIter=1, **settings).fit(split[0]).save(tmp_path)
    assert not list(tmp_path.rglob("*.crc"))
    file = max(tmp_path.glob("data/*-users-*/*.parquet"), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    corrupt_one_value(file)
    with pytest.raises(InputError, match="damaged"):
        load_model(tmp_path)
    content[len(content) // 3] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        load_model(tmp_path)
