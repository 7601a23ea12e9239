"""A galloping binary search, for the least amount that is enough where each try is slow."""

from collections.abc import Callable


def least(
    enough: Callable[[int], bool], start: int, most: int, precision: float = 0.0
) -> int | None:
    """An amount up to `most` that was found to be enough, or None. Less than `start` is not tried.

    It is the least, to within `precision` of itself, if more is always enough too.
    """
    if start > most:
        return None
    low, high, step = start - 1, start, max(1, int(start * precision))
    while not enough(high):
        if high == most:
            return None
        low, high, step = high, min(high + step, most), 4 * step
    while high - low > max(1, precision * high):
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high
