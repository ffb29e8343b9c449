"""The declaration of every setting. Params, validation, `--set` and the reference derive from it.

A default of None means that the value is selected from the data, and reported in `summary.chosen`.
"""

from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from spark_cf.engine.placement import Placement
from spark_cf.errors import InputError, create_unknown_name_error
from spark_cf.limits import MAX_RANK


def declare_setting(default: Any, description: str, **constraints: Any) -> Any:
    """Declare a field. `description` is user documentation, and `constraints` are pydantic's."""
    return Field(default, description=description, **constraints)


class ValidatedSettings(BaseModel):
    """Immutable settings that reject an unknown name or an invalid value with an InputError."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Validate each of `values`, and then their combination."""
        for name, value in values.items():
            cls.validate_value(name, value)
        try:
            return cls(**values)
        except ValidationError as error:
            message = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise InputError(f"{message}.") from None

    @classmethod
    def validate_value(cls, name: str, value: Any) -> Any:
        """Return `value` converted to the type of the setting `name`, or raise InputError."""
        if name not in cls.model_fields:
            raise create_unknown_name_error("setting", name, cls.model_fields)
        try:
            return _get_type_adapter(cls, name).validate_python(value)
        except ValidationError as error:
            raise InputError(f"{name}={value!r}: {error.errors()[0]['msg']}.") from None

    def with_values(self, **values: Any) -> Self:
        """Return a validated copy with `values` set."""
        return self.from_dict(self.get_explicit_values() | values)

    def get_explicit_values(self) -> dict[str, Any]:
        """Return the settings that were set explicitly, even if to their defaults."""
        return self.model_dump(exclude_unset=True)


@cache
def _get_type_adapter(settings_class: type[ValidatedSettings], name: str) -> TypeAdapter:
    field = settings_class.model_fields[name]
    # Annotated needs at least one annotation, and `field.metadata` may be empty.
    field_type = Annotated[field.annotation, *field.metadata, None]  # type: ignore[name-defined]
    return TypeAdapter(field_type, config=ConfigDict(allow_inf_nan=False))


class Settings(ValidatedSettings):
    """The settings of all four algorithms."""

    userCol: str = declare_setting("user", "Column of user ids: integers or strings.")
    itemCol: str = declare_setting("item", "Column of item ids: integers or strings.")
    ratingCol: str | None = declare_setting(
        "rating", "Column of ratings. A null is an interaction without a rating."
    )
    timestampCol: str | None = declare_setting(
        "timestamp", "Column of event times; a pair keeps its latest rating. Used if present."
    )
    predictionCol: str = declare_setting("prediction", "Output column of `transform`.")
    weightCol: str | None = declare_setting(
        "weight", "Column of counts or weights, converted to confidence. Used if present."
    )
    counts: Literal["increments", "totals"] = declare_setting(
        "increments", "Whether a row's weight is added to its pair's total, or replaces it."
    )
    eventCol: str | None = declare_setting(None, "Column of event types.")
    eventIdCol: str | None = declare_setting(
        None, "Column that identifies each event. A later row with the same id replaces it."
    )
    eventWeights: dict[str, float] | None = declare_setting(None, "Weight of each event type.")
    confidence: Literal["log", "linear"] = declare_setting(
        "log", "Confidence of a pair with weight w, relative to one interaction: log2(1 + w), or w."
    )
    halfLifeDays: float | None = declare_setting(
        None, "Half-life of a pair's weight, in days.", gt=0
    )
    rank: int | None = declare_setting(None, "Number of latent factors.", ge=1, le=MAX_RANK)
    maxIter: int | None = declare_setting(
        None, "Exact number of iterations, epochs or sweeps; disables early stopping.", ge=1
    )
    regParam: float | None = declare_setting(
        None, "L2 regularization of the factors, per unit of weight.", ge=0
    )
    missingWeight: float = declare_setting(
        0.15, "δ, the weight of a user-item pair with no interaction.", gt=0, le=1
    )
    missingScheme: Literal["uniform", "activity", "popularity"] = declare_setting(
        "uniform", "Whether δ is constant, or scales with user activity or item popularity."
    )
    userWeightCol: str | None = declare_setting(
        None, "Column of custom missing-pair weights X: a number or list per user."
    )
    itemWeightCol: str | None = declare_setting(
        None, "Column of custom weights Y per item; a missing pair then has weight X·Y."
    )
    popularityWeight: float | None = declare_setting(
        None, "Weight of popularity in the factor ranking. Setting it selects that ranking.", ge=0
    )
    variety: float = declare_setting(
        0.0,
        "Popularity penalty in recommendations: try 0.1 to 0.5. Changing it needs no retraining.",
        ge=0,
        le=4,
    )
    similarity: Literal["exact", "approximate"] = declare_setting(
        "exact", "Whether bulk similarity queries use a full scan or an approximate index."
    )
    coldStartStrategy: Literal["baseline", "nan", "drop"] = declare_setting(
        "baseline", "How unknown users and items are handled."
    )
    handleInvalid: Literal["error", "skip"] = declare_setting(
        "error", "Whether a null id or non-finite value raises an error, or is dropped and counted."
    )
    ratingRange: tuple[float, float] | None = declare_setting(
        None, "Minimum and maximum valid rating; inferred from the data if unset."
    )
    itemGrowth: float = declare_setting(
        0.1, "An update re-solves an item once this fraction of its interactions has changed.", ge=0
    )
    seed: int = declare_setting(0, "Random seed.")
    numPartitions: int | None = declare_setting(
        None, "Number of partitions of the ratings.", ge=1, le=2**14
    )
    placement: Placement = declare_setting(
        "auto", "Where ratings and factors are held; `auto` selects by data size."
    )

    @model_validator(mode="after")
    def _validate_combination(self) -> Self:
        if bool(self.eventCol) != bool(self.eventWeights):
            raise ValueError("eventCol and eventWeights must be set together")
        if self.ratingRange and self.ratingRange[0] > self.ratingRange[1]:
            raise ValueError(f"ratingRange={self.ratingRange} must have the minimum rating first")
        if self.variety and getattr(self, "ranking", None) == "rating":
            raise ValueError(
                "ranking='rating' does not use popularity, so it supports no variety; "
                f"got variety={self.variety:g}"
            )
        return self

    @property
    def has_additive_weights(self) -> bool:
        """Whether each row's weight adds to its pair's, so that a duplicate would change it."""
        return bool(self.weightCol or self.eventCol) and self.counts == "increments"

    @property
    def uses_blend(self) -> bool:
        """Whether recommendations are ranked by the blend.

        The blend learns its own popularity weight, so setting popularityWeight selects the factor
        ranking unless `ranking` is also set.
        """
        implies_factor_ranking = (
            self.popularityWeight is not None and "ranking" not in self.model_fields_set
        )
        return getattr(self, "ranking", None) == "blend" and not implies_factor_ranking


