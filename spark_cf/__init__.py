"""Collaborative filtering on Spark: EIFCF, GALS, CF-cluMA and Inc++."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from spark_cf.data.generate import generate_ratings
    from spark_cf.data.reading import read_ratings
    from spark_cf.errors import ConflictError, HeldError, InputError
    from spark_cf.ml.als_import import from_als
    from spark_cf.ml.estimators import EIFCF, GALS, CluMA, IncPlusPlus
    from spark_cf.ml.evaluate import evaluate
    from spark_cf.ml.evaluator import TopNEvaluator
    from spark_cf.ml.model import CFModel, load_model
    from spark_cf.serving.recommender import Recommender

__all__ = [
    "EIFCF",
    "GALS",
    "CFModel",
    "CluMA",
    "ConflictError",
    "HeldError",
    "IncPlusPlus",
    "InputError",
    "Recommender",
    "TopNEvaluator",
    "evaluate",
    "from_als",
    "generate_ratings",
    "load_model",
    "read_ratings",
]

# Names are imported on first use, so that `--help` and Spark's workers load only what they need.
_MODULE_BY_NAME = {
    "EIFCF": "ml.estimators",
    "GALS": "ml.estimators",
    "CFModel": "ml.model",
    "CluMA": "ml.estimators",
    "ConflictError": "errors",
    "HeldError": "errors",
    "IncPlusPlus": "ml.estimators",
    "InputError": "errors",
    "Recommender": "serving.recommender",
    "TopNEvaluator": "ml.evaluator",
    "evaluate": "ml.evaluate",
    "from_als": "ml.als_import",
    "generate_ratings": "data.generate",
    "load_model": "ml.model",
    "read_ratings": "data.reading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'spark_cf' has no attribute '{name}'")
    return getattr(import_module(f"spark_cf.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return __all__
