"""Assigns roles to columns: by option, as in a previous source, by name, and then by position."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from spark_cf.errors import InputError, create_unknown_name_error
from spark_cf.events.column_names import (
    BINARY_FEEDBACK_NAME,
    BINARY_FEEDBACK_VALUES,
    ENTITY_NOUNS,
    TIME_OF_DAY_NAME,
    UNRELATED_ID_PATTERN,
    UNRELATED_NUMBER_NAME,
    WEAK_NAME,
    is_id_name,
    is_owner_column,
    normalize_name,
)
from spark_cf.io.options import NO_COLUMN, format_column_option, format_option
from spark_cf.io.read_request import EVENT_ID_ROLE, FEATURE_PREFIX, ID_ROLES, ReadRequest
from spark_cf.io.timestamps import is_date_only, is_time_of_day, looks_like_timestamp
from spark_cf.io.values import MISSING_ID_TOKENS, NULL_TOKENS, is_majority, looks_like_number

# Without a header, the columns are user, item, rating and timestamp.
_RATING_INDEX = 2
_TIMESTAMP_INDEX = 3
# The largest plausible rating, where other evidence is weak and where the position supports it.
_MAX_STAR_RATING = 10
_MAX_POSITIONAL_RATING = 100
_RATINGS_PER_OUTLIER = 50
_FLOAT_LITERAL = re.compile(
    r"\s*[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)\s*", re.ASCII | re.IGNORECASE
)
_OPPOSITE_ROLE = {"user": "item", "item": "user"}


class ColumnSample(NamedTuple):
    """A column's name, and its first values as text."""

    name: str
    values: list[str]


def get_positional_name(index: int) -> str:
    """Return the name of the column at `index` in a file without a header."""
    return f"column {index + 1}"


