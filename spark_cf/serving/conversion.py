"""Converts a request's ids to row indices, and a ranker's result back to ids."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from spark_cf.ranking.category_limits import parse_max_per
from spark_cf.ranking.filters import NO_INDICES, CsrIndices, ItemFilters
from spark_cf.ranking.results import TopK
from spark_cf.serving.id_index import Id
from spark_cf.serving.snapshot import Snapshot

Ids = Iterable[int] | Iterable[str]
ScoredIds = list[tuple[Id, float]]


def find_query_indices(
    snapshot: Snapshot, user: Id | None, items: Ids | None
) -> tuple[int | None, np.ndarray]:
    """Return the row index of `user`, and those of the known `items`."""
    user_index = None if user is None else snapshot.users.find_index(user, "user")
    return user_index, NO_INDICES if items is None else snapshot.items.find_indices(items, "items")


def build_item_filters(
    snapshot: Snapshot,
    excluded: list[np.ndarray],
    allow_items: Ids | None,
    block_items: Ids | None,
    max_per: Any,
) -> ItemFilters:
    """Combine a request's filter arguments with the item indices in `excluded`, which it extends.

    An item that a rollback suppressed is eligible only if `allow_items` names it.
    """
    allow_list = None
    if allow_items is None:
        excluded.append(snapshot.suppressed_items)
    else:
        allow_list = snapshot.items.find_indices(allow_items, "allowItems")
    if block_items is not None:
        excluded.append(snapshot.items.find_indices(block_items, "blockItems"))
    category_limits = None
    if max_per is not None:
        limits_by_column = parse_max_per(max_per, snapshot.parameters.catalogue_metadata)
        if limits_by_column:
            category_limits = snapshot.get_category_limits(limits_by_column)
    indices = np.concatenate(excluded or [NO_INDICES], dtype=np.uint32, casting="unsafe")
    return ItemFilters(CsrIndices.from_row(indices), None, allow_list, category_limits)


def strip_padding(top_k: TopK) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and scores of the single list in `top_k`."""
    indices, scores = top_k
    length = indices.shape[1] if indices[0, -1] >= 0 else np.count_nonzero(indices >= 0)
    return indices[0, :length], scores[0, :length]


def to_scored_ids(item_ids: np.ndarray, top_k: TopK) -> ScoredIds:
    """Return the single list in `top_k` as pairs (id, score)."""
    indices, scores = strip_padding(top_k)
    return list(zip(item_ids.take(indices).tolist(), scores.tolist(), strict=True))
