"""What an MLlib user would submit in place of jobs/train.py, for whole-process timings."""

import argparse

from pyspark.ml.recommendation import ALS
from pyspark.sql import SparkSession

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("--store", "--input"):
        parser.add_argument(name)
    for name in ("--implicit", "--json"):
        parser.add_argument(name, action="store_true")
    arguments = parser.parse_args()
    with SparkSession.builder.config("spark.log.level", "OFF").getOrCreate() as spark:
        als = ALS(rank=64, implicitPrefs=arguments.implicit)
        als.setNumBlocks(spark.sparkContext.defaultParallelism)
        als.fit(spark.read.parquet(arguments.input)).save(arguments.store)
    print("{}")
