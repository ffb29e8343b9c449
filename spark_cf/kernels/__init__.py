"""Numerical kernels in NumPy and numba. They take plain arrays and know nothing of the engine."""
