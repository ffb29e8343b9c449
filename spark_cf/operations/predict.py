"""Predictions for pairs that the driver holds as an Arrow table."""

import pyarrow as pa
import pyarrow.compute as pc

from spark_cf.model.state import Model
from spark_cf.ranking.prediction import predict_table


def append_prediction_column(
    model: Model, pairs: pa.Table, id_columns: tuple[str, str]
) -> pa.Table | None:
    """Return `pairs` with the model's `predictionCol`, following its `coldStartStrategy`.

    `id_columns` names the user and item columns. Returns None if the model's tables are too
    large to broadcast, in which case the pairs must be joined with them on Spark.
    """
    strategy = model.settings.coldStartStrategy
    cold_is_nan = strategy != "baseline"
    predictions = predict_table(model, pairs, id_columns, cold_is_nan)
    if predictions is None:
        return None
    scored_pairs = pairs.append_column(model.settings.predictionCol, predictions)
    if strategy == "drop":
        return scored_pairs.filter(pc.invert(pc.is_nan(predictions)))
    return scored_pairs
