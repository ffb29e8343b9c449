"""The command line. It imports PySpark only after it has selected the Spark engine."""
