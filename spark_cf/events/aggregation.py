"""Aggregation of events into interactions: one entry for each (user, item) pair.

An event has a `rating` (NaN if unrated) and, where the data has them, a `time`, a `weight` and an
event type, `kind`. The log adds:

    batch          the index of the batch that orders the event among its pair's
    claim_set      a key of `BatchLog.claim_sets`, or 0 if that batch alone claims the record
    repeat         whether the record is inactive: removed or dropped, and kept to undo that
    event_id       a hash of the user's id of the event, or 0
    copy           0, 1, 2, ... among equal rows of one batch
    counted_until  on a total migrated from format 1: the time up to which it includes events

An interaction has its `rating`, that rating's `time`, the time of its `last` event, its summed
`weight` and its number of `events`.
"""

from dataclasses import dataclass, replace

import numpy as np

from spark_cf.engine.columns import Columns, search_keys
from spark_cf.engine.coo_matrix import COLUMN_DEFAULTS, CooMatrix

IS_INACTIVE = "repeat"
_INTERACTION_COLUMNS = ("rating", "time", "last", "weight")
# A net weight under this fraction of the summed magnitudes is rounding error.
_CANCELLATION_TOLERANCE = 1e-6


@dataclass(frozen=True)
class BatchOrder:
    """For each batch index: its rank by arrival, and whether its weights are totals."""

    arrival_ranks: np.ndarray
    has_totals: np.ndarray


def aggregate_events(events: CooMatrix, batch_order: BatchOrder) -> CooMatrix:
    """Return the interactions of sorted `events`. Unrated pairs of zero net weight are omitted."""
    events = select_active(events)
    values = {name: events.values[name] for name in _INTERACTION_COLUMNS if name in events.values}
    if "time" in values:
        values["last"] = values["time"]
    if "counted_until" in events.values:
        values["last"] = np.fmax(get_column(events, "time"), events.values["counted_until"])

    is_first = events.is_first_in_cell()
    interactions = replace(events, values=values).filter(is_first)
    if len(interactions) < len(events):
        event_indices = find_multi_event_entries(is_first)
        group_starts = np.flatnonzero(is_first[event_indices])
        interaction_indices = np.searchsorted(np.flatnonzero(is_first), event_indices[group_starts])
        interactions = with_columns(interactions, events=np.ones(len(interactions), np.float32))
        aggregates = _aggregate_groups(events.take(event_indices), group_starts, batch_order)
        for name, aggregate in aggregates.items():
            if name in interactions.values:
                interactions.values[name][interaction_indices] = aggregate
    if "weight" in values:
        is_rated = ~np.isnan(interactions.values["rating"])
        interactions = interactions.filter((interactions.values["weight"] != 0) | is_rated)
        interactions = interactions.drop_empty_labels()
    return interactions


def select_active(records: CooMatrix) -> CooMatrix:
    if IS_INACTIVE not in records.values or not records.values[IS_INACTIVE].any():
        return records
    return records.filter(~records.values[IS_INACTIVE]).drop_empty_labels()


