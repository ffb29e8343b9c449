"""The model and input from which each DataFrame of predictions was computed.

`CrossValidator` passes an evaluator only that DataFrame, but ranking metrics need the model.
"""

from typing import Any
from weakref import WeakKeyDictionary

from pyspark.sql import DataFrame

# Maps the result of `model.transform(dataset)` to `(model, dataset)` while it is referenced.
PREDICTION_LINEAGE: WeakKeyDictionary[DataFrame, tuple[Any, Any]] = WeakKeyDictionary()
