"""The event log's invariants in plain Python. This module imports nothing from spark_cf.

The product infers from their values which rows are the same event. The reference does not: each
row carries the identity of its event, and each batch says whether it corrects its source.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

# A training's sources precede every update batch, even one that was applied before the training.
_TRAINING_ORDER_OFFSET = -1_000_000


class Row(NamedTuple):
    """`value` is a rating or a count. A corrected row keeps its `event_id`."""

    user: str
    item: str
    value: int
    time: int | None
    event_id: int

    @property
    def pair(self):
        return self.user, self.item

    @property
    def fields(self):
        """What a source with no event id column shows of the row."""
        return self.user, self.item, self.value, self.time


@dataclass(eq=False)
class Batch:
    """One reading of a source's whole content.

    Attributes:
        source: The source's identity, which a rename or compression does not change.
        rows: The content.
        added: The rows that the previous content lacked.
        removed: The rows of the previous content that were retracted, and did not roll off.
        training: The index of the training that read it, or None for an update batch.
        resupplied: The rows that only a discarded training had read, by the index of the
            training that lacked them. Another training's log need not keep them.
    """

    source: str
    rows: frozenset[Row]
    added: frozenset[Row] = frozenset()
    removed: frozenset[Row] = frozenset()
    training: int | None = None
    resupplied: dict[int, frozenset[Row]] = field(default_factory=dict)
    is_dropped: bool = False


class Arrival(NamedTuple):
    """The order of the first and of the last batch that had a row."""

    first: int
    last: int


class Training(NamedTuple):
    """One run of `train`.

    Attributes:
        rows: Its input.
        discarded_count: How many of the first batches its log lacks, by --no-keep-batches.
        expired_rows: Rows that their update batches need not keep: those that have left an export
            of a sliding window, and untimed ratings of a pair that an input rates.
    """

    rows: frozenset[Row] = frozenset()
    discarded_count: int = 0
    expired_rows: frozenset[Row] = frozenset()


@dataclass
class ReferenceLog:
    """The history of a store: its log is a replay of the update batches and of one training."""

    has_event_ids: bool
    has_untimed_ratings: bool
    batches: list[Batch] = field(default_factory=list)
    trainings: list[Training] = field(default_factory=lambda: [Training()])
    training_index: int = 0
    erased_users: set[str] = field(default_factory=set)

    def start_training(self, batches, keeps_batches):
        previous = self.trainings[self.training_index]
        rows = frozenset(row for batch in batches for row in batch.rows)
        visible_rows = self.exclude_erased(rows) - self.get_dropped_rows()
        first_time = min(row.time or 0 for row in visible_rows)
        expired_rows = {row for row in previous.rows if (row.time or 0) < first_time}
        if self.has_untimed_ratings:
            pairs = {row.pair for row in rows}
            expired_rows |= {
                row for row in self.compute_events().keys() - rows if row.pair in pairs
            }
        discarded_count = previous.discarded_count if keeps_batches else len(self.batches)
        self.training_index = len(self.trainings)
        self.trainings.append(Training(rows, discarded_count, previous.expired_rows | expired_rows))
        self.batches += [replace(batch, training=self.training_index) for batch in batches]

    def append_batch(self, batch):
        """Record an update. A changed source supplies again what a discarded training had read."""
        if batch.added or batch.removed:
            stored_rows = self.replay_sources(with_optional_rows=True)[batch.source].keys()
            rows = batch.rows - batch.added - stored_rows - self.get_dropped_rows(batch.source)
            batch.resupplied = {self.training_index: frozenset(rows)}
        self.batches.append(batch)

    def exclude_erased(self, rows):
        return {row for row in rows if row.user not in self.erased_users}

    def get_dropped_rows(self, source=None):
        return {
            row
            for batch in self.batches
            if batch.is_dropped and source in (None, batch.source)
            for row in batch.added.union(*batch.resupplied.values())
        }

    def replay_sources(self, with_optional_rows=False):
        """Return each source's rows, current and rolled off, with their arrivals (invariant 1).

        Args:
            with_optional_rows: Whether to include the rows that the log may have or lack: expired
                ones, and those that a discarded training supplied and an update only read again.
        """
        training = self.trainings[self.training_index]
        arrivals_by_source = defaultdict(dict)
        for index, batch in enumerate(self.batches):
            is_update = batch.training is None
            is_kept = index >= training.discarded_count and not batch.is_dropped
            if not (is_kept if is_update else batch.training == self.training_index):
                continue
            arrivals = arrivals_by_source[batch.source]
            order = index if is_update else index + _TRAINING_ORDER_OFFSET
            required_rows = batch.added - training.expired_rows if is_update else batch.rows
            required_rows |= batch.resupplied.get(self.training_index, frozenset())
            for row in batch.removed:
                arrivals.pop(row, None)
            for row in self.exclude_erased(batch.rows) - self.get_dropped_rows(batch.source):
                if row in arrivals or row in required_rows or with_optional_rows:
                    _extend_arrival(arrivals, row, Arrival(order, order))
        return arrivals_by_source

    def compute_events(self, with_optional_rows=False):
        """Return the arrival of each active row. An event counts once (invariant 2)."""
        events = {}
        for arrivals in self.replay_sources(with_optional_rows).values():
            for row, arrival in arrivals.items():
                _extend_arrival(events, row, arrival)
        if not self.has_event_ids:
            return events
        rows_by_age = dict.fromkeys(row for batch in self.batches for row in batch.rows)
        latest_rows = {row.event_id: row for row in rows_by_age if row in events}
        return {row: events[row] for row in latest_rows.values()}


def _extend_arrival(arrivals, row, arrival):
    first, last = arrivals.get(row, arrival)
    arrivals[row] = Arrival(min(first, arrival.first), max(last, arrival.last))


def find_retracted_rows(old_rows, new_rows):
    """Return the rows that a corrected file removes: those in the time range that it now covers."""
    absent_rows = set(old_rows) - set(new_rows)
    times = [row.time for row in new_rows if row.time is not None]
    return {row for row in absent_rows if not times or min(times) <= row.time <= max(times)}


def is_overlap_decidable(rows, other_rows, is_untimed_counts):
    """Return whether invariant 2 gives the truth about two sources that have no event ids.

    If it does not, as when they share one event among many, no implementation can be right.
    """
    equal_count = len({row.fields for row in rows} & {row.fields for row in other_rows})
    shared_count = len(set(rows) & set(other_rows))
    if not equal_count:
        return True
    smaller_size, larger_size = sorted(map(len, _select_common_range(rows, other_rows)))
    if not shared_count:
        return 2 * equal_count <= smaller_size
    if shared_count != equal_count:
        return False
    if is_untimed_counts:
        # Equal counts are common, so a majority of one source alone is not evidence.
        return equal_count == len(other_rows) or 2 * equal_count > larger_size
    return 2 * equal_count > smaller_size


def _select_common_range(*sources):
    times = [[row.time for row in rows] for rows in sources]
    if None in times[0]:
        return sources
    start = max(map(min, times))
    end = min(map(max, times))
    return [[row for row in rows if start <= row.time <= end] for rows in sources]


def compute_weights(events):
    """Return each pair's sum of counts."""
    weights = defaultdict(int)
    for row in events:
        weights[row.pair] += row.value
    return dict(weights)


def compute_rating_bounds(events):
    """Return each pair's lowest and highest valid rating, which are usually equal.

    The latest rating by time stands, then the later batch's, then the mean. The bounds differ if
    the result depends on whether a row that was read twice is ordered by its first or last batch.
    """
    rows_by_pair = defaultdict(list)
    for row in events:
        rows_by_pair[row.pair].append(row)
    bounds = {}
    for pair, rows in rows_by_pair.items():
        rows = _select_maxima(rows, lambda row: row.time or 0)
        latest_rows = _select_maxima(rows, lambda row: events[row].first)
        first_order = events[latest_rows[0]].first
        contenders = [row for row in rows if events[row].last >= first_order]
        values = [row.value for row in contenders]
        if all(events[row] == (first_order, first_order) for row in contenders):
            values = [fmean(values)]
        bounds[pair] = min(values), max(values)
    return bounds


def _select_maxima(rows, key):
    maximum = max(map(key, rows))
    return [row for row in rows if key(row) == maximum]
