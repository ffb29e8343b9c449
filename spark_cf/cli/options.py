"""The options of each command: the source of its flags, configuration keys and help text.

The docstring of a class in `COMMANDS` is that command's help.
"""

from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from spark_cf.limits import MAX_LIST_LENGTH

AlgorithmName = Literal["eifcf", "gals", "cluma", "incpp"]


def declare_flag(default: Any, description: str, **constraints: Any) -> Any:
    """Return a pydantic field. A `default` of `...` makes the flag required."""
    return Field(default, description=description, **constraints)


class Options(BaseModel):
    """The base class of every command's options.

    Attributes:
        reads_ratings: Whether the command also accepts the read options.
        accepts_settings: Whether it accepts `--set`.
        requires_spark: Whether it has no implementation on the local engine.
    """

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)

    reads_ratings: ClassVar[bool] = False
    accepts_settings: ClassVar[bool] = False
    requires_spark: ClassVar[bool] = False

    @property
    def loads_model(self) -> bool:
        """Whether the command reads a stored model's data, and not only manifests."""
        return True

    @property
    def lists_all_queries(self) -> bool:
        """Whether the command writes a list for every user or every item."""
        return False


class StoreOptions(Options):
    store: str = declare_flag(..., "The directory of model versions.", min_length=1)


class VersionOptions(StoreOptions):
    version: int | None = declare_flag(None, "The version to use; the newest if not given.")


class PublishOptions(StoreOptions):
    keep: int | None = declare_flag(None, "Afterwards, prune to this many versions.", ge=1)


class InputOptions(Options):
    reads_ratings = True
    input: str = declare_flag(
        ..., "A file, directory, glob or table, or a MovieLens name such as ml-1m."
    )


class OutputOptions(Options):
    output: str = declare_flag(
        ..., "A Parquet or Delta directory, a .csv or .json file, or a table.", min_length=1
    )
    output_format: Literal["parquet", "csv", "json", "delta", "table"] | None = declare_flag(
        None, "The format, if the name does not imply it."
    )


class TopKOptions(Options):
    top: int = declare_flag(10, "The length of each list.", ge=1, le=MAX_LIST_LENGTH)


class MetricOptions(TopKOptions):
    protocol: Literal["catalogue", "test"] = declare_flag(
        "catalogue", "Rank the whole catalogue, or only each user's test items."
    )
    relevant_from: float | None = declare_flag(
        None, "The lowest relevant rating; the mean training rating if not given."
    )
    include_seen: bool = declare_flag(
        False, "Also list, and count, items that the user had in training."
    )


class SplitOptions(MetricOptions, InputOptions):
    accepts_settings = True
    split: Literal["time", "random", "last", "kfold"] | None = declare_flag(
        None, "How test data is chosen; time if there are times, and otherwise random."
    )
    test_share: float | None = declare_flag(
        None,
        "The test fraction; by default 0.1 for each time window, and 0.2 for random.",
        gt=0,
        lt=1,
    )
    last: int = declare_flag(
        1, "The number of each user's latest entries to test on, for last.", ge=1
    )
    folds: int = declare_flag(5, "The number of folds, for kfold.", ge=2)
    seed: int = declare_flag(0, "The seed of the split.")


class DemoOptions(Options):
    """Train on generated ratings, and show the accuracy and some recommendations."""

    requires_spark = True


class GenerateOptions(OutputOptions):
    """Write realistic ratings of any size."""

    requires_spark = True
    shape: str = declare_flag("ml-1m", "demo, ml-100k, ml-1m, ml-10m or netflix.")
    users: int | None = declare_flag(None, "Overrides the shape's number of users.", ge=1)
    items: int | None = declare_flag(None, "Overrides the shape's number of items.", ge=1)
    ratings: int | None = declare_flag(None, "Overrides the shape's number of ratings.", ge=1)
    seed: int = declare_flag(0, "The seed of the data.")


class CatalogueOptions(Options):
    items: str | None = declare_flag(
        None, "A catalogue to store with the model: one row per item, with feature columns."
    )


class QualityGateOptions(CatalogueOptions, PublishOptions):
    accepts_settings = True
    force: bool = declare_flag(False, "Publish regardless of the quality gate.")


