"""Samples that depend on the seed and the row alone, never on chunks or devices."""

import numpy as np


def hash_rows(rows: np.ndarray, seed: int) -> np.ndarray:
    """Return a well-mixed uint64 for each row number (the SplitMix64 generator, indexed by row)."""
    offset = np.random.SeedSequence(seed).generate_state(1, np.uint64)
    state = rows.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + offset
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def draw_uniform_by_row(rows: np.ndarray, seed: int) -> np.ndarray:
    """Return a number strictly between 0 and 1 for each row number."""
    return ((hash_rows(rows, seed) >> np.uint64(12)) + 0.5) / 2.0**52


def sample_rows(
    row_count: int, size: int, seed: int, start: int = 0, stop: int | None = None
) -> np.ndarray:
    """Return the rows in ``start:stop`` of a stratified sample of `size` out of `row_count` rows.

    One row is drawn from each of `size` equal strata, so a chunk finds its part of the sample
    independently, at a cost proportional to the size of that part.
    """
    stop = row_count if stop is None else stop
    if size >= row_count:
        return np.arange(start, stop)
    strata = np.arange(
        max(start * size // row_count - 1, 0), min(stop * size // row_count + 2, size)
    )
    quotient, remainder = divmod(row_count, size)
    low, high = (
        stratum * quotient + stratum * remainder // size for stratum in (strata, strata + 1)
    )
    rows = low + (draw_uniform_by_row(strata, seed) * (high - low)).astype(np.int64)
    return rows[(rows >= start) & (rows < stop)]
