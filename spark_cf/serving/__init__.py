"""A model in one process, answering one request at a time without Spark."""
