"""The registry of the blend's features. Only the driver and a server consult it."""

from __future__ import annotations

from collections.abc import Iterable

from spark_cf.errors import InputError
from spark_cf.model.blend import RATING_TERM_NAME, Blend
from spark_cf.ranking.features import latent, repeats, similarities, trend
from spark_cf.ranking.features.base import Feature, ItemFeature

_BUILT_IN_FEATURES = (*similarities.FEATURES, *latent.FEATURES, *repeats.FEATURES, *trend.FEATURES)
_features_by_name: dict[str, Feature] = {feature.name: feature for feature in _BUILT_IN_FEATURES}


def register_feature(feature: ItemFeature) -> None:
    """Add a feature to every blend that this process fits from now on.

    A process must also register the feature before it opens a store that uses it.

    Args:
        feature: The feature. Its name must be an identifier, and unique ignoring case.

    Raises:
        InputError: If `feature` is not an ItemFeature, or its name is invalid or in use.
    """
    if not isinstance(feature, ItemFeature):
        raise InputError(f"feature must be an instance of ItemFeature, got {feature!r}.")
    if not feature.name.isidentifier():
        raise InputError(f"A feature's name must be an identifier, got {feature.name!r}.")
    # The name is part of a Parquet column's, which Spark resolves without regard to case.
    if feature.name.lower() in map(str.lower, (*_features_by_name, RATING_TERM_NAME)):
        raise InputError(f"The feature name '{feature.name}' is already in use.")
    _features_by_name[feature.name] = feature


def unregister_feature(name: str) -> None:
    """Remove a feature that `register_feature` added.

    Args:
        name: The feature's name.

    Raises:
        InputError: If no custom feature has that name.
    """
    if not isinstance(_features_by_name.get(name), ItemFeature):
        raise InputError(f"No custom feature named '{name}' is registered.")
    del _features_by_name[name]


def get_registered_names() -> tuple[str, ...]:
    """Return the names of the built-in features, and then of the custom ones in sorted order.

    Sorting keeps the results independent of the order of registration.
    """
    built_in_names = [feature.name for feature in _BUILT_IN_FEATURES]
    return (*built_in_names, *sorted(_features_by_name.keys() - built_in_names))


def get_features(names: Iterable[str]) -> list[Feature]:
    """Return the features with these `names`. Raises InputError if one is not registered."""
    try:
        return [_features_by_name[name] for name in names]
    except KeyError as error:
        raise InputError(
            f"The model uses the blend feature '{error.args[0]}', which is not registered in this "
            "process. Pass it to spark_cf.ranking.features.register_feature first."
        ) from None


def require_registered_features(blend: Blend | None) -> None:
    """Raise InputError if `blend` names a feature that is not registered in this process."""
    if blend is not None:
        get_features(blend.feature_names)
