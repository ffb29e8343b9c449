"""Recovery from the loss of every cached replica of a block."""

import logging
import re
from collections.abc import Callable
from typing import TypeVar

from spark_cf.spark.internals import SPARK_ERRORS
from spark_cf.store.data_directory import CHECKPOINT_DATA_KIND

T = TypeVar("T")

_MAX_ATTEMPTS = 3
# The last alternative is a store's checkpoint directory that a concurrent run has pruned.
_BLOCK_LOSS_PATTERN = (
    rf"CHECKPOINT_RDD_BLOCK_ID_NOT_FOUND|Checkpoint block|FileNotFound.*-{CHECKPOINT_DATA_KIND}-"
)

logger = logging.getLogger("spark_cf")


def retry_on_block_loss(function: Callable[[], T]) -> T:
    """Call `function`, and call it again if Spark loses a checkpointed block.

    Such a block has no lineage to recompute it from, so the work restarts from its input.
    """
    for attempt in range(1, _MAX_ATTEMPTS):
        try:
            return function()
        except SPARK_ERRORS as error:
            if not re.search(_BLOCK_LOSS_PATTERN, str(error)):
                raise
        logger.warning(
            "All replicas of a cached block were lost. Restarting (attempt %d of %d).",
            attempt + 1,
            _MAX_ATTEMPTS,
        )
    return function()
