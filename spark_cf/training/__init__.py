"""Fits and updates: from rows to a complete model."""
