"""The column roles that a caller requests from a source."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from spark_cf.events.column_names import NAME_PATTERNS, normalize_name
from spark_cf.io.options import NO_COLUMN, InferredSchema, ReadOptions

EVENT_ID_ROLE = "event_id"  # Assigned only by an option, or as in the previous source.
RATING_ROLES = ("user", "item", "rating", "timestamp", "event", "weight", EVENT_ID_ROLE)
ID_ROLES = ("user", "item")
TITLE_ROLES = ("item", "title")
# The role of a catalogue column is this prefix and its name, which may itself be that of a role.
FEATURE_PREFIX = "feature:"

# Returns those of the given strings that are ids in a store.
StoredIdLookup = Callable[[list[str]], Collection[str]]


@dataclass(frozen=True)
class ReadRequest:
    """The roles to read, and the options and previous schema that guide their inference.

    Attributes:
        roles: The requested roles. The first two are required.
        options: The user's options.
        previous_schema: What was inferred from an earlier source. Empty if there was none.
        allow_missing_columns: Whether a rating, weight or timestamp column may be absent or
            ambiguous without an error.
        is_catalogue: Whether every other column is read too, as a feature.
        find_stored_ids: Set for a list of ids to delete, of which none may be skipped.
    """

    roles: tuple[str, ...]
    options: ReadOptions
    previous_schema: InferredSchema
    allow_missing_columns: bool = False
    is_catalogue: bool = False
    find_stored_ids: StoredIdLookup | None = None

    @property
    def required_roles(self) -> tuple[str, ...]:
        return self.roles[:2]

    @property
    def is_id_list(self) -> bool:
        """Whether one role is requested, so that the source may be a one-column list."""
        return len(self.roles) == 1

    def get_name_patterns(self, role: str) -> list[str]:
        """Return the patterns of the column names for `role`, highest priority first.

        The name in the options or the previous schema precedes the built-in patterns.
        """
        # A column named "id" is the user or the item only in a file about one of the two.
        patterns = [
            pattern
            for pattern in NAME_PATTERNS.get(role, ())
            if pattern != "id" or self.required_roles != ID_ROLES
        ]
        name = self.options.get_column_option(role) or self.previous_schema.get_column_name(role)
        if name in ("", role, NO_COLUMN) or name.isdecimal():
            return patterns
        return [normalize_name(name), *patterns]

    def match_roles(self, cells: Sequence[str]) -> list[str]:
        """Return the requested roles that `cells` would name if they were the header."""
        names = [normalize_name(cell) for cell in cells]
        return [
            role
            for role in self.roles
            if (patterns := self.get_name_patterns(role))
            and any(map(re.compile("|".join(patterns)).fullmatch, names))
        ]
