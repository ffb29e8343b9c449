"""The commands, run in the test process. This file also runs on Spark 3.5 and over Connect."""

import json
import threading

import numpy as np
import pandas as pd
import pytest
from chispa import assert_df_equality
from cli_runner import TEST_ROW_COUNT, CommandRunner
from samples import RATINGS, collect_ratings
from subprocesses import PROJECT_ROOT

from spark_cf import EIFCF, IncPlusPlus, evaluate, load_model, read_ratings
from spark_cf.cli.commands import load_command
from spark_cf.cli.config import resolve_invocation
from spark_cf.cli.options import COMMANDS

TRAIN = "train --input @train.csv --store @store --algorithm incpp --set refresh=false"
UPDATE_FROM_INBOX = "update --store @store --input @inbox --settle 0"
UPDATE_FROM_TEST_FILE = "update --store @store --input @test.csv --settle 0"
USER_COUNT = 300


@pytest.fixture
def spark_cli(spark, tmp_path):
    return CommandRunner(tmp_path, "spark")


@pytest.fixture(params=["local", pytest.param("spark", marks=pytest.mark.slow)])
def trained_cli(request, tmp_path):
    """A runner for each engine, whose store has one version."""
    if request.param == "spark":
        request.getfixturevalue("spark")
    cli = CommandRunner(tmp_path, request.param)
    cli(TRAIN)
    return cli


def write_batch(cli, name, rows_text, age_seconds=3600):
    cli.write_file(name, f"user,item,rating\n{rows_text}", age_seconds)


def compute_rating_deviations(arrays, user_indices, item_indices):
    """Return the predictions minus the mean rating, by the export's formula in docs/format.md."""
    products = arrays["user_factors"][user_indices] * arrays["item_factors"][item_indices]
    biases = arrays["user_biases"][user_indices] + arrays["item_biases"][item_indices]
    return biases + products.sum(-1)


def test_train_evaluate_and_recommend_read_config_and_match_library(spark, spark_cli, tmp_path):
    config_text = f'store = "{tmp_path}/store"\ntop = 3\n[set]\nrank = 4\nseed = 2'
    spark_cli.write_file("job.toml", config_text)
    report = spark_cli("train --config @job.toml --input @train.csv --set rank=6 --json")
    assert (report["version"], report["chosen"]["rank"], report["engine"]) == (1, 6, "spark")
    assert "rmse" in spark_cli("evaluate --config @job.toml --input @test.csv")

    for _ in range(2):  # The second run replaces the output of the first.
        spark_cli("recommend --config @job.toml --output @all")
    assert pd.read_parquet(tmp_path / "all").recommendations.map(len).tolist() == [3] * USER_COUNT
    written_lists = spark.read.parquet(str(tmp_path / "all"))
    expected_lists = load_model(tmp_path / "store").recommendForAllUsers(3)
    assert_df_equality(written_lists, expected_lists, ignore_row_order=True)

    spark_cli.write_file("users.txt", "5\nunknown\n")
    spark_cli.write_file("items.txt", "1\n2\n")
    spark_cli(
        "recommend --store @store --output @subset.csv --users @users.txt --include-seen "
        "--allow-items @items.txt"
    )
    items_by_user = pd.read_csv(tmp_path / "subset.csv").groupby("user").item.agg(set)
    assert items_by_user.to_dict() == {"5": {1, 2}, "unknown": {1, 2}}

    spark_cli.write_file("no_users.txt", "")
    spark_cli("recommend --store @store --output @empty --users @no_users.txt")
    assert spark.read.parquet(str(tmp_path / "empty")).count() == 0
    assert len(list((tmp_path / "store" / "reports").glob("*.json"))) == 6


