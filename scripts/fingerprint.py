"""Print a digest of each algorithm's fit, update and lists, on generated data and with no JVM.

Run it before and after a refactoring, on one machine: equal output means identical results.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import local
from samples import generate_catalogue, generate_planted_ratings

SCENARIOS = {
    "gals": ("gals", {}),
    "gals-events": ("gals", {"eventCol": "event", "eventWeights": {"view": 1, "buy": 5}}),
    "gals-untimed": ("gals", {"timestampCol": None, "variety": 0.2}),
    "gals-factors": ("gals", {"ranking": "exposure", "halfLifeDays": 30}),
    "eifcf": ("eifcf", {}),
    "gibbs": ("eifcf", {"solver": "gibbs", "ranking": "rating"}),
    "cluma": ("cluma", {"numClusters": 3}),
    "incpp": ("incpp", {}),
    "incpp-sgd": ("incpp", {"solver": "sgd", "ranking": "combined"}),
}
BATCH_ROW_COUNT = 500


def compute_digest(value):
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def generate_events():
    events = generate_planted_ratings(users=1200, items=200, density=0.1)
    events = events.sample(frac=1.1, replace=True, random_state=0).reset_index(drop=True)
    event_types = np.where(events.index % 4 == 0, "buy", "view")
    return events.assign(timestamp=1_700_000_000 + 600 * events.index, event=event_types)


def main():
    events = generate_events()
    for name, (algorithm, settings) in SCENARIOS.items():
        model = local.fit_model(events[:-BATCH_ROW_COUNT], algorithm, **settings)
        model = local.attach_catalogue(model, generate_catalogue(200))
        model = local.update_model(model, events[-BATCH_ROW_COUNT:])
        with tempfile.TemporaryDirectory() as directory:
            recommender = local.open_recommender(model, directory)
            manifest = json.loads(next(Path(directory).glob("versions/*/*.json")).read_text())
        tables = [manifest[table]["checksum"] for table in ("users", "items", "catalogue")]
        results = {
            "tables": [*tables, manifest["events"][0]["checksum"]],
            "lists": local.recommend_with_scores(model, maxPer={"brand": 4}),
            "baskets": [recommender.recommend(user, items=[3, 8]) for user in (None, *range(50))],
            "explanations": [recommender.explain(user, user) for user in range(50)],
        }
        print(name, *(f"{key}={compute_digest(value)}" for key, value in results.items()))


if __name__ == "__main__":
    main()
