"""Softmax regression over each user's candidates, with a Gaussian prior on the weights.

The prior is in the features' own units. If they were standardised, a feature with almost no
variance in the validation data could get any weight, and would dominate the lists once it varied.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from spark_cf.kernels.blend import IN_HISTORY, POPULARITY

_MAX_NEWTON_STEPS = 12
_MAX_STEP_HALVINGS = 10
_TOLERANCE = 1e-4  # on the squared Newton decrement per unit of label weight


@dataclass(frozen=True)
class RankingExamples:
    """Users' labelled candidates, grouped by user. Its length is the number of users.

    Attributes:
        user_offsets: The index of each user's first candidate.
        features: Each candidate's feature vector.
        activity: The activity of each candidate's user.
        labels: Each candidate's weight in the likelihood; 0 if it is not relevant.
    """

    user_offsets: np.ndarray
    features: np.ndarray
    activity: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.user_offsets)

    @staticmethod
    def from_padded_rows(
        features: np.ndarray, is_candidate: np.ndarray, activity: np.ndarray, labels: np.ndarray
    ) -> RankingExamples:
        """Flatten arrays with a row per user, dropping users who have no relevant candidate."""
        is_kept = is_candidate & (labels * is_candidate).any(1)[:, None]
        counts = is_kept.sum(1)
        user_offsets = (np.cumsum(counts) - counts)[counts > 0]
        return RankingExamples(
            user_offsets, features[is_kept], np.repeat(activity, counts), labels[is_kept]
        )

    @staticmethod
    def concat(batches: list[RankingExamples]) -> RankingExamples:
        if not batches:
            empty = np.empty(0)
            return RankingExamples(empty, empty, empty, empty)
        batch_offsets = np.cumsum([0] + [len(batch.labels) for batch in batches[:-1]])
        user_offsets = [
            batch.user_offsets + offset
            for batch, offset in zip(batches, batch_offsets, strict=True)
        ]
        return RankingExamples(
            np.concatenate(user_offsets),
            np.concatenate([batch.features for batch in batches]),
            np.concatenate([batch.activity for batch in batches]),
            np.concatenate([batch.labels for batch in batches]),
        )

    def build_design_matrix(self, weight_mask: np.ndarray) -> np.ndarray:
        """Return a row for each weight in `weight_mask`, with a column per candidate."""
        features = np.ascontiguousarray(self.features.T)
        contexts = (np.float32(1), self.activity, features[POPULARITY])
        rows = [
            features[feature] * contexts[context] for feature, context in np.argwhere(weight_mask)
        ]
        return np.array(rows, np.float32)

    def compute_scores(self, weights: np.ndarray) -> np.ndarray:
        """Return each candidate's score under `weights`, without the rating term."""
        base_scores, activity_slopes, popularity_slopes = (self.features @ np.float32(weights)).T
        popularity = self.features[:, POPULARITY]
        return base_scores + activity_slopes * self.activity + popularity_slopes * popularity


def fit_softmax_regression(
    examples: RankingExamples,
    prior_means: np.ndarray,
    prior_stds: np.ndarray,
    history_items_only: bool = False,
) -> tuple[np.ndarray, float]:
    """Find the MAP weights by Newton's method with step halving, starting at `prior_means`.

    Args:
        examples: The labelled candidates.
        prior_means: The prior's means, by feature and by w, a or b.
        prior_stds: Its standard deviations. A weight whose deviation is 0 stays at its mean.
        history_items_only: Whether to fit the weights of the users' history items. All other
            candidates are then scored with `prior_means`.

    Returns:
        The weights, and the loss per unit of label weight.
    """
    if len(examples) == 0:
        return prior_means, 0.0
    offsets = examples.user_offsets
    labels = examples.labels
    is_free = prior_stds > 0
    precision = prior_stds[is_free] ** -2.0
    design = examples.build_design_matrix(is_free)
    if history_items_only:
        design *= examples.features[:, IN_HISTORY]
    prior_scores = examples.compute_scores(prior_means)
    candidate_counts = np.diff(offsets, append=len(labels))
    label_sums = np.add.reduceat(labels, offsets)

    def evaluate_loss(delta: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss and the expected labels when `delta` is added to the free weights."""
        logits = prior_scores + np.float32(delta) @ design
        logits -= np.repeat(np.maximum.reduceat(logits, offsets), candidate_counts)
        exponentials = np.exp(logits)
        normalisers = np.add.reduceat(exponentials, offsets)
        log_normaliser_sum = (label_sums * np.log(normalisers)).sum(dtype=float)
        cross_entropy = log_normaliser_sum - (labels * logits).sum(dtype=float)
        expected_labels = exponentials * np.repeat(label_sums / normalisers, candidate_counts)
        return cross_entropy + precision @ delta**2 / 2, expected_labels

    delta = np.zeros(len(design))
    loss, expected_labels = evaluate_loss(delta)
    for _ in range(_MAX_NEWTON_STEPS):
        weighted_design = design * expected_labels
        user_sums = np.add.reduceat(weighted_design, offsets, axis=1)
        covariance = weighted_design @ design.T - (user_sums / label_sums) @ user_sums.T
        hessian = covariance + np.diag(precision)
        gradient = design @ (expected_labels - labels) + precision * delta
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < _TOLERANCE * label_sums.sum():
            break
        for _ in range(_MAX_STEP_HALVINGS):
            trial_loss, trial_labels = evaluate_loss(delta - step)
            if trial_loss < loss:
                delta = delta - step
                loss = trial_loss
                expected_labels = trial_labels
                break
            step /= 2
    weights = prior_means.copy()
    weights[is_free] += delta
    return weights, loss / float(label_sums.sum())