def test_export_arrays_reproduce_predictions_and_factor_scores(spark_cli, tmp_path):
    spark_cli("train --input @train.csv --store @store --set rank=6 --set seed=2")
    spark_cli("predict --store @store --input @test.csv --output @scores.csv")
    spark_cli("export --store @store --output @model.npz")
    assert len(list((tmp_path / "store" / "reports").glob("*.json"))) == 3
    scores = pd.read_csv(tmp_path / "scores.csv", dtype={"user": str, "item": str})
    arrays = np.load(tmp_path / "model.npz")
    user_ids = pd.Index(arrays["user_ids"])
    item_ids = pd.Index(arrays["item_ids"])

    deviations = compute_rating_deviations(
        arrays, user_ids.get_indexer(scores["user"]), item_ids.get_indexer(scores["item"])
    )
    expected_ratings = (arrays["mean"] + deviations).clip(arrays["lowest"], arrays["highest"])
    np.testing.assert_allclose(scores.prediction, expected_ratings, atol=1e-4)

    # Lists of users are ranked by the factors alone, which is all that the export has.
    item_row = load_model(tmp_path / "store").recommendForAllItems(1).first()
    top_entry = item_row.recommendations[0]
    user_index = user_ids.get_loc(top_entry["user"])
    item_index = item_ids.get_loc(item_row["item"])
    expected_score = arrays["user_exposure"][user_index] @ arrays["item_exposure"][item_index]
    expected_score += arrays["item_popularity"][item_index]
    if arrays["liking"]:
        deviation = compute_rating_deviations(arrays, user_index, item_index)
        expected_score /= 1 + np.exp(-arrays["liking"] * deviation - arrays["gate_centre"])
    assert top_entry["rating"] == pytest.approx(expected_score, rel=1e-4)


def test_invalid_input_exits_2_and_publishes_no_version(trained_cli):
    trained_cli.write_file("empty.csv", "user,item,rating\n")
    trained_cli.write_file("typo.toml", 'inptu = "x"')
    message_by_command_line = {
        "train --input @empty.csv --store @store": "no rows",
        "train --input @train.csv --store @store --set rnak=2": "Did you mean 'rank'",
        "train --input @train.csv": "needs --store",
        "train --config @typo.toml": "Did you mean 'input'",
        "recommend --store @store --output @train.csv": "not an unchanged output",
        "recommend --store @store --output @store": "not an unchanged output",
        "recommend --store @store --output @out --top 99999": "--top",
        "predict --store @missing --input @test.csv --output @out": "no model",
        "rollback --store @store": "no earlier version",
        "retrain --store @store --set userWeightCol=w": "Use train",
    }
    for command_line, expected_message in message_by_command_line.items():
        assert expected_message in trained_cli(command_line, exit_code=2)
        assert len(trained_cli("versions --store @store --json")["versions"]) == 1


def test_train_selects_gals_for_generated_pairs_without_ratings(spark_cli, tmp_path):
    assert "no model" in spark_cli("evaluate --store @store --input @test.csv", exit_code=2)
    spark_cli("generate --users 50 --items 40 --ratings 500 --output @generated")
    pairs = pd.read_parquet(tmp_path / "generated")[["user", "item"]]
    pairs.to_csv(tmp_path / "pairs.csv", index=False)
    report = spark_cli("train --input @pairs.csv --store @store --json")
    assert (report["algorithm"], report["ratings"]) == ("gals", 500)
    output = spark_cli("evaluate --store @store --input @generated --metrics rmse", exit_code=2)
    assert "ndcg" in output


@pytest.mark.parametrize(
    ("strategy", "file_name"),
    [
        ("baseline", "pairs.csv"),  # Its ids are read as strings, and the model's are integers.
        pytest.param("baseline", "pairs.parquet", marks=pytest.mark.slow),
        pytest.param("nan", "pairs.parquet", marks=pytest.mark.slow),
        ("drop", "pairs.parquet"),
    ],
)
def test_predict_evaluate_and_update_match_library(
    spark, spark_cli, split, tmp_path, strategy, file_name
):
    model = IncPlusPlus(rank=4, maxIter=2, exposureIter=1, coldStartStrategy=strategy).fit(split[0])
    model.save(tmp_path / "store")
    rows = RATINGS[:200]  # About half of these users are unknown to the model.
    rows.to_parquet(tmp_path / "pairs.parquet")
    rows.to_csv(tmp_path / "pairs.csv", index=False)
    pairs = read_ratings(spark, tmp_path / file_name)

    spark_cli(f"predict --store @store --input @{file_name} --output @scores")
    assert_df_equality(
        spark.read.parquet(str(tmp_path / "scores")),
        model.transform(pairs),
        ignore_row_order=True,
        ignore_nullable=True,
        allow_nan_equality=True,
    )
    if strategy == "baseline":
        report = spark_cli(f"evaluate --store @store --input @{file_name} --json")
        assert report.items() >= evaluate(model, pairs).items()
        spark_cli(f"update --store @store --input @{file_name} --settle 0")
        updated_model = load_model(tmp_path / "store")
        assert collect_ratings(updated_model) == collect_ratings(model.update(pairs))


