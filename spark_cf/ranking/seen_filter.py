"""`excludeSeen`: which of a user's events exclude an item from that user's list."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from math import inf
from typing import Any

import numpy as np

from spark_cf.engine.coo_matrix import CooMatrix
from spark_cf.engine.partitioned import Partitioned
from spark_cf.errors import InputError, create_unknown_name_error
from spark_cf.events.column_mapping import encode_event_type
from spark_cf.events.event_log import EventLog
from spark_cf.model.confidence import estimate_reference_time
from spark_cf.settings import Settings

ExcludeSeen = bool | str | timedelta | Iterable[str] | Mapping[str, timedelta | float | None] | None

EVENT_TYPE = "kind"  # the value column of an event's type code
NO_TIMESTAMP = 2**32 - 1  # later than every timestamp, so no age limit expires such an event
NO_TIMESTAMPS_ERROR = (
    "excludeSeen has an age limit, but the model's events have no timestamps. "
    "Train with a timestampCol, or remove the age limit."
)
_NO_EVENT_TYPE = 0  # the code of events without a type, such as those of format 1
_SECONDS_PER_DAY = 86_400


@dataclass(frozen=True)
class SeenFilter:
    """For how many seconds an event excludes its item.

    If `max_age_by_event_type` is not empty, only events with those type codes match. Otherwise
    every interaction matches whose last event is at most `max_age` old.
    """

    max_age_by_event_type: Mapping[int, float]
    max_age: float = inf

    @property
    def has_age_limit(self) -> bool:
        return min(self.max_age_by_event_type.values(), default=self.max_age) < inf

    def match_interactions(self, last_seconds: np.ndarray, reference_time: float) -> np.ndarray:
        """Return whether each interaction matches `max_age`, from the time of its last event."""
        return last_seconds >= reference_time - self.max_age

    def match_events(
        self, event_types: np.ndarray, seconds: np.ndarray | int, reference_time: float
    ) -> np.ndarray:
        """Return whether each event matches `max_age_by_event_type`.

        An event without a type gets the highest age limit.
        """

        def match_type(event_type: int, max_age: float) -> np.ndarray:
            has_type = event_types == event_type
            return has_type if max_age == inf else has_type & (seconds >= reference_time - max_age)

        is_match = match_type(_NO_EVENT_TYPE, max(self.max_age_by_event_type.values()))
        for event_type, max_age in self.max_age_by_event_type.items():
            is_match |= match_type(event_type, max_age)
        return is_match

    def select_pairs(self, event_log: EventLog) -> Partitioned[CooMatrix]:
        """Return the matching (user, item) pairs, sorted. A pair may occur more than once."""
        reference_time = 0.0
        if self.has_age_limit:
            if event_log.statistics.max_time == -inf:
                raise InputError(NO_TIMESTAMPS_ERROR)
            reference_time = estimate_seen_reference_time(
                event_log.interactions.map(get_last_seconds), event_log.statistics.size.ratings
            )

        def select_interactions(interactions: CooMatrix) -> CooMatrix:
            is_match = self.match_interactions(get_last_seconds(interactions), reference_time)
            return interactions.drop_ids().filter(is_match)

        def select_events(events: CooMatrix) -> CooMatrix:
            seconds = get_event_seconds(events) if self.has_age_limit else NO_TIMESTAMP
            is_match = self.match_events(get_event_types(events), seconds, reference_time)
            return events.drop_ids().filter(is_match)

        if self.max_age_by_event_type:
            return event_log.events.map(select_events)
        return event_log.interactions.map(select_interactions)


def select_seen_pairs(
    event_log: EventLog, exclude_seen: SeenFilter | bool
) -> Partitioned[CooMatrix] | None:
    """Return the pairs that `exclude_seen` excludes, or None if it is False."""
    if isinstance(exclude_seen, SeenFilter):
        return exclude_seen.select_pairs(event_log)
    return event_log.interactions if exclude_seen else None


def parse_exclude_seen(
    exclude_seen: ExcludeSeen | SeenFilter, settings: Settings
) -> SeenFilter | bool:
    """Convert an `excludeSeen` argument to a filter, True (all seen items) or False (none).

    The default, None, excludes every seen item. With `eventWeights`, it excludes only for the event
    types with the highest weight or a negative one: a viewed item may well be bought next.
    """
    if isinstance(exclude_seen, bool | SeenFilter):
        return exclude_seen
    event_weights = settings.eventWeights or {}
    if exclude_seen is None:
        max_weight = max(event_weights.values(), default=0)
        exclude_seen = [
            event_type
            for event_type, weight in event_weights.items()
            if weight < 0 or weight == max_weight
        ]
        if len(exclude_seen) == len(event_weights):
            return True
    if isinstance(exclude_seen, timedelta):
        return SeenFilter({}, _parse_max_age(exclude_seen))

    max_ages = _parse_event_types(exclude_seen)
    for event_type in max_ages:
        if not event_weights:
            raise InputError(
                f"excludeSeen has the event type {event_type!r:.60}, but the model was trained "
                "with no eventCol. Pass True or False, or an age limit as a timedelta."
            )
        if event_type not in event_weights:
            raise create_unknown_name_error("event type", event_type, event_weights)
    if not max_ages:
        return False
    return SeenFilter(
        {encode_event_type(name): _parse_max_age(max_age) for name, max_age in max_ages.items()}
    )


def _parse_event_types(exclude_seen: Any) -> dict[str, Any]:
    """Return the unparsed age limit of each event type that `exclude_seen` names."""
    if isinstance(exclude_seen, str):
        return {exclude_seen: None}
    if isinstance(exclude_seen, Mapping):
        return {str(event_type): max_age for event_type, max_age in exclude_seen.items()}
    if isinstance(exclude_seen, Iterable):
        return dict.fromkeys(map(str, exclude_seen))
    raise InputError(
        "excludeSeen must be True or False, event types, a timedelta, or a dict from event types "
        f"to age limits, not {exclude_seen!r:.60}."
    )


def _parse_max_age(max_age: Any) -> float:
    """Convert a timedelta, a number of days or None (no limit) to seconds."""
    if max_age is None:
        return inf
    days = max_age.total_seconds() / _SECONDS_PER_DAY if isinstance(max_age, timedelta) else max_age
    if isinstance(days, bool) or not isinstance(days, int | float | np.number) or not days >= 0:
        raise InputError(
            "An age limit in excludeSeen must be a non-negative timedelta or number of days, "
            f"or None, not {max_age!r:.60}."
        )
    return round(float(days) * _SECONDS_PER_DAY, 3)


def get_event_types(events: CooMatrix) -> np.ndarray:
    """Return each event's type code."""
    return events.values.get(EVENT_TYPE, np.full(len(events), _NO_EVENT_TYPE, np.int32))


