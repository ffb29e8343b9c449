"""The blend's features. docs/ranking.md shows how to add one.

`base` defines a feature, `registry` lists the features, and `item_columns` maintains their columns.
`latent`, `repeats`, `similarities` and `trend` declare the built-in ones.
"""

from spark_cf.ranking.features.base import Feature, FeatureContext, ItemFeature, Prior
from spark_cf.ranking.features.registry import register_feature, unregister_feature

__all__ = [
    "Feature",
    "FeatureContext",
    "ItemFeature",
    "Prior",
    "register_feature",
    "unregister_feature",
]
