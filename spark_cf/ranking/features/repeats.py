"""The features that `kernels.blend` computes for an item in the user's history.

They are 0 for any other item, and store no columns.
"""

from spark_cf.ranking.features.base import Feature, Prior

FEATURES = (
    # The constant 1.
    Feature("own", Prior(1.0, 2.0, activity_std=0.3, popularity_std=0.3)),
    # The logarithm of the user's number of interactions with the item.
    Feature("ownCount", Prior(1.0, 0.5, activity_std=0.1, popularity_std=0.1)),
    # −log(1 + the number of distinct times at which the user has been active since).
    Feature("ownRecency", Prior(0.3, 0.3, activity_std=0.1), requires_timestamps=True),
)
