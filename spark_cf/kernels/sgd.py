"""One epoch of stochastic gradient descent over a block of ratings.

The model is r̂ = b_u + b_i + x_u·y_i. For a rating with the error ε = r − r̂, the user's update is

    b_u += η (ε − λ_b b_u)
    x_u += η (ε y_i − λ (x_u − p_u))

where η is the learning rate and p_u is the prior mean. The item's is symmetric, with q_i.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy import float32

from spark_cf.kernels.jit import (
    CACHE_LINE_FLOATS,
    LANES,
    as_float32,
    as_indices,
    as_indptr,
    jit_inline,
    jit_kernel,
    pad_columns,
)
from spark_cf.kernels.simd import (
    MAX_LANES,
    create_vector_constructors,
    dot,
    fma,
    mul,
    prefetch,
    store,
)

VISITS_PER_USER = 4
MAX_ERROR = float32(5)  # Errors are clipped, so that an outlier cannot make the vectors diverge.

_PREFETCH_DISTANCE = 2 * VISITS_PER_USER  # Entries between the prefetch of an item and its use.
_PREFETCHED_USER_ENTRIES = 4 * CACHE_LINE_FLOATS

# The columns of `_PaddedState.hyperparameters`.
_LEARNING_RATE = 0
_L2_PENALTY = 1
_BIAS_L2_PENALTY = 2


@dataclass(frozen=True)
class SGDState:
    """The parameters and hyperparameters of each user, or of each item."""

    vectors: np.ndarray
    biases: np.ndarray
    prior_means: np.ndarray
    learning_rate: np.ndarray  # η
    l2_penalty: np.ndarray  # λ, applied once per rating
    bias_l2_penalty: np.ndarray  # λ_b
    max_updates: np.ndarray  # How many ratings may update the row in this epoch.


class _PaddedState(NamedTuple):
    """A mutable copy of an `SGDState` in the kernel's layout."""

    vectors: np.ndarray
    biases: np.ndarray
    prior_means: np.ndarray
    hyperparameters: np.ndarray
    remaining_updates: np.ndarray


def run_sgd_epoch(
    indptr: np.ndarray,
    column_indices: np.ndarray,
    values: np.ndarray,
    users: SGDState,
    items: SGDState,
    order: np.ndarray,
) -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray], float]:
    """Return the users' new (vectors, biases), the items', and the epoch's sum of squared errors.

    Users are visited in `order`, `VISITS_PER_USER` times, and each visit takes a strided subset of
    the user's ratings. That keeps the user's vector in the CPU cache, and converges nearly as well
    as a full shuffle.
    """
    user_state = _pad_state(users)
    item_state = _pad_state(items)
    indptr = as_indptr(indptr)
    has_ratings = indptr[1:] > indptr[:-1]  # In an update, most users have none.
    order_indices = np.flatnonzero(has_ratings[order])
    squared_error = _run_epoch(
        indptr,
        as_indices(column_indices),
        as_float32(values),
        user_state,
        item_state,
        as_indices(order[order_indices]),
        order_indices % VISITS_PER_USER,
    )
    rank = users.vectors.shape[1]
    new_users = np.ascontiguousarray(user_state.vectors[:, :rank]), user_state.biases
    new_items = np.ascontiguousarray(item_state.vectors[:, :rank]), item_state.biases
    return new_users, new_items, squared_error


def _pad_state(state: SGDState) -> _PaddedState:
    hyperparameters = np.c_[state.learning_rate, state.l2_penalty, state.bias_l2_penalty]
    return _PaddedState(
        vectors=pad_columns(state.vectors),
        biases=np.array(state.biases, float32),
        prior_means=pad_columns(state.prior_means),
        hyperparameters=as_float32(hyperparameters),
        remaining_updates=np.array(state.max_updates, np.int64),
    )


@jit_inline
def _prefetch_vectors(row: int, state: Any) -> None:
    width = state.vectors.shape[1]
    for offset in range(row * width, (row + 1) * width, CACHE_LINE_FLOATS):
        prefetch(state.vectors, offset)
        prefetch(state.prior_means, offset)


@jit_inline
def _prefetch_user(user: int, indptr: Any, column_indices: Any, values: Any, users: Any) -> None:
    _prefetch_vectors(user, users)
    prefetch(users.biases, user)
    prefetch(users.hyperparameters, user * users.hyperparameters.shape[1])
    prefetch(users.remaining_updates, user)
    stop = min(indptr[user + 1], indptr[user] + _PREFETCHED_USER_ENTRIES)
    for e in range(indptr[user], stop, CACHE_LINE_FLOATS):
        prefetch(column_indices, e)
        prefetch(values, e)


