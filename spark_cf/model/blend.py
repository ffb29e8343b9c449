"""The blend: a small linear model over named features that orders each user's list.

    score = Σ_f feature_f × (w_f + a_f × user's activity + b_f × item's popularity)
            + rating_weight × log sigmoid(likingWeight × predicted z + SIGMOID_GATE_OFFSET)

Activity and popularity are centred log counts. Items in the user's history have separate weights.
`ranking.features` declares the features, `training.blend_training` fits and updates the blend,
`ranking.blend_scorer` scores with it, and `ranking.explanation` explains its scores.
"""

from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from spark_cf.engine.columns import Columns
from spark_cf.kernels.blend import PAIR_FEATURE_NAMES
from spark_cf.kernels.sequences import SIMILARITY_NAMES
from spark_cf.model.component import ModelComponent

# The keys of the blend's columns, all of which are in the item table.
TREND_FEATURES = "trend"  # a value for each of TREND_FEATURE_NAMES
RELIABILITY = "credit"  # the trusted fraction of the item's events; it scales the pair features
NEIGHBOURS = "neighbours"  # the keys of `neighbour_count` similar items
SIMILARITIES = "links"  # by similarity type, and then by neighbour
PENDING_SIMILARITY_CHANGES = "stale_links"  # the changes since the similarities were computed

# The stored layout of the column TREND_FEATURES. The kernel requires "popularity" to be first.
TREND_FEATURE_NAMES = (
    "popularity",
    "fastTrend",
    "trend",
    "slowTrend",
    "age",
    "meanRating",
    "repeatRate",
)
# The features of a manifest that has no `feature_names`. Stores depend on it, so never extend it.
FORMAT_2_FEATURE_NAMES = (
    "together",
    "next",
    "previous",
    "taste",
    "recentTaste",
    "own",
    "ownCount",
    "ownRecency",
    "popularity",
    "fastTrend",
    "trend",
    "slowTrend",
    "age",
    "meanRating",
    "repeatRate",
)
RATING_TERM_NAME = "rating"  # in explanations and in the summary, beside the features' names

_MAX_NEIGHBOUR_COUNT = 128
_LARGE_ITEM_COUNT = 100_000
_LARGE_PAIR_COUNT = 2_000_000
_FLOATS_PER_KEY = 2
_TIMED_SEED_ITEM_COUNT = 32
_UNTIMED_SEED_ITEM_COUNT = 128
_MAX_HISTORY_ITEM_COUNT = 512
_TIMED_COLD_USER_WEIGHTS = {"fastTrend": 0.25, "trend": 0.4, "slowTrend": 0.35}
_UNTIMED_COLD_USER_WEIGHTS = {"popularity": 1.0}
_WEIGHT_DECIMALS = 4

FeatureWeights = dict[str, tuple[float, float, float]]  # w, a and b by feature name
ZERO_WEIGHTS = (0, 0, 0)


