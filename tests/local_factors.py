"""Predictions and table columns of in-process models, for the algorithms' tests."""

import numpy as np
import pyarrow as pa
from samples import generate_planted_ratings

from spark_cf.engine.columns import concat_rows
from spark_cf.ranking.prediction import predict_table

# The rows of the `split` fixture, as pandas DataFrames.
_RATINGS = generate_planted_ratings()
TRAIN_RATINGS = _RATINGS[len(_RATINGS) // 5 :]
TEST_RATINGS = _RATINGS[: len(_RATINGS) // 5]


def predict_pairs(model, pairs, cold_is_nan=False):
    """Return the prediction for each row of the DataFrame `pairs`."""
    table = pa.table({"user": pairs["user"], "item": pairs["item"]})
    return predict_table(model, table, ("user", "item"), cold_is_nan).to_numpy()


def compute_rmse(model, ratings):
    return np.sqrt(np.mean((predict_pairs(model, ratings) - ratings["rating"]) ** 2))


def collect_column(table, column):
    """Return `column` of a user or item table, in ascending order of id."""
    rows = concat_rows(table.partitions.collect())
    return rows[column][np.argsort(rows["id"].to_numpy())]


def collect_view_column(view, column):
    """Return `column` of a public view such as `userFactors`, in ascending order of id."""
    return np.array([row[column] for row in view.orderBy("id").collect()])
