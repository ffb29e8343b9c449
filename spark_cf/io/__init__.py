"""Readers and writers on pyarrow. `readers.py` is the entry point for input.

A read has four steps:

1. `sources` resolves the source name to files and tables.
2. `scans` detects each file's format, and divides it into splits of raw Arrow rows.
3. `row_parser` infers the role of each column from a sample, and converts and validates the rows.
4. `validated_scan` runs the parsers over all splits, and returns the valid rows.

What needs Spark is behind `distributed_reader.DistributedReader`.
"""
