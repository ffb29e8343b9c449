"""`spark-cf similar` as a spark-submit job."""

from spark_cf.cli.app import main

if __name__ == "__main__":
    main("similar")
