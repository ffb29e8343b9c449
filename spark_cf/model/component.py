"""The base class of a model's components, and the columns that an update passes to them."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityType, KeyedTable
from spark_cf.frozen_model import FrozenModel

if TYPE_CHECKING:
    from spark_cf.model.matrices import TrainingMatrices

# Temporary columns of the user and item tables during an update.
IS_NEW = "new"  # the previous model had no such row
CHANGE_COUNT = "changed"  # the row's pairs that the update changed


class ModelComponent(FrozenModel):
    """One part of a model: constants in its fields, and `columns` in the user and item tables."""

    columns: ClassVar[tuple[str, ...]]

    @staticmethod
    def count_row_floats(rank: int) -> int:
        """Return the number of floats that `columns` hold per row, for the execution plan."""
        return rank

    def copy_forward(
        self, entity: EntityType, rows: Columns, previous_rows: Columns, is_rollback: bool
    ) -> Columns:
        """Return the columns that follow a change of the event log without any solve.

        Args:
            entity: The table that `rows` belongs to.
            rows: The current counts, with IS_NEW and CHANGE_COUNT.
            previous_rows: The same keys in the previous model, with zeros for new rows.
            is_rollback: Whether the previous model is a restored version.
        """
        return {}

    def solve_rows(
        self,
        matrices: TrainingMatrices,
        entity: EntityType,
        source: KeyedTable,
        destination: KeyedTable,
    ) -> KeyedTable | None:
        """Re-solve `columns` for the rows of `source`, holding `destination` fixed.

        Returns None if the component has nothing to solve.
        """
        return None
