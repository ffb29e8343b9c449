"""The thresholds of every check, in one table. docs/reference.md states them for users."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """The limits at which a check fails, and the sample sizes below which it is skipped.

    A *mature* user has at least `min_mature_user_interactions` interactions.
    """

    # range_checks: timestamps
    max_clock_skew_seconds: float = 2 * 86_400  # allows for time zones and wrong clocks
    min_epoch_seconds: float = 1e8  # 1973; a smaller value is truncated, or in another unit

    # range_checks: a batch's ratings, against the stored range
    min_stored_ratings: int = 100  # for their range, mean and deviation to be reliable
    rating_range_margin: float = 0.5  # in widths of the stored range
    unreliable_range_margin: float = 10  # otherwise, in multiples of the largest magnitude

    # range_checks: outliers among the training ratings
    max_outlier_fraction: float = 0.05  # in either tail
    min_outlier_gap: float = 3.0  # between outliers and inliers, in widths of the inliers' range
    min_outlier_z_score: float = 4.0  # outliers that meet the two limits above always exceed it
    constant_rating_width: float = 3  # replaces a width of 0, in multiples of the rating

    # scale_checks, for batches and exports
    max_mean_rating_shift: float = 1.0  # in standard deviations of the stored ratings
    mean_rating_standard_errors: float = 2  # added to that for a batch, which is a small sample
    min_batch_rows: int = 30
    min_batch_users: int = 10
    max_weight_ratio: float = 30.0  # between a weight and the model's weight unit, either way
    max_extreme_weight_fraction: float = 0.9  # of a batch's rows, beyond that ratio

    # batch_checks: a shilling attack, in which new accounts target an item
    min_attack_accounts: int = 30
    min_attack_user_fraction: float = 0.005  # of the model's users
    min_attack_excess_ratio: float = 5.0  # of observed to expected new accounts on the item
    known_count_smoothing: int = 30  # added to known users' interactions when estimating that
    max_attack_popularity_rank: int = 10  # a single targeted item fails only within this rank

    # batch_checks and model_gate: comparing two models
    min_mature_user_interactions: int = 5
    min_evaluated_users: int = 30
    list_length: int = 10

    # batch_checks: the relative increase in training loss that an update may cause
    update_tolerance: float = 0.15
    update_growth_tolerance: float = 0.5  # added for each 100% of growth in interactions
    update_refit_tolerance: float = 0.3  # added if the update refitted the model
    update_standard_errors: float = 3

    # model_gate
    gate_standard_errors: float = 3.5  # covers the sample of users, and variance between two fits
    max_undetected_regression: float = 0.2  # a relative regression this large must be ruled out
    undetected_regression_standard_errors: float = 2

    # export_checks
    min_export_size_ratio: float = 0.5  # to the serving model's interactions
    min_export_interactions: int = 1_000  # for its mean and its user and item counts to be checked
    min_swap_distance: float = 0.5  # in log counts of users and items; exceeds a day's growth
    min_swap_distance_ratio: float = 5  # of that distance to the one with the columns swapped


THRESHOLDS = Thresholds()
