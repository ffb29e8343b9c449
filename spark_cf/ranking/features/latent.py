"""The features that `kernels.blend` computes from the implicit factors. They store no columns."""

from spark_cf.ranking.features.base import Feature, Prior

FEATURES = (
    # The signed logarithm of the normalised product of the user's and the item's factors.
    Feature("taste", Prior(0.6, 0.25, activity_std=0.07, popularity_std=0.07, untimed_mean=1.2)),
    # The time-decayed sum of the item's cosines with the user's latest items.
    Feature(
        "recentTaste",
        Prior(0.6, 0.3, activity_std=0.07, popularity_std=0.07),
        requires_timestamps=True,
    ),
)
