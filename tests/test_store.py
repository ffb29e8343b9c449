import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F
from samples import collect_lists, collect_predictions, collect_ratings

from spark_cf import GALS, ConflictError, IncPlusPlus, InputError, load_model
from spark_cf.operations.prune import compact
from spark_cf.operations.rollback import rollback
from spark_cf.spark.sessions import get_backend
from spark_cf.store.versions import Store


@pytest.fixture
def store(spark, split, tmp_path):
    GALS(rank=3, popularityWeight=0).fit(split[0]).save(tmp_path / "store")
    return get_backend(spark).open_store(tmp_path / "store")


def test_save_failure_before_commit_keeps_previous_version(store, split, monkeypatch):
    updated = load_model(store.root.uri).update(split[1])
    with monkeypatch.context() as patch:
        patch.setattr(Store, "publish_version", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            updated.write().overwrite().save(store.root.uri)
    assert load_model(store.root.uri).summary.numRatings == split[0].count()
    assert store.prune_versions(1) == []
    assert len((store.root / "data").list_entries()) == 3
    updated.save(store.root.uri)
    store.prune_versions(1)
    assert {entry.location.name for entry in (store.root / "data").list_entries()} == {
        dataset.name for dataset in store.read_manifest().data_files
    }


def test_save_of_stale_model_raises_conflict_unless_overwrite(store, frame):
    first, second = (
        load_model(store.root.uri).update(frame([(user_id, 1, 3.0)])) for user_id in (998, 999)
    )
    first.save(store.root.uri)
    second.save(f"{store.root.uri}-backup")
    with pytest.raises(ConflictError):
        second.save(store.root.uri)
    second.write().overwrite().save(store.root.uri)
    assert collect_ratings(load_model(store.root.uri)) == collect_ratings(second)
    assert collect_ratings(load_model(store.root.uri, 2)) == collect_ratings(first)


def test_publish_raises_conflict_for_existing_version_number(store, monkeypatch):
    winner = store.read_manifest()
    monkeypatch.setattr(
        Store, "get_latest_version", lambda _: 0
    )  # as the loser saw it a moment before
    with pytest.raises(ConflictError):
        store.publish_version(winner.replace(operation="lost"))
    assert store.read_manifest(1) == winner


def test_rollback_restores_factors_and_keeps_ratings(store, split, frame):
    first = load_model(store.root.uri)
    second = first.update(split[1].union(frame([(999, 1, 3.0)]))).deleteUsers([0])
    second.save(store.root.uri)
    rollback(store)
    store.prune_versions(1)
    restored = load_model(store.root.uri)
    pairs = split[0].where("user > 0")
    assert collect_ratings(restored) == collect_ratings(second)
    np.testing.assert_allclose(
        collect_predictions(restored, pairs), collect_predictions(first, pairs), atol=0.02
    )
    user_factors = [
        dict(model.userFactors.where("id = 5").collect()) for model in (first, restored)
    ]
    assert user_factors[0] == user_factors[1]
    assert collect_lists(
        restored.setColdStartStrategy("drop").recommendForUserSubset([0, 999], 1)
    ).keys() == {999}


def test_rollback_across_training_restores_event_log_and_keeps_later_batch(store, split, frame):
    GALS(rank=5).fit(split[1]).update(frame([(999, 1, 3.0)])).save(store.root.uri)
    rollback(store, 1)
    restored = load_model(store.root.uri)
    assert (restored.rank, restored.summary.numRatings) == (3, split[0].count() + 1)


def test_rollback_does_not_restore_deleted_user(store, split):
    GALS(rank=5).fit(split[0]).save(store.root.uri)
    load_model(store.root.uri).deleteUsers([5]).save(store.root.uri)
    rollback(store, 1)
    assert load_model(store.root.uri).ratings.where("user = 5").isEmpty()


def test_compact_and_prune_remove_deleted_user_from_files(store):
    def read_stored_user_ids():
        tables = (
            pq.read_table(path) for path in Path(str(store.root)).glob("data/*-[ue]*/*.parquet")
        )
        return {
            user_id
            for table in tables
            for user_id in table["user" if "user" in table.column_names else "id"].to_pylist()
        }

    load_model(store.root.uri).deleteUsers([5]).save(store.root.uri)
    assert 5 in read_stored_user_ids()
    compact(store)
    store.prune_versions(1)
    assert 5 not in read_stored_user_ids()


def test_load_and_save_report_foreign_directory_newer_format_and_corruption(store, split, tmp_path):
    (tmp_path / "unrelated" / "data").mkdir(parents=True)
    with pytest.raises(InputError, match="not a spark-cf store"):
        load_model(store.root.uri).save(tmp_path / "unrelated")
    with pytest.raises(InputError, match="no model at"):
        load_model(tmp_path / "unrelated")
    with pytest.raises(InputError, match=r"no version 7. It has \[1\]"):
        load_model(store.root.uri, 7)

    file = next(Path(str(store.root)).glob("data/*-users-*/*.parquet"))
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    with pytest.raises(InputError, match=r"damaged.*checksum"):
        load_model(store.root.uri)
    file.unlink()
    with pytest.raises(InputError, match="damaged"):
        load_model(store.root.uri)
    manifest = store.root / "versions" / "00000001" / "manifest.json"
    manifest.write_bytes(json.dumps({"format_version": 99}).encode())
    with pytest.raises(InputError, match="Upgrade"):
        load_model(store.root.uri)


def test_save_and_load_round_trip_in_multiple_row_groups(split, tmp_path, monkeypatch):
    ratings = split[0].withColumn("user", F.concat(F.lit("u"), "user"))
    model = IncPlusPlus(maxIter=2, numPartitions=3).fit(ratings)
    expected = collect_ratings(model)
    monkeypatch.setattr("spark_cf.events.event_log._ROWS_PER_TABLE", 100)
    monkeypatch.setattr("spark_cf.engine.parquet._BATCH_ROWS", 7)
    model.save(tmp_path)
    assert pq.read_metadata(next(tmp_path.glob("data/*-events-*/*.parquet"))).num_row_groups > 1
    stored = load_model(tmp_path)
    assert collect_ratings(stored) == expected
    np.testing.assert_array_equal(
        collect_predictions(stored, ratings), collect_predictions(model, ratings)
    )


def test_save_compresses_id_and_missing_weight_columns(split, tmp_path):
    ratings = split[0].withColumns({name: F.array(F.lit(1.0)) for name in ("x", "y")})
    GALS(rank=3, userWeightCol="x", itemWeightCol="y").fit(ratings).save(tmp_path)
    group = pq.read_metadata(next(tmp_path.glob("data/*-events-*/*.parquet"))).row_group(0)
    columns = map(group.column, range(group.num_columns))
    compressed = {
        column.path_in_schema.split(".")[0] for column in columns if column.compression == "SNAPPY"
    }
    assert compressed == {"user", "item", "user_missing", "item_missing"}


@pytest.mark.slow
def test_store_works_on_hadoop_viewfs(spark, split, tmp_path):
    spark.conf.set("fs.viewfs.mounttable.models.link./stores", tmp_path.as_uri())
    path = "viewfs://models/stores/films"
    model = GALS(rank=3, placement="partitioned", maxIter=1).fit(split[0])
    model.save(path)
    load_model(path).update(split[1].limit(5)).save(path)
    assert get_backend(spark).open_store(path).prune_versions(1) == [1]
    assert len(collect_ratings(load_model(path))) == model.summary.numRatings + 5


def test_load_model_opens_and_updates_format_1_store(spark, frame, tmp_path):
    """The fixture was written once by format 1 and must never be regenerated."""
    shutil.copytree(Path(__file__).parent / "stores" / "format-1", tmp_path / "store")
    model = load_model(tmp_path / "store")
    expected = json.loads((Path(__file__).parent / "stores" / "format-1.json").read_text())
    pairs = frame([row[:2] for row in expected], "user string, item long")
    np.testing.assert_allclose(
        collect_predictions(model, pairs), [row[3] for row in expected], atol=1e-5
    )
    assert collect_ratings(model) == {(user, item): rating for user, item, rating, _ in expected}
    model.update(frame([("new", 1, 3.0)], "user string, item long, rating double")).save(
        tmp_path / "store"
    )
    assert load_model(tmp_path / "store").summary.numRatings == len(expected) + 1
