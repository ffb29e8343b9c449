"""CF-cluMA's co-clusters. They describe the data and do not contribute to scores."""

from typing import Any

import numpy as np

from spark_cf.engine.columns import Columns
from spark_cf.engine.keyed_table import EntityType
from spark_cf.model.component import IS_NEW, ModelComponent

NO_CLUSTER = -1  # the cluster of a row that an update added


class CoClusters(ModelComponent):
    """Each user's and item's cluster, and statistics of the blocks that the clusters form."""

    columns = ("cluster",)

    blocks: list[dict[str, Any]]

    def copy_forward(
        self, entity: EntityType, rows: Columns, previous_rows: Columns, is_rollback: bool
    ) -> Columns:
        """Keep the clusters of known rows, and assign NO_CLUSTER to new rows."""
        clusters = np.where(rows[IS_NEW], NO_CLUSTER, previous_rows["cluster"])
        return {"cluster": clusters.astype(np.int32)}
