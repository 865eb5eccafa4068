"""Discontinuities in longitude and latitude: gaps left by a selection, and placeholder points."""

import numpy as np

GAP_RATIO = 3
"""A step is a gap if it is over this many times as long as the steps beside it."""


def find_gaps(steps: np.ndarray) -> np.ndarray:
    """Return which of the 1-D `steps` between points are gaps; never the first or the last."""
    lengths = np.abs(steps)
    is_gap = np.zeros(len(steps), bool)
    is_gap[1:-1] = lengths[1:-1] > GAP_RATIO * np.maximum(lengths[:-2], lengths[2:])
    return is_gap


def unwrap_line(values: np.ndarray, period: float = 360) -> np.ndarray:
    """Remove jumps of one `period` from a 1-D coordinate. A monotonic one has gaps, not jumps."""
    steps = np.diff(values)
    has_jump = not ((steps > 0).all() or (steps < 0).all())
    return np.unwrap(values, period=period) if has_jump else values


def find_region_start(longitudes: np.ndarray) -> int:
    """Return the start index of a region that wraps around the ends of `longitudes`; else 0.

    The Pacific, selected from -180 to 180, has its eastern part first, and a gap after it.
    """
    if len(longitudes) < 3:
        return 0
    direction = np.sign(np.median(np.diff(longitudes)))
    steps = (direction * np.diff(longitudes, append=longitudes[0])) % 360
    widest = int(steps.argmax())
    is_gap = find_gaps(steps.take(np.arange(widest - 1, widest + 2), mode="wrap"))[1]
    ends_are_adjacent = 0 < steps[-1] < 1.5 * min(steps[0], steps[-2])
    if widest in (0, len(steps) - 2):  # one of the two parts is a single column
        ends_are_adjacent = 0 < steps[-1] < 1.5 * np.median(steps)
    is_one_turn = np.isclose(steps.sum(), 360)
    return (widest + 1) % len(steps) if is_gap and ends_are_adjacent and is_one_turn else 0


def mask_placeholders(longitude: np.ndarray, latitude: np.ndarray) -> list[np.ndarray]:
    """Return curvilinear coordinates with NaN at points that have no real position.

    Ocean models do not write subdomains that are all land. Both coordinates then hold a fill
    value, or one constant such as 0 or -1.
    """
    is_invalid = ~((np.abs(longitude) <= 720) & (np.abs(latitude) <= 90.001))
    is_diagonal = (longitude == latitude) & ~is_invalid
    values, counts = np.unique(longitude[is_diagonal], return_counts=True)
    for value in values[counts > 1]:
        is_constant = is_diagonal & (longitude == value)
        # A real point may recur in the halo of a global grid, but not in the interior.
        interior = tuple(slice(2, -2) if size > 4 else slice(None) for size in longitude.shape)
        if is_constant.sum() > 2 or is_constant[interior].sum() > 1:
            is_invalid |= is_constant
    return [np.where(is_invalid, np.nan, values) for values in (longitude, latitude)]
