"""The training and update algorithms, written in terms of the engine and the kernels.

Each paper's method is in one module: `gals`, `eifcf`, `cluma.method` and `incpp`.
"""
