"""Partitioned tables and sparse matrices, and their placement. Independent of any algorithm."""
