"""`Recommender`: lists, predictions and explanations from a model in this process."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from pyarrow import fs

from spark_cf.algorithms.registry import ALGORITHMS
from spark_cf.engine.local_backend import LocalBackend
from spark_cf.errors import InputError, create_unknown_name_error
from spark_cf.events.row_source import ArrowRowSource, is_local_table, to_arrow_table
from spark_cf.files import Location
from spark_cf.model.state import Model
from spark_cf.ranking.filters import CsrIndices, ItemFilters
from spark_cf.ranking.request import validate_list_length
from spark_cf.ranking.seen_filter import ExcludeSeen, parse_exclude_seen
from spark_cf.serving.conversion import (
    Ids,
    ScoredIds,
    build_item_filters,
    find_query_indices,
    strip_padding,
    to_scored_ids,
)
from spark_cf.serving.fork_safety import ProcessLocalLock
from spark_cf.serving.id_index import Id
from spark_cf.serving.loading import load_snapshot
from spark_cf.serving.snapshot import Snapshot
from spark_cf.serving.sources import InMemorySource, StoredSource
from spark_cf.store.versions import Store

if TYPE_CHECKING:
    from spark_cf.store.persistence import VersionRef


class Recommender:
    """A model's lists and predictions, without Spark. It is thread-safe.

    Create one with `open`, `fit`, or `CFModel.toRecommender`.
    """

    __module__ = "spark_cf"

    def __init__(self, snapshot: Snapshot, setting_overrides: dict[str, Any]) -> None:
        self._snapshot = snapshot  # a request reads it once, so that one version answers it
        self._setting_overrides = setting_overrides
        self._saved_version: VersionRef | None = None
        self._mutex = ProcessLocalLock()  # serialises `reload` and `save`

    @classmethod
    def open(
        cls,
        path: str | os.PathLike[str],
        version: int | None = None,
        *,
        filesystem: fs.FileSystem | None = None,
        variety: float | None = None,
    ) -> Recommender:
        """Open a version of a store.

        Args:
            path: A local path, a URI that pyarrow supports, or a path on `filesystem`.
            version: The version to serve; by default the latest.
            filesystem: A pyarrow file system.
            variety: Overrides the stored `variety`.

        Returns:
            A recommender that holds the version in memory.

        Raises:
            InputError: If the store or the version does not exist, or is damaged.
            ConflictError: If concurrent jobs pruned each version while it was being read.
        """
        overrides = _create_setting_overrides(variety)
        return cls(load_snapshot(_open_store(path, filesystem), version, overrides), overrides)

    @classmethod
    def fit(cls, events: Any, algorithm: str = "gals", **settings: Any) -> Recommender:
        """Train a model in this process, without Spark or Java.

        Args:
            events: A pandas DataFrame or an Arrow table, with one row for each event.
            algorithm: "gals", "eifcf", "cluma" or "incpp".
            **settings: The settings of that algorithm's estimator, such as `userCol` and `rank`.

        Returns:
            A recommender over the new model. `save` writes it to a store.

        Raises:
            InputError: If the algorithm, a setting or the events are invalid.
        """
        # Imported here because a server that only opens stores needs neither.
        from spark_cf.engine.blas import limit_blas_threads
        from spark_cf.training.fit import fit_model, prepare_training_data

        if not isinstance(algorithm, str) or algorithm not in ALGORITHMS:
            raise create_unknown_name_error("algorithm", str(algorithm), ALGORITHMS)
        if not is_local_table(events):
            raise InputError(
                "events must be a pandas DataFrame or an Arrow table, not "
                f"{type(events).__module__}.{type(events).__name__}. For a Spark DataFrame, fit "
                "an estimator and call toRecommender() on its model."
            )
        definition = ALGORITHMS[algorithm]
        validated_settings = definition.settings_class.from_dict(settings)
        rows = ArrowRowSource(to_arrow_table(events, "events"))
        with limit_blas_threads():
            data = prepare_training_data(LocalBackend(), rows, definition, validated_settings)
            return cls.from_model(fit_model(data, definition, validated_settings))

    @classmethod
    def from_model(cls, model: Model, *, variety: float | None = None) -> Recommender:
        """Collect the tables and the event log of `model`, from any backend, into a recommender.

        `variety` overrides the model's. The public entry point is `CFModel.toRecommender`.
        """
        overrides = _create_setting_overrides(variety)
        return cls(Snapshot(InMemorySource(model), overrides), overrides)

    @property
    def version(self) -> int | None:
        """The version being served; None if the recommender was not opened from a store."""
        manifest = self._snapshot.source.manifest
        return manifest.version if manifest else None

    def reload(self, version: int | None = None) -> bool:
        """Switch to another version of the store that was opened.

        Requests get the current version until the new one is read and verified, or if that fails.

        Args:
            version: The version to serve; by default the latest.

        Returns:
            False if that version was already being served.

        Raises:
            InputError: If the version does not exist or is damaged, or no store was opened. Also
                if `version` is None and the store's latest version precedes the one being served.
            ConflictError: If concurrent jobs pruned each version while it was being read.
        """
        with self._mutex.lock:
            current = self._snapshot
            if not isinstance(current.source, StoredSource):
                raise InputError(
                    "reload needs a Recommender that was opened from a store. "
                    "Call save(path), and then Recommender.open(path)."
                )
            store = current.source.store
            self._snapshot = load_snapshot(store, version, self._setting_overrides, current)
            if self._snapshot is current:
                return False
            self._saved_version = None
            return True

    def save(
        self,
        path: str | os.PathLike[str],
        *,
        filesystem: fs.FileSystem | None = None,
        overwrite: bool = False,
    ) -> None:
        """Add the model being served, with its event log and its `variety`, to a store.

        Args:
            path: A local path, a URI that pyarrow supports, or a path on `filesystem`. The store
                is created if it does not exist.
            filesystem: A pyarrow file system.
            overwrite: Add the version even if another job has written to the store since this
                recommender opened it or saved to it.

        Raises:
            InputError: If `path` is neither a store nor an empty directory.
            ConflictError: If another job wrote to the store first, or the version that was opened
                has been pruned.
        """
        from spark_cf.store import persistence  # imports the training code, which no request needs

        with self._mutex.lock:
            model, origin = self._snapshot.source.load_model()
            model = replace(model, settings=self._snapshot.settings)
            version_ref = self._saved_version or origin or persistence.VersionRef()
            _, self._saved_version = persistence.save_version(
                model, _open_store(path, filesystem), version_ref, overwrite=overwrite
            )

    def recommend(
        self,
        user: Id | None = None,
        n: int = 10,
        *,
        items: Ids | None = None,
        excludeSeen: ExcludeSeen = None,
        allowItems: Ids | None = None,
        blockItems: Ids | None = None,
        maxPer: Mapping[str, int] | None = None,
    ) -> ScoredIds:
        """Recommend items for a user, for a basket, or for a cold user.

        Args:
            user: A user id. Without a known user or a known item, `coldStartStrategy` applies.
            n: The length of the list.
            items: A basket, or the items that `user` has interacted with since the model was
                built, oldest first. Unknown ids are ignored.
            excludeSeen: True, False, event types, a timedelta, or a dict from event types to ages.
            allowItems: The only items that may be recommended.
            blockItems: Items that may not be recommended.
            maxPer: For each catalogue column, the most items of one category.

        Returns:
            Up to `n` pairs (item, score), best first.

        Raises:
            InputError: If an argument is invalid.
        """
        snapshot = self._snapshot
        exclude_seen = snapshot.default_exclude_seen
        if excludeSeen is not None:
            exclude_seen = parse_exclude_seen(excludeSeen, snapshot.settings)
        user_index, new_items = find_query_indices(snapshot, user, items)
        excluded = []
        if exclude_seen:
            excluded = [snapshot.select_seen_items(user, user_index, exclude_seen), new_items]
        filters = build_item_filters(snapshot, excluded, allowItems, blockItems, maxPer)
        top_k = snapshot.recommend(user_index, new_items, validate_list_length(n), filters)
        return to_scored_ids(snapshot.item_ids, top_k)

    def related(
        self,
        item: Id,
        n: int = 10,
        *,
        allowItems: Ids | None = None,
        blockItems: Ids | None = None,
        maxPer: Mapping[str, int] | None = None,
    ) -> ScoredIds:
        """Recommend "also bought" items: the list for a basket that holds only `item`.

        Args:
            item: An item id. For an unknown one, `coldStartStrategy` applies.
            n: The length of the list.
            allowItems: The only items that may be recommended.
            blockItems: Items that may not be recommended.
            maxPer: For each catalogue column, the most items of one category.

        Returns:
            Up to `n` pairs (item, score), best first.

        Raises:
            InputError: If an argument is invalid.
        """
        basket: Any = [item]
        return self.recommend(
            n=n,
            items=basket,
            excludeSeen=True,
            allowItems=allowItems,
            blockItems=blockItems,
            maxPer=maxPer,
        )

    def similar(
        self,
        item: Id,
        n: int = 10,
        *,
        allowItems: Ids | None = None,
        blockItems: Ids | None = None,
        maxPer: Mapping[str, int] | None = None,
    ) -> ScoredIds:
        """Find the items whose factors are nearest to those of `item`.

        Args:
            item: An item id.
            n: The length of the list.
            allowItems: The only items that may be returned.
            blockItems: Items that may not be returned.
            maxPer: For each catalogue column, the most items of one category.

        Returns:
            Up to `n` pairs (item, cosine similarity), best first; none if `item` is unknown.

        Raises:
            InputError: If an argument is invalid.
        """
        snapshot = self._snapshot
        k = validate_list_length(n)
        item_index = snapshot.items.find_index(item, "item")
        excluded = [] if item_index is None else [np.array([item_index])]
        filters = build_item_filters(snapshot, excluded, allowItems, blockItems, maxPer)
        if item_index is None:
            return []
        top_k = snapshot.find_similar("item", item_index, k, filters)
        return to_scored_ids(snapshot.item_ids, top_k)

    def similarUsers(self, user: Id, n: int = 10) -> ScoredIds:
        """Find the users whose factors are nearest to those of `user`.

        Args:
            user: A user id.
            n: The length of the list.

        Returns:
            Up to `n` pairs (user, cosine similarity), best first; none if `user` is unknown.

        Raises:
            InputError: If an argument is invalid.
        """
        snapshot = self._snapshot
        k = validate_list_length(n)
        user_index = snapshot.users.find_index(user, "user")
        if user_index is None:
            return []
        filters = ItemFilters(CsrIndices.from_row(np.array([user_index], np.uint32)))
        indices, scores = strip_padding(snapshot.find_similar("user", user_index, k, filters))
        return list(zip(snapshot.user_ids.take(indices).to_pylist(), scores.tolist(), strict=True))

    def predict(self, user: Id, item: Id) -> float:
        """Predict one pair, as `CFModel.transform` does.

        Args:
            user: A user id.
            item: An item id.

        Returns:
            The prediction. It is NaN for an unknown id unless `coldStartStrategy` is "baseline".

        Raises:
            InputError: If an id is invalid.
        """
        snapshot = self._snapshot
        user_index = snapshot.users.find_index(user, "user")
        return snapshot.predict(user_index, snapshot.items.find_index(item, "item"))

    def explain(self, user: Id | None, item: Id, *, items: Ids | None = None) -> dict[str, Any]:
        """Explain the score of `item` in the list that `recommend(user, items=items)` ranks.

        Args:
            user: A user id, or None.
            item: The item to explain.
            items: A basket, or the user's new items, as in `recommend`.

        Returns:
            A dict with the `score`, the `parts` that sum to it, and in `because` the history's
            items that contribute most, as pairs (item, contribution). The score is None if `item`
            is unknown or the user gets no list.

        Raises:
            InputError: If an id is invalid.
        """
        snapshot = self._snapshot
        user_index, new_items = find_query_indices(snapshot, user, items)
        item_index = snapshot.items.find_index(item, "item")
        explanations = None
        if item_index is not None:
            explanations = snapshot.explain(user_index, new_items, item_index)
        if explanations is None:
            return {"score": None, "parts": {}, "because": []}
        reasons = explanations.reason_items, explanations.reason_contributions
        return {
            "score": float(explanations.scores[0]),
            "parts": {
                name: float(values[0]) for name, values in explanations.parts.items() if values[0]
            },
            "because": to_scored_ids(snapshot.item_ids, reasons),
        }


def _create_setting_overrides(variety: float | None) -> dict[str, Any]:
    return {} if variety is None else {"variety": variety}


def _open_store(path: str | os.PathLike[str], filesystem: fs.FileSystem | None) -> Store:
    return Store(LocalBackend(), Location.from_path(path, filesystem))
