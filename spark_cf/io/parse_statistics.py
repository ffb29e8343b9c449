"""What parsing finds in some rows: counts, errors, date orders and column types."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa

_MAX_EXAMPLE_CHARACTERS = 200
_TYPES_WIDEST_FIRST = (pa.string(), pa.float64(), pa.int64(), pa.int32())
_DEFAULT_TYPES = {"rating": pa.float32(), "weight": pa.float32(), "timestamp": pa.int64()}


@dataclass(frozen=True)
class RowError:
    """One reason why a row is invalid.

    Attributes:
        message: The reason. A converter returns only the predicate ("is empty"), and the row parser
            prefixes the role.
        is_fixed_by_option: Whether the row is valid with the read option that `message` names.
        is_missing_id: Whether the row only lacks an id, and is otherwise well formed.
    """

    message: str
    is_fixed_by_option: bool = False
    is_missing_id: bool = False


@dataclass
class ParseStatistics:
    """The result of validating some rows. Results are combined with `+`.

    Attributes:
        valid_row_count: The number of rows without an error.
        error_counts: The number of rows with each error. A row counts only for its first.
        error_examples: For each error, a message with the file and content of one such row.
        date_order_examples: A date that shows the order "day" (first), "month" or "either".
        column_types: (role, type) for each type that the values of a role need.
        has_zoneless_times: Whether a timestamp was read as UTC because no zone is known.
    """

    valid_row_count: int = 0
    error_counts: Counter[RowError] = field(default_factory=Counter)
    error_examples: dict[RowError, str] = field(default_factory=dict)
    date_order_examples: dict[str, str] = field(default_factory=dict)
    column_types: set[tuple[str, pa.DataType]] = field(default_factory=set)
    has_zoneless_times: bool = False

    def __add__(self, other: ParseStatistics) -> ParseStatistics:
        return ParseStatistics(
            valid_row_count=self.valid_row_count + other.valid_row_count,
            error_counts=self.error_counts + other.error_counts,
            error_examples=other.error_examples | self.error_examples,
            date_order_examples=other.date_order_examples | self.date_order_examples,
            column_types=self.column_types | other.column_types,
            has_zoneless_times=self.has_zoneless_times or other.has_zoneless_times,
        )

    @property
    def invalid_row_count(self) -> int:
        return self.error_counts.total()

    def record_error(self, error: RowError, row_count: int, file_name: str, example: str) -> None:
        """Count `row_count` rows with `error`. `example` is the text of one of them."""
        self.error_counts[error] += row_count
        excerpt = example[:_MAX_EXAMPLE_CHARACTERS]
        self.error_examples[error] = f"{file_name} has {excerpt!r}: {error.message}"

    def get_column_type(self, role: str) -> pa.DataType:
        """Return the type that holds the values of `role` from all chunks."""
        types = [dtype for column_role, dtype in self.column_types if column_role == role]
        vector_types = filter(pa.types.is_list, types)
        scalar_types = (dtype for dtype in _TYPES_WIDEST_FIRST if dtype in types)
        default_type = _DEFAULT_TYPES.get(role, pa.string())
        return next(vector_types, next(scalar_types, default_type))
