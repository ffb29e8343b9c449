"""Selection of held-out interactions. It depends on keys alone, and so not on partitioning."""

from dataclasses import dataclass

import numpy as np

from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.kernels.hashing import draw_uniform

_MAX_USER_INTERACTIONS = 10_000
_USER_SALT = 1
_INTERACTION_SALT = 2


@dataclass(frozen=True)
class Holdout:
    """A fraction of the interactions of sampled users: random, or the latest if `by_time`."""

    user_fraction: float
    seed: int
    holdout_fraction: float = 0.1
    by_time: bool = False
    min_interactions: int = 1  # of a sampled user

    def sample_indices(self, interactions: CooMatrix) -> np.ndarray:
        """Return the indices of all interactions of the sampled users."""
        draws = draw_uniform(interactions.row_labels["key"], self.seed, _USER_SALT)
        counts = np.diff(interactions.compute_indptr())
        is_eligible = (counts >= self.min_interactions) & (counts <= _MAX_USER_INTERACTIONS)
        return interactions.find_row_entries((draws < self.user_fraction) & is_eligible)

    def compute_mask(self, interactions: CooMatrix) -> np.ndarray:
        """Return whether each interaction is held out."""
        indices = self.sample_indices(interactions)
        draws = draw_uniform(interactions.compute_cell_keys(indices), self.seed, _INTERACTION_SALT)
        if self.by_time:
            user_indices = interactions.row_indices[indices]
            ages = np.nan_to_num(-interactions.values["last"][indices], nan=np.inf)
            indices = indices[np.lexsort((draws, ages, user_indices))]
            starts = np.searchsorted(user_indices, user_indices)
            stops = np.searchsorted(user_indices, user_indices, "right")
            draws = (np.arange(len(indices)) - starts) / (stops - starts)
        is_held_out = np.zeros(len(interactions), bool)
        is_held_out[indices] = draws < self.holdout_fraction
        return is_held_out
