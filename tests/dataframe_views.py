"""A model's results as sorted DataFrames, for chispa to compare."""


def select_predictions(model, pairs):
    """Return (user, item, prediction) in id order. One partition avoids a shuffle."""
    predictions = model.transform(pairs).select("user", "item", "prediction")
    return predictions.coalesce(1).sortWithinPartitions("user", "item")


def select_ranked_ids(recommendations):
    """Return each query with the ids in its list, without their scores."""
    query_column = recommendations.columns[0]
    id_field = "item" if query_column == "user" else "user"
    ranked_ids = recommendations.select(query_column, f"recommendations.{id_field}")
    return ranked_ids.coalesce(1).sortWithinPartitions(query_column)
