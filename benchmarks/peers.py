"""Other libraries' models, and one plain NumPy scorer for their lists."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from pyspark.ml.recommendation import ALS, ALSModel
from pyspark.sql import DataFrame
from scipy import sparse

from benchmarks.common import CORE_COUNT
from spark_cf.evaluation.baselines import BASELINES
from spark_cf.experiments.comparison import prepare_dataframe
from spark_cf.ml.als_adapter import build_model_from_factors
from spark_cf.ml.model import CFModel


def create_als(rank: int, **settings: Any) -> ALS:
    """One block for each core is MLlib's fastest setting."""
    return ALS(rank=rank, seed=0, **{"maxIter": 10} | settings).setNumBlocks(CORE_COUNT)


def wrap_als_model(model: ALSModel, train: DataFrame, explicit: bool) -> CFModel:
    """Wrap MLlib's factors as a CFModel, so that the same code evaluates both."""
    training_data = prepare_dataframe(BASELINES["popularity"], train, {})[0]
    rating_unit = 1.0 if explicit else None
    return CFModel(
        build_model_from_factors(training_data, model.userFactors, model.itemFactors, rating_unit)
    )


def build_matrix(rows: pd.DataFrame, values: Any, shape: tuple[int, int]) -> sparse.csr_matrix:
    values = np.broadcast_to(np.float32(values), len(rows))
    return sparse.csr_matrix((values, (rows.user, rows["item"])), shape)


def compute_ndcg(scores: np.ndarray, train: pd.DataFrame, test: pd.DataFrame) -> float:
    """NDCG@10 over the catalogue without training items; 4 or more is relevant."""
    scores = np.array(scores)
    scores[train.user, train["item"]] = -np.inf
    relevant = build_matrix(test[test.rating >= 4], 1, scores.shape).toarray()
    top_items = np.argpartition(-scores, 10, axis=1)[:, :10]
    top_items = np.take_along_axis(
        top_items, np.argsort(-np.take_along_axis(scores, top_items, 1)), 1
    )
    discounts = 1 / np.log2(np.arange(10) + 2)
    counts = relevant.sum(1).astype(int)
    gains = np.take_along_axis(relevant, top_items, 1) @ discounts
    return float(np.mean((gains / np.cumsum(discounts)[np.clip(counts, 1, 10) - 1])[counts > 0]))


def fit_ease(ratings: sparse.csr_matrix) -> Callable[[float], np.ndarray]:
    """Steck's EASE: scores as a function of the penalty."""
    gram = (ratings.T @ ratings).toarray()

    def compute_scores(penalty: float) -> np.ndarray:
        inverse = np.linalg.inv(gram + np.float32(penalty) * np.eye(len(gram), dtype=np.float32))
        weights = -inverse / np.diag(inverse)
        np.fill_diagonal(weights, 0)
        return ratings @ weights

    return compute_scores


def fit_implicit_als(
    confidence: sparse.csr_matrix, rank: int, penalty: float, iterations: int
) -> Any:
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(
            rank, penalty, iterations=iterations, num_threads=CORE_COUNT, random_state=0
        )
        model.fit(confidence, show_progress=False)
    return model


def fit_surprise(algorithm: Any, train: pd.DataFrame, test: pd.DataFrame) -> Callable:
    """Fit now; the returned function predicts the test pairs."""
    from surprise import Dataset, Reader

    reader = Reader(rating_scale=(train.rating.min(), train.rating.max()))
    algorithm.fit(Dataset.load_from_df(train, reader).build_full_trainset())
    pairs = list(zip(test.user, test["item"], strict=True))
    return lambda: np.array([algorithm.predict(*pair).est for pair in pairs])