class Blend(ModelComponent):
    """The blend's weights and constants.

    Attributes:
        feature_names: The features that were registered when the blend was fitted.
        has_timestamps: Whether the events have more than one distinct time.
        min_account_age: The account age from which a user's events are mature.
        new_account_ratio: The typical number of new accounts' events per mature event.
        history_length: The number of each user's latest items that similarities are computed from.
        neighbour_count: The neighbours stored per item; 0 if similarities did not lower the loss.
        repeat_count_column: The interaction column that counts repeats; None if there are none.
        repeat_count_unit: The value of that column that stands for one interaction.
        weights: The weights for items that are new to the user.
        history_item_weights: The weights for items in the user's history; if empty, `weights`.
        rating_weight: The weight of the rating term.
        mean_user_item_count: The geometric mean of active users' item counts.
        mean_item_norm: The root mean square norm of the item factors, weighted by popularity.
        item_feature_means: The popularity-weighted mean of each of `item_feature_names`.
    """

    columns = ()
    similarity_columns: ClassVar = (NEIGHBOURS, SIMILARITIES)

    feature_names: tuple[str, ...] = FORMAT_2_FEATURE_NAMES
    has_timestamps: Annotated[bool, Field(alias="is_timed")]
    min_account_age: Annotated[float, Field(alias="tenure")]
    new_account_ratio: Annotated[float, Field(alias="newcomers")]
    history_length: Annotated[int, Field(alias="depth")]
    neighbour_count: Annotated[int, Field(alias="width")]
    repeat_count_column: Annotated[Literal["events", "weight"] | None, Field(alias="own_count")] = (
        None
    )
    repeat_count_unit: Annotated[float, Field(alias="own_unit")] = 1.0
    weights: FeatureWeights = {}  # noqa: RUF012
    history_item_weights: Annotated[FeatureWeights, Field(alias="own_weights")] = {}  # noqa: RUF012
    rating_weight: float = 0.0
    mean_user_item_count: Annotated[float, Field(alias="usual_count")] = 1.0
    mean_item_norm: Annotated[float, Field(alias="usual_length")] = 1.0
    item_feature_means: Annotated[tuple[float, ...], Field(alias="usual_trend")] = ()

    @staticmethod
    def get_default_neighbour_count(has_timestamps: bool, item_count: int, pair_count: int) -> int:
        """Return the number of neighbours to store per item, which is lower for large data."""
        neighbour_count = _MAX_NEIGHBOUR_COUNT
        if item_count > _LARGE_ITEM_COUNT:
            neighbour_count //= 2
        if has_timestamps and pair_count > _LARGE_PAIR_COUNT:
            neighbour_count //= 2
        return neighbour_count

    @staticmethod
    def estimate_floats_per_item(item_count: int, pair_count: int) -> int:
        """Return an upper bound on the width of the built-in columns, for the planner."""
        timed_count = Blend.get_default_neighbour_count(True, item_count, pair_count)
        untimed_count = Blend.get_default_neighbour_count(False, item_count, pair_count)
        similarity_floats = max(
            (_FLOATS_PER_KEY + len(SIMILARITY_NAMES)) * timed_count,
            (_FLOATS_PER_KEY + 1) * untimed_count,
        )
        scalar_columns = (RELIABILITY, PENDING_SIMILARITY_CHANGES)
        return similarity_floats + len(TREND_FEATURE_NAMES) + len(scalar_columns)

    @property
    def custom_feature_names(self) -> tuple[str, ...]:
        """The item features whose values each have a column of their own."""
        built_in_names = (*PAIR_FEATURE_NAMES, *TREND_FEATURE_NAMES)
        return tuple(name for name in self.feature_names if name not in built_in_names)

    @property
    def item_feature_names(self) -> tuple[str, ...]:
        """The features that depend only on the item, in the order of `stack_item_features`."""
        return (*TREND_FEATURE_NAMES, *self.custom_feature_names)

    @property
    def feature_vector_names(self) -> tuple[str, ...]:
        """The feature at each index of the kernel's feature vector and of every weight array."""
        return (*PAIR_FEATURE_NAMES, *self.item_feature_names)

    @property
    def similarity_type_count(self) -> int:
        """The number of stored similarity types. Only "together" needs no timestamps."""
        return len(SIMILARITY_NAMES) if self.has_timestamps else 1

    @property
    def seed_item_count(self) -> int:
        """The number of a user's latest items whose neighbours are scored."""
        return _TIMED_SEED_ITEM_COUNT if self.has_timestamps else _UNTIMED_SEED_ITEM_COUNT

    @property
    def max_sequence_length(self) -> int:
        """The number of a user's latest items that a score can depend on."""
        return _MAX_HISTORY_ITEM_COUNT if self.repeat_count_column else self.seed_item_count

    @property
    def cold_user_weights(self) -> dict[str, float]:
        """The item features' weights for a user with no items.

        They are fixed, because a shilling attack consists of cold users and would bias a fit.
        """
        return _TIMED_COLD_USER_WEIGHTS if self.has_timestamps else _UNTIMED_COLD_USER_WEIGHTS

    def get_scoring_columns(self) -> tuple[str, ...]:
        """Return the blend's item columns that are required to score a candidate."""
        return (TREND_FEATURES, RELIABILITY, *map(get_value_column, self.custom_feature_names))

    def stack_item_features(self, item_rows: Columns) -> np.ndarray:
        """Return a matrix with a row per item and a column for each of `item_feature_names`."""
        custom_values = [item_rows[get_value_column(name)] for name in self.custom_feature_names]
        trend_values = item_rows[TREND_FEATURES]
        return np.column_stack([trend_values, *custom_values]) if custom_values else trend_values

    def build_weight_array(self) -> np.ndarray:
        """Return the weights by item type (new, then history), by feature, and by w, a or b."""
        names = self.feature_vector_names
        weight_sets = (self.weights, self.history_item_weights or self.weights)
        return np.array(
            [[weights.get(name, ZERO_WEIGHTS) for name in names] for weights in weight_sets],
            np.float32,
        )

    def to_feature_weights(self, weight_array: np.ndarray) -> FeatureWeights:
        """Key the rows of `weight_array` by feature name, rounded, and omit those that are zero."""
        rows = np.round(weight_array.astype(float), _WEIGHT_DECIMALS).tolist()
        named_rows = zip(self.feature_vector_names, rows, strict=True)
        return {name: tuple(row) for name, row in named_rows if any(row)}


def get_value_column(feature_name: str) -> str:
    """Return the key of the item column that holds the values of a custom feature."""
    return f"feature_{feature_name}"
