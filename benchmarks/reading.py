"""`read_ratings`, checks included, against Spark's bare CSV reader on 10M rows of `::` text."""

import numpy as np
from pyspark.sql import functions as F

from benchmarks.common import (
    consume_dataframe,
    get_generated_path,
    get_session,
    print_row,
    reset_directory,
    run_sections,
    select_cases,
    time_call,
)
from spark_cf import read_ratings

SCHEMA = "user int, item int, rating float, timestamp long"


def benchmark_text() -> None:
    """Medians of three, in turns, so that neither reader has the warmer JVM."""
    spark = get_session()
    directory = str(reset_directory("text"))
    ratings = spark.read.parquet(get_generated_path("ml-10m"))
    ratings.select(F.concat_ws("::", *ratings.columns)).write.text(directory)
    readers = [
        lambda: consume_dataframe(spark.read.csv(directory, sep="::", schema=SCHEMA)),
        lambda: consume_dataframe(read_ratings(spark, directory)),
    ]
    spark_seconds, own_seconds = np.median(
        [[time_call(read)[0] for read in readers] for _ in select_cases(range(3))], 0
    )
    print_row("Spark's reader s", "read_ratings s", "Ratio")
    print_row(spark_seconds, own_seconds, own_seconds / spark_seconds)


if __name__ == "__main__":
    run_sections(__doc__, text=benchmark_text)