class ColumnResolver:
    """Assigns the roles on construction. An ambiguity raises InputError with the possible options.

    Attributes:
        names: The name of each column.
        values: The non-null sampled values of each column.
        role_indices: The index of each role's column, in the order of the requested roles.
    """

    def __init__(self, samples: list[ColumnSample], request: ReadRequest) -> None:
        self.names = [sample.name for sample in samples]
        self.values = [
            [value for value in sample.values if value not in NULL_TOKENS] for sample in samples
        ]
        self.role_indices: dict[str, int] = {}
        self._request = request
        self._options = request.options
        self._previous_schema = request.previous_schema
        self._normalized_names = [normalize_name(name) for name in self.names]
        self._unnamed_count = sum(
            name == get_positional_name(index) for index, name in enumerate(self.names)
        )

        for role in request.roles:
            if (option_value := self._options.get_column_option(role)) not in (None, "", NO_COLUMN):
                self._assign_role_by_option(role, str(option_value))
        if request.is_catalogue:
            self._assign_catalogue_columns()
        if self._unnamed_count > 1 and self._previous_schema.roles and self._get_pending(*ID_ROLES):
            self._assign_previous_positions()
        for role in self._get_pending(*request.roles):
            self._assign_by_name(role)
        if self._unnamed_count and not request.is_catalogue:
            if request.is_id_list:
                self._assign_id_list_column(row_count=len(samples[0].values))
            self._assign_by_position()
        self._validate_required_roles()
        self.role_indices = {
            role: self.role_indices[role]
            for role in (*request.roles, *self.role_indices)
            if role in self.role_indices
        }
        if not request.allow_missing_columns:
            self._validate_previous_roles()
            self._validate_unused_columns()

    def find_time_of_day_column(self) -> int | None:
        """Return the index of the time-of-day column, if the timestamp column has only dates."""
        if "timestamp" not in self.role_indices or self._options.date_format:
            return None
        dates = self.values[self.role_indices["timestamp"]]
        if not (dates and all(map(is_date_only, dates))):
            return None
        for index in self._get_unused_indices():
            values = self.values[index]
            has_matching_name = TIME_OF_DAY_NAME.fullmatch(self._normalized_names[index])
            if has_matching_name and values and is_majority(is_time_of_day, values):
                return index
        return None

    def suggest_id_column(self, role: str) -> str:
        """Return a hint about an unused id column for `role` with fewer missing values, or ""."""
        id_counts = [
            sum(value not in MISSING_ID_TOKENS for value in values) for values in self.values
        ]
        for index in self._get_unused_indices():
            if (
                re.search(ENTITY_NOUNS[role], self._normalized_names[index])
                and is_id_name(self.names[index])
                and id_counts[index] > id_counts[self.role_indices[role]]
            ):
                option = self._format_choice(role, index)
                return f"if '{self.names[index]}' has the {role} ids, set {option}"
        return ""

    def _get_pending(self, *roles: str) -> list[str]:
        """Return those of `roles` that are requested, unassigned and not set by an option."""
        return [
            role
            for role in roles
            if role in self._request.roles
            and role not in self.role_indices
            and self._options.get_column_option(role) is None
        ]

    def _get_unused_indices(self) -> list[int]:
        used_indices = set(self.role_indices.values())
        return [index for index in range(len(self.names)) if index not in used_indices]

    def _format_choice(self, role: str, index: int) -> str:
        """Format the option that assigns `role` to the column at `index`, by name if unique."""
        is_unique = self._normalized_names.count(self._normalized_names[index]) == 1
        has_name = index >= self._unnamed_count
        return format_column_option(
            role, self.names[index] if has_name and is_unique else index + 1
        )

    def _create_ambiguity_error(self, index: int, roles: Sequence[str], reason: str) -> InputError:
        choices = [f"it is the {role}, set {self._format_choice(role, index)}" for role in roles]
        if roles[0] not in ID_ROLES:
            choices.append(f"not, set {format_column_option(roles[0], NO_COLUMN)}")
        return InputError(
            f"The role of '{self.names[index]}', with values such as {self.values[index][0]!r}, "
            f"is ambiguous: {reason}. If {'; if '.join(choices)}."
        )

    def _assign_role_by_option(self, role: str, column: str) -> None:
        """Assign `role` to `column`, which is an exact name, a number from 1 or a variant name."""
        option = format_column_option(role)
        numbers = [str(index + 1) for index in range(len(self.names))]
        if column in self.names:
            index = self.names.index(column)
        elif column in numbers:
            index = numbers.index(column)
        elif normalize_name(column) in self._normalized_names:
            index = self._normalized_names.index(normalize_name(column))
        else:
            raise create_unknown_name_error(f"{option} column", column, self.names)
        if index in self.role_indices.values():
            raise InputError(f"{option} names '{column}', which has another role.")
        self.role_indices[role] = index

    def _assign_catalogue_columns(self) -> None:
        """Assign the item by name or else to the first column, and make the others features."""
        self._assign_by_name("item")
        self.role_indices.setdefault("item", 0)
        feature_indices = [index for index in self._get_unused_indices() if self.names[index]]
        if len({self.names[index].lower() for index in feature_indices}) < len(feature_indices):
            raise InputError(f"Two columns have one name, among: {', '.join(self.names)}.")
        for index in feature_indices:
            self.role_indices[FEATURE_PREFIX + self.names[index]] = index

    def _assign_previous_positions(self) -> None:
        """Assign the columns of a file without a header as in the previous source."""
        previous_names = self._previous_schema.names
        indices = self._previous_schema.roles
        user_index = indices["user"]
        item_index = indices["item"]
        has_same_layout = previous_names == self.names or (
            len(previous_names) == len(self.names) and (user_index, item_index) == (0, 1)
        )
        if not has_same_layout:
            has_leading_ids = {user_index, item_index} == {0, 1} or self._unnamed_count == 2
            has_known_order = user_index < item_index or previous_names[0] == self.names[0]
            if not (has_leading_ids and has_known_order):
                raise InputError(
                    "There is no header, and the previous input had the user and item in columns "
                    f"{user_index + 1} and {item_index + 1}. Set {format_column_option('user')} "
                    f"and {format_column_option('item')}."
                )
            indices = {"user": int(user_index > item_index), "item": int(user_index < item_index)}
        unused_indices = self._get_unused_indices()
        for role in self._get_pending(*indices):
            if indices[role] in unused_indices:
                self.role_indices[role] = indices[role]

    def _assign_by_name(self, role: str) -> None:
        # A name keeps the role that it had in the previous source, or its lack of one.
        previous_name = normalize_name(self._previous_schema.get_column_name(role))
        excluded_names = set()
        if previous_name:
            excluded_names = set(map(normalize_name, self._previous_schema.names)) - {previous_name}
        candidates = {
            index: self._normalized_names[index]
            for index in self._get_unused_indices()
            if index >= self._unnamed_count and self._normalized_names[index] not in excluded_names
        }
        indices = [index for index, name in candidates.items() if name and name == previous_name]
        if not indices and (indices := self._match_name_patterns(role, candidates)):
            indices += self._find_competing_columns(role, candidates[indices[0]], candidates)
        if len(indices) > 1:
            choices = (self._format_choice(role, index) for index in dict.fromkeys(indices))
            raise InputError(
                f"Several columns may be the {role}. Choose with {' or '.join(choices)}."
            )
        if indices:
            self.role_indices[role] = indices[0]

    def _match_name_patterns(self, role: str, candidates: dict[int, str]) -> list[int]:
        """Return the best matches whose values fit `role`, or else the best that are not weak."""
        matches_by_priority = [
            [index for index, name in candidates.items() if re.fullmatch(pattern, name)]
            for pattern in self._request.get_name_patterns(role)
        ]
        for matches in matches_by_priority:
            if indices := [index for index in matches if self._has_plausible_values(role, index)]:
                return indices
        for matches in matches_by_priority:
            if indices := [index for index in matches if not self._has_weak_name(index)]:
                return indices
        return []

    def _find_competing_columns(
        self, role: str, matched_name: str, candidates: dict[int, str]
    ) -> list[int]:
        """Return the `candidates` that make the match of `matched_name` ambiguous."""
        indices = []
        may_be_row_id = role == "user" and matched_name == "id"
        if may_be_row_id:
            indices += [index for index, name in candidates.items() if is_owner_column(name)]
        if matched_name == "weight":  # It may be a product's mass.
            indices += [index for index, name in candidates.items() if name in ("quantity", "qty")]
        if may_be_row_id or (role in ID_ROLES and WEAK_NAME.fullmatch(matched_name)):
            unrelated_pattern = f"{UNRELATED_ID_PATTERN}|{ENTITY_NOUNS[_OPPOSITE_ROLE[role]]}"
            indices += [
                index
                for index, name in candidates.items()
                if is_id_name(self.names[index]) and not re.match(unrelated_pattern, name)
            ]
        return indices

    def _has_weak_name(self, index: int) -> bool:
        return WEAK_NAME.fullmatch(self._normalized_names[index]) is not None

    def _has_plausible_values(self, role: str, index: int) -> bool:
        values = self.values[index]
        if role == "timestamp":
            is_exact_name = self._normalized_names[index] == role
            return is_exact_name or is_majority(looks_like_timestamp, values)
        if role not in ("rating", "weight"):
            return True
        if role == "rating" and self._has_weak_name(index):
            return _looks_like_ratings(values, _MAX_STAR_RATING)
        if "rating" in self.role_indices and self._has_weak_name(index):
            return False  # A column such as "quantity" is a weight only if there is no rating.
        return is_majority(looks_like_number, values)

    def _assign_id_list_column(self, row_count: int) -> None:
        """Select the id column of a list or table without a header, if that is unambiguous."""
        (role,) = self._request.roles
        find_stored_ids = self._request.find_stored_ids
        if self._unnamed_count == len(self.names) == 1 and self.values[0]:
            first_value = self.values[0][0]
            opposite_role = _OPPOSITE_ROLE[role]
            opposite_pattern = f"({ENTITY_NOUNS[opposite_role]})id|{opposite_role}"
            is_header = re.fullmatch(opposite_pattern, normalize_name(first_value))
            if is_header and not (find_stored_ids and find_stored_ids([first_value])):
                raise InputError(f"The header is '{first_value}', so the file lists no {role}s.")
        if self._unnamed_count > 1 and not self._options.get_column_option(role):
            # Lines of several ids can look like interactions, so a deletion does not guess.
            if find_stored_ids or not self._looks_like_interactions(row_count):
                raise InputError(
                    "A line has several fields. If each is an id, put one on a line. If one "
                    f"column has the {role} ids, select it with {format_column_option(role)}."
                )
            self.role_indices.setdefault(role, ID_ROLES.index(role))

    def _looks_like_interactions(self, row_count: int) -> bool:
        """Return whether the rows start with a user and an item, rather than being lists of ids."""
        if row_count < 2:
            return False
        if self.role_indices:
            return True
        values = self.values[_RATING_INDEX] if self._unnamed_count > _RATING_INDEX else []
        if not values:
            return row_count > 2
        has_ratings = _looks_like_ratings(values, _MAX_STAR_RATING)
        return has_ratings or is_majority(looks_like_timestamp, values)

    def _assign_by_position(self) -> None:
        """Assign user, item, rating and timestamp in order, as far as the values confirm them."""
        for index in self._get_unused_indices():
            if index >= self._unnamed_count:
                break
            role = self._infer_positional_role(index)
            if role and self._get_pending(role):
                self.role_indices[role] = index

    def _infer_positional_role(self, index: int) -> str | None:
        values = self.values[index]
        if required_roles := self._get_pending(*self._request.required_roles):
            role = required_roles[0]
            if role in ID_ROLES and values and is_majority(_is_timestamp_or_fraction, values):
                reason = "the values do not look like ids"
                raise self._create_ambiguity_error(index, [role, "timestamp"], reason)
            return role

        optional_roles = self._get_pending("rating", "timestamp")
        if index > _TIMESTAMP_INDEX or not optional_roles:
            return None
        has_timestamps = is_majority(looks_like_timestamp, values)
        if index == _RATING_INDEX:
            if self._options.rating_col == NO_COLUMN and not has_timestamps:
                return None
            is_implicit = "event" in self.role_indices or "weight" in self.role_indices
            has_ratings = not is_implicit and _looks_like_ratings(values, _MAX_POSITIONAL_RATING)
            if has_ratings or not values:
                return "rating"
        if has_timestamps or self._options.date_format or self._options.time_unit:
            return "timestamp"
        fallback_role = "weight" if is_majority(looks_like_number, values) else "event"
        possible_roles = [*optional_roles, fallback_role]
        raise self._create_ambiguity_error(index, possible_roles, "there is no header")

    def _validate_required_roles(self) -> None:
        roles = [role for role in self._request.required_roles if role not in self.role_indices]
        if roles:
            raise InputError(
                f"Found no {' or '.join(roles)} column among: {', '.join(self.names)}. Name it "
                f"with {' and '.join(map(format_column_option, roles))}. If those are not the "
                f"column names, see {format_option('delimiter')} and {format_option('header')}."
            )

    def _validate_previous_roles(self) -> None:
        """Raise InputError if the previous source had a column that this one needs and lacks."""
        roles = ["rating", "weight", EVENT_ID_ROLE]
        # Without timestamps, a repeated event cannot be distinguished from a duplicate.
        if {"weight", "event"} & self._previous_schema.roles.keys():
            roles.append("timestamp")
        for role in self._get_pending(*roles):
            if previous_name := self._previous_schema.get_column_name(role):
                raise InputError(
                    f"There is no {role} column, but the previous input had '{previous_name}'. "
                    f"Name it with {format_column_option(role)}, or set "
                    f"{format_column_option(role, NO_COLUMN)}."
                )

    def _validate_unused_columns(self) -> None:
        """With no rating or weight, raise InputError if an unused column may be the feedback."""
        if self._get_pending("rating", "weight") != ["rating", "weight"]:
            return
        for index in self._get_unused_indices():
            if self._may_be_numeric_feedback(index):
                reason = "no other column is a rating or a weight"
                raise self._create_ambiguity_error(index, ["rating", "weight"], reason)
            if self._get_pending("event") and self._is_binary_feedback(index):
                reason = "without it and eventWeights, negative feedback counts as positive"
                raise self._create_ambiguity_error(index, ["event"], reason)

    def _may_be_numeric_feedback(self, index: int) -> bool:
        name = self.names[index]
        normalized_name = self._normalized_names[index]
        if UNRELATED_NUMBER_NAME.fullmatch(normalized_name) or is_id_name(name):
            return False
        if "price" in normalized_name and "event" in self.role_indices:
            return False
        if self._request.match_roles([name])[:1] in (["user"], ["item"]):
            return False
        values = self.values[index]
        has_numbers = is_majority(looks_like_number, values)
        return has_numbers and not is_majority(looks_like_timestamp, values)

    def _is_binary_feedback(self, index: int) -> bool:
        if not BINARY_FEEDBACK_NAME.fullmatch(self._normalized_names[index]):
            return False
        distinct_values = {value.lower() for value in self.values[index]}
        return len(distinct_values) > 1 and distinct_values <= BINARY_FEEDBACK_VALUES


def _is_timestamp_or_fraction(text: str) -> bool:
    if looks_like_number(text):
        return re.fullmatch(r"-?\d*[.,]\d*[1-9]", text) is not None
    return looks_like_timestamp(text)


def _looks_like_ratings(values: Sequence[str], max_rating: int) -> bool:
    """Return whether most `values` are numbers, and all but rare ones are within `max_rating`."""
    literals = (value.replace(",", ".") for value in values)
    numbers = [float(literal) for literal in literals if _FLOAT_LITERAL.fullmatch(literal)]
    outlier_count = sum(abs(number) > max_rating for number in numbers)
    return 2 * len(numbers) >= len(values) and outlier_count <= len(numbers) // _RATINGS_PER_OUTLIER