class TrainOptions(QualityGateOptions, InputOptions):
    """Train a model, and publish it as the store's next version unless it is worse (exit 3)."""

    tolerance: float = declare_flag(
        0.1, "How much worse RMSE and NDCG may be, as a fraction.", ge=0
    )
    algorithm: AlgorithmName | None = declare_flag(
        None, "eifcf if not given, or gals if there are no ratings."
    )
    accept: str | None = declare_flag(
        None, "Held or ambiguous files whose rows are new events, comma-separated."
    )
    replace: str | None = declare_flag(
        None, "Ambiguous files whose rows repeat or replace earlier ones, comma-separated."
    )
    keep_batches: bool | None = declare_flag(
        None, "Whether to keep the updates that the input lacks; by default, unless ambiguous."
    )


class AdoptOptions(StoreOptions, InputOptions):
    """Import a saved MLlib ALSModel and its ratings, as the first version of a store."""

    requires_spark = True
    accepts_settings = True
    als: str = declare_flag(..., "The saved ALSModel.", min_length=1)
    reg_param: float | None = declare_flag(None, "Its regParam; inferred if not given.", ge=0)
    implicit_prefs: bool | None = declare_flag(
        None, "Its implicitPrefs; inferred unless regParam is given."
    )
    alpha: float | None = declare_flag(None, "Its alpha; inferred unless regParam is given.", ge=0)


class ListOptions(TopKOptions, OutputOptions, VersionOptions):
    allow_items: str | None = declare_flag(
        None, "A file of the only items to list; a user or basket column makes it per query."
    )
    block_items: str | None = declare_flag(
        None, "A file of items never to list; a user or basket column makes it per query."
    )
    max_per: str | None = declare_flag(
        None, "The most items per catalogue category in a list, such as genre=2,brand=3."
    )
    variety: float | None = declare_flag(None, "Overrides the model's setting of that name.")


class RecommendOptions(ListOptions):
    """Write top-N lists for all users, for a subset, or for baskets."""

    users: str | None = declare_flag(None, "A file of the users to serve.")
    baskets: str | None = declare_flag(
        None, "Instead of --users, a file with the columns basket, item and optionally a time."
    )
    include_seen: bool = declare_flag(False, "Also list items that the user already has.")
    exclude_seen: str | None = declare_flag(
        None,
        "The events that exclude an item: all, days such as 30, or event types such as buy,view=7.",
    )

    @property
    def lists_all_queries(self) -> bool:
        return not (self.users or self.baskets)


class SimilarOptions(ListOptions):
    """Write each item's nearest items or what is also bought with it, or each user's nearest."""

    kind: Literal["items", "related", "users"] = declare_flag(
        "items", "As similarItems, relatedItems or similarUsers."
    )
    of: str | None = declare_flag(
        None, "A file of the items, or users, that get a list; all if not given."
    )
    similarity: Literal["exact", "approximate"] | None = declare_flag(
        None, "Overrides the model's setting of that name."
    )

    @property
    def lists_all_queries(self) -> bool:
        return not self.of


class ExplainOptions(OutputOptions, InputOptions, VersionOptions):
    """Write each pair's score by feature, and the user's items that contribute most to it."""

    variety: float | None = declare_flag(None, "Overrides the model's setting of that name.")


class PredictOptions(OutputOptions, InputOptions, VersionOptions):
    """Write a prediction for each user and item pair of the input."""


class EvaluateOptions(MetricOptions, InputOptions):
    """Measure a stored model, an MLlib ALS model or precomputed lists on test ratings."""

    requires_spark = True
    store: str | None = declare_flag(None, "The directory of model versions.", min_length=1)
    version: int | None = declare_flag(None, "The version to use; the newest if not given.")
    als: str | None = declare_flag(None, "A saved ALSModel, instead of --store.", min_length=1)
    lists: str | None = declare_flag(
        None, "Lists in Parquet, .csv or .json, instead of --store.", min_length=1
    )
    trained_on: str | None = declare_flag(
        None, "The training data of --als or --lists.", min_length=1
    )
    event_weights: str | None = declare_flag(None, "For --als or --lists, as in view=1,buy=10.")
    metrics: str | None = declare_flag(
        None, "The metrics to compute, comma-separated, such as rmse,ndcg."
    )


