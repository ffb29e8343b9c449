"""Users per item and items per user. Cold users are served from these counts."""

from typing import Annotated

import numpy as np
from pydantic import Field

from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityType
from spark_cf.model.component import CHANGE_COUNT, IS_NEW, ModelComponent

IS_SUPPRESSED = "withheld"


class Popularity(ModelComponent):
    """Each row's count of positive interactions.

    It is stored separately from the event log's counts so that a rollback can restore it. A row
    that the restored version lacked is suppressed from recommendations until it changes again.
    """

    columns = ("popularity", IS_SUPPRESSED)

    has_suppressed_rows: Annotated[bool, Field(alias="withholds")] = False  # False: certainly none

    @staticmethod
    def create_columns(rows: Columns) -> Columns:
        """Return the columns of a fresh fit, from the `positive` counts in `rows`."""
        return {"popularity": rows["positive"], IS_SUPPRESSED: np.zeros(len(rows["key"]), bool)}

    @staticmethod
    def compute_user_fractions(rows: Columns, user_count: int) -> np.ndarray:
        """Return each item's popularity as a fraction of `user_count`."""
        return rows["popularity"] / user_count

    @staticmethod
    def is_recommendable(rows: Columns) -> np.ndarray:
        """Return a mask of the rows that are not suppressed."""
        return ~rows[IS_SUPPRESSED]

    def copy_forward(
        self, entity: EntityType, rows: Columns, previous_rows: Columns, is_rollback: bool
    ) -> Columns:
        """Add new interactions to the popularity, except in a rollback. Deletions always count."""
        if is_rollback:
            increase: np.ndarray | int = 0
            is_suppressed = previous_rows[IS_SUPPRESSED] | rows[IS_NEW]
        else:
            increase = np.maximum(rows["positive"] - previous_rows["positive"], 0)
            is_suppressed = previous_rows[IS_SUPPRESSED] & (rows[CHANGE_COUNT] == 0)
        return {
            "popularity": np.minimum(rows["positive"], previous_rows["popularity"] + increase),
            IS_SUPPRESSED: is_suppressed,
        }
