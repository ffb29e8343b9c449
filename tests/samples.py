"""Small generated data sets, and functions that collect a CFModel's results."""

import numpy as np
import pandas as pd
import pytest

from spark_cf import EIFCF, GALS, CluMA, IncPlusPlus

SCHEMA = "user long, item long, rating double"
TIMED_SCHEMA = SCHEMA + ", timestamp long"
GENRES = ("drama", "comedy", "horror", "western")
PLANTED_RANK = 3

ESTIMATOR_CASES = {
    "eifcf": (EIFCF, {}),
    "gibbs": (EIFCF, {"solver": "gibbs"}),
    "gals": (GALS, {}),
    "cluma": (CluMA, {"numClusters": 3}),
    "incpp": (IncPlusPlus, {}),
}


def mark_slow_except(quick_case, cases):
    """Return `cases` for `parametrize`, all but `quick_case` marked as slow."""
    return [
        pytest.param(case, marks=() if case == quick_case else pytest.mark.slow) for case in cases
    ]


def generate_planted_ratings(users=150, items=80, density=0.3, noise=0.2, seed=0):
    """Return ratings in which one low-rank matrix determines both exposure and rating."""
    rng = np.random.default_rng(seed)
    user_factors = rng.normal(size=(users, PLANTED_RANK))
    item_factors = rng.normal(size=(PLANTED_RANK, items))
    affinities = user_factors @ item_factors / PLANTED_RANK**0.5
    utilities = affinities + rng.normal(size=items) / 2 + rng.gumbel(size=affinities.shape) / 2
    thresholds = np.quantile(utilities, 1 - density, axis=1, keepdims=True)
    user_ids, item_ids = np.nonzero(utilities > thresholds)
    biases = rng.normal(size=users)[user_ids] / 3 + rng.normal(size=items)[item_ids] / 3
    ratings = 3 + affinities[user_ids, item_ids] + biases + noise * rng.normal(size=len(user_ids))
    rows = pd.DataFrame({"user": user_ids, "item": item_ids, "rating": ratings.round(2)})
    return rows.sample(frac=1, random_state=seed).reset_index(drop=True)


RATINGS = generate_planted_ratings(users=300)  # the input of the command tests


def generate_catalogue(items=80, new=10):
    """Return a catalogue with `new` items that have no events. Some lack a brand."""
    item_ids = np.arange(items + new)
    brands = [None if item % 11 == 0 else f"brand {min(item % 7, 3)}" for item in item_ids]
    genres = ["|".join(dict.fromkeys([GENRES[item % 4], GENRES[item % 3]])) for item in item_ids]
    return pd.DataFrame({"item": item_ids, "brand": brands, "genre": genres})


def collect_predictions(model, pairs):
    rows = model.transform(pairs).select("user", "item", "prediction").collect()
    return np.array([row.prediction for row in sorted(rows)])


def collect_lists(frame):
    return {row[0]: [entry[0] for entry in row.recommendations] for row in frame.collect()}


def collect_ratings(model):
    return {(row.user, row.item): row.rating for row in model.ratings.collect()}