def _create_update_function(lane_count: int) -> Any:
    load, _, splat = create_vector_constructors(lane_count)

    @jit_inline
    def update_vectors(
        x: Any, p: Any, user_offset: int, y: Any, q: Any, item_offset: int, coefficients: Any
    ) -> None:
        """Update `lane_count` lanes of x and y. `coefficients` is η λ and η ε for each."""
        user_decay, user_step, item_decay, item_step = coefficients
        old_x = load(x, user_offset)
        old_y = load(y, item_offset)
        decayed_x = mul(splat(float32(1) - user_decay), old_x)
        decayed_x = fma(splat(user_decay), load(p, user_offset), decayed_x)
        decayed_y = mul(splat(float32(1) - item_decay), old_y)
        decayed_y = fma(splat(item_decay), load(q, item_offset), decayed_y)
        store(x, user_offset, fma(splat(user_step), old_y, decayed_x))
        store(y, item_offset, fma(splat(item_step), old_x, decayed_y))

    return update_vectors


_update_vectors = _create_update_function(LANES)
_update_wide_vectors = _create_update_function(MAX_LANES)


@jit_inline
def _apply_rating(user: int, item: int, rating: Any, users: Any, items: Any) -> Any:
    """Apply the module's update rule for one rating, and return its error before clipping."""
    x, user_biases, p, user_hyperparameters, remaining_user_updates = users
    y, item_biases, q, item_hyperparameters, remaining_item_updates = items
    width = x.shape[1]
    user_offset = user * width
    item_offset = item * width
    raw_error = (
        rating - user_biases[user] - item_biases[item] - dot(x, user_offset, y, item_offset, width)
    )
    error = min(max(raw_error, -MAX_ERROR), MAX_ERROR)

    can_update_user = remaining_user_updates[user] > 0
    can_update_item = remaining_item_updates[item] > 0
    user_rate = user_hyperparameters[user, _LEARNING_RATE] if can_update_user else float32(0)
    item_rate = item_hyperparameters[item, _LEARNING_RATE] if can_update_item else float32(0)
    remaining_user_updates[user] -= 1
    remaining_item_updates[item] -= 1

    user_bias_penalty = user_hyperparameters[user, _BIAS_L2_PENALTY] * user_biases[user]
    user_biases[user] += user_rate * (error - user_bias_penalty)
    item_bias_penalty = item_hyperparameters[item, _BIAS_L2_PENALTY] * item_biases[item]
    item_biases[item] += item_rate * (error - item_bias_penalty)

    user_decay = user_rate * user_hyperparameters[user, _L2_PENALTY]
    item_decay = item_rate * item_hyperparameters[item, _L2_PENALTY]
    coefficients = (user_decay, user_rate * error, item_decay, item_rate * error)
    remainder = width % MAX_LANES
    if remainder:
        _update_vectors(x, p, user_offset, y, q, item_offset, coefficients)
    for lane in range(remainder, width, MAX_LANES):
        _update_wide_vectors(x, p, user_offset + lane, y, q, item_offset + lane, coefficients)
    return raw_error


@jit_kernel
def _run_epoch(
    indptr: Any, column_indices: Any, values: Any, users: Any, items: Any, order: Any, phases: Any
) -> float:
    """Run the epoch. `phases` staggers which ratings each user's first visit takes."""
    squared_error = 0.0
    last_index = len(order) - 1
    for visit in range(VISITS_PER_USER):
        for index in range(len(order)):
            # A visit is short, so prefetching is pipelined over the next three users: the third's
            # offsets, the second's vectors and entries, and the first's items.
            prefetch(indptr, order[min(index + 3, last_index)])
            _prefetch_user(order[min(index + 2, last_index)], indptr, column_indices, values, users)
            next_index = min(index + 1, last_index)
            next_user = order[next_index]
            next_start = indptr[next_user] + (visit + phases[next_index]) % VISITS_PER_USER
            next_stop = min(next_start + _PREFETCH_DISTANCE, indptr[next_user + 1])
            for e in range(next_start, next_stop, VISITS_PER_USER):
                _prefetch_vectors(column_indices[e], items)

            user = order[index]
            start = indptr[user] + (visit + phases[index]) % VISITS_PER_USER
            stop = indptr[user + 1]
            for e in range(start, stop, VISITS_PER_USER):
                _prefetch_vectors(column_indices[min(e + _PREFETCH_DISTANCE, stop - 1)], items)
                error = _apply_rating(user, column_indices[e], values[e], users, items)
                squared_error += error * error
    return squared_error