def _aggregate_groups(
    events: CooMatrix, group_starts: np.ndarray, batch_order: BatchOrder
) -> Columns:
    """Return the interaction columns of pairs whose events begin at `group_starts`."""
    group_sizes = np.diff(group_starts, append=len(events))
    ratings = get_column(events, "rating")
    times = get_column(events, "time")
    weights = get_column(events, "weight")
    counted_until = get_column(events, "counted_until")
    batch_indices = get_column(events, "batch").astype(np.intp)
    arrivals = batch_order.arrival_ranks[batch_indices]
    is_timed = ~np.isnan(times)

    def sum_by_group(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, group_starts, dtype=np.float64)

    def compute_group_max(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Return, for each event, its group's maximum where `mask` holds; NaN if it never does."""
        maxima = np.fmax.reduceat(np.where(mask, values, np.nan), group_starts)
        return np.repeat(maxima, group_sizes)

    def select_latest(mask: np.ndarray) -> np.ndarray:
        """Select the latest events by time and then by batch, or a later batch's untimed ones."""
        if not mask.any():
            return mask
        is_newest = mask & (times == compute_group_max(times, mask))
        is_untimed = mask & ~is_timed
        is_correction = is_untimed & (arrivals == compute_group_max(arrivals, is_untimed))
        newest_arrivals = np.nan_to_num(compute_group_max(arrivals, is_newest), nan=-1)
        is_newest &= arrivals == newest_arrivals
        is_corrected = compute_group_max(arrivals, is_correction) > newest_arrivals
        return np.where(is_corrected, is_correction, is_newest)

    is_rated = ~np.isnan(ratings)
    is_current = select_latest(is_rated)
    with np.errstate(invalid="ignore"):
        mean_ratings = sum_by_group(np.where(is_current, ratings, 0)) / sum_by_group(is_current)
    sets_time = is_rated | np.repeat(np.isnan(mean_ratings), group_sizes)

    # The latest total replaces every weight that arrived before it.
    is_total = batch_order.has_totals[batch_indices]
    is_latest_total = select_latest(is_total)
    precedes_total = arrivals < compute_group_max(arrivals, is_latest_total)
    is_counted = is_latest_total | (~is_total & ~precedes_total)
    if "counted_until" in events.values:
        is_migrated = ~np.isnan(counted_until)
        is_in_migrated_total = times <= compute_group_max(counted_until, is_migrated)
        is_counted &= is_latest_total | is_migrated | ~is_in_migrated_total
    counted_weights = np.where(is_counted, weights, 0)
    net_weights = sum_by_group(counted_weights)
    is_nonzero = np.abs(net_weights) > _CANCELLATION_TOLERANCE * sum_by_group(
        np.abs(counted_weights)
    )
    last_times = compute_group_max(np.fmax(times, counted_until), (weights > 0) | is_rated)
    return {
        # One bit pattern for NaN, since checksums hash the bits.
        "rating": np.where(np.isnan(mean_ratings), np.nan, mean_ratings),
        "time": compute_group_max(times, sets_time)[group_starts],
        "last": last_times[group_starts],
        "weight": np.where(is_nonzero, net_weights, 0),
        "events": sum_by_group(is_counted & (weights > 0)),
    }


def diff_interactions(old: CooMatrix, new: CooMatrix) -> CooMatrix:
    """Return the added and changed interactions of `new`, and the removed ones marked `deleted`."""
    old, new = CooMatrix.align([old, new])
    old_cells = old.compute_cell_indices()
    new_cells = new.compute_cell_indices()
    old_indices, is_known = search_keys(old_cells, new_cells)
    is_changed = ~is_known
    for name in new.values.keys() & set(_INTERACTION_COLUMNS):
        old_values = old.values[name][old_indices[is_known]]
        new_values = new.values[name][is_known]
        are_both_missing = np.isnan(old_values) & np.isnan(new_values)
        is_changed[is_known] |= (old_values != new_values) & ~are_both_missing
    _, is_retained = search_keys(new_cells, old_cells)
    removed = old.filter(~is_retained).drop_empty_labels()
    removed = with_columns(removed, deleted=np.ones(len(removed), bool))
    return CooMatrix.concat([removed, new.filter(is_changed).drop_empty_labels()]).sort_by_cell()


def with_columns(events: CooMatrix, /, **columns: np.ndarray) -> CooMatrix:
    return replace(events, values=events.values | columns)


def get_column(events: CooMatrix, name: str) -> np.ndarray:
    """Return the value column `name`, or its default for every event if it is absent."""
    if name in events.values:
        return events.values[name]
    return np.full(len(events), COLUMN_DEFAULTS[name], float)


def find_multi_event_entries(is_first_in_cell: np.ndarray) -> np.ndarray:
    """Return the indices of the events whose pair has more than one."""
    return np.flatnonzero(~(is_first_in_cell & np.roll(is_first_in_cell, -1)))