def get_event_seconds(events: CooMatrix) -> np.ndarray:
    """Return each event's timestamp in whole seconds, or NO_TIMESTAMP."""
    columns = [events.values[name] for name in ("time", "counted_until") if name in events.values]
    return _to_whole_seconds(np.fmax.reduce(columns) if columns else np.full(len(events), np.nan))


def get_last_seconds(interactions: CooMatrix) -> np.ndarray:
    """Return the timestamp of each interaction's last event in whole seconds, or NO_TIMESTAMP."""
    if "last" not in interactions.values:
        return np.full(len(interactions), NO_TIMESTAMP, np.uint32)
    return _to_whole_seconds(interactions.values["last"])


def _to_whole_seconds(timestamps: np.ndarray) -> np.ndarray:
    """Round down to uint32, which halves a server's memory. Batch jobs must round identically."""
    seconds = timestamps.clip(0, NO_TIMESTAMP - 1)
    return np.where(np.isnan(timestamps), NO_TIMESTAMP, seconds).astype(np.uint32)


def estimate_seen_reference_time(
    last_seconds: Partitioned[np.ndarray], interaction_count: int
) -> float:
    """Return the time that age limits are relative to, from all interactions' `last_seconds`."""
    timestamps = last_seconds.map(lambda seconds: seconds[seconds != NO_TIMESTAMP].astype(float))
    return estimate_reference_time(timestamps, interaction_count)
