"""Content-based similarities from known items to new items.

Predicted factors capture only broad preferences. They cannot express that buyers of the red mug
will view the blue one, as the blend's item-to-item similarities do for items with events.
"""

from __future__ import annotations

import numpy as np
from scipy import sparse

from spark_cf.engine.columns import Columns
from spark_cf.model.catalogue_table import CONTENT_NEIGHBOURS, CONTENT_SIMILARITIES

MAX_NEW_ITEMS = 20_000

_NEIGHBOUR_COUNT = 16
_MAX_COMPARISONS = 200_000_000  # beyond it, only the most popular known items get neighbours
_COMPARISON_BATCH_SIZE = 4_000_000
_MAX_SIMILARITY = 0.7  # of items with equal attributes, if the regression's R² is 1


def find_content_neighbours(known_items: Columns, new_items: Columns, r_squared: float) -> Columns:
    """Return the most similar `new_items` of the most popular `known_items`.

    Both have a sparse matrix of `features`, and `known_items` has each item's `count`.
    """
    new_count = len(new_items["key"])
    popularity_order = np.argsort(-known_items["count"], kind="stable")
    known_indices = np.sort(popularity_order[: _MAX_COMPARISONS // new_count])
    known_features = _normalise_rows(known_items["features"][known_indices])
    transposed_new_features = _normalise_rows(new_items["features"]).T.tocsr()

    neighbour_count = min(_NEIGHBOUR_COUNT, new_count)
    batch_size = max(1, _COMPARISON_BATCH_SIZE // new_count)
    index_batches = []
    cosine_batches = []
    for start in range(0, len(known_indices), batch_size):
        cosines = (known_features[start : start + batch_size] @ transposed_new_features).toarray()
        top_indices = np.argpartition(-cosines, neighbour_count - 1)[:, :neighbour_count]
        index_batches.append(top_indices)
        cosine_batches.append(np.take_along_axis(cosines, top_indices, 1))

    top_cosines = np.concatenate(cosine_batches).clip(0)
    # The cube suppresses all but high cosines, and attributes that predicted the factors poorly.
    similarities = np.float32(_MAX_SIMILARITY * (r_squared * top_cosines) ** 3)
    return {
        "key": known_items["key"][known_indices],
        CONTENT_NEIGHBOURS: new_items["key"].view(np.int64)[np.concatenate(index_batches)],
        CONTENT_SIMILARITIES: similarities,
    }


def _normalise_rows(features: sparse.csr_array) -> sparse.csr_array:
    norms = np.sqrt((features * features).sum(1)) + np.float32(1e-12)
    return sparse.csr_array(features / norms[:, None])