def test_recommend_escapes_formula_ids_in_csv(spark_cli, tmp_path):
    write_batch(spark_cli, "formulas.csv", "=1+1,-5,3\nb,+x,4\n")
    spark_cli("train --input @formulas.csv --store @store")
    spark_cli("recommend --store @store --output @out.csv")
    written = pd.read_csv(tmp_path / "out.csv", dtype=str)
    assert dict(zip(written.user, written["item"], strict=True)) == {"'=1+1": "'+x", "b": "-5"}


def test_generate_writes_same_rows_in_every_format(spark_cli, tmp_path):
    for name in ("rows", "rows.csv", "rows.json"):
        spark_cli(f"generate --users 20 --items 20 --ratings 100 --output @{name}")
    expected = pd.read_parquet(tmp_path / "rows").sort_values(["user", "item"], ignore_index=True)
    csv_rows = pd.read_csv(tmp_path / "rows.csv")
    json_rows = pd.DataFrame(map(json.loads, (tmp_path / "rows.json").read_text().splitlines()))
    for rows in (csv_rows, json_rows):
        sorted_rows = rows.sort_values(["user", "item"], ignore_index=True)
        pd.testing.assert_frame_equal(sorted_rows, expected, check_dtype=False)


def test_jobs_preserve_column_names_of_model_saved_from_python(spark_cli, split, tmp_path):
    EIFCF(userCol="u", ratingCol="r").fit(split[0].toDF("u", "item", "r")).save(tmp_path / "store")
    spark_cli(UPDATE_FROM_TEST_FILE)
    spark_cli("retrain --store @store --tolerance 1")
    assert spark_cli("evaluate --store @store --input @test.csv --json")["coldPairs"] == 0
    assert load_model(tmp_path / "store").getUserCol() == "u"


def test_update_applies_each_batch_in_directory_exactly_once(trained_cli, tmp_path):
    def read_new_user_ratings():
        ratings = trained_cli.read_stored_values()
        return {pair: rating for pair, rating in ratings.items() if pair.startswith("new-")}

    inbox = tmp_path / "inbox"
    write_batch(trained_cli, "inbox/b.csv", "new,1,2\nnew,2,2\n", age_seconds=7200)
    write_batch(trained_cli, "inbox/a.csv", "new,1,5\n")
    write_batch(trained_cli, "inbox/empty.csv", "")
    write_batch(trained_cli, "inbox/c.csv.tmp", "new,3,1\n")
    write_batch(trained_cli, "inbox/d.csv", "new,4,3", age_seconds=1)  # truncated from "3.5"
    report = trained_cli(f"{UPDATE_FROM_INBOX} --json")
    assert len(report["applied"]) == 3
    assert list(report["waiting"]) == [str(inbox / "d.csv")]
    assert read_new_user_ratings() == {"new-1": 5, "new-2": 2}

    write_batch(trained_cli, "inbox/copy.csv", "new,1,2\nnew,2,2\n")
    assert not trained_cli(f"{UPDATE_FROM_INBOX} --json", exit_code=3)["published"]
    trained_cli(f"{UPDATE_FROM_INBOX} --replace copy.csv")
    assert read_new_user_ratings()["new-1"] == 5

    write_batch(trained_cli, "inbox/a.csv", "new,1,4\n", age_seconds=60)
    write_batch(trained_cli, "inbox/d.csv", "new,4,3.5\n", age_seconds=50)
    write_batch(trained_cli, "inbox/e.csv", "new,5,oops\nnew,6,1\nnew,7,1\n", age_seconds=40)
    write_batch(trained_cli, "inbox/f.csv", "new,8,1\n", age_seconds=30)
    assert "e.csv" in trained_cli(UPDATE_FROM_INBOX, exit_code=2)
    assert read_new_user_ratings() == {"new-1": 4, "new-2": 2, "new-4": 3.5}

    (inbox / "e.csv").unlink()
    write_batch(trained_cli, "inbox/a.csv", "new,1,3\n", age_seconds=20)
    assert trained_cli(f"{UPDATE_FROM_INBOX} --json")["rewritten"] == [str(inbox / "a.csv")]
    assert read_new_user_ratings()["new-8"] == 1


