"""Versions of a model and its event log on any file system, and migration of older formats."""