class UpdateOptions(CatalogueOptions, PublishOptions):
    """Apply a batch, or every new batch in a directory, exactly once (exit 3 if held)."""

    reads_ratings = True
    accepts_settings = True
    input: str | None = declare_flag(None, "A batch, or a directory of batches.")
    delete_ratings: str | None = declare_flag(None, "A file of user and item pairs to delete.")
    delete_users: str | None = declare_flag(None, "A file of users to delete.")
    readmit_users: str | None = declare_flag(
        None, "A file of deleted users whose rows are accepted again."
    )
    accept: str | None = declare_flag(
        None, "Held or dropped batches to apply as new events, comma-separated."
    )
    replace: str | None = declare_flag(
        None, "Ambiguous batches whose rows repeat or replace stored ones, comma-separated."
    )
    set_aside: str | None = declare_flag(None, "Batches to exclude permanently, comma-separated.")
    settle: float = declare_flag(5, "Seconds for which a batch must stay unchanged.", ge=0)


class RetrainOptions(QualityGateOptions):
    """Refit from the stored event log, and publish unless it is worse (exit 3)."""

    reads_ratings = True
    holdout: str | None = declare_flag(None, "New ratings to compare the two models on.")
    tolerance: float = declare_flag(0.01, "How much worse RMSE and NDCG may be, as a fraction.")


class VersionsOptions(StoreOptions):
    """List the store's versions."""

    @property
    def loads_model(self) -> bool:
        return False


class RollbackOptions(StoreOptions):
    """Serve an earlier model again, keeping every rating."""

    version: int | None = declare_flag(None, "The version to restore; the one before if not given.")
    drop_batch: str | None = declare_flag(
        None, "A batch to remove; without --version, only its effect is undone."
    )


class EraseOptions(StoreOptions):
    """Delete users from every file of the store, leaving one version to roll back to."""

    reads_ratings = True
    users: str = declare_flag(..., "A file of the users to erase.")


class PruneOptions(StoreOptions):
    """Remove old versions and the data that no kept version needs."""

    keep: int = declare_flag(3, "The number of versions to keep.", ge=1)
    compact: bool = declare_flag(
        False, "First rewrite the event log, and delete reports that quote rows."
    )

    @property
    def loads_model(self) -> bool:
        return self.compact


class ExportOptions(VersionOptions):
    """Write the factors as an .npz file that NumPy alone can score."""

    output: str = declare_flag(..., "The file to write.", min_length=1)


class CompareOptions(SplitOptions):
    """Compare the algorithms, the baselines and MLlib's ALS on your data."""

    requires_spark = True
    output: str = declare_flag("comparison.html", "The report to write.", min_length=1)
    items: str | None = declare_flag(None, "A file of item titles for the report.")
    windows: int | None = declare_flag(
        None, "The number of time windows to test on; up to 3 if not given.", ge=1, le=100
    )
    models: str | None = declare_flag(None, "The models to compare, comma-separated.")


class TuneOptions(SplitOptions):
    """Search for settings, and write a configuration for `train`."""

    requires_spark = True
    algorithm: AlgorithmName | None = declare_flag(
        None, "eifcf if not given, or gals if there are no ratings."
    )
    metric: str = declare_flag(
        "ndcg", "What to optimise: ndcg, map, f1, precision, recall, rmse or mae."
    )
    trials: int = declare_flag(20, "The number of fits.", ge=1)
    output: str = declare_flag("tuned.toml", "The configuration to write.", min_length=1)


COMMANDS: dict[str, type[Options]] = {
    "demo": DemoOptions,
    "generate": GenerateOptions,
    "train": TrainOptions,
    "adopt": AdoptOptions,
    "recommend": RecommendOptions,
    "similar": SimilarOptions,
    "explain": ExplainOptions,
    "predict": PredictOptions,
    "evaluate": EvaluateOptions,
    "update": UpdateOptions,
    "retrain": RetrainOptions,
    "versions": VersionsOptions,
    "rollback": RollbackOptions,
    "erase": EraseOptions,
    "prune": PruneOptions,
    "export": ExportOptions,
    "compare": CompareOptions,
    "tune": TuneOptions,
}