def test_update_reads_only_new_files_of_directory_appended_by_spark(trained_cli, frame, tmp_path):
    for rating in (1.0, 5.0):
        rows = frame([(900, 1, rating), (901, 1, rating)]).repartition(2)
        rows.write.mode("append").parquet(str(tmp_path / "inbox"))
        assert trained_cli(f"{UPDATE_FROM_INBOX} --json")["published"]
    stored_ratings = trained_cli.read_stored_values()
    assert (stored_ratings["900-1"], stored_ratings["901-1"]) == (5, 5)
    assert not trained_cli(f"{UPDATE_FROM_INBOX} --json")["published"]


def test_update_defers_file_that_is_being_appended_to(trained_cli, tmp_path):
    write_batch(trained_cli, "batch.csv", "new,0,3\n", age_seconds=0)
    stop_event = threading.Event()

    def append_until_stopped():
        with open(tmp_path / "batch.csv", "a", buffering=1) as file:
            while not stop_event.wait(0.05):
                file.write("new,1,3\n")

    writer_thread = threading.Thread(target=append_until_stopped)
    writer_thread.start()
    try:
        report = trained_cli("update --store @store --input @batch.csv --settle 1 --json")
    finally:
        stop_event.set()
        writer_thread.join()
    assert not report["published"]
    assert len(report["waiting"]) == 1


def test_deletions_persist_through_rollback_and_prune(trained_cli):
    trained_cli.write_file("users.txt", "5\n")
    trained_cli(UPDATE_FROM_TEST_FILE)
    trained_cli("update --store @store --delete-ratings @test.csv --delete-users @users.txt")
    remaining_count = (RATINGS[TEST_ROW_COUNT:].user != 5).sum()
    for expected_version in (2, 1):
        report = trained_cli("rollback --store @store --json")
        assert (report["restored"], report["ratings"]) == (expected_version, remaining_count)
    report = trained_cli("prune --store @store --keep 1 --compact --json")
    assert report["pruned"] == [1, 2, 3, 4, 5]
    assert not trained_cli(f"{UPDATE_FROM_TEST_FILE} --json")["published"]


def test_retrain_publishes_equal_model_and_rejects_worse_model(trained_cli):
    worse_retrain = "retrain --store @store --set rowPenalty=10000 --json"
    assert trained_cli(worse_retrain, exit_code=3)["gate"]["worse"][0] == "rmse"
    report = trained_cli(f"{worse_retrain} --holdout @test.csv", exit_code=3)
    assert (report["gate"]["ratings"], report["version"]) == (TEST_ROW_COUNT, 1)

    trained_cli(UPDATE_FROM_TEST_FILE)
    output = trained_cli("retrain --store @store --holdout @test.csv", exit_code=2)
    assert "trained on every rating" in output
    trained_cli(worse_retrain, exit_code=3)
    report = trained_cli("retrain --store @store --tolerance 0.1 --keep 1 --json")
    assert report["gate"]["users"] > 250
    assert (report["version"], report["ratings"], report["pruned"]) == (3, len(RATINGS), [1, 2])

    trained_cli("update --store @store --delete-ratings @test.csv --keep 1")
    report = trained_cli("retrain --store @store --tolerance 0.2 --json")
    assert "was repeated" in report["gate"]["basis"]


@pytest.mark.parametrize(
    "config_path", sorted(PROJECT_ROOT.glob("conf/*.toml")), ids=lambda path: path.name
)
def test_bundled_config_file_has_valid_settings(config_path):
    flags = {"config": str(config_path), "input": "in", "store": "out"}
    settings = resolve_invocation("train", flags).settings
    assert EIFCF(**settings).settings.get_explicit_values() == settings


def test_every_command_has_function_and_spark_submit_script():
    assert {path.stem for path in PROJECT_ROOT.glob("jobs/*.py")} == COMMANDS.keys()
    assert all(callable(load_command(command)) for command in COMMANDS)
