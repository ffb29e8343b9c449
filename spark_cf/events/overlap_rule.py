"""Whether the equal rows of two sources are the same events, decided from row counts alone."""

# Fewer untimed counts than this may all be equal by chance.
MIN_CONCLUSIVE_ROWS = 50


def has_majority(count: int, total_count: int) -> bool:
    return 2 * count > total_count


def decide_overlap(
    equal_count: int, earlier_count: int, later_count: int, are_untimed_counts: bool
) -> bool | None:
    """Return whether two sources overlap, or None if that is ambiguous.

    Args:
        equal_count: The size of the multiset intersection of their rows.
        earlier_count: The earlier source's rows in the time range that both cover.
        later_count: The same for the later source. All untimed rows are one range.
        are_untimed_counts: Whether the rows have no timestamps, and weights that add up.
    """
    if not are_untimed_counts:
        return has_majority(equal_count, min(earlier_count, later_count))
    # Users repeat themselves, so equal counts with no timestamp are weak evidence.
    if equal_count == earlier_count >= MIN_CONCLUSIVE_ROWS:
        return True
    is_ambiguous = (
        equal_count == earlier_count
        or has_majority(equal_count, max(earlier_count, later_count))
        or equal_count == later_count >= MIN_CONCLUSIVE_ROWS
    )
    return None if is_ambiguous else False