# The settings that describe the data, its placement and the output, rather than the algorithm.
DATA_SETTINGS = {name for name in Settings.model_fields if name.endswith("Col")} | {
    "eventWeights",
    "counts",
    "halfLifeDays",
    "ratingRange",
    "handleInvalid",
    "coldStartStrategy",
    "numPartitions",
    "placement",
    "seed",
    "variety",
    "similarity",
}

_RANKING_DESCRIPTION = "Score by which recommendations are ranked."


class GALSSettings(Settings):
    """The settings of GALS."""

    solver: Literal["auto", "exact", "cg"] = declare_setting(
        "auto", "Cholesky or conjugate gradient; `auto` selects the faster for the rank."
    )
    ranking: Literal["blend", "exposure"] = declare_setting("blend", _RANKING_DESCRIPTION)


class RatingSettings(Settings):
    """The settings of the three algorithms that predict ratings."""

    rowPenalty: float | None = declare_setting(
        None, "L2 regularization per user or item, at any count; 0 if only regParam is set.", ge=0
    )
    ranking: Literal["blend", "combined", "rating", "exposure"] = declare_setting(
        "blend", _RANKING_DESCRIPTION
    )
    likingWeight: float | None = declare_setting(
        None, "Weight of the predicted rating in the ranking.", ge=0
    )
    exposureRank: int | None = declare_setting(None, "`rank` of the GALS stage.", ge=1, le=MAX_RANK)
    exposureIter: int | None = declare_setting(None, "`maxIter` of the GALS stage.", ge=1)
    exposureRegParam: float | None = declare_setting(None, "`regParam` of the GALS stage.", ge=0)


class SGDSettings(RatingSettings):
    """The settings of the algorithms that can train by SGD."""

    stepSize: float | None = declare_setting(None, "Initial learning rate of SGD.", gt=0)


class EIFCFSettings(SGDSettings):
    """The settings of EIFCF."""

    solver: Literal["sgd", "gibbs"] = declare_setting(
        "sgd", "Solver of stage two: SGD or Gibbs sampling."
    )
    implicitWeight: float | None = declare_setting(
        None, "α, the scale of P and Q in SGD's prediction: 1 in the paper, 0 in Bias LFM.", ge=0
    )

    @model_validator(mode="after")
    def _validate_solver_settings(self) -> Self:
        if self.solver == "gibbs":
            for name in ("regParam", "rowPenalty", "stepSize", "implicitWeight"):
                if getattr(self, name) is not None:
                    raise ValueError(f"solver='gibbs' does not use {name}; leave it unset")
        elif self.rank and self.exposureRank and self.rank != self.exposureRank:
            raise ValueError(
                "With solver='sgd', exposureRank must equal rank; "
                f"got exposureRank={self.exposureRank} and rank={self.rank}"
            )
        return self


class CluMASettings(RatingSettings):
    """The settings of CF-cluMA."""

    method: Literal["refined", "centred", "literal"] = declare_setting(
        "refined", "Approximate ratings minus biases, then run ALS; omit the ALS; or as published."
    )
    numClusters: int = declare_setting(10, "Number of co-clusters.", ge=1, le=1000)
    blockRank: int = declare_setting(10, "Rank of each dense block's SVD.", ge=1, le=MAX_RANK)
    densityThreshold: float | None = declare_setting(
        None, "Minimum density of a dense block; the whole matrix's density if unset.", ge=0, le=1
    )
    start: Literal["clusters", "random"] = declare_setting(
        "clusters", "Initialisation of the ALS sweeps."
    )


class IncPlusPlusSettings(SGDSettings):
    """The settings of Inc++."""

    solver: Literal["exact", "sgd", "incrmf"] = declare_setting(
        "exact", "Update method: re-solve the changed rows, SGD as published, or IncRMF."
    )
    staticWeight: float = declare_setting(
        0.4, "With `sgd`, the weight of the static model.", ge=0, le=1
    )
    trainLimit: int = declare_setting(
        16, "With `sgd`, the maximum SGD updates per user or item in an epoch.", ge=1
    )
    batchPasses: int = declare_setting(10, "With `sgd` and `incrmf`, epochs per batch.", ge=1)
    refresh: bool = declare_setting(
        True, "Whether an update refits the whole model once changes reach the refresh threshold."
    )
    refreshShare: float = declare_setting(
        0.5, "Refresh threshold, as a fraction of the pairs at the last fit.", gt=0
    )
    refreshAfter: int | None = declare_setting(
        None, "Refresh threshold, as a count of changed pairs; overrides refreshShare.", ge=1
    )
