"""The pyspark.ml API: the estimators, the model, and adapters for MLlib's ALS."""
